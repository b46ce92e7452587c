// layers.c: which node runs which layers, and how long the context can be.
// Decode takes the sum of the nodes' times wherever the cuts are. Prefill goes at the pace of the
// slowest node, so it is prefill that is balanced.
#include "placement/solver.h"

// How many layers each node runs.
typedef struct layer_counts {
    int of[MAX_NODES];
} layer_counts;

typedef struct layer_search {
    const placement_request *request;
    bool splits_tensors;
    double paces[MAX_NODES];
    double most_evicted; // the largest budget_evicted_bytes that a candidate may have
    int least_batch;     // of a candidate whose context is longer than USEFUL_CONTEXT
} layer_search;

// ---- Candidates

static placement layers_evaluate(const layer_search *s, layer_counts counts, int n_ctx) {
    const placement_request *r = s->request;
    placement p = {.splits_tensors = s->splits_tensors};
    int first_layer = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        p.nodes[i] = (node_assignment){
            .first_layer = s->splits_tensors ? 0 : first_layer,
            .n_layers = s->splits_tensors ? r->plan->net->n_layers : counts.of[i],
            .pace = s->paces[i],
        };
        first_layer += counts.of[i];
    }
    return budget_evaluate(r, p, n_ctx);
}

static layer_counts layers_by_shares(const placement_request *r, const double *shares) {
    double total = 0, so_far = 0;
    for (int i = 0; i < r->n_nodes; i++) total += shares[i];
    layer_counts counts = {{0}};
    int first = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        so_far += shares[i];
        int end = (int)lround(so_far / total * r->plan->net->n_layers);
        counts.of[i] = end - first;
        first = end;
    }
    return counts;
}

// Moving a layer has a cost if a worker must be sent it, or if a GPU would round it differently.
static bool layers_should_stay(const placement_request *r) {
    for (int i = 0; i < r->n_nodes; i++) {
        const node_resources *resources = &r->nodes[i].resources;
        if (!resources->has_file || resources->gpu.free_bytes > 0) return true;
    }
    return false;
}

// A node's speed in prefill over the coordinator's. Calibration is short and other work disturbs
// it, so speeds that are close count as equal. A worker whose layers should stay keeps the pace
// that it had, until that is off by a factor of two.
static double layers_pace(const placement_request *r, int node) {
    if (!WITH_CLUSTER || node == 0) return 1;
    double pace = (double)r->nodes[node].speed.multiply_adds / r->nodes[0].speed.multiply_adds;
    double last = r->nodes[node].last_layers.pace;
    if (layers_should_stay(r) && last > pace / 2 && last < pace * 2) return last;
    return fabs(log(pace)) > 0.2 ? pace : 1;
}

// ---- Comparing them

// In units that only compare with each other.
static double layers_prefill_time(const placement_request *r, const node_assignment *node) {
    return prediction_prefill_work(r->plan, node) / node->pace;
}

// The bytes of a node's mapped weights that would not stay in its memory.
static double layers_paged_bytes(const placement_request *r, const placement *p, int node) {
    const node_resources *resources = &r->nodes[node].resources;
    if (!resources->maps_file) return 0;
    const network *net = r->plan->net;
    const block_range own = placement_layer_blocks(net, &p->nodes[node]);
    uint64_t bytes = p->nodes[node].need.host.buffers;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        bool is_in_lm_head = node == 0 && w->block == net->n_blocks - 1;
        if (is_in_lm_head || (w->block >= own.first && w->block < own.end))
            bytes += weight_bytes(w);
    }
    return fmax((double)bytes - (double)machine_free_bytes(resources->pools), 0);
}

// What is wrong with a candidate, the most important first.
typedef struct layer_score {
    double overrun; // bytes of memory
    double evicted; // bytes of weights, from the GPUs
    double paging;  // grows with the mapped weights that do not stay in memory
    double slowest; // node's time in prefill
    double spread;  // least when all nodes take equally long; it breaks ties of `slowest`
} layer_score;

static layer_score layers_score(const layer_search *s, layer_counts counts, int n_ctx) {
    const placement_request *r = s->request;
    const placement p = layers_evaluate(s, counts, n_ctx);
    layer_score score = {.overrun = p.overrun, .evicted = budget_evicted_bytes(r, &p)};
    for (int i = 0; i < r->n_nodes; i++) {
        double duration = layers_prefill_time(r, &p.nodes[i]);
        score.paging += pow(layers_paged_bytes(r, &p, i), 2);
        score.slowest = fmax(score.slowest, duration);
        score.spread += duration * duration * p.nodes[i].pace;
    }
    return score;
}

static bool layers_is_better(layer_score a, layer_score b) {
    if (a.overrun != b.overrun) return a.overrun < b.overrun;
    if (a.evicted != b.evicted) return a.evicted < b.evicted;
    if (a.paging != b.paging) return a.paging < b.paging;
    if (a.slowest != b.slowest) return a.slowest < b.slowest;
    return a.spread < b.spread;
}

// ---- Searching

// Starts in proportion to speed, and moves single layers from node to node while that helps.
static layer_counts layers_find_best(const layer_search *s, int n_ctx) {
    const int n_nodes = s->request->n_nodes;
    layer_counts best = layers_by_shares(s->request, s->paces);
    layer_score best_score = layers_score(s, best, n_ctx);
    for (bool has_moved = true; has_moved;) {
        has_moved = false;
        for (int from = 0; from < n_nodes; from++) {
            for (int to = 0; to < n_nodes; to++) {
                while (to != from && best.of[from] > 0) {
                    layer_counts moved = best;
                    moved.of[from]--;
                    moved.of[to]++;
                    layer_score score = layers_score(s, moved, n_ctx);
                    if (!layers_is_better(score, best_score)) break;
                    best = moved;
                    best_score = score;
                    has_moved = true;
                }
            }
        }
    }
    return best;
}

