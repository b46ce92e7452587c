// gpu_tuner.c: times a GPU on two synthetic layers with the widths of Qwen3.6-35B-A3B, to choose
// its tuning and to report its speed. The choices are tried one at a time, each with the best so
// far.
#include "node/gpu_check.h"

#include <stddef.h>

enum { TUNER_SESSION = 1, TUNER_MOST_VALUES = 4 };

#define TUNER_SECONDS 0.25    // for each timing
#define TUNER_LEAST_GAIN 1.02 // smaller ones may be noise

// With 64 experts, 512 rows give each as many as 2,048 do in the real model.
#define TUNER_SHAPE(n_experts)                                                                     \
    ((synthetic_shape){                                                                            \
        "qwen35moe",                                                                               \
        "context_length=16384 block_count=2 full_attention_interval=2 embedding_length=2048 "      \
        "attention.head_count=16 attention.head_count_kv=2 attention.key_length=256 "              \
        "attention.value_length=256 rope.dimension_count=64 ssm.time_step_rank=32 "                \
        "ssm.group_count=16 ssm.state_size=128 expert_feed_forward_length=512 "                    \
        "expert_shared_feed_forward_length=512 expert_used_count=8 expert_count=" n_experts,       \
        " ffn_down_shexp.weight ffn_gate_inp_shexp.weight output.weight ", 32768,                  \
        .formats = {{"gate_inp", FORMAT_F32},                                                      \
                    {"down_exps", FORMAT_Q5_K},                                                    \
                    {"_exps", FORMAT_Q4_K},                                                        \
                    {"attn_output", FORMAT_Q8_0},                                                  \
                    {"output", FORMAT_Q6_K},                                                       \
                    {"", FORMAT_Q8_0}}})

// One field of gpu_tuning, and the values that it may have.
typedef struct tuner_choice {
    char name[40];
    size_t offset;
    int32_t values[TUNER_MOST_VALUES]; // zeros pad the list
    bool is_of_prefill;
} tuner_choice;

static const tuner_choice tuner_choices[] = {
    {"groups in a mat-vec's run", offsetof(gpu_tuning, run), {8, 4, 2, 1}, false},
    {"workgroups of a mat-vec",
     offsetof(gpu_tuning, matvec_workgroups),
     {80, 160, 320, 640},
     false},
    {"subgroup size of a mat-vec", offsetof(gpu_tuning, matvec_subgroup), {8, 16, 32, 64}, false},
    {"workgroups of attention", offsetof(gpu_tuning, attention_workgroups), {64, 128, 256}, false},
    {"tokens in a GEMM's tile", offsetof(gpu_tuning, gemm_tokens), {32, 64, 128}, true},
    {"tokens in an expert's tile", offsetof(gpu_tuning, expert_tokens), {32, 64}, true},
    {"queries in attention's tile", offsetof(gpu_tuning, queries), {16, 32, 64}, true},
};

static int32_t *tuner_field(gpu_tuning *tuning, const tuner_choice *choice) {
    return (int32_t *)((uint8_t *)tuning + choice->offset);
}

static bool tuner_allows(const gpu_adapter *adapter, const tuner_choice *choice, int32_t value) {
    const bool is_subgroup = choice->offset == offsetof(gpu_tuning, matvec_subgroup);
    if (value == 0) return false;
    return !is_subgroup || (adapter->subgroup_sizes & (uint32_t)value) != 0;
}

static const char *tuner_subject(const gpu_adapter *adapter) {
    return adapter->has_matrix ? "tuning" : "tuning without matrix units";
}

// A value that is not one of the choices can only come from a damaged file, and is left as it was.
bool gpu_recall_tuning(gpu_adapter *adapter, const char *folder) {
    gpu_tuning kept;
    if (adapter->free_bytes == 0 || !folder) return false;
    if (!gpu_recall(adapter, folder, tuner_subject(adapter), &kept, sizeof kept)) return false;
    for (const tuner_choice *c = tuner_choices; c < tuner_choices + COUNT_OF(tuner_choices); c++)
        for (const int32_t *value = c->values; value < c->values + TUNER_MOST_VALUES; value++)
            if (*value == *tuner_field(&kept, c) && tuner_allows(adapter, c, *value))
                *tuner_field(&adapter->tuning, c) = *value;
    return true;
}

// ---- The timed model

typedef struct tuner {
    const infer_gpu_timing *options;
    logger log;
    gpu_adapter adapter;
    synthetic_shape timed, checked;
    int n_prefill_rows, depth;
    arena arena;
    plan plan;
    bool blocks[NETWORK_MAX_BLOCKS];
    device *device;
    infer_token *tokens;
    float *logits;
    bool is_profiled;
    infer_peaks *peaks;
    infer_error *err;
    bool ok;
} tuner;

