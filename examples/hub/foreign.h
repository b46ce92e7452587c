// foreign.h: what other programs have downloaded of a repository. Their caches are only ever read.
#ifndef FOREIGN_H
#define FOREIGN_H

#include "common/disk.h"
#include "hub/listing.h"

// The repository in one cache. A file's id is the hash that it should have, if the cache says.
typedef struct foreign_cache {
    disk_path start; // of the path of each file
    disk_path blobs; // the folder that has the files of all revisions by hash; may be empty
    bool is_flat;    // the "/" of a file's path is "_" on disk
    listing files;   // of the main branch
} foreign_cache;

typedef struct foreign_caches {
    foreign_cache caches[3];
    size_t count;
} foreign_caches;

// Lists the repository, OWNER/REPO, in each cache. Call foreign_free afterwards either way.
bool foreign_list(foreign_caches *all, const char *repository, infer_error *error);
void foreign_free(foreign_caches *all);

// Where a cache keeps the file that has this path in the repository.
disk_path foreign_locate(const foreign_cache *cache, const char *path);

// Finds a file that may be a copy of this one: it has its size, and its hash or path for a name.
bool foreign_find_copy(const foreign_caches *all, const listed_file *file, disk_path *copy);

#endif
