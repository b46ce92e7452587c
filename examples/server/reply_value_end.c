// reply_value_end.c: finds where a value in tags ends. Such a value has no escapes, so it may hold
// tags of its own, and a model may leave its closing tag out.
//
// Most tags have one reading. For one that is in doubt, the rest of the call is searched. If that
// has a closing tag to spare, the spare one closes this value, and all before it is text.
#include "server/reply_state.h"
#include "server/schema.h"

#include <string.h>

// Searches may read this much in all, which keeps parsing linear. After that, a tag that is in
// doubt ends its value.
enum { SEARCH_BYTES_AT_FIRST = 1 << 20, SEARCH_BYTES_PER_BYTE = 16 };

typedef enum tag_kind {
    TAG_NONE,
    TAG_CALL_OPEN,
    TAG_CALL_CLOSE,
    TAG_KEY_OPEN,
    TAG_VALUE_CLOSE,
} tag_kind;

typedef enum tag_sequel {
    SEQUEL_TEXT,
    SEQUEL_KEY,
    SEQUEL_CALL_CLOSE, // which text follows
    SEQUEL_CALL_END,   // beyond doubt: it has a token, or no text follows
} tag_sequel;

typedef struct tag {
    tag_kind kind;
    tag_sequel sequel; // of a closing tag
    const char *start; // after any newline that goes with it
    const char *end;
    bool starts_line;             // of a key, as a model lays it out
    char key[MARKER_MAX_RUN + 1]; // that it opens, or that follows it
} tag;

// ---- Reading a tag

static bool see_key(reply_parser *p, const char **at, tag *t) {
    if (!reply_see(p, at, p->dialect->key_open)) return false;
    memcpy(t->key, p->scan.name, p->scan.name_size);
    t->key[p->scan.name_size] = '\0';
    return true;
}

// Whether no text follows a call that closes before *at, which moves past the closing markers.
static bool see_no_text(reply_parser *p, const char **at) {
    reply_see(p, at, "~");
    reply_see(p, at, p->dialect->calls_close);
    const char *next = *at;
    reply_see(p, &next, "~");
    return reply_see(p, &next, "!") || calls_see_opening(p, &next) ||
           reply_see(p, &next, p->dialect->think_close);
}

static tag_sequel read_sequel(reply_parser *p, tag *t) {
    const char *at = t->end;
    reply_see(p, &at, "~");
    if (see_key(p, &at, t)) return SEQUEL_KEY;
    if (reply_see(p, &at, "!")) return SEQUEL_CALL_END;
    if (!reply_see(p, &at, p->dialect->call_close)) return SEQUEL_TEXT;
    bool is_last = see_no_text(p, &at),
         has_token = memchr(t->end, MARKER_TOKEN[0], (size_t)(at - t->end));
    if (has_token || p->is_cut) p->is_waiting = false; // more text would not change the answer
    return is_last || has_token ? SEQUEL_CALL_END : SEQUEL_CALL_CLOSE;
}

// The result means nothing if the parser is then waiting.
static void read_tag(reply_parser *p, const char *at, tag *t) {
    const chat_dialect *d = p->dialect;
    t->kind = TAG_NONE;
    t->sequel = SEQUEL_TEXT;
    t->start = t->end = at;
    if (!is_one_of(*at, "\n<" MARKER_TOKEN)) return;
    if (reply_see(p, &t->end, d->value_close)) {
        t->kind = TAG_VALUE_CLOSE;
        t->sequel = read_sequel(p, t);
        return;
    }
    t->starts_line = reply_see(p, &t->start, d->before_key);
    t->end = t->start;
    if (see_key(p, &t->end, t)) {
        t->kind = TAG_KEY_OPEN;
    } else if (calls_see_opening(p, &t->end)) {
        t->kind = TAG_CALL_OPEN;
    } else if (reply_see(p, &t->end, d->call_close) && t->end > t->start) {
        const char *next = t->end;
        t->kind = TAG_CALL_CLOSE;
        t->sequel = see_no_text(p, &next) ? SEQUEL_CALL_END : SEQUEL_TEXT;
    }
    while (t->kind && is_one_of(t->end[-1], WHITESPACE)) t->end--; // it may go with the next tag
}

static void count_tag(tag_depth *depth, tag_kind kind) {
    depth->keys += kind == TAG_KEY_OPEN;
    depth->calls += kind == TAG_CALL_OPEN;
    depth->keys -= kind == TAG_VALUE_CLOSE && depth->keys;
    depth->calls -= kind == TAG_CALL_CLOSE && depth->calls;
}

// Takes a tag at p->at as part of the value.
static void keep_tag(reply_parser *p, tag_kind kind, const char *start, const char *end) {
    count_tag(&p->tags.depth, kind);
    p->tags.counted_until = reply_offset(p, end);
    if (kind == TAG_CALL_OPEN) p->trial.inner_opening = reply_offset(p, start);
}

// ---- Looking ahead

// Whether the tag ends the call that the value is in, and not one that opened since.
static bool ends_own_call(const tag *t, tag_depth depth) {
    return t->kind == TAG_VALUE_CLOSE && t->sequel == SEQUEL_CALL_END && !depth.calls;
}

// Whether a tag further on is proof that the one in doubt is text: a closing tag that closes
// nothing else, a second end of the call, or the same key in its proper place.
static bool is_proof(const tag *later, const tag *doubted, tag_depth depth) {
    bool closes_call = doubted->sequel >= SEQUEL_CALL_CLOSE;
    if (closes_call && ends_own_call(later, depth)) return true;
    if (depth.keys) return false;
    if (later->kind == TAG_VALUE_CLOSE) return later->sequel != SEQUEL_TEXT;
    return later->kind == TAG_KEY_OPEN && doubted->kind == TAG_KEY_OPEN &&
           strcmp(later->key, doubted->key) == 0;
}

