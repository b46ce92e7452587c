// load_weights.c: reads weights into the layout that the kernels want. Each thread reads a panel's
// rows into its staging area and packs them into their final place, so there is never a second
// copy.
//
// Each NUMA node holds a run of the panels of every matrix and every expert, in one store that only
// its own threads fill and multiply.
#include "cpu/context.h"

enum { WEIGHTS_ROUND_BYTES = 64 << 20 }; // read between two reports of progress

static int weights_panels(const weight *w) { return divide_up(w->n_out, PANEL_ROWS); }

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
    return n_experts * (uint64_t)n_panels * cpu_panel_bytes(w);
}

uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w) {
    return weights_part_bytes(config, w, 0, weights_panels(w));
}

size_t cpu_staging_bytes(const weight *w) {
    return w->role == WEIGHT_VECTOR ? (size_t)w->tensor->size : cpu_panel_bytes(w);
}

// ---- Reading

// A large matrix is read in `n` rounds, each after a progress report. This is round `index`.
typedef struct weights_round {
    const cpu *cpu;
    const weight *weight;
    int index, n;
    const weight *following; // the next matrix to be loaded, or NULL
    atomic_bool failed;
    infer_error *err; // written by the first thread to fail
} weights_round;

static int weights_threads(const cpu *c) {
    return max_int(c->config.n_threads, c->config.n_threads_batch);
}

static int weights_rounds(const cpu *c, const weight *w) {
    const int per_round =
        max_int((int)(WEIGHTS_ROUND_BYTES / cpu_panel_bytes(w)), weights_threads(c));
    return divide_up(w->n_experts * weights_panels(w), per_round);
}

// A worker's next matrix may not have arrived yet, so it has none.
static const weight *weights_following(const cpu *c, const weight *w) {
    if (c->net->gguf->fetch) return NULL;
    for (w++; w < c->net->weights + c->net->n_weights; w++)
        if (w->role != WEIGHT_VECTOR && cpu_weight_bytes(&c->config, w) > 0) return w;
    return NULL;
}

// Asks for this thread's share of the next round, so that the disk works while the threads pack. A
// shard that keeps only some rows does not, since it would ask for the others too.
static void weights_read_ahead(const pool_thread *thread, const weights_round *round) {
    const bool is_last = round->index + 1 == round->n;
    const weight *w = is_last ? round->following : round->weight;
    if (!w || w->row_cut.n_runs > 0) return;
    const uint64_t n_shares = (uint64_t)weights_rounds(round->cpu, w) * (uint64_t)thread->n_threads;
    const uint64_t share =
        (uint64_t)(is_last ? 0 : round->index + 1) * (uint64_t)thread->n_threads +
        (uint64_t)thread->rank;
    const uint64_t first = w->tensor->size * share / n_shares,
                   end = w->tensor->size * (share + 1) / n_shares;
    file_read_ahead(w->tensor->file, w->tensor->offset + first, end - first);
}

static bool weights_load_panel(const weights_round *round, int expert, int panel, uint8_t *staging,
                               infer_error *err) {
    const weight *w = round->weight;
    int first = panel * PANEL_ROWS, n_rows = min_int(PANEL_ROWS, w->n_out - first);
    size_t row_bytes = weight_row_bytes(w);
    uint8_t *place = cpu_stored_panel(round->cpu, w, expert, panel);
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
    weights_read_ahead(thread, round);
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
    const int n_rounds = weights_rounds(c, w);
    const uint64_t round_bytes = cpu_weight_bytes(&c->config, w) / (uint64_t)n_rounds;
    for (int i = 0; i < n_rounds; i++, done += round_bytes) {
        weights_round round = {.cpu = c,
                               .weight = w,
                               .index = i,
                               .n = n_rounds,
                               .following = weights_following(c, w),
                               .err = err};
        if (!monitor_report(m, done, total, err)) return false;
        pool_run(c->pool, weights_threads(c), weights_load_round, &round);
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
