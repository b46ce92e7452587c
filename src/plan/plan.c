// plan.c: the forward pass. Each builder below turns one kind of block into ops.
//
// The equations are for one token. x is its residual, [n_embd], and W v is a mat-vec, with a bias
// if the file has one. rmsnorm(v, w) = w * v / sqrt(mean(v^2) + epsilon). Unless a builder says
// otherwise, h = rmsnorm(x, block.norm) is the block's input, and the block ends with x += y.
#include "plan/plan.h"

// Room for each block: 11 ops for MLA with an indexer and an output norm, OP_KEEP_OUTPUTS, a copy
// for a drafter, and the 3 ops that a drafter's context block has for each attention block.
enum { PLAN_MAX_BLOCK_OPS = 16 };

typedef struct planner {
    plan *plan;
    const residual_block *block; // the block being planned
    int used[N_BUFFERS];         // columns of each buffer that this block has taken
    slice residual;
    slice selection;   // an indexer's choice, if later blocks reuse it
    bool outputs_only; // OP_KEEP_OUTPUTS has been added

    // Unused room for the variants of blocks that some ops point to.
    feed_forward *branches; // two for each block
    attention *contexts;    // one for each block of a drafter
} planner;

// ---- Adding slices and ops

// Takes the next `width` columns of a buffer. Every block starts again from column 0.
static slice plan_slice(planner *p, buffer_id buffer, int width) {
    const slice s = {buffer, p->used[buffer], width};
    p->used[buffer] += round_up(width, GROUP);
    p->plan->widths[buffer] = max_int(p->plan->widths[buffer], p->used[buffer]);
    return s;
}

static op *plan_add(planner *p, op o) {
    op *added = &p->plan->ops[p->plan->n_ops++];
    *added = o;
    added->block = p->block;
    added->outputs_only = p->outputs_only;
    return added;
}

// Starts an OP_MATMUL of rmsnorm(in, norm), or of `in` itself if `norm` is NULL. plan_product adds
// its matrices, which share the work of norming and quantizing the input.
static op *plan_matmul(planner *p, slice in, const weight *norm) {
    return plan_add(p, (op){.kind = OP_MATMUL, .in = {in}, .norm = norm});
}

// Adds a matrix to an OP_MATMUL, and returns a new slice for the product. An absent matrix gives an
// absent slice.
static slice plan_product(planner *p, op *matmul, const weight *matrix, buffer_id buffer) {
    if (!matrix) return (slice){0};
    const int index = matmul->n_matrices++;
    matmul->matrices[index] = matrix;
    matmul->out[index] = plan_slice(p, buffer, matrix->n_out * matrix->n_experts);
    return matmul->out[index];
}

// Adds an OP_MATMUL of one matrix that writes to a given slice.
static op *plan_matmul_into(planner *p, slice out, const weight *matrix, slice in) {
    return plan_add(
        p,
        (op){.kind = OP_MATMUL, .in = {in}, .out = {out}, .matrices = {matrix}, .n_matrices = 1});
}

// out = rmsnorm(in, norm), or a copy if `norm` is NULL.
static op *plan_norm(planner *p, slice out, slice in, const weight *norm) {
    return plan_add(p, (op){.kind = OP_NORM, .in = {in}, .out = {out}, .norm = norm});
}

// ---- The end of a block

// Where a block's result y goes. Usually its last product adds y straight to the residual. A block
// that norms y (Gemma) needs a slice for it, which plan_finish then adds to the residual.
static slice plan_result(planner *p) {
    return p->block->out_norm ? plan_slice(p, BUFFER_PRECISE, p->residual.width) : p->residual;
}

static bool plan_is_residual(slice result) { return result.buffer == BUFFER_RESIDUAL; }

// x = out_scale * (x + rmsnorm(y, out_norm)), for a block that has an output norm.
static void plan_finish(planner *p, slice result) {
    if (!p->block->out_norm) return;
    op *sum = plan_norm(p, p->residual, result, p->block->out_norm);
    sum->adds = true;
    sum->factor = p->block->out_scale;
}

// The output projection: y = W_out (rmsnorm(heads, norm) * gate(gates)). The norm and the gates may
// be absent.
static void plan_output(planner *p, const weight *out, slice heads, const weight *norm,
                        op_gate gate, slice gates) {
    const slice result = plan_result(p);
    op *projection = plan_matmul_into(p, result, out, heads);
    projection->norm = norm;
    projection->in[1] = gates;
    projection->gate = gates.width ? gate : GATE_NONE;
    projection->adds = plan_is_residual(result);
    plan_finish(p, result);
}

