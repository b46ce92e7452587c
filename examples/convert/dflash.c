// dflash.c: reads a DFlash drafter's settings as z-lab's implementation does, and writes them under
// llama.cpp's keys. A drafter that is misread still gives the right text, only slowly, so whatever
// is in doubt is refused.
#include "convert/dflash.h"

#include <inttypes.h>
#include <string.h>

enum { DEFAULT_BLOCK_SIZE = 16, MAX_BLOCK_SIZE = 256, DEFAULT_FIRST_WINDOWED = 28 };

// Looks a key up in dflash_config, and then at the top level, where older checkpoints keep it.
static const json *setting(const model_config *c, const char *key) {
    const json *value = json_get(config_get(c, "dflash_config"), key);
    return value && value->type != JSON_NULL ? value : config_get(c, key);
}

static const char *class_name(const model_config *c) {
    return json_string(json_first(config_get(c, "architectures")), "");
}

bool dflash_is_declared(const model_config *c) {
    return config_get(c, "dflash_config") || strstr(class_name(c), "DFlash") ||
           strstr(class_name(c), "DSpark");
}

static bool is_set(const model_config *c, const char *key) {
    return json_bool(setting(c, key), json_number(setting(c, key), 0) != 0);
}

bool dflash_check_kind(const model_config *c, infer_error *error) {
    if (strstr(class_name(c), "DSpark") || is_set(c, "markov_rank"))
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "this is a DSpark drafter; only DFlash and DFlash 2 can be converted");
    // Without a selector, a multiplier of the logits changes no greedy draft, and is ignored.
    const char *extra = NULL;
    if (!json_equals(config_get(c, "model_type"), "qwen3"))
        extra = "a model_type other than qwen3";
    else if (json_number(setting(c, "input_embedding_scale"), 1) != 1)
        extra = "input_embedding_scale";
    else if (is_set(c, "selector_rank") && json_number(setting(c, "output_multiplier"), 1) != 1)
        extra = "output_multiplier";
    else if (is_set(c, "use_swa"))
        extra = "use_swa";
    else if (is_set(c, "causal"))
        extra = "dflash_config.causal";
    return !extra ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED, "DFlash with %s is not supported", extra);
}

static bool check_range(const char *what, int64_t value, int64_t low, int64_t high,
                        infer_error *error) {
    return (value >= low && value <= high) ||
           FAILURE(error, INFER_ERROR_FORMAT,
                   "%s must be a whole number from %" PRId64 " to %" PRId64, what, low, high);
}

static int64_t natural_or(const model_config *c, const char *key, int64_t fallback) {
    return setting(c, key) ? json_natural(setting(c, key)) : fallback;
}

// An id names the layer whose output is read. Inkling's drafters name the visit whose input is
// read, and end with the LM head's, which is one past the layers and so tells them apart.
static bool read_target_layers(model_config *c, infer_error *error) {
    const json *ids = setting(c, "target_layer_ids");
    if (!json_is(ids, JSON_ARRAY) || ids->size < 1 || ids->size > CONFIG_MAX_LAYERS)
        return FAILURE(error, INFER_ERROR_FORMAT, "target_layer_ids must list from 1 to %d layers",
                       CONFIG_MAX_LAYERS);
    int64_t n_layers = natural_or(c, "num_target_layers", CONFIG_MAX_LAYERS);
    if (!check_range("num_target_layers", n_layers, 1, CONFIG_MAX_LAYERS, error)) return false;
    dflash_settings *d = &c->dflash;
    for (const json *id = json_first(ids); id; id = json_next(id))
        d->counts_visits = json_natural(id) == n_layers;
    const int shift = d->counts_visits ? 0 : 1;
    for (const json *id = json_first(ids); id; id = json_next(id)) {
        if (!check_range("each of target_layer_ids", json_natural(id), 0, n_layers - shift, error))
            return false;
        d->target_layers[d->n_target_layers++] = (int32_t)json_natural(id) + shift;
    }
    return true;
}

static bool is_dflash2(const model_config *c) { return strstr(class_name(c), "DFlash2"); }

