// str.c: strings that keep the origin of each byte. All text is copied by builder_add, so
// nothing from outside can come to pass for the template's own.
#include "chat/jinja/value.h"
#include "common/scan.h"
#include "common/text.h"

#include <string.h>

// ---- Building

// The old bytes stay where they are, for the strings that point at them.
static bool builder_reserve(jinja *j, builder *b, size_t size) {
    if (size > j->limits.text - b->size)
        JINJA_OVER(j, "the template writes over %zu bytes", j->limits.text);
    if (!jinja_spend(j, 1 + size / 8)) return false;
    if (size <= b->capacity - b->size) return true;
    size_t capacity = 2 * b->size + size + 16;
    char *data = jinja_allocate(j, capacity, 2);
    if (!data) return false;
    if (b->size) {
        memcpy(data, b->data, b->size);
        memcpy(data + capacity, b->origins, b->size);
    }
    *b = (builder){data, data + capacity, b->size, capacity};
    return true;
}

void builder_add(jinja *j, builder *b, str s) {
    if (!s.size || !builder_reserve(j, b, s.size)) return;
    memcpy(b->data + b->size, s.data, s.size);
    if (s.origins) memcpy(b->origins + b->size, s.origins, s.size);
    b->size += s.size;
}

void builder_add_code(jinja *j, builder *b, uint32_t code, byte_origin origin) {
    char bytes[4], origins[4];
    memset(origins, (int)origin, sizeof origins);
    size_t size = utf8_encode(code, bytes);
    builder_add(j, b, (str){bytes, origins, size, NULL});
}

value builder_value(const builder *b) {
    return value_string(b->size ? (str){b->data, b->origins, b->size, NULL} : str_of(""));
}

str str_of(const char *text) { return (str){.data = text, .size = strlen(text)}; }

str str_from(jinja *j, str s, byte_origin origin) {
    builder b = {0};
    builder_add(j, &b, s);
    if (b.size) memset(b.origins, (int)origin, b.size);
    return builder_value(&b).text;
}

str str_own(jinja *j, const char *text) { return str_from(j, str_of(text), ORIGIN_TEMPLATE); }

// Growing in place keeps `text = text + more` in a loop linear.
str str_join(jinja *j, str left, str right) {
    if (!left.size) return right;
    builder *b = left.source;
    if (!b || left.data + left.size != b->data + b->size) {
        b = jinja_allocate(j, 1, sizeof *b);
        if (!b) return left;
        builder_add(j, b, left);
    }
    builder_add(j, b, right);
    if (j->failed) return left;
    return str_slice((str){b->data, b->origins, b->size, b}, b->size - left.size - right.size,
                     b->size);
}

// ---- Reading

str str_slice(str s, size_t start, size_t end) {
    return (str){s.data + start, s.origins ? s.origins + start : NULL, end - start, s.source};
}

bool str_is(str s, const char *text) {
    return s.size == strlen(text) && memcmp(s.data, text, s.size) == 0;
}

static bool is_tag(str s) {
    if (s.size < 3 || !s.origins || *s.origins != ORIGIN_TEMPLATE) return false;
    const char *opening = memchr(s.data, '<', s.size);
    if (opening) return memchr(opening, '>', s.size - (size_t)(opening - s.data)) != NULL;
    return *s.data == '[' && s.data[s.size - 1] == ']';
}

bool str_only_quotes(const jinja *j, str s, size_t at, str part) {
    if (j->tag_origin == ORIGIN_REQUEST || !is_tag(part)) return false;
    for (size_t i = at; i < at + part.size; i++)
        if (!s.origins || s.origins[i] < (char)j->tag_origin) return true;
    return false;
}

static size_t find_spelling(jinja *j, str s, str part, size_t start) {
    if (j->failed || start > s.size) return SIZE_MAX;
    const char *found = bytes_find(s.data + start, s.size - start, part.data, part.size);
    size_t at = found ? (size_t)(found - s.data) : s.size;
    return jinja_spend(j, 1 + (at - start + part.size) / 8) && found ? at : SIZE_MAX;
}

size_t str_find(jinja *j, str s, str part, size_t start) {
    size_t at = find_spelling(j, s, part, start);
    while (at != SIZE_MAX && str_only_quotes(j, s, at, part))
        at = find_spelling(j, s, part, at + 1);
    return at;
}

uint32_t str_next(str s, size_t *at) {
    uint32_t lead = (uint8_t)s.data[(*at)++];
    int n_more = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
    uint32_t code = n_more ? lead & 0x3fU >> n_more : lead;
    while (n_more-- && *at < s.size && (s.data[*at] & 0xc0) == 0x80)
        code = code << 6 | (s.data[(*at)++] & 0x3f);
    return code;
}

bool is_white_space(uint32_t code) {
    return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ') || code == 0x85 ||
           code == 0xa0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200a) || code == 0x2028 ||
           code == 0x2029 || code == 0x202f || code == 0x205f || code == 0x3000;
}

static bool is_stripped(jinja *j, str s, size_t *at, const str *characters) {
    size_t start = *at;
    uint32_t code = str_next(s, at);
    if (!characters) return jinja_spend(j, 1) && is_white_space(code);
    return str_find(j, *characters, str_slice(s, start, *at), 0) != SIZE_MAX;
}

str str_strip(jinja *j, str s, const str *characters, int ends) {
    while (ends & STRIP_LEFT && s.size) {
        size_t at = 0;
        if (!is_stripped(j, s, &at, characters)) break;
        s = str_slice(s, at, s.size);
    }
    while (ends & STRIP_RIGHT && s.size) {
        size_t last = s.size - 1;
        while (last && s.size - last < 4 && (s.data[last] & 0xc0) == 0x80) last--;
        if (!is_stripped(j, s, &(size_t){last}, characters)) break;
        s.size = last;
    }
    return s;
}
