// Networks that no architecture's row describes: layers of 1, 2 and 3 blocks, layers without RoPE,
// and too many blocks. They are put together from a fixture's blocks with the loader's own steps.
#include "cpu/cpu.h"
#include "model/architecture.h"

#include "check.h"

#define HYBRID_MODEL "tests/fixtures/models/qwen35.gguf"          // delta nets in layers 0 and 2
#define INDEXED_MODEL "tests/fixtures/models/glm-dsa-shared.gguf" // MLA; 3 indexers to begin with

enum { N_TOKENS = 24, N_VOCAB = 301, MOST_CARRIED = 512, N_LAYERS = 3 };

typedef struct rig {
    arena arena;
    gguf gguf;
    network net;
    plan plan;
    infer_error error;
} rig;

typedef struct logit_rows {
    float at[N_TOKENS][N_VOCAB];
} logit_rows;

static void rig_expect(const rig *r, bool ok) {
    if (ok) return;
    fprintf(stderr, "%s\n", r->error.message);
    abort();
}

static binder rig_begin(rig *r, const char *path, const architecture **arch) {
    *r = (rig){0};
    rig_expect(r, gguf_open(&r->gguf, &(gguf_source){.path = path}, &r->arena, &r->error));
    *arch = architecture_find(&r->gguf, &r->error);
    binder b = {.gguf = &r->gguf,
                .net = &r->net,
                .architecture = (*arch)->name,
                .layer = -1,
                .arena = &r->arena,
                .err = &r->error};
    network_begin(&b, *arch);
    rig_expect(r, !b.failed);
    return b;
}

static void rig_close(rig *r) {
    gguf_close(&r->gguf);
    arena_free(&r->arena);
}

// `layout` names each block by its kind (Attention, Delta net, Feed-forward) and by the fixture's
// layer that has its tensors. A space ends a layer.
static void rig_open(rig *r, const char *path, const char *layout) {
    const architecture *arch = NULL;
    binder b = rig_begin(r, path, &arch);
    network *net = &r->net;
    net->n_vocab = N_VOCAB;
    residual_block *embedding = network_add(&b, BLOCK_EMBEDDING, NULL);
    embedding->vocabulary = bind_matrix(&b, "token_embd", net->n_embd, N_VOCAB);
    net->n_layers = 1;
    for (const char *at = layout; *at; at += 2) {
        if (*at == ' ') {
            net->n_layers++;
            at++;
        }
        b.layer = at[1] - '0';
        residual_block *block = NULL;
        if (*at == 'A') {
            block = network_add(&b, BLOCK_ATTENTION, "attn_norm.weight");
            block->attention = bind_attention(&b, arch);
        } else if (*at == 'D') {
            block = network_add(&b, BLOCK_DELTA_NET, "attn_norm.weight");
            block->delta_net = bind_delta_net(&b, arch);
        } else {
            block = network_add(&b, BLOCK_FEED_FORWARD, arch->feed_forward_norm);
            block->feed_forward = bind_feed_forward(&b, arch);
        }
        block->layer = net->n_layers - 1;
    }
    b.layer = -1;
    network_add(&b, BLOCK_LM_HEAD, "output_norm.weight")->vocabulary = embedding->vocabulary;
    rig_expect(r, network_finish(&b) && plan_build(&r->plan, net, &r->arena, &r->error));
    rig_expect(r, r->plan.carried <= MOST_CARRIED);
}

// A CPU device that owns `blocks`, with sessions 0 and 1 open.
static device *rig_device(rig *r, block_range blocks) {
    bool *owned = arena_alloc(&r->arena, (size_t)r->net.n_blocks, sizeof *owned, NULL);
    for (int i = blocks.first; i < blocks.end; i++) owned[i] = true;
    cpu_config config = {.plan = &r->plan, .blocks = owned, .n_ctx = N_TOKENS, .n_batch = N_TOKENS};
    rig_expect(r, cpu_configure(&config, (cpu_options){.n_threads = 1}, &(logger){0}, &r->error));
    device *d = cpu_new(&config, &(monitor){0}, &r->error);
    rig_expect(r, d && d->open_session(d, 0, N_TOKENS, &r->error) &&
                      d->open_session(d, 1, N_TOKENS, &r->error));
    return d;
}

