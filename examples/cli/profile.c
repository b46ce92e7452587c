// profile.c: sums time, bytes and multiply-adds by op, block and device.
#include "cli/profile.h"

#include "cli/console.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static struct {
    infer_op_info sums[64]; // one for each op of each kind of block on each device
    size_t n_sums;
    bool is_running;
} profile;

void profile_resume(bool is_running) { profile.is_running = is_running; }

static bool alike(const infer_op_info *a, const infer_op_info *b) {
    return strcmp(a->name, b->name) == 0 && strcmp(a->block, b->block) == 0 &&
           strcmp(a->device, b->device) == 0;
}

void profile_record(void *user, const infer_op_info *info) {
    (void)user;
    size_t i = 0;
    while (i < profile.n_sums && !alike(&profile.sums[i], info)) i++;
    if (!profile.is_running || i == LENGTH_OF(profile.sums)) return;
    infer_op_info *sum = &profile.sums[i];
    if (i == profile.n_sums)
        profile.sums[profile.n_sums++] =
            (infer_op_info){.name = info->name, .block = info->block, .device = info->device};
    sum->seconds += info->seconds;
    sum->bytes += info->bytes;
    sum->multiply_adds += info->multiply_adds;
}

void profile_clear(void) { profile.n_sums = 0; }

infer_op_info profile_total(void) {
    infer_op_info total = {0};
    for (size_t i = 0; i < profile.n_sums; i++) {
        total.bytes += profile.sums[i].bytes;
        total.multiply_adds += profile.sums[i].multiply_adds;
    }
    return total;
}

void profile_print(const char *title, double seconds, int n_calls) {
    double rest = seconds;
    note("\n%-24s %-9s %10s %7s %9s %9s", title, "device", "ms a call", "share", "GB/s", "GOPS");
    for (const infer_op_info *s = profile.sums; s < profile.sums + profile.n_sums; s++) {
        double rate = s->seconds > 0 ? 1e-9 / s->seconds : 0;
        note("%-13s %-10s %-9s %10.3f %6.1f%% %9.1f %9.1f", s->block, s->name, s->device,
             1e3 * s->seconds / n_calls, 100 * s->seconds / seconds, s->bytes * rate,
             2 * s->multiply_adds * rate);
        rest -= s->seconds;
    }
    note("%-34s %10.3f %6.1f%%\n", "hand-offs, workers and the rest", 1e3 * rest / n_calls,
         100 * rest / seconds);
}

void profile_print_limits(const char *title, const infer_peaks *peaks) {
    printf("\n%-24s %10s %9s %9s   limit\n", title, "ms", "GB/s", "GFLOP/s");
    if (profile.n_sums == 0) puts("this GPU cannot time its ops");
    for (const infer_op_info *s = profile.sums; s < profile.sums + profile.n_sums; s++) {
        if (s->seconds <= 0) continue;
        const double bytes = s->bytes / s->seconds, multiply_adds = s->multiply_adds / s->seconds;
        const double of_memory = bytes / peaks->bytes;
        const double of_arithmetic = multiply_adds / peaks->multiply_adds;
        printf("%-13s %-10s %10.3f %9.1f %9.1f   %3.0f%% of %s\n", s->block, s->name,
               1e3 * s->seconds, 1e-9 * bytes, 2e-9 * multiply_adds,
               100 * fmax(of_memory, of_arithmetic), of_memory > of_arithmetic ? "memory" : "f16");
    }
}
