// regions.c: a GPU's memory.
#include "vulkan/driver.h"

#ifdef INFER_VULKAN

enum {
    REGION_LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    REGION_VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
    REGION_COHERENT = VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    REGION_CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
};

enum { REGION_BEST_SCORE = 3 };
enum { REGION_ATOM = 256 }; // the largest nonCoherentAtomSize that Vulkan allows

static bool region_is_of_host(region_use use) { return use == REGION_INPUT || use == REGION_HOST; }

static bool region_is_mapped(const driver *v, region_use use) {
    return region_is_of_host(use) || (use == REGION_FILLED && !v->gpu.adapter.needs_staging);
}

// Scores a memory type; 0 is unusable. On unified memory the device-local heap is tried first even
// past its nominal size, as only it reaches all of a carve-out, and other heaps are the fallback. A
// discrete GPU has no fallback, since host memory would be silently slow. The host reads uncached
// memory very slowly, so where no type is both (Meteor Lake), cached comes before coherent.
static int region_score(const driver *v, uint32_t index, region_use use) {
    const VkMemoryPropertyFlags flags = v->gpu.memory.memoryTypes[index].propertyFlags;
    const VkMemoryPropertyFlags known =
        REGION_LOCAL | REGION_VISIBLE | REGION_COHERENT | REGION_CACHED;
    if (flags & ~known) return 0;
    if (use == REGION_HOST)
        return (flags & REGION_CACHED ? 2 : 0) + (flags & REGION_COHERENT ? 1 : 0);
    if (region_is_mapped(v, use) && !(flags & REGION_COHERENT)) return 0;
    if (use == REGION_INPUT) return flags & REGION_CACHED ? 2 : 1;
    if (flags & REGION_LOCAL) return 2;
    return v->gpu.adapter.needs_staging ? 0 : 1;
}

// Tries the memory types in order of their scores.
static VkResult region_allocate(driver *v, region *r, region_use use) {
    VkMemoryRequirements needs;
    v->GetBufferMemoryRequirements(v->handle, r->buffer, &needs);
    const VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, NULL,
                                             VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT, 0};
    VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
    for (int score = REGION_BEST_SCORE; score > 0; score--) {
        for (uint32_t i = 0; i < v->gpu.memory.memoryTypeCount; i++) {
            if (!(needs.memoryTypeBits >> i & 1) || region_score(v, i, use) != score) continue;
            const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags,
                                               needs.size, i};
            VkDeviceMemory memory = VK_NULL_HANDLE;
            result = v->AllocateMemory(v->handle, &info, NULL, &memory);
            if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) continue;
            if (result != VK_SUCCESS) return result;
            r->memory = memory;
            r->is_coherent = v->gpu.memory.memoryTypes[i].propertyFlags & REGION_COHERENT;
            return v->BindBufferMemory(v->handle, r->buffer, memory, 0);
        }
    }
    return result;
}

bool region_new(driver *v, region *r, uint64_t size, region_use use, infer_error *err) {
    *r = (region){.size = size};
    if (size == 0) return true;
    if (size > v->gpu.largest_allocation)
        return FAIL(
            err, INFER_ERROR_MEMORY,
            "%s allocates at most %.0f MiB at once, and %.0f MiB are needed; try a smaller batch",
            v->gpu.adapter.name, in_mib(v->gpu.largest_allocation), in_mib(size));
    const VkBufferCreateInfo info = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = size,
        .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    void *mapped = NULL;
    VkResult result = v->CreateBuffer(v->handle, &info, NULL, &r->buffer);
    if (!result) result = region_allocate(v, r, use);
    if (!result && region_is_mapped(v, use))
        result = v->MapMemory(v->handle, r->memory, 0, VK_WHOLE_SIZE, 0, &mapped);
    char action[64];
    snprintf(action, sizeof action, "allocate %.1f MiB", in_mib(size));
    if (!driver_check(v, result, action, err)) {
        region_free(v, r);
        return false;
    }
    const VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, NULL,
                                               r->buffer};
    r->address = v->GetBufferDeviceAddress(v->handle, &address);
    r->mapped = mapped;
    return true;
}

void region_free(driver *v, region *r) {
    if (r->buffer) v->DestroyBuffer(v->handle, r->buffer, NULL);
    if (r->memory) v->FreeMemory(v->handle, r->memory, NULL);
    *r = (region){0};
}

// Flushing and invalidating take the same arguments.
static bool region_synchronize(driver *v, PFN_vkFlushMappedMemoryRanges function, const region *r,
                               uint64_t offset, uint64_t size, infer_error *err) {
    if (!r->mapped || r->is_coherent || size == 0) return true;
    const uint64_t first = offset / REGION_ATOM * REGION_ATOM;
    const uint64_t end = (offset + size + REGION_ATOM - 1) / REGION_ATOM * REGION_ATOM;
    const VkMappedMemoryRange range = {VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, NULL, r->memory,
                                       first, end > r->size ? VK_WHOLE_SIZE : end - first};
    return driver_check(v, function(v->handle, 1, &range), "share memory with the host", err);
}

bool region_flush(driver *v, const region *r, uint64_t offset, uint64_t size, infer_error *err) {
    return region_synchronize(v, v->FlushMappedMemoryRanges, r, offset, size, err);
}

bool region_invalidate(driver *v, const region *r, uint64_t offset, uint64_t size,
                       infer_error *err) {
    return region_synchronize(v, v->InvalidateMappedMemoryRanges, r, offset, size, err);
}

bool region_copy(driver *v, const region *to, uint64_t offset, const region *from, uint64_t size,
                 infer_error *err) {
    if (!region_flush(v, from, 0, size, err) || !driver_begin(v, v->transfer, err)) return false;
    driver_barrier(v, v->transfer, true);
    v->CmdCopyBuffer(v->transfer, from->buffer, to->buffer, 1, &(VkBufferCopy){0, offset, size});
    driver_barrier(v, v->transfer, true);
    return driver_check(v, v->EndCommandBuffer(v->transfer), "record", err) &&
           driver_submit(v, v->transfer, true, err) && driver_wait(v, err) &&
           region_invalidate(v, to, offset, size, err);
}

bool region_write(driver *v, const region *to, uint64_t offset, const void *data, uint64_t size,
                  const region *staging, infer_error *err) {
    if (to->mapped) {
        memcpy(to->mapped + offset, data, (size_t)size);
        return true;
    }
    for (uint64_t done = 0; done < size; done += staging->size) {
        uint64_t n = min_u64(size - done, staging->size);
        memcpy(staging->mapped, (const uint8_t *)data + done, (size_t)n);
        if (!region_copy(v, to, offset + done, staging, n, err)) return false;
    }
    return true;
}

#endif
