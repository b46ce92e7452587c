// calibration.c: see calibration.h. The feed-forwards hold the weights, and the attention is too
// small to count, so that its time is what any block costs.
#include "node/calibration.h"

#include "node/synthetic_model.h"
#include "os/os.h"

enum {
    CALIBRATION_LAYER_BYTES = CALIBRATION_MAX_BYTES / CALIBRATION_MAX_LAYERS,
    CALIBRATION_ROWS = 128
};
enum { CALIBRATION_UNIT = 256, CALIBRATION_WIDTH = 2048, CALIBRATION_ROUNDS = 9 };

static network *calibration_invent(calibration *p, calibration_request wanted, infer_error *err) {
    int n_layers = max_int((int)(wanted.n_bytes / CALIBRATION_LAYER_BYTES), 1);
    int width = wanted.n_bytes >= CALIBRATION_LAYER_BYTES ? CALIBRATION_WIDTH : CALIBRATION_UNIT;
    size_t unit_bytes = 0;
    for (int i = 0; i < COUNT_OF(wanted.formats); i++)
        unit_bytes += CALIBRATION_UNIT * format_bytes(format_find(wanted.formats[i]), width);
    char keys[256];
    snprintf(keys, sizeof keys,
             "context_length=%d block_count=%d embedding_length=%d feed_forward_length=%d "
             "attention.head_count=1 attention.key_length=32 attention.value_length=32",
             CALIBRATION_ROWS, n_layers, width,
             CALIBRATION_UNIT * max_int((int)(wanted.n_bytes / (size_t)n_layers / unit_bytes), 1));
    const synthetic_shape shape = {"llama", keys, "", GROUP,
                                   .formats = {{"ffn_gate", wanted.formats[0]},
                                               {"ffn_up", wanted.formats[1]},
                                               {"ffn_down", wanted.formats[2]},
                                               {"", FORMAT_Q8_0}}};
    return synthetic_new(&shape, &p->arena, err);
}

static bool calibration_open(calibration *p, node_config config, calibration_request wanted,
                             infer_error *err) {
    p->arena.allocator = config.cpu.allocator;
    const network *net = calibration_invent(p, wanted, err);
    if (!net || !plan_build(&p->plan, net, &p->arena, err) ||
        !(p->rows =
              arena_alloc(&p->arena, CALIBRATION_ROWS, (size_t)net->n_embd * sizeof(float), err)))
        return false;
    memset(p->owned, true, (size_t)net->n_blocks - 1);
    config.cpu.plan = &p->plan;
    config.cpu.blocks = p->owned;
    config.cpu.n_ctx = config.cpu.n_batch = CALIBRATION_ROWS;
    config.cpu.mapped = false;
    config.cpu.profiler = (profiler){0};
    config.cpu.threads = NULL;
    config.n_evicted = config.gpu.n_layers = config.gpu.n_cpu_moe = 0;
    return (p->device = node_device_new(&config, &(monitor){0}, err)) &&
           p->device->open_session(p->device, 1, CALIBRATION_ROWS, err);
}

// The median time to run `n` blocks, one in each layer from `first` on. 0 on failure. The first
// round may compile shaders, and does not count.
static double calibration_median(const calibration *p, int first, int n, int n_rows, int n_rounds,
                                 infer_error *err) {
    static const infer_token tokens[CALIBRATION_ROWS];
    const step_span span = {1, 0, n_rows, n_rows, .checkpoint = -1};
    const step s = {&span, 1, n_rows, n_rows, tokens, .residual = p->rows};
    double sorted[CALIBRATION_ROUNDS];
    for (int round = -1; round < n_rounds; round++) {
        double began = thread_seconds();
        for (int i = first; i < first + 2 * n; i += 2)
            if (!p->device->submit(p->device, &s, (block_range){i, i + 1}, err)) return 0;
        double seconds = fmax(thread_seconds() - began, 1e-9);
        int at = max_int(round, 0);
        for (; at > 0 && sorted[at - 1] > seconds; at--) sorted[at] = sorted[at - 1];
        sorted[at] = seconds;
    }
    return sorted[n_rounds / 2];
}

bool calibration_run(calibration *p, const node_config *config, calibration_request wanted,
                     node_speed *times, infer_error *err) {
    if (!p->device && !calibration_open(p, *config, wanted, err)) return false;
    const network *net = p->plan.net;
    const glu *g = &net->blocks[2].feed_forward.dense;
    double n_bytes = (double)(weight_bytes(g->gate) + weight_bytes(g->up) + weight_bytes(g->down));
    double hand_off = calibration_median(p, 0, 1, 1, CALIBRATION_ROUNDS, err);
    double one = hand_off ? calibration_median(p, 2, net->n_layers, 1, CALIBRATION_ROUNDS, err) : 0;
    if (one == 0) return false;
    one /= net->n_layers;
    *times = (node_speed){(float)(n_bytes / fmax(one - hand_off, one / 8)), 1, (float)hand_off, 0};
    if (wanted.is_quick) return true;
    double block = calibration_median(p, 1, 1, 1, CALIBRATION_ROUNDS, err);
    double many = block ? calibration_median(p, 2, 1, CALIBRATION_ROWS, 3, err) : 0;
    times->block = (float)fmax(block - hand_off, 0);
    times->speed = (float)(3.0 * CALIBRATION_ROWS * net->n_embd * g->up->n_out / fmax(many, 1e-9));
    return many > 0;
}

void calibration_close(calibration *p) {
    if (p->device) p->device->free(p->device);
    arena_free(&p->arena);
    *p = (calibration){0};
}
