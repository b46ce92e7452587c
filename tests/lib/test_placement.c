// The division of layers among made-up machines, whose speeds and memory the test decides.
#include "engine/engine.h"

#include "models.h"

enum { N_LAYERS = 40, MIB = 1 << 20 };

typedef struct machine {
    double speed;
    uint64_t mib;
    uint64_t host;
    wire_load remembered;
    uint32_t flags;
} machine;

// A model of N_LAYERS copies of a fixture's last layer, each with 100 MiB of weights to a block.
static infer_model *tall_model(void) {
    infer_model *m = model_open(DENSE_MODEL, (infer_model_options){.scope = INFER_LOAD_PLAN});
    network *net = &m->net;
    enum { N_BLOCKS = 2 * N_LAYERS + 2 };
    static residual_block blocks[N_BLOCKS];
    static infer_block_info infos[N_BLOCKS];
    static weight weights[N_BLOCKS - 2];
    static bool owned[N_BLOCKS];
    static gguf_tensor tensor;
    tensor.format = format_find(FORMAT_F32);
    blocks[0] = net->blocks[0];
    blocks[N_BLOCKS - 1] = net->blocks[net->n_blocks - 1];
    for (int i = 1; i < N_BLOCKS - 1; i++) {
        blocks[i] = net->blocks[2 - i % 2];
        blocks[i].layer = (i - 1) / 2;
        weights[i - 1] =
            (weight){i - 1, WEIGHT_MATRIX, &tensor, tensor.format, .n_in = 1024, 25600, 1, i};
        infos[i].weight_bytes = weight_bytes(&weights[i - 1]);
    }
    net->blocks = blocks;
    net->weights = weights;
    net->n_blocks = N_BLOCKS;
    net->n_weights = COUNT_OF(weights);
    net->n_layers = N_LAYERS;
    m->blocks = infos;
    m->owned = owned;
    if (!plan_build(&m->plan, net, &m->arena, NULL)) abort();
    return m;
}

static bool place(infer_model *m, const machine *machines) {
    for (m->info.n_nodes = 0; machines[m->info.n_nodes].speed > 0; m->info.n_nodes++) {
        const machine *given = &machines[m->info.n_nodes];
        memory_pool pool = {given->host, given->mib * MIB};
        m->nodes[m->info.n_nodes] =
            (node){.info = {.n_threads = 1, .speed = given->speed},
                   .offer = {{pool, pool, pool}, .flags = given->flags, given->remembered}};
    }
    return placement_choose(m, NULL);
}

#define AMPLE .mib = 20000
#define HAD(first, n, machines, speed)                                                             \
    .remembered = {.first_layer = (first), (n), .n_machines = (machines), (speed)}

static void test_splits(void) {
    static const struct {
        const char *name;
        machine machines[5];
        int layers[4]; // none: it does not fit
    } cases[] = {
        {"like machines", {{1, AMPLE}, {1.1, AMPLE}}, {20, 20}},
        {"four", {{1, AMPLE}, {1, AMPLE}, {1, AMPLE}, {1, AMPLE}}, {10, 10, 10, 10}},
        {"a faster worker", {{1, AMPLE}, {3, AMPLE}}, {10, 30}},
        {"a useless worker", {{1, AMPLE}, {0.001, AMPLE}}, {40, 0}},
        {"a small worker", {{1, AMPLE}, {1, .mib = 1100}}, {35, 5}},
        {"a small head", {{1, .mib = 2100}, {1, AMPLE}, {1, AMPLE}}, {10, 15, 15}},
        {"too large for either", {{1, .mib = 5000}, {1, .mib = 5000}}, {20, 20}},
        {"too large for their host", {{1, 5000, .host = 7}, {1, 5000, .host = 7}}, {0}},
        {"two on a host, and a third",
         {{1, 3300, .host = 7}, {1, 3300, .host = 7}, {1, 6000, .host = 8}},
         {8, 8, 24}},
        {"a small worker that maps",
         {{1, AMPLE}, {1, 1100, .flags = OFFER_HAS_FILE | OFFER_MAPS_FILE}},
         {35, 5}},
        {"a disturbed trial", {{1, AMPLE}, {1.8, AMPLE, HAD(20, 20, 2, 1)}}, {20, 20}},
        {"a real change of speed", {{1, AMPLE}, {3, AMPLE, HAD(20, 20, 2, 1)}}, {10, 30}},
        {"a last split that is near", {{1, AMPLE}, {1, AMPLE, HAD(22, 18, 2, 1)}}, {22, 18}},
        {"one that is lopsided", {{1, AMPLE}, {1, AMPLE, HAD(5, 35, 2, 1)}}, {20, 20}},
        {"one that no longer fits", {{1, AMPLE}, {1, 3500, HAD(22, 18, 2, 1)}}, {23, 17}},
        {"a worker that has forgotten",
         {{1, AMPLE}, {1, AMPLE}, {1, AMPLE, HAD(26, 14, 3, 1)}},
         {13, 13, 14}},
    };
    infer_model *m = tall_model();
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const int *expected = cases[i].layers;
        bool fits = place(m, cases[i].machines);
        CHECK(fits == (expected[0] > 0), "%s", cases[i].name);
        for (int n = 0; fits && n < m->info.n_nodes; n++)
            CHECK(m->nodes[n].info.n_layers == expected[n], "%s: machine %d has %d", cases[i].name,
                  n, m->nodes[n].info.n_layers);
    }
    infer_model_free(m);
}

static void test_the_default_context_leaves_room(void) {
    infer_model *m = tall_model();
    m->options.n_ctx = 0;
    m->net.n_ctx_train = MAX_CONTEXT;
    CHECK(place(m, (machine[]){{1, .mib = 5000}, {1, .mib = 5000}, {.speed = 0}}), "it fits");
    const infer_node_info *n = &m->nodes[1].info;
    uint64_t left = (n->memory_limit - n->weight_bytes - n->state_bytes - n->buffer_bytes) / MIB;
    CHECK(left > 100 && left < 150, "%" PRIu64 " MiB are left of about 1,000 for state", left);
    infer_model_free(m);
}

int main(void) {
    RUN(test_splits);
    RUN(test_the_default_context_leaves_room);
    return check_summary();
}
