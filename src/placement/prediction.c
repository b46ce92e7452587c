// prediction.c: how fast each way of running a model would be, from short trials of the machines
// and the links. Decoding is bound by the bytes that it reads, and a prompt by its multiply-adds
// too.
#include "cluster/all_reduce.h"
#include "engine/engine.h"
#include "node/calibration.h"

enum { PREDICTION_PROMPT = 2048, PREDICTION_DEPTH = 128 };

// Attention and the delta rule work in floats, which take this many times as long.
enum { PREDICTION_FLOAT_COST = 4 };

#define PREDICTION_SWAP_SECONDS 10e-6 // to pack, to add, and to notice that a message has come

// ---- What a block asks of a machine

typedef struct workload {
    double bytes, multiply_adds;
} workload;

static void prediction_count(void *user, const infer_op_info *info) {
    workload *w = user;
    w->bytes += info->bytes;
    w->multiply_adds += info->multiply_adds;
}

// For the next token, or for a batch in the middle of a prompt.
static workload prediction_work(const plan *p, int index, int n_rows) {
    const step_span span = {0, n_rows == 1 ? PREDICTION_DEPTH : (PREDICTION_PROMPT - n_rows) / 2,
                            n_rows, .n_outputs = 1};
    const step s = {&span, 1, n_rows, .n_outputs = 1};
    workload all = {0};
    for (const op *o = p->ops + p->first_op[index]; o < p->ops + p->first_op[index + 1]; o++) {
        workload w = {0};
        profiler_report(&(profiler){&w, prediction_count}, "", o, &s, 0);
        bool is_float = o->kind == OP_ATTEND || o->kind == OP_DELTA_RULE;
        all.bytes += w.bytes;
        all.multiply_adds += w.multiply_adds * (is_float ? PREDICTION_FLOAT_COST : 1);
    }
    return all;
}

// `read_rate` is the machine's, alone or beside the others.
static double prediction_block(const node *n, double read_rate, const plan *p, int index,
                               int n_rows) {
    workload w = prediction_work(p, index, n_rows);
    return (index > 0 ? n->times.block : 0) + w.bytes / read_rate +
           (n_rows > 1 ? w.multiply_adds / n->times.speed : 0);
}

static double prediction_blocks(const infer_model *m, const node *n, block_range blocks,
                                int n_rows) {
    double seconds = n->times.hand_off;
    for (int i = blocks.first; i < blocks.end; i++)
        seconds += prediction_block(n, n->times.read_rate, &m->plan, i, n_rows);
    return seconds;
}

// ---- Trials

static double prediction_token_bytes(const network *net, const weight *w) {
    const residual_block *b = &net->blocks[w->block];
    bool is_routed = w->n_experts > 1 && b->kind == BLOCK_FEED_FORWARD;
    return w->role != WEIGHT_MATRIX
               ? 0
               : (double)weight_bytes(w) *
                     (is_routed ? (double)b->feed_forward.n_used / w->n_experts : 1);
}

// As many bytes as a token reads, within reason, in the formats at the middle of each third of
// them.
static calibration_request prediction_trial(const infer_model *m) {
    const network *net = &m->net;
    double by_format[FORMAT_ID_LIMIT] = {0}, total = 0, so_far = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        by_format[w->format->id] += prediction_token_bytes(net, w);
        total += prediction_token_bytes(net, w);
    }
    calibration_request t = {.n_bytes = (uint32_t)fmin(total, CALIBRATION_MAX_BYTES)};
    for (int id = 0, i = 0; id < COUNT_OF(by_format); so_far += by_format[id++])
        for (; i < COUNT_OF(t.formats) && so_far + by_format[id] > total * (i + 0.5) / 3; i++)
            t.formats[i] = (uint16_t)id;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        uint64_t room = min_u64(machine_free_bytes(n->offer.pools),
                                n->offer.gpu.free_bytes ? n->offer.gpu.free_bytes : UINT64_MAX);
        t.n_bytes = (uint32_t)min_u64(t.n_bytes, room / 4 / (uint64_t)m->info.n_nodes);
    }
    return t;
}

static bool prediction_ask(const node *n, calibration_request t, infer_error *err) {
    remote *r = (remote *)n->device;
    return remote_unlock(r, remote_lock(r) && remote_begin_calibration(r, t), err);
}

static bool prediction_hear(const node *n, node_speed *times, infer_error *err) {
    remote *r = (remote *)n->device;
    return remote_unlock(r, remote_lock(r) && remote_finish_calibration(r, times), err);
}