// A software device would take an hour over the real widths, so it gets the check's small model.
static void tuner_choose_sizes(tuner *t) {
    t->timed = TUNER_SHAPE("64");
    t->checked = TUNER_SHAPE("16");
    t->checked.n_vocab = 2048;
    t->n_prefill_rows = 512;
    t->depth = 8192;
    if (!t->adapter.is_software) return;
    gpu_check_case(0, &t->timed);
    t->checked = t->timed;
    t->n_prefill_rows = 64;
    t->depth = 256;
}

// Runs `n_rows` from a position on, and returns the seconds that took, or 0 on failure.
static double tuner_step(const tuner *t, int position, int n_rows) {
    const step_span span = {TUNER_SESSION, position, n_rows, .n_outputs = 1, .checkpoint = -1};
    float *const no_hidden = NULL;
    const step s = {&span, 1, n_rows, 1, t->tokens, &t->logits, .hidden = &no_hidden};
    const double began = thread_seconds();
    if (!t->device->submit(t->device, &s, (block_range){0, t->plan.net->n_blocks}, t->err))
        return 0;
    return fmax(thread_seconds() - began, 1e-9);
}

// The profile hook hears only of the steps that are meant for it.
static void tuner_report_op(void *user, const infer_op_info *info) {
    const tuner *t = user;
    if (t->is_profiled) t->options->profile(t->options->user, info);
}

// Gives the session a KV cache of zeros up to the depth, which is quicker than computing one.
static bool tuner_fill_state(tuner *t) {
    const block_range all = {0, t->plan.net->n_blocks};
    const state_transfer x = {TUNER_SESSION, TRANSFER_PAGE, .end = t->depth, .is_inward = true};
    uint8_t *zeros = arena_alloc(&t->arena, transfer_bytes(&x, &t->plan, all), 1, t->err);
    return zeros && t->device->transfer_state(t->device, &x, zeros, all, t->err) &&
           tuner_step(t, 0, 1) > 0;
}

static bool tuner_open(tuner *t) {
    const network *net = synthetic_new(&t->timed, &t->arena, t->err);
    if (!net || !plan_build(&t->plan, net, &t->arena, t->err)) return false;
    t->tokens = arena_alloc(&t->arena, (size_t)t->n_prefill_rows, sizeof *t->tokens, t->err);
    t->logits = arena_alloc(&t->arena, (size_t)net->n_vocab, sizeof *t->logits, t->err);
    if (!t->tokens || !t->logits) return false;
    for (int i = 0; i < t->n_prefill_rows; i++) t->tokens[i] = i % net->n_vocab;
    memset(t->blocks, true, (size_t)net->n_blocks);
    const gpu_config config = {.plan = &t->plan,
                               .blocks = t->blocks,
                               .adapter = &t->adapter,
                               .n_ctx = t->depth + t->n_prefill_rows,
                               .n_batch = t->n_prefill_rows,
                               .n_threads = 1,
                               .profiler = {t, t->options->profile ? tuner_report_op : NULL}};
    t->device = gpu_new(&config, &(monitor){0}, t->err);
    return t->device && t->device->open_session(t->device, TUNER_SESSION, config.n_ctx, t->err) &&
           tuner_fill_state(t);
}

// Returns the best time of a step, or 0 on failure. The first compiles and records, so it does not
// count.
static double tuner_time(const tuner *t, bool is_prefill) {
    const int n_rows = is_prefill ? t->n_prefill_rows : 1;
    if (tuner_step(t, t->depth, n_rows) == 0) return 0;
    double best = INFINITY, spent = 0;
    while (best > 0 && spent < TUNER_SECONDS) {
        const double seconds = tuner_step(t, t->depth, n_rows);
        best = fmin(best, seconds);
        spent += seconds;
    }
    return best;
}

// ---- Tuning

static void tuner_note_error(void *user, const char *name, double error, double tolerance) {
    (void)name;
    if (!(error <= tolerance)) *(bool *)user = false;
}

// Compares a tuning with the CPU. If it is right, sets `seconds` to its time, and otherwise to 0.
static bool tuner_try(tuner *t, gpu_tuning tuning, bool is_prefill, double *seconds) {
    gpu_adapter tuned = t->adapter;
    tuned.tuning = tuning;
    bool is_right = true;
    *seconds = 0;
    if (!gpu_check_run(&tuned, &t->checked, tuner_note_error, &is_right, t->err)) return false;
    if (!is_right) return true;
    gpu_retune(t->device, tuning);
    *seconds = tuner_time(t, is_prefill);
    return *seconds > 0;
}

