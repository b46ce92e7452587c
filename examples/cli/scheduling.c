// scheduling.c: sets the main thread's CPU affinity and niceness.
#include "cli/scheduling.h"

#include "cli/console.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

// The last hexadecimal digit holds CPUs 0 to 3.
static bool apply_mask(const char *digits, infer_error *error) {
#ifdef __linux__
    cpu_set_t set[4];
    CPU_ZERO_S(sizeof set, set);
    size_t n_digits = strlen(digits);
    for (size_t i = 0; i < n_digits; i++) {
        const char digit[] = {digits[n_digits - 1 - i], '\0'};
        long bits = strtol(digit, NULL, 16);
        for (size_t bit = 0; bit < 4; bit++)
            if (bits >> bit & 1) CPU_SET_S(4 * i + bit, sizeof set, set);
    }
    if (sched_setaffinity(0, sizeof set, set) == 0) return true;
#else
    errno = ENOSYS;
#endif
    return FAILURE(error, INFER_ERROR_SYSTEM, "cannot use --cpu-mask: %s",
                   errno == EINVAL ? "it names no CPU that is allowed here" : strerror(errno));
}

bool scheduling_apply(const cli_options *options, infer_error *error) {
    static const int niceness[] = {5, 0, -5, -10, -20};
    if (options->priority && setpriority(PRIO_PROCESS, 0, niceness[options->priority + 1]) != 0)
        note("warning: --prio %d is ignored: %s", options->priority, strerror(errno));
    return !options->cpu_mask || apply_mask(options->cpu_mask, error);
}
