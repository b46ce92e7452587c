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

// Checks one of the library's own invariants, never input, and only with -DINFER_DEBUG.
#ifdef INFER_DEBUG
#include <assert.h>
#define INFER_ASSERT(condition) assert(condition)
#else
#define INFER_ASSERT(condition) ((void)sizeof(condition))
#endif

// The parts that -DINFER_MINIMAL leaves out. Code tests these with a plain `if`, so every build
// checks all of it. In infer.c the compiler then drops the functions that nothing calls.
#ifndef INFER_MINIMAL
#define IS_FULL_BUILD 1
#elif defined(INFER_VULKAN)
#error "INFER_MINIMAL leaves the GPU out, so it cannot go with INFER_VULKAN"
#else
#define IS_FULL_BUILD 0
#endif
#define WITH_CLUSTER IS_FULL_BUILD
#define WITH_GPU IS_FULL_BUILD
#define WITH_DRAFT_NETWORKS IS_FULL_BUILD
#define WITH_STATE_FILES IS_FULL_BUILD // saved sessions, and the prompt cache on disk
#define WITH_RARE_FORMATS IS_FULL_BUILD
#define WITH_ALL_KERNELS IS_FULL_BUILD  // every tier, and variants that gain a few percent
#define WITH_LARGE_MODELS IS_FULL_BUILD // MoE, MLA, sparse attention, several streams

// With INFER_MINIMAL, GCC compiles for size, except the functions that are marked INFER_HOT: the
// kernels, and other loops that depend on being vectorized or on quick copies. It inlines nothing
// between the two kinds unless it is forced to, so those loops' helpers are INFER_HOT_INLINE.
#if !IS_FULL_BUILD && defined(__OPTIMIZE__) && !defined(__clang__)
#pragma GCC optimize("Os")
#define INFER_HOT __attribute__((optimize("O2")))
#define INFER_HOT_INLINE INFER_INLINE __attribute__((always_inline))
#else
#define INFER_HOT
#define INFER_HOT_INLINE INFER_INLINE
#endif

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

enum { CACHE_LINE = 64 };

INFER_HOT_INLINE int min_int(int a, int b) { return a < b ? a : b; }
INFER_HOT_INLINE int max_int(int a, int b) { return a > b ? a : b; }
INFER_HOT_INLINE uint64_t min_u64(uint64_t a, uint64_t b) { return a < b ? a : b; }
INFER_INLINE uint64_t max_u64(uint64_t a, uint64_t b) { return a > b ? a : b; }
INFER_HOT_INLINE int divide_up(int n, int unit) { return n / unit + (n % unit > 0); }
INFER_HOT_INLINE int round_up(int n, int unit) { return divide_up(n, unit) * unit; }

// ---- Errors. `err` may always be NULL.

// Sets the code and the message. Control characters in the message become '?', since messages quote
// untrusted files.
INFER_PRIVATE void error_set(infer_error *err, infer_status code, const char *pattern, ...)
    INFER_PRINTF(3);

// Sets an error and yields false, for `return FAIL(...)`. It is a macro so that static analysers
// see the false.
#define FAIL(err, code, ...) (error_set(err, code, __VA_ARGS__), false)

// The message for a part that the build lacks, and a failure with it. `part` is a string literal.
#define LEFT_OUT(part) "this build has no " part " (INFER_MINIMAL)"
#define FAIL_LEFT_OUT(err, part) FAIL(err, INFER_ERROR_UNSUPPORTED, LEFT_OUT(part))

// Fails if a pointer that was passed to a public function is NULL.
INFER_INLINE bool argument_is_given(const void *argument, const char *name, infer_error *err) {
    return argument || FAIL(err, INFER_ERROR_ARGUMENT, "%s is NULL", name);
}

// Puts "`context`: " before the message.
INFER_PRIVATE void error_prefix(infer_error *err, const char *context);

// Adds an item to a comma-separated list for a message, as far as it fits.
INFER_PRIVATE void list_append(char *list, size_t capacity, const char *item);

typedef struct logger {
    void *user;
    infer_log_hook *hook; // or NULL
} logger;

// Passes one line to the log hook, if there is one. Control characters become '?'.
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

// An arena owns allocations that are freed together, so that a failure halfway needs no unwinding.
// Start one as (arena){.allocator = ...}. It may live inside one of its own allocations.
typedef struct arena {
    allocator allocator;
    struct arena_link *last;
    uint64_t bytes;
} arena;

// Zeroed memory for `count` items, aligned to a cache line. A count of 0 is fine.
INFER_PRIVATE void *arena_alloc(arena *a, size_t count, size_t size, infer_error *err);

// Like arena_alloc, but the memory is not zeroed, so its pages cost nothing until they are used.
INFER_PRIVATE void *arena_reserve(arena *a, size_t count, size_t size, infer_error *err);

INFER_PRIVATE char *arena_copy_string(arena *a, const char *string, infer_error *err);

INFER_PRIVATE void arena_free(arena *a);

// ---- Byte strings, without a terminating NUL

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
