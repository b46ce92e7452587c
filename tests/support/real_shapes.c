#include "real_shapes.h"

#ifdef INFER_VULKAN

#define REAL_HYBRID                                                                                \
    "context_length=262144 attention.key_length=256 attention.value_length=256 "                   \
    "rope.dimension_count=64 ssm.group_count=16 ssm.state_size=128 "
#define REAL_EXPERTS                                                                               \
    "embedding_length=2048 attention.head_count=16 attention.head_count_kv=2 "                     \
    "ssm.time_step_rank=32 expert_feed_forward_length=512 expert_shared_feed_forward_length=512 "
#define REAL_SINKHORN                                                                              \
    "context_length=1048576 embedding_length=4096 attention.head_count=64 "                        \
    "hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1 " \
    "attention.indexer.key_length=128 expert_feed_forward_length=2048 expert_shared_count=1 "      \
    "swiglu_clamp_exp=10 "
#define REAL_RATIOS "4,128,4,128,4,128,4,128,4,128,"
#define REAL_LATENT_LAYERS "0,0,0,1,0,0,0,1,0,0,0,1,0,0,0,1,0,0,0,1,"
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
    &(synthetic_shape){
        "qwen4exp",
        REAL_HYBRID
        "block_count=48 embedding_length=2560 attention.head_count=24 attention.head_count_kv=2 "
        "ssm.time_step_rank=48 expert_count=512 expert_used_count=10 "
        "expert_feed_forward_length=640 expert_shared_feed_forward_length=640 "
        "hyper_connection.count=4 hyper_connection.low_rank=320 attention.compress_ratios=4 "
        "attention.indexer.top_k=2048 attention.indexer.head_count=4 "
        "attention.indexer.key_length=128 embedding_length_per_layer_input=160 ple.layers=1 "
        "ple.ngram_size=3 ple.heads_per_ngram=8 ple.eos_token_id=0 ple.layer_multipliers=3,5,7 "
        "ple.head_offsets=0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15 "
        "ple.head_vocab_sizes=1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1",
        REAL_SHARED_EXPERT "output.weight ", 248320,
        .formats = {{"ssm_alpha", FORMAT_F32},
                    {"ssm_beta", FORMAT_F32},
                    {"_inject", FORMAT_F32},
                    {"indexer", FORMAT_BF16},
                    {"down_exps", FORMAT_Q5_1},
                    {"_exps", FORMAT_Q4_K},
                    {"", FORMAT_Q8_0}}},
    &(synthetic_shape){
        "deepseek4",
        REAL_SINKHORN
        "block_count=43 attention.head_count_kv=1 attention.key_length=512 rope.dimension_count=64 "
        "attention.q_lora_rank=1024 attention.sliding_window=128 attention.output_group_count=8 "
        "attention.output_lora_rank=1024 attention.compress_rope_freq_base=160000 "
        "attention.indexer.head_count=64 attention.indexer.top_k=512 expert_count=256 "
        "expert_used_count=6 hash_layer_count=3 "
        "attention.compress_ratios=0,0," REAL_RATIOS REAL_RATIOS REAL_RATIOS REAL_RATIOS "4",
        " ffn_down_shexp.weight output.weight ", 129280,
        .formats = {{"_fn", FORMAT_F32},
                    {"compressor", FORMAT_BF16},
                    {"indexer.proj", FORMAT_BF16},
                    {"_exps", FORMAT_MXFP4},
                    {"", FORMAT_Q8_0}}},
    &(synthetic_shape){
        "glm5-next",
        REAL_SINKHORN
        "block_count=45 feed_forward_length=12288 leading_dense_block_count=3 kda.head_dim=128 "
        "kda.gate_lower_bound=-5 attention.q_lora_rank=1536 attention.kv_lora_rank=512 "
        "attention.key_length_mla=256 attention.value_length_mla=256 "
        "attention.indexer.head_count=32 attention.indexer.top_k=2048 attention.indexer.kpool=4 "
        "expert_count=288 expert_used_count=8 "
        "attention.head_count_kv=" REAL_LATENT_LAYERS REAL_LATENT_LAYERS "0,0,0,1,0",
        " attn_k_b.weight ffn_down_shexp.weight output.weight ", 154880,
        .formats = {{"indexer.proj", FORMAT_F32},
                    {"down_exps", FORMAT_Q5_K},
                    {"_exps", FORMAT_Q4_K},
                    {"", FORMAT_Q8_0}}},
    &(synthetic_shape){
        "inkling2_loop",
        "context_length=1048576 block_count=24 embedding_length=2304 feed_forward_length=1152 "
        "attention.head_count=24 attention.head_count_kv=8 attention.key_length=128 "
        "attention.value_length=128 attention.sliding_window=1024 "
        "attention.sliding_window_pattern=6 expert_count=128 expert_used_count=8 "
        "expert_feed_forward_length=1152 attn_res.block_size=6 loop.start=6 loop.end=18 "
        "loop.count=3 loop.gate_rank=64 activation.situ_beta=4 activation.situ_linear_beta=25 "
        "final_logit_softcapping=30 attention.qk_clip=23 attention.relative_clip=8 "
        "attention.relative_length=16 attention.relative_extent=1024 "
        "attention.log_scale_floor=8192 attention.log_scale_alpha=1",
        " ffn_gate_up_exps.weight output.weight ", 200058,
        .formats = {{"loop_", FORMAT_F32}, {"_exps", FORMAT_IQ4_NL}, {"", FORMAT_Q8_0}}},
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
