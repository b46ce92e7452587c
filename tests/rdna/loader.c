// loader.c: stands between the program and the Vulkan loader, to learn what the kernel is not told:
// each buffer's exact size, and each shader's name.
//
// The library's soname is libvulkan.so.1, so the program's dlopen finds it. RDNA_LOADER names the
// real one.
#include "dispatch.h"
#include "memory.h"
#include "report.h"
#include "symbols.h"

#ifdef INFER_VULKAN
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

// Each allocation is followed by a gap, so that an overrun does not land in the next buffer.
enum { GAP_BYTES = 1 << 20, NAME_SIZE = 256 };

// clang-format off
#define WRAPPED(X) \
    X(GetPhysicalDeviceProperties2) X(AllocateMemory) X(MapMemory) X(CreateBuffer) \
    X(BindBufferMemory) X(DestroyBuffer) X(CreateShaderModule) X(CreateComputePipelines) \
    X(DestroyPipeline) X(BeginCommandBuffer) X(CmdBindPipeline) X(CmdDispatch) X(CmdDispatchBase) \
    X(QueueSubmit) X(WaitForFences)
// clang-format on

#define DECLARE(name) PFN_vk##name name;
static struct { WRAPPED(DECLARE) DECLARE(GetBufferDeviceAddress) } real;

typedef struct name_list {
    const char **names;
    size_t n, capacity;
} name_list;

// What is known of a Vulkan object. Notes are never freed, and a handle's newest one counts.
typedef struct note {
    struct note *next;
    const void *handle;
    const char *name;     // of a module or a pipeline, or of a command buffer's bound pipeline
    uint64_t size;        // of a buffer
    const void *memory;   // of a buffer
    region *region;       // of a buffer
    name_list dispatches; // of a command buffer
} note;

static note *notes, *command_notes;
static _Thread_local name_list submitted;
static _Thread_local size_t n_started;

static note *add_note(note **list, const void *handle) {
    note *n = allocate(sizeof *n);
    *n = (note){.next = *list, .handle = handle};
    return *list = n;
}

static note *find_note(note **list, const void *handle) {
    for (note *n = *list; n; n = n->next)
        if (n->handle == handle) return n;
    return add_note(list, handle);
}

static void append(name_list *list, const char *name) {
    if (list->n == list->capacity) {
        list->capacity = 2 * list->capacity + 64;
        const char **names = realloc(list->names, list->capacity * sizeof *names);
        if (!names) fatal("no memory for %zu names", list->capacity);
        list->names = names;
    }
    list->names[list->n++] = name;
}

// ---- The device

// With RDNA_SUBGROUP_SIZE=64 the GPU offers no other size, as those before RDNA do not.
static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *all) {
    const char *size = getenv("RDNA_SUBGROUP_SIZE");
    real.GetPhysicalDeviceProperties2(gpu, all);
    if (!size || strcmp(size, "32") == 0) return;
    if (strcmp(size, "64") != 0) fatal("RDNA_SUBGROUP_SIZE is %s; it must be 32 or 64", size);
    for (VkBaseOutStructure *s = all->pNext; s; s = s->pNext)
        if (s->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES)
            ((VkPhysicalDeviceVulkan13Properties *)s)->minSubgroupSize = 64;
}

// ---- Buffers

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                               const VkAllocationCallbacks *allocator, VkDeviceMemory *memory) {
    VkMemoryAllocateInfo larger = *info;
    larger.allocationSize += GAP_BYTES;
    return real.AllocateMemory(device, &larger, allocator, memory);
}

static VkResult MapMemory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset,
                          VkDeviceSize size, VkMemoryMapFlags flags, void **data) {
    memory_lock();
    for (const note *n = notes; n; n = n->next)
        if (n->region && n->memory == memory) n->region->is_mapped = true;
    memory_unlock();
    return real.MapMemory(device, memory, offset, size, flags, data);
}

static VkResult CreateBuffer(VkDevice device, const VkBufferCreateInfo *info,
                             const VkAllocationCallbacks *allocator, VkBuffer *buffer) {
    const VkResult result = real.CreateBuffer(device, info, allocator, buffer);
    if (result != VK_SUCCESS) return result;
    memory_lock();
    add_note(&notes, *buffer)->size = info->size;
    memory_unlock();
    return result;
}

static VkResult BindBufferMemory(VkDevice device, VkBuffer buffer, VkDeviceMemory memory,
                                 VkDeviceSize offset) {
    const VkResult result = real.BindBufferMemory(device, buffer, memory, offset);
    if (result != VK_SUCCESS) return result;
    const VkBufferDeviceAddressInfo info = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, NULL,
                                            buffer};
    const uint64_t address = real.GetBufferDeviceAddress(device, &info);
    memory_lock();
    note *n = find_note(&notes, buffer);
    n->memory = memory;
    n->region = memory_add_buffer(address, n->size);
    memory_unlock();
    return result;
}

static void DestroyBuffer(VkDevice device, VkBuffer buffer,
                          const VkAllocationCallbacks *allocator) {
    memory_lock();
    note *n = find_note(&notes, buffer);
    if (n->region) memory_remove(n->region);
    n->region = NULL;
    memory_unlock();
    real.DestroyBuffer(device, buffer, allocator);
}

// ---- Shaders

