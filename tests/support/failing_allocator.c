#include "failing_allocator.h"

void *failing_allocate(void *user, size_t size) {
    failing_allocator *b = user;
    if (b->left-- == 0) return NULL;
    b->live++;
    return memset(check_alloc(size, 1), 0xa5, size);
}

void failing_release(void *user, void *memory) {
    ((failing_allocator *)user)->live--;
    free(memory);
}

allocator failing_hooks(failing_allocator *b) {
    return (allocator){b, failing_allocate, failing_release};
}
