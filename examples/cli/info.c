// info.c: the info command: the machine, a model and its budget. It reads no weights.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/gpu.h"
#include "cli/prediction.h"
#include "platform/platform.h"

#include <stdio.h>
#include <string.h>

static const char *plural(int count) { return count == 1 ? "" : "s"; }

static void print_machine(const infer_gpu_info *gpu) {
    infer_machine_info machine;
    infer_machine_describe(&machine);
    printf("machine\n  kernels       %s\n", machine.isa);
    printf("  CPUs          %d logical, %d physical", machine.n_cpus, machine.n_cores);
    if (machine.n_small_cores) printf(" (%d small)", machine.n_small_cores);
    if (machine.cpu_quota > 0) printf(", a quota of %.3g", machine.cpu_quota);
    printf("\n  layout        %d socket%s, %d NUMA node%s, %d L3 domain%s\n", machine.n_sockets,
           plural(machine.n_sockets), machine.n_numa_nodes, plural(machine.n_numa_nodes),
           machine.n_l3_caches, plural(machine.n_l3_caches));
    printf("  threads       %d, and %d for prompts\n", machine.n_threads, machine.n_threads_batch);
    printf("  memory        %s available\n", size_text(machine.available_bytes).text);
    if (!*gpu->name)
        puts("  GPU           none is used");
    else
        printf("  GPU           %s, %s\n                %s of %s memory, %s matrix units\n",
               gpu->name, gpu->description, size_text(gpu->available_bytes).text,
               gpu->is_unified ? "unified" : "its own", gpu->has_matrix ? "with" : "without");
    if (*gpu->name) printf("  driver        %s\n", gpu->driver);
}

// The library counts a loop as one layer, which has a feed-forward block for each layer of each
// pass. Only the first pass has weights.
static void print_layers(const infer_model_info *info) {
    int loop = -1, n_own = 0, n_all = 0;
    for (int i = 0; i < info->n_blocks; i++) {
        const infer_block_info *block = info->blocks[i];
        if (strcmp(block->kind, "feed-forward") != 0 && strcmp(block->kind, "experts") != 0)
            continue;
        n_all++;
        n_own += block->weight_bytes > 0;
        if (block->weight_bytes == 0) loop = block->layer;
    }
    printf("  layers        %d, of width %d\n", n_own, info->n_hidden);
    const int n_looped = n_own - info->n_layers + 1;
    if (loop < 0 && n_looped > 1)
        printf("  shared caches layers %d-%d; below and in flags they count as one, layer %d\n",
               info->n_layers - 1, n_own - 1, info->n_layers - 1);
    if (loop < 0) return;
    printf("  loop          layers %d-%d run %d times; below and in flags they count as one, layer "
           "%d\n",
           loop, loop + n_looped - 1, 1 + (n_all - n_own) / n_looped, loop);
}

static void print_model(const infer_model_info *info) {
    bool billions = info->n_parameters >= 1000000000;
    printf("\nmodel\n  architecture  %s\n", info->architecture);
    printf("  parameters    %.2f %s\n", (double)info->n_parameters * (billions ? 1e-9 : 1e-6),
           billions ? "billion" : "million");
    printf("  file          %s\n", size_text(info->file_bytes).text);
    print_layers(info);
    printf("  vocabulary    %d\n", info->n_vocab);
    if (strcmp(info->pooling, "none") != 0) printf("  pooling       %s\n", info->pooling);
    printf("  context       %d, of %d trained\n", info->n_ctx, info->n_ctx_train);
    printf("  batch         %d\n", info->n_batch);
    printf("  drafters      %s\n", *info->drafters ? info->drafters : "none");
    printf("  kernels       %s\n", info->isa);
    printf("  threads       %d, and %d for prompts\n", info->n_threads, info->n_threads_batch);
    printf("  placement     threads are %spinned", info->is_pinned ? "" : "not ");
    if (info->n_numa_nodes > 1) printf(", and weights divided among %d nodes", info->n_numa_nodes);
    putchar('\n');
}

