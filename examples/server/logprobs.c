// logprobs.c: see logprobs.h.
#include "server/logprobs.h"

#include "common/logits.h"
#include "common/text.h"
#include "server/answer.h"

#include <math.h>
#include <stdlib.h>

#define LEAST_LOGPROB (-9999.0) // OpenAI's figure for an impossible token; JSON has no infinity

typedef struct scored_token {
    infer_token token;
    float logprob;
} scored_token;

struct logprob_row {
    logprob_row *next;
    size_t offset;       // of its token in the reply, as turn_offset counts
    size_t n_characters; // before its token
    scored_token picked;
    int n_top;
    scored_token top[]; // the likeliest first
};

typedef struct logprob_entry {
    const logprob_row *row;
    reply_event kind;
    size_t position; // of its first byte, among all the reasoning and content
} logprob_entry;

// ---- Memory

// The most JSON that a token takes. A byte takes 4 in the list of bytes, and up to 6 in the string.
static size_t token_json_bytes(const logprobs *l, scored_token scored) {
    enum { KEYS_AND_NUMBERS = 80 };
    size_t size;
    infer_token_text(l->options.model, scored.token, &size);
    return KEYS_AND_NUMBERS + 10 * size;
}

static size_t row_json_bytes(const logprobs *l, const logprob_row *row) {
    size_t bytes = token_json_bytes(l, row->picked);
    for (int i = 0; i < row->n_top; i++) bytes += token_json_bytes(l, row->top[i]);
    return (size_t)l->options.n_copies * bytes;
}

// Clients try again after a 503, which helps only if other requests took the memory.
static bool pay(logprobs *l, size_t bytes, infer_error *error) {
    allowance *a = l->options.allowance;
    if (allowance_try(a, bytes)) {
        l->share += bytes;
        return true;
    }
    if (l->share < a->max_bytes / 2)
        return FAILURE(error, INFER_ERROR_MEMORY,
                       "the server is busy: the requests in hand leave no memory for logprobs");
    return BAD_REQUEST(error, "the logprobs need more than --memory has room for; ask for fewer "
                              "tokens or fewer top_logprobs");
}

void logprobs_note_sent(logprobs *l) {
    const logprob_entry *entries = (const logprob_entry *)l->entries.data;
    for (; l->n_sent < l->n_due; l->n_sent++) {
        const logprob_row *row = entries[l->n_sent].row;
        if (l->n_sent && entries[l->n_sent - 1].row == row) continue;
        size_t bytes = row_json_bytes(l, row);
        l->share -= bytes;
        l->options.allowance->n_bytes -= bytes;
    }
}

void logprobs_free(logprobs *l) {
    while (l->first) {
        logprob_row *row = l->first;
        l->first = row->next;
        free(row);
    }
    buffer_free(&l->entries);
    if (l->share) l->options.allowance->n_bytes -= l->share;
}

// ---- Rows

// Fills the row's top with logits, by insertion. Of two that are equal, the lower id comes first.
static void find_top(logprob_row *row, int n_wanted, const float *logits, int n_vocab) {
    for (infer_token token = 0; n_wanted && token < n_vocab; token++) {
        if (row->n_top == n_wanted && !(logits[token] > row->top[n_wanted - 1].logprob)) continue;
        if (row->n_top < n_wanted) row->n_top++;
        int at = row->n_top - 1;
        for (; at > 0 && logits[token] > row->top[at - 1].logprob; at--)
            row->top[at] = row->top[at - 1];
        row->top[at] = (scored_token){token, logits[token]};
    }
}

static float logprob_of(float logit, double log_sum) {
    return (float)fmax(logit - log_sum, LEAST_LOGPROB);
}

bool logprobs_add(logprobs *l, const float *logits, infer_token picked, infer_error *error) {
    int n_vocab = infer_model_describe(l->options.model)->n_vocab;
    size_t size = sizeof(logprob_row) + (size_t)l->options.n_top * sizeof(scored_token);
    logprob_row *row = calloc(1, size);
    if (!row) return FAILURE_MEMORY(error);
    double log_sum = log_sum_exp(logits, (size_t)n_vocab);
    row->picked = (scored_token){picked, logprob_of(logits[picked], log_sum)};
    find_top(row, l->options.n_top, logits, n_vocab);
    for (int i = 0; i < row->n_top; i++)
        row->top[i].logprob = logprob_of(row->top[i].logprob, log_sum);
    *(l->last ? &l->last->next : &l->first) = row;
    l->last = row;
    return pay(l, size + 2 * sizeof(logprob_entry) + row_json_bytes(l, row), error);
}

// ---- Entries

static size_t count_entries(const logprobs *l) { return l->entries.size / sizeof(logprob_entry); }

static const logprob_entry *entry_at(const logprobs *l, size_t index) {
    return (const logprob_entry *)l->entries.data + index;
}

static void add_entry(logprobs *l, const logprob_row *row, reply_event kind, size_t position) {
    buffer_add(&l->entries, &(logprob_entry){row, kind, position}, sizeof(logprob_entry));
}

