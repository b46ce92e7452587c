// workers.h: workers on threads of the test, listening on loopback.
#ifndef WORKERS_H
#define WORKERS_H

#include "relay.h"

#include "cluster/coordinator.h"
#include "engine/engine.h"
#include "models.h"

#include <poll.h>

typedef struct test_worker {
    infer_worker *worker;
    pthread_t thread;
    char address[TCP_NAME_BYTES];
    atomic_int n_finished, n_refused, n_compared, n_warnings;
    atomic_int n_live, fail_at; // allocations; the one at which a count reaches 0 fails
} test_worker;

test_worker *worker_start(infer_worker_options o);
void worker_stop(test_worker *w);
void pause_briefly(void);

// Waits up to 20 seconds for the count to reach `goal`, and returns whether it did.
bool count_reaches(const atomic_int *count, int goal);

// Options for a layer split with equal shares for this machine and one worker.
infer_model_options halves(const char *worker);

// Options for tensor parallelism over this machine and a list of workers.
infer_model_options tensor_halves(const char *workers);

// Three workers. lists[n] holds the addresses of the first n, separated by commas.
typedef struct worker_set {
    test_worker *workers[3];
    char lists[4][3 * TCP_NAME_BYTES];
} worker_set;

worker_set *worker_set_start(infer_worker_options o);
infer_model_options worker_set_options(const worker_set *c, int n_machines);
void worker_set_stop(worker_set *c);

// The checksum of the experts that this machine chooses in the first layer, for 12 tokens from one.
uint64_t routing_of(infer_model *model, const infer_session *s, infer_token token);

// Whether the model loads with these options, and gives the logits that it gives alone: to the bit,
// unless its tensors are split.
bool split_agrees(const char *path, infer_model_options o, infer_error *error);

#endif
