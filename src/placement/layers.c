// layers.c: which machine runs which layers, and how long the context can be.
// Decode takes the sum of the machines' times wherever the cuts are, so it is prefill that is
// balanced: that goes at the pace of the slowest.
#include "engine/engine.h"

// A context that is left to us is at least this long before the GPUs' share of the weights counts.
enum { PLACEMENT_USEFUL_CONTEXT = 32768 };

typedef struct split {
    int counts[MAX_NODES]; // of layers
} split;

static void placement_apply(infer_model *m, split s) {
    for (int i = 0, first = 0; i < m->info.n_nodes; first += s.counts[i++]) {
        infer_node_info *info = &m->nodes[i].info;
        info->first_layer = model_splits_tensors(m) ? 0 : first;
        info->n_layers = model_splits_tensors(m) ? m->net.n_layers : s.counts[i];
    }
}

static split placement_by_shares(const infer_model *m, const double *shares) {
    split s = {{0}};
    double total = 0, so_far = 0;
    for (int i = 0; i < m->info.n_nodes; i++) total += shares[i];
    for (int i = 0, first = 0; i < m->info.n_nodes; first += s.counts[i++]) {
        so_far += shares[i];
        s.counts[i] = (int)lround(so_far / total * m->net.n_layers) - first;
    }
    return s;
}

// Moving layers has a cost if a worker must be sent them, or if a GPU would round them differently.
static bool placement_prefers_last(const infer_model *m) {
    bool prefers = m->nodes[0].offer.gpu.free_bytes > 0;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        prefers |= !(n->offer.flags & OFFER_HAS_FILE) || n->offer.gpu.free_bytes > 0;
    return prefers;
}

// The trial is short and other work disturbs it. So like machines count as equal, and a worker that
// should keep its layers keeps the pace that it had, until that is far off.
double placement_pace(const infer_model *m, const node *n) {
    double pace = n->info.speed / m->nodes[0].info.speed, last = n->offer.remembered.pace;
    if (placement_prefers_last(m) && last > pace / 2 && last < pace * 2) return last;
    return fabs(log(pace)) > 0.2 ? pace : 1;
}

// For one token of a prompt. The last feed-forward sees only the rows whose logits are wanted.
static double placement_time(const infer_model *m, const node *n) {
    const network *net = &m->net;
    int first = network_layer_start(&m->net, n->info.first_layer);
    int end = min_int(network_layer_start(&m->net, n->info.first_layer + n->info.n_layers),
                      net->n_blocks - 2);
    double work = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        if (w->block < first || w->block >= end) continue;
        const residual_block *b = &net->blocks[w->block];
        int n_used = w->n_experts > 1 && b->kind == BLOCK_FEED_FORWARD ? b->feed_forward.n_used
                                                                       : w->n_experts;
        work += (double)w->n_in * w->n_out * n_used;
    }
    return work / placement_pace(m, n);
}

static double placement_paged_bytes(const infer_model *m, const node *n) {
    if (n == m->nodes ? !m->options.mmap : !(n->offer.flags & OFFER_MAPS_FILE)) return 0;
    uint64_t bytes =
        n->info.buffer_bytes + (n == m->nodes ? m->blocks[m->net.n_blocks - 1].weight_bytes : 0);
    for (int i = 0; i < 2 * n->info.n_layers; i++)
        bytes += m->blocks[network_layer_start(&m->net, n->info.first_layer) + i].weight_bytes;
    return fmax((double)bytes - (double)machine_free_bytes(n->offer.pools), 0);
}

double placement_evicted(const infer_model *m) {
    double bytes = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        bytes += (double)n->memory_need.evicted;
    return bytes;
}

typedef struct verdict {
    double overrun; // bytes
    double evicted; // from GPUs
    double paging;  // grows with the mapped weights that do not stay in memory
    double slowest;
    double spread; // least when all take equally long; it tells ties of `slowest` apart
} verdict;

static verdict placement_judge(infer_model *m, split s, int n_ctx) {
    placement_apply(m, s);
    verdict v = {.overrun = budget_try(m, n_ctx)};
    v.evicted = placement_evicted(m);
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        double duration = placement_time(m, n);
        v.paging += pow(placement_paged_bytes(m, n), 2);
        v.slowest = fmax(v.slowest, duration);
        v.spread += duration * duration * placement_pace(m, n);
    }
    return v;
}

static bool placement_is_better(verdict a, verdict b) {
    if (a.overrun != b.overrun) return a.overrun < b.overrun;
    if (a.evicted != b.evicted) return a.evicted < b.evicted;
    if (a.paging != b.paging) return a.paging < b.paging;
    return a.slowest != b.slowest ? a.slowest < b.slowest : a.spread < b.spread;
}

