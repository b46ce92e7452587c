// arena.c: every allocation of the library passes through here, to the host's allocator.
#include "base/base.h"

struct arena_link {
    struct arena_link *previous;
};

void *arena_reserve(arena *a, size_t count, size_t size, infer_error *err) {
    const allocator *host = &a->allocator;
    struct arena_link *link = NULL;
    size_t bytes = 0;
    if (!__builtin_mul_overflow(count, size, &bytes) && bytes < SIZE_MAX / 2) {
        bytes += sizeof *link + CACHE_LINE;
        link = host->allocate ? host->allocate(host->user, bytes) : malloc(bytes);
    }
    if (!link) {
        error_set(err, INFER_ERROR_MEMORY, "out of memory: cannot allocate %.0f bytes",
                  (double)count * (double)size);
        return NULL;
    }
    link->previous = a->last;
    a->last = link;
    a->bytes += bytes;
    uint8_t *start = (uint8_t *)(link + 1);
    size_t padding = -(uintptr_t)start % CACHE_LINE; // up to the next cache line
    return start + padding;
}

void *arena_alloc(arena *a, size_t count, size_t size, infer_error *err) {
    void *memory = arena_reserve(a, count, size, err);
    return memory ? memset(memory, 0, count * size) : NULL;
}

char *arena_copy_string(arena *a, const char *string, infer_error *err) {
    size_t size = strlen(string) + 1;
    char *copy = arena_reserve(a, size, 1, err);
    return copy ? memcpy(copy, string, size) : NULL;
}

void arena_free(arena *a) {
    arena owner = *a; // the arena itself may lie in a block that is about to be freed
    *a = (arena){.allocator = owner.allocator};
    while (owner.last) {
        struct arena_link *link = owner.last;
        owner.last = link->previous;
        if (owner.allocator.release)
            owner.allocator.release(owner.allocator.user, link);
        else
            free(link);
    }
}
