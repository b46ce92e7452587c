// device.c: the device interface on a GPU: sessions, and copying a step's inputs and outputs.
#include "base/number.h"
#include "vulkan/context.h"

#ifdef INFER_VULKAN

// A decode recording serves every context depth up to GPU_MIN_DEPTH, and beyond that every depth up
// to the next power of two.
enum { GPU_MIN_DEPTH = 32768, GPU_SPARE_RECORDINGS = 64 };

static void gpu_close_session(device *d, int id) {
    gpu *g = (gpu *)d;
    gpu_session *s = session_link_take(&g->sessions, id);
    if (!s) return;
    for (int i = 0; i < s->n_pages; i++) region_free(&g->driver, &s->pages[i]);
    region_free(&g->driver, &s->state);
    arena_free(&s->link.arena);
}

static bool gpu_open_session(device *d, int id, int n_ctx, infer_error *err) {
    gpu *g = (gpu *)d;
    const gpu_layout *l = &g->places.layout;
    gpu_session *s = session_link_add(&g->sessions, id, sizeof *s, g->config.allocator, err);
    if (!s) return false;
    s->pages = arena_reserve(&s->link.arena, (size_t)divide_up(n_ctx, l->page_tokens),
                             sizeof *s->pages, err);
    if (s->pages && region_new(&g->driver, &s->state, gpu_state_bytes(l), REGION_FILLED, err))
        return true;
    gpu_close_session(d, id);
    return false;
}

bool gpu_grow_cache(gpu *g, gpu_session *s, int n_tokens, infer_error *err) {
    const gpu_layout *l = &g->places.layout;
    if (l->page_bytes == 0) return true;
    while (s->n_pages * l->page_tokens < n_tokens) {
        region *page = &s->pages[s->n_pages];
        if (!region_new(&g->driver, page, l->page_bytes, REGION_DEVICE, err)) return false;
        // The page table is at the start of the session's state.
        uint64_t entry = (uint64_t)s->n_pages * sizeof page->address;
        if (!region_write(&g->driver, &s->state, entry, &page->address, sizeof page->address,
                          &g->staging, err)) {
            region_free(&g->driver, page);
            return false;
        }
        s->n_pages++;
    }
    return true;
}

int gpu_step_depth(const gpu *g, const step *s) {
    int deepest = 0, rounded = GPU_MIN_DEPTH;
    for (int i = 0; i < s->n_spans; i++)
        deepest = max_int(deepest, s->spans[i].position + s->spans[i].n_rows);
    while (rounded < deepest) rounded *= 2;
    return s->n_rows <= GPU_FEW_ROWS ? min_int(rounded, g->config.n_ctx) : deepest;
}

// Grows the KV caches for a step, writes its rows and spans to host_input, and fills in its sizes
// in `pass`.
static bool gpu_write_inputs(gpu *g, const step *s, gpu_pass *pass, infer_error *err) {
    gpu_row *rows = (gpu_row *)g->host_input.mapped;
    gpu_span *spans = (gpu_span *)(g->host_input.mapped + gpu_host_input_spans(g));
    *pass = (gpu_pass){.n_rows = s->n_rows, .n_spans = s->n_spans, .n_outputs = s->n_outputs};
    for (int i = 0, row = 0, output = 0; i < s->n_spans; i++) {
        const step_span *span = &s->spans[i];
        gpu_session *session = session_link_find(g->sessions, span->session, err);
        if (!session || !gpu_grow_cache(g, session, span->position + span->n_rows, err))
            return false;
        spans[i] = (gpu_span){.state = session->state.address,
                              .first_row = row,
                              .n_rows = span->n_rows,
                              .position = span->position,
                              .checkpoint = span->checkpoint,
                              .restore = span->restore,
                              .n_tentative = span->n_tentative,
                              .n_replayed = span->n_replayed};
        for (int at = 0; at < span->n_rows; at++, row++) {
            rows[row] = (gpu_row){.token = s->tokens ? s->tokens[row] : 0,
                                  .span = i,
                                  .position = span->position + at};
            if (at >= span->n_rows - span->n_outputs) rows[output++].source = row;
        }
    }
    pass->depth = gpu_step_depth(g, s);
    return true;
}

