// context.h: what the files of the Vulkan device share.
#ifndef INFER_VULKAN_CONTEXT_H
#define INFER_VULKAN_CONTEXT_H

#include "os/os.h"
#include "vulkan/driver.h"

#ifdef INFER_VULKAN
#include <stdatomic.h>

typedef struct gpu_session {
    session_link link;
    region state, *pages;
    int n_pages;
} gpu_session;

typedef struct gpu_submit {
    struct gpu_submit *next;
    VkCommandBuffer commands;
} gpu_submit;

// A pass, recorded in command buffers that can be submitted many times.
typedef struct gpu_recording {
    gpu_pass pass;
    gpu_submit *submits; // a list; entries after the first n_submits are spare
    int n_submits;       // 0: nothing is recorded
} gpu_recording;

// The GPU's copies of the most used experts of a block whose experts are stored.
typedef struct expert_cache {
    const feed_forward *feed_forward;
    region memory;
    int n_slots, n_filled;
    int *slots;    // each expert's, or -1
    float *usage;  // how many recent rows chose each expert
    double credit; // how many experts it may replace
} expert_cache;

// All the blocks whose experts are stored.
typedef struct stored_experts {
    expert_cache *caches; // by block
    int *counts;          // how many of the step's rows chose each expert of the current block
    int *listed;          // the experts in a chunk
    uint8_t *rows;        // for each thread, what it reads from the store at once
    uint64_t n_choices, n_found, n_bytes_sent; // since the load, for the log
} stored_experts;

typedef struct gpu {
    device device;
    gpu_config config;
    arena arena;
    driver driver;
    gpu_places places;
    region buffers[GPU_N_BUFFERS], slabs, *weights;
    int n_weight_regions;
    region host_input; // from the host: a step's rows, spans and residual
    region readback;   // to the host: the residual and MoE choices, or logits and hidden states
    region staging;
    region host_stream; // the host's side of GPU_STREAM
    stored_experts stored;
    session_link *sessions;

    gpu_recording *recordings; // entry 0 is for prefill passes, which seldom repeat
    int n_recordings, n_recorded, last_recording;
    uint64_t n_passes;
    VkQueryPool timestamps; // for profiling: the start of a pass, and the end of each op
} gpu;

// ---- device.c

INFER_PRIVATE bool gpu_grow_cache(gpu *g, gpu_session *s, int n_tokens, infer_error *err);

// The depth of a step's passes.
INFER_PRIVATE int gpu_step_depth(const gpu *g, const step *s);

// Gives the profiler the time of each op of a pass that has just finished.
INFER_PRIVATE void gpu_report_times(const gpu *g, const step *s, const gpu_pass *pass);

// ---- state_io.c

INFER_PRIVATE bool gpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                      block_range blocks, infer_error *err);

// ---- upload.c

INFER_PRIVATE bool gpu_load_weights(gpu *g, const monitor *m, infer_error *err);

// Interleaves 16 rows, which are in the layout of a GGUF file, into a panel.
INFER_PRIVATE void gpu_pack_panel(uint8_t *to, const uint8_t *rows, const format *f,
                                  size_t row_bytes);

// Writes the slabs of one expert's matrix, which is at `address`; 0: it is not on the GPU.
INFER_PRIVATE void gpu_describe_matrix(const gpu *g, const weight *w, int expert, uint64_t address,
                                       gpu_slab *slabs);

// ---- precompile.c

enum { GPU_MAX_COMPILERS = 8 };

// Threads that compile a device's pipelines. Start it zeroed.
typedef struct gpu_compiler {
    const driver *driver;
    _Atomic(driver_pipeline *) next;
    pthread_t threads[GPU_MAX_COMPILERS];
    int n_threads;
} gpu_compiler;

// Starts compiling every pipeline that a step could need. Call gpu_finish_compiling after a failure
// too; unless `ok`, it only stops the threads.
INFER_PRIVATE bool gpu_start_compiling(gpu *g, gpu_compiler *c, infer_error *err);
INFER_PRIVATE bool gpu_finish_compiling(gpu *g, gpu_compiler *c, bool ok, const monitor *m,
                                        infer_error *err);

// ---- expert_cache.c

INFER_PRIVATE bool expert_caches_new(gpu *g, infer_error *err);
INFER_PRIVATE void expert_caches_free(gpu *g);

// Notes the step's counts, and copies in the experts that have earned a slot.
INFER_PRIVATE bool expert_cache_update(gpu *g, expert_cache *c, int n_rows, infer_error *err);

// Reads `n` of the matrices of each of the first n_listed experts from the store, and writes them
// one after another as the GPU wants them.
INFER_PRIVATE void expert_cache_pack(gpu *g, const weight *const *matrices, int n, int n_listed,
                                     uint8_t *to);

// Where one of an expert's matrices is in its slot, or 0 if it has none.
INFER_PRIVATE uint64_t expert_cache_find(const expert_cache *c, const weight *w, int expert);

// ---- expert_step.c

// Runs `up` and the OP_FFN_DOWN after it, once `pass` has brought back the block's input and
// choices. It sets the pass's adds_experts for the ops that follow.
INFER_PRIVATE bool gpu_run_stored_experts(gpu *g, const step *s, const op *up, gpu_pass *pass,
                                          infer_error *err);

// ---- record.c

// Ends the driver's `transfer` commands, runs them and waits.
INFER_PRIVATE bool gpu_run_transfer(gpu *g, infer_error *err);

// A pass runs on the contents of host_input, and leaves its results in readback. One that has been
// started must be finished before the next.
INFER_PRIVATE bool gpu_start_pass(gpu *g, const gpu_pass *pass, infer_error *err);
INFER_PRIVATE bool gpu_finish_pass(gpu *g, const gpu_pass *pass, infer_error *err);

INFER_INLINE bool gpu_run_pass(gpu *g, const gpu_pass *pass, infer_error *err) {
    return gpu_start_pass(g, pass, err) && gpu_finish_pass(g, pass, err);
}

INFER_INLINE void gpu_schedule_pass(const gpu *g, gpu_pass pass,
                                    void (*emit)(void *user, const gpu_dispatch *d), void *user) {
    gpu_schedule(&(gpu_scheduler){g->config.plan, &g->places, &g->driver.gpu.adapter, pass, emit,
                                  .user = user});
}

INFER_INLINE uint64_t gpu_row_bytes(const gpu *g, int buffer) {
    return g->places.layout.strides[buffer] * sizeof(float);
}

INFER_INLINE uint64_t gpu_host_input_spans(const gpu *g) {
    return g->places.layout.sizes[GPU_ROWS];
}

INFER_INLINE uint64_t gpu_host_input_residual(const gpu *g) {
    return gpu_host_input_spans(g) + g->places.layout.sizes[GPU_SPANS];
}

INFER_INLINE uint64_t gpu_readback_choices(const gpu *g) {
    return g->places.layout.sizes[BUFFER_RESIDUAL];
}

INFER_INLINE uint64_t gpu_readback_hidden(const gpu *g) {
    return g->places.layout.sizes[GPU_LOGITS];
}

#endif
#endif
