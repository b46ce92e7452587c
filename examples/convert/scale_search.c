// scale_search.c: see scale_search.h. The first pass rounds each group with several scales, refits
// the scale and min to each set of levels by least squares, and keeps the best. For a K-quant, a
// second pass tries the nearby multiples of the units, since those are what the file can hold.
//
// Four groups are searched at once, one in each lane of a vector, so there are no sums across lanes
// and no branches.
#include "convert/scale_search.h"

#include "convert/half.h"

#include <math.h>

enum { LANES = 4, MAX_GROUP_SIZE = 32, N_IQ4_LEVELS = 16 };

typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t int_lanes __attribute__((vector_size(sizeof(lanes))));

// In the sums, x is a weight, w is its importance, and q is its level.
typedef struct group_set {
    lanes x[MAX_GROUP_SIZE], w[MAX_GROUP_SIZE];
    lanes least, most; // of x
    lanes sum_w, sum_wx;
} group_set;

typedef struct level_sums {
    lanes wq, wqq, wxq;
} level_sums;

typedef struct fit {
    lanes scale, min;
    lanes error; // less the sum of w x^2, which is the same for every fit of a group
} fit;

// ---- Vectors

static inline lanes all(float value) { return (lanes){value, value, value, value}; }

static inline lanes pick(int_lanes condition, lanes yes, lanes no) {
    return (lanes)((condition & (int_lanes)yes) | (~condition & (int_lanes)no));
}

#ifdef __SSE__
static inline lanes lesser(lanes a, lanes b) { return __builtin_ia32_minps(a, b); }
static inline lanes greater(lanes a, lanes b) { return __builtin_ia32_maxps(a, b); }
#else
static inline lanes lesser(lanes a, lanes b) { return pick(a < b, a, b); }
static inline lanes greater(lanes a, lanes b) { return pick(a > b, a, b); }
#endif

static inline lanes magnitude(lanes a) { return (lanes)((int_lanes)a & INT32_MAX); }

// Floats of this size have no fraction, so the addition rounds.
static inline lanes nearest_within(lanes a, lanes lowest, lanes highest) {
    return (lesser(greater(a, lowest), highest) + 0x1.8p23F) - 0x1.8p23F;
}

// Returns 0 for a divisor so small that F16 would hold it as 0.
static inline lanes reciprocal(lanes a) { return pick(magnitude(a) > 1e-12F, 1 / a, all(0)); }

// ---- Rounding a group

static const float iq4_levels[N_IQ4_LEVELS] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};

// These two are unrolled, so that the midpoints and gaps are constants.
static inline lanes iq4_level(lanes a) {
    int_lanes level = (int_lanes){0} + (int)iq4_levels[0];
#pragma GCC unroll 16
    for (int i = 1; i < N_IQ4_LEVELS; i++)
        level += (a > (iq4_levels[i - 1] + iq4_levels[i]) / 2) &
                 (int)(iq4_levels[i] - iq4_levels[i - 1]);
    return __builtin_convertvector(level, lanes);
}

static inline int_lanes iq4_code(lanes a) {
    int_lanes code = {0};
#pragma GCC unroll 16
    for (int i = 1; i < N_IQ4_LEVELS; i++)
        code -= a > (iq4_levels[i - 1] + iq4_levels[i]) / 2; // true is -1
    return code;
}

static bool has_mins(const quant_grid *grid) { return grid->lowest == 0; }

// Rounds each weight to its nearest level under this scale and min.
static level_sums sum_levels(const quant_grid *grid, const group_set *g, lanes scale, lanes min) {
    const lanes inverse = reciprocal(scale);
    const lanes lowest = all((float)grid->lowest), highest = all((float)grid->highest);
    level_sums sums = {0};
    for (int i = 0; i < grid->group_size; i++) {
        lanes exact = (g->x[i] - min) * inverse;
        lanes q = grid->has_iq4_levels ? iq4_level(exact) : nearest_within(exact, lowest, highest);
        lanes wq = g->w[i] * q;
        sums.wq += wq;
        sums.wqq += wq * q;
        sums.wxq += wq * g->x[i];
    }
    return sums;
}

