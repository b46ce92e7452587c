// vector.c: runs the rows of vector_table.c. It fetches the sources, applies the modifiers, and
// writes the active lanes.
//
// After binding, operand 0 is the result, 1 to 3 are the sources, and 4 is the carry.
#include "vector.h"
#include "report.h"

#include <stdio.h>

enum { N_SOURCES = 3, CARRY = 4 };

typedef struct pass {
    _Alignas(32) uint32_t at[PASS_LANES];
} pass;

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name
#define FOR_PASS(n) for (uint32_t n = 0; n < PASS_LANES; n++)

INLINE bool is_short(char type) {
    return type == TYPE_HALF || type == TYPE_HALF_BITS || type == TYPE_UNSIGNED ||
           type == TYPE_SIGNED;
}

INLINE bool is_plain(const operand *o) {
    return !is_short(o->type) && o->type != TYPE_MASK && !o->negated && !o->absolute;
}

// ---- Sources

// Returns an operand's words for the lanes from `first`. They may be in `spare`.
INLINE const uint32_t *fetch_words(wave *w, const operand *o, int first, pass *spare) {
    if (o->kind == VGPR) return vgpr(w, o->index) + first;
    const uint32_t word = (uint32_t)read_scalar(w, o);
    FOR_PASS(n) spare->at[n] = word;
    return spare->at;
}

static const uint32_t *fetch(wave *w, const operand *o, int first, pass *restrict out) {
    if (is_plain(o)) return fetch_words(w, o, first, out);
    if (o->type == TYPE_MASK) {
        const uint32_t mask = (uint32_t)(read_scalar(w, o) >> first);
        FOR_PASS(n) out->at[n] = mask >> n & 1;
        return out->at;
    }
    pass spare;
    const uint32_t *words = fetch_words(w, o, first, &spare);
    const uint32_t sign = is_short(o->type) ? 1U << 15 : 1U << 31, shift = o->is_high ? 16 : 0;
    const uint32_t kept = (sign - 1) | (o->absolute ? 0 : sign), flipped = o->negated ? sign : 0;
    FOR_PASS(n) out->at[n] = (words[n] >> shift & kept) ^ flipped;
    if (o->type == TYPE_HALF) FOR_PASS(n) out->at[n] = bits_of(from_half(out->at[n]));
    if (o->type == TYPE_SIGNED) FOR_PASS(n) out->at[n] = (uint32_t)signed_field(out->at[n], 16);
    return out->at;
}

// Moves the first source between lanes, and returns the lanes that are still to be written.
static uint32_t move_lanes(const dpp *d, const uint32_t *words, uint32_t active, int first,
                           pass *out) {
    const uint32_t valid = d->reads_inactive ? UINT32_MAX : active;
    uint32_t written = 0;
    FOR_PASS(n) {
        const uint32_t from =
            n / ROW_LANES * ROW_LANES + (uint32_t)d->from[n % ROW_LANES] % ROW_LANES;
        const bool is_valid = d->from[n % ROW_LANES] >= 0 && valid >> from & 1;
        const uint32_t is_chosen =
            d->rows >> ((uint32_t)first + n) / ROW_LANES & d->banks >> n / 4 % 4;
        out->at[n] = is_valid ? words[from] : 0;
        written |= (is_chosen & (is_valid | d->reads_zero)) << n;
    }
    return written & active;
}

// ---- Results

INLINE uint32_t active_lanes(const wave *w, int first) { return w->sgprs[EXEC + first / 32]; }

INLINE void write_words(uint32_t *restrict to, const pass *result, uint32_t lanes) {
    if (lanes == UINT32_MAX)
        FOR_PASS(n) to[n] = result->at[n];
    else
        FOR_PASS(n) {
            const uint32_t chosen = -(lanes >> n & 1);
            to[n] = (result->at[n] & chosen) | (to[n] & ~chosen);
        }
}

