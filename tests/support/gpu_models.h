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
CHECK_HELPER bool gpu_is_here(const char *suite) {
    infer_gpu_info info;
    infer_error error;
    if (infer_gpu_describe("vulkan", &info, &error)) return true;
    check_skip(error.message);
    check_finish(suite);
    return false;
}

// Tokens that every fixture has.
CHECK_HELPER const infer_token *gpu_tokens(void) {
    static infer_token tokens[8192];
    uint64_t seed = 1;
    for (int i = 0; i < COUNT_OF(tokens); i++) tokens[i] = check_below(&seed, 256);
    return tokens;
}

CHECK_HELPER double gpu_error(const float *actual, const float *expected, size_t n) {
    double error = 0, power = 0;
    for (size_t i = 0; i < n; i++) {
        error += pow((double)actual[i] - expected[i], 2);
        power += pow(expected[i], 2);
    }
    return error / power;
}

// Of a model's logits for GPU_TOKENS tokens, against the CPU's.
CHECK_HELPER double gpu_model_error(infer_model *model, const char *path) {
    infer_model *cpu = model_open(path, (infer_model_options){.device = "cpu"});
    float *actual = model_logits(model, gpu_tokens(), GPU_TOKENS);
    float *expected = model_logits(cpu, gpu_tokens(), GPU_TOKENS);
    double error = gpu_error(actual, expected, GPU_TOKENS * model_row_bytes(cpu) / sizeof(float));
    free(actual);
    free(expected);
    infer_model_free(cpu);
    return error;
}

// A model's notices and warnings. Its hook's `user` points to one.
typedef struct gpu_log {
    char notices[1024], warnings[1024];
} gpu_log;

CHECK_HELPER void gpu_log_line(void *user, infer_log_level level, const char *line) {
    gpu_log *log = user;
    if (level != INFER_LOG_INFO)
        list_append(level == INFER_LOG_WARNING ? log->warnings : log->notices, sizeof log->notices,
                    line);
}

#endif
