// node.h: one machine, which is called a node whether it is the coordinator or a worker.
//
// A node_config says which blocks a node runs, and on what. offload.c divides those blocks between
// its CPU and its GPU, memory.c adds up what they need, and device.c joins the two into one device.
// calibration.c times that device on a synthetic model, and gpu_check.c compares a GPU's results
// with the CPU's. gpu_trial.c uses both to decide whether a GPU that nobody named is used. A
// node_description is all that placement knows of a machine, and a node_assignment is what
// placement gives it. Both are plain data.
#ifndef INFER_NODE_H
#define INFER_NODE_H

#include "cpu/cpu.h"
#include "model/shard.h"
#include "vulkan/gpu.h"

enum { MAX_NODES = 1 + INFER_MAX_WORKERS };

// ---- What a node has

// A node's GPU, and its options for that. With no `free_bytes`, the node has no GPU.
typedef struct node_gpu {
    uint64_t id; // nodes with the same id, other than 0, share one GPU
    uint64_t free_bytes;
    uint64_t own; // the part of free_bytes that is not the host's memory too
    int32_t n_layers, n_cpu_moe;
    char name[64];
} node_gpu;

typedef struct node_resources {
    memory_pool pools[N_POOLS];
    node_gpu gpu;
    char isa[16];
    int n_threads;
    bool has_file;  // it reads the weights from its own file, so none are sent to it
    bool maps_file; // it runs them from that file in place
} node_resources;

// What calibration measures.
typedef struct node_speed {
    float read_rate;        // bytes of weights a second, in decode
    float multiply_adds;    // a second, in prefill
    float hand_off_seconds; // to give the device some blocks, and get the result back
    float block_seconds;    // of a block with almost no weights
} node_speed;

// The layers that placement last gave a worker for this model.
typedef struct layer_history {
    int n_nodes; // in that split; 0: the worker remembers none
    int first_layer, n_layers;
    double pace; // as in node_assignment
} layer_history;

// What `-sm auto` last chose for this model, and the link to the worker at that time.
typedef struct split_history {
    uint64_t machines; // a checksum of all the nodes' resources; 0: the worker remembers nothing
    uint64_t takes_tensors;
    float round_trip, link_rate;
} split_history;

typedef struct node_description {
    const char *address;  // NULL for the coordinator
    bool is_hypothetical; // `info --link` plans for a copy of the coordinator
    node_resources resources;
    node_speed speed;             // zeros if there is only one node
    double shared_read_rate;      // while all nodes decode; 0: not measured
    double round_trip, link_rate; // of the coordinator's link to it: seconds, and bytes a second
    layer_history last_layers;
    split_history last_split;
} node_description;

// ---- What a node runs

// How a node's blocks are made to fit its GPU.
typedef struct gpu_fit {
    int n_evicted; // steps, each of which moves a block or its experts to the CPU; see offload.c
    int n_expert_slots; // the GPU's copies, in each block whose experts have been moved
} gpu_fit;

typedef struct node_config {
    cpu_config cpu; // its `blocks` are all of the node's, the GPU's too
    gpu_adapter adapter;
    node_gpu gpu;
    gpu_fit fit;
    bool is_brief;   // the device runs only a few steps, so a GPU compiles only what those need
    bool can_reload; // the weights can be read again, should the GPU be lost
    const logger *log;
    int n_ctx_loaded; // see node_config_for_session
} node_config;

// The config for measuring a session that may be shorter than the model's context.
INFER_INLINE node_config node_config_for_session(node_config config, int n_ctx) {
    config.n_ctx_loaded = config.cpu.n_ctx;
    config.cpu.n_ctx = n_ctx;
    return config;
}

// One rank's part of a model under tensor parallelism.
typedef struct node_shard {
    network net;
    plan plan;
    bool owned[NETWORK_MAX_BLOCKS]; // the blocks that the rank has a part of
} node_shard;

// A drafter's network, which the coordinator runs on a device of its own.
typedef struct node_drafter {
    const plan *plan; // NULL: there is none
    const bool *blocks;
    int n_batch, max_ctx;
} node_drafter;

// ---- Memory

typedef struct memory_need {
    footprint host, gpu;
    uint64_t evicted; // as in offload_marks
} memory_need;

// Bytes that the code around a device needs on the host.
typedef struct memory_overhead {
    uint64_t fixed;
    uint64_t per_row; // of a batch
    uint64_t per_session;
    uint64_t per_token; // of each session's context
} memory_overhead;

