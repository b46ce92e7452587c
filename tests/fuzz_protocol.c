// The libFuzzer target that `make fuzz` runs. Its last argument is the corpus, which it seeds.
#include "fuzzing.h"

#include "scratch.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerInitialize(const int *argc, char ***argv) {
    const char *corpus = (*argv)[*argc - 1];
    fuzz_start();
    if (*argc < 2 || disk_file_size(corpus) >= 0 || !disk_make_folders(corpus, NULL)) return 0;
    for (int i = 0; i < N_FUZZ_READERS; i++) {
        buffer seed = fuzz_seed(i);
        scratch_write(disk_join(corpus, "seed-", (char[]){(char)('0' + i), 0}).text, seed.data,
                      seed.size);
        buffer_free(&seed);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (fuzz_one(data, size).code == INFER_OK) abort();
    return 0;
}
