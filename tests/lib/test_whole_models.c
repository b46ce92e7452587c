// A model is whole, or refused: each tensor and each key is taken out of the fixtures in turn.
#include "engine/engine.h"
#include "scratch.h"
#include "variants.h"

enum { TOKENS = 24, NAME_SIZE = 96 };

// What nothing in a file shows to be missing, as " name ... ".
static const struct {
    const char *model;
    const char *tensors; // when no layer has them
    const char *keys;    // whose default gives other logits
} models[] = {
    {"llama", " rope_freqs.weight attn_output.bias ", " rope.freq_base "},
    {"llama-fused-qkv", " rope_freqs.weight attn_qkv.bias attn_output.bias ", " rope.freq_base "},
    {"llama-experts", " output.weight ", " rope.freq_base "},
    {"llama-linear-rope", " output.weight ", " rope.freq_base "},
    {"qwen3", "", ""},
    {"qwen3moe", " output.weight ", ""},
    {"qwen3next", " output.weight ", ""},
    {"qwen3next-ssm-in", " output.weight ", ""},
    {"../drafts/qwen35moe-mtp", " output.weight ", ""},
    {"qwen35", "", ""},
    {"minimax-m2", "", ""},
    {"deepseek2", "", " rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow "},
    {"deepseek2-legacy", "", " rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow "},
    {"deepseek2-lite", "", ""},
    {"glm-dsa", "", ""},
    {"glm-dsa-shared", "", ""},
    {"gemma4-dense", "", ""},
    {"gemma4-routed", "", ""},
    {"gpt-oss", "", ""},
    {"gpt-oss-fused", "", ""},
    {"smollm3", "", ""},
    {"qwen4exp", "", ""},
    {"qwen4exp-head", "", ""},
    {"deepseek4", "", ""},
    {"deepseek4-ds4", "", ""},
    {"glm5-next", "", ""},
    {"inkling2_loop", "", ""},
    // These two are copies of the model's own, which GLM-4.6 leaves out.
    {"glm4moe",
     " nextn.embed_tokens.weight nextn.shared_head_head.weight "
     "blk.2.nextn.embed_tokens.weight blk.2.nextn.shared_head_head.weight ",
     ""},
    {"glm4moe-air", "", ""},
    {"qwen2", "", ""},
    {"lfm2", "", ""},
    {"lfm3", "", ""},
    {"gemma4-e2b", "", ""},
};

static bool is_listed(const char *list, text name) {
    char word[NAME_SIZE];
    snprintf(word, sizeof word, " %.*s ", TEXT_ARGS(name));
    return strstr(list, word) != NULL;
}

// A tensor's name without "blk.N.".
static text name_in_layer(text name) {
    if (memcmp(name.data, "blk.", 4) != 0) return name;
    const char *rest = (const char *)memchr(name.data + 4, '.', name.size - 4) + 1;
    return (text){rest, name.size - (size_t)(rest - name.data)};
}

// With its MTP head, if it has one.
static bool loads(infer_bytes bytes, bool has_head, infer_error *error) {
    const infer_model_options o = {.scope = INFER_LOAD_PLAN,
                                   .device = "cpu",
                                   .n_threads = 1,
                                   .speculation = has_head ? "mtp" : "none"};
    infer_model *model = infer_model_load_memory(&bytes, 1, &o, error);
    bool ok = model != NULL;
    infer_model_free(model);
    return ok;
}

// ---- Tensors

// `gone` is a whole name, or a name within every layer.
static bool loads_without(infer_bytes whole, const gguf *g, text gone, bool has_head,
                          infer_error *error) {
    gguf_tensor *kept = check_alloc((size_t)g->n_tensors, sizeof *kept);
    int n = 0;
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++)
        if (!text_equal(t->name, gone) && !text_equal(name_in_layer(t->name), gone)) kept[n++] = *t;
    infer_bytes bytes = variant_with_tensors(whole, kept, n);
    bool ok = loads(bytes, has_head, error);
    free((void *)bytes.data);
    free(kept);
    return ok;
}

// An MTP layer attends to all positions, so it does not use its indexer.
static bool is_indexer_of_head(const gguf *g, text name) {
    const text rest = name_in_layer(name);
    char projection[NAME_SIZE];
    snprintf(projection, sizeof projection, "%.*snextn.eh_proj.weight",
             (int)(name.size - rest.size), name.data);
    return rest.size > 7 && memcmp(rest.data, "indexer", 7) == 0 && gguf_find_tensor(g, projection);
}

