// tp_rank.c: see tp_rank.h.
#include "cluster/tp_rank.h"

enum { RUNNER_LANE_ROWS = 32 }; // the fewest that are worth a lane

static size_t runner_floats(const plan *p, int n_rows) {
    return (size_t)n_rows * (size_t)p->carried;
}

static size_t runner_message_bytes(const plan *p, int n_rows) {
    return sizeof(wire_sum) + runner_floats(p, n_rows) / GROUP * sizeof(sum_group);
}

// ---- Sums

// The values are in the rank's own message, if it has a part in the block.
static bool runner_swap(runner *r, const runner_lane *lane, int n_rows, size_t size, bool spins,
                        infer_error *err) {
    mesh_message *own = &r->messages[r->mesh.own];
    *own->sum = (wire_sum){(uint32_t)lane->block, (uint32_t)n_rows, lane->routing};
    own->size = r->owned[lane->block] ? size : sizeof *own->sum;
    if (!mesh_swap(&r->mesh, r->messages, size, spins, err)) return false;
    for (int i = 0, first = -1; i < r->mesh.n_ranks; i++) {
        const mesh_message *m = &r->messages[i];
        if (m->sum->block != own->sum->block || m->sum->n_rows != own->sum->n_rows)
            return protocol_unexpected((frame){(uint32_t)m->size, FRAME_SUM}, err) ||
                   mesh_blame(&r->mesh, i);
        if (m->size != size) continue;
        if (first < 0) first = i;
        if (m->sum->routing != r->messages[first].sum->routing)
            return FAIL(
                err, INFER_ERROR_DEVICE,
                "machines %d and %d chose different experts in layer %d; give them the same "
                "build and GPU driver, or split by layers",
                first + 1, i + 1, r->plan->net->blocks[lane->block].layer);
    }
    return true;
}

// Returns the end of the rows of the step's outputs.
static float *runner_select(const runner *r, const step *s, float *to, const float *from) {
    for (const step_span *span = s->spans; span < s->spans + s->n_spans; span++) {
        size_t n = runner_floats(r->plan, span->n_outputs);
        from += runner_floats(r->plan, span->n_rows);
        memmove(to, from - n, n * sizeof *to);
        to += n;
    }
    return to;
}

static void runner_copy_feature(const runner *r, const runner_lane *lane, int column) {
    for (int row = 0; row < lane->step.n_rows; row++)
        memcpy(lane->features + runner_floats(r->whole, row) + column,
               lane->rows + runner_floats(r->plan, row),
               (size_t)r->plan->net->width * sizeof(float));
}

// Readies the lane for the block after its last.
static void runner_hand_on(const runner *r, const runner_lane *lane, int n_rows) {
    memcpy(lane->step.residual, lane->rows, runner_floats(r->plan, n_rows) * sizeof(float));
    if (!lane->features) return;
    const network *net = r->whole->net;
    for (int i = 0; i < net->tapping.n_taps; i++)
        if (network_layer_start(net->tapping.taps[i]) == lane->block + 1)
            runner_copy_feature(r, lane, r->whole->features.first + i * net->width);
    if (lane->block + 2 == net->n_blocks) runner_copy_feature(r, lane, 0);
}

static bool runner_selects(const plan *p, int index) {
    return p->ops[p->first_op[index]].kind == OP_SELECT;
}

static int runner_rows_after(const runner *r, const runner_lane *lane) {
    return runner_selects(r->plan, lane->block) ? lane->step.n_outputs : lane->step.n_rows;
}

// A rank adds its own part as it was sent, like the others'.
static bool runner_settle(runner *r, const runner_lane *lane, bool spins, infer_error *err) {
    const int n_rows = runner_rows_after(r, lane);
    const size_t n_groups = runner_floats(r->plan, n_rows) / GROUP,
                 size = runner_message_bytes(r->plan, n_rows);
    if (runner_selects(r->plan, lane->block)) runner_select(r, &lane->step, lane->rows, lane->rows);
    if (r->owned[lane->block])
        sums_pack((sum_group *)(r->messages[r->mesh.own].sum + 1), lane->step.residual, lane->rows,
                  n_groups);
    if (!runner_swap(r, lane, n_rows, size, spins, err)) return false;
    const sum_group *parts[SHARD_MAX_RANKS];
    int n_parts = 0;
    for (const mesh_message *m = r->messages; m < r->messages + r->mesh.n_ranks; m++)
        if (m->size == size) parts[n_parts++] = (const sum_group *)(m->sum + 1);
    sums_add(lane->rows, parts, n_parts, n_groups);
    runner_hand_on(r, lane, n_rows);
    return true;
}

