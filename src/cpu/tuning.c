// tuning.c: chooses the kernel tier and the threads for this machine, and measures their speed.
#include "cpu/cpu.h"
#include "os/os.h"

#include <stdatomic.h>
#include <time.h>

static bool tuning_find_mode(const char *name, numa_mode *mode, infer_error *err) {
    static const char names[][12] = {"distribute", "isolate", "numactl"};
    for (numa_mode m = NUMA_DISTRIBUTE; m <= NUMA_NUMACTL; m++) {
        if (name && strcmp(name, names[m]) != 0) continue;
        *mode = m;
        return true;
    }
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

enum { SPEED_TEST_ROUNDS = 8, SPEED_TEST_INPUTS = 4096, SPEED_TEST_TOKENS = 32 };

typedef struct speed_test {
    const kernels *kernels;
    product product;
    clockid_t clock;
    _Atomic uint64_t speed;
} speed_test;

static double speed_test_seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Each thread multiplies for a millisecond of its own CPU time, so that other programs matter less.
// If there are more threads than CPUs, they really do share CPUs, and the wall clock is used.
static void speed_test_run(pool_thread *thread, void *context) {
    speed_test *t = context;
    _Alignas(CACHE_LINE) float sums[SPEED_TEST_TOKENS * PANEL_ROWS];
    product p = t->product;
    p.out = sums;
    pool_barrier(thread);
    double began = speed_test_seconds(t->clock), elapsed = 0, n_done = 0;
    while (elapsed < 1e-3) {
        t->kernels->multiply(&p);
        n_done += SPEED_TEST_INPUTS * SPEED_TEST_TOKENS * PANEL_ROWS;
        elapsed = speed_test_seconds(t->clock) - began;
    }
    t->speed += (uint64_t)(n_done / elapsed);
}

uint64_t cpu_speed(const cpu_config *config, infer_error *err) {
    arena a = {.allocator = config->allocator};
    const format *f = format_find(FORMAT_Q8_0);
    product p = {.format = f,
                 .n_in = SPEED_TEST_INPUTS,
                 .n_tokens = SPEED_TEST_TOKENS,
                 .out_stride = PANEL_ROWS};
    p.panel = arena_alloc(&a, PANEL_ROWS, format_bytes(f, SPEED_TEST_INPUTS), err);
    p.groups =
        arena_alloc(&a, SPEED_TEST_TOKENS, SPEED_TEST_INPUTS / GROUP * sizeof *p.groups, err);
    bool crowded = config->n_threads_batch > config->thread_layout.n_cpus;
    pool *threads =
        p.panel && p.groups ? pool_new(config->n_threads_batch, crowded, &a, err) : NULL;
    uint64_t best = 0;
    for (int round = 0; threads && round < SPEED_TEST_ROUNDS; round++) {
        speed_test t = {.kernels = config->kernels,
                        .product = p,
                        .clock = crowded ? CLOCK_MONOTONIC : CLOCK_THREAD_CPUTIME_ID};
        pool_run(threads, config->n_threads_batch, speed_test_run, &t);
        best = max_u64(max_u64(best, t.speed), 1);
    }
    pool_stop(threads);
    arena_free(&a);
    return best;
}
