// infer: runs GGUF language models. Copy infer.h and infer.c, then build with
//
//     cc -O2 app.c infer.c -pthread -lm
//
// For a GPU, add -DINFER_VULKAN and copy infer_spirv.inc too. That needs Vulkan's headers to build,
// and nothing more to run. -DINFER_NO_NET leaves the sockets out; workers then need a transport.
// -DINFER_MINIMAL builds for small models on one CPU. It leaves out workers, the GPU, drafters with
// weights, state in files, rare weight formats, and what only large models have, such as MoE.
// Asking for one of those gives INFER_ERROR_UNSUPPORTED.
//
// Errors. A function that can fail takes an infer_error, which may be NULL, and returns false,
// NULL or -1. Its handles can still be used or freed afterwards. A NULL that is not allowed gives
// INFER_ERROR_ARGUMENT, or from a function without an error, an empty result. The library never
// exits, prints or handles signals, and has no global state.
//
// Options. A zeroed options struct, or NULL, means the defaults. Structs only grow at the end, so
// initialise them by field name, and build the library and its callers with the same header.
//
// Threads. A model may be used from many threads, whose steps run one at a time. A session or a
// sampler belongs to one thread at a time. Hooks run on the thread that called the library, and
// must not call back into the model's sessions.
//
// SPDX-License-Identifier: MIT
#ifndef INFER_H
#define INFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define INFER_VERSION "0.2.0"

// The INFER_VERSION that the library was built with.
const char *infer_version(void);

typedef struct infer_model infer_model;     // weights, vocabulary and the threads that run them
typedef struct infer_session infer_session; // one token history and the model's state for it
typedef struct infer_sampler infer_sampler; // turns logits into tokens
typedef struct infer_worker infer_worker;   // runs a part of a model for another machine
typedef int32_t infer_token;

// ---- Errors and hooks ---------------------------------------------------------------------------

typedef enum infer_status {
    INFER_OK,
    INFER_ERROR_ARGUMENT,       // the caller passed something invalid
    INFER_ERROR_MEMORY,         // an allocation failed, or the memory budget would be exceeded
    INFER_ERROR_SYSTEM,         // a file could not be read, or a thread could not start
    INFER_ERROR_FORMAT,         // the file is damaged, or is not GGUF
    INFER_ERROR_UNSUPPORTED,    // the file or the request needs something that infer lacks
    INFER_ERROR_CONTEXT_FULL,   // the tokens would not fit the session
    INFER_ERROR_CANCELLED,      // the cancel hook asked to stop
    INFER_ERROR_NETWORK,        // a worker is dead, unreachable or busy; trying again may help
    INFER_ERROR_AUTHENTICATION, // the shared key is missing or wrong
    INFER_ERROR_DEVICE,         // the GPU failed or was lost; the next call starts it afresh
} infer_status;

// Written only on failure. The message is one line that names the cause.
typedef struct infer_error {
    infer_status code;
    char message[1024];
} infer_error;

typedef enum infer_log_level {
    INFER_LOG_INFO,
    INFER_LOG_NOTICE, // worth showing by default
    INFER_LOG_WARNING,
} infer_log_level;

typedef void infer_log_hook(void *user, infer_log_level level, const char *line);

// Reports the bytes loaded so far. `worker` is a worker's address, or NULL for this machine.
typedef void infer_load_hook(void *user, const char *worker, uint64_t done, uint64_t total);

// Reports the tokens evaluated so far, before and after each batch of a session.
typedef void infer_progress_hook(void *user, uint64_t done, uint64_t total);

// Polled as often as progress is reported. Returning true fails the call as cancelled.
typedef bool infer_cancel_hook(void *user);

// One op of one step. `bytes` and `multiply_adds` are computed from its shape, not measured.
typedef struct infer_op_info {
    const char *name, *block; // static strings, such as "inputs" and "attention"
    const char *device;
    int layer, n_rows;
    double seconds, bytes, multiply_adds;
} infer_op_info;

// Called after each step, for each op that this machine ran.
typedef void infer_profile_hook(void *user, const infer_op_info *info);

// ---- The machine --------------------------------------------------------------------------------

