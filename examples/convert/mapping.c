// mapping.c: walks the rules for each layer and claims the tensors that they name. Whatever is left
// over is refused, since a model that lacks a tensor writes wrong text and gives no other sign.
#include "convert/mapping.h"

#include "convert/rules.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct tensor_name {
    char text[128];
} tensor_name;

// The prefixes and the suffix that complete the tensor names in a table of rules.
typedef struct scope {
    char source[64], target[32]; // prefixes
    const char *suffix;
} scope;

typedef struct source {
    const stored_tensor *tensor;
    int64_t first_row;
} source;

static tensor_name make_name(const char *prefix, const char *pattern, int expert,
                             const char *suffix) {
    tensor_name name;
    int n_plain = (int)strcspn(pattern, "#$");
    if (pattern[n_plain] == '#')
        snprintf(name.text, sizeof name.text, "%s%.*s%d%s%s", prefix, n_plain, pattern, expert,
                 pattern + n_plain + 1, suffix);
    else
        snprintf(name.text, sizeof name.text, "%s%.*s%s", prefix, n_plain, pattern,
                 pattern[n_plain] ? "" : suffix);
    return name;
}

// Formats a shape without its sizes of 1, since (C, 1, 4) and (C, 4) are the same bytes.
static tensor_name describe_shape(const int64_t *shape, int rank) {
    tensor_name name = {"1"};
    for (int i = 0, size = 0; i < rank; i++)
        if (shape[i] != 1)
            size += snprintf(name.text + size, sizeof name.text - (size_t)size, "%s%" PRId64,
                             size ? " x " : "", shape[i]);
    return name;
}

// Checks a checkpoint tensor's shape, marks it as used, and adds it to m->sources.
static bool claim(mapping *m, const char *name, const int64_t shape[3], int64_t first_row,
                  infer_error *error) {
    stored_tensor *tensor = checkpoint_find(m->checkpoint, name);
    if (!tensor) return FAILURE(error, INFER_ERROR_FORMAT, "the tensor %s is missing", name);
    tensor_name found = describe_shape(tensor->shape, tensor->rank),
                needed = describe_shape(shape, 3);
    if (strcmp(found.text, needed.text) != 0)
        return FAILURE(error, INFER_ERROR_FORMAT, "the tensor %s is %s, but config.json implies %s",
                       tensor->full_name, found.text, needed.text);
    tensor->is_used = true;
    buffer_add(&m->sources, &(source){tensor, first_row}, sizeof(source));
    return true;
}

// A checkpoint has either one tensor for each expert, or all experts stacked in one tensor. In the
// stacked gate_up_proj, each expert's gate rows are followed by its up rows.
static bool claim_experts(mapping *m, mapped_tensor *t, const scope *s, infer_error *error) {
    bool is_down = t->rule->change == CHANGE_DOWN_EXPERTS;
    const char *pattern = is_down ? "mlp.experts.down_proj" : "mlp.experts.gate_up_proj";
    tensor_name stacked = make_name(s->source, pattern, 0, "");
    if (checkpoint_find(m->checkpoint, stacked.text)) {
        t->matrix_stride = is_down ? t->n_rows : 2 * t->n_rows;
        return claim(m, stacked.text, (int64_t[]){t->n_matrices, t->matrix_stride, t->columns},
                     t->rule->change == CHANGE_UP_EXPERTS ? t->n_rows : 0, error);
    }
    for (int expert = 0; expert < t->n_matrices; expert++)
        if (!claim(m, make_name(s->source, t->rule->source, expert, s->suffix).text,
                   (int64_t[]){1, t->n_rows, t->columns}, 0, error))
            return false;
    return true;
}

