// quantize.h: the encoders of the formats whose scales are searched for. Each takes rows of whole
// blocks, from which it also judges the columns, so it does best with dozens of rows at once.
#ifndef QUANTIZE_H
#define QUANTIZE_H

#include <stddef.h>

typedef void quantizer(const float *values, size_t n_rows, size_t columns, void *bytes);

quantizer quantize_q4_0, quantize_q5_0, quantize_q5_1, quantize_iq4_nl;
quantizer quantize_q4_k, quantize_q5_k, quantize_q6_k, quantize_iq4_xs;

#endif
