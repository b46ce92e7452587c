// bind_delta_net.c: describes a gated delta net, in any tensor layout that converters have used.
#include "model/architecture.h"

static int bind_head_size(binder *b, const char *key) {
    const int size = bind_int(b, key, 1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    bind_require(b, size % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "delta-net heads of %d are not a multiple of %d", size, GROUP);
    return size;
}

static void bind_delta_inputs(binder *b, delta_net *d) {
    int n_embd = b->net->n_embd, n = d->head_size, n_heads = d->n_value_heads;
    int n_k = d->n_key_heads * n, n_v = n_heads * n, n_all = 2 * n_k + n_v;
    int group = n_heads / d->n_key_heads, run = group * n;
    if (bind_find(b, "ssm_in")) { // each key head has its q, k, v and gate rows
        int stride = 2 * n + 2 * run, n_rows = n_all + n_v;
        d->q = bind_rows(b, "ssm_in", n_embd, n_rows, 1, (row_view){0, n, stride}, n_k);
        d->k = bind_rows(b, "ssm_in", n_embd, n_rows, 1, (row_view){n, n, stride}, n_k);
        d->v = bind_rows(b, "ssm_in", n_embd, n_rows, 1, (row_view){2 * n, run, stride}, n_v);
        d->gate =
            bind_rows(b, "ssm_in", n_embd, n_rows, 1, (row_view){2 * n + run, run, stride}, n_v);
    } else {
        d->q = bind_rows(b, "attn_qkv", n_embd, n_all, 1, (row_view){0, n_k, 0}, n_k);
        d->k = bind_rows(b, "attn_qkv", n_embd, n_all, 1, (row_view){n_k, n_k, 0}, n_k);
        d->v = bind_rows(b, "attn_qkv", n_embd, n_all, 1, (row_view){2 * n_k, n_v, 0}, n_v);
        d->gate = bind_matrix(b, "attn_gate", n_embd, n_v);
    }
    if (bind_find(b, "ssm_ba")) { // each key head has its beta rows, then its alpha rows
        row_view betas = {0, group, 2 * group}, alphas = {group, group, 2 * group};
        d->beta = bind_rows(b, "ssm_ba", n_embd, 2 * n_heads, 1, betas, n_heads);
        d->alpha = bind_rows(b, "ssm_ba", n_embd, 2 * n_heads, 1, alphas, n_heads);
    } else {
        d->beta = bind_matrix(b, "ssm_beta", n_embd, n_heads);
        d->alpha = bind_matrix(b, "ssm_alpha", n_embd, n_heads);
    }
    for (int i = 0; i < CONV_TAPS; i++)
        d->taps[i] = bind_column(b, "ssm_conv1d", CONV_TAPS, n_all, i);
}

// In KDA each value head has its own key head.
static void bind_kda(binder *b, delta_net *d) {
    static const char convs[][16] = {"ssm_conv1d_q", "ssm_conv1d_k", "ssm_conv1d_v"};
    d->n_value_heads = bind_int(b, "attention.head_count", 1, NETWORK_MAX_HEADS, BIND_REQUIRED);
    d->n_key_heads = d->n_value_heads;
    d->head_size = bind_head_size(b, "kda.head_dim");
    d->least_log_decay = (float)bind_real_within(b, "kda.gate_lower_bound", -80, 0);
    const int n_embd = b->net->n_embd, rank = d->head_size, n = d->n_value_heads * d->head_size;
    d->q = bind_matrix(b, "attn_q", n_embd, n);
    d->k = bind_matrix(b, "attn_k", n_embd, n);
    d->v = bind_matrix(b, "attn_v", n_embd, n);
    d->beta = bind_matrix(b, "ssm_beta", n_embd, d->n_value_heads);
    d->alpha_down = bind_matrix(b, "ssm_f_a", n_embd, rank);
    d->gate_down = bind_matrix(b, "ssm_g_a", n_embd, rank);
    d->alpha = bind_matrix(b, "ssm_f_b", rank, n);
    d->gate = bind_matrix(b, "ssm_g_b", rank, n);
    for (int i = 0; i < COUNT_OF(convs); i++)
        d->own_taps[i] = bind_columns(b, convs[i], CONV_TAPS, n, (row_view){0, n, n});
}

static void bind_gated_delta_net(binder *b, delta_net *d) {
    d->n_value_heads = bind_int(b, "ssm.time_step_rank", 1, NETWORK_MAX_HEADS, BIND_REQUIRED);
    d->n_key_heads = bind_int(b, "ssm.group_count", 1, d->n_value_heads, BIND_REQUIRED);
    d->head_size = bind_head_size(b, "ssm.state_size");
    bind_require(b, d->n_value_heads % d->n_key_heads == 0, INFER_ERROR_FORMAT,
                 "%d value heads cannot share %d key heads", d->n_value_heads, d->n_key_heads);
    bind_delta_inputs(b, d);
}

delta_net bind_delta_net(binder *b, const architecture *arch) {
    delta_net d = {.tiled = arch->tiled_value_heads,
                   .has_sigmoid_gate = arch->sigmoid_delta_gate,
                   .state_slot = bind_state_slot(b)};
    if (WITH_LARGE_MODELS && arch->channel_decay)
        bind_kda(b, &d);
    else
        bind_gated_delta_net(b, &d);
    int n_values = d.n_value_heads * d.head_size;
    // These two keys are only checked: each has one possible value.
    bind_int(b, "ssm.inner_size", n_values, n_values, n_values);
    bind_int(b, "ssm.conv_kernel", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    d.decay_rate = bind_vector(b, "ssm_a", d.n_value_heads);
    d.alpha_bias = bind_vector(b, "ssm_dt.bias", arch->channel_decay ? n_values : d.n_value_heads);
    d.out_norm = bind_vector(b, "ssm_norm.weight", d.head_size);
    d.out =
        bind_matrix(b, arch->channel_decay ? "attn_output" : "ssm_out", n_values, b->net->n_embd);
    return d;
}
