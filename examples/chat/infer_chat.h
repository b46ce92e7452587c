// infer_chat: holds a conversation with an instruct model. It is optional, and uses only infer.h.
// Copy infer_chat.h and infer_chat.c beside infer.h and infer.c, then build with
//
//     cc -O2 app.c infer_chat.c infer.c -pthread -lm
//
// Messages and tools go in, and reasoning, text and tool calls stream out. The prompt is made with
// the model's own chat template, and only what is new in it is evaluated. What a user or a tool
// says stays text, even if it spells a control token.
//
// Errors are as in infer.h. A call that fails leaves the conversation as it was. The library never
// exits, prints or handles signals, and has no global state.
//
// Strings are UTF-8, and those that you pass are copied. Every pointer to a struct may be NULL, so
// a binding needs to know no struct's layout: infer_chat_error then gives the message.
//
// A chat belongs to one thread at a time, and a model may have many. A template may nest deeply
// enough to need 2 MiB of stack.
//
// SPDX-License-Identifier: MIT
#ifndef INFER_CHAT_H
#define INFER_CHAT_H

#include "infer.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct infer_chat infer_chat; // messages, tools, settings and a session

// ---- Chats --------------------------------------------------------------------------------------

typedef struct infer_chat_options {
    int n_ctx;  // 0: the model's n_ctx, which is also the most
    void *user; // passed to each hook below
    // Set both or neither. They replace malloc and free for the chat. Its session and its sampler
    // use the model's.
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} infer_chat_options;

// The model must outlive the chat. The template is read and the session is made for the first
// reply.
infer_chat *infer_chat_new(infer_model *model, const infer_chat_options *options,
                           infer_error *error);
void infer_chat_free(infer_chat *chat); // accepts NULL

// The message of the chat's last failure, or "". It lasts until the next.
const char *infer_chat_error(const infer_chat *chat);

// Changes the settings that a JSON object names, such as {"temperature": 0}. A null puts the
// default back, and an unknown name is refused. They are the fields of OpenAI's chat completions:
//
//     temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n, presence_penalty,
//     frequency_penalty, logit_bias    the defaults are the model's general.sampling keys
//     seed                             the default is a new one for each reply
//     max_tokens, stop                 these end a reply
//     tools, tool_choice, parallel_tool_calls
//     response_format                  a JSON Schema is enforced while the reply is sampled
//     enable_thinking, reasoning_effort
//     reasoning_budget                 tokens, after which the reasoning is closed
//     reasoning_budget_message         the text that it is closed with
//     chat_template                    Jinja or "chatml"; the default is the model's, or ChatML
//     chat_template_kwargs             an object of variables for it
bool infer_chat_configure(infer_chat *chat, const char *settings, infer_error *error);

// Adds a function to the setting `tools`. `parameters` is a JSON Schema of an object. It and
// `description` may be NULL. With `is_strict`, the arguments of every call fit the schema.
bool infer_chat_add_tool(infer_chat *chat, const char *name, const char *description,
                         const char *parameters, bool is_strict, infer_error *error);

// The session, for infer_session_describe, _save or _restore. It is the chat's to free. NULL means
// that it could not be made.
infer_session *infer_chat_session(infer_chat *chat, infer_error *error);

// ---- Messages -----------------------------------------------------------------------------------

// While a reply is being made, the functions that add or configure fail.

// `role` is "system", "user" or "assistant".
bool infer_chat_add(infer_chat *chat, const char *role, const char *text, infer_error *error);

// Answers one of the calls of the last reply, which count from 0. Each takes one answer.
bool infer_chat_add_result(infer_chat *chat, int index, const char *text, infer_error *error);

// Adds a JSON list of messages in the form of OpenAI's chat completions.
bool infer_chat_add_json(infer_chat *chat, const char *messages, infer_error *error);

// All the messages in that form, to store or to show. It lasts until this is called again.
const char *infer_chat_json(infer_chat *chat, infer_error *error);

int infer_chat_n_messages(const infer_chat *chat);

// Keeps the first `n_messages`, and drops any reply that is being made. The session keeps what it
// has evaluated, so an edited conversation is read only from where it differs. A negative count
// keeps them all.
void infer_chat_truncate(infer_chat *chat, int n_messages);

// ---- Replies ------------------------------------------------------------------------------------

typedef enum infer_chat_event {
    INFER_CHAT_FAILED = -1,
    INFER_CHAT_END,       // the reply is now the last message
    INFER_CHAT_REASONING, // a piece of it
    INFER_CHAT_TEXT,      // a piece of the answer
    INFER_CHAT_CALL,      // a call begins; the text is the tool's name
    INFER_CHAT_ARGUMENTS, // a piece of that call's JSON
} infer_chat_event;

// Begins a reply to the messages, or goes on with it, and returns its next event. A reply is a new
// message, even after one of the assistant's. So a reply is
//
//     while ((event = infer_chat_next(chat, &error)) > 0) show(event, infer_chat_text(chat, NULL));
//
// After INFER_ERROR_CANCELLED, _NETWORK or _DEVICE, the same call resumes the reply. Any other
// failure drops it. With INFER_ERROR_CONTEXT_FULL, the messages leave no room for one.
infer_chat_event infer_chat_next(infer_chat *chat, infer_error *error);

// The text of the last event: whole characters, followed by a NUL. It lasts until the next event.
// `size` may be NULL.
const char *infer_chat_text(const infer_chat *chat, size_t *size);

// Ends the reply that is being made, if any. What the model has written becomes the last message.
bool infer_chat_stop(infer_chat *chat, infer_error *error);

// Whether the last reply was ended by max_tokens, a full context or infer_chat_stop, or has a call
// that is broken. Such a call is not kept.
bool infer_chat_was_cut(const infer_chat *chat);

// How many tokens of the last reply's prompt did not have to be evaluated.
int infer_chat_n_reused(const infer_chat *chat);

// The whole calls of the last reply, for as long as only results follow it. Run these, and not what
// the events showed, which may yet prove broken. A model may name a tool that does not exist. The
// arguments are a JSON object. The strings last until the messages change.
int infer_chat_n_calls(const infer_chat *chat);
const char *infer_chat_call_name(const infer_chat *chat, int index);
const char *infer_chat_call_arguments(const infer_chat *chat, int index);

#ifdef __cplusplus
}
#endif
#endif