// ---- Attention

static op_state plan_kv_cache(const attention *a) {
    return (op_state){.kind = a->is_ring ? OP_STATE_WINDOW_KV : OP_STATE_FULL_KV,
                      .slot = a->state_slot,
                      .bytes = (size_t)a->n_kv_heads * attention_row_bytes(a)};
}

// A QK norm over all heads together (MiniMax):
//
//   q = rmsnorm(q, q_norm)     [n_heads * head_dim]
//   k = rmsnorm(k, k_norm)     [n_kv_heads * head_dim]
//
// Under tensor parallelism a rank has only some of the heads. It writes its sums of squares, and
// the step pauses for an all-reduce that turns them into the means of all heads; see step_part.
static void plan_norm_all_heads(planner *p, const attention *a, slice q, slice k) {
    const slice q_squares = p->plan->squares[0], k_squares = p->plan->squares[1];
    if (q_squares.width) {
        plan_add(p, (op){.kind = OP_SQUARES, .in = {q}, .out = {q_squares}});
        plan_add(p, (op){.kind = OP_SQUARES, .in = {k}, .out = {k_squares}});
    }
    plan_add(p, (op){.kind = OP_NORM, .in = {q, q_squares}, .out = {q}, .norm = a->q_norm});
    plan_add(p, (op){.kind = OP_NORM, .in = {k, k_squares}, .out = {k}, .norm = a->k_norm});
}

// Grouped-query attention (GQA). n_heads / n_kv_heads query heads share each KV head.
//
//   q = W_q h                            [n_heads][head_dim]
//   k = W_k h                            [n_kv_heads][head_dim]
//   v = W_v h                            [n_kv_heads][value_head_dim]
//   q = score_scale * rope(rmsnorm(q))   each head; the norms are optional
//   k = rope(rmsnorm(k))                 k and v join the KV cache, K and V
//   o = softmax(q K^T) V                 [n_heads][value_head_dim]; causal, and within any window
//   y = W_out (o * sigmoid(W_gate h))    [n_embd]; the gate is optional
static void plan_attention(planner *p, const attention *a) {
    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice q = plan_product(p, inputs, a->q, BUFFER_PROJECTED);
    const slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    const slice v = a->v ? plan_product(p, inputs, a->v, BUFFER_PROJECTED) : k;
    const slice gates = plan_product(p, inputs, a->gate, BUFFER_PROJECTED);
    const slice heads = plan_slice(p, BUFFER_MIXED, a->n_heads * a->value_head_dim);
    if (a->norms_all_heads) plan_norm_all_heads(p, a, q, k);
    plan_add(p, (op){.kind = OP_ROPE_STORE,
                     .in = {q, k, v},
                     .out = {q},
                     .attention = a,
                     .state = plan_kv_cache(a)});
    plan_add(p, (op){.kind = OP_ATTEND, .in = {q}, .out = {heads}, .attention = a});
    plan_output(p, a->out, heads, NULL, GATE_SIGMOID, gates);
}

// The indexer of sparse attention (DSA). It has a KV cache of its own, with keys only.
//
//   q = rope(q)                                    [n_heads][head_dim], of the indexer
//   k = rope(layernorm(k))                         [head_dim]; joins the cache, K
//   score[t] = sum over heads of gate * relu(q K[t])
//   selection = the positions t that score best    [n_selected]
static void plan_indexer(planner *p, const attention *indexer, slice q, slice k, slice gate,
                         slice selection) {
    plan_add(p, (op){.kind = OP_ROPE_STORE,
                     .in = {q, k},
                     .out = {q},
                     .attention = indexer,
                     .state = plan_kv_cache(indexer)});
    plan_add(p, (op){.kind = OP_INDEX, .in = {q, gate}, .out = {selection}, .attention = indexer});
}

