// glob.h: see posix.h. Only the last part of a pattern may have wildcards, and only *.
#ifndef TEST_GLOB_H
#define TEST_GLOB_H

#include <stddef.h>

typedef struct {
    size_t gl_pathc;
    char **gl_pathv;
} glob_t;

int glob(const char *pattern, int no_flags, void *no_handler, glob_t *found);
void globfree(glob_t *found);

#endif
