// cpu.h: the CPU device.
#ifndef INFER_CPU_H
#define INFER_CPU_H

#include "cpu/kernels.h"
#include "os/os.h"
#include "plan/device.h"

typedef struct cpu_config {
    const plan *plan;
    const bool *blocks; // which of them it owns; this must outlive the device
    const kernels *kernels;
    allocator allocator;
    int n_ctx, n_batch; // the most that a session holds, and that a step has
    int n_threads, n_threads_batch;
    bool mapped; // multiply the weights where they are, in their files' memory
    profiler profiler;
    thread_layout thread_layout;
    struct pool **threads; // if set, the first device to start leaves its own there for the others
} cpu_config;

// The options of a model or of a worker that concern its CPU. 0 or NULL leaves one to the machine.
typedef struct cpu_options {
    const char *isa;
    int n_threads, n_threads_batch;
    const char *numa;
} cpu_options;

INFER_PRIVATE footprint cpu_measure(const cpu_config *config);

// Multiply-adds a second on all threads, from a trial of about 10 ms; 0 on failure. It needs no
// plan.
INFER_PRIVATE uint64_t cpu_speed(const cpu_config *config, infer_error *err);

// Fills in a config's tier and threads.
INFER_PRIVATE bool cpu_configure(cpu_config *config, cpu_options options, const logger *log,
                                 infer_error *err);

// Starts the threads and reads the weights.
INFER_PRIVATE device *cpu_new(const cpu_config *config, const monitor *m, infer_error *err);

// Measures a device from cpu_new, between steps.
INFER_PRIVATE infer_peaks cpu_roofline(device *d);

#endif
