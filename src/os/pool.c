// pool.c: the thread pool, with a tree barrier and work stealing. A waiting thread spins for about
// as long as a caller takes between two tokens, and then sleeps, so an idle pool uses no CPU.
#include "os/pool.h"

#include "os/soft_affinity.h"
#include "os/thread.h"

#include <sched.h>
#include <stdatomic.h>

enum { POOL_SPINS = 512, POOL_YIELDS = 2048 };
// The most threads that meet at one node of the barrier, or that one thread wakes.
enum { POOL_FAN_OUT = 8 };

// The most threads that one thread takes tasks from: itself, and those that it steals from.
enum { POOL_VICTIMS = 16 };

// A counter that threads can wait on.
typedef struct pool_event {
    _Alignas(CACHE_LINE) atomic_uint count;
    atomic_int n_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} pool_event;

// The barrier is a combining tree. The last thread to arrive at a node goes on to the node's
// parent, and releases the node's other threads on its way back.
typedef struct pool_barrier_node {
    pool_event released;
    _Alignas(CACHE_LINE) atomic_int n_arrived;
    int n_expected;
    struct pool_barrier_node *parent;
} pool_barrier_node;

// Counts the tasks that were taken from one thread's share. Even and odd phases have a counter
// each, so that one can be reset while the other is in use.
typedef struct pool_cursor {
    _Alignas(CACHE_LINE) atomic_int n_taken[2];
    atomic_bool is_in_job;
} pool_cursor;

// One thread of the pool. Ranks order the threads of a job by NUMA node and then by L3 cache.
typedef struct pool_member {
    pool_event start;
    pool_cursor cursor;
    pool *pool;
    pool_barrier_node *leaf; // where the thread enters the barrier
    int rank;
    int node_first, node_end; // the range of ranks on this thread's NUMA node
    int n_victims;
    int16_t victims[POOL_VICTIMS]; // ranks to take tasks from, starting with this thread's own
    thread_slot slot;
    soft_affinity soft_affinity;
    pthread_t handle; // for member 0, the thread that last called pool_run
} pool_member;

struct pool {
    pool_member *members, **ranked;
    pool_barrier_node *tree;
    int n_members, n_tree_nodes, n_active, n_cpus;
    bool is_pinned;
    pool_job *job; // NULL tells a thread to end
    void *context;
    unsigned phase;
};

// ---- Waiting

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
    __asm__ volatile("isb"); // "yield" does nothing on most cores
#endif
}

