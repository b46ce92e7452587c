// config.c: reads config.json as transformers 4 and 5 write it. A setting that GGUF cannot carry is
// refused, since dropping it would give a model that loads and is wrong.
#include "convert/config.h"

#include "common/disk.h"
#include "convert/dflash.h"
#include "convert/lfm.h"
#include "convert/ngrams.h"
#include "convert/pooling.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    LLAMA = HAS_PLAIN_LAYERS | HAS_LLAMA_LAYOUT,
    QWEN3 = HAS_PLAIN_LAYERS | HAS_QK_NORM,
    HYBRID = HAS_HYBRID_LAYERS | HAS_QK_NORM,
    HYBRID_MOE = HYBRID | HAS_EXPERTS | HAS_SHARED_EXPERT,
    LFM = HAS_CONV_LAYERS | HAS_DENSE | HAS_TIED_DEFAULT,
};

static const architecture architectures[] = {
    {"llama", "llama", LLAMA | HAS_DENSE, 1e4},
    {"mistral", "llama", LLAMA | HAS_DENSE, 1e4},
    {"mixtral", "llama", LLAMA | HAS_EXPERTS, 1e6},
    {"qwen3", "qwen3", QWEN3 | HAS_DENSE, 1e4},
    {"qwen3_moe", "qwen3moe", QWEN3 | HAS_EXPERTS, 1e4},
    {"qwen3_next", "qwen3next", HYBRID_MOE | HAS_GROUPED_HEADS, 1e4},
    {"qwen3_5", "qwen35", HYBRID | HAS_DENSE | HAS_TILED_HEADS, 1e4},
    {"qwen3_5_moe", "qwen35moe", HYBRID_MOE | HAS_TILED_HEADS, 1e4},
    {"qwen4_exp", "qwen4exp", HYBRID_MOE | HAS_TILED_HEADS | HAS_STREAMS, 1e4},
    {"smollm3", "smollm3", LLAMA | HAS_DENSE | HAS_NOPE_LAYERS | HAS_TIED_DEFAULT, 2e6},
    {"bert", "bert", HAS_ENCODER, 0},
    {"qwen2", "qwen2", HAS_PLAIN_LAYERS | HAS_DENSE | HAS_QKV_BIASES, 1e4},
    {"lfm2", "lfm2", LFM | HAS_LFM2_LAYOUT, 1e6},
    {"lfm3", "lfm3", LFM | HAS_LFM3_LAYOUT, 1e6},
};

// DFlash is not in the table above, because its config.json gives the model_type of Qwen3.
static const architecture dflash = {"DFlash", "dflash", QWEN3 | HAS_DENSE | HAS_DFLASH, 1e4};

// Limits under which no product of sizes overflows.
enum { MAX_STREAMS = 64, MAX_COUNT = 1 << 14, MAX_WIDTH = 1 << 22, MAX_CTX = 1 << 30 };

// An integer of config.json. It is stored in a field of model_config and, if gguf_key is set,
// written to GGUF unchanged.
typedef struct size_setting {
    unsigned needs;
    const char *key, *gguf_key;
    size_t field;
    int64_t limit;
} size_setting;

