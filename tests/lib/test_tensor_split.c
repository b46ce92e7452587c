// Tensor splits over loopback: the reference logits, what stays the same to the bit, and what
// travels.
#include "workers.h"

#include "cluster/all_reduce.h"
#include "decode/drafters.h"
#include "scratch.h"
#include "tiny_transport.h"

#define BUNDLED_MODEL "models/bundled.gguf"
#define MODEL(name) FIXTURES "models/" name ".gguf"

static worker_set *peers;

static infer_model *open_alone(const char *path) {
    return model_open(path, (infer_model_options){.n_threads = 1});
}

// A word of the message that refuses a fixture, or NULL if it can be cut.
static const char *obstacle(const fixture *f) {
    static const char *const reasons[][2] = {
        {"deepseek", "latent"}, {"glm-dsa", "latent"},    {"glm5", "latent"},
        {"gemma", "norms"},     {"inkling", "convolves"}, {"lfm2", "gated convolutions"},
        {"lfm3", "norms"}};
    for (int i = 0; i < COUNT_OF(reasons); i++)
        if (strstr(f->name, reasons[i][0])) return reasons[i][1];
    return NULL;
}

// A batch of 150 has two lanes, and one of 7 goes the way of decoding.
static void test_reference(const fixture *f) {
    for (int n_machines = 2; n_machines <= 4; n_machines += 2) {
        infer_model_options o = worker_set_options(peers, n_machines);
        infer_error error = {0};
        if (obstacle(f)) {
            CHECK(!infer_model_load(f->path, &o, &error) && error.code == INFER_ERROR_UNSUPPORTED &&
                      strstr(error.message, obstacle(f)),
                  "%s", error.message);
            return;
        }
        o.n_batch = 150;
        infer_model *model = model_open(f->path, o);
        float *logits = model_logits(model, f->tokens, f->n_tokens);
        size_t size = 0, row = model_row_bytes(model), all = (size_t)f->n_tokens * row;
        float *expected = check_read_file(f->logits_path, &size);
        double nmse =
            model_nmse(logits + (all - size) / sizeof(float), expected, size / sizeof(float));
        CHECK(nmse < f->tolerance, "%d machines: NMSE %.3g, over %.3g", n_machines, nmse,
              f->tolerance);
        infer_model_free(model);

        int n_again = check_full() ? f->n_tokens : min_int(f->n_tokens, 100);
        o.n_batch = 7;
        o.mmap = true;
        model = model_open(f->path, o);
        float *again = model_logits(model, f->tokens, n_again);
        CHECK(memcmp(again, logits, (size_t)n_again * row) == 0, "%d machines, again", n_machines);
        infer_model_free(model);
        free(again);
        free(expected);
        free(logits);
    }
}

static void test_memory_is_shared_out(void) {
    const char *path = MODEL("llama-mixed"); // it has one KV head
    infer_model *alone = open_alone(path), *hybrid = open_alone(BUNDLED_MODEL);
    for (int n = 2; n <= 4; n += 2) {
        infer_model *model = model_open(path, worker_set_options(peers, n));
        const infer_model_info *info = infer_model_describe(model),
                               *one = infer_model_describe(alone);
        for (int i = 1; i < n; i++)
            CHECK(info->nodes[i]->weight_bytes < one->weight_bytes * 4 / 3 / (uint64_t)n,
                  "%" PRIu64 " of %" PRIu64, info->nodes[i]->weight_bytes, one->weight_bytes);
        infer_model_free(model);
    }
    infer_model *model = model_open(BUNDLED_MODEL, worker_set_options(peers, 2));
    double share = (double)infer_model_describe(model)->nodes[1]->state_bytes /
                   (double)infer_model_describe(hybrid)->state_bytes;
    CHECK(share > 0.3 && share < 0.52, "a worker has %.2f of the state", share);
    infer_model_free(model);
    infer_model_free(hybrid);
    infer_model_free(alone);
}

