// answer.h: follows one job, and turns its tokens into a response in the words of an API.
#ifndef ANSWER_H
#define ANSWER_H

#include "chat/turn.h"
#include "server/connection.h"
#include "server/logprobs.h"
#include "server/request.h"
#include "server/scheduler.h"

// Reasoning, content or a call. Parts are in the order that the model wrote them.
typedef struct answer_part {
    reply_event kind; // REPLY_CALL_START for a call
    buffer name;
    buffer text; // of a call, its arguments
    bool is_whole;
    logprob_span logprobs;
} answer_part;

typedef struct answer {
    const struct api *api;
    const service *service;
    const request *request;
    const token_prompt *prompt;
    char id[17]; // random, in hexadecimal
    long long created;

    buffer out;             // the body, or events that are yet to be sent
    buffer parts;           // of answer_part; in a stream, only if the API gives them again
    int n_calls;            // that have started
    int n_blocks, n_events; // for the API's own use,
    reply_event open_block; // as is this

    job_report report; // whose n_generated goes no further than a stop string
    int n_reasoning;   // of those tokens
    turn_end end;
    const json *stop_string;

    logprobs *logprobs;        // NULL unless the request wants them
    logprob_span new_logprobs; // those that have come due, and that the API has yet to write
} answer;

// How an API reads requests and writes answers, which go to answer.out.
typedef struct api {
    bool (*read)(request *r, const service *s, infer_error *error);
    bool (*make_prompt)(token_prompt *p, const request *r, const service *s, infer_error *error);
    bool is_raw; // its replies are not parsed
    void (*write_whole)(answer *a);
    void (*write_refusal)(buffer *out, const refusal *refused);

    bool streams_parts_again;        // whole, after their pieces
    bool streams_overflow;           // its clients notice a full context only as an event
    void (*stream_begin)(answer *a); // may be NULL
    void (*stream_event)(answer *a, reply_event event, const char *text, size_t size);
    void (*stream_idle)(answer *a); // an event that clients count as a sign of life
    void (*stream_progress)(answer *a);
    void (*stream_end)(answer *a);
    void (*stream_failure)(answer *a, const refusal *refused);
} api;

extern const api openai_chat, openai_completion, openai_responses, anthropic_messages;

// These run no model, so write_whole needs only the prompt, and they have no streams.
extern const api llama_tokenize, llama_detokenize, llama_apply_template;

// What they point to must outlive the answer, and may be filled in later.
answer answer_begin(const api *through, const service *s, const request *r, const token_prompt *p);

// A failure is left for the caller to send, unless the client has gone. `keep_alive` is the longest
// silence in a stream, in seconds. Logprobs take their memory from `memory`.
bool answer_give(answer *a, connection *c, double keep_alive, allowance *memory,
                 infer_error *error);

// For the APIs.
const answer_part *answer_part_at(const answer *a, size_t index);     // NULL after the last
void answer_write_timings(answer *a);                                 // llama.cpp's, as a member
void answer_write_progress(answer *a);                                // likewise
void answer_write_text(buffer *out, const char *text);                // any bytes, as a JSON string
void answer_write_bytes(buffer *out, const char *bytes, size_t size); // as a list of numbers
void openai_write_refusal(buffer *out, const refusal *refused);

#endif
