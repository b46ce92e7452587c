// disk_faults.h: runs a job in a process whose disk fills up, or which is killed, when a file that
// it writes reaches a given size. The caller must have no other threads.
#ifndef DISK_FAULTS_H
#define DISK_FAULTS_H

#include "check.h"

typedef enum disk_fault { DISK_FULL, DISK_KILL, N_DISK_FAULTS } disk_fault;

// Whether the process was killed, or else the job says that it coped with a full disk.
bool disk_fault_strikes(disk_fault fault, size_t at, bool (*job)(void));

#endif
