// weights.c: reads weights into the layout that the kernels want, and hands them out.
// Each thread reads a panel's rows into its staging area and packs them into their final place, so
// there is never a second copy. Mapped matrices are packed in the same way each time they are used.
//
// Each NUMA node holds a run of the panels of every matrix and every expert, in one store that only
// its own threads fill and multiply.
#include "cpu/context.h"

enum { WEIGHTS_ROUND_BYTES = 64 << 20 }; // read between two reports of progress

static int weights_panels(const weight *w) { return divide_up(w->n_out, PANEL_ROWS); }
static size_t weights_panel_bytes(const weight *w) { return PANEL_ROWS * weight_row_bytes(w); }

// The bytes that a NUMA node needs for a weight, if it holds `n_panels` of each expert.
static uint64_t weights_part_bytes(const cpu_config *config, const weight *w, int node_index,
                                   int n_panels) {
    if (!network_uses(config->plan->net, config->blocks, w)) return 0;
    const uint64_t n_experts = (uint64_t)w->n_experts;
    if (w->role == WEIGHT_VECTOR) {
        if (node_index > 0) return 0;
        return n_experts * (uint64_t)round_up(w->n_out, PANEL_ROWS) * sizeof(float);
    }
    if (config->mapped && weight_can_map(w)) return 0;
    return n_experts * (uint64_t)n_panels * weights_panel_bytes(w);
}

uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w) {
    return weights_part_bytes(config, w, 0, weights_panels(w));
}

size_t cpu_staging_bytes(const weight *w) {
    return w->role == WEIGHT_VECTOR ? (size_t)w->tensor->size : weights_panel_bytes(w);
}

// ---- Using

// Where a panel is stored, or NULL if the weight is mapped.
static uint8_t *weights_find(const cpu *c, const weight *w, int expert, int panel) {
    const weight_part *part = cpu_parts(c, w);
    while (panel >= part->panels.first + part->panels.n) part++;
    size_t index = (size_t)expert * (size_t)part->panels.n + (size_t)(panel - part->panels.first);
    return part->data ? part->data + index * weights_panel_bytes(w) : NULL;
}

const uint8_t *cpu_stored_panel(const cpu *c, const weight *w, int expert, int panel) {
    return weights_find(c, w, expert, panel);
}

const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel) {
    const uint8_t *packed = weights_find(j->cpu, w, expert, panel);
    if (packed) return packed;
    const uint8_t *rows[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) {
        int row = min_int(panel * PANEL_ROWS + r, w->n_out - 1);
        rows[r] = w->tensor->file->memory + weight_row_offset(w, expert, row);
    }
    panel_pack(j->ws->staging, rows, w->format, weight_row_bytes(w));
    return j->ws->staging;
}

static const uint8_t *weights_row(const cpu_job *j, const weight *w, int row) {
    const uint8_t *data = weights_find(j->cpu, w, 0, row / PANEL_ROWS);
    if (!data) return w->tensor->file->memory + weight_row_offset(w, 0, row);
    if (w->role == WEIGHT_TABLE) return data + (size_t)(row % PANEL_ROWS) * weight_row_bytes(w);
    panel_extract(j->ws->staging, data, row % PANEL_ROWS, w->format, 0, weight_row_bytes(w));
    return j->ws->staging;
}

void cpu_embed(const cpu_job *j) {
    const weight *table = j->op->block->vocabulary;
    int n_carried = j->cpu->config.plan->widths[BUFFER_RESIDUAL];
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *x = job_row(j, j->op->out[0], row);
        format_to_floats(table->format, weights_row(j, table, j->cpu->step->tokens[row]), x,
                         table->n_in);
        memset(x + table->n_in, 0, (size_t)(n_carried - table->n_in) * sizeof *x);
        j->kernels->scale(x, x, j->cpu->net->embedding_scale, NULL, n_carried);
    }
}

// ---- Loading

// A large matrix is read in `n` rounds, each after a progress report. This is round
// `index`.
typedef struct weights_round {
    const cpu *cpu;
    const weight *weight;
    int index, n;
    atomic_bool failed;
    infer_error *err; // written by the first thread to fail
} weights_round;

static bool weights_load_panel(const weights_round *round, int expert, int panel, uint8_t *staging,
                               infer_error *err) {
    const weight *w = round->weight;
    int first = panel * PANEL_ROWS, n_rows = min_int(PANEL_ROWS, w->n_out - first);
    size_t row_bytes = weight_row_bytes(w);
    uint8_t *place = weights_find(round->cpu, w, expert, panel);
    uint8_t *to = w->role == WEIGHT_TABLE ? place : staging;
    if (!weight_read_rows(w, expert, first, n_rows, to, row_bytes, err)) return false;
    const uint8_t *rows[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) rows[r] = to + (size_t)min_int(r, n_rows - 1) * row_bytes;
    if (to == staging) panel_pack(place, rows, w->format, row_bytes);
    return true;
}

