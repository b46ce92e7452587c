// context.h: what the files of the CPU device share. All threads run each op together, in one
// stage or more (see os/pool.h). Which thread takes which task never changes the order of a sum.
#ifndef INFER_CONTEXT_H
#define INFER_CONTEXT_H

#include "cpu/cpu.h"
#include "os/os.h"

#include <stdatomic.h>

enum {
    FEW_ROWS = 4, // up to this many rows, each thread repeats small work to save a stage
    TILE_TOKENS =
        128,          // tokens multiplied in one pass over a panel; their sums stay in the L1 cache
    KV_CHUNK = 256,   // positions in a chunk of the KV cache, which attention sums as one unit
    QUERY_BLOCK = 64, // queries that share one pass over a chunk
    SCORE_STRIDE = KV_CHUNK + 16, // padded, so that rows of scores use different cache sets
    ROUTER_PARTS = 8,             // ranges of inputs that a router sums separately; see router.c
};

// NOLINTBEGIN(bugprone-macro-parentheses): `task` is the name of a new variable

// Loops over the tasks, out of `n`, that this thread gets. All threads together run each task once.
#define for_each_task(task, thread, n)                                                             \
    for (int task = pool_next(thread, n); task >= 0; task = pool_next(thread, n))

// The same, where each NUMA node has `n` tasks of its own for its threads.
#define for_each_node_task(task, thread, n)                                                        \
    for (int task = pool_next_in_node(thread, n); task >= 0; task = pool_next_in_node(thread, n))

// NOLINTEND(bugprone-macro-parentheses)

// The panels that one NUMA node holds, of a matrix or of each of its experts.
typedef struct panel_run {
    int first, n;
} panel_run;

typedef struct weight_part {
    uint8_t *data; // floats or panels; NULL: the rows are read from the mapped file
    panel_run panels;
} weight_part;

// One NUMA node's memory for weights.
typedef struct node_store {
    uint8_t *data;
    size_t size;
} node_store;

// The partial sums of one panel of a router, from the threads that share it.
typedef struct router_sums {
    _Alignas(CACHE_LINE) atomic_int n_done;
    _Alignas(CACHE_LINE) float parts[ROUTER_PARTS][FEW_ROWS * PANEL_ROWS];
} router_sums;

// One row's use of one expert.
typedef struct expert_choice {
    int row, expert; // the dense branch is expert number n_experts
    int column;      // where its activations start in OP_FFN_UP's output
    float weight;
} expert_choice;

// Tokens that are multiplied together: `n` choices of one expert, or else rows from `first`.
typedef struct token_tile {
    const expert_choice *choices;
    int first, n;
} token_tile;

// The input of a matmul, with a row for each token: as floats for float matrices, and as int8
// groups for quantized ones.
typedef struct operand {
    float *floats;
    activation_group *groups;
    size_t float_stride, group_stride;
} operand;

// One thread's scratch memory.
typedef struct workspace {
    _Alignas(CACHE_LINE) operand prepared; // the thread's own copy of an input of FEW_ROWS

    // The current tile of tokens; see cpu_load_tile.
    const float *tile_floats[TILE_TOKENS];
    const activation_group *tile_groups;
    activation_group *gathered; // the tile's groups, in the order that a kernel reads them
    float *sums[2];             // [TILE_TOKENS][PANEL_ROWS]
    uint8_t *staging;           // rows that are being loaded, or a panel packed from mapped rows

    // MoE. The sorted choices and their tiles last from OP_FFN_UP to OP_FFN_DOWN.
    expert_choice *choices; // by row, for FEW_ROWS
    expert_choice *sorted;  // by expert
    int *expert_ends;       // into `sorted`
    token_tile *tiles;      // of the routed experts, and then of the dense branch
    int n_tiles, n_routed_tiles;

    // Attention.
    float *scores;                  // [QUERY_BLOCK][SCORE_STRIDE]
    float *partials[2];             // [QUERY_BLOCK] partial results: of all chunks so far; of one
    float *head;                    // one head of a query, a key or a value
    activation_group *query_groups; // a block of queries as int8, for a quantized KV cache
    uint8_t *kv_panel;              // keys or values, where the cache does not hold them as a panel

    // Attention over an int16 KV cache.
    uint16_t *halves;           // one head, as F16
    int16_t *integers;          // and as integers
    int16_t *queries, *weights; // [QUERY_BLOCK][cpu_query_stride], and [QUERY_BLOCK][KV_CHUNK]
    float query_scales[QUERY_BLOCK];

    float *tentative; // a copy of a part of the recurrent state, which tentative rows advance
} workspace;