static void pass_tag(const reply_parser *p, tag_search *s, const tag *t) {
    bool opens_json =
        t->kind == TAG_KEY_OPEN && !(schema_member_types(p->schema, t->key) & TYPE_STRING);
    s->place = opens_json ? AMONG_JSON : AMONG_TAGS;
    s->at = reply_offset(p, t->end);
    count_tag(&s->depth, t->kind);
}

// The strings of a value that is JSON have no tags, whatever they spell.
static void pass_byte(tag_search *s, char c) {
    if (s->place == AFTER_BACKSLASH || (s->place == AMONG_JSON && c == '"'))
        s->place = AMONG_CHARACTERS;
    else if (s->place == AMONG_CHARACTERS && is_one_of(c, "\\\"\n"))
        s->place = c == '\\' ? AFTER_BACKSLASH : AMONG_JSON;
    s->at++;
}

// Goes on from where the search last had to wait.
static bool search_on(reply_parser *p, const tag *doubted) {
    tag_search *s = &p->tags.search;
    for (const char *at; (at = reply_text_at(p, s->at)) < p->scan.end;) {
        tag t = {.kind = TAG_NONE};
        if (s->place <= AMONG_JSON) read_tag(p, at, &t);
        if (p->is_waiting) return false;
        if (is_proof(&t, doubted, s->depth)) {
            if (t.kind == TAG_VALUE_CLOSE) p->tags.lasts_until = s->at;
            return true;
        }
        if (ends_own_call(&t, s->depth)) return false;
        if (t.kind)
            pass_tag(p, s, &t);
        else
            pass_byte(s, *at);
    }
    p->is_waiting = !p->scan.is_final;
    return false;
}

static bool find_proof(reply_parser *p, const tag *doubted) {
    tag_search *s = &p->tags.search;
    size_t from = reply_offset(p, doubted->end);
    if (p->n_searched > SEARCH_BYTES_AT_FIRST + SEARCH_BYTES_PER_BYTE * from) return false;
    if (s->from != from) {
        *s = (tag_search){from, .depth.calls = p->tags.depth.calls};
        pass_tag(p, s, doubted);
    }
    bool is_found = search_on(p, doubted);
    if (!p->is_waiting || p->is_cut) p->n_searched += s->at - from;
    return is_found;
}

// ---- Deciding

typedef enum tag_reading { READ_AS_TEXT, READ_AS_END, READ_IN_DOUBT } tag_reading;

static bool is_expected(const reply_parser *p, const char *key) {
    return schema_has_member(p->schema, key) &&
           !key_set_has(&p->keys, p->tagged_object, key, strlen(key));
}

static tag_reading reading_of_value_close(const reply_parser *p, const tag *t) {
    tag_depth depth = p->tags.depth;
    if (t->sequel == SEQUEL_TEXT) return READ_AS_TEXT;
    if (ends_own_call(t, depth)) return READ_AS_END;
    if (depth.keys || depth.calls) return READ_IN_DOUBT;
    if (t->sequel == SEQUEL_KEY) return is_expected(p, t->key) ? READ_AS_END : READ_IN_DOUBT;
    return p->trial.is_open ? READ_AS_END : READ_IN_DOUBT; // the text that follows ends a trial
}

// Any tag but a value's own closing tag can end it only if the model left that out.
static tag_reading reading_of(const reply_parser *p, const tag *t) {
    if (reply_offset(p, p->at) < p->tags.lasts_until) return READ_AS_TEXT;
    if (t->kind == TAG_VALUE_CLOSE) return reading_of_value_close(p, t);
    if (t->kind == TAG_KEY_OPEN && !p->tags.depth.calls && is_expected(p, t->key) &&
        (t->starts_line || schema_requires(p->schema, t->key)))
        return READ_IN_DOUBT;
    return t->sequel == SEQUEL_CALL_END ? READ_IN_DOUBT : READ_AS_TEXT;
}

bool value_end_read(reply_parser *p) {
    if (reply_offset(p, p->at) < p->tags.counted_until) return false;
    tag t;
    read_tag(p, p->at, &t);
    if (p->is_waiting || !t.kind) return false;
    tag_reading reading = reading_of(p, &t);
    if (reading == READ_IN_DOUBT && find_proof(p, &t)) reading = READ_AS_TEXT;

    // A call that closed before the reply was cut is whole, unless it was inside the value.
    bool is_nested = p->tags.depth.keys || p->tags.depth.calls;
    if (p->is_cut && t.sequel == SEQUEL_CALL_CLOSE && !is_nested) p->is_waiting = false;
    if (p->is_waiting) return false;
    if (reading == READ_AS_TEXT) {
        keep_tag(p, t.kind, t.start, t.end);
        return false;
    }
    p->at = t.kind == TAG_VALUE_CLOSE ? t.end : t.start;
    p->place = BEFORE_KEY;
    return true;
}

void value_count_calls(reply_parser *p) {
    const char *at = p->at;
    if (!is_one_of(*at, "<" MARKER_TOKEN) || reply_offset(p, at) < p->tags.counted_until) return;
    if (calls_see_opening(p, &at))
        keep_tag(p, TAG_CALL_OPEN, p->at, at);
    else if (reply_see(p, &at, p->dialect->call_close) && at > p->at)
        keep_tag(p, TAG_CALL_CLOSE, p->at, at);
}
