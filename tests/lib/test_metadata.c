// What a model's keys mean: the spellings that published files use, and what is refused by name.
#include "node/synthetic_model.h"
#include "variants.h"

enum { TOKENS = 560 }; // past the windows and the indexers' choices

#define NO_GROUPS ".expert_group_count= .expert_group_used_count= " // as in old conversions

static float *edited_logits(const char *name, const char *edits, infer_error *error) {
    infer_bytes bytes = variant_of(name, edits);
    float *logits = variant_logits(bytes, (infer_model_options){0}, TOKENS, error);
    free((void *)bytes.data);
    return logits;
}

static void test_spellings(void) {
    static const struct {
        const char *model, *edits[2];
        bool same;
    } cases[] = {
        // GLM 5.2 is known by its context, and the key outranks that.
        {"glm-dsa-shared", {"", ".attention.indexer.types= .context_length=1048576"}, true},
        {"glm-dsa", {"", ".attention.indexer.types=[11] .context_length=1048576"}, true},
        {"glm-dsa", {"", ".attention.indexer.types=[10]"}, false}, // its tensors go unused
        {"glm-dsa", {"", ".expert_gating_func=2"}, true},
        {"deepseek2", {"", ".expert_gating_func="}, true},
        {"deepseek2", {"", ".expert_group_used_count=0"}, true},
        {"deepseek2", {"", NO_GROUPS}, true},
        {"deepseek2", {"", ".rope.scaling.yarn_log_multiplier=0.0"}, false},
        {"minimax-m2", {"", ".expert_gating_func="}, true},
        {"gpt-oss", {"", ".attention.sliding_window_pattern=[10]"}, true},
        {"gpt-oss", {"", ".attention.sliding_window_pattern=[01]"}, false},
        {"gpt-oss", {"", ".rope.scaling.yarn_log_multiplier=0.1"}, true}, // only for latent heads
        {"gemma4-dense", {"", ".attention.sliding_window_pattern=3"}, true},
        {"gemma4-dense", {"", ".expert_count=0 .expert_used_count=0"}, true},
        {"gemma4-dense",
         {".attention.sliding_window=1024", ".attention.sliding_window=16777216"},
         true},
        {"gemma4-dense", {"", ".attention.sliding_window=1"}, false},
        {"glm-dsa", {".attention.indexer.top_k=560", ".attention.indexer.top_k=4000"}, true},
        {"glm-dsa", {"", ".attention.indexer.top_k=1"}, false},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_error error = {0};
        float *a = edited_logits(cases[i].model, cases[i].edits[0], &error);
        float *b = edited_logits(cases[i].model, cases[i].edits[1], &error);
        size_t size = variant_logit_count(TOKENS) * sizeof(float);
        CHECK(a && b && (memcmp(a, b, size) == 0) == cases[i].same, "%s with %s: %s",
              cases[i].model, cases[i].edits[1], error.message);
        free(a);
        free(b);
    }
}

typedef struct refusal {
    const char *model, *edits, *message;
} refusal;

static void check_refusals(const refusal *cases, int n, infer_status code) {
    for (const refusal *c = cases; c < cases + n; c++) {
        infer_error error = {0};
        float *logits = edited_logits(c->model, c->edits, &error);
        CHECK(!logits && error.code == code && strstr(error.message, c->message), "%s with %s: %s",
              c->model, c->edits, error.message);
        free(logits);
    }
}

