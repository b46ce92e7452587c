// unicode.h: reads UTF-8 and sorts characters into the classes that pre-tokenizers tell apart.
#ifndef INFER_UNICODE_H
#define INFER_UNICODE_H

#include "base/base.h"

// A character has one class, and a set of classes is a mask. unicode_table.h holds the bit numbers.
enum {
    UNICODE_OTHER = 1 << 0, // any character of no other class, and invalid bytes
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

    UNICODE_SYMBOL = UNICODE_OTHER | UNICODE_SLASH | UNICODE_HAN_SYMBOL,
    UNICODE_LETTER = UNICODE_UPPER | UNICODE_LOWER | UNICODE_CASELESS | UNICODE_HAN_LETTER,
    UNICODE_MARK = UNICODE_OTHER_MARK | UNICODE_HAN_MARK,
    UNICODE_NUMBER = UNICODE_OTHER_NUMBER | UNICODE_HAN_NUMBER,
    UNICODE_SPACE = UNICODE_BLANK | UNICODE_LINE_END | UNICODE_OTHER_SPACE,
    UNICODE_HAN = UNICODE_HAN_SYMBOL | UNICODE_HAN_LETTER | UNICODE_HAN_MARK | UNICODE_HAN_NUMBER,
};

typedef struct unicode_char {
    unsigned class_bit;
    unsigned size; // in bytes
} unicode_char;

// Decodes the character at byte `at`. The result is zeroed at the end of the text, and is one byte
// of UNICODE_OTHER where the UTF-8 is invalid.
INFER_PRIVATE unicode_char unicode_at(text t, size_t at);

#endif
