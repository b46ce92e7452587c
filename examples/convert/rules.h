// rules.h: the table that names each Hugging Face tensor in GGUF, with its shape and its changes.
#ifndef RULES_H
#define RULES_H

#include "convert/config.h"

// A length that follows from config.json. Delta-net lengths start with DELTA.
typedef enum dimension {
    ONE,
    VOCAB,
    POSITIONS, // in an encoder's checkpoint
    CONTEXT,   // those of them that are kept
    TOKEN_TYPES,
    WIDTH, // n_embd
    TWO_WIDTHS,
    THREE_WIDTHS,
    TARGETS,      // n_embd for each target layer that DFlash reads
    SPAN_TAPS,    // of one of DFlash 2's convolutions
    DYNAMIC_TAPS, // of the two around a block, for all groups of channels
    SELECTOR_RANK,
    HEAD,     // head_dim
    HEADS,    // the number of query heads
    QUERIES,  // all query heads, and their output gates in a hybrid model
    KEYS,     // all KV heads
    ATTENDED, // the output of all query heads
    ROPE_PAIRS,
    DENSE,   // the hidden size of the dense FFN
    EXPERTS, // the number of experts
    EXPERT,  // the hidden size of one expert
    SHARED,  // the hidden size of the shared expert
    DELTA_HEAD,
    DELTA_HEADS,
    DELTA_GATES,
    DELTA_VALUES,
    DELTA_QKV,
    DELTA_QKVZ,
    CONV_SIZE,     // the taps of a delta net's convolution, or of LFM's
    STREAMS,       // the number of residual streams
    STREAMS_WIDTH, // all of them
    STREAMS_RANK,  // the hidden size of the gate that mixes them
    INDEX_HEAD,
    INDEX_QUERIES,
    INDEX_QK,
    NGRAM_HEAD,  // a row of the table
    NGRAM_WIDTH, // the rows of all the heads
    NGRAM_CONV,
} dimension;

typedef enum tensor_change {
    CHANGE_NONE,
    CHANGE_NORM,         // add the 1 that hybrid models leave out of RMSNorm weights
    CHANGE_PAIR_ROWS,    // llama: put the two rows that RoPE rotates as a pair side by side
    CHANGE_TILE_ROWS,    // qwen35: value heads from grouped order to tiled
    CHANGE_TILE_COLUMNS, // qwen35: the same reordering, of columns
    CHANGE_DECAY,        // tile the rows, and turn A_log into -exp(A_log)
    CHANGE_TAKE_QKV,     // qwen3next: all q, all k and all v from rows that go by key head
    CHANGE_TAKE_Z,       // qwen3next: all z from the same rows
    CHANGE_TAKE_INDEX_Q, // qwen4exp: the indexer's queries from rows that end with its key
    CHANGE_TAKE_INDEX_K, // qwen4exp: that key
    CHANGE_JOIN_SHARDS,  // qwen4exp: the n-gram table, whole or in shards, with all the rows it has
    CHANGE_JOIN_COLUMNS, // qwen4exp: fc_embedding and fc_hidden, side by side
    CHANGE_TWO_SIDES,    // DFlash 2: a matrix for a block's input, and then one for its result
    CHANGE_CUT_POSITIONS, // BERT: keep the rows of the context
    CHANGE_GATE_EXPERTS,  // stack the experts, or take the first halves of gate_up_proj
    CHANGE_UP_EXPERTS,    // stack the experts, or take the second halves of gate_up_proj
    CHANGE_DOWN_EXPERTS,  // stack the experts, or take all of the stacked down_proj
    CHANGE_ROPE_DIVISORS, // no source tensor: computed from config.json
} tensor_change;

typedef struct mapping_rule {
    uint64_t needs; // HAS_ traits
    const char *source, *target;
    dimension rows, columns;
    tensor_change change;
} mapping_rule;

// Each table ends with a rule that has no target.
extern const mapping_rule layer_rules[], lfm_layer_rules[], output_norm_rules[], mtp_rules[],
    dflash_rules[];

// An encoder's embedding, each of its layers, and a reranker's head.
extern const mapping_rule encoder_rules[], encoder_layer_rules[], reranker_rules[];

// A mixer makes a block's input from the residual streams. Its names complete a prefix.
extern const mapping_rule mixer_rules[], inject_rules[];

int64_t rule_dimension(const model_config *c, dimension d);

// The rows of the source tensor, of which a rule may take a part.
dimension rule_source_rows(const mapping_rule *rule);

// The row of the source that becomes `row`.
int64_t rule_source_row(const mapping_rule *rule, const model_config *c, int64_t row);

// Changes the values of rows in place. `scratch` has room for one row.
void rule_change_values(const mapping_rule *rule, const model_config *c, float *values,
                        int64_t n_rows, float *scratch);

#endif