static void test_unsupported_models(void) {
    static const refusal cases[] = {
        {"llama", "general.architecture=mamba", "'mamba' is not one of llama, "},
        {"llama", "general.architecture=mamba", "minimax-m2, deepseek2, glm-dsa, gemma4, gpt-oss"},
        {"gemma4-e2b", ".embedding_length_per_layer_input=48", "inputs of 48 are not a multiple"},
        {"gemma4-e2b", ".embedding_length_per_layer_input=0", "has no place in a gemma4 model"},
        {"lfm2", ".attention.causal=0", "bidirectional convolutions"},
        {"deepseek2", ".expert_group_count=5 .expert_group_used_count=2", "groups of experts"},
        {"deepseek2", ".expert_group_count= .expert_group_used_count=4", "groups of experts"},
        {"deepseek2", NO_GROUPS ".expert_count=256", "DeepSeek V3"},
        {"deepseek2", NO_GROUPS "tokenizer.ggml.pre=deepseek-v3", "DeepSeek V3"},
        {"deepseek2", ".expert_weights_norm=", "DeepSeek V2"},
        {"deepseek2", ".attention.temperature_scale=0.1", "Mistral Large 3"},
        {"deepseek2", ".expert_gating_func=1", "exp_probs_b.bias has no place"},
        {"deepseek2", ".attention.key_length_mla=48", "not multiples of 32"},
        {"deepseek2", ".rope.dimension_count=64", "latent heads of 0"},
        {"glm-dsa", ".attention.indexer.top_k=[89]", "different numbers of positions"},
        {"gpt-oss", ".rope.scaling.type=longrope", "'longrope' is not one of"},
        {"qwen4exp", ".embedding_length=48", "streams of 48 are not a multiple of 32"},
        {"qwen4exp", ".attention.compress_ratios=1", "not in runs of 1"},
        {"qwen4exp", ".attention.compress_ratios=3 .attention.indexer.top_k=33", "runs of 3"},
        {"qwen4exp", ".attention.indexer.key_length=16", "pooled keys need heads"},
        {"qwen4exp", ".ple.layers=", "has no place"},
        {"deepseek4", ".attention.compress_ratios={0,4,96,4}", "not in runs of 96"},
        {"deepseek4", ".attention.output_group_count=3", "4 heads of 64 in 3 groups"},
        {"deepseek4", ".expert_gating_func=1", "hash routing with a softmax"},
        {"deepseek4", ".swiglu_clamp_shexp=7.0", "clamped differently"},
        {"glm5-next", ".kda.head_dim=48", "heads of 48 are not a multiple of 32"},
        {"inkling2_loop", ".attention.relative_length=6", "a relative bias of 6 values"},
        {"inkling2_loop", ".attention.sliding_window=16777216", "for 16777216 distances"},
        {"inkling2_loop", ".block_count=40", "21 streams; the most is 16"},
    };
    check_refusals(cases, COUNT_OF(cases), INFER_ERROR_UNSUPPORTED);
}