#define FIELD(name) offsetof(model_config, name)
static const size_setting size_settings[] = {
    {0, "num_hidden_layers", NULL, FIELD(n_layers), CONFIG_MAX_LAYERS},
    {0, "vocab_size", "vocab_size", FIELD(n_vocab), MAX_WIDTH},
    {0, "max_position_embeddings", "context_length", FIELD(n_ctx), MAX_CTX},
    {0, "hidden_size", "embedding_length", FIELD(n_embd), MAX_WIDTH},
    {0, "num_attention_heads", "attention.head_count", FIELD(n_heads), MAX_COUNT},
    {0, "num_key_value_heads", "attention.head_count_kv", FIELD(n_kv_heads), MAX_COUNT},
    {0, "head_dim", "attention.key_length", FIELD(head_dim), MAX_COUNT},
    {HAS_DENSE, "intermediate_size", "feed_forward_length", FIELD(dense_width), MAX_WIDTH},
    {HAS_ENCODER, "intermediate_size", "feed_forward_length", FIELD(dense_width), MAX_WIDTH},
    {HAS_ENCODER, "max_position_embeddings", NULL, FIELD(n_positions), MAX_WIDTH},
    {HAS_ENCODER, "type_vocab_size", NULL, FIELD(n_token_types), MAX_COUNT},
    {HAS_EXPERTS, "num_experts", "expert_count", FIELD(n_experts), MAX_COUNT},
    {HAS_EXPERTS, "num_experts_per_tok", "expert_used_count", FIELD(n_experts_used), MAX_COUNT},
    {HAS_EXPERTS, "moe_intermediate_size", "expert_feed_forward_length", FIELD(expert_width),
     MAX_WIDTH},
    {HAS_SHARED_EXPERT, "shared_expert_intermediate_size", "expert_shared_feed_forward_length",
     FIELD(shared_width), MAX_WIDTH},
    {HAS_HYBRID_LAYERS, "linear_num_key_heads", "ssm.group_count", FIELD(n_key_heads), MAX_COUNT},
    {HAS_HYBRID_LAYERS, "linear_num_value_heads", "ssm.time_step_rank", FIELD(n_value_heads),
     MAX_COUNT},
    {HAS_HYBRID_LAYERS, "linear_key_head_dim", "ssm.state_size", FIELD(state_size), MAX_COUNT},
    {HAS_HYBRID_LAYERS, "linear_conv_kernel_dim", "ssm.conv_kernel", FIELD(conv_size), MAX_COUNT},
    {HAS_CONV_LAYERS, "conv_L_cache", "shortconv.l_cache", FIELD(conv_size), MAX_COUNT},
    {HAS_STREAMS, "hc_count", "hyper_connection.count", FIELD(n_streams), MAX_STREAMS},
    {HAS_STREAMS, "hc_lowrank", "hyper_connection.low_rank", FIELD(stream_rank), MAX_COUNT},
    {HAS_STREAMS, "indexer_n_heads", "attention.indexer.head_count", FIELD(n_index_heads),
     MAX_COUNT},
    {HAS_STREAMS, "indexer_head_dim", "attention.indexer.key_length", FIELD(index_dim), MAX_COUNT},
    {HAS_STREAMS, "indexer_budget", "attention.indexer.top_k", FIELD(index_top_k), MAX_CTX},
    {HAS_STREAMS, "indexer_compress_ratio", NULL, FIELD(index_block), MAX_COUNT},
    {HAS_STREAMS, "ngram_size", "ple.ngram_size", FIELD(ngrams.size), NGRAMS_MAX_SIZE},
    {HAS_STREAMS, "heads_per_ngram", "ple.heads_per_ngram", FIELD(ngrams.heads_per_size),
     NGRAMS_MAX_HEADS},
    {HAS_STREAMS, "ple_embed_dim", NULL, FIELD(ngrams.width), MAX_WIDTH},
    {HAS_STREAMS, "ple_conv_kernel_size", "ple.conv_kernel", FIELD(ngrams.conv_size), MAX_COUNT},
};

static bool has(const model_config *c, unsigned traits) {
    return (c->architecture->traits & traits) == traits;
}

static const json *get_either(const json *first, const json *second) {
    if (first && first->type != JSON_NULL) return first;
    return json_is(second, JSON_NULL) ? NULL : second;
}

const json *config_get(const model_config *c, const char *key) {
    return get_either(json_get(c->text, key), json_get(c->root, key));
}

static bool read_architecture(model_config *c, infer_error *error) {
    if (dflash_is_declared(c)) {
        c->architecture = &dflash;
        return dflash_check_kind(c, error);
    }
    const char *type = json_string(json_get(c->root, "model_type"), NULL);
    if (!type) return FAILURE(error, INFER_ERROR_FORMAT, "model_type is missing");
    buffer known = {0};
    for (size_t i = 0; i < LENGTH_OF(architectures); i++) {
        const char *name = architectures[i].model_type;
        if (string_starts(type, name)) {
            const char *suffix = type + strlen(name);
            if (!*suffix || strcmp(suffix, "_text") == 0) c->architecture = &architectures[i];
        }
        buffer_format(&known, "%s%s", i ? ", " : "", name);
    }
    if (!c->architecture)
        failure_set(error, INFER_ERROR_UNSUPPORTED,
                    "the architecture %.80s cannot be converted; these can: %s", type,
                    known.failed ? "" : known.data);
    buffer_free(&known);
    return c->architecture != NULL;
}

