// control.h: the control socket between the router and the process of one model. That process has
// no address: the router hands it each connection through here, so nothing else can reach it.
//
//     router: control_orders            one byte: load it           a socket for each request
//     model:               control_plan                  one byte: loaded
//
// The router closes the socket to stop the model. Both ends are the same program, so structs are
// sent as they are.
#ifndef CONTROL_H
#define CONTROL_H

#include "common/disk.h"

// A model's process has this variable, and its end of the socket at this descriptor.
#define CONTROL_VARIABLE "INFER_ROUTED"
enum { CONTROL_DESCRIPTOR = 3 };

typedef struct control_orders {
    uint64_t memory;         // that the model may plan for
    bool is_shared;          // other models can use what it leaves
    disk_path prompt_folder; // for a model with no --cache-dir; empty: there is none
} control_orders;

typedef struct control_plan {
    bool fits; // if not, only the GPU's fields are set, and the process fails once it is told to
               // load
    int n_ctx;
    uint64_t host_bytes, gpu_bytes; // the most that the process will take
    int gpu;                        // the N of vulkanN, or -1
    uint64_t gpu_free_bytes;
} control_plan;

// Each moves one whole message. Receiving fails once the other end is closed.
bool control_send(int control, const void *message, size_t size);
bool control_receive(int control, void *message, size_t size);

// The two ends of a new connection to the model. They do not block, and are -1 after a failure.
int control_connect(int control);
int control_accept(int control, bool *is_closed);

#endif
