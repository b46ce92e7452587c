// remote.h: a worker, as a device of the coordinator. Any failure closes the connection, and later
// calls fail too until the device's `revive` reconnects. Error messages name the worker.
#ifndef INFER_REMOTE_H
#define INFER_REMOTE_H

#include "cluster/channel.h"
#include "model/manifest.h"

// What all of a model's workers share. It must outlive them.
typedef struct remote_config {
    const plan *plan;
    manifest manifest;
    uint64_t cache_key, revision;
    const char *key; // "": none
    double timeout;
    int n_workers;
    uint8_t *scratch; // PROTOCOL_CHUNK bytes
    const logger *log;
    infer_load_hook *progress; // is called with log->user
} remote_config;

typedef struct remote {
    device device;
    const remote_config *config;
    const char *address;
    uint32_t worker_number; // in the list of workers, from 1
    transport *given;       // the host's transport to use in place of TCP, or NULL
    uint64_t client;        // see wire_hello
    wire_offer offer;
    wire_load load;
    const network *shard; // the shard that the worker loads, or NULL
    double round_trip, link_rate;

    // This thread sends heartbeats and receives replies while the engine is not using the worker.
    pthread_t heartbeat_thread;
    wakeup wakeup;

    pthread_mutex_t lock; // guards what follows
    tcp_socket socket;
    channel channel; // open while `fault` is INFER_OK
    infer_error fault;
    bool is_loading, is_answer_due;
    bool is_lent; // see remote_lend
    wire_progress progress;
    node_speed speed;
    bool is_timing;
    // The worker's current request: the index of a tensor, or n_tensors plus the index of a weight
    // of the shard; -1: none.
    int64_t wanted;
    bool wants_checksum; // the request is a CHECK, not a WANT
    uint64_t checksum;   // of the chunks read so far

    struct remote_step {
        void *rows;
        size_t size;
        uint8_t *state; // where the rest of a state transfer goes, before the rows
        size_t n_state_bytes;
    } steps[DEVICE_MAX_STEPS]; // a ring
    uint64_t n_submitted, n_answered, n_collected;
} remote;

// ---- remote.c

// Makes a remote in the arena, not yet connected. Release it with its device's `free`.
INFER_PRIVATE remote *remote_new(const remote_config *config, const char *address, arena *a,
                                 infer_error *err);

// Fails if the worker has failed, even while it was idle.
INFER_PRIVATE bool remote_check(remote *r, infer_error *err);
INFER_PRIVATE void remote_hang_up(remote *r);

// Takes the lock, and says whether the connection is up.
INFER_PRIVATE bool remote_lock(remote *r);

// Releases the lock and returns `ok`. If not ok, it first disconnects and reports r->fault in
// `err`.
INFER_PRIVATE bool remote_unlock(remote *r, bool ok, infer_error *err);

// These three need the lock. remote_receive handles one frame, if it arrives in time; remote_drain
// handles all that have arrived; remote_ask sends a frame and waits for DONE.
INFER_PRIVATE bool remote_receive(remote *r, double seconds);
INFER_PRIVATE bool remote_drain(channel *c, infer_error *err);
INFER_PRIVATE bool remote_ask(remote *r, frame_type type, const void *payload, size_t size);

// Takes the lock, sends a frame and waits for DONE.
INFER_PRIVATE bool remote_request(remote *r, frame_type type, const void *payload, size_t size,
                                  infer_error *err);

// remote_lend gives one thread the sole right to read the channel until remote_return, or returns
// NULL if the connection is down. Heartbeats are still sent. Returning the channel with a `fault`
// disconnects, and reports the fault with the worker's name.
INFER_PRIVATE channel *remote_lend(remote *r, infer_error *err);
INFER_PRIVATE void remote_return(remote *r, const infer_error *fault, infer_error *err);

INFER_PRIVATE bool remote_send_step(channel *c, const step *s, size_t n_residual_bytes,
                                    infer_error *err);

// ---- remote_start.c

// The client's side of the handshake, on a new channel.
INFER_PRIVATE bool remote_handshake(channel *c, const char *key, uint64_t client_id, int rank_index,
                                    bool is_loopback, infer_error *err);

// Connects, authenticates and measures the link.
INFER_PRIVATE bool remote_connect(remote *r, infer_error *err);

// These two need the lock. remote_authenticate authenticates and measures over a connected
// transport; remote_attach is its first step, which opens the channel and resets the counters.
INFER_PRIVATE bool remote_authenticate(remote *r, transport *t, bool is_loopback);
INFER_PRIVATE void remote_attach(remote *r, transport *t);

// Measures the link for up to a second more, so that a busy moment does not pass for a slow link.
INFER_PRIVATE bool remote_measure_again(remote *r, infer_error *err);

// Sends the model's manifest, and receives the worker's offer of resources.
INFER_PRIVATE bool remote_get_offer(remote *r, infer_error *err);

// The worker times itself between these two calls.
INFER_PRIVATE bool remote_begin_calibration(remote *r, calibration_request wanted,
                                            infer_error *err);
INFER_PRIVATE bool remote_finish_calibration(remote *r, node_speed *speed, infer_error *err);

// The first call starts the load of r->load. The second sends the weights that the worker asks for.
// Progress goes to the config's hook, and the monitor is asked only whether to cancel.
INFER_PRIVATE bool remote_begin_load(remote *r, infer_error *err);
INFER_PRIVATE bool remote_finish_load(remote *r, const monitor *m, infer_error *err);

// Recovery from a failure: reconnect each worker, which gets a new offer, and then reload them all.
INFER_PRIVATE bool remote_reconnect(remote *r, infer_error *err);
INFER_PRIVATE bool remote_reload(remote *const *remotes, int n, const monitor *m, infer_error *err);

#endif
