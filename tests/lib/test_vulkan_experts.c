// A GPU whose experts are stored on the CPU: its results, what crosses the bus, and what it keeps.
#include "gpu_models.h"
#include "node/gpu_check.h"

#ifdef INFER_VULKAN
#include "vulkan_shim.h"

enum { MOST_ROWS = 512, N_VOCAB = 64, SESSION = 1 };

#define SMALL "context_length=4096 block_count=2 attention.head_count=2 attention.head_count_kv=1 "
#define EXPERTS "expert_count=8 expert_used_count=3 "

// A synthetic model on one node. It must stay in place.
typedef struct node_model {
    arena arena;
    plan plan;
    bool owned[NETWORK_MAX_BLOCKS];
    logger log;
    double percent_found; // as the device logs it when it is freed
    device *device;
    int position;
    float logits[MOST_ROWS][N_VOCAB];
} node_model;

static void note_share(void *user, infer_log_level level, const char *line) {
    (void)level;
    const char *figure = strstr(line, " had ");
    if (figure) ((node_model *)user)->percent_found = strtod(figure + strlen(" had "), NULL);
}

// With an `n_slots` below 0, it runs on the CPU.
static node_model *open_model(const synthetic_shape *shape, int n_slots) {
    node_model *m = check_alloc(1, sizeof *m);
    infer_error error;
    m->log = (logger){m, note_share};
    const network *net = model_expect(synthetic_new(shape, &m->arena, &error), &error);
    memset(m->owned, true, (size_t)net->n_blocks);
    node_config config = {.cpu = {&m->plan, m->owned, .n_ctx = 4096, .n_batch = MOST_ROWS},
                          .log = &m->log};
    const gpu_options options = {.device = n_slots < 0 ? "cpu" : "vulkan"};
    if (plan_build(&m->plan, net, &m->arena, &error) &&
        cpu_configure(&config.cpu, (cpu_options){0}, &m->log, &error) &&
        node_find_gpu(&config, options, &error)) {
        config.fit =
            (gpu_fit){offload_count_evictions(&config, EVICT_EXPERTS), max_int(n_slots, 0)};
        m->device = node_device_new(&config, &(monitor){0}, &error);
    }
    model_expect(m->device, &error);
    CHECK(m->device->open_session(m->device, SESSION, 4096, &error), "%s", error.message);
    return m;
}

static double close_model(node_model *m) {
    m->device->free(m->device);
    const double percent_found = m->percent_found;
    arena_free(&m->arena);
    free(m);
    return percent_found;
}

static void run_rows(node_model *m, const infer_token *tokens, int n_rows, int n_outputs) {
    float *logits[MOST_ROWS], *hidden[MOST_ROWS] = {0};
    for (int i = 0; i < n_outputs; i++) logits[i] = m->logits[i];
    const step_span span = {SESSION, m->position, n_rows, n_outputs, .checkpoint = -1};
    const step s = {&span, 1, n_rows, n_outputs, tokens, logits, .hidden = hidden};
    infer_error error;
    CHECK(m->device->submit(m->device, &s, (block_range){0, m->plan.net->n_blocks}, &error), "%s",
          error.message);
    m->position += n_rows;
}

static const infer_token *random_tokens(void) {
    static infer_token tokens[4096];
    for (int i = 0; i < COUNT_OF(tokens); i++) tokens[i] = gpu_tokens()[i] % N_VOCAB;
    return tokens;
}

// ---- Results

// The steps stream, share the rows by GEMM, by mat-vec and for one token, and want no outputs. In a
// near tie the devices may choose different experts, which changes a few rows.
static void check_results(const synthetic_shape *shape, int n_slots, double tolerance) {
    static const int steps[][2] = {{1, 1}, {300, 300}, {20, 20}, {3, 3}, {1, 1}, {12, 0}, {40, 1}};
    node_model *on_gpu = open_model(shape, n_slots), *on_cpu = open_model(shape, -1);
    for (int i = 0; i < COUNT_OF(steps); i++) {
        const infer_token *tokens = random_tokens() + on_gpu->position;
        run_rows(on_gpu, tokens, steps[i][0], steps[i][1]);
        run_rows(on_cpu, tokens, steps[i][0], steps[i][1]);
        int n_wrong = 0;
        for (int row = 0; row < steps[i][1]; row++)
            n_wrong += !(model_nmse(on_gpu->logits[row], on_cpu->logits[row], N_VOCAB) < tolerance);
        CHECK(n_wrong <= steps[i][1] / 12, "%s, %d slots, step %d: %d rows are wrong",
              shape->architecture, n_slots, i, n_wrong);
    }
    close_model(on_gpu);
    close_model(on_cpu);
}

