// url.h: the percent-encoding of a URL's path and query.
#ifndef URL_H
#define URL_H

#include "common/util.h"

// Letters, digits, "-._" and the characters in `kept` stay as they are. With none of the last, what
// it appends also needs no quoting in a shell, in JSON or in TOML.
void url_encode(buffer *out, const char *text, const char *kept);

// A % that starts no byte, or a NUL, is left as it is.
void url_decode(buffer *out, const char *text, size_t size);

// Appends the decoded value of the query's first `key`. Returns false if it has none.
bool url_query_value(buffer *out, const char *query, const char *key);

#endif
