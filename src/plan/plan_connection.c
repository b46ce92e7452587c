// plan_connection.c: the ops of a connection. It takes the previous block's result y from the
// residual into the streams s[0], s[1] and so on, and leaves the next block's input x in its place.
#include "plan/planner.h"

void plan_streams(planner *p) {
    const network *net = p->plan->net;
    const int n_embd = net->n_embd;
    if (net->residual == RESIDUAL_DEPTH) {
        p->key_input = plan_slice(p, BUFFER_RESIDUAL, n_embd);
        p->value_input = plan_slice(p, BUFFER_RESIDUAL, n_embd);
    }
    p->streams = plan_slice(p, BUFFER_RESIDUAL, net->n_streams * n_embd);
    p->message_streams = plan_slice(p, BUFFER_RESIDUAL, net->n_message_streams * n_embd);
    if (net->residual == RESIDUAL_GATED)
        p->coefficients = plan_slice(p, BUFFER_RESIDUAL, N_STREAMS);
    if (net->residual == RESIDUAL_SINKHORN)
        p->coefficients = plan_slice(p, BUFFER_RESIDUAL, (1 + N_STREAMS) * N_STREAMS);
    if (net->ngrams)
        p->ngrams =
            plan_slice(p, BUFFER_RESIDUAL, ngram_heads(net->ngrams) * net->ngrams->rows->n_in);
}

// ---- Hyper-connections

// Every stream starts as the embedding, or in an MTP layer as the join leaves it. After that, with
// the coefficients `post` and `mix` that the previous connection left:
//
//   s[i] = post[i] y + the sum over j of mix[j][i] s[j]   mix is the identity for gated streams
static op *plan_update_streams(planner *p, const residual_block *b) {
    op *update = plan_add(p, (op){.kind = OP_UPDATE_STREAMS, .out = {p->streams}});
    if (b[-1].kind == BLOCK_JOIN) return update;
    update->in[0] = p->residual;
    if (b[-1].kind != BLOCK_EMBEDDING) update->in[1] = p->coefficients;
    return update;
}

// With e as the token's rows of the table of n-grams, and for each stream:
//
//   score = rmsnorm((W_key e)[i], key_norm) . rmsnorm(s[i], query_norm) / sqrt(n_embd)
//   u[i]  = sigmoid(sign(score) sqrt(max(|score|, 1e-6))) W_value e
//   s[i] += u[i] + conv(rmsnorm(u[i], conv_norm))
static void plan_ngram_gate(planner *p, const ngram_gate *g) {
    plan_add(p, (op){.kind = OP_NGRAMS, .out = {p->ngrams}});
    op *inputs = plan_matmul(p, p->ngrams, NULL);
    const slice keys = plan_product(p, inputs, g->key, BUFFER_PROJECTED);
    const slice value = plan_product(p, inputs, g->value, BUFFER_PROJECTED);
    const slice normed = plan_slice(p, BUFFER_PRECISE, p->streams.width);
    plan_add(p, (op){.kind = OP_GATE_NGRAMS,
                     .in = {keys, value},
                     .out = {p->streams, normed},
                     .vectors = {g->key_norm, g->query_norm, g->conv_norm}});
    plan_short_conv(p, &g->conv, p->streams, normed, (slice){0})->adds = true;
    p->used[BUFFER_PROJECTED] = 0; // the keys and the value have been used
}

// Qwen's gated streams:
//
//   n[i] = rmsnorm(s[i], norm[i]) / N_STREAMS
//   x    = the sum over i of sigmoid(W_up silu(W_down n))[i] * n[i]
//   post = 2 sigmoid(W_inject n)                                       [N_STREAMS]
static void plan_gated_streams(planner *p, const residual_block *b) {
    const residual_connection *c = &b->connection;
    op *update = plan_update_streams(p, b);
    if (c->ngrams.key) {
        plan_ngram_gate(p, &c->ngrams);
        update = plan_add(p, (op){.kind = OP_UPDATE_STREAMS, .out = {p->streams}});
    }
    const slice normed = plan_slice(p, BUFFER_PROJECTED, p->streams.width);
    update->out[1] = normed;
    update->vectors[0] = c->norm;

    op *down = plan_matmul(p, normed, NULL);
    const slice low = plan_product(p, down, c->down, BUFFER_PRECISE);
    const slice injection = plan_product(p, down, c->inject, BUFFER_PRECISE);
    op *up = plan_matmul(p, low, NULL);
    up->in[1] = low;
    up->gate = GATE_SIGMOID;
    const slice gates = plan_product(p, up, c->up, BUFFER_PROJECTED);
    plan_add(p, (op){.kind = OP_GATE_STREAMS,
                     .in = {normed, gates, injection},
                     .out = {p->residual, c->inject ? p->coefficients : (slice){0}}});
}

