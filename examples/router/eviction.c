// eviction.c: gives the wanted model its room first, and then keeps as many others as fit, the most
// useful first. So a model is not evicted unless its leaving helps.
#include "router/eviction.h"

static void add(resources *sum, const resources *more) {
    for (int i = 0; i < N_RESOURCES; i++) sum->of[i] += more->of[i];
}

resources resources_held(const routed_model *models, const routed_model *except) {
    resources held = {0};
    for (const routed_model *m = models; m; m = m->next)
        if (m != except && m->state != MODEL_UNLOADED) add(&held, &m->need);
    return held;
}

bool resources_fit(const resources *need, const resources *held, const resources *capacity) {
    for (int i = 0; i < N_RESOURCES; i++)
        if (need->of[i] && held->of[i] && held->of[i] + need->of[i] > capacity->of[i]) return false;
    return true;
}

static bool is_busy(const routed_model *m) { return m->n_users || m->state != MODEL_LOADED; }

// A model that is leaving admits no request, so it stays the oldest, and the choice stands.
static bool is_more_useful(const routed_model *a, const routed_model *b) {
    return is_busy(a) != is_busy(b) ? is_busy(a) : a->last_admitted > b->last_admitted;
}

static routed_model *next_to_judge(routed_model *models) {
    routed_model *best = NULL;
    for (routed_model *m = models; m; m = m->next)
        if (!m->is_judged && (!best || is_more_useful(m, best))) best = m;
    return best;
}

resources eviction_choose(routed_model *models, const routed_model *wanted,
                          const resources *capacity) {
    for (routed_model *m = models; m; m = m->next) {
        bool is_running = m->state != MODEL_UNLOADED && m->state != MODEL_STOPPING;
        m->is_leaving = is_running && m->is_dismissed;
        m->is_judged = !is_running || m->is_dismissed;
    }
    resources kept = wanted ? wanted->need : (resources){0};
    for (routed_model *m; (m = next_to_judge(models));) {
        m->is_judged = true;
        m->is_leaving = wanted && !resources_fit(&m->need, &kept, capacity);
        if (!m->is_leaving) add(&kept, &m->need);
    }
    return kept;
}
