// machine.h: what the operating system allows this process.
#ifndef INFER_MACHINE_H
#define INFER_MACHINE_H

#include "base/base.h"

// Fills all of `info` but the kernel tier. /proc and /sys are read under `root`: "" but in tests.
INFER_PRIVATE void machine_probe(infer_machine_info *info, const char *root);

// Memory that processes with the same id take from each other. An id of 0 is one process's own.
typedef struct memory_pool {
    uint64_t id, room;
} memory_pool;

enum { POOL_OF_PROCESS, POOL_OF_CGROUP, POOL_OF_HOST, N_POOLS };

// A `limit` other than 0 replaces all that the system says.
INFER_PRIVATE void machine_find_pools(memory_pool pools[N_POOLS], uint64_t limit, const char *root);

INFER_INLINE uint64_t machine_room(const memory_pool pools[N_POOLS]) {
    return min_u64(min_u64(pools[0].room, pools[1].room), pools[2].room);
}

// The same in all containers on one kernel.
INFER_PRIVATE uint64_t machine_host_id(const char *root);

// What is free of the memory that the firmware set aside for the GPU of a render node, if known.
INFER_PRIVATE uint64_t machine_gpu_memory(int render_minor, const char *root);

// Up to 256 bytes that nobody can guess.
INFER_PRIVATE bool machine_random(void *to, size_t size, infer_error *err);

// Asks for huge pages, which spare the TLB when weights and caches are streamed.
INFER_PRIVATE void machine_prefer_huge_pages(void *memory, size_t size);

#endif
