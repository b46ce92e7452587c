// scale_search.h: finds the scales and codes that stand for 256 weights with the least error.
//
// The weights are cut into groups, each with its own scale, and perhaps its own min:
//
//     weight = scale * level + min
//
// In Q4_0 and its like, those are F16 numbers. In a K-quant they are small multiples of two F16
// units, which the 256 weights share.
#ifndef SCALE_SEARCH_H
#define SCALE_SEARCH_H

#include "infer.h"

enum { SUPER_BLOCK = 256, MAX_GROUPS = 16 };

// What a format can express, and how widely to search.
typedef struct quant_grid {
    int group_size;        // 16 or 32
    int lowest, highest;   // levels. If the lowest is 0, the groups have mins.
    bool has_iq4_levels;   // there are 16 uneven levels, and not every integer
    int farthest_multiple; // of a unit, such as 63 or -128; 0: the scales are F16 numbers

    // The first pass tries n_tries scales. They put a group's extreme weight, or the width of its
    // range, at `first` levels from 0, and then at `step` more each time.
    int n_tries;
    float first, step;
    int reach; // the second pass tries the multiples that are this close to the best scale
} quant_grid;

typedef struct quantized_run {
    uint8_t codes[SUPER_BLOCK];                 // the indices of the levels, from 0 for the lowest
    float scales[MAX_GROUPS], mins[MAX_GROUPS]; // F16 numbers, or else the multiples
    float scale_unit, min_unit;                 // F16 numbers; min_unit is never positive
} quantized_run;

// The weights must be finite, and within SEARCH_LIMIT so that F16 holds their scales and mins.
// Each one's squared error counts `importance` times, which is at least 1.
#define SEARCH_LIMIT 16384
void search_scales(const quant_grid *grid, const float *weights, const float *importance,
                   quantized_run *result);

#endif
