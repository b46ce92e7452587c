// cache.comp: norms and rotates one head of one row. Keys and values go to the cache, and queries
// back to their place and, as halves, to where attend.comp reads them. SIZE holds any head.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_cache);

#include "kv.glsl"
#include "reduce.glsl"

shared float head[SIZE];

void normalize_head(uint64_t norm, uint size) {
    float squares = 0;
    for (uint i = thread; i < size; i += THREADS) squares += head[i] * head[i];
    float factor = inversesqrt(workgroup_sum(squares) / size + args.epsilon);
    for (uint i = thread; i < size; i += THREADS) head[i] *= factor * Floats(norm).at[i];
    barrier();
}

// Whole turns fall off the top of the product, so the angle is as exact at any depth.
void rotate_head(uint position) {
    for (uint pair = thread; pair < args.n_pairs; pair += THREADS) {
        float angle = radians(360) / 4294967296.0 * int(position * Longs(args.turns).at[pair] >> 32);
        vec2 turn = args.magnitude * vec2(cos(angle), sin(angle));
        uint i = args.adjacent != 0 ? 2 * pair : pair, j = i + (args.adjacent != 0 ? 1 : args.n_pairs);
        vec2 x = vec2(head[i], head[j]);
        head[i] = x.x * turn.x - x.y * turn.y;
        head[j] = x.x * turn.y + x.y * turn.x;
    }
    barrier();
}

void store_half(uint64_t to, uint i, float x) {
    Shorts(to).at[i] = uint16_t(packHalf2x16(vec2(abs(x) > 65504 ? sign(x) * 65504 : x, 0)));
}

void main() {
    const uint row = gl_WorkGroupID.y, n_heads = args.heads.n_heads, n_kv = args.heads.n_kv_heads;
    const bool is_query = gl_WorkGroupID.x < n_heads, is_value = gl_WorkGroupID.x >= n_heads + n_kv;
    uint index = is_query ? gl_WorkGroupID.x : (gl_WorkGroupID.x - n_heads) % n_kv;
    uint size = is_value ? args.heads.value_size : args.heads.key_size;
    uint64_t from = is_query ? args.q : is_value ? args.v : args.k;
    Floats x = Floats(row_address(from, row, args.stride) + 4 * index * size);
    for (uint i = thread; i < SIZE; i += THREADS) head[i] = i < size ? x.at[i] : 0;
    barrier();

    gpu_row place = Rows(args.rows).at[row];
    uint64_t norm = is_query ? args.q_norm : args.k_norm;
    if (!is_value && norm != 0) normalize_head(norm, size);
    if (!is_value) rotate_head(place.position);

    const uint padded = round_up(size, GPU_KV_TILE), at = place.position % GPU_KV_TILE;
    if (is_query) {
        uint64_t to = row_address(args.queries, row * n_heads + index, padded / 2);
        for (uint i = thread; i < padded; i += THREADS) {
            float q = head[i] * inversesqrt(float(size));
            store_half(to, i, q);
            if (i < size) x.at[i] = q;
        }
        return;
    }
    gpu_span span = Spans(args.heads.spans).at[place.span];
    uint64_t to = find_kv_tile(span, index, place.position / GPU_KV_TILE);
    for (uint i = thread; i < padded; i += THREADS) {
        uint square = (is_value ? key_squares() : 0) + i / GPU_KV_TILE;
        uint along = is_value ? at : i % GPU_KV_TILE, line = is_value ? i % GPU_KV_TILE : at;
        store_half(to, (square * SQUARE + along / 8 * GPU_KV_TILE + line) * 8 + along % 8, head[i]);
    }
}
