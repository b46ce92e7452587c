// expert_step.c: one step through a MoE block whose experts are in the CPU's memory. The GPU has
// routed the rows. It computes the dense branch and the experts that it has copies of, while the
// CPU computes the others. If so many rows chose those others that copying them is quicker, they
// are streamed through the GPU instead.
#include "os/os.h"
#include "vulkan/context.h"

#ifdef INFER_VULKAN

// A dozen cores do about this many multiply-adds in the time that a byte takes over PCIe 4.
enum { STREAM_LEAST_MULTIPLY_ADDS = 32 };

_Static_assert(sizeof(expert_pick) == sizeof(gpu_choice), "the CPU reads the GPU's choices");

typedef struct expert_step {
    gpu *gpu;
    const step *step;
    const op *up;
    expert_cache *cache;
    int n_rows;
    gpu_pass pass; // of the step, with no ops, inputs or outputs
} expert_step;

// ---- Streaming
//
// A chunk is a run of experts of one op, of which those without a slot fill one half of GPU_STREAM.
// While the GPU multiplies by one chunk, it copies in the next, and the CPU packs the one after.

typedef struct stream_chunk {
    const op *op; // NULL after the last chunk
    int end_expert, first_tile, end_tile;
    int half, n_bytes;
} stream_chunk;

static int stream_expert_tiles(const expert_step *x, int expert) {
    const gpu *g = x->gpu;
    const int tile = gpu_expert_tile(&g->driver.gpu.adapter, x->up->feed_forward, x->n_rows);
    return divide_up(g->stored.counts[expert], tile);
}

// Writes the slabs of `n` matrices for a chunk whose listed experts start at `address`.
static void stream_write_slabs(const expert_step *x, const weight *const *matrices, int n,
                               int n_listed, uint64_t address, gpu_slab *slabs) {
    const gpu *g = x->gpu;
    const uint64_t expert_bytes =
        gpu_matrix_bytes(matrices[0]) + (n > 1 ? gpu_matrix_bytes(matrices[1]) : 0);
    for (int i = 0; i < n; address += gpu_matrix_bytes(matrices[i++])) {
        const weight *w = matrices[i];
        for (int e = 0, index = 0; e < w->n_experts; e++, slabs += gpu_expert_slabs(w)) {
            uint64_t at = expert_cache_find(x->cache, w, e);
            if (index < n_listed && g->stored.listed[index] == e)
                at = address + (uint64_t)index++ * expert_bytes;
            gpu_describe_matrix(g, w, e, at, slabs);
        }
    }
}

// Packs the chunk after `last` into the other half of the host's buffer. An expert that no row
// chose is left out, so each chunk has a tile at least.
static stream_chunk stream_pack_next(const expert_step *x, stream_chunk last) {
    gpu *g = x->gpu;
    const feed_forward *f = x->up->feed_forward;
    stream_chunk c = {last.op, last.end_expert, last.end_tile, last.end_tile, 1 - last.half, 0};
    if (last.end_expert == f->n_experts) c = (stream_chunk){.op = last.op + 1, .half = c.half};
    if (c.op > x->up + 1) return (stream_chunk){0};

    const weight *const all[] = {f->routed.gate, f->routed.up, f->routed.down};
    const weight *const *matrices = c.op == x->up ? all : all + 2;
    const int n = c.op == x->up ? 2 : 1;
    const uint64_t size =
        gpu_matrix_bytes(matrices[0]) + (n > 1 ? gpu_matrix_bytes(matrices[1]) : 0);
    const uint64_t start = gpu_chunk_slabs_bytes(&f->routed), room = g->places.layout.chunk_bytes;
    uint64_t end = start;
    int n_listed = 0;
    for (; c.end_expert < f->n_experts; c.end_expert++) {
        if (g->stored.counts[c.end_expert] > 0 && x->cache->slots[c.end_expert] < 0) {
            if (end + size > room) break;
            g->stored.listed[n_listed++] = c.end_expert;
            end += size;
        }
        c.end_tile += stream_expert_tiles(x, c.end_expert);
    }
    c.n_bytes = (int)end;
    const uint64_t offset = (uint64_t)c.half * room;
    expert_cache_pack(g, matrices, n, n_listed, g->host_stream.mapped + offset + start);
    stream_write_slabs(x, matrices, n, n_listed, g->places.buffers[GPU_STREAM] + offset + start,
                       (gpu_slab *)(g->host_stream.mapped + offset));
    return c;
}

