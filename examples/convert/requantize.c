// requantize.c: see requantize.h.
#include "convert/requantize.h"

#include "common/disk.h"
#include "platform/platform.h"

#include <stdio.h>
#include <string.h>

enum { TYPE_I32 = 26, TYPE_MXFP4 = 39, TYPE_NVFP4 = 40 };

static const input_tensor *tensor_at(const gguf_input *in, size_t index) {
    return (const input_tensor *)in->tensors.data + index;
}

static size_t count_inputs(const gguf_input *in) { return in->tensors.size / sizeof(input_tensor); }

static model_outline outline_model(const gguf_input *in) {
    const int64_t n_kv_heads = gguf_input_integer(in, "*.attention.head_count_kv");
    model_outline model = {
        .n_layers = gguf_input_integer(in, "*.block_count"),
        .n_experts = gguf_input_integer(in, "*.expert_count"),
        .gqa = n_kv_heads ? gguf_input_integer(in, "*.attention.head_count") / n_kv_heads : 1,
        .is_tied = true,
    };
    for (size_t i = 0; i < count_inputs(in); i++)
        if (strcmp(tensor_at(in, i)->entry.name, "output.weight") == 0) model.is_tied = false;
    return model;
}

// Integers are not weights. Models are trained or calibrated for the 4-bit floats that they come
// in, so any other type would only be worse.
static bool may_change(const tensor_entry *e) {
    return e->type != TYPE_I32 && e->type != TYPE_MXFP4 && e->type != TYPE_NVFP4;
}

// With no encoding, the tensor is copied.
static void add_tensor(gguf_output *out, const input_tensor *t, const encoding *e) {
    output_add(out, (output_tensor){t->entry, e, t});
}

// ---- A whole model

// These keys describe the file, and not the model.
static bool is_outdated(const char *key) {
    static const char *const patterns[] = {"general.file_type", "general.quantization_version",
                                           "general.alignment", "split.*", "quantize.*"};
    for (size_t i = 0; i < LENGTH_OF(patterns); i++)
        if (platform_matches(patterns[i], key)) return true;
    return false;
}

static void copy_keys(const gguf_input *in, const type_mix *mix, metadata *m) {
    const input_key *keys = (const input_key *)in->keys.data;
    for (size_t i = 0; i < in->keys.size / sizeof *keys; i++) {
        if (is_outdated(keys[i].name)) continue;
        buffer_add(&m->bytes, in->header.data + keys[i].start, keys[i].size);
        m->n_keys++;
    }
    mix_describe(mix, m);
}

// Quantizing loses precision, so the result must not replace its source.
static bool check_separate(const gguf_input *in, const char *out_path, infer_error *error) {
    const input_part *parts = (const input_part *)in->parts.data;
    for (size_t i = 0; i < in->parts.size / sizeof *parts; i++)
        if (disk_is_same_file(parts[i].path, out_path))
            return FAILURE(error, INFER_ERROR_ARGUMENT, "%s is the input; choose another name",
                           out_path);
    return true;
}

bool requantize_model(const char *path, const char *out_path, const type_mix *mix,
                      const convert_options *options, infer_error *error) {
    gguf_input in = {0};
    gguf_output out = {.read = gguf_input_read};
    bool ok = gguf_input_open(&in, path, error) && check_separate(&in, out_path, error);
    if (ok) {
        const model_outline model = outline_model(&in);
        copy_keys(&in, mix, &out.metadata);
        for (size_t i = 0; i < count_inputs(&in); i++) {
            const tensor_entry *e = &tensor_at(&in, i)->entry;
            const encoding *to = may_change(e) ? mix_choose(mix, &model, e->name, e->shape) : NULL;
            add_tensor(&out, tensor_at(&in, i), to && to->tensor_type != e->type ? to : NULL);
        }
        ok = output_save(&out, out_path, options, error);
    }
    output_free(&out);
    gguf_input_close(&in);
    return ok;
}

// ---- The dense matrices

#define DENSE_COPY_NAME "the requantized tensors (TMPDIR names their folder)"

static void choose_dense(dense_copy *copy, const encoding *type) {
    const model_outline model = outline_model(&copy->input);
    for (size_t i = 0; i < count_inputs(&copy->input); i++) {
        const input_tensor *t = tensor_at(&copy->input, i);
        const tensor_entry *e = &t->entry;
        const encoding *to = encoding_for_rows(type, e->shape[0]);
        const bool shrinks =
            to->block > 1 &&
            encoding_bytes(to, e->shape[0]) < infer_dequantize(e->type, NULL, e->shape[0], NULL);
        if (!shrinks || !may_change(e) || mix_role(&model, e->name, e->shape) != ROLE_DENSE)
            continue;
        add_tensor(&copy->output, t, to);
        copy->old_bytes += e->bytes;
    }
}

bool dense_copy_open(dense_copy *copy, const char *model_path, const char *type,
                     infer_error *error) {
    copy->output.read = gguf_input_read;
    const encoding *target = encoding_named(type);
    if (!target) return FAILURE(error, INFER_ERROR_ARGUMENT, "there is no type %.40s", type);
    if (!gguf_input_open(&copy->input, model_path, error)) return false;
    choose_dense(copy, target);
    if (!copy->old_bytes) return true;
    copy->fd = disk_open_temporary(copy->output.data_bytes, error);
    if (copy->fd < 0) return false;
    if (!platform_path_of(copy->fd, copy->path, sizeof copy->path)) {
        failure_set_errno(error, "cannot open " DENSE_COPY_NAME);
        *copy->path = '\0';
        close(copy->fd);
        return false;
    }
    return output_write_header(&copy->output, copy->fd, DENSE_COPY_NAME, error);
}

// Workers find their cached weights by the sizes and times of a model's files, among other things.
// The copy takes the model's time, so that the next run finds them again.
bool dense_copy_fill(dense_copy *copy, const convert_options *options, infer_error *error) {
    if (!output_write_tensors(&copy->output, copy->fd, DENSE_COPY_NAME, options, error))
        return false;
    return platform_copy_times(((const input_part *)copy->input.parts.data)->fd, copy->fd) ||
           FAILURE_ERRNO(error, "cannot write " DENSE_COPY_NAME);
}

void dense_copy_close(dense_copy *copy) {
    if (*copy->path) close(copy->fd);
    output_free(&copy->output);
    gguf_input_close(&copy->input);
}
