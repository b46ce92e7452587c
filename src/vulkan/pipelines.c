// pipelines.c: compiles a shader with its specialization constants.
#include "base/hash.h"
#include "vulkan/driver.h"

#ifdef INFER_VULKAN

// A program that vendors infer.c keeps infer_spirv.inc beside it.
#if __has_include("infer_spirv.inc")
#include "infer_spirv.inc"
#else
#include "vk_kernels/infer_spirv.inc"
#endif

typedef struct pipeline_code {
    const uint32_t *words;
    size_t size;
} pipeline_code;

#define PIPELINE_CODE(array)                                                                       \
    { array, sizeof(array) }
#define PIPELINE_PLAIN(name) {PIPELINE_CODE(spirv_##name), PIPELINE_CODE(spirv_##name)},
#define PIPELINE_TILED(name) {PIPELINE_CODE(spirv_##name), PIPELINE_CODE(spirv_##name##_matrix)},
static const pipeline_code pipeline_codes[GPU_N_SHADERS][2] = {
    GPU_PLAIN_SHADERS(PIPELINE_PLAIN) GPU_TILE_SHADERS(PIPELINE_TILED)};
#undef PIPELINE_CODE
#undef PIPELINE_PLAIN
#undef PIPELINE_TILED

_Static_assert(sizeof(gpu_variant) == (2 + GPU_N_IDS) * sizeof(uint32_t), "a field for each id");

uint64_t driver_identify_shaders(void) {
    uint64_t id = 0;
    for (int i = 0; i < 2 * GPU_N_SHADERS; i++)
        id = hash_checksum(id, pipeline_codes[i / 2][i % 2].words,
                           pipeline_codes[i / 2][i % 2].size);
    return id;
}

static VkResult pipeline_compile(const driver *v, driver_pipeline *p, VkShaderModule module) {
    VkSpecializationMapEntry entries[GPU_N_IDS];
    for (uint32_t id = 0; id < GPU_N_IDS; id++)
        entries[id] = (VkSpecializationMapEntry){id, 4 * (1 + id), sizeof(uint32_t)};
    gpu_variant values = p->variant;
    values.n_warps = v->gpu.adapter.has_matrix && v->gpu.adapter.has_small_warp_tiles ? 16 : 4;
    const VkSpecializationInfo constants = {GPU_N_IDS, entries, sizeof values, &values};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL,
        values.subgroup_size ? values.subgroup_size : v->gpu.subgroup_size};
    VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .flags = VK_PIPELINE_CREATE_DISPATCH_BASE,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, NULL, 0,
                  VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &constants},
        .layout = v->layout};
    if (v->gpu.subgroup_size) {
        info.stage.pNext = &subgroups;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    if (v->keeps_statistics)
        info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR |
                      VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR;
    return v->CreateComputePipelines(v->handle, VK_NULL_HANDLE, 1, &info, NULL, &p->handle);
}

VkResult driver_compile(const driver *v, driver_pipeline *p) {
    const pipeline_code code = pipeline_codes[p->variant.shader][v->gpu.adapter.has_matrix];
    const VkShaderModuleCreateInfo info = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, NULL, 0,
                                           code.size, code.words};
    VkShaderModule module = VK_NULL_HANDLE;
    VkResult result = v->CreateShaderModule(v->handle, &info, NULL, &module);
    if (result != VK_SUCCESS) return result;
    result = pipeline_compile(v, p, module);
    v->DestroyShaderModule(v->handle, module, NULL);
    return result;
}

driver_pipeline *driver_list_pipeline(driver *v, const gpu_variant *variant, arena *a,
                                      infer_error *err) {
    for (driver_pipeline *p = v->pipelines; p; p = p->next)
        if (memcmp(&p->variant, variant, sizeof *variant) == 0) return p;
    driver_pipeline *added = arena_alloc(a, 1, sizeof *added, err);
    if (!added) return NULL;
    *added = (driver_pipeline){.next = v->pipelines, .variant = *variant};
    v->pipelines = added;
    return added;
}

VkPipeline driver_find_pipeline(driver *v, const gpu_variant *variant, arena *a, infer_error *err) {
    driver_pipeline *p = driver_list_pipeline(v, variant, a, err);
    if (!p) return VK_NULL_HANDLE;
    if (!p->handle && !driver_check(v, driver_compile(v, p), "compile a shader", err))
        return VK_NULL_HANDLE;
    return p->handle;
}

#endif
