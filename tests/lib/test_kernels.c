// The formats against the gguf package, the scalar kernels against plain doubles, and each SIMD
// tier against the scalar kernels, to the bit.
#include "cpu/kernels.h"

#include "check.h"

enum { SAMPLE_WEIGHTS = 1024, MAX_TOKENS = 19, GROUP_STRIDE = MAX_TOKENS + 2, ROW = 512 };

#define FORMAT_NUMBER(name, id, ...) id,
static const uint32_t format_ids[] = {ALL_FORMATS(FORMAT_NUMBER)};

static const kernels *tier; // the one under test
static uint64_t seed = 1;

static void fill(float *x, int n, float range) {
    for (int i = 0; i < n; i++) x[i] = range * check_uniform(&seed);
}

static bool same_bits(const void *a, const void *b, size_t size) { return !memcmp(a, b, size); }

// SAMPLE_WEIGHTS weights of random bits, then their values.
static uint8_t *read_sample(const format *f) {
    char path[64];
    size_t size = 0;
    if (f->id == FORMAT_F32) { // the values of another sample, twice
        const format *half = format_find(FORMAT_F16);
        uint8_t *other = read_sample(half),
                *sample = check_alloc(2, format_bytes(f, SAMPLE_WEIGHTS));
        for (int i = 0; i < 2; i++)
            memcpy(sample + format_bytes(f, i * SAMPLE_WEIGHTS),
                   other + format_bytes(half, SAMPLE_WEIGHTS), format_bytes(f, SAMPLE_WEIGHTS));
        free(other);
        return sample;
    }
    snprintf(path, sizeof path, "tests/fixtures/formats/%s.bin", f->name);
    uint8_t *sample = check_read_file(path, &size);
    if (!sample || size != format_bytes(f, SAMPLE_WEIGHTS) + SAMPLE_WEIGHTS * sizeof(float))
        abort();
    return sample;
}

static void test_formats_decode(void) {
    for (int i = 0; i < COUNT_OF(format_ids); i++) {
        const format *f = format_find(format_ids[i]);
        uint8_t *sample = read_sample(f);
        float actual[SAMPLE_WEIGHTS], expected[SAMPLE_WEIGHTS];
        memcpy(expected, sample + format_bytes(f, SAMPLE_WEIGHTS), sizeof expected);
        format_to_floats(f, sample, actual, SAMPLE_WEIGHTS);
        for (int at = 0; at < SAMPLE_WEIGHTS; at++)
            CHECK(actual[at] == expected[at], "%s weight %d is %a, not %a", f->name, at, actual[at],
                  expected[at]);
        free(sample);
    }
}

static void test_halves(void) {
    for (uint32_t half = 0; half < 0x7bff; half++) {
        float low = half_to_float((uint16_t)half), high = half_to_float((uint16_t)(half + 1));
        float middle = (low + high) / 2;
        CHECK(half_from_float(low) == half && half_from_float(-high) == (0x8001 + half), "%x",
              half);
        CHECK(half_from_float(middle) == half + half % 2, "the tie after %x", half);
        CHECK(half_from_float(nextafterf(middle, 0)) == half, "below the tie after %x", half);
    }
    CHECK(half_to_float(0x3c00) == 1 && half_to_float(1) == 0x1p-24F, "known values");
    CHECK(isnan(half_to_float(half_from_float(NAN))), "not a number");
    CHECK(half_from_float(1e9F) == 0x7bff && half_from_float(-INFINITY) == 0xfbff, "saturation");
}

static void test_exponential_and_fused(void) {
    for (int i = 0; i < 100000; i++) {
        float x = 87 * check_uniform(&seed), a = check_uniform(&seed), b = check_uniform(&seed);
        CHECK(fabs(exponential(x) / exp((double)x) - 1) < 4e-7, "e^%a", x);
        CHECK(fused(a, b, x) == fmaf(a, b, x), "%a * %a + %a", a, b, x);
    }
    // Rounded to a double first, this sum would land on a tie and go the wrong way.
    CHECK(fused(0x1.000002p0F, 0x1.fffffcp-25F, 0x1.000002p0F) == 0x1.000002p0F, "near a tie");
}

// A panel of the sample's blocks in random order, times random tokens.
typedef struct product_case {
    uint8_t rows[PANEL_ROWS][ROW * sizeof(float)], panel[(size_t)PANEL_ROWS * ROW * sizeof(float)];
    float inputs[MAX_TOKENS][ROW], bias[PANEL_ROWS];
    const float *floats[MAX_TOKENS];
    activation_group groups[ROW / GROUP * GROUP_STRIDE];
    product product;
} product_case;

