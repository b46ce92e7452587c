// interface.h: the constants and structs that the host and the shaders share. It is both C and
// GLSL.
//
// Shaders have no descriptors: each uint64_t here is a device address, and 0 is absent. Strides and
// columns count floats unless a comment says otherwise. A quad is 16 bytes (a uvec4), a half is an
// f16, and a group is 32 consecutive weights or activations.
//
// In prefill, most rows that pass between ops are compact: each value takes 16 bits, and strides
// and columns count those. Four values share a float's exponent e, so they have a float's range,
// which outliers need. Each is a signed integer of 14 bits times 2^(e - 127 - 12). A word has two
// of the integers, at bits 18 and 4, and four bits of e, of which the first word has the low ones.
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

GPU_CONSTANT(GPU_ID_FORMAT, 0); // ids 0 to 3: weight or KV formats
GPU_CONSTANT(GPU_MAX_FORMATS, 4);
GPU_CONSTANT(GPU_NO_FORMAT, 255);
GPU_CONSTANT(GPU_ID_MODE, 4);
GPU_CONSTANT(GPU_ID_TOKENS, 5);  // tokens per workgroup
GPU_CONSTANT(GPU_ID_OUTPUTS, 6); // outputs per workgroup and token
GPU_CONSTANT(GPU_ID_SIZE, 7);
GPU_CONSTANT(GPU_ID_NORM, 8); // RMSNorm: 0 for none, a head's length, or GPU_WHOLE_ROW
GPU_CONSTANT(GPU_WHOLE_ROW, 1);
GPU_CONSTANT(GPU_ID_GATE, 9);   // an op_gate
GPU_CONSTANT(GPU_ID_WARPS, 10); // warps that share a workgroup's tile; see tiles.glsl
GPU_CONSTANT(GPU_ID_ACTIVATION, 11);
GPU_CONSTANT(GPU_ID_CAP, 12);     // the logit softcap, as a float; 0: none
GPU_CONSTANT(GPU_ID_HEADS, 13);   // ids 13 to 19: the shape of attention; see kv.glsl
GPU_CONSTANT(GPU_ID_RUN, 20);     // the most groups that a thread of a mat-vec fetches at once
GPU_CONSTANT(GPU_ID_COMPACT, 21); // which rows are compact
GPU_CONSTANT(GPU_COMPACT_INPUT, 1);
GPU_CONSTANT(GPU_COMPACT_OUTPUT, 2);
GPU_CONSTANT(GPU_ID_ROUTER, 22);     // ids 22 to 27: the shape of a MoE router; see route.glsl
GPU_CONSTANT(GPU_ID_POOLING, 28);    // ids 28 to 30: more of the shape of attention
GPU_CONSTANT(GPU_ID_PARAMETERS, 31); // ids 31 to 33: floats, such as an activation's limits
GPU_CONSTANT(GPU_ID_ROW_OP, 34);     // ids 34 to 41: the shape of an op on rows; see row_op.glsl
GPU_CONSTANT(GPU_N_IDS, 42);

// Flags of an attention block or a delta net, for id 19.
GPU_CONSTANT(GPU_LATENT, 1);   // MLA
GPU_CONSTANT(GPU_ADJACENT, 2); // RoPE rotates adjacent pairs
GPU_CONSTANT(GPU_NORMS_QUERIES, 4);
GPU_CONSTANT(GPU_NORMS_KEYS, 8);
GPU_CONSTANT(GPU_NORMS_VALUES, 16);
GPU_CONSTANT(GPU_HAS_SINKS, 32);
GPU_CONSTANT(GPU_IS_RING, 64);           // the cache is a sliding window's ring buffer
GPU_CONSTANT(GPU_SEES_SPAN, 128);        // attention within a span is not causal
GPU_CONSTANT(GPU_LAYER_NORM, 256);       // the keys' norm is a LayerNorm
GPU_CONSTANT(GPU_PLAIN_QUERY_NORM, 512); // the queries' norm has no weight
GPU_CONSTANT(GPU_CLIPS, 1024);
GPU_CONSTANT(GPU_ROW_SINKS, 2048); // each row has its own sinks
GPU_CONSTANT(GPU_UNDOES_ROPE, 4096);
GPU_CONSTANT(GPU_HAS_GATES, 8192);      // of an indexer's heads
GPU_CONSTANT(GPU_CHANNEL_DECAY, 16384); // KDA

