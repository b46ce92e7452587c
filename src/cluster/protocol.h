// protocol.h: the messages of docs/protocol.md. Machines are little-endian and these structs have
// no padding, so they travel as they are. What arrives is untrusted.
#ifndef INFER_PROTOCOL_H
#define INFER_PROTOCOL_H

#include "base/hash.h"
#include "cluster/cluster.h"
#include "os/os.h"
#include "plan/device.h"

enum { PROTOCOL_VERSION = 2, PROTOCOL_MAGIC = 0x52464e49 }; // "INFR"
enum { PROTOCOL_MAX_HELLO = 256, PROTOCOL_CHUNK = 1 << 20 };
enum { PROTOCOL_MIN_TIMEOUT_MS = 100, PROTOCOL_MAX_TIMEOUT_MS = 24 * 3600 * 1000 };

typedef enum frame_type {
    FRAME_HEARTBEAT,
    FRAME_HELLO,
    FRAME_PROOF,
    FRAME_ERROR,
    FRAME_DONE,
    FRAME_PING,
    FRAME_MODEL,
    FRAME_OFFER,
    FRAME_LOAD,
    FRAME_WANT,
    FRAME_WEIGHTS,
    FRAME_PROGRESS,
    FRAME_OPEN,
    FRAME_CLOSE,
    FRAME_STEP,
    FRAME_ROWS,
    FRAME_TRANSFER,
    FRAME_STATE,
    FRAME_CALIBRATE,
    FRAME_SPEED,
    FRAME_RENDEZVOUS,
    FRAME_SUM,
    FRAME_LOGITS,
    FRAME_CHECK,
    FRAME_CHECKSUM,
    FRAME_CHOICE,
    N_FRAME_TYPES
} frame_type;

typedef struct frame {
    uint32_t size, type; // `size` bytes follow
} frame;

typedef struct wire_hello {
    uint32_t magic, version; // every version begins with these
    uint16_t has_key, rank;  // a coordinator's rank is 0
    uint32_t timeout_ms;
    // A coordinator's random id, which it keeps when it reconnects. Between workers, the group_id.
    uint64_t client;
    uint8_t nonce[32];
} wire_hello;

// Both HELLOs, which the proofs sign. Between two workers, `coordinator` is the one that connects.
typedef struct handshake {
    wire_hello coordinator, worker;
} handshake;

typedef struct wire_model { // the manifest follows
    uint64_t fingerprint, cache_key;
    uint64_t worker_number; // of the worker in the coordinator's list, from 1
    uint64_t revision;      // of the coordinator's files
} wire_model;

enum { WIRE_CACHE_I16 = 25 }; // ggml's id for int16, as a format of the KV cache

typedef struct wire_load {
    uint64_t memory_limit;
    uint32_t first_layer, n_layers, n_ctx, n_batch;
    uint32_t n_machines; // in a split that the worker should remember; 0: it should not
    float pace;          // the worker's speed relative to the coordinator's, as the split assumed
    uint16_t n_evicted, n_expert_slots; // as in gpu_fit
    uint16_t key_format, value_format;  // of the KV cache
    network_draft_inputs draft_inputs;
    uint32_t is_shard; // load the shard of the rank that RENDEZVOUS assigned
} wire_load;

enum { OFFER_HAS_FILE = 1, OFFER_MAPS_FILE = 2 };

typedef struct wire_offer {
    memory_pool pools[N_POOLS];
    uint32_t n_threads, flags;
    wire_load last_load; // for this model, or zeros
    node_gpu gpu;
    char isa[16];
    split_history last_split; // for this model, or zeros
} wire_offer;

// Asks for the checksum of what a WANT would get, chained over chunks from the seed.
typedef struct wire_check {
    uint64_t index, seed;
} wire_check;

// Makes a worker a rank of a tensor split. The worker connects to the workers of lower rank; those
// of higher rank have already connected to it.
typedef struct wire_rendezvous {
    uint64_t group_id;
    uint32_t rank, n_ranks;
    char addresses[SHARD_MAX_RANKS - 1][TCP_NAME_BYTES]; // from rank 1 on
} wire_rendezvous;

typedef struct wire_sum { // the values follow
    uint32_t block, n_rows;
    uint64_t routing; // the hash of the chosen experts; see step.routing
} wire_sum;

typedef struct wire_progress {
    uint64_t done, total;
} wire_progress;

typedef struct wire_open {
    int32_t session, n_ctx;
} wire_open;

typedef struct wire_step { // the spans follow, and then the rows
    uint16_t n_spans, n_candidates;
} wire_step;

_Static_assert(sizeof(wire_hello) == 56 && sizeof(wire_offer) == 264 &&
                   sizeof(wire_rendezvous) == 832 && sizeof(wire_load) == 72,
               "the protocol's layout");
_Static_assert(sizeof(step_span) == 36 && sizeof(state_transfer) == 24 &&
                   sizeof(calibration_request) == 12 && sizeof(node_speed) == 16 &&
                   sizeof(split_history) == 24,
               "these structs of other folders are payloads too");

INFER_PRIVATE wire_offer protocol_make_offer(const node_resources *resources);
INFER_PRIVATE node_resources protocol_read_resources(const wire_offer *offer);
INFER_PRIVATE layer_history protocol_read_layers(const wire_load *load);

// Fails unless the type exists and can have this size.
INFER_PRIVATE bool protocol_check(frame f, infer_error *err);

// Fails with a message that names a well-formed frame which was not expected.
INFER_PRIVATE bool protocol_unexpected(frame f, infer_error *err);

INFER_PRIVATE bool protocol_make_hello(wire_hello *hello, const char *key, infer_error *err);

// Takes the other side's hello from a payload of any version.
INFER_PRIVATE bool protocol_read_hello(wire_hello *hello, const void *payload, size_t size,
                                       infer_error *err);

// With no key, the proof is made with the empty one.
INFER_PRIVATE void protocol_prove(uint8_t proof[SHA256_BYTES], const handshake *h, const char *key,
                                  bool by_worker);
INFER_PRIVATE bool protocol_verify(const uint8_t proof[SHA256_BYTES], const handshake *h,
                                   const char *key, bool by_worker, infer_error *err);

#endif
