// rules.c: the tensors of a layer, and the arithmetic of their changes.
#include "convert/rules.h"

#include <math.h>
#include <string.h>

enum {
    ATTN = HAS_ATTENTION,
    NORMED = HAS_ATTENTION | HAS_QK_NORM,
    DELTA = HAS_DELTA_NET,
    GROUPED = HAS_DELTA_NET | HAS_GROUPED_HEADS,
    TILED = HAS_DELTA_NET | HAS_TILED_HEADS,
    QWEN_MOE = HAS_EXPERTS | HAS_QK_NORM,
    MIXTRAL = HAS_EXPERTS | HAS_LLAMA_LAYOUT,
    SHARING = HAS_SHARED_EXPERT,
    SINGLE = HAS_ONE_STREAM,
    SINGLE_HYBRID = HAS_ONE_STREAM | HAS_HYBRID_LAYERS,
    INDEXED = HAS_ATTENTION | HAS_STREAMS,
    NGRAMS = HAS_NGRAMS,
    SPANS = HAS_SPAN_CONVS,
    BIASED = HAS_ENCODER, // a rule that needs this trait takes a bias too
    LFM2_ATTN = HAS_ATTENTION | HAS_LFM2_LAYOUT,
    LFM3_ATTN = HAS_ATTENTION | HAS_LFM3_LAYOUT,
};

