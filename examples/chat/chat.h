// chat.h: the handle of infer_chat.h, which chat.c, settings.c, conversation.c and replying.c
// share.
//
// A reply goes through the folders in this order. prompt/ turns the messages into tokens, with the
// template that jinja/ renders. grammar/ limits what the sampler may pick, and reply/ splits what
// it picked into reasoning, content and calls. turn.h joins those two for one reply.
#ifndef CHAT_HANDLE_H
#define CHAT_HANDLE_H

#include "chat/infer_chat.h"
#include "chat/turn.h"

// A reply from its first event to its last.
typedef struct open_reply {
    chat_request request;
    token_prompt prompt;
    chat_turn turn;
    infer_sampler *sampler;
    bool has_ended; // it is the last message, and only events are left

    buffer events;  // all that the turn has reported: for each a queued_event, its text and a NUL
    size_t n_shown; // bytes of those that the caller has had
} open_reply;

struct infer_chat {
    infer_model *model;
    infer_session_options session_options;
    heap_hooks hooks;
    const heap_hooks *heap; // points to `hooks`, or is NULL
    infer_error error;      // the last

    json *settings; // an object, or NULL
    message_list messages;
    buffer exported; // the result of infer_chat_json

    // These are made when they are first needed.
    chat_format format;
    grammar_vocabulary *vocabulary;
    infer_session *session;

    open_reply *reply; // NULL between replies
    const char *text;  // of the last event
    size_t text_size;
    bool was_cut;
    int n_reused;
};

// The functions below write their failures to chat->error.

// ---- chat.c

// The start of a public function that changes the chat. It fails if the chat is NULL or replying.
CHAT_PRIVATE bool chat_can_change(infer_chat *chat, infer_error *error);

// Its end. Unless `ok`, it copies the failure to the caller's `error`. Returns `ok`.
CHAT_PRIVATE bool chat_report(const infer_chat *chat, bool ok, infer_error *error);

// Fails unless a caller's string is there and is UTF-8. `name` is the parameter's.
CHAT_PRIVATE bool chat_check_text(infer_chat *chat, const char *text, const char *name);

// Parses a caller's JSON, for json_free. Returns NULL unless it has this type.
CHAT_PRIVATE json *chat_parse(infer_chat *chat, const char *text, json_type type, const char *name);

// ---- settings.c

// Call chat_request_free afterwards either way.
CHAT_PRIVATE bool settings_read(infer_chat *chat, const json *settings, chat_request *r);
CHAT_PRIVATE bool settings_open_format(infer_chat *chat, const json *settings, chat_format *f);

// ---- replying.c

CHAT_PRIVATE void reply_drop(infer_chat *chat);

#endif