// Returns the value of a setting that config.json leaves out, or 0 if it has no default.
static int64_t implied_size(const model_config *c, size_t field) {
    if (field == FIELD(n_kv_heads)) return c->n_heads;
    if (field == FIELD(head_dim) && has(c, HAS_LFM3_LAYOUT)) return 128;
    if (field == FIELD(conv_size) && has(c, LFM)) return has(c, HAS_LFM3_LAYOUT) ? 7 : 3;
    if (field == FIELD(dense_width)) return json_natural(config_get(c, "block_ff_dim"));
    if (field == FIELD(head_dim) && c->n_heads) return c->n_embd / c->n_heads;
    if (field == FIELD(n_experts)) return json_natural(config_get(c, "num_local_experts"));
    if (field == FIELD(expert_width)) return json_natural(config_get(c, "intermediate_size"));
    if (field == FIELD(n_streams) || field == FIELD(ngrams.conv_size)) return 4;
    if (field == FIELD(n_token_types)) return 2;
    if (field == FIELD(stream_rank)) return 320;
    if (field == FIELD(ngrams.size)) return 3;
    if (field == FIELD(ngrams.heads_per_size)) return 8;
    if (field == FIELD(ngrams.width)) return c->n_embd;
    return 0;
}

static const char *describe_number(const json *value) {
    if (!value) return "missing";
    return json_is(value, JSON_NUMBER) ? value->text : "not a number";
}

static bool read_sizes(model_config *c, infer_error *error) {
    for (const size_setting *s = size_settings; s < size_settings + LENGTH_OF(size_settings); s++) {
        if (!has(c, s->needs)) continue;
        const json *value = config_get(c, s->key);
        int64_t size = value ? json_natural(value) : implied_size(c, s->field);
        if (size < 1 || size > s->limit)
            return FAILURE(error, INFER_ERROR_FORMAT,
                           "%s is %.40s; it must be a whole number from 1 to %" PRId64, s->key,
                           describe_number(value), s->limit);
        memcpy((char *)c + s->field, &size, sizeof size);
    }
    const char *fault = NULL;
    if (c->n_heads % c->n_kv_heads)
        fault = "num_key_value_heads does not divide num_attention_heads";
    else if (c->n_experts_used > c->n_experts)
        fault = "num_experts_per_tok exceeds the number of experts";
    else if (c->n_key_heads && c->n_value_heads % c->n_key_heads)
        fault = "linear_num_key_heads does not divide linear_num_value_heads";
    else if (c->index_block && c->index_top_k % c->index_block)
        fault = "indexer_compress_ratio does not divide indexer_budget";
    return !fault || FAILURE(error, INFER_ERROR_FORMAT, "%s", fault);
}

static bool refuse_setting(const char *what, infer_error *error) {
    return FAILURE(error, INFER_ERROR_UNSUPPORTED, "%s is not supported", what);
}

// GGUF has no key for the layers without RoPE: readers take every fourth. Despite its name,
// no_rope_layers has a 1 for each layer that has RoPE. It overrides the interval.
static bool skips_every_fourth_rope(const model_config *c) {
    const json *flags = config_get(c, "no_rope_layers"), *flag = json_first(flags);
    if (!flags) return json_number(config_get(c, "no_rope_layer_interval"), 4) == 4;
    for (int i = 0; i < c->n_layers; i++, flag = json_next(flag))
        if (json_natural(flag) != ((i + 1) % 4 != 0)) return false;
    return true;
}

