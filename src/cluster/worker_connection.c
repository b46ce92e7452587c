// worker_connection.c: a worker's loop over requests, and its sessions, steps and state transfers.
#include "cluster/worker_connection.h"

static bool connection_open_session(worker_connection *v, frame f, infer_error *err) {
    wire_open open;
    if (!channel_read(v->channel, &open, sizeof open, err)) return false;
    if (open.n_ctx < 1 || open.n_ctx > v->config.cpu.n_ctx ||
        session_link_find(v->sessions, open.session, NULL))
        return protocol_unexpected(f, err);
    node_config config = node_config_for_session(v->config, open.n_ctx);
    memory_need d = memory_of_device(&config);
    if (!connection_has_room(v, memory_add_sessions(v->memory_used, d, 1)))
        return FAIL(err, INFER_ERROR_MEMORY, "its budget has no room for one more session");
    connection_session *s =
        session_link_add(&v->sessions, open.session, sizeof *s, v->arena.allocator, err);
    if (!s) return false;
    s->n_ctx = open.n_ctx;
    s->memory_need = d;
    v->memory_used = memory_add_sessions(v->memory_used, d, 1);
    return v->device->open_session(v->device, open.session, s->n_ctx, err) &&
           channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}

// A coordinator that has reconnected closes sessions that were never opened here.
static void connection_close_session(worker_connection *v, int id) {
    connection_session *s = session_link_take(&v->sessions, id);
    if (!s) return;
    v->device->close_session(v->device, id);
    v->memory_used = memory_add_sessions(v->memory_used, s->memory_need, -1);
    arena_free(&s->link.arena);
}

static bool connection_has_state(const worker_connection *v, const connection_session *s,
                                 bool of_checkpoint) {
    return of_checkpoint ? s->has_checkpoint
                         : s->has_state || !(v->net.is_recurrent || v->net.window);
}

static bool connection_accept_span(worker_connection *v, const step_span *span, step *st) {
    connection_session *s = session_link_find(v->sessions, span->session, NULL);
    if (!s || s->last_step == v->n_steps || span->position < 0 || span->position > s->n_evaluated ||
        span->n_rows < 1 ||
        span->n_rows > min_int(s->n_ctx - span->position, v->config.cpu.n_batch - st->n_rows) ||
        span->n_outputs < 0 || span->n_outputs > span->n_rows || span->checkpoint < -1 ||
        (span->position > 0 && !connection_has_state(v, s, span->restore)) ||
        span->n_tentative < 0 ||
        span->n_tentative > min_int(span->n_rows - 1, v->net.draft_inputs.n_tentative) ||
        span->checkpoint >= span->n_rows - span->n_tentative || span->n_replayed < 0 ||
        span->n_replayed > (span->restore || span->position == 0 ? 0 : s->n_tentative))
        return false;
    s->n_tentative = span->n_tentative;
    s->has_state = true;
    s->last_step = v->n_steps;
    s->n_evaluated = span->position + span->n_rows;
    s->has_checkpoint |= span->checkpoint >= 0;
    st->n_spans++;
    st->n_rows += span->n_rows;
    st->n_outputs += span->n_outputs;
    return true;
}

static bool connection_step(worker_connection *v, frame f, infer_error *err) {
    channel *c = v->channel;
    wire_step head;
    if (!channel_read(c, &head, sizeof head, err)) return false;
    const int n_spans = head.n_spans;
    uint64_t head_bytes = sizeof head + head.n_spans * sizeof(step_span);
    if (n_spans > v->config.cpu.n_batch || head_bytes > f.size ||
        head.n_candidates > CLUSTER_MAX_CANDIDATES)
        return protocol_unexpected(f, err);
    if (!channel_read(c, v->spans, head.n_spans * sizeof(step_span), err)) return false;
    step st = {v->spans, .residual = v->residual, head.n_candidates};
    v->n_steps++;
    for (int i = 0; i < n_spans; i++)
        if (!connection_accept_span(v, &v->spans[i], &st)) return protocol_unexpected(f, err);
    size_t size = step_residual_bytes(&st, &v->plan, v->blocks.first);
    if (head_bytes + size != f.size) return protocol_unexpected(f, err);
    if (!channel_read(c, v->residual, size, err)) return false;
    if (v->net.is_shard) return connection_run_rank(v, &st, err);
    return v->device->submit(v->device, &st, v->blocks, err) &&
           channel_send(c, FRAME_ROWS, v->residual,
                        step_residual_bytes(&st, &v->plan, v->blocks.end), err);
}

