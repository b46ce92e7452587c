// The int16 KV cache: what it loses, that it cannot overflow, and that it survives being stored.
#include "cpu/kv.h"

#include "check.h"

enum { MAX_HEAD = 576, AT = 37 };

static uint64_t seed = 1;

// One attention op's scratch memory and a chunk of its cache.
typedef struct rig {
    attention attention;
    op op;
    workspace ws;
    cpu_job job;
    float head[MAX_HEAD];
    uint16_t halves[MAX_HEAD];
    int16_t integers[MAX_HEAD];
    uint16_t chunk[KV_CHUNK * (2 * MAX_HEAD + 2)];
} rig;

static rig *rig_new(int head_dim) {
    rig *r = check_alloc(1, sizeof *r);
    const format *f16 = format_find(FORMAT_F16);
    r->attention = (attention){.head_dim = head_dim,
                               .value_head_dim = head_dim,
                               .key_format = f16,
                               .value_format = f16,
                               .is_int16 = true};
    r->op.attention = &r->attention;
    r->ws = (workspace){.head = r->head, .halves = r->halves, .integers = r->integers};
    r->job = (cpu_job){.kernels = kernels_find(NULL, NULL), .ws = &r->ws, .op = &r->op};
    return r;
}

// Stores r->halves, and leaves there what the cache gives back.
static void round_trip(rig *r, kv_side side) {
    kv_int16_store(&r->job, (uint8_t *)r->chunk, AT, side);
    memset(r->halves, 0xff, sizeof r->halves);
    kv_int16_fetch(&r->job, (uint8_t *)r->chunk, AT, side);
}

// Heads of every size that F16 has: random, with an outlier, or with equal elements, which are the
// longest for their largest.
static void make_head(float *x, int n, int turn) {
    const float size = ldexpf(1 + fabsf(check_uniform(&seed)), turn % 44 - 27);
    for (int i = 0; i < n; i++) x[i] = turn % 3 == 0 ? size : size * check_uniform(&seed);
    if (turn % 3 == 1) x[check_below(&seed, n)] = 100 * size;
    for (int i = 0; i < n; i++) x[i] = half_to_float(half_from_float(x[i]));
}

static void check_head(rig *r, kv_side side, int turn) {
    const int n = r->attention.head_dim;
    float x[MAX_HEAD], once[MAX_HEAD];
    double squares = 0, largest = 0, length = 0;
    make_head(x, n, turn);
    for (int i = 0; i < n; i++) {
        r->halves[i] = half_from_float(x[i]);
        largest = fmax(largest, fabsf(x[i]));
        length = hypot(length, x[i]);
    }
    round_trip(r, side);
    const double bound = side == KV_KEY ? fmax(largest / 32768, length / 65000) : largest / 2048;
    for (int i = 0; i < n; i++) {
        once[i] = half_to_float(r->halves[i]);
        squares += (double)r->integers[i] * r->integers[i];
        CHECK(fabsf(once[i] - x[i]) <= bound, "%g became %g in turn %d", x[i], once[i], turn);
        CHECK(side == KV_KEY || abs(r->integers[i]) < 2048, "a value of %d", r->integers[i]);
    }
    round_trip(r, side);
    for (int i = 0; i < n; i++)
        CHECK(half_to_float(r->halves[i]) == once[i], "%g changed again in turn %d", once[i], turn);
    if (side == KV_VALUE) return;

    int16_t query[MAX_HEAD];
    double query_squares = 0;
    kv_int16_query(&r->job, query, x);
    for (int i = 0; i < n; i++) query_squares += (double)query[i] * query[i];
    CHECK(sqrt(squares * query_squares) < INT32_MAX, "a product could overflow in turn %d", turn);
}

static void test_rounding(void) {
    static const int sizes[] = {2, 30, 64, 80, 256, MAX_HEAD};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        rig *r = rig_new(sizes[i]);
        for (int turn = 0; turn < 3 * 44 * 2; turn++) {
            check_head(r, KV_KEY, turn);
            check_head(r, KV_VALUE, turn);
        }
        free(r);
    }
}

static void test_a_nan_is_kept(void) {
    rig *r = rig_new(64);
    for (kv_side side = KV_KEY; side <= KV_VALUE; side++) {
        memset(r->halves, 0, sizeof r->halves);
        r->halves[5] = half_from_float(NAN);
        round_trip(r, side);
        CHECK(isnan(half_to_float(r->halves[5])), "%x", r->halves[5]);
    }
    free(r);
}

int main(void) {
    RUN(test_rounding);
    RUN(test_a_nan_is_kept);
    return check_summary();
}
