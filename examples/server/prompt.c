// prompt.c: renders and tokenizes a request, then finds its messages in the result.
#include "server/prompt.h"

#include "server/amend.h"
#include "server/history.h"
#include "server/refusal.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_SKIPPED = 1024,  // messages in a row that the template may hide or change
    MAX_OPENING = 32,    // tokens from a message's control token to its text
    OWN_SNAPSHOT = 8,    // how far before a prompt's end a session keeps one anyway
    LONG_HISTORY = 1000, // messages, from which on it is their number that makes a prompt fail
};

// ---- Finding the messages

typedef struct piece {
    const char *text;
    size_t size;
} piece;

static piece trimmed(const char *text, size_t size) {
    for (; size && isspace((unsigned char)*text); size--) text++;
    while (size && isspace((unsigned char)text[size - 1])) size--;
    return (piece){text, size};
}

typedef struct sought_message {
    piece content; // trimmed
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
static int find_message(const sought_message *messages, int count, int next, piece run) {
    int n_passed = 0;
    for (int i = next; run.size && i < count && i < next + MAX_SKIPPED && n_passed < 2; i++) {
        piece content = messages[i].content;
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
            const char *found = room ? memmem(text->data + from, room, spelling, size) : NULL;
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
static void find_places(prompt *p, const chat_prompt *rendered, const json *messages,
                        const int *origins, const infer_model *model) {
    buffer list = {0};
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
    buffer_free(&list);
}

// The next turn may spell the opening of this reply differently, as without its empty thought.
static void mark_reply(prompt *p, const infer_model *model) {
    int opening = opening_of(&p->tokens, p->tokens.count, model);
    if (opening < p->tokens.count - OWN_SNAPSHOT) p->marks[p->n_marks++] = opening;
}

const message_place *prompt_locate(const prompt *p, int token) {
    const message_place *places = (const message_place *)p->places.data;
    size_t n = p->places.size / sizeof *places;
    while (n && places[n - 1].token > token) n--;
    return n ? &places[n - 1] : NULL;
}

// ---- Making the tokens

static bool add_prefill(chat_prompt *rendered, const prompt *p, const request *r,
                        infer_error *error) {
    if (!p->skips_reasoning || r->rules.json_content || r->rules.choice == TOOL_CHOICE_REQUIRED)
        return BAD_REQUEST(error, "messages cannot end in the assistant's if the model always "
                                  "reasons, or with a forced tool or format");
    chat_prompt_add(rendered, r->prefill->text, r->prefill->size, ORIGIN_REPLY);
    return chat_prompt_check(rendered, error);
}

// Agents know these words, and compact the conversation when they see them.
static bool refuse_length(const char *excess, const json *messages, const service *s,
                          infer_error *error) {
    return FAILURE(
        error, INFER_ERROR_CONTEXT_FULL,
        "prompt is too long: its %u messages %s. This model's maximum context length is %d tokens.",
        messages->size, excess, infer_model_describe(s->model)->n_ctx);
}

// A message takes a token at least, so a long history can be refused without being rendered.
static bool check_length(const json *messages, const request *r, const service *s,
                         infer_error *error) {
    return r->is_only_counted || messages->size < LONG_HISTORY ||
           messages->size < (uint32_t)infer_model_describe(s->model)->n_ctx ||
           refuse_length("take more tokens than there is room for", messages, s, error);
}

static bool render(chat_prompt *rendered, const json *history, const struct tm *began,
                   const request *r, const service *s, infer_error *error) {
    chat_request asked = {.messages = json_get(history, "messages"),
                          .tools = json_get(history, "tools"),
                          .default_kwargs = s->kwargs,
                          .thinking = r->prefill ? THINKING_OFF : r->thinking,
                          .kwargs = json_get(history, "kwargs"),
                          .now = began,
                          .memory_limit = s->template_bytes ? s->template_bytes : PROMPT_MAX_MEMORY,
                          .step_limit = s->template_steps,
                          .is_rewritten = true};
    if (chat_render(rendered, s->parsed, s->model, &asked, error))
        return amend_prompt(rendered, history, s, error);
    if (rendered->is_over_limit && asked.messages->size >= LONG_HISTORY)
        return refuse_length("are more than the chat template can render", asked.messages, s,
                             error);
    return false;
}

bool prompt_from_messages(prompt *p, const request *r, const service *s, infer_error *error) {
    buffer origins = {0};
    chat_prompt rendered = {0};
    struct tm began = {0};
    json *history = history_rewrite(r, s, &origins, error);
    bool ok = history && check_length(json_get(history, "messages"), r, s, error);
    if (ok && s->dates) began = dates_find(s->dates, json_get(history, "messages"), moment_now());
    if (ok) history = amend_history(history, &origins, s, error);
    ok = ok && history && render(&rendered, history, s->dates ? &began : NULL, r, s, error);
    if (ok) {
        const buffer *text = &rendered.text;
        p->in_reasoning = dialect_starts_in_reasoning(s->dialect, text->data, text->size);
        p->skips_reasoning = dialect_skips_reasoning(s->dialect, s->source, text->data, text->size);
    }
    ok = ok && (!r->prefill || add_prefill(&rendered, p, r, error)) &&
         chat_tokenize(&p->tokens, &rendered, 0, s->model, error) &&
         (p->tokens.count || BAD_REQUEST(error, "the chat template wrote nothing"));
    if (ok)
        find_places(p, &rendered, json_get(history, "messages"), (const int *)origins.data,
                    s->model);
    if (ok) mark_reply(p, s->model);
    chat_prompt_free(&rendered);
    json_free(history);
    buffer_free(&origins);
    return ok;
}

// The client has applied the template itself, so control tokens in the text count.
bool prompt_from_text(prompt *p, const request *r, const service *s, infer_error *error) {
    const json *given = json_get(r->body, "prompt");
    int n_vocab = infer_model_describe(s->model)->n_vocab;
    p->skips_reasoning = true;
    if (json_is(given, JSON_ARRAY) && given->size == 1 && json_first(given)->type >= JSON_STRING)
        given = json_first(given);
    unsigned flags = INFER_TOKENIZE_BOS | INFER_TOKENIZE_SPECIAL;
    if (json_is(given, JSON_STRING) &&
        !tokens_add_text(&p->tokens, s->model, given->text, given->size, flags, error))
        return false;
    for (const json *id = json_first(given); id; id = json_next(id)) {
        int64_t number = given->type == JSON_ARRAY ? json_natural(id) : -1;
        if (number < 0 || number >= n_vocab)
            return BAD_REQUEST(
                error, "prompt must be one string, or one list of token ids below %d", n_vocab);
        if (!tokens_add(&p->tokens, &(infer_token){(infer_token)number}, 1, error)) return false;
    }
    return p->tokens.count || BAD_REQUEST(error, "prompt is missing or empty");
}

void prompt_free(prompt *p) {
    tokens_free(&p->tokens);
    buffer_free(&p->places);
}
