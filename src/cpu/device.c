// device.c: the CPU as a device: its sessions, and the loop that runs a plan's ops on all threads.
#include "cpu/context.h"
#include "cpu/float_mode.h"
#include "os/os.h"

enum { CPU_BATCH_ROWS = 16 }; // a step of this many rows is bound by arithmetic, not by memory

// cpu_each_row, for an op that only the largest models have.
static inline void cpu_large_op(const cpu_job *j, void (*run)(const cpu_job *j, int row)) {
    if (WITH_LARGE_MODELS) cpu_each_row(j, run);
}

static void cpu_run_op(const cpu_job *j) {
    switch (j->op->kind) {
    case OP_EMBED: cpu_embed(j); break;
    case OP_MATMUL: cpu_matmul(j); break;
    case OP_ROPE_STORE: cpu_rope_store(j); break;
    case OP_ATTEND: cpu_attend(j); break;
    case OP_CONVOLVE: cpu_convolve(j); break;
    case OP_DELTA_RULE: cpu_delta_rule(j); break;
    case OP_FFN_UP: cpu_ffn_up(j); break;
    case OP_FFN_DOWN:
        if (WITH_LARGE_MODELS) cpu_ffn_down(j);
        break;
    case OP_KEEP_OUTPUTS: cpu_keep_outputs(j); break;
    case OP_HIDDEN:
    case OP_NORM: cpu_norm(j); break;
    case OP_SQUARES: cpu_squares(j); break;
    case OP_INDEX:
        if (WITH_LARGE_MODELS) cpu_index(j);
        break;
    case OP_NGRAMS: cpu_ngrams(j); break;
    case OP_ATTEND_TEXT: cpu_attend_text(j); break;
    case OP_LAYER_NORM: cpu_norm_layer(j); break;
    case OP_POOL_TEXT: cpu_pool_text(j); break;
    case OP_SHORT_CONV: cpu_each_row(j, cpu_short_conv); break;
    case OP_POOL: cpu_large_op(j, cpu_pool); break;
    case OP_REMEMBER: cpu_remember(j); break;
    case OP_RELATIVE_BIAS: cpu_large_op(j, cpu_relative_bias); break;
    case OP_UPDATE_STREAMS: cpu_large_op(j, cpu_update_streams); break;
    case OP_GATE_STREAMS: cpu_large_op(j, cpu_gate_streams); break;
    case OP_WEIGH_STREAMS: cpu_large_op(j, cpu_weigh_streams); break;
    case OP_GATE_NGRAMS: cpu_large_op(j, cpu_gate_ngrams); break;
    case OP_DEPTH_MIX: cpu_large_op(j, cpu_depth_mix); break;
    case OP_GATE_MESSAGE: cpu_large_op(j, cpu_gate_message); break;
    case OP_GATE: cpu_each_row(j, cpu_gate); break;
    }
}

static cpu_job cpu_job_of(const cpu *c, pool_thread *thread) {
    const op *o = c->first_op + thread->step;
    return (cpu_job){.cpu = c,
                     .kernels = c->kernels,
                     .thread = thread,
                     .ws = &c->workspaces[thread->index],
                     .op = o,
                     .n_rows = step_op_rows(c->step, o),
                     .is_version_1 = c->step->spans[0].is_version_1 != 0};
}

// RoPE's sines and cosines are computed once for all blocks.
static void cpu_run_rotations(pool_thread *thread, void *context) {
    const uint64_t host_mode = cpu_swap_float_mode(CPU_FLUSH_TO_ZERO);
    cpu_job j = cpu_job_of(context, thread);
    j.n_rows = j.cpu->step->n_rows;
    cpu_set_rotations(&j);
    cpu_swap_float_mode(host_mode);
}

// Each op is one step of the pool's job.
static void cpu_run_stage(pool_thread *thread, void *context) {
    const cpu *c = context;
    const uint64_t host_mode = cpu_swap_float_mode(CPU_FLUSH_TO_ZERO);
    const cpu_job j = cpu_job_of(c, thread);
    if (c->times && thread->index == 0 && thread->stage == 0)
        c->times[thread->step] = thread_seconds();
    cpu_run_op(&j);
    cpu_swap_float_mode(host_mode);
}

static bool cpu_uses_rope(const cpu *c) {
    for (const op *o = c->first_op; o < c->end_op; o++)
        if (o->kind == OP_ROPE_STORE) return true;
    return false;
}

