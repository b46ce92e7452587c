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
    unsigned phase;                      // counts barriers
    int n_exhausted; // threads whose share of this phase's tasks this thread has found empty
} pool_thread;

typedef void pool_job(pool_thread *thread, void *context);

// Starts threads in the layout's first n_threads slots. The caller of pool_run takes slot 0, for
// that call only.
INFER_PRIVATE pool *pool_new_with_layout(int n_threads, const thread_layout *s, arena *a,
                                         infer_error *err);

// Starts threads that are not pinned. `oversubscribed` says that there are more threads than CPUs,
// so that a waiting thread must not spin.
INFER_INLINE pool *pool_new(int n_threads, bool oversubscribed, arena *a, infer_error *err) {
    const thread_layout unpinned = {.n_cpus = oversubscribed ? 0 : n_threads};
    return pool_new_with_layout(n_threads, &unpinned, a, err);
}

INFER_PRIVATE uint64_t pool_bytes(int n_threads);

// Ends the threads. The pool's memory is freed with its arena.
INFER_PRIVATE void pool_stop(pool *p);

// Runs `job` on the first n_threads, of which the caller is number 0, and waits for them all.
// Returns how many barriers they passed, that last one included.
INFER_PRIVATE int pool_run(pool *p, int n_threads, pool_job *job, void *context);

INFER_PRIVATE void pool_barrier(pool_thread *thread);

// Returns this thread's next task of the current phase, or -1. A thread takes its own run of
// consecutive tasks, then steals from threads that share its L3 cache, then from its NUMA node.
INFER_PRIVATE int pool_next(pool_thread *thread, int n_tasks);

// Like pool_next, but each NUMA node has `n_tasks` tasks of its own.
INFER_PRIVATE int pool_next_in_node(pool_thread *thread, int n_tasks);

// Divides `n` items evenly among the threads, and returns the first item of thread `index`.
INFER_INLINE int pool_share(const pool_thread *thread, int index, int n) {
    return (int)((int64_t)n * index / thread->n_threads);
}

#endif