// Copies the residual that enters block `boundary` to host_input, and returns its number of rows.
static int gpu_put_residual(const gpu *g, const step *s, int boundary) {
    size_t size = (size_t)g->config.plan->carried * sizeof(float),
           stride = gpu_row_bytes(g, BUFFER_RESIDUAL);
    int n = boundary == 0 ? 0 : step_rows_at(s, g->config.plan, boundary);
    uint8_t *to = g->host_input.mapped + gpu_host_input_residual(g);
    for (size_t row = 0; row < (size_t)n; row++, to += stride) {
        memcpy(to, (const uint8_t *)s->residual + row * size, size);
        memset(to + size, 0, stride - size);
    }
    return n;
}

// Sums step_route over the routed experts. Each row has one more choice, for the dense branch,
// which is skipped.
static uint64_t gpu_routing(const gpu *g, const gpu_pass *pass) {
    const gpu_choice *choices = (const gpu_choice *)(g->readback.mapped + gpu_readback_choices(g));
    const int n_used = g->config.plan->ops[pass->end_op - 1].feed_forward->n_used;
    uint64_t sum = 0;
    for (int row = 0; row < pass->gives_residual; row++, choices += n_used + 1)
        for (int i = 0; i < n_used; i++) sum += step_route(row, (int)choices[i].expert);
    return sum;
}

static void gpu_read_outputs(const gpu *g, const step *s, const gpu_pass *pass) {
    const network *net = g->config.plan->net;
    size_t size = (size_t)g->config.plan->carried * sizeof(float),
           stride = gpu_row_bytes(g, BUFFER_RESIDUAL);
    for (size_t row = 0; row < (size_t)pass->gives_residual; row++)
        memcpy((uint8_t *)s->residual + row * size, g->readback.mapped + row * stride, size);
    if (s->routing && pass->gives_choices) *s->routing += gpu_routing(g, pass);
    for (size_t row = 0; row < (size_t)pass->n_lm_head_rows; row++) {
        float *logits = s->logits[(size_t)pass->first_output + row];
        float *hidden = s->hidden[(size_t)pass->first_output + row];
        if (logits)
            memcpy(logits, g->readback.mapped + row * gpu_row_bytes(g, GPU_LOGITS),
                   (size_t)net->n_vocab * sizeof(float));
        if (hidden)
            memcpy(hidden, g->readback.mapped + gpu_readback_hidden(g) + row * stride,
                   (size_t)plan_hidden_width(g->config.plan) * sizeof(float));
    }
}

void gpu_report_times(const gpu *g, const step *s, const gpu_pass *pass) {
    const driver *v = &g->driver;
    for (int i = pass->first_op; i < pass->end_op && g->timestamps; i++) {
        const op *o = &g->config.plan->ops[i];
        if (o->kind == OP_CONVOLVE) continue; // its time is OP_DELTA_RULE's
        uint64_t times[2];
        step part = *s;
        if (o->block->kind == BLOCK_LM_HEAD) part.n_outputs = pass->n_lm_head_rows;
        if (v->GetQueryPoolResults(
                v->handle, g->timestamps, (uint32_t)i, 2, sizeof times, times, sizeof *times,
                VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT) == VK_SUCCESS &&
            times[1] >= times[0])
            profiler_report(&g->config.profiler, v->gpu.adapter.name, o, &part,
                            (double)(times[1] - times[0]) * v->gpu.tick);
    }
}

// Runs the pass's ops up to the end of its last block with stored experts, and leaves the rest in
// the pass. The host needs each such block's input and choices, so a pass ends at its router.
static bool gpu_run_stored_blocks(gpu *g, const step *s, gpu_pass *pass, infer_error *err) {
    const op *ops = g->config.plan->ops;
    for (const op *o = ops + pass->first_op; o < ops + pass->end_op; o++) {
        if (o->kind != OP_FFN_UP || !o->feed_forward->n_used) continue;
        const int n_rows = step_op_rows(s, o);
        if (!gpu_has_stored_experts(&g->config, o->block) || n_rows == 0) continue;
        gpu_pass part = *pass;
        part.end_op = (int)(o - ops);
        part.gives_residual = 0;
        part.gives_inputs = n_rows;
        part.gives_choices = n_rows * (o->feed_forward->n_used + 1);
        if (!gpu_run_pass(g, &part, err)) return false;
        gpu_report_times(g, s, &part);
        pass->takes_residual = 0;
        pass->first_op = part.end_op + 2;
        if (!gpu_run_stored_experts(g, s, o, pass, err)) return false;
    }
    return true;
}

