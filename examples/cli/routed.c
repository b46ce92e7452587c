// routed.c: a model's end of the control socket, which router/control.h describes.
#include "cli/routed.h"

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/serve_memory.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/prctl.h>

bool routed_is_model(void) { return getenv(CONTROL_VARIABLE) != NULL; }

static bool hear(void *message, size_t size, infer_error *error) {
    return control_receive(CONTROL_DESCRIPTOR, message, size) ||
           FAILURE(error, INFER_ERROR_SYSTEM, CONTROL_VARIABLE " is set, but no router answers");
}

bool routed_take_orders(control_orders *orders, cli_options *options, infer_error *error) {
    prctl(PR_SET_NAME, "infer"); // it was started as /proc/self/exe, so `top` would say "exe"
    if (!hear(orders, sizeof *orders, error)) return false;
    if (options->memory_limit == 0 || options->memory_limit > (double)orders->memory)
        options->memory_limit = (double)orders->memory;
    if (!options->cache_dir && options->cache_mebibytes && *orders->prompt_folder.text)
        options->cache_dir = orders->prompt_folder.text;
    return true;
}

// ---- The plan

// Names the GPU that the model would use if it had room there, whether or not this plan does.
static void describe_gpu(control_plan *plan, const char *device) {
    infer_gpu_info gpu;
    plan->gpu = -1;
    if (device && strcasecmp(device, "cpu") == 0) return;
    if (!infer_gpu_describe(device, &gpu, NULL) || !*gpu.name) return;
    plan->gpu = (int)strtol(gpu.name + strlen("vulkan"), NULL, 10);
    plan->gpu_free_bytes = gpu.available_bytes;
}

// A GPU may take some of the host's memory too. A prompt cache without a limit gets all that is
// left, and so shows how much.
static bool measure_beside_gpu(uint64_t *bytes, cli_options options, infer_error *error) {
    options.cache_mebibytes = -1;
    infer_model *model = load_model(&options, INFER_LOAD_PLAN, 0, error);
    if (!model) return false;
    const infer_model_info *info = infer_model_describe(model);
    *bytes = info->memory_limit - info->prompt_cache_bytes;
    infer_model_free(model);
    return true;
}

static bool measure(control_plan *plan, cli_options options, infer_error *error) {
    infer_model *model = load_model(&options, INFER_LOAD_PLAN, 0, error);
    if (!model) return false;
    const infer_model_info *info = infer_model_describe(model);
    const infer_node_info *here = info->nodes[0];
    uint64_t bytes = info->weight_bytes + info->state_bytes + info->buffer_bytes;
    plan->n_ctx = options.n_ctx = info->n_ctx;
    plan->host_bytes = info->prompt_cache_bytes;
    plan->gpu_bytes = here->gpu_weight_bytes + here->gpu_state_bytes + here->gpu_buffer_bytes;
    infer_model_free(model);
    if (plan->gpu_bytes && !measure_beside_gpu(&bytes, options, error)) return false;
    plan->host_bytes += bytes;
    return true;
}

// One --spec-type goes to all the models, and some may lack its weights. A drafter never changes
// the text, so such a model is served with those that it has.
static bool divide_memory(server_limits *limits, cli_options *options, bool is_shared,
                          infer_error *error) {
    if (serve_memory_divide(limits, options, is_shared, error)) return true;
    if (error->code != INFER_ERROR_ARGUMENT || !options->speculation || options->draft_model)
        return false;
    const infer_error cause = *error;
    const char *wanted = options->speculation;
    options->speculation = NULL;
    if (!serve_memory_divide(limits, options, is_shared, error)) return false;
    note("warning: --spec-type %s is left out: %s", wanted, cause.message);
    return true;
}

bool routed_plan(server_limits *limits, cli_options *options, const control_orders *orders,
                 infer_error *error) {
    control_plan plan = {0};
    plan.fits =
        divide_memory(limits, options, orders->is_shared, error) && measure(&plan, *options, error);
    if (!plan.fits && error->code != INFER_ERROR_MEMORY) return false;
    if (plan.fits) plan.host_bytes += limits->total_bytes;
    describe_gpu(&plan, options->device);
    control_send(CONTROL_DESCRIPTOR, &plan, sizeof plan);
    return hear(&(char){0}, 1, error) && plan.fits;
}

// ---- Serving

static void (*stop_server)(void);

static int accept_from_router(int control) {
    bool is_closed;
    int socket = control_accept(control, &is_closed);
    if (is_closed) stop_server();
    return socket;
}

// The router has checked the key and the origin of whatever it hands over.
void routed_attach(server_options *wanted, void (*stop)(void)) {
    stop_server = stop;
    wanted->accept = accept_from_router;
    wanted->listener = CONTROL_DESCRIPTOR;
    wanted->origins = "*";
}

void routed_report_loaded(void) { control_send(CONTROL_DESCRIPTOR, "", 1); }