// Multi-head latent attention (MLA), in its absorbed form. The KV cache holds one latent of `rank`
// values (value_head_dim) and one rotated key for each position, and all heads share them.
//
//   c        = rmsnorm(W_q_latent h)                    [q_lora_rank]; c = h without that matrix
//   plain    = W_q c                                    [n_heads][n_plain]
//   rotated  = W_q_rotated c                            [n_heads][n_rotated]
//   l, r     = W_k h                                    [rank], [n_rotated]
//   k        = (rmsnorm(l), rope(r))                    [head_dim]; joins the cache, K
//   absorbed = W_absorb[head] plain                     [n_heads][rank]
//   q        = score_scale * (absorbed, rope(rotated))  [n_heads][head_dim]
//   o        = softmax(q K^T) K[:, :rank]               [n_heads][rank]; over any selection only
//   heads    = W_restore[head] o                        [n_heads][n_values]
//   y        = W_out heads                              [n_embd]
//
// An indexer projects its queries from c, and its key and gate from h.
static void plan_latent_attention(planner *p, const attention *a) {
    const attention no_indexer = {0};
    const attention *indexer = a->indexer ? a->indexer : &no_indexer;

    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    const slice index_k = plan_product(p, inputs, indexer->k, BUFFER_PROJECTED);
    const slice index_gate = plan_product(p, inputs, indexer->gate, BUFFER_PROJECTED);

    op *queries = inputs;
    if (a->q_latent) {
        const slice latent = plan_product(p, inputs, a->q_latent, BUFFER_PROJECTED);
        queries = plan_matmul(p, latent, a->q_latent_norm);
    }
    const slice plain = plan_product(p, queries, a->q, BUFFER_PROJECTED);
    const slice rotated = plan_product(p, queries, a->q_rotated, BUFFER_PROJECTED);
    const slice index_q = plan_product(p, queries, indexer->q, BUFFER_PROJECTED);

    slice selection = p->selection;
    if (a->indexer) {
        if (!selection.width) selection = plan_slice(p, BUFFER_PRECISE, a->n_selected);
        plan_indexer(p, indexer, index_q, index_k, index_gate, selection);
    }

    op *absorb = plan_matmul(p, plain, NULL);
    const slice absorbed = plan_product(p, absorb, a->absorb, BUFFER_MIXED);
    const slice q = plan_slice(p, BUFFER_PROJECTED, a->n_heads * a->head_dim);
    plan_add(p, (op){.kind = OP_ROPE_STORE,
                     .in = {absorbed, k, {0}, rotated},
                     .out = {q},
                     .attention = a,
                     .state = plan_kv_cache(a)});
    const slice attended = absorbed; // the same shape, and `absorbed` is no longer needed
    plan_add(p, (op){.kind = OP_ATTEND, .in = {q, selection}, .out = {attended}, .attention = a});

    op *restore = plan_matmul(p, attended, NULL);
    const slice heads = plan_product(p, restore, a->restore, BUFFER_PROJECTED);
    plan_output(p, a->out, heads, NULL, GATE_NONE, (slice){0});
}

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
static void plan_delta_net(planner *p, const delta_net *d) {
    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice q = plan_product(p, inputs, d->q, BUFFER_PROJECTED); // q, k and v must be adjacent
    const slice k = plan_product(p, inputs, d->k, BUFFER_PROJECTED);
    const slice v = plan_product(p, inputs, d->v, BUFFER_PROJECTED);
    const slice gates = plan_product(p, inputs, d->gate, BUFFER_PROJECTED);
    const slice beta = plan_product(p, inputs, d->beta, BUFFER_PROJECTED);
    const slice alpha = plan_product(p, inputs, d->alpha, BUFFER_PROJECTED);
    const slice heads = plan_slice(p, BUFFER_MIXED, v.width);
    const op_state state = {.kind = OP_STATE_RECURRENT,
                            .slot = d->state_slot,
                            .bytes = delta_net_floats(d) * sizeof(float)};
    plan_add(
        p, (op){.kind = OP_CONVOLVE, .in = {q, k, v, beta, alpha}, .out = {q, k, v, beta, alpha}});
    plan_add(
        p,
        (op){.kind = OP_DELTA_RULE, .in = {q, k, v, beta, alpha}, .out = {heads}, .state = state});
    plan_output(p, d->out, heads, d->out_norm, GATE_SILU, gates);
}

// ---- Feed-forward

// A dense feed-forward. With the usual activation, silu(g) * u, it is SwiGLU.
//
//   hidden = activation(W_gate h, W_up h)   [n_ff]
//   y      = W_down hidden                  [n_embd]
static void plan_dense(planner *p, const feed_forward *f, slice result) {
    const slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, 0));
    plan_add(p, (op){.kind = OP_FFN_UP,
                     .in = {p->residual},
                     .out = {hidden},
                     .norm = p->block->norm,
                     .feed_forward = f});
    op *down = plan_matmul_into(p, result, f->dense.down, hidden);
    down->adds = plan_is_residual(result);
}

