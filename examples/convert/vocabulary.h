// vocabulary.h: the GGUF keys for a checkpoint's tokenizer, chat template and sampling defaults.
#ifndef VOCABULARY_H
#define VOCABULARY_H

#include "convert/config.h"

bool vocabulary_write(const char *folder, const model_config *config, metadata *m,
                      infer_error *error);

#endif