static bool check_features(const model_config *c, infer_error *error) {
    const json *quantization = config_get(c, "quantization_config");
    if (quantization)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "quantization_config says that the weights are already quantized (%.40s); "
                       "convert the original model instead",
                       json_string(json_get(quantization, "quant_method"), "method not named"));
    const char *usual = has(c, HAS_ENCODER) ? "gelu" : "silu";
    const char *activation = json_string(config_get(c, "hidden_act"), usual);
    if (strcmp(strcmp(activation, "swish") == 0 ? "silu" : activation, usual) != 0)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED, "hidden_act \"%.40s\" is not supported",
                       activation);
    int64_t window = json_natural(config_get(c, "sliding_window"));
    if (window > 0 && window < c->n_ctx && !has(c, HAS_DFLASH) &&
        json_bool(config_get(c, "use_sliding_window"), has(c, HAS_LLAMA_LAYOUT)))
        return refuse_setting("a sliding_window shorter than the context", error);
    if (has(c, HAS_EXPERTS) && !json_bool(config_get(c, "norm_topk_prob"), !has(c, QWEN3)))
        return refuse_setting("routing without norm_topk_prob", error);
    if (has(c, HYBRID) && json_natural(config_get(c, "linear_value_head_dim")) != c->state_size)
        return refuse_setting("a linear_value_head_dim unlike linear_key_head_dim", error);
    if (has(c, HAS_NOPE_LAYERS) && !skips_every_fourth_rope(c))
        return refuse_setting("a no_rope_layers pattern other than every fourth layer", error);
    if (has(c, HAS_STREAMS) && !json_equals(config_get(c, "output_gate_type"), "sigmoid"))
        return refuse_setting("an output_gate_type other than sigmoid", error);
    return true;
}

static bool read_layer_types(model_config *c, infer_error *error) {
    if (!has(c, HYBRID) && !has(c, HAS_DFLASH) && !has(c, HAS_NOPE_LAYERS)) return true;
    const json *types = config_get(c, "layer_types");
    const json *every = config_get(c, "full_attention_interval");
    int64_t interval = every ? json_natural(every) : 4;
    if (interval < 1)
        return FAILURE(error, INFER_ERROR_FORMAT, "full_attention_interval must be 1 or more");
    if (types && (types->type != JSON_ARRAY || types->size != c->n_layers))
        return FAILURE(error, INFER_ERROR_FORMAT, "layer_types must list %" PRId64 " layers",
                       c->n_layers);
    const json *type = json_first(types);
    for (int i = 0; i < c->n_layers; i++, type = json_next(type)) {
        bool is_linear = type ? json_equals(type, "linear_attention") : (i + 1) % interval != 0;
        c->is_recurrent[i] = has(c, HYBRID) && is_linear;
        c->is_windowed[i] = has(c, HAS_DFLASH) && json_equals(type, "sliding_attention");
        bool is_indexed = has(c, HAS_STREAMS) && json_equals(type, "indexed_attention");
        if (type && !c->is_recurrent[i] && !c->is_windowed[i] && !is_indexed &&
            !json_equals(type, "full_attention"))
            return FAILURE(error, INFER_ERROR_UNSUPPORTED, "the layer type %.40s is not supported",
                           json_string(type, "?"));
    }
    return true;
}

// Reads a number from RoPE's settings or else from the model's, where transformers 4 kept some.
static bool read_positive(const model_config *c, const char *key, double fallback, double *number,
                          infer_error *error) {
    const json *value = get_either(json_get(c->rope, key), config_get(c, key));
    *number = value ? json_number(value, 0) : fallback;
    return (*number > 0 && *number <= FLT_MAX) ||
           FAILURE(error, INFER_ERROR_FORMAT, "%s must be a positive number", key);
}

static bool read_rope_scaling(model_config *c, infer_error *error) {
    if (strcmp(c->rope_type, "default") == 0) return true;
    bool is_yarn = strcmp(c->rope_type, "yarn") == 0;
    bool is_llama3 = strcmp(c->rope_type, "llama3") == 0 && has(c, HAS_LLAMA_LAYOUT);
    if (!is_yarn && !is_llama3 && strcmp(c->rope_type, "linear") != 0)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED, "the rope_type %.40s is not supported",
                       c->rope_type);
    if (!read_positive(c, "factor", 0, &c->rope_factor, error) ||
        !read_positive(c, "original_max_position_embeddings", (double)c->n_ctx, &c->rope_n_ctx,
                       error) ||
        !read_positive(c, is_yarn ? "beta_slow" : "low_freq_factor", 1, &c->rope_low, error) ||
        !read_positive(c, is_yarn ? "beta_fast" : "high_freq_factor", is_yarn ? 32 : 4,
                       &c->rope_high, error))
        return false;
    if (c->rope_n_ctx > MAX_CTX)
        return FAILURE(error, INFER_ERROR_FORMAT, "original_max_position_embeddings is too large");
    if (is_yarn && (json_number(json_get(c->rope, "attention_factor"), 0) != 0 ||
                    json_number(json_get(c->rope, "mscale_all_dim"), 0) != 0 ||
                    !json_bool(json_get(c->rope, "truncate"), true)))
        return refuse_setting("YaRN with attention_factor, mscale_all_dim or truncate", error);
    return true;
}

