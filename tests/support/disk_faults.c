#include "disk_faults.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static void disk_fault_kill(int number) { (void)number, raise(SIGKILL); }

bool disk_fault_strikes(disk_fault fault, size_t at, bool (*job)(void)) {
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        signal(SIGXFSZ, fault == DISK_KILL ? disk_fault_kill : SIG_IGN);
        _exit(setrlimit(RLIMIT_FSIZE, &(struct rlimit){at, at}) != 0 || !job());
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child) abort();
    return fault == DISK_KILL ? WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL : status == 0;
}
