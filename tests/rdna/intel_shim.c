// intel_shim.c: lets ANV, Mesa's Intel driver, compile pipelines with no GPU. Debian ships no shim
// for it, so this library is preloaded before the amdgpu one, and makes its device look like i915.
// INTEL_PCI_ID names the GPU, in hex. The structs are those of xf86drm.h and i915_drm.h.
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

// ---- libdrm, which says what the device is

typedef struct drm_device {
    char **nodes;
    int available_nodes, bus_type;
    void *bus;
    struct {
        uint16_t vendor, device;
    } * pci;
} drm_device;

typedef struct drm_version {
    int major, minor, patch_level, name_length;
    char *name;
} drm_version;

// The driver loads libdrm after this library, and out of RTLD_NEXT's sight.
static void *libdrm_function(const char *name) {
    void *library = dlopen("libdrm.so.2", RTLD_NOW);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function) abort();
    return function;
}

static void disguise(drm_device *d) {
    const char *id = getenv("INTEL_PCI_ID");
    d->pci->vendor = 0x8086;
    d->pci->device = (uint16_t)strtoul(id ? id : "9a49", NULL, 16); // Tiger Lake's Iris Xe
}

int drmGetDevices2(uint32_t flags, drm_device **devices, int most) {
    int (*real)(uint32_t, drm_device **, int) = libdrm_function("drmGetDevices2");
    const int n = real(flags, devices, most);
    for (int i = 0; devices && i < n; i++) disguise(devices[i]);
    return n;
}

int drmGetDevice2(int fd, uint32_t flags, drm_device **device) {
    int (*real)(int, uint32_t, drm_device **) = libdrm_function("drmGetDevice2");
    const int result = real(fd, flags, device);
    if (result == 0) disguise(*device);
    return result;
}

drm_version *drmGetVersion(int fd) {
    static const char name[] = "i915"; // it fits where "amdgpu" was
    drm_version *(*real)(int) = libdrm_function("drmGetVersion");
    drm_version *version = real(fd);
    if (!version) return NULL;
    memcpy(version->name, name, sizeof name);
    version->name_length = sizeof name - 1;
    return version;
}

// ---- The kernel driver

enum {
    FIRST_COMMAND = 0x40,
    AMDGPU_GEM_CREATE = 0x40,
    AMDGPU_GEM_MMAP = 0x41,
    I915_GETPARAM = 0x46,
    I915_GEM_CREATE = 0x5b,
    I915_GEM_MMAP_OFFSET = 0x64,
    I915_GEM_CONTEXT_GETPARAM = 0x74,
    I915_PERF_OPEN = 0x76,
    I915_QUERY = 0x79,
    I915_GEM_CREATE_EXT = 0x7c,
    END_OF_COMMANDS = 0xa0,
};

typedef struct parameter {
    int name;
    int *value;
} parameter;

typedef struct context_parameter {
    uint32_t context, size;
    uint64_t name, value;
} context_parameter;

typedef struct creation {
    uint64_t size;
    uint32_t handle;
} creation;

typedef struct mapping {
    uint32_t handle, padding;
    uint64_t offset;
} mapping;

typedef struct query {
    uint32_t n_items, flags;
    struct {
        uint64_t name;
        int32_t length;
        uint32_t flags;
        void *answer;
    } * items;
} query;

static int pass_on(int fd, unsigned long request, void *argument) {
    int (*next)(int, unsigned long, ...) = dlsym(RTLD_NEXT, "ioctl");
    return next(fd, request, argument);
}

// Every feature is there, and buffers are mapped by offset.
static int get_parameter(const parameter *p) {
    enum { MMAP_GTT_VERSION = 40 };
    *p->value = p->name == MMAP_GTT_VERSION ? 4 : 1;
    return 0;
}

static int get_context_parameter(context_parameter *p) {
    enum { GTT_SIZE = 3 };
    if (p->name == GTT_SIZE) p->value = UINT64_C(1) << 48;
    return 0;
}

static int create(int fd, creation *c) {
    uint64_t request[4] = {c->size}; // the handle comes back in place of the size
    const int result = pass_on(fd, _IOWR('d', AMDGPU_GEM_CREATE, uint64_t[4]), request);
    c->handle = (uint32_t)request[0];
    return result;
}

static int find_offset(int fd, mapping *m) {
    m->offset = m->handle;
    return pass_on(fd, _IOWR('d', AMDGPU_GEM_MMAP, uint64_t), &m->offset);
}

// Only the topology is known: one slice, of 6 subslices with 16 execution units each.
static int answer(const query *q) {
    enum { TOPOLOGY = 1, GEOMETRY_SUBSLICES = 6 };
    static const struct {
        uint16_t flags, n_slices, n_subslices, n_units;
        uint16_t subslice_offset, subslice_stride, unit_offset, unit_stride;
        uint8_t slices, subslices;
        uint16_t units[6];
    } topology = {0, 1, 6, 16, 1, 1, 2, 2, 1, 63, {0xffff, 0xffff, 0xffff, 0xffff, 0xffff, 0xffff}};
    for (uint32_t i = 0; i < q->n_items; i++) {
        const int is_known = q->items[i].name == TOPOLOGY || q->items[i].name == GEOMETRY_SUBSLICES;
        if (is_known && q->items[i].length > 0)
            memcpy(q->items[i].answer, &topology, sizeof topology);
        q->items[i].length = is_known ? (int32_t)sizeof topology : -EINVAL;
    }
    return 0;
}

// ANV tries to export a fence from a dma-buf, and is content with no file.
static int export_fence(void *argument) {
    struct {
        uint32_t flags;
        int32_t fd;
    } *fence = argument;
    fence->fd = -1;
    return 0;
}

int ioctl(int fd, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    const unsigned long command = _IOC_NR(request);
    if (_IOC_TYPE(request) == 'b') return export_fence(argument);
    if (_IOC_TYPE(request) != 'd' || command < FIRST_COMMAND || command >= END_OF_COMMANDS)
        return pass_on(fd, request, argument);
    switch (command) {
    case I915_GETPARAM: return get_parameter(argument);
    case I915_GEM_CONTEXT_GETPARAM: return get_context_parameter(argument);
    case I915_GEM_CREATE:
    case I915_GEM_CREATE_EXT: return create(fd, argument);
    case I915_GEM_MMAP_OFFSET: return find_offset(fd, argument);
    case I915_QUERY: return answer(argument);
    case I915_PERF_OPEN: errno = EINVAL; return -1;
    default: return 0;
    }
}
