// value_end.c: finds where a value in tags ends. Such a value has no escapes, so it may hold
// tags of its own, and a model may leave its closing tag out.
//
// Most tags have one reading. For one that is in doubt, the rest of the call is searched, and the
// reading is taken that has every required key, no key twice, and balanced tags, in that order of
// importance. If no reading is best the call is abandoned, since a wrong guess would be run.
#include "chat/reply/state.h"
#include "common/scan.h"
#include "common/schema.h"

#include <string.h>

// Searches may read this much in all, which keeps parsing linear. After that, a tag that is in
// doubt makes its call ambiguous.
enum { SEARCH_BYTES_AT_FIRST = 1 << 20, SEARCH_BYTES_PER_BYTE = 16 };

enum { MAX_LOOKBEHIND = 512 }; // bytes of a tag's line that are searched for quotes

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

typedef struct value_tag {
    tag_kind kind;
    tag_sequel sequel; // of a closing tag
    const char *start; // after any newline that goes with it
    const char *end;
    bool follows_layout;          // a key has the dialect's before_key in front of it
    char key[MARKER_MAX_RUN + 1]; // that it opens, or that follows it
} value_tag;

// ---- Reading a tag

static bool see_key(reply_parser *p, const char **at, value_tag *t) {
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

static tag_sequel read_sequel(reply_parser *p, value_tag *t) {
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
static void read_tag(reply_parser *p, const char *at, value_tag *t) {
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
    t->follows_layout = reply_see(p, &t->start, d->before_key);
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
    if (kind == TAG_CALL_OPEN) p->tentative.inner_opening = reply_offset(p, start);
}

// ---- Looking ahead

// Whether the tag ends the call that the value is in, and not one that opened since.
static bool ends_own_call(const value_tag *t, tag_depth depth) {
    return t->kind == TAG_VALUE_CLOSE && t->sequel == SEQUEL_CALL_END && !depth.calls;
}

// Whether the tag closes a value although none has opened since the one in doubt, or is a second
// end of the call.
static bool is_spare_close(const value_tag *later, const value_tag *doubted, tag_depth depth) {
    if (doubted->sequel >= SEQUEL_CALL_CLOSE && ends_own_call(later, depth)) return true;
    return !depth.keys && later->kind == TAG_VALUE_CLOSE && later->sequel != SEQUEL_TEXT;
}

// Whether the key in doubt comes again, outside any value that has opened since.
static bool is_same_key(const value_tag *later, const value_tag *doubted, tag_depth depth) {
    return !depth.keys && later->kind == TAG_KEY_OPEN && doubted->kind == TAG_KEY_OPEN &&
           strcmp(later->key, doubted->key) == 0;
}

bool value_is_expected(const reply_parser *p, size_t object, const char *key) {
    return schema_has_member(p->schema, key) && !key_set_has(&p->keys, object, key, strlen(key));
}

// Whether the tag opens a required key that the call has not had.
static bool opens_missing_key(const reply_parser *p, const value_tag *t) {
    return t->kind == TAG_KEY_OPEN && schema_requires(p->schema, t->key) &&
           value_is_expected(p, p->tagged_object, t->key);
}

static void pass_tag(const reply_parser *p, tag_search *s, const value_tag *t) {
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

// Looks for proof that the tag in doubt is text, from where the search last had to wait. A closing
// tag to spare is proof, but the call cannot do without a required key unless that comes again.
static bool search_on(reply_parser *p, const value_tag *doubted) {
    tag_search *s = &p->tags.search;
    for (const char *at; (at = reply_text_at(p, s->at)) < p->scan.end;) {
        value_tag t = {.kind = TAG_NONE};
        if (s->place <= AMONG_JSON) read_tag(p, at, &t);
        if (p->is_waiting) return false;
        bool is_spare = is_spare_close(&t, doubted, s->depth);
        if (is_spare && !s->spare_close) s->spare_close = s->at;
        if (is_same_key(&t, doubted, s->depth) || (is_spare && !opens_missing_key(p, doubted))) {
            p->tags.lasts_until = s->spare_close;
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

static bool find_proof(reply_parser *p, const value_tag *doubted) {
    tag_search *s = &p->tags.search;
    size_t from = reply_offset(p, doubted->end);
    if (s->from != from) {
        *s = (tag_search){from, .depth.calls = p->tags.depth.calls};
        pass_tag(p, s, doubted);
    }
    bool is_found = search_on(p, doubted);
    if (!p->is_waiting || p->is_cut) p->n_searched += s->at - from;
    return is_found;
}

// ---- Deciding

typedef enum tag_reading { READ_AS_TEXT, READ_AS_END, READ_IN_DOUBT, READ_AMBIGUOUS } tag_reading;

// How a key's tag stands in the line of the value that it interrupts.
typedef enum key_setting {
    KEY_ON_OWN_LINE,
    KEY_AFTER_TEXT,  // with no blank between
    KEY_AMONG_WORDS, // after a blank, or after a quote that is still open
    KEY_IN_QUOTES,   // and one of them touches it
} key_setting;

static size_t count_bytes(const char *start, const char *end, char byte) {
    size_t count = 0;
    for (const char *at = start; at < end; at++) count += *at == byte;
    return count;
}

// KEY_AMONG_WORDS may yet become KEY_IN_QUOTES, if the byte after the tag has not come.
static key_setting setting_of(const reply_parser *p, const value_tag *t) {
    const char *value = reply_text_at(p, p->tags.start), *line = t->start;
    while (line > value && line[-1] != '\n' && t->start - line < MAX_LOOKBEHIND) line--;
    if (line + strspn(line, " \t") == t->start) return KEY_ON_OWN_LINE;
    bool is_quote_open = false;
    for (const char *quote = "\"'`"; *quote; quote++) {
        if (count_bytes(line, t->start, *quote) % 2 == 0) continue;
        if (t->start[-1] == *quote || (t->end < p->scan.end && *t->end == *quote))
            return KEY_IN_QUOTES;
        is_quote_open = true;
    }
    return is_quote_open || is_one_of(t->start[-1], " \t") ? KEY_AMONG_WORDS : KEY_AFTER_TEXT;
}

static tag_reading first_reading_of_close(const reply_parser *p, const value_tag *t) {
    tag_depth depth = p->tags.depth;
    if (t->sequel == SEQUEL_TEXT) return READ_AS_TEXT;
    if (ends_own_call(t, depth)) return READ_AS_END;
    if (depth.keys || depth.calls) return READ_IN_DOUBT;
    if (t->sequel == SEQUEL_KEY)
        return value_is_expected(p, p->tagged_object, t->key) ? READ_AS_END : READ_IN_DOUBT;
    bool ends_tentative =
        p->tentative.is_open && p->tentative.where.in_block; // since text follows the call
    return ends_tentative ? READ_AS_END : READ_IN_DOUBT;
}

// A key that the call does not expect is text, unless it stands where the model would put a key.
static tag_reading first_reading_of_key(const reply_parser *p, const value_tag *t) {
    if (p->tags.depth.calls) return READ_AS_TEXT;
    if (value_is_expected(p, p->tagged_object, t->key)) return READ_IN_DOUBT;
    key_setting setting = setting_of(p, t);
    bool is_in_place =
        setting == KEY_ON_OWN_LINE || (setting == KEY_AFTER_TEXT && t->follows_layout);
    return is_in_place ? READ_IN_DOUBT : READ_AS_TEXT;
}

// The reading of a tag before any search. Any tag but a value's own closing tag can end the value
// only if the model left that out.
static tag_reading first_reading(const reply_parser *p, const value_tag *t) {
    if (reply_offset(p, p->at) < p->tags.lasts_until) return READ_AS_TEXT;
    if (t->kind == TAG_VALUE_CLOSE) return first_reading_of_close(p, t);
    if (t->kind == TAG_KEY_OPEN) return first_reading_of_key(p, t);
    return t->sequel == SEQUEL_CALL_END ? READ_IN_DOUBT : READ_AS_TEXT;
}

// A key with no closing tag to spare: either the value lacks its closing tag, or it holds an
// opening tag without a partner.
static tag_reading reading_of_lone_key(const reply_parser *p, const value_tag *t) {
    key_setting setting = setting_of(p, t);
    if (setting == KEY_IN_QUOTES) return READ_AS_TEXT;
    if (!value_is_expected(p, p->tagged_object, t->key)) return READ_AMBIGUOUS;
    return setting != KEY_AMONG_WORDS || opens_missing_key(p, t) ? READ_AS_END : READ_AMBIGUOUS;
}

// Whether the member after a closing tag is, byte for byte, one that the call has had.
static bool repeats_member(reply_parser *p, const value_tag *t) {
    const char *close = p->dialect->value_end, *call = reply_text_at(p, p->call_start);
    const char *searched = reply_text_at(p, p->tags.search.at);
    const char *start = t->end + strspn(t->end, WHITESPACE), *end = start;
    while (end <= searched && end < p->scan.end && !string_starts(end, close)) end++;
    if (!string_starts(end, close)) return false;
    size_t n_earlier = (size_t)(t->end - call);
    p->n_searched += n_earlier;
    return bytes_find(call, n_earlier, start, (size_t)(end - start) + strlen(close)) != NULL;
}

// A closing tag before a key that the call has had. A member that is merely said twice is dropped.
// Otherwise the two tags are text: of this value, or, if the key is this value's own, perhaps of
// the value before it.
static tag_reading reading_of_repeat(reply_parser *p, const value_tag *t) {
    if (repeats_member(p, t)) return READ_AS_END;
    bool may_be_earlier = p->n_members > 1 && strcmp(t->key, p->member_key) == 0;
    if (may_be_earlier || p->dropped_level || !(p->types & TYPE_STRING)) return READ_AMBIGUOUS;
    p->tags.lasts_until = reply_offset(p, t->end + strspn(t->end, WHITESPACE)) + 1;
    return READ_AS_TEXT;
}

// The result means nothing if the parser is then waiting.
static tag_reading settle_doubt(reply_parser *p, const value_tag *t) {
    size_t budget = SEARCH_BYTES_AT_FIRST + SEARCH_BYTES_PER_BYTE * reply_offset(p, t->end);
    if (p->n_searched > budget) return READ_AMBIGUOUS;
    if (find_proof(p, t)) return READ_AS_TEXT;
    if (p->is_waiting) return READ_AS_END;
    if (t->kind == TAG_KEY_OPEN) return reading_of_lone_key(p, t);
    bool is_repeat =
        t->sequel == SEQUEL_KEY && key_set_has(&p->keys, p->tagged_object, t->key, strlen(t->key));
    return is_repeat ? reading_of_repeat(p, t) : READ_AS_END;
}

value_verdict value_end_read(reply_parser *p) {
    if (reply_offset(p, p->at) < p->tags.counted_until) return VALUE_GOES_ON;
    value_tag t;
    read_tag(p, p->at, &t);
    if (p->is_waiting) return VALUE_UNDECIDED;
    if (!t.kind) return VALUE_GOES_ON;
    tag_reading reading = first_reading(p, &t);
    if (reading == READ_IN_DOUBT) reading = settle_doubt(p, &t);

    // A call that closed before the reply was cut is whole, unless it was inside the value.
    bool is_nested = p->tags.depth.keys || p->tags.depth.calls;
    if (p->is_cut && t.sequel == SEQUEL_CALL_CLOSE && !is_nested) p->is_waiting = false;
    if (p->is_waiting) return VALUE_UNDECIDED;
    if (reading == READ_AMBIGUOUS) {
        reply_abandon_call(p);
        return VALUE_UNDECIDED;
    }
    if (reading == READ_AS_TEXT) {
        keep_tag(p, t.kind, t.start, t.end);
        return VALUE_GOES_ON;
    }
    p->at = t.kind == TAG_VALUE_CLOSE ? t.end : t.start;
    p->place = BEFORE_KEY;
    return VALUE_ENDS;
}

void value_count_calls(reply_parser *p) {
    const char *at = p->at;
    if (!is_one_of(*at, "<" MARKER_TOKEN) || reply_offset(p, at) < p->tags.counted_until) return;
    if (calls_see_opening(p, &at))
        keep_tag(p, TAG_CALL_OPEN, p->at, at);
    else if (reply_see(p, &at, p->dialect->call_close) && at > p->at)
        keep_tag(p, TAG_CALL_CLOSE, p->at, at);
}
