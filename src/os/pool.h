// pool.h: persistent threads that run one job together. A job is a list of steps, and a step has
// one stage or more. Each stage is called once for each thread's index, and ends when those calls
// have returned. A thread normally makes its own call, but if it is late, as when another program
// has its CPU, another thread makes that call. So a stage never waits for a thread that has not
// begun it, and a job must keep its scratch memory by index, and never wait for another call.
#ifndef INFER_POOL_H
#define INFER_POOL_H

#include "os/thread_layout.h"

enum { POOL_MAX_THREADS = THREAD_LAYOUT_MAX_THREADS };

typedef struct pool pool;

// What one call of a job is told.
typedef struct pool_thread {
    pool *pool;
    int index, n_threads;
    int rank;                            // threads are ranked by NUMA node, and then by L3 cache
    int node, node_rank, n_node_threads; // its NUMA node, and its place among the threads there
    int step, stage;
    bool has_next_stage; // a job sets this, in all calls or in none, to give the step another stage

    int parity;      // alternates from one stage to the next
    int n_exhausted; // threads whose share of this stage's tasks this call has found empty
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

// Runs `job` for each of `n_steps` steps, on the first n_threads, of which the caller is number 0.
// Returns the number of stages in all.
INFER_PRIVATE int pool_run_steps(pool *p, int n_threads, int n_steps, pool_job *job, void *context);

INFER_INLINE void pool_run(pool *p, int n_threads, pool_job *job, void *context) {
    pool_run_steps(p, n_threads, 1, job, context);
}

// Returns this thread's next task of the current stage, or -1. A thread takes its own run of
// consecutive tasks, then steals from threads that share its L3 cache, then from its NUMA node.
INFER_PRIVATE int pool_next(pool_thread *thread, int n_tasks);

// Like pool_next, but each NUMA node has `n_tasks` tasks of its own.
INFER_PRIVATE int pool_next_in_node(pool_thread *thread, int n_tasks);

// The first of `n_tasks` that pool_next_in_node gives this thread or, with `ahead` of 1, the end of
// its own run of them.
INFER_INLINE int pool_node_share(const pool_thread *thread, int ahead, int n_tasks) {
    return (int)((int64_t)n_tasks * (thread->node_rank + ahead) / thread->n_node_threads);
}

// Divides `n` items evenly among the threads, and returns the first item of thread `index`.
INFER_INLINE int pool_share(const pool_thread *thread, int index, int n) {
    return (int)((int64_t)n * index / thread->n_threads);
}

#endif
