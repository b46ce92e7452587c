// ngrams.c: OP_NGRAMS, which reads the embeddings of each token's n-grams, or its per-layer
// inputs, from the model's file.
//
// The table is too large to load, and a token needs only a few scattered rows. A step first asks
// the system for all of its rows, and for those of the prompt's next batch, so that the disk works
// while the layers are computed. Asking blocks once the disk's queue is full, so a thread does it.
#include "cpu/context.h"

enum { NGRAMS_FEW = 128 }; // rows of the table that are asked for without a thread

// Finds each head's row for the token at `position`, and returns the end of the list. An n-gram's
// hash is the XOR of its tokens, each times its multiplier.
static int *ngrams_find(const ngram_table *t, const infer_token *tokens, int position, int *rows) {
    uint64_t hash = (uint64_t)tokens[position] * t->multipliers[0];
    bool is_past_boundary = false;
    for (int back = 1, head = 0; back < t->size; back++) {
        is_past_boundary |= back > position || tokens[position - back] == t->boundary;
        hash ^= (uint64_t)(is_past_boundary ? t->boundary : tokens[position - back]) *
                t->multipliers[back];
        for (int i = 0; i < t->heads_per_length; i++, head++)
            *rows++ = t->first_rows[head] + (int)(hash % (uint64_t)t->n_rows[head]);
    }
    return rows;
}

static void *ngrams_ask(void *context) {
    const cpu *c = context;
    const weight *table = c->net->ngrams->rows;
    for (int i = 0; i < c->ngrams.n_rows && !c->ngrams.is_stopping; i++)
        file_read_ahead(table->tensor->file, weight_row_offset(table, 0, c->ngrams.rows[i]),
                        weight_row_bytes(table));
    return NULL;
}

void cpu_stop_ngrams(cpu *c) {
    c->ngrams.is_stopping = true;
    if (c->ngrams.has_thread) pthread_join(c->ngrams.thread, NULL);
    c->ngrams.has_thread = false;
    c->ngrams.is_stopping = false;
}

void cpu_start_ngrams(cpu *c) {
    const ngram_table *t = c->net->ngrams;
    const step *s = c->step;
    ngram_reads *reads = &c->ngrams;
    cpu_stop_ngrams(c);
    for (const op *o = c->first_op; o < c->end_op; o++)
        if (o->kind == OP_NGRAMS) reads->op = o;
    int *end = reads->rows, n_ahead = c->config.n_batch;
    for (int row = 0; row < s->n_rows; row++)
        end = ngrams_find(t, s->contexts[c->rows[row].span].tokens, c->rows[row].position, end);
    for (int i = 0; i < s->n_spans; i++) {
        int position = s->spans[i].position + s->spans[i].n_rows;
        for (; position < s->contexts[i].n_tokens && n_ahead > 0; position++, n_ahead--)
            end = ngrams_find(t, s->contexts[i].tokens, position, end);
    }
    reads->n_rows = (int)(end - reads->rows);
    reads->has_thread =
        reads->n_rows > NGRAMS_FEW && thread_start(&reads->thread, ngrams_ask, c, NULL);
    if (!reads->has_thread) ngrams_ask(c);
}

// A long row is read from the file in pieces.
static void ngrams_read_row(const cpu_job *j, const weight *table, int row, float *out) {
    const uint8_t *held = cpu_stored_panel(j->cpu, table, 0, row / PANEL_ROWS);
    if (held) { // the model was loaded from memory
        format_to_floats(table->format, held + (size_t)(row % PANEL_ROWS) * weight_row_bytes(table),
                         out, table->n_in);
        return;
    }
    uint8_t bytes[NGRAM_MAX_WIDTH * sizeof(float)];
    for (int at = 0; at < table->n_in; at += NGRAM_MAX_WIDTH) {
        const int n = min_int(table->n_in - at, NGRAM_MAX_WIDTH);
        const uint64_t offset = weight_row_offset(table, 0, row) + format_bytes(table->format, at);
        if (!file_read(table->tensor->file, bytes, offset, format_bytes(table->format, n),
                       &j->ws->fault))
            return;
        format_to_floats(table->format, bytes, out + at, n);
    }
}

// The threads go through the list together, in the order in which its rows were asked for.
void cpu_ngrams(const cpu_job *j) {
    if (j->op != j->cpu->ngrams.op) return;
    const ngram_table *t = j->cpu->net->ngrams;
    const int n_heads = ngram_heads(t), width = t->rows->n_in;
    for (int i = j->thread->index; i < j->n_rows * n_heads; i += j->thread->n_threads) {
        float *out = job_row(j, j->op->out[0], i / n_heads) + (size_t)(i % n_heads) * (size_t)width;
        ngrams_read_row(j, t->rows, j->cpu->ngrams.rows[i], out);
        if (t->scale != 1) j->kernels->scale(out, out, t->scale, NULL, width);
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
    if (ok && file_has_changed(f))
        return FAIL(
            err, INFER_ERROR_SYSTEM,
            "%s has changed, and a table of embeddings is read from it as it is needed; load "
            "the model again",
            f->name);
    return ok;
}
