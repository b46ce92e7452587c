// load.c: from flags to a model: downloading, converting and loading, with progress.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/convert.h"
#include "cli/key.h"
#include "cli/overrides.h"
#include "cli/prediction.h"
#include "cli/profile.h"
#include "cli/routed.h"
#include "common/disk.h"
#include "hub/hub.h"
#include "platform/platform.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void report_fetch(void *user, const char *label, uint64_t done, uint64_t total) {
    (void)user;
    progress_follow(label, NULL, done, total);
}

static void report_load(void *user, const char *worker, uint64_t done, uint64_t total) {
    char label[160];
    snprintf(label, sizeof label, "loading%s%s", worker ? " on " : "", worker ? worker : "");
    report_fetch(user, label, done, total);
}

char *load_fetch(const cli_options *options, infer_error *error) {
    hub_request request = {.spec = options->hf_repo,
                           .file = options->hf_file,
                           .token = options->hf_token,
                           .is_offline = options->offline,
                           .progress = report_fetch};
    char *path = hub_fetch(&request, error);
    progress_end();
    return path;
}

void show_log(void *user, infer_log_level level, const char *line) {
    const cli_options *options = user;
    if (level != INFER_LOG_INFO || options->verbose)
        note("%s%s", level == INFER_LOG_WARNING ? "warning: " : "", line);
}

// An interactive chat waits without a limit by default, since its user can press Ctrl-C.
bool await_worker(const cli_options *options, double *since, infer_error *error) {
    bool is_typed = options->command == FOR_CHAT && platform_is_terminal(STDIN_FILENO);
    double max_wait = options->rpc_wait;
    if (isnan(max_wait)) max_wait = is_typed ? INFINITY : 0;
    if (error->code != INFER_ERROR_NETWORK || max_wait == 0) return false;
    if (*since == 0) {
        *since = seconds_now();
        note("\n[%s; waiting for it to come back]", error->message);
    }
    if (seconds_now() - *since > max_wait) return false;
    platform_sleep(250);
    return !interrupt_pending(NULL) || FAILURE(error, INFER_ERROR_CANCELLED, "interrupted");
}

static void note_budget(const infer_model_info *info) {
    char batch_threads[40] = "";
    if (info->n_threads_batch != info->n_threads)
        snprintf(batch_threads, sizeof batch_threads, " (%d for prompts)", info->n_threads_batch);
    note("%s: %s kernels, %d thread%s%s, context %d, batch %d", info->architecture, info->isa,
         info->n_threads, info->n_threads == 1 ? "" : "s", batch_threads, info->n_ctx,
         info->n_batch);
    for (int i = 0; i < info->n_nodes; i++) {
        const infer_node_info *n = info->nodes[i];
        char part[400] = "memory";
        if (info->n_nodes > 1)
            snprintf(part, sizeof part, "%s, %s", node_name(n), part_text(info, n).text);
        note("%s: weights %s + state %s + buffers %s, of %s", part, size_text(n->weight_bytes).text,
             size_text(n->state_bytes).text, size_text(n->buffer_bytes).text,
             size_text(n->memory_limit).text);
        if (n->gpu)
            note("%s: weights %s + state %s + buffers %s, of %s", n->gpu,
                 size_text(n->gpu_weight_bytes).text, size_text(n->gpu_state_bytes).text,
                 size_text(n->gpu_buffer_bytes).text, size_text(n->gpu_memory_limit).text);
    }
}

void warn_without_simd(const cli_options *options) {
#ifdef __x86_64__
    infer_machine_info machine;
    infer_machine_describe(&machine);
    if (!options->isa && strcmp(machine.isa, "scalar") == 0)
        note("warning: this CPU shows no AVX2, FMA or F16C, so models run many times slower; a "
             "virtual machine hides them unless its CPU type is 'host'");
#else
    (void)options;
#endif
}

// Adds the flag or shell command that fixes an error, which the library's message cannot name.
static void add_hint(const cli_options *options, infer_error *error) {
    const infer_error cause = *error;
    const char *hint = NULL;
    if (cause.code == INFER_ERROR_AUTHENTICATION)
        hint = "every machine takes it from INFER_KEY or --key-file";
    else if (cause.code == INFER_ERROR_MEMORY && strstr(cause.message, "do not fit"))
        hint = "--memory sets a machine's budget, and --gpu-memory a GPU's";
    else if (options->requantize && strstr(cause.message, "other weights"))
        hint = "--requantize-dense changes the weights, so start the worker without -m";
    else if (strstr(cause.message, strerror(EMFILE)))
        hint = "raise `ulimit -n`, or a service's LimitNOFILE";
    if (hint) failure_set(error, cause.code, "%s (%s)", cause.message, hint);
}

