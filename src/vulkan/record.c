// record.c: records passes in command buffers. All that changes from one token to the next is in
// host_input, so decode passes are recorded once and submitted again for each token.
#include "vulkan/context.h"

#ifdef INFER_VULKAN

// The state of one recording. Once `ok` is false, later calls record nothing.
typedef struct recorder {
    gpu *gpu;
    gpu_submit **next;
    VkCommandBuffer commands;
    VkPipeline bound;
    int n_submits;
    int n_stamped; // the op whose start gets the next timestamp
    bool ok;
    infer_error *err;
} recorder;

static void record_end(recorder *r) {
    driver *v = &r->gpu->driver;
    if (r->ok && r->commands)
        r->ok = driver_check(v, v->EndCommandBuffer(r->commands), "record", r->err);
}

static void record_begin(recorder *r) {
    driver *v = &r->gpu->driver;
    record_end(r);
    if (!r->ok) return;
    if (!*r->next) *r->next = arena_alloc(&r->gpu->arena, 1, sizeof **r->next, r->err);
    gpu_submit *submit = *r->next;
    r->ok = submit != NULL;
    if (r->ok && !submit->commands) r->ok = driver_new_commands(v, &submit->commands, r->err);
    if (r->ok) r->ok = driver_begin(v, submit->commands, r->err);
    if (!r->ok) return;
    r->commands = submit->commands;
    r->bound = VK_NULL_HANDLE;
    r->next = &submit->next;
    r->n_submits++;
}

// Writes a timestamp for the start of each op up to `index` that has none yet.
static void record_stamps(recorder *r, int index) {
    for (; r->gpu->timestamps && r->n_stamped <= index; r->n_stamped++)
        r->gpu->driver.CmdWriteTimestamp(r->commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                                         r->gpu->timestamps, (uint32_t)r->n_stamped);
}

static void record_dispatch(void *user, const gpu_dispatch *d) {
    recorder *r = user;
    driver *v = &r->gpu->driver;
    if (d->starts_submit) record_begin(r);
    VkPipeline wanted =
        r->ok ? driver_find_pipeline(v, &d->variant, &r->gpu->arena, r->err) : VK_NULL_HANDLE;
    r->ok = wanted != VK_NULL_HANDLE;
    if (!r->ok) return;
    record_stamps(r, (int)(d->op - r->gpu->config.plan->ops));
    if (d->needs_barrier) driver_barrier(v, r->commands, false);
    if (wanted != r->bound) v->CmdBindPipeline(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, wanted);
    r->bound = wanted;
    v->CmdPushConstants(r->commands, v->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof d->arguments,
                        &d->arguments);
    v->CmdDispatchBase(r->commands, d->first[0], d->first[1], d->first[2], d->count[0], d->count[1],
                       d->count[2]);
}

// Copies `n` items from `offset` in host_input to the start of a buffer if `inward`, and otherwise
// from the start of the buffer to `offset` in readback.
static void record_copy(const recorder *r, bool inward, int buffer, uint64_t offset, int n,
                        uint64_t size) {
    const gpu *g = r->gpu;
    VkBuffer own = g->buffers[buffer].buffer;
    const VkBufferCopy copy = {inward ? offset : 0, inward ? 0 : offset, (uint64_t)n * size};
    if (n > 0)
        g->driver.CmdCopyBuffer(r->commands, inward ? g->host_input.buffer : own,
                                inward ? own : g->readback.buffer, 1, &copy);
}

void gpu_record_serial(const gpu *g, VkCommandBuffer commands) {
    const VkBufferCopy serial = {g->host_input.size - sizeof g->n_passes,
                                 g->readback.size - sizeof g->n_passes, sizeof g->n_passes};
    g->driver.CmdCopyBuffer(commands, g->host_input.buffer, g->readback.buffer, 1, &serial);
    driver_barrier(&g->driver, commands, true);
}

bool gpu_run_submits(gpu *g, const gpu_submit *submit, int n, infer_error *err) {
    const size_t size = sizeof g->n_passes;
    uint8_t *returned = g->readback.mapped + g->readback.size - size;
    memset(returned, 0, size);
    g->n_passes++;
    memcpy(g->host_input.mapped + g->host_input.size - size, &g->n_passes, size);
    for (int i = 1; i <= n; i++, submit = submit->next)
        if (!driver_submit(&g->driver, submit->commands, i == n, err)) return false;
    return memcmp(returned, &g->n_passes, size) == 0 ||
           driver_check(&g->driver, VK_ERROR_DEVICE_LOST, "", err);
}

static bool record_pass(gpu *g, gpu_recording *into, gpu_pass pass, infer_error *err) {
    const driver *v = &g->driver;
    uint64_t row_bytes = gpu_row_bytes(g, BUFFER_RESIDUAL);
    recorder r = {
        .gpu = g, .next = &into->submits, .n_stamped = pass.first_op, .ok = true, .err = err};
    into->n_submits = 0;
    record_begin(&r);
    if (!r.ok) return false;
    if (g->timestamps)
        v->CmdResetQueryPool(r.commands, g->timestamps, (uint32_t)pass.first_op,
                             (uint32_t)(pass.end_op - pass.first_op + 1));
    record_copy(&r, true, GPU_ROWS, 0, pass.n_rows, sizeof(gpu_row));
    record_copy(&r, true, GPU_SPANS, gpu_host_input_spans(g), pass.n_spans, sizeof(gpu_span));
    record_copy(&r, true, BUFFER_RESIDUAL, gpu_host_input_residual(g), pass.takes_residual,
                row_bytes);
    driver_barrier(v, r.commands, true);
    gpu_scheduler scheduler = {.plan = g->config.plan,
                               .places = &g->places,
                               .adapter = &v->gpu.adapter,
                               .pass = pass,
                               .emit = record_dispatch,
                               .user = &r};
    gpu_schedule(&scheduler);
    if (!r.ok) return false;
    record_stamps(&r, pass.end_op);
    driver_barrier(v, r.commands, true);
    record_copy(&r, false, BUFFER_RESIDUAL, 0, pass.gives_residual, row_bytes);
    record_copy(&r, false, GPU_CHOICES, gpu_readback_choices(g), pass.gives_choices,
                sizeof(gpu_choice));
    record_copy(&r, false, GPU_LOGITS, 0, pass.n_lm_head_rows, gpu_row_bytes(g, GPU_LOGITS));
    record_copy(&r, false, GPU_HIDDEN, gpu_readback_hidden(g), pass.n_lm_head_rows, row_bytes);
    gpu_record_serial(g, r.commands);
    record_end(&r);
    into->pass = pass;
    into->n_submits = r.ok ? r.n_submits : 0;
    return r.ok;
}

// Finds the recording of a pass, or makes one. A prefill pass replaces recording 0, and decode
// passes replace the others round-robin.
static const gpu_recording *record_find(gpu *g, gpu_pass pass, infer_error *err) {
    gpu_recording *r = g->recordings;
    for (; r < g->recordings + g->n_recordings; r++)
        if (r->n_submits > 0 && memcmp(&r->pass, &pass, sizeof pass) == 0) return r;
    r = g->recordings;
    if (pass.n_rows <= GPU_FEW_ROWS) {
        g->n_recorded = (g->n_recorded + 1) % (g->n_recordings - 1);
        r = &g->recordings[1 + g->n_recorded];
    }
    return record_pass(g, r, pass, err) ? r : NULL;
}

bool gpu_run_pass(gpu *g, gpu_pass pass, infer_error *err) {
    const gpu_recording *r = record_find(g, pass, err);
    return r && gpu_run_submits(g, r->submits, r->n_submits, err);
}

#endif
