// control.c: messages, and sockets that travel with them as SCM_RIGHTS.
#include "router/control.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

bool control_send(int control, const void *message, size_t size) {
    return send(control, message, size, MSG_NOSIGNAL) == (ssize_t)size;
}

bool control_receive(int control, void *message, size_t size) {
    return recv(control, message, size, 0) == (ssize_t)size;
}

// A message of one byte, with room for one descriptor.
typedef struct envelope {
    struct msghdr message;
    struct iovec piece;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} envelope;

static void envelope_open(envelope *e) {
    memset(e, 0, sizeof *e);
    e->piece = (struct iovec){&e->byte, 1};
    e->message.msg_iov = &e->piece;
    e->message.msg_iovlen = 1;
    e->message.msg_control = e->control;
    e->message.msg_controllen = sizeof e->control;
}

int control_connect(int control) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) != 0) return -1;
    envelope e;
    envelope_open(&e);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&e.message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    memcpy(CMSG_DATA(rights), &ends[1], sizeof(int));
    bool is_sent = sendmsg(control, &e.message, MSG_NOSIGNAL) == 1;
    close(ends[1]);
    if (!is_sent) close(ends[0]);
    return is_sent ? ends[0] : -1;
}

int control_accept(int control, bool *is_closed) {
    envelope e;
    envelope_open(&e);
    ssize_t size = recvmsg(control, &e.message, MSG_CMSG_CLOEXEC);
    *is_closed = size == 0 || (size < 0 && errno != EINTR);
    struct cmsghdr *rights = size > 0 ? CMSG_FIRSTHDR(&e.message) : NULL;
    int socket = -1;
    if (rights) memcpy(&socket, CMSG_DATA(rights), sizeof socket);
    return socket;
}
