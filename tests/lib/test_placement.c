// Placement, as tables: made-up machines go in, and a placement comes out. No weights exist.
#include "node/synthetic_model.h"
#include "placement/placement.h"

#include "check.h"

enum { N_LAYERS = 40, MIB = 1 << 20 };

// 40 layers, with 100 MiB of weights in each block.
#define LARGE                                                                                      \
    "block_count=40 context_length=16777216 embedding_length=2560 attention.head_count=20 "        \
    "attention.head_count_kv=20 "
static const synthetic_shape dense_shape = {"llama", LARGE "feed_forward_length=3392", "", 32,
                                            .formats = {{"", FORMAT_F32}}};

// Its experts are too narrow to be cut in four.
static const synthetic_shape moe_shape = {
    "qwen3moe",
    "block_count=4 context_length=4096 embedding_length=1024 attention.head_count=8 "
    "attention.head_count_kv=4 expert_count=64 expert_used_count=4 "
    "expert_feed_forward_length=512",
    " output.weight ", 256, .formats = {{"_exps", FORMAT_Q4_K}, {"", FORMAT_Q8_0}}};

static arena memory;
// Qwen3.6-35B-A3B, with 8 of its layers: 0.7 GiB of dense weights, and 3.6 GiB of experts.
static const synthetic_shape hybrid_shape = {
    "qwen35moe",
    "context_length=262144 block_count=8 full_attention_interval=4 embedding_length=2048 "
    "attention.head_count=16 attention.head_count_kv=2 attention.key_length=256 "
    "attention.value_length=256 rope.dimension_count=64 ssm.time_step_rank=32 ssm.group_count=16 "
    "ssm.state_size=128 expert_feed_forward_length=512 expert_shared_feed_forward_length=512 "
    "expert_used_count=8 expert_count=256",
    " ffn_down_shexp.weight output.weight ", 248320,
    .formats = {{"_exps", FORMAT_Q4_K}, {"output", FORMAT_Q6_K}, {"", FORMAT_Q8_0}}};

static plan dense, moe, hybrid;

typedef struct machine {
    double speed; // relative; 0 ends a list
    uint64_t mib;
    uint64_t host; // machines with the same one, other than 0, share their memory
    uint64_t gpu_mib;
    bool maps_file;
    double round_trip;
    layer_history last;
} machine;

#define AMPLE .mib = 20000
#define HAD(first, n, machines, pace) .last = {machines, first, n, pace}

static node_description describe(const machine *given, int index) {
    const memory_pool host = {given->host, given->mib * MIB};
    const float rate = (float)(1e10 * given->speed);
    return (node_description){
        .address = index ? "a worker" : NULL,
        .resources = {.pools = {host, host, host},
                      .gpu = {.free_bytes = given->gpu_mib * MIB,
                              .own = given->gpu_mib * MIB,
                              .name = "(a GPU)"},
                      .n_threads = 1,
                      .has_file = index == 0 || given->maps_file,
                      .maps_file = given->maps_file},
        .speed = {.read_rate = rate, .multiply_adds = 10 * rate},
        .shared_read_rate = rate,
        .round_trip = given->round_trip,
        .link_rate = 1e15,
        .last_layers = given->last,
    };
}

static placement_request request_for(const plan *p, const machine *machines, split_mode split) {
    placement_request r = {
        .plan = p,
        .config.cpu = {.kernels = scalar_kernels(), .n_threads = 1, .n_threads_batch = 1},
        .split = split,
        .n_ctx = 32,
        .n_batch = 32,
        .n_sessions = 1,
    };
    for (; machines[r.n_nodes].speed > 0; r.n_nodes++)
        r.nodes[r.n_nodes] = describe(&machines[r.n_nodes], r.n_nodes);
    if (placement_considers_tensors(&r) && placement_check_tensors(&r, &r.tensor_obstacle))
        r.shards = node_cut_shards(p->net, r.n_nodes, &memory, &r.tensor_obstacle);
    return r;
}