// Flags of a router, for id 24.
GPU_CONSTANT(GPU_HAS_SIGMOID, 1);
GPU_CONSTANT(GPU_HAS_CHOICE_BIAS, 2);
GPU_CONSTANT(GPU_HAS_SQRT_SOFTPLUS, 4);

// Flags of a short convolution, for GPU_ID_ACTIVATION.
GPU_CONSTANT(GPU_ADDS_INPUT, 1);
GPU_CONSTANT(GPU_HAS_SILU, 2);
GPU_CONSTANT(GPU_WITHIN_SPAN, 4);
GPU_CONSTANT(GPU_STACKED_TAPS, 8);

// Values of GPU_ID_MODE. The last three are for prepare.comp.
GPU_CONSTANT(GPU_STORE, 0);    // y = the result
GPU_CONSTANT(GPU_ADD, 1);      // y += the result
GPU_CONSTANT(GPU_FFN_UP, 2);   // y = activation(Wgate x) * (Wup x)
GPU_CONSTANT(GPU_PARTIALS, 3); // attention leaves partial results for merge.comp
GPU_CONSTANT(GPU_TO_HALVES, 4);
GPU_CONSTANT(GPU_SQUARES, 5);
GPU_CONSTANT(GPU_BY_MEAN, 6);

// ---- Weights

// A panel holds 16 rows of a matrix, quantization block by block. Each block's quads come first,
// interleaved across the 16 rows, and then its remaining 16-bit fields, interleaved likewise. Rows
// and columns are padded with zeros to multiples of 32. In a float format, a block is 32 values.
GPU_CONSTANT(GPU_PANEL_ROWS, 16);

// A slab is a run of up to GPU_SLAB_ROWS rows of one matrix or expert. It lies within one
// allocation, so a large tensor can span several. The slab of an expert that is not on the GPU has
// no groups, so its products are zero; its panels are still an address that can be read.
GPU_CONSTANT(GPU_SLAB_ROWS, 16384);

GPU_STRUCT(gpu_slab) {
    uint64_t panels, bias, codebook;
    uint32_t format, n_groups, panel_bytes;
    float scale; // of the products, before the bias
};

// ---- A step

GPU_STRUCT(gpu_row) {
    uint32_t token, span, position;
    uint32_t source; // the row that OP_KEEP_OUTPUTS moves to this place
};

GPU_STRUCT(gpu_span) {
    uint64_t state; // the session's KV page table, sliding windows and recurrent state
    uint32_t first_row, n_rows, position;
    uint32_t checkpoint, restore, n_tentative, n_replayed; // as in step_span
    uint32_t spare[3];
};

// A MoE routing choice. A row has one for each expert that it uses, then one for the dense branch.
GPU_STRUCT(gpu_choice) {
    uint32_t expert;
    float weight;
};

// The tokens of one MoE GEMM workgroup: `n` sorted choices from `first`, all of one expert.
GPU_STRUCT(gpu_tile) { uint32_t expert, first, n; };

// The KV cache stores each KV head in tiles of 64 positions. A tile is a run of squares (64
// positions by 64 dimensions), first of keys and then of values. A square is ordered by position;
// in a quantized one, the codes are followed by an f16 scale for each 32. The tiles of a sliding
// window form a ring buffer.
GPU_CONSTANT(GPU_KV_TILE, 64);
GPU_CONSTANT(GPU_MAX_SPLITS, 128); // the most workgroups that share a query's keys (split-K)
// A replay log entry after its key: 32 values, beta, the decay and padding. KDA's decays follow.
GPU_CONSTANT(GPU_LOG_ENTRY_FLOATS, 36);

// ---- The push constants of each shader

GPU_STRUCT(gpu_input) {
    uint64_t x, gates, norm;
    uint32_t stride, gate_stride, width;
    float epsilon;
};

