// The threads and placement that are chosen for made-up machines, and pinning on this one.
#include "os/pool.h"
#include "os/soft_affinity.h"

#include "fake_sysfs.h"

#include <sched.h>
#include <stdatomic.h>

#ifdef __linux__
enum {
    EPYC,
    THREADRIPPER,
    AMPERE,
    STRIX_HALO,
    INTEL,
    CONTAINER,
    LAPTOP,
    STRIX_POINT,
    ARM_BOARD,
    XEON,
    EPYC_BY_CACHE
};

static const tree_machine machines[] = {
    [EPYC] = {96, 0, 2, 2, 32, .has_smt = true},
    [THREADRIPPER] = {12, 0, 1, 1, 4, .has_smt = true, .small_file = "cpufreq/cpuinfo_max_freq"},
    [AMPERE] = {128, 0, 1, 4, .n_caches = 0},
    [STRIX_HALO] = {16, 0, 1, 1, 2, .has_smt = true},
    [INTEL] = {24, 16, 1, 1, 1, .has_smt = true, .is_adjacent = true},
    [CONTAINER] = {32, 0, 2, 2, 4, .has_smt = true, .quota = "250000 100000\n"},
    [LAPTOP] = {10, 8, 1, 1, 1, .has_smt = true, .is_adjacent = true},
    [STRIX_POINT] = {12, 8, 1, 1, 3, .small_file = "cpufreq/cpuinfo_max_freq"},
    [ARM_BOARD] = {8, 4, 1, 1, 1, .small_file = "cpu_capacity"},
    [XEON] = {16, 0, 2, 4, .n_caches = 2},
    [EPYC_BY_CACHE] = {32, 0, 2, 32, .n_caches = 32},
};

// Adds how the first `n` slots spread, as in "4x3": 4 zones or nodes have 3 threads each.
static void describe_spread(char *to, const thread_layout *s, int n, bool by_node) {
    int counts[2 * MACHINE_MAX_CPUS + 1] = {0}, n_places[THREAD_LAYOUT_MAX_THREADS + 1] = {0};
    for (int i = 0; i < n; i++) counts[by_node ? s->slots[i].node : s->slots[i].zone]++;
    for (int i = 0; i < COUNT_OF(counts); i++) n_places[counts[i]]++;
    const char *joint = *to ? " " : "";
    for (int count = n; count > 0; count--) {
        if (!n_places[count]) continue;
        sprintf(to + strlen(to), "%s%dx%d", joint, n_places[count], count);
        joint = "+";
    }
}

// Every CPU of a thread's zone must be in one cache, and in the node that holds its weights.
static void check_zones(const char *name, const tree_machine *m, const thread_layout *s) {
    for (int i = 0; s->slots[0].zone && i < max_int(s->n_threads, s->n_threads_batch); i++) {
        const affinity zone = thread_layout_cpus(s, s->slots[i].zone);
        int first = -1, id = s->node_ids[s->slots[i].node];
        CHECK(affinity_next(&zone, &first), "%s: thread %d has no CPU", name, i);
        for (int at = -1; affinity_next(&zone, &at);)
            CHECK(tree_part(m, at, m->n_caches) == tree_part(m, first, m->n_caches) &&
                      (s->n_nodes == 1 || id < 0 || tree_part(m, at, m->n_nodes) == id),
                  "%s: thread %d on CPU %d", name, i, at);
    }
}

