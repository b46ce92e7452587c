// gpu_check.h: compares each op of synthetic models on a GPU and on the CPU's scalar kernels.
#ifndef INFER_GPU_CHECK_H
#define INFER_GPU_CHECK_H

#include "node/node.h"
#include "node/synthetic_model.h"

// The shapes that infer_gpu_check runs: the architectures, then one for each weight format. False
// past the last.
INFER_PRIVATE bool gpu_check_case(int index, synthetic_shape *shape);

// One layer of attention and a feed-forward, dense or MoE, with all matrices in one format.
INFER_PRIVATE synthetic_shape gpu_check_format_case(format_id id, bool is_routed);

// Fails only if the model cannot be run. Each op's error is reported to the hook.
INFER_PRIVATE bool gpu_check_run(const gpu_adapter *adapter, const synthetic_shape *shape,
                                 infer_check_hook *report, void *user, infer_error *err);

#endif
