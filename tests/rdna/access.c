// access.c: loads, stores and atomics. A name is a prefix, which says where the memory is, and then
// a format or an atomic operation. A new one of any of the three is a row.
#include "memory.h"
#include "report.h"

// ---- Formats and atomics

typedef enum placement { WHOLE, LOW_HALF, HIGH_HALF } placement;

typedef struct format {
    const char *name;
    uint32_t size;
    bool is_signed;
    placement placement; // in the register
} format;

static const format formats[] = {
    {"b8", 1, false, WHOLE},
    {"u8", 1, false, WHOLE},
    {"i8", 1, true, WHOLE},
    {"b16", 2, false, WHOLE},
    {"u16", 2, false, WHOLE},
    {"i16", 2, true, WHOLE},
    {"b32", 4, false, WHOLE},
    {"b64", 8, false, WHOLE},
    {"b96", 12, false, WHOLE},
    {"b128", 16, false, WHOLE},
    {"b256", 32, false, WHOLE},
    {"b512", 64, false, WHOLE},
    // Global memory and shared memory spell these differently.
    {"d16_u8", 1, false, LOW_HALF},
    {"u8_d16", 1, false, LOW_HALF},
    {"d16_i8", 1, true, LOW_HALF},
    {"i8_d16", 1, true, LOW_HALF},
    {"d16_b16", 2, false, LOW_HALF},
    {"u16_d16", 2, false, LOW_HALF},
    {"d16_hi_u8", 1, false, HIGH_HALF},
    {"u8_d16_hi", 1, false, HIGH_HALF},
    {"d16_hi_i8", 1, true, HIGH_HALF},
    {"i8_d16_hi", 1, true, HIGH_HALF},
    {"d16_hi_b8", 1, false, HIGH_HALF},
    {"b8_d16_hi", 1, false, HIGH_HALF},
    {"d16_hi_b16", 2, false, HIGH_HALF},
    {"b16_d16_hi", 2, false, HIGH_HALF},
    {"u16_d16_hi", 2, false, HIGH_HALF},
};

// X(name, the word's new value). `old` is its present one, and a and b are the operands.
// clang-format off
#define ATOMICS(X) \
    X(add_u32, old + a) \
    X(sub_u32, old - a) \
    X(inc_u32, old >= a ? 0 : old + 1) \
    X(dec_u32, old == 0 || old > a ? a : old - 1) \
    X(min_u32, min_u(old, a)) \
    X(max_u32, max_u(old, a)) \
    X(min_i32, min_i((int32_t)old, (int32_t)a)) \
    X(max_i32, max_i((int32_t)old, (int32_t)a)) \
    X(and_b32, old & a) \
    X(or_b32, old | a) \
    X(xor_b32, old ^ a) \
    X(swap_b32, a) \
    X(storexchg_b32, a) \
    X(cmpswap_b32, old == b ? a : old) \
    X(cmpstore_b32, old == b ? a : old) \
    X(add_f32, float_of(old) + float_of(a)) \
    X(min_f32, min_f(float_of(old), float_of(a))) \
    X(max_f32, max_f(float_of(old), float_of(a)))
// clang-format on

#define DEFINE_ATOMIC(name, value)                                                                 \
    static uint32_t name(uint32_t old, uint32_t a, uint32_t b) {                                   \
        (void)old, (void)b;                                                                        \
        return (uint32_t)BITS(value);                                                              \
    }
ATOMICS(DEFINE_ATOMIC)

typedef struct atomic {
    const char *name;
    uint32_t (*update)(uint32_t old, uint32_t a, uint32_t b);
} atomic;

#define ATOMIC_ROW(name, value) {#name, name},
static const atomic atomics[] = {ATOMICS(ATOMIC_ROW)};

// ---- Moving data. `places` has the memory of each active lane.

// After a report, a lane that has no memory uses this.
static uint8_t nowhere[64];

INLINE void load_words(wave *w, int index, uint8_t *const *places, size_t n_words) {
    uint32_t *to = vgpr(w, index);
    const size_t n_lanes = (size_t)w->n_lanes;
    FOR_EACH_LANE(lane, read_mask(w, EXEC)) {
        const uint8_t *from = places[lane];
        for (size_t i = 0; i < n_words; i++) memcpy(to + i * n_lanes + lane, from + 4 * i, 4);
    }
}

