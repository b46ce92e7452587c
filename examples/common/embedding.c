// embedding.c: see embedding.h.
#include "common/embedding.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

model_purpose purpose_of(const infer_model *model) {
    const char *pooling = infer_model_describe(model)->pooling;
    if (strcmp(pooling, "none") == 0) return PURPOSE_GENERATE;
    return strcmp(pooling, "rank") == 0 ? PURPOSE_RERANK : PURPOSE_EMBED;
}

bool model_is_encoder(const infer_model *vocabulary) {
    return strcmp(infer_model_describe(vocabulary)->architecture, "bert") == 0;
}

bool purpose_is_generation(const infer_model *vocabulary) {
    char key[96];
    snprintf(key, sizeof key, "%s.pooling_type", infer_model_describe(vocabulary)->architecture);
    return !model_is_encoder(vocabulary) && infer_model_number(vocabulary, key, 0) <= 0;
}

bool purpose_check_generation(const infer_model *vocabulary, infer_error *error) {
    if (model_is_encoder(vocabulary))
        return FAILURE(error, INFER_ERROR_UNSUPPORTED,
                       "this model makes embeddings or reranks, and cannot generate text; use "
                       "`infer embed`");
    return purpose_is_generation(vocabulary) ||
           FAILURE(error, INFER_ERROR_UNSUPPORTED,
                   "this model makes embeddings or reranks; use `infer embed`, or to generate text "
                   "add --override-kv %s.pooling_type=int:0",
                   infer_model_describe(vocabulary)->architecture);
}

void embedding_blame_context(const infer_model *model, infer_error *error) {
    const infer_model_info *info = infer_model_describe(model);
    if (error->code != INFER_ERROR_CONTEXT_FULL || info->n_ctx >= info->n_ctx_train) return;
    const infer_error cause = *error;
    failure_set(error, cause.code, "%s; -c can raise that to %d", cause.message, info->n_ctx_train);
}

void embedding_shorten(float *values, int n, int n_kept) {
    if (n_kept == n) return;
    double squares = 0;
    for (int i = 0; i < n_kept; i++) squares += (double)values[i] * values[i];
    if (squares == 0) return;
    const double length = sqrt(squares);
    for (int i = 0; i < n_kept; i++) values[i] = (float)(values[i] / length);
}

void embedding_write(buffer *out, const float *values, int n) {
    buffer_add_string(out, "[");
    for (int i = 0; i < n; i++) {
        char number[32];
        snprintf(number, sizeof number, "%s%.9g", i ? "," : "", values[i]);
        buffer_add_string(out, number);
    }
    buffer_add_string(out, "]");
}

// infer runs only on little-endian machines, so the bytes are in order already.
void embedding_write_base64(buffer *out, const float *values, int n) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const uint8_t *bytes = (const uint8_t *)values;
    const size_t size = (size_t)n * sizeof *values;
    buffer_add_string(out, "\"");
    for (size_t at = 0; at < size; at += 3) {
        const size_t n_bytes = size - at < 3 ? size - at : 3;
        uint32_t bits = 0;
        for (size_t i = 0; i < n_bytes; i++) bits |= (uint32_t)bytes[at + i] << (16 - 8 * i);
        char group[] = "====";
        for (size_t i = 0; i <= n_bytes; i++) group[i] = digits[bits >> (18 - 6 * i) & 63];
        buffer_add_string(out, group);
    }
    buffer_add_string(out, "\"");
}
