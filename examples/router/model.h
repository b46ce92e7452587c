// model.h: one model behind the router: how it is started, what it needs and what it is doing.
#ifndef ROUTED_MODEL_H
#define ROUTED_MODEL_H

#include "router/child.h"
#include "router/control.h"

// What models compete for. A worker serves one model at a time, so all workers count as one thing.
enum { MAX_GPUS = 8 };
enum { HOST_BYTES, MODEL_COUNT, WORKER_SETS, GPU_BYTES, N_RESOURCES = GPU_BYTES + MAX_GPUS };

typedef struct resources {
    uint64_t of[N_RESOURCES];
} resources;

typedef enum model_state {
    MODEL_UNLOADED, // it has no process
    MODEL_PLANNING,
    MODEL_LOADING,
    MODEL_LOADED,
    MODEL_STOPPING,
} model_state;

typedef struct routed_model {
    struct routed_model *next; // in the order of their names

    // These never change.
    char *name;
    char *aliases;    // more names, with commas between, or NULL
    char *path;       // NULL: its process downloads it
    buffer arguments; // of that process
    infer_error flaw; // in those, which keeps it from ever starting
    bool loads_at_start, has_workers;
    bool has_own_folder; // its conversations outlast the router
    double idle_seconds; // after which it sleeps; negative: never
    double stop_timeout;

    // What its last plan showed.
    resources need;
    int n_ctx;        // 0: not known
    bool is_measured; // no other model's share of a GPU has made `need` too small
    bool cannot_plan;
    uint64_t file_stamp;

    model_state state;
    child process;
    resources beside;  // what other models held when the process started
    bool is_saving;    // it was asked to stop, and has until `kill_time`
    bool is_leaving;   // it takes no more requests, and stops after those in hand
    bool is_dismissed; // a client wants it unloaded
    bool is_asleep;    // it was unloaded for being idle
    bool is_judged;    // for eviction.c
    int n_users;       // requests in hand
    double last_admitted, idle_since, kill_time;
    infer_error failure; // of its last process
    int exit_code;
} routed_model;

// Adds a model with no arguments to a list, unless memory runs out.
routed_model *model_add(routed_model **list, const char *name);
void model_free_all(routed_model *list);

// Marks a model whose arguments are wrong, so that it never starts.
void model_set_flaw(routed_model *m, const infer_error *flaw);

// A name counts before an alias.
routed_model *model_find(routed_model *list, const char *name);

// Planning it takes a download or other machines.
bool model_is_remote(const routed_model *m);

// Forgets the plan, after which it needs only the memory to make one.
void model_forget_plan(routed_model *m);
void model_notice_new_file(routed_model *m); // forgets the plan if the file has changed

bool model_start(routed_model *m, const control_orders *orders);

// With `saves`, a model that is loaded saves its conversations first. Any other is killed.
void model_stop(routed_model *m, bool saves);

#endif
