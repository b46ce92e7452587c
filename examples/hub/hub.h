// hub.h: fetches models from Hugging Face into the user's cache folder.
#ifndef HUB_H
#define HUB_H

#include "infer.h"

// `label` names the step, such as "downloading model.gguf"; the counts are bytes.
typedef void hub_progress_hook(void *user, const char *label, uint64_t done, uint64_t total);

// `spec` is OWNER/REPO[:QUANT]. Returns the path of a local GGUF file, the first part if it is
// split, for the caller to free. A model that is in the cache needs no network.
char *hub_fetch(const char *spec, hub_progress_hook *progress, void *user, infer_error *error);

#endif