// With `extreme`, codes and inputs are all at their limits, where narrow sums would overflow.
static product_case *make_product(const format *f, int n_tokens, bool extreme) {
    product_case *c = check_alloc(1, sizeof *c);
    uint8_t *sample = read_sample(f);
    const uint8_t *rows[PANEL_ROWS];
    size_t size = (size_t)f->block_bytes, ends = (size_t)f->head_bytes + (size_t)f->tail_bytes;
    if (f->id == FORMAT_IQ1_M) ends = 2; // the top of its scale, which must stay finite
    int n_in = ROW - (f->block_weights > 2 * GROUP ? 0 : f->block_weights * (n_tokens % 16) % ROW);
    const int headroom = n_tokens % 3 ? max_int(kernel_headroom(f), n_tokens % 2 * 16) : 0;
    const bool is_rounded = f->id == FORMAT_BF16 && !extreme;
    if (is_rounded && n_tokens != MAX_TOKENS) n_in = ROW - GROUP * (n_tokens % 16);
    for (int r = 0; r < PANEL_ROWS; r++) {
        rows[r] = c->rows[r];
        for (size_t at = 0; at < format_bytes(f, n_in); at += size) {
            size_t block = (size_t)check_below(&seed, SAMPLE_WEIGHTS / f->block_weights);
            memcpy(c->rows[r] + at, sample + block * size, size);
            if (f->id == FORMAT_BF16)
                c->rows[r][at + 1] &= 0xbf; // under 2, so that sums are finite
            if (extreme && f->code_bits)
                memset(c->rows[r] + at + f->head_bytes, "\xff\x7f\x80"[r % 4], size - ends);
            else if (format_codebook(f->id)) // a sample is too short to reach every entry
                for (size_t i = 0; i < size - ends; i++)
                    c->rows[r][at + f->head_bytes + i] = (uint8_t)check_below(&seed, 256);
        }
    }
    panel_pack(c->panel, rows, f, format_bytes(f, n_in));
    fill(c->bias, PANEL_ROWS, 1);
    for (int t = 0; t < n_tokens; t++) {
        fill(c->inputs[t], ROW, 1);
        for (int i = 0; i < ROW && extreme; i++) c->inputs[t][i] = t % 2 ? 1 : -1;
        if (is_rounded) scalar_kernels()->round_to_bf16(c->inputs[t], c->inputs[t], ROW);
        c->floats[t] = c->inputs[t];
        for (int g = 0; g < ROW / GROUP; g++)
            scalar_kernels()->quantize(&c->groups[g * GROUP_STRIDE + t],
                                       c->inputs[t] + (size_t)g * GROUP, 1, headroom);
    }
    c->product = (product){.format = f,
                           .panel = c->panel,
                           .bias = n_tokens % 2 ? c->bias : NULL,
                           .n_in = n_in,
                           .n_tokens = n_tokens,
                           .groups = c->groups,
                           .group_stride = GROUP_STRIDE,
                           .floats = c->floats,
                           .rounding = {headroom, is_rounded},
                           .order = {c->panel + format_bytes(f, n_in) * PANEL_ROWS, c->rows[0]},
                           .out_stride = PANEL_ROWS};
    free(sample);
    return c;
}

static void test_scalar_multiply(void) {
    for (int i = 0; i < COUNT_OF(format_ids); i++) {
        const format *f = format_find(format_ids[i]);
        product_case *c = make_product(f, 1, false);
        float out[PANEL_ROWS], weights[ROW];
        c->product.out = out;
        scalar_kernels()->multiply(&c->product);
        for (int r = 0; r < PANEL_ROWS; r++) {
            format_to_floats(f, c->rows[r], weights, c->product.n_in);
            double sum = c->bias[r], magnitude = 1;
            for (int at = 0; at < c->product.n_in; at++) {
                const activation_group *g = &c->groups[(size_t)at / GROUP * GROUP_STRIDE];
                double x =
                    f->code_bits ? g->scale * (double)g->values[at % GROUP] : c->inputs[0][at];
                sum += weights[at] * x;
                magnitude += fabs(weights[at] * x);
            }
            CHECK(fabs(out[r] - sum) < 2e-6 * magnitude, "%s: %g, not %g", f->name, out[r], sum);
        }
        free(c);
    }
}

