// gpu.h: the Vulkan device, and the only header of this folder that other folders include.
//
// adapters.c picks a GPU. layout.c computes the size and place of every buffer from the plan, and
// upload.c repacks the weights into panels of 16 rows. To run a step, device.c writes its tokens
// and positions to a host-visible input buffer. schedule*.c turn the step's ops into dispatches of
// the shaders in vk_kernels/, with the barriers between them, and record.c records those in command
// buffers, which decode submits again for each token. The results come back in a readback buffer.
// interface.h is shared with the shaders, driver.h wraps the Vulkan API, and state_io.c saves and
// restores a session's state. expert_*.c run the MoE blocks whose experts the CPU holds.
//
// Without INFER_VULKAN no GPU is found, but gpu_measure still works, to plan for a worker's GPU.
#ifndef INFER_GPU_H
#define INFER_GPU_H

#include "plan/device.h"
#include "plan/expert_store.h"

// The choices that depend on a GPU's speeds, which `infer bench --tune` can time.
typedef struct gpu_tuning {
    int32_t run;                  // the most groups that a thread of a mat-vec fetches at once
    int32_t matvec_workgroups;    // a mat-vec's workgroups take more rows while this many remain
    int32_t matvec_subgroup;      // the subgroup size of mat-vecs; 0: that of the other shaders
    int32_t gemm_tokens;          // the most tokens in a GEMM's tile
    int32_t expert_tokens;        // and in that of an expert
    int32_t queries;              // the most queries in a workgroup of attention
    int32_t attention_workgroups; // attention splits its keys until there are this many
} gpu_tuning;

// These suit Strix Halo's 40 compute units, by counts and not by measurement.
INFER_INLINE gpu_tuning gpu_usual_tuning(void) {
    return (gpu_tuning){.run = 8,
                        .matvec_workgroups = 160,
                        .gemm_tokens = 128,
                        .expert_tokens = 64,
                        .queries = 64,
                        .attention_workgroups = 256};
}

// A physical GPU. A `free_bytes` of 0 means that none was found.
typedef struct gpu_adapter {
    char name[16], description[128]; // "vulkan0", and what its driver calls it
    char driver[128];                // its name and version
    int index;
    bool is_software, has_matrix;
    // Use 16 small warp tiles in place of 4, since lavapipe takes minutes to compile large ones.
    bool has_small_warp_tiles;
    bool needs_staging;      // the host cannot write to its memory
    uint64_t id;             // the same in all processes of one host
    uint64_t driver_id;      // differs for another GPU, driver, version of it, or shaders
    uint64_t free_bytes;     // the memory that this process may take
    uint64_t own;            // the part of free_bytes that is not shared with the host
    uint32_t shared_bytes;   // of a workgroup
    uint32_t subgroup_sizes; // those that a pipeline can ask for, added up
    gpu_tuning tuning;
} gpu_adapter;

typedef struct gpu_config {
    const plan *plan;
    const bool *blocks; // true for each block that the GPU runs; must outlive the device
    const gpu_adapter *adapter;
    allocator allocator;
    int n_ctx, n_batch;
    int n_threads; // for reading weights
    profiler profiler;
    // When measuring a shorter session: the n_ctx that the device was loaded with, which sets the
    // size of its KV pages.
    int n_ctx_loaded;

    // For each block, whether its routed experts are in `store`; NULL: none are. The GPU keeps
    // copies of n_expert_slots of each such block's. The store is needed from the first step on.
    const bool *has_stored_experts;
    int n_expert_slots;
    const expert_store *store;

    bool compiles_at_load; // all pipelines, so that no step waits for one
    const logger *log;
} gpu_config;

// Whether the shaders can run a block of this shape and these formats.
INFER_PRIVATE bool gpu_can_run(const plan *p, int index);

// The most of a block's stored experts that a GPU can keep copies of.
INFER_PRIVATE int gpu_most_expert_slots(const feed_forward *f);

// Returns the GPU memory that a device would need. `host_bytes` receives the host memory that it
// would need besides.
INFER_PRIVATE footprint gpu_measure(const gpu_config *config, uint64_t *host_bytes);

// `wanted` is infer_model_options.device. Finding no GPU is a failure only if `wanted` names one.
// The size of the model, or 0, can decide among several GPUs.
INFER_PRIVATE bool gpu_find_for(gpu_adapter *adapter, const char *wanted, uint64_t model_bytes,
                                const logger *log, infer_error *err);

INFER_INLINE bool gpu_find(gpu_adapter *adapter, const char *wanted, const logger *log,
                           infer_error *err) {
    return gpu_find_for(adapter, wanted, 0, log, err);
}

// A discrete card comes before an integrated GPU, unless the model fits only the latter and that
// has matrix units. Then matrix units decide, and then memory. Software comes last.
INFER_INLINE bool gpu_is_better(const gpu_adapter *a, const gpu_adapter *b, uint64_t model_bytes) {
    if (b->free_bytes == 0 || a->is_software != b->is_software)
        return b->free_bytes == 0 || b->is_software;
    if (a->needs_staging == b->needs_staging)
        return a->has_matrix != b->has_matrix ? a->has_matrix : a->own > b->own;
    const gpu_adapter *discrete = a->needs_staging ? a : b, *integrated = a->needs_staging ? b : a;
    const bool prefers_integrated = integrated->has_matrix && model_bytes > discrete->free_bytes &&
                                    model_bytes <= integrated->free_bytes;
    return a == (prefers_integrated ? integrated : discrete);
}

// Keeps an instance open while `work` runs. NVIDIA's driver is reported to fail after about ten
// restarts, each of which follows the end of its last instance.
INFER_PRIVATE void gpu_with_driver(void (*work)(void *context), void *context);

// Makes the device and loads its weights. After VK_ERROR_DEVICE_LOST, only closing sessions and
// freeing the device still work.
INFER_PRIVATE device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err);

// Compiles the pipelines that a step will need, on all threads. The step itself would use only one.
INFER_PRIVATE bool gpu_compile_step(device *d, const step *s, infer_error *err);

// Changes the tuning of a device, between steps.
INFER_PRIVATE void gpu_retune(device *d, gpu_tuning tuning);

// Measures how fast a device reads its weights, and multiplies halves that are at hand.
INFER_PRIVATE bool gpu_roofline(device *d, infer_peaks *peaks, infer_error *err);

#endif
