// machine.h: what the operating system allows this process.
#ifndef INFER_MACHINE_H
#define INFER_MACHINE_H

#include "os/system.h"

enum { MACHINE_PATH = 1024, MACHINE_TEXT = 4096, MACHINE_MAX_CPUS = 2048 };

// ---- Files. /proc and /sys are read under `root`, which is "" except in tests. Windows and
// macOS have neither, and ignore `root`.

#if !defined(_WIN32) && !defined(__APPLE__)
#define MACHINE_READS_PROC

// Reads a small file into `content`, which has room for MACHINE_TEXT bytes, and appends a NUL.
INFER_PRIVATE bool machine_read(const char *folder, const char *name, char *content);

// The number that follows `label` in a file; -1 if there is none, as when a limit says "max".
INFER_PRIVATE double machine_number(const char *folder, const char *name, const char *label);

// Returns the cgroups' CPU quota, in CPUs, or INFINITY if there is none.
INFER_PRIVATE double machine_quota(const char *root);
#endif

// ---- CPUs

// A set of CPUs, as the kernel takes it.
typedef struct affinity {
    uint64_t words[MACHINE_MAX_CPUS / 64];
} affinity;

INFER_INLINE void affinity_add(affinity *a, int i) { a->words[i / 64] |= UINT64_C(1) << i % 64; }

INFER_INLINE bool affinity_has(const affinity *a, int i) {
    return i >= 0 && i < MACHINE_MAX_CPUS && (a->words[i / 64] >> (i % 64) & 1);
}

// Advances `i` to the next CPU of the set, and returns false after the last. Start `i` at -1.
INFER_INLINE bool affinity_next(const affinity *a, int *i) {
    for (++*i; *i < MACHINE_MAX_CPUS; ++*i) {
        if (affinity_has(a, *i)) return true;
        if (!a->words[*i / 64]) *i |= 63; // skip the rest of an empty word
    }
    return false;
}

// The seconds that a thread has run, and has waited for a CPU. Both are 0 if the system does not
// report them.
typedef struct thread_times {
    double ran, waited;
} thread_times;

// The next four functions read or set the state of the calling thread.
INFER_PRIVATE affinity machine_affinity(void);
INFER_PRIVATE bool machine_pin(const affinity *cpus);
INFER_PRIVATE int machine_current_cpu(void);
INFER_PRIVATE thread_times machine_thread_times(const char *root);

#ifdef __APPLE__
enum { MACHINE_CAN_PIN = false };
#else
enum { MACHINE_CAN_PIN = true };
#endif

#ifdef __aarch64__
typedef struct arm_features {
    bool has_dotprod, has_i8mm;
} arm_features;

INFER_PRIVATE arm_features machine_arm_features(void);
#endif

// ---- Memory

// A limit on memory. Processes that see the same id share the limit; an id of 0 means that it
// applies to this process alone.
typedef struct memory_pool {
    uint64_t id, free_bytes;
} memory_pool;

enum { POOL_OF_PROCESS, POOL_OF_CGROUP, POOL_OF_HOST, N_POOLS };

// Holds back 1/32 of the free memory, up to 512 MiB, for page tables, stacks and the host program.
INFER_INLINE memory_pool machine_pool(uint64_t id, double free_bytes) {
    free_bytes = fmin(fmax(free_bytes, 0), 0x1p62);
    return (memory_pool){id, (uint64_t)(free_bytes - fmin(free_bytes / 32, 512 << 20))};
}

// Finds the memory that is free under each limit.
INFER_PRIVATE void machine_measure_pools(memory_pool pools[N_POOLS], const char *root);

// Like machine_measure_pools, but a `limit` other than 0 replaces all three.
INFER_INLINE void machine_find_pools(memory_pool pools[N_POOLS], uint64_t limit, const char *root) {
    for (int i = 0; i < N_POOLS; i++) pools[i] = (memory_pool){0, limit};
    if (!limit) machine_measure_pools(pools, root);
}

INFER_INLINE uint64_t machine_free_bytes(const memory_pool pools[N_POOLS]) {
    return min_u64(min_u64(pools[0].free_bytes, pools[1].free_bytes), pools[2].free_bytes);
}

// Returns an id of this machine, which is the same in all containers on one kernel.
INFER_PRIVATE uint64_t machine_host_id(const char *root);

// Fills `to` with up to 256 cryptographically random bytes.
INFER_PRIVATE bool machine_random(void *to, size_t size, infer_error *err);

// Asks for huge pages, which spare the TLB when weights and caches are streamed.
INFER_PRIVATE void machine_prefer_huge_pages(void *memory, size_t size);

// Asks for pages on a NUMA node; -1 restores the default. A policy from numactl is left alone.
INFER_PRIVATE void machine_prefer_node(void *memory, size_t size, int node_id);

// ---- GPUs

// Returns whether the system shows signs of a GPU, without asking Vulkan.
INFER_PRIVATE bool machine_has_gpu(void);

#ifdef INFER_VULKAN
// What the system calls a GPU.
typedef struct machine_gpu {
    int render_minor;    // of its DRM render node on Linux, or -1
    const uint8_t *luid; // its 8 bytes on Windows, or NULL
} machine_gpu;

// Returns the most VRAM that the GPU has free, or 0 if it is unknown. For an integrated GPU this is
// the memory that the firmware set aside.
INFER_PRIVATE uint64_t machine_gpu_memory(const machine_gpu *which);
#endif

#endif
