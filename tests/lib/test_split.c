// Layer splits over loopback: the same bits at every cut, placement, and what travels.
#include "workers.h"

#define BUNDLED_MODEL "models/bundled.gguf"

static test_worker *pair[2];
static char both[2 * TCP_NAME_BYTES];

// A prompt in pipelined batches, and then single tokens.
static bool same_logits(infer_model *model, const fixture *f, int n_tokens, const char *expected) {
    infer_session *s = model_session(model);
    size_t row = model_row_bytes(model);
    float *actual = check_alloc((size_t)n_tokens, row);
    bool ok = true;
    for (int at = 0, n = n_tokens - 3; at < n_tokens && ok; at += n, n = 1) {
        infer_span span = {s,   f->tokens + at, n, n, actual + (size_t)at * row / sizeof(float),
                           NULL};
        ok = infer_step(&span, 1, NULL);
    }
    ok = ok && memcmp(actual, expected, (size_t)n_tokens * row) == 0;
    free(actual);
    infer_session_free(s);
    return ok;
}

// A prompt whose other logits are not wanted, so that its batches skip the last blocks.
static bool same_last_logits(infer_model *model, const fixture *f, int n_tokens,
                             const char *expected) {
    infer_session *s = model_session(model);
    const size_t row = model_row_bytes(model);
    const float *last =
        infer_session_append(s, f->tokens, n_tokens, NULL) ? infer_session_logits(s, NULL) : NULL;
    const bool ok =
        last && memcmp((const char *)last, expected + (size_t)(n_tokens - 1) * row, row) == 0;
    infer_session_free(s);
    return ok;
}

static void test_every_cut(const fixture *f) {
    infer_model *alone = model_open(f->path, (infer_model_options){.n_threads = 1});
    int n_layers = infer_model_describe(alone)->n_layers, n_tokens = min_int(f->n_tokens, 300);
    char *expected = (char *)model_logits(alone, f->tokens, n_tokens);
    // A second cut at the end leaves two machines. A spread has each first cut, with one other.
    for (int first = 0; first < n_layers; first++) {
        for (int second = first + 1; second <= n_layers; second++) {
            bool has_three = second < n_layers;
            if (has_three && !check_full() && second != first + 1 + first % 2) continue;
            infer_model_options o = halves(has_three ? both : pair[0]->address);
            o.shares = (const double[]){first, second - first, n_layers - second};
            o.n_shares = 2 + has_three;
            o.n_batch = (first + second) % 2 ? 7 : 0;
            infer_model *model = model_open(f->path, o);
            const infer_node_info *worker = infer_model_describe(model)->nodes[1];
            CHECK(worker->first_layer == first && worker->n_layers == second - first, "the shares");
            CHECK(same_logits(model, f, n_tokens, expected), "cuts at %d and %d", first, second);
            CHECK(has_three || same_last_logits(model, f, n_tokens, expected), "a cut at %d",
                  first);
            infer_model_free(model);
        }
    }
    free(expected);
    infer_model_free(alone);
}

static void test_four_unlike_machines(void) {
    test_worker *workers[] = {
        worker_start((infer_worker_options){.model_path = BUNDLED_MODEL, .mmap = true}),
        worker_start((infer_worker_options){.isa = "scalar", .n_threads = 2}),
        worker_start((infer_worker_options){.model_path = BUNDLED_MODEL}),
    };
    char list[4 * TCP_NAME_BYTES];
    snprintf(list, sizeof list, "%s, %s,localhost%s", workers[0]->address, workers[1]->address,
             strchr(workers[2]->address, ':'));
    infer_model_options o = halves(list);
    o.shares = (const double[]){1, 1, 1, 1};
    o.n_shares = 4;
    infer_error error = {0};
    CHECK(split_agrees(BUNDLED_MODEL, o, &error), "%s", error.message);
    for (int i = 0; i < 3; i++) worker_stop(workers[i]);
}