// The n-gram table is one tensor, or shards that are numbered from 0. It may have more rows than
// its hash reaches, so its height is known only once they are claimed.
static bool claim_shards(mapping *m, mapped_tensor *t, const scope *s, infer_error *error) {
    const tensor_name whole = make_name(s->source, t->rule->source, 0, s->suffix);
    const bool is_whole = checkpoint_find(m->checkpoint, whole.text);
    const tensor_name stem = make_name(s->source, t->rule->source, 0, "");
    t->n_rows = 0;
    for (int i = 0; i == 0 || !is_whole; i++) {
        const tensor_name name = is_whole ? whole : make_name(stem.text, ".shard_#", i, s->suffix);
        const stored_tensor *shard = checkpoint_find(m->checkpoint, name.text);
        if (!shard && t->n_rows >= m->hash.n_rows) break;
        const int64_t n_rows = shard && shard->rank > 1 ? shard->shape[0] : 1;
        if (!claim(m, name.text, (int64_t[]){1, n_rows, t->columns}, 0, error)) return false;
        t->n_rows += n_rows;
    }
    return t->n_rows >= m->hash.n_rows ||
           FAILURE(error, INFER_ERROR_FORMAT,
                   "the tensor %s has %" PRId64 " rows, but its hash reaches %" PRId64, whole.text,
                   t->n_rows, m->hash.n_rows);
}

static bool claim_halves(mapping *m, const mapped_tensor *t, const scope *s, infer_error *error) {
    const tensor_name stem = make_name(s->source, t->rule->source, 0, "");
    const int64_t shape[] = {1, t->n_rows, t->columns / 2};
    return claim(m, make_name(stem.text, "embedding", 0, s->suffix).text, shape, 0, error) &&
           claim(m, make_name(stem.text, "hidden", 0, s->suffix).text, shape, 0, error);
}

static bool claim_sources(mapping *m, mapped_tensor *t, const scope *s, infer_error *error) {
    const mapping_rule *rule = t->rule;
    if (rule->change == CHANGE_ROPE_DIVISORS) return true;
    if (rule->change == CHANGE_JOIN_SHARDS) return claim_shards(m, t, s, error);
    if (rule->change == CHANGE_JOIN_COLUMNS) return claim_halves(m, t, s, error);
    if (strchr(rule->source, '#')) return claim_experts(m, t, s, error);
    const int64_t shape[] = {t->n_matrices, rule_dimension(m->config, rule_source_rows(rule)),
                             t->columns};
    return claim(m, make_name(s->source, rule->source, 0, s->suffix).text, shape, 0, error);
}

static bool add_tensor(mapping *m, const mapping_rule *rule, const scope *s, infer_error *error) {
    bool is_vector = rule->columns == ONE || strcmp(s->suffix, ".bias") == 0;
    bool is_experts = strchr(rule->source, '#');
    int matrix_rank = is_experts ? 3 : 2;
    mapped_tensor t = {.rank = is_vector ? 1 : matrix_rank,
                       .n_rows = rule_dimension(m->config, rule->rows),
                       .columns = is_vector ? 1 : rule_dimension(m->config, rule->columns),
                       .n_matrices = is_experts ? m->config->n_experts : 1,
                       .rule = rule,
                       .first_source = m->sources.size / sizeof(source)};
    if (rule->change == CHANGE_TWO_SIDES) {
        t.rank = 3;
        t.n_matrices = 2;
        t.matrix_stride = t.n_rows;
    }
    snprintf(t.name, sizeof t.name, "%.63s", make_name(s->target, rule->target, 0, s->suffix).text);
    if (!claim_sources(m, &t, s, error)) return false;
    t.shape[0] = is_vector ? t.n_rows : t.columns;
    t.shape[1] = t.n_rows;
    t.shape[2] = t.n_matrices;
    buffer_add(&m->tensors, &t, sizeof t);
    return !(m->tensors.failed || m->sources.failed) || FAILURE_MEMORY(error);
}

