// adapters.c: which GPUs there are, what each can do, and which one a device's name means.
#include "base/hash.h"
#include "os/os.h"
#include "vulkan/driver.h"

typedef struct adapter_request {
    bool is_named; // "vulkan" in some form, so that finding none is a failure
    int index;     // -1: the best
    bool no_matrix, staging, gpu_tiles;
    uint64_t model_bytes;
} adapter_request;

static bool adapter_take_word(const char **at, const char *word) {
    size_t size = strlen(word);
    bool is_there = strncasecmp(*at, word, size) == 0;
    if (is_there) *at += size;
    return is_there;
}

static bool adapter_parse(adapter_request *request, const char *wanted, infer_error *err) {
    const char *at = wanted;
    *request = (adapter_request){.is_named = at && adapter_take_word(&at, "vulkan"), .index = -1};
    if (!wanted) return true;
    for (int n = 0; request->is_named && n < 3 && *at >= '0' && *at <= '9'; n++, at++)
        request->index = 10 * max_int(request->index, 0) + (*at - '0');
    while (request->is_named) {
        if (adapter_take_word(&at, ":no-matrix"))
            request->no_matrix = true;
        else if (adapter_take_word(&at, ":staging"))
            request->staging = true;
        else if (adapter_take_word(&at, ":gpu-tiles"))
            request->gpu_tiles = true;
        else
            break;
    }
    return (request->is_named && !*at) ||
           FAIL(err, INFER_ERROR_ARGUMENT, "device '%.40s' is not cpu, vulkan or vulkanN%s", wanted,
                strchr(wanted, ',') ? "; run a worker for each further GPU" : "");
}

#ifdef INFER_VULKAN

enum { ADAPTER_MAX = 32, ADAPTER_MAX_EXTENSIONS = 512, ADAPTER_MAX_SHAPES = 128 };

enum { ADAPTER_INTEL = 0x8086 }; // its PCI vendor id

enum { HAS_MATRIX = 1, HAS_FLEXIBLE = 2, HAS_BUDGET = 4, HAS_DRM = 8 };

static unsigned adapter_extensions(const driver *v, VkPhysicalDevice handle) {
    static const char names[][32] = {DRIVER_MATRIX_EXTENSION, DRIVER_FLEXIBLE_EXTENSION,
                                     VK_EXT_MEMORY_BUDGET_EXTENSION_NAME,
                                     VK_EXT_PHYSICAL_DEVICE_DRM_EXTENSION_NAME};
    uint32_t n = ADAPTER_MAX_EXTENSIONS;
    unsigned found = 0;
    arena a = {0};
    VkExtensionProperties *list = arena_reserve(&a, n, sizeof *list, NULL);
    if (!list || v->EnumerateDeviceExtensionProperties(handle, NULL, &n, list) < 0) n = 0;
    for (uint32_t i = 0; i < n; i++)
        for (int bit = 0; bit < COUNT_OF(names); bit++)
            if (strcmp(list[i].extensionName, names[bit]) == 0) found |= 1U << bit;
    arena_free(&a);
    return found;
}

