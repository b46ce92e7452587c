// pool.c: the thread pool, with work stealing. A waiting thread spins for about as long as a caller
// takes between two tokens, and then sleeps, so an idle pool uses no CPU.
//
// Each stage that the pool runs has a ticket. A thread claims a member's call for that ticket with
// a compare-and-swap: first its own, and then those of the members after it, until it finds one
// that is taken. Finished calls are counted in a tree, and the last of them opens the next stage.
#include "os/pool.h"

#include "os/soft_affinity.h"
#include "os/thread.h"

#include <stdatomic.h>

enum { POOL_SPINS = 512, POOL_YIELDS = 2048 };
// The most calls that one node of the tree counts.
enum { POOL_FAN_OUT = 8 };

// The tickets of stages are odd, and rise by two. Between jobs the ticket is even.
enum { POOL_NEXT_STAGE = 2, POOL_NOT_IN_JOB = 0 };

// The most threads that one thread takes tasks from: itself, and those that it steals from.
enum { POOL_VICTIMS = 16 };

// A node of a combining tree. The last call to finish at a node goes on to the node's parent.
typedef struct pool_tree_node {
    _Alignas(CACHE_LINE) atomic_int n_finished;
    int n_expected;
    struct pool_tree_node *parent;
} pool_tree_node;

// What other threads take from a member.
typedef struct pool_cursor {
    // Counts the tasks that were taken from its share. Even and odd stages have a counter each, so
    // that one can be reset while the other is in use.
    _Alignas(CACHE_LINE) atomic_int n_taken[2];
    atomic_uint claimed; // the last ticket for which its call was claimed, or POOL_NOT_IN_JOB
} pool_cursor;

// One thread of the pool. Ranks order the threads of a job by NUMA node and then by L3 cache.
typedef struct pool_member {
    pool_cursor cursor;
    // Not a condition variable, whose mutex a thread without a CPU could be holding.
    thread_semaphore wake;
    atomic_bool is_asleep;
    pool *pool;
    pool_tree_node *leaf; // where its calls are counted
    int rank;
    int node_first, node_end; // the range of ranks on this thread's NUMA node
    int n_victims;
    int16_t victims[POOL_VICTIMS]; // ranks to take tasks from, starting with this thread's own
    thread_slot slot;
    soft_affinity soft_affinity;
    pthread_t handle; // for member 0, the thread that last called pool_run_steps
} pool_member;

// The open stage. Only a thread that holds a claim may read its step and its number.
typedef struct pool_stage {
    _Alignas(CACHE_LINE) atomic_uint ticket;
    atomic_bool has_sleepers;
    int step, stage;
} pool_stage;

struct pool {
    pool_stage open;
    pool_member *members, **ranked;
    pool_tree_node *tree;
    int n_members, n_tree_nodes, n_active, n_cpus;
    bool is_pinned;
    atomic_bool is_oversubscribed, is_stopping;
    int n_steps;
    pool_job *job;
    void *context;
};

// ---- Waiting

static void pool_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); // "yield" does nothing on most cores
#endif
}

// Sleeps unless the ticket has changed. It may also wake for no reason.
static void pool_sleep(pool *p, pool_member *self, unsigned ticket) {
    atomic_store(&self->is_asleep, true);
    atomic_store(&p->open.has_sleepers, true);
    if (atomic_load(&p->open.ticket) == ticket) thread_semaphore_wait(&self->wake);
    atomic_store(&self->is_asleep, false);
}

// Waits for the ticket to change: spins, then yields, then sleeps.
static void pool_wait(pool *p, pool_member *self, unsigned ticket) {
    const bool oversubscribed = atomic_load(&p->is_oversubscribed);
    for (int i = 0; i < (oversubscribed ? 8 : POOL_SPINS + POOL_YIELDS); i++) {
        if (atomic_load_explicit(&p->open.ticket, memory_order_acquire) != ticket) return;
        if (i < POOL_SPINS && !oversubscribed)
            pool_pause();
        else
            sched_yield();
    }
    pool_sleep(p, self, ticket);
}

static bool pool_is_in_job(pool_member *m) {
    return atomic_load(&m->cursor.claimed) != POOL_NOT_IN_JOB;
}

