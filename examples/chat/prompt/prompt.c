// prompt.c: renders and tokenizes a request, then finds its messages in the result.
#include "chat/prompt/prompt.h"

#include "chat/prompt/amend.h"
#include "chat/prompt/history.h"
#include "common/scan.h"

#include <string.h>

enum {
    MAX_SKIPPED = 1024,  // messages in a row that the template may hide or change
    MAX_OPENING = 32,    // tokens from a message's control token to its text
    OWN_SNAPSHOT = 8,    // how far before a prompt's end a session keeps one anyway
    LONG_HISTORY = 1000, // messages, from which on it is their number that makes a prompt fail
};

// ---- Finding the messages

typedef struct text_piece {
    const char *text;
    size_t size;
} text_piece;

static text_piece trimmed(const char *text, size_t size) {
    for (; size && ascii_is_space(*text); size--) text++;
    while (size && ascii_is_space(text[size - 1])) size--;
    return (text_piece){text, size};
}

typedef struct sought_message {
    text_piece content; // trimmed
    bool is_users;
} sought_message;

static void list_messages(buffer *list, const json *messages) {
    for (const json *message = json_first(messages); message; message = json_next(message)) {
        const json *content = json_get(message, "content");
        size_t size = content->type == JSON_STRING ? content->size : 0; // or else it has markup
        sought_message sought = {trimmed(content->text, size),
                                 json_equals(json_get(message, "role"), "user")};
        buffer_add(list, &sought, sizeof sought);
    }
}

// The first message from `next` on whose content this is, or -1. A call's argument may happen to
// equal some later message, so the search passes one of the user's at most, and only for another.
static int find_message(const sought_message *messages, int count, int next, text_piece run) {
    int n_passed = 0;
    for (int i = next; run.size && i < count && i < next + MAX_SKIPPED && n_passed < 2; i++) {
        text_piece content = messages[i].content;
        if ((!n_passed || messages[i].is_users) && content.size == run.size &&
            memcmp(content.text, run.text, run.size) == 0)
            return i;
        n_passed += messages[i].is_users && content.size;
    }
    return -1;
}

typedef struct token_cursor {
    int token;
    size_t byte; // where it starts in the text
} token_cursor;

// Moves on to the token that holds a byte. Tokenizers may add a space or normalise text, so each
// control token, which stands in the text as it is, puts the count right.
static void seek_byte(token_cursor *at, size_t byte, const token_list *tokens, const buffer *text,
                      const infer_model *model) {
    for (; at->token < tokens->count; at->token++) {
        size_t size, start = at->byte;
        const char *spelling = infer_token_text(model, tokens->ids[at->token], &size);
        if (infer_token_flags(model, tokens->ids[at->token]) & INFER_TOKEN_CONTROL) {
            size_t from = start - (start > 0), room = from < text->size ? text->size - from : 0;
            const char *found = room ? bytes_find(text->data + from, room, spelling, size) : NULL;
            if (!found || (at->token == 0 && found != text->data)) continue; // an added BOS
            start = (size_t)(found - text->data);
        }
        if (start + size > byte) return;
        at->byte = start + size;
    }
}

// A text's first token may merge with what comes before it, but a control token never changes.
static int opening_of(const token_list *tokens, int first, const infer_model *model) {
    for (int i = first - 1; i >= 0 && i >= first - MAX_OPENING; i--)
        if (infer_token_flags(model, tokens->ids[i]) & INFER_TOKEN_CONTROL) return i + 1;
    return first > 0 ? first - 1 : 0;
}

