// kv.glsl: the shape of an attention block, and where things are in its cache and among its partial
// results. interface.h describes the cache.

layout(constant_id = GPU_ID_FORMAT) const uint KEY_FORMAT = 1;
layout(constant_id = GPU_ID_FORMAT + 1) const uint VALUE_FORMAT = 1;
layout(constant_id = GPU_ID_HEADS) const uint N_HEADS = 1;
layout(constant_id = GPU_ID_HEADS + 1) const uint N_KV_HEADS = 1;
layout(constant_id = GPU_ID_HEADS + 2) const uint HEAD_DIM = 64;
layout(constant_id = GPU_ID_HEADS + 3) const uint V_HEAD_DIM = 64;
layout(constant_id = GPU_ID_HEADS + 4) const uint WINDOW = 0;
layout(constant_id = GPU_ID_HEADS + 5) const uint N_SELECTED = 0;
layout(constant_id = GPU_ID_HEADS + 6) const uint HEAD_FLAGS = 0;
layout(constant_id = GPU_ID_POOLING) const uint SELECTED_RUN = 1;
layout(constant_id = GPU_ID_POOLING + 1) const uint RATIO = 0; // of the cache of pooled keys, if any
layout(constant_id = GPU_ID_POOLING + 2) const uint FIRST_ROTATED = 0;

bool has(uint flag) { return (HEAD_FLAGS & flag) != 0; }

const uint F16 = 1, Q4_0 = 2, Q8_0 = 8;
const bool IS_LATENT = (HEAD_FLAGS & GPU_LATENT) != 0;
const bool LISTS_KEYS = N_SELECTED + (IS_LATENT ? WINDOW : 0) > 0; // as in attention_lists_keys
const uint KEY_SQUARES = (HEAD_DIM + 63) / 64, VALUE_SQUARES = (V_HEAD_DIM + 63) / 64;
const uint HEAD_GROUP = N_HEADS / N_KV_HEADS, PARTIAL = 4 + 64 * VALUE_SQUARES;

// ---- The cache

// An octet is 8 dimensions of one key or value. This is the size of an octet's codes.
uint octet_bytes(uint format) { return format == F16 ? 16 : format == Q8_0 ? 8 : 4; }
uint square_bytes(uint format) { return 512 * octet_bytes(format) + (format == F16 ? 0 : 256); }

uint64_t find_cache_tile(gpu_span span, uint kv_head, uint index, uint per_page, uint offset, bool is_ring) {
    uint within = kv_head * per_page + index % per_page;
    uint size = KEY_SQUARES * square_bytes(KEY_FORMAT) +
                (IS_LATENT ? 0 : VALUE_SQUARES * square_bytes(VALUE_FORMAT));
    uint64_t page = is_ring ? span.state : Pages(span.state).at[index / per_page];
    return page + 16ul * offset + uint64_t(within) * size;
}

uint64_t find_kv_tile(gpu_span span, uint kv_head, uint index) {
    return find_cache_tile(span, kv_head, index, args.heads.page_tiles, args.heads.offset, has(GPU_IS_RING));
}

uint key_square(uint i) { return i * square_bytes(KEY_FORMAT); }

uint value_square(uint i) {
    return IS_LATENT ? key_square(i) : key_square(KEY_SQUARES) + i * square_bytes(VALUE_FORMAT);
}

// Dimensions 8 octet to 8 octet + 7 of one position of a square: halves, or codes in x and y with
// their scale in z.
uvec4 fetch_octet(uint format, uint64_t square, uint position, uint octet) {
    uint at = position % GPU_KV_TILE * 8 + octet;
    if (format == F16) return Quads(square).at[at];
    uint scale = uint(Shorts(square).at[256 * octet_bytes(format) + at / 4]);
    return uvec4(format == Q8_0 ? Pairs(square).at[at] : uvec2(Words(square).at[at], 0), scale, 0);
}

