// layout.h: finds where things are in a GGUF file, given its first bytes. It judges nothing: what
// the header means, and whether it is valid, is for the library to say.
#ifndef LAYOUT_H
#define LAYOUT_H

#include "common/util.h"

typedef struct layout {
    bool needs_more;          // the header goes on past the bytes that were given
    infer_bytes architecture; // the key general.architecture with its value; may be empty
    uint64_t data_start;      // where the weights begin in the file
    buffer vectors;           // of uint64_t: where each tensor of rank 1 is, from data_start on
} layout;

// The result points into `start`, and its vectors are for the caller to free.
layout layout_find(const buffer *start, uint64_t file_size);

#endif