GPU_STRUCT(gpu_heads) {
    uint64_t spans;
    uint32_t n_spans, n_splits;
    uint32_t page_tiles; // tiles of one KV head in a page or in a ring
    uint32_t offset;     // where this cache starts in a page or in the state, in quads
};

GPU_STRUCT(gpu_embed) {
    uint64_t rows, slabs, y;
    uint32_t stride, n_groups;
    uint32_t token_group; // the group of the row that starts with the token; 0: none
    float scale;
};

GPU_STRUCT(gpu_keep_outputs) {
    uint64_t rows, x;
    uint32_t stride, n_outputs;
};

// In hash routing, `bias` is the table of each token's experts.
GPU_STRUCT(gpu_route) {
    uint64_t scores, choices, bias, expert_scales;
    int32_t dense_column, token_column; // from the scores; 0: absent
    uint32_t stride;
    uint32_t n_rows;
};

GPU_STRUCT(gpu_matvec) {
    gpu_input from;
    uint64_t slabs, y;
    uint32_t stride, n_rows, expert_slabs;
    // Each matrix's first slab, and the column after its last. That includes its padding, unless a
    // workgroup has less than a panel.
    uint32_t parts[6], ends[6];
};

// For experts.comp and combine.comp.
GPU_STRUCT(gpu_experts) {
    gpu_input from;
    gpu_route route;
    uint64_t slabs, y;
    uint32_t stride;
    uint32_t n_dense; // the columns of the dense branch's activations
    // The first slab of each dense matrix and of each routed one: the gate and the up, or the down.
    // In combine.comp, routed[1] says whether any down has a bias.
    uint32_t dense[2], routed[2];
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

GPU_STRUCT(gpu_sort) {
    uint64_t choices, sorted, tiles;
    uint32_t n_rows, n_used, n_tiles;
};

GPU_STRUCT(gpu_gather) {
    uint64_t x, choices, y;
    uint32_t stride, width, n_used, n_added;
};

// With MLA, v is the RoPE part of the queries. For a sparse-attention indexer, q_norm is the bias
// of the keys' LayerNorm. With a clip, it has the queries' scales.
GPU_STRUCT(gpu_rope_store) {
    gpu_heads heads;
    uint64_t rows, q, k, v, q_norm, k_norm, queries;
    uint64_t y;          // a copy of the queries, for comparing devices; may be absent
    uint64_t rope_freqs; // each pair's angle per position, in units of 2^-64 of a turn
    uint32_t stride, q_stride;
    float magnitude, scale, epsilon;
};

GPU_STRUCT(gpu_attend) {
    gpu_heads heads;
    uint64_t queries, selections, partials, sinks, y;
    uint64_t bias, rope_freqs;
    uint32_t selection_stride, y_stride, first_run;
    uint32_t stride;                              // of the bias, and of the rows' sinks
    uint32_t compressed_tiles, compressed_offset; // as in gpu_heads
    float magnitude;
};

GPU_STRUCT(gpu_index) {
    gpu_heads heads;
    uint64_t rows, queries, gates, ranks, y;
    uint32_t stride, y_stride, first_row, depth;
};

GPU_CONSTANT(GPU_ROW_OP_INPUTS, 4);

GPU_STRUCT(gpu_row_op) {
    uint64_t rows, spans;
    uint64_t slices[6], vectors[4]; // the op's first four inputs, and then its first two outputs
    uint32_t strides[6];
    uint32_t history; // where it starts in the session's state
    float epsilon;
};

GPU_STRUCT(gpu_peak) {
    uint64_t x, y;
    uint32_t n; // quads to read, or products of tiles, for each workgroup
};

// In KDA, `taps` has all the taps of q, of k and of v.
GPU_STRUCT(gpu_delta) {
    uint64_t spans, x, y, taps[4], decay_rate, alpha_bias;
    uint32_t state;      // where this block's recurrent state starts in the session's
    uint32_t checkpoint; // the distance from the state to its checkpoint
    // The log of tentative (draft) rows, which are replayed once they are accepted. It holds their
    // raw inputs, and then the entries of each workgroup of delta_rule.comp.
    uint32_t replay_log, log_capacity;
    uint32_t x_stride, y_stride, n_spans, n_key_heads, n_value_heads, tiled, beta, alpha;
};

#endif
