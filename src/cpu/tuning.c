// tuning.c: what the CPU device takes from the machine: its tier, its threads and its speed.
#include "base/machine.h"
#include "base/pool.h"
#include "cpu/cpu.h"

#include <stdatomic.h>
#include <time.h>

bool cpu_configure(cpu_config *config, const char *isa, int n_threads, int n_threads_batch,
                   const logger *log, infer_error *err) {
    int most = max_int(n_threads, n_threads_batch), least = min_int(n_threads, n_threads_batch);
    if (least < 0 || most > POOL_MAX_THREADS)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "n_threads is %d and n_threads_batch is %d; each must be from 0 to %d",
                    n_threads, n_threads_batch, POOL_MAX_THREADS);
    config->kernels = kernels_find(isa, err);
    if (!config->kernels) return false;
    infer_machine_info machine;
    machine_probe(&machine, "");
    config->n_threads = n_threads ? n_threads : min_int(machine.n_threads, POOL_MAX_THREADS);
    config->n_threads_batch = n_threads_batch ? n_threads_batch : config->n_threads;
    double cpus = machine.cpu_quota > 0 ? fmin(machine.cpu_quota, machine.n_cpus) : machine.n_cpus;
    config->crowded = most > fmax(cpus, 1);
    if (config->crowded)
        log_line(log, INFER_LOG_WARNING, "%d threads will be slow on the %g CPUs that are allowed",
                 most, cpus);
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
    pool *threads =
        p.panel && p.groups ? pool_new(config->n_threads_batch, config->crowded, &a, err) : NULL;
    uint64_t best = 0;
    for (int round = 0; threads && round < TRIAL_ROUNDS; round++) {
        trial t = {config->kernels, p, config->crowded ? CLOCK_MONOTONIC : CLOCK_THREAD_CPUTIME_ID,
                   0};
        pool_run(threads, config->n_threads_batch, trial_run, &t);
        best = max_u64(max_u64(best, t.speed), 1);
    }
    pool_stop(threads);
    arena_free(&a);
    return best;
}
