// shard.c: see shard.h. A block's input projections are cut by rows, and its output projection by
// the matching columns. Columns can only be cut between quantization blocks, which sets the
// smallest unit that a rank can get.
#include "model/shard.h"

// The state of one call of shard_cut. After a failed allocation, later cuts do nothing.
typedef struct cutter {
    network *net;
    int turn; // which part this rank gets; it rotates by layer, so that uneven parts even out
    int n_ranks;
    arena *arena;
    infer_error *err;
    bool failed;
} cutter;

bool shard_check(const network *net, int n_ranks, infer_error *err) {
    if (n_ranks != 2 && n_ranks != SHARD_MAX_RANKS)
        return FAIL(err, INFER_ERROR_ARGUMENT, "a tensor split takes 2 or 4 machines, not %d",
                    n_ranks);
    const char *reason = net->n_vocab < n_ranks ? "it has fewer tokens than machines" : NULL;
    for (const residual_block *b = net->blocks; b < net->blocks + net->n_blocks; b++) {
        if (b->out_norm) reason = "it norms each block's result, of which no machine has all";
        if (b->out_conv.taps[0])
            reason = "it convolves each block's result, of which no machine has all";
        if (b->kind == BLOCK_CONVOLUTION)
            reason = "its gated convolutions have one history for all channels";
        if (b->kind == BLOCK_ATTENTION && b->attention.is_latent)
            reason = "its latent attention has one cache for all heads";
    }
    return !reason ||
           FAIL(err, INFER_ERROR_UNSUPPORTED, "this model's tensors cannot be split: %s", reason);
}

// The fewest items of `size` columns each that make up whole quantization blocks of `out`.
static int shard_unit(const weight *out, int size) {
    int n = 1;
    while (n * size % out->format->block_weights) n++;
    return n;
}

// Part number `turn` of `n` items, in whole units. It is empty if there are too few units.
static cut_run shard_deal(int n, int unit, int turn, int n_ranks) {
    int n_units = divide_up(n, unit), n_parts = min_int(n_units, n_ranks);
    if (turn >= n_parts) return (cut_run){0, 0};
    int first = n_units * turn / n_parts * unit;
    return (cut_run){first, min_int(n_units * (turn + 1) / n_parts * unit, n) - first};
}

// Sets a cut to some runs of items, each of `size` rows or columns. Returns how many it keeps.
static int shard_keep(cutter *c, weight_cut *x, int n_whole, const cut_run *items, int n_runs,
                      int size) {
    cut_run *runs = c->failed ? NULL : arena_alloc(c->arena, (size_t)n_runs, sizeof *runs, c->err);
    c->failed = !runs;
    if (!runs) return n_whole;
    int n = 0;
    for (int i = 0; i < n_runs; i++) {
        runs[i] = (cut_run){items[i].first * size, items[i].n * size};
        n += runs[i].n;
    }
    *x = (weight_cut){runs, n_runs, n_whole};
    return n;
}

static void shard_rows(cutter *c, const weight *of, const cut_run *items, int n_runs, int size) {
    if (!of) return;
    weight *w = &c->net->weights[of->id];
    w->n_out = shard_keep(c, &w->row_cut, w->n_out, items, n_runs, size);
    shard_rows(c, w->bias, items, n_runs, size);
}

// Cuts an output projection. Only one rank keeps its bias, so that the all-reduce adds it once.
static void shard_columns(cutter *c, const weight *of, const cut_run *items, int n_runs, int size) {
    weight *w = &c->net->weights[of->id];
    if (items->n * size * n_runs < w->n_in)
        w->n_in = shard_keep(c, &w->column_cut, w->n_in, items, n_runs, size);
    if (c->turn > 0) w->bias = NULL;
}

