// reply_state.h: what the two halves of the reply parser share. The parser goes in steps, each of
// which reads a marker or a byte. A step that cannot yet tell which sets `is_waiting` and changes
// nothing, so it does not matter how the text arrives.
#ifndef REPLY_STATE_H
#define REPLY_STATE_H

#include "server/markers.h"
#include "server/reply_parser.h"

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

struct reply_parser {
    reply_options options;
    const chat_dialect *dialect;
    reply_summary summary;
    reply_place place;
    bool has_text; // since the reply or its reasoning began or ended

    buffer partial;   // the start of a character
    buffer input;     // whole characters that are yet to be read
    const char *at;   // in the input
    marker_scan scan; // of the input
    bool is_waiting;
    buffer output; // the text of the next event
    reply_event event;

    const json *schema; // of the open call's arguments
    bool has_members;
    unsigned types; // that the value may have
    buffer value;   // while its type is in doubt

    struct {
        json_place place;
        const char *quote; // that ends the open string; NULL outside one
        bool owes_comma;   // it is written only if an item follows
        int depth;
        char closers[JSON_MAX_DEPTH - 1];
    } json;
};

// If the pattern is at *at, moves *at past it.
bool reply_see(reply_parser *p, const char **at, const char *pattern);

void reply_emit(reply_parser *p, reply_event event, const char *text, size_t size);
void reply_end_call(reply_parser *p);

// Leaves the open call without an end. The rest of the reply is content.
void reply_abandon_call(reply_parser *p);

void arguments_begin(reply_parser *p);
void arguments_step(reply_parser *p);

#endif