// Its blocks replace the residual, and its first layer routes by the token.
static const synthetic_shape hashed_experts = {
    "deepseek4",
    SMALL EXPERTS
    "embedding_length=64 expert_feed_forward_length=64 expert_shared_count=1 swiglu_clamp_exp=1 "
    "hyper_connection.count=4 hyper_connection.sinkhorn_iterations=3 hyper_connection.epsilon=1 "
    "attention.q_lora_rank=32 attention.key_length=64 rope.dimension_count=32 "
    "attention.sliding_window=24 attention.compress_ratios=0,0 attention.output_group_count=1 "
    "attention.compress_rope_freq_base=160000 attention.output_lora_rank=32 hash_layer_count=1",
    "", N_VOCAB, .formats = {{"", FORMAT_F16}}};

// The loop's second pass uses the first's copies of experts, and each result is convolved.
static const synthetic_shape looped_experts = {
    "inkling2_loop",
    SMALL EXPERTS
    "embedding_length=64 expert_feed_forward_length=64 feed_forward_length=64 "
    "attention.sliding_window=24 attention.sliding_window_pattern=2 attn_res.block_size=1 "
    "loop.start=1 loop.end=2 loop.count=2 loop.gate_rank=32 activation.situ_beta=1 "
    "activation.situ_linear_beta=2 attention.qk_clip=3 attention.relative_clip=4 "
    "attention.relative_length=16 attention.relative_extent=100 attention.log_scale_floor=100 "
    "attention.log_scale_alpha=1",
    "", N_VOCAB, .formats = {{"", FORMAT_F16}}};

// Single rows of the first differ by up to 4e-5 through rounding, wherever its experts are.
static void test_results_with_streams(void) {
    for (int n_slots = 0; n_slots <= 3; n_slots += 3) {
        check_results(&hashed_experts, n_slots, 1e-4);
        check_results(&looped_experts, n_slots, GPU_TOLERANCE);
    }
}

static void test_results(void) {
    static const struct {
        synthetic_shape shape;
        double tolerance;
    } cases[] = {
        {{"gpt-oss", // biases, and sizes that need padding
          SMALL EXPERTS "embedding_length=72 expert_feed_forward_length=64 attention.key_length=32 "
                        "attention.value_length=32 attention.sliding_window=100",
          " ffn_gate_inp.bias ffn_gate_exps.bias ffn_up_exps.bias ffn_down_exps.bias ", N_VOCAB,
          .formats = {{"", FORMAT_F16}}},
         GPU_TOLERANCE},
        {{"qwen35moe", // a shared expert, and quantized ones
          SMALL EXPERTS
          "embedding_length=256 expert_feed_forward_length=256 feed_forward_length=256 "
          "full_attention_interval=1",
          " ffn_down_shexp.weight ffn_gate_inp_shexp.weight ", N_VOCAB,
          .formats = {{"gate_exps", FORMAT_Q4_K},
                      {"up_exps", FORMAT_MXFP4},
                      {"down_exps", FORMAT_Q6_K},
                      {"", FORMAT_F16}}},
         1e-3},
        {{"qwen3moe", // blocks of 64, and scales, of which the gate and the up matrix share theirs
          SMALL EXPERTS "embedding_length=128 expert_feed_forward_length=320",
          " ffn_gate_up_exps.weight ffn_gate_up_exps.scale ffn_down_exps.scale ", N_VOCAB,
          .formats = {{"up_exps", FORMAT_NVFP4}, {"down_exps", FORMAT_Q2_0}, {"", FORMAT_F16}}},
         1e-3},
        {{"gemma4", // a norm of the experts' sum
          SMALL EXPERTS "embedding_length=64 expert_feed_forward_length=32 feed_forward_length=64 "
                        "attention.sliding_window=24 attention.sliding_window_pattern=2 "
                        "attention.key_length_swa=32 attention.value_length_swa=32",
          " pre_ffw_norm_2.weight ffn_gate_inp.scale ffn_down_exps.scale ffn_gate_up_exps.weight ",
          N_VOCAB, .formats = {{"", FORMAT_F16}}},
         1e-4}, // its scores are not scaled down, so the softmax amplifies the rounding of keys
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        check_results(&cases[i].shape, 3, cases[i].tolerance);
        if (check_full()) check_results(&cases[i].shape, 0, cases[i].tolerance);
    }
}

