// precompile.c: compiles a model's pipelines while its weights load. One can take seconds, which
// would otherwise stall a reply when its first draft or a second user arrives.
#include "os/os.h"
#include "vulkan/context.h"

#ifdef INFER_VULKAN

typedef struct precompile_list {
    gpu *gpu;
    bool ok;
    infer_error *err;
} precompile_list;

static void precompile_note(void *user, const gpu_dispatch *d) {
    precompile_list *list = user;
    gpu *g = list->gpu;
    if (list->ok) list->ok = driver_list_pipeline(&g->driver, &d->variant, &g->arena, list->err);
}

// Lists the pipelines of every block, for a step of the pass's sizes.
static void precompile_list_blocks(precompile_list *list, gpu_pass pass) {
    const gpu_config *config = &list->gpu->config;
    const plan *p = config->plan;
    for (int i = 0; i < p->net->n_blocks; i++) {
        if (!config->blocks[i]) continue;
        pass.first_op = p->first_op[i];
        pass.end_op = p->first_op[i + 1];
        gpu_schedule_pass(list->gpu, pass, precompile_note, list);
    }
    for (int i = 0; i < p->n_ops; i++) {
        if (p->ops[i].kind != OP_FFN_DOWN || !gpu_has_stored_experts(config, p->ops[i].block))
            continue;
        pass.first_op = pass.end_op = i + 1;
        pass.adds_experts = true;
        gpu_schedule_pass(list->gpu, pass, precompile_note, list);
    }
}

// The choice of a pipeline changes at most once between two powers of two of the rows, and it is
// settled by the extremes of the spans, the outputs and the depth.
static bool precompile_list_all(gpu *g, infer_error *err) {
    precompile_list list = {g, true, err};
    const int n_batch = g->config.n_batch, n_ctx = g->config.n_ctx;
    for (int most = 1; most < 2 * n_batch; most *= 2) {
        const int n = min_int(most, n_batch), shallow = min_int(n, n_ctx);
        const gpu_pass passes[] = {
            {.n_rows = n, .n_spans = 1, .n_outputs = 1, .depth = shallow},
            {.n_rows = n, .n_spans = 1, .n_outputs = n, .depth = n_ctx},
            {.n_rows = n, .n_spans = n, .n_outputs = n, .depth = 1},
            {.n_rows = n, .n_spans = n, .n_outputs = 0, .depth = n_ctx},
        };
        for (int i = 0; i < COUNT_OF(passes); i++) {
            gpu_pass pass = passes[i];
            pass.n_lm_head_rows = min_int(pass.n_outputs, GPU_LM_HEAD_ROWS);
            precompile_list_blocks(&list, pass);
        }
    }
    return list.ok;
}

// Compiles the next pipeline, if there is one. A failure is met again by gpu_finish_compiling.
static bool precompile_next(gpu_compiler *c) {
    driver_pipeline *p = atomic_load(&c->next);
    while (p && !atomic_compare_exchange_weak(&c->next, &p, p->next)) continue;
    if (p && !p->handle) driver_compile(c->driver, p);
    return p != NULL;
}

static void *precompile_thread(void *compiler) {
    while (precompile_next(compiler)) continue;
    return NULL;
}

static bool precompile_start_threads(gpu *g, gpu_compiler *c, infer_error *err) {
    c->driver = &g->driver;
    atomic_store(&c->next, g->driver.pipelines);
    for (; c->n_threads < min_int(g->config.n_threads - 1, GPU_MAX_COMPILERS); c->n_threads++)
        if (!thread_start(&c->threads[c->n_threads], precompile_thread, c, err)) return false;
    return true;
}

bool gpu_start_compiling(gpu *g, gpu_compiler *c, infer_error *err) {
    return precompile_list_all(g, err) && precompile_start_threads(g, c, err);
}

bool gpu_finish_compiling(gpu *g, gpu_compiler *c, bool ok, const monitor *m, infer_error *err) {
    const monitor cancel_only = {.user = m->user, .cancel = m->cancel};
    while (ok && precompile_next(c)) ok = monitor_report(&cancel_only, 0, 1, err);
    atomic_store(&c->next, NULL);
    for (int i = 0; i < c->n_threads; i++) pthread_join(c->threads[i], NULL);
    for (const driver_pipeline *p = g->driver.pipelines; ok && p; p = p->next)
        ok = driver_find_pipeline(&g->driver, &p->variant, &g->arena, err) != VK_NULL_HANDLE;
    return ok;
}

bool gpu_compile_step(device *d, const step *s, infer_error *err) {
    gpu *g = (gpu *)d;
    gpu_pass pass = {.n_rows = s->n_rows,
                     .n_spans = s->n_spans,
                     .n_outputs = s->n_outputs,
                     .n_lm_head_rows = min_int(s->n_outputs, GPU_LM_HEAD_ROWS),
                     .depth = gpu_step_depth(g, s)};
    precompile_list list = {g, true, err};
    gpu_compiler compiler = {0};
    precompile_list_blocks(&list, pass);
    const bool ok = list.ok && precompile_start_threads(g, &compiler, err);
    return gpu_finish_compiling(g, &compiler, ok, &(monitor){0}, err);
}

#else

bool gpu_compile_step(device *d, const step *s, infer_error *err) {
    (void)d, (void)s;
    return FAIL(err, INFER_ERROR_UNSUPPORTED, "this build has no Vulkan");
}

#endif