static void test_impossible_keys(void) {
    static const refusal cases[] = {
        {"deepseek2", ".attention.kv_lora_rank=0", "kv_lora_rank is 0"},
        {"deepseek2", ".attention.kv_lora_rank=1024", "kv_lora_rank is 1024"},
        {"deepseek2", ".attention.q_lora_rank=4294967295", "q_lora_rank is 4294967295"},
        {"deepseek2", ".attention.q_lora_rank=0", "attn_q.weight is missing"},
        {"deepseek2", ".attention.value_length_mla=", "value_length_mla is missing"},
        {"deepseek2", ".attention.head_count_kv=3", "head_count_kv is 3"},
        {"deepseek2", ".attention.key_length=0", "key_length is 0"},
        {"deepseek2", ".leading_dense_block_count=0", "ffn_gate_inp.weight is missing"},
        {"deepseek2", ".expert_shared_count=64", "ffn_gate_shexp.weight is [32, 32, 1, 1]"},
        // These pass the check for groups, and fail only because the fixture has 5 experts.
        {"deepseek2", NO_GROUPS ".expert_count=256 tokenizer.ggml.pre=kimi-k2",
         "gate_inp.weight is"},
        {"deepseek2", NO_GROUPS ".expert_count=384", "gate_inp.weight is"},
        {"glm-dsa", NO_GROUPS ".expert_count=256", "gate_inp.weight is"},
        {"deepseek2-legacy", ".attention.value_length=32", "attn_kv_b.weight is [32, 192, 1, 1]"},
        {"glm-dsa", ".attention.indexer.top_k=0", "top_k is 0"},
        {"glm-dsa", ".attention.indexer.top_k=65537", "top_k is 65537"},
        {"glm-dsa", ".attention.indexer.head_count=65", "head_count is 65"},
        {"glm-dsa", ".attention.indexer.key_length=16", "key_length is 16"},
        {"glm-dsa", ".attention.indexer.types=[1]", "one for each layer"},
        {"glm-dsa", ".attention.indexer.types=[01]", "the first layer no indexer"},
        {"glm-dsa-shared", ".attention.indexer.types=", "blk.3.indexer.attn_q_b.weight is missing"},
        {"gemma4-dense", ".attention.sliding_window=0", "sliding_window is 0"},
        {"gemma4-dense", ".attention.sliding_window=4294967295", "sliding_window is 4294967295"},
        {"gemma4-dense", ".attention.sliding_window_pattern=[11]", "one for each layer"},
        {"gemma4-dense", ".attention.sliding_window_pattern=[101]", "blk.1.attn_q.weight is ["},
        {"gemma4-dense", ".attention.head_count_kv=[220]", "head_count_kv is 0"},
        {"gemma4-dense", ".rope.dimension_count_swa=64", "dimension_count_swa is 64"},
        {"gemma4-dense", ".final_logit_softcapping=-1.0", "softcapping is -1"},
        {"gpt-oss", ".attention.sliding_window=", "sliding_window is missing"},
        {"gpt-oss", ".rope.scaling.type= .rope.scaling.factor=", "rope.scaling.type is missing"},
        {"qwen3", "tokenizer.ggml.suppress_tokens=all", "suppress_tokens must be a list"},
        {"minimax-m2", ".expert_gating_func=5", "expert_gating_func is 5"},
        {"qwen4exp", ".hyper_connection.count=2", "count is 2"},
        {"qwen4exp", ".attention.indexer.top_k=30", "not whole runs of 4"},
        {"qwen4exp", ".ple.layers=4", "names layer 4, of 4"},
        {"qwen4exp", ".ple.layers=[02]", "ple.layers must be 1 integer"},
        {"qwen4exp", ".ple.ngram_size=2", "layer_multipliers must be 2 integers"},
        {"qwen4exp", ".ple.eos_token_id=301", "eos_token_id is 301"},
        {"qwen4exp", ".ple.head_vocab_sizes={53,0,61,67}", "head 1 cannot have 0 rows"},
        {"qwen4exp", ".ple.head_offsets={0,53,-1,173}", "from row -1"},
        {"qwen4exp", ".ple.head_offsets={0,53,112,2147483500}", "head 3 cannot have"},
        {"qwen4exp", ".ple.head_offsets={0,53,112,190}", "makes it [32, 257, 1, 1]"},
        {"deepseek4", ".attention.compress_ratios=[04]", "one for each layer"},
        {"deepseek4", ".hash_layer_count=3", "blk.2.ffn_gate_tid2eid.weight is missing"},
        {"deepseek4", ".hyper_connection.sinkhorn_iterations=1001", "iterations is 1001"},
        {"deepseek4", ".hyper_connection.epsilon=0.0", "epsilon is 0"},
        {"glm5-next", ".rope.dimension_count=32", "dimension_count is 32"},
        {"glm5-next", ".kda.gate_lower_bound=1.0", "gate_lower_bound is 1"},
        {"glm5-next", ".attention.indexer.kpool_select_tail=0", "kpool_select_tail is 0"},
        {"gemma4-dense", ".embedding_length_per_layer_input=256", "per_layer_token_embd.weight is"},
        {"gemma4-dense", ".attention.shared_kv_layers=1", "no earlier layer of its kind"},
        {"gemma4-e2b", ".attention.shared_kv_layers=7", "shared_kv_layers is 7"},
        {"qwen2", ".attention.shared_kv_layers=1", "shared_kv_layers is 1"},
        {"lfm2", ".attention.sliding_window=30", "sliding_window is 30"},
        {"lfm3", ".shortconv.l_cache=9", "l_cache is 9"},
        {"inkling2_loop", ".loop.end=5", "not whole blocks of 2"},
        {"inkling2_loop", ".loop.end=8", "loop.end is 8"},
        {"inkling2_loop", ".loop.count=9", "loop.count is 9"},
        {"inkling2_loop", ".vocab_size_unpadded=321", "vocab_size_unpadded is 321"},
    };
    check_refusals(cases, COUNT_OF(cases), INFER_ERROR_FORMAT);
}

