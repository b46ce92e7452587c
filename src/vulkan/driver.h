// driver.h: a thin layer over the Vulkan API: the loader, which is opened at run time, and one GPU
// with its memory and pipelines. Start a driver zeroed, and close it after a failure too.
#ifndef INFER_DRIVER_H
#define INFER_DRIVER_H

#include "vulkan/schedule.h"

#ifdef INFER_VULKAN
#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
    X(GetDeviceProcAddr) X(FlushMappedMemoryRanges) X(InvalidateMappedMemoryRanges) \
    X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(DeviceWaitIdle) X(QueueSubmit) \
    X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) \
    X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) X(UnmapMemory) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
    X(BeginCommandBuffer) X(EndCommandBuffer) X(ResetCommandBuffer) \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatchBase) X(CmdPipelineBarrier) \
    X(CmdCopyBuffer) X(CmdResetQueryPool) X(CmdWriteTimestamp)
// clang-format on

// Debian 12's headers are older than these extensions.
#define DRIVER_MATRIX_EXTENSION "VK_KHR_cooperative_matrix"
#define DRIVER_FLEXIBLE_EXTENSION "VK_NV_cooperative_matrix2"
enum {
    DRIVER_MATRIX_FEATURES = 1000506000,
    DRIVER_MATRIX_SHAPE = 1000506001,
    DRIVER_FLEXIBLE_FEATURES = 1000593000,
};

typedef struct driver_features {
    uint32_t type;
    void *next;
    VkBool32 flags[7];
} driver_features;

// What is known of one GPU.
typedef struct driver_gpu {
    VkPhysicalDevice handle;
    gpu_adapter adapter;
    const char *lack; // what the GPU lacks to run the shaders; NULL: nothing
    uint32_t queue_family;
    uint32_t subgroup_size; // the size to require; 0: the driver's choice
    bool needs_flexible;    // 16 x 16 matrices need DRIVER_FLEXIBLE_EXTENSION
    double tick;            // seconds per timestamp unit; 0: it has no timestamps
    uint64_t largest_allocation;
    VkPhysicalDeviceMemoryProperties memory;
} driver_gpu;

typedef struct driver_pipeline {
    struct driver_pipeline *next;
    gpu_variant variant;
    VkPipeline handle;
} driver_pipeline;

typedef struct driver {
    PFN_vkGetInstanceProcAddr find;
#define DRIVER_FIELD(name) PFN_vk##name name;
    DRIVER_FUNCTIONS(DRIVER_FIELD)
#undef DRIVER_FIELD
    VkInstance instance;
    driver_gpu gpu;
    // Captures pipeline statistics, for `make shader-table`. Set it before driver_start.
    bool keeps_statistics;
    VkDevice handle;
    VkQueue queue;
    VkFence fence;
    VkCommandPool commands;
    VkCommandBuffer transfer;
    VkPipelineLayout layout;
    driver_pipeline *pipelines;
    bool is_lost;
} driver;

// ---- driver.c

// Loads Vulkan and makes an instance.
INFER_PRIVATE bool driver_open(driver *v, infer_error *err);

// Makes the logical device of an open driver.
INFER_PRIVATE bool driver_start(driver *v, const gpu_adapter *adapter, infer_error *err);
INFER_PRIVATE void driver_close(driver *v);

// Fails unless `result` is a success, naming what could not be done.
INFER_PRIVATE bool driver_check(driver *v, VkResult result, const char *action, infer_error *err);

INFER_PRIVATE bool driver_new_commands(driver *v, VkCommandBuffer *commands, infer_error *err);
INFER_PRIVATE bool driver_begin(driver *v, VkCommandBuffer commands, infer_error *err);

// The last of some submits must be followed by driver_wait, unless it fails.
INFER_PRIVATE bool driver_submit(driver *v, VkCommandBuffer commands, bool is_last,
                                 infer_error *err);
INFER_PRIVATE bool driver_wait(driver *v, infer_error *err);

// Records a memory barrier between dispatches or, with `all`, between copies and host access too.
INFER_PRIVATE void driver_barrier(const driver *v, VkCommandBuffer commands, bool all);

// ---- adapters.c

// Describes GPU number `index`. Returns false if there is no such GPU.
INFER_PRIVATE bool driver_inspect(const driver *v, int index, driver_gpu *found);

// ---- pipelines.c

// A checksum of all the shaders.
INFER_PRIVATE uint64_t driver_identify_shaders(void);

// Returns a variant's entry in the list of pipelines, which is allocated in the arena. A new entry
// is not yet compiled.
INFER_PRIVATE driver_pipeline *driver_list_pipeline(driver *v, const gpu_variant *variant, arena *a,
                                                    infer_error *err);

// Several threads may each compile an entry at once.
INFER_PRIVATE VkResult driver_compile(const driver *v, driver_pipeline *p);

// Returns the pipeline for a variant, compiling it if need be.
INFER_PRIVATE VkPipeline driver_find_pipeline(driver *v, const gpu_variant *variant, arena *a,
                                              infer_error *err);

// ---- regions.c

typedef enum region_use {
    REGION_DEVICE, // only the GPU touches it
    REGION_FILLED, // the host writes it once, directly unless the GPU needs staging
    REGION_INPUT,  // the host's memory, which the host only writes
    REGION_HOST,   // the host's cached memory, which needs region_flush and region_invalidate
} region_use;

// An allocation with one buffer over it. A zeroed one is empty.
typedef struct region {
    VkDeviceMemory memory;
    VkBuffer buffer;
    uint64_t size, address;
    uint8_t *mapped; // or NULL
    bool is_coherent;
} region;

INFER_PRIVATE bool region_new(driver *v, region *r, uint64_t size, region_use use,
                              infer_error *err);
INFER_PRIVATE void region_free(driver *v, region *r);

// Lets the GPU see what the host wrote to some bytes of a mapped region, or the reverse.
INFER_PRIVATE bool region_flush(driver *v, const region *r, uint64_t offset, uint64_t size,
                                infer_error *err);
INFER_PRIVATE bool region_invalidate(driver *v, const region *r, uint64_t offset, uint64_t size,
                                     infer_error *err);

// Copies the first `size` bytes of `from` to `offset` in `to`, and waits for the copy.
INFER_PRIVATE bool region_copy(driver *v, const region *to, uint64_t offset, const region *from,
                               uint64_t size, infer_error *err);

// Writes to a REGION_FILLED, through `staging` if the region is not mapped.
INFER_PRIVATE bool region_write(driver *v, const region *to, uint64_t offset, const void *data,
                                uint64_t size, const region *staging, infer_error *err);

#endif
#endif