// Returns whether the GPU has 16 x 16 x 16 cooperative matrices with f16 operands and f32 sums, at
// subgroup scope.
static bool adapter_has_shape(const driver *v, VkPhysicalDevice handle) {
    enum { FLOAT16 = 0, FLOAT32 = 1, SUBGROUP = 3 };
    static const uint32_t wanted[] = {16, 16, 16, FLOAT16, FLOAT16, FLOAT32, FLOAT32, 0, SUBGROUP};
    struct { // NOLINT(clang-analyzer-optin.performance.Padding): Vulkan's layout
        uint32_t type;
        void *next;
        uint32_t fields[COUNT_OF(wanted)];
    } shapes[ADAPTER_MAX_SHAPES] = {{0}};
    typedef VkResult(VKAPI_PTR * lister)(VkPhysicalDevice, uint32_t *, void *);
    lister list = (lister)v->find(v->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    uint32_t n = ADAPTER_MAX_SHAPES;
    for (uint32_t i = 0; i < n; i++) shapes[i].type = DRIVER_MATRIX_SHAPE;
    if (!list || list(handle, &n, shapes) < 0) return false;
    while (n > 0 && memcmp(shapes[n - 1].fields, wanted, sizeof wanted) != 0) n--;
    return n > 0;
}

// Prefers a compute-only queue, which does not hold up the desktop.
static void adapter_choose_queue(const driver *v, driver_gpu *g, double tick) {
    VkQueueFamilyProperties families[ADAPTER_MAX];
    uint32_t n = ADAPTER_MAX;
    int best = 0;
    v->GetPhysicalDeviceQueueFamilyProperties(g->handle, &n, families);
    for (uint32_t i = 0; i < n; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        if (!(flags & VK_QUEUE_COMPUTE_BIT)) continue;
        int score = flags & VK_QUEUE_GRAPHICS_BIT ? 1 : 2;
        if (score <= best) continue;
        best = score;
        g->queue_family = i;
        g->tick = families[i].timestampValidBits ? tick : 0;
    }
    if (best == 0) g->lack = "a compute queue";
}

// Finds the GPU's free memory. An integrated GPU reads all heaps equally fast, so they are summed,
// and only the firmware's carve-out counts as its own. A discrete GPU gets its largest local heap.
static void adapter_measure(const driver *v, driver_gpu *g, bool has_budget, uint64_t carve_out) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT, .pNext = NULL};
    VkPhysicalDeviceMemoryProperties2 memory = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = NULL};
    v->GetPhysicalDeviceMemoryProperties2(g->handle, &memory);
    memory.pNext = &budget;
    // RADV's null device has no memory, and crashes if asked for its budget.
    if (has_budget && memory.memoryProperties.memoryTypeCount > 0)
        v->GetPhysicalDeviceMemoryProperties2(g->handle, &memory);
    g->memory = memory.memoryProperties;
    uint64_t free_bytes = 0;
    for (uint32_t i = 0; i < g->memory.memoryHeapCount; i++) {
        const VkMemoryHeap *heap = &g->memory.memoryHeaps[i];
        uint64_t left =
            !has_budget ? heap->size
                        : budget.heapBudget[i] - min_u64(budget.heapBudget[i], budget.heapUsage[i]);
        if (!g->adapter.needs_staging)
            free_bytes += left;
        else if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            free_bytes = max_u64(free_bytes, left);
    }
    uint64_t for_desktop = min_u64(free_bytes / 16, 512 << 20);
    g->adapter.free_bytes = max_u64(free_bytes - for_desktop, 1);
    g->adapter.own =
        min_u64(g->adapter.free_bytes, g->adapter.needs_staging ? UINT64_MAX : carve_out);
}

static void adapter_check_features(const driver *v, driver_gpu *g, unsigned extensions,
                                   uint32_t subgroup_size) {
    driver_features flexible = {DRIVER_FLEXIBLE_FEATURES, .next = NULL};
    driver_features matrix = {DRIVER_MATRIX_FEATURES,
                              .next = extensions & HAS_FLEXIBLE ? &flexible : NULL};
    VkPhysicalDeviceVulkan12Features second = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
        .pNext = extensions & HAS_MATRIX ? &matrix : NULL};
    VkPhysicalDeviceVulkan11Features first = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                              .pNext = &second};
    VkPhysicalDeviceFeatures2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &first};
    v->GetPhysicalDeviceFeatures2(g->handle, &all);
    if (!all.features.shaderInt64 || !first.storageBuffer16BitAccess)
        g->lack = "64-bit integers or 16-bit storage";
    if (!matrix.flags[0] || !second.shaderFloat16 || subgroup_size > 32) return;
    // Lavapipe builds 16 x 16 matrices out of smaller ones, which works only with subgroups of 8.
    g->needs_flexible = g->adapter.is_software && flexible.flags[1] && subgroup_size == 8;
    g->adapter.has_small_warp_tiles = g->needs_flexible;
    g->adapter.has_matrix = g->needs_flexible || adapter_has_shape(v, g->handle);
}