// Each key takes each value in turn. The model must be refused as a bad file, or run within a small
// budget.
static void test_absurd_values(const fixture *f) {
    static const char *const values[] = {
        "0",        "1",          "65536",   "2147483647",
        "{-1}",     "1.0e38",     "2",       "3",
        "8",        "256",        "1024",    "1048576",
        "16777216", "4294967295", "1.0e-38", "{1,0,2,65536,1,0,2,1}"};
    const infer_model_options o = {.device = "cpu", .n_batch = 16, .memory_limit = 64 << 20};
    arena a = {0};
    const infer_bytes whole = variant_of(f->name, "");
    const gguf g = variant_tables(whole, &a);
    const char *architecture = "";
    gguf_get_string(&g, "general.architecture", &architecture, NULL);
    const size_t prefix = strlen(architecture);
    for (const gguf_value *v = g.values; v < g.values + g.n_values; v++) {
        if (v->name.size <= prefix || memcmp(v->name.data, architecture, prefix) != 0) continue;
        for (int i = 0; i < (check_full() ? COUNT_OF(values) : 4); i++) {
            char edit[128];
            snprintf(edit, sizeof edit, "%.*s=%s", TEXT_ARGS(v->name), values[i]);
            infer_error error = {0};
            const infer_bytes bytes = variant_of(f->name, edit);
            float *logits = variant_logits(bytes, o, 9, &error);
            CHECK(logits || error.code == INFER_ERROR_FORMAT ||
                      error.code == INFER_ERROR_UNSUPPORTED,
                  "%s: %s", edit, error.message);
            free(logits);
            free((void *)bytes.data);
        }
    }
    arena_free(&a);
    free((void *)whole.data);
}

static void test_impossible_rope_divisors(void) {
    for (int i = 0; i < 2; i++) {
        infer_error error = {0};
        infer_bytes bytes = variant_of("gemma4-dense", "");
        variant_set(bytes, "rope_freqs.weight", 3, i ? NAN : 0);
        float *logits = variant_logits(bytes, (infer_model_options){0}, 1, &error);
        CHECK(!logits && strstr(error.message, "item 3 of rope_freqs"), "%s", error.message);
        free(logits);
        free((void *)bytes.data);
    }
}

static const network *invent(const char *name, const char *keys, arena *a) {
    infer_error error;
    synthetic_shape shape = {name, keys, " attn_k_b.weight ", 32, .formats = {{"", FORMAT_F16}}};
    return model_expect((void *)synthetic_new(&shape, a, &error), &error);
}

// The layers are those of llama.cpp's table.
static void test_indexers_of_glm_5_2(void) {
    arena a = {0};
    const network *net = invent(
        "glm-dsa",
        "block_count=79 context_length=1048576 embedding_length=32 feed_forward_length=32 "
        "attention.head_count=2 attention.key_length_mla=64 attention.value_length_mla=32 "
        "attention.q_lora_rank=32 attention.kv_lora_rank=32 rope.dimension_count=32 "
        "attention.indexer.top_k=8 attention.indexer.head_count=2 attention.indexer.key_length=32",
        &a);
    char layers[80] = "";
    for (int i = 0; i < net->n_layers; i++)
        layers[i] = net->blocks[network_layer_start(net, i)].attention.indexer ? 'F' : '.';
    CHECK(!strcmp(layers,
                  "FFF...F...F...F...F...F...F...F...F...F...F...F...F...F...F...F...F...F..."
                  "F...."),
          "%s", layers);
    arena_free(&a);
}

// The converter takes the scaling keys from the settings of the global layers.
static void test_gemma_scales_only_global_rope(void) {
    arena a = {0};
    double windowed[2], global[2]; // the first frequency, without scaling and with it
    for (int i = 0; i < 2; i++) {
        char keys[256];
        snprintf(keys, sizeof keys,
                 "block_count=6 context_length=64 embedding_length=32 feed_forward_length=32 "
                 "attention.head_count=1 attention.sliding_window=8 rope.scaling.factor=%d",
                 8 * i);
        const network *net = invent("gemma4", keys, &a);
        windowed[i] = net->blocks[network_layer_start(net, 0)].attention.rope->frequencies[0];
        global[i] = net->blocks[network_layer_start(net, 5)].attention.rope->frequencies[0];
    }
    CHECK(windowed[1] == 1 && global[1] == global[0] / 8, "%g, and %g from %g", windowed[1],
          global[1], global[0]);
    arena_free(&a);
}

int main(void) {
    RUN(test_spellings);
    RUN(test_unsupported_models);
    RUN(test_impossible_keys);
    fixtures_run_some("absurd values",
                      " qwen4exp deepseek4 glm5-next inkling2_loop glm4moe lfm3 gemma4-e2b ",
                      test_absurd_values);
    RUN(test_impossible_rope_divisors);
    RUN(test_indexers_of_glm_5_2);
    RUN(test_gemma_scales_only_global_rope);
    return check_summary();
}
