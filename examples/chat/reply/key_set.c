// key_set.c: a hash table with linear probing, which is at most half full.
#include "chat/reply/key_set.h"

// FNV-1a, from a start that depends on the object.
static uint64_t hash_of(size_t object, const char *key, size_t size) {
    uint64_t hash = (object + 1) * 0x9e3779b97f4a7c15;
    for (size_t i = 0; i < size; i++) hash = (hash ^ (unsigned char)key[i]) * 0x100000001b3;
    return hash ? hash : 1;
}

// The slot that has the hash, or else the empty one where it belongs.
static uint64_t *slot_of(const key_set *set, uint64_t hash) {
    size_t i = (hash ^ hash >> 32) % set->capacity;
    while (set->hashes[i] && set->hashes[i] != hash) i = (i + 1) % set->capacity;
    return &set->hashes[i];
}

static bool grow_set(key_set *set) {
    key_set larger = {.count = set->count, .capacity = 2 * set->capacity + 64, .heap = set->heap};
    larger.hashes = heap_zeroed(set->heap, larger.capacity, sizeof *larger.hashes);
    if (!larger.hashes) return false;
    for (size_t i = 0; i < set->capacity; i++)
        if (set->hashes[i]) *slot_of(&larger, set->hashes[i]) = set->hashes[i];
    heap_free(set->heap, set->hashes);
    *set = larger;
    return true;
}

bool key_set_has(const key_set *set, size_t object, const char *key, size_t size) {
    return set->capacity && *slot_of(set, hash_of(object, key, size));
}

void key_set_add(key_set *set, size_t object, const char *key, size_t size) {
    if (set->failed || (set->count >= set->capacity / 2 && !grow_set(set))) {
        set->failed = true;
        return;
    }
    uint64_t hash = hash_of(object, key, size), *slot = slot_of(set, hash);
    set->count += !*slot;
    *slot = hash;
}

void key_set_free(key_set *set) {
    heap_free(set->heap, set->hashes);
    *set = (key_set){.heap = set->heap};
}
