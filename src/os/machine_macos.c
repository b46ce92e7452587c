// machine_macos.c: what macOS says of the machine through sysctl. machine_posix.c has the rest.
#include "base/hash.h"
#include "os/topology.h"

#ifdef __APPLE__
#include <sys/sysctl.h>

// Reads a number of 32 or 64 bits, or gives 0 if the system has none of that name.
static uint64_t machine_sysctl(const char *name) {
    uint64_t value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

#ifdef __aarch64__
// Every Apple core that runs macOS has the dot product, though macOS 11 does not say so.
arm_features machine_arm_features(void) {
    return (arm_features){true, machine_sysctl("hw.optional.arm.FEAT_I8MM") != 0};
}
#endif

// macOS pins no thread, so only the counts matter. The cores of its last performance level, if it
// has several, are the efficiency cores.
void topology_describe_cpus(topology *t, const char *root) {
    (void)root;
    const int n_cores = max_int((int)machine_sysctl("hw.physicalcpu"), 1);
    const int per_core = max_int((int)machine_sysctl("hw.logicalcpu") / n_cores, 1);
    const int last_level = (int)machine_sysctl("hw.nperflevels") - 1;
    char name[48];
    snprintf(name, sizeof name, "hw.perflevel%d.physicalcpu", last_level);
    const int n_small = last_level > 0 ? (int)machine_sysctl(name) : 0;
    t->quota = INFINITY;
    for (int i = -1; affinity_next(&t->allowed, &i);)
        t->cpus[i] = (topology_cpu){.core = (int16_t)(i / per_core),
                                    .is_small = i / per_core >= n_cores - n_small};
}

thread_times machine_thread_times(const char *root) {
    (void)root;
    return (thread_times){0, 0};
}

uint64_t machine_host_id(const char *root) {
    (void)root;
    char id[64] = "";
    sysctlbyname("kern.bootsessionuuid", id, &(size_t){sizeof id}, NULL, 0);
    return hash_checksum(0, id, sizeof id);
}

// The kernel's measure of memory pressure is the percentage of memory that it has free or can free.
void machine_measure_pools(memory_pool pools[N_POOLS], const char *root) {
    const double total = (double)machine_sysctl("hw.memsize");
    const double percentage = (double)machine_sysctl("kern.memorystatus_level");
    pools[POOL_OF_PROCESS] = pools[POOL_OF_CGROUP] = machine_pool(0, INFINITY);
    pools[POOL_OF_HOST] =
        machine_pool(machine_host_id(root), percentage > 0 ? total * percentage / 100 : total);
}

#ifdef INFER_VULKAN
uint64_t machine_gpu_memory(const machine_gpu *which) {
    (void)which;
    return 0;
}
#endif

#endif
