// conv_history.comp: updates the history of the delta net's convolution, for one channel of a span
// in each thread. Several workgroups of delta_rule.comp read each history, so none of them can
// replace it. This runs after them, beside the output projection.
#version 460
#include "common.glsl"

layout(local_size_x = 256) in;
ARGUMENTS(gpu_delta);

#include "delta_net.glsl"

// Returns the history as it stands before row `at` of the span.
vec4 history_before(uint at, uint channel, vec3 history) {
    for (uint i = max(at, 3) - 3; i < at; i++) history = vec3(history.yz, raw_input(i, channel));
    return vec4(history, 0);
}

void main() {
    const uint channel = gl_GlobalInvocationID.x;
    if (channel >= n_channels) return;
    span = Spans(args.spans).at[gl_WorkGroupID.y];
    const uint n_kept = span.n_rows - span.n_tentative;
    const vec3 history = find_history(channel);
    for (uint i = 0; i < span.n_tentative; i++)
        find_logged_inputs().at[i * n_channels + channel] = raw_input(n_kept + i, channel);
    if (span.checkpoint < span.n_rows) find_histories(true).at[channel] = history_before(span.checkpoint, channel, history);
    find_histories(false).at[channel] = history_before(n_kept, channel, history);
}
