// check.h: the test harness. A test is a function that makes checks; main RUNs each one and
// returns check_summary(). Tests run from the repository's root.
#ifndef CHECK_H
#define CHECK_H

#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct check_counts {
    int passed, failed, skipped; // tests
    int checks, failures;        // of the running test
    const char *skip_reason;
} check_counts;

extern check_counts check_state;

__attribute__((format(printf, 4, 5))) void
check_fail(const char *path, int line, const char *condition, const char *pattern, ...);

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
void check_skip(const char *reason);

// Call after the checks of a case, for tests that are run from a table.
void check_finish(const char *name);

#define RUN(test) (test(), check_finish(#test))

// Runs a test that is defined under `#ifdef __linux__`. Elsewhere it is skipped, with the reason.
#ifdef __linux__
#define RUN_ON_LINUX(test, needs) RUN(test)
#else
#define RUN_ON_LINUX(test, needs) (check_skip("it needs " needs), check_finish(#test))
#endif

int check_summary(void);

// `make check-full` takes all of each matrix; `make test` takes a spread.
bool check_full(void);

// Seeded random numbers (SplitMix64).
uint64_t check_random(uint64_t *seed);
int check_below(uint64_t *seed, int limit);

// Returns a random number in [-1, 1).
float check_uniform(uint64_t *seed);

// Returns zeroed memory, or aborts.
void *check_alloc(size_t count, size_t size);

// A whole file, followed by a NUL, for the caller to free; NULL if it cannot be opened.
void *check_read_file(const char *path, size_t *size);

#endif
