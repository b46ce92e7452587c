// pool.c: a thread that waits spins for about as long as a caller takes between two tokens, and
// then sleeps, so an idle pool uses no CPU.
#include "os/pool.h"

#include "os/soft_affinity.h"
#include "os/thread.h"

#include <sched.h>
#include <stdatomic.h>

enum { POOL_SPINS = 512, POOL_YIELDS = 2048 };
enum { POOL_FAN = 8 };      // the most threads that meet at one flag, or that one thread wakes
enum { POOL_VICTIMS = 16 }; // itself and the others that a thread takes tasks from

// A counter that threads can wait on.
typedef struct pool_event {
    _Alignas(CACHE_LINE) atomic_uint count;
    atomic_int n_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} pool_event;

// The barrier is a tree of gates. The last to reach one goes on to its parent, and opens it on the
// way back.
typedef struct pool_gate {
    pool_event opened;
    _Alignas(CACHE_LINE) atomic_int n_arrived;
    int n_expected;
    struct pool_gate *parent;
} pool_gate;

// How many of a thread's tasks are taken, in even and in odd phases.
typedef struct pool_cursor {
    _Alignas(CACHE_LINE) atomic_int n_taken[2];
    atomic_bool is_in_job;
} pool_cursor;

// Ranks order the threads of a job by node and then by cache.
typedef struct pool_member {
    pool_event start;
    pool_cursor cursor;
    pool *pool;
    pool_gate *gate;
    int rank, node_first, node_end;
    int n_victims;
    int16_t victims[POOL_VICTIMS]; // their ranks
    thread_slot thread_slot;
    soft_affinity soft_affinity;
    pthread_t handle; // for the first member, of the last thread that called
} pool_member;

