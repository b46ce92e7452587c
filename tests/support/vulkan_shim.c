#include "vulkan_shim.h"

#include "check.h"

#ifdef INFER_VULKAN

vulkan_shim shim;

// Of the last device that was made.
static bool has_matrix;
static _Atomic int n_pipelines;
static _Atomic(VkPipeline) dropped;
static VkPipeline bound;

static _Atomic int n_open_instances;

static bool shim_fails(void) { return ++shim.n_calls >= shim.fail_from && shim.fail_from > 0; }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists

// X(the function that makes it, its type, that of its description, and that of its maker)
#define SHIM_OBJECTS(X)                                                                            \
    X(CreateDevice, VkDevice, VkDeviceCreateInfo, VkPhysicalDevice)                                \
    X(AllocateMemory, VkDeviceMemory, VkMemoryAllocateInfo, VkDevice)                              \
    X(CreateBuffer, VkBuffer, VkBufferCreateInfo, VkDevice)                                        \
    X(CreateFence, VkFence, VkFenceCreateInfo, VkDevice)                                           \
    X(CreateCommandPool, VkCommandPool, VkCommandPoolCreateInfo, VkDevice)                         \
    X(CreatePipelineLayout, VkPipelineLayout, VkPipelineLayoutCreateInfo, VkDevice)                \
    X(CreateShaderModule, VkShaderModule, VkShaderModuleCreateInfo, VkDevice)                      \
    X(CreateQueryPool, VkQueryPool, VkQueryPoolCreateInfo, VkDevice)
#define SHIM_MAKE(name, type, info_type, maker_type)                                               \
    static VkResult shim_##name(maker_type maker, const info_type *info,                           \
                                const VkAllocationCallbacks *host, type *made) {                   \
        if (shim_fails()) return VK_ERROR_OUT_OF_DEVICE_MEMORY;                                    \
        VkResult result = shim.real.name(maker, info, host, made);                                 \
        shim.n_live += result == VK_SUCCESS;                                                       \
        return result;                                                                             \
    }
SHIM_OBJECTS(SHIM_MAKE)

#define SHIM_ENDS(X)                                                                               \
    X(FreeMemory, VkDeviceMemory)                                                                  \
    X(DestroyBuffer, VkBuffer)                                                                     \
    X(DestroyFence, VkFence)                                                                       \
    X(DestroyCommandPool, VkCommandPool)                                                           \
    X(DestroyPipelineLayout, VkPipelineLayout)                                                     \
    X(DestroyShaderModule, VkShaderModule)                                                         \
    X(DestroyQueryPool, VkQueryPool)                                                               \
    X(DestroyPipeline, VkPipeline)
#define SHIM_END(name, type)                                                                       \
    static void shim_##name(VkDevice d, type object, const VkAllocationCallbacks *host) {          \
        shim.n_live -= object != VK_NULL_HANDLE;                                                   \
        if ((uintptr_t)object != (uintptr_t)&shim) shim.real.name(d, object, host);                \
    }
SHIM_ENDS(SHIM_END)

#define SHIM_CALLS(X)                                                                              \
    X(BindBufferMemory, (VkDevice d, VkBuffer b, VkDeviceMemory m, VkDeviceSize at),               \
      (d, b, m, at), (void)0)                                                                      \
    X(MapMemory,                                                                                   \
      (VkDevice d, VkDeviceMemory m, VkDeviceSize at, VkDeviceSize n, VkFlags flags, void **to),   \
      (d, m, at, n, flags, to), (void)0)                                                           \
    X(AllocateCommandBuffers,                                                                      \
      (VkDevice d, const VkCommandBufferAllocateInfo *info, VkCommandBuffer *c), (d, info, c),     \
      (void)0)                                                                                     \
    X(BeginCommandBuffer, (VkCommandBuffer c, const VkCommandBufferBeginInfo *info), (c, info),    \
      shim.n_recorded++)                                                                           \
    X(EndCommandBuffer, (VkCommandBuffer c), (c), (void)0)                                         \
    X(QueueSubmit, (VkQueue q, uint32_t n, const VkSubmitInfo *info, VkFence f),                   \
      (q, shim.loses_device && shim.is_silent ? 0 : n, info, f), shim.n_submits++)
#define SHIM_CALL(name, parameters, arguments, count)                                              \
    static VkResult shim_##name parameters {                                                       \
        count;                                                                                     \
        return shim_fails() ? VK_ERROR_OUT_OF_HOST_MEMORY : shim.real.name arguments;              \
    }
SHIM_CALLS(SHIM_CALL)

// NOLINTEND(bugprone-macro-parentheses)

static VkResult shim_create_device(VkPhysicalDevice gpu, const VkDeviceCreateInfo *info,
                                   const VkAllocationCallbacks *host, VkDevice *made) {
    shim.memory.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2;
    shim.real.GetPhysicalDeviceMemoryProperties2(gpu, &shim.memory);
    has_matrix = info->enabledExtensionCount > 0;
    n_pipelines = 0;
    dropped = VK_NULL_HANDLE;
    return shim_CreateDevice(gpu, info, host, made);
}

