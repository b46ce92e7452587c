// plan.c: the forward pass. Each builder, here and in the other plan_*.c files, turns one kind of
// block into ops. planner.h has the notation of their equations.
#include "plan/planner.h"

// Room for each block. The most are 19 for a connection that takes in three messages, with
// OP_KEEP_OUTPUTS and a copy for a drafter.
enum { PLAN_MAX_BLOCK_OPS = 24 };

// ---- Linear attention

// A gated delta net (Qwen3-Next). With n = head_size, each value head keeps a state S, [n][n].
//
//   q, k  = W_q h, W_k h                          [n_key_heads][n]
//   v     = W_v h                                 [n_value_heads][n]
//   q, k, v = silu(conv(q, k, v))                 causal, by channel, over CONV_TAPS tokens
//   q, k  = q / (|q| sqrt(n)), k / |k|            each head
//   beta  = sigmoid(W_beta h)                     [n_value_heads]
//   decay = exp(decay_rate * softplus(W_alpha h + alpha_bias))
//   S     = decay S;  S += beta (v - S k) k^T     the delta rule
//   o     = S q                                   [n_value_heads][n]
//   y     = W_out (rmsnorm(o) * silu(W_gate h))   [n_embd]; the norm is of each head
//
// In KDA each of a head's n key channels has its own decay, and two products are of low rank:
//
//   decay = exp(least_log_decay * sigmoid(-decay_rate * (W_alpha W_alpha_down h + alpha_bias)))
//   y     = W_out (rmsnorm(o) * sigmoid(W_gate W_gate_down h))
static void plan_delta_net(planner *p, const delta_net *d) {
    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice q = plan_product(p, inputs, d->q, BUFFER_PROJECTED); // q, k and v must be adjacent
    const slice k = plan_product(p, inputs, d->k, BUFFER_PROJECTED);
    const slice v = plan_product(p, inputs, d->v, BUFFER_PROJECTED);
    if (d->gate_down) inputs = plan_matmul(p, p->residual, p->block->norm);
    slice gates = plan_product(p, inputs, d->gate_down ? d->gate_down : d->gate, BUFFER_PROJECTED);
    const slice beta = plan_product(p, inputs, d->beta, BUFFER_PROJECTED);
    slice alpha =
        plan_product(p, inputs, d->alpha_down ? d->alpha_down : d->alpha, BUFFER_PROJECTED);
    if (WITH_LARGE_MODELS && d->gate_down) {
        gates = plan_product(p, plan_matmul(p, gates, NULL), d->gate, BUFFER_PROJECTED);
        alpha = plan_product(p, plan_matmul(p, alpha, NULL), d->alpha, BUFFER_PROJECTED);
    }
    const slice heads = plan_slice(p, BUFFER_MIXED, v.width);
    const op_state state = {.kind = OP_STATE_RECURRENT,
                            .slot = d->state_slot,
                            .bytes = delta_net_floats(d) * sizeof(float)};
    plan_add(
        p, (op){.kind = OP_CONVOLVE, .in = {q, k, v, beta, alpha}, .out = {q, k, v, beta, alpha}});
    plan_add(
        p,
        (op){.kind = OP_DELTA_RULE, .in = {q, k, v, beta, alpha}, .out = {heads}, .state = state});
    plan_output(p, d->out, heads, d->out_norm, d->has_sigmoid_gate ? GATE_SIGMOID : GATE_SILU,
                gates);
}

// A gated short convolution (LFM):
//
//   u = W_in h * W_in_gate h                 [n_embd]
//   y = W_out (conv(u) * W_out_gate h)       causal, by channel
static void plan_gated_conv(planner *p, const gated_conv *g) {
    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice in_gates = plan_product(p, inputs, g->in_gate, BUFFER_PROJECTED);
    const slice out_gates = plan_product(p, inputs, g->out_gate, BUFFER_PROJECTED);
    const slice in = plan_product(p, inputs, g->in, BUFFER_PROJECTED);
    const slice gated = plan_slice(p, BUFFER_PRECISE, in.width);
    const slice convolved = plan_slice(p, BUFFER_MIXED, in.width);
    plan_gate(p, gated, in, GATE_IDENTITY, in_gates);
    plan_short_conv(p, &g->conv, convolved, gated, (slice){0});
    plan_gate(p, convolved, convolved, GATE_IDENTITY, out_gates);
    plan_output(p, g->out, convolved, NULL, GATE_NONE, (slice){0});
}

