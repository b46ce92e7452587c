// limits.c: see limits.h. Every limit is in proportion to the one on a body's size.
#include "server/limits.h"

#include "chat/grammar/grammar.h"
#include "chat/prompt/history.h"
#include "common/embedding.h"
#include "platform/platform.h"
#include "server/http_reader.h"
#include "server/service.h"

#include <string.h>

enum {
    LEAST_BODY = 128 << 10,
    LEAST_HISTORY = 1 << 20,
    BODY_PER_TOKEN = 8, // bytes of a request that fills the context, with room to spare

    PROGRAM_BYTES = 5 << 20,  // the code and the stacks that it has not touched yet
    GRAMMAR_BYTES = 13 << 20, // the largest automaton
    CLIENT_BYTES = 256 << 10, // the part of its thread's stack that is used

    // These are bytes for each byte of the largest body.
    REQUESTS_PER_BYTE = 16,
    TEMPLATE_PER_BYTE = PROMPT_MAX_MEMORY / HTTP_MAX_BODY,
    HISTORY_PER_BYTE = HISTORY_MAX_BYTES / HTTP_MAX_BODY,
};

static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

// One long and one short prompt are made at a time. Requests for embeddings or scores are all
// tokenized at once, each within its own share.
static server_limits limits_for_body(const infer_model *model, size_t body_bytes,
                                     uint64_t fixed_bytes) {
    size_t n_clients = body_bytes / (HTTP_MAX_BODY / LIMITS_MAX_CLIENTS);
    server_limits l = {.body_bytes = body_bytes,
                       .request_bytes = REQUESTS_PER_BYTE * body_bytes,
                       .template_bytes = TEMPLATE_PER_BYTE * body_bytes,
                       .history_bytes = larger(HISTORY_PER_BYTE * body_bytes, LEAST_HISTORY),
                       .n_clients = (int)larger(n_clients, LIMITS_LEAST_CLIENTS)};
    if (purpose_of(model) != PURPOSE_GENERATE)
        l.request_bytes += LIMITS_PROMPT_PER_BYTE * body_bytes;
    // The messages are there as text, as the one in hand and in their parsed form.
    uint64_t making = (uint64_t)LIMITS_PROMPT_PER_BYTE * body_bytes + 3 * (uint64_t)l.history_bytes;
    l.total_bytes = fixed_bytes + l.request_bytes + making + making / PROMPT_SHORT_SHARE +
                    (uint64_t)l.n_clients * CLIENT_BYTES;
    return l;
}

// A job that runs has a sampler, a grammar at work, and its reply as tokens and as text. The
// scheduler has one copy of the logits. An embedding model has no jobs, but may hold the hidden
// states of a batch's or a text's tokens to pool them. Of what the process has so far, a Vulkan
// driver's libraries can be 50 MiB.
static bool measure_fixed(uint64_t *bytes, const infer_model *model, int n_ctx,
                          infer_error *error) {
    const infer_model_info *info = infer_model_describe(model);
    if (purpose_of(model) != PURPOSE_GENERATE) {
        uint64_t n_rows = larger((uint64_t)info->n_batch, (uint64_t)n_ctx);
        if (strcmp(info->pooling, "last") == 0) n_rows = (uint64_t)info->n_batch;
        *bytes = platform_resident_bytes() + PROGRAM_BYTES +
                 sizeof(float) * (n_rows * (uint64_t)info->n_hidden + (uint64_t)info->n_vocab);
        return true;
    }
    grammar_vocabulary *vocabulary = grammar_vocabulary_new(model, NULL, error);
    if (!vocabulary) return false;
    uint64_t job = GRAMMAR_BYTES + 72 * (uint64_t)n_ctx + 16 * (uint64_t)info->n_vocab;
    *bytes = platform_resident_bytes() + PROGRAM_BYTES + grammar_vocabulary_bytes(vocabulary) +
             (uint64_t)info->n_sessions * job + sizeof(float) * (uint64_t)info->n_vocab;
    grammar_vocabulary_free(vocabulary);
    return true;
}

// Requests get what is unused, or a quarter of the room, or enough for one that fills the context:
// whichever is most. Of a room that is shared they get 1/32, or enough for that one.
bool limits_choose(server_limits *limits, const infer_model *model, server_room room,
                   infer_error *error) {
    uint64_t fixed;
    if (!measure_fixed(&fixed, model, room.n_ctx, error)) return false;
    *limits = limits_for_body(model, LEAST_BODY, fixed);
    if (limits->total_bytes > room.most)
        return FAILURE(error, INFER_ERROR_MEMORY,
                       "the model leaves %.1f MiB of the memory, and serving it needs %.1f MiB; "
                       "raise --memory, or lower -c or -np",
                       (double)room.most / (1 << 20), (double)limits->total_bytes / (1 << 20));
    uint64_t needed = (uint64_t)BODY_PER_TOKEN * (uint64_t)room.n_ctx;
    uint64_t share = larger(room.unused, fixed + (room.most - fixed) / 4);
    if (room.is_shared) share = fixed + (room.most - fixed) / 32;
    for (size_t body = LEAST_BODY; body <= HTTP_MAX_BODY; body += LEAST_BODY) {
        server_limits next = limits_for_body(model, body, fixed);
        bool is_needed = limits->body_bytes < needed;
        if (next.total_bytes > (is_needed ? room.most : share)) break;
        *limits = next;
    }
    limits->is_cramped = (limits->body_bytes < needed && limits->body_bytes < HTTP_MAX_BODY) ||
                         limits->total_bytes > larger(room.unused, room.most / 4 * 3);
    return true;
}
