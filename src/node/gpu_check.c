// gpu_check.c: see gpu_check.h. Each block starts from the same random rows on both devices, so
// an error is carried through a few ops at most.
#include "node/gpu_check.h"

#include "base/hash.h"

enum { GPU_CHECK_ROWS = 208, GPU_CHECK_CONTEXT = 256, GPU_CHECK_MOST_SCALAR = 256 };

// The normalised mean square error that is allowed. The CPU multiplies quantized weights by int8
// inputs, and a GEMM on the GPU by f16 inputs. The CPU also rounds the inputs of BF16 weights to
// BF16, which costs 3e-6 each time; a block does it twice, and its softmax or gate amplifies that.
#define GPU_CHECK_FLOAT_ERROR 2e-5
#define GPU_CHECK_BF16_ERROR 1e-4
#define GPU_CHECK_QUANTIZED_ERROR 1e-3

typedef struct gpu_check {
    plan plan;
    device *devices[2]; // the CPU, then the GPU
    float *inputs, *results[2];
    bool is_tie[GPU_CHECK_ROWS]; // rows for which the devices broke a near tie differently
    uint64_t seed;
    const char *name;
    const format *format;
    infer_check_hook *report;
    void *user;
} gpu_check;

#define GPU_CHECK_SMALL                                                                            \
    "context_length=256 attention.head_count_kv=2 embedding_length=256 feed_forward_length=512 "
#define GPU_CHECK_EXPERTS "expert_count=8 expert_used_count=3 expert_feed_forward_length=256 "
#define GPU_CHECK_SINKHORN                                                                         \
    "context_length=256 embedding_length=256 feed_forward_length=512 expert_shared_count=1 "       \
    "hyper_connection.count=4 hyper_connection.sinkhorn_iterations=3 hyper_connection.epsilon=1 "  \
    "swiglu_clamp_exp=1 attention.q_lora_rank=64 attention.indexer.head_count=8 "                  \
    "attention.indexer.key_length=64 "
#define GPU_CHECK_FORMAT(name, ...) FORMAT_##name,

synthetic_shape gpu_check_format_case(format_id id, bool is_routed) {
    return (synthetic_shape){
        .architecture = is_routed ? "qwen3moe" : "qwen3",
        .keys = is_routed ? GPU_CHECK_SMALL GPU_CHECK_EXPERTS "block_count=1 attention.head_count=4"
                          : GPU_CHECK_SMALL "block_count=1 attention.head_count=4",
        .optional = "",
        .n_vocab = 300,
        .formats = {{"", id}},
    };
}