// Deals out the KV heads, each with its query heads. With fewer KV heads than ranks, several ranks
// keep a copy of one KV head and share out its query heads. Returns false if this rank gets none.
static bool shard_attention(cutter *c, attention *a) {
    int group = a->n_heads / a->n_kv_heads, unit = shard_unit(a->out, group * a->value_head_dim);
    cut_run kv = shard_deal(a->n_kv_heads, unit, c->turn, c->n_ranks);
    cut_run q = {kv.first * group, kv.n * group};
    if (unit == 1 && a->n_kv_heads < c->n_ranks) {
        kv = (cut_run){c->turn % a->n_kv_heads, 1};
        q = shard_deal(group, shard_unit(a->out, a->value_head_dim), c->turn / a->n_kv_heads,
                       divide_up(c->n_ranks - kv.first, a->n_kv_heads));
        a->repeats_keys = q.first > 0;
        q.first += kv.first * group;
    }
    if (q.n == 0) return false;
    shard_rows(c, a->q, &q, 1, a->head_dim);
    if (a->gate) shard_rows(c, a->gate, &q, 1, a->gate->n_out / a->n_heads);
    shard_rows(c, a->sinks, &q, 1, 1);
    shard_rows(c, a->k, &kv, 1, a->head_dim);
    shard_rows(c, a->v, &kv, 1, a->value_head_dim);
    shard_columns(c, a->out, &q, 1, a->value_head_dim);
    if (a->norms_all_heads) {
        shard_rows(c, a->q_norm, &q, 1, a->head_dim);
        shard_rows(c, a->k_norm, &kv, 1, a->head_dim);
    }
    a->n_heads = q.n;
    a->n_kv_heads = kv.n;
    return true;
}

// Deals out the key heads, each with its value heads. Tiled value heads make several separate runs.
static bool shard_delta_net(cutter *c, delta_net *d) {
    int n_keys = d->n_key_heads, group = d->n_value_heads / n_keys, size = d->head_size;
    int n_runs = d->tiled ? group : 1, per_run = group / n_runs;
    int unit = shard_unit(d->out, per_run * size);
    cut_run keys = shard_deal(n_keys, n_keys % unit ? n_keys : unit, c->turn, c->n_ranks);
    if (keys.n == 0) return false;
    cut_run *heads = arena_alloc(c->arena, 2 + (size_t)n_runs, sizeof *heads, c->err);
    c->failed |= !heads;
    if (!heads) return false;
    cut_run *values = heads + 2;
    for (int i = 0; i < n_runs; i++)
        values[i] = (cut_run){i * n_keys + keys.first * per_run, keys.n * per_run};
    shard_rows(c, d->q, &keys, 1, size);
    shard_rows(c, d->k, &keys, 1, size);
    shard_rows(c, d->v, values, n_runs, size);
    shard_rows(c, d->gate, values, n_runs, size);
    shard_rows(c, d->beta, values, n_runs, 1);
    shard_rows(c, d->alpha, values, n_runs, 1);
    shard_rows(c, d->decay_rate, values, n_runs, 1);
    shard_rows(c, d->alpha_bias, values, n_runs, 1);
    shard_columns(c, d->out, values, n_runs, size);

    // The convolution's channels are the q heads, the k heads and then the v heads.
    heads[0] = keys;
    heads[1] = (cut_run){n_keys + keys.first, keys.n};
    for (int i = 0; i < n_runs; i++) values[i].first += 2 * n_keys;
    for (int i = 0; i < CONV_TAPS; i++) shard_rows(c, d->taps[i], heads, 2 + n_runs, size);
    d->n_key_heads = keys.n;
    d->n_value_heads = keys.n * group;
    return true;
}

// A float matrix could be cut at any column, but parts that are multiples of GROUP need no padding.
static int shard_glu_unit(const cutter *c, const glu *g) {
    return max_int(shard_unit(g->down, 1), g->down->n_in >= GROUP * c->n_ranks ? GROUP : 1);
}

// Every expert is cut by its width, so the work is even whatever the router picks.
static bool shard_feed_forward(cutter *c, const feed_forward *f) {
    const glu *branches[] = {&f->dense, &f->routed};
    int n_parts = c->n_ranks;
    for (const glu **g = branches; g < branches + 2; g++)
        if ((*g)->down)
            n_parts = min_int(n_parts, divide_up((*g)->down->n_in, shard_glu_unit(c, *g)));
    if (c->turn >= n_parts) return false;
    for (const glu **g = branches; g < branches + 2; g++) {
        if (!(*g)->down) continue;
        cut_run part = shard_deal((*g)->down->n_in, shard_glu_unit(c, *g), c->turn, n_parts);
        shard_rows(c, (*g)->gate, &part, 1, 1);
        shard_rows(c, (*g)->up, &part, 1, 1);
        shard_columns(c, (*g)->down, &part, 1, 1);
    }
    return true;
}

