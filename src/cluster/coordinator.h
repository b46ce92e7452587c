// coordinator.h: the cluster as coordinator.c and tp_group.c share it.
#ifndef INFER_COORDINATOR_H
#define INFER_COORDINATOR_H

#include "cluster/cluster.h"
#include "cluster/remote.h"

struct cluster {
    const infer_model_options *options; // its strings and lists are valid only during the load
    arena *arena;
    remote_config config;
    node_resources own; // the coordinator's resources
    const node_shard *shards;

    int n_nodes;
    const char *addresses[MAX_NODES];
    remote *workers[MAX_NODES]; // NULL for the coordinator, and for a worker without layers
};

#endif