// ---- Feed-forward

// A dense feed-forward. With the usual activation, silu(g) * u, it is SwiGLU.
//
//   hidden = activation(W_gate h, W_up h)   [n_ff]
//   y      = W_down hidden                  [n_embd]
static void plan_dense(planner *p, const feed_forward *f, slice result) {
    const block_input h = plan_input(p);
    const slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, 0));
    plan_add(
        p,
        (op){.kind = OP_FFN_UP, .in = {h.x}, .out = {hidden}, .norm = h.norm, .feed_forward = f});
    op *down = plan_matmul_into(p, result, f->dense.down, hidden);
    down->adds = plan_adds(p, result);
}

// A feed-forward without a gate: y = W_down gelu(W_up h), where gelu(u) = u (1 + erf(u / √2)) / 2
static void plan_ungated(planner *p, const feed_forward *f, slice result) {
    op *up = plan_matmul(p, p->residual, p->block->norm);
    up->function = FUNCTION_GELU;
    const slice hidden = plan_product(p, up, f->dense.up, BUFFER_PROJECTED);
    op *down = plan_matmul_into(p, result, f->dense.down, hidden);
    down->adds = plan_adds(p, result);
}

// A mixture of experts (MoE). Each expert, and the shared expert, is a dense feed-forward.
//
//   scores  = score_scale * W_router h                    [n_experts]
//   p       = exp(scores), sigmoid(scores) or sqrt(softplus(scores))
//   p      *= the times that token_experts[token] lists the expert, in hash routing
//   chosen  = the n_used best experts, by p + choice_bias
//   w[e]    = routed_scale * p[e] / (the sum of p over chosen)
//   y       = the sum over chosen of w[e] expert[e](h)    [n_embd]
//   y      += sigmoid(W_dense_gate h) * shared(h)         the expert and its gate are optional
static void plan_experts(planner *p, const feed_forward *f, slice result) {
    const weight *router_norm = f->router_norm ? f->router_norm : p->block->norm;
    const weight *expert_norm = f->routed_norm ? f->routed_norm : p->block->norm;
    const slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, f->n_used));
    const slice token = plan_slice(p, BUFFER_PRECISE, f->token_experts ? 1 : 0);
    if (token.width) plan_norm(p, token, p->plan->token, NULL);
    op *router = plan_matmul(p, p->residual, router_norm);
    router->feed_forward = f;
    const slice scores = plan_product(p, router, f->router, BUFFER_PRECISE);
    const slice shared_gate = plan_product(p, router, f->dense_gate, BUFFER_PRECISE);
    plan_add(p, (op){.kind = OP_FFN_UP,
                     .in = {p->residual, {0}, scores, shared_gate, token},
                     .out = {hidden},
                     .norm = expert_norm,
                     .feed_forward = f});
    plan_add(p, (op){.kind = OP_FFN_DOWN,
                     .in = {hidden},
                     .out = {result},
                     .adds = plan_adds(p, result),
                     .feed_forward = f});
}

// Gemma 4 runs a dense feed-forward beside its experts, and each has its own norms:
//
//   y = rmsnorm(dense(h), dense_out_norm) + rmsnorm(moe(rmsnorm(x, routed_norm)), routed_out_norm)
static void plan_dense_beside_experts(planner *p, const feed_forward *f, slice result) {
    feed_forward *dense = p->branches++;
    *dense = (feed_forward){.dense = f->dense, .activation = f->activation};
    feed_forward *routed = p->branches++;
    *routed = *f;
    routed->dense = (glu){0};

    const slice routed_result = plan_slice(p, BUFFER_PRECISE, result.width);
    plan_dense(p, dense, result);
    plan_experts(p, routed, routed_result);
    plan_norm(p, result, result, f->dense_out_norm);
    op *sum = plan_norm(p, result, routed_result, f->routed_out_norm);
    sum->adds = true;
}