INFER_INLINE memory_overhead memory_overhead_add(memory_overhead a, memory_overhead b) {
    return (memory_overhead){a.fixed + b.fixed, a.per_row + b.per_row,
                             a.per_session + b.per_session, a.per_token + b.per_token};
}

// Bytes in use. They are doubles, since options can ask for more than an integer holds.
typedef struct memory_used {
    double host, gpu;
} memory_used;

// Adds the state of `n_sessions`, which may be negative.
INFER_INLINE memory_used memory_add_sessions(memory_used used, memory_need need, int n_sessions) {
    used.host += n_sessions * (double)need.host.session;
    used.gpu += n_sessions * (double)need.gpu.session;
    return used;
}

// The weights, the buffers and the state of `n_sessions`.
INFER_INLINE memory_used memory_total(memory_need need, int n_sessions) {
    const memory_used fixed = {(double)(need.host.weights + need.host.buffers),
                               (double)(need.gpu.weights + need.gpu.buffers)};
    return memory_add_sessions(fixed, need, n_sessions);
}

// What a GPU with unified memory uses beyond its own part comes out of the host's memory.
INFER_INLINE double memory_on_host(memory_used used, const node_gpu *has) {
    return used.host + fmax(fmin(used.gpu, (double)has->free_bytes) - (double)has->own, 0);
}

typedef struct node_assignment {
    int first_layer, n_layers; // under tensor parallelism, all of them
    double pace;               // its speed in prefill over the coordinator's, as placement took it
    node_gpu gpu;              // its share of its GPU
    gpu_fit fit;
    memory_need need;
    uint64_t memory_limit; // of the host
} node_assignment;

// ---- node.c

// The options of a model or of a worker that concern its GPU.
typedef struct gpu_options {
    const char *device;
    int n_gpu_layers, n_cpu_moe;
    uint64_t memory_limit;
    const char *verdict_folder;
    uint64_t model_bytes; // 0: not known
} gpu_options;

// Sets the config's adapter and gpu.
INFER_PRIVATE bool node_find_gpu(node_config *config, gpu_options options, infer_error *err);

// What this machine has free now. A `memory_limit` other than 0 replaces what the system says.
INFER_PRIVATE node_resources node_find_resources(const node_config *config, uint64_t memory_limit);

// Fails unless a worker would compute as the coordinator does, which tensor parallelism needs.
INFER_PRIVATE bool node_check_alike(const node_resources *coordinator, const node_resources *worker,
                                    const char *address, infer_error *err);

// Flags the blocks of a run of layers. The coordinator also has the embedding and the LM head.
INFER_PRIVATE void node_mark_layers(bool *owned, const network *net, int first_layer, int n_layers,
                                    bool is_coordinator);

// Cuts a network into the shards of all ranks. They live in the arena.
INFER_PRIVATE node_shard *node_cut_shards(const network *whole, int n_ranks, arena *a,
                                          infer_error *err);

// The config of a drafter's device, beside the device of its target.
INFER_PRIVATE node_config node_config_for_drafter(const node_config *target,
                                                  const node_drafter *drafter);

// ---- offload.c

// Where a node's blocks are. One whose routed experts are stored on the CPU is on both devices.
typedef struct offload_marks {
    bool on_gpu[NETWORK_MAX_BLOCKS], on_cpu[NETWORK_MAX_BLOCKS];
    bool has_stored_experts[NETWORK_MAX_BLOCKS];
    int n_with_stored_experts;
    uint64_t evicted; // bytes of weights that a token reads on the CPU, as they do not fit the GPU
} offload_marks;

INFER_PRIVATE void offload_mark(const node_config *config, offload_marks *marks);

// The order of eviction. Little of the embedding is read, and a token reads only a few experts. The
// LM head costs as much as any other weights in decode, but nothing in prefill. It is large, so it
// goes early only where copies of experts can use the room that it leaves.
typedef enum eviction_round {
    EVICT_EMBEDDING,
    EVICT_EXPERTS,
    EVICT_LM_HEAD,
    EVICT_THE_REST,
} eviction_round;

// The number of evictions in all the rounds up to `last`.
INFER_PRIVATE int offload_count_evictions(const node_config *config, eviction_round last);

// Logs which blocks a node with a GPU runs on its CPU.
INFER_PRIVATE void offload_explain(const node_config *config, const char *node_name);

