// placement.c: which machine runs which layers, and how long the context can be.
// Decode takes the sum of the machines' times wherever the cuts are, so it is prefill that is
// balanced: that goes at the pace of the slowest.
#include "engine/engine.h"

typedef struct split {
    int counts[MAX_NODES]; // of layers
} split;

static void placement_apply(infer_model *m, split s) {
    for (int i = 0, first = 0; i < m->info.n_nodes; first += s.counts[i++]) {
        m->nodes[i].info.first_layer = first;
        m->nodes[i].info.n_layers = s.counts[i];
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

// The trial is short, so two like machines can measure a little apart.
static double placement_speed(const infer_model *m, const node *n) {
    double own = m->nodes[0].info.speed;
    return fabs(log(n->info.speed / own)) < 0.2 ? own : n->info.speed;
}

// For one token of a prompt. The last feed-forward sees only the rows whose logits are wanted.
static double placement_seconds(const infer_model *m, const node *n) {
    const network *net = &m->net;
    int first = network_layer_start(n->info.first_layer);
    int end =
        min_int(network_layer_start(n->info.first_layer + n->info.n_layers), net->n_blocks - 2);
    double work = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        if (w->block < first || w->block >= end) continue;
        int n_used = w->n_experts > 1 ? net->blocks[w->block].feed_forward.n_used : 1;
        work += (double)w->n_in * w->n_out * n_used;
    }
    return work / placement_speed(m, n);
}

typedef struct verdict {
    double overrun; // bytes
    double slowest; // seconds
    double spread;  // least when all take equally long; it tells ties of `slowest` apart
} verdict;

static verdict placement_judge(infer_model *m, split s, int n_ctx) {
    placement_apply(m, s);
    verdict v = {.overrun = budget_try(m, n_ctx)};
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        double seconds = placement_seconds(m, n);
        v.slowest = fmax(v.slowest, seconds);
        v.spread += seconds * seconds * placement_speed(m, n);
    }
    return v;
}

static bool placement_is_better(verdict a, verdict b) {
    if (a.overrun != b.overrun) return a.overrun < b.overrun;
    return a.slowest != b.slowest ? a.slowest < b.slowest : a.spread < b.spread;
}

// Starts in proportion to speed, then moves single layers while that helps: first to fit, then to
// balance.
static split placement_search(infer_model *m, int n_ctx) {
    int n = m->info.n_nodes;
    double speeds[MAX_NODES] = {0};
    for (int i = 0; i < n; i++) speeds[i] = placement_speed(m, &m->nodes[i]);
    split best = placement_by_shares(m, speeds);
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
    return budget_try(m, n_ctx) == 0;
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

// The split that the workers have the weights for, if they agree on one and any has no file.
static bool placement_recall(const infer_model *m, split *s) {
    int end = m->net.n_layers;
    bool saves_sending = false;
    for (int i = m->info.n_nodes - 1; i > 0; i--) {
        const wire_offer *offer = &m->nodes[i].offer;
        const wire_load *last = &offer->remembered;
        bool has_part = last->n_machines == (uint64_t)m->info.n_nodes &&
                        (uint64_t)last->first_layer + last->n_layers == (uint64_t)end;
        s->counts[i] = has_part ? (int)last->n_layers : 0;
        end -= s->counts[i];
        saves_sending |= has_part && !(offer->flags & OFFER_HAS_FILE);
    }
    s->counts[0] = end;
    return saves_sending;
}

// Free memory and measured speed vary from one start to the next. The last split is kept unless it
// would now halve the speed, or lose a quarter of the context.
static bool placement_is_worth_keeping(infer_model *m, split last, int largest) {
    int n_ctx = m->options.n_ctx ? m->options.n_ctx : max_int(largest - largest / 4, 1);
    verdict best = placement_judge(m, placement_search(m, n_ctx), n_ctx);
    verdict kept = placement_judge(m, last, n_ctx);
    return kept.overrun == 0 && kept.slowest <= 2 * best.slowest;
}

bool placement_choose(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    int most = o->n_ctx ? o->n_ctx : min_int(m->net.n_ctx_train, MAX_CONTEXT);
    split given = o->n_shares ? placement_by_shares(m, o->shares) : (split){{m->net.n_layers}};
    const split *fixed = o->n_shares || m->info.n_nodes == 1 ? &given : NULL;
    int largest = placement_largest_context(m, fixed, most);
    if (!fixed && placement_recall(m, &given) && placement_is_worth_keeping(m, given, largest))
        largest = placement_largest_context(m, fixed = &given, most);
    placement_fits(m, fixed, o->n_ctx ? o->n_ctx : max_int(largest, 1));
    budget_mark_blocks(m->owned, &m->net, 0, m->nodes[0].info.n_layers, true);
    return budget_settle(m, largest, err);
}
