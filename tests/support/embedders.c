#include "embedders.h"

#define QUERY "Where does the rain fall?"

embedder_case *embedder_case_new(const char *name) {
    embedder_case *c = check_alloc(1, sizeof *c);
    infer_error error = {0};
    c->rows =
        model_expect(json_parse_file(disk_join(EMBEDDERS, name, ".json").text, &error), &error);
    c->batch =
        (infer_embed_batch){.texts = c->texts, .results = c->results, .n_tokens = c->n_tokens};
    for (const json *row = json_first(c->rows); row; row = json_next(row)) {
        const json *text = json_get(row, "text");
        c->texts[c->batch.n_texts++] = (infer_bytes){text->text, text->size};
        c->width = (int)json_get(row, "result")->size;
    }
    if (c->width == 1) c->batch.query = (infer_bytes){QUERY, strlen(QUERY)};
    return c;
}

void embedder_case_free(embedder_case *c) {
    json_free(c->rows);
    free(c);
}

// The text's own ids come last but for the one that ends it.
static void check_ids(const infer_model *model, infer_bytes text, const json *ids, int index) {
    infer_token tokens[256];
    const int n = infer_tokenize(model, text.data, text.size, 0, tokens, LENGTH_OF(tokens), NULL);
    int at = n + 1 - (int)ids->size;
    for (const json *id = json_first(ids); id; id = json_next(id), at++) {
        if (at < 0) continue;
        const infer_token token = at < n ? tokens[at] : infer_model_describe(model)->eos;
        CHECK(token == json_natural(id), "token %d of text %d is %d, not %s", at, index, token,
              id->text);
    }
}

void embedder_check(const char *path, const char *name, double tolerance) {
    infer_model *model = model_open(path, (infer_model_options){.n_threads = 1});
    embedder_case *c = embedder_case_new(name);
    infer_error error = {0};
    CHECK(string_ends(name, infer_model_describe(model)->pooling), "%s: its pooling", name);
    CHECK(infer_embed(model, &c->batch, &error), "%s: %s", name, error.message);
    float expected[EMBEDDER_MAX_FLOATS];
    int index = 0;
    size_t n_floats = 0;
    for (const json *row = json_first(c->rows); row; row = json_next(row), index++) {
        const json *ids = json_get(row, "ids");
        CHECK(c->n_tokens[index] == (int)ids->size, "%s: text %d has %d tokens", name, index,
              c->n_tokens[index]);
        check_ids(model, c->texts[index], ids, index);
        for (const json *x = json_first(json_get(row, "result")); x; x = json_next(x))
            expected[n_floats++] = (float)json_number(x, NAN);
    }
    const double nmse = model_nmse(c->results, expected, n_floats);
    CHECK(nmse < tolerance, "%s: NMSE %g", name, nmse);
    embedder_case_free(c);
    infer_model_free(model);
}
