// inspect.c: the tokenize and info commands, which read no weights.
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"

#include <stdio.h>
#include <string.h>

bool command_tokenize(const cli_options *options, infer_error *error) {
    infer_model *model = load_model(options, INFER_LOAD_VOCABULARY, 0, error);
    if (!model) return false;
    buffer text = {0};
    token_list ids = {0};
    unsigned flags =
        (options->bos ? INFER_TOKENIZE_BOS : 0) | (options->special ? INFER_TOKENIZE_SPECIAL : 0);
    const char *given = options->prompt;
    bool ok = (given || input_read(&text, options->file, TEXT_EXACT, error)) &&
              tokens_add_text(&ids, model, given ? given : text.data,
                              given ? strlen(given) : text.size, flags, error);
    for (int i = 0; i < ids.count; i++) printf("%s%d", i ? " " : "", ids.ids[i]);
    if (ok) putchar('\n');
    tokens_free(&ids);
    buffer_free(&text);
    infer_model_free(model);
    return ok;
}

static void print_machine(void) {
    infer_machine_info machine;
    infer_machine_describe(&machine);
    printf("machine\n  kernels       %s\n", machine.isa);
    printf("  CPUs          %d logical, %d physical", machine.n_cpus, machine.n_cores);
    if (machine.cpu_quota > 0) printf(", a quota of %.3g", machine.cpu_quota);
    printf("\n  threads       %d\n", machine.n_threads);
    printf("  memory        %s available\n", size_text(machine.memory_bytes).text);
}

static void print_model(const infer_model_info *info) {
    bool billions = info->n_parameters >= 1000000000;
    printf("\nmodel\n  architecture  %s\n", info->architecture);
    printf("  parameters    %.2f %s\n", (double)info->n_parameters * (billions ? 1e-9 : 1e-6),
           billions ? "billion" : "million");
    printf("  file          %s\n", size_text(info->file_bytes).text);
    printf("  layers        %d, of width %d\n", info->n_layers, info->n_hidden);
    printf("  vocabulary    %d\n", info->n_vocab);
    printf("  context       %d, of %d trained\n", info->n_ctx, info->n_ctx_train);
    printf("  batch         %d\n", info->n_batch);
    printf("  kernels       %s\n", info->isa);
    printf("  threads       %d, and %d for prompts\n", info->n_threads, info->n_threads_batch);
}

static bool alike(const infer_block_info *a, const infer_block_info *b) {
    return strcmp(a->kind, b->kind) == 0 && strcmp(a->device, b->device) == 0;
}

// One line for all the blocks of a kind on a device.
static void print_blocks(const infer_model_info *info) {
    const infer_block_info *end = info->blocks + info->n_blocks;
    printf("\nblocks          count  layers    device      weights\n");
    for (const infer_block_info *block = info->blocks; block < end; block++) {
        const infer_block_info *other = info->blocks;
        while (!alike(other, block)) other++;
        if (other != block) continue;
        int count = 0, last_layer = 0;
        uint64_t bytes = 0;
        for (; other < end; other++) {
            if (!alike(other, block)) continue;
            count++;
            last_layer = other->layer;
            bytes += other->weight_bytes;
        }
        char layers[32] = "";
        if (block->layer >= 0)
            snprintf(layers, sizeof layers, count > 1 ? "%d-%d" : "%d", block->layer, last_layer);
        printf("  %-14s%5d  %-10s%-8s%11s\n", block->kind, count, layers, block->device,
               size_text(bytes).text);
    }
}

static void print_budget(const infer_model_info *info) {
    printf("\nmemory budget\n  weights       %s\n", size_text(info->weight_bytes).text);
    printf("  state         %s\n", size_text(info->state_bytes).text);
    printf("  buffers       %s\n", size_text(info->buffer_bytes).text);
    printf("  total         %s, of %s\n",
           size_text(info->weight_bytes + info->state_bytes + info->buffer_bytes).text,
           size_text(info->memory_limit).text);
}

bool command_info(const cli_options *options, infer_error *error) {
    infer_model *model = options->model ? load_model(options, INFER_LOAD_PLAN, 0, error) : NULL;
    if (options->model && !model) return false;
    print_machine();
    if (!model) return true;
    const infer_model_info *info = infer_model_describe(model);
    print_model(info);
    print_blocks(info);
    print_budget(info);
    infer_model_free(model);
    return true;
}
