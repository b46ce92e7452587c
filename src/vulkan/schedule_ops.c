// schedule_ops.c: the loop over a pass's ops, and the dispatches of the ops that are neither
// matmuls nor attention.
#include "vulkan/schedule.h"

#include <stddef.h>

#ifdef INFER_VULKAN

static void schedule_embed(gpu_scheduler *s) {
    const weight *table = s->op->block->vocabulary;
    slice out = s->op->out[0];
    int n_groups = divide_up(out.width, GROUP);
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_embed),
                      .count = {divide_up(s->plan->carried, 64 * GROUP), s->n_rows, 1}};
    gpu_variant_add(&d.variant, table);
    d.arguments.embed = (gpu_embed){.rows = schedule_reads_all(s, GPU_ROWS),
                                    .slabs = schedule_slabs(s, table),
                                    .y = schedule_writes_all(s, (gpu_buffer)out.buffer),
                                    .stride = schedule_stride(s, out),
                                    .n_groups = n_groups,
                                    .token_group = s->op->out[1].first / GROUP,
                                    .scale = s->plan->net->embedding_scale};
    schedule_dispatch(s, d);
}

static void schedule_keep_outputs(gpu_scheduler *s) {
    slice x = s->op->out[0];
    if (s->pass.n_outputs == s->n_rows) return;
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_keep_outputs),
                      .count = {divide_up(x.width, 256), 1, 1}};
    d.arguments.keep_outputs = (gpu_keep_outputs){.rows = schedule_reads_all(s, GPU_ROWS),
                                                  .x = schedule_writes_all(s, (gpu_buffer)x.buffer),
                                                  .stride = schedule_stride(s, x),
                                                  .n_outputs = s->pass.n_outputs};
    schedule_dispatch(s, d);
}

// ---- The delta net. Its shaders do OP_CONVOLVE within OP_DELTA_RULE, whose input is the same.

static gpu_delta schedule_delta(gpu_scheduler *s) {
    const delta_net *d = &s->op->block->delta_net;
    const slice *in = s->op->in;
    const gpu_layout *l = &s->places->layout;
    gpu_delta a = {.spans = schedule_reads_all(s, GPU_SPANS),
                   .decay_rate = schedule_vector(s, d->decay_rate),
                   .alpha_bias = schedule_vector(s, d->alpha_bias),
                   .state = l->offsets[d->state_slot],
                   .checkpoint = (uint32_t)l->recurrent_floats,
                   .replay_log = (uint32_t)(l->fixed_floats + 2 * l->recurrent_floats +
                                            l->replay_log_offsets[d->state_slot]),
                   .log_capacity = s->plan->net->draft_inputs.n_tentative,
                   .x_stride = schedule_stride(s, in[0]),
                   .y_stride = schedule_stride(s, s->op->out[0]),
                   .n_spans = s->pass.n_spans,
                   .n_key_heads = d->n_key_heads,
                   .n_value_heads = d->n_value_heads,
                   .tiled = d->tiled,
                   .beta = in[3].first - in[0].first,
                   .alpha = in[4].first - in[0].first};
    for (int i = 0; i < CONV_TAPS; i++) a.taps[i] = schedule_vector(s, d->taps[i]);
    for (int i = 0; i < 3 && d->own_taps[i]; i++) // of q, k and v
        a.taps[i] = schedule_vector(s, d->own_taps[i]);
    for (int i = 1; i < OP_MAX_SLICES; i++) schedule_reads(s, in[i]);
    a.x = schedule_reads(s, in[0]);
    schedule_writes_all(s, GPU_STATE);
    return a;
}

