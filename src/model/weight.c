// weight.c: reads a weight's rows from its file. Messages name the file.
#include "model/weight.h"
#include "base/number.h"

static bool weight_read(const weight *w, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (file_read(w->tensor->file, to, offset, size, err)) return true;
    error_prefix(err, w->tensor->file->name);
    return false;
}

// Reads rows of a transposed weight, as F16. They are columns [first, first + n) of each stored
// row, and must lie within one aligned run of 256 columns.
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

// Reads rows of a weight whose columns are cut. The stored rows are contiguous in the file, so
// short rows are read many at a time and cut in memory. Of a long row, only the kept columns are
// read.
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

// Reads part of a row from byte `at` on, stopping at the end of a run of kept columns. Returns the
// number of bytes, or 0 on failure.
static size_t weight_read_piece(const weight *w, int expert, int row, size_t at, uint8_t *to,
                                size_t most, infer_error *err) {
    const size_t block_bytes = (size_t)w->format->block_bytes, within = at % block_bytes;
    const cut_run run =
        cut_find(&w->column_cut, (int)(at / block_bytes) * w->format->block_weights);
    size_t size =
        min_u64(min_u64(format_bytes(w->format, run.n) - within, weight_row_bytes(w) - at), most);
    size_t skipped =
        format_bytes(w->format, run.first - cut_find(&w->column_cut, 0).first) + within;
    return weight_read(w, to, weight_row_offset(w, expert, row) + skipped, size, err) ? size : 0;
}

bool weight_read_bytes(const weight *w, uint8_t *to, uint64_t at, size_t size, infer_error *err) {
    const size_t row_bytes = weight_row_bytes(w);
    while (size > 0) {
        const int expert = (int)(at / row_bytes / (uint64_t)w->n_out);
        const int row = (int)(at / row_bytes % (uint64_t)w->n_out);
        size_t n_read = 0;
        if (at % row_bytes == 0 && size >= row_bytes) {
            const int n_rows = (int)min_u64(size / row_bytes, (uint64_t)(w->n_out - row));
            if (!weight_read_rows(w, expert, row, n_rows, to, row_bytes, err)) return false;
            n_read = (size_t)n_rows * row_bytes;
        } else {
            n_read = weight_read_piece(w, expert, row, at % row_bytes, to, size, err);
            if (n_read == 0) return false;
        }
        to += n_read;
        at += n_read;
        size -= n_read;
    }
    return true;
}

// Decodes value `index` of a tensor whose bytes are in memory.
static float weight_decode_value(const format *f, const uint8_t *bytes, uint64_t index) {
    const uint64_t per_block = (uint64_t)f->block_weights;
    float block[256];
    format_to_floats(f, bytes + index / per_block * (uint64_t)f->block_bytes, block,
                     f->block_weights);
    return block[index % per_block];
}

bool weight_read_vector(const weight *w, float *values, uint8_t *scratch, infer_error *err) {
    const gguf_tensor *t = w->tensor;
    if (!weight_read(w, scratch, t->offset, (size_t)t->size, err)) return false;
    for (int expert = 0; expert < w->n_experts; expert++, values += round_up(w->n_out, GROUP)) {
        for (int i = 0; i < w->n_out; i++) {
            const uint64_t index =
                w->is_transposed
                    ? weight_stored_row(w, 0, i) * (uint64_t)w->n_experts + (uint64_t)expert
                    : weight_stored_row(w, expert, i);
            values[i] = weight_decode_value(t->format, scratch, index);
        }
    }
    return true;
}