static bool stream_experts(const expert_step *x, infer_error *err) {
    gpu *g = x->gpu;
    gpu_pass pass = x->pass;
    for (int e = 0; e < x->up->feed_forward->n_experts; e++)
        pass.n_tiles += stream_expert_tiles(x, e);
    double began = thread_seconds();
    stream_chunk multiplied = {.half = 1};
    stream_chunk copied = stream_pack_next(x, (stream_chunk){.op = x->up, .half = 1});
    while (multiplied.op || copied.op) {
        if (multiplied.op) pass.first_op = (int)(multiplied.op - g->config.plan->ops);
        pass.end_op = pass.first_op + (multiplied.op ? 1 : 0);
        pass.first_tile = multiplied.first_tile;
        pass.end_tile = multiplied.end_tile;
        pass.half = multiplied.half;
        pass.n_copied = copied.n_bytes;
        if (!gpu_start_pass(g, &pass, err)) return false;
        const stream_chunk packed = copied.op ? stream_pack_next(x, copied) : copied;
        if (!gpu_finish_pass(g, &pass, err)) return false;
        if (g->config.profiler.hook && multiplied.op && multiplied.op != copied.op) {
            profiler_report(&g->config.profiler, g->driver.gpu.adapter.name, multiplied.op, x->step,
                            thread_seconds() - began);
            began = thread_seconds();
        }
        multiplied = copied;
        copied = packed;
    }
    return true;
}

// ---- The CPU and the GPU side by side

static const expert_pick *expert_step_picks(const gpu *g) {
    return (const expert_pick *)(g->readback.mapped + gpu_readback_choices(g));
}

// Leaves the CPU's sum in host_input, for the next pass to add.
static bool expert_step_share(const expert_step *x, int n_missing, infer_error *err) {
    gpu *g = x->gpu;
    gpu_pass pass = x->pass;
    pass.end_op = pass.first_op + 2;
    const expert_batch batch = {.up = x->up,
                                .n_rows = x->n_rows,
                                .picks = expert_step_picks(g),
                                .slots = x->cache->slots,
                                .n_picks = n_missing,
                                .x = (const float *)g->readback.mapped,
                                .y = (float *)(g->host_input.mapped + gpu_host_input_residual(g)),
                                .stride = g->places.layout.expert_stride};
    if (!gpu_start_pass(g, &pass, err)) return false;
    memset(batch.y, 0, (size_t)x->n_rows * batch.stride * sizeof *batch.y);
    if (n_missing > 0) g->config.store->compute(g->config.store->user, &batch);
    if (!gpu_finish_pass(g, &pass, err)) return false;
    gpu_report_times(g, x->step, &pass);
    return true;
}

// Counts the rows that chose each expert. The host indexes memory by the choices, so it checks
// them.
static bool expert_step_count(const expert_step *x, infer_error *err) {
    gpu *g = x->gpu;
    const feed_forward *f = x->up->feed_forward;
    const expert_pick *picks = expert_step_picks(g);
    memset(g->stored.counts, 0, (size_t)f->n_experts * sizeof *g->stored.counts);
    for (int row = 0; row < x->n_rows; row++, picks += f->n_used + 1) {
        for (int i = 0; i < f->n_used; i++) {
            if (picks[i].expert >= (uint32_t)f->n_experts)
                return FAIL(err, INFER_ERROR_DEVICE, "%s chose an expert that does not exist",
                            g->driver.gpu.adapter.name);
            g->stored.counts[picks[i].expert]++;
        }
    }
    return true;
}

bool gpu_run_stored_experts(gpu *g, const step *s, const op *up, gpu_pass *pass, infer_error *err) {
    const feed_forward *f = up->feed_forward;
    const int first_op = (int)(up - g->config.plan->ops);
    const expert_step x = {
        .gpu = g,
        .step = s,
        .up = up,
        .cache = &g->stored.caches[up->feed_forward->routed.up->block],
        .n_rows = step_op_rows(s, up),
        .pass = {first_op, first_op, s->n_rows, s->n_spans, .n_outputs = s->n_outputs}};
    if (!expert_step_count(&x, err)) return false;
    for (int e = 0; e < f->n_experts; e++) {
        g->stored.n_choices += (uint64_t)g->stored.counts[e];
        if (x.cache->slots[e] >= 0) g->stored.n_found += (uint64_t)g->stored.counts[e];
    }
    if (!expert_cache_update(g, x.cache, x.n_rows, err)) return false;

    int n_missing = 0, n_missing_experts = 0;
    for (int e = 0; e < f->n_experts; e++) {
        if (x.cache->slots[e] >= 0 || g->stored.counts[e] == 0) continue;
        n_missing += g->stored.counts[e];
        n_missing_experts++;
    }
    const double multiply_adds = 3.0 * n_missing * f->routed.up->n_in * f->routed.up->n_out;
    const double bytes = (double)n_missing_experts * (double)gpu_slot_bytes(&f->routed);
    const bool streams =
        x.n_rows > GPU_FEW_ROWS && multiply_adds > STREAM_LEAST_MULTIPLY_ADDS * bytes;
    pass->adds_experts = !streams;
    return streams ? stream_experts(&x, err) : expert_step_share(&x, n_missing, err);
}

#endif