typedef struct infer_machine_info {
    const char *isa;          // the fastest kernel tier that runs here
    int n_cpus;               // logical CPUs in the affinity mask
    int n_cores;              // physical cores among them
    double cpu_quota;         // the cgroup's CPU quota, in CPUs; 0: no limit
    int n_threads;            // the default thread count for decoding
    uint64_t available_bytes; // what this process can still take, within its cgroup and its rlimit
    int n_threads_batch;      // the default thread count for prefill
    int n_small_cores;        // efficiency cores among n_cores
    int n_l3_caches, n_numa_nodes, n_sockets; // counted over the CPUs in the mask
} infer_machine_info;

void infer_machine_describe(infer_machine_info *info);

typedef struct infer_gpu_info {
    char name[16];         // such as "vulkan0"; empty: there is none
    char description[128]; // the name that its driver reports
    uint64_t available_bytes;
    bool is_unified;  // it shares memory with the CPU
    bool has_matrix;  // prefill uses its matrix units (cooperative matrices)
    char driver[128]; // its name and version
} infer_gpu_info;

// Describes the GPU that `name` would get as infer_model_options.device.
bool infer_gpu_describe(const char *name, infer_gpu_info *info, infer_error *error);

// Reports the normalised mean square error of one op. The op passes if error <= tolerance.
typedef void infer_check_hook(void *user, const char *name, double error, double tolerance);

// Runs each op and weight format on the GPU and on the CPU, with synthetic weights. It fails only
// if they cannot run; wrong results go to `report`.
bool infer_gpu_check(const char *name, infer_check_hook *report, void *user, infer_error *error);

// ---- Transports ---------------------------------------------------------------------------------

typedef struct infer_bytes {
    const void *data;
    size_t size;
} infer_bytes;

enum { INFER_CAN_RECEIVE = 1, INFER_CAN_SEND = 2 };

// A reliable byte stream between two machines, to use in place of TCP. Make it the first member of
// a struct of your own. Its functions are called from several threads: one may send while another
// receives or waits, and any may call cut. examples/mpi.c has an example.
typedef struct infer_transport infer_transport;

struct infer_transport {
    // send and receive never block, and do not keep their arguments. They return the bytes moved,
    // which may be 0. Once the stream has ended they return -1, and fill in the error unless it is
    // NULL.
    ptrdiff_t (*send)(infer_transport *t, const infer_bytes *pieces, int n_pieces,
                      infer_error *error);
    ptrdiff_t (*receive)(infer_transport *t, void *to, size_t size, infer_error *error);

    // Returns which of the `events` are worth trying, or 0 if none is within `seconds`.
    int (*wait)(infer_transport *t, int events, double seconds);

    // Ends the stream for both sides, and any thread's wait on it. It may be called again.
    void (*cut)(infer_transport *t);
};

// ---- Models -------------------------------------------------------------------------------------

typedef enum infer_load_scope {
    INFER_LOAD_ALL,
    INFER_LOAD_PLAN,       // checks the file and works out the budget, but reads no weights
    INFER_LOAD_VOCABULARY, // metadata and tokenizer only; the file need not hold weights
} infer_load_scope;

enum { INFER_MAX_WORKERS = 7, INFER_MAX_DRAFT = 15 };

// A metadata value to use in place of the file's, or where the file has none.
typedef struct infer_override {
    const char *key;    // such as "qwen3.rope.scaling.factor"
    const char *string; // NULL: the value is `number`
    double number;      // a boolean is 0 or 1
} infer_override;

