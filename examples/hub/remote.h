// remote.h: lists a Hugging Face repository and downloads its files.
#ifndef REMOTE_H
#define REMOTE_H

#include "hub/http.h"
#include "hub/hub.h"
#include "hub/listing.h"

typedef struct remote {
    http_site site;
    const char *repository; // OWNER/REPO
    hub_progress_hook *progress;
    void *user;
} remote;

bool remote_list(const remote *r, listing *files, infer_error *error);

// Makes `folder` hold the wanted files, keeping what an earlier call got of them. There must be
// room for `spare_bytes` more. The caller keeps other processes out of the folder.
bool remote_download(const remote *r, const listing *files, const char *folder,
                     uint64_t spare_bytes, infer_error *error);

#endif
