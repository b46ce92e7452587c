// relay.c: see relay.h. The response is never parsed. It ends when the model closes its connection,
// and the client's is closed after it, so a reply that a crash cut short shows as cut short.
#include "router/relay.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

// The key stays behind. The origin has been checked, and goes along for the model to allow it.
static void send_request(const connection *client, const buffer *body, int model) {
    const http_head *h = &client->head;
    buffer head = {0};
    buffer_format(&head, "%s %s?%s HTTP/1.%d\r\nConnection: close\r\nContent-Length: %zu\r\n",
                  h->method, h->path, h->query, !h->is_old, body->size);
    if (h->origin) buffer_format(&head, "Origin: %s\r\n", h->origin);
    buffer_add_string(&head, "\r\n");
    connection upstream;
    connection_open(&upstream, model, client->timeout);
    upstream.is_lost = head.failed;
    connection_send(&upstream, head.data, head.size);
    connection_send(&upstream, body->data, body->size);
    buffer_free(&head);
}

// A client that shuts its sending side may be gone, or may still be reading. The model is told, and
// finds out by writing, as it does for a client of its own.
static void await_bytes(connection *client, int model) {
    if (client->is_half_closed) shutdown(model, SHUT_WR);
    struct pollfd watched[] = {{client->socket, client->is_half_closed ? 0 : POLLRDHUP, 0},
                               {model, POLLIN, 0}};
    poll(watched, 2, -1);
    client->is_lost |= (watched[0].revents & (POLLERR | POLLHUP)) != 0;
    client->is_half_closed |= watched[0].revents != 0;
}

bool relay(connection *client, const buffer *body, int model) {
    send_request(client, body, model); // if the model refuses it early, its response says why
    // The client may have the first bytes of the status line already: see connection_watch.
    size_t n_sent = (size_t)client->n_sent_ahead, n_received = 0;
    while (!client->is_lost) {
        char bytes[16 << 10];
        await_bytes(client, model);
        ssize_t size = recv(model, bytes, sizeof bytes, 0);
        if (size < 0 && (errno == EAGAIN || errno == EINTR)) continue;
        if (size <= 0) break;
        n_received += (size_t)size;
        if (n_received <= n_sent) continue;
        size_t n_new = n_received - n_sent;
        connection_send(client, bytes + ((size_t)size - n_new), n_new);
        n_sent = n_received;
    }
    client->head.is_last = true;
    return client->is_lost || n_sent > (size_t)client->n_sent_ahead;
}