// What the options point to is needed only during the load, except for `user` and the transports.
typedef struct infer_model_options {
    int n_ctx;              // tokens a session holds; 0: the largest that fits, up to the model's
    int n_sessions;         // sessions of n_ctx tokens that the budget must have room for; 0: one
    int n_batch;            // tokens evaluated at once; 0: what suits the model
    int n_threads;          // 0: what suits the calling thread's affinity mask and the cgroup quota
    int n_threads_batch;    // threads for prefill; 0: n_threads if that is set
    const char *isa;        // a kernel tier, such as "avx2"; NULL: the fastest that runs here
    bool mmap;              // run from the file in place: starts at once, may exceed RAM, is slower
    uint64_t memory_limit;  // bytes that the budget may use; 0: infer_machine_info.available_bytes
    infer_load_scope scope; // sessions need INFER_LOAD_ALL

    void *user; // passed to each hook below
    // Set both or neither. They replace malloc and free for the model and all that is made from it.
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
    infer_log_hook *log;
    infer_load_hook *progress;
    infer_cancel_hook *cancel;

    // Workers take a part of the model, as `split` says. If one fails, so does the call in
    // progress; the next call reconnects, and each session evaluates its history again.
    const char *workers;    // "HOST[:PORT],[IPV6]:PORT,..."; NULL: this machine alone
    const char *worker_key; // NULL: none, which only loopback allows
    double worker_timeout;  // seconds of silence that count as a failure; 0: 10
    const double *shares;   // shares of the layers: this machine's, then each worker's
    int n_shares;           // 0: divide the layers to fit, and to balance the work

    // "cpu", "vulkan" or "vulkanN"; NULL: the best GPU, if it beats the CPU (see
    // gpu_verdict_folder). If n_gpu_layers and n_cpu_moe are both 0, the GPU gets all that fits.
    // Logits differ from the CPU's by rounding.
    const char *device;
    int n_gpu_layers;          // the last layers; the LM head counts as one; -1: all
    int n_cpu_moe;             // the first layers, whose MoE experts stay on the CPU
    uint64_t gpu_memory_limit; // 0: infer_gpu_info.available_bytes
    infer_profile_hook *profile;

    // "distribute" or NULL: pin threads where that helps, and give each NUMA node its part of the
    // weights. "isolate": keep to the caller's node. "numactl": pin and place nothing. A thread
    // that calls the library has its own affinity back when the call returns.
    const char *numa;

    // The KV cache's types: "i16", "f16", "q8_0" or "q4_0". The default, i16, is f16 that a CPU
    // multiplies as integers; it is for both, and NULL beside another type means f16. MLA caches
    // only keys.
    const char *key_cache_type, *value_cache_type;

    // The prompt cache holds the histories that sessions leave for others, and snapshots of
    // recurrent and windowed state, for any session to resume from. It takes no more memory than
    // the budget has left; an n_ctx of 0 leaves it some.
    uint64_t prompt_cache_limit;  // in bytes; 0: none
    const char *prompt_folder;    // for what does not fit, and for later runs; NULL: none
    uint64_t prompt_folder_limit; // in bytes, for the files of all models there; 0: 64 GiB
    int snapshot_interval;        // in tokens, a multiple of 1,024; 0: 8,192

    // Speculative decoding drafts some tokens and verifies them in one step. On the CPU, that never
    // changes the text. "auto" or NULL uses "ngram" and whichever of "mtp", "draft" and "dflash"
    // there are weights for; "none" turns it off.
    const char *speculation;
    const char *draft_path; // MTP weights, a DFlash model or a small model; NULL: the file's MTP
    int n_draft;       // tokens to draft, up to INFER_MAX_DRAFT; 0: adapts to the acceptance rate
    int n_draft_vocab; // drafts use this many of the first ids; 0: a quarter; -1: all

    // "layer" gives workers the later layers, and the logits keep their bits. "tensor" gives each
    // of 2 or 4 like machines a part of every matrix, which can decode faster; logits then differ
    // by rounding. "auto" or NULL takes "tensor" if that is predicted to decode at least 15%
    // faster, and "layer" otherwise or with `shares`. The workers remember that choice until the
    // model, the machines or the link change.
    const char *split;

    // One transport for each worker, in place of TCP; `workers` then only names the workers. The
    // transports must outlive the model, and one that has failed is not tried again.
    infer_transport *const *transports;

    // With INFER_LOAD_PLAN and no workers: plans for a second machine like this one, over this
    // link.
    double link_round_trip, link_rate; // in seconds, and bytes a second; 0: none

    // Without a prompt_folder: what does not fit the prompt cache goes to a file here, which has no
    // name and ends with the model. It holds n_sessions + 3 full conversations, or 1 GiB if that is
    // more, within prompt_folder_limit. Conversations of under 256 tokens are not written to it.
    // NULL: what does not fit is dropped.
    const char *prompt_overflow_folder;

    // With no `device`, a GPU is first compared with the CPU, and is not used if it is wrong or
    // slower. The verdict is remembered in this folder, as is the tuning of infer_gpu_time.
    // NULL: each load compares them again.
    const char *gpu_verdict_folder;

    // A GGUF file whose tensors are used in place of the model's of the same names and shapes, such
    // as copies in a smaller type. Stored state and workers treat the result as another model.
    const char *replacement_path;

    // Of two overrides of one key, the later counts. They reach workers, but not a draft_path.
    // Saved sessions and prompt caches serve only a model with the same keys of its architecture.
    const infer_override *overrides;
    int n_overrides;
} infer_model_options;

