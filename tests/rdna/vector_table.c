// vector_table.c: what each vector ALU instruction computes in one lane. A new one is a row.
//
// A row is X(name, types, result), where vector.h explains the types. The sources are a, b and c as
// uint32_t, i, j and k as int32_t, and x, y and z as floats. If the assembly has no third source,
// it is the destination, or VCC for a mask. A row also serves the instruction's VOPD, DPP, v_pk_
// and v_cmpx_ forms. An integer instruction with `clamp` has a row of its own.
#include "vector.h"

// clang-format off
#define FLOAT_1(X, name, result) X(name##_f32, "ff", result) X(name##_f16, "hh", result)
#define FLOAT_2(X, name, result) X(name##_f32, "fff", result) X(name##_f16, "hhh", result)
#define FLOAT_3(X, name, result) X(name##_f32, "ffff", result) X(name##_f16, "hhhh", result)

#define FLOAT_OPERATIONS(X) \
    FLOAT_2(X, v_add, x + y) \
    FLOAT_2(X, v_sub, x - y) \
    FLOAT_2(X, v_subrev, y - x) \
    FLOAT_2(X, v_mul, x * y) \
    FLOAT_3(X, v_fma, fmaf(x, y, z)) \
    FLOAT_3(X, v_fmac, fmaf(x, y, z)) \
    FLOAT_3(X, v_fmaak, fmaf(x, y, z)) \
    FLOAT_3(X, v_fmamk, fmaf(x, y, z)) \
    X(v_fma_mix_f32, "ffff", fmaf(x, y, z)) \
    X(v_fma_mixlo_f16, "hfff", fmaf(x, y, z)) \
    X(v_fma_mixhi_f16, "hfff", fmaf(x, y, z)) \
    X(v_mul_dx9_zero_f32, "fff", ((x == 0) | (y == 0)) ? 0.0F : x * y) \
    X(v_fma_dx9_zero_f32, "ffff", ((x == 0) | (y == 0)) ? z : fmaf(x, y, z)) \
    X(v_fmac_dx9_zero_f32, "ffff", ((x == 0) | (y == 0)) ? z : fmaf(x, y, z)) \
    X(v_dot2_f32_f16, "fppf", dot_halves(a, b, z)) \
    X(v_dot2acc_f32_f16, "fppf", dot_halves(a, b, z)) \
    X(v_dot2_f16_f16, "hpph", dot_halves(a, b, z)) \
    FLOAT_2(X, v_min, min_f(x, y)) \
    FLOAT_2(X, v_max, max_f(x, y)) \
    FLOAT_3(X, v_min3, min_f(min_f(x, y), z)) \
    FLOAT_3(X, v_max3, max_f(max_f(x, y), z)) \
    FLOAT_3(X, v_minmax, max_f(min_f(x, y), z)) \
    FLOAT_3(X, v_maxmin, min_f(max_f(x, y), z)) \
    FLOAT_3(X, v_med3, median(x, y, z)) \
    FLOAT_1(X, v_ceil, ceilf(x)) \
    FLOAT_1(X, v_floor, floorf(x)) \
    FLOAT_1(X, v_trunc, truncf(x)) \
    FLOAT_1(X, v_rndne, rintf(x)) \
    X(v_fract_f32, "ff", fraction(x, 0x1.fffffep-1F)) \
    X(v_fract_f16, "hh", fraction(x, 0x1.ffcp-1F)) \
    FLOAT_1(X, v_rcp, 1 / x) \
    X(v_rcp_iflag_f32, "ff", 1 / x) \
    FLOAT_1(X, v_sqrt, sqrtf(x)) \
    FLOAT_1(X, v_rsq, 1 / sqrtf(x)) \
    FLOAT_1(X, v_exp, exp2f(x)) \
    FLOAT_1(X, v_log, log2f(x)) \
    FLOAT_1(X, v_sin, (float)sin(2 * M_PI * x)) \
    FLOAT_1(X, v_cos, (float)cos(2 * M_PI * x)) \
    FLOAT_1(X, v_frexp_mant, frexpf(x, &(int){0})) \
    X(v_frexp_exp_i32_f32, "wf", exponent(x)) \
    X(v_frexp_exp_i16_f16, "sh", exponent(x)) \
    X(v_ldexp_f32, "ffw", ldexpf(x, j)) \
    X(v_ldexp_f16, "hhs", ldexpf(x, j))

