// tp_rank.c: see tp_rank.h.
#include "cluster/tp_rank.h"

enum { MICROBATCH_MIN_ROWS = 32 }; // the fewest that are worth a microbatch

static size_t tp_rank_floats(const plan *p, int n_rows) {
    return (size_t)n_rows * (size_t)p->carried;
}

static size_t tp_rank_message_bytes(const plan *p, int n_rows) {
    return sizeof(wire_sum) + tp_rank_floats(p, n_rows) / GROUP * sizeof(sum_group);
}

// ---- Sums

// The values are in the rank's own message, if it has a part in the block.
static bool tp_rank_all_gather(tp_rank *r, const microbatch *batch, int n_rows, size_t size,
                               bool spins, infer_error *err) {
    mesh_message *own = &r->messages[r->mesh.own];
    *own->sum = (wire_sum){(uint32_t)batch->block, (uint32_t)n_rows, batch->routing};
    own->size = r->owned[batch->block] ? size : sizeof *own->sum;
    if (!mesh_all_gather(&r->mesh, r->messages, size, spins, err)) return false;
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
                first + 1, i + 1, r->plan->net->blocks[batch->block].layer);
    }
    return true;
}

// Returns the end of the rows of the step's outputs.
static float *tp_rank_select(const tp_rank *r, const step *s, float *to, const float *from) {
    for (const step_span *span = s->spans; span < s->spans + s->n_spans; span++) {
        size_t n = tp_rank_floats(r->plan, span->n_outputs);
        from += tp_rank_floats(r->plan, span->n_rows);
        memmove(to, from - n, n * sizeof *to);
        to += n;
    }
    return to;
}

static void tp_rank_copy_feature(const tp_rank *r, const microbatch *batch, int column) {
    for (int row = 0; row < batch->step.n_rows; row++)
        memcpy(batch->features + tp_rank_floats(r->whole, row) + column,
               batch->rows + tp_rank_floats(r->plan, row),
               (size_t)r->plan->net->n_embd * sizeof(float));
}

// Readies the microbatch for the block after its last.
static void tp_rank_hand_on(const tp_rank *r, const microbatch *batch, int n_rows) {
    memcpy(batch->step.residual, batch->rows, tp_rank_floats(r->plan, n_rows) * sizeof(float));
    if (!batch->features) return;
    const network *net = r->whole->net;
    for (int i = 0; i < net->draft_inputs.n_taps; i++)
        if (network_layer_start(net, net->draft_inputs.taps[i]) == batch->block + 1)
            tp_rank_copy_feature(r, batch, r->whole->features.first + i * net->n_embd);
    if (batch->block + 2 == net->n_blocks) tp_rank_copy_feature(r, batch, 0);
}

static bool tp_rank_selects(const plan *p, int index) {
    return p->ops[p->first_op[index]].kind == OP_KEEP_OUTPUTS;
}

static int tp_rank_rows_after(const tp_rank *r, const microbatch *batch) {
    return tp_rank_selects(r->plan, batch->block) ? batch->step.n_outputs : batch->step.n_rows;
}

// A rank adds its own part as it was sent, like the others'.
static bool tp_rank_all_reduce(tp_rank *r, const microbatch *batch, bool spins, infer_error *err) {
    const int n_rows = tp_rank_rows_after(r, batch);
    const size_t n_groups = tp_rank_floats(r->plan, n_rows) / GROUP,
                 size = tp_rank_message_bytes(r->plan, n_rows);
    if (tp_rank_selects(r->plan, batch->block))
        tp_rank_select(r, &batch->step, batch->rows, batch->rows);
    if (r->owned[batch->block])
        all_reduce_pack((sum_group *)(r->messages[r->mesh.own].sum + 1), batch->step.residual,
                        batch->rows, n_groups);
    if (!tp_rank_all_gather(r, batch, n_rows, size, spins, err)) return false;
    const sum_group *parts[SHARD_MAX_RANKS];
    int n_parts = 0;
    for (const mesh_message *m = r->messages; m < r->messages + r->mesh.n_ranks; m++)
        if (m->size == size) parts[n_parts++] = (const sum_group *)(m->sum + 1);
    all_reduce_add(batch->rows, parts, n_parts, n_groups);
    tp_rank_hand_on(r, batch, n_rows);
    return true;
}

