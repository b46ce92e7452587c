// prepare.comp: applies RMSNorm and a gate to one row. The modes are:
//
//   TO_HALVES   writes the f16 input of gemm.comp, scaled to fit f16's range, in that shader's order
//   STORE, ADD  write the row, times args.factor if SIZE is 1
//   SQUARES     writes the row's sum of squares, for an all-reduce under tensor parallelism
//   BY_MEAN     normalises by the mean square from that all-reduce, which is in args.from.gates
#version 460
#include "common.glsl"

layout(local_size_x = 128) in;
ARGUMENTS(gpu_prepare);

#include "input.glsl"
#include "reduce.glsl"

shared float head_factors[NORM > GPU_WHOLE_ROW ? 1024 : 1];

vec4 value(uint row, uint i) {
    return weigh(fetch_input(row, i, 0)) * (NORM > GPU_WHOLE_ROW ? head_factors[4 * i / NORM] : 1);
}

// For an RMSNorm of the whole row: returns this thread's part of the sum of squares.
float partial_squares(uint row) {
    float squares = 0;
    for (uint i = thread; 4 * i < args.from.width; i += THREADS) {
        vec4 x = raw_input(row, i);
        squares += dot(x, x);
    }
    return squares;
}

void main() {
    const uint row = gl_WorkGroupID.y, n = round_up(args.from.width, GROUP) / 4;
    if (MODE == GPU_SQUARES) {
        float squares = workgroup_sum(partial_squares(row));
        if (thread == 0) Floats(row_address(args.y, row, args.stride)).at[0] = squares;
        return;
    }
    for (uint head = thread; NORM > GPU_WHOLE_ROW && head * NORM < 4 * n; head += THREADS)
        head_factors[head] = head_factor(row, head * NORM / GROUP);
    barrier();
    float factor = 1;
    if (MODE == GPU_BY_MEAN)
        factor = norm_factor(Floats(row_address(args.from.gates, row, args.from.gate_stride)).at[0], 1);
    else if (NORM == GPU_WHOLE_ROW)
        factor = norm_factor(workgroup_sum(partial_squares(row)), args.from.width);
    if (MODE != GPU_TO_HALVES) {
        const uint64_t y = output_row(args.y, row, args.stride);
        float last = SIZE == 1 ? Floats(args.factor).at[0] : 1;
        for (uint i = thread; i < n; i += THREADS)
            store_vector(y, i, last * (factor * value(row, i) + (MODE == GPU_ADD ? Vectors(y).at[i] : vec4(0))));
        return;
    }
    uint largest = 0;
    for (uint i = thread; i < n; i += THREADS) largest = largest_bits(largest, value(row, i));
    float scale = uintBitsToFloat(workgroup_max(largest)) / 16384;
    float inverse = scale > 1e-30 ? 1 / scale : 0;
    if (thread == 0) Floats(args.scales).at[row] = factor * scale;
    Quads y = Quads(row_address(args.y, row, args.stride / 2));
    for (uint i = 2 * thread; i < n; i += 2 * THREADS)
        y.at[i / 2] = pack_halves(inverse * value(row, i).xzyw, inverse * value(row, i + 1).xzyw);
}
