// hello.c: continues a prompt. Build it with `cc -O2 hello.c infer.c -pthread -lm`.
#include "infer.h"

#include <stdio.h>
#include <string.h>

enum { MAX_PROMPT = 4096, MAX_REPLY = 128 };

static void generate(infer_model *model, infer_session *session, infer_sampler *sampler,
                     const char *text, infer_error *error) {
    infer_token prompt[MAX_PROMPT];
    int n =
        infer_tokenize(model, text, strlen(text), INFER_TOKENIZE_BOS, prompt, MAX_PROMPT, error);
    if (n > MAX_PROMPT) *error = (infer_error){INFER_ERROR_ARGUMENT, "the prompt is too long"};
    if (error->code) return;
    if (!infer_session_append(session, prompt, n, error)) return; // prefill
    for (int i = 0; i < MAX_REPLY; i++) {                         // decode
        infer_token token = infer_session_generate(session, sampler, error);
        if (token < 0 || infer_token_flags(model, token) & INFER_TOKEN_STOP) break;
        fputs(infer_token_text(model, token, NULL), stdout);
        fflush(stdout);
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: hello MODEL PROMPT\n", stderr);
        return 2;
    }
    infer_error error = {0};
    infer_model *model = infer_model_load(argv[1], NULL, &error);
    infer_session *session = model ? infer_session_new(model, NULL, &error) : NULL;
    infer_sampler *sampler = session ? infer_sampler_new(model, NULL, &error) : NULL;
    if (sampler) generate(model, session, sampler, argv[2], &error);
    if (error.code) fprintf(stderr, "hello: %s\n", error.message);
    infer_sampler_free(sampler);
    infer_session_free(session);
    infer_model_free(model);
    return error.code != INFER_OK;
}
