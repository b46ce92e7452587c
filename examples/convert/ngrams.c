// ngrams.c: the keys of qwen4exp's n-gram table. The hash's multipliers have up to 63 bits, so they
// go from I64 tensors to u64 keys and never through a float.
#include "convert/ngrams.h"

#include <inttypes.h>
#include <stdio.h>

bool ngrams_read_settings(model_config *c, infer_error *error) {
    ngram_settings *s = &c->ngrams;
    const json *layers = config_get(c, "ple_layer_ids"); // which count from 1
    s->layer = json_natural(json_first(layers)) - 1;
    if (!json_is(layers, JSON_ARRAY) || layers->size != 1 || s->layer < 0 ||
        s->layer >= c->n_layers || !c->is_recurrent[s->layer])
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "ple_layer_ids must list one linear_attention layer, counting from 1");

    const json *eos = config_get(c, "eos_token_id");
    s->eos = json_natural(json_is(eos, JSON_ARRAY) ? json_first(eos) : eos);
    if (s->eos < 0 || s->eos >= c->n_vocab)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "eos_token_id must be a token, since n-grams start again after it");

    s->n_heads = (s->size - 1) * s->heads_per_size;
    if (s->n_heads < 1 || s->n_heads > NGRAMS_MAX_HEADS || s->width % s->n_heads)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "ngram_size and heads_per_ngram give %" PRId64
                       " heads; from 1 to %d must divide ple_embed_dim",
                       s->n_heads, NGRAMS_MAX_HEADS);
    return true;
}

typedef struct constant {
    const char *name;
    int64_t *values, count;
    int64_t least, most; // of each value
} constant;

static bool read_constant(const constant *k, int64_t layer, const checkpoint *weights,
                          infer_error *error) {
    char name[96];
    snprintf(name, sizeof name, "layers.%" PRId64 ".ple.ple_embedding.%s", layer, k->name);
    stored_tensor *t = checkpoint_find(weights, name);
    if (!t) return FAILURE(error, INFER_ERROR_FORMAT, "the tensor %s is missing", name);
    if (!stored_is_integer(t) || t->rank != 1 || t->shape[0] != k->count)
        return FAILURE(error, INFER_ERROR_FORMAT, "the tensor %s must be %" PRId64 " values in I64",
                       t->full_name, k->count);
    t->is_used = true;
    if (!stored_read(t, 0, (size_t)k->count, k->values, error)) return false;
    for (int64_t i = 0; i < k->count; i++)
        if (k->values[i] < k->least || k->values[i] > k->most)
            return FAILURE(error, INFER_ERROR_FORMAT,
                           "the tensor %s holds %" PRId64 "; it must be from %" PRId64
                           " to %" PRId64,
                           t->full_name, k->values[i], k->least, k->most);
    return true;
}

bool ngrams_read_hash(ngram_hash *hash, const model_config *c, const checkpoint *weights,
                      infer_error *error) {
    const ngram_settings *s = &c->ngrams;
    // transformers hashes in signed integers and GGUF's readers in unsigned ones. They agree as
    // long as no product overflows.
    const constant constants[] = {
        {"layer_multipliers", hash->multipliers, s->size, 1, INT64_MAX / c->n_vocab},
        {"ngram_heads_offsets", hash->offsets, s->n_heads, 0, INT32_MAX},
        {"ngram_heads_vocab_sizes", hash->sizes, s->n_heads, 1, INT32_MAX},
    };
    for (size_t i = 0; i < LENGTH_OF(constants); i++)
        if (!read_constant(&constants[i], s->layer, weights, error)) return false;
    hash->n_rows = 0;
    for (int64_t head = 0; head < s->n_heads; head++) {
        int64_t end = hash->offsets[head] + hash->sizes[head];
        if (end > hash->n_rows) hash->n_rows = end;
    }
    return true;
}

static void write_wide(metadata *m, const char *key, const int64_t *values, int64_t count) {
    metadata_array(m, key, METADATA_U64, (uint64_t)count);
    buffer_add(&m->bytes, values, (size_t)count * sizeof *values);
}

void ngrams_write(const ngram_hash *hash, const model_config *c, metadata *m) {
    const ngram_settings *s = &c->ngrams;
    metadata_array(m, "ple.layers", METADATA_I32, 1);
    metadata_put_u32(&m->bytes, (uint32_t)s->layer);
    metadata_u32(m, "ple.eos_token_id", s->eos);
    metadata_u32(m, "embedding_length_per_layer_input", s->width / s->n_heads);
    write_wide(m, "ple.layer_multipliers", hash->multipliers, s->size);
    write_wide(m, "ple.head_offsets", hash->offsets, s->n_heads);
    write_wide(m, "ple.head_vocab_sizes", hash->sizes, s->n_heads);
}
