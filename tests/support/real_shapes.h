// real_shapes.h: the shapes of published models, and their schedules on a GPU, without weights.
#ifndef REAL_SHAPES_H
#define REAL_SHAPES_H

#include "check.h"
#include "node/synthetic_model.h"
#include "vulkan/schedule.h"

#ifdef INFER_VULKAN

enum {
    QWEN_35B_A3B,
    QWEN_27B,
    QWEN_CODER_NEXT,
    LLAMA_8B,
    MINIMAX,
    GLM,
    GEMMA_26B,
    GPT_OSS,
    FLASH_NEXT,
    DEEPSEEK_V4,
    GLM_FLASH,
    INKLING,
    N_REAL_SHAPES
};

// The weight formats are mixed as in common 4-bit files.
extern const synthetic_shape *const real_shapes[N_REAL_SHAPES];

// A model laid out on a GPU that is not there. An address has its buffer's number, plus one, from
// this bit up.
enum { PAPER_BUFFER_SHIFT = 40 };

typedef struct paper_gpu {
    arena arena;
    plan plan;
    gpu_places places;
    gpu_adapter adapter; // as AMD's, until the caller changes it
} paper_gpu;

paper_gpu *paper_gpu_new(const synthetic_shape *shape, int n_ctx, int n_batch);
void paper_gpu_free(paper_gpu *g);

// A step through the whole model. `pass` needs only its rows, spans, outputs and depth.
void paper_gpu_run(const paper_gpu *g, bool has_matrix, gpu_pass pass,
                   void (*emit)(void *user, const gpu_dispatch *d), void *user);

#endif

#endif
