// key.h: the key that a cluster's machines share. It is text; white space around it does not count.
#ifndef KEY_H
#define KEY_H

#include "common/util.h"

// From the file if one is named, or else from INFER_KEY. With neither, `key` stays empty.
bool key_read(buffer *key, const char *path, infer_error *error);

// This user's stored key, which is made the first time.
bool key_provide(buffer *key, infer_error *error);

#endif
