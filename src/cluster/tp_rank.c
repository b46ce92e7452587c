// tp_rank.c: see tp_rank.h.
#include "cluster/tp_rank.h"

enum { MICROBATCH_MIN_ROWS = 32 }; // the fewest that are worth a microbatch

static size_t tp_rank_floats(const plan *p, int n_rows) {
    return (size_t)n_rows * (size_t)p->carried;
}

// Between connections, a block replaces the start of each row with its result. Each rank keeps the
// streams for itself, so its device works on the rows in place.
static bool tp_rank_has_streams(const plan *p) { return p->net->residual != RESIDUAL_PLAIN; }

// The groups of a row that an all-reduce sums.
static size_t tp_rank_groups(const plan *p) {
    return (size_t)(tp_rank_has_streams(p) ? p->net->n_embd : p->carried) / GROUP;
}

static size_t tp_rank_message_bytes(const plan *p, int n_rows) {
    return sizeof(wire_sum) + (size_t)n_rows * tp_rank_groups(p) * sizeof(sum_group);
}

// ---- All-reduce

// Exchanges messages, and checks that all ranks are at the same block and chose the same experts.
// If this rank has a share of the block, its values must already be in its own message.
static bool tp_rank_all_gather(tp_rank *r, const microbatch *batch, int n_rows, size_t size,
                               bool spins, infer_error *err) {
    mesh_message *own = &r->messages[r->mesh.own];
    *own->sum = (wire_sum){(uint32_t)batch->block, (uint32_t)n_rows, batch->routing};
    own->size = r->owned[batch->block] ? size : sizeof *own->sum;
    if (!mesh_all_gather(&r->mesh, r->messages, size, spins, err)) return false;
    int first = -1; // the first rank that sent values
    for (int i = 0; i < r->mesh.n_ranks; i++) {
        const mesh_message *m = &r->messages[i];
        if (m->sum->block != own->sum->block || m->sum->n_rows != own->sum->n_rows) {
            protocol_unexpected((frame){(uint32_t)m->size, FRAME_SUM}, err);
            return mesh_fail(&r->mesh, i);
        }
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

// Moves the output rows of each span together, dropping the other rows.
static void tp_rank_select(const tp_rank *r, const step *s, float *to, const float *from) {
    for (const step_span *span = s->spans; span < s->spans + s->n_spans; span++) {
        size_t n = tp_rank_floats(r->plan, span->n_outputs);
        from += tp_rank_floats(r->plan, span->n_rows);
        memmove(to, from - n, n * sizeof *to);
        to += n;
    }
}

// Copies some columns of the rows to column `to` of the features.
static void tp_rank_copy_feature(const tp_rank *r, const microbatch *batch, slice from, int to) {
    for (int row = 0; row < batch->step.n_rows; row++)
        memcpy(batch->features + tp_rank_floats(r->whole, row) + to,
               batch->rows + tp_rank_floats(r->plan, row) + from.first,
               (size_t)from.width * sizeof(float));
}

// Copies the residual to the device's rows for the next block, and saves any that a drafter needs.
static void tp_rank_prepare_next_block(const tp_rank *r, const microbatch *batch, int n_rows) {
    if (!tp_rank_has_streams(r->plan))
        memcpy(batch->step.residual, batch->rows, tp_rank_floats(r->plan, n_rows) * sizeof(float));
    if (!batch->features) return;
    const network *net = r->whole->net;
    const slice residual = {BUFFER_RESIDUAL, 0, net->n_embd}, features = r->whole->features;
    for (int i = 0; i < net->draft_inputs.n_taps && !tp_rank_has_streams(r->plan); i++)
        if (network_layer_start(net, net->draft_inputs.taps[i]) == batch->block + 1)
            tp_rank_copy_feature(r, batch, residual, features.first + i * net->n_embd);
    if (batch->block + 2 < net->n_blocks) return;
    tp_rank_copy_feature(r, batch, residual, 0);
    if (tp_rank_has_streams(r->plan)) tp_rank_copy_feature(r, batch, features, features.first);
}

static bool tp_rank_selects(const plan *p, int index) {
    return p->ops[p->first_op[index]].kind == OP_KEEP_OUTPUTS;
}

static int tp_rank_rows_after(const tp_rank *r, const microbatch *batch) {
    const op *last = &r->plan->ops[r->plan->first_op[batch->block + 1] - 1];
    return step_op_rows(&batch->step, last);
}

// A rank adds its own partial sum in quantized form too, so that all ranks get the same bits.
static bool tp_rank_all_reduce(tp_rank *r, const microbatch *batch, bool spins, infer_error *err) {
    const int n_rows = tp_rank_rows_after(r, batch);
    const bool replaces = tp_rank_has_streams(r->plan);
    const size_t n_groups = tp_rank_groups(r->plan), size = tp_rank_message_bytes(r->plan, n_rows);
    if (tp_rank_selects(r->plan, batch->block))
        tp_rank_select(r, &batch->step, batch->rows, batch->rows);
    sum_group *own = (sum_group *)(r->messages[r->mesh.own].sum + 1);
    for (int row = 0; row < n_rows && r->owned[batch->block]; row++, own += n_groups) {
        const size_t at = tp_rank_floats(r->plan, row);
        all_reduce_pack(own, batch->step.residual + at, replaces ? NULL : batch->rows + at,
                        n_groups);
    }
    if (!tp_rank_all_gather(r, batch, n_rows, size, spins, err)) return false;
    for (int row = 0; row < n_rows; row++) {
        float *x = batch->rows + tp_rank_floats(r->plan, row);
        const sum_group *parts[SHARD_MAX_RANKS];
        int n_parts = 0;
        for (const mesh_message *m = r->messages; m < r->messages + r->mesh.n_ranks; m++)
            if (m->size == size)
                parts[n_parts++] = (const sum_group *)(m->sum + 1) + (size_t)row * n_groups;
        if (replaces) memset(x, 0, n_groups * GROUP * sizeof *x);
        all_reduce_add(x, parts, n_parts, n_groups);
    }
    tp_rank_prepare_next_block(r, batch, n_rows);
    return true;
}

// The sum of squares of a row's queries (which = 0) or keys (which = 1).
static float *tp_rank_square(const tp_rank *r, const microbatch *batch, int row, int which) {
    return batch->step.residual + tp_rank_floats(r->plan, row) + r->plan->squares[which].first;
}

// For a QK norm over all heads: turns each row's two sums of squares into means over all ranks.
static bool tp_rank_all_reduce_squares(tp_rank *r, const microbatch *batch, infer_error *err) {
    const attention *a = &r->plan->net->blocks[batch->block].attention;
    const int n = 2 * batch->step.n_rows;
    const size_t size = sizeof(wire_sum) + (size_t)n * sizeof(float);
    float *own = (float *)(r->messages[r->mesh.own].sum + 1);
    for (int i = 0; i < n; i++) {
        bool is_duplicate = i % 2 == 1 && a->repeats_keys; // another rank counts these keys
        own[i] = is_duplicate ? 0 : *tp_rank_square(r, batch, i / 2, i % 2);
    }
    if (!tp_rank_all_gather(r, batch, batch->step.n_rows, size, true, err)) return false;
    for (int i = 0; i < n && r->owned[batch->block]; i++) {
        float sum = 0;
        for (const mesh_message *m = r->messages; m < r->messages + r->mesh.n_ranks; m++)
            if (m->size == size) sum += ((const float *)(m->sum + 1))[i];
        const int n_whole = (i % 2 ? a->k_norm : a->q_norm)->row_cut.n_whole;
        *tp_rank_square(r, batch, i / 2, i % 2) = sum / (float)n_whole;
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

// The rows of a span from row `n` on.
static step_span tp_rank_span_after(step_span span, int n) {
    int n_rest = span.n_rows - n;
    return (step_span){
        .session = span.session,
        .position = span.position + n,
        .n_rows = n_rest,
        .n_outputs = min_int(span.n_outputs, n_rest),
        .checkpoint = max_int(span.checkpoint - n, -1),
        .n_tentative = span.n_tentative,
    };
}

// The first `n` rows of a span.
static step_span tp_rank_span_before(step_span span, int n) {
    int n_rest = span.n_rows - n;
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
    for (const step_span *span = s->spans; span < s->spans + s->n_spans; span++) {
        if (n_left <= 0) { // the first microbatch is full
            tp_rank_add_span(r, batches, 1, *span);
        } else if (n_left < span->n_rows && span->n_tentative == 0) {
            tp_rank_add_span(r, batches, 0, tp_rank_span_before(*span, n_left));
            tp_rank_add_span(r, batches, 1, tp_rank_span_after(*span, n_left));
        } else {
            tp_rank_add_span(r, batches, 0, *span);
        }
        n_left -= span->n_rows;
    }
    for (int i = 0; i < 2; i++) {
        const int first = i == 0 ? 0 : batches[0].step.n_rows;
        batches[i].rows = r->rows + tp_rank_floats(r->plan, first);
        batches[i].step.residual =
            (tp_rank_has_streams(r->plan) ? r->rows : r->copy) + tp_rank_floats(r->plan, first);
        batches[i].step.routing = &batches[i].routing;
        if (r->whole && r->whole->net->draft_inputs.keeps_rows)
            batches[i].features = s->residual + tp_rank_floats(r->whole, first);
        tp_rank_prepare_next_block(r, &batches[i], batches[i].step.n_rows);
    }
    return batches[1].step.n_rows > 0 ? 2 : 1;
}

static bool tp_rank_is_connection(const tp_rank *r, int block) {
    return r->plan->net->blocks[block].kind == BLOCK_CONNECTION;
}

// A connection needs no all-reduce, so it runs together with the block after it.
static bool tp_rank_submit(const tp_rank *r, microbatch *batch, step_part part, infer_error *err) {
    const int block = batch->block;
    const block_range range = {block - tp_rank_is_connection(r, block - 1),
                               block + r->owned[block]};
    batch->step.part = part;
    return range.first == range.end || r->device->submit(r->device, &batch->step, range, err);
}

// Runs one block of a microbatch. The comm thread may be reducing the other microbatch meanwhile,
// and has finished if this returns true.
static bool tp_rank_compute(tp_rank *r, microbatch *batch, infer_error *err) {
    bool has_halves = block_norms_all_heads(&r->plan->net->blocks[batch->block]);
    batch->routing = 0;
    if (!tp_rank_submit(r, batch, has_halves ? STEP_TO_SQUARES : STEP_WHOLE, err)) return false;
    if (!tp_rank_await_comm_thread(r, err)) return false;
    if (!has_halves) return true;
    return tp_rank_all_reduce_squares(r, batch, err) &&
           tp_rank_submit(r, batch, STEP_FROM_MEANS, err);
}

// Runs a microbatch's block and its all-reduce, which with `overlaps` is left to the comm thread.
static bool tp_rank_run_block(tp_rank *r, microbatch *batch, bool overlaps, infer_error *err) {
    if (tp_rank_rows_after(r, batch) == 0) return tp_rank_await_comm_thread(r, err);
    if (!tp_rank_compute(r, batch, err)) return false;
    if (tp_rank_is_connection(r, batch->block)) {
        tp_rank_prepare_next_block(r, batch, tp_rank_rows_after(r, batch));
        return true;
    }
    if (!overlaps) return tp_rank_all_reduce(r, batch, true, err);
    tp_rank_post(r, batch);
    return true;
}

bool tp_rank_run_layers(tp_rank *r, const step *s, infer_error *err) {
    const int lm_head = r->plan->net->n_blocks - 1;
    microbatch batches[2] = {{.block = 0}, {.block = 0}};
    int n_batches = tp_rank_make_microbatches(r, s, batches);
    bool ok = true;
    r->mesh.failed_rank = -1;
    for (int block = 1; ok && block < lm_head; block++) { // block 0 is the embedding
        if (tp_rank_is_connection(r, block) && block + 1 < lm_head) continue;
        for (int i = 0; ok && i < n_batches; i++) {
            batches[i].block = block;
            ok = tp_rank_run_block(r, &batches[i], n_batches > 1, err);
        }
    }
    if (!tp_rank_await_comm_thread(r, ok ? err : NULL) || !ok) return false;
    if (tp_rank_selects(r->plan, lm_head))
        tp_rank_select(r, s, r->rows, r->rows);
    else
        memmove(r->rows + tp_rank_floats(r->plan, batches[0].step.n_outputs), batches[1].rows,
                tp_rank_floats(r->plan, batches[1].step.n_outputs) * sizeof(float));
    return true;
}

// The LM head has no state, so any session and position will do.
bool tp_rank_run_lm_head(const tp_rank *r, const step *s, int first, int n, float *const *logits,
                         float *const *hidden, infer_error *err) {
    const int end = r->plan->net->n_blocks;
    const step_span span = {
        .session = s->spans->session, .n_rows = n, .n_outputs = n, .checkpoint = -1};
    const step part = {
        .spans = &span,
        .n_spans = 1,
        .n_rows = n,
        .n_outputs = n,
        .logits = logits,
        .hidden = hidden,
        .residual = r->rows + tp_rank_floats(r->plan, first),
    };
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

static bool tp_rank_allocate(tp_rank *r, int n_batch, arena *a, infer_error *err) {
    const size_t n_floats = tp_rank_floats(r->plan, n_batch);
    for (int i = 0; i < r->mesh.n_ranks; i++) {
        r->messages[i].sum = arena_reserve(a, tp_rank_message_bytes(r->plan, n_batch), 1, err);
        if (!r->messages[i].sum) return false;
    }
    r->rows = arena_reserve(a, n_floats, sizeof(float), err);
    if (!r->rows) return false;
    r->copy = arena_reserve(a, tp_rank_has_streams(r->plan) ? 0 : n_floats, sizeof(float), err);
    if (!r->copy) return false;
    r->logits = arena_reserve(a, tp_rank_logit_floats(r->plan, n_batch), sizeof(float), err);
    if (!r->logits) return false;
    r->spans = arena_reserve(a, (size_t)n_batch + 1, sizeof *r->spans, err);
    if (!r->spans) return false;
    r->candidates = arena_reserve(a, CLUSTER_MAX_CANDIDATES, sizeof *r->candidates, err);
    return r->candidates != NULL;
}

bool tp_rank_start(tp_rank *r, int n_batch, arena *a, infer_error *err) {
    if (!tp_rank_allocate(r, n_batch, a, err)) return false;
    if (!wakeup_open(&r->has_job, err) || !wakeup_open(&r->has_finished, err)) return false;
    r->is_running = thread_start(&r->comm_thread, tp_rank_comm_main, r, err);
    return r->is_running;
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
