// tuning.c: chooses the kernel tier and the threads for this machine.
#include "cpu/cpu.h"
#include "os/os.h"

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
        log_line(log, INFER_LOG_WARNING,
                 "%d threads will be slow, since the CPUs that are allowed come to %g", most,
                 fmin(t.quota, t.n_cpus));
    return true;
}