static void schedule_delta_rule(gpu_scheduler *s) {
    const delta_net *net = &s->op->block->delta_net;
    slice out = s->op->out[0];
    double n_floats = (double)out.width * net->head_size;
    gpu_dispatch d = {.variant = gpu_variant_of(SHADER_delta_rule),
                      .arguments.delta = schedule_delta(s),
                      .count = {out.width / GROUP, s->pass.n_spans, 1},
                      .load = schedule_load(s, 16 * n_floats * s->n_rows, // with no matrix units
                                            8 * n_floats * s->pass.n_spans)};
    d.variant.size = net->head_size;
    if (delta_net_decays_by_channel(net)) d.variant.head_flags = GPU_CHANNEL_DECAY;
    gpu_variant_set_parameters(&d.variant, net->least_log_decay, 0, 0);
    d.variant.tokens = s->n_rows == 1 ? 1 : GPU_FEW_ROWS;
    d.variant.compact = schedule_compact(s, s->op->in[0], out);
    d.arguments.delta.y = schedule_writes(s, out);
    schedule_dispatch(s, d);

    d = (gpu_dispatch){
        .variant = gpu_variant_of(SHADER_conv_history),
        .arguments.delta = schedule_delta(s),
        .count = {divide_up(delta_net_heads(net) * net->head_size, 256), s->pass.n_spans, 1}};
    d.variant.size = net->head_size;
    d.variant.compact = schedule_compact(s, s->op->in[0], (slice){0});
    schedule_dispatch(s, d);
}

void gpu_schedule(gpu_scheduler *s) {
    const gpu_pass *pass = &s->pass;
    if (pass->adds_experts) {
        s->op = s->plan->ops + pass->first_op - 1;
        s->n_rows = op_rows(s->op, pass->n_rows, pass->n_outputs);
        schedule_add_experts(s);
    }
    for (s->op = s->plan->ops + pass->first_op; s->op < s->plan->ops + pass->end_op; s->op++) {
        bool is_lm_head = s->op->block->kind == BLOCK_LM_HEAD && s->op->outputs_only;
        s->n_rows = op_rows(s->op, pass->n_rows, pass->n_outputs);
        if (is_lm_head) s->n_rows = pass->n_lm_head_rows;
        s->first_row = is_lm_head ? pass->first_output : 0;
        if (s->n_rows == 0) return;
        switch (s->op->kind) {
        case OP_EMBED: schedule_embed(s); break;
        case OP_MATMUL: schedule_matmul(s); break;
        case OP_ROPE_STORE: schedule_rope_store(s); break;
        case OP_ATTEND: schedule_attend(s); break;
        case OP_ATTEND_TEXT: // an encoder is never given to a GPU
        case OP_LAYER_NORM:
        case OP_POOL_TEXT:
        case OP_CONVOLVE:
        case OP_NGRAMS: break;
        case OP_DELTA_RULE: schedule_delta_rule(s); break;
        case OP_FFN_UP: schedule_ffn_up(s); break;
        case OP_FFN_DOWN: schedule_ffn_down(s); break;
        case OP_KEEP_OUTPUTS: schedule_keep_outputs(s); break;
        case OP_HIDDEN:
        case OP_SQUARES:
        case OP_NORM: schedule_norm(s); break;
        case OP_INDEX: schedule_index(s); break;
        case OP_SHORT_CONV: schedule_row_op(s, SHADER_short_conv); break;
        case OP_POOL: schedule_row_op(s, SHADER_pool); break;
        case OP_REMEMBER: schedule_row_op(s, SHADER_remember); break;
        case OP_RELATIVE_BIAS: schedule_row_op(s, SHADER_relative_bias); break;
        case OP_UPDATE_STREAMS: schedule_row_op(s, SHADER_update_streams); break;
        case OP_GATE_STREAMS: schedule_row_op(s, SHADER_gate_streams); break;
        case OP_WEIGH_STREAMS: schedule_row_op(s, SHADER_weigh_streams); break;
        case OP_GATE_NGRAMS: schedule_row_op(s, SHADER_gate_ngrams); break;
        case OP_DEPTH_MIX: schedule_row_op(s, SHADER_depth_mix); break;
        case OP_GATE_MESSAGE: schedule_row_op(s, SHADER_gate_message); break;
        case OP_GATE: schedule_row_op(s, SHADER_gate); break;
        }
    }
}

#endif
