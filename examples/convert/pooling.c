// pooling.c: reads modules.json, the Pooling module's config.json and sentence_bert_config.json.
#include "convert/pooling.h"

#include "common/disk.h"

#include <string.h>

// Older files have a flag for each mode, and newer ones the mode's name.
static const struct {
    const char *flag, *name;
    pooling_type type;
} modes[] = {
    {"pooling_mode_mean_tokens", "mean", POOLING_MEAN},
    {"pooling_mode_cls_token", "cls", POOLING_CLS},
    {"pooling_mode_lasttoken", "lasttoken", POOLING_LAST},
};

static bool choose_mode(model_config *c, const json *settings, infer_error *error) {
    const json *named = json_get(settings, "pooling_mode");
    if (json_is(named, JSON_ARRAY) && named->size == 1) named = json_first(named);
    int n_chosen = json_is(named, JSON_STRING);
    for (const json *entry = json_first(settings); entry; entry = json_next(entry))
        n_chosen +=
            entry->key && string_starts(entry->key, "pooling_mode_") && json_is(entry, JSON_TRUE);
    for (size_t i = 0; i < LENGTH_OF(modes); i++)
        if (json_equals(named, modes[i].name) ||
            json_bool(json_get(settings, modes[i].flag), false))
            c->pooling = modes[i].type;
    return (c->pooling && n_chosen == 1) ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "the pooling must be one of the mean, the CLS token and the last token");
}

static bool read_mode(model_config *c, const char *folder, const json *module, infer_error *error) {
    const char *name = json_string(json_get(module, "path"), "");
    if (!*name || name[0] == '.' || strpbrk(name, "/\\"))
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "modules.json: \"%.80s\" is not a folder of this folder", name);
    const disk_path path = disk_join(folder, name, "/config.json");
    json *settings = json_parse_file(path.text, error);
    const bool ok = settings && choose_mode(c, settings, error);
    if (settings && !ok) failure_prefix(error, path.text);
    json_free(settings);
    return ok;
}

// Embeddings are always scaled to length 1, so a Normalize module changes nothing. A model that
// generates text may list other modules, as long as it does not pool.
static bool read_modules(model_config *c, const char *folder, const json *modules,
                         infer_error *error) {
    const char *unknown = NULL;
    if (!json_is(modules, JSON_ARRAY))
        return FAILURE(error, INFER_ERROR_FORMAT, "modules.json is not a list");
    for (const json *module = json_first(modules); module; module = json_next(module)) {
        const char *type = json_string(json_get(module, "type"), "without a type");
        if (string_ends(type, ".Pooling")) {
            if (!read_mode(c, folder, module, error)) return false;
        } else if (!string_ends(type, ".Transformer") && !string_ends(type, ".Normalize")) {
            unknown = type;
        }
    }
    return !unknown || !(c->pooling || (c->architecture->traits & HAS_ENCODER)) ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "modules.json: the module %.80s is not supported", unknown);
}

// Without a Pooling module, sentence-transformers takes the mean.
static bool choose_for_encoder(model_config *c, infer_error *error) {
    const json *class_name = json_first(config_get(c, "architectures"));
    c->pooling =
        json_equals(class_name, "BertForSequenceClassification") ? POOLING_RANK : POOLING_MEAN;
    const json *labels = config_get(c, "id2label");
    return c->pooling != POOLING_RANK || !labels || labels->size == 1 ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "this is a classifier with %u labels; a reranker has one",
                   (unsigned)labels->size);
}

static bool read_text_settings(model_config *c, const json *settings, infer_error *error) {
    const int64_t longest = json_natural(json_get(settings, "max_seq_length"));
    if (longest > 0 && longest < c->n_ctx) c->n_ctx = longest;
    c->lowers_case = json_bool(json_get(settings, "do_lower_case"), false);
    return !c->lowers_case || (c->architecture->traits & HAS_ENCODER) ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "sentence_bert_config.json: do_lower_case is supported only for BERT");
}

bool pooling_read(model_config *c, const char *folder, infer_error *error) {
    json *modules = NULL, *settings = NULL;
    bool ok = config_read_optional(folder, "modules.json", &modules, error) &&
              (!modules || read_modules(c, folder, modules, error));
    if (ok && !c->pooling && (c->architecture->traits & HAS_ENCODER))
        ok = choose_for_encoder(c, error);
    if (ok && c->pooling)
        ok = config_read_optional(folder, "sentence_bert_config.json", &settings, error) &&
             read_text_settings(c, settings, error);
    json_free(modules);
    json_free(settings);
    return ok;
}