// Each alone, and then all at once, since processes on one host share its memory bus.
static bool prediction_time_all(infer_model *m, calibration *own, infer_error *err) {
    node *first = m->nodes, *end = m->nodes + m->info.n_nodes;
    calibration_request t = prediction_trial(m);
    bool ok = calibration_run(own, &m->local, t, &first->times, err);
    node_speed together = first->times;
    if (!first[1].device) { // it is yet to be bought
        first[1].times = together;
        first->info.read_rate = first[1].info.read_rate = together.read_rate;
        return ok;
    }
    for (node *n = first + 1; ok && n < end; n++)
        ok = prediction_ask(n, t, err) && prediction_hear(n, &n->times, err);
    t.is_quick = true;
    for (node *n = first + 1; ok && n < end; n++) ok = prediction_ask(n, t, err);
    for (node *n = first; ok && n < end; n++) {
        ok = n == first ? calibration_run(own, &m->local, t, &together, err)
                        : prediction_hear(n, &together, err);
        n->info.read_rate = fminf(together.read_rate, n->times.read_rate);
    }
    return ok;
}

bool prediction_measure(infer_model *m, infer_error *err) {
    if (m->nodes[0].info.read_rate > 0) return true;
    calibration own = {0};
    bool ok = prediction_time_all(m, &own, err);
    calibration_close(&own);
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        n->info.hand_off = n->times.hand_off;
    return ok;
}

// ---- The three ways

static int prediction_batch(const infer_model *m) {
    return max_int(min_int(m->info.n_batch, PREDICTION_PROMPT), 2);
}

infer_prediction prediction_alone(const infer_model *m) {
    const block_range all = {0, m->net.n_blocks};
    const int n_rows = prediction_batch(m);
    return (infer_prediction){n_rows / prediction_blocks(m, m->nodes, all, n_rows),
                              1 / prediction_blocks(m, m->nodes, all, 1), NULL};
}

// A token passes each machine and link in turn. Batches follow each other at the slowest's pace.
infer_prediction prediction_by_layers(const infer_model *m) {
    enum { BATCHES = 8, BATCH = PREDICTION_PROMPT / BATCHES };
    const double row_bytes = (double)m->plan.carried * sizeof(float);
    const block_range head = {m->net.n_blocks - 1, m->net.n_blocks};
    double token = prediction_blocks(m, m->nodes, head, 1), first_batch = token, slowest = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        const infer_node_info *i = &n->info;
        const block_range own = {network_layer_start(&m->net, i->first_layer),
                                 network_layer_start(&m->net, i->first_layer + i->n_layers)};
        if (i->n_layers == 0) continue;
        double batch = prediction_blocks(m, n, own, BATCH);
        double hop = n == m->nodes ? 0 : row_bytes / i->link_rate;
        token += prediction_blocks(m, n, own, 1) + i->round_trip + 2 * hop;
        first_batch += batch + i->round_trip + BATCH * hop;
        slowest = fmax(slowest, fmax(batch, BATCH * hop));
    }
    return (infer_prediction){PREDICTION_PROMPT / (first_batch + (BATCHES - 1) * slowest),
                              1 / token, NULL};
}

// One way, with a machine's one link carrying what it sends to all the others.
static double prediction_send(const infer_model *m, double n_bytes) {
    double seconds = 0;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        seconds = fmax(seconds, n->info.round_trip / 2 +
                                    (m->info.n_nodes - 1) * n_bytes / n->info.link_rate);
    return seconds + PREDICTION_SWAP_SECONDS;
}

// Each block waits for its slowest rank. The sums of a prompt travel while its other lane runs.
static double prediction_tensor_step(const infer_model *m, int n_rows) {
    const double n_floats = (double)n_rows * m->net.n_embd;
    double seconds = prediction_send(m, n_floats * sizeof(float)) + prediction_send(m, 0);
    for (int i = 0; i < m->net.n_blocks; i++) {
        int n_swaps =
            i == 0 || i == m->net.n_blocks - 1 ? 0 : 1 + block_norms_all_heads(&m->net.blocks[i]);
        double slowest = 0,
               swap = n_swaps ? prediction_send(m, n_floats / GROUP * sizeof(sum_group)) : 0;
        for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
            if (n->shard->owned[i])
                slowest = fmax(slowest, (double)n->times.hand_off * max_int(n_swaps, 1) +
                                            prediction_block(n, n->info.read_rate, &n->shard->plan,
                                                             i, n_rows));
        seconds += (n_rows > 1 ? fmax(slowest, swap) : slowest + swap) +
                   (n_swaps > 1 ? prediction_send(m, 0) : 0);
    }
    return seconds;
}

infer_prediction prediction_by_tensors(const infer_model *m) {
    const int n_rows = max_int(prediction_batch(m) / 2, 2);
    return (infer_prediction){n_rows / prediction_tensor_step(m, n_rows),
                              1 / prediction_tensor_step(m, 1), NULL};
}

#undef PREDICTION_SWAP_SECONDS
