// cluster.h: runs a model on several machines, and is all that the engine sees of that.
//
// The coordinator is the machine that loads the model, and workers serve it over the frames of
// protocol.h, which channel.c carries on a transport. On the coordinator, remote.c makes a device
// of each worker for a layer split, and tp_group.c makes one device of all ranks for tensor
// parallelism. On a worker, listener.c admits a coordinator and worker_connection.c serves it,
// with weights from the worker's own file, from its weight cache, or sent by weight_fetch.c. Under
// tensor parallelism both sides run tp_rank.c, which does the all-reduce after each block.
#ifndef INFER_CLUSTER_H
#define INFER_CLUSTER_H

#include "node/node.h"

// The most logits that a rank may send in place of all of its own.
enum { CLUSTER_MAX_CANDIDATES = 1024 };

// The coordinator's workers. Arrays of nodes have the coordinator at 0, and then the workers.
typedef struct cluster cluster;

// ---- coordinator.c

// Reads the options' list of workers, which may be empty. The cluster lives in the arena, and the
// options, the plan and the log must outlive it. Close it after a later failure too.
INFER_PRIVATE cluster *cluster_new(const infer_model_options *options, const plan *p,
                                   const logger *log, arena *a, infer_error *err);
INFER_PRIVATE void cluster_close(cluster *c); // accepts NULL

INFER_PRIVATE int cluster_n_workers(const cluster *c);

// Connects to the workers and describes them. The coordinator's description must be filled in.
INFER_PRIVATE bool cluster_connect(cluster *c, node_description *nodes, infer_error *err);

// Times each node. With `predicts_decode` it also times all nodes at once, and measures the links
// again with more samples.
INFER_PRIVATE bool cluster_calibrate(cluster *c, const node_config *own, bool predicts_decode,
                                     node_description *nodes, infer_error *err);

// Has a worker remember what `-sm auto` chose.
INFER_PRIVATE bool cluster_remember_split(cluster *c, int node, split_history history,
                                          infer_error *err);

// Makes the workers ranks of tensor parallelism, with links to each other.
INFER_PRIVATE bool cluster_rendezvous(cluster *c, infer_error *err);

// Takes every worker back to where it was after cluster_connect.
INFER_PRIVATE bool cluster_reconnect(cluster *c, infer_error *err);

// What the workers are to run.
typedef struct cluster_layout {
    const node_assignment *nodes;
    const node_shard *shards; // NULL for a layer split; they must outlive the cluster
    int n_ctx, n_batch;
    bool remembers_layers; // workers store their layer ranges, so that a later start can reuse them
} cluster_layout;

// The first call starts all workers loading the weights that they have locally. The second sends
// the weights that they lack, and waits until they are ready.
INFER_PRIVATE bool cluster_begin_load(cluster *c, const cluster_layout *layout, infer_error *err);
INFER_PRIVATE bool cluster_finish_load(cluster *c, const monitor *m, infer_error *err);

// Fails if any worker has failed, even while it was idle.
INFER_PRIVATE bool cluster_check(cluster *c, infer_error *err);

// A worker as a device, or NULL if it was given no layers.
INFER_PRIVATE device *cluster_device(const cluster *c, int node);

// Whether a worker that runs layers has a GPU now. A reconnection can change that.
INFER_PRIVATE bool cluster_has_gpu(const cluster *c);

// The memory that a worker needs beside its device, for the whole model's plan or a shard's.
INFER_PRIVATE memory_overhead cluster_worker_overhead(const plan *p);

// ---- tp_group.c

// All ranks as one device, over the coordinator's own device, which stays the caller's.
INFER_PRIVATE device *tp_group_new(cluster *c, device *own, int n_batch, infer_error *err);

// The memory that the group needs on the coordinator.
INFER_PRIVATE memory_overhead tp_group_overhead(const node_shard *shards, int n_ranks);

#endif
