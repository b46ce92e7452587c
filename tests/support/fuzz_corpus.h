// fuzz_corpus.h: what libFuzzer targets share. The last argument of each is its corpus.
#ifndef FUZZ_CORPUS_H
#define FUZZ_CORPUS_H

#include "scratch.h"

// Does nothing if the last argument is a file, which is one input to run again.
void corpus_add(int argc, char **argv, size_t number, const void *seed, size_t size);

#endif