// Names get ".weight", unless they end in "$". An expert's number takes the place of "#".
// clang-format off
const mapping_rule layer_rules[] = {
    {SINGLE,           "input_layernorm",          "attn_norm",           WIDTH, ONE, CHANGE_NORM},
    {HAS_PLAIN_LAYERS, "post_attention_layernorm", "ffn_norm",            WIDTH, ONE, CHANGE_NORM},
    {SINGLE_HYBRID,    "post_attention_layernorm", "post_attention_norm", WIDTH, ONE, CHANGE_NORM},

    {ATTN,   "self_attn.q_proj", "attn_q",      QUERIES, WIDTH,    CHANGE_PAIR_ROWS},
    {ATTN,   "self_attn.k_proj", "attn_k",      KEYS,    WIDTH,    CHANGE_PAIR_ROWS},
    {ATTN,   "self_attn.v_proj", "attn_v",      KEYS,    WIDTH,    CHANGE_NONE},
    {ATTN,   "self_attn.o_proj", "attn_output", WIDTH,   ATTENDED, CHANGE_NONE},
    {NORMED, "self_attn.q_norm", "attn_q_norm", HEAD,    ONE,      CHANGE_NORM},
    {NORMED, "self_attn.k_norm", "attn_k_norm", HEAD,    ONE,      CHANGE_NORM},

    {HAS_QKV_BIASES, "self_attn.q_proj.bias$", "attn_q.bias$", QUERIES, ONE, CHANGE_NONE},
    {HAS_QKV_BIASES, "self_attn.k_proj.bias$", "attn_k.bias$", KEYS,    ONE, CHANGE_NONE},
    {HAS_QKV_BIASES, "self_attn.v_proj.bias$", "attn_v.bias$", KEYS,    ONE, CHANGE_NONE},

    {INDEXED, "self_attn.indexer.index_qk_proj", "indexer.q_proj", INDEX_QUERIES, WIDTH,
     CHANGE_TAKE_INDEX_Q},
    {INDEXED, "self_attn.indexer.index_qk_proj", "indexer.k_proj", INDEX_HEAD, WIDTH,
     CHANGE_TAKE_INDEX_K},
    {INDEXED, "self_attn.indexer.q_layernorm",   "indexer.q_norm", INDEX_HEAD, ONE, CHANGE_NORM},
    {INDEXED, "self_attn.indexer.k_layernorm",   "indexer.k_norm", INDEX_HEAD, ONE, CHANGE_NORM},

    {NGRAMS, "ple.key_proj",   "ple_key",        STREAMS_WIDTH, NGRAM_WIDTH, CHANGE_NONE},
    {NGRAMS, "ple.value_proj", "ple_value",      WIDTH,         NGRAM_WIDTH, CHANGE_NONE},
    {NGRAMS, "ple.norm_key",   "ple_norm_key",   STREAMS_WIDTH, ONE,         CHANGE_NORM},
    {NGRAMS, "ple.norm_query", "ple_norm_query", STREAMS_WIDTH, ONE,         CHANGE_NORM},
    {NGRAMS, "ple.norm_conv",  "ple_norm_conv",  STREAMS_WIDTH, ONE,         CHANGE_NORM},
    {NGRAMS, "ple.conv1d",     "ple_conv1d",     STREAMS_WIDTH, NGRAM_CONV,  CHANGE_NONE},

    {GROUPED, "linear_attn.in_proj_qkvz", "attn_qkv",  DELTA_QKV,    WIDTH, CHANGE_TAKE_QKV},
    {GROUPED, "linear_attn.in_proj_qkvz", "attn_gate", DELTA_VALUES, WIDTH, CHANGE_TAKE_Z},
    {GROUPED, "linear_attn.in_proj_ba",   "ssm_ba",    DELTA_GATES,  WIDTH, CHANGE_NONE},
    {TILED,   "linear_attn.in_proj_qkv",  "attn_qkv",  DELTA_QKV,    WIDTH, CHANGE_TILE_ROWS},
    {TILED,   "linear_attn.in_proj_z",    "attn_gate", DELTA_VALUES, WIDTH, CHANGE_TILE_ROWS},
    {TILED,   "linear_attn.in_proj_b",    "ssm_beta",  DELTA_HEADS,  WIDTH, CHANGE_TILE_ROWS},
    {TILED,   "linear_attn.in_proj_a",    "ssm_alpha", DELTA_HEADS,  WIDTH, CHANGE_TILE_ROWS},

    {DELTA, "linear_attn.conv1d",   "ssm_conv1d",   DELTA_QKV,   CONV_SIZE,    CHANGE_TILE_ROWS},
    {DELTA, "linear_attn.A_log$",   "ssm_a$",       DELTA_HEADS, ONE,          CHANGE_DECAY},
    {DELTA, "linear_attn.dt_bias$", "ssm_dt.bias$", DELTA_HEADS, ONE,          CHANGE_TILE_ROWS},
    {DELTA, "linear_attn.norm",     "ssm_norm",     DELTA_HEAD,  ONE,          CHANGE_NONE},
    {DELTA, "linear_attn.out_proj", "ssm_out",      WIDTH,       DELTA_VALUES, CHANGE_TILE_COLUMNS},

    {SPANS, "attention_conv.base_kernel$", "attn_conv_base$", SPAN_TAPS, WIDTH, CHANGE_TWO_SIDES},
    {SPANS, "mlp_conv.base_kernel$",       "ffn_conv_base$",  SPAN_TAPS, WIDTH, CHANGE_TWO_SIDES},
    {SPANS, "attention_conv.kernel_projection", "attn_conv_proj", DYNAMIC_TAPS, WIDTH, CHANGE_NONE},
    {SPANS, "mlp_conv.kernel_projection",       "ffn_conv_proj",  DYNAMIC_TAPS, WIDTH, CHANGE_NONE},

    {HAS_DENSE, "mlp.gate_proj", "ffn_gate", DENSE, WIDTH, CHANGE_NONE},
    {HAS_DENSE, "mlp.up_proj",   "ffn_up",   DENSE, WIDTH, CHANGE_NONE},
    {HAS_DENSE, "mlp.down_proj", "ffn_down", WIDTH, DENSE, CHANGE_NONE},

    {QWEN_MOE, "mlp.gate",                "ffn_gate_inp",  EXPERTS, WIDTH,  CHANGE_NONE},
    {QWEN_MOE, "mlp.experts.#.gate_proj", "ffn_gate_exps", EXPERT,  WIDTH,  CHANGE_GATE_EXPERTS},
    {QWEN_MOE, "mlp.experts.#.up_proj",   "ffn_up_exps",   EXPERT,  WIDTH,  CHANGE_UP_EXPERTS},
    {QWEN_MOE, "mlp.experts.#.down_proj", "ffn_down_exps", WIDTH,   EXPERT, CHANGE_DOWN_EXPERTS},

    {MIXTRAL, "block_sparse_moe.gate",         "ffn_gate_inp",  EXPERTS, WIDTH, CHANGE_NONE},
    {MIXTRAL, "block_sparse_moe.experts.#.w1", "ffn_gate_exps", EXPERT, WIDTH, CHANGE_GATE_EXPERTS},
    {MIXTRAL, "block_sparse_moe.experts.#.w3", "ffn_up_exps",   EXPERT, WIDTH, CHANGE_UP_EXPERTS},
    {MIXTRAL, "block_sparse_moe.experts.#.w2", "ffn_down_exps", WIDTH, EXPERT, CHANGE_DOWN_EXPERTS},

    {SHARING, "mlp.shared_expert_gate",      "ffn_gate_inp_shexp", WIDTH,  ONE,    CHANGE_NONE},
    {SHARING, "mlp.shared_expert.gate_proj", "ffn_gate_shexp",     SHARED, WIDTH,  CHANGE_NONE},
    {SHARING, "mlp.shared_expert.up_proj",   "ffn_up_shexp",       SHARED, WIDTH,  CHANGE_NONE},
    {SHARING, "mlp.shared_expert.down_proj", "ffn_down_shexp",     WIDTH,  SHARED, CHANGE_NONE},
    {0},
};