// ---- Traffic

static const synthetic_shape many_experts = {
    "qwen3moe",
    "context_length=4096 block_count=1 embedding_length=64 attention.head_count=2 "
    "expert_count=32 expert_used_count=4 expert_feed_forward_length=512",
    "", N_VOCAB, .formats = {{"_exps", FORMAT_Q4_0}, {"", FORMAT_F16}}};

// A second batch sends only what the slots lack. What else is copied is measured with every expert
// in a slot. Each chunk also brings its slabs.
static void test_each_expert_crosses_once(void) {
    static const int n_slots[] = {32, 8};
    const double expert_bytes = 3.0 * 512 * (double)format_bytes(format_find(FORMAT_Q4_0), 64);
    double copied[2][2];
    for (int i = 0; i < 2; i++) {
        node_model *m = open_model(&many_experts, n_slots[i]);
        for (int batch = 0; batch < 2; batch++) {
            shim.n_copied = 0;
            run_rows(m, random_tokens(), MOST_ROWS - batch, MOST_ROWS - batch);
            copied[i][batch] = (double)shim.n_copied;
        }
        close_model(m);
    }
    for (int batch = 0; batch < 2; batch++) {
        const double n_sent = (copied[1][batch] - copied[0][1]) / expert_bytes;
        const int n_expected = batch == 0 ? 32 : 24;
        CHECK(n_sent > n_expected - 2 && n_sent < n_expected + 3, "batch %d sent %.1f experts",
              batch, n_sent);
    }
}

// With streams, a row of the residual is several times as wide as the experts' input. Two such rows
// are copied anyway: the embedding from the CPU, and the hidden state beside the logits.
static void test_only_the_input_comes_back(void) {
    node_model *m = open_model(&hashed_experts, 8);
    run_rows(m, random_tokens(), 300, 300);
    shim.n_copied = 0;
    run_rows(m, random_tokens(), 300, 300);
    const size_t residual_bytes = (size_t)m->plan.carried * sizeof(float);
    const double for_experts =
        (double)shim.n_copied / 300 - 2 * (double)residual_bytes - N_VOCAB * sizeof(float);
    CHECK(for_experts < (double)residual_bytes, "%.0f bytes of each row", for_experts);
    close_model(m);
}

// A run of one token chooses the same experts again and again. A quarter of the experts have slots.
static void test_slots_follow_the_routing(void) {
    node_model *m = open_model(&many_experts, 8);
    infer_token tokens[16];
    for (int i = 0; i < 160; i++) {
        for (int k = 0; k < COUNT_OF(tokens); k++) tokens[k] = 1 + i / 40;
        if (i % 40 == 0) m->position = 0;
        run_rows(m, tokens, COUNT_OF(tokens), COUNT_OF(tokens));
    }
    const double percent_found = close_model(m);
    CHECK(percent_found > 75, "%.1f%% were on the GPU", percent_found);
}

int main(void) {
    if (!gpu_is_here("stored experts")) return check_summary();
    RUN(test_results);
    RUN(test_each_expert_crosses_once);
    if (check_full()) RUN(test_results_with_streams);
    if (check_full()) RUN(test_only_the_input_comes_back);
    RUN(test_slots_follow_the_routing);
    return check_summary();
}

#else

int main(void) {
    gpu_is_here("stored experts");
    return check_summary();
}

#endif
