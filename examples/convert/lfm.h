// lfm.h: the settings that only LFM2 and LFM3 have.
#ifndef LFM_H
#define LFM_H

#include "convert/config.h"

// Call this once the common settings have been read.
bool lfm_read(model_config *c, infer_error *error);

void lfm_write(const model_config *c, metadata *m);

#endif
