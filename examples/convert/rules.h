// rules.h: the table that names each Hugging Face tensor in GGUF, with its shape and its changes.
#ifndef RULES_H
#define RULES_H

#include "convert/config.h"

// A length that follows from config.json. Delta-net lengths start with DELTA.
typedef enum dimension {
    ONE,
    VOCAB,
    WIDTH,
    TWO_WIDTHS,
    TAPPED, // a width for each layer that DFlash reads
    HEAD,
    QUERIES, // with their gates, in a hybrid
    KEYS,
    ATTENDED,
    ROPE_PAIRS,
    DENSE,
    EXPERTS,
    EXPERT,
    SHARED,
    DELTA_HEAD,
    DELTA_HEADS,
    DELTA_GATES,
    DELTA_VALUES,
    DELTA_QKV,
    DELTA_QKVZ,
    DELTA_TAPS,
} dimension;

typedef enum tensor_change {
    CHANGE_NONE,
    CHANGE_NORM,          // add the 1 that hybrids leave out
    CHANGE_PAIR_ROWS,     // llama: bring the rows that RoPE turns together side by side
    CHANGE_TILE_ROWS,     // qwen35: value heads from grouped order to tiled
    CHANGE_TILE_COLUMNS,  // the same along a row
    CHANGE_DECAY,         // tile the rows, and turn A_log into -exp(A_log)
    CHANGE_TAKE_QKV,      // qwen3next: all q, all k and all v from rows that go by key head
    CHANGE_TAKE_Z,        // and all z
    CHANGE_GATE_EXPERTS,  // stack the experts, or take the first halves of gate_up_proj
    CHANGE_UP_EXPERTS,    // or the second halves
    CHANGE_DOWN_EXPERTS,  // or down_proj whole
    CHANGE_ROPE_DIVISORS, // worked out from config.json
} tensor_change;

typedef struct mapping_rule {
    uint64_t needs; // traits
    const char *source, *target;
    dimension rows, columns;
    tensor_change change;
} mapping_rule;

// Each table ends with a rule that has no target.
extern const mapping_rule layer_rules[], draft_rules[], dflash_rules[];

int64_t rule_dimension(const model_config *c, dimension d);

// The row of the source that becomes `row`.
int64_t rule_source_row(const mapping_rule *rule, const model_config *c, int64_t row);

// Changes the values of rows in place. `scratch` has room for one row.
void rule_change_values(const mapping_rule *rule, const model_config *c, float *values,
                        int64_t n_rows, float *scratch);

#endif
