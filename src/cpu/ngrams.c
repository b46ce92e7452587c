// ngrams.c: OP_NGRAMS, which hashes each token's n-grams and reads their rows from the model's
// file. The table is too large to load, and a token needs only a few scattered rows. All of a
// step's rows are asked for before any is read, so that the disk works on them together.
#include "cpu/context.h"

// The token `back` places before a row, or -1.
static infer_token ngrams_token(const cpu_job *j, int row, int back) {
    const step *s = j->cpu->step;
    const struct row_place place = j->cpu->rows[row];
    const int at = place.position - s->spans[place.span].position - back;
    return at >= 0 ? s->tokens[row - back]
                   : s->contexts[place.span].tokens[NGRAM_MAX_SIZE - 1 + at];
}

// Finds each head's row of the table. An n-gram's hash is the XOR of its tokens, each times its
// multiplier.
static void ngrams_find(const cpu_job *j, int row, int *indices) {
    const ngram_table *t = j->cpu->net->ngrams;
    uint64_t hash = (uint64_t)ngrams_token(j, row, 0) * t->multipliers[0];
    bool is_past_boundary = false;
    for (int back = 1, head = 0; back < t->size; back++) {
        const infer_token token = ngrams_token(j, row, back);
        is_past_boundary |= token < 0 || token == t->boundary;
        hash ^= (uint64_t)(is_past_boundary ? t->boundary : token) * t->multipliers[back];
        for (int i = 0; i < t->heads_per_length; i++, head++)
            indices[head] = t->first_rows[head] + (int)(hash % (uint64_t)t->n_rows[head]);
    }
}

// A task is one head of one row. The first stage asks for the rows, and the second reads them.
void cpu_ngrams(const cpu_job *j) {
    const weight *table = j->cpu->net->ngrams->rows;
    const file *f = table->tensor->file;
    const int n_heads = ngram_heads(j->cpu->net->ngrams);
    const size_t size = weight_row_bytes(table);
    int indices[NGRAM_MAX_HEADS] = {0};
    uint8_t bytes[NGRAM_MAX_WIDTH * sizeof(float)];
    int found = -1;
    if (!j->cpu->step->contexts) return;
    j->thread->has_next_stage = j->thread->stage == 0;
    for_each_task (task, j->thread, j->n_rows * n_heads) {
        const int row = task / n_heads, head = task % n_heads;
        float *out = job_row(j, j->op->out[0], row) + (size_t)head * (size_t)table->n_in;
        if (row != found) ngrams_find(j, row, indices);
        found = row;
        const int index = indices[head];
        const uint64_t offset = weight_row_offset(table, 0, index);
        const uint8_t *held = cpu_stored_panel(j->cpu, table, 0, index / PANEL_ROWS);
        if (j->thread->stage == 0)
            file_read_ahead(f, offset, size);
        else if (held) // the model was loaded from memory
            format_to_floats(table->format, held + (size_t)(index % PANEL_ROWS) * size, out,
                             table->n_in);
        else if (file_read(f, bytes, offset, size, &j->ws->fault))
            format_to_floats(table->format, bytes, out, table->n_in);
    }
}

bool cpu_check_ngrams(const cpu *c, infer_error *err) {
    const file *f = c->net->ngrams->rows->tensor->file;
    bool ok = true;
    for (int i = 0; i < max_int(c->config.n_threads, c->config.n_threads_batch); i++) {
        infer_error *fault = &c->workspaces[i].fault;
        if (fault->code) ok = FAIL(err, fault->code, "%s: %s", f->name, fault->message);
        fault->code = INFER_OK;
    }
    if (ok && c->step->contexts && file_has_changed(f))
        return FAIL(err, INFER_ERROR_SYSTEM,
                    "%s has changed, and its n-gram table is read as it is needed; load the model "
                    "again",
                    f->name);
    return ok;
}
