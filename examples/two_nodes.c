// two_nodes.c: both ends of a layer split. Set INFER_KEY on both unless the address is loopback.
//
//     worker:       two_nodes 0.0.0.0:50052
//     coordinator:  two_nodes WORKER:50052 model.gguf "Once upon a time"
#include "infer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PROMPT = 4096, MAX_REPLY = 128 };

static void run_worker(const char *address, const char *key, infer_error *error) {
    infer_worker *worker =
        infer_worker_new(&(infer_worker_options){.address = address, .key = key}, error);
    if (!worker) return;
    fprintf(stderr, "listening on %s\n", infer_worker_address(worker));
    infer_worker_run(worker, error);
    infer_worker_free(worker);
}

// Generating is the same with workers as without.
static void generate(infer_model *model, const char *text, infer_error *error) {
    infer_token prompt[MAX_PROMPT];
    int n =
        infer_tokenize(model, text, strlen(text), INFER_TOKENIZE_BOS, prompt, MAX_PROMPT, error);
    if (n > MAX_PROMPT) *error = (infer_error){INFER_ERROR_ARGUMENT, "the prompt is too long"};
    infer_session *session = error->code ? NULL : infer_session_new(model, NULL, error);
    infer_sampler *sampler = session ? infer_sampler_new(model, NULL, error) : NULL;
    bool has_prompt = sampler && infer_session_append(session, prompt, n, error);
    for (int i = 0; has_prompt && i < MAX_REPLY; i++) {
        infer_token token = infer_session_generate(session, sampler, error);
        if (token < 0 || infer_token_flags(model, token) & INFER_TOKEN_STOP) break;
        fputs(infer_token_text(model, token, NULL), stdout);
        fflush(stdout);
    }
    putchar('\n');
    infer_sampler_free(sampler);
    infer_session_free(session);
}

int main(int argc, char **argv) {
    if (argc != 2 && argc != 4) {
        fputs("usage: two_nodes ADDRESS [MODEL PROMPT]\n", stderr);
        return 2;
    }
    infer_error error = {0};
    const char *key = getenv("INFER_KEY");
    if (argc == 2) {
        run_worker(argv[1], key, &error);
    } else {
        infer_model_options options = {.workers = argv[1], .worker_key = key, .split = "layer"};
        infer_model *model = infer_model_load(argv[2], &options, &error);
        if (model) generate(model, argv[3], &error);
        infer_model_free(model);
    }
    if (error.code) fprintf(stderr, "two_nodes: %s\n", error.message);
    return error.code != INFER_OK;
}
