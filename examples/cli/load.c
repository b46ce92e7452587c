// load.c: from flags to a model: downloading, converting and loading, with progress.
#include "cli/commands.h"
#include "cli/console.h"
#include "convert/convert.h"
#include "hub/hub.h"

#include <stdio.h>
#include <string.h>

enum { LABEL_SIZE = 160 };

static void report_fetch(void *user, const char *label, uint64_t done, uint64_t total) {
    char *current = user;
    if (strncmp(current, label, LABEL_SIZE - 1) != 0) {
        snprintf(current, LABEL_SIZE, "%s", label);
        progress_begin(current, NULL);
    }
    progress_report(NULL, done, total);
}

char *load_fetch(const char *repo, infer_error *error) {
    char label[LABEL_SIZE] = "";
    char *path = hub_fetch(repo, report_fetch, label, error);
    progress_end();
    return path;
}

bool command_convert(const cli_options *options, infer_error *error) {
    progress_begin("converting", NULL);
    bool ok = convert_folder(options->folder, options->output, options->type, progress_report, NULL,
                             error);
    progress_end();
    if (ok) note("wrote %s", options->output);
    return ok;
}

static void log_warnings(void *user, infer_log_level level, const char *line) {
    (void)user;
    if (level == INFER_LOG_WARNING) note("warning: %s", line);
}

static void log_all(void *user, infer_log_level level, const char *line) {
    log_warnings(user, level, line);
    if (level != INFER_LOG_WARNING) note("%s", line);
}

static void note_budget(const infer_model_info *info) {
    char batch_threads[40] = "";
    if (info->n_threads_batch != info->n_threads)
        snprintf(batch_threads, sizeof batch_threads, " (%d for prompts)", info->n_threads_batch);
    note("%s: %s kernels, %d thread%s%s, context %d, batch %d", info->architecture, info->isa,
         info->n_threads, info->n_threads == 1 ? "" : "s", batch_threads, info->n_ctx,
         info->n_batch);
    note("memory: weights %s + state %s + buffers %s, of %s", size_text(info->weight_bytes).text,
         size_text(info->state_bytes).text, size_text(info->buffer_bytes).text,
         size_text(info->memory_limit).text);
}

infer_model *load_model(const cli_options *options, infer_load_scope scope, int n_needed,
                        infer_error *error) {
    if (options->n_ctx && options->n_ctx < n_needed) {
        failure_set(error, INFER_ERROR_CONTEXT_FULL, "%d tokens do not fit -c %d", n_needed,
                    options->n_ctx);
        return NULL;
    }
    bool ubatch_decides =
        options->n_ubatch && (!options->n_batch || options->n_ubatch < options->n_batch);
    infer_model_options model_options = {
        .n_ctx = options->n_ctx ? options->n_ctx : n_needed,
        .n_batch = ubatch_decides ? options->n_ubatch : options->n_batch,
        .n_threads = options->n_threads > 0 ? options->n_threads : 0,
        .n_threads_batch = options->n_threads_batch > 0 ? options->n_threads_batch : 0,
        .isa = options->isa,
        .mmap = options->mmap,
        .scope = scope,
        .log = options->verbose ? log_all : log_warnings,
        .progress = progress_report,
        .cancel = interrupt_pending,
    };
    // The full load that follows a look at the vocabulary would say everything again.
    if (scope == INFER_LOAD_VOCABULARY && options->command != FOR_TOKENIZE)
        model_options.log = NULL;
    if (scope != INFER_LOAD_VOCABULARY && options->n_gpu_layers)
        note("note: -ngl has no effect, since this build runs on the CPU");

    progress_begin("loading", NULL);
    infer_model *model = infer_model_load(options->model, &model_options, error);
    progress_end();
    if (model && scope == INFER_LOAD_ALL) note_budget(infer_model_describe(model));
    return model;
}
