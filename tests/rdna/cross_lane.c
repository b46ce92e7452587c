// cross_lane.c: instructions that move words between lanes, or between a lane and a scalar
// register. DPP is in vector.c.
#include "report.h"
#include "wave.h"

static uint32_t *lanes_of(wave *w, const instruction *in, int index) {
    return vgpr(w, in->operands[index].index);
}

static uint64_t chosen_lane(const wave *w, const instruction *in) {
    return read_scalar(w, &in->operands[2]) % (uint64_t)w->n_lanes;
}

static void read_first_lane(wave *w, const instruction *in) {
    const int lane = max_i(trailing_zeros(read_mask(w, EXEC)), 0);
    write_scalar(w, &in->operands[0], lanes_of(w, in, 1)[lane]);
}

static void read_one_lane(wave *w, const instruction *in) {
    write_scalar(w, &in->operands[0], lanes_of(w, in, 1)[chosen_lane(w, in)]);
}

static void write_one_lane(wave *w, const instruction *in) {
    lanes_of(w, in, 0)[chosen_lane(w, in)] = (uint32_t)read_scalar(w, &in->operands[1]);
}

static void swap(wave *w, const instruction *in) {
    uint32_t *a = lanes_of(w, in, 0), *b = lanes_of(w, in, 1);
    FOR_EACH_LANE(lane, read_mask(w, EXEC)) {
        const uint32_t kept = a[lane];
        a[lane] = b[lane];
        b[lane] = kept;
    }
}

// ---- Shuffles. Each says which lane another one reads.

typedef uint64_t lane_finder(wave *w, const instruction *in, uint64_t lane);

typedef struct inactive_rule {
    bool is_read;    // an inactive lane is read like any other
    bool reads_zero; // otherwise its reader gets 0, or else is not written
} inactive_rule;

INLINE void shuffle(wave *w, const instruction *in, int source, lane_finder *find,
                    inactive_rule rule) {
    const uint64_t active = read_mask(w, EXEC);
    uint32_t before[MOST_LANES], *to = lanes_of(w, in, 0);
    memcpy(before, lanes_of(w, in, source), (size_t)w->n_lanes * sizeof *before);
    FOR_EACH_LANE(lane, active) {
        const uint64_t from = find(w, in, lane);
        if (rule.is_read || active >> from & 1)
            to[lane] = before[from];
        else if (rule.reads_zero)
            to[lane] = 0;
    }
}

static uint64_t lane_in_row(wave *w, const instruction *in, uint64_t lane) {
    const uint64_t selectors = read_scalar(w, &in->operands[2 + lane % ROW_LANES / 8]);
    return lane / ROW_LANES * ROW_LANES + (selectors >> lane % 8 * 4 & 15);
}

static uint64_t lane_in_other_row(wave *w, const instruction *in, uint64_t lane) {
    return lane_in_row(w, in, lane) ^ ROW_LANES;
}

static uint64_t lane_in_other_half(wave *w, const instruction *in, uint64_t lane) {
    (void)in;
    return (lane ^ 32) % (uint64_t)w->n_lanes;
}

// A wave of 64 permutes each half by itself.
static uint64_t addressed_lane(wave *w, const instruction *in, uint64_t lane) {
    return (lane & 32) | (lanes_of(w, in, 1)[lane] + (uint32_t)in->offsets[0]) / 4 % 32;
}

// The pattern is a rotation, a permutation of each four lanes, or masks to AND, OR and XOR with.
static uint64_t swizzled_lane(wave *w, const instruction *in, uint64_t lane) {
    (void)w;
    const uint64_t pattern = in->words[0] & 0xffff;
    if (pattern >= 0xe000) fatal("unknown instruction, with the FFT swizzle: %s", in->text);
    if (pattern >= 0xc000) {
        const uint64_t kept = 32 | (pattern & 31), step = pattern >> 5 & 31;
        return (lane & kept) | ((pattern >> 10 & 1 ? lane - step : lane + step) & 63 & ~kept);
    }
    if (pattern >= 0x8000) return lane / 4 * 4 + (pattern >> lane % 4 * 2 & 3);
    return (lane & 32) | (((lane & pattern) | pattern >> 5) ^ pattern >> 10) % 32;
}

// The op_sel field holds these two flags.
static inactive_rule rule_of(const instruction *in) {
    return (inactive_rule){in->words[0] >> 11 & 1, in->words[0] >> 12 & 1};
}

static void permute_row(wave *w, const instruction *in) {
    shuffle(w, in, 1, lane_in_row, rule_of(in));
}

static void permute_other_row(wave *w, const instruction *in) {
    shuffle(w, in, 1, lane_in_other_row, rule_of(in));
}

static void swap_halves(wave *w, const instruction *in) {
    if (w->n_lanes == 64) shuffle(w, in, 1, lane_in_other_half, (inactive_rule){.is_read = true});
}

static void permute_backward(wave *w, const instruction *in) {
    shuffle(w, in, 2, addressed_lane, (inactive_rule){.reads_zero = true});
}

static void swizzle(wave *w, const instruction *in) {
    shuffle(w, in, 1, swizzled_lane, (inactive_rule){.reads_zero = true});
}

static const struct {
    const char *name;
    executor *run;
    unit unit;
} rows[] = {
    {"v_readfirstlane_b32", read_first_lane, UNIT_VECTOR},
    {"v_readlane_b32", read_one_lane, UNIT_VECTOR},
    {"v_writelane_b32", write_one_lane, UNIT_VECTOR},
    {"v_swap_b32", swap, UNIT_VECTOR},
    {"v_permlane16_b32", permute_row, UNIT_VECTOR},
    {"v_permlanex16_b32", permute_other_row, UNIT_VECTOR},
    {"v_permlane64_b32", swap_halves, UNIT_VECTOR},
    {"ds_bpermute_b32", permute_backward, UNIT_SHARED},
    {"ds_swizzle_b32", swizzle, UNIT_SHARED},
};

bool cross_lane_bind(instruction *in) {
    for (size_t i = 0; i < LENGTH_OF(rows); i++) {
        if (strcmp(rows[i].name, in->name) != 0) continue;
        in->run = rows[i].run;
        in->unit = rows[i].unit;
        return true;
    }
    return false;
}
