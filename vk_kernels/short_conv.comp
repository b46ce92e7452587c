// short_conv.comp: OP_SHORT_CONV. A thread has four channels. SIZE is the number of taps, TOKENS the
// dilation, PARAMETER0 the scale, and ACTIVATION has the flags.
#version 460
#include "common.glsl"

#include "row_op.glsl"

const uint N_HEADS = MAX(IN1_WIDTH / SIZE, 1), HEAD = IN0_WIDTH / N_HEADS / 4;
const bool IS_WITHIN_SPAN = (ACTIVATION & GPU_WITHIN_SPAN) != 0;

float dynamic_tap(uint head, uint back) {
    const uint index = IS_WITHIN_SPAN ? back * N_HEADS + head : head * SIZE + back;
    return IN1_WIDTH > 0 ? load(IN1, index / 4)[index % 4] : 0;
}

vec4 load_tap(uint back, uint i) {
    if ((ACTIVATION & GPU_STACKED_TAPS) != 0) return load_weights(0, (SIZE - 1 - back) * (IN0_WIDTH / 4) + i);
    return load_weights(back, i);
}

void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (4 * i >= IN0_WIDTH) return;
    const gpu_row place = Rows(args.rows).at[own_row];
    const gpu_span span = Spans(args.spans).at[place.span];
    const uint n_before = place.position - (IS_WITHIN_SPAN ? span.position : 0);
    vec4 sum = vec4(0);
    [[unroll]] for (uint back = 0; back < SIZE; back++) {
        const float extra = dynamic_tap(i / HEAD, back) + (back == 0 && (ACTIVATION & GPU_ADDS_INPUT) != 0 ? 1 : 0);
        if (back * TOKENS <= n_before)
            sum += (load_tap(back, i) + extra) * load_past(span, place.position - back * TOKENS, i);
    }
    sum *= PARAMETER0;
    if ((ACTIVATION & GPU_HAS_SILU) != 0) sum *= sigmoid(sum);
    store(OUT0, i, MODE == GPU_ADD ? load(OUT0, i) + sum : sum);
}