// A worker with the file maps its part. One without is sent that part, and nothing the next time.
static void test_only_the_shard_is_sent(void) {
    disk_path folder = scratch_make();
    const char *path = MODEL("qwen3moe-mixed");
    const uint64_t to_connect = 540 << 10;
    test_worker *workers[] = {
        worker_start((infer_worker_options){.weight_cache = folder.text}),
        worker_start((infer_worker_options){.model_path = path, .mmap = true})};
    for (int i = 0; i < 3; i++) {
        relay *r = relay_start(workers[i / 2]->address, 0);
        infer_error error = {0};
        CHECK(split_agrees(path, tensor_halves(r->listener.name), &error), "%s", error.message);
        infer_model *alone = open_alone(path);
        CHECK(r->n_bytes[0] < to_connect + (i == 0 ? alone->info.file_bytes * 6 / 10 : 0),
              "start %d: %" PRIu64 " bytes", i, r->n_bytes[0]);
        infer_model_free(alone);
        relay_stop(r);
    }
    for (int i = 0; i < 2; i++) worker_stop(workers[i]);
    scratch_remove(folder.text);
}

// Chunks of weights begin and end anywhere in a row.
static void test_any_range_of_a_cut_weight(void) {
    infer_model *model = model_open(HYBRID_MODEL, worker_set_options(peers, 2));
    const network *net = &model->request.shards[1].net;
    uint64_t seed = 1;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        size_t size = (size_t)weight_bytes(w);
        uint8_t *expected = check_alloc(size, 1), *actual = check_alloc(size, 1);
        bool ok = weight_read_rows(w, 0, 0, w->n_out, expected, weight_row_bytes(w), NULL);
        for (size_t at = 0, n = 0; at < size; at += n) {
            n = min_u64(1 + (uint64_t)check_below(&seed, 999), size - at);
            ok = ok && weight_read_bytes(w, actual + at, at, n, NULL);
        }
        CHECK(ok && memcmp(actual, expected, size) == 0, "%.*s", TEXT_ARGS(w->tensor->name));
        free(actual);
        free(expected);
    }
    infer_model_free(model);
}

// Spans and checkpoints fall on both sides of the cut between the lanes.
static void check_sessions(const char *path, int n_machines) {
    infer_model_options o = worker_set_options(peers, n_machines);
    o.n_sessions = 3;
    infer_model *model = model_open(path, o);
    infer_session *a = model_session(model), *b = model_session(model);
    infer_token tokens[300];
    model_random_tokens(model, &(uint64_t){1}, tokens, 300);
    CHECK(infer_session_sync(a, tokens, 100, NULL) == 0 && model_agrees(model, a), "a prompt");
    tokens[95] ^= 1;
    CHECK(infer_session_sync(a, tokens, 200, NULL) == 92 && model_agrees(model, a), "restored");
    for (int n = 10; n <= 70; n += 60) {
        infer_span spans[] = {{a, tokens, .n_tokens = n}, {b, tokens, .n_tokens = 80 - n}};
        CHECK(infer_step(spans, 2, NULL) && model_agrees(model, a) && model_agrees(model, b), "%d",
              n);
    }
    infer_model *alone = open_alone(path);
    infer_session *c = model_session(alone);
    float hidden[2][40 * 128];
    CHECK(infer_session_sync(a, NULL, 0, NULL) == 0 &&
              infer_step(&(infer_span){a, tokens, 70, 40, NULL, hidden[0]}, 1, NULL) &&
              infer_step(&(infer_span){c, tokens, 70, 40, NULL, hidden[1]}, 1, NULL) &&
              model_nmse(hidden[0], hidden[1], 40 * (size_t)alone->info.n_hidden) < 1e-3,
          "hidden states");
    infer_session_free(a);
    infer_session_free(b);
    infer_session_free(c);
    infer_model_free(alone);
    infer_model_free(model);
}

static void test_sessions(void) {
    check_sessions(BUNDLED_MODEL, 2);
    check_sessions(MODEL("qwen4exp"), 4);
}

