// failing_allocator.h: an allocator that fails once, at a chosen allocation, and counts what is not
// yet freed.
#ifndef FAILING_ALLOCATOR_H
#define FAILING_ALLOCATOR_H

#include "base/base.h"
#include "check.h"

typedef struct failing_allocator {
    int left; // allocations before the one that fails; negative once it has
    int live;
} failing_allocator;

CHECK_HELPER void *failing_allocate(void *user, size_t size) {
    failing_allocator *b = user;
    if (b->left-- == 0) return NULL;
    b->live++;
    return memset(check_alloc(size, 1), 0xa5, size);
}

CHECK_HELPER void failing_release(void *user, void *memory) {
    ((failing_allocator *)user)->live--;
    free(memory);
}

CHECK_HELPER allocator failing_hooks(failing_allocator *b) {
    return (allocator){b, failing_allocate, failing_release};
}

#endif
