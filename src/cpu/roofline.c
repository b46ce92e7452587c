// roofline.c: measures the peak memory bandwidth and int8 arithmetic of the device's
// threads.
#include "cpu/context.h"
#include "os/os.h"

enum { ROOFLINE_ROUNDS = 8, ROOFLINE_ITERATIONS = 1 << 16, ROOFLINE_AHEAD = 6144 };

// Bytes to read: so many that no cache holds much of them, unless it also holds the model.
enum { ROOFLINE_LEAST_BYTES = 1 << 30, ROOFLINE_THREAD_BYTES = 64 << 20 };

// Runs ROOFLINE_ITERATIONS iterations of independent instructions, and returns their multiply-adds.
typedef double roofline_loop(void);

typedef struct roofline_test {
    const cpu *cpu;
    int n_streams;
    roofline_loop *loop;
    double deadline;
    _Atomic uint64_t amount;
} roofline_test;

// ---- Memory

// Reads the weights themselves. Each NUMA node's threads read that node's weights.
static void roofline_read(pool_thread *thread, void *context) {
    roofline_test *t = context;
    const cpu *c = t->cpu;
    const uint8_t *data = c->stores[thread->node].data;
    uint64_t size = c->stores[thread->node].size;
    for (int i = 0; c->config.mapped && i < c->net->gguf->n_files; i++) {
        const file *f = &c->net->gguf->files[i];
        uint64_t share = f->size / (uint64_t)c->n_nodes;
        if (share <= size) continue;
        data = f->memory + share * (uint64_t)thread->node;
        size = share;
    }
    uint64_t most = max_u64(ROOFLINE_LEAST_BYTES / thread->n_threads, ROOFLINE_THREAD_BYTES);
    size = min_u64(size / (uint64_t)thread->n_node_threads, most);
    data += size * (uint64_t)thread->node_rank;
    size /= (uint64_t)t->n_streams;
    for (uint64_t pass = 0; size > 0 && pass <= ROOFLINE_THREAD_BYTES / 8 / size; pass++) {
        for (uint64_t at = 0; at < size; at += CACHE_LINE) {
            for (int i = 0; i < t->n_streams; i++) {
                const uint8_t *line = data + (uint64_t)i * size + at;
                __builtin_prefetch(line + ROOFLINE_AHEAD, 0, 2);
                (void)*(const volatile uint8_t *)line;
            }
        }
        t->amount += size * (uint64_t)t->n_streams;
    }
}

// ---- Arithmetic

#define ROOFLINE_EACH(instructions)                                                                \
    ".irp r,0,1,2,3,4,5,6,7,8,9,10,11\n\t" instructions "\n\t.endr\n\t"

#if defined(__x86_64__)
#define ROOFLINE_LOOP(name, n_products, instructions)                                              \
    static double name(void) {                                                                     \
        int n = ROOFLINE_ITERATIONS;                                                               \
        __asm__ volatile(                                                                          \
            "vzeroall\n1:\n\t" ROOFLINE_EACH(instructions) "dec %0\n\tjnz 1b\n\tvzeroupper"        \
            : "+r"(n)                                                                              \
            :                                                                                      \
            : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",        \
              "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                       \
        return 12.0 * ROOFLINE_ITERATIONS * (n_products);                                          \
    }

// Without a dot instruction, the most that can be done is to sum pairs of products in 16 bits.
ROOFLINE_LOOP(roofline_avx2, 32,
              "vpmaddubsw %%ymm15,%%ymm14,%%ymm13\n\tvpaddw %%ymm13,%%ymm\\r,%%ymm\\r")
ROOFLINE_LOOP(roofline_avx512, 64,
              "vpmaddubsw %%zmm15,%%zmm14,%%zmm13\n\tvpaddw %%zmm13,%%zmm\\r,%%zmm\\r")
ROOFLINE_LOOP(roofline_vnni, 64, "vpdpbusd %%zmm15,%%zmm14,%%zmm\\r")
// vpdpbusd of ymm14 and ymm15, in numbers so that any assembler takes it.
ROOFLINE_LOOP(roofline_avx_vnni, 32,
              ".byte 0xc4, 0xc2 - (\\r >> 3 << 7), 0x0d, 0x50, 0xc7 + ((\\r & 7) << 3)")

static roofline_loop *roofline_find_loop(const kernels *k) {
    if (strncmp(k->name, "avx512-", strlen("avx512-")) == 0) return roofline_vnni;
    if (strcmp(k->name, "avx512") == 0) return roofline_avx512;
    if (k == avx_vnni_kernels()) return roofline_avx_vnni;
    return k == avx2_kernels() ? roofline_avx2 : NULL;
}
#elif defined(__aarch64__)
#define ROOFLINE_LOOP(name, n_products, instructions)                                              \
    static double name(void) {                                                                     \
        int n = ROOFLINE_ITERATIONS;                                                               \
        __asm__ volatile("1:\n\t" ROOFLINE_EACH(instructions) "subs %w0, %w0, 1\n\tb.ne 1b"        \
                         : "+r"(n)                                                                 \
                         :                                                                         \
                         : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9",       \
                           "v10", "v11");                                                          \
        return 12.0 * ROOFLINE_ITERATIONS * (n_products);                                          \
    }

// The last two are sdot and smmla of v30 and v31, in numbers so that any assembler takes them.
ROOFLINE_LOOP(roofline_neon, 8, "smlal v\\r\\().8h, v30.8b, v31.8b")
ROOFLINE_LOOP(roofline_dotprod, 16, ".inst 0x4e9f97c0 + \\r")
ROOFLINE_LOOP(roofline_i8mm, 32, ".inst 0x4e9fa7c0 + \\r")

static roofline_loop *roofline_find_loop(const kernels *k) {
    if (k == i8mm_kernels()) return roofline_i8mm;
    if (k == dotprod_kernels()) return roofline_dotprod;
    return k == neon_kernels() ? roofline_neon : NULL;
}
#else
static roofline_loop *roofline_find_loop(const kernels *k) {
    (void)k;
    return NULL;
}
#endif

#undef ROOFLINE_EACH
#undef ROOFLINE_LOOP

// All threads stop at one deadline, so that slow cores add their own speed and hold nothing up.
static void roofline_multiply(pool_thread *thread, void *context) {
    roofline_test *t = context;
    double n_done = 0;
    (void)thread;
    do n_done += t->loop();
    while (thread_seconds() < t->deadline);
    t->amount += (uint64_t)n_done;
}

static double roofline_rate(roofline_test *t, int n_threads, pool_job *job) {
    double began = thread_seconds();
    t->deadline = began + 0.01;
    t->amount = 0;
    pool_run(t->cpu->pool, n_threads, job, t);
    return (double)t->amount / (thread_seconds() - began);
}

// Takes the best round. The rounds try 1, 2, 4 and 8 streams of reads for each thread, since CPUs
// differ in which is fastest.
infer_peaks cpu_roofline(device *d) {
    const cpu *c = (const cpu *)d;
    roofline_test t = {.cpu = c, .loop = roofline_find_loop(c->kernels)};
    infer_peaks best = {0};
    for (int round = 0; round < ROOFLINE_ROUNDS; round++) {
        t.n_streams = 1 << round % 4;
        best.bytes = fmax(best.bytes, roofline_rate(&t, c->config.n_threads, roofline_read));
    }
    for (int round = 0; t.loop && round < ROOFLINE_ROUNDS; round++)
        best.multiply_adds = fmax(best.multiply_adds,
                                  roofline_rate(&t, c->config.n_threads_batch, roofline_multiply));
    return best;
}
