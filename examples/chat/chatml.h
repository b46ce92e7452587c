// chatml.h: writes conversations in ChatML, where each message is
//
//     <|im_start|>ROLE\nTEXT<|im_end|>\n
//
// Jinja is not run. The few ways in which ChatML templates differ are read from their text.
#ifndef CHATML_H
#define CHATML_H

#include "chat/tokens.h"
#include "common/util.h"

typedef struct chatml_style {
    buffer system;  // the system message for a conversation without one; data is NULL if none
    buffer opening; // what a reply starts with, such as "<think>\n"; data is NULL if nothing
    bool trims;     // messages lose the white space around them
    bool bos;       // the template writes the BOS token
} chatml_style;

// Fails, naming the family if it can, unless `source` is a ChatML template. NULL is no template.
// A zeroed style is plain ChatML.
bool chatml_style_read(chatml_style *style, const char *source, infer_error *error);
void chatml_style_free(chatml_style *style);

// The id of "<|im_start|>" or "<|im_end|>", or -1 if the vocabulary has to spell it out.
infer_token chatml_marker(const infer_model *model, const char *spelling);

// Appends a user's message and the start of the reply to `history`, which is empty or ends in a
// reply, finished or not. `system`, if not NULL, replaces the style's system message. No text of
// the user's becomes a control token. A failure leaves `history` as it was.
bool chatml_add_turn(token_list *history, const infer_model *model, const chatml_style *style,
                     const char *system, const char *message, infer_error *error);

#endif