static void load_part(wave *w, int index, uint8_t *const *places, const format *f) {
    uint32_t *to = vgpr(w, index);
    FOR_EACH_LANE(lane, read_mask(w, EXEC)) {
        uint32_t value = places[lane][0] | (f->size == 2 ? (uint32_t)places[lane][1] << 8 : 0);
        if (f->is_signed) value = (uint32_t)signed_field(value, 8 * f->size);
        if (f->placement == LOW_HALF) value = pair_of(value, to[lane] >> 16);
        to[lane] = f->placement == HIGH_HALF ? pair_of(to[lane], value) : value;
    }
}

static void load(wave *w, int index, uint8_t *const *places, const format *f) {
    switch (f->size) {
    case 4: load_words(w, index, places, 1); break;
    case 8: load_words(w, index, places, 2); break;
    case 12: load_words(w, index, places, 3); break;
    case 16: load_words(w, index, places, 4); break;
    default: load_part(w, index, places, f);
    }
}

static void store(wave *w, int index, uint8_t *const *places, const format *f) {
    const uint32_t *from = vgpr(w, index);
    const size_t n_lanes = (size_t)w->n_lanes;
    FOR_EACH_LANE(lane, read_mask(w, EXEC)) {
        uint8_t *to = places[lane];
        const uint32_t part = from[lane] >> (f->placement == HIGH_HALF ? 16 : 0);
        for (size_t i = 0; i < f->size / 4; i++) memcpy(to + 4 * i, from + i * n_lanes + lane, 4);
        for (size_t i = 0; i < f->size % 4; i++) to[i] = (uint8_t)(part >> 8 * i);
    }
}

// `result` is NULL if the old values are not wanted.
static void update(wave *w, const atomic *op, uint8_t *const *places, const operand *result,
                   int first, int second) {
    FOR_EACH_LANE(lane, read_mask(w, EXEC)) {
        uint32_t old;
        memcpy(&old, places[lane], sizeof old);
        const uint32_t value = op->update(old, vgpr(w, first)[lane], vgpr(w, second)[lane]);
        memcpy(places[lane], &value, sizeof value);
        if (result) vgpr(w, result->index)[lane] = old;
    }
}

// ---- Global memory

// Lanes that read one range, or adjacent ones, are checked together.
static void locate(const uint64_t *addresses, uint64_t lanes, uint32_t size, access_kind kind,
                   uint8_t **places) {
    const uint64_t n_bytes = (uint64_t)__builtin_popcountll(lanes) * size;
    if (kind != ACCESS_WRITE) counted.bytes_loaded += n_bytes;
    if (kind != ACCESS_READ) counted.bytes_stored += n_bytes;
    while (lanes) {
        const uint64_t start = addresses[__builtin_ctzll(lanes)];
        uint64_t length = 0, rest = lanes;
        for (; rest && addresses[__builtin_ctzll(rest)] - start <= length; rest &= rest - 1) {
            const uint64_t end = addresses[__builtin_ctzll(rest)] - start + size;
            if (end > length) length = end;
        }
        uint8_t *host = memory_global(start, length, kind);
        FOR_EACH_LANE(lane, lanes & ~rest) {
            const uint64_t offset = addresses[lane] - start;
            places[lane] = host ? host + offset : nowhere;
        }
        lanes = rest;
    }
}

// An address is a vector of 64 bits, or a scalar base and a vector of 32. The base comes last.
static void locate_global(wave *w, const instruction *in, const operand *vector, uint32_t size,
                          access_kind kind, uint8_t **places) {
    const operand *base = &in->operands[in->n_operands - 1];
    const uint64_t start = read_scalar(w, base) + (uint64_t)(int64_t)in->offsets[0];
    const uint32_t *low = vgpr(w, vector->index), *high = low + w->n_lanes;
    uint64_t addresses[MOST_LANES] = {0};
    for (int lane = 0; lane < w->n_lanes; lane++)
        addresses[lane] = start + low[lane] + (base->kind == OFF ? (uint64_t)high[lane] << 32 : 0);
    locate(addresses, read_mask(w, EXEC), size, kind, places);
}

static void global_load(wave *w, const instruction *in) {
    const format *f = in->row;
    uint8_t *places[MOST_LANES];
    const bool is_coherent = in->words[0] >> 14 & 1; // glc
    if (is_coherent) races_acquire();
    locate_global(w, in, &in->operands[1], f->size, ACCESS_READ, places);
    load(w, in->operands[0].index, places, f);
}

