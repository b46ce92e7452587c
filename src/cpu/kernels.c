// kernels.c: chooses the kernel tier.
#include "cpu/kernels.h"

#include "os/os.h"

enum { KERNELS_MAX_TIERS = 5 };

#ifdef __x86_64__
#include <cpuid.h>

enum { KERNELS_AVX_VNNI = 1 << 4, KERNELS_AVX512_BF16 = 1 << 5 }; // in eax of CPUID leaf 7.1

// vdpbf16ps is used on AMD's cores only, where it was measured to be faster than two FMAs.
static bool kernels_is_amd(void) {
    unsigned vendor = 0;
    return __get_cpuid_max(0, &vendor) > 0 && vendor == signature_AMD_ebx;
}

// Lists the SIMD tiers that this CPU runs, slowest first. A tier needs its instructions, and an
// operating system that saves its registers.
static int kernels_list_simd(const kernels **tiers) {
    unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics) return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if ((saved & 0x06) != 0x06 || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return 0;
    const bool has_avx512 = (saved & 0xe0) == 0xe0 && (b & avx512) == avx512;
    const bool has_vnni = c & bit_AVX512VNNI;
    unsigned more = 0;
    if (a > 0) __get_cpuid_count(7, 1, &more, &b, &c, &d);

    int n = 0;
    tiers[n++] = avx2_kernels();
    if (more & KERNELS_AVX_VNNI && avx_vnni_kernels()) tiers[n++] = avx_vnni_kernels();
    if (!has_avx512) return n;
    if (has_vnni) tiers[n++] = avx512_vnni_kernels();
    if (WITH_ALL_KERNELS && !has_vnni) tiers[n++] = avx512_kernels();
    if (WITH_ALL_KERNELS && has_vnni && more & KERNELS_AVX512_BF16 && kernels_is_amd())
        tiers[n++] = avx512_bf16_kernels();
    return n;
}
#elif defined(__aarch64__)
static int kernels_list_simd(const kernels **tiers) {
    const arm_features features = machine_arm_features();
    tiers[0] = neon_kernels();
    tiers[1] = dotprod_kernels();
    tiers[2] = i8mm_kernels();
    if (!features.has_dotprod) return 1;
    return features.has_i8mm ? 3 : 2;
}
#else
static int kernels_list_simd(const kernels **tiers) {
    (void)tiers;
    return 0;
}
#endif

const kernels *kernels_find(const char *isa, infer_error *err) {
    const kernels *tiers[KERNELS_MAX_TIERS] = {scalar_kernels()};
    int n_tiers = 1 + kernels_list_simd(tiers + 1);
    if (!isa) return tiers[n_tiers - 1];
    for (int i = 0; i < n_tiers; i++)
        if (strcmp(isa, tiers[i]->name) == 0) return tiers[i];
    if (strcmp(isa, "avx512") == 0 && strncmp(tiers[n_tiers - 1]->name, isa, strlen(isa)) == 0)
        return tiers[n_tiers - 1]; // the best of the AVX-512 tiers
    char known[128] = "";
    for (int i = 0; i < n_tiers; i++) list_append(known, sizeof known, tiers[i]->name);
    error_set(err, INFER_ERROR_UNSUPPORTED,
              "kernel tier '%.40s' is not one that this CPU runs%s: %s", isa,
              WITH_ALL_KERNELS ? "" : " in this build (INFER_MINIMAL)", known);
    return NULL;
}