// Turns each row's two sums of squares into the means over all ranks' heads.
static bool tp_rank_all_reduce_squares(tp_rank *r, const microbatch *batch, infer_error *err) {
    const attention *a = &r->plan->net->blocks[batch->block].attention;
    const int n = 2 * batch->step.n_rows;
    const size_t size = sizeof(wire_sum) + (size_t)n * sizeof(float);
    float *own = (float *)(r->messages[r->mesh.own].sum + 1), *rows = batch->step.residual;
    for (int i = 0; i < n; i++)
        own[i] = i % 2 && a->repeats_keys
                     ? 0
                     : rows[tp_rank_floats(r->plan, i / 2) + (size_t)r->plan->squares[i % 2].first];
    if (!tp_rank_all_gather(r, batch, batch->step.n_rows, size, true, err)) return false;
    for (int i = 0; i < n && r->owned[batch->block]; i++) {
        float sum = 0;
        for (const mesh_message *m = r->messages; m < r->messages + r->mesh.n_ranks; m++)
            if (m->size == size) sum += ((const float *)(m->sum + 1))[i];
        rows[tp_rank_floats(r->plan, i / 2) + (size_t)r->plan->squares[i % 2].first] =
            sum / (float)(i % 2 ? a->k_norm : a->q_norm)->row_cut.n_whole;
    }
    return true;
}

// ---- The comm thread

static void *tp_rank_comm_main(void *argument) {
    tp_rank *r = argument;
    const mesh *m = &r->mesh;
    const bool has_peers = m->own > 0 && m->n_ranks > 2;
    const double beat = has_peers ? m->links[0]->timeout / CHANNEL_BEATS : INFINITY;
    while (!r->is_stopping) {
        wakeup_wait(&r->has_job, beat);
        for (int i = 1; i < m->n_ranks && has_peers; i++)
            if (i != m->own) channel_beat(m->links[i], beat / 2);
        if (!r->job) continue;
        infer_error fault;
        if (!tp_rank_all_reduce(r, r->job, false, &fault)) r->fault = fault;
        r->job = NULL;
        wakeup_signal(&r->has_finished);
    }
    return NULL;
}

static bool tp_rank_await_comm_thread(tp_rank *r, infer_error *err) {
    if (!r->is_busy) return true;
    while (r->job) wakeup_wait(&r->has_finished, INFINITY);
    r->is_busy = false;
    return !r->fault.code || FAIL(err, r->fault.code, "%s", r->fault.message);
}

static void tp_rank_post(tp_rank *r, microbatch *batch) {
    r->is_busy = true;
    r->fault.code = INFER_OK;
    r->job = batch;
    wakeup_signal(&r->has_job);
}

// ---- Steps