// Logits are large, so at most GPU_LM_HEAD_ROWS outputs go through the LM head in one pass. Further
// outputs get passes that run only the LM head.
static bool gpu_run(device *d, const step *s, block_range blocks, infer_error *err) {
    gpu *g = (gpu *)d;
    const plan *p = g->config.plan;
    bool has_lm_head = blocks.end == p->net->n_blocks;
    gpu_pass pass;
    if (!gpu_write_inputs(g, s, &pass, err)) return false;
    op_range ops = step_ops(s, p, blocks);
    pass.first_op = ops.first;
    pass.end_op = ops.end;
    pass.takes_residual = gpu_put_residual(g, s, blocks.first);
    pass.gives_residual = has_lm_head ? 0 : step_rows_at(s, p, blocks.end);
    const op *last = &p->ops[ops.end - 1];
    if (s->routing && last->kind == OP_FFN_DOWN)
        pass.gives_choices = pass.gives_residual * (last->feed_forward->n_used + 1);
    if (!gpu_run_stored_blocks(g, s, &pass, err)) return false;
    for (;;) {
        if (has_lm_head)
            pass.n_lm_head_rows = min_int(s->n_outputs - pass.first_output, GPU_LM_HEAD_ROWS);
        if (!gpu_run_pass(g, &pass, err)) return false;
        gpu_read_outputs(g, s, &pass);
        gpu_report_times(g, s, &pass);
        pass.first_output += GPU_LM_HEAD_ROWS;
        if (!has_lm_head || pass.first_output >= s->n_outputs) return true;
        pass.first_op = p->first_op[blocks.end - 1];
        if (p->net->draft_inputs.keeps_rows) pass.first_op++; // OP_KEEP_OUTPUTS has run already
        pass.takes_residual = pass.adds_experts = 0;
    }
}

// Copies rows from a buffer of the GPU's as floats.
static void gpu_read_rows(float *to, const uint8_t *from, size_t n_values, bool is_compact) {
    if (!is_compact) {
        memcpy(to, from, n_values * sizeof *to);
        return;
    }
    for (size_t i = 0; i < n_values; i++) {
        const uint32_t *words = (const uint32_t *)from + i / 4 * 2;
        const float unit = float_from_bits((words[0] & 15) << 23 | (words[1] & 15) << 27) / 4096;
        to[i] = unit * (float)((int32_t)(words[i / 2 % 2] << i % 2 * 14) >> 18);
    }
}

static bool gpu_trace(device *d, const step *s, int index, float *rows, infer_error *err) {
    gpu *g = (gpu *)d;
    const plan *p = g->config.plan;
    const op *o = &p->ops[index];
    int block = (int)(o->block - p->net->blocks), buffer = o->out[0].buffer;
    gpu_pass pass;
    if (!gpu_write_inputs(g, s, &pass, err)) return false;
    pass.first_op = index;
    pass.end_op = index + 1;
    if (index == p->first_op[block]) pass.takes_residual = gpu_put_residual(g, s, block);
    region copy = {0};
    const region *from = &g->buffers[buffer];
    const int n_rows = step_op_rows(s, o);
    const bool ok = gpu_run_pass(g, &pass, err) &&
                    region_new(&g->driver, &copy, from->size, REGION_HOST, err) &&
                    region_copy(&g->driver, &copy, 0, from, from->size, err);
    if (ok)
        gpu_read_rows(rows, copy.mapped, (size_t)n_rows * g->places.layout.strides[buffer],
                      gpu_is_compact(&g->places.layout, buffer, n_rows));
    region_free(&g->driver, &copy);
    return ok;
}

static bool gpu_revive(device *d, const monitor *m, infer_error *err) {
    driver *v = &((gpu *)d)->driver;
    (void)m;
    return !v->is_lost || driver_check(v, VK_ERROR_DEVICE_LOST, "", err);
}

static void gpu_free(device *d) {
    gpu *g = (gpu *)d;
    driver *v = &g->driver;
    while (g->sessions) gpu_close_session(d, g->sessions->id);
    for (int i = 0; i < g->n_weight_regions; i++) region_free(v, &g->weights[i]);
    for (int i = 0; i < GPU_N_BUFFERS; i++) region_free(v, &g->buffers[i]);
    region_free(v, &g->slabs);
    region_free(v, &g->host_input);
    region_free(v, &g->readback);
    region_free(v, &g->staging);
    region_free(v, &g->host_stream);
    expert_caches_free(g);
    if (g->timestamps) v->DestroyQueryPool(v->handle, g->timestamps, NULL);
    driver_close(v);
    arena_free(&g->arena);
}

