// prompt.h: from a request to tokens, and to where in them each message is.
//
// The messages (messages.h) are rewritten as templates expect them (history.h), and then amended
// for what this template would drop (gaps.h, amend.h). The template renders them to text in which
// each byte knows who wrote it, so that only the template's tags become tokens (template.h).
#ifndef PROMPT_H
#define PROMPT_H

#include "chat/prompt/format.h"
#include "chat/prompt/request.h"

enum { PROMPT_MAX_MEMORY = 512 << 20 }; // that a template may use

typedef struct prompt_options {
    const chat_format *format;
    const infer_model *model;
    size_t history_bytes;  // of the rewritten messages; 0: HISTORY_MAX_BYTES
    size_t template_bytes; // that the rendering may use; 0: PROMPT_MAX_MEMORY
    size_t template_steps; // that it may take; 0: the default
    bool is_only_counted;  // so the prompt need not fit the context
    bool keeps_text;

    // The date that the template is told, given the messages of history_rewrite. NULL: today's.
    struct tm (*find_date)(void *user, const json *messages);
    void *user;
} prompt_options;

typedef struct message_place {
    int token;  // the first of its text
    int origin; // as in chat_message
} message_place;

typedef struct token_prompt {
    token_list tokens;
    int marks[3], n_marks; // the start of the first user message, of the last, and of the reply
    buffer places;         // a message_place for each message that the template shows unchanged
    bool in_reasoning, skips_reasoning;
    buffer text; // that the tokens were made of, if it was to be kept
} token_prompt;

// Call prompt_free afterwards either way.
CHAT_PRIVATE bool prompt_make(token_prompt *p, const chat_request *r, const prompt_options *options,
                              infer_error *error);
CHAT_PRIVATE void prompt_free(token_prompt *p);

// Gives only the text, into an empty prompt that the caller frees either way.
CHAT_PRIVATE bool prompt_render(chat_prompt *rendered, const chat_request *r,
                                const prompt_options *options, infer_error *error);

// The last message that starts at or before a token, or NULL.
CHAT_PRIVATE const message_place *prompt_locate(const token_prompt *p, int token);

#endif