// A shader is named after the array that holds its SPIR-V.
static VkResult CreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo *info,
                                   const VkAllocationCallbacks *allocator, VkShaderModule *module) {
    const VkResult result = real.CreateShaderModule(device, info, allocator, module);
    if (result != VK_SUCCESS) return result;
    memory_lock();
    const char *name = symbols_find(info->pCode);
    if (name && starts_with(name, "spirv_")) name += strlen("spirv_");
    add_note(&notes, *module)->name = name;
    memory_unlock();
    return result;
}

// A pipeline's name adds its specialization constants that are not 0, as id=value.
static const char *name_pipeline(const VkPipelineShaderStageCreateInfo *stage) {
    const VkSpecializationInfo *constants = stage->pSpecializationInfo;
    const char *shader = find_note(&notes, stage->module)->name;
    char *name = allocate(NAME_SIZE);
    snprintf(name, NAME_SIZE, "%s", shader ? shader : "shader");
    for (uint32_t i = 0; constants && i < constants->mapEntryCount; i++) {
        const VkSpecializationMapEntry *entry = &constants->pMapEntries[i];
        const size_t n = strlen(name);
        uint32_t value = 0;
        memcpy(&value, (const char *)constants->pData + entry->offset,
               min_u((uint32_t)entry->size, sizeof value));
        if (value) snprintf(name + n, NAME_SIZE - n, " %u=%u", entry->constantID, value);
    }
    return name;
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t n,
                                       const VkComputePipelineCreateInfo *infos,
                                       const VkAllocationCallbacks *allocator,
                                       VkPipeline *pipelines) {
    const VkResult result =
        real.CreateComputePipelines(device, cache, n, infos, allocator, pipelines);
    memory_lock();
    for (uint32_t i = 0; i < n; i++)
        add_note(&notes, pipelines[i])->name = name_pipeline(&infos[i].stage);
    memory_unlock();
    return result;
}

static void DestroyPipeline(VkDevice device, VkPipeline pipeline,
                            const VkAllocationCallbacks *allocator) {
    memory_lock();
    memory_forget_code();
    memory_unlock();
    real.DestroyPipeline(device, pipeline, allocator);
}

// ---- Commands. The dispatches' names are queued in the order in which their packets will come.

static VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
    memory_lock();
    find_note(&command_notes, commands)->dispatches.n = 0;
    memory_unlock();
    return real.BeginCommandBuffer(commands, info);
}

static void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point,
                            VkPipeline pipeline) {
    memory_lock();
    find_note(&command_notes, commands)->name = find_note(&notes, pipeline)->name;
    memory_unlock();
    real.CmdBindPipeline(commands, point, pipeline);
}

static void note_dispatch(VkCommandBuffer commands) {
    memory_lock();
    note *n = find_note(&command_notes, commands);
    append(&n->dispatches, n->name);
    memory_unlock();
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    note_dispatch(commands);
    real.CmdDispatch(commands, x, y, z);
}

static void CmdDispatchBase(VkCommandBuffer commands, uint32_t first_x, uint32_t first_y,
                            uint32_t first_z, uint32_t x, uint32_t y, uint32_t z) {
    note_dispatch(commands);
    real.CmdDispatchBase(commands, first_x, first_y, first_z, x, y, z);
}

// RADV submits on the caller's thread, so the commands have run when it returns.
static VkResult QueueSubmit(VkQueue queue, uint32_t n, const VkSubmitInfo *infos, VkFence fence) {
    memory_lock();
    for (const VkSubmitInfo *info = infos; info < infos + n; info++) {
        for (uint32_t i = 0; i < info->commandBufferCount; i++) {
            const name_list *list =
                &find_note(&command_notes, info->pCommandBuffers[i])->dispatches;
            for (size_t j = 0; j < list->n; j++) append(&submitted, list->names[j]);
        }
    }
    memory_unlock();
    const VkResult result = real.QueueSubmit(queue, n, infos, fence);
    if (result == VK_SUCCESS && n_started != submitted.n)
        fatal("%zu dispatches were submitted, and %zu ran", submitted.n, n_started);
    free(submitted.names);
    submitted = (name_list){0};
    n_started = 0;
    return result;
}

const char *loader_next_dispatch(void) {
    if (n_started == submitted.n) fatal("a dispatch runs that was not seen to be submitted");
    return submitted.names[n_started++];
}

static VkResult WaitForFences(VkDevice device, uint32_t n, const VkFence *fences, VkBool32 for_all,
                              uint64_t timeout) {
    memory_lock();
    races_pass_barrier();
    counts_end_step();
    memory_unlock();
    return real.WaitForFences(device, n, fences, for_all, timeout);
}

// ---- The entry point

static PFN_vkGetInstanceProcAddr open_loader(void) {
    const char *path = getenv("RDNA_LOADER");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    PFN_vkGetInstanceProcAddr find = library ? dlsym(library, "vkGetInstanceProcAddr") : NULL;
    if (!find) fatal("RDNA_LOADER does not name the Vulkan loader");
    return find;
}

__attribute__((visibility("default"))) PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                const char *name) {
    static _Thread_local PFN_vkGetInstanceProcAddr find;
    if (!find) find = open_loader();
    const PFN_vkVoidFunction found = find(instance, name);
    if (!found || !instance) return found;
    real.GetBufferDeviceAddress =
        (PFN_vkGetBufferDeviceAddress)find(instance, "vkGetBufferDeviceAddress");
#define WRAP(function)                                                                             \
    if (strcmp(name, "vk" #function) == 0) {                                                       \
        real.function = (PFN_vk##function)found;                                                   \
        return (PFN_vkVoidFunction)(function);                                                     \
    }
    WRAPPED(WRAP)
    return found;
}

#endif
