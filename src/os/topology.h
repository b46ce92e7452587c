// topology.h: which CPUs share a core, an L3 cache, a NUMA node and a socket.
#ifndef INFER_TOPOLOGY_H
#define INFER_TOPOLOGY_H

#include "os/machine.h"

// Where one CPU lies. Each id is below MACHINE_MAX_CPUS. An L3 cache that spans NUMA nodes counts
// as one cache in each node.
typedef struct topology_cpu {
    int16_t core, cache, node, socket;
    bool is_small; // an efficiency core, much slower than the fastest
} topology_cpu;

typedef struct topology {
    affinity allowed;
    topology_cpu cpus[MACHINE_MAX_CPUS]; // set only for the allowed CPUs
    int current;                         // the CPU that this thread is on
    double quota;                        // the cgroups' quota in CPUs, or INFINITY
    int n_cpus, n_cores, n_small_cores, n_caches, n_nodes, n_sockets;
} topology;

// Reads the topology, on Linux from sysfs under `root`. Where the system does not tell, the machine
// is taken to be one socket of equal cores.
INFER_PRIVATE void topology_read(topology *t, affinity allowed, const char *root);

// Each system's part of topology_read: fills in `cpus` and `quota`.
INFER_PRIVATE void topology_describe_cpus(topology *t, const char *root);

// Removes all CPUs but those of the current NUMA node.
INFER_PRIVATE void topology_isolate(topology *t);

#endif
