// counts.c: writes the file of counts. README.md explains its columns.
#include "counts.h"
#include "memory.h"
#include "report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

counts counted;

static FILE *file;
static region *touched;
static uint64_t step;
static bool follows_barrier;

__attribute__((constructor)) static void open_file(void) {
    const char *path = getenv("RDNA_COUNTS");
    if (!path || !*path) return;
    file = fopen(path, "we");
    if (!file) fatal("cannot write RDNA_COUNTS, %s", path);
    fputs("step\tshader\tlanes\tgrid\tbarriers\tinstructions\tvector\tmatrix\tscalar\tloads\tstores"
          "\tshared\twaits\tbytes_loaded\tbytes_stored\tworkgroup_barriers\tbuffers\n",
          file);
}

void counts_pass_barrier(void) { follows_barrier = true; }

void counts_end_step(void) {
    step++;
    if (file && fflush(file) != 0) fatal("cannot write RDNA_COUNTS");
}

// ---- Distinct bytes

void footprint_close(footprint *f) {
    for (int i = 0; i < 2; i++) unreserve(f->bits[i], f->n_words * sizeof(uint64_t));
}

static void set_bits(uint64_t *words, uint64_t first, uint64_t last) {
    for (uint64_t i = first / 64; i <= last / 64; i++) {
        const uint64_t from = i == first / 64 ? UINT64_MAX << first % 64 : UINT64_MAX;
        words[i] |= i == last / 64 ? from & UINT64_MAX >> (63 - last % 64) : from;
    }
}

void counts_touch(region *r, uint64_t offset, uint64_t size, access_kind kind) {
    if (!file) return;
    footprint *f = &r->footprint;
    const uint64_t first = offset / CELL_BYTES, last = (offset + size - 1) / CELL_BYTES;
    if (!f->n_words) {
        f->n_words = r->size / CELL_BYTES / 64 + 1;
        for (int i = 0; i < 2; i++) f->bits[i] = reserve(f->n_words * sizeof(uint64_t));
    }
    if (f->end == 0) {
        f->first = first / 64;
        f->next_touched = touched;
        touched = r;
    }
    if (f->first > first / 64) f->first = first / 64;
    if (f->end <= last / 64) f->end = last / 64 + 1;
    if (kind != ACCESS_WRITE) set_bits(f->bits[0], first, last);
    if (kind != ACCESS_READ) set_bits(f->bits[1], first, last);
}

// Returns the bytes in one of a footprint's two sets, and empties it.
static uint64_t take_bytes(const footprint *f, int which) {
    uint64_t n_cells = 0, *words = f->bits[which];
    for (size_t i = f->first; i < f->end; i++) {
        if (!words[i]) continue;
        n_cells += (uint64_t)__builtin_popcountll(words[i]);
        words[i] = 0;
    }
    return n_cells * CELL_BYTES;
}

static void print_footprints(void) {
    for (; touched; touched = touched->footprint.next_touched) {
        footprint *f = &touched->footprint;
        fprintf(file, "%d:%s:%" PRIu64 ":%" PRIu64 ":%" PRIu64 "%s", touched->number,
                touched->is_mapped ? "mapped" : "device", touched->size, take_bytes(f, 0),
                take_bytes(f, 1), f->next_touched ? " " : "");
        f->end = 0;
    }
}

// ---- A line

static void print_line(const char *name) {
    const counts *c = &counted;
    uint64_t total = 0;
    for (int i = 0; i < N_UNITS; i++) total += c->instructions[i];
    fprintf(file, "%" PRIu64 "\t%s\t%d\t%ux%ux%u\t%d\t%" PRIu64, step, name, c->n_lanes, c->grid[0],
            c->grid[1], c->grid[2], follows_barrier, total);
    for (int i = 0; i < N_UNITS; i++) fprintf(file, "\t%" PRIu64, c->instructions[i]);
    fprintf(file, "\t%" PRIu64 "\t%" PRIu64 "\t%" PRIu64 "\t", c->bytes_loaded, c->bytes_stored,
            c->workgroup_barriers);
    print_footprints();
    fputc('\n', file);
}

void counts_finish(const char *name) {
    if (file) print_line(name);
    counted = (counts){0};
    follows_barrier = false;
}
