// topology_linux.c: reads the topology from sysfs. It cannot be inferred from CPU numbers, which
// vendors interleave in different ways.
#include "os/topology.h"

#ifdef MACHINE_READS_PROC

// Reads a list such as "0-3,8-11". The set is empty if the file is missing.
static affinity topology_list(const char *folder, const char *name) {
    affinity set = {{0}};
    char content[MACHINE_TEXT], *at = content;
    if (!machine_read(folder, name, content)) return set;
    while (*at >= '0' && *at <= '9') {
        long first = strtol(at, &at, 10);
        long last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long i = first; i <= last && i < MACHINE_MAX_CPUS; i++) affinity_add(&set, (int)i);
        if (*at == ',') at++;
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

// A core or a socket is identified by its first CPU, and a cache by its first allowed CPU in the
// same NUMA node. physical_package_id may be any number on Arm, so it is used only where
// package_cpus_list is missing, before Linux 5.3.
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

// Marks as small the CPUs whose rating in the sysfs file `name` is below 80% of the best. Cores of
// one kind differ by a few percent, and big and small cores by more than a fifth.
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

void topology_describe_cpus(topology *t, const char *root) {
    t->quota = machine_quota(root);
    topology_read_nodes(t, root);
    const affinity e_cores = topology_list(root, "sys/devices/cpu_atom/cpus"); // Intel's E-cores
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        topology_read_cpu(t, i, root);
        t->cpus[i].is_small = affinity_has(&e_cores, i);
    }
    topology_mark_small(t, root, "cpu_capacity");
    topology_mark_small(t, root, "cpufreq/cpuinfo_max_freq");
}

#endif
