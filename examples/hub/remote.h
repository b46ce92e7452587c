// remote.h: lists a Hugging Face repository and reads its files, trying again where that may help.
// Here `error` must not be NULL.
#ifndef REMOTE_H
#define REMOTE_H

#include "hub/foreign.h"
#include "hub/http.h"
#include "hub/hub.h"
#include "hub/listing.h"

typedef struct remote {
    http_site site;
    const char *repository; // OWNER/REPO
    hub_progress_hook *progress;
    void *user;
    foreign_caches foreign;
    bool is_offline;   // reading a file fails at once
    bool has_answered; // the site has replied to a request
} remote;

bool remote_list(remote *r, listing *files, infer_error *error);

// Takes the next bytes of a file.
typedef bool remote_sink(void *user, const void *bytes, size_t size, infer_error *error);

#define REMOTE_TO_END UINT64_MAX

// Gives `sink` each byte of the file from `start` up to `end`, once and in order.
bool remote_read(remote *r, const listed_file *file, uint64_t start, uint64_t end,
                 remote_sink *sink, void *user, infer_error *error);

// Reports progress as "`action` `subject`".
void remote_report(const remote *r, const char *action, const char *subject, uint64_t done,
                   uint64_t total);

#endif
