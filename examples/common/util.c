// util.c: errors, strings, memory and a growing buffer.
#include "common/util.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void failure_set(infer_error *error, infer_status code, const char *pattern, ...) {
    if (!error) return;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(error->message, sizeof error->message, pattern, arguments);
    va_end(arguments);
    error->code = code;
    for (char *c = error->message; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = '?';
}

void failure_set_errno(infer_error *error, const char *pattern, ...) {
    int number = errno;
    char action[sizeof error->message - 100];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(action, sizeof action, pattern, arguments);
    va_end(arguments);
    failure_set(error, INFER_ERROR_SYSTEM, "%s: %s", action, strerror(number));
}

void failure_prefix(infer_error *error, const char *context) {
    if (!error) return;
    infer_error cause = *error;
    failure_set(error, cause.code, "%s: %s", context, cause.message);
}

bool string_starts(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool string_ends(const char *string, const char *suffix) {
    size_t size = strlen(string), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(string + size - suffix_size, suffix) == 0;
}

void *heap_allocate(const heap_hooks *heap, size_t size) {
    return heap ? heap->allocate(heap->user, size) : malloc(size);
}

void *heap_zeroed(const heap_hooks *heap, size_t count, size_t size) {
    if (!heap) return calloc(count, size);
    size_t bytes;
    void *memory = __builtin_mul_overflow(count, size, &bytes) ? NULL : heap_allocate(heap, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void *heap_resize(const heap_hooks *heap, void *memory, size_t n_kept, size_t size) {
    if (!heap) return realloc(memory, size);
    void *moved = heap_allocate(heap, size);
    if (!moved || !memory) return moved;
    memcpy(moved, memory, n_kept);
    heap_free(heap, memory);
    return moved;
}

void heap_free(const heap_hooks *heap, void *memory) {
    if (!heap)
        free(memory);
    else if (memory)
        heap->release(heap->user, memory);
}

// Makes room for `size` more bytes and a NUL.
static bool buffer_reserve(buffer *b, size_t size) {
    if (size > SIZE_MAX / 4 - b->size) b->failed = true;
    if (b->failed) return false;
    size_t needed = b->size + size + 1;
    if (b->data && needed <= b->capacity) return true;
    size_t capacity = needed > 2 * b->capacity ? needed : 2 * b->capacity;
    char *data = heap_resize(b->heap, b->data, b->size, capacity);
    b->failed = !data;
    if (b->failed) return false;
    b->data = data;
    b->capacity = capacity;
    return true;
}

void buffer_add(buffer *b, const void *data, size_t size) {
    if (!buffer_reserve(b, size)) return;
    if (size) memcpy(b->data + b->size, data, size);
    b->size += size;
    b->data[b->size] = '\0';
}

void buffer_add_string(buffer *b, const char *string) { buffer_add(b, string, strlen(string)); }

__attribute__((format(printf, 2, 0))) static void buffer_vformat(buffer *b, const char *pattern,
                                                                 va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int size = vsnprintf(NULL, 0, pattern, again);
    va_end(again);
    if (size < 0) b->failed = true;
    if (!buffer_reserve(b, (size_t)size)) return;
    b->size += (size_t)vsnprintf(b->data + b->size, (size_t)size + 1, pattern, arguments);
}

void buffer_format(buffer *b, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    buffer_vformat(b, pattern, arguments);
    va_end(arguments);
}

char *string_format(const char *pattern, ...) {
    buffer b = {0};
    va_list arguments;
    va_start(arguments, pattern);
    buffer_vformat(&b, pattern, arguments);
    va_end(arguments);
    return b.data;
}

void buffer_free(buffer *b) {
    heap_free(b->heap, b->data);
    *b = (buffer){.heap = b->heap};
}

size_t bom_size(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}