static void write_codes(const quant_grid *grid, const group_set *g, const fit *f, uint8_t *codes) {
    const int size = grid->group_size;
    const lanes inverse = reciprocal(f->scale), min = f->min;
    const lanes lowest = all((float)grid->lowest), highest = all((float)grid->highest);
    for (int i = 0; i < size; i++) {
        lanes exact = (g->x[i] - min) * inverse;
        lanes even = nearest_within(exact, lowest, highest) - lowest;
        int_lanes code =
            grid->has_iq4_levels ? iq4_code(exact) : __builtin_convertvector(even, int_lanes);
#pragma GCC unroll 4
        for (int lane = 0; lane < LANES; lane++) codes[lane * size + i] = (uint8_t)code[lane];
    }
}

// The sum of w (x - scale q - min)^2, multiplied out.
static fit rate_fit(const group_set *g, const level_sums *sums, lanes scale, lanes min) {
    lanes error = scale * (scale * sums->wqq + 2 * (min * sums->wq - sums->wxq)) +
                  min * (min * g->sum_w - 2 * g->sum_wx);
    return (fit){scale, min, error};
}

static void keep_better(fit *best, fit other) {
    int_lanes is_better = other.error < best->error;
    best->scale = pick(is_better, other.scale, best->scale);
    best->min = pick(is_better, other.min, best->min);
    best->error = pick(is_better, other.error, best->error);
}

// ---- The first pass

static inline lanes gather(const float *first, size_t stride) {
    return (lanes){first[0], first[stride], first[2 * stride], first[3 * stride]};
}

static void load_groups(group_set *g, const float *weights, const float *importance, int size) {
    lanes least = all(INFINITY), most = all(-INFINITY), sum_w = all(0), sum_wx = all(0);
    for (int i = 0; i < size; i++) {
        const lanes x = gather(weights + i, (size_t)size), w = gather(importance + i, (size_t)size);
        least = lesser(least, x);
        most = greater(most, x);
        sum_w += w;
        sum_wx += w * x;
        g->x[i] = x;
        g->w[i] = w;
    }
    g->least = least;
    g->most = most;
    g->sum_w = sum_w;
    g->sum_wx = sum_wx;
}

// The scale of either sign that suits the levels best. The levels reach further below 0 than above,
// so the extreme weight goes below. IQ4's reach almost as far above, and both ways are tried.
static fit fit_scale(const quant_grid *grid, const group_set *g) {
    const lanes extreme = pick(g->most > -g->least, g->most, g->least);
    const float ends[] = {-1, (float)grid->highest / (float)-grid->lowest};
    fit best = {0};
    for (int end = 0; end < (grid->has_iq4_levels ? 2 : 1); end++) {
        for (int i = 0; i < grid->n_tries; i++) {
            float level = ends[end] * (grid->first + (float)i * grid->step);
            level_sums sums = sum_levels(grid, g, extreme / level, all(0));
            keep_better(&best, rate_fit(g, &sums, sums.wxq * reciprocal(sums.wqq), all(0)));
        }
    }
    return best;
}

// The least-squares line through the points (q, x). A K-quant has no min above 0.
static fit fit_line(const group_set *g, const level_sums *sums) {
    const lanes mean_q = sums->wq / g->sum_w, mean_x = g->sum_wx / g->sum_w;
    const lanes spread = sums->wqq - mean_q * sums->wq; // under 1/2 only if all q are equal
    const lanes slope = pick(spread > 0.25F, (sums->wxq - mean_x * sums->wq) / spread, all(0));
    const lanes min = lesser(mean_x - slope * mean_q, all(0));
    return rate_fit(g, sums, (sums->wxq - min * sums->wq) * reciprocal(sums->wqq), min);
}

