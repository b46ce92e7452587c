// catalog.h: turns --models-dir, --models-preset and the command line into the router's models,
// each with the arguments of its own process.
#ifndef CATALOG_H
#define CATALOG_H

#include "cli/flags.h"
#include "router/model.h"
#include "router/preset.h"

typedef struct catalog {
    const cli_options *options;
    const char *only_name; // of the model that -m or -hf names; NULL: there are several
    int cache_mebibytes;   // for a model whose flags give no --cache-ram; 0: the usual default
    preset preset;
} catalog;

// Reads the preset file, for a catalog whose other fields are set. Close it either way.
bool catalog_open(catalog *c, infer_error *error);
void catalog_close(catalog *c);

// Adds the models that the list lacks, as fleet_options.find_models.
bool catalog_find_models(void *user, routed_model **list, infer_error *error);

#endif
