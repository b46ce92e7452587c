// folder.h: finds the models in a folder, and in the folders just below it.
#ifndef FOLDER_H
#define FOLDER_H

#include "common/util.h"

// `draft` is the path of the model's drafter, or NULL. Returning false ends the search.
typedef bool folder_hook(void *user, const char *name, const char *path, const char *draft,
                         infer_error *error);

bool folder_find_models(const char *folder, folder_hook *found, void *user, infer_error *error);

#endif
