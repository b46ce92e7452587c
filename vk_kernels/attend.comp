// attend.comp: flash attention, for prefill and for decode. A workgroup has TOKENS queries that
// share a KV head, one split of their keys, and OUTPUTS dimensions of the values. It reads each of
// those keys once for all the queries, and leaves partial results for merge.comp.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_attend);

const uint TEAMS_ACROSS = TOKENS > 16 && N_TEAMS == 4 ? 2 : 4;
const uint TEAMS_DOWN = LEAST(N_TEAMS / TEAMS_ACROSS, TOKENS / 16);
const uint DOWN = TOKENS / TEAMS_DOWN / 16, ACROSS = 4 / TEAMS_ACROSS;
const uint SCORES = OUTPUTS / GPU_KV_TILE, N_BLOCKS = SCORES + 1; // the values' blocks come first

// The left operand is queries or weights, and the right one a square of the cache. A block's sums
// are stored over both.
const uint STRIDE = 9, RIGHT = TOKENS * STRIDE, FACTORS = RIGHT + GPU_KV_TILE * STRIDE;
const uint SUM_STRIDE = 17;
const uint PARTS = 128 / TOKENS, PART = GPU_KV_TILE / PARTS; // threads to a query; keys to a thread

shared uvec4 tile[FACTORS + TOKENS * 4];
shared float exchange[128];

#include "kv.glsl"
#include "tiles.glsl"

#define query (thread % TOKENS)
#define part (thread / TOKENS)

Run run;
uint kv_head;
float top = LOWEST, total = 0; // of this thread's query; the total is of its own part of the keys

// Positions from n_kept on hold stale values, which even a weight of 0 might turn into NaN.
void stage_square(uint64_t kv, uint square, uint n_kept) {
    [[unroll]] for (uint n = 0; n < SQUARE; n += THREADS) {
        uint i = n + thread, along = i / GPU_KV_TILE;
        uvec4 quad = Quads(kv).at[square * SQUARE + i];
        if (n_kept < GPU_KV_TILE) {
            uvec4 at = 8 * along + uvec4(0, 2, 4, 6), end = uvec4(n_kept);
            quad &= uvec4(lessThan(at, end)) * 0xffff | uvec4(lessThan(at + 1, end)) * 0xffff0000;
        }
        tile[RIGHT + i % GPU_KV_TILE * STRIDE + along] = quad;
    }
}

void multiply_square(uint block) {
    barrier();
    if (is_in_team())
        multiply(block, team_row * STRIDE, RIGHT + team_column * STRIDE, STRIDE, 8, TOKENS);
    barrier();
}

void store_block(uint block) {
    [[unroll]] for (uint i = 0; i < DOWN; i++)
        if (is_in_team())
            store_strip(block, i, (team_row + 16 * i) * SUM_STRIDE + team_column / 4, SUM_STRIDE);
    barrier();
}

void score(uint64_t kv) {
    uvec2 place = find_query(run, kv_head, thread / PARTS);
    uint start = (place.x * args.heads.n_heads + place.y) * key_squares() * 8;
    clear(SCORES);
    for (uint square = 0; square < key_squares(); square++) {
        [[unroll]] for (uint n = 0; n < 8; n += PARTS) {
            uint i = n + thread % PARTS;
            tile[thread / PARTS * STRIDE + i] = Quads(args.queries).at[start + 8 * square + i];
        }
        stage_square(kv, square, GPU_KV_TILE);
        multiply_square(SCORES);
    }
    store_block(SCORES);
}

// Turns the scores into weights, and leaves the factor by which each query's earlier sums shrink.
void weigh(uint first_key) {
    uint n_seen = run.span.position + (run.first + min(query, run.n - 1)) / head_group() + 1;
    vec4 scores[PART / 4], largest = vec4(top);
    [[unroll]] for (uint i = 0; i < PART / 4; i++) {
        uint quad = part * PART / 4 + i;
        bvec4 is_seen = lessThan(first_key + 4 * quad + uvec4(0, 1, 2, 3), uvec4(n_seen));
        scores[i] = mix(vec4(LOWEST), uintBitsToFloat(tile[query * SUM_STRIDE + quad]), is_seen);
        largest = max(largest, scores[i]);
    }
    exchange[thread] = max(max(largest.x, largest.y), max(largest.z, largest.w));
    barrier();
    float before = top;
    [[unroll]] for (uint i = 0; i < PARTS; i++) top = max(top, exchange[i * TOKENS + query]);
    float shrink = exp(before - top), shift = top == LOWEST ? 0 : top;
    total *= shrink;
    [[unroll]] for (uint i = 0; i < PART / 8; i++) {
        vec4 front = exp(scores[2 * i] - shift), back = exp(scores[2 * i + 1] - shift);
        total += dot(front + back, vec4(1));
        tile[query * STRIDE + part * PART / 8 + i] = pack_halves(front, back);
    }
    for (uint i = part; i < 4; i += PARTS) tile[FACTORS + 4 * query + i] = floatBitsToUint(vec4(shrink));
    barrier();
}

void write_partials(uint first_square, uint split) {
    uint64_t to = find_partial(args.partials, gl_WorkGroupID.y, kv_head, query, split);
    exchange[thread] = total;
    barrier();
    for (uint i = 1; i < PARTS && part == 0; i++) total += exchange[i * TOKENS + query];
    if (thread < run.n && first_square == 0) Vectors(to).at[0] = vec4(top, total, 0, 0);
    [[unroll]] for (uint b = 0; b < SCORES; b++) {
        store_block(b);
        for (uint i = thread; i < 16 * run.n && first_square + b < value_squares(); i += THREADS) {
            to = find_partial(args.partials, gl_WorkGroupID.y, kv_head, i / 16, split);
            Quads(to).at[1 + 16 * (first_square + b) + i % 16] = tile[i / 16 * SUM_STRIDE + i % 16];
        }
        barrier();
    }
}

void main() {
    if (!find_queries(args.first_tile + gl_WorkGroupID.y, run)) return;
    kv_head = gl_WorkGroupID.x % args.heads.n_kv_heads;
    uint first_square = gl_WorkGroupID.x / args.heads.n_kv_heads * SCORES, split = gl_WorkGroupID.z;
    uint n_keys = run.tiles_per_split * GPU_KV_TILE, end = min((split + 1) * n_keys, run.n_keys);
    if (split * n_keys >= end) return;
    [[unroll]] for (uint b = 0; b < SCORES; b++) clear(b);
    for (uint key = split * n_keys; key < end; key += GPU_KV_TILE) {
        uint64_t kv = find_kv_tile(run.span, kv_head, key / GPU_KV_TILE);
        score(kv);
        weigh(key);
        [[unroll]] for (uint b = 0; b < SCORES; b++) {
            [[unroll]] for (uint i = 0; i < DOWN; i++)
                if (is_in_team()) scale_fragments(b, i, FACTORS + (team_row + 16 * i) * 4);
            stage_square(kv, key_squares() + min(first_square + b, value_squares() - 1), end - key);
            multiply_square(b);
        }
    }
    write_partials(first_square, split);
}
