// backends.h: the ways in which a model can be spread over devices, for tests that hold for them
// all.
#ifndef BACKENDS_H
#define BACKENDS_H

#include "workers.h"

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

extern const char backend_names[N_BACKENDS][16];

// Whether this machine has the backend. GPUs are left out under ASan, where the driver's shader
// compiler is very slow.
bool backend_exists(backend where);

// Returns `o`, changed to run on the backend. Only BACKEND_WORKER uses `worker`.
infer_model_options backend_options(backend where, const test_worker *worker,
                                    infer_model_options o);

// Frees the model, and waits until the worker is ready for the next one.
void backend_free_model(infer_model *model, backend where, test_worker *worker);

// Whether the session's next logits are those of a new one on the CPU: to the bit, or if a GPU has
// computed any part, within its rounding error.
bool agrees_with_cold_run(infer_model *reference, infer_session *session, bool is_exact);

#endif
