// plan.c: turns blocks into ops. Each block ends with one op that adds to the residual.
#include "plan/plan.h"

// Ops for each block: 11 for MLA with an indexer and an output norm, OP_KEEP_OUTPUTS, a copy for a
// drafter, and the 3 that a drafter's context block has for each attention block.
enum { PLAN_MAX_BLOCK_OPS = 16 };

typedef struct planner {
    plan *plan;
    const residual_block *block;
    slice residual, selection;
    feed_forward *branches; // room for two in each block
    int used[N_BUFFERS];    // by this block
    bool selected;
    attention *contexts; // room for one in each block
} planner;

static slice plan_slice(planner *p, buffer_id buffer, int width) {
    slice s = {buffer, p->used[buffer], width};
    p->used[buffer] += round_up(width, GROUP);
    p->plan->widths[buffer] = max_int(p->plan->widths[buffer], p->used[buffer]);
    return s;
}

static op *plan_add(planner *p, op o) {
    o.block = p->block;
    o.outputs_only = p->selected;
    o.adds |= o.out[0].width && o.out[0].buffer == BUFFER_RESIDUAL &&
              (o.kind == OP_MATMUL || o.kind == OP_FFN_DOWN);
    return memcpy(&p->plan->ops[p->plan->n_ops++], &o, sizeof o);
}

// Starts an op that multiplies the block's normed input by the matrices that plan_product adds.
static op *plan_projection(planner *p) {
    return plan_add(p, (op){OP_MATMUL, .in = {p->residual}, .norm = p->block->norm});
}

static slice plan_product(planner *p, op *projection, const weight *l, buffer_id buffer) {
    if (!l) return (slice){0};
    projection->matrices[projection->n_matrices] = l;
    return projection->out[projection->n_matrices++] =
               plan_slice(p, buffer, l->n_out * l->n_experts);
}

// Where a block's last product goes. plan_finish adds it to the residual if it is not that itself.
static slice plan_result(planner *p) {
    return p->block->out_norm ? plan_slice(p, BUFFER_MIXED, p->residual.width) : p->residual;
}

static void plan_norm(planner *p, slice out, slice in, const weight *norm, bool adds) {
    plan_add(p, (op){OP_NORM, .in = {in}, .out = {out}, .norm = norm, .adds = adds});
}

static void plan_finish(planner *p, slice result) {
    if (!p->block->out_norm) return;
    plan_add(p, (op){OP_NORM, .in = {result}, .out = {p->residual}, .norm = p->block->out_norm,
                     .adds = true, .factor = p->block->out_scale});
}

// residual += l (norm(in) * gate(gates))
static void plan_output(planner *p, const weight *l, slice in, const weight *norm, op_gate gate,
                        slice gates) {
    slice result = plan_result(p);
    plan_add(p, (op){OP_MATMUL, .in = {in, gates}, .out = {result}, .norm = norm,
                     .gate = gates.width ? gate : GATE_NONE, .matrices = {l}, .n_matrices = 1});
    plan_finish(p, result);
}

static op_state plan_kv_cache(const attention *a) {
    return (op_state){.kind = a->is_ring ? OP_STATE_WINDOW_KV : OP_STATE_FULL_KV,
                      .slot = a->state_slot,
                      .bytes = (size_t)a->n_kv_heads * attention_row_bytes(a)};
}

// A shard has only some of the heads. It stops between the two halves of this, for the ranks to
// turn their sums into means.
static void plan_norm_all_heads(planner *p, const attention *a, slice q, slice k) {
    const slice *squares = p->plan->squares, parts[] = {q, k};
    for (int i = 0; i < 2 && squares[i].width; i++)
        plan_add(p, (op){OP_SQUARES, .in = {parts[i]}, .out = {squares[i]}});
    for (int i = 0; i < 2; i++)
        plan_add(p, (op){OP_NORM, .in = {parts[i], squares[i]}, .out = {parts[i]},
                         .norm = i ? a->k_norm : a->q_norm});
}

