// upload.c: reads weights into the GPU's panels. Each thread reads a panel's rows and writes them,
// in order, straight to their place in unified memory, or to the staging buffer for a discrete GPU.
#include "os/os.h"
#include "vulkan/context.h"

#ifdef INFER_VULKAN
#include <stdatomic.h>

enum { UPLOAD_MAX_THREADS = 8, UPLOAD_REGION_BYTES = 1 << 30 };

// One slab of one weight. Pieces have the same order as the GPU's table of slabs.
typedef struct upload_piece {
    const weight *weight;
    int expert, first_row;
    uint64_t size;            // 0 for a stored expert
    uint64_t offset, address; // the offset is within the piece's region
} upload_piece;

typedef struct uploader {
    gpu *gpu;
    const monitor *monitor;
    arena arena;
    pool *pool;
    int n_threads;
    uint8_t *rows; // a panel's worth for each thread
    size_t rows_bytes;
    upload_piece *pieces;
    gpu_slab *slabs;
    int n_pieces;
    uint64_t done, total;

    // The next four fields describe one round of the threads: consecutive panels of one weight,
    // counted across experts.
    const weight *weight;
    int first, n_panels;
    uint8_t *destination;
    atomic_bool failed;
    infer_error *err; // written by the first thread to fail
} uploader;

// In the file a block is its leading fields, its quads, and then any trailing fields. In the panel
// all the fields follow the quads.
void gpu_pack_panel(uint8_t *to, const uint8_t *rows, const format *f, size_t row_bytes) {
    size_t size = format_bytes(f, max_int(f->block_weights, GROUP)), body = size / 16 * 16;
    size_t quads = f->tail_bytes || format_codebook(f->id) ? (size_t)f->head_bytes : size - body;
    for (const uint8_t *block = rows; block < rows + row_bytes; block += size) {
        for (size_t at = quads; at < quads + body; at += 16)
            for (size_t r = 0; r < GPU_PANEL_ROWS; r++, to += 16)
                memcpy(to, block + r * row_bytes + at, 16);
        for (size_t r = 0; r < GPU_PANEL_ROWS && size % 2; r++) *to++ = block[r * row_bytes];
        for (size_t at = 0; at + 1 < size - body; at += 2)
            for (size_t r = 0; r < GPU_PANEL_ROWS; r++, to += 2)
                memcpy(to, block + r * row_bytes + at + (at < quads ? 0 : body), 2);
    }
}

static int upload_expert_panels(const weight *w) { return gpu_padded(w->n_out) / GPU_PANEL_ROWS; }

static void upload_round(pool_thread *thread, void *context) {
    uploader *u = context;
    const weight *w = u->weight;
    size_t size = gpu_panel_bytes(w), stride = size / GPU_PANEL_ROWS;
    uint8_t *rows = u->rows + (size_t)thread->index * u->rows_bytes;
    infer_error err;
    for (;;) {
        int task = pool_next(thread, u->n_panels);
        if (task < 0) return;
        int expert = (u->first + task) / upload_expert_panels(w);
        int first = (u->first + task) % upload_expert_panels(w) * GPU_PANEL_ROWS;
        int n = min_int(w->n_out - first, GPU_PANEL_ROWS);
        if (n < GPU_PANEL_ROWS || stride != weight_row_bytes(w)) memset(rows, 0, size);
        if (!weight_read_rows(w, expert, first, n, rows, stride, &err)) {
            if (!atomic_exchange(&u->failed, true) && u->err) *u->err = err;
            return;
        }
        gpu_pack_panel(u->destination + (size_t)task * size, rows, w->format, stride);
    }
}

// Pieces [first, end) are of one matrix, and lie together in the region.
static bool upload_matrix(uploader *u, const region *to, const upload_piece *first,
                          const upload_piece *end) {
    gpu *g = u->gpu;
    const weight *w = first->weight;
    u->weight = w;
    uint64_t size = gpu_panel_bytes(w), stop = end[-1].offset + end[-1].size;
    u->first = first->expert * upload_expert_panels(w) + first->first_row / GPU_PANEL_ROWS;
    for (uint64_t at = first->offset; at < stop; u->first += u->n_panels) {
        u->n_panels = (int)(min_u64(stop - at, GPU_STAGING_BYTES) / size);
        u->destination = to->mapped ? to->mapped + at : g->staging.mapped;
        if (!monitor_report(u->monitor, u->done, u->total, u->err)) return false;
        pool_run(u->pool, u->n_threads, upload_round, u);
        uint64_t n_bytes = (uint64_t)u->n_panels * size;
        if (u->failed) return false;
        if (!to->mapped && !region_copy(&g->driver, to, at, &g->staging, n_bytes, u->err))
            return false;
        at += n_bytes;
        u->done += n_bytes;
    }
    return true;
}

