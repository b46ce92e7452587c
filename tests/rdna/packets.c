// packets.c: the command processor. It runs the PM4 packets that RADV puts in a compute queue.
#include "dispatch.h"
#include "memory.h"
#include "report.h"

#include <time.h>

// The registers of compute shaders, numbered as in the packets that set them.
enum {
    COMPUTE_START_X = 0x204,
    COMPUTE_NUM_THREAD_X = 0x207,
    COMPUTE_PGM_LO = 0x20c,
    COMPUTE_PGM_HI = 0x20d,
    COMPUTE_PGM_RSRC1 = 0x212,
    COMPUTE_PGM_RSRC2 = 0x213,
    COMPUTE_USER_DATA_0 = 0x240,
    N_REGISTERS = 0x400,
};

// The bits of a dispatch's initiator.
enum {
    PARTIAL_TG_EN = 1 << 1,
    FORCE_START_AT_000 = 1 << 2,
    USE_THREAD_DIMENSIONS = 1 << 5,
    CS_W32_EN = 1 << 15,
};

static uint32_t registers[N_REGISTERS];

// Each handler gets the words that follow the packet's header.
typedef void handler(const uint32_t *p, uint32_t n);

static uint64_t address_at(const uint32_t *p) { return p[0] | (uint64_t)p[1] << 32; }

static void set_register(uint32_t index, uint32_t value) {
    if ((index & 0xffff) >= N_REGISTERS) fatal("unknown register %#x", index);
    registers[index & 0xffff] = value;
}

static void set_range(const uint32_t *p, uint32_t n) {
    for (uint32_t i = 1; i < n; i++) set_register(p[0] + i - 1, p[i]);
}

static void set_pairs(const uint32_t *p, uint32_t n) {
    for (uint32_t i = 0; i + 1 < n; i += 2) set_register(p[i], p[i + 1]);
}

static void set_packed_pairs(const uint32_t *p, uint32_t n) {
    for (uint32_t i = 1; i + 2 < n; i += 3) {
        set_register(p[i], p[i + 1]);
        set_register(p[i] >> 16, p[i + 2]);
    }
}

// Only RADV's own shaders have partial workgroups, which tells them from the program's.
static void dispatch_direct(const uint32_t *p, uint32_t n) {
    (void)n;
    const uint32_t initiator = p[3], resources = registers[COMPUTE_PGM_RSRC2];
    dispatch d = {
        .is_driver = initiator & PARTIAL_TG_EN,
        .code = (uint64_t)registers[COMPUTE_PGM_HI] << 40 | (uint64_t)registers[COMPUTE_PGM_LO]
                                                                << 8,
        .n_lanes = initiator & CS_W32_EN ? 32 : 64,
        .mode = registers[COMPUTE_PGM_RSRC1] >> 12 & 255,
        .shared_bytes = (resources >> 15 & 511) * 512,
        .arguments = &registers[COMPUTE_USER_DATA_0],
        .n_arguments = resources >> 1 & 31,
        .takes_wave_index = resources >> 10 & 1,
    };
    d.name = d.is_driver ? "copy" : loader_next_dispatch();
    for (int axis = 0; axis < 3; axis++) {
        const uint32_t threads = registers[COMPUTE_NUM_THREAD_X + axis];
        d.first[axis] = initiator & FORCE_START_AT_000 ? 0 : registers[COMPUTE_START_X + axis];
        d.end[axis] = p[axis];
        d.size[axis] = threads & 0xffff;
        d.last_size[axis] = d.is_driver ? threads >> 16 : d.size[axis];
        d.takes_workgroup[axis] = resources >> (7 + axis) & 1;
    }
    if (resources & 1) fatal("%s uses scratch memory: it spills, or indexes a large array", d.name);
    if (initiator & USE_THREAD_DIMENSIONS) fatal("unknown dispatch, which counts threads");
    dispatch_run(&d);
}

// A barrier waits for all earlier shaders. The caches that it also flushes are not emulated.
static void event_write(const uint32_t *p, uint32_t n) {
    enum { CS_PARTIAL_FLUSH = 7 };
    (void)n;
    if ((p[0] & 63) != CS_PARTIAL_FLUSH) return;
    races_pass_barrier();
    counts_pass_barrier();
}

