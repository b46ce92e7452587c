// prompt.c: tokenizes a rendered prompt so that a request's text stays text.
// A tokenizer cuts text at control tokens before all else. So tokenizing what lies between the
// template's control tokens as plain text gives the usual ids, unless a message spells one.
#include "chat/template.h"

#include <string.h>

typedef struct writer {
    token_list *tokens, found;
    const infer_model *model;
    const char *done; // the text before this has its tokens
    infer_error *error;
} writer;

static bool add_plain(writer *w, const char *end) {
    return tokens_add_text(w->tokens, w->model, w->done, (size_t)(end - w->done), 0, w->error);
}

// Adds the tokens through the last control token in a stretch of the template's own text.
static bool add_own(writer *w, const char *at, const char *end) {
    w->found.count = 0;
    if (!tokens_add_text(&w->found, w->model, at, (size_t)(end - at), INFER_TOKENIZE_SPECIAL,
                         w->error))
        return false;
    infer_token unspelled = -1; // <unk>, where it stands for other text
    for (int i = 0; i < w->found.count; i++) {
        infer_token id = w->found.ids[i];
        if (id == unspelled || !(infer_token_flags(w->model, id) & INFER_TOKEN_CONTROL)) continue;
        size_t size;
        const char *spelling = infer_token_text(w->model, id, &size);
        const char *place = size ? memmem(at, (size_t)(end - at), spelling, size) : NULL;
        if (!place) {
            unspelled = id;
            continue;
        }
        if (!add_plain(w, place) || !tokens_add(w->tokens, &id, 1, w->error)) return false;
        w->done = at = place + size;
    }
    return true;
}

bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                   const infer_model *model, infer_error *error) {
    const char *text = prompt->text.data;
    const bool *own = (const bool *)prompt->own.data;
    writer w = {.tokens = tokens, .model = model, .done = text + start, .error = error};
    int count = tokens->count;
    infer_token bos = count ? -1 : tokens_expected_bos(model);
    bool ok = bos < 0 || tokens_add(tokens, &bos, 1, error);
    for (size_t at = start, end = at; ok && at < prompt->text.size; at = end) {
        while (end < prompt->text.size && own[end] == own[at]) end++;
        ok = !own[at] || add_own(&w, text + at, text + end);
    }
    ok = ok && add_plain(&w, text + prompt->text.size);
    if (ok && bos >= 0 && tokens->count > 1 && tokens->ids[1] == bos)
        memmove(tokens->ids, tokens->ids + 1, (size_t)--tokens->count * sizeof bos);
    if (!ok) tokens->count = count;
    tokens_free(&w.found);
    return ok;
}
