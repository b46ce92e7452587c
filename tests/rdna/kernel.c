// kernel.c: stands between RADV and Mesa's no-op amdgpu shim. It learns from their ioctls where
// memory is, and runs the commands that the shim would drop. The structs are those of amdgpu_drm.h.
#include "dispatch.h"
#include "memory.h"
#include "report.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

enum { GEM_CREATE = 0x40, GEM_MMAP = 0x41, CS = 0x44, INFO = 0x45, GEM_VA = 0x48 };
enum { MOST_HANDLES = 1 << 20 };

typedef union creation {
    uint64_t size;   // going in
    uint32_t handle; // coming out
} creation;

typedef struct address_change {
    uint32_t handle, padding, operation, flags;
    uint64_t address, offset, size;
} address_change;

typedef struct chunk {
    uint32_t kind, n_words;
    const void *data;
} chunk;

typedef struct submission {
    uint32_t context, buffer_list, n_chunks, flags;
    const chunk *const *chunks;
} submission;

typedef struct indirect_buffer {
    uint32_t padding, flags;
    uint64_t address;
    uint32_t size;
} indirect_buffer;

typedef struct query {
    void *answer;
    uint32_t size;
} query;

static uint64_t sizes[MOST_HANDLES];

static int pass_on(int fd, unsigned long request, void *argument) {
    static _Thread_local int (*next)(int, unsigned long, ...);
    if (!next) next = dlsym(RTLD_NEXT, "ioctl");
    return next(fd, request, argument);
}

static int create(int fd, unsigned long request, creation *c) {
    const uint64_t size = c->size;
    const int result = pass_on(fd, request, c);
    if (result != 0) return result;
    if (c->handle >= MOST_HANDLES) fatal("the driver has made too many allocations");
    sizes[c->handle] = size;
    return 0;
}

static void change_address(int fd, const address_change *c) {
    enum { MAP = 1, UNMAP = 2 };
    if (c->operation == UNMAP) memory_unmap(c->address);
    if (c->operation != MAP || c->handle == 0) return;
    uint64_t place = c->handle; // it comes back as an offset for mmap
    const uint64_t size = sizes[c->handle % MOST_HANDLES];
    if (c->offset != 0 || pass_on(fd, _IOWR('d', GEM_MMAP, uint64_t), &place) != 0)
        fatal("cannot find the memory at %#llx", (unsigned long long)c->address);
    void *host = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)place);
    if (host == MAP_FAILED) fatal("cannot map %zu bytes of the GPU's memory", (size_t)size);
    memory_map(c->address, size, host);
}

static void submit(const submission *s) {
    enum { CHUNK_IB = 1 };
    for (uint32_t i = 0; i < s->n_chunks; i++) {
        const indirect_buffer *commands = s->chunks[i]->data;
        if (s->chunks[i]->kind == CHUNK_IB) packets_run(commands->address, commands->size / 4);
    }
}

// The shim writes its own idea of an answer's size, which may be more than the caller has room for.
static int ask(int fd, unsigned long request, query *q) {
    uint8_t room[4096] = {0};
    void *answer = q->answer;
    if (q->size > sizeof room) return pass_on(fd, request, q);
    q->answer = room;
    const int result = pass_on(fd, request, q);
    q->answer = answer;
    memcpy(answer, room, q->size);
    return result;
}

__attribute__((visibility("default"))) int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    const unsigned long number = _IOC_TYPE(request) == 'd' ? _IOC_NR(request) : 0;
    if (number == GEM_CREATE) return create(fd, request, argument);
    if (number == INFO) return ask(fd, request, argument);
    if (number == GEM_VA || number == CS) {
        memory_lock();
        if (number == CS)
            submit(argument);
        else
            change_address(fd, argument);
        memory_unlock();
    }
    return pass_on(fd, request, argument);
}
