// machine.h: what the operating system allows this process.
#ifndef INFER_MACHINE_H
#define INFER_MACHINE_H

#include "base/base.h"

enum { MACHINE_PATH = 1024, MACHINE_TEXT = 4096, MACHINE_MAX_CPUS = 2048 };

// ---- Files. /proc and /sys are read under `root`, which is "" but in tests.

// `content` has room for MACHINE_TEXT bytes, and ends with a NUL.
INFER_PRIVATE bool machine_read(const char *folder, const char *name, char *content);

// The number that follows `label` in a file; -1 if there is none, as when a limit says "max".
INFER_PRIVATE double machine_number(const char *folder, const char *name, const char *label);

// ---- CPUs

// A set of CPUs, as the kernel takes it.
typedef struct affinity {
    uint64_t words[MACHINE_MAX_CPUS / 64];
} affinity;

INFER_INLINE void affinity_add(affinity *a, int i) { a->words[i / 64] |= UINT64_C(1) << i % 64; }

INFER_INLINE bool affinity_has(const affinity *a, int i) {
    return i >= 0 && i < MACHINE_MAX_CPUS && a->words[i / 64] >> i % 64 & 1;
}

// Steps `i` to the next member; start it at -1.
INFER_INLINE bool affinity_next(const affinity *a, int *i) {
    while (++*i < MACHINE_MAX_CPUS && !affinity_has(a, *i))
        if (!a->words[*i / 64]) *i |= 63;
    return *i < MACHINE_MAX_CPUS;
}

// Seconds on a CPU, and seconds ready to run but without one. Neither grows if they are unknown.
typedef struct thread_times {
    double ran, waited;
} thread_times;

// These four concern the calling thread.
INFER_PRIVATE affinity machine_affinity(void);
INFER_PRIVATE bool machine_pin(const affinity *cpus);
INFER_PRIVATE int machine_current_cpu(void);
INFER_PRIVATE thread_times machine_thread_times(const char *root);

// CPUs' worth of time that the cgroups allow, or INFINITY.
INFER_PRIVATE double machine_quota(const char *root);

// ---- Memory

// Memory that processes with the same id take from each other. An id of 0 is one process's own.
typedef struct memory_pool {
    uint64_t id, free_bytes;
} memory_pool;

enum { POOL_OF_PROCESS, POOL_OF_CGROUP, POOL_OF_HOST, N_POOLS };

// A `limit` other than 0 replaces all that the system says.
INFER_PRIVATE void machine_find_pools(memory_pool pools[N_POOLS], uint64_t limit, const char *root);

INFER_INLINE uint64_t machine_free_bytes(const memory_pool pools[N_POOLS]) {
    return min_u64(min_u64(pools[0].free_bytes, pools[1].free_bytes), pools[2].free_bytes);
}

// The same in all containers on one kernel.
INFER_PRIVATE uint64_t machine_host_id(const char *root);

// What is free of the memory that the firmware set aside for the GPU of a render node, if known.
INFER_PRIVATE __attribute__((unused)) uint64_t machine_gpu_memory(int render_minor,
                                                                  const char *root);

// Up to 256 bytes that nobody can guess.
INFER_PRIVATE bool machine_random(void *to, size_t size, infer_error *err);

// Asks for huge pages, which spare the TLB when weights and caches are streamed.
INFER_PRIVATE void machine_prefer_huge_pages(void *memory, size_t size);

// Asks for pages on a NUMA node, or for -1 takes that back. A policy from numactl is left alone.
INFER_PRIVATE void machine_prefer_node(void *memory, size_t size, int node_id);

#endif