#define CONVERSIONS(X) \
    X(v_cvt_f32_u32, "fw", (float)a) \
    X(v_cvt_f32_i32, "fw", (float)i) \
    X(v_cvt_u32_f32, "wf", float_to_u32(x)) \
    X(v_cvt_i32_f32, "wf", float_to_i32(x)) \
    X(v_cvt_floor_i32_f32, "wf", float_to_i32(floorf(x))) \
    X(v_cvt_nearest_i32_f32, "wf", float_to_i32(floorf(x + 0.5F))) \
    X(v_cvt_f32_f16, "fh", x) \
    X(v_cvt_f16_f32, "hf", x) \
    X(v_cvt_f16_u16, "hu", (float)i) \
    X(v_cvt_f16_i16, "hs", (float)i) \
    X(v_cvt_u16_f16, "uh", to_u16(float_to_i32(x))) \
    X(v_cvt_i16_f16, "sh", to_i16(float_to_i32(x))) \
    X(v_cvt_u32_u16, "wu", a) \
    X(v_cvt_i32_i16, "ws", a) \
    X(v_cvt_f32_ubyte0, "fw", (float)byte_of(a, 0, false)) \
    X(v_cvt_f32_ubyte1, "fw", (float)byte_of(a, 1, false)) \
    X(v_cvt_f32_ubyte2, "fw", (float)byte_of(a, 2, false)) \
    X(v_cvt_f32_ubyte3, "fw", (float)byte_of(a, 3, false)) \
    X(v_cvt_off_f32_i4, "fw", (float)signed_field(a, 4) / 16) \
    X(v_cvt_pk_rtz_f16_f32, "wff", pair_of(to_half(x, true), to_half(y, true))) \
    X(v_cvt_pk_u16_u32, "www", pair_of(min_u(a, UINT16_MAX), min_u(b, UINT16_MAX))) \
    X(v_cvt_pk_i16_i32, "www", pair_of(to_i16(i), to_i16(j))) \
    X(v_cvt_pk_u16_f32, "wff", pair_of(to_u16(float_to_i32(x)), to_u16(float_to_i32(y)))) \
    X(v_cvt_pk_i16_f32, "wff", pair_of(to_i16(float_to_i32(x)), to_i16(float_to_i32(y)))) \
    X(v_cvt_pk_norm_u16_f32, "wff", pair_of(normalise(x, 0, 65535), normalise(y, 0, 65535))) \
    X(v_cvt_pk_norm_i16_f32, "wff", pair_of(normalise(x, -1, 32767), normalise(y, -1, 32767))) \
    X(v_cvt_pk_u8_f32, "wfww", insert_byte(c, b % 4, min_u(float_to_u32(rintf(x)), 255))) \
    X(v_pack_b32_f16, "wbb", pair_of(a, b))