static void plan_attention(planner *p, const attention *a) {
    op *inputs = plan_projection(p);
    slice q = plan_product(p, inputs, a->q, BUFFER_PROJECTED);
    slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    slice v = a->v ? plan_product(p, inputs, a->v, BUFFER_PROJECTED) : k;
    slice gates = plan_product(p, inputs, a->gate, BUFFER_PROJECTED);
    slice heads = plan_slice(p, BUFFER_MIXED, a->n_heads * a->value_head_dim);
    if (a->norms_all_heads) plan_norm_all_heads(p, a, q, k);
    plan_add(p, (op){OP_ROPE_STORE, .in = {q, k, v}, .out = {q}, .attention = a,
                     .state = plan_kv_cache(a)});
    plan_add(p, (op){OP_ATTEND, .in = {q}, .out = {heads}, .attention = a});
    plan_output(p, a->out, heads, NULL, GATE_SIGMOID, gates);
}

static void plan_latent_attention(planner *p, const attention *a) {
    const attention *x = a->indexer ? a->indexer : &(attention){0};
    op *inputs = plan_projection(p), *queries = inputs;
    slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    slice x_k = plan_product(p, inputs, x->k, BUFFER_PROJECTED);
    slice x_gate = plan_product(p, inputs, x->gate, BUFFER_PROJECTED);
    if (a->q_latent) {
        slice latent = plan_product(p, inputs, a->q_latent, BUFFER_PROJECTED);
        queries = plan_add(p, (op){OP_MATMUL, .in = {latent}, .norm = a->q_latent_norm});
    }
    slice plain = plan_product(p, queries, a->q, BUFFER_PROJECTED);
    slice rotated = plan_product(p, queries, a->q_rotated, BUFFER_PROJECTED);
    slice x_q = plan_product(p, queries, x->q, BUFFER_PROJECTED), selection = p->selection;
    if (a->indexer) {
        if (!selection.width) selection = plan_slice(p, BUFFER_PROJECTED, a->n_selected);
        plan_add(p, (op){OP_ROPE_STORE, .in = {x_q, x_k}, .out = {x_q}, .attention = x,
                         .state = plan_kv_cache(x)});
        plan_add(p, (op){OP_INDEX, .in = {x_q, x_gate}, .out = {selection}, .attention = x});
    }
    slice absorbed =
        plan_product(p, plan_add(p, (op){OP_MATMUL, .in = {plain}}), a->absorb, BUFFER_MIXED);
    slice q = plan_slice(p, BUFFER_PROJECTED, a->n_heads * a->head_dim);
    plan_add(p, (op){OP_ROPE_STORE, .in = {absorbed, k, {0}, rotated}, .out = {q}, .attention = a,
                     .state = plan_kv_cache(a)});
    plan_add(p, (op){OP_ATTEND, .in = {q, selection}, .out = {absorbed}, .attention = a});
    slice heads = plan_product(p, plan_add(p, (op){OP_MATMUL, .in = {absorbed}}), a->restore,
                               BUFFER_PROJECTED);
    plan_output(p, a->out, heads, NULL, GATE_NONE, (slice){0});
}

static void plan_delta_net(planner *p, const delta_net *d) {
    op *inputs = plan_projection(p);
    slice q = plan_product(p, inputs, d->q, BUFFER_PROJECTED); // q, k and v must be adjacent
    slice k = plan_product(p, inputs, d->k, BUFFER_PROJECTED);
    slice v = plan_product(p, inputs, d->v, BUFFER_PROJECTED);
    slice gates = plan_product(p, inputs, d->gate, BUFFER_PROJECTED);
    slice beta = plan_product(p, inputs, d->beta, BUFFER_PROJECTED);
    slice alpha = plan_product(p, inputs, d->alpha, BUFFER_PROJECTED);
    slice heads = plan_slice(p, BUFFER_MIXED, v.width);
    plan_add(p, (op){OP_CONVOLVE, .in = {q, k, v, beta, alpha}, .out = {q, k, v, beta, alpha}});
    const op_state state = {.kind = OP_STATE_RECURRENT,
                            .slot = d->state_slot,
                            .bytes = delta_net_floats(d) * sizeof(float)};
    plan_add(p, (op){OP_DELTA_RULE, .in = {q, k, v, beta, alpha}, .out = {heads}, .state = state});
    plan_output(p, d->out, heads, d->out_norm, GATE_SILU, gates);
}