// Runs a job that does a little for each row: on the caller alone, if the rows are few.
static void cpu_run_by_rows(const cpu *c, int n_rows, pool_job *job, void *context) {
    if (n_rows < CPU_BATCH_ROWS)
        job(&(pool_thread){.n_threads = 1}, context);
    else
        pool_run(c->pool, c->config.n_threads_batch, job, context);
}

// A copy between the residual buffer and the caller's rows.
typedef struct cpu_residual_copy {
    const cpu *cpu;
    float *rows;
    size_t width, stride;
    int n_rows;
    bool inward;
} cpu_residual_copy;

static void cpu_copy_rows(pool_thread *thread, void *context) {
    const cpu_residual_copy *copy = context;
    const cpu *c = copy->cpu;
    const size_t size = copy->width * sizeof(float);
    int end = pool_share(thread, thread->index + 1, copy->n_rows);
    for (int row = pool_share(thread, thread->index, copy->n_rows); row < end; row++) {
        float *ours = c->buffers[BUFFER_RESIDUAL] + (size_t)row * c->strides[BUFFER_RESIDUAL];
        float *theirs = copy->rows + (size_t)row * copy->stride;
        memcpy(copy->inward ? ours : theirs, copy->inward ? theirs : ours, size);
    }
}

// `boundary` is the index of the block that the rows are about to enter.
static void cpu_copy_residual(const cpu *c, const step *s, int boundary, bool inward) {
    if (boundary == 0 || boundary == c->net->n_blocks) return;
    cpu_residual_copy copy = {.cpu = c,
                              .rows = s->residual,
                              .width = (size_t)c->config.plan->carried,
                              .stride = (size_t)c->config.plan->carried,
                              .n_rows = step_rows_at(s, c->config.plan, boundary),
                              .inward = inward};
    cpu_run_by_rows(c, copy.n_rows, cpu_copy_rows, &copy);
}

static void cpu_report_times(const cpu *c) {
    const ptrdiff_t n_ops = c->end_op - c->first_op;
    c->times[n_ops] = thread_seconds();
    for (int i = 0; i < n_ops; i++)
        profiler_report(&c->config.profiler, "cpu", c->first_op + i, c->step,
                        c->times[i + 1] - c->times[i]);
}

static void cpu_run_ops(cpu *c) {
    const int n_rows = c->step->n_rows, n_ops = (int)(c->end_op - c->first_op);
    const int n_threads = n_rows < CPU_BATCH_ROWS ? c->config.n_threads : c->config.n_threads_batch;
    c->n_stages = pool_run_steps(c->pool, n_threads, n_ops, cpu_run_stage, c);
}

static bool cpu_run_range(cpu *c, const step *s, int first, int end, infer_error *err) {
    for (int i = 0, row = 0; i < s->n_spans; i++) {
        if (!c->net->is_encoder) {
            c->span_sessions[i] = session_link_find(c->sessions, s->spans[i].session, err);
            if (!c->span_sessions[i]) return false;
        }
        for (int at = 0; at < s->spans[i].n_rows; at++)
            c->rows[row++] = (struct row_place){i, s->spans[i].position + at};
    }
    c->step = s;
    c->first_op = c->config.plan->ops + first;
    c->end_op = c->config.plan->ops + end;
    while (c->end_op > c->first_op && step_op_rows(s, c->end_op - 1) == 0) c->end_op--;
    c->ngrams.op = NULL;
    if (first == 0 && c->net->ngrams && s->contexts) cpu_start_ngrams(c);
    if (cpu_uses_rope(c)) cpu_run_by_rows(c, s->n_rows, cpu_run_rotations, c);
    cpu_run_ops(c);
    if (c->times) cpu_report_times(c);
    return !c->ngrams.op || cpu_check_ngrams(c, err);
}

static bool cpu_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    cpu *c = (cpu *)d;
    op_range ops = step_ops(s, c->config.plan, blocks);
    cpu_copy_residual(c, s, blocks.first, true);
    if (!cpu_run_range(c, s, ops.first, ops.end, err)) return false;
    if (WITH_CLUSTER && s->routing && c->end_op[-1].kind == OP_FFN_DOWN)
        *s->routing += cpu_routing(c);
    cpu_copy_residual(c, s, blocks.end, false);
    return true;
}

