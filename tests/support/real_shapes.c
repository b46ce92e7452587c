#include "real_shapes.h"

#ifdef INFER_VULKAN

#define REAL_HYBRID                                                                                \
    "context_length=262144 attention.key_length=256 attention.value_length=256 "                   \
    "rope.dimension_count=64 ssm.group_count=16 ssm.state_size=128 "
#define REAL_EXPERTS                                                                               \
    "embedding_length=2048 attention.head_count=16 attention.head_count_kv=2 "                     \
    "ssm.time_step_rank=32 expert_feed_forward_length=512 expert_shared_feed_forward_length=512 "
#define REAL_SHARED_EXPERT " ffn_down_shexp.weight ffn_gate_inp_shexp.weight "

const synthetic_shape *const real_shapes[N_REAL_SHAPES] = {
    &(synthetic_shape){
        "qwen35moe", REAL_HYBRID REAL_EXPERTS "block_count=40 expert_count=256 expert_used_count=8",
        REAL_SHARED_EXPERT "output.weight ", 248320,
        .formats = {{"ssm_alpha", FORMAT_F32},
                    {"ssm_beta", FORMAT_F32},
                    {"down_exps", FORMAT_Q5_K},
                    {"_exps", FORMAT_Q4_K},
                    {"attn_output", FORMAT_Q8_0},
                    {"output", FORMAT_Q6_K},
                    {"", FORMAT_Q8_0}}},
    &(synthetic_shape){"qwen35",
                       REAL_HYBRID
                       "block_count=64 embedding_length=5120 feed_forward_length=17408 "
                       "attention.head_count=24 attention.head_count_kv=4 ssm.time_step_rank=48",
                       " output.weight ", 248320,
                       .formats = {{"ssm_out", FORMAT_Q5_K},
                                   {"attn_qkv", FORMAT_Q6_K},
                                   {"attn_v", FORMAT_Q6_K},
                                   {"ffn_down", FORMAT_Q6_K},
                                   {"attn_output", FORMAT_Q4_K},
                                   {"output", FORMAT_Q6_K},
                                   {"", FORMAT_Q4_K}}},
    &(synthetic_shape){"qwen3next",
                       REAL_HYBRID REAL_EXPERTS
                       "block_count=48 expert_count=512 expert_used_count=10",
                       REAL_SHARED_EXPERT "ssm_ba.weight output.weight ", 151936,
                       .formats = {{"attn_qkv", FORMAT_Q5_K},
                                   {"attn_v", FORMAT_Q5_K},
                                   {"_shexp", FORMAT_Q8_0},
                                   {"attn_output", FORMAT_IQ4_XS},
                                   {"output", FORMAT_Q6_K},
                                   {"", FORMAT_IQ4_XS}}},
    &(synthetic_shape){
        "llama",
        "context_length=131072 block_count=32 embedding_length=4096 feed_forward_length=14336 "
        "attention.head_count=32 attention.head_count_kv=8",
        " output.weight ", 128256,
        .formats = {{"attn_v", FORMAT_Q6_K},
                    {"ffn_down", FORMAT_Q6_K},
                    {"attn_output", FORMAT_Q4_K},
                    {"output", FORMAT_Q6_K},
                    {"", FORMAT_Q4_K}}},
    &(synthetic_shape){
        "minimax-m2",
        "context_length=196608 block_count=62 embedding_length=3072 attention.head_count=48 "
        "attention.head_count_kv=8 attention.key_length=128 attention.value_length=128 "
        "rope.dimension_count=64 "
        "expert_count=256 expert_used_count=8 expert_feed_forward_length=1536",
        " attn_q_norm.weight exp_probs_b.bias output.weight ",
        200064,
        .formats = {{"down_exps", FORMAT_IQ3_S}, {"_exps", FORMAT_IQ2_S}, {"", FORMAT_Q6_K}},
        6144,
        {"q8_0", "q4_0"}},
    &(synthetic_shape){
        "glm-dsa",
        "context_length=202752 block_count=78 embedding_length=6144 feed_forward_length=12288 "
        "leading_dense_block_count=3 attention.head_count=64 attention.key_length_mla=256 "
        "attention.value_length_mla=256 "
        "attention.q_lora_rank=2048 attention.kv_lora_rank=512 rope.dimension_count=64 "
        "attention.indexer.top_k=2048 "
        "attention.indexer.head_count=32 attention.indexer.key_length=128 expert_count=256 "
        "expert_used_count=8 "
        "expert_feed_forward_length=2048 expert_shared_count=1 expert_weights_norm=1",
        " attn_k_b.weight ffn_down_shexp.weight exp_probs_b.bias output.weight ", 154880,
        .formats = {{"_exps", FORMAT_Q5_K}, {"", FORMAT_Q8_0}}},
    &(synthetic_shape){
        "gemma4",
        "context_length=262144 block_count=30 embedding_length=2816 feed_forward_length=2112 "
        "attention.head_count=16 attention.head_count_kv=2 attention.key_length=512 "
        "attention.value_length=512 "
        "attention.key_length_swa=256 attention.value_length_swa=256 attention.sliding_window=1024 "
        "final_logit_softcapping=30 expert_count=128 expert_used_count=8 "
        "expert_feed_forward_length=704",
        " pre_ffw_norm_2.weight ffn_gate_inp.scale ffn_down_exps.scale layer_output_scale.weight "
        "ffn_gate_up_exps.weight ",
        262144,
        .formats = {{"ffn_down", FORMAT_IQ4_NL}, {"", FORMAT_Q4_K}},
        0,
        {"q8_0", "q8_0"}},
    &(synthetic_shape){
        "gpt-oss",
        "context_length=131072 block_count=36 embedding_length=2880 attention.head_count=64 "
        "attention.head_count_kv=8 attention.key_length=64 attention.value_length=64 "
        "attention.sliding_window=128 "
        "expert_count=128 expert_used_count=4 expert_feed_forward_length=2880",
        " attn_sinks.weight ffn_gate_exps.bias ffn_up_exps.bias ffn_down_exps.bias output.weight ",
        201088, .formats = {{"_exps", FORMAT_MXFP4}, {"", FORMAT_Q8_0}}},
};

