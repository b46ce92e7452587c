// overrides.c: turns --pooling and RoPE's flags into overrides of the keys that a file would have
// for them.
#include "cli/overrides.h"

#include "cli/console.h"
#include "cli/tensor_rules.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MAX_CONTEXT = 1 << 24 };

// Returns the key with the architecture's name before it, valid until the next call or `set`.
static const char *full_key(override_list *list, const char *key) {
    char *full = list->keys[list->n_keys];
    snprintf(full, sizeof *list->keys, "%s.%s", infer_model_describe(list->file)->architecture,
             key);
    return full;
}

static double file_number(override_list *list, const char *key, double fallback) {
    return infer_model_number(list->file, full_key(list, key), fallback);
}

// A number that is not positive was not given, and leaves the file's.
static void set(override_list *list, const char *key, const char *string, double number) {
    if (!string && number <= 0) return;
    const infer_override entry = {full_key(list, key), string, number};
    list->n_keys++;
    buffer_add(&list->entries, &entry, sizeof entry);
}

static const char *choose_scaling(override_list *list, const rope_flags *r) {
    const char *type = r->scaling;
    if (!type) type = infer_model_string(list->file, full_key(list, "rope.scaling.type"));
    if (!type) type = "linear";
    if (strcmp(type, "none") == 0 || !r->extrapolation) return type;
    return *r->extrapolation == '1' ? "yarn" : "linear";
}

// The library wants all of a scaling's keys or none, so those that no flag gives get the values
// that llama.cpp would take. The context grows with the factor.
static void set_scaling(override_list *list, const rope_flags *r, const char *type) {
    const double trained = file_number(list, "context_length", 0);
    double factor = r->frequency_scale > 0 ? 1 / r->frequency_scale : r->scale;
    double original = r->original_context;
    if (factor == 0)
        factor =
            file_number(list, "rope.scaling.factor", file_number(list, "rope.scale_linear", 0));
    if (original == 0)
        original = file_number(list, "rope.scaling.original_context_length", trained);
    set(list, "rope.scaling.type", type, 0);
    set(list, "rope.scaling.factor", NULL, factor > 0 ? factor : 1);
    set(list, "rope.scaling.original_context_length", NULL, original);
    const double stretched = fmin(floor(original * factor), MAX_CONTEXT);
    if (strcmp(type, "none") != 0 && stretched > trained)
        set(list, "context_length", NULL, stretched);
}

static void set_rope(override_list *list, const rope_flags *r, bool warns) {
    const char *type = choose_scaling(list, r);
    if (r->scaling || r->extrapolation || r->scale + r->frequency_scale + r->original_context > 0)
        set_scaling(list, r, type);
    set(list, "rope.freq_base", NULL, r->base);
    set(list, "rope.scaling.yarn_beta_fast", NULL, r->beta_fast);
    set(list, "rope.scaling.yarn_beta_slow", NULL, r->beta_slow);
    if (r->attention_factor <= 0 || r->attention_factor == 1) return;
    if (strcmp(type, "yarn") != 0)
        set(list, "rope.scaling.attn_factor", NULL,
            r->attention_factor * file_number(list, "rope.scaling.attn_factor", 1));
    else if (warns)
        note("warning: as in llama.cpp, YaRN computes its own --yarn-attn-factor; --override-kv "
             "%s=float:X multiplies that",
             full_key(list, "rope.scaling.attn_factor"));
}

static void set_pooling(override_list *list, const char *pooling) {
    static const char *const types[] = {"none", "mean", "cls", "last", "rank"}; // in GGUF's order
    for (size_t i = 0; pooling && i < LENGTH_OF(types); i++)
        if (strcmp(pooling, types[i]) == 0) set(list, "pooling_type", NULL, (double)i);
}

static bool has_rope_flags(const rope_flags *r) {
    return r->scaling || r->extrapolation || r->scale > 0 || r->frequency_scale > 0 ||
           r->base > 0 || r->original_context > 0 || r->attention_factor > 0 || r->beta_fast > 0 ||
           r->beta_slow > 0;
}

// A line that was copied from another model's guide would otherwise do nothing, quietly.
static void warn_of_strangers(override_list *list, const infer_model_options *wanted) {
    const char *own = full_key(list, "");
    for (int i = 0; i < wanted->n_overrides; i++) {
        const char *key = wanted->overrides[i].key;
        if (!string_starts(key, own) && !string_starts(key, "general.") &&
            !string_starts(key, "tokenizer."))
            note("warning: --override-kv %s has no effect: this model's keys begin with %s", key,
                 own);
    }
}

static bool place_experts(override_list *list, const char *rules, infer_model_options *wanted,
                          infer_error *error) {
    const double n_layers = fmin(fmax(file_number(list, "block_count", 0), 0), MAX_CONTEXT);
    int count;
    if (!tensor_rules_count(rules, (int)n_layers, &count, error)) return false;
    if (count > 0 && file_number(list, "expert_count", 0) == 0) {
        if (wanted->log) note("warning: -ot has no effect, since the model has no experts");
    } else if (count > wanted->n_cpu_moe) {
        wanted->n_cpu_moe = count;
    }
    return true;
}

bool overrides_apply(override_list *list, const cli_options *options, infer_model_options *wanted,
                     infer_error *error) {
    const buffer *given = &options->overrides;
    wanted->overrides = (const infer_override *)given->data;
    wanted->n_overrides = (int)(given->size / sizeof(infer_override));
    if (wanted->scope == INFER_LOAD_VOCABULARY) return true;
    if (!given->size && !has_rope_flags(&options->rope) && !options->tensor_rules &&
        !options->pooling)
        return true;

    const infer_model_options metadata_only = {.scope = INFER_LOAD_VOCABULARY,
                                               .overrides = wanted->overrides,
                                               .n_overrides = wanted->n_overrides};
    list->file = infer_model_load(options->model, &metadata_only, error);
    if (!list->file) return false;
    if (wanted->log) warn_of_strangers(list, wanted);
    if (given->size) buffer_add(&list->entries, given->data, given->size);
    set_rope(list, &options->rope, wanted->log != NULL);
    set_pooling(list, options->pooling);
    if (list->entries.failed) return FAILURE_MEMORY(error);
    wanted->overrides = (const infer_override *)list->entries.data;
    wanted->n_overrides = (int)(list->entries.size / sizeof(infer_override));
    return !options->tensor_rules || place_experts(list, options->tensor_rules, wanted, error);
}

void overrides_free(override_list *list) {
    infer_model_free(list->file);
    buffer_free(&list->entries);
}
