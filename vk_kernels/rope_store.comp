// rope_store.comp: applies the QK norm and RoPE to one head of one row. Keys and values go to the
// KV cache. Queries go, as f16, to where attend.comp reads them. A pooled key comes from
// the row that ends its run, and is rotated to the run's start.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_rope_store);

#include "kv.glsl"

#include "head.glsl"
#include "reduce.glsl"

float read_head(uint64_t from, uint stride, uint index, uint size, uint i) {
    return load_value(input_row(from, gl_WorkGroupID.y, stride), index * size + i);
}

float sum_squares(uint size) {
    float squares = 0;
    for (uint i = thread; i < size; i += THREADS) squares += head[i] * head[i];
    return workgroup_sum(squares);
}

void scale_head(uint size, float factor) {
    for (uint i = thread; i < size; i += THREADS) head[i] *= factor;
}

void divide_by_rms(uint size, float epsilon) { scale_head(size, inversesqrt(sum_squares(size) / size + epsilon)); }

void apply_clip(bool is_query, uint index, uint position) {
    for (uint i = thread; i < HEAD_DIM && is_query; i += THREADS) head[i] *= Floats(args.q_norm).at[index * HEAD_DIM + i];
    scale_head(HEAD_DIM, clip_factor(sum_squares(HEAD_DIM)) * (is_query ? query_gain(position) : 1));
}

void apply_norm(uint64_t norm, uint size) {
    divide_by_rms(size, args.epsilon);
    for (uint i = thread; i < size; i += THREADS) head[i] *= Floats(norm).at[i];
}

void apply_layer_norm(uint64_t norm, uint64_t bias) {
    float sum = 0;
    for (uint i = thread; i < HEAD_DIM; i += THREADS) sum += head[i];
    float mean = workgroup_sum(sum) / HEAD_DIM;
    for (uint i = thread; i < HEAD_DIM; i += THREADS) head[i] -= mean;
    divide_by_rms(HEAD_DIM, 1e-6);
    for (uint i = thread; i < HEAD_DIM; i += THREADS)
        head[i] = head[i] * Floats(norm).at[i] + Floats(bias).at[i];
}

uvec4 head_halves(uint i, float scale) {
    vec4 front = scale * head_vector(i), back = scale * head_vector(i + 4);
    return pack_halves(mix(front, sign(front) * 65504, greaterThan(abs(front), vec4(65504))),
                       mix(back, sign(back) * 65504, greaterThan(abs(back), vec4(65504))));
}

// Quantizes and stores dimensions 8i to 8i + 7 of the head, as kv_encode does on the CPU.
void store_octet(uint format, uint64_t square, uint position, uint i) {
    uint at = position % GPU_KV_TILE * 8 + i % 8, first = i / 4 * GROUP;
    if (format == F16) {
        Quads(square).at[at] = head_halves(8 * i, 1);
        return;
    }
    float extreme = 0, along = 0, energy = 0, most = format == Q8_0 ? 127 : 7;
    for (uint n = first; n < first + GROUP; n++) extreme = abs(head[n]) > abs(extreme) ? head[n] : extreme;
    float factor = abs(extreme) <= 1e-30 ? 0 : format == Q8_0 ? 127 / abs(extreme) : -8 / extreme;
    uint64_t codes = 0;
    for (uint n = first; n < first + GROUP; n++) {
        float code = min(roundEven(head[n] * factor), most);
        along += head[n] * code;
        energy += code * code;
        if (n / 8 == i) codes |= uint64_t(uint(code + most + 1)) << n % 8 * octet_bytes(format);
    }
    if (format == Q8_0) Longs(square).at[at] = codes;
    else Words(square).at[at] = uint(codes);
    float scale = format == Q8_0 ? abs(extreme) / 127 : along / max(energy, 1);
    if (i % 4 == 0)
        Shorts(square).at[256 * octet_bytes(format) + at / 4] = uint16_t(pack_halves(vec4(scale, 0, 0, 0)).x);
}

void main() {
    const uint row = gl_WorkGroupID.y, x = gl_WorkGroupID.x, n_plain = IS_LATENT ? V_HEAD_DIM : HEAD_DIM;
    const bool is_query = x < N_HEADS, is_value = x >= N_HEADS + N_KV_HEADS;
    const uint index = is_query ? x : (x - N_HEADS) % N_KV_HEADS, size = is_value ? V_HEAD_DIM : HEAD_DIM;
    const gpu_row place = Rows(args.rows).at[row];
    const uint run = is_query ? 1 : MAX(RATIO, 1), at = place.position / run;
    if ((place.position + 1) % run != 0) return;
    for (uint i = thread; i < head.length(); i += THREADS) {
        if (i >= size) head[i] = 0;
        else if (!is_query) head[i] = read_head(is_value ? args.v : args.k, args.stride, index, size, i);
        else if (i < n_plain) head[i] = read_head(args.q, args.q_stride, index, n_plain, i);
        else head[i] = read_head(args.v, args.stride, index, HEAD_DIM - n_plain, i - n_plain);
    }
    if (is_value && has(GPU_NORMS_VALUES)) divide_by_rms(V_HEAD_DIM, args.epsilon);
    if (is_query && has(GPU_NORMS_QUERIES)) apply_norm(args.q_norm, HEAD_DIM);
    if (!is_query && !is_value && has(GPU_NORMS_KEYS)) {
        if (has(GPU_LAYER_NORM)) apply_layer_norm(args.k_norm, args.q_norm);
        else apply_norm(args.k_norm, n_plain);
    }
    if (is_query && has(GPU_PLAIN_QUERY_NORM)) divide_by_rms(HEAD_DIM, args.epsilon);
    if (!is_value && has(GPU_CLIPS)) apply_clip(is_query, index, place.position);
    barrier();
    if (!is_value) apply_rope(at * run, 1);
    rotate_hadamard(is_value);

    if (is_query) {
        if (args.y != 0) store_head(output_row(args.y, row, args.stride), index, HEAD_DIM, args.scale);
        for (uint i = thread; i < 8 * KEY_SQUARES; i += THREADS)
            Quads(args.queries).at[(row * N_HEADS + index) * 8 * KEY_SQUARES + i] = head_halves(8 * i, args.scale);
        return;
    }
    uint64_t kv = find_kv_tile(Spans(args.heads.spans).at[place.span], index, at / GPU_KV_TILE);
    for (uint i = thread; i < 8 * (is_value ? VALUE_SQUARES : KEY_SQUARES); i += THREADS)
        store_octet(is_value ? VALUE_FORMAT : KEY_FORMAT,
                    kv + (is_value ? value_square(i / 8) : key_square(i / 8)), at, i);
}
