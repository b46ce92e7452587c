// pool.c: a thread that waits spins for about as long as a caller takes between two tokens, and
// then sleeps, so an idle pool uses no CPU.
#include "base/pool.h"

#include "base/thread.h"

#include <sched.h>
#include <stdatomic.h>

enum { POOL_SPINS = 512, POOL_YIELDS = 2048, POOL_NEIGHBOURS = 8 };

// A counter that threads can wait on.
typedef struct pool_event {
    _Alignas(CACHE_LINE) atomic_uint count;
    atomic_int n_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} pool_event;

typedef struct pool_member {
    pool_event start;
    _Alignas(CACHE_LINE) atomic_int n_taken[2]; // of its tasks, in even and in odd phases
    pool *pool;
    pthread_t handle;
} pool_member;

struct pool {
    pool_event barrier;
    _Alignas(CACHE_LINE) atomic_int n_arrived;
    _Alignas(CACHE_LINE) pool_member *members;
    int n_members, n_active;
    bool crowded;
    pool_job *job; // NULL tells a thread to end
    void *context;
};

static void pool_event_init(pool_event *e) {
    *e = (pool_event){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

static void pool_event_destroy(pool_event *e) {
    pthread_mutex_destroy(&e->mutex);
    pthread_cond_destroy(&e->changed);
}

static void pool_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void pool_await(const pool *p, pool_event *e, unsigned seen) {
    for (int i = 0; i < (p->crowded ? 8 : POOL_SPINS + POOL_YIELDS); i++) {
        if (atomic_load_explicit(&e->count, memory_order_acquire) != seen) return;
        if (i < POOL_SPINS && !p->crowded)
            pool_pause();
        else
            sched_yield();
    }
    pthread_mutex_lock(&e->mutex);
    atomic_fetch_add(&e->n_sleepers, 1);
    while (atomic_load(&e->count) == seen) pthread_cond_wait(&e->changed, &e->mutex);
    atomic_fetch_sub(&e->n_sleepers, 1);
    pthread_mutex_unlock(&e->mutex);
}

// Both sides write and then read in one total order, so either this sees the sleeper or the
// sleeper sees the new count.
static void pool_announce(pool_event *e) {
    atomic_fetch_add(&e->count, 1);
    if (atomic_load(&e->n_sleepers) == 0) return;
    pthread_mutex_lock(&e->mutex);
    pthread_cond_broadcast(&e->changed);
    pthread_mutex_unlock(&e->mutex);
}

void pool_barrier(pool_thread *thread) {
    pool *p = thread->pool;
    thread->phase ^= 1;
    thread->n_drained = 0;
    // Nobody has used this counter since the last barrier, and nobody will until this one opens.
    atomic_store_explicit(&p->members[thread->index].n_taken[thread->phase], 0,
                          memory_order_relaxed);
    unsigned seen = atomic_load(&p->barrier.count);
    if (atomic_fetch_add(&p->n_arrived, 1) + 1 < thread->n_threads) {
        pool_await(p, &p->barrier, seen);
    } else {
        atomic_store_explicit(&p->n_arrived, 0, memory_order_relaxed);
        pool_announce(&p->barrier);
    }
}

int pool_next(pool_thread *thread, int n_tasks) {
    for (; thread->n_drained < min_int(thread->n_threads, POOL_NEIGHBOURS); thread->n_drained++) {
        int owner = (thread->index + thread->n_drained) % thread->n_threads;
        atomic_int *n_taken = &thread->pool->members[owner].n_taken[thread->phase];
        int task = pool_share(thread, owner, n_tasks) +
                   atomic_fetch_add_explicit(n_taken, 1, memory_order_relaxed);
        if (task < pool_share(thread, owner + 1, n_tasks)) return task;
    }
    return -1;
}

static void pool_take_part(pool *p, int index) {
    pool_thread thread = {.pool = p, .index = index, .n_threads = p->n_active};
    p->job(&thread, p->context);
    pool_barrier(&thread);
}

static void *pool_main(void *argument) {
    pool_member *self = argument;
    pool *p = self->pool;
    for (unsigned n_jobs = 0;; n_jobs++) {
        pool_await(p, &self->start, n_jobs);
        if (!p->job) return NULL;
        pool_take_part(p, (int)(self - p->members));
    }
}

void pool_run(pool *p, int n_threads, pool_job *job, void *context) {
    p->job = job;
    p->context = context;
    p->n_active = n_threads;
    for (int i = 0; i < n_threads; i++) atomic_store(&p->members[i].n_taken[0], 0);
    for (int i = 1; i < n_threads; i++) pool_announce(&p->members[i].start);
    pool_take_part(p, 0);
}

static bool pool_start(pool *p, int n_threads, infer_error *err) {
    for (; p->n_members < n_threads; p->n_members++) {
        pool_member *member = &p->members[p->n_members];
        member->pool = p;
        pool_event_init(&member->start);
        if (!thread_start(&member->handle, pool_main, member, err)) return false;
    }
    return true;
}

pool *pool_new(int n_threads, bool crowded, arena *a, infer_error *err) {
    pool *p = arena_alloc(a, 1, sizeof *p, err);
    pool_member *members = arena_alloc(a, (size_t)n_threads, sizeof *members, err);
    if (!p || !members) return NULL;
    *p = (pool){.members = members, .n_members = 1, .crowded = crowded};
    pool_event_init(&p->barrier);
    if (pool_start(p, n_threads, err)) return p;
    pool_stop(p);
    return NULL;
}

void pool_stop(pool *p) {
    if (!p) return;
    p->job = NULL;
    for (int i = 1; i < p->n_members; i++) pool_announce(&p->members[i].start);
    for (int i = 1; i < p->n_members; i++) {
        pthread_join(p->members[i].handle, NULL);
        pool_event_destroy(&p->members[i].start);
    }
    pool_event_destroy(&p->barrier);
}