// Each run of bytes that is not the template's own may be the content of a message.
static void find_places(token_prompt *p, const chat_prompt *rendered, const json *messages,
                        const int *origins, const infer_model *model) {
    if (!origins) return;
    buffer list = {.heap = p->places.heap};
    list_messages(&list, messages);
    const sought_message *sought = (const sought_message *)list.data;
    int count = (int)(list.size / sizeof *sought), next = 0;
    const char *text = rendered->text.data, *origin_of = rendered->origins.data;
    token_cursor cursor = {0};
    for (size_t start = 0, end = 0; next < count && end < rendered->text.size; start = ++end) {
        while (end < rendered->text.size && origin_of[end] != ORIGIN_TEMPLATE) end++;
        int found = find_message(sought, count, next, trimmed(text + start, end - start));
        if (found < 0) continue;
        seek_byte(&cursor, start, &p->tokens, &rendered->text, model);
        buffer_add(&p->places, &(message_place){cursor.token, origins[found]},
                   sizeof(message_place));
        if (sought[found].is_users) {
            p->n_marks += p->n_marks < 2;
            p->marks[p->n_marks - 1] = opening_of(&p->tokens, cursor.token, model);
        }
        next = found + 1;
    }
    p->places.failed |= list.failed;
    buffer_free(&list);
}

// The next turn may spell the opening of this reply differently, as without its empty thought.
static void mark_reply_opening(token_prompt *p, const infer_model *model) {
    int opening = opening_of(&p->tokens, p->tokens.count, model);
    if (opening < p->tokens.count - OWN_SNAPSHOT) p->marks[p->n_marks++] = opening;
}

const message_place *prompt_locate(const token_prompt *p, int token) {
    const message_place *places = (const message_place *)p->places.data;
    size_t n = p->places.size / sizeof *places;
    while (n && places[n - 1].token > token) n--;
    return n ? &places[n - 1] : NULL;
}

// ---- Rendering

// The messages on their way to the template.
typedef struct prompt_draft {
    const chat_request *request;
    const prompt_options *options;
    chat_format format; // a copy, whose gaps may be wider for this request
    json *history;
    buffer origins;
} prompt_draft;

// Agents know these words, and compact the conversation when they see them.
static bool refuse_length(const prompt_draft *d, const char *excess, infer_error *error) {
    return FAILURE(
        error, INFER_ERROR_CONTEXT_FULL,
        "prompt is too long: its %u messages %s. This model's maximum context length is %d tokens.",
        json_get(d->history, "messages")->size, excess,
        infer_model_describe(d->options->model)->n_ctx);
}

// A message takes a token at least, so a long history can be refused without being rendered.
static bool check_length(const prompt_draft *d, infer_error *error) {
    uint32_t count = json_get(d->history, "messages")->size;
    return d->options->is_only_counted || count < LONG_HISTORY ||
           count < (uint32_t)infer_model_describe(d->options->model)->n_ctx ||
           refuse_length(d, "take more tokens than there is room for", error);
}

static template_input input_of(const prompt_draft *d) {
    const prompt_options *o = d->options;
    return (template_input){
        .messages = json_get(d->history, "messages"),
        .tools = json_get(d->history, "tools"),
        .default_kwargs = d->format.kwargs,
        .thinking = d->request->prefill ? THINKING_OFF : d->request->thinking,
        .kwargs = json_get(d->history, "kwargs"),
        .no_generation_prompt = d->request->no_generation_prompt,
        .memory_limit = o->template_bytes ? o->template_bytes : PROMPT_MAX_MEMORY,
        .step_limit = o->template_steps,
        .is_rewritten = true,
        .wants_tool_list = d->format.gaps.needs_tool_list,
        .heap = d->format.heap,
    };
}

// A variable or a word in the system text can make a template leave out the tools that it otherwise
// shows, as SmolLM3's /system_override does. So they are tried with those of this request.
static bool try_showing_tools(prompt_draft *d, infer_error *error) {
    template_gaps *gaps = &d->format.gaps;
    trials t = {d->format.parsed, .input = input_of(d)};
    if (!t.input.tools->size || gaps->drops_tools) return true;
    const json *first = json_first(t.input.messages);
    buffer messages = {.heap = d->format.heap};
    if (json_equals(json_get(first, "role"), "system") && !gaps->drops_system) {
        json_write(&messages, first);
        buffer_add_string(&messages, ",");
    }
    buffer_add_string(&messages, TRIAL_USER);
    t.is_out_of_memory = messages.failed;
    const char *text = messages.failed ? "" : trial_render(&t, messages.data, TRIAL_PARAMETER);
    gaps->drops_tools = *text && !strstr(text, "ZqTool");
    buffer_free(&messages);
    return trials_end(&t, error);
}