// Waits until the event's count differs from `seen`: spins, then yields, then sleeps.
static void pool_wait(pool_event *e, unsigned seen, bool oversubscribed) {
    for (int i = 0; i < (oversubscribed ? 8 : POOL_SPINS + POOL_YIELDS); i++) {
        if (atomic_load_explicit(&e->count, memory_order_acquire) != seen) return;
        if (i < POOL_SPINS && !oversubscribed)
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

// Increments the count and wakes the sleepers. This function and pool_wait each write and then read
// in one total order, so either this one sees the sleeper or the sleeper sees the new count.
static void pool_signal(pool_event *e) {
    atomic_fetch_add(&e->count, 1);
    if (atomic_load(&e->n_sleepers) == 0) return;
    pthread_mutex_lock(&e->mutex);
    pthread_cond_broadcast(&e->changed);
    pthread_mutex_unlock(&e->mutex);
}

static bool pool_is_oversubscribed(const pool *p) { return p->n_active > p->n_cpus; }

static void pool_arrive(pool_barrier_node *g, bool oversubscribed) {
    unsigned seen = atomic_load(&g->released.count);
    if (atomic_fetch_add(&g->n_arrived, 1) + 1 < g->n_expected) {
        pool_wait(&g->released, seen, oversubscribed);
        return;
    }
    atomic_store_explicit(&g->n_arrived, 0, memory_order_relaxed);
    if (g->parent) pool_arrive(g->parent, oversubscribed);
    pool_signal(&g->released);
}

void pool_barrier(pool_thread *thread) {
    pool_member *self = &thread->pool->members[thread->index];
    thread->phase++;
    thread->n_exhausted = 0;
    // No thread has used the next phase's counter since the last barrier, or will before this
    // barrier is released.
    atomic_store_explicit(&self->cursor.n_taken[thread->phase % 2], 0, memory_order_relaxed);
    if (self->leaf) pool_arrive(self->leaf, pool_is_oversubscribed(thread->pool));
}

// ---- Tasks

// Takes one task, or returns -1. The tasks are divided evenly among the `n` ranks from `first`.
static int pool_take(pool_thread *thread, int n_tasks, int first, int n) {
    const pool *p = thread->pool;
    const pool_member *self = &p->members[thread->index];
    for (; thread->n_exhausted < self->n_victims; thread->n_exhausted++) {
        int rank = self->victims[thread->n_exhausted];
        int begin = (int)((int64_t)n_tasks * (rank - first) / n);
        int size = (int)((int64_t)n_tasks * (rank - first + 1) / n) - begin;
        atomic_int *n_taken = &p->ranked[rank]->cursor.n_taken[thread->phase % 2];
        // A plain load first keeps the cache line of an exhausted share in every core's cache.
        if (size == 0 || atomic_load_explicit(n_taken, memory_order_relaxed) >= size) continue;
        int task = atomic_fetch_add_explicit(n_taken, 1, memory_order_relaxed);
        if (task < size) return begin + task;
    }
    return -1;
}

int pool_next(pool_thread *thread, int n_tasks) {
    return pool_take(thread, n_tasks, 0, thread->n_threads);
}

int pool_next_in_node(pool_thread *thread, int n_tasks) {
    return pool_take(thread, n_tasks, thread->pool->members[thread->index].node_first,
                     thread->n_node_threads);
}

// ---- Arranging the threads of a job

typedef enum pool_level { POOL_NODE, POOL_CACHE } pool_level;

static int pool_key(const pool_member *m, pool_level level) {
    return m->slot.node * MACHINE_MAX_CPUS + (level == POOL_CACHE ? m->slot.cache : 0);
}

// Returns the end of the run of ranks that share a NUMA node or an L3 cache with rank `first`.
static int pool_group_end(const pool *p, int first, pool_level level) {
    int end = first + 1, key = pool_key(p->ranked[first], level);
    while (end < p->n_active && pool_key(p->ranked[end], level) == key) end++;
    return end;
}

// Chooses the threads that `m` steals from: first among ranks [first, end), which share its L3
// cache, then in its NUMA node. They lie at doubling distances, so that a few span the whole group.
static void pool_choose_victims(pool_member *m, int first, int end) {
    int n = end - first, n_node = m->node_end - m->node_first;
    m->n_victims = 0;
    for (int apart = 0; apart < n; apart = max_int(2 * apart, 1))
        m->victims[m->n_victims++] = (int16_t)(first + (m->rank - first + apart) % n);
    for (int apart = n; apart < n_node; apart *= 2) {
        int rank = m->node_first + (m->rank - m->node_first + apart) % n_node;
        if (rank < first || rank >= end) m->victims[m->n_victims++] = (int16_t)rank;
    }
}

// Builds the part of the barrier that joins `n` links, each a member's `leaf` or a node's `parent`,
// and returns the link that leads out of its root. Oversubscribed threads all meet at one node,
// since each level would cost them a round of scheduling.
static pool_barrier_node **pool_build_subtree(pool *p, pool_barrier_node ***links, int n) {
    while (n > 1) {
        int n_parents = pool_is_oversubscribed(p) ? 1 : divide_up(n, POOL_FAN_OUT);
        for (int i = 0; i < n_parents; i++) {
            pool_barrier_node *parent = &p->tree[p->n_tree_nodes++];
            int first = n * i / n_parents, end = n * (i + 1) / n_parents;
            parent->n_expected = end - first;
            for (int at = first; at < end; at++) *links[at] = parent;
            links[i] = &parent->parent;
        }
        n = n_parents;
    }
    return links[0];
}

// Builds the barrier so that threads meet within their L3 cache, then within their NUMA node, and
// then all together.
static void pool_build_barrier(pool *p) {
    pool_barrier_node **links[POOL_MAX_THREADS];
    int n_nodes = 0;
    p->n_tree_nodes = 0;
    for (int node_first = 0, node_end; node_first < p->n_active; node_first = node_end) {
        node_end = pool_group_end(p, node_first, POOL_NODE);
        int n_links = n_nodes;
        for (int first = node_first, end; first < node_end; first = end, n_links++) {
            end = pool_group_end(p, first, POOL_CACHE);
            for (int rank = first; rank < end; rank++) {
                pool_member *m = p->ranked[rank];
                m->rank = rank;
                m->node_first = node_first;
                m->node_end = node_end;
                pool_choose_victims(m, first, end);
                links[n_links + rank - first] = &m->leaf;
            }
            pool_build_subtree(p, links + n_links, end - first);
        }
        pool_build_subtree(p, links + n_nodes, n_links - n_nodes);
        n_nodes++;
    }
    if (n_nodes == 0) return;
    pool_barrier_node **above_root = pool_build_subtree(p, links, n_nodes);
    *above_root = NULL;
}

// Ranks the first `n_threads` members, by insertion sort, and rebuilds the barrier for them.
static void pool_arrange(pool *p, int n_threads) {
    // Some threads may still be releasing nodes of the last job's barrier.
    for (int i = 1; i < p->n_active; i++)
        while (atomic_load(&p->members[i].cursor.is_in_job)) sched_yield();
    p->n_active = n_threads;
    for (int i = 0; i < n_threads; i++) {
        pool_member *m = &p->members[i];
        int at = i;
        for (; at > 0 && pool_key(p->ranked[at - 1], POOL_CACHE) > pool_key(m, POOL_CACHE); at--)
            p->ranked[at] = p->ranked[at - 1];
        p->ranked[at] = m;
        atomic_store(&m->cursor.n_taken[p->phase % 2], 0);
    }
    pool_build_barrier(p);
}

// ---- Jobs

// Wakes the members below `index` in a tree of POOL_FAN_OUT, runs the job, and passes the final
// barrier. Returns the phase that follows the job.
static unsigned pool_run_member(pool *p, int index) {
    const pool_member *self = &p->members[index];
    for (int i = POOL_FAN_OUT * index + 1; i <= POOL_FAN_OUT * (index + 1) && i < p->n_active; i++)
        pool_signal(&p->members[i].start);
    pool_thread thread = {.pool = p,
                          .index = index,
                          .n_threads = p->n_active,
                          .node = self->slot.node,
                          .node_rank = self->rank - self->node_first,
                          .n_node_threads = self->node_end - self->node_first,
                          .phase = p->phase};
    p->job(&thread, p->context);
    pool_barrier(&thread);
    return thread.phase;
}

static void *pool_main(void *argument) {
    pool_member *self = argument;
    pool *p = self->pool;
    bool oversubscribed = true;
    if (p->is_pinned) machine_pin(&self->soft_affinity.zone);
    for (unsigned n_jobs = 0;; n_jobs++) {
        pool_wait(&self->start, n_jobs, oversubscribed);
        if (!p->job) return NULL;
        oversubscribed = pool_is_oversubscribed(p);
        atomic_store(&self->cursor.is_in_job, true);
        pool_run_member(p, (int)(self - p->members));
        atomic_store(&self->cursor.is_in_job, false);
        if (p->is_pinned && soft_affinity_review(&self->soft_affinity))
            machine_pin(soft_affinity_cpus(&self->soft_affinity));
    }
}

// Pins the thread that called pool_run to the CPUs of slot 0 that its own mask allows, and saves
// that mask in `before`. Returns whether the mask was changed.
static bool pool_place_caller(pool_member *self, affinity *before) {
    // The saved times are another thread's if the caller has changed, so measuring starts again.
    if (!pthread_equal(self->handle, pthread_self())) self->soft_affinity.due = 0;
    self->handle = pthread_self();
    soft_affinity_review(&self->soft_affinity);
    *before = machine_affinity();
    affinity wanted = *before;
    for (int i = 0; i < COUNT_OF(wanted.words); i++)
        wanted.words[i] &= soft_affinity_cpus(&self->soft_affinity)->words[i];
    return memcmp(&wanted, before, sizeof wanted) != 0 && machine_pin(&wanted);
}

int pool_run(pool *p, int n_threads, pool_job *job, void *context) {
    affinity before;
    bool has_moved = p->is_pinned && pool_place_caller(p->members, &before);
    if (n_threads != p->n_active) pool_arrange(p, n_threads);
    p->job = job;
    p->context = context;
    unsigned first_phase = p->phase;
    p->phase = pool_run_member(p, 0);
    if (has_moved) machine_pin(&before);
    return (int)(p->phase - first_phase);
}

static bool pool_start(pool *p, int n_threads, const thread_layout *s, infer_error *err) {
    for (int i = 0; i < n_threads; i++) {
        pool_member *m = &p->members[i];
        m->pool = p;
        m->slot = s->slots[i];
        if (s->is_pinned)
            m->soft_affinity = (soft_affinity){.zone = thread_layout_cpus(s, m->slot.zone),
                                               .everywhere = thread_layout_cpus(s, 0)};
        pool_event_init(&m->start);
        pool_event_init(&p->tree[i].released);
        if (i > 0 && !thread_start(&m->handle, pool_main, m, err)) return false;
        p->n_members++;
    }
    return true;
}

pool *pool_new_with_layout(int n_threads, const thread_layout *s, arena *a, infer_error *err) {
    size_t n = (size_t)n_threads;
    pool *p = arena_alloc(a, 1, sizeof *p, err);
    pool_member *members = arena_alloc(a, n, sizeof *members, err);
    pool_member **ranked = arena_alloc(a, n, sizeof(pool_member *), err);
    pool_barrier_node *tree = arena_alloc(a, n, sizeof *tree, err);
    if (!p || !members || !ranked || !tree) return NULL;
    *p = (pool){.members = members,
                .ranked = ranked,
                .tree = tree,
                .n_cpus = s->n_cpus,
                .is_pinned = s->is_pinned};
    if (pool_start(p, n_threads, s, err)) return p;
    pool_stop(p);
    return NULL;
}

uint64_t pool_bytes(int n_threads) {
    return (uint64_t)n_threads *
           (sizeof(pool_member) + sizeof(pool_member *) + sizeof(pool_barrier_node));
}

void pool_stop(pool *p) {
    if (!p) return;
    p->job = NULL;
    for (int i = 1; i < p->n_members; i++) pool_signal(&p->members[i].start);
    for (int i = 1; i < p->n_members; i++) pthread_join(p->members[i].handle, NULL);
    for (int i = 0; i < p->n_members; i++) {
        pool_event_destroy(&p->members[i].start);
        pool_event_destroy(&p->tree[i].released);
    }
}
