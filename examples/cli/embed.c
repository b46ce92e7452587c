// embed.c: the embed command: one embedding, or one reranker's score, for each line of text.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "common/embedding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A long file is evaluated this many texts at a time, which bounds the memory of the results.
enum { SLICE_TEXTS = 4096 };

typedef struct embedder {
    const cli_options *options;
    infer_model *model;
    const infer_bytes *texts;
    int n_texts;
    int width;      // floats in one result
    float *results; // of one slice, as is the next
    int *n_tokens;
    int first; // of the slice in hand
} embedder;

// ---- Input

static bool check_purpose(const cli_options *options, infer_error *error) {
    infer_model *vocabulary = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    const bool ok = vocabulary && (options->pooling || !purpose_is_generation(vocabulary) ||
                                   FAILURE(error, INFER_ERROR_UNSUPPORTED,
                                           "this model generates text, and makes no embeddings; "
                                           "use an embedding model, or name a --pooling"));
    infer_model_free(vocabulary);
    return ok;
}

static bool check_argument(const char *flag, const char *text, infer_error *error) {
    return !text || utf8_valid_size(text, strlen(text)) == strlen(text) ||
           BAD_REQUEST(error, "the text of %s is not UTF-8", flag);
}

// Fills `texts` with infer_bytes. An empty line is a text too, so the lines of the output match
// those of the input.
static bool read_texts(buffer *texts, buffer *file, const cli_options *options,
                       infer_error *error) {
    for (int i = 0; i < options->texts.count; i++) {
        const infer_bytes whole = {options->texts.values[i], strlen(options->texts.values[i])};
        if (!check_argument("-p", options->texts.values[i], error)) return false;
        buffer_add(texts, &whole, sizeof whole);
    }
    if (!options->texts.count &&
        !input_read(file, options->text_files.values[0], TEXT_PROSE, error))
        return false;
    for (size_t at = 0; at < file->size;) {
        const infer_bytes line = {file->data + at, strcspn(file->data + at, "\n")};
        buffer_add(texts, &line, sizeof line);
        at += line.size + 1;
    }
    if (texts->failed) return FAILURE_MEMORY(error);
    return texts->size ||
           BAD_REQUEST(error, "there is no text; give one with -p TEXT, or one to a line with -f "
                              "FILE or on stdin");
}

static bool check_flags(const embedder *e, infer_error *error) {
    const cli_options *o = e->options;
    if (purpose_of(e->model) == PURPOSE_RERANK)
        return o->query ||
               BAD_REQUEST(error, "this model is a reranker; give it a query with --query TEXT");
    if (o->query)
        return BAD_REQUEST(error, "--query is for a reranker, and this model makes embeddings");
    return o->n_dimensions <= e->width ||
           BAD_REQUEST(error, "--dimensions is %d, but the model's embeddings have %d",
                       o->n_dimensions, e->width);
}

// ---- Slices

static int slice_size(const embedder *e) {
    return e->n_texts - e->first < SLICE_TEXTS ? e->n_texts - e->first : SLICE_TEXTS;
}

static void report_texts(void *user, uint64_t done, uint64_t total) {
    const embedder *e = user;
    const uint64_t n_done = total ? (uint64_t)slice_size(e) * done / total : 0;
    progress_follow("reading", "texts", (uint64_t)e->first + n_done, (uint64_t)e->n_texts);
}

// The library counts texts from the start of the slice.
static void name_line(const embedder *e, infer_error *error) {
    const int n_ctx = infer_model_describe(e->model)->n_ctx;
    char place[48];
    snprintf(place, sizeof place, "counting from line %d", e->first + 1);
    if (e->first) failure_prefix(error, place);
    if (error->code != INFER_ERROR_CONTEXT_FULL || e->options->texts.count) return;
    for (int i = 0; i < slice_size(e); i++) {
        if (e->n_tokens[i] <= n_ctx) continue;
        failure_set(error, error->code, "line %d has %d tokens%s, but the model takes at most %d",
                    e->first + i + 1, e->n_tokens[i], e->options->query ? " with the query" : "",
                    n_ctx);
        return;
    }
}

