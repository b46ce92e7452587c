// processes.c: takes a model's process from its plan, through its load, to its end. No weight is
// read until the plan is known to fit beside the other models.
#include "router/fleet_private.h"

#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

static const uint64_t WHOLE_GPU = (uint64_t)1 << 56;

static double in_mib(uint64_t bytes) { return (double)bytes / (1 << 20); }

void processes_start(fleet *f, routed_model *m) {
    m->beside = resources_held(f->models, m);
    control_orders orders = {.memory = f->capacity.of[HOST_BYTES],
                             .is_shared = f->options.max_models != 1};
    snprintf(orders.prompt_folder.text, sizeof orders.prompt_folder.text, "%s",
             f->options.prompt_folder);
    if (model_start(m, &orders)) return;
    fleet_say(f, m, "failed to load: %s", m->failure.message);
    tickets_fail(f, m);
}

// ---- The plan

// A GPU holds the most that was ever seen to be free, less a little for each process's driver.
static void learn_gpu(fleet *f, int gpu, uint64_t free_bytes) {
    uint64_t usable = free_bytes - free_bytes / 16, limit = f->options.gpu_memory;
    if (limit && usable > limit) usable = limit;
    if (usable > f->capacity.of[gpu]) f->capacity.of[gpu] = usable;
}

// A plan puts on the GPU what is free there, so beside another model it does not show what this one
// would take. Such a model asks for the whole GPU once, and from then on for what it took of that.
static void learn_need(fleet *f, routed_model *m, const control_plan *plan) {
    const resources before = m->need;
    model_forget_plan(m);
    if (plan->fits) m->need.of[HOST_BYTES] = plan->host_bytes;
    m->n_ctx = plan->n_ctx;
    if (plan->gpu >= 0) {
        const int gpu = GPU_BYTES + plan->gpu % MAX_GPUS;
        learn_gpu(f, gpu, plan->gpu_free_bytes);
        uint64_t least = m->is_measured ? before.of[gpu] : WHOLE_GPU;
        if (!m->beside.of[gpu]) least = 0;
        m->need.of[gpu] = plan->gpu_bytes > least ? plan->gpu_bytes : least;
    }
    m->is_measured = true;
}

static void take_plan(fleet *f, routed_model *m, const control_plan *plan) {
    learn_need(f, m, plan);
    const resources others = resources_held(f->models, m);
    if (!resources_fit(&m->need, &others, &f->capacity)) {
        model_stop(m, false); // its tickets still wait, so it starts again once there is room
        return;
    }
    if (!plan->fits) {
        control_send(m->process.control, "", 1); // it then says why, and ends
        return;
    }
    char gpu[64] = "";
    if (plan->gpu_bytes)
        snprintf(gpu, sizeof gpu, ", and %.0f MiB on vulkan%d", in_mib(plan->gpu_bytes), plan->gpu);
    fleet_say(f, m, "%s %.0f MiB%s, with a context of %d",
              f->is_surveying ? "needs" : "loading into", in_mib(plan->host_bytes), gpu,
              plan->n_ctx);
    if (f->is_surveying) {
        model_stop(m, false);
    } else {
        m->state = MODEL_LOADING;
        control_send(m->process.control, "", 1);
    }
}

// ---- Messages

static void take_loaded(fleet *f, routed_model *m) {
    fleet_say(f, m, "loaded");
    m->state = MODEL_LOADED;
    m->idle_since = seconds_now();
    m->is_asleep = m->is_leaving = m->cannot_plan = false;
    tickets_answer(f);
}

static void read_control(fleet *f, routed_model *m) {
    const int control = m->process.control;
    if (poll(&(struct pollfd){control, POLLIN, 0}, 1, 0) <= 0) return;
    control_plan plan;
    if (m->state == MODEL_PLANNING && control_receive(control, &plan, sizeof plan))
        take_plan(f, m, &plan);
    else if (m->state == MODEL_LOADING && control_receive(control, &(char){0}, 1))
        take_loaded(f, m);
    else
        child_close_control(&m->process);
}

// The program's last words are the cause of its failure.
static void read_log(const fleet *f, routed_model *m) {
    static const char failure[] = "infer: ";
    for (const char *line; (line = child_read_line(&m->process));) {
        if (string_starts(line, failure))
            failure_set(&m->failure, INFER_ERROR_SYSTEM, "%s", line + strlen(failure));
        else
            fleet_say(f, m, "%s", line);
    }
}

// ---- The end

static void take_end(fleet *f, routed_model *m) {
    const model_state last = m->state;
    const bool was_loaded = last == MODEL_LOADED || m->is_saving;
    child_close(&m->process);
    m->state = MODEL_UNLOADED;
    m->is_dismissed = false;
    if (was_loaded ? m->exit_code == 0 : last == MODEL_STOPPING) {
        m->failure = (infer_error){0};
        if (was_loaded) fleet_say(f, m, "unloaded");
        return;
    }
    if (!m->failure.code && m->exit_code > 128)
        failure_set(&m->failure, INFER_ERROR_SYSTEM, "its process ended by signal %d (%s)",
                    m->exit_code - 128, strsignal(m->exit_code - 128));
    if (!m->failure.code)
        failure_set(&m->failure, INFER_ERROR_SYSTEM, "its process ended with %d", m->exit_code);
    fleet_say(f, m, "failed%s: %s", was_loaded ? "" : " to load", m->failure.message);
    if (m->is_saving && f->is_stopping && m->has_own_folder)
        failure_set(&f->unsaved, INFER_ERROR_SYSTEM, "%s: %s", m->name, m->failure.message);
    if (was_loaded) return;
    m->is_asleep = false;
    m->cannot_plan = last == MODEL_PLANNING;
    if (m->cannot_plan) model_forget_plan(m);
    tickets_fail(f, m);
}

void processes_follow(fleet *f, routed_model *m) {
    if (seconds_now() >= m->kill_time) {
        failure_set(&m->failure, INFER_ERROR_SYSTEM,
                    "it was killed while saving its conversations; see stop-timeout");
        child_kill(&m->process);
        m->kill_time = INFINITY;
    }
    read_log(f, m);
    read_control(f, m);
    if (!child_reap(&m->process, &m->exit_code)) return;
    read_log(f, m);
    take_end(f, m);
}
