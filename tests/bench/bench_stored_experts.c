// bench_stored_experts MODEL GPU_MIB: counts what a GPU of that size is sent of a MoE model's
// experts, and how many of the chosen ones it has. It runs the host's side only: no shader runs,
// and the routing is made up. So it works at full size on a software device, and says nothing of
// speed.
#include "models.h"

#ifdef INFER_VULKAN
#include "vulkan/context.h"
#include "vulkan_shim.h"

enum { PROMPT = 4096, N_DECODED = 512 };

static double skew; // the expert of rank r is chosen in proportion to r^-skew
static gpu *seen;

static bool has_expert(const gpu_choice *choices, int n, uint32_t expert) {
    for (int i = 0; i < n; i++)
        if (choices[i].expert == expert) return true;
    return false;
}

static uint32_t draw_expert(const feed_forward *f, int layer) {
    static uint64_t seed = 1;
    for (;;) {
        const int rank = check_below(&seed, f->n_experts);
        if (check_below(&seed, 1 << 30) < (1 << 30) * pow(rank + 1, -skew))
            return (uint32_t)((rank + 37 * layer) % f->n_experts);
    }
}

bool real_finish_pass(gpu *g, const gpu_pass *pass,
                      infer_error *err) __asm__("__real_gpu_finish_pass");
bool route_after_pass(gpu *g, const gpu_pass *pass,
                      infer_error *err) __asm__("__wrap_gpu_finish_pass");

bool route_after_pass(gpu *g, const gpu_pass *pass, infer_error *err) {
    seen = g;
    if (!real_finish_pass(g, pass, err)) return false;
    memset(g->readback.mapped, 0, (size_t)pass->gives_residual * gpu_row_bytes(g, BUFFER_RESIDUAL));
    if (!pass->gives_choices) return true;
    const op *up = &g->config.plan->ops[pass->end_op];
    const feed_forward *f = up->feed_forward;
    gpu_choice *choices = (gpu_choice *)(g->readback.mapped + gpu_readback_choices(g));
    const int n_rows = pass->gives_choices / (f->n_used + 1);
    memset(g->readback.mapped, 0, (size_t)n_rows * g->places.layout.expert_stride * sizeof(float));
    for (int row = 0; row < n_rows; row++, choices += f->n_used + 1) {
        for (int n = 0; n < f->n_used;) {
            choices[n] = (gpu_choice){draw_expert(f, up->block->layer), 0};
            if (!has_expert(choices, n, choices[n].expert)) n++;
        }
    }
    return true;
}

// The bytes of the experts that a prompt's rows go through. The last block has only its outputs.
static double prompt_expert_bytes(const gpu *g) {
    const plan *p = g->config.plan;
    double bytes = 0;
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (o->kind == OP_FFN_DOWN && !o->outputs_only &&
            gpu_has_stored_experts(&g->config, o->block))
            bytes += o->feed_forward->n_experts * (double)gpu_slot_bytes(&o->feed_forward->routed);
    return bytes;
}

static void append(infer_session *s, int n_calls, int n_rows, const char *name) {
    static const infer_token tokens[PROMPT];
    infer_error error;
    if (seen) seen->stored.n_choices = seen->stored.n_found = seen->stored.n_bytes_sent = 0;
    for (int i = 0; i < n_calls; i++)
        model_expect(infer_session_append(s, tokens, n_rows, &error) ? s : NULL, &error);
    model_expect((void *)infer_session_logits(s, &error), &error);
    const stored_experts *all = &seen->stored;
    printf("skew %.1f, %-8s %7.1f MiB sent, %.3f of a prompt's experts; %4.1f%% found on the GPU\n",
           skew, name, in_mib(all->n_bytes_sent),
           (double)all->n_bytes_sent / prompt_expert_bytes(seen),
           100.0 * (double)all->n_found / (double)all->n_choices);
}

static void print_line(void *user, infer_log_level level, const char *line) {
    (void)user;
    if (level != INFER_LOG_INFO) puts(line);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        puts("usage: bench_stored_experts MODEL GPU_MIB");
        return 2;
    }
    shim.is_dry = true;
    const infer_model_options o = {.device = "vulkan:staging",
                                   .gpu_memory_limit = strtoull(argv[2], NULL, 10) << 20,
                                   .n_ctx = PROMPT + N_DECODED,
                                   .speculation = "none",
                                   .log = print_line};
    infer_model *model = model_open(argv[1], o);
    const infer_node_info *n = infer_model_describe(model)->nodes[0];
    printf("a batch of %d; %.0f MiB are planned on the host, and %.0f on the GPU\n",
           infer_model_describe(model)->n_batch,
           in_mib(n->weight_bytes + n->state_bytes + n->buffer_bytes),
           in_mib(n->gpu_weight_bytes + n->gpu_state_bytes + n->gpu_buffer_bytes));
    static const double skews[] = {0, 1, 1.5, 2};
    for (int i = 0; i < COUNT_OF(skews); i++) {
        infer_session *s = model_session(model);
        skew = skews[i];
        append(s, 1, PROMPT, "prompt:");
        append(s, N_DECODED, 1, "decode:");
        infer_session_free(s);
    }
    infer_model_free(model);
    return 0;
}

#else

int main(void) {
    puts("this build has no Vulkan");
    return 1;
}

#endif
