// schedule.h: turns ops into dispatches, with the barriers between them and the cuts into submits.
// It calls nothing of Vulkan, so a schedule can be examined with no GPU and no weights.
#ifndef INFER_SCHEDULE_H
#define INFER_SCHEDULE_H

#include "base/number.h"
#include "vulkan/layout.h"

#ifdef INFER_VULKAN

// The shaders of vk_kernels/. Each of GPU_TILE_SHADERS also has a version for cooperative matrices.
// clang-format off
#define GPU_PLAIN_SHADERS(X) \
    X(combine) X(conv_history) X(delta_rule) X(embed) X(experts) X(gather) X(keep_outputs) \
    X(matvec) X(merge) X(prepare) X(rope_store) X(route) X(score) X(sort) X(top_k) \
    X(depth_mix) X(gate_message) X(gate_ngrams) X(gate_streams) X(pool) X(relative_bias) \
    X(remember) X(short_conv) X(update_streams) X(weigh_streams) X(gate)
// clang-format on
#define GPU_TILE_SHADERS(X) X(attend) X(gemm) X(peak)

#define GPU_SHADER_ID(name) SHADER_##name,
typedef enum gpu_shader {
    GPU_PLAIN_SHADERS(GPU_SHADER_ID) GPU_TILE_SHADERS(GPU_SHADER_ID) GPU_N_SHADERS
} gpu_shader;
#undef GPU_SHADER_ID

// A pipeline: a shader and its specialization constants, in the order of their ids.
typedef struct gpu_variant {
    gpu_shader shader;
    uint32_t formats[GPU_MAX_FORMATS], mode, tokens, outputs, size, norm, gate;
    uint32_t n_warps; // set by pipelines.c
    uint32_t activation;
    uint32_t cap; // the bits of a float
    uint32_t n_heads, n_kv_heads, head_dim, value_head_dim, window, n_selected, head_flags;
    uint32_t run, compact;
    uint32_t n_experts, n_used, router_flags;
    uint32_t score_scale, routed_scale; // the bits of floats
    uint32_t n_listed_tokens;
    uint32_t selected_run, ratio, first_rotated;
    uint32_t parameters[3]; // the bits of floats
    uint32_t widths[6], history_depth, history_length;
    uint32_t subgroup_size; // not a constant, but a requirement; 0: the GPU's usual one
} gpu_variant;

enum { GPU_PUSH_BYTES = 128 }; // the size of push constants that Vulkan guarantees

typedef struct gpu_dispatch {
    gpu_variant variant;
    union {
        gpu_embed embed;
        gpu_keep_outputs keep_outputs;
        gpu_matvec matvec;
        gpu_experts experts;
        gpu_prepare prepare;
        gpu_gemm gemm;
        gpu_route route;
        gpu_sort sort;
        gpu_gather gather;
        gpu_rope_store rope_store;
        gpu_attend attend;
        gpu_index index;
        gpu_delta delta;
        gpu_row_op row_op;
        gpu_peak peak;
        uint8_t bytes[GPU_PUSH_BYTES];
    } arguments;
    uint32_t first[3], count[3]; // of workgroups
    const op *op;
    double load;        // its time, as a share of the longest submit allowed
    bool needs_barrier; // a barrier must come before this dispatch
    bool starts_submit;
} gpu_dispatch;

_Static_assert(sizeof((gpu_dispatch *)0)->arguments == GPU_PUSH_BYTES,
               "push constants must fit any GPU");

// A pass is a range of ops that run on one step. This holds all that their dispatches depend on.
typedef struct gpu_pass {
    int first_op, end_op;
    int n_rows, n_spans, n_outputs;
    int first_output, n_lm_head_rows;   // the outputs that go through the LM head
    int depth;                          // an upper bound on the context length
    int takes_residual, gives_residual; // residual rows that come from the host, and that go back
    int gives_choices;                  // MoE choices of the last block that go back to the host

    // The rest is for blocks with stored experts.
    int gives_inputs; // rows of the experts' input that go back in place of the residual
    int adds_experts; // first adds the CPU's rows to the output of the OP_FFN_DOWN before first_op
    // While experts are streamed, a pass multiplies some of an op's n_tiles, by the slabs in one
    // half of GPU_STREAM, and copies the next chunk into the other.
    int first_tile, end_tile, n_tiles, half;
    int n_copied; // bytes
} gpu_pass;