// Each try centres the levels on the group's range. The last rounds with the best fit so far.
static fit fit_scale_and_min(const quant_grid *grid, const group_set *g) {
    const lanes least = lesser(g->least, all(0)), width = g->most - least;
    fit best = {0};
    for (int i = 0; i < grid->n_tries; i++) {
        lanes scale = width / (grid->first + (float)i * grid->step);
        lanes min = least + (width - scale * (float)grid->highest) / 2;
        level_sums sums = sum_levels(grid, g, scale, min);
        keep_better(&best, fit_line(g, &sums));
    }
    level_sums sums = sum_levels(grid, g, best.scale, best.min);
    keep_better(&best, fit_line(g, &sums));
    return best;
}

// ---- The second pass

static float round_to_half(float value) { return half_to_float(half_from_float(value)); }

// The units make the largest scale and the lowest min the farthest multiples.
static void choose_units(const quant_grid *grid, const fit *fits, int n_groups, quantized_run *r) {
    float scale = 0, min = 0;
    for (int i = 0; i < n_groups; i++) {
        const fit *f = &fits[i / LANES];
        if (fabsf(f->scale[i % LANES]) > fabsf(scale)) scale = f->scale[i % LANES];
        if (f->min[i % LANES] < min) min = f->min[i % LANES];
    }
    r->scale_unit = round_to_half(scale / (float)grid->farthest_multiple);
    r->min_unit = round_to_half(min / (float)grid->farthest_multiple);
}

// The multiple of `unit` that is `offset` from the nearest to `value`, if the format has it.
static lanes multiple_near(const quant_grid *grid, lanes value, float unit, int offset) {
    const float farthest = (float)grid->farthest_multiple;
    return nearest_within(value * reciprocal(all(unit)) + (float)offset,
                          all(farthest < 0 ? farthest : 0),
                          all(farthest < 0 ? -farthest - 1 : farthest));
}

static fit fit_multiples(const quant_grid *grid, const group_set *g, const fit *ideal,
                         const quantized_run *r) {
    const int min_reach = has_mins(grid) ? grid->reach : 0;
    fit best = {.error = all(INFINITY)};
    for (int i = -grid->reach; i <= grid->reach; i++) {
        lanes scale = multiple_near(grid, ideal->scale, r->scale_unit, i) * r->scale_unit;
        // A change of scale moves the levels, and the min moves back to keep their middle in place.
        lanes centred = ideal->min + (ideal->scale - scale) * ((float)grid->highest / 2);
        for (int j = -min_reach; j <= min_reach; j++) {
            lanes min = multiple_near(grid, centred, r->min_unit, j) * r->min_unit;
            level_sums sums = sum_levels(grid, g, scale, min);
            keep_better(&best, rate_fit(g, &sums, scale, min));
        }
    }
    return best;
}

static fit fit_halves(fit f) {
    for (int lane = 0; lane < LANES; lane++) {
        f.scale[lane] = round_to_half(f.scale[lane]);
        f.min[lane] = round_to_half(f.min[lane]);
    }
    return f;
}

void search_scales(const quant_grid *grid, const float *weights, const float *importance,
                   quantized_run *result) {
    const size_t set_size = (size_t)grid->group_size * LANES, n_sets = SUPER_BLOCK / set_size;
    group_set sets[MAX_GROUPS / LANES];
    fit fits[MAX_GROUPS / LANES];
    for (size_t i = 0; i < n_sets; i++) {
        load_groups(&sets[i], weights + i * set_size, importance + i * set_size, grid->group_size);
        fits[i] = has_mins(grid) ? fit_scale_and_min(grid, &sets[i]) : fit_scale(grid, &sets[i]);
    }
    const bool has_units = grid->farthest_multiple != 0;
    if (has_units) choose_units(grid, fits, (int)n_sets * LANES, result);
    for (size_t i = 0; i < n_sets; i++) {
        fit f = has_units ? fit_multiples(grid, &sets[i], &fits[i], result) : fit_halves(fits[i]);
        write_codes(grid, &sets[i], &f, result->codes + i * set_size);
        if (has_units) {
            f.scale = multiple_near(grid, f.scale, result->scale_unit, 0);
            f.min = multiple_near(grid, f.min, result->min_unit, 0);
        }
        memcpy(result->scales + i * LANES, &f.scale, sizeof f.scale);
        memcpy(result->mins + i * LANES, &f.min, sizeof f.min);
    }
}
