// reduce.glsl: a sum and a maximum over the workgroup, for subgroups of 4 or more.
shared float reduce_parts[THREADS / 4];

// Every thread must call these.
float workgroup_sum(float x) {
    x = subgroupAdd(x);
    barrier();
    if (subgroupElect()) reduce_parts[gl_SubgroupID] = x;
    barrier();
    x = 0;
    for (uint i = 0; i < gl_NumSubgroups; i++) x += reduce_parts[i];
    return x;
}

uint workgroup_max(uint x) {
    x = subgroupMax(x);
    barrier();
    if (subgroupElect()) reduce_parts[gl_SubgroupID] = uintBitsToFloat(x);
    barrier();
    for (uint i = 0; i < gl_NumSubgroups; i++) x = max(x, floatBitsToUint(reduce_parts[i]));
    return x;
}
