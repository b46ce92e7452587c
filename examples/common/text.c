// text.c: the one place where the bytes of a text file become UTF-8.
#include "common/text.h"

#include <string.h>

// ---- UTF-8 and UTF-16

// The size of the character that starts with this byte; 0 if none does.
static size_t utf8_size(unsigned char lead) {
    if (lead < 0x80) return 1;
    if (lead < 0xc2) return 0;
    if (lead < 0xe0) return 2;
    if (lead < 0xf0) return 3;
    return lead < 0xf5 ? 4 : 0;
}

static bool utf8_continues(char byte) { return (byte & 0xc0) == 0x80; }

size_t utf8_whole_size(const char *text, size_t size) {
    for (size_t tail = 1; tail <= 3 && tail <= size; tail++)
        if (!utf8_continues(text[size - tail]))
            return utf8_size((unsigned char)text[size - tail]) > tail ? size - tail : size;
    return size;
}

// The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
static bool utf8_may_follow(unsigned char lead, unsigned char byte) {
    int low = 0x80, high = 0xbf;
    if (lead == 0xe0) low = 0xa0;
    if (lead == 0xf0) low = 0x90;
    if (lead == 0xed) high = 0x9f;
    if (lead == 0xf4) high = 0x8f;
    return byte >= low && byte <= high;
}

// Returns how many bytes of the first character are present and valid, and at least 1.
static size_t utf8_valid_prefix(const char *text, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text;
    size_t n = 1, length = utf8_size(*bytes);
    while (n < length && n < size && utf8_may_follow(n == 1 ? *bytes : 0, bytes[n])) n++;
    return n;
}

size_t utf8_valid_size(const char *text, size_t size) {
    size_t at = 0;
    while (at < size) {
        size_t n = utf8_valid_prefix(text + at, size - at);
        if (n != utf8_size((unsigned char)text[at])) break;
        at += n;
    }
    return at;
}

void utf8_add_valid(buffer *out, const char *text, size_t size) {
    for (size_t at = 0; at < size;) {
        size_t n_valid = utf8_valid_size(text + at, size - at);
        buffer_add(out, text + at, n_valid);
        at += n_valid;
        if (at == size) break;
        buffer_add_string(out, "\xef\xbf\xbd");
        at += utf8_valid_prefix(text + at, size - at);
    }
}

size_t utf8_encode(uint32_t code, char *bytes) {
    static const unsigned char leads[] = {0, 0xc0, 0xe0, 0xf0};
    int extra = 0; // continuation bytes
    if (code >= 0x80) extra = 1;
    if (code >= 0x800) extra = 2;
    if (code >= 0x10000) extra = 3;
    bytes[0] = (char)(leads[extra] | code >> 6 * extra);
    for (int i = 1; i <= extra; i++) bytes[i] = (char)(0x80 | (code >> 6 * (extra - i) & 0x3f));
    return (size_t)extra + 1;
}

static void add_utf8(buffer *text, uint32_t code) {
    char bytes[4];
    buffer_add(text, bytes, utf8_encode(code, bytes));
}

static bool convert_utf16(buffer *text, const char *name, infer_error *error) {
    const unsigned char *bytes = (const unsigned char *)text->data;
    size_t high = bytes[0] == 0xff ? 1 : 0; // where each unit has its high byte
    buffer converted = {.heap = text->heap};
    buffer_add(&converted, "", 0);
    uint32_t lead = 0; // the first half of a surrogate pair
    bool valid = text->size % 2 == 0;
    for (size_t at = 2; valid && at < text->size; at += 2) {
        uint32_t unit = (uint32_t)bytes[at + high] << 8 | bytes[at + 1 - high];
        bool is_lead = unit >> 10 == 0x36, is_trail = unit >> 10 == 0x37;
        valid = unit && is_trail == (lead != 0); // UTF-32 would show as NULs
        if (valid && !is_lead)
            add_utf8(&converted, lead ? 0x10000 + ((lead & 0x3ff) << 10 | (unit & 0x3ff)) : unit);
        lead = is_lead ? unit : 0;
    }
    buffer_free(text);
    *text = converted;
    if (!valid || lead)
        return FAILURE(error, INFER_ERROR_FORMAT,
                       "%s starts like UTF-16 but is not; save it as UTF-8", name);
    return !text->failed || FAILURE_MEMORY(error);
}

// ---- Text

bool text_check(const buffer *text, const char *name, infer_error *error) {
    size_t length = strlen(text->data), n_valid = utf8_valid_size(text->data, length), line = 1;
    if (n_valid == text->size) return true;
    for (size_t at = 0; at < n_valid; at++)
        if (text->data[at] == '\n') line++;
    return FAILURE(error, INFER_ERROR_FORMAT, "%s %s (line %zu); save it as UTF-8", name,
                   length < text->size ? "has NUL bytes, as UTF-16 does" : "is not UTF-8", line);
}

bool text_decode(buffer *text, const char *name, text_mode mode, infer_error *error) {
    buffer_add(text, "", 0);
    if (text->failed) return FAILURE_MEMORY(error);
    bool utf16 = string_starts(text->data, "\xff\xfe") || string_starts(text->data, "\xfe\xff");
    if (utf16 && !convert_utf16(text, name, error)) return false;

    size_t size = 0;
    for (size_t at = bom_size(text->data, text->size); at < text->size; at++) {
        bool is_return = mode == TEXT_PROSE && text->data[at] == '\r';
        if (is_return && text->data[at + 1] == '\n') continue;
        text->data[size++] = (char)(is_return ? '\n' : text->data[at]);
    }
    text->size = size;
    text->data[size] = '\0';

    return mode == TEXT_EXACT || text_check(text, name, error);
}

char *text_trim(char *text) {
    text += strspn(text, " \t");
    for (size_t size = strlen(text); size && strchr(" \t", text[size - 1]);) text[--size] = '\0';
    return text;
}
