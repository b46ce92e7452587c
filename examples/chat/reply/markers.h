// markers.h: the patterns in which a dialect is written. The parser matches them, and the grammar
// generates from them. Any other character stands for itself.
//
//     ~      any whitespace          (a;b)  a or b, in order of preference
//     $      any newlines            [a;b]  a; b is a mistake that only the parser accepts
//     *      a name                  ^      what follows must be there, but is left unread
//     #      digits                  !      the end of the reply
//     @      a semicolon             &      the name again
#ifndef MARKERS_H
#define MARKERS_H

#include "chat/reply/dialect.h"

#define MARKER_OPERATORS "~$*&#@()[];^!"

// These stand for the brackets, which are operators.
#define MARKER_OPEN_ROUND "\001"
#define MARKER_CLOSE_ROUND "\002"
#define MARKER_OPEN_SQUARE "\003"
#define MARKER_CLOSE_SQUARE "\004"

// A byte that UTF-8 never has. It replaces the first byte of a marker's token, both in the text of
// a reply and in the patterns of a dialect_with_tokens.
#define MARKER_TOKEN "\xff"

// DeepSeek's tags have no tokens, but hold this one. Every other marker's token begins with <.
#define MARKER_DSML "｜DSML｜"

enum { MARKER_MAX_TOKENS = 32 }; // more than any dialect has markers
enum { MARKER_MAX_RUN = 128 };   // bytes that each of ~ $ * # takes, which keeps matching linear

typedef enum value_style {
    STYLE_JSON,
    STYLE_BARE,   // JSON with bare keys, and unescaped strings between quote markers
    STYLE_TAGS,   // an object whose members are each between a key_open and a value_close
    STYLE_RAW,    // such a member: a string as it is, or else JSON
    STYLE_PYTHON, // keyword arguments in round brackets, whose values are JSON or Python's literals
} value_style;

// How a past call is written where the template does not write it. A call is: open, its name,
// after_name, its arguments, close. The arguments are JSON, or else each is: before_key, its key,
// before_value, its value, after_value.
typedef struct call_notation {
    const char *open, *after_name, *close;
    const char *before_key, *before_value, *after_value;
    const char *between; // the arguments, whose strings then have their quotes; NULL: nothing
} call_notation;

// Whitespace may come between patterns. NULL matches nothing.
struct chat_dialect {
    const char *name;
    const char *sign; // text that its templates have, and those of later rows lack
    const char *think_open, *think_close;
    const char *content_open, *markup;    // before the content; dropped from it
    const char *content_close;            // may end the reply after it
    const char *calls_open, *calls_close; // around all the calls
    const char *call_open, *call_close;
    const char
        *next_open; // if calls form a list: opens a later one, and then only the last is closed
    // A call that has lost its first marker is loose: it may be quoted text, unless it is closed by
    // `last_close`. It begins with `loose_open`, or else with a call_open and no calls_open.
    const char *loose_open, *last_close;
    // Plain text with which the model begins each part of its reply, even the first. Such parts are
    // never quoted, so Markdown and sentences decide nothing.
    const char *header;
    bool thinks_anywhere;  // and not only before the content
    bool needs_known_tool; // a call has no marker, so one of an unknown tool is just text
    bool numbers_calls;    // its templates need the id of a past call to be functions.NAME:N
    value_style arguments;
    const char *quote;                  // of STYLE_BARE
    const char *key_open, *value_close; // of STYLE_TAGS
    // The two forms of a key_open that says whether its value is a string.
    const char *string_key_open, *json_key_open;
    const char *json_close; // of STYLE_TAGS: after the arguments of a call that is JSON
    const char *before_key; // what a model writes between a value and the next key
    // Plain text, by which the grammar knows that free text is over.
    const char *think_end, *value_end, *call_signs[4], *markup_signs[2];

    // The rest is plain text too. The first ends reasoning on the model's behalf. To keep the model
    // from reasoning again, the second is banned, or the third is written.
    const char *think_closing, *think_token, *answer_opening;

    // What the family's templates need of past messages.
    const char *reasoning_key;     // NULL: "reasoning_content"
    const char *preamble[2];       // before and after text that stands beside a call
    const call_notation *notation; // NULL: a call can be written only by the template
    const char *efforts;           // the levels that the family is trained on; NULL: any
    const char *least_effort; // stands in for turning thinking off, which its templates cannot do
    const char *own_numbers_sign; // text of the templates that number each message's calls from 0

    // These are set by dialect_with_tokens.
    const chat_dialect *spelled; // the row of the table, whose patterns match ordinary text
    infer_token tokens[MARKER_MAX_TOKENS];
    int n_tokens;
    infer_token turn_opener; // the control token that begins any message; -1: there is none
};

typedef enum marker_verdict { MARKER_ABSENT, MARKER_PRESENT, MARKER_UNDECIDED } marker_verdict;

typedef struct marker_scan {
    const char *end;          // of the text
    bool is_final;            // no more text will come
    const char *after, *name; // set by a match: where it ends, and what * took
    size_t name_size;
} marker_scan;

// Any verdict but UNDECIDED holds whatever text comes next.
CHAT_PRIVATE marker_verdict marker_match(marker_scan *scan, const char *pattern, const char *at);

// The byte that a plain character of a pattern stands for.
CHAT_PRIVATE char marker_byte(char written);

// The ; ) or ] that ends the choice in which `pattern` is.
CHAT_PRIVATE const char *marker_choice_end(const char *pattern);

__attribute__((unused)) static inline bool is_one_of(int c, const char *set) {
    while (*set && *set != c) set++;
    return *set;
}

#define WHITESPACE " \n\r\t"
#define DIGITS "0123456789"

// Whether a * can stand for the text.
CHAT_PRIVATE bool marker_is_name(const char *text, size_t size);

// Letters, digits and _ - . make a word, which can be a name or a bare key in any dialect.
CHAT_PRIVATE bool marker_is_word(const char *text, size_t size);

#endif
