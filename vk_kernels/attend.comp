// attend.comp: flash attention, for prefill and for decode. A workgroup has TOKENS queries that
// share a KV head (GQA), one split of their keys, and OUTPUTS dimensions of the values. It reads
// each of those keys once for all the queries. In GPU_PARTIALS it leaves its results for merge.comp.
// SIZE is the number of distances that have a relative bias.
//
// The queries stay in shared memory. For each tile of 64 keys, each of four warps scores 16 of the
// keys, and then sums a quarter of the values' dimensions. A warp stages what it needs in a strip
// of its own, and fetches a step ahead, so the warps meet only before and after the softmax.
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_attend);

#include "kv.glsl"

// A warp's dimensions of the values, and the steps in which it goes through a tile's.
const uint WARP_DIMS = OUTPUTS / 4, OCTETS = WARP_DIMS / 8;
const uint STEPS = OUTPUTS / 64, STEP_KEYS = GPU_KV_TILE / STEPS;

// Columns of fragments below SCORES hold the weighted values, and column SCORES the scores.
const uint WARPS_ACROSS = 4, WARPS_DOWN = MIN(N_WARPS / 4, TOKENS / 16);
const uint DOWN = TOKENS / WARPS_DOWN / 16, SCORES = WARP_DIMS / 16, ACROSS = SCORES + 1;

// `tile` holds the queries, the strips, the softmax weights and the factors that rescale the sums,
// as gpu_attend_shared_bytes adds up. The strides avoid bank conflicts.
const uint QUERY_STRIDE = 8 * KEY_SQUARES + 1, KEY_STRIDE = 9, SCORE_STRIDE = 5, WEIGHT_STRIDE = 9;
const uint VALUE_STRIDE = STEP_KEYS / 8 + (STEP_KEYS > 16 ? 1 : 0), SUM_STRIDE = OUTPUTS / 4 + 1;
const uint STRIPS = TOKENS * QUERY_STRIDE, STRIP = MAX(TOKENS, 32) * SCORE_STRIDE + 2;
const uint WEIGHTS = STRIPS + 4 * STRIP, FACTORS = WEIGHTS + TOKENS * WEIGHT_STRIDE;

shared uvec4 tile[MAX(FACTORS + TOKENS / 4, 16 * SUM_STRIDE)];
shared vec2 totals[TOKENS];
shared int64_t listed[LISTS_KEYS ? 2 * GPU_KV_TILE : 1]; // this tile's and the next's; see list_tile
shared uint rescaled_until; // the end of the last tile in which some query's `top` moved

#include "tiles.glsl"

#define lane (thread % 32)
#define staged_strip (STRIPS + thread / 32 * STRIP)
#define warp_strip (STRIPS + warp % 4 * STRIP)

// In the softmax, PARTS neighbouring threads share a query.
const uint PARTS = TOKENS > 32 ? 2 : 4, PART_QUADS = GPU_KV_TILE / PARTS / 4;
#define query (thread / PARTS)
#define part (thread % PARTS)

// A query's `top` follows its largest score only when that passes it by this much. The softmax
// weights still fit halves, and most tiles then rescale nothing.
const float SLACK = 4;

Run run;
uint kv_head, first_dimension;
uint64_t kv_tile;
float top = LOWEST, total = 0; // the sum is of this thread's part of the softmax weights

// Orders a warp's use of its strip. A warp of several subgroups needs the workgroup's barrier.
void warp_barrier() {
    if (gl_SubgroupSize >= 32) subgroupBarrier();
    else barrier();
}

// ---- Fetching and staging. A thread has one octet (8 dimensions) of four neighbouring positions.

uvec4 fetched[4];

void find_tile(uint key) {
    if (!LISTS_KEYS) kv_tile = find_kv_tile(run.span, kv_head, min(key, run.end_key - 1) / GPU_KV_TILE);
}

// Item `item` of the row's selection, out of `n` keys or runs. A selection may have come from another
// machine, so it is clamped.
uint find_selected(uint item, uint n) {
    const uint64_t selection = row_address(args.selections, run.span.first_row + run.first / ROW_QUERIES, args.selection_stride);
    return min(uint(Floats(selection).at[min(item, N_SELECTED - 1)]), n - 1);
}

