// row_op.glsl: the slices, vectors and history of an op that works on each row alone. src/plan has
// the equations. Unless a shader says otherwise, a workgroup has one row, and SIZE is the width of a
// stream. Indices count vectors of four values.

layout(local_size_x = 256) in;
ARGUMENTS(gpu_row_op);

layout(constant_id = GPU_ID_ROW_OP) const uint IN0_WIDTH = 4;
layout(constant_id = GPU_ID_ROW_OP + 1) const uint IN1_WIDTH = 0;
layout(constant_id = GPU_ID_ROW_OP + 4) const uint OUT0_WIDTH = 4;
layout(constant_id = GPU_ID_ROW_OP + 5) const uint OUT1_WIDTH = 0;
layout(constant_id = GPU_ID_ROW_OP + 6) const uint HISTORY_DEPTH = 1;
layout(constant_id = GPU_ID_ROW_OP + 7) const uint HISTORY_LENGTH = 1;

const uint IN0 = 0, IN1 = 1, IN2 = 2, IN3 = 3, OUT0 = GPU_ROW_OP_INPUTS, OUT1 = OUT0 + 1;
const uint N_STREAMS = 4, STREAM = SIZE / 4;

#define own_row gl_WorkGroupID.y
#define for_each_vector(i, n) for (uint i = thread; i < n; i += THREADS)

#include "reduce.glsl"

// COMPACT has a bit for each slice.
bool is_compact(uint slice) { return (COMPACT >> slice & 1) != 0; }

uint64_t find_row(uint slice, uint row) {
    return row_address(args.slices[slice], row, args.strides[slice] / (is_compact(slice) ? 2 : 1));
}

vec4 load_from(uint slice, uint row, uint i) {
    return is_compact(slice) ? from_compact(Pairs(find_row(slice, row)).at[i]) : Vectors(find_row(slice, row)).at[i];
}

vec4 load(uint slice, uint i) { return load_from(slice, own_row, i); }

void store(uint slice, uint i, vec4 x) {
    if (is_compact(slice)) Pairs(find_row(slice, own_row)).at[i] = to_compact(x);
    else Vectors(find_row(slice, own_row)).at[i] = x;
}

vec4 load_weights(uint vector, uint i) { return Vectors(args.vectors[vector]).at[i]; }

// What an RMSNorm of `n` values multiplies by, given each thread's part of their sum of squares.
float norm_factor(float squares, uint n, float epsilon) { return inversesqrt(workgroup_sum(squares) / n + epsilon); }

// ---- The history of IN0: a ring of rows, and then the checkpoint's

Vectors find_stored(gpu_span span, bool of_checkpoint, uint position) {
    const uint slot = position % HISTORY_LENGTH + (of_checkpoint ? HISTORY_LENGTH : 0);
    return Vectors(row_address(span.state + 4ul * args.history, slot, IN0_WIDTH));
}

// IN0 at a position within the span or just before it.
vec4 load_past(gpu_span span, uint position, uint i) {
    if (position >= span.position) return load_from(IN0, span.first_row + position - span.position, i);
    return find_stored(span, span.restore != 0, position).at[i];
}
