#include "fuzz_corpus.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

void corpus_add(int argc, char **argv, size_t number, const void *seed, size_t size) {
    const char *corpus = argv[argc - 1];
    if (argc < 2 || *corpus == '-' || disk_file_size(corpus) >= 0) return;
    if (!disk_make_folders(corpus, NULL)) abort();
    char name[32];
    snprintf(name, sizeof name, "seed-%zu", number);
    scratch_write(disk_join(corpus, name, "").text, seed, size);
}
