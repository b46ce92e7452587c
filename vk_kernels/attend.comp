// attend.comp: flash attention, for prefill and for decode. A workgroup has TOKENS queries that
// share a KV head (GQA), one split of their keys, and OUTPUTS dimensions of the values. It reads
// each of those keys once for all the queries, and leaves partial results for merge.comp.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_attend);

const uint WARPS_ACROSS = TOKENS > 16 && N_WARPS == 4 ? 2 : 4;
const uint WARPS_DOWN = MIN(N_WARPS / WARPS_ACROSS, TOKENS / 16);
const uint DOWN = TOKENS / WARPS_DOWN / 16, ACROSS = 4 / WARPS_ACROSS;
// Accumulator blocks 0 to SCORES - 1 hold the weighted values, and block SCORES the scores.
const uint SCORES = OUTPUTS / GPU_KV_TILE, N_BLOCKS = SCORES + 1;

// `tile` holds the left operand (queries or softmax weights), and from RIGHT on a square of the KV
// cache. store_block overwrites both with a block's sums.
const uint STRIDE = 9, RIGHT = TOKENS * STRIDE, FACTORS = RIGHT + GPU_KV_TILE * STRIDE;
const uint SUM_STRIDE = 17;
const uint PARTS = 128 / TOKENS, PART = GPU_KV_TILE / PARTS; // threads per query; keys per thread

shared uvec4 tile[FACTORS + TOKENS * 4];
shared float exchange[128];

#include "kv.glsl"
#include "tiles.glsl"

#define query (thread % TOKENS)
#define part (thread / TOKENS)

Run run;
uint kv_head;
// The running maximum score of this thread's query, and the sum of the softmax weights of this
// thread's part of the keys.
float top = LOWEST, total = 0;

// A thread fetches one octet (8 dimensions) of four neighbouring keys.
uint64_t kv[N_SELECTED > 0 ? 4 : 1];
uvec4 positions;

// Positions before the window or after the last key may never have been written, and a weight of 0
// times a NaN is a NaN, so the nearest visible key is read in their place. A sparse selection may
// have come from another machine, so its positions are clamped too.
void find_positions(uint first_key) {
    positions = clamp(first_key + thread / 8 * 4 + uvec4(0, 1, 2, 3), find_keys(run, 0).x, run.end_key - 1);
    if (N_SELECTED == 0) kv[0] = find_kv_tile(run.span, kv_head, min(first_key, run.end_key - 1) / GPU_KV_TILE);
    [[unroll]] for (uint i = 0; i < 4 && N_SELECTED > 0; i++) {
        uint within = run.first / ROW_QUERIES;
        Floats selection = Floats(row_address(args.selections, run.span.first_row + within, args.stride));
        positions[i] = min(uint(selection.at[positions[i]]), run.span.position + within);
        kv[i % kv.length()] = find_kv_tile(run.span, kv_head, positions[i] / GPU_KV_TILE);
    }
}

uvec4 fetch_octet(uint format, uint square, uint i) {
    return load_octet(format, kv[i % kv.length()] + square, positions[i], thread % 8);
}

void stage_keys(uint square) {
    [[unroll]] for (uint i = 0; i < 4; i++)
        tile[RIGHT + (thread / 8 * 4 + i) * STRIDE + thread % 8] = fetch_octet(KEY_FORMAT, key_square(square), i);
}

// Values are summed over positions, so they are transposed as they are staged. Their dimensions are
// permuted too, to avoid bank conflicts, and merge.comp undoes the permutation.
void stage_values(uint square) {
    uvec4 octets[4];
    [[unroll]] for (uint i = 0; i < 4; i++) octets[i] = fetch_octet(VALUE_FORMAT, value_square(square), i);
    [[unroll]] for (uint n = 0; n < 16; n++) {
        uint dimension = n / 2, first = octets[n % 2 * 2][n / 4], second = octets[n % 2 * 2 + 1][n / 4];
        uint pair = dimension % 2 == 0 ? (first & 0xffff) | second << 16 : first >> 16 | (second & 0xffff0000);
        tile[RIGHT + (dimension * 8 + thread % 8) * STRIDE + thread / 16][thread / 8 % 2 * 2 + n % 2] = pair;
    }
}

