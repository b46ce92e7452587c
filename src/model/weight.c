// weight.c: reads a weight's rows from its file. Messages name the file.
#include "model/network.h"

static bool weight_read(const weight *w, void *to, uint64_t offset, size_t size, infer_error *err) {
    if (file_read(w->tensor->file, to, offset, size, err)) return true;
    error_prefix(err, w->tensor->file->name);
    return false;
}

bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to, size_t stride,
                      infer_error *err) {
    size_t row_bytes = weight_row_bytes(w);
    for (int row = 0, run = 1; row < n; row += run) {
        if (stride == row_bytes) run = min_int(n - row, w->rows.run - (first + row) % w->rows.run);
        if (!weight_read(w, to + (size_t)row * stride, weight_row_offset(w, expert, first + row),
                         (size_t)run * row_bytes, err))
            return false;
    }
    return true;
}

bool weight_read_vector(const weight *w, float *values, uint8_t *scratch, infer_error *err) {
    const gguf_tensor *t = w->tensor;
    if (!weight_read(w, scratch, t->offset, (size_t)t->size, err)) return false;
    for (int i = 0; i < w->n_out; i++)
        format_to_floats(t->format, scratch + (weight_row_offset(w, 0, i) - t->offset), &values[i],
                         1);
    return true;
}
