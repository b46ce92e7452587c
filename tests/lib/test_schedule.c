// What a GPU would be given for real models: how many dispatches, in what submits, with what
// barriers. None of it needs a GPU or weights.
#include "node/gpu_check.h"
#include "real_shapes.h"

#ifdef INFER_VULKAN

// Runs `test` on each real shape, with and without matrix units, for steps of many kinds.
static void for_each_pass(void (*test)(const paper_gpu *g, bool has_matrix, gpu_pass pass)) {
    static const gpu_pass passes[] = {
        {.n_rows = 1, .n_spans = 1, .n_outputs = 1},
        {.n_rows = 8, .n_spans = 8, .n_outputs = 8},
        {.n_rows = 40, .n_spans = 3, .n_outputs = 12},
        {.n_rows = 512, .n_spans = 1, .n_outputs = 0},
        {.n_rows = 2048, .n_spans = 1, .n_outputs = 1},
        {.n_rows = DEVICE_MAX_BATCH, .n_spans = 100, .n_outputs = 100},
    };
    static const int depths[] = {DEVICE_MAX_BATCH, 131072, MAX_CONTEXT};
    for (int model = 0; model < N_REAL_SHAPES; model++) {
        for (int i = 0; i < COUNT_OF(passes) * COUNT_OF(depths); i++) {
            gpu_pass pass = passes[i / COUNT_OF(depths)];
            pass.depth = depths[i % COUNT_OF(depths)];
            paper_gpu *g = paper_gpu_new(real_shapes[model], pass.depth, pass.n_rows);
            int n_before = check_state.failures;
            test(g, false, pass);
            test(g, true, pass);
            if (check_state.failures > n_before)
                printf("  in %s, %d rows at depth %d\n", real_shapes[model]->architecture,
                       pass.n_rows, pass.depth);
            paper_gpu_free(g);
        }
    }
}

// ---- Decoding

typedef struct tally {
    int n_dispatches, n_barriers, n_submits;
} tally;

static void count(void *user, const gpu_dispatch *d) {
    tally *t = user;
    t->n_dispatches++;
    t->n_barriers += d->needs_barrier;
    t->n_submits += d->starts_submit;
}

static void test_decode_step(void) {
    paper_gpu *g = paper_gpu_new(real_shapes[QWEN_35B_A3B], 262144, 2048);
    CHECK(g->plan.net->n_layers == 40, "%d layers", g->plan.net->n_layers);
    for (int i = 0; i < 4; i++) {
        tally t = {.n_submits = 1};
        gpu_pass pass = {.n_rows = 1, .n_spans = 1, .n_outputs = 1, .depth = 32768 << i / 2};
        paper_gpu_run(g, i % 2, pass, count, &t);
        CHECK(t.n_dispatches >= g->plan.n_ops - 1 && t.n_dispatches <= 400 && t.n_submits == 1,
              "depth %d: %d dispatches in %d submits", pass.depth, t.n_dispatches, t.n_submits);
        CHECK(t.n_barriers <= 261, "depth %d: %d barriers", pass.depth, t.n_barriers);
    }
    paper_gpu_free(g);
}

static void test_decode_step_with_streams(void) {
    paper_gpu *g = paper_gpu_new(real_shapes[FLASH_NEXT], 262144, 2048);
    tally t = {.n_submits = 1};
    paper_gpu_run(g, true, (gpu_pass){.n_rows = 1, .n_spans = 1, .n_outputs = 1, .depth = 262144},
                  count, &t);
    CHECK(t.n_dispatches <= 816 && t.n_barriers <= 740 && t.n_submits == 1,
          "%d dispatches and %d barriers in %d submits", t.n_dispatches, t.n_barriers, t.n_submits);
    paper_gpu_free(g);
}

// ---- Limits

// A file may give each of its tensors another format.
static int count_tensors(const op *o) {
    int n = 0;
    for (int i = 0; i < o->n_matrices; i++) {
        int first = 0;
        while (o->matrices[first]->tensor != o->matrices[i]->tensor) first++;
        n += first == i;
    }
    return n;
}