// Takes `from`'s state to `to` through a file, and compares what both make of more tokens.
static double error_after_moving(infer_model *from, infer_model *to, const char *path) {
    infer_session *a = model_session(from), *b = model_session(to);
    infer_token tokens[305];
    model_random_tokens(from, &(uint64_t){2}, tokens, 305);
    bool ok = infer_session_sync(a, tokens, 301, NULL) == 0 && infer_session_save(a, path, NULL) &&
              infer_session_restore(b, path, NULL) &&
              infer_session_sync(a, tokens, 305, NULL) == 301 &&
              infer_session_sync(b, tokens, 305, NULL) == 301;
    double nmse = ok ? model_nmse(infer_session_logits(a, NULL), infer_session_logits(b, NULL),
                                  model_row_bytes(to) / sizeof(float))
                     : NAN;
    infer_session_free(a);
    infer_session_free(b);
    return nmse;
}

static void test_state_is_that_of_one_machine(void) {
    static const char *const paths[] = {HYBRID_MODEL, MODEL("qwen3next"), MODEL("gpt-oss"),
                                        MODEL("qwen4exp")};
    const disk_path folder = scratch_make(), saved = disk_join(folder.text, "session", "");
    const char *path = saved.text;
    for (int i = 0; i < 2 * COUNT_OF(paths); i++) {
        infer_model_options o = worker_set_options(peers, i % 2 ? 4 : 2);
        o.n_sessions = 2;
        infer_model *model = model_open(paths[i / 2], o), *alone = open_alone(paths[i / 2]);
        CHECK(error_after_moving(model, model, path) == 0, "case %d, to itself", i);
        CHECK(error_after_moving(model, alone, path) < 1e-5, "case %d, to one machine", i);
        CHECK(error_after_moving(alone, model, path) < 1e-5, "case %d, from one machine", i);
        infer_model_free(alone);
        infer_model_free(model);
    }
    scratch_remove(folder.text);
}

static void check_the_prompt_cache(const char *path, int n_machines) {
    infer_model_options o = worker_set_options(peers, n_machines);
    o.n_sessions = 3;
    o.prompt_cache_limit = 16 << 20;
    infer_model *model = model_open(path, o);
    infer_session *a = model_session(model), *b = model_session(model);
    infer_token tokens[320];
    model_random_tokens(model, &(uint64_t){3}, tokens, 320);
    CHECK(infer_session_sync(a, tokens, 302, NULL) == 0 && infer_session_remember(a, NULL), "kept");
    CHECK(infer_session_sync(b, tokens, 320, NULL) == 302 && model_agrees(model, b), "resumed");
    infer_session_free(a);
    infer_session_free(b);
    infer_model_free(model);
}

static void test_the_prompt_cache(void) {
    check_the_prompt_cache(BUNDLED_MODEL, 2);
    check_the_prompt_cache(MODEL("qwen4exp"), 2);
    check_the_prompt_cache(MODEL("qwen4exp-head"), 4);
}

enum { N_REPLY = 48 };

typedef enum reply_way { BY_GENERATING, BY_ADVANCING, FROM_LOGITS, WITH_A_LOOK } reply_way;

// Returns how many guesses were right.
static uint64_t reply(infer_model *model, infer_sampler_options wanted, reply_way way,
                      infer_token tokens[N_REPLY]) {
    infer_session *s = model_session(model);
    infer_sampler *sampler = infer_sampler_new(model, &wanted, NULL);
    bool ok = infer_session_sync(s, (infer_token[]){5, 6, 7, 5, 6, 7, 5, 6}, 8, NULL) == 0;
    for (int i = 0; ok && i < N_REPLY; i++) {
        int n = 0;
        const infer_token *history = infer_session_tokens(s, &n);
        if (way == BY_ADVANCING || way == WITH_A_LOOK) ok = infer_advance(&s, 1, 0, NULL);
        if (way == WITH_A_LOOK && i == 5) ok = ok && model_agrees(model, s);
        tokens[i] = way == FROM_LOGITS ? infer_sampler_pick(sampler, infer_session_logits(s, NULL),
                                                            history, n, NULL)
                                       : infer_session_generate(s, sampler, NULL);
        ok = ok && tokens[i] >= 0 &&
             (way != FROM_LOGITS || infer_session_append(s, tokens + i, 1, NULL));
    }
    CHECK(ok, "a reply, in way %d", way);
    uint64_t n_accepted = infer_session_describe(s)->n_accepted;
    infer_sampler_free(sampler);
    infer_session_free(s);
    return n_accepted;
}

