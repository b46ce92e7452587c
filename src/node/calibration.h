// calibration.h: times a machine on a made-up model, on the device that would run the real one.
#ifndef INFER_CALIBRATION_H
#define INFER_CALIBRATION_H

#include "node/node.h"

enum { CALIBRATION_MAX_LAYERS = 16 };

// It starts zeroed, and stays in place.
typedef struct calibration {
    arena arena;
    plan plan;
    bool owned[2 * CALIBRATION_MAX_LAYERS + 2];
    device *device;
    float *rows;
} calibration;

// The first call makes the model. Call calibration_close after a failure too.
INFER_PRIVATE bool calibration_run(calibration *p, const node_config *config,
                                   calibration_request wanted, node_speed *times, infer_error *err);
INFER_PRIVATE void calibration_close(calibration *p);

#endif
