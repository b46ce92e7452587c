// bind_sparse.c: describes the indexers of sparse attention, and the caches of pooled keys.
#include "model/architecture.h"

// A stored page of the KV cache must hold whole runs.
static pooling bind_pooling(binder *b, int ratio) {
    bind_require(b, ratio > 1 && POOLING_MAX_RATIO % ratio == 0, INFER_ERROR_UNSUPPORTED,
                 "keys can be pooled in powers of two from 2 to %d, not in runs of %d",
                 POOLING_MAX_RATIO, ratio);
    return (pooling){.ratio = b->failed ? 2 : ratio, .state_slot = bind_history_slot(b)};
}

// Sets how many runs the indexer selects. Its key counts positions.
static void bind_selection(binder *b, attention *a, int run) {
    const int n = bind_int(b, "attention.indexer.top_k", run, NETWORK_MAX_SELECTED, BIND_REQUIRED);
    bind_require(b, n % run == 0, INFER_ERROR_FORMAT,
                 "attention.indexer.top_k is %d, which is not whole runs of %d", n, run);
    a->n_selected = n / run;
    a->selected_run = run;
    bind_require(b, !b->net->n_selected || b->net->n_selected == a->n_selected,
                 INFER_ERROR_UNSUPPORTED,
                 "the layers' indexers choose different numbers of positions");
    b->net->n_selected = a->n_selected;
}