static bool read_convolutions(model_config *c, infer_error *error) {
    dflash_settings *d = &c->dflash;
    if (!is_dflash2(c) && !is_set(c, "conv_kernel_size")) return true;
    d->conv_size = natural_or(c, "conv_kernel_size", -1);
    d->conv_group = natural_or(c, "conv_group_size", -1);
    return check_range("conv_kernel_size", d->conv_size, 1, d->block_size, error) &&
           check_range("conv_group_size", d->conv_group, 1, c->n_embd, error);
}

static bool read_selector(model_config *c, infer_error *error) {
    dflash_settings *d = &c->dflash;
    if (!is_dflash2(c) && !is_set(c, "selector_rank")) return true;
    d->selector_rank = natural_or(c, "selector_rank", -1);
    d->selector_top_k = natural_or(c, "selector_top_k", -1);
    const json *mode = setting(c, "selector_softcap_mode");
    d->caps_scores = json_equals(mode, "after_correction");
    if (mode && !d->caps_scores && !json_equals(mode, "before_correction"))
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "selector_softcap_mode must be before_correction or after_correction");
    return check_range("selector_rank", d->selector_rank, 1, c->n_embd, error) &&
           check_range("selector_top_k", d->selector_top_k, 1, c->n_vocab, error);
}

static bool read_windows(model_config *c, infer_error *error) {
    dflash_settings *d = &c->dflash;
    bool has_window = is_set(c, "use_sliding_window") && setting(c, "sliding_window");
    int64_t first = natural_or(c, "max_window_layers", DEFAULT_FIRST_WINDOWED), n_windowed = 0;
    for (int i = 0; i < c->n_layers; i++) {
        if (!config_get(c, "layer_types")) c->is_windowed[i] = has_window && i >= first;
        if (c->is_windowed[i]) n_windowed++;
    }
    // Unless is_causal decides for all layers, the windowed ones are causal and the others are not.
    if (is_set(c, "is_causal") && n_windowed < c->n_layers)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "is_causal is not supported in layers that have no window");
    d->is_causal = !setting(c, "is_causal") || is_set(c, "is_causal");
    if (!n_windowed) return true;
    if (!has_window)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "sliding_attention layers need use_sliding_window and sliding_window");
    d->window = natural_or(c, "sliding_window", 0);
    return check_range("sliding_window", d->window, d->block_size, INT32_MAX, error);
}

bool dflash_read(model_config *c, infer_error *error) {
    dflash_settings *d = &c->dflash;
    d->block_size = natural_or(c, "block_size", DEFAULT_BLOCK_SIZE);
    d->mask_token = natural_or(c, "mask_token_id", -1);
    d->logit_cap = json_number(setting(c, "final_logit_softcapping"), 0);
    return check_range("block_size", d->block_size, 2, MAX_BLOCK_SIZE, error) &&
           check_range("mask_token_id", d->mask_token, 0, c->n_vocab - 1, error) &&
           read_target_layers(c, error) && read_windows(c, error) && read_convolutions(c, error) &&
           read_selector(c, error);
}

void dflash_write(const model_config *c, metadata *m) {
    const dflash_settings *d = &c->dflash;
    metadata_u32(m, "block_size", d->block_size);
    metadata_array(m, d->counts_visits ? "target_visits" : "target_layers", METADATA_I32,
                   (uint64_t)d->n_target_layers);
    buffer_add(&m->bytes, d->target_layers, (size_t)d->n_target_layers * sizeof *d->target_layers);
    if (d->window) {
        metadata_u32(m, "attention.sliding_window", d->window);
        metadata_array(m, "attention.sliding_window_pattern", METADATA_BOOL, (uint64_t)c->n_layers);
        for (int i = 0; i < c->n_layers; i++)
            buffer_add(&m->bytes, &(uint8_t){c->is_windowed[i]}, 1);
        metadata_bool(m, "attention.causal", d->is_causal);
    }
    if (d->logit_cap > 0) metadata_f32(m, "final_logit_softcapping", d->logit_cap);
    if (d->conv_size) {
        metadata_u32(m, "conv_kernel_size", d->conv_size);
        metadata_u32(m, "conv_group_size", d->conv_group);
    }
    if (d->selector_rank) {
        metadata_u32(m, "selector_rank", d->selector_rank);
        metadata_u32(m, "selector_top_k", d->selector_top_k);
    }
    if (d->caps_scores) metadata_bool(m, "selector_softcap_after_correction", true);
    m->scope = "tokenizer.ggml";
    metadata_u32(m, "mask_token_id", d->mask_token);
}