static void plan_feed_forward(planner *p, const feed_forward *f) {
    const slice result = plan_result(p);
    if (WITH_LARGE_MODELS && f->routed_norm)
        plan_dense_beside_experts(p, f, result);
    else if (WITH_LARGE_MODELS && f->n_experts > 0)
        plan_experts(p, f, result);
    else if (!f->dense.gate)
        plan_ungated(p, f, result);
    else
        plan_dense(p, f, result);
    plan_finish(p, result);
}

// ---- Per-layer inputs

// Gemma 4 E2B and E4B give each layer an input of its own, e[layer], which rows carry. It starts as
// a part of the token's row of a table, times the square root of its width. Before the first layer:
//
//   e[layer] += rmsnorm((W_projection x)[layer] / sqrt(n_embd))   for all layers
static void plan_project_layer_inputs(planner *p, const layer_input *l) {
    op *projection = plan_matmul(p, p->residual, NULL);
    const slice projected = plan_product(p, projection, l->projection, BUFFER_PRECISE);
    plan_norm(p, p->ngrams, projected, l->projection_norm)->adds = true;
    p->used[BUFFER_PRECISE] = 0; // the products have been used
}

// A layer ends with:
//
//   y = W_out (gelu(W_gate x) * e[layer]) / sqrt(2)
//   x = out_scale * (x + rmsnorm(y, out_norm))
static void plan_take_layer_input(planner *p, const layer_input *l) {
    const int width = l->gate->n_out;
    const slice input = {BUFFER_RESIDUAL, p->ngrams.first + l->index * width, width};
    const slice gates = plan_product(p, plan_matmul(p, p->residual, NULL), l->gate, BUFFER_PRECISE);
    const slice gated = plan_slice(p, BUFFER_PRECISE, width);
    plan_gate(p, gated, input, GATE_GELU, gates);
    const slice result = plan_product(p, plan_matmul(p, gated, NULL), l->out, BUFFER_PRECISE);
    op *sum = plan_norm(p, p->residual, result, l->out_norm);
    sum->adds = true;
    sum->factor = l->out_scale;
}

// ---- The two ends of the model

// x = embedding_scale * token_embd[token]   [n_embd]; then normed, if the block has an out_norm
static void plan_embedding(planner *p) {
    plan_add(p, (op){.kind = OP_EMBED, .out = {p->residual, p->plan->token}});
    if (p->block->out_norm) plan_norm(p, p->residual, p->residual, p->block->out_norm);
    if (p->ngrams.width) plan_add(p, (op){.kind = OP_NGRAMS, .out = {p->ngrams}});
}

// What a caller gets as step.hidden: h, an MTP layer's streams, or W_query h for a path selector.
// The query is written over the features, which a drafter's layers do not read.
static block_input plan_hidden(planner *p, const draft_parts *d) {
    if (d->kind == DRAFT_MTP && p->streams.width) return (block_input){p->streams, NULL};
    if (!d->selector.query) return (block_input){p->residual, p->block->norm};
    const slice query = {BUFFER_RESIDUAL, p->plan->features.first, d->selector.query->n_out};
    plan_matmul_into(p, query, d->selector.query, p->residual)->norm = p->block->norm;
    return (block_input){query, NULL};
}

// logits = W_output h   [n_vocab]; then softcapped, if the model has a logit_cap
static void plan_lm_head(planner *p, const weight *output) {
    const block_input hidden = plan_hidden(p, &p->plan->net->draft);
    plan_add(p, (op){.kind = OP_HIDDEN, .in = {hidden.x}, .norm = hidden.norm});
    const slice logits = {BUFFER_LOGITS, 0, output->n_out};
    op *projection = plan_matmul_into(p, logits, output, p->residual);
    projection->norm = p->block->norm;
}

