// calibration.h: times a machine on a made-up model, on the device that would run the real one.
#ifndef INFER_CALIBRATION_H
#define INFER_CALIBRATION_H

#include "node/node.h"

enum { PROBE_MAX_LAYERS = 16 };

// It starts zeroed, and stays in place.
typedef struct probe {
    arena arena;
    plan plan;
    bool owned[2 * PROBE_MAX_LAYERS + 2];
    device *device;
    float *rows;
} probe;

// The first call makes the model. Call probe_close after a failure too.
INFER_PRIVATE bool probe_time(probe *p, const local_config *config, wire_trial wanted,
                              wire_times *times, infer_error *err);
INFER_PRIVATE void probe_close(probe *p);

#endif
