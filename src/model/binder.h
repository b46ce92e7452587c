// binder.h: looks up an architecture's keys and tensors, and checks each against what is expected.
// Failure is sticky: the first error is kept, and later calls return harmless values. So the code
// that describes a block needs no error checks, and its result is used only if `failed` is false.
#ifndef INFER_BINDER_H
#define INFER_BINDER_H

#include "model/network.h"

enum { BINDER_MAX_VIEWS = 4 }; // the most weights that are views of one tensor

typedef struct binder {
    const gguf *gguf;
    network *net;
    const char *architecture; // the prefix of keys
    int layer;          // the N of "blk.N.", and the index into keys that are arrays; -1: none
    bool *tensor_used;  // for each tensor of the file
    int max_blocks;     // that net->blocks has room for
    bool is_revisiting; // in a later pass of a loop, where weights may have been bound already
    arena *arena;
    infer_error *err;
    bool failed;
} binder;

// Fails the binder unless `condition` holds.
INFER_PRIVATE void bind_require(binder *b, bool condition, infer_status code, const char *pattern,
                                ...) INFER_PRINTF(4);

// Zeroed memory from the binder's arena, or NULL if the binder has failed, now or earlier.
INFER_PRIVATE void *bind_alloc(binder *b, size_t count, size_t size);

enum { BIND_REQUIRED = -1 }; // as a `fallback`, makes a missing key an error

// Key names leave out the architecture's prefix. bind_key returns NULL if the key is absent.
INFER_PRIVATE const gguf_value *bind_key(const binder *b, const char *key);
INFER_PRIVATE int bind_int(binder *b, const char *key, int min, int max, int fallback);
INFER_PRIVATE double bind_real(binder *b, const char *key, double fallback); // finite, not negative
INFER_PRIVATE double bind_real_within(binder *b, const char *key, double min,
                                      double max); // required
INFER_PRIVATE const char *bind_string(binder *b, const char *key, const char *fallback);

// Takes the next state slot, for a KV cache or a recurrent state that each session will hold.
INFER_PRIVATE int bind_state_slot(binder *b);

// The same for the history of a short convolution or of a pooling, which is recurrent state.
INFER_PRIVATE int bind_history_slot(binder *b);

// Fails unless the file has each of the keys, which are separated by spaces. NULL is none.
INFER_PRIVATE void bind_require_keys(binder *b, const char *keys);

// A tensor's name that is made from a pattern, as in bind_name("hc_%s_up", side).letters.
typedef struct tensor_name {
    char letters[48];
} tensor_name;

INFER_PRIVATE tensor_name bind_name(const char *pattern, ...) INFER_PRINTF(1);

// Tensor names leave out "blk.N.", and also ".weight" except for a vector. The first two only look.
// The other functions require the tensor, check its shape, and add a weight to the last block.
INFER_PRIVATE const gguf_tensor *bind_find(const binder *b, const char *name);
INFER_PRIVATE bool bind_any_layer_has(const binder *b, const char *name);
INFER_PRIVATE const weight *bind_vector(binder *b, const char *name, int size);
INFER_PRIVATE const weight *bind_vector_part(binder *b, const char *name, int size, int first,
                                             int n);
INFER_PRIVATE const weight *bind_experts(binder *b, const char *name, int n_in, int n_out,
                                         int n_experts);

// Binds a matrix, and its bias and scales if the file has them. All layers must agree on that.
INFER_PRIVATE const weight *bind_matrix(binder *b, const char *name, int n_in, int n_out);

// Binds a view of `n_out` rows of each expert, in a tensor that has `n_rows` rows for each.
INFER_PRIVATE const weight *bind_rows(binder *b, const char *name, int n_in, int n_rows,
                                      int n_experts, row_view rows, int n_out);

// Fails unless all `n` matrices have a bias. If `is_needed` is false, they may also all lack one.
INFER_PRIVATE void bind_require_biases(binder *b, const weight *const *group, int n,
                                       bool is_needed);

// Multiplies the products of a matrix that has no experts by `factor`.
INFER_PRIVATE const weight *bind_scaled(binder *b, const weight *matrix, float factor);

// Swaps the rows and columns of each expert of the matrix that was bound last.
INFER_PRIVATE const weight *bind_transposed(binder *b, const weight *matrix);

// Lets the layer's tensors that start with `prefix` go unused.
INFER_PRIVATE void bind_ignore(binder *b, const char *prefix);

// Binds one column of a float matrix, as a vector.
INFER_PRIVATE const weight *bind_column(binder *b, const char *name, int n_in, int n_rows,
                                        int column);

// Binds rows [first, first + n) of a small matrix in any format, as one vector.
INFER_PRIVATE const weight *bind_table(binder *b, const char *name, int n_in, int n_rows, int first,
                                       int n);

// Binds a float matrix as a vector with an expert for each column. `rows` is a view of its rows.
INFER_PRIVATE const weight *bind_columns(binder *b, const char *name, int n_in, int n_rows,
                                         row_view rows);

// Binds a matrix of I32 as one vector.
INFER_PRIVATE const weight *bind_integers(binder *b, const char *name, int n_in, int n_rows);

// Binds a convolution of `width` channels that has no dilation and no further options.
INFER_PRIVATE short_conv bind_conv(binder *b, const char *name, int width);

// Binds one of DFlash 2's two convolutions around a block: `side` is 0 for its input and 1 for its
// result. Their tensors are `stem`_conv_base and `stem`_conv_proj.
INFER_PRIVATE short_conv bind_span_conv(binder *b, const char *stem, int side);

// Reads a short vector now. Returns NULL on failure.
INFER_PRIVATE const float *bind_values(binder *b, const char *name, int size);

#endif
