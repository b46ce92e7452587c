// state.h: what the parts of the reply parser share. The parser goes in steps, each of which
// reads a marker or a byte. A step that cannot yet tell which sets `is_waiting` and changes
// nothing, so it does not matter how the text arrives. An offset counts bytes from the start of the
// reply.
#ifndef REPLY_STATE_H
#define REPLY_STATE_H

#include "chat/reply/key_set.h"
#include "chat/reply/markdown.h"
#include "chat/reply/markers.h"
#include "chat/reply/parser.h"

typedef enum reply_place {
    IN_CONTENT,
    IN_REASONING,
    AFTER_CALL, // its arguments are whole, and its closing markers may follow
    IN_JSON,    // from here on, a call is open
    BEFORE_KEY, // from here on, in STYLE_TAGS
    IN_UNTYPED_VALUE,
    IN_STRING_VALUE,
    AFTER_JSON_VALUE,
} reply_place;

typedef enum json_place { AT_KEY, AT_COLON, AT_VALUE, AT_COMMA } json_place;

// Calls that may be only quoted are read twice: first without events, to see what follows them, and
// then as calls or as text.
typedef struct tentative_call {
    bool is_open;
    markdown_place where; // the first call opened; reasoning counts as a block
    bool is_loose;        // the last call lacks its opener, and no last_close has come
    bool needs_close;     // without a last_close, that call is text even if nothing follows
    bool has_divider;     // such as </think>, after a call
    size_t start;         // the offset to go back to, with the next three as they were there
    reply_place place;
    reply_summary summary;
    size_t n_searched;
    size_t inner_opening; // the offset of the last opening within the open call's values, or 0
} tentative_call;

// What a value has opened and not closed, when it holds tags of its own.
typedef struct tag_depth {
    size_t keys, calls;
} tag_depth;

typedef enum search_place {
    AMONG_TAGS,
    AMONG_JSON,
    AMONG_CHARACTERS,
    AFTER_BACKSLASH
} search_place;

// A look at what comes after a tag that is in doubt.
typedef struct tag_search {
    size_t from, at; // offsets: the end of that tag, and of what was searched
    tag_depth depth;
    size_t spare_close; // the offset of the first closing tag that closed nothing, or 0
    search_place place;
} tag_search;

typedef struct value_tags {
    size_t start; // the offset of the value
    tag_depth depth;
    size_t counted_until; // the offset up to which `depth` has taken the tags in
    size_t lasts_until;   // an offset that the value is known to reach
    bool is_inner_string; // of a call that a string between quote markers holds
    tag_search search;
} value_tags;

struct reply_parser {
    reply_options options;
    const chat_dialect *dialect;
    reply_summary summary;
    reply_place place;
    bool has_text;     // since the reply or its reasoning began or ended, or since a call
    bool follows_call; // with no text between
    bool is_closed;    // the last call was followed by the dialect's last_close
    markdown markdown; // of that text

    buffer partial;   // the start of a character
    buffer input;     // whole characters that are yet to be read, or may be read again
    size_t n_dropped; // the offset of the input's first byte
    size_t n_read;    // the offset of `at`, between feeds
    const char *at;   // in the input
    marker_scan scan; // of the input
    bool is_waiting, is_cut;
    buffer output; // the text of the next event
    reply_event event;

    tentative_call tentative;
    // Offsets up to which tentative calls have proved to be calls, whole calls that are only
    // quoted, and anything else that is text.
    size_t calls_until, quoted_until, text_until;

    const json *schema; // of the open call's arguments
    size_t call_start;  // the offset of those arguments, which stay in the input until they end
    bool has_tags;      // they are in STYLE_TAGS
    size_t n_members;   // so far, in STYLE_TAGS
    char member_key[MARKER_MAX_RUN + 1]; // of the last of them
    unsigned types;                      // that the value may have
    buffer value;                        // while its type is in doubt
    value_tags tags;
    size_t n_searched; // bytes, by all searches

    key_set keys;
    size_t n_objects;     // so far, which numbers them for `keys`
    size_t tagged_object; // the number of the open call's arguments, in STYLE_TAGS
    int dropped_level;    // 1 more than json.depth at the repeated key whose value is dropped, or 0

    buffer key; // as JSON, until its colon
    struct {
        json_place place;
        const char *quote; // that ends the open string; NULL outside one
        bool owes_comma;   // it is written only if an item follows
        int depth;
        char closers[JSON_MAX_DEPTH - 1];
        size_t objects[JSON_MAX_DEPTH - 1];
    } json;
};

__attribute__((unused)) static inline size_t reply_offset(const reply_parser *p, const char *at) {
    return p->n_dropped + (size_t)(at - p->input.data);
}

__attribute__((unused)) static inline const char *reply_text_at(const reply_parser *p,
                                                                size_t offset) {
    return p->input.data + (offset - p->n_dropped);
}

// A byte of the input as the client gets it.
__attribute__((unused)) static inline char reply_plain(const char *at) {
    if (*at != MARKER_TOKEN[0]) return *at;
    return (char)(at[1] == MARKER_DSML[1] ? MARKER_DSML[0] : '<');
}

// ---- parser.c

// If the pattern is at *at, moves *at past it.
CHAT_PRIVATE bool reply_see(reply_parser *p, const char **at, const char *pattern);

CHAT_PRIVATE void reply_emit(reply_parser *p, reply_event event, const char *text, size_t size);
CHAT_PRIVATE void reply_end_call(reply_parser *p);

// Leaves the open call without an end. The rest of the reply is content. A tentative call is text.
CHAT_PRIVATE void reply_abandon_call(reply_parser *p);

// ---- calls.c

typedef enum call_opening { OPENING_NONE, OPENING_PROPER, OPENING_LOOSE } call_opening;

// If a call opens at *at, moves *at to its arguments. The scan then has its name.
CHAT_PRIVATE call_opening calls_see_opening(reply_parser *p, const char **at);

// These take the place of a marker in text, with only whitespace from p->at to there.
CHAT_PRIVATE bool calls_begin(reply_parser *p,
                              const char *at); // starts a call, perhaps tentative, if one is there
CHAT_PRIVATE bool calls_is_in_code(const reply_parser *p, const char *at);

// Right after a call's arguments: starts the next call of the same list, if one is there.
CHAT_PRIVATE bool calls_continue(reply_parser *p);

CHAT_PRIVATE void tentative_after_call(reply_parser *p); // once its closing markers have been read
CHAT_PRIVATE void tentative_step(reply_parser *p);       // between calls

// Decides the tentative calls at one that is broken, or at the end of the reply.
CHAT_PRIVATE void tentative_break_off(reply_parser *p);

// ---- arguments.c

CHAT_PRIVATE void arguments_begin(reply_parser *p);
CHAT_PRIVATE void arguments_step(reply_parser *p);

// ---- value_end.c

typedef enum value_verdict {
    VALUE_GOES_ON,
    VALUE_ENDS,
    VALUE_UNDECIDED, // the parser is waiting, or has abandoned a call that has two readings
} value_verdict;

// Whether a value in tags ends at p->at. If so, it moves past the closing tag.
CHAT_PRIVATE value_verdict value_end_read(reply_parser *p);

// Whether the tool declares the key, and the object of that number has not had it.
CHAT_PRIVATE bool value_is_expected(const reply_parser *p, size_t object, const char *key);

// Keeps count of the calls that a string holds, for the byte at p->at.
CHAT_PRIVATE void value_count_calls(reply_parser *p);

#endif
