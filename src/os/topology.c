// topology.c: counts the cores, caches, NUMA nodes and sockets of the CPUs that the system
// describes.
#include "os/topology.h"

static bool topology_is_new(affinity *seen, int id) {
    bool is_new = !affinity_has(seen, id);
    affinity_add(seen, id);
    return is_new;
}

static void topology_count(topology *t) {
    affinity cores = {{0}}, caches = {{0}}, nodes = {{0}}, sockets = {{0}};
    t->n_cpus = t->n_cores = t->n_small_cores = t->n_caches = t->n_nodes = t->n_sockets = 0;
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        const topology_cpu *c = &t->cpus[i];
        t->n_cpus++;
        if (topology_is_new(&cores, c->core)) {
            t->n_cores++;
            if (c->is_small) t->n_small_cores++;
        }
        if (topology_is_new(&caches, c->cache)) t->n_caches++;
        if (topology_is_new(&nodes, c->node)) t->n_nodes++;
        if (topology_is_new(&sockets, c->socket)) t->n_sockets++;
    }
}

void topology_read(topology *t, affinity allowed, const char *root) {
    *t = (topology){.allowed = allowed, .current = machine_current_cpu()};
    if (!affinity_has(&allowed, t->current)) {
        t->current = -1;
        affinity_next(&allowed, &t->current);
    }
    topology_describe_cpus(t, root);
    topology_count(t);
}

void topology_isolate(topology *t) {
    affinity kept = {{0}};
    for (int i = -1; affinity_next(&t->allowed, &i);)
        if (t->cpus[i].node == t->cpus[t->current].node) affinity_add(&kept, i);
    t->allowed = kept;
    topology_count(t);
}