// Only memory that the host can map is filled. On lavapipe that is all of it. Where no shader
// runs, small allocations get zeros, so that the choices of experts are valid ones.
static VkResult shim_allocate_filled(VkDevice d, const VkMemoryAllocateInfo *info,
                                     const VkAllocationCallbacks *host, VkDeviceMemory *made) {
    VkResult result = shim_AllocateMemory(d, info, host, made);
    const VkMemoryType *type = &shim.memory.memoryProperties.memoryTypes[info->memoryTypeIndex];
    if (result != VK_SUCCESS || (shim.is_dry && info->allocationSize > 1 << 20) ||
        !(type->propertyFlags & VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT))
        return result;
    void *bytes = NULL;
    if (shim.real.MapMemory(d, *made, 0, VK_WHOLE_SIZE, 0, &bytes) != VK_SUCCESS) abort();
    memset(bytes, shim.is_dry ? 0 : 0xFF, (size_t)info->allocationSize);
    shim.real.UnmapMemory(d, *made);
    return result;
}

static void shim_DestroyInstance(VkInstance instance, const VkAllocationCallbacks *host) {
    n_open_instances--;
    shim.n_live--;
    shim.real.DestroyInstance(instance, host);
}

static void shim_DestroyDevice(VkDevice d, const VkAllocationCallbacks *host) {
    shim.n_live--;
    shim.real.DestroyDevice(d, host);
}

static VkResult shim_WaitForFences(VkDevice d, uint32_t n, const VkFence *fences, VkBool32 all,
                                   uint64_t limit) {
    VkResult result = shim.real.WaitForFences(d, n, fences, all, limit);
    if (shim.loses_device && !shim.is_silent) result = VK_ERROR_DEVICE_LOST;
    shim.loses_device = false;
    shim.n_waits++;
    return result;
}

static VkResult shim_CreateComputePipelines(VkDevice d, VkPipelineCache kept, uint32_t n,
                                            const VkComputePipelineCreateInfo *info,
                                            const VkAllocationCallbacks *host, VkPipeline *made) {
    if (shim_fails()) return VK_ERROR_OUT_OF_HOST_MEMORY;
    shim.n_live++;
    shim.n_compiled++;
    *made = (VkPipeline)&shim;
    if (shim.is_dry) return VK_SUCCESS;
    const VkResult result = shim.real.CreateComputePipelines(d, kept, n, info, host, made);
    if (++n_pipelines == shim.dropped_shader && (has_matrix || !shim.drops_only_with_matrix))
        dropped = *made;
    return result;
}

static void shim_CmdBindPipeline(VkCommandBuffer c, VkPipelineBindPoint point, VkPipeline p) {
    bound = p;
    if (!shim.is_dry) shim.real.CmdBindPipeline(c, point, p);
}

static void shim_CmdDispatchBase(VkCommandBuffer c, uint32_t x, uint32_t y, uint32_t z, uint32_t nx,
                                 uint32_t ny, uint32_t nz) {
    if (!shim.is_dry && bound != dropped) shim.real.CmdDispatchBase(c, x, y, z, nx, ny, nz);
}

static void shim_GetBufferMemoryRequirements(VkDevice d, VkBuffer b, VkMemoryRequirements *needs) {
    shim.real.GetBufferMemoryRequirements(d, b, needs);
    shim.largest_allocated = max_u64(shim.largest_allocated, needs->size);
}

static void shim_GetPhysicalDeviceProperties2(VkPhysicalDevice d, VkPhysicalDeviceProperties2 *p) {
    shim.real.GetPhysicalDeviceProperties2(d, p);
    if (shim.poses_as_hardware) p->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    for (VkBaseOutStructure *s = p->pNext; s && shim.largest_allocation; s = s->pNext)
        if (s->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)
            ((VkPhysicalDeviceVulkan11Properties *)s)->maxMemoryAllocationSize =
                shim.largest_allocation;
}

static void shim_CmdCopyBuffer(VkCommandBuffer c, VkBuffer from, VkBuffer to, uint32_t n,
                               const VkBufferCopy *copies) {
    for (uint32_t i = 0; i < n; i++) shim.n_copied += copies[i].size;
    shim.real.CmdCopyBuffer(c, from, to, n, copies);
}

// ---- Memory that is cached or coherent
//
// The device's first type of memory is offered as coherent only, and a second as cached only. The
// host maps a copy of the cached kind, which only a flush or an invalidation brings up to date.

enum { CACHED_TYPE = 1, MOST_CACHED = 16 };

typedef struct cached_memory {
    VkDeviceMemory memory;
    uint8_t *real, *copy;
    size_t size;
} cached_memory;

static cached_memory cached[MOST_CACHED];

static cached_memory *find_cached(VkDeviceMemory memory) {
    for (int i = 0; i < MOST_CACHED; i++)
        if (cached[i].memory == memory) return &cached[i];
    return NULL;
}

