// counts.h: what each dispatch did. If RDNA_COUNTS names a file, each gets a line in it.
#ifndef RDNA_COUNTS_H
#define RDNA_COUNTS_H

#include "races.h"
#include "wave.h"

typedef struct counts {
    uint32_t grid[3];
    int n_lanes;
    uint64_t instructions[N_UNITS];      // each is counted once for a wave
    uint64_t bytes_loaded, bytes_stored; // in global memory, summed over the active lanes
    uint64_t workgroup_barriers;         // each is counted once for a workgroup
} counts;

// The counts of the dispatch that is running.
extern counts counted;

// The bytes of one buffer that the dispatch has read, and written: a bit for each cell.
typedef struct footprint {
    uint64_t *bits[2];
    size_t n_words;
    size_t first, end; // the words that may have a bit set; none if `end` is 0
    struct region *next_touched;
} footprint;

void footprint_close(footprint *f);
void counts_touch(struct region *r, uint64_t offset, uint64_t size, access_kind kind);

// Writes the line of a dispatch or a copy, and starts afresh.
void counts_finish(const char *name);

// A barrier between dispatches is counted with the next one.
void counts_pass_barrier(void);

// A step ends when the host waits for the GPU.
void counts_end_step(void);

#endif
