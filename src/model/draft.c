// draft.c: loads a drafter for speculative decoding: an MTP layer, a DFlash model or a small model.
// The blocks of the first two are the embedding, the context, the join (in MTP only), the layers
// and the LM head. They borrow the target's embedding and LM head where their own file has none.
#include "model/architecture.h"

enum { DRAFT_LAST_TOKENS = 512 }; // where vocabularies keep their control tokens
enum { DRAFT_LEAST_VOCABULARY = 32768 };

static bool draft_has_mtp_layer(const gguf *g, int layer) {
    char name[48];
    snprintf(name, sizeof name, "blk.%d.nextn.eh_proj.weight", layer);
    return gguf_find_tensor(g, name) != NULL;
}

static bool draft_has_first_layer(const gguf *g) {
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++)
        if (t->name.size > 6 && memcmp(t->name.data, "blk.0.", 6) == 0) return true;
    return false;
}

draft_kind network_find_draft(const gguf *g, const network *target, draft_kind wanted) {
    const char *name = "";
    gguf_get_string(g, "general.architecture", &name, NULL);
    if (strcmp(name, "dflash") == 0) return DRAFT_DFLASH;
    if (g != target->gguf && !draft_has_first_layer(g)) return DRAFT_MTP;
    if (g != target->gguf && wanted != DRAFT_MTP) return DRAFT_MODEL;
    return draft_has_mtp_layer(g, target->n_layers) ? DRAFT_MTP : DRAFT_NONE;
}

// A view of a matrix that has a row for each of `n_tokens`, and may be padded with further rows.
static const weight *draft_bind_token_rows(binder *b, const char *name, int n_in, int n_tokens,
                                           row_view rows, int n_out) {
    const gguf_tensor *t = bind_find(b, name);
    const int n_rows = max_int(t ? (int)min_u64(t->dims[1], NETWORK_MAX_VOCAB) : 0, n_tokens);
    return bind_rows(b, name, n_in, n_rows, 1, rows, n_out);
}

// The LM head is most of a drafter's cost, and tokens are numbered roughly by frequency. So only
// the first `n_wanted` rows are kept, and the last few, where the control tokens are.
static const weight *draft_bind_lm_head(binder *b, const char *name, int n_all, int n_wanted) {
    draft_parts *d = &b->net->draft;
    int n = n_wanted ? n_wanted : max_int(n_all / 4, DRAFT_LEAST_VOCABULARY);
    int n_last = min_int(n, DRAFT_LAST_TOKENS);
    bool is_whole = n < 0 || n >= n_all - n_last;
    d->n_first_tokens = is_whole ? n_all : n;
    d->n_skipped = is_whole ? 0 : n_all - n - n_last;
    b->net->n_vocab = n_all - d->n_skipped;
    row_view rows = {0, d->n_first_tokens, d->n_first_tokens + d->n_skipped};
    return draft_bind_token_rows(b, name, b->net->n_embd, n_all, rows, b->net->n_vocab);
}

static const weight *draft_borrow_lm_head(binder *b, const network *target, int n_wanted) {
    binder lender = *b;
    lender.gguf = target->gguf;
    lender.tensor_used = bind_alloc(b, (size_t)lender.gguf->n_tensors, sizeof(bool));
    if (!lender.tensor_used) return NULL;
    const char *name = bind_find(&lender, "output") ? "output" : "token_embd";
    const weight *lm_head = draft_bind_lm_head(&lender, name, target->n_vocab, n_wanted);
    b->failed = lender.failed;
    return lm_head;
}

// Returns the size of the vocabulary. A drafter that uses the target's embedding gets no table.
static int draft_add_embedding(binder *b, const network *target) {
    residual_block *embedding = network_add(b, BLOCK_EMBEDDING, NULL);
    draft_kind kind = b->net->draft.kind;
    const gguf_tensor *table = bind_find(b, "token_embd");
    if (kind == DRAFT_MTP || (kind == DRAFT_DFLASH && !table)) return target->n_vocab;
    int n = table && kind == DRAFT_MODEL ? (int)min_u64(table->dims[1], NETWORK_MAX_VOCAB)
                                         : target->n_vocab;
    embedding->vocabulary = bind_matrix(b, "token_embd", b->net->n_embd, n);
    if (embedding->vocabulary) b->net->weights[embedding->vocabulary->id].role = WEIGHT_TABLE;
    return n;
}