// Loads a GGUF file. For a split model, name its first part. A file that shrinks while it is mapped
// raises SIGBUS.
infer_model *infer_model_load(const char *path, const infer_model_options *options,
                              infer_error *error);

// Loads a GGUF file, or the parts of a split one in order, from memory. The bytes are copied unless
// options->mmap or options->workers is set; then they must outlive the model.
infer_model *infer_model_load_memory(const infer_bytes *parts, int n_parts,
                                     const infer_model_options *options, infer_error *error);

// Free the model's sessions and samplers first. Like every _free function, it accepts NULL.
void infer_model_free(infer_model *model);

// A model is a list of blocks: the embedding, then a mixer (attention or a delta net) and a
// feed-forward or MoE block for each layer, then the LM head, whose kind is "head". If the residual
// has several streams, a "connection" comes before each block but the embedding.
typedef struct infer_block_info {
    const char *kind;   // "embedding", "attention", "delta net", "feed-forward", "experts", "head"
    int layer;          // -1 for the embedding and the LM head
    const char *device; // "cpu", "vulkanN", a worker's address, or "split" by tensors
    uint64_t weight_bytes;
} infer_block_info;

// This machine or a worker, and its part of a model.
typedef struct infer_node_info {
    const char *address; // NULL for this machine
    int first_layer, n_layers;
    int n_threads;
    uint64_t weight_bytes, state_bytes, buffer_bytes, memory_limit; // as in infer_model_info
    double speed;      // multiply-adds a second in prefill, on its CPU or GPU; 0: not measured
    double round_trip; // of the link to it, in seconds
    double link_rate;  // in bytes a second
    const char *gpu;   // the GPU's name, or NULL; the budget above excludes the GPU
    uint64_t gpu_weight_bytes, gpu_state_bytes, gpu_buffer_bytes, gpu_memory_limit;
    double read_rate; // bytes of weights a second while all the machines decode; 0: not measured
    double hand_off;  // seconds to give its CPU's threads or its GPU some work, and get it back
} infer_node_info;

// Predicted tokens a second, from a short calibration. Both are 0 if there is no prediction.
typedef struct infer_prediction {
    double prefill, decode; // prefill of 2,048 tokens, and decode after a short prompt
    const char *obstacle;   // why the model cannot run this way, or NULL
} infer_prediction;

// With INFER_LOAD_VOCABULARY, only the first group of fields is set.
typedef struct infer_model_info {
    const char *architecture;
    int n_vocab;
    infer_token bos, eos; // -1: the model has none

    int n_layers;
    int n_hidden;    // floats in a hidden state
    int n_ctx_train; // the context that the model was made for
    uint64_t n_parameters;
    uint64_t file_bytes;
    int n_blocks;
    const infer_block_info *const *blocks;
    int n_nodes; // this machine, then each worker
    const infer_node_info *const *nodes;

    const char *isa; // this field and the next five are the options in force
    int n_ctx, n_sessions, n_batch, n_threads, n_threads_batch;

    // This machine's memory budget, without its GPU's.
    uint64_t weight_bytes; // weights that are not mapped
    uint64_t state_bytes;  // KV caches and recurrent state of n_sessions full sessions
    uint64_t buffer_bytes; // working buffers and the vocabulary
    uint64_t memory_limit; // the limit on the sum of those three

    bool is_pinned;   // this machine's threads are each kept to some of its CPUs
    int n_numa_nodes; // the NUMA nodes among which this machine's weights are divided

    uint64_t prompt_cache_bytes; // the rest of this machine's budget
    const char *drafters;        // such as "ngram, mtp"; empty: none

    const char *split; // "none", "layer" or "tensor", in which every node has all the layers
    // Made for several machines, with INFER_LOAD_PLAN or where "auto" has a choice.
    infer_prediction alone, by_layers, by_tensors;

    // What the file serves: "none" for sessions, which generate text; "mean", "cls" or "last" for
    // the embeddings of infer_embed; "rank" for its scores.
    const char *pooling;
} infer_model_info;

// The result lives as long as the model.
const infer_model_info *infer_model_describe(const infer_model *model);

