// delta_net.glsl: the inputs of a delta net's causal convolution. A channel is a column of the q, k
// and v heads, which are SIZE wide.

gpu_span span;

#define n_channels ((2 * args.n_key_heads + args.n_value_heads) * SIZE)

float raw_input(uint at, uint channel) {
    return load_value(input_row(args.x, span.first_row + at, args.x_stride), channel);
}

// The histories follow the state matrices. Each channel has a vector with its last three inputs.
Vectors find_histories(bool of_checkpoint) {
    return Vectors(span.state + 4ul * (args.state + args.n_value_heads * SIZE * SIZE + (of_checkpoint ? args.checkpoint : 0)));
}

Floats find_logged_inputs() { return Floats(span.state + 4ul * args.replay_log); }

// Returns the three inputs before the span. They include the draft rows that were accepted.
vec3 find_history(uint channel) {
    vec3 history = span.position > 0 ? find_histories(span.restore != 0).at[channel].xyz : vec3(0);
    for (uint i = 0; i < span.n_replayed; i++)
        history = vec3(history.yz, find_logged_inputs().at[i * n_channels + channel]);
    return history;
}