// A vector is one piece, with all its experts.
static bool upload_vector(uploader *u, const region *to, const upload_piece *p) {
    arena a = {.allocator = u->arena.allocator};
    float *values = arena_alloc(&a, (size_t)p->size, 1, u->err);
    uint8_t *stored = arena_reserve(&a, (size_t)p->weight->tensor->size, 1, u->err);
    bool ok =
        values && stored && weight_read_vector(p->weight, values, stored, u->err) &&
        region_write(&u->gpu->driver, to, p->offset, values, p->size, &u->gpu->staging, u->err);
    arena_free(&a);
    u->gpu->places.vectors[p->weight->id] = to->address + p->offset;
    u->done += p->size;
    return ok;
}

// Describes the slab from row `first` of an expert's matrix. An address of 0 makes it absent.
static gpu_slab upload_describe(const gpu *g, const weight *w, int expert, int first,
                                uint64_t address) {
    const uint64_t codebook_offset = (uint64_t)w->format->id * GPU_CODEBOOK_BYTES;
    gpu_slab slab = {.panels = address ? address : g->places.buffers[GPU_STREAM],
                     .codebook = g->places.buffers[GPU_CODEBOOKS] + codebook_offset,
                     .format = w->format->id};
    if (!address) return slab;
    const uint64_t row = (uint64_t)expert * (uint64_t)gpu_padded(w->n_out) + (uint64_t)first;
    if (w->bias) slab.bias = g->places.vectors[w->bias->id] + row * sizeof(float);
    slab.scale = w->scales ? w->scales[expert] : 1;
    slab.n_groups = divide_up(w->n_in, GROUP);
    slab.panel_bytes = (uint32_t)gpu_panel_bytes(w);
    return slab;
}

void gpu_describe_matrix(const gpu *g, const weight *w, int expert, uint64_t address,
                         gpu_slab *slabs) {
    for (int first = 0; first < w->n_out; first += GPU_SLAB_ROWS)
        *slabs++ = upload_describe(g, w, expert, first,
                                   address ? address + gpu_rows_bytes(w, 0, first) : 0);
}

// Makes a region for as many pieces from `first` as fit one, and fills it. Returns the next piece.
static upload_piece *upload_region(uploader *u, upload_piece *first) {
    gpu *g = u->gpu;
    driver *v = &g->driver;
    uint64_t size = 0, most = min_u64(v->gpu.largest_allocation, UPLOAD_REGION_BYTES);
    upload_piece *end = first;
    for (; end < u->pieces + u->n_pieces && (size == 0 || size + end->size <= most); end++) {
        end->offset = size;
        size += end->size;
    }
    region *r = &g->weights[g->n_weight_regions++];
    if (!region_new(v, r, size, REGION_FILLED, u->err)) return NULL;
    for (upload_piece *p = first, *next = p; p < end; p = next) {
        const weight *w = p->weight;
        for (; next < end && next->weight == w; next++)
            next->address = next->size ? r->address + next->offset : 0;
        if (p->size == 0) continue;
        if (!gguf_fetch(g->config.plan->net->gguf, w->tensor, u->err)) return NULL;
        bool ok = w->role == WEIGHT_VECTOR ? upload_vector(u, r, p) : upload_matrix(u, r, p, next);
        if (!ok) return NULL;
        // A model that fills over half the memory is dropped from the page cache, where it would
        // only push other things out.
        if (u->total > (v->gpu.adapter.free_bytes + v->gpu.adapter.own) / 2)
            file_forget(w->tensor->file, w->tensor->offset, w->tensor->size);
    }
    if (r->mapped) v->UnmapMemory(v->handle, r->memory);
    r->mapped = NULL;
    return end;
}