// ---- Layers

static void test_layers(void) {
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
        {"a small coordinator", {{1, .mib = 2100}, {1, AMPLE}, {1, AMPLE}}, {10, 15, 15}},
        {"too large for either", {{1, .mib = 5000}, {1, .mib = 5000}}, {20, 20}},
        {"too large for their host", {{1, 5000, .host = 7}, {1, 5000, .host = 7}}, {0}},
        {"two on a host, and a third",
         {{1, 3300, .host = 7}, {1, 3300, .host = 7}, {1, 6000, .host = 8}},
         {8, 8, 24}},
        {"a small worker that maps", {{1, AMPLE}, {1, 1100, .maps_file = true}}, {35, 5}},
        {"a disturbed calibration", {{1, AMPLE}, {1.8, AMPLE, HAD(20, 20, 2, 1)}}, {20, 20}},
        {"a real change of speed", {{1, AMPLE}, {3, AMPLE, HAD(20, 20, 2, 1)}}, {10, 30}},
        {"a last split that is near", {{1, AMPLE}, {1, AMPLE, HAD(22, 18, 2, 1)}}, {22, 18}},
        {"one that is lopsided", {{1, AMPLE}, {1, AMPLE, HAD(5, 35, 2, 1)}}, {20, 20}},
        {"one that no longer fits", {{1, AMPLE}, {1, 3500, HAD(22, 18, 2, 1)}}, {23, 17}},
        {"a worker that has forgotten",
         {{1, AMPLE}, {1, AMPLE}, {1, AMPLE, HAD(26, 14, 3, 1)}},
         {13, 13, 14}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const placement_request r = request_for(&dense, cases[i].machines, SPLIT_LAYERS);
        placement_solution s;
        infer_error error = {0};
        bool fits = placement_solve(&r, &s, &error);
        CHECK(fits == (cases[i].layers[0] > 0), "%s: %s", cases[i].name, error.message);
        for (int n = 0; fits && n < r.n_nodes; n++)
            CHECK(s.chosen.nodes[n].n_layers == cases[i].layers[n], "%s: node %d has %d",
                  cases[i].name, n, s.chosen.nodes[n].n_layers);
    }
}

// ---- The context

static double mib_left(const node_assignment *n) {
    return ((double)n->memory_limit - memory_total(n->need, 1).host) / MIB;
}

static void test_the_default_context_leaves_room(void) {
    static const struct {
        const char *name;
        machine machines[3];
        uint64_t cache_least, cache_most; // MiB
        double least_left;                // MiB, of about 1,000 on the last node
    } cases[] = {
        {"alone", {{1, .mib = 9000}}, 0, 0, 0},
        {"for a worker that restarts", {{1, .mib = 5000}, {1, .mib = 5000}}, 0, 0, 100},
        {"for the prompt cache", {{1, .mib = 9000}}, 1, 8192, 190},
        {"for a small prompt cache", {{1, .mib = 9000}}, 1, 50, 50},
        {"for a cache to be of use", {{1, .mib = 9000}}, 400, 8192, 400},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        placement_request r = request_for(&dense, cases[i].machines, SPLIT_LAYERS);
        r.n_ctx = 0;
        r.prompt_cache_least = cases[i].cache_least * MIB;
        r.prompt_cache_most = cases[i].cache_most * MIB;
        placement_solution s;
        REQUIRE(placement_solve(&r, &s, NULL), "%s", cases[i].name);
        double left = mib_left(&s.chosen.nodes[r.n_nodes - 1]);

        // The KV cache grows by 256 tokens at a time, which is 100 MiB here.
        CHECK(left >= cases[i].least_left && left < cases[i].least_left + 100, "%s: %.1f MiB",
              cases[i].name, left);
    }
}

// ---- Layers or tensors

typedef enum last_choice { CHOSE_NOTHING, CHOSE_LAYERS, CHOSE_TENSORS } last_choice;

