// machine.c: reads limits from Linux's /proc and /sys. Where a file or a call is missing, as in an
// empty chroot or on another system, POSIX's answers are used instead.
#include "os/machine.h"

#include "base/hash.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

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

affinity machine_affinity(void) {
    affinity set = {{0}};
#ifdef __linux__
    if (sched_getaffinity(0, sizeof set, (cpu_set_t *)&set) == 0) return set;
#endif
    int n_cpus = max_int((int)sysconf(_SC_NPROCESSORS_ONLN), 1);
    for (int i = 0; i < min_int(n_cpus, MACHINE_MAX_CPUS); i++) affinity_add(&set, i);
    return set;
}

thread_times machine_thread_times(const char *root) {
    char content[MACHINE_TEXT], *rest = NULL;
    if (!machine_read(root, "proc/thread-self/schedstat", content)) return (thread_times){0, 0};
    double ran = 1e-9 * (double)strtoull(content, &rest, 10);
    return (thread_times){ran, 1e-9 * (double)strtoull(rest, NULL, 10)};
}

#ifdef __linux__
bool machine_pin(const affinity *cpus) {
    return sched_setaffinity(0, sizeof *cpus, (const cpu_set_t *)cpus) == 0;
}

int machine_current_cpu(void) { return sched_getcpu(); }

// Containers often refuse get_mempolicy and mbind. A page then goes to the NUMA node of the thread
// that first touches it.
void machine_prefer_node(void *memory, size_t size, int node_id) {
    enum { POLICY_DEFAULT, POLICY_PREFERRED };
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), skip = -(uintptr_t)memory % page;
    int policy = POLICY_DEFAULT;
    affinity nodes = {{0}};
    if (node_id >= 0) affinity_add(&nodes, node_id);
    if (size < skip + page) return;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L) != 0) return;
    if (policy != POLICY_DEFAULT) return;
    long wanted_policy = node_id < 0 ? POLICY_DEFAULT : POLICY_PREFERRED;
    syscall(SYS_mbind, (char *)memory + skip, (size - skip) / page * page, wanted_policy,
            nodes.words, (long)MACHINE_MAX_CPUS, 0L);
}
#else
bool machine_pin(const affinity *cpus) {
    (void)cpus;
    return false;
}

int machine_current_cpu(void) { return -1; }

void machine_prefer_node(void *memory, size_t size, int node_id) {
    (void)memory, (void)size, (void)node_id;
}
#endif

// Holds back 1/32 of the free memory, up to 512 MiB, for page tables, stacks and the host program.
static uint64_t machine_usable(double free_bytes) {
    free_bytes = fmin(fmax(free_bytes, 0), 0x1p62);
    return (uint64_t)(free_bytes - fmin(free_bytes / 32, 512 << 20));
}

uint64_t machine_host_id(const char *root) {
    char name[MACHINE_TEXT] = "";
    if (!machine_read(root, "proc/sys/kernel/random/boot_id", name)) gethostname(name, 256);
    return hash_checksum(0, name, strlen(name));
}

uint64_t machine_gpu_memory(int render_minor, const char *root) {
    char folder[MACHINE_PATH];
    snprintf(folder, sizeof folder, "%s/sys/class/drm/renderD%d/device", root, render_minor);
    double total = machine_number(folder, "mem_info_vram_total", "");
    double used = fmax(machine_number(folder, "mem_info_vram_used", ""), 0);
    return (uint64_t)fmax(total - used, 0);
}

void machine_find_pools(memory_pool pools[N_POOLS], uint64_t limit, const char *root) {
    for (int i = 0; i < N_POOLS; i++) pools[i] = (memory_pool){0, limit};
    if (limit) return;
    double page = (double)sysconf(_SC_PAGESIZE), own = INFINITY;
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
        own = (double)space.rlim_cur - page * fmax(machine_number(root, "proc/self/statm", ""), 0);
    pools[POOL_OF_PROCESS].free_bytes = machine_usable(own);

    uint64_t host = machine_host_id(root);
    double free_bytes = 1024 * machine_number(root, "proc/meminfo", "MemAvailable:");
    free_bytes = free_bytes < 0 ? page * (double)sysconf(_SC_PHYS_PAGES)
                                : free_bytes + machine_zfs_cache(root);
    pools[POOL_OF_HOST] = (memory_pool){host, machine_usable(free_bytes)};

    struct stat folder = {0};
    free_bytes = machine_cgroup_limit(root, "memory", machine_cgroup_free_bytes, &folder);
    // A cgroup's inode is the same in all containers, so it identifies the cgroup on this host.
    uint64_t cgroup = hash_checksum(host, &folder.st_ino, sizeof folder.st_ino);
    pools[POOL_OF_CGROUP] = (memory_pool){cgroup, machine_usable(free_bytes)};
}

bool machine_random(void *to, size_t size, infer_error *err) {
    if (getentropy(to, size) == 0) return true;
    error_set_system(err, "get random bytes", errno);
    return false;
}

void machine_prefer_huge_pages(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    const size_t huge = 2 << 20, skip = -(uintptr_t)memory % huge;
    if (size >= skip + huge)
        madvise((char *)memory + skip, (size - skip) / huge * huge, MADV_HUGEPAGE);
#else
    (void)memory, (void)size;
#endif
}
