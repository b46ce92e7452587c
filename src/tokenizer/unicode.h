// unicode.h: reads UTF-8 and sorts characters into the classes that pre-tokenizers tell apart.
#ifndef INFER_UNICODE_H
#define INFER_UNICODE_H

#include "base/base.h"

// A character has one class, and a set of classes is a mask. unicode_table.h holds the bit numbers.
enum {
    UNICODE_OTHER = 1 << 0, // control, format, private and unassigned; invalid bytes
    UNICODE_UPPER = 1 << 1, // upper case and title case
    UNICODE_LOWER = 1 << 2,
    UNICODE_CASELESS = 1 << 3,
    UNICODE_OTHER_MARK = 1 << 4,
    UNICODE_OTHER_NUMBER = 1 << 5,
    UNICODE_BLANK = 1 << 6,    // U+0020
    UNICODE_LINE_END = 1 << 7, // CR and LF
    UNICODE_OTHER_SPACE = 1 << 8,
    UNICODE_SLASH = 1 << 9,
    UNICODE_HAN_SYMBOL = 1 << 10,
    UNICODE_HAN_LETTER = 1 << 11,
    UNICODE_HAN_MARK = 1 << 12,
    UNICODE_HAN_NUMBER = 1 << 13,
    UNICODE_OTHER_SIGN = 1 << 14,

    UNICODE_SIGN = UNICODE_OTHER_SIGN | UNICODE_SLASH | UNICODE_HAN_SYMBOL, // \p{P} and \p{S}
    UNICODE_SYMBOL = UNICODE_SIGN | UNICODE_OTHER,
    UNICODE_LETTER = UNICODE_UPPER | UNICODE_LOWER | UNICODE_CASELESS | UNICODE_HAN_LETTER,
    UNICODE_MARK = UNICODE_OTHER_MARK | UNICODE_HAN_MARK,
    UNICODE_NUMBER = UNICODE_OTHER_NUMBER | UNICODE_HAN_NUMBER,
    UNICODE_SPACE = UNICODE_BLANK | UNICODE_LINE_END | UNICODE_OTHER_SPACE,
    UNICODE_HAN = UNICODE_HAN_SYMBOL | UNICODE_HAN_LETTER | UNICODE_HAN_MARK | UNICODE_HAN_NUMBER,
};

typedef struct unicode_char {
    uint16_t class_bit;
    uint16_t size; // in bytes
    uint32_t code;
} unicode_char;

// Decodes the character at byte `at`. The result is zeroed at the end of the text, and is one byte
// of UNICODE_OTHER where the UTF-8 is invalid.
INFER_PRIVATE unicode_char unicode_at(text t, size_t at);

#endif
