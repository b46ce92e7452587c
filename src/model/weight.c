// weight.c: reads a weight's rows from its file. Messages name the file.
#include "base/number.h"
#include "model/network.h"

static bool weight_read(const weight *w, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (file_read(w->tensor->file, to, offset, size, err)) return true;
    error_prefix(err, w->tensor->file->name);
    return false;
}

// Rows [first, first + n) are that many columns of each stored row, and lie within one run of 256.
static bool weight_read_columns(const weight *w, int expert, int first, int n, uint8_t *to,
                                size_t stride, infer_error *err) {
    const format *f = w->tensor->format;
    const weight stored = {
        .tensor = w->tensor, .format = f, .rows = w->rows, .n_in = w->n_out, .n_out = w->n_in};
    int start = first / f->block_weights * f->block_weights,
        count = round_up(first + n - start, f->block_weights);
    uint8_t blocks[256 * sizeof(float)];
    float values[256];
    for (int i = 0; i < w->n_in && n > 0; i++) {
        if (!weight_read(w, blocks, weight_row_offset(&stored, expert, i) + format_bytes(f, start),
                         format_bytes(f, count), err))
            return false;
        format_to_floats(f, blocks, values, count);
        for (int row = 0; row < n; row++)
            memcpy(to + (size_t)row * stride + 2 * (size_t)i,
                   &(uint16_t){half_from_float(values[first - start + row])}, 2);
    }
    return true;
}

// Rows that are cut by columns follow each other in the file. Short ones are read many at a time.
static bool weight_read_parts(const weight *w, int expert, int first, int n, uint8_t *to,
                              size_t stride, infer_error *err) {
    uint8_t stored[32 << 10];
    const cut_run *runs = w->column_cut.runs, *end = runs + w->column_cut.n_runs;
    const size_t row_bytes = weight_stored_row_bytes(w), per_read = sizeof stored / row_bytes;
    uint64_t offset = weight_row_offset(w, expert, first) - format_bytes(w->format, runs->first);
    for (int row = 0; row < n; row++, offset += row_bytes) {
        size_t index = per_read ? (size_t)row % per_read : 0;
        if (per_read && index == 0 &&
            !weight_read(w, stored, offset, min_u64(per_read, (size_t)(n - row)) * row_bytes, err))
            return false;
        uint8_t *part = to + (size_t)row * stride;
        for (const cut_run *run = runs; run < end; run++) {
            size_t at = format_bytes(w->format, run->first), size = format_bytes(w->format, run->n);
            if (per_read)
                memcpy(part, stored + index * row_bytes + at, size);
            else if (!weight_read(w, part, offset + at, size, err))
                return false;
            part += size;
        }
    }
    return true;
}

bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to, size_t stride,
                      infer_error *err) {
    if (w->is_transposed) return weight_read_columns(w, expert, first, n, to, stride, err);
    if (w->column_cut.n_runs) return weight_read_parts(w, expert, first, n, to, stride, err);
    size_t row_bytes = weight_row_bytes(w);
    for (int row = 0, run = 1; row < n; row += run) {
        cut_run kept = cut_find(&w->row_cut, first + row);
        if (stride == row_bytes)
            run = min_int(min_int(n - row, kept.n), w->rows.run - kept.first % w->rows.run);
        if (!weight_read(w, to + (size_t)row * stride, weight_row_offset(w, expert, first + row),
                         (size_t)run * row_bytes, err))
            return false;
    }
    return true;
}

bool weight_read_vector(const weight *w, float *values, uint8_t *scratch, infer_error *err) {
    const gguf_tensor *t = w->tensor;
    if (!weight_read(w, scratch, t->offset, (size_t)t->size, err)) return false;
    for (int expert = 0; expert < w->n_experts; expert++, values += round_up(w->n_out, GROUP))
        for (int i = 0; i < w->n_out; i++)
            format_to_floats(t->format, scratch + (weight_row_offset(w, expert, i) - t->offset),
                             &values[i], 1);
    return true;
}
