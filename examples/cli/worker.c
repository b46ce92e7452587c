// worker.c: the worker command, which serves a coordinator until a signal stops it.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/key.h"
#include "common/disk.h"
#include "platform/platform.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static infer_worker *_Atomic running;

static void report_load(void *user, const char *worker, uint64_t done, uint64_t total) {
    (void)user, (void)worker;
    progress_follow("loading", NULL, done, total);
}

static void stop(void) {
    infer_worker *worker = running;
    if (worker) infer_worker_stop(worker);
}

// Returns the weight cache's folder, or NULL for none. A default folder that cannot be made is not
// an error, since a worker runs without a cache too.
static const char *choose_cache(const cli_options *options, disk_path *usual) {
    infer_error cause = {.message = PLATFORM_CACHE " is not set"};
    if (options->cache_limit == 0) return NULL;
    if (options->cache) return options->cache;
    if (disk_cache_path(usual, "worker-weights") && disk_make_folders(usual->text, &cause))
        return usual->text;
    if (!options->model) note("warning: weights will be sent at each start: %s", cause.message);
    return NULL;
}

static void explain_key(const infer_worker *worker, const char *key) {
    const char *address = infer_worker_address(worker);
    bool is_everywhere = string_starts(address, "0.0.0.0:") || string_starts(address, "[::]:");
    note("On the first machine, run\n\n    INFER_KEY=%s infer run -m MODEL --rpc %s%s\n", key,
         is_everywhere ? "THIS_MACHINE" : "", is_everywhere ? strrchr(address, ':') : address);
}

static infer_worker *open_worker(const cli_options *options, buffer *key, infer_error *error) {
    char address[512];
    bool is_ipv6 =
        strchr(options->host, ':') != strrchr(options->host, ':') && options->host[0] != '[';
    snprintf(address, sizeof address, is_ipv6 ? "[%s]:%d" : "%s:%d", options->host, options->port);
    disk_path cache, verdicts;
    infer_worker_options wanted = {
        .address = address,
        .key = key->data,
        .model_path = options->model,
        .weight_cache = choose_cache(options, &cache),
        .weight_cache_limit =
            isnan(options->cache_limit) ? 0 : (uint64_t)ceil(options->cache_limit),
        .n_threads = options->n_threads > 0 ? options->n_threads : 0,
        .n_threads_batch = options->n_threads_batch > 0 ? options->n_threads_batch : 0,
        .isa = options->isa,
        .numa = options->numa,
        .mmap = options->mmap,
        .gpu_verdict_folder = disk_cache_path(&verdicts, "gpu") ? verdicts.text : NULL,
        .memory_limit = (uint64_t)options->memory_limit,
        .user = (void *)options,
        .log = show_log,
        .progress = report_load,
        .device = options->device,
        .n_gpu_layers = options->n_gpu_layers,
        .n_cpu_moe = options->n_cpu_moe,
        .gpu_memory_limit = (uint64_t)options->gpu_memory_limit,
    };
    infer_worker *worker = infer_worker_new(&wanted, error);
    if (worker || error->code != INFER_ERROR_AUTHENTICATION || !key_provide(key, error))
        return worker;
    wanted.key = key->data;
    worker = infer_worker_new(&wanted, error);
    if (worker) explain_key(worker, key->data);
    return worker;
}

bool command_worker(const cli_options *options, infer_error *error) {
    buffer key = {0};
    infer_worker *worker =
        key_read(&key, options->key_file, error) ? open_worker(options, &key, error) : NULL;
    buffer_free(&key);
    if (!worker) return false;
    warn_without_simd(options);
    running = worker;
    termination_catch(stop);
    note("listening on %s", infer_worker_address(worker));
    bool ok = infer_worker_run(worker, error);
    running = NULL;
    infer_worker_free(worker);
    return ok;
}
