// races.h: finds accesses to the same memory that nothing puts in order.
//
// Waves run one at a time, each until its next barrier, and each such turn has a stamp from one
// clock. For every two bytes, a shadow keeps the stamps of a write, a read and an atomic. A stamp
// is unordered with the running wave if it is of another workgroup since the last barrier between
// dispatches, or of another wave since the workgroup's last barrier. So a race is found whichever
// access ran first, and whether or not it changed a result.
#ifndef RDNA_RACES_H
#define RDNA_RACES_H

#include "number.h"

enum { CELL_BYTES = 2, MOST_SHARED_BYTES = 1 << 16 };

typedef enum access_kind { ACCESS_READ, ACCESS_WRITE, ACCESS_ATOMIC, N_ACCESSES } access_kind;

typedef int32_t stamp;

// A range of bytes in a buffer or in shared memory.
typedef struct span {
    size_t first, end;
} span;

typedef struct shadow {
    stamp *stamps[N_ACCESSES];
    bool has_atomics;
} shadow;

void shadow_open(shadow *s, uint64_t n_bytes);
void shadow_close(shadow *s, uint64_t n_bytes);

// The events that move the clock. A copy is a dispatch with one workgroup, phase and turn.
void races_pass_barrier(void);
void races_begin_dispatch(const char *name);
void races_begin_workgroup(void);
void races_begin_phase(void); // at the workgroup's start, and after each of its barriers
void races_begin_turn(void);

// A counter in global memory can put workgroups in order. One that has an atomic's result, and then
// bypasses or invalidates its cache, is taken to follow the dispatch's earlier workgroups.
void races_take_ticket(void);
void races_acquire(void);

// These check accesses, report what is wrong with them, and record them.
void races_check_global(shadow *s, span range, access_kind kind, int buffer);
void races_check_shared(const span *spans, int n, access_kind kind);

#endif
