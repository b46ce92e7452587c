// schedule.h: turns ops into dispatches, with the barriers between them and the cuts into submits.
// It calls nothing of Vulkan, so a schedule can be examined with no GPU and no weights.
#ifndef INFER_SCHEDULE_H
#define INFER_SCHEDULE_H

#include "vulkan/layout.h"

#ifdef INFER_VULKAN

// Those that multiply tiles also have a version for cooperative matrices.
#define GPU_PLAIN_SHADERS(X)                                                                       \
    X(cache)                                                                                       \
    X(choose)                                                                                      \
    X(convolve)                                                                                    \
    X(embed) X(gather) X(matvec) X(merge) X(prepare) X(recur) X(route) X(score) X(select) X(sort)
#define GPU_TILE_SHADERS(X) X(attend) X(gemm)

#define GPU_SHADER_ID(name) SHADER_##name,
typedef enum gpu_shader {
    GPU_PLAIN_SHADERS(GPU_SHADER_ID) GPU_TILE_SHADERS(GPU_SHADER_ID) GPU_N_SHADERS
} gpu_shader;
#undef GPU_SHADER_ID

// A pipeline: a shader and its specialization constants, in the order of their ids.
typedef struct gpu_variant {
    gpu_shader shader;
    uint32_t formats[GPU_MAX_FORMATS], mode, tokens, outputs, size, norm, gate;
    uint32_t n_teams; // left to the driver
    uint32_t activation;
    uint32_t cap; // the bits of a float
    uint32_t n_heads, n_kv_heads, head_dim, value_head_dim, window, n_selected, head_flags;
    uint32_t is_software; // left to the driver too
} gpu_variant;

enum { GPU_PUSH_BYTES = 128 }; // the least that a GPU takes

typedef struct gpu_dispatch {
    gpu_variant variant;
    union {
        gpu_embed embed;
        gpu_select select;
        gpu_matvec matvec;
        gpu_prepare prepare;
        gpu_gemm gemm;
        gpu_route route;
        gpu_sort sort;
        gpu_gather gather;
        gpu_cache cache;
        gpu_attend attend;
        gpu_index index;
        gpu_delta delta;
        uint8_t bytes[GPU_PUSH_BYTES];
    } arguments;
    uint32_t first[3], count[3]; // of workgroups
    const op *op;
    double load;        // the share of the longest submit that it may take
    bool needs_barrier; // before it
    bool starts_submit;
} gpu_dispatch;

_Static_assert(sizeof((gpu_dispatch *)0)->arguments == GPU_PUSH_BYTES,
               "push constants must fit any GPU");

// Everything about a run of ops that their dispatches depend on.
typedef struct gpu_pass {
    int first_op, end_op;
    int n_rows, n_spans, n_outputs;
    int first_output, n_head_rows;      // the outputs that go through the head
    int depth;                          // no position is this high
    int takes_residual, gives_residual; // how many rows of it come from the host, and go back
    int gives_choices;                  // how many of its last block's go back
} gpu_pass;

// Where things are in a GPU's memory.
typedef struct gpu_places {
    gpu_layout layout;
    uint64_t buffers[GPU_N_BUFFERS], slabs;
    uint32_t *first_slab; // of each weight
    uint64_t *vectors;    // the address of each weight that is one
} gpu_places;

typedef struct gpu_access {
    gpu_buffer buffer;
    int first, end; // columns
    bool writes;
} gpu_access;

enum { GPU_MAX_ACCESSES = 16 };

// Fill in the first group, and zero the rest.
typedef struct gpu_scheduler {
    const plan *plan;
    const gpu_places *places;
    bool has_matrix;
    gpu_pass pass;
    void (*emit)(void *user, const gpu_dispatch *d);
    void *user;

    const op *op;
    int n_rows, first_row; // of the op; only the head starts further down the residual
    gpu_access pending[4 * GPU_MAX_ACCESSES]; // since the last barrier, the next dispatch's last
    int n_pending, n_earlier;
    double load; // of the submit
} gpu_scheduler;

// ---- schedule_ops.c

INFER_PRIVATE void gpu_schedule(gpu_scheduler *s);

// ---- schedule_products.c

INFER_PRIVATE void schedule_project(gpu_scheduler *s);
INFER_PRIVATE void schedule_expand(gpu_scheduler *s);
INFER_PRIVATE void schedule_combine(gpu_scheduler *s);
INFER_PRIVATE void schedule_norm(gpu_scheduler *s); // and OP_HIDDEN, and OP_SQUARES

// ---- schedule_attention.c

INFER_PRIVATE void schedule_cache(gpu_scheduler *s);
INFER_PRIVATE void schedule_attend(gpu_scheduler *s);
INFER_PRIVATE void schedule_index(gpu_scheduler *s);

// ---- schedule.c

// The only way to a buffer's address is to declare what the next dispatch does with it.
INFER_PRIVATE uint64_t schedule_access(gpu_scheduler *s, gpu_access access);

INFER_PRIVATE double schedule_load(const gpu_scheduler *s, double multiply_adds, double bytes);

// Emits a dispatch, in pieces if it is too long for one submit.
INFER_PRIVATE void schedule_dispatch(gpu_scheduler *s, gpu_dispatch d);

INFER_INLINE uint64_t schedule_reads_all(gpu_scheduler *s, gpu_buffer buffer) {
    return schedule_access(s, (gpu_access){buffer, 0, INT_MAX, false});
}

INFER_INLINE uint64_t schedule_writes_all(gpu_scheduler *s, gpu_buffer buffer) {
    return schedule_access(s, (gpu_access){buffer, 0, INT_MAX, true});
}

INFER_INLINE uint64_t schedule_slice(gpu_scheduler *s, slice x, bool writes) {
    gpu_access access = {(gpu_buffer)x.buffer, x.first, x.first + gpu_padded(x.width), writes};
    return x.width ? schedule_access(s, access) : 0;
}

INFER_INLINE uint64_t schedule_reads(gpu_scheduler *s, slice x) {
    return schedule_slice(s, x, false);
}
INFER_INLINE uint64_t schedule_writes(gpu_scheduler *s, slice x) {
    return schedule_slice(s, x, true);
}

// The most runs of `size` that the spans can be cut into.
INFER_INLINE int schedule_runs(const gpu_scheduler *s, int per_row, int size) {
    return (s->n_rows * per_row - s->pass.n_spans) / size + s->pass.n_spans;
}

INFER_INLINE uint32_t schedule_stride(const gpu_scheduler *s, slice x) {
    return s->places->layout.strides[x.buffer];
}

INFER_INLINE uint64_t schedule_vector(const gpu_scheduler *s, const weight *w) {
    return w ? s->places->vectors[w->id] : 0;
}

INFER_INLINE uint64_t schedule_slabs(const gpu_scheduler *s, const weight *w) {
    return s->places->slabs + s->places->first_slab[w->id] * sizeof(gpu_slab);
}

INFER_INLINE gpu_variant gpu_variant_of(gpu_shader shader) {
    return (gpu_variant){
        shader, {GPU_NO_FORMAT, GPU_NO_FORMAT, GPU_NO_FORMAT, GPU_NO_FORMAT}, .mode = GPU_STORE};
}

// Adds the matrix's format to those that the pipeline reads.
INFER_INLINE void gpu_variant_add(gpu_variant *v, const weight *w) {
    uint32_t *at = v->formats;
    while (w && *at != GPU_NO_FORMAT && *at != (uint32_t)w->format->id) at++;
    if (w) *at = w->format->id;
}

#endif
#endif
