// gpu_trial.c: decides whether to use a GPU that the user did not name. Drivers miscompile, and a
// desktop's display GPU is slower than its CPU, so the GPU is first compared with the CPU on small
// synthetic models, for its results and then for its speed.
#include "base/hash.h"
#include "model/architecture.h"
#include "node/gpu_check.h"

// An agent's turn reads about this many tokens for each that it writes.
enum { TRIAL_PROMPT_TOKENS = 10 };

// The timings are of small models, which favour the CPU, so the GPU must lose clearly.
#define TRIAL_MAX_SLOWDOWN 1.25

typedef enum trial_outcome { TRIAL_PASSED, TRIAL_NO_MATRIX, TRIAL_CPU } trial_outcome;

// This is also the content of a verdict's file.
typedef struct trial_verdict {
    uint32_t outcome;
    char reason[252]; // completes "it ..."
} trial_verdict;

typedef struct trial {
    node_config config;
    const char *architecture; // of the check's case that has the model's kinds of block
    const char *const *cache_types;
    bool is_routed;
    uint64_t formats; // a bit for each format id among the model's matrices
    calibration_request timed;
    trial_verdict verdict;
    bool is_lasting; // false after a lack of memory, which may pass
} trial;

// ---- The model

static const char *trial_architecture(const architecture *arch) {
    if (arch->channel_decay) return "glm5-next";
    if (arch->residual != RESIDUAL_PLAIN) return arch->name;
    if (arch->optional_qk_norm) return "minimax-m2";
    if (arch->latent) return "glm-dsa";
    return arch->delta_nets ? "qwen35moe" : arch->name;
}

// The devices are timed in the format that has the most bytes.
static void trial_read_tensors(trial *t, const gguf *g) {
    uint64_t bytes[FORMAT_ID_LIMIT] = {0}, total = 0;
    uint16_t most = FORMAT_Q8_0;
    for (const gguf_tensor *w = g->tensors; w < g->tensors + g->n_tensors; w++) {
        if (w->dims[1] == 1 || w->format->id == FORMAT_I32) continue;
        const format_id id = w->format->id;
        t->formats |= UINT64_C(1) << id;
        t->is_routed |= w->dims[2] > 1;
        total += w->size;
        bytes[id] += w->size;
        if (bytes[id] > bytes[most]) most = (uint16_t)id;
    }
    const node_resources has = node_find_resources(&t->config, 0);
    const uint64_t room = min_u64(machine_free_bytes(has.pools), has.gpu.free_bytes) / 4;
    t->timed = (calibration_request){
        (uint32_t)min_u64(min_u64(total, room), CALIBRATION_MAX_BYTES), {most, most, most}, false};
}

// ---- Results

static void trial_note_error(void *user, const char *name, double error, double tolerance) {
    char *reason = user;
    if (error <= tolerance || *reason) return;
    snprintf(reason, sizeof((trial_verdict){0}).reason, "computes wrong results (%s)", name);
}

static void trial_note_failure(trial *t, const infer_error *err, char *reason) {
    snprintf(reason, sizeof t->verdict.reason, "cannot run (%.200s)", err->message);
    if (err->code == INFER_ERROR_MEMORY) t->is_lasting = false;
}

static void trial_check_case(trial *t, const synthetic_shape *shape, char *reason) {
    infer_error err;
    if (*reason || gpu_check_run(&t->config.adapter, shape, trial_note_error, reason, &err)) return;
    trial_note_failure(t, &err, reason);
}

static void trial_check_results(trial *t, char *reason) {
    synthetic_shape shape;
    for (uint32_t id = 0; id < FORMAT_ID_LIMIT; id++) {
        if (!(t->formats >> id & 1)) continue;
        shape = gpu_check_format_case((format_id)id, t->is_routed);
        trial_check_case(t, &shape, reason);
    }

    // The cache's types get float weights, since the devices' rounding of others would flip codes.
    if (t->cache_types[0] || t->cache_types[1]) {
        shape = gpu_check_format_case(FORMAT_F16, false);
        memcpy(shape.cache_types, t->cache_types, sizeof shape.cache_types);
        trial_check_case(t, &shape, reason);
    }
    for (int i = 0; gpu_check_case(i, &shape); i++) {
        if (strcmp(shape.architecture, "qwen3moe") == 0) break; // the rest are the formats
        if (strcmp(shape.architecture, t->architecture) == 0) trial_check_case(t, &shape, reason);
    }
}

// ---- Speed

// The time for each weight, which is taken to be a byte.
static double trial_turn_seconds(node_speed speed) {
    return 1.0 / speed.read_rate + TRIAL_PROMPT_TOKENS / (double)speed.multiply_adds;
}

double gpu_trial_slowdown(node_speed on_gpu, node_speed on_cpu) {
    return trial_turn_seconds(on_gpu) / trial_turn_seconds(on_cpu);
}

static bool trial_time(const trial *t, bool uses_gpu, node_speed *speed, infer_error *err) {
    node_config config = t->config;
    calibration c = {0};
    if (!uses_gpu) config.gpu.free_bytes = 0;
    const bool ok = calibration_run(&c, &config, t->timed, speed, err);
    calibration_close(&c);
    return ok;
}