static void split_properties(VkPhysicalDevice gpu, VkPhysicalDeviceMemoryProperties2 *all) {
    shim.real.GetPhysicalDeviceMemoryProperties2(gpu, all);
    VkMemoryType *types = all->memoryProperties.memoryTypes;
    all->memoryProperties.memoryTypeCount = 2;
    types[CACHED_TYPE] = types[0];
    types[0].propertyFlags &= ~(VkFlags)VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    types[CACHED_TYPE].propertyFlags &= ~(VkFlags)VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
}

static void split_requirements(VkDevice d, VkBuffer b, VkMemoryRequirements *needs) {
    shim_GetBufferMemoryRequirements(d, b, needs);
    needs->memoryTypeBits = 3;
}

static VkResult split_allocate(VkDevice d, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *host, VkDeviceMemory *made) {
    VkMemoryAllocateInfo real = *info;
    real.memoryTypeIndex = 0;
    const VkResult result = shim_allocate_filled(d, &real, host, made);
    if (result != VK_SUCCESS || info->memoryTypeIndex != CACHED_TYPE) return result;
    const size_t size = (size_t)info->allocationSize;
    *find_cached(VK_NULL_HANDLE) = (cached_memory){*made, NULL, check_alloc(size, 1), size};
    shim.n_cached++;
    return result;
}

static VkResult split_map(VkDevice d, VkDeviceMemory m, VkDeviceSize at, VkDeviceSize n,
                          VkFlags flags, void **to) {
    const VkResult result = shim_MapMemory(d, m, at, n, flags, to);
    cached_memory *c = find_cached(m);
    if (!c) return result;
    c->real = *to;
    *to = c->copy;
    return result;
}

static void split_free(VkDevice d, VkDeviceMemory m, const VkAllocationCallbacks *host) {
    cached_memory *c = find_cached(m);
    if (c) {
        free(c->copy);
        *c = (cached_memory){0};
    }
    shim_FreeMemory(d, m, host);
}

static VkResult split_synchronize(const VkMappedMemoryRange *range, bool is_flush) {
    const cached_memory *c = find_cached(range->memory);
    const size_t size = range->size == VK_WHOLE_SIZE ? c->size - range->offset : range->size;
    uint8_t *real = c->real + range->offset, *copy = c->copy + range->offset;
    memcpy(is_flush ? real : copy, is_flush ? copy : real, size);
    return VK_SUCCESS;
}

static VkResult split_flush(VkDevice d, uint32_t n, const VkMappedMemoryRange *range) {
    (void)d, (void)n;
    return split_synchronize(range, true);
}

static VkResult split_invalidate(VkDevice d, uint32_t n, const VkMappedMemoryRange *range) {
    (void)d, (void)n;
    return split_synchronize(range, false);
}

static void split_insert(driver *v) {
    v->GetPhysicalDeviceMemoryProperties2 = split_properties;
    v->GetBufferMemoryRequirements = split_requirements;
    v->AllocateMemory = split_allocate;
    v->MapMemory = split_map;
    v->FreeMemory = split_free;
    v->FlushMappedMemoryRanges = split_flush;
    v->InvalidateMappedMemoryRanges = split_invalidate;
}

// ---- Opening the driver

bool shim_driver_open(driver *v, infer_error *err) __asm__("__wrap_driver_open");
void *real_dlopen(const char *name, int flags) __asm__("__real_dlopen");
void *shim_dlopen(const char *name, int flags) __asm__("__wrap_dlopen");

void *shim_dlopen(const char *name, int flags) {
    return shim.has_no_loader ? NULL : real_dlopen(name, flags);
}

bool shim_driver_open(driver *v, infer_error *err) {
    if (!real_driver_open(v, err)) return false;
    shim.real = *v;
    if (n_open_instances++ == 0) shim.n_instances++;
    shim.n_live++;
#define SHIM_INSERT(name, ...) v->name = shim_##name;
    SHIM_OBJECTS(SHIM_INSERT)
    SHIM_ENDS(SHIM_INSERT)
    SHIM_CALLS(SHIM_INSERT)
    v->CreateDevice = shim_create_device;
    v->AllocateMemory = shim_allocate_filled;
    v->DestroyInstance = shim_DestroyInstance;
    v->DestroyDevice = shim_DestroyDevice;
    v->WaitForFences = shim_WaitForFences;
    v->CreateComputePipelines = shim_CreateComputePipelines;
    v->CmdBindPipeline = shim_CmdBindPipeline;
    v->CmdDispatchBase = shim_CmdDispatchBase;
    v->GetBufferMemoryRequirements = shim_GetBufferMemoryRequirements;
    v->GetPhysicalDeviceProperties2 = shim_GetPhysicalDeviceProperties2;
    v->CmdCopyBuffer = shim_CmdCopyBuffer;
    if (shim.lacks_coherent_cache) split_insert(v);
    return true;
}

#endif