static void weights_load_round(pool_thread *thread, void *context) {
    weights_round *round = context;
    uint8_t *staging = round->cpu->workspaces[thread->index].staging;
    panel_run run = cpu_parts(round->cpu, round->weight)[thread->node].panels;
    int64_t n_panels = (int64_t)run.n * round->weight->n_experts;
    int first = (int)(n_panels * round->index / round->n);
    int end = (int)(n_panels * (round->index + 1) / round->n);
    infer_error err;
    for_each_node_task (task, thread, end - first) {
        int expert = (first + task) / run.n, panel = run.first + (first + task) % run.n;
        if (weights_load_panel(round, expert, panel, staging, &err)) continue;
        if (!atomic_exchange(&round->failed, true) && round->err) *round->err = err;
        return;
    }
}

// `done` is how many of the `total` bytes come before this weight.
static bool weights_load_matrix(const cpu *c, const weight *w, const monitor *m, uint64_t done,
                                uint64_t total, infer_error *err) {
    int n_threads = max_int(c->config.n_threads, c->config.n_threads_batch);
    int per_round = max_int((int)(WEIGHTS_ROUND_BYTES / weights_panel_bytes(w)), n_threads);
    int n_rounds = divide_up(w->n_experts * weights_panels(w), per_round);
    const uint64_t round_bytes = cpu_weight_bytes(&c->config, w) / (uint64_t)n_rounds;
    for (int i = 0; i < n_rounds; i++, done += round_bytes) {
        weights_round round = {.cpu = c, .weight = w, .index = i, .n = n_rounds, .err = err};
        if (!monitor_report(m, done, total, err)) return false;
        pool_run(c->pool, n_threads, weights_load_round, &round);
        if (round.failed) return false;
    }
    return true;
}

// Divides `memory` among the NUMA nodes and the weights. A node's share of each matrix is its share
// of the decode threads.
static void weights_place(cpu *c, uint8_t *memory) {
    const cpu_config *config = &c->config;
    for (int k = 0, before = 0, after = 0; k < c->n_nodes; k++, before = after) {
        for (int i = 0; i < config->n_threads; i++)
            if (config->thread_layout.slots[i].node == k) after++;
        uint8_t *start = memory;
        for (const weight *w = c->net->weights; w < c->net->weights + c->net->n_weights; w++) {
            int first = (int)((int64_t)weights_panels(w) * before / config->n_threads);
            int n = (int)((int64_t)weights_panels(w) * after / config->n_threads) - first;
            uint64_t size = weights_part_bytes(config, w, k, n);
            cpu_parts(c, w)[k] = (weight_part){size ? memory : NULL, {first, n}};
            memory += size;
        }
        c->stores[k] = (node_store){start, (size_t)(memory - start)};
        if (c->n_nodes > 1)
            machine_prefer_node(start, c->stores[k].size, config->thread_layout.node_ids[k]);
    }
}

void cpu_release_weights(const cpu *c) {
    if (c->n_nodes == 1) return;
    for (int k = 0; k < c->n_nodes; k++)
        machine_prefer_node(c->stores[k].data, c->stores[k].size, -1);
}

// Whether to drop the file from the page cache as it is read. A NUMA node that is full of those
// pages would place its weights on another node.
static bool weights_crowd_nodes(const cpu *c, uint64_t total) {
    if (c->n_nodes == 1) return false;
    memory_pool pools[N_POOLS];
    machine_find_pools(pools, 0, "");
    return total > pools[POOL_OF_HOST].free_bytes / 2;
}

static bool weights_load_vector(const cpu *c, const weight *w, infer_error *err) {
    float *values = (float *)cpu_parts(c, w)->data;
    memset(values, 0, (size_t)cpu_weight_bytes(&c->config, w)); // for the padding
    return weight_read_vector(w, values, c->workspaces[0].staging, err);
}

bool cpu_load_weights(cpu *c, const monitor *m, infer_error *err) {
    uint64_t total = cpu_measure(&c->config).weights, done = 0;
    uint8_t *memory = arena_reserve(&c->arena, (size_t)total, 1, err);
    if (!memory) return false;
    machine_prefer_huge_pages(memory, (size_t)total);
    weights_place(c, memory);
    bool drops_pages = weights_crowd_nodes(c, total);
    for (const weight *w = c->net->weights; w < c->net->weights + c->net->n_weights; w++) {
        uint64_t size = cpu_weight_bytes(&c->config, w);
        if (size == 0) continue;
        if (!gguf_fetch(c->net->gguf, w->tensor, err)) return false;
        bool ok = w->role == WEIGHT_VECTOR ? weights_load_vector(c, w, err)
                                           : weights_load_matrix(c, w, m, done, total, err);
        if (!ok) return false;
        if (drops_pages) file_forget(w->tensor->file, w->tensor->offset, w->tensor->size);
        done += size;
    }
    return monitor_report(m, total, total, err);
}
