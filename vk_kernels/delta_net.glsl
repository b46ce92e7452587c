// delta_net.glsl: the inputs of a delta net's causal convolution. A channel is a column of the q, k
// and v heads, which are SIZE wide.

gpu_span span;

#define n_channels ((2 * args.n_key_heads + args.n_value_heads) * SIZE)

// Below, `vector` counts vectors of four channels.
vec4 raw_input(uint at, uint vector) {
    return load_vector(input_row(args.x, span.first_row + at, args.x_stride), vector);
}

// The histories follow the state matrices. Each channel has a vector with its last three inputs.
Vectors find_histories(bool of_checkpoint) {
    return Vectors(span.state + 4ul * (args.state + args.n_value_heads * SIZE * SIZE + (of_checkpoint ? args.checkpoint : 0)));
}

Vectors find_logged_inputs(uint index) { return Vectors(span.state + 4ul * (args.replay_log + index * n_channels)); }

// The last three inputs of four channels, the oldest first.
#define History mat3x4

History append(History history, vec4 x) { return History(history[1], history[2], x); }

// Returns the history before the span. It includes the draft rows that were accepted.
History find_history(uint vector) {
    mat4 stored;
    [[unroll]] for (uint i = 0; i < 4; i++) stored[i] = find_histories(span.restore != 0).at[4 * vector + i];
    History history = span.position > 0 ? History(transpose(stored)) : History(0);
    for (uint i = 0; i < span.n_replayed; i++) history = append(history, find_logged_inputs(i).at[vector]);
    return history;
}