static void test_scalar_quantize(void) {
    float x[ROW];
    activation_group groups[ROW / GROUP];
    fill(x, ROW, 100);
    memset(x, 0, GROUP * sizeof *x);
    scalar_kernels()->quantize(groups, x, ROW / GROUP, 0);
    for (int i = 0; i < ROW; i++) {
        const activation_group *g = &groups[i / GROUP];
        CHECK(fabsf(g->scale * (float)g->values[i % GROUP] - x[i]) <= 0.5001F * g->scale &&
                  g->scale <= 100.0F / 127,
              "value %d", i);
    }
}

static void compare_multiply(void) {
    for (int i = 0; i < COUNT_OF(format_ids) * MAX_TOKENS; i++) {
        const format *f = format_find(format_ids[i / MAX_TOKENS]);
        int n_tokens = 1 + i % MAX_TOKENS;
        for (int extreme = 0; extreme < 1 + (n_tokens % 4 == 1 || n_tokens == 10); extreme++) {
            product_case *c = make_product(f, n_tokens, extreme);
            float out[2][MAX_TOKENS * PANEL_ROWS] = {{0}};
            c->product.out = out[0];
            scalar_kernels()->multiply(&c->product);
            c->product.out = out[1];
            tier->multiply(&c->product);
            CHECK(same_bits(out[0], out[1], sizeof out[0]), "%s, %d tokens%s", f->name, n_tokens,
                  extreme ? ", extreme" : "");
            free(c);
        }
    }
}

// Any 16-bit numbers, so that sums wrap around, as those of unused rows may.
static void compare_multiply_int16(void) {
    static int16_t panel[ROW * PANEL_ROWS], tokens[MAX_TOKENS * ROW];
    for (int n_tokens = 1; n_tokens <= MAX_TOKENS; n_tokens++) {
        float token_scales[MAX_TOKENS], out[2][MAX_TOKENS * PANEL_ROWS] = {{0}};
        uint16_t row_scales[PANEL_ROWS];
        for (int i = 0; i < COUNT_OF(panel); i++) panel[i] = (int16_t)check_below(&seed, 65536);
        for (int i = 0; i < COUNT_OF(tokens); i++) tokens[i] = (int16_t)check_below(&seed, 65536);
        for (int r = 0; r < PANEL_ROWS; r++) row_scales[r] = (uint16_t)((110 + r) << 7);
        fill(token_scales, MAX_TOKENS, 1);
        int16_product p = {panel,
                           tokens,
                           token_scales,
                           n_tokens % 2 ? row_scales : NULL,
                           .n_pairs = 1 + check_below(&seed, ROW / 2),
                           .n_tokens = n_tokens,
                           .out = out[0],
                           .token_stride = ROW,
                           .out_stride = PANEL_ROWS};
        scalar_kernels()->multiply_int16(&p);
        p.out = out[1];
        tier->multiply_int16(&p);
        CHECK(same_bits(out[0], out[1], sizeof out[0]), "int16, %d tokens", n_tokens);
    }
}

// Even weights and one that dominates are the two ways to reach a limit.
static void test_scalar_round_weights(void) {
    for (int peak = 1; peak < 1000000; peak *= 3) {
        float x[256];
        int16_t rounded[COUNT_OF(x)];
        uint16_t scales[COUNT_OF(x)];
        for (int i = 0; i < COUNT_OF(x); i++) {
            x[i] = i == 7 ? 0 : 1.0F / (float)(i ? peak : 1);
            scales[i] = i == 7 ? 0x7fc0 : 0x3e80; // a NaN, and 1/4
        }
        const float unit = scalar_kernels()->round_weights(rounded, x, scales, COUNT_OF(x));
        int sum = 0;
        for (int i = 0; i < COUNT_OF(x); i++) {
            const double exact = i == 7 ? 0 : 0.25 / (i ? peak : 1);
            CHECK(fabs(rounded[i] - exact / unit) < 0.51, "weight %d beside a peak of %d", i, peak);
            sum += rounded[i];
        }
        CHECK(sum <= 1 << 20 && (sum > 0xff000 || rounded[0] == INT16_MAX), "a sum of %d", sum);
    }
}

static void test_scalar_gelu(void) {
    for (int i = 0; i < 10000; i++) {
        const float x = (i % 8 ? 6.0F : 1e6F) * check_uniform(&seed);
        float y = x;
        scalar_kernels()->gelu(&y, 1);
        CHECK(fabs(y - x * (1 + erf(x / sqrt(2))) / 2) < 4e-6, "gelu(%g) is %g", x, y);
    }
}

