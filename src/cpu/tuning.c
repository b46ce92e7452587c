// tuning.c: what the CPU device takes from the machine: its tier, its threads and its speed.
#include "cpu/cpu.h"
#include "os/os.h"

#include <stdatomic.h>
#include <time.h>

static bool tuning_find_mode(const char *name, numa_mode *mode, infer_error *err) {
    static const char names[][12] = {"distribute", "isolate", "numactl"};
    for (*mode = NUMA_DISTRIBUTE; *mode <= NUMA_NUMACTL; ++*mode)
        if (!name || strcmp(name, names[*mode]) == 0) return true;
    return FAIL(err, INFER_ERROR_ARGUMENT,
                "numa is '%.40s'; it must be distribute, isolate or numactl", name);
}

bool cpu_configure(cpu_config *config, cpu_options options, const logger *log, infer_error *err) {
    int most = max_int(options.n_threads, options.n_threads_batch);
    if (min_int(options.n_threads, options.n_threads_batch) < 0 || most > POOL_MAX_THREADS)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "n_threads is %d and n_threads_batch is %d; each must be from 0 to %d",
                    options.n_threads, options.n_threads_batch, POOL_MAX_THREADS);
    numa_mode mode = NUMA_DISTRIBUTE;
    config->kernels = kernels_find(options.isa, err);
    if (!config->kernels || !tuning_find_mode(options.numa, &mode, err)) return false;
    topology t;
    topology_read(&t, machine_affinity(), "");
    thread_layout_choose(&config->thread_layout, &t, options.n_threads, options.n_threads_batch,
                         mode);
    config->n_threads = config->thread_layout.n_threads;
    config->n_threads_batch = config->thread_layout.n_threads_batch;
    if (most > config->thread_layout.n_cpus)
        log_line(log, INFER_LOG_WARNING, "%d threads will be slow on the %g CPUs that are allowed",
                 most, fmin(t.quota, t.n_cpus));
    return true;
}

enum { TRIAL_ROUNDS = 8, TRIAL_INPUTS = 4096, TRIAL_TOKENS = 32 };

typedef struct trial {
    const kernels *kernels;
    product product;
    clockid_t clock;
    _Atomic uint64_t speed;
} trial;

static double trial_seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Each thread counts a millisecond of its own CPU time, so that other programs matter less. Threads
// that are crowded really do share CPUs, and go by the wall clock.
static void trial_run(pool_thread *thread, void *context) {
    trial *t = context;
    _Alignas(CACHE_LINE) float sums[TRIAL_TOKENS * PANEL_ROWS];
    product p = t->product;
    p.out = sums;
    pool_barrier(thread);
    double began = trial_seconds(t->clock), elapsed = 0, n_done = 0;
    while (elapsed < 1e-3) {
        t->kernels->multiply(&p);
        n_done += TRIAL_INPUTS * TRIAL_TOKENS * PANEL_ROWS;
        elapsed = trial_seconds(t->clock) - began;
    }
    t->speed += (uint64_t)(n_done / elapsed);
}

uint64_t cpu_speed(const cpu_config *config, infer_error *err) {
    arena a = {.allocator = config->allocator};
    const format *f = format_find(FORMAT_Q8_0);
    product p = {f, .n_in = TRIAL_INPUTS, .n_tokens = TRIAL_TOKENS, .out_stride = PANEL_ROWS};
    p.panel = arena_alloc(&a, PANEL_ROWS, format_bytes(f, TRIAL_INPUTS), err);
    p.groups = arena_alloc(&a, TRIAL_TOKENS, TRIAL_INPUTS / GROUP * sizeof *p.groups, err);
    bool crowded = config->n_threads_batch > config->thread_layout.n_cpus;
    pool *threads =
        p.panel && p.groups ? pool_new(config->n_threads_batch, crowded, &a, err) : NULL;
    uint64_t best = 0;
    for (int round = 0; threads && round < TRIAL_ROUNDS; round++) {
        trial t = {config->kernels, p, crowded ? CLOCK_MONOTONIC : CLOCK_THREAD_CPUTIME_ID, 0};
        pool_run(threads, config->n_threads_batch, trial_run, &t);
        best = max_u64(max_u64(best, t.speed), 1);
    }
    pool_stop(threads);
    arena_free(&a);
    return best;
}
