// memory.c: keeps the regions, and checks each access to global memory against them.
#include "memory.h"
#include "report.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    N_CACHED = 1024,
    // A larger buffer gets its shadow when the GPU first writes it, so that weights need none.
    MOST_ALWAYS_SHADOWED = 16 << 20,
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static region *regions, *cached[N_CACHED];
static bool trusts_writes;
static uint8_t shared[MOST_SHARED_BYTES];
static uint32_t shared_size;

void memory_lock(void) { pthread_mutex_lock(&lock); }
void memory_unlock(void) { pthread_mutex_unlock(&lock); }

// All ones are a NaN in every float format, and an index that is out of range. RDNA_POISON=none
// saves the time that it takes to fill a large model's memory.
static void poison(uint8_t *memory, size_t size) {
    const char *wanted = getenv("RDNA_POISON");
    if (!wanted || strcmp(wanted, "none") != 0) memset(memory, 0xff, size);
}

// ---- Regions

INLINE bool holds(const region *r, uint64_t address, uint64_t size) {
    return address - r->address < r->size && size <= r->size - (address - r->address);
}

static region *add_region(uint64_t address, uint64_t size, uint8_t *host) {
    region *r = allocate(sizeof *r);
    *r = (region){regions, memory_canonical(address), size, .host = host};
    memset(cached, 0, sizeof cached);
    return regions = r;
}

static void forget_code(region *r) {
    unreserve(r->code, r->size / 4 * sizeof(void *));
    r->code = NULL;
}

void memory_forget_code(void) {
    for (region *r = regions; r; r = r->next) forget_code(r);
}

void memory_remove(region *r) {
    region **link = &regions;
    while (*link != r) link = &(*link)->next;
    *link = r->next;
    memset(cached, 0, sizeof cached);
    if (!r->number) unreserve(r->host, r->size);
    shadow_close(&r->shadow, r->size);
    footprint_close(&r->footprint);
    forget_code(r);
    free(r);
}

void memory_map(uint64_t address, uint64_t size, uint8_t *host) { add_region(address, size, host); }

// A buffer may outlive its memory, and then has no bytes.
void memory_unmap(uint64_t address) {
    region *mapping = regions;
    while (mapping && (mapping->number || mapping->address != memory_canonical(address)))
        mapping = mapping->next;
    if (!mapping) return;
    for (region *r = regions; r; r = r->next)
        if (r->number && holds(mapping, r->address, r->size)) r->host = NULL;
    memory_remove(mapping);
}

region *memory_mapping(uint64_t address, uint64_t size) {
    for (region *r = regions; r; r = r->next)
        if (!r->number && holds(r, memory_canonical(address), size)) return r;
    fatal("nothing is mapped at %#llx", (unsigned long long)address);
}

uint8_t *memory_raw(uint64_t address, uint64_t size) {
    const region *r = memory_mapping(address, size);
    return r->host + (memory_canonical(address) - r->address);
}

region *memory_add_buffer(uint64_t address, uint64_t size) {
    static int n_buffers;
    memory_mapping(address, size)->holds_buffers = true;
    region *r = add_region(address, size, memory_raw(address, size));
    r->number = ++n_buffers;
    poison(r->host, size);
    return r;
}

// ---- Accesses

void memory_trust(bool is_driver) { trusts_writes = is_driver; }

// Finds the buffer, or the driver's own mapping, that holds a range.
static region *find(uint64_t address, uint64_t size) {
    region **guess = &cached[(address >> 12) % N_CACHED];
    if (*guess && holds(*guess, address, size)) return *guess;
    for (region *r = regions; r; r = r->next)
        if (r->host && !r->holds_buffers && holds(r, address, size)) return *guess = r;
    return NULL;
}

static void report_stray(uint64_t address, uint64_t size, access_kind kind) {
    const char *verb = kind == ACCESS_READ ? "read" : "written";
    const region *below = NULL;
    for (const region *r = regions; r; r = r->next)
        if (r->number && r->address <= address && (!below || r->address > below->address))
            below = r;
    if (below)
        report("access outside a buffer: %zu bytes are %s at %zu in buffer %d, which has %zu",
               (size_t)size, verb, (size_t)(address - below->address), below->number,
               (size_t)below->size);
    else
        report("access outside a buffer: %zu bytes are %s at %#zx", (size_t)size, verb,
               (size_t)address);
}

uint8_t *memory_global(uint64_t address, uint64_t size, access_kind kind) {
    address = memory_canonical(address);
    region *r = find(address, size);
    if (!r || (!r->number && kind != ACCESS_READ && !trusts_writes)) {
        report_stray(address, size, kind);
        return NULL;
    }
    const uint64_t offset = address - r->address;
    if (!r->number) return r->host + offset;
    if (!r->shadow.stamps[0] && (kind != ACCESS_READ || r->size <= MOST_ALWAYS_SHADOWED))
        shadow_open(&r->shadow, r->size);
    if (r->shadow.stamps[0])
        races_check_global(&r->shadow, (span){offset, offset + size}, kind, r->number);
    counts_touch(r, offset, size, kind);
    return r->host + offset;
}

void memory_open_shared(uint32_t size) {
    if (size > sizeof shared) fatal("a workgroup asks for %u bytes of shared memory", size);
    shared_size = size;
    memset(shared, 0xff, size);
}

uint8_t *memory_shared(uint32_t *size) {
    *size = shared_size;
    return shared;
}