// A 16-bit result leaves the other half of its register alone.
static void write_result(wave *w, const operand *o, int first, pass *result, uint32_t lanes) {
    uint32_t *to = vgpr(w, o->index) + first;
    if (is_short(o->type) && o->is_high)
        FOR_PASS(n) result->at[n] = pair_of(to[n], result->at[n]);
    else if (is_short(o->type))
        FOR_PASS(n) result->at[n] = pair_of(result->at[n], to[n] >> 16);
    write_words(to, result, lanes);
}

static uint64_t to_mask(const pass *bits, uint32_t lanes, int first) {
    uint32_t mask = 0;
    FOR_PASS(n) mask |= bits->at[n] << n;
    return (uint64_t)(mask & lanes) << first;
}

static void finish_floats(const wave *w, const instruction *in, pass *restrict p) {
    if (in->scale != 0) FOR_PASS(n) p->at[n] = bits_of(float_of(p->at[n]) * in->scale);
    if (in->clamps) FOR_PASS(n) p->at[n] = bits_of(min_f(max_f(float_of(p->at[n]), 0), 1));
    if (in->operands[0].type != TYPE_HALF) return;
    if (w->truncates_halves)
        FOR_PASS(n) p->at[n] = to_half(float_of(p->at[n]), true);
    else
        FOR_PASS(n) p->at[n] = to_half(float_of(p->at[n]), false);
}

// ---- Executors

// Computes one pass, and returns the lanes to write.
static uint32_t compute(wave *w, const instruction *in, int first, pass *result, pass *carry) {
    const vector_row *row = in->row;
    pass spares[N_SOURCES], moved;
    const uint32_t *sources[N_SOURCES];
    uint32_t lanes = active_lanes(w, first);
    for (int i = 0; i < N_SOURCES; i++)
        sources[i] = fetch(w, &in->operands[1 + i], first, &spares[i]);
    if (in->dpp.is_used) {
        lanes = move_lanes(&in->dpp, sources[0], lanes, first, &moved);
        sources[0] = moved.at;
    }
    row->compute(result->at, sources[0], sources[1], sources[2], (uint32_t)first);
    if (carry) row->carry(carry->at, sources[0], sources[1], sources[2], (uint32_t)first);
    finish_floats(w, in, result);
    return lanes;
}

// Most instructions have only words and no modifiers.
static void run_plain(wave *w, const instruction *in) {
    const vector_row *row = in->row;
    const operand *o = in->operands;
    for (int first = 0; first < w->n_lanes; first += PASS_LANES) {
        pass spares[N_SOURCES], result;
        row->compute(result.at, fetch_words(w, &o[1], first, &spares[0]),
                     fetch_words(w, &o[2], first, &spares[1]),
                     fetch_words(w, &o[3], first, &spares[2]), (uint32_t)first);
        write_words(vgpr(w, o[0].index) + first, &result, active_lanes(w, first));
    }
}

// Both halves of a pair read their sources before either writes.
static void run_general(wave *w, const instruction *in) {
    for (int first = 0; first < w->n_lanes; first += PASS_LANES) {
        pass result, second;
        const uint32_t lanes = compute(w, in, first, &result, NULL);
        if (in->second) {
            compute(w, in->second, first, &second, NULL);
            write_result(w, &in->second->operands[0], first, &second, lanes);
        }
        write_result(w, &in->operands[0], first, &result, lanes);
    }
}

static void run_comparison(wave *w, const instruction *in) {
    uint64_t mask = 0;
    for (int first = 0; first < w->n_lanes; first += PASS_LANES) {
        pass result;
        const uint32_t lanes = compute(w, in, first, &result, NULL);
        mask |= to_mask(&result, lanes, first);
    }
    write_mask(w, in->operands[0].index, mask);
}

