// serve.c: the serve command, which answers over HTTP until a signal stops it.
#include "cli/api_keys.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/format.h"
#include "cli/route.h"
#include "cli/routed.h"
#include "cli/sampling.h"
#include "cli/serve_memory.h"
#include "common/disk.h"
#include "common/embedding.h"
#include "hub/hub.h"
#include "platform/platform.h"
#include "server/http_reader.h"
#include "server/server.h"
#include "server/setup.h"

#include <string.h>

static server *_Atomic running;

static void stop(void) {
    server *s = running;
    if (s) server_stop(s);
}

static bool check_replies(cli_format *format, const cli_options *options,
                          const infer_model *vocabulary, infer_error *error) {
    if (options->embedding || options->rerank)
        return BAD_REQUEST(error, "%s, but this model generates text; leave the flag out%s",
                           options->rerank ? "--rerank needs a reranker"
                                           : "--embedding needs an embedding model",
                           options->rerank ? "" : ", or name a --pooling");
    return format_open(format, options, vocabulary, error) &&
           format_check(format, vocabulary, error) && sampling_check(options, vocabulary, error);
}

// An embedding model or a reranker has no conversations to keep and nothing to draft. A router's
// --device is meant for the models that can use it.
static void adapt_to_search(cli_options *options, const infer_model *vocabulary) {
    options->cache_mebibytes = 0;
    options->cache_dir = options->draft_model = NULL;
    options->speculation = "none";
    if (routed_is_model() && model_is_encoder(vocabulary)) options->device = "cpu";
}

// Checks the flags against the vocabulary, so that mistakes show before the weights load.
static bool check_setup(cli_format *format, cli_options *options, infer_error *error) {
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    if (!vocabulary) return false;
    const bool generates = !options->pooling && purpose_is_generation(vocabulary);
    if (!generates) adapt_to_search(options, vocabulary);
    bool ok = !generates || check_replies(format, options, vocabulary, error);
    infer_model_free(vocabulary);
    return ok && (!options->cache_dir || disk_make_folders(options->cache_dir, error));
}

static const char *model_name(const cli_options *options) {
    if (options->alias) return options->alias;
    if (options->hf_repo) return options->hf_repo;
    static hub_name origin;
    if (hub_find_origin(options->model, &origin)) return origin.text;
    return disk_base_name(options->model);
}

static void announce(const server *s, const service *offered, const server_limits *limits) {
    const infer_model_info *info = infer_model_describe(offered->model);
    uint64_t total = info->weight_bytes + info->state_bytes + info->buffer_bytes +
                     info->prompt_cache_bytes + limits->total_bytes;
    note("memory: prompt cache %s + requests %s; at most %s in all",
         size_text(info->prompt_cache_bytes).text, size_text(limits->total_bytes).text,
         size_text(total).text);
    if (limits->body_bytes < HTTP_MAX_BODY)
        note("to fit the memory, a request may have %s", size_text(limits->body_bytes).text);
    if (offered->format)
        note("%d request%s at once, each with a context of %d; replies are parsed as %s",
             info->n_sessions, info->n_sessions == 1 ? "" : "s", info->n_ctx,
             dialect_name(offered->format->dialect));
    else if (purpose_of(offered->model) == PURPOSE_RERANK)
        note("/v1/rerank takes up to %d tokens of a query and a document together", info->n_ctx);
    else
        note("/v1/embeddings takes texts of up to %d tokens, and gives %d dimensions (%s pooling)",
             info->n_ctx, info->n_hidden, info->pooling);
    if (routed_is_model()) {
        routed_report_loaded();
        return;
    }
    if (server_is_exposed(s))
        note("warning: anyone who can reach %s may use the model; see --api-key",
             server_address(s));
    if (offered->format)
        note("for the commands that start " SETUP_AGENTS " on it: curl http://%s/setup",
             server_address(s));
    note("listening on http://%s", server_address(s));
}

static bool serve(server *s, infer_model *model, const cli_format *format,
                  const cli_options *options, const server_limits *limits, infer_error *error) {
    const model_purpose purpose = purpose_of(model);
    if (options->rerank && purpose != PURPOSE_RERANK)
        return BAD_REQUEST(error, "--rerank needs a reranker, but this model makes embeddings; "
                                  "leave the flag out");
    service offered = {
        .model = model,
        .name = model_name(options),
        .path = options->model,
        .format = purpose == PURPOSE_GENERATE ? &format->chat : NULL,
        .defaults =
            {
                .sampling = sampling_options(options, model),
                .has_seed = options->has_seed,
                .ignores_stop_tokens = options->ignore_eos,
                .max_tokens = options->n_predict,
                .thinking = format->thinking,
                .budget = format->budget,
            },
        .max_queue = options->max_queue,
        .saves_prompts = options->cache_dir != NULL,
        .cache_folder = options->cache_dir,
        .shows_slots = options->slots,
        .shows_metrics = options->metrics,
    };
    if (!server_load(s, &offered, limits, error)) return false;
    announce(s, &offered, limits);
    return server_run(s, error);
}

// With `orders`, the model is one of a router's.
static bool serve_model(const cli_options *options, server_options wanted,
                        const control_orders *orders, infer_error *error) {
    cli_format format = {0};
    server_limits limits;
    cli_options for_model = *options;
    bool ok = check_setup(&format, &for_model, error) &&
              (!orders || routed_plan(&limits, &for_model, orders, error));
    if (orders) routed_attach(&wanted, stop);
    server *s = ok ? server_new(&wanted, error) : NULL;
    running = s;
    termination_catch(stop);
    ok = s && (orders || serve_memory_divide(&limits, &for_model, false, error));
    infer_model *model = ok ? load_model(&for_model, INFER_LOAD_ALL, 0, error) : NULL;
    ok =
        model ? serve(s, model, &format, &for_model, &limits, error) : s && interrupt_pending(NULL);
    running = NULL;
    server_free(s);
    infer_model_free(model);
    format_close(&format);
    return ok;
}

bool command_serve(const cli_options *options, infer_error *error) {
    platform_release_large_blocks();
    server_options wanted = {
        .host = options->host,
        .port = options->port,
        .origins = options->origins,
        .timeout = options->timeout,
        .keep_alive = options->keep_alive,
        .log = show_log,
        .user = (void *)options,
    };
    if (routed_is_model()) {
        control_orders orders;
        cli_options ordered = *options;
        return routed_take_orders(&orders, &ordered, error) &&
               serve_model(&ordered, wanted, &orders, error);
    }
    buffer keys = {0};
    bool ok = api_keys_read(&keys, options, error);
    wanted.keys = keys.data;
    if (!options->model)
        ok = ok && route_models(options, wanted, NULL, error);
    else if (options->sleep_idle_seconds >= 0) // a model sleeps by ending its process
        ok = ok && route_models(options, wanted, model_name(options), error);
    else
        ok = ok && serve_model(options, wanted, NULL, error);
    buffer_free(&keys);
    return ok;
}
