// unicode.c: reads UTF-8 and looks characters up in the generated table.
#include "tokenizer/unicode.h"

#include "tokenizer/unicode_table.h"

// A binary search.
static unsigned unicode_class_of(uint32_t code) {
    const unicode_run *run = unicode_runs;
    for (int count = COUNT_OF(unicode_runs); count > 1; count -= count / 2)
        if ((uint32_t)run[count / 2].start <= code) run += count / 2;
    return 1U << run->bit;
}

unicode_char unicode_at(text t, size_t at) {
    static const uint32_t least_code[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const unicode_char invalid = {UNICODE_OTHER, 1, 0};
    if (at >= t.size) return (unicode_char){0};
    const uint8_t *bytes = (const uint8_t *)t.data + at;
    if (bytes[0] < 0x80) return (unicode_char){1U << unicode_ascii[bytes[0]], 1, bytes[0]};

    unsigned size = 2;
    if (bytes[0] >= 0xe0) size = 3;
    if (bytes[0] >= 0xf0) size = 4;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || size > t.size - at) return invalid;
    uint32_t code = bytes[0] & (0x7fU >> size);
    for (unsigned i = 1; i < size; i++) {
        if ((bytes[i] & 0xc0) != 0x80) return invalid;
        code = code << 6 | (bytes[i] & 0x3f);
    }
    bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
    if (code < least_code[size] || code > 0x10ffff || is_surrogate) return invalid;
    return (unicode_char){unicode_class_of(code), size, code};
}
