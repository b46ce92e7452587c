#include "models.h"

void fixtures_run_some(const char *label, const char *names, void (*test)(const fixture *f)) {
    size_t size = 0;
    char *table = check_read_file(FIXTURES "manifest.tsv", &size), *rest = NULL;
    if (!table) abort();
    const char *stride = names || check_full() ? NULL : getenv("FIXTURE_STRIDE");
    long index = 0;
    strtok_r(table, "\n", &rest);
    for (char *line; (line = strtok_r(NULL, "\n", &rest));) {
        fixture f = {0};
        char model[128], stem[128], tolerance[32], path[256];
        if (sscanf(line, "%63s %127s %*s %127s %31s", f.name, model, stem, tolerance) != 4) abort();
        snprintf(path, sizeof path, " %s ", f.name);
        if (names && !strstr(names, path)) continue;
        if (stride && index++ % strtol(stride, NULL, 10)) continue;
        f.tolerance = strtod(tolerance, NULL);
        snprintf(f.path, sizeof f.path, FIXTURES "%s", model);
        snprintf(f.logits_path, sizeof f.logits_path, FIXTURES "%s.f32", stem);
        snprintf(path, sizeof path, FIXTURES "%s.tokens", stem);
        char *ids = check_read_file(path, &size);
        for (char *at = ids; at && *at != '\n' && f.n_tokens < FIXTURE_MAX_TOKENS;)
            f.tokens[f.n_tokens++] = (infer_token)strtol(at, &at, 10);
        free(ids);
        test(&f);
        snprintf(path, sizeof path, "%s of %s", label, f.name);
        check_finish(path);
    }
    free(table);
}

void fixtures_run(const char *label, void (*test)(const fixture *f)) {
    fixtures_run_some(label, NULL, test);
}

void *model_expect(void *result, const infer_error *error) {
    if (result) return result;
    printf("unexpected failure: %s\n", error->message);
    exit(1);
}

infer_model *model_open(const char *path, infer_model_options options) {
    infer_error error;
    if (!options.n_ctx) options.n_ctx = FIXTURE_MAX_TOKENS;
    return model_expect(infer_model_load(path, &options, &error), &error);
}

infer_session *model_session(infer_model *model) {
    infer_error error;
    return model_expect(infer_session_new(model, NULL, &error), &error);
}

size_t model_row_bytes(const infer_model *model) {
    return (size_t)infer_model_describe(model)->n_vocab * sizeof(float);
}

float *model_logits(infer_model *model, const infer_token *tokens, int n_tokens) {
    infer_error error;
    infer_session *session = model_session(model);
    float *logits = check_alloc((size_t)n_tokens, model_row_bytes(model));
    infer_span span = {session, tokens, n_tokens, n_tokens, logits, NULL};
    model_expect(infer_step(&span, 1, &error) ? logits : NULL, &error);
    infer_session_free(session);
    return logits;
}

double model_nmse(const float *actual, const float *expected, size_t n) {
    double error = 0, power = 0;
    for (size_t i = 0; i < n; i++) {
        error += pow((double)actual[i] - expected[i], 2);
        power += pow(expected[i], 2);
    }
    return error / power;
}

bool model_agrees(infer_model *reference, infer_session *session) {
    int n_tokens = 0;
    const infer_token *tokens = infer_session_tokens(session, &n_tokens);
    const float *actual = infer_session_logits(session, NULL);
    if (!actual) return false;
    size_t size = model_row_bytes(reference);
    char *expected = (char *)model_logits(reference, tokens, n_tokens);
    bool same = memcmp(actual, expected + (size_t)(n_tokens - 1) * size, size) == 0;
    free(expected);
    return same;
}

void model_random_tokens(const infer_model *model, uint64_t *seed, infer_token *tokens,
                         int n_tokens) {
    for (int i = 0; i < n_tokens; i++)
        tokens[i] = check_below(seed, infer_model_describe(model)->n_vocab);
}
