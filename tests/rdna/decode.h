// decode.h: turns machine code into instructions that are ready to run.
#ifndef RDNA_DECODE_H
#define RDNA_DECODE_H

#include "wave.h"

// Returns the instruction at `code`, where `n_left` bytes can be read. It lives as long as the
// process. An unknown instruction ends the program.
const instruction *decode(const uint8_t *code, uint64_t n_left, int n_lanes);

// Fills in the name, operands and modifiers from a line of assembly, which it cuts up.
void parse(instruction *in, char *line);

#endif
