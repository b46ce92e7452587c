// mock_hub.h: a small Hugging Face on two loopback ports, in a child process. The site lists one
// repository, o/r, in pages of two files, and redirects each download to the store. A request for
// a range with an end counts as reading a header, and one without as a download.
#ifndef MOCK_HUB_H
#define MOCK_HUB_H

#include "check.h"
#include "common/util.h"
#include "hub/sha256.h"

#include <string.h>

#define MOCK_TOKEN "hf_test"

enum { MOCK_SITE, MOCK_STORE, MOCK_FILES = 10, MOCK_FILE_BYTES = 1 << 20, MOCK_FAULTS = 8 };
enum { MOCK_HANG_UP = 1 }; // in place of a status: no reply at all

// Shared with the child, which reads it only while it answers a request.
typedef struct mock_hub {
    struct {
        int n_files;
        char paths[MOCK_FILES][64];
        size_t sizes[MOCK_FILES];
        char hashes[MOCK_FILES][SHA256_DIGITS + 1]; // as listed; empty: it is not in Git LFS
        const char *served_hash; // if not NULL, a literal that downloads claim instead
        int status;              // if not 0, the answer to everything
        int faults[MOCK_FAULTS]; // statuses for the next downloads, in turn; 0: a sound reply
        int listing_fault;       // if not 0, the status for the next request for a later page
        char fault_header[64];   // a line that is sent with those statuses
        size_t budget; // if not 0, the bytes of downloads after which connections are dropped
        size_t cut;    // if not 0, the bytes after which each reply of the store is dropped
        bool ignores_ranges;
        bool sends_too_much;
        uint64_t listed_size; // if not 0, the size that the listing gives
        uint64_t served_size; // if not 0, the size that the store gives
        const char *location; // if not NULL, a literal that downloads are redirected to

        int n_requests, n_downloads, n_tokens[2];
        size_t bytes_sent, header_bytes_sent; // of downloads, and of the other ranges
    } state;
    char contents[MOCK_FILES][MOCK_FILE_BYTES];
    int ports[2], lifeline;
    pid_t child;
} mock_hub;

// Binds a free loopback port. Returns the socket, or -1.
int mock_bind(int *port);

// NULL if this machine allows no loopback server.
mock_hub *mock_start(void);
void mock_stop(mock_hub *m);

#endif