// A token takes 0.84 s on one of these machines, and tensors take 41 round trips to halve that.
static void test_auto(void) {
    static const struct {
        const char *reason;
        last_choice last;
        int last_threads;
        double round_trip, last_round_trip;
        uint64_t worker_mib; // 0: ample
    } cases[] = {
        {"by tensors, as decoding is predicted", CHOSE_NOTHING, 1, 1e-4, 0, 0},
        {"by tensors, as decoding is predicted", CHOSE_NOTHING, 1, 7e-3, 0, 0},  // a gain of 20%
        {"by layers, as decoding is predicted", CHOSE_NOTHING, 1, 8.5e-3, 0, 0}, // of 10%
        {"by tensors, as was chosen before", CHOSE_TENSORS, 1, 12e-3, 7e-3, 0},
        {"by layers, as was chosen before", CHOSE_LAYERS, 1, 3e-3, 8.5e-3, 0},
        {"by tensors, as decoding is predicted", CHOSE_LAYERS, 1, 1e-4, 8.5e-3, 0}, // another link
        {"by tensors, as decoding is predicted", CHOSE_LAYERS, 2, 1e-4, 1e-4, 0},
        {"by layers, as worker a worker with its part", CHOSE_TENSORS, 1, 1e-4, 1e-4, 3000},
        {"by layers, as a tensor split would cut the context", CHOSE_NOTHING, 1, 1e-4, 0, 11000},
        {"by tensors, as was chosen before", CHOSE_TENSORS, 1, 1e-4, 1e-4, 11000},
        {"by layers, as a tensor split would cut the context", CHOSE_TENSORS, 1, 1e-4, 1e-4, 5000},
    };
    const machine machines[] = {{1, AMPLE}, {1, AMPLE}, {.speed = 0}};
    const placement_request both = request_for(&dense, machines, SPLIT_AUTO);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        placement_request r = both;
        node_description *worker = &r.nodes[1];
        if (cases[i].last) {
            worker->round_trip = cases[i].last_round_trip;
            worker->resources.n_threads = cases[i].last_threads;
            const placement last = {.splits_tensors = cases[i].last == CHOSE_TENSORS};
            worker->last_split = placement_history(&r, &last, 1);
        }
        worker->round_trip = cases[i].round_trip;
        worker->resources.n_threads = 1;
        if (cases[i].worker_mib) {
            worker->resources.pools[0].free_bytes = cases[i].worker_mib * MIB;
            r.n_ctx = 0;
        }
        placement_solution s;
        CHECK(placement_solve(&r, &s, NULL) && strstr(s.reason, cases[i].reason), "case %d: %s", i,
              s.reason);
        CHECK(s.chosen.splits_tensors == (strstr(cases[i].reason, "by tensors") != NULL) &&
                  s.is_new_choice == !strstr(cases[i].reason, "chosen before"),
              "case %d", i);
    }
}

static void test_a_noisy_rate_is_the_same_link(void) {
    static const struct {
        double round_trip, last_rate, rate;
        const char *reason;
    } cases[] = {
        {6e-3, 1e11, 1e8, "by layers, as was chosen before"},
        {6e-3, 1e8, 1e11, "by layers, as was chosen before"},
        {1e-4, 1e8, 2e9, "by tensors, as decoding is predicted"}, // from Ethernet to USB4
    };
    const machine machines[] = {{1, AMPLE}, {1, AMPLE}, {.speed = 0}};
    placement_request r = request_for(&dense, machines, SPLIT_AUTO);
    node_description *worker = &r.nodes[1];
    for (int i = 0; i < COUNT_OF(cases); i++) {
        worker->round_trip = cases[i].round_trip;
        worker->link_rate = cases[i].last_rate;
        worker->last_split = placement_history(&r, &(placement){0}, 1);
        worker->link_rate = cases[i].rate;
        placement_solution s;
        CHECK(placement_solve(&r, &s, NULL) && strstr(s.reason, cases[i].reason), "case %d: %s", i,
              s.reason);
    }
}