// Returns a fetched octet as halves. How those are rounded matters little beside the quantization.
uvec4 decode_octet(uint format, uvec4 raw) {
    if (format == F16) return raw;
    const uint bits = octet_bytes(format);
    const float scale = unpackHalf2x16(raw.z).x;
    uvec4 halves;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec2 codes = uvec2(raw[2 * i * bits / 32]) >> uvec2(2 * i, 2 * i + 1) * bits % 32 & (1u << bits) - 1;
        halves[i] = packHalf2x16(scale * (vec2(codes) - float(1 << bits - 1)));
    }
    return halves;
}

// ---- Queries

// The queries of one KV head (GQA) are numbered row by row, and cut into runs of TOKENS within each
// span, or within each row if each has its own list of keys. A run's keys
// are split among workgroups in whole tiles, at least two to a split.
const uint ROW_QUERIES = LISTS_KEYS ? (HEAD_GROUP + TOKENS - 1) / TOKENS * TOKENS : HEAD_GROUP;

struct Run {
    gpu_span span;
    uint first, n; // queries
    uint first_key, end_key, split_keys;
};

// The length of the list of the last of `n` tokens, as in attention_count_keys.
uint count_listed(uint n) {
    if (WINDOW == 0) return min(n / SELECTED_RUN, N_SELECTED) * SELECTED_RUN + n % SELECTED_RUN;
    const uint n_pooled = RATIO > 0 ? n / MAX(RATIO, 1) : 0;
    return min(n, WINDOW) + (N_SELECTED > 0 ? min(n_pooled, N_SELECTED) : n_pooled);
}

// Returns the range of keys that a query sees: positions, or items of its row's list.
uvec2 find_keys(Run run, uint query) {
    uint own = run.span.position + (run.first + min(query, run.n - 1)) / ROW_QUERIES + 1;
    uint end = (HEAD_FLAGS & GPU_SEES_SPAN) != 0 ? run.span.position + run.span.n_rows : own;
    return LISTS_KEYS ? uvec2(0, count_listed(end)) : uvec2(WINDOW > 0 ? own - min(own, WINDOW) : 0, end);
}

// Finds run number `index`, if the spans have that many.
bool find_queries(uint index, out Run run) {
    uint i = 0;
    for (; i < args.heads.n_spans; i++) {
        run.span = Spans(args.heads.spans).at[i];
        uint n_runs = divide_up(run.span.n_rows * ROW_QUERIES, TOKENS);
        if (index < n_runs) break;
        index -= n_runs;
    }
    if (i == args.heads.n_spans) return false;
    run.first = index * TOKENS;
    run.n = min(TOKENS, LISTS_KEYS ? HEAD_GROUP - run.first % ROW_QUERIES
                                   : run.span.n_rows * HEAD_GROUP - run.first);
    run.first_key = find_keys(run, 0).x / GPU_KV_TILE * GPU_KV_TILE;
    run.end_key = find_keys(run, TOKENS).y;
    uint n_tiles = divide_up(run.end_key - run.first_key, GPU_KV_TILE);
    run.split_keys = max(divide_up(n_tiles, args.heads.n_splits), 2) * GPU_KV_TILE;
    return true;
}

// The row of a run's query, and its head.
uvec2 find_query(Run run, uint kv_head, uint query) {
    query = run.first + min(query, run.n - 1);
    return uvec2(run.span.first_row + query / ROW_QUERIES, kv_head * HEAD_GROUP + query % ROW_QUERIES);
}

// The sink of such a row and head, in a shader that has gpu_attend.
#define find_sink(place) \
    (has(GPU_ROW_SINKS) ? load_value(input_row(args.sinks, place.x, args.stride), place.y) : Floats(args.sinks).at[place.y])

// A partial result is one quad with the largest score and the sum of the softmax weights, followed
// by the weighted values.
uint64_t find_partial(uint64_t partials, uint run, uint kv_head, uint query, uint split) {
    uint index = ((run * N_KV_HEADS + kv_head) * TOKENS + query) * args.heads.n_splits;
    return row_address(partials, index + split, PARTIAL);
}