// Lists the pieces in u->pieces. While that is NULL, it only counts them.
static void upload_list_pieces(uploader *u) {
    const gpu_config *config = &u->gpu->config;
    const network *net = config->plan->net;
    u->n_pieces = 0;
    u->total = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        if (!network_uses(net, config->blocks, w)) continue;
        int n_slabs = gpu_expert_slabs(w), n_together = w->role == WEIGHT_VECTOR ? w->n_experts : 1;
        u->gpu->places.first_slab[w->id] = (uint32_t)u->n_pieces;
        u->rows_bytes = max_u64(u->rows_bytes, gpu_panel_bytes(w));
        for (int i = 0; i < w->n_experts / n_together * n_slabs; i++, u->n_pieces++) {
            int first = i % n_slabs * GPU_SLAB_ROWS;
            int end = i % n_slabs == n_slabs - 1 ? w->n_out : first + GPU_SLAB_ROWS;
            upload_piece p = {.weight = w,
                              .expert = i / n_slabs,
                              .first_row = first,
                              .size = gpu_rows_bytes(w, first, end) * (uint64_t)n_together};
            if (gpu_is_stored(config, w)) p.size = 0;
            if (u->pieces) u->pieces[u->n_pieces] = p;
            u->total += p.size;
        }
    }
}

static bool upload_all(uploader *u) {
    gpu *g = u->gpu;
    upload_list_pieces(u);
    size_t n = (size_t)u->n_pieces;
    u->pieces = arena_reserve(&u->arena, n, sizeof *u->pieces, u->err);
    u->slabs = arena_reserve(&u->arena, n, sizeof *u->slabs, u->err);
    u->rows = arena_reserve(&u->arena, (size_t)u->n_threads, u->rows_bytes, u->err);
    g->weights = arena_reserve(&g->arena, n, sizeof *g->weights, u->err);
    if (!u->pieces || !u->slabs || !u->rows || !g->weights) return false;
    u->pool = pool_new(u->n_threads, true, &u->arena, u->err);
    if (!u->pool) return false;
    upload_list_pieces(u);
    for (upload_piece *p = u->pieces; p < u->pieces + n;) {
        p = upload_region(u, p);
        if (!p) return false;
    }
    for (size_t i = 0; i < n; i++) {
        const upload_piece *p = &u->pieces[i];
        u->slabs[i] = upload_describe(g, p->weight, p->expert, p->first_row, p->address);
    }
    return region_new(&g->driver, &g->slabs, n * sizeof *u->slabs, REGION_FILLED, u->err) &&
           region_write(&g->driver, &g->slabs, 0, u->slabs, g->slabs.size, &g->staging, u->err) &&
           monitor_report(u->monitor, u->total, u->total, u->err);
}

// Uploads each RoPE frequency as a 64-bit fraction of a turn, so that a shader's product with the
// position wraps exactly.
static bool upload_rope_freqs(uploader *u) {
    gpu *g = u->gpu;
    const rope *ropes = g->config.plan->net->ropes;
    const region *to = &g->buffers[GPU_ROPE_FREQS];
    uint64_t *rope_freqs = arena_alloc(&u->arena, (size_t)to->size, 1, u->err);
    if (!rope_freqs) return false;
    uint64_t *next = rope_freqs;
    for (const rope *r = ropes; r < ropes + 2; r++) {
        for (int i = 0; i < r->n_pairs; i++) {
            double fraction = fmod(r->frequencies[i] / (2 * M_PI), 1);
            *next++ = isfinite(fraction) ? (uint64_t)(int64_t)ldexp(fraction, 63) << 1 : 0;
        }
    }
    return region_write(&g->driver, to, 0, rope_freqs, to->size, &g->staging, u->err);
}

static bool upload_codebooks(uploader *u) {
    gpu *g = u->gpu;
    const region *to = &g->buffers[GPU_CODEBOOKS];
    uint8_t *codes = arena_alloc(&u->arena, (size_t)to->size, 1, u->err);
    for (size_t id = 0; codes && id < to->size / GPU_CODEBOOK_BYTES; id++) {
        const codebook *book = format_codebook((format_id)id);
        for (int i = 0; book && i < book->n_entries * book->width; i++)
            codes[id * GPU_CODEBOOK_BYTES + (size_t)i] =
                codebook_code(book, i / book->width, i % book->width);
    }
    return codes && region_write(&g->driver, to, 0, codes, to->size, &g->staging, u->err);
}

bool gpu_load_weights(gpu *g, const monitor *m, infer_error *err) {
    uploader u = {.gpu = g,
                  .monitor = m,
                  .arena = {.allocator = g->config.allocator},
                  .err = err,
                  .n_threads = min_int(g->config.n_threads, UPLOAD_MAX_THREADS)};
    bool ok = upload_rope_freqs(&u) && upload_codebooks(&u) && upload_all(&u);
    g->places.slabs = g->slabs.address;
    pool_stop(u.pool);
    arena_free(&u.arena);
    return ok;
}

#endif