bool gpu_check_case(int index, synthetic_shape *shape) {
    static const format_id formats[] = {ALL_FORMATS(GPU_CHECK_FORMAT)};
    static const synthetic_shape shapes[] = {
        {"qwen35moe",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=2 full_attention_interval=2 attention.head_count=16 attention.key_length=256 "
         "attention.value_length=256 rope.dimension_count=64 ssm.time_step_rank=4 "
         "ssm.group_count=2 "
         "ssm.state_size=128",
         " ffn_down_shexp.weight ffn_gate_inp_shexp.weight output.weight ", 300,
         .formats = {{"ssm_alpha", FORMAT_F32},
                     {"gate_exps", FORMAT_Q4_K},
                     {"down_exps", FORMAT_Q5_K},
                     {"up_shexp", FORMAT_BF16},
                     {"output", FORMAT_Q6_K},
                     {"", FORMAT_Q8_0}}},
        {"llama",
         "context_length=256 block_count=1 embedding_length=90 feed_forward_length=70 "
         "attention.head_count=3 attention.head_count_kv=1",
         " attn_q.bias attn_v.bias attn_output.bias ffn_up.bias ffn_down.bias ", 77,
         .formats = {{"", FORMAT_F32}}},
        {"minimax-m2",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=1 attention.head_count=6 attention.key_length=128 "
         "attention.value_length=128 rope.dimension_count=64",
         " attn_q_norm.weight exp_probs_b.bias ", 300, .formats = {{"", FORMAT_Q8_0}},
         .norm_size = 768, .cache_types = {"q8_0", "q8_0"}},
        {"glm-dsa",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=2 leading_dense_block_count=1 expert_shared_count=1 "
         "expert_weights_norm=1 attention.head_count=4 attention.key_length_mla=96 "
         "attention.value_length_mla=64 "
         "attention.q_lora_rank=64 attention.kv_lora_rank=320 rope.dimension_count=32 "
         "attention.indexer.top_k=70 "
         "attention.indexer.head_count=8 attention.indexer.key_length=64",
         " attn_k_b.weight ffn_down_shexp.weight exp_probs_b.bias ", 300,
         .formats = {{"", FORMAT_F16}}},
        {"gemma4",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=2 attention.head_count=4 attention.sliding_window=24 "
         "attention.sliding_window_pattern=2 attention.key_length_swa=32 "
         "attention.value_length_swa=32 final_logit_softcapping=2",
         " pre_ffw_norm_2.weight ffn_gate_inp.scale ffn_down_exps.scale layer_output_scale.weight "
         "ffn_gate_up_exps.weight ",
         300, .formats = {{"", FORMAT_Q8_0}}},
        {"gpt-oss",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=1 attention.head_count=4 attention.sliding_window=100",
         " attn_sinks.weight ffn_gate_inp.bias ffn_gate_exps.bias ffn_up_exps.bias "
         "ffn_down_exps.bias ",
         300, .formats = {{"", FORMAT_F16}}, .cache_types = {"q8_0", "q4_0"}},
        {"qwen3", // a few long rows
         "context_length=256 block_count=2 embedding_length=20 feed_forward_length=8448 "
         "attention.head_count=1",
         "", 77, .formats = {{"blk.0", FORMAT_F32}, {"", FORMAT_Q8_0}}},
        {"lfm3",
         "context_length=256 block_count=2 embedding_length=256 feed_forward_length=256 "
         "attention.head_count=4 attention.head_count_kv=0,2 attention.sliding_window=24 "
         "shortconv.l_cache=7",
         " post_ffw_norm.weight ", 300, .formats = {{"", FORMAT_F16}}},
        {"gemma4",
         GPU_CHECK_SMALL "block_count=2 attention.head_count=4 attention.sliding_window=24 "
                         "attention.shared_kv_layers=1 embedding_length_per_layer_input=64",
         "", 300, .formats = {{"", FORMAT_F16}}},
        {"qwen4exp",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=2 full_attention_interval=2 attention.head_count=6 attention.key_length=64 "
         "attention.value_length=64 rope.dimension_count=32 ssm.time_step_rank=2 ssm.group_count=1 "
         "ssm.state_size=64 hyper_connection.count=4 hyper_connection.low_rank=32 "
         "attention.compress_ratios=4 attention.indexer.top_k=72 attention.indexer.head_count=8 "
         "attention.indexer.key_length=64 embedding_length_per_layer_input=32 ple.layers=1 "
         "ple.ngram_size=3 ple.heads_per_ngram=1 ple.eos_token_id=0 ple.layer_multipliers=3,5,7 "
         "ple.head_offsets=0,11 ple.head_vocab_sizes=11,13",
         "", 300, .formats = {{"", FORMAT_F16}}},
        {"deepseek4",
         GPU_CHECK_EXPERTS GPU_CHECK_SINKHORN
         "block_count=2 attention.head_count=8 attention.key_length=128 rope.dimension_count=32 "
         "attention.head_count_kv=1 attention.sliding_window=24 attention.compress_ratios=4,16 "
         "attention.compress_rope_freq_base=160000 attention.output_group_count=2 "
         "attention.output_lora_rank=32 attention.indexer.top_k=20 hash_layer_count=1",
         "", 300, .formats = {{"", FORMAT_F16}}},
        {"glm5-next",
         GPU_CHECK_EXPERTS GPU_CHECK_SINKHORN
         "block_count=2 leading_dense_block_count=1 attention.head_count=2 kda.head_dim=128 "
         "attention.head_count_kv=0,1 kda.gate_lower_bound=-1 attention.key_length_mla=64 "
         "attention.value_length_mla=64 attention.kv_lora_rank=128 attention.indexer.top_k=72 "
         "attention.indexer.kpool=4",
         " attn_k_b.weight ", 300, .formats = {{"", FORMAT_F16}}},
        {"inkling2_loop",
         GPU_CHECK_SMALL GPU_CHECK_EXPERTS
         "block_count=2 attention.head_count=4 attention.sliding_window=24 "
         "attention.sliding_window_pattern=2 attn_res.block_size=1 loop.start=1 loop.end=2 "
         "loop.count=2 loop.gate_rank=32 activation.situ_beta=1 activation.situ_linear_beta=2 "
         "attention.qk_clip=3 attention.relative_clip=4 attention.relative_length=16 "
         "attention.relative_extent=100 attention.log_scale_floor=100 attention.log_scale_alpha=1",
         "", 300, .formats = {{"", FORMAT_F16}}},
    };
    if (index < COUNT_OF(shapes)) {
        *shape = shapes[index];
        return true;
    }
    index -= COUNT_OF(shapes);
    if (index >= COUNT_OF(formats)) return false;
    *shape = gpu_check_format_case(formats[index], true);
    return true;
}

