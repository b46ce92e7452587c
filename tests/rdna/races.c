// races.c: the clock, and the checks against the shadows.
#include "races.h"
#include "report.h"

// Cells are checked a group at a time, so a shadow has room for one group more.
enum { GROUP = 8, SHARED_CELLS = MOST_SHARED_BYTES / CELL_BYTES + GROUP, N_RECENT = 256 };

// A comparison of two groups gives -1 where it holds, and 0 elsewhere.
typedef stamp group __attribute__((vector_size(GROUP * sizeof(stamp)), aligned(sizeof(stamp))));

// The first stamp of each thing that is in progress.
typedef struct moment {
    stamp barrier, dispatch, workgroup, phase, turn;
    stamp others_end; // stamps from `barrier` to here are of unordered workgroups
} moment;

static moment starts = {1, 1, 1, 1, 1, 1};
static bool has_ticket; // of the workgroup

// The latest dispatches, to name the other side of a race.
static struct {
    stamp start;
    const char *name;
} recent[N_RECENT];
static uint32_t n_dispatches;

static stamp shared_stamps[N_ACCESSES][SHARED_CELLS];
static shadow shared = {{shared_stamps[0], shared_stamps[1], shared_stamps[2]}, false};

static const char *const nouns[N_ACCESSES] = {"a read", "a write", "an atomic"};

static size_t shadow_bytes(uint64_t n_bytes) {
    return (n_bytes / CELL_BYTES + 1 + GROUP) * sizeof(stamp);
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
    has_ticket = false;
}

void races_begin_phase(void) { starts.phase = starts.turn + 1; }

void races_begin_turn(void) {
    if (++starts.turn == INT32_MAX) fatal("the race detector's clock has run out");
}

void races_take_ticket(void) { has_ticket = true; }

void races_acquire(void) {
    if (has_ticket) starts.others_end = starts.dispatch;
}

// ---- The checks

// A macro, since it serves both a stamp and a group. Other workgroups have other shared memory.
#define IS_UNORDERED(stamps, is_global)                                                            \
    ((((stamps) >= now.phase) & ((stamps) < now.turn)) |                                           \
     (((stamps) >= now.barrier) & ((stamps) < now.others_end) & -(stamp)(is_global)))

// Records accesses, and returns whether any is faulty. An unordered stamp of the same kind is kept,
// since whatever would race with the new one later races with that one too.
INLINE bool touch(shadow *s, const span *spans, int n_spans, access_kind kind, bool is_global) {
    const moment now = starts;
    const shadow kept = *s;
    const group indices = {0, 1, 2, 3, 4, 5, 6, 7};
    group faults = {0};
    for (const span *range = spans; range < spans + n_spans; range++) {
        const size_t end = (range->end + CELL_BYTES - 1) / CELL_BYTES;
        for (size_t at = range->first / CELL_BYTES; at < end; at += GROUP) {
            const group inside = indices < (stamp)(end - at);
            const group writes = *(group *)(kept.stamps[ACCESS_WRITE] + at);
            group found = IS_UNORDERED(writes, is_global);
            if (kind != ACCESS_WRITE && !is_global) found |= writes < now.workgroup;
            if (kind != ACCESS_READ)
                found |= IS_UNORDERED(*(group *)(kept.stamps[ACCESS_READ] + at), is_global);
            if (kind != ACCESS_ATOMIC && kept.has_atomics)
                found |= IS_UNORDERED(*(group *)(kept.stamps[ACCESS_ATOMIC] + at), is_global);
            faults |= found & inside;
            group *own = (group *)(kept.stamps[kind] + at);
            const group replaced = inside & ~IS_UNORDERED(*own, is_global);
            *own = (*own & ~replaced) | (now.turn & replaced);
        }
    }
    s->has_atomics |= kind == ACCESS_ATOMIC;
    stamp any = 0;
    for (int i = 0; i < GROUP; i++) any |= faults[i];
    return any;
}

typedef struct race {
    size_t offset;
    access_kind rival; // N_ACCESSES: there is no race
    stamp stamp;
} race;

static race find_race(const shadow *s, span range, access_kind kind, bool is_global) {
    const moment now = starts;
    for (size_t at = range.first; at < range.end; at++) {
        for (access_kind rival = ACCESS_READ; rival < N_ACCESSES; rival++) {
            const stamp other = s->stamps[rival][at / CELL_BYTES];
            if ((rival != kind || kind == ACCESS_WRITE) && IS_UNORDERED(other, is_global))
                return (race){at, rival, other};
        }
    }
    return (race){.rival = N_ACCESSES};
}

static const char *dispatch_at(stamp when) {
    for (uint32_t back = 1; back <= N_RECENT && back <= n_dispatches; back++)
        if (recent[(n_dispatches - back) % N_RECENT].start <= when)
            return recent[(n_dispatches - back) % N_RECENT].name;
    return "an earlier dispatch";
}

void races_check_global(shadow *s, span range, access_kind kind, int buffer) {
    // A constant kind lets the compiler simplify the usual case.
    if (kind == ACCESS_READ ? !touch(s, &range, 1, ACCESS_READ, true)
                            : !touch(s, &range, 1, kind, true))
        return;
    const race r = find_race(s, range, kind, true);
    if (r.rival == N_ACCESSES) fatal("a race has no other side");
    if (r.stamp < starts.dispatch)
        report("missing barrier between dispatches: %s at %zu in buffer %d, after %s by %s",
               nouns[kind], r.offset, buffer, nouns[r.rival], dispatch_at(r.stamp));
    else
        report("race in global memory: %s at %zu in buffer %d, and %s by another %s", nouns[kind],
               r.offset, buffer, nouns[r.rival], r.stamp < starts.workgroup ? "workgroup" : "wave");
}

void races_check_shared(const span *spans, int n, access_kind kind) {
    if (kind == ACCESS_READ ? !touch(&shared, spans, n, ACCESS_READ, false)
                            : !touch(&shared, spans, n, kind, false))
        return;
    for (const span *range = spans; range < spans + n; range++) {
        const race r = find_race(&shared, *range, kind, false);
        if (r.rival != N_ACCESSES)
            report("race in shared memory: %s at %zu, and %s by another wave", nouns[kind],
                   r.offset, nouns[r.rival]);
        for (size_t at = range->first; at < range->end; at++)
            if (shared_stamps[ACCESS_WRITE][at / CELL_BYTES] < starts.workgroup)
                report("read of unwritten shared memory, at %zu", at);
    }
}
