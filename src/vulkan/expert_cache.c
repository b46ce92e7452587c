// expert_cache.c: keeps copies of a block's most used experts on the GPU, when all of them are in
// the CPU's memory. The slots start empty, and follow what recent rows have chosen.
#include "vulkan/context.h"

#ifdef INFER_VULKAN

enum {
    CACHE_HALF_LIFE = 512,    // the rows after which a choice counts for half
    CACHE_ROWS_PER_SWAP = 16, // which bounds the share of the time that goes to replacing experts
    CACHE_MARGIN_CHOICES = 4, // see cache_is_worth_swap
};

bool expert_caches_new(gpu *g, infer_error *err) {
    const network *net = g->config.plan->net;
    stored_experts *all = &g->stored;
    size_t most = 0;
    if (g->host_stream.size == 0) return true;
    all->caches = arena_alloc(&g->arena, (size_t)net->n_blocks, sizeof *all->caches, err);
    if (!all->caches) return false;
    for (int i = 0; i < net->n_blocks; i++) {
        if (!gpu_has_stored_experts(&g->config, &net->blocks[i]) || net->blocks[i].lender) continue;
        const feed_forward *f = &net->blocks[i].feed_forward;
        expert_cache *c = &all->caches[i];
        *c = (expert_cache){.feed_forward = f, .n_slots = gpu_expert_slots(&g->config, f)};
        c->slots = arena_alloc(&g->arena, (size_t)f->n_experts, sizeof *c->slots, err);
        c->usage = arena_alloc(&g->arena, (size_t)f->n_experts, sizeof *c->usage, err);
        const uint64_t size = (uint64_t)c->n_slots * gpu_slot_bytes(&f->routed);
        if (!c->slots || !c->usage || !region_new(&g->driver, &c->memory, size, REGION_DEVICE, err))
            return false;
        for (int e = 0; e < f->n_experts; e++) c->slots[e] = -1;
        most = max_u64(most, (size_t)f->n_experts);
    }
    all->counts = arena_alloc(&g->arena, most, sizeof *all->counts, err);
    all->listed = arena_alloc(&g->arena, most, sizeof *all->listed, err);
    all->rows = arena_reserve(&g->arena, (size_t)g->config.n_threads,
                              (size_t)g->places.layout.stored_rows_bytes, err);
    return all->counts && all->listed && all->rows;
}

void expert_caches_free(gpu *g) {
    const stored_experts *all = &g->stored;
    if (!all->caches) return;
    for (int i = 0; i < g->config.plan->net->n_blocks; i++)
        region_free(&g->driver, &all->caches[i].memory);
    if (all->n_choices > 0)
        log_line(g->config.log, INFER_LOG_INFO,
                 "%s had %.1f%% of the experts that were chosen, and was sent %.1f MiB of experts",
                 g->driver.gpu.adapter.name, 100.0 * (double)all->n_found / (double)all->n_choices,
                 in_mib(all->n_bytes_sent));
}

uint64_t expert_cache_find(const expert_cache *c, const weight *w, int expert) {
    const glu *routed = &c->feed_forward->routed;
    if (c->slots[expert] < 0) return 0;
    uint64_t address = c->memory.address + (uint64_t)c->slots[expert] * gpu_slot_bytes(routed);
    if (w != routed->gate) address += gpu_matrix_bytes(routed->gate);
    if (w == routed->down) address += gpu_matrix_bytes(routed->up);
    return address;
}

// ---- From the CPU's layout to the GPU's

typedef struct cache_packing {
    const gpu *gpu;
    const weight *const *matrices;
    int n_listed, n_tasks; // the tasks are those of one expert
    uint64_t expert_bytes;
    uint8_t *to;
} cache_packing;

static int cache_matrix_tasks(const weight *w) { return divide_up(w->n_out, EXPERT_STORE_ROWS); }

// Rows and columns beyond the matrix are zeros on the GPU.
static void cache_pack_rows(const expert_store *store, const weight *w, int expert, int first,
                            uint8_t *rows, uint8_t *to) {
    const size_t panel_bytes = gpu_panel_bytes(w), stride = panel_bytes / GPU_PANEL_ROWS;
    const size_t n_rows = (size_t)min_int(w->n_out - first, EXPERT_STORE_ROWS);
    if (stride != weight_row_bytes(w)) memset(rows, 0, EXPERT_STORE_ROWS * stride);
    store->read_rows(store->user, w, expert, first, rows, stride);
    memset(rows + n_rows * stride, 0, (EXPERT_STORE_ROWS - n_rows) * stride);
    for (size_t at = 0; at < EXPERT_STORE_ROWS * stride; at += panel_bytes)
        gpu_pack_panel(to + at, rows + at, w->format, stride);
}

static void cache_pack_share(pool_thread *thread, void *context) {
    const cache_packing *p = context;
    const gpu *g = p->gpu;
    uint8_t *rows = g->stored.rows + (size_t)thread->index * g->places.layout.stored_rows_bytes;
    for (;;) {
        const int task = pool_next(thread, p->n_listed * p->n_tasks);
        if (task < 0) return;
        const int index = task / p->n_tasks;
        uint8_t *to = p->to + (size_t)index * p->expert_bytes;
        const weight *const *w = p->matrices;
        int within = task % p->n_tasks;
        for (; within >= cache_matrix_tasks(*w); w++) {
            within -= cache_matrix_tasks(*w);
            to += gpu_matrix_bytes(*w);
        }
        const int first = within * EXPERT_STORE_ROWS;
        cache_pack_rows(g->config.store, *w, g->stored.listed[index], first, rows,
                        to + gpu_rows_bytes(*w, 0, first));
    }
}

