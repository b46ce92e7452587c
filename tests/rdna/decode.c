// decode.c: disassembles with the LLVM that comes with Mesa, and finds each instruction's family.
// Each distinct encoding is decoded once.
#include "decode.h"
#include "report.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { N_BUCKETS = 1 << 18, LINE_SIZE = 400 };

typedef struct known {
    struct known *next;
    int n_lanes;
    instruction instruction;
} known;

static known *buckets[N_BUCKETS];

// RADV links LLVM, so it is loaded by the time that there is any code.
static void *llvm_function(const char *name) {
    static void *driver;
    if (!driver) driver = dlopen("libvulkan_radeon.so", RTLD_NOW);
    void *function = driver ? dlsym(driver, name) : NULL;
    if (!function) fatal("RADV's LLVM has no %s", name);
    return function;
}

static void *new_disassembler(int n_lanes) {
    static const char *const parts[] = {"LLVMInitializeAMDGPUTargetInfo",
                                        "LLVMInitializeAMDGPUTargetMC",
                                        "LLVMInitializeAMDGPUDisassembler"};
    for (size_t i = 0; i < LENGTH_OF(parts); i++) ((void (*)(void))llvm_function(parts[i]))();
    void *(*create)(const char *, const char *, const char *, void *, int, void *, void *) =
        llvm_function("LLVMCreateDisasmCPUFeatures");
    const char *features = n_lanes == 64 ? "+wavefrontsize64" : "+wavefrontsize32";
    void *disassembler = create("amdgcn-mesa-mesa3d", "gfx1151", features, NULL, 0, NULL, NULL);
    if (!disassembler) fatal("RADV's LLVM cannot disassemble for gfx1151");
    return disassembler;
}

// Returns the instruction's size in bytes, or 0.
static int disassemble(const uint32_t words[3], int n_lanes, char line[LINE_SIZE]) {
    static void *disassemblers[2];
    static size_t (*print)(void *, const void *, uint64_t, uint64_t, char *, size_t);
    void **disassembler = &disassemblers[n_lanes == 64];
    if (!*disassembler) *disassembler = new_disassembler(n_lanes);
    if (!print) print = llvm_function("LLVMDisasmInstruction");
    return (int)print(*disassembler, words, 3 * sizeof *words, 0, line, LINE_SIZE);
}

static void bind(instruction *in, char *line) {
    parse(in, line);
    if (vector_bind(in)) return;
    // Only vector instructions apply these modifiers.
    bool is_plain = !in->dpp.is_used && !in->clamps && in->scale == 0;
    for (int i = 0; i < in->n_operands; i++)
        is_plain &= !in->operands[i].negated && !in->operands[i].absolute;
    if (!is_plain || !(control_bind(in) || scalar_bind(in) || wide_bind(in) ||
                       cross_lane_bind(in) || matrix_bind(in) || access_bind(in)))
        fatal("unknown instruction %s: %s", in->name, in->text);
}

// LLVM does not know that every 16-bit instruction can use the high halves of registers. This
// clears the bits that select them, which vector.c reads for itself.
static void select_low_halves(uint32_t words[3]) {
    enum { VOP3 = 0x35, VOP1 = 0x3f, VOPC = 0x3e, DPP8 = 233, DPP8_FI = 234, DPP16 = 250 };
    const uint32_t encoding = words[0] >> 25, source = words[0] & 511;
    if (words[0] >> 26 == VOP3) words[0] &= ~(15U << 11);
    if (encoding > VOP1) return;
    if (encoding != VOPC) words[0] &= ~(128U << 17);
    if (encoding != VOP1) words[0] &= ~(128U << 9);
    if (source >= 256) words[0] &= ~128U;
    if (source == DPP8 || source == DPP8_FI || source == DPP16) words[1] &= ~128U;
}

static void decode_words(instruction *in, int n_lanes) {
    char line[LINE_SIZE];
    const uint32_t *words = in->words;
    in->size = disassemble(words, n_lanes, line);
    if (!in->size) {
        uint32_t plain[3] = {words[0], words[1], words[2]};
        select_low_halves(plain);
        in->size = disassemble(plain, n_lanes, line);
    }
    if (!in->size) fatal("unknown instruction %08x %08x", words[0], words[1]);
    char *start = line + strspn(line, " \t"), *joint = strstr(start, " :: ");
    in->text = memcpy(allocate(strlen(start) + 1), start, strlen(start));
    if (joint) {
        *joint = '\0';
        instruction *second = allocate(sizeof *second);
        *second = *in;
        bind(second, joint + strlen(" :: "));
        in->second = second;
    }
    bind(in, start);
}

static known **bucket_of(const uint32_t *words, int size) {
    uint64_t hash = 0;
    for (int i = 0; i < size / 4; i++) hash = (hash + words[i]) * 0x9e3779b97f4a7c15;
    return &buckets[(hash >> 32) % N_BUCKETS];
}

const instruction *decode(const uint8_t *code, uint64_t n_left, int n_lanes) {
    uint32_t words[3] = {0};
    memcpy(words, code, n_left < sizeof words ? n_left : sizeof words);
    // No encoding is a prefix of another, so each size can be tried in turn.
    for (int size = 4; size <= (int)sizeof words; size += 4)
        for (const known *k = *bucket_of(words, size); k; k = k->next)
            if (k->n_lanes == n_lanes && k->instruction.size == size &&
                memcmp(k->instruction.words, words, (size_t)size) == 0)
                return &k->instruction;
    known *k = allocate(sizeof *k);
    memcpy(k->instruction.words, words, sizeof words);
    decode_words(&k->instruction, n_lanes);
    known **bucket = bucket_of(words, k->instruction.size);
    k->n_lanes = n_lanes;
    k->next = *bucket;
    *bucket = k;
    return &k->instruction;
}
