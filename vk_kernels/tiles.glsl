// tiles.glsl: products of tiles in shared memory, on cooperative matrices if MATRIX is defined and
// in plain arithmetic if not. Operands are halves, and sums are floats.
//
// The 128 threads form N_WARPS warps. A warp is a subgroup with MATRIX, and 32 consecutive threads
// without. WARPS_DOWN x WARPS_ACROSS of them have work, and each of those accumulates N_BLOCKS
// blocks of DOWN x ACROSS fragments of 16 x 16 sums. The including shader defines these constants
// and the shared array `tile`. Offsets and strides count quads of `tile`, and the rows of both
// operands run along K.

#ifdef MATRIX
#define warp gl_SubgroupID
#define Operand(use) coopmat<float16_t, gl_ScopeSubgroup, 16, 16, use>
#define Fragment coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>

Fragment sums[N_BLOCKS][DOWN][ACROSS];

void clear_fragment(uint b, uint i, uint j) { sums[b][i][j] = Fragment(0); }

void store_fragment(uint b, uint i, uint j, uint at, uint stride) {
    coopMatStore(sums[b][i][j], tile, at, stride, gl_CooperativeMatrixLayoutRowMajor);
}

// Multiplies a row of fragments, item by item, with 16 x 16 floats.
void scale_fragments(uint b, uint i, uint at) {
    Fragment factors;
    coopMatLoad(factors, tile, at, 4, gl_CooperativeMatrixLayoutRowMajor);
    [[unroll]] for (uint j = 0; j < ACROSS; j++) sums[b][i][j] *= factors;
}

// block += left right^T, for the first n_rows rows at least.
void multiply(uint b, uint left, uint right, uint stride, uint depth, uint n_rows) {
    [[dont_unroll]] for (uint k = 0; k < depth; k += 2) {
        Operand(gl_MatrixUseB) columns[ACROSS];
        [[unroll]] for (uint j = 0; j < ACROSS; j++)
            coopMatLoad(columns[j], tile, right + 16 * j * stride + k, stride,
                        gl_CooperativeMatrixLayoutColumnMajor);
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            if (16 * i >= n_rows) continue;
            Operand(gl_MatrixUseA) rows;
            coopMatLoad(rows, tile, left + 16 * i * stride + k, stride,
                        gl_CooperativeMatrixLayoutRowMajor);
            [[unroll]] for (uint j = 0; j < ACROSS; j++)
                sums[b][i][j] = coopMatMulAdd(rows, columns[j], sums[b][i][j]);
        }
    }
}
#else
// A thread has four neighbouring columns, in two rows of each fragment.
#define warp (thread / 32)

vec4 sums[N_BLOCKS][DOWN][ACROSS][2];

uint own_row(uint h) { return thread % 32 / 4 + 8 * h; }

void clear_fragment(uint b, uint i, uint j) { sums[b][i][j] = vec4[](vec4(0), vec4(0)); }

void store_fragment(uint b, uint i, uint j, uint at, uint stride) {
    [[unroll]] for (uint h = 0; h < 2; h++)
        tile[at + own_row(h) * stride + thread % 4] = floatBitsToUint(sums[b][i][j][h]);
}

void scale_fragments(uint b, uint i, uint at) {
    [[unroll]] for (uint n = 0; n < 2 * ACROSS; n++)
        sums[b][i][n / 2][n % 2] *= uintBitsToFloat(tile[at + own_row(n % 2) * 4 + thread % 4]);
}

void multiply(uint b, uint left, uint right, uint stride, uint depth, uint n_rows) {
    [[dont_unroll]] for (uint k = 0; k < depth; k++) {
        [[unroll]] for (uint j = 0; j < ACROSS; j++) {
            mat4 front, back;
            [[unroll]] for (uint c = 0; c < 4; c++) {
                uvec4 column = tile[right + (16 * j + thread % 4 * 4 + c) * stride + k];
                front[c] = unpack_halves(column.xy);
                back[c] = unpack_halves(column.zw);
            }
            [[unroll]] for (uint n = 0; n < 2 * DOWN; n++) {
                uvec4 row = tile[left + (n / 2 * 16 + own_row(n % 2)) * stride + k];
                sums[b][n / 2][j][n % 2] +=
                    unpack_halves(row.xy) * front + unpack_halves(row.zw) * back;
            }
        }
    }
}
#endif

#define warp_row (warp / WARPS_ACROSS * DOWN * 16)
#define warp_column (warp % WARPS_ACROSS * ACROSS * 16)

bool warp_has_work() { return warp < WARPS_DOWN * WARPS_ACROSS; }

void clear(uint b) {
    [[unroll]] for (uint n = 0; n < DOWN * ACROSS; n++) clear_fragment(b, n / ACROSS, n % ACROSS);
}

// Writes row `i` of a block's fragments as floats.
void store_strip(uint b, uint i, uint at, uint stride) {
    [[unroll]] for (uint j = 0; j < ACROSS; j++) store_fragment(b, i, j, at + 4 * j, stride);
}