// Some drivers allocate at most 2 GiB at once, and shaders find a state's floats by 32 bits.
static void test_real_shapes_fit(void) {
    for (int model = 0; model < N_REAL_SHAPES; model++) {
        paper_gpu *g = paper_gpu_new(real_shapes[model], 1 << 20, 4096);
        const gpu_layout *l = &g->places.layout;
        const plan *p = &g->plan;
        const char *name = real_shapes[model]->architecture;
        for (int i = 0; i < p->net->n_blocks; i++)
            CHECK(gpu_can_run(p, i) == (i > 0 || model != FLASH_NEXT), "%s: block %d", name, i);
        for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
            CHECK(count_tensors(o) <= GPU_MAX_FORMATS, "%s: %s has %d tensors", name, op_name(o),
                  count_tensors(o));
        for (int i = 0; i < GPU_N_BUFFERS; i++)
            CHECK(l->sizes[i] <= INT32_MAX, "%s: buffer %d has %.0f MiB", name, i,
                  in_mib(l->sizes[i]));
        CHECK(gpu_state_bytes(l) <= INT32_MAX && l->page_bytes <= INT32_MAX,
              "%s: a state of %.0f MiB, and pages of %.0f", name, in_mib(gpu_state_bytes(l)),
              in_mib(l->page_bytes));
        paper_gpu_free(g);
    }
}

// ---- Submits and grids

typedef struct meter {
    double submit, total; // loads
    double multiply_adds, bytes;
} meter;

static void weigh(void *user, const gpu_dispatch *d) {
    meter *m = user;
    m->submit = d->load + (d->starts_submit ? 0 : m->submit);
    m->total += d->load;
    CHECK(m->submit <= 1 + 1e-9, "%s takes a submit's load to %g", op_name(d->op), m->submit);
    for (int axis = 0; axis < 3; axis++)
        CHECK(d->count[axis] > 0 && d->first[axis] + d->count[axis] <= UINT16_MAX,
              "%s has workgroups %u + %u", op_name(d->op), d->first[axis], d->count[axis]);
}

static void add_work(void *user, const infer_op_info *info) {
    ((meter *)user)->multiply_adds += info->multiply_adds;
    ((meter *)user)->bytes += info->bytes;
}

// The loads must own up to the work, which the profiler counts in its own way. A second is
// 0.1 TFLOP, or 0.8 with matrix units, or 20 GB.
static void check_submits(const paper_gpu *g, bool has_matrix, gpu_pass pass) {
    meter m = {0};
    paper_gpu_run(g, has_matrix, pass, weigh, &m);
    const step_span span = {.position = pass.depth - pass.n_rows, .n_rows = pass.n_rows};
    const step s = {&span, 1, pass.n_rows, .n_outputs = min_int(pass.n_outputs, GPU_LM_HEAD_ROWS)};
    for (int i = 0; i < g->plan.n_ops; i++)
        profiler_report(&(profiler){&m, add_work}, "", &g->plan.ops[i], &s, 0);
    double seconds = fmax(2 * m.multiply_adds / (has_matrix ? 0.8e12 : 0.1e12), m.bytes / 20e9);
    CHECK(m.total >= seconds, "a load of %g for %g s of work", m.total, seconds);
}

static void test_submits(void) { for_each_pass(check_submits); }

enum { GRID_SIDE = 40 };

static void mark_cells(void *user, const gpu_dispatch *d) {
    int(*cells)[GRID_SIDE][GRID_SIDE] = user;
    CHECK(d->load <= 1, "a piece has a load of %g", d->load);
    for (int axis = 0; axis < 3; axis++)
        REQUIRE(d->first[axis] + d->count[axis] <= GRID_SIDE, "a piece is far outside");
    for (uint32_t x = d->first[0]; x < d->first[0] + d->count[0]; x++)
        for (uint32_t y = d->first[1]; y < d->first[1] + d->count[1]; y++)
            for (uint32_t z = d->first[2]; z < d->first[2] + d->count[2]; z++) cells[x][y][z]++;
}