// A small copy or fill. One with no destination only prefetches.
static void dma_data(const uint32_t *p, uint32_t n) {
    enum { SOURCE_IS_DATA = 2, NO_DESTINATION = 2 };
    (void)n;
    const uint32_t size = p[5] & 0x3ffffff;
    const bool fills = (p[0] >> 29 & 3) == SOURCE_IS_DATA;
    if (size == 0 || (p[0] >> 20 & 3) == NO_DESTINATION) return;
    report_set_shader("copy");
    memory_trust(true);
    races_begin_dispatch("copy");
    races_begin_workgroup();
    races_begin_phase();
    races_begin_turn();
    const uint8_t *from = fills ? NULL : memory_global(address_at(p + 1), size, ACCESS_READ);
    uint8_t *to = memory_global(address_at(p + 3), size, ACCESS_WRITE);
    if (to && from) memmove(to, from, size);
    for (uint32_t i = 0; to && fills && i < size; i++) to[i] = (uint8_t)(p[1] >> i % 4 * 8);
    counted.bytes_loaded = fills ? 0 : size;
    counted.bytes_stored = size;
    counts_finish("copy");
    report_set_shader(NULL);
}

static void write_data(const uint32_t *p, uint32_t n) {
    const size_t size = (n - 3) * sizeof *p;
    const bool is_register = (p[0] >> 8 & 15) == 0;
    if (!is_register) memcpy(memory_raw(address_at(p + 1), size), p + 3, size);
}

// Writes a fence's value, or a timestamp of the host's clock at 100 MHz.
static void release_memory(const uint32_t *p, uint32_t n) {
    enum { NOTHING, WORD, TWO_WORDS, TIMESTAMP };
    (void)n;
    const uint32_t what = p[1] >> 29;
    const size_t size = what == WORD ? 4 : 8;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const uint64_t ticks = (uint64_t)now.tv_sec * 100000000 + (uint64_t)now.tv_nsec / 10;
    const uint64_t value = what == TIMESTAMP ? ticks : address_at(p + 4);
    if (what != NOTHING) memcpy(memory_raw(address_at(p + 2), size), &value, size);
}

static void ignore(const uint32_t *p, uint32_t n) { (void)p, (void)n; }

enum { NOP = 0x10, INDIRECT_BUFFER = 0x3f };

static handler *const handlers[256] = {
    [NOP] = ignore,
    [0x15] = dispatch_direct,
    [0x37] = write_data,
    [0x3c] = ignore, // WAIT_REG_MEM: all that it could wait for has happened
    [0x46] = event_write,
    [0x49] = release_memory,
    [0x50] = dma_data,
    [0x58] = ignore,           // ACQUIRE_MEM, which invalidates caches
    [0x76] = set_range,        // SET_SH_REG
    [0x79] = ignore,           // SET_UCONFIG_REG
    [0x9b] = set_range,        // SET_SH_REG_INDEX
    [0xba] = set_pairs,        // SET_SH_REG_PAIRS
    [0xbb] = set_packed_pairs, // SET_SH_REG_PAIRS_PACKED
    [0xbd] = set_packed_pairs, // SET_SH_REG_PAIRS_PACKED_N
};

void packets_run(uint64_t address, uint32_t n_words) {
    const uint32_t *p = (const uint32_t *)memory_raw(address, n_words * sizeof *p);
    for (const uint32_t *end = p + n_words; p < end;) {
        const uint32_t header = *p++, opcode = header >> 8 & 255;
        const uint32_t n = ((header >> 16) + 1) & 0x3fff; // a NOP can have no body
        if (header >> 30 != 3 || n > end - p) fatal("unknown packet %#x", header);
        if (opcode == INDIRECT_BUFFER) {
            const bool is_chained = p[2] >> 20 & 1;
            packets_run(address_at(p), p[2] & 0xfffff);
            if (is_chained) return;
        } else if (handlers[opcode]) {
            handlers[opcode](p, n);
        } else {
            fatal("unknown packet %#x", header);
        }
        p += n;
    }
}
