// pipeline.c: moves steps through the devices, several at a time, so that this machine starts on
// one while workers finish those before it. Every hop passes through this machine.
#include "engine/engine.h"

// In a tensor split, the machines are one device.
static int pipeline_workers(const infer_model *m) {
    int n = 0;
    for (int i = 1; i < m->info.n_nodes && !model_splits_tensors(m); i++)
        n += m->nodes[i].info.n_layers > 0;
    return n;
}

// A worker has one step running and one on its way, and this machine has one.
static int pipeline_slots(const infer_model *m) { return 2 * pipeline_workers(m) + 1; }

static size_t pipeline_residual_floats(const infer_model *m) {
    return pipeline_workers(m) > 0 || m->net.draft_inputs.keeps_rows ? (size_t)m->plan.carried : 0;
}

uint64_t pipeline_bytes(const infer_model *m) {
    uint64_t row = sizeof(step_span) + sizeof(infer_token) + 3 * sizeof(void *) +
                   pipeline_residual_floats(m) * sizeof(float);
    return (uint64_t)pipeline_slots(m) *
           ((uint64_t)m->info.n_batch * row + 10 * (size_t)CACHE_LINE);
}

static bool pipeline_allocate(pending_step *f, infer_model *m, infer_error *err) {
    size_t n = (size_t)m->info.n_batch;
    arena *a = &m->arena;
    float *residual = arena_reserve(a, n, pipeline_residual_floats(m) * sizeof(float), err);
    if (!residual || !(f->spans = arena_reserve(a, n, sizeof *f->spans, err)) ||
        !(f->sessions = arena_reserve(a, n, sizeof(infer_session *), err)) ||
        !(f->tokens = arena_reserve(a, n, sizeof *f->tokens, err)) ||
        !(f->logits = arena_reserve(a, n, sizeof *f->logits, err)) ||
        !(f->hidden = arena_reserve(a, n, sizeof *f->hidden, err)))
        return false;
    f->step = (step){f->spans, .tokens = f->tokens, f->logits, f->hidden, residual};
    return true;
}

bool pipeline_build(infer_model *m, infer_error *err) {
    pipeline *p = &m->pipeline;
    p->plan = &m->plan;
    p->n_slots = pipeline_slots(m);
    for (int i = 0; i < p->n_slots; i++)
        if (!pipeline_allocate(&p->pending[i], m, err)) return false;
    // A drafter reads the rows where they are handed to the head.
    bool has_own_head = p->n_slots > 1 || m->net.draft_inputs.keeps_rows;
    int first = 0;
    if (model_splits_tensors(m) &&
        !(m->tp_group = p->devices[p->n_devices++] = tp_group_new(m, err)))
        return false;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes && !m->tp_group; n++) {
        int end = network_layer_start(&m->net, n->info.first_layer + n->info.n_layers);
        if (n->device) p->devices[p->n_devices++] = n->device;
        if (n->device && has_own_head) p->stages[p->n_stages++] = (stage){n->device, {first, end}};
        if (has_own_head) first = end;
    }
    p->stages[p->n_stages++] = (stage){p->devices[0], {first, m->net.n_blocks}};
    if (m->drafter) p->devices[p->n_devices++] = m->drafter->device;
    return true;
}

unsigned pipeline_revive(pipeline *p, const monitor *m, infer_error *err) {
    unsigned n_starts = 1;
    for (device **d = p->devices; d < p->devices + p->n_devices; d++) {
        if ((*d)->revive && !(*d)->revive(*d, m, err)) return 0;
        n_starts += (*d)->n_starts;
    }
    return n_starts;
}

bool pipeline_has_hung_up(const pipeline *p) {
    for (int i = 0; i < p->n_devices; i++)
        if (p->devices[i]->has_hung_up) return true;
    return false;
}

