// api_keys.h: the keys of which a server's clients must send one.
#ifndef API_KEYS_H
#define API_KEYS_H

#include "cli/flags.h"

// Gathers the keys of --api-key, --api-key-file and llama-server's variables for them, one to a
// line. It fails if any of these is given and there is no key. With none, `keys` stays empty.
bool api_keys_read(buffer *keys, const cli_options *options, infer_error *error);

#endif
