// worker_connection.c: a worker's loop over requests, and its sessions, steps and state transfers.
#include "cluster/worker_connection.h"

static bool connection_open_session(worker_connection *conn, frame f, infer_error *err) {
    wire_open open;
    if (!channel_read(conn->channel, &open, sizeof open, err)) return false;
    if (open.n_ctx < 1 || open.n_ctx > conn->config.cpu.n_ctx ||
        session_link_find(conn->sessions, open.session, NULL))
        return protocol_unexpected(f, err);
    node_config config = node_config_for_session(conn->config, open.n_ctx);
    memory_need device_need = memory_of_device(&config);
    if (!connection_has_room(conn, memory_add_sessions(conn->memory_used, device_need, 1)))
        return FAIL(err, INFER_ERROR_MEMORY, "its budget has no room for one more session");
    connection_session *s =
        session_link_add(&conn->sessions, open.session, sizeof *s, conn->arena.allocator, err);
    if (!s) return false;
    s->n_ctx = open.n_ctx;
    s->memory_need = device_need;
    conn->memory_used = memory_add_sessions(conn->memory_used, device_need, 1);
    return conn->device->open_session(conn->device, open.session, s->n_ctx, err) &&
           channel_send(conn->channel, FRAME_DONE, NULL, 0, err);
}

// A coordinator that has reconnected closes sessions that were never opened here.
static void connection_close_session(worker_connection *conn, int id) {
    connection_session *s = session_link_take(&conn->sessions, id);
    if (!s) return;
    conn->device->close_session(conn->device, id);
    conn->memory_used = memory_add_sessions(conn->memory_used, s->memory_need, -1);
    arena_free(&s->link.arena);
}

static bool connection_has_state(const worker_connection *conn, const connection_session *s,
                                 bool of_checkpoint) {
    return of_checkpoint ? s->has_checkpoint
                         : s->has_state || !(conn->net.is_recurrent || conn->net.window);
}

static bool connection_is_valid_span(const worker_connection *conn, const connection_session *s,
                                     const step_span *span, int n_free_rows) {
    if (span->position < 0 || span->position > s->n_evaluated) return false;
    if (span->position > 0 && !connection_has_state(conn, s, span->restore)) return false;
    const int max_rows = min_int(s->n_ctx - span->position, n_free_rows);
    if (span->n_rows < 1 || span->n_rows > max_rows) return false;
    if (span->n_outputs < 0 || span->n_outputs > span->n_rows) return false;
    const int max_tentative = min_int(span->n_rows - 1, conn->net.draft_inputs.n_tentative);
    if (span->n_tentative < 0 || span->n_tentative > max_tentative) return false;
    if (span->checkpoint < -1 || span->checkpoint >= span->n_rows - span->n_tentative) return false;
    const int max_replayed = span->restore || span->position == 0 ? 0 : s->n_tentative;
    return span->n_replayed >= 0 && span->n_replayed <= max_replayed;
}

// Checks a span and adds it to the step, in which a session may appear only once.
static bool connection_accept_span(worker_connection *conn, const step_span *span, step *st) {
    connection_session *s = session_link_find(conn->sessions, span->session, NULL);
    if (!s || s->last_step == conn->n_steps) return false;
    if (!connection_is_valid_span(conn, s, span, conn->config.cpu.n_batch - st->n_rows))
        return false;
    s->n_tentative = span->n_tentative;
    s->has_state = true;
    s->last_step = conn->n_steps;
    s->n_evaluated = span->position + span->n_rows;
    s->has_checkpoint |= span->checkpoint >= 0;
    st->n_spans++;
    st->n_rows += span->n_rows;
    st->n_outputs += span->n_outputs;
    return true;
}

static bool connection_step(worker_connection *conn, frame f, infer_error *err) {
    channel *c = conn->channel;
    wire_step header;
    if (!channel_read(c, &header, sizeof header, err)) return false;
    const int n_spans = header.n_spans;
    uint64_t header_bytes = sizeof header + header.n_spans * sizeof(step_span);
    if (n_spans > conn->config.cpu.n_batch || header_bytes > f.size ||
        header.n_candidates > CLUSTER_MAX_CANDIDATES)
        return protocol_unexpected(f, err);
    if (!channel_read(c, conn->spans, header.n_spans * sizeof(step_span), err)) return false;
    step st = {
        .spans = conn->spans, .residual = conn->residual, .n_candidates = header.n_candidates};
    conn->n_steps++;
    for (int i = 0; i < n_spans; i++)
        if (!connection_accept_span(conn, &conn->spans[i], &st)) return protocol_unexpected(f, err);
    size_t size = step_residual_bytes(&st, &conn->plan, conn->blocks.first);
    if (header_bytes + size != f.size) return protocol_unexpected(f, err);
    if (!channel_read(c, conn->residual, size, err)) return false;
    if (conn->net.is_shard) return connection_run_rank(conn, &st, err);
    return conn->device->submit(conn->device, &st, conn->blocks, err) &&
           channel_send(c, FRAME_ROWS, conn->residual,
                        step_residual_bytes(&st, &conn->plan, conn->blocks.end), err);
}