static bool read_rope(model_config *c, infer_error *error) {
    // Model cards tell users to add rope_scaling for long contexts, so rope_scaling overrides
    // rope_parameters.
    const json *parameters = config_get(c, "rope_parameters");
    double base, share, usual_share = has(c, HYBRID) && !has(c, HAS_STREAMS) ? 0.25 : 1;
    c->rope = parameters;
    if (!read_positive(c, "rope_theta", c->architecture->rope_base, &base, error) ||
        !read_positive(c, "partial_rotary_factor", usual_share, &share, error))
        return false;
    c->rope = get_either(config_get(c, "rope_scaling"), parameters);
    c->rope_type = json_string(json_get(c->rope, "rope_type"),
                               json_string(json_get(c->rope, "type"), "default"));
    if (share > 1 || (share < 1 && !has(c, HYBRID)))
        return refuse_setting("this partial_rotary_factor", error);
    c->n_rotated = (int64_t)((double)c->head_dim * share);
    if (c->n_rotated < 2 || c->n_rotated % 2)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "RoPE cannot turn %" PRId64 " dimensions in pairs", c->n_rotated);
    return read_positive(c, "rope_theta", base, &c->rope_base, error) &&
           read_rope_scaling(c, error);
}

static bool read_encoder(model_config *c, infer_error *error) {
    if (strcmp(json_string(config_get(c, "position_embedding_type"), "absolute"), "absolute") != 0)
        return refuse_setting("a position_embedding_type other than absolute", error);
    if (json_bool(config_get(c, "is_decoder"), false))
        return refuse_setting("BERT with is_decoder", error);
    c->rope_type = "default";
    return read_positive(c, "layer_norm_eps", 1e-12, &c->norm_epsilon, error);
}

static bool read_settings(model_config *c, infer_error *error) {
    if (!read_architecture(c, error)) return false;
    c->is_tied = json_bool(json_get(c->root, "tie_word_embeddings"), has(c, HAS_TIED_DEFAULT)) ||
                 json_bool(json_get(c->text, "tie_word_embeddings"), false);
    if (!read_sizes(c, error)) return false;
    if (!check_features(c, error)) return false;
    if (has(c, HAS_ENCODER)) return read_encoder(c, error);
    if (!read_positive(c, has(c, LFM) ? "norm_eps" : "rms_norm_eps", has(c, LFM) ? 1e-5 : 1e-6,
                       &c->norm_epsilon, error))
        return false;
    if (!read_layer_types(c, error)) return false;
    if (!read_rope(c, error)) return false;
    if (has(c, LFM) && !lfm_read(c, error)) return false;
    if (has(c, HAS_STREAMS) && !ngrams_read_settings(c, error)) return false;
    return !has(c, HAS_DFLASH) || dflash_read(c, error);
}

bool config_read(model_config *c, const char *folder, infer_error *error) {
    disk_path path = disk_join(folder, "config.json", "");
    *c = (model_config){.root = json_parse_file(path.text, error)};
    if (!c->root) return false;
    c->text = json_get(c->root, "text_config");
    bool ok = read_settings(c, error);
    if (!ok) failure_prefix(error, path.text);
    return ok && pooling_read(c, folder, error);
}

bool config_read_optional(const char *folder, const char *name, json **root, infer_error *error) {
    disk_path path = disk_join(folder, name, "");
    if (disk_file_size(path.text) < 0) return true;
    *root = json_parse_file(path.text, error);
    return *root != NULL;
}

void config_free(model_config *c) { json_free(c->root); }

float config_rope_divisor(const model_config *c, int64_t pair) {
    if (has(c, HAS_LFM3_LAYOUT)) return pair < c->lfm.n_turning_pairs ? 1 : 1e30F;
    double frequency = pow(c->rope_base, -2.0 * (double)pair / (double)c->n_rotated);
    double turns = c->rope_n_ctx * frequency / (2 * M_PI); // within the original context
    double kept = fmin(fmax((turns - c->rope_low) / (c->rope_high - c->rope_low), 0), 1);
    return (float)(1 / (kept + (1 - kept) / c->rope_factor));
}