// Manifold-constrained hyper-connections (mHC):
//
//   z    = scales * (W_mixer s) / rms(s) + bias   in three parts, with a scale for each
//   x    = the sum over i of (sigmoid(z[i]) + epsilon) s[i]
//   post = 2 sigmoid(the second part)             [N_STREAMS]
//   mix  = softmax(each row of the third) + epsilon
//
// Sinkhorn's iterations then divide the columns of `mix` by their sums, then the rows, and so on,
// ending with the columns.
static void plan_sinkhorn_streams(planner *p, const residual_block *b) {
    const residual_connection *c = &b->connection;
    plan_update_streams(p, b);
    slice z = {0};
    if (c->mixer) z = plan_product(p, plan_matmul(p, p->streams, NULL), c->mixer, BUFFER_PRECISE);
    plan_add(p, (op){.kind = OP_WEIGH_STREAMS,
                     .in = {p->streams, z},
                     .out = {p->residual, z.width > N_STREAMS ? p->coefficients : (slice){0}},
                     .vectors = {c->bias, c->scales}});
}

// ---- Attention over depth

// With n[i] = rmsnorm(streams[i]), which has no weight:
//
//   out = the sum over i of softmax(query . n / sqrt(n_embd))[i] n[i]
static op *plan_depth_mix(planner *p, slice out, slice streams, const weight *query) {
    return plan_add(p,
                    (op){.kind = OP_DEPTH_MIX, .in = {streams}, .out = {out}, .vectors = {query}});
}

// In a later pass of the loop, each input takes in a message from the previous pass:
//
//   m = depth_mix(that pass's streams)
//   t = W_down (rmsnorm(x), rmsnorm(m))
//   x = (1 - tanh(W_forget t)) x + tanh(W_gain t) m
//
// The inputs go through each step together, so that a GPU can run them side by side.
static void plan_messages(planner *p, const residual_connection *c, slice streams) {
    const int n_embd = p->residual.width;
    slice messages[CONNECTION_MAX_INPUTS], both[CONNECTION_MAX_INPUTS], low[CONNECTION_MAX_INPUTS];
    slice forget[CONNECTION_MAX_INPUTS], gain[CONNECTION_MAX_INPUTS];
    for (int i = 0; i < c->n_inputs; i++) {
        messages[i] = plan_slice(p, BUFFER_PRECISE, n_embd);
        both[i] = plan_slice(p, BUFFER_PROJECTED, 2 * n_embd);
        op *own = plan_depth_mix(p, plan_parts(p, p->residual, i, 1), streams, c->queries[i]);
        op *theirs = plan_depth_mix(p, messages[i], p->message_streams, c->messages[i].query);
        own->out[1] = plan_parts(p, both[i], 0, 1);
        theirs->out[1] = plan_parts(p, both[i], 1, 1);
    }
    for (int i = 0; i < c->n_inputs; i++)
        low[i] =
            plan_product(p, plan_matmul(p, both[i], NULL), c->messages[i].down, BUFFER_PRECISE);
    for (int i = 0; i < c->n_inputs; i++) {
        op *up = plan_matmul(p, low[i], NULL);
        forget[i] = plan_product(p, up, c->messages[i].forget, BUFFER_PROJECTED);
        gain[i] = plan_product(p, up, c->messages[i].gain, BUFFER_PROJECTED);
    }
    for (int i = 0; i < c->n_inputs; i++) {
        const slice x = plan_parts(p, p->residual, i, 1);
        plan_add(
            p,
            (op){.kind = OP_GATE_MESSAGE, .in = {x, messages[i], forget[i], gain[i]}, .out = {x}});
    }
}

// s[sum] += y, and each input is a depth mix of the streams so far. The first layer's inputs are
// the embedding itself.
static void plan_depth_streams(planner *p, const residual_connection *c) {
    const slice streams = plan_parts(p, p->streams, 0, c->n_read);
    plan_norm(p, plan_parts(p, p->streams, c->sum, 1), p->residual, NULL)->adds = !c->starts_sum;
    if (c->sum >= c->n_read)
        plan_norm(p, p->message_streams,
                  plan_parts(p, p->streams, c->n_read, c->sum + 1 - c->n_read), NULL);
    if (c->messages[0].query) {
        plan_messages(p, c, streams);
        return;
    }
    for (int i = 0; i < c->n_inputs; i++) {
        const slice x = plan_parts(p, p->residual, i, 1);
        if (i > 0 && c->queries[i] == c->queries[0])
            plan_norm(p, x, p->residual, NULL);
        else if (c->queries[i])
            plan_depth_mix(p, x, streams, c->queries[i]);
    }
}

// ---- Any kind

void plan_connection(planner *p, const residual_block *b) {
    switch (p->plan->net->residual) {
    case RESIDUAL_PLAIN: break;
    case RESIDUAL_GATED: plan_gated_streams(p, b); break;
    case RESIDUAL_SINKHORN: plan_sinkhorn_streams(p, b); break;
    case RESIDUAL_DEPTH: plan_depth_streams(p, &b->connection); break;
    }
}

// That is the mean of hyper-connected streams. Under attention over depth it is the last sum that
// the next layer reads, or after all the layers it is the LM head's input.
void plan_read_streams(planner *p, const residual_block *b, slice out) {
    if (p->plan->net->residual != RESIDUAL_DEPTH)
        plan_add(p, (op){.kind = OP_WEIGH_STREAMS, .in = {p->streams}, .out = {out}});
    else if (b[1].kind == BLOCK_LM_HEAD)
        plan_norm(p, out, p->residual, NULL);
    else
        plan_norm(p, out, plan_parts(p, p->streams, b->connection.n_read - 1, 1), NULL);
}
