#include "check.h"

check_counts check_state;

void check_fail(const char *path, int line, const char *condition, const char *pattern, ...) {
    if (++check_state.failures > 10) return;
    va_list arguments;
    va_start(arguments, pattern);
    printf("%s:%d: %s: ", path, line, condition);
    vprintf(pattern, arguments);
    putchar('\n');
    va_end(arguments);
}

void check_skip(const char *reason) { check_state.skip_reason = reason; }

void check_finish(const char *name) {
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

int check_summary(void) {
    printf("%d passed, %d failed, %d skipped\n", check_state.passed, check_state.failed,
           check_state.skipped);
    return check_state.failed != 0;
}

bool check_full(void) { return getenv("CHECK_FULL") != NULL; }

uint64_t check_random(uint64_t *seed) {
    uint64_t z = *seed += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

int check_below(uint64_t *seed, int limit) { return (int)(check_random(seed) % (uint64_t)limit); }

float check_uniform(uint64_t *seed) { return (float)(check_random(seed) >> 40) * 0x1p-23F - 1; }

void *check_alloc(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) abort();
    return memory;
}

void *check_read_file(const char *path, size_t *size) {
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
