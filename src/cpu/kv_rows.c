// kv_rows.c: gathers the keys and values that a query attends to, from a cache of plain rows.
#include "cpu/kv.h"

// One key of one of an attention block's caches.
typedef struct kv_place {
    const attention *cache;
    int index;
} kv_place;

// Item `at` of a row's list of keys; see attention_count_keys.
static kv_place kv_find_listed(const cpu_job *j, int row, int at) {
    const attention *a = j->op->attention;
    const int n = j->cpu->rows[row].position + 1;
    const float *selection = job_row(j, j->op->in[1], row);
    if (a->window) {
        const int n_recent = min_int(n, a->window), item = at - n_recent;
        if (item < 0) return (kv_place){a, n + item};
        const int n_pooled = n / a->compressed->pooling.ratio;
        return (kv_place){a->compressed,
                          a->n_selected ? job_index(selection[item], n_pooled) : item};
    }
    const int run = a->selected_run, n_runs = n / run, item = at / run;
    const bool is_whole = item < min_int(n_runs, a->n_selected);
    return (kv_place){a, (is_whole ? job_index(selection[item], n_runs) : n_runs) * run + at % run};
}

void kv_find_rows(const cpu_job *j, int row, int kv_head, int start, int n, kv_rows *found) {
    const attention *a = j->op->attention;
    const cpu_session *session = j->cpu->span_sessions[j->cpu->rows[row].span];
    const size_t row_bytes = attention_row_bytes(a);
    kv_place last = {0};
    uint8_t *chunk = NULL;
    const uint16_t *scales[2] = {NULL, NULL};
    for (int i = 0; i < round_up(n, PANEL_ROWS); i++) {
        const int at = start + min_int(i, n - 1);
        const kv_place p = attention_lists_keys(a) ? kv_find_listed(j, row, at) : (kv_place){a, at};
        const size_t within = (size_t)p.index % KV_CHUNK;
        if (i == 0 || p.cache != last.cache || p.index / KV_CHUNK != last.index / KV_CHUNK) {
            chunk = kv_find_chunk(j->cpu, session, p.cache, p.index / KV_CHUNK, kv_head);
            scales[KV_KEY] = kv_scales(a, chunk, KV_KEY);
            scales[KV_VALUE] = kv_scales(a, chunk, KV_VALUE);
        }
        last = p;
        found->rows[i] = chunk + within * row_bytes;
        for (kv_side side = KV_KEY; side <= KV_VALUE && a->is_int16; side++)
            found->scales[side][i] = scales[side][within];
    }
}

// A pair of integers is packed as one float would be.
const int16_t *kv_pack_keys(const cpu_job *j, const kv_rows *found, int first) {
    panel_pack(j->ws->kv_panel, found->rows + first, format_find(FORMAT_F32),
               kv_key_bytes(j->op->attention));
    return (const int16_t *)j->ws->kv_panel;
}

static void kv_interleave(int16_t *restrict to, const int16_t *restrict even,
                          const int16_t *restrict odd) {
    for (size_t i = 0; i < PANEL_ROWS; i++) {
        to[2 * i] = even[i];
        to[2 * i + 1] = odd[i];
    }
}

const int16_t *kv_pack_values(const cpu_job *j, const kv_rows *found, int first, int n) {
    const size_t offset = kv_value_offset(j->op->attention) + (size_t)first * sizeof(int16_t);
    int16_t *panel = (int16_t *)j->ws->kv_panel;
    for (size_t i = 0; i < (size_t)n; i += 2)
        kv_interleave(panel + i * PANEL_ROWS, (const int16_t *)(found->rows[i] + offset),
                      (const int16_t *)(found->rows[i + 1] + offset));
    return panel;
}
