// driver.c: the loader, the instance, the logical device and its queue.
#include "vulkan/driver.h"

#include "os/os.h"

#ifdef INFER_VULKAN

bool driver_check(driver *v, VkResult result, const char *action, infer_error *err) {
    const char *name = v->handle ? v->gpu.adapter.name : "Vulkan";
    if (result >= VK_SUCCESS) return true;
    if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY)
        return FAIL(err, INFER_ERROR_MEMORY, "%s: out of memory: cannot %s", name, action);
    if (result == VK_ERROR_INCOMPATIBLE_DRIVER)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "no Vulkan driver is installed");
    if (result != VK_ERROR_DEVICE_LOST)
        return FAIL(err, INFER_ERROR_DEVICE, "%s: cannot %s (VkResult %d)", name, action, result);
    v->is_lost = true;
    return FAIL(err, INFER_ERROR_DEVICE,
                "%s was lost: the GPU was reset, or its memory is overcommitted", name);
}

bool driver_open(driver *v, infer_error *err) {
    v->find = (PFN_vkGetInstanceProcAddr)system_load_function(SYSTEM_VULKAN_LOADER,
                                                              "vkGetInstanceProcAddr");
    if (!v->find)
        return FAIL(err, INFER_ERROR_UNSUPPORTED, "the Vulkan loader, %s, is missing",
                    SYSTEM_VULKAN_LOADER);
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)v->find(NULL, "vkCreateInstance");
    const VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                           .pEngineName = "infer",
                                           .apiVersion = VK_API_VERSION_1_3};
    const VkInstanceCreateInfo info = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                       .pApplicationInfo = &application};
    VkInstance instance = NULL;
    VkResult result = create ? create(&info, NULL, &instance) : VK_ERROR_INCOMPATIBLE_DRIVER;
    if (!driver_check(v, result, "start", err)) return false;
    v->instance = instance;
    bool is_whole = true;
#define DRIVER_LOAD(name)                                                                          \
    is_whole &= (v->name = (PFN_vk##name)v->find(instance, "vk" #name)) != NULL;
    DRIVER_FUNCTIONS(DRIVER_LOAD)
#undef DRIVER_LOAD
    return is_whole || FAIL(err, INFER_ERROR_UNSUPPORTED, "the Vulkan loader is older than 1.3");
}

// The loader unloads a driver with the last instance, and NVIDIA's is reported to fail once it has
// been loaded about ten times. So the library of a driver that has been used is kept for good.
static void driver_keep_library(const driver *v) {
    system_keep_library(v->GetDeviceProcAddr(v->handle, "vkQueueSubmit"));
}

static bool driver_create_device(driver *v, infer_error *err) {
    const driver_gpu *g = &v->gpu;
    const char *extensions[3];
    uint32_t n = 0;
    VkPhysicalDeviceVulkan13Features third = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES, .subgroupSizeControl = VK_TRUE,
        .computeFullSubgroups = VK_TRUE, .shaderIntegerDotProduct = VK_TRUE,
        .maintenance4 = VK_TRUE};
    VkPhysicalDeviceVulkan12Features second = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
        &third,
        .shaderFloat16 = g->adapter.has_matrix,
        .bufferDeviceAddress = VK_TRUE,
        .vulkanMemoryModel = g->adapter.has_matrix,
        .vulkanMemoryModelDeviceScope = g->adapter.has_matrix};
    VkPhysicalDeviceVulkan11Features first = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                              &second, .storageBuffer16BitAccess = VK_TRUE};
    driver_features flexible = {DRIVER_FLEXIBLE_FEATURES, NULL, {[1] = VK_TRUE}};
    driver_features matrix = {
        DRIVER_MATRIX_FEATURES, g->needs_flexible ? &flexible : NULL, {VK_TRUE}};
    if (g->adapter.has_matrix) {
        third.pNext = &matrix;
        extensions[n++] = DRIVER_MATRIX_EXTENSION;
        if (g->needs_flexible) extensions[n++] = DRIVER_FLEXIBLE_EXTENSION;
    }
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, &first,
        VK_TRUE};
    if (v->keeps_statistics) extensions[n++] = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    const VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                           .queueFamilyIndex = g->queue_family, .queueCount = 1,
                                           .pQueuePriorities = &(float){1}};
    const VkDeviceCreateInfo info = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                     v->keeps_statistics ? (void *)&statistics : &first,
                                     .queueCreateInfoCount = 1,
                                     .pQueueCreateInfos = &queue,
                                     .enabledExtensionCount = n,
                                     .ppEnabledExtensionNames = extensions,
                                     .pEnabledFeatures =
                                         &(VkPhysicalDeviceFeatures){.shaderInt64 = VK_TRUE}};
    VkDevice handle = NULL;
    if (!driver_check(v, v->CreateDevice(g->handle, &info, NULL, &handle), "open the GPU", err))
        return false;
    v->handle = handle;
    driver_keep_library(v);
    v->GetDeviceQueue(handle, g->queue_family, 0, &v->queue);
    return true;
}

