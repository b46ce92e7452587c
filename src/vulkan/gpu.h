// gpu.h: the Vulkan device. Without INFER_VULKAN it finds no GPU, but can still measure what a
// worker's would need.
#ifndef INFER_GPU_H
#define INFER_GPU_H

#include "plan/device.h"

// A GPU as it was found. With no `free_bytes`, there is none.
typedef struct gpu_adapter {
    char name[16], description[128]; // "vulkan0", and what its driver calls it
    int index;
    bool is_software, has_matrix;
    bool has_small_teams; // lavapipe takes minutes to compile what a GPU's subgroup multiplies
    bool needs_staging;   // the host cannot write to its memory
    uint64_t id;          // the same in all processes of one host
    uint64_t free_bytes;  // free for us
    uint64_t own;         // the part of that which is not the host's memory too
} gpu_adapter;

typedef struct gpu_config {
    const plan *plan;
    const bool *blocks; // which of them it owns; this must outlive the device
    const gpu_adapter *adapter;
    allocator allocator;
    int n_ctx, n_batch;
    int n_threads; // that read weights
    profiler profiler;
    int n_ctx_loaded; // for measuring a shorter session: the device's own, which sizes its pages
} gpu_config;

// Whether the shaders can run a block of this shape and these formats.
INFER_PRIVATE bool gpu_can_run(const plan *p, int index);

// In the GPU's memory. `host_bytes` gets what it takes of the host's besides.
INFER_PRIVATE footprint gpu_measure(const gpu_config *config, uint64_t *host_bytes);

// `wanted` is infer_model_options.device. Finding none is a failure only if it asks for one.
INFER_PRIVATE bool gpu_find(gpu_adapter *adapter, const char *wanted, const logger *log,
                            infer_error *err);

// Once its device is lost, all that works is closing sessions and freeing it.
INFER_PRIVATE device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err);

#endif
