// thread_layout.h: how many threads to run, and where.
//
// A thread is pinned to a zone, which is the cores of one size that share an L3 cache, and never to
// one core. Within a zone the kernel knows best which core is idle, so processes need not agree.
#ifndef INFER_THREAD_LAYOUT_H
#define INFER_THREAD_LAYOUT_H

#include "os/topology.h"

enum { THREAD_LAYOUT_MAX_THREADS = 1024, THREAD_LAYOUT_MAX_NODES = 16 };

typedef enum numa_mode { NUMA_DISTRIBUTE, NUMA_ISOLATE, NUMA_NUMACTL } numa_mode;

typedef struct thread_slot {
    int16_t zone, cache;
    int16_t node; // an index into thread_layout.node_ids
} thread_slot;

// A job of n threads takes the first n slots. A zeroed layout pins no thread.
typedef struct thread_layout {
    int n_threads, n_threads_batch; // for decode and for prefill
    int n_cpus; // with more threads than this, some are always waiting for a CPU
    bool is_pinned;
    int n_nodes; // the NUMA nodes among which the weights are divided
    // The kernel's number for each node, or -1 where a whole socket is treated as one node.
    int node_ids[THREAD_LAYOUT_MAX_NODES];
    thread_slot slots[THREAD_LAYOUT_MAX_THREADS];
    int16_t zones[MACHINE_MAX_CPUS]; // each CPU's zone, or 0 if the CPU is not used
} thread_layout;

// Chooses the layout, and each thread count that is given as 0. NUMA_ISOLATE also narrows `t` to
// the current NUMA node.
INFER_PRIVATE void thread_layout_choose(thread_layout *s, topology *t, int n_threads,
                                        int n_threads_batch, numa_mode mode);

// The CPUs of a zone, or for 0 those of all zones.
INFER_PRIVATE affinity thread_layout_cpus(const thread_layout *s, int zone);

// Fills all of `info` but the kernel tier. /proc and /sys are read under `root`, which is "" except
// in tests.
INFER_PRIVATE void thread_layout_describe(infer_machine_info *info, const char *root);

#endif