// Turns each row's two sums of squares into the means over all ranks' heads.
static bool runner_settle_squares(runner *r, const runner_lane *lane, infer_error *err) {
    const attention *a = &r->plan->net->blocks[lane->block].attention;
    const int n = 2 * lane->step.n_rows;
    const size_t size = sizeof(wire_sum) + (size_t)n * sizeof(float);
    float *own = (float *)(r->messages[r->mesh.own].sum + 1), *rows = lane->step.residual;
    for (int i = 0; i < n; i++)
        own[i] = i % 2 && a->repeats_keys
                     ? 0
                     : rows[runner_floats(r->plan, i / 2) + (size_t)r->plan->squares[i % 2].first];
    if (!runner_swap(r, lane, lane->step.n_rows, size, true, err)) return false;
    for (int i = 0; i < n && r->owned[lane->block]; i++) {
        float sum = 0;
        for (const mesh_message *m = r->messages; m < r->messages + r->mesh.n_ranks; m++)
            if (m->size == size) sum += ((const float *)(m->sum + 1))[i];
        rows[runner_floats(r->plan, i / 2) + (size_t)r->plan->squares[i % 2].first] =
            sum / (float)(i % 2 ? a->k_norm : a->q_norm)->row_cut.n_whole;
    }
    return true;
}

// ---- The courier

static void *runner_courier(void *argument) {
    runner *r = argument;
    const mesh *m = &r->mesh;
    const bool has_peers = m->own > 0 && m->n_ranks > 2;
    const double beat = has_peers ? m->links[0]->timeout / CHANNEL_BEATS : INFINITY;
    while (!r->is_stopping) {
        bell_await(&r->has_job, beat);
        for (int i = 1; i < m->n_ranks && has_peers; i++)
            if (i != m->own) channel_beat(m->links[i], beat / 2);
        if (!r->job) continue;
        infer_error fault;
        if (!runner_settle(r, r->job, false, &fault)) r->fault = fault;
        r->job = NULL;
        bell_ring(&r->has_finished);
    }
    return NULL;
}

static bool runner_await_courier(runner *r, infer_error *err) {
    if (!r->is_busy) return true;
    while (r->job) bell_await(&r->has_finished, INFINITY);
    r->is_busy = false;
    return !r->fault.code || FAIL(err, r->fault.code, "%s", r->fault.message);
}

static void runner_post(runner *r, runner_lane *lane) {
    r->is_busy = true;
    r->fault.code = INFER_OK;
    r->job = lane;
    bell_ring(&r->has_job);
}

// ---- Steps

// The first `n` rows of a span, or else the rest.
static step_span runner_cut_span(step_span span, int n, bool is_rest) {
    int n_rest = span.n_rows - n;
    if (is_rest)
        return (step_span){span.session,
                           span.position + n,
                           n_rest,
                           min_int(span.n_outputs, n_rest),
                           max_int(span.checkpoint - n, -1),
                           .n_tentative = span.n_tentative};
    span.n_rows = n;
    span.n_outputs = max_int(span.n_outputs - n_rest, 0);
    if (span.checkpoint >= n) span.checkpoint = -1;
    span.n_tentative = 0;
    return span;
}

static void runner_add_span(runner *r, runner_lane *lanes, int index, step_span span) {
    step *s = &lanes[index].step;
    step_span *spans = r->spans + (index ? lanes[0].step.n_spans : 0);
    s->spans = spans;
    spans[s->n_spans++] = span;
    s->n_rows += span.n_rows;
    s->n_outputs += span.n_outputs;
}

// Returns how many lanes the step has. A span with tentative rows is never cut.
static int runner_make_lanes(runner *r, const step *s, runner_lane lanes[2]) {
    int n_left = s->n_rows < 2 * RUNNER_LANE_ROWS ? s->n_rows
                                                  : round_up(s->n_rows / 2, RUNNER_LANE_ROWS / 2);
    for (const step_span *span = s->spans; span < s->spans + s->n_spans; n_left -= span++->n_rows) {
        bool is_cut = n_left > 0 && n_left < span->n_rows && span->n_tentative == 0;
        runner_add_span(r, lanes, n_left <= 0,
                        is_cut ? runner_cut_span(*span, n_left, false) : *span);
        if (is_cut) runner_add_span(r, lanes, 1, runner_cut_span(*span, n_left, true));
    }
    for (int i = 0, first = 0; i < 2; first += lanes[i++].step.n_rows) {
        lanes[i].rows = r->rows + runner_floats(r->plan, first);
        lanes[i].step.residual = r->copy + runner_floats(r->plan, first);
        lanes[i].step.routing = &lanes[i].routing;
        if (r->whole && r->whole->net->tapping.keeps_rows)
            lanes[i].features = s->residual + runner_floats(r->whole, first);
        runner_hand_on(r, &lanes[i], lanes[i].step.n_rows);
    }
    return lanes[1].step.n_rows > 0 ? 2 : 1;
}

