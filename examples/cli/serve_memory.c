// serve_memory.c: plans the model, which reads no weights, and gives the server memory from what is
// left. If that is too little, an automatic context is shortened and the model planned again.
#include "cli/serve_memory.h"

#include "cli/commands.h"
#include "common/embedding.h"

// A context this short is not shortened further to make room for the server.
enum { SHORT_CONTEXT = 2048 };

// An encoder never has a prompt cache to measure this by, but it runs only on this machine's CPU.
static uint64_t measure_left(const infer_model *model) {
    const infer_model_info *plan = infer_model_describe(model);
    if (!model_is_encoder(model)) return plan->prompt_cache_bytes;
    uint64_t used = plan->weight_bytes + plan->state_bytes + plan->buffer_bytes;
    return plan->memory_limit > used ? plan->memory_limit - used : 0;
}

static server_room find_room(const infer_model *model, const cli_options *options) {
    const infer_model_info *plan = infer_model_describe(model);
    uint64_t left = measure_left(model);
    uint64_t cache = options->cache_mebibytes < 0 ? left : (uint64_t)options->cache_mebibytes << 20;
    server_room room = {
        .most = left, .unused = left > cache ? left - cache : 0, .n_ctx = plan->n_ctx};
    if (options->n_ctx || plan->n_ctx >= plan->n_ctx_train) return room;

    // An automatic context took all the memory, except a quarter as much for the prompt cache. The
    // context shrinks with the model's budget, and grows if the prompt cache needs less.
    room.most += plan->state_bytes / 2;
    room.n_ctx += plan->n_ctx / 4;
    return room;
}

bool serve_memory_divide(server_limits *limits, cli_options *options, bool is_shared,
                         infer_error *error) {
    const bool may_shorten = !options->n_ctx;
    for (;;) {
        // A prompt cache without a limit takes all that the plan leaves, and so measures it.
        cli_options trial = *options;
        trial.cache_mebibytes = -1;
        trial.cache_dir = NULL;
        infer_model *plan = load_model(&trial, INFER_LOAD_PLAN, 0, error);
        if (!plan) return false;
        const infer_model_info *info = infer_model_describe(plan);
        uint64_t memory = info->memory_limit;
        int n_ctx = info->n_ctx;
        server_room room = find_room(plan, options);
        room.is_shared = is_shared;
        bool fits = limits_choose(limits, plan, room, error);
        infer_model_free(plan);
        if (may_shorten && n_ctx > SHORT_CONTEXT && (!fits || limits->is_cramped)) {
            options->n_ctx = n_ctx / 4 * 3;
            continue;
        }
        if (fits) options->memory_limit = (double)(memory - limits->total_bytes);
        return fits;
    }
}
