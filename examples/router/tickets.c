// tickets.c: the queue of requests that wait for a model, and their answers.
#include "router/fleet_private.h"

#include <sys/eventfd.h>
#include <unistd.h>

// ---- The fleet's side

void tickets_add(fleet *f, ticket *t) {
    ticket **last = &f->tickets;
    while (*last) last = &(*last)->next;
    *last = t;
    if (t->model->state == MODEL_UNLOADED) model_notice_new_file(t->model);
    if (t->purpose == TICKET_LOAD) t->model->cannot_plan = false;
    if (t->purpose == TICKET_UNLOAD) t->model->is_dismissed = t->model->state != MODEL_UNLOADED;
}

static void remove_ticket(fleet *f, const ticket *t) {
    ticket **link = &f->tickets;
    while (*link && *link != t) link = &(*link)->next;
    if (*link) *link = t->next;
}

static void finish(fleet *f, ticket *t) {
    remove_ticket(f, t);
    t->is_answered = true;
    if (t->news >= 0) eventfd_write(t->news, 1);
}

static void refuse(fleet *f, ticket *t, int status, const char *news, const char *cause) {
    t->refused.status = status;
    failure_set(&t->refused.cause, INFER_ERROR_SYSTEM, "%.200s %s%s", t->model->name, news, cause);
    finish(f, t);
}

static void admit(fleet *f, ticket *t) {
    routed_model *m = t->model;
    if (t->purpose != TICKET_LOOK) m->last_admitted = m->idle_since = seconds_now();
    if (t->purpose != TICKET_LOAD) t->socket = control_connect(m->process.control);
    m->n_users += t->socket >= 0;
    if (t->socket >= 0 || t->purpose == TICKET_LOAD)
        finish(f, t);
    else
        refuse(f, t, 503, "cannot take the request", "");
}

static void answer(fleet *f, ticket *t) {
    routed_model *m = t->model;
    const bool is_absent = m->state == MODEL_UNLOADED || m->state == MODEL_STOPPING;
    if (f->is_stopping) {
        refuse(f, t, 503, "is not available: ", "the server is stopping");
    } else if (t->purpose == TICKET_UNLOAD) {
        m->is_asleep = false;
        if (m->state == MODEL_UNLOADED) finish(f, t);
    } else if (m->state == MODEL_LOADED && !m->is_leaving) {
        admit(f, t);
    } else if (m->is_asleep && t->purpose == TICKET_LOOK) {
        finish(f, t);
    } else if (m->flaw.code) {
        refuse(f, t, 500, "cannot be loaded: ", m->flaw.message);
    } else if (is_absent && !t->may_load && !m->is_asleep) {
        refuse(f, t, 400, "is not loaded; ", "POST /models/load loads it");
    }
}

void tickets_answer(fleet *f) {
    for (ticket *t = f->tickets; t; t = t->next) answer(f, t);
}

static bool waits_for(const ticket *t, const routed_model *m) {
    return t->model == m && t->purpose != TICKET_UNLOAD;
}

void tickets_fail(fleet *f, const routed_model *m) {
    for (ticket *t = f->tickets; t; t = t->next)
        if (waits_for(t, m)) refuse(f, t, 500, "failed to load: ", m->failure.message);
}

const ticket *tickets_find(const fleet *f, const routed_model *m) {
    const ticket *t = f->tickets;
    while (t && !waits_for(t, m)) t = t->next;
    return t;
}

// ---- The client's side

bool fleet_wait(fleet *f, ticket *t, connection *c, refusal *refused) {
    t->socket = -1;
    t->news = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (t->news < 0) return FAILURE_ERRNO(&refused->cause, "cannot wait for the model");
    pthread_mutex_lock(&f->lock);
    tickets_add(f, t);
    answer(f, t);
    if (!t->is_answered) fleet_wake(f);
    while (!t->is_answered && !c->is_lost) {
        pthread_mutex_unlock(&f->lock);
        connection_watch(c, t->news, 60);
        pthread_mutex_lock(&f->lock);
    }
    remove_ticket(f, t);
    pthread_mutex_unlock(&f->lock);
    close(t->news);
    *refused = t->refused;
    return t->is_answered ? !refused->status
                          : FAILURE(&refused->cause, INFER_ERROR_CANCELLED, "the client left");
}

void fleet_leave(fleet *f, ticket *t) {
    if (t->socket >= 0) {
        close(t->socket);
        pthread_mutex_lock(&f->lock);
        t->model->n_users--;
        if (t->purpose == TICKET_USE) t->model->idle_since = seconds_now();
        pthread_mutex_unlock(&f->lock);
    }
    fleet_wake(f);
}
