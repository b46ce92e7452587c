// rank.h: floats as integers that sort from the highest down.
#ifndef INFER_RANK_H
#define INFER_RANK_H

#include "base/number.h"

// Equal values, the two zeros included, get equal ranks. Only a NaN can get 0.
INFER_INLINE uint32_t float_rank(float value) {
    uint32_t bits = float_to_bits(value + 0.0F);
    return bits ^ ((bits >> 31) - 1) >> 1;
}

#endif