static void test_pieces(void) {
    static const struct {
        uint32_t count[3];
        double load;
    } cases[] = {
        {.count = {3, 5, 7}, .load = 0},     {.count = {3, 5, 7}, .load = 1},
        {.count = {3, 5, 7}, .load = 1.01},  {.count = {3, 37, 1}, .load = 5.5},
        {.count = {2, 1, 31}, .load = 30.5}, {.count = {37, 2, 1}, .load = 9},
        {.count = {9, 8, 2}, .load = 50},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        static int cells[GRID_SIDE][GRID_SIDE][GRID_SIDE];
        const uint32_t *n = cases[i].count;
        memset(cells, 0, sizeof cells);
        schedule_dispatch(&(gpu_scheduler){.emit = mark_cells, .user = cells},
                          (gpu_dispatch){.count = {n[0], n[1], n[2]}, .load = cases[i].load});
        for (uint32_t x = 0; x < GRID_SIDE; x++)
            for (uint32_t y = 0; y < GRID_SIDE; y++)
                for (uint32_t z = 0; z < GRID_SIDE; z++)
                    CHECK(cells[x][y][z] == (x < n[0] && y < n[1] && z < n[2]),
                          "case %d runs %u, %u, %u %d times", i, x, y, z, cells[x][y][z]);
    }
}

// Attention goes through the runs of queries in order: all splits of some, and then their merge.
typedef struct attention_walk {
    const paper_gpu *gpu;
    const op *op;
    uint64_t n_runs, n_partials;
    uint64_t n_parts; // workgroups that share the values of one
} attention_walk;

static void walk_attention(void *user, const gpu_dispatch *d) {
    attention_walk *w = user;
    const gpu_attend *a = &d->arguments.attend;
    if (d->op->kind != OP_ATTEND) return;
    if (d->op != w->op) *w = (attention_walk){w->gpu, d->op, .n_runs = 0};
    CHECK(a->first_run == w->n_runs, "run %u follows %d", a->first_run, (int)w->n_runs);
    if (d->variant.shader == SHADER_attend) {
        w->n_parts = (uint64_t)divide_up((int)d->variant.value_head_dim, (int)d->variant.outputs);
        w->n_partials += (uint64_t)d->count[0] * d->count[1] * d->count[2];
        CHECK(gpu_attend_shared_bytes(d->op->attention, (int)d->variant.tokens) <=
                  w->gpu->adapter.shared_bytes,
              "%u queries do not fit", d->variant.tokens);
        if (d->variant.mode == GPU_PARTIALS) return;
    }
    uint64_t n = (uint64_t)d->count[1] * a->heads.n_splits;
    CHECK(w->n_partials == n * d->variant.n_kv_heads * w->n_parts &&
              a->heads.n_splits <= GPU_MAX_SPLITS,
          "%d partial results for %u runs in %u splits", (int)w->n_partials, d->count[1],
          a->heads.n_splits);
    CHECK(n * gpu_partial_bytes(d->op->attention, (int)d->variant.tokens) <=
              w->gpu->places.layout.sizes[GPU_SCRATCH],
          "the partial results overrun their buffer");
    w->n_runs += d->count[1];
    w->n_partials = 0;
}

static void check_attention(const paper_gpu *g, bool has_matrix, gpu_pass pass) {
    attention_walk w = {.gpu = g};
    paper_gpu_run(g, has_matrix, pass, walk_attention, &w);
    REQUIRE(w.op, "there is no attention");
    const attention *a = w.op->attention;
    CHECK((int)w.n_runs * GPU_MAX_QUERIES >= pass.n_rows * a->n_heads / a->n_kv_heads &&
              (int)w.n_runs >= pass.n_spans,
          "%d runs are too few", (int)w.n_runs);
}

static void test_attention(void) { for_each_pass(check_attention); }

// ---- Barriers

// Sets of buffers, of which the first is the sessions' state. Its slots are told apart later.
typedef struct usage {
    uint64_t reads, writes;
} usage;

static uint64_t at(uint64_t address) {
    return address ? UINT64_C(1) << (address >> PAPER_BUFFER_SHIFT) : 0;
}

