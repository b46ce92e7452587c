// pipeline.c: see pipeline.h.
#include "engine/pipeline.h"

// ---- Building

// Each worker has one step running and one on its way, and the coordinator has one.
static int pipeline_count_slots(int n_workers) { return 2 * n_workers + 1; }

// The residual leaves the coordinator's device only for a worker or for a drafter.
static size_t pipeline_residual_bytes(const plan *p, int n_workers) {
    bool leaves_device = n_workers > 0 || p->net->draft_inputs.keeps_rows;
    return leaves_device ? (size_t)p->carried * sizeof(float) : 0;
}

memory_overhead pipeline_overhead(const plan *p, int n_workers) {
    const uint64_t n_slots = (uint64_t)pipeline_count_slots(n_workers);
    const uint64_t row_bytes = sizeof(step_span) + sizeof(step_context) + sizeof(infer_token) +
                               3 * sizeof(void *) + pipeline_residual_bytes(p, n_workers);
    return (memory_overhead){.fixed = n_slots * 12 * CACHE_LINE, .per_row = n_slots * row_bytes};
}

static bool pipeline_allocate(pending_step *slot, size_t n_rows, size_t residual_bytes, arena *a,
                              infer_error *err) {
    float *residual = arena_reserve(a, n_rows, residual_bytes, err);
    slot->spans = arena_reserve(a, n_rows, sizeof *slot->spans, err);
    slot->drafts = arena_reserve(a, n_rows, sizeof(draft_session *), err);
    slot->tokens = arena_reserve(a, n_rows, sizeof *slot->tokens, err);
    slot->contexts = arena_reserve(a, n_rows, sizeof *slot->contexts, err);
    slot->logits = arena_reserve(a, n_rows, sizeof *slot->logits, err);
    slot->hidden = arena_reserve(a, n_rows, sizeof *slot->hidden, err);
    slot->step = (step){.spans = slot->spans,
                        .tokens = slot->tokens,
                        .contexts = slot->contexts,
                        .logits = slot->logits,
                        .hidden = slot->hidden,
                        .residual = residual};
    return residual && slot->spans && slot->drafts && slot->tokens && slot->contexts &&
           slot->logits && slot->hidden;
}

// The LM head is a stage of its own if workers run the last layers, or if a drafter reads the rows
// before it. Under tensor parallelism one device runs all the blocks.
static void pipeline_add_stages(pipeline *p, const pipeline_layout *layout, bool splits_lm_head) {
    const network *net = p->plan->net;
    int first = 0;
    for (int i = 0; i < layout->n_nodes && splits_lm_head; i++) {
        const node_assignment *node = &layout->nodes[i];
        int end = network_layer_start(net, node->first_layer + node->n_layers);
        if (layout->devices[i])
            p->stages[p->n_stages++] = (pipeline_stage){layout->devices[i], {first, end}};
        first = end;
    }
    p->stages[p->n_stages++] = (pipeline_stage){layout->devices[0], {first, net->n_blocks}};
}

bool pipeline_build(pipeline *p, const pipeline_layout *layout, arena *a, infer_error *err) {
    *p = (pipeline){.plan = layout->plan,
                    .drafter = layout->drafter,
                    .n_batch = layout->n_batch,
                    .lag = layout->lag};
    for (int i = 0; i < layout->n_nodes; i++)
        if (layout->devices[i]) p->devices[p->n_devices++] = layout->devices[i];
    const int n_workers = p->n_devices - 1;
    if (p->drafter) p->devices[p->n_devices++] = p->drafter->device;

    const size_t residual_bytes = pipeline_residual_bytes(p->plan, n_workers);
    p->n_slots = pipeline_count_slots(n_workers);
    for (int i = 0; i < p->n_slots; i++)
        if (!pipeline_allocate(&p->pending[i], (size_t)p->n_batch, residual_bytes, a, err))
            return false;
    pipeline_add_stages(p, layout, residual_bytes > 0 && !layout->splits_tensors);
    return true;
}

// ---- The devices

unsigned pipeline_revive(pipeline *p, const monitor *m, infer_error *err) {
    unsigned n_starts = 1;
    for (int i = 0; i < p->n_devices; i++) {
        device *d = p->devices[i];
        if (d->revive && !d->revive(d, m, err)) return 0;
        n_starts += d->n_starts;
    }
    return n_starts;
}

bool pipeline_has_hung_up(const pipeline *p) {
    for (int i = 0; i < p->n_devices; i++)
        if (p->devices[i]->has_hung_up) return true;
    return false;
}