// Each range of consecutive blocks needs a recording for each row count of a mat-vec. Under tensor
// parallelism every block runs alone, in up to two parts. Stored experts add two passes.
static int gpu_count_recordings(const gpu_config *config) {
    const network *net = config->plan->net;
    int n_ranges = 0;
    for (int i = 1; i < net->n_blocks; i++) {
        if (!config->blocks[i]) continue;
        if (net->is_shard || gpu_has_stored_experts(config, &net->blocks[i])) n_ranges += 2;
        if (!net->is_shard && !config->blocks[i - 1]) n_ranges++;
    }
    return GPU_SPARE_RECORDINGS + GPU_FEW_ROWS * n_ranges;
}

static bool gpu_allocate(gpu *g, infer_error *err) {
    driver *v = &g->driver;
    const plan *p = g->config.plan;
    const gpu_layout *l = &g->places.layout;
    for (int i = 0; i < GPU_N_BUFFERS; i++) {
        if (!region_new(v, &g->buffers[i], l->sizes[i],
                        i >= GPU_ROPE_FREQS ? REGION_FILLED : REGION_DEVICE, err))
            return false;
        g->places.buffers[i] = g->buffers[i].address;
    }
    const VkQueryPoolCreateInfo queries = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                           .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                           .queryCount = p->n_ops + 1};
    if (g->config.profiler.hook && v->gpu.tick > 0 &&
        !driver_check(v, v->CreateQueryPool(v->handle, &queries, NULL, &g->timestamps), "profile",
                      err))
        return false;
    g->n_recordings = gpu_count_recordings(&g->config);
    g->recordings = arena_alloc(&g->arena, (size_t)g->n_recordings, sizeof *g->recordings, err);
    const size_t n_weights = (size_t)p->net->n_weights;
    g->places.first_slab = arena_alloc(&g->arena, n_weights, sizeof(uint32_t), err);
    g->places.vectors = arena_alloc(&g->arena, n_weights, sizeof(uint64_t), err);
    if (!g->recordings || !g->places.first_slab || !g->places.vectors) return false;
    if (!region_new(v, &g->host_input, l->host_input_bytes, REGION_INPUT, err)) return false;
    g->places.host_rows = g->host_input.address + gpu_host_input_residual(g);
    if (!region_new(v, &g->host_stream, l->sizes[GPU_STREAM], REGION_INPUT, err)) return false;
    if (!region_new(v, &g->readback, l->readback_bytes, REGION_HOST, err)) return false;

    // A serial number from an earlier device may still be in the new memory.
    const uint64_t serial_at = l->readback_bytes - sizeof g->n_passes;
    memset(g->readback.mapped + serial_at, 0, sizeof g->n_passes);
    if (!region_flush(v, &g->readback, serial_at, sizeof g->n_passes, err)) return false;
    uint64_t staging_bytes = min_u64(GPU_STAGING_BYTES, v->gpu.largest_allocation);
    return region_new(v, &g->staging, staging_bytes, REGION_HOST, err);
}

// The pipelines are compiled while the weights are read.
static bool gpu_load(gpu *g, const monitor *m, infer_error *err) {
    gpu_compiler compiler = {0};
    const bool ok = (!g->config.compiles_at_load || gpu_start_compiling(g, &compiler, err)) &&
                    gpu_load_weights(g, m, err) && expert_caches_new(g, err);
    return gpu_finish_compiling(g, &compiler, ok, m, err);
}

void gpu_retune(device *d, gpu_tuning tuning) {
    gpu *g = (gpu *)d;
    g->driver.gpu.adapter.tuning = tuning;
    for (int i = 0; i < g->n_recordings; i++) g->recordings[i].n_submits = 0;
}

device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err) {
    arena a = {.allocator = config->allocator};
    gpu *g = arena_alloc(&a, 1, sizeof *g, err);
    if (!g) return NULL;
    g->device = (device){
        .open_session = gpu_open_session,
        .close_session = gpu_close_session,
        .submit = gpu_run,
        .transfer_state = gpu_transfer_state,
        .revive = gpu_revive,
        .trace = gpu_trace,
        .free = gpu_free,
    };
    g->config = *config;
    g->arena = a;
    gpu_lay_out(&g->places.layout, config);
    g->places.has_stored_experts = config->has_stored_experts;
    if (driver_open(&g->driver, err) && driver_start(&g->driver, config->adapter, err) &&
        gpu_allocate(g, err) && gpu_load(g, m, err))
        return &g->device;
    gpu_free(&g->device);
    return NULL;
}

#else

void gpu_retune(device *d, gpu_tuning tuning) { (void)d, (void)tuning; }

device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err) {
    (void)config, (void)m;
    error_set(err, INFER_ERROR_UNSUPPORTED, "this build has no Vulkan");
    return NULL;
}

#endif
