// delta_rule.comp: the gated delta rule for 32 values of one head of SIZE, token by token, with the
// state in registers. Four neighbouring threads share a value, and have a quarter of the keys each.
// Before a span's own rows, the accepted draft rows of the previous span are replayed from this
// workgroup's part of the replay log.
#version 460
#include "common.glsl"
#extension GL_KHR_shader_subgroup_shuffle : require

layout(local_size_x = 128) in;
ARGUMENTS(gpu_delta);

const uint OWN = SIZE / 16, HEAD = SIZE / 4; // vec4s of state per thread, and vec4s per head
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

gpu_span span;

uint64_t find_log_entry(uint index) {
    const uint n_inputs = (2 * args.n_key_heads + args.n_value_heads) * SIZE;
    return span.state + 4ul * (args.replay_log + args.log_capacity * n_inputs +
                               (gl_WorkGroupID.x * args.log_capacity + index) * (SIZE + GPU_LOG_ENTRY_FLOATS));
}

uint64_t find_token(uint at) {
    return at < span.n_replayed ? find_log_entry(at) : row_address(args.x, span.first_row + at - span.n_replayed, args.x_stride);
}

void fetch_tokens(uint first, uint n) {
    const uint head = gl_WorkGroupID.x * 32 / SIZE, n_key_heads = args.n_key_heads;
    uint key_head = args.tiled != 0 ? head % n_key_heads : head / (args.n_value_heads / n_key_heads);
    for (uint i = thread; i < n * HEAD; i += THREADS) {
        Vectors x = Vectors(find_token(first + i / HEAD));
        uvec2 at = first + i / HEAD < span.n_replayed ? uvec2(0) : uvec2(key_head, n_key_heads + key_head) * HEAD;
        queries[i / HEAD][i % HEAD] = x.at[at.x + i % HEAD];
        keys[i / HEAD][i % HEAD] = x.at[at.y + i % HEAD];
    }
    for (uint i = thread; i < n * 32; i += THREADS) {
        Floats x = Floats(find_token(first + i / 32));
        uvec3 at = first + i / 32 < span.n_replayed
                       ? SIZE + uvec3(0, 32, 33)
                       : uvec3(2 * n_key_heads * SIZE + gl_WorkGroupID.x * 32, args.beta + head, args.alpha + head);
        values[i / 32][i % 32] = x.at[at.x + i % 32];
        if (i % 32 == 0) rates[i / 32] = vec2(x.at[at.y], x.at[at.z]);
    }
}

void write_log_entry(uint64_t entry, uint t) {
    if (thread < HEAD) Vectors(entry).at[thread] = keys[t][thread];
    if (thread < 34) Floats(entry).at[SIZE + thread] = thread < 32 ? values[t][thread % 32] : rates[t][thread % 2];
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
    span = Spans(args.spans).at[gl_WorkGroupID.y];
    const uint64_t kept = span.state + 4ul * (args.state + gl_WorkGroupID.x * 32 * SIZE);
    const uint64_t checkpoint = kept + 4ul * args.checkpoint;
    Vectors from = Vectors(span.restore != 0 ? checkpoint : kept);
    [[unroll]] for (uint i = 0; i < OWN; i++)
        state[i] = span.position == 0 ? vec4(0) : from.at[i * THREADS + thread];
    const uint n_tokens = span.n_replayed + span.n_rows, n_kept = n_tokens - span.n_tentative;
    for (uint at = 0; at < n_tokens; at++) {
        if (at % BATCH == 0) {
            barrier();
            fetch_tokens(at, min(BATCH, n_tokens - at));
            barrier();
        }
        const bool is_new = at >= span.n_replayed;
        if (is_new && at - span.n_replayed == span.checkpoint) store_state(checkpoint);
        if (at >= n_kept) write_log_entry(find_log_entry(at - n_kept), at % BATCH);
        float result = advance(at % BATCH);
        Floats y = Floats(row_address(args.y, span.first_row + at - span.n_replayed, args.y_stride));
        if (is_new && thread % 4 == 0) y.at[gl_WorkGroupID.x * 32 + thread / 4] = result;
        if (at + 1 == n_kept) store_state(kept);
    }
}
