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

void *failing_allocate(void *user, size_t size);
void failing_release(void *user, void *memory);
allocator failing_hooks(failing_allocator *b);

#endif