static void draft_add_mtp(binder *b, const architecture *arch, const network *target, int n_vocab) {
    network *net = b->net;
    draft_parts *d = &net->draft;
    architecture dense = *arch;
    dense.indexed = false; // an MTP layer attends to all positions
    bind_require(b, net->n_layers == target->n_layers, INFER_ERROR_ARGUMENT,
                 "it is the MTP head of a model of %d layers, not of %d", net->n_layers,
                 target->n_layers);
    bind_require(b,
                 net->residual == target->residual && net->residual != RESIDUAL_DEPTH &&
                     (net->residual == RESIDUAL_GATED || arch->mixed_head) ==
                         network_weighs_last_streams(target),
                 INFER_ERROR_UNSUPPORTED, "MTP heads of %s cannot draft for this model",
                 arch->name);
    if (!network_weighs_last_streams(target)) { // GLM's MTP layer has a plain residual
        net->residual = RESIDUAL_PLAIN;
        net->n_streams = 0;
    }
    b->layer = net->n_layers;
    if (arch->compressed) bind_int(b, "attention.compress_ratios", 0, 0, BIND_REQUIRED);
    network_add(b, BLOCK_CONTEXT, NULL);
    d->n_features = max_int(net->n_streams, 1) * net->n_embd;
    d->projection = bind_matrix(b, "nextn.eh_proj", 2 * net->n_embd, net->n_embd);
    d->token_norm = bind_vector(b, "nextn.enorm.weight", net->n_embd);
    d->reads_last_norm = net->n_streams == 0;
    // Gated streams have a norm each, and others share one.
    const int n_normed = net->residual == RESIDUAL_GATED ? d->n_features : net->n_embd;
    for (int i = 0, at = 0; at < d->n_features; i++, at += net->n_embd)
        d->feature_norms[i] =
            at < n_normed ? bind_vector_part(b, "nextn.hnorm.weight", n_normed, at, net->n_embd)
                          : d->feature_norms[0];
    network_add(b, BLOCK_JOIN, NULL);
    network_add_layer(b, &dense, false);
    // DeepSeek's MTP files, and older ones of Qwen's, name the last connection as a model's own.
    if (!draft_has_first_layer(b->gguf) && !bind_find(b, "nextn.hc_head_norm")) b->layer = -1;
    network_connect(b, arch, BEFORE_LM_HEAD);
    b->layer = net->n_layers;
    residual_block *lm_head = network_add_lm_head(b, "nextn.shared_head_norm.weight");
    if (bind_find(b, "nextn.shared_head_head"))
        lm_head->vocabulary =
            draft_bind_lm_head(b, "nextn.shared_head_head", target->n_vocab, n_vocab);
    b->layer = -1;
    if (!lm_head->vocabulary) lm_head->vocabulary = draft_borrow_lm_head(b, target, n_vocab);
}

// Under attention over depth, a tap at the very end is the LM head's normed input.
static void draft_bind_taps(binder *b, network_draft_inputs *t, const network *target) {
    const int n_visits = network_count_visits(target, target->n_blocks);
    const char *key = target->residual == RESIDUAL_DEPTH ? "target_visits" : "target_layers";
    const gguf_value *taps = bind_key(b, key);
    bind_require(b, taps && taps->count >= 1 && taps->count <= NETWORK_MAX_TAPS, INFER_ERROR_FORMAT,
                 "dflash.%s must name from 1 to %d layers", key, NETWORK_MAX_TAPS);
    int last = -1;
    for (b->layer = 0; taps && !b->failed && b->layer < (int)taps->count; b->layer++) {
        last = bind_int(b, key, last + 1, n_visits, BIND_REQUIRED);
        t->taps[t->n_taps++] = (uint16_t)last;
    }
    b->layer = -1;
    b->net->draft.reads_last_norm = target->residual == RESIDUAL_DEPTH && last == n_visits;
}

// The file does not say how gated streams become one feature. DFlash 2 takes their mean, as we do,
// but a plain DFlash model may have been trained on a gated mix.
static void draft_check_gated_taps(binder *b, const network_draft_inputs *t,
                                   const network *target) {
    bind_require(b, bind_key(b, "selector_rank"), INFER_ERROR_UNSUPPORTED,
                 "of the DFlash models for qwen4exp, only DFlash 2 is supported");
    for (int i = 0; i < t->n_taps && !b->failed; i++) {
        const residual_block *first = &target->blocks[network_layer_start(target, t->taps[i])];
        bind_require(b, first->kind != BLOCK_CONNECTION || !first->connection.ngrams.key,
                     INFER_ERROR_UNSUPPORTED, "it reads layer %d, which takes in n-grams",
                     t->taps[i]);
    }
}

