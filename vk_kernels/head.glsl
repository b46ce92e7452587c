// head.glsl: one attention head in shared memory, its RoPE, and the Hadamard rotation that is applied
// before the KV cache is quantized.
shared float head[64 * (KEY_SQUARES > VALUE_SQUARES ? KEY_SQUARES : VALUE_SQUARES)];

// Frequencies are 64-bit fractions of a turn. Whole turns overflow out of the product with the
// position, so the angle is equally exact at any depth. SIZE is the number of pairs.
void apply_rope(uint position, float direction) {
    for (uint pair = thread; pair < SIZE; pair += THREADS) {
        float angle = radians(360) / 4294967296.0 * int(position * Longs(args.rope_freqs).at[pair] >> 32);
        vec2 turn = args.magnitude * vec2(cos(angle), direction * sin(angle));
        uint i = FIRST_ROTATED + (has(GPU_ADJACENT) ? 2 * pair : pair);
        uint j = i + (has(GPU_ADJACENT) ? 1 : SIZE);
        vec2 x = vec2(head[i], head[j]);
        head[i] = x.x * turn.x - x.y * turn.y;
        head[j] = x.x * turn.y + x.y * turn.x;
    }
    barrier();
}

// Rotates `head` as attention_rotation and kv_rotate do on the CPU.
void rotate_hadamard(bool of_values) {
    if ((of_values ? VALUE_FORMAT : KEY_FORMAT) == F16) return;
    const uint size = of_values ? V_HEAD_DIM : HEAD_DIM;
    const uint run = 1 << findLSB(IS_LATENT ? HEAD_DIM | V_HEAD_DIM : size);
    for (uint apart = 1; apart < run; apart *= 2) {
        for (uint pair = thread; pair < size / 2; pair += THREADS) {
            uint i = pair + pair / apart * apart;
            vec2 x = sqrt(0.5) * vec2(head[i], head[i + apart]);
            head[i] = x.x + x.y;
            head[i + apart] = x.x - x.y;
        }
        barrier();
    }
}

vec4 head_vector(uint i) { return vec4(head[i], head[i + 1], head[i + 2], head[i + 3]); }

// Writes the first `size` values of `head`, times a factor, as head number `index` of a row. Rows
// are compact only if their heads are whole vectors.
void store_head(uint64_t row, uint index, uint size, float factor) {
    for (uint i = thread; i < (COMPACT_OUTPUT ? size / 4 : size); i += THREADS) {
        if (COMPACT_OUTPUT) store_vector(row, index * size / 4 + i, factor * head_vector(4 * i));
        else Floats(row).at[index * size + i] = factor * head[i];
    }
}
