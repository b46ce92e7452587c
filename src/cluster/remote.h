// remote.h: a worker, as a device of the first machine.
// Any failure ends the connection, and stands until revive makes a new one. Messages name the
// worker.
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
    infer_load_hook *progress; // takes the log's user
} remote_config;

typedef struct remote {
    device device;
    const remote_config *config;
    const char *address;
    uint32_t place;   // in the list of workers, from 1
    transport *given; // in place of TCP, or NULL
    uint64_t client;
    wire_offer offer;
    wire_load load;
    const network *shard; // that it loads, or NULL
    double round_trip, link_rate;

    // This thread sends heartbeats and takes answers while the engine is elsewhere.
    pthread_t heartbeat_thread;
    wakeup wakeup;

    pthread_mutex_t lock; // guards what follows
    tcp_socket socket;
    channel channel; // open while `fault` is INFER_OK
    infer_error fault;
    bool is_loading, is_answer_due;
    bool is_lent;
    wire_progress progress;
    node_speed speed;
    bool is_timing;
    int64_t wanted;      // a tensor to send, or after those a weight of the shard; -1: none
    bool wants_checksum; // of that, in place of its bytes
    uint64_t checksum;   // so far

    struct remote_step {
        void *rows;
        size_t size;
        uint8_t *state; // where the rest of a state transfer goes, before the rows
        size_t n_state_bytes;
    } steps[DEVICE_MAX_STEPS]; // a ring
    uint64_t n_submitted, n_answered, n_collected;
} remote;

// ---- remote.c

// Not yet connected. The memory is the arena's; end it with its device's `free`.
INFER_PRIVATE remote *remote_new(const remote_config *config, const char *address, arena *a,
                                 infer_error *err);

// False if it has failed, perhaps while nobody was asking.
INFER_PRIVATE bool remote_check(remote *r, infer_error *err);
INFER_PRIVATE void remote_hang_up(remote *r);

// Takes the lock, and says whether the connection is up.
INFER_PRIVATE bool remote_lock(remote *r);

// Unless `ok`, it first ends the connection and reports `fault`. Returns `ok`.
INFER_PRIVATE bool remote_unlock(remote *r, bool ok, infer_error *err);

// For the holder of the lock: these take one frame if it comes in time, take all that are here,
// and send a frame and wait for DONE.
INFER_PRIVATE bool remote_take(remote *r, double seconds);
INFER_PRIVATE bool remote_drain(channel *c, infer_error *err);
INFER_PRIVATE bool remote_ask(remote *r, frame_type type, const void *payload, size_t size);

// Takes the lock, sends a frame and waits for DONE.
INFER_PRIVATE bool remote_request(remote *r, frame_type type, const void *payload, size_t size,
                                  infer_error *err);

// Gives the channel to one thread, which reads all its frames, until it is returned. Heartbeats go
// on. NULL if the connection is down. A `fault` ends it, and is reported with the worker's name.
INFER_PRIVATE channel *remote_lend(remote *r, infer_error *err);
INFER_PRIVATE void remote_return(remote *r, const infer_error *fault, infer_error *err);

INFER_PRIVATE bool remote_send_step(channel *c, const step *s, size_t n_residual_bytes,
                                    infer_error *err);

// ---- remote_start.c

// The caller's side of the handshake, on a new channel.
INFER_PRIVATE bool remote_shake_hands(channel *c, const char *key, uint64_t client_id,
                                      int rank_index, bool is_loopback, infer_error *err);

// Proves the key and measures the link.
INFER_PRIVATE bool remote_connect(remote *r, infer_error *err);

// The same over any transport, for the holder of the lock; and its first step, a fresh channel.
INFER_PRIVATE bool remote_introduce(remote *r, transport *t, bool is_loopback);
INFER_PRIVATE void remote_attach(remote *r, transport *t);

// Measures the link for up to a second more, so that a busy moment does not pass for a slow link.
INFER_PRIVATE bool remote_measure_again(remote *r, infer_error *err);

// Describes the model, and gets the offer.
INFER_PRIVATE bool remote_get_offer(remote *r, infer_error *err);

// Between these two, the worker times itself.
INFER_PRIVATE bool remote_begin_calibration(remote *r, calibration_request wanted,
                                            infer_error *err);
INFER_PRIVATE bool remote_finish_calibration(remote *r, node_speed *speed, infer_error *err);

// Between these two, the worker loads r->load as far as it can without being sent weights.
// Progress goes to the config's hook, and the monitor is asked only whether to cancel.
INFER_PRIVATE bool remote_begin_load(remote *r, infer_error *err);
INFER_PRIVATE bool remote_finish_load(remote *r, const monitor *m, infer_error *err);

// After a failure: connects and gets the offer again, and then loads again.
INFER_PRIVATE bool remote_reconnect(remote *r, infer_error *err);
INFER_PRIVATE bool remote_reload(remote *const *remotes, int n, const monitor *m, infer_error *err);

#endif
