// fake_sysfs.h: made-up /proc and /sys trees.
#ifndef FAKE_SYSFS_H
#define FAKE_SYSFS_H

#include "os/thread_layout.h"
#include "scratch.h"

void tree_write(const char *root, const char *name, const char *content);

// Big cores come first, and divide evenly among the sockets, nodes and L3 caches.
typedef struct tree_machine {
    int n_cores, n_small, n_sockets, n_nodes;
    int n_caches;           // 0: sysfs shows none
    bool has_smt;           // on big cores. A sibling's number follows all the cores',
    bool is_adjacent;       // or else its own core's
    bool has_odd_ids;       // its packages' ids are large and far apart, as on Arm
    bool is_old_kernel;     // it does not list a package's CPUs
    const char *small_file; // in which a small core has half the number; NULL: Intel's list
    const char *quota;      // as in cpu.max
} tree_machine;

int tree_cpus(const tree_machine *m);

// Which of `n` equal parts of the machine a CPU is in.
int tree_part(const tree_machine *m, int number, int n);

// Reads the machine's topology from a tree, as a thread on CPU 0 that may use all of them would.
void tree_read(topology *t, const tree_machine *m);

#endif