static void run_carrying(wave *w, const instruction *in) {
    uint64_t mask = 0;
    for (int first = 0; first < w->n_lanes; first += PASS_LANES) {
        pass result, carry;
        const uint32_t lanes = compute(w, in, first, &result, &carry);
        write_words(vgpr(w, in->operands[0].index) + first, &result, lanes);
        mask |= to_mask(&carry, lanes, first);
    }
    write_mask(w, in->operands[CARRY].index, mask);
}

// ---- Binding

INLINE bool is_vop3(const instruction *in) { return in->words[0] >> 26 == 0x35; }
INLINE bool is_vop3p(const instruction *in) { return in->words[0] >> 24 == 0xcc; }

// These fields of VOP3 and VOP3P have a bit for each source. In VOP3, op_sel has one for the
// result.
INLINE uint32_t op_sel(const instruction *in) { return in->words[0] >> 11 & 15; }
INLINE uint32_t neg_lo(const instruction *in) { return in->words[1] >> 29; }
INLINE uint32_t neg_hi(const instruction *in) { return in->words[0] >> 8 & 7; }
INLINE uint32_t op_sel_hi(const instruction *in) {
    return (in->words[1] >> 27 & 3) | (in->words[0] >> 12 & 4);
}

static const vector_row *find_row(const instruction *in) {
    char name[2 * sizeof in->name];
    int n = snprintf(name, sizeof in->name, "%s", in->name);
    if (starts_with(name, "v_cmpx_")) n = sprintf(name, "v_cmp_%s", in->name + strlen("v_cmpx_"));
    if (strstr(name, "_iu8")) n += sprintf(name + n, "_%u", neg_lo(in));
    if (in->clamps && !strstr(name, "_f32") && !strstr(name, "_f16")) sprintf(name + n, "_clamp");
    const vector_row *row = vector_find(name);
    if (row || !starts_with(name, "v_pk_")) return row;
    char *unpacked = name + strlen("v_p");
    *unpacked = 'v';
    return vector_find(unpacked);
}

// Puts the operands in their places, and adds those that the assembly leaves out.
static void arrange_operands(instruction *in, const vector_row *row) {
    operand given[MOST_OPERANDS];
    memcpy(given, in->operands, sizeof given);
    const operand *next = given, *end = given + in->n_operands;
    operand *o = in->operands;
    o[0] = starts_with(in->name, "v_cmpx_") ? (operand){SGPR, .index = EXEC} : *next++;
    o[0].type = row->types[0];
    if (row->carry) o[CARRY] = *next++;
    for (size_t i = 1; i <= N_SOURCES; i++) {
        if (i >= strlen(row->types)) {
            o[i] = (operand){VGPR, .type = TYPE_WORD}; // it is not used, and costs nothing to fetch
            continue;
        }
        const operand implicit =
            row->types[i] == TYPE_MASK ? (operand){SGPR, VCC, .n_words = 2} : o[0];
        o[i] = next < end ? *next++ : implicit;
        o[i].type = row->types[i];
    }
    if (next != end) fatal("unknown instruction, with an operand too many: %s", in->text);
}

// In VOP1, VOP2 and VOPC, the top bit of a register's number may select a half, and LLVM may not
// have seen it.
static void read_registers(instruction *in) {
    const uint32_t result = in->words[0] >> 17, second = in->words[0] >> 9;
    const uint32_t third = strstr(in->name, "fmamk") ? second : result;
    const uint32_t numbers[] = {result, in->words[in->dpp.is_used], second, third};
    for (int i = 0; i <= N_SOURCES; i++)
        if (in->operands[i].kind == VGPR) in->operands[i].index = numbers[i] % N_VGPRS;
}

