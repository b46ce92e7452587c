// disk_faults.h: runs a job in a process whose disk fills up, or which is killed, when a file that
// it writes reaches a given size. The caller must have no other threads.
#ifndef DISK_FAULTS_H
#define DISK_FAULTS_H

#include "check.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

typedef enum disk_fault { DISK_FULL, DISK_KILL, N_DISK_FAULTS } disk_fault;

CHECK_HELPER void disk_fault_kill(int number) { (void)number, raise(SIGKILL); }

// Whether the process was killed, or else the job says that it coped with a full disk.
CHECK_HELPER bool disk_fault_strikes(disk_fault fault, size_t at, bool (*job)(void)) {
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

#endif
