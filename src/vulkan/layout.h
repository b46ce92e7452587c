// layout.h: the sizes and offsets of all that a GPU holds. They depend only on the model and the
// options, so they can be computed without a GPU.
#ifndef INFER_LAYOUT_H
#define INFER_LAYOUT_H

#include "vulkan/gpu.h"
#include "vulkan/interface.h"

// The plan's buffers come first.
typedef enum gpu_buffer {
    GPU_LOGITS = BUFFER_LOGITS,
    GPU_HIDDEN,
    GPU_HALVES,  // f16: the input of a GEMM, or the queries
    GPU_SCALES,  // the scale of each row of a GEMM's input
    GPU_SCRATCH, // attention's partial results, or the experts' outputs
    GPU_CHOICES, // MoE: each row's experts and their weights
    GPU_SORTED,  // MoE: the choices, sorted by expert
    GPU_TILES,   // MoE: the sorted choices, cut into GEMM tiles
    GPU_STREAM,  // MoE: two chunks of experts on their way through, each after its slabs
    GPU_ROWS,
    GPU_SPANS,
    GPU_ROPE_FREQS,
    GPU_CODEBOOKS,
    GPU_N_BUFFERS,
    GPU_STATE = GPU_N_BUFFERS, // stands for the sessions' memory
} gpu_buffer;

enum {
    GPU_FEW_ROWS = 8,              // up to this many rows use mat-vec, and more use GEMM
    GPU_LM_HEAD_ROWS = 32,         // outputs that go through the LM head in one pass
    GPU_MIN_TILE = 32,             // the fewest tokens in a GEMM tile
    GPU_MIN_QUERIES = 16,          // the fewest queries in a workgroup of attend.comp
    GPU_MAX_QUERIES = 64,          // and the most
    GPU_CODEBOOK_BYTES = 16 << 10, // the space for each IQ codebook; they are indexed by format id
    GPU_STAGING_BYTES = 32 << 20,
    GPU_LEAST_SHARED_BYTES = 32768, // that a GPU must give a workgroup
};

typedef struct gpu_layout {
    uint64_t sizes[GPU_N_BUFFERS];
    uint32_t strides[GPU_HIDDEN + 1];
    bool has_compact_rows; // four compact values must be of one head, which odd sizes rule out
    uint64_t host_input_bytes, readback_bytes; // each buffer ends with a serial number
    uint32_t expert_stride;                    // of the rows that the CPU's experts take and give
    uint64_t chunk_bytes;                      // half of GPU_STREAM
    uint64_t stored_rows_bytes;                // of the most that one read of an expert_store gives

    // The KV cache is allocated as it fills, in pages that hold all blocks for some positions.
    int page_tokens;
    uint64_t page_bytes;
    int n_batch;
    // A session's state holds, in order: the KV page table, the windows and the histories
    // (fixed_floats), the recurrent state and its checkpoint (recurrent_floats each), and the
    // replay logs.
    uint64_t fixed_floats;
    uint64_t recurrent_floats;
    uint64_t replay_log_floats;
    uint32_t
        offsets[NETWORK_MAX_BLOCKS]; // by state slot: of a recurrent state or a history, in floats
    // Where each slot's replay log starts among the logs, in floats.
    uint32_t replay_log_offsets[NETWORK_MAX_BLOCKS];
    uint32_t cache_offsets[NETWORK_MAX_BLOCKS]; // of each KV cache in a page or the state, in quads
} gpu_layout;

INFER_PRIVATE void gpu_lay_out(gpu_layout *l, const gpu_config *config);

INFER_INLINE int gpu_padded(int n) { return round_up(n, GROUP); }
INFER_INLINE int gpu_padded_dim(int n) { return round_up(n, GPU_KV_TILE); }

// Whether a buffer's rows are compact (see interface.h) in an op of `n_rows`.
INFER_INLINE bool gpu_is_compact(const gpu_layout *l, int id, int n_rows) {
    return l->has_compact_rows && n_rows > GPU_FEW_ROWS &&
           (id == BUFFER_PROJECTED || id == BUFFER_MIXED);
}

// The shared memory of a workgroup of attend.comp, which has the layout.
INFER_INLINE uint32_t gpu_attend_shared_bytes(const attention *a, int n_queries) {
    const int of_queries = n_queries * (gpu_padded_dim(a->head_dim) / 8 + 1);
    const int of_strips = 4 * (max_int(n_queries, 32) * 5 + 2), of_weights = n_queries * 9;
    const int of_list = attention_lists_keys(a) ? GPU_KV_TILE : 0;
    return (uint32_t)(16 * (of_queries + of_strips + of_weights + of_list) + 12 * n_queries + 32);
}

