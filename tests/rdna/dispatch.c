// dispatch.c: runs workgroups one after another, and the waves of each from barrier to barrier.
#include "dispatch.h"
#include "decode.h"
#include "memory.h"
#include "report.h"

#include <stdlib.h>

enum { MOST_WAVES = 32, MOST_INSTRUCTIONS = 1 << 28 };

static wave waves[MOST_WAVES];

static void start_wave(wave *w, const dispatch *d, const uint32_t id[3], const uint32_t size[3]) {
    const uint32_t n_threads = size[0] * size[1] * size[2], n_lanes = (uint32_t)d->n_lanes;
    w->index = (int)(w - waves);
    w->n_lanes = d->n_lanes;
    w->state = WAVE_RUNNING;
    w->pc = memory_canonical(d->code);
    w->instruction = NULL;
    memcpy(w->workgroup, id, sizeof w->workgroup);
    control_set_mode(w, d->mode);

    memset(w->sgprs, 0xff, sizeof w->sgprs);
    memcpy(w->sgprs, d->arguments, d->n_arguments * sizeof *w->sgprs);
    uint32_t *next = w->sgprs + d->n_arguments;
    for (int axis = 0; axis < 3; axis++)
        if (d->takes_workgroup[axis]) *next++ = id[axis];
    if (d->takes_wave_index) *next = (n_threads + n_lanes - 1) / n_lanes | (uint32_t)w->index << 20;
    w->sgprs[EXEC + 1] = 0;
    write_mask(w, EXEC, low_bits(min_u(n_threads - (uint32_t)w->index * n_lanes, n_lanes)));

    // Register 0 has the thread's coordinates, in ten bits each.
    for (uint32_t lane = 0; lane < n_lanes; lane++) {
        const uint32_t thread = (uint32_t)w->index * n_lanes + lane, row = thread / size[0];
        w->vgprs[lane] = thread % size[0] | row % size[1] << 10 | row / size[1] << 20;
    }
}

INLINE const instruction *fetch(wave *w, region *program) {
    const uint64_t offset = w->pc - program->address;
    if (offset >= program->size) fatal("a wave has left its program");
    const instruction **known = &program->code[offset / 4];
    if (!*known) {
        w->instruction = NULL;
        *known = decode(program->host + offset, program->size - offset, w->n_lanes);
    }
    return *known;
}

INLINE void step(wave *w, region *program) {
    const instruction *in = w->instruction = fetch(w, program);
    w->pc += (uint64_t)in->size;
    counted.instructions[in->unit]++;
    in->run(w, in);
}

// Runs a wave until it ends or comes to a barrier.
static void run_turn(wave *w, region *program) {
    races_begin_turn();
    report_set_wave(w);
    control_set_float_mode(w);
    w->state = WAVE_RUNNING;
    for (int n = 0; w->state == WAVE_RUNNING; n++) {
        if (n == MOST_INSTRUCTIONS) fatal("a wave is in an endless loop");
        step(w, program);
    }
}

// Returns whether any wave is at a barrier. Then all must be at the same one. Their EXEC masks say
// nothing, since RADV moves changes of the mask across barriers.
static bool check_barrier(int n_waves) {
    const wave *waiting = waves, *end = waves + n_waves;
    while (waiting < end && waiting->state != WAVE_AT_BARRIER) waiting++;
    if (waiting == end) return false;
    report_set_wave(waiting);
    for (const wave *w = waves; w < end; w++) {
        if (w->state == WAVE_ENDED)
            report("divergent barrier: wave %d has ended", w->index);
        else if (w->pc != waiting->pc)
            report("divergent barrier: wave %d waits at another", w->index);
    }
    return true;
}

static void run_workgroup(const dispatch *d, region *program, const uint32_t id[3]) {
    uint32_t size[3];
    for (int axis = 0; axis < 3; axis++)
        size[axis] = id[axis] + 1 == d->end[axis] ? d->last_size[axis] : d->size[axis];
    const uint32_t n_threads = size[0] * size[1] * size[2];
    const int n_waves = ((int)n_threads + d->n_lanes - 1) / d->n_lanes;
    if (n_waves < 1 || n_waves > MOST_WAVES) fatal("a workgroup has %u threads", n_threads);
    races_begin_workgroup();
    memory_open_shared(d->shared_bytes);
    for (int i = 0; i < n_waves; i++) start_wave(&waves[i], d, id, size);
    for (;; counted.workgroup_barriers++) {
        races_begin_phase();
        for (int i = 0; i < n_waves; i++)
            if (waves[i].state != WAVE_ENDED) run_turn(&waves[i], program);
        if (!check_barrier(n_waves)) return;
    }
}

// RDNA_ONLY leaves out the shaders whose names do not begin with it.
static bool is_wanted(const dispatch *d) {
    const char *only = getenv("RDNA_ONLY");
    return d->is_driver || !only || starts_with(d->name, only);
}

void dispatch_run(const dispatch *d) {
    if (!is_wanted(d)) return;
    region *program = memory_mapping(d->code, 4);
    if (!program->code) program->code = reserve(program->size / 4 * sizeof(void *));
    report_set_shader(d->name);
    races_begin_dispatch(d->name);
    memory_trust(d->is_driver);
    uint32_t id[3];
    for (id[2] = d->first[2]; id[2] < d->end[2]; id[2]++)
        for (id[1] = d->first[1]; id[1] < d->end[1]; id[1]++)
            for (id[0] = d->first[0]; id[0] < d->end[0]; id[0]++) run_workgroup(d, program, id);
    control_set_float_mode(NULL);
    report_set_wave(NULL);
    report_set_shader(NULL);
    for (int axis = 0; axis < 3; axis++) counted.grid[axis] = d->end[axis] - d->first[axis];
    counted.n_lanes = d->n_lanes;
    counts_finish(d->name);
}
