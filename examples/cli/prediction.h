// prediction.h: the speeds that `info` predicts for several machines, real (--rpc) or hypothetical
// (--link).
#ifndef PREDICTION_H
#define PREDICTION_H

#include "infer.h"

// Sets the options' link from a value of --link, which may be NULL.
void link_assume(const char *name, infer_model_options *options);

void prediction_print(const infer_model_info *info);

#endif