// Checks a model's workers and GPU, and restarts any that has failed, as the next step would. It
// returns at once if all is well, so a server can call it while idle. The model's cancel hook can
// stop it.
bool infer_model_reconnect(infer_model *model, infer_error *error);

// The roofline: the most that a model's threads can do in a second.
typedef struct infer_peaks {
    double bytes;         // read from memory, by n_threads
    double multiply_adds; // of int8, by n_threads_batch; 0 for the scalar tier
} infer_peaks;

// Measures the peaks, in about half a second. It fails if a GPU or a worker runs any of the model.
bool infer_model_peaks(infer_model *model, infer_peaks *peaks, infer_error *error);

typedef struct infer_gpu_timing {
    const char *device;         // as in infer_model_options
    const char *verdict_folder; // gpu_verdict_folder, which keeps a GPU's tuning too

    // Times a few tile sizes, subgroup sizes and splits, checks each against the CPU, and keeps the
    // best for later loads. The log gets a line for each.
    bool tunes;

    // If there is a profile hook, it gets the ops of one decoded token, or of a batch of prefill.
    bool profiles_prefill;
    void *user;
    infer_log_hook *log;
    infer_profile_hook *profile;
} infer_gpu_timing;

// Times a GPU on a synthetic model. `peaks`, if not NULL, gets its limits; its multiply-adds are of
// 16-bit floats.
bool infer_gpu_time(const infer_gpu_timing *options, infer_peaks *peaks, infer_error *error);

// A metadata string such as "tokenizer.chat_template", or NULL. It lives as long as the model.
const char *infer_model_string(const infer_model *model, const char *key);

// A metadata number or boolean, or `fallback` if the key holds neither.
double infer_model_number(const infer_model *model, const char *key, double fallback);

// Decodes `n` weights of a GGUF tensor type (a ggml_type), unless `values` is NULL. Returns the
// size of their blocks, or 0 if infer does not run the type or they are not whole blocks.
uint64_t infer_dequantize(uint32_t type, const void *blocks, uint64_t n, float *values);

// ---- Text ---------------------------------------------------------------------------------------

enum {
    INFER_TOKENIZE_BOS = 1,     // begin with BOS, if the model expects it and the text lacks it
    INFER_TOKENIZE_SPECIAL = 2, // "<|im_end|>" and such become control tokens; not for user text
    INFER_TOKENIZE_PLAIN = 4,   // even user-defined tokens, such as Qwen's "<think>", stay text
};

// Tokenizes any bytes, in linear time. Like snprintf, it writes at most `capacity` tokens and
// returns how many the whole text has, or -1.
int infer_tokenize(const infer_model *model, const char *string, size_t size, unsigned flags,
                   infer_token *tokens, int capacity, infer_error *error);

// The bytes of a token, followed by a NUL; empty for an id outside the vocabulary. They may be part
// of a UTF-8 character, and live as long as the model. `size` may be NULL.
const char *infer_token_text(const infer_model *model, infer_token token, size_t *size);

enum {
    INFER_TOKEN_CONTROL = 1, // markup for the model, not text for the reader
    INFER_TOKEN_STOP = 2,    // ends a reply
};

unsigned infer_token_flags(const infer_model *model, infer_token token);

// ---- Sampling -----------------------------------------------------------------------------------

typedef struct infer_logit_bias {
    infer_token token;
    float bias; // -INFINITY bans the token
} infer_logit_bias;

// Applied in this order: biases, penalties, mask, top_k, top_p, min_p, temperature. The tokens in
// the file's tokenizer.ggml.suppress_tokens are never picked.
typedef struct infer_sampler_options {
    float temperature;              // 0: always the likeliest token
    int top_k;                      // 0: off
    float top_p;                    // 0 or 1: off
    float min_p;                    // 0: off
    float repeat_penalty;           // 0 or 1: off
    float presence_penalty;         // subtracted from each token in the window
    float frequency_penalty;        // subtracted once for each time that a token is in the window
    int penalty_window;             // the most recent tokens that penalties count; 0: 64; -1: all
    uint64_t seed;                  // equal seeds give equal text; 0 is a seed like any other
    const infer_logit_bias *biases; // copied
    int n_biases;

    void *user; // passed to the hooks, which let a grammar govern sampling
    void (*mask)(void *user, float *logits, int n_vocab); // sets banned tokens to -INFINITY
    void (*accept)(void *user, infer_token token);        // is called with each token picked
} infer_sampler_options;