// Raises the ticket and wakes the job's sleepers. This function and pool_sleep each write and then
// read in one total order, so either this one sees the sleeper or the sleeper sees the new ticket.
static void pool_raise_ticket(pool *p, unsigned amount) {
    atomic_fetch_add(&p->open.ticket, amount);
    if (!atomic_load(&p->open.has_sleepers)) return;
    atomic_store(&p->open.has_sleepers, false);
    for (pool_member *m = p->members; m < p->members + p->n_members; m++)
        if (pool_is_in_job(m) && atomic_exchange(&m->is_asleep, false))
            thread_semaphore_post(&m->wake);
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
        atomic_int *n_taken = &p->ranked[rank]->cursor.n_taken[thread->parity];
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

typedef enum pool_level { POOL_NODE, POOL_CACHE, POOL_THREAD } pool_level;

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

// Builds the part of the tree that joins `n` links, each a member's `leaf` or a node's `parent`,
// and returns the link that leads out of its root.
static pool_tree_node **pool_build_subtree(pool *p, pool_tree_node ***links, int n) {
    while (n > 1) {
        int n_parents = divide_up(n, POOL_FAN_OUT);
        for (int i = 0; i < n_parents; i++) {
            pool_tree_node *parent = &p->tree[p->n_tree_nodes++];
            int first = n * i / n_parents, end = n * (i + 1) / n_parents;
            parent->n_expected = end - first;
            for (int at = first; at < end; at++) *links[at] = parent;
            links[i] = &parent->parent;
        }
        n = n_parents;
    }
    return links[0];
}

// Builds the tree over ranks [first, end), which it divides into the groups of `level`. So calls
// are counted within their L3 cache, then within their NUMA node, and then all together.
static pool_tree_node **pool_build_tree(pool *p, int first, int end, pool_level level) {
    pool_tree_node **links[POOL_MAX_THREADS];
    int n_links = 0;
    do {
        if (level == POOL_THREAD) {
            links[n_links++] = &p->ranked[first++]->leaf;
        } else {
            const int group_end = pool_group_end(p, first, level);
            links[n_links++] = pool_build_tree(p, first, group_end, level + 1);
            first = group_end;
        }
    } while (first < end);
    return pool_build_subtree(p, links, n_links);
}

// Tells each member its rank, its NUMA node's ranks and its victims.
static void pool_assign_ranks(pool *p) {
    int node_first = 0, node_end = 0, cache_first = 0, cache_end = 0;
    for (int rank = 0; rank < p->n_active; rank++) {
        if (rank == node_end) {
            node_first = rank;
            node_end = pool_group_end(p, rank, POOL_NODE);
        }
        if (rank == cache_end) {
            cache_first = rank;
            cache_end = pool_group_end(p, rank, POOL_CACHE);
        }
        pool_member *m = p->ranked[rank];
        m->rank = rank;
        m->node_first = node_first;
        m->node_end = node_end;
        pool_choose_victims(m, cache_first, cache_end);
    }
}

// Ranks the first `n_threads` members, by insertion sort, and rebuilds the tree for them. It lets
// those members, and no others, be claimed for `next_ticket`.
static void pool_arrange(pool *p, int n_threads, unsigned next_ticket) {
    for (int i = n_threads; i < p->n_active; i++)
        atomic_store(&p->members[i].cursor.claimed, POOL_NOT_IN_JOB);
    p->n_active = n_threads;
    atomic_store(&p->is_oversubscribed, n_threads > p->n_cpus);
    for (int i = 0; i < n_threads; i++) {
        pool_member *m = &p->members[i];
        int at = i;
        for (; at > 0 && pool_key(p->ranked[at - 1], POOL_CACHE) > pool_key(m, POOL_CACHE); at--)
            p->ranked[at] = p->ranked[at - 1];
        p->ranked[at] = m;
        atomic_store(&m->cursor.n_taken[0], 0);
        atomic_store(&m->cursor.n_taken[1], 0);
        atomic_store(&m->cursor.claimed, next_ticket - POOL_NEXT_STAGE);
    }
    atomic_store(&p->open.has_sleepers, true); // those that were not in the last job
    pool_assign_ranks(p);
    p->n_tree_nodes = 0;
    *pool_build_tree(p, 0, n_threads, POOL_NODE) = NULL; // the root has no parent
}

// ---- Jobs

static bool pool_is_stage(unsigned ticket) { return ticket % 2 == 1; }

// Fails if the ticket is out of date, since all calls of its stage were claimed before that ended.
static bool pool_claim(pool_member *m, unsigned ticket) {
    unsigned last = ticket - POOL_NEXT_STAGE;
    return atomic_load_explicit(&m->cursor.claimed, memory_order_relaxed) == last &&
           atomic_compare_exchange_strong(&m->cursor.claimed, &last, ticket);
}

// Counts a finished call, and returns whether it is the last of its stage.
static bool pool_count_call(pool_tree_node *node) {
    for (; node; node = node->parent) {
        const int n_expected = node->n_expected; // once this call is counted, the tree may change
        if (atomic_fetch_add(&node->n_finished, 1) + 1 < n_expected) return false;
        atomic_store_explicit(&node->n_finished, 0, memory_order_relaxed);
    }
    return true;
}

// Opens the stage that follows the one that `last` was a call of, or ends the job.
static void pool_advance(pool *p, const pool_thread *last) {
    p->open.step = last->has_next_stage ? last->step : last->step + 1;
    p->open.stage = last->has_next_stage ? last->stage + 1 : 0;
    pool_raise_ticket(p, p->open.step < p->n_steps ? POOL_NEXT_STAGE : 1);
}

// Makes a call that this thread has claimed. Returns the member of the next rank.
static pool_member *pool_call(pool *p, pool_member *m, unsigned ticket) {
    pool_thread thread = {.pool = p,
                          .index = (int)(m - p->members),
                          .n_threads = p->n_active,
                          .rank = m->rank,
                          .node = m->slot.node,
                          .node_rank = m->rank - m->node_first,
                          .n_node_threads = m->node_end - m->node_first,
                          .step = p->open.step,
                          .stage = p->open.stage,
                          .parity = (int)(ticket / POOL_NEXT_STAGE % 2)};
    pool_member *next = p->ranked[(m->rank + 1) % p->n_active];
    atomic_store_explicit(&m->cursor.n_taken[1 - thread.parity], 0, memory_order_relaxed);
    p->job(&thread, p->context);
    if (pool_count_call(m->leaf)) pool_advance(p, &thread);
    return next;
}

// Does what this thread can of a stage, and waits for the next.
static void pool_take_part(pool *p, pool_member *self, unsigned ticket) {
    pool_member *m = self;
    while (pool_is_stage(ticket) && pool_claim(m, ticket)) m = pool_call(p, m, ticket);
    pool_wait(p, self, ticket);
}

static void *pool_main(void *argument) {
    pool_member *self = argument;
    pool *p = self->pool;
    if (p->is_pinned) machine_pin(&self->soft_affinity.zone);
    for (unsigned expected = 0;;) {
        const unsigned ticket = atomic_load(&p->open.ticket);
        if (atomic_load(&p->is_stopping)) return NULL;

        // The affinity is reviewed between jobs, and when the thread has missed a stage.
        if (p->is_pinned && ticket != expected && soft_affinity_review(&self->soft_affinity))
            machine_pin(soft_affinity_cpus(&self->soft_affinity));
        expected = ticket + POOL_NEXT_STAGE;
        if (pool_is_in_job(self))
            pool_take_part(p, self, ticket);
        else
            pool_sleep(p, self, ticket);
    }
}

// Pins the thread that runs a job to the CPUs of slot 0 that its own mask allows, and saves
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

int pool_run_steps(pool *p, int n_threads, int n_steps, pool_job *job, void *context) {
    if (n_steps == 0) return 0;
    affinity before;
    bool has_moved = p->is_pinned && pool_place_caller(p->members, &before);
    const unsigned first_ticket = atomic_load(&p->open.ticket) + 1;
    if (n_threads != p->n_active) pool_arrange(p, n_threads, first_ticket);
    p->job = job;
    p->context = context;
    p->n_steps = n_steps;
    p->open.step = p->open.stage = 0;
    pool_raise_ticket(p, 1);
    unsigned ticket = atomic_load(&p->open.ticket);
    for (; pool_is_stage(ticket); ticket = atomic_load(&p->open.ticket))
        pool_take_part(p, p->members, ticket);
    if (has_moved) machine_pin(&before);
    return (int)((ticket + 1 - first_ticket) / POOL_NEXT_STAGE);
}

static bool pool_start(pool *p, int n_threads, const thread_layout *s, infer_error *err) {
    for (int i = 0; i < n_threads; i++) {
        pool_member *m = &p->members[i];
        m->pool = p;
        m->slot = s->slots[i];
        if (s->is_pinned)
            m->soft_affinity = (soft_affinity){.zone = thread_layout_cpus(s, m->slot.zone),
                                               .everywhere = thread_layout_cpus(s, 0)};
        thread_semaphore_init(&m->wake);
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
    pool_tree_node *tree = arena_alloc(a, n, sizeof *tree, err);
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
           (sizeof(pool_member) + sizeof(pool_member *) + sizeof(pool_tree_node));
}

void pool_stop(pool *p) {
    if (!p) return;
    atomic_store(&p->is_stopping, true);
    for (int i = 1; i < p->n_members; i++) thread_semaphore_post(&p->members[i].wake);
    pool_raise_ticket(p, POOL_NEXT_STAGE); // for those that spin
    for (int i = 1; i < p->n_members; i++) pthread_join(p->members[i].handle, NULL);
    for (int i = 0; i < p->n_members; i++) thread_semaphore_destroy(&p->members[i].wake);
}
