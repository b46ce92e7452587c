// matrices.comp: multiplies small integers with the matrix units, into f32 and into f16, and counts
// the sums that agree with a loop. Lavapipe cannot be the reference, as its subgroups are too small.
#version 460
#include "test_shader.glsl"
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_shader_subgroup_basic : require

#define MATRIX(type, use) coopmat<type, gl_ScopeSubgroup, 16, 16, gl_MatrixUse##use>

shared float16_t a[256], b[256], halves[256];
shared float floats[256];
shared uint n_right;

void multiply() {
    MATRIX(float16_t, A) left;
    MATRIX(float16_t, B) right;
    MATRIX(float16_t, Accumulator) start;
    coopMatLoad(left, a, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(right, b, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(start, a, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    coopMatStore(coopMatMulAdd(left, right, start), halves, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    MATRIX(float, Accumulator) sums = coopMatMulAdd(left, right, MATRIX(float, Accumulator)(1));
    coopMatStore(sums, floats, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
}

void main() {
    for (uint i = thread; i < 256; i += THREADS) {
        a[i] = float16_t(int((i * i + workgroup) % 11) - 5);
        b[i] = float16_t(int((i * i * i + workgroup) % 13) - 6);
    }
    if (thread == 0) n_right = 0;
    barrier();
    if (gl_SubgroupID == 0) multiply();
    barrier();
    for (uint i = thread; i < 256; i += THREADS) {
        float sum = 0;
        for (uint k = 0; k < 16; k++) sum += float(a[i / 16 * 16 + k]) * float(b[k * 16 + i % 16]);
        atomicAdd(n_right, uint(floats[i] == sum + 1) + uint(float(halves[i]) == sum + float(a[i])));
    }
    barrier();
    if (thread == 0) words[workgroup] = n_right;
}