// Returns the place of an item of the row's list in its cache, and sets kv_tile.
uint find_listed(uint at) {
    const uint n = run.span.position + run.first / ROW_QUERIES + 1, n_recent = min(n, WINDOW);
    uint position = n - n_recent + at;
    if (WINDOW == 0) {
        const uint n_runs = n / SELECTED_RUN, item = at / SELECTED_RUN;
        position = (item < min(n_runs, N_SELECTED) ? find_selected(item, n_runs) : n_runs) * SELECTED_RUN + at % SELECTED_RUN;
    } else if (RATIO > 0 && at >= n_recent) {
        position = N_SELECTED > 0 ? find_selected(at - n_recent, n / MAX(RATIO, 1)) : at - n_recent;
        kv_tile = find_cache_tile(run.span, 0, position / GPU_KV_TILE, args.compressed_tiles, args.compressed_offset, false);
        return position;
    }
    kv_tile = find_kv_tile(run.span, kv_head, position / GPU_KV_TILE);
    return position;
}

// Positions before the window or after the last key may never have been written, and a weight of 0
// times a NaN is a NaN, so the nearest visible key is read in their place.
uint nearest_key(uint key) { return clamp(key, find_keys(run, 0).x, run.end_key - 1); }

// Looks up the 64 items of the list from `key` on, once for all their squares. An entry has the
// distance of the item's tile from the session's state, and below that its place in the tile. The
// last threads do it, as they have no part in the softmax of a few queries.
void list_tile(uint key) {
    if (!LISTS_KEYS || thread < THREADS - GPU_KV_TILE) return;
    const uint at = key + thread % GPU_KV_TILE, position = find_listed(nearest_key(at));
    listed[at % listed.length()] = int64_t(kv_tile - run.span.state) * GPU_KV_TILE + position % GPU_KV_TILE;
}

void fetch_positions(uint format, uint first_key, uint square, uint octet) {
    [[unroll]] for (uint i = 0; i < 4; i++) {
        if (LISTS_KEYS) {
            const int64_t entry = listed[first_key % listed.length() + i];
            fetched[i] = fetch_octet(format, run.span.state + square + uint64_t(entry >> 6), uint(entry), octet);
        } else {
            fetched[i] = fetch_octet(format, kv_tile + square, nearest_key(first_key + i), octet);
        }
    }
}

void fetch_keys(uint key, uint square) {
    fetch_positions(KEY_FORMAT, key + thread / 8 * 4, key_square(square), thread % 8);
}

void fetch_values(uint key, uint step) {
    uint octet = (first_dimension + thread / 32 * WARP_DIMS) / 8 + lane % OCTETS;
    fetch_positions(VALUE_FORMAT, key + step * STEP_KEYS + lane / OCTETS * 4,
                    value_square(min(octet / 8, VALUE_SQUARES - 1)), octet % 8);
}

// Four loads are in flight at once.
void stage_queries() {
    const uint n_octets = 8 * KEY_SQUARES, n = TOKENS * n_octets;
    [[dont_unroll]] for (uint first = 0; first < n; first += 4 * THREADS) {
        uvec4 octets[4];
        [[unroll]] for (uint i = 0; i < 4; i++) {
            const uint at = first + i * THREADS + thread;
            const uvec2 place = find_query(run, kv_head, at / n_octets);
            octets[i] = Quads(args.queries).at[(place.x * N_HEADS + place.y) * n_octets + at % n_octets];
        }
        [[unroll]] for (uint i = 0; i < 4; i++) {
            const uint at = first + i * THREADS + thread;
            if (at < n) tile[at / n_octets * QUERY_STRIDE + at % n_octets] = octets[i];
        }
    }
}

void stage_keys() {
    [[unroll]] for (uint i = 0; i < 4; i++)
        tile[staged_strip + (lane / 8 * 4 + i) * KEY_STRIDE + lane % 8] = decode_octet(KEY_FORMAT, fetched[i]);
    warp_barrier();
}

// The row of a warp's staged values that has one of its dimensions. This order avoids bank conflicts.
uint value_row(uint dimension) { return dimension % 8 * OCTETS + dimension / 8; }

