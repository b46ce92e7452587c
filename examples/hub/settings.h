// settings.h: where Hugging Face's client and llama.cpp keep their files, and the user's token.
// The environment variables are theirs, and mean the same here.
#ifndef HUB_SETTINGS_H
#define HUB_SETTINGS_H

#include "common/disk.h"
#include "hub/http.h"

// These return false if the environment names no such folder.
bool settings_hub_cache(disk_path *folder);
bool settings_llama_cache(disk_path *folder);

bool settings_say_offline(void);

// The strings that an http_site points to.
typedef struct site_strings {
    buffer url, token;
    disk_path token_path;
} site_strings;

// Finds the endpoint, and a token unless `token` gives one. Free the strings either way.
bool settings_find_site(http_site *site, site_strings *strings, const char *token,
                        infer_error *error);
void site_strings_free(site_strings *strings);

#endif