// Gives a block an indexer that has its shape but no weights. Returns NULL on failure.
static attention *bind_new_indexer(binder *b, attention *a, bool is_pooled) {
    attention *indexer = bind_alloc(b, 1, sizeof *indexer);
    if (!indexer) return NULL;
    *indexer = (attention){.n_kv_heads = 1,
                           .rope = a->rope,
                           .score_scale = 1,
                           .key_format = a->key_format,
                           .value_format = a->key_format,
                           .state_slot = bind_state_slot(b)};
    indexer->n_heads =
        bind_int(b, "attention.indexer.head_count", 1, INDEXER_MAX_HEADS, BIND_REQUIRED);
    indexer->head_dim =
        bind_int(b, "attention.indexer.key_length", max_int(2 * a->rope->n_pairs, 1),
                 NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    bind_require(b,
                 !is_pooled || (indexer->head_dim | a->head_dim | a->value_head_dim) % GROUP == 0,
                 INFER_ERROR_UNSUPPORTED, "pooled keys need heads that are multiples of %d", GROUP);
    a->indexer = indexer;
    return indexer;
}

static void bind_latent_queries(binder *b, attention *indexer, int q_rank) {
    indexer->q = bind_matrix(b, "indexer.attn_q_b", q_rank, indexer->n_heads * indexer->head_dim);
}

// GLM 5.2 files may lack the key that says which layers have their own indexer: the first three,
// and then every fourth of the 78. In GLM 5.1 every layer has one. As in llama.cpp, the context
// length tells the two apart.
static bool bind_has_indexer(binder *b, const architecture *arch) {
    const bool is_usual = arch->pooled_index || b->net->n_ctx_train < 1 << 20 || b->layer < 2 ||
                          (b->layer % 4 == 2 && b->layer < 78);
    return bind_int(b, "attention.indexer.types", 0, 1, is_usual);
}

void bind_latent_indexer(binder *b, attention *a, const architecture *arch, int q_rank) {
    const int n_embd = b->net->n_embd;
    const bool is_first = b->net->n_selected == 0;
    int run = 1;
    if (arch->pooled_index) {
        run = bind_int(b, "attention.indexer.kpool", 1, POOLING_MAX_RATIO, BIND_REQUIRED);
        bind_int(b, "attention.indexer.kpool_select_tail", 1, 1, 1);
    }
    bind_selection(b, a, run);
    if (!bind_has_indexer(b, arch)) {
        bind_require(b, !is_first, INFER_ERROR_FORMAT,
                     "attention.indexer.types gives the first layer no indexer");
        b->net->shares_selections = true;
        bind_ignore(b, "indexer");
        return;
    }
    attention *indexer = bind_new_indexer(b, a, arch->pooled_index);
    if (!indexer) return;
    const int size = indexer->head_dim;
    bind_latent_queries(b, indexer, q_rank);
    indexer->k = bind_matrix(b, "indexer.attn_k", n_embd, size);
    indexer->gate = bind_matrix(b, "indexer.proj", n_embd, indexer->n_heads);
    const weight *norm = bind_vector(b, "indexer.k_norm.weight", size);
    const weight *norm_bias = bind_vector(b, "indexer.k_norm.bias", size);
    if (!arch->pooled_index) {
        indexer->k_norm = norm;
        indexer->k_norm_bias = norm_bias;
        return;
    }
    pooling *p = &indexer->pooling;
    *p = bind_pooling(b, run);
    p->norm = norm;
    p->norm_bias = norm_bias;
    p->gate = bind_matrix(b, "indexer_compressor_gate", n_embd, size);
    p->gate_bias = bind_table(b, "indexer_compressor_ape", size, run, 0, run);
}

void bind_grouped_indexer(binder *b, attention *a) {
    const int n_embd = b->net->n_embd;
    const int run = bind_int(b, "attention.compress_ratios", 1, POOLING_MAX_RATIO, BIND_REQUIRED);
    bind_selection(b, a, run);
    attention *indexer = bind_new_indexer(b, a, true);
    if (!indexer) return;
    indexer->pooling = bind_pooling(b, run);
    indexer->q = bind_matrix(b, "indexer.q_proj", n_embd, indexer->n_heads * indexer->head_dim);
    indexer->k = bind_matrix(b, "indexer.k_proj", n_embd, indexer->head_dim);
    indexer->q_norm = bind_vector(b, "indexer.q_norm.weight", indexer->head_dim);
    indexer->k_norm = bind_vector(b, "indexer.k_norm.weight", indexer->head_dim);
}

// DeepSeek V4's runs of this length overlap, and have an indexer.
enum { BIND_INDEXED_RATIO = 4 };

// Binds the tensors PREFIX_compressor_*, which make the keys of a compressed cache.
static void bind_compressor(binder *b, attention *cache, const char *prefix, int ratio) {
    pooling *p = &cache->pooling;
    *p = bind_pooling(b, ratio);
    p->overlaps = ratio == BIND_INDEXED_RATIO;
    const int n_embd = b->net->n_embd, width = (p->overlaps ? 2 : 1) * cache->head_dim;
    cache->k = bind_matrix(b, bind_name("%s_compressor_kv", prefix).letters, n_embd, width);
    p->gate = bind_matrix(b, bind_name("%s_compressor_gate", prefix).letters, n_embd, width);
    p->gate_bias =
        bind_table(b, bind_name("%s_compressor_ape", prefix).letters, width, ratio, 0, ratio);
    cache->k_norm =
        bind_vector(b, bind_name("%s_compressor_norm.weight", prefix).letters, cache->head_dim);
    cache->first_rotated = cache->head_dim - 2 * cache->rope->n_pairs;
}

void bind_compressed_cache(binder *b, attention *a, int ratio, int q_rank) {
    a->compressed = bind_alloc(b, 1, sizeof *a->compressed);
    if (!a->compressed) return;
    *a->compressed = (attention){.n_kv_heads = 1,
                                 .head_dim = a->head_dim,
                                 .value_head_dim = a->head_dim,
                                 .rope = a->rope,
                                 .key_format = a->key_format,
                                 .value_format = a->key_format,
                                 .state_slot = bind_state_slot(b),
                                 .is_latent = true};
    bind_compressor(b, a->compressed, "attn", ratio);
    if (ratio != BIND_INDEXED_RATIO) return;
    bind_selection(b, a, 1);
    attention *indexer = bind_new_indexer(b, a, true);
    if (!indexer) return;
    bind_latent_queries(b, indexer, q_rank);
    indexer->gate = bind_matrix(b, "indexer.proj", b->net->n_embd, indexer->n_heads);
    bind_compressor(b, indexer, "indexer", ratio);
}
