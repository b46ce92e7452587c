// topology.c: reads the topology from sysfs. CPU numbers say nothing: vendors interleave them.
#include "os/topology.h"

// A list such as "0-3,8-11". It is empty if the file is missing.
static affinity topology_list(const char *folder, const char *name) {
    affinity set = {{0}};
    char content[MACHINE_TEXT], *at = content;
    if (!machine_read(folder, name, content)) return set;
    for (; *at >= '0' && *at <= '9'; at += *at == ',') {
        long first = strtol(at, &at, 10), last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long i = first; i <= last && i < MACHINE_MAX_CPUS; i++) affinity_add(&set, (int)i);
    }
    return set;
}

static int16_t topology_id(const char *folder, const char *name, int fallback) {
    double id = machine_number(folder, name, "");
    return (int16_t)(id >= 0 && id < MACHINE_MAX_CPUS ? id : fallback);
}

static void topology_read_nodes(topology *t, const char *root) {
    const affinity online = topology_list(root, "sys/devices/system/node/online");
    for (int id = -1; affinity_next(&online, &id);) {
        char name[64];
        snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", id);
        const affinity members = topology_list(root, name);
        for (int i = -1; affinity_next(&members, &i);) t->cpus[i].node = (int16_t)id;
    }
}

static void topology_folder(char folder[MACHINE_PATH], const char *root, int number) {
    snprintf(folder, MACHINE_PATH, "%s/sys/devices/system/cpu/cpu%d", root, number);
}

// A core or a socket is named by its first CPU, and a cache by the first allowed one in the same
// node. A package's id may be any number on Arm, so it serves only before Linux 5.3.
static void topology_read_cpu(topology *t, int number, const char *root) {
    char folder[MACHINE_PATH];
    topology_folder(folder, root, number);
    topology_cpu *c = &t->cpus[number];
    c->core = topology_id(folder, "topology/thread_siblings_list", number);
    int package_id = topology_id(folder, "topology/physical_package_id", 0);
    c->socket = topology_id(folder, "topology/package_cpus_list", package_id);
    affinity sharers = topology_list(folder, "cache/index3/shared_cpu_list");
    if (!affinity_has(&sharers, number)) sharers = t->allowed;
    int first = -1;
    while (affinity_next(&sharers, &first))
        if (affinity_has(&t->allowed, first) && t->cpus[first].node == c->node) break;
    c->cache = (int16_t)first;
}

// Favoured cores of one kind differ by a few percent, and kinds by more than a fifth.
static void topology_mark_small(topology *t, const char *root, const char *name) {
    float ratings[MACHINE_MAX_CPUS] = {0}, best = 0;
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        char folder[MACHINE_PATH];
        topology_folder(folder, root, i);
        ratings[i] = (float)machine_number(folder, name, "");
        if (ratings[i] <= 0) return;
        best = fmaxf(best, ratings[i]);
    }
    for (int i = -1; affinity_next(&t->allowed, &i);)
        if (ratings[i] < 0.8F * best) t->cpus[i].is_small = true;
}

static bool topology_is_new(affinity *seen, int id) {
    bool is_new = !affinity_has(seen, id);
    affinity_add(seen, id);
    return is_new;
}

static void topology_count(topology *t) {
    affinity seen[4] = {{{0}}};
    t->n_cpus = t->n_cores = t->n_small_cores = t->n_caches = t->n_nodes = t->n_sockets = 0;
    for (int i = -1; affinity_next(&t->allowed, &i); t->n_cpus++) {
        const topology_cpu *c = &t->cpus[i];
        bool is_new_core = topology_is_new(&seen[0], c->core);
        t->n_cores += is_new_core;
        t->n_small_cores += is_new_core && c->is_small;
        t->n_caches += topology_is_new(&seen[1], c->cache);
        t->n_nodes += topology_is_new(&seen[2], c->node);
        t->n_sockets += topology_is_new(&seen[3], c->socket);
    }
}

void topology_read(topology *t, affinity allowed, const char *root) {
    *t = (topology){allowed, .current = machine_current_cpu(), .quota = machine_quota(root)};
    if (!affinity_has(&allowed, t->current)) {
        t->current = -1;
        affinity_next(&allowed, &t->current);
    }
    topology_read_nodes(t, root);
    const affinity atoms = topology_list(root, "sys/devices/cpu_atom/cpus"); // Intel's E-cores
    for (int i = -1; affinity_next(&allowed, &i);) {
        topology_read_cpu(t, i, root);
        t->cpus[i].is_small = affinity_has(&atoms, i);
    }
    topology_mark_small(t, root, "cpu_capacity");
    topology_mark_small(t, root, "cpufreq/cpuinfo_max_freq");
    topology_count(t);
}

void topology_isolate(topology *t) {
    affinity kept = {{0}};
    for (int i = -1; affinity_next(&t->allowed, &i);)
        if (t->cpus[i].node == t->cpus[t->current].node) affinity_add(&kept, i);
    t->allowed = kept;
    topology_count(t);
}
