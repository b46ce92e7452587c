// races.c: the clock, and the checks against the shadows.
#include "races.h"
#include "report.h"

enum { SHARED_CELLS = 65536 / CELL_BYTES, N_RECENT = 256 };

// The first stamp of each thing that is in progress.
static struct {
    uint32_t barrier, dispatch, workgroup, phase, turn;
    uint32_t others_end; // stamps from `barrier` to here are of unordered workgroups
} starts = {1, 1, 1, 1, 1, 1};

// The latest dispatches, to name the other side of a race.
static struct {
    uint32_t start;
    const char *name;
} recent[N_RECENT];
static uint32_t n_dispatches;

static uint32_t shared_stamps[N_ACCESSES][SHARED_CELLS];
static shadow shared = {{shared_stamps[0], shared_stamps[1], shared_stamps[2]}, false};

static const char *const nouns[N_ACCESSES] = {"a read", "a write", "an atomic"};

static size_t shadow_bytes(uint64_t n_bytes) {
    return (n_bytes / CELL_BYTES + 1) * sizeof(uint32_t);
}

void shadow_open(shadow *s, uint64_t n_bytes) {
    for (int i = 0; i < N_ACCESSES; i++) s->stamps[i] = reserve(shadow_bytes(n_bytes));
}

void shadow_close(shadow *s, uint64_t n_bytes) {
    for (int i = 0; i < N_ACCESSES; i++) unreserve(s->stamps[i], shadow_bytes(n_bytes));
}

// ---- The clock

void races_pass_barrier(void) { starts.barrier = starts.turn + 1; }

void races_begin_dispatch(const char *name) {
    starts.dispatch = starts.turn + 1;
    recent[n_dispatches % N_RECENT].start = starts.dispatch;
    recent[n_dispatches++ % N_RECENT].name = name;
}

void races_begin_workgroup(void) {
    starts.workgroup = starts.others_end = starts.turn + 1;
    shared.has_atomics = false;
}

void races_begin_phase(void) { starts.phase = starts.turn + 1; }

void races_begin_turn(void) {
    if (++starts.turn == UINT32_MAX) fatal("the race detector's clock has run out");
}

void races_acquire(void) { starts.others_end = starts.dispatch; }

// ---- The checks

// The two ranges of stamps that are unordered with the running wave.
typedef struct window {
    uint32_t others, n_others, waves, n_waves, now;
} window;

INLINE window window_of(bool is_global) {
    return (window){starts.barrier, is_global ? starts.others_end - starts.barrier : 0,
                    starts.phase, starts.turn - starts.phase, starts.turn};
}

INLINE uint32_t is_unordered(window w, uint32_t stamp) {
    return (stamp - w.others < w.n_others) | (stamp - w.waves < w.n_waves);
}

INLINE uint32_t any_unordered(window w, const uint32_t *stamps, size_t n) {
    uint32_t found = 0;
    for (size_t i = 0; i < n; i++) found |= is_unordered(w, stamps[i]);
    return found;
}

// Records an access to `n` cells, and returns whether it races. An unordered stamp of the same kind
// is kept, since any later access that would race with the new one races with it too.
INLINE bool touch(shadow *s, window w, size_t first, size_t n, access_kind kind) {
    uint32_t found = any_unordered(w, s->stamps[ACCESS_WRITE] + first, n);
    if (kind != ACCESS_READ) found |= any_unordered(w, s->stamps[ACCESS_READ] + first, n);
    if (kind == ACCESS_ATOMIC)
        s->has_atomics = true;
    else if (s->has_atomics)
        found |= any_unordered(w, s->stamps[ACCESS_ATOMIC] + first, n);
    uint32_t *own = s->stamps[kind] + first;
    for (size_t i = 0; i < n; i++) own[i] = is_unordered(w, own[i]) ? own[i] : w.now;
    return found;
}

// Finds the access that another one races with, and returns its stamp.
static uint32_t find_rival(const shadow *s, window w, size_t first, size_t n, access_kind kind,
                           access_kind *rival) {
    for (*rival = ACCESS_READ; *rival < N_ACCESSES; ++*rival)
        for (size_t i = first; i < first + n && (*rival != kind || kind == ACCESS_WRITE); i++)
            if (is_unordered(w, s->stamps[*rival][i])) return s->stamps[*rival][i];
    fatal("a race has no other side");
}

static const char *dispatch_at(uint32_t stamp) {
    for (uint32_t back = 1; back <= N_RECENT && back <= n_dispatches; back++)
        if (recent[(n_dispatches - back) % N_RECENT].start <= stamp)
            return recent[(n_dispatches - back) % N_RECENT].name;
    return "an earlier dispatch";
}

void races_check_global(shadow *s, uint64_t offset, uint64_t size, access_kind kind, int buffer) {
    const window w = window_of(true);
    const size_t first = offset / CELL_BYTES, n = (offset + size - 1) / CELL_BYTES + 1 - first;
    if (!touch(s, w, first, n, kind)) return;
    access_kind rival;
    const uint32_t stamp = find_rival(s, w, first, n, kind, &rival);
    if (stamp < starts.dispatch)
        report("missing barrier between dispatches: %s at %zu in buffer %d, after %s by %s",
               nouns[kind], (size_t)offset, buffer, nouns[rival], dispatch_at(stamp));
    else
        report("race in global memory: %s at %zu in buffer %d, and %s by another %s", nouns[kind],
               (size_t)offset, buffer, nouns[rival],
               stamp < starts.workgroup ? "workgroup" : "wave");
}

INLINE void check_shared_cells(window w, uint32_t offset, size_t n, access_kind kind) {
    const size_t first = offset / CELL_BYTES;
    uint32_t is_unwritten = 0;
    for (size_t i = first; i < first + n && kind != ACCESS_WRITE; i++)
        is_unwritten |= shared_stamps[ACCESS_WRITE][i] < starts.workgroup;
    if (is_unwritten) report("read of unwritten shared memory, at %u", offset);
    if (!touch(&shared, w, first, n, kind)) return;
    access_kind rival;
    find_rival(&shared, w, first, n, kind, &rival);
    report("race in shared memory: %s at %u, and %s by another wave", nouns[kind], offset,
           nouns[rival]);
}

// Constant sizes let the compiler check an access in a few vector instructions.
void races_check_shared(const uint32_t *offsets, int n, uint32_t size, access_kind kind) {
    const window w = window_of(false);
    for (int i = 0; i < n; i++) {
        if (size == 16)
            check_shared_cells(w, offsets[i], 16 / CELL_BYTES, kind);
        else if (size == 8)
            check_shared_cells(w, offsets[i], 8 / CELL_BYTES, kind);
        else if (size == 4)
            check_shared_cells(w, offsets[i], 4 / CELL_BYTES, kind);
        else
            check_shared_cells(w, offsets[i], (size + 1) / CELL_BYTES, kind);
    }
}