static bool add_rules(mapping *m, const mapping_rule *rules, unsigned traits, scope s,
                      infer_error *error) {
    for (const mapping_rule *rule = rules; rule->target; rule++) {
        if (rule->needs & ~traits) continue;
        s.suffix = ".weight";
        if (!add_tensor(m, rule, &s, error)) return false;
        s.suffix = ".bias";
        if (rule->needs == HAS_ENCODER && !add_tensor(m, rule, &s, error)) return false;
        bool is_projection = rule->needs == HAS_ATTENTION || rule->needs == HAS_DENSE;
        if (!is_projection || !(traits & HAS_LLAMA_LAYOUT)) continue;
        tensor_name bias = make_name(s.source, rule->source, 0, s.suffix);
        if (!checkpoint_find(m->checkpoint, bias.text)) continue;
        if (!add_tensor(m, rule, &s, error)) return false;
    }
    return true;
}

// A scope within another.
static scope nested(const scope *outer, const char *from, const char *to) {
    scope s = *outer;
    size_t n_from = strlen(s.source), n_to = strlen(s.target);
    snprintf(s.source + n_from, sizeof s.source - n_from, "%s", from);
    snprintf(s.target + n_to, sizeof s.target - n_to, "%s", to);
    return s;
}

static bool add_layer(mapping *m, unsigned traits, const scope *s, infer_error *error) {
    const scope mixers[] = {nested(s, "attn_hyper_connection.", "hc_attn_"),
                            nested(s, "mlp_hyper_connection.", "hc_ffn_")};
    for (size_t i = 0; i < LENGTH_OF(mixers); i++)
        if (!add_rules(m, mixer_rules, traits, mixers[i], error) ||
            !add_rules(m, inject_rules, traits, mixers[i], error))
            return false;
    return add_rules(m, traits & HAS_CONV_LAYERS ? lfm_layer_rules : layer_rules, traits, *s,
                     error);
}

static bool add_layers(mapping *m, infer_error *error) {
    const model_config *c = m->config;
    const bool has_streams = c->architecture->traits & HAS_STREAMS;
    const unsigned traits = c->architecture->traits | (has_streams ? 0 : HAS_ONE_STREAM);
    scope s = {0};
    int64_t n_blocks = m->has_mtp_layer ? c->n_layers + 1 : c->n_layers;
    for (int i = 0; i < n_blocks; i++) {
        bool is_mtp = i == c->n_layers;
        snprintf(s.source, sizeof s.source, "%slayers.%d.", is_mtp ? "mtp." : "", is_mtp ? 0 : i);
        snprintf(s.target, sizeof s.target, "blk.%d.", i);
        unsigned own = HAS_ATTENTION;
        if (c->is_recurrent[i]) own = traits & HAS_CONV_LAYERS ? HAS_CONV : HAS_DELTA_NET;
        if (c->lfm.has_post_norms) own |= HAS_POST_NORMS;
        if (has_streams && i == c->ngrams.layer) own |= HAS_NGRAMS;
        if (c->dflash.conv_size) own |= HAS_SPAN_CONVS;
        if (!add_layer(m, traits | own, &s, error)) return false;
    }
    if (!m->has_mtp_layer) return true;
    snprintf(s.source, sizeof s.source, "mtp.");
    return add_rules(m, mtp_rules, traits, s, error) &&
           add_rules(m, mixer_rules, traits,
                     nested(&s, "hyper_connection_mixer.", "nextn.hc_head_"), error);
}

// What a model with several streams has outside its layers: the mixer that stands for the last
// RMSNorm, and the n-gram table.
static bool add_stream_ends(mapping *m, infer_error *error) {
    static const mapping_rule table = {.source = "ple.ple_embedding.ngram_embedding",
                                       .target = "per_layer_token_embd",
                                       .columns = NGRAM_HEAD,
                                       .change = CHANGE_JOIN_SHARDS};
    static const scope mixer = {.source = "hyper_connection_mixer.", .target = "output_hc_"};
    scope layer = {.suffix = ".weight"};
    snprintf(layer.source, sizeof layer.source, "layers.%" PRId64 ".", m->config->ngrams.layer);
    return add_rules(m, mixer_rules, HAS_STREAMS, mixer, error) &&
           ngrams_read_hash(&m->hash, m->config, m->checkpoint, error) &&
           add_tensor(m, &table, &layer, error);
}