static void plan_branches(planner *p, const feed_forward *f, slice result) {
    slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, f->n_used));
    op expand = {OP_FFN_UP, .in = {p->residual}, .out = {hidden}, .feed_forward = f,
                 .norm = f->routed_norm ? f->routed_norm : p->block->norm};
    if (f->n_experts == 0) {
        plan_add(p, expand);
        plan_add(p, (op){OP_MATMUL, .in = {hidden}, .out = {result}, .matrices = {f->dense.down},
                         .n_matrices = 1});
        return;
    }
    op *routing = plan_projection(p);
    if (f->router_norm) routing->norm = f->router_norm;
    routing->feed_forward = f;
    expand.in[2] = plan_product(p, routing, f->router, BUFFER_MIXED);
    expand.in[3] = plan_product(p, routing, f->dense_gate, BUFFER_MIXED);
    plan_add(p, expand);
    plan_add(p, (op){OP_FFN_DOWN, .in = {hidden}, .out = {result}, .feed_forward = f});
}

static void plan_feed_forward(planner *p, const feed_forward *f) {
    slice result = plan_result(p);
    if (f->routed_norm) {
        feed_forward *dense = p->branches++, *routed = p->branches++;
        slice other = plan_slice(p, BUFFER_MIXED, result.width);
        *dense = (feed_forward){f->dense, .activation = f->activation};
        *routed = *f;
        routed->dense = (glu){0};
        plan_branches(p, dense, result);
        plan_branches(p, routed, other);
        plan_norm(p, result, result, f->dense_out_norm, false);
        plan_norm(p, result, other, f->routed_out_norm, true);
    } else {
        plan_branches(p, f, result);
    }
    plan_finish(p, result);
}

static void plan_lm_head(planner *p, const weight *output) {
    plan_add(p, (op){OP_HIDDEN, .in = {p->residual}, .norm = p->block->norm});
    op *logits = plan_projection(p);
    logits->matrices[logits->n_matrices++] = output;
    logits->out[0] = (slice){BUFFER_LOGITS, 0, output->n_out};
}

// ---- Drafters

// Replaces the residual with the projection of the features.
static void plan_join(planner *p, const draft_parts *d) {
    slice in = p->plan->features;
    if (d->token_norm) {
        slice token = plan_slice(p, BUFFER_PROJECTED, p->residual.width);
        plan_norm(p, token, p->residual, d->token_norm, false);
        plan_norm(p, plan_slice(p, BUFFER_PROJECTED, in.width), in, d->feature_norm, false);
        in = (slice){token.buffer, token.first, token.width + in.width};
    }
    plan_add(p, (op){OP_MATMUL, .in = {in}, .out = {p->residual}, .matrices = {d->projection},
                     .n_matrices = 1})
        ->adds = false;
}

// Only the keys and the values of each layer are needed.
static void plan_context(planner *p, const network *net) {
    plan_join(p, &net->draft);
    for (const residual_block *b = net->blocks; b < net->blocks + net->n_blocks; b++) {
        if (b->kind != BLOCK_ATTENTION) continue;
        attention *a = memcpy(p->contexts++, &b->attention, sizeof *a);
        a->n_heads = p->used[BUFFER_PROJECTED] = 0;
        op *inputs = plan_projection(p);
        inputs->norm = net->draft.token_norm ? b->norm : net->draft.feature_norm;
        slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
        slice v = plan_product(p, inputs, a->v, BUFFER_PROJECTED);
        if (a->norms_all_heads) plan_norm(p, k, k, a->k_norm, false);
        plan_add(p, (op){OP_ROPE_STORE, .in = {{0}, k, v}, .attention = a});
    }
}

// Copies the residual to its place among the features, if a drafter reads it before block `next`.
static void plan_tap(planner *p, const network_draft_inputs *t, int next) {
    slice to = {BUFFER_RESIDUAL, p->plan->features.first, p->residual.width};
    for (int i = 0; i < t->n_taps; i++, to.first += to.width)
        if (network_layer_start(p->plan->net, t->taps[i]) == next)
            plan_norm(p, to, p->residual, NULL, false);
}