// Returns the KV cache bytes of one position of one KV head.
INFER_INLINE uint64_t gpu_kv_bytes(const attention *a) {
    return format_bytes(a->key_format, gpu_padded_dim(a->head_dim)) +
           (a->is_latent ? 0 : format_bytes(a->value_format, gpu_padded_dim(a->value_head_dim)));
}

INFER_INLINE uint64_t gpu_state_bytes(const gpu_layout *l) {
    return (l->fixed_floats + 2 * l->recurrent_floats + l->replay_log_floats) * sizeof(float);
}

// A page holds at least one tile of pooled keys, so those may be in an earlier page than their
// tokens.
INFER_INLINE int gpu_page_tiles(const gpu_layout *l, const attention *a) {
    return divide_up(a->is_ring ? a->window - 1 + attention_window_slack(l->n_batch)
                                : divide_up(l->page_tokens, attention_ratio(a)),
                     GPU_KV_TILE);
}

// Returns the most keys that one run of queries reads.
INFER_INLINE int gpu_max_keys(const attention *a, int depth) {
    if (a->window && !attention_lists_keys(a)) return min_int(depth, a->window + 2 * GPU_KV_TILE);
    return attention_most_keys(a, depth);
}

// The room for one row's scores of an indexer's keys.
INFER_INLINE int gpu_index_stride(const attention *a, int depth) {
    return gpu_padded(divide_up(depth, attention_ratio(a)));
}

INFER_INLINE int gpu_max_splits(const attention *a, int depth) {
    return min_int(divide_up(gpu_max_keys(a, depth), 2 * GPU_KV_TILE), GPU_MAX_SPLITS);
}

// Returns the size of attention's partial results for all KV heads, one run of queries and one
// split of its keys.
INFER_INLINE uint64_t gpu_partial_bytes(const attention *a, int n_queries) {
    return (uint64_t)(a->n_kv_heads * n_queries) *
           (uint64_t)(4 + gpu_padded_dim(a->value_head_dim)) * 4;
}

// A vector counts as one slab.
INFER_INLINE int gpu_expert_slabs(const weight *w) {
    return w->role == WEIGHT_VECTOR ? 1 : divide_up(w->n_out, GPU_SLAB_ROWS);
}

INFER_INLINE size_t gpu_panel_bytes(const weight *w) {
    return GPU_PANEL_ROWS * format_bytes(w->format, gpu_padded(w->n_in));
}

// Returns the GPU size of rows [first, end) of one expert.
INFER_INLINE uint64_t gpu_rows_bytes(const weight *w, int first, int end) {
    uint64_t n = (uint64_t)gpu_padded(end - first);
    return w->role == WEIGHT_VECTOR ? n * sizeof(float) : n / GPU_PANEL_ROWS * gpu_panel_bytes(w);
}

// ---- Experts that are in an expert_store

INFER_INLINE bool gpu_has_stored_experts(const gpu_config *config, const residual_block *b) {
    return config->has_stored_experts && config->has_stored_experts[b - config->plan->net->blocks];
}

INFER_INLINE bool gpu_is_stored(const gpu_config *config, const weight *w) {
    const residual_block *b = &config->plan->net->blocks[w->block];
    const glu *routed = &b->feed_forward.routed;
    return gpu_has_stored_experts(config, b) &&
           (w == routed->gate || w == routed->up || w == routed->down);
}

// The CPU's experts need only the start of each row of the residual. If there is more, as with
// several streams, that start is gathered in GPU_SCRATCH for them.
INFER_INLINE bool gpu_gathers_expert_inputs(const gpu_layout *l) {
    return l->strides[BUFFER_RESIDUAL] > l->expert_stride;
}

// The size of one expert's matrix, and of the slabs of all experts.
INFER_INLINE uint64_t gpu_matrix_bytes(const weight *w) { return gpu_rows_bytes(w, 0, w->n_out); }
INFER_INLINE uint64_t gpu_slabs_bytes(const weight *w) {
    return (uint64_t)w->n_experts * (uint64_t)gpu_expert_slabs(w) * sizeof(gpu_slab);
}

// A slot holds one expert's gate, up and down, in that order.
INFER_INLINE uint64_t gpu_slot_bytes(const glu *routed) {
    return gpu_matrix_bytes(routed->gate) + gpu_matrix_bytes(routed->up) +
           gpu_matrix_bytes(routed->down);
}

INFER_INLINE int gpu_expert_slots(const gpu_config *config, const feed_forward *f) {
    return min_int(config->n_expert_slots, gpu_most_expert_slots(f));
}

// The room for slabs at the start of a chunk.
INFER_INLINE uint64_t gpu_chunk_slabs_bytes(const glu *routed) {
    const uint64_t bytes = 2 * gpu_slabs_bytes(routed->up) + gpu_slabs_bytes(routed->down);
    return (bytes + 255) / 256 * 256;
}

#endif
