// roofline.c: measures the most that a GPU can read and multiply in a second, with peak.comp.
#include "os/os.h"
#include "vulkan/context.h"

#ifdef INFER_VULKAN

enum {
    PEAK_READ_QUADS = 2048, // by a workgroup
    PEAK_MULTIPLY_WORKGROUPS = 640,
    PEAK_TILE_MULTIPLY_ADDS = 128 * 128 * 32,
    PEAK_MOST_REPEATS = 1 << 14,
};

// Runs a dispatch `n` times, and returns the seconds that took, or 0 on failure.
static double peak_time(gpu *g, const gpu_dispatch *d, int n, infer_error *err) {
    driver *v = &g->driver;
    VkPipeline compiled = driver_find_pipeline(v, &d->variant, &g->arena, err);
    if (!compiled || !driver_begin(v, v->transfer, err)) return 0;
    v->CmdBindPipeline(v->transfer, VK_PIPELINE_BIND_POINT_COMPUTE, compiled);
    v->CmdPushConstants(v->transfer, v->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof d->arguments,
                        &d->arguments);
    for (int i = 0; i < n; i++) {
        driver_barrier(v, v->transfer, false); // so that no run finds its data in the cache
        v->CmdDispatchBase(v->transfer, 0, 0, 0, d->count[0], 1, 1);
    }
    const double began = thread_seconds();
    return gpu_run_transfer(g, err) ? fmax(thread_seconds() - began, 1e-9) : 0;
}

// Returns the best rate of a dispatch's `work`, or 0 on failure. It doubles the number of runs
// until they take a tenth of a second, which is well within a driver's limit.
static double peak_rate(gpu *g, const gpu_dispatch *d, double work, infer_error *err) {
    double best = 0, seconds = 0;
    if (peak_time(g, d, 1, err) == 0) return 0; // a driver may finish compiling in the first run
    for (int n = 1; seconds < 0.1 && n <= PEAK_MOST_REPEATS; n *= 2) {
        seconds = peak_time(g, d, n, err);
        if (seconds == 0) return 0;
        best = fmax(best, work * n / seconds);
    }
    return best;
}

bool gpu_roofline(device *d, infer_peaks *peaks, infer_error *err) {
    gpu *g = (gpu *)d;
    const uint64_t workgroup_bytes = 16 * (uint64_t)PEAK_READ_QUADS;
    gpu_dispatch reading = {.variant = gpu_variant_of(SHADER_peak)}, multiplying = reading;
    reading.count[0] = (uint32_t)(g->weights[0].size / workgroup_bytes);
    reading.arguments.peak = (gpu_peak){.x = g->weights[0].address, .n = PEAK_READ_QUADS};
    peaks->bytes = peak_rate(g, &reading, (double)(reading.count[0] * workgroup_bytes), err);
    if (peaks->bytes == 0) return false;

    // A software device would take seconds over the usual number of products.
    const uint32_t n_products = g->driver.gpu.adapter.is_software ? 2 : 64;
    multiplying.variant.size = 1;
    multiplying.count[0] = PEAK_MULTIPLY_WORKGROUPS;
    multiplying.arguments.peak.n = n_products;
    const double work = (double)PEAK_MULTIPLY_WORKGROUPS * n_products * PEAK_TILE_MULTIPLY_ADDS;
    peaks->multiply_adds = peak_rate(g, &multiplying, work, err);
    return peaks->multiply_adds > 0;
}

#else

bool gpu_roofline(device *d, infer_peaks *peaks, infer_error *err) {
    (void)d, (void)peaks;
    return FAIL(err, INFER_ERROR_UNSUPPORTED, "this build has no Vulkan");
}

#endif
