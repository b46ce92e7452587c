// bind_connection.c: describes a residual that has several streams, and the connections that read
// and write them.
#include "model/architecture.h"

// ---- N-gram embeddings

enum { NGRAM_MAX_ROWS = 1 << 30 };

// The key `name`, which must be `n` integers; or NULL on failure.
static const gguf_value *bind_list(binder *b, const char *name, int n) {
    const gguf_value *v = bind_key(b, name);
    bind_require(b, v, INFER_ERROR_FORMAT, "key %s.%s is missing", b->architecture, name);
    bind_require(b, v && gguf_is(v, GGUF_INTEGER) && v->count == (uint64_t)n, INFER_ERROR_FORMAT,
                 "%s.%s must be %d integer%s", b->architecture, name, n, n == 1 ? "" : "s");
    return b->failed ? NULL : v;
}

// Returns the number of the table's rows that its heads reach.
static int bind_ngram_heads(binder *b, ngram_table *t) {
    const gguf_value *multipliers = bind_list(b, "ple.layer_multipliers", t->size);
    const gguf_value *offsets = bind_list(b, "ple.head_offsets", ngram_heads(t));
    const gguf_value *sizes = bind_list(b, "ple.head_vocab_sizes", ngram_heads(t));
    if (!multipliers || !offsets || !sizes) return 1;
    for (int i = 0; i < t->size; i++) t->multipliers[i] = gguf_bits_at(multipliers, (uint64_t)i);
    int end = 1;
    for (int i = 0; i < ngram_heads(t); i++) {
        const double first = gguf_number_at(offsets, (uint64_t)i);
        const double n = gguf_number_at(sizes, (uint64_t)i);
        bind_require(b, first >= 0 && n >= 1 && first + n <= NGRAM_MAX_ROWS, INFER_ERROR_FORMAT,
                     "n-gram head %d cannot have %.0f rows from row %.0f", i, n, first);
        if (b->failed) break;
        t->first_rows[i] = (int)first;
        t->n_rows[i] = (int)n;
        end = max_int(end, (int)(first + n));
    }
    return end;
}

// The table stays on disk, unless the model comes from the caller's memory, which may be freed
// after the load.
void bind_ngram_rows(binder *b, ngram_table *t, int width, int n_rows) {
    t->rows = bind_matrix(b, "per_layer_token_embd", width, n_rows);
    if (!t->rows) return;
    bind_require(b, !t->rows->scales && !t->rows->bias, INFER_ERROR_UNSUPPORTED,
                 "per_layer_token_embd may have neither a scale nor a bias");
    const bool is_in_memory = !t->rows->tensor->file->is_open && !b->gguf->fetch;
    b->net->weights[t->rows->id].role = is_in_memory ? WEIGHT_TABLE : WEIGHT_ON_DISK;
    b->net->ngrams = t;
}

// The table may be padded with rows that no head reaches.
void bind_ngram_table(binder *b) {
    ngram_table *t = bind_key(b, "ple.layers") ? bind_alloc(b, 1, sizeof *t) : NULL;
    if (!t) return;
    t->scale = 1;
    t->size = bind_int(b, "ple.ngram_size", 2, NGRAM_MAX_SIZE, BIND_REQUIRED);
    t->heads_per_length =
        bind_int(b, "ple.heads_per_ngram", 1, NGRAM_MAX_HEADS / (t->size - 1), BIND_REQUIRED);
    t->boundary = bind_int(b, "ple.eos_token_id", 0, b->net->n_vocab - 1, BIND_REQUIRED);
    const int width =
        bind_int(b, "embedding_length_per_layer_input", 1, NGRAM_MAX_WIDTH, BIND_REQUIRED);
    int n_rows = bind_ngram_heads(b, t);
    const gguf_tensor *stored = bind_find(b, "per_layer_token_embd");
    if (stored) n_rows = max_int(n_rows, (int)min_u64(stored->dims[1], NGRAM_MAX_ROWS));
    bind_ngram_rows(b, t, width, n_rows);
}

static bool bind_takes_ngrams(binder *b) {
    const gguf_value *layers = b->net->ngrams ? bind_list(b, "ple.layers", 1) : NULL;
    if (!layers) return false;
    const double layer = gguf_number_at(layers, 0);
    bind_require(b, layer >= 0 && layer < b->net->n_layers, INFER_ERROR_FORMAT,
                 "ple.layers names layer %.0f, of %d", layer, b->net->n_layers);
    return layer == b->layer;
}

