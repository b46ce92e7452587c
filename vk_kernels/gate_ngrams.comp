// gate_ngrams.comp: OP_GATE_NGRAMS. The vectors are the norms of the keys, of the queries and of the
// convolution's input.
#version 460
#include "common.glsl"

#include "row_op.glsl"

// Gates the stream that starts at vector `first`, given the mean square of the value.
void gate_stream(uint first, float value_mean) {
    float key_squares = 0, stream_squares = 0, product = 0;
    for_each_vector(i, STREAM) {
        const vec4 key = load(IN0, first + i), stream = load(OUT0, first + i);
        key_squares += dot(key, key);
        stream_squares += dot(stream, stream);
        product += dot(key * load_weights(0, first + i), stream * load_weights(1, first + i));
    }
    const float score = workgroup_sum(product) * inversesqrt(float(SIZE)) *
                        norm_factor(key_squares, SIZE, args.epsilon) * norm_factor(stream_squares, SIZE, args.epsilon);
    const float gate = sigmoid(sign(score) * sqrt(max(abs(score), 1e-6)));
    const float factor = inversesqrt(gate * gate * value_mean + args.epsilon);
    for_each_vector(i, STREAM) {
        const vec4 gated = gate * load(IN1, i);
        store(OUT0, first + i, load(OUT0, first + i) + gated);
        store(OUT1, first + i, factor * gated * load_weights(2, first + i));
    }
}

void main() {
    float squares = 0;
    for_each_vector(i, STREAM) squares += dot(load(IN1, i), load(IN1, i));
    const float value_mean = workgroup_sum(squares) / SIZE;
    [[unroll]] for (uint s = 0; s < N_STREAMS; s++) gate_stream(s * STREAM, value_mean);
}