static void global_store(wave *w, const instruction *in) {
    const format *f = in->row;
    uint8_t *places[MOST_LANES];
    locate_global(w, in, &in->operands[0], f->size, ACCESS_WRITE, places);
    store(w, in->operands[1].index, places, f);
}

static void global_atomic(wave *w, const instruction *in) {
    const bool returns = in->n_operands == 4;
    const operand *o = in->operands, *data = &o[returns + 1];
    uint8_t *places[MOST_LANES];
    locate_global(w, in, &o[returns], 4, ACCESS_ATOMIC, places);
    update(w, in->row, places, returns ? o : NULL, data->index, data->index + data->n_words - 1);
    if (returns && read_mask(w, EXEC)) races_take_ticket();
}

// A descriptor has a 48-bit address and then a size. RADV makes them for a shader's constant
// arrays.
static uint64_t described_address(const uint32_t *descriptor, uint32_t offset, uint32_t size) {
    if ((uint64_t)offset + size > descriptor[2])
        report("access outside a buffer: %u bytes are read at %u in constants, which have %u", size,
               offset, descriptor[2]);
    return (descriptor[0] | (uint64_t)(descriptor[1] & 0xffff) << 32) + offset;
}

static void buffer_load(wave *w, const instruction *in) {
    const format *f = in->row;
    const operand *o = in->operands;
    const uint32_t start = (uint32_t)read_scalar(w, &o[3]) + (uint32_t)in->offsets[0];
    uint64_t addresses[MOST_LANES] = {0};
    uint8_t *places[MOST_LANES];
    FOR_EACH_LANE(lane, read_mask(w, EXEC)) {
        const uint32_t offset = start + (uint32_t)read_lane(w, &o[1], lane);
        addresses[lane] = described_address(&w->sgprs[o[2].index], offset, f->size);
    }
    locate(addresses, read_mask(w, EXEC), f->size, ACCESS_READ, places);
    load(w, o[0].index, places, f);
}

// The hardware ignores the low two bits of a scalar address.
static void load_scalars(wave *w, const instruction *in, uint64_t address) {
    const uint32_t size = ((const format *)in->row)->size;
    const uint8_t *from = memory_global(address / 4 * 4, size, ACCESS_READ);
    memcpy(&w->sgprs[in->operands[0].index], from ? from : nowhere, size);
    counted.bytes_loaded += size;
}

static uint64_t scalar_offset(const wave *w, const instruction *in) {
    return read_scalar(w, &in->operands[2]) + (uint64_t)(int64_t)in->offsets[0];
}

static void scalar_load(wave *w, const instruction *in) {
    load_scalars(w, in, read_scalar(w, &in->operands[1]) + scalar_offset(w, in));
}

static void scalar_buffer_load(wave *w, const instruction *in) {
    const uint32_t *descriptor = &w->sgprs[in->operands[1].index];
    load_scalars(w, in, described_address(descriptor, (uint32_t)scalar_offset(w, in), 4));
}

// ---- Shared memory

static void locate_shared(wave *w, const operand *vector, uint32_t offset, uint32_t size,
                          access_kind kind, uint8_t **places) {
    const uint32_t *addresses = vgpr(w, vector->index);
    uint64_t distinct = read_mask(w, EXEC);
    uint32_t limit;
    uint8_t *memory = memory_shared(&limit);
    // The lanes of a matrix operand repeat the first row, which is then enough to check.
    if (distinct == UINT32_MAX &&
        !memcmp(addresses, addresses + ROW_LANES, sizeof(uint32_t[ROW_LANES])))
        distinct = low_bits(ROW_LANES);
    span spans[MOST_LANES];
    int n = 0;
    size_t end = 0;
    FOR_EACH_LANE(lane, distinct) {
        const size_t at = (uint32_t)(addresses[lane] + offset);
        if (n == 0 || (at != spans[n - 1].end && at + size != spans[n - 1].end))
            spans[n++].first = at;
        spans[n - 1].end = at + size;
        if (end < at + size) end = at + size;
    }
    if (end > limit) {
        report("access outside shared memory: it ends at %zu, of %u bytes", end, limit);
        for (int lane = 0; lane < w->n_lanes; lane++) places[lane] = nowhere;
        return;
    }
    for (int lane = 0; lane < w->n_lanes; lane++)
        places[lane] = memory + (addresses[lane] + offset) % MOST_SHARED_BYTES;
    races_check_shared(spans, n, kind);
}

