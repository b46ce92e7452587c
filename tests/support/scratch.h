// scratch.h: a temporary folder for tests that make files.
#ifndef SCRATCH_H
#define SCRATCH_H

#include "check.h"
#include "common/disk.h"

#include <glob.h>
#include <string.h>

disk_path scratch_make(void);
void scratch_remove(const char *path);
void scratch_write(const char *path, const void *bytes, size_t size);
void scratch_copy_files(const char *from, const char *to);
bool scratch_holds(const char *path, const void *bytes, size_t size);

// The files of a folder whose names match a shell pattern. The caller calls globfree.
glob_t scratch_list(const char *folder, const char *pattern);
uint64_t scratch_total_bytes(const char *folder, const char *pattern);

#endif