struct pool {
    pool_member *members, **ranked;
    pool_gate *gates;
    int n_members, n_gates, n_active, n_cpus;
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

static void pool_await(pool_event *e, unsigned seen, bool crowded) {
    for (int i = 0; i < (crowded ? 8 : POOL_SPINS + POOL_YIELDS); i++) {
        if (atomic_load_explicit(&e->count, memory_order_acquire) != seen) return;
        if (i < POOL_SPINS && !crowded)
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

static bool pool_is_crowded(const pool *p) { return p->n_active > p->n_cpus; }

static void pool_pass(pool_gate *g, bool crowded) {
    unsigned seen = atomic_load(&g->opened.count);
    if (atomic_fetch_add(&g->n_arrived, 1) + 1 < g->n_expected) {
        pool_await(&g->opened, seen, crowded);
        return;
    }
    atomic_store_explicit(&g->n_arrived, 0, memory_order_relaxed);
    if (g->parent) pool_pass(g->parent, crowded);
    pool_announce(&g->opened);
}

void pool_barrier(pool_thread *thread) {
    pool_member *self = &thread->pool->members[thread->index];
    thread->phase++;
    thread->n_drained = 0;
    // Nobody has used this counter since the last barrier, and nobody will until this one opens.
    atomic_store_explicit(&self->cursor.n_taken[thread->phase % 2], 0, memory_order_relaxed);
    if (self->gate) pool_pass(self->gate, pool_is_crowded(thread->pool));
}

// ---- Tasks

// The tasks are divided among the `n` ranks from `first`.
static int pool_take(pool_thread *thread, int n_tasks, int first, int n) {
    const pool *p = thread->pool;
    const pool_member *self = &p->members[thread->index];
    for (; thread->n_drained < self->n_victims; thread->n_drained++) {
        int rank = self->victims[thread->n_drained];
        int begin = (int)((int64_t)n_tasks * (rank - first) / n);
        int size = (int)((int64_t)n_tasks * (rank - first + 1) / n) - begin;
        atomic_int *n_taken = &p->ranked[rank]->cursor.n_taken[thread->phase % 2];
        // Looking first leaves the line of a finished share in everybody's cache.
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
    return m->thread_slot.node * MACHINE_MAX_CPUS +
           (level == POOL_CACHE ? m->thread_slot.cache : 0);
}

// The end of the run of ranks that share a node or a cache with `first`.
static int pool_group_end(const pool *p, int first, pool_level level) {
    int end = first + 1, key = pool_key(p->ranked[first], level);
    while (end < p->n_active && pool_key(p->ranked[end], level) == key) end++;
    return end;
}

// Victims lie at doubling distances, so that a few of them reach all over the cache and the node.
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

// Makes the `n` links, each a member's gate or a gate's parent, lead to one gate, and returns the
// link of that. A crowd meets all at once, since each level would cost it a round of scheduling.
static pool_gate **pool_join(pool *p, pool_gate ***links, int n) {
    for (int n_gates; n > 1; n = n_gates) {
        n_gates = pool_is_crowded(p) ? 1 : divide_up(n, POOL_FAN);
        for (int i = 0; i < n_gates; i++) {
            pool_gate *g = &p->gates[p->n_gates++];
            int first = n * i / n_gates, end = n * (i + 1) / n_gates;
            g->n_expected = end - first;
            for (int at = first; at < end; at++) *links[at] = g;
            links[i] = &g->parent;
        }
    }
    return links[0];
}

// Threads meet within their cache, then within their node, and then all together.
static void pool_connect(pool *p) {
    pool_gate **links[POOL_MAX_THREADS];
    int n_nodes = 0;
    p->n_gates = 0;
    for (int node_first = 0, node_end; node_first < p->n_active; node_first = node_end) {
        node_end = pool_group_end(p, node_first, POOL_NODE);
        int n_links = n_nodes;
        for (int first = node_first, end; first < node_end; first = end, n_links++) {
            end = pool_group_end(p, first, POOL_CACHE);
            for (int rank = first; rank < end; rank++) {
                pool_member *m = p->ranked[rank];
                m->rank = rank, m->node_first = node_first, m->node_end = node_end;
                pool_choose_victims(m, first, end);
                links[n_links + rank - first] = &m->gate;
            }
            pool_join(p, links + n_links, end - first);
        }
        pool_join(p, links + n_nodes, n_links - n_nodes);
        n_nodes++;
    }
    if (n_nodes > 0) *pool_join(p, links, n_nodes) = NULL;
}

static void pool_arrange(pool *p, int n_threads) {
    for (int i = 1; i < p->n_active; i++) // some may still be opening the last job's gates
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
    pool_connect(p);
}

// ---- Jobs

// Returns the phase that follows the job.
static unsigned pool_take_part(pool *p, int index) {
    const pool_member *self = &p->members[index];
    for (int i = POOL_FAN * index + 1; i <= POOL_FAN * (index + 1) && i < p->n_active; i++)
        pool_announce(&p->members[i].start);
    pool_thread thread = {.pool = p,
                          .index = index,
                          .n_threads = p->n_active,
                          .node = self->thread_slot.node,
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
    bool crowded = true;
    if (p->is_pinned) machine_pin(&self->soft_affinity.zone);
    for (unsigned n_jobs = 0;; n_jobs++) {
        pool_await(&self->start, n_jobs, crowded);
        if (!p->job) return NULL;
        crowded = pool_is_crowded(p);
        atomic_store(&self->cursor.is_in_job, true);
        pool_take_part(p, (int)(self - p->members));
        atomic_store(&self->cursor.is_in_job, false);
        if (p->is_pinned && soft_affinity_review(&self->soft_affinity))
            machine_pin(soft_affinity_cpus(&self->soft_affinity));
    }
}

// The caller goes to its slot only as far as its own mask allows. Returns whether it went.
static bool pool_place_caller(pool_member *self, affinity *before) {
    if (!pthread_equal(self->handle, pthread_self())) self->soft_affinity.due = 0; // other times
    self->handle = pthread_self();
    soft_affinity_review(&self->soft_affinity);
    affinity wanted = *before = machine_affinity();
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
    p->phase = pool_take_part(p, 0);
    if (has_moved) machine_pin(&before);
    return (int)(p->phase - first_phase);
}

static bool pool_start(pool *p, int n_threads, const thread_layout *s, infer_error *err) {
    for (int i = 0; i < n_threads; i++) {
        pool_member *m = &p->members[i];
        m->pool = p;
        m->thread_slot = s->slots[i];
        if (s->is_pinned)
            m->soft_affinity = (soft_affinity){thread_layout_cpus(s, m->thread_slot.zone),
                                               .everywhere = thread_layout_cpus(s, 0)};
        pool_event_init(&m->start);
        pool_event_init(&p->gates[i].opened);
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
    pool_gate *gates = arena_alloc(a, n, sizeof *gates, err);
    if (!p || !members || !ranked || !gates) return NULL;
    *p = (pool){members, ranked, gates, .n_cpus = s->n_cpus, .is_pinned = s->is_pinned};
    if (pool_start(p, n_threads, s, err)) return p;
    pool_stop(p);
    return NULL;
}

pool *pool_new(int n_threads, bool crowded, arena *a, infer_error *err) {
    return pool_new_with_layout(n_threads, &(thread_layout){.n_cpus = crowded ? 0 : n_threads}, a,
                                err);
}

uint64_t pool_bytes(int n_threads) {
    return (uint64_t)n_threads * (sizeof(pool_member) + sizeof(pool_member *) + sizeof(pool_gate));
}

void pool_stop(pool *p) {
    if (!p) return;
    p->job = NULL;
    for (int i = 1; i < p->n_members; i++) pool_announce(&p->members[i].start);
    for (int i = 1; i < p->n_members; i++) pthread_join(p->members[i].handle, NULL);
    for (int i = 0; i < p->n_members; i++) {
        pool_event_destroy(&p->members[i].start);
        pool_event_destroy(&p->gates[i].opened);
    }
}
