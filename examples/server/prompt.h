// prompt.h: from a request to tokens, and to where in them each message is.
#ifndef PROMPT_H
#define PROMPT_H

#include "server/request.h"

enum { PROMPT_MAX_MEMORY = 512 << 20 }; // that a template may use

// Short requests are rendered beside a long one, with this part of its memory.
enum { PROMPT_SHORT_SHARE = 16 };

typedef struct message_place {
    int token;  // the first of its text
    int origin; // its index in the request; -1 for Anthropic's system text
} message_place;

// Start one as (prompt){0}.
typedef struct prompt {
    token_list tokens;
    int marks[3], n_marks; // the start of the first user message, of the last, and of the reply
    buffer places;         // a message_place for each message that the template shows unchanged
    bool in_reasoning, skips_reasoning;
} prompt;

bool prompt_from_messages(prompt *p, const request *r, const service *s, infer_error *error);
bool prompt_from_text(prompt *p, const request *r, const service *s, infer_error *error);
void prompt_free(prompt *p);

// The last message that starts at or before a token, or NULL.
const message_place *prompt_locate(const prompt *p, int token);

#endif