// RADV makes a device's UUID from its slot alone, so the name counts too.
static uint64_t adapter_identify_driver(const VkPhysicalDeviceProperties *basic,
                                        const VkPhysicalDeviceVulkan11Properties *first) {
    uint64_t id = hash_checksum(driver_identify_shaders() + basic->driverVersion, basic->deviceName,
                                strlen(basic->deviceName));
    id = hash_checksum(id, first->deviceUUID, sizeof first->deviceUUID);
    return hash_checksum(id, first->driverUUID, sizeof first->driverUUID);
}

// On Intel the lanes of a subgroup share one thread's registers, so wide subgroups, long runs and
// large tiles spill.
static void adapter_suit_intel(driver_gpu *g, uint32_t narrowest) {
    gpu_tuning *tuning = &g->adapter.tuning;
    tuning->run = 2;
    tuning->matvec_subgroup = (int32_t)narrowest;
    if (g->adapter.has_matrix) return;
    g->subgroup_size = narrowest;
    tuning->gemm_tokens = tuning->expert_tokens = GPU_MIN_TILE;
    tuning->queries = GPU_MIN_QUERIES;
}

static void adapter_describe(const driver *v, driver_gpu *g) {
    unsigned extensions = adapter_extensions(v, g->handle);
    VkPhysicalDeviceDrmPropertiesEXT drm = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRM_PROPERTIES_EXT,
                                            .pNext = NULL};
    VkPhysicalDeviceVulkan13Properties third = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES,
        .pNext = extensions & HAS_DRM ? &drm : NULL};
    VkPhysicalDeviceVulkan12Properties second = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, .pNext = &third};
    VkPhysicalDeviceVulkan11Properties first = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &second};
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = &first};
    v->GetPhysicalDeviceProperties2(g->handle, &all);
    const VkPhysicalDeviceLimits *limits = &all.properties.limits;
    const VkSubgroupFeatureFlags used =
        VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    if ((first.subgroupSupportedOperations & used) != used || third.minSubgroupSize < 4)
        g->lack = "arithmetic and shuffles in subgroups of 4";
    if (limits->maxComputeWorkGroupInvocations < 256 ||
        limits->maxComputeSharedMemorySize < GPU_LEAST_SHARED_BYTES)
        g->lack = "workgroups of 256 threads and 32 KiB";
    if (third.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT &&
        third.minSubgroupSize <= 32 && third.maxSubgroupSize >= 32) {
        g->subgroup_size = 32;
        g->adapter.subgroup_sizes = 2 * third.maxSubgroupSize - third.minSubgroupSize;
    }
    snprintf(g->adapter.driver, sizeof g->adapter.driver, "%.30s %.90s", second.driverName,
             second.driverInfo);
    g->adapter.shared_bytes = limits->maxComputeSharedMemorySize;
    g->adapter.tuning = gpu_usual_tuning();
    g->largest_allocation = min_u64(first.maxMemoryAllocationSize, third.maxBufferSize);
    g->adapter.id = hash_checksum(machine_host_id(""), first.deviceUUID, sizeof first.deviceUUID);
    g->adapter.driver_id = adapter_identify_driver(&all.properties, &first);
    adapter_check_features(v, g, extensions, g->subgroup_size ? 32 : third.maxSubgroupSize);
    if (all.properties.vendorID == ADAPTER_INTEL && g->subgroup_size)
        adapter_suit_intel(g, third.minSubgroupSize);
    adapter_choose_queue(v, g, 1e-9 * limits->timestampPeriod);
    const machine_gpu in_system = {drm.hasRender ? (int)drm.renderMinor : -1,
                                   first.deviceLUIDValid ? first.deviceLUID : NULL};
    adapter_measure(v, g, extensions & HAS_BUDGET, machine_gpu_memory(&in_system));
}