// Where things are in a GPU's memory.
typedef struct gpu_places {
    gpu_layout layout;
    uint64_t buffers[GPU_N_BUFFERS], slabs;
    uint32_t *first_slab;           // each weight's index in the table of slabs
    uint64_t *vectors;              // the address of each weight that is a vector
    uint64_t host_rows;             // where the host puts the residual, or its experts' results
    const bool *has_stored_experts; // as in gpu_config
} gpu_places;

typedef struct gpu_access {
    gpu_buffer buffer;
    int first, end; // columns
    bool writes;
} gpu_access;

enum { GPU_MAX_ACCESSES = 16 };

// The caller sets the fields up to `user`, and zeroes the rest.
typedef struct gpu_scheduler {
    const plan *plan;
    const gpu_places *places;
    const gpu_adapter *adapter;
    gpu_pass pass;
    void (*emit)(void *user, const gpu_dispatch *d);
    void *user;

    const op *op;
    int n_rows, first_row; // the op's rows; first_row is 0 except in the LM head
    // The accesses since the last barrier. The first n_earlier are those of dispatches that were
    // emitted, and the rest belong to the next dispatch.
    gpu_access pending[4 * GPU_MAX_ACCESSES];
    int n_pending, n_earlier;
    double load; // of the current submit so far
} gpu_scheduler;

// ---- schedule_ops.c

INFER_PRIVATE void gpu_schedule(gpu_scheduler *s);

// ---- schedule_products.c

INFER_PRIVATE void schedule_matmul(gpu_scheduler *s);
INFER_PRIVATE void schedule_ffn_up(gpu_scheduler *s);
INFER_PRIVATE void schedule_ffn_down(gpu_scheduler *s);
INFER_PRIVATE void schedule_norm(gpu_scheduler *s); // and OP_HIDDEN, and OP_SQUARES

// The op's input, with its norm and gate, which also go into the pipeline's constants.
INFER_PRIVATE gpu_input schedule_input(gpu_scheduler *s, gpu_variant *v);

// Estimates the load of multiplying `n_tokens` by a weight, which may be NULL.
INFER_PRIVATE double schedule_product_load(const gpu_scheduler *s, const weight *w, int n_tokens);

// The arguments with which a shader chooses the experts of the op, an OP_FFN_UP.
INFER_PRIVATE gpu_route schedule_router(gpu_scheduler *s, gpu_variant *v);

// Adds the CPU's share of the experts to the output of the op, an OP_FFN_DOWN.
INFER_PRIVATE void schedule_add_experts(gpu_scheduler *s);

// ---- schedule_matvec.c, for up to GPU_FEW_ROWS rows

INFER_PRIVATE void matvec_matmul(gpu_scheduler *s);
INFER_PRIVATE void matvec_ffn_up(gpu_scheduler *s, bool routes);
INFER_PRIVATE void matvec_combine(gpu_scheduler *s); // all of OP_FFN_DOWN, for a single row

// Leaves the down projection of each row's choices side by side in the scratch buffer.
INFER_PRIVATE void matvec_ffn_down(gpu_scheduler *s);

// ---- schedule_gemm.c, the same for more rows

INFER_PRIVATE void gemm_matmul(gpu_scheduler *s);
INFER_PRIVATE void gemm_ffn_up(gpu_scheduler *s);
INFER_PRIVATE void gemm_ffn_down(gpu_scheduler *s);

// ---- schedule_attention.c

