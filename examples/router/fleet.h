// fleet.h: the models behind one port, each in a process of its own. A request takes a ticket and
// waits. One thread answers the tickets, and starts, watches and stops all the processes.
//
// The oldest ticket whose model is not running says who must leave. A model that is leaving takes
// no more requests, and stops once those in hand are over. A model that has loaded takes all that
// were waiting for it, even if it must then leave. So no request is cut short and none starves.
#ifndef FLEET_H
#define FLEET_H

#include "router/model.h"
#include "server/connection.h"

#include <pthread.h>
#include <stdatomic.h>

typedef enum ticket_purpose {
    TICKET_USE,
    TICKET_LOOK, // neither wakes a model nor keeps it awake
    TICKET_LOAD,
    TICKET_UNLOAD,
} ticket_purpose;

// Start one with its first three fields.
typedef struct ticket {
    routed_model *model;
    ticket_purpose purpose;
    bool may_load;

    int socket; // to the model, for using or looking; -1: it sleeps
    refusal refused;
    bool is_answered;
    int news; // an eventfd, or -1
    struct ticket *next;
} ticket;

typedef struct fleet_options {
    uint64_t memory, gpu_memory; // for all models together; 0: what is free
    uint64_t own_bytes;          // what the router takes of the first
    int max_models;              // 0: no limit
    const char *prompt_folder;   // as in control_orders

    // Adds the models that the list lacks. It is called again whenever a client may want a new one.
    bool (*find_models)(void *finder, routed_model **list, infer_error *error);
    void *finder;
    infer_log_hook *log;
    void *user;
} fleet_options;

typedef struct fleet {
    fleet_options options;
    int wake; // an eventfd for the fleet's thread
    atomic_bool is_ready, is_stopping;

    pthread_mutex_t lock; // guards the rest, and what may change in a model
    routed_model *models; // none is freed before the fleet
    ticket *tickets;      // that wait, the oldest first
    resources capacity;
    bool is_surveying; // models are only planned
    infer_error unsaved;
} fleet;

// Close it whether or not this succeeds.
bool fleet_open(fleet *f, const fleet_options *options, infer_error *error);
void fleet_close(fleet *f);

// ---- For the fleet's thread, which must outlast the processes

// Plans each model while nothing is loaded, which shows what it needs.
void fleet_survey(fleet *f);

// Loads those that load at the start. Whether they did is in their `failure`.
void fleet_prepare(fleet *f);

// Works until it is stopped and every process has ended. False means that conversations were lost.
bool fleet_run(fleet *f, infer_error *error);

// ---- For any thread

// Signal handlers may call these two. SIGCHLD must wake the fleet.
void fleet_wake(fleet *f);
void fleet_stop(fleet *f);

// Looks for new models, for a caller that holds the lock.
void fleet_refresh(fleet *f);

// Waits for the answer, or until the client leaves. Call fleet_leave afterwards either way.
bool fleet_wait(fleet *f, ticket *t, connection *c, refusal *refused);
void fleet_leave(fleet *f, ticket *t);

#endif
