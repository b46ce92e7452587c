// pool.h: persistent threads that run one job together, in phases that barriers separate.
#ifndef INFER_POOL_H
#define INFER_POOL_H

#include "os/thread_layout.h"

enum { POOL_MAX_THREADS = THREAD_LAYOUT_MAX_THREADS };

typedef struct pool pool;

// One thread's view of a job.
typedef struct pool_thread {
    pool *pool;
    int index, n_threads;
    int node, node_rank, n_node_threads; // its NUMA node, and its place among the threads there
    unsigned phase;
    int n_drained;
} pool_thread;

typedef void pool_job(pool_thread *thread, void *context);

// `crowded` says that there are more threads than CPUs, so that a thread that waits must not spin.
INFER_PRIVATE pool *pool_new(int n_threads, bool crowded, arena *a, infer_error *err);

// Threads in the first n_threads slots. Whoever calls pool_run takes the first, for that call only.
INFER_PRIVATE pool *pool_new_with_layout(int n_threads, const thread_layout *s, arena *a,
                                         infer_error *err);

INFER_PRIVATE uint64_t pool_bytes(int n_threads);

// Ends the threads. The memory is the arena's.
INFER_PRIVATE void pool_stop(pool *p);

// Runs `job` on the first n_threads, of which the caller is number 0, and waits for them all.
// Returns how many barriers they passed, that last one included.
INFER_PRIVATE int pool_run(pool *p, int n_threads, pool_job *job, void *context);

INFER_PRIVATE void pool_barrier(pool_thread *thread);

// Shares out the tasks of this phase: returns the next one for this thread, or -1. A thread takes
// a run of consecutive tasks, then helps some that share its L3 cache, then some in its node.
INFER_PRIVATE int pool_next(pool_thread *thread, int n_tasks);

// The same, where each node has tasks of its own.
INFER_PRIVATE int pool_next_in_node(pool_thread *thread, int n_tasks);

// Where the share of thread `index` begins, of `n` items divided evenly.
INFER_INLINE int pool_share(const pool_thread *thread, int index, int n) {
    return (int)((int64_t)n * index / thread->n_threads);
}

#endif
