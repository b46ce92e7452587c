// A GPU that nobody named is used only if it is right, and not slower than the CPU.
#include "workers.h"

#include "gpu_models.h"
#include "node/node.h"
#include "scratch.h"

static void test_slowdown(void) {
    static const node_speed ryzen = {.read_rate = 60e9F, .multiply_adds = 3e12F};
    static const struct {
        const char *name;
        node_speed gpu;
        double least, most;
    } cases[] = {
        {"the same", {.read_rate = 60e9F, .multiply_adds = 3e12F}, 0.999, 1.001},
        {"a display GPU", {.read_rate = 50e9F, .multiply_adds = 0.25e12F}, 2.9, 3.1},
        {"faster memory, less arithmetic",
         {.read_rate = 300e9F, .multiply_adds = 1.5e12F},
         0.4,
         0.6},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const double slowdown = gpu_trial_slowdown(cases[i].gpu, ryzen);
        CHECK(slowdown > cases[i].least && slowdown < cases[i].most, "%s: %g", cases[i].name,
              slowdown);
    }
}

static void test_ranking(void) {
    const uint64_t gib = UINT64_C(1) << 30;
    const gpu_adapter none = {0}, software = {.is_software = true, .free_bytes = 64 * gib};
    const gpu_adapter display = {.free_bytes = 32 * gib, .own = gib / 2};
    const gpu_adapter halo = {.has_matrix = true, .free_bytes = 120 * gib, .own = 64 * gib};
    const gpu_adapter old_card = {.needs_staging = true, .free_bytes = 16 * gib, .own = 16 * gib};
    const gpu_adapter new_card = {
        .needs_staging = true, .has_matrix = true, .free_bytes = 12 * gib, .own = 12 * gib};
    const struct {
        const char *name;
        const gpu_adapter *better, *worse;
        uint64_t model_gib;
    } cases[] = {
        {"hardware", &display, &software, 1},
        {"a card without matrix units, if the model fits it", &old_card, &halo, 10},
        {"a model that fits only the integrated GPU", &halo, &new_card, 60},
        {"a model that fits neither", &new_card, &halo, 240},
        {"a display GPU, even if the model fits only that", &old_card, &display, 20},
        {"matrix units, between two cards", &new_card, &old_card, 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const uint64_t bytes = cases[i].model_gib * gib;
        CHECK(gpu_is_better(cases[i].better, cases[i].worse, bytes) &&
                  !gpu_is_better(cases[i].worse, cases[i].better, bytes) &&
                  gpu_is_better(cases[i].worse, &none, bytes),
              "%s", cases[i].name);
    }
}

#ifdef INFER_VULKAN
#include "vulkan_shim.h"

static disk_path folder;

// Loads a model with no device named. It must give the CPU's logits if `warning` is logged.
static gpu_log load_by_default(const char *verdicts, const char *warning) {
    gpu_log log = {0};
    infer_model *model = model_open(
        DENSE_MODEL,
        (infer_model_options){.gpu_verdict_folder = verdicts, .log = gpu_log_line, .user = &log});
    if (warning) {
        CHECK(strstr(log.warnings, warning) && strstr(log.warnings, "is not used"), "%s",
              log.warnings);
        CHECK(gpu_model_error(model, DENSE_MODEL) == 0, "it runs on the CPU");
    }
    infer_model_free(model);
    return log;
}

static void test_a_right_gpu_is_not_called_wrong(void) {
    const gpu_log log = load_by_default(NULL, NULL);
    CHECK(strstr(log.notices, "comparing") && !strstr(log.warnings, "wrong") &&
              !strstr(log.warnings, "cannot"),
          "%s%s", log.notices, log.warnings);
}

static void test_a_wrong_gpu_is_passed_over(void) {
    shim.is_dry = true;
    load_by_default(NULL, "computes wrong results");
    shim.is_dry = false;
    for (shim.dropped_shader = 1; shim.dropped_shader < 12;
         shim.dropped_shader += check_full() ? 1 : 5)
        load_by_default(NULL, "computes wrong results");
    shim.dropped_shader = 0;
}

static void test_a_named_gpu_is_not_tried(void) {
    gpu_log log = {0};
    shim.is_dry = true;
    infer_model_free(model_open(
        DENSE_MODEL, (infer_model_options){.device = "vulkan", .log = gpu_log_line, .user = &log}));
    shim.is_dry = false;
    CHECK(!strstr(log.notices, "comparing") && !*log.warnings, "%s%s", log.notices, log.warnings);
}

static void test_a_verdict_is_remembered(void) {
    shim.n_calls = 0;
    shim.fail_from = 1;
    load_by_default(folder.text, "out of memory");
    shim.fail_from = 0;
    CHECK(scratch_total_bytes(folder.text, "*.verdict") == 0, "a lack of memory is not");

    shim.is_dry = true;
    load_by_default(folder.text, "computes wrong results");
    shim.n_submits = 0;
    load_by_default(folder.text, "computes wrong results");
    CHECK(shim.n_submits == 0, "the second load made %d submits", shim.n_submits);

    glob_t files = scratch_list(folder.text, "*.verdict");
    for (size_t i = 0; i < files.gl_pathc; i++) scratch_write(files.gl_pathv[i], "cut", 3);
    globfree(&files);
    load_by_default(folder.text, "computes wrong results");
    CHECK(shim.n_submits > 0, "a damaged verdict is reached again");
    shim.is_dry = false;
}

static void test_a_worker_tries_its_gpu(void) {
    infer_error error = {0};
    shim.is_dry = true;
    test_worker *w = worker_start((infer_worker_options){0});
    infer_model_options o = halves(w->address);
    o.device = "cpu";
    infer_model *model = infer_model_load(DENSE_MODEL, &o, &error);
    CHECK(model && gpu_model_error(model, DENSE_MODEL) == 0, "%s", error.message);
    infer_model_free(model);
    worker_stop(w);
    shim.is_dry = false;
}

// Only values that the tuner tries are taken from a file.
static void test_a_tuning_is_recalled(void) {
    node_config config = {.log = &(logger){0}};
    const gpu_options options = {.device = "vulkan:no-matrix", .verdict_folder = folder.text};
    REQUIRE(node_find_gpu(&config, options, NULL), "the device");
    gpu_tuning kept = config.adapter.tuning, expected = kept;
    kept.run = expected.run = 2;
    kept.queries = 48;
    kept.matvec_subgroup = 128;
    CHECK(gpu_remember(&config.adapter, folder.text, "tuning without matrix units", &kept,
                       sizeof kept, NULL) &&
              node_find_gpu(&config, options, NULL) &&
              !memcmp(&config.adapter.tuning, &expected, sizeof expected),
          "a run of %d, and %d queries", config.adapter.tuning.run, config.adapter.tuning.queries);
}

static void test_a_wrong_gpu_is_not_tuned(void) {
    const infer_gpu_timing timing = {
        .device = "vulkan", .verdict_folder = folder.text, .tunes = true};
    infer_error error = {0};
    shim.is_dry = true;
    CHECK(!infer_gpu_time(&timing, NULL, &error) && strstr(error.message, "wrong results"), "%s",
          error.message);
    shim.is_dry = false;
}

// Only a named software device has matrix units, so the trial is called directly.
static void test_wrong_matrix_units_are_left_out_first(void) {
    arena a = {0};
    gguf g;
    gpu_log log = {0};
    node_config config = {.log = &(logger){&log, gpu_log_line}};
    REQUIRE(node_find_gpu(&config, (gpu_options){.device = "vulkan"}, NULL), "the device");
    if (!config.adapter.has_matrix) {
        check_skip("the device has no matrix units");
        return;
    }
    REQUIRE(cpu_configure(&config.cpu, (cpu_options){0}, config.log, NULL) &&
                gguf_open(&g, &(gguf_source){.path = DENSE_MODEL}, &a, NULL),
            "the model");
    shim.dropped_shader = 2;
    shim.drops_only_with_matrix = true;
    gpu_trial(&config, &g, (const char *[2]){0}, NULL);
    shim.dropped_shader = 0;
    shim.drops_only_with_matrix = false;

    // Without them it is right, and then only its speed decides.
    CHECK(!config.adapter.has_matrix && (strstr(log.warnings, "runs without its matrix units") ||
                                         strstr(log.warnings, "is slower")),
          "%s", log.warnings);
    gguf_close(&g);
    arena_free(&a);
}
#endif

int main(void) {
    RUN(test_slowdown);
    RUN(test_ranking);
    if (!gpu_is_here("the trial of a GPU")) return check_summary();
#ifdef INFER_VULKAN
    folder = scratch_make();
    RUN(test_wrong_matrix_units_are_left_out_first);
    shim.poses_as_hardware = true;
    RUN(test_a_right_gpu_is_not_called_wrong);
    RUN(test_a_wrong_gpu_is_passed_over);
    RUN(test_a_named_gpu_is_not_tried);
    RUN(test_a_verdict_is_remembered);
    RUN(test_a_worker_tries_its_gpu);
    shim.poses_as_hardware = false;
    RUN(test_a_tuning_is_recalled);
    RUN(test_a_wrong_gpu_is_not_tuned);
    scratch_remove(folder.text);
#endif
    return check_summary();
}