INFER_INLINE gpu_config offload_gpu_config(const node_config *config, const offload_marks *marks) {
    return (gpu_config){
        .plan = config->cpu.plan,
        .blocks = marks->on_gpu,
        .adapter = &config->adapter,
        .allocator = config->cpu.allocator,
        .n_ctx = config->cpu.n_ctx,
        .n_batch = config->cpu.n_batch,
        .n_threads = config->cpu.n_threads_batch,
        .profiler = config->cpu.profiler,
        .n_ctx_loaded = config->n_ctx_loaded,
        .has_stored_experts = marks->has_stored_experts,
        .n_expert_slots = config->fit.n_expert_slots,
        // Lavapipe does most of its compiling at a pipeline's first dispatch anyway.
        .compiles_at_load = !config->is_brief && !config->adapter.is_software,
        .log = config->log,
    };
}

// ---- memory.c

enum { NODE_MAX_PAGE = 256 }; // positions in one transfer of a page

// What the node's device needs.
INFER_PRIVATE memory_need memory_of_device(const node_config *config);

// What the coordinator and a worker need in all.
INFER_PRIVATE memory_need memory_of_coordinator(const node_config *config,
                                                const node_drafter *drafter,
                                                memory_overhead overhead);
INFER_PRIVATE memory_need memory_of_worker(const node_config *config, bool has_file,
                                           memory_overhead overhead);

// The most bytes that one block's part of a state transfer can have.
INFER_PRIVATE size_t memory_of_transfer(const plan *p, const bool *blocks);

// The fewest evictions that make the rest fit the GPU, as far as the options allow any.
INFER_PRIVATE int memory_count_evictions(const node_config *config, int n_sessions);

// The most expert slots that fit the GPU after the config's evictions.
INFER_PRIVATE int memory_count_expert_slots(const node_config *config, int n_sessions);

// ---- device.c

// Starts the node's CPU and GPU as one device, and loads their weights.
INFER_PRIVATE device *node_device_new(const node_config *config, const monitor *m,
                                      infer_error *err);

// ---- calibration.c

enum { CALIBRATION_MAX_BYTES = 256 << 20, CALIBRATION_MAX_LAYERS = 16 };

// The synthetic model to time a node with. A third of its weights are in each format.
typedef struct calibration_request {
    uint32_t n_bytes;
    uint16_t formats[3];
    uint16_t is_decode_only;
} calibration_request;

// It starts zeroed, and stays in place until it is closed.
typedef struct calibration {
    arena arena;
    plan plan;
    bool owned[NETWORK_MAX_BLOCKS];
    device *device;
    float *rows;
} calibration;

// A request in the network's main formats that all the nodes have memory for. Only with
// `predicts_decode` is it larger than the CPU's caches.
INFER_PRIVATE calibration_request calibration_choose(const network *net,
                                                     const node_description *nodes, int n_nodes,
                                                     bool predicts_decode);

// The first call makes the model. Call calibration_close after a failure too.
INFER_PRIVATE bool calibration_run(calibration *c, const node_config *config,
                                   calibration_request wanted, node_speed *speed, infer_error *err);
INFER_PRIVATE void calibration_close(calibration *c);

// ---- gpu_trial.c

// Tries the config's GPU on a model's ops and formats, and reads no weights. If it is wrong, cannot
// run or is slower than the CPU, the config loses its matrix units or the whole GPU, and the log
// says why. The verdict is remembered in `folder`, unless that is NULL.
INFER_PRIVATE void gpu_trial(node_config *config, const gguf *g, const char *const cache_types[2],
                             const char *folder);

// A file that keeps a few bytes about a GPU, named for all that they depend on: the GPU, its
// driver, infer's version and `subject`. A missing, damaged or unwritable one costs only a repeat.
INFER_PRIVATE bool gpu_recall(const gpu_adapter *adapter, const char *folder, const char *subject,
                              void *bytes, size_t size);
INFER_PRIVATE bool gpu_remember(const gpu_adapter *adapter, const char *folder, const char *subject,
                                const void *bytes, size_t size, infer_error *err);

// How many times as long a typical turn of a conversation takes at one speed as at another.
INFER_PRIVATE double gpu_trial_slowdown(node_speed on_gpu, node_speed on_cpu);

// ---- gpu_tuner.c

// Gives an adapter the tuning that is remembered in `folder`, if that is not NULL and has one.
// Returns whether it did.
INFER_PRIVATE bool gpu_recall_tuning(gpu_adapter *adapter, const char *folder);

#endif
