// plan_attention.c: the ops of an attention block.
#include "plan/planner.h"

// A position's share of a pooled key is rounded up to a whole byte.
static op_state plan_kv_cache(const attention *a) {
    const size_t ratio = (size_t)attention_ratio(a);
    return (op_state){.kind = a->is_ring ? OP_STATE_WINDOW_KV : OP_STATE_FULL_KV,
                      .slot = a->state_slot,
                      .bytes =
                          (size_t)a->n_kv_heads * ((attention_row_bytes(a) + ratio - 1) / ratio)};
}

static op *plan_store(planner *p, const attention *a, slice q, slice k, slice v) {
    return plan_add(p, (op){.kind = OP_ROPE_STORE,
                            .in = {q, k, v},
                            .out = {q},
                            .attention = a,
                            .state = a->shares_cache ? (op_state){0} : plan_kv_cache(a)});
}

// ---- Pooled keys, and the indexer

// Each run of `ratio` tokens gives one key. With t as a token of the run, and for each channel:
//
//   k[t]    = layernorm(W_k h[t])                 the norm is optional
//   gate[t] = W_gate h[t] + gate_bias[t]          0 without a gate, which gives the mean
//   key     = the sum over t of softmax(gate)[t] k[t]
//
// If runs overlap, k and gate are twice as wide as a key, and the sum is over the first halves of
// the previous run and the second halves of this one. RoPE will place the key at the run's start.
static slice plan_pool(planner *p, const attention *a) {
    const pooling *how = &a->pooling;
    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    slice both = plan_product(p, inputs, a->k, BUFFER_PRECISE);
    both.width += plan_product(p, inputs, how->gate, BUFFER_PRECISE).width;
    const slice key = plan_slice(p, BUFFER_PROJECTED, a->head_dim);
    const op o = {.kind = OP_POOL,
                  .in = {both},
                  .out = {key},
                  .attention = a,
                  .vectors = {how->gate_bias, how->norm, how->norm_bias}};
    plan_with_history(p, o, (op_history){how->state_slot, pooling_tokens(how) - 1});
    return key;
}

// The indexer of sparse attention. It has a KV cache of its own, with keys only. Returns the
// selection, which without an indexer is an earlier block's, or absent.
//
//   q = rope(q)                                    [n_heads][head_dim], of the indexer
//   k = rope(norm(k)), or a pooled key             [head_dim]; joins the cache, K
//   score[t] = sum over heads of gate * relu(q K[t])
//   selection = the keys t that score best         [n_selected]
static slice plan_indexer(planner *p, const attention *a, slice q, slice k, slice gate) {
    const attention *indexer = a->indexer;
    slice selection = p->plan->selection;
    if (!WITH_LARGE_MODELS || !indexer) return selection;
    if (!selection.width) selection = plan_slice(p, BUFFER_PRECISE, a->n_selected);
    plan_store(p, indexer, q, indexer->pooling.ratio ? plan_pool(p, indexer) : k, (slice){0});
    plan_add(p, (op){.kind = OP_INDEX, .in = {q, gate}, .out = {selection}, .attention = indexer});
    return selection;
}

// ---- Grouped-query attention

// A QK norm over all heads together (MiniMax):
//
//   q = rmsnorm(q, q_norm)     [n_heads * head_dim]
//   k = rmsnorm(k, k_norm)     [n_kv_heads * head_dim]
//
// Under tensor parallelism a rank has only some of the heads. It writes its sums of squares, and
// the step pauses for an all-reduce that turns them into the means of all heads; see step_part.
static void plan_norm_all_heads(planner *p, const attention *a, slice q, slice k) {
    const slice q_squares = p->plan->squares[0], k_squares = p->plan->squares[1];
    if (q_squares.width) {
        plan_add(p, (op){.kind = OP_SQUARES, .in = {q}, .out = {q_squares}});
        plan_add(p, (op){.kind = OP_SQUARES, .in = {k}, .out = {k_squares}});
    }
    plan_add(p, (op){.kind = OP_NORM, .in = {q, q_squares}, .out = {q}, .norm = a->q_norm});
    plan_add(p, (op){.kind = OP_NORM, .in = {k, k_squares}, .out = {k}, .norm = a->k_norm});
}

