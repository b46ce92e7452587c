// thread_layout.c: chooses the thread counts for decode and prefill, and spreads the threads evenly
// over cores, L3 caches, sockets and NUMA nodes.
#include "os/thread_layout.h"

// Decode is bound by memory bandwidth, which this many cores of a socket saturate. More threads
// only take longer to meet after each op.
enum { THREAD_LAYOUT_DECODE_THREADS = 64 };

// With fewer big cores than this, decode needs the small ones too.
enum { THREAD_LAYOUT_FEW_CORES = 4 };

// The number of threads that each CPU, core, cache, socket and NUMA node has been given so far.
typedef struct thread_layout_loads {
    uint16_t cpus[MACHINE_MAX_CPUS], cores[MACHINE_MAX_CPUS], caches[MACHINE_MAX_CPUS],
        sockets[MACHINE_MAX_CPUS], nodes[MACHINE_MAX_CPUS];
} thread_layout_loads;

static int16_t thread_layout_zone(const topology_cpu *c) {
    return (int16_t)(1 + 2 * c->cache + c->is_small);
}

// Chooses the CPU for the next thread: big cores first, then small cores, then SMT siblings. Among
// equals, the emptiest cache, socket and NUMA node wins. Remaining ties go to the CPUs from the
// current one on, so that two processes start in different places.
static const topology_cpu *thread_layout_take(thread_layout_loads *l, const topology *t) {
    uint64_t least = UINT64_MAX;
    int best = t->current;
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        const topology_cpu *c = &t->cpus[i];
        const int loads[] = {l->cores[c->core], c->is_small, l->caches[c->cache],
                             l->sockets[c->socket], l->nodes[c->node]};
        // The cost has one digit for each criterion, with the most important first.
        uint64_t cost = l->cpus[i] > 0;
        for (int k = 0; k < COUNT_OF(loads); k++)
            cost = cost * THREAD_LAYOUT_MAX_THREADS + loads[k];
        cost = 2 * cost + (i < t->current);
        if (cost < least) {
            least = cost;
            best = i;
        }
    }
    const topology_cpu *c = &t->cpus[best];
    l->cpus[best]++;
    l->cores[c->core]++;
    l->caches[c->cache]++;
    l->sockets[c->socket]++;
    l->nodes[c->node]++;
    return c;
}

// Gives each thread its slot. Weights are divided among NUMA nodes only if both decode and prefill
// have a thread on every one of those nodes; otherwise the machine is treated as one node.
static void thread_layout_fill(thread_layout *s, const topology *t) {
    thread_layout_loads loads = {.cpus = {0}};
    int least = min_int(s->n_threads, s->n_threads_batch);
    int most = max_int(s->n_threads, s->n_threads_batch), n_nodes = 0;
    bool by_socket = t->n_nodes > THREAD_LAYOUT_MAX_NODES, is_placed = true;
    for (int i = 0; i < most; i++) {
        const topology_cpu *c = thread_layout_take(&loads, t);
        int id = by_socket ? c->socket : c->node, at = 0;
        while (at < n_nodes && s->node_ids[at] != id) at++;
        if (at == n_nodes) { // the first thread on this node
            if (i >= least || at >= THREAD_LAYOUT_MAX_NODES) is_placed = false;
            if (is_placed) s->node_ids[n_nodes++] = id;
        }
        s->slots[i] =
            (thread_slot){.zone = thread_layout_zone(c), .cache = c->cache, .node = (int16_t)at};
    }
    s->n_nodes = is_placed ? n_nodes : 1;
    if (!is_placed)
        for (int i = 0; i < most; i++) s->slots[i].node = 0;
    if (by_socket)
        for (int i = 0; i < n_nodes; i++) s->node_ids[i] = -1;
}

static void thread_layout_count(thread_layout *s, const topology *t, int n_threads,
                                int n_threads_batch) {
    // The quota is rounded down, since threads that exceed it are all stopped until its next
    // period.
    s->n_cpus = max_int((int)fmin(t->n_cpus, t->quota), 1);
    int n_cores = min_int(min_int(t->n_cores, s->n_cpus), THREAD_LAYOUT_MAX_THREADS);
    int n_big = t->n_cores - t->n_small_cores;
    int n_decode = min_int(n_big < THREAD_LAYOUT_FEW_CORES ? n_cores : min_int(n_big, n_cores),
                           THREAD_LAYOUT_DECODE_THREADS * t->n_sockets);
    s->n_threads = n_threads ? n_threads : n_decode;
    if (!n_threads_batch) n_threads_batch = n_threads;
    s->n_threads_batch = n_threads_batch ? n_threads_batch : n_cores;
}

void thread_layout_choose(thread_layout *s, topology *t, int n_threads, int n_threads_batch,
                          numa_mode mode) {
    bool is_confined = mode == NUMA_ISOLATE && t->n_nodes > 1, has_zones = false;
    if (is_confined) topology_isolate(t);
    *s = (thread_layout){.n_nodes = 1};
    thread_layout_count(s, t, n_threads, n_threads_batch);
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        s->zones[i] = thread_layout_zone(&t->cpus[i]);
        has_zones |= s->zones[i] != thread_layout_zone(&t->cpus[t->current]);
    }
    // A small quota on a large machine suggests other tenants. Only the kernel knows which cores
    // they use, so threads are then not pinned.
    int most = max_int(s->n_threads, s->n_threads_batch);
    bool pinning_helps = has_zones && most > 1 && most <= s->n_cpus && 2 * t->quota >= t->n_cores;
    if (MACHINE_CAN_PIN && pinning_helps && mode != NUMA_NUMACTL) thread_layout_fill(s, t);
    s->is_pinned = s->slots[0].zone || is_confined;
}

affinity thread_layout_cpus(const thread_layout *s, int zone) {
    affinity set = {{0}};
    for (int i = 0; i < MACHINE_MAX_CPUS; i++)
        if (zone ? s->zones[i] == zone : s->zones[i] != 0) affinity_add(&set, i);
    return set;
}

void thread_layout_describe(infer_machine_info *info, const char *root) {
    memory_pool pools[N_POOLS];
    topology t;
    thread_layout s;
    machine_find_pools(pools, 0, root);
    topology_read(&t, machine_affinity(), root);
    thread_layout_count(&s, &t, 0, 0);
    *info = (infer_machine_info){.n_cpus = t.n_cpus,
                                 .n_cores = t.n_cores,
                                 .cpu_quota = isinf(t.quota) ? 0 : t.quota,
                                 .n_threads = s.n_threads,
                                 .available_bytes = machine_free_bytes(pools),
                                 .n_threads_batch = s.n_threads_batch,
                                 .n_small_cores = t.n_small_cores,
                                 .n_l3_caches = t.n_caches,
                                 .n_numa_nodes = t.n_nodes,
                                 .n_sockets = t.n_sockets};
}