static void test_ipv6(void) {
    infer_error error = {0};
    infer_worker *ipv6_worker =
        infer_worker_new(&(infer_worker_options){.address = "[::1]:0"}, &error);
    infer_worker_free(ipv6_worker);
    if (!ipv6_worker && error.code == INFER_ERROR_NETWORK) {
        check_skip("this machine has no IPv6 loopback");
        return;
    }
    test_worker *w = worker_start((infer_worker_options){.address = "[::1]:0"});
    CHECK(split_agrees(HYBRID_MODEL, halves(w->address), &error), "%s", error.message);
    worker_stop(w);
}

static bool cancel_at_zero(void *polls) { return --*(int *)polls == 0; }

static void test_sessions_on_a_split(void) {
    infer_model_options o = halves(pair[0]->address);
    o.n_sessions = 2;
    o.n_batch = 16;
    infer_model *model = model_open(BUNDLED_MODEL, o);
    infer_model *alone = model_open(BUNDLED_MODEL, (infer_model_options){.n_threads = 1});
    int polls = 4;
    infer_session_options hooks = {.user = &polls, .cancel = cancel_at_zero};
    infer_session *a = infer_session_new(model, &hooks, NULL), *b = model_session(model);
    infer_token tokens[200];
    model_random_tokens(model, &(uint64_t){1}, tokens, 200);
    CHECK(infer_session_sync(a, tokens, 100, NULL) == -1, "cancelled");
    CHECK(infer_session_sync(a, tokens, 100, NULL) == 48 && model_agrees(alone, a), "resumed");
    tokens[95] ^= 1;
    CHECK(infer_session_sync(a, tokens, 120, NULL) == 92 && model_agrees(alone, a), "restored");
    infer_span spans[] = {{a, tokens + 120, .n_tokens = 21}, {b, tokens, .n_tokens = 50}};
    CHECK(infer_step(spans, 2, NULL) && model_agrees(alone, a) && model_agrees(alone, b), "shared");
    infer_session_free(a);
    infer_session_free(b);
    infer_model_free(alone);
    infer_model_free(model);
}

static void test_one_round_trip_a_token(void) {
    relay *r = relay_start(pair[0]->address, 0);
    infer_model_options o = halves(r->listener.name);
    o.worker_timeout = 3600; // no heartbeats
    infer_model *model = model_open(BUNDLED_MODEL, o);
    infer_session *s = model_session(model);
    uint64_t before[] = {r->n_bytes[0], r->n_bytes[1], r->n_reads[0], r->n_reads[1]};
    uint64_t row = sizeof(float) * (uint64_t)infer_model_describe(model)->n_hidden;
    for (infer_token t = 0; t < 10; t++) CHECK(infer_session_append(s, &t, 1, NULL), "token %d", t);
    CHECK(r->n_bytes[0] - before[0] == 10 * (48 + row) && r->n_reads[0] - before[2] == 10, "out");
    CHECK(r->n_bytes[1] - before[1] == 10 * (8 + row) && r->n_reads[1] - before[3] == 10, "back");
    infer_session_free(s);
    infer_model_free(model);
    relay_stop(r);
}

static uint64_t need(const infer_node_info *n) {
    return n->weight_bytes + n->state_bytes + n->buffer_bytes;
}

// What a node needs when the worker has this many of the 4 layers.
static uint64_t need_with(int n_worker_layers, int index) {
    infer_model_options o = halves(pair[0]->address);
    o.shares = (const double[]){4 - n_worker_layers, n_worker_layers};
    o.scope = INFER_LOAD_PLAN;
    infer_model *model = model_open(BUNDLED_MODEL, o);
    uint64_t bytes = need(infer_model_describe(model)->nodes[index]);
    infer_model_free(model);
    return bytes + 1000; // the address may be longer
}

