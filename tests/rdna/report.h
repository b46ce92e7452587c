// report.h: how the emulator says that something is wrong. Either way the program's exit status is
// REPORT_STATUS.
#ifndef RDNA_REPORT_H
#define RDNA_REPORT_H

#include <stddef.h>

enum { REPORT_STATUS = 70 };

// Names the shader and the wave that later messages are about. Either may be NULL.
struct wave;
void report_set_shader(const char *name);
void report_set_wave(const struct wave *w);

// Reports a fault of the program, and goes on. A repeat by the same instruction is not printed.
__attribute__((format(printf, 1, 2), cold)) void report(const char *format, ...);

// Ends the program, when the emulator cannot go on.
__attribute__((format(printf, 1, 2), cold)) _Noreturn void fatal(const char *format, ...);

// These return zeroed memory, or end the program. A reservation is paged in as it is touched.
void *allocate(size_t size);
void *reserve(size_t size);
void unreserve(void *memory, size_t size);

#endif
