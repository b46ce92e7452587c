// simd_delta_rule.inc: one token's update of a slice of a delta net's state. Included once for each
// tier; see simd.h. A sweep takes one or two vectors of the slice, with STATE_PARTS sums for each.

SIMD_INLINE vec_floats TIER(add_parts)(const vec_floats sums[STATE_PARTS]) {
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// recalled = S recalled_k
SIMD_INLINE void TIER(recall)(const delta_rule *d) {
    for (size_t j = 0; j < STATE_SLICE; j += (size_t)2 * LANES) {
        vec_floats sums[2][STATE_PARTS] = {{{0}}};
        for (size_t first = 0; first < (size_t)d->size; first += STATE_PARTS) {
            unrolled_for (size_t n = 0; n < (size_t)2 * STATE_PARTS; n++) {
                const size_t part = n / 2, v = n % 2, i = first + part;
                const vec_floats s = vec_load(d->state + i * STATE_SLICE + j + v * LANES);
                sums[v][part] = vec_fma(s, vec_splat(d->recalled_k[i]), sums[v][part]);
            }
        }
        unrolled_for (size_t v = 0; v < 2; v++)
            vec_store(d->recalled + j + v * LANES, TIER(add_parts)(sums[v]));
    }
}

// Updates `n_vectors` of the slice from value `j` on.
SIMD_INLINE void TIER(update_state)(delta_rule d, size_t j, size_t n_vectors, bool has_next,
                                    bool has_decays) {
    const vec_floats decay = vec_splat(d.decay);
    vec_floats out[2][STATE_PARTS] = {{{0}}}, next[2][STATE_PARTS] = {{{0}}}, delta[2];
    unrolled_for (size_t v = 0; v < n_vectors; v++)
        delta[v] = d.beta * vec_fma(-decay, vec_load(d.recalled + j + v * LANES),
                                    vec_load(d.v + j + v * LANES));
    for (size_t first = 0; first < (size_t)d.size; first += STATE_PARTS) {
        unrolled_for (size_t part = 0; part < STATE_PARTS; part++) {
            const size_t i = first + part;
            const vec_floats key = vec_splat(d.k[i]), query = vec_splat(d.q[i]);
            const vec_floats next_key = has_next ? vec_splat(d.next_k[i]) : key;
            const vec_floats own_decay = has_decays ? vec_splat(d.decays[i]) : decay;
            unrolled_for (size_t v = 0; v < n_vectors; v++) {
                float *at = d.state + i * STATE_SLICE + j + v * LANES;
                const vec_floats s = vec_fma(key, delta[v], own_decay * vec_load(at));
                vec_store(at, s);
                out[v][part] = vec_fma(s, query, out[v][part]);
                if (has_next) next[v][part] = vec_fma(s, next_key, next[v][part]);
            }
        }
    }
    unrolled_for (size_t v = 0; v < n_vectors; v++) {
        vec_store(d.out + j + v * LANES, TIER(add_parts)(out[v]));
        if (has_next) vec_store(d.recalled + j + v * LANES, TIER(add_parts)(next[v]));
    }
}

SIMD_INLINE void TIER(update_slice)(const delta_rule *d, bool has_decays) {
    const size_t n_with_next =
        LANES == 8 ? 1 : 2; // AVX2 has too few registers for both sets of sums
    if (d->next_k)
        for (size_t j = 0; j < STATE_SLICE; j += n_with_next * LANES)
            TIER(update_state)(*d, j, n_with_next, true, has_decays);
    else
        for (size_t j = 0; j < STATE_SLICE; j += (size_t)2 * LANES)
            TIER(update_state)(*d, j, 2, false, has_decays);
}

SIMD void TIER(recur)(const delta_rule *d) {
    if (!d->has_recalled) TIER(recall)(d);
    if (WITH_LARGE_MODELS && d->decays)
        TIER(update_slice)(d, true);
    else
        TIER(update_slice)(d, false);
}
