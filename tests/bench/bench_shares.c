// bench_shares MODEL LAYERS ROWS THREADS...: how a step of ROWS tokens would divide among many
// threads, measured on one core. One thread makes each thread's call in turn, with no stealing, and
// in a scrambled order so that none gains from what its neighbour prefetched.
//
// For each op it prints the rate of that one core, and the share of the threads that the op keeps
// busy: all the bytes of weights and state, over those of its longest share times the threads. The
// last line is for a model of LAYERS such layers.
#include "cpu/context.h"

#include "check.h"

enum { MAX_COUNTS = 8, MAX_KINDS = 32, DECODE_ROUNDS = 48, PREFILL_ROUNDS = 2 };

typedef struct op_totals {
    double bytes, longest_bytes, seconds;
} op_totals;

// The ops that have one name, in blocks of one kind.
typedef struct op_group {
    char name[48];
    bool is_in_layer;
    op_totals by_count[MAX_COUNTS];
} op_group;

static op_group groups[MAX_KINDS];
static int n_groups;
static int n_pretended; // threads; 0 while nothing is measured
static int count_index; // of n_pretended among the arguments

// ---- Counting bytes

static const kernels *real_kernels;
static double bytes_read;

static void count_multiply(const product *p) {
    bytes_read += (double)format_bytes(p->format, p->n_in) * PANEL_ROWS;
    real_kernels->multiply(p);
}

static void count_multiply_int16(const int16_product *p) {
    bytes_read += (double)p->n_pairs * 2 * sizeof *p->panel * PANEL_ROWS;
    real_kernels->multiply_int16(p);
}

static void count_recur(const delta_rule *d) {
    bytes_read += 2.0 * d->size * STATE_SLICE * sizeof *d->state;
    real_kernels->recur(d);
}

// NOLINTBEGIN(bugprone-reserved-identifier): these are the linker's names
const kernels *__real_kernels_find(const char *isa, infer_error *err);
pool *__real_pool_new_with_layout(int n_threads, const thread_layout *s, arena *a,
                                  infer_error *err);

const kernels *__wrap_kernels_find(const char *isa, infer_error *err) {
    static kernels counting;
    real_kernels = __real_kernels_find(isa, err);
    counting = *real_kernels;
    counting.multiply = count_multiply;
    counting.multiply_int16 = count_multiply_int16;
    counting.recur = count_recur;
    return &counting;
}

// ---- A pool of one thread that stands for many

static int n_taken; // by the current call

pool *__wrap_pool_new_with_layout(int n_threads, const thread_layout *s, arena *a,
                                  infer_error *err) {
    (void)n_threads;
    return __real_pool_new_with_layout(1, s, a, err);
}

int __wrap_pool_next_in_node(pool_thread *thread, int n_tasks) {
    const int task = pool_node_share(thread, 0, n_tasks) + n_taken++;
    return task < pool_node_share(thread, 1, n_tasks) ? task : -1;
}

int __wrap_pool_next(pool_thread *thread, int n_tasks) {
    return __wrap_pool_next_in_node(thread, n_tasks);
}