// Keys or values that have an input of their own: conv(W rmsnorm(in, norm)).
static slice plan_convolved_heads(planner *p, slice in, const weight *norm, const weight *matrix,
                                  const short_conv *conv) {
    op *inputs = plan_matmul(p, in, norm);
    const slice raw = plan_product(p, inputs, matrix, BUFFER_PRECISE);
    const slice dynamic = plan_product(p, inputs, conv->dynamic, BUFFER_PRECISE);
    const slice out = plan_slice(p, BUFFER_PROJECTED, raw.width);
    plan_short_conv(p, conv, out, raw, dynamic);
    return out;
}

// With clip(v, most) = v * min(1, most / |v|), and for each head:
//
//   r              = gain * clip(query_scales * queries, clip)   the gain of attention's queries
//   bias[distance] = r table[distance]                           0 past the end of the table
static slice plan_relative_bias(planner *p, const attention *a, slice queries) {
    const relative_bias *r = &a->relative;
    if (!WITH_LARGE_MODELS || !r->table) return (slice){0};
    const slice bias = plan_slice(p, BUFFER_PROJECTED, a->n_heads * r->table->n_out);
    plan_add(p, (op){.kind = OP_RELATIVE_BIAS,
                     .in = {queries},
                     .out = {bias},
                     .attention = a,
                     .vectors = {r->query_scales, r->table}});
    return bias;
}

// Grouped-query attention (GQA). n_heads / n_kv_heads query heads share each KV head.
//
//   q = W_q h                            [n_heads][head_dim]
//   k = W_k h                            [n_kv_heads][head_dim]
//   v = W_v h                            [n_kv_heads][value_head_dim]
//   q = score_scale * rope(rmsnorm(q))   each head; the norms are optional
//   k = rope(rmsnorm(k))                 k and v join the KV cache, K and V
//   o = softmax(q K^T + bias) V          causal, and within any window or selection
//   y = W_out (o * sigmoid(W_gate h))    [n_embd]; the gate and the bias are optional
//
// A block that shares an earlier one's KV cache computes neither k nor v.
//
// With a clip, k = clip(k), and q = gain * clip(q_scales * q), where for n tokens so far
// gain = 1 + log_gain * ln(max(1, n / log_floor)).
static void plan_grouped_attention(planner *p, const attention *a) {
    const bool has_own_inputs = WITH_LARGE_MODELS && a->k_input_norm != NULL;
    const block_input h = plan_input(p);
    op *inputs = plan_matmul(p, h.x, h.norm);
    const slice q = plan_product(p, inputs, a->q, BUFFER_PROJECTED);
    slice k = plan_product(p, inputs, has_own_inputs ? NULL : a->k, BUFFER_PROJECTED);
    slice v = a->v && !has_own_inputs ? plan_product(p, inputs, a->v, BUFFER_PROJECTED) : k;
    const slice gates = plan_product(p, inputs, a->gate, BUFFER_PROJECTED);
    const slice sinks = plan_product(p, inputs, a->sink_scores, BUFFER_PROJECTED);
    const slice relative = plan_product(p, inputs, a->relative.queries, BUFFER_PROJECTED);
    const slice index_q =
        plan_product(p, inputs, a->indexer ? a->indexer->q : NULL, BUFFER_PROJECTED);
    if (has_own_inputs) {
        k = plan_convolved_heads(p, p->key_input, a->k_input_norm, a->k, &a->k_conv);
        v = plan_convolved_heads(p, p->value_input, a->v_input_norm, a->v, &a->v_conv);
    }
    const slice bias = plan_relative_bias(p, a, relative);
    const slice selection = plan_indexer(p, a, index_q, (slice){0}, (slice){0});
    const slice heads = plan_slice(p, BUFFER_MIXED, a->n_heads * a->value_head_dim);
    if (a->norms_all_heads) plan_norm_all_heads(p, a, q, k);
    plan_store(p, a, q, k, v);
    plan_add(
        p,
        (op){.kind = OP_ATTEND, .in = {q, selection, sinks, bias}, .out = {heads}, .attention = a});
    plan_output(p, a->out, heads, NULL, GATE_SIGMOID, gates);
}

