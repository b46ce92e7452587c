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

// A pass as commands, which can be submitted again and again.
typedef struct gpu_recording {
    gpu_pass pass;
    gpu_submit *submits; // of which later ones may be spare
    int n_submits;       // 0: it holds nothing
} gpu_recording;

typedef struct gpu {
    device device;
    gpu_config config;
    arena arena;
    driver driver;
    gpu_places places;
    region buffers[GPU_N_BUFFERS], slabs, *weights;
    int n_weight_regions;
    region inbox;  // a step's rows, spans and residual
    region outbox; // its residual and choices, or its logits and hidden states
    region staging;
    session_link *sessions;

    gpu_recording *recordings; // the first is for passes that will hardly come again
    int n_recordings, n_recorded;
    uint64_t n_passes;
    VkQueryPool timestamps; // for a profile: the start, and the end of each op
} gpu;

// ---- device.c

INFER_PRIVATE bool gpu_grow_cache(gpu *g, gpu_session *s, int n_tokens, infer_error *err);

// ---- shuttle.c

INFER_PRIVATE bool gpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                      block_range blocks, infer_error *err);

// ---- upload.c

INFER_PRIVATE bool gpu_load_weights(gpu *g, const monitor *m, infer_error *err);

// ---- record.c

// A reset signals the fence too, so the proof that commands ran is that their serial number came
// back. The first ends them with that, and the second runs them and waits for it.
INFER_PRIVATE void gpu_record_serial(const gpu *g, VkCommandBuffer commands);
INFER_PRIVATE bool gpu_run_submits(gpu *g, const gpu_submit *submit, int n, infer_error *err);

// Runs a pass from the inbox to the outbox, and waits for it.
INFER_PRIVATE bool gpu_run_pass(gpu *g, gpu_pass pass, infer_error *err);

INFER_INLINE uint64_t gpu_row_bytes(const gpu *g, int buffer) {
    return g->places.layout.strides[buffer] * sizeof(float);
}

INFER_INLINE uint64_t gpu_inbox_spans(const gpu *g) { return g->places.layout.sizes[GPU_ROWS]; }

INFER_INLINE uint64_t gpu_inbox_residual(const gpu *g) {
    return gpu_inbox_spans(g) + g->places.layout.sizes[GPU_SPANS];
}

INFER_INLINE uint64_t gpu_outbox_choices(const gpu *g) {
    return g->places.layout.sizes[BUFFER_RESIDUAL];
}

INFER_INLINE uint64_t gpu_outbox_hidden(const gpu *g) { return g->places.layout.sizes[GPU_LOGITS]; }

#endif
#endif