// Returns whether two tensors have the same bytes. A read that fails here fails again during
// conversion, and is reported then.
static bool is_copy(const stored_tensor *a, const stored_tensor *b) {
    if (a->encoding != b->encoding || a->bytes != b->bytes) return false;
    enum { STEP = 1 << 12 };
    float left[STEP], right[STEP];
    uint64_t total = a->bytes / a->encoding->block_bytes;
    for (uint64_t at = 0; at < total; at += STEP) {
        size_t count = total - at < STEP ? total - at : STEP;
        if (!stored_read(a, at, count, left, NULL) || !stored_read(b, at, count, right, NULL) ||
            memcmp(left, right, encoding_bytes(a->encoding, count)) != 0)
            return false;
    }
    return true;
}

// Only a reranker uses the pooler, though most checkpoints have one.
static bool add_encoder(mapping *m, infer_error *error) {
    scope s = {.source = "embeddings."};
    if (!add_rules(m, encoder_rules, HAS_ENCODER, s, error)) return false;
    for (int i = 0; i < m->config->n_layers; i++) {
        snprintf(s.source, sizeof s.source, "encoder.layer.%d.", i);
        snprintf(s.target, sizeof s.target, "blk.%d.", i);
        if (!add_rules(m, encoder_layer_rules, HAS_ENCODER, s, error)) return false;
    }
    if (m->config->pooling == POOLING_RANK)
        return add_rules(m, reranker_rules, HAS_ENCODER, (scope){0}, error);
    stored_tensor *weights = checkpoint_find(m->checkpoint, "pooler.dense.weight");
    stored_tensor *biases = checkpoint_find(m->checkpoint, "pooler.dense.bias");
    if (weights && biases) weights->is_used = biases->is_used = true;
    return true;
}

static bool add_model(mapping *m, infer_error *error) {
    // clang-format off
    static const mapping_rule
        embedding      = {0, "embed_tokens", "token_embd",  VOCAB,      WIDTH, CHANGE_NONE},
        tied_embedding = {0, "lm_head",      "token_embd",  VOCAB,      WIDTH, CHANGE_NONE},
        divisors       = {0, "",             "rope_freqs",  ROPE_PAIRS, ONE,   CHANGE_ROPE_DIVISORS},
        lm_head        = {0, "lm_head",      "output",      VOCAB,      WIDTH, CHANGE_NONE};
    // clang-format on
    static const scope top = {.suffix = ".weight"};
    if (m->config->architecture->traits & HAS_ENCODER) return add_encoder(m, error);
    if (m->config->architecture->traits & HAS_DFLASH) {
        const unsigned selector = m->config->dflash.selector_rank ? HAS_SELECTOR : 0;
        return add_rules(m, dflash_rules, selector, top, error) && add_layers(m, error);
    }

    // A tied matrix is saved under either name or both. An embedding model needs no LM head.
    stored_tensor *input = checkpoint_find(m->checkpoint, "embed_tokens.weight");
    stored_tensor *output = checkpoint_find(m->checkpoint, "lm_head.weight");
    bool is_tied = m->config->is_tied && (!input || !output || is_copy(input, output));
    if (m->config->pooling && !output) is_tied = true;
    if (is_tied && output) output->is_used = true;
    const unsigned traits = m->config->architecture->traits;
    bool has_divisors = strcmp(m->config->rope_type, "llama3") == 0 || (traits & HAS_LFM3_LAYOUT);

    bool has_only_lm_head = is_tied && !input && output;
    if (!add_tensor(m, has_only_lm_head ? &tied_embedding : &embedding, &top, error)) return false;
    if (has_divisors && !add_tensor(m, &divisors, &top, error)) return false;
    if (!add_layers(m, error)) return false;
    if (!(traits & HAS_STREAMS ? add_stream_ends(m, error)
                               : add_rules(m, output_norm_rules, traits, top, error)))
        return false;
    return is_tied || add_tensor(m, &lm_head, &top, error);
}

