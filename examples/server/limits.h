// limits.h: how much memory a server takes besides its model, and the limits that keep it to that.
#ifndef SERVER_LIMITS_H
#define SERVER_LIMITS_H

#include "common/util.h"

enum { LIMITS_LEAST_CLIENTS = 16, LIMITS_MAX_CLIENTS = 256 };

// The bytes that making a prompt takes for each byte of its text. That is most while a template's
// output is copied, or a huge word is tokenized.
enum { LIMITS_PROMPT_PER_BYTE = 54 };

typedef struct server_limits {
    size_t body_bytes;     // of one request
    size_t request_bytes;  // of all the requests in hand
    size_t template_bytes; // that one rendering may use
    size_t history_bytes;  // of one request's messages, once rewritten
    int n_clients;
    uint64_t total_bytes; // the most that the server takes within these limits
    bool is_cramped; // a request cannot fill the context, or the prompt cache gets next to nothing
} server_limits;

// What the model's budget leaves for the server.
typedef struct server_room {
    uint64_t most;   // if the prompt cache, and a context that was not fixed, give way entirely
    uint64_t unused; // if they do not give way at all
    int n_ctx;       // the longest that the context may be
    bool is_shared;  // other models can use what this one leaves
} server_room;

// Chooses limits that fit the room, or fails if the smallest do not. The model need only be
// planned.
bool limits_choose(server_limits *limits, const infer_model *model, server_room room,
                   infer_error *error);

#endif