// ---- The whole

static void plan_carried(planner *p, const network *net) {
    int n_features = net->draft.n_features + net->draft_inputs.n_taps * net->n_embd;
    slice last = p->plan->features = p->residual = plan_slice(p, BUFFER_RESIDUAL, net->n_embd);
    if (net->shares_selections)
        last = p->selection = plan_slice(p, BUFFER_RESIDUAL, net->n_selected);
    if (n_features > 0) last = p->plan->features = plan_slice(p, BUFFER_RESIDUAL, n_features);
    for (int i = 0; i < net->n_blocks && net->is_shard && !p->plan->squares->width; i++)
        for (int k = 0; k < 2 && block_norms_all_heads(&net->blocks[i]); k++)
            p->plan->squares[k] = plan_slice(p, BUFFER_RESIDUAL, 1);
    p->plan->carried = net->is_shard ? p->plan->widths[BUFFER_RESIDUAL] : last.first + last.width;
}

// The first block that runs only on the rows whose outputs are wanted. In a feed-forward no row
// affects another, so a last one can skip the other rows too, unless a drafter reads them.
static int plan_first_output_block(const network *net) {
    const int lm_head = net->n_blocks - 1;
    const bool ends_with_feed_forward = net->blocks[lm_head - 1].kind == BLOCK_FEED_FORWARD;
    return ends_with_feed_forward && !net->draft_inputs.keeps_rows ? lm_head - 1 : lm_head;
}

bool plan_build(plan *result, const network *net, arena *a, infer_error *err) {
    *result = (plan){.net = net};
    result->ops = arena_alloc(a, (size_t)net->n_blocks, PLAN_MAX_BLOCK_OPS * sizeof(op), err);
    result->first_op = arena_alloc(a, (size_t)net->n_blocks + 1, sizeof(int), err);
    planner p = {result,
                 .branches = arena_alloc(a, (size_t)net->n_blocks, 2 * sizeof(feed_forward), err)};
    p.contexts =
        arena_alloc(a, net->draft.kind ? (size_t)net->n_blocks : 0, sizeof *p.contexts, err);
    if (!result->ops || !result->first_op || !p.branches || !p.contexts) return false;
    plan_carried(&p, net);
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = p.block = &net->blocks[i];
        memset(p.used, 0, sizeof p.used);
        if (i == plan_first_output_block(net)) {
            plan_add(&p, (op){OP_KEEP_OUTPUTS, .in = {p.residual}, .out = {p.residual}});
            p.selected = true;
        }
        switch (b->kind) {
        case BLOCK_EMBEDDING: plan_add(&p, (op){OP_EMBED, .out = {p.residual}}); break;
        case BLOCK_ATTENTION:
            (attention_is_latent(&b->attention) ? plan_latent_attention
                                                : plan_attention)(&p, &b->attention);
            break;
        case BLOCK_DELTA_NET: plan_delta_net(&p, &b->delta_net); break;
        case BLOCK_FEED_FORWARD: plan_feed_forward(&p, &b->feed_forward); break;
        case BLOCK_LM_HEAD: plan_lm_head(&p, b->vocabulary); break;
        case BLOCK_CONTEXT: plan_context(&p, net); break;
        case BLOCK_JOIN: plan_join(&p, &net->draft); break;
        }
        plan_tap(&p, &net->draft_inputs, i + 1);
        result->first_op[i + 1] = result->n_ops;
    }
    return true;
}

const char *op_name(const op *o) {
    static const char names[][12] = {"embed", "inputs",  "cache",   "attend", "convolve",
                                     "recur", "expand",  "combine", "select", "hidden",
                                     "norm",  "squares", "index"};
    if (o->kind != OP_MATMUL) return names[o->kind];
    if (o->feed_forward) return "router";
    if (o->matrices[0]->n_experts > 1) return "heads";
    if (o->out[0].buffer == BUFFER_PROJECTED) return names[OP_MATMUL];
    return o->out[0].buffer == BUFFER_LOGITS ? "logits" : "output";
}
