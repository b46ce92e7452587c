// convert.c: the convert command, and the conversion that --requantize-dense makes before a load.
#include "cli/convert.h"

#include "cli/commands.h"
#include "cli/console.h"
#include "common/disk.h"

bool command_convert(const cli_options *options, infer_error *error) {
    const convert_options how = {
        .type = options->type, .n_threads = options->n_threads, .progress = progress_report};
    progress_begin("converting", NULL);
    bool ok = convert_model(options->folder, options->output, &how, error);
    progress_end();
    if (ok)
        note("wrote %s, %s", options->output,
             size_text((uint64_t)disk_file_size(options->output)).text);
    return ok;
}

// A model that does not fit is refused before any weight is read. With workers that is left to the
// load, since they would be calibrated twice.
static bool check_plan(const char *path, infer_model_options wanted, infer_error *error) {
    if (wanted.workers) return true;
    wanted.scope = INFER_LOAD_PLAN;
    wanted.log = NULL;
    infer_model *model = infer_model_load(path, &wanted, error);
    const bool fits = model != NULL;
    infer_model_free(model);
    return fits;
}

bool requantize_for_load(dense_copy *copy, const cli_options *options, infer_model_options *wanted,
                         infer_error *error) {
    if (!options->requantize || wanted->scope == INFER_LOAD_VOCABULARY) return true;
    if (!dense_copy_open(copy, options->model, options->requantize, error)) return false;
    if (!copy->old_bytes) {
        if (wanted->log) note("no dense tensor would be smaller as %s", options->requantize);
        return true;
    }
    wanted->replacement_path = copy->path;
    if (wanted->scope == INFER_LOAD_ALL) {
        const convert_options how = {.n_threads = options->n_threads,
                                     .progress = progress_report,
                                     .cancel = interrupt_pending};
        if (!check_plan(options->model, *wanted, error)) return false;
        progress_begin("requantizing", NULL);
        bool ok = dense_copy_fill(copy, &how, error);
        progress_end();
        if (!ok) return false;
    }
    if (wanted->log)
        note("dense tensors as %s: %s in place of %s", options->requantize,
             size_text(copy->output.data_bytes).text, size_text(copy->old_bytes).text);
    return true;
}
