// logprobs.h: the log probabilities of one reply's tokens, and of the likeliest tokens beside each.
// They are the model's own: the log-softmax of the logits before any bias, penalty or grammar.
//
// The scheduler's thread adds a row for each token. The client's thread takes the rows as it gives
// their tokens to the turn. The turn drops markers and holds text back, so a row becomes an entry
// only when its token proves to be text, and an entry is due once that text has been heard.
#ifndef LOGPROBS_H
#define LOGPROBS_H

#include "chat/reply/parser.h"
#include "server/body.h"

enum { LOGPROBS_MAX_TOP = 100 };

typedef struct logprob_row logprob_row;

typedef struct logprobs_options {
    const infer_model *model;
    int n_top;            // the likeliest tokens that a row has
    allowance *allowance; // pays for each row, and for its JSON
    int n_copies;         // of that JSON, which may be in memory at once
    bool is_raw;          // the reply is not parsed, so each of its tokens is an entry
} logprobs_options;

// Start one with its options.
typedef struct logprobs {
    logprobs_options options;
    atomic_size_t share;       // of the allowance
    logprob_row *first, *last; // `last` is the scheduler's
    logprob_row *taken;        // the newest that the turn has had
    logprob_row *traced;       // the one whose text the turn last read
    size_t n_traced, n_heard;  // bytes of reasoning and content
    size_t n_characters;       // in the tokens that were taken
    buffer entries;
    size_t n_due, n_sent; // of the entries
} logprobs;

// Some of the entries, such as those of one event or one part.
typedef struct logprob_span {
    size_t start, end;
} logprob_span;

void logprobs_free(logprobs *l);

// For the scheduler's thread. It fails if the allowance has no room.
bool logprobs_add(logprobs *l, const float *logits, infer_token picked, infer_error *error);

// Call it before each turn_take, with turn_offset.
void logprobs_take(logprobs *l, size_t offset);

// A reply_trace_hook, whose `user` is the logprobs.
void logprobs_trace(void *user, reply_event event, size_t offset);

// Takes the size of each event of reasoning or content. SIZE_MAX makes every entry due.
void logprobs_hear(logprobs *l, size_t size);

// Gives back the memory for the JSON of the entries that are due, once it is sent for good.
void logprobs_note_sent(logprobs *l);

// Writes the entries of one kind as the list that OpenAI's chat completions and responses have.
void logprobs_write(buffer *out, const logprobs *l, logprob_span span, reply_event kind);

// Writes the four lists of OpenAI's text completions, each as a member after a comma.
void logprobs_write_columns(buffer *out, const logprobs *l, logprob_span span);

#endif