// Two losses weigh against each other. Each batch costs a pass over the weights, which is worth
// `pass` rows, and the slowest node idles for one batch: the coordinator at the end of the prompt,
// or a worker at its start. So batches are smallest at that end, and grow away from it by `slope`,
// as fast as the other nodes can keep up. The smallest size b that makes the sum of the losses
// least solves b (b + slope n) = pass n.
int pipeline_batch_rows(const pipeline *p, double n_rows, double n_done) {
    enum { DENSE_PASS_ROWS = 8, MOE_PASS_ROWS = 32, LEAST_ROWS = 32 };
    const int n_workers = p->n_stages - 2;
    if (n_workers < 1) return p->n_batch;
    double pass = (double)(p->plan->net->is_routed ? MOE_PASS_ROWS : DENSE_PASS_ROWS) / n_workers;
    double slope = fmin(fabs(p->lag) / 2, 0.25), growth = slope * n_rows;
    double smallest = (sqrt(growth * growth + 4 * pass * n_rows) - growth) / 2;
    double size = smallest + slope * (p->lag > 0 ? n_rows - n_done : n_done);
    return min_int(round_up((int)fmin(size + 1, p->n_batch), LEAST_ROWS), p->n_batch);
}

// ---- Steps on their way

// The oldest has the age 0.
static pending_step *pipeline_at(pipeline *p, int age) {
    return &p->pending[(p->oldest + age) % p->n_slots];
}

// Hands a step to the device of its present stage, unless it has passed them all.
static bool pipeline_submit(const pipeline *p, const pending_step *slot, infer_error *err) {
    if (slot->stage == p->n_stages) return true;
    device *d = p->stages[slot->stage].device;
    const block_range blocks = p->stages[slot->stage].blocks;
    if (slot->transfer_bytes) {
        size_t offset = transfer_bytes(&slot->transfer, p->plan, (block_range){0, blocks.first});
        return d->transfer_state(d, &slot->transfer, slot->transfer_bytes + offset, blocks, err);
    }
    bool is_lm_head = blocks.first == p->plan->net->n_blocks - 1;
    if (is_lm_head && slot->step.n_outputs == 0) return true;
    return d->submit(d, &slot->step, blocks, err);
}

static bool pipeline_feed_drafter(const pipeline *p, const pending_step *slot, infer_error *err) {
    if (slot->transfer_bytes || !p->plan->net->draft_inputs.keeps_rows) return true;
    const float *rows = slot->step.residual;
    for (int i = 0; WITH_DRAFT_NETWORKS && i < slot->step.n_spans; i++) {
        if (!drafting_absorb(p->drafter, slot->drafts[i], &slot->spans[i], rows, err)) return false;
        rows += (size_t)slot->spans[i].n_rows * (size_t)p->plan->carried;
    }
    return true;
}

// Takes each step as far as it can go. With `wait`, the oldest goes on by at least one stage.
static bool pipeline_advance(pipeline *p, bool wait, infer_error *err) {
    int limit = p->n_stages; // no step may pass the one before it
    for (int age = 0; age < p->n_pending; age++) {
        pending_step *slot = pipeline_at(p, age);
        while (slot->stage < limit) {
            device *d = p->stages[slot->stage].device;
            arrival result = d->collect ? d->collect(d, wait, err) : ARRIVAL_HERE;
            if (result == ARRIVAL_PENDING) break;
            slot->stage++;
            if (result == ARRIVAL_FAILED || !pipeline_submit(p, slot, err)) return false;
            wait = false;
        }
        limit = slot->stage;
    }
    while (p->n_pending > 0 && pipeline_at(p, 0)->stage == p->n_stages) {
        if (!pipeline_feed_drafter(p, pipeline_at(p, 0), err)) return false;
        p->oldest = (p->oldest + 1) % p->n_slots;
        p->n_pending--;
    }
    return true;
}

// Gives up all that is on its way, and returns false.
static bool pipeline_abandon(pipeline *p) {
    for (int i = 0; i < p->n_devices; i++)
        if (p->devices[i]->abandon) p->devices[i]->abandon(p->devices[i]);
    p->n_pending = 0;
    return false;
}

static bool pipeline_wait(pipeline *p, int most_pending, infer_error *err) {
    while (p->n_pending > most_pending)
        if (!pipeline_advance(p, true, err)) return pipeline_abandon(p);
    return true;
}

bool pipeline_drain(pipeline *p, infer_error *err) { return pipeline_wait(p, 0, err); }

pending_step *pipeline_reserve(pipeline *p, infer_error *err) {
    if (!pipeline_wait(p, p->n_slots - 1, err)) return NULL;
    pending_step *slot = pipeline_at(p, p->n_pending);
    slot->step.n_spans = slot->step.n_rows = slot->step.n_outputs = slot->step.n_candidates = 0;
    slot->transfer_bytes = NULL;
    slot->stage = 0;
    return slot;
}

bool pipeline_launch(pipeline *p, infer_error *err) {
    const pending_step *slot = pipeline_at(p, p->n_pending);
    p->n_pending++;
    if (pipeline_submit(p, slot, err) && pipeline_advance(p, false, err)) return true;
    return pipeline_abandon(p);
}
