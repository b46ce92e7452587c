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

static void record_copy(const recorder *r, const region *from, const region *to,
                        VkBufferCopy copy) {
    if (copy.size > 0)
        r->gpu->driver.CmdCopyBuffer(r->commands, from->buffer, to->buffer, 1, &copy);
}

// Copies `n` items from `offset` in host_input to the start of a buffer.
static void record_input(const recorder *r, int buffer, uint64_t offset, int n, uint64_t size) {
    record_copy(r, &r->gpu->host_input, &r->gpu->buffers[buffer],
                (VkBufferCopy){offset, 0, (uint64_t)n * size});
}

// A GPU reset signals the fence too, so a fence does not prove that commands ran. They therefore
// end with a copy of a serial number to the readback buffer, which record_wait checks.
static void record_serial(const gpu *g, VkCommandBuffer commands) {
    const VkBufferCopy serial = {g->host_input.size - sizeof g->n_passes,
                                 g->readback.size - sizeof g->n_passes, sizeof g->n_passes};
    g->driver.CmdCopyBuffer(commands, g->host_input.buffer, g->readback.buffer, 1, &serial);
    driver_barrier(&g->driver, commands, true);
}

static bool record_submit(gpu *g, const gpu_submit *submit, int n, infer_error *err) {
    g->n_passes++;
    memcpy(g->host_input.mapped + g->host_input.size - sizeof g->n_passes, &g->n_passes,
           sizeof g->n_passes);
    for (int i = 1; i <= n; i++, submit = submit->next)
        if (!driver_submit(&g->driver, submit->commands, i == n, err)) return false;
    return true;
}

static bool record_wait(gpu *g, infer_error *err) {
    driver *v = &g->driver;
    const uint64_t at = g->readback.size - sizeof g->n_passes;
    if (!driver_wait(v, err) || !region_invalidate(v, &g->readback, at, sizeof g->n_passes, err))
        return false;
    return memcmp(g->readback.mapped + at, &g->n_passes, sizeof g->n_passes) == 0 ||
           driver_check(v, VK_ERROR_DEVICE_LOST, "", err);
}

bool gpu_run_transfer(gpu *g, infer_error *err) {
    driver *v = &g->driver;
    driver_barrier(v, v->transfer, true);
    record_serial(g, v->transfer);
    return driver_check(v, v->EndCommandBuffer(v->transfer), "record", err) &&
           record_submit(g, &(gpu_submit){.commands = v->transfer}, 1, err) && record_wait(g, err);
}

// What a pass copies from the start of a buffer to readback.
typedef struct record_output {
    int buffer;
    uint64_t offset, size;
} record_output;

enum { RECORD_N_OUTPUTS = 4 };

static void record_list_outputs(const gpu *g, const gpu_pass *pass, record_output *outputs) {
    const gpu_layout *l = &g->places.layout;
    const uint64_t row_bytes = gpu_row_bytes(g, BUFFER_RESIDUAL),
                   n = (uint64_t)pass->n_lm_head_rows;
    outputs[0] = (record_output){BUFFER_RESIDUAL, 0, (uint64_t)pass->gives_residual * row_bytes};
    if (pass->gives_inputs)
        outputs[0] =
            (record_output){gpu_gathers_expert_inputs(l) ? GPU_SCRATCH : BUFFER_RESIDUAL, 0,
                            (uint64_t)pass->gives_inputs * l->expert_stride * sizeof(float)};
    outputs[1] = (record_output){GPU_CHOICES, gpu_readback_choices(g),
                                 (uint64_t)pass->gives_choices * sizeof(gpu_choice)};
    outputs[2] = (record_output){GPU_LOGITS, 0, n * gpu_row_bytes(g, GPU_LOGITS)};
    outputs[3] = (record_output){GPU_HIDDEN, gpu_readback_hidden(g), n * row_bytes};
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
    record_input(&r, GPU_ROWS, 0, pass.n_rows, sizeof(gpu_row));
    record_input(&r, GPU_SPANS, gpu_host_input_spans(g), pass.n_spans, sizeof(gpu_span));
    record_input(&r, BUFFER_RESIDUAL, gpu_host_input_residual(g), pass.takes_residual, row_bytes);
    driver_barrier(v, r.commands, true);

    // No barrier follows this copy, so it runs beside the dispatches.
    const uint64_t next_chunk = (uint64_t)(1 - pass.half) * g->places.layout.chunk_bytes;
    record_copy(&r, &g->host_stream, &g->buffers[GPU_STREAM],
                (VkBufferCopy){next_chunk, next_chunk, (uint64_t)pass.n_copied});
    gpu_schedule_pass(g, pass, record_dispatch, &r);
    if (!r.ok) return false;
    record_stamps(&r, pass.end_op);
    driver_barrier(v, r.commands, true);
    record_output outputs[RECORD_N_OUTPUTS];
    record_list_outputs(g, &pass, outputs);
    for (const record_output *o = outputs; o < outputs + RECORD_N_OUTPUTS; o++)
        record_copy(&r, &g->buffers[o->buffer], &g->readback,
                    (VkBufferCopy){0, o->offset, o->size});
    record_serial(g, r.commands);
    record_end(&r);
    into->pass = pass;
    into->n_submits = r.ok ? r.n_submits : 0;
    return r.ok;
}

// Finds the recording of a pass, or makes one. A prefill pass replaces recording 0, and decode
// passes replace the others round-robin. Passes recur in order, so the search starts at the last.
static const gpu_recording *record_find(gpu *g, gpu_pass pass, infer_error *err) {
    for (int i = 0; i < g->n_recordings; i++) {
        const int index = (g->last_recording + i) % g->n_recordings;
        const gpu_recording *r = &g->recordings[index];
        if (r->n_submits == 0 || memcmp(&r->pass, &pass, sizeof pass) != 0) continue;
        g->last_recording = index;
        return r;
    }
    gpu_recording *r = g->recordings;
    if (pass.n_rows <= GPU_FEW_ROWS) {
        g->n_recorded = g->n_recorded + 1 < g->n_recordings ? g->n_recorded + 1 : 1;
        r = &g->recordings[g->n_recorded];
    }
    return record_pass(g, r, pass, err) ? r : NULL;
}

bool gpu_start_pass(gpu *g, const gpu_pass *pass, infer_error *err) {
    const gpu_recording *r = record_find(g, *pass, err);
    return r && record_submit(g, r->submits, r->n_submits, err);
}

bool gpu_finish_pass(gpu *g, const gpu_pass *pass, infer_error *err) {
    record_output outputs[RECORD_N_OUTPUTS];
    record_list_outputs(g, pass, outputs);
    bool ok = record_wait(g, err);
    for (const record_output *o = outputs; ok && o < outputs + RECORD_N_OUTPUTS; o++)
        ok = region_invalidate(&g->driver, &g->readback, o->offset, o->size, err);
    return ok;
}

#endif