// The first `n` rows of a span, or else the rest.
static step_span tp_rank_cut_span(step_span span, int n, bool is_rest) {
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

static void tp_rank_add_span(tp_rank *r, microbatch *batches, int index, step_span span) {
    step *s = &batches[index].step;
    step_span *spans = r->spans + (index ? batches[0].step.n_spans : 0);
    s->spans = spans;
    spans[s->n_spans++] = span;
    s->n_rows += span.n_rows;
    s->n_outputs += span.n_outputs;
}

// Returns how many microbatches the step has. A span with tentative rows is never cut.
static int tp_rank_make_microbatches(tp_rank *r, const step *s, microbatch batches[2]) {
    int n_left = s->n_rows < 2 * MICROBATCH_MIN_ROWS
                     ? s->n_rows
                     : round_up(s->n_rows / 2, MICROBATCH_MIN_ROWS / 2);
    for (const step_span *span = s->spans; span < s->spans + s->n_spans; n_left -= span++->n_rows) {
        bool is_cut = n_left > 0 && n_left < span->n_rows && span->n_tentative == 0;
        tp_rank_add_span(r, batches, n_left <= 0,
                         is_cut ? tp_rank_cut_span(*span, n_left, false) : *span);
        if (is_cut) tp_rank_add_span(r, batches, 1, tp_rank_cut_span(*span, n_left, true));
    }
    for (int i = 0, first = 0; i < 2; first += batches[i++].step.n_rows) {
        batches[i].rows = r->rows + tp_rank_floats(r->plan, first);
        batches[i].step.residual = r->copy + tp_rank_floats(r->plan, first);
        batches[i].step.routing = &batches[i].routing;
        if (r->whole && r->whole->net->draft_inputs.keeps_rows)
            batches[i].features = s->residual + tp_rank_floats(r->whole, first);
        tp_rank_hand_on(r, &batches[i], batches[i].step.n_rows);
    }
    return batches[1].step.n_rows > 0 ? 2 : 1;
}

static bool tp_rank_submit(const tp_rank *r, microbatch *batch, step_part part, infer_error *err) {
    batch->step.part = part;
    return !r->owned[batch->block] ||
           r->device->submit(r->device, &batch->step, (block_range){batch->block, batch->block + 1},
                             err);
}

// The comm thread may have the other microbatch meanwhile, but is done with it when this returns
// true.
static bool tp_rank_compute(tp_rank *r, microbatch *batch, infer_error *err) {
    bool has_halves = block_norms_all_heads(&r->plan->net->blocks[batch->block]);
    batch->routing = 0;
    return tp_rank_submit(r, batch, has_halves ? STEP_TO_SQUARES : STEP_WHOLE, err) &&
           tp_rank_await_comm_thread(r, err) &&
           (!has_halves || (tp_rank_all_reduce_squares(r, batch, err) &&
                            tp_rank_submit(r, batch, STEP_FROM_MEANS, err)));
}

bool tp_rank_run_layers(tp_rank *r, const step *s, infer_error *err) {
    const int head = r->plan->net->n_blocks - 1;
    microbatch batches[2] = {{.block = 0}, {.block = 0}};
    int n_batches = tp_rank_make_microbatches(r, s, batches);
    bool ok = true;
    r->mesh.culprit = -1;
    for (int i = n_batches; ok && i < head * n_batches; i++) {
        microbatch *batch = &batches[i % n_batches];
        batch->block = i / n_batches;
        if (tp_rank_rows_after(r, batch) == 0) {
            ok = tp_rank_await_comm_thread(r, err);
            continue;
        }
        ok = tp_rank_compute(r, batch, err) &&
             (n_batches > 1 || tp_rank_all_reduce(r, batch, true, err));
        if (ok && n_batches > 1) tp_rank_post(r, batch);
    }
    if (!tp_rank_await_comm_thread(r, ok ? err : NULL) || !ok) return false;
    if (tp_rank_selects(r->plan, head))
        tp_rank_select(r, s, r->rows, r->rows);
    else
        memmove(r->rows + tp_rank_floats(r->plan, batches[0].step.n_outputs), batches[1].rows,
                tp_rank_floats(r->plan, batches[1].step.n_outputs) * sizeof(float));
    return true;
}

// The head has no state, so any session and position will do.
bool tp_rank_run_lm_head(const tp_rank *r, const step *s, int first, int n, float *const *logits,
                         float *const *hidden, infer_error *err) {
    const int end = r->plan->net->n_blocks;
    const step_span span = {s->spans->session, 0, n, n, .checkpoint = -1};
    const step part = {
        &span, 1, n, n, .logits = logits, hidden, r->rows + tp_rank_floats(r->plan, first)};
    return r->device->submit(r->device, &part, (block_range){end - 1, end}, err);
}

// ---- Starting and stopping

static size_t tp_rank_logit_floats(const plan *p, int n_batch) {
    return (size_t)min_int(n_batch, TP_RANK_LM_HEAD_ROWS) * ((size_t)p->net->n_vocab + 1);
}

memory_overhead tp_rank_overhead(const plan *shard_plan) {
    return (memory_overhead){
        .fixed = tp_rank_logit_floats(shard_plan, TP_RANK_LM_HEAD_ROWS) * sizeof(float) +
                 CLUSTER_MAX_CANDIDATES * sizeof(logit_candidate) + (size_t)34 * CACHE_LINE,
        .per_row = 2 * tp_rank_floats(shard_plan, 1) * sizeof(float) +
                   SHARD_MAX_RANKS * tp_rank_message_bytes(shard_plan, 1) + sizeof(step_span),
    };
}

bool tp_rank_start(tp_rank *r, int n_batch, arena *a, infer_error *err) {
    size_t n_floats = tp_rank_floats(r->plan, n_batch);
    for (int i = 0; i < r->mesh.n_ranks; i++)
        if (!(r->messages[i].sum =
                  arena_reserve(a, tp_rank_message_bytes(r->plan, n_batch), 1, err)))
            return false;
    return r->is_running =
               (r->rows = arena_reserve(a, n_floats, sizeof(float), err)) &&
               (r->copy = arena_reserve(a, n_floats, sizeof(float), err)) &&
               (r->logits =
                    arena_reserve(a, tp_rank_logit_floats(r->plan, n_batch), sizeof(float), err)) &&
               (r->spans = arena_reserve(a, (size_t)n_batch + 1, sizeof *r->spans, err)) &&
               (r->candidates =
                    arena_reserve(a, CLUSTER_MAX_CANDIDATES, sizeof *r->candidates, err)) &&
               wakeup_open(&r->has_job, err) && wakeup_open(&r->has_finished, err) &&
               thread_start(&r->comm_thread, tp_rank_comm_main, r, err);
}

void tp_rank_stop(tp_rank *r) {
    r->is_stopping = true;
    if (r->is_running) {
        wakeup_signal(&r->has_job);
        pthread_join(r->comm_thread, NULL);
    }
    r->is_running = false;
    wakeup_close(&r->has_job);
    wakeup_close(&r->has_finished);
}
