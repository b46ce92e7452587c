// notes.c: see notes.h.
#include "cluster/notes.h"

// Past any tensor's number. Workers that share a folder have different places.
static int notes_index(const notebook *n, note_kind kind) {
    return 99990 - 10 * (int)kind + (int)(n->place % 10);
}

static struct note *notes_find(const notebook *n, int index) {
    for (int i = 0; n->memory && i < NOTES_IN_MEMORY; i++) {
        struct note *note = &n->memory->notes[i];
        if (note->cache_key == n->cache.cache_key && note->index == index) return note;
    }
    return NULL;
}

void notes_read(const notebook *n, note_kind kind, void *to, size_t size) {
    const int index = notes_index(n, kind);
    const struct note *in_memory = notes_find(n, index);
    uint8_t bytes[NOTES_MAX_BYTES];
    weight_cache_receipt receipt;
    file f = {0};
    if (n->cache.folder && weight_cache_open(&n->cache, index, size, bytes, &f, &receipt))
        memcpy(to, bytes, size);
    else if (in_memory)
        memcpy(to, in_memory->bytes, size);
    else
        memset(to, 0, size);
    file_close(&f);
}

void notes_write(const notebook *n, note_kind kind, const void *from, size_t size) {
    const int index = notes_index(n, kind);
    if (n->memory) {
        struct note *note = notes_find(n, index);
        if (!note) {
            note = &n->memory->notes[n->memory->next];
            n->memory->next = (n->memory->next + 1) % NOTES_IN_MEMORY;
        }
        *note = (struct note){.cache_key = n->cache.cache_key, .index = index};
        memcpy(note->bytes, from, size);
    }
    weight_cache_writer writer;
    file f;
    if (!n->cache.folder || !weight_cache_begin(&n->cache, index, size, &writer)) return;
    weight_cache_append(&writer, from, size);
    if (weight_cache_finish(&writer, &f, NULL)) file_close(&f);
}
