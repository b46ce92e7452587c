// The machine's limits, read from made-up /proc and /sys trees, and the thread pool.
#include "os/pool.h"

#include "fake_sysfs.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#ifdef __linux__
typedef struct fake_file {
    const char *path, *content;
} fake_file;

static infer_machine_info probe(const fake_file *files) {
    disk_path root = scratch_make();
    for (; files->path; files++) tree_write(root.text, files->path, files->content);
    infer_machine_info info;
    thread_layout_describe(&info, root.text);
    scratch_remove(root.text);
    return info;
}

#define GROUPS "sys/fs/cgroup/"
#define MEMINFO "proc/meminfo", "MemTotal: 4194304 kB\nMemAvailable:   1048576 kB\n"
#define ARCSTATS(size)                                                                             \
    "proc/spl/kstat/zfs/arcstats",                                                                 \
        "name     type data\nl2_size  4    7\nc_min    4    268435456\nc_max    4    "             \
        "2147483648\nsize     4    " size "\nhdr_size 4    9\n"

static void test_limits(void) {
    static const struct {
        const char *name;
        double quota;
        uint64_t room_mib;
        fake_file files[8];
    } cases[] = {
        {"no cgroup", 0, 1024, {{MEMINFO}}},
        {"version 2 without limits",
         0,
         1024,
         {{MEMINFO},
          {"proc/self/cgroup", "0::/a\n"},
          {GROUPS "a/cpu.max", "max 100000\n"},
          {GROUPS "a/memory.max", "max\n"}}},
        {"version 2, where a parent is tighter",
         1.5,
         128,
         {{MEMINFO},
          {"proc/self/cgroup", "0::/a/b\n"},
          {GROUPS "a/b/cpu.max", "400000 100000\n"},
          {GROUPS "a/cpu.max", "150000 100000\n"},
          {GROUPS "a/memory.max", "268435456\n"},
          {GROUPS "a/memory.current", "201326592\n"},
          {GROUPS "a/memory.stat", "anon 1\ninactive_file 33554432\nactive_file 33554432\n"}}},
        {"a container, which sees its group as the root",
         0.5,
         1024,
         {{MEMINFO},
          {"proc/self/cgroup", "0::/docker/abc\n"},
          {GROUPS "cpu.max", "50000 100000\n"}}},
        {"version 1",
         1,
         64,
         {{MEMINFO},
          {"proc/self/cgroup", "5:memory:/m\n3:cpu,cpuacct:/c\n"},
          {GROUPS "cpu,cpuacct/c/cpu.cfs_quota_us", "100000\n"},
          {GROUPS "cpu,cpuacct/c/cpu.cfs_period_us", "100000\n"},
          {GROUPS "memory/m/memory.limit_in_bytes", "67108864\n"}}},
        {"memory.high alone",
         0,
         96,
         {{MEMINFO},
          {"proc/self/cgroup", "0::/a\n"},
          {GROUPS "a/memory.max", "max\n"},
          {GROUPS "a/memory.high", "134217728\n"},
          {GROUPS "a/memory.current", "33554432\n"}}},
        {"a parent's memory.high below memory.max",
         0,
         128,
         {{MEMINFO},
          {"proc/self/cgroup", "0::/a/b\n"},
          {GROUPS "a/b/memory.max", "268435456\n"},
          {GROUPS "a/memory.high", "134217728\n"}}},
        {"memory.max below memory.high",
         0,
         128,
         {{MEMINFO},
          {"proc/self/cgroup", "0::/a\n"},
          {GROUPS "a/memory.max", "134217728\n"},
          {GROUPS "a/memory.high", "268435456\n"}}},
        {"ZFS's cache", 0, 1024 + 768, {{MEMINFO}, {ARCSTATS("1073741824")}}},
        {"ZFS's cache below its least size", 0, 1024, {{MEMINFO}, {ARCSTATS("4096")}}},
        {"ZFS's cache does not widen a cgroup",
         0,
         128,
         {{MEMINFO},
          {ARCSTATS("1073741824")},
          {"proc/self/cgroup", "0::/\n"},
          {GROUPS "memory.max", "134217728\n"}}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_machine_info info = probe(cases[i].files);
        CHECK(info.cpu_quota == cases[i].quota &&
                  info.n_threads_batch == (cases[i].quota ? 1 : info.n_cores),
              "%s: quota %g, %d threads", cases[i].name, info.cpu_quota, info.n_threads_batch);
        CHECK(info.available_bytes == (cases[i].room_mib << 20) / 32 * 31, "%s: %" PRIu64 " bytes",
              cases[i].name, info.available_bytes);
    }
    infer_machine_info bare = probe(&(fake_file){0});
    CHECK(bare.n_threads >= 1 && bare.available_bytes > 0, "with no /proc at all");
}

static void test_affinity_and_siblings(void) {
    static const fake_file siblings[] = {
        {"sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0-1\n"},
        {"sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "0-1\n"},
        {NULL, NULL},
    };
    cpu_set_t before, set;
    REQUIRE(sched_getaffinity(0, sizeof before, &before) == 0, "the affinity");
    if (!CPU_ISSET(0, &before) || !CPU_ISSET(1, &before)) {
        check_skip("it needs CPUs 0 and 1");
        return;
    }
    CPU_ZERO(&set);
    for (int n = 1; n <= 2; n++) {
        CPU_SET(n - 1, &set);
        sched_setaffinity(0, sizeof set, &set);
        infer_machine_info apart = probe(siblings + 2), together = probe(siblings);
        CHECK(apart.n_cpus == n && apart.n_threads == n, "%d cores", n);
        CHECK(together.n_cpus == n && together.n_threads == 1, "%d siblings", n);
    }
    sched_setaffinity(0, sizeof before, &before);
}

static void test_sockets(void) {
    static const struct {
        const char *name;
        tree_machine machine;
    } cases[] = {
        {"ids that count up", {8, 0, 4, 4, .has_smt = true}},
        {"arbitrary ids", {8, 0, 4, 4, .has_odd_ids = true}},
        {"ids alone", {8, 0, 2, 2, .is_old_kernel = true}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        topology t;
        tree_read(&t, &cases[i].machine);
        CHECK(t.n_sockets == cases[i].machine.n_sockets, "%s: %d", cases[i].name, t.n_sockets);
    }
}
#endif

enum { N_STEPS = 40 };

typedef struct tasks {
    atomic_int runs[THREAD_LAYOUT_MAX_NODES][N_STEPS][N_STEPS * 3];
    atomic_int calls[N_STEPS][64]; // by thread
    atomic_int n_wrong;
} tasks;

// Step s has 3s tasks, or if it is odd, that many in each node. In its second stage, every call
// must see each of them done once, and one call of the first stage for each thread.
static void count_tasks(pool_thread *thread, void *context) {
    tasks *t = context;
    const int step = thread->step;
    atomic_int *runs = t->runs[step % 2 ? thread->node : 0][step];
    if (thread->stage == 0) {
        for (int task; (task = (step % 2 ? pool_next_in_node : pool_next)(thread, 3 * step)) >= 0;)
            runs[task]++;
        t->calls[step][thread->index]++;
        thread->has_next_stage = true;
        return;
    }
    for (int i = 0; i < N_STEPS * 3; i++) t->n_wrong += runs[i] != (i < 3 * step);
    for (int i = 0; i < COUNT_OF(t->calls[step]); i++)
        t->n_wrong += t->calls[step][i] != (i < thread->n_threads);
}

static void check_job(pool *p, int n_threads) {
    tasks *t = check_alloc(1, sizeof *t);
    const int n_stages = pool_run_steps(p, n_threads, N_STEPS, count_tasks, t);
    CHECK(t->n_wrong == 0 && t->runs[0][N_STEPS - 1][0] == 1 && n_stages == 2 * N_STEPS,
          "on %d threads", n_threads);
    free(t);
}

// Jobs of each size up to n_threads, or of every `stride`th.
static void run_jobs(pool *p, int n_threads, int stride) {
    REQUIRE(p, "a pool");
    for (int job = 0; job < 2 * n_threads; job += stride) check_job(p, n_threads - job % n_threads);
    pool_stop(p);
}

static void test_pool(void) {
    arena a = {0};
    run_jobs(pool_new(3, false, &a, NULL), 3, 1);
    run_jobs(pool_new(19, true, &a, NULL), 19, 1);
    arena_free(&a);
}

#ifdef __linux__
// Two nodes of three caches, each with more threads than one node of the tree counts.
static void test_pool_of_nodes(void) {
    arena a = {0};
    topology t;
    thread_layout s;
    tree_read(&t, &(tree_machine){54, 0, 2, 2, .n_caches = 6});
    thread_layout_choose(&s, &t, 0, 0, NUMA_DISTRIBUTE);
    s.is_pinned = false; // those CPUs are not here
    run_jobs(pool_new_with_layout(54, &s, &a, NULL), 54, check_full() ? 1 : 23);
    arena_free(&a);
}

static atomic_bool is_held, may_go;

static void hold_thread(int signal_number) {
    (void)signal_number;
    is_held = true;
    while (!may_go) poll(NULL, 0, 1);
}

typedef struct meeting {
    atomic_int n_arrived;
    pthread_t caller, worker;
} meeting;

// The calls wait for each other, so each is made by another thread.
static void find_worker(pool_thread *thread, void *context) {
    meeting *m = context;
    if (!pthread_equal(pthread_self(), m->caller)) {
        sigset_t signals;
        sigemptyset(&signals);
        pthread_sigmask(SIG_SETMASK, &signals, NULL);
        m->worker = pthread_self();
    }
    for (m->n_arrived++; m->n_arrived < thread->n_threads;) sched_yield();
}

// A signal handler holds the worker, as another program would by taking its CPU.
static void test_jobs_do_not_wait_for_an_absent_thread(void) {
    arena a = {0};
    pool *p = pool_new(2, false, &a, NULL);
    REQUIRE(p, "a pool");
    meeting m = {.caller = pthread_self()};
    pool_run(p, 2, find_worker, &m);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = hold_thread}, NULL);
    pthread_kill(m.worker, SIGUSR1);
    while (!is_held) sched_yield();
    check_job(p, 2);
    check_job(p, 1);
    may_go = true;
    check_job(p, 2);
    pool_stop(p);
    arena_free(&a);
}

typedef struct thefts {
    int owners[16], n;
} thefts;

// Thread 0 is alone at work, and each thread has one task.
static void steal_tasks(pool_thread *thread, void *context) {
    thefts *t = context;
    for (int task; thread->index == 0 && (task = pool_next(thread, 16)) >= 0;)
        t->owners[t->n++] = task;
}

static void test_stealing_stays_near(void) {
    arena a = {0};
    topology t;
    thread_layout s;
    thefts taken = {.n = 0};
    tree_read(&t, &(tree_machine){16, 0, 2, 2, .n_caches = 4});
    thread_layout_choose(&s, &t, 0, 0, NUMA_DISTRIBUTE);
    pool *p = pool_new_with_layout(16, &s, &a, NULL);
    REQUIRE(p, "a pool");
    pool_run(p, 16, steal_tasks, &taken);
    REQUIRE(taken.n > 2, "%d tasks", taken.n);
    CHECK(taken.owners[0] == 0 && taken.owners[1] / 4 == 0, "its own cache comes first");
    CHECK(taken.owners[taken.n - 1] / 4 == 1, "then the other one in its node");
    for (int i = 1; i < taken.n; i++)
        CHECK(taken.owners[i] / 4 >= taken.owners[i - 1] / 4, "task %d", i);
    pool_stop(p);
    arena_free(&a);
}
#endif

int main(void) {
    RUN_ON_LINUX(test_limits, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_affinity_and_siblings, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_sockets, "Linux's /proc and /sys");
    RUN(test_pool);
    RUN_ON_LINUX(test_pool_of_nodes, "Linux's /proc and /sys");
    RUN_ON_LINUX(test_jobs_do_not_wait_for_an_absent_thread, "signals");
    RUN_ON_LINUX(test_stealing_stays_near, "Linux's /proc and /sys");
    return check_summary();
}