static void ban_most(void *user, float *logits, int n_vocab) {
    (void)user;
    for (int i = 0; i < n_vocab * 3 / 4; i++) logits[i] = -INFINITY;
}

static void test_candidates_give_the_same_text(void) {
    static const infer_logit_bias biases[] = {{1500, -INFINITY}, {2000, 9}};
    static const struct {
        infer_sampler_options options;
        int n_candidates;
    } cases[] = {
        {{.temperature = 0}, 1},
        {{.temperature = 9, .top_k = 40}, 40},
        {{.temperature = 9, .top_k = 3, .presence_penalty = 50, .biases = biases, .n_biases = 1},
         68},
        {{.temperature = 9, .top_k = 3, .biases = biases, .n_biases = 2}, 0},
        {{.temperature = 9, .top_k = 3, .frequency_penalty = -1}, 0},
        {{.temperature = 9, .top_k = 3, .mask = ban_most}, 0},
        {{.temperature = 9}, 0},
    };
    infer_model_options o = worker_set_options(peers, 2);
    o.n_sessions = 2;
    infer_model *model = model_open(BUNDLED_MODEL, o);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_token expected[N_REPLY], actual[N_REPLY];
        infer_sampler *sampler = infer_sampler_new(model, &cases[i].options, NULL);
        CHECK(sampler_candidates(sampler, 1024) == cases[i].n_candidates, "case %d", i);
        infer_sampler_free(sampler);
        reply(model, cases[i].options, FROM_LOGITS, expected);
        for (reply_way way = BY_GENERATING; way <= (i == 1 ? WITH_A_LOOK : BY_GENERATING); way++) {
            reply(model, cases[i].options, way, actual);
            CHECK(memcmp(actual, expected, sizeof actual) == 0, "case %d, way %d", i, way);
        }
    }
    infer_model_free(model);
}

// An MTP drafter reads the last layer's rows, and DFlash those of several.
static void test_speculation(void) {
    static const struct {
        const char *model, *draft, *type;
        int n_machines;
        bool is_ever_right;
    } cases[] = {
        {BUNDLED_MODEL, "models/bundled-mtp.gguf", "mtp", 2, true},
        {HYBRID_MODEL, NULL, "ngram", 4, true},
        {HYBRID_MODEL, FIXTURES "drafts/dflash.gguf", "dflash", 4, false},
        {MODEL("qwen4exp"), FIXTURES "drafts/qwen4exp-mtp-shared.gguf", "mtp", 2, false},
        {MODEL("qwen4exp-head"), NULL, "mtp", 4, false},
        {MODEL("qwen4exp"), FIXTURES "drafts/dflash2-qwen4exp.gguf", "dflash", 2, false},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_token expected[N_REPLY], actual[N_REPLY];
        infer_model_options o = worker_set_options(peers, cases[i].n_machines);
        o.speculation = "none";
        infer_model *model = model_open(cases[i].model, o);
        reply(model, (infer_sampler_options){0}, BY_GENERATING, expected);
        infer_model_free(model);
        o.speculation = cases[i].type;
        o.draft_path = cases[i].draft;
        o.n_draft = 3;
        model = model_open(cases[i].model, o);
        uint64_t n_accepted = reply(model, (infer_sampler_options){0}, BY_GENERATING, actual);
        CHECK(memcmp(actual, expected, sizeof actual) == 0 &&
                  (n_accepted > 0 || !cases[i].is_ever_right),
              "%s: %" PRIu64 " guesses were right", cases[i].type, n_accepted);
        infer_model_free(model);
    }
}

