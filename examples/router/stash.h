// stash.h: a private, temporary folder that keeps conversations while their model is unloaded.
#ifndef STASH_H
#define STASH_H

#include "common/disk.h"

typedef struct stash {
    disk_path root;
    disk_path prompts; // the folder for the models; empty: the stash is not open
    int lock;          // on the root, so that no other router takes it for abandoned
} stash;

// Makes one in TMPDIR or /var/tmp, and removes this user's that killed routers left there.
bool stash_open(stash *s, infer_error *error);
void stash_close(stash *s); // removes it

#endif