const mapping_rule lfm_layer_rules[] = {
    {0,              "operator_norm",      "attn_norm",           WIDTH, ONE, CHANGE_NONE},
    {0,              "ffn_norm",           "ffn_norm",            WIDTH, ONE, CHANGE_NONE},
    {HAS_POST_NORMS, "post_operator_norm", "post_attention_norm", WIDTH, ONE, CHANGE_NONE},
    {HAS_POST_NORMS, "post_ffn_norm",      "post_ffw_norm",       WIDTH, ONE, CHANGE_NONE},

    {HAS_CONV, "conv.in_proj",  "shortconv.in_proj",  THREE_WIDTHS, WIDTH,     CHANGE_NONE},
    {HAS_CONV, "conv.conv",     "shortconv.conv",     WIDTH,        CONV_SIZE, CHANGE_NONE},
    {HAS_CONV, "conv.out_proj", "shortconv.out_proj", WIDTH,        WIDTH,     CHANGE_NONE},

    {ATTN,      "self_attn.q_proj",      "attn_q",      QUERIES, WIDTH,    CHANGE_NONE},
    {ATTN,      "self_attn.k_proj",      "attn_k",      KEYS,    WIDTH,    CHANGE_NONE},
    {ATTN,      "self_attn.v_proj",      "attn_v",      KEYS,    WIDTH,    CHANGE_NONE},
    {LFM2_ATTN, "self_attn.out_proj",    "attn_output", WIDTH,   ATTENDED, CHANGE_NONE},
    {LFM2_ATTN, "self_attn.q_layernorm", "attn_q_norm", HEAD,    ONE,      CHANGE_NONE},
    {LFM2_ATTN, "self_attn.k_layernorm", "attn_k_norm", HEAD,    ONE,      CHANGE_NONE},
    {LFM3_ATTN, "self_attn.o_proj",      "attn_output", WIDTH,   ATTENDED, CHANGE_NONE},
    {LFM3_ATTN, "self_attn.q_norm",      "attn_q_norm", HEAD,    ONE,      CHANGE_NONE},
    {LFM3_ATTN, "self_attn.k_norm",      "attn_k_norm", HEAD,    ONE,      CHANGE_NONE},
    {LFM3_ATTN, "self_attn.gate_proj",   "attn_gate",   HEADS,   WIDTH,    CHANGE_NONE},

    {0, "feed_forward.w1", "ffn_gate", DENSE, WIDTH, CHANGE_NONE},
    {0, "feed_forward.w3", "ffn_up",   DENSE, WIDTH, CHANGE_NONE},
    {0, "feed_forward.w2", "ffn_down", WIDTH, DENSE, CHANGE_NONE},
    {0},
};

