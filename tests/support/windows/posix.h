// posix.h: the POSIX calls that tests use and Windows lacks. A build for Windows includes this
// before each test, and finds <glob.h> and <poll.h> in this folder. posix.c defines them,
// only as far as the tests need.
#ifndef TEST_POSIX_H
#define TEST_POSIX_H

#include <direct.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define memmem test_memmem
#define mkdtemp test_mkdtemp
#define truncate test_truncate
#define rmdir test_rmdir
#define mkdir(path, mode) _mkdir(path)

void *test_memmem(const void *text, size_t size, const void *part, size_t part_size);
char *test_mkdtemp(char *path);
int test_rmdir(const char *path);
int test_truncate(const char *path, int64_t size);

#endif