static void trial_check_speed(trial *t, char *reason) {
    node_speed on_gpu, on_cpu;
    infer_error err;
    if (!trial_time(t, true, &on_gpu, &err) || !trial_time(t, false, &on_cpu, &err)) {
        trial_note_failure(t, &err, reason);
        return;
    }
    const double slowdown = gpu_trial_slowdown(on_gpu, on_cpu);
    if (slowdown > TRIAL_MAX_SLOWDOWN)
        snprintf(reason, sizeof t->verdict.reason,
                 "is slower: it takes %.1f times as long as the CPU", slowdown);
}

// ---- The verdict

static void trial_run(void *context) {
    trial *t = context;
    trial_verdict *v = &t->verdict;
    for (v->outcome = TRIAL_PASSED; v->outcome < TRIAL_CPU; v->outcome++) {
        if (v->outcome == TRIAL_NO_MATRIX) {
            if (!t->config.adapter.has_matrix) continue;
            t->config.adapter.has_matrix = false;
        }
        char reason[sizeof v->reason] = "";
        trial_check_results(t, reason);
        if (!*reason) trial_check_speed(t, reason);
        if (!*reason) return;
        memcpy(v->reason, reason, sizeof reason);
    }
}

static void trial_find_path(char path[STORE_PATH_BYTES], const gpu_adapter *adapter,
                            const char *folder, const char *subject) {
    const uint64_t id = hash_checksum(adapter->driver_id, INFER_VERSION, strlen(INFER_VERSION));
    snprintf(path, STORE_PATH_BYTES, "%s/%016" PRIx64 ".verdict", folder,
             hash_checksum(id, subject, strlen(subject)));
}

bool gpu_recall(const gpu_adapter *adapter, const char *folder, const char *subject, void *bytes,
                size_t size) {
    char path[STORE_PATH_BYTES];
    trial_find_path(path, adapter, folder, subject);
    file f;
    const bool ok =
        file_open(&f, path, NULL) && f.size == size && file_read(&f, bytes, 0, size, NULL);
    file_close(&f);
    return ok;
}

bool gpu_remember(const gpu_adapter *adapter, const char *folder, const char *subject,
                  const void *bytes, size_t size, infer_error *err) {
    char path[STORE_PATH_BYTES];
    trial_find_path(path, adapter, folder, subject);
    store_writer w;
    if (!store_prepare(folder, "keep what is known of a GPU", err)) return false;
    store_begin(&w, path);
    store_append(&w, bytes, size);
    if (!store_finish(&w, true, "keep what is known of a GPU", err)) return false;
    system_close(w.descriptor);
    return true;
}

// The tuning counts too, since a driver may get only some pipelines wrong.
static void trial_name_subject(char subject[256], const trial *t) {
    const cpu_config *on_cpu = &t->config.cpu;
    const gpu_tuning *tuning = &t->config.adapter.tuning;
    snprintf(subject, 256, "%s %d %" PRIx64 " %s %s %d %s %d %d %" PRIx64, t->architecture,
             t->is_routed, t->formats, t->cache_types[0] ? t->cache_types[0] : "",
             t->cache_types[1] ? t->cache_types[1] : "", ilogb(t->timed.n_bytes + 1.0),
             on_cpu->kernels->name, on_cpu->n_threads, on_cpu->n_threads_batch,
             hash_checksum(0, tuning, sizeof *tuning));
}

static bool trial_recall(trial *t, const char *folder, const char *subject) {
    trial_verdict v;
    if (!gpu_recall(&t->config.adapter, folder, subject, &v, sizeof v)) return false;
    if (v.outcome > TRIAL_CPU || v.reason[sizeof v.reason - 1] != 0) return false;
    t->verdict = v;
    return true;
}

static void trial_apply(node_config *config, const trial_verdict *v) {
    if (v->outcome == TRIAL_PASSED) return;
    if (v->outcome == TRIAL_NO_MATRIX) {
        log_line(config->log, INFER_LOG_WARNING,
                 "%s runs without its matrix units, since with them it %s", config->gpu.name,
                 v->reason);
        config->adapter.has_matrix = false;
        return;
    }
    log_line(config->log, INFER_LOG_WARNING,
             "%s is not used, since it %s; to use it anyway, name it as the device",
             config->gpu.name, v->reason);
    config->adapter = (gpu_adapter){0};
    config->gpu = (node_gpu){0};
}

void gpu_trial(node_config *config, const gguf *g, const char *const cache_types[2],
               const char *folder) {
    if (config->gpu.free_bytes == 0) return;
    const architecture *arch = architecture_find(g, NULL);
    if (!arch) return; // the load will fail, and say why
    trial t = {.config = *config,
               .architecture = trial_architecture(arch),
               .cache_types = cache_types,
               .is_lasting = true};
    trial_read_tensors(&t, g);
    t.config.log = &(logger){0};
    char subject[256];
    trial_name_subject(subject, &t);
    if (!folder || !trial_recall(&t, folder, subject)) {
        log_line(config->log, INFER_LOG_NOTICE, "comparing %s with the CPU", config->gpu.name);
        gpu_with_driver(trial_run, &t);
        if (folder && t.is_lasting)
            gpu_remember(&config->adapter, folder, subject, &t.verdict, sizeof t.verdict, NULL);
    }
    trial_apply(config, &t.verdict);
}

#undef TRIAL_MAX_SLOWDOWN