// In a near tie, the devices may rightly choose different experts or indexed positions for a row. A
// few such rows of a large step are excused, and are not compared in the rest of the block.
static void gpu_check_find_ties(gpu_check *c, const op *o, int n_rows, size_t stride) {
    int n_excused = 0;
    if (o->kind == OP_INDEX) n_excused = n_rows / 4;
    if (o->kind == OP_FFN_UP && o->feed_forward->n_used) n_excused = n_rows / 12;
    for (size_t row = 0; row < (size_t)n_rows && n_excused > 0; row++) {
        double error = 0, energy = 0;
        for (size_t i = 0; i < (size_t)o->out[0].width; i++) {
            size_t at = row * stride + (size_t)o->out[0].first + i;
            error += pow(c->results[1][at] - c->results[0][at], 2);
            energy += pow(c->results[0][at], 2);
        }
        c->is_tie[row] = error > (o->kind == OP_INDEX ? 0 : 0.01 * energy);
        if (c->is_tie[row]) n_excused--;
    }
}

// Reports an op's error. For an op that adds to the residual, the error is relative to what it
// adds.
static void gpu_check_judge(const gpu_check *c, const op *o, int n_rows, size_t stride) {
    bool adds = o->adds && o->out[0].buffer == BUFFER_RESIDUAL && !o->factor;

    double worst = 0;
    for (const slice *s = o->out; s < o->out + OP_MAX_SLICES && s->width; s++) {
        if (s->buffer != o->out[0].buffer) continue; // the ops that read it are its check
        double error = 0, energy = 1e-30;
        bool is_padded = o->kind == OP_FFN_UP && !o->feed_forward->n_used;
        int n = is_padded ? o->feed_forward->dense.up->n_out : s->width;
        for (size_t row = 0; row < (size_t)n_rows; row++) {
            for (size_t i = 0; i < (size_t)n && !c->is_tie[row]; i++) {
                size_t at = row * stride + (size_t)s->first + i;
                error += pow(c->results[1][at] - c->results[0][at], 2);
                float before = adds ? c->inputs[row * (size_t)c->plan.carried + i] : 0;
                energy += pow(c->results[0][at] - before, 2);
            }
        }
        double nmse = error / energy;
        if (isnan(nmse) || nmse > worst) worst = nmse; // a NaN stays
    }
    char name[128];
    snprintf(name, sizeof name, "%s %s: %s: %s, %d row%s", c->name, c->format->name,
             block_name(o->block), op_name(o), n_rows, n_rows == 1 ? "" : "s");
    bool is_quantized = c->format->code_bits || c->plan.net->key_format->code_bits ||
                        c->plan.net->value_format->code_bits;
    double tolerance = c->format->id == FORMAT_BF16 ? GPU_CHECK_BF16_ERROR : GPU_CHECK_FLOAT_ERROR;
    if (is_quantized) tolerance = GPU_CHECK_QUANTIZED_ERROR;
    c->report(c->user, name, worst, tolerance);
}

static bool gpu_check_op(gpu_check *c, const step *s, const op *o, infer_error *err) {
    int n_rows = o->outputs_only || o->kind == OP_KEEP_OUTPUTS ? s->n_outputs : s->n_rows;
    for (int i = 0; i < 2; i++)
        if (!c->devices[i]->trace(c->devices[i], s, (int)(o - c->plan.ops), c->results[i], err))
            return false;
    // A GPU convolves within OP_DELTA_RULE, and never runs OP_NGRAMS. Later steps check a history.
    if (o->kind == OP_CONVOLVE || o->kind == OP_NGRAMS || o->kind == OP_REMEMBER) return true;
    size_t stride = (size_t)c->plan.widths[o->out[0].buffer];
    gpu_check_find_ties(c, o, n_rows, stride);
    gpu_check_judge(c, o, n_rows, stride);
    return true;
}

// The LM head writes to the step's destinations, so it is submitted instead of traced. Each row of
// the results holds the logits and then the hidden state.
static bool gpu_check_lm_head(gpu_check *c, step s, infer_error *err) {
    const network *net = c->plan.net;
    size_t stride = (size_t)net->n_vocab + (size_t)net->n_embd;
    float *logits[GPU_CHECK_ROWS], *hidden[GPU_CHECK_ROWS];
    s.logits = logits;
    s.hidden = hidden;
    for (int i = 0; i < 2; i++) {
        for (size_t row = 0; row < (size_t)s.n_outputs; row++) {
            logits[row] = c->results[i] + row * stride;
            hidden[row] = logits[row] + net->n_vocab;
        }
        if (!c->devices[i]->submit(c->devices[i], &s,
                                   (block_range){net->n_blocks - 1, net->n_blocks}, err))
            return false;
    }
    op both = c->plan.ops[c->plan.n_ops - 1];
    both.out[1] = (slice){BUFFER_LOGITS, net->n_vocab, net->n_embd};
    gpu_check_judge(c, &both, s.n_outputs, stride);
    return true;
}

