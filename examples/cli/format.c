// format.c: picks the chat template, and writes one turn at a time with it.
#include "cli/format.h"

#include "chat/jinja/jinja.h"
#include "cli/console.h"
#include "common/text.h"

#include <string.h>

// ---- Setting up

static const char *choose_source(const cli_options *options, const infer_model *model) {
    const char *given = options->chat_template;
    if (given && strcmp(given, "chatml") != 0) return given;
    const char *own = given ? NULL : infer_model_string(model, "tokenizer.chat_template");
    if (own && *own) return own;
    if (!given) note("warning: the model has no chat template, so it gets ChatML; see run --raw");
    if (model && infer_tokenize(model, "<|im_end|>", strlen("<|im_end|>"), INFER_TOKENIZE_SPECIAL,
                                NULL, 0, NULL) != 1)
        note(
            "warning: the vocabulary has no <|im_end|>, so replies may run on; limit them with -n");
    return chatml_template;
}

static bool read_template(chat_format *f, const cli_options *options, const infer_model *model,
                          infer_error *error) {
    const char *path = options->chat_template_file;
    if (path && !text_read_file(&f->source, path, JINJA_MAX_SOURCE, error)) return false;
    if (!path) buffer_add_string(&f->source, choose_source(options, model));
    if (f->source.failed) return FAILURE_MEMORY(error);
    f->parsed = jinja_parse(f->source.data, f->source.size, error);
    if (f->parsed) return true;
    const char *origin = "the model's chat template, which --chat-template-file can replace";
    if (options->chat_template) origin = "--chat-template";
    failure_prefix(error, path ? path : origin);
    return false;
}

static bool read_kwargs(chat_format *f, const char *text, infer_error *error) {
    f->kwargs = json_parse(text, strlen(text), error);
    if (json_is(f->kwargs, JSON_OBJECT)) return true;
    if (f->kwargs) failure_set(error, INFER_ERROR_ARGUMENT, "expected a JSON object");
    failure_prefix(error, "--chat-template-kwargs");
    return false;
}

bool format_open(chat_format *f, const cli_options *options, const infer_model *model,
                 infer_error *error) {
    *f = (chat_format){.system = options->system_prompt};
    if (options->reasoning && strcmp(options->reasoning, "auto") != 0)
        f->thinking = strcmp(options->reasoning, "on") == 0 ? THINKING_ON : THINKING_OFF;
    if (options->chat_template_kwargs && !read_kwargs(f, options->chat_template_kwargs, error))
        return false;
    if (!read_template(f, options, model, error)) return false;
    f->gaps = gaps_find(f->parsed, f->kwargs, false);
    return true;
}

void format_close(chat_format *f) {
    buffer_free(&f->source);
    jinja_free(f->parsed);
    json_free(f->kwargs);
}

// ---- Turns

// To render a later turn alone, a conversation is rendered with this placeholder as the earlier
// reply, and the text after it is kept. U+FDD0 is a noncharacter, so real text does not contain it.
#define PLACEHOLDER "\xef\xb7\x90reply\xef\xb7\x90"

static void add_message(buffer *messages, const char *role, const char *content) {
    buffer_format(messages, "%s{\"role\":\"%s\",\"content\":", messages->size ? "," : "[", role);
    json_write_string(messages, content, strlen(content));
    buffer_add_string(messages, "}");
}

// If the template has no place for the system text, the first message begins with it.
static void add_opening(buffer *messages, const chat_format *f, const char *first) {
    buffer text = {0};
    if (f->system && f->gaps.drops_system)
        buffer_format(&text, "%s\n\n", f->system);
    else if (f->system)
        add_message(messages, "system", f->system);
    buffer_add_string(&text, first);
    if (!text.failed) add_message(messages, "user", text.data);
    messages->failed |= text.failed;
    buffer_free(&text);
}

static bool render_turn(chat_prompt *prompt, const chat_format *f, const infer_model *model,
                        bool is_first, const char *message, infer_error *error) {
    buffer text = {0};
    add_opening(&text, f, is_first ? message : "Hello");
    if (!is_first) {
        add_message(&text, "assistant", PLACEHOLDER);
        add_message(&text, "user", message);
    }
    buffer_add_string(&text, "]");
    infer_error fault = {INFER_ERROR_MEMORY, "out of memory"};
    json *messages = text.failed ? NULL : json_parse(text.data, text.size, &fault);
    if (!messages)
        failure_set(error, fault.code, "%s",
                    strstr(fault.message, "UTF-8") ? "a message is not UTF-8" : fault.message);
    chat_request request = {
        .messages = messages, .default_kwargs = f->kwargs, .thinking = f->thinking};
    bool ok = messages && chat_render(prompt, f->parsed, model, &request, error);
    json_free(messages);
    buffer_free(&text);
    const char *opening = f->gaps.reply_opening;
    if (ok) chat_prompt_add(prompt, opening, strlen(opening), ORIGIN_TEMPLATE);
    return ok && chat_prompt_check(prompt, error);
}

bool format_check(const chat_format *f, const infer_model *model, infer_error *error) {
    chat_prompt asked = {0}, opposite = {0};
    chat_format other = *f;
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

bool format_add_turn(chat_format *f, token_list *history, const infer_model *model,
                     const char *message, infer_error *error) {
    chat_prompt prompt = {0};
    if (!render_turn(&prompt, f, model, !history->count, message, error)) return false;
    const char *text = prompt.text.data, *last_reply = history->count ? PLACEHOLDER : "";
    const char *place = strstr(text, last_reply);
    f->opens_thought = string_ends(text, "<think>") || string_ends(text, "<think>\n");
    bool ok =
        place || FAILURE(error, INFER_ERROR_ARGUMENT, "the chat template drops earlier replies");
    if (ok) {
        size_t start = (size_t)(place - text) + strlen(last_reply);
        ok = chat_tokenize(history, &prompt, start, model, error);
    }
    if (ok && !history->count)
        ok = FAILURE(error, INFER_ERROR_ARGUMENT, "the chat template wrote nothing");
    chat_prompt_free(&prompt);
    return ok;
}
