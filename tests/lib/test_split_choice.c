// Choosing between the splits: predictions, reasons, falling back, and what is refused.
#include "tiny_transport.h"

#include "scratch.h"

#define BUNDLED_MODEL "models/bundled.gguf"
#define MODEL(name) FIXTURES "models/" name ".gguf"

static worker_set *peers;

static bool favours_tensors; // whatever this machine's trials say

infer_prediction true_prediction(const infer_model *m) __asm__("__real_prediction_by_tensors");
infer_prediction rigged_prediction(const infer_model *m) __asm__("__wrap_prediction_by_tensors");
infer_prediction rigged_prediction(const infer_model *m) {
    return favours_tensors ? (infer_prediction){1e30, 1e30, NULL} : true_prediction(m);
}

static infer_model_options left_open(infer_model_options o) {
    o.split = "auto";
    favours_tensors = true;
    return o;
}

static void note_split(void *user, infer_log_level level, const char *line) {
    if (level == INFER_LOG_NOTICE && strncmp(line, "splitting", 9) == 0)
        snprintf(user, 1024, "%s", line);
}

static void test_auto_says_why(void) {
    relay *slow = relay_start(peers->workers[0]->address, 2000);
    const struct {
        const char *path, *workers, *reason;
    } cases[] = {
        {BUNDLED_MODEL, slow->listener.name, "by layers, as decoding is predicted"},
        {MODEL("deepseek2"), peers->lists[1], "by layers, as this model's tensors cannot be split"},
        {BUNDLED_MODEL, peers->lists[2], "by layers, as a tensor split takes 2 or 4 machines"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char said[1024] = "";
        infer_error error = {0};
        infer_model_options o = {.n_ctx = 64,
                                 .n_threads = 1,
                                 .workers = cases[i].workers,
                                 .user = said,
                                 .log = note_split};
        CHECK(split_agrees(cases[i].path, o, &error) && strstr(said, cases[i].reason), "%s%s", said,
              error.message);
    }
    relay_stop(slow);
}

// The first start is made to prefer tensors. The bundled model is too small to gain from them.
static void test_auto_keeps_its_choice(void) {
    const disk_path folder = scratch_make();
    test_worker *w = worker_start((infer_worker_options){.weight_cache = folder.text});
    relay *link = relay_start(w->address, 0);
    static const struct {
        const char *split, *path, *reason;
        int n_threads, delay;
    } starts[] = {
        {"auto", BUNDLED_MODEL, "by tensors, as decoding is predicted", 1, 0},
        {"auto", BUNDLED_MODEL, "by tensors, as was chosen before", 1, 0},
        {"layer", BUNDLED_MODEL, "", 1, 0},
        {"auto", DENSE_MODEL, "as decoding is predicted", 1, 0},
        {"auto", BUNDLED_MODEL, "by tensors, as was chosen before", 1, 0},
        {"auto", BUNDLED_MODEL, "by layers, as decoding is predicted", 1, 20000},
        {"auto", BUNDLED_MODEL, "by layers, as was chosen before", 1, 20000},
        {"auto", BUNDLED_MODEL, "as decoding is predicted", 2, 20000},
    };
    for (int i = 0; i < COUNT_OF(starts); i++) {
        char said[1024] = "";
        favours_tensors = i == 0;
        link->delay_microseconds = starts[i].delay;
        int n_finished = w->n_finished;
        infer_model_free(
            model_open(starts[i].path, (infer_model_options){.n_threads = starts[i].n_threads,
                                                             .workers = link->listener.name,
                                                             .split = starts[i].split,
                                                             .user = said,
                                                             .log = note_split}));
        CHECK(strstr(said, starts[i].reason) && count_reaches(&w->n_finished, n_finished + 1),
              "start %d: %s", i, said);
    }
    relay_stop(link);
    worker_stop(w);
    scratch_remove(folder.text);
}

static void test_auto_takes_tensors(void) {
    for (int n = 2; n <= 4; n += 2) {
        char said[1024] = "";
        infer_error error = {0};
        infer_model_options o = left_open(worker_set_options(peers, n));
        o.user = said;
        o.log = note_split;
        CHECK(split_agrees(BUNDLED_MODEL, o, &error) && strstr(said, "splitting by tensors"),
              "%s%s", said, error.message);
    }
    favours_tensors = false;
}

// A plan for this machine and a twin, whose offers the test then changes.
static infer_model *plan_with_twin(const char *path, char said[1024]) {
    return model_open(
        path, left_open((infer_model_options){
                  .scope = INFER_LOAD_PLAN, .link_rate = 1e9, .user = said, .log = note_split}));
}

static void test_auto_keeps_the_context(void) {
    char said[1024] = "";
    infer_model *m = plan_with_twin(BUNDLED_MODEL, said);
    m->options.n_ctx = 0;
    CHECK(split_choose(m, NULL) && model_splits_tensors(m), "with ample memory: %s", said);
    const infer_node_info twin = m->nodes[1].info;
    const int n_ctx = m->info.n_ctx;
    for (int i = 0; i < N_POOLS; i++)
        m->nodes[1].offer.pools[i].free_bytes = twin.weight_bytes + twin.buffer_bytes * 3 / 4;
    CHECK(split_choose(m, NULL) && m->info.n_ctx == n_ctx && !model_splits_tensors(m) &&
              strstr(said, "would cut the context"),
          "%d tokens: %s", m->info.n_ctx, said);
    infer_model_free(m);
    favours_tensors = false;
}

static void test_ranks_follow_the_smallest_gpu(void) {
    char said[1024] = "";
    infer_model *m = plan_with_twin(MODEL("qwen3moe"), said);
    m->options.n_ctx = 64;
    for (int i = 0; i < 2; i++)
        m->nodes[i].offer.gpu = (node_gpu){.free_bytes = 1 << 30, 1 << 30, .name = "(a GPU)"};
    CHECK(split_choose(m, NULL) && model_splits_tensors(m) && placement_evicted(m) == 0, "%s",
          said);
    const infer_node_info *twin = &m->nodes[1].info;
    node_gpu *small = &m->nodes[1].offer.gpu;
    small->free_bytes = small->own =
        twin->gpu_weight_bytes + twin->gpu_buffer_bytes + twin->gpu_state_bytes - 1;
    CHECK(split_choose(m, NULL) && strstr(said, "off the GPUs"), "%s", said);
    infer_error error = {0};
    m->options.split = "tensor";
    CHECK(split_choose(m, &error) && m->nodes[0].memory_need.evicted > 0 &&
              m->nodes[0].memory_need.evicted == m->nodes[1].memory_need.evicted,
          "%s", error.message);
    infer_model_free(m);
    favours_tensors = false;
}

// On four machines, some ranks sit each of these narrow blocks out.
static void test_ranks_count_layers_alike(void) {
    infer_model *m = model_open(MODEL("qwen3moe-mixed"), worker_set_options(peers, 4));
    int n_sat_out = 0;
    for (node *n = m->nodes; n < m->nodes + 4; n++) {
        bool owned[NETWORK_MAX_BLOCKS], on_gpu[NETWORK_MAX_BLOCKS];
        for (int way = 0; way < 3; way++) {
            node_config config = budget_config(m, n, owned);
            config.gpu = (node_gpu){
                .free_bytes = 1, .n_layers = way == 0 ? m->net.n_layers : 0, .n_cpu_moe = way == 1};
            config.n_evicted = way == 2 ? 2 : 0;
            offload_mark(&config, on_gpu);
            for (int i = 2; i < m->net.n_blocks; i += 2) {
                CHECK(on_gpu[i] == (owned[i] && i > 2), "way %d, block %d", way, i);
                n_sat_out += !owned[i];
            }
        }
    }
    CHECK(n_sat_out > 0, "the model has blocks to sit out");
    infer_model_free(m);
}

static void close_the_relay(void *user, infer_log_level level, const char *line) {
    relay *r = user;
    (void)level;
    if (strstr(line, "round trip")) r->listener.transport.cut(&r->listener.transport);
}

// This machine reaches the first worker through a relay, which then takes no more callers.
static void test_workers_that_cannot_meet(void) {
    relay *r = relay_start(peers->workers[0]->address, 0);
    char list[3 * TCP_NAME_BYTES] = "";
    for (int i = 0; i < 3; i++)
        list_append(list, sizeof list, i ? peers->workers[i]->address : r->listener.name);
    infer_model_options o = tensor_halves(list);
    o.user = r;
    o.log = close_the_relay;
    infer_error error = {0};
    CHECK(!infer_model_load(BUNDLED_MODEL, &o, &error) && error.code == INFER_ERROR_NETWORK &&
              strstr(error.message, peers->workers[2]->address) &&
              strstr(error.message, r->listener.name),
          "%s", error.message);
    relay_stop(r);
    CHECK(split_agrees(BUNDLED_MODEL, worker_set_options(peers, 4), &error), "then: %s",
          error.message);
}

static void test_auto_with_too_few_transports(void) {
    tiny_cluster b;
    infer_model_options o = left_open(tiny_cluster_start(&b, 4, 1));
    infer_error error = {0};
    CHECK(!infer_model_load(BUNDLED_MODEL, &o, &error) &&
              strstr(error.message, "no transport to it") &&
              strstr(error.message, "a split by layers"),
          "%s", error.message);
    tiny_cluster_stop(&b);
    favours_tensors = false;
}

// This machine calls the first worker, then the last worker does, and then this machine again.
static void test_auto_falls_back_to_layers(void) {
    relay *r = relay_start(peers->workers[0]->address, 0);
    r->refused_call = 2;
    char list[3 * TCP_NAME_BYTES] = "", said[1024] = "";
    for (int i = 0; i < 3; i++)
        list_append(list, sizeof list, i ? peers->workers[i]->address : r->listener.name);
    infer_model_options o = left_open(tensor_halves(list));
    o.user = said;
    o.log = note_split;
    infer_error error = {0};
    CHECK(split_agrees(BUNDLED_MODEL, o, &error) && strstr(said, "by layers, as") &&
              strstr(said, r->listener.name),
          "%s%s", said, error.message);
    relay_stop(r);
    favours_tensors = false;
}

// The machines' times are set, so that nothing here depends on this one's.
static void test_predictions(void) {
    infer_model_options o = {.scope = INFER_LOAD_PLAN, .link_rate = 1e15};
    infer_model *m = model_open(BUNDLED_MODEL, o);
    const infer_model_info *info = &m->info;
    CHECK(info->n_nodes == 2 && info->alone.prefill > 0 && info->by_tensors.decode > 0, "measured");
    for (node *n = m->nodes; n < m->nodes + 2; n++) {
        n->times = (node_speed){1e6F, 1e6F, 0, 0};
        n->info.read_rate = 1e6;
    }
    CHECK(split_choose(m, NULL) && strcmp(info->split, "tensor") == 0, "on a perfect link");
    double token = 1 / info->alone.decode, by_tensors = 1 / info->by_tensors.decode;
    CHECK(fabs(token * 1e6 / (double)info->file_bytes - 1) < 0.5, "a token reads the model");
    CHECK(fabs(info->by_layers.decode * token - 1) < 0.01 && token / by_tensors > 1.9 &&
              token / by_tensors < 2,
          "a gain of %.3f", token / by_tensors);
    CHECK(info->by_layers.prefill > 1.3 * info->alone.prefill &&
              info->by_tensors.prefill > 1.8 * info->alone.prefill,
          "prompts");
    m->nodes[1].info.round_trip = 1;
    CHECK(split_choose(m, NULL) && strcmp(info->split, "layer") == 0, "on a slow link");
    CHECK(fabs(1 / info->by_layers.decode - token - 1) < 0.01 &&
              fabs(1 / info->by_tensors.decode - by_tensors - (info->n_layers + 1)) < 0.01,
          "a round trip, against one for each layer and one more");
    infer_model_free(m);
}

static void test_refusals(void) {
    test_worker *plain = worker_start((infer_worker_options){.isa = "scalar"});
    const struct {
        infer_model_options options;
        const char *message;
    } cases[] = {
        {{.split = "rows"}, "auto, layer or tensor"},
        {{.split = "tensor"}, "2 or 4 machines, not 1"},
        {{.split = "tensor", .workers = peers->lists[2]}, "2 or 4 machines, not 3"},
        {{.split = "tensor", .shares = (const double[]){1, 1}, .n_shares = 2}, "equal parts"},
        {{.split = "tensor", .workers = peers->lists[1], .memory_limit = 1 << 20},
         "its part of the tensors"},
        {{.link_rate = 1e9}, "for a plan"},
        {{.link_rate = -1, .scope = INFER_LOAD_PLAN}, "a rate above 0"},
        {{.workers = "one", .transports = (infer_transport *[]){NULL}}, "is NULL"},
        {{.split = "tensor", .workers = plain->address}, "one kernel tier"},
    };
    infer_machine_info here;
    infer_machine_describe(&here);
    for (int i = 0; i < COUNT_OF(cases) - (strcmp(here.isa, "scalar") == 0); i++) {
        infer_error error = {0};
        CHECK(!infer_model_load(BUNDLED_MODEL, &cases[i].options, &error) &&
                  strstr(error.message, cases[i].message),
              "case %d: %s", i, error.message);
    }
    worker_stop(plain);
}

int main(void) {
    peers = worker_set_start((infer_worker_options){0});
    RUN(test_auto_says_why);
    RUN(test_auto_takes_tensors);
    RUN(test_auto_keeps_its_choice);
    RUN(test_auto_keeps_the_context);
    RUN(test_ranks_follow_the_smallest_gpu);
    RUN(test_ranks_count_layers_alike);
    RUN(test_workers_that_cannot_meet);
    RUN(test_auto_with_too_few_transports);
    RUN(test_auto_falls_back_to_layers);
    RUN(test_predictions);
    RUN(test_refusals);
    worker_set_stop(peers);
    check_finish("the workers end with nothing held");
    return check_summary();
}