static uint64_t gpu_check_random(gpu_check *c) {
    c->seed = hash_checksum(2, &c->seed, sizeof c->seed);
    return c->seed;
}

// Checks each op of a block. Once the output rows have been selected, they become the inputs.
static bool gpu_check_block(gpu_check *c, const step *s, int block, infer_error *err) {
    const plan *p = &c->plan;
    for (int i = p->first_op[block]; i < p->first_op[block + 1]; i++) {
        if (!gpu_check_op(c, s, &p->ops[i], err)) return false;
        if (p->ops[i].kind != OP_KEEP_OUTPUTS) continue;
        for (size_t row = 0; row < (size_t)s->n_outputs; row++)
            memcpy(c->inputs + row * (size_t)p->carried,
                   c->results[0] + row * (size_t)p->widths[BUFFER_RESIDUAL],
                   (size_t)p->ops[i].out[0].width * sizeof(float));
    }
    return true;
}

static bool gpu_check_is_within(slice s, int column) {
    return column >= s.first && column < s.first + s.width;
}

static bool gpu_check_step(gpu_check *c, const step_span *spans, infer_error *err) {
    const plan *p = &c->plan;
    infer_token tokens[GPU_CHECK_ROWS];
    step s = {
        .spans = spans,
        .n_spans = spans[1].n_rows ? 2 : 1,
        .n_rows = spans[0].n_rows + spans[1].n_rows,
        .n_outputs = spans[0].n_outputs + spans[1].n_outputs,
        .tokens = tokens,
        .residual = c->inputs,
    };
    if (!gpu_compile_step(c->devices[1], &s, err)) return false;
    for (int i = 0; i < s.n_rows; i++)
        tokens[i] = (infer_token)(gpu_check_random(c) % (uint64_t)p->net->n_vocab);
    for (int block = 0; block < p->net->n_blocks; block++) {
        for (int i = 0; i < s.n_rows * p->carried; i++) {
            float random = (float)(gpu_check_random(c) >> 40) * 0x1p-24F;
            const bool is_index = gpu_check_is_within(p->selection, i % p->carried) ||
                                  gpu_check_is_within(p->token, i % p->carried);
            c->inputs[i] = is_index ? floorf(GPU_CHECK_CONTEXT * random) : 2 * random - 1;
        }
        memset(c->is_tie, 0, sizeof c->is_tie);
        bool is_lm_head = block == p->net->n_blocks - 1;
        if (!is_lm_head && !gpu_check_block(c, &s, block, err)) return false;
    }
    return gpu_check_lm_head(c, s, err);
}

// The steps are: prefill of two sessions, one decode, a few rows from the checkpoint, a short
// prefill that ends in a draft, and a decode after part of that draft is accepted. A span begins
// with its session, position, n_rows and n_outputs.
static bool gpu_check_steps(gpu_check *c, bool is_brief, infer_error *err) {
    static const step_span steps[][2] = {
        {{1, 0, 150, 150, .checkpoint = 141}, {2, 0, GPU_CHECK_ROWS - 150, 50, .checkpoint = -1}},
        {{1, 150, 1, 1, .checkpoint = -1}},
        {{1, 141, 4, 2, .checkpoint = 2, .restore = 1},
         {2, GPU_CHECK_ROWS - 150, 1, 1, .checkpoint = -1}},
        {{1, 143, 19, 12, .checkpoint = -1, .restore = 1, .n_tentative = 11}},
        {{1, 160, 1, 1, .checkpoint = -1, .n_replayed = 9}},
    };
    for (int i = 0; i < 2; i++)
        for (int session = 1; session <= 2; session++)
            if (!c->devices[i]->open_session(c->devices[i], session, GPU_CHECK_CONTEXT, err))
                return false;
    for (int i = 0; i < (is_brief ? 2 : COUNT_OF(steps)); i++)
        if (!gpu_check_step(c, steps[i], err)) return false;
    return true;
}

