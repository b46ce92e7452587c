// listing.h: the files of a repository or of its cache folder, and the choice among them.
#ifndef LISTING_H
#define LISTING_H

#include "common/util.h"
#include "hub/sha256.h"

enum { LISTED_PATH_BYTES = 232 };

typedef struct listed_file {
    char path[LISTED_PATH_BYTES]; // in the repository
    char name[LISTED_PATH_BYTES]; // in the cache: with "-" for "/", so it stays in its folder
    char id[SHA256_DIGITS + 1];   // its SHA-256 if it is in Git LFS, or else Git's id; may be empty
    bool is_refused;              // it proved not to be a model that can run
    uint64_t size;
} listed_file;

bool listed_has_sha256(const listed_file *file);
void listed_set_id(listed_file *file, const char *id); // unless it is not hexadecimal

// Whether it is named for a weight type that only ik_llama.cpp has, such as IQ2_KL.
bool listed_is_for_ik(const listed_file *file);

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

// Finds the file that a user named, or the first part of its model, unless that is refused.
listed_file *listing_find_named(const listing *l, const char *path);

// The next GGUF file to try, or first part of one: the best by its name of those that are not
// refused and that `quant` names or, for NULL, of all. NULL if none is left.
listed_file *listing_choose(const listing *l, const char *quant);

// Adds `first` and its other parts to `parts`, in order. Fails if one is missing.
bool listing_add_parts(listing *parts, const listing *l, const listed_file *first,
                       infer_error *error);

// Whether the two have the same files, by their hashes.
bool listing_equals(const listing *a, const listing *b);

// Appends what a user could ask for instead, such as "Q4_K_M, Q8_0".
void listing_describe(const listing *l, buffer *choices);

#endif