static infer_model *load_with_retries(const cli_options *options, infer_model_options wanted,
                                      infer_error *error) {
    buffer key = {0};
    infer_model *model = NULL;
    bool ok = !options->workers || key_read(&key, options->key_file, error);
    wanted.worker_key = key.data;
    dense_copy dense = {0};
    ok = ok && requantize_for_load(&dense, options, &wanted, error);
    for (double since = 0; ok;) {
        model = infer_model_load(options->model, &wanted, error);
        progress_end();
        ok = !model && !isnan(options->rpc_wait) && await_worker(options, &since, error);
    }
    if (!model) add_hint(options, error);
    dense_copy_close(&dense);
    buffer_free(&key);
    return model;
}

// A router gives its --spec-type to all its models, of which only some may have an MTP head. A
// drafter never changes the text, so the others run without one.
static infer_model *load_with_any_drafter(const cli_options *options, infer_model_options wanted,
                                          infer_error *error) {
    infer_model *model = load_with_retries(options, wanted, error);
    if (model || !routed_is_model() || !strstr(error->message, "has no MTP head")) return model;
    if (wanted.log) note("warning: --spec-type mtp has no effect: this model has no MTP head");
    wanted.speculation = NULL;
    return load_with_retries(options, wanted, error);
}

static void add_serving(infer_model_options *wanted, const cli_options *options) {
    wanted->n_sessions = options->n_parallel > 0 ? options->n_parallel : 0;
    wanted->prompt_cache_limit =
        options->cache_mebibytes < 0 ? (uint64_t)1 << 60 : (uint64_t)options->cache_mebibytes << 20;
    wanted->prompt_folder = options->cache_dir;
    wanted->prompt_overflow_folder = disk_temporary_folder();
    wanted->prompt_folder_limit = isnan(options->cache_limit) ? 0 : (uint64_t)options->cache_limit;
    wanted->snapshot_interval = options->snapshot_interval;
}

// Only pages that are used get locked, so this takes no more memory than the budget says. As in
// llama.cpp, a failure is only a warning.
static void lock_memory(void) {
    if (platform_lock_memory()) return;
    if (errno == ENOSYS)
        note("warning: --mlock is ignored, since it needs Linux");
    else
        note("warning: --mlock failed: %s; raise `ulimit -l`, or a service's LimitMEMLOCK",
             strerror(errno));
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
    disk_path verdicts;
    infer_model_options model_options = {
        .n_ctx = options->n_ctx ? options->n_ctx : n_needed,
        .n_batch = ubatch_decides ? options->n_ubatch : options->n_batch,
        .n_threads = options->n_threads > 0 ? options->n_threads : 0,
        .n_threads_batch = options->n_threads_batch > 0 ? options->n_threads_batch : 0,
        .isa = options->isa,
        .numa = options->numa,
        .mmap = options->mmap,
        .key_cache_type = options->key_cache_type,
        .value_cache_type = options->value_cache_type,
        .scope = scope,
        .memory_limit = (uint64_t)options->memory_limit,
        .workers = options->workers,
        .split = options->split,
        .worker_timeout = options->rpc_timeout,
        .shares = options->shares.values,
        .n_shares = options->shares.count,
        .user = (void *)options,
        .log = show_log,
        .progress = report_load,
        .cancel = interrupt_pending,
        .device = options->device,
        .n_gpu_layers = options->n_gpu_layers,
        .n_cpu_moe = options->n_cpu_moe,
        .gpu_memory_limit = (uint64_t)options->gpu_memory_limit,
        .gpu_verdict_folder = disk_cache_path(&verdicts, "gpu") ? verdicts.text : NULL,
        .speculation = options->speculation,
        .draft_path = options->draft_model,
        .n_draft = options->n_draft,
        .n_draft_vocab = options->n_draft_vocab,
        .profile = options->profile ? profile_record : NULL,
    };
    if (options->command == FOR_SERVE) add_serving(&model_options, options);
    link_assume(options->link, &model_options);
    // Only a command's last load logs, since a full load repeats what loading the vocabulary or the
    // plan would say.
    bool is_last = scope == INFER_LOAD_ALL || options->command == FOR_TOKENIZE ||
                   (scope == INFER_LOAD_PLAN && options->command != FOR_SERVE);
    if (!is_last) model_options.log = NULL;

    override_list overrides = {0};
    infer_model *model = overrides_apply(&overrides, options, &model_options, error)
                             ? load_with_any_drafter(options, model_options, error)
                             : NULL;
    overrides_free(&overrides);
    if (!model || scope != INFER_LOAD_ALL) return model;
    if (options->mlock) lock_memory();
    note_budget(infer_model_describe(model));
    warn_without_simd(options);
    return model;
}
