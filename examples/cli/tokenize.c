// tokenize.c: the tokenize command.
#include "cli/commands.h"
#include "cli/input.h"

#include <stdio.h>
#include <string.h>

bool command_tokenize(const cli_options *options, infer_error *error) {
    infer_model *model = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    if (!model) return false;
    buffer text = {0};
    token_list ids = {0};
    unsigned flags =
        (options->bos ? INFER_TOKENIZE_BOS : 0) | (options->special ? INFER_TOKENIZE_SPECIAL : 0);
    const char *given = options->prompt;
    bool ok = (given || input_read(&text, options->file, TEXT_EXACT, error)) &&
              tokens_add_text(&ids, model, given ? given : text.data,
                              given ? strlen(given) : text.size, flags, error);
    for (int i = 0; i < ids.count; i++) printf("%s%d", i ? " " : "", ids.ids[i]);
    if (ok) putchar('\n');
    tokens_free(&ids);
    buffer_free(&text);
    infer_model_free(model);
    return ok;
}
