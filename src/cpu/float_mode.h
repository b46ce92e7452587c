// float_mode.h: the floating-point mode in which the CPU device computes.
#ifndef INFER_FLOAT_MODE_H
#define INFER_FLOAT_MODE_H

#include "base/base.h"

// A decaying recurrent state passes through denormals, on which x86 is a hundred times slower.
// Setting the whole mode also keeps the host's rounding and traps out of the results.
#ifdef __x86_64__
enum { CPU_FLUSH_TO_ZERO = 0x9fc0 };

INFER_INLINE uint64_t cpu_swap_float_mode(uint64_t mode) {
    uint32_t before = 0, after = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(before) : "m"(after) : "memory");
    return before;
}
#elif defined(__aarch64__)
enum { CPU_FLUSH_TO_ZERO = 1 << 24 };

INFER_INLINE uint64_t cpu_swap_float_mode(uint64_t mode) {
    uint64_t before = 0;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
    return before;
}
#else
enum { CPU_FLUSH_TO_ZERO = 0 };

INFER_INLINE uint64_t cpu_swap_float_mode(uint64_t mode) { return mode; }
#endif

#endif
