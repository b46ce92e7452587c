// remember.comp: OP_REMEMBER. A thread has four columns of one span.
#version 460
#include "common.glsl"

#include "row_op.glsl"

// Copies the `n` positions before row `end` of the span to one of the rings.
void keep(gpu_span span, uint end, uint n, bool to_checkpoint) {
    const uint i = gl_GlobalInvocationID.x, last = span.position + end;
    const bool has_earlier = to_checkpoint == (span.restore != 0); // the ring is the one that is read
    for (uint position = max(last - min(last, n), has_earlier ? span.position : 0); position < last; position++)
        find_stored(span, to_checkpoint, position).at[i] = load_past(span, position, i);
}

void main() {
    if (4 * gl_GlobalInvocationID.x >= IN0_WIDTH) return;
    const gpu_span span = Spans(args.spans).at[gl_WorkGroupID.y];
    if (span.checkpoint < span.n_rows) keep(span, span.checkpoint, HISTORY_DEPTH, true);
    keep(span, span.n_rows, HISTORY_DEPTH + span.n_tentative, false);
}
