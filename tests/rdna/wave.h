// wave.h: a wave's registers, and a decoded instruction.
#ifndef RDNA_WAVE_H
#define RDNA_WAVE_H

#include "number.h"

// A wave of 64 runs most vector instructions as two passes of 32 lanes, as the hardware does.
enum { PASS_LANES = 32, MOST_LANES = 64, N_VGPRS = 256, MOST_OPERANDS = 6, ROW_LANES = 16 };

// What is written to `null` goes to a spare pair of registers.
enum { VCC = 106, M0 = 125, EXEC = 126, DISCARDED = 128, N_SGPRS = 130 };

typedef enum wave_state { WAVE_RUNNING, WAVE_AT_BARRIER, WAVE_ENDED } wave_state;

typedef struct instruction instruction;

typedef struct wave {
    _Alignas(64) uint32_t vgprs[N_VGPRS * MOST_LANES]; // register by register, n_lanes apart
    uint32_t sgprs[N_SGPRS];
    bool scc;
    bool truncates_halves; // the rounding mode of f16 results
    bool keeps_denormals;  // of f32
    int n_lanes, index;
    uint32_t workgroup[3];
    wave_state state;
    uint64_t pc;                    // the address of the next instruction
    const instruction *instruction; // the one that is running
} wave;

typedef enum operand_kind { CONSTANT, SGPR, VGPR, SCC, OFF } operand_kind;

typedef struct operand {
    operand_kind kind;
    uint16_t index;
    uint8_t n_words;
    char type; // of a vector instruction's operand; see vector.h
    bool negated, absolute;
    bool is_high;  // a 16-bit operand is in bits 16 to 31
    bool is_float; // an inline constant such as 0.5, whose bits depend on the operand's type
    uint64_t value;
} operand;

// Data-parallel primitives (DPP): the first source comes from another lane of the same row.
typedef struct dpp {
    bool is_used;
    bool reads_zero;        // a lane with no valid source reads 0; otherwise it is not written
    bool reads_inactive;    // inactive lanes are valid sources
    int8_t from[ROW_LANES]; // -1: none
    uint8_t rows, banks;    // masks of the rows and the groups of four lanes that are written
} dpp;

// The columns that instructions are counted in.
typedef enum unit {
    UNIT_VECTOR,
    UNIT_MATRIX,
    UNIT_SCALAR,
    UNIT_LOAD,
    UNIT_STORE,
    UNIT_SHARED,
    UNIT_WAIT,
    N_UNITS
} unit;

typedef void executor(wave *w, const instruction *in);

struct instruction {
    executor *run;
    const void *row; // in its family's table
    unit unit;
    int size; // in bytes
    int n_operands;
    operand operands[MOST_OPERANDS];
    instruction *second; // the other half of a dual-issue (VOPD) pair
    int32_t offsets[2];
    bool clamps;
    float scale; // the output modifier; 0: none
    dpp dpp;
    uint32_t words[3];
    char name[40];
    char *text;
};

INLINE uint32_t *vgpr(wave *w, int index) { return w->vgprs + (size_t)index * (size_t)w->n_lanes; }

INLINE uint64_t all_lanes(const wave *w) { return low_bits((uint32_t)w->n_lanes); }

// A mask has a bit for each lane, in one register or two.
INLINE uint64_t read_mask(const wave *w, int index) {
    return (w->sgprs[index] | (uint64_t)w->sgprs[index + 1] << 32) & all_lanes(w);
}

INLINE void write_mask(wave *w, int index, uint64_t mask) {
    w->sgprs[index] = (uint32_t)mask;
    if (w->n_lanes > 32) w->sgprs[index + 1] = (uint32_t)(mask >> 32);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define FOR_EACH_LANE(lane, mask)                                                                  \
    for (uint64_t left = (mask), lane; left && (lane = (uint64_t)__builtin_ctzll(left), true);     \
         left &= left - 1)
// NOLINTEND(bugprone-macro-parentheses)

// Reads an operand that is not a vector register.
INLINE uint64_t read_scalar(const wave *w, const operand *o) {
    if (o->kind != SGPR) return o->kind == SCC ? w->scc : o->value;
    return w->sgprs[o->index] | (o->n_words > 1 ? (uint64_t)w->sgprs[o->index + 1] << 32 : 0);
}

INLINE void write_scalar(wave *w, const operand *o, uint64_t value) {
    w->sgprs[o->index] = (uint32_t)value;
    if (o->n_words > 1) w->sgprs[o->index + 1] = (uint32_t)(value >> 32);
}

// Reads an operand of any kind, of one word or two, as one lane sees it.
INLINE uint64_t read_lane(wave *w, const operand *o, uint64_t lane) {
    if (o->kind != VGPR) return read_scalar(w, o);
    uint64_t high = o->n_words > 1 ? vgpr(w, o->index + 1)[lane] : 0;
    return vgpr(w, o->index)[lane] | high << 32;
}

INLINE bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

// Each family looks a parsed instruction up in its table and, if it is there, sets `run`, `row` and
// `unit`, and returns true.
bool control_bind(instruction *in);
bool scalar_bind(instruction *in);
bool vector_bind(instruction *in);
bool wide_bind(instruction *in);
bool cross_lane_bind(instruction *in);
bool matrix_bind(instruction *in);
bool access_bind(instruction *in);

// Makes the CPU treat denormals as the wave does. With NULL, it restores the CPU's own way.
void control_set_float_mode(const wave *w);

// Sets a wave's rounding and denormal modes from the eight bits of the MODE register.
void control_set_mode(wave *w, uint32_t mode);

#endif