// An encoder's head gives each text's pooled x or, in a reranker, a score:
//
//   score = W_classifier tanh(W_pooler x)
static void plan_encoder_head(planner *p, const encoder_parts *e) {
    slice result = p->residual;
    if (e->classifier) {
        op *pooler = plan_matmul(p, p->residual, NULL);
        pooler->function = FUNCTION_TANH;
        const slice pooled = plan_product(p, pooler, e->pooler, BUFFER_PRECISE);
        result = plan_product(p, plan_matmul(p, pooled, NULL), e->classifier, BUFFER_PRECISE);
    }
    plan_add(p, (op){.kind = OP_HIDDEN, .in = {result}});
}

// ---- Drafters

// Makes a drafter's input from the features, [n_features], which are hidden states of the target.
// In MTP, x holds the token's embedding beforehand, and a model with streams does this for each.
//
//   MTP:     x = W_projection (rmsnorm(x, token_norm), rmsnorm(features, feature_norms))
//   DFlash:  x = W_projection features
static void plan_join(planner *p, const draft_parts *d) {
    if (!d->token_norm) {
        plan_matmul_into(p, p->residual, d->projection, p->plan->features);
        return;
    }
    const slice out = p->streams.width ? p->streams : p->residual;
    const slice both = plan_slice(p, BUFFER_PROJECTED, 2 * p->residual.width);
    plan_norm(p, plan_parts(p, both, 0, 1), p->residual, d->token_norm);
    for (int i = 0; i < out.width / p->residual.width; i++) {
        plan_norm(p, plan_parts(p, both, 1, 1), plan_parts(p, p->plan->features, i, 1),
                  d->feature_norms[i]);
        plan_matmul_into(p, plan_parts(p, out, i, 1), d->projection, both);
    }
}

// Fills a drafter's KV caches for tokens that the target has run. After plan_join, each attention
// block computes only its keys and values, all from the same x:
//
//   h    = rmsnorm(x), by that block's norm in MTP, and by feature_norms in DFlash
//   k, v = rope(rmsnorm(W_k h)), W_v h      these join that block's KV cache
//
// The caches are declared by the attention blocks' own ops, not by these.
static void plan_context(planner *p, const network *net) {
    const residual_block *context = p->block;
    plan_join(p, &net->draft);
    for (const residual_block *b = net->blocks; b < net->blocks + net->n_blocks; b++) {
        if (b->kind != BLOCK_ATTENTION) continue;
        attention *a = p->contexts++;
        *a = b->attention;
        a->n_heads = 0;                // there are no queries
        p->used[BUFFER_PROJECTED] = 0; // the previous keys and values have been stored
        p->block = b - 1; // a connection's ops find their constants through their block
        if (p->block->kind == BLOCK_CONNECTION) plan_connection(p, p->block);
        p->block = context;
        const weight *norm = net->draft.token_norm ? b->norm : net->draft.feature_norms[0];
        op *inputs = plan_matmul(p, p->residual, norm);
        const slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
        const slice v = plan_product(p, inputs, a->v, BUFFER_PROJECTED);
        if (a->norms_all_heads) plan_norm(p, k, k, a->k_norm);
        plan_add(p, (op){.kind = OP_ROPE_STORE, .in = {{0}, k, v}, .attention = a});
    }
}

// In a target: features[i] = x where the visit of the drafter's tap i starts. That is after a
// feed-forward or the embedding, but streams are up to date only after the connection that follows.
static void plan_taps(planner *p, const network *net) {
    const int n_connections = net->residual != RESIDUAL_PLAIN;
    const int ended = (int)(p->block - net->blocks) - n_connections;
    if (ended < 0 || (ended > 0 && net->blocks[ended].kind != BLOCK_FEED_FORWARD)) return;
    for (int i = 0; i < net->draft_inputs.n_taps; i++) {
        const slice feature = plan_parts(p, p->plan->features, i, 1);
        if (net->draft_inputs.taps[i] != network_count_visits(net, ended + 1)) continue;
        if (n_connections)
            plan_read_streams(p, p->block, feature);
        else
            plan_norm(p, feature, p->residual, NULL);
    }
}

// ---- The whole model