static void shared_load(wave *w, const instruction *in) {
    const format *f = in->row;
    uint8_t *places[MOST_LANES];
    locate_shared(w, &in->operands[1], (uint32_t)in->offsets[0], f->size, ACCESS_READ, places);
    load(w, in->operands[0].index, places, f);
}

static void shared_load_two(wave *w, const instruction *in) {
    const format *f = in->row;
    uint8_t *places[2][MOST_LANES];
    for (int i = 0; i < 2; i++)
        locate_shared(w, &in->operands[1], (uint32_t)in->offsets[i], f->size, ACCESS_READ,
                      places[i]);
    for (int i = 0; i < 2; i++) load(w, in->operands[0].index + i * (int)f->size / 4, places[i], f);
}

// A store has one vector of data, or two.
static void shared_store(wave *w, const instruction *in) {
    const format *f = in->row;
    uint8_t *places[MOST_LANES];
    for (int i = 0; i < in->n_operands - 1; i++) {
        locate_shared(w, &in->operands[0], (uint32_t)in->offsets[i], f->size, ACCESS_WRITE, places);
        store(w, in->operands[1 + i].index, places, f);
    }
}

static void shared_atomic(wave *w, const instruction *in) {
    const bool returns = strstr(in->name, "_rtn") != NULL;
    const operand *o = in->operands;
    uint8_t *places[MOST_LANES];
    locate_shared(w, &o[returns], (uint32_t)in->offsets[0], 4, ACCESS_ATOMIC, places);
    update(w, in->row, places, returns ? o : NULL, o[returns + 1].index,
           o[in->n_operands - 1].index);
}

// ---- Binding

static const struct {
    const char *prefix;
    executor *run;
    unit unit;
    bool is_atomic;
    int stride; // its offsets count this many items; 0: they count bytes
} families[] = {
    {"global_load_", global_load, UNIT_LOAD, false, 0},
    {"global_store_", global_store, UNIT_STORE, false, 0},
    {"global_atomic_", global_atomic, UNIT_STORE, true, 0},
    {"buffer_load_", buffer_load, UNIT_LOAD, false, 0},
    {"s_load_", scalar_load, UNIT_LOAD, false, 0},
    {"s_buffer_load_", scalar_buffer_load, UNIT_LOAD, false, 0},
    {"ds_load_", shared_load, UNIT_SHARED, false, 0},
    {"ds_load_2addr_", shared_load_two, UNIT_SHARED, false, 1},
    {"ds_load_2addr_stride64_", shared_load_two, UNIT_SHARED, false, 64},
    {"ds_store_", shared_store, UNIT_SHARED, false, 0},
    {"ds_store_2addr_", shared_store, UNIT_SHARED, false, 1},
    {"ds_store_2addr_stride64_", shared_store, UNIT_SHARED, false, 64},
    {"ds_", shared_atomic, UNIT_SHARED, true, 0},
};

static const format *find_format(const char *name) {
    for (size_t i = 0; i < LENGTH_OF(formats); i++)
        if (strcmp(formats[i].name, name) == 0) return &formats[i];
    return NULL;
}

// In shared memory, add_rtn_u32 is add_u32 with a result.
static const atomic *find_atomic(const char *name) {
    const size_t n = strcspn(name, "_");
    const char *type = name + n + (starts_with(name + n, "_rtn") ? strlen("_rtn") : 0);
    for (size_t i = 0; i < LENGTH_OF(atomics); i++)
        if (strncmp(atomics[i].name, name, n) == 0 && strcmp(atomics[i].name + n, type) == 0)
            return &atomics[i];
    return NULL;
}

bool access_bind(instruction *in) {
    for (size_t i = 0; i < LENGTH_OF(families); i++) {
        if (!starts_with(in->name, families[i].prefix)) continue;
        const char *rest = in->name + strlen(families[i].prefix);
        const format *f = families[i].is_atomic ? NULL : find_format(rest);
        in->row = families[i].is_atomic ? (const void *)find_atomic(rest) : f;
        if (!in->row) continue;
        for (int j = 0; j < 2 && f && families[i].stride; j++)
            in->offsets[j] *= families[i].stride * (int)f->size;
        in->run = families[i].run;
        in->unit = families[i].unit;
        return true;
    }
    return false;
}