// A raw reply has no text for its control tokens.
static size_t count_characters(const infer_model *model, infer_token token) {
    if (infer_token_flags(model, token) & (INFER_TOKEN_STOP | INFER_TOKEN_CONTROL)) return 0;
    size_t size, count = 0;
    const char *text = infer_token_text(model, token, &size);
    for (size_t i = 0; i < size; i++) count += (text[i] & 0xc0) != 0x80;
    return count;
}

void logprobs_take(logprobs *l, size_t offset) {
    logprob_row *row = l->taken = l->taken ? l->taken->next : l->first;
    row->offset = offset;
    row->n_characters = l->n_characters;
    l->n_characters += count_characters(l->options.model, row->picked.token);
    if (l->options.is_raw) add_entry(l, row, REPLY_CONTENT, offset);
}

void logprobs_trace(void *user, reply_event event, size_t offset) {
    logprobs *l = user;
    if (!l->traced) l->traced = l->first;
    while (l->traced != l->taken && l->traced->next->offset <= offset) l->traced = l->traced->next;
    const logprob_entry *last = count_entries(l) ? entry_at(l, count_entries(l) - 1) : NULL;
    if (!last || last->row != l->traced || last->kind != event)
        add_entry(l, l->traced, event, l->n_traced);
    l->n_traced++;
}

void logprobs_hear(logprobs *l, size_t size) {
    l->n_heard = size == SIZE_MAX ? size : l->n_heard + size;
    while (l->n_due < count_entries(l) && entry_at(l, l->n_due)->position < l->n_heard) l->n_due++;
}

// ---- JSON

// A token that is not whole characters is spelled as OpenAI does, such as "bytes:\xe2\x80".
static void write_spelling(buffer *out, const logprobs *l, infer_token token) {
    size_t size;
    const char *text = infer_token_text(l->options.model, token, &size);
    if (utf8_valid_size(text, size) == size) {
        json_write_string(out, text, size);
        return;
    }
    buffer_add_string(out, "\"bytes:");
    for (size_t i = 0; i < size; i++) buffer_format(out, "\\\\x%02x", (unsigned char)text[i]);
    buffer_add_string(out, "\"");
}

static void open_token(buffer *out, const logprobs *l, scored_token scored) {
    size_t size;
    const char *text = infer_token_text(l->options.model, scored.token, &size);
    json_write_comma(out);
    buffer_format(out, "{\"id\":%d,\"token\":", scored.token);
    write_spelling(out, l, scored.token);
    buffer_format(out, ",\"logprob\":%.8g,\"bytes\":", scored.logprob);
    answer_write_bytes(out, text, size);
}

void logprobs_write(buffer *out, const logprobs *l, logprob_span span, reply_event kind) {
    out->failed |= l->entries.failed;
    buffer_add_string(out, "[");
    for (size_t i = span.start; i < span.end; i++) {
        if (entry_at(l, i)->kind != kind) continue;
        const logprob_row *row = entry_at(l, i)->row;
        open_token(out, l, row->picked);
        buffer_add_string(out, ",\"top_logprobs\":[");
        for (int rank = 0; rank < row->n_top; rank++) {
            open_token(out, l, row->top[rank]);
            buffer_add_string(out, "}");
        }
        buffer_add_string(out, "]}");
    }
    buffer_add_string(out, "]");
}

static void write_pair(buffer *out, const logprobs *l, scored_token scored) {
    json_write_comma(out);
    write_spelling(out, l, scored.token);
    buffer_format(out, ":%.8g", scored.logprob);
}

// It has the token that was picked too, however unlikely that was.
static void write_top_object(buffer *out, const logprobs *l, const logprob_row *row) {
    bool has_picked = false;
    buffer_add_string(out, "{");
    for (int rank = 0; rank < row->n_top; rank++) {
        write_pair(out, l, row->top[rank]);
        has_picked |= row->top[rank].token == row->picked.token;
    }
    if (!has_picked) write_pair(out, l, row->picked);
    buffer_add_string(out, "}");
}

void logprobs_write_columns(buffer *out, const logprobs *l, logprob_span span) {
    enum { TOKENS, LOGPROBS, TOPS, OFFSETS, N_COLUMNS };
    static const char *const keys[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    for (int column = 0; column < N_COLUMNS; column++) {
        buffer_format(out, ",\"%s\":[", keys[column]);
        for (size_t i = span.start; i < span.end; i++) {
            const logprob_row *row = entry_at(l, i)->row;
            json_write_comma(out);
            if (column == TOKENS) write_spelling(out, l, row->picked.token);
            if (column == LOGPROBS) buffer_format(out, "%.8g", row->picked.logprob);
            if (column == TOPS) write_top_object(out, l, row);
            if (column == OFFSETS) buffer_format(out, "%zu", row->n_characters);
        }
        buffer_add_string(out, "]");
    }
}