void multiply_square(uint block) {
    barrier();
    if (warp_has_work())
        multiply(block, warp_row * STRIDE, RIGHT + warp_column * STRIDE, STRIDE, 8, TOKENS);
    barrier();
}

void store_block(uint block) {
    [[unroll]] for (uint i = 0; i < DOWN; i++)
        if (warp_has_work())
            store_strip(block, i, (warp_row + 16 * i) * SUM_STRIDE + warp_column / 4, SUM_STRIDE);
    barrier();
}

void score() {
    uvec2 place = find_query(run, kv_head, thread / PARTS);
    uint start = (place.x * N_HEADS + place.y) * KEY_SQUARES * 8;
    clear(SCORES);
    [[dont_unroll]] for (uint square = 0; square < KEY_SQUARES; square++) {
        [[unroll]] for (uint n = 0; n < 8; n += PARTS) {
            uint i = n + thread % PARTS;
            tile[thread / PARTS * STRIDE + i] = Quads(args.queries).at[start + 8 * square + i];
        }
        stage_keys(square);
        multiply_square(SCORES);
    }
    store_block(SCORES);
}

// Turns the scores into softmax weights, and stores at FACTORS the factor that rescales each
// query's earlier sums.
void online_softmax(uint first_key) {
    uvec2 seen = find_keys(run, query);
    vec4 scores[PART / 4], largest = vec4(top);
    [[unroll]] for (uint i = 0; i < PART / 4; i++) {
        uint quad = part * PART / 4 + i;
        bvec4 is_seen = lessThan(first_key + 4 * quad + uvec4(0, 1, 2, 3) - seen.x, uvec4(seen.y - seen.x));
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

void add_values(uint block, uint first_square) {
    if (block >= SCORES) return;
    block %= SCORES; // Mesa crashes on an index out of range, even in dead code
    [[unroll]] for (uint i = 0; i < DOWN; i++)
        if (warp_has_work()) scale_fragments(block, i, FACTORS + (warp_row + 16 * i) * 4);
    stage_values(min(first_square + block, VALUE_SQUARES - 1));
    multiply_square(block);
}

void write_partials(uint first_square, uint split) {
    uint64_t to = find_partial(args.partials, gl_WorkGroupID.y, kv_head, query, split);
    exchange[thread] = total;
    barrier();
    for (uint i = 1; i < PARTS && part == 0; i++) total += exchange[i * TOKENS + query];
    if (thread < run.n && first_square == 0) Vectors(to).at[0] = vec4(top, total, 0, 0);
    [[unroll]] for (uint b = 0; b < SCORES; b++) {
        store_block(b);
        for (uint i = thread; i < 16 * run.n && first_square + b < VALUE_SQUARES; i += THREADS) {
            to = find_partial(args.partials, gl_WorkGroupID.y, kv_head, i / 16, split);
            Quads(to).at[1 + 16 * (first_square + b) + i % 16] = tile[i / 16 * SUM_STRIDE + i % 16];
        }
        barrier();
    }
}

void main() {
    if (!find_queries(args.first_run + gl_WorkGroupID.y, run)) return;
    kv_head = gl_WorkGroupID.x % N_KV_HEADS;
    const uint first_square = gl_WorkGroupID.x / N_KV_HEADS * SCORES, split = gl_WorkGroupID.z;
    const uint first = run.first_key + split * run.split_keys, end = min(first + run.split_keys, run.end_key);
    if (first >= end) return;
    [[unroll]] for (uint b = 0; b < SCORES; b++) clear(b);
    for (uint key = first; key < end; key += GPU_KV_TILE) {
        find_positions(key);
        score();
        online_softmax(key);
        // These calls are unrolled by hand, since Mesa does not unroll a loop this long, and then
        // copies the accumulators between registers.
        add_values(0, first_square);
        add_values(1, first_square);
        add_values(2, first_square);
        add_values(3, first_square);
    }
    write_partials(first_square, split);
}
