// json.h: a strict JSON parser (RFC 8259) for untrusted text. It keeps the order of keys, the
// length of strings and the spelling of numbers.
#ifndef JSON_H
#define JSON_H

#include "common/util.h"

enum { JSON_MAX_DEPTH = 128, JSON_MAX_BYTES = 1 << 28 };

typedef enum json_type {
    JSON_NULL,
    JSON_FALSE,
    JSON_TRUE,
    JSON_NUMBER,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT,
} json_type;

// `key` and `text` are valid UTF-8 and end in a NUL. They contain further NULs where the JSON had
// \u0000.
typedef struct json {
    const char *key;  // the key, for an object's member; otherwise NULL
    const char *text; // a string without its escapes, or a number as written; otherwise NULL
    uint32_t key_size;
    uint32_t size; // bytes of text, or items of an array or object
    uint32_t skip; // values from here to the next item of the same parent; 0 for the last
    json_type type;
} json;

// Returns the root, which owns every value and does not refer to `text`, or NULL with the line and
// column of the fault. A byte order mark is skipped, and half a surrogate pair becomes U+FFFD.
CHAT_PRIVATE json *json_parse(const char *text, size_t size, infer_error *error);
CHAT_PRIVATE json *json_parse_in(const heap_hooks *heap, const char *text, size_t size,
                                 infer_error *error);

// Parses what was written to a buffer, into the buffer's heap, and frees the buffer.
CHAT_PRIVATE json *json_parse_buffer(buffer *text, infer_error *error);
CHAT_PRIVATE void json_free(json *root);

// The functions below take NULL as an absent value, so lookups can be chained.

CHAT_PRIVATE const json *json_first(const json *container);
CHAT_PRIVATE const json *json_next(const json *item);

// Finds an object's member, in linear time. If several have the same key, the last one wins.
CHAT_PRIVATE const json *json_get(const json *object, const char *key);

// Like json_get, but a member that is null counts as absent.
CHAT_PRIVATE const json *json_field(const json *object, const char *key);

CHAT_PRIVATE bool json_is(const json *value, json_type type);
CHAT_PRIVATE bool json_equals(const json *value, const char *string);

// The next three functions return `fallback` for a value of another type.
CHAT_PRIVATE const char *json_string(const json *value, const char *fallback);
CHAT_PRIVATE double json_number(const json *value, double fallback);
CHAT_PRIVATE bool json_bool(const json *value, bool fallback);

// A number from 0 to 2^53 without a fraction, or else -1.
CHAT_PRIVATE int64_t json_natural(const json *value);

// Appends UTF-8 text as a JSON string, in its quotes.
CHAT_PRIVATE void json_write_string(buffer *out, const char *text, size_t size);

// Appends a value as it was read, without white space; an absent value is written as null.
// json_write_items leaves out a container's brackets.
CHAT_PRIVATE void json_write(buffer *out, const json *value);
CHAT_PRIVATE void json_write_items(buffer *out, const json *container);

CHAT_PRIVATE void json_write_after(buffer *out, const char *before,
                                   const json *value); // `before` is JSON text

// Appends a comma, unless an object or a list has just been opened.
CHAT_PRIVATE void json_write_comma(buffer *out);

#endif
