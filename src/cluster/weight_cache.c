// weight_cache.c: see weight_cache.h. Workers may share a folder: at worst, one has to fetch an
// entry again. Nothing is synced, since what a power cut damages fails its checksum.
#include "cluster/weight_cache.h"

#include "base/hash.h"

#include <stddef.h>

enum { WEIGHT_CACHE_VERSION = 2, WEIGHT_CACHE_MAGIC = 0x57464e49 }; // "INFW"
#define WEIGHT_CACHE_NAME "%016" PRIx64 "-%05d.weights"

typedef struct weight_cache_trailer {
    uint64_t checksum;
    uint32_t version, magic;
    uint64_t revision; // version 1 lacks it
} weight_cache_trailer;

static uint64_t weight_cache_entry_bytes(uint64_t size) {
    return size + sizeof(weight_cache_trailer);
}

static void weight_cache_path(const weight_cache *c, int index, char path[STORE_PATH_BYTES]) {
    snprintf(path, STORE_PATH_BYTES, "%s/" WEIGHT_CACHE_NAME, c->folder, c->cache_key, index);
}

bool weight_cache_prepare(const char *folder, infer_error *err) {
    return store_prepare(folder, "keep weights there", err);
}

// ---- Making room

typedef struct weight_cache_entry {
    char name[STORE_NAME_BYTES];
    uint64_t cache_key, size;
    int index;   // -1: it is still being written
    double used; // the time of last use, in seconds
} weight_cache_entry;

// Skips every file that is not named as ours are.
static bool weight_cache_next_entry(locked_folder *folder, weight_cache_entry *e) {
    for (const char *name; (name = folder_next(folder));) {
        char path[STORE_PATH_BYTES], *rest = NULL;
        system_status status;
        e->cache_key = strtoull(name, &rest, 16);
        e->index = *rest == '-' ? (int)(strtoul(rest + 1, NULL, 10) % 100000) : 0;
        size_t size =
            (size_t)snprintf(e->name, sizeof e->name, WEIGHT_CACHE_NAME, e->cache_key, e->index);
        if (strncmp(name, e->name, size) != 0) continue;
        if (name[size] &&
            (!store_is_partial(name + size) || store_remove_if_abandoned(folder, name)))
            continue;
        store_join(path, folder, name);
        if (system_describe_path(path, &status)) continue;
        if (name[size]) e->index = -1;
        e->size = status.size;
        e->used = 1e-9 * (double)status.modified;
        return true;
    }
    return false;
}

// Evicts the least recently used entries until `size` more bytes fit. Wanted entries are evicted
// only if the folder is already over its limit.
static bool weight_cache_make_room(const weight_cache *c, locked_folder *folder, uint64_t size) {
    for (;;) {
        weight_cache_entry e, oldest_spare = {.used = INFINITY}, oldest_wanted = {.used = INFINITY};
        uint64_t used = 0, spare = 0; // bytes of all entries, and of those that are not wanted
        folder_rewind(folder);
        while (weight_cache_next_entry(folder, &e)) {
            used += e.size;
            if (e.index < 0) continue;
            bool is_wanted =
                e.cache_key == c->cache_key && (e.index >= c->n_wanted || c->wanted[e.index]);
            weight_cache_entry *oldest = is_wanted ? &oldest_wanted : &oldest_spare;
            if (e.used < oldest->used) *oldest = e;
            if (!is_wanted) spare += e.size;
        }
        double room = fmin((double)c->limit - (double)used, store_free_bytes(c->folder));
        if (used <= c->limit && (size == 0 || room + (double)spare < (double)size))
            return size == 0;
        if (room >= (double)size) return true;
        char victim[STORE_PATH_BYTES];
        store_join(victim, folder, spare > 0 ? oldest_spare.name : oldest_wanted.name);
        if (system_remove(victim)) return false;
    }
}

// Locks the folder, so that two workers cannot claim the same free space.
static bool weight_cache_lock(const weight_cache *c, locked_folder *folder) {
    return weight_cache_prepare(c->folder, NULL) && folder_lock(folder, c->folder);
}

