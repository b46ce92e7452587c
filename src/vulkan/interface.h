// interface.h: what the host and the shaders agree on. It is both C and GLSL.
// Shaders have no descriptors: each uint64_t here is a device address, and 0 is absent. Strides and
// columns count floats unless a comment says otherwise.
#ifndef INFER_INTERFACE_H
#define INFER_INTERFACE_H

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#ifdef GL_core_profile
#define GPU_STRUCT(name) struct name
#define GPU_CONSTANT(name, value) const uint name = value
#else
#include "base/base.h"
#define GPU_STRUCT(name)                                                                           \
    typedef struct name name;                                                                      \
    struct name
#define GPU_CONSTANT(name, value) enum { name = (value) }
#endif
// NOLINTEND(bugprone-macro-parentheses)

// ---- Specialization constants, by id. Each shader says what the general ones mean to it.

GPU_CONSTANT(GPU_ID_FORMAT, 0); // and the next three
GPU_CONSTANT(GPU_MAX_FORMATS, 4);
GPU_CONSTANT(GPU_NO_FORMAT, 255);
GPU_CONSTANT(GPU_ID_MODE, 4);
GPU_CONSTANT(GPU_ID_TOKENS, 5);  // of a workgroup
GPU_CONSTANT(GPU_ID_OUTPUTS, 6); // of a workgroup, for each token
GPU_CONSTANT(GPU_ID_SIZE, 7);
GPU_CONSTANT(GPU_ID_NORM, 8); // 0, the length of a normed run, or GPU_WHOLE_ROW
GPU_CONSTANT(GPU_WHOLE_ROW, 1);
GPU_CONSTANT(GPU_ID_GATE, 9);   // an op_gate
GPU_CONSTANT(GPU_ID_TEAMS, 10); // that share a tile
GPU_CONSTANT(GPU_ID_ACTIVATION, 11);
GPU_CONSTANT(GPU_ID_CAP, 12);   // of products, as a float; 0: none
GPU_CONSTANT(GPU_ID_HEADS, 13); // and the next six: the shape of attention
GPU_CONSTANT(GPU_ID_SOFTWARE, 20);
GPU_CONSTANT(GPU_N_IDS, 21);

// Flags of that shape.
GPU_CONSTANT(GPU_LATENT, 1);
GPU_CONSTANT(GPU_ADJACENT, 2);
GPU_CONSTANT(GPU_NORMS_QUERIES, 4);
GPU_CONSTANT(GPU_NORMS_KEYS, 8);
GPU_CONSTANT(GPU_NORMS_VALUES, 16);
GPU_CONSTANT(GPU_HAS_SINKS, 32);
GPU_CONSTANT(GPU_IS_RING, 64);
GPU_CONSTANT(GPU_SEES_SPAN, 128);

// What becomes of a product.
GPU_CONSTANT(GPU_STORE, 0);
GPU_CONSTANT(GPU_ADD, 1);
GPU_CONSTANT(GPU_EXPAND, 2);
GPU_CONSTANT(GPU_COMBINE, 3); // and then add
GPU_CONSTANT(GPU_COMBINE_ALONE, 4);
GPU_CONSTANT(GPU_TO_HALVES, 5);
GPU_CONSTANT(GPU_SQUARES, 6);
GPU_CONSTANT(GPU_BY_MEAN, 7);

// ---- Weights

// A panel is 16 rows, block by block. A block has its 16-byte quads, each side by side for the 16
// rows, and then its remaining 16-bit fields in the same way. Rows and columns are padded to 32
// with zeros, and 32 floats count as a block.
GPU_CONSTANT(GPU_PANEL_ROWS, 16);

// A slab is the most rows of one expert that must share an allocation.
GPU_CONSTANT(GPU_SLAB_ROWS, 16384);

GPU_STRUCT(gpu_slab) {
    uint64_t panels, bias, codebook;
    uint32_t format, n_groups, panel_bytes, spare;
};

// ---- A step

GPU_STRUCT(gpu_row) {
    uint32_t token, span, position;
    uint32_t source; // the row that becomes this one when only outputs are kept
};

