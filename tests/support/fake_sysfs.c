#include "fake_sysfs.h"

#include <sys/stat.h>

void tree_write(const char *root, const char *name, const char *content) {
    disk_path path = disk_join(root, name, "");
    for (char *slash = path.text + strlen(root); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path.text, 0700);
        *slash = '/';
    }
    scratch_write(path.text, content, strlen(content));
}

int tree_cpus(const tree_machine *m) { return m->n_cores + m->has_smt * (m->n_cores - m->n_small); }

static int tree_core(const tree_machine *m, int number) {
    int n_big = m->n_cores - m->n_small;
    if (!m->is_adjacent) return number % m->n_cores;
    return number < 2 * n_big ? number / 2 : number - n_big;
}

int tree_part(const tree_machine *m, int number, int n) {
    return tree_core(m, number) * n / m->n_cores;
}

// Lists the CPUs of one of `n` parts, as in "0-2,96-98".
static void tree_write_list(const char *root, const char *name, const tree_machine *m, int part,
                            int n) {
    char list[256] = "", *at = list;
    for (int first = 0, end; first < tree_cpus(m); first = end + 1) {
        for (end = first; end < tree_cpus(m) && tree_part(m, end, n) == part;) end++;
        if (end > first) at += sprintf(at, end > first + 1 ? "%d-%d," : "%d,", first, end - 1);
    }
    at[-1] = '\n';
    tree_write(root, name, list);
}

static void tree_write_cpu(const char *root, const tree_machine *m, int number) {
    char folder[64], content[32];
    snprintf(folder, sizeof folder, "sys/devices/system/cpu/cpu%d", number);
    tree_write_list(root, disk_join(folder, "topology/thread_siblings_list", "").text, m,
                    tree_core(m, number), m->n_cores);
    if (m->n_caches)
        tree_write_list(root, disk_join(folder, "cache/index3/shared_cpu_list", "").text, m,
                        tree_part(m, number, m->n_caches), m->n_caches);
    int socket = tree_part(m, number, m->n_sockets);
    if (!m->is_old_kernel)
        tree_write_list(root, disk_join(folder, "topology/package_cpus_list", "").text, m, socket,
                        m->n_sockets);
    snprintf(content, sizeof content, "%d\n", m->has_odd_ids ? 36 + 2328 * socket : socket);
    tree_write(root, disk_join(folder, "topology/physical_package_id", "").text, content);
    bool is_small = tree_core(m, number) >= m->n_cores - m->n_small;
    snprintf(content, sizeof content, "%d\n", is_small ? 512 : 1024 - number); // some are favoured
    if (m->small_file) tree_write(root, disk_join(folder, m->small_file, "").text, content);
}

void tree_read(topology *t, const tree_machine *m) {
    disk_path root = scratch_make();
    affinity all = {{0}};
    char line[64];
    for (int i = 0; i < tree_cpus(m); i++) {
        affinity_add(&all, i);
        tree_write_cpu(root.text, m, i);
    }
    snprintf(line, sizeof line, "0-%d\n", m->n_nodes - 1);
    tree_write(root.text, "sys/devices/system/node/online", line);
    for (int i = 0; i < m->n_nodes; i++) {
        snprintf(line, sizeof line, "sys/devices/system/node/node%d/cpulist", i);
        tree_write_list(root.text, line, m, i, m->n_nodes);
    }
    snprintf(line, sizeof line, "%d-%d\n", tree_cpus(m) - m->n_small, tree_cpus(m) - 1);
    if (m->n_small && !m->small_file) tree_write(root.text, "sys/devices/cpu_atom/cpus", line);
    tree_write(root.text, "proc/self/cgroup", "0::/\n");
    tree_write(root.text, "sys/fs/cgroup/cpu.max", m->quota ? m->quota : "max 100000\n");
    topology_read(t, all, root.text);
    t->current = 0;
    scratch_remove(root.text);
}