infer_sampler *infer_sampler_new(const infer_model *model, const infer_sampler_options *options,
                                 infer_error *error);
void infer_sampler_free(infer_sampler *sampler);

// Picks the token that follows `history`, given its n_vocab logits. Fails if none is allowed.
infer_token infer_sampler_pick(infer_sampler *sampler, const float *logits,
                               const infer_token *history, int n_history, infer_error *error);

// ---- Sessions -----------------------------------------------------------------------------------

typedef struct infer_session_options {
    int n_ctx;  // 0: the model's n_ctx, which is also the most
    void *user; // passed to the hooks
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} infer_session_options;

// Fails if the model's memory budget has no room for one more session.
infer_session *infer_session_new(infer_model *model, const infer_session_options *options,
                                 infer_error *error);
void infer_session_free(infer_session *session);

// Makes the history equal `tokens` and evaluates what is new. Returns how many tokens were reused,
// or -1. With no tokens it empties the session. After a failure the history is the part that was
// kept or evaluated, and the same call resumes.
//
// Recurrent state cannot be shortened, and sliding windows only by a batch or by 512 tokens.
// Further back, a session resumes from a snapshot or from the start. It keeps one of its own, 8
// tokens before the end of its last prompt; the others are in the prompt cache.
int infer_session_sync(infer_session *session, const infer_token *tokens, int n_tokens,
                       infer_error *error);

enum { INFER_MAX_MARKS = 8 };

// Like infer_session_sync, but leaves the evaluation to the next call that needs logits, or to
// infer_advance. `marks` are positions at which a later prompt may well differ, such as the start
// of the last message. With a prompt cache, each mark that is yet to be evaluated gets a snapshot.
int infer_session_prepare(infer_session *session, const infer_token *tokens, int n_tokens,
                          const int *marks, int n_marks, infer_error *error);

// Evaluates the pending tokens of several sessions of one model in shared batches (continuous
// batching). Each session in decode gets one step, with its draft. Sessions in prefill get at most
// `max_tokens` between them, in order, so rotate them to be fair. A failure leaves every history as
// it is, and the same call resumes. Any session's cancel hook fails the whole call; to stop just
// one session, leave it out.
bool infer_advance(infer_session *const *sessions, int n_sessions, int max_tokens,
                   infer_error *error);

typedef struct infer_session_info {
    int n_pending; // tokens to evaluate; at 0, infer_session_generate needs no step
    int n_matched; // the longest prefix of the last prompt that the session or the cache had seen
    int n_known;   // the length of the history that matched. Less is reused without a snapshot.
    uint64_t n_drafted, n_accepted; // speculative decoding: draft tokens made, and accepted
} infer_session_info;

// Valid until the session next changes.
const infer_session_info *infer_session_describe(infer_session *session);

// Copies what the session has evaluated to the prompt cache, where other sessions find it. A
// session does so itself before a prompt replaces much of its history, but not when it is freed or
// restored.
bool infer_session_remember(infer_session *session, infer_error *error);

// Writes what the model's prompt cache holds to its folder, if it has one, for a later run. It
// locks the folder meanwhile. It fails if anything that was used since the last save does not fit
// the disk or the folder's limit.
bool infer_model_save_prompts(infer_model *model, infer_error *error);

// Writes the history and its state to a file, which is replaced only once the new one is whole.
// A model's first save or restore may read all its weights again, to tie the file to them.
bool infer_session_save(infer_session *session, const char *path, infer_error *error);

// Reads a file of infer_session_save. It must be of the same weights and KV types, but may come
// from other devices or machines. If its header is refused the session is unchanged; if it proves
// damaged further on, the session is left empty. A file of release 0.1.0 has no checksum of all the
// weights, so only its first 256 positions are checked, by computing them again.
bool infer_session_restore(infer_session *session, const char *path, infer_error *error);

// Adds tokens to the history and evaluates them. After a failure, here or in infer_step, the
// history keeps the tokens that were evaluated: infer_session_tokens says where to go on from.
bool infer_session_append(infer_session *session, const infer_token *tokens, int n_tokens,
                          infer_error *error);

// Samples the next token and adds it to the history, stop tokens included. Returns it, or -1. After
// a step whose draft was accepted, the next few calls return without running the model. Drafts
// follow the last sampler's settings and noise, so they are best if each session has its own.
infer_token infer_session_generate(infer_session *session, infer_sampler *sampler,
                                   infer_error *error);