// Values are summed over positions, so they are transposed as they are staged.
void stage_values() {
    [[unroll]] for (uint i = 0; i < 4; i++) fetched[i] = decode_octet(VALUE_FORMAT, fetched[i]);
    [[unroll]] for (uint n = 0; n < 16; n++) {
        uint dimension = n / 2, first = fetched[n % 2 * 2][n / 4], second = fetched[n % 2 * 2 + 1][n / 4];
        uint pair = dimension % 2 == 0 ? (first & 0xffff) | second << 16 : first >> 16 | (second & 0xffff0000);
        uint at = staged_strip + value_row(lane % OCTETS * 8 + dimension) * VALUE_STRIDE + lane / OCTETS / 2;
        tile[at][lane / OCTETS % 2 * 2 + n % 2] = pair;
    }
    warp_barrier();
}

// ---- One tile of keys

void multiply_keys(uint square) {
    if (warp_has_work())
        multiply(SCORES, 1, Operand(warp_row * QUERY_STRIDE + 8 * square, QUERY_STRIDE),
                 Operand(warp_strip, KEY_STRIDE), 8, TOKENS);
    warp_barrier();
}

void multiply_values(uint step) {
    if (warp_has_work())
        multiply(0, SCORES, Operand(WEIGHTS + warp_row * WEIGHT_STRIDE + step * STEP_KEYS / 8, WEIGHT_STRIDE),
                 Operand(warp_strip, VALUE_STRIDE), STEP_KEYS / 8, TOKENS);
    warp_barrier();
}

// Leaves the scores in the strips, and the first values in `fetched`.
void score(uint key) {
    clear_column(SCORES);
    [[dont_unroll]] for (uint square = 0; square + 1 < KEY_SQUARES; square++) {
        stage_keys();
        fetch_keys(key, min(square + 1, KEY_SQUARES - 1));
        multiply_keys(square);
    }
    stage_keys();
    fetch_values(key, 0);
    multiply_keys(KEY_SQUARES - 1);
    [[unroll]] for (uint i = 0; i < DOWN; i++)
        if (warp_has_work())
            store_fragment(i, SCORES, warp_strip + (warp_row + 16 * i) * SCORE_STRIDE, SCORE_STRIDE);
}

// Adds the relative bias to the thread's scores, from `key` on, if its query is the last of `n`
// tokens. The keys do not start at a whole vector of the bias, so each four take parts of two.
void add_bias(inout vec4 scores[PART_QUADS], uint key, uint n) {
    const int first = int(key + SIZE - n);
    if (first <= -4 * int(PART_QUADS)) return;
    const uvec2 place = find_query(run, kv_head, query);
    const uint64_t row = input_row(args.bias, place.x, args.stride);
    vec4 bias[PART_QUADS + 1];
    [[unroll]] for (uint i = 0; i <= PART_QUADS; i++) {
        const uint at = uint(first >> 2) + i;
        bias[i] = float(at < SIZE / 4) * load_vector(row, place.y * (SIZE / 4) + min(at, SIZE / 4 - 1));
    }
    [[unroll]] for (uint i = 0; i < PART_QUADS; i++) {
        const vec4 front = mix(bias[i], vec4(bias[i].zw, bias[i + 1].xy), bvec4((first & 2) != 0));
        const float last = (first & 2) != 0 ? bias[i + 1].z : bias[i + 1].x;
        scores[i] += mix(front, vec4(front.yzw, last), bvec4((first & 1) != 0));
    }
}

// Turns the scores into softmax weights, and stores the factor for each query's earlier sums.
void online_softmax(uint key) {
    const uvec2 seen = find_keys(run, query);
    vec4 scores[PART_QUADS], tops = vec4(LOWEST);
    [[unroll]] for (uint i = 0; i < PART_QUADS; i++)
        scores[i] = uintBitsToFloat(tile[STRIPS + (part * (PART_QUADS / 4) + i / 4) * STRIP + query * SCORE_STRIDE + i % 4]);
    if (SIZE > 0) add_bias(scores, key + 4 * part * PART_QUADS, seen.y);
    [[unroll]] for (uint i = 0; i < PART_QUADS; i++) {
        uint quad = part * PART_QUADS + i;
        bvec4 is_seen = lessThan(key + 4 * quad + uvec4(0, 1, 2, 3) - seen.x, uvec4(seen.y - seen.x));
        scores[i] = mix(vec4(LOWEST), scores[i], is_seen);
        tops = max(tops, scores[i]);
    }
    float largest = max(max(tops.x, tops.y), max(tops.z, tops.w)), shrink = 1;
    [[unroll]] for (uint apart = 1; apart < PARTS; apart *= 2)
        largest = max(largest, subgroupShuffleXor(largest, apart));
    if (largest > top + SLACK) {
        shrink = exp(top - largest);
        top = largest;
        atomicMax(rescaled_until, key + GPU_KV_TILE);
    }
    const float shift = top == LOWEST ? 0 : top;
    total *= shrink;
    [[unroll]] for (uint i = 0; i < PART_QUADS / 2; i++) {
        vec4 front = exp(scores[2 * i] - shift), back = exp(scores[2 * i + 1] - shift);
        total += dot(front + back, vec4(1));
        tile[WEIGHTS + query * WEIGHT_STRIDE + part * (PART_QUADS / 2) + i] = pack_halves(front, back);
    }
    if (part == 0) tile[FACTORS + query / 4][query % 4] = floatBitsToUint(shrink);
}

