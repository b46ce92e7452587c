// tokenize.c: tokenizes a rendered prompt so that a request's text stays text.
// A tokenizer cuts text at special tokens before all else, and merges what lies between them. This
// does the same, but chooses the cuts by each byte's origin. So the ids are the usual ones unless a
// message spells a tag: a control token, or a user-defined token that the template writes.
#include "chat/prompt/template.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TAG_SIZE = 64 };

typedef enum token_role {
    ROLE_UNKNOWN,  // not examined yet
    ROLE_ORDINARY, // made by merging
    ROLE_WORD,     // user-defined, but part of any text, as Gemma's runs of blanks and HTML tags
    ROLE_TAG,      // user-defined, and written by the template
    ROLE_CONTROL,
} token_role;

// A special token, and where its spelling starts in the prompt.
typedef struct cut {
    infer_token token;
    size_t start, size;
} cut;

typedef struct writer {
    const chat_prompt *prompt;
    const infer_model *model;
    uint8_t *roles; // a token_role for each token of the vocabulary
    token_list *tokens, found;
    size_t done; // the text before this has its tokens
    infer_error *error;
} writer;

// ---- Special tokens

// A tag has a name, and begins with a bracket or some other sign.
static bool looks_like_tag(const char *spelling, size_t size) {
    bool has_letter = false;
    for (size_t i = 0; i < size; i++) has_letter |= isalpha((unsigned char)spelling[i]) != 0;
    return has_letter && !isalnum((unsigned char)*spelling) && *spelling != ' ';
}

// A user-defined token is one that its spelling gives, except as plain text.
static bool is_user_defined(const infer_model *model, infer_token token) {
    size_t size;
    const char *spelling = infer_token_text(model, token, &size);
    infer_token usual = -1, plain = -1;
    if (infer_tokenize(model, spelling, size, 0, &usual, 1, NULL) != 1 || usual != token)
        return false;
    infer_tokenize(model, spelling, size, INFER_TOKENIZE_PLAIN, &plain, 1, NULL);
    return plain != token;
}

static token_role examine(const writer *w, infer_token token) {
    if (infer_token_flags(w->model, token) & INFER_TOKEN_CONTROL) return ROLE_CONTROL;
    if (!is_user_defined(w->model, token)) return ROLE_ORDINARY;
    size_t size;
    const char *spelling = infer_token_text(w->model, token, &size);
    const buffer *source = &w->prompt->source;
    bool is_written = memmem(source->data, source->size, spelling, size) != NULL;
    return is_written && looks_like_tag(spelling, size) ? ROLE_TAG : ROLE_WORD;
}