INFER_PRIVATE void schedule_rope_store(gpu_scheduler *s);
INFER_PRIVATE void schedule_attend(gpu_scheduler *s);
INFER_PRIVATE void schedule_index(gpu_scheduler *s);

// ---- schedule_rows.c

// Any of the ops that work on each row alone, from OP_SHORT_CONV on.
INFER_PRIVATE void schedule_row_op(gpu_scheduler *s, gpu_shader shader);

// ---- schedule.c

// Declares an access by the next dispatch, and returns its address. This is the only way to get a
// buffer's address, so no barrier can be forgotten.
INFER_PRIVATE uint64_t schedule_access(gpu_scheduler *s, gpu_access access);

// Estimates the time of some work, as a share of the longest submit allowed.
INFER_PRIVATE double schedule_load(const gpu_scheduler *s, double multiply_adds, double bytes);

// Emits a dispatch, in pieces if it is too long for one submit.
INFER_PRIVATE void schedule_dispatch(gpu_scheduler *s, gpu_dispatch d);

INFER_INLINE uint64_t schedule_reads_all(gpu_scheduler *s, gpu_buffer id) {
    return schedule_access(s, (gpu_access){id, 0, INT_MAX, false});
}

INFER_INLINE uint64_t schedule_writes_all(gpu_scheduler *s, gpu_buffer id) {
    return schedule_access(s, (gpu_access){id, 0, INT_MAX, true});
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

// Returns the most runs of `size` items that the spans can be cut into, with `per_row` items in a
// row.
INFER_INLINE int schedule_runs(const gpu_scheduler *s, int per_row, int size) {
    return (s->n_rows * per_row - s->pass.n_spans) / size + s->pass.n_spans;
}

INFER_INLINE bool schedule_is_few(const gpu_scheduler *s) { return s->n_rows <= GPU_FEW_ROWS; }

// The value of GPU_ID_COMPACT for a shader that reads `in` and writes `out`. Either may be absent.
INFER_INLINE uint32_t schedule_compact(const gpu_scheduler *s, slice in, slice out) {
    return (gpu_is_compact(&s->places->layout, in.buffer, s->n_rows) ? GPU_COMPACT_INPUT : 0) |
           (gpu_is_compact(&s->places->layout, out.buffer, s->n_rows) ? GPU_COMPACT_OUTPUT : 0);
}

// The tokens in a GEMM tile of an expert.
INFER_INLINE int gpu_expert_tile(const gpu_adapter *adapter, const feed_forward *f, int n_rows) {
    return n_rows * f->n_used > 16 * f->n_experts ? adapter->tuning.expert_tokens : GPU_MIN_TILE;
}

// The columns of each routed expert in OP_FFN_UP's output.
INFER_INLINE int gpu_expert_width(const feed_forward *f) {
    return f->n_used ? gpu_padded(f->routed.up->n_out) : 0;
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
    return (gpu_variant){.shader = shader,
                         .formats = {GPU_NO_FORMAT, GPU_NO_FORMAT, GPU_NO_FORMAT, GPU_NO_FORMAT},
                         .mode = GPU_STORE};
}

INFER_INLINE void gpu_variant_set_parameters(gpu_variant *v, float first, float second,
                                             float third) {
    v->parameters[0] = float_to_bits(first);
    v->parameters[1] = float_to_bits(second);
    v->parameters[2] = float_to_bits(third);
}

INFER_INLINE void gpu_variant_set_activation(gpu_variant *v, const feed_forward *f) {
    v->activation = f->activation;
    gpu_variant_set_parameters(v, f->gate_limit, f->up_limit, 0);
}

// Adds the matrix's format to those that the pipeline reads.
INFER_INLINE void gpu_variant_add(gpu_variant *v, const weight *w) {
    if (!w) return;
    uint32_t *at = v->formats;
    while (*at != GPU_NO_FORMAT && *at != (uint32_t)w->format->id) at++;
    *at = w->format->id;
}

#endif
#endif
