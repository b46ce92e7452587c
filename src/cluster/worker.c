// worker.c: the public calls on a worker, which serves the coordinators that its listener admits.
#include "cluster/worker_connection.h"

enum { WORKER_MAX_TRANSPORTS = 1 + INFER_MAX_WORKERS };

struct infer_worker {
    arena arena;
    infer_worker_options options;
    node_config config;
    logger log;
    pthread_mutex_t logging;
    listener listener;
    load_history_memory history;
    transport *transports[WORKER_MAX_TRANSPORTS];
    bool has_listener, has_gpu;
};

static void worker_log(void *user, infer_log_level level, const char *line) {
    infer_worker *w = user;
    pthread_mutex_lock(&w->logging);
    w->options.log(w->options.user, level, line);
    pthread_mutex_unlock(&w->logging);
}

// Reports a bad model file at startup. The file is opened again for each coordinator.
static bool worker_check_model(const infer_worker *w, infer_error *err) {
    arena a = {.allocator = w->arena.allocator};
    gguf g;
    network net;
    bool is_open = gguf_open(&g, &(gguf_source){.path = w->options.model_path}, &a, err);
    bool ok = is_open && network_load(&net, &g, &a, err);
    if (is_open && !ok) error_prefix(err, w->options.model_path);
    gguf_close(&g);
    arena_free(&a);
    return ok;
}

static bool worker_find_gpu(infer_worker *w, infer_error *err) {
    const infer_worker_options *o = &w->options;
    const gpu_options wanted = {o->device, o->n_gpu_layers, o->n_cpu_moe, o->gpu_memory_limit,
                                .verdict_folder = o->gpu_verdict_folder};
    bool ok = node_find_gpu(&w->config, wanted, err);
    w->has_gpu |= w->config.gpu.free_bytes > 0;
    return ok;
}

static bool worker_keep_transports(infer_worker *w, infer_error *err) {
    infer_worker_options *o = &w->options;
    if (o->address || o->n_transports < 1 || o->n_transports > WORKER_MAX_TRANSPORTS ||
        !o->transports[0])
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "transports take the place of an address, and there must be from 1 to %d, of "
                    "which the first is not NULL",
                    WORKER_MAX_TRANSPORTS);
    memcpy(w->transports, o->transports, (size_t)o->n_transports * sizeof(transport *));
    o->transports = w->transports;
    return true;
}

static bool worker_open(infer_worker *w, infer_error *err) {
    infer_worker_options *o = &w->options;
    if (!o->key) o->key = "";
    if (!o->weight_cache_limit) o->weight_cache_limit = UINT64_C(256) << 30;
    const char **kept[] = {&o->key, &o->model_path, &o->weight_cache, &o->device,
                           &o->gpu_verdict_folder};
    for (int i = 0; i < COUNT_OF(kept); i++) {
        if (!*kept[i]) continue;
        *kept[i] = arena_copy_string(&w->arena, *kept[i], err);
        if (!*kept[i]) return false;
    }
    if (o->mmap && !o->model_path)
        return FAIL(err, INFER_ERROR_ARGUMENT, "a worker can map only a model file of its own");
    const cpu_options wanted = {o->isa, o->n_threads, o->n_threads_batch, o->numa};
    if (o->transports && !worker_keep_transports(w, err)) return false;
    const char *address = o->address; // NULL if there are transports
    if (!address && !o->transports) address = "127.0.0.1";
    w->has_listener = true;
    if (!listener_init(&w->listener, address, w->transports[0], o->key, &w->log, err)) return false;
    if (!cpu_configure(&w->config.cpu, wanted, &w->log, err)) return false;
    if (!worker_find_gpu(w, err)) return false;
    if (o->model_path && !worker_check_model(w, err)) return false;
    return !o->weight_cache || weight_cache_prepare(o->weight_cache, err);
}

infer_worker *infer_worker_new(const infer_worker_options *options, infer_error *error) {
    if (!WITH_CLUSTER) {
        error_set(error, INFER_ERROR_UNSUPPORTED, LEFT_OUT("workers"));
        return NULL;
    }
    const infer_worker_options o = options ? *options : (infer_worker_options){0};
    arena a = {.allocator = {o.user, o.allocate, o.release}};
    if (!allocator_check(a.allocator, error)) return NULL;
    infer_worker *w = arena_alloc(&a, 1, sizeof *w, error);
    if (!w) return NULL;
    w->arena = a;
    w->options = o;
    w->config.cpu.allocator = a.allocator;
    w->config.log = &w->log;
    w->log = (logger){w, o.log ? worker_log : NULL};
    w->logging = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (worker_open(w, error)) return w;
    infer_worker_free(w);
    return NULL;
}

void infer_worker_free(infer_worker *worker) {
    if (!WITH_CLUSTER || !worker) return;
    if (worker->has_listener) listener_free(&worker->listener);
    pthread_mutex_destroy(&worker->logging);
    arena_free(&worker->arena);
}

const char *infer_worker_address(const infer_worker *worker) {
    return worker ? worker->listener.socket.name : "";
}

// The client is dismissed before the model is freed, so that the next one is not refused meanwhile.
static void worker_serve(infer_worker *w, client *c) {
    char name[TCP_NAME_BYTES];
    memcpy(name, c->socket.name, sizeof name);
    infer_error cause;
    log_line(&w->log, INFER_LOG_NOTICE, "serving %s", name);
    bool is_ready = !w->has_gpu || worker_find_gpu(w, &cause); // updates its free memory
    worker_connection conn = {
        .options = &w->options,
        .log = &w->log,
        .name = name,
        .channel = &c->channel,
        .config = w->config,
        .arena = {.allocator = w->arena.allocator},
        .listener = &w->listener,
        .history_memory = &w->history,
    };
    if (is_ready) connection_serve(&conn, &cause);
    infer_error reported = cause;
    char context[32 + TCP_NAME_BYTES] = "it says of this machine";
    int failed_rank = conn.tp_rank.mesh.failed_rank;
    if (failed_rank > 0) {
        snprintf(context, sizeof context, "worker %s", conn.rendezvous.addresses[failed_rank - 1]);
        error_prefix(&cause, context);
        snprintf(context, sizeof context, "it says of worker %s",
                 conn.rendezvous.addresses[failed_rank - 1]);
    }
    if (reported.code == INFER_ERROR_NETWORK || failed_rank > 0) error_prefix(&reported, context);
    channel_send_error(&c->channel, &reported);
    connection_leave_group(&conn);
    listener_dismiss(&w->listener, c);
    connection_free(&conn);
    log_line(&w->log, INFER_LOG_NOTICE, "finished with %s: %s", name,
             w->listener.is_closing ? "this worker is stopping" : cause.message);
}

static void worker_serve_all(void *worker) {
    infer_worker *w = worker;
    for (client *c = listener_next(&w->listener); c; c = listener_next(&w->listener))
        worker_serve(w, c);
}

bool infer_worker_run(infer_worker *worker, infer_error *error) {
    if (!WITH_CLUSTER) return FAIL_LEFT_OUT(error, "workers");
    if (!argument_is_given(worker, "worker", error) || !listener_start(&worker->listener, error))
        return false;
    if (worker->has_gpu)
        gpu_with_driver(worker_serve_all, worker);
    else
        worker_serve_all(worker);
    return true;
}

void infer_worker_stop(infer_worker *worker) {
    if (WITH_CLUSTER && worker) listener_close(&worker->listener);
}