GPU_STRUCT(gpu_span) {
    uint64_t state; // the addresses of the session's KV pages, then its windows and recurrent state
    uint32_t first_row, n_rows, position;
    uint32_t checkpoint, restore, n_tentative, n_replayed; // as in step_span
    uint32_t spare[3];
};

// A row has one for each expert that it uses, then one for the dense branch.
GPU_STRUCT(gpu_choice) {
    uint32_t expert;
    float weight;
};

// `n` of the sorted choices, from `first`, which are all of one expert.
GPU_STRUCT(gpu_tile) { uint32_t expert, first, n; };

// A KV head is kept in tiles of 64 positions: squares of keys, then of values, with 64 dimensions
// each. A square goes position by position; if it is quantized, its codes are followed by a half
// for each 32. A window's tiles are a ring.
GPU_CONSTANT(GPU_KV_TILE, 64);
GPU_CONSTANT(GPU_MAX_SPLITS, 128);  // of the keys, among workgroups
GPU_CONSTANT(GPU_CONVOLVE_ROWS, 4); // for a workgroup
GPU_CONSTANT(GPU_NOTE_FLOATS, 36);  // after the key: 32 values, beta and the decay

// ---- The push constants of each shader

GPU_STRUCT(gpu_input) {
    uint64_t x, gates, norm;
    uint32_t stride, gate_stride, width;
    float epsilon;
};

GPU_STRUCT(gpu_heads) {
    uint64_t spans;
    uint32_t n_spans, n_splits;
    uint32_t page_tiles; // of one KV head, in a page or in a ring
    uint32_t offset;     // of this cache in a page or in the state, in quads
};

GPU_STRUCT(gpu_embed) {
    uint64_t rows, slabs, y;
    uint32_t stride, n_groups;
    float scale;
};

GPU_STRUCT(gpu_select) {
    uint64_t rows, x;
    uint32_t stride, n_outputs;
};

GPU_STRUCT(gpu_matvec) {
    gpu_input from;
    uint64_t slabs, choices, y;
    uint32_t stride, n_used, expert_slabs;
    uint32_t parts[6], ends[6]; // each matrix's first slab, and the column after its last
};

GPU_STRUCT(gpu_prepare) {
    gpu_input from;
    uint64_t y, scales, factor;
    uint32_t stride;
};

GPU_STRUCT(gpu_gemm) {
    uint64_t x, scales, slabs[2], tiles, sorted, y;
    uint32_t x_stride, x_slot, y_stride, y_slot; // from row to row, and from choice to choice
    uint32_t n_rows, n_out, n_used, expert_slabs;
};

GPU_STRUCT(gpu_route) {
    uint64_t scores, dense_scores, choices, bias, expert_scales;
    uint32_t stride, n_used, has_sigmoid;
    float score_scale, scale;
};

GPU_STRUCT(gpu_sort) {
    uint64_t choices, sorted, tiles;
    uint32_t n_rows, n_used, n_tiles;
};

GPU_STRUCT(gpu_gather) {
    uint64_t x, choices, y;
    uint32_t stride, width, n_used, n_added;
};

// For latent attention, v is the queries' rotated parts. For an indexer, q_norm is the keys' bias.
GPU_STRUCT(gpu_cache) {
    gpu_heads heads;
    uint64_t rows, q, k, v, q_norm, k_norm, y, queries;
    uint64_t turns; // of each pair for one position, in units of 2^-64
    uint32_t stride, q_stride;
    float magnitude, scale, epsilon;
};

GPU_STRUCT(gpu_attend) {
    gpu_heads heads;
    uint64_t queries, selections, partials, sinks, y;
    uint32_t stride, first_run; // the stride is the selections' or else y's
};

GPU_STRUCT(gpu_index) {
    gpu_heads heads;
    uint64_t rows, queries, gates, ranks, y;
    uint32_t stride, y_stride, first_row, depth;
};

GPU_STRUCT(gpu_delta) {
    uint64_t spans, x, y, taps[4], decay_rate, alpha_bias;
    uint32_t state, checkpoint; // where this block's starts, and how far on its copy is
    uint32_t notes, n_notes;    // of tentative rows: the raw inputs, then each workgroup's of recur
    uint32_t x_stride, y_stride, n_spans, n_key_heads, n_value_heads, tiled, beta, alpha;
};

#endif