static bool connection_accept_transfer(worker_connection *v, const state_transfer *x) {
    connection_session *s = session_link_find(v->sessions, x->session, NULL);
    bool is_page = x->kind == TRANSFER_PAGE, extends = is_page && x->is_inward;
    if (!s || x->kind < 0 || x->kind >= N_TRANSFER_KINDS || x->first < 0 || x->first > x->end ||
        x->first > s->n_evaluated || x->end > (extends ? s->n_ctx : s->n_evaluated) ||
        x->end - x->first >
            (is_page ? NODE_MAX_PAGE : v->net.window - 1 + attention_window_slack(0)) ||
        !(is_page || x->is_inward || connection_has_state(v, s, x->kind == TRANSFER_CHECKPOINT)))
        return false;
    if (extends) s->n_evaluated = max_int(s->n_evaluated, x->end);
    s->has_state |= x->is_inward && x->kind == TRANSFER_LIVE;
    s->has_checkpoint |= x->is_inward && x->kind == TRANSFER_CHECKPOINT;
    return true;
}

static bool connection_transfer_state(worker_connection *v, frame f, infer_error *err) {
    channel *c = v->channel;
    state_transfer x;
    if (!channel_read(c, &x, sizeof x, err)) return false;
    bool ok = connection_accept_transfer(v, &x) || protocol_unexpected(f, err);
    for (block_range one = {v->blocks.first, v->blocks.first + 1}; ok && one.first < v->blocks.end;
         one.first = one.end++) {
        size_t size = v->config.cpu.blocks[one.first] ? transfer_bytes(&x, &v->plan, one) : 0;
        ok = size == 0 || ((!x.is_inward || channel_expect(c, FRAME_STATE, v->state, size, err)) &&
                           v->device->transfer_state(v->device, &x, v->state, one, err) &&
                           (x.is_inward || channel_send(c, FRAME_STATE, v->state, size, err)));
    }
    return ok && channel_send(c, FRAME_ROWS, NULL, 0, err);
}

static bool connection_answer(worker_connection *v, frame f, infer_error *err) {
    channel *c = v->channel;
    bool has_offered = v->resources.n_threads > 0;
    if (f.type == FRAME_PING)
        return channel_read(c, v->scratch, f.size, err) &&
               channel_send(c, FRAME_DONE, NULL, 0, err);
    if (f.type == FRAME_MODEL && !has_offered) return connection_offer(v, f, err);
    if (f.type == FRAME_CHOICE && has_offered && !v->device) return connection_note_choice(v, err);
    if (f.type == FRAME_CALIBRATE && has_offered && !v->device)
        return connection_calibrate(v, f, err);
    if (f.type == FRAME_RENDEZVOUS && has_offered && !v->device && !v->rendezvous.rank)
        return connection_rendezvous(v, f, err);
    if (f.type == FRAME_LOAD && has_offered && !v->device) return connection_load(v, err);
    if (f.type == FRAME_OPEN && v->device) return connection_open_session(v, f, err);
    if (f.type == FRAME_STEP && v->device) return connection_step(v, f, err);
    if (f.type == FRAME_TRANSFER && v->device) return connection_transfer_state(v, f, err);
    if (f.type != FRAME_CLOSE) return protocol_unexpected(f, err);
    int32_t id = 0;
    if (!channel_read(c, &id, sizeof id, err)) return false;
    connection_close_session(v, id);
    return true;
}

void connection_serve(worker_connection *v, infer_error *cause) {
    if (!v->scratch) v->scratch = arena_reserve(&v->arena, PROTOCOL_CHUNK, 1, cause);
    frame f;
    for (bool ok = v->scratch != NULL; ok;)
        ok = channel_await(v->channel, &f, INFINITY, cause) == ARRIVAL_HERE &&
             connection_answer(v, f, cause);
}

void connection_free(worker_connection *v) {
    connection_leave(v);
    calibration_close(&v->calibration);
    while (v->sessions) connection_close_session(v, v->sessions->id);
    if (v->device) v->device->free(v->device);
    weight_fetch_release(&v->weight_fetch);
    gguf_close(&v->gguf);
    arena_free(&v->arena);
}
