// conv_history.comp: updates the history of the delta net's convolution, for four channels of a
// span in each thread. Several workgroups of delta_rule.comp read each history, so none of them can
// replace it. This runs after them, beside the output projection.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_delta);

#include "delta_net.glsl"

// Stores the history as it stands before row `at` of the span.
void keep_history(bool of_checkpoint, uint at, uint vector, History history) {
    for (uint i = max(at, 3) - 3; i < at; i++) history = append(history, raw_input(i, vector));
    [[unroll]] for (uint i = 0; i < 4; i++)
        find_histories(of_checkpoint).at[4 * vector + i] = vec4(history[0][i], history[1][i], history[2][i], 0);
}

void main() {
    const uint vector = gl_GlobalInvocationID.x;
    if (4 * vector >= n_channels) return;
    span = Spans(args.spans).at[gl_WorkGroupID.y];
    const uint n_kept = span.n_rows - span.n_tentative;
    const History history = find_history(vector);
    for (uint i = 0; i < span.n_tentative; i++) find_logged_inputs(i).at[vector] = raw_input(n_kept + i, vector);
    if (span.checkpoint < span.n_rows) keep_history(true, span.checkpoint, vector, history);
    keep_history(false, n_kept, vector, history);
}
