// search.h: a request for embeddings, or for a reranker's order of documents. It runs on its
// client's thread, and takes turns with the others at the model, a batch at a time.
#ifndef SEARCH_H
#define SEARCH_H

#include "server/connection.h"
#include "server/service.h"

// Start one with its service and its body, which must outlive it.
typedef struct search {
    const service *service;
    const json *body;

    const char *field; // that holds the texts
    const json *texts; // a string, or a list
    const json *query; // NULL for embeddings
    int n_texts;
    int width;  // floats in one result
    int n_kept; // floats of an embedding, or documents, that are sent
    bool is_base64, returns_texts;
    bool is_bare_list; // the answer has no object around it, as llama.cpp's own routes have it

    infer_bytes *inputs;
    float *results;
    int *n_tokens;
    size_t n_all_tokens;
} search;

// Reads the body as the service's model needs it.
bool search_read(search *s, infer_error *error);

// The most memory that running the search and sending its answer take.
size_t search_bytes(const search *s);

// Runs the model until it is done, the client has gone or the server stops.
bool search_run(search *s, connection *client, infer_error *error);
void search_write(search *s, buffer *out);
void search_free(search *s);

#endif
