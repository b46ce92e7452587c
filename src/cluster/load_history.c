// load_history.c: see load_history.h.
#include "cluster/load_history.h"

// The item's index in the weight cache, above that of any tensor. It includes the worker's number,
// since workers may share a folder.
static int load_history_index(const load_history *history, load_history_kind kind) {
    return 99990 - 10 * (int)kind + (int)(history->worker_number % 10);
}

static struct load_history_item *load_history_find(const load_history *history, int index) {
    for (int i = 0; history->memory && i < LOAD_HISTORY_IN_MEMORY; i++) {
        struct load_history_item *item = &history->memory->items[i];
        if (item->cache_key == history->cache.cache_key && item->index == index) return item;
    }
    return NULL;
}

void load_history_read(const load_history *history, load_history_kind kind, void *to, size_t size) {
    const int index = load_history_index(history, kind);
    const struct load_history_item *in_memory = load_history_find(history, index);
    uint8_t bytes[LOAD_HISTORY_MAX_BYTES];
    weight_cache_status status;
    file f = {0};
    if (history->cache.folder &&
        weight_cache_open(&history->cache, index, size, bytes, &f, &status))
        memcpy(to, bytes, size);
    else if (in_memory)
        memcpy(to, in_memory->bytes, size);
    else
        memset(to, 0, size);
    file_close(&f);
}

void load_history_write(const load_history *history, load_history_kind kind, const void *from,
                        size_t size) {
    const int index = load_history_index(history, kind);
    if (history->memory) {
        struct load_history_item *item = load_history_find(history, index);
        if (!item) {
            item = &history->memory->items[history->memory->next];
            history->memory->next = (history->memory->next + 1) % LOAD_HISTORY_IN_MEMORY;
        }
        *item = (struct load_history_item){.cache_key = history->cache.cache_key, .index = index};
        memcpy(item->bytes, from, size);
    }
    weight_cache_writer writer;
    file f;
    if (!history->cache.folder || !weight_cache_begin(&history->cache, index, size, &writer))
        return;
    weight_cache_append(&writer, from, size);
    if (weight_cache_finish(&writer, &f, NULL)) file_close(&f);
}
