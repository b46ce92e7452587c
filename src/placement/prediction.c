// prediction.c: how fast each way of running a model would be, from the cost of its ops and the
// calibrated speeds of the nodes and links. Decode is bound by the bytes that it reads, and prefill
// by its multiply-adds too.
#include "placement/solver.h"

// The prompt whose prefill is predicted, the batches in which a layer split reads it, and the depth
// at which decode is predicted.
enum { PREDICTION_PROMPT = 2048, PREDICTION_BATCH = 256, PREDICTION_DEPTH = 128 };

// An op in floats takes this many times as long as one in int8.
enum { PREDICTION_FLOAT_COST = 4 };

// An all-reduce sends each value as 16 bits, with a float scale for each 32.
#define PREDICTION_SUM_BYTES (2 + 4.0 / GROUP)
#define PREDICTION_MESSAGE_SECONDS 10e-6 // to pack a message, to notice it and to add it

// ---- Blocks

// The cost of one decoded token, or of a batch in the middle of the prompt.
static op_cost prediction_cost(const plan *p, block_range blocks, int n_rows) {
    const step_span span = {
        .position = n_rows == 1 ? PREDICTION_DEPTH : (PREDICTION_PROMPT - n_rows) / 2,
        .n_rows = n_rows,
        .n_outputs = 1,
    };
    const step s = {.spans = &span, .n_spans = 1, .n_rows = n_rows, .n_outputs = 1};
    op_cost total = {0};
    for (int i = p->first_op[blocks.first]; i < p->first_op[blocks.end]; i++) {
        const op_cost cost = cost_of_op(&p->ops[i], &s);
        total.bytes += cost.bytes;
        total.multiply_adds += cost.multiply_adds * (cost.is_float ? PREDICTION_FLOAT_COST : 1);
    }
    return total;
}

double prediction_prefill_work(const plan *p, const node_assignment *node) {
    return prediction_cost(p, placement_layer_blocks(p->net, node), PREDICTION_BATCH).multiply_adds;
}

// The seconds that a node takes for some blocks, once it has been handed them.
static double prediction_compute(node_speed speed, const plan *p, block_range blocks, int n_rows) {
    const op_cost cost = prediction_cost(p, blocks, n_rows);
    int n_blocks = blocks.end - max_int(blocks.first, 1); // the embedding's time is the hand-off
    double seconds = (double)speed.block_seconds * n_blocks + cost.bytes / speed.read_rate;
    return n_rows == 1 ? seconds : seconds + cost.multiply_adds / speed.multiply_adds;
}

static double prediction_blocks(const placement_request *r, int node, block_range blocks,
                                int n_rows) {
    const node_speed speed = r->nodes[node].speed;
    return speed.hand_off_seconds + prediction_compute(speed, r->plan, blocks, n_rows);
}

static int prediction_batch(int n_batch) { return max_int(min_int(n_batch, PREDICTION_PROMPT), 2); }

// ---- One node, and a layer split

speed_prediction prediction_alone(const placement_request *r, int n_batch) {
    const block_range all = {0, r->plan->net->n_blocks};
    const int n_rows = prediction_batch(n_batch);
    return (speed_prediction){.prefill = n_rows / prediction_blocks(r, 0, all, n_rows),
                              .decode = 1 / prediction_blocks(r, 0, all, 1)};
}

// A token passes each node and link in turn. So does a prompt's first batch, and the other batches
// follow it at the pace of the slowest node or link.
speed_prediction prediction_by_layers(const placement_request *r, const placement *p) {
    const network *net = r->plan->net;
    const double row_bytes = (double)r->plan->carried * sizeof(float);
    const block_range lm_head = {net->n_blocks - 1, net->n_blocks};
    double token = prediction_blocks(r, 0, lm_head, 1), first_batch = token, slowest = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        if (p->nodes[i].n_layers == 0) continue;
        const node_description *node = &r->nodes[i];
        const block_range own = placement_layer_blocks(net, &p->nodes[i]);
        double batch = prediction_blocks(r, i, own, PREDICTION_BATCH);
        double row_on_link = i == 0 ? 0 : row_bytes / node->link_rate;
        token += prediction_blocks(r, i, own, 1) + node->round_trip + 2 * row_on_link;
        first_batch += batch + node->round_trip + PREDICTION_BATCH * row_on_link;
        slowest = fmax(slowest, fmax(batch, PREDICTION_BATCH * row_on_link));
    }
    const int n_later_batches = PREDICTION_PROMPT / PREDICTION_BATCH - 1;
    return (speed_prediction){
        .prefill = PREDICTION_PROMPT / (first_batch + n_later_batches * slowest),
        .decode = 1 / token,
    };
}

// ---- Tensor parallelism

// The seconds for a rank to send a message to all the others, over its one link.
static double prediction_broadcast(const placement_request *r, double n_bytes) {
    double seconds = 0;
    for (const node_description *node = r->nodes + 1; node < r->nodes + r->n_nodes; node++)
        seconds =
            fmax(seconds, node->round_trip / 2 + (r->n_nodes - 1) * n_bytes / node->link_rate);
    return seconds + PREDICTION_MESSAGE_SECONDS;
}

// A block waits for its slowest rank. The ranks read their weights at the same time.
static double prediction_slowest_rank(const placement_request *r, int block, int n_hand_offs,
                                      int n_rows) {
    double slowest = 0;
    for (int i = 0; i < r->n_nodes; i++) {
        if (!r->shards[i].owned[block]) continue;
        node_speed speed = r->nodes[i].speed;
        speed.read_rate = (float)r->nodes[i].shared_read_rate;
        double compute =
            prediction_compute(speed, &r->shards[i].plan, (block_range){block, block + 1}, n_rows);
        slowest = fmax(slowest, (double)speed.hand_off_seconds * n_hand_offs + compute);
    }
    return slowest;
}

// Each block but a connection ends in an all-reduce, and a QK norm over all heads needs a small one
// more. In prefill, one microbatch's all-reduce travels while the other is computed.
static double prediction_tensor_step(const placement_request *r, int n_rows) {
    const network *net = r->plan->net;
    const double n_values = (double)n_rows * net->n_embd;
    const double small_message = prediction_broadcast(r, 0);
    const double input_bytes = (double)n_rows * r->shards[0].plan.carried * sizeof(float);
    double seconds = prediction_broadcast(r, input_bytes) + small_message;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        bool has_two_parts = block_norms_all_heads(b);
        double compute = prediction_slowest_rank(r, i, has_two_parts ? 2 : 1, n_rows);
        double all_reduce = b->layer < 0 || b->kind == BLOCK_CONNECTION
                                ? 0
                                : prediction_broadcast(r, n_values * PREDICTION_SUM_BYTES);
        seconds += n_rows > 1 ? fmax(compute, all_reduce) : compute + all_reduce;
        if (has_two_parts) seconds += small_message;
    }
    return seconds;
}

speed_prediction prediction_by_tensors(const placement_request *r, int n_batch) {
    const int n_rows = max_int(prediction_batch(n_batch) / 2, 2); // of a microbatch
    return (speed_prediction){.prefill = n_rows / prediction_tensor_step(r, n_rows),
                              .decode = 1 / prediction_tensor_step(r, 1)};
}

#undef PREDICTION_SUM_BYTES
#undef PREDICTION_MESSAGE_SECONDS