bool driver_start(driver *v, const gpu_adapter *adapter, infer_error *err) {
    if (!driver_inspect(v, adapter->index, &v->gpu) || v->gpu.lack ||
        v->gpu.adapter.id != adapter->id)
        return FAIL(err, INFER_ERROR_DEVICE, "%s has gone", adapter->name);
    v->gpu.adapter = *adapter;
    const VkFenceCreateInfo fence = {VK_STRUCTURE_TYPE_FENCE_CREATE_INFO, .flags = 0};
    const VkCommandPoolCreateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                              VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                              v->gpu.queue_family};
    const VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0, GPU_PUSH_BYTES};
    const VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                               .pushConstantRangeCount = 1,
                                               .pPushConstantRanges = &constants};
    if (!driver_create_device(v, err)) return false;
    VkResult result = v->CreatePipelineLayout(v->handle, &layout, NULL, &v->layout);
    if (!result && v->keeps_statistics) return true;
    if (!result) result = v->CreateFence(v->handle, &fence, NULL, &v->fence);
    if (!result) result = v->CreateCommandPool(v->handle, &commands, NULL, &v->commands);
    return driver_check(v, result, "set up the GPU", err) &&
           driver_new_commands(v, &v->transfer, err);
}

void driver_close(driver *v) {
    if (v->handle) {
        for (const driver_pipeline *p = v->pipelines; p; p = p->next)
            v->DestroyPipeline(v->handle, p->handle, NULL);
        v->DestroyPipelineLayout(v->handle, v->layout, NULL);
        v->DestroyCommandPool(v->handle, v->commands, NULL);
        v->DestroyFence(v->handle, v->fence, NULL);
        v->DestroyDevice(v->handle, NULL);
    }
    if (v->DestroyInstance) v->DestroyInstance(v->instance, NULL);
    *v = (driver){0};
}

bool driver_new_commands(driver *v, VkCommandBuffer *commands, infer_error *err) {
    const VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL,
                                              v->commands, VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    return driver_check(v, v->AllocateCommandBuffers(v->handle, &info, commands), "record", err);
}

// Resets the command buffer first, since a failure may have left it half recorded.
bool driver_begin(driver *v, VkCommandBuffer commands, infer_error *err) {
    const VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = 0};
    return driver_check(v, v->ResetCommandBuffer(commands, 0), "record", err) &&
           driver_check(v, v->BeginCommandBuffer(commands, &info), "record", err);
}

// Earlier submits may still be using what the caller of a failed one is about to free.
static bool driver_check_queue(driver *v, VkResult result, infer_error *err) {
    if (result && v->DeviceWaitIdle(v->handle) != VK_SUCCESS) v->is_lost = true;
    return driver_check(v, result, "run a step", err);
}

bool driver_submit(driver *v, VkCommandBuffer commands, bool is_last, infer_error *err) {
    const VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1,
                               .pCommandBuffers = &commands};
    VkResult result = v->is_lost ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
    if (!result && is_last) result = v->ResetFences(v->handle, 1, &v->fence);
    if (!result) result = v->QueueSubmit(v->queue, 1, &info, is_last ? v->fence : VK_NULL_HANDLE);
    return driver_check_queue(v, result, err);
}

// The kernel ends a job that hangs, so the wait needs no limit of its own.
bool driver_wait(driver *v, infer_error *err) {
    return driver_check_queue(v, v->WaitForFences(v->handle, 1, &v->fence, VK_TRUE, UINT64_MAX),
                              err);
}

void driver_barrier(const driver *v, VkCommandBuffer commands, bool all) {
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, VK_ACCESS_SHADER_WRITE_BIT,
                               VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT};
    if (all) {
        stages |= VK_PIPELINE_STAGE_TRANSFER_BIT;
        barrier.srcAccessMask |= VK_ACCESS_TRANSFER_WRITE_BIT;
        barrier.dstAccessMask |=
            VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT | VK_ACCESS_HOST_READ_BIT;
    }
    v->CmdPipelineBarrier(commands, stages, stages | (all ? VK_PIPELINE_STAGE_HOST_BIT : 0), 0, 1,
                          &barrier, 0, NULL, 0, NULL);
}

#endif