typedef struct cpu_session {
    session_link link;
    void **states; // by op_state.slot; only the slots of this device's blocks are set
} cpu_session;

typedef struct cpu {
    device device;
    cpu_config config;
    const network *net;
    const kernels *kernels;
    arena arena;
    pool *pool;
    bool owns_pool;
    int n_nodes;
    node_store stores[THREAD_LAYOUT_MAX_NODES];
    weight_part *weights; // [weight.id][n_nodes]; the first node holds all of a vector
    session_link *sessions;
    workspace *workspaces;

    float *buffers[N_BUFFERS];
    size_t strides[N_BUFFERS];
    operand prepared;       // shared by all threads, for more than FEW_ROWS
    expert_choice *choices; // likewise
    router_sums *routers;
    float *rotations; // RoPE: a cosine and a sine for each row and each pair
    float *partials;  // attention's results for every chunk, when threads share one query's chunks
    size_t n_partial_floats;
    uint32_t *ranks; // an indexer's scores, [n_ranked_rows][n_ctx]
    int n_ranked_rows;

    // The running step.
    const step *step;
    const op *first_op, *end_op;
    int n_stages;  // how many the step took
    double *times; // for a profile: when each op began, and when the last ended
    cpu_session **span_sessions;
    struct row_place {
        int span, position;
    } * rows;
} cpu;

// One thread's run of one op.
typedef struct cpu_job {
    const cpu *cpu;
    const kernels *kernels;
    pool_thread *thread;
    workspace *ws;
    const op *op;
    int n_rows;
    bool is_version_1; // see step_span
} cpu_job;

INFER_INLINE weight_part *cpu_parts(const cpu *c, const weight *w) {
    return c->weights + (size_t)w->id * (size_t)c->n_nodes;
}

// The panels that this thread's node multiplies; none if the matrix is absent.
INFER_INLINE panel_run job_panels(const cpu_job *j, const weight *w) {
    return w ? cpu_parts(j->cpu, w)[j->thread->node].panels : (panel_run){0, 0};
}

INFER_INLINE float *job_row(const cpu_job *j, slice s, int row) {
    if (s.buffer == BUFFER_LOGITS) return j->cpu->step->logits[row];
    return j->cpu->buffers[s.buffer] + (size_t)row * j->cpu->strides[s.buffer] + s.first;
}

INFER_INLINE const float *job_vector(const cpu_job *j, const weight *w) {
    return w ? (const float *)cpu_parts(j->cpu, w)->data : NULL;
}

INFER_INLINE void *job_state(const cpu_job *j, int span, int slot) {
    return j->cpu->span_sessions[span]->states[slot];
}

// This thread's share of the rows is [job_first_row(j, 0), job_first_row(j, 1)).
INFER_INLINE int job_first_row(const cpu_job *j, int ahead) {
    return pool_share(j->thread, j->thread->index + ahead, j->n_rows);
}

// The rows that this call prepares for a matmul: all of a few, or in the first stage its share.
typedef struct row_range {
    int first, end;
} row_range;

INFER_INLINE row_range job_rows_to_prepare(const cpu_job *j) {
    if (j->n_rows <= FEW_ROWS) return (row_range){0, j->n_rows};
    if (j->thread->stage > 0) return (row_range){0, 0};
    return (row_range){job_first_row(j, 0), job_first_row(j, 1)};
}

// RMSNorm with a given mean square. It also writes the padding up to a multiple of SUM_LANES.
INFER_INLINE void job_norm_by(const cpu_job *j, float *out, const float *x, const weight *w,
                              float mean) {
    j->kernels->scale(out, x, 1 / sqrtf(mean + j->cpu->net->norm_epsilon), job_vector(j, w),
                      round_up(w->n_out, SUM_LANES));
}

INFER_INLINE void job_rms_norm(const cpu_job *j, float *out, const float *x, const weight *w) {
    job_norm_by(j, out, x, w, j->kernels->sum_squares(x, w->n_out) / (float)w->n_out);
}

INFER_INLINE size_t cpu_query_stride(int head_dim) { return (size_t)round_up(head_dim, SUM_LANES); }

INFER_INLINE void prefetch_floats(const float *x, int n) {
    for (int i = 0; i < n; i += CACHE_LINE / (int)sizeof *x) __builtin_prefetch(x + i, 0, 2);
}

// ---- memory.c

