// unicode.h: reads UTF-8 and sorts characters into the classes that pre-tokenizers tell apart.
#ifndef INFER_UNICODE_H
#define INFER_UNICODE_H

#include "base/base.h"

// A character has one class, and a set of classes is a mask. unicode_table.h holds the bit numbers.
enum {
    UNICODE_SYMBOL = 1 << 0, // whatever is none of the others, invalid bytes included
    UNICODE_LETTER = 1 << 1,
    UNICODE_MARK = 1 << 2,
    UNICODE_NUMBER = 1 << 3,
    UNICODE_BLANK = 1 << 4,    // U+0020
    UNICODE_LINE_END = 1 << 5, // CR and LF
    UNICODE_OTHER_SPACE = 1 << 6,
    UNICODE_SPACE = UNICODE_BLANK | UNICODE_LINE_END | UNICODE_OTHER_SPACE,
};

typedef struct unicode_char {
    unsigned class_bit;
    unsigned size; // in bytes
} unicode_char;

// The character at byte `at`: all zero at the end, and a one-byte symbol where UTF-8 is invalid.
INFER_PRIVATE unicode_char unicode_at(text t, size_t at);

#endif
