#include "edited_model.h"

#include <poll.h>

enum { EDIT_OFFSET = 4200 }; // in the tensor: just past its first sample

void edit_model(const char *source, const char *path, const char *tensor, size_t n_bytes) {
    arena a = {0};
    gguf g;
    system_status status;
    size_t size = 0;
    uint8_t *bytes = check_read_file(source, &size);
    if (!gguf_open(&g, &(gguf_source){.path = source}, &a, NULL) ||
        system_describe_path(source, &status))
        abort();
    for (size_t i = 0; i < n_bytes; i += 2)
        bytes[gguf_find_tensor(&g, tensor)->offset + EDIT_OFFSET + i] ^= 0x10;
    scratch_write(path, bytes, size);
    system_set_time(path, status.modified);
    poll(NULL, 0, 25);
    gguf_close(&g);
    arena_free(&a);
    free(bytes);
}
