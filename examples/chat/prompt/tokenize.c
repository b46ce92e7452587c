// tokenize.c: tokenizes a rendered prompt so that a request's text stays text.
// A tokenizer cuts text at special tokens before all else, and merges what lies between them. This
// does the same, but chooses the cuts by each byte's origin. So the ids are the usual ones unless a
// message spells a tag: a control token, or a user-defined token that the template writes.
#include "chat/prompt/template.h"
#include "common/scan.h"

#include <string.h>

enum { MAX_TAG_SIZE = 64 };

typedef enum token_use {
    USE_UNKNOWN,  // not examined yet
    USE_ORDINARY, // made by merging
    USE_WORD,     // user-defined, but part of any text, as Gemma's runs of blanks and HTML tags
    USE_TAG,      // user-defined, and written by the template
    USE_CONTROL,
} token_use;

// A special token, and where its spelling starts in the prompt.
typedef struct token_cut {
    infer_token token;
    size_t start, size;
} token_cut;

typedef struct token_writer {
    const chat_prompt *prompt;
    const infer_model *model;
    uint8_t *uses; // a token_use for each token of the vocabulary
    token_list *tokens, found;
    size_t done; // the text before this has its tokens
    infer_error *error;
} token_writer;

// ---- Special tokens

// A tag has a name, and begins with a bracket or some other sign.
static bool looks_like_tag(const char *spelling, size_t size) {
    bool has_letter = false;
    for (size_t i = 0; i < size; i++) has_letter |= ascii_is_letter(spelling[i]);
    return has_letter && !ascii_is_alphanumeric(*spelling) && *spelling != ' ';
}

// Finds the use of a token, if that is not known yet. A user-defined token is one that its spelling
// gives, except as plain text.
static bool examine_token(const token_writer *w, infer_token token) {
    uint8_t *use = &w->uses[token];
    if (*use != USE_UNKNOWN) return true;
    *use = infer_token_flags(w->model, token) & INFER_TOKEN_CONTROL ? USE_CONTROL : USE_ORDINARY;
    if (*use == USE_CONTROL) return true;
    size_t size;
    const char *spelling = infer_token_text(w->model, token, &size);
    infer_token usual = -1, plain = -1;
    int n_usual = infer_tokenize(w->model, spelling, size, 0, &usual, 1, w->error);
    if (n_usual != 1 || usual != token) return n_usual >= 0;
    if (infer_tokenize(w->model, spelling, size, INFER_TOKENIZE_PLAIN, &plain, 1, w->error) < 0)
        return false;
    if (plain == token) return true;
    const buffer *source = &w->prompt->source;
    bool is_written = bytes_find(source->data, source->size, spelling, size) != NULL;
    *use = is_written && looks_like_tag(spelling, size) ? USE_TAG : USE_WORD;
    return true;
}

// Appends a cut for each special token that the tokenizer finds in a stretch, under these flags.
// All the tokens of the stretch are left in w->found.
static bool find_cuts(token_writer *w, buffer *cuts, size_t at, size_t end, unsigned flags) {
    const char *text = w->prompt->text.data;
    w->found.count = 0;
    if (!tokens_add_text(&w->found, w->model, text + at, end - at, flags, w->error)) return false;
    infer_token unspelled = -1; // <unk>, where it stands for other text
    for (int i = 0; i < w->found.count; i++) {
        token_cut c = {.token = w->found.ids[i]};
        if (!examine_token(w, c.token)) return false;
        if (w->uses[c.token] == USE_ORDINARY || c.token == unspelled) continue;
        if (w->uses[c.token] == USE_CONTROL && !(flags & INFER_TOKENIZE_SPECIAL)) continue;
        const char *spelling = infer_token_text(w->model, c.token, &c.size);
        const char *place = c.size ? bytes_find(text + at, end - at, spelling, c.size) : NULL;
        if (!place) {
            unspelled = c.token;
            continue;
        }
        c.start = (size_t)(place - text);
        at = c.start + c.size;
        buffer_add(cuts, &c, sizeof c);
    }
    return !cuts->failed || FAILURE_MEMORY(w->error);
}

// Finds the special tokens in the template's own text. It may have put a tag together from parts.
static bool find_own_cuts(token_writer *w, buffer *cuts) {
    const chat_prompt *p = w->prompt;
    const char *origins = p->origins.data;
    for (size_t at = w->done, end = at; at < p->text.size; at = end) {
        while (end < p->text.size && origins[end] == origins[at]) end++;
        if (origins[at] == ORIGIN_TEMPLATE && !find_cuts(w, cuts, at, end, INFER_TOKENIZE_SPECIAL))
            return false;
    }
    const token_cut *all = (const token_cut *)cuts->data;
    for (size_t i = 0; i < cuts->size / sizeof *all; i++)
        if (w->uses[all[i].token] == USE_WORD &&
            looks_like_tag(p->text.data + all[i].start, all[i].size))
            w->uses[all[i].token] = USE_TAG;
    return true;
}

// ---- Tags that have no token

// The size of the "</name>" that the template writes at `at`, or 0.
static size_t closing_tag_size(const chat_prompt *p, size_t at) {
    const char *text = p->text.data + at;
    if (!string_starts(text, "</") || !ascii_is_letter(text[2])) return 0;
    for (size_t i = 0; i < MAX_TAG_SIZE && p->origins.data[at + i] == ORIGIN_TEMPLATE; i++)
        if (text[i] == '>') return ascii_is_letter(text[3]) ? i + 1 : 0;
    return 0;
}

