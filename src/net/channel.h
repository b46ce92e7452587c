// channel.h: frames over a transport, with heartbeats and a limit on silence.
// One thread at a time sends and receives. Any thread may call channel_beat meanwhile.
#ifndef INFER_CHANNEL_H
#define INFER_CHANNEL_H

#include "base/thread.h"
#include "net/protocol.h"
#include "net/transport.h"

enum { CHANNEL_BEATS = 4 }; // in each timeout
enum { CHANNEL_MAX_PIECES = 3 };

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
INFER_PRIVATE bool channel_send_pieces(channel *c, frame_type type, const struct iovec *pieces,
                                       int n_pieces, infer_error *err);
INFER_PRIVATE bool channel_send(channel *c, frame_type type, const void *payload, size_t size,
                                infer_error *err);

// Passes on the failure that ends this connection, if the stream has room for it.
INFER_PRIVATE void channel_send_error(channel *c, const infer_error *cause);

// Waits up to `seconds`, which may be 0 or INFINITY, for the header of a well-formed frame that is
// not a heartbeat. Its payload must be read next. An ERROR frame becomes the failure.
INFER_PRIVATE arrival channel_await(channel *c, frame *f, double seconds, infer_error *err);
INFER_PRIVATE bool channel_read(channel *c, void *to, size_t size, infer_error *err);

// Receives a frame that must have this type and size.
INFER_PRIVATE bool channel_expect(channel *c, frame_type type, void *payload, size_t size,
                                  infer_error *err);

#endif