static void test_predictions(void) {
    const machine machines[] = {{1, AMPLE}, {1, AMPLE}, {.speed = 0}};
    placement_request r = request_for(&dense, machines, SPLIT_AUTO);
    placement_solution s;
    REQUIRE(placement_solve(&r, &s, NULL), "on a perfect link");
    const double token = 1 / s.alone.decode, by_tensors = 1 / s.by_tensors.decode;
    CHECK(fabs(token * 1e10 / (N_LAYERS * 200.0 * MIB) - 1) < 0.05, "a token reads the model");
    CHECK(fabs(s.by_layers.decode * token - 1) < 0.01, "layers decode as one machine does");
    CHECK(token / by_tensors > 1.9 && token / by_tensors < 2, "a gain of %.3f", token / by_tensors);
    CHECK(s.by_layers.prefill > 1.3 * s.alone.prefill, "prefill by layers");
    r.n_ctx = r.n_batch = 2048;
    REQUIRE(placement_solve(&r, &s, NULL), "with a large batch");
    CHECK(s.by_tensors.prefill > 1.8 * s.alone.prefill, "prefill by tensors");
    r.nodes[1].round_trip = 1;
    REQUIRE(placement_solve(&r, &s, NULL), "on a slow link");
    CHECK(fabs(1 / s.by_layers.decode - token - 1) < 0.01, "layers take one round trip");
    CHECK(fabs(1 / s.by_tensors.decode - by_tensors - (N_LAYERS + 1)) < 0.01,
          "tensors take one for each layer, and one more");
}

// ---- GPUs

