// cpu.h: the CPU device.
#ifndef INFER_CPU_H
#define INFER_CPU_H

#include "cpu/kernels.h"
#include "plan/device.h"

typedef struct cpu_config {
    const plan *plan;
    const bool *blocks; // which of them it owns; this must outlive the device
    const kernels *kernels;
    allocator allocator;
    int n_ctx, n_batch; // the most that a session holds, and that a step has
    int n_threads, n_threads_batch;
    bool crowded; // there are more threads than CPUs to run them
    bool mapped;  // multiply the weights where they are, in their files' memory
    profiler profiler;
} cpu_config;

INFER_PRIVATE footprint cpu_measure(const cpu_config *config);

// Multiply-adds a second on all threads, from a trial of about 10 ms; 0 on failure. It needs no
// plan.
INFER_PRIVATE uint64_t cpu_speed(const cpu_config *config, infer_error *err);

// Fills in a config's tier and threads, from options where 0 or NULL leaves it to the machine.
INFER_PRIVATE bool cpu_configure(cpu_config *config, const char *isa, int n_threads,
                                 int n_threads_batch, const logger *log, infer_error *err);

// Starts the threads and reads the weights.
INFER_PRIVATE device *cpu_new(const cpu_config *config, const monitor *m, infer_error *err);

#endif
