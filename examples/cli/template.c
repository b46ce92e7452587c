// template.c: the template command: prints the prompt that a chat request renders to.
#include "cli/commands.h"
#include "cli/format.h"
#include "cli/input.h"
#include "common/embedding.h"

#include <stdio.h>

static json *read_request(const char *path, infer_error *error) {
    buffer text = {0};
    json *request = NULL;
    if (input_read(&text, path, TEXT_PROSE, error)) {
        request = json_parse(text.data, text.size, error);
        if (!request) failure_prefix(error, path ? path : "stdin");
    }
    buffer_free(&text);
    return request;
}

static bool print_prompt(const cli_format *f, const infer_model *model, const json *body,
                         bool as_ids, infer_error *error) {
    template_input request = {
        .messages = json_get(body, "messages"),
        .tools = json_get(body, "tools"),
        .default_kwargs = f->kwargs,
        .thinking = f->thinking,
        .kwargs = json_get(body, "chat_template_kwargs"),
        .no_generation_prompt = !json_bool(json_get(body, "add_generation_prompt"), true),
    };
    chat_prompt prompt = {0};
    token_list tokens = {0};
    bool ok = chat_render(&prompt, f->chat.parsed, model, &request, error) &&
              (!as_ids || chat_tokenize(&tokens, &prompt, 0, model, error));
    if (ok && !as_ids) fwrite(prompt.text.data, 1, prompt.text.size, stdout);
    for (int i = 0; i < tokens.count; i++)
        printf("%d%c", tokens.ids[i], i + 1 < tokens.count ? ' ' : '\n');
    tokens_free(&tokens);
    chat_prompt_free(&prompt);
    return ok;
}

bool command_template(const cli_options *options, infer_error *error) {
    infer_model *model =
        options->model ? load_model(options, INFER_LOAD_VOCABULARY, 0, error) : NULL;
    if (options->model && !model) return false;
    cli_format f = {0};
    const bool chats = !model || !model_is_encoder(model) || purpose_check_generation(model, error);
    json *body =
        chats && format_open(&f, options, model, error) ? read_request(options->file, error) : NULL;
    bool ok = body && print_prompt(&f, model, body, options->ids, error);
    json_free(body);
    format_close(&f);
    infer_model_free(model);
    return ok;
}
