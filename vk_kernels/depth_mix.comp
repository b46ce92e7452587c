// depth_mix.comp: OP_DEPTH_MIX. The vector is the query.
#version 460
#include "common.glsl"

#include "row_op.glsl"

const uint N_READ = MAX(IN0_WIDTH / SIZE, 1);

vec4 mixed(float weights[N_READ], uint i) {
    vec4 sum = vec4(0);
    [[unroll]] for (uint s = 0; s < N_READ; s++) sum += weights[s] * load(IN0, s * STREAM + i);
    return sum;
}

void main() {
    float factors[N_READ], weights[N_READ], top = LOWEST, total = 0;
    [[unroll]] for (uint s = 0; s < N_READ; s++) {
        float squares = 0, product = 0;
        for_each_vector(i, STREAM) {
            const vec4 x = load(IN0, s * STREAM + i);
            squares += dot(x, x);
            product += dot(x, load_weights(0, i));
        }
        factors[s] = norm_factor(squares, SIZE, 1e-6);
        weights[s] = workgroup_sum(product) * factors[s] * inversesqrt(float(SIZE));
        top = max(top, weights[s]);
    }
    [[unroll]] for (uint s = 0; s < N_READ; s++) {
        weights[s] = exp(weights[s] - top);
        total += weights[s];
    }
    [[unroll]] for (uint s = 0; s < N_READ; s++) weights[s] *= factors[s] / total;
    float squares = 0;
    for_each_vector(i, STREAM) {
        const vec4 x = mixed(weights, i);
        store(OUT0, i, x);
        squares += dot(x, x);
    }
    if (OUT1_WIDTH == 0) return;
    const float factor = norm_factor(squares, SIZE, args.epsilon);
    for_each_vector(i, STREAM) store(OUT1, i, factor * mixed(weights, i));
}