// A mixture of experts (MoE). Each expert, and the shared expert, is a dense feed-forward.
//
//   scores  = score_scale * W_router h                    [n_experts]
//   p       = exp(scores), or sigmoid(scores)
//   chosen  = the n_used best experts, by p + choice_bias
//   w[e]    = routed_scale * p[e] / (the sum of p over chosen)
//   y       = the sum over chosen of w[e] expert[e](h)    [n_embd]
//   y      += sigmoid(W_dense_gate h) * shared(h)         the expert and its gate are optional
static void plan_experts(planner *p, const feed_forward *f, slice result) {
    const weight *router_norm = f->router_norm ? f->router_norm : p->block->norm;
    const weight *expert_norm = f->routed_norm ? f->routed_norm : p->block->norm;
    const slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, f->n_used));
    op *router = plan_matmul(p, p->residual, router_norm);
    router->feed_forward = f;
    const slice scores = plan_product(p, router, f->router, BUFFER_PRECISE);
    const slice shared_gate = plan_product(p, router, f->dense_gate, BUFFER_PRECISE);
    plan_add(p, (op){.kind = OP_FFN_UP,
                     .in = {p->residual, {0}, scores, shared_gate},
                     .out = {hidden},
                     .norm = expert_norm,
                     .feed_forward = f});
    plan_add(p, (op){.kind = OP_FFN_DOWN,
                     .in = {hidden},
                     .out = {result},
                     .adds = plan_is_residual(result),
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
    if (f->routed_norm)
        plan_dense_beside_experts(p, f, result);
    else if (f->n_experts > 0)
        plan_experts(p, f, result);
    else
        plan_dense(p, f, result);
    plan_finish(p, result);
}

// ---- The two ends of the model

// x = embedding_scale * token_embd[token]   [n_embd]
static void plan_embedding(planner *p) {
    plan_add(p, (op){.kind = OP_EMBED, .out = {p->residual}});
}

// hidden = h            [n_embd]; for a caller that asks for it
// logits = W_output h   [n_vocab]; then softcapped, if the model has a logit_cap
static void plan_lm_head(planner *p, const weight *output) {
    plan_add(p, (op){.kind = OP_HIDDEN, .in = {p->residual}, .norm = p->block->norm});
    const slice logits = {BUFFER_LOGITS, 0, output->n_out};
    op *projection = plan_matmul_into(p, logits, output, p->residual);
    projection->norm = p->block->norm;
}

// ---- Drafters

// Makes a drafter's input from the features, [n_features], which are hidden states of the target.
// In MTP, x holds the token's embedding beforehand.
//
//   MTP:     x = W_projection (rmsnorm(x, token_norm), rmsnorm(features, feature_norm))
//   DFlash:  x = W_projection features
static void plan_join(planner *p, const draft_parts *d) {
    slice in = p->plan->features;
    if (d->token_norm) {
        const slice token = plan_slice(p, BUFFER_PROJECTED, p->residual.width);
        const slice features = plan_slice(p, BUFFER_PROJECTED, in.width);
        plan_norm(p, token, p->residual, d->token_norm);
        plan_norm(p, features, in, d->feature_norm);
        in = (slice){token.buffer, token.first, token.width + features.width};
    }
    plan_matmul_into(p, p->residual, d->projection, in);
}

// Fills a drafter's KV caches for tokens that the target has run. After plan_join, each attention
// block computes only its keys and values, all from the same x:
//
//   h    = rmsnorm(x), by that block's norm in MTP, and by feature_norm in DFlash
//   k, v = rope(rmsnorm(W_k h)), W_v h      these join that block's KV cache
//
// The caches are declared by the attention blocks' own ops, not by these.
static void plan_context(planner *p, const network *net) {
    plan_join(p, &net->draft);
    for (const residual_block *b = net->blocks; b < net->blocks + net->n_blocks; b++) {
        if (b->kind != BLOCK_ATTENTION) continue;
        attention *a = p->contexts++;
        *a = b->attention;
        a->n_heads = 0;                // there are no queries
        p->used[BUFFER_PROJECTED] = 0; // the previous keys and values have been stored
        const weight *norm = net->draft.token_norm ? b->norm : net->draft.feature_norm;
        op *inputs = plan_matmul(p, p->residual, norm);
        const slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
        const slice v = plan_product(p, inputs, a->v, BUFFER_PROJECTED);
        if (a->norms_all_heads) plan_norm(p, k, k, a->k_norm);
        plan_add(p, (op){.kind = OP_ROPE_STORE, .in = {{0}, k, v}, .attention = a});
    }
}

// In a target: features[i] = x, if block `next` starts the layer of the drafter's tap i.
static void plan_taps(planner *p, const network *net, int next) {
    for (int i = 0; i < net->draft_inputs.n_taps; i++) {
        if (network_layer_start(net, net->draft_inputs.taps[i]) != next) continue;
        const slice feature = {BUFFER_RESIDUAL, p->plan->features.first + i * net->n_embd,
                               net->n_embd};
        plan_norm(p, feature, p->residual, NULL);
    }
}

// ---- The whole model

static bool plan_needs_squares(const network *net) {
    if (!net->is_shard) return false;
    for (int i = 0; i < net->n_blocks; i++)
        if (block_norms_all_heads(&net->blocks[i])) return true;
    return false;
}

// Lays out the columns of BUFFER_RESIDUAL, which are all that a row carries from block to block.
static void plan_carried(planner *p, const network *net) {
    plan *result = p->plan;
    p->residual = plan_slice(p, BUFFER_RESIDUAL, net->n_embd);
    slice last = p->residual;
    if (net->shares_selections) {
        p->selection = plan_slice(p, BUFFER_RESIDUAL, net->n_selected);
        last = p->selection;
    }
    const int n_features = net->draft.n_features + net->draft_inputs.n_taps * net->n_embd;
    result->features = p->residual;
    if (n_features > 0) {
        result->features = plan_slice(p, BUFFER_RESIDUAL, n_features);
        last = result->features;
    }
    if (plan_needs_squares(net)) {
        result->squares[0] = plan_slice(p, BUFFER_RESIDUAL, 1);
        result->squares[1] = plan_slice(p, BUFFER_RESIDUAL, 1);
    }
    result->carried = net->is_shard ? result->widths[BUFFER_RESIDUAL] : last.first + last.width;
}

// The first block that runs only on the rows whose outputs are wanted. In a feed-forward no row
// affects another, so a final one can skip the other rows too, unless a drafter reads them.
static int plan_first_output_block(const network *net) {
    const int lm_head = net->n_blocks - 1;
    const bool ends_with_feed_forward = net->blocks[lm_head - 1].kind == BLOCK_FEED_FORWARD;
    return ends_with_feed_forward && !net->draft_inputs.keeps_rows ? lm_head - 1 : lm_head;
}

static void plan_block(planner *p, const network *net, const residual_block *b) {
    switch (b->kind) {
    case BLOCK_EMBEDDING: plan_embedding(p); break;
    case BLOCK_ATTENTION:
        if (attention_is_latent(&b->attention))
            plan_latent_attention(p, &b->attention);
        else
            plan_attention(p, &b->attention);
        break;
    case BLOCK_DELTA_NET: plan_delta_net(p, &b->delta_net); break;
    case BLOCK_FEED_FORWARD: plan_feed_forward(p, &b->feed_forward); break;
    case BLOCK_LM_HEAD: plan_lm_head(p, b->vocabulary); break;
    case BLOCK_CONTEXT: plan_context(p, net); break;
    case BLOCK_JOIN: plan_join(p, &net->draft); break;
    }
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
    for (int i = 0; i < net->n_blocks; i++) {
        p.block = &net->blocks[i];
        memset(p.used, 0, sizeof p.used);
        if (i == plan_first_output_block(net)) {
            plan_add(&p, (op){.kind = OP_KEEP_OUTPUTS, .in = {p.residual}, .out = {p.residual}});
            p.outputs_only = true;
        }
        plan_block(&p, net, p.block);
        plan_taps(&p, net, i + 1);
        result->first_op[i + 1] = result->n_ops;
    }
    INFER_ASSERT(result->n_ops <= PLAN_MAX_BLOCK_OPS * net->n_blocks);
    return true;
}

static const char *op_matmul_name(const op *o) {
    if (o->feed_forward) return "router";
    if (o->matrices[0]->n_experts > 1) return "heads";
    if (o->out[0].buffer == BUFFER_PROJECTED) return "inputs";
    return o->out[0].buffer == BUFFER_LOGITS ? "logits" : "output";
}

const char *op_name(const op *o) {
    static const char names[][12] = {
        [OP_EMBED] = "embed",       [OP_ROPE_STORE] = "cache",    [OP_ATTEND] = "attend",
        [OP_CONVOLVE] = "convolve", [OP_DELTA_RULE] = "recur",    [OP_FFN_UP] = "expand",
        [OP_FFN_DOWN] = "combine",  [OP_KEEP_OUTPUTS] = "select", [OP_HIDDEN] = "hidden",
        [OP_NORM] = "norm",         [OP_SQUARES] = "squares",     [OP_INDEX] = "index",
    };
    return o->kind == OP_MATMUL ? op_matmul_name(o) : names[o->kind];
}
