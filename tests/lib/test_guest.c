// Two models in one program know nothing of each other, and their hooks hear only of their own.
#include "workers.h"

enum { N_TOKENS = 40 };

typedef struct guest {
    const char *path, *architecture;
    infer_model *model;
    pthread_t thread;
    int n_own_lines, n_other_lines, n_live;
    bool is_called_elsewhere;
    infer_token reply[N_TOKENS];
} guest;

static void note_thread(guest *g) {
    g->is_called_elsewhere |= !pthread_equal(g->thread, pthread_self());
}

static void note_line(void *user, infer_log_level level, const char *line) {
    guest *g = user;
    (void)level;
    note_thread(g);
    if (!strstr(line, " layers; ")) return;
    if (strncmp(line, g->architecture, strlen(g->architecture)) == 0)
        g->n_own_lines++;
    else
        g->n_other_lines++;
}

static void *allocate(void *user, size_t size) {
    note_thread(user);
    ((guest *)user)->n_live++;
    return malloc(size);
}

static void release(void *user, void *memory) {
    note_thread(user);
    ((guest *)user)->n_live--;
    free(memory);
}

// Loads the model unless it is there, and writes a reply.
static void *talk(void *user) {
    guest *g = user;
    g->thread = pthread_self();
    const infer_model_options options = {
        .n_threads = 2, .user = g, .allocate = allocate, .release = release, .log = note_line};
    if (!g->model) g->model = model_open(g->path, options);
    infer_session *s = model_session(g->model);
    infer_sampler *sampler =
        infer_sampler_new(g->model, &(infer_sampler_options){.temperature = 1, .seed = 7}, NULL);
    if (!sampler || !infer_session_append(s, (infer_token[]){3, 1, 4, 1, 5}, 5, NULL)) abort();
    for (int i = 0; i < N_TOKENS; i++)
        if ((g->reply[i] = infer_session_generate(s, sampler, NULL)) < 0) abort();
    infer_sampler_free(sampler);
    infer_session_free(s);
    return NULL;
}

static void dismiss(guest *g) {
    g->thread = pthread_self();
    infer_model_free(g->model);
    CHECK(g->n_live == 0, "%s kept %d allocations", g->architecture, g->n_live);
    CHECK(g->n_own_lines == 1 && g->n_other_lines == 0, "the log of %s", g->architecture);
    CHECK(!g->is_called_elsewhere, "a hook of %s ran on another thread", g->architecture);
}

static bool same_reply(const guest *a, const guest *b) {
    return memcmp(a->reply, b->reply, sizeof a->reply) == 0;
}

static void test_two_models_on_two_threads(void) {
    guest alone[] = {{.path = DENSE_MODEL, .architecture = "llama"},
                     {.path = HYBRID_MODEL, .architecture = "qwen35"}};
    guest together[] = {alone[0], alone[1]};
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) {
        talk(&alone[i]);
        dismiss(&alone[i]);
    }
    CHECK(!same_reply(&alone[0], &alone[1]), "the models are alike");
    for (int i = 0; i < 2; i++)
        if (pthread_create(&threads[i], NULL, talk, &together[i]) != 0) abort();
    for (int i = 0; i < 2; i++) {
        pthread_join(threads[i], NULL);
        CHECK(same_reply(&together[i], &alone[i]), "%s", alone[i].architecture);
    }

    memset(together[1].reply, 0, sizeof together[1].reply);
    if (pthread_create(&threads[1], NULL, talk, &together[1]) != 0) abort();
    dismiss(&together[0]);
    pthread_join(threads[1], NULL);
    CHECK(same_reply(&together[1], &alone[1]), "while the other was freed");
    dismiss(&together[1]);
}

// [0] is this machine, and [1] the worker.
typedef struct loading {
    const char *address;
    pthread_t thread;
    uint64_t done[2], total[2];
    bool is_wrong;
} loading;

static void note_progress(void *user, const char *worker, uint64_t done, uint64_t total) {
    loading *l = user;
    int i = worker != NULL;
    l->is_wrong |= done < l->done[i] || done > total ||
                   (worker && strcmp(worker, l->address) != 0) ||
                   !pthread_equal(l->thread, pthread_self());
    l->done[i] = done;
    l->total[i] = total;
}

static void test_progress_of_each_machine(void) {
    test_worker *w = worker_start((infer_worker_options){0});
    loading l = {.address = w->address, .thread = pthread_self()};
    infer_model_options options = halves(w->address);
    options.user = &l;
    options.progress = note_progress;
    infer_model *model = model_open("models/bundled.gguf", options);
    CHECK(!l.is_wrong, "a report went back, or had the wrong address or thread");
    for (int i = 0; i < 2; i++)
        CHECK(l.total[i] > 100000 && l.done[i] == l.total[i],
              "machine %d ended at %" PRIu64 " of %" PRIu64 " bytes", i, l.done[i], l.total[i]);
    infer_model_free(model);
    worker_stop(w);
}

int main(void) {
    RUN(test_two_models_on_two_threads);
    RUN(test_progress_of_each_machine);
    return check_summary();
}