// Each batch costs a pass over the weights, worth some rows, and the slowest machine idles for one
// batch: this one at the end, or a worker at the start. So batches are smallest there, and grow
// away from it as fast as the others can keep up. The root of b (b + slope n) = pass n makes the
// two losses least.
int pipeline_batch_rows(const infer_model *m, double n_rows, double n_done) {
    enum { DENSE_PASS_ROWS = 8, ROUTED_PASS_ROWS = 32, LEAST_ROWS = 32 };
    const pipeline *p = &m->pipeline;
    int n_workers = p->n_stages - 2;
    if (n_workers < 1) return m->info.n_batch;
    double pass = (double)(m->net.is_routed ? ROUTED_PASS_ROWS : DENSE_PASS_ROWS) / n_workers;
    // The lag counts only products; attention and the delta rule weigh on all alike.
    double slope = fmin(fabs(p->lag) / 2, 0.25), growth = slope * n_rows;
    double least = (sqrt(growth * growth + 4 * pass * n_rows) - growth) / 2;
    double size = least + slope * (p->lag > 0 ? n_rows - n_done : n_done);
    return min_int(round_up((int)fmin(size + 1, m->info.n_batch), LEAST_ROWS), m->info.n_batch);
}

static pending_step *pipeline_pending(pipeline *p, int age) {
    return &p->pending[(p->oldest + age) % p->n_slots];
}

pending_step *pipeline_next(pipeline *p) { return pipeline_pending(p, p->n_pending); }

static bool pipeline_submit(const pipeline *p, const pending_step *f, infer_error *err) {
    if (f->stage == p->n_stages) return true;
    const stage *s = &p->stages[f->stage];
    if (f->bytes)
        return s->device->transfer_state(
            s->device, &f->state_transfer,
            f->bytes +
                transfer_bytes(&f->state_transfer, p->plan, (block_range){0, s->blocks.first}),
            s->blocks, err);
    bool is_idle = s->blocks.first == p->plan->net->n_blocks - 1 && f->step.n_outputs == 0;
    return is_idle || s->device->submit(s->device, &f->step, s->blocks, err);
}

static bool pipeline_feed_drafter(const pipeline *p, const pending_step *f, infer_error *err) {
    const float *rows = f->step.residual;
    for (int i = 0; i < f->step.n_spans && !f->bytes && p->plan->net->draft_inputs.keeps_rows;
         i++) {
        if (!drafter_absorb(f->sessions[i], &f->spans[i], rows, err)) return false;
        rows += (size_t)f->spans[i].n_rows * (size_t)p->plan->carried;
    }
    return true;
}

// Takes each pending step as far as it can go. With `wait`, the oldest goes at least one stage.
static bool pipeline_advance(pipeline *p, bool wait, infer_error *err) {
    int ahead = p->n_stages; // the stage of the pending step before, which none may pass
    for (int age = 0; age < p->n_pending; age++) {
        pending_step *f = pipeline_pending(p, age);
        for (; f->stage < ahead; wait = false) {
            device *d = p->stages[f->stage].device;
            arrival a = d->collect ? d->collect(d, wait, err) : ARRIVAL_HERE;
            if (a == ARRIVAL_PENDING) break;
            f->stage++;
            if (a == ARRIVAL_FAILED || !pipeline_submit(p, f, err)) return false;
        }
        ahead = f->stage;
    }
    for (; p->n_pending > 0 && pipeline_pending(p, 0)->stage == p->n_stages; p->n_pending--) {
        if (!pipeline_feed_drafter(p, pipeline_pending(p, 0), err)) return false;
        p->oldest = (p->oldest + 1) % p->n_slots;
    }
    return true;
}

static bool pipeline_abandon(pipeline *p) {
    for (device **d = p->devices; d < p->devices + p->n_devices; d++)
        if ((*d)->abandon) (*d)->abandon(*d);
    p->n_pending = 0;
    return false;
}

bool pipeline_wait(pipeline *p, int n_pending, infer_error *err) {
    while (p->n_pending > n_pending)
        if (!pipeline_advance(p, true, err)) return pipeline_abandon(p);
    return true;
}

bool pipeline_launch(pipeline *p, infer_error *err) {
    pending_step *f = pipeline_next(p);
    f->stage = 0;
    p->n_pending++;
    return (pipeline_submit(p, f, err) && pipeline_advance(p, false, err)) || pipeline_abandon(p);
}
