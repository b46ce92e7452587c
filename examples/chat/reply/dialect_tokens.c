// dialect_tokens.c: fits a dialect to a vocabulary, so that its patterns match a marker's token and
// not ordinary tokens that spell the marker.
#include "chat/reply/markers.h"

#include <string.h>

enum { MAX_PATTERNS = 32 };

// Lists the fields that hold patterns or signs, and returns their number.
static size_t list_patterns(chat_dialect *d, const char **fields[MAX_PATTERNS]) {
    const char **single[] = {
        &d->think_open,    &d->think_close,     &d->content_open,  &d->markup,     &d->calls_open,
        &d->calls_close,   &d->call_open,       &d->loose_open,    &d->last_close, &d->call_close,
        &d->key_open,      &d->value_close,     &d->quote,         &d->think_end,  &d->value_end,
        &d->content_close, &d->string_key_open, &d->json_key_open, &d->next_open};
    size_t n = 0;
    for (size_t i = 0; i < LENGTH_OF(single); i++) fields[n++] = single[i];
    for (size_t i = 0; i < LENGTH_OF(d->call_signs); i++) fields[n++] = &d->call_signs[i];
    for (size_t i = 0; i < LENGTH_OF(d->markup_signs); i++) fields[n++] = &d->markup_signs[i];
    return n;
}

// Sets *token to the control or user-defined token that is the text, or to -1. A stop token is
// never part of a reply, so it cannot be a marker.
static bool find_special(const infer_model *model, const char *text, size_t size,
                         infer_token *token, infer_error *error) {
    infer_token special = -1, plain = -1;
    int n_special = infer_tokenize(model, text, size, INFER_TOKENIZE_SPECIAL, &special, 1, error);
    if (n_special < 0) return false;
    if (infer_tokenize(model, text, size, INFER_TOKENIZE_PLAIN, &plain, 1, error) < 0) return false;
    size_t token_size;
    infer_token_text(model, special, &token_size);
    bool is_special = n_special == 1 && special != plain && token_size == size;
    *token = is_special && !(infer_token_flags(model, special) & INFER_TOKEN_STOP) ? special : -1;
    return true;
}

static bool mark_token(chat_dialect *d, char *marker, size_t size, const infer_model *model,
                       infer_error *error) {
    infer_token token;
    if (!find_special(model, marker, size, &token, error)) return false;
    if (token < 0) return true;
    *marker = MARKER_TOKEN[0];
    if (!dialect_has_token(d, token)) d->tokens[d->n_tokens++] = token;
    return true;
}

// A marker goes from a < to its >, or as far as the pattern is plain text.
static bool mark_tokens(chat_dialect *d, char *pattern, const infer_model *model,
                        infer_error *error) {
    for (char *marker = pattern; (marker = strchr(marker, '<')); marker++) {
        size_t size = strcspn(marker, ">" MARKER_OPERATORS);
        if (!mark_token(d, marker, size + (marker[size] == '>'), model, error)) return false;
    }
    for (char *marker = pattern; (marker = strstr(marker, MARKER_DSML)); marker++)
        if (!mark_token(d, marker, strlen(MARKER_DSML), model, error)) return false;
    return true;
}

// gpt-oss is left out, since its replies consist of several messages.
static bool find_turn_opener(const infer_model *model, infer_token *token, infer_error *error) {
    static const char openers[][20] = {"<|im_start|>", "<|start_header_id|>", "<start_of_turn>",
                                       "<|turn>",      "<｜User｜>",          "<|message_user|>"};
    for (size_t i = 0; i < LENGTH_OF(openers); i++) {
        if (!find_special(model, openers[i], strlen(openers[i]), token, error)) return false;
        if (*token >= 0) return true;
    }
    return true;
}

chat_dialect *dialect_with_tokens(const chat_dialect *dialect, const infer_model *model,
                                  const heap_hooks *heap, infer_error *error) {
    const char **fields[MAX_PATTERNS];
    chat_dialect copy = *dialect;
    if (!find_turn_opener(model, &copy.turn_opener, error)) return NULL;
    size_t n_fields = list_patterns(&copy, fields), size = 0;
    for (size_t i = 0; i < n_fields; i++) size += *fields[i] ? strlen(*fields[i]) + 1 : 0;
    chat_dialect *d = heap_allocate(heap, sizeof *d + size);
    if (!d) return (void)FAILURE_MEMORY(error), NULL;

    char *room = (char *)(d + 1);
    for (size_t i = 0; i < n_fields; i++) {
        if (!*fields[i]) continue;
        size = strlen(*fields[i]) + 1;
        *fields[i] = memcpy(room, *fields[i], size);
        if (!mark_tokens(&copy, room, model, error)) {
            heap_free(heap, d);
            return NULL;
        }
        room += size;
    }
    copy.spelled = dialect;
    *d = copy;
    return d;
}

bool dialect_has_token(const chat_dialect *dialect, infer_token token) {
    for (int i = 0; i < dialect->n_tokens; i++)
        if (dialect->tokens[i] == token) return true;
    return false;
}
