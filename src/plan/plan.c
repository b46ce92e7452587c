// plan.c: turns blocks into ops. Each block ends with one op that adds to the residual.
#include "plan/plan.h"

enum { PLAN_MAX_BLOCK_OPS = 4 };

typedef struct planner {
    plan *plan;
    const residual_block *block;
    slice residual;
    int used[N_BUFFERS]; // by this block
    bool selected;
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
    return memcpy(&p->plan->ops[p->plan->n_ops++], &o, sizeof o);
}

// Starts an op that multiplies the block's normed input by the matrices that plan_product adds.
static op *plan_projection(planner *p) {
    return plan_add(p, (op){OP_PROJECT, .in = {p->residual}, .norm = p->block->norm});
}

static slice plan_product(planner *p, op *projection, linear l, buffer_id buffer) {
    if (!l.matrix) return (slice){0};
    projection->matrices[projection->n_matrices] = l;
    return projection->out[projection->n_matrices++] = plan_slice(p, buffer, l.matrix->n_out);
}

// residual += l (norm(in) * gate(gates))
static void plan_output(planner *p, linear l, slice in, const weight *norm, op_gate gate,
                        slice gates) {
    plan_add(p, (op){OP_PROJECT, .in = {in, gates}, .out = {p->residual}, .norm = norm,
                     .gate = gates.width ? gate : GATE_NONE, .matrices = {l}, .n_matrices = 1});
}

static void plan_attention(planner *p, const attention *a) {
    op *inputs = plan_projection(p);
    slice q = plan_product(p, inputs, a->q, BUFFER_PROJECTED);
    slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    slice v = plan_product(p, inputs, a->v, BUFFER_PROJECTED);
    slice gates = plan_product(p, inputs, a->gate, BUFFER_PROJECTED);
    slice heads = plan_slice(p, BUFFER_MIXED, a->n_heads * a->value_size);
    plan_add(p, (op){OP_CACHE, .in = {q, k, v}, .out = {q}});
    plan_add(p, (op){OP_ATTEND, .in = {q}, .out = {heads}});
    plan_output(p, a->out, heads, NULL, GATE_SIGMOID, gates);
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
    plan_add(p, (op){OP_RECUR, .in = {q, k, v, beta, alpha}, .out = {heads}});
    plan_output(p, d->out, heads, d->out_norm, GATE_SILU, gates);
}

static void plan_feed_forward(planner *p, const feed_forward *f) {
    slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, f->n_used));
    op expand = {OP_EXPAND, .in = {p->residual}, .out = {hidden}, .norm = p->block->norm};
    if (f->n_experts == 0) {
        plan_add(p, expand);
        plan_output(p, f->dense.down, hidden, NULL, GATE_NONE, (slice){0});
        return;
    }
    op *routing = plan_projection(p);
    expand.in[2] = plan_product(p, routing, f->router, BUFFER_MIXED);
    expand.in[3] = plan_product(p, routing, f->dense_gate, BUFFER_MIXED);
    plan_add(p, expand);
    plan_add(p, (op){OP_COMBINE, .in = {hidden}, .out = {p->residual}});
}

static void plan_head(planner *p, linear output) {
    plan_add(p, (op){OP_HIDDEN, .in = {p->residual}, .norm = p->block->norm});
    op *logits = plan_projection(p);
    logits->matrices[logits->n_matrices++] = output;
    logits->out[0] = (slice){BUFFER_LOGITS, 0, output.matrix->n_out};
}

bool plan_build(plan *result, const network *net, arena *a, infer_error *err) {
    *result = (plan){.net = net};
    result->ops = arena_alloc(a, (size_t)net->n_blocks, PLAN_MAX_BLOCK_OPS * sizeof(op), err);
    result->first_op = arena_alloc(a, (size_t)net->n_blocks + 1, sizeof(int), err);
    if (!result->ops || !result->first_op) return false;
    planner p = {.plan = result};
    p.residual = plan_slice(&p, BUFFER_RESIDUAL, net->width);
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = p.block = &net->blocks[i];
        memset(p.used, 0, sizeof p.used);
        // After the last mixer, no row affects another.
        if (i == net->n_blocks - 2) {
            plan_add(&p, (op){OP_SELECT, .in = {p.residual}, .out = {p.residual}});
            p.selected = true;
        }
        switch (b->kind) {
        case BLOCK_EMBEDDING: plan_add(&p, (op){OP_EMBED, .out = {p.residual}}); break;
        case BLOCK_ATTENTION: plan_attention(&p, &b->attention); break;
        case BLOCK_DELTA_NET: plan_delta_net(&p, &b->delta_net); break;
        case BLOCK_FEED_FORWARD: plan_feed_forward(&p, &b->feed_forward); break;
        case BLOCK_HEAD: plan_head(&p, b->vocabulary); break;
        }
        result->first_op[i + 1] = result->n_ops;
    }
    return true;
}

const char *op_name(const op *o) {
    static const char names[][12] = {"embed", "inputs", "cache",   "attend", "convolve",
                                     "recur", "expand", "combine", "select", "norm"};
    if (o->kind != OP_PROJECT) return names[o->kind];
    if (o->out[0].buffer == BUFFER_PROJECTED) return names[OP_PROJECT];
    return o->out[0].buffer == BUFFER_RESIDUAL ? "output"
           : o->out[0].buffer == BUFFER_MIXED  ? "router"
                                               : "logits";
}