// Takes the device's buffers from its arena.
INFER_PRIVATE bool cpu_allocate_buffers(cpu *c, infer_error *err);
INFER_PRIVATE bool cpu_allocate_states(const cpu *c, cpu_session *s, int n_ctx, infer_error *err);

// ---- weights.c

INFER_PRIVATE uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w);
INFER_PRIVATE size_t cpu_staging_bytes(const weight *w);
INFER_PRIVATE bool cpu_load_weights(cpu *c, const monitor *m, infer_error *err);

// Clears the NUMA policy of the weights' memory, before the host gets that memory back.
INFER_PRIVATE void cpu_release_weights(const cpu *c);

// One panel of a matrix. For mapped weights, the result is valid until this thread's next call.
INFER_PRIVATE const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel);
INFER_PRIVATE void cpu_embed(const cpu_job *j);

// ---- matmul.c

// Norms, gates and quantizes the op's input for these matrices. For more than FEW_ROWS that takes a
// stage of its own, in which this returns false. Every call of the op must come here.
INFER_PRIVATE bool cpu_prepare(const cpu_job *j, const weight *const *matrices, int n_matrices,
                               operand *prepared);

// Selects the tokens that cpu_multiply will use, for matrices with `n_in` inputs. With
// `at_columns`, each choice's input starts at the choice's column.
INFER_PRIVATE void cpu_load_tile(const cpu_job *j, const operand *in, token_tile tile, int n_in,
                                 bool at_columns);

// sums[token][row] = one panel of a matrix times the tokens of the current tile.
INFER_PRIVATE void cpu_multiply(const cpu_job *j, const weight *w, int expert, int panel,
                                int n_tokens, float *sums);

// The tile size that cuts `n` tokens evenly into `n_tiles`, or into more if they exceed a tile.
INFER_PRIVATE int cpu_tile_size(int n, int n_tiles);
INFER_PRIVATE void cpu_matmul(const cpu_job *j);

// ---- router.c

// Whether an OP_MATMUL is a router of float weights, which uses the two functions below.
INFER_PRIVATE bool cpu_is_router(const op *o);

// Multiplies one panel of the op's matrix `index` by the current tile, into ws->sums[0].
INFER_PRIVATE void cpu_route(const cpu_job *j, int index, int panel, int n_tokens);

// Does one of the ROUTER_PARTS of cpu_route, for FEW_ROWS. The thread that finishes the last part
// gets true, and has the result.
INFER_PRIVATE bool cpu_route_part(const cpu_job *j, int index, int panel, int part);

// ---- experts.c

INFER_PRIVATE void cpu_ffn_up(const cpu_job *j);
INFER_PRIVATE void cpu_ffn_down(const cpu_job *j);

// The sum of step_route over the choices of the last OP_FFN_UP.
INFER_PRIVATE uint64_t cpu_routing(const cpu *c);

// ---- rows.c

INFER_PRIVATE void cpu_keep_outputs(const cpu_job *j);
INFER_PRIVATE void cpu_norm(const cpu_job *j); // and OP_HIDDEN
INFER_PRIVATE void cpu_squares(const cpu_job *j);

// ---- kv.c

INFER_PRIVATE uint64_t cpu_kv_bytes(const attention *a, int n_ctx, int n_batch);
INFER_PRIVATE void cpu_set_rotations(const cpu_job *j);
INFER_PRIVATE void cpu_rope_store(const cpu_job *j);

// ---- attention.c

INFER_PRIVATE int cpu_partial_floats(const attention *a);
INFER_PRIVATE int cpu_attended_chunks(const attention *a,
                                      int n_ctx); // the most that one query reads

// Sets the workspace's scores to q K^T, for the queries of the current tile. The keys are either
// panels at `keys` or, if `rows` is not NULL, separate rows.
INFER_PRIVATE void cpu_score_keys(const cpu_job *j, const uint8_t *keys, const uint8_t *const *rows,
                                  int n_keys, int n_queries);
INFER_PRIVATE void cpu_attend(const cpu_job *j);

// ---- indexer.c

INFER_PRIVATE void cpu_index(const cpu_job *j);

// ---- state_io.c

INFER_PRIVATE bool cpu_transfer_state(device *d, const state_transfer *x, uint8_t *bytes,
                                      block_range blocks, infer_error *err);

// ---- delta_net.c

INFER_PRIVATE uint64_t cpu_replay_log_bytes(const op *o, int n_tentative);
INFER_PRIVATE void cpu_convolve(const cpu_job *j);
INFER_PRIVATE void cpu_delta_rule(const cpu_job *j);

#endif
