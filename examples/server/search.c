// search.c: see search.h. The requests and answers are OpenAI's for embeddings and Jina's for
// reranking, with llama.cpp's variants of both.
#include "server/search.h"

#include "common/embedding.h"
#include "server/answer.h"
#include "server/limits.h"

#include <stdlib.h>

// ---- Reading

static const json *first_item(const search *s) {
    return json_is(s->texts, JSON_ARRAY) ? json_first(s->texts) : s->texts;
}

static const json *next_item(const search *s, const json *item) {
    return item == s->texts ? NULL : json_next(item);
}

// A document may be an object that holds its text.
static const json *text_of(const search *s, const json *item) {
    return s->query && json_is(item, JSON_OBJECT) ? json_get(item, "text") : item;
}

// The texts are in `field`, or else in `other_field`, which asks for a bare list as the answer.
static bool read_texts(search *s, const char *field, const char *other_field, infer_error *error) {
    const bool has_other = !json_field(s->body, field) && json_field(s->body, other_field);
    s->is_bare_list |= has_other;
    s->field = has_other ? other_field : field;
    s->texts = json_field(s->body, s->field);
    const bool is_list = json_is(s->texts, JSON_ARRAY);
    if (is_list ? !s->texts->size : s->query || !json_is(s->texts, JSON_STRING))
        return BAD_REQUEST(error, "%s must be %sa list of one or more strings", s->field,
                           s->query ? "" : "a string, or ");
    for (const json *item = first_item(s); item; item = next_item(s, item), s->n_texts++) {
        if (json_is(text_of(s, item), JSON_STRING)) continue;
        const bool has_ids = json_is(item, JSON_NUMBER) || json_is(json_first(item), JSON_NUMBER);
        return BAD_REQUEST(error, "%s[%d] must be a string%s", s->field, s->n_texts,
                           has_ids    ? "; send the text, and not token ids"
                           : s->query ? ", or have one as its text"
                                      : "");
    }
    return true;
}

static bool read_embeddings(search *s, infer_error *error) {
    const json *format = json_field(s->body, "encoding_format");
    const json *dimensions = json_field(s->body, "dimensions");
    const json *norm = json_field(s->body, "embd_normalize");
    s->width = infer_model_describe(s->service->model)->n_hidden;
    s->is_base64 = json_equals(format, "base64");
    if (format && !s->is_base64 && !json_equals(format, "float"))
        return BAD_REQUEST(error, "encoding_format must be float or base64");
    if (norm && json_natural(norm) != 2)
        return BAD_REQUEST(error, "embd_normalize can only be 2: embeddings have length 1");
    const int64_t n_kept = dimensions ? json_natural(dimensions) : s->width;
    if (n_kept < 1 || n_kept > s->width)
        return BAD_REQUEST(error, "dimensions must be a whole number from 1 to %d", s->width);
    s->n_kept = (int)n_kept;
    return read_texts(s, "input", "content", error);
}

static bool read_ranking(search *s, infer_error *error) {
    const json *top_n = json_field(s->body, "top_n");
    s->width = 1;
    s->query = json_field(s->body, "query");
    if (!json_is(s->query, JSON_STRING)) return BAD_REQUEST(error, "query must be a string");
    if (top_n && json_natural(top_n) < 1)
        return BAD_REQUEST(error, "top_n must be a whole number, 1 or more");
    if (!read_texts(s, "documents", "texts", error)) return false;
    s->n_kept = top_n && json_natural(top_n) < s->n_texts ? (int)json_natural(top_n) : s->n_texts;
    return request_read_bool(s->body, "return_documents", &s->returns_texts, error) &&
           request_read_bool(s->body, "return_text", &s->returns_texts, error);
}

bool search_read(search *s, infer_error *error) {
    return purpose_of(s->service->model) == PURPOSE_RERANK ? read_ranking(s, error)
                                                           : read_embeddings(s, error);
}

// ---- Running

size_t search_bytes(const search *s) {
    enum {
        ADDED_TOKENS = 3,  // such as [CLS] and [SEP]
        TOKEN_COPIES = 4,  // the library's list of tokens grows by doubling
        ITEM_BYTES = 96,   // of the answer, around one result
        ESCAPE_GROWTH = 6, // a byte may come back as \u0001
        ANSWER_COPIES = 2, // it is copied as it is sent
    };
    const size_t n_ctx = (size_t)infer_model_describe(s->service->model)->n_ctx;
    const size_t query_size = s->query ? s->query->size : 0;
    size_t n_tokens = n_ctx, longest = query_size, answer_size = 0;
    for (const json *item = first_item(s); item; item = next_item(s, item)) {
        const size_t size = text_of(s, item)->size, most = query_size + size + ADDED_TOKENS;
        n_tokens += most < n_ctx ? most : n_ctx;
        if (size > longest) longest = size;
        answer_size += ITEM_BYTES + (s->returns_texts ? ESCAPE_GROWTH * size : 0);
        if (s->query) continue;
        const size_t n_kept = (size_t)s->n_kept;
        answer_size += s->is_base64 ? n_kept * 16 / 3 : n_kept * EMBEDDING_NUMBER_BYTES;
    }
    const size_t for_text = 3 * sizeof(infer_bytes) + (size_t)s->width * sizeof(float);
    return (size_t)s->n_texts * for_text + TOKEN_COPIES * n_tokens * sizeof(infer_token) +
           LIMITS_PROMPT_PER_BYTE * longest + ANSWER_COPIES * answer_size;
}