// Leaves the next tile's first keys in `fetched`.
void add_values(uint key) {
    if (rescaled_until > key && warp_has_work()) {
        [[unroll]] for (uint i = 0; i < DOWN; i++) scale_fragments(i, SCORES, FACTORS + warp_row / 4 + 4 * i);
    }
    [[dont_unroll]] for (uint step = 0; step + 1 < STEPS; step++) {
        stage_values();
        fetch_values(key, step + 1);
        multiply_values(step);
    }
    stage_values();
    find_tile(key + GPU_KV_TILE);
    fetch_keys(key + GPU_KV_TILE, 0);
    multiply_values(STEPS - 1);
}

// ---- The results

// Writes out the sums of 16 queries from `first` on, which are at the start of `tile`.
void write_queries(uint first) {
    [[dont_unroll]] for (uint n = thread; n < 16 * OUTPUTS / 4; n += THREADS) {
        const uint index = first + n / (OUTPUTS / 4), own = n % (OUTPUTS / 4) * 4, dimension = first_dimension + own;
        if (index >= run.n || dimension >= V_HEAD_DIM) continue;
        vec4 sum;
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint column = own / WARP_DIMS * WARP_DIMS + value_row(own % WARP_DIMS + i);
            sum[i] = uintBitsToFloat(tile[(index - first) * SUM_STRIDE + column / 4][column % 4]);
        }
        const vec2 softmax = totals[index];
        if (MODE == GPU_PARTIALS) {
            Vectors to = Vectors(find_partial(args.partials, gl_WorkGroupID.y, kv_head, index, gl_WorkGroupID.z));
            if (dimension == 0) to.at[0] = vec4(softmax, 0, 0);
            to.at[1 + dimension / 4] = sum;
            continue;
        }
        const uvec2 place = find_query(run, kv_head, index);
        float sink = has(GPU_HAS_SINKS) ? exp(min(find_sink(place) - softmax.x, 80)) : 0;
        store_vector(output_row(args.y, place.x, args.y_stride), (place.y * V_HEAD_DIM + dimension) / 4,
                     sum / (softmax.y + sink));
    }
}

void write_results() {
    [[unroll]] for (uint apart = 1; apart < PARTS; apart *= 2) total += subgroupShuffleXor(total, apart);
    if (query < TOKENS && part == 0) totals[query] = vec2(top, total);
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
        for (uint down = 0; down < WARPS_DOWN; down++) {
            barrier();
            if (warp / 4 == down) store_strip(i, SCORES, warp % 4 * WARP_DIMS / 4, SUM_STRIDE);
            barrier();
            write_queries(16 * (down * DOWN + i));
        }
    }
}

void main() {
    if (!find_queries(args.first_run + gl_WorkGroupID.y, run)) return;
    kv_head = gl_WorkGroupID.x % N_KV_HEADS;
    first_dimension = gl_WorkGroupID.x / N_KV_HEADS * OUTPUTS;
    const uint first = run.first_key + gl_WorkGroupID.z * run.split_keys;
    const uint end = min(first + run.split_keys, run.end_key);
    if (first >= end) return;
    find_tile(first);
    list_tile(first);
    if (LISTS_KEYS) barrier();
    fetch_keys(first, 0);
    stage_queries();
    if (thread == 0) rescaled_until = 0;
    [[unroll]] for (uint j = 0; j < SCORES; j++) clear_column(j);
    barrier();
    for (uint key = first; key < end; key += GPU_KV_TILE) {
        score(key);
        barrier();
        list_tile(key + GPU_KV_TILE);
        if (query < TOKENS) online_softmax(key);
        barrier();
        add_values(key);
    }
    write_results();
}
