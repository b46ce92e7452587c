// util.h: what the example programs share: errors, strings, memory and a growing buffer.
#ifndef UTIL_H
#define UTIL_H

#include "infer.h"

// Marks the functions that go into infer_chat.c, which makes them static.
#ifndef CHAT_PRIVATE
#define CHAT_PRIVATE
#endif

#define UTIL_PRINTF(pattern_at) __attribute__((format(printf, pattern_at, (pattern_at) + 1)))
#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

// ---- Errors. `error` may be NULL. Control characters become '?', since messages quote input.

CHAT_PRIVATE void failure_set(infer_error *error, infer_status code, const char *pattern, ...)
    UTIL_PRINTF(3);

// Appends ": " and the description of errno, as INFER_ERROR_SYSTEM.
CHAT_PRIVATE void failure_set_errno(infer_error *error, const char *pattern, ...) UTIL_PRINTF(2);

// Puts "`context`: " before the message.
CHAT_PRIVATE void failure_prefix(infer_error *error, const char *context);

// These set an error and yield false, for `return FAILURE(...)`. They are macros so that static
// analysers see the false.
#define FAILURE(error, code, ...) (failure_set(error, code, __VA_ARGS__), false)
#define FAILURE_ERRNO(error, ...) (failure_set_errno(error, __VA_ARGS__), false)
#define FAILURE_MEMORY(error) FAILURE(error, INFER_ERROR_MEMORY, "out of memory")
#define BAD_REQUEST(error, ...) FAILURE(error, INFER_ERROR_ARGUMENT, __VA_ARGS__)

// ---- Strings

// Returns a formatted string for the caller to free, or NULL if memory ran out.
CHAT_PRIVATE char *string_format(const char *pattern, ...) UTIL_PRINTF(1);

CHAT_PRIVATE bool string_starts(const char *string, const char *prefix);
CHAT_PRIVATE bool string_ends(const char *string, const char *suffix);

// The length of the UTF-8 byte order mark that the text starts with: 3 or 0.
CHAT_PRIVATE size_t bom_size(const char *text, size_t size);

// ---- Memory

// Where memory comes from. Wherever a pointer to one is taken, NULL means malloc and free.
typedef struct heap_hooks {
    void *user;
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
} heap_hooks;

// These are malloc, calloc, realloc and free. heap_resize keeps the first `n_kept` bytes.
CHAT_PRIVATE void *heap_allocate(const heap_hooks *heap, size_t size);
CHAT_PRIVATE void *heap_zeroed(const heap_hooks *heap, size_t count, size_t size);
CHAT_PRIVATE void *heap_resize(const heap_hooks *heap, void *memory, size_t n_kept, size_t size);
CHAT_PRIVATE void heap_free(const heap_hooks *heap, void *memory);

// ---- A growing buffer

// Start a buffer zeroed, or with only its heap. After any add, even of 0 bytes, a NUL follows the
// data. Running out of memory is sticky: add all the pieces, then check `failed`.
typedef struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
    const heap_hooks *heap;
} buffer;

CHAT_PRIVATE void buffer_add(buffer *b, const void *data, size_t size);
CHAT_PRIVATE void buffer_add_string(buffer *b, const char *string);
CHAT_PRIVATE void buffer_format(buffer *b, const char *pattern, ...) UTIL_PRINTF(2);
CHAT_PRIVATE void buffer_free(buffer *b); // leaves it empty and usable

// ---- Time and random numbers, for the programs only

double seconds_now(void);   // on the monotonic clock
uint64_t random_bits(void); // for seeds and ids, not for keys

#endif
