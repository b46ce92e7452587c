// context.h: what the files of the CPU device share. All threads run each op together, in one
// stage or more (see os/pool.h). Which thread takes which task never changes the order of a sum.
#ifndef INFER_CONTEXT_H
#define INFER_CONTEXT_H

#include "cpu/cpu.h"
#include "os/os.h"

#include <stdatomic.h>

enum {
    FEW_ROWS = 4,     // up to this many rows, each thread repeats small work to save a stage
    TILE_TOKENS = 96, // multiplied in one pass over a panel; their sums stay in the L1 cache
    KV_CHUNK = 256,   // positions in a chunk of the KV cache, which attention sums as one unit
    QUERY_BLOCK = 64, // queries that share one pass over a chunk
    SCORE_STRIDE = KV_CHUNK + 16, // padded, so that rows of scores use different cache sets
    SHARED_SUMS = 64,             // for each thread; see piece.c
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

// What a thread multiplies at a time: a panel of a matrix, over one part of its inputs or all.
typedef struct piece {
    const weight *matrix;
    int expert, panel, part;
} piece;

enum { ALL_PARTS = -1 };

// The result of one piece, for another thread to add up.
typedef struct shared_sums {
    _Alignas(CACHE_LINE) float sums[FEW_ROWS * PANEL_ROWS];
    _Alignas(CACHE_LINE)
        atomic_int n_done; // in the first of a set of pieces: how many are finished
} shared_sums;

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

// The tokens that one expert, or the dense branch, takes together.
typedef struct expert_tile {
    token_tile tokens;
    const glu *branch;
    int expert;         // within the branch's matrices
    size_t first_group; // of its activations
} expert_tile;

// The input of a matmul, with a row for each token: as floats for float matrices, and as int8
// groups for quantized ones.
typedef struct operand {
    float *floats;
    activation_group *groups;
    size_t float_stride, group_stride;
    input_rounding rounding;
} operand;

// What rounding to int8 left over, of some tokens of the current tile; see remainders.c.
typedef struct tile_remainders {
    activation_group *groups; // [group][n]
    int tokens[TILE_TOKENS], n;
} tile_remainders;

// One thread's scratch memory.
typedef struct workspace {
    _Alignas(CACHE_LINE) operand prepared; // the thread's own copy of an input of FEW_ROWS

    // The current tile of tokens; see cpu_load_tile.
    const float *tile_floats[TILE_TOKENS];
    input_rounding tile_rounding;
    const activation_group *tile_groups; // [group][tile_group_stride]
    size_t tile_group_stride;
    activation_group *gathered; // the tile's groups, in the order that a kernel reads them
    float *sums[3];             // [TILE_TOKENS][PANEL_ROWS]; the last is cpu_multiply's own
    uint8_t *staging;           // rows that are being loaded, or a panel packed from mapped rows

    // MoE. The sorted choices and their tiles last from OP_FFN_UP to OP_FFN_DOWN.
    expert_choice *choices; // by row, for FEW_ROWS
    expert_choice *sorted;  // by expert
    int *expert_ends;       // into `sorted`
    expert_tile *tiles;     // of the routed experts, and then of the dense branch
    int n_tiles, n_routed_tiles;

    // Attention.
    float *scores;                  // [QUERY_BLOCK][SCORE_STRIDE]
    float *partials[2];             // [QUERY_BLOCK] partial results: of all chunks so far; of one
    float *head;                    // one head of a query, a key or a value
    activation_group *query_groups; // a block of queries as int8, for a quantized KV cache
    uint8_t *kv_panel;              // keys or values, where the cache does not hold them as a panel

    // An encoder.
    float *text_scratch; // for OP_ATTEND_TEXT
    tile_remainders remainders;

    // Attention over an int16 KV cache.
    uint16_t *halves;           // one head, as F16
    int16_t *integers;          // and as integers
    int16_t *queries, *weights; // [QUERY_BLOCK][cpu_query_stride], and [QUERY_BLOCK][KV_CHUNK]
    float query_scales[QUERY_BLOCK];

    float *tentative;  // a copy of a part of the recurrent state, which tentative rows advance
    infer_error fault; // of a read from the model's file during the step
} workspace;

typedef struct cpu_session {
    session_link link;
    void **states; // by op_state.slot; only the slots of this device's blocks are set
} cpu_session;

// The rows of the n-gram table that a step needs, and then those that the next one will.
typedef struct ngram_reads {
    int *rows;
    int n_rows;
    const op *op;     // that reads them; NULL if the running step does not
    pthread_t thread; // that asks the system for them; it may outlast the step
    bool has_thread;
    atomic_bool is_stopping;
} ngram_reads;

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
    operand prepared;              // shared by all threads, for more than FEW_ROWS
    expert_choice *choices;        // likewise
    activation_group *activations; // from OP_FFN_UP to OP_FFN_DOWN: [tile][group][token]
    shared_sums *shared_sums;
    float *rotations; // RoPE: a cosine and a sine for each row and each pair
    float *partials;  // attention's results for every chunk, when threads share one query's chunks
    size_t n_partial_floats;
    uint32_t *ranks; // an indexer's scores, [n_ranked_rows][n_ctx]
    int n_ranked_rows;
    ngram_reads ngrams;

