// download.h: puts a repository's files in a folder, and checks them against their SHA-256.
#ifndef DOWNLOAD_H
#define DOWNLOAD_H

#include "hub/remote.h"

// Makes `folder` hold the files, keeping what an earlier call got of them, and linking to the
// sound copies that other programs have. There must be room for `spare_bytes` more. The caller
// keeps other processes out of the folder.
bool download_files(remote *r, const listing *files, const char *folder, uint64_t spare_bytes,
                    infer_error *error);

// Checks a file that was downloaded earlier, with no request. It is read only if it has not been
// checked since it was last written. A damaged one is removed, and gives INFER_ERROR_FORMAT.
bool download_verify(const remote *r, const char *folder, const char *name, infer_error *error);

// The same for another program's copy of a file, at `path`, which is left as it is. `folder` keeps
// the record of the check.
bool download_verify_copy(const remote *r, const char *folder, const listed_file *file,
                          const char *path, infer_error *error);

#endif
