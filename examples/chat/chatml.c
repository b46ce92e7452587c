// chatml.c: turns messages into ChatML tokens.
// A tokenizer cuts text at control tokens before all else. So tokenizing each stretch between two
// markers by itself gives the ids of the whole prompt, and lets the user's stretches stay text.
#include "chat/chatml.h"

#include <ctype.h>
#include <string.h>

typedef struct writer {
    const infer_model *model;
    token_list *tokens;
    buffer text; // the stretch since the last marker
    infer_error *error;
} writer;

infer_token chatml_marker(const infer_model *model, const char *spelling) {
    infer_token id;
    size_t size = strlen(spelling);
    int count = infer_tokenize(model, spelling, size, INFER_TOKENIZE_SPECIAL, &id, 1, NULL);
    return count == 1 ? id : -1;
}

// Some files type the markers as user-defined tokens, which match in any text. Cutting the text
// inside the spelling prevents that.
static size_t size_before_forgery(const writer *w, const char *text) {
    static const char *const markers[] = {"<|im_start|>", "<|im_end|>"};
    for (const char *at = text; (at = strstr(at, "<|im_")); at++) {
        for (size_t i = 0; i < LENGTH_OF(markers); i++) {
            infer_token id =
                string_starts(at, markers[i]) ? chatml_marker(w->model, markers[i]) : -1;
            if (id >= 0 && !(infer_token_flags(w->model, id) & INFER_TOKEN_CONTROL))
                return (size_t)(at - text) + 2;
        }
    }
    return strlen(text);
}

static bool flush_text(writer *w, unsigned flags) {
    bool ok = !w->text.failed || FAILURE_MEMORY(w->error);
    for (size_t at = 0, size; ok && at < w->text.size; at += size) {
        size = size_before_forgery(w, w->text.data + at);
        ok = tokens_add_text(w->tokens, w->model, w->text.data + at, size, flags, w->error);
    }
    buffer_free(&w->text);
    return ok;
}

static bool put_marker(writer *w, const char *spelling) {
    infer_token id = chatml_marker(w->model, spelling);
    if (id >= 0) return flush_text(w, 0) && tokens_add(w->tokens, &id, 1, w->error);
    buffer_add_string(&w->text, spelling);
    return true;
}

static bool put_message(writer *w, const char *role, const char *text, bool trim) {
    while (trim && isspace((unsigned char)*text)) text++;
    size_t size = strlen(text);
    while (trim && size && isspace((unsigned char)text[size - 1])) size--;
    if (!put_marker(w, "<|im_start|>")) return false;
    buffer_format(&w->text, "%s\n", role);
    buffer_add(&w->text, text, size);
    if (!put_marker(w, "<|im_end|>")) return false;
    buffer_add_string(&w->text, "\n");
    return true;
}

static bool open_conversation(writer *w, const chatml_style *style, const char *system) {
    infer_token bos =
        style->bos ? infer_model_describe(w->model)->bos : tokens_expected_bos(w->model);
    if (bos >= 0 && !tokens_add(w->tokens, &bos, 1, w->error)) return false;
    if (!system) system = style->system.data;
    return !system || put_message(w, "system", system, style->trims);
}

static bool close_reply(writer *w) {
    bool closed = w->tokens->ids[w->tokens->count - 1] == chatml_marker(w->model, "<|im_end|>");
    if (!closed && !put_marker(w, "<|im_end|>")) return false;
    buffer_add_string(&w->text, "\n");
    return true;
}

static bool open_reply(writer *w, const chatml_style *style) {
    if (!put_marker(w, "<|im_start|>")) return false;
    // If the marker was spelled out, the stretch still holds the user's text.
    unsigned flags = w->text.size ? 0 : INFER_TOKENIZE_SPECIAL;
    buffer_format(&w->text, "assistant\n%s", style->opening.data ? style->opening.data : "");
    return flush_text(w, flags);
}

bool chatml_add_turn(token_list *history, const infer_model *model, const chatml_style *style,
                     const char *system, const char *message, infer_error *error) {
    writer w = {.model = model, .tokens = history, .error = error};
    int count = history->count;
    bool ok = (count ? close_reply(&w) : open_conversation(&w, style, system)) &&
              put_message(&w, "user", message, style->trims) && open_reply(&w, style);
    if (!ok) history->count = count;
    buffer_free(&w.text);
    return ok;
}
