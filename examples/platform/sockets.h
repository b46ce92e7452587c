// sockets.h: a server's TCP sockets, and events that can be awaited together with them. None of
// them blocks. Windows' sockets are not descriptors, so only these functions take them.
#ifndef PLATFORM_SOCKETS_H
#define PLATFORM_SOCKETS_H

#include <stdbool.h>
#include <sys/types.h>

// Whether the text is an IPv4 or IPv6 address in numbers, which is all that platform_listen takes.
bool platform_is_address(const char *host);

int platform_listen(const char *host, int port, int backlog);
int platform_accept(int listener);
void platform_send_at_once(int socket); // turns Nagle's algorithm off
void platform_close_socket(int socket);

// These are recv and send. They give EAGAIN where those would block.
ssize_t platform_receive(int socket, char *bytes, size_t room);
ssize_t platform_send(int socket, const char *bytes, size_t size);

// Ends sending, or with `both_ways` also receiving, which another thread's wait then notices.
void platform_shut_down(int socket, bool both_ways);

// This end of a socket, in numbers.
typedef struct platform_address {
    char host[80], port[8];
} platform_address;

platform_address platform_own_address(int socket);

// ---- Events. Any thread or signal handler may set one, and it stays set until it is cleared.

int platform_open_event(void); // platform_close_socket closes it
void platform_set_event(int event);
void platform_clear_event(int event);

// ---- Waiting

// Returns whether receiving, or sending, is worth another try.
bool platform_await_socket(int socket, bool is_for_sending, int milliseconds);

// Waits until the listener can be read, and returns true, or until the event is set.
bool platform_await_client(int listener, int event);

typedef enum peer_state { PEER_PRESENT, PEER_HALF_CLOSED, PEER_GONE } peer_state;

// Waits until the event is set, the peer's state is no longer `known`, or the time has passed. It
// may return sooner. Bytes that arrive are left unread.
peer_state platform_watch_peer(int socket, peer_state known, int event, int milliseconds);

#endif
