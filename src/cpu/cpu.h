// cpu.h: the CPU device.
//
// How this folder works: cpu_new starts a pool of threads and repacks the weights into panels of 32
// rows (load_weights.c, panel.h). For each step, all threads walk the plan's ops together, one op
// after another (device.c). The file for an op cuts it into tasks, which threads take as they
// become free: matmul.c, kv.c and attention.c, ffn_up.c, delta_net.c and so on. The arithmetic is
// in a table of kernels (kernels.h), with one tier for each instruction set, chosen at run time.
// Every sum has a fixed order, so logits have the same bits for any tier, thread count and batch
// size. memory.c allocates everything up front, so a step allocates nothing.
#ifndef INFER_CPU_H
#define INFER_CPU_H

#include "cpu/kernels.h"
#include "os/os.h"
#include "plan/device.h"
#include "plan/expert_store.h"

typedef struct cpu_config {
    const plan *plan;
    const bool *blocks; // flags the blocks that the device owns; it must outlive the device
    const kernels *kernels;
    allocator allocator;
    int n_ctx, n_batch;             // the most positions of a session, and the most rows of a step
    int n_threads, n_threads_batch; // for decode, and for prefill
    bool mapped;                    // use the weights in their mapped files, without loading them
    profiler profiler;
    thread_layout thread_layout;
    struct pool **threads; // if set, devices share one pool, which the first to start stores here
} cpu_config;

// The options of a model or of a worker that concern its CPU. 0 or NULL means the default.
typedef struct cpu_options {
    const char *isa;
    int n_threads, n_threads_batch;
    const char *numa;
} cpu_options;

// The memory that cpu_new would take, and that each session would.
INFER_PRIVATE footprint cpu_measure(const cpu_config *config);

// Fills in a config's kernel tier, thread counts and thread layout.
INFER_PRIVATE bool cpu_configure(cpu_config *config, cpu_options options, const logger *log,
                                 infer_error *err);

// Starts the threads and reads the weights.
INFER_PRIVATE device *cpu_new(const cpu_config *config, const monitor *m, infer_error *err);

// Lets a GPU use the routed experts of the device's blocks.
INFER_PRIVATE expert_store cpu_expert_store(device *d);

// Measures the peak memory bandwidth and arithmetic of a CPU device, between steps.
INFER_PRIVATE infer_peaks cpu_roofline(device *d);

#endif
