// parser.h: splits a reply into reasoning, content and tool calls while it is generated.
// However the bytes are divided among calls, the events join to the same texts.
#ifndef REPLY_PARSER_H
#define REPLY_PARSER_H

#include "chat/reply/dialect.h"
#include "common/json.h"

typedef struct reply_parser reply_parser;

// A call is a START, one or more ARGUMENTS and an END, with nothing else among them. Reasoning,
// content and calls may otherwise come in any order. A call that is cut off or breaks its syntax
// gets no END, and is the last; what follows the break is content.
typedef enum reply_event {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_CALL_START, // the text is the tool's whole name
    REPLY_ARGUMENTS,  // by the END, these join to one valid JSON object
    REPLY_CALL_END,   // has no text
} reply_event;

// `text` is valid UTF-8, is followed by a NUL and lasts until the hook returns. Only that of an END
// is empty.
typedef void reply_hook(void *user, reply_event event, const char *text, size_t size);

// Is told of each byte of reasoning or content before the event that has it, and of its place as
// reply_parser_offset counts.
typedef void reply_trace_hook(void *user, reply_event event, size_t offset);

typedef struct reply_options {
    const chat_dialect *dialect; // from dialect_with_tokens
    // A list in OpenAI's form, [{"function": {"name", "parameters"}}], that outlives the parser.
    // With none, nothing is a call: pass NULL if tool_choice is "none".
    const json *tools;
    bool in_reasoning; // from dialect_starts_in_reasoning
    reply_hook *hook;
    void *user;
    bool json_content;   // the content is one JSON value, so nothing within it is a marker
    const char *prefill; // text that the content goes on from, or NULL
    const heap_hooks *heap;
    reply_trace_hook *trace; // may be NULL
    void *trace_user;
} reply_options;

typedef struct reply_summary {
    int n_calls;       // that have ended
    bool has_cut_call; // the last call had a START and gets no END, so the reason is "length"
} reply_summary;

// Returns NULL if memory ran out.
CHAT_PRIVATE reply_parser *reply_parser_new(const reply_options *options);
CHAT_PRIVATE void reply_parser_free(reply_parser *parser); // accepts NULL

// The first takes a token for which dialect_has_token, and the second the text of any other,
// control tokens included, but not of the stop token. No text is an error: these and the next
// return false only if memory ran out.
CHAT_PRIVATE bool reply_parser_feed_marker(reply_parser *parser, const char *text, size_t size);
CHAT_PRIVATE bool reply_parser_feed(reply_parser *parser, const char *bytes, size_t size);

// Feeds a token in whichever of those ways it needs. A stop token is passed over.
CHAT_PRIVATE bool reply_parser_feed_token(reply_parser *parser, const infer_model *model,
                                          infer_token token);

// The bytes that were fed so far, where a broken character counts as the U+FFFD that it becomes.
CHAT_PRIVATE size_t reply_parser_offset(const reply_parser *parser);

// Whether a token would begin the next message, as a model that forgot to end its turn writes. In
// reasoning, a call or code, the token is only being quoted.
CHAT_PRIVATE bool reply_parser_sees_next_turn(const reply_parser *parser, infer_token token);

// Whether the text so far ends in reasoning. With the second, it is also not in the middle of a
// character, a marker or a call, so a marker that came next would be read as one.
CHAT_PRIVATE bool reply_parser_is_reasoning(const reply_parser *parser);
CHAT_PRIVATE bool reply_parser_is_amid_reasoning(const reply_parser *parser);

// Emits what was held back. `is_cut` says that a limit ended the reply, and not the model. Call it
// once.
CHAT_PRIVATE bool reply_parser_finish(reply_parser *parser, bool is_cut, reply_summary *summary);

#endif