// The n_vocab logits of the token after the history, valid until the session next changes.
const float *infer_session_logits(infer_session *session, infer_error *error);

// The history, valid until the session next changes.
const infer_token *infer_session_tokens(const infer_session *session, int *n_tokens);

// Tokens to append to one session, and what to return for the last n_outputs of them.
typedef struct infer_span {
    infer_session *session;
    const infer_token *tokens;
    int n_tokens;
    int n_outputs;
    float *logits; // NULL, or room for n_outputs x n_vocab
    float *hidden; // NULL, or room for n_outputs x n_hidden: the states after the final norm
} infer_span;

// Appends to several sessions of one model, sharing each pass over the weights. On the CPU,
// logits have the same bits however tokens are spread over calls, spans, batches and threads.
bool infer_step(const infer_span *spans, int n_spans, infer_error *error);

// ---- Embeddings and reranking -------------------------------------------------------------------

typedef struct infer_embed_batch {
    const infer_bytes *texts; // in UTF-8; "[SEP]" and the like stay text
    int n_texts;
    infer_bytes query; // what a reranker scores each text against; any other model takes none

    // Room for each text's embedding, of n_hidden floats and of length 1, or for its score: one
    // float, the model's logit, which is higher for a more relevant text.
    float *results;
    int *n_tokens; // NULL, or room for each text's tokens, counting the query's and those added

    void *user; // passed to the hooks
    infer_progress_hook *progress;
    infer_cancel_hook *cancel;
} infer_embed_batch;

// Embeds texts, or scores them against a query, as infer_model_info.pooling says. It adds the
// model's special tokens, but no task prefix such as "query: ". Short texts share each pass over
// the weights, and on the CPU a text's result has the same bits in any batch. If a text has more
// than n_ctx tokens, nothing is evaluated and the call fails with INFER_ERROR_CONTEXT_FULL.
//
// An encoder, such as BERT, has no sessions, and runs only on this machine's CPU. Any other model
// opens a session for each text, so its budget must have room for one.
bool infer_embed(infer_model *model, const infer_embed_batch *batch, infer_error *error);

// ---- Workers ------------------------------------------------------------------------------------

// A worker runs a part of a model for the coordinator, the machine that calls infer_model_load.

// The strings in the options are copied.
typedef struct infer_worker_options {
    const char *address;         // to listen on; port 0 takes a free one; NULL: "127.0.0.1:50052"
    const char *key;             // needed for any address but loopback; traffic is not encrypted
    const char *model_path;      // this machine's copy; NULL: the coordinator sends the weights
    const char *weight_cache;    // a folder for received weights; NULL: receive them every time
    uint64_t weight_cache_limit; // in bytes; 0: 256 GiB
    int n_threads, n_threads_batch; // from here on, as in infer_model_options
    const char *isa;
    bool mmap; // needs model_path
    uint64_t memory_limit;

    void *user;
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
    infer_log_hook *log; // may run on the worker's own thread, but never twice at once
    infer_load_hook *progress;

    const char *device;
    int n_gpu_layers, n_cpu_moe; // counted within the worker's own layers
    uint64_t gpu_memory_limit;
    const char *numa;

    // In place of TCP and `address`: one transport for each machine, the coordinator's first, and
    // NULL for this machine. They must outlive the worker, and infer_worker_run then returns after
    // one model. Only a tensor split uses those between workers, but `split` may choose one by
    // default.
    infer_transport *const *transports;
    int n_transports;

    const char *gpu_verdict_folder; // as in infer_model_options
} infer_worker_options;

// Starts listening. Connections wait until infer_worker_run.
infer_worker *infer_worker_new(const infer_worker_options *options, infer_error *error);
void infer_worker_free(infer_worker *worker); // once infer_worker_run has returned

// The numeric "HOST:PORT" that the worker listens on, or "" with transports. The string lives as
// long as the worker.
const char *infer_worker_address(const infer_worker *worker);

// Serves one model at a time until infer_worker_stop. An error on a connection is logged, and ends
// that connection only.
bool infer_worker_run(infer_worker *worker, infer_error *error);

// Makes infer_worker_run return, for good. Safe from any thread, and from a signal handler.
void infer_worker_stop(infer_worker *worker);

#ifdef __cplusplus
}
#endif
#endif
