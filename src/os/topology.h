// topology.h: which CPUs share a core, an L3 cache, a NUMA node and a socket.
#ifndef INFER_TOPOLOGY_H
#define INFER_TOPOLOGY_H

#include "os/machine.h"

// Each part has a number below MACHINE_MAX_CPUS. A cache that spans nodes counts once in each.
typedef struct topology_cpu {
    int16_t core, cache, node, socket;
    bool is_small; // it is much slower than the fastest
} topology_cpu;

typedef struct topology {
    affinity allowed;
    topology_cpu cpus[MACHINE_MAX_CPUS]; // only those that are allowed are set
    int current;                         // the CPU that this thread is on
    double quota;                        // CPUs' worth of time, or INFINITY
    int n_cpus, n_cores, n_small_cores, n_caches, n_nodes, n_sockets;
} topology;

// What the files under `root` leave unsaid is taken to be one socket of equal cores.
INFER_PRIVATE void topology_read(topology *t, affinity allowed, const char *root);

// Leaves only the CPUs of the current node.
INFER_PRIVATE void topology_isolate(topology *t);

#endif