static bool tuner_choose(tuner *t, const tuner_choice *c) {
    gpu_tuning tuning = t->adapter.tuning;
    const int32_t before = *tuner_field(&tuning, c);
    gpu_retune(t->device, tuning);
    double best = tuner_time(t, c->is_of_prefill);
    if (best == 0) return false;
    for (const int32_t *value = c->values; value < c->values + TUNER_MOST_VALUES; value++) {
        if (!tuner_allows(&t->adapter, c, *value)) continue;
        *tuner_field(&tuning, c) = *value;
        double seconds = best;
        if (*value != before && !tuner_try(t, tuning, c->is_of_prefill, &seconds)) return false;
        if (seconds == 0)
            log_line(&t->log, INFER_LOG_WARNING, "%s: %d gives wrong results", c->name, *value);
        else if (*value != before)
            log_line(&t->log, INFER_LOG_NOTICE, "%s: %d takes %.3f ms, against %.3f", c->name,
                     *value, 1e3 * seconds, 1e3 * best);
        if (seconds == 0 || seconds * TUNER_LEAST_GAIN >= best) continue;
        best = seconds;
        t->adapter.tuning = tuning;
    }
    if (*tuner_field(&t->adapter.tuning, c) != before)
        log_line(&t->log, INFER_LOG_NOTICE, "%s: chose %d", c->name,
                 *tuner_field(&t->adapter.tuning, c));
    return true;
}

static bool tuner_tune(tuner *t) {
    log_line(&t->log, INFER_LOG_NOTICE, "tuning %s (%s), which takes a few minutes",
             t->adapter.name, t->adapter.description);
    double seconds = 0;
    if (!tuner_try(t, t->adapter.tuning, false, &seconds)) return false;
    if (seconds == 0)
        return FAIL(t->err, INFER_ERROR_DEVICE, "%s gives wrong results, so it cannot be tuned",
                    t->adapter.name);
    for (int i = 0; i < COUNT_OF(tuner_choices); i++)
        if (!tuner_choose(t, &tuner_choices[i])) return false;
    gpu_retune(t->device, t->adapter.tuning);
    return gpu_remember(&t->adapter, t->options->verdict_folder, tuner_subject(&t->adapter),
                        &t->adapter.tuning, sizeof t->adapter.tuning, t->err);
}

// ---- The call

// Profiles one step, after others have warmed the GPU up.
static bool tuner_profile(tuner *t) {
    const bool is_prefill = t->options->profiles_prefill;
    if (tuner_time(t, is_prefill) == 0) return false;
    t->is_profiled = true;
    return tuner_step(t, t->depth, is_prefill ? t->n_prefill_rows : 1) > 0;
}

static void tuner_run(void *context) {
    tuner *t = context;
    t->ok = tuner_open(t) && (!t->options->tunes || tuner_tune(t)) &&
            (!t->options->profile || tuner_profile(t)) &&
            (!t->peaks || gpu_roofline(t->device, t->peaks, t->err));
    if (t->device) t->device->free(t->device);
    arena_free(&t->arena);
}

bool infer_gpu_time(const infer_gpu_timing *options, infer_peaks *peaks, infer_error *error) {
    if (!WITH_GPU) return FAIL_LEFT_OUT(error, "GPU");
    const infer_gpu_timing o = options ? *options : (infer_gpu_timing){0};
    tuner t = {.options = &o, .log = {o.user, o.log}, .peaks = peaks, .err = error};
    if (o.tunes && !o.verdict_folder)
        return FAIL(error, INFER_ERROR_ARGUMENT, "a tuning needs a verdict_folder to be kept in");
    if (!gpu_find(&t.adapter, o.device, &t.log, error)) return false;
    if (t.adapter.free_bytes == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT, "%s",
                    o.device
                        ? "only a GPU is timed, so the device cannot be cpu"
                        : "there is no GPU to time; a software one must be named as the device");
    if (o.tunes && !store_prepare(o.verdict_folder, "keep a tuning", error)) return false;
    if (!o.tunes) gpu_recall_tuning(&t.adapter, o.verdict_folder);
    tuner_choose_sizes(&t);
    gpu_with_driver(tuner_run, &t);
    return t.ok;
}

#undef TUNER_SECONDS
#undef TUNER_LEAST_GAIN
#undef TUNER_SHAPE