// The RMSNorm after the last layer.
const mapping_rule output_norm_rules[] = {
    {HAS_PLAIN_LAYERS,  "norm",           "output_norm",     WIDTH, ONE, CHANGE_NORM},
    {HAS_HYBRID_LAYERS, "norm",           "output_norm",     WIDTH, ONE, CHANGE_NORM},
    {HAS_LFM2_LAYOUT,   "embedding_norm", "token_embd_norm", WIDTH, ONE, CHANGE_NONE},
    {HAS_LFM3_LAYOUT,   "embedding_norm", "output_norm",     WIDTH, ONE, CHANGE_NONE},
    {0},
};

// The tensors that the MTP block has besides those of a layer.
const mapping_rule mtp_rules[] = {
    {SINGLE, "fc",                    "nextn.eh_proj",          WIDTH, TWO_WIDTHS, CHANGE_NONE},
    {0,      "pre_fc_norm_embedding", "nextn.enorm",            WIDTH, ONE,        CHANGE_NORM},
    {SINGLE, "pre_fc_norm_hidden",    "nextn.hnorm",            WIDTH, ONE,        CHANGE_NORM},
    {SINGLE, "norm",                  "nextn.shared_head_norm", WIDTH, ONE,        CHANGE_NORM},

    {HAS_STREAMS, "fc_",                "nextn.eh_proj", WIDTH, TWO_WIDTHS,  CHANGE_JOIN_COLUMNS},
    {HAS_STREAMS, "pre_fc_norm_hidden", "nextn.hnorm",   STREAMS_WIDTH, ONE, CHANGE_NORM},
    {0},
};

const mapping_rule mixer_rules[] = {
    {HAS_STREAMS, "hc_norm",               "norm", STREAMS_WIDTH, ONE,           CHANGE_NORM},
    {HAS_STREAMS, "input_mix_weight_down", "down", STREAMS_RANK,  STREAMS_WIDTH, CHANGE_NONE},
    {HAS_STREAMS, "input_mix_weight_up",   "up",   STREAMS_WIDTH, STREAMS_RANK,  CHANGE_NONE},
    {0},
};

// A layer's mixers also weigh the block's output for each stream.
const mapping_rule inject_rules[] = {
    {HAS_STREAMS, "block_inject_weight", "inject", STREAMS, STREAMS_WIDTH, CHANGE_NONE},
    {0},
};

const mapping_rule encoder_rules[] = {
    {0, "word_embeddings",       "token_embd",    VOCAB,       WIDTH, CHANGE_NONE},
    {0, "position_embeddings",   "position_embd", CONTEXT,     WIDTH, CHANGE_CUT_POSITIONS},
    {0, "token_type_embeddings", "token_types",   TOKEN_TYPES, WIDTH, CHANGE_NONE},
    {BIASED, "LayerNorm", "token_embd_norm", WIDTH, ONE, CHANGE_NONE},
    {0},
};

const mapping_rule encoder_layer_rules[] = {
    {BIASED, "attention.self.query",       "attn_q",            WIDTH, WIDTH, CHANGE_NONE},
    {BIASED, "attention.self.key",         "attn_k",            WIDTH, WIDTH, CHANGE_NONE},
    {BIASED, "attention.self.value",       "attn_v",            WIDTH, WIDTH, CHANGE_NONE},
    {BIASED, "attention.output.dense",     "attn_output",       WIDTH, WIDTH, CHANGE_NONE},
    {BIASED, "attention.output.LayerNorm", "attn_output_norm",  WIDTH, ONE,   CHANGE_NONE},
    {BIASED, "intermediate.dense",         "ffn_up",            DENSE, WIDTH, CHANGE_NONE},
    {BIASED, "output.dense",               "ffn_down",          WIDTH, DENSE, CHANGE_NONE},
    {BIASED, "output.LayerNorm",           "layer_output_norm", WIDTH, ONE,   CHANGE_NONE},
    {0},
};

