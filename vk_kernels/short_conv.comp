// short_conv.comp: OP_SHORT_CONV. A thread has four channels. TOKENS is the dilation, PARAMETER0 the
// scale, and ACTIVATION has the flags.
#version 460
#include "common.glsl"

#include "row_op.glsl"

const uint N_TAPS = 4, HEAD = IN0_WIDTH / MAX(IN1_WIDTH / N_TAPS, 1) / 4;

void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (4 * i >= IN0_WIDTH) return;
    const gpu_row place = Rows(args.rows).at[own_row];
    const gpu_span span = Spans(args.spans).at[place.span];
    vec4 extra = IN1_WIDTH > 0 ? load(IN1, i / HEAD) : vec4(0), sum = vec4(0);
    if ((ACTIVATION & GPU_ADDS_INPUT) != 0) extra[0] += 1;
    [[unroll]] for (uint back = 0; back < N_TAPS; back++)
        if (back * TOKENS <= place.position)
            sum += (load_weights(back, i) + extra[back]) * load_past(span, place.position - back * TOKENS, i);
    sum *= PARAMETER0;
    if ((ACTIVATION & GPU_HAS_SILU) != 0) sum *= sigmoid(sum);
    store(OUT0, i, MODE == GPU_ADD ? load(OUT0, i) + sum : sum);
}