static void test_scalar_round_to_bf16(void) {
    static const uint32_t cases[][2] = {{0x3f807fff, 0x3f800000}, {0x3f808000, 0x3f800000},
                                        {0x3f808001, 0x3f810000}, {0xbf818000, 0xbf820000},
                                        {0x7f800000, 0x7f800000}, {0x7fffffff, 0x7fff0000}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        float x = float_from_bits(cases[i][0]);
        scalar_kernels()->round_to_bf16(&x, &x, 1);
        CHECK(float_to_bits(x) == cases[i][1], "%x gives %x", cases[i][0], float_to_bits(x));
    }
}

// Everything that the row kernels write.
typedef struct row_results {
    activation_group groups[ROW / GROUP];
    float squares, scaled[2][ROW], blended[ROW], gated[2][ROW], softmax[ROW], sum, max;
    float convolved[ROW], history[(CONV_TAPS - 1) * ROW];
    float state[ROW * STATE_SLICE], recalled[STATE_SLICE], outputs[2][STATE_SLICE];
    float added[2][ROW], bf16[ROW], widened[ROW], rounded_squares, weights[ROW], unit;
    float combined[ROW], dot, exponentials[ROW], gelu[ROW];
    uint16_t halves[ROW];
    int16_t rounded[ROW], rounded_weights[ROW];
} row_results;

// It takes the weights of attention from r->softmax.
static void run_conversions(const kernels *k, row_results *r, const float *x, int n) {
    uint16_t scales[ROW];
    for (int i = 0; i < n; i++)
        scales[i] = r->softmax[i] == 0 ? 0xffff : (uint16_t)((120 + i % 9) << 7);
    memcpy(r->weights, r->softmax, sizeof r->weights);
    r->unit = k->round_weights(r->rounded_weights, r->weights, scales, n);
    r->rounded_squares = k->round_to_int16(r->rounded, x, 150, n);
    k->scale(r->widened, x, 500, NULL, n); // some are too large for F16
    k->to_halves(r->halves, r->widened, n);
    k->from_halves(r->widened, r->halves, n);
    memcpy(r->bf16, x, sizeof r->bf16);
    r->bf16[1] = float_from_bits(0xffffffff);
    k->round_to_bf16(r->bf16, r->bf16, n);
}

// Two tokens, of which the first recalls for the second. Every third size has a decay for each key.
static void run_delta_rule(const kernels *k, row_results *r, float x[4][ROW], int n) {
    delta_rule rule = {.state = r->state,
                       .q = x[0],
                       .k = x[1],
                       .v = x[2],
                       .beta = 0.4F,
                       .decay = 0.9F,
                       .decays = n / SUM_LANES % 3 ? NULL : r->history,
                       .size = n,
                       .out = r->outputs[0],
                       .recalled_k = x[1],
                       .next_k = x[3],
                       .recalled = r->recalled};
    k->recur(&rule);
    rule.k = x[3];
    rule.out = r->outputs[1];
    rule.next_k = NULL;
    rule.has_recalled = true;
    k->recur(&rule);
}

static void run_rows(const kernels *k, row_results *r, float x[4][ROW], int n, int n_odd) {
    const float *const taps[CONV_TAPS] = {x[0], x[1], x[2], x[3]};
    k->quantize(r->groups, x[0], n / GROUP, n_odd % 3 * 8);
    r->squares = k->sum_squares(x[0], n_odd);
    k->scale(r->scaled[0], x[0], 0.3F, NULL, n);
    k->scale(r->scaled[1], x[0], 0.3F, x[1], n);
    k->blend(r->blended, 0.7F, x[0], -1.1F, n);
    k->gate(r->gated[0], x[0], x[1], false, n);
    k->gate(r->gated[1], x[0], x[1], true, n);
    for (int i = 0; i < n; i++) r->softmax[i] = i < n_odd ? x[2][i] : -INFINITY;
    r->sum = k->softmax(r->softmax, n, &r->max);
    run_conversions(k, r, x[3], n);
    k->add_to_rows((float *[]){r->added[1], r->added[0]}, (size_t)n / 2, x[0], x[1], 2);
    k->convolve(r->convolved, r->history, taps, n);
    k->combine(r->combined, taps, x[1], 1 + n_odd % CONV_TAPS, n_odd);
    k->multiply_add(r->blended, x[1], x[2], n);
    r->dot = k->dot(x[0], x[3], n);
    k->exponentiate(memcpy(r->exponentials, x[0], sizeof r->exponentials), n);
    k->gelu(memcpy(r->gelu, x[0], sizeof r->gelu), n);
    run_delta_rule(k, r, x, n);
}

