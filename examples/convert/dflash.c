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
    const char *extension = NULL;
    if (strstr(class_name(c), "DFlash2") || is_set(c, "selector_rank") ||
        is_set(c, "conv_kernel_size"))
        extension = "DFlash2";
    if (strstr(class_name(c), "DSpark") || is_set(c, "markov_rank")) extension = "DSpark";
    if (extension)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "this is a %s drafter; only plain DFlash can be converted", extension);
    // A multiplier or a cap on the logits changes no greedy draft, so those settings are ignored.
    const char *extra = NULL;
    if (!json_equals(config_get(c, "model_type"), "qwen3"))
        extra = "a model_type other than qwen3";
    else if (json_number(setting(c, "input_embedding_scale"), 1) != 1)
        extra = "input_embedding_scale";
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

static bool read_target_layers(model_config *c, infer_error *error) {
    const json *ids = setting(c, "target_layer_ids");
    if (!json_is(ids, JSON_ARRAY) || ids->size < 1 || ids->size > CONFIG_MAX_LAYERS)
        return FAILURE(error, INFER_ERROR_FORMAT, "target_layer_ids must list from 1 to %d layers",
                       CONFIG_MAX_LAYERS);
    int64_t n_layers = natural_or(c, "num_target_layers", CONFIG_MAX_LAYERS);
    if (!check_range("num_target_layers", n_layers, 1, CONFIG_MAX_LAYERS, error)) return false;
    for (const json *id = json_first(ids); id; id = json_next(id)) {
        if (!check_range("each of target_layer_ids", json_natural(id), 0, n_layers - 1, error))
            return false;
        c->dflash.target_layers[c->dflash.n_target_layers++] = (int32_t)json_natural(id) + 1;
    }
    return true;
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
    return check_range("block_size", d->block_size, 2, MAX_BLOCK_SIZE, error) &&
           check_range("mask_token_id", d->mask_token, 0, c->n_vocab - 1, error) &&
           read_target_layers(c, error) && read_windows(c, error);
}

void dflash_write(const model_config *c, metadata *m) {
    const dflash_settings *d = &c->dflash;
    metadata_u32(m, "block_size", d->block_size);
    metadata_array(m, "target_layers", METADATA_I32, (uint64_t)d->n_target_layers);
    buffer_add(&m->bytes, d->target_layers, (size_t)d->n_target_layers * sizeof *d->target_layers);
    if (d->window) {
        metadata_u32(m, "attention.sliding_window", d->window);
        metadata_array(m, "attention.sliding_window_pattern", METADATA_BOOL, (uint64_t)c->n_layers);
        for (int i = 0; i < c->n_layers; i++)
            buffer_add(&m->bytes, &(uint8_t){c->is_windowed[i]}, 1);
        metadata_bool(m, "attention.causal", d->is_causal);
    }
    m->scope = "tokenizer.ggml";
    metadata_u32(m, "mask_token_id", d->mask_token);
}
