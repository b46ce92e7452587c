// tiny_transport.h: workers joined by custom transports with very small buffers.
#ifndef TINY_TRANSPORT_H
#define TINY_TRANSPORT_H

#include "workers.h"

// A stream that holds only a few bytes, and can corrupt the routing checksum of what it sends.
typedef struct tiny_transport {
    infer_transport transport;
    system_handle descriptor;
    atomic_bool corrupts_routing;
} tiny_transport;

typedef struct tiny_cluster {
    tiny_transport links[4][4];
    infer_transport *transports[4][4];
    test_worker *workers[4];
    int n;
} tiny_cluster;

// Each worker is given its links to the first `n_links` machines.
infer_model_options tiny_cluster_start(tiny_cluster *b, int n, int n_links);
void tiny_cluster_stop(tiny_cluster *b);

#endif
