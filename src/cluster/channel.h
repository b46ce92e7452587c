// channel.h: frames over a transport, with heartbeats and a timeout.
// One thread at a time sends and receives. Any thread may call channel_beat meanwhile.
#ifndef INFER_CHANNEL_H
#define INFER_CHANNEL_H

#include "cluster/protocol.h"
#include "os/os.h"

enum {
    CHANNEL_BEATS = 4,         // heartbeats in each timeout period
    CHANNEL_PAUSE_FACTOR = 20, // polling pauses for this many times what a slow yield cost
};

// Waking from sleep can take milliseconds, most of all in a virtual machine, so a channel polls for
// a reply before it sleeps. After a step it polls for as long as the peer may need for one token.
#define CHANNEL_SPIN_SECONDS 1e-3
#define CHANNEL_STEP_SPIN_SECONDS 0.1

// The times between which a wait may poll.
typedef struct spin_window {
    double from, until;
} spin_window;

typedef struct channel channel;

struct channel {
    transport *transport;
    double timeout, heard_at;
    spin_window spin;

    // If set, drain receives the frames that arrive while a send is blocked, to avoid a deadlock.
    bool (*drain)(channel *c, infer_error *err);

    frame header; // the next frame's, of which n_header_bytes have arrived
    size_t n_header_bytes;

    pthread_mutex_t sending; // guards sending on the transport, and the fields below
    double sent_at;
    size_t n_unsent; // bytes still to send of a partly sent heartbeat
};

INFER_PRIVATE void channel_open(channel *c, transport *t, double timeout);
INFER_PRIVATE void channel_close(channel *c);

// Sends a heartbeat if nothing has been sent for `quiet` seconds. It never waits, and returns false
// if the stream is over.
INFER_PRIVATE bool channel_beat(channel *c, double quiet);

// Sends the pieces as one frame, in one write if there is room.
INFER_PRIVATE bool channel_send_pieces(channel *c, frame_type type, const infer_bytes *pieces,
                                       int n_pieces, infer_error *err);
INFER_PRIVATE bool channel_send(channel *c, frame_type type, const void *payload, size_t size,
                                infer_error *err);

// A non-blocking send of one frame: call channel_begin_send, channel_push until n_left is 0, and
// channel_end_send. Meanwhile the struct must not move, and nothing else is sent on the channel.
// Ending the send early closes the stream.
typedef struct pending_send {
    frame header;
    infer_bytes pieces[TRANSPORT_MAX_PIECES], *next;
    int n_left;
} pending_send;

INFER_PRIVATE void channel_begin_send(channel *c, pending_send *pending, frame_type type,
                                      const infer_bytes *pieces, int n_pieces);
INFER_PRIVATE bool channel_push(channel *c, pending_send *pending, infer_error *err);
INFER_PRIVATE void channel_end_send(channel *c, const pending_send *pending);

// Fails if `seconds` without traffic reach the channel's timeout.
INFER_PRIVATE bool channel_check_silence(const channel *c, double seconds, infer_error *err);

// Within the window, yields the CPU and returns true. On a busy machine a yield gives away a whole
// time slice, whereas a thread that sleeps is woken at once. So a slow yield postpones the window.
INFER_PRIVATE bool channel_spin(spin_window *window, double now);

// Tells the peer why the connection is ending, unless the send would block.
INFER_PRIVATE void channel_send_error(channel *c, const infer_error *cause);

// Waits up to `seconds`, which may be 0 or INFINITY, for the header of a well-formed frame that is
// not a heartbeat. Its payload must be read next. An ERROR frame becomes the failure.
INFER_PRIVATE arrival channel_await(channel *c, frame *f, double seconds, infer_error *err);
INFER_PRIVATE bool channel_read(channel *c, void *to, size_t size, infer_error *err);

// A `drain` for a side that expects only heartbeats.
INFER_PRIVATE bool channel_skip_beats(channel *c, infer_error *err);

// Receives part of a payload. Returns the bytes received, 0 at the deadline, or -1.
INFER_PRIVATE ptrdiff_t channel_receive(channel *c, void *to, size_t size, double deadline,
                                        infer_error *err);

// Receives a frame that must have this type and size.
INFER_PRIVATE bool channel_expect(channel *c, frame_type type, void *payload, size_t size,
                                  infer_error *err);

#endif
