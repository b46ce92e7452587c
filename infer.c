// Generated from src/ by `make infer.c`. Do not edit. The API and its reference are in infer.h.
// SPDX-License-Identifier: MIT
#define INFER_PRIVATE static

// ==== src/base/arena.c
// arena.c: every allocation of the library passes through here, to the host's allocator.

// ==== src/base/base.h
// base.h: what every source file includes first: linkage, errors, memory and byte strings.
#ifndef INFER_BASE_H
#define INFER_BASE_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): strict C11 would hide POSIX
#endif

#include "infer.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "infer needs a little-endian machine"
#endif

#ifndef INFER_PRIVATE
#define INFER_PRIVATE // `static` in infer.c
#endif
#define INFER_INLINE static inline __attribute__((unused))
#define INFER_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

enum { CACHE_LINE = 64 };

INFER_INLINE int min_int(int a, int b) { return a < b ? a : b; }
INFER_INLINE int max_int(int a, int b) { return a > b ? a : b; }
INFER_INLINE uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }
INFER_INLINE uint64_t max_u64(uint64_t a, uint64_t b) { return a > b ? a : b; }
INFER_INLINE int divide_up(int n, int unit) { return n / unit + (n % unit > 0); }
INFER_INLINE int round_up(int n, int unit) { return divide_up(n, unit) * unit; }

// ---- Errors. `err` may always be NULL.

// Control characters become '?', since messages quote untrusted files.
INFER_PRIVATE void error_set(infer_error *err, infer_status code, const char *pattern, ...)
    INFER_PRINTF(3);

// For `return FAIL(...)`. A macro, so that analysers see the false.
#define FAIL(err, code, ...) (error_set(err, code, __VA_ARGS__), false)

// Puts "`context`: " before the message.
INFER_PRIVATE void error_prefix(infer_error *err, const char *context);

// Sets INFER_ERROR_SYSTEM with "cannot `action`: " and the description of an errno value.
INFER_PRIVATE void error_set_system(infer_error *err, const char *action, int number);

// Adds an item to a comma-separated list for a message, as far as it fits.
INFER_PRIVATE void list_append(char *list, size_t capacity, const char *item);

typedef struct logger {
    void *user;
    infer_log_hook *hook; // or NULL
} logger;

// Control characters become '?' here too.
INFER_PRIVATE void log_line(const logger *l, infer_log_level level, const char *pattern, ...)
    INFER_PRINTF(3);

INFER_INLINE double in_mib(uint64_t bytes) { return (double)bytes / (1 << 20); }

// ---- Memory

typedef struct allocator {
    void *user;
    void *(*allocate)(void *user, size_t size); // NULL: malloc and free
    void (*release)(void *user, void *memory);
} allocator;

INFER_INLINE bool allocator_check(allocator a, infer_error *err) {
    return !a.allocate == !a.release ||
           FAIL(err, INFER_ERROR_ARGUMENT, "set both allocate and release, or neither");
}

// Owns allocations that end together, so that a failure halfway needs no unwinding.
// Start one as (arena){.allocator = ...}. It may live inside one of its own allocations.
typedef struct arena {
    allocator allocator;
    struct arena_link *last;
    uint64_t bytes;
} arena;

// Zeroed memory for `count` items, aligned to a cache line. A count of 0 is fine.
INFER_PRIVATE void *arena_alloc(arena *a, size_t count, size_t size, infer_error *err);

// The same, but not written to, so that its pages cost nothing until they are used.
INFER_PRIVATE void *arena_reserve(arena *a, size_t count, size_t size, infer_error *err);

INFER_PRIVATE char *arena_copy_string(arena *a, const char *string, infer_error *err);

INFER_PRIVATE void arena_free(arena *a);

// ---- Byte strings, not terminated

typedef struct text {
    const char *data;
    size_t size;
} text;

// The arguments of "%.*s", cut to a length that suits a message.
#define TEXT_ARGS(t) (int)min_u64((t).size, 80), (t).data

INFER_INLINE text text_of(const char *string) { return (text){string, strlen(string)}; }

INFER_INLINE bool text_equal(text a, text b) {
    return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

INFER_INLINE bool text_is(text t, const char *string) { return text_equal(t, text_of(string)); }

#endif

struct arena_link {
    struct arena_link *previous;
};

void *arena_reserve(arena *a, size_t count, size_t size, infer_error *err) {
    const allocator *host = &a->allocator;
    struct arena_link *link = NULL;
    size_t bytes = 0;
    if (!__builtin_mul_overflow(count, size, &bytes) && bytes < SIZE_MAX / 2) {
        bytes += sizeof *link + CACHE_LINE;
        link = host->allocate ? host->allocate(host->user, bytes) : malloc(bytes);
    }
    if (!link) {
        error_set(err, INFER_ERROR_MEMORY, "out of memory: cannot allocate %.0f bytes",
                  (double)count * (double)size);
        return NULL;
    }
    link->previous = a->last;
    a->last = link;
    a->bytes += bytes;
    uint8_t *start = (uint8_t *)(link + 1);
    return start + -(uintptr_t)start % CACHE_LINE;
}

void *arena_alloc(arena *a, size_t count, size_t size, infer_error *err) {
    void *memory = arena_reserve(a, count, size, err);
    return memory ? memset(memory, 0, count * size) : NULL;
}

char *arena_copy_string(arena *a, const char *string, infer_error *err) {
    size_t size = strlen(string) + 1;
    char *copy = arena_reserve(a, size, 1, err);
    return copy ? memcpy(copy, string, size) : NULL;
}

void arena_free(arena *a) {
    arena owner = *a; // `a` may be inside what is freed
    *a = (arena){.allocator = owner.allocator};
    while (owner.last) {
        struct arena_link *link = owner.last;
        owner.last = link->previous;
        if (owner.allocator.release)
            owner.allocator.release(owner.allocator.user, link);
        else
            free(link);
    }
}

// ==== src/base/error.c
// error.c: fills in infer_error, and writes the log.

static void error_make_printable(char *line) {
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = '?';
}

void error_set(infer_error *err, infer_status code, const char *pattern, ...) {
    if (!err) return;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(err->message, sizeof err->message, pattern, arguments);
    va_end(arguments);
    err->code = code;
    error_make_printable(err->message);
}

void log_line(const logger *l, infer_log_level level, const char *pattern, ...) {
    if (!l->hook) return;
    char line[sizeof(infer_error) + 256];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(line, sizeof line, pattern, arguments);
    va_end(arguments);
    error_make_printable(line);
    l->hook(l->user, level, line);
}

void error_prefix(infer_error *err, const char *context) {
    if (!err) return;
    enum { MAX_CONTEXT = 300 }; // a long path keeps its end, and leaves room for the cause
    size_t size = strlen(context), cut = size > MAX_CONTEXT ? size - MAX_CONTEXT : 0;
    infer_error cause = *err;
    error_set(err, cause.code, "%s%s: %s", cut ? "..." : "", context + cut, cause.message);
}

// strerror_r returns the description in glibc, and a status elsewhere.
static const char *error_from_gnu(const char *result, const char *buffer) {
    return result ? result : buffer;
}

static const char *error_from_posix(int result, const char *buffer) {
    return result == 0 ? buffer : "unknown error";
}

void error_set_system(infer_error *err, const char *action, int number) {
    char buffer[128] = "";
    const char *description =
        _Generic(strerror_r(number, buffer, sizeof buffer), int
                 : error_from_posix, default
                 : error_from_gnu)(strerror_r(number, buffer, sizeof buffer), buffer);
    error_set(err, INFER_ERROR_SYSTEM, "cannot %s: %s", action, description);
}

void list_append(char *list, size_t capacity, const char *item) {
    size_t used = strlen(list);
    snprintf(list + used, capacity - used, "%s%s", used ? ", " : "", item);
}

// ==== src/base/file.c
// file.c: reads with pread unless asked to map, so a file that shrinks is an error, not a SIGBUS.

// ==== src/base/file.h
// file.h: read-only bytes, from a path or from the caller's memory.
#ifndef INFER_FILE_H
#define INFER_FILE_H


typedef struct file {
    const char *name; // for messages
    uint64_t size;
    uint64_t modified;     // in nanoseconds, when it was opened
    const uint8_t *memory; // the caller's bytes, or the mapping; else NULL
    int descriptor;
    bool is_open, is_mapped;
    bool is_missing; // why it failed to open
} file;

// `path` must outlive the file. Messages leave the file's name to the caller.
INFER_PRIVATE bool file_open(file *f, const char *path, infer_error *err);
INFER_PRIVATE bool file_map(file *f, infer_error *err);

INFER_PRIVATE bool file_has_changed(const file *f);

// The range must lie within the file. Safe from several threads.
INFER_PRIVATE bool file_read(const file *f, void *to, uint64_t offset, size_t size,
                             infer_error *err);

// Lets the system drop its cached copy of a range.
INFER_PRIVATE void file_forget(const file *f, uint64_t offset, uint64_t size);
INFER_PRIVATE void file_close(file *f);

#endif

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t file_time(const struct stat *status) {
    return (uint64_t)status->st_mtim.tv_sec * 1000000000 + (uint64_t)status->st_mtim.tv_nsec;
}

bool file_open(file *f, const char *path, infer_error *err) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    *f = (file){.name = path, .descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    f->is_open = f->descriptor >= 0;
    f->is_missing = !f->is_open && errno == ENOENT;
    struct stat status;
    if (!f->is_open || fstat(f->descriptor, &status) != 0) {
        error_set_system(err, "open it", errno);
        return false;
    }
    if (!S_ISREG(status.st_mode))
        return FAIL(err, INFER_ERROR_FORMAT, "it is %s, not a GGUF file",
                    S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
    f->size = (uint64_t)status.st_size;
    f->modified = file_time(&status);
    return true;
}

bool file_has_changed(const file *f) {
    struct stat now;
    return f->is_open && (fstat(f->descriptor, &now) != 0 || file_time(&now) != f->modified);
}

bool file_map(file *f, infer_error *err) {
    if (f->memory) return true;
    void *mapping = mmap(NULL, (size_t)f->size, PROT_READ, MAP_SHARED, f->descriptor, 0);
    if (mapping == MAP_FAILED) {
        error_set_system(err, "map it", errno);
        return false;
    }
    f->memory = mapping;
    f->is_mapped = true;
    return true;
}

bool file_read(const file *f, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (f->memory && !f->is_open) {
        memcpy(to, f->memory + offset, size);
        return true;
    }
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(f->descriptor, (char *)to + done, size - done, (off_t)(offset + done));
        if (got == 0) return FAIL(err, INFER_ERROR_SYSTEM, "it shrank while it was being read");
        if (got < 0 && errno != EINTR) {
            error_set_system(err, "read it", errno);
            return false;
        }
        if (got > 0) done += (size_t)got;
    }
    return true;
}

void file_forget(const file *f, uint64_t offset, uint64_t size) {
#ifdef POSIX_FADV_DONTNEED
    if (f->is_open) posix_fadvise(f->descriptor, (off_t)offset, (off_t)size, POSIX_FADV_DONTNEED);
#else
    (void)f, (void)offset, (void)size;
#endif
}

void file_close(file *f) {
    if (f->is_mapped) munmap((void *)f->memory, (size_t)f->size);
    if (f->is_open) close(f->descriptor);
    *f = (file){.name = f->name, .size = f->size};
}

// ==== src/base/hash.c
// hash.c: see hash.h. SHA-256 is FIPS 180-4 and HMAC is RFC 2104; both see only short messages.

// ==== src/base/hash.h
// hash.h: a quick checksum against accidents, and HMAC-SHA-256 against adversaries.
#ifndef INFER_HASH_H
#define INFER_HASH_H


enum { SHA256_BYTES = 32 };

// Chain calls by passing each result on as `seed`; where the pieces are cut then matters.
// Weight caches store these values, so the function must never change.
INFER_PRIVATE uint64_t hash_checksum(uint64_t seed, const void *data, size_t size);

INFER_PRIVATE void hash_hmac(uint8_t mac[SHA256_BYTES], text key, text message);

#endif

// Each step can be undone given the word, so a change to any one word changes the result.
static uint64_t hash_mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 29;
}

// Four chains hide the latency of the multiplication.
uint64_t hash_checksum(uint64_t seed, const void *data, size_t size) {
    uint64_t chains[4] = {1, 2, 3, 4}, words[4];
    const uint8_t *bytes = data;
    for (size_t at = 0; at < size; at += sizeof words) {
        if (size - at >= sizeof words)
            memcpy(words, bytes + at, sizeof words);
        else
            memcpy(memset(words, 0, sizeof words), bytes + at, size - at);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) chains[i] = hash_mix(chains[i], words[i]);
    }
    for (int i = 0; i < 4; i++) seed = hash_mix(seed, chains[i]);
    return hash_mix(seed, size);
}

enum { SHA256_BLOCK = 64 };

static uint32_t sha256_turn(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

static void sha256_absorb(uint32_t state[8], const uint8_t block[SHA256_BLOCK]) {
    // The fractions of the cube roots of the first 64 primes.
    static const uint32_t roots[64] = {
        0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
        0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
        0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
        0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
        0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
        0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
        0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
        0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
        0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
        0xc67178f2};
    uint32_t w[64], v[8];
    memcpy(w, block, SHA256_BLOCK);
    memcpy(v, state, sizeof v);
    for (int i = 0; i < 16; i++) w[i] = __builtin_bswap32(w[i]);
    for (int i = 16; i < 64; i++) {
        uint32_t far = w[i - 15], near = w[i - 2];
        w[i] = w[i - 16] + (sha256_turn(far, 7) ^ sha256_turn(far, 18) ^ far >> 3) + w[i - 7] +
               (sha256_turn(near, 17) ^ sha256_turn(near, 19) ^ near >> 10);
    }
    for (int i = 0; i < 64; i++) {
        uint32_t a = v[0], e = v[4];
        uint32_t choice = (e & v[5]) | (~e & v[6]), majority = (a & v[1]) | ((a | v[1]) & v[2]);
        uint32_t sum = v[7] + (sha256_turn(e, 6) ^ sha256_turn(e, 11) ^ sha256_turn(e, 25)) +
                       choice + roots[i] + w[i];
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += sum;
        v[0] = sum + (sha256_turn(a, 2) ^ sha256_turn(a, 13) ^ sha256_turn(a, 22)) + majority;
    }
    for (int i = 0; i < 8; i++) state[i] += v[i];
}

// The digest of one whole block, if there is one, followed by `rest`.
static void sha256(uint8_t digest[SHA256_BYTES], const uint8_t *first, text rest) {
    // The fractions of the square roots of the first 8 primes.
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    uint64_t bits = __builtin_bswap64(8 * ((uint64_t)rest.size + (first ? SHA256_BLOCK : 0)));
    if (first) sha256_absorb(state, first);
    for (; rest.size >= SHA256_BLOCK; rest.data += SHA256_BLOCK, rest.size -= SHA256_BLOCK)
        sha256_absorb(state, (const uint8_t *)rest.data);
    uint8_t tail[2 * SHA256_BLOCK] = {0};
    size_t size = rest.size + 1 + sizeof bits <= SHA256_BLOCK ? SHA256_BLOCK : sizeof tail;
    memcpy(tail, rest.data, rest.size);
    tail[rest.size] = 0x80;
    memcpy(tail + size - sizeof bits, &bits, sizeof bits);
    for (size_t at = 0; at < size; at += SHA256_BLOCK) sha256_absorb(state, tail + at);
    for (int i = 0; i < 8; i++) state[i] = __builtin_bswap32(state[i]);
    memcpy(digest, state, SHA256_BYTES);
}

void hash_hmac(uint8_t mac[SHA256_BYTES], text key, text message) {
    uint8_t padded[SHA256_BLOCK] = {0}, inner[SHA256_BYTES];
    if (key.size > SHA256_BLOCK)
        sha256(padded, NULL, key);
    else
        memcpy(padded, key.data, key.size);
    for (int i = 0; i < SHA256_BLOCK; i++) padded[i] ^= 0x36;
    sha256(inner, padded, message);
    for (int i = 0; i < SHA256_BLOCK; i++) padded[i] ^= 0x36 ^ 0x5c;
    sha256(mac, padded, (text){(const char *)inner, sizeof inner});
}

// ==== src/base/machine.c
// machine.c: everything that is particular to Linux. Where a file or a call is missing, as in an
// empty chroot or on another system, what POSIX tells us stands.

// ==== src/base/machine.h
// machine.h: what the operating system allows this process.
#ifndef INFER_MACHINE_H
#define INFER_MACHINE_H


enum { MACHINE_PATH = 1024, MACHINE_TEXT = 4096, MACHINE_MAX_CPUS = 2048 };

// ---- Files. /proc and /sys are read under `root`, which is "" but in tests.

// `content` has room for MACHINE_TEXT bytes, and ends with a NUL.
INFER_PRIVATE bool machine_read(const char *folder, const char *name, char *content);

// The number that follows `label` in a file; -1 if there is none, as when a limit says "max".
INFER_PRIVATE double machine_number(const char *folder, const char *name, const char *label);

// ---- CPUs

// A set of CPUs, as the kernel takes it.
typedef struct affinity {
    uint64_t words[MACHINE_MAX_CPUS / 64];
} affinity;

INFER_INLINE void affinity_add(affinity *a, int i) { a->words[i / 64] |= UINT64_C(1) << i % 64; }

INFER_INLINE bool affinity_has(const affinity *a, int i) {
    return i >= 0 && i < MACHINE_MAX_CPUS && a->words[i / 64] >> i % 64 & 1;
}

// Steps `i` to the next member; start it at -1.
INFER_INLINE bool affinity_next(const affinity *a, int *i) {
    while (++*i < MACHINE_MAX_CPUS && !affinity_has(a, *i))
        if (!a->words[*i / 64]) *i |= 63;
    return *i < MACHINE_MAX_CPUS;
}

// Seconds on a CPU, and seconds ready to run but without one. Neither grows if they are unknown.
typedef struct thread_times {
    double ran, waited;
} thread_times;

// These four concern the calling thread.
INFER_PRIVATE affinity machine_affinity(void);
INFER_PRIVATE bool machine_pin(const affinity *cpus);
INFER_PRIVATE int machine_current_cpu(void);
INFER_PRIVATE thread_times machine_thread_times(const char *root);

// CPUs' worth of time that the cgroups allow, or INFINITY.
INFER_PRIVATE double machine_quota(const char *root);

// ---- Memory

// Memory that processes with the same id take from each other. An id of 0 is one process's own.
typedef struct memory_pool {
    uint64_t id, room;
} memory_pool;

enum { POOL_OF_PROCESS, POOL_OF_CGROUP, POOL_OF_HOST, N_POOLS };

// A `limit` other than 0 replaces all that the system says.
INFER_PRIVATE void machine_find_pools(memory_pool pools[N_POOLS], uint64_t limit, const char *root);

INFER_INLINE uint64_t machine_room(const memory_pool pools[N_POOLS]) {
    return min_u64(min_u64(pools[0].room, pools[1].room), pools[2].room);
}

// The same in all containers on one kernel.
INFER_PRIVATE uint64_t machine_host_id(const char *root);

// What is free of the memory that the firmware set aside for the GPU of a render node, if known.
INFER_PRIVATE __attribute__((unused)) uint64_t machine_gpu_memory(int render_minor,
                                                                  const char *root);

// Up to 256 bytes that nobody can guess.
INFER_PRIVATE bool machine_random(void *to, size_t size, infer_error *err);

// Asks for huge pages, which spare the TLB when weights and caches are streamed.
INFER_PRIVATE void machine_prefer_huge_pages(void *memory, size_t size);

// Asks for pages on a NUMA node, or for -1 takes that back. A policy from numactl is left alone.
INFER_PRIVATE void machine_prefer_node(void *memory, size_t size, int node_id);

#endif


#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

bool machine_read(const char *folder, const char *name, char *content) {
    char path[2 * MACHINE_PATH];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    ssize_t size = read(descriptor, content, MACHINE_TEXT - 1);
    close(descriptor);
    content[size > 0 ? size : 0] = 0;
    return size > 0;
}

double machine_number(const char *folder, const char *name, const char *label) {
    char content[MACHINE_TEXT], *end = NULL;
    const char *at = machine_read(folder, name, content) ? strstr(content, label) : NULL;
    if (!at) return -1;
    long long value = strtoll(at + strlen(label), &end, 10);
    return end == at + strlen(label) ? -1 : (double)value;
}

static double machine_cpu_quota(const char *group) {
    double quota = machine_number(group, "cpu.max", "");
    double period = machine_number(group, "cpu.max", " ");
    if (period <= 0) {
        quota = machine_number(group, "cpu.cfs_quota_us", "");
        period = machine_number(group, "cpu.cfs_period_us", "");
    }
    return quota > 0 && period > 0 ? quota / period : INFINITY;
}

// The page cache counts as used, but the kernel gives it back.
static double machine_memory_room(const char *group) {
    static const char names[2][4][24] = {
        {"memory.max", "memory.current", "\nactive_file ", "\ninactive_file "},
        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
         "total_inactive_file "},
    };
    for (int i = 0; i < 2; i++) {
        double limit = machine_number(group, names[i][0], "");
        if (limit < 0) continue;
        double cache = fmax(machine_number(group, "memory.stat", names[i][2]), 0) +
                       fmax(machine_number(group, "memory.stat", names[i][3]), 0);
        return limit - fmax(machine_number(group, names[i][1], "") - cache, 0);
    }
    return INFINITY;
}

// The least that `measure` gives for our cgroup and its ancestors, in version 1 or 2. `folder`
// describes the group that gave it.
static double machine_cgroup_limit(const char *root, const char *controller,
                                   double (*measure)(const char *group), struct stat *folder) {
    char content[MACHINE_TEXT], group[MACHINE_PATH], *rest = NULL;
    double least = INFINITY;
    if (!machine_read(root, "proc/self/cgroup", content)) return least;
    for (char *line = strtok_r(content, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        char *names = strchr(line, ':'), *path = names ? strchr(++names, ':') : NULL;
        if (!path) continue;
        *path++ = 0;
        if (*names && !strstr(names, controller)) continue;
        size_t mount = (size_t)snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, names);
        if (mount >= sizeof group) continue;
        snprintf(group + mount, sizeof group - mount, "%s", path);
        for (char *slash = group + strlen(group); slash; slash = strrchr(group + mount, '/')) {
            *slash = 0;
            double limit = measure(group);
            if (limit < least) stat(group, folder);
            least = fmin(least, limit);
        }
    }
    return least;
}

double machine_quota(const char *root) {
    return machine_cgroup_limit(root, "cpu", machine_cpu_quota, &(struct stat){0});
}

affinity machine_affinity(void) {
    affinity set = {{0}};
#ifdef __linux__
    if (sched_getaffinity(0, sizeof set, (cpu_set_t *)&set) == 0) return set;
#endif
    int n_cpus = max_int((int)sysconf(_SC_NPROCESSORS_ONLN), 1);
    for (int i = 0; i < min_int(n_cpus, MACHINE_MAX_CPUS); i++) affinity_add(&set, i);
    return set;
}

thread_times machine_thread_times(const char *root) {
    char content[MACHINE_TEXT], *rest = NULL;
    if (!machine_read(root, "proc/thread-self/schedstat", content)) return (thread_times){0, 0};
    double ran = 1e-9 * (double)strtoull(content, &rest, 10);
    return (thread_times){ran, 1e-9 * (double)strtoull(rest, NULL, 10)};
}

#ifdef __linux__
bool machine_pin(const affinity *cpus) {
    return sched_setaffinity(0, sizeof *cpus, (const cpu_set_t *)cpus) == 0;
}

int machine_current_cpu(void) { return sched_getcpu(); }

// Containers often refuse these calls. A page then goes to the node of the thread that touches it.
void machine_prefer_node(void *memory, size_t size, int node_id) {
    enum { POLICY_DEFAULT, POLICY_PREFERRED };
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), skip = -(uintptr_t)memory % page;
    int policy = POLICY_DEFAULT;
    affinity nodes = {{0}};
    if (node_id >= 0) affinity_add(&nodes, node_id);
    if (size >= skip + page && syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L) == 0 &&
        policy == POLICY_DEFAULT)
        syscall(SYS_mbind, (char *)memory + skip, (size - skip) / page * page,
                (long)(node_id < 0 ? POLICY_DEFAULT : POLICY_PREFERRED), nodes.words,
                (long)MACHINE_MAX_CPUS, 0L);
}
#else
bool machine_pin(const affinity *cpus) { return (void)cpus, false; }
int machine_current_cpu(void) { return -1; }

void machine_prefer_node(void *memory, size_t size, int node_id) {
    (void)memory, (void)size, (void)node_id;
}
#endif

// Some is left for page tables, stacks and the host program's own needs.
static uint64_t machine_usable(double room) {
    room = fmin(fmax(room, 0), 0x1p62);
    return (uint64_t)(room - fmin(room / 32, 512 << 20));
}

uint64_t machine_host_id(const char *root) {
    char name[MACHINE_TEXT] = "";
    if (!machine_read(root, "proc/sys/kernel/random/boot_id", name)) gethostname(name, 256);
    return hash_checksum(0, name, strlen(name));
}

uint64_t machine_gpu_memory(int render_minor, const char *root) {
    char folder[MACHINE_PATH];
    snprintf(folder, sizeof folder, "%s/sys/class/drm/renderD%d/device", root, render_minor);
    return (uint64_t)fmax(machine_number(folder, "mem_info_vram_total", "") -
                              fmax(machine_number(folder, "mem_info_vram_used", ""), 0),
                          0);
}

// A cgroup's inode is the same in all containers.
void machine_find_pools(memory_pool pools[N_POOLS], uint64_t limit, const char *root) {
    for (int i = 0; i < N_POOLS; i++) pools[i] = (memory_pool){0, limit};
    if (limit) return;
    double page = (double)sysconf(_SC_PAGESIZE), own = INFINITY;
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
        own = (double)space.rlim_cur - page * fmax(machine_number(root, "proc/self/statm", ""), 0);
    pools[POOL_OF_PROCESS].room = machine_usable(own);

    uint64_t host = machine_host_id(root);
    double room = 1024 * machine_number(root, "proc/meminfo", "MemAvailable:");
    if (room < 0) room = page * (double)sysconf(_SC_PHYS_PAGES);
    pools[POOL_OF_HOST] = (memory_pool){host, machine_usable(room)};

    struct stat folder = {0};
    room = machine_cgroup_limit(root, "memory", machine_memory_room, &folder);
    pools[POOL_OF_CGROUP] = (memory_pool){hash_checksum(host, &folder.st_ino, sizeof folder.st_ino),
                                          machine_usable(room)};
}

bool machine_random(void *to, size_t size, infer_error *err) {
    if (getentropy(to, size) == 0) return true;
    error_set_system(err, "get random bytes", errno);
    return false;
}

void machine_prefer_huge_pages(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    const size_t huge = 2 << 20, skip = -(uintptr_t)memory % huge;
    if (size >= skip + huge)
        madvise((char *)memory + skip, (size - skip) / huge * huge, MADV_HUGEPAGE);
#else
    (void)memory, (void)size;
#endif
}

// ==== src/base/pool.c
// pool.c: a thread that waits spins for about as long as a caller takes between two tokens, and
// then sleeps, so an idle pool uses no CPU.

// ==== src/base/pool.h
// pool.h: persistent threads that run one job together, in phases that barriers separate.
#ifndef INFER_POOL_H
#define INFER_POOL_H


// ==== src/base/seating.h
// seating.h: how many threads to run, and where.
//
// A thread is pinned to a zone, which is the cores of one size that share an L3 cache, and never to
// one core. Within a zone the kernel knows best which core is idle, so processes need not agree.
#ifndef INFER_SEATING_H
#define INFER_SEATING_H


// ==== src/base/topology.h
// topology.h: which CPUs share a core, an L3 cache, a NUMA node and a socket.
#ifndef INFER_TOPOLOGY_H
#define INFER_TOPOLOGY_H


// Each part has a number below MACHINE_MAX_CPUS. A cache that spans nodes counts once in each.
typedef struct topology_cpu {
    int16_t core, cache, node, socket;
    bool is_small; // it is much slower than the fastest
} topology_cpu;

typedef struct topology {
    affinity allowed;
    topology_cpu cpus[MACHINE_MAX_CPUS]; // only those that are allowed are set
    int current;                         // the CPU that this thread is on
    double quota;                        // CPUs' worth of time, or INFINITY
    int n_cpus, n_cores, n_small_cores, n_caches, n_nodes, n_sockets;
} topology;

// What the files under `root` leave unsaid is taken to be one socket of equal cores.
INFER_PRIVATE void topology_read(topology *t, affinity allowed, const char *root);

// Leaves only the CPUs of the current node.
INFER_PRIVATE void topology_isolate(topology *t);

#endif

enum { SEATING_MAX_THREADS = 1024, SEATING_MAX_NODES = 16 };

typedef enum numa_mode { NUMA_DISTRIBUTE, NUMA_ISOLATE, NUMA_NUMACTL } numa_mode;

typedef struct seat {
    int16_t zone, cache;
    int16_t node; // of those that hold weights, from 0
} seat;

// A job of n threads takes the first n seats. All zeros leaves every thread to the kernel.
typedef struct seating {
    int n_threads, n_threads_batch;
    int n_cpus; // with more threads than this, some are always waiting for a CPU
    bool is_pinned;
    int n_nodes;                     // that hold weights
    int node_ids[SEATING_MAX_NODES]; // the kernel's numbers for them; -1: a socket of several
    seat seats[SEATING_MAX_THREADS];
    int16_t zones[MACHINE_MAX_CPUS]; // of each CPU; 0: it is not used
} seating;

// A count of 0 is chosen here. NUMA_ISOLATE narrows the topology.
INFER_PRIVATE void seating_choose(seating *s, topology *t, int n_threads, int n_threads_batch,
                                  numa_mode mode);

// The CPUs of a zone, or for 0 those of all zones.
INFER_PRIVATE affinity seating_cpus(const seating *s, int zone);

// Fills all of `info` but the kernel tier. /proc and /sys are read under `root`: "" but in tests.
INFER_PRIVATE void seating_describe(infer_machine_info *info, const char *root);

#endif

enum { POOL_MAX_THREADS = SEATING_MAX_THREADS };

typedef struct pool pool;

// One thread's view of a job.
typedef struct pool_thread {
    pool *pool;
    int index, n_threads;
    int node, node_rank, n_node_threads; // its NUMA node, and its place among the threads there
    unsigned phase;
    int n_drained;
} pool_thread;

typedef void pool_job(pool_thread *thread, void *context);

// `crowded` says that there are more threads than CPUs, so that a thread that waits must not spin.
INFER_PRIVATE pool *pool_new(int n_threads, bool crowded, arena *a, infer_error *err);

// Threads in the first n_threads seats. Whoever calls pool_run takes the first, for that call only.
INFER_PRIVATE pool *pool_new_seated(int n_threads, const seating *s, arena *a, infer_error *err);

INFER_PRIVATE uint64_t pool_bytes(int n_threads);

// Ends the threads. The memory is the arena's.
INFER_PRIVATE void pool_stop(pool *p);

// Runs `job` on the first n_threads, of which the caller is number 0, and waits for them all.
// Returns how many barriers they passed, that last one included.
INFER_PRIVATE int pool_run(pool *p, int n_threads, pool_job *job, void *context);

INFER_PRIVATE void pool_barrier(pool_thread *thread);

// Shares out the tasks of this phase: returns the next one for this thread, or -1. A thread takes
// a run of consecutive tasks, then helps some that share its L3 cache, then some in its node.
INFER_PRIVATE int pool_next(pool_thread *thread, int n_tasks);

// The same, where each node has tasks of its own.
INFER_PRIVATE int pool_next_in_node(pool_thread *thread, int n_tasks);

// Where the share of thread `index` begins, of `n` items divided evenly.
INFER_INLINE int pool_share(const pool_thread *thread, int index, int n) {
    return (int)((int64_t)n * index / thread->n_threads);
}

#endif


// ==== src/base/tether.h
// tether.h: keeps a thread in its zone, unless it finds itself waiting for a CPU there.
#ifndef INFER_TETHER_H
#define INFER_TETHER_H


typedef struct tether {
    affinity zone, everywhere;
    bool is_loose;
    double due;        // when to look again
    thread_times seen; // at the last look
} tether;

// Decides from the thread's times so far. Returns whether is_loose has changed.
INFER_PRIVATE bool tether_judge(tether *t, double now, thread_times times);

// The same for the calling thread, if it is due.
INFER_PRIVATE bool tether_review(tether *t);

INFER_INLINE const affinity *tether_cpus(const tether *t) {
    return t->is_loose ? &t->everywhere : &t->zone;
}

#endif

// ==== src/base/thread.h
// thread.h: threads, time and taking turns.
#ifndef INFER_THREAD_H
#define INFER_THREAD_H


#include <pthread.h>

// The thread starts with every signal blocked, so that the host's handlers run on its own threads.
INFER_PRIVATE bool thread_start(pthread_t *handle, void *(*function)(void *), void *argument,
                                infer_error *err);

// On a clock that never jumps.
INFER_PRIVATE double thread_seconds(void);

// A lock that serves threads in the order of their arrival, which a mutex does not.
typedef struct turnstile {
    pthread_mutex_t mutex;
    pthread_cond_t moved;
    unsigned n_arrived, n_left;
} turnstile;

#define TURNSTILE_INITIALIZER                                                                      \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, 0 }

INFER_PRIVATE void turnstile_enter(turnstile *t);
INFER_PRIVATE void turnstile_leave(turnstile *t);
INFER_PRIVATE bool turnstile_has_queue(turnstile *t);
INFER_PRIVATE void turnstile_destroy(turnstile *t);

// Lets one thread end another's sleep. Ringing is safe in a signal handler.
typedef struct bell {
    int ends[2]; // of a pipe, whose first can be polled
    bool is_open;
} bell;

INFER_PRIVATE bool bell_open(bell *b, infer_error *err);
INFER_PRIVATE void bell_ring(const bell *b);

// Whether it was rung, before or within `seconds`. That ring is then used up.
INFER_PRIVATE bool bell_await(const bell *b, double seconds);
INFER_PRIVATE void bell_close(bell *b);

// For poll, rounded up so that a wait does not end just short of its deadline.
INFER_INLINE int thread_milliseconds(double seconds) {
    return (int)fmin(ceil(fmax(seconds, 0) * 1000), INT_MAX);
}

#endif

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
    seat seat;
    tether tether;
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
    return m->seat.node * MACHINE_MAX_CPUS + (level == POOL_CACHE ? m->seat.cache : 0);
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
                          .node = self->seat.node,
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
    if (p->is_pinned) machine_pin(&self->tether.zone);
    for (unsigned n_jobs = 0;; n_jobs++) {
        pool_await(&self->start, n_jobs, crowded);
        if (!p->job) return NULL;
        crowded = pool_is_crowded(p);
        atomic_store(&self->cursor.is_in_job, true);
        pool_take_part(p, (int)(self - p->members));
        atomic_store(&self->cursor.is_in_job, false);
        if (p->is_pinned && tether_review(&self->tether)) machine_pin(tether_cpus(&self->tether));
    }
}

// The caller goes to its seat only as far as its own mask allows. Returns whether it went.
static bool pool_seat_caller(pool_member *self, affinity *before) {
    if (!pthread_equal(self->handle, pthread_self())) self->tether.due = 0; // other times
    self->handle = pthread_self();
    tether_review(&self->tether);
    affinity wanted = *before = machine_affinity();
    for (int i = 0; i < COUNT_OF(wanted.words); i++)
        wanted.words[i] &= tether_cpus(&self->tether)->words[i];
    return memcmp(&wanted, before, sizeof wanted) != 0 && machine_pin(&wanted);
}

int pool_run(pool *p, int n_threads, pool_job *job, void *context) {
    affinity before;
    bool has_moved = p->is_pinned && pool_seat_caller(p->members, &before);
    if (n_threads != p->n_active) pool_arrange(p, n_threads);
    p->job = job;
    p->context = context;
    unsigned first_phase = p->phase;
    p->phase = pool_take_part(p, 0);
    if (has_moved) machine_pin(&before);
    return (int)(p->phase - first_phase);
}

static bool pool_start(pool *p, int n_threads, const seating *s, infer_error *err) {
    for (int i = 0; i < n_threads; i++) {
        pool_member *m = &p->members[i];
        m->pool = p;
        m->seat = s->seats[i];
        if (s->is_pinned)
            m->tether = (tether){seating_cpus(s, m->seat.zone), .everywhere = seating_cpus(s, 0)};
        pool_event_init(&m->start);
        pool_event_init(&p->gates[i].opened);
        if (i > 0 && !thread_start(&m->handle, pool_main, m, err)) return false;
        p->n_members++;
    }
    return true;
}

pool *pool_new_seated(int n_threads, const seating *s, arena *a, infer_error *err) {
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
    return pool_new_seated(n_threads, &(seating){.n_cpus = crowded ? 0 : n_threads}, a, err);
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

// ==== src/base/seating.c
// seating.c: see seating.h.

// Decode waits for memory, which this many cores of a socket saturate. More only slow the barriers.
enum { SEATING_DECODERS = 64 };

// With fewer big cores than this, decode needs the small ones too.
enum { SEATING_FEW_CORES = 4 };

// Threads that each CPU, core, cache, socket and node has so far.
typedef struct seating_loads {
    uint16_t cpus[MACHINE_MAX_CPUS], cores[MACHINE_MAX_CPUS], caches[MACHINE_MAX_CPUS],
        sockets[MACHINE_MAX_CPUS], nodes[MACHINE_MAX_CPUS];
} seating_loads;

static int16_t seating_zone(const topology_cpu *c) {
    return (int16_t)(1 + 2 * c->cache + c->is_small);
}

// Big cores, small cores and then SMT siblings; among equals, the emptiest cache, socket and node.
// Ties go to the CPUs from the current one on, so that two processes start in different places.
static const topology_cpu *seating_take(seating_loads *l, const topology *t) {
    uint64_t least = UINT64_MAX;
    int best = t->current;
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        const topology_cpu *c = &t->cpus[i];
        const int loads[] = {l->cores[c->core], c->is_small, l->caches[c->cache],
                             l->sockets[c->socket], l->nodes[c->node]};
        uint64_t cost = l->cpus[i] > 0;
        for (int k = 0; k < COUNT_OF(loads); k++) cost = cost * SEATING_MAX_THREADS + loads[k];
        cost = 2 * cost + (i < t->current);
        if (cost < least) least = cost, best = i;
    }
    const topology_cpu *c = &t->cpus[best];
    l->cpus[best]++, l->cores[c->core]++, l->caches[c->cache]++;
    l->sockets[c->socket]++, l->nodes[c->node]++;
    return c;
}

// Both kinds of step need threads on every node that holds weights. If not, nothing is placed.
static void seating_fill(seating *s, const topology *t) {
    seating_loads loads = {.cpus = {0}};
    int least = min_int(s->n_threads, s->n_threads_batch);
    int most = max_int(s->n_threads, s->n_threads_batch), n_nodes = 0;
    bool by_socket = t->n_nodes > SEATING_MAX_NODES, is_placed = true;
    for (int i = 0; i < most; i++) {
        const topology_cpu *c = seating_take(&loads, t);
        int id = by_socket ? c->socket : c->node, at = 0;
        while (at < n_nodes && s->node_ids[at] != id) at++;
        if (at == n_nodes) is_placed &= i < least && at < SEATING_MAX_NODES;
        if (at == n_nodes && is_placed) s->node_ids[n_nodes++] = id;
        s->seats[i] = (seat){seating_zone(c), c->cache, (int16_t)at};
    }
    s->n_nodes = is_placed ? n_nodes : 1;
    for (int i = 0; i < most && !is_placed; i++) s->seats[i].node = 0;
    for (int i = 0; i < n_nodes && by_socket; i++) s->node_ids[i] = -1;
}

static void seating_count(seating *s, const topology *t, int n_threads, int n_threads_batch) {
    // Rounded down: threads that outrun the quota are all stopped until its next period.
    s->n_cpus = max_int((int)fmin(t->n_cpus, t->quota), 1);
    int n_cores = min_int(min_int(t->n_cores, s->n_cpus), SEATING_MAX_THREADS);
    int n_big = t->n_cores - t->n_small_cores;
    int n_decoders = min_int(n_big < SEATING_FEW_CORES ? n_cores : min_int(n_big, n_cores),
                             SEATING_DECODERS * t->n_sockets);
    s->n_threads = n_threads ? n_threads : n_decoders;
    s->n_threads_batch = n_threads_batch ? n_threads_batch : n_threads ? n_threads : n_cores;
}

void seating_choose(seating *s, topology *t, int n_threads, int n_threads_batch, numa_mode mode) {
    bool is_confined = mode == NUMA_ISOLATE && t->n_nodes > 1, has_zones = false;
    if (is_confined) topology_isolate(t);
    *s = (seating){.n_nodes = 1};
    seating_count(s, t, n_threads, n_threads_batch);
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        s->zones[i] = seating_zone(&t->cpus[i]);
        has_zones |= s->zones[i] != seating_zone(&t->cpus[t->current]);
    }
    // A small quota of a large machine means neighbours, whom only the kernel can steer around.
    int most = max_int(s->n_threads, s->n_threads_batch);
    bool gains = has_zones && most > 1 && most <= s->n_cpus && 2 * t->quota >= t->n_cores;
    if (gains && mode != NUMA_NUMACTL) seating_fill(s, t);
    s->is_pinned = s->seats[0].zone || is_confined;
}

affinity seating_cpus(const seating *s, int zone) {
    affinity set = {{0}};
    for (int i = 0; i < MACHINE_MAX_CPUS; i++)
        if (zone ? s->zones[i] == zone : s->zones[i] != 0) affinity_add(&set, i);
    return set;
}

void seating_describe(infer_machine_info *info, const char *root) {
    memory_pool pools[N_POOLS];
    topology t;
    seating s;
    machine_find_pools(pools, 0, root);
    topology_read(&t, machine_affinity(), root);
    seating_count(&s, &t, 0, 0);
    *info = (infer_machine_info){.n_cpus = t.n_cpus,
                                 .n_cores = t.n_cores,
                                 .cpu_quota = isinf(t.quota) ? 0 : t.quota,
                                 .n_threads = s.n_threads,
                                 .available_bytes = machine_room(pools),
                                 .n_threads_batch = s.n_threads_batch,
                                 .n_small_cores = t.n_small_cores,
                                 .n_l3_caches = t.n_caches,
                                 .n_numa_nodes = t.n_nodes,
                                 .n_sockets = t.n_sockets};
}

// ==== src/base/tether.c
// tether.c: see tether.h.


bool tether_judge(tether *t, double now, thread_times times) {
    const double tight_seconds = 0.25, loose_seconds = 10, least_wait = 0.02;
    double ran = times.ran - t->seen.ran, waited = times.waited - t->seen.waited;
    bool was_loose = t->is_loose, is_first = t->due == 0;
    t->is_loose = !was_loose && !is_first && waited > fmax(ran / 8, least_wait);
    t->due = now + (t->is_loose ? loose_seconds : tight_seconds);
    t->seen = times;
    return t->is_loose != was_loose;
}

bool tether_review(tether *t) {
    double now = thread_seconds();
    return now >= t->due && tether_judge(t, now, machine_thread_times(""));
}

// ==== src/base/thread.c
// thread.c: see thread.h.

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { THREAD_STACK = 1 << 20 };

bool thread_start(pthread_t *handle, void *(*function)(void *), void *argument, infer_error *err) {
    pthread_attr_t attributes;
    int status = pthread_attr_init(&attributes);
    if (status == 0) {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_attr_setstacksize(&attributes, THREAD_STACK);
        status = pthread_create(handle, &attributes, function, argument);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&attributes);
    }
    if (status != 0) error_set_system(err, "start a thread", status);
    return status == 0;
}

double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void turnstile_enter(turnstile *t) {
    pthread_mutex_lock(&t->mutex);
    for (unsigned ticket = t->n_arrived++; t->n_left != ticket;)
        pthread_cond_wait(&t->moved, &t->mutex);
    pthread_mutex_unlock(&t->mutex);
}

void turnstile_leave(turnstile *t) {
    pthread_mutex_lock(&t->mutex);
    t->n_left++;
    pthread_cond_broadcast(&t->moved);
    pthread_mutex_unlock(&t->mutex);
}

bool turnstile_has_queue(turnstile *t) {
    pthread_mutex_lock(&t->mutex);
    bool has_queue = t->n_arrived - t->n_left > 1;
    pthread_mutex_unlock(&t->mutex);
    return has_queue;
}

void turnstile_destroy(turnstile *t) {
    pthread_mutex_destroy(&t->mutex);
    pthread_cond_destroy(&t->moved);
}

bool bell_open(bell *b, infer_error *err) {
    b->is_open = pipe2(b->ends, O_CLOEXEC | O_NONBLOCK) == 0;
    if (!b->is_open) error_set_system(err, "make a pipe", errno);
    return b->is_open;
}

void bell_ring(const bell *b) {
    int before = errno;
    if (write(b->ends[1], "", 1) < 0) errno = before; // a full pipe has been rung already
}

bool bell_await(const bell *b, double seconds) {
    char rings[64];
    poll(&(struct pollfd){b->ends[0], POLLIN, 0}, 1, thread_milliseconds(seconds));
    return read(b->ends[0], rings, sizeof rings) > 0;
}

void bell_close(bell *b) {
    for (int i = 0; i < 2 && b->is_open; i++) close(b->ends[i]);
    b->is_open = false;
}

// ==== src/base/topology.c
// topology.c: reads the topology from sysfs. CPU numbers say nothing: vendors interleave them.

// A list such as "0-3,8-11". It is empty if the file is missing.
static affinity topology_list(const char *folder, const char *name) {
    affinity set = {{0}};
    char content[MACHINE_TEXT], *at = content;
    if (!machine_read(folder, name, content)) return set;
    for (; *at >= '0' && *at <= '9'; at += *at == ',') {
        long first = strtol(at, &at, 10), last = *at == '-' ? strtol(at + 1, &at, 10) : first;
        for (long i = first; i <= last && i < MACHINE_MAX_CPUS; i++) affinity_add(&set, (int)i);
    }
    return set;
}

static int16_t topology_id(const char *folder, const char *name, int fallback) {
    double id = machine_number(folder, name, "");
    return (int16_t)(id >= 0 && id < MACHINE_MAX_CPUS ? id : fallback);
}

static void topology_read_nodes(topology *t, const char *root) {
    const affinity online = topology_list(root, "sys/devices/system/node/online");
    for (int id = -1; affinity_next(&online, &id);) {
        char name[64];
        snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", id);
        const affinity members = topology_list(root, name);
        for (int i = -1; affinity_next(&members, &i);) t->cpus[i].node = (int16_t)id;
    }
}

static void topology_folder(char folder[MACHINE_PATH], const char *root, int number) {
    snprintf(folder, MACHINE_PATH, "%s/sys/devices/system/cpu/cpu%d", root, number);
}

// A core is named by its first CPU, and a cache by the first allowed one in the same node.
static void topology_read_cpu(topology *t, int number, const char *root) {
    char folder[MACHINE_PATH];
    topology_folder(folder, root, number);
    topology_cpu *c = &t->cpus[number];
    c->core = topology_id(folder, "topology/thread_siblings_list", number);
    c->socket = topology_id(folder, "topology/physical_package_id", 0);
    affinity sharers = topology_list(folder, "cache/index3/shared_cpu_list");
    if (!affinity_has(&sharers, number)) sharers = t->allowed;
    int first = -1;
    while (affinity_next(&sharers, &first))
        if (affinity_has(&t->allowed, first) && t->cpus[first].node == c->node) break;
    c->cache = (int16_t)first;
}

// Favoured cores of one kind differ by a few percent, and kinds by more than a fifth.
static void topology_mark_small(topology *t, const char *root, const char *name) {
    float ratings[MACHINE_MAX_CPUS] = {0}, best = 0;
    for (int i = -1; affinity_next(&t->allowed, &i);) {
        char folder[MACHINE_PATH];
        topology_folder(folder, root, i);
        ratings[i] = (float)machine_number(folder, name, "");
        if (ratings[i] <= 0) return;
        best = fmaxf(best, ratings[i]);
    }
    for (int i = -1; affinity_next(&t->allowed, &i);)
        if (ratings[i] < 0.8F * best) t->cpus[i].is_small = true;
}

static bool topology_is_new(affinity *seen, int id) {
    bool is_new = !affinity_has(seen, id);
    affinity_add(seen, id);
    return is_new;
}

static void topology_count(topology *t) {
    affinity seen[4] = {{{0}}};
    t->n_cpus = t->n_cores = t->n_small_cores = t->n_caches = t->n_nodes = t->n_sockets = 0;
    for (int i = -1; affinity_next(&t->allowed, &i); t->n_cpus++) {
        const topology_cpu *c = &t->cpus[i];
        bool is_new_core = topology_is_new(&seen[0], c->core);
        t->n_cores += is_new_core;
        t->n_small_cores += is_new_core && c->is_small;
        t->n_caches += topology_is_new(&seen[1], c->cache);
        t->n_nodes += topology_is_new(&seen[2], c->node);
        t->n_sockets += topology_is_new(&seen[3], c->socket);
    }
}

void topology_read(topology *t, affinity allowed, const char *root) {
    *t = (topology){allowed, .current = machine_current_cpu(), .quota = machine_quota(root)};
    if (!affinity_has(&allowed, t->current)) {
        t->current = -1;
        affinity_next(&allowed, &t->current);
    }
    topology_read_nodes(t, root);
    const affinity atoms = topology_list(root, "sys/devices/cpu_atom/cpus"); // Intel's E-cores
    for (int i = -1; affinity_next(&allowed, &i);) {
        topology_read_cpu(t, i, root);
        t->cpus[i].is_small = affinity_has(&atoms, i);
    }
    topology_mark_small(t, root, "cpu_capacity");
    topology_mark_small(t, root, "cpufreq/cpuinfo_max_freq");
    topology_count(t);
}

void topology_isolate(topology *t) {
    affinity kept = {{0}};
    for (int i = -1; affinity_next(&t->allowed, &i);)
        if (t->cpus[i].node == t->cpus[t->current].node) affinity_add(&kept, i);
    t->allowed = kept;
    topology_count(t);
}

// ==== src/model/architecture.c
// architecture.c: the architectures, one to a row.

// ==== src/model/architecture.h
// architecture.h: what an architecture's files do not say. The metadata and the tensors that are
// present decide the rest.
#ifndef INFER_ARCHITECTURE_H
#define INFER_ARCHITECTURE_H


// ==== src/model/binder.h
// binder.h: fetches an architecture's keys and tensors, checking each against what is expected.
// Failure is sticky: the first error is kept, and later calls return harmless values. So a block's
// description reads straight through, and is looked at only if `failed` is still false.
#ifndef INFER_BINDER_H
#define INFER_BINDER_H


// ==== src/model/network.h
// network.h: a model as a list of residual blocks, with every shape checked against its tensors.
// Architectures and file layouts end here: later code sees only these blocks and their options.
#ifndef INFER_NETWORK_H
#define INFER_NETWORK_H


// ==== src/model/gguf.h
// gguf.h: a GGUF file, or the parts of a split one, as sorted tables of metadata and tensors.
#ifndef INFER_GGUF_H
#define INFER_GGUF_H


// ==== src/base/reader.h
// reader.h: the one way to read untrusted bytes.
// Failure is sticky and later reads yield zero: read a record, check `failed`, then use it.
#ifndef INFER_READER_H
#define INFER_READER_H


typedef struct reader {
    const uint8_t *data;
    size_t size, pos;
    bool failed;
    uint64_t missing; // how many more bytes the failed read needed
} reader;

// Whether `count` items of `size` bytes are left. Ask before allocating for a count.
INFER_INLINE bool reader_has(reader *r, uint64_t count, uint64_t size) {
    uint64_t bytes = 0, left = r->size - r->pos;
    if (__builtin_mul_overflow(count, size, &bytes)) bytes = UINT64_MAX;
    if (!r->failed && bytes > left) {
        r->failed = true;
        r->missing = bytes - left;
    }
    return !r->failed;
}

INFER_INLINE const uint8_t *reader_take(reader *r, uint64_t size) {
    if (!reader_has(r, size, 1)) return NULL;
    r->pos += (size_t)size;
    return r->data + (r->pos - (size_t)size);
}

// A little-endian integer of up to 8 bytes, at any alignment.
INFER_INLINE uint64_t reader_uint(reader *r, size_t size) {
    const uint8_t *bytes = reader_take(r, size);
    uint64_t value = 0;
    if (bytes) memcpy(&value, bytes, size);
    return value;
}

INFER_INLINE uint32_t reader_u32(reader *r) { return (uint32_t)reader_uint(r, 4); }
INFER_INLINE uint64_t reader_u64(reader *r) { return reader_uint(r, 8); }

// A 64-bit length and that many bytes.
INFER_INLINE text reader_text(reader *r) {
    uint64_t size = reader_u64(r);
    const uint8_t *bytes = reader_take(r, size);
    return bytes ? (text){(const char *)bytes, (size_t)size} : (text){"", 0};
}

#endif

// ==== src/model/format.h
// format.h: the ways in which a GGUF file stores weights.
//
// A row is a run of blocks. Every quantized format comes down to groups of 32 weights,
//
//     weight = scale * (code - zero) + min
//
// with unsigned codes of at most 8 bits. Kernels multiply the codes as integers.
#ifndef INFER_FORMAT_H
#define INFER_FORMAT_H


enum { GROUP = 32 };

// `fine` formats have a scale and a min for each half of a group. `head` and `tail` count the bytes
// of 16-bit fields at the ends of a block, where a head of 1 is a single byte; what lies between is
// 32-bit words.
// clang-format off
#define FLOAT_FORMATS(X) \
    /* name    id  weights bytes head tail bits zero  min    fine */ \
    X(F32,      0,    1,     4,   0,   0,   0,    0, false, false) \
    X(F16,      1,    1,     2,   2,   0,   0,    0, false, false) \
    X(BF16,    30,    1,     2,   2,   0,   0,    0, false, false)
#define DIRECT_FORMATS(X) \
    X(Q4_0,     2,   32,    18,   2,   0,   4,    8, false, false) \
    X(Q4_1,     3,   32,    20,   4,   0,   4,    0, true,  false) \
    X(Q5_0,     6,   32,    22,   2,   0,   5,   16, false, false) \
    X(Q5_1,     7,   32,    24,   4,   0,   5,    0, true,  false) \
    X(Q8_0,     8,   32,    34,   2,   0,   8,  128, false, false) \
    X(Q2_K,    10,  256,    84,   0,   4,   2,    0, true,  true)  \
    X(Q3_K,    11,  256,   110,   0,   2,   3,    4, false, true)  \
    X(Q4_K,    12,  256,   144,   4,   0,   4,    0, true,  false) \
    X(Q5_K,    13,  256,   176,   4,   0,   5,    0, true,  false) \
    X(Q6_K,    14,  256,   210,   0,   2,   6,   32, false, true)  \
    X(IQ4_NL,  20,   32,    18,   2,   0,   8,  128, false, false) \
    X(IQ4_XS,  23,  256,   136,   4,   0,   8,  128, false, false) \
    X(MXFP4,   39,   32,    17,   1,   0,   5,   16, false, false)
#define CODEBOOK_FORMATS(X) \
    X(IQ1_S,   19,  256,    50,   2,   0,   7,   64, false, false) \
    X(IQ1_M,   29,  256,    56,   0,   0,   7,   64, false, true)  \
    X(IQ2_XXS, 16,  256,    66,   2,   0,   7,   64, false, false) \
    X(IQ2_XS,  17,  256,    74,   2,   0,   7,   64, false, true)  \
    X(IQ2_S,   22,  256,    82,   2,   0,   7,   64, false, true)  \
    X(IQ3_XXS, 18,  256,    98,   2,   0,   7,   64, false, false) \
    X(IQ3_S,   21,  256,   110,   2,   0,   7,   64, false, false)
// clang-format on
#define QUANTIZED_FORMATS(X) DIRECT_FORMATS(X) CODEBOOK_FORMATS(X)
#define ALL_FORMATS(X) FLOAT_FORMATS(X) QUANTIZED_FORMATS(X)

#define FORMAT_ID(name, id, ...) FORMAT_##name = (id),
typedef enum format_id { ALL_FORMATS(FORMAT_ID) } format_id;
#undef FORMAT_ID

typedef struct format {
    const char *name;
    format_id id;
    int block_weights, block_bytes, head_bytes, tail_bytes;
    int code_bits; // 0 for floats
    int zero;
    bool has_min, fine;
} format;

typedef struct weight_group {
    uint8_t codes[GROUP];
    float scales[2], mins[2]; // of each half
} weight_group;

// The patterns that a block's indices choose from. An entry holds `width` choices of a level, in
// 16 / width bits each: those of even weights fill its low byte, and those of odd ones its high.
typedef struct codebook {
    const uint16_t *entries;
    int n_entries, width;
    uint8_t levels[16]; // as codes, before signs; a 2-bit choice may also be given times 4
} codebook;

INFER_INLINE uint8_t codebook_code(const codebook *book, int index, int at) {
    int bits = 16 / book->width;
    return book->levels[book->entries[index] >> (at % 2 * 8 + at / 2 * bits) & ((1 << bits) - 1)];
}

// The 16 levels of IQ4_NL and IQ4_XS, plus 128. They are constants of ggml's format.
#define IQ4_LEVELS 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241

// Twice the 16 values of a 4-bit float, plus 16.
#define MXFP4_LEVELS 16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4

// NULL if infer does not run this type.
INFER_PRIVATE const format *format_find(uint32_t id);

// Says which type `id` is, and which types would run.
INFER_PRIVATE void format_refuse(uint32_t id, infer_error *err);

// NULL unless this is one of CODEBOOK_FORMATS.
INFER_PRIVATE const codebook *format_codebook(format_id id);

// Group number `index` of a quantized block.
INFER_PRIVATE weight_group format_decode(const format *f, const uint8_t *block, int index);

// Expands `n` weights, a whole number of blocks.
INFER_PRIVATE void format_to_floats(const format *f, const uint8_t *blocks, float *out, int n);

INFER_INLINE size_t format_bytes(const format *f, int n_weights) {
    return (size_t)(n_weights / f->block_weights) * (size_t)f->block_bytes;
}

#endif

enum { GGUF_MAX_DIMS = 4, GGUF_TYPE_ARRAY = 9 };

typedef enum gguf_kind { GGUF_INTEGER, GGUF_NUMBER, GGUF_STRING } gguf_kind; // a bool is an integer

typedef struct gguf_value {
    text name;
    uint32_t type; // of the value, or of an array's items
    bool is_array;
    uint64_t count; // 1 unless it is an array
    reader items;   // checked, so a copy of it yields `count` items without failing
} gguf_value;

typedef struct gguf_tensor {
    text name;
    const format *format;
    uint64_t dims[GGUF_MAX_DIMS]; // the row length first; 1 past the tensor's rank
    const file *file;
    uint64_t offset, size; // within the file
} gguf_tensor;

typedef struct gguf {
    file *files;
    gguf_value *values; // of the first part
    gguf_tensor *tensors;
    int n_files, n_values, n_tensors;

    // If set, a tensor's file can be read only from this call on it until the next.
    bool (*fetch)(void *user, const gguf_tensor *t, infer_error *err);

    // If set, it makes up the tensor of this name and shape. Without `dims`, it says if there is
    // one.
    const gguf_tensor *(*invent)(void *user, const char *name, const uint64_t *dims);
    void *user;
} gguf;

INFER_INLINE bool gguf_fetch(const gguf *g, const gguf_tensor *t, infer_error *err) {
    return !g->fetch || g->fetch(g->user, t, err);
}

// Where a model comes from: a path, or else parts in memory.
typedef struct gguf_source {
    const char *path;
    const infer_bytes *parts;
    int n_parts;
    bool metadata_only; // skips tensors and later parts
} gguf_source;

// The tables live in the arena. Call gguf_close before freeing it, after a failure too.
// Messages name the file.
INFER_PRIVATE bool gguf_open(gguf *g, const gguf_source *source, arena *a, infer_error *err);

INFER_PRIVATE bool gguf_map(gguf *g, infer_error *err);

// Closes the files. The tables stay valid.
INFER_PRIVATE void gguf_close(gguf *g);

// The steps of gguf_open: the tables of one part, into a zeroed `g`; then of all parts, joined.
INFER_PRIVATE bool gguf_read_header(gguf *g, const file *f, bool metadata_only, arena *a,
                                    infer_error *err);
INFER_PRIVATE bool gguf_sort_values(gguf *g, infer_error *err);
INFER_PRIVATE bool gguf_sort_tensors(gguf *g, infer_error *err);

// The tables of a header in memory that has one spare byte after it, into a zeroed `g`. They point
// into it. The tensors get no file.
INFER_PRIVATE bool gguf_adopt_header(gguf *g, uint8_t *header, size_t size, bool metadata_only,
                                     arena *a, infer_error *err);

INFER_PRIVATE const gguf_value *gguf_find(const gguf *g, const char *key);
INFER_PRIVATE const gguf_tensor *gguf_find_tensor(const gguf *g, const char *name);

INFER_PRIVATE bool gguf_is(const gguf_value *v, gguf_kind kind);

// Item `index` of a numeric value.
INFER_PRIVATE double gguf_number_at(const gguf_value *v, uint64_t index);

// These leave *out alone if the key is absent, and fail if it has the wrong type or range.
INFER_PRIVATE bool gguf_get_int(const gguf *g, const char *key, int min, int max, int *out,
                                infer_error *err);
INFER_PRIVATE bool gguf_get_string(const gguf *g, const char *key, const char **out,
                                   infer_error *err);
INFER_PRIVATE bool gguf_get_array(const gguf *g, const char *key, gguf_kind kind,
                                  const gguf_value **out, infer_error *err);

#endif

enum { CONV_TAPS = 4, MAX_EXPERTS_USED = 64, INDEXER_MAX_HEADS = 64, MAX_CONTEXT = 1 << 24 };

enum { NETWORK_MAX_LAYERS = 1024, NETWORK_MAX_BLOCKS = 2 * NETWORK_MAX_LAYERS + 2 };

typedef enum weight_role {
    WEIGHT_VECTOR, // held as floats; each of its rows is one value
    WEIGHT_MATRIX, // multiplied
    WEIGHT_TABLE,  // only looked up by row
} weight_role;

// Runs of `run` rows that start `stride` apart. It cuts fused and interleaved tensors apart.
typedef struct row_view {
    int first, run, stride;
} row_view;

typedef struct weight {
    int id; // its index in network.weights
    weight_role role;
    const gguf_tensor *tensor;
    const format *format; // of its rows as they are read
    bool is_transposed;   // its rows are the columns of the view, read as halves
    row_view rows;
    int n_in, n_out, n_experts; // n_experts matrices of n_out rows of n_in values
    int block;                  // the block that it was made for
    const struct weight *bias;  // of a matrix; NULL: absent, as everywhere below
} weight;

typedef struct linear {
    const weight *matrix;
} linear;

typedef struct rope {
    int n_pairs;
    bool adjacent; // pairs are (2i, 2i + 1), not (i, i + n_pairs)
    double magnitude;
    double score_factor; // where YaRN scales all of a score, not only its rotated part
    const double *frequencies;
} rope;

typedef struct attention {
    int n_heads, n_kv_heads, key_size, value_size;
    linear q, k, v, gate, out; // without v, the values start from k
    const weight *q_norm, *k_norm;
    const weight *k_norm_bias; // makes that a layer norm
    bool norms_all_heads;      // together, not each
    bool norms_values;
    const rope *rope;
    float score_scale;
    int window;                              // positions that a query sees; 0: all
    const weight *sinks;                     // for each head, a score with no value
    const format *key_format, *value_format; // in the cache
    int cache;                               // numbers the caches; below the number of blocks

    // Latent attention. A head's plain queries are absorbed into the space of the one key, whose
    // rotated part comes last, and its result is restored from there. Both have a matrix a head.
    linear q_latent, q_rotated, absorb, restore;
    const weight *q_latent_norm;

    // A query may see only the positions that an indexer ranks best: this block's, or else the last
    // one before it. An indexer is attention with no values, and its gate weighs its heads' scores.
    int n_selected;
    const struct attention *indexer;
} attention;

INFER_INLINE bool attention_is_latent(const attention *a) { return a->absorb.matrix != NULL; }

// Quantizing loses less once a Hadamard rotation has spread the outliers. This is the length of the
// runs that are rotated, or 0.
INFER_INLINE int attention_rotation(const attention *a, bool of_values) {
    int size = attention_is_latent(a) ? a->key_size | a->value_size
               : of_values            ? a->value_size
                                      : a->key_size;
    return (of_values ? a->value_format : a->key_format)->code_bits ? size & -size : 0;
}

// A windowed cache is a ring, from which a session can go back by this many positions.
INFER_INLINE int attention_window_slack(int n_batch) { return max_int(n_batch, 512); }

typedef struct delta_net {
    int n_key_heads, n_value_heads, head_size;
    bool tiled; // value head j reads key head j % n_key_heads, not j / (its group's size)
    linear q, k, v, gate, beta, alpha, out;
    const weight *taps[CONV_TAPS], *decay_rate, *alpha_bias, *out_norm;
} delta_net;

typedef struct glu {
    linear gate, up, down;
} glu;

// With g and u from the gate and up matrices.
typedef enum activation {
    ACTIVATION_SILU,    // g sigmoid(g) u
    ACTIVATION_GELU,    // g sigmoid(1.5958 (g + 0.044715 g^3)) u
    ACTIVATION_CLAMPED, // g sigmoid(1.702 g) (u + 1), with g at most 7 and u within 7
} activation;

// A shared expert is the dense branch of a block that also has routed experts.
typedef struct feed_forward {
    glu dense, routed;
    linear router, dense_gate;
    int n_experts, n_used;
    activation activation;
    float score_scale, routed_scale; // of the router's scores, and of the weights
    bool has_sigmoid;                // the weights are sigmoids of the scores, not exponentials
    const weight *choice_bias;       // added to them only to choose
    const weight *expert_scales;
    const weight *router_norm, *routed_norm;        // of their inputs, in place of the block's
    const weight *dense_out_norm, *routed_out_norm; // with routed_norm, the branches run apart
} feed_forward;

typedef enum block_kind {
    BLOCK_EMBEDDING,
    BLOCK_ATTENTION,
    BLOCK_DELTA_NET,
    BLOCK_FEED_FORWARD,
    BLOCK_HEAD,
} block_kind;

typedef struct residual_block {
    block_kind kind;
    int layer;
    const weight *norm;                 // of its input
    const weight *out_norm, *out_scale; // of its result, and then of the whole residual
    union {
        linear vocabulary; // the embedding and the head, which may share a weight
        attention attention;
        delta_net delta_net;
        feed_forward feed_forward;
    };
} residual_block;

typedef struct network {
    const gguf *gguf;
    int width, n_vocab, n_layers, n_ctx_train;
    float norm_epsilon;
    float embedding_scale, logit_cap; // 0: no cap
    rope ropes[2];                    // the second is for windowed blocks that have their own
    const format *key_format, *value_format; // after network_set_cache
    int window, n_selected;                  // the largest that a block has
    bool shares_selections;
    residual_block *blocks;
    weight *weights;
    int n_blocks, n_weights;
    bool is_recurrent, is_routed;
} network;

INFER_PRIVATE bool network_load(network *net, const gguf *g, arena *a, infer_error *err);

// Chooses the formats of the KV cache by name. NULL is f16, which they are to begin with.
INFER_PRIVATE bool network_set_cache(network *net, const char *key_type, const char *value_type,
                                     infer_error *err);

INFER_INLINE size_t weight_row_bytes(const weight *w) { return format_bytes(w->format, w->n_in); }

INFER_INLINE uint64_t weight_bytes(const weight *w) {
    return (uint64_t)w->n_experts * (uint64_t)w->n_out * weight_row_bytes(w);
}

// Where a row starts in the weight's file.
INFER_INLINE uint64_t weight_row_offset(const weight *w, int expert, int row) {
    uint64_t index = (uint64_t)expert * (uint64_t)w->n_out + (uint64_t)row;
    uint64_t run = (uint64_t)w->rows.run, stride = (uint64_t)w->rows.stride;
    uint64_t source = (uint64_t)w->rows.first + index / run * stride + index % run;
    return w->tensor->offset + source * weight_row_bytes(w);
}

// Puts `n` rows of one expert `stride` bytes apart. Safe from several threads.
INFER_PRIVATE bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to,
                                    size_t stride, infer_error *err);

// Each expert's values start at a multiple of GROUP. `scratch` has room for the whole tensor.
INFER_PRIVATE bool weight_read_vector(const weight *w, float *values, uint8_t *scratch,
                                      infer_error *err);

INFER_PRIVATE const char *block_name(const residual_block *b);

// The first block of a layer; for n_layers, the head.
INFER_INLINE int network_layer_start(int layer) { return 1 + 2 * layer; }

// Whether one of the blocks flagged in `blocks` uses the weight.
INFER_INLINE bool network_uses(const network *net, const bool *blocks, const weight *w) {
    int head = net->n_blocks - 1;
    return blocks[w->block] || (blocks[head] && w == net->blocks[head].vocabulary.matrix);
}

#endif

enum { BINDER_MAX_VIEWS = 4 }; // weights cut from one tensor

typedef struct binder {
    const gguf *gguf;
    network *net;
    const char *architecture; // the prefix of keys
    int layer;                // of tensors, and of keys that are arrays; -1: none
    bool *tensor_used;
    arena *arena;
    infer_error *err;
    bool failed;
} binder;

// Fails the binder unless `condition` holds.
INFER_PRIVATE void bind_require(binder *b, bool condition, infer_status code, const char *pattern,
                                ...) INFER_PRINTF(4);

enum { BIND_REQUIRED = -1 }; // as a fallback

INFER_PRIVATE const gguf_value *bind_key(const binder *b, const char *key);
INFER_PRIVATE int bind_int(binder *b, const char *key, int min, int max, int fallback);
INFER_PRIVATE double bind_real(binder *b, const char *key, double fallback); // finite, not negative
INFER_PRIVATE const char *bind_string(binder *b, const char *key, const char *fallback);

// Tensor names leave out "blk.N.", and ".weight" except in bind_vector.
INFER_PRIVATE const gguf_tensor *bind_find(const binder *b, const char *name);
INFER_PRIVATE const weight *bind_vector(binder *b, const char *name, int size);
INFER_PRIVATE const weight *bind_optional(binder *b, const char *name, int size); // as bind_vector
INFER_PRIVATE linear bind_experts(binder *b, const char *name, int n_in, int n_out, int n_experts);

// With its bias, if the file has one.
INFER_PRIVATE linear bind_linear(binder *b, const char *name, int n_in, int n_out);

// `n_out` rows of each expert of a tensor that has `n_rows` for each.
INFER_PRIVATE linear bind_rows(binder *b, const char *name, int n_in, int n_rows, int n_experts,
                               row_view rows, int n_out);

// Swaps the rows and columns of each expert of the matrix that was bound last.
INFER_PRIVATE linear bind_transposed(binder *b, linear l);

// Lets the layer's tensors that start with `prefix` go unused.
INFER_PRIVATE void bind_ignore(binder *b, const char *prefix);

// Column `column` of a float matrix, as a vector.
INFER_PRIVATE const weight *bind_column(binder *b, const char *name, int n_in, int n_rows,
                                        int column);

// Reads a short vector now. Returns NULL on failure.
INFER_PRIVATE const float *bind_values(binder *b, const char *name, int size);

#endif

typedef struct architecture {
    const char *name;
    const char *feed_forward_norm;
    activation activation;
    bool adjacent_rope;
    bool qk_norm;
    bool hybrid; // delta nets, between attention blocks whose output is gated
    bool tiled_value_heads;
    bool latent, indexed;
    bool sigmoid_router;    // unless the file says otherwise
    int window_period;      // every nth layer sees all positions, and the others a window
    bool own_window_shapes; // which have their own head size and RoPE
    bool unit_scale; // scales the embedding up and norms the values, and leaves scores unscaled
} architecture;

// Far above any published model, and low enough that products of sizes fit an int.
enum {
    NETWORK_MAX_HEADS = 1024,
    NETWORK_MAX_HEAD_SIZE = 1024,
    NETWORK_MAX_EXPERTS = 4096,
    NETWORK_MAX_WIDTH = 1 << 20,
    NETWORK_MAX_VOCAB = 1 << 24,
    NETWORK_MAX_SELECTED = 1 << 16,
};

INFER_PRIVATE const architecture *architecture_find(const gguf *g, infer_error *err);

// The blocks of the binder's layer.
INFER_PRIVATE attention bind_attention(binder *b, const architecture *arch);
INFER_PRIVATE delta_net bind_delta_net(binder *b, const architecture *arch);
INFER_PRIVATE feed_forward bind_feed_forward(binder *b, const architecture *arch);

#endif

static const architecture architecture_table[] = {
    {"llama", "ffn_norm.weight", .adjacent_rope = true},
    {"qwen3", "ffn_norm.weight", .qk_norm = true},
    {"qwen3moe", "ffn_norm.weight", .qk_norm = true},
    {"qwen3next", "post_attention_norm.weight", .qk_norm = true, .hybrid = true},
    {"qwen35", "post_attention_norm.weight", .qk_norm = true, .hybrid = true,
     .tiled_value_heads = true},
    {"qwen35moe", "post_attention_norm.weight", .qk_norm = true, .hybrid = true,
     .tiled_value_heads = true},
    {"minimax-m2", "ffn_norm.weight", .qk_norm = true, .sigmoid_router = true},
    {"deepseek2", "ffn_norm.weight", .adjacent_rope = true, .latent = true},
    {"glm-dsa", "ffn_norm.weight", .adjacent_rope = true, .latent = true, .indexed = true,
     .sigmoid_router = true},
    {"gemma4", "ffn_norm.weight", ACTIVATION_GELU, .qk_norm = true, .window_period = 6,
     .own_window_shapes = true, .unit_scale = true},
    {"gpt-oss", "post_attention_norm.weight", ACTIVATION_CLAMPED, .window_period = 2},
};

const architecture *architecture_find(const gguf *g, infer_error *err) {
    const char *name = "";
    char known[256] = "";
    if (!gguf_get_string(g, "general.architecture", &name, err)) return NULL;
    for (int i = 0; i < COUNT_OF(architecture_table); i++) {
        if (strcmp(name, architecture_table[i].name) == 0) return &architecture_table[i];
        list_append(known, sizeof known, architecture_table[i].name);
    }
    error_set(err, INFER_ERROR_UNSUPPORTED, "architecture '%.80s' is not one of %s", name, known);
    return NULL;
}

// ==== src/model/bind_attention.c
// bind_attention.c: grouped-query and latent attention, and their rotary embeddings.

// ---- Rotary position embedding

// The pair that turns `n_turns` times within the original context.
static double bind_yarn_pair(int n_pairs, double base, double context, double n_turns) {
    return n_pairs * log(context / (2 * M_PI * n_turns)) / log(base);
}

static void bind_scale_rope(binder *b, const architecture *arch, rope *r, double *frequencies,
                            double base) {
    const char *type = bind_string(b, "rope.scaling.type", "linear");
    double factor = bind_real(b, "rope.scaling.factor", bind_real(b, "rope.scale_linear", 0));
    bool is_yarn = strcmp(type, "yarn") == 0, is_none = strcmp(type, "none") == 0;
    bind_require(b, is_yarn || is_none || strcmp(type, "linear") == 0, INFER_ERROR_UNSUPPORTED,
                 "RoPE scaling '%.40s' is not one of none, linear, yarn", type);
    r->magnitude = bind_real(b, "rope.scaling.attn_factor", 1);
    if (is_none || factor == 0) return;
    double context = bind_real(b, "rope.scaling.original_context_length", b->net->n_ctx_train);
    double fast = bind_real(b, "rope.scaling.yarn_beta_fast", 32);
    double slow = bind_real(b, "rope.scaling.yarn_beta_slow", 1);
    double low = fmax(floor(bind_yarn_pair(r->n_pairs, base, context, fast)), 0);
    double high = fmin(ceil(bind_yarn_pair(r->n_pairs, base, context, slow)), 2 * r->n_pairs - 1);
    for (int i = 0; i < r->n_pairs; i++) {
        double ramp = is_yarn ? fmin(fmax((i - low) / fmax(high - low, 1e-3), 0), 1) : 1;
        frequencies[i] *= 1 - ramp + ramp / factor;
    }
    if (!is_yarn || factor <= 1) return;
    double multiplier = arch->latent ? bind_real(b, "rope.scaling.yarn_log_multiplier", 0) : 0;
    if (multiplier > 0)
        r->score_factor = pow(1 + multiplier * log(factor), 2);
    else
        r->magnitude *= 1 + 0.1 * log(factor);
}

static rope bind_new_rope(binder *b, const architecture *arch, int head_size, bool is_windowed) {
    int n_rotated = bind_int(b, is_windowed ? "rope.dimension_count_swa" : "rope.dimension_count",
                             2, head_size, head_size);
    double base = bind_real(b, is_windowed ? "rope.freq_base_swa" : "rope.freq_base", 1e4);
    bind_require(b, n_rotated % 2 == 0 && base > 1, INFER_ERROR_FORMAT,
                 "RoPE over %d dimensions with base %g is impossible", n_rotated, base);
    const gguf_value *sections = bind_key(b, "rope.dimension_sections");
    bind_require(b, !sections || sections->count == 4, INFER_ERROR_UNSUPPORTED,
                 "rope.dimension_sections does not have 4 items, as in Ollama's own conversions, "
                 "whose layout differs; use a GGUF made for llama.cpp");
    rope r = {.n_pairs = n_rotated / 2,
              .adjacent = arch->adjacent_rope,
              .magnitude = 1,
              .score_factor = 1};
    const float *divisors =
        !is_windowed && bind_find(b, "rope_freqs") ? bind_values(b, "rope_freqs", r.n_pairs) : NULL;
    double *frequencies =
        b->failed ? NULL : arena_alloc(b->arena, (size_t)r.n_pairs, sizeof *frequencies, b->err);
    b->failed = !frequencies;
    if (b->failed) return r;
    for (int i = 0; i < r.n_pairs; i++) {
        frequencies[i] = pow(base, -(double)i / r.n_pairs) / (divisors ? divisors[i] : 1);
        bind_require(b, isfinite(frequencies[i]), INFER_ERROR_FORMAT,
                     "item %d of rope_freqs is zero or not a number", i);
    }
    if (!is_windowed) bind_scale_rope(b, arch, &r, frequencies, base);
    r.frequencies = frequencies;
    return r;
}

// The first block that needs one makes it.
static const rope *bind_rope(binder *b, const architecture *arch, int head_size, bool is_windowed) {
    rope *r = &b->net->ropes[is_windowed];
    int layer = b->layer;
    b->layer = -1;
    if (!r->frequencies) *r = bind_new_rope(b, arch, head_size, is_windowed);
    b->layer = layer;
    bind_require(b, 2 * r->n_pairs <= head_size, INFER_ERROR_FORMAT,
                 "heads of %d are narrower than RoPE", head_size);
    return r;
}

// ---- Grouped-query attention

static void bind_projections(binder *b, attention *a, const architecture *arch) {
    int width = b->net->width;
    int d = a->key_size, n_q = a->n_heads * d, n_k = a->n_kv_heads * d;
    int n_v = a->n_kv_heads * a->value_size, n_all = n_q + n_k + n_v;
    if (!arch->hybrid && bind_find(b, "attn_qkv")) {
        a->q = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){0, n_q, 0}, n_q);
        a->k = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){n_q, n_k, 0}, n_k);
        a->v = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){n_q + n_k, n_v, 0}, n_v);
    } else {
        if (arch->hybrid) { // each head has its query rows, then its gate rows
            a->q = bind_rows(b, "attn_q", width, 2 * n_q, 1, (row_view){0, d, 2 * d}, n_q);
            a->gate = bind_rows(b, "attn_q", width, 2 * n_q, 1, (row_view){d, d, 2 * d}, n_q);
            bind_require(b, a->value_size == d, INFER_ERROR_FORMAT,
                         "gated heads need keys and values of one size, not %d and %d", d,
                         a->value_size);
        } else {
            a->q = bind_linear(b, "attn_q", width, n_q);
        }
        a->k = bind_linear(b, "attn_k", width, n_k);
        if (!arch->unit_scale || n_k != n_v || bind_find(b, "attn_v"))
            a->v = bind_linear(b, "attn_v", width, n_v);
    }
}

// A norm is of each head, or of all heads together.
static void bind_qk_norms(binder *b, attention *a) {
    const gguf_tensor *t = bind_find(b, "attn_q_norm");
    a->norms_all_heads =
        t && a->n_heads > 1 && t->dims[0] == (uint64_t)a->n_heads * (uint64_t)a->key_size;
    a->q_norm =
        bind_vector(b, "attn_q_norm.weight", a->key_size * (a->norms_all_heads ? a->n_heads : 1));
    a->k_norm = bind_vector(b, "attn_k_norm.weight",
                            a->key_size * (a->norms_all_heads ? a->n_kv_heads : 1));
}

static int bind_window(binder *b, const architecture *arch) {
    if (!arch->window_period) return 0;
    const gguf_value *pattern = bind_key(b, "attention.sliding_window_pattern");
    int item =
        bind_int(b, "attention.sliding_window_pattern", 0, NETWORK_MAX_LAYERS, arch->window_period);
    bool is_windowed =
        pattern && pattern->is_array ? item > 0 : item == 0 || (b->layer + 1) % item != 0;
    return is_windowed ? bind_int(b, "attention.sliding_window", 1, MAX_CONTEXT, BIND_REQUIRED) : 0;
}

static void bind_grouped(binder *b, attention *a, const architecture *arch) {
    a->n_kv_heads = bind_int(b, "attention.head_count_kv", 1, a->n_heads, a->n_heads);
    bind_require(b, a->n_heads % a->n_kv_heads == 0, INFER_ERROR_FORMAT,
                 "%d query heads cannot share %d KV heads", a->n_heads, a->n_kv_heads);
    a->window = bind_window(b, arch);
    bool is_own = a->window > 0 && arch->own_window_shapes;
    int usual_size = min_int(max_int(b->net->width / a->n_heads, 1), NETWORK_MAX_HEAD_SIZE);
    a->key_size = bind_int(b, is_own ? "attention.key_length_swa" : "attention.key_length", 1,
                           NETWORK_MAX_HEAD_SIZE, usual_size);
    a->value_size = bind_int(b, is_own ? "attention.value_length_swa" : "attention.value_length", 1,
                             NETWORK_MAX_HEAD_SIZE, usual_size);
    bind_projections(b, a, arch);
    a->out = bind_linear(b, "attn_output", a->n_heads * a->value_size, b->net->width);
    if (arch->qk_norm) bind_qk_norms(b, a);
    a->sinks = bind_optional(b, "attn_sinks.weight", a->n_heads);
    a->norms_values = arch->unit_scale;
    a->rope = bind_rope(b, arch, a->key_size, is_own);
    a->score_scale = arch->unit_scale ? 1 : 1 / sqrtf((float)a->key_size);
}

// ---- Latent attention

// GLM 5.2 came without the key that says which layers have their own: its first three, then every
// fourth of its 78. As in llama.cpp, its context length tells it from GLM 5.1, where all do.
static void bind_indexer(binder *b, attention *a, int q_rank) {
    bool is_usual =
        b->net->n_ctx_train < 1 << 20 || b->layer < 2 || (b->layer % 4 == 2 && b->layer < 78);
    a->n_selected = bind_int(b, "attention.indexer.top_k", 1, NETWORK_MAX_SELECTED, BIND_REQUIRED);
    bind_require(b, !b->net->n_selected || b->net->n_selected == a->n_selected,
                 INFER_ERROR_UNSUPPORTED,
                 "the layers' indexers choose different numbers of positions");
    b->net->n_selected = a->n_selected;
    if (!bind_int(b, "attention.indexer.types", 0, 1, is_usual)) {
        bind_require(b, b->layer > 0, INFER_ERROR_FORMAT,
                     "attention.indexer.types gives the first layer no indexer");
        b->net->shares_selections = true;
        bind_ignore(b, "indexer.");
        return;
    }
    attention *x = b->failed ? NULL : arena_alloc(b->arena, 1, sizeof *x, b->err);
    b->failed = !x;
    if (!x) return;
    *x = (attention){
        bind_int(b, "attention.indexer.head_count", 1, INDEXER_MAX_HEADS, BIND_REQUIRED),
        1,
        bind_int(b, "attention.indexer.key_length", 2 * a->rope->n_pairs, NETWORK_MAX_HEAD_SIZE,
                 BIND_REQUIRED),
        .rope = a->rope,
        .score_scale = 1,
        .key_format = a->key_format,
        .value_format = a->key_format,
        .cache = a->cache + 1};
    x->q = bind_linear(b, "indexer.attn_q_b", q_rank, x->n_heads * x->key_size);
    x->k = bind_linear(b, "indexer.attn_k", b->net->width, x->key_size);
    x->gate = bind_linear(b, "indexer.proj", b->net->width, x->n_heads);
    x->k_norm = bind_vector(b, "indexer.k_norm.weight", x->key_size);
    x->k_norm_bias = bind_vector(b, "indexer.k_norm.bias", x->key_size);
    a->indexer = x;
}

// Legacy files have one matrix from the latent to each head's keys and values.
static void bind_absorbers(binder *b, attention *a, int n_plain, int n_values) {
    int rank = a->value_size, both = n_plain + n_values;
    if (bind_find(b, "attn_k_b")) {
        a->absorb = bind_experts(b, "attn_k_b", n_plain, rank, a->n_heads);
        a->restore = bind_experts(b, "attn_v_b", rank, n_values, a->n_heads);
        bind_ignore(b, "attn_kv_b.");
        return;
    }
    a->absorb = bind_transposed(b, bind_rows(b, "attn_kv_b", rank, both, a->n_heads,
                                             (row_view){0, n_plain, both}, n_plain));
    a->restore = bind_rows(b, "attn_kv_b", rank, both, a->n_heads,
                           (row_view){n_plain, n_values, both}, n_values);
}

// It is grouped-query attention with one KV head, whose value is the start of its key.
static void bind_latent(binder *b, attention *a, const architecture *arch) {
    bool is_legacy = !bind_key(b, "attention.key_length_mla");
    int width = b->net->width, n_heads = a->n_heads;
    int head = bind_int(b, is_legacy ? "attention.key_length" : "attention.key_length_mla", 2,
                        NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int n_values = bind_int(b, is_legacy ? "attention.value_length" : "attention.value_length_mla",
                            1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int q_rank = bind_int(b, "attention.q_lora_rank", arch->indexed, NETWORK_MAX_WIDTH,
                          arch->indexed ? BIND_REQUIRED : 0);
    // These describe llama.cpp's cache and not ours, so they need only be possible.
    bind_int(b, "attention.head_count_kv", 1, n_heads, 1);
    bind_int(b, "attention.key_length", 1, NETWORK_MAX_HEAD_SIZE, 1);
    bind_require(b, bind_real(b, "attention.temperature_scale", 0) == 0, INFER_ERROR_UNSUPPORTED,
                 "attention whose temperature depends on the position, as in Mistral Large 3, is "
                 "not supported");
    a->rope = bind_rope(b, arch, head, false);
    int n_rotated = 2 * a->rope->n_pairs, n_plain = head - n_rotated;
    a->n_kv_heads = 1;
    a->value_size =
        bind_int(b, "attention.kv_lora_rank", 1, NETWORK_MAX_HEAD_SIZE - n_rotated, BIND_REQUIRED);
    a->key_size = a->value_size + n_rotated;
    a->score_scale = (float)(a->rope->score_factor / sqrt(head));
    bind_require(b, n_plain > 0 && (n_plain | n_values | a->value_size) % GROUP == 0,
                 INFER_ERROR_UNSUPPORTED, "latent heads of %d, %d and %d are not multiples of %d",
                 n_plain, n_values, a->value_size, GROUP);
    if (b->failed) return;
    if (q_rank > 0) {
        a->q_latent = bind_linear(b, "attn_q_a", width, q_rank);
        a->q_latent_norm = bind_vector(b, "attn_q_a_norm.weight", q_rank);
    }
    const char *name = q_rank ? "attn_q_b" : "attn_q";
    int n_in = q_rank ? q_rank : width;
    a->q = bind_rows(b, name, n_in, n_heads * head, 1, (row_view){0, n_plain, head},
                     n_heads * n_plain);
    a->q_rotated = bind_rows(b, name, n_in, n_heads * head, 1, (row_view){n_plain, n_rotated, head},
                             n_heads * n_rotated);
    a->k = bind_linear(b, "attn_kv_a_mqa", width, a->key_size);
    a->k_norm = bind_vector(b, "attn_kv_a_norm.weight", a->value_size);
    bind_absorbers(b, a, n_plain, n_values);
    a->out = bind_linear(b, "attn_output", n_heads * n_values, width);
    if (arch->indexed) bind_indexer(b, a, q_rank);
}

attention bind_attention(binder *b, const architecture *arch) {
    attention a = {bind_int(b, "attention.head_count", 1, NETWORK_MAX_HEADS, BIND_REQUIRED),
                   .key_format = format_find(FORMAT_F16), .value_format = format_find(FORMAT_F16),
                   .cache = b->net->n_blocks - 1};
    if (arch->latent)
        bind_latent(b, &a, arch);
    else
        bind_grouped(b, &a, arch);
    b->net->window = max_int(b->net->window, a.window);
    return a;
}

// ==== src/model/bind_delta_net.c
// bind_delta_net.c: a gated delta net, from any of the layouts that its files have had.

static void bind_delta_inputs(binder *b, delta_net *d) {
    int width = b->net->width, n = d->head_size, n_heads = d->n_value_heads;
    int n_k = d->n_key_heads * n, n_v = n_heads * n, n_all = 2 * n_k + n_v;
    int group = n_heads / d->n_key_heads, run = group * n;
    if (bind_find(b, "ssm_in")) { // each key head has its q, k, v and gate rows
        int stride = 2 * n + 2 * run, n_rows = n_all + n_v;
        d->q = bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){0, n, stride}, n_k);
        d->k = bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){n, n, stride}, n_k);
        d->v = bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){2 * n, run, stride}, n_v);
        d->gate =
            bind_rows(b, "ssm_in", width, n_rows, 1, (row_view){2 * n + run, run, stride}, n_v);
    } else {
        d->q = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){0, n_k, 0}, n_k);
        d->k = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){n_k, n_k, 0}, n_k);
        d->v = bind_rows(b, "attn_qkv", width, n_all, 1, (row_view){2 * n_k, n_v, 0}, n_v);
        d->gate = bind_linear(b, "attn_gate", width, n_v);
    }
    if (bind_find(b, "ssm_ba")) { // each key head has its beta rows, then its alpha rows
        row_view betas = {0, group, 2 * group}, alphas = {group, group, 2 * group};
        d->beta = bind_rows(b, "ssm_ba", width, 2 * n_heads, 1, betas, n_heads);
        d->alpha = bind_rows(b, "ssm_ba", width, 2 * n_heads, 1, alphas, n_heads);
    } else {
        d->beta = bind_linear(b, "ssm_beta", width, n_heads);
        d->alpha = bind_linear(b, "ssm_alpha", width, n_heads);
    }
    for (int i = 0; i < CONV_TAPS; i++)
        d->taps[i] = bind_column(b, "ssm_conv1d", CONV_TAPS, n_all, i);
}

delta_net bind_delta_net(binder *b, const architecture *arch) {
    delta_net d = {.tiled = arch->tiled_value_heads};
    d.n_value_heads = bind_int(b, "ssm.time_step_rank", 1, NETWORK_MAX_HEADS, BIND_REQUIRED);
    d.n_key_heads = bind_int(b, "ssm.group_count", 1, d.n_value_heads, BIND_REQUIRED);
    d.head_size = bind_int(b, "ssm.state_size", 1, NETWORK_MAX_HEAD_SIZE, BIND_REQUIRED);
    int n_values = d.n_value_heads * d.head_size;
    bind_int(b, "ssm.inner_size", n_values, n_values, n_values);
    bind_int(b, "ssm.conv_kernel", CONV_TAPS, CONV_TAPS, CONV_TAPS);
    bind_require(b, d.n_value_heads % d.n_key_heads == 0, INFER_ERROR_FORMAT,
                 "%d value heads cannot share %d key heads", d.n_value_heads, d.n_key_heads);
    bind_require(b, d.head_size % GROUP == 0, INFER_ERROR_UNSUPPORTED,
                 "delta-net heads of %d are not a multiple of %d", d.head_size, GROUP);
    bind_delta_inputs(b, &d);
    d.decay_rate = bind_vector(b, "ssm_a", d.n_value_heads);
    d.alpha_bias = bind_vector(b, "ssm_dt.bias", d.n_value_heads);
    d.out_norm = bind_vector(b, "ssm_norm.weight", d.head_size);
    d.out = bind_linear(b, "ssm_out", n_values, b->net->width);
    return d;
}

// ==== src/model/bind_feed_forward.c
// bind_feed_forward.c: a dense feed-forward, routed experts, or both.

static glu bind_glu(binder *b, const char *suffix, int size, int n_experts) {
    char gate[32], up[32], both[32], down[32];
    snprintf(gate, sizeof gate, "ffn_gate%s", suffix);
    snprintf(up, sizeof up, "ffn_up%s", suffix);
    snprintf(both, sizeof both, "ffn_gate_up%s", suffix);
    snprintf(down, sizeof down, "ffn_down%s", suffix);
    int width = b->net->width;
    glu g;
    if (bind_find(b, both)) {
        g.gate =
            bind_rows(b, both, width, 2 * size, n_experts, (row_view){0, size, 2 * size}, size);
        g.up =
            bind_rows(b, both, width, 2 * size, n_experts, (row_view){size, size, 2 * size}, size);
    } else {
        g.gate = bind_experts(b, gate, width, size, n_experts);
        g.up = bind_experts(b, up, width, size, n_experts);
    }
    g.down = bind_experts(b, down, size, width, n_experts);
    return g;
}

// A width is optional where the next key stands in for it.
static int bind_width(binder *b, const char *key) {
    int size = bind_int(b, key, 0, NETWORK_MAX_WIDTH, 0);
    return size ? size : bind_int(b, "feed_forward_length", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
}

static void bind_router(binder *b, feed_forward *f, const architecture *arch) {
    enum { GATING_SIGMOID = 2, GATING_SOFTMAX_OF_CHOSEN };
    int width = b->net->width;
    f->n_used =
        bind_int(b, "expert_used_count", 1, min_int(f->n_experts, MAX_EXPERTS_USED), BIND_REQUIRED);
    double scale = bind_real(b, "expert_weights_scale", 0);
    f->routed_scale = scale == 0 ? 1 : (float)scale;
    int gating = bind_int(b, "expert_gating_func", 0, GATING_SOFTMAX_OF_CHOSEN, 0);
    f->has_sigmoid = gating ? gating == GATING_SIGMOID : arch->sigmoid_router;
    bind_require(
        b, bind_int(b, "expert_weights_norm", 0, 1, !arch->latent), INFER_ERROR_UNSUPPORTED,
        "experts whose weights are not renormalised, as in DeepSeek V2, are not supported");
    bind_require(b,
                 bind_int(b, "expert_group_count", 0, INT_MAX, 1) <=
                     max_int(bind_int(b, "expert_group_used_count", 0, INT_MAX, 1), 1),
                 INFER_ERROR_UNSUPPORTED,
                 "routing by groups of experts, as in DeepSeek V3, is not supported");
    f->router = bind_linear(b, "ffn_gate_inp", width, f->n_experts);
    f->router_norm = bind_optional(b, "ffn_gate_inp.scale", width);
    f->score_scale = f->router_norm ? 1 / sqrtf((float)width) : 1;
    f->expert_scales = bind_optional(b, "ffn_down_exps.scale", f->n_experts);
    // Some deepseek2 files, such as GLM 4.7 Flash's, name no function. The bias marks a sigmoid.
    if (f->has_sigmoid || (arch->latent && !gating))
        f->choice_bias = bind_optional(b, "exp_probs_b.bias", f->n_experts);
    f->has_sigmoid |= f->choice_bias != NULL;
}

static void bind_shared_expert(binder *b, feed_forward *f) {
    int n_shared = bind_int(b, "expert_shared_count", 0, 64, 0);
    int size = n_shared ? min_int(n_shared * bind_width(b, "expert_feed_forward_length"),
                                  NETWORK_MAX_WIDTH)
                        : bind_width(b, "expert_shared_feed_forward_length");
    f->dense = bind_glu(b, "_shexp", size, 1);
    if (bind_find(b, "ffn_gate_inp_shexp"))
        f->dense_gate = bind_linear(b, "ffn_gate_inp_shexp", b->net->width, 1);
}

feed_forward bind_feed_forward(binder *b, const architecture *arch) {
    int width = b->net->width;
    feed_forward f = {.activation = arch->activation};
    if (b->layer >= bind_int(b, "leading_dense_block_count", 0, NETWORK_MAX_LAYERS, 0))
        f.n_experts = bind_int(b, "expert_count", 0, NETWORK_MAX_EXPERTS, 0);
    if (f.n_experts > 0) {
        bind_router(b, &f, arch);
        f.routed = bind_glu(b, "_exps", bind_width(b, "expert_feed_forward_length"), f.n_experts);
        f.routed_norm = bind_optional(b, "pre_ffw_norm_2.weight", width);
    }
    if (f.n_experts == 0 || f.routed_norm)
        f.dense = bind_glu(b, "", bind_width(b, "feed_forward_length"), 1);
    else if (bind_find(b, "ffn_down_shexp"))
        bind_shared_expert(b, &f);
    if (f.routed_norm) {
        f.dense_out_norm = bind_vector(b, "post_ffw_norm_1.weight", width);
        f.routed_out_norm = bind_vector(b, "post_ffw_norm_2.weight", width);
    }
    return f;
}

// ==== src/model/binder.c
// binder.c: see binder.h.

enum { BINDER_NAME = 96 };

void bind_require(binder *b, bool condition, infer_status code, const char *pattern, ...) {
    if (condition || b->failed) return;
    char message[sizeof b->err->message];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(message, sizeof message, pattern, arguments);
    va_end(arguments);
    error_set(b->err, code, "%s", message);
    b->failed = true;
}

// ---- Keys

const gguf_value *bind_key(const binder *b, const char *key) {
    char name[BINDER_NAME];
    snprintf(name, sizeof name, "%s.%s", b->architecture, key);
    return gguf_find(b->gguf, name);
}

static double bind_number(binder *b, const char *key, gguf_kind kind, double min, double max,
                          double fallback) {
    const gguf_value *v = bind_key(b, key);
    bind_require(b, v || fallback != BIND_REQUIRED, INFER_ERROR_FORMAT, "key %s.%s is missing",
                 b->architecture, key);
    if (!v || b->failed) return b->failed ? min : fallback;
    uint64_t index = v->is_array ? (uint64_t)b->layer : 0;
    bind_require(b, gguf_is(v, kind) && index < v->count, INFER_ERROR_FORMAT, "%.*s must be %s%s",
                 TEXT_ARGS(v->name), kind == GGUF_INTEGER ? "an integer" : "a number",
                 b->layer < 0 ? "" : ", or one for each layer");
    double value = b->failed ? min : gguf_number_at(v, index);
    bind_require(b, value >= min && value <= max, INFER_ERROR_FORMAT,
                 "%.*s is %.10g; it must be from %.10g to %.10g", TEXT_ARGS(v->name), value, min,
                 max);
    return b->failed ? min : value;
}

int bind_int(binder *b, const char *key, int min, int max, int fallback) {
    return (int)bind_number(b, key, GGUF_INTEGER, min, max, fallback);
}

double bind_real(binder *b, const char *key, double fallback) {
    return bind_number(b, key, GGUF_NUMBER, 0, 1e30, fallback);
}

const char *bind_string(binder *b, const char *key, const char *fallback) {
    char name[BINDER_NAME];
    snprintf(name, sizeof name, "%s.%s", b->architecture, key);
    b->failed = b->failed || !gguf_get_string(b->gguf, name, &fallback, b->err);
    return fallback;
}

// ---- Tensors

static const gguf_tensor *bind_lookup(const binder *b, const char *name, const char *suffix,
                                      const uint64_t *dims, char *full_name) {
    if (b->layer < 0)
        snprintf(full_name, BINDER_NAME, "%s%s", name, suffix);
    else
        snprintf(full_name, BINDER_NAME, "blk.%d.%s%s", b->layer, name, suffix);
    const gguf *g = b->gguf;
    return g->invent ? g->invent(g->user, full_name, dims) : gguf_find_tensor(g, full_name);
}

const gguf_tensor *bind_find(const binder *b, const char *name) {
    char full_name[BINDER_NAME];
    return bind_lookup(b, name, ".weight", NULL, full_name);
}

static const gguf_tensor *bind_tensor(binder *b, const char *name, const char *suffix, int n0,
                                      int n1, int n2) {
    char full_name[BINDER_NAME];
    const uint64_t dims[GGUF_MAX_DIMS] = {(uint64_t)n0, (uint64_t)n1, (uint64_t)n2, 1};
    const gguf_tensor *t = bind_lookup(b, name, suffix, dims, full_name);
    bind_require(b, t, INFER_ERROR_FORMAT, "tensor %s is missing", full_name);
    if (!t) return NULL;
    const uint64_t folded[GGUF_MAX_DIMS] = {dims[0], dims[1] * dims[2], 1, 1}; // as some keep heads
    bind_require(
        b, memcmp(t->dims, dims, sizeof dims) == 0 || memcmp(t->dims, folded, sizeof dims) == 0,
        INFER_ERROR_FORMAT,
        "tensor %s is [%d, %d, %d, %d], but the metadata makes it [%d, %d, %d, 1]", full_name,
        (int)t->dims[0], (int)t->dims[1], (int)t->dims[2], (int)t->dims[3], n0, n1, n2);
    b->tensor_used[t - b->gguf->tensors] = true;
    return b->failed ? NULL : t;
}

static const weight *bind_weight(binder *b, weight w) {
    if (!w.tensor) return NULL;
    bind_require(b, w.role != WEIGHT_VECTOR || w.tensor->format->code_bits == 0,
                 INFER_ERROR_UNSUPPORTED, "tensor %.*s is %s, but must hold floats",
                 TEXT_ARGS(w.tensor->name), w.tensor->format->name);
    if (b->failed) return NULL;
    w.format = w.tensor->format;
    w.id = b->net->n_weights++;
    w.block = b->net->n_blocks - 1;
    return memcpy(&b->net->weights[w.id], &w, sizeof w);
}

static const weight *bind_elements(binder *b, const gguf_tensor *t, row_view rows, int size,
                                   int n_experts) {
    return bind_weight(b, (weight){.role = WEIGHT_VECTOR,
                                   .tensor = t,
                                   .rows = rows,
                                   .n_in = 1,
                                   .n_out = size,
                                   .n_experts = n_experts});
}

const weight *bind_vector(binder *b, const char *name, int size) {
    return bind_elements(b, bind_tensor(b, name, "", size, 1, 1), (row_view){0, size, size}, size,
                         1);
}

const weight *bind_optional(binder *b, const char *name, int size) {
    char full_name[BINDER_NAME];
    return bind_lookup(b, name, "", NULL, full_name) ? bind_vector(b, name, size) : NULL;
}

void bind_ignore(binder *b, const char *prefix) {
    char start[BINDER_NAME];
    size_t size = (size_t)snprintf(start, sizeof start, "blk.%d.%s", b->layer, prefix);
    for (int i = 0; i < b->gguf->n_tensors; i++) {
        text name = b->gguf->tensors[i].name;
        b->tensor_used[i] |= name.size > size && memcmp(name.data, start, size) == 0;
    }
}

linear bind_transposed(binder *b, linear l) {
    if (!l.matrix) return l;
    weight *w = &b->net->weights[l.matrix->id], stored = *w;
    bind_require(b, !w->bias, INFER_ERROR_UNSUPPORTED, "tensor %.*s may not have a bias",
                 TEXT_ARGS(w->tensor->name));
    w->n_in = stored.n_out;
    w->n_out = stored.n_in;
    w->format = format_find(FORMAT_F16);
    w->is_transposed = true;
    return l;
}

const weight *bind_column(binder *b, const char *name, int n_in, int n_rows, int column) {
    const gguf_tensor *t = bind_tensor(b, name, ".weight", n_in, n_rows, 1);
    return bind_elements(b, t, (row_view){column, 1, n_in}, n_rows, 1);
}

linear bind_rows(binder *b, const char *name, int n_in, int n_rows, int n_experts, row_view rows,
                 int n_out) {
    weight matrix = {.role = WEIGHT_MATRIX,
                     .tensor = bind_tensor(b, name, ".weight", n_in, n_rows, n_experts),
                     .rows = rows,
                     .n_in = n_in,
                     .n_out = n_out,
                     .n_experts = n_experts};
    char full_name[BINDER_NAME];
    if (bind_lookup(b, name, ".bias", NULL, full_name))
        matrix.bias = bind_elements(b, bind_tensor(b, name, ".bias", n_rows, n_experts, 1), rows,
                                    n_out, n_experts);
    return (linear){bind_weight(b, matrix)};
}

linear bind_experts(binder *b, const char *name, int n_in, int n_out, int n_experts) {
    return bind_rows(b, name, n_in, n_out, n_experts, (row_view){0, n_out, n_out}, n_out);
}

linear bind_linear(binder *b, const char *name, int n_in, int n_out) {
    return bind_experts(b, name, n_in, n_out, 1);
}

const float *bind_values(binder *b, const char *name, int size) {
    const gguf_tensor *t = bind_tensor(b, name, ".weight", size, 1, 1);
    if (!t) return NULL;
    uint8_t *bytes = arena_alloc(b->arena, (size_t)t->size, 1, b->err);
    float *values = arena_alloc(b->arena, (size_t)size, sizeof *values, b->err);
    b->failed = !bytes || !values || !gguf_fetch(b->gguf, t, b->err) ||
                !file_read(t->file, bytes, t->offset, (size_t)t->size, b->err);
    if (b->failed) return NULL;
    format_to_floats(t->format, bytes, values, size);
    return values;
}

// ==== src/model/format.c
// format.c: the scalar definition of each weight format. The layouts are ggml's.


// ==== src/base/number.h
// number.h: scalar arithmetic that gives the same bits on every machine, and in the SIMD kernels.
#ifndef INFER_NUMBER_H
#define INFER_NUMBER_H


INFER_INLINE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INFER_INLINE uint32_t float_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

// a * b + c, rounded once. libm's fmaf is a call, and a very slow one on CPUs without FMA. The
// product is exact as a double, so the two roundings go wrong only from a tie between floats.
INFER_INLINE float fused(float a, float b, float c) {
#ifndef FP_FAST_FMAF
    double sum = (double)a * b + c;
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if ((bits & 0x1fffffff) != 0x10000000) return (float)sum;
#endif
    return fmaf(a, b, c);
}

INFER_INLINE float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude < 0x400)
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24F));
    uint32_t exponent_bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (exponent_bias << 23)));
}

#define HALF_MAX 65504.0F

// Adding this to a float below 2^22 rounds it to an integer, which is left in the low bits.
#define ROUNDER 0x1.8p23F

// Rounds to nearest even, and saturates. A NaN stays one, so that damaged weights are noticed.
INFER_INLINE uint16_t half_from_float(float value) {
    uint32_t sign = float_to_bits(value) >> 16 & 0x8000;
    if (isnan(value)) return 0x7e00;
    float magnitude = fabsf(value) < HALF_MAX ? fabsf(value) : HALF_MAX;
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (float_to_bits(magnitude * 0x1p24F + ROUNDER) & 0x7ff));
    uint32_t bits = float_to_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

// e^x = 2^n e^r with |r| <= ln(2)/2, where seven terms of the Taylor series reach 2e-7.
// ln(2) comes in two parts so that r is exact. x is clamped to where 2^n is a normal float.
#define EXP_MIN (-87.0F)
#define EXP_MAX 88.0F
#define EXP_LOG2_E 1.44269504F
#define EXP_LN2_HIGH 0x1.62e4p-1F
#define EXP_LN2_LOW 0x1.7f7d1cp-20F
#define EXP_SERIES 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F

INFER_INLINE float exponential(float x) {
    static const float series[] = {EXP_SERIES};
    x = EXP_MIN > x ? EXP_MIN : x;
    x = EXP_MAX < x ? EXP_MAX : x;
    float rounded = fused(x, EXP_LOG2_E, ROUNDER), n = rounded - ROUNDER;
    float r = fused(n, -EXP_LN2_LOW, fused(n, -EXP_LN2_HIGH, x)), sum = series[0];
    for (int i = 1; i < COUNT_OF(series); i++) sum = fused(sum, r, series[i]);
    return sum * float_from_bits((float_to_bits(rounded) + 127) << 23);
}

// x times the logistic function of `gate`; with x = gate it is SiLU.
INFER_INLINE float times_sigmoid(float x, float gate) { return x / (1 + exponential(-gate)); }

#endif

// ==== src/model/codebook_table.h
// Generated by tools/make_codebooks.py. Do not edit. These constants of ggml's formats come from
// the gguf package, copyright the ggml authors, under the MIT licence.
// clang-format off
static _Alignas(CACHE_LINE) const uint16_t codebook_iq1_s_entries[] = {
    0x0000,0x0002,0x0101,0x0200,0x0202,0x0005,0x0105,0x0008,0x000a,0x0208,0x020a,0x0501,0x0405,
    0x0504,0x0506,0x0509,0x0800,0x0802,0x0a00,0x0a02,0x0905,0x0808,0x080a,0x0a08,0x0a0a,0x0110,
    0x0111,0x0015,0x0114,0x0116,0x0215,0x0216,0x0119,0x0411,0x0512,0x0611,0x0416,0x0515,0x0616,
    0x0419,0x0518,0x051a,0x0618,0x0911,0x0815,0x0914,0x0916,0x0919,0x0020,0x0022,0x0220,0x0222,
    0x0125,0x0028,0x002a,0x0228,0x022a,0x0521,0x0425,0x0625,0x0528,0x0629,0x0820,0x0822,0x0a20,
    0x0a22,0x0825,0x0925,0x0a25,0x0828,0x082a,0x0a28,0x0a2a,0x1005,0x1104,0x1106,0x1109,0x1401,
    0x1601,0x1505,0x1606,0x1508,0x1509,0x1805,0x1a05,0x1909,0x1011,0x1110,0x1111,0x1112,0x1115,
    0x1214,0x1216,0x1219,0x1410,0x1511,0x1612,0x1414,0x1415,0x1514,0x1515,0x1516,0x1615,0x1418,
    0x141a,0x1519,0x1618,0x161a,0x1811,0x1815,0x1915,0x1a14,0x1a16,0x1819,0x1918,0x1919,0x191a,
    0x1a19,0x1124,0x1225,0x1421,0x1520,0x1424,0x1426,0x1525,0x1624,0x1428,0x1429,0x152a,0x1629,
    0x1921,0x1825,0x1924,0x1a25,0x2000,0x2002,0x2200,0x2202,0x2105,0x2008,0x200a,0x2208,0x220a,
    0x2501,0x2405,0x2506,0x2509,0x2800,0x2802,0x2a00,0x2a02,0x2905,0x2808,0x280a,0x2a08,0x2a0a,
    0x2111,0x2015,0x2114,0x2215,0x2118,0x2119,0x2411,0x2414,0x2415,0x2515,0x2419,0x2518,0x2619,
    0x2815,0x2914,0x2916,0x2a15,0x2919,0x2020,0x2022,0x2220,0x2222,0x2125,0x2028,0x202a,0x2228,
    0x222a,0x2521,0x2425,0x2625,0x2429,0x2529,0x2820,0x2822,0x2921,0x2a20,0x2a22,0x2925,0x2828,
    0x282a,0x2a28,0x2a2a,0x0044,0x0045,0x0144,0x0245,0x0148,0x0149,0x0441,0x0540,0x0444,0x0545,
    0x0644,0x0449,0x0548,0x0549,0x0649,0x0845,0x0944,0x0946,0x0849,0x0949,0x0051,0x0150,0x0152,
    0x0251,0x0054,0x0056,0x0155,0x0254,0x0059,0x0158,0x0259,0x0551,0x0652,0x0454,0x0455,0x0456,
    0x0554,0x0555,0x0556,0x0655,0x0458,0x0559,0x0950,0x0856,0x0955,0x0859,0x0958,0x0065,0x0164,
    0x0166,0x0169,0x0460,0x0562,0x0661,0x0466,0x0565,0x0664,0x0666,0x0568,0x056a,0x0961,0x0865,
    0x0964,0x0966,0x0969,0x1041,0x1142,0x1241,0x1144,0x1145,0x1244,0x1245,0x1049,0x114a,0x1441,
    0x1541,0x1542,0x1640,0x1642,0x1445,0x1544,0x1545,0x1546,0x1645,0x144a,0x1549,0x1648,0x1940,
    0x1a41,0x1844,0x1944,0x1945,0x1a44,0x1a45,0x1a46,0x1849,0x1948,0x1949,0x1a49,0x1052,0x1151,
    0x1252,0x1055,0x1154,0x1155,0x1156,0x1255,0x1058,0x105a,0x1159,0x1258,0x125a,0x1451,0x1550,
    0x1551,0x1552,0x1455,0x1456,0x1554,0x1555,0x1556,0x1655,0x1656,0x1459,0x1558,0x1559,0x155a,
    0x1659,0x1850,0x1852,0x1950,0x1951,0x1a50,0x1a52,0x1854,0x1855,0x1954,0x1955,0x1956,0x1a55,
    0x1a56,0x1858,0x185a,0x1959,0x1061,0x1160,0x1161,0x1162,0x1165,0x1166,0x1264,0x1266,0x1069,
    0x116a,0x1460,0x1462,0x1560,0x1561,0x1660,0x1662,0x1465,0x1565,0x1566,0x1664,0x1665,0x1469,
    0x1568,0x1569,0x1668,0x1669,0x166a,0x1962,0x1a62,0x1866,0x1965,0x1968,0x1a69,0x2045,0x2146,
    0x2149,0x2441,0x2540,0x2542,0x2641,0x2444,0x2545,0x2644,0x2646,0x2448,0x2449,0x2548,0x254a,
    0x2649,0x2941,0x2845,0x2944,0x2949,0x2054,0x2056,0x2155,0x2256,0x2059,0x2159,0x2452,0x2550,
    0x2551,0x2650,0x2455,0x2554,0x2555,0x2556,0x2655,0x2656,0x2458,0x2559,0x265a,0x2a51,0x2855,
    0x2856,0x2955,0x2a54,0x2859,0x295a,0x2a59,0x2261,0x2166,0x2168,0x216a,0x2560,0x2562,0x2661,
    0x2464,0x2466,0x2565,0x2664,0x2469,0x256a,0x2669,0x2961,0x2865,0x2966,0x2a66,0x0080,0x0082,
    0x0280,0x0282,0x0185,0x0088,0x008a,0x0189,0x0288,0x028a,0x0581,0x0485,0x0685,0x0489,0x0589,
    0x0880,0x0882,0x0a80,0x0a82,0x0985,0x0888,0x088a,0x0989,0x0a88,0x0a8a,0x0191,0x0095,0x0194,
    0x0295,0x0199,0x0492,0x0590,0x0691,0x0595,0x0694,0x0696,0x0499,0x0598,0x0599,0x059a,0x0991,
    0x0894,0x0996,0x0a95,0x0999,0x00a1,0x02a0,0x02a2,0x00a5,0x01a5,0x00a8,0x00aa,0x02a8,0x02aa,
    0x05a1,0x04a5,0x05a6,0x06a5,0x05a9,0x08a1,0x0aa0,0x0aa2,0x08a5,0x09a5,0x08a8,0x08aa,0x0aa8,
    0x0aaa,0x1181,0x1184,0x1186,0x1285,0x1189,0x1580,0x1581,0x1582,0x1681,0x1486,0x1585,0x1684,
    0x1686,0x158a,0x1981,0x1885,0x1984,0x1a85,0x1889,0x1989,0x1291,0x1195,0x1099,0x1299,0x1490,
    0x1591,0x1690,0x1495,0x1594,0x1595,0x1695,0x149a,0x1599,0x1698,0x1a91,0x1894,0x1994,0x1995,
    0x1a94,0x1a96,0x1899,0x1998,0x199a,0x1a99,0x11a1,0x10a4,0x10a6,0x12a5,0x11a9,0x14a1,0x16a1,
    0x15a5,0x14a8,0x14a9,0x16a9,0x19a0,0x19a2,0x18a4,0x1aa6,0x2080,0x2082,0x2280,0x2282,0x2185,
    0x2088,0x208a,0x2288,0x228a,0x2581,0x2485,0x2584,0x2589,0x2880,0x2882,0x2a80,0x2a82,0x2888,
    0x288a,0x2a88,0x2a8a,0x2291,0x2095,0x2194,0x2295,0x2199,0x2592,0x2691,0x2496,0x2595,0x2499,
    0x2598,0x259a,0x2699,0x2991,0x2894,0x2996,0x2a95,0x2998,0x2999,0x20a0,0x20a2,0x22a0,0x22a2,
    0x20a8,0x20aa,0x22a8,0x22aa,0x25a1,0x24a5,0x25a6,0x26a5,0x25a9,0x28a0,0x28a2,0x2aa0,0x2aa2,
    0x29a5,0x28a8,0x28aa,0x2aa8,0x2aaa,0x4101,0x4005,0x4106,0x4109,0x4601,0x4406,0x4505,0x4604,
    0x4606,0x4409,0x4508,0x450a,0x4904,0x4a05,0x4809,0x490a,0x4010,0x4011,0x4110,0x4112,0x4211,
    0x4016,0x4115,0x4116,0x4214,0x4216,0x4019,0x411a,0x4219,0x4511,0x4610,0x4612,0x4415,0x4514,
    0x4515,0x4516,0x4615,0x4616,0x4519,0x4618,0x461a,0x4811,0x4910,0x4912,0x4814,0x4816,0x4915,
    0x4818,0x4819,0x481a,0x4121,0x4025,0x4124,0x4126,0x4129,0x4421,0x4426,0x4525,0x4626,0x4528,
    0x4629,0x4a21,0x4924,0x4929,0x5001,0x5105,0x5205,0x5209,0x5501,0x5600,0x5602,0x5405,0x5504,
    0x5505,0x5506,0x5409,0x540a,0x5509,0x5608,0x560a,0x5801,0x5902,0x5a01,0x5804,0x5806,0x5905,
    0x5808,0x5809,0x5a09,0x5011,0x5012,0x5111,0x5212,0x5015,0x5114,0x5115,0x5116,0x5215,0x5018,
    0x5119,0x521a,0x5411,0x5510,0x5511,0x5512,0x5611,0x5414,0x5415,0x5514,0x5515,0x5516,0x5614,
    0x5615,0x5419,0x5518,0x5519,0x551a,0x5619,0x5812,0x5910,0x5911,0x5a10,0x5815,0x5914,0x5915,
    0x5916,0x5a15,0x5a16,0x5919,0x5a18,0x5a1a,0x5021,0x5121,0x5221,0x5124,0x5125,0x5224,0x5226,
    0x5029,0x5128,0x5229,0x5420,0x5422,0x5521,0x5620,0x5424,0x5425,0x5426,0x5525,0x5526,0x5625,
    0x542a,0x5529,0x5628,0x5821,0x5921,0x5a22,0x5924,0x5925,0x5829,0x5928,0x592a,0x6101,0x6005,
    0x6105,0x6206,0x6109,0x6402,0x6601,0x6404,0x6505,0x6604,0x6409,0x6508,0x650a,0x6609,0x6901,
    0x6805,0x6904,0x6906,0x6a05,0x6909,0x6011,0x6111,0x6112,0x6212,0x6014,0x6114,0x6115,0x6214,
    0x6019,0x6118,0x611a,0x6410,0x6511,0x6612,0x6415,0x6416,0x6514,0x6515,0x6516,0x6615,0x6418,
    0x641a,0x6519,0x651a,0x661a,0x6912,0x6a11,0x6816,0x6915,0x6916,0x6a14,0x6819,0x6918,0x691a,
    0x6a19,0x6126,0x6520,0x6522,0x6621,0x6525,0x6624,0x6626,0x6528,0x6629,0x6924,0x6929,0x4041,
    0x4140,0x4141,0x4142,0x4241,0x4046,0x4145,0x4246,0x4049,0x4148,0x4249,0x4440,0x4541,0x4640,
    0x4445,0x4544,0x4545,0x4546,0x4645,0x4549,0x4648,0x4942,0x4a41,0x4945,0x4a44,0x4848,0x4849,
    0x494a,0x4a49,0x4151,0x4250,0x4251,0x4252,0x4055,0x4154,0x4155,0x4156,0x4254,0x4255,0x4058,
    0x4159,0x415a,0x4258,0x425a,0x4451,0x4550,0x4551,0x4552,0x4651,0x4454,0x4455,0x4456,0x4554,
    0x4555,0x4556,0x4654,0x4655,0x4656,0x4459,0x4558,0x4559,0x455a,0x4659,0x4852,0x4951,0x4855,
    0x4954,0x4955,0x4956,0x4a55,0x4858,0x4959,0x4a5a,0x4061,0x4162,0x4066,0x4165,0x4266,0x4069,
    0x4168,0x4462,0x4561,0x4662,0x4465,0x4564,0x4565,0x4566,0x4665,0x446a,0x4569,0x4961,0x4864,
    0x4866,0x4965,0x4a65,0x4a66,0x4968,0x5140,0x5141,0x5045,0x5144,0x5145,0x5146,0x5244,0x5245,
    0x5049,0x5149,0x5248,0x524a,0x5441,0x5540,0x5541,0x5542,0x5641,0x5642,0x5444,0x5445,0x5544,
    0x5545,0x5546,0x5644,0x5645,0x5646,0x5449,0x544a,0x5548,0x5549,0x554a,0x5649,0x5840,0x5a40,
    0x5a42,0x5845,0x5944,0x5945,0x5946,0x5a45,0x5849,0x5948,0x5949,0x5a4a,0x5051,0x5052,0x5150,
    0x5151,0x5152,0x5251,0x5054,0x5055,0x5056,0x5154,0x5155,0x5156,0x5255,0x5256,0x5059,0x5158,
    0x5159,0x515a,0x5259,0x5450,0x5451,0x5452,0x5550,0x5551,0x5552,0x5650,0x5651,0x5454,0x5455,
    0x5456,0x5554,0x5555,0x5556,0x5654,0x5655,0x5656,0x5458,0x5459,0x5558,0x5559,0x555a,0x5658,
    0x5659,0x565a,0x5851,0x5950,0x5951,0x5a51,0x5a52,0x5854,0x5855,0x5954,0x5955,0x5956,0x5a54,
    0x5a55,0x5859,0x5958,0x5959,0x595a,0x5a59,0x5060,0x5061,0x5062,0x5160,0x5162,0x5260,0x5261,
    0x5065,0x5164,0x5165,0x5264,0x5265,0x5068,0x5069,0x506a,0x5168,0x5169,0x516a,0x5268,0x5269,
    0x5461,0x5561,0x5562,0x5660,0x5661,0x5662,0x5464,0x5465,0x5466,0x5564,0x5565,0x5566,0x5664,
    0x5665,0x5666,0x5469,0x5568,0x5569,0x5669,0x5862,0x5961,0x5962,0x5a60,0x5a61,0x5a62,0x5865,
    0x5965,0x5a66,0x586a,0x5969,0x596a,0x5a68,0x5a69,0x6140,0x6141,0x6142,0x6241,0x6044,0x6145,
    0x6244,0x6049,0x624a,0x6541,0x6640,0x6642,0x6445,0x6544,0x6545,0x6546,0x6644,0x6645,0x6448,
    0x644a,0x6548,0x6549,0x6842,0x6a41,0x6844,0x6846,0x6945,0x6a44,0x6849,0x6a49,0x6051,0x6052,
    0x6151,0x6252,0x6055,0x6154,0x6155,0x6156,0x6255,0x6159,0x6451,0x6550,0x6551,0x6552,0x6651,
    0x6454,0x6455,0x6456,0x6554,0x6555,0x6556,0x6654,0x6655,0x6656,0x6459,0x6558,0x6559,0x655a,
    0x6659,0x6851,0x6951,0x6a51,0x6855,0x6954,0x6955,0x6956,0x6a54,0x6a55,0x6959,0x6160,0x6260,
    0x6165,0x6266,0x6068,0x6169,0x616a,0x6269,0x6561,0x6660,0x6661,0x6465,0x6565,0x6566,0x6664,
    0x6665,0x646a,0x6569,0x6668,0x666a,0x6861,0x6a62,0x6866,0x6965,0x6966,0x6a64,0x6a66,0x6869,
    0x4181,0x4184,0x4186,0x4285,0x4189,0x4580,0x4484,0x4585,0x4586,0x4684,0x4686,0x4489,0x4588,
    0x458a,0x4689,0x4881,0x4986,0x4989,0x4091,0x4190,0x4192,0x4291,0x4096,0x4195,0x4099,0x409a,
    0x419a,0x4299,0x4591,0x4691,0x4495,0x4595,0x4596,0x4695,0x4599,0x459a,0x469a,0x4990,0x4a92,
    0x4896,0x4995,0x4899,0x499a,0x4a99,0x40a5,0x41a6,0x42a5,0x44a0,0x44a1,0x45a2,0x45a5,0x45a6,
    0x46a4,0x44a8,0x49a1,0x48a5,0x49a6,0x49a9,0x5085,0x5086,0x5185,0x5186,0x5286,0x5089,0x518a,
    0x5289,0x5480,0x5482,0x5581,0x5680,0x5682,0x5485,0x5584,0x5585,0x5586,0x5685,0x5686,0x5488,
    0x548a,0x5589,0x5980,0x5981,0x5a81,0x5884,0x5886,0x5984,0x5985,0x5986,0x5a84,0x5a86,0x5889,
    0x5988,0x5a89,0x5191,0x5290,0x5292,0x5095,0x5195,0x5196,0x5295,0x5590,0x5591,0x5592,0x5691,
    0x5494,0x5495,0x5594,0x5595,0x5596,0x5695,0x5499,0x5598,0x5599,0x559a,0x5699,0x5992,0x5a91,
    0x5a92,0x5895,0x5995,0x5996,0x5a95,0x5a96,0x589a,0x5999,0x599a,0x5a98,0x50a2,0x52a1,0x51a5,
    0x50a8,0x51aa,0x52a8,0x52a9,0x54a0,0x55a1,0x56a0,0x56a2,0x54a5,0x55a4,0x55a5,0x55a6,0x56a4,
    0x56a6,0x54a8,0x55a9,0x56a8,0x58a0,0x58a2,0x59a1,0x5aa2,0x59a4,0x59a6,0x5aa4,0x5aa5,0x58a8,
    0x59a8,0x59aa,0x5aaa,0x6186,0x6285,0x6189,0x6481,0x6486,0x6585,0x6686,0x6489,0x6689,0x6981,
    0x6885,0x6a84,0x698a,0x6091,0x6190,0x6094,0x6195,0x6099,0x6198,0x619a,0x6299,0x6490,0x6491,
    0x6591,0x6592,0x6690,0x6495,0x6594,0x6595,0x6596,0x6695,0x6498,0x6599,0x669a,0x6892,0x6990,
    0x6a92,0x6995,0x6899,0x6998,0x6999,0x6a99,0x60a5,0x61a6,0x62a4,0x64a1,0x65a0,0x66a1,0x64a4,
    0x65a5,0x66a4,0x66a6,0x65a8,0x65a9,0x66a9,0x69a2,0x69a4,0x6aa4,0x6aa6,0x69aa,0x8000,0x8002,
    0x8200,0x8202,0x8008,0x800a,0x8208,0x820a,0x8501,0x8404,0x8405,0x8504,0x8506,0x8605,0x8509,
    0x8800,0x8802,0x8a00,0x8a02,0x8905,0x8808,0x880a,0x8a08,0x8a0a,0x8111,0x8015,0x8114,0x8116,
    0x8215,0x8119,0x8411,0x8510,0x8611,0x8414,0x8416,0x8515,0x8516,0x8614,0x8615,0x8518,0x851a,
    0x8619,0x8911,0x8a11,0x8914,0x8916,0x8a15,0x8919,0x8020,0x8022,0x8220,0x8222,0x8125,0x8028,
    0x802a,0x8228,0x822a,0x8425,0x8524,0x8625,0x8529,0x8820,0x8822,0x8a20,0x8a22,0x8925,0x8828,
    0x882a,0x8a28,0x8a2a,0x9104,0x9205,0x9401,0x9500,0x9405,0x9505,0x9606,0x9409,0x9508,0x9609,
    0x9904,0x9a05,0x9011,0x9211,0x9016,0x9115,0x9216,0x911a,0x9219,0x9410,0x9411,0x9511,0x9610,
    0x9415,0x9514,0x9515,0x9516,0x9615,0x9616,0x9519,0x951a,0x9618,0x961a,0x9811,0x9910,0x9912,
    0x9a11,0x9814,0x9816,0x9915,0x9a14,0x991a,0x9025,0x9126,0x9225,0x9129,0x9421,0x9520,0x9621,
    0x9622,0x9424,0x9525,0x9625,0x9626,0x9429,0x952a,0x962a,0x9921,0x9825,0x9a26,0x9928,0xa000,
    0xa002,0xa200,0xa202,0xa105,0xa008,0xa00a,0xa208,0xa20a,0xa401,0xa501,0xa405,0xa504,0xa605,
    0xa509,0xa609,0xa800,0xa802,0xaa00,0xaa02,0xa905,0xa808,0xa80a,0xaa08,0xaa0a,0xa111,0xa112,
    0xa015,0xa114,0xa116,0xa119,0xa411,0xa510,0xa512,0xa611,0xa414,0xa416,0xa515,0xa616,0xa419,
    0xa518,0xa911,0xa916,0xaa15,0xa919,0xa020,0xa022,0xa220,0xa222,0xa125,0xa028,0xa02a,0xa228,
    0xa22a,0xa521,0xa425,0xa524,0xa526,0xa820,0xa822,0xaa20,0xaa22,0xa925,0xa828,0xa82a,0xaa28,
    0xaa2a,0x8141,0x8045,0x8146,0x8244,0x8245,0x8149,0x8441,0x8542,0x8641,0x8545,0x8644,0x8646,
    0x8649,0x864a,0x8941,0x8845,0x8944,0x8946,0x8a45,0x8949,0x8051,0x8150,0x8152,0x8251,0x8054,
    0x8155,0x8254,0x8256,0x8059,0x8158,0x815a,0x8259,0x8450,0x8551,0x8454,0x8455,0x8554,0x8555,
    0x8556,0x8655,0x845a,0x8559,0x8950,0x8952,0x8856,0x8955,0x8a54,0x8859,0x8958,0x895a,0x8a59,
    0x8161,0x8065,0x8164,0x8265,0x8169,0x8560,0x8562,0x8661,0x8464,0x8466,0x8565,0x8664,0x856a,
    0x8669,0x8961,0x8964,0x8966,0x8a69,0x9041,0x9140,0x9142,0x9044,0x9145,0x9244,0x914a,0x9440,
    0x9642,0x9445,0x9544,0x9545,0x9546,0x9644,0x9645,0x9448,0x9449,0x944a,0x9549,0x9940,0x9942,
    0x9846,0x9944,0x9945,0x9a44,0x9849,0x9a49,0x9050,0x9151,0x9250,0x9252,0x9054,0x9055,0x9154,
    0x9155,0x9156,0x9255,0x9059,0x9159,0x9259,0x925a,0x9451,0x9550,0x9551,0x9552,0x9651,0x9454,
    0x9455,0x9456,0x9554,0x9555,0x9556,0x9654,0x9655,0x9656,0x9459,0x9558,0x9559,0x955a,0x9659,
    0x9851,0x9951,0x9a50,0x9855,0x9856,0x9954,0x9955,0x9956,0x9a55,0x9a56,0x9858,0x985a,0x9959,
    0x9a58,0x9a5a,0x9061,0x9160,0x9064,0x9165,0x9265,0x9068,0x916a,0x9269,0x9561,0x9660,0x9661,
    0x9465,0x9466,0x9565,0x9566,0x9665,0x9569,0x9668,0x9862,0x9960,0x9a61,0x9a62,0x9866,0x9964,
    0x9965,0x9968,0x996a,0x9a69,0xa141,0xa146,0xa245,0xa149,0xa441,0xa542,0xa444,0xa446,0xa545,
    0xa546,0xa646,0xa548,0xa549,0xa941,0xa845,0xa946,0xaa45,0xa949,0xa150,0xa152,0xa251,0xa054,
    0xa056,0xa155,0xa254,0xa256,0xa058,0xa059,0xa158,0xa15a,0xa450,0xa452,0xa551,0xa650,0xa652,
    0xa455,0xa554,0xa555,0xa556,0xa655,0xa45a,0xa559,0xa55a,0xa65a,0xa851,0xa950,0xa854,0xa856,
    0xa955,0xaa56,0xa859,0xa95a,0xa161,0xa165,0xa169,0xa560,0xa562,0xa661,0xa464,0xa565,0xa664,
    0xa469,0xa961,0xa865,0xa964,0xa965,0xa966,0x8080,0x8082,0x8280,0x8282,0x8185,0x8088,0x808a,
    0x8288,0x828a,0x8581,0x8485,0x8584,0x8586,0x8685,0x8880,0x8882,0x8a80,0x8a82,0x8985,0x8888,
    0x888a,0x8a88,0x8a8a,0x8191,0x8291,0x8095,0x8194,0x8196,0x8295,0x8296,0x8592,0x8691,0x8495,
    0x8595,0x8694,0x8696,0x8499,0x8598,0x8991,0x8894,0x8896,0x8996,0x8a95,0x80a2,0x82a0,0x82a2,
    0x80a4,0x82a5,0x80aa,0x82a8,0x82aa,0x85a1,0x84a5,0x85a6,0x86a5,0x85a9,0x88a0,0x88a2,0x8aa0,
    0x8aa2,0x89a5,0x88a8,0x88aa,0x8aa8,0x8aaa,0x9285,0x9189,0x9481,0x9580,0x9484,0x9584,0x9585,
    0x9684,0x9686,0x9489,0x9589,0x958a,0x9688,0x9689,0x9981,0x9192,0x9291,0x9094,0x9096,0x9195,
    0x9294,0x919a,0x9299,0x9492,0x9591,0x9495,0x9594,0x9595,0x9596,0x9695,0x9599,0x969a,0x9891,
    0x9990,0x9991,0x9992,0x9a91,0x9896,0x9995,0x9a94,0x91a1,0x90a5,0x91a6,0x92a6,0x90a9,0x91a9,
    0x95a0,0x95a2,0x96a2,0x94a6,0x95a5,0x95a6,0x96a4,0x94a8,0x94aa,0x99a2,0x98a4,0x99a5,0x99a6,
    0x9aa5,0x98a9,0x99a8,0x99aa,0xa080,0xa082,0xa280,0xa282,0xa088,0xa08a,0xa288,0xa28a,0xa485,
    0xa584,0xa586,0xa685,0xa880,0xa882,0xaa80,0xaa82,0xa985,0xa888,0xa88a,0xaa88,0xaa8a,0xa191,
    0xa194,0xa295,0xa099,0xa199,0xa491,0xa494,0xa595,0xa696,0xa499,0xa59a,0xa699,0xa894,0xa996,
    0xa0a0,0xa0a2,0xa2a0,0xa2a2,0xa0a8,0xa0aa,0xa2a8,0xa2aa,0xa4a5,0xa5a4,0xa5a6,0xa8a0,0xa8a2,
    0xaaa0,0xaaa2,0xa9a5,0xa8a8,0xa8aa,0xaaa8,0xaaaa,
};
static const codebook codebook_iq1_s = {
    codebook_iq1_s_entries, 2048, 8, {57, 65, 73, 57, 65, 65, 57, 57, 73}};

static _Alignas(CACHE_LINE) const uint16_t codebook_iq2_xxs_entries[] = {
    0x0000,0x0002,0x0101,0x0200,0x0202,0x0005,0x0104,0x0008,0x000a,0x0208,0x020a,0x0401,0x0500,
    0x0404,0x0604,0x0409,0x0508,0x0800,0x0802,0x0a02,0x080a,0x0011,0x0110,0x0014,0x0115,0x0410,
    0x0910,0x0a14,0x0020,0x0022,0x002a,0x0822,0x1001,0x1100,0x1004,0x1009,0x1108,0x1400,0x1402,
    0x1600,0x1408,0x1801,0x1900,0x1804,0x1908,0x1010,0x1012,0x1210,0x1018,0x1512,0x1619,0x1810,
    0x1815,0x1221,0x1024,0x1420,0x1920,0x1928,0x2000,0x2101,0x2200,0x2104,0x2208,0x2401,0x2500,
    0x2404,0x2406,0x2a00,0x2110,0x2410,0x2022,0x2124,0x0041,0x0140,0x0044,0x0049,0x0440,0x0448,
    0x0940,0x0844,0x0945,0x0050,0x0250,0x0058,0x0454,0x0656,0x0850,0x0168,0x0561,0x1040,0x1240,
    0x1048,0x1149,0x1641,0x1840,0x1254,0x145a,0x1060,0x1166,0x2041,0x2140,0x2044,0x2440,0x2841,
    0x2050,0x2151,0x2858,0x2465,0x0080,0x0082,0x0282,0x0580,0x0489,0x0880,0x0882,0x0299,0x0690,
    0x00a0,0x00a2,0x1081,0x1180,0x1084,0x1480,0x1586,0x1090,0x1491,0x1598,0x18a4,0x2280,0x2088,
    0x2984,0x25a0,0x4001,0x4100,0x4004,0x4204,0x4009,0x4108,0x4400,0x4600,0x4506,0x4408,0x4801,
    0x4900,0x4804,0x4010,0x4018,0x4419,0x4810,0x4911,0x4021,0x4024,0x4620,0x4526,0x4628,0x5000,
    0x5200,0x5008,0x5800,0x5a05,0x5016,0x5118,0x5020,0x6001,0x6100,0x6004,0x6400,0x6501,0x6010,
    0x6614,0x6419,0x6812,0x6521,0x6824,0x4040,0x4240,0x4045,0x4245,0x4048,0x4840,0x4a40,0x4150,
    0x4452,0x4958,0x4865,0x5844,0x5846,0x5252,0x5061,0x5564,0x6040,0x6045,0x6245,0x6548,0x6450,
    0x6260,0x4180,0x4084,0x4480,0x4688,0x4090,0x4595,0x42a4,0x44a8,0x5080,0x5181,0x5094,0x5096,
    0x5990,0x6482,0x8000,0x8002,0x8202,0x8401,0x8802,0x8110,0x8214,0x8410,0x8025,0x9001,0x9100,
    0x9004,0x9105,0x9400,0x9408,0x9010,0x9512,0x9914,0x9221,0x9420,0x9428,0xa002,0xa110,0xa025,
    0x8140,0x8044,0x8148,0x8440,0x8849,0x8156,0x8850,0x8561,0x9040,0x904a,0x9540,0x9455,0xa841,
    0xa058,0x8082,0x8484,0x8981,0x8291,0x80a0,0x9284,0xa484,0xa190,
};
static const codebook codebook_iq2_xxs = {
    codebook_iq2_xxs_entries, 256, 8, {72, 89, 107, 72, 89, 89, 72, 72, 107}};

static _Alignas(CACHE_LINE) const uint16_t codebook_iq2_xs_entries[] = {
    0x0000,0x0002,0x0101,0x0200,0x0202,0x0005,0x0104,0x0106,0x0205,0x0008,0x000a,0x0109,0x0208,
    0x0401,0x0500,0x0502,0x0601,0x0404,0x0406,0x0505,0x0604,0x0409,0x0508,0x0800,0x0802,0x0901,
    0x0a00,0x0805,0x0904,0x0a05,0x0808,0x0011,0x0110,0x0112,0x0211,0x0014,0x0016,0x0115,0x0214,
    0x0216,0x0019,0x0118,0x0410,0x0412,0x0511,0x0610,0x0415,0x0514,0x0418,0x0618,0x0811,0x0910,
    0x0814,0x0020,0x0022,0x0121,0x0220,0x0025,0x0124,0x0028,0x0421,0x0520,0x0424,0x0525,0x0820,
    0x0a22,0x1001,0x1100,0x1102,0x1201,0x1004,0x1006,0x1105,0x1204,0x1009,0x1108,0x1400,0x1402,
    0x1501,0x1600,0x1405,0x1504,0x1506,0x1408,0x1801,0x1900,0x1804,0x1010,0x1012,0x1111,0x1210,
    0x1015,0x1114,0x1018,0x1411,0x1510,0x1414,0x1419,0x1810,0x1021,0x1120,0x1024,0x112a,0x1420,
    0x1422,0x1920,0x2000,0x2002,0x2101,0x2200,0x2202,0x2005,0x2104,0x2008,0x2109,0x2401,0x2500,
    0x2404,0x2604,0x2800,0x2808,0x2a0a,0x2011,0x2110,0x2014,0x2410,0x2811,0x2a11,0x2020,0x2028,
    0x2228,0x2926,0x2828,0x0041,0x0140,0x0142,0x0241,0x0044,0x0046,0x0145,0x0244,0x0049,0x0148,
    0x0440,0x0442,0x0541,0x0640,0x0445,0x0544,0x0448,0x064a,0x0841,0x0940,0x0844,0x0050,0x0052,
    0x0151,0x0250,0x0055,0x0154,0x0058,0x0451,0x0550,0x0454,0x0850,0x0954,0x0956,0x0061,0x0160,
    0x0162,0x0064,0x0460,0x0468,0x1040,0x1042,0x1141,0x1240,0x1045,0x1144,0x1048,0x1441,0x1540,
    0x1641,0x1444,0x1548,0x1840,0x1051,0x1150,0x1054,0x1450,0x1060,0x1164,0x1661,0x2041,0x2140,
    0x2044,0x2046,0x2440,0x2544,0x2942,0x2050,0x2151,0x255a,0x2465,0x2a69,0x0080,0x0082,0x0181,
    0x0280,0x0282,0x0085,0x0184,0x0088,0x0481,0x0580,0x0484,0x0880,0x0888,0x0091,0x0190,0x0094,
    0x0490,0x0690,0x0599,0x00a0,0x00aa,0x08a0,0x0aa8,0x1081,0x1180,0x1084,0x1289,0x1480,0x1090,
    0x1491,0x1496,0x1a95,0x10a1,0x12a6,0x19aa,0x2080,0x2280,0x2282,0x2088,0x2585,0x2a80,0x288a,
    0x2698,0x2894,0x22a0,0x20a8,0x28a2,0x2aa0,0x2aa2,0x4001,0x4100,0x4102,0x4201,0x4004,0x4006,
    0x4105,0x4204,0x4009,0x4108,0x4400,0x4402,0x4501,0x4600,0x4602,0x4405,0x4504,0x4408,0x4509,
    0x4801,0x4900,0x4804,0x4010,0x4012,0x4111,0x4210,0x4015,0x4114,0x4018,0x4411,0x4510,0x4414,
    0x4810,0x4911,0x481a,0x4021,0x4120,0x4024,0x4026,0x4229,0x4420,0x5000,0x5002,0x5101,0x5200,
    0x5005,0x5104,0x5205,0x5008,0x5401,0x5500,0x5404,0x5800,0x5904,0x5011,0x5110,0x5014,0x5118,
    0x5410,0x5a16,0x5020,0x5222,0x5520,0x5424,0x6001,0x6100,0x6004,0x6400,0x6501,0x6504,0x640a,
    0x6010,0x6015,0x6510,0x6414,0x6619,0x6120,0x4040,0x4042,0x4141,0x4240,0x4045,0x4144,0x4048,
    0x4248,0x4441,0x4540,0x4444,0x4840,0x4051,0x4150,0x4054,0x4155,0x4450,0x4452,0x4060,0x4560,
    0x4a6a,0x5041,0x5140,0x5044,0x5049,0x5440,0x5448,0x5841,0x5849,0x5050,0x5250,0x5850,0x5a50,
    0x5069,0x5668,0x5869,0x6040,0x6144,0x6441,0x6444,0x6a45,0x6256,0x6450,0x6452,0x6961,0x4081,
    0x4180,0x4084,0x4480,0x4584,0x448a,0x4982,0x4a89,0x4090,0x41a8,0x46a2,0x48a6,0x5080,0x5186,
    0x5094,0x5490,0x5591,0x5998,0x6081,0x668a,0x6199,0x61a2,0x65a4,0x64aa,0x8000,0x8002,0x8101,
    0x8200,0x8005,0x8104,0x8008,0x820a,0x8401,0x8500,0x8404,0x8800,0x8802,0x8a08,0x8a0a,0x8011,
    0x8110,0x8112,0x8014,0x8410,0x8415,0x8615,0x8020,0x8028,0x8820,0x8822,0x8828,0x8a28,0x9001,
    0x9100,0x9004,0x9006,0x9105,0x9400,0x9408,0x9a01,0x9010,0x9510,0x9919,0x9224,0x962a,0xa000,
    0xa200,0xa109,0xa606,0xa800,0xa802,0xaa08,0xa112,0xa02a,0xa820,0xaa20,0xa926,0xaa28,0x8041,
    0x8140,0x8044,0x8440,0x8546,0x8940,0x8050,0x805a,0x8558,0x8566,0x8a61,0x9040,0x9141,0x9540,
    0x9444,0x9644,0x9259,0x9854,0x9856,0x9461,0xa445,0xa94a,0xa651,0xa165,0xa468,0x8080,0x8082,
    0x8280,0x8282,0x8088,0x828a,0x8888,0x8495,0x8695,0x899a,0x80a0,0x80a2,0x82a0,0x82aa,0x88a0,
    0x88a8,0x9480,0x9985,0x95a9,0x9aa4,0xa282,0xa088,0xa08a,0xa288,0xa888,0xaa88,0xa190,0xa990,
    0xa992,0xa2a8,0xa2aa,0xa8a5,0xaaaa,
};
static const codebook codebook_iq2_xs = {
    codebook_iq2_xs_entries, 512, 8, {72, 89, 107, 72, 89, 89, 72, 72, 107}};

static _Alignas(CACHE_LINE) const uint16_t codebook_iq2_s_entries[] = {
    0x0000,0x0002,0x0101,0x0200,0x0202,0x0005,0x0104,0x0106,0x0205,0x0008,0x000a,0x0109,0x0208,
    0x0401,0x0500,0x0502,0x0601,0x0404,0x0406,0x0505,0x0604,0x0409,0x0508,0x050a,0x0609,0x0800,
    0x0802,0x0901,0x0a00,0x0805,0x0904,0x0808,0x0909,0x0a0a,0x0011,0x0110,0x0112,0x0211,0x0014,
    0x0016,0x0115,0x0214,0x0019,0x0118,0x0410,0x0412,0x0511,0x0610,0x0415,0x0514,0x0516,0x0615,
    0x0418,0x0519,0x0618,0x0811,0x0910,0x0814,0x0816,0x0915,0x0819,0x0918,0x0020,0x0022,0x0121,
    0x0220,0x0025,0x0124,0x0028,0x022a,0x0421,0x0520,0x0522,0x0621,0x0424,0x0525,0x0820,0x0921,
    0x0a22,0x0924,0x082a,0x1001,0x1100,0x1102,0x1201,0x1004,0x1006,0x1105,0x1204,0x1009,0x1108,
    0x110a,0x1209,0x1400,0x1402,0x1501,0x1600,0x1602,0x1405,0x1504,0x1506,0x1605,0x1408,0x140a,
    0x1509,0x1801,0x1900,0x1902,0x1a01,0x1804,0x1905,0x1a04,0x1809,0x1908,0x1010,0x1012,0x1111,
    0x1210,0x1212,0x1015,0x1114,0x1116,0x1215,0x1018,0x1119,0x1218,0x1411,0x1510,0x1512,0x1611,
    0x1414,0x1416,0x1515,0x1614,0x1419,0x1518,0x1810,0x1812,0x1911,0x1a10,0x1815,0x1914,0x1818,
    0x1021,0x1120,0x1122,0x1221,0x1024,0x1125,0x1420,0x1521,0x1620,0x1425,0x1524,0x1428,0x1821,
    0x1920,0x1824,0x2000,0x2002,0x2101,0x2200,0x2005,0x2104,0x2106,0x2205,0x2008,0x2109,0x220a,
    0x2401,0x2500,0x2502,0x2601,0x2404,0x2406,0x2505,0x2604,0x2409,0x2508,0x2800,0x2901,0x2904,
    0x2a0a,0x2011,0x2110,0x2014,0x2016,0x2115,0x2214,0x2019,0x2410,0x2511,0x2610,0x2415,0x2514,
    0x2418,0x2811,0x2814,0x2020,0x2025,0x2124,0x202a,0x2228,0x222a,0x2424,0x2a25,0x0041,0x0140,
    0x0142,0x0241,0x0044,0x0046,0x0145,0x0244,0x0049,0x0148,0x014a,0x0440,0x0442,0x0541,0x0640,
    0x0445,0x0544,0x0546,0x0645,0x0448,0x044a,0x0549,0x0648,0x0841,0x0940,0x0942,0x0844,0x0945,
    0x0a44,0x0849,0x0948,0x0050,0x0052,0x0151,0x0250,0x0252,0x0055,0x0154,0x0156,0x0255,0x0058,
    0x005a,0x0159,0x0258,0x0451,0x0550,0x0552,0x0651,0x0454,0x0456,0x0555,0x0654,0x0459,0x0558,
    0x0850,0x0852,0x0951,0x0a50,0x0855,0x0954,0x0061,0x0160,0x0261,0x0064,0x0165,0x0069,0x0168,
    0x0460,0x0561,0x0465,0x0564,0x0861,0x0960,0x0864,0x1040,0x1042,0x1141,0x1240,0x1045,0x1144,
    0x1146,0x1245,0x1048,0x1149,0x1248,0x1441,0x1540,0x1542,0x1641,0x1444,0x1446,0x1545,0x1644,
    0x1449,0x1548,0x1840,0x1842,0x1941,0x1a40,0x1845,0x1944,0x1848,0x1051,0x1150,0x1152,0x1251,
    0x1054,0x1056,0x1155,0x1254,0x1059,0x1158,0x1450,0x1452,0x1551,0x1650,0x1455,0x1554,0x1458,
    0x1851,0x1950,0x1854,0x1060,0x1161,0x1260,0x1065,0x1164,0x1068,0x1461,0x1560,0x1464,0x1860,
    0x1a6a,0x2041,0x2140,0x2142,0x2241,0x2044,0x2145,0x2244,0x2049,0x2440,0x2442,0x2541,0x2640,
    0x2445,0x2544,0x2448,0x2841,0x2940,0x2050,0x2052,0x2151,0x2250,0x2055,0x2154,0x2058,0x2451,
    0x2550,0x2454,0x2659,0x285a,0x2160,0x2064,0x2460,0x2566,0x0080,0x0082,0x0181,0x0280,0x0085,
    0x0184,0x0186,0x0285,0x0088,0x0189,0x028a,0x0481,0x0580,0x0484,0x0486,0x0585,0x0588,0x0880,
    0x0a82,0x0984,0x0a8a,0x0091,0x0190,0x0094,0x0096,0x0195,0x0099,0x0490,0x0492,0x0591,0x0495,
    0x0594,0x0498,0x0891,0x0990,0x0894,0x00a0,0x02a2,0x00aa,0x02a8,0x02aa,0x05a0,0x04a4,0x0aa0,
    0x0aa2,0x0aa8,0x1081,0x1180,0x1182,0x1281,0x1084,0x1185,0x1284,0x1089,0x1188,0x1480,0x1482,
    0x1581,0x1680,0x1485,0x1584,0x1488,0x1881,0x1980,0x1884,0x1090,0x1191,0x1290,0x1095,0x1194,
    0x1098,0x1491,0x1590,0x1494,0x159a,0x1890,0x10a1,0x11a0,0x10a4,0x14a0,0x16a5,0x2080,0x2181,
    0x2085,0x2184,0x2481,0x2580,0x2484,0x2a82,0x2a8a,0x2091,0x2190,0x2094,0x2995,0x22a2,0x20aa,
    0x25a8,0x2aa0,0x2aa2,0x4001,0x4100,0x4102,0x4201,0x4004,0x4006,0x4105,0x4204,0x4206,0x4009,
    0x4108,0x410a,0x4400,0x4402,0x4501,0x4600,0x4602,0x4405,0x4504,0x4506,0x4605,0x4408,0x440a,
    0x4509,0x4801,0x4900,0x4804,0x4905,0x4a04,0x4809,0x4908,0x4010,0x4012,0x4111,0x4210,0x4015,
    0x4114,0x4116,0x4215,0x4018,0x401a,0x4119,0x4411,0x4510,0x4512,0x4611,0x4414,0x4416,0x4515,
    0x4614,0x4419,0x4518,0x4810,0x4812,0x4911,0x4a10,0x4815,0x4914,0x4818,0x4021,0x4120,0x4024,
    0x4026,0x4125,0x4224,0x4128,0x4420,0x4521,0x4620,0x4425,0x4524,0x4428,0x4821,0x4920,0x5000,
    0x5002,0x5101,0x5200,0x5202,0x5005,0x5104,0x5106,0x5205,0x5008,0x500a,0x5109,0x5208,0x5401,
    0x5500,0x5502,0x5601,0x5404,0x5406,0x5505,0x5604,0x5409,0x5508,0x5800,0x5802,0x5901,0x5a00,
    0x5805,0x5904,0x5808,0x5011,0x5110,0x5112,0x5211,0x5014,0x5016,0x5115,0x5214,0x5019,0x5118,
    0x5410,0x5412,0x5511,0x5610,0x5415,0x5514,0x5418,0x561a,0x5811,0x5910,0x5814,0x5020,0x5022,
    0x5121,0x5220,0x5025,0x5124,0x5028,0x5421,0x5520,0x5424,0x5820,0x5929,0x6001,0x6100,0x6201,
    0x6004,0x6006,0x6105,0x6204,0x6009,0x6108,0x6400,0x6402,0x6501,0x6600,0x6405,0x6504,0x6408,
    0x6900,0x6804,0x6010,0x6012,0x6111,0x6210,0x6015,0x6114,0x6018,0x6411,0x6510,0x6414,0x6810,
    0x6916,0x6021,0x6120,0x6024,0x6420,0x4040,0x4042,0x4141,0x4240,0x4045,0x4144,0x4146,0x4245,
    0x4048,0x404a,0x4149,0x4248,0x4441,0x4540,0x4542,0x4641,0x4444,0x4446,0x4545,0x4644,0x4449,
    0x4548,0x4840,0x4842,0x4941,0x4a40,0x4845,0x4944,0x4051,0x4150,0x4152,0x4251,0x4054,0x4056,
    0x4155,0x4254,0x4059,0x4158,0x4450,0x4452,0x4551,0x4650,0x4455,0x4554,0x4458,0x4851,0x4950,
    0x4854,0x4060,0x4161,0x4260,0x4065,0x4164,0x4068,0x4461,0x4560,0x4464,0x4669,0x4860,0x5041,
    0x5140,0x5142,0x5241,0x5044,0x5046,0x5145,0x5244,0x5049,0x5148,0x5440,0x5442,0x5541,0x5640,
    0x5445,0x5544,0x5448,0x5841,0x5940,0x5844,0x5050,0x5052,0x5151,0x5250,0x5055,0x5154,0x5058,
    0x5451,0x5550,0x5454,0x5850,0x5061,0x5160,0x5064,0x516a,0x5460,0x6040,0x6042,0x6141,0x6240,
    0x6045,0x6144,0x6048,0x6441,0x6540,0x6444,0x6646,0x6840,0x6051,0x6150,0x6054,0x6450,0x6060,
    0x6265,0x6961,0x6a68,0x4081,0x4180,0x4182,0x4084,0x4086,0x4185,0x4284,0x4089,0x4188,0x4480,
    0x4581,0x4680,0x4485,0x4584,0x4488,0x4980,0x4884,0x4090,0x4092,0x4191,0x4290,0x4095,0x4194,
    0x4098,0x4491,0x4590,0x4494,0x4890,0x4a95,0x41a0,0x40a4,0x44a0,0x45a6,0x48a9,0x5080,0x5181,
    0x5280,0x5085,0x5184,0x5088,0x5481,0x5580,0x5484,0x5880,0x5091,0x5190,0x5094,0x5490,0x5692,
    0x5698,0x5896,0x50a0,0x59a4,0x6081,0x6180,0x6084,0x6589,0x6a84,0x6090,0x629a,0x64a2,0x68a9,
    0x8000,0x8002,0x8101,0x8200,0x8005,0x8104,0x8205,0x8008,0x8109,0x8401,0x8500,0x8404,0x8406,
    0x8505,0x8604,0x8409,0x8800,0x8901,0x8805,0x8904,0x8011,0x8110,0x8211,0x8014,0x8016,0x8115,
    0x8214,0x8019,0x8118,0x8410,0x8412,0x8511,0x8610,0x8415,0x8514,0x8811,0x8910,0x8814,0x8a19,
    0x8020,0x8121,0x8222,0x8025,0x8124,0x8421,0x8520,0x8424,0x9001,0x9100,0x9102,0x9201,0x9004,
    0x9006,0x9105,0x9204,0x9009,0x9400,0x9402,0x9501,0x9600,0x9405,0x9504,0x9408,0x9801,0x9900,
    0x9804,0x9010,0x9012,0x9111,0x9210,0x9015,0x9114,0x9018,0x9411,0x9510,0x9414,0x9810,0x9a12,
    0x9021,0x9120,0x9024,0x9229,0x9420,0xa000,0xa101,0xa005,0xa104,0xa401,0xa500,0xa404,0xa80a,
    0xa011,0xa110,0xa410,0xa519,0xa02a,0xa624,0xa626,0xa822,0xa82a,0x8041,0x8140,0x8241,0x8044,
    0x8046,0x8145,0x8244,0x8148,0x8440,0x8442,0x8541,0x8640,0x8445,0x8544,0x8448,0x8841,0x8940,
    0x8844,0x8050,0x8151,0x8055,0x8154,0x8451,0x8550,0x8454,0x8656,0x8061,0x8160,0x8064,0x8460,
    0x896a,0x9040,0x9042,0x9141,0x9240,0x9045,0x9144,0x9048,0x9441,0x9540,0x9444,0x9840,0x9946,
    0x9051,0x9150,0x9054,0x9450,0x9a54,0x9859,0x9060,0x9562,0x9568,0xa041,0xa140,0xa044,0xa14a,
    0xa440,0xaa49,0xa050,0xa651,0xa456,0xa864,0x8080,0x8181,0x8282,0x8184,0x808a,0x828a,0x8481,
    0x8580,0x8484,0x888a,0x8a8a,0x8490,0x8599,0x80a2,0x82a2,0x80aa,0x82a8,0x82aa,0x88a2,0x8aa0,
    0x8aa2,0x8aa8,0x9081,0x9180,0x9084,0x9480,0x9a81,0x9988,0x9090,0x9295,0x94a5,0xa282,0xa288,
    0xa88a,0xa594,0xa992,0xa2a0,0xa2a2,0xa0a8,0xa0aa,0xa2a8,0xaaa0,0xaaaa,
};
static const codebook codebook_iq2_s = {
    codebook_iq2_s_entries, 1024, 8, {72, 89, 107, 72, 89, 89, 72, 72, 107}};

static _Alignas(CACHE_LINE) const uint16_t codebook_iq3_xxs_entries[] = {
    0x0000,0x0002,0x0004,0x0101,0x0103,0x0107,0x0200,0x0202,0x0301,0x0402,0x0703,0x0705,0x0011,
    0x0013,0x0110,0x0112,0x0211,0x0215,0x0310,0x0312,0x0411,0x0514,0x0710,0x0020,0x0022,0x0024,
    0x0121,0x0220,0x0222,0x0321,0x0323,0x0327,0x0521,0x0527,0x0725,0x0031,0x0037,0x0130,0x0132,
    0x0235,0x0730,0x0143,0x0347,0x0444,0x0547,0x0743,0x0745,0x0051,0x0057,0x0352,0x0552,0x0365,
    0x0664,0x0170,0x0174,0x0176,0x0473,0x0671,0x1001,0x1003,0x1100,0x1102,0x1201,0x1203,0x1300,
    0x1302,0x1304,0x1407,0x1500,0x1010,0x1012,0x1111,0x1210,0x1212,0x1021,0x1023,0x1120,0x1122,
    0x1221,0x1320,0x1722,0x1030,0x1032,0x1230,0x1331,0x1436,0x1636,0x1041,0x1045,0x1540,0x1250,
    0x1254,0x1456,0x1751,0x1065,0x1272,0x1470,0x2000,0x2002,0x2101,0x2103,0x2200,0x2202,0x2206,
    0x2301,0x2402,0x2011,0x2013,0x2015,0x2110,0x2112,0x2211,0x2310,0x2613,0x2617,0x2710,0x2020,
    0x2022,0x2121,0x2127,0x2220,0x2222,0x2327,0x2420,0x2525,0x2031,0x2130,0x2134,0x2730,0x2734,
    0x2345,0x2543,0x2053,0x2257,0x2451,0x2754,0x2071,0x2073,0x2176,0x2475,0x3001,0x3100,0x3102,
    0x3201,0x3203,0x3500,0x3605,0x3702,0x3010,0x3012,0x3210,0x3311,0x3414,0x3416,0x3021,0x3023,
    0x3120,0x3225,0x3522,0x3722,0x3131,0x3333,0x3340,0x3447,0x3742,0x3050,0x3056,0x3252,0x3555,
    0x3164,0x3366,0x3663,0x3373,0x3670,0x4004,0x4107,0x4305,0x4307,0x4503,0x4507,0x4714,0x4220,
    0x4327,0x4420,0x4620,0x4626,0x4037,0x4435,0x4044,0x4541,0x4644,0x4255,0x4453,0x4750,0x4075,
    0x4170,0x4172,0x4370,0x5102,0x5401,0x5700,0x5010,0x5016,0x5216,0x5515,0x5124,0x5322,0x5722,
    0x5032,0x5533,0x5140,0x5243,0x5247,0x5742,0x5052,0x5351,0x5560,0x5274,0x5472,0x6204,0x6404,
    0x6406,0x6604,0x6211,0x6611,0x6127,0x6624,0x6330,0x6336,0x6444,0x6055,0x6552,0x6363,0x6073,
    0x6271,0x7003,0x7005,0x7007,0x7100,0x7302,0x7502,0x7216,0x7410,0x7122,0x7425,0x7522,0x7030,
    0x7135,0x7333,0x7630,0x7241,0x7441,0x7050,0x7052,0x7254,0x7360,
};
static const codebook codebook_iq3_xxs = {
    codebook_iq3_xxs_entries, 256, 4, {68, 76, 84, 92, 100, 108, 116, 126}};

static _Alignas(CACHE_LINE) const uint16_t codebook_iq3_s_entries[] = {
    0x0000,0x0001,0x0002,0x0005,0x0007,0x0100,0x0101,0x0102,0x0104,0x0106,0x0200,0x0201,0x0205,
    0x0303,0x0400,0x0402,0x0405,0x0407,0x0501,0x0503,0x0600,0x0602,0x0701,0x0704,0x0707,0x0010,
    0x0011,0x0012,0x0014,0x0110,0x0111,0x0115,0x0210,0x0213,0x0217,0x0311,0x0315,0x0414,0x0611,
    0x0615,0x0712,0x0020,0x0021,0x0025,0x0027,0x0120,0x0123,0x0126,0x0221,0x0225,0x0320,0x0324,
    0x0422,0x0425,0x0427,0x0521,0x0523,0x0720,0x0723,0x0033,0x0131,0x0135,0x0230,0x0232,0x0331,
    0x0333,0x0336,0x0434,0x0530,0x0532,0x0637,0x0731,0x0735,0x0040,0x0143,0x0147,0x0241,0x0244,
    0x0342,0x0440,0x0443,0x0541,0x0740,0x0052,0x0054,0x0250,0x0252,0x0256,0x0353,0x0451,0x0455,
    0x0457,0x0656,0x0753,0x0066,0x0161,0x0163,0x0361,0x0562,0x0761,0x0070,0x0072,0x0074,0x0270,
    0x0272,0x0276,0x0373,0x0570,0x0574,0x1000,0x1001,0x1002,0x1004,0x1100,0x1101,0x1103,0x1105,
    0x1107,0x1200,0x1202,0x1301,0x1304,0x1306,0x1504,0x1506,0x1601,0x1702,0x1010,0x1011,0x1013,
    0x1016,0x1110,0x1114,0x1211,0x1310,0x1313,0x1411,0x1510,0x1512,0x1710,0x1716,0x1020,0x1122,
    0x1125,0x1127,0x1220,0x1224,0x1322,0x1420,0x1423,0x1525,0x1620,0x1722,0x1031,0x1034,0x1037,
    0x1130,0x1133,0x1231,0x1237,0x1330,0x1334,0x1431,0x1632,0x1730,0x1043,0x1045,0x1142,0x1144,
    0x1341,0x1343,0x1442,0x1446,0x1540,0x1544,0x1051,0x1150,0x1153,0x1251,0x1350,0x1352,0x1551,
    0x1260,0x1264,0x1267,0x1464,0x1466,0x1071,0x1073,0x1170,0x1172,0x1271,0x1375,0x1471,0x1672,
    0x1770,0x2000,0x2001,0x2003,0x2005,0x2007,0x2100,0x2102,0x2104,0x2106,0x2201,0x2203,0x2207,
    0x2300,0x2302,0x2401,0x2403,0x2405,0x2500,0x2502,0x2607,0x2700,0x2703,0x2705,0x2010,0x2012,
    0x2110,0x2113,0x2117,0x2212,0x2215,0x2311,0x2314,0x2412,0x2511,0x2021,0x2024,0x2027,0x2221,
    0x2223,0x2320,0x2327,0x2421,0x2523,0x2527,0x2721,0x2724,0x2030,0x2032,0x2035,0x2131,0x2232,
    0x2234,0x2331,0x2333,0x2432,0x2530,0x2636,0x2041,0x2047,0x2240,0x2243,0x2342,0x2345,0x2441,
    0x2742,0x2745,0x2054,0x2151,0x2252,0x2357,0x2450,0x2553,0x2750,0x2060,0x2062,0x2067,0x2261,
    0x2565,0x2661,0x2075,0x2171,0x2276,0x2370,0x2473,0x2570,0x3002,0x3101,0x3103,0x3105,0x3107,
    0x3202,0x3301,0x3303,0x3305,0x3402,0x3404,0x3407,0x3501,0x3603,0x3701,0x3011,0x3013,0x3015,
    0x3114,0x3211,0x3213,0x3410,0x3610,0x3712,0x3716,0x3020,0x3122,0x3220,0x3322,0x3324,0x3520,
    0x3031,0x3130,0x3134,0x3231,0x3233,0x3237,0x3330,0x3431,0x3433,0x3437,0x3535,0x3733,0x3043,
    0x3141,0x3146,0x3242,0x3341,0x3542,0x3640,0x3644,0x3051,0x3150,0x3152,0x3255,0x3352,0x3454,
    0x3556,0x3753,0x3166,0x3461,0x3071,0x3073,0x3270,0x3272,0x3375,0x4000,0x4004,0x4102,0x4200,
    0x4204,0x4207,0x4302,0x4401,0x4500,0x4700,0x4012,0x4017,0x4111,0x4113,0x4212,0x4310,0x4315,
    0x4413,0x4511,0x4515,0x4021,0x4023,0x4120,0x4125,0x4221,0x4323,0x4420,0x4527,0x4622,0x4720,
    0x4034,0x4131,0x4133,0x4230,0x4232,0x4331,0x4335,0x4040,0x4042,0x4244,0x4347,0x4440,0x4741,
    0x4055,0x4057,0x4251,0x4652,0x4163,0x4364,0x4660,0x4170,0x4175,0x4370,0x4473,0x4571,0x5002,
    0x5100,0x5104,0x5202,0x5400,0x5404,0x5407,0x5502,0x5606,0x5704,0x5011,0x5013,0x5015,0x5112,
    0x5211,0x5312,0x5712,0x5020,0x5121,0x5223,0x5320,0x5326,0x5523,0x5032,0x5037,0x5130,0x5237,
    0x5434,0x5531,0x5635,0x5733,0x5041,0x5044,0x5240,0x5342,0x5446,0x5152,0x5256,0x5551,0x5553,
    0x5462,0x5072,0x5074,0x5272,0x6101,0x6103,0x6105,0x6301,0x6303,0x6600,0x6010,0x6210,0x6217,
    0x6614,0x6122,0x6324,0x6422,0x6525,0x6622,0x6720,0x6030,0x6134,0x6231,0x6430,0x6245,0x6443,
    0x6642,0x6050,0x6053,0x6354,0x6650,0x6065,0x6460,0x6171,0x6173,0x7000,0x7004,0x7007,0x7200,
    0x7202,0x7306,0x7400,0x7504,0x7602,0x7012,0x7111,0x7214,0x7413,0x7415,0x7021,0x7024,0x7120,
    0x7126,0x7221,0x7320,0x7521,0x7032,0x7332,0x7335,0x7533,0x7041,0x7045,0x7143,0x7240,0x7540,
    0x7252,0x7452,0x7062,0x7361,0x7070,
};
static const codebook codebook_iq3_s = {
    codebook_iq3_s_entries, 512, 4, {65, 67, 69, 71, 73, 75, 77, 79}};
// clang-format on

#define FORMAT_ROW(name, id, ...) {#name, FORMAT_##name, __VA_ARGS__},
static const format format_table[] = {ALL_FORMATS(FORMAT_ROW)};
#undef FORMAT_ROW

const format *format_find(uint32_t id) {
    for (int i = 0; i < COUNT_OF(format_table); i++)
        if ((uint32_t)format_table[i].id == id) return &format_table[i];
    return NULL;
}

void format_refuse(uint32_t id, infer_error *err) {
    static const char names[][8] = {
        [34] = "TQ1_0", [35] = "TQ2_0", [40] = "NVFP4", [41] = "Q1_0", [42] = "Q2_0",
    };
    const char *name = id < (uint32_t)COUNT_OF(names) && *names[id] ? names[id] : "unknown";
    char known[256] = "";
    for (int i = 0; i < COUNT_OF(format_table); i++)
        list_append(known, sizeof known, format_table[i].name);
    error_set(err, INFER_ERROR_UNSUPPORTED, "weight type %" PRIu32 " (%s) is not one of %s", id,
              name, known);
}

const codebook *format_codebook(format_id id) {
    switch (id) {
    case FORMAT_IQ1_S:
    case FORMAT_IQ1_M: return &codebook_iq1_s;
    case FORMAT_IQ2_XXS: return &codebook_iq2_xxs;
    case FORMAT_IQ2_XS: return &codebook_iq2_xs;
    case FORMAT_IQ2_S: return &codebook_iq2_s;
    case FORMAT_IQ3_XXS: return &codebook_iq3_xxs;
    case FORMAT_IQ3_S: return &codebook_iq3_s;
    default: return NULL;
    }
}

// `count` bits, at most 16, from bit `first` of little-endian bytes.
static int format_bits(const uint8_t *bytes, int first, int count) {
    int bits = 0;
    for (int i = (first + count - 1) / 8; i >= first / 8; i--) bits = bits << 8 | bytes[i];
    return bits >> first % 8 & ((1 << count) - 1);
}

static float format_half(const uint8_t *bytes) {
    return half_to_float((uint16_t)(bytes[0] | bytes[1] << 8));
}

// 16 bytes whose low nibbles are codes 0 to 15, and whose high nibbles are the rest.
static void format_nibbles(uint8_t *codes, const uint8_t *bytes) {
    for (int i = 0; i < 16; i++) {
        codes[i] = bytes[i] & 15;
        codes[i + 16] = bytes[i] >> 4;
    }
}

// A bit from each of 32 bytes, or two, placed above the nibbles.
static void format_high_bits(uint8_t *codes, const uint8_t *bytes, int shift, int mask) {
    for (int i = 0; i < GROUP; i++) codes[i] |= (uint8_t)((bytes[i] >> shift & mask) << 4);
}

static void format_iq4_codes(uint8_t *codes, const uint8_t *bytes) {
    static const uint8_t levels[] = {IQ4_LEVELS};
    format_nibbles(codes, bytes);
    for (int i = 0; i < GROUP; i++) codes[i] = levels[codes[i]];
}

// | d | min, if any | a word of fifth bits, if any | nibbles |
static void format_decode_q4_q5(weight_group *g, const format *f, const uint8_t *block) {
    const uint8_t *fifth_bits = block + f->head_bytes;
    format_nibbles(g->codes, block + f->block_bytes - 16);
    for (int i = 0; i < GROUP && f->code_bits == 5; i++)
        g->codes[i] |= (uint8_t)((fifth_bits[i / 8] >> i % 8 & 1) << 4);
    if (f->has_min) g->mins[0] = format_half(block + 2);
}

// | d | dmin | 12 bytes of 6-bit scales and mins | 32 bytes of fifth bits, if any | 128 bytes |
// Two groups share 32 bytes, a nibble each.
static void format_decode_q4k_q5k(weight_group *g, const format *f, const uint8_t *block, int n) {
    const uint8_t *six = block + 4, *bytes = block + f->block_bytes - 128 + (size_t)n / 2 * 32;
    int scale = n < 4 ? six[n] & 63 : (six[n + 4] & 15) | six[n - 4] >> 6 << 4;
    int min = n < 4 ? six[n + 4] & 63 : six[n + 4] >> 4 | six[n] >> 6 << 4;
    for (int i = 0; i < GROUP; i++) g->codes[i] = bytes[i] >> n % 2 * 4 & 15;
    if (f->code_bits == 5) format_high_bits(g->codes, block + 16, n, 1);
    g->scales[0] *= (float)scale;
    g->mins[0] = format_half(block + 2) * (float)-min;
}

// | 128 bytes of nibbles | 64 bytes of bit pairs | 16 signed scales | d |
static void format_decode_q6k(weight_group *g, const uint8_t *block, int n) {
    const uint8_t *bytes = block + (size_t)n / 4 * 64 + (size_t)n % 2 * 32;
    for (int i = 0; i < GROUP; i++) g->codes[i] = bytes[i] >> (n & 2) * 2 & 15;
    format_high_bits(g->codes, block + 128 + (size_t)n / 4 * 32, n % 4 * 2, 3);
    for (int half = 0; half < 2; half++)
        g->scales[half] = format_half(block + 208) * (float)(int8_t)block[192 + 2 * n + half];
}

// | d | the high bit pairs of 8 scales | their low nibbles | 128 bytes of nibbles |
static void format_decode_iq4xs(weight_group *g, const uint8_t *block, int n) {
    int low = block[4 + n / 2] >> n % 2 * 4 & 15, high = block[2 + n / 4] >> n % 4 * 2 & 3;
    format_iq4_codes(g->codes, block + 8 + (size_t)n * 16);
    g->scales[0] *= (float)((low | high << 4) - 32);
}

// | an exponent byte | nibbles |
// The scale is 2^(exponent - 128), which for the two lowest is subnormal.
static void format_decode_mxfp4(weight_group *g, const uint8_t *block) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    uint32_t exponent = block[0];
    format_nibbles(g->codes, block + 1);
    for (int i = 0; i < GROUP; i++) g->codes[i] = levels[g->codes[i]];
    g->scales[0] = float_from_bits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

// 64 bytes, of which four groups share 32, two bits each.
static void format_bit_pairs(uint8_t *codes, const uint8_t *bytes, int n) {
    for (int i = 0; i < GROUP; i++) codes[i] = bytes[n / 4 * 32 + i] >> n % 4 * 2 & 3;
}

// | 16 bytes, each a 4-bit scale and min | 64 bytes of bit pairs | d | dmin |
static void format_decode_q2k(weight_group *g, const uint8_t *block, int n) {
    format_bit_pairs(g->codes, block + 16, n);
    for (int half = 0; half < 2; half++) {
        g->scales[half] = format_half(block + 80) * (float)(block[2 * n + half] & 15);
        g->mins[half] = format_half(block + 82) * (float)-(block[2 * n + half] >> 4);
    }
}

// | 32 bytes of third bits | 64 bytes of bit pairs | 16 scales' nibbles | their bit pairs | d |
static void format_decode_q3k(weight_group *g, const uint8_t *block, int n) {
    format_bit_pairs(g->codes, block + 32, n);
    for (int i = 0; i < GROUP; i++) g->codes[i] |= (uint8_t)((block[i] >> n & 1) << 2);
    for (int i = 2 * n; i < 2 * n + 2; i++) {
        int low = block[96 + i % 8] >> i / 8 * 4 & 15, high = block[104 + i % 4] >> i / 4 * 2 & 3;
        g->scales[i % 2] = format_half(block + 108) * (float)((low | high << 4) - 32);
    }
}

// What a codebook format stores for 8 weights, whose scale is unit * (2 * multiple + 1).
typedef struct format_octet {
    int indices[2]; // the second only if entries are 4 wide
    int signs;      // a set bit negates its weight
    int lowered;    // IQ1: 1 if the levels are moved down by an eighth, rather than up
    int multiple;
    float unit;
} format_octet;

// The eighth sign makes the number of negative weights even.
static int format_seven_signs(const uint8_t *bytes, int first) {
    int signs = format_bits(bytes, first, 7);
    return signs | __builtin_parity((unsigned)signs) << 7;
}

// Octet `k` of group `n`, which is octet `i` of the block. Indices are low bytes unless sized.
static format_octet format_read_octet(format_id id, const uint8_t *block, int n, int k) {
    const uint8_t *body = block + 2;
    const int i = 4 * n + k;
    float d = format_half(block);
    switch (id) {
    case FORMAT_IQ1_S: // | d | 32 indices | 8 x (4 x 3 high bits, 3-bit scale, lowered) |
        return (format_octet){{body[i] | format_bits(body + 32, 16 * n + 3 * k, 3) << 8},
                              .lowered = format_bits(body + 32, 16 * n + 15, 1),
                              format_bits(body + 32, 16 * n + 12, 3),
                              d / 8};
    case FORMAT_IQ1_M: // | 32 indices | 32 x (3 high bits, lowered) | 4 x (4 scales, 4 bits of d) |
        d = half_to_float((uint16_t)(block[49] >> 4 | (block[51] & 0xf0) | block[53] >> 4 << 8 |
                                     block[55] >> 4 << 12));
        return (format_octet){{block[i] | format_bits(block + 32, 4 * i, 3) << 8},
                              .lowered = format_bits(block + 32, 4 * i + 3, 1),
                              format_bits(block + 48, i / 8 * 16 + i / 2 % 4 * 3, 3),
                              d / 8};
    case FORMAT_IQ2_XXS: // | d | 8 x (4 indices, 4 x 7 signs, 4-bit scale) |
        return (format_octet){{body[8 * n + k]},
                              format_seven_signs(body, 64 * n + 32 + 7 * k),
                              .multiple = body[8 * n + 7] >> 4,
                              d / 8};
    case FORMAT_IQ2_XS: // | d | 32 x (9-bit index, 7 signs) | 16 4-bit scales |
        return (format_octet){{format_bits(body, 16 * i, 9)},
                              format_seven_signs(body, 16 * i + 9),
                              .multiple = format_bits(body + 64, i / 2 * 4, 4),
                              d / 8};
    case FORMAT_IQ2_S: // | d | 32 indices | 32 x 8 signs | 32 x 2 high bits | 16 4-bit scales |
        return (format_octet){{body[i] | format_bits(body + 64, 2 * i, 2) << 8},
                              body[32 + i],
                              .multiple = format_bits(body + 72, i / 2 * 4, 4),
                              d / 8};
    case FORMAT_IQ3_XXS: // | d | 64 indices | 8 x (4 x 7 signs, 4-bit scale) |
        return (format_octet){{format_bits(body, 16 * i, 8), body[2 * i + 1]},
                              format_seven_signs(body + 64, 32 * n + 7 * k),
                              .multiple = body[64 + 4 * n + 3] >> 4,
                              d / 4};
    default: // IQ3_S: | d | 64 indices | 64 high bits | 32 x 8 signs | 8 4-bit scales |
        return (format_octet){{format_bits(body, 16 * i, 8) | format_bits(body + 64, 2 * i, 1) << 8,
                               body[2 * i + 1] | format_bits(body + 64, 2 * i + 1, 1) << 8},
                              body[72 + i],
                              .multiple = format_bits(body + 104, 4 * n, 4),
                              d};
    }
}

static void format_decode_codebook(weight_group *g, const format *f, const uint8_t *block, int n) {
    const codebook *book = format_codebook(f->id);
    for (int k = 0; k < GROUP / 8; k++) {
        format_octet o = format_read_octet(f->id, block, n, k);
        for (int i = 0; i < 8; i++) {
            int code = codebook_code(book, o.indices[i >= book->width], i & (book->width - 1));
            g->codes[8 * k + i] =
                (uint8_t)(o.signs >> i & 1 ? 2 * f->zero - code : code - 2 * o.lowered);
        }
        g->scales[k / 2] = o.unit * (float)(2 * o.multiple + 1);
    }
}

weight_group format_decode(const format *f, const uint8_t *block, int index) {
    weight_group g = {.scales = {format_half(block)}};
    switch (f->id) {
    case FORMAT_Q8_0:
        for (int i = 0; i < GROUP; i++) g.codes[i] = block[2 + i] ^ 128;
        break;
    case FORMAT_Q4_0:
    case FORMAT_Q4_1:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1: format_decode_q4_q5(&g, f, block); break;
    case FORMAT_Q2_K: format_decode_q2k(&g, block, index); break;
    case FORMAT_Q3_K: format_decode_q3k(&g, block, index); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: format_decode_q4k_q5k(&g, f, block, index); break;
    case FORMAT_Q6_K: format_decode_q6k(&g, block, index); break;
    case FORMAT_IQ4_NL: format_iq4_codes(g.codes, block + 2); break;
    case FORMAT_IQ4_XS: format_decode_iq4xs(&g, block, index); break;
    case FORMAT_MXFP4: format_decode_mxfp4(&g, block); break;
    case FORMAT_IQ1_S:
    case FORMAT_IQ1_M:
    case FORMAT_IQ2_XXS:
    case FORMAT_IQ2_XS:
    case FORMAT_IQ2_S:
    case FORMAT_IQ3_XXS:
    case FORMAT_IQ3_S: format_decode_codebook(&g, f, block, index); break;
    case FORMAT_F32:
    case FORMAT_F16:
    case FORMAT_BF16: break;
    }
    if (!f->fine) {
        g.scales[1] = g.scales[0];
        g.mins[1] = g.mins[0];
    }
    return g;
}

void format_to_floats(const format *f, const uint8_t *blocks, float *out, int n) {
    if (f->id == FORMAT_F32) {
        memcpy(out, blocks, (size_t)n * sizeof *out);
    } else if (f->id == FORMAT_F16) {
        for (int i = 0; i < n; i++, blocks += 2) out[i] = format_half(blocks);
    } else if (f->id == FORMAT_BF16) {
        for (int i = 0; i < n; i++, blocks += 2)
            out[i] = float_from_bits((uint32_t)blocks[0] << 16 | (uint32_t)blocks[1] << 24);
    } else {
        for (int at = 0; at < n; at += GROUP) {
            weight_group g =
                format_decode(f, blocks + format_bytes(f, at), at % f->block_weights / GROUP);
            for (int i = 0; i < GROUP; i++)
                out[at + i] =
                    fused(g.scales[i / 16], (float)(g.codes[i] - f->zero), g.mins[i / 16]);
        }
    }
}

// ==== src/model/gguf.c
// gguf.c: turns the header of a GGUF file into tables of metadata and tensors.
// The file is untrusted: every count and offset is checked here, so later code need not check.
// Names and values point into a copy of the header. No weights are read.

enum { GGUF_TYPE_F32 = 6, GGUF_TYPE_STRING = 8, GGUF_TYPE_F64 = 12 };
enum { GGUF_SIGNED_TYPES = 1 << 1 | 1 << 3 | 1 << 5 | 1 << 11 };
static const uint8_t gguf_type_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8}; // or the least

// Each is over ten times what the largest published models need.
enum { GGUF_MAX_HEADER = 256 << 20, GGUF_MAX_ENTRIES = 1 << 16 };

// ---- Looking things up

// Values and tensors both begin with their name.
static int gguf_compare_names(const void *left, const void *right) {
    const text *a = left, *b = right;
    int order = memcmp(a->data, b->data, min_u64(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

const gguf_value *gguf_find(const gguf *g, const char *key) {
    text name = text_of(key);
    return bsearch(&name, g->values, (size_t)g->n_values, sizeof *g->values, gguf_compare_names);
}

const gguf_tensor *gguf_find_tensor(const gguf *g, const char *name) {
    text key = text_of(name);
    return bsearch(&key, g->tensors, (size_t)g->n_tensors, sizeof *g->tensors, gguf_compare_names);
}

bool gguf_is(const gguf_value *v, gguf_kind kind) {
    if (kind == GGUF_STRING || v->type == GGUF_TYPE_STRING)
        return kind == GGUF_STRING && v->type == GGUF_TYPE_STRING;
    return kind == GGUF_NUMBER || (v->type != GGUF_TYPE_F32 && v->type != GGUF_TYPE_F64);
}

double gguf_number_at(const gguf_value *v, uint64_t index) {
    size_t size = gguf_type_bytes[v->type];
    reader r = v->items;
    reader_take(&r, index * size);
    union {
        uint64_t bits;
        float f32;
        double f64;
    } item = {reader_uint(&r, size)};
    if (v->type == GGUF_TYPE_F32) return item.f32;
    if (v->type == GGUF_TYPE_F64) return item.f64;
    uint64_t sign = GGUF_SIGNED_TYPES >> v->type & 1 ? UINT64_C(1) << (8 * size - 1) : 0;
    return item.bits & sign ? -(double)((~item.bits & (sign - 1)) + 1) : (double)item.bits;
}

static bool gguf_expect(const gguf_value *v, gguf_kind kind, bool is_array, infer_error *err) {
    static const char names[][8] = {"integer", "number", "string"};
    if (!v || (gguf_is(v, kind) && v->is_array == is_array)) return true;
    return FAIL(err, INFER_ERROR_FORMAT, "%.*s must be %s %s%s", TEXT_ARGS(v->name),
                is_array ? "an array of" : "one", names[kind], is_array ? "s" : "");
}

bool gguf_get_int(const gguf *g, const char *key, int min, int max, int *out, infer_error *err) {
    const gguf_value *v = gguf_find(g, key);
    if (!v) return true;
    if (!gguf_expect(v, GGUF_INTEGER, false, err)) return false;
    double value = gguf_number_at(v, 0);
    if (value < min || value > max)
        return FAIL(err, INFER_ERROR_FORMAT, "%s is %.0f; it must be from %d to %d", key, value,
                    min, max);
    *out = (int)value;
    return true;
}

bool gguf_get_string(const gguf *g, const char *key, const char **out, infer_error *err) {
    const gguf_value *v = gguf_find(g, key);
    if (!gguf_expect(v, GGUF_STRING, false, err)) return false;
    if (v) *out = (const char *)v->items.data + sizeof(uint64_t);
    return true;
}

bool gguf_get_array(const gguf *g, const char *key, gguf_kind kind, const gguf_value **out,
                    infer_error *err) {
    const gguf_value *v = gguf_find(g, key);
    if (!gguf_expect(v, kind, true, err)) return false;
    if (v) *out = v;
    return true;
}

// ---- One header

static bool gguf_check_magic(reader *r, infer_error *err) {
    static const struct {
        size_t at;
        char signature[20], description[56];
    } impostors[] = {
        {0, "<", "a web page; download the file itself"},
        {0, "version https://git", "a Git LFS pointer; run `git lfs pull`"},
        {8, "{\"", "a safetensors file; convert its folder"},
    };
    if (r->size == 0) return FAIL(err, INFER_ERROR_FORMAT, "the file is empty");
    if (memcmp(r->data, "GGUF", min_u64(r->size, 4)) == 0) return true;
    for (int i = 0; i < COUNT_OF(impostors); i++) {
        size_t at = impostors[i].at, size = strlen(impostors[i].signature);
        if (r->size >= at + size && memcmp(r->data + at, impostors[i].signature, size) == 0)
            return FAIL(err, INFER_ERROR_FORMAT, "not GGUF but %s", impostors[i].description);
    }
    return FAIL(err, INFER_ERROR_FORMAT, "not a GGUF file");
}

static bool gguf_parse_value(reader *r, gguf_value *v, infer_error *err) {
    *v = (gguf_value){.name = reader_text(r), .count = 1};
    v->type = reader_u32(r);
    v->is_array = v->type == GGUF_TYPE_ARRAY;
    if (v->is_array) {
        v->type = reader_u32(r);
        v->count = reader_u64(r);
    }
    if (v->type >= sizeof gguf_type_bytes || v->type == GGUF_TYPE_ARRAY)
        return FAIL(err, INFER_ERROR_FORMAT, "key '%.*s' has the invalid type %" PRIu32,
                    TEXT_ARGS(v->name), v->type);
    size_t start = r->pos;
    if (!reader_has(r, v->count, gguf_type_bytes[v->type])) return true;
    if (v->type == GGUF_TYPE_STRING)
        for (uint64_t i = 0; i < v->count && !r->failed; i++) reader_text(r);
    else
        reader_take(r, v->count * gguf_type_bytes[v->type]);
    v->items = (reader){.data = r->data + start, .size = r->pos - start};
    return true;
}

static bool gguf_measure_tensor(gguf_tensor *t, uint32_t type, infer_error *err) {
    t->format = format_find(type);
    if (!t->format) {
        format_refuse(type, err);
        return false;
    }
    if (t->dims[0] % (uint64_t)t->format->block_weights)
        return FAIL(err, INFER_ERROR_FORMAT, "rows of %" PRIu64 " are not whole %s blocks",
                    t->dims[0], t->format->name);
    t->size = (uint64_t)t->format->block_bytes;
    for (int i = 0; i < GGUF_MAX_DIMS; i++) {
        uint64_t n = i == 0 ? t->dims[0] / (uint64_t)t->format->block_weights : t->dims[i];
        if (n == 0 || t->dims[i] > INT_MAX || __builtin_mul_overflow(t->size, n, &t->size))
            return FAIL(err, INFER_ERROR_FORMAT, "a dimension of %" PRIu64 " is impossible",
                        t->dims[i]);
    }
    return true;
}

static bool gguf_parse_tensor(reader *r, gguf_tensor *t, infer_error *err) {
    *t = (gguf_tensor){.name = reader_text(r), .dims = {1, 1, 1, 1}};
    uint32_t rank = reader_u32(r);
    for (uint32_t i = 0; i < rank && i < GGUF_MAX_DIMS; i++) t->dims[i] = reader_u64(r);
    uint32_t type = reader_u32(r);
    t->offset = reader_u64(r);
    if (r->failed) return true;
    if (rank > GGUF_MAX_DIMS)
        error_set(err, INFER_ERROR_FORMAT, "%" PRIu32 " dimensions are more than 4", rank);
    else if (gguf_measure_tensor(t, type, err))
        return true;
    char context[100];
    snprintf(context, sizeof context, "tensor %.*s", TEXT_ARGS(t->name));
    error_prefix(err, context);
    return false;
}

// Sets the counts, and fills the tables if there are any. Running out of bytes is left in
// r->failed.
static bool gguf_parse(reader *r, gguf *g, bool metadata_only, infer_error *err) {
    if (!gguf_check_magic(r, err)) return false;
    reader_take(r, 4);
    uint32_t version = reader_u32(r);
    uint64_t n_tensors = reader_u64(r), n_values = reader_u64(r);
    if (r->failed) return true;
    if (version == 2 << 24 || version == 3 << 24)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "the file is big-endian");
    if (version != 2 && version != 3)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "GGUF version %" PRIu32 " is not 2 or 3",
                    version);
    if (n_tensors > GGUF_MAX_ENTRIES || n_values > GGUF_MAX_ENTRIES)
        return FAIL(err, INFER_ERROR_FORMAT,
                    "%" PRIu64 " keys and %" PRIu64 " tensors; the limit is %d of each", n_values,
                    n_tensors, GGUF_MAX_ENTRIES);
    g->n_values = (int)n_values;
    g->n_tensors = metadata_only ? 0 : (int)n_tensors;
    gguf_value value;
    gguf_tensor tensor;
    for (int i = 0; i < g->n_values && !r->failed; i++)
        if (!gguf_parse_value(r, g->values ? &g->values[i] : &value, err)) return false;
    for (int i = 0; i < g->n_tensors && !r->failed; i++)
        if (!gguf_parse_tensor(r, g->tensors ? &g->tensors[i] : &tensor, err)) return false;
    return true;
}

static bool gguf_too_short(const file *f, uint64_t at, uint64_t size, infer_error *err) {
    return FAIL(err, INFER_ERROR_FORMAT,
                "cut short or damaged: it needs at least %.0f bytes and has %" PRIu64,
                (double)at + (double)size, f->size);
}

// A header does not state its size, so this parses ever longer prefixes until one holds it all.
static bool gguf_measure_header(const file *f, gguf *g, bool metadata_only, allocator host,
                                size_t *header_size, infer_error *err) {
    for (uint64_t size = 1 << 16;;) {
        arena scratch = {.allocator = host};
        size = min_u64(min_u64(size, f->size), GGUF_MAX_HEADER);
        uint8_t *bytes = arena_reserve(&scratch, (size_t)size, 1, err);
        reader r = {.data = bytes, .size = (size_t)size};
        bool ok =
            bytes && file_read(f, bytes, 0, r.size, err) && gguf_parse(&r, g, metadata_only, err);
        arena_free(&scratch);
        *header_size = r.pos;
        if (!ok || !r.failed) return ok;
        if (r.missing > f->size - size) return gguf_too_short(f, size, r.missing, err);
        if (r.missing > GGUF_MAX_HEADER - size)
            return FAIL(err, INFER_ERROR_FORMAT, "the header is over %d MiB",
                        GGUF_MAX_HEADER >> 20);
        size = max_u64(size * 4, size + r.missing);
    }
}

static bool gguf_sort(void *table, int count, size_t size, infer_error *err) {
    qsort(table, (size_t)count, size, gguf_compare_names);
    for (int i = 1; i < count; i++) {
        const char *entry = (const char *)table + (size_t)i * size;
        if (gguf_compare_names(entry - size, entry) == 0)
            return FAIL(err, INFER_ERROR_FORMAT, "%.*s appears twice",
                        TEXT_ARGS(*(const text *)entry));
    }
    return true;
}

static bool gguf_place_tensors(gguf *g, const file *f, size_t header_size, infer_error *err) {
    int alignment = 32;
    if (!gguf_get_int(g, "general.alignment", 1, 1 << 24, &alignment, err)) return false;
    if (alignment & (alignment - 1))
        return FAIL(err, INFER_ERROR_FORMAT, "alignment %d is not a power of two", alignment);
    uint64_t start = (uint64_t)round_up((int)header_size, alignment), end = 0;
    for (gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        if (t->offset % (uint64_t)alignment || t->offset > INT64_MAX / 2 || t->size > INT64_MAX / 2)
            return FAIL(err, INFER_ERROR_FORMAT, "tensor %.*s cannot be at offset %" PRIu64,
                        TEXT_ARGS(t->name), t->offset);
        t->file = f;
        t->offset += start;
        end = max_u64(end, t->offset + t->size);
    }
    return end <= f->size || gguf_too_short(f, 0, end, err);
}

bool gguf_adopt_header(gguf *g, uint8_t *header, size_t size, bool metadata_only, arena *a,
                       infer_error *err) {
    reader r = {.data = header, .size = size}, counter = r;
    if (!gguf_parse(&counter, g, metadata_only, err)) return false;
    if (counter.failed) return FAIL(err, INFER_ERROR_FORMAT, "the header is cut short");
    g->values = arena_alloc(a, (size_t)g->n_values, sizeof *g->values, err);
    g->tensors = arena_alloc(a, (size_t)g->n_tensors, sizeof *g->tensors, err);
    if (!g->values || !g->tensors || !gguf_parse(&r, g, metadata_only, err)) return false;
    // What follows a value is the length of the next name, which has been read: make it a NUL.
    for (const gguf_value *v = g->values; v < g->values + g->n_values; v++)
        header[(size_t)(v->items.data - header) + v->items.size] = 0;
    return gguf_sort_values(g, err);
}

bool gguf_read_header(gguf *g, const file *f, bool metadata_only, arena *a, infer_error *err) {
    size_t size = 0;
    if (!gguf_measure_header(f, g, metadata_only, a->allocator, &size, err)) return false;
    uint8_t *header = arena_alloc(a, size + 1, 1, err);
    return header && file_read(f, header, 0, size, err) &&
           gguf_adopt_header(g, header, size, metadata_only, a, err) &&
           gguf_place_tensors(g, f, size, err);
}

bool gguf_sort_values(gguf *g, infer_error *err) {
    return gguf_sort(g->values, g->n_values, sizeof *g->values, err);
}

bool gguf_sort_tensors(gguf *g, infer_error *err) {
    return gguf_sort(g->tensors, g->n_tensors, sizeof *g->tensors, err);
}

// ==== src/model/gguf_parts.c
// gguf_parts.c: finds the parts of a split model, checks that they belong together and joins them.
// A model in one file is the case of one part.

enum { PARTS_MAX = 2048, PARTS_NAME_ROOM = 32 };
#define PARTS_SUFFIX "-%05d-of-%05d.gguf"

static bool parts_open(file *f, const gguf_source *source, int index, int count, arena *a,
                       infer_error *err) {
    size_t size = source->path ? strlen(source->path) : 0;
    char *name = arena_alloc(a, size + PARTS_NAME_ROOM, 1, err);
    if (!name) return false;
    if (!source->path) {
        snprintf(name, PARTS_NAME_ROOM,
                 source->n_parts > 1 ? "part %d in memory" : "model in memory", index + 1);
        const infer_bytes *part = &source->parts[index];
        *f = (file){.name = name, .size = part->size, .memory = part->data};
        return true;
    }
    memcpy(name, source->path, size);
    if (index > 0) {
        size_t stem = size - strlen("-00001-of-00002.gguf");
        snprintf(name + stem, PARTS_NAME_ROOM, PARTS_SUFFIX, index + 1, count);
    }
    return file_open(f, name, err);
}

static bool parts_check_source(const gguf_source *source, int count, infer_error *err) {
    if (!source->path)
        return source->n_parts == count ||
               FAIL(err, INFER_ERROR_ARGUMENT, "the model has %d parts, and %d were given", count,
                    source->n_parts);
    char suffix[PARTS_NAME_ROOM];
    size_t size = strlen(source->path);
    size_t suffix_size = (size_t)snprintf(suffix, sizeof suffix, PARTS_SUFFIX, 1, count);
    if (count == 1 || (size >= suffix_size && !strcmp(source->path + size - suffix_size, suffix)))
        return true;
    return FAIL(err, INFER_ERROR_FORMAT, "it is the first of %d parts, so its name must end in %s",
                count, suffix);
}

// Opens them all before reporting, so that one message lists every file to fetch.
static bool parts_open_rest(gguf *g, const gguf_source *source, arena *a, infer_error *err) {
    char names[640] = "", numbers[640] = "";
    int n_missing = 0;
    for (int i = 1; i < g->n_files; i++) {
        file *f = &g->files[i];
        infer_error cause = {0};
        if (parts_open(f, source, i, g->n_files, a, &cause)) continue;
        if (!f->is_missing) {
            if (f->name) error_prefix(&cause, f->name);
            return FAIL(err, cause.code, "%s", cause.message);
        }
        const char *slash = strrchr(f->name, '/');
        char number[16];
        snprintf(number, sizeof number, "%05d", i + 1);
        list_append(names, sizeof names, slash ? slash + 1 : f->name);
        list_append(numbers, sizeof numbers, number);
        n_missing++;
    }
    return n_missing == 0 ||
           FAIL(err, INFER_ERROR_SYSTEM, "missing %d of its %d parts: %s", n_missing, g->n_files,
                strlen(names) < sizeof names - 1 ? names : numbers);
}

static bool parts_get_place(const gguf *part, int *index, int *count, infer_error *err) {
    *index = *count = 0;
    bool ok = gguf_get_int(part, "split.no", 0, PARTS_MAX - 1, index, err) &&
              gguf_get_int(part, "split.count", 0, PARTS_MAX, count, err);
    *count = max_int(*count, 1); // a merged file says 0
    return ok;
}

static bool parts_append(gguf *g, int index, int n_total, arena *a, infer_error *err) {
    gguf part = {0};
    int stated_index = 0, stated_count = 0;
    if (!gguf_read_header(&part, &g->files[index], false, a, err) ||
        !parts_get_place(&part, &stated_index, &stated_count, err))
        return false;
    if (stated_index != index || stated_count != g->n_files)
        return FAIL(err, INFER_ERROR_FORMAT, "it says that it is part %d of %d, not %d of %d",
                    stated_index + 1, stated_count, index + 1, g->n_files);
    if (part.n_tensors > n_total - g->n_tensors)
        return FAIL(err, INFER_ERROR_FORMAT, "it takes the model past its %d tensors", n_total);
    memcpy(g->tensors + g->n_tensors, part.tensors, (size_t)part.n_tensors * sizeof *g->tensors);
    g->n_tensors += part.n_tensors;
    return true;
}

// `culprit` is the file to name if this fails.
static bool parts_join(gguf *g, const gguf_source *source, arena *a, const file **culprit,
                       infer_error *err) {
    int index = 0, count = 0, n_total = g->n_tensors;
    if (!parts_get_place(g, &index, &count, err)) return false;
    if (index > 0 && count > 1)
        return FAIL(err, INFER_ERROR_ARGUMENT, "it is part %d of %d; load the first", index + 1,
                    count);
    if (source->metadata_only) return true;
    if (!parts_check_source(source, count, err) ||
        !gguf_get_int(g, "split.tensors.count", g->n_tensors, 1 << 16, &n_total, err))
        return false;
    file *files = arena_alloc(a, (size_t)count, sizeof *files, err);
    gguf_tensor *tensors = arena_alloc(a, (size_t)n_total, sizeof *tensors, err);
    if (!files || !tensors) return false;
    files[0] = g->files[0];
    for (int i = 0; i < g->n_tensors; i++) {
        tensors[i] = g->tensors[i];
        tensors[i].file = files;
    }
    g->files = files;
    g->n_files = count;
    g->tensors = tensors;
    if (!parts_open_rest(g, source, a, err)) return false;
    for (int i = 1; i < count; i++) {
        *culprit = &files[i];
        if (!parts_append(g, i, n_total, a, err)) return false;
    }
    *culprit = files;
    if (count > 1 && g->n_tensors != n_total)
        return FAIL(err, INFER_ERROR_FORMAT, "its parts hold %d of its %d tensors", g->n_tensors,
                    n_total);
    return gguf_sort_tensors(g, err);
}

bool gguf_open(gguf *g, const gguf_source *source, arena *a, infer_error *err) {
    *g = (gguf){.files = arena_alloc(a, 1, sizeof *g->files, err)};
    if (!g->files) return false;
    g->n_files = 1;
    const file *culprit = g->files;
    if (parts_open(g->files, source, 0, 1, a, err) &&
        gguf_read_header(g, g->files, source->metadata_only, a, err) &&
        parts_join(g, source, a, &culprit, err))
        return true;
    if (culprit->name) error_prefix(err, culprit->name);
    return false;
}

bool gguf_map(gguf *g, infer_error *err) {
    for (file *f = g->files; f < g->files + g->n_files; f++) {
        if (file_map(f, err)) continue;
        error_prefix(err, f->name);
        return false;
    }
    return true;
}

void gguf_close(gguf *g) {
    for (int i = 0; i < g->n_files; i++) file_close(&g->files[i]);
}

// ==== src/model/merge.c
// merge.c: joins neighbouring symbols, lowest rank first and leftmost on ties, until none can be.
// A piece may be a whole file, so candidates wait in a heap and the work is O(n log n).

// ==== src/model/merge.h
// merge.h: byte-pair encoding of one piece of text.
#ifndef INFER_MERGE_H
#define INFER_MERGE_H


// ==== src/model/vocabulary.h
// vocabulary.h: the tokens of a GGUF file as plain bytes, with the indexes that encoding needs.
#ifndef INFER_VOCABULARY_H
#define INFER_VOCABULARY_H


#define VOCABULARY_KEY(name) "tokenizer.ggml." name
#define VOCABULARY_SPACE_MARK "\xe2\x96\x81" // U+2581, which SentencePiece writes for a space

enum { VOCABULARY_MAX_TOKENS = 1 << 24, VOCABULARY_MAX_TOKEN_BYTES = 4096 };

typedef struct vocabulary_style {
    bool byte_level; // merges start from bytes; if not, from characters, with <0xNN> for the rest
    bool scored;     // merges are ranked by their result's score; if not, by a list of pairs
    const char *stops[3]; // the family's own stop tokens
    const char *not_stop; // a token that is none, whatever the file says
} vocabulary_style;

typedef struct vocabulary {
    vocabulary_style style;
    int n_tokens;
    struct vocabulary_entry *entries;
    uint8_t *flags;               // INFER_TOKEN_ bits
    char *bytes;                  // each token's, followed by a NUL
    infer_token byte_tokens[256]; // -1: none

    uint32_t *slots; // a hash table of the tokens that merges can make
    uint32_t slot_mask;
    struct vocabulary_pair *pairs;
    struct vocabulary_node *nodes; // a trie of the special tokens
} vocabulary;

// The vocabulary lives in the arena.
INFER_PRIVATE bool vocabulary_load(vocabulary *v, const gguf *g, vocabulary_style style, arena *a,
                                   infer_error *err);

INFER_PRIVATE text vocabulary_text(const vocabulary *v, infer_token token);

// The ordinary token with these bytes, or -1. Never a special one, so merges cannot forge those.
INFER_PRIVATE infer_token vocabulary_find(const vocabulary *v, text bytes);

// The token made by merging the first `left_size` bytes of `joined` with the rest, or -1.
// Merges of lower rank come first.
INFER_PRIVATE infer_token vocabulary_merge(const vocabulary *v, text joined, size_t left_size,
                                           uint32_t *rank);

// The longest user-defined token, or control token if those count, that begins `rest`; or -1.
INFER_PRIVATE infer_token vocabulary_match_special(const vocabulary *v, text rest,
                                                   bool with_control);

#endif

// A span of `bytes`, stored at the index where it starts.
typedef struct merge_symbol {
    int previous, next; // where its neighbours start; next is -1 once it has been absorbed
    infer_token token;  // -1 for a character that the vocabulary lacks
} merge_symbol;

// Working memory for any number of pieces. Set the first two fields, and free `scratch` at the end.
typedef struct merger {
    const vocabulary *vocabulary;
    arena scratch;
    int capacity, size, n_candidates;
    char *bytes;
    merge_symbol *symbols;
    struct merge_candidate *heap;
} merger;

// Leaves the result in m->symbols, as a chain from index 0 to m->size.
INFER_PRIVATE bool merge_piece(merger *m, text piece, bool space_first, infer_error *err);

#endif


// ==== src/model/unicode.h
// unicode.h: reads UTF-8 and sorts characters into the classes that pre-tokenizers tell apart.
#ifndef INFER_UNICODE_H
#define INFER_UNICODE_H


// A character has one class, and a set of classes is a mask. unicode_table.h holds the bit numbers.
enum {
    UNICODE_OTHER = 1 << 0, // whatever is none of these, invalid bytes included
    UNICODE_UPPER = 1 << 1, // and title case
    UNICODE_LOWER = 1 << 2,
    UNICODE_CASELESS = 1 << 3,
    UNICODE_OTHER_MARK = 1 << 4,
    UNICODE_OTHER_NUMBER = 1 << 5,
    UNICODE_BLANK = 1 << 6,    // U+0020
    UNICODE_LINE_END = 1 << 7, // CR and LF
    UNICODE_OTHER_SPACE = 1 << 8,
    UNICODE_SLASH = 1 << 9,
    UNICODE_HAN_SYMBOL = 1 << 10,
    UNICODE_HAN_LETTER = 1 << 11,
    UNICODE_HAN_MARK = 1 << 12,
    UNICODE_HAN_NUMBER = 1 << 13,

    UNICODE_SYMBOL = UNICODE_OTHER | UNICODE_SLASH | UNICODE_HAN_SYMBOL,
    UNICODE_LETTER = UNICODE_UPPER | UNICODE_LOWER | UNICODE_CASELESS | UNICODE_HAN_LETTER,
    UNICODE_MARK = UNICODE_OTHER_MARK | UNICODE_HAN_MARK,
    UNICODE_NUMBER = UNICODE_OTHER_NUMBER | UNICODE_HAN_NUMBER,
    UNICODE_SPACE = UNICODE_BLANK | UNICODE_LINE_END | UNICODE_OTHER_SPACE,
    UNICODE_HAN = UNICODE_HAN_SYMBOL | UNICODE_HAN_LETTER | UNICODE_HAN_MARK | UNICODE_HAN_NUMBER,
};

typedef struct unicode_char {
    unsigned class_bit;
    unsigned size; // in bytes
} unicode_char;

// The character at byte `at`: all zero at the end, and a one-byte symbol where UTF-8 is invalid.
INFER_PRIVATE unicode_char unicode_at(text t, size_t at);

#endif

typedef struct merge_candidate {
    uint64_t order; // the rank in the high half, and where the left symbol starts in the low half
    int end;        // of the right symbol, which tells whether either has changed since
    infer_token token;
} merge_candidate;

static bool merge_reserve(merger *m, int size, infer_error *err) {
    if (size <= m->capacity) return true;
    size_t capacity = (size_t)max_int(size, 2 * m->capacity + 256);
    // Each merge takes one candidate out and adds two at most, so the heap stays below 2n.
    size_t unit = 2 * sizeof *m->heap + sizeof *m->symbols + sizeof *m->bytes;
    arena_free(&m->scratch);
    m->capacity = 0;
    m->heap = arena_reserve(&m->scratch, capacity, unit, err);
    if (!m->heap) return false;
    m->symbols = (merge_symbol *)(m->heap + 2 * capacity);
    m->bytes = (char *)(m->symbols + capacity);
    m->capacity = (int)capacity;
    return true;
}

// Puts a candidate into the heap's vacancy at `at`, or above it.
static void merge_sift_up(merger *m, int at, merge_candidate candidate) {
    for (; at > 0 && candidate.order < m->heap[(at - 1) / 2].order; at = (at - 1) / 2)
        m->heap[at] = m->heap[(at - 1) / 2];
    m->heap[at] = candidate;
}

static merge_candidate merge_pop(merger *m) {
    merge_candidate *heap = m->heap, first = heap[0];
    int at = 0, count = --m->n_candidates;
    while (at < count / 2) {
        int child = 2 * at + 1;
        child += heap[child + 1].order < heap[child].order;
        if (child == count) break;
        heap[at] = heap[child];
        at = child;
    }
    merge_sift_up(m, at, heap[count]);
    return first;
}

// Queues the merge of the symbol at `left` with the next one, if the vocabulary has it.
static void merge_offer(merger *m, int left) {
    if (left < 0 || m->symbols[left].next == m->size) return;
    int right = m->symbols[left].next, end = m->symbols[right].next;
    text joined = {m->bytes + left, (size_t)(end - left)};
    uint32_t rank;
    infer_token token = vocabulary_merge(m->vocabulary, joined, (size_t)(right - left), &rank);
    if (token < 0) return;
    uint64_t order = (uint64_t)rank << 32 | (uint32_t)left;
    merge_sift_up(m, m->n_candidates++, (merge_candidate){order, end, token});
}

// Adds a symbol after the one at `last`, and returns where it starts.
static int merge_append(merger *m, int last, text bytes, infer_token token) {
    int start = m->size;
    memcpy(m->bytes + start, bytes.data, bytes.size);
    m->size += (int)bytes.size;
    m->symbols[start] = (merge_symbol){last, m->size, token};
    return start;
}

// A byte that has no token is dropped before merging, as Hugging Face does.
static void merge_start_from_bytes(merger *m, text piece) {
    for (size_t at = 0; at < piece.size; at++) {
        infer_token token = m->vocabulary->byte_tokens[(uint8_t)piece.data[at]];
        if (token >= 0) merge_append(m, m->size - 1, (text){piece.data + at, 1}, token);
    }
}

static void merge_start_from_characters(merger *m, text piece, bool space_first) {
    const text space = text_of(" ");
    int last = space_first ? merge_append(m, -1, space, vocabulary_find(m->vocabulary, space)) : -1;
    for (size_t at = 0; at < piece.size;) {
        text character = {piece.data + at, unicode_at(piece, at).size};
        at += character.size;
        if (text_is(character, VOCABULARY_SPACE_MARK)) character = space;
        last = merge_append(m, last, character, vocabulary_find(m->vocabulary, character));
    }
}

bool merge_piece(merger *m, text piece, bool space_first, infer_error *err) {
    if (!merge_reserve(m, (int)piece.size + 1, err)) return false;
    m->size = 0;
    if (m->vocabulary->style.byte_level)
        merge_start_from_bytes(m, piece);
    else
        merge_start_from_characters(m, piece, space_first);

    merge_symbol *symbols = m->symbols;
    for (int at = 0; at < m->size; at = symbols[at].next) merge_offer(m, at);
    while (m->n_candidates) {
        merge_candidate best = merge_pop(m);
        int left = (int)(uint32_t)best.order, right = symbols[left].next;
        if (right < 0 || right == m->size || symbols[right].next != best.end) continue;
        symbols[left].next = best.end;
        symbols[left].token = best.token;
        symbols[right].next = -1;
        if (best.end < m->size) symbols[best.end].previous = left;
        merge_offer(m, symbols[left].previous);
        merge_offer(m, left);
    }
    return true;
}

// ==== src/model/network.c
// network.c: a model's list of blocks, and the check that they account for every tensor.

static residual_block *network_add(binder *b, block_kind kind, const char *norm) {
    residual_block *added = &b->net->blocks[b->net->n_blocks++];
    *added = (residual_block){.kind = kind, .layer = b->layer};
    if (norm) added->norm = bind_vector(b, norm, b->net->width);
    return added;
}

static void network_add_layer(binder *b, const architecture *arch) {
    int interval = bind_int(b, "full_attention_interval", 1, NETWORK_MAX_LAYERS, 4);
    bool by_interval = (b->layer + 1) % interval != 0;
    if (arch->hybrid && bind_int(b, "attention.recurrent_layers", 0, 1, by_interval)) {
        residual_block *mixer = network_add(b, BLOCK_DELTA_NET, "attn_norm.weight");
        mixer->delta_net = bind_delta_net(b, arch);
        b->net->is_recurrent = true;
    } else {
        residual_block *mixer = network_add(b, BLOCK_ATTENTION, "attn_norm.weight");
        mixer->attention = bind_attention(b, arch);
        if (arch->unit_scale)
            mixer->out_norm = bind_vector(b, "post_attention_norm.weight", b->net->width);
    }
    residual_block *last = network_add(b, BLOCK_FEED_FORWARD, arch->feed_forward_norm);
    last->feed_forward = bind_feed_forward(b, arch);
    if (arch->unit_scale || last->feed_forward.routed_norm) {
        last->out_norm = bind_vector(b, "post_ffw_norm.weight", b->net->width);
        last->out_scale = bind_optional(b, "layer_output_scale.weight", 1);
    }
    b->net->is_routed |= last->feed_forward.n_experts > 0;
}

// ---- The whole

static void network_add_blocks(binder *b, const architecture *arch) {
    network *net = b->net;
    const gguf_tensor *table = bind_find(b, "token_embd");
    net->n_vocab = table ? (int)min_u64(table->dims[1], NETWORK_MAX_VOCAB) : 1;
    residual_block *embedding = network_add(b, BLOCK_EMBEDDING, NULL);
    embedding->vocabulary = bind_linear(b, "token_embd", net->width, net->n_vocab);
    for (b->layer = 0; b->layer < net->n_layers && !b->failed; b->layer++)
        network_add_layer(b, arch);
    b->layer = -1;
    residual_block *head = network_add(b, BLOCK_HEAD, "output_norm.weight");
    head->vocabulary = embedding->vocabulary;
    if (!b->failed && bind_find(b, "output")) {
        head->vocabulary = bind_linear(b, "output", net->width, net->n_vocab);
        net->weights[embedding->vocabulary.matrix->id].role = WEIGHT_TABLE;
    }
}

// Ignoring a tensor would give wrong text. Only the draft layers after the trunk may go unused.
static void network_check_unused(binder *b, int n_declared) {
    for (int i = 0; i < b->gguf->n_tensors; i++) {
        char name[16] = "";
        const gguf_tensor *t = &b->gguf->tensors[i];
        memcpy(name, t->name.data, min_u64(t->name.size, sizeof name - 1));
        long layer = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, NULL, 10) : -1;
        bind_require(b, b->tensor_used[i] || (layer >= b->net->n_layers && layer < n_declared),
                     INFER_ERROR_UNSUPPORTED, "tensor %.*s has no place in a %s model of %d layers",
                     TEXT_ARGS(t->name), b->architecture, b->net->n_layers);
    }
}

bool network_load(network *net, const gguf *g, arena *a, infer_error *err) {
    const architecture *arch = architecture_find(g, err);
    if (!arch) return false;
    binder b = {g, net, arch->name, .layer = -1, .arena = a, .err = err};
    bind_require(&b, g->n_tensors > 0, INFER_ERROR_FORMAT, "the file holds no weights");
    int n_declared = bind_int(&b, "block_count", 1, NETWORK_MAX_LAYERS, BIND_REQUIRED);
    *net = (network){.gguf = g};
    net->n_layers = n_declared - bind_int(&b, "nextn_predict_layers", 0, n_declared - 1, 0);
    net->width = bind_int(&b, "embedding_length", 1, NETWORK_MAX_WIDTH, BIND_REQUIRED);
    net->n_ctx_train = bind_int(&b, "context_length", 1, INT_MAX, BIND_REQUIRED);
    net->norm_epsilon = (float)bind_real(&b, "attention.layer_norm_rms_epsilon", BIND_REQUIRED);
    net->embedding_scale = arch->unit_scale ? sqrtf((float)net->width) : 1;
    net->logit_cap = (float)bind_real(&b, "final_logit_softcapping", 0);
    bind_require(&b,
                 !bind_int(&b, "embedding_length_per_layer_input", 0, INT_MAX, 0) &&
                     !bind_int(&b, "attention.shared_kv_layers", 0, INT_MAX, 0),
                 INFER_ERROR_UNSUPPORTED,
                 "per-layer inputs and shared KV layers, as in Gemma 4 E2B and E4B, are not "
                 "supported; the 26B-A4B and the 31B are");
    if (b.failed) return false;
    net->blocks = arena_alloc(a, 2 * (size_t)net->n_layers + 2, sizeof *net->blocks, err);
    net->weights = arena_alloc(a, (size_t)g->n_tensors, BINDER_MAX_VIEWS * sizeof(weight), err);
    b.tensor_used = arena_alloc(a, (size_t)g->n_tensors, sizeof *b.tensor_used, err);
    if (!net->blocks || !net->weights || !b.tensor_used) return false;
    network_add_blocks(&b, arch);
    network_check_unused(&b, n_declared);
    return !b.failed;
}

const char *block_name(const residual_block *b) {
    static const char names[][16] = {"embedding",    "attention", "delta net",
                                     "feed-forward", "head",      "experts"};
    bool is_routed = b->kind == BLOCK_FEED_FORWARD && b->feed_forward.n_experts > 0;
    return names[is_routed ? BLOCK_HEAD + 1 : b->kind];
}

static const format *network_cache_format(const char *name, infer_error *err) {
    static const format_id ids[] = {FORMAT_F16, FORMAT_Q8_0, FORMAT_Q4_0};
    for (int i = 0; i < COUNT_OF(ids); i++)
        if (!name || strcasecmp(name, format_find(ids[i])->name) == 0) return format_find(ids[i]);
    error_set(err, INFER_ERROR_ARGUMENT, "KV cache type '%.40s' is not one of f16, q8_0, q4_0",
              name);
    return NULL;
}

bool network_set_cache(network *net, const char *key_type, const char *value_type,
                       infer_error *err) {
    if (!(net->key_format = network_cache_format(key_type, err)) ||
        !(net->value_format = network_cache_format(value_type, err)))
        return false;
    for (residual_block *b = net->blocks; b < net->blocks + net->n_blocks; b++) {
        attention *a = &b->attention;
        if (b->kind != BLOCK_ATTENTION) continue;
        a->key_format = net->key_format;
        a->value_format = attention_is_latent(a) ? net->key_format : net->value_format;
        if (a->key_size % a->key_format->block_weights ||
            a->value_size % a->value_format->block_weights)
            return FAIL(err, INFER_ERROR_UNSUPPORTED,
                        "a quantized KV cache needs heads that are a multiple of %d, not keys of "
                        "%d and values of %d; use f16",
                        GROUP, a->key_size, a->value_size);
    }
    return true;
}

// ==== src/model/outline.c
// outline.c: see outline.h.

// ==== src/model/outline.h
// outline.h: a model without its weights or its vocabulary, which is all that another machine needs
// to plan its blocks, and the two numbers that say which weights belong to it.
#ifndef INFER_OUTLINE_H
#define INFER_OUTLINE_H


enum { OUTLINE_MAX_BYTES = 16 << 20 };

typedef struct outline {
    // A GGUF header with the architecture's keys, and the tensors in order of name at offset 0.
    uint8_t *bytes;
    size_t size;
    uint64_t fingerprint; // of that and of samples of every tensor; all copies of a model share it
} outline;

INFER_PRIVATE bool outline_make(outline *o, const gguf *g, arena *a, infer_error *err);

// Samples can miss a small edit. This changes with any, but also differs between copies.
INFER_PRIVATE uint64_t outline_stamp(const outline *o, const gguf *g);

#endif


enum { OUTLINE_SAMPLES = 16, OUTLINE_SAMPLE_BYTES = 4096 };

// With no bytes yet, it only measures.
static void outline_put(outline *o, const void *data, size_t size) {
    if (o->bytes) memcpy(o->bytes + o->size, data, size);
    o->size += size;
}

static void outline_put_uint(outline *o, uint64_t value, size_t size) {
    outline_put(o, &value, size);
}

static void outline_put_name(outline *o, text name) {
    outline_put_uint(o, name.size, 8);
    outline_put(o, name.data, name.size);
}

static bool outline_keeps(const gguf_value *v, text prefix) {
    text start = {v->name.data, min_u64(v->name.size, prefix.size)};
    return text_is(v->name, "general.architecture") || text_equal(start, prefix);
}

static void outline_write(outline *o, const gguf *g, text prefix) {
    const gguf_value *end = g->values + g->n_values;
    uint64_t n_kept = 0;
    for (const gguf_value *v = g->values; v < end; v++) n_kept += outline_keeps(v, prefix);
    o->size = 0;
    outline_put(o, "GGUF\3\0\0\0", 8);
    outline_put_uint(o, (uint64_t)g->n_tensors, 8);
    outline_put_uint(o, n_kept, 8);
    for (const gguf_value *v = g->values; v < end; v++) {
        if (!outline_keeps(v, prefix)) continue;
        outline_put_name(o, v->name);
        if (v->is_array) outline_put_uint(o, GGUF_TYPE_ARRAY, 4);
        outline_put_uint(o, v->type, 4);
        if (v->is_array) outline_put_uint(o, v->count, 8);
        outline_put(o, v->items.data, v->items.size);
    }
    for (const gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        outline_put_name(o, t->name);
        outline_put_uint(o, GGUF_MAX_DIMS, 4);
        outline_put(o, t->dims, sizeof t->dims);
        outline_put_uint(o, t->format->id, 4);
        outline_put_uint(o, 0, 8);
    }
}

// Small tensors are read whole, and every expert is sampled, since a fine-tune may change just one.
static bool outline_sample(outline *o, const gguf_tensor *t, infer_error *err) {
    uint8_t sample[OUTLINE_SAMPLE_BYTES];
    uint64_t n_samples = max_u64(t->dims[2], OUTLINE_SAMPLES);
    uint64_t stride = max_u64((t->size + n_samples - 1) / n_samples, sizeof sample);
    for (uint64_t at = 0; at < t->size; at += stride) {
        size_t size = (size_t)min_u64(t->size - at, sizeof sample);
        if (!file_read(t->file, sample, t->offset + at, size, err)) {
            error_prefix(err, t->file->name);
            return false;
        }
        o->fingerprint = hash_checksum(o->fingerprint, sample, size);
    }
    return true;
}

bool outline_make(outline *o, const gguf *g, arena *a, infer_error *err) {
    const char *name = "";
    if (!gguf_get_string(g, "general.architecture", &name, err)) return false;
    *o = (outline){0};
    outline_write(o, g, text_of(name));
    if (o->size > OUTLINE_MAX_BYTES)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "the model's keys and tensor names are over %d MiB", OUTLINE_MAX_BYTES >> 20);
    o->bytes = arena_alloc(a, o->size, 1, err);
    if (!o->bytes) return false;
    outline_write(o, g, text_of(name));
    o->fingerprint = hash_checksum(0, o->bytes, o->size);
    for (int i = 0; i < g->n_tensors; i++)
        if (!outline_sample(o, &g->tensors[i], err)) return false;
    return true;
}

uint64_t outline_stamp(const outline *o, const gguf *g) {
    uint64_t stamp = o->fingerprint;
    for (const file *f = g->files; f < g->files + g->n_files; f++) {
        const uint64_t facts[] = {f->size, f->modified};
        stamp = f->is_open ? hash_checksum(stamp, facts, sizeof facts)
                           : hash_checksum(stamp, f->memory, (size_t)f->size);
    }
    return stamp;
}

// ==== src/model/pretokenizer.c
// pretokenizer.c: each model's splitting regex as a list of rules, one to an alternative.
// The first rule that matches wins. None backtracks, and a run is read a few times at most.

// ==== src/model/pretokenizer.h
// pretokenizer.h: cuts text into the pieces that merges stay within.
#ifndef INFER_PRETOKENIZER_H
#define INFER_PRETOKENIZER_H


typedef enum pretokenizer {
    PRETOKENIZER_NONE,
    PRETOKENIZER_GPT2,
    PRETOKENIZER_SMOLLM,
    PRETOKENIZER_LLAMA3,
    PRETOKENIZER_QWEN2,
    PRETOKENIZER_QWEN35,
    PRETOKENIZER_GPT4O,
    PRETOKENIZER_KIMI,
} pretokenizer;

// The size of the piece that `rest` begins with, which is 0 only if `rest` is empty.
INFER_PRIVATE size_t pretokenizer_next(pretokenizer kind, text rest);

#endif


typedef struct split_rule {
    size_t (*match)(const struct split_rule *rule, text rest); // the bytes matched, or 0
    unsigned lead, body, tail;                                 // sets of classes
    size_t most;                                               // characters of body; 0: any number
    bool any_case;
} split_rule;

// Where a run of these classes that starts at `at` ends.
static size_t split_skip(text t, size_t at, unsigned classes, size_t most) {
    for (size_t count = 0; classes && (!most || count < most); count++) {
        unicode_char c = unicode_at(t, at);
        if (!(c.class_bit & classes)) break;
        at += c.size;
    }
    return at;
}

// lead? body{1,most} tail*
static size_t split_run(const split_rule *rule, text rest) {
    unicode_char first = unicode_at(rest, 0);
    if (!(first.class_bit & (rule->lead | rule->body))) return 0;
    size_t start = first.class_bit & rule->body ? 0 : first.size;
    size_t end = split_skip(rest, start, rule->body, rule->most);
    return end > start ? split_skip(rest, end, rule->tail, 0) : 0;
}

// 's|'t|'re|'ve|'m|'ll|'d
static size_t split_suffix(const split_rule *rule, text rest) {
    static const char *const suffixes[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
    if (!rest.size || rest.data[0] != '\'') return 0;
    char start[4] = "";
    memcpy(start, rest.data, min_u64(rest.size, 3));
    if (rule->any_case) {
        if (strcmp(start, "'\xc5\xbf") == 0) return 3; // U+017F, the long s, folds to s
        for (char *c = start; *c; c++)
            if (*c >= 'A' && *c <= 'Z') *c += 'a' - 'A';
    }
    for (int i = 0; i < COUNT_OF(suffixes); i++)
        if (strncmp(start, suffixes[i], strlen(suffixes[i])) == 0) return strlen(suffixes[i]);
    return 0;
}

// Where U* W+ that starts at `at` ends, or 0. U is upper case, W lower case, and `caseless` is
// both.
static size_t split_cased(text rest, size_t at, unsigned caseless) {
    size_t end = 0; // after the last character that U* could give back to W+
    unicode_char c;
    for (; (c = unicode_at(rest, at)).class_bit & (UNICODE_UPPER | caseless); at += c.size)
        if (c.class_bit & caseless) end = at + c.size;
    return c.class_bit & UNICODE_LOWER ? split_skip(rest, at, UNICODE_LOWER | caseless, 0) : end;
}

// lead? U* W+ suffix? | lead? U+ W* suffix?, where the body is in both U and W. A mark is a lead
// and also in the body. Once the first alternative has failed, the second can only be upper case.
static size_t split_word(const split_rule *rule, text rest) {
    unicode_char first = unicode_at(rest, 0);
    size_t start = first.class_bit & rule->lead ? first.size : 0;
    size_t end = split_cased(rest, start, rule->body);
    if (!end && first.class_bit & rule->body) end = first.size;
    if (!end && unicode_at(rest, start).class_bit & UNICODE_UPPER)
        end = split_skip(rest, start, UNICODE_UPPER, 0);
    return end ? end + split_suffix(rule, (text){rest.data + end, rest.size - end}) : 0;
}

// \s*tail: white space up to its last character in `tail`.
static size_t split_lines(const split_rule *rule, text rest) {
    size_t at = 0, end = 0;
    for (unicode_char c; (c = unicode_at(rest, at)).class_bit & UNICODE_SPACE; at += c.size)
        if (c.class_bit & rule->tail) end = at + c.size;
    return end;
}

// \s+(?!tail)|\s+: white space, which leaves its last character to lead a `tail` that follows.
static size_t split_spaces(const split_rule *rule, text rest) {
    size_t at = 0, last = 0;
    unicode_char c;
    for (; (c = unicode_at(rest, at)).class_bit & UNICODE_SPACE; at += c.size) last = at;
    return last && c.class_bit & rule->tail ? last : at;
}

enum {
    SPLIT_MAX_RULES = 6,
    SPLIT_SYMBOL = UNICODE_SYMBOL | UNICODE_MARK,                    // [^\s\p{L}\p{N}]
    SPLIT_LEAD = SPLIT_SYMBOL | UNICODE_BLANK | UNICODE_OTHER_SPACE, // [^\r\n\p{L}\p{N}]
    SPLIT_VISIBLE = SPLIT_SYMBOL | UNICODE_LETTER | UNICODE_NUMBER,  // \S
    SPLIT_CASELESS = UNICODE_CASELESS | UNICODE_HAN_LETTER | UNICODE_MARK,
};

// clang-format off
static const split_rule split_rules[][SPLIT_MAX_RULES] = {
    [PRETOKENIZER_GPT2] = {
        {split_suffix, .any_case = false},
        {split_run, .lead = UNICODE_BLANK, .body = UNICODE_LETTER},
        {split_run, .lead = UNICODE_BLANK, .body = UNICODE_NUMBER},
        {split_run, .lead = UNICODE_BLANK, .body = SPLIT_SYMBOL},
        {split_spaces, .tail = SPLIT_VISIBLE},
    },
    // GPT-2's after each digit has been cut out, so a digit is like the end of the text.
    [PRETOKENIZER_SMOLLM] = {
        {split_suffix, .any_case = false},
        {split_run, .lead = UNICODE_BLANK, .body = UNICODE_LETTER},
        {split_run, .body = UNICODE_NUMBER, .most = 1},
        {split_run, .lead = UNICODE_BLANK, .body = SPLIT_SYMBOL},
        {split_spaces, .tail = SPLIT_VISIBLE & ~UNICODE_NUMBER},
    },
    [PRETOKENIZER_LLAMA3] = {
        {split_suffix, .any_case = true},
        {split_run, .lead = SPLIT_LEAD, .body = UNICODE_LETTER},
        {split_run, .body = UNICODE_NUMBER, .most = 3},
        {split_run, .lead = UNICODE_BLANK, .body = SPLIT_SYMBOL, .tail = UNICODE_LINE_END},
        {split_lines, .tail = UNICODE_LINE_END},
        {split_spaces, .tail = SPLIT_VISIBLE},
    },
    [PRETOKENIZER_QWEN2] = {
        {split_suffix, .any_case = true},
        {split_run, .lead = SPLIT_LEAD, .body = UNICODE_LETTER},
        {split_run, .body = UNICODE_NUMBER, .most = 1},
        {split_run, .lead = UNICODE_BLANK, .body = SPLIT_SYMBOL, .tail = UNICODE_LINE_END},
        {split_lines, .tail = UNICODE_LINE_END},
        {split_spaces, .tail = SPLIT_VISIBLE},
    },
    [PRETOKENIZER_QWEN35] = {
        {split_suffix, .any_case = true},
        {split_run, .lead = SPLIT_LEAD, .body = UNICODE_LETTER | UNICODE_MARK},
        {split_run, .body = UNICODE_NUMBER, .most = 1},
        {split_run, .lead = UNICODE_BLANK, .body = UNICODE_SYMBOL, .tail = UNICODE_LINE_END},
        {split_lines, .tail = UNICODE_LINE_END},
        {split_spaces, .tail = SPLIT_VISIBLE},
    },
    [PRETOKENIZER_GPT4O] = {
        {split_word, .lead = SPLIT_LEAD, .body = SPLIT_CASELESS, .any_case = true},
        {split_run, .body = UNICODE_NUMBER, .most = 3},
        {split_run, .lead = UNICODE_BLANK, .body = SPLIT_SYMBOL,
                    .tail = UNICODE_LINE_END | UNICODE_SLASH},
        {split_lines, .tail = UNICODE_LINE_END},
        {split_spaces, .tail = SPLIT_VISIBLE},
    },
    [PRETOKENIZER_KIMI] = {
        {split_run, .body = UNICODE_HAN},
        {split_word, .lead = SPLIT_LEAD, .body = SPLIT_CASELESS & ~UNICODE_HAN, .any_case = true},
        {split_run, .body = UNICODE_NUMBER, .most = 3},
        {split_run, .lead = UNICODE_BLANK, .body = SPLIT_SYMBOL, .tail = UNICODE_LINE_END},
        {split_lines, .tail = UNICODE_LINE_END},
        {split_spaces, .tail = SPLIT_VISIBLE},
    },
};
// clang-format on

size_t pretokenizer_next(pretokenizer kind, text rest) {
    const split_rule *rules = split_rules[kind];
    for (int i = 0; rest.size && i < SPLIT_MAX_RULES && rules[i].match; i++) {
        size_t size = rules[i].match(&rules[i], rest);
        if (size) return size;
    }
    return rest.size;
}

// ==== src/model/specimen.c
// specimen.c: see specimen.h.

// ==== src/model/specimen.h
// specimen.h: a made-up model, for checking a device with no file at hand. Its tensors are invented
// as the architecture asks for them, and filled with seeded random weights when they are fetched.
#ifndef INFER_SPECIMEN_H
#define INFER_SPECIMEN_H


// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): this order reads best in tables
typedef struct specimen_shape {
    const char *architecture;
    const char *keys;     // "key=number ...", without the architecture's prefix
    const char *optional; // the tensors that it has, of those that a file may lack: " name ... "
    int n_vocab;
    struct {
        const char *part; // of a matrix's name; the last is "", which matches any
        format_id id;
    } formats[8];
    int norm_size; // of attn_q_norm, if it is listed as optional
    const char *cache_types[2];
} specimen_shape;

// It lives in the arena, which must stay in place.
INFER_PRIVATE const network *specimen_new(const specimen_shape *shape, arena *a, infer_error *err);

#endif


enum { SPECIMEN_KEYS = 48, SPECIMEN_TENSORS = 4096, SPECIMEN_NAME = 96 };
enum { SPECIMEN_BLOCKS = 61, SPECIMEN_BLOCK_BYTES = 256 }; // to draw a matrix from

typedef struct specimen {
    specimen_shape shape;
    arena *arena;
    gguf gguf;
    network net;
    int n_invented;
    gguf_value values[SPECIMEN_KEYS];
    char keys[SPECIMEN_KEYS][SPECIMEN_NAME], names[SPECIMEN_TENSORS][SPECIMEN_NAME];
    uint8_t items[SPECIMEN_KEYS][SPECIMEN_NAME];
    gguf_tensor tensors[SPECIMEN_TENSORS], any;
    file files[SPECIMEN_TENSORS];

    const format *drawn; // the format of `blocks`
    uint8_t blocks[SPECIMEN_BLOCKS][SPECIMEN_BLOCK_BYTES];
} specimen;

static const gguf_tensor *specimen_invent(void *user, const char *name, const uint64_t *dims) {
    specimen *s = user;
    if (!dims) {
        char word[SPECIMEN_NAME];
        snprintf(word, sizeof word, " %s ",
                 strncmp(name, "blk.", 4) == 0 ? strchr(name + 4, '.') + 1 : name);
        return strstr(s->shape.optional, word) || strcmp(name, "token_embd.weight") == 0 ? &s->any
                                                                                         : NULL;
    }
    int at = s->n_invented, rule = 0;
    for (int i = 0; i < at; i++)
        if (strcmp(s->names[i], name) == 0) return &s->tensors[i];
    if (at == SPECIMEN_TENSORS) return NULL;
    while (!strstr(name, s->shape.formats[rule].part)) rule++;
    bool is_exact =
        dims[1] == 1 || strstr(name, "conv1d") || strstr(name, "gate_inp") || strstr(name, ".bias");
    const format *f = format_find(is_exact ? FORMAT_F32 : s->shape.formats[rule].id);
    snprintf(s->names[at], SPECIMEN_NAME, "%s", name);
    s->tensors[at] =
        (gguf_tensor){text_of(s->names[at]), f, {dims[0], dims[1], dims[2], 1},
                      &s->files[at],         0, format_bytes(f, (int)dims[0]) * dims[1] * dims[2]};
    s->gguf.n_tensors = ++s->n_invented;
    return &s->tensors[at];
}

static uint64_t specimen_random(uint64_t *seed) {
    return *seed = hash_checksum(1, seed, sizeof *seed);
}

// Random bytes make a good block of any format, if they are thrown back until its size is right.
static void specimen_draw_blocks(specimen *s, const format *f) {
    uint64_t seed = f->id;
    for (int i = 0; i < SPECIMEN_BLOCKS;) {
        for (int at = 0; at < f->block_bytes; at += 8)
            memcpy(s->blocks[i] + at, &(uint64_t){specimen_random(&seed)}, 8);
        float values[SPECIMEN_BLOCK_BYTES], mean_square = 0;
        format_to_floats(f, s->blocks[i], values, f->block_weights);
        for (int at = 0; at < f->block_weights; at++)
            mean_square += values[at] * values[at] / (float)f->block_weights;
        i += mean_square > 0.001F && mean_square < 0.01F;
    }
    s->drawn = f;
}

static bool specimen_fetch(void *user, const gguf_tensor *t, infer_error *err) {
    specimen *s = user;
    file *f = &s->files[t - s->tensors];
    if (f->memory) return true;
    uint8_t *bytes = arena_reserve(s->arena, (size_t)t->size, 1, err);
    *f = (file){t->name.data, t->size, .memory = bytes};
    if (!bytes) return false;
    uint64_t seed = hash_checksum(0, t->name.data, t->name.size);
    bool is_decay = strstr(t->name.data, "ssm_a") && t->dims[1] == 1,
         is_norm = strstr(t->name.data, "norm") || strstr(t->name.data, "scale") ||
                   strstr(t->name.data, "sinks");
    if (s->drawn != t->format) specimen_draw_blocks(s, t->format);
    for (size_t at = 0, size = (size_t)t->format->block_bytes; at < t->size; at += size) {
        uint64_t random = specimen_random(&seed);
        float value = (0.5F + (float)(random >> 40) * 0x1p-24F) * (is_decay ? -0.1F : 1);
        memcpy(bytes + at,
               is_decay || is_norm ? (void *)&value : s->blocks[random % SPECIMEN_BLOCKS], size);
    }
    return true;
}

static void specimen_add_key(specimen *s, const char *prefix, text key, uint32_t type,
                             const void *item, size_t size) {
    int at = s->gguf.n_values++;
    snprintf(s->keys[at], SPECIMEN_NAME, "%s.%.*s", prefix, TEXT_ARGS(key));
    s->values[at] = (gguf_value){
        text_of(s->keys[at]), type, false, 1, {memcpy(s->items[at], item, size), .size = size}};
}

const network *specimen_new(const specimen_shape *shape, arena *a, infer_error *err) {
    enum { TYPE_U32 = 4, TYPE_F32 = 6, TYPE_STRING = 8 };
    specimen *s = arena_alloc(a, 1, sizeof *s, err);
    if (!s) return NULL;
    s->shape = *shape;
    s->arena = a;
    s->any.dims[0] = (uint64_t)shape->norm_size;
    s->any.dims[1] = (uint64_t)shape->n_vocab;
    s->gguf = (gguf){.values = s->values,
                     .tensors = s->tensors,
                     .n_tensors = SPECIMEN_TENSORS,
                     .fetch = specimen_fetch,
                     .invent = specimen_invent,
                     .user = s};
    struct {
        uint64_t size;
        char letters[32];
    } name = {strlen(shape->architecture), ""};
    snprintf(name.letters, sizeof name.letters, "%s", shape->architecture);
    specimen_add_key(s, "general", text_of("architecture"), TYPE_STRING, &name, sizeof name);
    specimen_add_key(s, shape->architecture, text_of("attention.layer_norm_rms_epsilon"), TYPE_F32,
                     &(float){0.01F}, 4);
    for (char *at = (char *)shape->keys; *(at += strspn(at, " "));) {
        text key = {at, strcspn(at, "=")};
        uint32_t value = (uint32_t)strtoul(at + key.size + 1, &at, 10);
        specimen_add_key(s, shape->architecture, key, TYPE_U32, &value, sizeof value);
    }
    return gguf_sort_values(&s->gguf, err) && network_load(&s->net, &s->gguf, a, err) &&
                   network_set_cache(&s->net, shape->cache_types[0], shape->cache_types[1], err)
               ? &s->net
               : NULL;
}

// ==== src/model/tokenizer.c
// tokenizer.c: picks the tokenizer that a file names, and takes text through it: special tokens are
// cut out, what lies between them is split into pieces, and each piece is merged.

// ==== src/model/tokenizer.h
// tokenizer.h: text to tokens and back, with the vocabulary in a GGUF file's metadata.
#ifndef INFER_TOKENIZER_H
#define INFER_TOKENIZER_H


typedef struct tokenizer tokenizer;

typedef struct tokenizer_info {
    int n_tokens;
    infer_token bos, eos; // -1: none
} tokenizer_info;

// The result lives in the arena, may point into the metadata, and never changes.
INFER_PRIVATE const tokenizer *tokenizer_load(const gguf *g, arena *a, tokenizer_info *info,
                                              infer_error *err);

// These behave as infer_tokenize, infer_token_text and infer_token_flags.
INFER_PRIVATE int tokenizer_encode(const tokenizer *t, text input, unsigned flags,
                                   infer_token *tokens, int capacity, infer_error *err);
INFER_PRIVATE text tokenizer_text(const tokenizer *t, infer_token token);
INFER_PRIVATE unsigned tokenizer_flags(const tokenizer *t, infer_token token);

#endif


enum { TOKENIZER_MAX_INPUT = 1 << 29 }; // bytes; keeps every count within an int

typedef struct tokenizer_kind {
    const char *model, *pre; // the values of those keys; a NULL `pre` takes any
    const char *aliases;     // other values of `pre` that mean the same, separated by spaces
    pretokenizer split;
    bool whole_pieces; // a piece that is itself a token is not merged
    bool add_bos;      // unless the file says otherwise
    bool force_bos;    // even if it does
    vocabulary_style style;
} tokenizer_kind;

static const tokenizer_kind tokenizer_kinds[] = {
    {"gpt2", "gpt-2",
     "a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v2-de jina-v2-es mellum "
     "modern-bert mpt olmo phi-2 trillion",
     PRETOKENIZER_GPT2, .style.byte_level = true},
    {"gpt2", "smollm", "codeshell command-r exaone mellum2 minerva-7b refact starcoder",
     PRETOKENIZER_SMOLLM, .style.byte_level = true},
    {"gpt2", "llama-bpe", "falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0 pixtral",
     PRETOKENIZER_LLAMA3, .style.byte_level = true, .whole_pieces = true, .add_bos = true},
    {"gpt2", "smaug-bpe", "dbrx", PRETOKENIZER_LLAMA3, .style.byte_level = true},
    {"gpt2", "qwen2", "deepseek-r1-qwen f2llmv2 hunyuan kormo megrez solar-open stablelm2",
     PRETOKENIZER_QWEN2, .style.byte_level = true},
    {"gpt2", "qwen35", "", PRETOKENIZER_QWEN35, .style.byte_level = true},
    {"gpt2", "glm4", "chatglm-bpe", PRETOKENIZER_LLAMA3,
     .style = {.byte_level = true, .stops = {"<|user|>", "<|observation|>"}}, .whole_pieces = true},
    {"gpt2", "minimax-m2", "", PRETOKENIZER_GPT4O,
     .style = {.byte_level = true, .stops = {"[e~["}}},
    {"gpt2", "gpt-4o", "", PRETOKENIZER_GPT4O,
     .style = {.byte_level = true, .stops = {"<|return|>", "<|call|>"}, .not_stop = "<|end|>"},
     .whole_pieces = true},
    {"gpt2", "kimi-k2", "", PRETOKENIZER_KIMI,
     .style = {.byte_level = true, .stops = {"[EOS]", "[EOT]"}}, .whole_pieces = true},
    {"llama", NULL, "", PRETOKENIZER_NONE, .style.scored = true, .add_bos = true},
    {"gemma4", NULL, "", PRETOKENIZER_NONE,
     .style = {.stops = {"<eos>", "<turn|>", "<|tool_response>"}, .not_stop = "</s>"},
     .force_bos = true},
};

struct tokenizer {
    const tokenizer_kind *kind;
    vocabulary vocabulary;
    allocator allocator;
    infer_token first;   // what INFER_TOKENIZE_BOS adds, or -1
    infer_token unknown; // for characters that even bytes cannot spell, or -1
    bool space_first;    // text gets a leading space, and again after each special token
};

// ---- Loading

static bool tokenizer_answers_to(const tokenizer_kind *kind, const char *pre) {
    if (!kind->pre || strcmp(kind->pre, pre) == 0) return true;
    for (const char *rest = kind->aliases; *rest;) {
        text alias = {rest, strcspn(rest, " ")};
        if (text_is(alias, pre)) return true;
        rest += alias.size + (rest[alias.size] == ' ');
    }
    return false;
}

static bool tokenizer_choose(tokenizer *t, const gguf *g, infer_error *err) {
    const char *model = NULL, *pre = "";
    if (!gguf_get_string(g, VOCABULARY_KEY("model"), &model, err) ||
        !gguf_get_string(g, VOCABULARY_KEY("pre"), &pre, err))
        return false;
    if (!model) return FAIL(err, INFER_ERROR_FORMAT, "%s is missing", VOCABULARY_KEY("model"));

    char models[128] = "", pres[256] = "";
    for (int i = 0; i < COUNT_OF(tokenizer_kinds); i++) {
        t->kind = &tokenizer_kinds[i];
        if (i == 0 || strcmp(t->kind->model, tokenizer_kinds[i - 1].model) != 0)
            list_append(models, sizeof models, t->kind->model);
        if (strcmp(t->kind->model, model) != 0) continue;
        if (tokenizer_answers_to(t->kind, pre)) return true;
        list_append(pres, sizeof pres, t->kind->pre);
    }
    if (!*pres)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "tokenizer '%.80s' is not supported; infer runs %s", model, models);
    if (!*pre)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "%s is missing, as in old files: convert the model again; infer runs %s",
                    VOCABULARY_KEY("pre"), pres);
    return FAIL(err, INFER_ERROR_UNSUPPORTED,
                "pre-tokenizer '%.80s' is not supported; infer runs %s", pre, pres);
}

static bool tokenizer_read_settings(tokenizer *t, const gguf *g, tokenizer_info *info,
                                    infer_error *err) {
    vocabulary *v = &t->vocabulary;
    int last = v->n_tokens - 1, unknown = -1, bos = -1, eos = -1, eot = -1, eom = -1;
    int add_bos = t->kind->add_bos, space_first = v->style.scored;
    if (v->style.scored && last >= 2) { // SentencePiece's defaults
        unknown = 0;
        bos = 1;
        eos = 2;
    }
    if (!gguf_get_int(g, VOCABULARY_KEY("unknown_token_id"), 0, last, &unknown, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("bos_token_id"), 0, last, &bos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("eos_token_id"), 0, last, &eos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("eot_token_id"), 0, last, &eot, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("eom_token_id"), 0, last, &eom, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("add_bos_token"), 0, 1, &add_bos, err) ||
        !gguf_get_int(g, VOCABULARY_KEY("add_space_prefix"), 0, 1, &space_first, err))
        return false;

    const int stops[] = {eos, eot, eom};
    const char *not_stop = v->style.not_stop;
    for (int i = 0; i < COUNT_OF(stops); i++)
        if (stops[i] >= 0 && !(not_stop && text_is(vocabulary_text(v, stops[i]), not_stop)))
            v->flags[stops[i]] |= INFER_TOKEN_STOP;
    t->first = add_bos || t->kind->force_bos ? bos : -1;
    t->unknown = unknown;
    t->space_first = space_first;
    *info = (tokenizer_info){.n_tokens = v->n_tokens, .bos = bos, .eos = eos};
    return true;
}

const tokenizer *tokenizer_load(const gguf *g, arena *a, tokenizer_info *info, infer_error *err) {
    tokenizer *t = arena_alloc(a, 1, sizeof *t, err);
    if (!t || !tokenizer_choose(t, g, err) ||
        !vocabulary_load(&t->vocabulary, g, t->kind->style, a, err) ||
        !tokenizer_read_settings(t, g, info, err))
        return NULL;
    t->allocator = a->allocator;
    return t;
}

// ---- Encoding

typedef struct tokenizer_job {
    const tokenizer *tokenizer;
    merger merger;
    infer_token *tokens;
    int capacity, count;
    infer_token last;
} tokenizer_job;

static void tokenizer_emit(tokenizer_job *job, infer_token token) {
    if (job->count < job->capacity) job->tokens[job->count] = token;
    job->count++;
    job->last = token;
}

// As in SentencePiece, one unknown token stands for a whole run of what cannot be spelled.
static void tokenizer_emit_bytes(tokenizer_job *job, const char *bytes, int size) {
    const tokenizer *t = job->tokenizer;
    for (int i = 0; i < size; i++) {
        infer_token token = t->vocabulary.byte_tokens[(uint8_t)bytes[i]];
        if (token >= 0)
            tokenizer_emit(job, token);
        else if (t->unknown >= 0 && job->last != t->unknown)
            tokenizer_emit(job, t->unknown);
    }
}

static bool tokenizer_encode_piece(tokenizer_job *job, text piece, infer_error *err) {
    const tokenizer *t = job->tokenizer;
    infer_token whole = t->kind->whole_pieces ? vocabulary_find(&t->vocabulary, piece) : -1;
    if (whole >= 0) {
        tokenizer_emit(job, whole);
        return true;
    }
    merger *m = &job->merger;
    if (!merge_piece(m, piece, t->space_first, err)) return false;
    for (int at = 0; at < m->size; at = m->symbols[at].next) {
        if (m->symbols[at].token >= 0)
            tokenizer_emit(job, m->symbols[at].token);
        else
            tokenizer_emit_bytes(job, m->bytes + at, m->symbols[at].next - at);
    }
    return true;
}

static text tokenizer_after(text t, size_t size) { return (text){t.data + size, t.size - size}; }

static bool tokenizer_encode_plain(tokenizer_job *job, text rest, infer_error *err) {
    while (rest.size) {
        text piece = {rest.data, pretokenizer_next(job->tokenizer->kind->split, rest)};
        if (!tokenizer_encode_piece(job, piece, err)) return false;
        rest = tokenizer_after(rest, piece.size);
    }
    return true;
}

static bool tokenizer_encode_all(tokenizer_job *job, text rest, bool with_control,
                                 infer_error *err) {
    const vocabulary *v = &job->tokenizer->vocabulary;
    for (size_t at = 0; at < rest.size;) {
        infer_token special = vocabulary_match_special(v, tokenizer_after(rest, at), with_control);
        if (special < 0) {
            at++;
            continue;
        }
        if (!tokenizer_encode_plain(job, (text){rest.data, at}, err)) return false;
        tokenizer_emit(job, special);
        rest = tokenizer_after(rest, at + vocabulary_text(v, special).size);
        at = 0;
    }
    return tokenizer_encode_plain(job, rest, err);
}

static bool tokenizer_check_arguments(text input, unsigned flags, const infer_token *tokens,
                                      int capacity, infer_error *err) {
    if (!input.data && input.size) return FAIL(err, INFER_ERROR_ARGUMENT, "the text is NULL");
    if (input.size > TOKENIZER_MAX_INPUT)
        return FAIL(err, INFER_ERROR_ARGUMENT, "the text has %zu bytes; the limit is %d",
                    input.size, TOKENIZER_MAX_INPUT);
    if (flags & ~(unsigned)(INFER_TOKENIZE_BOS | INFER_TOKENIZE_SPECIAL))
        return FAIL(err, INFER_ERROR_ARGUMENT, "unknown tokenizer flags in %#x", flags);
    if (capacity < 0)
        return FAIL(err, INFER_ERROR_ARGUMENT, "capacity is %d; it must be at least 0", capacity);
    if (capacity && !tokens)
        return FAIL(err, INFER_ERROR_ARGUMENT, "capacity is %d, but tokens is NULL", capacity);
    return true;
}

int tokenizer_encode(const tokenizer *t, text input, unsigned flags, infer_token *tokens,
                     int capacity, infer_error *err) {
    if (!tokenizer_check_arguments(input, flags, tokens, capacity, err)) return -1;
    tokenizer_job job = {
        .tokenizer = t,
        .merger = {.vocabulary = &t->vocabulary, .scratch = {.allocator = t->allocator}},
        .tokens = tokens,
        .capacity = capacity,
        .last = -1,
    };
    bool with_control = flags & INFER_TOKENIZE_SPECIAL;
    if (flags & INFER_TOKENIZE_BOS && t->first >= 0 && // a template may have written it already
        vocabulary_match_special(&t->vocabulary, input, with_control) != t->first)
        tokenizer_emit(&job, t->first);
    bool ok = tokenizer_encode_all(&job, input, with_control, err);
    arena_free(&job.merger.scratch);
    return ok ? job.count : -1;
}

text tokenizer_text(const tokenizer *t, infer_token token) {
    bool exists = token >= 0 && token < t->vocabulary.n_tokens;
    return exists ? vocabulary_text(&t->vocabulary, token) : text_of("");
}

unsigned tokenizer_flags(const tokenizer *t, infer_token token) {
    return token >= 0 && token < t->vocabulary.n_tokens ? t->vocabulary.flags[token] : 0;
}

// ==== src/model/unicode.c
// unicode.c: reads UTF-8 and looks characters up in the generated table.


// ==== src/model/unicode_table.h
// unicode_table.h: generated by tools/make_unicode_table.py; do not edit.
// Derived from the Unicode Character Database 16.0.0, copyright Unicode, Inc., under the
// Unicode License v3 (https://www.unicode.org/license.txt).
#ifndef INFER_UNICODE_TABLE_H
#define INFER_UNICODE_TABLE_H


// clang-format off
// The bit number of each ASCII character's class.
static const uint8_t unicode_ascii[128] = {
    0,0,0,0,0,0,0,0,0,8,7,8,8,7,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,
    6,0,0,0,0,0,0,0,0,0,0,0,0,0,0,9,5,5,5,5,5,5,5,5,5,5,0,0,0,0,0,0,
    0,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,0,0,0,0,0,
    0,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,2,0,0,0,0,0,
};

// The rest as runs of one class. The last hex digit is the bit number; the others, the run's start.
static const uint32_t unicode_runs[] = {
    0x000800,0x000858,0x000860,0x000a08,0x000a10,0x000aa3,0x000ab0,0x000b25,0x000b40,0x000b52,
    0x000b60,0x000b95,0x000ba3,0x000bb0,0x000bc5,0x000bf0,0x000c01,0x000d70,0x000d81,0x000df2,
    0x000f70,0x000f82,0x001001,0x001012,0x001021,0x001032,0x001041,0x001052,0x001061,0x001072,
    0x001081,0x001092,0x0010a1,0x0010b2,0x0010c1,0x0010d2,0x0010e1,0x0010f2,0x001101,0x001112,
    0x001121,0x001132,0x001141,0x001152,0x001161,0x001172,0x001181,0x001192,0x0011a1,0x0011b2,
    0x0011c1,0x0011d2,0x0011e1,0x0011f2,0x001201,0x001212,0x001221,0x001232,0x001241,0x001252,
    0x001261,0x001272,0x001281,0x001292,0x0012a1,0x0012b2,0x0012c1,0x0012d2,0x0012e1,0x0012f2,
    0x001301,0x001312,0x001321,0x001332,0x001341,0x001352,0x001361,0x001372,0x001391,0x0013a2,
    0x0013b1,0x0013c2,0x0013d1,0x0013e2,0x0013f1,0x001402,0x001411,0x001422,0x001431,0x001442,
    0x001451,0x001462,0x001471,0x001482,0x0014a1,0x0014b2,0x0014c1,0x0014d2,0x0014e1,0x0014f2,
    0x001501,0x001512,0x001521,0x001532,0x001541,0x001552,0x001561,0x001572,0x001581,0x001592,
    0x0015a1,0x0015b2,0x0015c1,0x0015d2,0x0015e1,0x0015f2,0x001601,0x001612,0x001621,0x001632,
    0x001641,0x001652,0x001661,0x001672,0x001681,0x001692,0x0016a1,0x0016b2,0x0016c1,0x0016d2,
    0x0016e1,0x0016f2,0x001701,0x001712,0x001721,0x001732,0x001741,0x001752,0x001761,0x001772,
    0x001781,0x0017a2,0x0017b1,0x0017c2,0x0017d1,0x0017e2,0x001811,0x001832,0x001841,0x001852,
    0x001861,0x001882,0x001891,0x0018c2,0x0018e1,0x001922,0x001931,0x001952,0x001961,0x001992,
    0x0019c1,0x0019e2,0x0019f1,0x001a12,0x001a21,0x001a32,0x001a41,0x001a52,0x001a61,0x001a82,
    0x001a91,0x001aa2,0x001ac1,0x001ad2,0x001ae1,0x001b02,0x001b11,0x001b42,0x001b51,0x001b62,
    0x001b71,0x001b92,0x001bb3,0x001bc1,0x001bd2,0x001c03,0x001c41,0x001c62,0x001c71,0x001c92,
    0x001ca1,0x001cc2,0x001cd1,0x001ce2,0x001cf1,0x001d02,0x001d11,0x001d22,0x001d31,0x001d42,
    0x001d51,0x001d62,0x001d71,0x001d82,0x001d91,0x001da2,0x001db1,0x001dc2,0x001de1,0x001df2,
    0x001e01,0x001e12,0x001e21,0x001e32,0x001e41,0x001e52,0x001e61,0x001e72,0x001e81,0x001e92,
    0x001ea1,0x001eb2,0x001ec1,0x001ed2,0x001ee1,0x001ef2,0x001f11,0x001f32,0x001f41,0x001f52,
    0x001f61,0x001f92,0x001fa1,0x001fb2,0x001fc1,0x001fd2,0x001fe1,0x001ff2,0x002001,0x002012,
    0x002021,0x002032,0x002041,0x002052,0x002061,0x002072,0x002081,0x002092,0x0020a1,0x0020b2,
    0x0020c1,0x0020d2,0x0020e1,0x0020f2,0x002101,0x002112,0x002121,0x002132,0x002141,0x002152,
    0x002161,0x002172,0x002181,0x002192,0x0021a1,0x0021b2,0x0021c1,0x0021d2,0x0021e1,0x0021f2,
    0x002201,0x002212,0x002221,0x002232,0x002241,0x002252,0x002261,0x002272,0x002281,0x002292,
    0x0022a1,0x0022b2,0x0022c1,0x0022d2,0x0022e1,0x0022f2,0x002301,0x002312,0x002321,0x002332,
    0x0023a1,0x0023c2,0x0023d1,0x0023f2,0x002411,0x002422,0x002431,0x002472,0x002481,0x002492,
    0x0024a1,0x0024b2,0x0024c1,0x0024d2,0x0024e1,0x0024f2,0x002943,0x002952,0x002b03,0x002c20,
    0x002c63,0x002d20,0x002e03,0x002e50,0x002ec3,0x002ed0,0x002ee3,0x002ef0,0x003004,0x003701,
    0x003712,0x003721,0x003732,0x003743,0x003750,0x003761,0x003772,0x003780,0x0037a3,0x0037b2,
    0x0037e0,0x0037f1,0x003800,0x003861,0x003870,0x003881,0x0038b0,0x0038c1,0x0038d0,0x0038e1,
    0x003902,0x003911,0x003a20,0x003a31,0x003ac2,0x003cf1,0x003d02,0x003d21,0x003d52,0x003d81,
    0x003d92,0x003da1,0x003db2,0x003dc1,0x003dd2,0x003de1,0x003df2,0x003e01,0x003e12,0x003e21,
    0x003e32,0x003e41,0x003e52,0x003e61,0x003e72,0x003e81,0x003e92,0x003ea1,0x003eb2,0x003ec1,
    0x003ed2,0x003ee1,0x003ef2,0x003f41,0x003f52,0x003f60,0x003f71,0x003f82,0x003f91,0x003fb2,
    0x003fd1,0x004302,0x004601,0x004612,0x004621,0x004632,0x004641,0x004652,0x004661,0x004672,
    0x004681,0x004692,0x0046a1,0x0046b2,0x0046c1,0x0046d2,0x0046e1,0x0046f2,0x004701,0x004712,
    0x004721,0x004732,0x004741,0x004752,0x004761,0x004772,0x004781,0x004792,0x0047a1,0x0047b2,
    0x0047c1,0x0047d2,0x0047e1,0x0047f2,0x004801,0x004812,0x004820,0x004834,0x0048a1,0x0048b2,
    0x0048c1,0x0048d2,0x0048e1,0x0048f2,0x004901,0x004912,0x004921,0x004932,0x004941,0x004952,
    0x004961,0x004972,0x004981,0x004992,0x0049a1,0x0049b2,0x0049c1,0x0049d2,0x0049e1,0x0049f2,
    0x004a01,0x004a12,0x004a21,0x004a32,0x004a41,0x004a52,0x004a61,0x004a72,0x004a81,0x004a92,
    0x004aa1,0x004ab2,0x004ac1,0x004ad2,0x004ae1,0x004af2,0x004b01,0x004b12,0x004b21,0x004b32,
    0x004b41,0x004b52,0x004b61,0x004b72,0x004b81,0x004b92,0x004ba1,0x004bb2,0x004bc1,0x004bd2,
    0x004be1,0x004bf2,0x004c01,0x004c22,0x004c31,0x004c42,0x004c51,0x004c62,0x004c71,0x004c82,
    0x004c91,0x004ca2,0x004cb1,0x004cc2,0x004cd1,0x004ce2,0x004d01,0x004d12,0x004d21,0x004d32,
    0x004d41,0x004d52,0x004d61,0x004d72,0x004d81,0x004d92,0x004da1,0x004db2,0x004dc1,0x004dd2,
    0x004de1,0x004df2,0x004e01,0x004e12,0x004e21,0x004e32,0x004e41,0x004e52,0x004e61,0x004e72,
    0x004e81,0x004e92,0x004ea1,0x004eb2,0x004ec1,0x004ed2,0x004ee1,0x004ef2,0x004f01,0x004f12,
    0x004f21,0x004f32,0x004f41,0x004f52,0x004f61,0x004f72,0x004f81,0x004f92,0x004fa1,0x004fb2,
    0x004fc1,0x004fd2,0x004fe1,0x004ff2,0x005001,0x005012,0x005021,0x005032,0x005041,0x005052,
    0x005061,0x005072,0x005081,0x005092,0x0050a1,0x0050b2,0x0050c1,0x0050d2,0x0050e1,0x0050f2,
    0x005101,0x005112,0x005121,0x005132,0x005141,0x005152,0x005161,0x005172,0x005181,0x005192,
    0x0051a1,0x0051b2,0x0051c1,0x0051d2,0x0051e1,0x0051f2,0x005201,0x005212,0x005221,0x005232,
    0x005241,0x005252,0x005261,0x005272,0x005281,0x005292,0x0052a1,0x0052b2,0x0052c1,0x0052d2,
    0x0052e1,0x0052f2,0x005300,0x005311,0x005570,0x005593,0x0055a0,0x005602,0x005890,0x005914,
    0x005be0,0x005bf4,0x005c00,0x005c14,0x005c30,0x005c44,0x005c60,0x005c74,0x005c80,0x005d03,
    0x005eb0,0x005ef3,0x005f30,0x006104,0x0061b0,0x006203,0x0064b4,0x006605,0x0066a0,0x0066e3,
    0x006704,0x006713,0x006d40,0x006d53,0x006d64,0x006dd0,0x006df4,0x006e53,0x006e74,0x006e90,
    0x006ea4,0x006ee3,0x006f05,0x006fa3,0x006fd0,0x006ff3,0x007000,0x007103,0x007114,0x007123,
    0x007304,0x0074b0,0x0074d3,0x007a64,0x007b13,0x007b20,0x007c05,0x007ca3,0x007eb4,0x007f43,
    0x007f60,0x007fa3,0x007fb0,0x007fd4,0x007fe0,0x008003,0x008164,0x0081a3,0x0081b4,0x008243,
    0x008254,0x008283,0x008294,0x0082e0,0x008403,0x008594,0x0085c0,0x008603,0x0086b0,0x008703,
    0x008880,0x008893,0x0088f0,0x008974,0x008a03,0x008ca4,0x008e20,0x008e34,0x009043,0x0093a4,
    0x0093d3,0x0093e4,0x009503,0x009514,0x009583,0x009624,0x009640,0x009665,0x009700,0x009713,
    0x009814,0x009840,0x009853,0x0098d0,0x0098f3,0x009910,0x009933,0x009a90,0x009aa3,0x009b10,
    0x009b23,0x009b30,0x009b63,0x009ba0,0x009bc4,0x009bd3,0x009be4,0x009c50,0x009c74,0x009c90,
    0x009cb4,0x009ce3,0x009cf0,0x009d74,0x009d80,0x009dc3,0x009de0,0x009df3,0x009e24,0x009e40,
    0x009e65,0x009f03,0x009f20,0x009f45,0x009fa0,0x009fc3,0x009fd0,0x009fe4,0x009ff0,0x00a014,
    0x00a040,0x00a053,0x00a0b0,0x00a0f3,0x00a110,0x00a133,0x00a290,0x00a2a3,0x00a310,0x00a323,
    0x00a340,0x00a353,0x00a370,0x00a383,0x00a3a0,0x00a3c4,0x00a3d0,0x00a3e4,0x00a430,0x00a474,
    0x00a490,0x00a4b4,0x00a4e0,0x00a514,0x00a520,0x00a593,0x00a5d0,0x00a5e3,0x00a5f0,0x00a665,
    0x00a704,0x00a723,0x00a754,0x00a760,0x00a814,0x00a840,0x00a853,0x00a8e0,0x00a8f3,0x00a920,
    0x00a933,0x00aa90,0x00aaa3,0x00ab10,0x00ab23,0x00ab40,0x00ab53,0x00aba0,0x00abc4,0x00abd3,
    0x00abe4,0x00ac60,0x00ac74,0x00aca0,0x00acb4,0x00ace0,0x00ad03,0x00ad10,0x00ae03,0x00ae24,
    0x00ae40,0x00ae65,0x00af00,0x00af93,0x00afa4,0x00b000,0x00b014,0x00b040,0x00b053,0x00b0d0,
    0x00b0f3,0x00b110,0x00b133,0x00b290,0x00b2a3,0x00b310,0x00b323,0x00b340,0x00b353,0x00b3a0,
    0x00b3c4,0x00b3d3,0x00b3e4,0x00b450,0x00b474,0x00b490,0x00b4b4,0x00b4e0,0x00b554,0x00b580,
    0x00b5c3,0x00b5e0,0x00b5f3,0x00b624,0x00b640,0x00b665,0x00b700,0x00b713,0x00b725,0x00b780,
    0x00b824,0x00b833,0x00b840,0x00b853,0x00b8b0,0x00b8e3,0x00b910,0x00b923,0x00b960,0x00b993,
    0x00b9b0,0x00b9c3,0x00b9d0,0x00b9e3,0x00ba00,0x00ba33,0x00ba50,0x00ba83,0x00bab0,0x00bae3,
    0x00bba0,0x00bbe4,0x00bc30,0x00bc64,0x00bc90,0x00bca4,0x00bce0,0x00bd03,0x00bd10,0x00bd74,
    0x00bd80,0x00be65,0x00bf30,0x00c004,0x00c053,0x00c0d0,0x00c0e3,0x00c110,0x00c123,0x00c290,
    0x00c2a3,0x00c3a0,0x00c3c4,0x00c3d3,0x00c3e4,0x00c450,0x00c464,0x00c490,0x00c4a4,0x00c4e0,
    0x00c554,0x00c570,0x00c583,0x00c5b0,0x00c5d3,0x00c5e0,0x00c603,0x00c624,0x00c640,0x00c665,
    0x00c700,0x00c785,0x00c7f0,0x00c803,0x00c814,0x00c840,0x00c853,0x00c8d0,0x00c8e3,0x00c910,
    0x00c923,0x00ca90,0x00caa3,0x00cb40,0x00cb53,0x00cba0,0x00cbc4,0x00cbd3,0x00cbe4,0x00cc50,
    0x00cc64,0x00cc90,0x00cca4,0x00cce0,0x00cd54,0x00cd70,0x00cdd3,0x00cdf0,0x00ce03,0x00ce24,
    0x00ce40,0x00ce65,0x00cf00,0x00cf13,0x00cf34,0x00cf40,0x00d004,0x00d043,0x00d0d0,0x00d0e3,
    0x00d110,0x00d123,0x00d3b4,0x00d3d3,0x00d3e4,0x00d450,0x00d464,0x00d490,0x00d4a4,0x00d4e3,
    0x00d4f0,0x00d543,0x00d574,0x00d585,0x00d5f3,0x00d624,0x00d640,0x00d665,0x00d790,0x00d7a3,
    0x00d800,0x00d814,0x00d840,0x00d853,0x00d970,0x00d9a3,0x00db20,0x00db33,0x00dbc0,0x00dbd3,
    0x00dbe0,0x00dc03,0x00dc70,0x00dca4,0x00dcb0,0x00dcf4,0x00dd50,0x00dd64,0x00dd70,0x00dd84,
    0x00de00,0x00de65,0x00df00,0x00df24,0x00df40,0x00e013,0x00e314,0x00e323,0x00e344,0x00e3b0,
    0x00e403,0x00e474,0x00e4f0,0x00e505,0x00e5a0,0x00e813,0x00e830,0x00e843,0x00e850,0x00e863,
    0x00e8b0,0x00e8c3,0x00ea40,0x00ea53,0x00ea60,0x00ea73,0x00eb14,0x00eb23,0x00eb44,0x00ebd3,
    0x00ebe0,0x00ec03,0x00ec50,0x00ec63,0x00ec70,0x00ec84,0x00ecf0,0x00ed05,0x00eda0,0x00edc3,
    0x00ee00,0x00f003,0x00f010,0x00f184,0x00f1a0,0x00f205,0x00f340,0x00f354,0x00f360,0x00f374,
    0x00f380,0x00f394,0x00f3a0,0x00f3e4,0x00f403,0x00f480,0x00f493,0x00f6d0,0x00f714,0x00f850,
    0x00f864,0x00f883,0x00f8d4,0x00f980,0x00f994,0x00fbd0,0x00fc64,0x00fc70,0x010003,0x0102b4,
    0x0103f3,0x010405,0x0104a0,0x010503,0x010564,0x0105a3,0x0105e4,0x010613,0x010624,0x010653,
    0x010674,0x0106e3,0x010714,0x010753,0x010824,0x0108e3,0x0108f4,0x010905,0x0109a4,0x0109e0,
    0x010a01,0x010c60,0x010c71,0x010c80,0x010cd1,0x010ce0,0x010d02,0x010fb0,0x010fc3,0x010fd2,
    0x011003,0x012490,0x0124a3,0x0124e0,0x012503,0x012570,0x012583,0x012590,0x0125a3,0x0125e0,
    0x012603,0x012890,0x0128a3,0x0128e0,0x012903,0x012b10,0x012b23,0x012b60,0x012b83,0x012bf0,
    0x012c03,0x012c10,0x012c23,0x012c60,0x012c83,0x012d70,0x012d83,0x013110,0x013123,0x013160,
    0x013183,0x0135b0,0x0135d4,0x013600,0x013695,0x0137d0,0x013803,0x013900,0x013a01,0x013f60,
    0x013f82,0x013fe0,0x014013,0x0166d0,0x0166f3,0x016808,0x016813,0x0169b0,0x016a03,0x016eb0,
    0x016ee5,0x016f13,0x016f90,0x017003,0x017124,0x017160,0x0171f3,0x017324,0x017350,0x017403,
    0x017524,0x017540,0x017603,0x0176d0,0x0176e3,0x017710,0x017724,0x017740,0x017803,0x017b44,
    0x017d40,0x017d73,0x017d80,0x017dc3,0x017dd4,0x017de0,0x017e05,0x017ea0,0x017f05,0x017fa0,
    0x0180b4,0x0180e0,0x0180f4,0x018105,0x0181a0,0x018203,0x018790,0x018803,0x018854,0x018873,
    0x018a94,0x018aa3,0x018ab0,0x018b03,0x018f60,0x019003,0x0191f0,0x019204,0x0192c0,0x019304,
    0x0193c0,0x019465,0x019503,0x0196e0,0x019703,0x019750,0x019803,0x019ac0,0x019b03,0x019ca0,
    0x019d05,0x019db0,0x01a003,0x01a174,0x01a1c0,0x01a203,0x01a554,0x01a5f0,0x01a604,0x01a7d0,
    0x01a7f4,0x01a805,0x01a8a0,0x01a905,0x01a9a0,0x01aa73,0x01aa80,0x01ab04,0x01acf0,0x01b004,
    0x01b053,0x01b344,0x01b453,0x01b4d0,0x01b505,0x01b5a0,0x01b6b4,0x01b740,0x01b804,0x01b833,
    0x01ba14,0x01bae3,0x01bb05,0x01bba3,0x01be64,0x01bf40,0x01c003,0x01c244,0x01c380,0x01c405,
    0x01c4a0,0x01c4d3,0x01c505,0x01c5a3,0x01c7e0,0x01c802,0x01c891,0x01c8a2,0x01c8b0,0x01c901,
    0x01cbb0,0x01cbd1,0x01cc00,0x01cd04,0x01cd30,0x01cd44,0x01ce93,0x01ced4,0x01cee3,0x01cf44,
    0x01cf53,0x01cf74,0x01cfa3,0x01cfb0,0x01d002,0x01d2c3,0x01d6b2,0x01d783,0x01d792,0x01d9b3,
    0x01dc04,0x01e001,0x01e012,0x01e021,0x01e032,0x01e041,0x01e052,0x01e061,0x01e072,0x01e081,
    0x01e092,0x01e0a1,0x01e0b2,0x01e0c1,0x01e0d2,0x01e0e1,0x01e0f2,0x01e101,0x01e112,0x01e121,
    0x01e132,0x01e141,0x01e152,0x01e161,0x01e172,0x01e181,0x01e192,0x01e1a1,0x01e1b2,0x01e1c1,
    0x01e1d2,0x01e1e1,0x01e1f2,0x01e201,0x01e212,0x01e221,0x01e232,0x01e241,0x01e252,0x01e261,
    0x01e272,0x01e281,0x01e292,0x01e2a1,0x01e2b2,0x01e2c1,0x01e2d2,0x01e2e1,0x01e2f2,0x01e301,
    0x01e312,0x01e321,0x01e332,0x01e341,0x01e352,0x01e361,0x01e372,0x01e381,0x01e392,0x01e3a1,
    0x01e3b2,0x01e3c1,0x01e3d2,0x01e3e1,0x01e3f2,0x01e401,0x01e412,0x01e421,0x01e432,0x01e441,
    0x01e452,0x01e461,0x01e472,0x01e481,0x01e492,0x01e4a1,0x01e4b2,0x01e4c1,0x01e4d2,0x01e4e1,
    0x01e4f2,0x01e501,0x01e512,0x01e521,0x01e532,0x01e541,0x01e552,0x01e561,0x01e572,0x01e581,
    0x01e592,0x01e5a1,0x01e5b2,0x01e5c1,0x01e5d2,0x01e5e1,0x01e5f2,0x01e601,0x01e612,0x01e621,
    0x01e632,0x01e641,0x01e652,0x01e661,0x01e672,0x01e681,0x01e692,0x01e6a1,0x01e6b2,0x01e6c1,
    0x01e6d2,0x01e6e1,0x01e6f2,0x01e701,0x01e712,0x01e721,0x01e732,0x01e741,0x01e752,0x01e761,
    0x01e772,0x01e781,0x01e792,0x01e7a1,0x01e7b2,0x01e7c1,0x01e7d2,0x01e7e1,0x01e7f2,0x01e801,
    0x01e812,0x01e821,0x01e832,0x01e841,0x01e852,0x01e861,0x01e872,0x01e881,0x01e892,0x01e8a1,
    0x01e8b2,0x01e8c1,0x01e8d2,0x01e8e1,0x01e8f2,0x01e901,0x01e912,0x01e921,0x01e932,0x01e941,
    0x01e952,0x01e9e1,0x01e9f2,0x01ea01,0x01ea12,0x01ea21,0x01ea32,0x01ea41,0x01ea52,0x01ea61,
    0x01ea72,0x01ea81,0x01ea92,0x01eaa1,0x01eab2,0x01eac1,0x01ead2,0x01eae1,0x01eaf2,0x01eb01,
    0x01eb12,0x01eb21,0x01eb32,0x01eb41,0x01eb52,0x01eb61,0x01eb72,0x01eb81,0x01eb92,0x01eba1,
    0x01ebb2,0x01ebc1,0x01ebd2,0x01ebe1,0x01ebf2,0x01ec01,0x01ec12,0x01ec21,0x01ec32,0x01ec41,
    0x01ec52,0x01ec61,0x01ec72,0x01ec81,0x01ec92,0x01eca1,0x01ecb2,0x01ecc1,0x01ecd2,0x01ece1,
    0x01ecf2,0x01ed01,0x01ed12,0x01ed21,0x01ed32,0x01ed41,0x01ed52,0x01ed61,0x01ed72,0x01ed81,
    0x01ed92,0x01eda1,0x01edb2,0x01edc1,0x01edd2,0x01ede1,0x01edf2,0x01ee01,0x01ee12,0x01ee21,
    0x01ee32,0x01ee41,0x01ee52,0x01ee61,0x01ee72,0x01ee81,0x01ee92,0x01eea1,0x01eeb2,0x01eec1,
    0x01eed2,0x01eee1,0x01eef2,0x01ef01,0x01ef12,0x01ef21,0x01ef32,0x01ef41,0x01ef52,0x01ef61,
    0x01ef72,0x01ef81,0x01ef92,0x01efa1,0x01efb2,0x01efc1,0x01efd2,0x01efe1,0x01eff2,0x01f081,
    0x01f102,0x01f160,0x01f181,0x01f1e0,0x01f202,0x01f281,0x01f302,0x01f381,0x01f402,0x01f460,
    0x01f481,0x01f4e0,0x01f502,0x01f580,0x01f591,0x01f5a0,0x01f5b1,0x01f5c0,0x01f5d1,0x01f5e0,
    0x01f5f1,0x01f602,0x01f681,0x01f702,0x01f7e0,0x01f802,0x01f881,0x01f902,0x01f981,0x01fa02,
    0x01fa81,0x01fb02,0x01fb50,0x01fb62,0x01fb81,0x01fbd0,0x01fbe2,0x01fbf0,0x01fc22,0x01fc50,
    0x01fc62,0x01fc81,0x01fcd0,0x01fd02,0x01fd40,0x01fd62,0x01fd81,0x01fdc0,0x01fe02,0x01fe81,
    0x01fed0,0x01ff22,0x01ff50,0x01ff62,0x01ff81,0x01ffd0,0x020008,0x0200b0,0x020288,0x0202a0,
    0x0202f8,0x020300,0x0205f8,0x020600,0x020705,0x020713,0x020720,0x020745,0x0207a0,0x0207f3,
    0x020805,0x0208a0,0x020903,0x0209d0,0x020d04,0x020f10,0x021021,0x021030,0x021071,0x021080,
    0x0210a2,0x0210b1,0x0210e2,0x021101,0x021132,0x021140,0x021151,0x021160,0x021191,0x0211e0,
    0x021241,0x021250,0x021261,0x021270,0x021281,0x021290,0x0212a1,0x0212e0,0x0212f2,0x021301,
    0x021342,0x021353,0x021392,0x0213a0,0x0213c2,0x0213e1,0x021400,0x021451,0x021462,0x0214a0,
    0x0214e2,0x0214f0,0x021505,0x021831,0x021842,0x021855,0x0218a0,0x024605,0x0249c0,0x024ea5,
    0x025000,0x027765,0x027940,0x02c001,0x02c302,0x02c601,0x02c612,0x02c621,0x02c652,0x02c671,
    0x02c682,0x02c691,0x02c6a2,0x02c6b1,0x02c6c2,0x02c6d1,0x02c712,0x02c721,0x02c732,0x02c751,
    0x02c762,0x02c7c3,0x02c7e1,0x02c812,0x02c821,0x02c832,0x02c841,0x02c852,0x02c861,0x02c872,
    0x02c881,0x02c892,0x02c8a1,0x02c8b2,0x02c8c1,0x02c8d2,0x02c8e1,0x02c8f2,0x02c901,0x02c912,
    0x02c921,0x02c932,0x02c941,0x02c952,0x02c961,0x02c972,0x02c981,0x02c992,0x02c9a1,0x02c9b2,
    0x02c9c1,0x02c9d2,0x02c9e1,0x02c9f2,0x02ca01,0x02ca12,0x02ca21,0x02ca32,0x02ca41,0x02ca52,
    0x02ca61,0x02ca72,0x02ca81,0x02ca92,0x02caa1,0x02cab2,0x02cac1,0x02cad2,0x02cae1,0x02caf2,
    0x02cb01,0x02cb12,0x02cb21,0x02cb32,0x02cb41,0x02cb52,0x02cb61,0x02cb72,0x02cb81,0x02cb92,
    0x02cba1,0x02cbb2,0x02cbc1,0x02cbd2,0x02cbe1,0x02cbf2,0x02cc01,0x02cc12,0x02cc21,0x02cc32,
    0x02cc41,0x02cc52,0x02cc61,0x02cc72,0x02cc81,0x02cc92,0x02cca1,0x02ccb2,0x02ccc1,0x02ccd2,
    0x02cce1,0x02ccf2,0x02cd01,0x02cd12,0x02cd21,0x02cd32,0x02cd41,0x02cd52,0x02cd61,0x02cd72,
    0x02cd81,0x02cd92,0x02cda1,0x02cdb2,0x02cdc1,0x02cdd2,0x02cde1,0x02cdf2,0x02ce01,0x02ce12,
    0x02ce21,0x02ce32,0x02ce50,0x02ceb1,0x02cec2,0x02ced1,0x02cee2,0x02cef4,0x02cf21,0x02cf32,
    0x02cf40,0x02cfd5,0x02cfe0,0x02d002,0x02d260,0x02d272,0x02d280,0x02d2d2,0x02d2e0,0x02d303,
    0x02d680,0x02d6f3,0x02d700,0x02d7f4,0x02d803,0x02d970,0x02da03,0x02da70,0x02da83,0x02daf0,
    0x02db03,0x02db70,0x02db83,0x02dbf0,0x02dc03,0x02dc70,0x02dc83,0x02dcf0,0x02dd03,0x02dd70,
    0x02dd83,0x02ddf0,0x02de04,0x02e000,0x02e2f3,0x02e300,0x02e80a,0x02e9a0,0x02e9ba,0x02ef40,
    0x02f00a,0x02fd60,0x030008,0x030010,0x03005b,0x030063,0x03007d,0x030080,0x03021d,0x0302a4,
    0x030300,0x030313,0x030360,0x03038d,0x0303bb,0x0303c3,0x0303d0,0x030413,0x030970,0x030994,
    0x0309b0,0x0309d3,0x030a00,0x030a13,0x030fb0,0x030fc3,0x031000,0x031053,0x031300,0x031313,
    0x0318f0,0x031925,0x031960,0x031a03,0x031c00,0x031f03,0x032000,0x032205,0x0322a0,0x032485,
    0x032500,0x032515,0x032600,0x032805,0x0328a0,0x032b15,0x032c00,0x03400b,0x04dc00,0x04e00b,
    0x0a0003,0x0a48d0,0x0a4d03,0x0a4fe0,0x0a5003,0x0a60d0,0x0a6103,0x0a6205,0x0a62a3,0x0a62c0,
    0x0a6401,0x0a6412,0x0a6421,0x0a6432,0x0a6441,0x0a6452,0x0a6461,0x0a6472,0x0a6481,0x0a6492,
    0x0a64a1,0x0a64b2,0x0a64c1,0x0a64d2,0x0a64e1,0x0a64f2,0x0a6501,0x0a6512,0x0a6521,0x0a6532,
    0x0a6541,0x0a6552,0x0a6561,0x0a6572,0x0a6581,0x0a6592,0x0a65a1,0x0a65b2,0x0a65c1,0x0a65d2,
    0x0a65e1,0x0a65f2,0x0a6601,0x0a6612,0x0a6621,0x0a6632,0x0a6641,0x0a6652,0x0a6661,0x0a6672,
    0x0a6681,0x0a6692,0x0a66a1,0x0a66b2,0x0a66c1,0x0a66d2,0x0a66e3,0x0a66f4,0x0a6730,0x0a6744,
    0x0a67e0,0x0a67f3,0x0a6801,0x0a6812,0x0a6821,0x0a6832,0x0a6841,0x0a6852,0x0a6861,0x0a6872,
    0x0a6881,0x0a6892,0x0a68a1,0x0a68b2,0x0a68c1,0x0a68d2,0x0a68e1,0x0a68f2,0x0a6901,0x0a6912,
    0x0a6921,0x0a6932,0x0a6941,0x0a6952,0x0a6961,0x0a6972,0x0a6981,0x0a6992,0x0a69a1,0x0a69b2,
    0x0a69c3,0x0a69e4,0x0a6a03,0x0a6e65,0x0a6f04,0x0a6f20,0x0a7173,0x0a7200,0x0a7221,0x0a7232,
    0x0a7241,0x0a7252,0x0a7261,0x0a7272,0x0a7281,0x0a7292,0x0a72a1,0x0a72b2,0x0a72c1,0x0a72d2,
    0x0a72e1,0x0a72f2,0x0a7321,0x0a7332,0x0a7341,0x0a7352,0x0a7361,0x0a7372,0x0a7381,0x0a7392,
    0x0a73a1,0x0a73b2,0x0a73c1,0x0a73d2,0x0a73e1,0x0a73f2,0x0a7401,0x0a7412,0x0a7421,0x0a7432,
    0x0a7441,0x0a7452,0x0a7461,0x0a7472,0x0a7481,0x0a7492,0x0a74a1,0x0a74b2,0x0a74c1,0x0a74d2,
    0x0a74e1,0x0a74f2,0x0a7501,0x0a7512,0x0a7521,0x0a7532,0x0a7541,0x0a7552,0x0a7561,0x0a7572,
    0x0a7581,0x0a7592,0x0a75a1,0x0a75b2,0x0a75c1,0x0a75d2,0x0a75e1,0x0a75f2,0x0a7601,0x0a7612,
    0x0a7621,0x0a7632,0x0a7641,0x0a7652,0x0a7661,0x0a7672,0x0a7681,0x0a7692,0x0a76a1,0x0a76b2,
    0x0a76c1,0x0a76d2,0x0a76e1,0x0a76f2,0x0a7703,0x0a7712,0x0a7791,0x0a77a2,0x0a77b1,0x0a77c2,
    0x0a77d1,0x0a77f2,0x0a7801,0x0a7812,0x0a7821,0x0a7832,0x0a7841,0x0a7852,0x0a7861,0x0a7872,
    0x0a7883,0x0a7890,0x0a78b1,0x0a78c2,0x0a78d1,0x0a78e2,0x0a78f3,0x0a7901,0x0a7912,0x0a7921,
    0x0a7932,0x0a7961,0x0a7972,0x0a7981,0x0a7992,0x0a79a1,0x0a79b2,0x0a79c1,0x0a79d2,0x0a79e1,
    0x0a79f2,0x0a7a01,0x0a7a12,0x0a7a21,0x0a7a32,0x0a7a41,0x0a7a52,0x0a7a61,0x0a7a72,0x0a7a81,
    0x0a7a92,0x0a7aa1,0x0a7af2,0x0a7b01,0x0a7b52,0x0a7b61,0x0a7b72,0x0a7b81,0x0a7b92,0x0a7ba1,
    0x0a7bb2,0x0a7bc1,0x0a7bd2,0x0a7be1,0x0a7bf2,0x0a7c01,0x0a7c12,0x0a7c21,0x0a7c32,0x0a7c41,
    0x0a7c82,0x0a7c91,0x0a7ca2,0x0a7cb1,0x0a7cd2,0x0a7ce0,0x0a7d01,0x0a7d12,0x0a7d20,0x0a7d32,
    0x0a7d40,0x0a7d52,0x0a7d61,0x0a7d72,0x0a7d81,0x0a7d92,0x0a7da1,0x0a7db2,0x0a7dc1,0x0a7dd0,
    0x0a7f23,0x0a7f51,0x0a7f62,0x0a7f73,0x0a7fa2,0x0a7fb3,0x0a8024,0x0a8033,0x0a8064,0x0a8073,
    0x0a80b4,0x0a80c3,0x0a8234,0x0a8280,0x0a82c4,0x0a82d0,0x0a8305,0x0a8360,0x0a8403,0x0a8740,
    0x0a8804,0x0a8823,0x0a8b44,0x0a8c60,0x0a8d05,0x0a8da0,0x0a8e04,0x0a8f23,0x0a8f80,0x0a8fb3,
    0x0a8fc0,0x0a8fd3,0x0a8ff4,0x0a9005,0x0a90a3,0x0a9264,0x0a92e0,0x0a9303,0x0a9474,0x0a9540,
    0x0a9603,0x0a97d0,0x0a9804,0x0a9843,0x0a9b34,0x0a9c10,0x0a9cf3,0x0a9d05,0x0a9da0,0x0a9e03,
    0x0a9e54,0x0a9e63,0x0a9f05,0x0a9fa3,0x0a9ff0,0x0aa003,0x0aa294,0x0aa370,0x0aa403,0x0aa434,
    0x0aa443,0x0aa4c4,0x0aa4e0,0x0aa505,0x0aa5a0,0x0aa603,0x0aa770,0x0aa7a3,0x0aa7b4,0x0aa7e3,
    0x0aab04,0x0aab13,0x0aab24,0x0aab53,0x0aab74,0x0aab93,0x0aabe4,0x0aac03,0x0aac14,0x0aac23,
    0x0aac30,0x0aadb3,0x0aade0,0x0aae03,0x0aaeb4,0x0aaf00,0x0aaf23,0x0aaf54,0x0aaf70,0x0ab013,
    0x0ab070,0x0ab093,0x0ab0f0,0x0ab113,0x0ab170,0x0ab203,0x0ab270,0x0ab283,0x0ab2f0,0x0ab302,
    0x0ab5b0,0x0ab5c3,0x0ab602,0x0ab693,0x0ab6a0,0x0ab702,0x0abc03,0x0abe34,0x0abeb0,0x0abec4,
    0x0abee0,0x0abf05,0x0abfa0,0x0ac003,0x0d7a40,0x0d7b03,0x0d7c70,0x0d7cb3,0x0d7fc0,0x0f900b,
    0x0fa6e0,0x0fa70b,0x0fada0,0x0fb002,0x0fb070,0x0fb132,0x0fb180,0x0fb1d3,0x0fb1e4,0x0fb1f3,
    0x0fb290,0x0fb2a3,0x0fb370,0x0fb383,0x0fb3d0,0x0fb3e3,0x0fb3f0,0x0fb403,0x0fb420,0x0fb433,
    0x0fb450,0x0fb463,0x0fbb20,0x0fbd33,0x0fd3e0,0x0fd503,0x0fd900,0x0fd923,0x0fdc80,0x0fdf03,
    0x0fdfc0,0x0fe004,0x0fe100,0x0fe204,0x0fe300,0x0fe703,0x0fe750,0x0fe763,0x0fefd0,0x0ff105,
    0x0ff1a0,0x0ff211,0x0ff3b0,0x0ff412,0x0ff5b0,0x0ff663,0x0ffbf0,0x0ffc23,0x0ffc80,0x0ffca3,
    0x0ffd00,0x0ffd23,0x0ffd80,0x0ffda3,0x0ffdd0,0x100003,0x1000c0,0x1000d3,0x100270,0x100283,
    0x1003b0,0x1003c3,0x1003e0,0x1003f3,0x1004e0,0x100503,0x1005e0,0x100803,0x100fb0,0x101075,
    0x101340,0x101405,0x101790,0x1018a5,0x1018c0,0x101fd4,0x101fe0,0x102803,0x1029d0,0x102a03,
    0x102d10,0x102e04,0x102e15,0x102fc0,0x103003,0x103205,0x103240,0x1032d3,0x103415,0x103423,
    0x1034a5,0x1034b0,0x103503,0x103764,0x1037b0,0x103803,0x1039e0,0x103a03,0x103c40,0x103c83,
    0x103d00,0x103d15,0x103d60,0x104001,0x104282,0x104503,0x1049e0,0x104a05,0x104aa0,0x104b01,
    0x104d40,0x104d82,0x104fc0,0x105003,0x105280,0x105303,0x105640,0x105701,0x1057b0,0x1057c1,
    0x1058b0,0x1058c1,0x105930,0x105941,0x105960,0x105972,0x105a20,0x105a32,0x105b20,0x105b32,
    0x105ba0,0x105bb2,0x105bd0,0x105c03,0x105f40,0x106003,0x107370,0x107403,0x107560,0x107603,
    0x107680,0x107803,0x107860,0x107873,0x107b10,0x107b23,0x107bb0,0x108003,0x108060,0x108083,
    0x108090,0x1080a3,0x108360,0x108373,0x108390,0x1083c3,0x1083d0,0x1083f3,0x108560,0x108585,
    0x108603,0x108770,0x108795,0x108803,0x1089f0,0x108a75,0x108b00,0x108e03,0x108f30,0x108f43,
    0x108f60,0x108fb5,0x109003,0x109165,0x1091c0,0x109203,0x1093a0,0x109803,0x109b80,0x109bc5,
    0x109be3,0x109c05,0x109d00,0x109d25,0x10a003,0x10a014,0x10a040,0x10a054,0x10a070,0x10a0c4,
    0x10a103,0x10a140,0x10a153,0x10a180,0x10a193,0x10a360,0x10a384,0x10a3b0,0x10a3f4,0x10a405,
    0x10a490,0x10a603,0x10a7d5,0x10a7f0,0x10a803,0x10a9d5,0x10aa00,0x10ac03,0x10ac80,0x10ac93,
    0x10ae54,0x10ae70,0x10aeb5,0x10af00,0x10b003,0x10b360,0x10b403,0x10b560,0x10b585,0x10b603,
    0x10b730,0x10b785,0x10b803,0x10b920,0x10ba95,0x10bb00,0x10c003,0x10c490,0x10c801,0x10cb30,
    0x10cc02,0x10cf30,0x10cfa5,0x10d003,0x10d244,0x10d280,0x10d305,0x10d3a0,0x10d405,0x10d4a3,
    0x10d501,0x10d660,0x10d694,0x10d6e0,0x10d6f3,0x10d702,0x10d860,0x10e605,0x10e7f0,0x10e803,
    0x10eaa0,0x10eab4,0x10ead0,0x10eb03,0x10eb20,0x10ec23,0x10ec50,0x10efc4,0x10f003,0x10f1d5,
    0x10f273,0x10f280,0x10f303,0x10f464,0x10f515,0x10f550,0x10f703,0x10f824,0x10f860,0x10fb03,
    0x10fc55,0x10fcc0,0x10fe03,0x10ff70,0x110004,0x110033,0x110384,0x110470,0x110525,0x110704,
    0x110713,0x110734,0x110753,0x110760,0x1107f4,0x110833,0x110b04,0x110bb0,0x110c24,0x110c30,
    0x110d03,0x110e90,0x110f05,0x110fa0,0x111004,0x111033,0x111274,0x111350,0x111365,0x111400,
    0x111443,0x111454,0x111473,0x111480,0x111503,0x111734,0x111740,0x111763,0x111770,0x111804,
    0x111833,0x111b34,0x111c13,0x111c50,0x111c94,0x111cd0,0x111ce4,0x111d05,0x111da3,0x111db0,
    0x111dc3,0x111dd0,0x111e15,0x111f50,0x112003,0x112120,0x112133,0x1122c4,0x112380,0x1123e4,
    0x1123f3,0x112414,0x112420,0x112803,0x112870,0x112883,0x112890,0x1128a3,0x1128e0,0x1128f3,
    0x1129e0,0x1129f3,0x112a90,0x112b03,0x112df4,0x112eb0,0x112f05,0x112fa0,0x113004,0x113040,
    0x113053,0x1130d0,0x1130f3,0x113110,0x113133,0x113290,0x1132a3,0x113310,0x113323,0x113340,
    0x113353,0x1133a0,0x1133b4,0x1133d3,0x1133e4,0x113450,0x113474,0x113490,0x1134b4,0x1134e0,
    0x113503,0x113510,0x113574,0x113580,0x1135d3,0x113624,0x113640,0x113664,0x1136d0,0x113704,
    0x113750,0x113803,0x1138a0,0x1138b3,0x1138c0,0x1138e3,0x1138f0,0x113903,0x113b60,0x113b73,
    0x113b84,0x113c10,0x113c24,0x113c30,0x113c54,0x113c60,0x113c74,0x113cb0,0x113cc4,0x113d13,
    0x113d24,0x113d33,0x113d40,0x113e14,0x113e30,0x114003,0x114354,0x114473,0x1144b0,0x114505,
    0x1145a0,0x1145e4,0x1145f3,0x114620,0x114803,0x114b04,0x114c43,0x114c60,0x114c73,0x114c80,
    0x114d05,0x114da0,0x115803,0x115af4,0x115b60,0x115b84,0x115c10,0x115d83,0x115dc4,0x115de0,
    0x116003,0x116304,0x116410,0x116443,0x116450,0x116505,0x1165a0,0x116803,0x116ab4,0x116b83,
    0x116b90,0x116c05,0x116ca0,0x116d05,0x116e40,0x117003,0x1171b0,0x1171d4,0x1172c0,0x117305,
    0x1173c0,0x117403,0x117470,0x118003,0x1182c4,0x1183b0,0x118a01,0x118c02,0x118e05,0x118f30,
    0x118ff3,0x119070,0x119093,0x1190a0,0x1190c3,0x119140,0x119153,0x119170,0x119183,0x119304,
    0x119360,0x119374,0x119390,0x1193b4,0x1193f3,0x119404,0x119413,0x119424,0x119440,0x119505,
    0x1195a0,0x119a03,0x119a80,0x119aa3,0x119d14,0x119d80,0x119da4,0x119e13,0x119e20,0x119e33,
    0x119e44,0x119e50,0x11a003,0x11a014,0x11a0b3,0x11a334,0x11a3a3,0x11a3b4,0x11a3f0,0x11a474,
    0x11a480,0x11a503,0x11a514,0x11a5c3,0x11a8a4,0x11a9a0,0x11a9d3,0x11a9e0,0x11ab03,0x11af90,
    0x11bc03,0x11be10,0x11bf05,0x11bfa0,0x11c003,0x11c090,0x11c0a3,0x11c2f4,0x11c370,0x11c384,
    0x11c403,0x11c410,0x11c505,0x11c6d0,0x11c723,0x11c900,0x11c924,0x11ca80,0x11ca94,0x11cb70,
    0x11d003,0x11d070,0x11d083,0x11d0a0,0x11d0b3,0x11d314,0x11d370,0x11d3a4,0x11d3b0,0x11d3c4,
    0x11d3e0,0x11d3f4,0x11d463,0x11d474,0x11d480,0x11d505,0x11d5a0,0x11d603,0x11d660,0x11d673,
    0x11d690,0x11d6a3,0x11d8a4,0x11d8f0,0x11d904,0x11d920,0x11d934,0x11d983,0x11d990,0x11da05,
    0x11daa0,0x11ee03,0x11ef34,0x11ef70,0x11f004,0x11f023,0x11f034,0x11f043,0x11f110,0x11f123,
    0x11f344,0x11f3b0,0x11f3e4,0x11f430,0x11f505,0x11f5a4,0x11f5b0,0x11fb03,0x11fb10,0x11fc05,
    0x11fd50,0x120003,0x1239a0,0x124005,0x1246f0,0x124803,0x125440,0x12f903,0x12ff10,0x130003,
    0x134300,0x134404,0x134413,0x134474,0x134560,0x134603,0x143fb0,0x144003,0x146470,0x161003,
    0x1611e4,0x161305,0x1613a0,0x168003,0x16a390,0x16a403,0x16a5f0,0x16a605,0x16a6a0,0x16a703,
    0x16abf0,0x16ac05,0x16aca0,0x16ad03,0x16aee0,0x16af04,0x16af50,0x16b003,0x16b304,0x16b370,
    0x16b403,0x16b440,0x16b505,0x16b5a0,0x16b5b5,0x16b620,0x16b633,0x16b780,0x16b7d3,0x16b900,
    0x16d403,0x16d6d0,0x16d705,0x16d7a0,0x16e401,0x16e602,0x16e805,0x16e970,0x16f003,0x16f4b0,
    0x16f4f4,0x16f503,0x16f514,0x16f880,0x16f8f4,0x16f933,0x16fa00,0x16fe03,0x16fe2a,0x16fe3b,
    0x16fe44,0x16fe50,0x16ff0c,0x16ff20,0x170003,0x187f80,0x188003,0x18cd60,0x18cff3,0x18d090,
    0x1aff03,0x1aff40,0x1aff53,0x1affc0,0x1affd3,0x1afff0,0x1b0003,0x1b1230,0x1b1323,0x1b1330,
    0x1b1503,0x1b1530,0x1b1553,0x1b1560,0x1b1643,0x1b1680,0x1b1703,0x1b2fc0,0x1bc003,0x1bc6b0,
    0x1bc703,0x1bc7d0,0x1bc803,0x1bc890,0x1bc903,0x1bc9a0,0x1bc9d4,0x1bc9f0,0x1ccf05,0x1ccfa0,
    0x1cf004,0x1cf2e0,0x1cf304,0x1cf470,0x1d1654,0x1d16a0,0x1d16d4,0x1d1730,0x1d17b4,0x1d1830,
    0x1d1854,0x1d18c0,0x1d1aa4,0x1d1ae0,0x1d2424,0x1d2450,0x1d2c05,0x1d2d40,0x1d2e05,0x1d2f40,
    0x1d3605,0x1d3790,0x1d4001,0x1d41a2,0x1d4341,0x1d44e2,0x1d4550,0x1d4562,0x1d4681,0x1d4822,
    0x1d49c1,0x1d49d0,0x1d49e1,0x1d4a00,0x1d4a21,0x1d4a30,0x1d4a51,0x1d4a70,0x1d4a91,0x1d4ad0,
    0x1d4ae1,0x1d4b62,0x1d4ba0,0x1d4bb2,0x1d4bc0,0x1d4bd2,0x1d4c40,0x1d4c52,0x1d4d01,0x1d4ea2,
    0x1d5041,0x1d5060,0x1d5071,0x1d50b0,0x1d50d1,0x1d5150,0x1d5161,0x1d51d0,0x1d51e2,0x1d5381,
    0x1d53a0,0x1d53b1,0x1d53f0,0x1d5401,0x1d5450,0x1d5461,0x1d5470,0x1d54a1,0x1d5510,0x1d5522,
    0x1d56c1,0x1d5862,0x1d5a01,0x1d5ba2,0x1d5d41,0x1d5ee2,0x1d6081,0x1d6222,0x1d63c1,0x1d6562,
    0x1d6701,0x1d68a2,0x1d6a60,0x1d6a81,0x1d6c10,0x1d6c22,0x1d6db0,0x1d6dc2,0x1d6e21,0x1d6fb0,
    0x1d6fc2,0x1d7150,0x1d7162,0x1d71c1,0x1d7350,0x1d7362,0x1d74f0,0x1d7502,0x1d7561,0x1d76f0,
    0x1d7702,0x1d7890,0x1d78a2,0x1d7901,0x1d7a90,0x1d7aa2,0x1d7c30,0x1d7c42,0x1d7ca1,0x1d7cb2,
    0x1d7cc0,0x1d7ce5,0x1d8000,0x1da004,0x1da370,0x1da3b4,0x1da6d0,0x1da754,0x1da760,0x1da844,
    0x1da850,0x1da9b4,0x1daa00,0x1daa14,0x1dab00,0x1df002,0x1df0a3,0x1df0b2,0x1df1f0,0x1df252,
    0x1df2b0,0x1e0004,0x1e0070,0x1e0084,0x1e0190,0x1e01b4,0x1e0220,0x1e0234,0x1e0250,0x1e0264,
    0x1e02b0,0x1e0303,0x1e06e0,0x1e08f4,0x1e0900,0x1e1003,0x1e12d0,0x1e1304,0x1e1373,0x1e13e0,
    0x1e1405,0x1e14a0,0x1e14e3,0x1e14f0,0x1e2903,0x1e2ae4,0x1e2af0,0x1e2c03,0x1e2ec4,0x1e2f05,
    0x1e2fa0,0x1e4d03,0x1e4ec4,0x1e4f05,0x1e4fa0,0x1e5d03,0x1e5ee4,0x1e5f03,0x1e5f15,0x1e5fb0,
    0x1e7e03,0x1e7e70,0x1e7e83,0x1e7ec0,0x1e7ed3,0x1e7ef0,0x1e7f03,0x1e7ff0,0x1e8003,0x1e8c50,
    0x1e8c75,0x1e8d04,0x1e8d70,0x1e9001,0x1e9222,0x1e9444,0x1e94b3,0x1e94c0,0x1e9505,0x1e95a0,
    0x1ec715,0x1ecac0,0x1ecad5,0x1ecb00,0x1ecb15,0x1ecb50,0x1ed015,0x1ed2e0,0x1ed2f5,0x1ed3e0,
    0x1ee003,0x1ee040,0x1ee053,0x1ee200,0x1ee213,0x1ee230,0x1ee243,0x1ee250,0x1ee273,0x1ee280,
    0x1ee293,0x1ee330,0x1ee343,0x1ee380,0x1ee393,0x1ee3a0,0x1ee3b3,0x1ee3c0,0x1ee423,0x1ee430,
    0x1ee473,0x1ee480,0x1ee493,0x1ee4a0,0x1ee4b3,0x1ee4c0,0x1ee4d3,0x1ee500,0x1ee513,0x1ee530,
    0x1ee543,0x1ee550,0x1ee573,0x1ee580,0x1ee593,0x1ee5a0,0x1ee5b3,0x1ee5c0,0x1ee5d3,0x1ee5e0,
    0x1ee5f3,0x1ee600,0x1ee613,0x1ee630,0x1ee643,0x1ee650,0x1ee673,0x1ee6b0,0x1ee6c3,0x1ee730,
    0x1ee743,0x1ee780,0x1ee793,0x1ee7d0,0x1ee7e3,0x1ee7f0,0x1ee803,0x1ee8a0,0x1ee8b3,0x1ee9c0,
    0x1eea13,0x1eea40,0x1eea53,0x1eeaa0,0x1eeab3,0x1eebc0,0x1f1005,0x1f10d0,0x1fbf05,0x1fbfa0,
    0x20000b,0x2a6e00,0x2a700b,0x2b73a0,0x2b740b,0x2b81e0,0x2b820b,0x2cea20,0x2ceb0b,0x2ebe10,
    0x2ebf0b,0x2ee5e0,0x2f800b,0x2fa1e0,0x30000b,0x3134b0,0x31350b,0x323b00,0xe01004,0xe01f00,
};
// clang-format on

#endif

static unsigned unicode_class_of(uint32_t code) {
    const uint32_t *run = unicode_runs;
    for (int count = COUNT_OF(unicode_runs); count > 1; count -= count / 2)
        if (run[count / 2] >> 4 <= code) run += count / 2;
    return 1U << (*run & 15);
}

unicode_char unicode_at(text t, size_t at) {
    static const uint32_t least_code[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const unicode_char invalid = {UNICODE_OTHER, 1};
    if (at >= t.size) return (unicode_char){0, 0};
    const uint8_t *bytes = (const uint8_t *)t.data + at;
    if (bytes[0] < 0x80) return (unicode_char){1U << unicode_ascii[bytes[0]], 1};

    unsigned size = 2U + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || size > t.size - at) return invalid;
    uint32_t code = bytes[0] & 0x7fU >> size;
    for (unsigned i = 1; i < size; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return invalid;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    if (code < least_code[size] || code > 0x10ffff || is_surrogate) return invalid;
    return (unicode_char){unicode_class_of(code), size};
}

// ==== src/model/vocabulary.c
// vocabulary.c: reads and checks the token list, and undoes the way that it spells bytes.
// The file is untrusted. Loading takes time and memory in proportion to the size of its metadata.


typedef enum vocabulary_type {
    VOCABULARY_NORMAL = 1,
    VOCABULARY_UNKNOWN,
    VOCABULARY_CONTROL,
    VOCABULARY_USER_DEFINED,
    VOCABULARY_UNUSED,
    VOCABULARY_BYTE,
} vocabulary_type;

typedef struct vocabulary_entry {
    uint32_t start; // in `bytes`
    uint32_t rank;  // by score; or the first of the pairs that make this token, 0 for none
    uint16_t size;
    bool is_special;
} vocabulary_entry;

// A way to make a token from two. Its index, counted from 1, is its rank.
typedef struct vocabulary_pair {
    uint32_t left_size;
    uint32_t next; // another way to make the same token, or 0
} vocabulary_pair;

// Nodes 0 to 255 stand for a first byte, so no link leads to 0, which means none.
typedef struct vocabulary_node {
    uint32_t child, sibling;
    infer_token token;
    char byte;
    bool ends_token;
} vocabulary_node;

text vocabulary_text(const vocabulary *v, infer_token token) {
    return (text){v->bytes + v->entries[token].start, v->entries[token].size};
}

// ---- Ordinary tokens and their merges

// Seeded by the table's address, so that a file cannot aim for collisions. Results do not vary.
static uint64_t vocabulary_hash(const vocabulary *v, text t) {
    uint64_t hash = (uintptr_t)v->slots + t.size;
    for (size_t at = 0; at < t.size;) {
        uint64_t word = 0;
        for (int i = 0; i < 8 && at < t.size; i++) word = word << 8 | (uint8_t)t.data[at++];
        hash = (hash * 0x9e3779b97f4a7c15 ^ word) * 0xbf58476d1ce4e5b9;
        hash = (hash ^ hash >> 29) * 0x94d049bb133111eb;
        hash ^= hash >> 32;
    }
    return hash;
}

// A slot holds a token in its low 24 bits, under 8 bits of its hash that save most comparisons
// and are never all zero. Returns the slot that has these bytes, or the empty one where they go.
static uint32_t *vocabulary_slot(const vocabulary *v, text t, uint32_t *tag) {
    uint64_t hash = vocabulary_hash(v, t);
    *tag = (uint32_t)(hash >> 56 | 1) * VOCABULARY_MAX_TOKENS;
    for (;; hash++) {
        uint32_t *slot = &v->slots[hash & v->slot_mask], token = *slot ^ *tag;
        if (!*slot) return slot;
        if (token < VOCABULARY_MAX_TOKENS && text_equal(vocabulary_text(v, (infer_token)token), t))
            return slot;
    }
}

infer_token vocabulary_find(const vocabulary *v, text bytes) {
    uint32_t tag, slot = *vocabulary_slot(v, bytes, &tag);
    return slot ? (infer_token)(slot ^ tag) : -1;
}

static uint32_t vocabulary_pair_rank(const vocabulary *v, infer_token token, size_t left_size) {
    uint32_t rank = v->entries[token].rank;
    while (rank && v->pairs[rank].left_size != left_size) rank = v->pairs[rank].next;
    return rank;
}

infer_token vocabulary_merge(const vocabulary *v, text joined, size_t left_size, uint32_t *rank) {
    infer_token token = vocabulary_find(v, joined);
    if (token < 0) return -1;
    *rank = v->style.scored ? v->entries[token].rank : vocabulary_pair_rank(v, token, left_size);
    return *rank ? token : -1;
}

// ---- Special tokens

static uint32_t vocabulary_child(const vocabulary *v, uint32_t parent, char byte) {
    uint32_t node = v->nodes[parent].child;
    while (node && v->nodes[node].byte != byte) node = v->nodes[node].sibling;
    return node;
}

infer_token vocabulary_match_special(const vocabulary *v, text rest, bool with_control) {
    infer_token longest = -1;
    if (!rest.size) return -1;
    uint32_t node = (uint8_t)rest.data[0];
    for (size_t at = 1;; at++) {
        infer_token token = v->nodes[node].token;
        if (v->nodes[node].ends_token && (with_control || !(v->flags[token] & INFER_TOKEN_CONTROL)))
            longest = token;
        node = at < rest.size ? vocabulary_child(v, node, rest.data[at]) : 0;
        if (!node) return longest;
    }
}

static bool vocabulary_index_specials(vocabulary *v, arena *a, infer_error *err) {
    uint32_t n_nodes = 256;
    size_t most_nodes = n_nodes;
    for (int i = 0; i < v->n_tokens; i++)
        if (v->entries[i].is_special) most_nodes += v->entries[i].size;
    v->nodes = arena_alloc(a, most_nodes, sizeof *v->nodes, err);
    if (!v->nodes) return false;

    for (infer_token token = v->n_tokens - 1; token >= 0; token--) { // the first of twins wins
        text name = vocabulary_text(v, token);
        if (!v->entries[token].is_special || !name.size) continue;
        uint32_t node = (uint8_t)name.data[0];
        for (size_t at = 1; at < name.size; at++) {
            vocabulary_node *parent = &v->nodes[node];
            node = vocabulary_child(v, node, name.data[at]);
            if (node) continue;
            v->nodes[n_nodes] = (vocabulary_node){.sibling = parent->child, .byte = name.data[at]};
            node = parent->child = n_nodes++;
        }
        v->nodes[node].token = token;
        v->nodes[node].ends_token = true;
    }
    return true;
}

// Files record only some of their stop tokens, and some give them the wrong type. "</s>" is also
// HTML, and an ordinary token of Qwen's, so it has to be marked as control.
static bool vocabulary_is_stop(const vocabulary *v, text name, vocabulary_type type) {
    static const char *const names[] = {
        "<|endoftext|>", "<|im_end|>",  "<|end_of_text|>", "<|eom_id|>",
        "<|eot_id|>",    "<|fim_pad|>", "<|repo_name|>",   "<|file_sep|>",
    };
    if (!name.size || (name.data[0] != '<' && name.data[0] != '[')) return false;
    if (v->style.not_stop && text_is(name, v->style.not_stop)) return false;
    for (int i = 0; i < COUNT_OF(names); i++)
        if (text_is(name, names[i])) return true;
    for (int i = 0; i < COUNT_OF(v->style.stops) && v->style.stops[i]; i++)
        if (text_is(name, v->style.stops[i])) return true;
    return type == VOCABULARY_CONTROL && text_is(name, "</s>");
}

// Converters type markers such as "<|channel>" and "<tool_call|>" as user-defined, so that they are
// printed. That would let any text spell them.
static bool vocabulary_is_control(text name, vocabulary_type type) {
    if (type != VOCABULARY_USER_DEFINED || name.size < 4)
        return type == VOCABULARY_CONTROL || type == VOCABULARY_UNKNOWN;
    const char *last = name.data + name.size - 1;
    return name.data[0] == '<' && *last == '>' && (name.data[1] == '|' || last[-1] == '|');
}

// ---- Spelling

// Byte-level BPE writes a byte as the code point of the same number if that is visible. The other
// 68 are U+0100 onward. Returns the byte, or -1.
static int vocabulary_byte_of(int code) {
    if (code < 0x100) return (code > 32 && code < 127) || (code > 160 && code != 173) ? code : -1;
    if (code <= 0x120) return code - 0x100;
    if (code <= 0x142) return code - 0x121 + 127;
    return code == 0x143 ? 173 : -1;
}

// Writes the bytes that a token or half a merge stands for, which are never more than its
// spelling. Returns their number, or -1 if no text would be spelled this way.
static int vocabulary_decode(const vocabulary *v, text spelling, char *out) {
    const uint8_t *in = (const uint8_t *)spelling.data, *end = in + spelling.size;
    int size = 0;
    while (in < end) {
        int byte = *in++;
        if (v->style.byte_level) {
            if (byte >= 0x80) {
                if (byte < 0xc2 || in == end || (*in & 0xc0) != 0x80) return -1;
                byte = (byte - 0xc0) << 6 | (*in++ & 0x3f);
            }
            byte = vocabulary_byte_of(byte);
        } else if (byte == ' ') {
            byte = -1;
        } else if (end - in >= 2 && memcmp(in - 1, VOCABULARY_SPACE_MARK, 3) == 0) {
            byte = ' ';
            in += 2;
        }
        if (byte < 0) return -1;
        out[size++] = (char)byte;
    }
    return size;
}

static int vocabulary_hex_digit(char c) {
    if (c >= '0' && c <= '9') return c - '0';
    return c >= 'A' && c <= 'F' ? c - 'A' + 10 : -1;
}

// The byte that "<0xNN>" names, or -1.
static int vocabulary_named_byte(text name) {
    if (name.size != 6 || memcmp(name.data, "<0x", 3) != 0 || name.data[5] != '>') return -1;
    int high = vocabulary_hex_digit(name.data[3]), low = vocabulary_hex_digit(name.data[4]);
    return high < 0 || low < 0 ? -1 : high * 16 + low;
}

// ---- Loading

// Fills in an entry whose start is set.
static void vocabulary_add(vocabulary *v, infer_token token, text spelling, vocabulary_type type) {
    vocabulary_entry *entry = &v->entries[token];
    char *out = v->bytes + entry->start;
    if (type == VOCABULARY_UNUSED) return;
    if (vocabulary_is_stop(v, spelling, type))
        v->flags[token] = INFER_TOKEN_CONTROL | INFER_TOKEN_STOP;
    else if (vocabulary_is_control(spelling, type))
        v->flags[token] = INFER_TOKEN_CONTROL;
    entry->is_special = v->flags[token] || type == VOCABULARY_USER_DEFINED;

    int byte = entry->is_special || v->style.byte_level ? -1 : vocabulary_named_byte(spelling);
    if (byte >= 0) {
        out[entry->size++] = (char)byte;
        v->byte_tokens[byte] = token;
        return;
    }
    int size = entry->is_special ? -1 : vocabulary_decode(v, spelling, out);
    if (size < 0) {
        memcpy(out, spelling.data, spelling.size);
        entry->size = (uint16_t)spelling.size;
        return;
    }
    entry->size = (uint16_t)size;
    uint32_t tag, *slot = vocabulary_slot(v, vocabulary_text(v, token), &tag);
    if (*slot) return; // the first of twins wins
    *slot = tag | (uint32_t)token;
    if (size == 1 && v->style.byte_level) v->byte_tokens[(uint8_t)out[0]] = token;
}

static bool vocabulary_require(const gguf *g, const char *key, gguf_kind kind,
                               const gguf_value **out, infer_error *err) {
    *out = NULL;
    if (!gguf_get_array(g, key, kind, out, err)) return false;
    return *out || FAIL(err, INFER_ERROR_FORMAT, "%s is missing", key);
}

static bool vocabulary_check_count(const vocabulary *v, const gguf_value *list, infer_error *err) {
    if (!list || list->count == (uint64_t)v->n_tokens) return true;
    return FAIL(err, INFER_ERROR_FORMAT, "%.*s has %" PRIu64 " entries for %d tokens",
                TEXT_ARGS(list->name), list->count, v->n_tokens);
}

static bool vocabulary_allocate(vocabulary *v, const gguf_value *tokens, arena *a,
                                infer_error *err) {
    if (tokens->count < 1 || tokens->count > VOCABULARY_MAX_TOKENS)
        return FAIL(err, INFER_ERROR_FORMAT, "%.*s has %" PRIu64 " entries; it must have 1 to %d",
                    TEXT_ARGS(tokens->name), tokens->count, VOCABULARY_MAX_TOKENS);
    v->n_tokens = (int)tokens->count;
    size_t n_bytes = 0, n_slots = 4;
    reader items = tokens->items;
    for (int i = 0; i < v->n_tokens; i++) {
        size_t size = reader_text(&items).size;
        if (size > VOCABULARY_MAX_TOKEN_BYTES)
            return FAIL(err, INFER_ERROR_FORMAT, "token %d has %zu bytes; the limit is %d", i, size,
                        VOCABULARY_MAX_TOKEN_BYTES);
        n_bytes += size + 1;
        if (n_bytes > INT_MAX)
            return FAIL(err, INFER_ERROR_FORMAT, "the tokens take more than %d bytes", INT_MAX);
    }
    while (n_slots < 2 * tokens->count) n_slots *= 2;
    v->slot_mask = (uint32_t)n_slots - 1;
    return (v->entries = arena_alloc(a, tokens->count, sizeof *v->entries, err)) != NULL &&
           (v->flags = arena_alloc(a, tokens->count, sizeof *v->flags, err)) != NULL &&
           (v->bytes = arena_alloc(a, n_bytes, 1, err)) != NULL &&
           (v->slots = arena_alloc(a, n_slots, sizeof *v->slots, err)) != NULL;
}

static bool vocabulary_read_tokens(vocabulary *v, const gguf *g, arena *a, infer_error *err) {
    const gguf_value *tokens, *types = NULL;
    if (!vocabulary_require(g, VOCABULARY_KEY("tokens"), GGUF_STRING, &tokens, err) ||
        !gguf_get_array(g, VOCABULARY_KEY("token_type"), GGUF_INTEGER, &types, err) ||
        !vocabulary_allocate(v, tokens, a, err) || !vocabulary_check_count(v, types, err))
        return false;
    reader items = tokens->items;
    uint32_t start = 0;
    for (infer_token token = 0; token < v->n_tokens; token++) {
        double type = types ? gguf_number_at(types, (uint64_t)token) : VOCABULARY_NORMAL;
        if (type < VOCABULARY_NORMAL || type > VOCABULARY_BYTE)
            return FAIL(err, INFER_ERROR_FORMAT, "%s of token %d is %.0f; it must be 1 to %d",
                        VOCABULARY_KEY("token_type"), token, type, VOCABULARY_BYTE);
        v->entries[token].start = start;
        vocabulary_add(v, token, reader_text(&items), (vocabulary_type)type);
        start += v->entries[token].size + 1U;
        v->bytes[start - 1] = '\0';
    }
    return true;
}

// Higher scores get lower ranks, and equal ones, the two zeros included, equal ranks. None gets 0.
static uint32_t vocabulary_rank_of(float score) {
    uint32_t bits = float_to_bits(score == 0 ? 0 : score);
    return score < 0 ? bits : bits ^ INT32_MAX;
}

static bool vocabulary_read_scores(vocabulary *v, const gguf *g, infer_error *err) {
    const gguf_value *scores;
    if (!vocabulary_require(g, VOCABULARY_KEY("scores"), GGUF_NUMBER, &scores, err) ||
        !vocabulary_check_count(v, scores, err))
        return false;
    for (int i = 0; i < v->n_tokens; i++) {
        float score = (float)gguf_number_at(scores, (uint64_t)i);
        if (isnan(score))
            return FAIL(err, INFER_ERROR_FORMAT, "%s of token %d is not a number",
                        VOCABULARY_KEY("scores"), i);
        v->entries[i].rank = vocabulary_rank_of(score);
    }
    return true;
}

// A merge that makes no ordinary token is left out: converters retype some tokens as special.
static void vocabulary_add_pair(vocabulary *v, uint32_t rank, text left, text right) {
    char joined[VOCABULARY_MAX_TOKEN_BYTES];
    if (left.size + right.size > sizeof joined) return;
    int left_size = vocabulary_decode(v, left, joined);
    int right_size = left_size < 0 ? -1 : vocabulary_decode(v, right, joined + left_size);
    if (right_size < 0) return;
    infer_token token = vocabulary_find(v, (text){joined, (size_t)left_size + (size_t)right_size});
    if (token < 0 || vocabulary_pair_rank(v, token, (size_t)left_size)) return;
    v->pairs[rank] = (vocabulary_pair){(uint32_t)left_size, v->entries[token].rank};
    v->entries[token].rank = rank;
}

static bool vocabulary_read_merges(vocabulary *v, const gguf *g, arena *a, infer_error *err) {
    const gguf_value *merges;
    if (!vocabulary_require(g, VOCABULARY_KEY("merges"), GGUF_STRING, &merges, err)) return false;
    if (merges->count > INT_MAX)
        return FAIL(err, INFER_ERROR_FORMAT, "there are more than %d merges", INT_MAX);
    v->pairs = arena_alloc(a, merges->count + 1, sizeof *v->pairs, err);
    if (!v->pairs) return false;
    reader items = merges->items;
    for (uint32_t i = 0; i < merges->count; i++) {
        text merge = reader_text(&items);
        const char *space = merge.size > 2 ? memchr(merge.data + 1, ' ', merge.size - 2) : NULL;
        if (!space)
            return FAIL(err, INFER_ERROR_FORMAT, "entry %" PRIu32 " of %s, '%.*s', is not a pair",
                        i, VOCABULARY_KEY("merges"), TEXT_ARGS(merge));
        text left = {merge.data, (size_t)(space - merge.data)};
        vocabulary_add_pair(v, i + 1, left, (text){space + 1, merge.size - left.size - 1});
    }
    return true;
}

bool vocabulary_load(vocabulary *v, const gguf *g, vocabulary_style style, arena *a,
                     infer_error *err) {
    *v = (vocabulary){.style = style};
    for (int i = 0; i < COUNT_OF(v->byte_tokens); i++) v->byte_tokens[i] = -1;
    if (!vocabulary_read_tokens(v, g, a, err) || !vocabulary_index_specials(v, a, err))
        return false;
    return style.scored ? vocabulary_read_scores(v, g, err) : vocabulary_read_merges(v, g, a, err);
}

// ==== src/model/weight.c
// weight.c: reads a weight's rows from its file. Messages name the file.

static bool weight_read(const weight *w, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (file_read(w->tensor->file, to, offset, size, err)) return true;
    error_prefix(err, w->tensor->file->name);
    return false;
}

// Rows [first, first + n) are that many columns of each stored row, and lie within one run of 256.
static bool weight_read_columns(const weight *w, int expert, int first, int n, uint8_t *to,
                                size_t stride, infer_error *err) {
    const format *f = w->tensor->format;
    const weight stored = {
        .tensor = w->tensor, .format = f, .rows = w->rows, .n_in = w->n_out, .n_out = w->n_in};
    int start = first / f->block_weights * f->block_weights,
        count = round_up(first + n - start, f->block_weights);
    uint8_t blocks[256 * sizeof(float)];
    float values[256];
    for (int i = 0; i < w->n_in && n > 0; i++) {
        if (!weight_read(w, blocks, weight_row_offset(&stored, expert, i) + format_bytes(f, start),
                         format_bytes(f, count), err))
            return false;
        format_to_floats(f, blocks, values, count);
        for (int row = 0; row < n; row++)
            memcpy(to + (size_t)row * stride + 2 * (size_t)i,
                   &(uint16_t){half_from_float(values[first - start + row])}, 2);
    }
    return true;
}

bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to, size_t stride,
                      infer_error *err) {
    if (w->is_transposed) return weight_read_columns(w, expert, first, n, to, stride, err);
    size_t row_bytes = weight_row_bytes(w);
    for (int row = 0, run = 1; row < n; row += run) {
        if (stride == row_bytes) run = min_int(n - row, w->rows.run - (first + row) % w->rows.run);
        if (!weight_read(w, to + (size_t)row * stride, weight_row_offset(w, expert, first + row),
                         (size_t)run * row_bytes, err))
            return false;
    }
    return true;
}

bool weight_read_vector(const weight *w, float *values, uint8_t *scratch, infer_error *err) {
    const gguf_tensor *t = w->tensor;
    if (!weight_read(w, scratch, t->offset, (size_t)t->size, err)) return false;
    for (int expert = 0; expert < w->n_experts; expert++, values += round_up(w->n_out, GROUP))
        for (int i = 0; i < w->n_out; i++)
            format_to_floats(t->format, scratch + (weight_row_offset(w, expert, i) - t->offset),
                             &values[i], 1);
    return true;
}

// ==== src/plan/device.c
// device.c: what all devices need: a list of sessions, and the figures of a profile.

// ==== src/plan/device.h
// device.h: a device owns the weights and the state of some blocks, and runs them on a step.
#ifndef INFER_DEVICE_H
#define INFER_DEVICE_H


// ==== src/plan/plan.h
// plan.h: each block's maths, written once as a few fused ops that every device runs.
// A step has a row for each of its tokens. Ops read and write slices of those rows.
#ifndef INFER_PLAN_H
#define INFER_PLAN_H


typedef enum buffer_id {
    BUFFER_RESIDUAL,
    BUFFER_PROJECTED, // what a block makes of its input
    BUFFER_MIXED,     // a mixer's result, or a router's scores
    N_BUFFERS,
    BUFFER_LOGITS = N_BUFFERS, // the caller's memory
} buffer_id;

// Starts at a multiple of GROUP, and owns the padding up to the next one. A width of 0 is absent.
typedef struct slice {
    buffer_id buffer;
    int first, width;
} slice;

// Ops that multiply take in[0] through the op's `norm` and `gate` first. Below, that is x.
typedef enum op_kind {
    OP_EMBED,    // out[0] = the token's row of the block's table, scaled
    OP_PROJECT,  // out[i] = matrices[i] x; a lone matrix with experts has one for each head of x
    OP_CACHE,    // norms and rotates q and k, and stores k and v; in = q, k, v, and for latent
                 // attention the queries' rotated parts; out = q
    OP_ATTEND,   // out[0] = softmax(q K^T) V, causal; in = q, and the positions to see, if not all
    OP_CONVOLVE, // in place: convolves and norms q, k, v, and turns beta and alpha into rates
    OP_RECUR,    // out[0] = the gated delta rule; in = q, k, v, beta, decay
    OP_EXPAND,   // out[0] = the activation of the dense branch, then of each chosen expert;
                 // in[2] and in[3] are the router's and the dense gate's scores
    OP_COMBINE,  // out[0] = the weighted down projections of what OP_EXPAND wrote, by expert number
    OP_SELECT,   // drops the rows whose outputs nobody wants
    OP_HIDDEN,   // gives the caller x
    OP_NORM,     // out[0] = x, and then all of it times `factor`
    OP_INDEX,    // out[0] = the positions that an indexer ranks best, in order, as floats; in = q,
                 // gate
} op_kind;

typedef enum op_gate { GATE_NONE, GATE_SIGMOID, GATE_SILU } op_gate;

enum { OP_MAX_SLICES = 6 };

typedef struct op {
    op_kind kind;
    const residual_block *block;
    slice in[OP_MAX_SLICES], out[OP_MAX_SLICES];
    const weight *norm; // an RMS norm of each run of its length
    op_gate gate;       // of in[1]
    linear matrices[OP_MAX_SLICES];
    int n_matrices;
    bool adds; // to out[0], rather than replacing it
    const weight *factor;
    const attention *attention;
    const feed_forward *feed_forward;
    bool outputs_only; // it comes after OP_SELECT
} op;

typedef struct plan {
    const network *net;
    op *ops;
    int n_ops;
    int *first_op; // of each block, and one past the last
    int widths[N_BUFFERS];
    int carried; // of a row, from block to block: the residual, and any positions that are selected
} plan;

INFER_PRIVATE bool plan_build(plan *p, const network *net, arena *a, infer_error *err);

INFER_PRIVATE const char *op_name(const op *o);

// The products of an op go through cap tanh(x / cap), unless this is 0.
INFER_INLINE float op_cap(const plan *p, const op *o) {
    return o->out[0].buffer == BUFFER_LOGITS ? p->net->logit_cap : 0;
}

// Where the slot-th chosen expert's values start in OP_EXPAND's output. The dense branch's start at
// 0.
INFER_INLINE int plan_expert_column(const feed_forward *f, int slot) {
    int dense = f->dense.up.matrix ? round_up(f->dense.up.matrix->n_out, GROUP) : 0;
    return slot == 0 ? dense : dense + slot * round_up(f->routed.up.matrix->n_out, GROUP);
}

#endif

// Consecutive tokens of one session. Positions from `position` on are overwritten. Recurrent state
// starts from nothing at position 0, from the checkpoint if `restore` is set, or else goes on.
typedef struct step_span {
    int session;
    int position, n_rows;
    int n_outputs;  // its last rows go on to the head
    int checkpoint; // the recurrent state before this row becomes the checkpoint; -1: none
    int restore;
} step_span;

// The rows of all its spans, in order.
typedef struct step {
    const step_span *spans;
    int n_spans, n_rows, n_outputs;
    const infer_token *tokens;
    float *const *logits, *const *hidden; // where each output row's go; NULL: nowhere
    float *residual;                      // carries the rows between ranges of blocks
} step;

typedef struct block_range {
    int first, end;
} block_range;

// The hooks of a load or of a session.
typedef struct monitor {
    void *user;
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} monitor;

typedef enum arrival { ARRIVAL_FAILED = -1, ARRIVAL_PENDING, ARRIVAL_HERE } arrival;

enum { DEVICE_MAX_BATCH = 8192 };
enum { DEVICE_MAX_STEPS = 2 * INFER_MAX_WORKERS + 1 }; // submitted and not yet collected

typedef struct device device;

struct device {
    bool (*open_session)(device *d, int session, int n_ctx, infer_error *err);
    void (*close_session)(device *d, int session);

    // Steps run in the order of their submission. Each must stay in place until it is collected.
    bool (*submit)(device *d, const step *s, block_range blocks, infer_error *err);

    // NULL for a device that finishes a step within submit.
    arrival (*collect)(device *d, bool wait, infer_error *err); // the oldest step

    // Makes it ready for steps: waits out those that were given up, or starts it afresh, unless
    // the monitor cancels that. NULL for a device that is never lost.
    bool (*revive)(device *d, const monitor *m, infer_error *err);
    unsigned n_starts;        // each loses all sessions
    _Atomic bool has_hung_up; // its last failure came with no wait, so there is time to try again

    // Runs one op, after those before it in its block, and copies out the rows of the buffer that
    // it wrote, plan.widths apart. Only the CPU and the GPU have it.
    bool (*trace)(device *d, const step *s, int index, float *rows, infer_error *err);

    void (*free)(device *d);
};

// The start of what a device keeps for a session, which lives in its own arena.
typedef struct session_link {
    struct session_link *next;
    int id;
    arena arena;
} session_link;

// `size` is that of the whole, which starts zeroed.
INFER_PRIVATE void *session_link_add(session_link **list, int id, size_t size, allocator host,
                                     infer_error *err);
INFER_PRIVATE void *session_link_find(session_link *list, int id, infer_error *err);

// Unlinks it, for the caller to free. NULL if it is not there.
INFER_PRIVATE void *session_link_take(session_link **list, int id);

typedef struct profiler {
    void *user;
    infer_profile_hook *hook; // or NULL
} profiler;

INFER_PRIVATE void profiler_report(const profiler *p, const char *device_name, const op *o,
                                   const step *s, double seconds);

// What a device would take.
typedef struct footprint {
    uint64_t weights, buffers;
    uint64_t session; // the state of each
} footprint;

// Fails if the host wants to stop before the work is done.
INFER_INLINE bool monitor_report(const monitor *m, uint64_t done, uint64_t total,
                                 infer_error *err) {
    if (m->progress) m->progress(m->user, done, total);
    return done == total || !m->cancel || !m->cancel(m->user) ||
           FAIL(err, INFER_ERROR_CANCELLED, "cancelled");
}

// How many rows the residual has where block `index` begins.
INFER_INLINE int step_rows_at(const step *s, const plan *p, int index) {
    return p->ops[p->first_op[index]].outputs_only ? s->n_outputs : s->n_rows;
}

INFER_INLINE size_t step_residual_bytes(const step *s, const plan *p, int index) {
    return (size_t)step_rows_at(s, p, index) * (size_t)p->carried * sizeof(float);
}

#endif

void *session_link_add(session_link **list, int id, size_t size, allocator host, infer_error *err) {
    arena a = {.allocator = host};
    session_link *s = arena_alloc(&a, 1, size, err);
    if (!s) return NULL;
    *s = (session_link){*list, id, a};
    return *list = s;
}

void *session_link_find(session_link *list, int id, infer_error *err) {
    while (list && list->id != id) list = list->next;
    if (!list) error_set(err, INFER_ERROR_ARGUMENT, "session %d is not open", id);
    return list;
}

void *session_link_take(session_link **list, int id) {
    while (*list && (*list)->id != id) list = &(*list)->next;
    session_link *s = *list;
    if (s) *list = s->next;
    return s;
}

// Each row uses `n_used` of the experts, and even routing would touch this many of them.
static void profiler_count(infer_op_info *info, linear l, int n_used) {
    const weight *w = l.matrix;
    if (!w) return;
    double touched = 1 - pow(1 - (double)n_used / w->n_experts, info->n_rows);
    info->bytes += (double)weight_bytes(w) * touched;
    info->multiply_adds += (double)w->n_in * w->n_out * n_used * info->n_rows;
}

static void profiler_count_state(infer_op_info *info, const op *o, const step_span *span) {
    if (o->kind == OP_ATTEND || o->kind == OP_INDEX) {
        const attention *a = o->attention;
        double most = a->window ? a->window : a->n_selected ? a->n_selected : INT_MAX;
        size_t size = format_bytes(a->key_format, a->key_size) +
                      (attention_is_latent(a) ? 0 : format_bytes(a->value_format, a->value_size));
        info->bytes += (double)size * a->n_kv_heads * (fmin(span->position, most) + span->n_rows);
        info->multiply_adds += (double)(a->key_size + a->value_size) * a->n_heads * span->n_rows *
                               fmin(span->position + (span->n_rows + 1) / 2.0, most);
    } else if (o->kind == OP_RECUR) {
        double n_floats = (double)o->out[0].width * o->block->delta_net.head_size;
        info->bytes += 2 * sizeof(float) * n_floats;
        info->multiply_adds += 3 * n_floats * span->n_rows;
    }
}

void profiler_report(const profiler *p, const char *device_name, const op *o, const step *s,
                     double seconds) {
    const feed_forward *f = o->feed_forward;
    infer_op_info info = {op_name(o),
                          block_name(o->block),
                          device_name,
                          o->block->layer,
                          o->outputs_only ? s->n_outputs : s->n_rows,
                          .seconds = seconds};
    if (info.n_rows == 0) return;
    for (int i = 0; i < OP_MAX_SLICES; i++) {
        info.bytes += (double)sizeof(float) * info.n_rows * (o->in[i].width + o->out[i].width);
        if (i < o->n_matrices)
            profiler_count(&info, o->matrices[i], o->matrices[i].matrix->n_experts);
    }
    for (int i = 0; i < s->n_spans; i++) profiler_count_state(&info, o, &s->spans[i]);
    for (int routed = 0; f && routed < 2; routed++) {
        const glu *g = routed ? &f->routed : &f->dense;
        if (o->kind == OP_EXPAND) profiler_count(&info, g->gate, routed ? f->n_used : 1);
        if (o->kind == OP_EXPAND) profiler_count(&info, g->up, routed ? f->n_used : 1);
        if (o->kind == OP_COMBINE) profiler_count(&info, g->down, routed ? f->n_used : 1);
    }
    p->hook(p->user, &info);
}

// ==== src/plan/plan.c
// plan.c: turns blocks into ops. Each block ends with one op that adds to the residual.

enum { PLAN_MAX_BLOCK_OPS = 10 };

typedef struct planner {
    plan *plan;
    const residual_block *block;
    slice residual, selection;
    feed_forward *branches; // room for two in each layer
    int used[N_BUFFERS];    // by this block
    bool selected;
} planner;

static slice plan_slice(planner *p, buffer_id buffer, int width) {
    slice s = {buffer, p->used[buffer], width};
    p->used[buffer] += round_up(width, GROUP);
    p->plan->widths[buffer] = max_int(p->plan->widths[buffer], p->used[buffer]);
    return s;
}

static op *plan_add(planner *p, op o) {
    o.block = p->block;
    o.outputs_only = p->selected;
    o.adds |= o.out[0].width && o.out[0].buffer == BUFFER_RESIDUAL &&
              (o.kind == OP_PROJECT || o.kind == OP_COMBINE);
    return memcpy(&p->plan->ops[p->plan->n_ops++], &o, sizeof o);
}

// Starts an op that multiplies the block's normed input by the matrices that plan_product adds.
static op *plan_projection(planner *p) {
    return plan_add(p, (op){OP_PROJECT, .in = {p->residual}, .norm = p->block->norm});
}

static slice plan_product(planner *p, op *projection, linear l, buffer_id buffer) {
    if (!l.matrix) return (slice){0};
    projection->matrices[projection->n_matrices] = l;
    return projection->out[projection->n_matrices++] =
               plan_slice(p, buffer, l.matrix->n_out * l.matrix->n_experts);
}

// Where a block's last product goes. plan_finish adds it to the residual if it is not that itself.
static slice plan_result(planner *p) {
    return p->block->out_norm ? plan_slice(p, BUFFER_MIXED, p->residual.width) : p->residual;
}

static void plan_norm(planner *p, slice out, slice in, const weight *norm, bool adds) {
    plan_add(p, (op){OP_NORM, .in = {in}, .out = {out}, .norm = norm, .adds = adds});
}

static void plan_finish(planner *p, slice result) {
    if (!p->block->out_norm) return;
    plan_add(p, (op){OP_NORM, .in = {result}, .out = {p->residual}, .norm = p->block->out_norm,
                     .adds = true, .factor = p->block->out_scale});
}

// residual += l (norm(in) * gate(gates))
static void plan_output(planner *p, linear l, slice in, const weight *norm, op_gate gate,
                        slice gates) {
    slice result = plan_result(p);
    plan_add(p, (op){OP_PROJECT, .in = {in, gates}, .out = {result}, .norm = norm,
                     .gate = gates.width ? gate : GATE_NONE, .matrices = {l}, .n_matrices = 1});
    plan_finish(p, result);
}

static void plan_attention(planner *p, const attention *a) {
    op *inputs = plan_projection(p);
    slice q = plan_product(p, inputs, a->q, BUFFER_PROJECTED);
    slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    slice v = a->v.matrix ? plan_product(p, inputs, a->v, BUFFER_PROJECTED) : k;
    slice gates = plan_product(p, inputs, a->gate, BUFFER_PROJECTED);
    slice heads = plan_slice(p, BUFFER_MIXED, a->n_heads * a->value_size);
    if (a->norms_all_heads) {
        plan_norm(p, q, q, a->q_norm, false);
        plan_norm(p, k, k, a->k_norm, false);
    }
    plan_add(p, (op){OP_CACHE, .in = {q, k, v}, .out = {q}, .attention = a});
    plan_add(p, (op){OP_ATTEND, .in = {q}, .out = {heads}, .attention = a});
    plan_output(p, a->out, heads, NULL, GATE_SIGMOID, gates);
}

static void plan_latent_attention(planner *p, const attention *a) {
    const attention *x = a->indexer ? a->indexer : &(attention){0};
    op *inputs = plan_projection(p), *queries = inputs;
    slice k = plan_product(p, inputs, a->k, BUFFER_PROJECTED);
    slice x_k = plan_product(p, inputs, x->k, BUFFER_PROJECTED);
    slice x_gate = plan_product(p, inputs, x->gate, BUFFER_PROJECTED);
    if (a->q_latent.matrix) {
        slice latent = plan_product(p, inputs, a->q_latent, BUFFER_PROJECTED);
        queries = plan_add(p, (op){OP_PROJECT, .in = {latent}, .norm = a->q_latent_norm});
    }
    slice plain = plan_product(p, queries, a->q, BUFFER_PROJECTED);
    slice rotated = plan_product(p, queries, a->q_rotated, BUFFER_PROJECTED);
    slice x_q = plan_product(p, queries, x->q, BUFFER_PROJECTED), selection = p->selection;
    if (a->indexer) {
        if (!selection.width) selection = plan_slice(p, BUFFER_PROJECTED, a->n_selected);
        plan_add(p, (op){OP_CACHE, .in = {x_q, x_k}, .out = {x_q}, .attention = x});
        plan_add(p, (op){OP_INDEX, .in = {x_q, x_gate}, .out = {selection}, .attention = x});
    }
    slice absorbed =
        plan_product(p, plan_add(p, (op){OP_PROJECT, .in = {plain}}), a->absorb, BUFFER_MIXED);
    slice q = plan_slice(p, BUFFER_PROJECTED, a->n_heads * a->key_size);
    plan_add(p, (op){OP_CACHE, .in = {absorbed, k, {0}, rotated}, .out = {q}, .attention = a});
    plan_add(p, (op){OP_ATTEND, .in = {q, selection}, .out = {absorbed}, .attention = a});
    slice heads = plan_product(p, plan_add(p, (op){OP_PROJECT, .in = {absorbed}}), a->restore,
                               BUFFER_PROJECTED);
    plan_output(p, a->out, heads, NULL, GATE_NONE, (slice){0});
}

static void plan_delta_net(planner *p, const delta_net *d) {
    op *inputs = plan_projection(p);
    slice q = plan_product(p, inputs, d->q, BUFFER_PROJECTED); // q, k and v must be adjacent
    slice k = plan_product(p, inputs, d->k, BUFFER_PROJECTED);
    slice v = plan_product(p, inputs, d->v, BUFFER_PROJECTED);
    slice gates = plan_product(p, inputs, d->gate, BUFFER_PROJECTED);
    slice beta = plan_product(p, inputs, d->beta, BUFFER_PROJECTED);
    slice alpha = plan_product(p, inputs, d->alpha, BUFFER_PROJECTED);
    slice heads = plan_slice(p, BUFFER_MIXED, v.width);
    plan_add(p, (op){OP_CONVOLVE, .in = {q, k, v, beta, alpha}, .out = {q, k, v, beta, alpha}});
    plan_add(p, (op){OP_RECUR, .in = {q, k, v, beta, alpha}, .out = {heads}});
    plan_output(p, d->out, heads, d->out_norm, GATE_SILU, gates);
}

static void plan_branches(planner *p, const feed_forward *f, slice result) {
    slice hidden = plan_slice(p, BUFFER_PROJECTED, plan_expert_column(f, f->n_used));
    op expand = {OP_EXPAND, .in = {p->residual}, .out = {hidden}, .feed_forward = f,
                 .norm = f->routed_norm ? f->routed_norm : p->block->norm};
    if (f->n_experts == 0) {
        plan_add(p, expand);
        plan_add(p, (op){OP_PROJECT, .in = {hidden}, .out = {result}, .matrices = {f->dense.down},
                         .n_matrices = 1});
        return;
    }
    op *routing = plan_projection(p);
    if (f->router_norm) routing->norm = f->router_norm;
    routing->feed_forward = f;
    expand.in[2] = plan_product(p, routing, f->router, BUFFER_MIXED);
    expand.in[3] = plan_product(p, routing, f->dense_gate, BUFFER_MIXED);
    plan_add(p, expand);
    plan_add(p, (op){OP_COMBINE, .in = {hidden}, .out = {result}, .feed_forward = f});
}

static void plan_feed_forward(planner *p, const feed_forward *f) {
    slice result = plan_result(p);
    if (f->routed_norm) {
        feed_forward *dense = p->branches++, *routed = p->branches++;
        slice other = plan_slice(p, BUFFER_MIXED, result.width);
        *dense = (feed_forward){f->dense, .activation = f->activation};
        *routed = *f;
        routed->dense = (glu){0};
        plan_branches(p, dense, result);
        plan_branches(p, routed, other);
        plan_norm(p, result, result, f->dense_out_norm, false);
        plan_norm(p, result, other, f->routed_out_norm, true);
    } else {
        plan_branches(p, f, result);
    }
    plan_finish(p, result);
}

static void plan_head(planner *p, linear output) {
    plan_add(p, (op){OP_HIDDEN, .in = {p->residual}, .norm = p->block->norm});
    op *logits = plan_projection(p);
    logits->matrices[logits->n_matrices++] = output;
    logits->out[0] = (slice){BUFFER_LOGITS, 0, output.matrix->n_out};
}

bool plan_build(plan *result, const network *net, arena *a, infer_error *err) {
    *result = (plan){.net = net};
    result->ops = arena_alloc(a, (size_t)net->n_blocks, PLAN_MAX_BLOCK_OPS * sizeof(op), err);
    result->first_op = arena_alloc(a, (size_t)net->n_blocks + 1, sizeof(int), err);
    planner p = {result,
                 .branches = arena_alloc(a, (size_t)net->n_blocks, sizeof(feed_forward), err)};
    if (!result->ops || !result->first_op || !p.branches) return false;
    p.residual = plan_slice(&p, BUFFER_RESIDUAL, net->width);
    if (net->shares_selections) p.selection = plan_slice(&p, BUFFER_RESIDUAL, net->n_selected);
    result->carried = net->shares_selections ? p.selection.first + p.selection.width : net->width;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = p.block = &net->blocks[i];
        memset(p.used, 0, sizeof p.used);
        // After the last mixer, no row affects another.
        if (i == net->n_blocks - 2) {
            plan_add(&p, (op){OP_SELECT, .in = {p.residual}, .out = {p.residual}});
            p.selected = true;
        }
        switch (b->kind) {
        case BLOCK_EMBEDDING: plan_add(&p, (op){OP_EMBED, .out = {p.residual}}); break;
        case BLOCK_ATTENTION:
            (attention_is_latent(&b->attention) ? plan_latent_attention
                                                : plan_attention)(&p, &b->attention);
            break;
        case BLOCK_DELTA_NET: plan_delta_net(&p, &b->delta_net); break;
        case BLOCK_FEED_FORWARD: plan_feed_forward(&p, &b->feed_forward); break;
        case BLOCK_HEAD: plan_head(&p, b->vocabulary); break;
        }
        result->first_op[i + 1] = result->n_ops;
    }
    return true;
}

const char *op_name(const op *o) {
    static const char names[][12] = {"embed",  "inputs",  "cache",  "attend", "convolve", "recur",
                                     "expand", "combine", "select", "hidden", "norm",     "index"};
    if (o->kind != OP_PROJECT) return names[o->kind];
    if (o->feed_forward) return "router";
    if (o->matrices[0].matrix->n_experts > 1) return "heads";
    if (o->out[0].buffer == BUFFER_PROJECTED) return names[OP_PROJECT];
    return o->out[0].buffer == BUFFER_LOGITS ? "logits" : "output";
}

// ==== src/cpu/arm.c
// arm.c: the three Arm tiers. They differ only in how they multiply bytes: NEON, which every 64-bit
// CPU has; dotprod (Cortex-A76, Neoverse N1); and i8mm (Neoverse V1, N2, AmpereOne).
//
// A store takes a vector pipe on most of these cores, so unlike x86 they keep sums in registers.
// One token is multiplied as the weights are unpacked. For more, a run of groups is unpacked into
// memory first, and all formats share the inner products.

// ==== src/cpu/simd.h
// simd.h: what the SIMD kernels are written in. They exist once, in the simd_*.inc files, and each
// tier includes them after defining the names below for its own instructions:
//
//   TIER(name), TIER_TARGET     its prefix, and an attribute for the instructions that it may use
//   TIER_DOT                    whether it has vec_dot
//   LANES                       32-bit lanes in a vector
//   FLOAT_TOKENS                tokens whose sums fit the registers, at two vectors each
//   floats, words, ints         vector types, on which C's operators work
//   the vec_ functions          what C has no operator for
//
// Arm has its own quantized products in place of simd_multiply.inc, and so no vec_dot or pairs.
//
// A compiler may fuse a product with a sum that follows it, so no kernel has that pattern unless
// the product is exact.
#ifndef INFER_SIMD_H
#define INFER_SIMD_H


// ==== src/cpu/kernels.h
// kernels.h: the arithmetic that has a SIMD version. scalar.c defines what each kernel computes,
// and every other tier gives the same bits.
#ifndef INFER_KERNELS_H
#define INFER_KERNELS_H


// ==== src/cpu/panel.h
// panel.h: the layout in which the CPU multiplies matrices.
//
// A panel is 32 rows with their fields interleaved: what lies at byte `o` of each row lies at byte
// 32 o of the panel, as 32 words, halves or bytes side by side. So a panel is no larger than its
// rows, it is read from start to end, and each vector lane has a row to itself. No sum crosses
// lanes, which is why every tier and every batch size adds in the same order.
#ifndef INFER_PANEL_H
#define INFER_PANEL_H


enum { PANEL_ROWS = 32 };

INFER_PRIVATE void panel_pack(uint8_t *panel, const uint8_t *const rows[PANEL_ROWS],
                              const format *f, size_t row_bytes);

// Copies bytes [from, to) of one row back out; they are whole blocks.
INFER_PRIVATE void panel_extract(uint8_t *out, const uint8_t *panel, int row, const format *f,
                                 size_t from, size_t to);

#endif

// A sum over a row keeps this many partial sums, one for each index modulo SUM_LANES.
enum { SUM_LANES = 16 };

// A delta net's state is cut into slices of this many values, which advance independently.
enum { STATE_SLICE = 32, STATE_PARTS = 4 };

// 32 inputs to a quantized matrix, as scale * values.
typedef struct activation_group {
    int8_t values[GROUP]; // never -128
    float scale;
    float sum;          // scale * sum(values), which a format's min multiplies
    int32_t offsets[2]; // -128 sum(values), of all and of the first half, which cancel a zero
} activation_group;

// out[t][r] = bias[r] + the dot product of row r of the panel with token t.
typedef struct product {
    const format *format;
    const uint8_t *panel;
    const float *bias; // or NULL
    int n_in, n_tokens;
    const activation_group *groups; // [n_in / GROUP][n_tokens], for a quantized format
    const float *const *floats;     // [n_tokens][n_in], for the others
    float *out;
    size_t out_stride;
} product;

// One token's turn at one slice of a head's state.
typedef struct delta_rule {
    float *state; // [size][STATE_SLICE]
    const float *q, *k, *v;
    float beta, decay;
    int size;
    float *out;
} delta_rule;

// Lengths are multiples of SUM_LANES unless a comment says otherwise.
typedef struct kernels {
    const char *name;
    void (*multiply)(const product *p);
    void (*quantize)(activation_group *out, const float *x, int n_groups);
    float (*sum_squares)(const float *x, int n); // any n

    // out = x * factor * weights; `weights` may be NULL, and `out` may be `x`.
    void (*scale)(float *out, const float *x, float factor, const float *weights, int n);

    // y = a y + b x
    void (*blend)(float *y, float a, const float *x, float b, int n);

    // out = x * sigmoid(gates), or x * silu(gates); `out` may be `x`.
    void (*gate)(float *out, const float *x, const float *gates, bool silu, int n);

    // x = e^(x - max), where -INFINITY gives 0. Returns the sum.
    float (*softmax)(float *x, int n, float *max);

    // x = silu(the taps applied to the history and x); the raw x joins the history, [3][n].
    void (*convolve)(float *x, float *history, const float *const taps[CONV_TAPS], int n);

    void (*recur)(const delta_rule *d);

    // Expands GROUP values of each of `n` rows, from `offset` on. They are F16, Q8_0 or Q4_0.
    void (*widen)(float *out, const format *f, const uint8_t *const *rows, size_t offset, int n);
} kernels;

// The named tier, or for NULL the fastest, if this CPU runs it.
INFER_PRIVATE const kernels *kernels_find(const char *isa, infer_error *err);

INFER_PRIVATE const kernels *scalar_kernels(void);
#ifdef __x86_64__
INFER_PRIVATE const kernels *avx2_kernels(void);
INFER_PRIVATE const kernels *avx512_kernels(void);
INFER_PRIVATE const kernels *avx512_vnni_kernels(void);
#elif defined(__aarch64__)
INFER_PRIVATE const kernels *neon_kernels(void);
INFER_PRIVATE const kernels *dotprod_kernels(void);
INFER_PRIVATE const kernels *i8mm_kernels(void);
#endif

// ---- The steps that all tiers share

INFER_INLINE float kernel_sum_lanes(float lanes[SUM_LANES]) {
#pragma GCC unroll 4
    for (int half = SUM_LANES / 2; half > 0; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

// Sets a group's scale from its largest magnitude, and returns what its inputs are multiplied by.
INFER_INLINE float kernel_set_scale(activation_group *g, float largest) {
    g->scale = largest / 127;
    return largest > 1e-30F ? 127 / largest : 0;
}

INFER_INLINE void kernel_set_sums(activation_group *g, int first_half, int second_half) {
    g->sum = g->scale * (float)(first_half + second_half);
    g->offsets[0] = -128 * (first_half + second_half);
    g->offsets[1] = -128 * first_half;
}

// What a min multiplies: `sum`, or for a fine format the same of one half of the group.
INFER_INLINE float kernel_part_sum(const activation_group *g, bool fine, int half) {
    if (!fine) return g->sum;
    return g->scale * (float)((half ? g->offsets[1] - g->offsets[0] : -g->offsets[1]) >> 7);
}

#endif

#define SIMD static TIER_TARGET
#define SIMD_INLINE SIMD inline __attribute__((always_inline))
#define SIMD_APART SIMD __attribute__((noinline))

// Loops over registers. Their counts are constants once the kernel is inlined.
#ifdef __clang__
#define unrolled_for _Pragma("clang loop unroll(full)") for
#else
#define unrolled_for _Pragma("GCC unroll 32") for
#endif

#define vec_floats TIER(floats)
#define vec_words TIER(words)
#define vec_ints TIER(ints)

#define vec_splat TIER(splat)
#define vec_splat_word TIER(splat_word)
#define vec_fma TIER(fma)
#define vec_max TIER(max) // a > b ? a : b
#define vec_min TIER(min) // a < b ? a : b
#define vec_max_ints TIER(max_ints)
#define vec_largest_int TIER(largest_int)       // of all lanes
#define vec_load_halves TIER(load_halves)       // as floats
#define vec_load_u16 TIER(load_u16)             // as words
#define vec_load_u8 TIER(load_u8)               // as words
#define vec_store_bytes TIER(store_bytes)       // the low byte of each lane of a group
#define vec_sum_bytes TIER(sum_bytes)           // of 16 signed bytes in memory
#define vec_lookup TIER(lookup)                 // each byte indexes a table of 16
#define vec_shuffle TIER(shuffle)               // each byte indexes its own 16 bytes of a vector
#define vec_nibbles TIER(nibbles)               // the low or the high one of each byte
#define vec_negate_codes TIER(negate_codes)     // 128 - code, in bytes whose flags have a given bit
#define vec_find_entries TIER(find_entries)     // simd_find_entries, of `n` vectors
#define vec_multiply_pairs TIER(multiply_pairs) // unsigned by signed bytes, summed in 16-bit pairs
#define vec_add_pairs TIER(add_pairs)           // adds 16-bit lanes
#define vec_widen_pairs TIER(widen_pairs)       // factor * the sum of a lane's two 16-bit halves
#define vec_dot TIER(dot)                       // sum + unsigned by signed bytes in fours

// Defined in the .inc files.
#define vec_group TIER(group)
#define vec_load TIER(load)
#define vec_load_words TIER(load_words)
#define vec_store TIER(store)

// How far ahead of its reads a kernel asks for weights. They go to the L2 cache, which has room for
// more requests than the L1.
enum { PREFETCH_BYTES = 6144 };

// Kernels that share an inner product unpack this many groups ahead of it: a block of any format.
enum { RUN_GROUPS = 8 };

// A row of format.h's tables as a value, so that in an inlined kernel its fields are constants.
#define FORMAT_CONSTANTS(name, id, ...) ((format){NULL, FORMAT_##name, __VA_ARGS__})

// Replaces the 16-bit indices in `n` words, a multiple of 8, by their entries.
INFER_INLINE __attribute__((always_inline)) void simd_find_entries(void *words, size_t n,
                                                                   const uint16_t *entries) {
    for (uint8_t *at = words, *end = at + 4 * n; at < end; at += 32) {
        unrolled_for (size_t i = 0; i < 32; i += 4) {
            uint16_t low, high;
            memcpy(&low, at + i, sizeof low);
            memcpy(&high, at + i + 2, sizeof high);
            uint32_t pair = (uint32_t)entries[high] << 16;
#ifdef __x86_64__ // a load into half a register, which compilers avoid
            __asm__("mov{w %1, %w0| %w0, %1}" : "+r"(pair) : "m"(entries[low]));
#else // the empty asm stops a compiler from building vectors lane by lane, which is slower
            pair |= entries[low];
            __asm__("" : "+r"(pair));
#endif
            memcpy(at + i, &pair, sizeof pair);
        }
    }
}

// Asks for part `turn` of `n_turns` of the `size` bytes that lie well ahead of these.
INFER_INLINE __attribute__((always_inline)) void simd_prefetch(const uint8_t *bytes, int size,
                                                               int turn, int n_turns) {
    const int n_lines = (size - 1) / (CACHE_LINE * n_turns) + 1;
    const uint8_t *ahead = bytes + PREFETCH_BYTES + size + (size_t)(size / n_turns) * turn;
    unrolled_for (int line = 0; line < n_lines; line++)
        __builtin_prefetch(ahead + (size_t)line * CACHE_LINE, 0, 2);
}

#define SIMD_KERNELS(name, multiply)                                                               \
    {                                                                                              \
        name, multiply, TIER(quantize), TIER(sum_squares), TIER(scale), TIER(blend), TIER(gate),   \
            TIER(softmax), TIER(convolve), TIER(recur), TIER(widen)                                \
    }

#endif

#ifdef __aarch64__
#include <arm_neon.h>

#define TIER(name) neon_##name
#define TIER_TARGET
#define LANES 4
#define FLOAT_TOKENS 8

typedef float neon_floats __attribute__((vector_size(16)));
typedef uint32_t neon_words __attribute__((vector_size(16)));
typedef int32_t neon_ints __attribute__((vector_size(16)));

SIMD_INLINE vec_floats neon_splat(float x) { return vdupq_n_f32(x); }

// fmax and fmin treat a NaN otherwise.
SIMD_INLINE vec_floats neon_max(vec_floats a, vec_floats b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}
SIMD_INLINE vec_floats neon_min(vec_floats a, vec_floats b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

SIMD_INLINE vec_floats neon_fma(vec_floats a, vec_floats b, vec_floats c) {
    return vfmaq_f32(c, a, b);
}

SIMD_INLINE vec_words neon_splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return vdupq_n_u32(word);
}

SIMD_INLINE vec_ints neon_max_ints(vec_ints a, vec_ints b) { return vmaxq_s32(a, b); }
SIMD_INLINE int neon_largest_int(vec_ints v) { return vmaxvq_s32(v); }
SIMD_INLINE int neon_sum_bytes(const void *from) { return vaddlvq_s8(vld1q_s8(from)); }

SIMD_INLINE vec_floats neon_load_halves(const void *from) {
    return vcvt_f32_f16((float16x4_t)vld1_u8(from));
}

SIMD_INLINE vec_words neon_load_u16(const void *from) {
    return vmovl_u16((uint16x4_t)vld1_u8(from));
}

SIMD_INLINE vec_words neon_lookup(const void *table, vec_words indices) {
    return (vec_words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

SIMD_INLINE vec_words neon_shuffle(vec_words bytes, vec_words indices) {
    return (vec_words)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)indices);
}

SIMD_INLINE vec_words neon_load_u8(const void *from) {
    return neon_shuffle(neon_splat_word(from), (vec_words){0, 1, 2, 3} | 0xffffff00);
}

SIMD_INLINE void neon_store_bytes(void *to, const vec_words v[8]) {
    uint8x16_t halves[4];
    unrolled_for (size_t i = 0; i < 4; i++)
        halves[i] = vuzp1q_u8((uint8x16_t)v[2 * i], (uint8x16_t)v[2 * i + 1]);
    vst1q_u8(to, vuzp1q_u8(halves[0], halves[1]));
    vst1q_u8((uint8_t *)to + 16, vuzp1q_u8(halves[2], halves[3]));
}

SIMD_INLINE vec_words neon_nibbles(vec_words bytes, int high) {
    return high ? (vec_words)vshrq_n_u8((uint8x16_t)bytes, 4) : bytes & 0x0f0f0f0f;
}

SIMD_INLINE vec_words neon_negate_codes(vec_words codes, vec_words flags, uint32_t bits) {
    uint8x16_t set = vtstq_u8((uint8x16_t)flags, (uint8x16_t)vdupq_n_u32(bits));
    return (vec_words)vabdq_u8((uint8x16_t)codes, set & 128);
}

SIMD_INLINE void neon_find_entries(vec_words *indices, size_t n, codebook book) {
    simd_find_entries(indices, n * LANES, book.entries);
}


// ==== src/cpu/simd_rows.inc
// simd_rows.inc: the kernels that work along a row. Included once for each tier; see simd.h.

SIMD_INLINE vec_floats TIER(load)(const void *from) {
    vec_floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

SIMD_INLINE vec_words TIER(load_words)(const void *from) { return (vec_words)vec_load(from); }
SIMD_INLINE void TIER(store)(float *to, vec_floats v) { memcpy(to, &v, sizeof v); }

// Sums of quantized products are kept in `out` between groups.
SIMD_INLINE void TIER(start_sums)(product p) {
    for (int t = 0; t < p.n_tokens; t++) {
        unrolled_for (size_t row = 0; row < PANEL_ROWS; row += LANES)
            vec_store(p.out + (size_t)t * p.out_stride + row,
                      p.bias ? vec_load(p.bias + row) : vec_splat(0));
    }
}

SIMD_INLINE vec_floats TIER(exponential)(vec_floats x) {
    static const float series[] = {EXP_SERIES};
    x = vec_min(vec_splat(EXP_MAX), vec_max(vec_splat(EXP_MIN), x));
    vec_floats rounded = vec_fma(x, vec_splat(EXP_LOG2_E), vec_splat(ROUNDER));
    vec_floats n = rounded - ROUNDER, sum = vec_splat(series[0]);
    vec_floats r = vec_fma(n, vec_splat(-EXP_LN2_LOW), vec_fma(n, vec_splat(-EXP_LN2_HIGH), x));
    unrolled_for (int i = 1; i < COUNT_OF(series); i++) sum = vec_fma(sum, r, vec_splat(series[i]));
    return sum * (vec_floats)(((vec_words)rounded + 127) << 23);
}

SIMD_INLINE vec_floats TIER(times_sigmoid)(vec_floats x, vec_floats gate) {
    return x / (1 + TIER(exponential)(-gate));
}

SIMD void TIER(quantize)(activation_group *out, const float *x, int n_groups) {
    for (activation_group *g = out; g < out + n_groups; g++, x += GROUP) {
        vec_ints largest = {0};
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            largest = vec_max_ints(largest, (vec_ints)vec_load(x + i) & INT32_MAX);
        float factor = kernel_set_scale(g, float_from_bits((uint32_t)vec_largest_int(largest)));
        vec_words rounded[GROUP / LANES];
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            rounded[i / LANES] =
                (vec_words)vec_fma(vec_load(x + i), vec_splat(factor), vec_splat(ROUNDER));
        vec_store_bytes(g->values, rounded);
        kernel_set_sums(g, vec_sum_bytes(g->values), vec_sum_bytes(g->values + 16));
    }
}

SIMD float TIER(sum_squares)(const float *x, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    int i = 0;
    for (; i + SUM_LANES <= n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part);
            sums[part / LANES] = vec_fma(v, v, sums[part / LANES]);
        }
    }
    float lanes[SUM_LANES];
    memcpy(lanes, sums, sizeof lanes);
    for (; i < n; i++) lanes[i % SUM_LANES] = fused(x[i], x[i], lanes[i % SUM_LANES]);
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(scale)(float *out, const float *x, float factor, const float *weights, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i) * factor;
        vec_store(out + i, weights ? v * vec_load(weights + i) : v);
    }
}

SIMD void TIER(blend)(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_splat(b), vec_load(x + i), a * vec_load(y + i)));
}

SIMD void TIER(gate)(float *out, const float *x, const float *gates, bool silu, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i), gate = vec_load(gates + i);
        vec_store(out + i, TIER(times_sigmoid)(silu ? v * gate : v, gate));
    }
}

SIMD float TIER(softmax)(float *x, int n, float *max) {
    float lanes[SUM_LANES], top = -INFINITY;
    vec_floats tops = vec_splat(top), sums[SUM_LANES / LANES] = {{0}};
    for (int i = 0; i < n; i += LANES) tops = vec_max(vec_load(x + i), tops);
    vec_store(lanes, tops);
    for (int i = 0; i < LANES; i++) top = lanes[i] > top ? lanes[i] : top;
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part) - top;
            v = (vec_floats)((vec_ints)TIER(exponential)(v) & ~(v < EXP_MIN));
            vec_store(x + i + part, v);
            sums[part / LANES] += v;
        }
    }
    memcpy(lanes, sums, sizeof lanes);
    *max = top;
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(convolve)(float *x, float *history, const float *const taps[CONV_TAPS], int n) {
    for (int i = 0; i < n; i += LANES) {
        float *older = history + i;
        vec_floats sum = vec_load(taps[0] + i) * vec_load(older);
        unrolled_for (int tap = 1; tap < CONV_TAPS; tap++) {
            vec_floats input = vec_load(tap < CONV_TAPS - 1 ? older + n : x + i);
            sum = vec_fma(vec_load(taps[tap] + i), input, sum);
            vec_store(older, input);
            older += n;
        }
        vec_store(x + i, TIER(times_sigmoid)(sum, sum));
    }
}

// Two vectors of the slice at a time, with four partial sums each, keep eight FMAs in flight.
SIMD void TIER(recur)(const delta_rule *d) {
    const float *q = d->q, *k = d->k;
    const size_t size = (size_t)d->size;
    const vec_floats decay = vec_splat(d->decay);
    for (size_t j = 0; j < STATE_SLICE; j += (size_t)2 * LANES) {
        float *state = d->state + j;
        vec_floats seen[2][STATE_PARTS] = {{{0}}}, out[2][STATE_PARTS] = {{{0}}}, delta[2];
        for (size_t first = 0; first < size; first += STATE_PARTS) {
            unrolled_for (size_t n = 0; n < (size_t)2 * STATE_PARTS; n++) {
                size_t part = n / 2, v = n % 2, i = first + part;
                vec_floats s = vec_load(state + i * STATE_SLICE + v * LANES);
                seen[v][part] = vec_fma(s, vec_splat(k[i]), seen[v][part]);
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++) {
            vec_floats total = (seen[v][0] + seen[v][1]) + (seen[v][2] + seen[v][3]);
            delta[v] = d->beta * vec_fma(-decay, total, vec_load(d->v + j + v * LANES));
        }
        for (size_t first = 0; first < size; first += STATE_PARTS) {
            unrolled_for (size_t part = 0; part < STATE_PARTS; part++) {
                vec_floats key = vec_splat(k[first + part]), query = vec_splat(q[first + part]);
                unrolled_for (size_t v = 0; v < 2; v++) {
                    float *at = state + (first + part) * STATE_SLICE + v * LANES;
                    vec_floats s = vec_fma(key, delta[v], decay * vec_load(at));
                    vec_store(at, s);
                    out[v][part] = vec_fma(s, query, out[v][part]);
                }
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++)
            vec_store(d->out + j + v * LANES, (out[v][0] + out[v][1]) + (out[v][2] + out[v][3]));
    }
}

SIMD void TIER(widen)(float *out, const format *f, const uint8_t *const *rows, size_t offset,
                      int n) {
    const format_id id = f->id;
    for (int row = 0; row < n; row++, out += GROUP) {
        const uint8_t *block = rows[row] + offset;
        __builtin_prefetch(block + PREFETCH_BYTES, 0, 2);
        if (id == FORMAT_F16) {
            unrolled_for (size_t i = 0; i < GROUP; i += LANES)
                vec_store(out + i, vec_load_halves(block + 2 * i));
            continue;
        }
        // A vector of halves would run past a Q4_0 block.
        uint32_t halves[LANES / 2];
        unrolled_for (size_t i = 0; i < LANES / 2; i++)
            halves[i] = (uint32_t)(block[0] | block[1] << 8) * 0x10001;
        vec_floats scale = vec_load_halves(halves);
        unrolled_for (size_t i = 0; i < GROUP; i += LANES) {
            vec_words codes = id == FORMAT_Q8_0
                                  ? (vec_load_u8(block + 2 + i) ^ 128) - 128
                                  : (vec_load_u8(block + 2 + i % 16) >> i / 16 * 4 & 15) - 8;
            vec_store(out + i, vec_fma(scale, __builtin_convertvector((vec_ints)codes, vec_floats),
                                       vec_splat(0)));
        }
    }
}

// ==== src/cpu/simd_unpack.inc
// simd_unpack.inc: format_decode for a vector of a panel's rows. A lane holds a 32-bit word of its
// row's block, so each step here is the scalar step on four codes at once. Included once for each
// tier; see simd.h, and format.c for the layouts.

typedef struct {
    vec_words codes[GROUP / 4];
    vec_floats scales[2], mins[2];
} vec_group;

// `fields` is the start of a block in the panel, and `row` the first row of this vector.
// simd_codebook.inc uses these too, and ends them.
#define WORD(offset) vec_load_words(fields + (size_t)(offset)*PANEL_ROWS + row * 4)
#define HALF_AT(offset) (fields + (size_t)(offset)*PANEL_ROWS + row * 2)
#define HALF(offset) vec_load_halves(HALF_AT(offset))
#define FLOATS(words) __builtin_convertvector((vec_ints)(words), vec_floats)
#define BYTES(byte) ((byte)*0x01010101U)

// Moves bit `from` of each word to bit `to`.
SIMD_INLINE vec_words TIER(move_bit)(vec_words words, int from, int to) {
    return from > to ? words >> (from - to) : words << (to - from);
}

SIMD_INLINE void TIER(unpack_nibbles)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    unrolled_for (int i = 0; i < 4; i++) {
        g->codes[i] = vec_nibbles(WORD(at + 4 * i), 0);
        g->codes[i + 4] = vec_nibbles(WORD(at + 4 * i), 1);
    }
}

SIMD_INLINE void TIER(unpack_iq4)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    static const uint8_t levels[] = {IQ4_LEVELS};
    TIER(unpack_nibbles)(g, fields, row, at);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
}

SIMD_INLINE void TIER(unpack_q4_q5)(vec_group *g, format f, const uint8_t *fields, size_t row) {
    TIER(unpack_nibbles)(g, fields, row, f.block_bytes - 16);
    // The product puts a copy of four bits every seven, which leaves one at bit 4 of each byte.
    unrolled_for (int i = 0; i < 8; i++)
        if (f.code_bits == 5)
            g->codes[i] |= (WORD(f.head_bytes) >> 4 * i & 15) * 0x02040810 & BYTES(16);
    if (f.has_min) g->mins[0] = HALF(2);
}

SIMD_INLINE void TIER(unpack_q4k_q5k)(vec_group *g, format f, const uint8_t *fields, size_t row,
                                      int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        g->codes[i] = vec_nibbles(WORD(f.block_bytes - 128 + n / 2 * 32 + 4 * i), n % 2);
        if (f.code_bits == 5) g->codes[i] |= TIER(move_bit)(WORD(16 + 4 * i), n, 4) & BYTES(16);
    }
    int shift = n % 4 * 8;
    vec_words scale = WORD(4) >> shift, min = WORD(8) >> shift, low = WORD(12) >> shift;
    scale = n < 4 ? scale & 63 : (low & 15) | (scale >> 2 & 48);
    min = n < 4 ? min & 63 : (low >> 4 & 15) | (min >> 2 & 48);
    g->scales[0] *= FLOATS(scale);
    g->mins[0] = HALF(2) * FLOATS(-min);
}

SIMD_INLINE void TIER(unpack_q6k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(n / 4 * 64 + n % 2 * 32 + 4 * i) >> (n & 2) * 2;
        vec_words high = TIER(move_bit)(WORD(128 + n / 4 * 32 + 4 * i), n % 4 * 2, 4);
        g->codes[i] = (low & BYTES(15)) | (high & BYTES(48));
    }
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words on_top = WORD(192 + n / 2 * 4) << (24 - n % 2 * 16 - half * 8);
        g->scales[half] = HALF(208) * FLOATS((vec_ints)on_top >> 24);
    }
}

SIMD_INLINE void TIER(unpack_iq4xs)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    vec_words low = WORD(4) >> 4 * n & 15, high = vec_load_u16(HALF_AT(2)) >> 2 * n & 3;
    TIER(unpack_iq4)(g, fields, row, 8 + n * 16);
    g->scales[0] *= FLOATS((low | high << 4) - 32);
}

SIMD_INLINE void TIER(unpack_mxfp4)(vec_group *g, const uint8_t *fields, size_t row) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    vec_words exponent = vec_load_u8(fields + row);
    TIER(unpack_nibbles)(g, fields, row, 1);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
    g->scales[0] = (vec_floats)vec_max_ints((vec_ints)((exponent + 1) << 21),
                                            (vec_ints)((exponent - 1) << 23));
}

SIMD_INLINE void TIER(unpack_q2k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++)
        g->codes[i] = WORD(16 + n / 4 * 32 + 4 * i) >> n % 4 * 2 & BYTES(3);
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words both = WORD(n / 2 * 4) >> (n % 2 * 16 + half * 8);
        g->scales[half] = HALF(80) * FLOATS(both & 15);
        g->mins[half] = HALF(82) * FLOATS(-(both >> 4 & 15));
    }
}

SIMD_INLINE void TIER(unpack_q3k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(32 + n / 4 * 32 + 4 * i) >> n % 4 * 2;
        g->codes[i] = (low & BYTES(3)) | (TIER(move_bit)(WORD(4 * i), n, 2) & BYTES(4));
    }
    vec_words scales = vec_nibbles(WORD(96 + n / 2 % 2 * 4), n / 4) |
                       (TIER(move_bit)(WORD(104), n / 2 * 2, 4) & BYTES(48));
    unrolled_for (int half = 0; half < 2; half++)
        g->scales[half] = HALF(108) * FLOATS((scales >> (n % 2 * 16 + half * 8) & 63) - 32);
}

// A group of one of DIRECT_FORMATS.
SIMD_INLINE vec_group TIER(unpack)(format f, const uint8_t *fields, size_t row, int index) {
    vec_group g = {.scales = {HALF(0)}};
    switch (f.id) {
    case FORMAT_Q8_0:
        unrolled_for (int i = 0; i < 8; i++) g.codes[i] = WORD(2 + 4 * i) ^ BYTES(128);
        break;
    case FORMAT_Q4_0:
    case FORMAT_Q4_1:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1: TIER(unpack_q4_q5)(&g, f, fields, row); break;
    case FORMAT_Q2_K: TIER(unpack_q2k)(&g, fields, row, index); break;
    case FORMAT_Q3_K: TIER(unpack_q3k)(&g, fields, row, index); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: TIER(unpack_q4k_q5k)(&g, f, fields, row, index); break;
    case FORMAT_Q6_K: TIER(unpack_q6k)(&g, fields, row, index); break;
    case FORMAT_IQ4_NL: TIER(unpack_iq4)(&g, fields, row, 2); break;
    case FORMAT_IQ4_XS: TIER(unpack_iq4xs)(&g, fields, row, index); break;
    case FORMAT_MXFP4: TIER(unpack_mxfp4)(&g, fields, row); break;
    default: break;
    }
    return g;
}

// One column of a panel of floats.
SIMD_INLINE vec_floats TIER(unpack_floats)(format f, const uint8_t *fields, size_t row) {
    if (f.id == FORMAT_F16) return HALF(0);
    return (vec_floats)(f.id == FORMAT_F32 ? WORD(0) : vec_load_u16(HALF_AT(0)) << 16);
}


// ==== src/cpu/simd_codebook.inc
// simd_codebook.inc: format_decode for a whole block of a panel in one of CODEBOOK_FORMATS. Looking
// up entries is the dear part, and must run well ahead of their use, so the groups are left in
// memory for an inner product that these formats share. Included once for each tier; see simd.h,
// and format.c for the layouts.

// Each byte of `order` names a byte of the lane's own word.
SIMD_INLINE vec_words TIER(pick_bytes)(vec_words words, uint32_t order) {
    vec_words indices = {0};
    unrolled_for (uint32_t lane = 0; lane < LANES; lane++)
        indices[lane] = order + BYTES(lane % 4 * 4);
    return vec_shuffle(words, indices);
}

// Two 16-bit indices: bytes 2 `pair` and the next of `low`, each under `n_bits` of `high`, where
// the second's bits lie `stride` above the first's.
SIMD_INLINE vec_words TIER(index_pair)(vec_words low, int pair, vec_words high, int n_bits,
                                       int stride) {
    const uint32_t mask = (1U << n_bits) - 1;
    high >>= 2 * pair * stride;
    return (TIER(pick_bytes)(low, pair ? 0x03030202 : 0x01010000) & 0x00ff00ff) |
           (high << 8 & mask << 8) | (high << (24 - stride) & mask << 24);
}

// Gives each byte of 7 signs its eighth.
SIMD_INLINE vec_words TIER(complete_signs)(vec_words signs) {
    static const uint8_t parity[] = {0,   128, 128, 0,   128, 0,   0,   128,
                                     128, 0,   0,   128, 0,   128, 128, 0};
    return signs | vec_lookup(parity, vec_nibbles(signs ^ signs >> 4, 0));
}

SIMD_INLINE vec_words TIER(spread_signs)(vec_words w) {
    return TIER(complete_signs)((w & 0x7f) | (w << 1 & 0x7f00) | (w << 2 & 0x7f0000) |
                                (w << 3 & 0x7f000000));
}

SIMD_INLINE vec_floats TIER(iq1m_unit)(const uint8_t *fields, size_t row) {
    vec_words d = (WORD(48) >> 12 & 0xf) | (WORD(48) >> 24 & 0xf0) | (WORD(52) >> 4 & 0xf00) |
                  (WORD(52) >> 16 & 0xf000);
    typedef uint16_t narrowed __attribute__((vector_size(2 * LANES)));
    narrowed packed = __builtin_convertvector(d, narrowed);
    return vec_load_halves(&packed) / 8;
}

// Reads group `n`: its indices, two to a word, and its scales. Returns its signs, a byte for each 8
// weights, or for IQ1 what lowers them: a mask of the lane, or the top bit of a nibble.
SIMD_INLINE vec_words TIER(read_indices)(vec_words *indices, vec_floats scales[2], format f,
                                         vec_floats unit, const uint8_t *fields, size_t row,
                                         int n) {
    const vec_words none = {0};
    vec_words signs, multiples, high;
    switch (f.id) {
    case FORMAT_IQ1_S:
        high = WORD(34 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 3, 3);
        signs = (vec_words)((vec_ints)(high << 16) >> 31);
        multiples = high >> 12 & 7;
        break;
    case FORMAT_IQ1_M:
        signs = high = WORD(32 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(4 * n), i, high, 3, 4);
        multiples = WORD(48 + n / 4 * 4) >> (n / 2 % 2 * 16 + n % 2 * 6);
        multiples = (multiples & 7) | (multiples << 1 & 0x70);
        break;
    case FORMAT_IQ2_XXS:
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n), i, none, 0, 0);
        signs = TIER(spread_signs)(WORD(6 + 8 * n));
        multiples = WORD(6 + 8 * n) >> 28;
        break;
    case FORMAT_IQ2_XS:
        unrolled_for (int i = 0; i < 2; i++) indices[i] = WORD(2 + 8 * n + 4 * i) & 0x01ff01ff;
        signs = (TIER(pick_bytes)(WORD(2 + 8 * n), 0x03010301) >> 1 & 0x7f7f) |
                (TIER(pick_bytes)(WORD(6 + 8 * n), 0x03010301) >> 1 & 0x7f7f0000);
        signs = TIER(complete_signs)(signs);
        multiples = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ2_S:
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 2, 2);
        signs = WORD(34 + 4 * n);
        multiples = WORD(74 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ3_XXS:
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, none, 0, 0);
        signs = TIER(spread_signs)(WORD(66 + 4 * n));
        multiples = WORD(66 + 4 * n) >> 28;
        break;
    default: // IQ3_S
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] =
                TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, high >> i / 2 * 4, 1, 1);
        signs = WORD(74 + 4 * n);
        multiples = WORD(106) >> 4 * n;
        break;
    }
    unrolled_for (int half = 0; half < 1 + f.fine; half++)
        scales[half] = unit * FLOATS(2 * (multiples >> 4 * half & 15) + 1);
    return signs;
}

// Four weights' choices, one to a byte. Those of 8-wide entries stay in bits 0-1 or in bits 2-3.
SIMD_INLINE vec_words TIER(choices)(const vec_words *entries, int width, int i) {
    if (width == 8) {
        vec_words twice = TIER(pick_bytes)(entries[i / 4], i & 2 ? 0x03020302 : 0x01000100);
        return twice >> i % 2 * 4 & 0x0c0c0303;
    }
    vec_words pair = entries[i / 2];
    return (pair >> i % 2 * 16 & 0x0f0f) | ((i % 2 ? pair >> 4 : pair << 12) & 0x0f0f0000);
}

SIMD_INLINE void TIER(spell_codes)(vec_words codes[8], format f, const vec_words *entries,
                                   int width, const uint8_t levels[16], vec_words signs) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words plain = vec_lookup(levels, TIER(choices)(entries, width, i));
        if (f.id == FORMAT_IQ1_S)
            codes[i] = plain - (signs & BYTES(2));
        else if (f.id == FORMAT_IQ1_M)
            codes[i] =
                plain - TIER(pick_bytes)(signs >> (2 + i / 2 % 2 * 4) & BYTES(2), BYTES(i / 4));
        else
            codes[i] = vec_negate_codes(plain, TIER(pick_bytes)(signs, BYTES(i / 2)),
                                        0x08040201U << i % 2 * 4);
    }
}

// A turn is a vector of rows of one group. Entries are found some turns before they are used, so
// that scalar and vector work overlap, and no load waits for narrower stores.
SIMD_INLINE void TIER(unpack_block_of)(vec_group out[RUN_GROUPS][PANEL_ROWS / LANES], format f,
                                       const uint8_t *fields) {
    enum { N_VECTORS = PANEL_ROWS / LANES, N_TURNS = RUN_GROUPS * N_VECTORS, LEAD = 3 };
    const codebook book = *format_codebook(f.id);
    const int width = f.id == FORMAT_IQ3_XXS || f.id == FORMAT_IQ3_S ? 4 : 8;
    const size_t n_pairs = GROUP / 2 / (size_t)width;
    vec_words entries[N_TURNS][4], signs[N_TURNS];
    vec_floats units[N_VECTORS];
    for (size_t v = 0, row = 0; v < N_VECTORS; v++, row += LANES)
        units[v] = f.id == FORMAT_IQ1_M ? TIER(iq1m_unit)(fields, row)
                                        : HALF(0) * (width == 8               ? 0.125F
                                                     : f.id == FORMAT_IQ3_XXS ? 0.25F
                                                                              : 1);
    for (int n = 0, turn = 0; n < RUN_GROUPS; n++)
        for (size_t v = 0; v < N_VECTORS; v++, turn++)
            signs[turn] = TIER(read_indices)(entries[turn], out[n][v].scales, f, units[v], fields,
                                             v * LANES, n);
    for (unsigned turn = 0; turn < N_TURNS + LEAD; turn++) {
        if (turn < N_TURNS) vec_find_entries(entries[turn], n_pairs, book);
        if (turn < LEAD) continue;
        unsigned ready = turn - LEAD;
        simd_prefetch(fields, f.block_bytes * PANEL_ROWS, (int)ready, N_TURNS);
        TIER(spell_codes)
        (out[ready / N_VECTORS][ready % N_VECTORS].codes, f, entries[ready], width, book.levels,
         signs[ready]);
    }
}

#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        TIER(unpack_block_of)(out, FORMAT_CONSTANTS(name, __VA_ARGS__), fields);                   \
        break;

// Sets the codes and the scales; `scales[1]` only for a fine format.
SIMD_APART void TIER(unpack_block)(vec_group out[restrict RUN_GROUPS][PANEL_ROWS / LANES],
                                   format_id id, const uint8_t *fields) {
    switch (id) {
        CODEBOOK_FORMATS(FORMAT_CASE)
    default: __builtin_unreachable();
    }
}

#undef FORMAT_CASE
#undef WORD
#undef HALF_AT
#undef HALF
#undef FLOATS
#undef BYTES

// ==== src/cpu/simd_floats.inc
// simd_floats.inc: a panel of floats times any number of tokens. Included once for each tier; see
// simd.h.

// Float weights need no unpacking, so the sums stay in registers.
SIMD_INLINE void TIER(multiply_tokens)(product p, format f, int first, int n_tokens) {
    const int n_vectors = n_tokens <= 2 ? PANEL_ROWS / LANES : 2;
    const size_t size = (size_t)f.block_bytes * PANEL_ROWS;
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_floats sums[FLOAT_TOKENS][PANEL_ROWS / LANES], w[PANEL_ROWS / LANES];
        const float *x[FLOAT_TOKENS];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            x[t] = p.floats[first + t];
            unrolled_for (int v = 0; v < n_vectors; v++)
                sums[t][v] = p.bias ? vec_load(p.bias + row + (size_t)v * LANES) : vec_splat(0);
        }
        const uint8_t *column = p.panel;
        for (size_t i = 0; i < (size_t)p.n_in; i++, column += size) {
            unrolled_for (size_t line = 0; line < size; line += CACHE_LINE)
                __builtin_prefetch(column + PREFETCH_BYTES + line, 0, 2);
            unrolled_for (int v = 0; v < n_vectors; v++)
                w[v] = TIER(unpack_floats)(f, column, row + (size_t)v * LANES);
            unrolled_for (int t = 0; t < n_tokens; t++) {
                unrolled_for (int v = 0; v < n_vectors; v++)
                    sums[t][v] = vec_fma(w[v], vec_splat(x[t][i]), sums[t][v]);
            }
        }
        unrolled_for (int t = 0; t < n_tokens; t++) {
            float *out = p.out + (size_t)(first + t) * p.out_stride + row;
            unrolled_for (int v = 0; v < n_vectors; v++)
                vec_store(out + (size_t)v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE void TIER(multiply_floats)(product p, format f) {
    for (int first = 0; first < p.n_tokens; first += FLOAT_TOKENS) {
        int left = min_int(p.n_tokens - first, FLOAT_TOKENS);
        unrolled_for (int n = 1; n <= FLOAT_TOKENS; n++)
            if (n == left) TIER(multiply_tokens)(p, f, first, n);
    }
}

#define FLOAT_KERNEL(name, ...)                                                                    \
    SIMD_APART void TIER(multiply_##name)(const product *p) {                                      \
        TIER(multiply_floats)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__));                            \
    }
FLOAT_FORMATS(FLOAT_KERNEL)
#undef FLOAT_KERNEL

// ---- Unpacking a run of groups

enum { ARM_VECTORS = PANEL_ROWS / LANES };

// Two rows of a group, as smmla wants them: 8 weights of one and then 8 of the other in each vector
// of codes. The scales are those of the first row, the second, the first and the second.
typedef struct arm_row_pair {
    vec_words codes[GROUP / 8];
    vec_floats scales[2], mins[2];
} arm_row_pair;

// Codes here are signed, with the format's zero taken off.
typedef union arm_run {
    vec_group lanes[RUN_GROUPS][ARM_VECTORS];
    arm_row_pair pairs[RUN_GROUPS][2 * ARM_VECTORS];
} arm_run;

SIMD_INLINE vec_words arm_take_zero(vec_words codes, format f) {
    return f.zero == 128 ? codes ^ 0x80808080 : (vec_words)((uint8x16_t)codes - (uint8_t)f.zero);
}

// The low halves of two vectors, or the high.
SIMD_INLINE vec_words arm_halves(vec_words a, vec_words b, int high) {
    uint64x2_t c = (uint64x2_t)a, d = (uint64x2_t)b;
    return (vec_words)(high ? vzip2q_u64(c, d) : vzip1q_u64(c, d));
}

SIMD_INLINE vec_floats arm_float_halves(vec_floats a, vec_floats b, int high) {
    return (vec_floats)arm_halves((vec_words)a, (vec_words)b, high);
}

SIMD_INLINE void arm_keep_lanes(vec_group *to, const vec_group *w, format f) {
    unrolled_for (int i = 0; i < 8; i++) to->codes[i] = arm_take_zero(w->codes[i], f);
    unrolled_for (int part = 0; part < 1 + f.fine; part++) {
        to->scales[part] = w->scales[part];
        if (f.has_min) to->mins[part] = w->mins[part];
    }
}

SIMD_INLINE void arm_keep_pairs(arm_row_pair to[2], const vec_group *w, format f) {
    unrolled_for (size_t i = 0; i < 4; i++) {
        vec_words a = arm_take_zero(w->codes[2 * i], f), b = arm_take_zero(w->codes[2 * i + 1], f);
        to[0].codes[i] = vzip1q_u32(a, b);
        to[1].codes[i] = vzip2q_u32(a, b);
    }
    unrolled_for (int i = 0; i < 2 * (1 + f.fine); i++) {
        int high = i % 2, part = i / 2;
        to[high].scales[part] = arm_float_halves(w->scales[part], w->scales[part], high);
        if (f.has_min) to[high].mins[part] = arm_float_halves(w->mins[part], w->mins[part], high);
    }
}

// What the codebook formats are once they are unpacked.
#define ARM_UNPACKED(is_fine)                                                                      \
    ((format){.block_weights = RUN_GROUPS * GROUP, .zero = 64, .fine = (is_fine)})

// `unpacked` is NULL, or holds the groups already.
SIMD_INLINE void arm_fill_run_of(arm_run *restrict run, format f, const uint8_t *panel,
                                 vec_group (*unpacked)[ARM_VECTORS], int n_groups, bool paired) {
    const int per_block = f.block_weights / GROUP, size = f.block_bytes * PANEL_ROWS;
    for (int n = 0; n < n_groups; n++) {
        const uint8_t *fields = panel + (size_t)(n / per_block) * size;
        if (!unpacked) simd_prefetch(fields, size, n % per_block, per_block);
        for (size_t v = 0; v < ARM_VECTORS; v++) {
            vec_group w =
                unpacked ? unpacked[n][v] : neon_unpack(f, fields, v * LANES, n % per_block);
            if (paired)
                arm_keep_pairs(&run->pairs[n][2 * v], &w, f);
            else
                arm_keep_lanes(&run->lanes[n][v], &w, f);
        }
    }
}

#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        arm_fill_run_of(run, FORMAT_CONSTANTS(name, __VA_ARGS__), panel, NULL, n_groups, paired);  \
        break;

SIMD_APART void arm_fill_run(arm_run *run, format_id id, const uint8_t *panel, int n_groups,
                             bool paired) {
    vec_group block[RUN_GROUPS][ARM_VECTORS];
    switch (id) {
        DIRECT_FORMATS(FORMAT_CASE)
    default:
        neon_unpack_block(block, id, panel);
        if (format_find(id)->fine)
            arm_fill_run_of(run, ARM_UNPACKED(true), panel, block, RUN_GROUPS, paired);
        else
            arm_fill_run_of(run, ARM_UNPACKED(false), panel, block, RUN_GROUPS, paired);
    }
}

#undef FORMAT_CASE

// Adds a run's products with the tokens from `first` on to their sums. Returns how many it took.
typedef int arm_tile(const product *p, const arm_run *run, int n_groups, int first);

static void arm_multiply(const product *whole, void (*one_token)(const product *p), arm_tile *tile,
                         bool paired) {
#define FLOAT_CASE(name, ...)                                                                      \
    case FORMAT_##name: neon_multiply_##name(whole); return;
    switch (whole->format->id) {
        FLOAT_FORMATS(FLOAT_CASE)
    default: break;
    }
#undef FLOAT_CASE
    product p = *whole;
    neon_start_sums(p);
    if (p.n_tokens == 1) {
        one_token(&p);
        return;
    }
    arm_run run;
    for (int at = 0; at < p.n_in; at += RUN_GROUPS * GROUP) {
        int n_groups = min_int(RUN_GROUPS, (p.n_in - at) / GROUP);
        arm_fill_run(&run, p.format->id, p.panel + format_bytes(p.format, at) * PANEL_ROWS,
                     n_groups, paired);
        for (int t = 0; t < p.n_tokens;) t += tile(&p, &run, n_groups, t);
        p.groups += (size_t)n_groups * (size_t)p.n_tokens;
    }
}

// Defines an arm_tile with a function for each way of scaling, in which `f` is a constant.
#define ARM_TILE_OF(name, body, is_fine, min)                                                      \
    SIMD_APART int name(const product *p, const arm_run *run, int n_groups, int first) {           \
        return body(*p, (format){.fine = (is_fine), .has_min = (min)}, run, n_groups, first);      \
    }
#define ARM_TILES(body)                                                                            \
    ARM_TILE_OF(ARM(tile), body, false, false)                                                     \
    ARM_TILE_OF(ARM(tile_min), body, false, true)                                                  \
    ARM_TILE_OF(ARM(tile_fine), body, true, false)                                                 \
    ARM_TILE_OF(ARM(tile_fine_min), body, true, true)                                              \
    static arm_tile *ARM(choose_tile)(const format *f) {                                           \
        if (f->fine) return f->has_min ? ARM(tile_fine_min) : ARM(tile_fine);                      \
        return f->has_min ? ARM(tile_min) : ARM(tile);                                             \
    }

// Ends a stretch of a kernel. Left to hoist the loads of later ones, gcc runs out of registers.
SIMD_INLINE void arm_settle(vec_floats *sum) {
#ifdef __clang__
    __asm__ volatile("" : "+w"(*sum));
#else
    __asm__ volatile("" : "+w"(*sum) : : "memory");
#endif
}

// ---- NEON

#define ARM(name) neon_##name
#define ARM_TOKENS 1

// Each four of a group's values, in every lane.
typedef struct neon_values {
    int8x16_t fours[GROUP / 4];
} neon_values;

SIMD_INLINE neon_values neon_load_values(const activation_group *x) {
    neon_values v;
    unrolled_for (size_t i = 0; i < 8; i++)
        v.fours[i] = (int8x16_t)neon_splat_word(x->values + 4 * i);
    return v;
}

// Two products are at most 2 * 128 * 127, so they fit 16 bits.
SIMD_INLINE vec_ints neon_dot(vec_ints sum, const vec_words *codes, neon_values x, int first,
                              int end) {
    int32x4_t low = {0}, high = {0}; // two lanes to a row
    unrolled_for (int i = first; i < end; i += 2) {
        int8x16_t a = (int8x16_t)codes[i], b = (int8x16_t)codes[i + 1], c = x.fours[i],
                  d = x.fours[i + 1];
        int16x8_t lower =
            vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(c)), vget_low_s8(b), vget_low_s8(d));
        int16x8_t upper = vmlal_high_s8(vmull_high_s8(a, c), b, d);
        low = i == first ? vpaddlq_s16(lower) : vpadalq_s16(low, lower);
        high = i == first ? vpaddlq_s16(upper) : vpadalq_s16(high, upper);
    }
    return sum + vpaddq_s32(low, high);
}


// ==== src/cpu/arm_multiply.inc
// arm_multiply.inc: quantized products with a row to each lane. arm.c includes it for NEON and for
// dotprod, after defining ARM(name), ARM(values), ARM(load_values), ARM(dot) and ARM_TOKENS, the
// tokens that share each load of weights. Values go by value, or clang leaves them on the stack.

// Codes of fewer than 8 bits are signed as they are, and their zero is cancelled as on x86.
SIMD_INLINE vec_floats ARM(add_group)(vec_floats sum, format f, const vec_group *w,
                                      const activation_group *x, ARM(values) values) {
    const int n_parts = 1 + f.fine, steps = GROUP / 4 / n_parts;
    vec_words codes[GROUP / 4];
    unrolled_for (int i = 0; i < 8; i++)
        codes[i] = f.zero == 128 ? arm_take_zero(w->codes[i], f) : w->codes[i];
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints dots = {0};
        if (f.zero % 128) {
            dots = vdupq_n_s32(x->offsets[f.fine]);
            if (part == 1) dots = x->offsets[0] - dots;
            dots >>= 7 - __builtin_ctz((unsigned)f.zero);
        }
        dots = ARM(dot)(dots, codes, values, part * steps, (part + 1) * steps);
        sum = vec_fma(vcvtq_f32_s32(dots), w->scales[part] * x->scale, sum);
        if (f.has_min)
            sum = vec_fma(w->mins[part], vec_splat(kernel_part_sum(x, f.fine, part)), sum);
    }
    return sum;
}

// ---- One token

// A block of one group: the panel's sums stay in registers, and its rows share the values.
SIMD_INLINE void ARM(multiply_small_blocks)(product p, format f) {
    const int size = f.block_bytes * PANEL_ROWS;
    vec_floats sums[ARM_VECTORS];
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) sums[v] = vec_load(p.out + v * LANES);
    for (const activation_group *x = p.groups; x < p.groups + p.n_in / GROUP;
         x++, p.panel += size) {
        const activation_group scales = *x;
        const ARM(values) values = ARM(load_values)(x);
        unrolled_for (int v = 0; v < ARM_VECTORS; v++) {
            if (v % 2 == 0) simd_prefetch(p.panel, size, v / 2, ARM_VECTORS / 2);
            vec_group w = neon_unpack(f, p.panel, (size_t)v * LANES, 0);
            sums[v] = ARM(add_group)(sums[v], f, &w, &scales, values);
            arm_settle(&sums[v]);
        }
    }
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) vec_store(p.out + v * LANES, sums[v]);
}

// A block of eight groups: four rows go through it at a time, so that its shifts are constants.
// With `unpack_first`, `f` is what a codebook format is after that.
SIMD_INLINE void ARM(multiply_large_blocks)(product p, format f, bool unpack_first) {
    const int size = (unpack_first ? p.format->block_bytes : f.block_bytes) * PANEL_ROWS;
    vec_group block[RUN_GROUPS][ARM_VECTORS];
    for (int at = 0; at < p.n_in; at += f.block_weights, p.groups += RUN_GROUPS, p.panel += size) {
        if (unpack_first) neon_unpack_block(block, p.format->id, p.panel);
        for (size_t v = 0; v < ARM_VECTORS; v++) {
            if (!unpack_first) simd_prefetch(p.panel, size, (int)v, ARM_VECTORS);
            vec_floats sum = vec_load(p.out + v * LANES);
            unrolled_for (int n = 0; n < RUN_GROUPS; n++) {
                const ARM(values) values = ARM(load_values)(&p.groups[n]);
                vec_group w = neon_unpack(f, p.panel, v * LANES, n);
                sum =
                    ARM(add_group)(sum, f, unpack_first ? &block[n][v] : &w, &p.groups[n], values);
                if (n % 2) arm_settle(&sum);
            }
            vec_store(p.out + v * LANES, sum);
        }
    }
}

#define DIRECT_KERNEL(name, ...)                                                                   \
    SIMD_APART void ARM(one_##name)(const product *p) {                                            \
        const format f = FORMAT_CONSTANTS(name, __VA_ARGS__);                                      \
        if (f.block_weights == GROUP)                                                              \
            ARM(multiply_small_blocks)(*p, f);                                                     \
        else                                                                                       \
            ARM(multiply_large_blocks)(*p, f, false);                                              \
    }
#define DIRECT_CASE(name, ...)                                                                     \
    case FORMAT_##name: ARM(one_##name)(p); break;

DIRECT_FORMATS(DIRECT_KERNEL)

SIMD void ARM(multiply_one)(const product *p) {
    switch (p->format->id) {
        DIRECT_FORMATS(DIRECT_CASE)
    default:
        if (p->format->fine)
            ARM(multiply_large_blocks)(*p, ARM_UNPACKED(true), true);
        else
            ARM(multiply_large_blocks)(*p, ARM_UNPACKED(false), true);
    }
}

// ---- Several tokens

// Eight vectors of sums at a time: all the rows of one token, or half the rows of two.
SIMD_INLINE void ARM(add_tokens)(product p, format f, const arm_run *run, int n_groups, int first,
                                 int n_tokens) {
    const int n_vectors = ARM_VECTORS / n_tokens;
    for (int start = 0; start < ARM_VECTORS; start += n_vectors) {
        float *out = p.out + (size_t)first * p.out_stride + (size_t)start * LANES;
        const activation_group *x = p.groups + first;
        vec_floats sums[ARM_TOKENS][ARM_VECTORS];
        unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
            unrolled_for (size_t v = 0; v < (size_t)n_vectors; v++)
                sums[t][v] = vec_load(out + t * p.out_stride + v * LANES);
        }
        for (int n = 0; n < n_groups; n++, x += p.n_tokens) {
            ARM(values) values[ARM_TOKENS];
            activation_group scales[ARM_TOKENS];
            unrolled_for (int t = 0; t < n_tokens; t++) {
                values[t] = ARM(load_values)(&x[t]);
                scales[t] = x[t];
            }
            const vec_group *w = &run->lanes[n][start];
            unrolled_for (int v = 0; v < n_vectors; v++) {
                unrolled_for (int t = 0; t < n_tokens; t++)
                    sums[t][v] = ARM(add_group)(sums[t][v], f, &w[v], &scales[t], values[t]);
                unrolled_for (int t = 0; t < n_tokens; t++) arm_settle(&sums[t][v]);
            }
        }
        unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
            unrolled_for (size_t v = 0; v < (size_t)n_vectors; v++)
                vec_store(out + t * p.out_stride + v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE int ARM(add_run)(product p, format f, const arm_run *run, int n_groups, int first) {
    if (ARM_TOKENS > 1 && p.n_tokens - first < ARM_TOKENS) {
        ARM(add_tokens)(p, f, run, n_groups, first, 1);
        return 1;
    }
    ARM(add_tokens)(p, f, run, n_groups, first, ARM_TOKENS);
    return ARM_TOKENS;
}

ARM_TILES(ARM(add_run))

static void ARM(multiply)(const product *p) {
    arm_multiply(p, ARM(multiply_one), ARM(choose_tile)(p->format), false);
}

#undef DIRECT_KERNEL
#undef DIRECT_CASE
#undef ARM
#undef ARM_TOKENS

// ---- dotprod
//
// Assembly, since clang declares the intrinsics only if the whole file is built for them. gcc needs
// Armv8.2 beneath a feature, yet will not inline into a function that drops any of the command
// line's, so it is given the architecture only if those do not show that it has it.

#ifdef __clang__
#define ARM_WITH(feature) __attribute__((target(feature)))
#elif defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_FP16_SCALAR_ARITHMETIC) ||           \
    defined(__ARM_FEATURE_JCVT)
#define ARM_WITH(feature) __attribute__((target("+" feature)))
#else
#define ARM_WITH(feature) __attribute__((target("arch=armv8.2-a+crypto+" feature)))
#endif

#undef TIER_TARGET
#define TIER_TARGET ARM_WITH("dotprod")
#define ARM(name) dotprod_##name
#define ARM_TOKENS 2

typedef struct dotprod_values {
    int8x16_t halves[2];
} dotprod_values;

SIMD_INLINE dotprod_values dotprod_load_values(const activation_group *x) {
    return (dotprod_values){{vld1q_s8(x->values), vld1q_s8(x->values + 16)}};
}

SIMD_INLINE vec_ints dotprod_dot(vec_ints sum, const vec_words *codes, dotprod_values x, int first,
                                 int end) {
#define SDOT(lane)                                                                                 \
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]"                                        \
                     : "+w"(sum)                                                                   \
                     : "w"(codes[i + (lane)]), "w"(x.halves[i / 4]))
    unrolled_for (int i = first; i < end; i += 4) {
        SDOT(0);
        SDOT(1);
        SDOT(2);
        SDOT(3);
    }
#undef SDOT
    return sum;
}


// ==== src/cpu/arm_multiply.inc
// arm_multiply.inc: quantized products with a row to each lane. arm.c includes it for NEON and for
// dotprod, after defining ARM(name), ARM(values), ARM(load_values), ARM(dot) and ARM_TOKENS, the
// tokens that share each load of weights. Values go by value, or clang leaves them on the stack.

// Codes of fewer than 8 bits are signed as they are, and their zero is cancelled as on x86.
SIMD_INLINE vec_floats ARM(add_group)(vec_floats sum, format f, const vec_group *w,
                                      const activation_group *x, ARM(values) values) {
    const int n_parts = 1 + f.fine, steps = GROUP / 4 / n_parts;
    vec_words codes[GROUP / 4];
    unrolled_for (int i = 0; i < 8; i++)
        codes[i] = f.zero == 128 ? arm_take_zero(w->codes[i], f) : w->codes[i];
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints dots = {0};
        if (f.zero % 128) {
            dots = vdupq_n_s32(x->offsets[f.fine]);
            if (part == 1) dots = x->offsets[0] - dots;
            dots >>= 7 - __builtin_ctz((unsigned)f.zero);
        }
        dots = ARM(dot)(dots, codes, values, part * steps, (part + 1) * steps);
        sum = vec_fma(vcvtq_f32_s32(dots), w->scales[part] * x->scale, sum);
        if (f.has_min)
            sum = vec_fma(w->mins[part], vec_splat(kernel_part_sum(x, f.fine, part)), sum);
    }
    return sum;
}

// ---- One token

// A block of one group: the panel's sums stay in registers, and its rows share the values.
SIMD_INLINE void ARM(multiply_small_blocks)(product p, format f) {
    const int size = f.block_bytes * PANEL_ROWS;
    vec_floats sums[ARM_VECTORS];
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) sums[v] = vec_load(p.out + v * LANES);
    for (const activation_group *x = p.groups; x < p.groups + p.n_in / GROUP;
         x++, p.panel += size) {
        const activation_group scales = *x;
        const ARM(values) values = ARM(load_values)(x);
        unrolled_for (int v = 0; v < ARM_VECTORS; v++) {
            if (v % 2 == 0) simd_prefetch(p.panel, size, v / 2, ARM_VECTORS / 2);
            vec_group w = neon_unpack(f, p.panel, (size_t)v * LANES, 0);
            sums[v] = ARM(add_group)(sums[v], f, &w, &scales, values);
            arm_settle(&sums[v]);
        }
    }
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) vec_store(p.out + v * LANES, sums[v]);
}

// A block of eight groups: four rows go through it at a time, so that its shifts are constants.
// With `unpack_first`, `f` is what a codebook format is after that.
SIMD_INLINE void ARM(multiply_large_blocks)(product p, format f, bool unpack_first) {
    const int size = (unpack_first ? p.format->block_bytes : f.block_bytes) * PANEL_ROWS;
    vec_group block[RUN_GROUPS][ARM_VECTORS];
    for (int at = 0; at < p.n_in; at += f.block_weights, p.groups += RUN_GROUPS, p.panel += size) {
        if (unpack_first) neon_unpack_block(block, p.format->id, p.panel);
        for (size_t v = 0; v < ARM_VECTORS; v++) {
            if (!unpack_first) simd_prefetch(p.panel, size, (int)v, ARM_VECTORS);
            vec_floats sum = vec_load(p.out + v * LANES);
            unrolled_for (int n = 0; n < RUN_GROUPS; n++) {
                const ARM(values) values = ARM(load_values)(&p.groups[n]);
                vec_group w = neon_unpack(f, p.panel, v * LANES, n);
                sum =
                    ARM(add_group)(sum, f, unpack_first ? &block[n][v] : &w, &p.groups[n], values);
                if (n % 2) arm_settle(&sum);
            }
            vec_store(p.out + v * LANES, sum);
        }
    }
}

#define DIRECT_KERNEL(name, ...)                                                                   \
    SIMD_APART void ARM(one_##name)(const product *p) {                                            \
        const format f = FORMAT_CONSTANTS(name, __VA_ARGS__);                                      \
        if (f.block_weights == GROUP)                                                              \
            ARM(multiply_small_blocks)(*p, f);                                                     \
        else                                                                                       \
            ARM(multiply_large_blocks)(*p, f, false);                                              \
    }
#define DIRECT_CASE(name, ...)                                                                     \
    case FORMAT_##name: ARM(one_##name)(p); break;

DIRECT_FORMATS(DIRECT_KERNEL)

SIMD void ARM(multiply_one)(const product *p) {
    switch (p->format->id) {
        DIRECT_FORMATS(DIRECT_CASE)
    default:
        if (p->format->fine)
            ARM(multiply_large_blocks)(*p, ARM_UNPACKED(true), true);
        else
            ARM(multiply_large_blocks)(*p, ARM_UNPACKED(false), true);
    }
}

// ---- Several tokens

// Eight vectors of sums at a time: all the rows of one token, or half the rows of two.
SIMD_INLINE void ARM(add_tokens)(product p, format f, const arm_run *run, int n_groups, int first,
                                 int n_tokens) {
    const int n_vectors = ARM_VECTORS / n_tokens;
    for (int start = 0; start < ARM_VECTORS; start += n_vectors) {
        float *out = p.out + (size_t)first * p.out_stride + (size_t)start * LANES;
        const activation_group *x = p.groups + first;
        vec_floats sums[ARM_TOKENS][ARM_VECTORS];
        unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
            unrolled_for (size_t v = 0; v < (size_t)n_vectors; v++)
                sums[t][v] = vec_load(out + t * p.out_stride + v * LANES);
        }
        for (int n = 0; n < n_groups; n++, x += p.n_tokens) {
            ARM(values) values[ARM_TOKENS];
            activation_group scales[ARM_TOKENS];
            unrolled_for (int t = 0; t < n_tokens; t++) {
                values[t] = ARM(load_values)(&x[t]);
                scales[t] = x[t];
            }
            const vec_group *w = &run->lanes[n][start];
            unrolled_for (int v = 0; v < n_vectors; v++) {
                unrolled_for (int t = 0; t < n_tokens; t++)
                    sums[t][v] = ARM(add_group)(sums[t][v], f, &w[v], &scales[t], values[t]);
                unrolled_for (int t = 0; t < n_tokens; t++) arm_settle(&sums[t][v]);
            }
        }
        unrolled_for (size_t t = 0; t < (size_t)n_tokens; t++) {
            unrolled_for (size_t v = 0; v < (size_t)n_vectors; v++)
                vec_store(out + t * p.out_stride + v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE int ARM(add_run)(product p, format f, const arm_run *run, int n_groups, int first) {
    if (ARM_TOKENS > 1 && p.n_tokens - first < ARM_TOKENS) {
        ARM(add_tokens)(p, f, run, n_groups, first, 1);
        return 1;
    }
    ARM(add_tokens)(p, f, run, n_groups, first, ARM_TOKENS);
    return ARM_TOKENS;
}

ARM_TILES(ARM(add_run))

static void ARM(multiply)(const product *p) {
    arm_multiply(p, ARM(multiply_one), ARM(choose_tile)(p->format), false);
}

#undef DIRECT_KERNEL
#undef DIRECT_CASE
#undef ARM
#undef ARM_TOKENS

// ---- i8mm

#undef TIER_TARGET
#define TIER_TARGET ARM_WITH("i8mm")
#define ARM(name) i8mm_##name

// A group of two tokens, laid out as an arm_row_pair is. A vector of sums has two rows of the first
// token and then of the second, so `scale` and `sums` have each token's twice.
typedef struct i8mm_tokens {
    vec_words values[GROUP / 8];
    vec_floats scale, sums[2];
} i8mm_tokens;

SIMD_INLINE vec_floats i8mm_twice(float a, float b) {
    return vzip1q_f32((vec_floats){a, b}, (vec_floats){a, b});
}

SIMD_INLINE i8mm_tokens i8mm_load_tokens(const activation_group *x, const activation_group *y,
                                         bool fine) {
    vec_words a = neon_load_words(x->values), b = neon_load_words(x->values + 16);
    vec_words c = neon_load_words(y->values), d = neon_load_words(y->values + 16);
    return (i8mm_tokens){
        {arm_halves(a, c, 0), arm_halves(a, c, 1), arm_halves(b, d, 0), arm_halves(b, d, 1)},
        i8mm_twice(x->scale, y->scale),
        {i8mm_twice(kernel_part_sum(x, fine, 0), kernel_part_sum(y, fine, 0)),
         i8mm_twice(kernel_part_sum(x, fine, 1), kernel_part_sum(y, fine, 1))}};
}

SIMD_INLINE vec_floats i8mm_add_group(vec_floats sum, format f, const arm_row_pair *w,
                                      i8mm_tokens x) {
    const int n_parts = 1 + f.fine, steps = GROUP / 8 / n_parts;
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints dots;
        __asm__ volatile("movi %0.2d, #0" : "=w"(dots)); // gcc would copy a zero, which is slower
        unrolled_for (int i = part * steps; i < (part + 1) * steps; i++)
            __asm__ volatile("smmla %0.4s, %1.16b, %2.16b"
                             : "+w"(dots)
                             : "w"(x.values[i]), "w"(w->codes[i]));
        sum = vec_fma(vcvtq_f32_s32(dots), w->scales[part] * x.scale, sum);
        if (f.has_min) sum = vec_fma(w->mins[part], x.sums[part], sum);
    }
    return sum;
}

// The last of an odd number of tokens is paired with itself.
SIMD_INLINE int i8mm_add_run(product p, format f, const arm_run *run, int n_groups, int first) {
    const size_t next = first + 1 < p.n_tokens;
    float *out = p.out + (size_t)first * p.out_stride, *other = out + next * p.out_stride;
    const activation_group *x = p.groups + first;
    vec_floats sums[PANEL_ROWS / 2];
    unrolled_for (size_t i = 0; i < PANEL_ROWS / 2; i++)
        sums[i] = arm_float_halves(vec_load(out + i / 2 * LANES), vec_load(other + i / 2 * LANES),
                                   (int)i % 2);
    for (int n = 0; n < n_groups; n++, x += p.n_tokens) {
        const i8mm_tokens tokens = i8mm_load_tokens(x, x + next, f.fine);
        unrolled_for (int i = 0; i < PANEL_ROWS / 2; i++) {
            sums[i] = i8mm_add_group(sums[i], f, &run->pairs[n][i], tokens);
            arm_settle(&sums[i]);
        }
    }
    unrolled_for (size_t v = 0; v < ARM_VECTORS; v++) {
        vec_store(out + v * LANES, arm_float_halves(sums[2 * v], sums[2 * v + 1], 0));
        vec_store(other + v * LANES, arm_float_halves(sums[2 * v], sums[2 * v + 1], 1));
    }
    return 2;
}

ARM_TILES(i8mm_add_run)

// smmla has nothing to offer one token.
static void i8mm_multiply(const product *p) {
    arm_multiply(p, dotprod_multiply_one, i8mm_choose_tile(p->format), true);
}

const kernels *neon_kernels(void) {
    static const kernels table = SIMD_KERNELS("neon", neon_multiply);
    return &table;
}

const kernels *dotprod_kernels(void) {
    static const kernels table = SIMD_KERNELS("dotprod", dotprod_multiply);
    return &table;
}

const kernels *i8mm_kernels(void) {
    static const kernels table = SIMD_KERNELS("i8mm", i8mm_multiply);
    return &table;
}

#undef ARM
#undef ARM_TILE_OF
#undef ARM_TILES
#undef ARM_UNPACKED
#undef ARM_WITH
#undef TIER
#undef TIER_TARGET
#undef LANES
#undef FLOAT_TOKENS
#endif

// ==== src/cpu/attention.c
// attention.c: flash attention. Both of its halves are the ordinary product kernel, and the queries
// that share a KV head pass over a chunk of the cache together.
//
// Each chunk gives a query a partial result of its own, and those are merged in order. So the bits
// are the same whether one thread walks the chunks or many threads share them.

// ==== src/cpu/kv.h
// kv.h: the KV cache, in chunks of positions. A chunk of one KV head is laid out for the product
// kernel: panels of keys, with a row for each position, then panels of values, with a row for each
// dimension. Quantized values have a block for each position in place of a column.
//
// Latent attention keeps only its keys, as plain rows, and makes panels of those that it needs.
#ifndef INFER_KV_H
#define INFER_KV_H


// ==== src/cpu/context.h
// context.h: what the files of the CPU device share. All threads run each op together, and a
// barrier follows it. How tasks fall to threads never changes the order of a sum.
#ifndef INFER_CONTEXT_H
#define INFER_CONTEXT_H


// ==== src/cpu/cpu.h
// cpu.h: the CPU device.
#ifndef INFER_CPU_H
#define INFER_CPU_H


typedef struct cpu_config {
    const plan *plan;
    const bool *blocks; // which of them it owns; this must outlive the device
    const kernels *kernels;
    allocator allocator;
    int n_ctx, n_batch; // the most that a session holds, and that a step has
    int n_threads, n_threads_batch;
    bool mapped; // multiply the weights where they are, in their files' memory
    profiler profiler;
    seating seating;
} cpu_config;

// The options of a model or of a worker that concern its CPU. 0 or NULL leaves one to the machine.
typedef struct cpu_options {
    const char *isa;
    int n_threads, n_threads_batch;
    const char *numa;
} cpu_options;

INFER_PRIVATE footprint cpu_measure(const cpu_config *config);

// Multiply-adds a second on all threads, from a trial of about 10 ms; 0 on failure. It needs no
// plan.
INFER_PRIVATE uint64_t cpu_speed(const cpu_config *config, infer_error *err);

// Fills in a config's tier and threads.
INFER_PRIVATE bool cpu_configure(cpu_config *config, cpu_options options, const logger *log,
                                 infer_error *err);

// Starts the threads and reads the weights.
INFER_PRIVATE device *cpu_new(const cpu_config *config, const monitor *m, infer_error *err);

// Measures a device from cpu_new, between steps.
INFER_PRIVATE infer_limits cpu_limits(device *d);

#endif

#include <stdatomic.h>

enum {
    FEW_ROWS = 4,      // up to this, each thread repeats small work rather than wait at a barrier
    TILE_TOKENS = 128, // multiplied by one pass over a panel; their sums stay in the L1 cache
    KV_CHUNK = 256,    // positions that attention sums before it merges
    QUERY_BLOCK = 64,  // queries that share one pass over a chunk
    SCORE_STRIDE = KV_CHUNK + 16, // off the cache's sets
    ROUTER_PARTS = 8,             // runs of its inputs that a router sums apart
};

// The panels that one NUMA node holds, of a matrix or of each of its experts.
typedef struct panel_run {
    int first, n;
} panel_run;

typedef struct weight_part {
    uint8_t *data; // floats or panels; NULL: read the rows in the file's memory
    panel_run panels;
} weight_part;

// One NUMA node's memory for weights.
typedef struct node_store {
    uint8_t *data;
    size_t size;
} node_store;

// Where threads leave the parts of one panel of a router.
typedef struct router_sums {
    _Alignas(CACHE_LINE) atomic_int n_done;
    _Alignas(CACHE_LINE) float parts[ROUTER_PARTS][FEW_ROWS * PANEL_ROWS];
} router_sums;

// One row's use of one expert.
typedef struct choice {
    int row, expert; // the dense branch is expert number n_experts
    int column;      // of its values in OP_EXPAND's output
    float weight;
} choice;

// Tokens that are multiplied together: `n` choices of one expert, or else rows from `first`.
typedef struct token_tile {
    const choice *choices;
    int first, n;
} token_tile;

// The input of a product, a row for each token, in the forms that its matrices need.
typedef struct operand {
    float *floats;
    activation_group *groups;
    size_t float_stride, group_stride;
} operand;

// One thread's memory.
typedef struct workspace {
    _Alignas(CACHE_LINE) operand prepared; // FEW_ROWS
    const float *tile_floats[TILE_TOKENS];
    const activation_group *tile_groups;
    activation_group *gathered; // a tile's groups, in the order that a kernel reads them
    float *sums[2];             // [TILE_TOKENS][PANEL_ROWS]
    uint8_t *staging;           // rows on their way to a panel, or a panel made from mapped rows

    choice *choices, *sorted; // by row, for FEW_ROWS; by expert, from OP_EXPAND to OP_COMBINE
    int *expert_ends;
    token_tile *tiles;
    int n_tiles, n_routed_tiles;

    float *scores;                  // [QUERY_BLOCK][SCORE_STRIDE]
    float *partials[2];             // [QUERY_BLOCK], of one chunk and of all so far
    float *head;                    // one head's values
    activation_group *query_groups; // of a block, for quantized keys
    uint8_t *kv_panel;              // of keys or values that are not kept as one
} workspace;

typedef struct cpu_session {
    session_link link;
    void **states; // of each block, or by the number of a cache
} cpu_session;

typedef struct cpu {
    device device;
    cpu_config config;
    const network *net;
    const kernels *kernels;
    arena arena;
    pool *pool;
    int n_nodes;
    node_store stores[SEATING_MAX_NODES];
    weight_part *weights; // [id][n_nodes]; a vector is all in the first
    session_link *sessions;
    workspace *workspaces;

    float *buffers[N_BUFFERS];
    size_t strides[N_BUFFERS];
    operand prepared;
    choice *choices;
    router_sums *routers;
    float *rotations; // for each row, a cosine and a sine for each pair
    float *partials;  // of every chunk, when attention is split by position
    size_t n_partial_floats;
    uint32_t *ranks; // an indexer's, [n_ranked_rows][n_ctx]
    int n_ranked_rows;

    const step *step; // this group describes the running step
    const op *first_op, *end_op;
    int n_barriers; // that it passed
    double *times;  // for a profile: when each op began, and when the last ended
    cpu_session **span_sessions;
    struct row_place {
        int span, position;
    } * rows;
} cpu;

// One thread's run of one op.
typedef struct cpu_job {
    const cpu *cpu;
    const kernels *kernels;
    pool_thread *thread;
    workspace *ws;
    const op *op;
    int n_rows;
} cpu_job;

INFER_INLINE weight_part *cpu_parts(const cpu *c, const weight *w) {
    return c->weights + (size_t)w->id * (size_t)c->n_nodes;
}

// The panels that this thread's node multiplies; none if the matrix is absent.
INFER_INLINE panel_run job_panels(const cpu_job *j, linear l) {
    return l.matrix ? cpu_parts(j->cpu, l.matrix)[j->thread->node].panels : (panel_run){0, 0};
}

INFER_INLINE float *job_row(const cpu_job *j, slice s, int row) {
    if (s.buffer == BUFFER_LOGITS) return j->cpu->step->logits[row];
    return j->cpu->buffers[s.buffer] + (size_t)row * j->cpu->strides[s.buffer] + s.first;
}

INFER_INLINE const float *job_vector(const cpu_job *j, const weight *w) {
    return w ? (const float *)cpu_parts(j->cpu, w)->data : NULL;
}

INFER_INLINE void *job_state(const cpu_job *j, int span) {
    return j->cpu->span_sessions[span]->states[j->op->block - j->cpu->net->blocks];
}

// This thread's share of the rows is [job_first_row(j, 0), job_first_row(j, 1)).
INFER_INLINE int job_first_row(const cpu_job *j, int ahead) {
    return pool_share(j->thread, j->thread->index + ahead, j->n_rows);
}

// Writes n values and the padding up to a multiple of SUM_LANES.
INFER_INLINE void job_rms_norm(const cpu_job *j, float *out, const float *x, const weight *w) {
    float mean = j->kernels->sum_squares(x, w->n_out) / (float)w->n_out;
    j->kernels->scale(out, x, 1 / sqrtf(mean + j->cpu->net->norm_epsilon), job_vector(j, w),
                      round_up(w->n_out, SUM_LANES));
}

INFER_INLINE void prefetch_floats(const float *x, int n) {
    for (int i = 0; i < n; i += CACHE_LINE / (int)sizeof *x) __builtin_prefetch(x + i, 0, 2);
}

// ---- memory.c

// Takes the device's buffers from its arena.
INFER_PRIVATE bool cpu_allocate_buffers(cpu *c, infer_error *err);
INFER_PRIVATE bool cpu_allocate_states(const cpu *c, cpu_session *s, int n_ctx, infer_error *err);

// ---- weights.c

INFER_PRIVATE uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w);
INFER_PRIVATE size_t cpu_staging_bytes(const weight *w);
INFER_PRIVATE bool cpu_load_weights(cpu *c, const monitor *m, infer_error *err);

// Takes back what was asked of the kernel, before the memory returns to the host.
INFER_PRIVATE void cpu_release_weights(const cpu *c);

// Valid until the thread's next call.
INFER_PRIVATE const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel);
INFER_PRIVATE void cpu_embed(const cpu_job *j);

// ---- project.c

// Norms, gates and quantizes the op's input for these matrices. Every thread must call it.
INFER_PRIVATE operand cpu_prepare(const cpu_job *j, const linear *matrices, int n_matrices);

// Makes a tile current, for matrices with `n_in` inputs. With `at_columns`, each choice's input
// starts at its column.
INFER_PRIVATE void cpu_load_tile(const cpu_job *j, const operand *in, token_tile tile, int n_in,
                                 bool at_columns);

// sums = one panel times the current tile
INFER_PRIVATE void cpu_multiply(const cpu_job *j, linear l, int expert, int panel, int n_tokens,
                                float *sums);

// The size that cuts `n` tokens evenly into `n_tiles`, or into more if they would not fit a tile.
INFER_PRIVATE int cpu_tile_size(int n, int n_tiles);
INFER_PRIVATE void cpu_project(const cpu_job *j);

// ---- router.c

// Whether the op's sums are taken by the two functions below, which leave them in sums[0].
INFER_PRIVATE bool cpu_is_router(const op *o);
INFER_PRIVATE void cpu_route(const cpu_job *j, int index, int panel, int n_tokens);

// One part of that, for FEW_ROWS. It returns true to the thread that finishes the last.
INFER_PRIVATE bool cpu_route_part(const cpu_job *j, int index, int panel, int part);

// ---- experts.c

INFER_PRIVATE void cpu_expand(const cpu_job *j);
INFER_PRIVATE void cpu_combine(const cpu_job *j);

// ---- rows.c

INFER_PRIVATE void cpu_select(const cpu_job *j);
INFER_PRIVATE void cpu_norm(const cpu_job *j); // and OP_HIDDEN

// ---- kv.c

INFER_PRIVATE uint64_t cpu_kv_bytes(const attention *a, int n_ctx, int n_batch);
INFER_PRIVATE void cpu_set_rotations(const cpu_job *j);
INFER_PRIVATE void cpu_cache(const cpu_job *j);

// ---- attention.c

INFER_PRIVATE int cpu_partial_floats(const attention *a);
INFER_PRIVATE int cpu_attended_chunks(const attention *a, int n_ctx); // by one query, at most

// Fills the workspace's scores, for its tile of queries and for panels of `keys`, or else `rows`.
INFER_PRIVATE void cpu_score_keys(const cpu_job *j, const uint8_t *keys, const uint8_t *const *rows,
                                  int n_keys, int n_queries);
INFER_PRIVATE void cpu_attend(const cpu_job *j);

// ---- indexer.c

INFER_PRIVATE void cpu_index(const cpu_job *j);

// ---- delta_net.c

INFER_PRIVATE uint64_t cpu_recurrent_bytes(const delta_net *d);
INFER_PRIVATE void cpu_convolve(const cpu_job *j);
INFER_PRIVATE void cpu_recur(const cpu_job *j);

#endif

INFER_INLINE int kv_values(const attention *a) { return round_up(a->value_size, PANEL_ROWS); }
INFER_INLINE size_t kv_key_bytes(const attention *a) {
    return format_bytes(a->key_format, a->key_size);
}

// Of one position in one panel.
INFER_INLINE size_t kv_column_bytes(const attention *a) {
    return format_bytes(a->value_format, PANEL_ROWS);
}

INFER_INLINE size_t kv_chunk_bytes(const attention *a) {
    return KV_CHUNK * (kv_key_bytes(a) +
                       (attention_is_latent(a) ? 0 : format_bytes(a->value_format, kv_values(a))));
}

// A window's chunks are a ring.
INFER_INLINE int kv_ring_chunks(const attention *a, int n_batch) {
    return a->window ? divide_up(a->window - 1 + attention_window_slack(n_batch), KV_CHUNK)
                     : INT_MAX;
}

INFER_INLINE uint8_t *kv_chunk(const cpu_job *j, int span, int chunk, int kv_head) {
    const attention *a = j->op->attention;
    size_t slot = (size_t)(chunk % kv_ring_chunks(a, j->cpu->config.n_batch));
    return (uint8_t *)j->cpu->span_sessions[span]->states[a->cache] +
           (slot * (size_t)a->n_kv_heads + (size_t)kv_head) * kv_chunk_bytes(a);
}

// The orthonormal Hadamard transform of each run of `length`, which is its own inverse. 0: none.
INFER_PRIVATE void kv_rotate(float *x, int n, int length);

#endif

// A partial result is the weighted values, padded to whole panels, then these.
enum { PARTIAL_MAX, PARTIAL_SUM };

// Queries are numbered row by row within one KV head, and a block is a run of them in one span.
typedef struct query_block {
    int kv_head, first, n;
} query_block;

// The keys that a query sees: positions, or places in its row's selection.
typedef struct key_range {
    int first, end;
} key_range;

int cpu_partial_floats(const attention *a) { return kv_values(a) + 16; }

int cpu_attended_chunks(const attention *a, int n_ctx) {
    int most = a->window ? a->window + KV_CHUNK - 1 : a->n_selected ? a->n_selected : n_ctx;
    return divide_up(min_int(most, n_ctx), KV_CHUNK);
}

static int attention_group(const cpu_job *j) {
    return j->op->attention->n_heads / j->op->attention->n_kv_heads;
}

static key_range attention_keys(const cpu_job *j, int query) {
    const attention *a = j->op->attention;
    int end = j->cpu->rows[query / attention_group(j)].position + 1;
    return (key_range){a->window ? max_int(end - a->window, 0) : 0,
                       a->n_selected ? min_int(end, a->n_selected) : end};
}

// The chunks that any of some queries see.
static key_range attention_chunks(const cpu_job *j, int first, int n) {
    return (key_range){attention_keys(j, first).first / KV_CHUNK,
                       divide_up(attention_keys(j, first + n - 1).end, KV_CHUNK)};
}

// A query's head in the op's input or output.
static float *attention_head(const cpu_job *j, slice s, int kv_head, int query) {
    int group = attention_group(j), head = kv_head * group + query % group;
    return job_row(j, s, query / group) +
           (size_t)head * (size_t)(s.width / j->op->attention->n_heads);
}

// ---- One chunk

// Lists the latent rows of the chunk. A selection may have come from another machine, so it is not
// trusted.
static void attention_find_rows(const cpu_job *j, int row, int start, int n, const uint8_t **rows) {
    const attention *a = j->op->attention;
    struct row_place place = j->cpu->rows[row];
    for (int i = 0; i < round_up(n, PANEL_ROWS); i++) {
        int at = start + min_int(i, n - 1);
        if (a->n_selected)
            at = (int)fminf(fmaxf(job_row(j, j->op->in[1], row)[at], 0), (float)place.position);
        rows[i] =
            kv_chunk(j, place.span, at / KV_CHUNK, 0) + (size_t)(at % KV_CHUNK) * kv_key_bytes(a);
    }
}

// Readies a block's queries for attention_score.
static void attention_load_queries(const cpu_job *j, query_block b) {
    const attention *a = j->op->attention;
    for (int t = 0; t < b.n; t++) {
        const float *q = j->ws->tile_floats[t] =
            attention_head(j, j->op->in[0], b.kv_head, b.first + t);
        for (int g = 0; a->key_format->code_bits && g < a->key_size / GROUP; g++)
            j->kernels->quantize(&j->ws->query_groups[g * b.n + t], q + (size_t)g * GROUP, 1);
    }
}

void cpu_score_keys(const cpu_job *j, const uint8_t *keys, const uint8_t *const *rows, int n_keys,
                    int n_queries) {
    const attention *a = j->op->attention;
    product p = {a->key_format,
                 .n_in = a->key_size,
                 .n_tokens = n_queries,
                 .groups = j->ws->query_groups,
                 .floats = j->ws->tile_floats,
                 .out_stride = SCORE_STRIDE};
    for (int at = 0; at < n_keys; at += PANEL_ROWS) {
        if (rows) panel_pack(j->ws->kv_panel, rows + at, a->key_format, kv_key_bytes(a));
        p.panel = rows ? j->ws->kv_panel : keys + (size_t)at * kv_key_bytes(a);
        p.out = j->ws->scores + at;
        j->kernels->multiply(&p);
    }
}

// Returns the weights, and writes their maximum and sum to `totals`.
static const float *attention_weigh(const cpu_job *j, int t, key_range seen, int n_keys,
                                    float *totals) {
    float *scores = j->ws->scores + (size_t)t * SCORE_STRIDE;
    int n_padded = round_up(n_keys, SUM_LANES);
    if (seen.end <= 0 || seen.first >= n_keys)
        return memset(scores, 0, (size_t)n_padded * sizeof *scores);
    for (int at = 0; at < seen.first; at++) scores[at] = -INFINITY;
    for (int at = seen.end; at < n_padded; at++) scores[at] = -INFINITY;
    totals[PARTIAL_SUM] = j->kernels->softmax(scores, n_padded, &totals[PARTIAL_MAX]);
    return scores;
}

// Writes a partial result for each query, which means nothing for one that sees none of the chunk.
static void attention_weigh_chunk(const cpu_job *j, query_block b, int chunk, float *partials,
                                  size_t stride) {
    const attention *a = j->op->attention;
    int row = (b.first + b.n - 1) / attention_group(j), start = chunk * KV_CHUNK;
    int n_keys = min_int(attention_keys(j, b.first + b.n - 1).end - start, KV_CHUNK);
    bool is_latent = attention_is_latent(a), is_plain = !is_latent && !a->value_format->code_bits;
    const uint8_t *keys = kv_chunk(j, j->cpu->rows[row].span, chunk, b.kv_head), *rows[KV_CHUNK];
    const uint8_t *values = keys + KV_CHUNK * kv_key_bytes(a);
    if (is_latent) attention_find_rows(j, row, start, n_keys, rows);
    for (int i = 0; !is_latent && !is_plain && i < n_keys; i++)
        rows[i] = values + (size_t)i * kv_column_bytes(a);
    cpu_score_keys(j, keys, is_latent ? rows : NULL, n_keys, b.n);

    const float *weights[QUERY_BLOCK];
    for (int t = 0; t < b.n; t++) {
        key_range seen = attention_keys(j, b.first + t);
        weights[t] = attention_weigh(j, t, (key_range){seen.first - start, seen.end - start},
                                     n_keys, partials + (size_t)t * stride + kv_values(a));
    }
    product p = {format_find(is_plain ? FORMAT_F16 : FORMAT_F32), .n_in = n_keys, .n_tokens = b.n,
                 .floats = weights, .out_stride = stride};
    for (int at = 0; at < a->value_size; at += PANEL_ROWS) {
        size_t offset = (size_t)at / PANEL_ROWS * kv_column_bytes(a) * (is_latent ? 1 : KV_CHUNK);
        if (!is_plain)
            j->kernels->widen((float *)j->ws->kv_panel, a->value_format, rows, offset, n_keys);
        p.panel = is_plain ? values + offset : j->ws->kv_panel;
        p.out = partials + at;
        j->kernels->multiply(&p);
    }
}

// ---- Merging

static void attention_merge(const cpu_job *j, float *total, const float *next) {
    int n = kv_values(j->op->attention);
    float max = fmaxf(total[n + PARTIAL_MAX], next[n + PARTIAL_MAX]);
    float a = exponential(total[n + PARTIAL_MAX] - max),
          b = exponential(next[n + PARTIAL_MAX] - max);
    j->kernels->blend(total, a, next, b, n);
    total[n + PARTIAL_SUM] = fused(b, next[n + PARTIAL_SUM], a * total[n + PARTIAL_SUM]);
    total[n + PARTIAL_MAX] = max;
}

static void attention_finish(const cpu_job *j, float *total, int kv_head, int query) {
    const attention *a = j->op->attention;
    int n = kv_values(a), head = kv_head * attention_group(j) + query % attention_group(j);
    float sink = a->sinks ? exponential(job_vector(j, a->sinks)[head] - total[n + PARTIAL_MAX]) : 0;
    j->kernels->scale(total, total, 1 / (total[n + PARTIAL_SUM] + sink), NULL, n);
    kv_rotate(total, a->value_size, attention_rotation(a, true));
    memcpy(attention_head(j, j->op->out[0], kv_head, query), total,
           (size_t)a->value_size * sizeof *total);
}

// ---- Sharing out the work

// Rows that have selections of their own cannot share a block.
static int attention_run_queries(const cpu_job *j, int span) {
    return attention_group(j) *
           (j->op->attention->n_selected ? 1 : j->cpu->step->spans[span].n_rows);
}

static int attention_span_blocks(const cpu_job *j, int span) {
    int run = attention_run_queries(j, span);
    return j->cpu->step->spans[span].n_rows * attention_group(j) / run *
           divide_up(run, QUERY_BLOCK);
}

// Each KV head has `n_blocks`. Later rows see more, so blocks from the two ends take turns.
static query_block attention_block(const cpu_job *j, int index, int n_blocks) {
    int span = 0, first = 0, turn = index % n_blocks,
        at = turn % 2 ? turn / 2 : n_blocks - 1 - turn / 2;
    for (; at >= attention_span_blocks(j, span); span++) {
        at -= attention_span_blocks(j, span);
        first += j->cpu->step->spans[span].n_rows * attention_group(j);
    }
    int run = attention_run_queries(j, span), per_run = divide_up(run, QUERY_BLOCK),
        within = at % per_run * QUERY_BLOCK;
    return (query_block){index / n_blocks, first + at / per_run * run + within,
                         min_int(QUERY_BLOCK, run - within)};
}

static void attention_by_block(const cpu_job *j, int n_blocks) {
    size_t size = (size_t)cpu_partial_floats(j->op->attention);
    float *totals = j->ws->partials[0], *next = j->ws->partials[1];
    for (int task; (task = pool_next(j->thread, n_blocks * j->op->attention->n_kv_heads)) >= 0;) {
        query_block b = attention_block(j, task, n_blocks);
        key_range chunks = attention_chunks(j, b.first, b.n);
        attention_load_queries(j, b);
        attention_weigh_chunk(j, b, chunks.first, totals, size);
        for (int chunk = chunks.first + 1; chunk < chunks.end; chunk++) {
            attention_weigh_chunk(j, b, chunk, next, size);
            for (size_t t = 0; t < (size_t)b.n; t++) {
                key_range own = attention_chunks(j, b.first + (int)t, 1);
                if (chunk == own.first)
                    memcpy(totals + t * size, next + t * size, size * sizeof *next);
                if (chunk > own.first && chunk < own.end)
                    attention_merge(j, totals + t * size, next + t * size);
            }
        }
        for (int t = 0; t < b.n; t++)
            attention_finish(j, totals + (size_t)t * size, b.kv_head, b.first + t);
    }
}

// The shared partials are [KV head][query][chunk], with chunks counted round n_chunks.
static void attention_by_chunk(const cpu_job *j, int n_blocks, int n_chunks) {
    const attention *a = j->op->attention;
    size_t size = (size_t)cpu_partial_floats(a), stride = (size_t)n_chunks * size;
    int n_queries = j->n_rows * attention_group(j), n_all_blocks = n_blocks * a->n_kv_heads;
    for (int task; (task = pool_next(j->thread, n_all_blocks * n_chunks)) >= 0;) {
        query_block b = attention_block(j, task % n_all_blocks, n_blocks);
        key_range chunks = attention_chunks(j, b.first, b.n);
        int chunk = chunks.first + task / n_all_blocks;
        float *partials = j->cpu->partials + (size_t)(b.kv_head * n_queries + b.first) * stride;
        if (chunk >= chunks.end) continue;
        attention_load_queries(j, b);
        attention_weigh_chunk(j, b, chunk, partials + (size_t)(chunk % n_chunks) * size, stride);
    }
    pool_barrier(j->thread);
    for (int task; (task = pool_next(j->thread, n_queries * a->n_kv_heads)) >= 0;) {
        key_range chunks = attention_chunks(j, task % n_queries, 1);
        float *partials = j->cpu->partials + (size_t)task * stride,
              *total = partials + (size_t)(chunks.first % n_chunks) * size;
        for (int chunk = chunks.first + 1; chunk < chunks.end; chunk++)
            attention_merge(j, total, partials + (size_t)(chunk % n_chunks) * size);
        attention_finish(j, total, task / n_queries, task % n_queries);
    }
}

void cpu_attend(const cpu_job *j) {
    const attention *a = j->op->attention;
    int n_blocks = 0, n_chunks = 0;
    for (int i = 0, first = 0; i < j->cpu->step->n_spans; i++) {
        int n_queries = j->cpu->step->spans[i].n_rows * attention_group(j);
        key_range chunks = attention_chunks(j, first, n_queries);
        n_blocks += attention_span_blocks(j, i);
        n_chunks = max_int(n_chunks, chunks.end - chunks.first);
        first += n_queries;
    }
    if (n_blocks == 0) return;
    size_t n_partials = (size_t)j->n_rows * (size_t)a->n_heads * (size_t)n_chunks;
    bool few_tasks = n_blocks * a->n_kv_heads < 8 * j->thread->n_threads;
    if (few_tasks && n_chunks > 1 &&
        n_partials * (size_t)cpu_partial_floats(a) <= j->cpu->n_partial_floats)
        attention_by_chunk(j, n_blocks, n_chunks);
    else
        attention_by_block(j, n_blocks);
}

// ==== src/cpu/avx2.c
// avx2.c: the AVX2 tier: Haswell, Zen and later.

#ifdef __x86_64__
#include <immintrin.h>

#define TIER(name) avx2_##name
#define TIER_TARGET __attribute__((target("avx2,fma,f16c")))
#define TIER_DOT 0
#define LANES 8
#define FLOAT_TOKENS 6

typedef float avx2_floats __attribute__((vector_size(32)));
typedef uint32_t avx2_words __attribute__((vector_size(32)));
typedef int32_t avx2_ints __attribute__((vector_size(32)));

SIMD_INLINE vec_floats avx2_splat(float x) { return _mm256_set1_ps(x); }
SIMD_INLINE vec_floats avx2_max(vec_floats a, vec_floats b) { return _mm256_max_ps(a, b); }
SIMD_INLINE vec_floats avx2_min(vec_floats a, vec_floats b) { return _mm256_min_ps(a, b); }

SIMD_INLINE vec_floats avx2_fma(vec_floats a, vec_floats b, vec_floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

SIMD_INLINE vec_words avx2_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vec_words)_mm256_set1_epi32(word);
}

SIMD_INLINE vec_ints avx2_max_ints(vec_ints a, vec_ints b) {
    return (vec_ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

SIMD_INLINE int avx2_largest_int(vec_ints v) {
    v = avx2_max_ints(v, (vec_ints)_mm256_permute2x128_si256((__m256i)v, (__m256i)v, 1));
    v = avx2_max_ints(v, (vec_ints)_mm256_shuffle_epi32((__m256i)v, 0x4e));
    return avx2_max_ints(v, (vec_ints)_mm256_shuffle_epi32((__m256i)v, 0xb1))[0];
}

SIMD_INLINE vec_floats avx2_load_halves(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

SIMD_INLINE vec_words avx2_load_u16(const void *from) {
    return (vec_words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

SIMD_INLINE vec_words avx2_load_u8(const void *from) {
    return (vec_words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

// Packing works within 128-bit halves, so the words come out of order.
SIMD_INLINE void avx2_store_bytes(void *to, const vec_words v[4]) {
    __m256i first = _mm256_packus_epi32((__m256i)(v[0] & 255), (__m256i)(v[1] & 255));
    __m256i second = _mm256_packus_epi32((__m256i)(v[2] & 255), (__m256i)(v[3] & 255));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
}

SIMD_INLINE int avx2_sum_bytes(const void *from) {
    __m128i raised = _mm_xor_si128(_mm_loadu_si128(from), _mm_set1_epi8(-128));
    __m128i sums = _mm_sad_epu8(raised, _mm_setzero_si128());
    return (int)(sums[0] + sums[1]) - 16 * 128;
}

SIMD_INLINE vec_words avx2_lookup(const void *table, vec_words indices) {
    __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(table));
    return (vec_words)_mm256_shuffle_epi8(both, (__m256i)indices);
}

SIMD_INLINE vec_words avx2_shuffle(vec_words bytes, vec_words indices) {
    return (vec_words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)indices);
}

SIMD_INLINE vec_words avx2_nibbles(vec_words bytes, int high) {
    return bytes >> 4 * high & 0x0f0f0f0f;
}

SIMD_INLINE vec_words avx2_negate_codes(vec_words codes, vec_words flags, uint32_t bits) {
    __m256i clear = _mm256_cmpeq_epi8((__m256i)(flags & bits), _mm256_setzero_si256());
    return (vec_words)_mm256_blendv_epi8((__m256i)(0x80808080 - codes), (__m256i)codes, clear);
}

SIMD_INLINE void avx2_find_entries(vec_words *indices, size_t n, codebook book) {
    simd_find_entries(indices, n * LANES, book.entries);
}

SIMD_INLINE vec_words avx2_multiply_pairs(vec_words codes, vec_words values) {
    return (vec_words)_mm256_maddubs_epi16((__m256i)codes, (__m256i)values);
}

// The empty asm keeps a chain of these in order. Reassociated, its terms would spill.
SIMD_INLINE vec_words avx2_add_pairs(vec_words a, vec_words b) {
    __m256i sum = _mm256_add_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sum));
    return (vec_words)sum;
}

SIMD_INLINE vec_ints avx2_widen_pairs(vec_words pairs, short factor) {
    return (vec_ints)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
}


// ==== src/cpu/simd_rows.inc
// simd_rows.inc: the kernels that work along a row. Included once for each tier; see simd.h.

SIMD_INLINE vec_floats TIER(load)(const void *from) {
    vec_floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

SIMD_INLINE vec_words TIER(load_words)(const void *from) { return (vec_words)vec_load(from); }
SIMD_INLINE void TIER(store)(float *to, vec_floats v) { memcpy(to, &v, sizeof v); }

// Sums of quantized products are kept in `out` between groups.
SIMD_INLINE void TIER(start_sums)(product p) {
    for (int t = 0; t < p.n_tokens; t++) {
        unrolled_for (size_t row = 0; row < PANEL_ROWS; row += LANES)
            vec_store(p.out + (size_t)t * p.out_stride + row,
                      p.bias ? vec_load(p.bias + row) : vec_splat(0));
    }
}

SIMD_INLINE vec_floats TIER(exponential)(vec_floats x) {
    static const float series[] = {EXP_SERIES};
    x = vec_min(vec_splat(EXP_MAX), vec_max(vec_splat(EXP_MIN), x));
    vec_floats rounded = vec_fma(x, vec_splat(EXP_LOG2_E), vec_splat(ROUNDER));
    vec_floats n = rounded - ROUNDER, sum = vec_splat(series[0]);
    vec_floats r = vec_fma(n, vec_splat(-EXP_LN2_LOW), vec_fma(n, vec_splat(-EXP_LN2_HIGH), x));
    unrolled_for (int i = 1; i < COUNT_OF(series); i++) sum = vec_fma(sum, r, vec_splat(series[i]));
    return sum * (vec_floats)(((vec_words)rounded + 127) << 23);
}

SIMD_INLINE vec_floats TIER(times_sigmoid)(vec_floats x, vec_floats gate) {
    return x / (1 + TIER(exponential)(-gate));
}

SIMD void TIER(quantize)(activation_group *out, const float *x, int n_groups) {
    for (activation_group *g = out; g < out + n_groups; g++, x += GROUP) {
        vec_ints largest = {0};
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            largest = vec_max_ints(largest, (vec_ints)vec_load(x + i) & INT32_MAX);
        float factor = kernel_set_scale(g, float_from_bits((uint32_t)vec_largest_int(largest)));
        vec_words rounded[GROUP / LANES];
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            rounded[i / LANES] =
                (vec_words)vec_fma(vec_load(x + i), vec_splat(factor), vec_splat(ROUNDER));
        vec_store_bytes(g->values, rounded);
        kernel_set_sums(g, vec_sum_bytes(g->values), vec_sum_bytes(g->values + 16));
    }
}

SIMD float TIER(sum_squares)(const float *x, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    int i = 0;
    for (; i + SUM_LANES <= n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part);
            sums[part / LANES] = vec_fma(v, v, sums[part / LANES]);
        }
    }
    float lanes[SUM_LANES];
    memcpy(lanes, sums, sizeof lanes);
    for (; i < n; i++) lanes[i % SUM_LANES] = fused(x[i], x[i], lanes[i % SUM_LANES]);
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(scale)(float *out, const float *x, float factor, const float *weights, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i) * factor;
        vec_store(out + i, weights ? v * vec_load(weights + i) : v);
    }
}

SIMD void TIER(blend)(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_splat(b), vec_load(x + i), a * vec_load(y + i)));
}

SIMD void TIER(gate)(float *out, const float *x, const float *gates, bool silu, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i), gate = vec_load(gates + i);
        vec_store(out + i, TIER(times_sigmoid)(silu ? v * gate : v, gate));
    }
}

SIMD float TIER(softmax)(float *x, int n, float *max) {
    float lanes[SUM_LANES], top = -INFINITY;
    vec_floats tops = vec_splat(top), sums[SUM_LANES / LANES] = {{0}};
    for (int i = 0; i < n; i += LANES) tops = vec_max(vec_load(x + i), tops);
    vec_store(lanes, tops);
    for (int i = 0; i < LANES; i++) top = lanes[i] > top ? lanes[i] : top;
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part) - top;
            v = (vec_floats)((vec_ints)TIER(exponential)(v) & ~(v < EXP_MIN));
            vec_store(x + i + part, v);
            sums[part / LANES] += v;
        }
    }
    memcpy(lanes, sums, sizeof lanes);
    *max = top;
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(convolve)(float *x, float *history, const float *const taps[CONV_TAPS], int n) {
    for (int i = 0; i < n; i += LANES) {
        float *older = history + i;
        vec_floats sum = vec_load(taps[0] + i) * vec_load(older);
        unrolled_for (int tap = 1; tap < CONV_TAPS; tap++) {
            vec_floats input = vec_load(tap < CONV_TAPS - 1 ? older + n : x + i);
            sum = vec_fma(vec_load(taps[tap] + i), input, sum);
            vec_store(older, input);
            older += n;
        }
        vec_store(x + i, TIER(times_sigmoid)(sum, sum));
    }
}

// Two vectors of the slice at a time, with four partial sums each, keep eight FMAs in flight.
SIMD void TIER(recur)(const delta_rule *d) {
    const float *q = d->q, *k = d->k;
    const size_t size = (size_t)d->size;
    const vec_floats decay = vec_splat(d->decay);
    for (size_t j = 0; j < STATE_SLICE; j += (size_t)2 * LANES) {
        float *state = d->state + j;
        vec_floats seen[2][STATE_PARTS] = {{{0}}}, out[2][STATE_PARTS] = {{{0}}}, delta[2];
        for (size_t first = 0; first < size; first += STATE_PARTS) {
            unrolled_for (size_t n = 0; n < (size_t)2 * STATE_PARTS; n++) {
                size_t part = n / 2, v = n % 2, i = first + part;
                vec_floats s = vec_load(state + i * STATE_SLICE + v * LANES);
                seen[v][part] = vec_fma(s, vec_splat(k[i]), seen[v][part]);
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++) {
            vec_floats total = (seen[v][0] + seen[v][1]) + (seen[v][2] + seen[v][3]);
            delta[v] = d->beta * vec_fma(-decay, total, vec_load(d->v + j + v * LANES));
        }
        for (size_t first = 0; first < size; first += STATE_PARTS) {
            unrolled_for (size_t part = 0; part < STATE_PARTS; part++) {
                vec_floats key = vec_splat(k[first + part]), query = vec_splat(q[first + part]);
                unrolled_for (size_t v = 0; v < 2; v++) {
                    float *at = state + (first + part) * STATE_SLICE + v * LANES;
                    vec_floats s = vec_fma(key, delta[v], decay * vec_load(at));
                    vec_store(at, s);
                    out[v][part] = vec_fma(s, query, out[v][part]);
                }
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++)
            vec_store(d->out + j + v * LANES, (out[v][0] + out[v][1]) + (out[v][2] + out[v][3]));
    }
}

SIMD void TIER(widen)(float *out, const format *f, const uint8_t *const *rows, size_t offset,
                      int n) {
    const format_id id = f->id;
    for (int row = 0; row < n; row++, out += GROUP) {
        const uint8_t *block = rows[row] + offset;
        __builtin_prefetch(block + PREFETCH_BYTES, 0, 2);
        if (id == FORMAT_F16) {
            unrolled_for (size_t i = 0; i < GROUP; i += LANES)
                vec_store(out + i, vec_load_halves(block + 2 * i));
            continue;
        }
        // A vector of halves would run past a Q4_0 block.
        uint32_t halves[LANES / 2];
        unrolled_for (size_t i = 0; i < LANES / 2; i++)
            halves[i] = (uint32_t)(block[0] | block[1] << 8) * 0x10001;
        vec_floats scale = vec_load_halves(halves);
        unrolled_for (size_t i = 0; i < GROUP; i += LANES) {
            vec_words codes = id == FORMAT_Q8_0
                                  ? (vec_load_u8(block + 2 + i) ^ 128) - 128
                                  : (vec_load_u8(block + 2 + i % 16) >> i / 16 * 4 & 15) - 8;
            vec_store(out + i, vec_fma(scale, __builtin_convertvector((vec_ints)codes, vec_floats),
                                       vec_splat(0)));
        }
    }
}

// ==== src/cpu/simd_unpack.inc
// simd_unpack.inc: format_decode for a vector of a panel's rows. A lane holds a 32-bit word of its
// row's block, so each step here is the scalar step on four codes at once. Included once for each
// tier; see simd.h, and format.c for the layouts.

typedef struct {
    vec_words codes[GROUP / 4];
    vec_floats scales[2], mins[2];
} vec_group;

// `fields` is the start of a block in the panel, and `row` the first row of this vector.
// simd_codebook.inc uses these too, and ends them.
#define WORD(offset) vec_load_words(fields + (size_t)(offset)*PANEL_ROWS + row * 4)
#define HALF_AT(offset) (fields + (size_t)(offset)*PANEL_ROWS + row * 2)
#define HALF(offset) vec_load_halves(HALF_AT(offset))
#define FLOATS(words) __builtin_convertvector((vec_ints)(words), vec_floats)
#define BYTES(byte) ((byte)*0x01010101U)

// Moves bit `from` of each word to bit `to`.
SIMD_INLINE vec_words TIER(move_bit)(vec_words words, int from, int to) {
    return from > to ? words >> (from - to) : words << (to - from);
}

SIMD_INLINE void TIER(unpack_nibbles)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    unrolled_for (int i = 0; i < 4; i++) {
        g->codes[i] = vec_nibbles(WORD(at + 4 * i), 0);
        g->codes[i + 4] = vec_nibbles(WORD(at + 4 * i), 1);
    }
}

SIMD_INLINE void TIER(unpack_iq4)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    static const uint8_t levels[] = {IQ4_LEVELS};
    TIER(unpack_nibbles)(g, fields, row, at);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
}

SIMD_INLINE void TIER(unpack_q4_q5)(vec_group *g, format f, const uint8_t *fields, size_t row) {
    TIER(unpack_nibbles)(g, fields, row, f.block_bytes - 16);
    // The product puts a copy of four bits every seven, which leaves one at bit 4 of each byte.
    unrolled_for (int i = 0; i < 8; i++)
        if (f.code_bits == 5)
            g->codes[i] |= (WORD(f.head_bytes) >> 4 * i & 15) * 0x02040810 & BYTES(16);
    if (f.has_min) g->mins[0] = HALF(2);
}

SIMD_INLINE void TIER(unpack_q4k_q5k)(vec_group *g, format f, const uint8_t *fields, size_t row,
                                      int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        g->codes[i] = vec_nibbles(WORD(f.block_bytes - 128 + n / 2 * 32 + 4 * i), n % 2);
        if (f.code_bits == 5) g->codes[i] |= TIER(move_bit)(WORD(16 + 4 * i), n, 4) & BYTES(16);
    }
    int shift = n % 4 * 8;
    vec_words scale = WORD(4) >> shift, min = WORD(8) >> shift, low = WORD(12) >> shift;
    scale = n < 4 ? scale & 63 : (low & 15) | (scale >> 2 & 48);
    min = n < 4 ? min & 63 : (low >> 4 & 15) | (min >> 2 & 48);
    g->scales[0] *= FLOATS(scale);
    g->mins[0] = HALF(2) * FLOATS(-min);
}

SIMD_INLINE void TIER(unpack_q6k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(n / 4 * 64 + n % 2 * 32 + 4 * i) >> (n & 2) * 2;
        vec_words high = TIER(move_bit)(WORD(128 + n / 4 * 32 + 4 * i), n % 4 * 2, 4);
        g->codes[i] = (low & BYTES(15)) | (high & BYTES(48));
    }
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words on_top = WORD(192 + n / 2 * 4) << (24 - n % 2 * 16 - half * 8);
        g->scales[half] = HALF(208) * FLOATS((vec_ints)on_top >> 24);
    }
}

SIMD_INLINE void TIER(unpack_iq4xs)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    vec_words low = WORD(4) >> 4 * n & 15, high = vec_load_u16(HALF_AT(2)) >> 2 * n & 3;
    TIER(unpack_iq4)(g, fields, row, 8 + n * 16);
    g->scales[0] *= FLOATS((low | high << 4) - 32);
}

SIMD_INLINE void TIER(unpack_mxfp4)(vec_group *g, const uint8_t *fields, size_t row) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    vec_words exponent = vec_load_u8(fields + row);
    TIER(unpack_nibbles)(g, fields, row, 1);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
    g->scales[0] = (vec_floats)vec_max_ints((vec_ints)((exponent + 1) << 21),
                                            (vec_ints)((exponent - 1) << 23));
}

SIMD_INLINE void TIER(unpack_q2k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++)
        g->codes[i] = WORD(16 + n / 4 * 32 + 4 * i) >> n % 4 * 2 & BYTES(3);
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words both = WORD(n / 2 * 4) >> (n % 2 * 16 + half * 8);
        g->scales[half] = HALF(80) * FLOATS(both & 15);
        g->mins[half] = HALF(82) * FLOATS(-(both >> 4 & 15));
    }
}

SIMD_INLINE void TIER(unpack_q3k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(32 + n / 4 * 32 + 4 * i) >> n % 4 * 2;
        g->codes[i] = (low & BYTES(3)) | (TIER(move_bit)(WORD(4 * i), n, 2) & BYTES(4));
    }
    vec_words scales = vec_nibbles(WORD(96 + n / 2 % 2 * 4), n / 4) |
                       (TIER(move_bit)(WORD(104), n / 2 * 2, 4) & BYTES(48));
    unrolled_for (int half = 0; half < 2; half++)
        g->scales[half] = HALF(108) * FLOATS((scales >> (n % 2 * 16 + half * 8) & 63) - 32);
}

// A group of one of DIRECT_FORMATS.
SIMD_INLINE vec_group TIER(unpack)(format f, const uint8_t *fields, size_t row, int index) {
    vec_group g = {.scales = {HALF(0)}};
    switch (f.id) {
    case FORMAT_Q8_0:
        unrolled_for (int i = 0; i < 8; i++) g.codes[i] = WORD(2 + 4 * i) ^ BYTES(128);
        break;
    case FORMAT_Q4_0:
    case FORMAT_Q4_1:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1: TIER(unpack_q4_q5)(&g, f, fields, row); break;
    case FORMAT_Q2_K: TIER(unpack_q2k)(&g, fields, row, index); break;
    case FORMAT_Q3_K: TIER(unpack_q3k)(&g, fields, row, index); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: TIER(unpack_q4k_q5k)(&g, f, fields, row, index); break;
    case FORMAT_Q6_K: TIER(unpack_q6k)(&g, fields, row, index); break;
    case FORMAT_IQ4_NL: TIER(unpack_iq4)(&g, fields, row, 2); break;
    case FORMAT_IQ4_XS: TIER(unpack_iq4xs)(&g, fields, row, index); break;
    case FORMAT_MXFP4: TIER(unpack_mxfp4)(&g, fields, row); break;
    default: break;
    }
    return g;
}

// One column of a panel of floats.
SIMD_INLINE vec_floats TIER(unpack_floats)(format f, const uint8_t *fields, size_t row) {
    if (f.id == FORMAT_F16) return HALF(0);
    return (vec_floats)(f.id == FORMAT_F32 ? WORD(0) : vec_load_u16(HALF_AT(0)) << 16);
}


// ==== src/cpu/simd_codebook.inc
// simd_codebook.inc: format_decode for a whole block of a panel in one of CODEBOOK_FORMATS. Looking
// up entries is the dear part, and must run well ahead of their use, so the groups are left in
// memory for an inner product that these formats share. Included once for each tier; see simd.h,
// and format.c for the layouts.

// Each byte of `order` names a byte of the lane's own word.
SIMD_INLINE vec_words TIER(pick_bytes)(vec_words words, uint32_t order) {
    vec_words indices = {0};
    unrolled_for (uint32_t lane = 0; lane < LANES; lane++)
        indices[lane] = order + BYTES(lane % 4 * 4);
    return vec_shuffle(words, indices);
}

// Two 16-bit indices: bytes 2 `pair` and the next of `low`, each under `n_bits` of `high`, where
// the second's bits lie `stride` above the first's.
SIMD_INLINE vec_words TIER(index_pair)(vec_words low, int pair, vec_words high, int n_bits,
                                       int stride) {
    const uint32_t mask = (1U << n_bits) - 1;
    high >>= 2 * pair * stride;
    return (TIER(pick_bytes)(low, pair ? 0x03030202 : 0x01010000) & 0x00ff00ff) |
           (high << 8 & mask << 8) | (high << (24 - stride) & mask << 24);
}

// Gives each byte of 7 signs its eighth.
SIMD_INLINE vec_words TIER(complete_signs)(vec_words signs) {
    static const uint8_t parity[] = {0,   128, 128, 0,   128, 0,   0,   128,
                                     128, 0,   0,   128, 0,   128, 128, 0};
    return signs | vec_lookup(parity, vec_nibbles(signs ^ signs >> 4, 0));
}

SIMD_INLINE vec_words TIER(spread_signs)(vec_words w) {
    return TIER(complete_signs)((w & 0x7f) | (w << 1 & 0x7f00) | (w << 2 & 0x7f0000) |
                                (w << 3 & 0x7f000000));
}

SIMD_INLINE vec_floats TIER(iq1m_unit)(const uint8_t *fields, size_t row) {
    vec_words d = (WORD(48) >> 12 & 0xf) | (WORD(48) >> 24 & 0xf0) | (WORD(52) >> 4 & 0xf00) |
                  (WORD(52) >> 16 & 0xf000);
    typedef uint16_t narrowed __attribute__((vector_size(2 * LANES)));
    narrowed packed = __builtin_convertvector(d, narrowed);
    return vec_load_halves(&packed) / 8;
}

// Reads group `n`: its indices, two to a word, and its scales. Returns its signs, a byte for each 8
// weights, or for IQ1 what lowers them: a mask of the lane, or the top bit of a nibble.
SIMD_INLINE vec_words TIER(read_indices)(vec_words *indices, vec_floats scales[2], format f,
                                         vec_floats unit, const uint8_t *fields, size_t row,
                                         int n) {
    const vec_words none = {0};
    vec_words signs, multiples, high;
    switch (f.id) {
    case FORMAT_IQ1_S:
        high = WORD(34 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 3, 3);
        signs = (vec_words)((vec_ints)(high << 16) >> 31);
        multiples = high >> 12 & 7;
        break;
    case FORMAT_IQ1_M:
        signs = high = WORD(32 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(4 * n), i, high, 3, 4);
        multiples = WORD(48 + n / 4 * 4) >> (n / 2 % 2 * 16 + n % 2 * 6);
        multiples = (multiples & 7) | (multiples << 1 & 0x70);
        break;
    case FORMAT_IQ2_XXS:
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n), i, none, 0, 0);
        signs = TIER(spread_signs)(WORD(6 + 8 * n));
        multiples = WORD(6 + 8 * n) >> 28;
        break;
    case FORMAT_IQ2_XS:
        unrolled_for (int i = 0; i < 2; i++) indices[i] = WORD(2 + 8 * n + 4 * i) & 0x01ff01ff;
        signs = (TIER(pick_bytes)(WORD(2 + 8 * n), 0x03010301) >> 1 & 0x7f7f) |
                (TIER(pick_bytes)(WORD(6 + 8 * n), 0x03010301) >> 1 & 0x7f7f0000);
        signs = TIER(complete_signs)(signs);
        multiples = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ2_S:
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 2, 2);
        signs = WORD(34 + 4 * n);
        multiples = WORD(74 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ3_XXS:
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, none, 0, 0);
        signs = TIER(spread_signs)(WORD(66 + 4 * n));
        multiples = WORD(66 + 4 * n) >> 28;
        break;
    default: // IQ3_S
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] =
                TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, high >> i / 2 * 4, 1, 1);
        signs = WORD(74 + 4 * n);
        multiples = WORD(106) >> 4 * n;
        break;
    }
    unrolled_for (int half = 0; half < 1 + f.fine; half++)
        scales[half] = unit * FLOATS(2 * (multiples >> 4 * half & 15) + 1);
    return signs;
}

// Four weights' choices, one to a byte. Those of 8-wide entries stay in bits 0-1 or in bits 2-3.
SIMD_INLINE vec_words TIER(choices)(const vec_words *entries, int width, int i) {
    if (width == 8) {
        vec_words twice = TIER(pick_bytes)(entries[i / 4], i & 2 ? 0x03020302 : 0x01000100);
        return twice >> i % 2 * 4 & 0x0c0c0303;
    }
    vec_words pair = entries[i / 2];
    return (pair >> i % 2 * 16 & 0x0f0f) | ((i % 2 ? pair >> 4 : pair << 12) & 0x0f0f0000);
}

SIMD_INLINE void TIER(spell_codes)(vec_words codes[8], format f, const vec_words *entries,
                                   int width, const uint8_t levels[16], vec_words signs) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words plain = vec_lookup(levels, TIER(choices)(entries, width, i));
        if (f.id == FORMAT_IQ1_S)
            codes[i] = plain - (signs & BYTES(2));
        else if (f.id == FORMAT_IQ1_M)
            codes[i] =
                plain - TIER(pick_bytes)(signs >> (2 + i / 2 % 2 * 4) & BYTES(2), BYTES(i / 4));
        else
            codes[i] = vec_negate_codes(plain, TIER(pick_bytes)(signs, BYTES(i / 2)),
                                        0x08040201U << i % 2 * 4);
    }
}

// A turn is a vector of rows of one group. Entries are found some turns before they are used, so
// that scalar and vector work overlap, and no load waits for narrower stores.
SIMD_INLINE void TIER(unpack_block_of)(vec_group out[RUN_GROUPS][PANEL_ROWS / LANES], format f,
                                       const uint8_t *fields) {
    enum { N_VECTORS = PANEL_ROWS / LANES, N_TURNS = RUN_GROUPS * N_VECTORS, LEAD = 3 };
    const codebook book = *format_codebook(f.id);
    const int width = f.id == FORMAT_IQ3_XXS || f.id == FORMAT_IQ3_S ? 4 : 8;
    const size_t n_pairs = GROUP / 2 / (size_t)width;
    vec_words entries[N_TURNS][4], signs[N_TURNS];
    vec_floats units[N_VECTORS];
    for (size_t v = 0, row = 0; v < N_VECTORS; v++, row += LANES)
        units[v] = f.id == FORMAT_IQ1_M ? TIER(iq1m_unit)(fields, row)
                                        : HALF(0) * (width == 8               ? 0.125F
                                                     : f.id == FORMAT_IQ3_XXS ? 0.25F
                                                                              : 1);
    for (int n = 0, turn = 0; n < RUN_GROUPS; n++)
        for (size_t v = 0; v < N_VECTORS; v++, turn++)
            signs[turn] = TIER(read_indices)(entries[turn], out[n][v].scales, f, units[v], fields,
                                             v * LANES, n);
    for (unsigned turn = 0; turn < N_TURNS + LEAD; turn++) {
        if (turn < N_TURNS) vec_find_entries(entries[turn], n_pairs, book);
        if (turn < LEAD) continue;
        unsigned ready = turn - LEAD;
        simd_prefetch(fields, f.block_bytes * PANEL_ROWS, (int)ready, N_TURNS);
        TIER(spell_codes)
        (out[ready / N_VECTORS][ready % N_VECTORS].codes, f, entries[ready], width, book.levels,
         signs[ready]);
    }
}

#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        TIER(unpack_block_of)(out, FORMAT_CONSTANTS(name, __VA_ARGS__), fields);                   \
        break;

// Sets the codes and the scales; `scales[1]` only for a fine format.
SIMD_APART void TIER(unpack_block)(vec_group out[restrict RUN_GROUPS][PANEL_ROWS / LANES],
                                   format_id id, const uint8_t *fields) {
    switch (id) {
        CODEBOOK_FORMATS(FORMAT_CASE)
    default: __builtin_unreachable();
    }
}

#undef FORMAT_CASE
#undef WORD
#undef HALF_AT
#undef HALF
#undef FLOATS
#undef BYTES

// ==== src/cpu/simd_floats.inc
// simd_floats.inc: a panel of floats times any number of tokens. Included once for each tier; see
// simd.h.

// Float weights need no unpacking, so the sums stay in registers.
SIMD_INLINE void TIER(multiply_tokens)(product p, format f, int first, int n_tokens) {
    const int n_vectors = n_tokens <= 2 ? PANEL_ROWS / LANES : 2;
    const size_t size = (size_t)f.block_bytes * PANEL_ROWS;
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_floats sums[FLOAT_TOKENS][PANEL_ROWS / LANES], w[PANEL_ROWS / LANES];
        const float *x[FLOAT_TOKENS];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            x[t] = p.floats[first + t];
            unrolled_for (int v = 0; v < n_vectors; v++)
                sums[t][v] = p.bias ? vec_load(p.bias + row + (size_t)v * LANES) : vec_splat(0);
        }
        const uint8_t *column = p.panel;
        for (size_t i = 0; i < (size_t)p.n_in; i++, column += size) {
            unrolled_for (size_t line = 0; line < size; line += CACHE_LINE)
                __builtin_prefetch(column + PREFETCH_BYTES + line, 0, 2);
            unrolled_for (int v = 0; v < n_vectors; v++)
                w[v] = TIER(unpack_floats)(f, column, row + (size_t)v * LANES);
            unrolled_for (int t = 0; t < n_tokens; t++) {
                unrolled_for (int v = 0; v < n_vectors; v++)
                    sums[t][v] = vec_fma(w[v], vec_splat(x[t][i]), sums[t][v]);
            }
        }
        unrolled_for (int t = 0; t < n_tokens; t++) {
            float *out = p.out + (size_t)(first + t) * p.out_stride + row;
            unrolled_for (int v = 0; v < n_vectors; v++)
                vec_store(out + (size_t)v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE void TIER(multiply_floats)(product p, format f) {
    for (int first = 0; first < p.n_tokens; first += FLOAT_TOKENS) {
        int left = min_int(p.n_tokens - first, FLOAT_TOKENS);
        unrolled_for (int n = 1; n <= FLOAT_TOKENS; n++)
            if (n == left) TIER(multiply_tokens)(p, f, first, n);
    }
}

#define FLOAT_KERNEL(name, ...)                                                                    \
    SIMD_APART void TIER(multiply_##name)(const product *p) {                                      \
        TIER(multiply_floats)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__));                            \
    }
FLOAT_FORMATS(FLOAT_KERNEL)
#undef FLOAT_KERNEL

// ==== src/cpu/simd_multiply.inc
// simd_multiply.inc: a quantized panel times any number of tokens, on x86. Included once for each
// tier; see simd.h.
//
// Quantized weights stay in registers: a group is unpacked once, then every token passes over it
// and adds to its sum in memory. So one token and a full tile run the same arithmetic, and nothing
// is unpacked twice or stored. `dot` says that the CPU has a byte dot-product instruction.

// Asks for the weights of a later group, a part for each of the 8 steps of this one. In a burst,
// Zen drops most prefetches, so the empty asm keeps the compiler from bunching them.
SIMD_INLINE void TIER(prefetch)(const uint8_t *ahead, format f, int turn) {
    const int n_lines = (f.block_bytes * PANEL_ROWS * GROUP / f.block_weights - 1) / CACHE_LINE + 1;
    const int first = n_lines * turn / 8, end = n_lines * (turn + 1) / 8;
    unrolled_for (int line = first; line < end; line++)
        __builtin_prefetch(ahead + (size_t)line * CACHE_LINE, 0, 2);
    __asm__ volatile("" ::: "memory");
}

// The integer products of codes [first, end) of `n_vectors` groups with `n_tokens` tokens.
//
// Without a dot instruction, products are summed in 16 bits first. A pair of them is at most
// 2 * 127 * (2^bits - 1), so 8 pairs of 4-bit codes fit, 4 of 5-bit and 2 of 6-bit. Not even one
// pair of 8-bit codes does, so their two nibbles are multiplied apart.
SIMD_INLINE void TIER(add_products)(vec_ints sums[4][2], format f, bool dot, const vec_group *w,
                                    int n_vectors, const activation_group *x, int n_tokens,
                                    int first, int end, const uint8_t *ahead) {
    const bool split = f.code_bits == 8;
    const int n_planes = dot ? 0 : 1 + split;
    const int run = f.code_bits <= 4 || split ? end - first : 8 >> (f.code_bits - 4);
    vec_words pairs[4][2][2] = {{{{0}}}};
    unrolled_for (int i = first; i < end; i++) {
        if (ahead) TIER(prefetch)(ahead, f, i);
        unrolled_for (int t = 0; t < n_tokens; t++) {
            vec_words values = vec_splat_word(x[t].values + (size_t)4 * i);
            unrolled_for (int v = 0; v < n_vectors; v++) {
#if TIER_DOT
                if (dot) sums[t][v] = vec_dot(sums[t][v], w[v].codes[i], values);
#endif
                unrolled_for (int nibble = 0; nibble < n_planes; nibble++) {
                    vec_words codes =
                        split ? w[v].codes[i] >> 4 * nibble & 0x0f0f0f0f : w[v].codes[i];
                    vec_words *sum = &pairs[t][v][nibble],
                              added = vec_multiply_pairs(codes, values);
                    *sum = i % run == 0 ? added : vec_add_pairs(*sum, added);
                    if (i % run == run - 1) sums[t][v] += vec_widen_pairs(*sum, nibble ? 16 : 1);
                }
            }
        }
    }
}

SIMD_INLINE void TIER(add_group)(float *out, size_t out_stride, format f, bool dot,
                                 const vec_group *w, int n_vectors, const activation_group *x,
                                 int n_tokens, const uint8_t *ahead) {
    const int n_parts = f.fine ? 2 : 1, steps = GROUP / 4 / n_parts;
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints sums[4][2];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            // sum((code - zero) value) = sum(code value) - zero sum(value)
            vec_ints offset = (vec_ints)vec_splat_word(&x[t].offsets[f.fine]);
            if (part == 1) offset = (vec_ints)vec_splat_word(&x[t].offsets[0]) - offset;
            offset = f.zero ? offset >> (7 - __builtin_ctz((unsigned)f.zero)) : (vec_ints){0};
            unrolled_for (int v = 0; v < n_vectors; v++) sums[t][v] = offset;
        }
        const int first = part * steps;
        TIER(add_products)(sums, f, dot, w, n_vectors, x, n_tokens, first, first + steps, ahead);
        unrolled_for (int t = 0; t < n_tokens; t++) {
            vec_floats scale = vec_splat(x[t].scale), x_sum = vec_splat(x[t].sum);
            if (f.fine && f.has_min) { // kernel_part_sum
                vec_ints first_half = (vec_ints)vec_splat_word(&x[t].offsets[1]);
                vec_ints all = part ? (vec_ints)vec_splat_word(&x[t].offsets[0]) : (vec_ints){0};
                x_sum = scale * __builtin_convertvector(
                                    (part ? first_half - all : -first_half) >> 7, vec_floats);
            }
            unrolled_for (int v = 0; v < n_vectors; v++) {
                float *at = out + (size_t)t * out_stride + (size_t)v * LANES;
                vec_floats sum = vec_fma(__builtin_convertvector(sums[t][v], vec_floats),
                                         w[v].scales[part] * scale, vec_load(at));
                vec_store(at, f.has_min ? vec_fma(w[v].mins[part], x_sum, sum) : sum);
            }
        }
    }
}

// Passes the tokens over the unpacked rows from `row` on. The first pass prefetches from `ahead`.
SIMD_INLINE void TIER(add_tokens)(product p, format f, bool dot, const vec_group *w, size_t row,
                                  int n_tokens, const uint8_t *ahead) {
    const int n_vectors = dot ? 2 : 1, abreast = dot ? 4 : 2;
    const activation_group *x = p.groups, *end = x + n_tokens;
    float *out = p.out + row;
    for (; end - x >= abreast; x += abreast, out += (size_t)abreast * p.out_stride, ahead = NULL)
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, abreast, ahead);
    for (; x < end; x++, out += p.out_stride, ahead = NULL)
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, 1, ahead);
}

// One group of the panel's columns. `single` says that there is one token.
SIMD_INLINE void TIER(multiply_group)(product p, format f, bool dot, bool single, int index) {
    const int n_vectors = dot ? 2 : 1;
    // A group's fields lie all over its block, so the distance counts from the block's end.
    const int n_lines = f.block_bytes * PANEL_ROWS / CACHE_LINE, n_groups = f.block_weights / GROUP;
    const uint8_t *ahead =
        p.panel + PREFETCH_BYTES + (size_t)(n_lines + n_lines * index / n_groups) * CACHE_LINE;
    if (!ahead) __builtin_unreachable(); // so that the tests of it below cost nothing
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_group w[2];
        unrolled_for (int v = 0; v < n_vectors; v++)
            w[v] = TIER(unpack)(f, p.panel, row + (size_t)v * LANES, index);
        TIER(add_tokens)(p, f, dot, w, row, single ? 1 : p.n_tokens, row == 0 ? ahead : NULL);
    }
}

SIMD_INLINE void TIER(multiply_quantized)(product p, format f, bool dot) {
    const int n_groups = f.block_weights / GROUP;
    TIER(start_sums)(p);
    for (int at = 0; at < p.n_in; at += f.block_weights) {
        // With one token, unpacking is most of the work. A CPU with no dot instruction needs its
        // shifts to be constants, and one that has it streams faster from the shorter loop.
        if (!dot && p.n_tokens == 1) {
            unrolled_for (int i = 0; i < n_groups; i++, p.groups++)
                TIER(multiply_group)(p, f, dot, true, i);
        } else {
            for (int i = 0; i < n_groups; i++, p.groups += p.n_tokens)
                TIER(multiply_group)(p, f, dot, false, i);
        }
        p.panel += (size_t)f.block_bytes * PANEL_ROWS;
    }
}

// Once unpacked, the codebook formats differ only in whether they are fine.
SIMD_INLINE void TIER(multiply_unpacked)(product p, bool fine, bool dot) {
    const format f = {.code_bits = 7, .zero = 64, .fine = fine};
    const int n_vectors = dot ? 2 : 1;
    vec_group block[RUN_GROUPS][PANEL_ROWS / LANES];
    TIER(start_sums)(p);
    for (int at = 0; at < p.n_in; at += RUN_GROUPS * GROUP) {
        TIER(unpack_block)(block, p.format->id, p.panel);
        for (int i = 0; i < RUN_GROUPS; i++, p.groups += p.n_tokens)
            if (p.n_tokens == 1) {
                unrolled_for (int v = 0; v < PANEL_ROWS / LANES; v += n_vectors)
                    TIER(add_tokens)(p, f, dot, &block[i][v], (size_t)v * LANES, 1, NULL);
            } else {
                for (int v = 0; v < PANEL_ROWS / LANES; v += n_vectors)
                    TIER(add_tokens)(p, f, dot, &block[i][v], (size_t)v * LANES, p.n_tokens, NULL);
            }
        p.panel += (size_t)p.format->block_bytes * PANEL_ROWS;
    }
}

SIMD_APART void TIER(multiply_codebook)(const product *p, bool dot) {
    unrolled_for (int fine = 0; fine < 2; fine++) {
        if (fine != p->format->fine) continue;
        if (TIER_DOT && dot)
            TIER(multiply_unpacked)(*p, fine, true);
        else
            TIER(multiply_unpacked)(*p, fine, false);
    }
}

// A function for each other format, in which its fields are constants.
#define DIRECT_KERNEL(name, ...)                                                                   \
    SIMD_APART void TIER(multiply_##name)(const product *p, bool dot) {                            \
        if (TIER_DOT && dot)                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), true);               \
        else                                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), false);              \
    }
#define FLOAT_CASE(name, ...)                                                                      \
    case FORMAT_##name:                                                                            \
        TIER(multiply_##name)(p);                                                                  \
        break;
#define DIRECT_CASE(name, ...)                                                                     \
    case FORMAT_##name: TIER(multiply_##name)(p, dot); break;

DIRECT_FORMATS(DIRECT_KERNEL)

SIMD_INLINE void TIER(multiply_any)(const product *p, bool dot) {
    switch (p->format->id) {
        FLOAT_FORMATS(FLOAT_CASE)
        DIRECT_FORMATS(DIRECT_CASE)
    default: TIER(multiply_codebook)(p, dot);
    }
}

#undef DIRECT_KERNEL
#undef FLOAT_CASE
#undef DIRECT_CASE

SIMD void avx2_multiply(const product *p) { avx2_multiply_any(p, false); }

const kernels *avx2_kernels(void) {
    static const kernels table = SIMD_KERNELS("avx2", avx2_multiply);
    return &table;
}

#undef TIER
#undef TIER_TARGET
#undef TIER_DOT
#undef LANES
#undef FLOAT_TOKENS
#endif

// ==== src/cpu/avx512.c
// avx512.c: the AVX-512 tier, with VNNI (Cascade Lake, Zen 4 and later) and without (Skylake).

#ifdef __x86_64__
#include <immintrin.h>

#define TIER(name) avx512_##name
#define TIER_TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#define TIER_DOT 1
#define LANES 16
#define FLOAT_TOKENS 8

typedef float avx512_floats __attribute__((vector_size(64)));
typedef uint32_t avx512_words __attribute__((vector_size(64)));
typedef int32_t avx512_ints __attribute__((vector_size(64)));

SIMD_INLINE vec_floats avx512_splat(float x) { return _mm512_set1_ps(x); }
SIMD_INLINE vec_floats avx512_max(vec_floats a, vec_floats b) { return _mm512_max_ps(a, b); }
SIMD_INLINE vec_floats avx512_min(vec_floats a, vec_floats b) { return _mm512_min_ps(a, b); }

SIMD_INLINE vec_floats avx512_fma(vec_floats a, vec_floats b, vec_floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

SIMD_INLINE vec_words avx512_splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return (vec_words)_mm512_set1_epi32(word);
}

SIMD_INLINE vec_ints avx512_max_ints(vec_ints a, vec_ints b) {
    return (vec_ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

SIMD_INLINE int avx512_largest_int(vec_ints v) { return _mm512_reduce_max_epi32((__m512i)v); }

SIMD_INLINE vec_floats avx512_load_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

SIMD_INLINE vec_words avx512_load_u16(const void *from) {
    return (vec_words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

SIMD_INLINE vec_words avx512_load_u8(const void *from) {
    return (vec_words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

SIMD_INLINE void avx512_store_bytes(void *to, const vec_words v[2]) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v[0]));
    _mm_storeu_si128((__m128i *)to + 1, _mm512_cvtepi32_epi8((__m512i)v[1]));
}

SIMD_INLINE int avx512_sum_bytes(const void *from) {
    __m128i raised = _mm_xor_si128(_mm_loadu_si128(from), _mm_set1_epi8(-128));
    __m128i sums = _mm_sad_epu8(raised, _mm_setzero_si128());
    return (int)(sums[0] + sums[1]) - 16 * 128;
}

SIMD_INLINE vec_words avx512_lookup(const void *table, vec_words indices) {
    __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128(table));
    return (vec_words)_mm512_shuffle_epi8(all, (__m512i)indices);
}

SIMD_INLINE vec_words avx512_shuffle(vec_words bytes, vec_words indices) {
    return (vec_words)_mm512_shuffle_epi8((__m512i)bytes, (__m512i)indices);
}

SIMD_INLINE vec_words avx512_nibbles(vec_words bytes, int high) {
    return bytes >> 4 * high & 0x0f0f0f0f;
}

SIMD_INLINE vec_words avx512_negate_codes(vec_words codes, vec_words flags, uint32_t bits) {
    __mmask64 set = _mm512_test_epi8_mask((__m512i)flags, _mm512_set1_epi32((int)bits));
    return (vec_words)_mm512_mask_sub_epi8((__m512i)codes, set, _mm512_set1_epi8(-128),
                                           (__m512i)codes);
}

// The low bytes of 32 indices choose from 256 entries: a permute reaches 64, and two bits the rest.
SIMD_INLINE __m512i avx512_find_in_page(const __m512i *page, __m512i indices) {
    __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
    __mmask32 upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
    __m512i found[4];
    unrolled_for (size_t i = 0; i < 4; i++)
        found[i] = _mm512_permutex2var_epi16(page[2 * i], indices, page[2 * i + 1]);
    return _mm512_mask_blend_epi16(upper, _mm512_mask_blend_epi16(odd, found[0], found[1]),
                                   _mm512_mask_blend_epi16(odd, found[2], found[3]));
}

// Permuting all of a small codebook is faster than loading from it, and loads are than gathers.
SIMD_INLINE void avx512_find_entries(vec_words *indices, size_t n, codebook book) {
    if (book.n_entries > 1024) {
        simd_find_entries(indices, n * LANES, book.entries);
        return;
    }
    const __m512i *pages = (const __m512i *)book.entries;
    __m512i found[4];
    unrolled_for (size_t v = 0; v < n; v++)
        found[v] = avx512_find_in_page(pages, (__m512i)indices[v]);
    for (int first = 256; first < book.n_entries; first += 256) {
        unrolled_for (size_t v = 0; v < n; v++) {
            __mmask32 reached =
                _mm512_cmpge_epu16_mask((__m512i)indices[v], _mm512_set1_epi16((short)first));
            found[v] = _mm512_mask_blend_epi16(
                reached, found[v], avx512_find_in_page(pages + first / 32, (__m512i)indices[v]));
        }
    }
    unrolled_for (size_t v = 0; v < n; v++) indices[v] = (vec_words)found[v];
}

SIMD_INLINE vec_words avx512_multiply_pairs(vec_words codes, vec_words values) {
    return (vec_words)_mm512_maddubs_epi16((__m512i)codes, (__m512i)values);
}

// The empty asm keeps a chain of these in order. Reassociated, its terms would spill.
SIMD_INLINE vec_words avx512_add_pairs(vec_words a, vec_words b) {
    __m512i sum = _mm512_add_epi16((__m512i)a, (__m512i)b);
    __asm__("" : "+v"(sum));
    return (vec_words)sum;
}

SIMD_INLINE vec_ints avx512_widen_pairs(vec_words pairs, short factor) {
    return (vec_ints)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(factor));
}

// Assembly keeps VNNI out of TIER_TARGET, so that both kinds of CPU share all other code.
SIMD_INLINE vec_ints avx512_dot(vec_ints sum, vec_words codes, vec_words values) {
    __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(codes), "v"(values));
    return sum;
}


// ==== src/cpu/simd_rows.inc
// simd_rows.inc: the kernels that work along a row. Included once for each tier; see simd.h.

SIMD_INLINE vec_floats TIER(load)(const void *from) {
    vec_floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

SIMD_INLINE vec_words TIER(load_words)(const void *from) { return (vec_words)vec_load(from); }
SIMD_INLINE void TIER(store)(float *to, vec_floats v) { memcpy(to, &v, sizeof v); }

// Sums of quantized products are kept in `out` between groups.
SIMD_INLINE void TIER(start_sums)(product p) {
    for (int t = 0; t < p.n_tokens; t++) {
        unrolled_for (size_t row = 0; row < PANEL_ROWS; row += LANES)
            vec_store(p.out + (size_t)t * p.out_stride + row,
                      p.bias ? vec_load(p.bias + row) : vec_splat(0));
    }
}

SIMD_INLINE vec_floats TIER(exponential)(vec_floats x) {
    static const float series[] = {EXP_SERIES};
    x = vec_min(vec_splat(EXP_MAX), vec_max(vec_splat(EXP_MIN), x));
    vec_floats rounded = vec_fma(x, vec_splat(EXP_LOG2_E), vec_splat(ROUNDER));
    vec_floats n = rounded - ROUNDER, sum = vec_splat(series[0]);
    vec_floats r = vec_fma(n, vec_splat(-EXP_LN2_LOW), vec_fma(n, vec_splat(-EXP_LN2_HIGH), x));
    unrolled_for (int i = 1; i < COUNT_OF(series); i++) sum = vec_fma(sum, r, vec_splat(series[i]));
    return sum * (vec_floats)(((vec_words)rounded + 127) << 23);
}

SIMD_INLINE vec_floats TIER(times_sigmoid)(vec_floats x, vec_floats gate) {
    return x / (1 + TIER(exponential)(-gate));
}

SIMD void TIER(quantize)(activation_group *out, const float *x, int n_groups) {
    for (activation_group *g = out; g < out + n_groups; g++, x += GROUP) {
        vec_ints largest = {0};
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            largest = vec_max_ints(largest, (vec_ints)vec_load(x + i) & INT32_MAX);
        float factor = kernel_set_scale(g, float_from_bits((uint32_t)vec_largest_int(largest)));
        vec_words rounded[GROUP / LANES];
        unrolled_for (size_t i = 0; i < GROUP; i += LANES)
            rounded[i / LANES] =
                (vec_words)vec_fma(vec_load(x + i), vec_splat(factor), vec_splat(ROUNDER));
        vec_store_bytes(g->values, rounded);
        kernel_set_sums(g, vec_sum_bytes(g->values), vec_sum_bytes(g->values + 16));
    }
}

SIMD float TIER(sum_squares)(const float *x, int n) {
    vec_floats sums[SUM_LANES / LANES] = {{0}};
    int i = 0;
    for (; i + SUM_LANES <= n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part);
            sums[part / LANES] = vec_fma(v, v, sums[part / LANES]);
        }
    }
    float lanes[SUM_LANES];
    memcpy(lanes, sums, sizeof lanes);
    for (; i < n; i++) lanes[i % SUM_LANES] = fused(x[i], x[i], lanes[i % SUM_LANES]);
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(scale)(float *out, const float *x, float factor, const float *weights, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i) * factor;
        vec_store(out + i, weights ? v * vec_load(weights + i) : v);
    }
}

SIMD void TIER(blend)(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i += LANES)
        vec_store(y + i, vec_fma(vec_splat(b), vec_load(x + i), a * vec_load(y + i)));
}

SIMD void TIER(gate)(float *out, const float *x, const float *gates, bool silu, int n) {
    for (int i = 0; i < n; i += LANES) {
        vec_floats v = vec_load(x + i), gate = vec_load(gates + i);
        vec_store(out + i, TIER(times_sigmoid)(silu ? v * gate : v, gate));
    }
}

SIMD float TIER(softmax)(float *x, int n, float *max) {
    float lanes[SUM_LANES], top = -INFINITY;
    vec_floats tops = vec_splat(top), sums[SUM_LANES / LANES] = {{0}};
    for (int i = 0; i < n; i += LANES) tops = vec_max(vec_load(x + i), tops);
    vec_store(lanes, tops);
    for (int i = 0; i < LANES; i++) top = lanes[i] > top ? lanes[i] : top;
    for (int i = 0; i < n; i += SUM_LANES) {
        unrolled_for (int part = 0; part < SUM_LANES; part += LANES) {
            vec_floats v = vec_load(x + i + part) - top;
            v = (vec_floats)((vec_ints)TIER(exponential)(v) & ~(v < EXP_MIN));
            vec_store(x + i + part, v);
            sums[part / LANES] += v;
        }
    }
    memcpy(lanes, sums, sizeof lanes);
    *max = top;
    return kernel_sum_lanes(lanes);
}

SIMD void TIER(convolve)(float *x, float *history, const float *const taps[CONV_TAPS], int n) {
    for (int i = 0; i < n; i += LANES) {
        float *older = history + i;
        vec_floats sum = vec_load(taps[0] + i) * vec_load(older);
        unrolled_for (int tap = 1; tap < CONV_TAPS; tap++) {
            vec_floats input = vec_load(tap < CONV_TAPS - 1 ? older + n : x + i);
            sum = vec_fma(vec_load(taps[tap] + i), input, sum);
            vec_store(older, input);
            older += n;
        }
        vec_store(x + i, TIER(times_sigmoid)(sum, sum));
    }
}

// Two vectors of the slice at a time, with four partial sums each, keep eight FMAs in flight.
SIMD void TIER(recur)(const delta_rule *d) {
    const float *q = d->q, *k = d->k;
    const size_t size = (size_t)d->size;
    const vec_floats decay = vec_splat(d->decay);
    for (size_t j = 0; j < STATE_SLICE; j += (size_t)2 * LANES) {
        float *state = d->state + j;
        vec_floats seen[2][STATE_PARTS] = {{{0}}}, out[2][STATE_PARTS] = {{{0}}}, delta[2];
        for (size_t first = 0; first < size; first += STATE_PARTS) {
            unrolled_for (size_t n = 0; n < (size_t)2 * STATE_PARTS; n++) {
                size_t part = n / 2, v = n % 2, i = first + part;
                vec_floats s = vec_load(state + i * STATE_SLICE + v * LANES);
                seen[v][part] = vec_fma(s, vec_splat(k[i]), seen[v][part]);
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++) {
            vec_floats total = (seen[v][0] + seen[v][1]) + (seen[v][2] + seen[v][3]);
            delta[v] = d->beta * vec_fma(-decay, total, vec_load(d->v + j + v * LANES));
        }
        for (size_t first = 0; first < size; first += STATE_PARTS) {
            unrolled_for (size_t part = 0; part < STATE_PARTS; part++) {
                vec_floats key = vec_splat(k[first + part]), query = vec_splat(q[first + part]);
                unrolled_for (size_t v = 0; v < 2; v++) {
                    float *at = state + (first + part) * STATE_SLICE + v * LANES;
                    vec_floats s = vec_fma(key, delta[v], decay * vec_load(at));
                    vec_store(at, s);
                    out[v][part] = vec_fma(s, query, out[v][part]);
                }
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++)
            vec_store(d->out + j + v * LANES, (out[v][0] + out[v][1]) + (out[v][2] + out[v][3]));
    }
}

SIMD void TIER(widen)(float *out, const format *f, const uint8_t *const *rows, size_t offset,
                      int n) {
    const format_id id = f->id;
    for (int row = 0; row < n; row++, out += GROUP) {
        const uint8_t *block = rows[row] + offset;
        __builtin_prefetch(block + PREFETCH_BYTES, 0, 2);
        if (id == FORMAT_F16) {
            unrolled_for (size_t i = 0; i < GROUP; i += LANES)
                vec_store(out + i, vec_load_halves(block + 2 * i));
            continue;
        }
        // A vector of halves would run past a Q4_0 block.
        uint32_t halves[LANES / 2];
        unrolled_for (size_t i = 0; i < LANES / 2; i++)
            halves[i] = (uint32_t)(block[0] | block[1] << 8) * 0x10001;
        vec_floats scale = vec_load_halves(halves);
        unrolled_for (size_t i = 0; i < GROUP; i += LANES) {
            vec_words codes = id == FORMAT_Q8_0
                                  ? (vec_load_u8(block + 2 + i) ^ 128) - 128
                                  : (vec_load_u8(block + 2 + i % 16) >> i / 16 * 4 & 15) - 8;
            vec_store(out + i, vec_fma(scale, __builtin_convertvector((vec_ints)codes, vec_floats),
                                       vec_splat(0)));
        }
    }
}

// ==== src/cpu/simd_unpack.inc
// simd_unpack.inc: format_decode for a vector of a panel's rows. A lane holds a 32-bit word of its
// row's block, so each step here is the scalar step on four codes at once. Included once for each
// tier; see simd.h, and format.c for the layouts.

typedef struct {
    vec_words codes[GROUP / 4];
    vec_floats scales[2], mins[2];
} vec_group;

// `fields` is the start of a block in the panel, and `row` the first row of this vector.
// simd_codebook.inc uses these too, and ends them.
#define WORD(offset) vec_load_words(fields + (size_t)(offset)*PANEL_ROWS + row * 4)
#define HALF_AT(offset) (fields + (size_t)(offset)*PANEL_ROWS + row * 2)
#define HALF(offset) vec_load_halves(HALF_AT(offset))
#define FLOATS(words) __builtin_convertvector((vec_ints)(words), vec_floats)
#define BYTES(byte) ((byte)*0x01010101U)

// Moves bit `from` of each word to bit `to`.
SIMD_INLINE vec_words TIER(move_bit)(vec_words words, int from, int to) {
    return from > to ? words >> (from - to) : words << (to - from);
}

SIMD_INLINE void TIER(unpack_nibbles)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    unrolled_for (int i = 0; i < 4; i++) {
        g->codes[i] = vec_nibbles(WORD(at + 4 * i), 0);
        g->codes[i + 4] = vec_nibbles(WORD(at + 4 * i), 1);
    }
}

SIMD_INLINE void TIER(unpack_iq4)(vec_group *g, const uint8_t *fields, size_t row, int at) {
    static const uint8_t levels[] = {IQ4_LEVELS};
    TIER(unpack_nibbles)(g, fields, row, at);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
}

SIMD_INLINE void TIER(unpack_q4_q5)(vec_group *g, format f, const uint8_t *fields, size_t row) {
    TIER(unpack_nibbles)(g, fields, row, f.block_bytes - 16);
    // The product puts a copy of four bits every seven, which leaves one at bit 4 of each byte.
    unrolled_for (int i = 0; i < 8; i++)
        if (f.code_bits == 5)
            g->codes[i] |= (WORD(f.head_bytes) >> 4 * i & 15) * 0x02040810 & BYTES(16);
    if (f.has_min) g->mins[0] = HALF(2);
}

SIMD_INLINE void TIER(unpack_q4k_q5k)(vec_group *g, format f, const uint8_t *fields, size_t row,
                                      int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        g->codes[i] = vec_nibbles(WORD(f.block_bytes - 128 + n / 2 * 32 + 4 * i), n % 2);
        if (f.code_bits == 5) g->codes[i] |= TIER(move_bit)(WORD(16 + 4 * i), n, 4) & BYTES(16);
    }
    int shift = n % 4 * 8;
    vec_words scale = WORD(4) >> shift, min = WORD(8) >> shift, low = WORD(12) >> shift;
    scale = n < 4 ? scale & 63 : (low & 15) | (scale >> 2 & 48);
    min = n < 4 ? min & 63 : (low >> 4 & 15) | (min >> 2 & 48);
    g->scales[0] *= FLOATS(scale);
    g->mins[0] = HALF(2) * FLOATS(-min);
}

SIMD_INLINE void TIER(unpack_q6k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(n / 4 * 64 + n % 2 * 32 + 4 * i) >> (n & 2) * 2;
        vec_words high = TIER(move_bit)(WORD(128 + n / 4 * 32 + 4 * i), n % 4 * 2, 4);
        g->codes[i] = (low & BYTES(15)) | (high & BYTES(48));
    }
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words on_top = WORD(192 + n / 2 * 4) << (24 - n % 2 * 16 - half * 8);
        g->scales[half] = HALF(208) * FLOATS((vec_ints)on_top >> 24);
    }
}

SIMD_INLINE void TIER(unpack_iq4xs)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    vec_words low = WORD(4) >> 4 * n & 15, high = vec_load_u16(HALF_AT(2)) >> 2 * n & 3;
    TIER(unpack_iq4)(g, fields, row, 8 + n * 16);
    g->scales[0] *= FLOATS((low | high << 4) - 32);
}

SIMD_INLINE void TIER(unpack_mxfp4)(vec_group *g, const uint8_t *fields, size_t row) {
    static const uint8_t levels[] = {MXFP4_LEVELS};
    vec_words exponent = vec_load_u8(fields + row);
    TIER(unpack_nibbles)(g, fields, row, 1);
    unrolled_for (int i = 0; i < 8; i++) g->codes[i] = vec_lookup(levels, g->codes[i]);
    g->scales[0] = (vec_floats)vec_max_ints((vec_ints)((exponent + 1) << 21),
                                            (vec_ints)((exponent - 1) << 23));
}

SIMD_INLINE void TIER(unpack_q2k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++)
        g->codes[i] = WORD(16 + n / 4 * 32 + 4 * i) >> n % 4 * 2 & BYTES(3);
    unrolled_for (int half = 0; half < 2; half++) {
        vec_words both = WORD(n / 2 * 4) >> (n % 2 * 16 + half * 8);
        g->scales[half] = HALF(80) * FLOATS(both & 15);
        g->mins[half] = HALF(82) * FLOATS(-(both >> 4 & 15));
    }
}

SIMD_INLINE void TIER(unpack_q3k)(vec_group *g, const uint8_t *fields, size_t row, int n) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words low = WORD(32 + n / 4 * 32 + 4 * i) >> n % 4 * 2;
        g->codes[i] = (low & BYTES(3)) | (TIER(move_bit)(WORD(4 * i), n, 2) & BYTES(4));
    }
    vec_words scales = vec_nibbles(WORD(96 + n / 2 % 2 * 4), n / 4) |
                       (TIER(move_bit)(WORD(104), n / 2 * 2, 4) & BYTES(48));
    unrolled_for (int half = 0; half < 2; half++)
        g->scales[half] = HALF(108) * FLOATS((scales >> (n % 2 * 16 + half * 8) & 63) - 32);
}

// A group of one of DIRECT_FORMATS.
SIMD_INLINE vec_group TIER(unpack)(format f, const uint8_t *fields, size_t row, int index) {
    vec_group g = {.scales = {HALF(0)}};
    switch (f.id) {
    case FORMAT_Q8_0:
        unrolled_for (int i = 0; i < 8; i++) g.codes[i] = WORD(2 + 4 * i) ^ BYTES(128);
        break;
    case FORMAT_Q4_0:
    case FORMAT_Q4_1:
    case FORMAT_Q5_0:
    case FORMAT_Q5_1: TIER(unpack_q4_q5)(&g, f, fields, row); break;
    case FORMAT_Q2_K: TIER(unpack_q2k)(&g, fields, row, index); break;
    case FORMAT_Q3_K: TIER(unpack_q3k)(&g, fields, row, index); break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K: TIER(unpack_q4k_q5k)(&g, f, fields, row, index); break;
    case FORMAT_Q6_K: TIER(unpack_q6k)(&g, fields, row, index); break;
    case FORMAT_IQ4_NL: TIER(unpack_iq4)(&g, fields, row, 2); break;
    case FORMAT_IQ4_XS: TIER(unpack_iq4xs)(&g, fields, row, index); break;
    case FORMAT_MXFP4: TIER(unpack_mxfp4)(&g, fields, row); break;
    default: break;
    }
    return g;
}

// One column of a panel of floats.
SIMD_INLINE vec_floats TIER(unpack_floats)(format f, const uint8_t *fields, size_t row) {
    if (f.id == FORMAT_F16) return HALF(0);
    return (vec_floats)(f.id == FORMAT_F32 ? WORD(0) : vec_load_u16(HALF_AT(0)) << 16);
}


// ==== src/cpu/simd_codebook.inc
// simd_codebook.inc: format_decode for a whole block of a panel in one of CODEBOOK_FORMATS. Looking
// up entries is the dear part, and must run well ahead of their use, so the groups are left in
// memory for an inner product that these formats share. Included once for each tier; see simd.h,
// and format.c for the layouts.

// Each byte of `order` names a byte of the lane's own word.
SIMD_INLINE vec_words TIER(pick_bytes)(vec_words words, uint32_t order) {
    vec_words indices = {0};
    unrolled_for (uint32_t lane = 0; lane < LANES; lane++)
        indices[lane] = order + BYTES(lane % 4 * 4);
    return vec_shuffle(words, indices);
}

// Two 16-bit indices: bytes 2 `pair` and the next of `low`, each under `n_bits` of `high`, where
// the second's bits lie `stride` above the first's.
SIMD_INLINE vec_words TIER(index_pair)(vec_words low, int pair, vec_words high, int n_bits,
                                       int stride) {
    const uint32_t mask = (1U << n_bits) - 1;
    high >>= 2 * pair * stride;
    return (TIER(pick_bytes)(low, pair ? 0x03030202 : 0x01010000) & 0x00ff00ff) |
           (high << 8 & mask << 8) | (high << (24 - stride) & mask << 24);
}

// Gives each byte of 7 signs its eighth.
SIMD_INLINE vec_words TIER(complete_signs)(vec_words signs) {
    static const uint8_t parity[] = {0,   128, 128, 0,   128, 0,   0,   128,
                                     128, 0,   0,   128, 0,   128, 128, 0};
    return signs | vec_lookup(parity, vec_nibbles(signs ^ signs >> 4, 0));
}

SIMD_INLINE vec_words TIER(spread_signs)(vec_words w) {
    return TIER(complete_signs)((w & 0x7f) | (w << 1 & 0x7f00) | (w << 2 & 0x7f0000) |
                                (w << 3 & 0x7f000000));
}

SIMD_INLINE vec_floats TIER(iq1m_unit)(const uint8_t *fields, size_t row) {
    vec_words d = (WORD(48) >> 12 & 0xf) | (WORD(48) >> 24 & 0xf0) | (WORD(52) >> 4 & 0xf00) |
                  (WORD(52) >> 16 & 0xf000);
    typedef uint16_t narrowed __attribute__((vector_size(2 * LANES)));
    narrowed packed = __builtin_convertvector(d, narrowed);
    return vec_load_halves(&packed) / 8;
}

// Reads group `n`: its indices, two to a word, and its scales. Returns its signs, a byte for each 8
// weights, or for IQ1 what lowers them: a mask of the lane, or the top bit of a nibble.
SIMD_INLINE vec_words TIER(read_indices)(vec_words *indices, vec_floats scales[2], format f,
                                         vec_floats unit, const uint8_t *fields, size_t row,
                                         int n) {
    const vec_words none = {0};
    vec_words signs, multiples, high;
    switch (f.id) {
    case FORMAT_IQ1_S:
        high = WORD(34 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 3, 3);
        signs = (vec_words)((vec_ints)(high << 16) >> 31);
        multiples = high >> 12 & 7;
        break;
    case FORMAT_IQ1_M:
        signs = high = WORD(32 + n / 2 * 4) >> n % 2 * 16;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(4 * n), i, high, 3, 4);
        multiples = WORD(48 + n / 4 * 4) >> (n / 2 % 2 * 16 + n % 2 * 6);
        multiples = (multiples & 7) | (multiples << 1 & 0x70);
        break;
    case FORMAT_IQ2_XXS:
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n), i, none, 0, 0);
        signs = TIER(spread_signs)(WORD(6 + 8 * n));
        multiples = WORD(6 + 8 * n) >> 28;
        break;
    case FORMAT_IQ2_XS:
        unrolled_for (int i = 0; i < 2; i++) indices[i] = WORD(2 + 8 * n + 4 * i) & 0x01ff01ff;
        signs = (TIER(pick_bytes)(WORD(2 + 8 * n), 0x03010301) >> 1 & 0x7f7f) |
                (TIER(pick_bytes)(WORD(6 + 8 * n), 0x03010301) >> 1 & 0x7f7f0000);
        signs = TIER(complete_signs)(signs);
        multiples = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ2_S:
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 2; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 4 * n), i, high, 2, 2);
        signs = WORD(34 + 4 * n);
        multiples = WORD(74 + n / 4 * 4) >> n % 4 * 8;
        break;
    case FORMAT_IQ3_XXS:
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] = TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, none, 0, 0);
        signs = TIER(spread_signs)(WORD(66 + 4 * n));
        multiples = WORD(66 + 4 * n) >> 28;
        break;
    default: // IQ3_S
        high = WORD(66 + n / 4 * 4) >> n % 4 * 8;
        unrolled_for (int i = 0; i < 4; i++)
            indices[i] =
                TIER(index_pair)(WORD(2 + 8 * n + i / 2 * 4), i % 2, high >> i / 2 * 4, 1, 1);
        signs = WORD(74 + 4 * n);
        multiples = WORD(106) >> 4 * n;
        break;
    }
    unrolled_for (int half = 0; half < 1 + f.fine; half++)
        scales[half] = unit * FLOATS(2 * (multiples >> 4 * half & 15) + 1);
    return signs;
}

// Four weights' choices, one to a byte. Those of 8-wide entries stay in bits 0-1 or in bits 2-3.
SIMD_INLINE vec_words TIER(choices)(const vec_words *entries, int width, int i) {
    if (width == 8) {
        vec_words twice = TIER(pick_bytes)(entries[i / 4], i & 2 ? 0x03020302 : 0x01000100);
        return twice >> i % 2 * 4 & 0x0c0c0303;
    }
    vec_words pair = entries[i / 2];
    return (pair >> i % 2 * 16 & 0x0f0f) | ((i % 2 ? pair >> 4 : pair << 12) & 0x0f0f0000);
}

SIMD_INLINE void TIER(spell_codes)(vec_words codes[8], format f, const vec_words *entries,
                                   int width, const uint8_t levels[16], vec_words signs) {
    unrolled_for (int i = 0; i < 8; i++) {
        vec_words plain = vec_lookup(levels, TIER(choices)(entries, width, i));
        if (f.id == FORMAT_IQ1_S)
            codes[i] = plain - (signs & BYTES(2));
        else if (f.id == FORMAT_IQ1_M)
            codes[i] =
                plain - TIER(pick_bytes)(signs >> (2 + i / 2 % 2 * 4) & BYTES(2), BYTES(i / 4));
        else
            codes[i] = vec_negate_codes(plain, TIER(pick_bytes)(signs, BYTES(i / 2)),
                                        0x08040201U << i % 2 * 4);
    }
}

// A turn is a vector of rows of one group. Entries are found some turns before they are used, so
// that scalar and vector work overlap, and no load waits for narrower stores.
SIMD_INLINE void TIER(unpack_block_of)(vec_group out[RUN_GROUPS][PANEL_ROWS / LANES], format f,
                                       const uint8_t *fields) {
    enum { N_VECTORS = PANEL_ROWS / LANES, N_TURNS = RUN_GROUPS * N_VECTORS, LEAD = 3 };
    const codebook book = *format_codebook(f.id);
    const int width = f.id == FORMAT_IQ3_XXS || f.id == FORMAT_IQ3_S ? 4 : 8;
    const size_t n_pairs = GROUP / 2 / (size_t)width;
    vec_words entries[N_TURNS][4], signs[N_TURNS];
    vec_floats units[N_VECTORS];
    for (size_t v = 0, row = 0; v < N_VECTORS; v++, row += LANES)
        units[v] = f.id == FORMAT_IQ1_M ? TIER(iq1m_unit)(fields, row)
                                        : HALF(0) * (width == 8               ? 0.125F
                                                     : f.id == FORMAT_IQ3_XXS ? 0.25F
                                                                              : 1);
    for (int n = 0, turn = 0; n < RUN_GROUPS; n++)
        for (size_t v = 0; v < N_VECTORS; v++, turn++)
            signs[turn] = TIER(read_indices)(entries[turn], out[n][v].scales, f, units[v], fields,
                                             v * LANES, n);
    for (unsigned turn = 0; turn < N_TURNS + LEAD; turn++) {
        if (turn < N_TURNS) vec_find_entries(entries[turn], n_pairs, book);
        if (turn < LEAD) continue;
        unsigned ready = turn - LEAD;
        simd_prefetch(fields, f.block_bytes * PANEL_ROWS, (int)ready, N_TURNS);
        TIER(spell_codes)
        (out[ready / N_VECTORS][ready % N_VECTORS].codes, f, entries[ready], width, book.levels,
         signs[ready]);
    }
}

#define FORMAT_CASE(name, ...)                                                                     \
    case FORMAT_##name:                                                                            \
        TIER(unpack_block_of)(out, FORMAT_CONSTANTS(name, __VA_ARGS__), fields);                   \
        break;

// Sets the codes and the scales; `scales[1]` only for a fine format.
SIMD_APART void TIER(unpack_block)(vec_group out[restrict RUN_GROUPS][PANEL_ROWS / LANES],
                                   format_id id, const uint8_t *fields) {
    switch (id) {
        CODEBOOK_FORMATS(FORMAT_CASE)
    default: __builtin_unreachable();
    }
}

#undef FORMAT_CASE
#undef WORD
#undef HALF_AT
#undef HALF
#undef FLOATS
#undef BYTES

// ==== src/cpu/simd_floats.inc
// simd_floats.inc: a panel of floats times any number of tokens. Included once for each tier; see
// simd.h.

// Float weights need no unpacking, so the sums stay in registers.
SIMD_INLINE void TIER(multiply_tokens)(product p, format f, int first, int n_tokens) {
    const int n_vectors = n_tokens <= 2 ? PANEL_ROWS / LANES : 2;
    const size_t size = (size_t)f.block_bytes * PANEL_ROWS;
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_floats sums[FLOAT_TOKENS][PANEL_ROWS / LANES], w[PANEL_ROWS / LANES];
        const float *x[FLOAT_TOKENS];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            x[t] = p.floats[first + t];
            unrolled_for (int v = 0; v < n_vectors; v++)
                sums[t][v] = p.bias ? vec_load(p.bias + row + (size_t)v * LANES) : vec_splat(0);
        }
        const uint8_t *column = p.panel;
        for (size_t i = 0; i < (size_t)p.n_in; i++, column += size) {
            unrolled_for (size_t line = 0; line < size; line += CACHE_LINE)
                __builtin_prefetch(column + PREFETCH_BYTES + line, 0, 2);
            unrolled_for (int v = 0; v < n_vectors; v++)
                w[v] = TIER(unpack_floats)(f, column, row + (size_t)v * LANES);
            unrolled_for (int t = 0; t < n_tokens; t++) {
                unrolled_for (int v = 0; v < n_vectors; v++)
                    sums[t][v] = vec_fma(w[v], vec_splat(x[t][i]), sums[t][v]);
            }
        }
        unrolled_for (int t = 0; t < n_tokens; t++) {
            float *out = p.out + (size_t)(first + t) * p.out_stride + row;
            unrolled_for (int v = 0; v < n_vectors; v++)
                vec_store(out + (size_t)v * LANES, sums[t][v]);
        }
    }
}

SIMD_INLINE void TIER(multiply_floats)(product p, format f) {
    for (int first = 0; first < p.n_tokens; first += FLOAT_TOKENS) {
        int left = min_int(p.n_tokens - first, FLOAT_TOKENS);
        unrolled_for (int n = 1; n <= FLOAT_TOKENS; n++)
            if (n == left) TIER(multiply_tokens)(p, f, first, n);
    }
}

#define FLOAT_KERNEL(name, ...)                                                                    \
    SIMD_APART void TIER(multiply_##name)(const product *p) {                                      \
        TIER(multiply_floats)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__));                            \
    }
FLOAT_FORMATS(FLOAT_KERNEL)
#undef FLOAT_KERNEL

// ==== src/cpu/simd_multiply.inc
// simd_multiply.inc: a quantized panel times any number of tokens, on x86. Included once for each
// tier; see simd.h.
//
// Quantized weights stay in registers: a group is unpacked once, then every token passes over it
// and adds to its sum in memory. So one token and a full tile run the same arithmetic, and nothing
// is unpacked twice or stored. `dot` says that the CPU has a byte dot-product instruction.

// Asks for the weights of a later group, a part for each of the 8 steps of this one. In a burst,
// Zen drops most prefetches, so the empty asm keeps the compiler from bunching them.
SIMD_INLINE void TIER(prefetch)(const uint8_t *ahead, format f, int turn) {
    const int n_lines = (f.block_bytes * PANEL_ROWS * GROUP / f.block_weights - 1) / CACHE_LINE + 1;
    const int first = n_lines * turn / 8, end = n_lines * (turn + 1) / 8;
    unrolled_for (int line = first; line < end; line++)
        __builtin_prefetch(ahead + (size_t)line * CACHE_LINE, 0, 2);
    __asm__ volatile("" ::: "memory");
}

// The integer products of codes [first, end) of `n_vectors` groups with `n_tokens` tokens.
//
// Without a dot instruction, products are summed in 16 bits first. A pair of them is at most
// 2 * 127 * (2^bits - 1), so 8 pairs of 4-bit codes fit, 4 of 5-bit and 2 of 6-bit. Not even one
// pair of 8-bit codes does, so their two nibbles are multiplied apart.
SIMD_INLINE void TIER(add_products)(vec_ints sums[4][2], format f, bool dot, const vec_group *w,
                                    int n_vectors, const activation_group *x, int n_tokens,
                                    int first, int end, const uint8_t *ahead) {
    const bool split = f.code_bits == 8;
    const int n_planes = dot ? 0 : 1 + split;
    const int run = f.code_bits <= 4 || split ? end - first : 8 >> (f.code_bits - 4);
    vec_words pairs[4][2][2] = {{{{0}}}};
    unrolled_for (int i = first; i < end; i++) {
        if (ahead) TIER(prefetch)(ahead, f, i);
        unrolled_for (int t = 0; t < n_tokens; t++) {
            vec_words values = vec_splat_word(x[t].values + (size_t)4 * i);
            unrolled_for (int v = 0; v < n_vectors; v++) {
#if TIER_DOT
                if (dot) sums[t][v] = vec_dot(sums[t][v], w[v].codes[i], values);
#endif
                unrolled_for (int nibble = 0; nibble < n_planes; nibble++) {
                    vec_words codes =
                        split ? w[v].codes[i] >> 4 * nibble & 0x0f0f0f0f : w[v].codes[i];
                    vec_words *sum = &pairs[t][v][nibble],
                              added = vec_multiply_pairs(codes, values);
                    *sum = i % run == 0 ? added : vec_add_pairs(*sum, added);
                    if (i % run == run - 1) sums[t][v] += vec_widen_pairs(*sum, nibble ? 16 : 1);
                }
            }
        }
    }
}

SIMD_INLINE void TIER(add_group)(float *out, size_t out_stride, format f, bool dot,
                                 const vec_group *w, int n_vectors, const activation_group *x,
                                 int n_tokens, const uint8_t *ahead) {
    const int n_parts = f.fine ? 2 : 1, steps = GROUP / 4 / n_parts;
    unrolled_for (int part = 0; part < n_parts; part++) {
        vec_ints sums[4][2];
        unrolled_for (int t = 0; t < n_tokens; t++) {
            // sum((code - zero) value) = sum(code value) - zero sum(value)
            vec_ints offset = (vec_ints)vec_splat_word(&x[t].offsets[f.fine]);
            if (part == 1) offset = (vec_ints)vec_splat_word(&x[t].offsets[0]) - offset;
            offset = f.zero ? offset >> (7 - __builtin_ctz((unsigned)f.zero)) : (vec_ints){0};
            unrolled_for (int v = 0; v < n_vectors; v++) sums[t][v] = offset;
        }
        const int first = part * steps;
        TIER(add_products)(sums, f, dot, w, n_vectors, x, n_tokens, first, first + steps, ahead);
        unrolled_for (int t = 0; t < n_tokens; t++) {
            vec_floats scale = vec_splat(x[t].scale), x_sum = vec_splat(x[t].sum);
            if (f.fine && f.has_min) { // kernel_part_sum
                vec_ints first_half = (vec_ints)vec_splat_word(&x[t].offsets[1]);
                vec_ints all = part ? (vec_ints)vec_splat_word(&x[t].offsets[0]) : (vec_ints){0};
                x_sum = scale * __builtin_convertvector(
                                    (part ? first_half - all : -first_half) >> 7, vec_floats);
            }
            unrolled_for (int v = 0; v < n_vectors; v++) {
                float *at = out + (size_t)t * out_stride + (size_t)v * LANES;
                vec_floats sum = vec_fma(__builtin_convertvector(sums[t][v], vec_floats),
                                         w[v].scales[part] * scale, vec_load(at));
                vec_store(at, f.has_min ? vec_fma(w[v].mins[part], x_sum, sum) : sum);
            }
        }
    }
}

// Passes the tokens over the unpacked rows from `row` on. The first pass prefetches from `ahead`.
SIMD_INLINE void TIER(add_tokens)(product p, format f, bool dot, const vec_group *w, size_t row,
                                  int n_tokens, const uint8_t *ahead) {
    const int n_vectors = dot ? 2 : 1, abreast = dot ? 4 : 2;
    const activation_group *x = p.groups, *end = x + n_tokens;
    float *out = p.out + row;
    for (; end - x >= abreast; x += abreast, out += (size_t)abreast * p.out_stride, ahead = NULL)
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, abreast, ahead);
    for (; x < end; x++, out += p.out_stride, ahead = NULL)
        TIER(add_group)(out, p.out_stride, f, dot, w, n_vectors, x, 1, ahead);
}

// One group of the panel's columns. `single` says that there is one token.
SIMD_INLINE void TIER(multiply_group)(product p, format f, bool dot, bool single, int index) {
    const int n_vectors = dot ? 2 : 1;
    // A group's fields lie all over its block, so the distance counts from the block's end.
    const int n_lines = f.block_bytes * PANEL_ROWS / CACHE_LINE, n_groups = f.block_weights / GROUP;
    const uint8_t *ahead =
        p.panel + PREFETCH_BYTES + (size_t)(n_lines + n_lines * index / n_groups) * CACHE_LINE;
    if (!ahead) __builtin_unreachable(); // so that the tests of it below cost nothing
    for (size_t row = 0; row < PANEL_ROWS; row += (size_t)n_vectors * LANES) {
        vec_group w[2];
        unrolled_for (int v = 0; v < n_vectors; v++)
            w[v] = TIER(unpack)(f, p.panel, row + (size_t)v * LANES, index);
        TIER(add_tokens)(p, f, dot, w, row, single ? 1 : p.n_tokens, row == 0 ? ahead : NULL);
    }
}

SIMD_INLINE void TIER(multiply_quantized)(product p, format f, bool dot) {
    const int n_groups = f.block_weights / GROUP;
    TIER(start_sums)(p);
    for (int at = 0; at < p.n_in; at += f.block_weights) {
        // With one token, unpacking is most of the work. A CPU with no dot instruction needs its
        // shifts to be constants, and one that has it streams faster from the shorter loop.
        if (!dot && p.n_tokens == 1) {
            unrolled_for (int i = 0; i < n_groups; i++, p.groups++)
                TIER(multiply_group)(p, f, dot, true, i);
        } else {
            for (int i = 0; i < n_groups; i++, p.groups += p.n_tokens)
                TIER(multiply_group)(p, f, dot, false, i);
        }
        p.panel += (size_t)f.block_bytes * PANEL_ROWS;
    }
}

// Once unpacked, the codebook formats differ only in whether they are fine.
SIMD_INLINE void TIER(multiply_unpacked)(product p, bool fine, bool dot) {
    const format f = {.code_bits = 7, .zero = 64, .fine = fine};
    const int n_vectors = dot ? 2 : 1;
    vec_group block[RUN_GROUPS][PANEL_ROWS / LANES];
    TIER(start_sums)(p);
    for (int at = 0; at < p.n_in; at += RUN_GROUPS * GROUP) {
        TIER(unpack_block)(block, p.format->id, p.panel);
        for (int i = 0; i < RUN_GROUPS; i++, p.groups += p.n_tokens)
            if (p.n_tokens == 1) {
                unrolled_for (int v = 0; v < PANEL_ROWS / LANES; v += n_vectors)
                    TIER(add_tokens)(p, f, dot, &block[i][v], (size_t)v * LANES, 1, NULL);
            } else {
                for (int v = 0; v < PANEL_ROWS / LANES; v += n_vectors)
                    TIER(add_tokens)(p, f, dot, &block[i][v], (size_t)v * LANES, p.n_tokens, NULL);
            }
        p.panel += (size_t)p.format->block_bytes * PANEL_ROWS;
    }
}

SIMD_APART void TIER(multiply_codebook)(const product *p, bool dot) {
    unrolled_for (int fine = 0; fine < 2; fine++) {
        if (fine != p->format->fine) continue;
        if (TIER_DOT && dot)
            TIER(multiply_unpacked)(*p, fine, true);
        else
            TIER(multiply_unpacked)(*p, fine, false);
    }
}

// A function for each other format, in which its fields are constants.
#define DIRECT_KERNEL(name, ...)                                                                   \
    SIMD_APART void TIER(multiply_##name)(const product *p, bool dot) {                            \
        if (TIER_DOT && dot)                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), true);               \
        else                                                                                       \
            TIER(multiply_quantized)(*p, FORMAT_CONSTANTS(name, __VA_ARGS__), false);              \
    }
#define FLOAT_CASE(name, ...)                                                                      \
    case FORMAT_##name:                                                                            \
        TIER(multiply_##name)(p);                                                                  \
        break;
#define DIRECT_CASE(name, ...)                                                                     \
    case FORMAT_##name: TIER(multiply_##name)(p, dot); break;

DIRECT_FORMATS(DIRECT_KERNEL)

SIMD_INLINE void TIER(multiply_any)(const product *p, bool dot) {
    switch (p->format->id) {
        FLOAT_FORMATS(FLOAT_CASE)
        DIRECT_FORMATS(DIRECT_CASE)
    default: TIER(multiply_codebook)(p, dot);
    }
}

#undef DIRECT_KERNEL
#undef FLOAT_CASE
#undef DIRECT_CASE

SIMD void avx512_multiply(const product *p) { avx512_multiply_any(p, false); }
SIMD void avx512_vnni_multiply(const product *p) { avx512_multiply_any(p, true); }

const kernels *avx512_kernels(void) {
    static const kernels table = SIMD_KERNELS("avx512", avx512_multiply);
    return &table;
}

const kernels *avx512_vnni_kernels(void) {
    static const kernels table = SIMD_KERNELS("avx512-vnni", avx512_vnni_multiply);
    return &table;
}

#undef TIER
#undef TIER_TARGET
#undef TIER_DOT
#undef LANES
#undef FLOAT_TOKENS
#endif

// ==== src/cpu/delta_net.c
// delta_net.c: the gated delta net, token by token and in place, for prefill as for decode.
// A block's state is its value heads' matrices, then the convolution's history of each q, k and v
// head. The checkpoint is a second copy of all that.

enum { DELTA_RUN = 32, DELTA_AHEAD = 4 }; // rows that a slice takes at a time; rows to prefetch

static int delta_heads(const delta_net *d) { return 2 * d->n_key_heads + d->n_value_heads; }

static size_t delta_matrix_floats(const delta_net *d) {
    return (size_t)d->n_value_heads * (size_t)d->head_size * (size_t)d->head_size;
}

static size_t delta_state_floats(const delta_net *d) {
    return delta_matrix_floats(d) + (size_t)delta_heads(d) * (CONV_TAPS - 1) * (size_t)d->head_size;
}

uint64_t cpu_recurrent_bytes(const delta_net *d) {
    return 2 * (uint64_t)delta_state_floats(d) * sizeof(float);
}

// Starts, restores or checkpoints a part of the state, if that is due before row `at` of the span.
static void delta_before_row(const delta_net *d, const step_span *span, int at, float *part,
                             size_t n_floats) {
    float *checkpoint = part + delta_state_floats(d);
    if (at == 0 && span->position == 0)
        memset(part, 0, n_floats * sizeof *part);
    else if (at == 0 && span->restore)
        memcpy(part, checkpoint, n_floats * sizeof *part);
    if (at == span->checkpoint) memcpy(checkpoint, part, n_floats * sizeof *part);
}

static int delta_first_row(const cpu_job *j, int span) {
    int row = 0;
    for (int i = 0; i < span; i++) row += j->cpu->step->spans[i].n_rows;
    return row;
}

static void delta_set_rates(const cpu_job *j, const delta_net *d, int row, int head) {
    float *beta = job_row(j, j->op->in[3], row) + head,
          *alpha = job_row(j, j->op->in[4], row) + head;
    float x = *alpha + job_vector(j, d->alpha_bias)[head];
    float softplus = x > 20 ? x : (float)log1p((double)exponential(x));
    *beta = times_sigmoid(1, *beta);
    *alpha = exponential(job_vector(j, d->decay_rate)[head] * softplus);
}

// Threads share the rates by cache lines.
static void delta_share_rates(const cpu_job *j, const delta_net *d) {
    const int line = CACHE_LINE / sizeof(float), per_row = divide_up(d->n_value_heads, line);
    int end = pool_share(j->thread, j->thread->index + 1, j->n_rows * per_row);
    for (int i = pool_share(j->thread, j->thread->index, j->n_rows * per_row); i < end; i++) {
        int first = i % per_row * line;
        for (int head = first; head < min_int(first + line, d->n_value_heads); head++)
            delta_set_rates(j, d, i / per_row, head);
    }
}

// `head` counts the q heads, then the k heads, then the v heads.
static void delta_convolve_head(const cpu_job *j, const delta_net *d, int span_index, int head) {
    const step_span *span = &j->cpu->step->spans[span_index];
    int n = d->head_size, first = delta_first_row(j, span_index);
    size_t column = (size_t)head * (size_t)n, history_floats = (size_t)(CONV_TAPS - 1) * (size_t)n;
    float *history =
        (float *)job_state(j, span_index) + delta_matrix_floats(d) + (size_t)head * history_floats;
    const float *taps[CONV_TAPS];
    for (int i = 0; i < CONV_TAPS; i++) taps[i] = job_vector(j, d->taps[i]) + column;
    float length = head < d->n_key_heads ? 1 / sqrtf((float)n) : 1;
    for (int at = 0; at < span->n_rows; at++) {
        float *x = job_row(j, j->op->in[0], first + at) + column;
        if (at + DELTA_AHEAD < span->n_rows)
            prefetch_floats(job_row(j, j->op->in[0], first + at + DELTA_AHEAD) + column, n);
        delta_before_row(d, span, at, history, history_floats);
        j->kernels->convolve(x, history, taps, n);
        if (head < 2 * d->n_key_heads)
            j->kernels->scale(x, x, length / sqrtf(j->kernels->sum_squares(x, n) + 1e-6F), NULL, n);
    }
}

void cpu_convolve(const cpu_job *j) {
    const delta_net *d = &j->op->block->delta_net;
    delta_share_rates(j, d);
    for (int task; (task = pool_next(j->thread, j->cpu->step->n_spans * delta_heads(d))) >= 0;)
        delta_convolve_head(j, d, task / delta_heads(d), task % delta_heads(d));
}

// Advances one slice, counted across the heads, over rows [from, to) of a span.
static void delta_advance(const cpu_job *j, const delta_net *d, int span_index, int index, int from,
                          int to) {
    const step_span *span = &j->cpu->step->spans[span_index];
    const slice *in = j->op->in;
    int n = d->head_size, head = index * STATE_SLICE / n, first = delta_first_row(j, span_index);
    int key_head = d->tiled ? head % d->n_key_heads : head / (d->n_value_heads / d->n_key_heads);
    size_t keys = (size_t)key_head * (size_t)n, values = (size_t)index * STATE_SLICE;
    float *state = (float *)job_state(j, span_index) + values * (size_t)n;
    for (int at = from; at < to; at++) {
        int row = first + at, ahead = row + DELTA_AHEAD;
        if (at + DELTA_AHEAD < span->n_rows) {
            prefetch_floats(job_row(j, in[0], ahead) + keys, n);
            prefetch_floats(job_row(j, in[1], ahead) + keys, n);
            prefetch_floats(job_row(j, in[2], ahead) + values, STATE_SLICE);
            prefetch_floats(job_row(j, in[3], ahead) + head, 1);
            prefetch_floats(job_row(j, in[4], ahead) + head, 1);
        }
        delta_before_row(d, span, at, state, (size_t)n * STATE_SLICE);
        j->kernels->recur(&(delta_rule){
            .state = state,
            .q = job_row(j, in[0], row) + keys,
            .k = job_row(j, in[1], row) + keys,
            .v = job_row(j, in[2], row) + values,
            .beta = job_row(j, in[3], row)[head],
            .decay = job_row(j, in[4], row)[head],
            .size = n,
            .out = job_row(j, j->op->out[0], row) + values,
        });
    }
}

// A task is a whole head, whose slices share their q and k, unless that would leave threads idle.
void cpu_recur(const cpu_job *j) {
    const delta_net *d = &j->op->block->delta_net;
    const step *s = j->cpu->step;
    int per_head = d->head_size / STATE_SLICE;
    int per_task = d->n_value_heads >= 4 * j->thread->n_threads ? per_head : 1;
    int per_span = d->n_value_heads * per_head / per_task;
    for (int task; (task = pool_next(j->thread, s->n_spans * per_span)) >= 0;) {
        int span = task / per_span, first = task % per_span * per_task,
            n_rows = s->spans[span].n_rows;
        for (int from = 0; from < n_rows; from += DELTA_RUN)
            for (int i = first; i < first + per_task; i++)
                delta_advance(j, d, span, i, from, min_int(from + DELTA_RUN, n_rows));
    }
}

// ==== src/cpu/device.c
// device.c: the CPU as a device: its sessions, and the loop that runs a plan's ops on all threads.

enum { CPU_BATCH_ROWS = 16 }; // from here on a step is bound by arithmetic, not by memory

// A decaying recurrent state passes through denormals, on which x86 is a hundred times slower.
// Setting the whole mode also keeps the host's rounding and traps out of the results.
#ifdef __x86_64__
enum { CPU_FLUSH_TO_ZERO = 0x9fc0 };

static uint64_t cpu_swap_float_mode(uint64_t mode) {
    uint32_t before = 0, after = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(before) : "m"(after) : "memory");
    return before;
}
#elif defined(__aarch64__)
enum { CPU_FLUSH_TO_ZERO = 1 << 24 };

static uint64_t cpu_swap_float_mode(uint64_t mode) {
    uint64_t before = 0;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#else
enum { CPU_FLUSH_TO_ZERO = 0 };

static uint64_t cpu_swap_float_mode(uint64_t mode) { return mode; }
#endif

static void cpu_run_op(const cpu_job *j) {
    switch (j->op->kind) {
    case OP_EMBED: cpu_embed(j); break;
    case OP_PROJECT: cpu_project(j); break;
    case OP_CACHE: cpu_cache(j); break;
    case OP_ATTEND: cpu_attend(j); break;
    case OP_CONVOLVE: cpu_convolve(j); break;
    case OP_RECUR: cpu_recur(j); break;
    case OP_EXPAND: cpu_expand(j); break;
    case OP_COMBINE: cpu_combine(j); break;
    case OP_SELECT: cpu_select(j); break;
    case OP_HIDDEN:
    case OP_NORM: cpu_norm(j); break;
    case OP_INDEX: cpu_index(j); break;
    }
}

static void cpu_run_ops(pool_thread *thread, void *context) {
    const cpu *c = context;
    const op *first = c->first_op;
    uint64_t host_mode = cpu_swap_float_mode(CPU_FLUSH_TO_ZERO);
    cpu_job j = {c, c->kernels, thread, &c->workspaces[thread->index], first, c->step->n_rows};
    if (!first->outputs_only) cpu_set_rotations(&j);
    if (first->kind == OP_CACHE) pool_barrier(thread);
    for (; j.op < c->end_op; j.op++) {
        j.n_rows = j.op->outputs_only ? c->step->n_outputs : c->step->n_rows;
        if (j.op > first) pool_barrier(thread);
        if (c->times && thread->index == 0) c->times[j.op - first] = thread_seconds();
        cpu_run_op(&j);
    }
    cpu_swap_float_mode(host_mode);
}

// Between ranges of blocks, the rows travel packed.
typedef struct cpu_handover {
    const cpu *cpu;
    float *packed;
    int n_rows;
    bool inward;
} cpu_handover;

static void cpu_copy_rows(pool_thread *thread, void *context) {
    const cpu_handover *h = context;
    const cpu *c = h->cpu;
    size_t width = (size_t)c->config.plan->carried, size = width * sizeof(float);
    int end = pool_share(thread, thread->index + 1, h->n_rows);
    for (int row = pool_share(thread, thread->index, h->n_rows); row < end; row++) {
        float *ours = c->buffers[BUFFER_RESIDUAL] + (size_t)row * c->strides[BUFFER_RESIDUAL];
        float *theirs = h->packed + (size_t)row * width;
        memcpy(h->inward ? ours : theirs, h->inward ? theirs : ours, size);
    }
}

static void cpu_copy_residual(const cpu *c, const step *s, int boundary, bool inward) {
    if (boundary == 0 || boundary == c->net->n_blocks) return;
    cpu_handover h = {c, s->residual, step_rows_at(s, c->config.plan, boundary), inward};
    if (h.n_rows < CPU_BATCH_ROWS)
        cpu_copy_rows(&(pool_thread){.n_threads = 1}, &h);
    else
        pool_run(c->pool, c->config.n_threads_batch, cpu_copy_rows, &h);
}

static bool cpu_run_range(cpu *c, const step *s, int first, int end, infer_error *err) {
    for (int i = 0, row = 0; i < s->n_spans; i++) {
        if (!(c->span_sessions[i] = session_link_find(c->sessions, s->spans[i].session, err)))
            return false;
        for (int at = 0; at < s->spans[i].n_rows; at++)
            c->rows[row++] = (struct row_place){i, s->spans[i].position + at};
    }
    c->step = s;
    c->first_op = c->config.plan->ops + first;
    c->end_op = c->config.plan->ops + end;
    while (c->end_op > c->first_op && c->end_op[-1].outputs_only && s->n_outputs == 0) c->end_op--;
    int n_threads = s->n_rows < CPU_BATCH_ROWS ? c->config.n_threads : c->config.n_threads_batch;
    c->n_barriers = pool_run(c->pool, n_threads, cpu_run_ops, c);
    if (c->times) c->times[c->end_op - c->first_op] = thread_seconds();
    for (int i = 0; c->times && c->first_op + i < c->end_op; i++)
        profiler_report(&c->config.profiler, "cpu", c->first_op + i, s,
                        c->times[i + 1] - c->times[i]);
    return true;
}

static bool cpu_run(device *d, const step *s, block_range blocks, infer_error *err) {
    cpu *c = (cpu *)d;
    const int *first_op = c->config.plan->first_op;
    cpu_copy_residual(c, s, blocks.first, true);
    if (!cpu_run_range(c, s, first_op[blocks.first], first_op[blocks.end], err)) return false;
    cpu_copy_residual(c, s, blocks.end, false);
    return true;
}

static bool cpu_trace(device *d, const step *s, int index, float *rows, infer_error *err) {
    cpu *c = (cpu *)d;
    const plan *p = c->config.plan;
    const op *o = &p->ops[index];
    int block = (int)(o->block - c->net->blocks), buffer = o->out[0].buffer;
    if (index == p->first_op[block]) cpu_copy_residual(c, s, block, true);
    if (!cpu_run_range(c, s, index, index + 1, err)) return false;
    size_t width = (size_t)p->widths[buffer];
    for (size_t row = 0; row < (size_t)(o->outputs_only ? s->n_outputs : s->n_rows); row++)
        memcpy(rows + row * width, c->buffers[buffer] + row * c->strides[buffer],
               width * sizeof *rows);
    return true;
}

static void cpu_close_session(device *d, int id) {
    session_link *s = session_link_take(&((cpu *)d)->sessions, id);
    if (s) arena_free(&s->arena);
}

static bool cpu_open_session(device *d, int id, int n_ctx, infer_error *err) {
    cpu *c = (cpu *)d;
    cpu_session *s = session_link_add(&c->sessions, id, sizeof *s, c->config.allocator, err);
    if (s && cpu_allocate_states(c, s, n_ctx, err)) return true;
    if (s) cpu_close_session(d, id);
    return false;
}

static void cpu_free(device *d) {
    cpu *c = (cpu *)d;
    while (c->sessions) cpu_close_session(d, c->sessions->id);
    pool_stop(c->pool);
    cpu_release_weights(c);
    arena_free(&c->arena);
}

device *cpu_new(const cpu_config *config, const monitor *m, infer_error *err) {
    arena a = {.allocator = config->allocator};
    cpu *c = arena_alloc(&a, 1, sizeof *c, err);
    if (!c) return NULL;
    *c = (cpu){.device = {cpu_open_session, cpu_close_session, cpu_run, .trace = cpu_trace,
                          .free = cpu_free},
               .config = *config,
               .net = config->plan->net,
               .kernels = config->kernels,
               .arena = a,
               .n_nodes = max_int(config->seating.n_nodes, 1)};
    c->pool = pool_new_seated(max_int(config->n_threads, config->n_threads_batch), &config->seating,
                              &c->arena, err);
    if (c->pool && cpu_allocate_buffers(c, err) && cpu_load_weights(c, m, err)) return &c->device;
    cpu_free(&c->device);
    return NULL;
}

// ==== src/cpu/experts.c
// experts.c: feed-forward blocks. Tokens are sorted by expert, so each expert is read once for all
// the tokens that chose it. The dense branch is one more expert, which every token chooses.

static int experts_per_row(const feed_forward *f) {
    return f->n_used + (f->dense.up.matrix != NULL);
}

// The router's scores are every thread's to read, so they are scaled into `scores`.
static void experts_find_scores(const cpu_job *j, const feed_forward *f, int row, float *scores) {
    int n = round_up(f->n_experts, SUM_LANES);
    j->kernels->scale(scores, job_row(j, j->op->in[2], row), f->score_scale, NULL, n);
    float ones[GROUP];
    for (int i = 0; i < GROUP; i++) ones[i] = 1;
    for (int i = 0; i < n && f->has_sigmoid; i += SUM_LANES)
        j->kernels->gate(scores + i, ones, scores + i, false, SUM_LANES);
}

// A softmax that is renormalised over the chosen experts is a softmax of their scores alone.
static void experts_choose(const cpu_job *j, const feed_forward *f, int row, choice *chosen) {
    const float *bias = job_vector(j, f->choice_bias), *scales = job_vector(j, f->expert_scales);
    float *scores = j->ws->scores, sum = 0;
    experts_find_scores(j, f, row, scores);
    for (int expert = 0, n = 0; expert < f->n_experts; expert++) {
        float score = bias ? scores[expert] + bias[expert] : scores[expert];
        if (n == f->n_used && !(score > chosen[n - 1].weight)) continue;
        int at = n < f->n_used ? n++ : n - 1;
        for (; at > 0 && score > chosen[at - 1].weight; at--) chosen[at] = chosen[at - 1];
        chosen[at] = (choice){.row = row, .expert = expert, .weight = score};
    }
    for (choice *c = chosen; c < chosen + f->n_used; c++)
        sum += c->weight = f->has_sigmoid ? scores[c->expert]
                                          : exponential(scores[c->expert] - scores[chosen->expert]);
    for (int i = 0; i < f->n_used; i++) {
        chosen[i].weight *=
            f->routed_scale / fmaxf(sum, 0x1p-14F) * (scales ? scales[chosen[i].expert] : 1);
        chosen[i].column = plan_expert_column(f, i);
    }
    if (!f->dense.up.matrix) return;
    float gate = f->dense_gate.matrix ? times_sigmoid(1, *job_row(j, j->op->in[3], row)) : 1;
    chosen[f->n_used] = (choice){.row = row, .expert = f->n_experts, .weight = gate};
}

// A counting sort into tiles. It is so quick that each thread makes its own.
static void experts_sort(workspace *ws, const choice *choices, int n_choices, int n_experts) {
    int *ends = ws->expert_ends;
    memset(ends, 0, ((size_t)n_experts + 2) * sizeof *ends);
    for (int i = 0; i < n_choices; i++) ends[choices[i].expert + 1]++;
    for (int e = 0; e < n_experts; e++) ends[e + 1] += ends[e];
    for (int i = 0; i < n_choices; i++) ws->sorted[ends[choices[i].expert]++] = choices[i];
    ws->n_tiles = 0;
    for (int e = 0, first = 0; e <= n_experts; first = ends[e++]) {
        ws->n_routed_tiles = ws->n_tiles;
        int n = ends[e] - first, size = n ? cpu_tile_size(n, 1) : 0;
        for (int at = 0; at < n; at += size)
            ws->tiles[ws->n_tiles++] =
                (token_tile){ws->sorted + first + at, at, min_int(size, n - at)};
    }
}

// Leaves x and y such that x sigmoid(y) is the activation.
static void experts_activate(activation kind, float *restrict gates, float *restrict values) {
    for (int i = 0; i < PANEL_ROWS && kind == ACTIVATION_GELU; i++) {
        float g = gates[i];
        values[i] *= g;
        gates[i] = (float)((double)g * g + 22.3638602) * g * 0.0713548163F;
    }
    for (int i = 0; i < PANEL_ROWS && kind == ACTIVATION_CLAMPED; i++) {
        float g = gates[i] > 7 ? 7 : gates[i], u = values[i] > 7 ? 7 : values[i];
        values[i] = g * ((u < -7 ? -7 : u) + 1);
        gates[i] = 1.702F * g;
    }
}

static void experts_expand_panel(const cpu_job *j, const glu *g, int expert, int panel,
                                 token_tile tile) {
    float *gates = j->ws->sums[0], *values = j->ws->sums[1];
    cpu_multiply(j, g->gate, expert, panel, tile.n, gates);
    cpu_multiply(j, g->up, expert, panel, tile.n, values);
    for (int t = 0; t < tile.n; t++, gates += PANEL_ROWS, values += PANEL_ROWS) {
        float *out = job_row(j, j->op->out[0], tile.choices[t].row) + tile.choices[t].column;
        prefetch_floats(out + (size_t)(panel + 1) * PANEL_ROWS, PANEL_ROWS);
        activation kind = j->op->feed_forward->activation;
        experts_activate(kind, gates, values);
        j->kernels->gate(out + (size_t)panel * PANEL_ROWS, values, gates, kind == ACTIVATION_SILU,
                         PANEL_ROWS);
    }
}

void cpu_expand(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    workspace *ws = j->ws;
    bool few = j->n_rows <= FEW_ROWS;
    choice *choices = few ? ws->choices : j->cpu->choices;
    int first = few ? 0 : job_first_row(j, 0), end = few ? j->n_rows : job_first_row(j, 1);
    for (int row = first; row < end; row++)
        experts_choose(j, f, row, choices + (size_t)row * (size_t)experts_per_row(f));
    const linear matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    operand in = cpu_prepare(j, matrices, COUNT_OF(matrices)); // its barrier covers the choices too
    experts_sort(ws, choices, j->n_rows * experts_per_row(f), f->n_experts);

    const panel_run runs[] = {job_panels(j, f->dense.up), job_panels(j, f->routed.up)};
    int n_routed = ws->n_routed_tiles * runs[1].n, loaded = -1;
    int n_dense = (ws->n_tiles - ws->n_routed_tiles) * runs[0].n;
    for (int task; (task = pool_next_in_node(j->thread, n_routed + n_dense)) >= 0;) {
        bool routed = task < n_routed;
        int within = routed ? task : task - n_routed, n_panels = max_int(runs[routed].n, 1);
        int index = (routed ? 0 : ws->n_routed_tiles) + within / n_panels;
        token_tile tile = ws->tiles[index];
        if (index != loaded) cpu_load_tile(j, &in, tile, j->op->in[0].width, false);
        loaded = index;
        experts_expand_panel(j, routed ? &f->routed : &f->dense, routed ? tile.choices->expert : 0,
                             runs[routed].first + within % n_panels, tile);
    }
}

// Adds every expert in turn to panels [first, end) of rows [from, to).
static void experts_combine_block(const cpu_job *j, const operand *in, int first, int end, int from,
                                  int to) {
    const feed_forward *f = j->op->feed_forward;
    const workspace *ws = j->ws;
    for (int row = from; row < to && !j->op->adds; row++)
        memset(job_row(j, j->op->out[0], row) + (size_t)first * PANEL_ROWS, 0,
               (size_t)(end - first) * PANEL_ROWS * sizeof(float));
    for (int i = 0; i < ws->n_tiles; i++) {
        token_tile tile = ws->tiles[i]; // its rows ascend
        while (tile.n > 0 && tile.choices->row < from) tile.choices++, tile.n--;
        while (tile.n > 0 && tile.choices[tile.n - 1].row >= to) tile.n--;
        if (tile.n == 0) continue;
        bool routed = i < ws->n_routed_tiles;
        linear down = routed ? f->routed.down : f->dense.down;
        operand used = *in;
        if (!down.matrix->format->code_bits) used.groups = NULL;
        cpu_load_tile(j, &used, tile, down.matrix->n_in, true);
        for (int p = first; p < end; p++) {
            cpu_multiply(j, down, routed ? tile.choices->expert : 0, p, tile.n, ws->sums[0]);
            for (int t = 0; t < tile.n; t++) {
                float *out = job_row(j, j->op->out[0], tile.choices[t].row);
                prefetch_floats(out + (size_t)(p + 1) * PANEL_ROWS, PANEL_ROWS);
                j->kernels->blend(out + (size_t)p * PANEL_ROWS, 1,
                                  ws->sums[0] + (size_t)t * PANEL_ROWS, tile.choices[t].weight,
                                  PANEL_ROWS);
            }
        }
    }
}

// A task owns some columns of the residual, so the order of the sum is fixed and no second pass is
// needed. If the columns do not give each thread two tasks, the rows are cut into bands too.
void cpu_combine(const cpu_job *j) {
    const feed_forward *f = j->op->feed_forward;
    const linear matrices[] = {f->dense.down, f->routed.down};
    operand in = cpu_prepare(j, matrices, COUNT_OF(matrices));
    panel_run run = job_panels(j, f->routed.down);
    if (run.n == 0) return;
    int wanted = 2 * j->thread->n_node_threads, n_strips = min_int(run.n, wanted);
    int n_bands = min_int(divide_up(wanted, n_strips), j->n_rows);
    for (int task; (task = pool_next_in_node(j->thread, n_strips * n_bands)) >= 0;) {
        int strip = task / n_bands, band = task % n_bands;
        experts_combine_block(j, &in, run.first + run.n * strip / n_strips,
                              run.first + run.n * (strip + 1) / n_strips,
                              j->n_rows * band / n_bands, j->n_rows * (band + 1) / n_bands);
    }
}

// ==== src/cpu/indexer.c
// indexer.c: chooses the positions that sparse attention sees. Rows go in waves, so that their
// scores need little memory: all threads score a wave's chunks, and then each row has a thread to
// choose.

// Scores are kept as integers of the same order.
static uint32_t indexer_rank(float score) {
    uint32_t bits = float_to_bits(score + 0.0F);
    return bits >> 31 ? ~bits : bits | UINT32_C(1) << 31;
}

static void indexer_score(const cpu_job *j, int row, int chunk, uint32_t *ranks) {
    const attention *a = j->op->attention;
    struct row_place place = j->cpu->rows[row];
    int n = min_int(place.position + 1 - chunk * KV_CHUNK, KV_CHUNK),
        n_padded = round_up(n, SUM_LANES);
    if (n <= 0 || place.position < j->op->out[0].width) return;
    for (int head = 0; head < a->n_heads; head++)
        j->ws->tile_floats[head] =
            job_row(j, j->op->in[0], row) + (size_t)head * (size_t)a->key_size;
    cpu_score_keys(j, kv_chunk(j, place.span, chunk, 0), NULL, n, a->n_heads);
    float total[KV_CHUNK] = {0};
    for (int head = 0; head < a->n_heads; head++) {
        float *scores = j->ws->scores + (size_t)head * SCORE_STRIDE;
        for (int i = 0; i < KV_CHUNK; i++) scores[i] = scores[i] > 0 ? scores[i] : 0;
        j->kernels->blend(total, 1, scores, job_row(j, j->op->in[1], row)[head], n_padded);
    }
    for (int i = 0; i < n; i++) ranks[chunk * KV_CHUNK + i] = indexer_rank(total[i]);
}

// Finds the rank of the last to be chosen, a byte at a time. Of equals, the earliest are taken.
static void indexer_choose(const uint32_t *ranks, int n, float *chosen, int n_chosen) {
    uint32_t threshold = 0;
    int n_equal = n_chosen, at = 0;
    for (int shift = 24; shift >= 0 && n > n_chosen; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        for (int i = 0; i < n; i++)
            counts[ranks[i] >> shift & 255] += (ranks[i] ^ threshold) >> shift < 256;
        for (; counts[byte] < n_equal; byte--) n_equal -= counts[byte];
        threshold |= (uint32_t)byte << shift;
    }
    for (int i = 0; i < n; i++)
        if (n <= n_chosen || ranks[i] > threshold || (ranks[i] == threshold && n_equal-- > 0))
            chosen[at++] = (float)i;
    while (at < n_chosen) chosen[at++] = 0;
}

void cpu_index(const cpu_job *j) {
    size_t stride = (size_t)j->cpu->config.n_ctx;
    for (int first = 0; first < j->n_rows; first += j->cpu->n_ranked_rows) {
        int n_rows = min_int(j->cpu->n_ranked_rows, j->n_rows - first), n_chunks = 0;
        for (int i = 0; i < n_rows; i++)
            n_chunks = max_int(n_chunks, j->cpu->rows[first + i].position / KV_CHUNK + 1);
        if (first > 0) pool_barrier(j->thread);
        for (int task; (task = pool_next(j->thread, n_rows * n_chunks)) >= 0;)
            indexer_score(j, first + task % n_rows, task / n_rows,
                          j->cpu->ranks + (size_t)(task % n_rows) * stride);
        pool_barrier(j->thread);
        for (int task; (task = pool_next(j->thread, n_rows)) >= 0;)
            indexer_choose(j->cpu->ranks + (size_t)task * stride,
                           j->cpu->rows[first + task].position + 1,
                           job_row(j, j->op->out[0], first + task), j->op->out[0].width);
    }
}

// ==== src/cpu/kernels.c
// kernels.c: chooses the kernel tier.

enum { KERNELS_MAX_TIERS = 4 };

#ifdef __x86_64__
#include <cpuid.h>

// A tier needs its instructions, and an operating system that saves its registers.
static int kernels_list_simd(const kernels **tiers) {
    unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if ((saved & 0x06) != 0x06 || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return 0;
    tiers[0] = avx2_kernels();
    if ((saved & 0xe0) != 0xe0 || (b & avx512) != avx512) return 1;
    tiers[1] = c & bit_AVX512VNNI ? avx512_vnni_kernels() : avx512_kernels();
    return 2;
}
#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#endif

// Only Linux is asked what the CPU has. Elsewhere the compiler's flags decide.
static int kernels_list_simd(const kernels **tiers) {
#ifdef __linux__
    bool dotprod = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
#elif defined(__ARM_FEATURE_DOTPROD)
    bool dotprod = true, i8mm = false;
#else
    bool dotprod = false, i8mm = false;
#endif
    tiers[0] = neon_kernels();
    tiers[1] = dotprod_kernels();
    tiers[2] = i8mm_kernels();
    return 1 + dotprod + (dotprod && i8mm);
}
#else
static int kernels_list_simd(const kernels **tiers) {
    (void)tiers;
    return 0;
}
#endif

const kernels *kernels_find(const char *isa, infer_error *err) {
    const kernels *tiers[KERNELS_MAX_TIERS] = {scalar_kernels()};
    int n_tiers = 1 + kernels_list_simd(tiers + 1);
    if (!isa) return tiers[n_tiers - 1];
    char known[128] = "";
    for (int i = 0; i < n_tiers; i++) {
        text family = {tiers[i]->name, strcspn(tiers[i]->name, "-")}; // avx512-vnni is avx512
        if (strcmp(isa, tiers[i]->name) == 0 || text_is(family, isa)) return tiers[i];
        list_append(known, sizeof known, tiers[i]->name);
    }
    error_set(err, INFER_ERROR_UNSUPPORTED, "kernel tier '%.40s' is not one that this CPU runs: %s",
              isa, known);
    return NULL;
}

// ==== src/cpu/kv.c
// kv.c: norms and rotates queries and keys, and fills the KV cache.

uint64_t cpu_kv_bytes(const attention *a, int n_ctx, int n_batch) {
    int n_chunks = min_int(divide_up(n_ctx, KV_CHUNK), kv_ring_chunks(a, n_batch));
    return (uint64_t)n_chunks * (uint64_t)a->n_kv_heads * kv_chunk_bytes(a);
}

// ---- One head

typedef float kv_four __attribute__((vector_size(16), aligned(4), may_alias));

// The sums come before any product, so no compiler can fuse the two.
void kv_rotate(float *x, int n, int length) {
    if (length == 0) return;
    kv_four *v = (kv_four *)x;
    for (int apart = 1; apart < length / 4; apart *= 2)
        for (int first = 0; first < n / 4; first += 2 * apart)
            for (int i = first; i < first + apart; i++) {
                kv_four sum = v[i] + v[i + apart];
                v[i + apart] = v[i] - v[i + apart];
                v[i] = sum;
            }
    float scale = 1 / sqrtf((float)length);
    for (int i = 0; i < n / 4; i++) {
        kv_four a = v[i],
                b = (kv_four){a[0], a[0], a[2], a[2]} + (kv_four){a[1], -a[1], a[3], -a[3]};
        v[i] = ((kv_four){b[0], b[1], b[0], b[1]} + (kv_four){b[2], b[3], -b[2], -b[3]}) * scale;
    }
}

static float *kv_turns(const cpu_job *j, const rope *r, int row) {
    const rope *ropes = j->cpu->net->ropes;
    size_t before = r == ropes ? 0 : (size_t)ropes[0].n_pairs;
    return j->cpu->rotations +
           2 * ((size_t)row * (size_t)(ropes[0].n_pairs + ropes[1].n_pairs) + before);
}

void cpu_set_rotations(const cpu_job *j) {
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        for (const rope *r = j->cpu->net->ropes; r < j->cpu->net->ropes + 2; r++) {
            float *to = kv_turns(j, r, row);
            for (int i = 0; i < r->n_pairs; i++) {
                double angle = j->cpu->rows[row].position * r->frequencies[i];
                *to++ = (float)(r->magnitude * cos(angle));
                *to++ = (float)(r->magnitude * sin(angle));
            }
        }
    }
}

// Products of floats are exact as doubles, so it makes no difference whether the compiler fuses
// them.
static void kv_apply_rope(const cpu_job *j, float *head, int row) {
    const attention *a = j->op->attention;
    const rope *r = a->rope;
    const float *turn = kv_turns(j, r, row);
    float *x = head + (attention_is_latent(a) ? a->value_size : 0);
    int stride = r->adjacent ? 2 : 1, apart = r->adjacent ? 1 : r->n_pairs;
    for (int i = 0; i < r->n_pairs * stride; i += stride, turn += 2) {
        double first = x[i], second = x[i + apart];
        x[i] = (float)(first * turn[0] - second * turn[1]);
        x[i + apart] = (float)(first * turn[1] + second * turn[0]);
    }
    kv_rotate(head, a->key_size, attention_rotation(a, false));
}

static void kv_layer_norm(const cpu_job *j, float *x, const attention *a) {
    const float *weights = job_vector(j, a->k_norm), *bias = job_vector(j, a->k_norm_bias);
    float sum = 0, n = (float)a->key_size;
    for (int i = 0; i < a->key_size; i++) sum += x[i];
    for (int i = 0; i < a->key_size; i++) x[i] -= sum / n;
    float factor = 1 / sqrtf(j->kernels->sum_squares(x, a->key_size) / n + 1e-6F);
    for (int i = 0; i < a->key_size; i++) x[i] = fused(x[i] * factor, weights[i], bias[i]);
}

// Copies head `index` of a slice to `to`, and returns the end of the copy.
static float *kv_take_head(const cpu_job *j, float *to, slice s, int row, int index, int n_heads) {
    size_t n = (size_t)(s.width / n_heads);
    return (float *)memcpy(to, job_row(j, s, row) + (size_t)index * n, n * sizeof *to) + n;
}

static void kv_prepare_query(const cpu_job *j, int row, int index) {
    const attention *a = j->op->attention;
    float *head = j->ws->head, *rest = kv_take_head(j, head, j->op->in[0], row, index, a->n_heads);
    if (attention_is_latent(a)) kv_take_head(j, rest, j->op->in[3], row, index, a->n_heads);
    if (a->q_norm && !a->norms_all_heads) job_rms_norm(j, head, head, a->q_norm);
    kv_apply_rope(j, head, row);
    j->kernels->scale(head, head, a->score_scale, NULL, round_up(a->key_size, SUM_LANES));
    memcpy(job_row(j, j->op->out[0], row) + (size_t)index * (size_t)a->key_size, head,
           (size_t)a->key_size * sizeof *head);
}

// ---- Storing

// Q4_0 gives the largest magnitude the code that has no opposite, and then fits the scale to the
// codes.
static void kv_encode_q4(uint8_t *block, const float *x) {
    float extreme = 0, along = 0;
    int energy = 0;
    for (int i = 0; i < GROUP; i++)
        extreme = fabsf(x[i]) <= fabsf(extreme) || isnan(extreme) ? extreme : x[i];
    float factor = fabsf(extreme) > 1e-30F ? -8 / extreme : 0;
    memset(block + 2, 0, GROUP / 2);
    for (int i = 0; i < GROUP; i++) {
        int code = min_int((int8_t)float_to_bits(fused(x[i], factor, ROUNDER)), 7);
        block[2 + i % 16] |= (uint8_t)(((code + 8) & 15) << i / 16 * 4); // a NaN has any code
        along = fused(x[i], (float)code, along);
        energy += code * code;
    }
    memcpy(block, &(uint16_t){half_from_float(along / (float)max_int(energy, 1))}, 2);
}

// Writes `n` values in the layout of a file's row.
static void kv_encode(const cpu_job *j, uint8_t *to, const format *f, const float *x, int n) {
    for (int i = 0; i < n; i += f->block_weights, to += f->block_bytes) {
        activation_group g;
        if (f->id == FORMAT_F16) {
            memcpy(to, &(uint16_t){half_from_float(x[i])}, 2);
        } else if (f->id == FORMAT_Q8_0) {
            j->kernels->quantize(&g, x + i, 1);
            memcpy(to, &(uint16_t){half_from_float(g.scale)}, 2);
            memcpy(to + 2, g.values, GROUP);
        } else {
            kv_encode_q4(to, x + i);
        }
    }
}

// All three formats are a half, and then words.
static void kv_insert_key(const cpu_job *j, uint8_t *panel, size_t row, const float *key) {
    const attention *a = j->op->attention;
    const format *f = a->key_format;
    for (int i = 0; i < a->key_size;
         i += f->block_weights, panel += (size_t)f->block_bytes * PANEL_ROWS) {
        uint8_t block[2 + GROUP];
        kv_encode(j, block, f, key + i, 1);
        memcpy(panel + 2 * row, block, 2);
        for (size_t at = 2; at < (size_t)f->block_bytes; at += 4)
            memcpy(panel + at * PANEL_ROWS + 4 * row, block + at, 4);
    }
}

static void kv_store(const cpu_job *j, int row, int kv_head) {
    const attention *a = j->op->attention;
    struct row_place place = j->cpu->rows[row];
    size_t at = (size_t)place.position % KV_CHUNK;
    uint8_t *chunk = kv_chunk(j, place.span, place.position / KV_CHUNK, kv_head);
    float *head = j->ws->head;
    kv_take_head(j, head, j->op->in[1], row, kv_head, a->n_kv_heads);
    if (a->k_norm_bias)
        kv_layer_norm(j, head, a);
    else if (a->k_norm && !a->norms_all_heads)
        job_rms_norm(j, head, head, a->k_norm);
    kv_apply_rope(j, head, row);
    if (attention_is_latent(a))
        kv_encode(j, chunk + at * kv_key_bytes(a), a->key_format, head, a->key_size);
    else
        kv_insert_key(j, chunk + at / PANEL_ROWS * PANEL_ROWS * kv_key_bytes(a), at % PANEL_ROWS,
                      head);
    if (!j->op->in[2].width) return;

    kv_take_head(j, head, j->op->in[2], row, kv_head, a->n_kv_heads);
    if (a->norms_values) {
        float mean = j->kernels->sum_squares(head, a->value_size) / (float)a->value_size;
        j->kernels->scale(head, head, 1 / sqrtf(mean + j->cpu->net->norm_epsilon), NULL,
                          round_up(a->value_size, SUM_LANES));
    }
    kv_rotate(head, a->value_size, attention_rotation(a, true));
    uint8_t *column = chunk + KV_CHUNK * kv_key_bytes(a) + at * kv_column_bytes(a);
    for (int i = 0; i < a->value_size; i += PANEL_ROWS, column += KV_CHUNK * kv_column_bytes(a))
        kv_encode(j, column, a->value_format, head + i, min_int(a->value_size - i, PANEL_ROWS));
}

// A task is one head over a run of rows, since neighbouring keys share cache lines. The KV heads,
// which take longer, are spread among the others.
void cpu_cache(const cpu_job *j) {
    const attention *a = j->op->attention;
    int per_kv_head = a->n_heads / a->n_kv_heads + 1, per_run = a->n_kv_heads * per_kv_head;
    for (int task;
         (task = pool_next(j->thread, divide_up(j->n_rows, PANEL_ROWS) * per_run)) >= 0;) {
        int first = task / per_run * PANEL_ROWS, kv_head = task % per_run / per_kv_head,
            query = task % per_kv_head - 1;
        for (int row = first; row < min_int(first + PANEL_ROWS, j->n_rows); row++) {
            if (query < 0)
                kv_store(j, row, kv_head);
            else
                kv_prepare_query(j, row, kv_head * (per_kv_head - 1) + query);
        }
    }
}

// ==== src/cpu/limits.c
// limits.c: how fast the device's own threads can read memory and multiply, with nothing else to
// do.

enum { LIMITS_ROUNDS = 8, LIMITS_TURNS = 1 << 16, LIMITS_AHEAD = 6144 };

// Bytes to read: so many that no cache holds much of them, unless it also holds the model.
enum { LIMITS_LEAST_BYTES = 1 << 30, LIMITS_THREAD_BYTES = 64 << 20 };

// Runs LIMITS_TURNS turns of independent instructions, and returns their multiply-adds.
typedef double limits_loop(void);

typedef struct limits_trial {
    const cpu *cpu;
    int n_streams;
    limits_loop *loop;
    double deadline;
    _Atomic uint64_t amount;
} limits_trial;

// ---- Memory

// The weights themselves are read, each node's by its own threads.
static void limits_read(pool_thread *thread, void *context) {
    limits_trial *t = context;
    const cpu *c = t->cpu;
    const uint8_t *data = c->stores[thread->node].data;
    uint64_t size = c->stores[thread->node].size;
    for (int i = 0; c->config.mapped && i < c->net->gguf->n_files; i++) {
        const file *f = &c->net->gguf->files[i];
        uint64_t share = f->size / (uint64_t)c->n_nodes;
        if (share > size) data = f->memory + share * (uint64_t)thread->node, size = share;
    }
    uint64_t most = max_u64(LIMITS_LEAST_BYTES / thread->n_threads, LIMITS_THREAD_BYTES);
    size = min_u64(size / (uint64_t)thread->n_node_threads, most);
    data += size * (uint64_t)thread->node_rank;
    size /= (uint64_t)t->n_streams;
    for (uint64_t pass = 0; size > 0 && pass <= LIMITS_THREAD_BYTES / 8 / size; pass++) {
        for (uint64_t at = 0; at < size; at += CACHE_LINE) {
            for (int i = 0; i < t->n_streams; i++) {
                const uint8_t *line = data + (uint64_t)i * size + at;
                __builtin_prefetch(line + LIMITS_AHEAD, 0, 2);
                (void)*(const volatile uint8_t *)line;
            }
        }
        t->amount += size * (uint64_t)t->n_streams;
    }
}

// ---- Arithmetic

#define LIMITS_EACH(instructions)                                                                  \
    ".irp r,0,1,2,3,4,5,6,7,8,9,10,11\n\t" instructions "\n\t.endr\n\t"

#if defined(__x86_64__)
#define LIMITS_LOOP(name, n_products, instructions)                                                \
    static double name(void) {                                                                     \
        int n = LIMITS_TURNS;                                                                      \
        __asm__ volatile(                                                                          \
            "vzeroall\n1:\n\t" LIMITS_EACH(instructions) "dec %0\n\tjnz 1b\n\tvzeroupper"          \
            : "+r"(n)                                                                              \
            :                                                                                      \
            : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",        \
              "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                       \
        return 12.0 * LIMITS_TURNS * (n_products);                                                 \
    }

// Without a dot instruction, the most that can be done is to sum pairs of products in 16 bits.
LIMITS_LOOP(limits_avx2, 32,
            "vpmaddubsw %%ymm15,%%ymm14,%%ymm13\n\tvpaddw %%ymm13,%%ymm\\r,%%ymm\\r")
LIMITS_LOOP(limits_avx512, 64,
            "vpmaddubsw %%zmm15,%%zmm14,%%zmm13\n\tvpaddw %%zmm13,%%zmm\\r,%%zmm\\r")
LIMITS_LOOP(limits_vnni, 64, "vpdpbusd %%zmm15,%%zmm14,%%zmm\\r")

static limits_loop *limits_find_loop(const kernels *k) {
    return k == avx512_vnni_kernels() ? limits_vnni
           : k == avx512_kernels()    ? limits_avx512
           : k == avx2_kernels()      ? limits_avx2
                                      : NULL;
}
#elif defined(__aarch64__)
#define LIMITS_LOOP(name, n_products, instructions)                                                \
    static double name(void) {                                                                     \
        int n = LIMITS_TURNS;                                                                      \
        __asm__ volatile("1:\n\t" LIMITS_EACH(instructions) "subs %w0, %w0, 1\n\tb.ne 1b"          \
                         : "+r"(n)                                                                 \
                         :                                                                         \
                         : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9",       \
                           "v10", "v11");                                                          \
        return 12.0 * LIMITS_TURNS * (n_products);                                                 \
    }

// The last two are sdot and smmla of v30 and v31, in numbers so that any assembler takes them.
LIMITS_LOOP(limits_neon, 8, "smlal v\\r\\().8h, v30.8b, v31.8b")
LIMITS_LOOP(limits_dotprod, 16, ".inst 0x4e9f97c0 + \\r")
LIMITS_LOOP(limits_i8mm, 32, ".inst 0x4e9fa7c0 + \\r")

static limits_loop *limits_find_loop(const kernels *k) {
    return strcmp(k->name, "i8mm") == 0      ? limits_i8mm
           : strcmp(k->name, "dotprod") == 0 ? limits_dotprod
           : strcmp(k->name, "neon") == 0    ? limits_neon
                                             : NULL;
}
#else
static limits_loop *limits_find_loop(const kernels *k) { return (void)k, NULL; }
#endif

#undef LIMITS_EACH
#undef LIMITS_LOOP

// All threads stop at one time, so that small cores count for what they are.
static void limits_multiply(pool_thread *thread, void *context) {
    limits_trial *t = context;
    double n_done = 0;
    (void)thread;
    do n_done += t->loop();
    while (thread_seconds() < t->deadline);
    t->amount += (uint64_t)n_done;
}

static double limits_rate(limits_trial *t, int n_threads, pool_job *job) {
    double began = thread_seconds();
    t->deadline = began + 0.01;
    t->amount = 0;
    pool_run(t->cpu->pool, n_threads, job, t);
    return (double)t->amount / (thread_seconds() - began);
}

// The best round counts. CPUs differ in how many streams a thread they read fastest.
infer_limits cpu_limits(device *d) {
    const cpu *c = (const cpu *)d;
    limits_trial t = {c, .loop = limits_find_loop(c->kernels)};
    infer_limits best = {0};
    for (int round = 0; round < LIMITS_ROUNDS; round++) {
        t.n_streams = 1 << round % 4;
        best.bytes = fmax(best.bytes, limits_rate(&t, c->config.n_threads, limits_read));
    }
    for (int round = 0; t.loop && round < LIMITS_ROUNDS; round++)
        best.multiply_adds =
            fmax(best.multiply_adds, limits_rate(&t, c->config.n_threads_batch, limits_multiply));
    return best;
}

// ==== src/cpu/memory.c
// memory.c: what the CPU device allocates. The budget is measured by the code that allocates.

// Hands out memory from an arena, or with no arena only adds it up. Failure is sticky.
typedef struct tally {
    arena *arena;
    infer_error *err;
    uint64_t bytes;
    bool failed;
} tally;

// The largest that each thing gets in the blocks that the device owns.
typedef struct extents {
    int n_in;        // of a matrix
    int input_width; // of an op that multiplies
    int float_width; // of one that norms or gates its input first
    int n_experts, n_choices, n_router_panels;
    int head_size, partial_floats;
    bool has_indexer;
    size_t row_partial_floats, staging_bytes;
} extents;

static void *memory_take(tally *t, uint64_t count, uint64_t size) {
    t->bytes += count * size + (uint64_t)2 * CACHE_LINE;
    if (!t->arena || t->failed) return NULL;
    void *memory = arena_reserve(t->arena, (size_t)count, (size_t)size, t->err);
    t->failed = !memory;
    if (memory) machine_prefer_huge_pages(memory, (size_t)(count * size));
    return memory;
}

// An odd number of cache lines, so that a column does not fall into one cache set.
static size_t memory_stride(int width) { return (size_t)round_up(width, GROUP) + 16; }

static void memory_extend_by_op(extents *e, const op *o, int n_ctx) {
    if (o->kind == OP_PROJECT || o->kind == OP_EXPAND || o->kind == OP_COMBINE)
        e->input_width = max_int(e->input_width, o->in[0].width);
    if (o->norm || o->gate) e->float_width = max_int(e->float_width, o->in[0].width);
    if (cpu_is_router(o)) {
        slice last = o->out[o->n_matrices - 1];
        e->n_router_panels =
            max_int(e->n_router_panels, divide_up(last.first + last.width, PANEL_ROWS));
    }
    if (o->kind == OP_EXPAND) {
        e->n_experts = max_int(e->n_experts, o->feed_forward->n_experts + 1);
        e->n_choices = max_int(e->n_choices, o->feed_forward->n_used + 1);
    }
    const attention *a = o->attention;
    if (a) e->head_size = max_int(e->head_size, max_int(a->key_size, a->value_size));
    e->has_indexer |= o->kind == OP_INDEX;
    if (a && o->kind == OP_ATTEND) {
        e->partial_floats = max_int(e->partial_floats, cpu_partial_floats(a));
        e->row_partial_floats =
            max_u64(e->row_partial_floats, (size_t)a->n_heads * (size_t)cpu_partial_floats(a) *
                                               (size_t)cpu_attended_chunks(a, n_ctx));
    }
}

static extents memory_extents(const cpu_config *config) {
    const plan *p = config->plan;
    extents e = {0};
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (config->blocks[o->block - p->net->blocks]) memory_extend_by_op(&e, o, config->n_ctx);
    for (const weight *w = p->net->weights; w < p->net->weights + p->net->n_weights; w++) {
        if (!network_uses(p->net, config->blocks, w)) continue;
        e.staging_bytes = max_u64(e.staging_bytes, cpu_staging_bytes(w));
        if (w->format->code_bits) e.n_in = max_int(e.n_in, w->n_in);
    }
    return e;
}

static operand memory_operand(tally *t, const extents *e, int n_rows) {
    operand o = {.float_stride = memory_stride(e->float_width),
                 .group_stride = (size_t)divide_up(e->input_width, GROUP)};
    o.floats = memory_take(t, (uint64_t)n_rows * o.float_stride, sizeof(float));
    o.groups = memory_take(t, (uint64_t)n_rows * o.group_stride, sizeof *o.groups);
    return o;
}

static workspace memory_workspace(tally *t, const extents *e, int n_batch) {
    uint64_t n_choices = (uint64_t)n_batch * (uint64_t)e->n_choices;
    uint64_t tile_groups = (uint64_t)min_int(n_batch, TILE_TOKENS) * (uint64_t)(e->n_in / GROUP);
    workspace ws = {.prepared = memory_operand(t, e, FEW_ROWS)};
    ws.gathered = memory_take(t, tile_groups, sizeof *ws.gathered);
    ws.staging = memory_take(t, e->staging_bytes, 1);
    ws.choices = memory_take(t, (uint64_t)FEW_ROWS * (uint64_t)e->n_choices, sizeof(choice));
    ws.sorted = memory_take(t, n_choices, sizeof(choice));
    ws.expert_ends = memory_take(t, (uint64_t)e->n_experts + 1, sizeof(int));
    ws.tiles = memory_take(t, (uint64_t)e->n_experts + n_choices / TILE_TOKENS, sizeof(token_tile));
    ws.scores = memory_take(t, QUERY_BLOCK, SCORE_STRIDE * sizeof(float));
    ws.head = memory_take(t, memory_stride(e->head_size), sizeof(float));
    ws.query_groups =
        memory_take(t, QUERY_BLOCK, (size_t)(e->head_size / GROUP) * sizeof(activation_group));
    ws.kv_panel =
        memory_take(t, PANEL_ROWS, max_u64(2 * (size_t)e->head_size, KV_CHUNK * sizeof(float)));
    for (int i = 0; i < 2; i++) {
        ws.sums[i] = memory_take(t, TILE_TOKENS, PANEL_ROWS * sizeof(float));
        ws.partials[i] = memory_take(t, QUERY_BLOCK, (size_t)e->partial_floats * sizeof(float));
    }
    return ws;
}

static void memory_buffers(tally *t, cpu *c) {
    const cpu_config *config = &c->config;
    const network *net = config->plan->net;
    const extents e = memory_extents(config);
    uint64_t n_rows = (uint64_t)config->n_batch;
    for (int i = 0; i < N_BUFFERS; i++) {
        c->strides[i] = memory_stride(config->plan->widths[i]);
        c->buffers[i] = memory_take(t, n_rows * c->strides[i], sizeof(float));
    }
    c->prepared = memory_operand(t, &e, config->n_batch);
    c->choices = memory_take(t, n_rows * (uint64_t)e.n_choices, sizeof(choice));
    c->routers = memory_take(t, (uint64_t)e.n_router_panels, sizeof *c->routers);
    for (int i = 0; c->routers && i < e.n_router_panels; i++) atomic_init(&c->routers[i].n_done, 0);
    c->rotations =
        memory_take(t, n_rows * ((uint64_t)net->ropes[0].n_pairs + (uint64_t)net->ropes[1].n_pairs),
                    2 * sizeof(float));
    c->n_partial_floats = (size_t)min_int(config->n_batch, FEW_ROWS) * e.row_partial_floats;
    c->partials = memory_take(t, c->n_partial_floats, sizeof(float));
    c->span_sessions = memory_take(t, n_rows, sizeof(cpu_session *));
    c->rows = memory_take(t, n_rows, sizeof *c->rows);
    if (config->profiler.hook)
        c->times = memory_take(t, (uint64_t)config->plan->n_ops + 1, sizeof(double));
    // For any number of nodes, since the machine that plans a budget may not be this one.
    c->weights = memory_take(t, (uint64_t)net->n_weights * SEATING_MAX_NODES, sizeof *c->weights);
    int n_threads = max_int(config->n_threads, config->n_threads_batch);
    c->n_ranked_rows = e.has_indexer ? min_int(config->n_batch, max_int(n_threads, FEW_ROWS)) : 0;
    c->ranks =
        memory_take(t, (uint64_t)c->n_ranked_rows * (uint64_t)config->n_ctx, sizeof *c->ranks);
    c->workspaces = memory_take(t, (uint64_t)n_threads, sizeof(workspace));
    for (int i = 0; i < n_threads; i++) {
        workspace ws = memory_workspace(t, &e, config->n_batch);
        if (c->workspaces) c->workspaces[i] = ws;
    }
}

static void **memory_states(tally *t, const cpu_config *config, int n_ctx) {
    const plan *p = config->plan;
    void **states = memory_take(t, (uint64_t)p->net->n_blocks, sizeof *states);
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++) {
        int block = (int)(o->block - p->net->blocks);
        if (!config->blocks[block] || (o->kind != OP_CACHE && o->kind != OP_RECUR)) continue;
        void *state = memory_take(t,
                                  o->attention ? cpu_kv_bytes(o->attention, n_ctx, config->n_batch)
                                               : cpu_recurrent_bytes(&o->block->delta_net),
                                  1);
        if (states) states[o->attention ? o->attention->cache : block] = state;
    }
    return states;
}

bool cpu_allocate_buffers(cpu *c, infer_error *err) {
    tally t = {.arena = &c->arena, .err = err};
    memory_buffers(&t, c);
    return !t.failed;
}

bool cpu_allocate_states(const cpu *c, cpu_session *s, int n_ctx, infer_error *err) {
    tally t = {.arena = &s->link.arena, .err = err};
    s->states = memory_states(&t, &c->config, n_ctx);
    return !t.failed;
}

footprint cpu_measure(const cpu_config *config) {
    const network *net = config->plan->net;
    tally buffers = {0}, session = {0};
    memory_buffers(&buffers, &(cpu){.config = *config});
    memory_states(&session, config, config->n_ctx);
    footprint f = {.buffers = buffers.bytes, .session = session.bytes};
    f.buffers += sizeof(cpu) + pool_bytes(max_int(config->n_threads, config->n_threads_batch));
    for (int i = 0; i < net->n_weights; i++)
        f.weights += cpu_weight_bytes(config, &net->weights[i]);
    return f;
}

// ==== src/cpu/panel.c
// panel.c: interleaves rows. With --mmap this runs on every token, so it uses 16-byte vectors,
// which every 64-bit CPU has.

typedef uint32_t panel_words __attribute__((vector_size(16)));
typedef uint16_t panel_halves __attribute__((vector_size(16)));

#define PANEL_INLINE static inline __attribute__((always_inline))

// Alternates the fields of the first (or the second) half of two vectors.
PANEL_INLINE panel_words panel_zip(panel_words a, panel_words b, int field, int half) {
    int i = 2 * half, j = 4 * half;
    if (field == 4) return (panel_words){a[i], b[i], a[i + 1], b[i + 1]};
    panel_halves c = (panel_halves)a, d = (panel_halves)b;
    return (panel_words)(panel_halves){c[j],     d[j],     c[j + 1], d[j + 1],
                                       c[j + 2], d[j + 2], c[j + 3], d[j + 3]};
}

// Transposes a square of 16 bytes a side; log2(n) rounds of zips do that to n rows.
PANEL_INLINE void panel_transpose(uint8_t *panel, const uint8_t *const *rows, size_t at,
                                  int field) {
    const int n = 16 / field;
    panel_words v[8], zipped[8];
#pragma GCC unroll 8
    for (int i = 0; i < n; i++) memcpy(&v[i], rows[i] + at, 16);
#pragma GCC unroll 3
    for (int round = 1; round < n; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < n; i++) zipped[i] = panel_zip(v[i / 2], v[i / 2 + n / 2], field, i % 2);
#pragma GCC unroll 8
        for (int i = 0; i < n; i++) v[i] = zipped[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < n; i++) memcpy(panel + (at + (size_t)i * field) * PANEL_ROWS, &v[i], 16);
}

// Interleaves bytes [from, to) of the rows, in fields of 2 or 4 bytes.
PANEL_INLINE void panel_interleave(uint8_t *panel, const uint8_t *const *rows, size_t from,
                                   size_t to, int field) {
    if (to - from < 16) {
        for (size_t at = from; at < to; at += (size_t)field)
#pragma GCC unroll 8
            for (size_t r = 0; r < PANEL_ROWS; r++)
                memcpy(panel + at * PANEL_ROWS + r * (size_t)field, rows[r] + at, (size_t)field);
        return;
    }
    // A line of each row at a time, as rows that share a cache set would evict each other.
    for (size_t line = from; line < to; line += CACHE_LINE)
        for (size_t r = 0; r < PANEL_ROWS; r += (size_t)(16 / field))
            for (size_t at = line; at < min_u64(line + CACHE_LINE, to); at += 16)
                panel_transpose(panel + r * (size_t)field, rows + r, min_u64(at, to - 16), field);
}

void panel_pack(uint8_t *panel, const uint8_t *const rows[PANEL_ROWS], const format *f,
                size_t row_bytes) {
    // A row of floats has one kind of field, so it counts as one block.
    size_t size = f->code_bits ? (size_t)f->block_bytes : row_bytes;
    size_t head = f->head_bytes == f->block_bytes ? size : (size_t)f->head_bytes;
    for (size_t at = 0; at < row_bytes; at += size) {
        size_t tail = at + size - (size_t)f->tail_bytes;
        if (head == 1)
            for (size_t r = 0; r < PANEL_ROWS; r++) panel[at * PANEL_ROWS + r] = rows[r][at];
        else
            panel_interleave(panel, rows, at, at + head, 2);
        panel_interleave(panel, rows, at + head, tail, 4);
        panel_interleave(panel, rows, tail, at + size, 2);
    }
}

void panel_extract(uint8_t *out, const uint8_t *panel, int row, const format *f, size_t from,
                   size_t to) {
    for (size_t block = from; block < to; block += (size_t)f->block_bytes) {
        for (int at = 0; at < f->block_bytes;) {
            bool is_half = at < f->head_bytes || at >= f->block_bytes - f->tail_bytes;
            int size = f->head_bytes == 1 && at == 0 ? 1 : is_half ? 2 : 4;
            const uint8_t *field = panel + (block + (size_t)at) * PANEL_ROWS + (size_t)row * size;
            if (size == 4)
                memcpy(out, field, 4);
            else if (size == 2)
                memcpy(out, field, 2);
            else
                *out = *field;
            at += size;
            out += size;
        }
    }
}

#undef PANEL_INLINE

// ==== src/cpu/project.c
// project.c: matrix products. A task is one panel of a matrix times one tile of tokens.

static void project_prepare_row(const cpu_job *j, const operand *to, int row, float *floats) {
    const op *o = j->op;
    const float *x = job_row(j, o->in[0], row);
    int width = o->in[0].width;
    if (o->norm) {
        for (int at = 0; at < width; at += o->norm->n_out)
            job_rms_norm(j, floats + at, x + at, o->norm);
        x = floats;
    }
    if (o->gate) {
        j->kernels->gate(floats, x, job_row(j, o->in[1], row), o->gate == GATE_SILU,
                         round_up(width, SUM_LANES));
        x = floats;
    }
    if (to->groups)
        j->kernels->quantize(to->groups + (size_t)row * to->group_stride, x, width / GROUP);
}

operand cpu_prepare(const cpu_job *j, const linear *matrices, int n_matrices) {
    bool few = j->n_rows <= FEW_ROWS, wants_floats = false, wants_groups = false;
    for (int i = 0; i < n_matrices; i++) {
        const weight *w = matrices[i].matrix;
        if (w) *(w->format->code_bits ? &wants_groups : &wants_floats) = true;
    }
    operand result = few ? j->ws->prepared : j->cpu->prepared;
    if (!wants_groups) result.groups = NULL;
    int first = few ? 0 : job_first_row(j, 0), end = few ? j->n_rows : job_first_row(j, 1);
    for (int row = first; row < end; row++) {
        float *kept = result.floats + (size_t)row * result.float_stride;
        project_prepare_row(j, &result, row, wants_floats ? kept : j->ws->prepared.floats);
    }
    if (!few) pool_barrier(j->thread);
    if (!j->op->norm && !j->op->gate) {
        result.floats = job_row(j, j->op->in[0], 0);
        result.float_stride = j->cpu->strides[j->op->in[0].buffer];
    }
    return result;
}

int cpu_tile_size(int n, int n_tiles) {
    return round_up(divide_up(n, max_int(divide_up(n, TILE_TOKENS), n_tiles)), 4);
}

void cpu_load_tile(const cpu_job *j, const operand *in, token_tile tile, int n_in,
                   bool at_columns) {
    workspace *ws = j->ws;
    ws->tile_groups = ws->gathered;
    for (int t = 0; t < tile.n; t++) {
        size_t row = (size_t)(tile.choices ? tile.choices[t].row : tile.first + t);
        size_t column = tile.choices && at_columns ? (size_t)tile.choices[t].column : 0;
        ws->tile_floats[t] = in->floats + row * in->float_stride + column;
        if (!in->groups) continue;
        const activation_group *groups = in->groups + row * in->group_stride + column / GROUP;
        if (tile.n == 1) ws->tile_groups = groups;
        for (int g = 0; g < n_in / GROUP && tile.n > 1; g++)
            ws->gathered[g * tile.n + t] = groups[g];
    }
}

void cpu_multiply(const cpu_job *j, linear l, int expert, int panel, int n_tokens, float *sums) {
    const float *bias = job_vector(j, l.matrix->bias);
    j->kernels->multiply(&(product){
        .format = l.matrix->format,
        .panel = cpu_panel(j, l.matrix, expert, panel),
        .bias = bias ? bias + (size_t)expert * (size_t)round_up(l.matrix->n_out, PANEL_ROWS) +
                           (size_t)panel * PANEL_ROWS
                     : NULL,
        .n_in = l.matrix->n_in,
        .n_tokens = n_tokens,
        .groups = j->ws->tile_groups,
        .floats = j->ws->tile_floats,
        .out = sums,
        .out_stride = PANEL_ROWS,
    });
}

// cap tanh(x / cap) = 2 cap sigmoid(2 x / cap) - cap
static void project_cap(const cpu_job *j, float *sums, float cap) {
    float tops[PANEL_ROWS];
    for (int i = 0; i < PANEL_ROWS; i++) tops[i] = 2 * cap;
    j->kernels->scale(sums, sums, 2 / cap, NULL, PANEL_ROWS);
    j->kernels->gate(sums, tops, sums, false, PANEL_ROWS);
    j->kernels->blend(sums, 1, tops, -0.5F, PANEL_ROWS);
}

static void project_store(const cpu_job *j, slice out, int panel, token_tile tile) {
    int column = panel * PANEL_ROWS, n = min_int(PANEL_ROWS, out.width - column);
    for (int t = 0; t < tile.n; t++) {
        float *row = job_row(j, out, tile.first + t);
        if (!row) continue; // only its hidden state is wanted
        float *to = row + column;
        prefetch_floats(to + PANEL_ROWS, PANEL_ROWS);
        float *sums = j->ws->sums[0] + (size_t)t * PANEL_ROWS,
              cap = op_cap(j->cpu->config.plan, j->op);
        if (cap > 0) project_cap(j, sums, cap);
        if (j->op->adds)
            j->kernels->blend(to, 1, sums, 1, PANEL_ROWS);
        else if (n == PANEL_ROWS)
            memcpy(to, sums, PANEL_ROWS * sizeof *to);
        else
            memcpy(to, sums, (size_t)n * sizeof *to);
    }
}

// Each head has a matrix of its own. A task is all of a node's panels of one.
static void project_heads(const cpu_job *j, const operand *in) {
    linear l = j->op->matrices[0];
    const weight *w = l.matrix;
    panel_run run = job_panels(j, l);
    int size = cpu_tile_size(j->n_rows, 1), n_tiles = divide_up(j->n_rows, size);
    for (int task; (task = pool_next_in_node(j->thread, w->n_experts * n_tiles)) >= 0;) {
        int head = task / n_tiles, first = task % n_tiles * size;
        token_tile tile = {NULL, first, min_int(size, j->n_rows - first)};
        operand own = *in;
        own.floats += (size_t)head * (size_t)w->n_in;
        if (own.groups) own.groups += (size_t)head * (size_t)w->n_in / GROUP;
        cpu_load_tile(j, &own, tile, w->n_in, false);
        slice out = {j->op->out[0].buffer, j->op->out[0].first + head * w->n_out, w->n_out};
        for (int panel = run.first; panel < run.first + run.n; panel++) {
            cpu_multiply(j, l, head, panel, tile.n, j->ws->sums[0]);
            project_store(j, out, panel, tile);
        }
    }
}

// A node's panels of all the op's matrices form one list, so that they need one barrier between
// them. If they are fewer than its threads, tiles get smaller, and a router's parts become tasks.
void cpu_project(const cpu_job *j) {
    const op *o = j->op;
    operand in = cpu_prepare(j, o->matrices, o->n_matrices);
    panel_run runs[OP_MAX_SLICES] = {{0}};
    int n_panels = 0, loaded = -1;
    for (int i = 0; i < o->n_matrices; i++) n_panels += (runs[i] = job_panels(j, o->matrices[i])).n;
    if (n_panels == 0 || j->n_rows == 0) return;
    if (o->matrices[0].matrix->n_experts > 1) {
        project_heads(j, &in);
        return;
    }
    int n_sharers = j->cpu->config.mapped ? 1 : j->thread->n_node_threads / n_panels;
    int size = cpu_tile_size(j->n_rows, n_sharers);
    bool is_router = cpu_is_router(o),
         by_part = is_router && j->n_rows <= FEW_ROWS && n_sharers > 1;
    int n_tasks = n_panels * (by_part ? ROUTER_PARTS : divide_up(j->n_rows, size));
    for (int task; (task = pool_next_in_node(j->thread, n_tasks)) >= 0;) {
        int first = by_part ? 0 : task / n_panels * size, panel = task % n_panels, i = 0;
        token_tile tile = {NULL, first, min_int(size, j->n_rows - first)};
        if (first != loaded) cpu_load_tile(j, &in, tile, o->in[0].width, false);
        loaded = first;
        while (panel >= runs[i].n) panel -= runs[i++].n;
        panel += runs[i].first;
        if (!is_router)
            cpu_multiply(j, o->matrices[i], 0, panel, tile.n, j->ws->sums[0]);
        else if (!by_part)
            cpu_route(j, i, panel, tile.n);
        else if (!cpu_route_part(j, i, panel, task / n_panels))
            continue;
        project_store(j, o->out[i], panel, tile);
    }
}

// ==== src/cpu/router.c
// router.c: a router's product. It has only a few panels, of long rows of floats, which would leave
// most threads of a large machine waiting. So its sums are taken in parts and added in order: by
// one thread, or by the last to finish of several.

bool cpu_is_router(const op *o) {
    bool is_router = o->kind == OP_PROJECT && o->feed_forward;
    for (int i = 0; is_router && i < o->n_matrices; i++)
        is_router = !o->matrices[i].matrix->format->code_bits;
    return is_router;
}

// The product of all the inputs, with nowhere to go yet.
static product router_product(const cpu_job *j, int index, int panel, int n_tokens) {
    const weight *w = j->op->matrices[index].matrix;
    const float *bias = job_vector(j, w->bias);
    return (product){w->format,
                     cpu_panel(j, w, 0, panel),
                     bias ? bias + (size_t)panel * PANEL_ROWS : NULL,
                     w->n_in,
                     n_tokens,
                     .out_stride = PANEL_ROWS};
}

static void router_multiply(const cpu_job *j, product p, int part, float *out) {
    const float *inputs[TILE_TOKENS];
    int first = p.n_in * part / ROUTER_PARTS;
    for (int t = 0; t < p.n_tokens; t++) inputs[t] = j->ws->tile_floats[t] + first;
    p.panel += PANEL_ROWS * format_bytes(p.format, first);
    p.n_in = p.n_in * (part + 1) / ROUTER_PARTS - first;
    if (part > 0) p.bias = NULL;
    p.floats = inputs;
    p.out = out;
    j->kernels->multiply(&p);
}

void cpu_route(const cpu_job *j, int index, int panel, int n_tokens) {
    float *const *sums = j->ws->sums;
    product p = router_product(j, index, panel, n_tokens);
    router_multiply(j, p, 0, sums[0]);
    for (int part = 1; part < ROUTER_PARTS; part++) {
        router_multiply(j, p, part, sums[1]);
        j->kernels->blend(sums[0], 1, sums[1], 1, n_tokens * PANEL_ROWS);
    }
}

bool cpu_route_part(const cpu_job *j, int index, int panel, int part) {
    router_sums *shared = &j->cpu->routers[j->op->out[index].first / PANEL_ROWS + panel];
    router_multiply(j, router_product(j, index, panel, j->n_rows), part, shared->parts[part]);
    if (atomic_fetch_add(&shared->n_done, 1) + 1 < ROUTER_PARTS) return false;
    atomic_store(&shared->n_done, 0);
    int n = j->n_rows * PANEL_ROWS;
    float *total = memcpy(j->ws->sums[0], shared->parts[0], (size_t)n * sizeof *total);
    for (int i = 1; i < ROUTER_PARTS; i++) j->kernels->blend(total, 1, shared->parts[i], 1, n);
    return true;
}

// ==== src/cpu/rows.c
// rows.c: the ops that work on one row at a time.

// Rows move down in order, so the threads share the columns.
void cpu_select(const cpu_job *j) {
    const step *s = j->cpu->step;
    slice x = j->op->in[0];
    int first = pool_share(j->thread, j->thread->index, divide_up(x.width, GROUP)) * GROUP;
    int last = pool_share(j->thread, j->thread->index + 1, divide_up(x.width, GROUP)) * GROUP;
    for (int i = 0, to = 0, end = 0; i < s->n_spans && first < last; i++) {
        end += s->spans[i].n_rows;
        for (int from = end - s->spans[i].n_outputs; from < end; from++, to++)
            if (from != to)
                memcpy(job_row(j, x, to) + first, job_row(j, x, from) + first,
                       (size_t)(last - first) * sizeof(float));
    }
}

void cpu_norm(const cpu_job *j) {
    const op *o = j->op;
    float *normed = j->ws->prepared.floats;
    int n = o->in[0].width;
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *to = o->kind == OP_HIDDEN ? j->cpu->step->hidden[row] : job_row(j, o->out[0], row);
        if (!to) continue;
        job_rms_norm(j, normed, job_row(j, o->in[0], row), o->norm);
        if (o->adds)
            j->kernels->blend(to, 1, normed, 1, round_up(n, SUM_LANES));
        else
            memcpy(to, normed, (size_t)n * sizeof *to);
        if (o->factor)
            j->kernels->scale(to, to, *job_vector(j, o->factor), NULL, round_up(n, SUM_LANES));
    }
}

// ==== src/cpu/scalar.c
// scalar.c: the reference kernels, which run anywhere. Their order of operations is the contract.

enum { SCALAR_RUN = 256 }; // weights decoded at a time: whole blocks of any format

static float scalar_add_group(float sum, const format *f, const weight_group *w,
                              const activation_group *x) {
    int dots[2] = {0};
    for (int half = 0; half < 2; half++)
        for (int i = half * 16; i < half * 16 + 16; i++)
            dots[half] += (int16_t)(w->codes[i] - f->zero) * x->values[i];
    if (!f->fine) dots[0] += dots[1];
    for (int part = 0; part < (f->fine ? 2 : 1); part++) {
        sum = fused((float)dots[part], w->scales[part] * x->scale, sum);
        if (f->has_min) sum = fused(w->mins[part], kernel_part_sum(x, f->fine, part), sum);
    }
    return sum;
}

// Adds the products of `n` weights of one row, from column `first`, to each token's sum.
static void scalar_add_run(const product *p, const uint8_t *blocks, int first, int n, float *sums) {
    const format *f = p->format;
    if (f->code_bits == 0) {
        float weights[SCALAR_RUN];
        format_to_floats(f, blocks, weights, n);
        for (int i = 0; i < n; i++)
            for (int t = 0; t < p->n_tokens; t++) {
                float *sum = sums + (size_t)t * p->out_stride;
                *sum = fused(weights[i], p->floats[t][first + i], *sum);
            }
        return;
    }
    for (int at = 0; at < n; at += GROUP) {
        weight_group w =
            format_decode(f, blocks + format_bytes(f, at), at % f->block_weights / GROUP);
        const activation_group *x = p->groups + (size_t)(first + at) / GROUP * (size_t)p->n_tokens;
        for (int t = 0; t < p->n_tokens; t++) {
            float *sum = sums + (size_t)t * p->out_stride;
            *sum = scalar_add_group(*sum, f, &w, &x[t]);
        }
    }
}

static void scalar_multiply(const product *p) {
    for (int t = 0; t < p->n_tokens; t++)
        for (int r = 0; r < PANEL_ROWS; r++)
            p->out[(size_t)t * p->out_stride + (size_t)r] = p->bias ? p->bias[r] : 0;
    uint8_t blocks[SCALAR_RUN * sizeof(float)];
    for (int first = 0; first < p->n_in; first += SCALAR_RUN) {
        int n = min_int(SCALAR_RUN, p->n_in - first);
        size_t from = format_bytes(p->format, first), to = format_bytes(p->format, first + n);
        for (int r = 0; r < PANEL_ROWS; r++) {
            panel_extract(blocks, p->panel, r, p->format, from, to);
            scalar_add_run(p, blocks, first, n, p->out + r);
        }
    }
}

static void scalar_quantize(activation_group *out, const float *x, int n_groups) {
    for (activation_group *g = out; g < out + n_groups; g++, x += GROUP) {
        int largest = 0, sums[2] = {0}; // compared as bits, so that a NaN is not lost
        for (int i = 0; i < GROUP; i++) largest = max_int(largest, (int)float_to_bits(fabsf(x[i])));
        float factor = kernel_set_scale(g, float_from_bits((uint32_t)largest));
        for (int i = 0; i < GROUP; i++) {
            g->values[i] = (int8_t)float_to_bits(fused(x[i], factor, ROUNDER));
            sums[i / 16] += g->values[i];
        }
        kernel_set_sums(g, sums[0], sums[1]);
    }
}

static float scalar_sum_squares(const float *x, int n) {
    float lanes[SUM_LANES] = {0};
    for (int i = 0; i < n; i++) lanes[i % SUM_LANES] = fused(x[i], x[i], lanes[i % SUM_LANES]);
    return kernel_sum_lanes(lanes);
}

static void scalar_scale(float *out, const float *x, float factor, const float *weights, int n) {
    for (int i = 0; i < n; i++) out[i] = weights ? x[i] * factor * weights[i] : x[i] * factor;
}

static void scalar_blend(float *y, float a, const float *x, float b, int n) {
    for (int i = 0; i < n; i++) y[i] = fused(b, x[i], a * y[i]);
}

static void scalar_gate(float *out, const float *x, const float *gates, bool silu, int n) {
    for (int i = 0; i < n; i++) out[i] = times_sigmoid(silu ? x[i] * gates[i] : x[i], gates[i]);
}

static float scalar_softmax(float *x, int n, float *max) {
    float lanes[SUM_LANES] = {0}, top = -INFINITY;
    for (int i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
    for (int i = 0; i < n; i++) {
        x[i] = x[i] - top < EXP_MIN ? 0 : exponential(x[i] - top);
        lanes[i % SUM_LANES] += x[i];
    }
    *max = top;
    return kernel_sum_lanes(lanes);
}

static void scalar_convolve(float *x, float *history, const float *const taps[CONV_TAPS], int n) {
    for (int i = 0; i < n; i++) {
        float sum = taps[0][i] * history[i];
        for (int tap = 1; tap < CONV_TAPS; tap++) {
            float input = tap < CONV_TAPS - 1 ? history[tap * n + i] : x[i];
            sum = fused(taps[tap][i], input, sum);
            history[(tap - 1) * n + i] = input;
        }
        x[i] = times_sigmoid(sum, sum);
    }
}

// S = decay S;  S += beta (v - S k) k^T;  out = S q
static void scalar_recur(const delta_rule *d) {
    for (int j = 0; j < STATE_SLICE; j++) {
        float *column = d->state + j, recalled[STATE_PARTS] = {0}, out[STATE_PARTS] = {0};
        for (size_t i = 0; i < (size_t)d->size; i++)
            recalled[i % STATE_PARTS] =
                fused(column[i * STATE_SLICE], d->k[i], recalled[i % STATE_PARTS]);
        float total = (recalled[0] + recalled[1]) + (recalled[2] + recalled[3]);
        float delta = d->beta * fused(-d->decay, total, d->v[j]);
        for (size_t i = 0; i < (size_t)d->size; i++) {
            float s = fused(d->k[i], delta, d->decay * column[i * STATE_SLICE]);
            column[i * STATE_SLICE] = s;
            out[i % STATE_PARTS] = fused(s, d->q[i], out[i % STATE_PARTS]);
        }
        d->out[j] = (out[0] + out[1]) + (out[2] + out[3]);
    }
}

static void scalar_widen(float *out, const format *f, const uint8_t *const *rows, size_t offset,
                         int n) {
    for (size_t i = 0; i < (size_t)n; i++)
        format_to_floats(f, rows[i] + offset, out + i * GROUP, GROUP);
}

const kernels *scalar_kernels(void) {
    static const kernels table = {
        "scalar",        scalar_multiply, scalar_quantize, scalar_sum_squares,
        scalar_scale,    scalar_blend,    scalar_gate,     scalar_softmax,
        scalar_convolve, scalar_recur,    scalar_widen,
    };
    return &table;
}

// ==== src/cpu/tuning.c
// tuning.c: what the CPU device takes from the machine: its tier, its threads and its speed.

#include <stdatomic.h>
#include <time.h>

static bool tuning_find_mode(const char *name, numa_mode *mode, infer_error *err) {
    static const char names[][12] = {"distribute", "isolate", "numactl"};
    for (*mode = NUMA_DISTRIBUTE; *mode <= NUMA_NUMACTL; ++*mode)
        if (!name || strcmp(name, names[*mode]) == 0) return true;
    return FAIL(err, INFER_ERROR_ARGUMENT,
                "numa is '%.40s'; it must be distribute, isolate or numactl", name);
}

bool cpu_configure(cpu_config *config, cpu_options options, const logger *log, infer_error *err) {
    int most = max_int(options.n_threads, options.n_threads_batch);
    if (min_int(options.n_threads, options.n_threads_batch) < 0 || most > POOL_MAX_THREADS)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "n_threads is %d and n_threads_batch is %d; each must be from 0 to %d",
                    options.n_threads, options.n_threads_batch, POOL_MAX_THREADS);
    numa_mode mode = NUMA_DISTRIBUTE;
    config->kernels = kernels_find(options.isa, err);
    if (!config->kernels || !tuning_find_mode(options.numa, &mode, err)) return false;
    topology t;
    topology_read(&t, machine_affinity(), "");
    seating_choose(&config->seating, &t, options.n_threads, options.n_threads_batch, mode);
    config->n_threads = config->seating.n_threads;
    config->n_threads_batch = config->seating.n_threads_batch;
    if (most > config->seating.n_cpus)
        log_line(log, INFER_LOG_WARNING, "%d threads will be slow on the %g CPUs that are allowed",
                 most, fmin(t.quota, t.n_cpus));
    return true;
}

enum { TRIAL_ROUNDS = 8, TRIAL_INPUTS = 4096, TRIAL_TOKENS = 32 };

typedef struct trial {
    const kernels *kernels;
    product product;
    clockid_t clock;
    _Atomic uint64_t speed;
} trial;

static double trial_seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Each thread counts a millisecond of its own CPU time, so that other programs matter less. Threads
// that are crowded really do share CPUs, and go by the wall clock.
static void trial_run(pool_thread *thread, void *context) {
    trial *t = context;
    _Alignas(CACHE_LINE) float sums[TRIAL_TOKENS * PANEL_ROWS];
    product p = t->product;
    p.out = sums;
    pool_barrier(thread);
    double began = trial_seconds(t->clock), elapsed = 0, n_done = 0;
    while (elapsed < 1e-3) {
        t->kernels->multiply(&p);
        n_done += TRIAL_INPUTS * TRIAL_TOKENS * PANEL_ROWS;
        elapsed = trial_seconds(t->clock) - began;
    }
    t->speed += (uint64_t)(n_done / elapsed);
}

uint64_t cpu_speed(const cpu_config *config, infer_error *err) {
    arena a = {.allocator = config->allocator};
    const format *f = format_find(FORMAT_Q8_0);
    product p = {f, .n_in = TRIAL_INPUTS, .n_tokens = TRIAL_TOKENS, .out_stride = PANEL_ROWS};
    p.panel = arena_alloc(&a, PANEL_ROWS, format_bytes(f, TRIAL_INPUTS), err);
    p.groups = arena_alloc(&a, TRIAL_TOKENS, TRIAL_INPUTS / GROUP * sizeof *p.groups, err);
    bool crowded = config->n_threads_batch > config->seating.n_cpus;
    pool *threads =
        p.panel && p.groups ? pool_new(config->n_threads_batch, crowded, &a, err) : NULL;
    uint64_t best = 0;
    for (int round = 0; threads && round < TRIAL_ROUNDS; round++) {
        trial t = {config->kernels, p, crowded ? CLOCK_MONOTONIC : CLOCK_THREAD_CPUTIME_ID, 0};
        pool_run(threads, config->n_threads_batch, trial_run, &t);
        best = max_u64(max_u64(best, t.speed), 1);
    }
    pool_stop(threads);
    arena_free(&a);
    return best;
}

// ==== src/cpu/weights.c
// weights.c: reads weights into the layout that the kernels want, and hands them out.
// Each thread reads a panel's rows into its staging area and packs them into their final place, so
// there is never a second copy. Mapped matrices are packed in the same way each time they are used.
//
// Each NUMA node holds a run of the panels of every matrix and every expert, in one store that only
// its own threads fill and multiply.

enum { WEIGHTS_ROUND_BYTES = 64 << 20 }; // read between two reports of progress

static int weights_panels(const weight *w) { return divide_up(w->n_out, PANEL_ROWS); }
static size_t weights_panel_bytes(const weight *w) { return PANEL_ROWS * weight_row_bytes(w); }

// What a node takes for `n_panels` of each expert.
static uint64_t weights_part_bytes(const cpu_config *config, const weight *w, int node_index,
                                   int n_panels) {
    if (!network_uses(config->plan->net, config->blocks, w)) return 0;
    if (w->role == WEIGHT_VECTOR)
        return node_index ? 0
                          : (uint64_t)w->n_experts * (uint64_t)round_up(w->n_out, PANEL_ROWS) *
                                sizeof(float);
    return config->mapped && !w->is_transposed
               ? 0
               : (uint64_t)w->n_experts * (uint64_t)n_panels * weights_panel_bytes(w);
}

uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w) {
    return weights_part_bytes(config, w, 0, weights_panels(w));
}

size_t cpu_staging_bytes(const weight *w) {
    return w->role == WEIGHT_VECTOR ? (size_t)w->tensor->size : weights_panel_bytes(w);
}

// ---- Using

// NULL if the weight is mapped.
static uint8_t *weights_find(const cpu *c, const weight *w, int expert, int panel) {
    const weight_part *part = cpu_parts(c, w);
    while (panel >= part->panels.first + part->panels.n) part++;
    size_t index = (size_t)expert * (size_t)part->panels.n + (size_t)(panel - part->panels.first);
    return part->data ? part->data + index * weights_panel_bytes(w) : NULL;
}

const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel) {
    const uint8_t *packed = weights_find(j->cpu, w, expert, panel), *rows[PANEL_ROWS];
    if (packed) return packed;
    for (int r = 0; r < PANEL_ROWS; r++) {
        int row = min_int(panel * PANEL_ROWS + r, w->n_out - 1);
        rows[r] = w->tensor->file->memory + weight_row_offset(w, expert, row);
    }
    panel_pack(j->ws->staging, rows, w->format, weight_row_bytes(w));
    return j->ws->staging;
}

static const uint8_t *weights_row(const cpu_job *j, const weight *w, int row) {
    const uint8_t *data = weights_find(j->cpu, w, 0, row / PANEL_ROWS);
    if (!data) return w->tensor->file->memory + weight_row_offset(w, 0, row);
    if (w->role == WEIGHT_TABLE) return data + (size_t)(row % PANEL_ROWS) * weight_row_bytes(w);
    panel_extract(j->ws->staging, data, row % PANEL_ROWS, w->format, 0, weight_row_bytes(w));
    return j->ws->staging;
}

void cpu_embed(const cpu_job *j) {
    const weight *table = j->op->block->vocabulary.matrix;
    int n_carried = j->cpu->config.plan->widths[BUFFER_RESIDUAL];
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++) {
        float *x = job_row(j, j->op->out[0], row);
        format_to_floats(table->format, weights_row(j, table, j->cpu->step->tokens[row]), x,
                         table->n_in);
        memset(x + table->n_in, 0, (size_t)(n_carried - table->n_in) * sizeof *x);
        j->kernels->scale(x, x, j->cpu->net->embedding_scale, NULL, n_carried);
    }
}

// ---- Loading

// Round `index` of the `n` that read one weight.
typedef struct weights_round {
    const cpu *cpu;
    const weight *weight;
    int index, n;
    atomic_bool failed;
    infer_error *err; // written by the first thread to fail
} weights_round;

static bool weights_load_panel(const weights_round *round, int expert, int panel, uint8_t *staging,
                               infer_error *err) {
    const weight *w = round->weight;
    int first = panel * PANEL_ROWS, n_rows = min_int(PANEL_ROWS, w->n_out - first);
    size_t row_bytes = weight_row_bytes(w);
    uint8_t *place = weights_find(round->cpu, w, expert, panel);
    uint8_t *to = w->role == WEIGHT_TABLE ? place : staging;
    if (!weight_read_rows(w, expert, first, n_rows, to, row_bytes, err)) return false;
    const uint8_t *rows[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) rows[r] = to + (size_t)min_int(r, n_rows - 1) * row_bytes;
    if (to == staging) panel_pack(place, rows, w->format, row_bytes);
    return true;
}

static void weights_load_round(pool_thread *thread, void *context) {
    weights_round *round = context;
    uint8_t *staging = round->cpu->workspaces[thread->index].staging;
    panel_run run = cpu_parts(round->cpu, round->weight)[thread->node].panels;
    int64_t n_panels = (int64_t)run.n * round->weight->n_experts;
    int first = (int)(n_panels * round->index / round->n);
    int end = (int)(n_panels * (round->index + 1) / round->n);
    infer_error err;
    for (int task; (task = pool_next_in_node(thread, end - first)) >= 0;) {
        int expert = (first + task) / run.n, panel = run.first + (first + task) % run.n;
        if (weights_load_panel(round, expert, panel, staging, &err)) continue;
        if (!atomic_exchange(&round->failed, true) && round->err) *round->err = err;
        return;
    }
}

// `done` is how many of the `total` bytes come before this weight.
static bool weights_load_matrix(const cpu *c, const weight *w, const monitor *m, uint64_t done,
                                uint64_t total, infer_error *err) {
    int n_threads = max_int(c->config.n_threads, c->config.n_threads_batch);
    int per_round = max_int((int)(WEIGHTS_ROUND_BYTES / weights_panel_bytes(w)), n_threads);
    int n_rounds = divide_up(w->n_experts * weights_panels(w), per_round);
    for (int i = 0; i < n_rounds;
         i++, done += cpu_weight_bytes(&c->config, w) / (uint64_t)n_rounds) {
        weights_round round = {c, w, i, n_rounds, .err = err};
        if (!monitor_report(m, done, total, err)) return false;
        pool_run(c->pool, n_threads, weights_load_round, &round);
        if (round.failed) return false;
    }
    return true;
}

// A node's share of each matrix is its share of the threads that decode.
static void weights_place(cpu *c, uint8_t *memory) {
    const cpu_config *config = &c->config;
    for (int k = 0, before = 0, after = 0; k < c->n_nodes; k++, before = after) {
        for (int i = 0; i < config->n_threads; i++) after += config->seating.seats[i].node == k;
        uint8_t *start = memory;
        for (const weight *w = c->net->weights; w < c->net->weights + c->net->n_weights; w++) {
            int first = (int)((int64_t)weights_panels(w) * before / config->n_threads);
            int n = (int)((int64_t)weights_panels(w) * after / config->n_threads) - first;
            uint64_t size = weights_part_bytes(config, w, k, n);
            cpu_parts(c, w)[k] = (weight_part){size ? memory : NULL, {first, n}};
            memory += size;
        }
        c->stores[k] = (node_store){start, (size_t)(memory - start)};
        if (c->n_nodes > 1)
            machine_prefer_node(start, c->stores[k].size, config->seating.node_ids[k]);
    }
}

void cpu_release_weights(const cpu *c) {
    for (int k = 0; k < c->n_nodes && c->n_nodes > 1; k++)
        machine_prefer_node(c->stores[k].data, c->stores[k].size, -1);
}

// A node that is full of the file's cached pages would pass weights on to another.
static bool weights_crowd_nodes(const cpu *c, uint64_t total) {
    if (c->n_nodes == 1) return false;
    memory_pool pools[N_POOLS];
    machine_find_pools(pools, 0, "");
    return total > pools[POOL_OF_HOST].room / 2;
}

bool cpu_load_weights(cpu *c, const monitor *m, infer_error *err) {
    uint64_t total = cpu_measure(&c->config).weights, done = 0;
    uint8_t *memory = arena_reserve(&c->arena, (size_t)total, 1, err);
    if (!memory) return false;
    machine_prefer_huge_pages(memory, (size_t)total);
    weights_place(c, memory);
    bool forgets = weights_crowd_nodes(c, total);
    for (const weight *w = c->net->weights; w < c->net->weights + c->net->n_weights; w++) {
        uint64_t size = cpu_weight_bytes(&c->config, w);
        if (size == 0) continue;
        if (!gguf_fetch(c->net->gguf, w->tensor, err)) return false;
        if (w->role == WEIGHT_VECTOR
                ? !weight_read_vector(w, memset(cpu_parts(c, w)->data, 0, (size_t)size),
                                      c->workspaces[0].staging, err)
                : !weights_load_matrix(c, w, m, done, total, err))
            return false;
        if (forgets) file_forget(w->tensor->file, w->tensor->offset, w->tensor->size);
        done += size;
    }
    return monitor_report(m, total, total, err);
}

// ==== src/vulkan/adapters.c
// adapters.c: which GPUs there are, what each can do, and which one a device's name means.

// ==== src/vulkan/driver.h
// driver.h: Vulkan itself: its loader, which is opened at run time, one GPU, its memory and its
// pipelines. Start a driver zeroed, and close it after a failure too.
#ifndef INFER_DRIVER_H
#define INFER_DRIVER_H


// ==== src/vulkan/schedule.h
// schedule.h: turns ops into dispatches, with the barriers between them and the cuts into submits.
// It calls nothing of Vulkan, so a schedule can be examined with no GPU and no weights.
#ifndef INFER_SCHEDULE_H
#define INFER_SCHEDULE_H


// ==== src/vulkan/layout.h
// layout.h: the sizes and places of all that a GPU holds. They do not depend on the GPU.
#ifndef INFER_LAYOUT_H
#define INFER_LAYOUT_H


// ==== src/vulkan/gpu.h
// gpu.h: the Vulkan device. Without INFER_VULKAN it finds no GPU, but can still measure what a
// worker's would need.
#ifndef INFER_GPU_H
#define INFER_GPU_H


// A GPU as it was found. A `room` of 0 means that there is none.
typedef struct gpu_adapter {
    char name[16], description[128]; // "vulkan0", and what its driver calls it
    int index;
    bool is_software, has_matrix;
    bool has_small_teams; // lavapipe takes minutes to compile what a GPU's subgroup multiplies
    bool needs_staging;   // the host cannot write to its memory
    uint64_t id;          // the same in all processes of one host
    uint64_t room;        // free for us
    uint64_t own;         // the part of that which is not the host's memory too
} gpu_adapter;

typedef struct gpu_config {
    const plan *plan;
    const bool *blocks; // which of them it owns; this must outlive the device
    const gpu_adapter *adapter;
    allocator allocator;
    int n_ctx, n_batch;
    int n_threads; // that read weights
    profiler profiler;
    int n_ctx_loaded; // for measuring a shorter session: the device's own, which sizes its pages
} gpu_config;

// Whether the shaders can run a block of this shape and these formats.
INFER_PRIVATE bool gpu_can_run(const plan *p, int index);

// In the GPU's memory. `host_bytes` gets what it takes of the host's besides.
INFER_PRIVATE footprint gpu_measure(const gpu_config *config, uint64_t *host_bytes);

// `wanted` is infer_model_options.device. Finding none is a failure only if it asks for one.
INFER_PRIVATE bool gpu_find(gpu_adapter *adapter, const char *wanted, const logger *log,
                            infer_error *err);

// Once its device is lost, all that works is closing sessions and freeing it.
INFER_PRIVATE device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err);

#endif

// ==== src/vulkan/interface.h
// interface.h: what the host and the shaders agree on. It is both C and GLSL.
// Shaders have no descriptors: each uint64_t here is a device address, and 0 is absent. Strides and
// columns count floats unless a comment says otherwise.
#ifndef INFER_INTERFACE_H
#define INFER_INTERFACE_H

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#ifdef GL_core_profile
#define GPU_STRUCT(name) struct name
#define GPU_CONSTANT(name, value) const uint name = value
#else
#define GPU_STRUCT(name)                                                                           \
    typedef struct name name;                                                                      \
    struct name
#define GPU_CONSTANT(name, value) enum { name = (value) }
#endif
// NOLINTEND(bugprone-macro-parentheses)

// ---- Specialization constants, by id. Each shader says what the general ones mean to it.

GPU_CONSTANT(GPU_ID_FORMAT, 0); // and the next three
GPU_CONSTANT(GPU_MAX_FORMATS, 4);
GPU_CONSTANT(GPU_NO_FORMAT, 255);
GPU_CONSTANT(GPU_ID_MODE, 4);
GPU_CONSTANT(GPU_ID_TOKENS, 5);  // of a workgroup
GPU_CONSTANT(GPU_ID_OUTPUTS, 6); // of a workgroup, for each token
GPU_CONSTANT(GPU_ID_SIZE, 7);
GPU_CONSTANT(GPU_ID_NORM, 8); // 0, the length of a normed run, or GPU_WHOLE_ROW
GPU_CONSTANT(GPU_WHOLE_ROW, 1);
GPU_CONSTANT(GPU_ID_GATE, 9);   // an op_gate
GPU_CONSTANT(GPU_ID_TEAMS, 10); // that share a tile
GPU_CONSTANT(GPU_ID_ACTIVATION, 11);
GPU_CONSTANT(GPU_ID_CAP, 12);   // of products, as a float; 0: none
GPU_CONSTANT(GPU_ID_HEADS, 13); // and the next six: the shape of attention
GPU_CONSTANT(GPU_ID_SOFTWARE, 20);
GPU_CONSTANT(GPU_N_IDS, 21);

// Flags of that shape.
GPU_CONSTANT(GPU_LATENT, 1);
GPU_CONSTANT(GPU_ADJACENT, 2);
GPU_CONSTANT(GPU_NORMS_QUERIES, 4);
GPU_CONSTANT(GPU_NORMS_KEYS, 8);
GPU_CONSTANT(GPU_NORMS_VALUES, 16);
GPU_CONSTANT(GPU_HAS_SINKS, 32);

// What becomes of a product.
GPU_CONSTANT(GPU_STORE, 0);
GPU_CONSTANT(GPU_ADD, 1);
GPU_CONSTANT(GPU_EXPAND, 2);
GPU_CONSTANT(GPU_COMBINE, 3); // and then add
GPU_CONSTANT(GPU_COMBINE_ALONE, 4);
GPU_CONSTANT(GPU_TO_HALVES, 5);

// ---- Weights

// A panel is 16 rows, block by block. A block has its 16-byte quads, each side by side for the 16
// rows, and then its remaining 16-bit fields in the same way. Rows and columns are padded to 32
// with zeros, and 32 floats count as a block.
GPU_CONSTANT(GPU_PANEL_ROWS, 16);

// A slab is the most rows of one expert that must share an allocation.
GPU_CONSTANT(GPU_SLAB_ROWS, 16384);

GPU_STRUCT(gpu_slab) {
    uint64_t panels, bias, codebook;
    uint32_t format, n_groups, panel_bytes, spare;
};

// ---- A step

GPU_STRUCT(gpu_row) {
    uint32_t token, span, position;
    uint32_t source; // the row that becomes this one when only outputs are kept
};

GPU_STRUCT(gpu_span) {
    uint64_t state; // the addresses of the session's KV pages, then its windows and recurrent state
    uint32_t first_row, n_rows, position;
    uint32_t checkpoint, restore, spare; // as in step_span
};

// A row has one for each expert that it uses, then one for the dense branch.
GPU_STRUCT(gpu_choice) {
    uint32_t expert;
    float weight;
};

// `n` of the sorted choices, from `first`, which are all of one expert.
GPU_STRUCT(gpu_tile) { uint32_t expert, first, n; };

// A KV head is kept in tiles of 64 positions: squares of keys, then of values, with 64 dimensions
// each. A square goes position by position; if it is quantized, its codes are followed by a half
// for each 32. A window's tiles are a ring.
GPU_CONSTANT(GPU_KV_TILE, 64);
GPU_CONSTANT(GPU_MAX_SPLITS, 128);  // of the keys, among workgroups
GPU_CONSTANT(GPU_CONVOLVE_ROWS, 4); // for a workgroup

// ---- The push constants of each shader

GPU_STRUCT(gpu_input) {
    uint64_t x, gates, norm;
    uint32_t stride, gate_stride, width;
    float epsilon;
};

GPU_STRUCT(gpu_heads) {
    uint64_t spans;
    uint32_t n_spans, n_splits;
    uint32_t page_tiles; // of one KV head, in a page or in a ring
    uint32_t offset;     // of this cache in a page or in the state, in quads
};

GPU_STRUCT(gpu_embed) {
    uint64_t rows, slabs, y;
    uint32_t stride, n_groups;
    float scale;
};

GPU_STRUCT(gpu_select) {
    uint64_t rows, x;
    uint32_t stride, n_outputs;
};

GPU_STRUCT(gpu_matvec) {
    gpu_input from;
    uint64_t slabs, choices, y;
    uint32_t stride, n_used, expert_slabs;
    uint32_t parts[6], ends[6]; // each matrix's first slab, and the column after its last
};

GPU_STRUCT(gpu_prepare) {
    gpu_input from;
    uint64_t y, scales, factor;
    uint32_t stride;
};

GPU_STRUCT(gpu_gemm) {
    uint64_t x, scales, slabs[2], tiles, sorted, y;
    uint32_t x_stride, x_slot, y_stride, y_slot; // from row to row, and from choice to choice
    uint32_t n_rows, n_out, n_used, expert_slabs;
};

GPU_STRUCT(gpu_route) {
    uint64_t scores, dense_scores, choices, bias, expert_scales;
    uint32_t stride, n_used, has_sigmoid;
    float score_scale, scale;
};

GPU_STRUCT(gpu_sort) {
    uint64_t choices, sorted, tiles;
    uint32_t n_rows, n_used, n_tiles;
};

GPU_STRUCT(gpu_gather) {
    uint64_t x, choices, y;
    uint32_t stride, width, n_used, n_added;
};

// For latent attention, v is the queries' rotated parts. For an indexer, q_norm is the keys' bias.
GPU_STRUCT(gpu_cache) {
    gpu_heads heads;
    uint64_t rows, q, k, v, q_norm, k_norm, y, queries;
    uint64_t turns; // of each pair for one position, in units of 2^-64
    uint32_t stride, q_stride;
    float magnitude, scale, epsilon;
};

GPU_STRUCT(gpu_attend) {
    gpu_heads heads;
    uint64_t queries, selections, partials, sinks, y;
    uint32_t stride, first_run; // the stride is the selections' or else y's
};

GPU_STRUCT(gpu_index) {
    gpu_heads heads;
    uint64_t rows, queries, gates, ranks, y;
    uint32_t stride, y_stride, first_row, depth;
};

GPU_STRUCT(gpu_delta) {
    uint64_t spans, x, y, taps[4], decay_rate, alpha_bias;
    uint32_t state, checkpoint; // where this block's starts, and how far on its copy is
    uint32_t x_stride, y_stride, n_spans, n_key_heads, n_value_heads, tiled, beta, alpha;
};

#endif

// The plan's buffers come first.
typedef enum gpu_buffer {
    GPU_LOGITS = BUFFER_LOGITS,
    GPU_HIDDEN,
    GPU_HALVES,  // the input of a GEMM, or the queries
    GPU_SCALES,  // of the rows of a GEMM's input
    GPU_SCRATCH, // convolved rows, attention's partial results, or the experts' outputs
    GPU_CHOICES,
    GPU_SORTED,
    GPU_TILES,
    GPU_ROWS,
    GPU_SPANS,
    GPU_TURNS,
    GPU_CODEBOOKS,
    GPU_N_BUFFERS,
    GPU_STATE = GPU_N_BUFFERS, // stands for the sessions' memory
} gpu_buffer;

enum {
    GPU_FEW_ROWS = 8,              // up to this, products are mat-vecs
    GPU_HEAD_ROWS = 32,            // outputs that go through the head at once
    GPU_LEAST_TILE = 32,           // tokens of a GEMM
    GPU_MOST_QUERIES = 64,         // of a workgroup
    GPU_CODEBOOK_BYTES = 16 << 10, // the place of each, by its format's id
    GPU_STAGING_BYTES = 32 << 20,
};

typedef struct gpu_layout {
    uint64_t sizes[GPU_N_BUFFERS];
    uint32_t strides[GPU_HIDDEN + 1];
    uint64_t inbox_bytes,
        outbox_bytes; // what the host writes and reads in a step; each ends with a serial number

    // The KV cache is allocated as it fills, in pages that hold all blocks for some positions.
    int page_tokens;
    uint64_t page_bytes;
    int n_batch;
    uint64_t fixed_floats;                      // the pages' addresses, and the windows
    uint64_t recurrent_floats;                  // which the checkpoint repeats
    uint32_t offsets[NETWORK_MAX_BLOCKS];       // of recurrent state, in floats
    uint32_t cache_offsets[NETWORK_MAX_BLOCKS]; // in a page, or of a window in the state, in quads
} gpu_layout;

INFER_PRIVATE void gpu_lay_out(gpu_layout *l, const gpu_config *config);

INFER_INLINE int gpu_padded(int n) { return round_up(n, GROUP); }
INFER_INLINE int gpu_head_size(int n) { return round_up(n, GPU_KV_TILE); }

INFER_INLINE uint64_t gpu_state_bytes(const gpu_layout *l) {
    return (l->fixed_floats + 2 * l->recurrent_floats) * sizeof(float);
}

INFER_INLINE int gpu_page_tiles(const gpu_layout *l, const attention *a) {
    return divide_up(a->window ? a->window - 1 + attention_window_slack(l->n_batch)
                               : l->page_tokens,
                     GPU_KV_TILE);
}

// That a run of queries passes over.
INFER_INLINE int gpu_most_keys(const attention *a, int depth) {
    return min_int(depth, a->window       ? a->window + 2 * GPU_KV_TILE
                          : a->n_selected ? a->n_selected
                                          : depth);
}

INFER_INLINE int gpu_most_splits(const attention *a, int depth) {
    return min_int(divide_up(gpu_most_keys(a, depth), 2 * GPU_KV_TILE), GPU_MAX_SPLITS);
}

// Of all KV heads, for one run of queries and one split of its keys.
INFER_INLINE uint64_t gpu_partial_bytes(const attention *a, int n_queries) {
    return (uint64_t)(a->n_kv_heads * n_queries) * (uint64_t)(4 + gpu_head_size(a->value_size)) * 4;
}

// A vector counts as one slab.
INFER_INLINE int gpu_expert_slabs(const weight *w) {
    return w->role == WEIGHT_VECTOR ? 1 : divide_up(w->n_out, GPU_SLAB_ROWS);
}

INFER_INLINE size_t gpu_panel_bytes(const weight *w) {
    return GPU_PANEL_ROWS * format_bytes(w->format, gpu_padded(w->n_in));
}

// Of one expert's rows [first, end).
INFER_INLINE uint64_t gpu_rows_bytes(const weight *w, int first, int end) {
    uint64_t n = (uint64_t)gpu_padded(end - first);
    return w->role == WEIGHT_VECTOR ? n * sizeof(float) : n / GPU_PANEL_ROWS * gpu_panel_bytes(w);
}

#endif

#ifdef INFER_VULKAN

// Those that multiply tiles also have a version for cooperative matrices.
#define GPU_PLAIN_SHADERS(X)                                                                       \
    X(cache)                                                                                       \
    X(choose)                                                                                      \
    X(convolve)                                                                                    \
    X(embed) X(gather) X(matvec) X(merge) X(prepare) X(recur) X(route) X(score) X(select) X(sort)
#define GPU_TILE_SHADERS(X) X(attend) X(gemm)

#define GPU_SHADER_ID(name) SHADER_##name,
typedef enum gpu_shader {
    GPU_PLAIN_SHADERS(GPU_SHADER_ID) GPU_TILE_SHADERS(GPU_SHADER_ID) GPU_N_SHADERS
} gpu_shader;
#undef GPU_SHADER_ID

// A pipeline: a shader and its specialization constants, in the order of their ids.
typedef struct gpu_variant {
    gpu_shader shader;
    uint32_t formats[GPU_MAX_FORMATS], mode, tokens, outputs, size, norm, gate;
    uint32_t n_teams; // left to the driver
    uint32_t activation;
    uint32_t cap; // the bits of a float
    uint32_t n_heads, n_kv_heads, key_size, value_size, window, n_selected, head_flags;
    uint32_t is_software; // left to the driver too
} gpu_variant;

enum { GPU_PUSH_BYTES = 128 }; // the least that a GPU takes

typedef struct gpu_dispatch {
    gpu_variant variant;
    union {
        gpu_embed embed;
        gpu_select select;
        gpu_matvec matvec;
        gpu_prepare prepare;
        gpu_gemm gemm;
        gpu_route route;
        gpu_sort sort;
        gpu_gather gather;
        gpu_cache cache;
        gpu_attend attend;
        gpu_index index;
        gpu_delta delta;
        uint8_t bytes[GPU_PUSH_BYTES];
    } arguments;
    uint32_t first[3], count[3]; // of workgroups
    const op *op;
    double load;        // the share of the longest submit that it may take
    bool needs_barrier; // before it
    bool starts_submit;
} gpu_dispatch;

_Static_assert(sizeof((gpu_dispatch *)0)->arguments == GPU_PUSH_BYTES,
               "push constants must fit any GPU");

// Everything about a run of ops that their dispatches depend on.
typedef struct gpu_pass {
    int first_op, end_op;
    int n_rows, n_spans, n_outputs;
    int first_output, n_head_rows;      // the outputs that go through the head
    int depth;                          // no position is this high
    int takes_residual, gives_residual; // how many rows of it come from the host, and go back
} gpu_pass;

// Where things are in a GPU's memory.
typedef struct gpu_places {
    gpu_layout layout;
    uint64_t buffers[GPU_N_BUFFERS], slabs;
    uint32_t *first_slab; // of each weight
    uint64_t *vectors;    // the address of each weight that is one
} gpu_places;

typedef struct gpu_access {
    gpu_buffer buffer;
    int first, end; // columns
    bool writes;
} gpu_access;

enum { GPU_MAX_ACCESSES = 16 };

// Fill in the first group, and zero the rest.
typedef struct gpu_scheduler {
    const plan *plan;
    const gpu_places *places;
    bool has_matrix;
    gpu_pass pass;
    void (*emit)(void *user, const gpu_dispatch *d);
    void *user;

    const op *op;
    int n_rows, first_row; // of the op; only the head starts further down the residual
    gpu_access pending[4 * GPU_MAX_ACCESSES]; // since the last barrier, the next dispatch's last
    int n_pending, n_earlier;
    double load; // of the submit
} gpu_scheduler;

// ---- schedule_ops.c

INFER_PRIVATE void gpu_schedule(gpu_scheduler *s);

// ---- schedule_products.c

INFER_PRIVATE void schedule_project(gpu_scheduler *s);
INFER_PRIVATE void schedule_expand(gpu_scheduler *s);
INFER_PRIVATE void schedule_combine(gpu_scheduler *s);
INFER_PRIVATE void schedule_norm(gpu_scheduler *s); // and OP_HIDDEN

// ---- schedule_attention.c

INFER_PRIVATE void schedule_cache(gpu_scheduler *s);
INFER_PRIVATE void schedule_attend(gpu_scheduler *s);
INFER_PRIVATE void schedule_index(gpu_scheduler *s);

// ---- schedule.c

// The only way to a buffer's address is to declare what the next dispatch does with it.
INFER_PRIVATE uint64_t schedule_access(gpu_scheduler *s, gpu_access access);

INFER_PRIVATE double schedule_load(const gpu_scheduler *s, double multiply_adds, double bytes);

// Emits a dispatch, in pieces if it is too long for one submit.
INFER_PRIVATE void schedule_dispatch(gpu_scheduler *s, gpu_dispatch d);

INFER_INLINE uint64_t schedule_reads_all(gpu_scheduler *s, gpu_buffer buffer) {
    return schedule_access(s, (gpu_access){buffer, 0, INT_MAX, false});
}

INFER_INLINE uint64_t schedule_writes_all(gpu_scheduler *s, gpu_buffer buffer) {
    return schedule_access(s, (gpu_access){buffer, 0, INT_MAX, true});
}

INFER_INLINE uint64_t schedule_slice(gpu_scheduler *s, slice x, bool writes) {
    gpu_access access = {(gpu_buffer)x.buffer, x.first, x.first + gpu_padded(x.width), writes};
    return x.width ? schedule_access(s, access) : 0;
}

INFER_INLINE uint64_t schedule_reads(gpu_scheduler *s, slice x) {
    return schedule_slice(s, x, false);
}
INFER_INLINE uint64_t schedule_writes(gpu_scheduler *s, slice x) {
    return schedule_slice(s, x, true);
}

// The most runs of `size` that the spans can be cut into.
INFER_INLINE int schedule_runs(const gpu_scheduler *s, int per_row, int size) {
    return (s->n_rows * per_row - s->pass.n_spans) / size + s->pass.n_spans;
}

INFER_INLINE uint32_t schedule_stride(const gpu_scheduler *s, slice x) {
    return s->places->layout.strides[x.buffer];
}

INFER_INLINE uint64_t schedule_vector(const gpu_scheduler *s, const weight *w) {
    return w ? s->places->vectors[w->id] : 0;
}

INFER_INLINE uint64_t schedule_slabs(const gpu_scheduler *s, const weight *w) {
    return s->places->slabs + s->places->first_slab[w->id] * sizeof(gpu_slab);
}

INFER_INLINE gpu_variant gpu_variant_of(gpu_shader shader) {
    return (gpu_variant){
        shader, {GPU_NO_FORMAT, GPU_NO_FORMAT, GPU_NO_FORMAT, GPU_NO_FORMAT}, .mode = GPU_STORE};
}

// Adds the matrix's format to those that the pipeline reads.
INFER_INLINE void gpu_variant_add(gpu_variant *v, const weight *w) {
    uint32_t *at = v->formats;
    while (w && *at != GPU_NO_FORMAT && *at != (uint32_t)w->format->id) at++;
    if (w) *at = w->format->id;
}

#endif
#endif

#ifdef INFER_VULKAN
#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
    X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(DeviceWaitIdle) X(QueueSubmit) \
    X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) \
    X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) X(UnmapMemory) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
    X(BeginCommandBuffer) X(EndCommandBuffer) X(ResetCommandBuffer) \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatchBase) X(CmdPipelineBarrier) \
    X(CmdCopyBuffer) X(CmdResetQueryPool) X(CmdWriteTimestamp)
// clang-format on

// Debian 12's headers are older than these extensions.
#define DRIVER_MATRIX_EXTENSION "VK_KHR_cooperative_matrix"
#define DRIVER_FLEXIBLE_EXTENSION "VK_NV_cooperative_matrix2"
enum {
    DRIVER_MATRIX_FEATURES = 1000506000,
    DRIVER_MATRIX_SHAPE = 1000506001,
    DRIVER_FLEXIBLE_FEATURES = 1000593000,
};

typedef struct driver_features {
    uint32_t type;
    void *next;
    VkBool32 flags[7];
} driver_features;

// What is known of one GPU.
typedef struct driver_gpu {
    VkPhysicalDevice handle;
    gpu_adapter adapter;
    const char *lack;                     // why it cannot run the shaders; NULL: it can
    uint32_t queue_family, subgroup_size; // to ask for; 0: its own
    bool needs_flexible;                  // to have matrices of 16 x 16
    double tick;                          // of its timestamps, in seconds; 0: it has none
    uint64_t largest_allocation;
    VkPhysicalDeviceMemoryProperties memory;
} driver_gpu;

typedef struct driver_pipeline {
    struct driver_pipeline *next;
    gpu_variant variant;
    VkPipeline handle;
} driver_pipeline;

typedef struct driver {
    void *library;
    PFN_vkGetInstanceProcAddr find;
#define DRIVER_FIELD(name) PFN_vk##name name;
    DRIVER_FUNCTIONS(DRIVER_FIELD)
#undef DRIVER_FIELD
    VkInstance instance;
    driver_gpu gpu;
    bool keeps_statistics; // of its pipelines, for a tool that runs none; set before driver_start
    VkDevice handle;
    VkQueue queue;
    VkFence fence;
    VkCommandPool commands;
    VkCommandBuffer transfer;
    VkPipelineLayout layout;
    driver_pipeline *pipelines;
    bool is_lost;
} driver;

// ---- driver.c

// Loads Vulkan and makes an instance.
INFER_PRIVATE bool driver_open(driver *v, infer_error *err);

// Makes the logical device of an open driver.
INFER_PRIVATE bool driver_start(driver *v, const gpu_adapter *adapter, infer_error *err);
INFER_PRIVATE void driver_close(driver *v);

// Fails unless `result` is a success, naming what could not be done.
INFER_PRIVATE bool driver_check(driver *v, VkResult result, const char *action, infer_error *err);

INFER_PRIVATE bool driver_new_commands(driver *v, VkCommandBuffer *commands, infer_error *err);
INFER_PRIVATE bool driver_begin(driver *v, VkCommandBuffer commands, infer_error *err);
INFER_PRIVATE bool driver_submit(driver *v, VkCommandBuffer commands, bool wait, infer_error *err);

// Between dispatches, or with `all` between copies and the host too.
INFER_PRIVATE void driver_barrier(const driver *v, VkCommandBuffer commands, bool all);

// ---- adapters.c

// False if there are not so many GPUs.
INFER_PRIVATE bool driver_inspect(const driver *v, int index, driver_gpu *found);

// ---- pipelines.c

// Compiled when it is first asked for. The list of them takes its memory from the arena.
INFER_PRIVATE VkPipeline driver_find_pipeline(driver *v, const gpu_variant *variant, arena *a,
                                              infer_error *err);

// ---- regions.c

typedef enum region_use {
    REGION_DEVICE, // only the GPU touches it
    REGION_FILLED, // the host writes it once, directly unless the GPU needs staging
    REGION_HOST,   // the host's cached memory, which the GPU copies to and from
} region_use;

// An allocation with one buffer over it. A zeroed one is empty.
typedef struct region {
    VkDeviceMemory memory;
    VkBuffer buffer;
    uint64_t size, address;
    uint8_t *mapped; // or NULL
} region;

INFER_PRIVATE bool region_new(driver *v, region *r, uint64_t size, region_use use,
                              infer_error *err);
INFER_PRIVATE void region_free(driver *v, region *r);

// Copies, and waits for it.
INFER_PRIVATE bool region_copy(driver *v, const region *to, uint64_t offset, const region *from,
                               uint64_t size, infer_error *err);

// Into a REGION_FILLED, through `staging` if it is not mapped.
INFER_PRIVATE bool region_write(driver *v, const region *to, uint64_t offset, const void *data,
                                uint64_t size, const region *staging, infer_error *err);

#endif
#endif

#include <unistd.h>

typedef struct adapter_wish {
    bool is_named; // "vulkan" in some form, so that finding none is a failure
    int index;     // -1: the best
    bool no_matrix, staging, gpu_tiles;
} adapter_wish;

static bool adapter_take_word(const char **at, const char *word) {
    size_t size = strlen(word);
    bool is_there = strncasecmp(*at, word, size) == 0;
    if (is_there) *at += size;
    return is_there;
}

static bool adapter_parse(adapter_wish *wish, const char *wanted, infer_error *err) {
    const char *at = wanted;
    *wish = (adapter_wish){.is_named = at && adapter_take_word(&at, "vulkan"), .index = -1};
    if (!wanted) return true;
    for (int n = 0; wish->is_named && n < 3 && *at >= '0' && *at <= '9'; n++)
        wish->index = 10 * max_int(wish->index, 0) + *at++ - '0';
    while (wish->is_named) {
        if (adapter_take_word(&at, ":no-matrix"))
            wish->no_matrix = true;
        else if (adapter_take_word(&at, ":staging"))
            wish->staging = true;
        else if (adapter_take_word(&at, ":gpu-tiles"))
            wish->gpu_tiles = true;
        else
            break;
    }
    return (wish->is_named && !*at) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "device '%.40s' is not cpu, vulkan or vulkanN%s", wanted,
                strchr(wanted, ',') ? "; run a worker for each further GPU" : "");
}

#ifdef INFER_VULKAN

enum { ADAPTER_MOST = 32, ADAPTER_MOST_EXTENSIONS = 512, ADAPTER_MOST_SHAPES = 128 };

enum { HAS_MATRIX = 1, HAS_FLEXIBLE = 2, HAS_BUDGET = 4, HAS_DRM = 8 };

static unsigned adapter_extensions(const driver *v, VkPhysicalDevice handle) {
    static const char names[][32] = {DRIVER_MATRIX_EXTENSION, DRIVER_FLEXIBLE_EXTENSION,
                                     VK_EXT_MEMORY_BUDGET_EXTENSION_NAME,
                                     VK_EXT_PHYSICAL_DEVICE_DRM_EXTENSION_NAME};
    uint32_t n = ADAPTER_MOST_EXTENSIONS;
    unsigned found = 0;
    arena a = {0};
    VkExtensionProperties *list = arena_reserve(&a, n, sizeof *list, NULL);
    if (!list || v->EnumerateDeviceExtensionProperties(handle, NULL, &n, list) < 0) n = 0;
    for (uint32_t i = 0; i < n; i++)
        for (int bit = 0; bit < COUNT_OF(names); bit++)
            found |= (unsigned)(strcmp(list[i].extensionName, names[bit]) == 0) << bit;
    arena_free(&a);
    return found;
}

// Whether it multiplies 16 x 16 halves into floats, within a subgroup.
static bool adapter_has_shape(const driver *v, VkPhysicalDevice handle) {
    enum { FLOAT16 = 0, FLOAT32 = 1, SUBGROUP = 3 };
    static const uint32_t wanted[] = {16, 16, 16, FLOAT16, FLOAT16, FLOAT32, FLOAT32, 0, SUBGROUP};
    struct { // NOLINT(clang-analyzer-optin.performance.Padding): Vulkan's layout
        uint32_t type;
        void *next;
        uint32_t fields[COUNT_OF(wanted)];
    } shapes[ADAPTER_MOST_SHAPES] = {{0}};
    typedef VkResult(VKAPI_PTR * lister)(VkPhysicalDevice, uint32_t *, void *);
    lister list = (lister)v->find(v->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    uint32_t n = ADAPTER_MOST_SHAPES;
    for (uint32_t i = 0; i < n; i++) shapes[i].type = DRIVER_MATRIX_SHAPE;
    if (!list || list(handle, &n, shapes) < 0) return false;
    while (n > 0 && memcmp(shapes[n - 1].fields, wanted, sizeof wanted) != 0) n--;
    return n > 0;
}

// A queue that only computes does not hold up the desktop.
static void adapter_choose_queue(const driver *v, driver_gpu *g, double tick) {
    VkQueueFamilyProperties families[ADAPTER_MOST];
    uint32_t n = ADAPTER_MOST;
    int best = 0;
    v->GetPhysicalDeviceQueueFamilyProperties(g->handle, &n, families);
    for (uint32_t i = 0; i < n; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        int merit = !(flags & VK_QUEUE_COMPUTE_BIT) ? 0 : flags & VK_QUEUE_GRAPHICS_BIT ? 1 : 2;
        if (merit <= best) continue;
        best = merit;
        g->queue_family = i;
        g->tick = families[i].timestampValidBits ? tick : 0;
    }
    if (best == 0) g->lack = "a compute queue";
}

// An integrated GPU reads every heap as fast. What the firmware set aside for it is its own.
static void adapter_measure(const driver *v, driver_gpu *g, bool has_budget, uint64_t set_aside) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT, .pNext = NULL};
    VkPhysicalDeviceMemoryProperties2 memory = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = NULL};
    v->GetPhysicalDeviceMemoryProperties2(g->handle, &memory);
    memory.pNext = &budget;
    // RADV's stand-in for an absent GPU has no memory, and crashes if asked for its budget.
    if (has_budget && memory.memoryProperties.memoryTypeCount > 0)
        v->GetPhysicalDeviceMemoryProperties2(g->handle, &memory);
    g->memory = memory.memoryProperties;
    uint64_t room = 0;
    for (uint32_t i = 0; i < g->memory.memoryHeapCount; i++) {
        const VkMemoryHeap *heap = &g->memory.memoryHeaps[i];
        uint64_t left =
            !has_budget ? heap->size
                        : budget.heapBudget[i] - min_u64(budget.heapBudget[i], budget.heapUsage[i]);
        if (!g->adapter.needs_staging)
            room += left;
        else if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            room = max_u64(room, left);
    }
    g->adapter.room = max_u64(room - min_u64(room / 16, 512 << 20), 1); // some is for the desktop
    g->adapter.own = min_u64(g->adapter.room, g->adapter.needs_staging ? UINT64_MAX : set_aside);
}

static void adapter_check_features(const driver *v, driver_gpu *g, unsigned extensions,
                                   uint32_t subgroup_size) {
    driver_features flexible = {DRIVER_FLEXIBLE_FEATURES, .next = NULL};
    driver_features matrix = {DRIVER_MATRIX_FEATURES,
                              .next = extensions & HAS_FLEXIBLE ? &flexible : NULL};
    VkPhysicalDeviceVulkan12Features second = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
        .pNext = extensions & HAS_MATRIX ? &matrix : NULL};
    VkPhysicalDeviceVulkan11Features first = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                              .pNext = &second};
    VkPhysicalDeviceFeatures2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &first};
    v->GetPhysicalDeviceFeatures2(g->handle, &all);
    if (!all.features.shaderInt64 || !first.storageBuffer16BitAccess)
        g->lack = "64-bit integers or 16-bit storage";
    if (!matrix.flags[0] || !second.shaderFloat16 || subgroup_size > 32) return;
    // Lavapipe builds our shape out of smaller ones, which works only with its subgroups of 8.
    g->needs_flexible = g->adapter.is_software && flexible.flags[1] && subgroup_size == 8;
    g->adapter.has_small_teams = g->needs_flexible;
    g->adapter.has_matrix = g->needs_flexible || adapter_has_shape(v, g->handle);
}

static void adapter_describe(const driver *v, driver_gpu *g) {
    unsigned extensions = adapter_extensions(v, g->handle);
    VkPhysicalDeviceDrmPropertiesEXT drm = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRM_PROPERTIES_EXT,
                                            .pNext = NULL};
    VkPhysicalDeviceVulkan13Properties third = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES,
        .pNext = extensions & HAS_DRM ? &drm : NULL};
    VkPhysicalDeviceVulkan11Properties first = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &third};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = &first};
    v->GetPhysicalDeviceProperties2(g->handle, &all);
    const VkPhysicalDeviceLimits *limits = &all.properties.limits;
    const VkSubgroupFeatureFlags used =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if ((first.subgroupSupportedOperations & used) != used || third.minSubgroupSize < 4)
        g->lack = "arithmetic and shuffles in subgroups of 4";
    if (limits->maxComputeWorkGroupInvocations < 256 || limits->maxComputeSharedMemorySize < 32768)
        g->lack = "workgroups of 256 threads and 32 KiB";
    if (third.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT &&
        third.minSubgroupSize <= 32 && third.maxSubgroupSize >= 32)
        g->subgroup_size = 32;
    g->largest_allocation = min_u64(first.maxMemoryAllocationSize, third.maxBufferSize);
    g->adapter.id = hash_checksum(machine_host_id(""), first.deviceUUID, sizeof first.deviceUUID);
    adapter_check_features(v, g, extensions, g->subgroup_size ? 32 : third.maxSubgroupSize);
    adapter_choose_queue(v, g, 1e-9 * limits->timestampPeriod);
    adapter_measure(v, g, extensions & HAS_BUDGET,
                    drm.hasRender ? machine_gpu_memory((int)drm.renderMinor, "") : 0);
}

bool driver_inspect(const driver *v, int index, driver_gpu *found) {
    VkPhysicalDevice handles[ADAPTER_MOST];
    uint32_t n = ADAPTER_MOST;
    if (v->EnumeratePhysicalDevices(v->instance, &n, handles) < 0 || (uint32_t)index >= n)
        return false;
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = NULL};
    v->GetPhysicalDeviceProperties2(handles[index], &all);
    const VkPhysicalDeviceProperties *p = &all.properties;
    *found = (driver_gpu){handles[index], .adapter.index = index};
    gpu_adapter *a = &found->adapter;
    snprintf(a->name, sizeof a->name, "vulkan%d", index % ADAPTER_MOST);
    snprintf(a->description, sizeof a->description, "%.*s", (int)sizeof a->description - 1,
             p->deviceName);
    a->is_software = p->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    a->needs_staging = !a->is_software && p->deviceType != VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    if (p->apiVersion < VK_API_VERSION_1_3)
        found->lack = "Vulkan 1.3";
    else
        adapter_describe(v, found);
    return true;
}

// Hardware comes before software, matrix units before none, and then the more memory of its own the
// better, which puts a discrete card before a CPU's small GPU.
static bool adapter_is_better(const gpu_adapter *a, const gpu_adapter *b) {
    if (b->room == 0 || a->is_software != b->is_software) return b->room == 0 || b->is_software;
    return a->has_matrix != b->has_matrix ? a->has_matrix : a->own > b->own;
}

// `why` is set if there is none.
static void adapter_choose(gpu_adapter *best, adapter_wish wish, const logger *log,
                           infer_error *why) {
    driver v = {0};
    char known[512] = "", item[256];
    bool is_open = driver_open(&v, why);
    driver_gpu g;
    for (int i = 0; is_open && driver_inspect(&v, i, &g); i++) {
        snprintf(item, sizeof item, "%s (%s)%s%s", g.adapter.name, g.adapter.description,
                 g.lack ? " lacks " : "", g.lack ? g.lack : "");
        list_append(known, sizeof known, item);
        if (wish.index >= 0 ? wish.index != i : g.adapter.is_software && !wish.is_named) continue;
        if (g.lack && !wish.is_named)
            log_line(log, INFER_LOG_WARNING, "%s, so it is not used", item);
        if (!g.lack && adapter_is_better(&g.adapter, best)) *best = g.adapter;
    }
    if (is_open)
        error_set(why, INFER_ERROR_UNSUPPORTED, "Vulkan has %s", *known ? known : "no device");
    driver_close(&v);
}

#else

static void adapter_choose(gpu_adapter *best, adapter_wish wish, const logger *log,
                           infer_error *why) {
    (void)best, (void)wish, (void)log;
    error_set(why, INFER_ERROR_UNSUPPORTED, "this build has no Vulkan");
}

#endif

bool gpu_find(gpu_adapter *adapter, const char *wanted, const logger *log, infer_error *err) {
    adapter_wish wish;
    infer_error why;
    *adapter = (gpu_adapter){0};
    if (wanted && strcasecmp(wanted, "cpu") == 0) return true;
    if (!adapter_parse(&wish, wanted, err)) return false;
    adapter_choose(adapter, wish, log, &why);
    adapter->has_matrix &= !wish.no_matrix;
    adapter->has_small_teams &= !wish.gpu_tiles;
    adapter->needs_staging |= wish.staging;
    if (adapter->room > 0) return true;
    if (wish.is_named)
        return FAIL(err, why.code, "device %.40s cannot be used: %s", wanted, why.message);
    log_line(log, access("/dev/dri", F_OK) == 0 ? INFER_LOG_NOTICE : INFER_LOG_INFO,
             "no GPU is used: %s", why.message);
    return true;
}

// ==== src/vulkan/device.c
// device.c: a GPU as a device: its sessions, and a step's way in and out.

// ==== src/vulkan/context.h
// context.h: what the files of the Vulkan device share.
#ifndef INFER_VULKAN_CONTEXT_H
#define INFER_VULKAN_CONTEXT_H


#ifdef INFER_VULKAN

typedef struct gpu_session {
    session_link link;
    region state, *pages;
    int n_pages;
} gpu_session;

typedef struct gpu_submit {
    struct gpu_submit *next;
    VkCommandBuffer commands;
} gpu_submit;

// A pass as commands, which can be submitted again and again.
typedef struct gpu_recording {
    gpu_pass pass;
    gpu_submit *submits; // of which later ones may be spare
    int n_submits;       // 0: it holds nothing
} gpu_recording;

typedef struct gpu {
    device device;
    gpu_config config;
    arena arena;
    driver driver;
    gpu_places places;
    region buffers[GPU_N_BUFFERS], slabs, *weights;
    int n_weight_regions;
    region inbox;  // a step's rows, spans and residual
    region outbox; // its residual, or its logits and hidden states
    region staging;
    session_link *sessions;

    gpu_recording *recordings; // the first is for passes that will hardly come again
    int n_recordings, n_recorded;
    uint64_t n_passes;
    VkQueryPool timestamps; // for a profile: the start, and the end of each op
} gpu;

// ---- upload.c

INFER_PRIVATE bool gpu_load_weights(gpu *g, const monitor *m, infer_error *err);

// ---- record.c

// Runs a pass from the inbox to the outbox, and waits for it.
INFER_PRIVATE bool gpu_run_pass(gpu *g, gpu_pass pass, infer_error *err);

INFER_INLINE uint64_t gpu_row_bytes(const gpu *g, int buffer) {
    return g->places.layout.strides[buffer] * sizeof(float);
}

INFER_INLINE uint64_t gpu_inbox_spans(const gpu *g) { return g->places.layout.sizes[GPU_ROWS]; }

INFER_INLINE uint64_t gpu_inbox_residual(const gpu *g) {
    return gpu_inbox_spans(g) + g->places.layout.sizes[GPU_SPANS];
}

INFER_INLINE uint64_t gpu_outbox_hidden(const gpu *g) { return g->places.layout.sizes[GPU_LOGITS]; }

#endif
#endif

#ifdef INFER_VULKAN

// A recording of a few rows serves all depths up to this, or up to the next power of two.
enum { GPU_LEAST_DEPTH = 32768, GPU_SPARE_RECORDINGS = 64 };

static void gpu_close_session(device *d, int id) {
    gpu *g = (gpu *)d;
    gpu_session *s = session_link_take(&g->sessions, id);
    if (!s) return;
    while (s->n_pages > 0) region_free(&g->driver, &s->pages[--s->n_pages]);
    region_free(&g->driver, &s->state);
    arena_free(&s->link.arena);
}

static bool gpu_open_session(device *d, int id, int n_ctx, infer_error *err) {
    gpu *g = (gpu *)d;
    const gpu_layout *l = &g->places.layout;
    gpu_session *s = session_link_add(&g->sessions, id, sizeof *s, g->config.allocator, err);
    if (!s) return false;
    s->pages = arena_reserve(&s->link.arena, (size_t)divide_up(n_ctx, l->page_tokens),
                             sizeof *s->pages, err);
    if (s->pages && region_new(&g->driver, &s->state, gpu_state_bytes(l), REGION_FILLED, err))
        return true;
    gpu_close_session(d, id);
    return false;
}

static bool gpu_grow_cache(gpu *g, gpu_session *s, int n_tokens, infer_error *err) {
    const gpu_layout *l = &g->places.layout;
    for (; s->n_pages * l->page_tokens < n_tokens && l->page_bytes > 0; s->n_pages++) {
        region *page = &s->pages[s->n_pages];
        if (region_new(&g->driver, page, l->page_bytes, REGION_DEVICE, err) &&
            region_write(&g->driver, &s->state, (uint64_t)s->n_pages * sizeof page->address,
                         &page->address, sizeof page->address, &g->staging, err))
            continue;
        region_free(&g->driver, page);
        return false;
    }
    return true;
}

// Describes the step in the inbox, and in all of the pass but its ops.
static bool gpu_admit(gpu *g, const step *s, gpu_pass *pass, infer_error *err) {
    gpu_row *rows = (gpu_row *)g->inbox.mapped;
    gpu_span *spans = (gpu_span *)(g->inbox.mapped + gpu_inbox_spans(g));
    *pass = (gpu_pass){.n_rows = s->n_rows, .n_spans = s->n_spans, .n_outputs = s->n_outputs};
    for (int i = 0, row = 0, output = 0; i < s->n_spans; i++) {
        const step_span *span = &s->spans[i];
        gpu_session *session = session_link_find(g->sessions, span->session, err);
        if (!session || !gpu_grow_cache(g, session, span->position + span->n_rows, err))
            return false;
        spans[i] =
            (gpu_span){session->state.address, row, span->n_rows, span->position, span->checkpoint,
                       span->restore,          0};
        for (int at = 0; at < span->n_rows; at++, row++) {
            rows[row] = (gpu_row){s->tokens ? s->tokens[row] : 0, i, span->position + at, 0};
            if (at >= span->n_rows - span->n_outputs) rows[output++].source = row;
        }
        pass->depth = max_int(pass->depth, span->position + span->n_rows);
    }
    int depth = GPU_LEAST_DEPTH;
    while (depth < pass->depth) depth *= 2;
    if (s->n_rows <= GPU_FEW_ROWS) pass->depth = min_int(depth, g->config.n_ctx);
    return true;
}

// Returns how many rows it put in the inbox.
static int gpu_put_residual(const gpu *g, const step *s, int boundary) {
    size_t size = (size_t)g->config.plan->carried * sizeof(float),
           stride = gpu_row_bytes(g, BUFFER_RESIDUAL);
    int n = boundary == 0 ? 0 : step_rows_at(s, g->config.plan, boundary);
    uint8_t *to = g->inbox.mapped + gpu_inbox_residual(g);
    for (size_t row = 0; row < (size_t)n; row++, to += stride) {
        memcpy(to, (const uint8_t *)s->residual + row * size, size);
        memset(to + size, 0, stride - size);
    }
    return n;
}

static void gpu_deliver(const gpu *g, const step *s, const gpu_pass *pass) {
    const network *net = g->config.plan->net;
    size_t size = (size_t)g->config.plan->carried * sizeof(float),
           stride = gpu_row_bytes(g, BUFFER_RESIDUAL);
    for (size_t row = 0; row < (size_t)pass->gives_residual; row++)
        memcpy((uint8_t *)s->residual + row * size, g->outbox.mapped + row * stride, size);
    for (size_t row = 0; row < (size_t)pass->n_head_rows; row++) {
        float *logits = s->logits[(size_t)pass->first_output + row];
        float *hidden = s->hidden[(size_t)pass->first_output + row];
        if (logits)
            memcpy(logits, g->outbox.mapped + row * gpu_row_bytes(g, GPU_LOGITS),
                   (size_t)net->n_vocab * sizeof(float));
        if (hidden)
            memcpy(hidden, g->outbox.mapped + gpu_outbox_hidden(g) + row * stride,
                   (size_t)net->width * sizeof(float));
    }
}

static void gpu_report_times(const gpu *g, const step *s, const gpu_pass *pass) {
    const driver *v = &g->driver;
    for (int i = pass->first_op; i < pass->end_op && g->timestamps; i++) {
        const op *o = &g->config.plan->ops[i];
        uint64_t times[2];
        step part = *s;
        if (o->block->kind == BLOCK_HEAD) part.n_outputs = pass->n_head_rows;
        if (v->GetQueryPoolResults(
                v->handle, g->timestamps, (uint32_t)i, 2, sizeof times, times, sizeof *times,
                VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT) == VK_SUCCESS &&
            times[1] >= times[0])
            profiler_report(&g->config.profiler, v->gpu.adapter.name, o, &part,
                            (double)(times[1] - times[0]) * v->gpu.tick);
    }
}

// Logits are large, so further outputs go through the head in passes of their own.
static bool gpu_run(device *d, const step *s, block_range blocks, infer_error *err) {
    gpu *g = (gpu *)d;
    const plan *p = g->config.plan;
    bool has_head = blocks.end == p->net->n_blocks;
    gpu_pass pass;
    bool ok = gpu_admit(g, s, &pass, err);
    pass.first_op = p->first_op[blocks.first];
    pass.end_op = p->first_op[blocks.end];
    pass.takes_residual = gpu_put_residual(g, s, blocks.first);
    pass.gives_residual = has_head ? 0 : step_rows_at(s, p, blocks.end);
    while (ok) {
        if (has_head) pass.n_head_rows = min_int(s->n_outputs - pass.first_output, GPU_HEAD_ROWS);
        if (!(ok = gpu_run_pass(g, pass, err))) break;
        gpu_deliver(g, s, &pass);
        gpu_report_times(g, s, &pass);
        pass.first_output += GPU_HEAD_ROWS;
        if (!has_head || pass.first_output >= s->n_outputs) break;
        pass.first_op = p->first_op[blocks.end - 1];
        pass.takes_residual = 0;
    }
    return ok;
}

static bool gpu_trace(device *d, const step *s, int index, float *rows, infer_error *err) {
    gpu *g = (gpu *)d;
    const plan *p = g->config.plan;
    const op *o = &p->ops[index];
    int block = (int)(o->block - p->net->blocks), buffer = o->out[0].buffer;
    gpu_pass pass;
    if (!gpu_admit(g, s, &pass, err)) return false;
    pass.first_op = index;
    pass.end_op = index + 1;
    if (index == p->first_op[block]) pass.takes_residual = gpu_put_residual(g, s, block);
    region copy = {0};
    uint64_t size =
        (uint64_t)(o->outputs_only ? s->n_outputs : s->n_rows) * gpu_row_bytes(g, buffer);
    const region *from = &g->buffers[o->kind == OP_CONVOLVE ? GPU_SCRATCH : buffer];
    bool ok = gpu_run_pass(g, pass, err) && region_new(&g->driver, &copy, size, REGION_HOST, err) &&
              region_copy(&g->driver, &copy, 0, from, size, err);
    if (ok) memcpy(rows, copy.mapped, (size_t)size);
    region_free(&g->driver, &copy);
    return ok;
}

static bool gpu_revive(device *d, const monitor *m, infer_error *err) {
    driver *v = &((gpu *)d)->driver;
    (void)m;
    return !v->is_lost || driver_check(v, VK_ERROR_DEVICE_LOST, "", err);
}

static void gpu_free(device *d) {
    gpu *g = (gpu *)d;
    driver *v = &g->driver;
    while (g->sessions) gpu_close_session(d, g->sessions->id);
    for (int i = 0; i < g->n_weight_regions; i++) region_free(v, &g->weights[i]);
    for (int i = 0; i < GPU_N_BUFFERS; i++) region_free(v, &g->buffers[i]);
    region_free(v, &g->slabs);
    region_free(v, &g->inbox);
    region_free(v, &g->outbox);
    region_free(v, &g->staging);
    if (g->timestamps) v->DestroyQueryPool(v->handle, g->timestamps, NULL);
    driver_close(v);
    arena_free(&g->arena);
}

static bool gpu_allocate(gpu *g, infer_error *err) {
    driver *v = &g->driver;
    const plan *p = g->config.plan;
    const gpu_layout *l = &g->places.layout;
    for (int i = 0; i < GPU_N_BUFFERS; i++) {
        if (!region_new(v, &g->buffers[i], l->sizes[i],
                        i >= GPU_TURNS ? REGION_FILLED : REGION_DEVICE, err))
            return false;
        g->places.buffers[i] = g->buffers[i].address;
    }
    const VkQueryPoolCreateInfo queries = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                           .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                           .queryCount = p->n_ops + 1};
    if (g->config.profiler.hook && v->gpu.tick > 0 &&
        !driver_check(v, v->CreateQueryPool(v->handle, &queries, NULL, &g->timestamps), "profile",
                      err))
        return false;
    g->n_recordings = GPU_SPARE_RECORDINGS;
    for (int i = 1; i < p->net->n_blocks; i++) // each range of blocks has its own
        g->n_recordings += GPU_FEW_ROWS * (g->config.blocks[i] && !g->config.blocks[i - 1]);
    return (g->recordings =
                arena_alloc(&g->arena, (size_t)g->n_recordings, sizeof *g->recordings, err)) &&
           region_new(v, &g->inbox, l->inbox_bytes, REGION_HOST, err) &&
           region_new(v, &g->outbox, l->outbox_bytes, REGION_HOST, err) &&
           region_new(v, &g->staging, v->gpu.adapter.needs_staging ? GPU_STAGING_BYTES : 0,
                      REGION_HOST, err);
}

device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err) {
    arena a = {.allocator = config->allocator};
    gpu *g = arena_alloc(&a, 1, sizeof *g, err);
    if (!g) return NULL;
    g->device = (device){gpu_open_session,     gpu_close_session,  gpu_run,
                         .revive = gpu_revive, .trace = gpu_trace, .free = gpu_free};
    g->config = *config;
    g->arena = a;
    gpu_lay_out(&g->places.layout, config);
    if (driver_open(&g->driver, err) && driver_start(&g->driver, config->adapter, err) &&
        gpu_allocate(g, err) && gpu_load_weights(g, m, err))
        return &g->device;
    gpu_free(&g->device);
    return NULL;
}

#else

device *gpu_new(const gpu_config *config, const monitor *m, infer_error *err) {
    (void)config, (void)m;
    error_set(err, INFER_ERROR_UNSUPPORTED, "this build has no Vulkan");
    return NULL;
}

#endif

// ==== src/vulkan/driver.c
// driver.c: the loader, the instance, the logical device and its queue.

#ifdef INFER_VULKAN
#include <dlfcn.h>

bool driver_check(driver *v, VkResult result, const char *action, infer_error *err) {
    const char *name = v->handle ? v->gpu.adapter.name : "Vulkan";
    if (result >= VK_SUCCESS) return true;
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return FAIL(err, INFER_ERROR_MEMORY, "%s: out of memory: cannot %s", name, action);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "no Vulkan driver is installed");
    if (result != VK_ERROR_DEVICE_LOST)
        return FAIL(err, INFER_ERROR_DEVICE, "%s: cannot %s (VkResult %d)", name, action, result);
    v->is_lost = true;
    return FAIL(err, INFER_ERROR_DEVICE,
                "%s was lost: the GPU was reset, or its memory is overcommitted", name);
}

bool driver_open(driver *v, infer_error *err) {
    v->library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
    void *entry = v->library ? dlsym(v->library, "vkGetInstanceProcAddr") : NULL;
    if (!entry)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "the Vulkan loader, libvulkan.so.1, is missing");
    memcpy(&v->find, &entry, sizeof entry);
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)v->find(NULL, "vkCreateInstance");
    const VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                           .pEngineName = "infer",
                                           .apiVersion = VK_API_VERSION_1_3};
    const VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                       .pApplicationInfo = &application};
    VkInstance instance = NULL;
    VkResult result = create ? create(&info, NULL, &instance) : VK_ERROR_INCOMPATIBLE_DRIVER;
    if (!driver_check(v, result, "start", err)) return false;
    v->instance = instance;
    bool is_whole = true;
#define DRIVER_LOAD(name)                                                                          \
    is_whole &= (v->name = (PFN_vk##name)v->find(instance, "vk" #name)) != NULL;
    DRIVER_FUNCTIONS(DRIVER_LOAD)
#undef DRIVER_LOAD
    return is_whole || FAIL(err, INFER_ERROR_UNSUPPORTED, "the Vulkan loader is older than 1.3");
}

static bool driver_create_device(driver *v, infer_error *err) {
    const driver_gpu *g = &v->gpu;
    const char *extensions[3];
    uint32_t n = 0;
    VkPhysicalDeviceVulkan13Features third = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, .subgroupSizeControl = VK_TRUE,
        .computeFullSubgroups = VK_TRUE, .shaderIntegerDotProduct = VK_TRUE,
        .maintenance4 = VK_TRUE};
    VkPhysicalDeviceVulkan12Features second = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
        &third,
        .shaderFloat16 = g->adapter.has_matrix,
        .bufferDeviceAddress = VK_TRUE,
        .vulkanMemoryModel = g->adapter.has_matrix,
        .vulkanMemoryModelDeviceScope = g->adapter.has_matrix};
    VkPhysicalDeviceVulkan11Features first = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                              &second, .storageBuffer16BitAccess = VK_TRUE};
    driver_features flexible = {DRIVER_FLEXIBLE_FEATURES, NULL, {[1] = VK_TRUE}};
    driver_features matrix = {
        DRIVER_MATRIX_FEATURES, g->needs_flexible ? &flexible : NULL, {VK_TRUE}};
    if (g->adapter.has_matrix) {
        third.pNext = &matrix;
        extensions[n++] = DRIVER_MATRIX_EXTENSION;
        if (g->needs_flexible) extensions[n++] = DRIVER_FLEXIBLE_EXTENSION;
    }
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, &first,
        VK_TRUE};
    if (v->keeps_statistics) extensions[n++] = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    const VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                           .queueFamilyIndex = g->queue_family, .queueCount = 1,
                                           .pQueuePriorities = &(float){1}};
    const VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     v->keeps_statistics ? (void *)&statistics : &first,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = n,
                                     .ppEnabledExtensionNames = extensions,
                                     .pEnabledFeatures =
                                         &(VkPhysicalDeviceFeatures){.shaderInt64 = VK_TRUE}};
    VkDevice handle = NULL;
    if (!driver_check(v, v->CreateDevice(g->handle, &info, NULL, &handle), "open the GPU", err))
        return false;
    v->handle = handle;
    v->GetDeviceQueue(handle, g->queue_family, 0, &v->queue);
    return true;
}

bool driver_start(driver *v, const gpu_adapter *adapter, infer_error *err) {
    if (!driver_inspect(v, adapter->index, &v->gpu) || v->gpu.lack ||
        v->gpu.adapter.id != adapter->id)
        return FAIL(err, INFER_ERROR_DEVICE, "%s has gone", adapter->name);
    v->gpu.adapter = *adapter;
    const VkFenceCreateInfo fence = {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO, .flags = 0};
    const VkCommandPoolCreateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                              VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                              v->gpu.queue_family};
    const VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0, GPU_PUSH_BYTES};
    const VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                               .pushConstantRangeCount = 1,
                                               .pPushConstantRanges = &constants};
    if (!driver_create_device(v, err)) return false;
    VkResult result = v->CreatePipelineLayout(v->handle, &layout, NULL, &v->layout);
    if (!result && v->keeps_statistics) return true;
    if (!result) result = v->CreateFence(v->handle, &fence, NULL, &v->fence);
    if (!result) result = v->CreateCommandPool(v->handle, &commands, NULL, &v->commands);
    return driver_check(v, result, "set up the GPU", err) &&
           driver_new_commands(v, &v->transfer, err);
}

void driver_close(driver *v) {
    if (v->handle) {
        for (const driver_pipeline *p = v->pipelines; p; p = p->next)
            v->DestroyPipeline(v->handle, p->handle, NULL);
        v->DestroyPipelineLayout(v->handle, v->layout, NULL);
        v->DestroyCommandPool(v->handle, v->commands, NULL);
        v->DestroyFence(v->handle, v->fence, NULL);
        v->DestroyDevice(v->handle, NULL);
    }
    if (v->DestroyInstance) v->DestroyInstance(v->instance, NULL);
    if (v->library) dlclose(v->library);
    *v = (driver){0};
}

bool driver_new_commands(driver *v, VkCommandBuffer *commands, infer_error *err) {
    const VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL,
                                              v->commands, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    return driver_check(v, v->AllocateCommandBuffers(v->handle, &info, commands), "record", err);
}

// A failure may have left the buffer half recorded.
bool driver_begin(driver *v, VkCommandBuffer commands, infer_error *err) {
    const VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = 0};
    return driver_check(v, v->ResetCommandBuffer(commands, 0), "record", err) &&
           driver_check(v, v->BeginCommandBuffer(commands, &info), "record", err);
}

// The kernel ends a job that hangs, so the wait needs no limit of its own.
bool driver_submit(driver *v, VkCommandBuffer commands, bool wait, infer_error *err) {
    const VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                               .pCommandBuffers = &commands};
    VkResult result = v->is_lost ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
    if (!result && wait) result = v->ResetFences(v->handle, 1, &v->fence);
    if (!result) result = v->QueueSubmit(v->queue, 1, &info, wait ? v->fence : VK_NULL_HANDLE);
    if (!result && wait) result = v->WaitForFences(v->handle, 1, &v->fence, VK_TRUE, UINT64_MAX);
    // Earlier submits may still be using what the caller is about to free.
    if (result && v->DeviceWaitIdle(v->handle) != VK_SUCCESS) v->is_lost = true;
    return driver_check(v, result, "run a step", err);
}

void driver_barrier(const driver *v, VkCommandBuffer commands, bool all) {
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT,
                               VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
    if (all) {
        stages |= VK_PIPELINE_STAGE_TRANSFER_BIT;
        barrier.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
        barrier.dstAccessMask |=
            VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_HOST_READ_BIT;
    }
    v->CmdPipelineBarrier(commands, stages, stages | (all ? VK_PIPELINE_STAGE_HOST_BIT : 0), 0, 1,
                          &barrier, 0, NULL, 0, NULL);
}

#endif

// ==== src/vulkan/layout.c
// layout.c: see layout.h.

// What the shaders' shared memory, workgroups and 32-bit indices have room for.
enum {
    LAYOUT_MAX_WIDTH = 1 << 17,
    LAYOUT_MAX_VOCAB = 1 << 20,
    LAYOUT_MAX_DELTA_HEAD = 256,
    LAYOUT_MAX_EXPERTS = 2048,
    LAYOUT_MAX_KV_BYTES = 1 << 15,
    LAYOUT_MAX_WINDOW = 1 << 15,
};

enum { LAYOUT_PAGE_BYTES = 256 << 20, LAYOUT_PAGE_TOKENS = 4096 }; // at most
enum { LAYOUT_DRIVER_BYTES = 32 << 20 }; // a guess at pipelines and command buffers

// Of one position, in all KV heads.
static uint64_t layout_kv_bytes(const attention *a) {
    size_t values =
        attention_is_latent(a) ? 0 : format_bytes(a->value_format, gpu_head_size(a->value_size));
    return (uint64_t)a->n_kv_heads *
           (format_bytes(a->key_format, gpu_head_size(a->key_size)) + values);
}

bool gpu_can_run(const plan *p, int index) {
    const residual_block *b = &p->net->blocks[index];
    for (const op *o = p->ops + p->first_op[index]; o < p->ops + p->first_op[index + 1]; o++)
        if (max_int(o->in[0].width, p->net->width) > LAYOUT_MAX_WIDTH) return false;
    switch (b->kind) {
    case BLOCK_ATTENTION:
        return layout_kv_bytes(&b->attention) <= LAYOUT_MAX_KV_BYTES &&
               b->attention.window <= LAYOUT_MAX_WINDOW;
    case BLOCK_DELTA_NET: return b->delta_net.head_size <= LAYOUT_MAX_DELTA_HEAD;
    case BLOCK_FEED_FORWARD: return b->feed_forward.n_experts <= LAYOUT_MAX_EXPERTS;
    default: return p->net->n_vocab <= LAYOUT_MAX_VOCAB;
    }
}

static void layout_need(gpu_layout *l, gpu_buffer buffer, uint64_t count, uint64_t size) {
    l->sizes[buffer] = max_u64(l->sizes[buffer], count * size);
}

// There are enough partial results for a whole batch, and to keep the GPU busy with a few rows.
static void layout_attention(gpu_layout *l, const gpu_config *config, const attention *a) {
    int n_runs = divide_up(config->n_batch * (a->n_heads / a->n_kv_heads), GPU_MOST_QUERIES);
    int n_splits = gpu_most_splits(a, config->n_ctx);
    layout_need(l, GPU_SCRATCH, (uint64_t)max_int(n_runs, n_splits),
                gpu_partial_bytes(a, GPU_MOST_QUERIES));
    layout_need(l, GPU_HALVES, (uint64_t)config->n_batch,
                2 * (uint64_t)(a->n_heads * gpu_head_size(a->key_size)));
}

static void layout_experts(gpu_layout *l, uint64_t n_rows, const op *o) {
    const feed_forward *f = o->feed_forward;
    uint64_t n_choices = n_rows * (uint64_t)(f->n_used + 1);
    layout_need(l, GPU_CHOICES, n_choices, sizeof(gpu_choice));
    layout_need(l, GPU_SORTED, n_choices, sizeof(uint32_t));
    layout_need(l, GPU_TILES, n_choices / GPU_LEAST_TILE + (uint64_t)f->n_experts,
                sizeof(gpu_tile));
    layout_need(l, GPU_SCRATCH, n_choices, (uint64_t)gpu_padded(o->out[0].width) * sizeof(float));
}

static void layout_op(gpu_layout *l, const gpu_config *config, const op *o) {
    uint64_t n_rows = (uint64_t)config->n_batch;
    for (int i = 0; i < OP_MAX_SLICES; i++) {
        slice s = o->out[i];
        uint64_t n = s.buffer == BUFFER_LOGITS ? min_u64(n_rows, GPU_HEAD_ROWS) : n_rows;
        if (s.width) layout_need(l, (gpu_buffer)s.buffer, n, l->strides[s.buffer] * sizeof(float));
    }
    if (o->kind == OP_PROJECT || o->kind == OP_EXPAND || o->kind == OP_COMBINE)
        layout_need(l, GPU_HALVES, n_rows, 2 * (uint64_t)gpu_padded(o->in[0].width));
    if (o->kind == OP_CACHE) layout_attention(l, config, o->attention);
    if (o->kind == OP_INDEX)
        layout_need(l, GPU_SCRATCH, min_u64(n_rows, 64),
                    (uint64_t)config->n_ctx * sizeof(uint32_t));
    if (o->kind == OP_COMBINE) layout_experts(l, n_rows, o);
    if (o->kind == OP_CONVOLVE)
        layout_need(l, GPU_SCRATCH, n_rows, l->strides[o->in[0].buffer] * sizeof(float));
    if (o->kind == OP_HIDDEN)
        layout_need(l, GPU_HIDDEN, GPU_HEAD_ROWS, l->strides[GPU_HIDDEN] * sizeof(float));
}

// Each channel's history is padded to four.
static uint64_t layout_recurrent_floats(const delta_net *d) {
    uint64_t n = (uint64_t)d->head_size, n_values = (uint64_t)d->n_value_heads * n;
    return n_values * n + 4 * (n_values + 2 * (uint64_t)d->n_key_heads * n);
}

static bool layout_owns(const gpu_config *config, const op *o) {
    return config->blocks[o->block - config->plan->net->blocks];
}

static void layout_state(gpu_layout *l, const gpu_config *config) {
    const plan *p = config->plan;
    const op *end = p->ops + p->n_ops;
    uint64_t token_bytes = 0;
    for (const op *o = p->ops; o < end; o++)
        if (o->kind == OP_CACHE && layout_owns(config, o) && !o->attention->window)
            token_bytes += layout_kv_bytes(o->attention);
    int n_ctx = max_int(config->n_ctx, config->n_ctx_loaded);
    l->page_tokens = GPU_KV_TILE;
    while (l->page_tokens < min_int(n_ctx, LAYOUT_PAGE_TOKENS) &&
           2 * (uint64_t)l->page_tokens * token_bytes <= LAYOUT_PAGE_BYTES)
        l->page_tokens *= 2;
    uint64_t fixed_bytes =
        (uint64_t)gpu_padded(divide_up(n_ctx, l->page_tokens)) * sizeof(uint64_t);
    for (const op *o = p->ops; o < end; o++) {
        if (o->kind != OP_CACHE || !layout_owns(config, o)) continue;
        uint64_t *used = o->attention->window ? &fixed_bytes : &l->page_bytes;
        l->cache_offsets[o->attention->cache] = (uint32_t)(*used / 16);
        *used +=
            (uint64_t)gpu_page_tiles(l, o->attention) * GPU_KV_TILE * layout_kv_bytes(o->attention);
    }
    l->fixed_floats = fixed_bytes / sizeof(float);
    for (const op *o = p->ops; o < end; o++) {
        if (o->kind != OP_RECUR || !layout_owns(config, o)) continue;
        l->offsets[o->block - p->net->blocks] = (uint32_t)(l->fixed_floats + l->recurrent_floats);
        l->recurrent_floats += layout_recurrent_floats(&o->block->delta_net);
    }
}

void gpu_lay_out(gpu_layout *l, const gpu_config *config) {
    const plan *p = config->plan;
    uint64_t n_rows = (uint64_t)config->n_batch;
    *l = (gpu_layout){.n_batch = config->n_batch};
    for (int i = 0; i < N_BUFFERS; i++) l->strides[i] = (uint32_t)p->widths[i];
    l->strides[GPU_LOGITS] = (uint32_t)gpu_padded(p->net->n_vocab);
    l->strides[GPU_HIDDEN] = l->strides[BUFFER_RESIDUAL];
    layout_need(l, (gpu_buffer)BUFFER_RESIDUAL, n_rows,
                l->strides[BUFFER_RESIDUAL] * sizeof(float));
    layout_need(l, GPU_SCALES, n_rows, sizeof(float));
    layout_need(l, GPU_ROWS, n_rows + 1, sizeof(gpu_row));
    layout_need(l, GPU_SPANS, n_rows + 1, sizeof(gpu_span));
    layout_need(l, GPU_TURNS,
                (uint64_t)p->net->ropes[0].n_pairs + (uint64_t)p->net->ropes[1].n_pairs + 1,
                sizeof(uint64_t));
    layout_need(l, GPU_CODEBOOKS, FORMAT_IQ1_M + 1, GPU_CODEBOOK_BYTES);
    for (const op *o = p->ops; o < p->ops + p->n_ops; o++)
        if (layout_owns(config, o)) layout_op(l, config, o);
    l->inbox_bytes = l->sizes[GPU_ROWS] + l->sizes[GPU_SPANS] + l->sizes[BUFFER_RESIDUAL];
    l->outbox_bytes =
        max_u64(l->sizes[BUFFER_RESIDUAL], l->sizes[GPU_LOGITS] + l->sizes[GPU_HIDDEN]);
    l->inbox_bytes += sizeof(uint64_t);
    l->outbox_bytes += sizeof(uint64_t);
    layout_state(l, config);
}

footprint gpu_measure(const gpu_config *config, uint64_t *host_bytes) {
    const network *net = config->plan->net;
    gpu_layout l;
    gpu_lay_out(&l, config);
    uint64_t n_pages = (uint64_t)divide_up(config->n_ctx, l.page_tokens);
    footprint f = {.buffers = LAYOUT_DRIVER_BYTES,
                   .session = gpu_state_bytes(&l) + n_pages * l.page_bytes};
    for (int i = 0; i < GPU_N_BUFFERS; i++) f.buffers += l.sizes[i];
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (network_uses(net, config->blocks, w))
            f.weights +=
                (uint64_t)w->n_experts *
                (gpu_rows_bytes(w, 0, w->n_out) + (uint64_t)gpu_expert_slabs(w) * sizeof(gpu_slab));
    *host_bytes = l.inbox_bytes + l.outbox_bytes + GPU_STAGING_BYTES;
    return f;
}

// ==== src/vulkan/pipelines.c
// pipelines.c: compiles a shader with its specialization constants.

#ifdef INFER_VULKAN

// Vendors keep it beside infer.c.
#if __has_include("infer_spirv.inc")
#include "infer_spirv.inc"
#else
#include "vk_kernels/infer_spirv.inc"
#endif

typedef struct pipeline_code {
    const uint32_t *words;
    size_t size;
} pipeline_code;

#define PIPELINE_CODE(array)                                                                       \
    { array, sizeof(array) }
#define PIPELINE_PLAIN(name) {PIPELINE_CODE(spirv_##name), PIPELINE_CODE(spirv_##name)},
#define PIPELINE_TILED(name) {PIPELINE_CODE(spirv_##name), PIPELINE_CODE(spirv_##name##_matrix)},
static const pipeline_code pipeline_codes[GPU_N_SHADERS][2] = {
    GPU_PLAIN_SHADERS(PIPELINE_PLAIN) GPU_TILE_SHADERS(PIPELINE_TILED)};
#undef PIPELINE_CODE
#undef PIPELINE_PLAIN
#undef PIPELINE_TILED

_Static_assert(sizeof(gpu_variant) == (1 + GPU_N_IDS) * sizeof(uint32_t), "a field for each id");

static VkResult pipeline_compile(const driver *v, driver_pipeline *p, VkShaderModule module) {
    VkSpecializationMapEntry entries[GPU_N_IDS];
    for (uint32_t id = 0; id < GPU_N_IDS; id++)
        entries[id] = (VkSpecializationMapEntry){id, 4 * (1 + id), sizeof(uint32_t)};
    gpu_variant values = p->variant;
    values.is_software = v->gpu.adapter.is_software;
    values.n_teams = v->gpu.adapter.has_matrix && v->gpu.adapter.has_small_teams ? 16 : 4;
    const VkSpecializationInfo constants = {GPU_N_IDS, entries, sizeof values, &values};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL,
        v->gpu.subgroup_size};
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .flags = VK_PIPELINE_CREATE_DISPATCH_BASE,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, NULL, 0,
                  VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &constants},
        .layout = v->layout};
    if (v->gpu.subgroup_size) {
        info.stage.pNext = &subgroups;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    if (v->keeps_statistics)
        info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR |
                      VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR;
    return v->CreateComputePipelines(v->handle, VK_NULL_HANDLE, 1, &info, NULL, &p->handle);
}

VkPipeline driver_find_pipeline(driver *v, const gpu_variant *variant, arena *a, infer_error *err) {
    for (const driver_pipeline *p = v->pipelines; p; p = p->next)
        if (memcmp(&p->variant, variant, sizeof *variant) == 0) return p->handle;
    pipeline_code code = pipeline_codes[variant->shader][v->gpu.adapter.has_matrix];
    const VkShaderModuleCreateInfo info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, NULL, 0,
                                           code.size, code.words};
    driver_pipeline *p = arena_alloc(a, 1, sizeof *p, err);
    VkShaderModule module = VK_NULL_HANDLE;
    if (!p || !driver_check(v, v->CreateShaderModule(v->handle, &info, NULL, &module),
                            "load a shader", err))
        return VK_NULL_HANDLE;
    *p = (driver_pipeline){v->pipelines, *variant, VK_NULL_HANDLE};
    VkResult result = pipeline_compile(v, p, module);
    v->DestroyShaderModule(v->handle, module, NULL);
    if (!driver_check(v, result, "compile a shader", err)) return VK_NULL_HANDLE;
    v->pipelines = p;
    return p->handle;
}

#endif

// ==== src/vulkan/record.c
// record.c: passes as command buffers. All that changes from one token to the next is in the inbox,
// so the passes of decoding are recorded once and submitted again.

#ifdef INFER_VULKAN

// Failure is sticky.
typedef struct recorder {
    gpu *gpu;
    gpu_submit **next;
    VkCommandBuffer commands;
    VkPipeline bound;
    int n_submits;
    int n_stamped; // the op whose start is stamped next
    bool ok;
    infer_error *err;
} recorder;

static void record_end(recorder *r) {
    driver *v = &r->gpu->driver;
    if (r->ok && r->commands)
        r->ok = driver_check(v, v->EndCommandBuffer(r->commands), "record", r->err);
}

static void record_begin(recorder *r) {
    driver *v = &r->gpu->driver;
    record_end(r);
    if (r->ok && !*r->next)
        r->ok = (*r->next = arena_alloc(&r->gpu->arena, 1, sizeof **r->next, r->err));
    gpu_submit *submit = *r->next;
    r->ok = r->ok && (submit->commands || driver_new_commands(v, &submit->commands, r->err)) &&
            driver_begin(v, submit->commands, r->err);
    if (!r->ok) return;
    r->commands = submit->commands;
    r->bound = VK_NULL_HANDLE;
    r->next = &submit->next;
    r->n_submits++;
}

// Stamps the start of each op up to this one.
static void record_stamps(recorder *r, int index) {
    for (; r->gpu->timestamps && r->n_stamped <= index; r->n_stamped++)
        r->gpu->driver.CmdWriteTimestamp(r->commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                                         r->gpu->timestamps, (uint32_t)r->n_stamped);
}

static void record_dispatch(void *user, const gpu_dispatch *d) {
    recorder *r = user;
    driver *v = &r->gpu->driver;
    if (d->starts_submit) record_begin(r);
    VkPipeline wanted =
        r->ok ? driver_find_pipeline(v, &d->variant, &r->gpu->arena, r->err) : VK_NULL_HANDLE;
    r->ok = wanted != VK_NULL_HANDLE;
    if (!r->ok) return;
    record_stamps(r, (int)(d->op - r->gpu->config.plan->ops));
    if (d->needs_barrier) driver_barrier(v, r->commands, false);
    if (wanted != r->bound)
        v->CmdBindPipeline(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, r->bound = wanted);
    v->CmdPushConstants(r->commands, v->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof d->arguments,
                        &d->arguments);
    v->CmdDispatchBase(r->commands, d->first[0], d->first[1], d->first[2], d->count[0], d->count[1],
                       d->count[2]);
}

// From the inbox at `offset` to the start of a buffer, or from there to the outbox.
static void record_copy(const recorder *r, bool inward, int buffer, uint64_t offset, int n,
                        uint64_t size) {
    const gpu *g = r->gpu;
    VkBuffer own = g->buffers[buffer].buffer;
    const VkBufferCopy copy = {inward ? offset : 0, inward ? 0 : offset, (uint64_t)n * size};
    if (n > 0)
        g->driver.CmdCopyBuffer(r->commands, inward ? g->inbox.buffer : own,
                                inward ? own : g->outbox.buffer, 1, &copy);
}

static bool record_pass(gpu *g, gpu_recording *into, gpu_pass pass, infer_error *err) {
    const driver *v = &g->driver;
    uint64_t row_bytes = gpu_row_bytes(g, BUFFER_RESIDUAL);
    recorder r = {g, &into->submits, .n_stamped = pass.first_op, .ok = true, .err = err};
    into->n_submits = 0;
    record_begin(&r);
    if (!r.ok) return false;
    if (g->timestamps)
        v->CmdResetQueryPool(r.commands, g->timestamps, (uint32_t)pass.first_op,
                             (uint32_t)(pass.end_op - pass.first_op + 1));
    record_copy(&r, true, GPU_ROWS, 0, pass.n_rows, sizeof(gpu_row));
    record_copy(&r, true, GPU_SPANS, gpu_inbox_spans(g), pass.n_spans, sizeof(gpu_span));
    record_copy(&r, true, BUFFER_RESIDUAL, gpu_inbox_residual(g), pass.takes_residual, row_bytes);
    driver_barrier(v, r.commands, true);
    gpu_schedule(&(gpu_scheduler){g->config.plan, &g->places, v->gpu.adapter.has_matrix, pass,
                                  record_dispatch, .user = &r});
    if (!r.ok) return false;
    record_stamps(&r, pass.end_op);
    driver_barrier(v, r.commands, true);
    record_copy(&r, false, BUFFER_RESIDUAL, 0, pass.gives_residual, row_bytes);
    record_copy(&r, false, GPU_LOGITS, 0, pass.n_head_rows, gpu_row_bytes(g, GPU_LOGITS));
    record_copy(&r, false, GPU_HIDDEN, gpu_outbox_hidden(g), pass.n_head_rows, row_bytes);
    const VkBufferCopy serial = {g->inbox.size - sizeof g->n_passes,
                                 g->outbox.size - sizeof g->n_passes, sizeof g->n_passes};
    v->CmdCopyBuffer(r.commands, g->inbox.buffer, g->outbox.buffer, 1, &serial);
    driver_barrier(v, r.commands, true);
    record_end(&r);
    into->pass = pass;
    into->n_submits = r.ok ? r.n_submits : 0;
    return r.ok;
}

// Passes of a few rows take the other places in turn.
static const gpu_recording *record_find(gpu *g, gpu_pass pass, infer_error *err) {
    gpu_recording *r = g->recordings;
    for (; r < g->recordings + g->n_recordings; r++)
        if (r->n_submits > 0 && memcmp(&r->pass, &pass, sizeof pass) == 0) return r;
    r = g->recordings;
    if (pass.n_rows <= GPU_FEW_ROWS)
        r += 1 + (g->n_recorded = (g->n_recorded + 1) % (g->n_recordings - 1));
    return record_pass(g, r, pass, err) ? r : NULL;
}

// A reset signals the fence too, so the proof that a pass ran is that its serial number came back.
bool gpu_run_pass(gpu *g, gpu_pass pass, infer_error *err) {
    const gpu_recording *r = record_find(g, pass, err);
    if (!r) return false;
    const size_t size = sizeof g->n_passes;
    uint8_t *returned = memset(g->outbox.mapped + g->outbox.size - size, 0, size);
    g->n_passes++;
    memcpy(g->inbox.mapped + g->inbox.size - size, &g->n_passes, size);
    const gpu_submit *submit = r->submits;
    for (int i = 1; i <= r->n_submits; i++, submit = submit->next)
        if (!driver_submit(&g->driver, submit->commands, i == r->n_submits, err)) return false;
    return memcmp(returned, &g->n_passes, size) == 0 ||
           driver_check(&g->driver, VK_ERROR_DEVICE_LOST, "", err);
}

#endif

// ==== src/vulkan/regions.c
// regions.c: a GPU's memory.

#ifdef INFER_VULKAN

enum {
    REGION_LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    REGION_VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    REGION_CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
};

static bool region_is_mapped(const driver *v, region_use use) {
    return use == REGION_HOST || (use == REGION_FILLED && !v->gpu.adapter.needs_staging);
}

// How well a memory type suits; 0: not at all. Unified memory goes to the local heap even past its
// nominal size, as only that reaches all of a carve-out, and to another if that fails. A discrete
// GPU's does not, since that would be silently slow.
static int region_merit(const driver *v, uint32_t index, region_use use) {
    VkMemoryPropertyFlags flags = v->gpu.memory.memoryTypes[index].propertyFlags;
    if (flags & ~(VkMemoryPropertyFlags)(REGION_LOCAL | REGION_VISIBLE | REGION_CACHED) ||
        (region_is_mapped(v, use) && (flags & REGION_VISIBLE) != REGION_VISIBLE) ||
        (use != REGION_HOST && v->gpu.adapter.needs_staging && !(flags & REGION_LOCAL)))
        return 0;
    return flags & (use == REGION_HOST ? REGION_CACHED : REGION_LOCAL) ? 2 : 1;
}

// Tries the types from the best down.
static VkResult region_allocate(driver *v, region *r, region_use use) {
    VkMemoryRequirements needs;
    v->GetBufferMemoryRequirements(v->handle, r->buffer, &needs);
    const VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, NULL,
                                             VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT, 0};
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    for (int merit = 2; merit > 0; merit--) {
        for (uint32_t i = 0; i < v->gpu.memory.memoryTypeCount; i++) {
            if (!(needs.memoryTypeBits >> i & 1) || region_merit(v, i, use) != merit) continue;
            const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags,
                                               needs.size, i};
            VkDeviceMemory memory = VK_NULL_HANDLE;
            result = v->AllocateMemory(v->handle, &info, NULL, &memory);
            if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) continue;
            if (result != VK_SUCCESS) return result;
            r->memory = memory;
            return v->BindBufferMemory(v->handle, r->buffer, memory, 0);
        }
    }
    return result;
}

bool region_new(driver *v, region *r, uint64_t size, region_use use, infer_error *err) {
    *r = (region){.size = size};
    if (size == 0) return true;
    if (size > v->gpu.largest_allocation)
        return FAIL(
            err, INFER_ERROR_MEMORY,
            "%s allocates at most %.0f MiB at once, and %.0f MiB are needed; try a smaller batch",
            v->gpu.adapter.name, in_mib(v->gpu.largest_allocation), in_mib(size));
    const VkBufferCreateInfo info = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size,
        .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    void *mapped = NULL;
    VkResult result = v->CreateBuffer(v->handle, &info, NULL, &r->buffer);
    if (!result) result = region_allocate(v, r, use);
    if (!result && region_is_mapped(v, use))
        result = v->MapMemory(v->handle, r->memory, 0, VK_WHOLE_SIZE, 0, &mapped);
    char action[64];
    snprintf(action, sizeof action, "allocate %.1f MiB", in_mib(size));
    if (!driver_check(v, result, action, err)) {
        region_free(v, r);
        return false;
    }
    const VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, NULL,
                                               r->buffer};
    r->address = v->GetBufferDeviceAddress(v->handle, &address);
    r->mapped = mapped;
    return true;
}

void region_free(driver *v, region *r) {
    if (r->buffer) v->DestroyBuffer(v->handle, r->buffer, NULL);
    if (r->memory) v->FreeMemory(v->handle, r->memory, NULL);
    *r = (region){0};
}

bool region_copy(driver *v, const region *to, uint64_t offset, const region *from, uint64_t size,
                 infer_error *err) {
    if (!driver_begin(v, v->transfer, err)) return false;
    driver_barrier(v, v->transfer, true);
    v->CmdCopyBuffer(v->transfer, from->buffer, to->buffer, 1, &(VkBufferCopy){0, offset, size});
    driver_barrier(v, v->transfer, true);
    return driver_check(v, v->EndCommandBuffer(v->transfer), "record", err) &&
           driver_submit(v, v->transfer, true, err);
}

bool region_write(driver *v, const region *to, uint64_t offset, const void *data, uint64_t size,
                  const region *staging, infer_error *err) {
    if (to->mapped) memcpy(to->mapped + offset, data, (size_t)size);
    for (uint64_t done = 0; !to->mapped && done < size; done += staging->size) {
        uint64_t n = min_u64(size - done, staging->size);
        memcpy(staging->mapped, (const uint8_t *)data + done, (size_t)n);
        if (!region_copy(v, to, offset + done, staging, n, err)) return false;
    }
    return true;
}

#endif

// ==== src/vulkan/schedule.c
// schedule.c: derives barriers from what dispatches read and write, and bounds each submit.

#ifdef INFER_VULKAN

uint64_t schedule_access(gpu_scheduler *s, gpu_access access) {
    s->pending[s->n_pending++] = access;
    if (access.buffer == GPU_STATE) return 0;
    uint64_t offset = (uint64_t)access.first;
    if (access.buffer == (gpu_buffer)BUFFER_RESIDUAL)
        offset += (uint64_t)s->first_row * s->places->layout.strides[BUFFER_RESIDUAL];
    return s->places->buffers[access.buffer] + offset * sizeof(float);
}

static bool schedule_conflict(gpu_access a, gpu_access b) {
    return a.buffer == b.buffer && a.first < b.end && b.first < a.end && (a.writes || b.writes);
}

// Whether the next dispatch must wait for those since the last barrier.
static bool schedule_resolve(gpu_scheduler *s) {
    bool waits = s->n_pending > COUNT_OF(s->pending) - GPU_MAX_ACCESSES;
    for (int i = 0; i < s->n_earlier; i++)
        for (int j = s->n_earlier; j < s->n_pending; j++)
            waits |= schedule_conflict(s->pending[i], s->pending[j]);
    if (waits) {
        s->n_pending -= s->n_earlier;
        memmove(s->pending, s->pending + s->n_earlier, (size_t)s->n_pending * sizeof *s->pending);
    }
    s->n_earlier = s->n_pending;
    return waits;
}

// amdgpu resets a GPU whose submit takes 2 s. A load of 1 is under a second for the slowest that we
// expect: 0.1 TFLOP/s, or 0.8 with matrix units, and 20 GB/s.
double schedule_load(const gpu_scheduler *s, double multiply_adds, double bytes) {
    return multiply_adds / (s->has_matrix ? 4e11 : 5e10) + bytes / 16e9;
}

// Cuts it along its longest axis, and the pieces again if they are still too long.
static void schedule_pieces(gpu_scheduler *s, gpu_dispatch d) {
    int axis = d.count[2] > d.count[1] ? 2 : 1;
    if (d.load > d.count[axis] && d.count[0] > d.count[axis]) axis = 0;
    const uint32_t total = d.count[axis];
    if (d.load <= 1 || total == 1) {
        d.starts_submit = s->load > 0 && s->load + d.load > 1;
        s->load = d.load + (d.starts_submit ? 0 : s->load);
        s->emit(s->user, &d);
        return;
    }
    const double load_of_one = d.load / total;
    const uint32_t most = (uint32_t)fmax(1 / load_of_one, 1);
    for (; d.first[axis] < total; d.first[axis] += most, d.needs_barrier = false) {
        d.count[axis] = (uint32_t)min_u64(most, total - d.first[axis]);
        d.load = fmin(load_of_one * d.count[axis], fmax(load_of_one, 1));
        schedule_pieces(s, d);
    }
}

void schedule_dispatch(gpu_scheduler *s, gpu_dispatch d) {
    d.op = s->op;
    d.needs_barrier = schedule_resolve(s);
    schedule_pieces(s, d);
}

#endif

// ==== src/vulkan/schedule_attention.c
// schedule_attention.c: the dispatches that fill the KV cache, attend to it and index it.

#ifdef INFER_VULKAN

enum { SCHEDULE_BUSY_WORKGROUPS = 256 }; // several for each of Strix Halo's 40 compute units

static gpu_variant schedule_head_shape(const gpu_scheduler *s, gpu_shader shader) {
    const attention *a = s->op->attention;
    gpu_variant v = gpu_variant_of(shader);
    v.formats[0] = a->key_format->id;
    v.formats[1] = a->value_format->id;
    v.n_heads = a->n_heads;
    v.n_kv_heads = a->n_kv_heads;
    v.key_size = a->key_size;
    v.value_size = a->value_size;
    v.window = a->window;
    v.n_selected = a->n_selected;
    v.head_flags = GPU_LATENT * attention_is_latent(a) | GPU_HAS_SINKS * (a->sinks != NULL);
    return v;
}

static gpu_heads schedule_heads(gpu_scheduler *s, int n_splits, bool writes) {
    const attention *a = s->op->attention;
    const gpu_layout *l = &s->places->layout;
    schedule_access(s, (gpu_access){GPU_STATE, a->cache, a->cache + 1, writes});
    return (gpu_heads){schedule_reads_all(s, GPU_SPANS), s->pass.n_spans, n_splits,
                       gpu_page_tiles(l, a), l->cache_offsets[a->cache]};
}

void schedule_cache(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    const slice *in = s->op->in;
    gpu_dispatch d = {schedule_head_shape(s, SHADER_cache),
                      .count = {a->n_heads + a->n_kv_heads * (in[2].width ? 2 : 1), s->n_rows, 1}};
    d.variant.size = a->rope->n_pairs;
    d.variant.head_flags |= GPU_ADJACENT * a->rope->adjacent | GPU_NORMS_VALUES * a->norms_values;
    if (!a->norms_all_heads)
        d.variant.head_flags |=
            GPU_NORMS_QUERIES * (a->q_norm != NULL) | GPU_NORMS_KEYS * (a->k_norm != NULL);
    uint64_t n_before = a->rope == s->plan->net->ropes ? 0 : s->plan->net->ropes[0].n_pairs;
    d.arguments.cache =
        (gpu_cache){.heads = schedule_heads(s, 1, true),
                    .rows = schedule_reads_all(s, GPU_ROWS),
                    .q = schedule_reads(s, in[0]),
                    .k = schedule_reads(s, in[1]),
                    .v = schedule_reads(s, in[attention_is_latent(a) ? 3 : 2]),
                    .q_norm = schedule_vector(s, a->k_norm_bias ? a->k_norm_bias : a->q_norm),
                    .k_norm = schedule_vector(s, a->k_norm),
                    .y = schedule_writes(s, s->op->out[0]),
                    .queries = schedule_writes_all(s, GPU_HALVES),
                    .turns = schedule_reads_all(s, GPU_TURNS) + n_before * sizeof(uint64_t),
                    .stride = schedule_stride(s, in[1]),
                    .q_stride = schedule_stride(s, in[0]),
                    .magnitude = (float)a->rope->magnitude,
                    .scale = a->score_scale,
                    .epsilon = s->plan->net->norm_epsilon};
    schedule_dispatch(s, d);
}

// Of one run of queries.
static double schedule_attention_load(const gpu_scheduler *s, int n_queries) {
    const attention *a = s->op->attention;
    double n_halves = (double)gpu_most_keys(a, s->pass.depth) * a->n_kv_heads *
                      (gpu_head_size(a->key_size) + gpu_head_size(a->value_size));
    return schedule_load(s, n_halves * n_queries, 2 * n_halves);
}

// Runs [first, first + n) of n_queries each. The fewer they are, the more their keys are split.
static void schedule_attend_runs(gpu_scheduler *s, int n_queries, int first, int n,
                                 int n_partials) {
    const attention *a = s->op->attention;
    slice selections = s->op->in[1], out = s->op->out[0];
    // As many as fit the registers, of which plain arithmetic and dequantizing each take some.
    bool is_tight = !s->has_matrix && n_queries > 16 &&
                    (a->key_format->code_bits || a->value_format->code_bits);
    int n_values = min_int(gpu_head_size(a->value_size), is_tight ? 128 : 256);
    int n_across = a->n_kv_heads * divide_up(a->value_size, n_values);
    double load = n * schedule_attention_load(s, n_queries);
    int n_splits = (int)fmax(divide_up(SCHEDULE_BUSY_WORKGROUPS, n * n_across), ceil(load));
    n_splits = min_int(min_int(n_splits, gpu_most_splits(a, s->pass.depth)), n_partials / n);

    gpu_dispatch d = {schedule_head_shape(s, SHADER_attend), .count = {n_across, n, n_splits},
                      .load = load};
    d.variant.tokens = n_queries;
    d.variant.outputs = n_values;
    d.arguments.attend = (gpu_attend){schedule_heads(s, n_splits, false),
                                      schedule_reads_all(s, GPU_HALVES),
                                      schedule_reads(s, selections),
                                      schedule_writes_all(s, GPU_SCRATCH),
                                      .stride = schedule_stride(s, selections),
                                      first};
    schedule_dispatch(s, d);

    d = (gpu_dispatch){schedule_head_shape(s, SHADER_merge),
                       .count = {n_queries, n, a->n_kv_heads}};
    d.variant.tokens = n_queries;
    d.arguments.attend = (gpu_attend){schedule_heads(s, n_splits, false),
                                      .partials = schedule_reads_all(s, GPU_SCRATCH),
                                      schedule_vector(s, a->sinks),
                                      schedule_writes(s, out),
                                      schedule_stride(s, out),
                                      first};
    schedule_dispatch(s, d);
}

void schedule_attend(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    int group = a->n_heads / a->n_kv_heads,
        n_separate = a->n_selected ? s->n_rows : s->pass.n_spans;
    int n_queries = s->n_rows * group <= 16 * n_separate ? 16 : GPU_MOST_QUERIES;
    int n_runs = a->n_selected ? s->n_rows * divide_up(group, n_queries)
                               : schedule_runs(s, group, n_queries);
    uint64_t n_partials = s->places->layout.sizes[GPU_SCRATCH] / gpu_partial_bytes(a, n_queries);
    n_partials = min_u64(n_partials, UINT16_MAX); // the least that an axis of a dispatch may have
    int most = (int)fmax(fmin(1 / schedule_attention_load(s, n_queries), (double)n_partials), 1);
    for (int first = 0; first < n_runs; first += most)
        schedule_attend_runs(s, n_queries, first, min_int(most, n_runs - first), (int)n_partials);
}

static gpu_index schedule_index_arguments(gpu_scheduler *s, int first_row, int n_splits) {
    return (gpu_index){schedule_heads(s, n_splits, false),
                       schedule_reads_all(s, GPU_ROWS),
                       .stride = schedule_stride(s, s->op->in[1]),
                       schedule_stride(s, s->op->out[0]),
                       first_row,
                       s->pass.depth};
}

// Rows go in waves of as many as the scratch buffer has room to rank.
void schedule_index(gpu_scheduler *s) {
    const attention *a = s->op->attention;
    int depth = s->pass.depth, n_splits = min_int(divide_up(depth, 128), SCHEDULE_BUSY_WORKGROUPS);
    int most =
        (int)min_u64(s->places->layout.sizes[GPU_SCRATCH] / sizeof(uint32_t) / (uint64_t)depth,
                     (uint64_t)s->n_rows);
    for (int first = 0; first < s->n_rows; first += most) {
        int n = min_int(most, s->n_rows - first);
        double n_halves = (double)n * depth * a->key_size;
        gpu_dispatch d = {schedule_head_shape(s, SHADER_score),
                          .arguments.index = schedule_index_arguments(s, first, n_splits),
                          .count = {n_splits, n, 1},
                          .load = schedule_load(s, 8 * n_halves * a->n_heads,
                                                2 * n_halves)}; // with no matrix units
        d.arguments.index.queries = schedule_reads_all(s, GPU_HALVES);
        d.arguments.index.gates = schedule_reads(s, s->op->in[1]);
        d.arguments.index.ranks = schedule_writes_all(s, GPU_SCRATCH);
        schedule_dispatch(s, d);

        d = (gpu_dispatch){gpu_variant_of(SHADER_choose),
                           .arguments.index = schedule_index_arguments(s, first, 1),
                           .count = {1, n, 1}, .load = schedule_load(s, 0, 24.0 * n * depth)};
        d.variant.size = s->op->out[0].width;
        d.arguments.index.ranks = schedule_reads_all(s, GPU_SCRATCH);
        d.arguments.index.y = schedule_writes(s, s->op->out[0]);
        schedule_dispatch(s, d);
    }
}

#endif

// ==== src/vulkan/schedule_ops.c
// schedule_ops.c: the loop over a pass's ops, and the dispatches of those that are neither products
// nor attention.

#ifdef INFER_VULKAN

static void schedule_embed(gpu_scheduler *s) {
    const weight *table = s->op->block->vocabulary.matrix;
    slice out = s->op->out[0];
    int n_groups = divide_up(out.width, GROUP);
    gpu_dispatch d = {gpu_variant_of(SHADER_embed),
                      .count = {divide_up(s->plan->carried, 64 * GROUP), s->n_rows, 1}};
    gpu_variant_add(&d.variant, table);
    d.arguments.embed = (gpu_embed){schedule_reads_all(s, GPU_ROWS),
                                    schedule_slabs(s, table),
                                    schedule_writes_all(s, (gpu_buffer)out.buffer),
                                    schedule_stride(s, out),
                                    n_groups,
                                    s->plan->net->embedding_scale};
    schedule_dispatch(s, d);
}

static void schedule_select(gpu_scheduler *s) {
    slice x = s->op->out[0];
    if (s->pass.n_outputs == s->n_rows) return;
    gpu_dispatch d = {gpu_variant_of(SHADER_select), .count = {divide_up(x.width, 256), 1, 1}};
    d.arguments.select =
        (gpu_select){schedule_reads_all(s, GPU_ROWS), schedule_writes_all(s, (gpu_buffer)x.buffer),
                     schedule_stride(s, x), s->pass.n_outputs};
    schedule_dispatch(s, d);
}

// ---- The delta net. Its convolved rows are in the scratch buffer, laid out as the op's input.

static gpu_delta schedule_delta(gpu_scheduler *s) {
    const delta_net *d = &s->op->block->delta_net;
    const slice *in = s->op->in;
    gpu_delta a = {.spans = schedule_reads_all(s, GPU_SPANS),
                   .decay_rate = schedule_vector(s, d->decay_rate),
                   .alpha_bias = schedule_vector(s, d->alpha_bias),
                   .state = s->places->layout.offsets[s->op->block - s->plan->net->blocks],
                   .checkpoint = (uint32_t)s->places->layout.recurrent_floats,
                   .x_stride = schedule_stride(s, in[0]),
                   .y_stride = schedule_stride(s, s->op->out[0]),
                   .n_spans = s->pass.n_spans,
                   .n_key_heads = d->n_key_heads,
                   .n_value_heads = d->n_value_heads,
                   .tiled = d->tiled,
                   .beta = in[3].first - in[0].first,
                   .alpha = in[4].first - in[0].first};
    for (int i = 0; i < CONV_TAPS; i++) a.taps[i] = schedule_vector(s, d->taps[i]);
    schedule_writes_all(s, GPU_STATE);
    return a;
}

static void schedule_convolve(gpu_scheduler *s) {
    const delta_net *net = &s->op->block->delta_net;
    gpu_dispatch d = {gpu_variant_of(SHADER_convolve), .arguments.delta = schedule_delta(s),
                      .count = {2 * net->n_key_heads + net->n_value_heads,
                                schedule_runs(s, 1, GPU_CONVOLVE_ROWS), 1}};
    d.variant.size = d.variant.outputs = net->head_size;
    for (int i = 1; i < OP_MAX_SLICES; i++) schedule_reads(s, s->op->in[i]);
    d.arguments.delta.x = schedule_reads(s, s->op->in[0]);
    d.arguments.delta.y = schedule_writes_all(s, GPU_SCRATCH);
    schedule_dispatch(s, d);
}

static void schedule_recur(gpu_scheduler *s) {
    const delta_net *net = &s->op->block->delta_net;
    slice out = s->op->out[0];
    double n_floats = (double)out.width * net->head_size;
    gpu_dispatch d = {gpu_variant_of(SHADER_recur), .arguments.delta = schedule_delta(s),
                      .count = {out.width / GROUP, s->pass.n_spans, 1},
                      .load = schedule_load(s, 16 * n_floats * s->n_rows, // with no matrix units
                                            8 * n_floats * s->pass.n_spans)};
    d.variant.size = net->head_size;
    d.arguments.delta.x = schedule_reads_all(s, GPU_SCRATCH);
    d.arguments.delta.y = schedule_writes(s, out);
    schedule_dispatch(s, d);
}

void gpu_schedule(gpu_scheduler *s) {
    const gpu_pass *pass = &s->pass;
    for (s->op = s->plan->ops + pass->first_op; s->op < s->plan->ops + pass->end_op; s->op++) {
        bool is_head = s->op->block->kind == BLOCK_HEAD;
        s->n_rows = is_head               ? pass->n_head_rows
                    : s->op->outputs_only ? pass->n_outputs
                                          : pass->n_rows;
        s->first_row = is_head ? pass->first_output : 0;
        if (s->n_rows == 0) return;
        switch (s->op->kind) {
        case OP_EMBED: schedule_embed(s); break;
        case OP_PROJECT: schedule_project(s); break;
        case OP_CACHE: schedule_cache(s); break;
        case OP_ATTEND: schedule_attend(s); break;
        case OP_CONVOLVE: schedule_convolve(s); break;
        case OP_RECUR: schedule_recur(s); break;
        case OP_EXPAND: schedule_expand(s); break;
        case OP_COMBINE: schedule_combine(s); break;
        case OP_SELECT: schedule_select(s); break;
        case OP_HIDDEN:
        case OP_NORM: schedule_norm(s); break;
        case OP_INDEX: schedule_index(s); break;
        }
    }
}

#endif

// ==== src/vulkan/schedule_products.c
// schedule_products.c: the dispatches of the ops that multiply. For a few rows an op is one
// mat-vec. For more it is a dispatch that prepares the input, and a GEMM for each matrix.

#ifdef INFER_VULKAN

static bool products_are_few(const gpu_scheduler *s) { return s->n_rows <= GPU_FEW_ROWS; }

static gpu_input products_input(gpu_scheduler *s, gpu_variant *v) {
    const op *o = s->op;
    slice x = o->in[0], gates = o->gate ? o->in[1] : (slice){0};
    v->gate = o->gate;
    if (o->norm) v->norm = o->norm->n_out == x.width ? GPU_WHOLE_ROW : o->norm->n_out;
    return (gpu_input){schedule_reads(s, x),        schedule_reads(s, gates),
                       schedule_vector(s, o->norm), schedule_stride(s, x),
                       schedule_stride(s, gates),   x.width,
                       s->plan->net->norm_epsilon};
}

// For `n_tokens` of work, which an expert gets by reading no more than its own matrix for each.
static double products_load(const gpu_scheduler *s, const weight *w, int n_tokens) {
    if (!w) return 0;
    double bytes = (double)weight_bytes(w) * fmin((double)n_tokens / w->n_experts, 1);
    return schedule_load(s, (double)w->n_in * w->n_out * n_tokens, bytes);
}

// ---- A few rows

// A workgroup has all the rows, unless each has experts of its own.
static gpu_dispatch products_begin_matvec(gpu_scheduler *s, uint32_t mode, slice out, int n_used) {
    gpu_dispatch d = {gpu_variant_of(SHADER_matvec), .count = {0, n_used ? s->n_rows : 1, 1}};
    // One panel each where two would leave too few workgroups.
    bool is_tall = (mode == GPU_STORE || mode == GPU_ADD) && out.width > 4096;
    d.variant.mode = mode;
    d.variant.cap = float_to_bits(op_cap(s->plan, s->op));
    if (mode == GPU_EXPAND) d.variant.activation = s->op->feed_forward->activation;
    d.variant.tokens = n_used ? 1 : s->n_rows;
    d.variant.outputs = (is_tall ? 2 : 1) * GPU_PANEL_ROWS;
    d.count[0] = gpu_padded(out.width) / d.variant.outputs;
    d.arguments.matvec = (gpu_matvec){products_input(s, &d.variant),
                                      s->places->slabs,
                                      n_used ? schedule_reads_all(s, GPU_CHOICES) : 0,
                                      schedule_writes(s, out),
                                      schedule_stride(s, out),
                                      .n_used = n_used};
    return d;
}

static void products_add_part(gpu_scheduler *s, gpu_dispatch *d, int part, const weight *w,
                              int n_used) {
    if (!w) return;
    gpu_variant_add(&d->variant, w);
    d->arguments.matvec.parts[part] = s->places->first_slab[w->id];
    d->arguments.matvec.expert_slabs = gpu_expert_slabs(w); // the routed parts come last
    d->load += products_load(s, w, s->n_rows * n_used);
}

static void products_project_few(gpu_scheduler *s) {
    const op *o = s->op;
    slice out = o->out[0], last = o->out[o->n_matrices - 1];
    out.width = last.first + last.width - out.first;
    gpu_dispatch d = products_begin_matvec(s, o->adds ? GPU_ADD : GPU_STORE, out, 0);
    d.count[2] = o->matrices[0].matrix->n_experts;
    d.count[0] = gpu_padded(out.width) / d.count[2] / d.variant.outputs;
    for (int i = 0; i < o->n_matrices; i++) {
        products_add_part(s, &d, i, o->matrices[i].matrix, (int)d.count[2]);
        d.arguments.matvec.ends[i] =
            o->out[i].first + gpu_padded(o->matrices[i].matrix->n_out) - out.first;
    }
    schedule_dispatch(s, d);
}

static int products_expert_width(const feed_forward *f) {
    return f->n_used ? gpu_padded(f->routed.up.matrix->n_out) : 0;
}

// `matrices` are the dense ones, then as many routed ones.
static void products_experts_few(gpu_scheduler *s, uint32_t mode, const linear *matrices, int n) {
    const feed_forward *f = s->op->feed_forward;
    gpu_dispatch d = products_begin_matvec(s, mode, s->op->out[0], f->n_used);
    d.variant.size = products_expert_width(f);
    d.arguments.matvec.ends[0] = plan_expert_column(f, 0);
    for (int i = 0; i < n; i++)
        products_add_part(s, &d, i, matrices[i].matrix, i < n / 2 ? 1 : f->n_used);
    schedule_dispatch(s, d);
}

// ---- Many rows

static void products_prepare(gpu_scheduler *s) {
    gpu_dispatch d = {gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = GPU_TO_HALVES;
    d.arguments.prepare =
        (gpu_prepare){products_input(s, &d.variant), schedule_writes_all(s, GPU_HALVES),
                      schedule_writes_all(s, GPU_SCALES), .stride = gpu_padded(s->op->in[0].width)};
    schedule_dispatch(s, d);
}

static int products_expert_tile(const gpu_scheduler *s, const feed_forward *f) {
    return s->n_rows * f->n_used > 16 * f->n_experts ? 2 * GPU_LEAST_TILE : GPU_LEAST_TILE;
}

// Each expert may end with a tile that is not full.
static int products_most_tiles(const gpu_scheduler *s, const feed_forward *f) {
    int n_choices = s->n_rows * f->n_used;
    return n_choices / products_expert_tile(s, f) + min_int(f->n_experts, n_choices);
}

// `up` makes it an EXPAND with `w` as the gate. The caller sets where the results go.
static gpu_dispatch products_begin_gemm(gpu_scheduler *s, const weight *w, const weight *up) {
    gpu_dispatch d = {gpu_variant_of(SHADER_gemm), .count = {0, 0, 1}};
    gpu_variant *v = &d.variant;
    gpu_variant_add(v, w);
    gpu_variant_add(v, up);
    // The largest tile needs matrix units, and leaves no registers for a fetch of F32 or of two
    // formats. A narrow matrix needs small tiles to have workgroups enough.
    bool is_narrow = w->n_out <= 256, may_be_large = s->has_matrix && v->formats[0] != FORMAT_F32 &&
                                                     v->formats[1] == GPU_NO_FORMAT;
    v->mode = up ? GPU_EXPAND : GPU_STORE;
    v->cap = float_to_bits(op_cap(s->plan, s->op));
    if (up) v->activation = s->op->feed_forward->activation;
    v->outputs = is_narrow ? 64 : 128;
    v->tokens = is_narrow || s->n_rows <= 32 ? 32 : may_be_large && s->n_rows > 192 ? 128 : 64;
    d.count[0] = divide_up(w->n_out, (int)v->outputs / (up ? 2 : 1));
    d.count[1] = divide_up(s->n_rows, (int)v->tokens);
    d.load = products_load(s, w, s->n_rows) + products_load(s, up, s->n_rows);
    d.arguments.gemm = (gpu_gemm){schedule_reads_all(s, GPU_HALVES),
                                  schedule_reads_all(s, GPU_SCALES),
                                  {schedule_slabs(s, w), up ? schedule_slabs(s, up) : 0},
                                  .x_stride = gpu_padded(s->op->in[0].width),
                                  .n_rows = s->n_rows,
                                  .n_out = gpu_padded(w->n_out),
                                  .expert_slabs = gpu_expert_slabs(w)};
    return d;
}

// Gives a GEMM the sorted choices for its tokens.
static void products_by_expert(gpu_scheduler *s, gpu_dispatch *d, const feed_forward *f) {
    d->variant.tokens = products_expert_tile(s, f);
    d->count[1] = products_most_tiles(s, f);
    d->load *= (double)d->count[1] * d->variant.tokens / s->n_rows;
    d->arguments.gemm.tiles = schedule_reads_all(s, GPU_TILES);
    d->arguments.gemm.sorted = schedule_reads_all(s, GPU_SORTED);
}

static void products_finish_gemm(gpu_scheduler *s, gpu_dispatch d, slice out) {
    if (s->op->adds) d.variant.mode = GPU_ADD;
    d.arguments.gemm.y = schedule_writes(s, out);
    d.arguments.gemm.y_stride = schedule_stride(s, out);
    schedule_dispatch(s, d);
}

static void products_sort(gpu_scheduler *s, const feed_forward *f) {
    gpu_dispatch d = {gpu_variant_of(SHADER_sort), .count = {1, 1, 1}};
    d.variant.size = f->n_experts;
    d.variant.tokens = products_expert_tile(s, f);
    d.arguments.sort = (gpu_sort){schedule_reads_all(s, GPU_CHOICES),
                                  schedule_writes_all(s, GPU_SORTED),
                                  schedule_writes_all(s, GPU_TILES),
                                  s->n_rows,
                                  f->n_used,
                                  products_most_tiles(s, f)};
    schedule_dispatch(s, d);
}

static void products_expand_many(gpu_scheduler *s, const feed_forward *f) {
    slice out = s->op->out[0];
    int n_dense = plan_expert_column(f, 0);
    if (f->n_used) products_sort(s, f);
    products_prepare(s);
    if (n_dense > 0)
        products_finish_gemm(s, products_begin_gemm(s, f->dense.gate.matrix, f->dense.up.matrix),
                             (slice){out.buffer, out.first, n_dense});
    if (!f->n_used) return;
    gpu_dispatch d = products_begin_gemm(s, f->routed.gate.matrix, f->routed.up.matrix);
    products_by_expert(s, &d, f);
    d.arguments.gemm.y_slot = products_expert_width(f);
    products_finish_gemm(s, d, (slice){out.buffer, out.first + n_dense, out.width - n_dense});
}

// A row of the scratch buffer has each choice's outputs, side by side.
static void products_down_many(gpu_scheduler *s, const feed_forward *f, bool is_routed) {
    int width = gpu_padded(s->op->out[0].width), dense_at = f->n_used * width;
    gpu_dispatch d = products_begin_gemm(s, (is_routed ? f->routed : f->dense).down.matrix, NULL);
    gpu_gemm *a = &d.arguments.gemm;
    if (is_routed) {
        products_by_expert(s, &d, f);
        a->x += 2 * (uint64_t)plan_expert_column(f, 0);
        a->x_slot = products_expert_width(f);
        a->y_slot = width;
    }
    a->y = schedule_access(s, is_routed ? (gpu_access){GPU_SCRATCH, 0, dense_at, true}
                                        : (gpu_access){GPU_SCRATCH, dense_at, INT_MAX, true});
    a->y_stride = dense_at + width;
    schedule_dispatch(s, d);
}

static void products_combine_many(gpu_scheduler *s, const feed_forward *f) {
    slice out = s->op->out[0];
    bool has_dense = f->dense.down.matrix != NULL;
    products_prepare(s);
    if (has_dense) products_down_many(s, f, false);
    products_down_many(s, f, true);
    gpu_dispatch d = {gpu_variant_of(SHADER_gather),
                      .count = {divide_up(out.width, 256), s->n_rows, 1}};
    d.variant.mode = s->op->adds ? GPU_ADD : GPU_STORE;
    d.arguments.gather = (gpu_gather){schedule_reads_all(s, GPU_SCRATCH),
                                      schedule_reads_all(s, GPU_CHOICES),
                                      schedule_writes(s, out),
                                      schedule_stride(s, out),
                                      gpu_padded(out.width),
                                      f->n_used,
                                      f->n_used + has_dense};
    schedule_dispatch(s, d);
}

// ---- The ops

void schedule_project(gpu_scheduler *s) {
    const op *o = s->op;
    if (products_are_few(s)) {
        products_project_few(s);
        return;
    }
    products_prepare(s);
    for (int i = 0; i < o->n_matrices; i++) {
        const weight *w = o->matrices[i].matrix;
        gpu_dispatch d = products_begin_gemm(s, w, NULL);
        d.count[2] = w->n_experts;
        d.load *= w->n_experts;
        d.arguments.gemm.x_slot = w->n_in;
        d.arguments.gemm.y_slot = w->n_out;
        products_finish_gemm(s, d, o->out[i]);
    }
}

static void products_route(gpu_scheduler *s, const feed_forward *f) {
    gpu_dispatch d = {gpu_variant_of(SHADER_route), .count = {1, s->n_rows, 1}};
    d.variant.size = f->n_experts;
    d.load = schedule_load(s, (double)s->n_rows * f->n_experts * f->n_experts, 0);
    d.arguments.route = (gpu_route){schedule_reads(s, s->op->in[2]),
                                    schedule_reads(s, s->op->in[3]),
                                    schedule_writes_all(s, GPU_CHOICES),
                                    schedule_vector(s, f->choice_bias),
                                    schedule_vector(s, f->expert_scales),
                                    schedule_stride(s, s->op->in[2]),
                                    f->n_used,
                                    f->has_sigmoid,
                                    f->score_scale,
                                    f->routed_scale};
    schedule_dispatch(s, d);
}

void schedule_expand(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const linear matrices[] = {f->dense.gate, f->dense.up, f->routed.gate, f->routed.up};
    if (f->n_used) products_route(s, f);
    if (products_are_few(s))
        products_experts_few(s, GPU_EXPAND, matrices, COUNT_OF(matrices));
    else
        products_expand_many(s, f);
}

void schedule_combine(gpu_scheduler *s) {
    const feed_forward *f = s->op->feed_forward;
    const linear matrices[] = {f->dense.down, f->routed.down};
    if (products_are_few(s))
        products_experts_few(s, s->op->adds ? GPU_COMBINE : GPU_COMBINE_ALONE, matrices,
                             COUNT_OF(matrices));
    else
        products_combine_many(s, f);
}

void schedule_norm(gpu_scheduler *s) {
    const op *o = s->op;
    bool is_hidden = o->kind == OP_HIDDEN;
    gpu_dispatch d = {gpu_variant_of(SHADER_prepare), .count = {1, s->n_rows, 1}};
    d.variant.mode = o->adds ? GPU_ADD : GPU_STORE;
    d.variant.size = o->factor != NULL;
    d.arguments.prepare = (gpu_prepare){products_input(s, &d.variant),
                                        is_hidden ? schedule_writes_all(s, GPU_HIDDEN)
                                                  : schedule_writes(s, o->out[0]),
                                        .factor = schedule_vector(s, o->factor),
                                        schedule_stride(s, is_hidden ? o->in[0] : o->out[0])};
    schedule_dispatch(s, d);
}

#endif

// ==== src/vulkan/upload.c
// upload.c: reads weights into the GPU's panels. Each thread reads a panel's rows and writes them,
// in order, straight to their place in unified memory, or to the staging buffer for a discrete GPU.

#ifdef INFER_VULKAN
#include <stdatomic.h>

enum { UPLOAD_MOST_THREADS = 8, UPLOAD_REGION_BYTES = 1 << 30 };

// One slab of one weight. They are numbered as in the GPU's table.
typedef struct upload_piece {
    const weight *weight;
    int expert, first_row, end_row;
    uint64_t size, offset; // in its region
} upload_piece;

typedef struct uploader {
    gpu *gpu;
    const monitor *monitor;
    arena arena;
    pool *pool;
    int n_threads;
    uint8_t *rows; // a panel's worth for each thread
    size_t rows_bytes;
    upload_piece *pieces;
    gpu_slab *slabs;
    int n_pieces;
    uint64_t done, total;

    const weight *weight; // this group is a round: consecutive panels, counted across experts
    int first, n_panels;
    uint8_t *destination;
    atomic_bool failed;
    infer_error *err; // written by the first thread to fail
} uploader;

// A block's quads start after the fields of its head, and what is left over follows them.
static void upload_pack(uint8_t *to, const uint8_t *rows, const format *f, size_t row_bytes) {
    size_t size = format_bytes(f, max_int(f->block_weights, GROUP)), body = size / 16 * 16;
    size_t quads = f->tail_bytes || format_codebook(f->id) ? (size_t)f->head_bytes : size - body;
    for (const uint8_t *block = rows; block < rows + row_bytes; block += size) {
        for (size_t at = quads; at < quads + body; at += 16)
            for (size_t r = 0; r < GPU_PANEL_ROWS; r++, to += 16)
                memcpy(to, block + r * row_bytes + at, 16);
        for (size_t r = 0; r < GPU_PANEL_ROWS && size % 2; r++) *to++ = block[r * row_bytes];
        for (size_t at = 0; at + 1 < size - body; at += 2)
            for (size_t r = 0; r < GPU_PANEL_ROWS; r++, to += 2)
                memcpy(to, block + r * row_bytes + at + (at < quads ? 0 : body), 2);
    }
}

static int upload_expert_panels(const weight *w) { return gpu_padded(w->n_out) / GPU_PANEL_ROWS; }

static void upload_round(pool_thread *thread, void *context) {
    uploader *u = context;
    const weight *w = u->weight;
    size_t size = gpu_panel_bytes(w), stride = size / GPU_PANEL_ROWS;
    uint8_t *rows = u->rows + (size_t)thread->index * u->rows_bytes;
    infer_error err;
    for (int task; (task = pool_next(thread, u->n_panels)) >= 0;) {
        int expert = (u->first + task) / upload_expert_panels(w);
        int first = (u->first + task) % upload_expert_panels(w) * GPU_PANEL_ROWS;
        int n = min_int(w->n_out - first, GPU_PANEL_ROWS);
        if (n < GPU_PANEL_ROWS || stride != weight_row_bytes(w)) memset(rows, 0, size);
        if (!weight_read_rows(w, expert, first, n, rows, stride, &err)) {
            if (!atomic_exchange(&u->failed, true) && u->err) *u->err = err;
            return;
        }
        upload_pack(u->destination + (size_t)task * size, rows, w->format, stride);
    }
}

// Pieces [first, end) are of one matrix, and lie together in the region.
static bool upload_matrix(uploader *u, const region *to, const upload_piece *first,
                          const upload_piece *end) {
    gpu *g = u->gpu;
    const weight *w = u->weight = first->weight;
    uint64_t size = gpu_panel_bytes(w), stop = end[-1].offset + end[-1].size;
    u->first = first->expert * upload_expert_panels(w) + first->first_row / GPU_PANEL_ROWS;
    for (uint64_t at = first->offset; at < stop; u->first += u->n_panels) {
        u->n_panels = (int)(min_u64(stop - at, GPU_STAGING_BYTES) / size);
        u->destination = to->mapped ? to->mapped + at : g->staging.mapped;
        if (!monitor_report(u->monitor, u->done, u->total, u->err)) return false;
        pool_run(u->pool, u->n_threads, upload_round, u);
        uint64_t n_bytes = (uint64_t)u->n_panels * size;
        if (u->failed ||
            (!to->mapped && !region_copy(&g->driver, to, at, &g->staging, n_bytes, u->err)))
            return false;
        at += n_bytes;
        u->done += n_bytes;
    }
    return true;
}

// A vector is one piece, with all its experts.
static bool upload_vector(uploader *u, const region *to, const upload_piece *p) {
    arena a = {.allocator = u->arena.allocator};
    float *values = arena_alloc(&a, (size_t)p->size, 1, u->err);
    uint8_t *stored = arena_reserve(&a, (size_t)p->weight->tensor->size, 1, u->err);
    bool ok =
        values && stored && weight_read_vector(p->weight, values, stored, u->err) &&
        region_write(&u->gpu->driver, to, p->offset, values, p->size, &u->gpu->staging, u->err);
    arena_free(&a);
    u->gpu->places.vectors[p->weight->id] = to->address + p->offset;
    u->done += p->size;
    return ok;
}

static gpu_slab upload_describe(const gpu *g, const weight *w, uint64_t address) {
    return (gpu_slab){address,
                      0,
                      g->places.buffers[GPU_CODEBOOKS] +
                          (uint64_t)w->format->id * GPU_CODEBOOK_BYTES,
                      w->format->id,
                      divide_up(w->n_in, GROUP),
                      (uint32_t)gpu_panel_bytes(w),
                      0};
}

// Makes a region for as many pieces from `first` as fit one, and fills it. Returns the next piece.
static upload_piece *upload_region(uploader *u, upload_piece *first) {
    gpu *g = u->gpu;
    driver *v = &g->driver;
    uint64_t size = 0, most = min_u64(v->gpu.largest_allocation, UPLOAD_REGION_BYTES);
    upload_piece *end = first;
    for (; end < u->pieces + u->n_pieces && (size == 0 || size + end->size <= most);
         size += end++->size)
        end->offset = size;
    region *r = &g->weights[g->n_weight_regions++];
    if (!region_new(v, r, size, REGION_FILLED, u->err)) return NULL;
    for (upload_piece *p = first, *next = p; p < end; p = next) {
        const weight *w = p->weight;
        for (; next < end && next->weight == w; next++)
            u->slabs[next - u->pieces] = upload_describe(g, w, r->address + next->offset);
        if (!gguf_fetch(g->config.plan->net->gguf, w->tensor, u->err) ||
            !(w->role == WEIGHT_VECTOR ? upload_vector(u, r, p) : upload_matrix(u, r, p, next)))
            return NULL;
        // Beside a model this large, its cached file would only push other things out of memory.
        if (u->total > (v->gpu.adapter.room + v->gpu.adapter.own) / 2)
            file_forget(w->tensor->file, w->tensor->offset, w->tensor->size);
    }
    if (r->mapped) v->UnmapMemory(v->handle, r->memory);
    r->mapped = NULL;
    return end;
}

// With no list yet, it only counts.
static void upload_list_pieces(uploader *u) {
    const gpu_config *config = &u->gpu->config;
    const network *net = config->plan->net;
    u->n_pieces = 0;
    u->total = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        if (!network_uses(net, config->blocks, w)) continue;
        int n_slabs = gpu_expert_slabs(w), n_together = w->role == WEIGHT_VECTOR ? w->n_experts : 1;
        u->gpu->places.first_slab[w->id] = (uint32_t)u->n_pieces;
        u->rows_bytes = max_u64(u->rows_bytes, gpu_panel_bytes(w));
        for (int i = 0; i < w->n_experts / n_together * n_slabs; i++, u->n_pieces++) {
            int first = i % n_slabs * GPU_SLAB_ROWS;
            int end = i % n_slabs == n_slabs - 1 ? w->n_out : first + GPU_SLAB_ROWS;
            upload_piece p = {
                w, i / n_slabs, first, end, gpu_rows_bytes(w, first, end) * (uint64_t)n_together,
                0};
            if (u->pieces) u->pieces[u->n_pieces] = p;
            u->total += p.size;
        }
    }
}

static bool upload_all(uploader *u) {
    gpu *g = u->gpu;
    upload_list_pieces(u);
    size_t n = (size_t)u->n_pieces;
    if (!(u->pieces = arena_reserve(&u->arena, n, sizeof *u->pieces, u->err)) ||
        !(u->slabs = arena_reserve(&u->arena, n, sizeof *u->slabs, u->err)) ||
        !(u->rows = arena_reserve(&u->arena, (size_t)u->n_threads, u->rows_bytes, u->err)) ||
        !(g->weights = arena_reserve(&g->arena, n, sizeof *g->weights, u->err)) ||
        !(u->pool = pool_new(u->n_threads, true, &u->arena, u->err)))
        return false;
    upload_list_pieces(u);
    for (upload_piece *p = u->pieces; p < u->pieces + n;)
        if (!(p = upload_region(u, p))) return false;
    for (size_t i = 0; i < n; i++) {
        const upload_piece *p = &u->pieces[i];
        uint64_t row =
            (uint64_t)p->expert * (uint64_t)gpu_padded(p->weight->n_out) + (uint64_t)p->first_row;
        if (p->weight->bias)
            u->slabs[i].bias = g->places.vectors[p->weight->bias->id] + row * sizeof(float);
    }
    return region_new(&g->driver, &g->slabs, n * sizeof *u->slabs, REGION_FILLED, u->err) &&
           region_write(&g->driver, &g->slabs, 0, u->slabs, g->slabs.size, &g->staging, u->err) &&
           monitor_report(u->monitor, u->total, u->total, u->err);
}

static bool upload_turns(uploader *u) {
    gpu *g = u->gpu;
    const rope *ropes = g->config.plan->net->ropes;
    const region *to = &g->buffers[GPU_TURNS];
    uint64_t *turns = arena_alloc(&u->arena, (size_t)to->size, 1, u->err), *next = turns;
    for (const rope *r = ropes; turns && r < ropes + 2; r++) {
        for (int i = 0; i < r->n_pairs; i++) {
            double fraction = fmod(r->frequencies[i] / (2 * M_PI), 1);
            *next++ = isfinite(fraction) ? (uint64_t)(int64_t)ldexp(fraction, 63) << 1 : 0;
        }
    }
    return turns && region_write(&g->driver, to, 0, turns, to->size, &g->staging, u->err);
}

static bool upload_codebooks(uploader *u) {
    gpu *g = u->gpu;
    const region *to = &g->buffers[GPU_CODEBOOKS];
    uint8_t *codes = arena_alloc(&u->arena, (size_t)to->size, 1, u->err);
    for (size_t id = 0; codes && id < to->size / GPU_CODEBOOK_BYTES; id++) {
        const codebook *book = format_codebook((format_id)id);
        for (int i = 0; book && i < book->n_entries * book->width; i++)
            codes[id * GPU_CODEBOOK_BYTES + (size_t)i] =
                codebook_code(book, i / book->width, i % book->width);
    }
    return codes && region_write(&g->driver, to, 0, codes, to->size, &g->staging, u->err);
}

bool gpu_load_weights(gpu *g, const monitor *m, infer_error *err) {
    size_t n = (size_t)g->config.plan->net->n_weights;
    uploader u = {g, m, .arena = {.allocator = g->config.allocator}, .err = err,
                  .n_threads = min_int(g->config.n_threads, UPLOAD_MOST_THREADS)};
    bool ok = (g->places.first_slab = arena_alloc(&g->arena, n, sizeof(uint32_t), err)) &&
              (g->places.vectors = arena_alloc(&g->arena, n, sizeof(uint64_t), err)) &&
              upload_turns(&u) && upload_codebooks(&u) && upload_all(&u);
    g->places.slabs = g->slabs.address;
    pool_stop(u.pool);
    arena_free(&u.arena);
    return ok;
}

#endif

// ==== src/net/cache.c
// cache.c: see cache.h. Workers may share a folder: at worst, one has to fetch an entry again.
// Nothing is synced, since what a power cut damages fails its checksum.

// ==== src/net/cache.h
// cache.h: a worker's folder of weights, with a file for each tensor. An entry is its bytes, then a
// trailer with a version and a checksum. It appears whole or not at all, and is checked on each
// use.
#ifndef INFER_CACHE_H
#define INFER_CACHE_H


enum { CACHE_PATH_BYTES = 4096, CACHE_PIECE = 1 << 20 };

// The entries of one model, numbered from 0.
typedef struct cache {
    const char *folder;
    uint64_t stamp, limit;
    const bool *wanted; // of the first n_wanted entries: which are in use
    int n_wanted;
} cache;

typedef struct cache_writer {
    char path[CACHE_PATH_BYTES], partial[CACHE_PATH_BYTES + 32];
    int descriptor, failure; // an errno value
    uint64_t checksum;
} cache_writer;

// Makes the folder and its parents, and fails if it cannot be written to.
INFER_PRIVATE bool cache_prepare(const char *folder, infer_error *err);

// Brings the folder under its limit, which may have been lowered.
INFER_PRIVATE void cache_trim(const cache *c);

// Opens an entry if it is there and sound. `scratch` holds CACHE_PIECE bytes.
INFER_PRIVATE bool cache_open(const cache *c, int index, uint64_t size, uint8_t *scratch, file *f);

// False if there is no room, even without the entries that are not wanted. Other failures are
// sticky until cache_finish, which opens the entry, or drops it if `f` is NULL. All pieces but the
// last must be CACHE_PIECE bytes.
INFER_PRIVATE bool cache_begin(const cache *c, int index, uint64_t size, cache_writer *w);
INFER_PRIVATE void cache_append(cache_writer *w, const void *piece, size_t size);
INFER_PRIVATE bool cache_finish(cache_writer *w, file *f, infer_error *err);

#endif


#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { CACHE_VERSION = 1, CACHE_MAGIC = 0x57464e49 }; // "INFW"
enum { CACHE_NAME_BYTES = 64 };
#define CACHE_NAME "%016" PRIx64 "-%05d.weights"

typedef struct cache_trailer {
    uint64_t checksum;
    uint32_t version, magic;
} cache_trailer;

static uint64_t cache_entry_bytes(uint64_t size) { return size + sizeof(cache_trailer); }

static void cache_path(const cache *c, int index, char path[CACHE_PATH_BYTES]) {
    snprintf(path, CACHE_PATH_BYTES, "%s/" CACHE_NAME, c->folder, c->stamp, index);
}

// An entry under another's name fails its checksum.
static uint64_t cache_seed(const cache *c, int index) { return c->stamp + (uint64_t)index; }

bool cache_prepare(const char *folder, infer_error *err) {
    char path[CACHE_PATH_BYTES - CACHE_NAME_BYTES];
    bool fits = (size_t)snprintf(path, sizeof path, "%s/", folder) < sizeof path;
    int number = !fits ? ENAMETOOLONG : *folder ? 0 : ENOENT;
    for (char *slash = path; !number && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        if (mkdir(path, 0700) != 0 && errno != EEXIST) number = errno;
    }
    if (!number && access(path, W_OK | X_OK) != 0) number = errno;
    if (!number) return true;
    error_set_system(err, "keep weights there", number);
    error_prefix(err, folder);
    return false;
}

// ---- Making room

typedef struct cache_entry {
    char name[CACHE_NAME_BYTES];
    uint64_t stamp, size;
    int index; // -1: it is still being written
    double used;
} cache_entry;

// A writer locks its file, so one that is not locked was left by a writer that died.
static bool cache_remove_if_abandoned(DIR *folder, const char *name) {
    int descriptor = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool is_abandoned = descriptor >= 0 && flock(descriptor, LOCK_EX | LOCK_NB) == 0;
    if (is_abandoned) unlinkat(dirfd(folder), name, 0);
    if (descriptor >= 0) close(descriptor);
    return is_abandoned;
}

// Skips every file that is not named as ours are.
static bool cache_next_entry(DIR *folder, cache_entry *e) {
    for (const struct dirent *found; (found = readdir(folder));) {
        const char *name = found->d_name;
        char *rest = NULL;
        struct stat status;
        e->stamp = strtoull(name, &rest, 16);
        e->index = *rest == '-' ? (int)(strtoul(rest + 1, NULL, 10) % 100000) : 0;
        size_t size = (size_t)snprintf(e->name, sizeof e->name, CACHE_NAME, e->stamp, e->index);
        if (strncmp(name, e->name, size) != 0) continue;
        if (name[size] &&
            (strncmp(name + size, ".part-", 6) != 0 || cache_remove_if_abandoned(folder, name)))
            continue;
        if (fstatat(dirfd(folder), name, &status, 0) != 0) continue;
        if (name[size]) e->index = -1;
        e->size = (uint64_t)status.st_size;
        e->used = (double)status.st_mtim.tv_sec + 1e-9 * (double)status.st_mtim.tv_nsec;
        return true;
    }
    return false;
}

// The disk is never filled: a twentieth of it stays free, or 4 GiB if that is less.
static double cache_disk_room(DIR *folder) {
    struct statvfs disk;
    if (fstatvfs(dirfd(folder), &disk) != 0) return INFINITY;
    double block = (double)disk.f_frsize;
    return block * (double)disk.f_bavail - fmin(block * (double)disk.f_blocks / 20, 0x1p32);
}

// Removes the entries used longest ago until `size` more bytes fit. Wanted ones go only if the
// folder is over its limit as it is.
static bool cache_make_room(const cache *c, DIR *folder, uint64_t size) {
    for (;;) {
        cache_entry e, oldest[2] = {{.used = INFINITY}, {.used = INFINITY}}; // spare, and wanted
        uint64_t used = 0, spare = 0;
        for (rewinddir(folder); cache_next_entry(folder, &e); used += e.size) {
            if (e.index < 0) continue;
            bool is_wanted = e.stamp == c->stamp && (e.index >= c->n_wanted || c->wanted[e.index]);
            if (e.used < oldest[is_wanted].used) oldest[is_wanted] = e;
            if (!is_wanted) spare += e.size;
        }
        double room = fmin((double)c->limit - (double)used, cache_disk_room(folder));
        if (used <= c->limit && (size == 0 || room + (double)spare < (double)size))
            return size == 0;
        if (room >= (double)size) return true;
        if (unlinkat(dirfd(folder), oldest[spare == 0].name, 0) != 0) return false;
    }
}

// Closing it gives up the lock, which keeps workers from counting on the same room.
static DIR *cache_lock(const cache *c) {
    DIR *folder = cache_prepare(c->folder, NULL) ? opendir(c->folder) : NULL;
    if (folder) flock(dirfd(folder), LOCK_EX);
    return folder;
}

void cache_trim(const cache *c) {
    DIR *folder = cache_lock(c);
    if (!folder) return;
    cache_make_room(c, folder, 0);
    closedir(folder);
}

// ---- Entries

static bool cache_is_sound(const file *f, uint64_t size, uint64_t checksum, uint8_t *scratch) {
    cache_trailer trailer;
    if (f->size != cache_entry_bytes(size) || !file_read(f, &trailer, size, sizeof trailer, NULL) ||
        trailer.magic != CACHE_MAGIC || trailer.version != CACHE_VERSION)
        return false;
    for (uint64_t at = 0; at < size; at += CACHE_PIECE) {
        size_t n = (size_t)min_u64(size - at, CACHE_PIECE);
        if (!file_read(f, scratch, at, n, NULL)) return false;
        checksum = hash_checksum(checksum, scratch, n);
    }
    return checksum == trailer.checksum;
}

bool cache_open(const cache *c, int index, uint64_t size, uint8_t *scratch, file *f) {
    char path[CACHE_PATH_BYTES];
    cache_path(c, index, path);
    bool is_sound =
        file_open(f, path, NULL) && cache_is_sound(f, size, cache_seed(c, index), scratch);
    f->name = c->folder;
    if (is_sound)
        futimens(f->descriptor, NULL);
    else
        file_close(f);
    return is_sound;
}

bool cache_begin(const cache *c, int index, uint64_t size, cache_writer *w) {
    DIR *folder = cache_lock(c);
    if (!folder) return false;
    cache_path(c, index, w->path);
    snprintf(w->partial, sizeof w->partial, "%s.part-XXXXXX", w->path);
    unlink(w->path);
    bool has_room = cache_make_room(c, folder, cache_entry_bytes(size));
    w->checksum = cache_seed(c, index);
    w->descriptor = has_room ? mkostemp(w->partial, O_CLOEXEC) : -1;
    bool ok = w->descriptor >= 0 && ftruncate(w->descriptor, (off_t)cache_entry_bytes(size)) == 0;
    w->failure = ok ? 0 : errno;
    if (ok) flock(w->descriptor, LOCK_EX);
    closedir(folder);
    return has_room;
}

void cache_append(cache_writer *w, const void *piece, size_t size) {
    w->checksum = hash_checksum(w->checksum, piece, size);
    for (size_t done = 0; done < size && !w->failure;) {
        ssize_t n = write(w->descriptor, (const char *)piece + done, size - done);
        if (n < 0 && errno != EINTR) w->failure = errno;
        if (n > 0) done += (size_t)n;
    }
}

bool cache_finish(cache_writer *w, file *f, infer_error *err) {
    cache_append(w, &(cache_trailer){w->checksum, CACHE_VERSION, CACHE_MAGIC},
                 sizeof(cache_trailer));
    if (f && !w->failure && rename(w->partial, w->path) != 0) w->failure = errno;
    if (f && !w->failure) {
        *f = (file){.name = "the weight cache", .descriptor = w->descriptor, .is_open = true};
        return true;
    }
    error_set_system(err, "write to the weight cache", w->failure);
    if (w->descriptor >= 0) {
        unlink(w->partial);
        close(w->descriptor);
    }
    return false;
}

#undef CACHE_NAME

// ==== src/net/channel.c
// channel.c: see channel.h. A side that finds the other silent has always tried to read first, so
// its own slowness is never blamed on the other.

// ==== src/net/channel.h
// channel.h: frames over a transport, with heartbeats and a limit on silence.
// One thread at a time sends and receives. Any thread may call channel_beat meanwhile.
#ifndef INFER_CHANNEL_H
#define INFER_CHANNEL_H


// ==== src/net/protocol.h
// protocol.h: the messages of docs/protocol.md. Machines are little-endian and these structs have
// no padding, so they travel as they are. What arrives is untrusted.
#ifndef INFER_PROTOCOL_H
#define INFER_PROTOCOL_H


enum { PROTOCOL_VERSION = 1, PROTOCOL_MAGIC = 0x52464e49 }; // "INFR"
enum { PROTOCOL_MAX_HELLO = 256, PROTOCOL_CHUNK = 1 << 20 };
enum { PROTOCOL_MIN_TIMEOUT_MS = 100, PROTOCOL_MAX_TIMEOUT_MS = 24 * 3600 * 1000 };

typedef enum frame_type {
    FRAME_HEARTBEAT,
    FRAME_HELLO,
    FRAME_PROOF,
    FRAME_ERROR,
    FRAME_DONE,
    FRAME_PING,
    FRAME_MODEL,
    FRAME_OFFER,
    FRAME_LOAD,
    FRAME_WANT,
    FRAME_WEIGHTS,
    FRAME_PROGRESS,
    FRAME_OPEN,
    FRAME_CLOSE,
    FRAME_STEP,
    FRAME_ROWS,
    N_FRAME_TYPES
} frame_type;

typedef struct frame {
    uint32_t size, type; // `size` bytes follow
} frame;

typedef struct wire_hello {
    uint32_t magic, version; // every version begins with these
    uint32_t has_key, timeout_ms;
    uint64_t caller; // stays the same when a head calls again
    uint8_t nonce[32];
} wire_hello;

// Both hellos, which the proofs sign.
typedef struct handshake {
    wire_hello head, worker;
} handshake;

typedef struct wire_model { // the outline follows
    uint64_t fingerprint, stamp;
    uint64_t place; // of the worker in the head's list, from 1
} wire_model;

typedef struct wire_load {
    uint64_t memory_limit;
    uint32_t first_layer, n_layers, n_ctx, n_batch;
    uint32_t n_machines; // in a split that the worker should remember; 0: it should not
    float pace;          // the speed, over the head's, that the split was made for
    uint32_t n_evicted;  // blocks that do not fit the worker's GPU
    uint16_t key_format, value_format; // of the KV cache
} wire_load;

enum { OFFER_HAS_FILE = 1, OFFER_MAPS_FILE = 2 };

// A `room` of 0 means that there is none.
typedef struct wire_gpu {
    uint64_t id, room;           // those with the same id, other than 0, share the room
    uint64_t own;                // the part of the room that is not the host's memory too
    int32_t n_layers, n_cpu_moe; // the machine's options
    char name[64];
} wire_gpu;

typedef struct wire_offer {
    memory_pool pools[N_POOLS];
    uint64_t speed; // multiply-adds a second
    uint32_t n_threads, flags;
    wire_load remembered; // for this model, or zeros
    wire_gpu gpu;
} wire_offer;

typedef struct wire_progress {
    uint64_t done, total;
} wire_progress;

typedef struct wire_open {
    int32_t session, n_ctx;
} wire_open;

// A step is a count, that many step_spans, and the rows.
_Static_assert(sizeof(wire_hello) == 56 && sizeof(wire_offer) == 200 && sizeof(wire_load) == 40 &&
                   sizeof(step_span) == 24,
               "the protocol's layout");

// Fails unless the type exists and can have this size.
INFER_PRIVATE bool protocol_check(frame f, infer_error *err);

// Fails, naming a frame that is well formed but has no place here.
INFER_PRIVATE bool protocol_unexpected(frame f, infer_error *err);

INFER_PRIVATE bool protocol_make_hello(wire_hello *hello, const char *key, infer_error *err);

// Takes the other side's hello from a payload of any version.
INFER_PRIVATE bool protocol_read_hello(wire_hello *hello, const void *payload, size_t size,
                                       infer_error *err);

// With no key, the proof is made with the empty one.
INFER_PRIVATE void protocol_prove(uint8_t proof[SHA256_BYTES], const handshake *h, const char *key,
                                  bool by_worker);
INFER_PRIVATE bool protocol_verify(const uint8_t proof[SHA256_BYTES], const handshake *h,
                                   const char *key, bool by_worker, infer_error *err);

#endif

// ==== src/net/transport.h
// transport.h: a reliable stream of bytes. TCP is the one that the library has; tests bring others.
#ifndef INFER_TRANSPORT_H
#define INFER_TRANSPORT_H


#include <poll.h>
#include <sys/types.h>
#include <sys/uio.h>

typedef struct transport transport;

// One thread may send while another receives.
struct transport {
    // Neither waits. They return the bytes moved, which may be 0, or -1 once the stream is over.
    ssize_t (*send)(transport *t, const struct iovec *pieces, int n_pieces, infer_error *err);
    ssize_t (*receive)(transport *t, void *to, size_t size, infer_error *err);

    // Returns those of POLLIN and POLLOUT that are worth trying, or 0 if none is within `seconds`.
    int (*wait)(transport *t, int events, double seconds);

    // Ends the stream, and any thread's wait on it.
    void (*cut)(transport *t);
};

// ---- tcp.c

enum { TCP_DEFAULT_PORT = 50052, TCP_NAME_BYTES = 272 };

typedef struct tcp_socket {
    transport transport;
    int descriptor;
    bool is_open, is_loopback;
    char name[TCP_NAME_BYTES]; // in numbers: the peer's address, or a listener's own
} tcp_socket;

// An address is HOST, HOST:PORT, IPV6 or [IPV6]:PORT.
INFER_PRIVATE bool tcp_connect(tcp_socket *s, const char *address, double seconds,
                               infer_error *err);

// Binds, but nobody can connect until tcp_listen.
INFER_PRIVATE bool tcp_bind(tcp_socket *s, const char *address, infer_error *err);
INFER_PRIVATE bool tcp_listen(const tcp_socket *s, infer_error *err);

// False if nobody is waiting.
INFER_PRIVATE bool tcp_accept(const tcp_socket *listener, tcp_socket *s);
INFER_PRIVATE void tcp_close(tcp_socket *s);

#endif

enum { CHANNEL_BEATS = 4 }; // in each timeout
enum { CHANNEL_MAX_PIECES = 3 };

typedef struct channel channel;

struct channel {
    transport *transport;
    double timeout, heard_at, spin_until;

    // If set, it takes the frames that arrive while a send is stuck, lest both sides wait.
    bool (*drain)(channel *c, infer_error *err);

    frame header; // as far as it has come
    size_t n_header_bytes;

    pthread_mutex_t sending; // guards the rest
    double sent_at;
    size_t n_owed; // bytes of a heartbeat that went out in part
};

INFER_PRIVATE void channel_open(channel *c, transport *t, double timeout);
INFER_PRIVATE void channel_close(channel *c);

// Sends a heartbeat if nothing has been sent for `quiet` seconds. It never waits, and returns false
// if the stream is over.
INFER_PRIVATE bool channel_beat(channel *c, double quiet);

// Sends the pieces as one frame, in one write if there is room.
INFER_PRIVATE bool channel_send_pieces(channel *c, frame_type type, const struct iovec *pieces,
                                       int n_pieces, infer_error *err);
INFER_PRIVATE bool channel_send(channel *c, frame_type type, const void *payload, size_t size,
                                infer_error *err);

// Passes on the failure that ends this connection, if the stream has room for it.
INFER_PRIVATE void channel_send_error(channel *c, const infer_error *cause);

// Waits up to `seconds`, which may be 0 or INFINITY, for the header of a well-formed frame that is
// not a heartbeat. Its payload must be read next. An ERROR frame becomes the failure.
INFER_PRIVATE arrival channel_await(channel *c, frame *f, double seconds, infer_error *err);
INFER_PRIVATE bool channel_read(channel *c, void *to, size_t size, infer_error *err);

// Receives a frame that must have this type and size.
INFER_PRIVATE bool channel_expect(channel *c, frame_type type, void *payload, size_t size,
                                  infer_error *err);

#endif

#include <sched.h>

// Waking from sleep can take milliseconds, most of all in a virtual machine, so an answer is polled
// for. After a step that goes on for as long as the other side's share of a token may take.
#define CHANNEL_SPIN_SECONDS 1e-3
#define CHANNEL_STEP_SPIN_SECONDS 0.1

static const frame channel_heartbeat = {0, FRAME_HEARTBEAT}; // all zeros

void channel_open(channel *c, transport *t, double timeout) {
    double now = thread_seconds();
    *c = (channel){t, timeout, now, .sending = PTHREAD_MUTEX_INITIALIZER, .sent_at = now};
}

void channel_close(channel *c) { pthread_mutex_destroy(&c->sending); }

bool channel_beat(channel *c, double quiet) {
    if (pthread_mutex_trylock(&c->sending) != 0) return true;
    double now = thread_seconds();
    ssize_t n_sent = 0;
    if (now - c->sent_at >= quiet) {
        struct iovec zeros = {(void *)&channel_heartbeat, c->n_owed ? c->n_owed : sizeof(frame)};
        n_sent = c->transport->send(c->transport, &zeros, 1, NULL);
        if (n_sent > 0) c->n_owed = zeros.iov_len - (size_t)n_sent;
        c->sent_at = now;
    }
    pthread_mutex_unlock(&c->sending);
    return n_sent >= 0;
}

static bool channel_check_silence(const channel *c, double seconds, infer_error *err) {
    return seconds < c->timeout ||
           FAIL(err, INFER_ERROR_NETWORK, "it has been silent for %g s", c->timeout);
}

static bool channel_write(channel *c, struct iovec *pieces, int n_pieces, infer_error *err) {
    transport *t = c->transport;
    for (double moved_at = thread_seconds();;) {
        double now = thread_seconds();
        ssize_t n_sent = t->send(t, pieces, n_pieces, err);
        if (n_sent < 0) {
            if (c->drain) c->drain(c, err); // the other side may have said why it left
            return false;
        }
        if (n_sent > 0) c->sent_at = moved_at = thread_seconds();
        size_t n = (size_t)n_sent;
        for (; n_pieces > 0 && n >= pieces->iov_len; pieces++, n_pieces--) n -= pieces->iov_len;
        if (n_pieces == 0) return true;
        *pieces = (struct iovec){(char *)pieces->iov_base + n, pieces->iov_len - n};
        // A full stream is no fault while heartbeats come the other way.
        if (c->drain ? !c->drain(c, err) : !channel_check_silence(c, now - moved_at, err))
            return false;
        double since = c->drain ? c->heard_at : moved_at;
        t->wait(t, c->drain ? POLLIN | POLLOUT : POLLOUT, since + c->timeout - thread_seconds());
    }
}

bool channel_send_pieces(channel *c, frame_type type, const struct iovec *pieces, int n_pieces,
                         infer_error *err) {
    frame header = {0, type};
    pthread_mutex_lock(&c->sending);
    struct iovec all[2 + CHANNEL_MAX_PIECES] = {{(void *)&channel_heartbeat, c->n_owed},
                                                {&header, sizeof header}};
    for (int i = 0; i < n_pieces; i++) {
        all[2 + i] = pieces[i];
        header.size += (uint32_t)pieces[i].iov_len;
    }
    c->n_owed = 0;
    bool ok = channel_write(c, all, 2 + n_pieces, err);
    bool is_step = type == FRAME_STEP || type == FRAME_ROWS;
    c->spin_until = c->sent_at + (is_step ? CHANNEL_STEP_SPIN_SECONDS : CHANNEL_SPIN_SECONDS);
    if (!ok) c->transport->cut(c->transport); // nothing may follow part of a frame
    pthread_mutex_unlock(&c->sending);
    return ok;
}

bool channel_send(channel *c, frame_type type, const void *payload, size_t size, infer_error *err) {
    return channel_send_pieces(c, type, &(struct iovec){(void *)payload, size}, 1, err);
}

void channel_send_error(channel *c, const infer_error *cause) {
    uint32_t code = cause->code;
    struct iovec pieces[] = {{&code, sizeof code},
                             {(void *)cause->message, strlen(cause->message)}};
    if (c->transport->wait(c->transport, POLLOUT, 0))
        channel_send_pieces(c, FRAME_ERROR, pieces, COUNT_OF(pieces), NULL);
}

// Returns the bytes received, 0 at the deadline, or -1.
static ssize_t channel_receive(channel *c, void *to, size_t size, double deadline,
                               infer_error *err) {
    transport *t = c->transport;
    for (double beat = c->timeout / CHANNEL_BEATS;;) {
        double now = thread_seconds(); // first, as this process may be suspended at any point
        ssize_t n_received = t->receive(t, to, size, err);
        if (n_received > 0) c->heard_at = thread_seconds();
        if (n_received != 0) return n_received;
        if (!channel_check_silence(c, now - c->heard_at, err)) return -1;
        if (now >= deadline) return 0;
        channel_beat(c, beat);
        if (now < c->spin_until) {
            sched_yield();
            if (thread_seconds() - now > CHANNEL_SPIN_SECONDS / 2)
                c->spin_until = 0; // the CPU is needed
        } else {
            t->wait(t, POLLIN, fmin(fmin(deadline, c->heard_at + c->timeout) - now, beat));
        }
    }
}

bool channel_read(channel *c, void *to, size_t size, infer_error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t n = channel_receive(c, (char *)to + done, size - done, INFINITY, err);
        if (n < 0) return false;
        done += (size_t)n;
    }
    return true;
}

static void channel_read_error(channel *c, frame f, infer_error *err) {
    uint32_t code = 0;
    char message[sizeof err->message] = "";
    if (!channel_read(c, &code, sizeof code, err) ||
        !channel_read(c, message, f.size - sizeof code, err))
        return;
    bool is_known = code > INFER_OK && code <= INFER_ERROR_DEVICE && code != INFER_ERROR_CANCELLED;
    error_set(err, is_known ? (infer_status)code : INFER_ERROR_NETWORK, "%s", message);
}

arrival channel_await(channel *c, frame *f, double seconds, infer_error *err) {
    double deadline = thread_seconds() + seconds;
    do {
        while (c->n_header_bytes < sizeof *f) {
            ssize_t n = channel_receive(c, (char *)&c->header + c->n_header_bytes,
                                        sizeof *f - c->n_header_bytes, deadline, err);
            if (n <= 0) return n < 0 ? ARRIVAL_FAILED : ARRIVAL_PENDING;
            c->n_header_bytes += (size_t)n;
        }
        *f = c->header;
        c->n_header_bytes = 0;
        if (!protocol_check(*f, err)) return ARRIVAL_FAILED;
    } while (f->type == FRAME_HEARTBEAT);
    if (f->type != FRAME_ERROR) return ARRIVAL_HERE;
    channel_read_error(c, *f, err);
    return ARRIVAL_FAILED;
}

bool channel_expect(channel *c, frame_type type, void *payload, size_t size, infer_error *err) {
    frame f;
    if (channel_await(c, &f, INFINITY, err) != ARRIVAL_HERE) return false;
    if (f.type != type || f.size != size) return protocol_unexpected(f, err);
    return channel_read(c, payload, size, err);
}

#undef CHANNEL_SPIN_SECONDS
#undef CHANNEL_STEP_SPIN_SECONDS

// ==== src/net/door.c
// door.c: see door.h. Before its proof, a caller costs one slot and no memory.

// ==== src/net/door.h
// door.h: a worker's listener. Its thread checks callers' keys, turns them away while the worker is
// taken, and sends heartbeats however long a step takes. It never waits for any one caller.
#ifndef INFER_DOOR_H
#define INFER_DOOR_H


#include <stdatomic.h>

enum { DOOR_MAX_CALLERS = 32 };

typedef enum caller_state {
    CALLER_ABSENT,
    CALLER_GREETING, // its hello is due
    CALLER_PROVING,  // its proof is due
    CALLER_WAITING,  // to see whether the one before it is still alive
    CALLER_ADMITTED,
    CALLER_SERVED,
    CALLER_EVICTED, // its stream is over, but the worker has not noticed yet
} caller_state;

typedef struct caller {
    caller_state state;
    tcp_socket socket;
    channel channel;
    handshake handshake;
    double deadline;
    struct {
        frame header;
        uint8_t payload[PROTOCOL_MAX_HELLO];
    } inbox;
    size_t n_received;
} caller;

typedef struct door {
    tcp_socket listener;
    const char *key; // "": none
    const logger *log;
    bell bell;
    atomic_bool is_closing;
    pthread_t thread;

    pthread_mutex_t mutex; // guards the callers
    pthread_cond_t changed;
    caller callers[DOOR_MAX_CALLERS];
} door;

// Call door_free after a failure too.
INFER_PRIVATE bool door_init(door *d, const char *address, const char *key, const logger *log,
                             infer_error *err);
INFER_PRIVATE void door_free(door *d);

// Starts the thread. After that, call door_next until it returns NULL.
INFER_PRIVATE bool door_start(door *d, infer_error *err);

// Waits for a caller who has proved the key. Its channel is the worker's until door_dismiss.
INFER_PRIVATE caller *door_next(door *d);
INFER_PRIVATE void door_dismiss(door *d, caller *c);

// The thread's work for one caller. Returns the seconds until more is due.
INFER_PRIVATE double door_attend(door *d, caller *c);

// Safe in a signal handler.
INFER_PRIVATE void door_close(door *d);

#endif

#define DOOR_HANDSHAKE_SECONDS 10.0

// A head that has just died is found out by its second heartbeat, so a newcomer waits a little.
#define DOOR_WAITING_SECONDS 0.5
#define DOOR_PROBE_SECONDS 0.02

bool door_init(door *d, const char *address, const char *key, const logger *log, infer_error *err) {
    *d = (door){.key = key,
                .log = log,
                .mutex = PTHREAD_MUTEX_INITIALIZER,
                .changed = PTHREAD_COND_INITIALIZER};
    bool ok = tcp_bind(&d->listener, address, err) &&
              (*key || d->listener.is_loopback ||
               FAIL(err, INFER_ERROR_AUTHENTICATION, "any address but loopback needs a key")) &&
              tcp_listen(&d->listener, err);
    if (!ok) error_prefix(err, address);
    return ok && bell_open(&d->bell, err);
}

void door_free(door *d) {
    tcp_close(&d->listener);
    bell_close(&d->bell);
    pthread_mutex_destroy(&d->mutex);
    pthread_cond_destroy(&d->changed);
}

static void door_drop(caller *c) {
    channel_close(&c->channel);
    tcp_close(&c->socket);
    c->state = CALLER_ABSENT;
}

static void door_refuse(const door *d, caller *c, const infer_error *cause) {
    log_line(d->log, INFER_LOG_WARNING, "refused %s: %s", c->socket.name, cause->message);
    if (c->state >= CALLER_PROVING) channel_send_error(&c->channel, cause);
    door_drop(c);
}

static void door_evict(caller *c) {
    if (c->state < CALLER_SERVED) {
        door_drop(c);
        return;
    }
    c->socket.transport.cut(&c->socket.transport);
    c->state = CALLER_EVICTED;
}

// With no slot free, the one that has been proving nothing for longest is given up.
static bool door_accept(door *d) {
    tcp_socket arrived;
    if (!tcp_accept(&d->listener, &arrived)) return false;
    caller *slot = NULL;
    for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++) {
        if (c->state == CALLER_ABSENT) c->deadline = -INFINITY;
        if (c->state < CALLER_WAITING && (!slot || c->deadline < slot->deadline)) slot = c;
    }
    if (!slot) {
        tcp_close(&arrived);
        return true;
    }
    if (slot->state != CALLER_ABSENT) door_drop(slot);
    *slot =
        (caller){CALLER_GREETING, arrived, .deadline = thread_seconds() + DOOR_HANDSHAKE_SECONDS};
    channel_open(&slot->channel, &slot->socket.transport, DOOR_HANDSHAKE_SECONDS);
    return true;
}

// Takes what has come of a frame of this type, and nothing past it.
static arrival door_receive(caller *c, frame_type type, infer_error *err) {
    transport *t = &c->socket.transport;
    for (const frame *f = &c->inbox.header;;) {
        bool has_header = c->n_received >= sizeof *f;
        if (has_header &&
            !(protocol_check(*f, err) && (f->type == type || protocol_unexpected(*f, err))))
            return ARRIVAL_FAILED;
        size_t n_missing = sizeof *f + (has_header ? f->size : 0) - c->n_received;
        if (n_missing == 0) break;
        ssize_t n = t->receive(t, (char *)&c->inbox + c->n_received, n_missing, err);
        if (n <= 0) return n < 0 ? ARRIVAL_FAILED : ARRIVAL_PENDING;
        c->n_received += (size_t)n;
    }
    c->n_received = 0;
    return ARRIVAL_HERE;
}

// The answer goes out whatever the caller's version, so that it can name ours.
static bool door_greet(const door *d, caller *c, infer_error *err) {
    handshake *h = &c->handshake;
    if (!protocol_make_hello(&h->worker, d->key, err) ||
        !channel_send(&c->channel, FRAME_HELLO, &h->worker, sizeof h->worker, err) ||
        !protocol_read_hello(&h->head, c->inbox.payload, c->inbox.header.size, err))
        return false;
    c->state = CALLER_PROVING;
    return true;
}

static bool door_check_proof(const door *d, caller *c, infer_error *err) {
    uint8_t proof[SHA256_BYTES];
    if (!protocol_verify(c->inbox.payload, &c->handshake, d->key, false, err)) return false;
    protocol_prove(proof, &c->handshake, d->key, true);
    if (!channel_send(&c->channel, FRAME_PROOF, proof, sizeof proof, err)) return false;
    uint64_t timeout = max_u64(c->handshake.head.timeout_ms, PROTOCOL_MIN_TIMEOUT_MS);
    c->channel.timeout = (double)min_u64(timeout, PROTOCOL_MAX_TIMEOUT_MS) / 1000;
    c->deadline = thread_seconds() + fmin(DOOR_WAITING_SECONDS, c->channel.timeout / 2);
    c->state = CALLER_WAITING;
    return true;
}

static bool door_shake_hands(const door *d, caller *c, infer_error *err) {
    bool is_new = c->state == CALLER_GREETING;
    arrival a = door_receive(c, is_new ? FRAME_HELLO : FRAME_PROOF, err);
    if (a == ARRIVAL_HERE) return is_new ? door_greet(d, c, err) : door_check_proof(d, c, err);
    return a == ARRIVAL_PENDING &&
           (thread_seconds() < c->deadline ||
            FAIL(err, INFER_ERROR_NETWORK, "it did not finish the handshake in %g s",
                 DOOR_HANDSHAKE_SECONDS));
}

// A head that calls again has given up its last connection, which may never have seen an end.
static bool door_admit(door *d, caller *c, infer_error *err) {
    for (caller *other = d->callers; other < d->callers + DOOR_MAX_CALLERS; other++) {
        if (other->state != CALLER_ADMITTED && other->state != CALLER_SERVED) continue;
        if (other->handshake.head.caller != c->handshake.head.caller &&
            channel_beat(&other->channel, DOOR_PROBE_SECONDS / 2))
            return thread_seconds() < c->deadline ||
                   FAIL(err, INFER_ERROR_NETWORK, "it is busy with %s", other->socket.name);
        door_evict(other);
    }
    c->state = CALLER_ADMITTED;
    pthread_cond_signal(&d->changed);
    return true;
}

double door_attend(door *d, caller *c) {
    infer_error cause;
    if (c->state == CALLER_ABSENT || c->state == CALLER_EVICTED) return INFINITY;
    if ((c->state < CALLER_WAITING && !door_shake_hands(d, c, &cause)) ||
        (c->state == CALLER_WAITING && !door_admit(d, c, &cause))) {
        door_refuse(d, c, &cause);
        return INFINITY;
    }
    if (c->state < CALLER_WAITING) return c->deadline - thread_seconds();
    double beat = c->channel.timeout / CHANNEL_BEATS;
    if (!channel_beat(&c->channel, beat / 2)) door_evict(c);
    return c->state == CALLER_WAITING ? DOOR_PROBE_SECONDS : beat;
}

static void *door_main(void *argument) {
    door *d = argument;
    struct pollfd watched[2 + DOOR_MAX_CALLERS] = {{d->bell.ends[0], POLLIN, 0},
                                                   {d->listener.descriptor, POLLIN, 0}};
    while (!d->is_closing) {
        nfds_t n_watched = 2;
        double sleep_seconds = INFINITY;
        pthread_mutex_lock(&d->mutex);
        bool is_stuck = watched[1].revents && !door_accept(d); // as when descriptors run out
        for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++) {
            sleep_seconds = fmin(sleep_seconds, door_attend(d, c));
            if (c->state == CALLER_GREETING || c->state == CALLER_PROVING)
                watched[n_watched++] = (struct pollfd){c->socket.descriptor, POLLIN, 0};
        }
        pthread_mutex_unlock(&d->mutex);
        if (is_stuck) poll(watched, 1, thread_milliseconds(DOOR_PROBE_SECONDS));
        poll(watched, n_watched, thread_milliseconds(sleep_seconds));
    }
    pthread_mutex_lock(&d->mutex);
    for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++)
        if (c->state != CALLER_ABSENT) door_evict(c);
    pthread_cond_signal(&d->changed);
    pthread_mutex_unlock(&d->mutex);
    return NULL;
}

bool door_start(door *d, infer_error *err) { return thread_start(&d->thread, door_main, d, err); }

caller *door_next(door *d) {
    caller *next = NULL;
    pthread_mutex_lock(&d->mutex);
    while (!next && !d->is_closing) {
        for (caller *c = d->callers; c < d->callers + DOOR_MAX_CALLERS; c++)
            if (c->state == CALLER_ADMITTED) next = c;
        if (!next) pthread_cond_wait(&d->changed, &d->mutex);
    }
    if (next) next->state = CALLER_SERVED;
    pthread_mutex_unlock(&d->mutex);
    if (!next) pthread_join(d->thread, NULL);
    return next;
}

void door_dismiss(door *d, caller *c) {
    pthread_mutex_lock(&d->mutex);
    door_drop(c);
    pthread_mutex_unlock(&d->mutex);
}

void door_close(door *d) {
    d->is_closing = true;
    bell_ring(&d->bell);
}

#undef DOOR_HANDSHAKE_SECONDS
#undef DOOR_WAITING_SECONDS
#undef DOOR_PROBE_SECONDS

// ==== src/net/protocol.c
// protocol.c: which frames are well formed, and the proof of the key.


#define PROTOCOL_EXACTLY(type) sizeof(type), sizeof(type)

// The receiver of a step or of rows knows their size exactly, and checks it before reading them.
static const struct {
    char name[12];
    uint32_t min, max;
} protocol_frames[N_FRAME_TYPES] = {
    {"HEARTBEAT", 0, 0},
    {"HELLO", 2 * sizeof(uint32_t), PROTOCOL_MAX_HELLO},
    {"PROOF", SHA256_BYTES, SHA256_BYTES},
    {"ERROR", sizeof(uint32_t), sizeof(infer_error) - 1},
    {"DONE", 0, 0},
    {"PING", 0, PROTOCOL_CHUNK},
    {"MODEL", sizeof(wire_model), sizeof(wire_model) + OUTLINE_MAX_BYTES},
    {"OFFER", PROTOCOL_EXACTLY(wire_offer)},
    {"LOAD", PROTOCOL_EXACTLY(wire_load)},
    {"WANT", PROTOCOL_EXACTLY(uint32_t)},
    {"WEIGHTS", 1, PROTOCOL_CHUNK},
    {"PROGRESS", PROTOCOL_EXACTLY(wire_progress)},
    {"OPEN", PROTOCOL_EXACTLY(wire_open)},
    {"CLOSE", PROTOCOL_EXACTLY(int32_t)},
    {"STEP", sizeof(uint32_t) + sizeof(step_span), UINT32_MAX},
    {"ROWS", 0, UINT32_MAX},
};

#undef PROTOCOL_EXACTLY

bool protocol_check(frame f, infer_error *err) {
    if (f.type >= N_FRAME_TYPES)
        return FAIL(err, INFER_ERROR_NETWORK, "it does not speak infer's protocol");
    return (f.size >= protocol_frames[f.type].min && f.size <= protocol_frames[f.type].max) ||
           protocol_unexpected(f, err);
}

bool protocol_unexpected(frame f, infer_error *err) {
    return FAIL(err, INFER_ERROR_NETWORK,
                "it broke the protocol with a %s frame of %" PRIu32 " bytes",
                protocol_frames[f.type].name, f.size);
}

bool protocol_make_hello(wire_hello *hello, const char *key, infer_error *err) {
    *hello = (wire_hello){PROTOCOL_MAGIC, PROTOCOL_VERSION, .has_key = *key != 0};
    return machine_random(hello->nonce, sizeof hello->nonce, err);
}

bool protocol_read_hello(wire_hello *hello, const void *payload, size_t size, infer_error *err) {
    *hello = (wire_hello){0};
    memcpy(hello, payload, min_u64(size, sizeof *hello));
    if (hello->magic != PROTOCOL_MAGIC)
        return FAIL(err, INFER_ERROR_NETWORK, "it does not speak infer's protocol");
    if (hello->version != PROTOCOL_VERSION)
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "it speaks protocol version %" PRIu32 ", and this machine version %d; "
                    "run the same release on both",
                    hello->version, PROTOCOL_VERSION);
    return size == sizeof *hello || protocol_unexpected((frame){(uint32_t)size, FRAME_HELLO}, err);
}

// The side is signed too, so that a proof cannot be sent back as the answer.
void protocol_prove(uint8_t proof[SHA256_BYTES], const handshake *h, const char *key,
                    bool by_worker) {
    char message[1 + sizeof *h] = {by_worker ? 'W' : 'H'};
    memcpy(message + 1, h, sizeof *h);
    hash_hmac(proof, text_of(key), (text){message, sizeof message});
}

bool protocol_verify(const uint8_t proof[SHA256_BYTES], const handshake *h, const char *key,
                     bool by_worker, infer_error *err) {
    uint8_t expected[SHA256_BYTES];
    volatile uint8_t difference = 0; // no early exit, whose time would tell how much was right
    protocol_prove(expected, h, key, by_worker);
    for (int i = 0; i < SHA256_BYTES; i++) difference |= proof[i] ^ expected[i];
    return difference == 0 ||
           FAIL(err, INFER_ERROR_AUTHENTICATION, "the two machines have different keys");
}

// ==== src/net/remote.c
// remote.c: sessions and steps on a worker. Steps are sent without waiting for earlier ones, and
// whichever thread holds the lock takes the answers as they come.

// ==== src/net/remote.h
// remote.h: a worker, as a device of the first machine.
// Any failure ends the connection, and stands until revive makes a new one. Messages name the
// worker.
#ifndef INFER_REMOTE_H
#define INFER_REMOTE_H


// What all of a model's workers share. It must outlive them.
typedef struct remote_config {
    const plan *plan;
    outline outline;
    uint64_t stamp;
    const char *key; // "": none
    double timeout;
    int n_workers;
    uint8_t *scratch; // PROTOCOL_CHUNK bytes
    const logger *log;
    infer_load_hook *progress; // takes the log's user
} remote_config;

typedef struct remote {
    device device;
    const remote_config *config;
    const char *address;
    uint32_t place; // in the list of workers, from 1
    uint64_t caller;
    wire_offer offer;
    wire_load load;
    double round_trip, link_rate;

    // This thread sends heartbeats and takes answers while the engine is elsewhere.
    pthread_t keeper;
    bell bell;

    pthread_mutex_t lock; // guards what follows
    tcp_socket socket;
    channel channel; // open while `fault` is INFER_OK
    infer_error fault;
    bool is_loading, is_answer_due;
    wire_progress progress;
    int64_t wanted; // a tensor to send; -1: none

    struct remote_step {
        float *rows;
        size_t size;
    } steps[DEVICE_MAX_STEPS]; // a ring
    uint64_t n_submitted, n_answered, n_collected;
} remote;

// ---- remote.c

// Not yet connected. The memory is the arena's; end it with its device's `free`.
INFER_PRIVATE remote *remote_new(const remote_config *config, const char *address, arena *a,
                                 infer_error *err);

// False if it has failed, perhaps while nobody was asking.
INFER_PRIVATE bool remote_check(remote *r, infer_error *err);
INFER_PRIVATE void remote_hang_up(remote *r);

// Takes the lock, and says whether the connection is up.
INFER_PRIVATE bool remote_lock(remote *r);

// Unless `ok`, it first ends the connection and reports `fault`. Returns `ok`.
INFER_PRIVATE bool remote_unlock(remote *r, bool ok, infer_error *err);

// For the holder of the lock: these take one frame if it comes in time, take all that are here,
// and send a frame and wait for DONE.
INFER_PRIVATE bool remote_take(remote *r, double seconds);
INFER_PRIVATE bool remote_drain(channel *c, infer_error *err);
INFER_PRIVATE bool remote_ask(remote *r, frame_type type, const void *payload, size_t size);

// ---- remote_start.c

// Proves the key and measures the link.
INFER_PRIVATE bool remote_connect(remote *r, infer_error *err);

// The same over any transport, for the holder of the lock; and its first step, a fresh channel.
INFER_PRIVATE bool remote_introduce(remote *r, transport *t, bool is_loopback);
INFER_PRIVATE void remote_attach(remote *r, transport *t);

// Describes the model, and gets the offer.
INFER_PRIVATE bool remote_get_offer(remote *r, infer_error *err);

// Between these two, the worker loads r->load as far as it can without being sent weights.
// Progress goes to the config's hook, and the monitor is asked only whether to cancel.
INFER_PRIVATE bool remote_begin_load(remote *r, infer_error *err);
INFER_PRIVATE bool remote_finish_load(remote *r, const monitor *m, infer_error *err);

// All of the above again, after a failure.
INFER_PRIVATE bool remote_restart(remote *r, const monitor *m, infer_error *err);

#endif

#include <stddef.h>

static bool remote_take_frame(remote *r, frame f, infer_error *err) {
    channel *c = &r->channel;
    const struct remote_step *oldest = &r->steps[r->n_answered % DEVICE_MAX_STEPS];
    if (f.type == FRAME_ROWS && r->n_answered < r->n_submitted && f.size == oldest->size) {
        r->n_answered++;
        return channel_read(c, oldest->rows, f.size, err);
    }
    if (f.type == FRAME_DONE && r->is_answer_due) {
        r->is_answer_due = r->is_loading = false;
        return true;
    }
    if (f.type == FRAME_PROGRESS && r->is_loading)
        return channel_read(c, &r->progress, f.size, err);
    uint32_t index = 0;
    if (f.type != FRAME_WANT || !r->is_loading || r->wanted >= 0)
        return protocol_unexpected(f, err);
    if (!channel_read(c, &index, sizeof index, err)) return false;
    r->wanted = index;
    return index < (uint32_t)r->config->plan->net->gguf->n_tensors || protocol_unexpected(f, err);
}

bool remote_take(remote *r, double seconds) {
    frame f;
    arrival a = channel_await(&r->channel, &f, seconds, &r->fault);
    return a == ARRIVAL_PENDING || (a == ARRIVAL_HERE && remote_take_frame(r, f, &r->fault));
}

bool remote_drain(channel *c, infer_error *err) {
    remote *r = (remote *)((char *)c - offsetof(remote, channel));
    frame f;
    arrival a = ARRIVAL_HERE;
    while (a == ARRIVAL_HERE && (a = channel_await(c, &f, 0, err)) == ARRIVAL_HERE)
        if (!remote_take_frame(r, f, err)) a = ARRIVAL_FAILED;
    return a != ARRIVAL_FAILED;
}

bool remote_lock(remote *r) {
    pthread_mutex_lock(&r->lock);
    return r->fault.code == INFER_OK;
}

bool remote_unlock(remote *r, bool ok, infer_error *err) {
    if (!ok) {
        if (r->channel.transport) {
            r->device.has_hung_up = thread_seconds() - r->channel.heard_at < r->channel.timeout;
            channel_close(&r->channel);
        }
        r->channel.transport = NULL;
        tcp_close(&r->socket);
        error_set(err, r->fault.code, "worker %s: %s", r->address, r->fault.message);
    }
    pthread_mutex_unlock(&r->lock);
    return ok;
}

bool remote_check(remote *r, infer_error *err) {
    bool ok = remote_lock(r) && remote_drain(&r->channel, &r->fault);
    if (ok) channel_beat(&r->channel, r->config->timeout / CHANNEL_BEATS / 2);
    return remote_unlock(r, ok, err);
}

void remote_hang_up(remote *r) {
    remote_lock(r);
    remote_unlock(r, FAIL(&r->fault, INFER_ERROR_NETWORK, "it is not connected"), NULL);
}

static void *remote_keep(void *argument) {
    remote *r = argument;
    while (!bell_await(&r->bell, r->config->timeout / CHANNEL_BEATS)) remote_check(r, NULL);
    return NULL;
}

bool remote_ask(remote *r, frame_type type, const void *payload, size_t size) {
    r->is_answer_due = true;
    bool ok = channel_send(&r->channel, type, payload, size, &r->fault);
    while (ok && r->is_answer_due) ok = remote_take(r, INFINITY);
    return ok;
}

static bool remote_open_session(device *d, int session, int n_ctx, infer_error *err) {
    remote *r = (remote *)d;
    wire_open open = {session, n_ctx};
    return remote_unlock(r, remote_lock(r) && remote_ask(r, FRAME_OPEN, &open, sizeof open), err);
}

static void remote_close_session(device *d, int session) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r) &&
              channel_send(&r->channel, FRAME_CLOSE, &session, sizeof session, &r->fault);
    remote_unlock(r, ok, NULL);
}

// The answer replaces the step's rows. It cannot come before they have all been sent.
static bool remote_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    remote *r = (remote *)d;
    const plan *p = r->config->plan;
    uint32_t n_spans = (uint32_t)s->n_spans;
    const struct iovec pieces[] = {{&n_spans, sizeof n_spans},
                                   {(void *)s->spans, n_spans * sizeof *s->spans},
                                   {s->residual, step_residual_bytes(s, p, blocks.first)}};
    bool ok = remote_lock(r) &&
              channel_send_pieces(&r->channel, FRAME_STEP, pieces, COUNT_OF(pieces), &r->fault);
    if (ok)
        r->steps[r->n_submitted++ % DEVICE_MAX_STEPS] =
            (struct remote_step){s->residual, step_residual_bytes(s, p, blocks.end)};
    return remote_unlock(r, ok, err);
}

static arrival remote_collect(device *d, bool wait, infer_error *err) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r) && (wait || remote_drain(&r->channel, &r->fault));
    while (ok && wait && r->n_collected == r->n_answered) ok = remote_take(r, INFINITY);
    bool is_here = r->n_collected < r->n_answered;
    r->n_collected += is_here;
    return !remote_unlock(r, ok, err) ? ARRIVAL_FAILED : is_here ? ARRIVAL_HERE : ARRIVAL_PENDING;
}

static bool remote_revive(device *d, const monitor *m, infer_error *err) {
    remote *r = (remote *)d;
    bool ok = remote_lock(r) && remote_drain(&r->channel, &r->fault);
    while (ok && r->n_answered < r->n_submitted) ok = remote_take(r, INFINITY);
    r->n_collected = r->n_answered;
    if (remote_unlock(r, ok, NULL)) return true;
    return remote_restart(r, m, err);
}

static void remote_free(device *d) {
    remote *r = (remote *)d;
    bell_ring(&r->bell);
    pthread_join(r->keeper, NULL);
    remote_hang_up(r);
    bell_close(&r->bell);
    pthread_mutex_destroy(&r->lock);
}

remote *remote_new(const remote_config *config, const char *address, arena *a, infer_error *err) {
    remote *r = arena_alloc(a, 1, sizeof *r, err);
    if (!r) return NULL;
    *r = (remote){.device = {remote_open_session, remote_close_session, remote_submit,
                             remote_collect, remote_revive, .free = remote_free},
                  .config = config,
                  .address = address,
                  .lock = PTHREAD_MUTEX_INITIALIZER};
    remote_hang_up(r);
    if (machine_random(&r->caller, sizeof r->caller, err) && bell_open(&r->bell, err) &&
        thread_start(&r->keeper, remote_keep, r, err))
        return r;
    bell_close(&r->bell);
    return NULL;
}

// ==== src/net/remote_start.c
// remote_start.c: takes a worker from an address to a device with its weights loaded.

enum { REMOTE_PINGS = 4, REMOTE_PING_BYTES = 128 << 10 };

// The hooks are polled this often while a worker loads.
#define REMOTE_REPORT_SECONDS 0.1

static bool remote_check_keys(const handshake *h, bool is_loopback, infer_error *err) {
    if (h->worker.has_key && !h->head.has_key)
        return FAIL(err, INFER_ERROR_AUTHENTICATION, "it needs a key, and none is set here");
    if (h->worker.has_key || (!h->head.has_key && is_loopback)) return true;
    return FAIL(err, INFER_ERROR_AUTHENTICATION, "it has no key, %s",
                h->head.has_key ? "but one is set here; start it with the same one"
                                : "which only loopback allows");
}

static bool remote_shake_hands(remote *r, bool is_loopback, infer_error *err) {
    channel *c = &r->channel;
    const char *key = r->config->key;
    handshake h;
    uint8_t payload[PROTOCOL_MAX_HELLO], proof[SHA256_BYTES];
    frame f;
    if (!protocol_make_hello(&h.head, key, err)) return false;
    h.head.timeout_ms = (uint32_t)thread_milliseconds(c->timeout);
    h.head.caller = r->caller;
    if (!channel_send(c, FRAME_HELLO, &h.head, sizeof h.head, err) ||
        channel_await(c, &f, INFINITY, err) != ARRIVAL_HERE)
        return false;
    if (f.type != FRAME_HELLO) return protocol_unexpected(f, err);
    if (!channel_read(c, payload, f.size, err) ||
        !protocol_read_hello(&h.worker, payload, f.size, err) ||
        !remote_check_keys(&h, is_loopback, err))
        return false;
    protocol_prove(proof, &h, key, false);
    return channel_send(c, FRAME_PROOF, proof, sizeof proof, err) &&
           channel_expect(c, FRAME_PROOF, proof, sizeof proof, err) &&
           protocol_verify(proof, &h, key, true, err);
}

// The quickest of a few, or 0 on failure.
static double remote_ping(remote *r, size_t size) {
    double best = INFINITY;
    memset(r->config->scratch, 0, size);
    for (int i = 0; i < REMOTE_PINGS; i++) {
        double began = thread_seconds();
        if (!remote_ask(r, FRAME_PING, r->config->scratch, size)) return 0;
        best = fmin(best, fmax(thread_seconds() - began, 1e-9));
    }
    return best;
}

static bool remote_measure(remote *r) {
    size_t size = REMOTE_PING_BYTES / (size_t)r->config->n_workers;
    r->round_trip = remote_ping(r, 0);
    double loaded = r->round_trip > 0 ? remote_ping(r, size) : 0;
    r->link_rate = (double)size / fmax(loaded - r->round_trip, 1e-6);
    return loaded > 0;
}

static bool remote_describe(remote *r, infer_error *err) {
    const outline *o = &r->config->outline;
    wire_model model = {o->fingerprint, r->config->stamp, r->place};
    const struct iovec pieces[] = {{&model, sizeof model}, {o->bytes, o->size}};
    if (!channel_send_pieces(&r->channel, FRAME_MODEL, pieces, COUNT_OF(pieces), err) ||
        !channel_expect(&r->channel, FRAME_OFFER, &r->offer, sizeof r->offer, err))
        return false;
    char *name = r->offer.gpu.name;
    name[sizeof r->offer.gpu.name - 1] = 0;
    for (; *name; name++)
        if (*name < ' ' || *name > '~') *name = '?';
    return (r->offer.gpu.own <= r->offer.gpu.room && r->offer.speed > 0 && r->offer.n_threads > 0 &&
            r->offer.n_threads <= POOL_MAX_THREADS) ||
           protocol_unexpected((frame){sizeof r->offer, FRAME_OFFER}, err);
}

void remote_attach(remote *r, transport *t) {
    channel_open(&r->channel, t, r->config->timeout);
    r->channel.drain = remote_drain;
    r->fault.code = INFER_OK;
    r->n_submitted = r->n_answered = r->n_collected = 0;
    r->is_loading = r->is_answer_due = false;
    r->device.n_starts++;
    r->device.has_hung_up = false;
}

bool remote_introduce(remote *r, transport *t, bool is_loopback) {
    remote_attach(r, t);
    return remote_shake_hands(r, is_loopback, &r->fault) && remote_measure(r);
}

bool remote_connect(remote *r, infer_error *err) {
    remote_lock(r);
    bool ok = tcp_connect(&r->socket, r->address, r->config->timeout, &r->fault) &&
              remote_introduce(r, &r->socket.transport, r->socket.is_loopback);
    return remote_unlock(r, ok, err);
}

bool remote_get_offer(remote *r, infer_error *err) {
    return remote_unlock(r, remote_lock(r) && remote_describe(r, &r->fault), err);
}

bool remote_begin_load(remote *r, infer_error *err) {
    bool ok = remote_lock(r);
    r->is_loading = r->is_answer_due = true;
    r->progress = (wire_progress){0, 0};
    r->wanted = -1;
    ok = ok && channel_send(&r->channel, FRAME_LOAD, &r->load, sizeof r->load, &r->fault);
    return remote_unlock(r, ok, err);
}

// Sends the chunk at `*at` of the wanted tensor. A file that has changed must not reach the cache.
static bool remote_send_chunk(remote *r, uint64_t *at, infer_error *err) {
    const gguf_tensor *t = &r->config->plan->net->gguf->tensors[r->wanted];
    size_t size = (size_t)min_u64(t->size - *at, PROTOCOL_CHUNK);
    if (!file_read(t->file, r->config->scratch, t->offset + *at, size, err) ||
        (file_has_changed(t->file) &&
         !FAIL(err, INFER_ERROR_SYSTEM, "it has changed since the model was loaded"))) {
        error_prefix(err, t->file->name);
        return false;
    }
    *at = (*at + size) % t->size;
    if (*at == 0) r->wanted = -1;
    return channel_send(&r->channel, FRAME_WEIGHTS, r->config->scratch, size, err);
}

bool remote_finish_load(remote *r, const monitor *m, infer_error *err) {
    for (uint64_t at = 0, done = 0;;) {
        bool ok = remote_lock(r);
        if (ok && r->is_loading)
            ok = r->wanted >= 0 ? remote_send_chunk(r, &at, &r->fault)
                                : remote_take(r, REMOTE_REPORT_SECONDS);
        bool is_loading = r->is_loading;
        uint64_t total = max_u64(r->progress.total, 1);
        done = is_loading ? min_u64(max_u64(done, r->progress.done + at), total - 1) : total;
        if (!remote_unlock(r, ok, err)) return false;
        if (r->config->progress) r->config->progress(r->config->log->user, r->address, done, total);
        if (!monitor_report(&(monitor){m->user, NULL, m->cancel}, done, total, err)) break;
        if (!is_loading) return true;
    }
    remote_hang_up(r);
    return false;
}

bool remote_restart(remote *r, const monitor *m, infer_error *err) {
    bool had_gpu = r->offer.gpu.room > 0;
    if (!remote_connect(r, err) || !remote_get_offer(r, err)) return false;
    if (had_gpu && r->offer.gpu.room == 0)
        log_line(r->config->log, INFER_LOG_WARNING, "worker %s no longer has a GPU", r->address);
    log_line(r->config->log, INFER_LOG_NOTICE,
             "worker %s is back; it will load its layers, and each history is evaluated again",
             r->address);
    if (remote_begin_load(r, err) && remote_finish_load(r, m, err)) return true;
    // Its layers fitted before, so they may again in a moment.
    if (err && err->code == INFER_ERROR_MEMORY) err->code = INFER_ERROR_NETWORK;
    return false;
}

#undef REMOTE_REPORT_SECONDS

// ==== src/net/supply.c
// supply.c: see supply.h.

// ==== src/net/supply.h
// supply.h: the weights of a worker that has no copy of the model. As the loader comes to each
// tensor, it is found in the cache, or asked for and cached, or failing that held in memory.
#ifndef INFER_SUPPLY_H
#define INFER_SUPPLY_H


// Fill in the first group, and zero the rest.
typedef struct supply {
    channel *channel;
    cache cache;    // its folder may be NULL
    uint64_t place; // as in wire_model
    const logger *log;
    uint8_t *scratch; // PROTOCOL_CHUNK bytes
    arena memory;     // of a tensor that is not in the cache

    const gguf *gguf;
    const gguf_tensor *current;
    file file;
    bool can_keep;                   // what is received
    uint64_t n_received, n_not_kept; // bytes
} supply;

// Makes it the source of all the tensors of `g`.
INFER_PRIVATE void supply_attach(supply *s, gguf *g);

// Tells the cache which weights these blocks need. It keeps none before that.
INFER_PRIVATE bool supply_expect(supply *s, const network *net, const bool *blocks, arena *a,
                                 infer_error *err);
INFER_PRIVATE void supply_release(supply *s);

// The split that this model had here before, which the next start can keep to send nothing.
INFER_PRIVATE wire_load supply_recall(const supply *s);
INFER_PRIVATE void supply_remember(const supply *s, const wire_load *load);

#endif

// Past any tensor's number. Workers that share a folder have different places.
static int supply_split_entry(const supply *s) { return 99990 + (int)(s->place % 10); }

_Static_assert((int)CACHE_PIECE == (int)PROTOCOL_CHUNK, "chunks go to the cache as they come");

void supply_release(supply *s) {
    file_close(&s->file);
    arena_free(&s->memory);
    s->current = NULL;
}

// Into `memory`, or else through `writer`.
static bool supply_receive(supply *s, const gguf_tensor *t, uint8_t *memory, cache_writer *writer,
                           infer_error *err) {
    uint32_t index = (uint32_t)(t - s->gguf->tensors);
    if (!channel_send(s->channel, FRAME_WANT, &index, sizeof index, err)) return false;
    for (uint64_t at = 0; at < t->size; at += PROTOCOL_CHUNK) {
        size_t size = (size_t)min_u64(t->size - at, PROTOCOL_CHUNK);
        if (!channel_expect(s->channel, FRAME_WEIGHTS, memory ? memory + at : s->scratch, size,
                            err))
            return false;
        if (!memory) cache_append(writer, s->scratch, size);
    }
    s->n_received += t->size;
    return true;
}

static bool supply_find(supply *s, const gguf_tensor *t, infer_error *err) {
    int index = (int)(t - s->gguf->tensors);
    if (s->cache.folder && cache_open(&s->cache, index, t->size, s->scratch, &s->file)) return true;
    cache_writer writer;
    if (s->can_keep && cache_begin(&s->cache, index, t->size, &writer)) {
        infer_error cause;
        bool received = supply_receive(s, t, NULL, &writer, err);
        if (cache_finish(&writer, received ? &s->file : NULL, &cause)) return true;
        if (!received) return false;
        log_line(s->log, INFER_LOG_WARNING, "%s", cause.message);
        s->can_keep = false;
    }
    uint8_t *memory = arena_reserve(&s->memory, (size_t)t->size, 1, err);
    s->file = (file){.name = "the weights received", .size = t->size, .memory = memory};
    s->n_not_kept += t->size;
    return memory && supply_receive(s, t, memory, NULL, err);
}

static bool supply_fetch(void *user, const gguf_tensor *t, infer_error *err) {
    supply *s = user;
    if (t == s->current) return true;
    supply_release(s);
    if (supply_find(s, t, err)) s->current = t;
    return s->current != NULL;
}

void supply_attach(supply *s, gguf *g) {
    s->gguf = g;
    g->fetch = supply_fetch;
    g->user = s;
    for (gguf_tensor *t = g->tensors; t < g->tensors + g->n_tensors; t++) {
        t->file = &s->file;
        t->offset = 0;
    }
}

bool supply_expect(supply *s, const network *net, const bool *blocks, arena *a, infer_error *err) {
    s->n_not_kept = 0;
    s->cache.n_wanted = net->gguf->n_tensors;
    bool *wanted = arena_alloc(a, (size_t)s->cache.n_wanted, sizeof *wanted, err);
    if (!wanted) return false;
    for (const weight *w = net->weights; w < net->weights + net->n_weights && s->gguf; w++)
        wanted[w->tensor - s->gguf->tensors] |= network_uses(net, blocks, w);
    s->cache.wanted = wanted;
    s->can_keep = s->cache.folder != NULL;
    if (s->can_keep) cache_trim(&s->cache);
    return true;
}

wire_load supply_recall(const supply *s) {
    wire_load load = {0};
    file f;
    if (s->cache.folder &&
        cache_open(&s->cache, supply_split_entry(s), sizeof load, s->scratch, &f)) {
        memcpy(&load, s->scratch, sizeof load);
        file_close(&f);
    }
    return load;
}

void supply_remember(const supply *s, const wire_load *load) {
    cache_writer writer;
    file f;
    if (!s->can_keep || !load->n_machines ||
        !cache_begin(&s->cache, supply_split_entry(s), sizeof *load, &writer))
        return;
    cache_append(&writer, load, sizeof *load);
    if (cache_finish(&writer, &f, NULL)) file_close(&f);
}

// ==== src/net/tcp.c
// tcp.c: the transport over sockets, none of which ever blocks or raises SIGPIPE.

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

enum { TCP_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC, TCP_BACKLOG = 64 };

static bool tcp_fail(const char *action, int number, infer_error *err) {
    error_set_system(err, action, number);
    if (err) err->code = INFER_ERROR_NETWORK;
    return false;
}

static ssize_t tcp_outcome(ssize_t n_moved, const char *action, infer_error *err) {
    if (n_moved >= 0) return n_moved;
    if (errno == EAGAIN || errno == EINTR) return 0;
    tcp_fail(action, errno, err);
    return -1;
}

static ssize_t tcp_send(transport *t, const struct iovec *pieces, int n_pieces, infer_error *err) {
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = (size_t)n_pieces};
    return tcp_outcome(sendmsg(((tcp_socket *)t)->descriptor, &message, MSG_NOSIGNAL), "send", err);
}

static ssize_t tcp_receive(transport *t, void *to, size_t size, infer_error *err) {
    ssize_t n_moved = recv(((tcp_socket *)t)->descriptor, to, size, 0);
    if (n_moved != 0) return tcp_outcome(n_moved, "receive", err);
    error_set(err, INFER_ERROR_NETWORK, "it closed the connection");
    return -1;
}

static int tcp_wait(transport *t, int events, double seconds) {
    struct pollfd watched = {((tcp_socket *)t)->descriptor, (short)events, 0};
    if (poll(&watched, 1, thread_milliseconds(seconds)) <= 0) return 0;
    return watched.revents & ~events ? events : watched.revents; // a try will report the error
}

static void tcp_cut(transport *t) { shutdown(((tcp_socket *)t)->descriptor, SHUT_RDWR); }

static void tcp_set(const tcp_socket *s, int level, int option, int value) {
    setsockopt(s->descriptor, level, option, &value, sizeof value);
}

static bool tcp_adopt(tcp_socket *s, int descriptor) {
    *s = (tcp_socket){
        {tcp_send, tcp_receive, tcp_wait, tcp_cut}, descriptor, .is_open = descriptor >= 0};
    if (s->is_open) tcp_set(s, IPPROTO_TCP, TCP_NODELAY, 1);
    return s->is_open;
}

static void tcp_set_name(tcp_socket *s, const struct sockaddr *address, socklen_t size) {
    static const char mapped[] = "::ffff:"; // how an IPv6 listener sees IPv4
    char numbers[128] = "?", port[8] = "?", *host = numbers;
    getnameinfo(address, size, numbers, sizeof numbers, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    if (strncmp(host, mapped, strlen(mapped)) == 0 && strchr(host, '.')) host += strlen(mapped);
    s->is_loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    snprintf(s->name, sizeof s->name, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
}

void tcp_close(tcp_socket *s) {
    if (s->is_open) close(s->descriptor);
    s->is_open = false;
}

static struct addrinfo *tcp_resolve(const char *address, infer_error *err) {
    char host[TCP_NAME_BYTES], port[8];
    bool bracketed = address[0] == '[', bare = strchr(address, ':') != strrchr(address, ':');
    const char *start = address + bracketed;
    size_t size = strcspn(start, bracketed ? "]" : bare ? "" : ":");
    const char *rest = start + size + (bracketed && start[size]);
    size_t n_digits = *rest == ':' ? strspn(rest + 1, "0123456789") : 0;
    long number = n_digits ? strtol(rest + 1, NULL, 10) : TCP_DEFAULT_PORT;
    if (size == 0 || size >= sizeof host || (bracketed && !start[size]) ||
        rest[n_digits ? n_digits + 1 : 0] || number > UINT16_MAX) {
        error_set(err, INFER_ERROR_ARGUMENT,
                  "it is not HOST, HOST:PORT or [IPV6]:PORT with a port up to 65535");
        return NULL;
    }
    snprintf(host, sizeof host, "%.*s", (int)size, start);
    snprintf(port, sizeof port, "%u", (uint16_t)number);
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found = NULL;
    int status = getaddrinfo(host, port, &hints, &found);
    if (status == 0) return found;
    error_set(err, INFER_ERROR_NETWORK, "cannot find that host: %s", gai_strerror(status));
    return NULL;
}

// Returns an errno value.
static int tcp_dial(tcp_socket *s, const struct addrinfo *to, double deadline) {
    if (!tcp_adopt(s, socket(to->ai_family, SOCK_STREAM | TCP_FLAGS, 0))) return errno;
    tcp_set_name(s, to->ai_addr, to->ai_addrlen);
    if (connect(s->descriptor, to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS)
        return errno;
    while (!tcp_wait(&s->transport, POLLOUT, deadline - thread_seconds()))
        if (thread_seconds() >= deadline) return ETIMEDOUT;
    int number = 0;
    socklen_t size = sizeof number;
    return getsockopt(s->descriptor, SOL_SOCKET, SO_ERROR, &number, &size) == 0 ? number : errno;
}

// A name may have several addresses. Each but the last gets half of the time that is left.
bool tcp_connect(tcp_socket *s, const char *address, double seconds, infer_error *err) {
    double deadline = thread_seconds() + seconds;
    struct addrinfo *found = tcp_resolve(address, err);
    if (!found) return false;
    int number = ENOENT;
    for (const struct addrinfo *to = found; to && number != 0; to = to->ai_next) {
        number = tcp_dial(s, to, to->ai_next ? (thread_seconds() + deadline) / 2 : deadline);
        if (number != 0) tcp_close(s);
    }
    freeaddrinfo(found);
    return number == 0 || tcp_fail("connect", number, err);
}

static int tcp_bind_to(tcp_socket *s, const struct addrinfo *to) {
    if (!tcp_adopt(s, socket(to->ai_family, SOCK_STREAM | TCP_FLAGS, 0))) return errno;
    tcp_set(s, SOL_SOCKET, SO_REUSEADDR, 1); // so that a worker can restart at once
    if (to->ai_family == AF_INET6) tcp_set(s, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    if (bind(s->descriptor, to->ai_addr, to->ai_addrlen) != 0 ||
        getsockname(s->descriptor, (struct sockaddr *)&own, &size) != 0)
        return errno;
    tcp_set_name(s, (struct sockaddr *)&own, size);
    return 0;
}

bool tcp_bind(tcp_socket *s, const char *address, infer_error *err) {
    struct addrinfo *found = tcp_resolve(address, err);
    if (!found) return false;
    int number = ENOENT;
    for (const struct addrinfo *to = found; to && number != 0 && number != EADDRINUSE;
         to = to->ai_next) {
        number = tcp_bind_to(s, to);
        if (number != 0) tcp_close(s);
    }
    freeaddrinfo(found);
    return number == 0 || tcp_fail("listen", number, err);
}

bool tcp_listen(const tcp_socket *s, infer_error *err) {
    return listen(s->descriptor, TCP_BACKLOG) == 0 || tcp_fail("listen", errno, err);
}

bool tcp_accept(const tcp_socket *listener, tcp_socket *s) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (!tcp_adopt(s, accept4(listener->descriptor, (struct sockaddr *)&peer, &size, TCP_FLAGS)))
        return false;
    tcp_set_name(s, (struct sockaddr *)&peer, size);
    return true;
}

// ==== src/engine/budget.c
// budget.c: the one memory budget, worked out before any weight is read. Machines that are really
// processes on one host, or in one cgroup, must fit its memory together.

// ==== src/engine/engine.h
// engine.h: what stands behind the public handles.
#ifndef INFER_ENGINE_H
#define INFER_ENGINE_H


// ==== src/engine/local.h
// local.h: one machine's blocks, divided between its CPU and its GPU.
#ifndef INFER_LOCAL_H
#define INFER_LOCAL_H


typedef struct local_config {
    cpu_config cpu; // with all of the machine's blocks
    gpu_adapter adapter;
    wire_gpu gpu;    // what is on offer of it
    int n_evicted;   // blocks that make way for the CPU, since they do not fit
    bool can_reload; // the weights can be read again, should the GPU be lost
    const logger *log;
    int n_ctx_loaded; // see local_for_session
} local_config;

// For measuring a session that may be shorter than the model's.
INFER_INLINE local_config local_for_session(local_config config, int n_ctx) {
    config.n_ctx_loaded = config.cpu.n_ctx;
    config.cpu.n_ctx = n_ctx;
    return config;
}

// What a machine would take of each kind of memory.
typedef struct demand {
    footprint host, gpu;
    uint64_t evicted; // bytes of weights
} demand;

// What it has taken.
typedef struct ledger {
    double host, gpu;
} ledger;

INFER_INLINE ledger ledger_add(ledger l, demand d, bool with_fixed, double n_sessions) {
    l.host += n_sessions * (double)d.host.session +
              with_fixed * (double)(d.host.weights + d.host.buffers);
    l.gpu +=
        n_sessions * (double)d.gpu.session + with_fixed * (double)(d.gpu.weights + d.gpu.buffers);
    return l;
}

// Unified memory comes out of the host's.
INFER_INLINE double ledger_on_host(ledger l, const wire_gpu *g) {
    return l.host + fmax(fmin(l.gpu, (double)g->room) - (double)g->own, 0);
}

// The options of a model or of a worker that concern its GPU.
typedef struct offload_options {
    const char *device;
    int n_gpu_layers, n_cpu_moe;
    uint64_t memory_limit;
} offload_options;

// ---- offload.c

// Sets the config's adapter and gpu.
INFER_PRIVATE bool offload_find(local_config *config, offload_options options, infer_error *err);

// Flags the blocks that go to the GPU, of NETWORK_MAX_BLOCKS. Returns the bytes of the weights that
// were evicted.
INFER_PRIVATE uint64_t offload_mark(const local_config *config, bool *on_gpu);

INFER_PRIVATE demand offload_measure(const local_config *config);

// The fewest evictions that make the rest fit the GPU, as far as the options allow any.
INFER_PRIVATE int offload_fit(const local_config *config, int n_sessions);

// Logs what is on the GPU, and what is not.
INFER_PRIVATE void offload_explain(const local_config *config, const char *machine_name);

// ---- local.c

// Multiply-adds a second: the CPU's from a trial, or a GPU's from its kind. 0 on failure.
INFER_PRIVATE uint64_t local_speed(const local_config *config, infer_error *err);

INFER_PRIVATE device *local_new(const local_config *config, const monitor *m, infer_error *err);

INFER_INLINE gpu_config local_gpu_config(const local_config *config, const bool *on_gpu) {
    const cpu_config *c = &config->cpu;
    return (gpu_config){c->plan,
                        on_gpu,
                        &config->adapter,
                        c->allocator,
                        c->n_ctx,
                        c->n_batch,
                        c->n_threads_batch,
                        c->profiler,
                        config->n_ctx_loaded};
}

#endif

enum { MAX_NODES = 1 + INFER_MAX_WORKERS };

// A machine. The first is this one, which also has the embedding and the head.
typedef struct node {
    infer_node_info info;
    wire_offer offer;
    device *device; // NULL for a worker that was given no layers
    int n_evicted;  // from its GPU
    demand demand;
    ledger ledger; // with the open sessions
} node;

// A step passes through the stages in order.
typedef struct stage {
    device *device;
    block_range blocks;
} stage;

// A step on its way, and its arrays, which hold n_batch rows.
typedef struct flight {
    step step;
    int stage;
    step_span *spans;
    infer_token *tokens;
    float **logits, **hidden;
} flight;

typedef struct pipeline {
    stage stages[MAX_NODES + 1];
    flight flights[DEVICE_MAX_STEPS]; // a ring
    int n_stages, n_slots, oldest, n_flights;
    double lag; // how much longer this machine takes than the slowest worker, from -1 to 1
} pipeline;

struct infer_model {
    arena arena;
    infer_model_options options;
    infer_model_info info;
    infer_block_info *blocks;
    logger log;
    gguf gguf;
    const tokenizer *tokenizer;
    network net;
    plan plan;
    local_config local;
    double most_evicted; // bytes of weights that a longer context may push off the GPUs
    bool *owned;         // this machine's blocks
    remote_config cluster;
    const infer_node_info *node_infos[MAX_NODES];

    turnstile turn; // guards what follows
    node nodes[MAX_NODES];
    pipeline pipeline;
    int n_sessions_made;
};

// What one call wants of a session's unevaluated tokens.
typedef struct request {
    int n_outputs;
    float *logits, *hidden; // as in infer_span
    int checkpoint;         // the position to leave the checkpoint at; 0: where it is
    int n_tokens_before;    // what a failure leaves of the history, if it is not yet evaluated
    int n_reused;           // tokens that it did not have to evaluate
    int n_to_do;            // tokens, for reports of progress
    infer_session *next;    // of the same call
} request;

struct infer_session {
    arena arena;
    infer_model *model;
    monitor monitor;
    int id, n_ctx;
    bool is_counted;   // in the budget
    unsigned n_starts; // of the devices, when they last opened it; 0: they must do so again

    infer_token *tokens;
    int n_tokens, n_evaluated;
    int n_written;  // the most that were evaluated since the start, which windows have moved up to
    int checkpoint; // the position that it holds the recurrent state of; 0: none
    bool restore;   // the next step starts from the checkpoint
    float *logits;
    bool has_logits; // they follow token n_evaluated - 1
    request request;
};

// ---- budget.c

// The blocks of a run of layers, to which the first machine adds the two ends.
INFER_PRIVATE void budget_mark_blocks(bool *owned, const network *net, int first_layer,
                                      int n_layers, bool is_first);

// What a worker with this config needs, given the flags of its offer.
INFER_PRIVATE demand budget_worker(const local_config *config, uint32_t flags);

// A node's config as this machine sees it. `owned` gets its blocks.
INFER_PRIVATE local_config budget_config(const infer_model *m, const node *n, bool *owned);

// Sets n_ctx and n_batch, and the nodes' budgets for the layers that they have now. Returns the
// bytes by which they overrun the memory, summed over the pools that they take it from.
INFER_PRIVATE double budget_try(infer_model *m, int n_ctx);

// Gives each node its limit, or refuses with the figures. `largest` is the context that would fit.
INFER_PRIVATE bool budget_settle(infer_model *m, int largest, infer_error *err);

// Counts a session against the budget, or takes it off again. The caller has the turn.
INFER_PRIVATE bool budget_admit(infer_session *s, infer_error *err);
INFER_PRIVATE void budget_dismiss(infer_session *s);

// ---- placement.c

// A node's speed over this machine's, as far as the split should care.
INFER_PRIVATE double placement_pace(const infer_model *m, const node *n);

// Divides the layers, and settles the context and the budget.
INFER_PRIVATE bool placement_choose(infer_model *m, infer_error *err);

// ---- cluster.c

// Makes a node for this machine and for each worker, and gets their offers.
INFER_PRIVATE bool cluster_gather(infer_model *m, infer_error *err);

// Loads every node's weights.
INFER_PRIVATE bool cluster_load(infer_model *m, infer_error *err);

// ---- pipeline.c

INFER_PRIVATE uint64_t pipeline_bytes(const infer_model *m);
INFER_PRIVATE bool pipeline_build(infer_model *m, infer_error *err);

// Readies the devices. Returns how often they have started in all, or 0 on failure.
INFER_PRIVATE unsigned pipeline_revive(pipeline *p, const monitor *m, infer_error *err);

INFER_PRIVATE bool pipeline_has_hung_up(const pipeline *p);

// The size of the next batch, in a run of n_rows of which n_done are launched.
INFER_PRIVATE int pipeline_batch_rows(const infer_model *m, double n_rows, double n_done);

// Waits until at most `n_flights` are on their way. After any failure, none is.
INFER_PRIVATE bool pipeline_land(pipeline *p, int n_flights, infer_error *err);

// The flight to fill next, which is free if fewer than n_slots are on their way.
INFER_PRIVATE flight *pipeline_next(pipeline *p);
INFER_PRIVATE bool pipeline_launch(pipeline *p, infer_error *err);

// ---- step.c

// Opens a list of sessions on the devices, unless they have them. The caller has the turn.
INFER_PRIVATE bool step_attach(infer_session *first, infer_error *err);
INFER_PRIVATE void step_detach(infer_session *s);

// Evaluates the unevaluated tokens of a list of sessions, as their requests say.
INFER_PRIVATE bool step_evaluate(infer_session *first, infer_error *err);

#endif

// Experts see only a few of a batch's tokens, so a routed model needs a larger one.
enum { BUDGET_DENSE_BATCH = 512, BUDGET_ROUTED_BATCH = 2048 };

enum { BUDGET_TENSOR_BYTES = 1024 }; // in a worker's tables

void budget_mark_blocks(bool *owned, const network *net, int first_layer, int n_layers,
                        bool is_first) {
    for (int i = 0; i < net->n_blocks; i++) {
        int layer = net->blocks[i].layer;
        owned[i] = layer < 0 ? is_first : layer >= first_layer && layer < first_layer + n_layers;
    }
}

// A tensor that is not cached passes through memory, before any session has taken its part.
demand budget_worker(const local_config *config, uint32_t flags) {
    const network *net = config->cpu.plan->net;
    demand d = offload_measure(config);
    uint64_t row = sizeof(step_span) + (uint64_t)config->cpu.plan->carried * sizeof(float),
             largest = 0;
    uint64_t tables = (uint64_t)net->gguf->n_tensors * BUDGET_TENSOR_BYTES;
    d.host.buffers += (uint64_t)config->cpu.n_batch * row + tables + 2 * (uint64_t)PROTOCOL_CHUNK;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++)
        if (!(flags & OFFER_HAS_FILE) && network_uses(net, config->cpu.blocks, w))
            largest = max_u64(largest, w->tensor->size);
    d.host.buffers += largest - min_u64(largest, d.host.session);
    return d;
}

local_config budget_config(const infer_model *m, const node *n, bool *owned) {
    local_config config = m->local;
    budget_mark_blocks(owned, &m->net, n->info.first_layer, n->info.n_layers, n == m->nodes);
    config.cpu.blocks = owned;
    config.gpu = n->offer.gpu;
    config.n_evicted = n->n_evicted;
    if (n != m->nodes) {
        config.cpu.n_threads = config.cpu.n_threads_batch = n->info.n_threads;
        config.cpu.mapped = n->offer.flags & OFFER_MAPS_FILE;
    }
    return config;
}

static demand budget_measure(const infer_model *m, const node *n, int n_ctx) {
    bool owned[NETWORK_MAX_BLOCKS];
    if (n != m->nodes && n->info.n_layers == 0) return (demand){0};
    local_config config = local_for_session(budget_config(m, n, owned), n_ctx);
    if (n != m->nodes) return budget_worker(&config, n->offer.flags);
    demand d = offload_measure(&config);
    d.host.buffers += m->arena.bytes + pipeline_bytes(m);
    d.host.session +=
        (uint64_t)n_ctx * sizeof(infer_token) + (uint64_t)m->net.n_vocab * sizeof(float);
    return d;
}

static ledger budget_planned(const infer_model *m, const node *n) {
    return ledger_add((ledger){0}, n->demand, true, m->info.n_sessions);
}

static double budget_total(const infer_model *m, const node *n) {
    return ledger_on_host(budget_planned(m, n), &n->offer.gpu);
}

static double budget_gpu_overrun(const infer_model *m, const node *n) {
    return fmax(budget_planned(m, n).gpu - (double)n->offer.gpu.room, 0);
}

static uint64_t budget_state(const infer_model *m, footprint f) {
    return (uint64_t)fmin((double)f.session * m->info.n_sessions, 0x1p62);
}

// The node's even share of what would be left of one of its pools; negative if it is overrun.
static double budget_slack(const infer_model *m, const node *n, int index) {
    double room = INFINITY, taken = 0, n_sharing = 0;
    uint64_t id = n->offer.pools[index].id;
    for (const node *other = m->nodes; other < m->nodes + m->info.n_nodes; other++) {
        if (other != n &&
            (!id || other->offer.pools[index].id != id || budget_total(m, other) == 0))
            continue;
        room = fmin(room, (double)other->offer.pools[index].room);
        taken += budget_total(m, other);
        n_sharing++;
    }
    return (room - taken) / n_sharing;
}

double budget_try(infer_model *m, int n_ctx) {
    infer_model_info *info = &m->info;
    int usual = m->net.is_routed ? BUDGET_ROUTED_BATCH : BUDGET_DENSE_BATCH;
    int n_batch = m->options.n_batch ? min_int(m->options.n_batch, DEVICE_MAX_BATCH) : usual;
    info->n_ctx = m->local.cpu.n_ctx = n_ctx;
    info->n_batch = m->local.cpu.n_batch =
        (int)min_u64((uint64_t)n_batch, (uint64_t)n_ctx * (uint64_t)info->n_sessions);
    for (node *n = m->nodes; n < m->nodes + info->n_nodes; n++) {
        bool owned[NETWORK_MAX_BLOCKS];
        local_config config = budget_config(m, n, owned);
        n->n_evicted = offload_fit(&config, info->n_sessions);
        demand d = n->demand = budget_measure(m, n, n_ctx);
        n->info.weight_bytes = d.host.weights;
        n->info.buffer_bytes = d.host.buffers;
        n->info.state_bytes = budget_state(m, d.host);
        n->info.gpu_weight_bytes = d.gpu.weights;
        n->info.gpu_buffer_bytes = d.gpu.buffers;
        n->info.gpu_state_bytes = budget_state(m, d.gpu);
        n->info.gpu_memory_limit = n->offer.gpu.room;
    }
    double overrun = 0;
    for (const node *n = m->nodes; n < m->nodes + info->n_nodes; n++) {
        overrun += budget_gpu_overrun(m, n);
        for (int i = 0; i < N_POOLS && budget_total(m, n) > 0; i++)
            overrun -= fmin(budget_slack(m, n, i), 0);
    }
    return overrun;
}

// Returns the first node that does not fit, or NULL.
static const node *budget_set_limits(infer_model *m) {
    const node *overrun = NULL;
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        double slack = INFINITY;
        for (int i = 0; i < N_POOLS; i++) slack = fmin(slack, budget_slack(m, n, i));
        n->info.memory_limit = (uint64_t)fmin(fmax(budget_total(m, n) + slack, 0), 0x1p62);
        n->ledger = ledger_add((ledger){0}, n->demand, true, 0);
        if (!overrun && ((slack < 0 && budget_total(m, n) > 0) || budget_gpu_overrun(m, n) > 0))
            overrun = n;
    }
    return overrun;
}

static bool budget_refuse(const infer_model *m, const node *overrun, int largest,
                          infer_error *err) {
    const infer_node_info *n = &overrun->info;
    const wire_gpu *g = &overrun->offer.gpu;
    char place[TCP_NAME_BYTES + 96] = "", advice[96], where[96] = "";
    if (m->info.n_nodes > 1)
        snprintf(place, sizeof place, "%s%s with %d of %d layers: ", n->address ? "worker " : "",
                 n->address ? n->address : "this machine", n->n_layers, m->info.n_layers);
    bool is_gpu = budget_gpu_overrun(m, overrun) > 0, on_host = !is_gpu,
         on_gpu = is_gpu || g->own < g->room;
    if (largest > 0)
        snprintf(advice, sizeof advice, "the largest context that fits is %d", largest);
    else
        snprintf(advice, sizeof advice, "no context fits%s",
                 is_gpu            ? " unless the GPU is given fewer layers"
                 : m->options.mmap ? ""
                                   : ", but mmap can run a model larger than memory");
    if (is_gpu)
        snprintf(where, sizeof where, " on %s", g->name);
    else if (n->memory_limit + 1 < machine_room(overrun->offer.pools))
        snprintf(where, sizeof where, ", its part of a host that it shares");
    return FAIL(err, INFER_ERROR_MEMORY,
                "%s%.1f MiB of weights, %.1f MiB of state for %d x %d tokens and %.1f MiB of "
                "buffers do not fit in %.1f MiB%s; %s",
                place, in_mib(on_host * n->weight_bytes + on_gpu * n->gpu_weight_bytes),
                in_mib(on_host * n->state_bytes + on_gpu * n->gpu_state_bytes), m->info.n_sessions,
                m->info.n_ctx, in_mib(on_host * n->buffer_bytes + on_gpu * n->gpu_buffer_bytes),
                in_mib(is_gpu ? g->room : n->memory_limit + on_gpu * g->own), where, advice);
}

bool budget_settle(infer_model *m, int largest, infer_error *err) {
    const node *overrun = budget_set_limits(m);
    const infer_node_info *own = &m->nodes[0].info;
    m->info.weight_bytes = own->weight_bytes;
    m->info.state_bytes = own->state_bytes;
    m->info.buffer_bytes = own->buffer_bytes;
    m->info.memory_limit = own->memory_limit;
    return !overrun || budget_refuse(m, overrun, largest, err);
}

static void budget_count(infer_session *s, int n_sessions) {
    infer_model *m = s->model;
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        n->ledger = ledger_add(n->ledger, budget_measure(m, n, s->n_ctx), false, n_sessions);
    s->is_counted = n_sessions > 0;
}

bool budget_admit(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        const wire_gpu *g = &n->offer.gpu;
        ledger after = ledger_add(n->ledger, budget_measure(m, n, s->n_ctx), false, 1);
        bool is_gpu = after.gpu > (double)g->room;
        double taken = is_gpu ? n->ledger.gpu : ledger_on_host(n->ledger, g);
        double needed = (is_gpu ? after.gpu : ledger_on_host(after, g)) - taken;
        double left = (double)(is_gpu ? g->room : n->info.memory_limit) - taken;
        if (needed > left)
            return FAIL(
                err, INFER_ERROR_MEMORY,
                "a session of %d tokens needs %.1f MiB%s%s%s%s, and the budget has %.1f MiB "
                "left; lower n_ctx, or load the model with more n_sessions",
                s->n_ctx, needed / (1 << 20), is_gpu ? " on " : "", is_gpu ? g->name : "",
                n->info.address ? " on " : "", n->info.address ? n->info.address : "",
                left / (1 << 20));
    }
    budget_count(s, 1);
    return true;
}

void budget_dismiss(infer_session *s) {
    if (s->is_counted) budget_count(s, -1);
}

// ==== src/engine/cluster.c
// cluster.c: a model's machines while it loads: who they are, what they offer, and their weights.

enum { CLUSTER_DEFAULT_TIMEOUT = 10 };

static bool cluster_list_workers(infer_model *m, infer_error *err) {
    const char *given = m->options.workers;
    if (!given || !*given) return true;
    char *list = arena_copy_string(&m->arena, given, err), *rest = NULL;
    if (!list) return false;
    for (char *item; (item = strtok_r(list, ", \t\r\n", &rest)); list = NULL) {
        if (m->info.n_nodes == MAX_NODES)
            return FAIL(err, INFER_ERROR_ARGUMENT, "there are more than %d workers",
                        INFER_MAX_WORKERS);
        for (int i = 1; i < m->info.n_nodes; i++)
            if (strcmp(m->nodes[i].info.address, item) == 0)
                return FAIL(err, INFER_ERROR_ARGUMENT, "worker %.80s is listed twice", item);
        m->nodes[m->info.n_nodes++].info.address = item;
    }
    return m->info.n_nodes > 1 || FAIL(err, INFER_ERROR_ARGUMENT, "'%.80s' names no worker", given);
}

static bool cluster_check_options(const infer_model_options *o, int n_nodes, infer_error *err) {
    double timeout = o->worker_timeout * 1000, total = 0;
    if (timeout != 0 && !(timeout >= PROTOCOL_MIN_TIMEOUT_MS && timeout <= PROTOCOL_MAX_TIMEOUT_MS))
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "the workers' timeout is %g s; it must be from %g to %d", o->worker_timeout,
                    PROTOCOL_MIN_TIMEOUT_MS / 1000.0, PROTOCOL_MAX_TIMEOUT_MS / 1000);
    if (o->n_shares == 0) return true;
    if (o->n_shares != n_nodes || !o->shares)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "there are %d shares for %d machines; give this machine's, then each worker's",
                    o->shares ? o->n_shares : 0, n_nodes);
    for (int i = 0; i < n_nodes; i++) total += o->shares[i] >= 0 ? o->shares[i] : NAN;
    return (total > 0 && isfinite(total)) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "no share may be negative, and not all may be 0");
}

static bool cluster_call(infer_model *m, node *n, infer_error *err) {
    remote *r = remote_new(&m->cluster, n->info.address, &m->arena, err);
    if (!r) return false;
    r->place = (uint32_t)(n - m->nodes);
    n->device = &r->device;
    if (!remote_connect(r, err)) return false;
    n->info.round_trip = r->round_trip;
    n->info.link_rate = r->link_rate;
    log_line(&m->log, INFER_LOG_NOTICE, "worker %s: round trip %.0f us, %.0f MB/s", n->info.address,
             1e6 * r->round_trip, 1e-6 * r->link_rate);
    return true;
}

// Sampling a large model takes seconds, so a wrong address is found first. A worker times itself
// when it is called, so machines that share their cores are timed one after another.
static bool cluster_get_offers(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    remote_config *c = &m->cluster;
    node *end = m->nodes + m->info.n_nodes;
    *c = (remote_config){.plan = &m->plan,
                         .timeout = o->worker_timeout ? o->worker_timeout : CLUSTER_DEFAULT_TIMEOUT,
                         .n_workers = m->info.n_nodes - 1,
                         .log = &m->log,
                         .progress = o->progress};
    if (!(c->key = arena_copy_string(&m->arena, o->worker_key ? o->worker_key : "", err)) ||
        !(c->scratch = arena_reserve(&m->arena, PROTOCOL_CHUNK, 1, err)) ||
        !(m->nodes[0].offer.speed = local_speed(&m->local, err)))
        return false;
    for (node *n = m->nodes + 1; n < end; n++)
        if (!cluster_call(m, n, err)) return false;
    if (!outline_make(&c->outline, &m->gguf, &m->arena, err)) return false;
    c->stamp = outline_stamp(&c->outline, &m->gguf);
    for (node *n = m->nodes + 1; n < end; n++) {
        if (!remote_get_offer((remote *)n->device, err)) return false;
        n->offer = ((remote *)n->device)->offer;
    }
    return true;
}

// Processes on one GPU get equal parts of it. Beside a mapped model, which may be larger than
// memory, unified memory must leave some for the file's pages.
static void cluster_share_gpus(infer_model *m) {
    node *end = m->nodes + m->info.n_nodes;
    for (node *n = m->nodes; n < end; n++) {
        wire_gpu *g = &n->offer.gpu;
        uint64_t n_sharing = 1;
        for (const node *other = m->nodes; other < end; other++)
            n_sharing += other != n && g->id && other->offer.gpu.id == g->id;
        if (n == m->nodes ? m->options.mmap : n->offer.flags & OFFER_MAPS_FILE)
            g->room = min_u64(g->room, g->own + machine_room(n->offer.pools) / 4 * 3);
        g->room /= n_sharing;
        g->own /= n_sharing;
        n->info.gpu = g->room > 0 ? g->name : NULL;
    }
}

bool cluster_gather(infer_model *m, infer_error *err) {
    wire_offer *own = &m->nodes[0].offer;
    m->info.n_nodes = 1;
    m->info.nodes = m->node_infos;
    if (!cluster_list_workers(m, err) ||
        !cluster_check_options(&m->options, m->info.n_nodes, err) ||
        (m->info.n_nodes > 1 && !cluster_get_offers(m, err)))
        return false;
    own->n_threads = (uint32_t)max_int(m->local.cpu.n_threads, m->local.cpu.n_threads_batch);
    machine_find_pools(own->pools, m->options.memory_limit, "");
    own->gpu = m->local.gpu;
    cluster_share_gpus(m);
    for (int i = 0; i < m->info.n_nodes; i++) {
        node *n = &m->nodes[i];
        n->info.speed = (double)n->offer.speed;
        n->info.n_threads = (int)n->offer.n_threads;
        m->node_infos[i] = &n->info;
    }
    return true;
}

// Stops a load if any worker has failed meanwhile.
typedef struct cluster_watch {
    const infer_model *model;
    infer_error fault;
} cluster_watch;

static void cluster_progress(void *user, uint64_t done, uint64_t total) {
    const infer_model_options *o = &((const cluster_watch *)user)->model->options;
    if (o->progress) o->progress(o->user, NULL, done, total);
}

static bool cluster_cancel(void *user) {
    cluster_watch *w = user;
    const infer_model *m = w->model;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        if (n->device && !remote_check((remote *)n->device, &w->fault)) return true;
    return m->options.cancel && m->options.cancel(m->options.user);
}

static bool cluster_assign(infer_model *m, node *n, infer_error *err) {
    remote *r = (remote *)n->device;
    if (n->info.n_layers == 0) {
        log_line(&m->log, INFER_LOG_WARNING, "worker %s gets no layers", n->info.address);
        n->device->free(n->device);
        n->device = NULL;
        return true;
    }
    r->load = (wire_load){.memory_limit = n->info.memory_limit,
                          .first_layer = (uint32_t)n->info.first_layer,
                          .n_layers = (uint32_t)n->info.n_layers,
                          .n_ctx = (uint32_t)m->info.n_ctx,
                          .n_batch = (uint32_t)m->info.n_batch,
                          .n_machines = m->options.n_shares ? 0 : (uint32_t)m->info.n_nodes,
                          .pace = (float)placement_pace(m, n),
                          .n_evicted = (uint32_t)n->n_evicted,
                          .key_format = (uint16_t)m->net.key_format->id,
                          .value_format = (uint16_t)m->net.value_format->id};
    return remote_begin_load(r, err);
}

// Workers that have their weights at hand read them while this machine reads its own.
bool cluster_load(infer_model *m, infer_error *err) {
    for (node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        if (!cluster_assign(m, n, err)) return false;
    cluster_watch watch = {.model = m};
    const monitor hooks = {&watch, cluster_progress, cluster_cancel};
    bool ok = (m->nodes[0].device = local_new(&m->local, &hooks, err)) != NULL;
    for (node *n = m->nodes + 1; ok && n < m->nodes + m->info.n_nodes; n++)
        ok = !n->device || remote_finish_load((remote *)n->device, &hooks, err);
    if (watch.fault.code && err) *err = watch.fault;
    return ok;
}

// ==== src/engine/comparison.c
// comparison.c: see comparison.h. Each block starts from the same random rows on both devices, so
// an error is carried through a few ops at most.

// ==== src/engine/comparison.h
// comparison.h: runs made-up models on a GPU and on the CPU's scalar kernels, and compares each op.
#ifndef INFER_COMPARISON_H
#define INFER_COMPARISON_H


// The shapes that infer_gpu_check runs: the architectures, then one for each weight format. False
// past the last.
INFER_PRIVATE bool comparison_case(int index, specimen_shape *shape);

// Fails only if it cannot run; differences go to the hook.
INFER_PRIVATE bool comparison_run(const gpu_adapter *adapter, const specimen_shape *shape,
                                  infer_check_hook *report, void *user, infer_error *err);

#endif


enum { COMPARISON_ROWS = 208, COMPARISON_CONTEXT = 256 };

// The normalised mean square error that is allowed. The CPU multiplies quantized weights by int8
// inputs, and a GEMM on the GPU by halves.
#define COMPARISON_FLOAT_ERROR 2e-5
#define COMPARISON_QUANTIZED_ERROR 1e-3

typedef struct comparison {
    plan plan;
    device *devices[2]; // the CPU, then the GPU
    float *inputs, *results[2];
    bool is_tie[COMPARISON_ROWS]; // rows that the two may rightly send to different experts
    uint64_t seed;
    const char *name;
    const format *format;
    infer_check_hook *report;
    void *user;
} comparison;

#define COMPARISON_SMALL                                                                           \
    "context_length=256 attention.head_count_kv=2 embedding_length=256 feed_forward_length=512 "
#define COMPARISON_EXPERTS "expert_count=8 expert_used_count=3 expert_feed_forward_length=256 "
#define COMPARISON_FORMAT(name, ...) FORMAT_##name,

bool comparison_case(int index, specimen_shape *shape) {
    static const format_id formats[] = {ALL_FORMATS(COMPARISON_FORMAT)};
    static const specimen_shape shapes[] = {
        {"qwen35moe",
         COMPARISON_SMALL COMPARISON_EXPERTS
         "block_count=2 full_attention_interval=2 attention.head_count=16 attention.key_length=256 "
         "attention.value_length=256 rope.dimension_count=64 ssm.time_step_rank=4 "
         "ssm.group_count=2 "
         "ssm.state_size=128",
         " ffn_down_shexp.weight ffn_gate_inp_shexp.weight output.weight ", 300,
         .formats = {{"ssm_alpha", FORMAT_F32},
                     {"gate_exps", FORMAT_Q4_K},
                     {"down_exps", FORMAT_Q5_K},
                     {"up_shexp", FORMAT_BF16},
                     {"output", FORMAT_Q6_K},
                     {"", FORMAT_Q8_0}}},
        {"llama",
         "context_length=256 block_count=1 embedding_length=90 feed_forward_length=70 "
         "attention.head_count=3 attention.head_count_kv=1",
         " attn_q.bias attn_v.bias attn_output.bias ffn_up.bias ffn_down.bias ", 77,
         .formats = {{"", FORMAT_F32}}},
        {"minimax-m2",
         COMPARISON_SMALL COMPARISON_EXPERTS
         "block_count=1 attention.head_count=6 attention.key_length=128 "
         "attention.value_length=128 rope.dimension_count=64",
         " attn_q_norm.weight exp_probs_b.bias ",
         300,
         .formats = {{"", FORMAT_Q8_0}},
         768,
         {"q8_0", "q8_0"}},
        {"glm-dsa",
         COMPARISON_SMALL COMPARISON_EXPERTS
         "block_count=2 leading_dense_block_count=1 expert_shared_count=1 "
         "expert_weights_norm=1 attention.head_count=4 attention.key_length_mla=96 "
         "attention.value_length_mla=64 "
         "attention.q_lora_rank=64 attention.kv_lora_rank=320 rope.dimension_count=32 "
         "attention.indexer.top_k=70 "
         "attention.indexer.head_count=8 attention.indexer.key_length=64",
         " attn_k_b.weight ffn_down_shexp.weight exp_probs_b.bias ", 300,
         .formats = {{"", FORMAT_F16}}},
        {"gemma4",
         COMPARISON_SMALL COMPARISON_EXPERTS
         "block_count=2 attention.head_count=4 attention.sliding_window=24 "
         "attention.sliding_window_pattern=2 attention.key_length_swa=32 "
         "attention.value_length_swa=32 final_logit_softcapping=2",
         " pre_ffw_norm_2.weight ffn_gate_inp.scale ffn_down_exps.scale layer_output_scale.weight "
         "ffn_gate_up_exps.weight ",
         300, .formats = {{"", FORMAT_Q8_0}}},
        {"gpt-oss",
         COMPARISON_SMALL COMPARISON_EXPERTS
         "block_count=1 attention.head_count=4 attention.sliding_window=100",
         " attn_sinks.weight ffn_gate_inp.bias ffn_gate_exps.bias ffn_up_exps.bias "
         "ffn_down_exps.bias ",
         300,
         .formats = {{"", FORMAT_F16}},
         0,
         {"q8_0", "q4_0"}},
    };
    if (index < COUNT_OF(shapes)) *shape = shapes[index];
    index -= COUNT_OF(shapes);
    if (index >= 0 && index < COUNT_OF(formats))
        *shape = (specimen_shape){
            "qwen3moe", COMPARISON_SMALL COMPARISON_EXPERTS "block_count=1 attention.head_count=4",
            "", 300, .formats = {{"", formats[index]}}};
    return index < COUNT_OF(formats);
}

// A near tie may rightly give a row other experts or positions. That is excused in a few rows of a
// step that has many, and they are left out of the rest of the block.
static void comparison_find_ties(comparison *c, const op *o, int n_rows, size_t stride) {
    int n_excused = o->kind == OP_INDEX                               ? n_rows / 4
                    : o->kind == OP_EXPAND && o->feed_forward->n_used ? n_rows / 12
                                                                      : 0;
    for (size_t row = 0; row < (size_t)n_rows && n_excused > 0; row++) {
        double error = 0, energy = 0;
        for (size_t at = row * stride + (size_t)o->out[0].first, i = 0; i < (size_t)o->out[0].width;
             i++, at++) {
            error += pow(c->results[1][at] - c->results[0][at], 2);
            energy += pow(c->results[0][at], 2);
        }
        n_excused -= c->is_tie[row] = error > (o->kind == OP_INDEX ? 0 : 0.01 * energy);
    }
}

// What an op adds to the residual is compared, not the sum.
static void comparison_judge(const comparison *c, const op *o, int n_rows, size_t stride) {
    bool adds = o->adds && o->out[0].buffer == BUFFER_RESIDUAL && !o->factor;

    double worst = 0;
    for (const slice *s = o->out; s < o->out + OP_MAX_SLICES && s->width; s++) {
        double error = 0, energy = 1e-30;
        bool is_padded = o->kind == OP_EXPAND && !o->feed_forward->n_used;
        int n = is_padded ? o->feed_forward->dense.up.matrix->n_out : s->width;
        for (size_t row = 0; row < (size_t)n_rows; row++) {
            for (size_t i = 0; i < (size_t)n && !c->is_tie[row]; i++) {
                size_t at = row * stride + (size_t)s->first + i;
                error += pow(c->results[1][at] - c->results[0][at], 2);
                energy += pow(c->results[0][at] -
                                  (adds ? c->inputs[row * (size_t)c->plan.carried + i] : 0),
                              2);
            }
        }
        worst = isnan(worst) || error / energy <= worst ? worst : error / energy;
    }
    char name[128];
    snprintf(name, sizeof name, "%s %s: %s: %s, %d row%s", c->name, c->format->name,
             block_name(o->block), op_name(o), n_rows, n_rows == 1 ? "" : "s");
    c->report(c->user, name, worst,
              c->format->code_bits || c->plan.net->value_format->code_bits
                  ? COMPARISON_QUANTIZED_ERROR
                  : COMPARISON_FLOAT_ERROR);
}

static bool comparison_op(comparison *c, const step *s, const op *o, infer_error *err) {
    int n_rows = o->outputs_only || o->kind == OP_SELECT ? s->n_outputs : s->n_rows;
    for (int i = 0; i < 2; i++)
        if (!c->devices[i]->trace(c->devices[i], s, (int)(o - c->plan.ops), c->results[i], err))
            return false;
    size_t stride = (size_t)c->plan.widths[o->out[0].buffer];
    comparison_find_ties(c, o, n_rows, stride);
    comparison_judge(c, o, n_rows, stride);
    return true;
}

// The head's results go to the caller, so there the logits are followed by the hidden state.
static bool comparison_head(comparison *c, step s, infer_error *err) {
    const network *net = c->plan.net;
    size_t stride = (size_t)net->n_vocab + (size_t)net->width;
    float *logits[COMPARISON_ROWS], *hidden[COMPARISON_ROWS];
    s.logits = logits;
    s.hidden = hidden;
    for (int i = 0; i < 2; i++) {
        for (size_t row = 0; row < (size_t)s.n_outputs; row++)
            hidden[row] = (logits[row] = c->results[i] + row * stride) + net->n_vocab;
        if (!c->devices[i]->submit(c->devices[i], &s,
                                   (block_range){net->n_blocks - 1, net->n_blocks}, err))
            return false;
    }
    op both = c->plan.ops[c->plan.n_ops - 1];
    both.out[1] = (slice){BUFFER_LOGITS, net->n_vocab, net->width};
    comparison_judge(c, &both, s.n_outputs, stride);
    return true;
}

static uint64_t comparison_random(comparison *c) {
    return c->seed = hash_checksum(2, &c->seed, sizeof c->seed);
}

static bool comparison_step(comparison *c, const step_span *spans, infer_error *err) {
    const plan *p = &c->plan;
    infer_token tokens[COMPARISON_ROWS];
    step s = {spans,
              spans[1].n_rows ? 2 : 1,
              spans[0].n_rows + spans[1].n_rows,
              spans[0].n_outputs + spans[1].n_outputs,
              tokens,
              .residual = c->inputs};
    for (int i = 0; i < s.n_rows; i++)
        tokens[i] = (infer_token)(comparison_random(c) % (uint64_t)p->net->n_vocab);
    for (int block = 0; block < p->net->n_blocks; block++) {
        for (int i = 0; i < s.n_rows * p->carried; i++) { // a selection may follow the residual
            float random = (float)(comparison_random(c) >> 40) * 0x1p-24F;
            c->inputs[i] = i % p->carried < p->net->width ? 2 * random - 1
                                                          : floorf(COMPARISON_CONTEXT * random);
        }
        memset(c->is_tie, 0, sizeof c->is_tie);
        for (int i = p->first_op[block]; block < p->net->n_blocks - 1 && i < p->first_op[block + 1];
             i++) {
            if (!comparison_op(c, &s, &p->ops[i], err)) return false;
            for (size_t row = 0; p->ops[i].kind == OP_SELECT && row < (size_t)s.n_outputs; row++)
                memcpy(c->inputs + row * (size_t)p->carried,
                       c->results[0] + row * (size_t)p->widths[BUFFER_RESIDUAL],
                       (size_t)p->net->width * sizeof(float));
        }
    }
    return comparison_head(c, s, err);
}

// Prompts of two sessions, a token, a draft that starts from the checkpoint, and a short prompt.
static bool comparison_steps(comparison *c, bool is_brief, infer_error *err) {
    static const step_span steps[][2] = {
        {{1, 0, 150, 150, 141, 0}, {2, 0, COMPARISON_ROWS - 150, 50, -1, 0}},
        {{1, 150, 1, 1, -1, 0}},
        {{1, 141, 4, 2, 2, 1}, {2, COMPARISON_ROWS - 150, 1, 1, -1, 0}},
        {{1, 143, 19, 12, -1, 1}},
    };
    for (int i = 0; i < 4; i++)
        if (!c->devices[i / 2]->open_session(c->devices[i / 2], 1 + i % 2, COMPARISON_CONTEXT, err))
            return false;
    for (int i = 0; i < (is_brief ? 2 : COUNT_OF(steps)); i++)
        if (!comparison_step(c, steps[i], err)) return false;
    return true;
}

static bool comparison_start(comparison *c, const gpu_adapter *adapter, const network *net,
                             arena *a, infer_error *err) {
    bool *all = arena_alloc(a, (size_t)net->n_blocks, sizeof *all, err);
    if (!all || !plan_build(&c->plan, net, a, err)) return false;
    memset(all, true, (size_t)net->n_blocks);
    const int *widths = c->plan.widths;
    size_t row = sizeof(float) * (size_t)(net->n_vocab + widths[0] + widths[1] + widths[2]);
    local_config config = {
        {&c->plan, all, scalar_kernels(), .n_ctx = COMPARISON_CONTEXT, .n_batch = COMPARISON_ROWS},
        .adapter = *adapter};
    if (!cpu_configure(&config.cpu, (cpu_options){.isa = "scalar"}, &(logger){0}, err))
        return false;
    gpu_config theirs = local_gpu_config(&config, all);
    return (c->inputs = arena_reserve(a, COMPARISON_ROWS, row, err)) &&
           (c->results[0] = arena_reserve(a, COMPARISON_ROWS, row, err)) &&
           (c->results[1] = arena_reserve(a, COMPARISON_ROWS, row, err)) &&
           (c->devices[0] = cpu_new(&config.cpu, &(monitor){0}, err)) &&
           (c->devices[1] = gpu_new(&theirs, &(monitor){0}, err));
}

bool comparison_run(const gpu_adapter *adapter, const specimen_shape *shape,
                    infer_check_hook *report, void *user, infer_error *err) {
    int last = 0;
    while (*shape->formats[last].part) last++;
    arena a = {0};
    comparison c = {.name = shape->architecture,
                    .format = format_find(shape->formats[last].id),
                    .report = report,
                    .user = user};
    const network *net = specimen_new(shape, &a, err);
    bool is_brief = strcmp(shape->architecture, "qwen3moe") == 0; // it is there for its format
    bool ok =
        net && comparison_start(&c, adapter, net, &a, err) && comparison_steps(&c, is_brief, err);
    for (int i = 0; i < 2; i++)
        if (c.devices[i]) c.devices[i]->free(c.devices[i]);
    arena_free(&a);
    return ok;
}

bool infer_gpu_describe(const char *name, infer_gpu_info *info, infer_error *error) {
    gpu_adapter a;
    if (!gpu_find(&a, name, &(logger){0}, error)) return false;
    *info = (infer_gpu_info){
        .available_bytes = a.room, .is_unified = a.own < a.room, .has_matrix = a.has_matrix};
    memcpy(info->name, a.name, sizeof a.name);
    memcpy(info->description, a.description, sizeof a.description);
    return true;
}

bool infer_gpu_check(const char *name, infer_check_hook *report, void *user, infer_error *error) {
    gpu_adapter adapter;
    specimen_shape shape;
    if (!gpu_find(&adapter, name ? name : "vulkan", &(logger){0}, error)) return false;
    if (!report) return FAIL(error, INFER_ERROR_ARGUMENT, "the hook is NULL");
    if (adapter.room == 0)
        return FAIL(error, INFER_ERROR_ARGUMENT,
                    "a check compares a GPU with the CPU, so the device cannot be cpu");
    for (int i = 0; comparison_case(i, &shape); i++)
        if (!comparison_run(&adapter, &shape, report, user, error)) return false;
    return true;
}

#undef COMPARISON_FLOAT_ERROR
#undef COMPARISON_QUANTIZED_ERROR
#undef COMPARISON_SMALL
#undef COMPARISON_EXPERTS
#undef COMPARISON_FORMAT

// ==== src/engine/local.c
// local.c: a machine's CPU and GPU as one device, which hands the rows from one to the other.

typedef struct local {
    device device;
    local_config config;
    arena arena;
    device *parts[2]; // the CPU and the GPU; NULL: it has no blocks, or it was lost
    bool blocks[2][NETWORK_MAX_BLOCKS];
    float *residual;
} local;

uint64_t local_speed(const local_config *config, infer_error *err) {
    if (config->gpu.room == 0 || config->adapter.is_software) return cpu_speed(&config->cpu, err);
    return config->adapter.has_matrix ? UINT64_C(10000000000000) : UINT64_C(1000000000000);
}

static void local_close_session(device *d, int session) {
    device **parts = ((local *)d)->parts;
    for (int i = 0; i < 2; i++)
        if (parts[i]) parts[i]->close_session(parts[i], session);
}

static bool local_open_session(device *d, int session, int n_ctx, infer_error *err) {
    device **parts = ((local *)d)->parts;
    for (int i = 0; i < 2; i++) {
        if (!parts[i] || parts[i]->open_session(parts[i], session, n_ctx, err)) continue;
        local_close_session(d, session);
        return false;
    }
    return true;
}

static bool local_submit(device *d, const step *s, block_range blocks, infer_error *err) {
    local *l = (local *)d;
    const bool *on_gpu = l->blocks[1];
    step own = *s;
    if (blocks.first == 0 && blocks.end == l->config.cpu.plan->net->n_blocks)
        own.residual = l->residual;
    for (block_range run = {blocks.first, blocks.first}; run.end < blocks.end;
         run.first = run.end) {
        while (run.end < blocks.end && on_gpu[run.end] == on_gpu[run.first]) run.end++;
        device *part = l->parts[on_gpu[run.first]];
        if (step_rows_at(s, l->config.cpu.plan, run.first) > 0 &&
            !part->submit(part, &own, run, err))
            return false;
    }
    return true;
}

static bool local_start_gpu(local *l, const monitor *m, infer_error *err) {
    gpu_config config = local_gpu_config(&l->config, l->blocks[1]);
    return (l->parts[1] = gpu_new(&config, m, err)) != NULL;
}

// All that a lost GPU held is gone, weights included.
static bool local_revive(device *d, const monitor *m, infer_error *err) {
    local *l = (local *)d;
    const gguf *g = l->config.cpu.plan->net->gguf;
    device *old = l->parts[1];
    if (old && old->revive(old, m, err)) return true;
    if (!l->config.can_reload)
        return FAIL(err, INFER_ERROR_DEVICE, "%s was lost with its weights; load the model again",
                    l->config.adapter.name);
    for (const file *f = g->files; f < g->files + g->n_files; f++)
        if (file_has_changed(f))
            return FAIL(err, INFER_ERROR_DEVICE,
                        "%s was lost, and %s has changed since it was loaded",
                        l->config.adapter.name, f->name);
    if (old) old->free(old);
    d->n_starts++;
    log_line(l->config.log, INFER_LOG_NOTICE,
             "%s was lost; it will load its weights, and each history is evaluated again",
             l->config.adapter.name);
    return local_start_gpu(l, &(monitor){m->user, NULL, m->cancel}, err);
}

static void local_free(device *d) {
    local *l = (local *)d;
    for (int i = 0; i < 2; i++)
        if (l->parts[i]) l->parts[i]->free(l->parts[i]);
    arena_free(&l->arena);
}

// The two loads, reported as one.
typedef struct local_load {
    const monitor *monitor;
    uint64_t before, total;
} local_load;

static void local_progress(void *user, uint64_t done, uint64_t total) {
    const local_load *load = user;
    const monitor *m = load->monitor;
    (void)total;
    if (m->progress)
        m->progress(m->user, min_u64(load->before + done, load->total - 1), load->total);
}

static bool local_cancel(void *user) {
    const monitor *m = ((const local_load *)user)->monitor;
    return m->cancel && m->cancel(m->user);
}

static bool local_start(local *l, const monitor *m, infer_error *err) {
    cpu_config config = l->config.cpu;
    const network *net = config.plan->net;
    bool uses_cpu = false;
    offload_mark(&l->config, l->blocks[1]);
    for (int i = 0; i < net->n_blocks; i++)
        uses_cpu |= l->blocks[0][i] = config.blocks[i] && !l->blocks[1][i];
    config.blocks = l->blocks[0];
    demand d = offload_measure(&l->config);
    local_load load = {m, 0, d.gpu.weights + d.host.weights};
    const monitor hooks = {&load, local_progress, local_cancel};
    l->residual = arena_reserve(&l->arena, (size_t)config.n_batch,
                                (size_t)config.plan->carried * sizeof(float), err);
    if (!l->residual || !local_start_gpu(l, &hooks, err)) return false;
    load.before = d.gpu.weights;
    return (!uses_cpu || (l->parts[0] = cpu_new(&config, &hooks, err))) &&
           monitor_report(m, load.total, load.total, err);
}

device *local_new(const local_config *config, const monitor *m, infer_error *err) {
    if (offload_measure(config).gpu.buffers == 0) return cpu_new(&config->cpu, m, err);
    arena a = {.allocator = config->cpu.allocator};
    local *l = arena_alloc(&a, 1, sizeof *l, err);
    if (!l) return NULL;
    l->device = (device){local_open_session, local_close_session, local_submit,
                         .revive = local_revive, .free = local_free};
    l->config = *config;
    l->arena = a;
    if (local_start(l, m, err)) return &l->device;
    local_free(&l->device);
    return NULL;
}

// ==== src/engine/model.c
// model.c: the public calls on a model: loading it, describing it and its vocabulary.

// ==== src/engine/sampler.h
// sampler.h: what the engine needs of a sampler beyond infer.h.
#ifndef INFER_SAMPLER_H
#define INFER_SAMPLER_H


// infer_sampler_new, for any vocabulary size.
INFER_PRIVATE infer_sampler *sampler_new(allocator host, int n_vocab,
                                         const infer_sampler_options *options, infer_error *err);

INFER_PRIVATE int sampler_vocabulary_size(const infer_sampler *sampler);

#endif

void infer_machine_describe(infer_machine_info *info) {
    seating_describe(info, "");
    info->isa = kernels_find(NULL, NULL)->name;
}

static bool model_check_options(const infer_model_options *o, infer_error *err) {
    const struct {
        const char *name;
        int value, max;
    } ranges[] = {
        {"n_ctx", o->n_ctx, MAX_CONTEXT},
        {"n_sessions", o->n_sessions, INT_MAX},
        {"n_batch", o->n_batch, INT_MAX},
        {"scope", (int)o->scope, INFER_LOAD_VOCABULARY},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (ranges[i].value < 0 || ranges[i].value > ranges[i].max)
            return FAIL(err, INFER_ERROR_ARGUMENT, "%s is %d; it must be from 0 to %d",
                        ranges[i].name, ranges[i].value, ranges[i].max);
    return true;
}

// Everything that can be known from the headers.
static bool model_read(infer_model *m, infer_error *err) {
    infer_model_info *info = &m->info;
    bool has_network = m->options.scope != INFER_LOAD_VOCABULARY;
    tokenizer_info words;
    info->architecture = "";
    if (!gguf_get_string(&m->gguf, "general.architecture", &info->architecture, err)) return false;
    if (has_network && !(network_load(&m->net, &m->gguf, &m->arena, err) &&
                         plan_build(&m->plan, &m->net, &m->arena, err)))
        return false;
    m->tokenizer = tokenizer_load(&m->gguf, &m->arena, &words, err);
    if (!m->tokenizer) return false;
    info->n_vocab = has_network ? m->net.n_vocab : words.n_tokens;
    info->bos = words.bos;
    info->eos = words.eos;
    return words.n_tokens <= info->n_vocab ||
           FAIL(err, INFER_ERROR_FORMAT, "the vocabulary has %d tokens, but the embedding has %d",
                words.n_tokens, info->n_vocab);
}

static bool model_describe(infer_model *m, infer_error *err) {
    const network *net = &m->net;
    infer_model_info *info = &m->info;
    size_t n = (size_t)net->n_blocks;
    infer_block_info *blocks = m->blocks = arena_alloc(&m->arena, n, sizeof *blocks, err);
    const infer_block_info **list = arena_alloc(&m->arena, n, sizeof(infer_block_info *), err);
    m->owned = arena_alloc(&m->arena, n, sizeof *m->owned, err);
    if (!blocks || !list || !m->owned) return false;
    for (int i = 0; i < net->n_blocks; i++) {
        const residual_block *b = &net->blocks[i];
        blocks[i] = (infer_block_info){block_name(b), b->layer, "cpu", 0};
        list[i] = &blocks[i];
    }
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        blocks[w->block].weight_bytes += weight_bytes(w);
        info->n_parameters += (uint64_t)w->n_in * (uint64_t)w->n_out * (uint64_t)w->n_experts;
    }
    for (int i = 0; i < m->gguf.n_files; i++) info->file_bytes += m->gguf.files[i].size;
    info->n_layers = net->n_layers;
    info->n_hidden = net->width;
    info->n_ctx_train = net->n_ctx_train;
    info->n_blocks = net->n_blocks;
    info->blocks = list;
    return true;
}

// Says where each block is, and what a GPU leaves to the CPU.
static void model_name_devices(infer_model *m) {
    bool owned[NETWORK_MAX_BLOCKS], on_gpu[NETWORK_MAX_BLOCKS];
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        local_config config = budget_config(m, n, owned);
        offload_mark(&config, on_gpu);
        offload_explain(&config, n->info.address ? n->info.address : "this machine");
        for (int i = 0; i < m->net.n_blocks; i++)
            if (owned[i] && (n->info.address || on_gpu[i]))
                m->blocks[i].device = n->info.address ? n->info.address : m->local.adapter.name;
    }
}

static bool model_place(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    infer_model_info *info = &m->info;
    cpu_config *c = &m->local.cpu;
    *c = (cpu_config){&m->plan, m->owned, .allocator = m->arena.allocator, .mapped = o->mmap,
                      .profiler = {o->user, o->profile}};
    m->local.log = &m->log;
    m->local.can_reload = m->gguf.files[0].is_open || o->mmap || (o->workers && *o->workers);
    const offload_options wanted = {o->device, o->n_gpu_layers, o->n_cpu_moe, o->gpu_memory_limit};
    if (!network_set_cache(&m->net, o->key_cache_type, o->value_cache_type, err) ||
        !cpu_configure(c, (cpu_options){o->isa, o->n_threads, o->n_threads_batch, o->numa}, &m->log,
                       err) ||
        !offload_find(&m->local, wanted, err))
        return false;
    info->isa = c->kernels->name;
    info->n_sessions = max_int(o->n_sessions, 1);
    info->n_threads = c->n_threads;
    info->n_threads_batch = c->n_threads_batch;
    info->is_pinned = c->seating.is_pinned;
    info->n_numa_nodes = c->seating.n_nodes;
    if (!cluster_gather(m, err) || !placement_choose(m, err)) return false;
    model_name_devices(m);
    log_line(&m->log, INFER_LOG_INFO,
             "%s with %d layers; %s kernels on %d threads; context %d, batch %d",
             info->architecture, info->n_layers, info->isa, info->n_threads, info->n_ctx,
             info->n_batch);
    if (info->n_ctx > info->n_ctx_train)
        log_line(&m->log, INFER_LOG_WARNING,
                 "a context of %d is longer than the %d that the model was made for", info->n_ctx,
                 info->n_ctx_train);
    return true;
}

static void model_free_devices(infer_model *m) {
    for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        if (n->device) n->device->free(n->device);
        n->device = NULL;
    }
}

static bool model_open(infer_model *m, const gguf_source *source, infer_error *err) {
    infer_load_scope scope = m->options.scope;
    if (!gguf_open(&m->gguf, source, &m->arena, err)) return false;
    if (!model_read(m, err)) {
        error_prefix(err, m->gguf.files[0].name);
        return false;
    }
    if (scope == INFER_LOAD_VOCABULARY) return true;
    if ((m->options.mmap && !gguf_map(&m->gguf, err)) || !model_describe(m, err) ||
        !model_place(m, err))
        return false;
    if (scope == INFER_LOAD_ALL) return cluster_load(m, err) && pipeline_build(m, err);
    model_free_devices(m);
    return true;
}

static infer_model *model_load(gguf_source source, const infer_model_options *options,
                               infer_error *err) {
    const infer_model_options o = options ? *options : (infer_model_options){0};
    arena a = {.allocator = {o.user, o.allocate, o.release}};
    if (!model_check_options(&o, err) || !allocator_check(a.allocator, err)) return NULL;
    infer_model *m = arena_alloc(&a, 1, sizeof *m, err);
    if (!m) return NULL;
    *m = (infer_model){
        .arena = a, .options = o, .log = {o.user, o.log}, .turn = TURNSTILE_INITIALIZER};
    source.metadata_only = o.scope == INFER_LOAD_VOCABULARY;
    if (!model_open(m, &source, err)) {
        infer_model_free(m);
        return NULL;
    }
    // A worker or a GPU that comes back needs its weights again.
    if (!o.mmap && m->pipeline.n_stages <= 1 && m->nodes[0].demand.gpu.weights == 0)
        gguf_close(&m->gguf);
    return m;
}

infer_model *infer_model_load(const char *path, const infer_model_options *options,
                              infer_error *error) {
    if (path) return model_load((gguf_source){.path = path}, options, error);
    error_set(error, INFER_ERROR_ARGUMENT, "the model's path is NULL");
    return NULL;
}

infer_model *infer_model_load_memory(const infer_bytes *parts, int n_parts,
                                     const infer_model_options *options, infer_error *error) {
    bool valid = parts && n_parts > 0;
    for (int i = 0; valid && i < n_parts; i++) valid = parts[i].data != NULL;
    if (valid) return model_load((gguf_source){.parts = parts, .n_parts = n_parts}, options, error);
    error_set(error, INFER_ERROR_ARGUMENT, "a model needs at least one part, and none may be NULL");
    return NULL;
}

void infer_model_free(infer_model *model) {
    if (!model) return;
    model_free_devices(model);
    gguf_close(&model->gguf);
    turnstile_destroy(&model->turn);
    arena_free(&model->arena);
}

const infer_model_info *infer_model_describe(const infer_model *model) { return &model->info; }

bool infer_model_limits(infer_model *model, infer_limits *limits, infer_error *error) {
    const node *own = model->nodes;
    if (!own->device)
        return FAIL(error, INFER_ERROR_ARGUMENT, "the model's weights are not loaded");
    if (own->info.n_layers < model->info.n_layers || own->demand.gpu.buffers > 0)
        return FAIL(error, INFER_ERROR_UNSUPPORTED,
                    "%s runs some of the model, and only this machine's CPU can be measured",
                    own->demand.gpu.buffers > 0 ? "a GPU" : "a worker");
    turnstile_enter(&model->turn);
    *limits = cpu_limits(own->device);
    turnstile_leave(&model->turn);
    return true;
}

const char *infer_model_string(const infer_model *model, const char *key) {
    const char *value = NULL;
    gguf_get_string(&model->gguf, key, &value, NULL);
    return value;
}

double infer_model_number(const infer_model *model, const char *key, double fallback) {
    const gguf_value *v = gguf_find(&model->gguf, key);
    return v && !v->is_array && gguf_is(v, GGUF_NUMBER) ? gguf_number_at(v, 0) : fallback;
}

int infer_tokenize(const infer_model *model, const char *string, size_t size, unsigned flags,
                   infer_token *tokens, int capacity, infer_error *error) {
    if ((string || size == 0) && capacity >= 0 && (tokens || capacity == 0))
        return tokenizer_encode(model->tokenizer, (text){string ? string : "", size}, flags, tokens,
                                capacity, error);
    error_set(error, INFER_ERROR_ARGUMENT,
              "the text or the tokens are NULL, or the capacity is negative");
    return -1;
}

const char *infer_token_text(const infer_model *model, infer_token token, size_t *size) {
    text bytes = tokenizer_text(model->tokenizer, token);
    if (size) *size = bytes.size;
    return bytes.data;
}

unsigned infer_token_flags(const infer_model *model, infer_token token) {
    return tokenizer_flags(model->tokenizer, token);
}

infer_sampler *infer_sampler_new(const infer_model *model, const infer_sampler_options *options,
                                 infer_error *error) {
    return sampler_new(model->arena.allocator, model->info.n_vocab, options, error);
}

// ==== src/engine/offload.c
// offload.c: which of a machine's blocks its GPU runs.

enum { OFFLOAD_HANDLE_BYTES = 1024 }; // the small structs behind a device, a thread or a session

bool offload_find(local_config *config, offload_options options, infer_error *err) {
    const gpu_adapter *a = &config->adapter;
    if (options.n_gpu_layers < -1 || options.n_cpu_moe < 0)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "n_gpu_layers is %d and n_cpu_moe is %d; they must be at least -1 and 0",
                    options.n_gpu_layers, options.n_cpu_moe);
    if (!gpu_find(&config->adapter, options.device, config->log, err)) return false;
    uint64_t room = min_u64(a->room, options.memory_limit ? options.memory_limit : UINT64_MAX);
    config->gpu = (wire_gpu){options.memory_limit ? 0 : a->id,
                             room,
                             min_u64(a->own, room),
                             options.n_gpu_layers,
                             options.n_cpu_moe,
                             ""};
    if (room > 0)
        snprintf(config->gpu.name, sizeof config->gpu.name, "%s (%.44s)", a->name, a->description);
    else if (!options.device && (options.n_gpu_layers || options.n_cpu_moe))
        log_line(config->log, INFER_LOG_WARNING,
                 "there is no GPU to use, so every layer runs on the CPU");
    return true;
}

static bool offload_is_routed(const residual_block *b) {
    return b->kind == BLOCK_FEED_FORWARD && b->feed_forward.n_experts > 0;
}

// As in llama.cpp, the GPU has the last layers, of which the head counts as one, and the CPU has
// the experts of the first.
static void offload_mark_wanted(const local_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    const bool *owned = config->cpu.blocks;
    const wire_gpu *g = &config->gpu;
    int n_left = g->n_layers > 0 ? g->n_layers : INT_MAX, n_moe = g->n_cpu_moe;
    for (int i = net->n_blocks - 1; i >= 0; i--) {
        on_gpu[i] = g->room > 0 && owned[i] && n_left > 0 && gpu_can_run(config->cpu.plan, i);
        n_left -= owned[i] && i % 2 == 1 && i > 1; // a layer's first block, or the head
    }
    for (int i = 2; i < net->n_blocks; i += 2)
        if (owned[i] && n_moe-- > 0 && offload_is_routed(&net->blocks[i])) on_gpu[i] = false;
}

// The embedding goes first, as little of it is read; then experts, of which a token reads a few.
uint64_t offload_mark(const local_config *config, bool *on_gpu) {
    const network *net = config->cpu.plan->net;
    bool is_evicted[NETWORK_MAX_BLOCKS] = {false};
    memset(on_gpu, 0, NETWORK_MAX_BLOCKS);
    offload_mark_wanted(config, on_gpu);
    for (int at = 0, n_left = config->n_evicted; at < 2 * net->n_blocks && n_left > 0; at++) {
        int i = at % net->n_blocks;
        if (!on_gpu[i] || (at == i && i > 0 && !offload_is_routed(&net->blocks[i]))) continue;
        if (i > 0 && (config->gpu.n_layers || config->gpu.n_cpu_moe)) break;
        on_gpu[i] = false;
        is_evicted[i] = true;
        n_left--;
    }
    uint64_t bytes = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights && config->n_evicted;
         w++)
        if (is_evicted[w->block] && w->block > 0) bytes += weight_bytes(w);
    return bytes;
}

demand offload_measure(const local_config *config) {
    const network *net = config->cpu.plan->net;
    bool on_gpu[NETWORK_MAX_BLOCKS], on_cpu[NETWORK_MAX_BLOCKS], uses_gpu = false, uses_cpu = false;
    demand d = {.evicted = offload_mark(config, on_gpu)};
    for (int i = 0; i < net->n_blocks; i++) {
        uses_gpu |= on_gpu[i];
        uses_cpu |= on_cpu[i] = config->cpu.blocks[i] && !on_gpu[i];
    }
    cpu_config c = config->cpu;
    c.blocks = on_cpu;
    if (uses_cpu) d.host = cpu_measure(&c);
    d.host.buffers +=
        (uint64_t)(2 + max_int(c.n_threads, c.n_threads_batch)) * OFFLOAD_HANDLE_BYTES;
    d.host.session += OFFLOAD_HANDLE_BYTES;
    if (!uses_gpu) return d;
    gpu_config g = local_gpu_config(config, on_gpu);
    uint64_t beside = 0;
    d.gpu = gpu_measure(&g, &beside);
    d.host.buffers +=
        beside + sizeof *config + (uint64_t)c.n_batch * (uint64_t)c.plan->carried * sizeof(float);
    return d;
}

int offload_fit(const local_config *config, int n_sessions) {
    local_config attempt = *config;
    int most = config->gpu.room ? config->cpu.plan->net->n_blocks : 0, least = 0;
    while (least < most) {
        attempt.n_evicted = least == 0 ? 0 : (least + most) / 2;
        if (ledger_add((ledger){0}, offload_measure(&attempt), true, n_sessions).gpu <=
            (double)config->gpu.room)
            most = attempt.n_evicted;
        else
            least = attempt.n_evicted + 1;
    }
    return least;
}

void offload_explain(const local_config *config, const char *machine_name) {
    const network *net = config->cpu.plan->net;
    bool on_gpu[NETWORK_MAX_BLOCKS];
    uint64_t evicted = offload_mark(config, on_gpu);
    char list[256] = "", item[48];
    for (int i = 0, n = 0; i < net->n_blocks; i++, n = 0) {
        const char *kind = block_name(&net->blocks[i]);
        for (int other = 0; other < net->n_blocks && (other <= i || n > 0); other++)
            if (config->cpu.blocks[other] && !on_gpu[other] &&
                block_name(&net->blocks[other]) == kind)
                n += other < i ? -NETWORK_MAX_BLOCKS : 1; // a kind is listed at its first block
        snprintf(item, sizeof item, n > 1 ? "%s x %d" : "%s", kind, n);
        if (n > 0) list_append(list, sizeof list, item);
    }
    if (config->gpu.room > 0 && *list)
        log_line(config->log, evicted ? INFER_LOG_WARNING : INFER_LOG_NOTICE,
                 "%s runs these blocks on its CPU%s: %s", machine_name,
                 evicted ? ", as they do not fit its GPU" : "", list);
}

// ==== src/engine/pipeline.c
// pipeline.c: moves steps through the devices, several at a time, so that this machine starts on
// one while workers finish those before it. Every hop passes through this machine.

static int pipeline_workers(const infer_model *m) {
    int n = 0;
    for (int i = 1; i < m->info.n_nodes; i++) n += m->nodes[i].info.n_layers > 0;
    return n;
}

// A worker has one step running and one on its way, and this machine has one.
static int pipeline_slots(const infer_model *m) { return 2 * pipeline_workers(m) + 1; }

static size_t pipeline_residual_floats(const infer_model *m) {
    return pipeline_workers(m) > 0 ? (size_t)m->plan.carried : 0;
}

uint64_t pipeline_bytes(const infer_model *m) {
    uint64_t row = sizeof(step_span) + sizeof(infer_token) + 2 * sizeof(float *) +
                   pipeline_residual_floats(m) * sizeof(float);
    return (uint64_t)pipeline_slots(m) * ((uint64_t)m->info.n_batch * row + 8 * (size_t)CACHE_LINE);
}

static bool pipeline_allocate(flight *f, infer_model *m, infer_error *err) {
    size_t n = (size_t)m->info.n_batch;
    arena *a = &m->arena;
    float *residual = arena_reserve(a, n, pipeline_residual_floats(m) * sizeof(float), err);
    if (!residual || !(f->spans = arena_reserve(a, n, sizeof *f->spans, err)) ||
        !(f->tokens = arena_reserve(a, n, sizeof *f->tokens, err)) ||
        !(f->logits = arena_reserve(a, n, sizeof *f->logits, err)) ||
        !(f->hidden = arena_reserve(a, n, sizeof *f->hidden, err)))
        return false;
    f->step = (step){f->spans, .tokens = f->tokens, f->logits, f->hidden, residual};
    return true;
}

bool pipeline_build(infer_model *m, infer_error *err) {
    pipeline *p = &m->pipeline;
    p->n_slots = pipeline_slots(m);
    for (int i = 0; i < p->n_slots; i++)
        if (!pipeline_allocate(&p->flights[i], m, err)) return false;
    int first = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes && p->n_slots > 1; n++) {
        int end = network_layer_start(n->info.first_layer + n->info.n_layers);
        if (n->device) p->stages[p->n_stages++] = (stage){n->device, {first, end}};
        first = end;
    }
    p->stages[p->n_stages++] = (stage){m->nodes[0].device, {first, m->net.n_blocks}};
    return true;
}

unsigned pipeline_revive(pipeline *p, const monitor *m, infer_error *err) {
    unsigned n_starts = 1;
    for (const stage *s = p->stages; s < p->stages + p->n_stages; s++) {
        if (s->device->revive && !s->device->revive(s->device, m, err)) return 0;
        n_starts += s->device->n_starts;
    }
    return n_starts;
}

bool pipeline_has_hung_up(const pipeline *p) {
    for (const stage *s = p->stages; s < p->stages + p->n_stages; s++)
        if (s->device->has_hung_up) return true;
    return false;
}

// Each batch costs a pass over the weights, worth some rows, and the slowest machine idles for one
// batch: this one at the end, or a worker at the start. So batches are smallest there, and grow
// away from it as fast as the others can keep up. The root of b (b + slope n) = pass n makes the
// two losses least.
int pipeline_batch_rows(const infer_model *m, double n_rows, double n_done) {
    enum { DENSE_PASS_ROWS = 8, ROUTED_PASS_ROWS = 32, LEAST_ROWS = 32 };
    const pipeline *p = &m->pipeline;
    int n_workers = p->n_stages - 2;
    if (n_workers < 1) return m->info.n_batch;
    double pass = (double)(m->net.is_routed ? ROUTED_PASS_ROWS : DENSE_PASS_ROWS) / n_workers;
    // The lag counts only products; attention and the delta rule weigh on all alike.
    double slope = fmin(fabs(p->lag) / 2, 0.25), growth = slope * n_rows;
    double least = (sqrt(growth * growth + 4 * pass * n_rows) - growth) / 2;
    double size = least + slope * (p->lag > 0 ? n_rows - n_done : n_done);
    return min_int(round_up((int)fmin(size + 1, m->info.n_batch), LEAST_ROWS), m->info.n_batch);
}

static flight *pipeline_flight(pipeline *p, int age) {
    return &p->flights[(p->oldest + age) % p->n_slots];
}

flight *pipeline_next(pipeline *p) { return pipeline_flight(p, p->n_flights); }

static bool pipeline_submit(const pipeline *p, const flight *f, infer_error *err) {
    const stage *s = &p->stages[f->stage];
    return f->stage == p->n_stages || s->device->submit(s->device, &f->step, s->blocks, err);
}

// Takes each flight as far as it can go. With `wait`, the oldest goes at least one stage.
static bool pipeline_advance(pipeline *p, bool wait, infer_error *err) {
    int ahead = p->n_stages; // the stage of the flight before, which none may pass
    for (int age = 0; age < p->n_flights; age++) {
        flight *f = pipeline_flight(p, age);
        for (; f->stage < ahead; wait = false) {
            device *d = p->stages[f->stage].device;
            arrival a = d->collect ? d->collect(d, wait, err) : ARRIVAL_HERE;
            if (a == ARRIVAL_PENDING) break;
            f->stage++;
            if (a == ARRIVAL_FAILED || !pipeline_submit(p, f, err)) return false;
        }
        ahead = f->stage;
    }
    for (; p->n_flights > 0 && pipeline_flight(p, 0)->stage == p->n_stages; p->n_flights--)
        p->oldest = (p->oldest + 1) % p->n_slots;
    return true;
}

static bool pipeline_abandon(pipeline *p) {
    p->n_flights = 0;
    return false;
}

bool pipeline_land(pipeline *p, int n_flights, infer_error *err) {
    while (p->n_flights > n_flights)
        if (!pipeline_advance(p, true, err)) return pipeline_abandon(p);
    return true;
}

bool pipeline_launch(pipeline *p, infer_error *err) {
    flight *f = pipeline_next(p);
    f->stage = 0;
    p->n_flights++;
    return (pipeline_submit(p, f, err) && pipeline_advance(p, false, err)) || pipeline_abandon(p);
}

// ==== src/engine/placement.c
// placement.c: which machine runs which layers, and how long the context can be.
// Decode takes the sum of the machines' times wherever the cuts are, so it is prefill that is
// balanced: that goes at the pace of the slowest.

// A context that is left to us is at least this long before the GPUs' share of the weights counts.
enum { PLACEMENT_USEFUL_CONTEXT = 32768 };

typedef struct split {
    int counts[MAX_NODES]; // of layers
} split;

static void placement_apply(infer_model *m, split s) {
    for (int i = 0, first = 0; i < m->info.n_nodes; first += s.counts[i++]) {
        m->nodes[i].info.first_layer = first;
        m->nodes[i].info.n_layers = s.counts[i];
    }
}

static split placement_by_shares(const infer_model *m, const double *shares) {
    split s = {{0}};
    double total = 0, so_far = 0;
    for (int i = 0; i < m->info.n_nodes; i++) total += shares[i];
    for (int i = 0, first = 0; i < m->info.n_nodes; first += s.counts[i++]) {
        so_far += shares[i];
        s.counts[i] = (int)lround(so_far / total * m->net.n_layers) - first;
    }
    return s;
}

// The trial is short and other work disturbs it. So like machines count as equal, and a worker that
// caches its weights keeps the pace that it had, which keeps its layers, until that is far off.
double placement_pace(const infer_model *m, const node *n) {
    double pace = n->info.speed / m->nodes[0].info.speed, last = n->offer.remembered.pace;
    if (!(n->offer.flags & OFFER_HAS_FILE) && last > pace / 2 && last < pace * 2) return last;
    return fabs(log(pace)) > 0.2 ? pace : 1;
}

// For one token of a prompt. The last feed-forward sees only the rows whose logits are wanted.
static double placement_time(const infer_model *m, const node *n) {
    const network *net = &m->net;
    int first = network_layer_start(n->info.first_layer);
    int end =
        min_int(network_layer_start(n->info.first_layer + n->info.n_layers), net->n_blocks - 2);
    double work = 0;
    for (const weight *w = net->weights; w < net->weights + net->n_weights; w++) {
        if (w->block < first || w->block >= end) continue;
        const residual_block *b = &net->blocks[w->block];
        int n_used = w->n_experts > 1 && b->kind == BLOCK_FEED_FORWARD ? b->feed_forward.n_used
                                                                       : w->n_experts;
        work += (double)w->n_in * w->n_out * n_used;
    }
    return work / placement_pace(m, n);
}

static double placement_paged_bytes(const infer_model *m, const node *n) {
    if (n == m->nodes ? !m->options.mmap : !(n->offer.flags & OFFER_MAPS_FILE)) return 0;
    uint64_t bytes =
        n->info.buffer_bytes + (n == m->nodes ? m->blocks[m->net.n_blocks - 1].weight_bytes : 0);
    for (int i = 0; i < 2 * n->info.n_layers; i++)
        bytes += m->blocks[network_layer_start(n->info.first_layer) + i].weight_bytes;
    return fmax((double)bytes - (double)machine_room(n->offer.pools), 0);
}

static double placement_evicted(const infer_model *m) {
    double bytes = 0;
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
        bytes += (double)n->demand.evicted;
    return bytes;
}

typedef struct verdict {
    double overrun; // bytes
    double evicted; // from GPUs
    double paging;  // grows with the mapped weights that do not stay in memory
    double slowest;
    double spread; // least when all take equally long; it tells ties of `slowest` apart
} verdict;

static verdict placement_judge(infer_model *m, split s, int n_ctx) {
    placement_apply(m, s);
    verdict v = {.overrun = budget_try(m, n_ctx)};
    v.evicted = placement_evicted(m);
    for (const node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++) {
        double duration = placement_time(m, n);
        v.paging += pow(placement_paged_bytes(m, n), 2);
        v.slowest = fmax(v.slowest, duration);
        v.spread += duration * duration * placement_pace(m, n);
    }
    return v;
}

static bool placement_is_better(verdict a, verdict b) {
    if (a.overrun != b.overrun) return a.overrun < b.overrun;
    if (a.evicted != b.evicted) return a.evicted < b.evicted;
    if (a.paging != b.paging) return a.paging < b.paging;
    return a.slowest != b.slowest ? a.slowest < b.slowest : a.spread < b.spread;
}

// Starts in proportion to speed, then moves single layers while that helps: first to fit, then to
// balance.
static split placement_search(infer_model *m, int n_ctx) {
    int n = m->info.n_nodes;
    double paces[MAX_NODES] = {0};
    for (int i = 0; i < n; i++) paces[i] = placement_pace(m, &m->nodes[i]);
    split best = placement_by_shares(m, paces);
    verdict standard = placement_judge(m, best, n_ctx);
    for (int move = 0, n_vain = 0; n_vain < n * n;) {
        split s = best;
        s.counts[move % n]++;
        bool is_valid = --s.counts[move / n] >= 0 && move % n != move / n;
        verdict v = is_valid ? placement_judge(m, s, n_ctx) : standard;
        if (placement_is_better(v, standard)) {
            best = s;
            standard = v;
            n_vain = 0;
        } else {
            move = (move + 1) % (n * n);
            n_vain++;
        }
    }
    return best;
}

// Applies `fixed`, or if that is NULL the best split for the context.
static bool placement_fits(infer_model *m, const split *fixed, int n_ctx) {
    placement_apply(m, fixed ? *fixed : placement_search(m, n_ctx));
    return budget_try(m, n_ctx) == 0 && placement_evicted(m) <= m->most_evicted;
}

// 0 if not even one token fits.
static int placement_largest_context(infer_model *m, const split *fixed, int most) {
    if (placement_fits(m, fixed, most)) return most;
    int fits = 0;
    while (fits < most) {
        int middle = most - (most - fits) / 2;
        if (placement_fits(m, fixed, middle))
            fits = middle;
        else
            most = middle - 1;
    }
    return fits;
}

// The last split, if every worker remembers its part of it and any has no file.
static bool placement_recall(const infer_model *m, split *s) {
    int end = m->net.n_layers;
    bool saves_sending = false;
    for (int i = m->info.n_nodes - 1; i > 0; i--) {
        const wire_offer *offer = &m->nodes[i].offer;
        const wire_load *last = &offer->remembered;
        if (last->n_machines != (uint32_t)m->info.n_nodes ||
            (uint64_t)last->first_layer + last->n_layers != (uint64_t)end)
            return false;
        end -= s->counts[i] = (int)last->n_layers;
        saves_sending |= !(offer->flags & OFFER_HAS_FILE);
    }
    s->counts[0] = end;
    return saves_sending;
}

// Whether a split fits this context, and is within a quarter of the best for it.
static bool placement_is_near_best(infer_model *m, split s, int n_ctx) {
    verdict best = placement_judge(m, placement_search(m, n_ctx), n_ctx);
    verdict v = placement_judge(m, s, n_ctx);
    return v.overrun == 0 && v.evicted <= 1.25 * best.evicted && v.paging <= 1.25 * best.paging &&
           v.slowest <= 1.25 * best.slowest;
}

// Free memory varies from one start to the next, which alone should not send layers again.
static split placement_decide(infer_model *m, int most) {
    int asked = m->options.n_ctx, largest = max_int(placement_largest_context(m, NULL, most), 1);
    split s;
    if (!placement_recall(m, &s) ||
        !placement_is_near_best(m, s, asked ? asked : largest - largest / 4))
        s = placement_search(m, largest);
    if (placement_fits(m, &s, 1) && !placement_is_near_best(m, s, 1))
        log_line(&m->log, INFER_LOG_NOTICE,
                 "the split is uneven to make room for the context; a smaller one would read "
                 "prompts faster");
    return s;
}

static double placement_lag(const infer_model *m) {
    if (m->info.n_nodes == 1) return 0;
    double own = placement_time(m, m->nodes), theirs = 0;
    for (const node *n = m->nodes + 1; n < m->nodes + m->info.n_nodes; n++)
        theirs = fmax(theirs, placement_time(m, n));
    return (own - theirs) / fmax(own, theirs);
}

bool placement_choose(infer_model *m, infer_error *err) {
    const infer_model_options *o = &m->options;
    int most = o->n_ctx ? o->n_ctx : min_int(m->net.n_ctx_train, MAX_CONTEXT);
    split s = o->n_shares ? placement_by_shares(m, o->shares) : (split){{m->net.n_layers}};
    bool is_free = m->info.n_nodes > 1 && !o->n_shares;
    m->most_evicted = INFINITY;
    if (!o->n_ctx &&
        placement_fits(m, is_free ? NULL : &s, min_int(most, PLACEMENT_USEFUL_CONTEXT)))
        m->most_evicted = placement_evicted(m);
    if (is_free) s = placement_decide(m, most);
    if (!o->n_ctx && is_free && isfinite(m->most_evicted)) { // it may be a remembered one
        placement_fits(m, &s, min_int(most, PLACEMENT_USEFUL_CONTEXT));
        m->most_evicted = fmax(m->most_evicted, placement_evicted(m));
    }
    int largest = placement_largest_context(m, &s, most);
    // A worker that comes back after a failure must fit again, perhaps in a little less memory.
    int spared = m->info.n_nodes > 1 && largest < most ? largest / 8 : 0;
    placement_fits(m, &s, o->n_ctx ? o->n_ctx : max_int(largest - spared, 1));
    m->pipeline.lag = placement_lag(m);
    m->local = budget_config(m, m->nodes, m->owned);
    return budget_settle(m, largest, err);
}

// ==== src/engine/sampler.c
// sampler.c: turns logits into a token without sorting them, and without allocating.
// Each filter keeps the best tokens down to some cutoff, so the filters only move that cutoff,
// which they find with histograms. Probabilities are integer weights, so their sums are exact.


#include <float.h>

enum {
    SAMPLER_DEFAULT_WINDOW = 64,
    SAMPLER_MAX_VOCABULARY = 1 << 24,
    SAMPLER_BLOCK = 64, // logits that share a maximum, by which most are passed over
    SAMPLER_LANES = 8,
    // A weight is e^-d for a distance d below the best logit. d is counted in steps of 2^-16, whose
    // high and low digits each index a table of factors. From d = 32 on, the weight is 0.
    SAMPLER_STEPS_PER_UNIT = 1 << 16,
    SAMPLER_FAR = 32 * SAMPLER_STEPS_PER_UNIT,
    SAMPLER_FINE = 1 << 10,
    SAMPLER_COARSE = SAMPLER_FAR / SAMPLER_FINE + 1,
};

// Candidates go by falling logit, then by rising id. As a cutoff, it is the last that is kept.
typedef struct sampler_candidate {
    float logit;
    infer_token token;
} sampler_candidate;

typedef struct sampler_block {
    float maximum;
    uint64_t weight;
} sampler_block;

struct infer_sampler {
    arena memory;
    infer_sampler_options options;
    int n_vocab, n_blocks;
    uint64_t random_state;
    float *logits; // after biases, penalties and mask; -INFINITY fills the last block
    float best_logit;
    int *counts; // of each token in the window, and zero between picks; NULL without penalties
    sampler_block *blocks;
    sampler_candidate *candidates;
    float coarse[SAMPLER_COARSE], fine[SAMPLER_FINE];
    uint64_t buckets[SAMPLER_COARSE];
};

// ---- Making one

static bool sampler_check_options(const infer_sampler_options *o, int n_vocab, infer_error *err) {
    const struct {
        const char *name;
        double value, min, max;
        const char *rule;
    } ranges[] = {
        {"the vocabulary size", n_vocab, 1, SAMPLER_MAX_VOCABULARY, "from 1 to 2^24"},
        {"temperature", o->temperature, 0, FLT_MAX, "finite and at least 0"},
        {"top_k", o->top_k, 0, INT_MAX, "at least 0"},
        {"top_p", o->top_p, 0, 1, "from 0 to 1"},
        {"min_p", o->min_p, 0, 1, "from 0 to 1"},
        {"repeat_penalty", o->repeat_penalty, 0, FLT_MAX, "finite and at least 0"},
        {"presence_penalty", o->presence_penalty, -FLT_MAX, FLT_MAX, "finite"},
        {"frequency_penalty", o->frequency_penalty, -FLT_MAX, FLT_MAX, "finite"},
        {"penalty_window", o->penalty_window, -1, INT_MAX, "at least -1"},
        {"n_biases", o->n_biases, 0, o->biases ? INT_MAX : 0, "the length of biases"},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (!(ranges[i].value >= ranges[i].min && ranges[i].value <= ranges[i].max))
            return FAIL(err, INFER_ERROR_ARGUMENT, "%s is %g; it must be %s", ranges[i].name,
                        ranges[i].value, ranges[i].rule);
    for (int i = 0; o->biases && i < o->n_biases; i++) {
        infer_logit_bias b = o->biases[i];
        if (b.token < 0 || b.token >= n_vocab)
            return FAIL(err, INFER_ERROR_ARGUMENT, "a bias is for token %d; ids go from 0 to %d",
                        b.token, n_vocab - 1);
        if (!(b.bias < INFINITY))
            return FAIL(err, INFER_ERROR_ARGUMENT,
                        "the bias of token %d is %g; it must be finite or -INFINITY", b.token,
                        b.bias);
    }
    return true;
}

static bool sampler_allocate(infer_sampler *s, infer_error *err) {
    infer_sampler_options *o = &s->options;
    arena *a = &s->memory;
    size_t n_vocab = (size_t)s->n_vocab;
    bool penalises = o->repeat_penalty != 1 || o->presence_penalty || o->frequency_penalty;
    if (o->n_biases) {
        infer_logit_bias *copy = arena_reserve(a, (size_t)o->n_biases, sizeof *copy, err);
        if (!copy) return false;
        o->biases = memcpy(copy, o->biases, (size_t)o->n_biases * sizeof *copy);
    }
    if (penalises) {
        s->counts = arena_alloc(a, n_vocab, sizeof *s->counts, err);
        if (!s->counts) return false;
    }
    s->logits = arena_reserve(a, (size_t)s->n_blocks, SAMPLER_BLOCK * sizeof *s->logits, err);
    if (!s->logits) return false;
    for (int i = s->n_vocab; i % SAMPLER_BLOCK; i++) s->logits[i] = -INFINITY;
    s->blocks = arena_reserve(a, (size_t)s->n_blocks, sizeof *s->blocks, err);
    if (s->blocks) s->candidates = arena_reserve(a, n_vocab, sizeof *s->candidates, err);
    return s->candidates != NULL;
}

infer_sampler *sampler_new(allocator host, int n_vocab, const infer_sampler_options *options,
                           infer_error *err) {
    infer_sampler_options o = options ? *options : (infer_sampler_options){0};
    if (!sampler_check_options(&o, n_vocab, err)) return NULL;
    if (o.top_k == 0) o.top_k = n_vocab;
    if (o.top_p == 0) o.top_p = 1;
    if (o.repeat_penalty == 0) o.repeat_penalty = 1;
    if (o.penalty_window == 0) o.penalty_window = SAMPLER_DEFAULT_WINDOW;
    if (o.penalty_window < 0) o.penalty_window = INT_MAX;

    arena memory = {.allocator = host};
    infer_sampler *s = arena_alloc(&memory, 1, sizeof *s, err);
    if (!s) return NULL;
    s->memory = memory;
    s->options = o;
    s->n_vocab = n_vocab;
    s->n_blocks = divide_up(n_vocab, SAMPLER_BLOCK);
    s->random_state = o.seed;
    float best_weight = 0x1p62F / (float)n_vocab, unit = 1.0F / SAMPLER_STEPS_PER_UNIT;
    for (int i = 0; i < SAMPLER_FINE; i++) s->fine[i] = exponential((float)-i * unit);
    for (int i = 0; i < SAMPLER_FAR / SAMPLER_FINE; i++)
        s->coarse[i] = best_weight * exponential((float)-i * unit * SAMPLER_FINE);
    if (sampler_allocate(s, err)) return s;
    infer_sampler_free(s);
    return NULL;
}

void infer_sampler_free(infer_sampler *sampler) {
    if (sampler) arena_free(&sampler->memory);
}

int sampler_vocabulary_size(const infer_sampler *sampler) { return sampler->n_vocab; }

// ---- Adjusting logits

// An id outside the vocabulary takes up a place in the window, and is otherwise ignored.
static void sampler_penalise(infer_sampler *s, const infer_token *history, int n_history) {
    const infer_sampler_options *o = &s->options;
    int first = max_int(0, n_history - o->penalty_window);
    for (int i = first; i < n_history; i++)
        if (history[i] >= 0 && history[i] < s->n_vocab) s->counts[history[i]]++;
    for (int i = first; i < n_history; i++) {
        infer_token token = history[i];
        if (token < 0 || token >= s->n_vocab || !s->counts[token]) continue;
        float logit = s->logits[token];
        logit = logit > 0 ? logit / o->repeat_penalty : fused(logit, o->repeat_penalty, 0);
        s->logits[token] =
            logit - fused((float)s->counts[token], o->frequency_penalty, o->presence_penalty);
        s->counts[token] = 0;
    }
}

static void sampler_adjust(infer_sampler *s, const float *logits, const infer_token *history,
                           int n_history) {
    const infer_sampler_options *o = &s->options;
    memcpy(s->logits, logits, (size_t)s->n_vocab * sizeof *logits);
    for (int i = 0; i < o->n_biases; i++) s->logits[o->biases[i].token] += o->biases[i].bias;
    if (s->counts) sampler_penalise(s, history, n_history);
    if (o->mask) o->mask(o->user, s->logits, s->n_vocab);
}

// ---- Choosing. Every comparison with a logit is false for a NaN, which so is never a candidate.

static float sampler_larger(float logit, float best) { return logit > best ? logit : best; }

// The first of the likeliest tokens, or -1 if none is allowed.
static infer_token sampler_find_best(infer_sampler *s) {
    const float *logits = s->logits;
    infer_token token = -1;
    s->best_logit = -INFINITY;
    for (int block = 0; block < s->n_blocks; block++) {
        float lanes[SAMPLER_LANES], maximum = -INFINITY; // lanes let the compiler use vectors
        for (int j = 0; j < SAMPLER_LANES; j++) lanes[j] = maximum;
        for (int i = 0; i < SAMPLER_BLOCK; i += SAMPLER_LANES, logits += SAMPLER_LANES)
            for (int j = 0; j < SAMPLER_LANES; j++) lanes[j] = sampler_larger(logits[j], lanes[j]);
        for (int j = 0; j < SAMPLER_LANES; j++) maximum = sampler_larger(lanes[j], maximum);
        s->blocks[block].maximum = maximum;
        if (maximum > s->best_logit) {
            s->best_logit = maximum;
            token = block * SAMPLER_BLOCK;
        }
    }
    while (token >= 0 && s->logits[token] != s->best_logit) token++;
    return token;
}

static inline int sampler_keeps(sampler_candidate cutoff, float logit, infer_token token) {
    return (logit > cutoff.logit) | ((logit == cutoff.logit) & (token <= cutoff.token));
}

static bool sampler_keeps_any(const infer_sampler *s, sampler_candidate cutoff, int block) {
    return sampler_keeps(cutoff, s->blocks[block].maximum, block * SAMPLER_BLOCK);
}

// The distances of a block's tokens, at `rate` steps to a logit; SAMPLER_FAR past the cutoff.
// It has no branches, so that the compiler uses vectors.
static void sampler_measure(const infer_sampler *s, sampler_candidate cutoff, int block, float rate,
                            uint32_t steps[restrict SAMPLER_BLOCK]) {
    const int first = block * SAMPLER_BLOCK;
    const float *logits = s->logits + first, best = s->best_logit;
    for (int i = 0; i < SAMPLER_BLOCK; i++) {
        float distance = (best - logits[i]) * rate;
        uint32_t near =
            -(uint32_t)(sampler_keeps(cutoff, logits[i], first + i) & (distance < SAMPLER_FAR));
        uint32_t bits = (float_to_bits(distance) & near) | (float_to_bits(SAMPLER_FAR) & ~near);
        steps[i] = (uint32_t)(int)float_from_bits(bits);
    }
}

static inline uint64_t sampler_weight(const infer_sampler *s, uint32_t steps) {
    return (uint64_t)(int64_t)(s->coarse[steps / SAMPLER_FINE] * s->fine[steps % SAMPLER_FINE]);
}

// The bucket in which a running sum reaches *goal, which is left as that bucket's part.
static uint32_t sampler_reach(const infer_sampler *s, uint64_t *goal) {
    uint32_t bucket = 0;
    for (; s->buckets[bucket] < *goal; bucket++) *goal -= s->buckets[bucket];
    return bucket;
}

// The k-th best of `count` candidates, listed by id. Each round spreads them over buckets and goes
// on with one. The highest and the lowest never share a bucket, so in the end only ties remain.
static sampler_candidate sampler_select(infer_sampler *s, int count, uint64_t k) {
    sampler_candidate *candidates = s->candidates;
    for (;;) {
        float high = -INFINITY, low = INFINITY;
        for (int i = 0; i < count; i++) {
            high = sampler_larger(candidates[i].logit, high);
            low = candidates[i].logit < low ? candidates[i].logit : low;
        }
        if (high == low) return candidates[k - 1];
        double scale = (SAMPLER_COARSE - 1) / ((double)high - low);
        memset(s->buckets, 0, sizeof s->buckets);
        for (int i = 0; i < count; i++)
            s->buckets[(int)(((double)high - candidates[i].logit) * scale)]++;
        int bucket = (int)sampler_reach(s, &k), left = 0;
        for (int i = 0; i < count; i++)
            if ((int)(((double)high - candidates[i].logit) * scale) == bucket)
                candidates[left++] = candidates[i];
        count = left;
    }
}

// The top k are all in the k blocks with the highest maxima, so few others need be looked at.
static sampler_candidate sampler_top_k(infer_sampler *s, sampler_candidate cutoff, int k) {
    sampler_candidate *candidates = s->candidates;
    int count = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        infer_token last = (block + 1) * SAMPLER_BLOCK - 1;
        if (sampler_keeps_any(s, cutoff, block))
            candidates[count++] = (sampler_candidate){s->blocks[block].maximum, last};
    }
    if (count > k) cutoff = sampler_select(s, count, (uint64_t)k);
    count = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        for (infer_token t = block * SAMPLER_BLOCK; t < (block + 1) * SAMPLER_BLOCK; t++)
            if (sampler_keeps(cutoff, s->logits[t], t))
                candidates[count++] = (sampler_candidate){s->logits[t], t};
    }
    return count > k ? sampler_select(s, count, (uint64_t)k) : cutoff;
}

// Finds the distance at which the weights reach p of their total, high digit first. The tokens at
// that distance weigh the same, so which of them is the last to keep is a matter of counting.
static sampler_candidate sampler_top_p(infer_sampler *s, sampler_candidate cutoff, double p) {
    uint32_t steps[SAMPLER_BLOCK];
    uint64_t total = 0;
    memset(s->buckets, 0, sizeof s->buckets);
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        sampler_measure(s, cutoff, block, SAMPLER_STEPS_PER_UNIT, steps);
        for (int i = 0; i < SAMPLER_BLOCK; i++)
            s->buckets[steps[i] / SAMPLER_FINE] += sampler_weight(s, steps[i]);
    }
    for (int i = 0; i < SAMPLER_COARSE; i++) total += s->buckets[i];
    uint64_t goal = (uint64_t)ceil(p * (double)total);
    uint32_t start = sampler_reach(s, &goal) * SAMPLER_FINE;

    sampler_candidate *candidates = s->candidates;
    int count = 0, n_equal = 0;
    memset(s->buckets, 0, sizeof s->buckets);
    for (int block = 0; block < s->n_blocks; block++) {
        if (!sampler_keeps_any(s, cutoff, block)) continue;
        sampler_measure(s, cutoff, block, SAMPLER_STEPS_PER_UNIT, steps);
        for (int i = 0, token = block * SAMPLER_BLOCK; i < SAMPLER_BLOCK; i++, token++) {
            if (steps[i] - start >= SAMPLER_FINE) continue;
            s->buckets[steps[i] - start]++;
            candidates[count++] = (sampler_candidate){s->logits[token], token};
        }
    }
    for (uint32_t i = 0; i < SAMPLER_FINE; i++) s->buckets[i] *= sampler_weight(s, start + i);
    uint32_t last = start + sampler_reach(s, &goal);

    for (int i = 0; i < count; i++) {
        float distance = (s->best_logit - candidates[i].logit) * SAMPLER_STEPS_PER_UNIT;
        if ((uint32_t)distance == last) candidates[n_equal++] = candidates[i];
    }
    return sampler_select(s, n_equal, (goal - 1) / sampler_weight(s, last) + 1);
}

static sampler_candidate sampler_filter(infer_sampler *s) {
    const infer_sampler_options *o = &s->options;
    sampler_candidate cutoff = {-FLT_MAX, INT32_MAX};
    if (o->top_k < s->n_vocab) cutoff = sampler_top_k(s, cutoff, o->top_k);
    if (o->top_p < 1) cutoff = sampler_top_p(s, cutoff, o->top_p);
    float least = o->min_p > 0 ? s->best_logit + logf(o->min_p) : -FLT_MAX;
    return least > cutoff.logit ? (sampler_candidate){least, INT32_MAX} : cutoff;
}

// Lays the kept tokens out by id, and returns the one at `uniform`, which is in [0, 1).
static infer_token sampler_draw(infer_sampler *s, sampler_candidate cutoff, double uniform) {
    float rate = fminf(SAMPLER_STEPS_PER_UNIT / s->options.temperature, FLT_MAX);
    uint32_t steps[SAMPLER_BLOCK];
    uint64_t total = 0;
    for (int block = 0; block < s->n_blocks; block++) {
        uint64_t mass = 0;
        if (sampler_keeps_any(s, cutoff, block)) {
            sampler_measure(s, cutoff, block, rate, steps);
            for (int i = 0; i < SAMPLER_BLOCK; i++) mass += sampler_weight(s, steps[i]);
        }
        s->blocks[block].weight = mass;
        total += mass;
    }
    uint64_t point = min_u64((uint64_t)(uniform * (double)total), total - 1);
    int block = 0, i = 0;
    for (; point >= s->blocks[block].weight; block++) point -= s->blocks[block].weight;
    sampler_measure(s, cutoff, block, rate, steps);
    for (; i < SAMPLER_BLOCK - 1 && point >= sampler_weight(s, steps[i]); i++)
        point -= sampler_weight(s, steps[i]);
    return block * SAMPLER_BLOCK + i;
}

// SplitMix64, in [0, 1).
static double sampler_random(infer_sampler *s) {
    uint64_t z = s->random_state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

infer_token infer_sampler_pick(infer_sampler *sampler, const float *logits,
                               const infer_token *history, int n_history, infer_error *error) {
    if (!sampler || !logits) {
        error_set(error, INFER_ERROR_ARGUMENT, "%s is NULL", sampler ? "logits" : "sampler");
        return -1;
    }
    if (n_history < 0 || (n_history && !history)) {
        error_set(error, INFER_ERROR_ARGUMENT, "n_history is %d; it must be the length of history",
                  n_history);
        return -1;
    }
    const infer_sampler_options *o = &sampler->options;
    sampler_adjust(sampler, logits, history, n_history);
    infer_token token = sampler_find_best(sampler);
    if (token < 0) {
        if (isnan(logits[0]))
            error_set(error, INFER_ERROR_FORMAT,
                      "no token has a logit that is a number; the weights may be damaged");
        else
            error_set(error, INFER_ERROR_ARGUMENT, "no token is allowed: all are banned or masked");
        return -1;
    }
    // One draw for every pick, needed or not, so that a pick's number depends only on its place.
    double uniform = sampler_random(sampler);
    if (o->temperature > 0 && sampler->best_logit < INFINITY)
        token = sampler_draw(sampler, sampler_filter(sampler), uniform);
    if (o->accept) o->accept(o->user, token);
    return token;
}

// ==== src/engine/session.c
// session.c: the public calls on a session. Each edits the history, then has what is new evaluated.

// A prompt ends with the opening of the reply, which the next prompt may spell differently.
enum { SESSION_CHECKPOINT_DISTANCE = 8 };

static bool session_open(infer_session *s, infer_error *err) {
    infer_model *m = s->model;
    s->tokens = arena_reserve(&s->arena, (size_t)s->n_ctx, sizeof *s->tokens, err);
    s->logits = arena_reserve(&s->arena, (size_t)m->net.n_vocab, sizeof *s->logits, err);
    if (!s->tokens || !s->logits) return false;
    turnstile_enter(&m->turn);
    s->id = m->n_sessions_made = m->n_sessions_made % INT_MAX + 1;
    bool ok = budget_admit(s, err) && step_attach(s, err);
    turnstile_leave(&m->turn);
    return ok;
}

infer_session *infer_session_new(infer_model *model, const infer_session_options *options,
                                 infer_error *error) {
    const infer_session_options o = options ? *options : (infer_session_options){0};
    if (!model || model->pipeline.n_stages == 0) {
        error_set(error, INFER_ERROR_ARGUMENT, "a session needs a model with its weights loaded");
        return NULL;
    }
    if (o.n_ctx < 0 || o.n_ctx > model->info.n_ctx) {
        error_set(error, INFER_ERROR_ARGUMENT, "n_ctx is %d; it must be from 0 to the model's %d",
                  o.n_ctx, model->info.n_ctx);
        return NULL;
    }
    arena a = {.allocator = model->arena.allocator};
    infer_session *s = arena_alloc(&a, 1, sizeof *s, error);
    if (!s) return NULL;
    *s = (infer_session){.arena = a,
                         .model = model,
                         .monitor = {o.user, o.progress, o.cancel},
                         .n_ctx = o.n_ctx ? o.n_ctx : model->info.n_ctx};
    if (session_open(s, error)) return s;
    infer_session_free(s);
    return NULL;
}

void infer_session_free(infer_session *session) {
    if (!session) return;
    infer_model *m = session->model;
    turnstile_enter(&m->turn);
    step_detach(session);
    budget_dismiss(session);
    turnstile_leave(&m->turn);
    arena_free(&session->arena);
}

static bool session_check_room(const infer_session *s, int n_kept, int n_new, infer_error *err) {
    return n_new <= s->n_ctx - n_kept ||
           FAIL(err, INFER_ERROR_CONTEXT_FULL, "%lld tokens do not fit the context of %d",
                (long long)n_kept + n_new, s->n_ctx);
}

static bool session_check_tokens(const infer_session *s, int n_kept, const infer_token *tokens,
                                 int n_tokens, infer_error *err) {
    if (n_tokens < 0 || (n_tokens > 0 && !tokens))
        return FAIL(err, INFER_ERROR_ARGUMENT, "the tokens are NULL, or their count is negative");
    if (!session_check_room(s, n_kept, n_tokens, err)) return false;
    for (int i = 0; i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= s->model->net.n_vocab)
            return FAIL(err, INFER_ERROR_ARGUMENT, "token %d is %d; the vocabulary has %d", i,
                        tokens[i], s->model->net.n_vocab);
    return true;
}

// Forgets the evaluation of all but at most `n` tokens.
static void session_rewind(infer_session *s, int n) {
    if (n >= s->n_evaluated) return;
    const network *net = &s->model->net;
    int slack = attention_window_slack(s->model->info.n_batch);
    if (net->window && s->n_written - slack > max_int(n, net->window - 1)) n = 0;
    if (s->checkpoint > n) s->checkpoint = 0;
    s->restore = s->model->net.is_recurrent;
    s->n_evaluated = s->restore ? s->checkpoint : n;
    s->has_logits = false;
}

// Brings the logits up to the end of the history. Returns how many tokens that did not evaluate.
static int session_catch_up(infer_session *s, request r, infer_error *err) {
    if (!s->has_logits && s->n_tokens > 0) session_rewind(s, s->n_tokens - 1);
    s->request = r;
    return step_evaluate(s, err) ? s->request.n_reused : -1;
}

int infer_session_sync(infer_session *session, const infer_token *tokens, int n_tokens,
                       infer_error *error) {
    if (!session_check_tokens(session, 0, tokens, n_tokens, error)) return -1;
    int n_same = 0, n_both = min_int(n_tokens, session->n_tokens);
    while (n_same < n_both && tokens[n_same] == session->tokens[n_same]) n_same++;
    session_rewind(session, n_same);
    if (n_tokens > 0) memmove(session->tokens, tokens, (size_t)n_tokens * sizeof *tokens);
    session->n_tokens = n_tokens;
    int checkpoint = max_int(n_tokens - SESSION_CHECKPOINT_DISTANCE, 1);
    return session_catch_up(session, (request){.checkpoint = checkpoint, .n_tokens_before = n_same},
                            error);
}

bool infer_session_append(infer_session *session, const infer_token *tokens, int n_tokens,
                          infer_error *error) {
    return infer_step(&(infer_span){session, tokens, n_tokens, .n_outputs = 0}, 1, error);
}

const float *infer_session_logits(infer_session *session, infer_error *error) {
    if (session->n_tokens == 0) {
        error_set(error, INFER_ERROR_ARGUMENT, "the history is empty, so nothing follows from it");
        return NULL;
    }
    request r = {.n_tokens_before = session->n_tokens};
    return session_catch_up(session, r, error) >= 0 ? session->logits : NULL;
}

// The new token is evaluated by the next call that needs it, so the last one of a reply is free.
infer_token infer_session_generate(infer_session *session, infer_sampler *sampler,
                                   infer_error *error) {
    if (!sampler || sampler_vocabulary_size(sampler) != session->model->net.n_vocab) {
        error_set(error, INFER_ERROR_ARGUMENT, "the sampler is NULL, or is for another vocabulary");
        return -1;
    }
    if (!session_check_room(session, session->n_tokens, 1, error)) return -1;
    const float *logits = infer_session_logits(session, error);
    if (!logits) return -1;
    infer_token token =
        infer_sampler_pick(sampler, logits, session->tokens, session->n_tokens, error);
    if (token >= 0) session->tokens[session->n_tokens++] = token;
    return token;
}

const infer_token *infer_session_tokens(const infer_session *session, int *n_tokens) {
    if (n_tokens) *n_tokens = session->n_tokens;
    return session->tokens;
}

static bool session_check_span(const infer_span *spans, int index, infer_error *err) {
    const infer_span *span = &spans[index];
    if (!span->session || span->session->model != spans[0].session->model)
        return FAIL(err, INFER_ERROR_ARGUMENT, "span %d has no session, or one of another model",
                    index);
    for (int i = 0; i < index; i++)
        if (spans[i].session == span->session)
            return FAIL(err, INFER_ERROR_ARGUMENT, "spans %d and %d have the same session", i,
                        index);
    if (!session_check_tokens(span->session, span->session->n_tokens, span->tokens, span->n_tokens,
                              err))
        return false;
    return (span->n_outputs >= 0 && span->n_outputs <= span->n_tokens) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "span %d wants %d outputs of %d tokens", index,
                span->n_outputs, span->n_tokens);
}

bool infer_step(const infer_span *spans, int n_spans, infer_error *error) {
    if (n_spans < 0 || (n_spans > 0 && !spans))
        return FAIL(error, INFER_ERROR_ARGUMENT, "the spans are NULL, or their count is negative");
    for (int i = 0; i < n_spans; i++)
        if (!session_check_span(spans, i, error)) return false;
    for (int i = 0; i < n_spans; i++) {
        const infer_span *span = &spans[i];
        infer_session *s = span->session;
        s->request =
            (request){span->n_outputs, span->logits, span->hidden, .n_tokens_before = s->n_tokens,
                      .next = i + 1 < n_spans ? spans[i + 1].session : NULL};
        for (int t = 0; t < span->n_tokens; t++) s->tokens[s->n_tokens++] = span->tokens[t];
    }
    return n_spans == 0 || step_evaluate(spans[0].session, error);
}

// ==== src/engine/step.c
// step.c: cuts the unevaluated tokens of some sessions into batches, and runs them.
// A session counts a batch as evaluated once it is launched. If it never lands, the session's state
// is given up, and rebuilt from its history when it is next needed.

// Points the span's output rows at the caller's memory. A history's last row is always an output,
// which gives the session its logits.
static int step_set_outputs(const infer_session *s, int end, float **logits, float **hidden) {
    const request *r = &s->request;
    const network *net = &s->model->net;
    int n_wanted = r->logits || r->hidden ? r->n_outputs : 0, n = 0;
    for (int at = max_int(s->n_evaluated, s->n_tokens - max_int(n_wanted, 1)); at < end;
         at++, n++) {
        int index = at - (s->n_tokens - n_wanted);
        bool wanted = n_wanted > 0;
        logits[n] = wanted && r->logits ? r->logits + (size_t)index * (size_t)net->n_vocab : NULL;
        hidden[n] = wanted && r->hidden ? r->hidden + (size_t)index * (size_t)net->width : NULL;
        if (at == s->n_tokens - 1) logits[n] = s->logits;
    }
    return n;
}

// Takes a session's next rows into the step.
static void step_add_span(flight *f, infer_session *s, int n_rows) {
    step *st = &f->step;
    request *r = &s->request;
    if (s->checkpoint && r->checkpoint < s->n_evaluated) r->checkpoint = 0; // too late for it
    int checkpoint = max_int(r->checkpoint - s->n_evaluated, 0);
    step_span span = {
        .session = s->id,
        .position = s->n_evaluated,
        .n_rows = n_rows,
        .n_outputs = step_set_outputs(s, s->n_evaluated + n_rows, f->logits + st->n_outputs,
                                      f->hidden + st->n_outputs),
        .checkpoint = r->checkpoint && checkpoint < n_rows ? checkpoint : -1,
        .restore = s->restore,
    };
    memcpy(f->tokens + st->n_rows, s->tokens + span.position, (size_t)n_rows * sizeof *f->tokens);
    f->spans[st->n_spans++] = span;
    st->n_rows += n_rows;
    st->n_outputs += span.n_outputs;

    s->n_evaluated += n_rows;
    s->n_written = max_int(span.position > 0 ? s->n_written : 0, s->n_evaluated);
    s->restore = false;
    s->has_logits = s->n_evaluated == s->n_tokens;
    if (span.checkpoint >= 0) {
        s->checkpoint = span.position + span.checkpoint;
        r->checkpoint = 0;
    }
}

static double step_rows_left(const infer_session *first) {
    double n = 0;
    for (const infer_session *s = first; s; s = s->request.next) n += s->n_tokens - s->n_evaluated;
    return n;
}

static bool step_launch(infer_session *first, int n_rows, infer_error *err) {
    pipeline *p = &first->model->pipeline;
    if (!pipeline_land(p, p->n_slots - 1, err)) return false;
    flight *f = pipeline_next(p);
    f->step.n_spans = f->step.n_rows = f->step.n_outputs = 0;
    for (infer_session *s = first; s; s = s->request.next) {
        int n = min_int(s->n_tokens - s->n_evaluated, n_rows - f->step.n_rows);
        if (n > 0) step_add_span(f, s, n);
    }
    return pipeline_launch(p, err);
}

// Tells each session that has work how far it is.
static bool step_report(infer_session *first, infer_error *err) {
    bool has_landed = first->model->pipeline.n_slots == 1 || step_rows_left(first) == 0;
    for (infer_session *s = first; s; s = s->request.next) {
        request *r = &s->request;
        int n_left = max_int(s->n_tokens - s->n_evaluated, !has_landed);
        if (r->n_to_do > 0 && !monitor_report(&s->monitor, (uint64_t)(r->n_to_do - n_left),
                                              (uint64_t)r->n_to_do, err))
            return false;
        if (n_left == 0) r->n_to_do = 0;
    }
    return true;
}

void step_detach(infer_session *s) {
    for (node *n = s->model->nodes; n < s->model->nodes + s->model->info.n_nodes; n++)
        if (n->device) n->device->close_session(n->device, s->id);
}

static void step_forget(infer_session *s) {
    if (!s->request.checkpoint) s->request.checkpoint = s->checkpoint;
    s->n_evaluated = s->checkpoint = s->request.n_reused = 0;
    s->request.n_to_do = s->n_tokens;
    s->n_starts = 0;
    s->has_logits = s->restore = false;
}

bool step_attach(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    unsigned n_starts = pipeline_revive(&m->pipeline, &first->monitor, err);
    for (infer_session *s = first; s && n_starts > 0; s = s->request.next) {
        if (s->n_starts == n_starts || (s->has_logits && s->n_evaluated == s->n_tokens)) continue;
        step_forget(s);
        step_detach(s);
        for (node *n = m->nodes; n < m->nodes + m->info.n_nodes; n++)
            if (n->device && !n->device->open_session(n->device, s->id, s->n_ctx, err))
                return false;
        s->n_starts = n_starts;
    }
    return n_starts > 0;
}

// Keeps the pipeline full until the work is done, a hook cancels, or another thread wants a turn.
// With one machine, that is one batch. A worker that hangs up may be there again at once, as when
// it took this machine for dead, so each call has one more try.
static bool step_take_turn(infer_session *first, bool *may_retry, infer_error *err) {
    infer_model *m = first->model;
    if (!step_attach(first, err)) return false;
    double n_rows = step_rows_left(first);
    infer_error fault;
    bool ok = true, is_wanted = true;
    do
        ok = step_launch(first, pipeline_batch_rows(m, n_rows, n_rows - step_rows_left(first)),
                         &fault);
    while (ok && m->pipeline.n_slots > 1 && step_rows_left(first) > 0 &&
           !turnstile_has_queue(&m->turn) && (is_wanted = step_report(first, err)));
    if (ok && pipeline_land(&m->pipeline, 0, &fault)) return is_wanted;
    for (infer_session *s = first; s; s = s->request.next) step_forget(s);
    bool retries = is_wanted && *may_retry && pipeline_has_hung_up(&m->pipeline);
    *may_retry = false;
    return retries || FAIL(err, fault.code, "%s", fault.message);
}

bool step_evaluate(infer_session *first, infer_error *err) {
    infer_model *m = first->model;
    for (infer_session *s = first; s; s = s->request.next) {
        s->request.n_reused = s->n_evaluated;
        s->request.n_to_do = s->n_tokens - s->n_evaluated;
    }
    bool ok = step_report(first, err), may_retry = true;
    while (ok && step_rows_left(first) > 0) {
        turnstile_enter(&m->turn);
        ok = step_take_turn(first, &may_retry, err);
        turnstile_leave(&m->turn);
        ok = ok && step_report(first, err);
    }
    size_t n_vocab = (size_t)m->net.n_vocab;
    for (infer_session *s = first; s; s = s->request.next) {
        const request *r = &s->request;
        if (s->n_evaluated == s->n_tokens && r->logits && r->n_outputs > 0)
            memcpy(r->logits + (size_t)(r->n_outputs - 1) * n_vocab, s->logits,
                   n_vocab * sizeof(float));
        if (!ok) s->n_tokens = max_int(s->n_evaluated, r->n_tokens_before);
    }
    return ok;
}

// ==== src/engine/visit.c
// visit.c: a worker's loop over requests, and its sessions and steps.

// ==== src/engine/visit.h
// visit.h: all that a worker does for one head, from its first request to the end of its
// connection. The head has proved the key, but what it sends is still checked.
#ifndef INFER_VISIT_H
#define INFER_VISIT_H


// Enough to refuse a step that would read state that no step wrote.
typedef struct visit_session {
    session_link link;
    int n_ctx, n_evaluated;
    bool has_checkpoint;
    demand demand;
    uint64_t last_step;
} visit_session;

// Fill in the first group, and zero the rest.
typedef struct visit {
    const infer_worker_options *options;
    const logger *log;
    const char *name; // of the head
    channel *channel;
    local_config local; // with its allocator, tier, threads and GPU
    arena arena;
    wire_offer offer; // with its speed

    uint8_t *scratch;
    gguf gguf;
    supply supply;
    network net;
    plan plan;
    block_range blocks;
    device *device;
    infer_error fault; // of the connection, found while loading

    ledger ledger;
    uint64_t memory_limit;
    session_link *sessions;
    step_span *spans;
    float *residual;
    uint64_t n_steps;
} visit;

INFER_INLINE bool visit_has_room(const visit *v, ledger l) {
    return l.gpu <= (double)v->local.gpu.room &&
           ledger_on_host(l, &v->local.gpu) <= (double)v->memory_limit;
}

// Serves requests until something ends the connection, which `cause` then describes.
INFER_PRIVATE void visit_serve(visit *v, infer_error *cause);
INFER_PRIVATE void visit_free(visit *v);

// ---- visit_load.c

// Each takes the payload of its frame and answers it.
INFER_PRIVATE bool visit_offer(visit *v, frame f, infer_error *err);
INFER_PRIVATE bool visit_load(visit *v, infer_error *err);

#endif

static bool visit_open(visit *v, frame f, infer_error *err) {
    wire_open open;
    if (!channel_read(v->channel, &open, sizeof open, err)) return false;
    if (open.n_ctx < 1 || open.n_ctx > v->local.cpu.n_ctx ||
        session_link_find(v->sessions, open.session, NULL))
        return protocol_unexpected(f, err);
    local_config config = local_for_session(v->local, open.n_ctx);
    demand d = offload_measure(&config);
    if (!visit_has_room(v, ledger_add(v->ledger, d, false, 1)))
        return FAIL(err, INFER_ERROR_MEMORY, "its budget has no room for one more session");
    visit_session *s =
        session_link_add(&v->sessions, open.session, sizeof *s, v->arena.allocator, err);
    if (!s) return false;
    s->n_ctx = open.n_ctx;
    s->demand = d;
    v->ledger = ledger_add(v->ledger, d, false, 1);
    return v->device->open_session(v->device, open.session, s->n_ctx, err) &&
           channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}

// A head that has reconnected closes sessions that were never opened here.
static void visit_close(visit *v, int id) {
    visit_session *s = session_link_take(&v->sessions, id);
    if (!s) return;
    v->device->close_session(v->device, id);
    v->ledger = ledger_add(v->ledger, s->demand, false, -1);
    arena_free(&s->link.arena);
}

static bool visit_accept_span(visit *v, const step_span *span, step *st) {
    visit_session *s = session_link_find(v->sessions, span->session, NULL);
    if (!s || s->last_step == v->n_steps || span->position < 0 || span->position > s->n_evaluated ||
        span->n_rows < 1 ||
        span->n_rows > min_int(s->n_ctx - span->position, v->local.cpu.n_batch - st->n_rows) ||
        span->n_outputs < 0 || span->n_outputs > span->n_rows || span->checkpoint < -1 ||
        span->checkpoint >= span->n_rows ||
        (span->restore && span->position > 0 && !s->has_checkpoint))
        return false;
    s->last_step = v->n_steps;
    s->n_evaluated = span->position + span->n_rows;
    s->has_checkpoint |= span->checkpoint >= 0;
    st->n_spans++;
    st->n_rows += span->n_rows;
    st->n_outputs += span->n_outputs;
    return true;
}

static bool visit_step(visit *v, frame f, infer_error *err) {
    channel *c = v->channel;
    uint32_t n_spans = 0;
    if (!channel_read(c, &n_spans, sizeof n_spans, err)) return false;
    uint64_t head_bytes = sizeof n_spans + (uint64_t)n_spans * sizeof(step_span);
    if (n_spans > (uint32_t)v->local.cpu.n_batch || head_bytes > f.size)
        return protocol_unexpected(f, err);
    if (!channel_read(c, v->spans, n_spans * sizeof(step_span), err)) return false;
    step st = {v->spans, .residual = v->residual};
    v->n_steps++;
    for (uint32_t i = 0; i < n_spans; i++)
        if (!visit_accept_span(v, &v->spans[i], &st)) return protocol_unexpected(f, err);
    size_t size = step_residual_bytes(&st, &v->plan, v->blocks.first);
    if (head_bytes + size != f.size) return protocol_unexpected(f, err);
    return channel_read(c, v->residual, size, err) &&
           v->device->submit(v->device, &st, v->blocks, err) &&
           channel_send(c, FRAME_ROWS, v->residual,
                        step_residual_bytes(&st, &v->plan, v->blocks.end), err);
}

static bool visit_answer(visit *v, frame f, infer_error *err) {
    channel *c = v->channel;
    bool has_offered = v->offer.n_threads > 0;
    if (f.type == FRAME_PING)
        return channel_read(c, v->scratch, f.size, err) &&
               channel_send(c, FRAME_DONE, NULL, 0, err);
    if (f.type == FRAME_MODEL && !has_offered) return visit_offer(v, f, err);
    if (f.type == FRAME_LOAD && has_offered && !v->device) return visit_load(v, err);
    if (f.type == FRAME_OPEN && v->device) return visit_open(v, f, err);
    if (f.type == FRAME_STEP && v->device) return visit_step(v, f, err);
    if (f.type != FRAME_CLOSE) return protocol_unexpected(f, err);
    int32_t id = 0;
    if (!channel_read(c, &id, sizeof id, err)) return false;
    visit_close(v, id);
    return true;
}

void visit_serve(visit *v, infer_error *cause) {
    if (!v->scratch) v->scratch = arena_reserve(&v->arena, PROTOCOL_CHUNK, 1, cause);
    frame f;
    for (bool ok = v->scratch != NULL; ok;)
        ok = channel_await(v->channel, &f, INFINITY, cause) == ARRIVAL_HERE &&
             visit_answer(v, f, cause);
}

void visit_free(visit *v) {
    while (v->sessions) visit_close(v, v->sessions->id);
    if (v->device) v->device->free(v->device);
    supply_release(&v->supply);
    gguf_close(&v->gguf);
    arena_free(&v->arena);
}

// ==== src/engine/visit_load.c
// visit_load.c: a worker learns of a model, offers what it has, and loads the layers it is given.

static bool visit_open_own_copy(visit *v, uint64_t fingerprint, infer_error *err) {
    outline own;
    if (!gguf_open(&v->gguf, &(gguf_source){.path = v->options->model_path}, &v->arena, err) ||
        !outline_make(&own, &v->gguf, &v->arena, err))
        return false;
    if (own.fingerprint != fingerprint)
        return FAIL(err, INFER_ERROR_FORMAT,
                    "its model file has other weights or shapes than the first machine's; copy the "
                    "same file there, or start it with none");
    v->offer.flags = OFFER_HAS_FILE | (v->options->mmap ? OFFER_MAPS_FILE : 0);
    return !v->options->mmap || gguf_map(&v->gguf, err);
}

bool visit_offer(visit *v, frame f, infer_error *err) {
    const infer_worker_options *o = v->options;
    wire_model model;
    size_t size = f.size - sizeof model;
    uint8_t *header = arena_reserve(&v->arena, size + 1, 1, err);
    if (!header || !channel_read(v->channel, &model, sizeof model, err) ||
        !channel_read(v->channel, header, size, err))
        return false;
    v->supply = (supply){.channel = v->channel,
                         .cache = {o->weight_cache, model.stamp, .limit = o->weight_cache_limit},
                         .place = model.place,
                         .log = v->log,
                         .scratch = v->scratch,
                         .memory = {.allocator = v->arena.allocator}};
    if (o->model_path) {
        if (!visit_open_own_copy(v, model.fingerprint, err)) return false;
    } else {
        if (!gguf_adopt_header(&v->gguf, header, size, false, &v->arena, err) ||
            !gguf_sort_tensors(&v->gguf, err))
            return false;
        supply_attach(&v->supply, &v->gguf);
    }
    v->offer.n_threads = (uint32_t)max_int(v->local.cpu.n_threads, v->local.cpu.n_threads_batch);
    v->offer.gpu = v->local.gpu;
    v->offer.remembered = supply_recall(&v->supply);
    machine_find_pools(v->offer.pools, o->memory_limit, "");
    return channel_send(v->channel, FRAME_OFFER, &v->offer, sizeof v->offer, err);
}

static bool visit_plan(visit *v, const wire_load *load, infer_error *err) {
    const network *net = &v->net;
    const format *keys = format_find(load->key_format), *values = format_find(load->value_format);
    if (!network_load(&v->net, &v->gguf, &v->arena, err) ||
        !network_set_cache(&v->net, keys ? keys->name : "", values ? values->name : "", err) ||
        !plan_build(&v->plan, net, &v->arena, err))
        return false;
    uint64_t step_bytes = (uint64_t)load->n_batch * (uint64_t)v->plan.carried * sizeof(float);
    if (load->n_layers == 0 ||
        (uint64_t)load->first_layer + load->n_layers > (uint64_t)net->n_layers ||
        load->n_ctx == 0 || load->n_ctx > MAX_CONTEXT || load->n_batch == 0 ||
        load->n_batch > DEVICE_MAX_BATCH || step_bytes > INT32_MAX)
        return FAIL(err, INFER_ERROR_ARGUMENT,
                    "it cannot run %" PRIu32 " layers from %" PRIu32 " with a context of %" PRIu32
                    " and a batch of %" PRIu32,
                    load->n_layers, load->first_layer, load->n_ctx, load->n_batch);
    int first = (int)load->first_layer, n_layers = (int)load->n_layers;
    bool *owned = arena_alloc(&v->arena, (size_t)net->n_blocks, sizeof *owned, err);
    if (!owned) return false;
    budget_mark_blocks(owned, net, first, n_layers, false);
    v->blocks = (block_range){network_layer_start(first), network_layer_start(first + n_layers)};
    v->local.cpu.plan = &v->plan;
    v->local.cpu.blocks = owned;
    v->local.cpu.n_ctx = (int)load->n_ctx;
    v->local.cpu.n_batch = (int)load->n_batch;
    v->local.cpu.mapped = v->offer.flags & OFFER_MAPS_FILE;

    v->local.n_evicted = (int)min_u64(load->n_evicted, NETWORK_MAX_BLOCKS);

    demand d = budget_worker(&v->local, v->offer.flags);
    ledger needed = ledger_add((ledger){0}, d, true, 1);
    v->ledger = ledger_add((ledger){0}, d, true, 0);
    v->memory_limit = min_u64(load->memory_limit, machine_room(v->offer.pools));
    if (needed.gpu > (double)v->local.gpu.room)
        return FAIL(err, INFER_ERROR_MEMORY,
                    "its %d layers need %.1f MiB of its GPU, which has %.1f MiB", n_layers,
                    needed.gpu / (1 << 20), in_mib(v->local.gpu.room));
    return visit_has_room(v, needed) ||
           FAIL(err, INFER_ERROR_MEMORY, "its %d layers need %.1f MiB, and it has %.1f MiB",
                n_layers, ledger_on_host(needed, &v->local.gpu) / (1 << 20),
                in_mib(v->memory_limit));
}

// Nothing but heartbeats is due from the head, and this is where their absence is noticed.
static void visit_report(void *user, uint64_t done, uint64_t total) {
    visit *v = user;
    frame f;
    if (v->options->progress) v->options->progress(v->options->user, NULL, done, total);
    if (channel_await(v->channel, &f, 0, &v->fault) == ARRIVAL_HERE)
        protocol_unexpected(f, &v->fault);
    if (!v->fault.code)
        channel_send(v->channel, FRAME_PROGRESS, &(wire_progress){done, total},
                     sizeof(wire_progress), &v->fault);
}

static bool visit_has_failed(void *user) { return ((visit *)user)->fault.code != INFER_OK; }

static bool visit_read_weights(visit *v, const wire_load *load, infer_error *err) {
    supply *s = &v->supply;
    if (!supply_expect(s, &v->net, v->local.cpu.blocks, &v->arena, err)) return false;
    supply_remember(s, load);
    v->device = local_new(&v->local, &(monitor){v, visit_report, visit_has_failed}, err);
    supply_release(s);
    if (v->fault.code) *err = v->fault;
    if (!v->device || v->fault.code) return false;
    demand d = offload_measure(&v->local);
    offload_explain(&v->local, "this worker");
    log_line(v->log, INFER_LOG_NOTICE,
             "running layers %" PRIu32 "-%" PRIu32
             " for %s on %s: %.1f MiB of weights, %.1f MiB received",
             load->first_layer, load->first_layer + load->n_layers - 1, v->name,
             d.gpu.weights ? v->local.gpu.name : "the CPU", in_mib(d.host.weights + d.gpu.weights),
             in_mib(s->n_received));
    if (s->cache.folder && s->n_not_kept > 0)
        log_line(
            v->log, INFER_LOG_WARNING,
            "%.1f MiB did not fit the weight cache or its disk, and will be sent at each start",
            in_mib(s->n_not_kept));
    return true;
}

bool visit_load(visit *v, infer_error *err) {
    wire_load load;
    if (!channel_read(v->channel, &load, sizeof load, err) || !visit_plan(v, &load, err))
        return false;
    v->spans = arena_reserve(&v->arena, load.n_batch, sizeof *v->spans, err);
    v->residual =
        arena_reserve(&v->arena, load.n_batch, (size_t)v->plan.carried * sizeof(float), err);
    return v->spans && v->residual && visit_read_weights(v, &load, err) &&
           channel_send(v->channel, FRAME_DONE, NULL, 0, err);
}

// ==== src/engine/worker.c
// worker.c: the public calls on a worker, which serves the callers that its door lets in.

struct infer_worker {
    arena arena;
    infer_worker_options options;
    local_config local;
    logger log;
    pthread_mutex_t logging;
    door door;
    bool has_door, has_gpu;
};

static void worker_log(void *user, infer_log_level level, const char *line) {
    infer_worker *w = user;
    pthread_mutex_lock(&w->logging);
    w->options.log(w->options.user, level, line);
    pthread_mutex_unlock(&w->logging);
}

// The file is opened again for each head. This is so that a wrong path shows at once.
static bool worker_check_model(const infer_worker *w, infer_error *err) {
    arena a = {.allocator = w->arena.allocator};
    gguf g;
    network net;
    bool is_open = gguf_open(&g, &(gguf_source){.path = w->options.model_path}, &a, err);
    bool ok = is_open && network_load(&net, &g, &a, err);
    if (is_open && !ok) error_prefix(err, w->options.model_path);
    gguf_close(&g);
    arena_free(&a);
    return ok;
}

static bool worker_find_gpu(infer_worker *w, infer_error *err) {
    const infer_worker_options *o = &w->options;
    const offload_options wanted = {o->device, o->n_gpu_layers, o->n_cpu_moe, o->gpu_memory_limit};
    bool ok = offload_find(&w->local, wanted, err);
    w->has_gpu |= w->local.gpu.room > 0;
    return ok;
}

static bool worker_open(infer_worker *w, infer_error *err) {
    infer_worker_options *o = &w->options;
    if (!o->key) o->key = "";
    if (!o->weight_cache_limit) o->weight_cache_limit = UINT64_C(256) << 30;
    const char **kept[] = {&o->key, &o->model_path, &o->weight_cache, &o->device};
    for (int i = 0; i < COUNT_OF(kept); i++)
        if (*kept[i] && !(*kept[i] = arena_copy_string(&w->arena, *kept[i], err))) return false;
    if (o->mmap && !o->model_path)
        return FAIL(err, INFER_ERROR_ARGUMENT, "a worker can map only a model file of its own");
    const cpu_options wanted = {o->isa, o->n_threads, o->n_threads_batch, o->numa};
    w->has_door = true;
    return door_init(&w->door, o->address ? o->address : "127.0.0.1", o->key, &w->log, err) &&
           cpu_configure(&w->local.cpu, wanted, &w->log, err) && worker_find_gpu(w, err) &&
           (!o->model_path || worker_check_model(w, err)) &&
           (!o->weight_cache || cache_prepare(o->weight_cache, err));
}

infer_worker *infer_worker_new(const infer_worker_options *options, infer_error *error) {
    const infer_worker_options o = options ? *options : (infer_worker_options){0};
    arena a = {.allocator = {o.user, o.allocate, o.release}};
    infer_worker *w =
        allocator_check(a.allocator, error) ? arena_alloc(&a, 1, sizeof *w, error) : NULL;
    if (!w) return NULL;
    w->arena = a;
    w->options = o;
    w->local.cpu.allocator = a.allocator;
    w->local.log = &w->log;
    w->log = (logger){w, o.log ? worker_log : NULL};
    w->logging = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (worker_open(w, error)) return w;
    infer_worker_free(w);
    return NULL;
}

void infer_worker_free(infer_worker *worker) {
    if (!worker) return;
    if (worker->has_door) door_free(&worker->door);
    pthread_mutex_destroy(&worker->logging);
    arena_free(&worker->arena);
}

const char *infer_worker_address(const infer_worker *worker) { return worker->door.listener.name; }

// The caller is dismissed first, so that the next is not turned away while memory is given back.
static void worker_serve(infer_worker *w, caller *c) {
    char name[TCP_NAME_BYTES];
    memcpy(name, c->socket.name, sizeof name);
    infer_error cause;
    log_line(&w->log, INFER_LOG_NOTICE, "serving %s", name);
    bool is_ready = !w->has_gpu || worker_find_gpu(w, &cause); // for what is free of it now
    visit v = {&w->options, &w->log,  name,
               &c->channel, w->local, .arena = {.allocator = w->arena.allocator}};
    if (is_ready && (v.offer.speed = local_speed(&w->local, &cause))) visit_serve(&v, &cause);
    infer_error told = cause;
    if (told.code == INFER_ERROR_NETWORK) error_prefix(&told, "it says of this machine");
    channel_send_error(&c->channel, &told);
    door_dismiss(&w->door, c);
    visit_free(&v);
    log_line(&w->log, INFER_LOG_NOTICE, "finished with %s: %s", name,
             w->door.is_closing ? "this worker is stopping" : cause.message);
}

bool infer_worker_run(infer_worker *worker, infer_error *error) {
    if (!door_start(&worker->door, error)) return false;
    for (caller *c; (c = door_next(&worker->door));) worker_serve(worker, c);
    return true;
}

void infer_worker_stop(infer_worker *worker) { door_close(&worker->door); }
