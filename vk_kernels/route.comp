// route.comp: chooses the MoE experts of one row.
#version 460
#include "common.glsl"

layout(local_size_x = 64) in;
ARGUMENTS(gpu_route);

#define router args
#include "route.glsl"

void main() {
    if (gl_SubgroupID > 0) return;
    choose_experts(gl_WorkGroupID.y, N_USED);
    write_choices(gl_WorkGroupID.y);
}