static void test_choices(void) {
    static const struct {
        const char *name;
        int machine, n_threads, n_threads_batch;
        numa_mode mode;
        bool is_pinned;
        const char *spread; // decode over zones and nodes, then prefill over zones and nodes
    } cases[] = {
        {"dual EPYC 7642", EPYC, 0, 0, NUMA_DISTRIBUTE, true, "32x3 2x48 32x3 2x48"},
        {"a thread a cache, and every sibling", EPYC, 32, 192, NUMA_DISTRIBUTE, true,
         "32x1 2x16 32x6 2x96"},
        {"few threads take both sockets", EPYC, 4, 0, NUMA_DISTRIBUTE, true, "4x1 2x2 4x1 2x2"},
        {"one thread", EPYC, 1, 0, NUMA_DISTRIBUTE, false, "1x1 1x1 1x1 1x1"},
        {"decode on fewer nodes than prefill", EPYC, 1, 96, NUMA_DISTRIBUTE, true,
         "1x1 1x1 32x3 1x96"},
        {"too many threads", EPYC, 200, 0, NUMA_DISTRIBUTE, false, "1x200 1x200 1x200 1x200"},
        {"isolate", EPYC, 0, 0, NUMA_ISOLATE, true, "16x3 1x48 16x3 1x48"},
        {"numactl", EPYC, 0, 0, NUMA_NUMACTL, false, "1x96 1x96 1x96 1x96"},
        {"Threadripper 3945WX", THREADRIPPER, 0, 0, NUMA_DISTRIBUTE, true, "4x3 1x12 4x3 1x12"},
        {"caches come first", THREADRIPPER, 6, 0, NUMA_DISTRIBUTE, true, "2x2+2x1 1x6 2x2+2x1 1x6"},
        {"Ampere in four nodes", AMPERE, 0, 0, NUMA_DISTRIBUTE, true, "4x16 4x16 4x32 4x32"},
        {"one of its nodes", AMPERE, 0, 0, NUMA_ISOLATE, true, "1x32 1x32 1x32 1x32"},
        {"Strix Halo", STRIX_HALO, 0, 0, NUMA_DISTRIBUTE, true, "2x8 1x16 2x8 1x16"},
        {"Core i9-13900K", INTEL, 0, 0, NUMA_DISTRIBUTE, true, "1x8 1x8 1x16+1x8 1x24"},
        {"siblings come last", INTEL, 10, 26, NUMA_DISTRIBUTE, true, "1x8+1x2 1x10 1x16+1x10 1x26"},
        {"a quota of 2.5", CONTAINER, 0, 0, NUMA_DISTRIBUTE, false, "1x2 1x2 1x2 1x2"},
        {"two big cores", LAPTOP, 0, 0, NUMA_DISTRIBUTE, true, "1x8+1x2 1x10 1x8+1x2 1x10"},
        {"small by frequency", STRIX_POINT, 0, 0, NUMA_DISTRIBUTE, true, "1x4 1x4 3x4 1x12"},
        {"small by capacity", ARM_BOARD, 0, 0, NUMA_DISTRIBUTE, true, "1x4 1x4 2x4 1x8"},
        {"a cache that spans nodes", XEON, 0, 0, NUMA_DISTRIBUTE, true, "4x4 4x4 4x4 4x4"},
        {"a node for each cache", EPYC_BY_CACHE, 0, 0, NUMA_DISTRIBUTE, true,
         "32x1 2x16 32x1 2x16"},
    };
    topology whole;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const tree_machine *m = &machines[cases[i].machine];
        if (i == 0 || cases[i].machine != cases[i - 1].machine) tree_read(&whole, m);
        CHECK(whole.n_cpus == tree_cpus(m) && whole.n_cores == m->n_cores &&
                  whole.n_small_cores == m->n_small && whole.n_sockets == m->n_sockets &&
                  whole.n_nodes == m->n_nodes && whole.n_caches == max_int(m->n_caches, m->n_nodes),
              "%s: the counts", cases[i].name);
        topology t = whole;
        thread_layout s;
        char spread[256] = "";
        thread_layout_choose(&s, &t, cases[i].n_threads, cases[i].n_threads_batch, cases[i].mode);
        for (int k = 0; k < 4; k++)
            describe_spread(spread, &s, k < 2 ? s.n_threads : s.n_threads_batch, k % 2);
        CHECK(strcmp(spread, cases[i].spread) == 0 && s.is_pinned == cases[i].is_pinned, "%s: %s",
              cases[i].name, spread);
        check_zones(cases[i].name, m, &s);
    }
}

