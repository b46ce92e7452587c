// bind_delta_net.c: describes a gated delta net, in any tensor layout that converters have used.
#include "model/architecture.h"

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

delta_net bind_delta_net(binder *b, const architecture *arch) {
    delta_net d = {.tiled = arch->tiled_value_heads, .state_slot = bind_state_slot(b)};
    d.n_value_heads = bind_int(b, "ssm.time_step_rank", 1, NETWORK_MAX_HEADS, BIND_REQUIRED);
    d.n_key_heads = bind_int(b, "ssm.group_count", 1, d.n_value_heads, BIND_REQUIRED);
    d.head_size = bind_int(b, "ssm.state_size", 1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int n_values = d.n_value_heads * d.head_size;
    // These two keys are only checked: each has one possible value.
    bind_int(b, "ssm.inner_size", n_values, n_values, n_values);
    bind_int(b, "ssm.conv_kernel", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    bind_require(b, d.n_value_heads % d.n_key_heads == 0, INFER_ERROR_FORMAT,
                 "%d value heads cannot share %d key heads", d.n_value_heads, d.n_key_heads);
    bind_require(b, d.head_size % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "delta-net heads of %d are not a multiple of %d", d.head_size, GROUP);
    bind_delta_inputs(b, &d);
    d.decay_rate = bind_vector(b, "ssm_a", d.n_value_heads);
    d.alpha_bias = bind_vector(b, "ssm_dt.bias", d.n_value_heads);
    d.out_norm = bind_vector(b, "ssm_norm.weight", d.head_size);
    d.out = bind_matrix(b, "ssm_out", n_values, b->net->n_embd);
    return d;
}
