// model.c: the public calls on a loaded model and its vocabulary.
#include "engine/engine.h"

const char *infer_version(void) { return INFER_VERSION; }

const infer_model_info *infer_model_describe(const infer_model *model) {
    return model ? &model->info : NULL;
}

uint64_t infer_dequantize(uint32_t type, const void *blocks, uint64_t n, float *values) {
    const format *f = format_find(type);
    if (!f || n % (uint64_t)f->block_weights || (values && !blocks)) return 0;
    const uint64_t n_blocks = n / (uint64_t)f->block_weights;
    const uint64_t block_bytes = (uint64_t)f->block_bytes;
    for (uint64_t i = 0; values && i < n_blocks; i++, values += f->block_weights)
        format_to_floats(f, (const uint8_t *)blocks + i * block_bytes, values, f->block_weights);
    return n_blocks * block_bytes;
}

static bool model_check_loaded(const infer_model *m, infer_error *err) {
    if (!argument_is_given(m, "model", err)) return false;
    return m->device || FAIL(err, INFER_ERROR_ARGUMENT, "the model's weights are not loaded");
}

bool infer_model_reconnect(infer_model *model, infer_error *error) {
    if (!model_check_loaded(model, error)) return false;
    const monitor hooks = {.user = model->options.user, .cancel = model->options.cancel};
    fair_lock_acquire(&model->lock);
    bool ok = pipeline_revive(&model->pipeline, &hooks, error) > 0;
    fair_lock_release(&model->lock);
    return ok;
}

bool infer_model_peaks(infer_model *model, infer_peaks *peaks, infer_error *error) {
    if (!model_check_loaded(model, error) || !argument_is_given(peaks, "peaks", error))
        return false;
    const node_assignment *own = &model->solution.chosen.nodes[0];
    const bool uses_gpu = own->need.gpu.buffers > 0;
    if (uses_gpu || model->tp_group || own->n_layers < model->info.n_layers)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s runs some of the model, and only this machine's CPU can be measured",
                    uses_gpu ? "a GPU" : "a worker");
    fair_lock_acquire(&model->lock);
    *peaks = cpu_roofline(model->device);
    fair_lock_release(&model->lock);
    return true;
}

bool infer_model_save_prompts(infer_model *model, infer_error *error) {
    if (!argument_is_given(model, "model", error)) return false;
    fair_lock_acquire(&model->lock);
    bool ok = prompt_cache_save(&model->prompt_cache, error);
    fair_lock_release(&model->lock);
    return ok;
}

const char *infer_model_string(const infer_model *model, const char *key) {
    const char *value = NULL;
    if (model && key) gguf_get_string(&model->gguf, key, &value, NULL);
    return value;
}

double infer_model_number(const infer_model *model, const char *key, double fallback) {
    const gguf_value *v = model && key ? gguf_find(&model->gguf, key) : NULL;
    return v && !v->is_array && gguf_is(v, GGUF_NUMBER) ? gguf_number_at(v, 0) : fallback;
}

int infer_tokenize(const infer_model *model, const char *string, size_t size, unsigned flags,
                   infer_token *tokens, int capacity, infer_error *error) {
    if (!argument_is_given(model, "model", error)) return -1;
    text input = {size ? string : "", size};
    return tokenizer_encode(model->tokenizer, input, flags, tokens, capacity, error);
}

const char *infer_token_text(const infer_model *model, infer_token token, size_t *size) {
    text bytes = model ? tokenizer_text(model->tokenizer, token) : text_of("");
    if (size) *size = bytes.size;
    return bytes.data;
}

unsigned infer_token_flags(const infer_model *model, infer_token token) {
    return model ? tokenizer_flags(model->tokenizer, token) : 0;
}

infer_sampler *infer_sampler_new(const infer_model *model, const infer_sampler_options *options,
                                 infer_error *error) {
    if (!argument_is_given(model, "model", error)) return NULL;
    int n_suppressed = 0;
    const infer_token *suppressed = tokenizer_suppressed(model->tokenizer, &n_suppressed);
    return sampler_new(model->arena.allocator, model->info.n_vocab, suppressed, n_suppressed,
                       options, error);
}
