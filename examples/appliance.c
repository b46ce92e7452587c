// appliance.c: one executable with its model inside. It continues each line of its input, and needs
// no files. The assembler reads MODEL, relative to the folder where the compiler runs:
//
//     cc -O2 -static -DINFER_NO_NET -DMODEL='"model.gguf"' appliance.c infer.c -pthread -lm
#include "infer.h"

#include <stdio.h>
#include <string.h>

#ifndef MODEL
#define MODEL "models/bundled.gguf"
#endif

__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "model_start: .incbin \"" MODEL "\"\n"
        "model_end:\n"
        ".popsection");
extern const char model_start[] __attribute__((visibility("hidden")));
extern const char model_end[] __attribute__((visibility("hidden")));

enum { MAX_LINE = 4096, MAX_REPLY = 128 };

static bool generate(infer_model *model, infer_session *session, infer_sampler *sampler,
                     const char *line, infer_error *error) {
    infer_token prompt[2 * MAX_LINE];
    size_t size = strcspn(line, "\r\n");
    if (size == 0) return true;
    int n = infer_tokenize(model, line, size, INFER_TOKENIZE_BOS, prompt, 2 * MAX_LINE, error);
    if (n > 2 * MAX_LINE || size == MAX_LINE - 1)
        *error = (infer_error){INFER_ERROR_ARGUMENT, "a line is too long"};
    if (error->code || infer_session_sync(session, prompt, n, error) < 0) return false;
    for (int i = 0; i < MAX_REPLY; i++) {
        infer_token token = infer_session_generate(session, sampler, error);
        if (token < 0 || infer_token_flags(model, token) & INFER_TOKEN_STOP) break;
        fputs(infer_token_text(model, token, NULL), stdout);
        fflush(stdout);
    }
    putchar('\n');
    fflush(stdout);
    return !error->code;
}

int main(void) {
    infer_error error = {0};
    infer_bytes bytes = {model_start, (uintptr_t)model_end - (uintptr_t)model_start};
    // With `mmap` the weights are used in place. Without it they are copied, and run faster.
    infer_model_options options = {.mmap = true};
    infer_model *model = infer_model_load_memory(&bytes, 1, &options, &error);
    infer_session *session = model ? infer_session_new(model, NULL, &error) : NULL;
    infer_sampler *sampler = session ? infer_sampler_new(model, NULL, &error) : NULL;
    char line[MAX_LINE];
    while (sampler && fgets(line, sizeof line, stdin))
        if (!generate(model, session, sampler, line, &error)) break;
    if (error.code) fprintf(stderr, "appliance: %s\n", error.message);
    infer_sampler_free(sampler);
    infer_session_free(session);
    infer_model_free(model);
    return error.code != INFER_OK;
}
