// Starting a split with real workers: reasons, the remembered choice, falling back, and refusals.
// test_placement.c has the choice itself.
#include "tiny_transport.h"

#include "cluster/load_history.h"
#include "edited_model.h"
#include "scratch.h"

#define BUNDLED_MODEL "models/bundled.gguf"
#define MODEL(name) FIXTURES "models/" name ".gguf"

static worker_set *peers;

static disk_path folder; // the workers' weight cache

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

// The bundled model is too small to gain from tensors. So this lets the workers remember a choice,
// and then changes it in their notes.
static void make_workers_prefer_tensors(infer_model_options o) {
    o.split = "auto";
    infer_model *model = model_open(BUNDLED_MODEL, o);
    const uint64_t fingerprint = model->cluster->config.manifest.fingerprint;
    for (int i = 1; i < model->info.n_nodes; i++) {
        const load_history stored = {
            .cache = {.folder = folder.text, .cache_key = fingerprint, .limit = UINT64_MAX},
            .worker_number = (uint64_t)i};
        split_history history;
        load_history_read(&stored, LOAD_HISTORY_SPLIT, &history, sizeof history);
        CHECK(history.machines != 0, "worker %d remembers", i);
        history.takes_tensors = true;
        load_history_write(&stored, LOAD_HISTORY_SPLIT, &history, sizeof history);
    }
    infer_model_free(model);
}

// Even the fast link has a delay, which hides the waits of a busy machine.
static void test_auto_keeps_its_choice(void) {
    enum { FAST = 3000, SLOW = 30000 };
    const disk_path copy = disk_join(folder.text, "copy.gguf", "");
    edit_model(BUNDLED_MODEL, copy.text, NULL, 0);
    system_set_time(copy.text, 0);
    relay *link = relay_start(peers->workers[0]->address, FAST);
    make_workers_prefer_tensors(tensor_halves(link->listener.name));
    const struct {
        const char *split, *path, *reason;
        int delay;
    } starts[] = {
        {"auto", BUNDLED_MODEL, "by tensors, as was chosen before", FAST},
        {"layer", BUNDLED_MODEL, "", FAST},
        {"auto", DENSE_MODEL, "as decoding is predicted", FAST},
        {"auto", copy.text, "by tensors, as was chosen before", FAST},
        {"auto", BUNDLED_MODEL, "by layers, as decoding is predicted", SLOW},
        {"auto", BUNDLED_MODEL, "by layers, as was chosen before", SLOW},
    };
    for (int i = 0; i < COUNT_OF(starts); i++) {
        char said[1024] = "";
        link->delay_microseconds = starts[i].delay;
        const infer_model_options o = {.n_threads = 1,
                                       .workers = link->listener.name,
                                       .split = starts[i].split,
                                       .user = said,
                                       .log = note_split};
        infer_model_free(model_open(starts[i].path, o));
        CHECK(strstr(said, starts[i].reason), "start %d: %s", i, said);
    }
    relay_stop(link);
}

static void test_auto_takes_tensors(void) {
    for (int n = 2; n <= 4; n += 2) {
        char said[1024] = "";
        infer_error error = {0};
        infer_model_options o = worker_set_options(peers, n);
        make_workers_prefer_tensors(o);
        o.split = "auto";
        o.user = said;
        o.log = note_split;
        CHECK(split_agrees(BUNDLED_MODEL, o, &error) && strstr(said, "splitting by tensors"),
              "%s%s", said, error.message);
    }
}

static void test_a_plan_for_a_second_machine(void) {
    const infer_model_options o = {.scope = INFER_LOAD_PLAN, .link_rate = 1e9};
    infer_model *model = model_open(BUNDLED_MODEL, o);
    const infer_model_info *info = infer_model_describe(model);
    CHECK(info->n_nodes == 2 && info->nodes[1]->speed == info->nodes[0]->speed, "the machines");
    CHECK(info->alone.prefill > 0 && info->by_layers.decode > 0 && info->by_tensors.decode > 0,
          "the predictions");
    infer_model_free(model);
}

#ifdef __linux__
static void close_the_relay(void *user, infer_log_level level, const char *line) {
    relay *r = user;
    (void)level;
    if (strstr(line, "round trip")) r->listener.transport.cut(&r->listener.transport);
}

// This machine reaches the first worker through a relay, which then accepts no more clients.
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
#endif

static void test_too_few_transports(void) {
    tiny_cluster b;
    infer_model_options o = tiny_cluster_start(&b, 4, 1);
    infer_error error = {0};
    CHECK(!infer_model_load(BUNDLED_MODEL, &o, &error) &&
              strstr(error.message, "no transport to it") &&
              strstr(error.message, "a split by layers"),
          "%s", error.message);
    tiny_cluster_stop(&b);
}

// This machine calls the first worker, then the last worker does, and then this machine again.
static void test_auto_falls_back_to_layers(void) {
    relay *r = relay_start(peers->workers[0]->address, 0);
    char list[3 * TCP_NAME_BYTES] = "", said[1024] = "";
    for (int i = 0; i < 3; i++)
        list_append(list, sizeof list, i ? peers->workers[i]->address : r->listener.name);
    infer_model_options o = tensor_halves(list);
    make_workers_prefer_tensors(o);
    r->refused_call = 2;
    o.split = "auto";
    o.user = said;
    o.log = note_split;
    infer_error error = {0};
    CHECK(split_agrees(BUNDLED_MODEL, o, &error) && strstr(said, "by layers, as") &&
              strstr(said, r->listener.name),
          "%s%s", said, error.message);
    relay_stop(r);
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
    folder = scratch_make();
    peers = worker_set_start((infer_worker_options){.weight_cache = folder.text});
    RUN(test_auto_says_why);
    RUN(test_auto_takes_tensors);
    RUN(test_auto_keeps_its_choice);
    RUN_ON_LINUX(test_workers_that_cannot_meet, "to shut down a socket that listens");
    RUN(test_too_few_transports);
    RUN(test_auto_falls_back_to_layers);
    RUN(test_a_plan_for_a_second_machine);
    RUN(test_refusals);
    worker_set_stop(peers);
    scratch_remove(folder.text);
    check_finish("the workers end with nothing held");
    return check_summary();
}
