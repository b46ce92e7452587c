#include "workers.h"

static void worker_note(void *user, infer_log_level level, const char *line) {
    test_worker *w = user;
    w->n_finished += strncmp(line, "finished", 8) == 0;
    w->n_refused += strncmp(line, "refused", 7) == 0;
    w->n_compared += strncmp(line, "comparing", 9) == 0;
    w->n_warnings += level == INFER_LOG_WARNING;
}

static void *worker_allocate(void *user, size_t size) {
    test_worker *w = user;
    if (w->fail_at > 0 && --w->fail_at == 0) return NULL;
    w->n_live++;
    return malloc(size);
}

static void worker_release(void *user, void *memory) {
    ((test_worker *)user)->n_live--;
    free(memory);
}

static void *worker_main(void *worker) {
    if (!infer_worker_run(worker, NULL)) abort();
    return NULL;
}

test_worker *worker_start(infer_worker_options o) {
    test_worker *w = o.user = check_alloc(1, sizeof *w);
    infer_error error;
    if (!o.address && !o.transports) o.address = "127.0.0.1:0";
    if (!o.n_threads) o.n_threads = 1;
    o.log = worker_note;
    o.allocate = worker_allocate;
    o.release = worker_release;
    w->worker = model_expect(infer_worker_new(&o, &error), &error);
    snprintf(w->address, sizeof w->address, "%s", infer_worker_address(w->worker));
    if (pthread_create(&w->thread, NULL, worker_main, w->worker) != 0) abort();
    return w;
}

void worker_stop(test_worker *w) {
    infer_worker_stop(w->worker);
    pthread_join(w->thread, NULL);
    infer_worker_free(w->worker);
    CHECK(w->n_live == 0, "the worker kept %d allocations", w->n_live);
    free(w);
}

void pause_briefly(void) { poll(NULL, 0, 2); }

bool count_reaches(const atomic_int *count, int goal) {
    for (int i = 0; i < 10000 && *count < goal; i++) pause_briefly();
    return *count >= goal;
}

infer_model_options halves(const char *worker) {
    static const double shares[] = {1, 1};
    return (infer_model_options){.n_ctx = FIXTURE_MAX_TOKENS,
                                 .n_threads = 1,
                                 .workers = worker,
                                 .shares = shares,
                                 .n_shares = 2,
                                 .split = "layer"};
}

infer_model_options tensor_halves(const char *workers) {
    return (infer_model_options){
        .n_ctx = FIXTURE_MAX_TOKENS, .n_threads = 1, .workers = workers, .split = "tensor"};
}

worker_set *worker_set_start(infer_worker_options o) {
    worker_set *c = check_alloc(1, sizeof *c);
    for (int i = 0; i < 3; i++) {
        c->workers[i] = worker_start(o);
        for (int n = i + 1; n <= 3; n++)
            list_append(c->lists[n], sizeof c->lists[n], c->workers[i]->address);
    }
    return c;
}

infer_model_options worker_set_options(const worker_set *c, int n_machines) {
    return tensor_halves(c->lists[n_machines - 1]);
}

void worker_set_stop(worker_set *c) {
    for (int i = 0; i < 3; i++) worker_stop(c->workers[i]);
    free(c);
}

uint64_t routing_of(infer_model *model, const infer_session *s, infer_token token) {
    enum { N_ROWS = 12 };
    infer_token tokens[N_ROWS];
    for (int i = 0; i < N_ROWS; i++) tokens[i] = token + i;
    uint64_t sum = 0;
    float *rows = check_alloc(N_ROWS, (size_t)model->plan.carried * sizeof *rows);
    const step st = {&(step_span){s->id, 0, N_ROWS, N_ROWS, .checkpoint = -1},
                     1,
                     N_ROWS,
                     N_ROWS,
                     .tokens = tokens,
                     .residual = rows,
                     .routing = &sum};
    device *d = model->device;
    CHECK(d->submit(d, &st, (block_range){0, 3}, NULL), "the first layer");
    free(rows);
    return sum;
}

bool split_agrees(const char *path, infer_model_options o, infer_error *error) {
    infer_model *model = infer_model_load(path, &o, error);
    infer_session *s = model ? infer_session_new(model, NULL, error) : NULL;
    bool ok = s && infer_session_append(s, (infer_token[]){3, 1, 4, 1, 5}, 5, error);
    if (ok) {
        infer_model *alone = model_open(path, (infer_model_options){.n_threads = 1});
        float *expected = model_logits(alone, s->tokens, 5);
        size_t n = (size_t)model->net.n_vocab;
        ok = (model->tp_group ? model_nmse(session_logits(s), expected + 4 * n, n) < 1e-3
                              : model_agrees(alone, s)) ||
             FAIL(error, INFER_OK, "the logits differ");
        free(expected);
        infer_model_free(alone);
    }
    infer_session_free(s);
    infer_model_free(model);
    return ok;
}