static op_totals *find_totals(const op *o) {
    char name[sizeof groups->name];
    snprintf(name, sizeof name, "%s: %s", block_name(o->block), op_name(o));
    op_group *g = groups;
    while (g < groups + n_groups && strcmp(g->name, name) != 0) g++;
    if (g == groups + MAX_KINDS) abort();
    if (g == groups + n_groups) n_groups++;
    memcpy(g->name, name, sizeof name);
    g->is_in_layer = o->block->layer >= 0;
    return &g->by_count[count_index];
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Returns whether the step has another stage.
static bool run_stage(pool_thread thread, pool_job *job, void *context, op_totals *totals) {
    enum { SCRAMBLE = 1000003 }; // a prime above any number of threads
    double longest = 0;
    const double start = cpu_seconds();
    for (int turn = 0; turn < thread.n_threads; turn++) {
        thread.index = thread.rank = thread.node_rank = turn * SCRAMBLE % thread.n_threads;
        n_taken = 0;
        bytes_read = 0;
        job(&thread, context);
        totals->bytes += bytes_read;
        longest = fmax(longest, bytes_read);
    }
    totals->seconds += cpu_seconds() - start;
    totals->longest_bytes += longest;
    return thread.has_next_stage;
}

int __wrap_pool_run_steps(pool *p, int n_threads, int n_steps, pool_job *job, void *context) {
    const bool is_measured = n_pretended > 0 && n_steps > 1; // only a plan's ops are several steps
    int n_stages = 0;
    n_threads = is_measured ? n_pretended : 1;
    for (int i = 0; i < n_steps; i++) {
        op_totals ignored = {0};
        op_totals *totals =
            is_measured ? find_totals(((const cpu *)context)->first_op + i) : &ignored;
        pool_thread thread = {p, .n_threads = n_threads, .n_node_threads = n_threads, .step = i};
        while (run_stage(thread, job, context, totals)) thread.stage++;
        n_stages += thread.stage + 1;
    }
    return n_stages;
}
// NOLINTEND(bugprone-reserved-identifier)

// ---- The report

static void print_row(const char *name, const op_totals *totals, const int *counts, int n_counts) {
    printf("%-22s", name);
    for (const op_totals *t = totals; t < totals + n_counts; t++)
        printf("  %6.2f %5.0f%%", t->bytes / t->seconds * 1e-9,
               100 * t->bytes / (t->longest_bytes * counts[t - totals]));
    printf("\n");
}

static void print_report(const int *counts, int n_counts, double depth_factor) {
    op_totals whole[MAX_COUNTS] = {{0}};
    printf("%-22s", "GB/s and busy, threads");
    for (int i = 0; i < n_counts; i++) printf("  %13d", counts[i]);
    printf("\n");
    for (const op_group *g = groups; g < groups + n_groups; g++) {
        const double factor = g->is_in_layer ? depth_factor : 1;
        if (g->by_count[0].bytes > 0) print_row(g->name, g->by_count, counts, n_counts);
        for (int i = 0; i < n_counts; i++) {
            whole[i].bytes += factor * g->by_count[i].bytes;
            whole[i].longest_bytes += factor * g->by_count[i].longest_bytes;
            whole[i].seconds += factor * g->by_count[i].seconds;
        }
    }
    print_row("at full depth", whole, counts, n_counts);
}

static bool run_rounds(infer_model *model, int n_rows, const int *counts, int n_counts,
                       infer_error *error) {
    const int n_rounds = n_rows <= FEW_ROWS ? DECODE_ROUNDS : PREFILL_ROUNDS;
    infer_session *session = infer_session_new(model, NULL, error);
    infer_token *tokens = check_alloc((size_t)n_rows, sizeof *tokens);
    uint64_t seed = 1;
    bool ok = session != NULL;
    for (int turn = -1; ok && turn < n_rounds * n_counts; turn++) { // the first is a warm-up
        for (int i = 0; i < n_rows; i++)
            tokens[i] = check_below(&seed, infer_model_describe(model)->n_vocab);
        count_index = max_int(turn, 0) % n_counts;
        n_pretended = turn < 0 ? 0 : counts[count_index];
        ok = infer_session_sync(session, tokens, n_rows, error) >= 0;
    }
    infer_session_free(session);
    free(tokens);
    return ok;
}

int main(int argc, char **argv) {
    const int n_counts = argc - 4;
    if (n_counts < 1 || n_counts > MAX_COUNTS) {
        fprintf(stderr, "usage: bench_shares MODEL LAYERS ROWS THREADS...\n");
        return 2;
    }
    const int n_layers = (int)strtol(argv[2], NULL, 10), n_rows = (int)strtol(argv[3], NULL, 10);
    int counts[MAX_COUNTS];
    infer_model_options options = {
        .device = "cpu", .numa = "numactl", .n_ctx = n_rows + 1, .n_batch = n_rows};
    for (int i = 0; i < n_counts; i++) {
        counts[i] = max_int((int)strtol(argv[4 + i], NULL, 10), 1);
        options.n_threads = max_int(options.n_threads, counts[i]);
    }
    infer_error error;
    infer_model *model = infer_model_load(argv[1], &options, &error);
    const bool ok = model && run_rounds(model, n_rows, counts, n_counts, &error);
    if (ok)
        print_report(counts, n_counts, (double)n_layers / infer_model_describe(model)->n_layers);
    else
        fprintf(stderr, "bench_shares: %s\n", error.message);
    infer_model_free(model);
    return !ok;
}
