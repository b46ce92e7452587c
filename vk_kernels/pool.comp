// pool.comp: OP_POOL, by an online softmax. A thread has four channels, and TOKENS is the ratio. The
// vectors are the gates' bias, and the weights and the bias of any LayerNorm.
#version 460
#include "common.glsl"

#include "row_op.glsl"

const bool OVERLAPS = HISTORY_DEPTH >= TOKENS;
const uint HEAD = OUT0_WIDTH / 4, KEYS = OVERLAPS ? 2 * HEAD : HEAD;
const bool HAS_GATES = IN0_WIDTH > 4 * KEYS;

vec4 apply_layer_norm(vec4 x, uint i) {
    const float is_own = float(thread < HEAD);
    x -= workgroup_sum(is_own * dot(x, vec4(1))) / OUT0_WIDTH;
    return x * norm_factor(is_own * dot(x, x), OUT0_WIDTH, 1e-6) * load_weights(1, i) + load_weights(2, i);
}

void main() {
    const gpu_row place = Rows(args.rows).at[own_row];
    const gpu_span span = Spans(args.spans).at[place.span];
    const uint n = place.position + 1, n_tokens = n % TOKENS == 0 ? min(HISTORY_DEPTH + 1, n) : 0;
    const uint i = min(thread, HEAD - 1);
    vec4 top = vec4(LOWEST), total = vec4(0), sum = vec4(0);
    for (uint back = 0; back < n_tokens; back++) {
        const uint position = place.position - min(back, place.position);
        const uint column = i + (OVERLAPS && back < TOKENS ? HEAD : 0);
        vec4 key = load_past(span, position, column), score = vec4(0);
        if (args.vectors[1] != 0) key = apply_layer_norm(key, i);
        if (HAS_GATES) score = load_past(span, position, KEYS + column) + load_weights(0, position % TOKENS * KEYS + column);
        const vec4 higher = max(top, score), shrink = exp(top - higher), weight = exp(score - higher);
        sum = sum * shrink + weight * key;
        total = total * shrink + weight;
        top = higher;
    }
    if (thread < HEAD) store(OUT0, i, n_tokens > 0 ? sum / total : vec4(0));
}