// An encoder's attention. A token attends to all of its text, so there is no KV cache.
//
//   q, k, v = W_q x, W_k x, W_v x              [n_heads][head_dim]
//   o       = softmax(score_scale q K^T) V
//   y       = W_out o                          [n_embd]
static void plan_text_attention(planner *p, const attention *a) {
    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice q = plan_product(p, inputs, a->q, BUFFER_PROJECTED);
    const slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    const slice v = plan_product(p, inputs, a->v, BUFFER_PROJECTED);
    plan_slice(p, BUFFER_PROJECTED, GROUP); // values are read in whole groups, past the last head
    const slice heads = plan_slice(p, BUFFER_MIXED, v.width);
    plan_add(p, (op){.kind = OP_ATTEND_TEXT, .in = {q, k, v}, .out = {heads}, .attention = a});
    plan_output(p, a->out, heads, NULL, GATE_NONE, (slice){0});
}

// ---- Latent attention

// Multi-head latent attention (MLA), in its absorbed form. The KV cache holds one latent of `rank`
// values (value_head_dim) and one rotated key for each position, and all heads share them.
//
//   c        = rmsnorm(W_q_latent h)                    [q_lora_rank]; c = h without that matrix
//   plain    = W_q c                                    [n_heads][n_plain]
//   rotated  = W_q_rotated c                            [n_heads][n_rotated]
//   l, r     = W_k h                                    [rank], [n_rotated]
//   k        = (rmsnorm(l), rope(r))                    [head_dim]; joins the cache, K
//   absorbed = W_absorb[head] plain                     [n_heads][rank]
//   q        = score_scale * (absorbed, rope(rotated))  [n_heads][head_dim]
//   o        = softmax(q K^T) K[:, :rank]               [n_heads][rank]; over any selection only
//   heads    = W_restore[head] o                        [n_heads][n_values]
//   y        = W_out heads                              [n_embd]
//
// An indexer projects its queries from c, and its key and gate from h.
//
// In DeepSeek V4 the whole of k is normed and is the value, and q = rope(rmsnorm(W_q c)) for each
// head. K is the window and the compressed cache, and the query's RoPE is undone on o.
static void plan_latent_attention(planner *p, const attention *a) {
    const attention no_indexer = {0};
    const attention *indexer = a->indexer ? a->indexer : &no_indexer;

    op *inputs = plan_matmul(p, p->residual, p->block->norm);
    const slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    const slice index_k =
        plan_product(p, inputs, indexer->pooling.ratio ? NULL : indexer->k, BUFFER_PROJECTED);
    const slice index_gate = plan_product(p, inputs, indexer->gate, BUFFER_PROJECTED);

    op *queries = inputs;
    if (a->q_latent) {
        const slice latent = plan_product(p, inputs, a->q_latent, BUFFER_PROJECTED);
        queries = plan_matmul(p, latent, a->q_latent_norm);
    }
    const slice plain = plan_product(p, queries, a->q, BUFFER_PROJECTED);
    const slice rotated = plan_product(p, queries, a->q_rotated, BUFFER_PROJECTED);
    const slice index_q = plan_product(p, queries, indexer->q, BUFFER_PROJECTED);

    const slice selection = plan_indexer(p, a, index_q, index_k, index_gate);
    if (a->compressed)
        plan_store(p, a->compressed, (slice){0}, plan_pool(p, a->compressed), (slice){0});

    // The result has the shape of the absorbed queries, which are no longer needed by then.
    const slice attended = plan_slice(p, BUFFER_MIXED, a->n_heads * a->value_head_dim);
    slice q = plain;
    if (a->absorb) {
        plan_matmul_into(p, attended, a->absorb, plain);
        q = plan_slice(p, BUFFER_PROJECTED, a->n_heads * a->head_dim);
    }
    op *store = plan_store(p, a, q, k, (slice){0});
    if (a->absorb) store->in[0] = attended;
    store->in[3] = rotated;
    plan_add(p, (op){.kind = OP_ATTEND, .in = {q, selection}, .out = {attended}, .attention = a});

    op *restore = plan_matmul(p, attended, NULL);
    const slice heads = plan_product(p, restore, a->restore, BUFFER_PROJECTED);
    plan_output(p, a->out, heads, NULL, GATE_NONE, (slice){0});
}

void plan_attention(planner *p, const attention *a) {
    if (WITH_LARGE_MODELS && a->is_latent)
        plan_latent_attention(p, a);
    else if (p->plan->net->is_encoder)
        plan_text_attention(p, a);
    else
        plan_grouped_attention(p, a);
}