bool driver_inspect(const driver *v, int index, driver_gpu *found) {
    VkPhysicalDevice handles[ADAPTER_MAX];
    uint32_t n = ADAPTER_MAX;
    if (v->EnumeratePhysicalDevices(v->instance, &n, handles) < 0 || (uint32_t)index >= n)
        return false;
    VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = NULL};
    v->GetPhysicalDeviceProperties2(handles[index], &all);
    const VkPhysicalDeviceProperties *p = &all.properties;
    *found = (driver_gpu){.handle = handles[index], .adapter.index = index};
    gpu_adapter *a = &found->adapter;
    snprintf(a->name, sizeof a->name, "vulkan%d", index % ADAPTER_MAX);
    snprintf(a->description, sizeof a->description, "%.*s", (int)sizeof a->description - 1,
             p->deviceName);
    a->is_software = p->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    a->needs_staging = !a->is_software && p->deviceType != VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    if (p->apiVersion < VK_API_VERSION_1_3)
        found->lack = "Vulkan 1.3";
    else
        adapter_describe(v, found);
    return true;
}

// Puts the best GPU that matches the request in `best`. `why` receives the message to show if there
// is none.
static void adapter_choose(gpu_adapter *best, adapter_request request, const logger *log,
                           infer_error *why) {
    driver v = {0};
    char known[512] = "", item[256];
    bool is_open = driver_open(&v, why);
    driver_gpu g;
    for (int i = 0; is_open && driver_inspect(&v, i, &g); i++) {
        snprintf(item, sizeof item, "%s (%s)%s%s", g.adapter.name, g.adapter.description,
                 g.lack ? " lacks " : "", g.lack ? g.lack : "");
        list_append(known, sizeof known, item);
        if (request.index >= 0 && request.index != i) continue;
        if (g.adapter.is_software && !request.is_named) continue;
        if (g.lack && !request.is_named)
            log_line(log, INFER_LOG_WARNING, "%s, so it is not used", item);
        if (!g.lack && gpu_is_better(&g.adapter, best, request.model_bytes)) *best = g.adapter;
    }
    if (is_open)
        error_set(why, INFER_ERROR_UNSUPPORTED, "Vulkan has %s", *known ? known : "no device");
    driver_close(&v);
}

void gpu_with_driver(void (*work)(void *context), void *context) {
    driver v = {0};
    driver_open(&v, NULL); // if this fails, so will the work, and it will say why
    work(context);
    driver_close(&v);
}

#else

void gpu_with_driver(void (*work)(void *context), void *context) { work(context); }

static void adapter_choose(gpu_adapter *best, adapter_request request, const logger *log,
                           infer_error *why) {
    (void)best, (void)request, (void)log;
    error_set(why, INFER_ERROR_UNSUPPORTED, "this build has no Vulkan");
}

#endif

bool gpu_find_for(gpu_adapter *adapter, const char *wanted, uint64_t model_bytes, const logger *log,
                  infer_error *err) {
    adapter_request request;
    infer_error why;
    *adapter = (gpu_adapter){0};
    if (wanted && strcasecmp(wanted, "cpu") == 0) return true;
    if (!WITH_GPU) return !wanted || FAIL_LEFT_OUT(err, "GPU");
    if (!adapter_parse(&request, wanted, err)) return false;
    request.model_bytes = model_bytes;
    adapter_choose(adapter, request, log, &why);
    if (request.no_matrix) adapter->has_matrix = false;
    if (request.gpu_tiles) adapter->has_small_warp_tiles = false;
    if (request.staging) adapter->needs_staging = true;
    if (adapter->free_bytes > 0) return true;
    if (request.is_named)
        return FAIL(err, why.code, "device %.40s cannot be used: %s", wanted, why.message);
    log_line(log, machine_has_gpu() ? INFER_LOG_NOTICE : INFER_LOG_INFO, "no GPU is used: %s",
             why.message);
    return true;
}
