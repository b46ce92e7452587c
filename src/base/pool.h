// pool.h: persistent threads that run one job together, in phases that barriers separate.
#ifndef INFER_POOL_H
#define INFER_POOL_H

#include "base/base.h"

enum { POOL_MAX_THREADS = 1024 };

typedef struct pool pool;

// One thread's view of a job.
typedef struct pool_thread {
    pool *pool;
    int index, n_threads;
    int phase, n_drained;
} pool_thread;

typedef void pool_job(pool_thread *thread, void *context);

// `crowded` says that there are more threads than CPUs, so that a thread that waits must not spin.
INFER_PRIVATE pool *pool_new(int n_threads, bool crowded, arena *a, infer_error *err);

// Ends the threads. The memory is the arena's.
INFER_PRIVATE void pool_stop(pool *p);

// Runs `job` on the first n_threads, of which the caller is number 0, and waits for them all.
INFER_PRIVATE void pool_run(pool *p, int n_threads, pool_job *job, void *context);

INFER_PRIVATE void pool_barrier(pool_thread *thread);

// Shares out the tasks of this phase: returns the next one for this thread, or -1. A thread takes
// a run of consecutive tasks, then helps its neighbours with theirs.
INFER_PRIVATE int pool_next(pool_thread *thread, int n_tasks);

// Where the share of thread `index` begins, of `n` items divided evenly.
INFER_INLINE int pool_share(const pool_thread *thread, int index, int n) {
    return (int)((int64_t)n * index / thread->n_threads);
}

#endif
