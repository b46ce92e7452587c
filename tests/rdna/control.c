// control.c: branches, barriers, waits and floating-point modes.
#include "races.h"
#include "report.h"
#include "wave.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// X(name, condition)
#define BRANCHES(X)                                                                                \
    X(s_branch, true)                                                                              \
    X(s_cbranch_scc0, !w->scc)                                                                     \
    X(s_cbranch_scc1, w->scc)                                                                      \
    X(s_cbranch_vccz, !read_mask(w, VCC))                                                          \
    X(s_cbranch_vccnz, read_mask(w, VCC))                                                          \
    X(s_cbranch_execz, !read_mask(w, EXEC))                                                        \
    X(s_cbranch_execnz, read_mask(w, EXEC))

#define DEFINE_BRANCH(name, condition)                                                             \
    static void name(wave *w, const instruction *in) {                                             \
        if (condition) w->pc += (uint64_t)(INT64_C(4) * (int16_t)in->words[0]);                    \
    }
BRANCHES(DEFINE_BRANCH)

void control_set_float_mode(const wave *w) {
#ifdef __x86_64__
    const unsigned flush = 0x8040; // MXCSR's flush-to-zero and denormals-are-zero
    _mm_setcsr((_mm_getcsr() & ~flush) | (w && !w->keeps_denormals ? flush : 0));
#else
    if (w) fatal("the emulator needs x86-64");
#endif
}

// Each mode has two bits for f32, and then two for f16.
static void set_rounding(wave *w, uint32_t mode) {
    const uint32_t f16_toward_zero = 3 << 2;
    if (mode != 0 && mode != f16_toward_zero) fatal("unknown rounding mode %u", mode);
    w->truncates_halves = mode == f16_toward_zero;
}

static void set_denormals(wave *w, uint32_t mode) {
    const uint32_t keep_f16 = 3 << 2, keep_all = 15;
    if (mode != keep_f16 && mode != keep_all) fatal("unknown denormal mode %u", mode);
    w->keeps_denormals = mode == keep_all;
}

void control_set_mode(wave *w, uint32_t mode) {
    set_rounding(w, mode & 15);
    set_denormals(w, mode >> 4 & 15);
}

static void round_mode(wave *w, const instruction *in) { set_rounding(w, in->words[0] & 15); }

static void denorm_mode(wave *w, const instruction *in) {
    set_denormals(w, in->words[0] & 15);
    control_set_float_mode(w);
}

static void barrier(wave *w, const instruction *in) {
    (void)in;
    w->state = WAVE_AT_BARRIER;
}

static void end_program(wave *w, const instruction *in) {
    (void)in;
    w->state = WAVE_ENDED;
}

// This is how RADV compiles an acquire at device scope.
static void invalidate_cache(wave *w, const instruction *in) {
    (void)w, (void)in;
    races_acquire();
}

// Every instruction completes at once, so there is never anything to wait for.
static void do_nothing(wave *w, const instruction *in) { (void)w, (void)in; }

#define BRANCH_ROW(name, condition) {#name, name, UNIT_SCALAR},

static const struct {
    const char *name;
    executor *run;
    unit unit;
} rows[] = {{"s_barrier", barrier, UNIT_WAIT},
            {"s_endpgm", end_program, UNIT_SCALAR},
            {"s_round_mode", round_mode, UNIT_SCALAR},
            {"s_denorm_mode", denorm_mode, UNIT_SCALAR},
            {"buffer_gl0_inv", do_nothing, UNIT_WAIT},
            {"buffer_gl1_inv", invalidate_cache, UNIT_WAIT},
            {"s_clause", do_nothing, UNIT_WAIT},
            {"s_delay_alu", do_nothing, UNIT_WAIT},
            {"s_nop", do_nothing, UNIT_WAIT},
            {"s_sendmsg", do_nothing, UNIT_WAIT},
            {"s_set_inst_prefetch_distance", do_nothing, UNIT_WAIT},
            {"s_setprio", do_nothing, UNIT_WAIT},
            {"s_waitcnt", do_nothing, UNIT_WAIT},
            {"s_waitcnt_depctr", do_nothing, UNIT_WAIT},
            {"s_waitcnt_lgkmcnt", do_nothing, UNIT_WAIT},
            {"s_waitcnt_vmcnt", do_nothing, UNIT_WAIT},
            {"s_waitcnt_vscnt", do_nothing, UNIT_WAIT},
            {"v_nop", do_nothing, UNIT_WAIT},
            BRANCHES(BRANCH_ROW)};

bool control_bind(instruction *in) {
    for (size_t i = 0; i < LENGTH_OF(rows); i++) {
        if (strcmp(rows[i].name, in->name) != 0) continue;
        in->run = rows[i].run;
        in->unit = rows[i].unit;
        return true;
    }
    return false;
}
