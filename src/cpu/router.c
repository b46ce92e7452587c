// router.c: the matmul of an MoE router. A router has only a few panels, of long rows of floats,
// which would leave most threads of a large machine idle. So its inputs are cut into ROUTER_PARTS,
// whose sums are added in a fixed order. The bits are the same whether one thread does the parts or
// many.
#include "cpu/context.h"

bool cpu_is_router(const op *o) {
    if (o->kind != OP_MATMUL || !o->feed_forward) return false;
    for (int i = 0; i < o->n_matrices; i++)
        if (o->matrices[i]->format->code_bits) return false;
    return true;
}

// Describes a panel's whole product. router_multiply narrows it to one part and sets its output.
static product router_product(const cpu_job *j, int index, int panel, int n_tokens) {
    const weight *w = j->op->matrices[index];
    const float *bias = job_vector(j, w->bias);
    return (product){.format = w->format,
                     .panel = cpu_panel(j, w, 0, panel),
                     .bias = bias ? bias + (size_t)panel * PANEL_ROWS : NULL,
                     .n_in = w->n_in,
                     .n_tokens = n_tokens,
                     .out_stride = PANEL_ROWS};
}

static void router_multiply(const cpu_job *j, product p, int part, float *out) {
    const float *inputs[TILE_TOKENS];
    int first = p.n_in * part / ROUTER_PARTS;
    for (int t = 0; t < p.n_tokens; t++) inputs[t] = j->ws->tile_floats[t] + first;
    p.panel += PANEL_ROWS * format_bytes(p.format, first);
    p.n_in = p.n_in * (part + 1) / ROUTER_PARTS - first;
    if (part > 0) p.bias = NULL;
    p.floats = inputs;
    p.out = out;
    j->kernels->multiply(&p);
}

void cpu_route(const cpu_job *j, int index, int panel, int n_tokens) {
    float *const *sums = j->ws->sums;
    product p = router_product(j, index, panel, n_tokens);
    router_multiply(j, p, 0, sums[0]);
    for (int part = 1; part < ROUTER_PARTS; part++) {
        router_multiply(j, p, part, sums[1]);
        j->kernels->blend(sums[0], 1, sums[1], 1, n_tokens * PANEL_ROWS);
    }
}

bool cpu_route_part(const cpu_job *j, int index, int panel, int part) {
    router_sums *shared = &j->cpu->routers[j->op->out[index].first / PANEL_ROWS + panel];
    router_multiply(j, router_product(j, index, panel, j->n_rows), part, shared->parts[part]);
    if (atomic_fetch_add(&shared->n_done, 1) + 1 < ROUTER_PARTS) return false;
    atomic_store(&shared->n_done, 0);
    int n = j->n_rows * PANEL_ROWS;
    float *total = j->ws->sums[0];
    memcpy(total, shared->parts[0], (size_t)n * sizeof *total);
    for (int i = 1; i < ROUTER_PARTS; i++) j->kernels->blend(total, 1, shared->parts[i], 1, n);
    return true;
}