// The rows that the model's steps keep, which are all that a drafter sees of the model.
static float *rows_for_a_drafter(infer_model_options o, size_t *n_floats) {
    enum { N_TOKENS = 70 };
    o.draft_path = FIXTURES "drafts/dflash.gguf";
    infer_model *model = model_open(HYBRID_MODEL, o);
    infer_token tokens[N_TOKENS];
    model_random_tokens(model, &(uint64_t){4}, tokens, N_TOKENS);
    free(model_logits(model, tokens, N_TOKENS));
    *n_floats = N_TOKENS * (size_t)model->plan.carried;
    float *rows = memcpy(check_alloc(*n_floats, sizeof *rows),
                         model->pipeline.pending->step.residual, *n_floats * sizeof *rows);
    infer_model_free(model);
    return rows;
}

static void test_a_drafter_gets_the_sums(void) {
    size_t n = 0;
    float *expected = rows_for_a_drafter((infer_model_options){.n_threads = 1}, &n);
    float *actual = rows_for_a_drafter(worker_set_options(peers, 2), &n);
    CHECK(model_nmse(actual, expected, n) < 1e-5, "NMSE %g", model_nmse(actual, expected, n));
    free(actual);
    free(expected);
}

// An MTP head reads all the streams, which each rank keeps for itself.
static void test_a_head_gets_the_streams(void) {
    enum { N_TOKENS = 100 };
    float logits[2][301];
    for (int i = 0; i < 2; i++) {
        infer_model_options o =
            i ? worker_set_options(peers, 2) : (infer_model_options){.n_threads = 1};
        o.n_draft = 1;
        o.speculation = "mtp";
        infer_model *model = model_open(MODEL("qwen4exp-head"), o);
        infer_session *s = model_session(model);
        infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
        infer_token tokens[N_TOKENS];
        model_random_tokens(model, &(uint64_t){4}, tokens, N_TOKENS);
        CHECK(infer_session_sync(s, tokens, N_TOKENS, NULL) == 0 &&
                  infer_session_generate(s, sampler, NULL) >= 0 &&
                  infer_session_generate(s, sampler, NULL) >= 0 && s->info.n_drafted == 1,
              "a draft");
        memcpy(logits[i], model->speculator.network->logits, sizeof logits[i]);
        infer_sampler_free(sampler);
        infer_session_free(s);
        infer_model_free(model);
    }
    const double nmse = model_nmse(logits[1], logits[0], COUNT_OF(logits[0]));
    CHECK(nmse < 1e-5, "NMSE %g", nmse);
}

static void test_what_travels(void) {
    static const struct {
        const char *path;
        int n_third_swaps; // in a layer
    } cases[] = {{BUNDLED_MODEL, 0}, {MODEL("minimax-m2"), 1}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        relay *r = relay_start(peers->workers[0]->address, 0);
        infer_model_options o = tensor_halves(r->listener.name);
        o.worker_timeout = 3600; // no heartbeats
        o.speculation = "none";
        infer_model *model = model_open(cases[i].path, o);
        const infer_model_info *info = infer_model_describe(model);
        infer_session *s = model_session(model);
        infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
        CHECK(infer_session_append(s, (infer_token[]){1}, 1, NULL) &&
                  infer_session_generate(s, sampler, NULL) >= 0,
              "a start");
        uint64_t width = (uint64_t)info->n_hidden + 64 * (uint64_t)cases[i].n_third_swaps;
        uint64_t sums = (uint64_t)info->n_layers *
                        (2 * (24 + width / 32 * 68) + 32 * (uint64_t)cases[i].n_third_swaps);
        uint64_t out = r->n_bytes[0], back = r->n_bytes[1];
        CHECK(infer_session_generate(s, sampler, NULL) >= 0 &&
                  r->n_bytes[0] - out == 48 + 4 * width + sums && r->n_bytes[1] - back == sums + 16,
              "%" PRIu64 " out and %" PRIu64 " back", r->n_bytes[0] - out, r->n_bytes[1] - back);
        back = r->n_bytes[1];
        CHECK(infer_session_logits(s, NULL) &&
                  r->n_bytes[1] - back == sums + 8 + 4 * (uint64_t)divide_up(info->n_vocab, 2),
              "all logits");
        infer_sampler_free(sampler);
        infer_session_free(s);
        infer_model_free(model);
        relay_stop(r);
    }
}