static void draft_add_context(binder *b, network_draft_inputs *t, const network *target) {
    network *net = b->net;
    draft_parts *d = &net->draft;
    network_add(b, BLOCK_CONTEXT, NULL);
    draft_bind_taps(b, t, target);
    if (target->residual == RESIDUAL_GATED) draft_check_gated_taps(b, t, target);
    d->n_features = t->n_taps * net->n_embd;
    d->projection = bind_matrix(b, "fc", d->n_features, net->n_embd);
    d->feature_norms[0] = bind_vector(b, "enc.output_norm.weight", net->n_embd);
    d->n_most = min_int(bind_int(b, "block_size", 2, INT_MAX, 16) - 1, INFER_MAX_DRAFT);
    d->mask = -1;
    if (!b->failed)
        b->failed = !gguf_get_int(b->gguf, "tokenizer.ggml.mask_token_id", 0, target->n_vocab - 1,
                                  &d->mask, b->err);
    bind_require(b, d->mask >= 0, INFER_ERROR_FORMAT,
                 "key tokenizer.ggml.mask_token_id is missing");
}

static const weight *draft_bind_table(binder *b, const char *name, int rank, int n_vocab) {
    const weight *table =
        draft_bind_token_rows(b, name, rank, n_vocab, (row_view){0, n_vocab, n_vocab}, n_vocab);
    if (table) b->net->weights[table->id].role = WEIGHT_ON_DISK;
    return table;
}

// The LM head must be the last block so far.
static void draft_bind_selector(binder *b, const network *target) {
    network *net = b->net;
    path_selector *s = &net->draft.selector;
    const int most_rank = min_int(SELECTOR_MAX_RANK, net->draft.n_features);
    const int rank = bind_int(b, "selector_rank", 0, most_rank, 0);
    if (rank == 0) return;
    s->n_candidates = bind_int(b, "selector_top_k", 1, SELECTOR_MAX_CANDIDATES, BIND_REQUIRED);
    s->query = bind_matrix(b, "selector_hidden", net->n_embd, rank);
    s->predecessors = draft_bind_table(b, "selector_predecessor", rank, target->n_vocab);
    s->successors = draft_bind_table(b, "selector_successor", rank, target->n_vocab);
    bind_require(b, bind_real(b, "logit_scale", 1) == 1, INFER_ERROR_UNSUPPORTED,
                 "DFlash 2 with a logit_scale is not supported");
    if (!bind_int(b, "selector_softcap_after_correction", 0, 1, 0)) return;
    s->cap = net->logit_cap;
    net->logit_cap = 0;
}

// A drafter's KV caches keep every position, even under a sliding window, so that it can rewind
// without snapshots. DFlash attends to its whole draft, except in windowed layers that are causal.
static void draft_open_windows(binder *b) {
    network *net = b->net;
    bool is_block = net->draft.kind == DRAFT_DFLASH;
    bool is_causal = is_block && bind_int(b, "attention.causal", 0, 1, 1);
    for (residual_block *at = net->blocks; at < net->blocks + net->n_blocks; at++) {
        if (at->kind != BLOCK_ATTENTION) continue;
        at->attention.is_ring = false;
        at->attention.sees_span = is_block && !(is_causal && at->attention.window);
    }
}

// The two vocabularies must match, except that models of one family pad theirs to different sizes.
static void draft_check_vocabulary(binder *b, const network *target) {
    const gguf_value *ours = gguf_find(b->gguf, "tokenizer.ggml.tokens"),
                     *theirs = gguf_find(target->gguf, "tokenizer.ggml.tokens");
    bind_require(b,
                 ours && theirs &&
                     min_u64(ours->count, theirs->count) + DRAFT_LAST_TOKENS >=
                         max_u64(ours->count, theirs->count) &&
                     memcmp(ours->items.data, theirs->items.data,
                            min_u64(ours->items.size, theirs->items.size)) == 0,
                 INFER_ERROR_ARGUMENT,
                 "its vocabulary is not that of the model that it would draft for");
}