const mapping_rule reranker_rules[] = {
    {BIASED, "pooler.dense", "cls",        WIDTH, WIDTH, CHANGE_NONE},
    {BIASED, "classifier",   "cls.output", ONE,   WIDTH, CHANGE_NONE},
    {0},
};

// The tensors that a DFlash drafter has besides those of its layers.
const mapping_rule dflash_rules[] = {
    {0, "fc",          "fc",              WIDTH, TARGETS, CHANGE_NONE},
    {0, "hidden_norm", "enc.output_norm", WIDTH, ONE,    CHANGE_NONE},
    {0, "norm",        "output_norm",     WIDTH, ONE,    CHANGE_NONE},

    {HAS_SELECTOR, "candidate_selector.hidden_projection",     "selector_hidden",
     SELECTOR_RANK, WIDTH, CHANGE_NONE},
    {HAS_SELECTOR, "candidate_selector.predecessor_codebook$", "selector_predecessor",
     VOCAB, SELECTOR_RANK, CHANGE_NONE},
    {HAS_SELECTOR, "candidate_selector.successor_codebook$",   "selector_successor",
     VOCAB, SELECTOR_RANK, CHANGE_NONE},
    {0},
};
// clang-format on

int64_t rule_dimension(const model_config *c, dimension d) {
    bool is_gated = c->architecture->traits & HAS_HYBRID_LAYERS;
    switch (d) {
    case ONE: break;
    case VOCAB: return c->n_vocab;
    case POSITIONS: return c->n_positions;
    case CONTEXT: return c->n_ctx;
    case TOKEN_TYPES: return c->n_token_types;
    case WIDTH: return c->n_embd;
    case TWO_WIDTHS: return 2 * c->n_embd;
    case THREE_WIDTHS: return 3 * c->n_embd;
    case TARGETS: return c->dflash.n_target_layers * c->n_embd;
    case SPAN_TAPS: return c->dflash.conv_size;
    case DYNAMIC_TAPS: return 2 * c->dflash.conv_size * (c->n_embd / c->dflash.conv_group);
    case SELECTOR_RANK: return c->dflash.selector_rank;
    case HEAD: return c->head_dim;
    case HEADS: return c->n_heads;
    case QUERIES: return (is_gated ? 2 : 1) * c->n_heads * c->head_dim;
    case KEYS: return c->n_kv_heads * c->head_dim;
    case ATTENDED: return c->n_heads * c->head_dim;
    case ROPE_PAIRS: return c->n_rotated / 2;
    case DENSE: return c->dense_width;
    case EXPERTS: return c->n_experts;
    case EXPERT: return c->expert_width;
    case SHARED: return c->shared_width;
    case DELTA_HEAD: return c->state_size;
    case DELTA_HEADS: return c->n_value_heads;
    case DELTA_GATES: return 2 * c->n_value_heads;
    case DELTA_VALUES: return c->n_value_heads * c->state_size;
    case DELTA_QKV: return (2 * c->n_key_heads + c->n_value_heads) * c->state_size;
    case DELTA_QKVZ: return 2 * (c->n_key_heads + c->n_value_heads) * c->state_size;
    case CONV_SIZE: return c->conv_size;
    case STREAMS: return c->n_streams;
    case STREAMS_WIDTH: return c->n_streams * c->n_embd;
    case STREAMS_RANK: return c->stream_rank;
    case INDEX_HEAD: return c->index_dim;
    case INDEX_QUERIES: return c->n_index_heads * c->index_dim;
    case INDEX_QK: return (c->n_index_heads + 1) * c->index_dim;
    case NGRAM_HEAD: return c->ngrams.width / c->ngrams.n_heads;
    case NGRAM_WIDTH: return c->ngrams.width;
    case NGRAM_CONV: return c->ngrams.conv_size;
    }
    return 1;
}

