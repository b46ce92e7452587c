// hello.c: continues a prompt. Build it with `cc -O2 hello.c infer.c -pthread -lm`.
#include "infer.h"

#include <stdio.h>
#include <string.h>

enum { MAX_PROMPT = 4096, MAX_REPLY = 128 };

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: hello MODEL PROMPT\n", stderr), 2;
    infer_error error = {0};
    infer_token prompt[MAX_PROMPT];
    infer_model *model = infer_model_load(argv[1], NULL, &error);
    infer_session *session = model ? infer_session_new(model, NULL, &error) : NULL;
    infer_sampler *sampler = session ? infer_sampler_new(model, NULL, &error) : NULL;
    int n_prompt = sampler ? infer_tokenize(model, argv[2], strlen(argv[2]), INFER_TOKENIZE_BOS,
                                            prompt, MAX_PROMPT, &error)
                           : -1;
    if (n_prompt > MAX_PROMPT)
        error = (infer_error){INFER_ERROR_ARGUMENT, "the prompt is too long"};
    if (!error.code && infer_session_append(session, prompt, n_prompt, &error)) {
        for (int i = 0; i < MAX_REPLY; i++) {
            infer_token token = infer_session_generate(session, sampler, &error);
            if (token < 0 || infer_token_flags(model, token) & INFER_TOKEN_STOP) break;
            fputs(infer_token_text(model, token, NULL), stdout);
            fflush(stdout);
        }
        putchar('\n');
    }
    if (error.code) fprintf(stderr, "hello: %s\n", error.message);
    infer_sampler_free(sampler);
    infer_session_free(session);
    infer_model_free(model);
    return error.code != INFER_OK;
}