static bool plan_needs_squares(const network *net) {
    if (!WITH_CLUSTER || !net->is_shard) return false;
    for (int i = 0; i < net->n_blocks; i++)
        if (block_norms_all_heads(&net->blocks[i])) return true;
    return false;
}

// Lays out the columns of BUFFER_RESIDUAL, which are all that a row carries from block to block.
static void plan_carried(planner *p, const network *net) {
    plan *result = p->plan;
    p->residual = plan_slice(p, BUFFER_RESIDUAL, net->n_embd);
    plan_streams(p);
    if (net->routes_by_token) result->token = plan_slice(p, BUFFER_RESIDUAL, 1);
    if (net->shares_selections) result->selection = plan_slice(p, BUFFER_RESIDUAL, net->n_selected);
    const int n_features = net->draft.n_features + net->draft_inputs.n_taps * net->n_embd;
    result->features = network_weighs_last_streams(net) ? p->streams : p->residual;
    if (n_features > 0) result->features = plan_slice(p, BUFFER_RESIDUAL, n_features);
    if (plan_needs_squares(net)) {
        result->squares[0] = plan_slice(p, BUFFER_RESIDUAL, 1);
        result->squares[1] = plan_slice(p, BUFFER_RESIDUAL, 1);
    }
    const slice last = n_features > 0           ? result->features
                       : net->shares_selections ? result->selection
                                                : p->residual;
    const bool is_padded = net->is_shard || net->residual != RESIDUAL_PLAIN || net->ngrams;
    result->carried = is_padded ? result->widths[BUFFER_RESIDUAL] : last.first + last.width;
}

// The first block that runs only on the rows whose outputs are wanted. In most feed-forwards no row
// affects another, so a final one and its connections can skip the other rows too, unless a drafter
// reads them or their mean is taken.
static int plan_first_output_block(const network *net) {
    const int lm_head = net->n_blocks - 1, n_connections = net->residual != RESIDUAL_PLAIN;
    const residual_block *last = &net->blocks[lm_head - 1 - n_connections];
    if (net->draft_inputs.keeps_rows) return lm_head;
    if (net->is_encoder && net->pooling == TEXT_POOLING_MEAN) return lm_head;
    if (last->kind != BLOCK_FEED_FORWARD || last->out_conv.taps[0]) return lm_head - n_connections;
    return lm_head - 1 - 2 * n_connections;
}

// The first block on which no state depends. The layers that share earlier KV caches are such too,
// but their attention needs its rows in place.
static int plan_first_block_past_state(const network *net) {
    int first = plan_first_output_block(net);
    while (net->blocks[first - 1].kind == BLOCK_ATTENTION &&
           net->blocks[first - 1].attention.shares_cache)
        first -= 2; // that attention, and the feed-forward before it
    return first;
}

static void plan_block(planner *p, const network *net, const residual_block *b) {
    if (b->layer_input.projection) plan_project_layer_inputs(p, &b->layer_input);
    switch (b->kind) {
    case BLOCK_EMBEDDING: plan_embedding(p); break;
    case BLOCK_CONNECTION:
        if (WITH_LARGE_MODELS) plan_connection(p, b);
        break;
    case BLOCK_ATTENTION: plan_attention(p, &b->attention); break;
    case BLOCK_DELTA_NET: plan_delta_net(p, &b->delta_net); break;
    case BLOCK_CONVOLUTION: plan_gated_conv(p, &b->gated_conv); break;
    case BLOCK_FEED_FORWARD: plan_feed_forward(p, &b->feed_forward); break;
    case BLOCK_LM_HEAD:
        if (net->is_encoder)
            plan_encoder_head(p, &net->encoder);
        else
            plan_lm_head(p, b->vocabulary);
        break;
    case BLOCK_CONTEXT:
        if (WITH_DRAFT_NETWORKS) plan_context(p, net);
        break;
    case BLOCK_JOIN:
        if (WITH_DRAFT_NETWORKS) plan_join(p, &net->draft);
        break;
    }
    if (b->layer_input.gate) plan_take_layer_input(p, &b->layer_input);
    if (b->sum_norm.scales)
        plan_add(p, (op){.kind = OP_LAYER_NORM,
                         .in = {p->residual},
                         .out = {p->residual},
                         .vectors = {b->sum_norm.scales, b->sum_norm.biases}});
}