static ngram_gate bind_ngram_gate(binder *b) {
    const ngram_table *t = b->net->ngrams;
    const int n_embd = b->net->n_embd, n_all = N_STREAMS * n_embd;
    const int n_in = ngram_heads(t) * t->rows->n_in;
    ngram_gate g;
    g.key = bind_matrix(b, "ple_key", n_in, n_all);
    g.value = bind_matrix(b, "ple_value", n_in, n_embd);
    g.key_norm = bind_vector(b, "ple_norm_key.weight", n_all);
    g.query_norm = bind_vector(b, "ple_norm_query.weight", n_all);
    g.conv_norm = bind_vector(b, "ple_norm_conv.weight", n_all);
    bind_int(b, "ple.conv_kernel", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    g.conv = bind_conv(b, "ple_conv1d", n_all);
    g.conv.dilation = t->size;
    g.conv.has_silu = true;
    return g;
}

// ---- Hyper-connections

// The start of the names of a connection's tensors. Only an MTP layer's last one is in a layer.
static const char *bind_hyper_stem(const binder *b, connection_place place) {
    if (place != BEFORE_LM_HEAD) return place == BEFORE_MIXER ? "hc_attn" : "hc_ffn";
    return b->layer < 0 ? "output_hc" : "nextn.hc_head";
}

static void bind_gated_streams(binder *b, residual_connection *c, connection_place place) {
    const char *stem = bind_hyper_stem(b, place);
    const int n_all = N_STREAMS * b->net->n_embd;
    const int rank = bind_int(b, "hyper_connection.low_rank", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
    if (place == BEFORE_MIXER && bind_takes_ngrams(b)) c->ngrams = bind_ngram_gate(b);
    c->norm = bind_vector(b, bind_name("%s_norm.weight", stem).letters, n_all);
    c->down = bind_matrix(b, bind_name("%s_down", stem).letters, n_all, rank);
    if (place != BEFORE_LM_HEAD)
        c->inject = bind_matrix(b, bind_name("%s_inject", stem).letters, n_all, N_STREAMS);
    c->up = bind_matrix(b, bind_name("%s_up", stem).letters, rank, n_all);
}

static void bind_sinkhorn_streams(binder *b, residual_connection *c, connection_place place) {
    const char *stem = bind_hyper_stem(b, place);
    const bool only_reads = place == BEFORE_LM_HEAD;
    const int n_out = only_reads ? N_STREAMS : (2 + N_STREAMS) * N_STREAMS;
    c->n_iterations = bind_int(b, "hyper_connection.sinkhorn_iterations", 1, 1000, BIND_REQUIRED);
    c->epsilon = (float)bind_real_within(b, "hyper_connection.epsilon", 1e-30, 1);
    c->mixer = bind_matrix(b, bind_name("%s_fn", stem).letters, N_STREAMS * b->net->n_embd, n_out);
    c->bias = bind_vector(b, bind_name("%s_base.weight", stem).letters, n_out);
    c->scales = bind_vector(b, bind_name("%s_scale.weight", stem).letters, only_reads ? 1 : 3);
}

// ---- Attention over depth

// The layers that add to one stream.
static int bind_depth_period(binder *b) {
    return bind_int(b, "attn_res.block_size", 1, NETWORK_MAX_LAYERS, BIND_REQUIRED);
}

layer_loop bind_loop(binder *b) {
    if (!WITH_LARGE_MODELS || b->net->residual != RESIDUAL_DEPTH) return (layer_loop){0, 0, 1};
    layer_loop loop;
    loop.first = bind_int(b, "loop.start", 1, b->net->n_layers - 1, BIND_REQUIRED);
    loop.end = bind_int(b, "loop.end", loop.first + 1, b->net->n_layers, BIND_REQUIRED);
    loop.n_passes = bind_int(b, "loop.count", 2, LOOP_MAX_PASSES, BIND_REQUIRED);
    const int period = bind_depth_period(b);
    bind_require(b, loop.first % period == 0 && loop.end % period == 0, INFER_ERROR_FORMAT,
                 "a loop from layer %d to %d is not whole blocks of %d", loop.first, loop.end,
                 period);
    return loop;
}

// Messages are numbered in the order of `names`.
static message_gate bind_message_gate(binder *b, int index) {
    static const char names[][4] = {"q", "k", "v", "ffn"};
    const int n_embd = b->net->n_embd;
    const int rank = bind_int(b, "loop.gate_rank", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
    const char *name = names[index];
    message_gate g;
    g.query = bind_table(b, "loop_msg_query", n_embd, COUNT_OF(names), index, 1);
    g.down = bind_matrix(b, bind_name("loop_%s_ctrl_down", name).letters, 2 * n_embd, rank);
    g.forget = bind_matrix(b, bind_name("loop_%s_ctrl_forget", name).letters, rank, n_embd);
    g.gain = bind_matrix(b, bind_name("loop_%s_ctrl_gain", name).letters, rank, n_embd);
    return g;
}

// Stream 0 is the embedding, and each later one sums the results of a period of layers. A pass of
// the loop starts again from the streams that its first layer had.
static void bind_depth_streams(binder *b, residual_connection *c, const architecture *arch,
                               connection_place place) {
    const int n_embd = b->net->n_embd, period = bind_depth_period(b);
    c->n_inputs = place == BEFORE_MIXER ? CONNECTION_MAX_INPUTS : 1;
    if (place == BEFORE_FEED_FORWARD) {
        c->sum = b->layer / period + 1;
        c->starts_sum = b->layer % period == 0;
        c->queries[0] = bind_vector(b, "ffn_res_query.weight", n_embd);
    } else if (place == BEFORE_LM_HEAD) {
        c->sum = b->net->n_streams - 1;
        c->queries[0] = bind_vector(b, "output_res_query.weight", n_embd);
    } else {
        const int n_queries = bind_window(b, arch) ? 1 : CONNECTION_MAX_INPUTS;
        c->sum = divide_up(b->layer, period);
        c->starts_sum = b->layer == 0;
        for (int i = 0; i < CONNECTION_MAX_INPUTS && b->layer > 0; i++)
            c->queries[i] = i < n_queries ? bind_table(b, "attn_res_query", n_embd, n_queries, i, 1)
                                          : c->queries[0];
    }
    c->n_read = c->sum + 1;
    if (!b->is_revisiting) return;
    const layer_loop loop = bind_loop(b);
    if (place == BEFORE_MIXER && b->layer == loop.first) c->sum = loop.end / period;
    for (int i = 0; i < c->n_inputs; i++)
        c->messages[i] = bind_message_gate(b, place == BEFORE_MIXER ? i : CONNECTION_MAX_INPUTS);
}

// ---- Any kind

void bind_streams(binder *b, const architecture *arch) {
    network *net = b->net;
    net->residual = arch->residual;
    if (!WITH_LARGE_MODELS || net->residual == RESIDUAL_PLAIN) return;
    bind_require(b,
                 net->n_embd % GROUP == 0 && net->n_embd <= NETWORK_MAX_WIDTH / DEPTH_MAX_STREAMS,
                 INFER_ERROR_UNSUPPORTED, "streams of %d are not a multiple of %d, or are too wide",
                 net->n_embd, GROUP);
    if (net->residual != RESIDUAL_DEPTH) {
        net->n_streams = bind_int(b, "hyper_connection.count", N_STREAMS, N_STREAMS, BIND_REQUIRED);
        return;
    }
    const int period = bind_depth_period(b);
    const layer_loop loop = bind_loop(b);
    net->n_streams = divide_up(net->n_layers, period) + 1;
    net->n_message_streams = (loop.end - loop.first) / period;
    bind_require(b, net->n_streams <= DEPTH_MAX_STREAMS, INFER_ERROR_UNSUPPORTED,
                 "attention over depth has %d streams; the most is %d", net->n_streams,
                 DEPTH_MAX_STREAMS);
}

void network_connect(binder *b, const architecture *arch, connection_place place) {
    const network *net = b->net;
    if (!WITH_LARGE_MODELS || net->residual == RESIDUAL_PLAIN) return;
    residual_block *added = network_add(b, BLOCK_CONNECTION, NULL);
    residual_connection *c = &added->connection;
    *c = (residual_connection){0};
    if (net->residual == RESIDUAL_GATED)
        bind_gated_streams(b, c, place);
    else if (net->residual == RESIDUAL_DEPTH)
        bind_depth_streams(b, c, arch, place);
    else if (place != BEFORE_LM_HEAD || arch->mixed_head)
        bind_sinkhorn_streams(b, c, place);
    if (place == BEFORE_LM_HEAD) added->layer = added[-1].layer;
}