static void test_ranks_follow_the_smallest_gpu(void) {
    static const struct {
        uint64_t gpu_mib; // the worker's
        split_mode split;
        bool takes_tensors, evicts;
    } cases[] = {
        {1000, SPLIT_AUTO, true, false},
        {100, SPLIT_AUTO, false, false},
        {100, SPLIT_TENSORS, true, true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const machine machines[] = {
            {1, AMPLE, .gpu_mib = 1000}, {1, AMPLE, .gpu_mib = cases[i].gpu_mib}, {.speed = 0}};
        const placement_request r = request_for(&moe, machines, cases[i].split);
        placement_solution s;
        infer_error error = {0};
        REQUIRE(placement_solve(&r, &s, &error), "case %d: %s", i, error.message);
        const node_assignment *nodes = s.chosen.nodes;
        CHECK(s.chosen.splits_tensors == cases[i].takes_tensors &&
                  (cases[i].takes_tensors || strstr(s.reason, "off the GPUs")),
              "case %d: %s", i, s.reason);
        CHECK((nodes[0].need.evicted > 0) == cases[i].evicts &&
                  nodes[0].need.evicted == nodes[1].need.evicted,
              "case %d", i);
    }
}

// Each of these leaves the first MoE block to the CPU, even on a rank that has no part in it.
static void test_ranks_count_layers_alike(void) {
    static const struct {
        int n_gpu_layers, n_cpu_moe, n_evicted;
    } cases[] = {{4, 0, 0}, {0, 1, 0}, {0, 0, 2}};
    const node_shard *shards = node_cut_shards(moe.net, 4, &memory, NULL);
    REQUIRE(shards, "the shards");
    const int first_moe = network_layer_start(moe.net, 1) - 1;
    int n_without_a_part = 0;
    for (int i = 0; i < 4 * COUNT_OF(cases); i++) {
        const node_shard *shard = &shards[i % 4];
        const node_config config = {
            .cpu = {.plan = &shard->plan, .blocks = shard->owned},
            .gpu = {.free_bytes = 1,
                    .n_layers = cases[i / 4].n_gpu_layers,
                    .n_cpu_moe = cases[i / 4].n_cpu_moe},
            .fit.n_evicted = cases[i / 4].n_evicted,
        };
        offload_marks marks;
        offload_mark(&config, &marks);
        for (int b = 0; b < moe.net->n_blocks; b++) {
            if (!block_is_routed(&moe.net->blocks[b])) continue;
            CHECK(marks.on_gpu[b] == (shard->owned[b] && b > first_moe), "case %d, block %d", i, b);
            if (!shard->owned[b]) n_without_a_part++;
        }
    }
    CHECK(n_without_a_part > 0, "some ranks have no part in some blocks");
}

// The context and the batch are left to placement. No layer leaves the GPU for a longer context.
static void test_small_gpus(void) {
    static const struct {
        const char *name;
        machine machine;
        int n_cpu_moe;
        int least_ctx, n_batch, n_stored;
        bool has_copies, has_lm_head;
    } cases[] = {
        {"all fits", {1, AMPLE, .gpu_mib = 8000}, 0, 262144, 2048, 0, false, true},
        {"most fits", {1, AMPLE, .gpu_mib = 4000}, 0, 32768, 4096, 2, true, true},
        {"little fits", {1, AMPLE, .gpu_mib = 2000}, 0, 32768, 4096, 8, true, true},
        {"and the host is small too", {1, 4500, .gpu_mib = 2400}, 0, 32768, 4096, 6, true, true},
        {"a fifth", {1, AMPLE, .gpu_mib = 987}, 0, 32768, 4096, 8, true, false},
        {"no room for the large batch", {1, AMPLE, .gpu_mib = 800}, 0, 32768, 2048, 8, true, false},
        {"a flag", {1, AMPLE, .gpu_mib = 4000}, 8, 262144, 4096, 8, false, true},
        {"a flag, and little room", {1, AMPLE, .gpu_mib = 950}, 8, 8192, 512, 8, false, true},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const machine machines[] = {cases[i].machine, {.speed = 0}};
        placement_request r = request_for(&hybrid, machines, SPLIT_LAYERS);
        r.n_ctx = r.n_batch = 0;
        r.nodes[0].resources.gpu.n_cpu_moe = cases[i].n_cpu_moe;
        placement_solution s;
        infer_error error = {0};
        REQUIRE(placement_solve(&r, &s, &error), "%s: %s", cases[i].name, error.message);
        bool owned[NETWORK_MAX_BLOCKS];
        offload_marks marks;
        const node_config config = placement_config(&r, &s.chosen, 0, owned);
        offload_mark(&config, &marks);
        const int lm_head = hybrid.net->n_blocks - 1;
        CHECK(s.chosen.n_ctx >= cases[i].least_ctx && s.chosen.n_batch == cases[i].n_batch &&
                  marks.n_with_stored_experts == cases[i].n_stored &&
                  (config.fit.n_expert_slots > 0) == cases[i].has_copies &&
                  marks.on_gpu[lm_head] == cases[i].has_lm_head,
              "%s: a context of %d, a batch of %d, and %d copies in %d layers", cases[i].name,
              s.chosen.n_ctx, s.chosen.n_batch, config.fit.n_expert_slots,
              marks.n_with_stored_experts);
        for (int b = 1; b < lm_head; b++) CHECK(marks.on_gpu[b], "%s: block %d", cases[i].name, b);
    }
}

static void make_plan(plan *p, const synthetic_shape *shape) {
    infer_error error;
    const network *net = synthetic_new(shape, &memory, &error);
    if (net && plan_build(p, net, &memory, &error)) return;
    puts(error.message);
    exit(1);
}

int main(void) {
    make_plan(&dense, &dense_shape);
    make_plan(&moe, &moe_shape);
    make_plan(&hybrid, &hybrid_shape);
    RUN(test_small_gpus);
    RUN(test_layers);
    RUN(test_the_default_context_leaves_room);
    RUN(test_auto);
    RUN(test_a_noisy_rate_is_the_same_link);
    RUN(test_predictions);
    RUN(test_ranks_follow_the_smallest_gpu);
    RUN(test_ranks_count_layers_alike);
    arena_free(&memory);
    return check_summary();
}
