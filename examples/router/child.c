// child.c: see child.h.
#include "router/child.h"

#include "router/control.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

void arguments_add(buffer *arguments, const char *argument) {
    buffer_add(arguments, argument, strlen(argument) + 1);
}

char **arguments_split(const buffer *arguments, int *count) {
    size_t n = 0;
    for (size_t at = 0; at < arguments->size; at++) n += !arguments->data[at];
    char **argv = arguments->failed ? NULL : (char **)calloc(n + 1, sizeof *argv);
    for (size_t i = 0, at = 0; argv && i < n; at += strlen(argv[i++]) + 1)
        argv[i] = arguments->data + at;
    if (count) *count = (int)n;
    return argv;
}

// Runs between fork and exec, where only system calls are safe. A process group of its own lets
// child_kill end a download too.
static _Noreturn void become(char **argv, int control, int log, pid_t parent) {
    static const char failure[] = "infer: cannot run /proc/self/exe\n";
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    dup2(control, CONTROL_DESCRIPTOR);
    fcntl(CONTROL_DESCRIPTOR, F_SETFD, 0);
    if (getppid() == parent) execv("/proc/self/exe", argv);
    write_fully(STDERR_FILENO, failure, sizeof failure - 1);
    _exit(127);
}

static void close_once(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

bool child_start(child *c, const buffer *arguments, infer_error *error) {
    char **argv = arguments_split(arguments, NULL);
    if (!argv) return FAILURE_MEMORY(error);
    int control[2] = {-1, -1}, log[2] = {-1, -1};
    bool is_wired = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, control) == 0 &&
                    pipe2(log, O_CLOEXEC) == 0 && fcntl(control[0], F_SETFL, O_NONBLOCK) == 0 &&
                    fcntl(log[0], F_SETFL, O_NONBLOCK) == 0;
    pid_t parent = getpid(), pid = is_wired ? fork() : -1;
    if (pid == 0) become(argv, control[1], log[1], parent);
    bool ok = pid > 0 || FAILURE_ERRNO(error, "cannot start a process");
    *c = (child){.pid = pid, .control = control[0], .log = log[0]};
    close_once(&control[1]);
    close_once(&log[1]);
    if (!ok) child_close(c);
    free((void *)argv);
    return ok;
}

const char *child_read_line(child *c) {
    while (c->log >= 0) {
        char byte;
        ssize_t size = read(c->log, &byte, 1);
        if (size == 0) close_once(&c->log);
        if (size <= 0) break;
        if (byte != '\n') c->line[c->line_size++] = byte;
        if (byte != '\n' && c->line_size + 1 < sizeof c->line) continue;
        c->line[c->line_size] = '\0';
        c->line_size = 0;
        return c->line;
    }
    return NULL;
}

void child_close_control(child *c) { close_once(&c->control); }

// Just after the fork, it may not have made its group yet.
void child_kill(const child *c) {
    kill(c->pid, SIGKILL);
    kill(-c->pid, SIGKILL);
}

bool child_reap(const child *c, int *exit_code) {
    int status;
    if (waitpid(c->pid, &status, WNOHANG) != c->pid) return false;
    *exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return true;
}

void child_close(child *c) {
    close_once(&c->control);
    close_once(&c->log);
}