static void test_missing_tensors(void) {
    for (int i = 0; i < COUNT_OF(models); i++) {
        arena a = {0};
        infer_error error = {0};
        const infer_bytes whole = variant_of(models[i].model, "");
        const gguf g = variant_tables(whole, &a);
        const bool has_head = memmem(whole.data, whole.size, "nextn.", 6) != NULL;
        CHECK(loads_without(whole, &g, text_of(""), has_head, &error), "%s", error.message);
        for (const gguf_tensor *t = g.tensors; t < g.tensors + g.n_tensors; t++) {
            const text names[] = {t->name, name_in_layer(t->name)};
            for (int j = 0; j < COUNT_OF(names); j++) {
                bool ok = loads_without(whole, &g, names[j], has_head, &error);
                CHECK(ok == (is_listed(models[i].tensors, names[j]) ||
                             is_indexer_of_head(&g, names[j])),
                      "%s without %.*s: %s", models[i].model, TEXT_ARGS(names[j]),
                      ok ? "it loads" : error.message);
            }
        }
        arena_free(&a);
        free((void *)whole.data);
    }
}

static void test_refusals_name_the_tensor(void) {
    static const struct {
        const char *model, *edits, *gone, *message;
    } cases[] = {
        {"gpt-oss", "", "blk.1.attn_sinks.weight", "tensor blk.1.attn_sinks.weight is missing"},
        {"gpt-oss", "", "ffn_gate_inp.bias", "tensor blk.0.ffn_gate_inp.bias is missing"},
        {"gemma4-dense", "", "rope_freqs.weight", "tensor rope_freqs.weight is missing"},
        {"gemma4-dense", "", "attn_v.weight", "tensor blk.0.attn_v.weight is missing"},
        {"llama", "", "attn_k.bias", "tensor blk.0.attn_k.bias is missing"},
        {"llama", "", "blk.0.attn_output.bias", "blk.0.attn_output.bias is missing, though"},
        {"llama", "", "blk.1.attn_output.bias", "blk.1.attn_output.bias is missing, though"},
        {"llama-nvfp4", "", "blk.1.attn_k.scale", "blk.1.attn_k.scale is missing, though"},
        {"llama-nvfp4", "", "blk.0.ffn_down.scale", "blk.0.ffn_down.scale is missing, though"},
        {"deepseek2", ".expert_gating_func=", "exp_probs_b.bias", "exp_probs_b.bias is missing"},
        // Its first two layers have no window, and the shapes that they had with one.
        {"gemma4-dense",
         ".attention.sliding_window_pattern=[000] .attention.key_length=32 "
         ".attention.value_length=32 .rope.dimension_count=32",
         "blk.1.attn_v.weight", "tensor blk.1.attn_v.weight is missing, though layer 0"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        arena a = {0};
        infer_error error = {0};
        const infer_bytes whole = variant_of(cases[i].model, cases[i].edits);
        const gguf g = variant_tables(whole, &a);
        gguf_tensor *divisors = (gguf_tensor *)gguf_find_tensor(&g, "rope_freqs.weight");
        if (divisors && *cases[i].edits) divisors->dims[0] /= 2; // for the narrower heads
        CHECK(!loads_without(whole, &g, text_of(cases[i].gone), false, &error) &&
                  error.code == INFER_ERROR_FORMAT && strstr(error.message, cases[i].message),
              "%s without %s: %s", cases[i].model, cases[i].gone, error.message);
        arena_free(&a);
        free((void *)whole.data);
    }
}

// ---- Keys

static float *edited_logits(const char *model, const char *edits) {
    infer_bytes bytes = variant_of(model, edits);
    float *logits = variant_logits(bytes, (infer_model_options){.device = "cpu"}, TOKENS, NULL);
    free((void *)bytes.data);
    return logits;
}

static void test_missing_keys(void) {
    for (int i = 0; i < COUNT_OF(models); i++) {
        arena a = {0};
        const infer_bytes whole = variant_of(models[i].model, "");
        const gguf g = variant_tables(whole, &a);
        const char *architecture = "";
        gguf_get_string(&g, "general.architecture", &architecture, NULL);
        const size_t prefix = strlen(architecture) + 1;
        float *expected = edited_logits(models[i].model, "");
        for (const gguf_value *v = g.values; expected && v < g.values + g.n_values; v++) {
            if (v->name.size <= prefix || memcmp(v->name.data, architecture, prefix - 1) != 0)
                continue;
            const text key = {v->name.data + prefix, v->name.size - prefix};
            char edit[NAME_SIZE];
            snprintf(edit, sizeof edit, ".%.*s=", TEXT_ARGS(key));
            float *actual = edited_logits(models[i].model, edit);
            bool differs = actual && memcmp(actual, expected,
                                            variant_logit_count(TOKENS) * sizeof(float)) != 0;
            CHECK(differs == is_listed(models[i].keys, key), "%s with %s", models[i].model, edit);
            free(actual);
        }
        CHECK(expected, "%s is refused", models[i].model);
        free(expected);
        arena_free(&a);
        free((void *)whole.data);
    }
}

// ---- MTP files

static bool drafts_for_qwen4exp(infer_bytes whole, const gguf_tensor *tensors, int n,
                                infer_error *error) {
    const disk_path folder = scratch_make(), path = disk_join(folder.text, "mtp.gguf", "");
    const infer_bytes bytes = variant_with_tensors(whole, tensors, n);
    scratch_write(path.text, bytes.data, bytes.size);
    const infer_model_options o = {
        .scope = INFER_LOAD_PLAN, .device = "cpu", .n_threads = 1, .draft_path = path.text};
    infer_model *model = infer_model_load(FIXTURES "models/qwen4exp.gguf", &o, error);
    const bool ok = model != NULL;
    infer_model_free(model);
    scratch_remove(folder.text);
    free((void *)bytes.data);
    return ok;
}

static void test_an_mtp_file(void) {
    static const char *const older_names[][2] = {
        {"blk.4.nextn.hc_head_norm.weight", "output_hc_norm.weight"},
        {"blk.4.nextn.hc_head_down.weight", "output_hc_down.weight"},
        {"blk.4.nextn.hc_head_up.weight", "output_hc_up.weight"}};
    arena a = {0};
    infer_error error = {0};
    const infer_bytes whole = variant_of("../drafts/qwen4exp-mtp-shared", "");
    const gguf g = variant_tables(whole, &a);
    const size_t size = (size_t)g.n_tensors * sizeof *g.tensors;
    gguf_tensor *kept = arena_alloc(&a, size, 1, NULL);
    for (int i = 0; i < g.n_tensors; i++) {
        memcpy(kept, g.tensors, size);
        kept[i] = kept[g.n_tensors - 1];
        CHECK(drafts_for_qwen4exp(whole, kept, g.n_tensors - 1, &error) ==
                  is_indexer_of_head(&g, g.tensors[i].name),
              "without %.*s", TEXT_ARGS(g.tensors[i].name));
    }
    memcpy(kept, g.tensors, size);
    for (int i = 0; i < COUNT_OF(older_names); i++)
        kept[gguf_find_tensor(&g, older_names[i][0]) - g.tensors].name = text_of(older_names[i][1]);
    CHECK(drafts_for_qwen4exp(whole, kept, g.n_tensors, &error), "older names: %s", error.message);
    arena_free(&a);
    free((void *)whole.data);
}

// ---- DFlash models

static infer_model *open_with_drafter(infer_bytes bytes, infer_error *error) {
    const disk_path folder = scratch_make(), path = disk_join(folder.text, "dflash.gguf", "");
    scratch_write(path.text, bytes.data, bytes.size);
    const infer_model_options o = {
        .device = "cpu", .n_threads = 1, .n_ctx = 64, .draft_path = path.text, .n_draft = 3};
    infer_model *model = infer_model_load(HYBRID_MODEL, &o, error);
    scratch_remove(folder.text);
    return model;
}

static void test_missing_keys_of_dflash(void) {
    static const char *const keys[] = {"rope.freq_base", "attention.sliding_window",
                                       "attention.sliding_window_pattern"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        char edit[NAME_SIZE], message[NAME_SIZE];
        snprintf(edit, sizeof edit, ".%s=", keys[i]);
        snprintf(message, sizeof message, "key dflash.%s is missing", keys[i]);
        infer_error error = {0};
        const infer_bytes bytes = variant_of("../drafts/dflash-window", edit);
        infer_model *model = open_with_drafter(bytes, &error);
        CHECK(!model && strstr(error.message, message), "%s: %s", keys[i], error.message);
        infer_model_free(model);
        free((void *)bytes.data);
    }
}

static void check_drafter_is_refused(infer_bytes bytes, const char *what, const char *message) {
    infer_error error = {0};
    infer_model *model = open_with_drafter(bytes, &error);
    CHECK(!model && strstr(error.message, message), "%s: %s", what, error.message);
    infer_model_free(model);
    free((void *)bytes.data);
}

static void test_keys_of_dflash2(void) {
    static const char *const cases[][2] = {
        {".conv_kernel_size=", "has no place"},
        {".conv_kernel_size=3", "conv_kernel_size is 3"},
        {".conv_group_size=", "conv_group_size is missing"},
        {".conv_group_size=8", "a multiple of 16"},
        {".conv_group_size=32", "attn_conv_proj.weight is [32, 8"},
        {".selector_rank=", "has no place"},
        {".selector_rank=16", "selector_hidden.weight is [32, 8"},
        {".selector_top_k=", "selector_top_k is missing"},
        {".selector_top_k=65", "selector_top_k is 65"},
        {".logit_scale=2", "logit_scale"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        check_drafter_is_refused(variant_of("../drafts/dflash2-qwen35", cases[i][0]), cases[i][0],
                                 cases[i][1]);
}

// Each tensor is renamed in turn. A name of DSpark's is refused as such.
static void test_missing_tensors_of_dflash2(void) {
    arena a = {0};
    const infer_bytes whole = variant_of("../drafts/dflash2-qwen35", "");
    const gguf g = variant_tables(whole, &a);
    for (gguf_tensor *t = g.tensors; t < g.tensors + g.n_tensors; t++) {
        const text name = t->name;
        char message[NAME_SIZE];
        snprintf(message, sizeof message, "tensor %.*s is missing", TEXT_ARGS(name));
        t->name = text_of("other");
        check_drafter_is_refused(variant_with_tensors(whole, g.tensors, g.n_tensors), message,
                                 message);
        t->name = name;
    }
    g.tensors[0].name = text_of("markov_w1.weight");
    check_drafter_is_refused(variant_with_tensors(whole, g.tensors, g.n_tensors), "DSpark",
                             "a DSpark drafter");
    arena_free(&a);
    free((void *)whole.data);
}

// Each of its layers is the fixture's first.
static infer_bytes deep_dflash(int n_layers) {
    char edit[NAME_SIZE];
    snprintf(edit, sizeof edit, ".block_count=%d", n_layers);
    arena a = {0};
    const infer_bytes shallow = variant_of("../drafts/dflash", edit);
    const gguf g = variant_tables(shallow, &a);
    gguf_tensor *tensors = check_alloc((size_t)n_layers * (size_t)g.n_tensors, sizeof *tensors);
    int n = 0;
    for (const gguf_tensor *t = g.tensors; t < g.tensors + g.n_tensors; t++) {
        const text stem = name_in_layer(t->name);
        if (stem.size == t->name.size) tensors[n++] = *t;
        for (int i = 0; i < n_layers && strncmp(t->name.data, "blk.0.", 6) == 0; i++, n++) {
            char *name = arena_alloc(&a, NAME_SIZE, 1, NULL);
            snprintf(name, NAME_SIZE, "blk.%d.%.*s", i, TEXT_ARGS(stem));
            tensors[n] = *t;
            tensors[n].name = text_of(name);
        }
    }
    const infer_bytes deep = variant_with_tensors(shallow, tensors, n);
    free(tensors);
    arena_free(&a);
    free((void *)shallow.data);
    return deep;
}

static void test_deepest_dflash(void) {
    infer_error error = {0};
    infer_bytes bytes = deep_dflash(NETWORK_MAX_LAYERS + 1);
    CHECK(!open_with_drafter(bytes, &error) && strstr(error.message, "block_count is 1025"), "%s",
          error.message);
    free((void *)bytes.data);

    bytes = deep_dflash(NETWORK_MAX_LAYERS);
    infer_model *model = model_expect(open_with_drafter(bytes, &error), &error);
    const int n_blocks = model->speculator.network->net.n_blocks;
    CHECK(n_blocks > 2 * NETWORK_MAX_LAYERS && n_blocks <= NETWORK_MAX_BLOCKS, "%d", n_blocks);
    infer_session *s = model_session(model);
    infer_sampler *sampler = infer_sampler_new(model, NULL, NULL);
    CHECK(infer_session_sync(s, (infer_token[]){5, 6, 7}, 3, NULL) == 0, "a prompt");
    for (int i = 0; i < 3; i++)
        CHECK(infer_session_generate(s, sampler, &error) >= 0, "%s", error.message);
    CHECK(infer_session_describe(s)->n_drafted > 0, "it never drafted");
    infer_sampler_free(sampler);
    infer_session_free(s);
    infer_model_free(model);
    free((void *)bytes.data);
}

int main(void) {
    RUN(test_missing_tensors);
    RUN(test_refusals_name_the_tensor);
    RUN(test_missing_keys);
    RUN(test_an_mtp_file);
    RUN(test_missing_keys_of_dflash);
    RUN(test_keys_of_dflash2);
    RUN(test_missing_tensors_of_dflash2);
    RUN(test_deepest_dflash);
    return check_summary();
}
