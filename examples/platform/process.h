// process.h: this process, its memory, and the programs that it runs.
#ifndef PLATFORM_PROCESS_H
#define PLATFORM_PROCESS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#ifndef _WIN32
extern char **environ; // NOLINT(readability-redundant-declaration): only glibc declares it
#endif

// Call this first. Returns NULL, or why the program cannot run here.
const char *platform_start(void);

// Writes the system's name, its version and the kind of CPU, such as "Linux 6.1.0, x86_64".
bool platform_name(char *name, size_t room);

void platform_sleep(int milliseconds);

// Fills `bytes` with up to 256 cryptographically random bytes. Early in Linux's boot, the first
// function waits for them and the second fails.
bool platform_random(void *bytes, size_t size);
bool platform_random_at_once(void *bytes, size_t size);

// How many more files or sockets can be opened, counted up to `enough`.
int platform_count_free_descriptors(int enough);

// ---- Scheduling

// The level goes from -1 to 3, and 0 is normal.
bool platform_set_priority(int level);

// Bit i % 64 of words[i / 64] allows CPU i. A set with no CPU that is allowed here gives EINVAL.
bool platform_set_affinity(const uint64_t *words, size_t n_words);

// ---- Memory

// The bytes of this process that are in memory, or 0 if that is unknown.
uint64_t platform_resident_bytes(void);

// Keeps the pages that are in use from being paged out. Only Linux can; others give ENOSYS.
bool platform_lock_memory(void);

// Makes `free` give large blocks back to the system, if it would not.
void platform_release_large_blocks(void);

// Maps read-only zeros. Only the pages that are made writable, and are written, take memory.
char *platform_map_zeros(uint64_t size);
bool platform_make_writable(char *start, uint64_t size);
void platform_unmap(const void *mapping, uint64_t size);

// ---- Other programs

typedef struct platform_child {
    intptr_t id;        // 0: it is not running
    int output, errors; // pipes from its stdout and stderr, which the caller closes
} platform_child;

// Runs a program from the PATH, with no shell. The arguments must be plain words, with no space or
// quote: users' text belongs in `input`, which is its stdin. A missing program gives ENOENT.
bool platform_run(platform_child *child, char *const *arguments, const char *input, size_t size);
void platform_kill(const platform_child *child);

// Returns its exit status, or -1 if a signal ended it.
int platform_wait(platform_child *child);

#endif