// Finds which half of its register each 16-bit operand is in.
static void select_halves(instruction *in, int n_given) {
    operand *o = in->operands;
    const bool is_mix = starts_with(in->name, "v_fma_mix");
    for (int i = 0; i <= N_SOURCES; i++) {
        if (is_mix && i > 0 && op_sel_hi(in) >> (i - 1) & 1) o[i].type = TYPE_HALF;
        if (!is_short(o[i].type)) continue;
        if (is_vop3p(in)) {
            o[i].is_high = i > 0 ? op_sel(in) >> (i - 1) & 1 : strstr(in->name, "mixhi") != NULL;
        } else if (is_vop3(in)) {
            const bool is_result = i == 0 || (i >= n_given && o[0].type != TYPE_MASK);
            o[i].is_high = op_sel(in) >> (is_result ? 3 : i - 1) & 1;
        } else if (o[i].kind == VGPR) {
            o[i].is_high = o[i].index >= 128;
            o[i].index %= 128;
        }
    }
}

// LLVM prints only 16 bits of some literals, so they are taken from the encoding.
static void convert_constants(instruction *in) {
    enum { LITERAL = 255 };
    for (int i = 0; i < N_SOURCES; i++) {
        operand *o = &in->operands[1 + i];
        if (o->kind != CONSTANT) continue;
        if ((is_vop3(in) || is_vop3p(in)) && (in->words[1] >> 9 * i & 511) == LITERAL)
            o->value = in->words[2];
        else if (o->is_float && (o->type == TYPE_HALF || o->type == TYPE_HALF_BITS))
            o->value = to_half(float_of((uint32_t)o->value), false);
        else if (o->is_float && o->type == TYPE_HALF_PAIR)
            fatal("unknown instruction, with an inline pair of halves: %s", in->text);
    }
}

// A packed instruction runs as a pair of 16-bit ones.
static void split_packed(instruction *in) {
    instruction *high = allocate(sizeof *high);
    *high = *in;
    high->operands[0].is_high = true;
    for (int i = 0; i < N_SOURCES; i++) {
        if (!is_short(in->operands[1 + i].type)) continue;
        high->operands[1 + i].is_high = !is_vop3p(in) || op_sel_hi(in) >> i & 1;
        high->operands[1 + i].negated = is_vop3p(in) && neg_hi(in) >> i & 1;
        in->operands[1 + i].negated = is_vop3p(in) && neg_lo(in) >> i & 1;
    }
    in->second = high;
}

// Dot products have the fields of a packed instruction, but only their defaults are known here.
static bool has_unknown_fields(const instruction *in) {
    if (!starts_with(in->name, "v_dot")) return false;
    if (!is_vop3p(in)) return !is_plain(&in->operands[1]) || !is_plain(&in->operands[2]);
    return (op_sel(in) & 3) != 0 || (op_sel_hi(in) & 3) != 3 || neg_hi(in) ||
           (neg_lo(in) && !strstr(in->name, "_iu8"));
}

static executor *choose_executor(const instruction *in) {
    const vector_row *row = in->row;
    if (row->carry) return run_carrying;
    if (row->types[0] == TYPE_MASK) return run_comparison;
    bool is_simple = !in->second && !in->dpp.is_used && !in->clamps && in->scale == 0;
    for (int i = 0; i <= N_SOURCES; i++) is_simple &= is_plain(&in->operands[i]);
    return is_simple ? run_plain : run_general;
}

bool vector_bind(instruction *in) {
    const vector_row *row = in->name[0] == 'v' ? find_row(in) : NULL;
    if (!row) return false;
    const int n_given = in->n_operands;
    const bool is_packed = starts_with(in->name, "v_pk_");
    in->row = row;
    in->unit = UNIT_VECTOR;
    in->clamps &= row->types[0] == TYPE_FLOAT || row->types[0] == TYPE_HALF;
    arrange_operands(in, row);
    if (in->words[0] >> 31 == 0) read_registers(in);
    if (!is_packed || is_vop3p(in)) select_halves(in, n_given);
    convert_constants(in);
    if (is_packed) split_packed(in);
    in->run = choose_executor(in);
    return !has_unknown_fields(in);
}
