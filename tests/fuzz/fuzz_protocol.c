// The frame parsers under libFuzzer.
#include "protocol_fuzzer.h"

#include "fuzz_corpus.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    fuzz_start();
    for (int i = 0; i < N_FUZZ_READERS; i++) {
        buffer seed = fuzz_seed(i);
        corpus_add(*argc, *argv, (size_t)i, seed.data, seed.size);
        buffer_free(&seed);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (fuzz_one(data, size).code == INFER_OK) abort();
    return 0;
}
