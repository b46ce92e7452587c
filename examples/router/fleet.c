// fleet.c: the fleet's thread. Each round takes the processes' news, answers tickets, and then
// decides afresh who leaves and who starts, so a client that gives up costs no model its place.
#include "router/fleet_private.h"

#include <math.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

void fleet_say(const fleet *f, const routed_model *m, const char *pattern, ...) {
    char text[1200];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    infer_error line; // for its care with control characters
    failure_set(&line, INFER_OK, "[%.200s] %s", m->name, text);
    f->options.log(f->options.user, INFER_LOG_NOTICE, line.message);
}

// ---- Memory

static uint64_t less_the_router(const fleet *f, uint64_t bytes) {
    return bytes > f->options.own_bytes ? bytes - f->options.own_bytes : 1;
}

// Without --memory, the models share what was free when none ran. Other programs may have taken
// some since, so the next must also fit what is free now.
static resources find_capacity(fleet *f, const resources *held) {
    if (f->options.memory) return f->capacity;
    infer_machine_info machine;
    infer_machine_describe(&machine);
    uint64_t bytes = less_the_router(f, machine.available_bytes) + held->of[HOST_BYTES];
    if (!held->of[MODEL_COUNT]) f->capacity.of[HOST_BYTES] = bytes;
    resources capacity = f->capacity;
    if (bytes < capacity.of[HOST_BYTES]) capacity.of[HOST_BYTES] = bytes;
    return capacity;
}

// ---- Who starts and who leaves

static bool asks_for_a_start(const ticket *t) {
    const model_state state = t->model->state;
    return t->purpose != TICKET_UNLOAD && (state == MODEL_UNLOADED || state == MODEL_STOPPING);
}

// Only the oldest ticket makes others leave. A later one's model starts if it fits beside that
// ticket's too. Returns false if nothing more can start now.
static bool start_one(fleet *f) {
    const ticket *first = f->tickets;
    while (first && !asks_for_a_start(first)) first = first->next;
    const resources held = resources_held(f->models, NULL);
    const resources capacity = first ? find_capacity(f, &held) : f->capacity;
    const resources kept = eviction_choose(f->models, first ? first->model : NULL, &capacity);
    for (const ticket *t = first; t; t = t->next) {
        routed_model *m = t->model;
        if (!asks_for_a_start(t) || m->state != MODEL_UNLOADED) continue;
        if (resources_fit(&m->need, &held, &capacity) &&
            (t == first || resources_fit(&m->need, &kept, &capacity))) {
            processes_start(f, m);
            return true;
        }
        // A file that has failed is not worth another model's place.
        if (m->cannot_plan && !model_is_remote(m)) {
            tickets_fail(f, m);
            return true;
        }
    }
    return false;
}

static double sleep_time(const routed_model *m) {
    bool is_idle = m->state == MODEL_LOADED && !m->n_users;
    return is_idle && m->idle_seconds >= 0 ? m->idle_since + m->idle_seconds : INFINITY;
}

static void stop_if_due(fleet *f, routed_model *m) {
    if (m->state == MODEL_UNLOADED || m->state == MODEL_STOPPING) return;
    const bool is_in_use = m->state == MODEL_LOADED ? m->n_users > 0 : tickets_find(f, m) != NULL;
    if (f->is_stopping) {
        model_stop(m, m->has_own_folder || is_in_use); // requests in hand are told why they fail
    } else if (m->is_leaving && !is_in_use) {
        fleet_say(f, m, "unloading%s", m->is_dismissed ? "" : ", to make room");
        model_stop(m, true);
    } else if (seconds_now() >= sleep_time(m)) {
        fleet_say(f, m, "unloading, after %g seconds without a request", m->idle_seconds);
        m->is_asleep = true;
        model_stop(m, true);
    }
}

// ---- Rounds

static void watch(buffer *watched, int fd) {
    buffer_add(watched, &(struct pollfd){fd, POLLIN, 0}, sizeof(struct pollfd));
}