static usage find_row_op_usage(const gpu_row_op *a, uint64_t state) {
    usage u = {state, 0};
    for (int i = 0; i < COUNT_OF(a->slices); i++)
        *(i < GPU_ROW_OP_INPUTS ? &u.reads : &u.writes) |= at(a->slices[i]);
    return u;
}

// What each shader does with the addresses that it is given, whatever the schedule declared.
static usage find_usage(const gpu_dispatch *d) {
    const uint64_t state = 1;
    const __typeof__(d->arguments) *a = &d->arguments;
    switch (d->variant.shader) {
    case SHADER_embed: return (usage){0, at(a->embed.y)};
    case SHADER_keep_outputs: return (usage){0, at(a->keep_outputs.x)};
    case SHADER_matvec:
        return (usage){at(a->matvec.from.x) | at(a->matvec.from.gates), at(a->matvec.y)};
    case SHADER_experts:
    case SHADER_combine: {
        const gpu_route *r = &a->experts.route;
        return (usage){at(a->experts.from.x) | at(r->scores) | at(r->choices),
                       at(a->experts.y) | (r->scores ? at(r->choices) : 0)};
    }
    case SHADER_prepare:
        return (usage){at(a->prepare.from.x) | at(a->prepare.from.gates),
                       at(a->prepare.y) | at(a->prepare.scales)};
    case SHADER_gemm:
        return (usage){at(a->gemm.x) | at(a->gemm.scales) | at(a->gemm.tiles) | at(a->gemm.sorted),
                       at(a->gemm.y)};
    case SHADER_route: return (usage){at(a->route.scores), at(a->route.choices)};
    case SHADER_sort: return (usage){at(a->sort.choices), at(a->sort.sorted) | at(a->sort.tiles)};
    case SHADER_gather: return (usage){at(a->gather.x) | at(a->gather.choices), at(a->gather.y)};
    case SHADER_rope_store:
        return (usage){at(a->rope_store.q) | at(a->rope_store.k) | at(a->rope_store.v),
                       at(a->rope_store.y) | at(a->rope_store.queries) | state};
    case SHADER_attend:
        return (usage){at(a->attend.queries) | at(a->attend.selections) | at(a->attend.bias) |
                           at(a->attend.sinks) | state,
                       at(a->attend.partials) | at(a->attend.y)};
    case SHADER_merge:
        return (usage){at(a->attend.partials) | at(a->attend.sinks), at(a->attend.y)};
    case SHADER_score:
        return (usage){at(a->index.queries) | at(a->index.gates) | state, at(a->index.ranks)};
    case SHADER_top_k: return (usage){at(a->index.ranks), at(a->index.y)};
    case SHADER_conv_history:
    case SHADER_delta_rule: return (usage){at(a->delta.x), at(a->delta.y) | state};
    case SHADER_remember: return (usage){at(a->row_op.slices[0]), state};
    case SHADER_pool:
    case SHADER_short_conv: return find_row_op_usage(&a->row_op, state);
    case SHADER_gate:
    case SHADER_depth_mix:
    case SHADER_gate_message:
    case SHADER_gate_ngrams:
    case SHADER_gate_streams:
    case SHADER_relative_bias:
    case SHADER_update_streams:
    case SHADER_weigh_streams: return find_row_op_usage(&a->row_op, 0);
    case SHADER_peak:
    case GPU_N_SHADERS: break;
    }
    abort();
}

static bool slices_meet(const slice *a, const slice *b, buffer_id buffer) {
    for (const slice *x = a; x < a + OP_MAX_SLICES; x++)
        for (const slice *y = b; y < b + OP_MAX_SLICES; y++)
            if (x->width && y->width && x->buffer == buffer && y->buffer == buffer &&
                x->first < y->first + y->width && y->first < x->first + x->width)
                return true;
    return false;
}

static int state_slot(const op *o) {
    if (o->history.depth) return o->history.slot;
    return o->attention ? o->attention->state_slot : o->state.slot;
}

static bool uses_state_of(const op *user, const op *writer) {
    const attention *compressed = user->kind == OP_ATTEND ? user->attention->compressed : NULL;
    return state_slot(user) == state_slot(writer) ||
           (compressed && compressed->state_slot == state_slot(writer));
}

