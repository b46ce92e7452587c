// expert_store.h: how a GPU uses MoE experts that do not fit its memory. The CPU holds all the
// routed experts of such a block. The GPU has it compute some of them, and copies others out.
#ifndef INFER_EXPERT_STORE_H
#define INFER_EXPERT_STORE_H

#include "os/os.h"
#include "plan/plan.h"

enum { EXPERT_STORE_ROWS = 32 }; // that are read at once

typedef struct expert_pick {
    uint32_t expert;
    float weight;
} expert_pick;

// Rows that have been routed.
typedef struct expert_batch {
    const op *up; // the block's OP_FFN_UP, which its OP_FFN_DOWN follows
    int n_rows;
    const expert_pick *picks; // [n_rows][n_used + 1]; the last of each row is not an expert
    const int *slots;         // for each expert: negative if the store is to compute it
    int n_picks;              // of those experts, at least 1
    const float *x;           // the residual
    float *y;                 // receives the weighted sum of those experts' outputs
    size_t stride;            // of x and y
} expert_batch;

typedef struct expert_store {
    void *user;
    pool *pool; // idle while the GPU's device runs, so that device may use it
    void (*compute)(void *user, const expert_batch *batch);

    // Writes rows of a matrix as its file has them, `stride` apart. `first` is a multiple of
    // EXPERT_STORE_ROWS, and rows past the end repeat the last. Any thread may call it.
    void (*read_rows)(void *user, const weight *w, int expert, int first, uint8_t *rows,
                      size_t stride);
} expert_store;

#endif
