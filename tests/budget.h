// budget.h: an allocator that fails once, at a chosen allocation, and counts what is not yet freed.
#ifndef BUDGET_H
#define BUDGET_H

#include "base/base.h"
#include "check.h"

typedef struct budget {
    int left; // allocations before the one that fails; negative once it has
    int live;
} budget;

CHECK_HELPER void *budget_allocate(void *user, size_t size) {
    budget *b = user;
    if (b->left-- == 0) return NULL;
    b->live++;
    return memset(check_alloc(size, 1), 0xa5, size);
}

CHECK_HELPER void budget_release(void *user, void *memory) {
    ((budget *)user)->live--;
    free(memory);
}

CHECK_HELPER allocator budget_allocator(budget *b) {
    return (allocator){b, budget_allocate, budget_release};
}

#endif
