// context.h: what the files of the Vulkan device share.
#ifndef INFER_VULKAN_CONTEXT_H
#define INFER_VULKAN_CONTEXT_H

#include "vulkan/driver.h"

#ifdef INFER_VULKAN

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
    session_link *sessions;

    gpu_recording *recordings; // entry 0 is for prefill passes, which seldom repeat
    int n_recordings, n_recorded;
    uint64_t n_passes;
    VkQueryPool timestamps; // for profiling: the start of a pass, and the end of each op
} gpu;

// ---- device.c

INFER_PRIVATE bool gpu_grow_cache(gpu *g, gpu_session *s, int n_tokens, infer_error *err);

// ---- state_io.c

INFER_PRIVATE bool gpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                      block_range blocks, infer_error *err);

// ---- upload.c

INFER_PRIVATE bool gpu_load_weights(gpu *g, const monitor *m, infer_error *err);

// ---- record.c

// A GPU reset signals the fence too, so a fence does not prove that commands ran. gpu_record_serial
// therefore ends the commands with a copy of a serial number to the readback buffer.
// gpu_run_submits submits them, waits, and checks that the number came back.
INFER_PRIVATE void gpu_record_serial(const gpu *g, VkCommandBuffer commands);
INFER_PRIVATE bool gpu_run_submits(gpu *g, const gpu_submit *submit, int n, infer_error *err);

// Runs a pass on the contents of host_input, and waits until its results are in readback.
INFER_PRIVATE bool gpu_run_pass(gpu *g, gpu_pass pass, infer_error *err);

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