static void test_decode_takes_big_cores(void) {
    topology t;
    thread_layout s;
    tree_read(&t, &machines[INTEL]);
    t.current = 20;
    thread_layout_choose(&s, &t, 0, 0, NUMA_DISTRIBUTE);
    for (int i = 0; i < s.n_threads; i++)
        CHECK(thread_layout_cpus(&s, s.slots[i].zone).words[0] == 0xffff, "thread %d", i);
}

static void test_processes_start_apart(void) {
    topology t;
    thread_layout s[2];
    tree_read(&t, &machines[THREADRIPPER]);
    for (int i = 0; i < 2; i++) {
        t.current = 7 * i;
        thread_layout_choose(&s[i], &t, 2, 0, NUMA_DISTRIBUTE);
    }
    for (int i = 0; i < 4; i++)
        CHECK(s[0].slots[i / 2].zone != s[1].slots[i % 2].zone, "pair %d", i);
}

static void test_a_busy_zone_is_left(void) {
    static const struct {
        const char *name;
        double now;
        const char *times; // as in schedstat
        bool is_loose;
    } looks[] = {
        {"what came before does not count", 1, "1000000000 9000000000 7\n", false},
        {"a short wait", 2, "2000000000 9050000000 8\n", false},
        {"nearly idle", 3, "2001000000 9060000000 9\n", false},
        {"a shared CPU", 4, "2500000000 9560000000 10\n", true},
        {"it tries again", 14, "9000000000 12000000000 11\n", false},
        {"the CPU is free", 15, "10000000000 12000000000 12\n", false},
    };
    disk_path root = scratch_make();
    soft_affinity t = {.is_loose = false};
    for (int i = 0; i < COUNT_OF(looks); i++) {
        tree_write(root.text, "proc/thread-self/schedstat", looks[i].times);
        bool has_changed = soft_affinity_judge(&t, looks[i].now, machine_thread_times(root.text));
        CHECK(t.is_loose == looks[i].is_loose &&
                  has_changed == (i > 0 && looks[i].is_loose != looks[i - 1].is_loose),
              "%s", looks[i].name);
    }
    scratch_remove(root.text);
}

static _Thread_local bool is_caller;

// The calls wait for each other, so each is made by another thread. The caller's mask goes first.
static void note_affinity(pool_thread *thread, void *context) {
    static atomic_int n_arrived;
    ((uint64_t *)context)[is_caller ? 0 : 1] = machine_affinity().words[0];
    for (n_arrived++; n_arrived < thread->n_threads;) sched_yield();
}

static void test_the_caller_is_put_back(void) {
    const affinity before = machine_affinity();
    if ((before.words[0] & 3) != 3) {
        check_skip("it needs CPUs 0 and 1");
        return;
    }
    topology t;
    thread_layout s;
    arena a = {0};
    uint64_t masks[2] = {0};
    tree_read(&t, &(tree_machine){2, 0, 1, 1, .n_caches = 2});
    thread_layout_choose(&s, &t, 0, 0, NUMA_DISTRIBUTE);
    pool *p = pool_new_with_layout(2, &s, &a, NULL);
    REQUIRE(p, "a pool");
    is_caller = true;
    pool_run(p, 2, note_affinity, masks);
    const affinity after = machine_affinity();
    CHECK(masks[0] == 1 && masks[1] == 2, "masks of %" PRIx64 " and %" PRIx64, masks[0], masks[1]);
    CHECK(memcmp(&before, &after, sizeof after) == 0, "the caller stays pinned");
    pool_stop(p);
    arena_free(&a);
}
#endif

int main(void) {
    RUN_ON_LINUX(test_choices, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_decode_takes_big_cores, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_processes_start_apart, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_a_busy_zone_is_left, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_the_caller_is_put_back, "Linux's /proc and /sys");
    return check_summary();
}
