// machine_linux.c: reads limits from Linux's /proc and /sys. Where a file is missing, as in an
// empty chroot or on a BSD, POSIX's answers are used instead.
#include "base/hash.h"
#include "os/machine.h"

#ifdef MACHINE_READS_PROC
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

bool machine_read(const char *folder, const char *name, char *content) {
    char path[2 * MACHINE_PATH];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    ssize_t size = read(descriptor, content, MACHINE_TEXT - 1);
    close(descriptor);
    content[size > 0 ? size : 0] = 0;
    return size > 0;
}

double machine_number(const char *folder, const char *name, const char *label) {
    char content[MACHINE_TEXT], *end = NULL;
    const char *at = machine_read(folder, name, content) ? strstr(content, label) : NULL;
    if (!at) return -1;
    long long value = strtoll(at + strlen(label), &end, 10);
    return end == at + strlen(label) ? -1 : (double)value;
}

static double machine_cpu_quota(const char *group) {
    double quota = machine_number(group, "cpu.max", "");
    double period = machine_number(group, "cpu.max", " ");
    if (period <= 0) {
        quota = machine_number(group, "cpu.cfs_quota_us", "");
        period = machine_number(group, "cpu.cfs_period_us", "");
    }
    return quota > 0 && period > 0 ? quota / period : INFINITY;
}

// Returns the memory that a cgroup can still allocate. Its usage includes the page cache, which the
// kernel gives back on demand. Above memory.high a process is not killed, but it is throttled so
// hard that memory.high counts as a limit too.
static double machine_cgroup_free_bytes(const char *group) {
    static const struct {
        const char *limit, *used, *active, *inactive;
    } limits[] = {
        {"memory.max", "memory.current", "\nactive_file ", "\ninactive_file "},
        {"memory.high", "memory.current", "\nactive_file ", "\ninactive_file "},
        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
         "total_inactive_file "},
    };
    double free_bytes = INFINITY;
    for (int i = 0; i < COUNT_OF(limits); i++) {
        double limit = machine_number(group, limits[i].limit, "");
        if (limit < 0) continue;
        double cache = fmax(machine_number(group, "memory.stat", limits[i].active), 0) +
                       fmax(machine_number(group, "memory.stat", limits[i].inactive), 0);
        free_bytes =
            fmin(free_bytes, limit - fmax(machine_number(group, limits[i].used, "") - cache, 0));
    }
    return free_bytes;
}

// Returns the value of a line of ZFS's statistics (name, type, value), or 0 if it is missing.
static double machine_zfs_statistic(const char *content, const char *label) {
    const char *line = strstr(content, label);
    if (!line) return 0;
    char *value = NULL;
    strtol(line + strlen(label), &value, 10);
    return (double)strtoull(value, NULL, 10);
}

// ZFS gives its cache back on demand, down to c_min, but MemAvailable does not count it.
static double machine_zfs_cache(const char *root) {
    char content[MACHINE_TEXT];
    if (!machine_read(root, "proc/spl/kstat/zfs/arcstats", content)) return 0;
    double size = machine_zfs_statistic(content, "\nsize ");
    return fmax(size - machine_zfs_statistic(content, "\nc_min "), 0);
}

// Returns the least value that `measure` gives for this process's cgroup and its ancestors, in
// cgroup v1 or v2. `folder` receives the stat of the cgroup that gave it.
static double machine_cgroup_limit(const char *root, const char *controller,
                                   double (*measure)(const char *group), struct stat *folder) {
    char content[MACHINE_TEXT], group[MACHINE_PATH], *rest = NULL;
    double least = INFINITY;
    if (!machine_read(root, "proc/self/cgroup", content)) return least;
    for (char *line = strtok_r(content, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        // A line is ID:CONTROLLERS:PATH, with no controllers in cgroup v2.
        char *names = strchr(line, ':');
        if (!names) continue;
        names++;
        char *path = strchr(names, ':');
        if (!path) continue;
        *path++ = 0;
        if (*names && !strstr(names, controller)) continue;
        size_t mount = (size_t)snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, names);
        if (mount >= sizeof group) continue;
        snprintf(group + mount, sizeof group - mount, "%s", path);
        for (char *slash = group + strlen(group); slash; slash = strrchr(group + mount, '/')) {
            *slash = 0;
            double limit = measure(group);
            if (limit < least) stat(group, folder);
            least = fmin(least, limit);
        }
    }
    return least;
}

double machine_quota(const char *root) {
    return machine_cgroup_limit(root, "cpu", machine_cpu_quota, &(struct stat){0});
}

thread_times machine_thread_times(const char *root) {
    char content[MACHINE_TEXT], *rest = NULL;
    if (!machine_read(root, "proc/thread-self/schedstat", content)) return (thread_times){0, 0};
    double ran = 1e-9 * (double)strtoull(content, &rest, 10);
    return (thread_times){ran, 1e-9 * (double)strtoull(rest, NULL, 10)};
}

uint64_t machine_host_id(const char *root) {
    char name[MACHINE_TEXT] = "";
    if (!machine_read(root, "proc/sys/kernel/random/boot_id", name)) gethostname(name, 256);
    return hash_checksum(0, name, strlen(name));
}

void machine_measure_pools(memory_pool pools[N_POOLS], const char *root) {
    double page = (double)sysconf(_SC_PAGESIZE), own = INFINITY;
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
        own = (double)space.rlim_cur - page * fmax(machine_number(root, "proc/self/statm", ""), 0);
    pools[POOL_OF_PROCESS] = machine_pool(0, own);

    uint64_t host = machine_host_id(root);
    double free_bytes = 1024 * machine_number(root, "proc/meminfo", "MemAvailable:");
    free_bytes = free_bytes < 0 ? page * (double)sysconf(_SC_PHYS_PAGES)
                                : free_bytes + machine_zfs_cache(root);
    pools[POOL_OF_HOST] = machine_pool(host, free_bytes);

    struct stat folder = {0};
    free_bytes = machine_cgroup_limit(root, "memory", machine_cgroup_free_bytes, &folder);
    // A cgroup's inode is the same in all containers, so it identifies the cgroup on this host.
    uint64_t cgroup = hash_checksum(host, &folder.st_ino, sizeof folder.st_ino);
    pools[POOL_OF_CGROUP] = machine_pool(cgroup, free_bytes);
}

#ifdef INFER_VULKAN
uint64_t machine_gpu_memory(const machine_gpu *which) {
    if (which->render_minor < 0) return 0;
    char folder[MACHINE_PATH];
    snprintf(folder, sizeof folder, "/sys/class/drm/renderD%d/device", which->render_minor);
    double total = machine_number(folder, "mem_info_vram_total", "");
    double used = fmax(machine_number(folder, "mem_info_vram_used", ""), 0);
    return (uint64_t)fmax(total - used, 0);
}
#endif

#endif
