#include "backends.h"

const char backend_names[N_BACKENDS][16] = {"the CPU", "a worker", "a GPU", "a GPU and CPU"};

bool backend_exists(backend where) {
#ifdef __SANITIZE_ADDRESS__
    return where < BACKEND_GPU;
#else
    infer_gpu_info gpu;
    return where < BACKEND_GPU || infer_gpu_describe("vulkan", &gpu, NULL);
#endif
}

infer_model_options backend_options(backend where, const test_worker *worker,
                                    infer_model_options o) {
    const infer_model_options split = halves(worker->address);
    o.device = where >= BACKEND_GPU ? "vulkan" : "cpu";
    o.n_gpu_layers = where == BACKEND_GPU_AND_CPU ? 2 : 0;
    if (!o.n_threads) o.n_threads = 1;
    if (where != BACKEND_WORKER) return o;
    o.workers = split.workers;
    o.shares = split.shares;
    o.n_shares = split.n_shares;
    return o;
}

void backend_free_model(infer_model *model, backend where, test_worker *worker) {
    int n_finished = worker->n_finished;
    bool is_served = where == BACKEND_WORKER && infer_model_describe(model)->nodes[1]->n_layers > 0;
    infer_model_free(model);
    if (is_served) CHECK(count_reaches(&worker->n_finished, n_finished + 1), "the worker");
}

bool agrees_with_cold_run(infer_model *reference, infer_session *session, bool is_exact) {
    int n = 0;
    const infer_token *tokens = infer_session_tokens(session, &n);
    infer_session *cold = model_session(reference);
    const float *actual = infer_session_logits(session, NULL);
    const float *expected =
        infer_session_append(cold, tokens, n, NULL) ? infer_session_logits(cold, NULL) : NULL;
    size_t size = model_row_bytes(reference);
    bool agrees = actual && expected &&
                  (is_exact ? memcmp(actual, expected, size) == 0
                            : model_nmse(actual, expected, size / sizeof(float)) < 1e-3);
    infer_session_free(cold);
    return agrees;
}
