// bind_pooling.c: what embedding models and rerankers have besides layers: their pooling, and the
// two ends of an encoder (BERT).
#include "model/architecture.h"

// A file of an encoder may name no pooling. It then ranks if it has a classifier, and otherwise
// takes the mean, as sentence-transformers does.
void bind_text_pooling(binder *b, const architecture *arch) {
    network *net = b->net;
    const bool has_classifier = bind_find(b, "cls.output") != NULL;
    int pooling_type = bind_int(b, "pooling_type", TEXT_POOLING_NONE, TEXT_POOLING_RANK, 0);
    if (arch->encoder && pooling_type == TEXT_POOLING_NONE)
        pooling_type = has_classifier ? TEXT_POOLING_RANK : TEXT_POOLING_MEAN;
    net->pooling = (text_pooling)pooling_type;
    net->is_encoder = arch->encoder;
    if (net->pooling == TEXT_POOLING_NONE) return;
    bind_require(b, arch->encoder || net->pooling != TEXT_POOLING_RANK, INFER_ERROR_UNSUPPORTED,
                 "a %s reranker is not supported; a bert one is", arch->name);
    bind_require(b, bind_int(b, "attention.causal", 0, 1, !arch->encoder) != arch->encoder,
                 INFER_ERROR_UNSUPPORTED, "%s with %s attention is not supported", arch->name,
                 arch->encoder ? "causal" : "bidirectional");
}

layer_norm bind_layer_norm(binder *b, const char *stem) {
    const int n_embd = b->net->n_embd;
    const weight *scales = bind_vector(b, bind_name("%s.weight", stem).letters, n_embd);
    return (layer_norm){scales, bind_vector(b, bind_name("%s.bias", stem).letters, n_embd)};
}

static const weight *bind_lookup_table(binder *b, const char *name, int n_rows) {
    const weight *table = bind_matrix(b, name, b->net->n_embd, n_rows);
    if (!table) return NULL;
    bind_require(b, !table->bias && !table->scales, INFER_ERROR_UNSUPPORTED,
                 "tensor %s.weight may not have a bias or a scale", name);
    b->net->weights[table->id].role = WEIGHT_TABLE;
    return table;
}

// DistilBERT has no token types, and its files count one.
void bind_encoder_embedding(binder *b, residual_block *embedding) {
    network *net = b->net;
    int n_types = 2;
    if (b->failed || !gguf_get_int(b->gguf, "tokenizer.ggml.token_type_count", 1, NETWORK_MAX_VOCAB,
                                   &n_types, b->err)) {
        b->failed = true;
        return;
    }
    net->weights[embedding->vocabulary->id].role = WEIGHT_TABLE;
    net->encoder.positions = bind_lookup_table(b, "position_embd", net->n_ctx_train);
    if (n_types > 1 || bind_find(b, "token_types"))
        net->encoder.token_types = bind_lookup_table(b, "token_types", n_types);
    bind_require(b, n_types > 1 || net->pooling != TEXT_POOLING_RANK, INFER_ERROR_UNSUPPORTED,
                 "a reranker without token types, such as DistilBERT or RoBERTa, is not supported");
    embedding->sum_norm = bind_layer_norm(b, "token_embd_norm");
}

void bind_encoder_head(binder *b) {
    network *net = b->net;
    network_add(b, BLOCK_LM_HEAD, NULL);
    const bool ranks = net->pooling == TEXT_POOLING_RANK;
    const bool has_classifier = bind_find(b, "cls.output") != NULL;
    bind_require(b, ranks == has_classifier, INFER_ERROR_FORMAT, "%s",
                 ranks ? "tensor cls.output.weight is missing: the pooling is rank, but a model "
                         "without a classifier can only make embeddings"
                       : "this model is a reranker, so its pooling can only be rank");
    if (!ranks) return;
    bind_require(b, bind_find(b, "cls"), INFER_ERROR_FORMAT,
                 "tensor cls.weight is missing: llama.cpp's converter drops a reranker's pooler, "
                 "which changes its scores; make the file with infer convert");
    net->encoder.pooler = bind_matrix(b, "cls", net->n_embd, net->n_embd);
    net->encoder.classifier = bind_matrix(b, "cls.output", net->n_embd, 1);
    const weight *const both[] = {net->encoder.pooler, net->encoder.classifier};
    bind_require_biases(b, both, 2, true);
}
