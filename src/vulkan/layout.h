// layout.h: the sizes and places of all that a GPU holds. They do not depend on the GPU.
#ifndef INFER_LAYOUT_H
#define INFER_LAYOUT_H

#include "vulkan/gpu.h"
#include "vulkan/interface.h"

// The plan's buffers come first.
typedef enum gpu_buffer {
    GPU_LOGITS = BUFFER_LOGITS,
    GPU_HIDDEN,
    GPU_HALVES,  // the input of a GEMM, or the queries
    GPU_SCALES,  // of the rows of a GEMM's input
    GPU_SCRATCH, // convolved rows, attention's partial results, or the experts' outputs
    GPU_CHOICES,
    GPU_SORTED,
    GPU_TILES,
    GPU_ROWS,
    GPU_SPANS,
    GPU_TURNS,
    GPU_CODEBOOKS,
    GPU_N_BUFFERS,
    GPU_STATE = GPU_N_BUFFERS, // stands for the sessions' memory
} gpu_buffer;

enum {
    GPU_FEW_ROWS = 8,              // up to this, products are mat-vecs
    GPU_LM_HEAD_ROWS = 32,         // outputs that go through the head at once
    GPU_LEAST_TILE = 32,           // tokens of a GEMM
    GPU_MOST_QUERIES = 64,         // of a workgroup
    GPU_CODEBOOK_BYTES = 16 << 10, // the place of each, by its format's id
    GPU_STAGING_BYTES = 32 << 20,
};

typedef struct gpu_layout {
    uint64_t sizes[GPU_N_BUFFERS];
    uint32_t strides[GPU_HIDDEN + 1];
    uint64_t inbox_bytes,
        outbox_bytes; // what the host writes and reads in a step; each ends with a serial number

    // The KV cache is allocated as it fills, in pages that hold all blocks for some positions.
    int page_tokens;
    uint64_t page_bytes;
    int n_batch;
    uint64_t fixed_floats;                      // the pages' addresses, and the windows
    uint64_t recurrent_floats;                  // which the checkpoint repeats
    uint64_t note_floats;                       // of tentative rows, which come last
    uint32_t offsets[NETWORK_MAX_BLOCKS];       // of recurrent state, in floats
    uint32_t note_offsets[NETWORK_MAX_BLOCKS];  // from the first of them
    uint32_t cache_offsets[NETWORK_MAX_BLOCKS]; // in a page, or of a window in the state, in quads
} gpu_layout;

INFER_PRIVATE void gpu_lay_out(gpu_layout *l, const gpu_config *config);

INFER_INLINE int gpu_padded(int n) { return round_up(n, GROUP); }
INFER_INLINE int gpu_head_size(int n) { return round_up(n, GPU_KV_TILE); }

// Of one position of one KV head.
INFER_INLINE uint64_t gpu_kv_bytes(const attention *a) {
    return format_bytes(a->key_format, gpu_head_size(a->head_dim)) +
           (attention_is_latent(a)
                ? 0
                : format_bytes(a->value_format, gpu_head_size(a->value_head_dim)));
}

INFER_INLINE uint64_t gpu_state_bytes(const gpu_layout *l) {
    return (l->fixed_floats + 2 * l->recurrent_floats + l->note_floats) * sizeof(float);
}

INFER_INLINE int gpu_page_tiles(const gpu_layout *l, const attention *a) {
    return divide_up(a->is_ring ? a->window - 1 + attention_window_slack(l->n_batch)
                                : l->page_tokens,
                     GPU_KV_TILE);
}

// That a run of queries passes over.
INFER_INLINE int gpu_most_keys(const attention *a, int depth) {
    return min_int(depth, a->window       ? a->window + 2 * GPU_KV_TILE
                          : a->n_selected ? a->n_selected
                                          : depth);
}

INFER_INLINE int gpu_most_splits(const attention *a, int depth) {
    return min_int(divide_up(gpu_most_keys(a, depth), 2 * GPU_KV_TILE), GPU_MAX_SPLITS);
}

// Of all KV heads, for one run of queries and one split of its keys.
INFER_INLINE uint64_t gpu_partial_bytes(const attention *a, int n_queries) {
    return (uint64_t)(a->n_kv_heads * n_queries) *
           (uint64_t)(4 + gpu_head_size(a->value_head_dim)) * 4;
}

// A vector counts as one slab.
INFER_INLINE int gpu_expert_slabs(const weight *w) {
    return w->role == WEIGHT_VECTOR ? 1 : divide_up(w->n_out, GPU_SLAB_ROWS);
}

INFER_INLINE size_t gpu_panel_bytes(const weight *w) {
    return GPU_PANEL_ROWS * format_bytes(w->format, gpu_padded(w->n_in));
}

// Of one expert's rows [first, end).
INFER_INLINE uint64_t gpu_rows_bytes(const weight *w, int first, int end) {
    uint64_t n = (uint64_t)gpu_padded(end - first);
    return w->role == WEIGHT_VECTOR ? n * sizeof(float) : n / GPU_PANEL_ROWS * gpu_panel_bytes(w);
}

#endif
