// body_model.c: one pass over the untrusted text, which follows only strings and brackets.
#include "router/body_model.h"

#include "common/json.h"

#include <string.h>

enum { MAX_NAME_BYTES = 4096 };

// Returns the place just after the string that starts at `at`, or `size`.
static size_t skip_string(const char *text, size_t size, size_t at) {
    for (at++; at < size; at += text[at] == '\\' ? 2 : 1)
        if (text[at] == '"') return at + 1;
    return size;
}

bool body_find_model(buffer *name, const char *text, size_t size) {
    static const char key[] = "\"model\"";
    size_t found = 0, found_size = 0;
    int depth = 0;
    bool is_value = false, is_model = false; // of the object's member that is being read
    for (size_t at = 0, end; at < size; at = end) {
        const char c = text[at];
        end = c == '"' ? skip_string(text, size, at) : at + 1;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (depth != 1) continue;
        if (c == ':' || c == ',') is_value = c == ':';
        if (c != '"') continue;
        if (!is_value) {
            is_model = end - at == strlen(key) && memcmp(text + at, key, strlen(key)) == 0;
        } else if (is_model) {
            found = at;
            found_size = end - at;
        }
    }
    if (!found_size || found_size > MAX_NAME_BYTES) return false;
    json *value = json_parse(text + found, found_size, NULL);
    const bool is_name = value && strlen(value->text) == value->size;
    if (is_name) buffer_add(name, value->text, value->size);
    json_free(value);
    return is_name;
}