// Cuts the LM head by tokens. A tied LM head first gets a weight of its own, since the embedding
// stays whole.
static void shard_lm_head(cutter *c, int rank_index) {
    network *net = c->net;
    residual_block *lm_head = &net->blocks[net->n_blocks - 1];
    if (lm_head->vocabulary->block == 0) {
        weight *table = &net->weights[lm_head->vocabulary->id];
        weight *copy = &net->weights[net->n_weights];
        *copy = *table;
        lm_head->vocabulary = copy;
        copy->id = net->n_weights++;
        copy->block = net->n_blocks - 1;
        if (table->bias) net->weights[table->bias->id].block = copy->block;
        table->role = WEIGHT_TABLE;
        table->bias = NULL;
    }
    int first = shard_first_token(net->n_vocab, rank_index, c->n_ranks);
    net->n_vocab = shard_first_token(net->n_vocab, rank_index + 1, c->n_ranks) - first;
    shard_rows(c, lm_head->vocabulary, &(cut_run){first, net->n_vocab}, 1, 1);
}

// Every rank runs the whole of a connection, and of an attention block's indexer.
static bool shard_block(cutter *c, residual_block *b) {
    if (b->kind == BLOCK_CONNECTION) return true;
    if (b->kind == BLOCK_ATTENTION) return shard_attention(c, &b->attention);
    if (b->kind == BLOCK_DELTA_NET) return shard_delta_net(c, &b->delta_net);
    return shard_feed_forward(c, &b->feed_forward);
}

bool shard_cut(network *net, int rank_index, int n_ranks, bool *owned, arena *a, infer_error *err) {
    if (!shard_check(net, n_ranks, err)) return false;
    cutter c = {.net = net, .n_ranks = n_ranks, .arena = a, .err = err};
    for (int i = 1; i < net->n_blocks - 1; i++) {
        residual_block *b = &net->blocks[i];
        c.turn = (rank_index + b->layer) % n_ranks;
        owned[i] = shard_block(&c, b);
    }
    shard_lm_head(&c, rank_index);
    owned[0] = rank_index == 0;
    owned[net->n_blocks - 1] = true;
    net->is_shard = true;
    // Without connections, taps are taken after the all-reduce, outside the device.
    if (net->residual == RESIDUAL_PLAIN) net->draft_inputs.n_taps = 0;
    return !c.failed;
}

// Copies the state of the heads that a cut keeps. Each head has `n_rows` rows of the cut, and
// `size` bytes of state. Returns the end of those bytes in `own`.
static uint8_t *shard_move_heads(const weight_cut *x, int n_rows, size_t size, uint8_t *own,
                                 uint8_t *whole, bool is_inward) {
    for (const cut_run *run = x->runs; run < x->runs + x->n_runs; run++) {
        uint8_t *place = whole + (size_t)(run->first / n_rows) * size;
        size_t n_bytes = (size_t)(run->n / n_rows) * size;
        memcpy(is_inward ? own : place, is_inward ? place : own, n_bytes);
        own += n_bytes;
    }
    return own;
}

void shard_move_kv_cache(const attention *a, uint8_t *own, size_t size, uint8_t *whole,
                         bool is_inward) {
    shard_move_heads(&a->k->row_cut, a->head_dim, size / (size_t)a->n_kv_heads, own, whole,
                     is_inward);
}

void shard_move_delta_state(const delta_net *d, uint8_t *own, uint8_t *whole, bool is_inward) {
    const weight_cut *values = &d->v->row_cut;
    size_t row_bytes = (size_t)d->head_size * sizeof(float);
    own = shard_move_heads(values, 1, row_bytes, own, whole, is_inward);
    shard_move_heads(&d->taps[0]->row_cut, d->head_size, (CONV_TAPS - 1) * row_bytes, own,
                     whole + (size_t)values->n_whole * row_bytes, is_inward);
}