// Evaluates `fixed`, or if that is NULL the best division for the context.
static placement layers_try(const layer_search *s, const layer_counts *fixed, int n_ctx) {
    return layers_evaluate(s, !WITH_CLUSTER || fixed ? *fixed : layers_find_best(s, n_ctx), n_ctx);
}

static bool layers_fit(const layer_search *s, const layer_counts *fixed, int n_ctx) {
    const placement p = layers_try(s, fixed, n_ctx);
    if (n_ctx > USEFUL_CONTEXT && p.n_batch < s->least_batch) return false;
    return p.overrun == 0 && budget_evicted_bytes(s->request, &p) <= s->most_evicted;
}

// 0 if not even one token fits.
static int layers_largest_context(const layer_search *s, const layer_counts *fixed, int most) {
    if (layers_fit(s, fixed, most)) return most;
    int fits = 0;
    while (fits < most) {
        int middle = most - (most - fits) / 2;
        if (layers_fit(s, fixed, middle))
            fits = middle;
        else
            most = middle - 1;
    }
    return fits;
}

// The last division, if every worker remembers its part of it.
static bool layers_recall(const placement_request *r, layer_counts *counts) {
    int end = r->plan->net->n_layers;
    for (int i = r->n_nodes - 1; i > 0; i--) {
        const layer_history *last = &r->nodes[i].last_layers;
        if (last->n_nodes != r->n_nodes || last->first_layer + last->n_layers != end) return false;
        counts->of[i] = last->n_layers;
        end = last->first_layer;
    }
    counts->of[0] = end;
    return true;
}

// Whether a division fits this context, and is within a quarter of the best for it.
static bool layers_are_near_best(const layer_search *s, layer_counts counts, int n_ctx) {
    const layer_score best = layers_score(s, layers_find_best(s, n_ctx), n_ctx);
    const layer_score score = layers_score(s, counts, n_ctx);
    return score.overrun == 0 && score.evicted <= 1.25 * best.evicted &&
           score.paging <= 1.25 * best.paging && score.slowest <= 1.25 * best.slowest;
}

// Free memory varies from one start to the next, which alone should not move layers. So the last
// division stands if it is good for three quarters of the largest context.
static layer_counts layers_divide(const layer_search *s, int most_ctx) {
    const placement_request *r = s->request;
    const int largest = max_int(layers_largest_context(s, NULL, most_ctx), 1);
    layer_counts last = {{0}};
    if (layers_should_stay(r) && layers_recall(r, &last) &&
        layers_are_near_best(s, last, r->n_ctx ? r->n_ctx : largest - largest / 4))
        return last;
    return layers_find_best(s, largest);
}

static double layers_lag(const placement_request *r, const placement *p) {
    if (!WITH_CLUSTER || r->n_nodes == 1) return 0;
    double own = layers_prefill_time(r, &p->nodes[0]), slowest_worker = 0;
    for (int i = 1; i < r->n_nodes; i++)
        slowest_worker = fmax(slowest_worker, layers_prefill_time(r, &p->nodes[i]));
    return (own - slowest_worker) / fmax(own, slowest_worker);
}

bool layers_solve(const placement_request *r, bool splits_tensors, placement *p, infer_error *err) {
    const network *net = r->plan->net;
    const int most_ctx = r->n_ctx ? r->n_ctx : min_int(net->n_ctx_train, MAX_CONTEXT);
    const bool is_free = WITH_CLUSTER && r->n_nodes > 1 && !r->shares && !splits_tensors;
    layer_search s = {.request = r, .splits_tensors = splits_tensors, .most_evicted = INFINITY};
    for (int i = 0; i < r->n_nodes; i++) s.paces[i] = layers_pace(r, i);
    layer_counts counts =
        r->shares ? layers_by_shares(r, r->shares) : (layer_counts){{net->n_layers}};

    // A context that is chosen here evicts no more than a useful one would, and has as large a
    // batch.
    const int useful_ctx = min_int(most_ctx, USEFUL_CONTEXT);
    if (!r->n_ctx) {
        const placement useful = layers_try(&s, is_free ? NULL : &counts, useful_ctx);
        if (useful.overrun == 0) {
            s.most_evicted = budget_evicted_bytes(r, &useful);
            s.least_batch = useful.n_batch;
        }
    }
    bool is_uneven = false;
    if (is_free) {
        counts = layers_divide(&s, most_ctx);
        is_uneven = layers_fit(&s, &counts, 1) && !layers_are_near_best(&s, counts, 1);
        const placement useful = layers_evaluate(&s, counts, useful_ctx);
        s.most_evicted = fmax(s.most_evicted, budget_evicted_bytes(r, &useful));
        s.least_batch = min_int(s.least_batch, useful.n_batch);
    }

    // A worker that comes back after a failure must fit again, perhaps in a little less memory.
    const int largest = layers_largest_context(&s, &counts, most_ctx);
    const int margin = r->n_nodes > 1 && largest < most_ctx ? largest / 8 : 0;
    *p = layers_evaluate(&s, counts, r->n_ctx ? r->n_ctx : max_int(largest - margin, 1));
    p->is_uneven = is_uneven;
    p->lag = layers_lag(r, p);
    return budget_finish(r, p, largest, err);
}