void weight_cache_trim(const weight_cache *c) {
    locked_folder folder;
    if (!weight_cache_lock(c, &folder)) return;
    weight_cache_make_room(c, &folder, 0);
    folder_unlock(&folder);
}

// ---- Entries

bool weight_cache_add_to_checksum(uint64_t *checksum, const file *f, uint64_t offset, uint64_t size,
                                  uint8_t *scratch, infer_error *err) {
    for (uint64_t at = 0; at < size; at += WEIGHT_CACHE_PIECE) {
        size_t n = (size_t)min_u64(size - at, WEIGHT_CACHE_PIECE);
        if (!file_read(f, scratch, offset + at, n, err)) return false;
        *checksum = hash_checksum(*checksum, scratch, n);
    }
    return true;
}

static bool weight_cache_read_trailer(const file *f, uint64_t size, weight_cache_trailer *t) {
    bool is_version_1 = f->size == size + offsetof(weight_cache_trailer, revision);
    return (is_version_1 || f->size == weight_cache_entry_bytes(size)) &&
           file_read(f, t, size, (size_t)(f->size - size), NULL) &&
           t->magic == WEIGHT_CACHE_MAGIC &&
           t->version == (is_version_1 ? 1 : WEIGHT_CACHE_VERSION);
}

bool weight_cache_open(const weight_cache *c, int index, uint64_t size, uint8_t *scratch, file *f,
                       weight_cache_status *status) {
    char path[STORE_PATH_BYTES];
    weight_cache_trailer trailer = {0};
    uint64_t checksum = weight_cache_seed(c, index);
    weight_cache_path(c, index, path);
    bool is_sound = file_open(f, path, NULL) && weight_cache_read_trailer(f, size, &trailer) &&
                    weight_cache_add_to_checksum(&checksum, f, 0, size, scratch, NULL) &&
                    checksum == trailer.checksum;
    *status = (weight_cache_status){
        .checksum = checksum,
        .is_current = trailer.version == WEIGHT_CACHE_VERSION && trailer.revision == c->revision,
    };
    f->name = c->folder;
    if (is_sound)
        system_set_time(path, 0);
    else
        file_close(f);
    return is_sound;
}

void weight_cache_confirm(const weight_cache *c, int index, uint64_t size, uint64_t checksum) {
    char path[STORE_PATH_BYTES];
    weight_cache_path(c, index, path);
    const weight_cache_trailer trailer = {checksum, WEIGHT_CACHE_VERSION, WEIGHT_CACHE_MAGIC,
                                          c->revision};
    system_handle h;
    if (system_open(&h, path, true)) return;
    file_write_all(h, &trailer, size, sizeof trailer);
    system_close(h);
}

bool weight_cache_begin(const weight_cache *c, int index, uint64_t size, weight_cache_writer *w) {
    locked_folder folder;
    if (!weight_cache_lock(c, &folder)) return false;
    char path[STORE_PATH_BYTES];
    weight_cache_path(c, index, path);
    system_remove(path);
    bool has_room = weight_cache_make_room(c, &folder, weight_cache_entry_bytes(size));
    w->checksum = weight_cache_seed(c, index);
    w->revision = c->revision;
    if (has_room) store_begin(&w->store, path);
    if (has_room && !w->store.failure)
        w->store.failure = system_resize(w->store.descriptor, weight_cache_entry_bytes(size));
    folder_unlock(&folder);
    return has_room;
}

void weight_cache_append(weight_cache_writer *w, const void *bytes, size_t size) {
    w->checksum = hash_checksum(w->checksum, bytes, size);
    store_append(&w->store, bytes, size);
}

bool weight_cache_finish(weight_cache_writer *w, file *f, infer_error *err) {
    const weight_cache_trailer trailer = {w->checksum, WEIGHT_CACHE_VERSION, WEIGHT_CACHE_MAGIC,
                                          w->revision};
    weight_cache_append(w, &trailer, sizeof trailer);
    if (!store_finish(&w->store, f != NULL, "write to the weight cache", err)) return false;
    if (f)
        *f = (file){.name = "the weight cache", .descriptor = w->store.descriptor, .is_open = true};
    return true;
}

#undef WEIGHT_CACHE_NAME
