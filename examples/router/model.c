// model.c: see model.h.
#include "router/model.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { PLANNING_BYTES = 128 << 20 }; // the program, a vocabulary and a GPU's driver

routed_model *model_add(routed_model **list, const char *name) {
    routed_model *m = calloc(1, sizeof *m);
    if (m) m->name = strdup(name);
    if (!m || !m->name) {
        free(m);
        return NULL;
    }
    while (*list && strcmp((*list)->name, name) < 0) list = &(*list)->next;
    m->next = *list;
    return *list = m;
}

void model_free_all(routed_model *list) {
    while (list) {
        routed_model *m = list;
        list = m->next;
        free(m->name);
        free(m->aliases);
        free(m->path);
        buffer_free(&m->arguments);
        free(m);
    }
}

void model_set_flaw(routed_model *m, const infer_error *flaw) {
    m->flaw = m->failure = *flaw;
    m->exit_code = 2; // as for any wrong usage
}

static bool has_alias(const routed_model *m, const char *name) {
    for (const char *at = m->aliases; at && *(at += strspn(at, ", "));) {
        size_t size = strcspn(at, ",");
        if (size == strlen(name) && memcmp(at, name, size) == 0) return true;
        at += size;
    }
    return false;
}

routed_model *model_find(routed_model *list, const char *name) {
    routed_model *aliased = NULL;
    for (routed_model *m = list; m; m = m->next) {
        if (strcmp(m->name, name) == 0) return m;
        if (!aliased && has_alias(m, name)) aliased = m;
    }
    return aliased;
}

bool model_is_remote(const routed_model *m) { return !m->path || m->has_workers; }

void model_forget_plan(routed_model *m) {
    m->need = (resources){
        {[HOST_BYTES] = PLANNING_BYTES, [MODEL_COUNT] = 1, [WORKER_SETS] = m->has_workers}};
    m->n_ctx = 0;
}

void model_notice_new_file(routed_model *m) {
    struct stat file = {0};
    if (m->path) stat(m->path, &file);
    uint64_t stamp = 1 + (uint64_t)file.st_ctim.tv_sec * 1000000000 +
                     (uint64_t)file.st_ctim.tv_nsec + (uint64_t)file.st_size;
    if (stamp == m->file_stamp) return;
    m->file_stamp = stamp;
    m->is_measured = m->cannot_plan = false;
    model_forget_plan(m);
}

bool model_start(routed_model *m, const control_orders *orders) {
    if (m->flaw.code) return false;
    m->failure = (infer_error){0};
    m->exit_code = 1;
    if (!child_start(&m->process, &m->arguments, &m->failure)) return false;
    control_send(m->process.control, orders, sizeof *orders); // a failure shows when it ends
    m->state = MODEL_PLANNING;
    m->is_saving = false;
    m->kill_time = INFINITY;
    m->last_admitted = seconds_now();
    return true;
}

void model_stop(routed_model *m, bool saves) {
    m->is_saving = saves && m->state == MODEL_LOADED;
    if (m->is_saving)
        m->kill_time = seconds_now() + m->stop_timeout;
    else
        child_kill(&m->process);
    child_close_control(&m->process);
    m->state = MODEL_STOPPING;
}
