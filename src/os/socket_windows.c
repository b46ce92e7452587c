// socket_windows.c: socket.h and wakeups on Windows, where a wakeup is an event.
#include "os/socket.h"

#ifdef _WIN32

// ---- Wakeups

bool wakeup_open(wakeup *b, infer_error *err) {
    b->ends[0] = (system_handle)CreateEventW(NULL, TRUE, FALSE, NULL);
    b->is_open = b->ends[0] != 0;
    if (!b->is_open) error_set_system(err, "make an event", windows_outcome(false));
    return b->is_open;
}

void wakeup_signal(const wakeup *b) { SetEvent((HANDLE)b->ends[0]); }

bool wakeup_wait(const wakeup *b, double seconds) {
    HANDLE event = (HANDLE)b->ends[0];
    return WaitForSingleObject(event, (DWORD)thread_milliseconds(seconds)) == WAIT_OBJECT_0 &&
           ResetEvent(event);
}

void wakeup_close(wakeup *b) {
    if (b->is_open) CloseHandle((HANDLE)b->ends[0]);
    b->is_open = false;
}

#ifdef INFER_NO_NET
bool tcp_wait_for_any(const wakeup *b, const tcp_socket *const *sockets, int n, double seconds) {
    (void)sockets, (void)n;
    WaitForSingleObject((HANDLE)b->ends[0], (DWORD)thread_milliseconds(seconds));
    return false;
}
#else

// The sockets signal an event for the time of the wait. Without one, they are tried often.
bool tcp_wait_for_any(const wakeup *b, const tcp_socket *const *sockets, int n, double seconds) {
    HANDLE arrival = CreateEventW(NULL, TRUE, FALSE, NULL);
    const HANDLE events[] = {(HANDLE)b->ends[0], arrival};
    for (int i = 0; i < n && arrival; i++)
        if (sockets[i]->is_open)
            WSAEventSelect(sockets[i]->descriptor, arrival, FD_READ | FD_ACCEPT | FD_CLOSE);
    WaitForMultipleObjects(arrival ? 2 : 1, events, FALSE,
                           (DWORD)thread_milliseconds(arrival ? seconds : fmin(seconds, 0.02)));
    for (int i = 0; i < n; i++)
        if (sockets[i]->is_open) WSAEventSelect(sockets[i]->descriptor, NULL, 0);
    if (arrival) CloseHandle(arrival);
    return n > 0 && sockets[0]->is_open &&
           socket_wait(sockets[0]->descriptor, INFER_CAN_RECEIVE, 0);
}

// ---- Sockets

int socket_error(void) { return windows_error((DWORD)WSAGetLastError()); }

// Every socket begins with an address, so Winsock is started here. It counts its users, and stays
// started until the process ends.
struct addrinfo *socket_resolve(const char *host, const char *port, infer_error *err) {
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *found = NULL;
    int status = WSAStartup(MAKEWORD(2, 2), &(WSADATA){0});
    if (status == 0) status = getaddrinfo(host, port, &hints, &found);
    if (status == 0) return found;
    error_set_system(err, "find that host", windows_error((DWORD)status));
    if (err) err->code = INFER_ERROR_NETWORK;
    return NULL;
}

static system_handle socket_unblock(SOCKET s) {
    if (s != INVALID_SOCKET) ioctlsocket(s, FIONBIO, &(u_long){1});
    return (system_handle)s;
}

system_handle socket_open(int family) {
    const DWORD flags = WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT;
    return socket_unblock(WSASocketW(family, SOCK_STREAM, 0, NULL, 0, flags));
}

system_handle socket_accept(system_handle bound, struct sockaddr *peer, socklen_t *size) {
    const SOCKET s = accept(bound, peer, size);
    if (s != INVALID_SOCKET) SetHandleInformation((HANDLE)s, HANDLE_FLAG_INHERIT, 0);
    return socket_unblock(s);
}

void socket_close(system_handle h) { closesocket(h); }

void socket_shut_down(system_handle h) { shutdown(h, SD_BOTH); }

// Windows allows it by default. Its SO_REUSEADDR would let two listeners share the port.
void socket_allow_restart(system_handle h) { (void)h; }

int socket_start_connecting(system_handle h, const struct addrinfo *to) {
    const int number = connect(h, to->ai_addr, (int)to->ai_addrlen) == 0 ? 0 : socket_error();
    return number == EAGAIN ? 0 : number;
}

int socket_finish_connecting(system_handle h) {
    int code = 0, size = sizeof code;
    if (getsockopt(h, SOL_SOCKET, SO_ERROR, (char *)&code, &size) != 0) return socket_error();
    return code ? windows_error((DWORD)code) : 0;
}

// Winsock copies all that it is offered, even to a peer that has stopped reading, so it is offered
// little at a time.
ptrdiff_t socket_send(system_handle h, const infer_bytes *pieces, int n_pieces) {
    WSABUF buffers[TRANSPORT_MAX_PIECES];
    ULONG room = 1 << 20, n_sent = 0;
    for (int i = 0; i < n_pieces; i++) {
        buffers[i] = (WSABUF){(ULONG)min_u64(pieces[i].size, room), (char *)pieces[i].data};
        room -= buffers[i].len;
    }
    return WSASend(h, buffers, (DWORD)n_pieces, &n_sent, 0, NULL, NULL) ? -1 : (ptrdiff_t)n_sent;
}

ptrdiff_t socket_receive(system_handle h, void *to, size_t size) {
    return recv(h, to, (int)min_u64(size, SYSTEM_MAX_TRANSFER), 0);
}

// select is used because WSAPoll missed a failed connect before Windows 10 version 2004. Another
// thread's shutdown need not end it, so a wait is short.
int socket_wait(system_handle h, int events, double seconds) {
    fd_set readable = {(events & INFER_CAN_RECEIVE) != 0, {h}};
    fd_set writable = {(events & INFER_CAN_SEND) != 0, {h}}, failed = {1, {h}};
    const struct timeval limit = {0, 1000 * thread_milliseconds(fmin(seconds, 0.1))};
    const int n_ready = select(0, &readable, &writable, &failed, &limit);
    if (n_ready == 0) return 0;
    if (n_ready < 0 || failed.fd_count) return events; // the next send or receive reports the error
    return (readable.fd_count ? INFER_CAN_RECEIVE : 0) | (writable.fd_count ? INFER_CAN_SEND : 0);
}
#endif

#endif