static bool alike(const infer_block_info *a, const infer_block_info *b) {
    return strcmp(a->kind, b->kind) == 0 && strcmp(a->device, b->device) == 0;
}

// Prints one line for all the blocks of one kind on one device.
static void print_blocks(const infer_model_info *info) {
    printf("\nblocks          count  layers        weights  device\n");
    for (int i = 0; i < info->n_blocks; i++) {
        const infer_block_info *block = info->blocks[i];
        int other = 0, count = 0, last_layer = 0;
        while (!alike(info->blocks[other], block)) other++;
        if (other != i) continue;
        uint64_t bytes = 0;
        for (; other < info->n_blocks; other++) {
            if (!alike(info->blocks[other], block)) continue;
            count++;
            last_layer = info->blocks[other]->layer;
            bytes += info->blocks[other]->weight_bytes;
        }
        char layers[32] = "";
        if (block->layer >= 0)
            snprintf(layers, sizeof layers, count > 1 ? "%d-%d" : "%d", block->layer, last_layer);
        printf("  %-14s%5d  %-10s%11s  %s\n", block->kind, count, layers, size_text(bytes).text,
               block->device);
    }
}

static void print_budget(const infer_model_info *info, const infer_node_info *n) {
    if (info->n_nodes == 1)
        printf("\nmemory budget\n");
    else
        printf("\n%s, %s\n  speed         %.0f GOPS on %d threads\n", node_name(n),
               part_text(info, n).text, 2e-9 * n->speed, n->n_threads);
    if (n->read_rate > 0)
        printf("  decoding      %.1f GB/s of weights, %.0f us a hand-off\n", 1e-9 * n->read_rate,
               1e6 * n->hand_off);
    if (n->address)
        printf("  link          %.0f us round trip, %.0f MB/s\n", 1e6 * n->round_trip,
               1e-6 * n->link_rate);
    printf("  weights       %s\n", size_text(n->weight_bytes).text);
    printf("  state         %s\n", size_text(n->state_bytes).text);
    printf("  buffers       %s\n", size_text(n->buffer_bytes).text);
    printf("  total         %s, of %s\n",
           size_text(n->weight_bytes + n->state_bytes + n->buffer_bytes).text,
           size_text(n->memory_limit).text);
    if (n->gpu)
        printf("  on %s\n    weights     %s\n    state       %s\n    buffers     %s\n    total     "
               "  %s, of %s\n",
               n->gpu, size_text(n->gpu_weight_bytes).text, size_text(n->gpu_state_bytes).text,
               size_text(n->gpu_buffer_bytes).text,
               size_text(n->gpu_weight_bytes + n->gpu_state_bytes + n->gpu_buffer_bytes).text,
               size_text(n->gpu_memory_limit).text);
}

// A report is one block of Markdown. It leaves out the host's name.
static void print_report_start(bool has_gpu) {
    char system[256];
    if (has_gpu) note("checking and timing the GPU takes about two minutes\n");
    printf("```\ninfer %s", INFER_VERSION);
    if (platform_name(system, sizeof system)) printf(", on %s", system);
    puts("\n");
}

bool command_info(const cli_options *options, infer_error *error) {
    const char *device = options->check && !options->device ? "vulkan" : options->device;
    infer_gpu_info gpu;
    if (!infer_gpu_describe(device, &gpu, error)) return false;
    infer_model *model = options->model ? load_model(options, INFER_LOAD_PLAN, 0, error) : NULL;
    if (options->model && !model) return false;
    warn_without_simd(options);
    if (options->report) print_report_start(*gpu.name != 0);
    print_machine(&gpu);
    if (model) {
        const infer_model_info *info = infer_model_describe(model);
        print_model(info);
        print_blocks(info);
        for (int i = 0; i < info->n_nodes; i++) print_budget(info, info->nodes[i]);
        if (info->n_nodes > 1) prediction_print(info);
    }
    infer_model_free(model);
    if (!options->report) return !options->check || check_gpu(options, error);
    if (!*gpu.name) report_absent_gpu();
    const bool ok = !*gpu.name || report_gpu(options, error);
    puts("```");
    return ok;
}
