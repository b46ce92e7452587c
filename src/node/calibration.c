// calibration.c: times a node on a synthetic Llama, on the device that would run the real model.
// The feed-forward blocks hold the weights. The attention blocks are too small to count, so their
// time is what any block costs.
#include "node/node.h"
#include "node/synthetic_model.h"

enum { CALIBRATION_LAYER_BYTES = CALIBRATION_MAX_BYTES / CALIBRATION_MAX_LAYERS };
enum { CALIBRATION_UNIT = 256, CALIBRATION_EMBD = 2048 };
enum { CALIBRATION_ROWS = 128, CALIBRATION_ROUNDS = 9, CALIBRATION_SESSION = 1 };

// ---- The synthetic model

// What decoding one token reads of a weight.
static double calibration_bytes_read(const network *net, const weight *w) {
    if (w->role != WEIGHT_MATRIX) return 0;
    const residual_block *b = &net->blocks[w->block];
    bool is_routed = w->n_experts > 1 && b->kind == BLOCK_FEED_FORWARD;
    double share = is_routed ? (double)b->feed_forward.n_used / w->n_experts : 1;
    return (double)weight_bytes(w) * share;
}

calibration_request calibration_choose(const network *net, const node_description *nodes,
                                       int n_nodes, bool predicts_decode) {
    double by_format[FORMAT_ID_LIMIT] = {0}, total = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        by_format[w->format->id] += calibration_bytes_read(net, w);
        total += calibration_bytes_read(net, w);
    }

    // With the bytes in order of format, each third is represented by the format at its middle.
    calibration_request wanted = {0};
    double so_far = 0;
    for (int id = 0, third = 0; id < FORMAT_ID_LIMIT; id++) {
        so_far += by_format[id];
        for (; third < COUNT_OF(wanted.formats) && so_far > total * (third + 0.5) / 3; third++)
            wanted.formats[third] = (uint16_t)id;
    }

    uint64_t n_bytes =
        (uint64_t)fmin(total, predicts_decode ? CALIBRATION_MAX_BYTES : CALIBRATION_LAYER_BYTES);
    for (int i = 0; i < n_nodes; i++) {
        const node_resources *r = &nodes[i].resources;
        uint64_t free_bytes = machine_free_bytes(r->pools);
        if (r->gpu.free_bytes > 0) free_bytes = min_u64(free_bytes, r->gpu.free_bytes);
        n_bytes = min_u64(n_bytes, free_bytes / 4 / (uint64_t)n_nodes);
    }
    wanted.n_bytes = (uint32_t)n_bytes;
    return wanted;
}

static network *calibration_make_network(calibration *c, calibration_request wanted,
                                         infer_error *err) {
    int n_layers = max_int((int)(wanted.n_bytes / CALIBRATION_LAYER_BYTES), 1);
    int n_embd = wanted.n_bytes >= CALIBRATION_LAYER_BYTES ? CALIBRATION_EMBD : CALIBRATION_UNIT;
    size_t unit_bytes = 0; // of CALIBRATION_UNIT more hidden values in a feed-forward
    for (int i = 0; i < COUNT_OF(wanted.formats); i++)
        unit_bytes += CALIBRATION_UNIT * format_bytes(format_find(wanted.formats[i]), n_embd);
    int n_units = max_int((int)(wanted.n_bytes / (size_t)n_layers / unit_bytes), 1);
    char keys[256];
    snprintf(keys, sizeof keys,
             "context_length=%d block_count=%d embedding_length=%d feed_forward_length=%d "
             "attention.head_count=1 attention.key_length=32 attention.value_length=32",
             CALIBRATION_ROWS, n_layers, n_embd, n_units * CALIBRATION_UNIT);
    const synthetic_shape shape = {
        .architecture = "llama",
        .keys = keys,
        .optional = "",
        .n_vocab = GROUP,
        .formats = {{"ffn_gate", wanted.formats[0]},
                    {"ffn_up", wanted.formats[1]},
                    {"ffn_down", wanted.formats[2]},
                    {"", FORMAT_Q8_0}},
    };
    return synthetic_new(&shape, &c->arena, err);
}

