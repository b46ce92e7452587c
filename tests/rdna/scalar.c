// scalar.c: the scalar ALU. A new instruction is a row in one of the tables.
//
// In a row the sources are a, b and c as uint32_t, i and j as int32_t, x, y and z as floats, and p
// and q in all their 64 bits. `old` is what the destination held, and r is the result.
#include "wave.h"

// clang-format off
#define BITWISE(X, name, expression) \
    X(name##_b32, (uint32_t)(expression), r != 0) \
    X(name##_b64, expression, r != 0)

#define BINARY(X, name, function) \
    X(name##_f32, function(x, y), scc) \
    X(name##_f16, half(w, function(from_half(a), from_half(b))), scc)

#define UNARY(X, name, function) \
    X(name##_f32, function(x), scc) \
    X(name##_f16, half(w, function(from_half(a))), scc)

// X(name, result, SCC afterwards)
#define OPERATIONS(X) \
    X(s_mov_b32, a, scc) \
    X(s_mov_b64, p, scc) \
    X(s_movk_i32, (int16_t)a, scc) \
    X(s_cmov_b32, scc ? a : old, scc) \
    X(s_cmov_b64, scc ? p : old, scc) \
    X(s_cmovk_i32, scc ? (uint64_t)(int16_t)a : old, scc) \
    X(s_cselect_b32, scc ? a : b, scc) \
    X(s_cselect_b64, scc ? p : q, scc) \
    X(s_getpc_b64, w->pc, scc) \
    \
    X(s_add_u32, (uint64_t)a + b, r >> 32) \
    X(s_addc_u32, (uint64_t)a + b + scc, r >> 32) \
    X(s_sub_u32, (uint64_t)a - b, r >> 32) \
    X(s_subb_u32, (uint64_t)a - b - scc, r >> 32) \
    X(s_add_i32, (int64_t)i + j, overflows(r)) \
    X(s_sub_i32, (int64_t)i - j, overflows(r)) \
    X(s_addk_i32, (int64_t)(int32_t)old + (int16_t)a, overflows(r)) \
    X(s_lshl1_add_u32, ((uint64_t)a << 1) + b, r >> 32) \
    X(s_lshl2_add_u32, ((uint64_t)a << 2) + b, r >> 32) \
    X(s_lshl3_add_u32, ((uint64_t)a << 3) + b, r >> 32) \
    X(s_lshl4_add_u32, ((uint64_t)a << 4) + b, r >> 32) \
    X(s_mul_i32, (uint64_t)a * b, scc) \
    X(s_mulk_i32, old * (uint64_t)(int16_t)a, scc) \
    X(s_mul_hi_u32, (uint64_t)a * b >> 32, scc) \
    X(s_mul_hi_i32, (int64_t)i * j >> 32, scc) \
    X(s_abs_i32, i < 0 ? -a : a, r != 0) \
    X(s_absdiff_i32, (int32_t)(a - b) < 0 ? b - a : a - b, r != 0) \
    X(s_min_u32, min_u(a, b), a < b) \
    X(s_max_u32, max_u(a, b), a >= b) \
    X(s_min_i32, min_i(i, j), i < j) \
    X(s_max_i32, max_i(i, j), i >= j) \
    \
    BITWISE(X, s_and, p & q) \
    BITWISE(X, s_or, p | q) \
    BITWISE(X, s_xor, p ^ q) \
    BITWISE(X, s_nand, ~(p & q)) \
    BITWISE(X, s_nor, ~(p | q)) \
    BITWISE(X, s_xnor, ~(p ^ q)) \
    BITWISE(X, s_and_not1, p & ~q) \
    BITWISE(X, s_or_not1, p | ~q) \
    BITWISE(X, s_not, ~p) \
    X(s_lshl_b32, a << b % 32, r != 0) \
    X(s_lshl_b64, p << b % 64, r != 0) \
    X(s_lshr_b32, a >> b % 32, r != 0) \
    X(s_lshr_b64, p >> b % 64, r != 0) \
    X(s_ashr_i32, i >> b % 32, r != 0) \
    X(s_ashr_i64, (int64_t)p >> b % 64, r != 0) \
    X(s_bfe_u32, a >> b % 32 & low_bits(b >> 16 & 127), r != 0) \
    X(s_bfe_u64, p >> b % 64 & low_bits(b >> 16 & 127), r != 0) \
    X(s_bfe_i32, extract_signed(i, b % 32, min_u(b >> 16 & 127, 32)), r != 0) \
    X(s_bfm_b32, low_bits(a % 32) << b % 32, scc) \
    X(s_bfm_b64, low_bits(a % 64) << b % 64, scc) \
    X(s_bitset0_b32, old & ~(UINT64_C(1) << a % 32), scc) \
    X(s_bitset0_b64, old & ~(UINT64_C(1) << a % 64), scc) \
    X(s_bitset1_b32, old | UINT64_C(1) << a % 32, scc) \
    X(s_bitset1_b64, old | UINT64_C(1) << a % 64, scc) \
    X(s_brev_b32, reverse_bits(a), scc) \
    X(s_brev_b64, (uint64_t)reverse_bits(a) << 32 | reverse_bits((uint32_t)(p >> 32)), scc) \
    X(s_bitreplicate_b64_b32, double_bits(a), scc) \
    X(s_bcnt0_i32_b32, __builtin_popcount(~a), r != 0) \
    X(s_bcnt0_i32_b64, __builtin_popcountll(~p), r != 0) \
    X(s_bcnt1_i32_b32, __builtin_popcount(a), r != 0) \
    X(s_bcnt1_i32_b64, __builtin_popcountll(p), r != 0) \
    X(s_ctz_i32_b32, trailing_zeros(a), scc) \
    X(s_ctz_i32_b64, trailing_zeros(p), scc) \
    X(s_clz_i32_u32, leading_zeros(a), scc) \
    X(s_clz_i32_u64, p ? __builtin_clzll(p) : -1, scc) \
    X(s_cls_i32, leading_zeros(i < 0 ? ~a : a), scc) \
    X(s_sext_i32_i8, signed_field(a, 8), scc) \
    X(s_sext_i32_i16, signed_field(a, 16), scc) \
    X(s_pack_ll_b32_b16, pair_of(a, b), scc) \
    X(s_pack_lh_b32_b16, pair_of(a, b >> 16), scc) \
    X(s_pack_hl_b32_b16, pair_of(a >> 16, b), scc) \
    X(s_pack_hh_b32_b16, pair_of(a >> 16, b >> 16), scc) \
    \
    BINARY(X, s_add, add) \
    BINARY(X, s_sub, subtract) \
    BINARY(X, s_mul, multiply) \
    BINARY(X, s_min, min_f) \
    BINARY(X, s_max, max_f) \
    UNARY(X, s_ceil, ceilf) \
    UNARY(X, s_floor, floorf) \
    UNARY(X, s_trunc, truncf) \
    UNARY(X, s_rndne, rintf) \
    X(s_fmac_f32, fmaf(x, y, float_of((uint32_t)old)), scc) \
    X(s_fmac_f16, half(w, fmaf(from_half(a), from_half(b), from_half((uint32_t)old))), scc) \
    X(s_fmaak_f32, fmaf(x, y, z), scc) \
    X(s_fmamk_f32, fmaf(x, y, z), scc) \
    X(s_cvt_f32_u32, (float)a, scc) \
    X(s_cvt_f32_i32, (float)i, scc) \
    X(s_cvt_u32_f32, float_to_u32(x), scc) \
    X(s_cvt_i32_f32, float_to_i32(x), scc) \
    X(s_cvt_f32_f16, from_half(a), scc) \
    X(s_cvt_hi_f32_f16, from_half(a >> 16), scc) \
    X(s_cvt_f16_f32, half(w, x), scc) \
    X(s_cvt_pk_rtz_f16_f32, pair_of(to_half(x, true), to_half(y, true)), scc)

#define ORDERS(X, prefix, type, left, right) \
    X(prefix##_eq_##type, (left) == (right)) \
    X(prefix##_lg_##type, (left) < (right) || (left) > (right)) \
    X(prefix##_lt_##type, (left) < (right)) \
    X(prefix##_le_##type, (left) <= (right)) \
    X(prefix##_gt_##type, (left) > (right)) \
    X(prefix##_ge_##type, (left) >= (right))

#define FLOAT_ORDERS(X, type, left, right) \
    ORDERS(X, s_cmp, type, left, right) \
    X(s_cmp_neq_##type, !((left) == (right))) \
    X(s_cmp_nlg_##type, !islessgreater(left, right)) \
    X(s_cmp_nlt_##type, !((left) < (right))) \
    X(s_cmp_nle_##type, !((left) <= (right))) \
    X(s_cmp_ngt_##type, !((left) > (right))) \
    X(s_cmp_nge_##type, !((left) >= (right))) \
    X(s_cmp_o_##type, !isunordered(left, right)) \
    X(s_cmp_u_##type, isunordered(left, right))

// X(name, SCC afterwards)
#define COMPARISONS(X) \
    ORDERS(X, s_cmp, u32, a, b) \
    ORDERS(X, s_cmp, i32, i, j) \
    ORDERS(X, s_cmpk, u32, a, (uint16_t)b) \
    ORDERS(X, s_cmpk, i32, i, (int16_t)b) \
    FLOAT_ORDERS(X, f32, x, y) \
    FLOAT_ORDERS(X, f16, from_half(a), from_half(b)) \
    X(s_cmp_eq_u64, p == q) \
    X(s_cmp_lg_u64, p != q) \
    X(s_bitcmp0_b32, !(a >> b % 32 & 1)) \
    X(s_bitcmp0_b64, !(p >> b % 64 & 1)) \
    X(s_bitcmp1_b32, a >> b % 32 & 1) \
    X(s_bitcmp1_b64, p >> b % 64 & 1)

// X(name, the new EXEC mask, the result). Each has a form for either size of wave.
#define MASKINGS(X) \
    X(s_and_saveexec, p & exec, exec) \
    X(s_or_saveexec, p | exec, exec) \
    X(s_xor_saveexec, p ^ exec, exec) \
    X(s_nand_saveexec, ~(p & exec), exec) \
    X(s_nor_saveexec, ~(p | exec), exec) \
    X(s_xnor_saveexec, ~(p ^ exec), exec) \
    X(s_and_not0_saveexec, ~p & exec, exec) \
    X(s_and_not1_saveexec, p & ~exec, exec) \
    X(s_or_not0_saveexec, ~p | exec, exec) \
    X(s_or_not1_saveexec, p | ~exec, exec) \
    X(s_and_not0_wrexec, ~p & exec, r) \
    X(s_and_not1_wrexec, p & ~exec, r)
// clang-format on

INLINE float add(float x, float y) { return x + y; }
INLINE float subtract(float x, float y) { return x - y; }
INLINE float multiply(float x, float y) { return x * y; }
INLINE bool overflows(uint64_t r) { return (int64_t)r != (int32_t)r; }
INLINE uint32_t half(const wave *w, float x) { return to_half(x, w->truncates_halves); }

INLINE uint64_t double_bits(uint32_t a) {
    uint64_t doubled = 0;
    for (int i = 0; i < 32; i++) doubled |= (uint64_t)(a >> i & 1) * 3 << 2 * i;
    return doubled;
}

#define SOURCES(first)                                                                             \
    __attribute__((unused)) const uint64_t p = read_scalar(w, &in->operands[first]),               \
                                           q = read_scalar(w, &in->operands[(first) + 1]);         \
    __attribute__((unused)) const uint32_t a = (uint32_t)p, b = (uint32_t)q,                       \
                                           c = (uint32_t)read_scalar(w, &in->operands[3]);         \
    __attribute__((unused)) const int32_t i = (int32_t)a, j = (int32_t)b;                          \
    __attribute__((unused)) const float x = float_of(a), y = float_of(b), z = float_of(c)

#define DEFINE_OPERATION(name, result, condition)                                                  \
    static void name(wave *w, const instruction *in) {                                             \
        SOURCES(1);                                                                                \
        __attribute__((unused)) const uint64_t old = read_scalar(w, &in->operands[0]);             \
        __attribute__((unused)) const bool scc = w->scc;                                           \
        const uint64_t r = BITS(result);                                                           \
        write_scalar(w, &in->operands[0], r);                                                      \
        w->scc = (condition);                                                                      \
    }

#define DEFINE_COMPARISON(name, condition)                                                         \
    static void name(wave *w, const instruction *in) {                                             \
        SOURCES(0);                                                                                \
        w->scc = (condition);                                                                      \
    }

// In a wave of 64, the forms for 32 bits change only the low half of EXEC.
#define DEFINE_MASKING(name, mask, result)                                                         \
    static void name(wave *w, const instruction *in) {                                             \
        const uint8_t n_words = in->operands[0].n_words;                                           \
        const operand masks = {SGPR, EXEC, .n_words = n_words};                                    \
        const uint64_t p = read_scalar(w, &in->operands[1]), exec = read_scalar(w, &masks);        \
        const uint64_t r = (mask)&low_bits(32U * n_words);                                         \
        write_scalar(w, &masks, r);                                                                \
        write_scalar(w, &in->operands[0], result);                                                 \
        w->scc = r != 0;                                                                           \
    }

// NOLINTBEGIN(bugprone-branch-clone,misc-redundant-expression): BITS repeats its argument
OPERATIONS(DEFINE_OPERATION)
COMPARISONS(DEFINE_COMPARISON)
MASKINGS(DEFINE_MASKING)
// NOLINTEND(bugprone-branch-clone,misc-redundant-expression)

#define ROW(name, ...) {#name, name},
#define MASKING_ROWS(name, ...) {#name "_b32", name}, {#name "_b64", name},

static const struct {
    const char *name;
    executor *run;
} rows[] = {OPERATIONS(ROW) COMPARISONS(ROW) MASKINGS(MASKING_ROWS)};

// An inline constant such as 0.5 has the operand's own format.
static void convert_constant(operand *o, const char *name) {
    const char *type = strrchr(name, '_');
    const double wide = float_of((uint32_t)o->value);
    if (strcmp(type, "_f16") == 0) o->value = to_half((float)wide, false);
    if (strstr(type, "64")) memcpy(&o->value, &wide, sizeof wide);
}

bool scalar_bind(instruction *in) {
    for (size_t i = 0; i < LENGTH_OF(rows) && in->name[0] == 's'; i++) {
        if (strcmp(rows[i].name, in->name) != 0) continue;
        for (operand *o = in->operands; o < in->operands + in->n_operands; o++)
            if (o->is_float) convert_constant(o, in->name);
        if (strstr(in->name, "exec_b64")) in->operands[0].n_words = 2; // even if it is `null`
        in->run = rows[i].run;
        in->unit = UNIT_SCALAR;
        return true;
    }
    return false;
}