static bool connection_accept_transfer(worker_connection *conn, const state_transfer *x) {
    connection_session *s = session_link_find(conn->sessions, x->session, NULL);
    bool is_page = x->kind == TRANSFER_PAGE, extends = is_page && x->is_inward;
    if (!s || x->kind < 0 || x->kind >= N_TRANSFER_KINDS) return false;
    if (x->first < 0 || x->first > x->end || x->first > s->n_evaluated) return false;
    if (x->end > (extends ? s->n_ctx : s->n_evaluated)) return false;
    const int max_positions =
        is_page ? NODE_MAX_PAGE : conn->net.window - 1 + attention_window_slack(0);
    if (x->end - x->first > max_positions) return false;
    bool reads_snapshot = !is_page && !x->is_inward;
    if (reads_snapshot && !connection_has_state(conn, s, x->kind == TRANSFER_CHECKPOINT))
        return false;
    if (extends) s->n_evaluated = max_int(s->n_evaluated, x->end);
    s->has_state |= x->is_inward && x->kind == TRANSFER_LIVE;
    s->has_checkpoint |= x->is_inward && x->kind == TRANSFER_CHECKPOINT;
    return true;
}

static bool connection_transfer_state(worker_connection *conn, frame f, infer_error *err) {
    channel *c = conn->channel;
    state_transfer x;
    if (!channel_read(c, &x, sizeof x, err)) return false;
    if (!connection_accept_transfer(conn, &x)) return protocol_unexpected(f, err);
    for (int block = conn->blocks.first; block < conn->blocks.end; block++) {
        const block_range one = {block, block + 1};
        size_t size = conn->config.cpu.blocks[block] ? transfer_bytes(&x, &conn->plan, one) : 0;
        if (size == 0) continue;
        if (x.is_inward && !channel_expect(c, FRAME_STATE, conn->state, size, err)) return false;
        if (!conn->device->transfer_state(conn->device, &x, conn->state, one, err)) return false;
        if (!x.is_inward && !channel_send(c, FRAME_STATE, conn->state, size, err)) return false;
    }
    return channel_send(c, FRAME_ROWS, NULL, 0, err);
}

static bool connection_answer(worker_connection *conn, frame f, infer_error *err) {
    channel *c = conn->channel;
    bool has_offered = conn->resources.n_threads > 0;
    if (f.type == FRAME_PING)
        return channel_read(c, conn->scratch, f.size, err) &&
               channel_send(c, FRAME_DONE, NULL, 0, err);
    if (f.type == FRAME_MODEL && !has_offered) return connection_offer(conn, f, err);
    if (f.type == FRAME_CHOICE && has_offered && !conn->device)
        return connection_remember_split(conn, err);
    if (f.type == FRAME_CALIBRATE && has_offered && !conn->device)
        return connection_calibrate(conn, f, err);
    if (f.type == FRAME_RENDEZVOUS && has_offered && !conn->device && !conn->rendezvous.rank)
        return connection_rendezvous(conn, f, err);
    if (f.type == FRAME_LOAD && has_offered && !conn->device) return connection_load(conn, err);
    if (f.type == FRAME_OPEN && conn->device) return connection_open_session(conn, f, err);
    if (f.type == FRAME_STEP && conn->device) return connection_step(conn, f, err);
    if (f.type == FRAME_TRANSFER && conn->device) return connection_transfer_state(conn, f, err);
    if (f.type != FRAME_CLOSE) return protocol_unexpected(f, err);
    int32_t id = 0;
    if (!channel_read(c, &id, sizeof id, err)) return false;
    connection_close_session(conn, id);
    return true;
}

void connection_serve(worker_connection *conn, infer_error *cause) {
    if (!conn->scratch) conn->scratch = arena_reserve(&conn->arena, PROTOCOL_CHUNK, 1, cause);
    if (!conn->scratch) return;
    frame f;
    while (channel_await(conn->channel, &f, INFINITY, cause) == ARRIVAL_HERE)
        if (!connection_answer(conn, f, cause)) return;
}

void connection_free(worker_connection *conn) {
    connection_leave_group(conn);
    calibration_close(&conn->calibration);
    while (conn->sessions) connection_close_session(conn, conn->sessions->id);
    if (conn->device) conn->device->free(conn->device);
    weight_fetch_release(&conn->weight_fetch);
    gguf_close(&conn->gguf);
    arena_free(&conn->arena);
}