static bool calibration_open(calibration *c, node_config config, calibration_request wanted,
                             infer_error *err) {
    c->arena.allocator = config.cpu.allocator;
    const network *net = calibration_make_network(c, wanted, err);
    if (!net || !plan_build(&c->plan, net, &c->arena, err)) return false;
    c->rows = arena_alloc(&c->arena, CALIBRATION_ROWS, (size_t)net->n_embd * sizeof(float), err);
    if (!c->rows) return false;
    memset(c->owned, true, (size_t)net->n_blocks - 1); // all but the LM head
    config.cpu.plan = &c->plan;
    config.cpu.blocks = c->owned;
    config.cpu.n_ctx = config.cpu.n_batch = CALIBRATION_ROWS;
    config.cpu.mapped = false;
    config.cpu.profiler = (profiler){0};
    config.cpu.threads = NULL;
    config.is_brief = true;
    config.fit = (gpu_fit){0};
    config.gpu.n_layers = config.gpu.n_cpu_moe = 0;
    c->device = node_device_new(&config, &(monitor){0}, err);
    return c->device &&
           c->device->open_session(c->device, CALIBRATION_SESSION, CALIBRATION_ROWS, err);
}

// ---- Timing

// The seconds that `n_rows` take through the first `n_blocks` of a kind, or 0 on failure.
static double calibration_time_once(const calibration *c, block_kind kind, int n_blocks, int n_rows,
                                    infer_error *err) {
    static const infer_token tokens[CALIBRATION_ROWS];
    const step_span span = {
        .session = CALIBRATION_SESSION, .n_rows = n_rows, .n_outputs = n_rows, .checkpoint = -1};
    const step s = {.spans = &span,
                    .n_spans = 1,
                    .n_rows = n_rows,
                    .n_outputs = n_rows,
                    .tokens = tokens,
                    .residual = c->rows};
    double began = thread_seconds();
    for (int i = 0; n_blocks > 0; i++) {
        if (c->plan.net->blocks[i].kind != kind) continue;
        if (!c->device->submit(c->device, &s, (block_range){i, i + 1}, err)) return 0;
        n_blocks--;
    }
    return fmax(thread_seconds() - began, 1e-9);
}

// The median time of one row through a block, or 0 on failure. The first run may compile shaders,
// so it does not count.
static double calibration_time_decode(const calibration *c, block_kind kind, int n_blocks,
                                      infer_error *err) {
    double sorted[CALIBRATION_ROUNDS];
    if (calibration_time_once(c, kind, n_blocks, 1, err) == 0) return 0;
    for (int round = 0; round < CALIBRATION_ROUNDS; round++) {
        double seconds = calibration_time_once(c, kind, n_blocks, 1, err);
        if (seconds == 0) return 0;
        int at = round;
        for (; at > 0 && sorted[at - 1] > seconds; at--) sorted[at] = sorted[at - 1];
        sorted[at] = seconds;
    }
    return sorted[CALIBRATION_ROUNDS / 2] / n_blocks;
}

// The best time of a batch through a feed-forward, or 0 on failure. Layers are divided by it, so it
// is the best of several runs, which other programs disturb least.
static double calibration_time_prefill(const calibration *c, infer_error *err) {
    const double deadline = thread_seconds() + 0.02;
    double best = INFINITY;
    for (int round = 0; best > 0 && (round < 4 || thread_seconds() < deadline); round++)
        best = fmin(best, calibration_time_once(c, BLOCK_FEED_FORWARD, 1, CALIBRATION_ROWS, err));
    return best;
}

bool calibration_run(calibration *c, const node_config *config, calibration_request wanted,
                     node_speed *speed, infer_error *err) {
    if (!c->device && !calibration_open(c, *config, wanted, err)) return false;
    const network *net = c->plan.net;
    const glu *ffn = &net->blocks[network_layer_start(net, 1) - 1].feed_forward.dense;
    double n_bytes =
        (double)(weight_bytes(ffn->gate) + weight_bytes(ffn->up) + weight_bytes(ffn->down));

    double hand_off = calibration_time_decode(c, BLOCK_EMBEDDING, 1, err);
    if (hand_off == 0) return false;
    double decode = calibration_time_decode(c, BLOCK_FEED_FORWARD, net->n_layers, err);
    if (decode == 0) return false;
    *speed = (node_speed){
        .read_rate = (float)(n_bytes / fmax(decode - hand_off, decode / 8)),
        .multiply_adds = 1,
        .hand_off_seconds = (float)hand_off,
    };
    if (wanted.is_decode_only) return true;

    double block = calibration_time_decode(c, BLOCK_ATTENTION, 1, err);
    if (block == 0) return false;
    double prefill = calibration_time_prefill(c, err);
    if (prefill == 0) return false;
    speed->block_seconds = (float)fmax(block - hand_off, 0);
    speed->multiply_adds = (float)(3.0 * CALIBRATION_ROWS * net->n_embd * ffn->up->n_out / prefill);
    return true;
}

void calibration_close(calibration *c) {
    if (c->device) c->device->free(c->device);
    arena_free(&c->arena);
    *c = (calibration){0};
}