static bool render_draft(prompt_draft *d, chat_prompt *rendered, infer_error *error) {
    const prompt_options *o = d->options;
    size_t max_bytes = o->history_bytes ? o->history_bytes : HISTORY_MAX_BYTES;
    if (!messages_count(d->request->messages)) return BAD_REQUEST(error, "there are no messages");
    if (!messages_check_newest(d->request->messages, error)) return false;
    d->history = history_rewrite(d->request, &d->format, max_bytes, &d->origins, error);
    if (!d->history || !check_length(d, error) || !try_showing_tools(d, error)) return false;
    struct tm date = {0};
    if (o->find_date) date = o->find_date(o->user, json_get(d->history, "messages"));
    d->history = amend_history(d->history, &d->origins, &d->format, max_bytes, error);
    if (!d->history) return false;

    template_input input = input_of(d);
    input.now = o->find_date ? &date : NULL;
    if (chat_render(rendered, d->format.parsed, o->model, &input, error))
        return amend_prompt(rendered, d->history, &d->format, !input.no_generation_prompt, error);
    if (rendered->is_over_limit && input.messages->size >= LONG_HISTORY)
        return refuse_length(d, "are more than the chat template can render", error);
    return false;
}

static prompt_draft draft_begin(const chat_request *r, const prompt_options *options) {
    return (prompt_draft){r, options, *options->format, .origins.heap = options->format->heap};
}

static void draft_free(prompt_draft *d) {
    json_free(d->history);
    buffer_free(&d->origins);
}

bool prompt_render(chat_prompt *rendered, const chat_request *r, const prompt_options *options,
                   infer_error *error) {
    prompt_draft d = draft_begin(r, options);
    bool ok = render_draft(&d, rendered, error);
    draft_free(&d);
    return ok;
}

// ---- Making the tokens

// The text is the start of the answer, so any reasoning that the template has opened ends first.
static void add_prefill(chat_prompt *rendered, token_prompt *p, const char *text,
                        const chat_dialect *dialect) {
    const char *opening = p->in_reasoning ? dialect->think_closing : dialect->answer_opening;
    if (opening) chat_prompt_add(rendered, opening, strlen(opening), ORIGIN_TEMPLATE);
    chat_prompt_add(rendered, text, strlen(text), ORIGIN_REPLY);
    p->in_reasoning = false;
    p->skips_reasoning = true;
}

static bool tokenize_draft(token_prompt *p, const prompt_draft *d, chat_prompt *rendered,
                           infer_error *error) {
    const chat_format *f = &d->format;
    const infer_model *model = d->options->model;
    const buffer *text = &rendered->text;
    p->in_reasoning = dialect_starts_in_reasoning(f->dialect, text->data, text->size);
    p->skips_reasoning = dialect_skips_reasoning(f->dialect, f->source, text->data, text->size);
    if (d->request->prefill) add_prefill(rendered, p, d->request->prefill, f->dialect);
    if (!chat_prompt_check(rendered, error) ||
        !chat_tokenize(&p->tokens, rendered, 0, model, error))
        return false;
    if (!p->tokens.count) return BAD_REQUEST(error, "the chat template wrote nothing");
    find_places(p, rendered, json_get(d->history, "messages"), (const int *)d->origins.data, model);
    mark_reply_opening(p, model);
    return !p->places.failed || FAILURE_MEMORY(error);
}

bool prompt_make(token_prompt *p, const chat_request *r, const prompt_options *options,
                 infer_error *error) {
    *p = (token_prompt){.tokens.heap = options->format->heap, .places.heap = options->format->heap};
    prompt_draft d = draft_begin(r, options);
    chat_prompt rendered = {0};
    bool ok = render_draft(&d, &rendered, error) && tokenize_draft(p, &d, &rendered, error);
    if (options->keeps_text) {
        p->text = rendered.text;
        rendered.text = (buffer){0};
    }
    chat_prompt_free(&rendered);
    draft_free(&d);
    return ok;
}

void prompt_free(token_prompt *p) {
    tokens_free(&p->tokens);
    buffer_free(&p->places);
    buffer_free(&p->text);
}
