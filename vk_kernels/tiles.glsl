// tiles.glsl: products of tiles in shared memory, on cooperative matrices if MATRIX is defined and
// in plain arithmetic if not. Operands are halves, and sums are floats.
//
// The 128 threads form N_WARPS warps. A warp is a subgroup with MATRIX, and 32 consecutive threads
// without. WARPS_DOWN x WARPS_ACROSS of them have work, and each of those accumulates DOWN x ACROSS
// fragments of 16 x 16 sums. The including shader defines these constants and the shared array
// `tile`. Offsets and strides count quads of `tile`, and the rows of both operands run along K.

// Where an operand's first row is, and the distance to the next.
struct Operand {
    uint at, stride;
};

#ifdef MATRIX
#define warp gl_SubgroupID
#define warp_size gl_SubgroupSize
#define Halves(use) coopmat<float16_t, gl_ScopeSubgroup, 16, 16, use>
#define Fragment coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>

Fragment sums[DOWN][ACROSS];

void clear_fragment(uint i, uint j) { sums[i][j] = Fragment(0); }

void store_fragment(uint i, uint j, uint at, uint stride) {
    coopMatStore(sums[i][j], tile, at, stride, gl_CooperativeMatrixLayoutRowMajor);
}

// Multiplies the first `n` fragments of row `i` by 16 floats, one for each of their rows.
void scale_fragments(uint i, uint n, uint at) {
    Fragment factors;
    coopMatLoad(factors, tile, at, 0, gl_CooperativeMatrixLayoutColumnMajor);
    [[unroll]] for (uint j = 0; j < n; j++) sums[i][j] *= factors;
}

// Adds left right^T to `n` columns of fragments from `first` on, for the first n_rows rows at least.
void multiply(uint first, uint n, Operand left, Operand right, uint depth, uint n_rows) {
    [[dont_unroll]] for (uint k = 0; k < depth; k += 2) {
        Halves(gl_MatrixUseB) columns[ACROSS];
        [[unroll]] for (uint j = 0; j < n; j++)
            coopMatLoad(columns[j], tile, right.at + 16 * j * right.stride + k, right.stride,
                        gl_CooperativeMatrixLayoutColumnMajor);
        [[unroll]] for (uint i = 0; i < DOWN; i++) {
            if (16 * i >= n_rows) continue;
            Halves(gl_MatrixUseA) rows;
            coopMatLoad(rows, tile, left.at + 16 * i * left.stride + k, left.stride,
                        gl_CooperativeMatrixLayoutRowMajor);
            [[unroll]] for (uint j = 0; j < n; j++)
                sums[i][first + j] = coopMatMulAdd(rows, columns[j], sums[i][first + j]);
        }
    }
}
#else
// A thread has four neighbouring columns, in two rows of each fragment.
#define warp (thread / 32)
#define warp_size 32

vec4 sums[DOWN][ACROSS][2];

uint own_row(uint h) { return thread % 32 / 4 + 8 * h; }

void clear_fragment(uint i, uint j) { sums[i][j] = vec4[](vec4(0), vec4(0)); }

void store_fragment(uint i, uint j, uint at, uint stride) {
    [[unroll]] for (uint h = 0; h < 2; h++)
        tile[at + own_row(h) * stride + thread % 4] = floatBitsToUint(sums[i][j][h]);
}

void scale_fragments(uint i, uint n, uint at) {
    [[unroll]] for (uint h = 0; h < 2; h++) {
        float factor = uintBitsToFloat(tile[at + own_row(h) / 4][own_row(h) % 4]);
        [[unroll]] for (uint j = 0; j < n; j++) sums[i][j][h] *= factor;
    }
}

void multiply(uint first, uint n, Operand left, Operand right, uint depth, uint n_rows) {
    [[dont_unroll]] for (uint k = 0; k < depth; k++) {
        [[unroll]] for (uint j = 0; j < n; j++) {
            mat4 front, back;
            [[unroll]] for (uint c = 0; c < 4; c++) {
                uvec4 column = tile[right.at + (16 * j + thread % 4 * 4 + c) * right.stride + k];
                front[c] = unpack_halves(column.xy);
                back[c] = unpack_halves(column.zw);
            }
            [[unroll]] for (uint r = 0; r < 2 * DOWN; r++) {
                uvec4 row = tile[left.at + (r / 2 * 16 + own_row(r % 2)) * left.stride + k];
                sums[r / 2][first + j][r % 2] +=
                    unpack_halves(row.xy) * front + unpack_halves(row.zw) * back;
            }
        }
    }
}
#endif

#define warp_row (warp / WARPS_ACROSS * DOWN * 16)

bool warp_has_work() { return WARPS_DOWN * WARPS_ACROSS * warp_size == 128 || warp < WARPS_DOWN * WARPS_ACROSS; }

void clear_column(uint j) {
    [[unroll]] for (uint i = 0; i < DOWN; i++) clear_fragment(i, j);
}

// Writes the first `n` fragments of row `i` side by side, as floats.
void store_strip(uint i, uint n, uint at, uint stride) {
    [[unroll]] for (uint j = 0; j < n; j++) store_fragment(i, j, at + 4 * j, stride);
}
