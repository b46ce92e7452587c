// state.c: the memory, the limits and the first failure of one parse or one rendering.
#include "chat/jinja/value.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

// With a block for each allocation, a sanitizer sees where it ends.
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define CHUNK_BYTES 0
#endif
#endif
#ifndef CHUNK_BYTES
#define CHUNK_BYTES 32768
#endif

typedef struct chunk {
    struct chunk *next;
    size_t left;
    alignas(value) char bytes[];
} chunk;

jinja jinja_begin(const jinja_limits *limits, infer_error *error) {
    static const jinja_limits usual = {
        .depth = 1000, .steps = 200000000, .text = 32 << 20, .memory = 1 << 30};
    return (jinja){.limits = limits ? *limits : usual, .error = error};
}

void jinja_end(jinja *j) {
    for (chunk *next; j->chunks; j->chunks = next) {
        next = j->chunks->next;
        heap_free(j->heap, j->chunks);
    }
    for (size_t i = 0; i < j->documents.size / sizeof(void *); i++)
        json_free(((void **)j->documents.data)[i]);
    buffer_free(&j->documents);
}

value jinja_fail(jinja *j, infer_status code, const char *pattern, ...) {
    if (j->failed) return (value){0};
    j->failed = true;
    char cause[sizeof j->error->message - 100];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(cause, sizeof cause, pattern, arguments);
    va_end(arguments);
    if (j->line)
        failure_set(j->error, code, "line %d: %s", j->line, cause);
    else
        failure_set(j->error, code, "%s", cause);
    return (value){0};
}

value jinja_refuse(jinja *j, const char *action, value v) {
    if (v.type == VALUE_UNDEFINED && v.text.size)
        return JINJA_WRONG(j, "'%.*s' is undefined", STR_ARGS(v.text));
    return JINJA_WRONG(j, "cannot %s %s", action, value_type_name(v));
}

bool jinja_budget(jinja *j, size_t count, size_t size) {
    if (count > (j->limits.memory - j->used.memory) / size)
        JINJA_OVER(j, "the template needs over %zu bytes of memory", j->limits.memory);
    else
        j->used.memory += count * size;
    return !j->failed;
}

void *jinja_allocate(jinja *j, size_t count, size_t size) {
    if (!jinja_budget(j, count, size)) return NULL;
    size_t bytes = (count * size + alignof(value) - 1) / alignof(value) * alignof(value);
    chunk *c = j->chunks;
    if (!c || c->left < bytes) {
        bool is_alone = bytes > CHUNK_BYTES / 8; // it goes behind the chunk that is being filled
        size_t capacity = is_alone ? bytes : CHUNK_BYTES;
        chunk **link = c && is_alone ? &c->next : &j->chunks;
        c = heap_zeroed(j->heap, 1, sizeof *c + capacity);
        if (!c) {
            jinja_fail(j, INFER_ERROR_MEMORY, "out of memory");
            return NULL;
        }
        c->next = *link;
        c->left = capacity;
        *link = c;
    }
    c->left -= bytes;
    return c->bytes + c->left;
}

bool jinja_spend(jinja *j, size_t steps) {
    if (steps > j->limits.steps - j->used.steps)
        JINJA_OVER(j, "the template takes over %zu steps", j->limits.steps);
    else
        j->used.steps += steps;
    return !j->failed;
}

bool jinja_enter(jinja *j) {
    if (j->used.depth == j->limits.depth)
        JINJA_WRONG(j, "the template nests over %zu deep", j->limits.depth);
    if (!jinja_spend(j, 1)) return false;
    j->used.depth++;
    return true;
}

void jinja_leave(jinja *j) { j->used.depth--; }
