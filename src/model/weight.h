// weight.h: a weight is a view of a tensor, which a device reads later.
#ifndef INFER_WEIGHT_H
#define INFER_WEIGHT_H

#include "model/gguf.h"

typedef enum weight_role {
    WEIGHT_VECTOR,  // a norm, a bias or the like, held as floats; n_in is 1 and n_out is its length
    WEIGHT_MATRIX,  // multiplied, and also looked up by row if it is a tied embedding
    WEIGHT_TABLE,   // an embedding table that is only looked up by row
    WEIGHT_ON_DISK, // a table that no device holds: its user reads the rows from the file
} weight_role;

// Some rows of a tensor: runs of `run` rows that start `stride` apart, from row `first`. Views take
// fused and interleaved tensors apart.
typedef struct row_view {
    int first, run, stride;
} row_view;

// Consecutive rows or columns.
typedef struct cut_run {
    int first, n;
} cut_run;

// The rows of each expert, or the columns, that a shard keeps out of `n_whole`. No runs means all.
typedef struct weight_cut {
    const cut_run *runs;
    int n_runs, n_whole;
} weight_cut;

// Finds the index-th kept row or column. Returns where it is, and how much of its run remains.
INFER_INLINE cut_run cut_find(const weight_cut *x, int index) {
    if (x->n_runs == 0) return (cut_run){index, INT_MAX};
    const cut_run *run = x->runs;
    for (; index >= run->n; run++) index -= run->n;
    return (cut_run){run->first + index, run->n - index};
}

typedef struct weight {
    int id; // its index in network.weights
    weight_role role;
    const gguf_tensor *tensor;
    const format *format; // of the rows that weight_read_rows gives
    bool is_transposed;   // a matrix's rows (in F16), or a vector's experts, are stored columns
    row_view rows;
    int n_in, n_out, n_experts;     // n_experts matrices of n_out rows of n_in values
    int block;                      // the index of the block that it belongs to
    const struct weight *bias;      // of a matrix; here and below, a NULL weight is absent
    const float *scales;            // NULL, or each expert's factor: y = scale * W x + bias
    weight_cut row_cut, column_cut; // applied after the view; n_out and n_in count what is kept
} weight;

INFER_INLINE size_t weight_row_bytes(const weight *w) { return format_bytes(w->format, w->n_in); }

INFER_INLINE uint64_t weight_bytes(const weight *w) {
    return (uint64_t)w->n_experts * (uint64_t)w->n_out * weight_row_bytes(w);
}

// Whether each row of a weight lies in the file as one piece, and so can be used with mmap.
INFER_INLINE bool weight_can_map(const weight *w) {
    return !w->is_transposed && w->column_cut.n_runs <= 1;
}

// The size of a row in the file, before any cut of its columns.
INFER_INLINE size_t weight_stored_row_bytes(const weight *w) {
    return format_bytes(w->format, w->column_cut.n_runs ? w->column_cut.n_whole : w->n_in);
}

// Which of its tensor's rows a weight's row is.
INFER_INLINE uint64_t weight_stored_row(const weight *w, int expert, int row) {
    uint64_t n_rows = (uint64_t)(w->row_cut.n_runs ? w->row_cut.n_whole : w->n_out);
    uint64_t index = (uint64_t)expert * n_rows + (uint64_t)cut_find(&w->row_cut, row).first;
    uint64_t run = (uint64_t)w->rows.run, stride = (uint64_t)w->rows.stride;
    return (uint64_t)w->rows.first + index / run * stride + index % run;
}

// Where a row starts in the weight's file.
INFER_INLINE uint64_t weight_row_offset(const weight *w, int expert, int row) {
    return w->tensor->offset + weight_stored_row(w, expert, row) * weight_stored_row_bytes(w) +
           format_bytes(w->format, cut_find(&w->column_cut, 0).first);
}

// Reads `n` rows of one expert into `to`, `stride` bytes apart. It is thread-safe.
INFER_PRIVATE bool weight_read_rows(const weight *w, int expert, int first, int n, uint8_t *to,
                                    size_t stride, infer_error *err);

// Reads any byte range of a weight, as if its rows were contiguous. It must not be transposed.
INFER_PRIVATE bool weight_read_bytes(const weight *w, uint8_t *to, uint64_t at, size_t size,
                                     infer_error *err);

// Reads a WEIGHT_VECTOR as floats. Each expert's values start at a multiple of GROUP. `scratch`
// must have room for the whole tensor.
INFER_PRIVATE bool weight_read_vector(const weight *w, float *values, uint8_t *scratch,
                                      infer_error *err);

#endif
