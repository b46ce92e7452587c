// bind_layer_input.c: describes the per-layer inputs of Gemma 4 E2B and E4B.
#include "model/architecture.h"

static int bind_layer_input_width(binder *b) {
    return bind_int(b, "embedding_length_per_layer_input", 0, NGRAM_MAX_WIDTH, 0);
}

// A token's row holds its inputs to all the layers. The table is up to half of the model, and so
// is read from disk as a table of n-grams: one whose only head hashes a token to itself.
void bind_layer_input_table(binder *b, const architecture *arch, int n_tokens) {
    const int width = arch->layer_inputs ? bind_layer_input_width(b) : 0;
    if (width == 0) return;
    bind_require_keys(b, "attention.shared_kv_layers");
    bind_require(b, width % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "per-layer inputs of %d are not a multiple of %d", width, GROUP);
    ngram_table *t = bind_alloc(b, 1, sizeof *t);
    if (!t) return;
    *t = (ngram_table){.scale = sqrtf((float)width),
                       .size = 2,
                       .heads_per_length = 1,
                       .multipliers = {1, 0},
                       .n_rows = {n_tokens}};
    bind_ngram_rows(b, t, b->net->n_layers * width, n_tokens);
}

void bind_layer_input_projection(binder *b, layer_input *l) {
    const int n_embd = b->net->n_embd, layer = b->layer;
    b->layer = -1; // these tensors belong to the whole model
    const int width = bind_layer_input_width(b);
    l->projection = bind_matrix(b, "per_layer_model_proj", n_embd, b->net->n_layers * width);
    l->projection = bind_scaled(b, l->projection, 1 / sqrtf((float)n_embd));
    l->projection_norm = bind_vector(b, "per_layer_proj_norm.weight", width);
    b->layer = layer;
}

void bind_layer_input_gate(binder *b, layer_input *l) {
    const int n_embd = b->net->n_embd, width = b->net->ngrams->rows->n_in / b->net->n_layers;
    l->index = b->layer;
    l->gate = bind_matrix(b, "inp_gate", n_embd, width);
    l->out = bind_scaled(b, bind_matrix(b, "proj", width, n_embd), sqrtf(0.5F));
    l->out_norm = bind_vector(b, "post_norm.weight", n_embd);
}