static bool cpu_trace(device *d, const step *s, int index, float *rows, infer_error *err) {
    cpu *c = (cpu *)d;
    const plan *p = c->config.plan;
    const op *o = &p->ops[index];
    int block = (int)(o->block - c->net->blocks), buffer = o->out[0].buffer;
    if (index == p->first_op[block]) cpu_copy_residual(c, s, block, true);
    c->is_traced = true;
    const bool ok = cpu_run_range(c, s, index, index + 1, err);
    c->is_traced = false;
    if (!ok) return false;
    size_t width = (size_t)p->widths[buffer];
    for (size_t row = 0; row < (size_t)step_op_rows(s, o); row++)
        memcpy(rows + row * width, c->buffers[buffer] + row * c->strides[buffer],
               width * sizeof *rows);
    return true;
}

// Runs a block's two FFN ops without its dense branch, and with the sum in place of the residual.
static void cpu_compute_experts(void *user, const expert_batch *b) {
    cpu *c = user;
    feed_forward routed = *b->up->feed_forward;
    routed.dense = (glu){0};
    op ops[2] = {b->up[0], b->up[1]};
    for (int i = 0; i < 2; i++) {
        ops[i].feed_forward = &routed;
        ops[i].outputs_only = ops[i].is_past_state = false;
    }
    ops[1].out[0] = ops[0].in[0];
    ops[1].adds = false;
    const step s = {.spans = &(step_span){.n_rows = b->n_rows}, .n_spans = 1, .n_rows = b->n_rows};
    const size_t width = (size_t)c->net->n_embd;
    cpu_residual_copy in = {c, (float *)b->x, width, b->stride, b->n_rows, true};
    cpu_residual_copy out = {c, b->y, width, b->stride, b->n_rows, false};

    c->step = &s;
    c->first_op = ops;
    c->end_op = ops + 2;
    c->routed = b;
    cpu_run_by_rows(c, b->n_rows, cpu_copy_rows, &in);
    cpu_run_ops(c);
    routed.n_used = divide_up(b->n_picks, b->n_rows); // for the profile's costs
    if (c->times) cpu_report_times(c);
    cpu_run_by_rows(c, b->n_rows, cpu_copy_rows, &out);
    c->step = NULL;
    c->first_op = c->end_op = NULL;
    c->routed = NULL;
}

expert_store cpu_expert_store(device *d) {
    cpu *c = (cpu *)d;
    return (expert_store){c, c->pool, cpu_compute_experts, cpu_read_rows};
}

static void cpu_close_session(device *d, int id) {
    session_link *s = session_link_take(&((cpu *)d)->sessions, id);
    if (s) arena_free(&s->arena);
}

static bool cpu_open_session(device *d, int id, int n_ctx, infer_error *err) {
    cpu *c = (cpu *)d;
    cpu_session *s = session_link_add(&c->sessions, id, sizeof *s, c->config.allocator, err);
    if (!s) return false;
    if (cpu_allocate_states(c, s, n_ctx, err)) return true;
    cpu_close_session(d, id);
    return false;
}

static void cpu_free(device *d) {
    cpu *c = (cpu *)d;
    while (c->sessions) cpu_close_session(d, c->sessions->id);
    cpu_stop_ngrams(c);
    if (c->owns_pool) pool_stop(c->pool);
    cpu_release_weights(c);
    arena_free(&c->arena);
}

// Uses the pool of an earlier device if the config shares one, and otherwise starts a pool.
static bool cpu_start_pool(cpu *c, infer_error *err) {
    const cpu_config *config = &c->config;
    if (config->threads && *config->threads) {
        c->pool = *config->threads;
        return true;
    }
    const int n_threads = max_int(config->n_threads, config->n_threads_batch);
    c->pool = pool_new_with_layout(n_threads, &config->thread_layout, &c->arena, err);
    c->owns_pool = true;
    if (config->threads) *config->threads = c->pool;
    return c->pool != NULL;
}

device *cpu_new(const cpu_config *config, const monitor *m, infer_error *err) {
    arena a = {.allocator = config->allocator};
    cpu *c = arena_alloc(&a, 1, sizeof *c, err);
    if (!c) return NULL;
    *c = (cpu){.device = {.open_session = cpu_open_session,
                          .close_session = cpu_close_session,
                          .submit = cpu_submit,
                          .transfer_state = cpu_transfer_state,
                          .trace = WITH_GPU ? cpu_trace : NULL,
                          .free = cpu_free},
               .config = *config,
               .net = config->plan->net,
               .kernels = config->kernels,
               .arena = a,
               .n_nodes = max_int(config->thread_layout.n_nodes, 1)};
    if (cpu_start_pool(c, err) && cpu_allocate_buffers(c, err) && cpu_load_weights(c, m, err))
        return &c->device;
    cpu_free(&c->device);
    return NULL;
}
