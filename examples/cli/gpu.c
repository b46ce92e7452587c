// gpu.c: see gpu.h.
#include "cli/gpu.h"

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/profile.h"
#include "common/disk.h"

#include <stdio.h>

enum { REPORT_MOST_FAULTS = 20 }; // that are listed

// ---- The check

typedef struct check_count {
    int n_passed, n_failed;
    bool is_brief; // only the first faults are printed
} check_count;

static void print_comparison(void *user, const char *name, double error, double tolerance) {
    check_count *count = user;
    bool is_right = error <= tolerance;
    if (is_right)
        count->n_passed++;
    else
        count->n_failed++;
    if (count->is_brief && (is_right || count->n_failed > REPORT_MOST_FAULTS)) return;
    printf("  %-56s %8.1e  %s\n", name, error, is_right ? "ok" : "WRONG");
    fflush(stdout);
}

static bool compare_with_cpu(const char *device, bool is_brief, infer_error *error) {
    check_count count = {.is_brief = is_brief};
    printf("\nthe GPU against the CPU%45s\n", "error");
    fflush(stdout);
    if (!infer_gpu_check(device, print_comparison, &count, error)) return false;
    printf("%d passed, %d failed\n", count.n_passed, count.n_failed);
    return count.n_failed == 0 ||
           FAILURE(error, INFER_ERROR_DEVICE,
                   "the GPU gives wrong results; try --device vulkan:no-matrix, or another driver");
}

bool check_gpu(const cli_options *options, infer_error *error) {
    return compare_with_cpu(options->device, false, error);
}

// ---- Timing

// Profiles a step. The limits are measured with the first.
static bool report_step(const cli_options *options, bool is_prefill, infer_peaks *peaks,
                        infer_error *error) {
    disk_path folder;
    const infer_gpu_timing timing = {.device = options->device,
                                     .verdict_folder =
                                         disk_cache_path(&folder, "gpu") ? folder.text : NULL,
                                     .profiles_prefill = is_prefill,
                                     .profile = profile_record};
    profile_clear();
    profile_resume(true);
    if (!infer_gpu_time(&timing, is_prefill ? NULL : peaks, error)) return false;
    if (!is_prefill)
        printf("\nlimits: %.1f GB/s from memory, %.0f GFLOP/s of f16\n", 1e-9 * peaks->bytes,
               2e-9 * peaks->multiply_adds);
    profile_print_limits(is_prefill ? "a batch of prefill" : "a decoded token", peaks);
    return flush_results(error);
}

// Speeds are of use beside wrong results too, so a failed check does not end the report.
bool report_gpu(const cli_options *options, infer_error *error) {
    infer_peaks peaks;
    infer_error timing_error;
    const bool is_right = compare_with_cpu(options->device, true, error);
    if (!is_right) printf("the check failed: %s\n", error->message);
    if (report_step(options, false, &peaks, &timing_error) &&
        report_step(options, true, &peaks, &timing_error))
        return is_right;
    printf("\nthe timing failed: %s\n", timing_error.message);
    if (is_right) *error = timing_error;
    return false;
}

void report_absent_gpu(void) {
    infer_gpu_info gpu;
    infer_error cause;
    if (infer_gpu_describe("vulkan", &gpu, &cause))
        printf("\n--device vulkan would use %s, %s, with %s\n", gpu.name, gpu.description,
               gpu.driver);
    else
        printf("\n%s\n", cause.message);
}

void list_devices(void) {
    enum { MOST_GPUS = 16 };
    infer_machine_info machine;
    infer_machine_describe(&machine);
    printf("Available devices:\n  cpu: %s kernels (%s free)\n", machine.isa,
           size_text(machine.available_bytes).text);
    infer_gpu_info gpu;
    if (!infer_gpu_describe("vulkan", &gpu, NULL)) return;
    for (int i = 0; i < MOST_GPUS; i++) {
        char name[24];
        snprintf(name, sizeof name, "vulkan%d", i);
        if (infer_gpu_describe(name, &gpu, NULL))
            printf("  %s: %s (%s free)\n", gpu.name, gpu.description,
                   size_text(gpu.available_bytes).text);
    }
}

bool tune_gpu(const cli_options *options, infer_error *error) {
    disk_path folder;
    if (!disk_cache_path(&folder, "gpu"))
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "there is no cache folder to keep a tuning in; set INFER_CACHE");
    const infer_gpu_timing timing = {.device = options->device,
                                     .verdict_folder = folder.text,
                                     .tunes = true,
                                     .user = (void *)options,
                                     .log = show_log};
    if (!infer_gpu_time(&timing, NULL, error)) return false;
    note("the tuning is kept in %s, and every load uses it", folder.text);
    return true;
}
