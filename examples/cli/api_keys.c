// api_keys.c: see api_keys.h. As in llama-server, the sources add up.
#include "cli/api_keys.h"

#include "cli/key.h"

#include <stdlib.h>
#include <string.h>

// The keys have commas between them, and one that holds a comma stands in double quotes.
static void add_list(buffer *keys, const char *list) {
    for (const char *at = list; *(at += strspn(at, ", \t\r\n"));) {
        const char *closing = *at == '"' ? strchr(at + 1, '"') : NULL;
        const char *start = closing ? at + 1 : at;
        size_t size = closing ? (size_t)(closing - start) : strcspn(at, ",\n");
        key_add_line(keys, start, size);
        at = closing ? closing + 1 : at + size;
    }
}

bool api_keys_read(buffer *keys, const cli_options *options, infer_error *error) {
    const char *listed = getenv("LLAMA_API_KEY"), *path = getenv("LLAMA_ARG_API_KEY_FILE");
    const text_list *files = &options->api_key_files;
    if (listed) add_list(keys, listed);
    if (options->api_key) add_list(keys, options->api_key);
    if (path && !key_add_file(keys, path, error)) {
        failure_prefix(error, "LLAMA_ARG_API_KEY_FILE");
        return false;
    }
    for (int i = 0; i < files->count; i++)
        if (!key_add_file(keys, files->values[i], error)) return false;
    if (keys->failed) return FAILURE_MEMORY(error);

    const char *source = files->count       ? files->values[0]
                         : options->api_key ? "--api-key"
                         : listed           ? "LLAMA_API_KEY"
                                            : path;
    return keys->size || !source || FAILURE(error, INFER_ERROR_ARGUMENT, "%s holds no key", source);
}
