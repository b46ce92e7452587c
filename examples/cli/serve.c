// serve.c: the serve command, which answers over HTTP until it gets SIGINT or SIGTERM.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/format.h"
#include "cli/sampling.h"
#include "common/disk.h"
#include "common/text.h"
#include "server/server.h"

#include <malloc.h>
#include <string.h>

static server *_Atomic running;

static void stop(void) {
    server *s = running;
    if (s) server_stop(s);
}

// Makes one list of --api-key and of the file's keys, which stand one to a line.
static bool read_keys(buffer *keys, const cli_options *options, infer_error *error) {
    const char *path = options->api_key_file;
    buffer given = {0};
    bool ok = !path || text_read_file(&given, path, 1 << 20, error);
    buffer_format(&given, ",%s", options->api_key ? options->api_key : "");
    for (const char *at = given.data; ok && !given.failed && *(at += strspn(at, ", \t\n"));) {
        size_t size = strcspn(at, ",\n");
        while (at[size - 1] == ' ' || at[size - 1] == '\t') size--;
        buffer_format(keys, "%.*s,", (int)size, at);
        at += size;
    }
    ok = ok && (!(given.failed || keys->failed) || FAILURE_MEMORY(error));
    buffer_free(&given);
    return ok &&
           (keys->size || !(path || options->api_key) ||
            FAILURE(error, INFER_ERROR_ARGUMENT, "%s holds no key", path ? path : "--api-key"));
}

// What can be wrong with the flags is found before the weights load.
static bool check_setup(chat_format *format, const cli_options *options, infer_error *error) {
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    bool ok = vocabulary && format_open(format, options, vocabulary, error) &&
              format_check(format, vocabulary, error) && sampling_check(options, vocabulary, error);
    infer_model_free(vocabulary);
    return ok && (!options->cache_dir || disk_make_folders(options->cache_dir, error));
}

static const char *model_name(const cli_options *options) {
    const char *slash = strrchr(options->model, '/');
    return options->alias     ? options->alias
           : options->hf_repo ? options->hf_repo
           : slash            ? slash + 1
                              : options->model;
}

static void announce(const server *s, const service *offered, const cli_options *options) {
    const infer_model_info *info = infer_model_describe(offered->model);
    uint64_t total = info->weight_bytes + info->state_bytes + info->buffer_bytes +
                     info->prompt_cache_bytes + server_bytes(s);
    note("memory: prompt cache %s + requests %s; at most %s in all",
         size_text(info->prompt_cache_bytes).text, size_text(server_bytes(s)).text,
         size_text(total).text);
    note("%d request%s at once, each with a context of %d; replies are parsed as %s",
         info->n_sessions, info->n_sessions == 1 ? "" : "s", info->n_ctx,
         dialect_name(dialect_detect(offered->source)));
    if (server_is_exposed(s) && !options->api_key && !options->api_key_file)
        note("warning: anyone who can reach %s may use the model; see --api-key",
             server_address(s));
    note("listening on http://%s", server_address(s));
}

static bool serve(server *s, infer_model *model, const chat_format *format,
                  const cli_options *options, infer_error *error) {
    service offered = {
        .model = model,
        .name = model_name(options),
        .parsed = format->parsed,
        .source = format->source.data,
        .kwargs = format->kwargs,
        .thinking = format->thinking,
        .sampling = sampling_options(options, model),
        .has_seed = options->has_seed,
        .ignores_stop_tokens = options->ignore_eos,
        .max_tokens = options->n_predict,
        .max_queue = options->max_queue,
        .saves_prompts = options->cache_dir != NULL,
        .cache_folder = options->cache_dir,
    };
    if (!server_load(s, &offered, error)) return false;
    announce(s, &offered, options);
    return server_run(s, error);
}

bool command_serve(const cli_options *options, infer_error *error) {
#ifdef M_MMAP_THRESHOLD
    // Left alone, glibc raises it, and then each thread's arena keeps the large blocks that it
    // freed.
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
#endif
    buffer keys = {0};
    chat_format format = {0};
    bool ok = read_keys(&keys, options, error) && check_setup(&format, options, error);
    server_options wanted = {
        .host = options->host,
        .port = options->port,
        .keys = keys.data,
        .origins = options->origins,
        .timeout = options->timeout,
        .keep_alive = options->keep_alive,
        .log = show_log,
        .user = (void *)options,
    };
    server *s = ok ? server_new(&wanted, error) : NULL;
    running = s;
    termination_catch(stop);
    infer_model *model = s ? load_model(options, INFER_LOAD_ALL, 0, error) : NULL;
    ok = model ? serve(s, model, &format, options, error) : s && interrupt_pending(NULL);
    running = NULL;
    server_free(s);
    infer_model_free(model);
    format_close(&format);
    buffer_free(&keys);
    return ok;
}
