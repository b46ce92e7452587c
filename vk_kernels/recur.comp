// recur.comp: the gated delta rule for 32 values of one head of SIZE, token by token, with the
// state in registers. Four neighbouring threads share a value, and have a quarter of the keys each.
#version 460
#include "common.glsl"
#extension GL_KHR_shader_subgroup_shuffle : require

layout(local_size_x = 128) in;
ARGUMENTS(gpu_delta);

const uint OWN = SIZE / 16, HEAD = SIZE / 4; // vectors
const uint BATCH = 8;                        // tokens that are fetched at once

shared vec4 queries[BATCH][HEAD], keys[BATCH][HEAD];
shared float values[BATCH][32];
shared vec2 rates[BATCH];

vec4 state[OWN];

float sum_of_four(float x) {
    x += subgroupShuffleXor(x, 1);
    return x + subgroupShuffleXor(x, 2);
}

void store_state(uint64_t to) {
    [[unroll]] for (uint i = 0; i < OWN; i++) Vectors(to).at[i * THREADS + thread] = state[i];
}

void fetch_tokens(uint first_row, uint n) {
    const uint head = gl_WorkGroupID.x * 32 / SIZE, n_key_heads = args.n_key_heads;
    uint key_head = args.tiled != 0 ? head % n_key_heads : head / (args.n_value_heads / n_key_heads);
    for (uint i = thread; i < n * HEAD; i += THREADS) {
        Vectors x = Vectors(row_address(args.x, first_row + i / HEAD, args.x_stride));
        queries[i / HEAD][i % HEAD] = x.at[key_head * HEAD + i % HEAD];
        keys[i / HEAD][i % HEAD] = x.at[(n_key_heads + key_head) * HEAD + i % HEAD];
    }
    for (uint i = thread; i < n * 32; i += THREADS) {
        Floats x = Floats(row_address(args.x, first_row + i / 32, args.x_stride));
        values[i / 32][i % 32] = x.at[2 * n_key_heads * SIZE + gl_WorkGroupID.x * 32 + i % 32];
        if (i % 32 == 0) rates[i / 32] = vec2(x.at[args.beta + head], x.at[args.alpha + head]);
    }
}

// S = decay S;  S += beta (v - S k) k^T;  returns S q
float advance(uint t) {
    const float beta = rates[t].x, decay = rates[t].y;
    vec4 sum = vec4(0);
    [[unroll]] for (uint i = 0; i < OWN; i++) sum += state[i] * keys[t][4 * i + thread % 4];
    float delta = beta * (values[t][thread / 4] - decay * sum_of_four(dot(sum, vec4(1))));
    sum = vec4(0);
    [[unroll]] for (uint i = 0; i < OWN; i++) {
        state[i] = decay * state[i] + delta * keys[t][4 * i + thread % 4];
        sum += state[i] * queries[t][4 * i + thread % 4];
    }
    return sum_of_four(dot(sum, vec4(1)));
}

void main() {
    const gpu_span span = Spans(args.spans).at[gl_WorkGroupID.y];
    const uint64_t kept = span.state + 4ul * (args.state + gl_WorkGroupID.x * 32 * SIZE);
    const uint64_t checkpoint = kept + 4ul * args.checkpoint;
    Vectors from = Vectors(span.restore != 0 ? checkpoint : kept);
    [[unroll]] for (uint i = 0; i < OWN; i++)
        state[i] = span.position == 0 ? vec4(0) : from.at[i * THREADS + thread];
    for (uint at = 0; at < span.n_rows; at++) {
        if (at % BATCH == 0) {
            barrier();
            fetch_tokens(span.first_row + at, min(BATCH, span.n_rows - at));
            barrier();
        }
        if (at == span.checkpoint) store_state(checkpoint);
        float result = advance(at % BATCH);
        Floats y = Floats(row_address(args.y, span.first_row + at, args.y_stride));
        if (thread % 4 == 0) y.at[gl_WorkGroupID.x * 32 + thread / 4] = result;
    }
    store_state(kept);
}
