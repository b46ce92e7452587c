// scheduling.c: sets the main thread's CPU affinity and niceness.
#include "cli/scheduling.h"

#include "cli/console.h"
#include "platform/platform.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

// The last hexadecimal digit holds CPUs 0 to 3.
static bool apply_mask(const char *digits, infer_error *error) {
    enum { DIGITS_PER_WORD = 16 };
    uint64_t words[64] = {0};
    size_t n_digits = strlen(digits);
    for (size_t i = 0; i < n_digits && i < DIGITS_PER_WORD * LENGTH_OF(words); i++) {
        const char digit[] = {digits[n_digits - 1 - i], '\0'};
        words[i / DIGITS_PER_WORD] |= strtoull(digit, NULL, 16) << 4 * (i % DIGITS_PER_WORD);
    }
    if (platform_set_affinity(words, LENGTH_OF(words))) return true;
    return FAILURE(error, INFER_ERROR_SYSTEM, "cannot use --cpu-mask: %s",
                   errno == EINVAL ? "it names no CPU that is allowed here" : strerror(errno));
}

bool scheduling_apply(const cli_options *options, infer_error *error) {
    if (options->priority && !platform_set_priority(options->priority))
        note("warning: --prio %d is ignored: %s", options->priority, strerror(errno));
    return !options->cpu_mask || apply_mask(options->cpu_mask, error);
}