// Passes a span through `n` devices in turn.
static void rig_step(rig *r, device *const *devices, const block_range *ranges, int n,
                     step_span span, logit_rows *logits) {
    static float residual[N_TOKENS * MOST_CARRIED];
    infer_token tokens[N_TOKENS];
    float *outputs[N_TOKENS], *hidden[N_TOKENS] = {0};
    const int first_output = span.position + span.n_rows - span.n_outputs;
    for (int i = 0; i < span.n_rows; i++) tokens[i] = (span.position + i + 1) * 37 % N_VOCAB;
    for (int i = 0; i < span.n_outputs; i++) outputs[i] = logits->at[first_output + i];
    span.checkpoint = -1;
    const step s = {.spans = &span,
                    .n_spans = 1,
                    .n_rows = span.n_rows,
                    .n_outputs = span.n_outputs,
                    .tokens = tokens,
                    .logits = outputs,
                    .hidden = hidden,
                    .residual = residual};
    for (int i = 0; i < n; i++)
        rig_expect(r, devices[i]->submit(devices[i], &s, ranges[i], &r->error));
}

// The logits of all tokens, from one step on one device.
static void rig_run_whole(rig *r, logit_rows *logits) {
    const block_range all = {0, r->net.n_blocks};
    device *d = rig_device(r, all);
    rig_step(r, &d, &all, 1, (step_span){.n_rows = N_TOKENS, .n_outputs = N_TOKENS}, logits);
    d->free(d);
}

// Copies the first `n` positions of session 0 to session 1.
static void rig_copy_session(rig *r, device *d, block_range blocks, int n) {
    for (int kind = TRANSFER_PAGE; kind <= TRANSFER_LIVE; kind++) {
        const state_transfer out = {.session = 0, .kind = kind, .end = n};
        const state_transfer in = {.session = 1, .kind = kind, .end = n, .is_inward = true};
        uint8_t *bytes = arena_alloc(&r->arena, transfer_bytes(&out, &r->plan, blocks), 1, NULL);
        rig_expect(r, d->transfer_state(d, &out, bytes, blocks, &r->error) &&
                          d->transfer_state(d, &in, bytes, blocks, &r->error));
    }
}

// With a device for each layer: a prefill of half of the tokens that wants one output, a copy of
// the state to another session, and decode there. It fills the logits from row N_TOKENS / 2 - 1.
static void rig_run_by_layers(rig *r, logit_rows *logits) {
    device *devices[N_LAYERS];
    block_range ranges[N_LAYERS];
    for (int i = 0; i < N_LAYERS; i++) {
        ranges[i].first = i == 0 ? 0 : network_layer_start(&r->net, i);
        ranges[i].end = i == N_LAYERS - 1 ? r->net.n_blocks : network_layer_start(&r->net, i + 1);
        devices[i] = rig_device(r, ranges[i]);
    }
    rig_step(r, devices, ranges, N_LAYERS, (step_span){.n_rows = N_TOKENS / 2, .n_outputs = 1},
             logits);
    for (int i = 0; i < N_LAYERS; i++) rig_copy_session(r, devices[i], ranges[i], N_TOKENS / 2);
    for (int at = N_TOKENS / 2; at < N_TOKENS; at++) {
        const step_span span = {.session = 1, .position = at, .n_rows = 1, .n_outputs = 1};
        rig_step(r, devices, ranges, N_LAYERS, span, logits);
    }
    for (int i = 0; i < N_LAYERS; i++) devices[i]->free(devices[i]);
}

static bool rows_equal(const logit_rows *a, const logit_rows *b, int first_row) {
    for (int row = first_row; row < N_TOKENS; row++)
        for (int i = 0; i < N_VOCAB; i++)
            if (a->at[row][i] != b->at[row][i]) return false;
    return true;
}