static bool cancel_at_once(void *user) {
    (void)user;
    return true;
}

// The library checks all the texts before it first asks whether to cancel.
static bool run_slice(embedder *e, bool only_checks, infer_error *error) {
    const char *query = e->options->query;
    const infer_embed_batch batch = {
        .texts = e->texts + e->first,
        .n_texts = slice_size(e),
        .query = {query, query ? strlen(query) : 0},
        .results = e->results,
        .n_tokens = e->n_tokens,
        .user = e,
        .progress = only_checks ? NULL : report_texts,
        .cancel = only_checks ? cancel_at_once : NULL,
    };
    if (infer_embed(e->model, &batch, error) || error->code == INFER_ERROR_CANCELLED) return true;
    name_line(e, error);
    embedding_blame_context(e->model, error);
    return false;
}

static bool print_slice(const embedder *e, infer_error *error) {
    const int n_kept = e->options->n_dimensions ? e->options->n_dimensions : e->width;
    for (int i = 0; i < slice_size(e); i++) {
        float *result = e->results + (size_t)i * (size_t)e->width;
        buffer line = {0};
        embedding_shorten(result, e->width, n_kept);
        if (e->options->query)
            buffer_format(&line, "%.9g", *result);
        else
            embedding_write(&line, result, n_kept);
        const bool failed = line.failed;
        if (!failed) puts(line.data);
        buffer_free(&line);
        if (failed) return FAILURE_MEMORY(error);
    }
    return flush_results(error);
}

// Every slice is checked first, so a text that is too long shows at once and nothing is printed.
static bool run_slices(embedder *e, infer_error *error) {
    for (e->first = 0; e->n_texts > SLICE_TEXTS && e->first < e->n_texts; e->first += SLICE_TEXTS)
        if (!run_slice(e, true, error)) return false;
    double seconds = 0, n_tokens = 0;
    for (e->first = 0; e->first < e->n_texts; e->first += SLICE_TEXTS) {
        const double start = seconds_now();
        const bool ok = run_slice(e, false, error);
        seconds += seconds_now() - start;
        progress_end();
        if (!ok || !print_slice(e, error)) return false;
        for (int i = 0; i < slice_size(e); i++) n_tokens += e->n_tokens[i];
    }
    note("%d text%s, %.0f tokens, %.1f texts/s", e->n_texts, e->n_texts == 1 ? "" : "s", n_tokens,
         e->n_texts / seconds);
    return true;
}

static bool embed_texts(const cli_options *options, const buffer *texts, infer_error *error) {
    embedder e = {.options = options,
                  .model = load_model(options, INFER_LOAD_ALL, 0, error),
                  .texts = (const infer_bytes *)texts->data,
                  .n_texts = (int)(texts->size / sizeof(infer_bytes))};
    if (!e.model) return false;
    e.width = purpose_of(e.model) == PURPOSE_RERANK ? 1 : infer_model_describe(e.model)->n_hidden;
    e.results = calloc((size_t)slice_size(&e) * (size_t)e.width, sizeof *e.results);
    e.n_tokens = calloc((size_t)slice_size(&e), sizeof *e.n_tokens);
    const bool ok = ((e.results && e.n_tokens) || FAILURE_MEMORY(error)) &&
                    check_flags(&e, error) && run_slices(&e, error);
    free(e.results);
    free(e.n_tokens);
    infer_model_free(e.model);
    return ok;
}

bool command_embed(const cli_options *options, infer_error *error) {
    buffer file = {0}, texts = {0};
    const bool ok = check_argument("--query", options->query, error) &&
                    check_purpose(options, error) && read_texts(&texts, &file, options, error) &&
                    embed_texts(options, &texts, error);
    buffer_free(&texts);
    buffer_free(&file);
    return ok;
}
