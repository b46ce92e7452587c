// convert.c: checks a whole folder, and describes it to the writer. A GGUF file goes to
// requantize.c instead.
#include "convert/convert.h"

#include "common/disk.h"
#include "convert/mapping.h"
#include "convert/requantize.h"
#include "convert/vocabulary.h"
#include "platform/platform.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct conversion {
    model_config config;
    checkpoint checkpoint;
    mapping mapping;
    gguf_output output;
} conversion;

static void describe_model(conversion *c, const char *folder, const type_mix *mix) {
    metadata *m = &c->output.metadata;
    m->scope = "general";
    metadata_string(m, "architecture", c->config.architecture->name);
    metadata_string(m, "type", "model");
    char *path = platform_real_path(folder);
    if (path) metadata_string(m, "name", disk_base_name(path));
    free(path);
    mix_describe(mix, m);
    config_write(&c->config, c->mapping.has_mtp_layer, m);
    if (c->config.architecture->traits & HAS_STREAMS) ngrams_write(&c->mapping.hash, &c->config, m);
}

// Reads whole rows, which may run on from one expert's matrix to the next.
static bool read_rows(const void *context, const output_tensor *out, uint64_t first, size_t count,
                      float *values, void *scratch, infer_error *error) {
    const mapped_tensor *t = out->source;
    const int64_t end = (int64_t)(first + count) / t->columns;
    for (int64_t at = (int64_t)first / t->columns, n; at < end; at += n) {
        const int64_t row = at % t->n_rows;
        n = end - at < t->n_rows - row ? end - at : t->n_rows - row;
        if (!mapping_read(context, t, at / t->n_rows, row, n, values, scratch, error)) return false;
        values += n * t->columns;
    }
    return true;
}

static void describe_tensors(conversion *c, const type_mix *mix) {
    const mapped_tensor *tensors = (const mapped_tensor *)c->mapping.tensors.data;
    const mapped_tensor *end = tensors + c->mapping.tensors.size / sizeof *tensors;
    model_outline model = {.n_layers = c->config.n_layers + c->mapping.has_mtp_layer,
                           .n_experts = c->config.n_experts,
                           .gqa = c->config.n_heads / c->config.n_kv_heads,
                           .is_tied = true};
    for (const mapped_tensor *t = tensors; t < end; t++)
        if (strcmp(t->name, "output.weight") == 0) model.is_tied = false;
    c->output.read = read_rows;
    c->output.context = &c->mapping;
    for (const mapped_tensor *t = tensors; t < end; t++) {
        tensor_entry entry = {.rank = (uint32_t)t->rank, .shape = {1, 1, 1, 1}};
        snprintf(entry.name, sizeof entry.name, "%s", t->name);
        for (int i = 0; i < t->rank; i++) entry.shape[i] = (uint64_t)t->shape[i];
        const encoding *e = mix_choose(mix, &model, entry.name, entry.shape);
        if (!e) e = encoding_named("F32");
        output_add(&c->output, (output_tensor){entry, e, t});
    }
}

// A mistake such as `-o model.safetensors` must not overwrite the user's file.
static bool check_replaceable(const char *path, infer_error *error) {
    if (!*path) return FAILURE(error, INFER_ERROR_ARGUMENT, "the output has no name");
    return access(path, F_OK) != 0 || disk_file_size(path) == 0 || disk_is_gguf(path) ||
           FAILURE(error, INFER_ERROR_ARGUMENT,
                   "%s exists and is not a GGUF file; choose another name", path);
}

// A DFlash drafter comes with no tokenizer, and needs none.
static bool describe_vocabulary(conversion *c, const char *folder, infer_error *error) {
    return (c->config.architecture->traits & HAS_DFLASH) ||
           vocabulary_write(folder, &c->config, &c->output.metadata, error);
}

static bool read_folder(conversion *c, const char *folder, const type_mix *mix,
                        infer_error *error) {
    if (!config_read(&c->config, folder, error) || !checkpoint_open(&c->checkpoint, folder, error))
        return false;
    if (!mapping_make(&c->mapping, &c->config, &c->checkpoint, error)) {
        failure_prefix(error, folder);
        return false;
    }
    describe_model(c, folder, mix);
    describe_tensors(c, mix);
    return describe_vocabulary(c, folder, error);
}

static void conversion_free(conversion *c) {
    output_free(&c->output);
    mapping_free(&c->mapping);
    checkpoint_close(&c->checkpoint);
    config_free(&c->config);
}

bool convert_model(const char *input, const char *out_path, const convert_options *options,
                   infer_error *error) {
    const convert_options o = options ? *options : (convert_options){0};
    const type_mix *mix = mix_named(o.type ? o.type : "bf16");
    if (!mix)
        return FAILURE(error, INFER_ERROR_ARGUMENT, "the type is %.40s; it must be " MIX_NAMES,
                       o.type);
    if (!check_replaceable(out_path, error)) return false;
    if (disk_file_size(input) >= 0) {
        if (!disk_is_gguf(input))
            return FAILURE(error, INFER_ERROR_FORMAT,
                           "%s is neither a GGUF file nor a folder; for safetensors, name their "
                           "folder",
                           input);
        if (!o.type)
            return FAILURE(error, INFER_ERROR_ARGUMENT,
                           "%s is GGUF already; name a new type with --type", input);
        return requantize_model(input, out_path, mix, &o, error);
    }
    conversion c = {0};
    bool ok = read_folder(&c, input, mix, error) && output_save(&c.output, out_path, &o, error);
    conversion_free(&c);
    return ok;
}

bool convert_check_folder(const char *folder, infer_error *error) {
    conversion c = {0};
    bool ok = config_read(&c.config, folder, error);
    if (ok && (c.config.architecture->traits & HAS_DFLASH))
        ok = FAILURE(
            error, INFER_ERROR_UNSUPPORTED,
            "it is a DFlash drafter, which cannot run without the model that it drafts for");
    ok = ok && describe_vocabulary(&c, folder, error);
    conversion_free(&c);
    return ok;
}