static void test_layers_are_divided_to_fit(void) {
    for (int n = 1; n <= 3; n++) {
        test_worker *w = worker_start((infer_worker_options){.memory_limit = need_with(n, 1)});
        infer_model_options o = halves(w->address);
        infer_error error = {0};
        o.n_shares = 0;
        o.memory_limit = need_with(n, 0);
        infer_model *model = model_open(BUNDLED_MODEL, o);
        const infer_model_info *info = infer_model_describe(model);
        CHECK(info->nodes[1]->n_layers == n, "%d, not %d", info->nodes[1]->n_layers, n);
        CHECK(!strcmp(info->blocks[8]->device, w->address) &&
                  !strcmp(info->blocks[9]->device, "cpu"),
              "the last layer is the worker's, and the LM head is not");
        infer_session *s = model_session(model);
        CHECK(!infer_session_new(model, NULL, &error) && error.code == INFER_ERROR_MEMORY,
              "no more");
        infer_session_free(s);
        infer_model_free(model);
        o.shares = (const double[]){3 - n, n + 1};
        o.n_shares = 2;
        CHECK(!infer_model_load(BUNDLED_MODEL, &o, &error) && error.code == INFER_ERROR_MEMORY &&
                  strstr(error.message, w->address),
              "%s", error.message);
        worker_stop(w);
    }
}

static void test_processes_share_their_host(void) {
    infer_machine_info machine;
    infer_machine_describe(&machine);
    infer_model_options o = halves(pair[0]->address);
    o.scope = INFER_LOAD_PLAN;
    infer_model *model = model_open(DENSE_MODEL, o);
    const infer_node_info *const *nodes = infer_model_describe(model)->nodes;
    // Each of the two would take 70% of the free memory.
    o.n_sessions = (int)(0.7 * (double)machine.available_bytes / (double)nodes[1]->state_bytes);
    infer_model_free(model);
    infer_error error = {0};
    CHECK(!infer_model_load(DENSE_MODEL, &o, &error) &&
              strstr(error.message, "host that it shares"),
          "%s", error.message);
    o.n_sessions /= 2;
    infer_model_free(model_open(DENSE_MODEL, o));
}

static void test_bad_options(void) {
    static const double shares[] = {1, -1, 0, 0};
    static const struct {
        infer_model_options options;
        const char *message;
    } cases[] = {
        {{.workers = "127.0.0.1:99999"}, "127.0.0.1:99999: it is not HOST"},
        {{.workers = "127.0.0.1:"}, "it is not HOST"},
        {{.workers = "[::1"}, "it is not HOST"},
        {{.workers = ":1"}, "it is not HOST"},
        {{.workers = ","}, "names no worker"},
        {{.workers = ":1,:2,:3,:4,:5,:6,:7,:8"}, "more than 7"},
        {{.workers = ":1,:1"}, "listed twice"},
        {{.workers = ":", .shares = shares, .n_shares = 3}, "3 shares for 2 machines"},
        {{.workers = ":", .shares = shares, .n_shares = 2}, "negative"},
        {{.workers = ":", .shares = shares + 2, .n_shares = 2}, "not all may be 0"},
        {{.workers = ":", .worker_timeout = -1}, "timeout"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        CHECK(!infer_model_load(DENSE_MODEL, &cases[i].options, &error) &&
                  error.code == INFER_ERROR_ARGUMENT && strstr(error.message, cases[i].message),
              "case %d: %s", i, error.message);
    }
}

int main(void) {
    for (int i = 0; i < 2; i++) pair[i] = worker_start((infer_worker_options){0});
    snprintf(both, sizeof both, "%s,%s", pair[0]->address, pair[1]->address);
    fixtures_run("every cut", test_every_cut);
    RUN(test_four_unlike_machines);
    RUN(test_ipv6);
    RUN(test_sessions_on_a_split);
    RUN(test_one_round_trip_a_token);
    RUN(test_layers_are_divided_to_fit);
    RUN(test_processes_share_their_host);
    RUN(test_bad_options);
    for (int i = 0; i < 2; i++) worker_stop(pair[i]);
    check_finish("the workers end with nothing held");
    return check_summary();
}
