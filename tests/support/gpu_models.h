// gpu_models.h: for tests that run models on a Vulkan device, which may be a software one.
// That takes most of a second to compile each mat-vec, again for each model that is loaded, so
// tests that are not about mat-vecs evaluate many tokens at once, and take all their logits.
#ifndef GPU_MODELS_H
#define GPU_MODELS_H

#include "base/base.h"
#include "models.h"

// The normalised mean square error of a float model's logits, as the fixtures allow it.
#define GPU_TOLERANCE 1e-5

enum { GPU_TOKENS = 48 };

// Reports the suite as skipped if there is no device.
bool gpu_is_here(const char *suite);

// Tokens that every fixture has.
const infer_token *gpu_tokens(void);

// The NMSE of a model's logits for GPU_TOKENS tokens, against the CPU's.
double gpu_model_error(infer_model *model, const char *path);

// A model's notices and warnings. Its hook's `user` points to one.
typedef struct gpu_log {
    char notices[1024], warnings[1024];
} gpu_log;

void gpu_log_line(void *user, infer_log_level level, const char *line);

#endif
