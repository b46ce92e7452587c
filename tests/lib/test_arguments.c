// A NULL that a public call does not allow gives INFER_ERROR_ARGUMENT, or an empty result.
#include "models.h"

static infer_model *model;
static infer_session *session;
static infer_sampler *sampler;

// `call` is true if it failed, and writes to `error`.
#define CHECK_REFUSED(call)                                                                        \
    do {                                                                                           \
        infer_error error = {0};                                                                   \
        CHECK((call) && error.code == INFER_ERROR_ARGUMENT && *error.message, "%s",                \
              error.message);                                                                      \
    } while (0)

static void test_models(void) {
    infer_peaks peaks;
    infer_token token = 0;
    CHECK_REFUSED(!infer_gpu_describe("cpu", NULL, &error));
    CHECK_REFUSED(!infer_model_load(NULL, NULL, &error));
    CHECK_REFUSED(!infer_model_load_memory(NULL, 1, NULL, &error));
    CHECK_REFUSED(!infer_model_reconnect(NULL, &error));
    CHECK_REFUSED(!infer_model_peaks(NULL, &peaks, &error));
    CHECK_REFUSED(!infer_model_peaks(model, NULL, &error));
    CHECK_REFUSED(!infer_model_save_prompts(NULL, &error));
    CHECK_REFUSED(infer_tokenize(NULL, "a", 1, 0, &token, 1, &error) < 0);
    CHECK_REFUSED(infer_tokenize(model, NULL, 1, 0, &token, 1, &error) < 0);
    CHECK_REFUSED(infer_tokenize(model, "a", 1, 0, NULL, 1, &error) < 0);
    CHECK_REFUSED(!infer_worker_run(NULL, &error));
}

static void test_samplers(void) {
    const float logit = 0;
    CHECK_REFUSED(!infer_sampler_new(NULL, NULL, &error));
    CHECK_REFUSED(!infer_sampler_new(model, &(infer_sampler_options){.n_biases = 1}, &error));
    CHECK_REFUSED(infer_sampler_pick(NULL, &logit, NULL, 0, &error) < 0);
    CHECK_REFUSED(infer_sampler_pick(sampler, NULL, NULL, 0, &error) < 0);
}

static void test_sessions(void) {
    const infer_token token = 1;
    CHECK_REFUSED(!infer_session_new(NULL, NULL, &error));
    CHECK_REFUSED(infer_session_sync(NULL, &token, 1, &error) < 0);
    CHECK_REFUSED(infer_session_sync(session, NULL, 1, &error) < 0);
    CHECK_REFUSED(infer_session_prepare(NULL, &token, 1, NULL, 0, &error) < 0);
    CHECK_REFUSED(infer_session_prepare(session, &token, 1, NULL, 1, &error) < 0);
    CHECK_REFUSED(!infer_session_append(NULL, &token, 1, &error));
    CHECK_REFUSED(!infer_session_append(session, NULL, 1, &error));
    CHECK_REFUSED(infer_session_generate(NULL, sampler, &error) < 0);
    CHECK_REFUSED(infer_session_generate(session, NULL, &error) < 0);
    CHECK_REFUSED(!infer_session_logits(NULL, &error));
    CHECK_REFUSED(!infer_session_remember(NULL, &error));
    CHECK_REFUSED(!infer_session_save(NULL, "path", &error));
    CHECK_REFUSED(!infer_session_save(session, NULL, &error));
    CHECK_REFUSED(!infer_session_restore(NULL, "path", &error));
    CHECK_REFUSED(!infer_session_restore(session, NULL, &error));
    CHECK_REFUSED(!infer_advance(NULL, 1, 1, &error));
    CHECK_REFUSED(!infer_advance((infer_session *[]){NULL, session}, 2, 1, &error));
    CHECK_REFUSED(!infer_step(NULL, 1, &error));
    CHECK_REFUSED(!infer_step(&(infer_span){.session = NULL}, 1, &error));
}

static void test_calls_without_an_error(void) {
    size_t size = 1;
    int n_tokens = 1;
    infer_machine_describe(NULL);
    infer_worker_stop(NULL);
    CHECK(!infer_model_describe(NULL) && !infer_session_describe(NULL), "descriptions");
    CHECK(!infer_model_string(NULL, "key") && !infer_model_string(model, NULL), "strings");
    CHECK(infer_model_number(NULL, "key", 7) == 7 && infer_model_number(model, NULL, 7) == 7,
          "numbers");
    CHECK(!*infer_token_text(NULL, 1, &size) && size == 0 && !infer_token_flags(NULL, 1), "tokens");
    CHECK(!infer_session_tokens(NULL, &n_tokens) && n_tokens == 0, "a history");
    CHECK(!*infer_worker_address(NULL), "an address");
}

int main(void) {
    model = model_open(DENSE_MODEL, (infer_model_options){.n_threads = 1});
    session = model_session(model);
    sampler = infer_sampler_new(model, NULL, NULL);
    RUN(test_models);
    RUN(test_samplers);
    RUN(test_sessions);
    RUN(test_calls_without_an_error);
    infer_sampler_free(sampler);
    infer_session_free(session);
    infer_model_free(model);
    return check_summary();
}
