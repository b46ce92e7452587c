#include "edited_model.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

enum { EDIT_OFFSET = 4200 }; // in the tensor: just past its first sample

void edit_model(const char *source, const char *path, const char *tensor, size_t n_bytes) {
    arena a = {0};
    gguf g;
    struct stat status;
    size_t size = 0;
    uint8_t *bytes = check_read_file(source, &size);
    if (!gguf_open(&g, &(gguf_source){.path = source}, &a, NULL) || stat(source, &status) != 0)
        abort();
    for (size_t i = 0; i < n_bytes; i += 2)
        bytes[gguf_find_tensor(&g, tensor)->offset + EDIT_OFFSET + i] ^= 0x10;
    scratch_write(path, bytes, size);
    utimensat(AT_FDCWD, path, (struct timespec[]){status.st_atim, status.st_mtim}, 0);
    poll(NULL, 0, 25);
    gguf_close(&g);
    arena_free(&a);
    free(bytes);
}
