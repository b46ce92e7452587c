// weigh_streams.comp: OP_WEIGH_STREAMS. TOKENS is the number of Sinkhorn's iterations, and PARAMETER0
// their epsilon. The vectors are the bias and the scales.
#version 460
#include "common.glsl"

#include "row_op.glsl"

// Four of the mixer's products, times the streams' 1 / rms, with their scale and their bias.
vec4 find_scores(uint i, float factor) {
    return load(IN1, i) * factor * Floats(args.vectors[1]).at[min(i, 2)] + load_weights(0, i);
}

void store_coefficients(float factor) {
    vec4 rows[N_STREAMS];
    [[unroll]] for (uint r = 0; r < N_STREAMS; r++) {
        const vec4 scores = find_scores(2 + r, factor);
        const vec4 weights = exp(scores - max(max(scores.x, scores.y), max(scores.z, scores.w)));
        rows[r] = weights / dot(weights, vec4(1)) + PARAMETER0;
    }
    [[dont_unroll]] for (uint i = 0; i < TOKENS; i++) {
        vec4 columns = vec4(PARAMETER0);
        [[unroll]] for (uint r = 0; r < N_STREAMS; r++) {
            if (i > 0) rows[r] /= dot(rows[r], vec4(1)) + PARAMETER0;
            columns += rows[r];
        }
        [[unroll]] for (uint r = 0; r < N_STREAMS; r++) rows[r] /= columns;
    }
    store(OUT1, 0, 2 * sigmoid(find_scores(1, factor)));
    [[unroll]] for (uint r = 0; r < N_STREAMS; r++) store(OUT1, 1 + r, rows[r]);
}

void main() {
    vec4 weights = vec4(1.0 / N_STREAMS);
    float factor = 0;
    if (IN1_WIDTH > 0) {
        float squares = 0;
        for_each_vector(i, N_STREAMS * STREAM) squares += dot(load(IN0, i), load(IN0, i));
        factor = norm_factor(squares, IN0_WIDTH, args.epsilon);
        weights = sigmoid(find_scores(0, factor)) + PARAMETER0;
    }
    for_each_vector(i, STREAM) {
        vec4 sum = vec4(0);
        [[unroll]] for (uint s = 0; s < N_STREAMS; s++) sum += weights[s] * load(IN0, s * STREAM + i);
        store(OUT0, i, sum);
    }
    if (OUT1_WIDTH > 0 && thread == THREADS - 1) store_coefficients(factor);
}
