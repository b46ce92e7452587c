// indexer.c: OP_INDEX, which chooses the positions that sparse attention (DSA) attends to. It takes
// a few rows at a time, so that their scores need little memory. All threads score the chunks of
// those rows, and then one thread for each row picks the top k.
#include "cpu/kv.h"

// Maps a score to an unsigned integer that sorts in the same order. Adding 0 turns -0 into 0.
static uint32_t indexer_rank(float score) {
    uint32_t bits = float_to_bits(score + 0.0F);
    return bits >> 31 ? ~bits : bits | UINT32_C(1) << 31;
}

// The keys that a row can choose from.
static int indexer_count(const cpu_job *j, int row) {
    return attention_count_keys(j->op->attention, j->cpu->rows[row].position + 1);
}

static void indexer_score(const cpu_job *j, int row, int chunk, uint32_t *ranks) {
    const attention *a = j->op->attention;
    struct row_place place = j->cpu->rows[row];
    int n = min_int(indexer_count(j, row) - chunk * KV_CHUNK, KV_CHUNK);
    int n_padded = round_up(n, SUM_LANES);
    if (n <= 0 || indexer_count(j, row) <= j->op->out[0].width) return;
    for (int head = 0; head < a->n_heads; head++)
        j->ws->tile_floats[head] =
            job_row(j, j->op->in[0], row) + (size_t)head * (size_t)a->head_dim;
    cpu_score_keys(j, kv_chunk(j, place.span, chunk, 0), NULL, n, a->n_heads);
    float total[KV_CHUNK] = {0};
    for (int head = 0; head < a->n_heads; head++) {
        float *scores = j->ws->scores + (size_t)head * SCORE_STRIDE;
        for (int i = 0; i < KV_CHUNK; i++) scores[i] = scores[i] > 0 ? scores[i] : 0;
        const float gate = a->gate ? job_row(j, j->op->in[1], row)[head] : 1;
        j->kernels->blend(total, 1, scores, gate, n_padded);
    }
    for (int i = 0; i < n; i++) ranks[chunk * KV_CHUNK + i] = indexer_rank(total[i]);
}

// Top-k by radix select: finds the lowest rank that is chosen, a byte at a time, and then lists the
// chosen positions in order. Among equal ranks, the earliest positions win.
static void indexer_choose(const uint32_t *ranks, int n, float *chosen, int n_chosen) {
    uint32_t threshold = 0;
    int n_equal = n_chosen, at = 0;
    for (int shift = 24; shift >= 0 && n > n_chosen; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        // Counts only the ranks whose higher bytes match the threshold's, without a branch.
        for (int i = 0; i < n; i++)
            counts[ranks[i] >> shift & 255] += (ranks[i] ^ threshold) >> shift < 256;
        for (; counts[byte] < n_equal; byte--) n_equal -= counts[byte];
        threshold |= (uint32_t)byte << shift;
    }
    for (int i = 0; i < n; i++) {
        bool is_chosen = n <= n_chosen || ranks[i] > threshold;
        if (!is_chosen && ranks[i] == threshold && n_equal > 0) {
            is_chosen = true;
            n_equal--;
        }
        if (is_chosen) chosen[at++] = (float)i;
    }
    while (at < n_chosen) chosen[at++] = 0;
}

// The rows are taken n_ranked_rows at a time, in two stages: one scores, and the next chooses.
void cpu_index(const cpu_job *j) {
    const size_t stride = (size_t)j->cpu->config.n_ctx;
    const int first = j->thread->stage / 2 * j->cpu->n_ranked_rows;
    const int n_rows = min_int(j->cpu->n_ranked_rows, j->n_rows - first);
    const bool is_scoring = j->thread->stage % 2 == 0;
    j->thread->has_next_stage = is_scoring || first + n_rows < j->n_rows;
    if (is_scoring) {
        int n_chunks = 0;
        for (int i = 0; i < n_rows; i++)
            n_chunks = max_int(n_chunks, divide_up(indexer_count(j, first + i), KV_CHUNK));
        for_each_task (task, j->thread, n_rows * n_chunks)
            indexer_score(j, first + task % n_rows, task / n_rows,
                          j->cpu->ranks + (size_t)(task % n_rows) * stride);
    } else {
        for_each_task (task, j->thread, n_rows)
            indexer_choose(j->cpu->ranks + (size_t)task * stride, indexer_count(j, first + task),
                           job_row(j, j->op->out[0], first + task), j->op->out[0].width);
    }
}
