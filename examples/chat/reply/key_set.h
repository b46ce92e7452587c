// key_set.h: the keys that the objects of a reply have had so far, as a set of 64-bit hashes.
#ifndef KEY_SET_H
#define KEY_SET_H

#include "common/util.h"

// Start one zeroed, or with only its heap. Running out of memory is sticky, as in a buffer.
typedef struct key_set {
    uint64_t *hashes; // 0 is an empty slot
    size_t count, capacity;
    bool failed;
    const heap_hooks *heap;
} key_set;

// `object` is any number that tells one object from the others.
CHAT_PRIVATE bool key_set_has(const key_set *set, size_t object, const char *key, size_t size);
CHAT_PRIVATE void key_set_add(key_set *set, size_t object, const char *key, size_t size);
CHAT_PRIVATE void key_set_free(key_set *set);

#endif
