// hub.h: fetches models from Hugging Face into the user's cache folder.
#ifndef HUB_H
#define HUB_H

#include "infer.h"

// `label` names the step, such as "downloading model.gguf"; the counts are bytes.
typedef void hub_progress_hook(void *user, const char *label, uint64_t done, uint64_t total);

typedef struct hub_request {
    const char *spec;  // OWNER/REPO[:QUANT]
    const char *file;  // NULL, or the path of a GGUF file in the repository, which overrules QUANT
    const char *token; // NULL: from the environment, or that of `hf auth login`
    bool is_offline;
    hub_progress_hook *progress;
    void *user;
} hub_request;

// Returns the path of a local GGUF file, the first part if it is split, for the caller to free. A
// model that is in infer's cache, Hugging Face's or llama.cpp's needs no network.
char *hub_fetch(const hub_request *request, infer_error *error);

typedef struct hub_name {
    char text[200]; // OWNER/REPO
} hub_name;

// Finds the repository of a model that was converted into a cache, whose file is named only after
// its weight type. Returns false for any other file.
bool hub_find_origin(const char *path, hub_name *origin);

#endif
