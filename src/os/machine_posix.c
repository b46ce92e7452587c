// machine_posix.c: the part of machine.h that is system calls, on all systems but Windows. Only
// Linux can pin a thread or place a page.
#include "os/machine.h"

#ifndef _WIN32
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/random.h>
#endif

affinity machine_affinity(void) {
    affinity set = {{0}};
#ifdef __linux__
    if (sched_getaffinity(0, sizeof set, (cpu_set_t *)&set) == 0) return set;
#endif
    int n_cpus = max_int((int)sysconf(_SC_NPROCESSORS_ONLN), 1);
    for (int i = 0; i < min_int(n_cpus, MACHINE_MAX_CPUS); i++) affinity_add(&set, i);
    return set;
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

// On Linux, the kernel reports the CPU's features. On a BSD, the compiler's flags decide.
#if defined(__aarch64__) && !defined(__APPLE__)
arm_features machine_arm_features(void) {
#if defined(__linux__)
    return (arm_features){getauxval(AT_HWCAP) >> 20 & 1, getauxval(AT_HWCAP2) >> 13 & 1};
#elif defined(__ARM_FEATURE_DOTPROD)
    return (arm_features){true, false};
#else
    return (arm_features){false, false};
#endif
}
#endif

bool machine_has_gpu(void) {
    return access("/dev/dri", F_OK) == 0 || access("/dev/nvidiactl", F_OK) == 0;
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

#endif
