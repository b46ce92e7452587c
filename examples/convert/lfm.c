// lfm.c: see lfm.h. The defaults are those of transformers.
#include "convert/lfm.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MAX_FFN_WIDTH = 1 << 22, MAX_WINDOW = 1 << 30 };

static bool is_lfm3(const model_config *c) { return c->architecture->traits & HAS_LFM3_LAYOUT; }

// The type of a layer, if config.json has no layer_types.
static const char *usual_layer_type(const model_config *c, int layer) {
    if (is_lfm3(c)) {
        if (layer % 4 == 2) return "full_attention";
        return layer % 4 == 0 && layer > 0 ? "sliding_attention" : "conv";
    }
    const json *listed = config_get(c, "full_attn_idxs");
    for (const json *index = json_first(listed); index; index = json_next(index))
        if (json_natural(index) == layer) return "full_attention";
    return listed ? "conv" : "full_attention";
}

static bool read_layers(model_config *c, infer_error *error) {
    const json *types = config_get(c, "layer_types"), *given = json_first(types);
    if (types && (types->type != JSON_ARRAY || types->size != c->n_layers))
        return FAILURE(error, INFER_ERROR_FORMAT, "layer_types must list %" PRId64 " layers",
                       c->n_layers);
    bool has_window = false;
    for (int i = 0; i < c->n_layers; i++, given = json_next(given)) {
        const char *type = given ? json_string(given, "?") : usual_layer_type(c, i);
        c->is_recurrent[i] = strcmp(type, "conv") == 0;
        c->is_windowed[i] = is_lfm3(c) && strcmp(type, "sliding_attention") == 0;
        has_window |= c->is_windowed[i];
        if (!c->is_recurrent[i] && !c->is_windowed[i] && strcmp(type, "full_attention") != 0)
            return FAILURE(error, INFER_ERROR_UNSUPPORTED, "the layer type %.40s is not supported",
                           type);
    }
    if (!has_window) return true;
    const json *window = json_get(c->root, "sliding_window");
    c->lfm.window = window ? json_natural(window) : 256;
    return (c->lfm.window > 0 && c->lfm.window <= MAX_WINDOW) ||
           FAILURE(error, INFER_ERROR_FORMAT, "sliding_window must be from 1 to %d", MAX_WINDOW);
}

// LFM2 takes two thirds of the width that it is given. Unless the multiplier is null, it then
// multiplies that and rounds it up.
static bool adjust_width(model_config *c, infer_error *error) {
    double width = json_number(config_get(c, "block_ff_dim"), (double)c->dense_width);
    if (json_bool(config_get(c, "block_auto_adjust_ff_dim"), true)) {
        const json *multiplier = json_get(c->root, "block_ffn_dim_multiplier");
        const double unit = json_number(config_get(c, "block_multiple_of"), 256);
        width = floor(2 * width / 3);
        if (!json_is(multiplier, JSON_NULL))
            width = unit * ceil(floor(json_number(multiplier, 1) * width) / unit);
    }
    if (!(width >= 1 && width <= MAX_FFN_WIDTH))
        return FAILURE(error, INFER_ERROR_FORMAT, "the block_ settings give an FFN of width %g",
                       width);
    c->dense_width = (int64_t)width;
    return true;
}

// Reads the base of one kind of layer's RoPE, and the share of a head's pairs that turn. The two
// numbers come in as the defaults.
static bool read_own_rope(const model_config *c, const char *kind, double *base, double *share,
                          infer_error *error) {
    const json *all = config_get(c, "rope_parameters"), *own = json_get(all, kind);
    if (!all) return true;
    const char *type = json_string(json_get(own, "rope_type"), "default");
    const bool may_be_partial =
        strcmp(kind, "full_attention") == 0 && !strcmp(type, "proportional");
    *base = json_number(json_get(own, "rope_theta"), 0);
    *share = json_number(json_get(own, "partial_rotary_factor"), 1);
    if (!(*base > 0 && *base <= FLT_MAX && *share > 0 && *share <= 1))
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "rope_parameters.%s needs a positive rope_theta, and a "
                       "partial_rotary_factor of at most 1",
                       kind);
    const bool is_plain = strcmp(type, "default") == 0 && *share == 1;
    return ((is_plain || may_be_partial) && json_number(json_get(own, "factor"), 1) == 1) ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED, "this RoPE of %s layers is not supported", kind);
}

static bool read_ropes(model_config *c, infer_error *error) {
    double share = 0.5, window_share = 1;
    c->lfm.window_rope_base = 1e4;
    if (strcmp(c->rope_type, "default") != 0)
        return FAILURE(error, INFER_ERROR_UNSUPPORTED, "RoPE scaling of LFM3 is not supported");
    if (!read_own_rope(c, "full_attention", &c->rope_base, &share, error)) return false;
    c->lfm.n_turning_pairs = (int64_t)(share * (double)c->head_dim) / 2;
    return !c->lfm.window ||
           read_own_rope(c, "sliding_attention", &c->lfm.window_rope_base, &window_share, error);
}

bool lfm_read(model_config *c, infer_error *error) {
    if (!read_layers(c, error)) return false;
    if (is_lfm3(c)) {
        c->lfm.has_post_norms = json_bool(config_get(c, "use_sandwich_norm"), true);
        return read_ropes(c, error);
    }
    c->is_tied = json_bool(config_get(c, "tie_embedding"), c->is_tied);
    return adjust_width(c, error);
}

void lfm_write(const model_config *c, metadata *m) {
    metadata_array(m, "attention.head_count_kv", METADATA_I32, (uint64_t)c->n_layers);
    for (int i = 0; i < c->n_layers; i++)
        metadata_put_u32(&m->bytes, c->is_recurrent[i] ? 0 : (uint32_t)c->n_kv_heads);
    if (!is_lfm3(c)) return;
    metadata_f32(m, "rope.freq_base_swa", c->lfm.window_rope_base);
    if (c->lfm.window) metadata_u32(m, "attention.sliding_window", c->lfm.window);
    metadata_array(m, "attention.sliding_window_pattern", METADATA_BOOL, (uint64_t)c->n_layers);
    for (int i = 0; i < c->n_layers; i++) buffer_add(&m->bytes, &(uint8_t){c->is_windowed[i]}, 1);
}
