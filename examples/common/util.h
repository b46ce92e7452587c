// util.h: what the example programs share: errors, strings, a growing buffer and whole files.
#ifndef UTIL_H
#define UTIL_H

#include "infer.h"

#define UTIL_PRINTF(pattern_at) __attribute__((format(printf, pattern_at, (pattern_at) + 1)))
#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

// ---- Errors. `error` may be NULL. Control characters become '?', since messages quote input.

void failure_set(infer_error *error, infer_status code, const char *pattern, ...) UTIL_PRINTF(3);

// Appends ": " and the description of errno, as INFER_ERROR_SYSTEM.
void failure_set_errno(infer_error *error, const char *pattern, ...) UTIL_PRINTF(2);

// Puts "`context`: " before the message.
void failure_prefix(infer_error *error, const char *context);

// These set an error and yield false, for `return FAILURE(...)`. They are macros so that static
// analysers see the false.
#define FAILURE(error, code, ...) (failure_set(error, code, __VA_ARGS__), false)
#define FAILURE_ERRNO(error, ...) (failure_set_errno(error, __VA_ARGS__), false)
#define FAILURE_MEMORY(error) FAILURE(error, INFER_ERROR_MEMORY, "out of memory")
#define BAD_REQUEST(error, ...) FAILURE(error, INFER_ERROR_ARGUMENT, __VA_ARGS__)

// ---- Strings

// Returns a formatted string for the caller to free, or NULL if memory ran out.
char *string_format(const char *pattern, ...) UTIL_PRINTF(1);

bool string_starts(const char *string, const char *prefix);
bool string_ends(const char *string, const char *suffix);

// ---- A growing buffer

// Start a buffer as (buffer){0}. After any add, even of 0 bytes, a NUL follows the data. Running
// out of memory is sticky: add all the pieces, then check `failed`.
typedef struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
} buffer;

void buffer_add(buffer *b, const void *data, size_t size);
void buffer_add_string(buffer *b, const char *string);
void buffer_format(buffer *b, const char *pattern, ...) UTIL_PRINTF(2);
void buffer_free(buffer *b); // leaves it empty and usable

// ---- Time and random numbers

double seconds_now(void);   // on the monotonic clock
uint64_t random_bits(void); // for seeds and ids, not for keys

// ---- Files

// Appends all that is left of a file or pipe, and fails if that is more than `limit` bytes.
// `name` is for messages.
bool buffer_read(buffer *b, int fd, const char *name, size_t limit, infer_error *error);
bool buffer_read_file(buffer *b, const char *path, size_t limit, infer_error *error);

// The length of the UTF-8 byte order mark that the text starts with: 3 or 0.
size_t bom_size(const char *text, size_t size);

// Like write(2), but repeats until every byte is written. Sets errno on failure.
bool write_fully(int fd, const void *data, size_t size);

#endif
