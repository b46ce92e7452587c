// scan.h: classes of characters, numbers and searches that need only standard C, and give the same
// result in every locale.
#ifndef SCAN_H
#define SCAN_H

#include "common/util.h"

#define SCAN_INLINE __attribute__((unused)) static inline

SCAN_INLINE bool ascii_is_digit(int c) { return c >= '0' && c <= '9'; }
SCAN_INLINE bool ascii_is_letter(int c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }
SCAN_INLINE bool ascii_is_alphanumeric(int c) { return ascii_is_letter(c) || ascii_is_digit(c); }
SCAN_INLINE bool ascii_is_space(int c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

// strtod for decimal numbers, "inf" and "nan", with no white space before them. `end` may be NULL.
CHAT_PRIVATE double real_read(const char *text, const char **end);

// Puts '.' in place of the locale's decimal point, in a finite number that printf has written.
CHAT_PRIVATE void real_mend_point(char *text);

// memmem: the first place where `part` occurs in `text`, or NULL. It takes linear time.
CHAT_PRIVATE const char *bytes_find(const char *text, size_t size, const char *part,
                                    size_t part_size);

#endif