paper_gpu *paper_gpu_new(const synthetic_shape *shape, int n_ctx, int n_batch) {
    static bool all[NETWORK_MAX_BLOCKS];
    paper_gpu *g = check_alloc(1, sizeof *g);
    infer_error err;
    const network *net = synthetic_new(shape, &g->arena, &err);
    if (!net || !plan_build(&g->plan, net, &g->arena, &err)) {
        fprintf(stderr, "%s: %s\n", shape->architecture, err.message);
        abort();
    }
    memset(all, true, sizeof all);
    g->adapter = (gpu_adapter){.shared_bytes = 65536, .tuning = gpu_usual_tuning()};
    gpu_lay_out(&g->places.layout,
                &(gpu_config){&g->plan, all, .n_ctx = n_ctx, .n_batch = n_batch});
    for (int i = 0; i < GPU_N_BUFFERS; i++)
        g->places.buffers[i] = (uint64_t)(i + 1) << PAPER_BUFFER_SHIFT;
    g->places.first_slab = check_alloc((size_t)net->n_weights, sizeof *g->places.first_slab);
    g->places.vectors = check_alloc((size_t)net->n_weights, sizeof *g->places.vectors);
    return g;
}

void paper_gpu_free(paper_gpu *g) {
    free(g->places.first_slab);
    free(g->places.vectors);
    arena_free(&g->arena);
    free(g);
}

void paper_gpu_run(const paper_gpu *g, bool has_matrix, gpu_pass pass,
                   void (*emit)(void *user, const gpu_dispatch *d), void *user) {
    pass.end_op = g->plan.n_ops;
    pass.n_lm_head_rows = min_int(pass.n_outputs, GPU_LM_HEAD_ROWS);
    gpu_adapter adapter = g->adapter;
    adapter.has_matrix = has_matrix;
    gpu_schedule(&(gpu_scheduler){&g->plan, &g->places, &adapter, pass, emit, .user = user});
}

#endif
