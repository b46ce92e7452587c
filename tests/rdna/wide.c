// wide.c: vector instructions on 64-bit integers. A new one is a row.
//
// In a row the sources are p, q and r. Those of 32 bits must be cast.
#include "wave.h"

// clang-format off
// X(name, the operand that is its first source, result)
#define OPERATIONS(X) \
    X(v_lshlrev_b64, 1, q << p % 64) \
    X(v_lshrrev_b64, 1, q >> p % 64) \
    X(v_ashrrev_i64, 1, (int64_t)q >> p % 64) \
    X(v_mad_u64_u32, 2, (uint64_t)(uint32_t)p * (uint32_t)q + r) \
    X(v_mad_i64_i32, 2, (uint64_t)((int64_t)(int32_t)p * (int32_t)q) + r)

#define ORDERS(X, type, left, right) \
    X(eq_##type, (left) == (right)) \
    X(ne_##type, (left) != (right)) \
    X(lt_##type, (left) < (right)) \
    X(le_##type, (left) <= (right)) \
    X(gt_##type, (left) > (right)) \
    X(ge_##type, (left) >= (right))

// X(name after v_cmp_ or v_cmpx_, condition)
#define COMPARISONS(X) ORDERS(X, u64, p, q) ORDERS(X, i64, (int64_t)p, (int64_t)q)
// clang-format on

// The multiply-adds also have a carry, which RADV never reads. It is poisoned.
#define DEFINE_OPERATION(name, first, result)                                                      \
    static void name(wave *w, const instruction *in) {                                             \
        const operand *o = in->operands;                                                           \
        uint32_t *low = vgpr(w, o[0].index), *high = vgpr(w, o[0].index + 1);                      \
        FOR_EACH_LANE(lane, read_mask(w, EXEC)) {                                                  \
            const uint64_t p = read_lane(w, &o[first], lane);                                      \
            const uint64_t q = read_lane(w, &o[(first) + 1], lane);                                \
            __attribute__((unused)) const uint64_t r = read_lane(w, &o[(first) + 2], lane);        \
            const uint64_t value = (uint64_t)(result);                                             \
            low[lane] = (uint32_t)value;                                                           \
            high[lane] = (uint32_t)(value >> 32);                                                  \
        }                                                                                          \
        if ((first) == 2) write_mask(w, o[1].index, UINT64_MAX);                                   \
    }

// v_cmpx_ names no destination, and writes EXEC.
#define DEFINE_COMPARISON(name, condition)                                                         \
    static void name(wave *w, const instruction *in) {                                             \
        const operand *sources = in->operands + in->n_operands - 2;                                \
        uint64_t mask = 0;                                                                         \
        FOR_EACH_LANE(lane, read_mask(w, EXEC)) {                                                  \
            const uint64_t p = read_lane(w, &sources[0], lane);                                    \
            const uint64_t q = read_lane(w, &sources[1], lane);                                    \
            mask |= (uint64_t)(condition) << lane;                                                 \
        }                                                                                          \
        write_mask(w, in->n_operands == 2 ? EXEC : in->operands[0].index, mask);                   \
    }

OPERATIONS(DEFINE_OPERATION)
COMPARISONS(DEFINE_COMPARISON)

#define OPERATION_ROW(name, ...) {#name, name},
#define COMPARISON_ROWS(name, ...) {"v_cmp_" #name, name}, {"v_cmpx_" #name, name},

static const struct {
    const char *name;
    executor *run;
} rows[] = {OPERATIONS(OPERATION_ROW) COMPARISONS(COMPARISON_ROWS)};

bool wide_bind(instruction *in) {
    // An inline float would be a double in some operands, and a float in others.
    for (int i = 0; i < in->n_operands; i++)
        if (in->operands[i].is_float) return false;
    for (size_t i = 0; i < LENGTH_OF(rows); i++) {
        if (strcmp(rows[i].name, in->name) != 0) continue;
        in->run = rows[i].run;
        in->unit = UNIT_VECTOR;
        return true;
    }
    return false;
}
