// route.c: joins the catalog, the fleet and the server, and runs the fleet on the main thread.
#include "cli/route.h"

#include "cli/catalog.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "router/front.h"
#include "router/stash.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>

static fleet *_Atomic running;

static void stop(void) {
    fleet *f = running;
    if (f) fleet_stop(f);
}

static void on_child_end(int number) {
    (void)number;
    const int interrupted_errno = errno;
    fleet *f = running;
    if (f) fleet_wake(f);
    errno = interrupted_errno;
}

static void catch_signals(void) {
    struct sigaction action = {.sa_handler = on_child_end, .sa_flags = SA_RESTART | SA_NOCLDSTOP};
    sigemptyset(&action.sa_mask);
    sigaction(SIGCHLD, &action, NULL);
    termination_catch(stop);
}

// The models' processes inherit the variables, and must not take those that are the router's.
static bool prepare_variables(infer_error *error) {
    static const char *const own[] = {"LLAMA_ARG_MODELS_DIR", "LLAMA_ARG_MODELS_PRESET"};
    for (size_t i = 0; i < LENGTH_OF(own); i++) unsetenv(own[i]);
    return setenv(CONTROL_VARIABLE, "1", 1) == 0 || FAILURE_MEMORY(error);
}

static uint64_t total_memory(const cli_options *options) {
    infer_machine_info machine;
    infer_machine_describe(&machine);
    return options->memory_limit > 0 ? (uint64_t)options->memory_limit : machine.available_bytes;
}

// The usual prompt cache would fill the room that other models could use. A smaller one loses
// nothing, since what leaves it goes to disk.
static int shared_cache_mebibytes(const cli_options *options, uint64_t memory) {
    enum { LEAST = 64 };
    const uint64_t share = memory / 32 >> 20;
    if (getenv("LLAMA_ARG_CACHE_RAM") || share >= (uint64_t)options->cache_mebibytes) return 0;
    return share < LEAST ? LEAST : (int)share;
}

static void announce(const server *s, fleet *f) {
    int n_models = 0;
    pthread_mutex_lock(&f->lock);
    for (const routed_model *m = f->models; m; m = m->next) n_models++;
    const uint64_t bytes = f->capacity.of[HOST_BYTES];
    pthread_mutex_unlock(&f->lock);
    note("memory: %s for %d model%s + %s for the router", size_text(bytes).text, n_models,
         n_models == 1 ? "" : "s", size_text(f->options.own_bytes).text);
    if (!n_models) note("warning: there is no model yet; /v1/models looks in the folder again");
    if (server_is_exposed(s))
        note("warning: anyone who can reach %s may use the models; see --api-key",
             server_address(s));
    note("listening on http://%s", server_address(s));
}

// A server of one model fails if that model does.
static bool run(const server *s, fleet *f, bool is_single, infer_error *error) {
    if (!is_single) fleet_survey(f);
    fleet_prepare(f);
    const infer_error failure = is_single ? f->models->failure : (infer_error){0};
    if (failure.code) fleet_stop(f);
    if (!f->is_stopping) announce(s, f);
    return fleet_run(f, error) &&
           (!failure.code || FAILURE(error, failure.code, "%s", failure.message));
}

static bool serve_fleet(const fleet_options *options, front *gate, server_options wanted,
                        infer_error *error) {
    fleet models;
    gate->fleet = &models;
    wanted.front = &gate->hook;
    server *s = fleet_open(&models, options, error) ? server_new(&wanted, error) : NULL;
    running = &models;
    if (interrupt_pending(NULL)) stop();
    bool ok = s && run(s, &models, gate->is_single, error);
    server_free(s);
    running = NULL;
    gate->fleet = NULL;
    fleet_close(&models);
    return ok;
}

bool route_models(const cli_options *options, server_options wanted, const char *only_name,
                  infer_error *error) {
    const uint64_t memory = total_memory(options);
    front gate;
    front_open(&gate, memory);
    gate.autoloads = options->models_autoload || only_name;
    gate.has_keys = wanted.keys != NULL;
    gate.is_single = only_name != NULL;
    if (memory <= gate.own_bytes)
        return FAILURE(error, INFER_ERROR_MEMORY, "the router alone needs %s; raise --memory",
                       size_text(gate.own_bytes).text);

    const int max_models = only_name ? 1 : options->models_max;
    catalog models = {.options = options, .only_name = only_name};
    if (max_models != 1) models.cache_mebibytes = shared_cache_mebibytes(options, memory);
    stash conversations = {0};
    infer_error cause;
    bool ok = prepare_variables(error) && catalog_open(&models, error);
    catch_signals(); // first, so that the stash is removed
    if (ok && !options->cache_dir && !stash_open(&conversations, &cause))
        note("warning: conversations will not outlast an unload: %s; see --cache-dir",
             cause.message);
    const fleet_options fleet_wanted = {
        .memory = (uint64_t)options->memory_limit,
        .gpu_memory = (uint64_t)options->gpu_memory_limit,
        .own_bytes = gate.own_bytes,
        .max_models = max_models,
        .prompt_folder = conversations.prompts.text,
        .find_models = catalog_find_models,
        .finder = &models,
        .log = show_log,
        .user = (void *)options,
    };
    ok = ok && serve_fleet(&fleet_wanted, &gate, wanted, error);
    stash_close(&conversations);
    catalog_close(&models);
    return ok;
}
