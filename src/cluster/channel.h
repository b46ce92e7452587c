// channel.h: frames over a transport, with heartbeats and a limit on silence.
// One thread at a time sends and receives. Any thread may call channel_beat meanwhile.
#ifndef INFER_CHANNEL_H
#define INFER_CHANNEL_H

#include "cluster/protocol.h"
#include "os/os.h"

enum { CHANNEL_BEATS = 4 }; // in each timeout

// Waking from sleep can take milliseconds, most of all in a virtual machine, so an answer is polled
// for. After a step that goes on for as long as the other side's share of a token may take.
#define CHANNEL_SPIN_SECONDS 1e-3
#define CHANNEL_STEP_SPIN_SECONDS 0.1

typedef struct channel channel;

struct channel {
    transport *transport;
    double timeout, heard_at, spin_until;

    // If set, it takes the frames that arrive while a send is stuck, lest both sides wait.
    bool (*drain)(channel *c, infer_error *err);

    frame header; // as far as it has come
    size_t n_header_bytes;

    pthread_mutex_t sending; // guards the rest
    double sent_at;
    size_t n_owed; // bytes of a heartbeat that went out in part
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

// A frame that is sent without waiting. It stays in place from its beginning to its end, and
// meanwhile nothing else is sent. Ending it early ends the stream.
typedef struct pending_send {
    frame header;
    infer_bytes pieces[TRANSPORT_MAX_PIECES], *next;
    int n_left;
} pending_send;

INFER_PRIVATE void channel_begin_send(channel *c, pending_send *l, frame_type type,
                                      const infer_bytes *pieces, int n_pieces);
INFER_PRIVATE bool channel_push(channel *c, pending_send *l, infer_error *err);
INFER_PRIVATE void channel_end_send(channel *c, const pending_send *l);

INFER_PRIVATE bool channel_check_silence(const channel *c, double seconds, infer_error *err);

// Yields the CPU, unless the time for polling is over. It ends that time if others need the CPU.
INFER_PRIVATE bool channel_spin(double *until, double now);

// Passes on the failure that ends this connection, if the stream has room for it.
INFER_PRIVATE void channel_send_error(channel *c, const infer_error *cause);

// Waits up to `seconds`, which may be 0 or INFINITY, for the header of a well-formed frame that is
// not a heartbeat. Its payload must be read next. An ERROR frame becomes the failure.
INFER_PRIVATE arrival channel_await(channel *c, frame *f, double seconds, infer_error *err);
INFER_PRIVATE bool channel_read(channel *c, void *to, size_t size, infer_error *err);

// A `drain` for a side to which nothing else is due.
INFER_PRIVATE bool channel_skip_beats(channel *c, infer_error *err);

// Some of a payload. Returns the bytes received, 0 at the deadline, or -1.
INFER_PRIVATE ptrdiff_t channel_receive(channel *c, void *to, size_t size, double deadline,
                                        infer_error *err);

// Receives a frame that must have this type and size.
INFER_PRIVATE bool channel_expect(channel *c, frame_type type, void *payload, size_t size,
                                  infer_error *err);

#endif