static bool gpu_check_start(gpu_check *c, const gpu_adapter *adapter, network *net, arena *a,
                            infer_error *err) {
    net->draft_inputs.n_tentative = INFER_MAX_DRAFT;
    offload_marks *all = arena_alloc(a, 1, sizeof *all, err);
    if (!all || !plan_build(&c->plan, net, a, err)) return false;
    memset(all->on_gpu, true, (size_t)net->n_blocks);
    size_t row = sizeof(float) * (size_t)net->n_vocab;
    for (int i = 0; i < N_BUFFERS; i++) row += sizeof(float) * (size_t)c->plan.widths[i];
    node_config config = {
        .cpu = {.plan = &c->plan,
                .blocks = all->on_gpu,
                .n_ctx = GPU_CHECK_CONTEXT,
                .n_batch = GPU_CHECK_ROWS},
        .adapter = *adapter,
        .is_brief = true,
    };

    // All tiers give the same bits, and the scalar one would take minutes over a model of real
    // width.
    const cpu_options reference = {.isa = net->n_embd > GPU_CHECK_MOST_SCALAR ? NULL : "scalar"};
    if (!cpu_configure(&config.cpu, reference, &(logger){0}, err)) return false;
    gpu_config theirs = offload_gpu_config(&config, all);
    c->inputs = arena_reserve(a, GPU_CHECK_ROWS, row, err);
    if (!c->inputs) return false;
    for (int i = 0; i < 2; i++) {
        c->results[i] = arena_reserve(a, GPU_CHECK_ROWS, row, err);
        if (!c->results[i]) return false;
    }
    c->devices[0] = cpu_new(&config.cpu, &(monitor){0}, err);
    if (!c->devices[0]) return false;
    c->devices[1] = gpu_new(&theirs, &(monitor){0}, err);
    return c->devices[1] != NULL;
}

bool gpu_check_run(const gpu_adapter *adapter, const synthetic_shape *shape,
                   infer_check_hook *report, void *user, infer_error *err) {
    int last = 0;
    while (*shape->formats[last].part) last++;
    arena a = {0};
    gpu_check c = {.name = shape->architecture,
                   .format = format_find(shape->formats[last].id),
                   .report = report,
                   .user = user};
    network *net = synthetic_new(shape, &a, err);
    const bool is_brief = strcmp(shape->architecture, "qwen3moe") == 0 ||
                          strcmp(shape->architecture, "qwen3") == 0; // these cases test formats
    bool ok =
        net && gpu_check_start(&c, adapter, net, &a, err) && gpu_check_steps(&c, is_brief, err);
    for (int i = 0; i < 2; i++)
        if (c.devices[i]) c.devices[i]->free(c.devices[i]);
    arena_free(&a);
    return ok;
}

bool infer_gpu_describe(const char *name, infer_gpu_info *info, infer_error *error) {
    gpu_adapter a;
    if (!argument_is_given(info, "info", error) || !gpu_find(&a, name, &(logger){0}, error))
        return false;
    *info = (infer_gpu_info){.available_bytes = a.free_bytes,
                             .is_unified = a.own < a.free_bytes,
                             .has_matrix = a.has_matrix};
    memcpy(info->driver, a.driver, sizeof a.driver);
    memcpy(info->name, a.name, sizeof a.name);
    memcpy(info->description, a.description, sizeof a.description);
    return true;
}

// A run of all the cases.
typedef struct gpu_check_all {
    gpu_adapter adapter;
    infer_check_hook *report;
    void *user;
    infer_error *err;
    bool ok;
} gpu_check_all;

static void gpu_check_each_case(void *context) {
    gpu_check_all *all = context;
    synthetic_shape shape;
    for (int i = 0; all->ok && gpu_check_case(i, &shape); i++)
        all->ok = gpu_check_run(&all->adapter, &shape, all->report, all->user, all->err);
}

bool infer_gpu_check(const char *name, infer_check_hook *report, void *user, infer_error *error) {
    if (!WITH_GPU) return FAIL_LEFT_OUT(error, "GPU");
    gpu_adapter adapter;
    if (!gpu_find(&adapter, name ? name : "vulkan", &(logger){0}, error)) return false;
    if (!report) return FAIL(error, INFER_ERROR_ARGUMENT, "the hook is NULL");
    if (adapter.free_bytes == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "a check compares a GPU with the CPU, so the device cannot be cpu");
    gpu_check_all all = {adapter, report, user, error, true};
    gpu_with_driver(gpu_check_each_case, &all);
    return all.ok;
}

#undef GPU_CHECK_FLOAT_ERROR
#undef GPU_CHECK_BF16_ERROR
#undef GPU_CHECK_QUANTIZED_ERROR
#undef GPU_CHECK_SMALL
#undef GPU_CHECK_EXPERTS
#undef GPU_CHECK_SINKHORN
#undef GPU_CHECK_FORMAT
