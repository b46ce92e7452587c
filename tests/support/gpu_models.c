#include "gpu_models.h"

bool gpu_is_here(const char *suite) {
    infer_gpu_info info;
    infer_error error;
    if (infer_gpu_describe("vulkan", &info, &error)) return true;
    check_skip(error.message);
    check_finish(suite);
    return false;
}

const infer_token *gpu_tokens(void) {
    static infer_token tokens[8192];
    uint64_t seed = 1;
    for (int i = 0; i < COUNT_OF(tokens); i++) tokens[i] = check_below(&seed, 256);
    return tokens;
}

double gpu_model_error(infer_model *model, const char *path) {
    infer_model *cpu = model_open(path, (infer_model_options){.device = "cpu"});
    float *actual = model_logits(model, gpu_tokens(), GPU_TOKENS);
    float *expected = model_logits(cpu, gpu_tokens(), GPU_TOKENS);
    double error = model_nmse(actual, expected, GPU_TOKENS * model_row_bytes(cpu) / sizeof(float));
    free(actual);
    free(expected);
    infer_model_free(cpu);
    return error;
}

void gpu_log_line(void *user, infer_log_level level, const char *line) {
    gpu_log *log = user;
    if (level != INFER_LOG_INFO)
        list_append(level == INFER_LOG_WARNING ? log->warnings : log->notices, sizeof log->notices,
                    line);
}