static void await_news(fleet *f) {
    buffer watched = {0};
    double due = seconds_now() + 60;
    watch(&watched, f->wake);
    for (const routed_model *m = f->models; m; m = m->next) {
        if (m->state == MODEL_UNLOADED) continue;
        watch(&watched, m->process.control);
        watch(&watched, m->process.log);
        due = fmin(due, fmin(m->kill_time, sleep_time(m)));
    }
    double seconds = watched.failed ? 0.1 : fmax(due - seconds_now(), 0);
    pthread_mutex_unlock(&f->lock);
    poll((struct pollfd *)watched.data, watched.size / sizeof(struct pollfd),
         (int)ceil(seconds * 1000));
    eventfd_read(f->wake, &(eventfd_t){0});
    pthread_mutex_lock(&f->lock);
    buffer_free(&watched);
}

static void run_round(fleet *f) {
    await_news(f);
    for (routed_model *m = f->models; m; m = m->next)
        if (m->state != MODEL_UNLOADED) processes_follow(f, m);
    tickets_answer(f);
    while (!f->is_surveying && !f->is_stopping && start_one(f)) {
    }
    tickets_answer(f); // a model may no longer be leaving
    for (routed_model *m = f->models; m; m = m->next) stop_if_due(f, m);
}

void fleet_survey(fleet *f) {
    pthread_mutex_lock(&f->lock);
    f->is_surveying = true;
    for (routed_model *m = f->models; m && !f->is_stopping; m = m->next) {
        if (model_is_remote(m) && !m->flaw.code) continue;
        model_notice_new_file(m);
        processes_start(f, m);
        while (m->state != MODEL_UNLOADED) run_round(f);
    }
    f->is_surveying = false;
    pthread_mutex_unlock(&f->lock);
}

void fleet_prepare(fleet *f) {
    pthread_mutex_lock(&f->lock);
    for (routed_model *m = f->models; m; m = m->next) {
        if (!m->loads_at_start) continue;
        ticket t = {.model = m, .purpose = TICKET_LOAD, .may_load = true, .socket = -1, .news = -1};
        tickets_add(f, &t);
        fleet_wake(f);
        while (!t.is_answered) run_round(f);
    }
    f->is_ready = true;
    pthread_mutex_unlock(&f->lock);
}

bool fleet_run(fleet *f, infer_error *error) {
    pthread_mutex_lock(&f->lock);
    fleet_wake(f);
    do run_round(f);
    while (!f->is_stopping || f->tickets || resources_held(f->models, NULL).of[MODEL_COUNT]);
    pthread_mutex_unlock(&f->lock);
    return !f->unsaved.code || FAILURE(error, f->unsaved.code, "%s", f->unsaved.message);
}

// ---- The rest

void fleet_wake(fleet *f) { eventfd_write(f->wake, 1); }

void fleet_stop(fleet *f) {
    f->is_stopping = true;
    fleet_wake(f);
}

void fleet_refresh(fleet *f) {
    infer_error cause;
    if (!f->options.find_models(f->options.finder, &f->models, &cause))
        f->options.log(f->options.user, INFER_LOG_WARNING, cause.message);
}

bool fleet_open(fleet *f, const fleet_options *options, infer_error *error) {
    *f = (fleet){.options = *options,
                 .wake = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                 .lock = PTHREAD_MUTEX_INITIALIZER};
    if (f->wake < 0) return FAILURE_ERRNO(error, "cannot start the router");
    f->capacity.of[HOST_BYTES] = less_the_router(f, options->memory);
    f->capacity.of[MODEL_COUNT] = options->max_models ? (uint64_t)options->max_models : UINT64_MAX;
    f->capacity.of[WORKER_SETS] = 1;
    find_capacity(f, &(resources){0});
    return options->find_models(options->finder, &f->models, error);
}

void fleet_close(fleet *f) {
    if (f->wake >= 0) close(f->wake);
    model_free_all(f->models);
}