static void compare_rows(void) {
    static const float ranges[] = {1, 200, 1e-20F, 0};
    row_results *r = check_alloc(2, sizeof *r);
    for (int n = SUM_LANES; n <= ROW; n += SUM_LANES) {
        float x[4][ROW];
        int n_odd = n - check_below(&seed, SUM_LANES);
        for (int i = 0; i < 4; i++) fill(x[i], ROW, ranges[n / SUM_LANES % COUNT_OF(ranges)]);
        fill(r->blended, ROW, 1);
        fill(r->convolved, ROW, 1);
        fill(r->history, COUNT_OF(r->history), 1);
        fill(r->state, COUNT_OF(r->state), 1);
        r[1] = r[0];
        run_rows(scalar_kernels(), &r[0], x, n, n_odd);
        run_rows(tier, &r[1], x, n, n_odd);
#define SAME(field) CHECK(same_bits(&r[0].field, &r[1].field, sizeof r->field), #field " of %d", n)
        SAME(groups);
        SAME(squares);
        SAME(scaled);
        SAME(blended);
        SAME(gated);
        SAME(combined);
        SAME(dot);
        SAME(exponentials);
        SAME(gelu);
        SAME(softmax);
        SAME(sum);
        SAME(max);
        SAME(convolved);
        SAME(history);
        SAME(state);
        SAME(recalled);
        SAME(outputs);
        SAME(added);
        SAME(bf16);
        SAME(widened);
        SAME(rounded_squares);
        SAME(weights);
        SAME(unit);
        SAME(halves);
        SAME(rounded);
        SAME(rounded_weights);
    }
    free(r);
}

// Rows come in any order, and nothing is written past the last.
static void compare_widen(void) {
    static const format_id ids[] = {FORMAT_F16, FORMAT_Q8_0, FORMAT_Q4_0};
    for (int i = 0; i < COUNT_OF(ids); i++) {
        const format *f = format_find(ids[i]);
        uint8_t *sample = read_sample(f);
        for (int n = 0; n <= MAX_TOKENS; n++) {
            const uint8_t *rows[MAX_TOKENS];
            for (int r = 0; r < n; r++)
                rows[r] = sample +
                          format_bytes(f, GROUP * check_below(&seed, SAMPLE_WEIGHTS / GROUP - 2));
            float out[2][(MAX_TOKENS + 1) * GROUP] = {{0}};
            size_t offset = format_bytes(f, n % 3 * GROUP);
            scalar_kernels()->widen(out[0], f, rows, offset, n);
            tier->widen(out[1], f, rows, offset, n);
            CHECK(same_bits(out[0], out[1], sizeof out[0]), "widening %d rows of %s", n, f->name);
        }
        free(sample);
    }
}

// `needs` names a tier that only CPUs with the same instructions run.
static void compare_tier(const char *name, const char *needs, const kernels *(*table)(void)) {
    if (kernels_find(needs, NULL)) {
        tier = table();
        compare_multiply();
        compare_multiply_int16();
        compare_rows();
        compare_widen();
    } else {
        check_skip("this CPU lacks its instructions");
    }
    check_finish(name);
}

int main(void) {
    RUN(test_formats_decode);
    RUN(test_halves);
    RUN(test_exponential_and_fused);
    RUN(test_scalar_quantize);
    RUN(test_scalar_multiply);
    RUN(test_scalar_round_weights);
    RUN(test_scalar_round_to_bf16);
    RUN(test_scalar_gelu);
#ifdef __x86_64__
    compare_tier("avx2 kernels", "avx2", avx2_kernels);
    compare_tier("avx-vnni kernels", "avx-vnni", avx_vnni_kernels);
    compare_tier("avx512 kernels", "avx512", avx512_kernels);
    compare_tier("avx512-vnni kernels", "avx512-vnni", avx512_vnni_kernels);
    compare_tier("avx512-bf16 kernels", "avx512-bf16", avx512_bf16_kernels);
#elif defined(__aarch64__)
    compare_tier("neon kernels", "neon", neon_kernels);
    compare_tier("dotprod kernels", "dotprod", dotprod_kernels);
    compare_tier("i8mm kernels", "i8mm", i8mm_kernels);
#endif
    return check_summary();
}
