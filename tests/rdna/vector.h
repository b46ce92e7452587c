// vector.h: what vector.c, which runs the vector ALU, knows of each instruction.
#ifndef RDNA_VECTOR_H
#define RDNA_VECTOR_H

#include "wave.h"

// Computes PASS_LANES results. `first` is the number of the first lane.
typedef void lane_function(uint32_t *restrict out, const uint32_t *as, const uint32_t *bs,
                           const uint32_t *cs, uint32_t first);

// A row's `types` has a letter for its result, and one for each source. vector.c widens the sources
// to 32 bits and narrows the result, so a lane function sees only words.
enum {
    TYPE_WORD = 'w',      // an integer of 32 bits
    TYPE_FLOAT = 'f',     // f32
    TYPE_HALF = 'h',      // f16, seen as a float
    TYPE_HALF_BITS = 'b', // f16, seen as its bits
    TYPE_HALF_PAIR = 'p', // two f16, seen as their bits
    TYPE_UNSIGNED = 'u',  // 16 bits
    TYPE_SIGNED = 's',    // 16 bits with a sign
    TYPE_MASK = 'm',      // a bit for each lane in scalar registers, seen as 0 or 1
};

typedef struct vector_row {
    const char *name, *types;
    lane_function *compute;
    lane_function *carry; // computes a second result, a mask; or NULL
} vector_row;

// Returns NULL if there is no such row.
const vector_row *vector_find(const char *name);

#endif
