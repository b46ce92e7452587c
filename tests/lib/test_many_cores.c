// The CPU device on made-up machines of many cores and nodes, and the stages that it takes.
#include "cpu/context.h"
#include "node/synthetic_model.h"

#include "fake_sysfs.h"

#ifdef __linux__
#define HYBRID "context_length=4096 full_attention_interval=4 ssm.state_size=128 "
#define SHARED_EXPERT " ffn_down_shexp.weight ffn_gate_inp_shexp.weight "

static const synthetic_shape qwen36_35b = {
    "qwen35moe",
    HYBRID "block_count=40 embedding_length=2048 attention.head_count=16 attention.head_count_kv=2 "
           "attention.key_length=256 attention.value_length=256 rope.dimension_count=64 "
           "ssm.time_step_rank=32 ssm.group_count=16 expert_count=256 expert_used_count=8 "
           "expert_feed_forward_length=512 feed_forward_length=512",
    SHARED_EXPERT "output.weight ", 248320, .formats = {{"", FORMAT_Q8_0}}};

static const synthetic_shape small_hybrid = {
    "qwen35moe",
    HYBRID "block_count=4 embedding_length=256 attention.head_count=4 attention.head_count_kv=2 "
           "ssm.time_step_rank=2 ssm.group_count=1 expert_count=40 expert_used_count=3 "
           "expert_feed_forward_length=96 feed_forward_length=64",
    SHARED_EXPERT "output.weight ", 300,
    .formats = {{"gate_exps", FORMAT_Q4_K}, {"", FORMAT_Q8_0}}};

// Its head is its embedding, and its matrices end in part of a panel.
static const synthetic_shape small_dense = {
    "llama",
    "context_length=4096 block_count=2 embedding_length=90 feed_forward_length=70 "
    "attention.head_count=3 attention.head_count_kv=1",
    " attn_q.bias ffn_down.bias ", 77, .formats = {{"", FORMAT_F32}}};

// Their rows are long enough to be summed in parts.
#define WIDE                                                                                       \
    "block_count=1 context_length=4096 embedding_length=2048 attention.head_count=2 "              \
    "attention.head_count_kv=1 attention.key_length=64 attention.value_length=64 "
static const synthetic_shape wide_experts = {
    "qwen3moe", WIDE "expert_count=3 expert_used_count=2 expert_feed_forward_length=2080",
    " output.weight ", 77,
    .formats = {{"gate_exps", FORMAT_Q4_K}, {"up_exps", FORMAT_BF16}, {"", FORMAT_Q8_0}}};
static const synthetic_shape wide_dense = {"llama", WIDE "feed_forward_length=70", " attn_q.bias ",
                                           77, .formats = {{"", FORMAT_BF16}}};

enum { MOST_ROWS = 150, MOST_VOCAB = 300, CONTEXT = 2048 };

static void make_plan(plan *p, const synthetic_shape *shape, arena *a) {
    infer_error error;
    const network *net = synthetic_new(shape, a, &error);
    if (net && plan_build(p, net, a, &error)) return;
    printf("unexpected failure: %s\n", error.message);
    exit(1);
}

// One thread if `m` is NULL. The device has session 1 open.
static cpu *start(const plan *p, const tree_machine *m, int n_threads, bool mapped) {
    static bool all[NETWORK_MAX_BLOCKS];
    memset(all, true, sizeof all);
    cpu_config config = {
        p, all, kernels_find(NULL, NULL), .n_ctx = CONTEXT, .n_batch = MOST_ROWS, .mapped = mapped};
    topology t;
    tree_read(&t, m ? m : &(tree_machine){1, 0, 1, .n_nodes = 1});
    thread_layout_choose(&config.thread_layout, &t, n_threads, m ? m->n_cores : 1, NUMA_DISTRIBUTE);
    config.n_threads = config.thread_layout.n_threads;
    config.n_threads_batch = config.thread_layout.n_threads_batch;
    config.thread_layout.n_cpus = 1; // so that they do not spin on the few that are really here
    device *d = cpu_new(&config, &(monitor){0}, NULL);
    if (!d || !d->open_session(d, 1, CONTEXT, NULL)) abort();
    return (cpu *)d;
}

// Returns the logits of the last rows, up to 20, until the next call. The residual crosses one cut.
static const float *run(cpu *c, int position, int n_rows, int cut) {
    static float logits[MOST_ROWS][MOST_VOCAB], residual[MOST_ROWS * 2048];
    infer_token tokens[MOST_ROWS];
    float *rows[MOST_ROWS], *none[MOST_ROWS] = {0};
    for (int i = 0; i < n_rows; i++) {
        tokens[i] = (position + i) * 37 % c->net->n_vocab;
        rows[i] = logits[i];
    }
    const step_span span = {1, position, n_rows, min_int(n_rows, 20), -1, 0, 0, 0, 0};
    const step s = {&span, 1, n_rows, span.n_outputs, tokens, rows, none, .residual = residual};
    memset(logits, 0, sizeof logits);
    if (cut && !c->device.submit(&c->device, &s, (block_range){0, cut}, NULL)) abort();
    if (!c->device.submit(&c->device, &s, (block_range){cut, c->net->n_blocks}, NULL)) abort();
    return logits[0];
}