static void test_layers_of_any_size(void) {
    static const struct {
        const char *path, *layout;
        int starts[N_LAYERS + 1], n_state_slots;
    } cases[] = {
        {HYBRID_MODEL, "D0 A3F3 D2F1F2", {1, 2, 4, 7}, 3},
        {HYBRID_MODEL, "F0 D0A1 F1D2A3", {1, 2, 4, 7}, 4}, // the last block mixes rows
        {HYBRID_MODEL, "D0A3F0 D2F1 F2", {1, 4, 6, 7}, 3},
        {INDEXED_MODEL, "A0 A1A2 F0A3F1", {1, 2, 4, 7}, 7}, // neighbours with two caches each
    };
    static logit_rows whole, by_layers;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *name = cases[i].layout;
        rig r;
        rig_open(&r, cases[i].path, name);
        for (int layer = 0; layer <= N_LAYERS; layer++)
            CHECK(network_layer_start(&r.net, layer) == cases[i].starts[layer], "%s: layer %d",
                  name, layer);
        int n_declared = 0;
        for (int k = 0; k < r.plan.n_ops; k++)
            if (op_holds_state(&r.plan.ops[k])) n_declared++;
        CHECK(n_declared == cases[i].n_state_slots && r.net.n_state_slots == n_declared,
              "%s: %d states in %d slots", name, n_declared, r.net.n_state_slots);
        rig_run_whole(&r, &whole);
        rig_run_by_layers(&r, &by_layers);
        CHECK(rows_equal(&whole, &by_layers, N_TOKENS / 2 - 1), "%s", name);
        rig_close(&r);
    }
}

static void test_grouping_keeps_the_logits(void) {
    static logit_rows loaded, regrouped;
    rig r;
    rig_open(&r, HYBRID_MODEL, "D0 F0A1 F1D2F2");
    rig_run_whole(&r, &regrouped);
    rig_expect(&r, network_load(&r.net, &r.gguf, &r.arena, &r.error) &&
                       plan_build(&r.plan, &r.net, &r.arena, &r.error));
    rig_run_whole(&r, &loaded);
    CHECK(rows_equal(&loaded, &regrouped, 0), "the same blocks in other layers");
    rig_close(&r);
}

// A RoPE of no pairs must do what a RoPE that turns every pair by 0 does.
static void test_block_without_rope(void) {
    static const double zeros[NETWORK_MAX_HEAD_SIZE];
    static logit_rows usual, unturned, absent;
    rig r;
    rig_open(&r, HYBRID_MODEL, "A3F3");
    rig_run_whole(&r, &usual);
    r.net.blocks[1].attention.rope = &(rope){.n_pairs = 0};
    rig_run_whole(&r, &absent);
    r.net.blocks[1].attention.rope = &r.net.ropes[0];
    r.net.ropes[0].frequencies = zeros;
    rig_run_whole(&r, &unturned);
    CHECK(rows_equal(&absent, &unturned, 0), "no pairs against angles of 0");
    CHECK(!rows_equal(&absent, &usual, 0), "RoPE has no effect");
    rig_close(&r);
}

static void test_too_many_blocks(void) {
    rig r;
    const architecture *arch = NULL;
    binder b = rig_begin(&r, HYBRID_MODEL, &arch);
    for (int i = 0; i <= NETWORK_MAX_BLOCKS; i++) network_add(&b, BLOCK_FEED_FORWARD, NULL);
    CHECK(!network_finish(&b) && strstr(r.error.message, "residual blocks"), "%s", r.error.message);
    CHECK(r.net.n_blocks <= NETWORK_MAX_BLOCKS, "%d", r.net.n_blocks);
    rig_close(&r);
}

int main(void) {
    RUN(test_layers_of_any_size);
    RUN(test_grouping_keeps_the_logits);
    RUN(test_block_without_rope);
    RUN(test_too_many_blocks);
    return check_summary();
}