// ---- Transports of the caller's own

// Each sum is many times what the streams hold.
static void test_full_streams_do_not_deadlock(void) {
    for (int n = 2; n <= 4; n += 2) {
        tiny_cluster b;
        infer_model *over_tcp = model_open(BUNDLED_MODEL, worker_set_options(peers, n));
        infer_model *model = model_open(BUNDLED_MODEL, tiny_cluster_start(&b, n, n));
        infer_session *s = model_session(model);
        infer_token tokens[300];
        model_random_tokens(model, &(uint64_t){5}, tokens, 300);
        CHECK(infer_session_append(s, tokens, 250, NULL) &&
                  infer_session_append(s, tokens + 250, 50, NULL) && model_agrees(over_tcp, s),
              "%d machines", n);
        infer_session_free(s);
        infer_model_free(model);
        infer_model_free(over_tcp);
        tiny_cluster_stop(&b);
    }
}

static void test_routes_that_differ_are_an_error(void) {
    tiny_cluster b;
    infer_model *model = model_open(MODEL("qwen3moe"), tiny_cluster_start(&b, 2, 2));
    infer_session *s = model_session(model);
    infer_error error = {0};
    CHECK(infer_session_append(s, (infer_token[]){1}, 1, &error), "%s", error.message);
    b.links[1][0].corrupts_routing = true;
    CHECK(!infer_session_append(s, (infer_token[]){2}, 1, &error) &&
              error.code == INFER_ERROR_DEVICE && strstr(error.message, "different experts"),
          "%s", error.message);
    CHECK(!infer_session_append(s, (infer_token[]){2}, 1, &error) &&
              error.code == INFER_ERROR_NETWORK && strstr(error.message, "worker one"),
          "%s", error.message);
    infer_session_free(s);
    infer_model_free(model);
    tiny_cluster_stop(&b);
}

static void test_the_checksum_follows_the_choices(void) {
    infer_model *model = open_alone(MODEL("qwen3moe"));
    infer_session *s = model_session(model);
    uint64_t sums[3] = {0};
    for (int i = 0; i < 3; i++) sums[i] = routing_of(model, s, 1 + i / 2);
    CHECK(sums[0] != 0 && sums[0] == sums[1] && sums[1] != sums[2], "equal for equal tokens alone");
    infer_session_free(s);
    infer_model_free(model);
}

int main(void) {
    peers = worker_set_start((infer_worker_options){0});
    fixtures_run_some(
        "tensor split",
        check_full()
            ? NULL
            : " llama-awkward llama-fused-qkv llama-mixed qwen3moe-fused "
              "qwen3next-ssm-in qwen35moe smollm3 llama-nvfp4 qwen35moe-nvfp4 "
              "qwen35-mixed minimax-m2 gpt-oss deepseek2 gemma4-dense qwen4exp qwen4exp-mixed "
              "glm4moe-air deepseek4 glm5-next inkling2_loop qwen2 lfm2 ",
        test_reference);
    RUN(test_memory_is_shared_out);
    RUN(test_only_the_shard_is_sent);
    RUN(test_any_range_of_a_cut_weight);
    RUN(test_sessions);
    RUN(test_state_is_that_of_one_machine);
    RUN(test_the_prompt_cache);
    RUN(test_candidates_give_the_same_text);
    RUN(test_speculation);
    RUN(test_a_drafter_gets_the_sums);
    RUN(test_a_head_gets_the_streams);
    RUN(test_what_travels);
    RUN(test_full_streams_do_not_deadlock);
    RUN(test_routes_that_differ_are_an_error);
    RUN(test_the_checksum_follows_the_choices);
    worker_set_stop(peers);
    check_finish("the workers end with nothing held");
    return check_summary();
}
