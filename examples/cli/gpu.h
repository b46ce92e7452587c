// gpu.h: what the commands do with a GPU and no model.
#ifndef CLI_GPU_H
#define CLI_GPU_H

#include "cli/flags.h"

// `info --check`: prints each comparison with the CPU, and fails if one is wrong.
bool check_gpu(const cli_options *options, infer_error *error);

// `info --report`: prints the GPU's part. It fails if the GPU is wrong or cannot run, after saying
// so in the report.
bool report_gpu(const cli_options *options, infer_error *error);

// Says what Vulkan has, where no GPU is used.
void report_absent_gpu(void);

// --list-devices: prints the names that --device takes.
void list_devices(void);

// `bench --tune`.
bool tune_gpu(const cli_options *options, infer_error *error);

#endif