static void write_rope(const model_config *c, metadata *m) {
    metadata_f32(m, "rope.freq_base", c->rope_base);
    metadata_u32(m, "rope.dimension_count", c->n_rotated);
    if (has(c, HAS_TILED_HEADS)) {
        // llama.cpp needs the M-RoPE sections, although text has the same position on every axis.
        static const int32_t sections[] = {11, 11, 10, 0};
        metadata_array(m, "rope.dimension_sections", METADATA_I32, LENGTH_OF(sections));
        buffer_add(&m->bytes, sections, sizeof sections);
    }
    bool is_yarn = strcmp(c->rope_type, "yarn") == 0;
    if (!is_yarn && strcmp(c->rope_type, "linear") != 0) return;
    metadata_string(m, "rope.scaling.type", c->rope_type);
    metadata_f32(m, "rope.scaling.factor", c->rope_factor);
    if (!is_yarn) return;
    metadata_u32(m, "rope.scaling.original_context_length", (int64_t)c->rope_n_ctx);
    metadata_f32(m, "rope.scaling.yarn_beta_fast", c->rope_high);
    metadata_f32(m, "rope.scaling.yarn_beta_slow", c->rope_low);
}

// Writes which layers are recurrent: as an interval if they follow one, which older readers
// understand, or else as a list.
static void write_layer_types(const model_config *c, int64_t n_blocks, metadata *m) {
    int interval = 1;
    while (c->is_recurrent[interval - 1]) interval++;
    bool is_regular = true;
    for (int i = 0; i < c->n_layers; i++)
        is_regular &= c->is_recurrent[i] == ((i + 1) % interval != 0);
    if (is_regular) {
        metadata_u32(m, "full_attention_interval", interval);
        return;
    }
    metadata_array(m, "attention.recurrent_layers", METADATA_BOOL, (uint64_t)n_blocks);
    for (int i = 0; i < n_blocks; i++) buffer_add(&m->bytes, &(uint8_t){c->is_recurrent[i]}, 1);
}

void config_write(const model_config *c, bool has_mtp_layer, metadata *m) {
    m->scope = c->architecture->name;
    int64_t n_blocks = has_mtp_layer ? c->n_layers + 1 : c->n_layers;
    metadata_u32(m, "block_count", n_blocks);
    if (has_mtp_layer) metadata_u32(m, "nextn_predict_layers", 1);
    for (const size_setting *s = size_settings; s < size_settings + LENGTH_OF(size_settings); s++) {
        int64_t size;
        memcpy(&size, (const char *)c + s->field, sizeof size);
        if (s->field == FIELD(n_kv_heads) && has(c, LFM)) continue; // it has one for each layer
        if (s->gguf_key && has(c, s->needs)) metadata_u32(m, s->gguf_key, size);
    }
    if (has(c, LLAMA | HAS_EXPERTS)) metadata_u32(m, "feed_forward_length", c->expert_width);
    metadata_u32(m, "attention.value_length", c->head_dim);
    if (c->pooling) metadata_u32(m, "pooling_type", c->pooling);
    if (has(c, HAS_ENCODER)) {
        metadata_f32(m, "attention.layer_norm_epsilon", c->norm_epsilon);
        metadata_bool(m, "attention.causal", false);
        return;
    }
    metadata_f32(m, "attention.layer_norm_rms_epsilon", c->norm_epsilon);
    write_rope(c, m);
    if (has(c, HAS_DFLASH)) dflash_write(c, m);
    if (has(c, LFM)) lfm_write(c, m);
    if (!has(c, HYBRID)) return;
    metadata_u32(m, "ssm.inner_size", c->n_value_heads * c->state_size);
    write_layer_types(c, n_blocks, m);
    if (!has(c, HAS_STREAMS)) return;
    metadata_array(m, "attention.compress_ratios", METADATA_I32, (uint64_t)n_blocks);
    for (int i = 0; i < n_blocks; i++)
        metadata_put_u32(&m->bytes, c->is_recurrent[i] ? 0 : (uint32_t)c->index_block);
}
