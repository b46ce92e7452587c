// dflash.h: what the config.json of a DFlash drafter says besides the settings of a Qwen3 model.
#ifndef DFLASH_H
#define DFLASH_H

#include "convert/config.h"

// Returns true for DFlash, for DFlash 2, and for DSpark, which dflash_check_kind then refuses by
// name.
bool dflash_is_declared(const model_config *c);
bool dflash_check_kind(const model_config *c, infer_error *error);

// Fills c->dflash. The model's sizes must have been read.
bool dflash_read(model_config *c, infer_error *error);
void dflash_write(const model_config *c, metadata *m);

#endif