// Every node holds its share of the panels of each matrix, in its own store.
static void check_stores(const cpu *c) {
    for (const weight *w = c->net->weights; w < c->net->weights + c->net->n_weights; w++) {
        int n_panels = divide_up(w->n_out, PANEL_ROWS), end = 0;
        for (int k = 0; k < c->n_nodes && w->role != WEIGHT_VECTOR; k++) {
            const weight_part *part = &cpu_parts(c, w)[k];
            const node_store *store = &c->stores[k];
            size_t size =
                (size_t)w->n_experts * (size_t)part->panels.n * PANEL_ROWS * weight_row_bytes(w);
            CHECK(part->panels.first == end &&
                      abs(part->panels.n * c->n_nodes - n_panels) < c->n_nodes &&
                      (!size || (part->data >= store->data &&
                                 part->data + size <= store->data + store->size)),
                  "%.*s on node %d", TEXT_ARGS(w->tensor->name), k);
            end += part->panels.n;
        }
    }
}

static void check_same_bits(const plan *p, const tree_machine *m, int n_threads, bool mapped) {
    static const int sizes[] = {MOST_ROWS, 1, 3, 9, 21, 1};
    static uint32_t expected[MOST_ROWS * MOST_VOCAB];
    cpu *alone = start(p, NULL, 1, false), *many = start(p, m, n_threads, mapped);
    CHECK(many->n_nodes == m->n_nodes, "%d nodes", many->n_nodes);
    if (!mapped && n_threads % m->n_nodes == 0) check_stores(many);
    for (int i = 0, position = 0; i < COUNT_OF(sizes); position += sizes[i++]) {
        memcpy(expected, run(alone, position, sizes[i], 0), sizeof expected);
        const void *actual = run(many, position, sizes[i], 3);
        CHECK(isnormal(*(const float *)actual) && memcmp(expected, actual, sizeof expected) == 0,
              "%d rows on %d cores in %d nodes", sizes[i], m->n_cores, m->n_nodes);
    }
    alone->device.free(&alone->device);
    many->device.free(&many->device);
}

static void test_same_bits(void) {
    const synthetic_shape *const shapes[] = {&small_hybrid, &small_dense, &wide_experts,
                                             &wide_dense};
    for (int i = 0; i < 4; i++) {
        arena a = {0};
        plan p;
        make_plan(&p, shapes[i], &a);
        check_same_bits(&p, &(tree_machine){128, 0, 1, .n_nodes = 4}, 0, false);
        check_same_bits(&p, &(tree_machine){12, 0, 2, 2, .n_caches = 4}, 3, false);
        check_same_bits(&p, &(tree_machine){6, 0, 3, 3, .n_caches = 3}, 0, true);
        check_same_bits(&p, &(tree_machine){16, 0, 1, 1, .n_caches = 2}, 0, false);
        arena_free(&a);
    }
}

// Each op is a stage. Attention has one more if threads divide its keys.
static int count_stages(const plan *p, bool are_keys_split) {
    int n = p->n_ops;
    for (int i = 0; i < p->n_ops; i++) n += are_keys_split && p->ops[i].kind == OP_ATTEND;
    return n;
}

static void test_stages_of_qwen36(void) {
    arena a = {0};
    plan p;
    make_plan(&p, &qwen36_35b, &a);
    CHECK(p.net->n_layers == 40 && p.net->is_recurrent && p.net->is_routed, "the shape");
    printf("%d stages a token\n", count_stages(&p, true));
    CHECK(count_stages(&p, true) <= 320, "%d stages", count_stages(&p, true));
    arena_free(&a);
}

static void test_stages_are_counted_rightly(void) {
    arena a = {0};
    plan p;
    make_plan(&p, &small_hybrid, &a);
    cpu *c = start(&p, &(tree_machine){8, 0, 2, 2, .n_caches = 2}, 0, false);
    run(c, 0, 1, 0);
    CHECK(c->n_stages == count_stages(&p, false), "%d at the start", c->n_stages);
    int position = 1;
    for (; position + MOST_ROWS < CONTEXT; position += MOST_ROWS) run(c, position, MOST_ROWS, 0);
    run(c, position, 1, 0);
    CHECK(c->n_stages == count_stages(&p, true), "%d at depth", c->n_stages);
    c->device.free(&c->device);
    arena_free(&a);
}
#endif

int main(void) {
    RUN_ON_LINUX(test_same_bits, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_stages_of_qwen36, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_stages_are_counted_rightly, "Linux's /proc and /sys");
    return check_summary();
}
