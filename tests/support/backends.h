// backends.h: the ways in which a model can be spread over devices, for tests that hold for them
// all.
#ifndef BACKENDS_H
#define BACKENDS_H

#include "workers.h"

#ifdef INFER_VULKAN
#include "vulkan_shim.h"
#endif

#define WINDOWED_MODEL FIXTURES "models/gpt-oss.gguf"
#define INDEXED_MODEL FIXTURES "models/glm-dsa.gguf"
#define BUNDLED_MODEL "models/bundled.gguf"
#define BUNDLED_MTP "models/bundled-mtp.gguf"

typedef enum backend {
    BACKEND_CPU,
    BACKEND_WORKER,
    BACKEND_GPU,
    BACKEND_GPU_AND_CPU,
    N_BACKENDS
} backend;

static const char backend_names[N_BACKENDS][16] = {"the CPU", "a worker", "a GPU", "a GPU and CPU"};

// Sanitizers would spend their time in the driver's compiler.
CHECK_HELPER bool backend_exists(backend p) {
#ifdef __SANITIZE_ADDRESS__
    return p < BACKEND_GPU;
#else
    infer_gpu_info gpu;
    return p < BACKEND_GPU || infer_gpu_describe("vulkan", &gpu, NULL);
#endif
}

// `worker` is used only by the place that needs it.
CHECK_HELPER infer_model_options backend_options(backend p, const test_worker *worker,
                                                 infer_model_options o) {
    const infer_model_options split = halves(worker->address);
    o.device = p >= BACKEND_GPU ? "vulkan" : "cpu";
    o.n_gpu_layers = p == BACKEND_GPU_AND_CPU ? 2 : 0;
    if (!o.n_threads) o.n_threads = 1;
    if (p != BACKEND_WORKER) return o;
    o.workers = split.workers;
    o.shares = split.shares;
    o.n_shares = split.n_shares;
    return o;
}

// A worker serves one model at a time.
CHECK_HELPER void backend_free_model(infer_model *model, backend p, test_worker *worker) {
    int n_finished = worker->n_finished;
    bool is_served = p == BACKEND_WORKER && infer_model_describe(model)->nodes[1]->n_layers > 0;
    infer_model_free(model);
    if (is_served) CHECK(count_reaches(&worker->n_finished, n_finished + 1), "the worker");
}

// Whether the session's next logits are those of a new one on the CPU: to the bit, or if a GPU has
// had a hand in them, to its rounding.
CHECK_HELPER bool agrees_with_cold_run(infer_model *reference, infer_session *session,
                                       bool is_exact) {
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

#endif
