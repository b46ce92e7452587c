// gpu_check.h: runs made-up models on a GPU and on the CPU's scalar kernels, and compares each op.
#ifndef INFER_GPU_CHECK_H
#define INFER_GPU_CHECK_H

#include "node/node.h"
#include "node/synthetic_model.h"

// The shapes that infer_gpu_check runs: the architectures, then one for each weight format. False
// past the last.
INFER_PRIVATE bool comparison_case(int index, specimen_shape *shape);

// Fails only if it cannot run; differences go to the hook.
INFER_PRIVATE bool comparison_run(const gpu_adapter *adapter, const specimen_shape *shape,
                                  infer_check_hook *report, void *user, infer_error *err);

#endif