// Appends a cut for each special token that the tokenizer finds in a stretch, under these flags.
// All the tokens of the stretch are left in w->found.
static bool find_cuts(writer *w, buffer *cuts, size_t at, size_t end, unsigned flags) {
    const char *text = w->prompt->text.data;
    w->found.count = 0;
    if (!tokens_add_text(&w->found, w->model, text + at, end - at, flags, w->error)) return false;
    infer_token unspelled = -1; // <unk>, where it stands for other text
    for (int i = 0; i < w->found.count; i++) {
        cut c = {.token = w->found.ids[i]};
        if (w->roles[c.token] == ROLE_UNKNOWN) w->roles[c.token] = (uint8_t)examine(w, c.token);
        if (w->roles[c.token] == ROLE_ORDINARY || c.token == unspelled) continue;
        if (w->roles[c.token] == ROLE_CONTROL && !(flags & INFER_TOKENIZE_SPECIAL)) continue;
        const char *spelling = infer_token_text(w->model, c.token, &c.size);
        const char *place = c.size ? memmem(text + at, end - at, spelling, c.size) : NULL;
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
static bool find_own_cuts(writer *w, buffer *cuts) {
    const chat_prompt *p = w->prompt;
    const char *origins = p->origins.data;
    for (size_t at = w->done, end = at; at < p->text.size; at = end) {
        while (end < p->text.size && origins[end] == origins[at]) end++;
        if (origins[at] == ORIGIN_TEMPLATE && !find_cuts(w, cuts, at, end, INFER_TOKENIZE_SPECIAL))
            return false;
    }
    const cut *all = (const cut *)cuts->data;
    for (size_t i = 0; i < cuts->size / sizeof *all; i++)
        if (w->roles[all[i].token] == ROLE_WORD &&
            looks_like_tag(p->text.data + all[i].start, all[i].size))
            w->roles[all[i].token] = ROLE_TAG;
    return true;
}

// ---- Tags that have no token

// The size of the "</name>" that the template writes at `at`, or 0.
static size_t closing_tag_size(const chat_prompt *p, size_t at) {
    const char *text = p->text.data + at;
    if (!string_starts(text, "</") || !isalpha((unsigned char)text[2])) return 0;
    for (size_t i = 0; i < MAX_TAG_SIZE && p->origins.data[at + i] == ORIGIN_TEMPLATE; i++)
        if (text[i] == '>') return isalpha((unsigned char)text[3]) ? i + 1 : 0;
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
        const char *found = size ? memmem(text + *at, *run_end - *at, text + closer, size) : NULL;
        *at = found ? (size_t)(found - text) + size : *run_end;
        if (found) return (size_t)(found - text) + strlen("</x");
    }
    return end;
}

// Some tokenizers put a space before a text. After a line end they do not, so one stands in for
// what came before.
static bool add_continuation(writer *w, size_t end) {
    buffer text = {0};
    token_list ids = {0};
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
static bool add_plain(writer *w, size_t end) {
    size_t at = w->done, run_end = at, split = find_split(w->prompt, &at, end, &run_end);
    bool ok = tokens_add_text(w->tokens, w->model, w->prompt->text.data + w->done, split - w->done,
                              INFER_TOKENIZE_PLAIN, w->error);
    w->done = split;
    while (ok && w->done < end) ok = add_continuation(w, find_split(w->prompt, &at, end, &run_end));
    return ok;
}

static bool add_token(writer *w, const cut *c) {
    w->done = c->start + c->size;
    return tokens_add(w->tokens, &c->token, 1, w->error);
}

// Adds the text up to `end`, in which the template has written no tag.
static bool add_between(writer *w, size_t end) {
    buffer cuts = {0};
    size_t at = w->done, run_end = at;
    bool ok = find_cuts(w, &cuts, w->done, end, 0);
    if (ok && !cuts.size && find_split(w->prompt, &at, end, &run_end) == end) {
        w->done = end; // as with most text, the usual tokens are right
        return tokens_add(w->tokens, w->found.ids, w->found.count, w->error);
    }
    const cut *all = (const cut *)cuts.data;
    for (size_t i = 0; ok && i < cuts.size / sizeof *all; i++) {
        const cut *c = &all[i];
        bool is_text = w->roles[c->token] == ROLE_TAG &&
                       memchr(w->prompt->origins.data + c->start, ORIGIN_REQUEST, c->size);
        ok = is_text || (add_plain(w, c->start) && add_token(w, c));
    }
    buffer_free(&cuts);
    return ok && add_plain(w, end);
}

static bool add_prompt(writer *w) {
    buffer cuts = {0};
    bool ok = find_own_cuts(w, &cuts);
    const cut *all = (const cut *)cuts.data;
    for (size_t i = 0; ok && i < cuts.size / sizeof *all; i++)
        if (w->roles[all[i].token] != ROLE_WORD) // which may go on into a message
            ok = add_between(w, all[i].start) && add_token(w, &all[i]);
    buffer_free(&cuts);
    return ok && add_between(w, w->prompt->text.size);
}

bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                   const infer_model *model, infer_error *error) {
    writer w = {.prompt = prompt, .model = model, .tokens = tokens, .done = start, .error = error};
    w.roles = calloc((size_t)infer_model_describe(model)->n_vocab, sizeof *w.roles);
    if (!w.roles) return FAILURE_MEMORY(error);
    int count = tokens->count;
    infer_token bos = count ? -1 : tokens_expected_bos(model);
    bool ok = (bos < 0 || tokens_add(tokens, &bos, 1, error)) && add_prompt(&w);
    if (ok && bos >= 0 && tokens->count > 1 && tokens->ids[1] == bos)
        memmove(tokens->ids, tokens->ids + 1, (size_t)--tokens->count * sizeof bos);
    if (!ok) tokens->count = count;
    tokens_free(&w.found);
    free(w.roles);
    return ok;
}