bool plan_build(plan *result, const network *net, arena *a, infer_error *err) {
    const size_t n_blocks = (size_t)net->n_blocks;
    *result = (plan){.net = net};
    result->ops = arena_alloc(a, n_blocks, PLAN_MAX_BLOCK_OPS * sizeof(op), err);
    result->first_op = arena_alloc(a, n_blocks + 1, sizeof(int), err);
    planner p = {.plan = result};
    p.branches = arena_alloc(a, n_blocks, 2 * sizeof *p.branches, err);
    p.contexts = arena_alloc(a, net->draft.kind ? n_blocks : 0, sizeof *p.contexts, err);
    if (!result->ops || !result->first_op || !p.branches || !p.contexts) return false;

    plan_carried(&p, net);
    const int first_past_state = plan_first_block_past_state(net);
    result->has_stateless_layers = first_past_state < plan_first_output_block(net);
    for (int i = 0; i < net->n_blocks; i++) {
        p.block = &net->blocks[i];
        memset(p.used, 0, sizeof p.used);
        p.is_past_state = result->has_stateless_layers && i >= first_past_state;
        if (i == plan_first_output_block(net)) {
            slice kept = p.residual;
            if (net->residual != RESIDUAL_PLAIN || net->ngrams) kept.width = result->carried;
            if (net->is_encoder)
                plan_add(&p, (op){.kind = OP_POOL_TEXT, .in = {kept}, .out = {kept}});
            plan_add(&p, (op){.kind = OP_KEEP_OUTPUTS, .in = {kept}, .out = {kept}});
            p.outputs_only = true;
        }
        plan_block(&p, net, p.block);
        if (WITH_DRAFT_NETWORKS) plan_taps(&p, net);
        result->first_op[i + 1] = result->n_ops;
    }
    INFER_ASSERT(result->n_ops <= PLAN_MAX_BLOCK_OPS * net->n_blocks);
    return true;
}

static const char *op_matmul_name(const op *o) {
    if (o->feed_forward) return "router";
    if (o->block->kind == BLOCK_CONNECTION) return "gates";
    if (o->out[0].buffer == BUFFER_PRECISE && o->in[0].buffer == BUFFER_RESIDUAL) return "inputs";
    if (o->matrices[0]->n_experts > 1) return "heads";
    if (o->out[0].buffer == BUFFER_PROJECTED) return "inputs";
    return o->out[0].buffer == BUFFER_LOGITS ? "logits" : "output";
}

const char *op_name(const op *o) {
    static const char names[][12] = {
        [OP_EMBED] = "embed",       [OP_ROPE_STORE] = "cache",     [OP_ATTEND] = "attend",
        [OP_CONVOLVE] = "convolve", [OP_DELTA_RULE] = "recur",     [OP_FFN_UP] = "expand",
        [OP_FFN_DOWN] = "combine",  [OP_KEEP_OUTPUTS] = "select",  [OP_HIDDEN] = "hidden",
        [OP_NORM] = "norm",         [OP_SQUARES] = "squares",      [OP_INDEX] = "index",
        [OP_NGRAMS] = "n-grams",    [OP_SHORT_CONV] = "convolve",  [OP_POOL] = "pool",
        [OP_REMEMBER] = "history",  [OP_RELATIVE_BIAS] = "bias",   [OP_UPDATE_STREAMS] = "update",
        [OP_GATE_STREAMS] = "read", [OP_WEIGH_STREAMS] = "read",   [OP_GATE_NGRAMS] = "n-grams",
        [OP_DEPTH_MIX] = "read",    [OP_GATE_MESSAGE] = "message", [OP_ATTEND_TEXT] = "attend",
        [OP_LAYER_NORM] = "norm",   [OP_POOL_TEXT] = "pool",       [OP_GATE] = "gate",
    };
    return o->kind == OP_MATMUL ? op_matmul_name(o) : names[o->kind];
}
