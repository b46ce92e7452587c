// run_shader SPIRV VARIANT [no-barrier]: runs one of the emulator's test shaders twice, with a
// barrier between, and writes its buffer to stdout. test_shader.glsl is the shaders' side of this.
#include "vulkan/driver.h"

#ifdef INFER_VULKAN

enum { N_WORKGROUPS = 8, BUFFER_BYTES = 2 << 20, MOST_WORDS = 1 << 18 };

typedef struct arguments {
    uint64_t buffer;
    uint32_t pass;
} arguments;

static uint32_t spirv_test[MOST_WORDS]; // the emulator names a shader after its array

static bool compile(driver *v, const char *path, uint32_t variant, VkPipeline *pipeline,
                    infer_error *err) {
    FILE *spirv = fopen(path, "rb");
    if (!spirv) return FAIL(err, INFER_ERROR_SYSTEM, "cannot open %s", path);
    const VkShaderModuleCreateInfo code = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, NULL, 0,
                                           fread(spirv_test, 1, sizeof spirv_test, spirv),
                                           spirv_test};
    fclose(spirv);
    VkShaderModule module;
    if (!driver_check(v, v->CreateShaderModule(v->handle, &code, NULL, &module), "load", err))
        return false;
    const VkSpecializationMapEntry entry = {0, 0, sizeof variant};
    const VkSpecializationInfo constants = {1, &entry, sizeof variant, &variant};
    const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL,
        v->gpu.subgroup_size};
    const VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  v->gpu.subgroup_size ? &subgroups : NULL, 0, VK_SHADER_STAGE_COMPUTE_BIT, module,
                  "main", &constants},
        .layout = v->layout};
    VkResult result = v->CreateComputePipelines(v->handle, NULL, 1, &info, NULL, pipeline);
    v->DestroyShaderModule(v->handle, module, NULL);
    return driver_check(v, result, "compile", err);
}

static bool run(driver *v, VkPipeline pipeline, const region *buffer, bool has_barrier,
                infer_error *err) {
    VkCommandBuffer commands = v->transfer;
    if (!driver_begin(v, commands, err)) return false;
    v->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    for (uint32_t pass = 0; pass < 2; pass++) {
        const arguments pushed = {buffer->address, pass};
        v->CmdPushConstants(commands, v->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof pushed,
                            &pushed);
        v->CmdDispatchBase(commands, 0, 0, 0, N_WORKGROUPS, 1, 1);
        if (has_barrier || pass == 1) driver_barrier(v, commands, true);
    }
    return driver_check(v, v->EndCommandBuffer(commands), "record", err) &&
           driver_submit(v, commands, true, err) && driver_wait(v, err) &&
           region_invalidate(v, buffer, 0, buffer->size, err);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: run_shader SPIRV VARIANT [no-barrier]\n", stderr);
        return 2;
    }
    gpu_adapter adapter;
    driver v = {0};
    region buffer = {0};
    VkPipeline pipeline = VK_NULL_HANDLE;
    infer_error err;
    bool ok = gpu_find(&adapter, "vulkan", &(logger){0}, &err) && driver_open(&v, &err) &&
              driver_start(&v, &adapter, &err) &&
              region_new(&v, &buffer, BUFFER_BYTES, REGION_HOST, &err) &&
              compile(&v, argv[1], (uint32_t)strtoul(argv[2], NULL, 10), &pipeline, &err) &&
              run(&v, pipeline, &buffer, argc == 3, &err);
    if (ok)
        fwrite(buffer.mapped, 1, BUFFER_BYTES, stdout);
    else
        fprintf(stderr, "run_shader: %s\n", err.message);
    if (pipeline) v.DestroyPipeline(v.handle, pipeline, NULL);
    region_free(&v, &buffer);
    driver_close(&v);
    return !ok;
}

#endif