    // The running step.
    const step *step;
    const op *first_op, *end_op;
    const expert_batch *routed; // or NULL; the experts that a GPU has chosen for the step
    bool is_traced;             // its op's output will be read as floats
    int n_stages;               // how many the step took
    double *times;              // for a profile: when each op began, and when the last ended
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

// The integer below `end` that a float of a row holds. The row may have come from another machine.
INFER_INLINE int job_index(float value, int end) {
    return value > 0 ? (int)(value < (float)(end - 1) ? value : (float)(end - 1)) : 0;
}

// What an RMSNorm multiplies by.
INFER_INLINE float job_norm_factor(const cpu_job *j, const float *x, int n, float epsilon) {
    return 1 / sqrtf(j->kernels->sum_squares(x, n) / (float)n + epsilon);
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

// gelu(g) = g sigmoid(1.5958 (g + 0.044715 g^3)). This is the argument of that sigmoid.
INFER_HOT_INLINE float cpu_gelu_argument(float g) {
    return (float)((double)g * g + 22.3638602) * g * 0.0713548163F;
}

INFER_INLINE size_t cpu_query_stride(int head_dim) { return (size_t)round_up(head_dim, SUM_LANES); }

INFER_HOT_INLINE void prefetch_floats(const float *x, int n) {
    for (int i = 0; i < n; i += CACHE_LINE / (int)sizeof *x) __builtin_prefetch(x + i, 0, 2);
}

// ---- memory.c

// Takes the device's buffers from its arena.
INFER_PRIVATE bool cpu_allocate_buffers(cpu *c, infer_error *err);
INFER_PRIVATE bool cpu_allocate_states(const cpu *c, cpu_session *s, int n_ctx, infer_error *err);

// ---- load_weights.c

INFER_PRIVATE uint64_t cpu_weight_bytes(const cpu_config *config, const weight *w);
INFER_PRIVATE size_t cpu_staging_bytes(const weight *w);
INFER_PRIVATE bool cpu_load_weights(cpu *c, const monitor *m, infer_error *err);

// Clears the NUMA policy of the weights' memory, before the host gets that memory back.
INFER_PRIVATE void cpu_release_weights(const cpu *c);

// ---- weights.c

INFER_INLINE size_t cpu_panel_bytes(const weight *w) { return PANEL_ROWS * weight_row_bytes(w); }

// One panel of a matrix. For mapped weights, the result is valid until this thread's next call.
INFER_PRIVATE const uint8_t *cpu_panel(const cpu_job *j, const weight *w, int expert, int panel);

// Where a panel is stored, or NULL if its matrix is mapped.
INFER_PRIVATE uint8_t *cpu_stored_panel(const cpu *c, const weight *w, int expert, int panel);

// The read_rows of an expert_store.
INFER_PRIVATE void cpu_read_rows(void *user, const weight *w, int expert, int first, uint8_t *rows,
                                 size_t stride);
INFER_PRIVATE void cpu_embed(const cpu_job *j);

// ---- operand.c

// How an op rounds the input that these matrices share. Some of them may be NULL.
INFER_PRIVATE input_rounding cpu_input_rounding(const op *o, const weight *const *matrices, int n);

INFER_INLINE input_rounding job_rounding(const cpu_job *j, const weight *const *matrices, int n) {
    return j->is_version_1 ? (input_rounding){0} : cpu_input_rounding(j->op, matrices, n);
}

// Norms, gates and quantizes the op's input for these matrices. For more than FEW_ROWS that takes a
// stage of its own, in which this returns false. Every call of the op must come here.
INFER_PRIVATE bool cpu_prepare(const cpu_job *j, const weight *const *matrices, int n_matrices,
                               operand *prepared);

// The tile size that cuts `n` tokens evenly into `n_tiles`, or into more if they exceed a tile.
INFER_PRIVATE int cpu_tile_size(int n, int n_tiles);

// Selects the tokens that cpu_multiply will use, for matrices with `n_in` inputs.
INFER_PRIVATE void cpu_load_tile(const cpu_job *j, const operand *in, token_tile tile, int n_in);

// ---- piece.c

// Whether an op is an MoE router of float weights.
INFER_PRIVATE bool cpu_is_router(const op *o);

// The number of parts in which a matrix's sums are taken.
INFER_PRIVATE int cpu_n_parts(const cpu_job *j, const weight *w);

// Where a piece's weights start, or NULL if they are mapped.
INFER_PRIVATE const uint8_t *cpu_piece_start(const cpu_job *j, piece p);

// Whether this thread will probably go on to the task after `task`, out of its node's `n_tasks`.
INFER_PRIVATE bool cpu_takes_next_task(const cpu_job *j, int task, int n_tasks);

// The first weights that this thread will read after this op, or NULL if they are not yet known.
INFER_PRIVATE const uint8_t *cpu_next_op_start(const cpu_job *j);

// sums[token][row] = a piece times the tokens of the current tile. It prefetches from `next`, where
// the thread will read afterwards; NULL if that is not known.
INFER_PRIVATE void cpu_multiply(const cpu_job *j, piece p, const uint8_t *next, int n_tokens,
                                float *sums);

// Whether a node's `n_whole` tasks should be cut into `n_pieces`, so as to keep its threads busy.
INFER_PRIVATE bool cpu_shares_pieces(const cpu_job *j, int n_whole, int n_pieces);

// Where piece `index` of this thread's node leaves its result.
INFER_PRIVATE shared_sums *cpu_shared_sums(const cpu_job *j, int index);

// Counts one of the `n` pieces from `first` on as done. The thread that does the last gets true.
INFER_PRIVATE bool cpu_finish_piece(shared_sums *first, int n);

// Adds up `n_parts` results in order, as cpu_multiply does, and returns the end of them.
INFER_PRIVATE const shared_sums *cpu_add_parts(const cpu_job *j, const shared_sums *parts,
                                               int n_parts, int n_tokens, float *sums);

// ---- matmul.c

INFER_PRIVATE void cpu_matmul(const cpu_job *j);

// The first weights that this thread reads in the op, or NULL.
INFER_PRIVATE const uint8_t *cpu_matmul_start(const cpu_job *j);

// ---- ffn_up.c and ffn_down.c

INFER_PRIVATE void cpu_ffn_up(const cpu_job *j);
INFER_PRIVATE void cpu_ffn_down(const cpu_job *j);
INFER_PRIVATE const uint8_t *cpu_ffn_down_start(const cpu_job *j); // like cpu_matmul_start

// ---- routing.c

// Chooses the experts of the rows that this call prepares.
INFER_PRIVATE void cpu_choose_experts(const cpu_job *j);

// Once all rows have their experts, sorts the choices into the workspace's tiles.
INFER_PRIVATE void cpu_sort_choices(const cpu_job *j);

// The sum of step_route over the choices of the last OP_FFN_UP.
INFER_PRIVATE uint64_t cpu_routing(const cpu *c);

// ---- rows.c

INFER_PRIVATE void cpu_keep_outputs(const cpu_job *j);
INFER_PRIVATE void cpu_norm(const cpu_job *j); // and OP_HIDDEN
INFER_PRIVATE void cpu_squares(const cpu_job *j);

// In place, for a multiple of SUM_LANES: x = top * sigmoid(x), and x = cap * tanh(x / cap).
INFER_PRIVATE void cpu_sigmoid(const cpu_job *j, float *x, float top, int n);
INFER_PRIVATE void cpu_softcap(const cpu_job *j, float *x, float cap, int n);

// LayerNorm, in place.
INFER_PRIVATE void cpu_layer_norm(const cpu_job *j, float *x, const weight *w, const weight *bias);

// Runs an op that works on each row alone, for this thread's share of the rows.
INFER_PRIVATE void cpu_each_row(const cpu_job *j, void run(const cpu_job *j, int row));

// ---- rows.c, streams.c, history.c and kv.c: ops for cpu_each_row

INFER_PRIVATE void cpu_gate(const cpu_job *j, int row);
INFER_PRIVATE void cpu_update_streams(const cpu_job *j, int row);
INFER_PRIVATE void cpu_gate_streams(const cpu_job *j, int row);
INFER_PRIVATE void cpu_weigh_streams(const cpu_job *j, int row);
INFER_PRIVATE void cpu_gate_ngrams(const cpu_job *j, int row);
INFER_PRIVATE void cpu_depth_mix(const cpu_job *j, int row);
INFER_PRIVATE void cpu_gate_message(const cpu_job *j, int row);
INFER_PRIVATE void cpu_short_conv(const cpu_job *j, int row);
INFER_PRIVATE void cpu_pool(const cpu_job *j, int row);
INFER_PRIVATE void cpu_relative_bias(const cpu_job *j, int row);

// ---- history.c

INFER_PRIVATE void cpu_remember(const cpu_job *j);

// ---- ngrams.c

// Starts to fetch the rows for a step that begins with the embedding, and for the next one.
INFER_PRIVATE void cpu_start_ngrams(cpu *c);
INFER_PRIVATE void cpu_stop_ngrams(cpu *c);
INFER_PRIVATE void cpu_ngrams(const cpu_job *j);

// Fails if the step could not read the table, or may have read another model's.
INFER_PRIVATE bool cpu_check_ngrams(const cpu *c, infer_error *err);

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

// ---- encoder.c

INFER_PRIVATE size_t cpu_text_scratch_floats(const attention *a, int n_ctx);
INFER_PRIVATE void cpu_attend_text(const cpu_job *j);
INFER_PRIVATE void cpu_norm_layer(const cpu_job *j);
INFER_PRIVATE void cpu_pool_text(const cpu_job *j);

// ---- remainders.c

// These follow cpu_load_tile and cpu_multiply, in an encoder.
INFER_PRIVATE void cpu_load_remainders(const cpu_job *j, const operand *in, token_tile tile);
INFER_PRIVATE void cpu_add_remainders(const cpu_job *j, piece p, float *sums);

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
