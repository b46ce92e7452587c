// planner.h: what the builders of a plan share.
//
// Their equations are for one token. x is its residual, [n_embd], and W v is a mat-vec, with a bias
// if the file has one. rmsnorm(v, w) = w * v / sqrt(mean(v^2) + epsilon). Unless a builder says
// otherwise, h = rmsnorm(x, block.norm) is the block's input, and the block ends with x += y. In a
// model that has connections it ends with x = y, and the next connection takes that in.
#ifndef INFER_PLANNER_H
#define INFER_PLANNER_H

#include "plan/plan.h"

typedef struct planner {
    plan *plan;
    const residual_block *block; // the block being planned
    int used[N_BUFFERS];         // columns of each buffer that this block has taken
    bool outputs_only;           // OP_KEEP_OUTPUTS has been added
    bool is_past_state;          // as in op

    // What a row carries from block to block.
    slice residual;
    slice key_input, value_input; // where attention has three inputs; they follow the residual
    slice streams, message_streams;
    slice coefficients; // by which the next connection takes in a block's result
    slice ngrams;

    slice out_taps; // the dynamic taps of the block's out_conv, which are made of its input

    // Unused room for the variants of blocks that some ops point to.
    feed_forward *branches; // two for each block
    attention *contexts;    // one for each block of a drafter
} planner;

// Parts [first, first + n) of a slice that is made of parts as wide as the residual.
INFER_INLINE slice plan_parts(const planner *p, slice s, int first, int n) {
    return (slice){s.buffer, s.first + first * p->residual.width, n * p->residual.width};
}

// ---- planner.c

// Takes the next `width` columns of a buffer. Every block starts again from column 0.
INFER_PRIVATE slice plan_slice(planner *p, buffer_id buffer, int width);
INFER_PRIVATE op *plan_add(planner *p, op o);

// Starts an OP_MATMUL of rmsnorm(in, norm), or of `in` itself if `norm` is NULL. plan_product adds
// its matrices, which share the work of norming and quantizing the input.
INFER_PRIVATE op *plan_matmul(planner *p, slice in, const weight *norm);

// Adds a matrix to an OP_MATMUL, and returns a new slice for the product. An absent matrix gives an
// absent slice. An op's products must be side by side in one buffer.
INFER_PRIVATE slice plan_product(planner *p, op *matmul, const weight *matrix, buffer_id buffer);

// Adds an OP_MATMUL of one matrix that writes to a given slice.
INFER_PRIVATE op *plan_matmul_into(planner *p, slice out, const weight *matrix, slice in);

// out = rmsnorm(in, norm), or a copy if `norm` is NULL.
INFER_PRIVATE op *plan_norm(planner *p, slice out, slice in, const weight *norm);

// out = in * gate(gates)
INFER_PRIVATE void plan_gate(planner *p, slice out, slice in, op_gate gate, slice gates);

// Adds an op that reads the history of its in[0], and then the op that keeps that history.
INFER_PRIVATE op *plan_with_history(planner *p, op o, op_history history);
INFER_PRIVATE op *plan_short_conv(planner *p, const short_conv *c, slice out, slice in,
                                  slice dynamic);

// A block's input: h = rmsnorm(x, norm), or x itself if `norm` is NULL.
typedef struct block_input {
    slice x;
    const weight *norm;
} block_input;

// That is the residual and the block's norm, unless the block has an in_conv.
INFER_PRIVATE block_input plan_input(planner *p);

// Where a block's result y goes. Usually its last product adds y straight to the residual, and
// plan_adds says so. A block that norms or convolves y needs a slice for it, and plan_finish.
INFER_PRIVATE slice plan_result(planner *p);
INFER_PRIVATE bool plan_adds(const planner *p, slice result);
INFER_PRIVATE void plan_finish(planner *p, slice result);

// The output projection: y = W_out (rmsnorm(heads, norm) * gate(gates)). The norm and the gates may
// be absent. Without a norm, there may be one gate for each head.
INFER_PRIVATE void plan_output(planner *p, const weight *out, slice heads, const weight *norm,
                               op_gate gate, slice gates);

// ---- plan_attention.c

INFER_PRIVATE void plan_attention(planner *p, const attention *a);

// ---- plan_connection.c

// Lays out what a row carries for the connections.
INFER_PRIVATE void plan_streams(planner *p);
INFER_PRIVATE void plan_connection(planner *p, const residual_block *b);

// Writes what stands for the residual, once the connection has updated the streams.
INFER_PRIVATE void plan_read_streams(planner *p, const residual_block *b, slice out);

#endif