#define EXTREMA(X, type, two, three, min, max, p, q, r) \
    X(v_min_##type, two, min(p, q)) \
    X(v_max_##type, two, max(p, q)) \
    X(v_min3_##type, three, min(min(p, q), r)) \
    X(v_max3_##type, three, max(max(p, q), r)) \
    X(v_minmax_##type, three, max(min(p, q), r)) \
    X(v_maxmin_##type, three, min(max(p, q), r)) \
    X(v_med3_##type, three, max(min(p, q), min(max(p, q), r)))

#define SHORT_SUMS(X, add, subtract, type, types, narrow) \
    X(add##_##type, types, a + b) \
    X(subtract##_##type, types, a - b) \
    X(add##_##type##_clamp, types, narrow(i + j)) \
    X(subtract##_##type##_clamp, types, narrow(i - j))

// The digit has a bit for each source that is signed.
#define BYTE_DOTS(X, name, signs) \
    X(name, "wwww", (uint32_t)dot_bytes(a, b, signs) + c) \
    X(name##_clamp, "wwww", add_clamped(dot_bytes(a, b, signs), k))

#define INTEGER_OPERATIONS(X) \
    X(v_mov_b32, "wf", a) \
    X(v_mov_b16, "uu", a) \
    X(v_cndmask_b32, "wffm", c ? b : a) \
    X(v_cndmask_b16, "ubbm", c ? b : a) \
    X(v_add_nc_u32, "www", a + b) \
    X(v_add_nc_i32, "www", a + b) \
    X(v_sub_nc_u32, "www", a - b) \
    X(v_sub_nc_i32, "www", a - b) \
    X(v_subrev_nc_u32, "www", b - a) \
    X(v_add_nc_u32_clamp, "www", a + min_u(b, ~a)) \
    X(v_sub_nc_u32_clamp, "www", a - min_u(a, b)) \
    X(v_subrev_nc_u32_clamp, "www", b - min_u(a, b)) \
    X(v_add_nc_i32_clamp, "www", add_clamped(i, j)) \
    X(v_sub_nc_i32_clamp, "www", saturate((int64_t)i - j, INT32_MIN, INT32_MAX)) \
    X(v_add3_u32, "wwww", a + b + c) \
    X(v_xad_u32, "wwww", (a ^ b) + c) \
    X(v_sad_u32, "wwww", max_u(a, b) - min_u(a, b) + c) \
    X(v_sad_u8, "wwww", byte_distance(a, b) + c) \
    X(v_lshl_add_u32, "wwww", (a << b % 32) + c) \
    X(v_add_lshl_u32, "wwww", (a + b) << c % 32) \
    SHORT_SUMS(X, v_add_nc, v_sub_nc, u16, "uuu", to_u16) \
    SHORT_SUMS(X, v_add_nc, v_sub_nc, i16, "sss", to_i16) \
    SHORT_SUMS(X, v_pk_add, v_pk_sub, u16, "uuu", to_u16) \
    SHORT_SUMS(X, v_pk_add, v_pk_sub, i16, "sss", to_i16) \
    \
    X(v_mul_lo_u32, "www", (uint64_t)a * b) \
    X(v_mul_hi_u32, "www", (uint64_t)a * b >> 32) \
    X(v_mul_hi_i32, "www", (int64_t)i * j >> 32) \
    X(v_mul_u32_u24, "www", product_u24(a, b)) \
    X(v_mul_i32_i24, "www", product_i24(a, b)) \
    X(v_mul_hi_u32_u24, "www", product_u24(a, b) >> 32) \
    X(v_mul_hi_i32_i24, "www", product_i24(a, b) >> 32) \
    X(v_mad_u32_u24, "wwww", product_u24(a, b) + c) \
    X(v_mad_i32_i24, "wwww", product_i24(a, b) + c) \
    X(v_mul_lo_u16, "uuu", (uint64_t)a * b) \
    X(v_mad_u16, "uuuu", a * b + c) \
    X(v_mad_i16, "ssss", a * b + c) \
    X(v_mad_u32_u16, "wuuw", a * b + c) \
    X(v_mad_i32_i16, "wssw", a * b + c) \
    X(v_dot4_u32_u8, "wwww", (uint32_t)dot_bytes(a, b, 0) + c) \
    X(v_dot4_u32_u8_clamp, "wwww", c + min_u((uint32_t)dot_bytes(a, b, 0), ~c)) \
    BYTE_DOTS(X, v_dot4_i32_iu8_0, 0) \
    BYTE_DOTS(X, v_dot4_i32_iu8_1, 1) \
    BYTE_DOTS(X, v_dot4_i32_iu8_2, 2) \
    BYTE_DOTS(X, v_dot4_i32_iu8_3, 3) \
    \
    EXTREMA(X, u32, "www", "wwww", min_u, max_u, a, b, c) \
    EXTREMA(X, i32, "www", "wwww", min_i, max_i, i, j, k) \
    EXTREMA(X, u16, "uuu", "uuuu", min_u, max_u, a, b, c) \
    EXTREMA(X, i16, "sss", "ssss", min_i, max_i, i, j, k)

#define BIT_OPERATIONS(X) \
    X(v_not_b32, "ww", ~a) \
    X(v_and_b32, "www", a & b) \
    X(v_or_b32, "www", a | b) \
    X(v_xor_b32, "www", a ^ b) \
    X(v_xnor_b32, "www", ~(a ^ b)) \
    X(v_or3_b32, "wwww", a | b | c) \
    X(v_xor3_b32, "wwww", a ^ b ^ c) \
    X(v_and_or_b32, "wwww", (a & b) | c) \
    X(v_lshl_or_b32, "wwww", a << b % 32 | c) \
    X(v_lshlrev_b32, "www", b << a % 32) \
    X(v_lshrrev_b32, "www", b >> a % 32) \
    X(v_ashrrev_i32, "www", j >> a % 32) \
    X(v_not_b16, "uu", ~a) \
    X(v_and_b16, "uuu", a & b) \
    X(v_or_b16, "uuu", a | b) \
    X(v_xor_b16, "uuu", a ^ b) \
    X(v_lshlrev_b16, "uuu", b << a % 16) \
    X(v_lshrrev_b16, "uuu", b >> a % 16) \
    X(v_ashrrev_i16, "sus", j >> a % 16) \
    X(v_bfe_u32, "wwww", a >> b % 32 & ~(UINT32_MAX << c % 32)) \
    X(v_bfe_i32, "wwww", extract_signed(i, b % 32, c % 32)) \
    X(v_bfi_b32, "wwww", (a & b) | (~a & c)) \
    X(v_bfm_b32, "www", ~(UINT32_MAX << a % 32) << b % 32) \
    X(v_bfrev_b32, "ww", reverse_bits(a)) \
    X(v_alignbit_b32, "wwww", funnel_shift(a, b, c % 32)) \
    X(v_alignbyte_b32, "wwww", funnel_shift(a, b, c % 4 * 8)) \
    X(v_perm_b32, "wwww", permute_bytes(a, b, c)) \
    X(v_clz_i32_u32, "ww", leading_zeros(a)) \
    X(v_ctz_i32_b32, "ww", trailing_zeros(a)) \
    X(v_cls_i32, "ww", leading_zeros(i < 0 ? ~a : a)) \
    X(v_bcnt_u32_b32, "www", count_bits(a) + b) \
    X(v_mbcnt_lo_u32_b32, "www", count_bits(a & low_bits(lane)) + b) \
    X(v_mbcnt_hi_u32_b32, "www", count_bits(a & low_bits(lane) >> 32) + b)

#define ORDERS(X, type, types, p, q) \
    X(v_cmp_eq_##type, types, (p) == (q)) \
    X(v_cmp_lt_##type, types, (p) < (q)) \
    X(v_cmp_le_##type, types, (p) <= (q)) \
    X(v_cmp_gt_##type, types, (p) > (q)) \
    X(v_cmp_ge_##type, types, (p) >= (q))

#define INTEGER_ORDERS(X, type, types, p, q) \
    ORDERS(X, type, types, p, q) \
    X(v_cmp_ne_##type, types, (p) != (q))

#define FLOAT_ORDERS(X, type, types) \
    ORDERS(X, type, types, x, y) \
    X(v_cmp_lg_##type, types, (x < y) | (x > y)) \
    X(v_cmp_neq_##type, types, !(x == y)) \
    X(v_cmp_nlg_##type, types, !((x < y) | (x > y))) \
    X(v_cmp_nlt_##type, types, !(x < y)) \
    X(v_cmp_nle_##type, types, !(x <= y)) \
    X(v_cmp_ngt_##type, types, !(x > y)) \
    X(v_cmp_nge_##type, types, !(x >= y)) \
    X(v_cmp_o_##type, types, !isunordered(x, y)) \
    X(v_cmp_u_##type, types, isunordered(x, y) != 0)

#define COMPARISONS(X) \
    INTEGER_ORDERS(X, u32, "mww", a, b) \
    INTEGER_ORDERS(X, i32, "mww", i, j) \
    INTEGER_ORDERS(X, u16, "muu", a, b) \
    INTEGER_ORDERS(X, i16, "mss", i, j) \
    FLOAT_ORDERS(X, f32, "mff") \
    FLOAT_ORDERS(X, f16, "mhh") \
    X(v_cmp_class_f32, "mfw", b >> class_of(a, 31, 23) & 1) \
    X(v_cmp_class_f16, "mbu", b >> class_of(a, 15, 10) & 1)

// These have a second result, which is bit 32 of the first.
#define CARRYING_OPERATIONS(X) \
    X(v_add_co_u32, "www", (uint64_t)a + b) \
    X(v_sub_co_u32, "www", (uint64_t)a - b) \
    X(v_subrev_co_u32, "www", (uint64_t)b - a) \
    X(v_add_co_ci_u32, "wwwm", (uint64_t)a + b + c) \
    X(v_sub_co_ci_u32, "wwwm", (uint64_t)a - b - c) \
    X(v_subrev_co_ci_u32, "wwwm", (uint64_t)b - a - c)

#define OPERATIONS(X) \
    FLOAT_OPERATIONS(X) CONVERSIONS(X) INTEGER_OPERATIONS(X) BIT_OPERATIONS(X) COMPARISONS(X)
// clang-format on

// ---- What the rows call

INLINE float median(float x, float y, float z) {
    if (isnan(x) || isnan(y) || isnan(z)) return min_f(min_f(x, y), z);
    return max_f(min_f(x, y), min_f(max_f(x, y), z));
}

INLINE float fraction(float x, float most) { return x - floorf(x) > most ? most : x - floorf(x); }

INLINE int exponent(float x) {
    int n = 0;
    if (isfinite(x)) frexpf(x, &n);
    return n;
}

INLINE float dot_halves(uint32_t a, uint32_t b, float sum) {
    return fmaf(from_half(a >> 16), from_half(b >> 16), fmaf(from_half(a), from_half(b), sum));
}

// Returns the bit of v_cmp_class's mask that stands for a float. From 0 they are: a signalling and
// a quiet NaN; negative infinity, normal, denormal and zero; then the positive ones in reverse.
INLINE uint32_t class_of(uint32_t bits, int sign_bit, int mantissa_bits) {
    const uint32_t mask = (1U << sign_bit) - 1, least_normal = 1U << mantissa_bits;
    const uint32_t magnitude = bits & mask, infinity = mask - (least_normal - 1);
    const uint32_t rank = (magnitude > 0) + (magnitude >= least_normal) + (magnitude == infinity);
    if (magnitude > infinity) return magnitude >> (mantissa_bits - 1) & 1;
    return bits >> sign_bit & 1 ? 5 - rank : 6 + rank;
}

INLINE uint32_t to_u16(int32_t n) { return (uint32_t)min_i(max_i(n, 0), UINT16_MAX); }
INLINE uint32_t to_i16(int32_t n) { return (uint32_t)min_i(max_i(n, INT16_MIN), INT16_MAX); }

INLINE uint32_t normalise(float x, float least, float scale) {
    return isnan(x) ? 0 : (uint32_t)(int32_t)rintf(min_f(max_f(x, least), 1) * scale);
}

INLINE int64_t add_clamped(int32_t a, int32_t b) {
    return saturate((int64_t)a + b, INT32_MIN, INT32_MAX);
}

INLINE uint64_t product_u24(uint32_t a, uint32_t b) {
    return (uint64_t)(a & 0xffffff) * (b & 0xffffff);
}

INLINE int64_t product_i24(uint32_t a, uint32_t b) {
    return (int64_t)signed_field(a, 24) * signed_field(b, 24);
}

INLINE int32_t byte_of(uint32_t a, int index, bool is_signed) {
    return is_signed ? signed_field(a >> 8 * index, 8) : (int32_t)(a >> 8 * index & 255);
}

INLINE uint32_t insert_byte(uint32_t a, uint32_t index, uint32_t byte) {
    return (a & ~(255U << 8 * index)) | byte << 8 * index;
}

INLINE int32_t dot_bytes(uint32_t a, uint32_t b, int signs) {
    int32_t sum = 0;
    for (int i = 0; i < 4; i++) sum += byte_of(a, i, signs & 1) * byte_of(b, i, signs & 2);
    return sum;
}

INLINE uint32_t byte_distance(uint32_t a, uint32_t b) {
    uint32_t sum = 0;
    for (int i = 0; i < 4; i++) {
        int32_t difference = byte_of(a, i, false) - byte_of(b, i, false);
        sum += (uint32_t)max_i(difference, -difference);
    }
    return sum;
}

INLINE uint32_t count_bits(uint64_t a) { return (uint32_t)__builtin_popcountll(a); }

INLINE uint32_t funnel_shift(uint32_t high, uint32_t low, uint32_t n) {
    return low >> n | high << 1 << (31 - n);
}

// Selectors 0 to 7 pick a byte, 8 to 11 repeat the sign of an odd byte, 12 is 0 and the rest 255.
INLINE uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) {
        uint32_t selector = selectors >> 8 * i & 255;
        uint32_t index = selector < 8 ? selector : 2 * selector % 8 + 1;
        uint32_t byte = (index < 4 ? low : high) >> index % 4 * 8 & 255;
        uint32_t fills = selector < 12 ? byte >> 7 : selector > 12;
        result |= (selector < 8 ? byte : 255 * fills) << 8 * i;
    }
    return result;
}

// ---- The table

#define DEFINE(name, types, result)                                                                \
    static void name(uint32_t *restrict out, const uint32_t *as, const uint32_t *bs,               \
                     const uint32_t *cs, uint32_t first) {                                         \
        for (uint32_t n = 0; n < PASS_LANES; n++) {                                                \
            __attribute__((unused)) const uint32_t a = as[n], b = bs[n], c = cs[n];                \
            __attribute__((unused)) const uint32_t lane = first + n;                               \
            __attribute__((unused)) const int32_t i = (int32_t)a, j = (int32_t)b, k = (int32_t)c;  \
            __attribute__((unused)) const float x = float_of(a), y = float_of(b), z = float_of(c); \
            out[n] = (uint32_t)BITS(result);                                                       \
        }                                                                                          \
    }
#define DEFINE_CARRYING(name, types, result)                                                       \
    DEFINE(name, types, result) DEFINE(name##_carry, types, (result) >> 32 & 1)

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): only 32 bits are kept
OPERATIONS(DEFINE)
CARRYING_OPERATIONS(DEFINE_CARRYING)
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

#define ROW(name, types, result) {#name, types, name, NULL},
#define CARRYING_ROW(name, types, result) {#name, types, name, name##_carry},

static const vector_row rows[] = {OPERATIONS(ROW) CARRYING_OPERATIONS(CARRYING_ROW)};

const vector_row *vector_find(const char *name) {
    for (size_t i = 0; i < LENGTH_OF(rows); i++)
        if (strcmp(rows[i].name, name) == 0) return &rows[i];
    return NULL;
}