dimension rule_source_rows(const mapping_rule *rule) {
    switch (rule->change) {
    case CHANGE_TAKE_QKV:
    case CHANGE_TAKE_Z: return DELTA_QKVZ;
    case CHANGE_TAKE_INDEX_Q:
    case CHANGE_TAKE_INDEX_K: return INDEX_QK;
    case CHANGE_CUT_POSITIONS: return POSITIONS;
    default: return rule->rows;
    }
}

// Maps an index in GGUF's order to the checkpoint's. A checkpoint keeps the value heads of each key
// head together. GGUF's qwen35 has the first value head of every key head, then the second of every
// key head, and so on. Any q and k that come before the values stay where they are.
static int64_t untile(const model_config *c, dimension along, int64_t at) {
    int64_t head_dim = along == DELTA_HEADS ? 1 : c->state_size;
    int64_t start = rule_dimension(c, along) - c->n_value_heads * head_dim;
    if (at < start || !(c->architecture->traits & HAS_TILED_HEADS)) return at;
    int64_t head = (at - start) / head_dim, per_key = c->n_value_heads / c->n_key_heads;
    int64_t grouped = head % c->n_key_heads * per_key + head / c->n_key_heads;
    return at + (grouped - head) * head_dim;
}

// Maps a row in GGUF's order (all q, all k, all v, all z) to the checkpoint's, which keeps the q,
// k, v and z of each key head together.
static int64_t regroup(const model_config *c, int64_t row) {
    int64_t key = c->state_size, values = c->n_value_heads / c->n_key_heads * key;
    int64_t sizes[] = {key, key, values, values}, start = 0;
    int part = 0;
    for (; part < 3 && row >= sizes[part] * c->n_key_heads; part++) {
        row -= sizes[part] * c->n_key_heads;
        start += sizes[part];
    }
    return row / sizes[part] * 2 * (key + values) + start + row % sizes[part];
}

int64_t rule_source_row(const mapping_rule *rule, const model_config *c, int64_t row) {
    switch (rule->change) {
    case CHANGE_PAIR_ROWS: {
        if (!(c->architecture->traits & HAS_LLAMA_LAYOUT)) return row;
        int64_t within = row % c->head_dim;
        return row - within + within / 2 + within % 2 * (c->head_dim / 2);
    }
    case CHANGE_TILE_ROWS:
    case CHANGE_DECAY: return untile(c, rule->rows, row);
    case CHANGE_TAKE_QKV: return regroup(c, row);
    case CHANGE_TAKE_Z: return regroup(c, rule_dimension(c, DELTA_QKV) + row);
    case CHANGE_TAKE_INDEX_K: return rule_dimension(c, INDEX_QUERIES) + row;
    default: return row;
    }
}

void rule_change_values(const mapping_rule *rule, const model_config *c, float *values,
                        int64_t n_rows, float *scratch) {
    int64_t columns = rule_dimension(c, rule->columns), count = n_rows * columns;
    if (rule->change == CHANGE_NORM && (c->architecture->traits & HAS_HYBRID_LAYERS))
        for (int64_t i = 0; i < count; i++) values[i] += 1;
    if (rule->change == CHANGE_DECAY)
        for (int64_t i = 0; i < count; i++) values[i] = -expf(values[i]);
    if (rule->change != CHANGE_TILE_COLUMNS) return;
    for (float *row = values; row < values + count; row += columns) {
        memcpy(scratch, row, (size_t)columns * sizeof *row);
        for (int64_t at = 0; at < columns; at += c->state_size)
            memcpy(row + at, scratch + untile(c, rule->columns, at),
                   (size_t)c->state_size * sizeof *row);
    }
}