// DFlash has no fixed row. A file may have attention sinks, and then has them in every layer. A
// file with sliding windows must list the layers that use them. DFlash 2 adds convolutions.
static architecture draft_dflash_architecture(const gguf *g) {
    architecture arch = {.name = "dflash",
                         .feed_forward_norm = "ffn_norm.weight",
                         .keys = "rope.freq_base",
                         .qk_norm = true};
    arch.sinks = gguf_find_tensor(g, "blk.0.attn_sinks.weight") != NULL;
    arch.span_convs = gguf_find(g, "dflash.conv_kernel_size") != NULL;
    if (gguf_find(g, "dflash.attention.sliding_window") ||
        gguf_find(g, "dflash.attention.sliding_window_pattern")) {
        arch.keys = "rope.freq_base attention.sliding_window_pattern";
        arch.window_period = NETWORK_MAX_LAYERS;
    }
    return arch;
}

// The layers and the LM head of a DFlash model or of a small model, of `n_all` tokens.
static void draft_add_layers(binder *b, const architecture *arch, const network *target, int n_all,
                             int n_wanted) {
    bind_require(b, b->net->residual == RESIDUAL_PLAIN, INFER_ERROR_UNSUPPORTED,
                 "a model of %s cannot be a drafter", arch->name);
    network_add_layers(b, arch);
    residual_block *lm_head = network_add_lm_head(b, architecture_output_norm(arch));
    if (arch->untied_output || bind_find(b, "output"))
        lm_head->vocabulary = draft_bind_lm_head(b, "output", n_all, n_wanted);
    else if (b->net->draft.kind == DRAFT_MODEL)
        lm_head->vocabulary = draft_bind_lm_head(b, "token_embd", n_all, n_wanted);
    else
        lm_head->vocabulary = draft_borrow_lm_head(b, target, n_wanted);
}

bool network_load_draft(network *net, const gguf *g, draft_kind kind, int n_vocab, network *target,
                        arena *a, infer_error *err) {
    const architecture dflash = draft_dflash_architecture(g);
    const architecture *arch = kind == DRAFT_DFLASH ? &dflash : architecture_find(g, err);
    if (!arch) return false;
    binder b = {
        .gguf = g, .net = net, .architecture = arch->name, .layer = -1, .arena = a, .err = err};
    network_draft_inputs draft_inputs = {.n_tentative = INFER_MAX_DRAFT,
                                         .keeps_rows = kind != DRAFT_MODEL};
    bind_require(&b, !bind_find(&b, "markov_w1"), INFER_ERROR_UNSUPPORTED,
                 "it is a DSpark drafter, which is not supported");
    bind_require(&b, !arch->encoder, INFER_ERROR_ARGUMENT, "it is an encoder, which cannot draft");
    int n_declared = network_begin(&b, arch);
    if (kind == DRAFT_MODEL) draft_check_vocabulary(&b, target);
    bind_require(&b, kind == DRAFT_MODEL || net->n_embd == target->n_embd, INFER_ERROR_ARGUMENT,
                 "it drafts for a model of width %d, not of %d", net->n_embd, target->n_embd);
    bind_require(&b, kind == DRAFT_MODEL || net->n_embd % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "its width of %d is not a multiple of %d", net->n_embd, GROUP);
    if (b.failed) return false;
    net->draft = (draft_parts){
        .kind = kind, .first_block = kind == DRAFT_MODEL ? 1 : 2, .n_most = INFER_MAX_DRAFT};
    if (kind != DRAFT_MODEL) net->embedding_scale = target->embedding_scale;
    int n_all = draft_add_embedding(&b, target);
    if (kind == DRAFT_MODEL) bind_layer_input_table(&b, arch, n_all);
    if (kind == DRAFT_MTP) {
        draft_add_mtp(&b, arch, target, n_vocab);
    } else {
        if (kind == DRAFT_DFLASH) draft_add_context(&b, &draft_inputs, target);
        draft_add_layers(&b, arch, target, n_all, n_vocab);
        if (kind == DRAFT_DFLASH) draft_bind_selector(&b, target);
        network_check_unused(&b, n_declared);
    }
    draft_open_windows(&b);
    if (!network_finish(&b) ||
        !network_set_cache(net, target->has_int16_cache ? "i16" : "f16", NULL, err))
        return false;
    target->draft_inputs = draft_inputs;
    return true;
}