// Starts in proportion to speed, then moves single layers while that helps: first to fit, then to
// balance.
static split placement_search(infer_model *m, int n_ctx) {
    int n = m->info.n_nodes;
    double paces[MAX_NODES] = {0};
    for (int i = 0; i < n; i++) paces[i] = placement_pace(m, &m->nodes[i]);
    split best = placement_by_shares(m, paces);
    verdict standard = placement_judge(m, best, n_ctx);
    for (int move = 0, n_vain = 0; n_vain < n * n;) {
        split s = best;
        s.counts[move % n]++;
        bool is_valid = --s.counts[move / n] >= 0 && move % n != move / n;
        verdict v = is_valid ? placement_judge(m, s, n_ctx) : standard;
        if (placement_is_better(v, standard)) {
            best = s;
            standard = v;
            n_vain = 0;
        } else {
            move = (move + 1) % (n * n);
            n_vain++;
        }
    }
    return best;
}

// Applies `fixed`, or if that is NULL the best split for the context.
static bool placement_fits(infer_model *m, const split *fixed, int n_ctx) {
    placement_apply(m, fixed ? *fixed : placement_search(m, n_ctx));
    return budget_try(m, n_ctx) == 0 && placement_evicted(m) <= m->most_evicted;
}

// 0 if not even one token fits.
static int placement_largest_context(infer_model *m, const split *fixed, int most) {
    if (placement_fits(m, fixed, most)) return most;
    int fits = 0;
    while (fits < most) {
        int middle = most - (most - fits) / 2;
        if (placement_fits(m, fixed, middle))
            fits = middle;
        else
            most = middle - 1;
    }
    return fits;
}

// The last split, if every worker remembers its part of it and it is worth keeping.
static bool placement_recall(const infer_model *m, split *s) {
    int end = m->net.n_layers;
    for (int i = m->info.n_nodes - 1; i > 0; i--) {
        const wire_offer *offer = &m->nodes[i].offer;
        const wire_load *last = &offer->remembered;
        if (last->n_machines != (uint32_t)m->info.n_nodes ||
            (uint64_t)last->first_layer + last->n_layers != (uint64_t)end)
            return false;
        end -= s->counts[i] = (int)last->n_layers;
    }
    s->counts[0] = end;
    return placement_prefers_last(m);
}

// Whether a split fits this context, and is within a quarter of the best for it.
static bool placement_is_near_best(infer_model *m, split s, int n_ctx) {
    verdict best = placement_judge(m, placement_search(m, n_ctx), n_ctx);
    verdict v = placement_judge(m, s, n_ctx);
    return v.overrun == 0 && v.evicted <= 1.25 * best.evicted && v.paging <= 1.25 * best.paging &&
           v.slowest <= 1.25 * best.slowest;
}

// Free memory varies from one start to the next, which alone should not send layers again.
static split placement_decide(infer_model *m, int most) {
    int asked = m->options.n_ctx, largest = max_int(placement_largest_context(m, NULL, most), 1);
    split s;
    if (!placement_recall(m, &s) ||
        !placement_is_near_best(m, s, asked ? asked : largest - largest / 4))
        s = placement_search(m, largest);
    if (placement_fits(m, &s, 1) && !placement_is_near_best(m, s, 1))
        log_line(&m->log, INFER_LOG_NOTICE,
                 "the split is uneven to make room for the context; a smaller one would read "
                 "prompts faster");
    return s;
}

static double placement_lag(const infer_model *m) {
    if (m->info.n_nodes == 1) return 0;
    double own = placement_time(m, m->nodes), theirs = 0;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        theirs = fmax(theirs, placement_time(m, n));
    return (own - theirs) / fmax(own, theirs);
}

bool placement_choose(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    int most = o->n_ctx ? o->n_ctx : min_int(m->net.n_ctx_train, MAX_CONTEXT);
    split s = o->n_shares ? placement_by_shares(m, o->shares) : (split){{m->net.n_layers}};
    bool is_free = m->info.n_nodes > 1 && !o->n_shares && !model_splits_tensors(m);
    m->most_evicted = INFINITY;
    if (!o->n_ctx &&
        placement_fits(m, is_free ? NULL : &s, min_int(most, PLACEMENT_USEFUL_CONTEXT)))
        m->most_evicted = placement_evicted(m);
    if (is_free) s = placement_decide(m, most);
    if (!o->n_ctx && is_free && isfinite(m->most_evicted)) { // it may be a remembered one
        placement_fits(m, &s, min_int(most, PLACEMENT_USEFUL_CONTEXT));
        m->most_evicted = fmax(m->most_evicted, placement_evicted(m));
    }
    int largest = placement_largest_context(m, &s, most);
    // A worker that comes back after a failure must fit again, perhaps in a little less memory.
    int spared = m->info.n_nodes > 1 && largest < most ? largest / 8 : 0;
    placement_fits(m, &s, o->n_ctx ? o->n_ctx : max_int(largest - spared, 1));
    m->pipeline.lag = placement_lag(m);
    m->local = budget_config(m, m->nodes, m->owned);
    return budget_settle(m, largest, err);
}
