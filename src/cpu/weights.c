// weights.c: reads weights into the layout that the kernels want, and hands them out.
// Each thread reads a panel's rows into its staging area and packs them into their final place, so
// there is never a second copy. Mapped matrices are packed in the same way each time they are used.
#include "base/machine.h"
#include "cpu/context.h"

#include <stdatomic.h>

enum { WEIGHTS_ROUND_BYTES = 64 << 20 }; // read between two reports of progress

static int weights_panels(const weight *w) { return divide_up(w->n_out, PANEL_ROWS); }
static size_t weights_panel_bytes(const weight *w) { return PANEL_ROWS * weight_row_bytes(w); }

static uint64_t weights_panel_offset(const weight *w, int expert, int panel) {
    uint64_t index = (uint64_t)expert * (uint64_t)weights_panels(w) + (uint64_t)panel;
    return index * weights_panel_bytes(w);
}

uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w) {
    if (!network_uses(config->plan->net, config->blocks, w)) return 0;
    if (w->role == WEIGHT_VECTOR) return (uint64_t)round_up(w->n_out, PANEL_ROWS) * sizeof(float);
    return config->mapped ? 0 : weights_panel_offset(w, w->n_experts, 0);
}

size_t cpu_staging_bytes(const weight *w) {
    return w->role == WEIGHT_VECTOR ? (size_t)w->tensor->size : weights_panel_bytes(w);
}

// ---- Using

const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel) {
    const uint8_t *panels = j->cpu->weights[w->id], *rows[PANEL_ROWS];
    if (panels) return panels + weights_panel_offset(w, expert, panel);
    for (int r = 0; r < PANEL_ROWS; r++) {
        int row = min_int(panel * PANEL_ROWS + r, w->n_out - 1);
        rows[r] = w->tensor->file->memory + weight_row_offset(w, expert, row);
    }
    panel_pack(j->ws->staging, rows, w->tensor->format, weight_row_bytes(w));
    return j->ws->staging;
}

static const uint8_t *weights_row(const cpu_job *j, const weight *w, int row) {
    const uint8_t *data = j->cpu->weights[w->id];
    if (!data) return w->tensor->file->memory + weight_row_offset(w, 0, row);
    if (w->role == WEIGHT_TABLE) return data + (size_t)row * weight_row_bytes(w);
    panel_extract(j->ws->staging, cpu_panel(j, w, 0, row / PANEL_ROWS), row % PANEL_ROWS,
                  w->tensor->format, 0, weight_row_bytes(w));
    return j->ws->staging;
}

void cpu_embed(const cpu_job *j) {
    const weight *table = j->op->block->vocabulary.matrix;
    for (int row = job_first_row(j, 0); row < job_first_row(j, 1); row++)
        format_to_floats(table->tensor->format, weights_row(j, table, j->cpu->step->tokens[row]),
                         job_row(j, j->op->out[0], row), table->n_in);
}

// ---- Loading

// A run of one weight's panels, counted across its experts.
typedef struct weights_round {
    const cpu *cpu;
    const weight *weight;
    uint8_t *destination;
    int first, n_panels;
    atomic_bool failed;
    infer_error *err; // written by the first thread to fail
} weights_round;

static bool weights_load_panel(const weights_round *round, int index, uint8_t *staging,
                               infer_error *err) {
    const weight *w = round->weight;
    int expert = index / weights_panels(w), panel = index % weights_panels(w);
    int first = panel * PANEL_ROWS, n_rows = min_int(PANEL_ROWS, w->n_out - first);
    size_t row_bytes = weight_row_bytes(w);
    uint8_t *place = round->destination + weights_panel_offset(w, expert, panel);
    uint8_t *to = w->role == WEIGHT_TABLE ? place : staging;
    if (!weight_read_rows(w, expert, first, n_rows, to, row_bytes, err)) return false;
    const uint8_t *rows[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) rows[r] = to + (size_t)min_int(r, n_rows - 1) * row_bytes;
    if (to == staging) panel_pack(place, rows, w->tensor->format, row_bytes);
    return true;
}

static void weights_load_round(pool_thread *thread, void *context) {
    weights_round *round = context;
    uint8_t *staging = round->cpu->workspaces[thread->index].staging;
    infer_error err;
    for (int task; (task = pool_next(thread, round->n_panels)) >= 0;) {
        if (weights_load_panel(round, round->first + task, staging, &err)) continue;
        if (!atomic_exchange(&round->failed, true) && round->err) *round->err = err;
        return;
    }
}

// `done` is how many of the `total` bytes come before this weight.
static bool weights_load_matrix(const cpu *c, const weight *w, uint8_t *destination,
                                const monitor *m, uint64_t done, uint64_t total, infer_error *err) {
    int n_panels = w->n_experts * weights_panels(w);
    int n_threads = max_int(c->config.n_threads, c->config.n_threads_batch);
    int per_round = max_int((int)(WEIGHTS_ROUND_BYTES / weights_panel_bytes(w)), n_threads);
    for (int first = 0; first < n_panels; first += per_round) {
        weights_round round = {
            c, w, destination, first, min_int(per_round, n_panels - first), .err = err};
        if (!monitor_report(m, done + (uint64_t)first * weights_panel_bytes(w), total, err))
            return false;
        pool_run(c->pool, n_threads, weights_load_round, &round);
        if (round.failed) return false;
    }
    return true;
}

bool cpu_load_weights(cpu *c, const monitor *m, infer_error *err) {
    uint64_t total = cpu_measure(&c->config).weights, done = 0;
    uint8_t *memory = arena_reserve(&c->arena, (size_t)total, 1, err);
    if (!memory) return false;
    machine_prefer_huge_pages(memory, (size_t)total);
    for (const weight *w = c->net->weights; w < c->net->weights + c->net->n_weights; w++) {
        uint64_t size = cpu_weight_bytes(&c->config, w);
        void *place = memory + done;
        c->weights[w->id] = size ? place : NULL;
        if (size == 0) continue;
        if (!gguf_fetch(c->net->gguf, w->tensor, err)) return false;
        if (w->role == WEIGHT_VECTOR ? !weight_read_vector(w, memset(place, 0, (size_t)size),
                                                           c->workspaces[0].staging, err)
                                     : !weights_load_matrix(c, w, place, m, done, total, err))
            return false;
        done += size;
    }
    return monitor_report(m, total, total, err);
}
