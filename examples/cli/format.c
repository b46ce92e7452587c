// format.c: picks the chat template, and writes one turn at a time with it.
#include "cli/format.h"

#include "chat/jinja/jinja.h"
#include "cli/console.h"
#include "common/disk.h"
#include "common/text.h"

#include <string.h>

// ---- Setting up

static const char *choose_source(const cli_options *options, const infer_model *model) {
    const char *given = options->chat_template;
    if (given && strcmp(given, "chatml") != 0) return given;
    const char *own = given ? NULL : chat_format_of_model(model);
    if (own) return own;
    if (!given) note("warning: the model has no chat template, so it gets ChatML; see run --raw");
    if (model && infer_tokenize(model, "<|im_end|>", strlen("<|im_end|>"), INFER_TOKENIZE_SPECIAL,
                                NULL, 0, NULL) != 1)
        note(
            "warning: the vocabulary has no <|im_end|>, so replies may run on; limit them with -n");
    return CHATML_TEMPLATE;
}

static bool read_template(cli_format *f, const cli_options *options, const infer_model *model,
                          infer_error *error) {
    const char *path = options->chat_template_file;
    buffer text = {0};
    bool is_read = !path || text_read_file(&text, path, JINJA_MAX_SOURCE, error);
    bool ok =
        is_read && chat_format_open(&f->chat, path ? text.data : choose_source(options, model),
                                    f->kwargs, model, NULL, error);
    buffer_free(&text);
    if (ok || !is_read) return ok;
    const char *origin = "the model's chat template, which --chat-template-file can replace";
    if (options->chat_template) origin = "--chat-template";
    failure_prefix(error, path ? path : origin);
    return false;
}

static bool read_kwargs(cli_format *f, const char *text, infer_error *error) {
    f->kwargs = json_parse(text, strlen(text), error);
    if (json_is(f->kwargs, JSON_OBJECT)) return true;
    if (f->kwargs) failure_set(error, INFER_ERROR_ARGUMENT, "expected a JSON object");
    failure_prefix(error, "--chat-template-kwargs");
    return false;
}

bool format_open(cli_format *f, const cli_options *options, const infer_model *model,
                 infer_error *error) {
    *f = (cli_format){.system = options->system_prompt};
    if (options->reasoning && strcmp(options->reasoning, "auto") != 0)
        f->thinking = strcmp(options->reasoning, "on") == 0 ? THINKING_ON : THINKING_OFF;
    if (options->reasoning_budget >= 0)
        f->budget = (reasoning_budget){.is_set = true, .n_tokens = options->reasoning_budget};
    f->budget.message = options->reasoning_budget_message;
    if (options->chat_template_kwargs && !read_kwargs(f, options->chat_template_kwargs, error))
        return false;
    return read_template(f, options, model, error);
}

void format_close(cli_format *f) {
    chat_format_close(&f->chat);
    json_free(f->kwargs);
}

// ---- Turns

// To render a later turn alone, a conversation is rendered with this placeholder as the earlier
// reply, and the text after it is kept. U+FDD0 is a noncharacter, so real text does not contain it.
#define PLACEHOLDER "\xef\xb7\x90reply\xef\xb7\x90"

static bool add_message(message_list *messages, message_role role, const char *text,
                        infer_error *error) {
    size_t size = strlen(text);
    if (utf8_valid_size(text, size) != size) return BAD_REQUEST(error, "a message is not UTF-8");
    messages_open(messages, role, 0);
    messages_add_text(messages, text, size);
    return messages_finish(messages, error);
}

static bool render_turn(chat_prompt *prompt, const cli_format *f, const infer_model *model,
                        bool is_first, const char *message, infer_error *error) {
    message_list messages = {0};
    bool ok = !f->system || add_message(&messages, ROLE_SYSTEM, f->system, error);
    if (ok && !is_first)
        ok = add_message(&messages, ROLE_USER, "Hello", error) &&
             add_message(&messages, ROLE_ASSISTANT, PLACEHOLDER, error);
    chat_request request = {&messages, .thinking = budget_thinking(f->budget, f->thinking)};
    ok = ok && add_message(&messages, ROLE_USER, message, error) &&
         prompt_render(prompt, &request, &(prompt_options){.format = &f->chat, .model = model},
                       error);
    messages_free(&messages);
    if (!ok) chat_prompt_free(prompt);
    return ok;
}

bool format_check(const cli_format *f, const infer_model *model, infer_error *error) {
    chat_prompt asked = {0}, opposite = {0};
    cli_format other = *f;
    other.budget.is_set = false;
    other.thinking = f->thinking == THINKING_ON ? THINKING_OFF : THINKING_ON;
    bool ok = render_turn(&asked, f, model, true, "Hello", error);
    if (ok && f->thinking != THINKING_AUTO &&
        render_turn(&opposite, &other, model, true, "Hello", NULL) &&
        strcmp(asked.text.data, opposite.text.data) == 0)
        note("warning: --reasoning changes nothing in this chat template");
    chat_prompt_free(&asked);
    chat_prompt_free(&opposite);
    return ok;
}

// The size of the control token that ends the history, if `text` begins with it. Inkling closes its
// last message before it stops, and the template would close it again.
static size_t repeated_size(const token_list *history, const infer_model *model, const char *text) {
    infer_token last = history->count ? history->ids[history->count - 1] : -1;
    const char *spelling = infer_token_text(model, last, NULL);
    bool is_control = infer_token_flags(model, last) == INFER_TOKEN_CONTROL;
    return is_control && string_starts(text, spelling) ? strlen(spelling) : 0;
}

bool format_add_turn(cli_format *f, token_list *history, const infer_model *model,
                     const char *message, infer_error *error) {
    chat_prompt prompt = {0};
    if (!render_turn(&prompt, f, model, !history->count, message, error)) return false;
    const char *text = prompt.text.data, *last_reply = history->count ? PLACEHOLDER : "";
    const char *place = strstr(text, last_reply);
    f->in_reasoning = dialect_starts_in_reasoning(f->chat.dialect, text, prompt.text.size);
    f->opens_thought = string_ends(text, "<think>") || string_ends(text, "<think>\n");
    bool ok =
        place || FAILURE(error, INFER_ERROR_ARGUMENT, "the chat template drops earlier replies");
    if (ok) {
        size_t start = (size_t)(place - text) + strlen(last_reply);
        start += repeated_size(history, model, text + start);
        ok = chat_tokenize(history, &prompt, start, model, error);
    }
    if (ok && !history->count)
        ok = FAILURE(error, INFER_ERROR_ARGUMENT, "the chat template wrote nothing");
    chat_prompt_free(&prompt);
    return ok;
}
