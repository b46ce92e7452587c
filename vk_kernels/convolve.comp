// convolve.comp: the delta net's causal convolution and SiLU, for one head of SIZE and a few rows,
// from x to the same columns of y. A q or k head is then L2-normalised; a v head also gets its beta
// and decay computed. Only a span's first run of rows reads the convolution history, so that run
// also updates it.
#version 460
#include "common.glsl"

layout(local_size_x = 64, local_size_x_id = GPU_ID_OUTPUTS) in; // OUTPUTS equals SIZE
ARGUMENTS(gpu_delta);

#include "reduce.glsl"

gpu_span span;
vec3 history;

// The raw input of a row of the span, or of one of the three before it.
float raw_input(int at, uint channel) {
    if (at < 0) return history[at + 3];
    return Floats(row_address(args.x, span.first_row + at, args.x_stride)).at[channel];
}

void keep_history(Vectors to, uint channel, int before) {
    to.at[channel] = vec4(raw_input(before - 3, channel), raw_input(before - 2, channel),
                          raw_input(before - 1, channel), 0);
}

// Replays the accepted rows of the previous span from the log, and logs this span's tentative rows.
void update_replay_log(uint channel) {
    const uint n_channels = (2 * args.n_key_heads + args.n_value_heads) * SIZE, n_kept = span.n_rows - span.n_tentative;
    Floats replay_log = Floats(span.state + 4ul * args.replay_log);
    for (uint i = 0; i < span.n_replayed; i++) history = vec3(history.yz, replay_log.at[i * n_channels + channel]);
    for (uint i = 0; i < span.n_tentative; i++)
        replay_log.at[i * n_channels + channel] = raw_input(int(n_kept + i), channel);
}

void set_rates(uint row, uint head) {
    Floats x = Floats(row_address(args.x, row, args.x_stride));
    Floats y = Floats(row_address(args.y, row, args.y_stride));
    float alpha = x.at[args.alpha + head] + Floats(args.alpha_bias).at[head], e = exp(min(alpha, 20));
    float softplus = alpha > 20 ? alpha : e < 1e-2 ? e * (1 - e * (0.5 - e / 3)) : log(1 + e);
    y.at[args.beta + head] = sigmoid(x.at[args.beta + head]);
    y.at[args.alpha + head] = exp(Floats(args.decay_rate).at[head] * softplus);
}

void main() {
    uint first;
    if (!find_run(args.spans, args.n_spans, 1, GPU_CONVOLVE_ROWS, gl_WorkGroupID.y, span, first))
        return;
    const uint head = gl_WorkGroupID.x, channel = head * SIZE + thread;
    const uint n_rows = min(GPU_CONVOLVE_ROWS, span.n_rows - first);
    const bool is_value = head >= 2 * args.n_key_heads;
    if (first == 0) {
        Vectors state = Vectors(span.state + 4ul * (args.state + args.n_value_heads * SIZE * SIZE));
        Vectors checkpoint = Vectors(uint64_t(state) + 4ul * args.checkpoint);
        history = vec3(0);
        if (span.position > 0) history = (span.restore != 0 ? checkpoint : state).at[channel].xyz;
        update_replay_log(channel);
        if (span.checkpoint < span.n_rows) keep_history(checkpoint, channel, int(span.checkpoint));
        keep_history(state, channel, int(span.n_rows - span.n_tentative));
    }
    if (is_value && thread < n_rows)
        set_rates(span.first_row + first + thread, head - 2 * args.n_key_heads);
    for (uint at = first; at < first + n_rows; at++) {
        float sum = 0;
        [[unroll]] for (int tap = 0; tap < 4; tap++)
            sum += Floats(args.taps[tap]).at[channel] * raw_input(int(at) - 3 + tap, channel);
        float x = silu(sum);
        if (!is_value) x *= inversesqrt(workgroup_sum(x * x) + 1e-6);
        if (head < args.n_key_heads) x *= inversesqrt(float(SIZE));
        Floats(row_address(args.y, span.first_row + at, args.y_stride)).at[channel] = x;
    }
}
