// report.c: prints faults with the place where they happened, and sets the exit status.
#include "report.h"
#include "wave.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_PRINTED = 40 };

static const char *shader;
static const wave *running;
static uint64_t n_reports;

void report_set_shader(const char *name) { shader = name; }
void report_set_wave(const wave *w) { running = w; }

static void print_message(const char *format, va_list arguments) {
    fputs("rdna: ", stderr);
    vfprintf(stderr, format, arguments);
    if (shader) fprintf(stderr, "\n    in %s", shader);
    if (running && running->instruction)
        fprintf(stderr, "\n    workgroup (%u, %u, %u), wave %d: %s", running->workgroup[0],
                running->workgroup[1], running->workgroup[2], running->index,
                running->instruction->text);
    fputc('\n', stderr);
}

static bool is_worth_printing(const char *format) {
    static struct {
        const char *format, *shader;
        const instruction *instruction;
    } printed[MOST_PRINTED];
    static int n_printed;
    const instruction *in = running ? running->instruction : NULL;
    if (n_printed == MOST_PRINTED) return false;
    for (int i = 0; i < n_printed; i++)
        if (printed[i].format == format && printed[i].shader == shader &&
            printed[i].instruction == in)
            return false;
    printed[n_printed].format = format;
    printed[n_printed].shader = shader;
    printed[n_printed++].instruction = in;
    return true;
}

void report(const char *format, ...) {
    n_reports++;
    if (!is_worth_printing(format)) return;
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
}

void fatal(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    fflush(NULL);
    _exit(REPORT_STATUS);
}

__attribute__((destructor)) static void fail_at_exit(void) {
    if (n_reports) fatal("%llu faults were found", (unsigned long long)n_reports);
}

void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) fatal("no memory for %zu bytes", size);
    return memory;
}

void *reserve(size_t size) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED) fatal("no address space for %zu bytes", size);
    return memory;
}

void unreserve(void *memory, size_t size) {
    if (memory) munmap(memory, size);
}