static bool runner_submit(const runner *r, runner_lane *lane, step_part part, infer_error *err) {
    lane->step.part = part;
    return !r->owned[lane->block] ||
           r->device->submit(r->device, &lane->step, (block_range){lane->block, lane->block + 1},
                             err);
}

// The courier may have the other lane meanwhile, but is done with it when this returns true.
static bool runner_compute(runner *r, runner_lane *lane, infer_error *err) {
    bool has_halves = block_norms_all_heads(&r->plan->net->blocks[lane->block]);
    lane->routing = 0;
    return runner_submit(r, lane, has_halves ? STEP_TO_SQUARES : STEP_WHOLE, err) &&
           runner_await_courier(r, err) &&
           (!has_halves ||
            (runner_settle_squares(r, lane, err) && runner_submit(r, lane, STEP_FROM_MEANS, err)));
}

bool runner_run_layers(runner *r, const step *s, infer_error *err) {
    const int head = r->plan->net->n_blocks - 1;
    runner_lane lanes[2] = {{.block = 0}, {.block = 0}};
    int n_lanes = runner_make_lanes(r, s, lanes);
    bool ok = true;
    r->mesh.culprit = -1;
    for (int i = n_lanes; ok && i < head * n_lanes; i++) {
        runner_lane *lane = &lanes[i % n_lanes];
        lane->block = i / n_lanes;
        if (runner_rows_after(r, lane) == 0) {
            ok = runner_await_courier(r, err);
            continue;
        }
        ok = runner_compute(r, lane, err) && (n_lanes > 1 || runner_settle(r, lane, true, err));
        if (ok && n_lanes > 1) runner_post(r, lane);
    }
    if (!runner_await_courier(r, ok ? err : NULL) || !ok) return false;
    if (runner_selects(r->plan, head))
        runner_select(r, s, r->rows, r->rows);
    else
        memmove(r->rows + runner_floats(r->plan, lanes[0].step.n_outputs), lanes[1].rows,
                runner_floats(r->plan, lanes[1].step.n_outputs) * sizeof(float));
    return true;
}

// The head has no state, so any session and position will do.
bool runner_run_head(const runner *r, const step *s, int first, int n, float *const *logits,
                     float *const *hidden, infer_error *err) {
    const int end = r->plan->net->n_blocks;
    const step_span span = {s->spans->session, 0, n, n, .checkpoint = -1};
    const step part = {
        &span, 1, n, n, .logits = logits, hidden, r->rows + runner_floats(r->plan, first)};
    return r->device->submit(r->device, &part, (block_range){end - 1, end}, err);
}

// ---- Starting and stopping

static size_t runner_logit_floats(const plan *p, int n_batch) {
    return (size_t)min_int(n_batch, RUNNER_HEAD_ROWS) * ((size_t)p->net->n_vocab + 1);
}

uint64_t runner_bytes(const plan *shard_plan, int n_batch) {
    return (2 * runner_floats(shard_plan, n_batch) + runner_logit_floats(shard_plan, n_batch)) *
               sizeof(float) +
           SHARD_MAX_RANKS * runner_message_bytes(shard_plan, n_batch) +
           ((size_t)n_batch + 1) * sizeof(step_span) +
           PROTOCOL_MAX_CANDIDATES * sizeof(sum_candidate) + (size_t)32 * CACHE_LINE;
}

bool runner_start(runner *r, int n_batch, arena *a, infer_error *err) {
    size_t n_floats = runner_floats(r->plan, n_batch);
    for (int i = 0; i < r->mesh.n_ranks; i++)
        if (!(r->messages[i].sum =
                  arena_reserve(a, runner_message_bytes(r->plan, n_batch), 1, err)))
            return false;
    return r->is_running =
               (r->rows = arena_reserve(a, n_floats, sizeof(float), err)) &&
               (r->copy = arena_reserve(a, n_floats, sizeof(float), err)) &&
               (r->logits =
                    arena_reserve(a, runner_logit_floats(r->plan, n_batch), sizeof(float), err)) &&
               (r->spans = arena_reserve(a, (size_t)n_batch + 1, sizeof *r->spans, err)) &&
               (r->candidates =
                    arena_reserve(a, PROTOCOL_MAX_CANDIDATES, sizeof *r->candidates, err)) &&
               bell_open(&r->has_job, err) && bell_open(&r->has_finished, err) &&
               thread_start(&r->courier, runner_courier, r, err);
}

void runner_stop(runner *r) {
    r->is_stopping = true;
    if (r->is_running) {
        bell_ring(&r->has_job);
        pthread_join(r->courier, NULL);
    }
    r->is_running = false;
    bell_close(&r->has_job);
    bell_close(&r->has_finished);
}
