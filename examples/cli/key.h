// key.h: key files, and the key that a cluster's machines share. A key is text, and white space
// around it does not count.
#ifndef KEY_H
#define KEY_H

#include "common/util.h"

// Adds a line to `keys`, unless the text is blank. The last line has no line end.
void key_add_line(buffer *keys, const char *text, size_t size);

// Adds each line of a file, without comments: lines that start with #, ; or //, and the rest of a
// line from a # that follows a blank.
bool key_add_file(buffer *keys, const char *path, infer_error *error);

// Reads the key from the file if one is named, or else from INFER_KEY. With neither, `key` stays
// empty.
bool key_read(buffer *key, const char *path, infer_error *error);

// Reads this user's stored key, which is generated and saved on first use.
bool key_provide(buffer *key, infer_error *error);

#endif
