// process_posix.c: process.h on Linux and macOS.
#include "platform/process.h"

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

// A model may have 2,048 parts, and the usual soft limit is 1,024 files.
static void allow_more_files(void) {
    enum { ENOUGH_FILES = 16384 };
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= ENOUGH_FILES) return;
    files.rlim_cur = files.rlim_max < ENOUGH_FILES ? files.rlim_max : ENOUGH_FILES;
    setrlimit(RLIMIT_NOFILE, &files);
}

const char *platform_start(void) {
    // With these signals ignored, a closed pipe or a file size limit fails the write, which is
    // reported like any other error.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    allow_more_files();
    return NULL;
}

bool platform_name(char *name, size_t room) {
    struct utsname system;
    return uname(&system) == 0 &&
           snprintf(name, room, "%s %s, %s", system.sysname, system.release, system.machine) > 0;
}

void platform_sleep(int milliseconds) { poll(NULL, 0, milliseconds); }

bool platform_random(void *bytes, size_t size) { return getentropy(bytes, size) == 0; }

int platform_count_free_descriptors(int enough) {
    const long limit = sysconf(_SC_OPEN_MAX);
    int n_free = 0;
    for (int fd = 0; fd < limit && n_free < enough; fd++) n_free += fcntl(fd, F_GETFD) < 0;
    return n_free;
}

bool platform_set_priority(int level) {
    static const int niceness[] = {5, 0, -5, -10, -20};
    return setpriority(PRIO_PROCESS, 0, niceness[level + 1]) == 0;
}

// ---- What only Linux has

#ifdef __linux__
bool platform_random_at_once(void *bytes, size_t size) {
    return getrandom(bytes, size, GRND_NONBLOCK) == (ssize_t)size;
}

bool platform_set_affinity(const uint64_t *words, size_t n_words) {
    return sched_setaffinity(0, n_words * sizeof *words, (const cpu_set_t *)words) == 0;
}

bool platform_lock_memory(void) { return mlockall(MCL_CURRENT | MCL_ONFAULT) == 0; }
#else
bool platform_random_at_once(void *bytes, size_t size) { return platform_random(bytes, size); }

bool platform_set_affinity(const uint64_t *words, size_t n_words) {
    (void)words, (void)n_words;
    errno = ENOSYS;
    return false;
}

bool platform_lock_memory(void) {
    errno = ENOSYS;
    return false;
}
#endif

// ---- Memory

uint64_t platform_resident_bytes(void) {
    char sizes[256] = "";
    const int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    const char *resident = read(fd, sizes, sizeof sizes - 1) > 0 ? strchr(sizes, ' ') : NULL;
    close(fd);
    return resident ? strtoull(resident, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE) : 0;
}

// By default glibc raises the mmap threshold over time, and each thread's malloc arena then keeps
// the large blocks that it has freed.
void platform_release_large_blocks(void) {
#ifdef M_MMAP_THRESHOLD
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
#endif
}

char *platform_map_zeros(uint64_t size) {
    char *mapping = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

bool platform_make_writable(char *start, uint64_t size) {
    const uint64_t before = (uintptr_t)start % (uint64_t)sysconf(_SC_PAGESIZE);
    return mprotect(start - before, before + size, PROT_READ | PROT_WRITE) == 0;
}

void platform_unmap(const void *mapping, uint64_t size) { munmap((void *)mapping, size); }

// ---- Other programs

static bool open_pipe(int ends[2]) {
    return pipe(ends) == 0 && fcntl(ends[0], F_SETFD, FD_CLOEXEC) == 0 &&
           fcntl(ends[1], F_SETFD, FD_CLOEXEC) == 0;
}

// The input waits in the pipe before the program starts, so writing can neither block nor raise
// SIGPIPE.
static bool fill_pipe(int fd, const char *input, size_t size) {
    if (fcntl(fd, F_SETFL, O_NONBLOCK) != 0) return false;
    errno = EAGAIN; // if only a part fits
    return write(fd, input, size) == (ssize_t)size;
}

// Returns 0 or an errno value.
static int spawn(pid_t *pid, char *const *arguments, const int streams[3]) {
    posix_spawn_file_actions_t actions;
    int fault = posix_spawn_file_actions_init(&actions);
    if (fault) return fault;
    for (int fd = 0; fd < 3 && !fault; fd++)
        fault = posix_spawn_file_actions_adddup2(&actions, streams[fd], fd);
    if (!fault) fault = posix_spawnp(pid, arguments[0], &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    return fault;
}

bool platform_run(platform_child *child, char *const *arguments, const char *input, size_t size) {
    int in[2] = {-1, -1}, out[2] = {-1, -1}, errors[2] = {-1, -1};
    pid_t pid = 0;
    const bool is_ready =
        open_pipe(in) && open_pipe(out) && open_pipe(errors) && fill_pipe(in[1], input, size);
    const int fault = is_ready ? spawn(&pid, arguments, (int[]){in[0], out[1], errors[1]}) : errno;
    const bool ok = is_ready && !fault;
    *child = ok ? (platform_child){pid, out[0], errors[0]} : (platform_child){0, -1, -1};
    const int all[] = {in[0], in[1], out[0], out[1], errors[0], errors[1]};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i] >= 0 && all[i] != child->output && all[i] != child->errors) close(all[i]);
    errno = fault;
    return ok;
}

void platform_kill(const platform_child *child) { kill((pid_t)child->id, SIGKILL); }

int platform_wait(platform_child *child) {
    int status = 0;
    while (waitpid((pid_t)child->id, &status, 0) < 0 && errno == EINTR) continue;
    child->id = 0;
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}
#endif
