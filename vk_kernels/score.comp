// score.comp: the sparse-attention indexer's score of each key for one row, stored as integers
// that sort like the scores. A thread has one key, and every thread reads the same query.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_index);

#include "kv.glsl"

void main() {
    const uint row = args.first_row + gl_WorkGroupID.y;
    const gpu_row place = Rows(args.rows).at[row];
    const gpu_span span = Spans(args.heads.spans).at[place.span];
    const uint64_t gates = input_row(args.gates, row, args.stride);
    for (uint at = gl_GlobalInvocationID.x; at < (place.position + 1) / MAX(RATIO, 1); at += args.heads.n_splits * THREADS) {
        uint64_t kv = find_kv_tile(span, 0, at / GPU_KV_TILE);
        uvec4 key[8 * KEY_SQUARES];
        [[unroll]] for (uint i = 0; i < key.length(); i++)
            key[i] = fetch_octet(F16, kv + key_square(i / 8), at, i % 8);
        float score = 0;
        [[dont_unroll]] for (uint h = 0; h < N_HEADS; h++) {
            uint first = (row * N_HEADS + min(h, N_HEADS - 1)) * key.length();
            vec4 sum = vec4(0);
            [[unroll]] for (uint i = 0; i < key.length(); i++) {
                uvec4 q = Quads(args.queries).at[first + i];
                sum += unpack_halves(q.xy) * unpack_halves(key[i].xy);
                sum += unpack_halves(q.zw) * unpack_halves(key[i].zw);
            }
            score += (has(GPU_HAS_GATES) ? load_value(gates, min(h, N_HEADS - 1)) : 1) * max(dot(sum, vec4(1)), 0);
        }
        Words(row_address(args.ranks, gl_WorkGroupID.y, args.depth)).at[at] = rank_of(score);
    }
}