typedef struct watcher {
    connection *client;
    scheduler *scheduler;
} watcher;

static bool is_unwanted(void *user) {
    const watcher *w = user;
    connection_watch(w->client, -1, 0);
    return w->client->is_lost || scheduler_is_stopping(w->scheduler);
}

// The library counts texts from 1, but a client knows them by their index.
static void explain_failure(const search *s, const connection *client, infer_error *error) {
    const int n_ctx = infer_model_describe(s->service->model)->n_ctx;
    if (error->code == INFER_ERROR_CANCELLED)
        failure_set(error, error->code, "%s",
                    client->is_lost ? "the client has gone" : "the server is stopping");
    for (int i = 0; error->code == INFER_ERROR_CONTEXT_FULL && i < s->n_texts; i++) {
        if (s->n_tokens[i] <= n_ctx) continue;
        failure_set(error, error->code, "%s[%d] has %d tokens%s, but the model takes at most %d",
                    s->field, i, s->n_tokens[i], s->query ? " with the query" : "", n_ctx);
        embedding_blame_context(s->service->model, error);
        return;
    }
}

bool search_run(search *s, connection *client, infer_error *error) {
    s->inputs = calloc((size_t)s->n_texts, sizeof *s->inputs);
    s->results = calloc((size_t)s->n_texts, (size_t)s->width * sizeof *s->results);
    s->n_tokens = calloc((size_t)s->n_texts, sizeof *s->n_tokens);
    if (!s->inputs || !s->results || !s->n_tokens) return FAILURE_MEMORY(error);
    infer_bytes *input = s->inputs;
    for (const json *item = first_item(s); item; item = next_item(s, item))
        *input++ = (infer_bytes){text_of(s, item)->text, text_of(s, item)->size};

    watcher w = {client, s->service->scheduler};
    infer_embed_batch batch = {.texts = s->inputs,
                               .n_texts = s->n_texts,
                               .results = s->results,
                               .n_tokens = s->n_tokens,
                               .user = &w,
                               .cancel = is_unwanted};
    if (s->query) batch.query = (infer_bytes){s->query->text, s->query->size};
    if (!scheduler_begin_search(w.scheduler, error)) return false;
    const double start = seconds_now();
    const bool ok = infer_embed(s->service->model, &batch, error);
    for (int i = 0; ok && i < s->n_texts; i++) s->n_all_tokens += (size_t)s->n_tokens[i];
    scheduler_end_search(w.scheduler, s->n_all_tokens, ok ? seconds_now() - start : 0);
    if (!ok) explain_failure(s, client, error);
    return ok;
}

// ---- Answering

// llama.cpp's bare list has room for an embedding of each token, so it holds a list of one.
static void write_embeddings(search *s, buffer *out) {
    for (int i = 0; i < s->n_texts && !out->failed; i++) {
        float *values = s->results + (size_t)i * (size_t)s->width;
        embedding_shorten(values, s->width, s->n_kept);
        json_write_comma(out);
        buffer_format(out, "{\"object\":\"embedding\",\"index\":%d,\"embedding\":%s", i,
                      s->is_bare_list ? "[" : "");
        (s->is_base64 ? embedding_write_base64 : embedding_write)(out, values, s->n_kept);
        buffer_add_string(out, s->is_bare_list ? "]}" : "}");
    }
}

typedef struct ranked {
    float score;
    int index;
} ranked;

// Equal scores keep the order of the documents.
static int compare_ranked(const void *first, const void *second) {
    const ranked *a = first, *b = second;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return a->index - b->index;
}

static void write_document(const search *s, buffer *out, ranked r) {
    json_write_comma(out);
    buffer_format(out, "{\"index\":%d,\"%s\":%.9g", r.index,
                  s->is_bare_list ? "score" : "relevance_score", r.score);
    if (s->returns_texts) {
        buffer_add_string(out, s->is_bare_list ? ",\"text\":" : ",\"document\":{\"text\":");
        json_write_string(out, s->inputs[r.index].data, s->inputs[r.index].size);
        if (!s->is_bare_list) buffer_add_string(out, "}");
    }
    buffer_add_string(out, "}");
}

static void write_ranking(const search *s, buffer *out) {
    ranked *order = calloc((size_t)s->n_texts, sizeof *order);
    out->failed |= !order;
    if (!order) return;
    for (int i = 0; i < s->n_texts; i++) order[i] = (ranked){s->results[i], i};
    qsort(order, (size_t)s->n_texts, sizeof *order, compare_ranked);
    for (int i = 0; i < s->n_kept; i++) write_document(s, out, order[i]);
    free(order);
}

void search_write(search *s, buffer *out) {
    if (!s->is_bare_list) {
        buffer_add_string(out, "{\"object\":\"list\",\"model\":");
        answer_write_text(out, s->service->name);
        buffer_format(out, ",\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu},\"%s\":",
                      s->n_all_tokens, s->n_all_tokens, s->query ? "results" : "data");
    }
    buffer_add_string(out, "[");
    if (s->query)
        write_ranking(s, out);
    else
        write_embeddings(s, out);
    buffer_add_string(out, s->is_bare_list ? "]" : "]}");
}

void search_free(search *s) {
    free(s->inputs);
    free(s->results);
    free(s->n_tokens);
}
