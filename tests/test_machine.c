// The machine's limits, read from made-up /proc and /sys trees, and the thread pool.
#include "base/machine.h"
#include "base/pool.h"

#include "scratch.h"

#include <sched.h>
#include <stdatomic.h>
#include <sys/stat.h>

typedef struct fake_file {
    const char *path, *content;
} fake_file;

static infer_machine_info probe(const fake_file *files) {
    disk_path root = scratch_make();
    for (; files->path; files++) {
        disk_path path = disk_join(root.text, files->path, "");
        for (char *slash = path.text + strlen(root.text); slash; slash = strchr(slash + 1, '/')) {
            *slash = 0;
            mkdir(path.text, 0700);
            *slash = '/';
        }
        scratch_write(path.text, files->content, strlen(files->content));
    }
    infer_machine_info info;
    machine_probe(&info, root.text);
    scratch_remove(root.text);
    return info;
}

#define GROUPS "sys/fs/cgroup/"
#define MEMINFO "proc/meminfo", "MemTotal: 4194304 kB\nMemAvailable:   1048576 kB\n"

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
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        infer_machine_info info = probe(cases[i].files);
        CHECK(info.cpu_quota == cases[i].quota &&
                  info.n_threads == (cases[i].quota ? 1 : info.n_cores),
              "%s: quota %g, %d threads", cases[i].name, info.cpu_quota, info.n_threads);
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

enum { N_PHASES = 40 };

typedef struct tasks {
    atomic_int runs[N_PHASES][N_PHASES * 3];
    atomic_int n_wrong;
} tasks;

// Phase p has 3p tasks. After its barrier, every thread must see each of them done once.
static void count_tasks(pool_thread *thread, void *context) {
    tasks *t = context;
    for (int phase = 0; phase < N_PHASES; phase++) {
        for (int task; (task = pool_next(thread, 3 * phase)) >= 0;) t->runs[phase][task]++;
        pool_barrier(thread);
        for (int i = 0; i < N_PHASES * 3; i++) t->n_wrong += t->runs[phase][i] != (i < 3 * phase);
    }
}

static void test_pool(void) {
    for (int crowded = 0; crowded < 2; crowded++) {
        arena a = {0};
        int n_threads = crowded ? 19 : 3;
        pool *p = pool_new(n_threads, crowded, &a, NULL);
        REQUIRE(p, "a pool");
        for (int job = 0; job < 2 * n_threads; job++) {
            tasks *t = check_alloc(1, sizeof *t);
            pool_run(p, 1 + job % n_threads, count_tasks, t);
            CHECK(t->n_wrong == 0 && t->runs[N_PHASES - 1][0] == 1, "job %d", job);
            free(t);
        }
        pool_stop(p);
        arena_free(&a);
    }
}

int main(void) {
    RUN(test_limits);
    RUN(test_affinity_and_siblings);
    RUN(test_pool);
    return check_summary();
}
