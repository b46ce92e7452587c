#include "mock_hub.h"
#include "common/disk.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void mock_list(const mock_hub *m, int first, buffer *reply) {
    buffer_add_string(reply, "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n");
    if (first + 2 < m->state.n_files)
        buffer_format(reply, "link: <http://127.0.0.1:%d/page/%d>; rel=\"next\"\r\n",
                      m->ports[MOCK_SITE], first + 2);
    buffer_add_string(reply, "\r\n[{\"type\": \"directory\", \"size\": 0, \"path\": \"d.gguf\"}");
    for (int i = first; i < first + 2 && i < m->state.n_files; i++) {
        buffer_format(
            reply, ", {\"type\": \"file\", \"path\": \"%s\", \"size\": %llu, \"oid\": \"%040d\"",
            m->state.paths[i],
            (unsigned long long)(m->state.listed_size ? m->state.listed_size : m->state.sizes[i]),
            i);
        if (*m->state.hashes[i])
            buffer_format(reply, ", \"lfs\": {\"oid\": \"%s\"}", m->state.hashes[i]);
        buffer_add_string(reply, "}");
    }
    buffer_add_string(reply, "]");
}

static void mock_redirect(const mock_hub *m, char *path, buffer *reply) {
    for (char *space; (space = strstr(path, "%20"));) {
        *space = ' ';
        memmove(space + 1, space + 3, strlen(space + 3) + 1);
    }
    int i = 0;
    while (i < m->state.n_files && strcmp(path, m->state.paths[i]) != 0) i++;
    if (i == m->state.n_files) {
        buffer_add_string(reply, "HTTP/1.1 404 X\r\n\r\n");
        return;
    }
    buffer_format(reply, "HTTP/1.1 302 X\r\nx-linked-etag: \"%s\"\r\nlocation: ",
                  m->state.served_hash ? m->state.served_hash : m->state.hashes[i]);
    if (m->state.location)
        buffer_add_string(reply, m->state.location);
    else
        buffer_format(reply, "http://127.0.0.1:%d/%d", m->ports[MOCK_STORE], i);
    buffer_add_string(reply, "\r\n\r\nMoved");
}

static void mock_fail(const mock_hub *m, int status, buffer *reply) {
    if (status != MOCK_HANG_UP)
        buffer_format(reply, "HTTP/1.1 %d X\r\n%s\r\n<html>", status, m->state.fault_header);
}

static void mock_send(mock_hub *m, long i, const char *range, buffer *reply) {
    char *dash = NULL;
    size_t size = m->state.sizes[i], start = strtoul(strchr(range, '=') + 1, &dash, 10);
    bool is_download = dash[1] == '\r';
    size_t end = is_download ? size : strtoul(dash + 1, NULL, 10) + 1;
    int turn = is_download ? m->state.n_downloads++ : MOCK_FAULTS;
    if (turn < MOCK_FAULTS && m->state.faults[turn]) {
        mock_fail(m, m->state.faults[turn], reply);
        return;
    }
    if (m->state.ignores_ranges) start = 0;
    if (m->state.ignores_ranges || end > size) end = size;
    size_t count = end - start;
    buffer_format(reply, "HTTP/1.1 %d X\r\n", m->state.ignores_ranges ? 200 : 206);
    if (!m->state.ignores_ranges)
        buffer_format(reply, "Content-Range: bytes %zu-%zu/%llu\r\n", start, end - 1,
                      (unsigned long long)(m->state.served_size ? m->state.served_size : size));
    if (m->state.sends_too_much)
        count++;
    else
        buffer_format(reply, "Content-Length: %zu\r\n", count);
    buffer_add_string(reply, "\r\n");
    if (m->state.cut && count > m->state.cut) count = m->state.cut;
    if (is_download && m->state.budget && count > m->state.budget - m->state.bytes_sent)
        count = m->state.budget - m->state.bytes_sent;
    *(is_download ? &m->state.bytes_sent : &m->state.header_bytes_sent) += count;
    buffer_add(reply, m->contents[i] + start, count);
}

static void mock_page(mock_hub *m, int first, buffer *reply) {
    if (first > 0 && m->state.listing_fault) {
        mock_fail(m, m->state.listing_fault, reply);
        m->state.listing_fault = 0;
    } else {
        mock_list(m, first, reply);
    }
}

static void mock_answer(mock_hub *m, int side, int connection) {
    char request[4096] = "";
    for (size_t size = 0; !strstr(request, "\r\n\r\n");) {
        ssize_t n = read(connection, request + size, sizeof request - 1 - size);
        if (n <= 0) return;
        size += (size_t)n;
    }
    m->state.n_requests++;
    m->state.n_tokens[side] += strstr(request, "\nAuthorization: Bearer " MOCK_TOKEN "\r") != NULL;
    const char *range = strstr(request, "\nRange: bytes=");
    char *path = request + strlen("GET ");
    path[strcspn(path, " ")] = '\0';

    buffer reply = {0};
    if (m->state.status)
        mock_fail(m, m->state.status, &reply);
    else if (side == MOCK_STORE && !range) // as the real one answers for a very large file
        mock_fail(m, 400, &reply);
    else if (side == MOCK_STORE)
        mock_send(m, strtol(path + 1, NULL, 10), range, &reply);
    else if (strcmp(path, "/api/models/o/r/tree/main?recursive=true") == 0)
        buffer_add_string(&reply, "HTTP/1.1 307 X\r\nLocation: /page/0\r\n\r\n");
    else if (string_starts(path, "/page/"))
        mock_page(m, (int)strtol(path + strlen("/page/"), NULL, 10), &reply);
    else if (string_starts(path, "/o/r/resolve/main/"))
        mock_redirect(m, path + strlen("/o/r/resolve/main/"), &reply);
    else
        buffer_add_string(&reply, "HTTP/1.1 404 X\r\n\r\n");
    write_fully(connection, reply.data, reply.size);
    buffer_free(&reply);
}

int mock_bind(int *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) != 0)
        return -1;
    *port = ntohs(address.sin_port);
    return fd;
}

mock_hub *mock_start(void) {
    mock_hub *m = mmap(NULL, sizeof *m, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int lifeline[2];
    if (m == MAP_FAILED || pipe(lifeline) != 0) abort();
    struct pollfd waits[3] = {[2] = {.fd = lifeline[0], .events = POLLIN}};
    for (int side = 0; side < 2; side++) {
        waits[side] = (struct pollfd){.fd = mock_bind(&m->ports[side]), .events = POLLIN};
        if (waits[side].fd < 0 || listen(waits[side].fd, 8) != 0) return NULL;
    }
    pid_t child = fork();
    if (child < 0) abort();
    if (child > 0) {
        for (int i = 0; i < 3; i++) close(waits[i].fd);
        m->child = child;
        m->lifeline = lifeline[1];
        return m;
    }
    close(lifeline[1]); // the server ends when the test does, however that happens
    signal(SIGPIPE, SIG_IGN);
    while (poll(waits, 3, -1) > 0 && !waits[2].revents) {
        int side = waits[MOCK_SITE].revents ? MOCK_SITE : MOCK_STORE;
        int connection = accept(waits[side].fd, NULL, NULL);
        mock_answer(m, side, connection);
        close(connection);
    }
    _exit(0);
}

void mock_stop(mock_hub *m) {
    close(m->lifeline);
    waitpid(m->child, NULL, 0);
}
