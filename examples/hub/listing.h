// listing.h: the files of a repository or of its cache folder, and the choice among them.
#ifndef LISTING_H
#define LISTING_H

#include "infer.h"

typedef struct listed_file {
    char path[232]; // in the repository
    char name[232]; // in the cache: the path with "-" for "/", so it cannot leave its folder
    char id[65];    // a hash of its content, in hexadecimal; may be empty
    bool is_large;  // kept in Git LFS, so that `id` is its SHA-256
    bool is_wanted;
    uint64_t size;
} listed_file;

typedef struct listing {
    listed_file *files;
    size_t count, capacity;
} listing;

// Adds a copy of `file` with this path, unless the path is too long, hidden or not plainly
// relative.
bool listing_add(listing *l, const char *path, listed_file file, infer_error *error);
bool listing_add_folder(listing *l, const char *folder, infer_error *error);
void listing_free(listing *l);

listed_file *listing_find(const listing *l, const char *path);

// The GGUF model, or first part of one, that `quant` names or, for NULL, that suits most people.
// NULL if there is none.
const listed_file *listing_choose(const listing *l, const char *quant);

// Marks `first` and its other parts as wanted. Fails if one is missing.
bool listing_want_parts(const listing *l, const listed_file *first, infer_error *error);

// Says that `quant` is not there, and what is.
void listing_refuse(const listing *l, const char *quant, infer_error *error);

// Fails if the name shows a format that would be refused after the download.
bool listing_can_run(const listed_file *file, infer_error *error);

#endif