bool mapping_make(mapping *m, const model_config *config, const checkpoint *weights,
                  infer_error *error) {
    *m = (mapping){.config = config, .checkpoint = weights};
    // Only the tensors show whether there is an MTP layer: qwen3_next's config.json does not
    // mention it, and fine-tunes keep the key but drop the tensors.
    m->has_mtp_layer = (config->architecture->traits & HAS_HYBRID_LAYERS) &&
                       (checkpoint_find(weights, "mtp.fc.weight") ||
                        checkpoint_find(weights, "mtp.fc_hidden.weight"));
    if (!add_model(m, error)) return false;
    const stored_tensor *unknown = checkpoint_first_unused(weights);
    return !unknown || FAILURE(error, INFER_ERROR_UNSUPPORTED,
                               "the tensor %.200s has no place in this %s model",
                               unknown->full_name, config->architecture->model_type);
}

void mapping_free(mapping *m) {
    buffer_free(&m->tensors);
    buffer_free(&m->sources);
}

// Reads `count` values from the `first` on.
static bool read_values(const stored_tensor *from, int64_t first, int64_t count, float *values,
                        void *scratch, infer_error *error) {
    if (!stored_read(from, (uint64_t)first, (size_t)count, scratch, error)) return false;
    from->encoding->decode(scratch, (size_t)count, values);
    return true;
}

// The same, from shards that follow each other.
static bool read_shards(const source *shard, int64_t first, int64_t count, float *values,
                        void *scratch, infer_error *error) {
    for (; count > 0; shard++) {
        const int64_t size = (int64_t)(shard->tensor->bytes / shard->tensor->encoding->block_bytes);
        if (first >= size) {
            first -= size;
            continue;
        }
        const int64_t n = size - first < count ? size - first : count;
        if (!read_values(shard->tensor, first, n, values, scratch, error)) return false;
        values += n;
        count -= n;
        first = 0;
    }
    return true;
}

bool mapping_read(const mapping *m, const mapped_tensor *t, int64_t matrix, int64_t first,
                  int64_t count, float *values, void *scratch, infer_error *error) {
    const model_config *c = m->config;
    if (t->rule->change == CHANGE_ROPE_DIVISORS) {
        for (int64_t i = 0; i < count; i++) values[i] = config_rope_divisor(c, first + i);
        return true;
    }
    const source *from = (const source *)m->sources.data + t->first_source;
    if (t->rule->change == CHANGE_JOIN_SHARDS)
        return read_shards(from, first * t->columns, count * t->columns, values, scratch, error);
    if (t->rule->change == CHANGE_JOIN_COLUMNS) {
        const int64_t half = t->columns / 2;
        for (int64_t i = 0; i < 2 * count; i++)
            if (!read_values(from[i % 2].tensor, (first + i / 2) * half, half, values + i * half,
                             scratch, error))
                return false;
        return true;
    }
    if (!t->matrix_stride) from += matrix;
    int64_t base = from->first_row + matrix * t->matrix_stride;
    for (int64_t done = 0, run; done < count; done += run) { // one read for each run of rows
        int64_t row = rule_source_row(t->rule, c, first + done);
        for (run = 1; done + run < count; run++)
            if (rule_source_row(t->rule, c, first + done + run) != row + run) break;
        if (!read_values(from->tensor, (base + row) * t->columns, run * t->columns,
                         values + done * t->columns, scratch, error))
            return false;
    }
    rule_change_values(t->rule, c, values, count, scratch);
    return true;
}
