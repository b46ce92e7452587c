// clock.c: the functions of util.h that need more than standard C, and so are not in infer_chat.c.
#include "common/util.h"
#include "platform/platform.h"

#include <time.h>

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

uint64_t random_bits(void) {
    uint64_t bits;
    if (platform_random_at_once(&bits, sizeof bits)) return bits;
    // Early in a boot, the kernel has no random bytes to give yet.
    return (uint64_t)(seconds_now() * 1e9) * 0x9e3779b97f4a7c15;
}
