// check.h: the test harness. A test is a function that makes checks; main RUNs each one and
// returns check_summary(). Tests run from the repository's root.
#ifndef CHECK_H
#define CHECK_H

#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK_HELPER static inline __attribute__((unused))

static struct {
    int passed, failed, skipped; // tests
    int checks, failures;        // of the running test
    const char *skip_reason;
} check_state;

__attribute__((format(printf, 4, 5))) CHECK_HELPER void
check_fail(const char *path, int line, const char *condition, const char *pattern, ...) {
    if (++check_state.failures > 10) return;
    va_list arguments;
    va_start(arguments, pattern);
    printf("%s:%d: %s: ", path, line, condition);
    vprintf(pattern, arguments);
    putchar('\n');
    va_end(arguments);
}

// CHECK(condition, printf arguments that name the case). REQUIRE also returns from the test.
#define CHECK_OR(on_failure, condition, ...)                                                       \
    do {                                                                                           \
        check_state.checks++;                                                                      \
        if (!(condition)) {                                                                        \
            check_fail(__FILE__, __LINE__, #condition, __VA_ARGS__);                               \
            on_failure;                                                                            \
        }                                                                                          \
    } while (0)
#define CHECK(...) CHECK_OR((void)0, __VA_ARGS__)
#define REQUIRE(...) CHECK_OR(return, __VA_ARGS__)

// Call and return from a test that cannot run on this machine.
CHECK_HELPER void check_skip(const char *reason) { check_state.skip_reason = reason; }

// Call after the checks of a case, for tests that are run from a table.
CHECK_HELPER void check_finish(const char *name) {
    if (check_state.skip_reason && !check_state.failures) {
        printf("skipped %s: %s\n", name, check_state.skip_reason);
        check_state.skipped++;
    } else if (check_state.failures || !check_state.checks) {
        printf("FAILED %s%s\n", name, check_state.checks ? "" : ": it checked nothing");
        check_state.failed++;
    } else {
        check_state.passed++;
    }
    fflush(stdout);
    check_state.checks = check_state.failures = 0;
    check_state.skip_reason = NULL;
}

#define RUN(test) (test(), check_finish(#test))

CHECK_HELPER int check_summary(void) {
    printf("%d passed, %d failed, %d skipped\n", check_state.passed, check_state.failed,
           check_state.skipped);
    return check_state.failed != 0;
}

// `make check-full` takes all of each matrix; `make test` takes a spread.
CHECK_HELPER bool check_full(void) { return getenv("CHECK_FULL") != NULL; }

// Seeded random numbers (SplitMix64).
CHECK_HELPER uint64_t check_random(uint64_t *seed) {
    uint64_t z = *seed += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

CHECK_HELPER int check_below(uint64_t *seed, int limit) {
    return (int)(check_random(seed) % (uint64_t)limit);
}

// In [-1, 1).
CHECK_HELPER float check_uniform(uint64_t *seed) {
    return (float)(check_random(seed) >> 40) * 0x1p-23F - 1;
}

// Memory that a test cannot do without.
CHECK_HELPER void *check_alloc(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) abort();
    return memory;
}

// A whole file, followed by a NUL, for the caller to free; NULL if it cannot be opened.
CHECK_HELPER void *check_read_file(const char *path, size_t *size) {
    FILE *stream = fopen(path, "rb");
    *size = 0;
    if (!stream) return NULL;
    fseek(stream, 0, SEEK_END);
    size_t length = (size_t)ftell(stream);
    rewind(stream);
    void *bytes = check_alloc(length + 1, 1);
    *size = fread(bytes, 1, length, stream);
    fclose(stream);
    return bytes;
}

#endif