// Text that the template encloses, as MiniMax's does a result in <response>, may spell the tag that
// closes it. Returns a place inside the first such spelling, or else `end`. A token that ends there
// keeps the text as it is, with other ids than the template's tag has.
static size_t find_split(const chat_prompt *p, size_t *at, size_t end, size_t *run_end) {
    const char *text = p->text.data, *origins = p->origins.data;
    while (*at < end) {
        if (*at >= *run_end) {
            while (*at < end && origins[*at] != ORIGIN_REQUEST) ++*at;
            for (*run_end = *at; *run_end < end && origins[*run_end] == ORIGIN_REQUEST;) ++*run_end;
        }
        size_t closer = *run_end + (text[*run_end] == '\n');
        size_t size = closer < end ? closing_tag_size(p, closer) : 0;
        const char *found =
            size ? bytes_find(text + *at, *run_end - *at, text + closer, size) : NULL;
        *at = found ? (size_t)(found - text) + size : *run_end;
        if (found) return (size_t)(found - text) + strlen("</x");
    }
    return end;
}

// Some tokenizers put a space before a text. After a line end they do not, so one stands in for
// what came before.
static bool add_continuation(token_writer *w, size_t end) {
    buffer text = {.heap = w->tokens->heap};
    token_list ids = {.heap = w->tokens->heap};
    buffer_add_string(&text, "\n");
    buffer_add(&text, w->prompt->text.data + w->done, end - w->done);
    int n_extra = infer_tokenize(w->model, "\n", 1, INFER_TOKENIZE_PLAIN, NULL, 0, w->error);
    bool ok =
        (!text.failed || FAILURE_MEMORY(w->error)) && n_extra >= 0 &&
        tokens_add_text(&ids, w->model, text.data, text.size, INFER_TOKENIZE_PLAIN, w->error) &&
        (ids.count <= n_extra ||
         tokens_add(w->tokens, ids.ids + n_extra, ids.count - n_extra, w->error));
    tokens_free(&ids);
    buffer_free(&text);
    w->done = end;
    return ok;
}

// ---- Writing

// Adds the text up to `end` without special tokens.
static bool add_plain(token_writer *w, size_t end) {
    size_t at = w->done, run_end = at, split = find_split(w->prompt, &at, end, &run_end);
    bool ok = tokens_add_text(w->tokens, w->model, w->prompt->text.data + w->done, split - w->done,
                              INFER_TOKENIZE_PLAIN, w->error);
    w->done = split;
    while (ok && w->done < end) ok = add_continuation(w, find_split(w->prompt, &at, end, &run_end));
    return ok;
}

static bool add_special(token_writer *w, const token_cut *c) {
    w->done = c->start + c->size;
    return tokens_add(w->tokens, &c->token, 1, w->error);
}

// Adds the text up to `end`, in which the template has written no tag.
static bool add_between(token_writer *w, size_t end) {
    buffer cuts = {.heap = w->tokens->heap};
    size_t at = w->done, run_end = at;
    bool ok = find_cuts(w, &cuts, w->done, end, 0);
    if (ok && !cuts.size && find_split(w->prompt, &at, end, &run_end) == end) {
        w->done = end; // as with most text, the usual tokens are right
        return tokens_add(w->tokens, w->found.ids, w->found.count, w->error);
    }
    const token_cut *all = (const token_cut *)cuts.data;
    for (size_t i = 0; ok && i < cuts.size / sizeof *all; i++) {
        const token_cut *c = &all[i];
        bool is_text = w->uses[c->token] == USE_TAG &&
                       memchr(w->prompt->origins.data + c->start, ORIGIN_REQUEST, c->size);
        ok = is_text || (add_plain(w, c->start) && add_special(w, c));
    }
    buffer_free(&cuts);
    return ok && add_plain(w, end);
}

static bool add_prompt(token_writer *w) {
    buffer cuts = {.heap = w->tokens->heap};
    bool ok = find_own_cuts(w, &cuts);
    const token_cut *all = (const token_cut *)cuts.data;
    for (size_t i = 0; ok && i < cuts.size / sizeof *all; i++)
        if (w->uses[all[i].token] != USE_WORD) // which may go on into a message
            ok = add_between(w, all[i].start) && add_special(w, &all[i]);
    buffer_free(&cuts);
    return ok && add_between(w, w->prompt->text.size);
}

bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                   const infer_model *model, infer_error *error) {
    token_writer w = {
        .prompt = prompt, .model = model, .tokens = tokens, .done = start, .error = error};
    w.found.heap = tokens->heap;
    w.uses =
        heap_zeroed(tokens->heap, (size_t)infer_model_describe(model)->n_vocab, sizeof *w.uses);
    if (!w.uses) return FAILURE_MEMORY(error);
    int count = tokens->count;
    infer_token bos = count ? -1 : tokens_expected_bos(model);
    bool ok = (bos < 0 || tokens_add(tokens, &bos, 1, error)) && add_prompt(&w);
    if (ok && bos >= 0 && tokens->count > 1 && tokens->ids[1] == bos)
        memmove(tokens->ids, tokens->ids + 1, (size_t)--tokens->count * sizeof bos);
    if (!ok) tokens->count = count;
    tokens_free(&w.found);
    heap_free(tokens->heap, w.uses);
    return ok;
}
