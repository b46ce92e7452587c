// budget.c: the one memory budget, worked out before any weight is read.
#include "engine/engine.h"

// Experts see only a few of a batch's tokens, so a routed model needs a larger one.
enum { BUDGET_DENSE_BATCH = 512, BUDGET_ROUTED_BATCH = 2048, BUDGET_MAX_BATCH = 8192 };

enum { BUDGET_HANDLE_BYTES = 1024 }; // the small structs behind a device, a thread or a session

static double budget_mib(uint64_t bytes) { return (double)bytes / (1 << 20); }

static uint64_t budget_session(const infer_model *m, int n_ctx) {
    cpu_config config = m->cpu;
    config.n_ctx = n_ctx;
    uint64_t own = (uint64_t)n_ctx * sizeof(infer_token) + (uint64_t)m->net.n_vocab * sizeof(float);
    return cpu_measure(&config).session + own + BUDGET_HANDLE_BYTES;
}

// Sets the budget for a context, and says whether it fits.
static bool budget_try(infer_model *m, int n_ctx) {
    infer_model_info *info = &m->info;
    int usual = m->net.is_routed ? BUDGET_ROUTED_BATCH : BUDGET_DENSE_BATCH;
    int n_batch = m->options.n_batch ? min_int(m->options.n_batch, BUDGET_MAX_BATCH) : usual;
    info->n_ctx = m->cpu.n_ctx = n_ctx;
    info->n_batch = m->cpu.n_batch =
        (int)min_u64((uint64_t)n_batch, (uint64_t)n_ctx * (uint64_t)info->n_sessions);
    footprint f = cpu_measure(&m->cpu);
    info->weight_bytes = f.weights;
    uint64_t n_handles = 2 + (uint64_t)max_int(info->n_threads, info->n_threads_batch);
    info->buffer_bytes = f.buffers + m->arena.bytes + (uint64_t)info->n_batch * BATCH_ROW_BYTES +
                         n_handles * BUDGET_HANDLE_BYTES;
    if (__builtin_mul_overflow(budget_session(m, n_ctx), info->n_sessions, &info->state_bytes))
        info->state_bytes = UINT64_MAX;
    return info->state_bytes <= info->memory_limit &&
           info->weight_bytes + info->buffer_bytes <= info->memory_limit - info->state_bytes;
}

// 0 if not even one token fits.
static int budget_largest_context(infer_model *m, int most) {
    int fits = 0;
    while (fits < most) {
        int middle = most - (most - fits) / 2;
        if (budget_try(m, middle))
            fits = middle;
        else
            most = middle - 1;
    }
    return fits;
}

bool budget_settle(infer_model *m, uint64_t limit, infer_error *err) {
    infer_model_info *info = &m->info;
    info->memory_limit = limit;
    int asked = m->options.n_ctx;
    int largest =
        budget_largest_context(m, asked ? asked : min_int(m->net.n_ctx_train, MAX_CONTEXT));
    if (budget_try(m, asked ? asked : max_int(largest, 1))) return true;
    char advice[96];
    if (largest > 0)
        snprintf(advice, sizeof advice, "the largest context that fits is %d", largest);
    else
        snprintf(advice, sizeof advice, "no context fits%s",
                 m->options.mmap ? "" : ", but mmap can run a model larger than memory");
    return FAIL(err, INFER_ERROR_MEMORY,
                "%.1f MiB of weights, %.1f MiB of state for %d x %d tokens and %.1f MiB of buffers "
                "do not fit in %.1f MiB; %s",
                budget_mib(info->weight_bytes), budget_mib(info->state_bytes), info->n_sessions,
                info->n_ctx, budget_mib(info->buffer_bytes), budget_mib(limit), advice);
}

bool budget_admit(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    uint64_t taken = m->info.weight_bytes + m->info.buffer_bytes + m->session_bytes;
    uint64_t needed = budget_session(m, s->n_ctx), left = m->info.memory_limit - taken;
    if (needed > left)
        return FAIL(err, INFER_ERROR_MEMORY,
                    "a session of %d tokens needs %.1f MiB, and the budget has %.1f MiB left; "
                    "lower n_ctx, or load the model with more n_sessions",
                    s->n_ctx, budget_mib(needed), budget_mib(left));
    m->session_bytes += s->bytes = needed;
    return true;
}