// Whether `a` writes what `b` uses. The plan says which columns of its own buffers that is, and the
// GEMMs of an op write side by side.
static bool disturbs(const gpu_dispatch *a, const gpu_dispatch *b) {
    usage theirs = find_usage(b);
    uint64_t written = find_usage(a).writes;
    if (!uses_state_of(b->op, a->op)) written &= ~UINT64_C(1);
    uint64_t read = written & theirs.reads, rewritten = written & theirs.writes;
    if (a->op == b->op && a->variant.shader == SHADER_gemm && b->variant.shader == SHADER_gemm)
        return read || a->arguments.gemm.y == b->arguments.gemm.y;
    for (int buffer = 0; buffer < N_BUFFERS; buffer++) {
        uint64_t bit = UINT64_C(2) << buffer;
        if (!slices_meet(a->op->out, b->op->in, buffer)) read &= ~bit;
        if (!slices_meet(a->op->out, b->op->out, buffer)) rewritten &= ~bit;
    }
    return read || rewritten;
}

enum { MOST_UNFINISHED = 32 };

typedef struct hazards {
    gpu_dispatch *unfinished; // since the last barrier
    int n;
} hazards;

static void watch_hazards(void *user, const gpu_dispatch *d) {
    hazards *h = user;
    bool is_hazard = false, is_further_piece = d->first[0] || d->first[1] || d->first[2];
    for (int i = 0; i < h->n && !is_further_piece; i++)
        is_hazard |= disturbs(&h->unfinished[i], d) || disturbs(d, &h->unfinished[i]);
    CHECK(d->needs_barrier == is_hazard, "%s %s: shader %d %s barrier", block_name(d->op->block),
          op_name(d->op), d->variant.shader, is_hazard ? "lacks a" : "has a needless");
    if (d->needs_barrier) h->n = 0;
    REQUIRE(h->n < MOST_UNFINISHED, "too many dispatches run side by side");
    if (!is_further_piece) h->unfinished[h->n++] = *d;
}

static void check_barriers(const paper_gpu *g, bool has_matrix, gpu_pass pass) {
    hazards h = {check_alloc(MOST_UNFINISHED, sizeof *h.unfinished), 0};
    paper_gpu_run(g, has_matrix, pass, watch_hazards, &h);
    free(h.unfinished);
}

// The shapes of the GPU's self-check have the other architectures.
static void test_barriers(void) {
    for_each_pass(check_barriers);
    synthetic_shape shape;
    for (int i = 0; gpu_check_case(i, &shape); i++) {
        paper_gpu *g = paper_gpu_new(&shape, 256, 64);
        for (int n = 1; n <= 64; n *= 8)
            check_barriers(g, true,
                           (gpu_pass){.n_rows = n, .n_spans = 1, .n_outputs = 1, .depth = 256});
        paper_gpu_free(g);
    }
}

static void test_short_session_takes_a_whole_page(void) {
    static bool all[NETWORK_MAX_BLOCKS];
    paper_gpu *g = paper_gpu_new(real_shapes[LLAMA_8B], 32768, 512);
    memset(all, true, sizeof all);
    uint64_t beside = 0;
    footprint f = gpu_measure(
        &(gpu_config){&g->plan, all, .n_ctx = 512, .n_batch = 512, .n_ctx_loaded = 32768}, &beside);
    CHECK(f.session == gpu_state_bytes(&g->places.layout) + g->places.layout.page_bytes,
          "it is charged %.1f MiB", in_mib(f.session));
    paper_gpu_free(g);
}

int main(void) {
    RUN(test_short_session_takes_a_whole_page);
    RUN(test_decode_step);
    RUN(test_decode_step_with_streams);
    RUN(test_real_shapes_fit);
    RUN(test_submits);
    RUN(test_pieces);
    RUN(test_attention);
    RUN(test_barriers);
    return check_summary();
}

#else

int main(void) {
    check_skip("this build has no Vulkan");
    check_finish("the schedule");
    return check_summary();
}

#endif