void expert_cache_pack(gpu *g, const weight *const *matrices, int n, int n_listed, uint8_t *to) {
    cache_packing p = {.gpu = g, .matrices = matrices, .n_listed = n_listed};
    p.to = to;
    for (int i = 0; i < n; i++) {
        p.n_tasks += cache_matrix_tasks(matrices[i]);
        p.expert_bytes += gpu_matrix_bytes(matrices[i]);
    }
    pool_run(g->config.store->pool, g->config.n_threads, cache_pack_share, &p);
    g->stored.n_bytes_sent += (uint64_t)n_listed * p.expert_bytes;
}

// ---- Choosing and replacing experts

// Returns the most used expert that has no slot, or the least used that has one; -1: there is none.
static int cache_find_extreme(const expert_cache *c, bool has_slot) {
    int found = -1;
    for (int e = 0; e < c->feed_forward->n_experts; e++) {
        if ((c->slots[e] >= 0) != has_slot) continue;
        if (found < 0 || (has_slot ? c->usage[e] < c->usage[found] : c->usage[e] > c->usage[found]))
            found = e;
    }
    return found;
}

// The lead must be more than chance gives, or an even routing would keep replacing experts.
static bool cache_is_worth_swap(const expert_cache *c, int newcomer, int holder) {
    return holder >= 0 && c->usage[newcomer] > 1.5F * c->usage[holder] + CACHE_MARGIN_CHOICES;
}

// Gives slots to up to `most` experts, lists them, and returns how many.
static int cache_assign_slots(expert_cache *c, int most, int *listed) {
    int n = 0;
    while (n < most) {
        const int newcomer = cache_find_extreme(c, false);
        if (newcomer < 0 || c->usage[newcomer] == 0) break;
        if (c->n_filled < c->n_slots) {
            c->slots[newcomer] = c->n_filled++;
        } else {
            const int holder = cache_find_extreme(c, true);
            if (c->credit < 1 || !cache_is_worth_swap(c, newcomer, holder)) break;
            c->credit--;
            c->slots[newcomer] = c->slots[holder];
            c->slots[holder] = -1;
        }
        listed[n++] = newcomer;
    }
    return n;
}

// Copies the listed experts into their slots, and all the block's slabs into the table of slabs.
static bool cache_send(gpu *g, const expert_cache *c, int n_listed, infer_error *err) {
    driver *v = &g->driver;
    const glu *routed = &c->feed_forward->routed;
    const weight *const matrices[] = {routed->gate, routed->up, routed->down};
    const uint64_t start = gpu_chunk_slabs_bytes(routed), size = gpu_slot_bytes(routed);
    expert_cache_pack(g, matrices, 3, n_listed, g->host_stream.mapped + start);
    if (!driver_begin(v, v->transfer, err)) return false;
    driver_barrier(v, v->transfer, true);
    for (int i = 0; i < n_listed; i++) {
        const VkBufferCopy copy = {start + (uint64_t)i * size,
                                   (uint64_t)c->slots[g->stored.listed[i]] * size, size};
        v->CmdCopyBuffer(v->transfer, g->host_stream.buffer, c->memory.buffer, 1, &copy);
    }
    gpu_slab *const first = (gpu_slab *)g->host_stream.mapped;
    gpu_slab *slabs = first;
    for (int i = 0; i < 3; i++) {
        const weight *w = matrices[i];
        const VkBufferCopy copy = {(uint64_t)(slabs - first) * sizeof *slabs,
                                   g->places.first_slab[w->id] * sizeof *slabs, gpu_slabs_bytes(w)};
        for (int e = 0; e < w->n_experts; e++, slabs += gpu_expert_slabs(w))
            gpu_describe_matrix(g, w, e, expert_cache_find(c, w, e), slabs);
        v->CmdCopyBuffer(v->transfer, g->host_stream.buffer, g->slabs.buffer, 1, &copy);
    }
    return gpu_run_transfer(g, err);
}

bool expert_cache_update(gpu *g, expert_cache *c, int n_rows, infer_error *err) {
    const feed_forward *f = c->feed_forward;
    const float decay = exp2f(-(float)n_rows / CACHE_HALF_LIFE);
    for (int e = 0; e < f->n_experts; e++)
        c->usage[e] = decay * c->usage[e] + (float)g->stored.counts[e];
    c->credit = fmin(c->credit + (double)n_rows / CACHE_ROWS_PER_SWAP, c->n_slots);
    const uint64_t room = g->places.layout.chunk_bytes - gpu_chunk_slabs_bytes(&f->routed);
    const int most = (int)min_u64(room / gpu_slot_bytes(&f->routed), (uint64_t)f->n_experts);
    for (;;) {
        const int n_listed = cache_assign_slots(c, most, g->stored.listed);
        if (n_listed == 0) return true;
        if (cache_send(g, c, n_listed, err)) continue;

        // The slots and the GPU's slabs may now disagree, so only a fresh start is safe.
        g->driver.is_lost = true;
        return false;
    }
}

#endif
