// Generated from examples/chat/ and examples/common/ by `make infer_chat.c`. Do not edit. The API
// and its reference are in infer_chat.h.
// SPDX-License-Identifier: MIT
// A few of the shared functions serve only the command line, and are unused here.
#define CHAT_PRIVATE __attribute__((unused)) static

// ==== examples/common/util.c
// util.c: errors, strings, memory and a growing buffer.

// ==== examples/common/util.h
// util.h: what the example programs share: errors, strings, memory and a growing buffer.
#ifndef UTIL_H
#define UTIL_H

#include "infer.h"

// Marks the functions that go into infer_chat.c, which makes them static.
#ifndef CHAT_PRIVATE
#define CHAT_PRIVATE
#endif

#define UTIL_PRINTF(pattern_at) __attribute__((format(printf, pattern_at, (pattern_at) + 1)))
#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

// ---- Errors. `error` may be NULL. Control characters become '?', since messages quote input.

CHAT_PRIVATE void failure_set(infer_error *error, infer_status code, const char *pattern, ...)
    UTIL_PRINTF(3);

// Appends ": " and the description of errno, as INFER_ERROR_SYSTEM.
CHAT_PRIVATE void failure_set_errno(infer_error *error, const char *pattern, ...) UTIL_PRINTF(2);

// Puts "`context`: " before the message.
CHAT_PRIVATE void failure_prefix(infer_error *error, const char *context);

// These set an error and yield false, for `return FAILURE(...)`. They are macros so that static
// analysers see the false.
#define FAILURE(error, code, ...) (failure_set(error, code, __VA_ARGS__), false)
#define FAILURE_ERRNO(error, ...) (failure_set_errno(error, __VA_ARGS__), false)
#define FAILURE_MEMORY(error) FAILURE(error, INFER_ERROR_MEMORY, "out of memory")
#define BAD_REQUEST(error, ...) FAILURE(error, INFER_ERROR_ARGUMENT, __VA_ARGS__)

// ---- Strings

// Returns a formatted string for the caller to free, or NULL if memory ran out.
CHAT_PRIVATE char *string_format(const char *pattern, ...) UTIL_PRINTF(1);

CHAT_PRIVATE bool string_starts(const char *string, const char *prefix);
CHAT_PRIVATE bool string_ends(const char *string, const char *suffix);

// The length of the UTF-8 byte order mark that the text starts with: 3 or 0.
CHAT_PRIVATE size_t bom_size(const char *text, size_t size);

// ---- Memory

// Where memory comes from. Wherever a pointer to one is taken, NULL means malloc and free.
typedef struct heap_hooks {
    void *user;
    void *(*allocate)(void *user, size_t size);
    void (*release)(void *user, void *memory);
} heap_hooks;

// These are malloc, calloc, realloc and free. heap_resize keeps the first `n_kept` bytes.
CHAT_PRIVATE void *heap_allocate(const heap_hooks *heap, size_t size);
CHAT_PRIVATE void *heap_zeroed(const heap_hooks *heap, size_t count, size_t size);
CHAT_PRIVATE void *heap_resize(const heap_hooks *heap, void *memory, size_t n_kept, size_t size);
CHAT_PRIVATE void heap_free(const heap_hooks *heap, void *memory);

// ---- A growing buffer

// Start a buffer zeroed, or with only its heap. After any add, even of 0 bytes, a NUL follows the
// data. Running out of memory is sticky: add all the pieces, then check `failed`.
typedef struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
    const heap_hooks *heap;
} buffer;

CHAT_PRIVATE void buffer_add(buffer *b, const void *data, size_t size);
CHAT_PRIVATE void buffer_add_string(buffer *b, const char *string);
CHAT_PRIVATE void buffer_format(buffer *b, const char *pattern, ...) UTIL_PRINTF(2);
CHAT_PRIVATE void buffer_free(buffer *b); // leaves it empty and usable

// ---- Time and random numbers, for the programs only

double seconds_now(void);   // on the monotonic clock
uint64_t random_bits(void); // for seeds and ids, not for keys

#endif

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void failure_set(infer_error *error, infer_status code, const char *pattern, ...) {
    if (!error) return;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(error->message, sizeof error->message, pattern, arguments);
    va_end(arguments);
    error->code = code;
    for (char *c = error->message; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f) *c = '?';
}

void failure_set_errno(infer_error *error, const char *pattern, ...) {
    int number = errno;
    char action[sizeof error->message - 100];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(action, sizeof action, pattern, arguments);
    va_end(arguments);
    failure_set(error, INFER_ERROR_SYSTEM, "%s: %s", action, strerror(number));
}

void failure_prefix(infer_error *error, const char *context) {
    if (!error) return;
    infer_error cause = *error;
    failure_set(error, cause.code, "%s: %s", context, cause.message);
}

bool string_starts(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

bool string_ends(const char *string, const char *suffix) {
    size_t size = strlen(string), suffix_size = strlen(suffix);
    return size >= suffix_size && strcmp(string + size - suffix_size, suffix) == 0;
}

void *heap_allocate(const heap_hooks *heap, size_t size) {
    return heap ? heap->allocate(heap->user, size) : malloc(size);
}

void *heap_zeroed(const heap_hooks *heap, size_t count, size_t size) {
    if (!heap) return calloc(count, size);
    size_t bytes;
    void *memory = __builtin_mul_overflow(count, size, &bytes) ? NULL : heap_allocate(heap, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void *heap_resize(const heap_hooks *heap, void *memory, size_t n_kept, size_t size) {
    if (!heap) return realloc(memory, size);
    void *moved = heap_allocate(heap, size);
    if (!moved || !memory) return moved;
    memcpy(moved, memory, n_kept);
    heap_free(heap, memory);
    return moved;
}

void heap_free(const heap_hooks *heap, void *memory) {
    if (!heap)
        free(memory);
    else if (memory)
        heap->release(heap->user, memory);
}

// Makes room for `size` more bytes and a NUL.
static bool buffer_reserve(buffer *b, size_t size) {
    if (size > SIZE_MAX / 4 - b->size) b->failed = true;
    if (b->failed) return false;
    size_t needed = b->size + size + 1;
    if (b->data && needed <= b->capacity) return true;
    size_t capacity = needed > 2 * b->capacity ? needed : 2 * b->capacity;
    char *data = heap_resize(b->heap, b->data, b->size, capacity);
    b->failed = !data;
    if (b->failed) return false;
    b->data = data;
    b->capacity = capacity;
    return true;
}

void buffer_add(buffer *b, const void *data, size_t size) {
    if (!buffer_reserve(b, size)) return;
    if (size) memcpy(b->data + b->size, data, size);
    b->size += size;
    b->data[b->size] = '\0';
}

void buffer_add_string(buffer *b, const char *string) { buffer_add(b, string, strlen(string)); }

__attribute__((format(printf, 2, 0))) static void buffer_vformat(buffer *b, const char *pattern,
                                                                 va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int size = vsnprintf(NULL, 0, pattern, again);
    va_end(again);
    if (size < 0) b->failed = true;
    if (!buffer_reserve(b, (size_t)size)) return;
    b->size += (size_t)vsnprintf(b->data + b->size, (size_t)size + 1, pattern, arguments);
}

void buffer_format(buffer *b, const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    buffer_vformat(b, pattern, arguments);
    va_end(arguments);
}

char *string_format(const char *pattern, ...) {
    buffer b = {0};
    va_list arguments;
    va_start(arguments, pattern);
    buffer_vformat(&b, pattern, arguments);
    va_end(arguments);
    return b.data;
}

void buffer_free(buffer *b) {
    heap_free(b->heap, b->data);
    *b = (buffer){.heap = b->heap};
}

size_t bom_size(const char *text, size_t size) {
    return size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

// ==== examples/common/scan.c
// scan.c: reads numbers and searches bytes.

// ==== examples/common/scan.h
// scan.h: classes of characters, numbers and searches that need only standard C, and give the same
// result in every locale.
#ifndef SCAN_H
#define SCAN_H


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

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// ---- Numbers

// A double's rounding depends on at most 768 significant digits, and on whether any later one is
// not 0.
enum { REAL_MAX_DIGITS = 768 };

// Reads an exponent such as e-7, if there is one. A huge one is cut to what gives the same number.
static const char *real_read_exponent(const char *text, long long *exponent) {
    const long long limit = 1LL << 60;
    if (*text != 'e' && *text != 'E') return text;
    if (!ascii_is_digit(text[1 + (text[1] == '+' || text[1] == '-')])) return text;
    char *end;
    const long long stated = strtoll(text + 1, &end, 10);
    *exponent += stated > limit ? limit : stated < -limit ? -limit : stated;
    return end;
}

// The locale changes only the decimal point, so strtod is given the number without one: 1.25
// becomes 125e-2.
double real_read(const char *text, const char **end) {
    const char *at = text + (*text == '+' || *text == '-');
    if (!ascii_is_digit(at[*at == '.'])) {
        char *word_end = (char *)text;
        const double named = ascii_is_letter(*at) ? strtod(text, &word_end) : 0;
        if (end) *end = word_end;
        return named;
    }
    char plain[REAL_MAX_DIGITS + 32];
    size_t n_digits = 0;
    long long exponent = 0;
    bool is_fraction = false, is_inexact = false;
    for (; ascii_is_digit(*at) || (*at == '.' && !is_fraction); at++) {
        if (*at == '.') {
            is_fraction = true;
            continue;
        }
        if (is_fraction) exponent--;
        if (n_digits == REAL_MAX_DIGITS) {
            exponent++;
            is_inexact |= *at != '0';
        } else if (n_digits > 0 || *at != '0') {
            plain[n_digits++] = *at;
        }
    }
    at = real_read_exponent(at, &exponent);
    if (end) *end = at;
    snprintf(plain + n_digits, sizeof plain - n_digits, "%de%lld", is_inexact, exponent - 1);
    const double magnitude = strtod(plain, NULL);
    return *text == '-' ? -magnitude : magnitude;
}

void real_mend_point(char *text) {
    char *point = text + strspn(text, "-0123456789");
    if (!*point || *point == 'e') return;
    const char *fraction = point + strcspn(point, "0123456789");
    *point = '.';
    memmove(point + 1, fraction, strlen(fraction) + 1);
}

// ---- Searching, by the two-way algorithm of Crochemore and Perrin

typedef struct greatest_suffix {
    size_t start, period;
} greatest_suffix;

// Finds the suffix that sorts last, in the usual order of bytes or in its reverse.
static greatest_suffix find_greatest_suffix(const char *part, size_t size, bool is_reversed) {
    greatest_suffix best = {0, 1};
    for (size_t rival = 1, n_equal = 0; rival + n_equal < size;) {
        const char theirs = part[rival + n_equal], ours = part[best.start + n_equal];
        if (theirs == ours && ++n_equal < best.period) continue;
        if (theirs == ours) {
            rival += best.period;
        } else if ((theirs < ours) != is_reversed) {
            rival += n_equal + 1;
            best.period = rival - best.start;
        } else {
            best = (greatest_suffix){rival++, 1};
        }
        n_equal = 0;
    }
    return best;
}

// The part is cut in two, at a place that lets a mismatch in the right half skip all that matched.
const char *bytes_find(const char *text, size_t size, const char *part, size_t part_size) {
    if (part_size == 0) return text;
    if (part_size > size) return NULL;
    const greatest_suffix usual = find_greatest_suffix(part, part_size, false);
    const greatest_suffix reversed = find_greatest_suffix(part, part_size, true);
    const greatest_suffix right = usual.start > reversed.start ? usual : reversed;
    const size_t cut = right.start, last = size - part_size;
    size_t skip = right.period; // after a mismatch in the left half
    if (memcmp(part, part + right.period, cut) != 0)
        skip = (cut > part_size - cut ? cut : part_size - cut) + 1;
    for (size_t at = 0; at <= last;) {
        const char *candidate = memchr(text + at + cut, part[cut], last - at + 1);
        if (!candidate) break;
        at = (size_t)(candidate - text) - cut;
        size_t end = cut + 1;
        while (end < part_size && text[at + end] == part[end]) end++;
        if (end == part_size && memcmp(text + at, part, cut) == 0) return text + at;
        at += end < part_size ? end - cut + 1 : skip;
    }
    return NULL;
}

// ==== examples/common/text.c
// text.c: the one place where the bytes of a text file become UTF-8.

// ==== examples/common/text.h
// text.h: decodes text as people save it, and finds the edges of UTF-8 characters.
#ifndef TEXT_H
#define TEXT_H


typedef enum text_mode {
    TEXT_PROSE, // must be text; CRLF and CR become LF
    TEXT_EXACT, // any bytes, and line ends stay as they are
} text_mode;

// Converts a file's bytes to UTF-8 in place: drops a byte order mark, and converts UTF-16 that has
// one. `name` is for messages.
CHAT_PRIVATE bool text_decode(buffer *text, const char *name, text_mode mode, infer_error *error);

// Fails, naming the line, if decoded text has a NUL or is not UTF-8.
CHAT_PRIVATE bool text_check(const buffer *text, const char *name, infer_error *error);

// Cuts the spaces and tabs off the end of a string, and returns where those at its start end.
CHAT_PRIVATE char *text_trim(char *text);

// Writes a character of up to four bytes, and returns its size.
CHAT_PRIVATE size_t utf8_encode(uint32_t code, char *bytes);

// The size of `text` without a character that is cut short at its end.
CHAT_PRIVATE size_t utf8_whole_size(const char *text, size_t size);

// The size of the longest prefix of `text` that is valid UTF-8.
CHAT_PRIVATE size_t utf8_valid_size(const char *text, size_t size);

// Appends any bytes as valid UTF-8, with U+FFFD for each broken character.
CHAT_PRIVATE void utf8_add_valid(buffer *out, const char *text, size_t size);

#endif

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

// ==== examples/common/json.c
// json.c: parses JSON into one array of values, in the order of the text, and one block of strings.

// ==== examples/common/json.h
// json.h: a strict JSON parser (RFC 8259) for untrusted text. It keeps the order of keys, the
// length of strings and the spelling of numbers.
#ifndef JSON_H
#define JSON_H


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


#include <stdlib.h>
#include <string.h>

typedef struct json_document {
    const heap_hooks *heap;
    char *strings;
    json values[];
} json_document;

typedef struct json_parser {
    const heap_hooks *heap;
    const char *at, *end;
    // The next free byte of the string block. Strings are never longer than the text that they came
    // from, so the block cannot overflow.
    char *out;
    json_document *document;
    uint32_t n_values, capacity;
    const char *fault; // why parsing failed; NULL after a failure means out of memory
} json_parser;

static bool refuse(json_parser *p, const char *fault) {
    p->fault = fault;
    return false;
}

static int peek(const json_parser *p) { return p->at < p->end ? (unsigned char)*p->at : -1; }

static bool take(json_parser *p, char c) {
    if (peek(p) != c) return false;
    p->at++;
    return true;
}

static bool take_word(json_parser *p, const char *word) {
    size_t size = strlen(word);
    if ((size_t)(p->end - p->at) < size || memcmp(p->at, word, size) != 0) return false;
    p->at += size;
    return true;
}

static bool take_digits(json_parser *p) {
    const char *start = p->at;
    while (peek(p) >= '0' && peek(p) <= '9') p->at++;
    return p->at > start;
}

static void skip_blanks(json_parser *p) {
    while (take(p, ' ') || take(p, '\n') || take(p, '\r') || take(p, '\t')) continue;
}

static void copy_since(json_parser *p, const char *start) {
    memcpy(p->out, start, (size_t)(p->at - start));
    p->out += p->at - start;
}

// ---- Strings and numbers

static bool take_code_unit(json_parser *p, uint32_t *unit) {
    *unit = 0;
    for (int i = 0; i < 4; i++, p->at++) {
        int c = peek(p), letter = c | 0x20;
        bool is_digit = c >= '0' && c <= '9';
        if (!is_digit && (letter < 'a' || letter > 'f')) return false;
        *unit = *unit << 4 | (uint32_t)(is_digit ? c - '0' : letter - 'a' + 10);
    }
    return true;
}

static bool parse_escape(json_parser *p) {
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (int i = 0; names[i]; i++) {
        if (!take(p, names[i])) continue;
        *p->out++ = meanings[i];
        return true;
    }
    uint32_t code, low;
    if (!take(p, 'u')) return refuse(p, "unknown escape");
    if (!take_code_unit(p, &code)) return refuse(p, "expected four hexadecimal digits");
    const char *after = p->at;
    // A high surrogate (0xd800 to 0xdbff) and a low one (0xdc00 to 0xdfff) make one character.
    if (code >> 10 == 0x36 && take_word(p, "\\u") && take_code_unit(p, &low) && low >> 10 == 0x37)
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
    else
        p->at = after;
    p->out += utf8_encode(code >= 0xd800 && code <= 0xdfff ? 0xfffd : code, p->out);
    return true;
}

static bool parse_multibyte(json_parser *p) {
    const char *start = p->at;
    while (peek(p) >= 0x80) p->at++;
    size_t size = (size_t)(p->at - start), n_valid = utf8_valid_size(start, size);
    p->at = start + n_valid;
    copy_since(p, start);
    return n_valid == size || refuse(p, "invalid UTF-8");
}

// Parses a string whose opening quote has been taken.
static bool parse_string(json_parser *p, const char **text, uint32_t *size) {
    *text = p->out;
    while (!take(p, '"')) {
        if (peek(p) < 0) return refuse(p, "expected a closing quote");
        if (peek(p) < ' ') return refuse(p, "control character in a string");
        if (take(p, '\\')) {
            if (!parse_escape(p)) return false;
        } else if (peek(p) >= 0x80) {
            if (!parse_multibyte(p)) return false;
        } else {
            *p->out++ = *p->at++;
        }
    }
    *size = (uint32_t)(p->out - *text);
    *p->out++ = '\0';
    return true;
}

static bool parse_number(json_parser *p, json *value) {
    const char *start = p->at;
    take(p, '-');
    if (!take(p, '0') && !take_digits(p)) return refuse(p, "expected a value");
    if (take(p, '.') && !take_digits(p)) return refuse(p, "expected a digit");
    if (take(p, 'e') || take(p, 'E')) {
        if (!take(p, '+')) take(p, '-');
        if (!take_digits(p)) return refuse(p, "expected a digit");
    }
    value->text = p->out;
    value->size = (uint32_t)(p->at - start);
    copy_since(p, start);
    *p->out++ = '\0';
    return true;
}

// ---- Values. The array moves as it grows, so containers hold on to indexes.

static bool parse_value(json_parser *p, bool is_member, int depth);

static bool parse_members(json_parser *p, uint32_t parent, bool is_object, int depth) {
    if (depth == JSON_MAX_DEPTH) return refuse(p, "nested too deeply");
    char closer = is_object ? '}' : ']';
    skip_blanks(p);
    if (take(p, closer)) return true;
    for (;;) {
        uint32_t item = p->n_values;
        if (!parse_value(p, is_object, depth + 1)) return false;
        p->document->values[parent].size++;
        skip_blanks(p);
        if (take(p, closer)) return true;
        if (!take(p, ',')) return refuse(p, is_object ? "expected , or }" : "expected , or ]");
        p->document->values[item].skip = p->n_values - item;
    }
}

static bool parse_key(json_parser *p, json *value) {
    skip_blanks(p);
    if (!take(p, '"')) return refuse(p, "expected a key in double quotes");
    if (!parse_string(p, &value->key, &value->key_size)) return false;
    skip_blanks(p);
    return take(p, ':') || refuse(p, "expected :");
}

static json *add_value(json_parser *p) {
    if (p->n_values == p->capacity) {
        p->capacity = p->capacity ? 2 * p->capacity : 16;
        if ((uint64_t)p->capacity * sizeof(json) > SIZE_MAX / 2) return NULL;
        size_t used = p->document ? sizeof(json_document) + p->n_values * sizeof(json) : 0;
        json_document *grown =
            heap_resize(p->heap, p->document, used, sizeof *grown + p->capacity * sizeof(json));
        if (!grown) return NULL;
        p->document = grown;
    }
    json *value = &p->document->values[p->n_values++];
    *value = (json){0};
    return value;
}

// Takes a value's opening character or its keyword. Anything else is left for parse_number.
static json_type take_value_start(json_parser *p) {
    if (take(p, '"')) return JSON_STRING;
    if (take(p, '[')) return JSON_ARRAY;
    if (take(p, '{')) return JSON_OBJECT;
    if (take_word(p, "true")) return JSON_TRUE;
    if (take_word(p, "false")) return JSON_FALSE;
    if (take_word(p, "null")) return JSON_NULL;
    return JSON_NUMBER;
}

static bool parse_value(json_parser *p, bool is_member, int depth) {
    json *value = add_value(p);
    if (!value || (is_member && !parse_key(p, value))) return false;
    skip_blanks(p);
    value->type = take_value_start(p);
    switch (value->type) {
    case JSON_STRING: return parse_string(p, &value->text, &value->size);
    case JSON_NUMBER: return parse_number(p, value);
    case JSON_ARRAY:
    case JSON_OBJECT: return parse_members(p, p->n_values - 1, value->type == JSON_OBJECT, depth);
    default: return true;
    }
}

// Columns count characters, as editors do.
static void report_fault(const json_parser *p, const char *start, infer_error *error) {
    size_t line = 1, column = 1;
    for (const char *c = start; c < p->at; c++) {
        if (*c == '\n') {
            line++;
            column = 1;
        } else if ((*c & 0xc0) != 0x80) {
            column++;
        }
    }
    failure_set(error, INFER_ERROR_FORMAT, "line %zu, column %zu: %s%s", line, column, p->fault,
                p->at == p->end ? ", but the text ends" : "");
}

json *json_parse_in(const heap_hooks *heap, const char *text, size_t size, infer_error *error) {
    if (size > JSON_MAX_BYTES) {
        failure_set(error, INFER_ERROR_FORMAT, "the JSON is over %d bytes long", JSON_MAX_BYTES);
        return NULL;
    }
    const char *start = text + bom_size(text, size);
    char *strings = heap_allocate(heap, size + 1);
    json_parser p = {.heap = heap, .at = start, .end = text + size, .out = strings};
    if (strings && parse_value(&p, false, 0)) {
        skip_blanks(&p);
        p.document->heap = heap;
        p.document->strings = strings;
        if (p.at == p.end) return p.document->values;
        p.fault = "more text after the value";
    }
    if (p.fault)
        report_fault(&p, start, error);
    else
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    heap_free(heap, p.document);
    heap_free(heap, strings);
    return NULL;
}

json *json_parse(const char *text, size_t size, infer_error *error) {
    return json_parse_in(NULL, text, size, error);
}

json *json_parse_buffer(buffer *text, infer_error *error) {
    json *root = NULL;
    if (text->failed)
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    else
        root = json_parse_in(text->heap, text->data, text->size, error);
    buffer_free(text);
    return root;
}

void json_free(json *root) {
    if (!root) return;
    json_document *owner = (json_document *)((char *)root - offsetof(json_document, values));
    heap_free(owner->heap, owner->strings);
    heap_free(owner->heap, owner);
}

// ---- Reading

bool json_is(const json *value, json_type type) { return value && value->type == type; }

const json *json_first(const json *container) {
    bool has_items = json_is(container, JSON_ARRAY) || json_is(container, JSON_OBJECT);
    return has_items && container->size ? container + 1 : NULL;
}

const json *json_next(const json *item) { return item && item->skip ? item + item->skip : NULL; }

const json *json_get(const json *object, const char *key) {
    if (!json_is(object, JSON_OBJECT)) return NULL;
    size_t size = strlen(key);
    const json *found = NULL;
    for (const json *member = json_first(object); member; member = json_next(member))
        if (member->key_size == size && memcmp(member->key, key, size) == 0) found = member;
    return found;
}

const json *json_field(const json *object, const char *key) {
    const json *found = json_get(object, key);
    return json_is(found, JSON_NULL) ? NULL : found;
}

bool json_equals(const json *value, const char *string) {
    return json_is(value, JSON_STRING) && value->size == strlen(string) &&
           memcmp(value->text, string, value->size) == 0;
}

const char *json_string(const json *value, const char *fallback) {
    return json_is(value, JSON_STRING) ? value->text : fallback;
}

double json_number(const json *value, double fallback) {
    return json_is(value, JSON_NUMBER) ? real_read(value->text, NULL) : fallback;
}

bool json_bool(const json *value, bool fallback) {
    if (json_is(value, JSON_TRUE)) return true;
    if (json_is(value, JSON_FALSE)) return false;
    return fallback;
}

int64_t json_natural(const json *value) {
    double number = json_number(value, -1);
    bool is_natural = number >= 0 && number <= 0x1p53 && number == (double)(int64_t)number;
    return is_natural ? (int64_t)number : -1;
}

// ---- Writing

void json_write_string(buffer *out, const char *text, size_t size) {
    buffer_add_string(out, "\"");
    for (size_t at = 0; at < size; at++) {
        size_t start = at;
        while (at < size && text[at] != '"' && text[at] != '\\' && (unsigned char)text[at] >= ' ')
            at++;
        buffer_add(out, text + start, at - start);
        if (at < size) buffer_format(out, text[at] < ' ' ? "\\u%04x" : "\\%c", text[at]);
    }
    buffer_add_string(out, "\"");
}

void json_write_after(buffer *out, const char *before, const json *value) {
    buffer_add_string(out, before);
    json_write(out, value);
}

void json_write_comma(buffer *out) {
    if (out->size && !strchr("{[", out->data[out->size - 1])) buffer_add_string(out, ",");
}

void json_write_items(buffer *out, const json *container) {
    for (const json *item = json_first(container); item; item = json_next(item)) {
        if (item->key) {
            json_write_string(out, item->key, item->key_size);
            buffer_add_string(out, ":");
        }
        json_write(out, item);
        if (json_next(item)) buffer_add_string(out, ",");
    }
}

void json_write(buffer *out, const json *value) {
    static const char *const words[] = {"null", "false", "true"};
    if (!value || value->type <= JSON_TRUE) {
        buffer_add_string(out, words[value ? value->type : JSON_NULL]);
    } else if (value->type == JSON_NUMBER) {
        buffer_add_string(out, value->text);
    } else if (value->type == JSON_STRING) {
        json_write_string(out, value->text, value->size);
    } else {
        buffer_add_string(out, value->type == JSON_ARRAY ? "[" : "{");
        json_write_items(out, value);
        buffer_add_string(out, value->type == JSON_ARRAY ? "]" : "}");
    }
}

// ==== examples/common/schema.c
// schema.c: what a schema allows. Schemas come from requests, so every walk of one is bounded.

// ==== examples/common/schema.h
// schema.h: reads the JSON Schemas of tools and of response_format. `root` is the whole schema, to
// which $ref refers. A schema that is NULL allows anything.
#ifndef SCHEMA_H
#define SCHEMA_H


enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
};

enum { N_TYPES = 7, SCHEMA_MAX_KEYS = 1024 };

CHAT_PRIVATE unsigned schema_type_of(const json *value);

// The types that a schema allows, if enum, const and branches are not heeded.
CHAT_PRIVATE unsigned schema_own_types(const json *schema);

// The types that an object's member may have; all of them if the schema does not say.
CHAT_PRIVATE unsigned schema_member_types(const json *root, const char *key);

// Whether an object's schema names the key or allows others, as one without properties does.
CHAT_PRIVATE bool schema_has_member(const json *root, const char *key);
CHAT_PRIVATE bool schema_requires(const json *root, const char *key);

// The schemas that this one stands for, by $ref, anyOf, oneOf or allOf. One with properties, items
// or values of its own has none.
CHAT_PRIVATE const json *schema_first_branch(const json *root, const json *schema);
CHAT_PRIVATE const json *schema_next_branch(const json *schema, const json *branch);

// Fails if the schema is too large, or with `is_strict` if the grammar cannot enforce all of it.
CHAT_PRIVATE bool schema_check(const json *root, bool is_strict, const heap_hooks *heap,
                               infer_error *error);

// Of an item of a list of tools; NULL if it is not a function.
CHAT_PRIVATE const json *tool_name(const json *tool);
CHAT_PRIVATE const json *tool_parameters(const json *tool);
CHAT_PRIVATE bool tool_is_strict(const json *tool);
CHAT_PRIVATE const json *tool_find(const json *tools, const char *name, size_t size);

#endif

#include <stdlib.h>
#include <string.h>

enum { MAX_HOPS = 32, MAX_VISITS = 4096, MAX_CHOICES = 4096, MAX_PARTS = 16384 };

// ---- Tools

const json *tool_name(const json *tool) {
    const json *name = json_get(json_get(tool, "function"), "name");
    return json_is(name, JSON_STRING) ? name : NULL;
}

const json *tool_parameters(const json *tool) {
    return json_get(json_get(tool, "function"), "parameters");
}

bool tool_is_strict(const json *tool) {
    return json_bool(json_get(json_get(tool, "function"), "strict"), false);
}

const json *tool_find(const json *tools, const char *name, size_t size) {
    for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
        const json *own = tool_name(tool);
        if (own && own->size == size && memcmp(own->text, name, size) == 0) return tool;
    }
    return NULL;
}

// ---- Branches

// One step of a JSON Pointer, in which ~0 is a tilde and ~1 a slash.
static const json *follow_step(const json *parent, const char *step, size_t size) {
    char key[256];
    size_t length = 0;
    if (size >= sizeof key) return NULL;
    for (size_t i = 0; i < size; i++) {
        bool is_escape = step[i] == '~' && i + 1 < size;
        key[length++] = (char)(!is_escape ? step[i] : step[++i] == '1' ? '/' : '~');
    }
    key[length] = '\0';
    if (!json_is(parent, JSON_ARRAY)) return json_get(parent, key);
    const json *item = json_first(parent);
    for (long n = strtol(key, NULL, 10); item && n > 0; n--) item = json_next(item);
    return item;
}

static const json *follow_reference(const json *root, const json *reference) {
    const char *path = json_string(reference, "");
    if (*path++ != '#') return NULL;
    while (root && *path == '/') {
        size_t size = strcspn(++path, "/");
        root = follow_step(root, path, size);
        path += size;
    }
    return *path ? NULL : root;
}

static bool is_listed(const char *word, const char *list) {
    size_t size = strlen(word);
    for (const char *at = list; size && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (at[size] == ' ' || !at[size])) return true;
    return false;
}

// The first member whose key is in a list of words.
static const json *find_keyword(const json *schema, const char *list) {
    const json *member = json_is(schema, JSON_OBJECT) ? json_first(schema) : NULL;
    while (member && !is_listed(member->key, list)) member = json_next(member);
    return member;
}

#define BRANCHING "$ref anyOf oneOf allOf"
#define SHAPING "properties items prefixItems enum const"

const json *schema_first_branch(const json *root, const json *schema) {
    const json *branches = find_keyword(schema, BRANCHING);
    if (!branches || find_keyword(schema, SHAPING)) return NULL;
    return strcmp(branches->key, "$ref") ? json_first(branches) : follow_reference(root, branches);
}

const json *schema_next_branch(const json *schema, const json *branch) {
    return strcmp(find_keyword(schema, BRANCHING)->key, "$ref") ? json_next(branch) : NULL;
}

// ---- Types

unsigned schema_type_of(const json *value) {
    switch (value->type) {
    case JSON_NULL: return TYPE_NULL;
    case JSON_NUMBER: return strpbrk(value->text, ".eE") ? TYPE_FRACTION : TYPE_INTEGER;
    case JSON_STRING: return TYPE_STRING;
    case JSON_ARRAY: return TYPE_ARRAY;
    case JSON_OBJECT: return TYPE_OBJECT;
    default: return TYPE_BOOLEAN;
    }
}

static unsigned type_named(const json *name) {
    static const char *const names[] = {"null",   "boolean", "integer", "number",
                                        "string", "array",   "object"}; // by bit
    if (json_equals(name, "number")) return TYPE_INTEGER | TYPE_FRACTION;
    for (size_t i = 0; i < LENGTH_OF(names); i++)
        if (json_equals(name, names[i])) return 1U << i;
    return TYPE_ANY;
}

unsigned schema_own_types(const json *schema) {
    const json *type = json_get(schema, "type");
    if (json_is(schema, JSON_FALSE)) return 0;
    if (!type && json_get(schema, "properties")) return TYPE_OBJECT;
    if (!type && json_get(schema, "items")) return TYPE_ARRAY;
    unsigned types = json_is(type, JSON_ARRAY) ? 0 : type_named(type);
    for (const json *name = json_first(type); name; name = json_next(name))
        types |= type_named(name);
    return json_is(json_get(schema, "nullable"), JSON_TRUE) ? types | TYPE_NULL : types;
}

typedef struct walk {
    const json *root;
    int n_visits;
} walk;

// With a key, gives the types of that member instead.
static unsigned walk_types(walk *w, const json *schema, const char *key, int n_hops) {
    if (n_hops > MAX_HOPS || ++w->n_visits > MAX_VISITS) return 0;
    const json *branch = schema_first_branch(w->root, schema);
    const json *constant = json_get(schema, "const"), *values = json_get(schema, "enum");
    unsigned types = branch || values ? 0 : TYPE_ANY;
    if (key && !branch) {
        const json *member = json_get(json_get(schema, "properties"), key);
        if (!member) member = json_get(schema, "additionalProperties");
        return member ? walk_types(w, member, NULL, n_hops + 1) : 0;
    }
    for (; branch; branch = schema_next_branch(schema, branch))
        types |= walk_types(w, branch, key, n_hops + 1);
    for (const json *value = json_first(values); value; value = json_next(value))
        types |= schema_type_of(value);
    if (constant) types = schema_type_of(constant);
    return key ? types : types & schema_own_types(schema);
}

static unsigned schema_types(const json *root, const json *schema) {
    return walk_types(&(walk){root, 0}, schema, NULL, 0);
}

unsigned schema_member_types(const json *root, const char *key) {
    unsigned types = walk_types(&(walk){root, 0}, root, key, 0);
    return types ? types : TYPE_ANY;
}

bool schema_has_member(const json *root, const char *key) {
    return !find_keyword(root, "properties " BRANCHING) ||
           walk_types(&(walk){root, 0}, root, key, 0);
}

bool schema_requires(const json *root, const char *key) {
    const json *required = json_first(json_get(root, "required"));
    while (required && !json_equals(required, key)) required = json_next(required);
    return required;
}

// ---- Checking

#define COUNTING "minItems maxItems minLength maxLength"
#define BOUNDING "minimum maximum exclusiveMinimum exclusiveMaximum"
#define LIMITING SHAPING " " COUNTING " " BOUNDING " pattern required additionalProperties"
#define UNENFORCED                                                                                 \
    "multipleOf not if contains uniqueItems minProperties maxProperties patternProperties "        \
    "propertyNames dependencies dependentRequired dependentSchemas unevaluatedItems "              \
    "unevaluatedProperties additionalItems $dynamicRef $recursiveRef"

static bool is_well_formed(const json *keyword) {
    const char *key = keyword->key;
    if (is_listed(key, COUNTING)) return json_natural(keyword) >= 0;
    if (is_listed(key, "minimum maximum")) return keyword->type == JSON_NUMBER;
    // Draft 4 made a bound exclusive with a boolean.
    if (is_listed(key, BOUNDING)) return keyword->type > JSON_NULL && keyword->type <= JSON_NUMBER;
    if (is_listed(key, "pattern")) return keyword->type == JSON_STRING;
    if (is_listed(key, "properties")) return keyword->type == JSON_OBJECT;
    if (is_listed(key, "anyOf oneOf allOf enum prefixItems")) return keyword->type == JSON_ARRAY;
    bool is_type = is_listed(key, "type");
    if (!is_type && !is_listed(key, "required")) return true;
    if (keyword->type != JSON_ARRAY) return is_type && type_named(keyword) != TYPE_ANY;
    for (const json *name = json_first(keyword); name; name = json_next(name))
        if (is_type ? type_named(name) == TYPE_ANY : name->type != JSON_STRING) return false;
    return true;
}

// Whether a list has a string or a number that is spelled as this one is.
static bool has_text_of(const json *list, const json *value) {
    for (const json *item = json_first(list); item && value->text; item = json_next(item))
        if (item->type == value->type && strcmp(item->text, value->text) == 0) return true;
    return false;
}

static bool names_nul(const json *names) {
    for (const json *name = json_first(names); name; name = json_next(name))
        if (name->key ? strlen(name->key) < name->key_size : strlen(name->text) < name->size)
            return true;
    return false;
}

static bool check_keyword(const json *root, const json *schema, const json *keyword,
                          infer_error *error) {
    const char *key = keyword->key;
    const json *branches = find_keyword(schema, BRANCHING);
    bool is_off = is_listed(key, "uniqueItems") && keyword->type == JSON_FALSE;
    if (is_listed(key, UNENFORCED) && !is_off)
        return BAD_REQUEST(error, "the keyword \"%s\" cannot be enforced", key);
    if (!is_well_formed(keyword))
        return BAD_REQUEST(error, "the value of \"%s\" is not valid", key);
    if (is_listed(key, "properties required") && names_nul(keyword))
        return BAD_REQUEST(error, "a key in \"%s\" has a NUL, which cannot be enforced", key);
    if (branches && keyword != branches && is_listed(key, LIMITING " " BRANCHING))
        return BAD_REQUEST(error, "\"%s\" beside \"%s\" cannot be enforced", key, branches->key);
    const json *values = json_get(schema, "enum");
    const json *constants = values ? values : json_get(schema, "const");
    bool is_repeated = is_listed(key, "const") && has_text_of(values, keyword);
    if (constants && keyword != constants && is_listed(key, LIMITING) && !is_repeated)
        return BAD_REQUEST(error, "\"%s\" beside \"%s\" cannot be enforced", key, constants->key);
    if (is_listed(key, "allOf") && keyword->size > 1)
        return BAD_REQUEST(error, "\"allOf\" with several schemas cannot be enforced");
    if (is_listed(key, "$ref") && !follow_reference(root, keyword))
        return BAD_REQUEST(error, "\"$ref\" names \"%.200s\", which is not in the schema",
                           json_string(keyword, ""));
    return true;
}

static bool is_backwards(const json *schema, const char *least, const char *most) {
    const json *limit = json_get(schema, most);
    return limit && json_natural(json_get(schema, least)) > json_natural(limit);
}

static bool check_strictly(const json *root, const json *schema, infer_error *error) {
    if (schema_type_of(schema) == TYPE_BOOLEAN) return true;
    if (schema->type != JSON_OBJECT)
        return BAD_REQUEST(error, "the schema of \"%.200s\" must be an object or a boolean",
                           schema->key ? schema->key : "an item");
    for (const json *keyword = json_first(schema); keyword; keyword = json_next(keyword))
        if (!check_keyword(root, schema, keyword, error)) return false;
    bool is_possible = schema_types(root, schema) &&
                       !is_backwards(schema, "minItems", "maxItems") &&
                       !is_backwards(schema, "minLength", "maxLength");
    for (const json *key = json_first(json_get(schema, "required")); key; key = json_next(key)) {
        const json *member = json_get(json_get(schema, "properties"), key->text);
        if (!json_bool(member ? member : json_get(schema, "additionalProperties"), true))
            return BAD_REQUEST(error, "\"%.200s\" is required but not allowed", key->text);
    }
    return is_possible || BAD_REQUEST(error, "no value fits \"%.200s\"",
                                      schema->key && schema != root ? schema->key : "the schema");
}

static bool check_sizes(const json *schema, infer_error *error) {
    if (!json_is(schema, JSON_OBJECT)) return true;
    if (schema->size > SCHEMA_MAX_KEYS)
        return BAD_REQUEST(error, "a schema has over %d keywords", SCHEMA_MAX_KEYS);
    for (const json *keyword = json_first(schema); keyword; keyword = json_next(keyword)) {
        unsigned limit = is_listed(keyword->key, "enum") ? MAX_CHOICES : SCHEMA_MAX_KEYS;
        if (json_first(keyword) && keyword->size > limit)
            return BAD_REQUEST(error, "\"%.200s\" has over %u entries", keyword->key, limit);
    }
    return true;
}

// The schemas that can be reached from the root, each once.
typedef struct part_list {
    const json *parts[MAX_PARTS + 1];
    int count;
} part_list;

static void list_part(part_list *list, const json *part) {
    if (!part || list->count > MAX_PARTS) return;
    for (int i = 0; i < list->count; i++)
        if (list->parts[i] == part) return;
    list->parts[list->count++] = part;
}

static void list_parts(part_list *list, const json *root, const json *schema) {
    static const char *const lists[] = {"properties", "prefixItems", "anyOf", "oneOf", "allOf"};
    for (size_t i = 0; i < LENGTH_OF(lists); i++)
        for (const json *part = json_first(json_get(schema, lists[i])); part;
             part = json_next(part))
            list_part(list, part);
    list_part(list, json_get(schema, "items"));
    list_part(list, json_get(schema, "additionalProperties"));
    list_part(list, follow_reference(root, json_get(schema, "$ref")));
}

bool schema_check(const json *root, bool is_strict, const heap_hooks *heap, infer_error *error) {
    if (is_strict && json_is(root, JSON_FALSE))
        return BAD_REQUEST(error, "no value fits the schema");
    part_list *list = heap_allocate(heap, sizeof *list);
    if (!list) return FAILURE_MEMORY(error);
    list->count = 0;
    list_part(list, root);
    bool ok = true;
    for (int i = 0; ok && i < list->count; i++) {
        const json *part = list->parts[i];
        ok = check_sizes(part, error) && (!is_strict || check_strictly(root, part, error));
        if (ok) list_parts(list, root, part);
        if (list->count > MAX_PARTS)
            ok = BAD_REQUEST(error, "the schema has over %d parts", MAX_PARTS);
    }
    heap_free(heap, list);
    return ok;
}
#undef BRANCHING
#undef SHAPING
#undef COUNTING
#undef BOUNDING
#undef LIMITING
#undef UNENFORCED

// ==== examples/chat/reply/arguments.c
// arguments.c: turns the arguments of a call into JSON as they arrive. It mends only mistakes
// that have one reading; at any other the call is abandoned, since a wrong guess would be run.

// ==== examples/chat/reply/state.h
// state.h: what the parts of the reply parser share. The parser goes in steps, each of which
// reads a marker or a byte. A step that cannot yet tell which sets `is_waiting` and changes
// nothing, so it does not matter how the text arrives. An offset counts bytes from the start of the
// reply.
#ifndef REPLY_STATE_H
#define REPLY_STATE_H


// ==== examples/chat/reply/key_set.h
// key_set.h: the keys that the objects of a reply have had so far, as a set of 64-bit hashes.
#ifndef KEY_SET_H
#define KEY_SET_H


// Start one zeroed, or with only its heap. Running out of memory is sticky, as in a buffer.
typedef struct key_set {
    uint64_t *hashes; // 0 is an empty slot
    size_t count, capacity;
    bool failed;
    const heap_hooks *heap;
} key_set;

// `object` is any number that tells one object from the others.
CHAT_PRIVATE bool key_set_has(const key_set *set, size_t object, const char *key, size_t size);
CHAT_PRIVATE void key_set_add(key_set *set, size_t object, const char *key, size_t size);
CHAT_PRIVATE void key_set_free(key_set *set);

#endif

// ==== examples/chat/reply/markdown.h
// markdown.h: follows Markdown a byte at a time, far enough to tell whether the next text would be
// quoted: in a code block, in inline code, in a block quote, or within a sentence.
#ifndef MARKDOWN_H
#define MARKDOWN_H


// A run of backticks or tildes, and what came before it on its line.
typedef struct markdown_run {
    char byte;
    size_t length, indent;
    bool starts_line, is_in_quote;
} markdown_run;

// Start one as (markdown){0}.
typedef struct markdown {
    markdown_run run;   // that is being read
    markdown_run fence; // that opened the fence; its length is 0 outside one
    size_t span;        // backticks that opened inline code; 0 outside it
    bool has_odd_fence; // one opened or closed at the end of a line of other text
    struct {
        size_t indent;
        bool is_in_quote, has_words;
        uint32_t last_bytes;    // the last four that were not blanks, with the newest lowest
        markdown_run fence;     // that the line opens or closes, unless the rest of it forbids that
        bool has_info, has_gap; // after that run: a word, and a blank after the word
    } line;
} markdown;

// Where text that came next would stand.
typedef struct markdown_place {
    bool in_block;       // in a fence, an indented block or a block quote
    bool starts_quote;   // right after the > of a block quote
    bool in_span;        // after a backtick that opens inline code, unless it proves to be stray
    bool may_be_fenced;  // after an odd fence, so that only the fences to come can tell
    bool in_sentence;    // after words on its line
    bool after_sentence; // after words on its line that end in a full stop, ! or ?
} markdown_place;

CHAT_PRIVATE void markdown_add(markdown *m, const char *text, size_t size);
CHAT_PRIVATE markdown_place markdown_locate(markdown m);

// Whether the text has a fence or a backtick without a partner, which would close earlier code.
CHAT_PRIVATE bool markdown_has_spare_fence(const char *text, size_t size);
CHAT_PRIVATE bool markdown_has_spare_backtick(const char *text, size_t size);

#endif

// ==== examples/chat/reply/markers.h
// markers.h: the patterns in which a dialect is written. The parser matches them, and the grammar
// generates from them. Any other character stands for itself.
//
//     ~      any whitespace          (a;b)  a or b, in order of preference
//     $      any newlines            [a;b]  a; b is a mistake that only the parser accepts
//     *      a name                  ^      what follows must be there, but is left unread
//     #      digits                  !      the end of the reply
//     @      a semicolon             &      the name again
#ifndef MARKERS_H
#define MARKERS_H


// ==== examples/chat/reply/dialect.h
// dialect.h: how each family of models marks its reasoning and its tool calls.
#ifndef DIALECT_H
#define DIALECT_H


typedef struct chat_dialect chat_dialect; // a row of a constant table

// Recognises a family by the source of its chat template. An unknown template, or NULL, gets the
// plain dialect, which has <think> and no calls. The result is never NULL and lives for ever.
CHAT_PRIVATE const chat_dialect *dialect_detect(const char *template_source);

// The dialect that a model is asked to call tools in, if its template has none. It is Qwen3's.
CHAT_PRIVATE const chat_dialect *dialect_for_any_model(void);

// Such as "qwen3" or "plain". docs/replies.md lists them.
CHAT_PRIVATE const char *dialect_name(const chat_dialect *dialect);

// A copy, for the caller to free to `heap`, in which a marker that the vocabulary has a control or
// user-defined token for is that token and nothing else. It is what the parser and the grammar
// take.
CHAT_PRIVATE chat_dialect *dialect_with_tokens(const chat_dialect *dialect,
                                               const infer_model *model, const heap_hooks *heap,
                                               infer_error *error);

// Whether the token is one of the markers of such a copy.
CHAT_PRIVATE bool dialect_has_token(const chat_dialect *dialect, infer_token token);

// Whether a rendered prompt leaves the reply inside reasoning.
CHAT_PRIVATE bool dialect_starts_in_reasoning(const chat_dialect *dialect, const char *prompt,
                                              size_t size);

// Whether the reply is to have none: the template knows no reasoning, or the prompt has ended it.
CHAT_PRIVATE bool dialect_skips_reasoning(const chat_dialect *dialect, const char *template_source,
                                          const char *prompt, size_t size);

#endif

#define MARKER_OPERATORS "~$*&#@()[];^!"

// These stand for the brackets, which are operators.
#define MARKER_OPEN_ROUND "\001"
#define MARKER_CLOSE_ROUND "\002"
#define MARKER_OPEN_SQUARE "\003"
#define MARKER_CLOSE_SQUARE "\004"

// A byte that UTF-8 never has. It replaces the first byte of a marker's token, both in the text of
// a reply and in the patterns of a dialect_with_tokens.
#define MARKER_TOKEN "\xff"

// DeepSeek's tags have no tokens, but hold this one. Every other marker's token begins with <.
#define MARKER_DSML "｜DSML｜"

enum { MARKER_MAX_TOKENS = 32 }; // more than any dialect has markers
enum { MARKER_MAX_RUN = 128 };   // bytes that each of ~ $ * # takes, which keeps matching linear

typedef enum value_style {
    STYLE_JSON,
    STYLE_BARE,   // JSON with bare keys, and unescaped strings between quote markers
    STYLE_TAGS,   // an object whose members are each between a key_open and a value_close
    STYLE_RAW,    // such a member: a string as it is, or else JSON
    STYLE_PYTHON, // keyword arguments in round brackets, whose values are JSON or Python's literals
} value_style;

// How a past call is written where the template does not write it. A call is: open, its name,
// after_name, its arguments, close. The arguments are JSON, or else each is: before_key, its key,
// before_value, its value, after_value.
typedef struct call_notation {
    const char *open, *after_name, *close;
    const char *before_key, *before_value, *after_value;
    const char *between; // the arguments, whose strings then have their quotes; NULL: nothing
} call_notation;

// Whitespace may come between patterns. NULL matches nothing.
struct chat_dialect {
    const char *name;
    const char *sign; // text that its templates have, and those of later rows lack
    const char *think_open, *think_close;
    const char *content_open, *markup;    // before the content; dropped from it
    const char *content_close;            // may end the reply after it
    const char *calls_open, *calls_close; // around all the calls
    const char *call_open, *call_close;
    const char
        *next_open; // if calls form a list: opens a later one, and then only the last is closed
    // A call that has lost its first marker is loose: it may be quoted text, unless it is closed by
    // `last_close`. It begins with `loose_open`, or else with a call_open and no calls_open.
    const char *loose_open, *last_close;
    // Plain text with which the model begins each part of its reply, even the first. Such parts are
    // never quoted, so Markdown and sentences decide nothing.
    const char *header;
    bool thinks_anywhere;  // and not only before the content
    bool needs_known_tool; // a call has no marker, so one of an unknown tool is just text
    bool numbers_calls;    // its templates need the id of a past call to be functions.NAME:N
    value_style arguments;
    const char *quote;                  // of STYLE_BARE
    const char *key_open, *value_close; // of STYLE_TAGS
    // The two forms of a key_open that says whether its value is a string.
    const char *string_key_open, *json_key_open;
    const char *json_close; // of STYLE_TAGS: after the arguments of a call that is JSON
    const char *before_key; // what a model writes between a value and the next key
    // Plain text, by which the grammar knows that free text is over.
    const char *think_end, *value_end, *call_signs[4], *markup_signs[2];

    // The rest is plain text too. The first ends reasoning on the model's behalf. To keep the model
    // from reasoning again, the second is banned, or the third is written.
    const char *think_closing, *think_token, *answer_opening;

    // What the family's templates need of past messages.
    const char *reasoning_key;     // NULL: "reasoning_content"
    const char *preamble[2];       // before and after text that stands beside a call
    const call_notation *notation; // NULL: a call can be written only by the template
    const char *efforts;           // the levels that the family is trained on; NULL: any
    const char *least_effort; // stands in for turning thinking off, which its templates cannot do
    const char *own_numbers_sign; // text of the templates that number each message's calls from 0

    // These are set by dialect_with_tokens.
    const chat_dialect *spelled; // the row of the table, whose patterns match ordinary text
    infer_token tokens[MARKER_MAX_TOKENS];
    int n_tokens;
    infer_token turn_opener; // the control token that begins any message; -1: there is none
};

typedef enum marker_verdict { MARKER_ABSENT, MARKER_PRESENT, MARKER_UNDECIDED } marker_verdict;

typedef struct marker_scan {
    const char *end;          // of the text
    bool is_final;            // no more text will come
    const char *after, *name; // set by a match: where it ends, and what * took
    size_t name_size;
} marker_scan;

// Any verdict but UNDECIDED holds whatever text comes next.
CHAT_PRIVATE marker_verdict marker_match(marker_scan *scan, const char *pattern, const char *at);

// The byte that a plain character of a pattern stands for.
CHAT_PRIVATE char marker_byte(char written);

// The ; ) or ] that ends the choice in which `pattern` is.
CHAT_PRIVATE const char *marker_choice_end(const char *pattern);

__attribute__((unused)) static inline bool is_one_of(int c, const char *set) {
    while (*set && *set != c) set++;
    return *set;
}

#define WHITESPACE " \n\r\t"
#define DIGITS "0123456789"

// Whether a * can stand for the text.
CHAT_PRIVATE bool marker_is_name(const char *text, size_t size);

// Letters, digits and _ - . make a word, which can be a name or a bare key in any dialect.
CHAT_PRIVATE bool marker_is_word(const char *text, size_t size);

#endif

// ==== examples/chat/reply/parser.h
// parser.h: splits a reply into reasoning, content and tool calls while it is generated.
// However the bytes are divided among calls, the events join to the same texts.
#ifndef REPLY_PARSER_H
#define REPLY_PARSER_H


typedef struct reply_parser reply_parser;

// A call is a START, one or more ARGUMENTS and an END, with nothing else among them. Reasoning,
// content and calls may otherwise come in any order. A call that is cut off or breaks its syntax
// gets no END, and is the last; what follows the break is content.
typedef enum reply_event {
    REPLY_REASONING,
    REPLY_CONTENT,
    REPLY_CALL_START, // the text is the tool's whole name
    REPLY_ARGUMENTS,  // by the END, these join to one valid JSON object
    REPLY_CALL_END,   // has no text
} reply_event;

// `text` is valid UTF-8, is followed by a NUL and lasts until the hook returns. Only that of an END
// is empty.
typedef void reply_hook(void *user, reply_event event, const char *text, size_t size);

// Is told of each byte of reasoning or content before the event that has it, and of its place as
// reply_parser_offset counts.
typedef void reply_trace_hook(void *user, reply_event event, size_t offset);

typedef struct reply_options {
    const chat_dialect *dialect; // from dialect_with_tokens
    // A list in OpenAI's form, [{"function": {"name", "parameters"}}], that outlives the parser.
    // With none, nothing is a call: pass NULL if tool_choice is "none".
    const json *tools;
    bool in_reasoning; // from dialect_starts_in_reasoning
    reply_hook *hook;
    void *user;
    bool json_content;   // the content is one JSON value, so nothing within it is a marker
    const char *prefill; // text that the content goes on from, or NULL
    const heap_hooks *heap;
    reply_trace_hook *trace; // may be NULL
    void *trace_user;
} reply_options;

typedef struct reply_summary {
    int n_calls;       // that have ended
    bool has_cut_call; // the last call had a START and gets no END, so the reason is "length"
} reply_summary;

// Returns NULL if memory ran out.
CHAT_PRIVATE reply_parser *reply_parser_new(const reply_options *options);
CHAT_PRIVATE void reply_parser_free(reply_parser *parser); // accepts NULL

// The first takes a token for which dialect_has_token, and the second the text of any other,
// control tokens included, but not of the stop token. No text is an error: these and the next
// return false only if memory ran out.
CHAT_PRIVATE bool reply_parser_feed_marker(reply_parser *parser, const char *text, size_t size);
CHAT_PRIVATE bool reply_parser_feed(reply_parser *parser, const char *bytes, size_t size);

// Feeds a token in whichever of those ways it needs. A stop token is passed over.
CHAT_PRIVATE bool reply_parser_feed_token(reply_parser *parser, const infer_model *model,
                                          infer_token token);

// The bytes that were fed so far, where a broken character counts as the U+FFFD that it becomes.
CHAT_PRIVATE size_t reply_parser_offset(const reply_parser *parser);

// Whether a token would begin the next message, as a model that forgot to end its turn writes. In
// reasoning, a call or code, the token is only being quoted.
CHAT_PRIVATE bool reply_parser_sees_next_turn(const reply_parser *parser, infer_token token);

// Whether the text so far ends in reasoning. With the second, it is also not in the middle of a
// character, a marker or a call, so a marker that came next would be read as one.
CHAT_PRIVATE bool reply_parser_is_reasoning(const reply_parser *parser);
CHAT_PRIVATE bool reply_parser_is_amid_reasoning(const reply_parser *parser);

// Emits what was held back. `is_cut` says that a limit ended the reply, and not the model. Call it
// once.
CHAT_PRIVATE bool reply_parser_finish(reply_parser *parser, bool is_cut, reply_summary *summary);

#endif

typedef enum reply_place {
    IN_CONTENT,
    IN_REASONING,
    AFTER_CALL, // its arguments are whole, and its closing markers may follow
    IN_JSON,    // from here on, a call is open
    BEFORE_KEY, // from here on, in STYLE_TAGS
    IN_UNTYPED_VALUE,
    IN_STRING_VALUE,
    AFTER_JSON_VALUE,
} reply_place;

typedef enum json_place { AT_KEY, AT_COLON, AT_VALUE, AT_COMMA } json_place;

// Calls that may be only quoted are read twice: first without events, to see what follows them, and
// then as calls or as text.
typedef struct tentative_call {
    bool is_open;
    markdown_place where; // the first call opened; reasoning counts as a block
    bool is_loose;        // the last call lacks its opener, and no last_close has come
    bool needs_close;     // without a last_close, that call is text even if nothing follows
    bool has_divider;     // such as </think>, after a call
    size_t start;         // the offset to go back to, with the next three as they were there
    reply_place place;
    reply_summary summary;
    size_t n_searched;
    size_t inner_opening; // the offset of the last opening within the open call's values, or 0
} tentative_call;

// What a value has opened and not closed, when it holds tags of its own.
typedef struct tag_depth {
    size_t keys, calls;
} tag_depth;

typedef enum search_place {
    AMONG_TAGS,
    AMONG_JSON,
    AMONG_CHARACTERS,
    AFTER_BACKSLASH
} search_place;

// A look at what comes after a tag that is in doubt.
typedef struct tag_search {
    size_t from, at; // offsets: the end of that tag, and of what was searched
    tag_depth depth;
    size_t spare_close; // the offset of the first closing tag that closed nothing, or 0
    search_place place;
} tag_search;

typedef struct value_tags {
    size_t start; // the offset of the value
    tag_depth depth;
    size_t counted_until; // the offset up to which `depth` has taken the tags in
    size_t lasts_until;   // an offset that the value is known to reach
    bool is_inner_string; // of a call that a string between quote markers holds
    tag_search search;
} value_tags;

struct reply_parser {
    reply_options options;
    const chat_dialect *dialect;
    reply_summary summary;
    reply_place place;
    bool has_text;     // since the reply or its reasoning began or ended, or since a call
    bool follows_call; // with no text between
    bool is_closed;    // the last call was followed by the dialect's last_close
    markdown markdown; // of that text

    buffer partial;   // the start of a character
    buffer input;     // whole characters that are yet to be read, or may be read again
    size_t n_dropped; // the offset of the input's first byte
    size_t n_read;    // the offset of `at`, between feeds
    const char *at;   // in the input
    marker_scan scan; // of the input
    bool is_waiting, is_cut;
    buffer output; // the text of the next event
    reply_event event;

    tentative_call tentative;
    // Offsets up to which tentative calls have proved to be calls, whole calls that are only
    // quoted, and anything else that is text.
    size_t calls_until, quoted_until, text_until;

    const json *schema; // of the open call's arguments
    size_t call_start;  // the offset of those arguments, which stay in the input until they end
    bool has_tags;      // they are in STYLE_TAGS
    size_t n_members;   // so far, in STYLE_TAGS
    char member_key[MARKER_MAX_RUN + 1]; // of the last of them
    unsigned types;                      // that the value may have
    buffer value;                        // while its type is in doubt
    value_tags tags;
    size_t n_searched; // bytes, by all searches

    key_set keys;
    size_t n_objects;     // so far, which numbers them for `keys`
    size_t tagged_object; // the number of the open call's arguments, in STYLE_TAGS
    int dropped_level;    // 1 more than json.depth at the repeated key whose value is dropped, or 0

    buffer key; // as JSON, until its colon
    struct {
        json_place place;
        const char *quote; // that ends the open string; NULL outside one
        bool owes_comma;   // it is written only if an item follows
        int depth;
        char closers[JSON_MAX_DEPTH - 1];
        size_t objects[JSON_MAX_DEPTH - 1];
    } json;
};

__attribute__((unused)) static inline size_t reply_offset(const reply_parser *p, const char *at) {
    return p->n_dropped + (size_t)(at - p->input.data);
}

__attribute__((unused)) static inline const char *reply_text_at(const reply_parser *p,
                                                                size_t offset) {
    return p->input.data + (offset - p->n_dropped);
}

// A byte of the input as the client gets it.
__attribute__((unused)) static inline char reply_plain(const char *at) {
    if (*at != MARKER_TOKEN[0]) return *at;
    return (char)(at[1] == MARKER_DSML[1] ? MARKER_DSML[0] : '<');
}

// ---- parser.c

// If the pattern is at *at, moves *at past it.
CHAT_PRIVATE bool reply_see(reply_parser *p, const char **at, const char *pattern);

CHAT_PRIVATE void reply_emit(reply_parser *p, reply_event event, const char *text, size_t size);
CHAT_PRIVATE void reply_end_call(reply_parser *p);

// Leaves the open call without an end. The rest of the reply is content. A tentative call is text.
CHAT_PRIVATE void reply_abandon_call(reply_parser *p);

// ---- calls.c

typedef enum call_opening { OPENING_NONE, OPENING_PROPER, OPENING_LOOSE } call_opening;

// If a call opens at *at, moves *at to its arguments. The scan then has its name.
CHAT_PRIVATE call_opening calls_see_opening(reply_parser *p, const char **at);

// These take the place of a marker in text, with only whitespace from p->at to there.
CHAT_PRIVATE bool calls_begin(reply_parser *p,
                              const char *at); // starts a call, perhaps tentative, if one is there
CHAT_PRIVATE bool calls_is_in_code(const reply_parser *p, const char *at);

// Right after a call's arguments: starts the next call of the same list, if one is there.
CHAT_PRIVATE bool calls_continue(reply_parser *p);

CHAT_PRIVATE void tentative_after_call(reply_parser *p); // once its closing markers have been read
CHAT_PRIVATE void tentative_step(reply_parser *p);       // between calls

// Decides the tentative calls at one that is broken, or at the end of the reply.
CHAT_PRIVATE void tentative_break_off(reply_parser *p);

// ---- arguments.c

CHAT_PRIVATE void arguments_begin(reply_parser *p);
CHAT_PRIVATE void arguments_step(reply_parser *p);

// ---- value_end.c

typedef enum value_verdict {
    VALUE_GOES_ON,
    VALUE_ENDS,
    VALUE_UNDECIDED, // the parser is waiting, or has abandoned a call that has two readings
} value_verdict;

// Whether a value in tags ends at p->at. If so, it moves past the closing tag.
CHAT_PRIVATE value_verdict value_end_read(reply_parser *p);

// Whether the tool declares the key, and the object of that number has not had it.
CHAT_PRIVATE bool value_is_expected(const reply_parser *p, size_t object, const char *key);

// Keeps count of the calls that a string holds, for the byte at p->at.
CHAT_PRIVATE void value_count_calls(reply_parser *p);

#endif

#include <ctype.h>
#include <stdio.h>
#include <string.h>

enum { MAX_UNTYPED_BYTES = 1 << 20 }; // a longer value that may be a string is one

// A key is held until it is known to be new, and nothing of a repeated member is written.
static void write_bytes(reply_parser *p, const char *text, size_t size) {
    if (p->place == IN_JSON && p->json.place == AT_COLON)
        buffer_add(&p->key, text, size);
    else if (!p->dropped_level)
        reply_emit(p, REPLY_ARGUMENTS, text, size);
}

static void write_json(reply_parser *p, const char *text) { write_bytes(p, text, strlen(text)); }

static void write_escaped(reply_parser *p, const char *text, size_t size) {
    static const char specials[] = "\"\\\n\r\t", names[] = "\"\\nrt";
    for (const char *c = text; c < text + size; c++) {
        char written[8] = {reply_plain(c)};
        if (is_one_of(*c, specials))
            snprintf(written, sizeof written, "\\%c", names[strchr(specials, *c) - specials]);
        else if ((unsigned char)*c < ' ')
            snprintf(written, sizeof written, "\\u%04x", (unsigned char)*c);
        write_json(p, written);
    }
}

// The first value of a key may have been sent already, so it is the later ones that are dropped.
static void take_key(reply_parser *p, size_t object, const char *key, size_t size) {
    if (key_set_has(&p->keys, object, key, size) && !p->dropped_level)
        p->dropped_level = p->json.depth + 1;
    key_set_add(&p->keys, object, key, size);
}

static void end_member(reply_parser *p) {
    if (p->dropped_level == p->json.depth + 1) p->dropped_level = 0;
}

// Writes text as the JSON value that it spells if that has one of the types, or else as a string.
static void write_typed(reply_parser *p, const char *text, size_t size, unsigned types) {
    static const char *const python[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    const char *start = text, *end = text + size;
    while (start < end && is_one_of(*start, WHITESPACE)) start++;
    while (start < end && is_one_of(end[-1], WHITESPACE)) end--;
    size_t length = (size_t)(end - start);
    for (size_t i = 0; i < LENGTH_OF(python); i++)
        if (length == strlen(python[i][0]) && memcmp(start, python[i][0], length) == 0)
            start = python[i][1]; // of the same length

    infer_error error = {0};
    json *value = types && !bom_size(start, length)
                      ? json_parse_in(p->options.heap, start, length, &error)
                      : NULL;
    if (error.code == INFER_ERROR_MEMORY) p->value.failed = true;
    if (value && (schema_type_of(value) & types)) {
        write_bytes(p, start, length);
    } else {
        write_json(p, "\"");
        write_escaped(p, text, size);
        write_json(p, "\"");
    }
    json_free(value);
}

// ---- JSON, also as Python and Gemma write it

#define PUNCTUATION ",:{}[]<\"" MARKER_TOKEN

static void begin_json(reply_parser *p) {
    p->place = IN_JSON;
    p->json.place = AT_VALUE;
}

// What closes the innermost container, or 0. Python's keyword arguments are an object that ends in
// ).
static char json_closer(const reply_parser *p) {
    return (char)(p->json.depth ? p->json.closers[p->json.depth - 1] : 0);
}

static void write_comma(reply_parser *p) {
    if (p->json.owes_comma) write_json(p, ",");
    p->json.owes_comma = false;
}

static void begin_item(reply_parser *p) {
    if (p->json.place != AT_KEY) write_comma(p);
    p->json.place = p->json.place == AT_KEY ? AT_COLON : AT_COMMA;
    p->key.size = 0;
    p->tags = (value_tags){0};
}

static void read_colon(reply_parser *p) {
    json *key =
        p->key.failed ? NULL : json_parse_in(p->options.heap, p->key.data, p->key.size, NULL);
    if (!key) { // what was written is a valid string, so only memory can have failed
        p->key.failed = true;
        return;
    }
    take_key(p, p->json.objects[p->json.depth - 1], key->text, key->size);
    json_free(key);
    p->json.place = AT_VALUE;
    write_comma(p);
    write_bytes(p, p->key.data, p->key.size);
    write_json(p, ":");
    p->at++;
}

static void expect_item(reply_parser *p) {
    p->json.place = json_closer(p) == ']' ? AT_VALUE : AT_KEY;
}

// The size of the valid escape at the backslash, or 0.
static size_t escape_size(reply_parser *p) {
    size_t left = (size_t)(p->scan.end - p->at), size = left > 1 && p->at[1] == 'u' ? 6 : 2;
    for (size_t i = 1; i < size; i++) {
        p->is_waiting = i == left && !p->scan.is_final;
        if (i == left) return 0;
        if (i == 1 ? !is_one_of(p->at[i], "\"\\/bfnrtu") : !isxdigit((unsigned char)p->at[i]))
            return 0;
    }
    return size;
}

// Whether what may follow a string comes at `at`. Code in a string often has a quote before a ), so
// that counts only if the call can end there.
static bool may_end_string(reply_parser *p, const char *at) {
    const char *sequels = ",:}]";
    if (!reply_see(p, &at, "~")) return false;
    if (json_closer(p) == ')' && p->json.place == AT_COLON)
        sequels = "=";
    else if (json_closer(p) == ')')
        sequels = reply_see(p, &at, MARKER_CLOSE_ROUND "~") ? ",]<" MARKER_TOKEN : ",";
    if (p->is_waiting) return false;
    return at == p->scan.end || is_one_of(*at, sequels) || is_one_of(*at, WHITESPACE);
}

// A quote ends a string only if what may follow a string does. Quote markers have no escapes, so
// those of a call that the string holds are taken in pairs.
static bool read_closing_quote(reply_parser *p) {
    const char *at = p->at;
    if (!reply_see(p, &at, p->json.quote)) return false;
    if (may_end_string(p, at) && !p->tags.is_inner_string) {
        p->at = at;
        return true;
    }
    if (p->is_waiting) return false;
    p->tags.is_inner_string =
        !p->tags.is_inner_string && p->tags.depth.calls && p->json.quote == p->dialect->quote;
    return false;
}

// Whether a quote marker at `at` opens a string, though the one before it was never closed.
static bool see_second_opening(reply_parser *p, const char *at) {
    if (p->json.quote != p->dialect->quote || p->tags.depth.calls) return false;
    return reply_see(p, &at, p->json.quote) && !may_end_string(p, at) && !p->is_waiting;
}

// Whether the next argument begins at p->at, in a string that lacks its closing quote marker.
static bool see_next_argument(reply_parser *p) {
    bool is_argument = p->json.depth == 1 && p->json.place == AT_COMMA;
    if (*p->at != ',' || !is_argument || p->json.quote != p->dialect->quote) return false;
    const char *start = p->at;
    if (!reply_see(p, &start, ",~")) return false;
    const char *end = start;
    while (end < p->scan.end && end - start < MARKER_MAX_RUN && marker_is_word(end, 1)) end++;
    char key[MARKER_MAX_RUN + 1] = {0};
    memcpy(key, start, (size_t)(end - start));
    return reply_see(p, &end, ":~") && *key && see_second_opening(p, end) &&
           value_is_expected(p, p->json.objects[0], key);
}

static void step_string(reply_parser *p) {
    value_count_calls(p);
    if (see_next_argument(p) || read_closing_quote(p)) {
        write_json(p, "\"");
        p->json.quote = NULL;
        return;
    }
    // Any other string that opens here may be the next item, or an example within this one.
    if (is_one_of(p->at[-1], ":,[") && see_second_opening(p, p->at)) {
        reply_abandon_call(p);
        return;
    }
    bool is_escape = *p->at == '\\' && p->json.quote != p->dialect->quote;
    size_t size = is_escape ? escape_size(p) : 0;
    if (p->is_waiting) return;
    if (size) {
        write_bytes(p, p->at, size);
        p->at += size;
        return;
    }
    if (is_escape && p->at + 1 < p->scan.end && p->at[1] == *p->json.quote) p->at++;
    write_escaped(p, p->at++, 1);
}

// A number, a word such as true, or a key or a string without its quotes.
static bool read_word(reply_parser *p) {
    bool is_key = p->json.place == AT_KEY;
    const char *end = p->at, *stops = is_key ? "\n=" PUNCTUATION : WHITESPACE PUNCTUATION;
    const char *brackets = p->dialect->arguments == STYLE_PYTHON ? "()" : "";
    for (; end < p->scan.end && !is_one_of(*end, stops) && !is_one_of(*end, brackets); end++)
        if (end - p->at == MARKER_MAX_RUN) return false;
    p->is_waiting = end == p->scan.end && !p->scan.is_final;
    if (p->is_waiting || end == p->at) return false;
    while (is_one_of(end[-1], WHITESPACE)) end--;
    begin_item(p);
    write_typed(p, p->at, (size_t)(end - p->at), is_key ? 0 : TYPE_ANY);
    p->at = end;
    return true;
}

static bool read_item(reply_parser *p) {
    const bool is_python = p->dialect->arguments == STYLE_PYTHON;
    const char *quotes[] = {is_python ? "\"\"\"" : NULL, is_python ? "'''" : NULL, "\"", "'",
                            p->dialect->quote};
    for (size_t i = 0; i < LENGTH_OF(quotes); i++) {
        if (!reply_see(p, &p->at, quotes[i])) continue;
        begin_item(p);
        write_json(p, "\"");
        p->json.quote = quotes[i];
        return true;
    }
    if (p->is_waiting) return false;
    const char *openers = is_python && !p->json.depth ? "(" : "{[";
    if (p->json.place == AT_KEY || !is_one_of(*p->at, openers)) return read_word(p);
    if (p->json.depth == (int)sizeof p->json.closers) return false;
    begin_item(p);
    p->json.objects[p->json.depth] = ++p->n_objects;
    p->json.closers[p->json.depth++] = (char)(*p->at == '(' ? ')' : *p->at == '{' ? '}' : ']');
    write_json(p, *p->at++ == '[' ? "[" : "{");
    expect_item(p);
    return true;
}

static void close_container(reply_parser *p) {
    end_member(p);
    write_json(p, *p->at++ == ']' ? "]" : "}");
    p->json.owes_comma = false;
    p->json.place = AT_COMMA;
    if (--p->json.depth) return;
    p->tags = (value_tags){.start = reply_offset(p, p->at)};
    if (p->has_tags)
        p->place = AFTER_JSON_VALUE;
    else
        reply_end_call(p);
}

static void step_json(reply_parser *p) {
    char c = *p->at;
    json_place place = p->json.place;
    bool may_close = place == AT_COMMA || place == (c == ']' ? AT_VALUE : AT_KEY);
    if (p->json.quote) {
        step_string(p);
    } else if (is_one_of(c, WHITESPACE)) {
        p->at++;
    } else if (may_close && p->json.depth && c == json_closer(p)) {
        close_container(p);
    } else if (place == AT_COLON && is_one_of(c, ":=")) {
        read_colon(p);
    } else if (place == AT_COMMA && c == ',') {
        end_member(p);
        p->at++;
        p->json.owes_comma = true;
        expect_item(p);
    } else if (place == AT_COLON || place == AT_COMMA || (!read_item(p) && !p->is_waiting)) {
        reply_abandon_call(p);
    }
}

// ---- Tags, whose values have neither types nor escapes

// The types of the member that opens at p->at. A tag that says whether it is a string picks among
// those of the schema. If it says JSON, then null and a quoted string are JSON in any case.
static unsigned read_member_types(reply_parser *p, const char *key) {
    unsigned types = schema_member_types(p->schema, key);
    const char *at = p->at;
    if (reply_see(p, &at, p->dialect->string_key_open))
        return types & TYPE_STRING ? TYPE_STRING : types;
    bool is_json = reply_see(p, &at, p->dialect->json_key_open) &&
                   (types != TYPE_STRING || reply_see(p, &at, "(\";null)"));
    return is_json ? TYPE_ANY & ~(unsigned)TYPE_STRING : types;
}

static void step_before_key(reply_parser *p) {
    const char *at = p->at;
    if (is_one_of(*at, WHITESPACE)) {
        p->at++;
    } else if (reply_see(p, &at, p->dialect->key_open)) {
        char *key = p->member_key;
        memcpy(key, p->scan.name, p->scan.name_size);
        key[p->scan.name_size] = '\0';
        p->types = read_member_types(p, key);
        if (p->is_waiting) return;
        take_key(p, p->tagged_object, key, strlen(key));
        if (p->n_members) write_json(p, ",");
        write_typed(p, key, strlen(key), 0);
        write_json(p, ":");
        p->n_members++;
        p->value.size = 0;
        p->tags = (value_tags){.start = reply_offset(p, at)};
        p->place = IN_UNTYPED_VALUE;
        p->at = at;
    } else if (reply_see(p, &at, p->dialect->call_close)) {
        write_json(p, "}");
        reply_end_call(p);
    } else if (!p->is_waiting) {
        reply_abandon_call(p);
    }
}

// A tentative value that holds the start of a call is half a draft, and what closes it is the end
// of that other call.
static void end_value(reply_parser *p) {
    end_member(p);
    if (p->tentative.is_open && p->tags.depth.calls) reply_abandon_call(p);
}

// The types other than string that a value with this first character could have.
static unsigned types_begun_by(char c) {
    if (is_one_of(c, "-" DIGITS)) return TYPE_INTEGER | TYPE_FRACTION;
    if (is_one_of(c, "tTfF")) return TYPE_BOOLEAN;
    if (is_one_of(c, "nN")) return TYPE_NULL;
    return c == '[' ? TYPE_ARRAY : c == '{' ? TYPE_OBJECT : 0;
}

// Holds a value back only while it could still be either a string or something else.
static void step_untyped_value(reply_parser *p) {
    bool may_be_string = p->types & TYPE_STRING;
    unsigned others = may_be_string ? p->types & ~(unsigned)TYPE_STRING : TYPE_ANY;
    buffer_add(&p->value, "", 0);
    if (p->value.failed) return;
    value_verdict verdict = value_end_read(p);
    if (verdict == VALUE_ENDS) {
        write_typed(p, p->value.data, p->value.size, others);
        end_value(p);
    }
    if (verdict != VALUE_GOES_ON) return;
    size_t n_blanks = 0;
    while (n_blanks < MARKER_MAX_RUN && is_one_of(p->value.data[n_blanks], WHITESPACE)) n_blanks++;
    char first = *(n_blanks < p->value.size ? p->value.data + n_blanks : p->at);
    unsigned begun = types_begun_by(first) & others;
    bool is_container = begun & (TYPE_ARRAY | TYPE_OBJECT);
    bool is_open =
        begun || (others && is_one_of(first, WHITESPACE)) || (!may_be_string && first == '"');
    size_t max_size = is_container || first == '"' ? MAX_UNTYPED_BYTES : MARKER_MAX_RUN;
    if (is_container && !may_be_string) {
        begin_json(p);
    } else if (is_open && p->value.size < max_size) {
        buffer_add(&p->value, &(char){reply_plain(p->at++)}, 1);
    } else {
        write_json(p, "\"");
        write_escaped(p, p->value.data, p->value.size);
        p->place = IN_STRING_VALUE;
    }
}

static void step_string_value(reply_parser *p) {
    value_verdict verdict = value_end_read(p);
    if (verdict == VALUE_ENDS) {
        write_json(p, "\"");
        end_value(p);
    } else if (verdict == VALUE_GOES_ON) {
        write_escaped(p, p->at++, 1);
    }
}

static void step_after_json_value(reply_parser *p) {
    value_verdict verdict = value_end_read(p);
    if (verdict == VALUE_ENDS)
        end_value(p);
    else if (verdict == VALUE_GOES_ON && is_one_of(*p->at, WHITESPACE))
        p->at++;
    else if (verdict == VALUE_GOES_ON)
        reply_abandon_call(p);
}

// ---- Either

void arguments_begin(reply_parser *p) {
    memset(&p->json, 0, sizeof p->json); // a tentative call may have ended anywhere
    p->dropped_level = 0;
    p->call_start = reply_offset(p, p->at);
    p->has_tags = p->dialect->arguments == STYLE_TAGS && *p->at != '{';
    if (p->has_tags) {
        write_json(p, "{");
        p->n_members = 0;
        p->tagged_object = ++p->n_objects;
        p->place = BEFORE_KEY;
    } else if (*p->at == '{' || p->dialect->arguments == STYLE_PYTHON) {
        begin_json(p);
    } else {
        write_json(p, "{}");
        reply_end_call(p);
    }
}

void arguments_step(reply_parser *p) {
    switch (p->place) {
    case BEFORE_KEY: step_before_key(p); break;
    case IN_UNTYPED_VALUE: step_untyped_value(p); break;
    case IN_STRING_VALUE: step_string_value(p); break;
    case AFTER_JSON_VALUE: step_after_json_value(p); break;
    default: step_json(p);
    }
}
#undef PUNCTUATION

// ==== examples/chat/reply/calls.c
// calls.c: tells calls from text that only shows one. A call in reasoning, in Markdown's
// code, in mid-line or without its opener is tentative: what follows it decides whether it counts.

#include <string.h>

// How far after a call a fence or a backtick is looked for, which keeps parsing linear.
enum { MAX_LOOKAHEAD = 8192 };

// ---- Openings

static call_opening see_opening(reply_parser *p, const chat_dialect *d, const char **at) {
    const char *next = *at;
    bool has_calls_open = reply_see(p, &next, d->calls_open);
    if (has_calls_open) reply_see(p, &next, "~");
    bool is_proper = reply_see(p, &next, d->call_open);
    if (!is_proper && !reply_see(p, &next, d->loose_open)) return OPENING_NONE;
    *at = next;
    bool lacks_calls_open = d->calls_open && d->last_close && !has_calls_open;
    return is_proper && !lacks_calls_open ? OPENING_PROPER : OPENING_LOOSE;
}

call_opening calls_see_opening(reply_parser *p, const char **at) {
    return see_opening(p, p->dialect, at);
}

static bool is_plausible_name(const char *name, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (!marker_is_word(name + i, 1) && !is_one_of(name[i], ":/")) return false;
    return true;
}

// Whether the name that was just seen can be called. A tool that was not declared is still called,
// so that the client can tell the model. In reasoning, that is more likely to be an example.
static bool is_callable(const reply_parser *p) {
    if (tool_find(p->options.tools, p->scan.name, p->scan.name_size)) return true;
    return p->place != IN_REASONING && !p->dialect->needs_known_tool &&
           is_plausible_name(p->scan.name, p->scan.name_size);
}

static void start_call(reply_parser *p, const char *arguments) {
    reply_emit(p, REPLY_CALL_START, p->scan.name, p->scan.name_size);
    p->schema = tool_parameters(tool_find(p->options.tools, p->scan.name, p->scan.name_size));
    p->tentative.inner_opening = 0;
    p->at = arguments;
    arguments_begin(p);
}

bool calls_continue(reply_parser *p) {
    const char *at = p->at;
    if (!p->dialect->next_open || !reply_see(p, &at, "~")) return false;
    if (!reply_see(p, &at, p->dialect->next_open) || !is_callable(p)) return false;
    start_call(p, at);
    return true;
}

// ---- Tentative calls

// Whether any text after a call in this place makes it a quotation.
static bool must_be_last(markdown_place where) { return where.in_block || where.in_sentence; }

static bool may_be_quoted(markdown_place where) {
    return must_be_last(where) || where.after_sentence || where.in_span || where.may_be_fenced;
}

// Whether a loose call lacks tokens. DeepSeek's does not, since each of its tags holds one.
static bool has_marker_tokens(const chat_dialect *d) {
    return d->last_close && d->last_close[0] == MARKER_TOKEN[0];
}

// A call that follows another before their closing marker shares its opener.
static bool lacks_opener(const reply_parser *p, call_opening opening, bool follows_call) {
    if (opening != OPENING_LOOSE) return false;
    return !follows_call || (p->is_closed && has_marker_tokens(p->dialect));
}

static void tentative_begin(reply_parser *p, markdown_place where, bool is_loose) {
    bool is_in_line = where.in_sentence || where.after_sentence;
    p->tentative =
        (tentative_call){.is_open = true,
                         .where = where,
                         .is_loose = is_loose,
                         .needs_close = is_loose && (is_in_line || has_marker_tokens(p->dialect)),
                         .start = reply_offset(p, p->at),
                         .place = p->place,
                         .summary = p->summary,
                         .n_searched = p->n_searched};
}

// No tentative call begins in what has proved to be text, which keeps parsing linear. The exception
// is the last opening within an unfinished call, which may be the real call after half a draft.
static void tentative_end(reply_parser *p, bool found_calls) {
    const tentative_call *t = &p->tentative;
    size_t end = reply_offset(p, p->at);
    bool has_calls = p->summary.n_calls > t->summary.n_calls || p->place >= IN_JSON;
    if (found_calls && has_calls && !t->needs_close && !t->where.starts_quote) {
        p->calls_until = end;
        p->n_searched = t->n_searched;
    } else if (p->place < IN_JSON) {
        p->text_until = p->quoted_until = end;
    } else {
        p->text_until = t->inner_opening ? t->inner_opening : end;
    }
    p->at = reply_text_at(p, t->start);
    p->place = t->place;
    p->summary = t->summary;
    p->tentative.is_open = false;
}

// A call after a finished sentence is how some families write every call, so a broken one is
// reported as broken, and not as text.
void tentative_break_off(reply_parser *p) {
    const tentative_call *t = &p->tentative;
    bool is_in_call = p->place >= IN_JSON;
    bool is_in_code = t->where.in_span || t->where.may_be_fenced;
    bool is_likely_call = !must_be_last(t->where) && !is_in_code && !t->is_loose;
    tentative_end(p, is_likely_call || (!is_in_call && !p->is_cut));
}

void tentative_after_call(reply_parser *p) {
    p->place = p->tentative.place;
    if (!p->is_closed) return;
    p->tentative.is_loose = p->tentative.needs_close = false;
    if (!may_be_quoted(p->tentative.where)) tentative_end(p, true);
}

// Whether a line has ended between the last call and p->at.
static bool follows_line_end(const reply_parser *p) {
    const char *start = reply_text_at(p, p->tentative.start);
    for (const char *at = p->at; at > start && is_one_of(at[-1], WHITESPACE); at--)
        if (at[-1] == '\n') return true;
    return false;
}

// Whether the text at p->at closes code that was open at the calls. Inline code must close on this
// line. If too much text follows, or the reply is cut first, the calls are taken as quoted.
static bool closes_code(reply_parser *p) {
    markdown_place where = p->tentative.where;
    if (!where.in_span && !where.may_be_fenced) return false;
    size_t size = (size_t)(p->scan.end - p->at);
    if (size > MAX_LOOKAHEAD) size = MAX_LOOKAHEAD;
    const char *line_end = memchr(p->at, '\n', size);
    if (where.may_be_fenced || !line_end) {
        if (size == MAX_LOOKAHEAD) return true;
        p->is_waiting = !p->scan.is_final;
        if (p->is_waiting || p->is_cut) return true;
    }
    size_t line_size = line_end ? (size_t)(line_end - p->at) : size;
    return (where.in_span && markdown_has_spare_backtick(p->at, line_size)) ||
           (where.may_be_fenced && markdown_has_spare_fence(p->at, size));
}

// Decides the tentative calls at text that follows them, unless more of that text is needed.
static void judge_by_text(reply_parser *p) {
    const tentative_call *t = &p->tentative;
    bool is_quotation = must_be_last(t->where) || t->is_loose ||
                        (t->where.after_sentence && !follows_line_end(p)) || closes_code(p);
    if (!p->is_waiting) tentative_end(p, !is_quotation);
}

static void step_at_opening(reply_parser *p, call_opening opening, const char *arguments) {
    tentative_call *t = &p->tentative;
    bool is_loose = lacks_opener(p, opening, p->summary.n_calls > t->summary.n_calls);
    if (opening == OPENING_PROPER && !may_be_quoted(t->where)) {
        tentative_end(p, true);
    } else if (!is_callable(p) || t->has_divider || (is_loose && !must_be_last(t->where))) {
        judge_by_text(p);
    } else {
        t->needs_close |= is_loose;
        start_call(p, arguments);
    }
}

// </think> may follow the last call, but a call before it is a draft of any call after it.
void tentative_step(reply_parser *p) {
    const chat_dialect *d = p->dialect;
    const char *arguments = p->at;
    call_opening opening = calls_see_opening(p, &arguments);
    if (opening)
        step_at_opening(p, opening, arguments);
    else if (reply_see(p, &p->at, d->think_close) || reply_see(p, &p->at, d->markup))
        p->tentative.has_divider = p->tentative.place == IN_REASONING;
    else if (is_one_of(*p->at, WHITESPACE))
        p->at++;
    else if (!p->is_waiting)
        judge_by_text(p);
}

// ---- In text

static markdown_place locate(const reply_parser *p, const char *at) {
    if (p->dialect->header) return (markdown_place){0};
    markdown m = p->markdown;
    markdown_add(&m, p->at, (size_t)(at - p->at));
    markdown_place where = markdown_locate(m);
    where.in_block |= p->place == IN_REASONING;
    return where;
}

bool calls_is_in_code(const reply_parser *p, const char *at) {
    if (p->place != IN_CONTENT || reply_offset(p, at) < p->calls_until) return false;
    markdown_place where = locate(p, at);
    return where.in_block || where.in_span;
}

// What follows an opener that is spelled in ordinary tokens is not a call that lacks its opener.
static void pass_spelled_opening(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    if (!d->n_tokens || !d->last_close) return;
    if (see_opening(p, d->spelled, &at) == OPENING_PROPER && reply_offset(p, at) > p->text_until)
        p->text_until = reply_offset(p, at);
}

// gpt-oss ends a message before it calls, so in code or within a sentence a tentative call begins
// at that marker.
static bool begin_at_end_of_message(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    size_t offset = reply_offset(p, at);
    if (!d->markup || p->place != IN_CONTENT) return false;
    if (offset < p->text_until || offset < p->calls_until) return false;
    const char *after = at;
    if (!reply_see(p, &after, d->think_close) && !reply_see(p, &after, d->markup)) return false;
    markdown_place where = locate(p, at);
    where.after_sentence = false; // which is where a message usually ends
    if (may_be_quoted(where)) tentative_begin(p, where, false);
    return p->tentative.is_open;
}

bool calls_begin(reply_parser *p, const char *at) {
    if (!json_first(p->options.tools) || p->summary.has_cut_call) return false;
    size_t offset = reply_offset(p, at);
    const char *arguments = at;
    call_opening opening = calls_see_opening(p, &arguments);
    if (!opening) {
        pass_spelled_opening(p, at);
        return begin_at_end_of_message(p, at);
    }
    if (!is_callable(p) || offset < p->quoted_until) return false;
    markdown_place where = locate(p, at);
    bool is_loose = lacks_opener(p, opening, p->follows_call);
    if (offset < p->calls_until || !(may_be_quoted(where) || is_loose)) {
        start_call(p, arguments);
        return true;
    }
    if (offset < p->text_until) return false;
    tentative_begin(p, where, is_loose);
    start_call(p, arguments);
    return true;
}

// ==== examples/chat/reply/dialect.c
// dialect.c: the table of families. markers.h explains its patterns.

#include <string.h>

#define THINK_TAGS                                                                                 \
    .think_open = "<think>$", .think_close = "</think>$", .think_end = "</think>",                 \
    .think_closing = "\n</think>\n\n", .think_token = "<think>"
#define HARMONY_CHANNEL "<|channel|>[commentary;analysis]"
#define XML_BODY "^~(<parameter=;</function>)"
#define JSON_NAME "{~\"name\"~:~\"*\"~"
#define DSML_OPEN "<" MARKER_DSML
#define DSML_CLOSE "</" MARKER_DSML
#define DSML_KEY DSML_OPEN "parameter name=\"*\""
#define INKLING_HEADER "<|message_model|>"
#define INKLING_END "<|end_message|>"
#define INKLING_CALL "<|content_invoke_tool_json|>~{~\"name\"~:~\""

static const call_notation qwen3_notation = {"<tool_call>\n{\"name\": \"",
                                             "\", \"arguments\": ", .close = "}\n</tool_call>"};
static const call_notation qwen_xml_notation = {
    "<tool_call>\n<function=",        ">\n", "</function>\n</tool_call>", "<parameter=", ">\n",
    .after_value = "\n</parameter>\n"};
static const call_notation glm_notation = {"<tool_call>",
                                           "\n",
                                           "</tool_call>",
                                           "<arg_key>",
                                           "</arg_key>\n<arg_value>",
                                           .after_value = "</arg_value>\n"};
static const call_notation minimax_notation = {"<minimax:tool_call>\n<invoke name=\"",
                                               "\">\n",
                                               "</invoke>\n</minimax:tool_call>",
                                               "<parameter name=\"",
                                               "\">",
                                               .after_value = "</parameter>\n"};
static const call_notation kimi_notation = {
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.", ":0<|tool_call_argument_begin|>",
    .close = "<|tool_call_end|><|tool_calls_section_end|>"};
static const call_notation llama3_notation = {"{\"name\": \"",
                                              "\", \"parameters\": ", .close = "}"};
static const call_notation lfm2_notation = {
    "<|tool_call_start|>[", "(", ")]<|tool_call_end|>", "", "=", "", .between = ", "};

static const chat_dialect dialects[] = {
    {
        .name = "gpt-oss",
        .sign = "<|channel|>",
        .think_open = "<|channel|>analysis<|message|>",
        .think_close = "<|end|>[<|start|>assistant;]",
        .think_end = "<|end|>",
        .thinks_anywhere = true,
        .content_open = "<|channel|>final( <|constrain|>json;)<|message|>",
        .markup = "(<|start|>assistant;<|channel|>(final;commentary)(~<|constrain|>*; json;)"
                  "<|message|>)",
        .call_open = "(to=functions.*" HARMONY_CHANNEL ";" HARMONY_CHANNEL " to=functions.*"
                     "[;" HARMONY_CHANNEL "])"
                     "(( ;)<|constrain|>[json;];[ json; code];)<|message|>~^{",
        .call_close = "",
        .call_signs = {"<|start|>assistant to", "<|channel|>commentary to",
                       "<|channel|>analysis to", "to=functions."},
        .markup_signs = {"<|start|>", "<|channel|>"},
        .think_closing = "<|end|><|start|>assistant",
        .answer_opening = "<|channel|>final<|message|>",
        .reasoning_key = "thinking",
        .preamble = {"<|channel|>commentary<|message|>", "<|end|><|start|>assistant"},
        .efforts = "low medium high",
    },
    {
        .name = "inkling",
        .sign = "<|content_invoke_tool_json|>",
        .header = INKLING_HEADER,
        .think_open = "[" INKLING_HEADER "[;*];]<|content_thinking|>",
        .think_close = INKLING_END,
        .think_end = INKLING_END,
        .thinks_anywhere = true,
        .content_open = INKLING_HEADER "<|content_text|>",
        .content_close = INKLING_END,
        .markup = "((" INKLING_HEADER "(;*);)<|content_text|>;" INKLING_HEADER "!)",
        .call_open = INKLING_HEADER "[*" INKLING_CALL "&;" INKLING_CALL "*]\"~"
                                    "[,~\"[args;arguments]\"~:~^{;^}]",
        .call_close = "[}~;][" INKLING_END ";]",
        .call_signs = {INKLING_HEADER, "<|content_invoke_tool_json|>"},
        .markup_signs = {INKLING_HEADER, "<|content_text|>"},
        .think_closing = INKLING_END,
        .think_token = "<|content_thinking|>",
        .answer_opening = INKLING_HEADER "<|content_text|>",
        .least_effort = "none",
    },
    {
        .name = "gemma4",
        .sign = "<|tool_call>",
        .think_open = "[;<|channel>]<|channel>thought$",
        .think_close = "<channel|>$",
        .think_end = "<channel|>",
        .thinks_anywhere = true,
        .call_open = "<|tool_call>call:*^{",
        .call_close = "<tool_call|>",
        .arguments = STYLE_BARE,
        .quote = "<|\"|>",
        .call_signs = {"<|tool_call>"},
        .think_closing = "\n<channel|>",
        .think_token = "<|channel>",
    },
    {
        .name = "kimi",
        .sign = "<|tool_call_begin|>",
        THINK_TAGS,
        .calls_open = "<|tool_calls_section_begin|>",
        .calls_close = "<|tool_calls_section_end|>",
        .call_open = "<|tool_call_begin|>~[functions.*[:#;];functions_*_#;*[:#;]]"
                     "~<|tool_call_argument_begin|>~^{",
        .call_close = "<|tool_call_end|>",
        .call_signs = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>"},
        .numbers_calls = true, // it is trained on such ids, and soon goes astray on any others
        .own_numbers_sign = "':' + loop.index0",
        .notation = &kimi_notation,
    },
    {
        .name = "deepseek",
        .sign = MARKER_DSML,
        .think_open = "<think>$",
        .think_close = "</think>$",
        .think_end = "</think>",
        .calls_open = DSML_OPEN "tool_calls>",
        .calls_close = DSML_CLOSE "tool_calls>",
        .call_open =
            DSML_OPEN "invoke name=\"*\">^~(" DSML_OPEN "parameter ;" DSML_CLOSE "invoke>)",
        .last_close = DSML_CLOSE "tool_calls>",
        .call_close = "[" DSML_CLOSE "invoke>;^" DSML_CLOSE "tool_calls>]",
        .arguments = STYLE_TAGS,
        .key_open = DSML_KEY "[ string=\"(true;false)\";]>",
        .string_key_open = DSML_KEY " string=\"true\">",
        .json_key_open = DSML_KEY " string=\"false\">",
        .value_close = DSML_CLOSE "parameter>",
        .before_key = "\n",
        .value_end = DSML_CLOSE "parameter>",
        .call_signs = {DSML_OPEN},
        .think_closing = "</think>",
        .think_token = "<think>",
        .efforts = "low high max",
    },
    {
        .name = "minimax",
        .sign = "<minimax:tool_call>",
        THINK_TAGS,
        .calls_open = "<minimax:tool_call>",
        .calls_close = "</minimax:tool_call>",
        .call_open = "<invoke name=[\"*\";*]>^~(<parameter ;</invoke>)",
        .last_close = "</minimax:tool_call>",
        .call_close = "[</invoke>;^</minimax:tool_call>]",
        .arguments = STYLE_TAGS,
        .key_open = "<parameter name=[\"*\";*]>",
        .value_close = "</parameter>",
        .before_key = "\n",
        .value_end = "</parameter>",
        .call_signs = {"<minimax:tool_call>", "<invoke name="},
        .notation = &minimax_notation,
    },
    {
        .name = "glm",
        .sign = "<arg_key>",
        THINK_TAGS,
        .call_open = "<tool_call>~*^~(<arg_key>;</tool_call>)",
        .call_close = "</tool_call>",
        .arguments = STYLE_TAGS,
        .key_open = "<arg_key>*</arg_key>[~<arg_value>;~</arg_key>~<arg_value>;$]",
        .value_close = "</arg_value>",
        .before_key = "(\n;)",
        .value_end = "</arg_value>",
        .call_signs = {"<tool_call>"},
        .notation = &glm_notation,
        .efforts = "low high max", // GLM-5.3's template takes any other word for the last
        .least_effort = "low",
    },
    {
        .name = "qwen-xml",
        .sign = "<function=",
        THINK_TAGS,
        .call_open = "<tool_call>~[<function=*>" XML_BODY ";<parameter=*>" XML_BODY ";" JSON_NAME
                     ",~\"(arguments;parameters)\"~:~^{]",
        .loose_open = "(<function=;<parameter=)*>" XML_BODY,
        .last_close = "</tool_call>",
        .call_close = "[</function>(~</tool_call>;);</tool_call>]",
        .arguments = STYLE_TAGS,
        .key_open = "<parameter=*>[\n;]",
        .value_close = "(\n;)</parameter>",
        .before_key = "\n",
        .value_end = "</parameter>",
        .call_signs = {"<tool_call>", "<function="},
        .json_close = "}",
        .notation = &qwen_xml_notation,
    },
    {
        .name = "qwen3",
        .sign = "<tool_call>",
        THINK_TAGS,
        .call_open = "<tool_call>~" JSON_NAME "[,~\"[arguments;parameters]\"~:~^{;^}]",
        .call_close = "[}~;][</tool_call>;}~</tool_call>;]",
        .call_signs = {"<tool_call>"},
        .notation = &qwen3_notation,
    },
    {
        .name = "llama3",
        .sign = "<|start_header_id|>ipython",
        THINK_TAGS,
        .call_open = "(<|python_tag|>~;){~[;\"type\"~:~\"function\"~,~]\"name\"~:~\"*\"~,~"
                     "\"[parameters;arguments]\"~:~^{",
        .call_close = "[}(~@;);]",
        .call_signs = {"<|python_tag|>", "{\"name\":"},
        .needs_known_tool = true,
        .notation = &llama3_notation,
    },
    {
        .name = "lfm2",
        .sign = "List of tools: ", // most of its templates cannot write a call
        THINK_TAGS,
        .call_open = "<|tool_call_start|>~[" MARKER_OPEN_SQUARE "~;]*^" MARKER_OPEN_ROUND,
        .next_open = ",~*^" MARKER_OPEN_ROUND,
        .last_close = "<|tool_call_end|>",
        .call_close = "[" MARKER_CLOSE_SQUARE "~;,~" MARKER_CLOSE_SQUARE "~;][<|tool_call_end|>;]",
        .arguments = STYLE_PYTHON,
        .call_signs = {"<|tool_call_start|>"},
        .reasoning_key = "thinking",
        .notation = &lfm2_notation,
    },
    {.name = "plain", .sign = "", THINK_TAGS},
};

const chat_dialect *dialect_detect(const char *template_source) {
    const chat_dialect *dialect = dialects;
    while (!strstr(template_source ? template_source : "", dialect->sign)) dialect++;
    return dialect;
}

const chat_dialect *dialect_for_any_model(void) { return dialect_detect("<tool_call>"); }

const char *dialect_name(const chat_dialect *dialect) { return dialect->name; }

// Whether a marker is the last thing in a prompt, whitespace aside.
static bool ends_in(const char *prompt, size_t size, const char *pattern) {
    while (size && is_one_of(prompt[size - 1], WHITESPACE)) size--;
    for (size_t tail = 1; tail <= size && tail <= strlen(pattern); tail++) {
        marker_scan scan = {.end = prompt + size, .is_final = true};
        if (marker_match(&scan, pattern, scan.end - tail) && scan.after == scan.end) return true;
    }
    return false;
}

bool dialect_starts_in_reasoning(const chat_dialect *dialect, const char *prompt, size_t size) {
    return ends_in(prompt, size, dialect->think_open);
}

bool dialect_skips_reasoning(const chat_dialect *dialect, const char *template_source,
                             const char *prompt, size_t size) {
    if (dialect->header || dialect_starts_in_reasoning(dialect, prompt, size)) return false;
    return !template_source || !strstr(template_source, dialect->think_end) ||
           ends_in(prompt, size, dialect->think_end);
}
#undef THINK_TAGS
#undef HARMONY_CHANNEL
#undef XML_BODY
#undef JSON_NAME
#undef DSML_OPEN
#undef DSML_CLOSE
#undef DSML_KEY
#undef INKLING_HEADER
#undef INKLING_END
#undef INKLING_CALL

// ==== examples/chat/reply/dialect_tokens.c
// dialect_tokens.c: fits a dialect to a vocabulary, so that its patterns match a marker's token and
// not ordinary tokens that spell the marker.

#include <string.h>

enum { MAX_PATTERNS = 32 };

// Lists the fields that hold patterns or signs, and returns their number.
static size_t list_patterns(chat_dialect *d, const char **fields[MAX_PATTERNS]) {
    const char **single[] = {
        &d->think_open,    &d->think_close,     &d->content_open,  &d->markup,     &d->calls_open,
        &d->calls_close,   &d->call_open,       &d->loose_open,    &d->last_close, &d->call_close,
        &d->key_open,      &d->value_close,     &d->quote,         &d->think_end,  &d->value_end,
        &d->content_close, &d->string_key_open, &d->json_key_open, &d->next_open};
    size_t n = 0;
    for (size_t i = 0; i < LENGTH_OF(single); i++) fields[n++] = single[i];
    for (size_t i = 0; i < LENGTH_OF(d->call_signs); i++) fields[n++] = &d->call_signs[i];
    for (size_t i = 0; i < LENGTH_OF(d->markup_signs); i++) fields[n++] = &d->markup_signs[i];
    return n;
}

// Sets *token to the control or user-defined token that is the text, or to -1. A stop token is
// never part of a reply, so it cannot be a marker.
static bool find_special(const infer_model *model, const char *text, size_t size,
                         infer_token *token, infer_error *error) {
    infer_token special = -1, plain = -1;
    int n_special = infer_tokenize(model, text, size, INFER_TOKENIZE_SPECIAL, &special, 1, error);
    if (n_special < 0) return false;
    if (infer_tokenize(model, text, size, INFER_TOKENIZE_PLAIN, &plain, 1, error) < 0) return false;
    size_t token_size;
    infer_token_text(model, special, &token_size);
    bool is_special = n_special == 1 && special != plain && token_size == size;
    *token = is_special && !(infer_token_flags(model, special) & INFER_TOKEN_STOP) ? special : -1;
    return true;
}

static bool mark_token(chat_dialect *d, char *marker, size_t size, const infer_model *model,
                       infer_error *error) {
    infer_token token;
    if (!find_special(model, marker, size, &token, error)) return false;
    if (token < 0) return true;
    *marker = MARKER_TOKEN[0];
    if (!dialect_has_token(d, token)) d->tokens[d->n_tokens++] = token;
    return true;
}

// A marker goes from a < to its >, or as far as the pattern is plain text.
static bool mark_tokens(chat_dialect *d, char *pattern, const infer_model *model,
                        infer_error *error) {
    for (char *marker = pattern; (marker = strchr(marker, '<')); marker++) {
        size_t size = strcspn(marker, ">" MARKER_OPERATORS);
        if (!mark_token(d, marker, size + (marker[size] == '>'), model, error)) return false;
    }
    for (char *marker = pattern; (marker = strstr(marker, MARKER_DSML)); marker++)
        if (!mark_token(d, marker, strlen(MARKER_DSML), model, error)) return false;
    return true;
}

// gpt-oss is left out, since its replies consist of several messages.
static bool find_turn_opener(const infer_model *model, infer_token *token, infer_error *error) {
    static const char openers[][20] = {"<|im_start|>", "<|start_header_id|>", "<start_of_turn>",
                                       "<|turn>",      "<｜User｜>",          "<|message_user|>"};
    for (size_t i = 0; i < LENGTH_OF(openers); i++) {
        if (!find_special(model, openers[i], strlen(openers[i]), token, error)) return false;
        if (*token >= 0) return true;
    }
    return true;
}

chat_dialect *dialect_with_tokens(const chat_dialect *dialect, const infer_model *model,
                                  const heap_hooks *heap, infer_error *error) {
    const char **fields[MAX_PATTERNS];
    chat_dialect copy = *dialect;
    if (!find_turn_opener(model, &copy.turn_opener, error)) return NULL;
    size_t n_fields = list_patterns(&copy, fields), size = 0;
    for (size_t i = 0; i < n_fields; i++) size += *fields[i] ? strlen(*fields[i]) + 1 : 0;
    chat_dialect *d = heap_allocate(heap, sizeof *d + size);
    if (!d) return (void)FAILURE_MEMORY(error), NULL;

    char *room = (char *)(d + 1);
    for (size_t i = 0; i < n_fields; i++) {
        if (!*fields[i]) continue;
        size = strlen(*fields[i]) + 1;
        *fields[i] = memcpy(room, *fields[i], size);
        if (!mark_tokens(&copy, room, model, error)) {
            heap_free(heap, d);
            return NULL;
        }
        room += size;
    }
    copy.spelled = dialect;
    *d = copy;
    return d;
}

bool dialect_has_token(const chat_dialect *dialect, infer_token token) {
    for (int i = 0; i < dialect->n_tokens; i++)
        if (dialect->tokens[i] == token) return true;
    return false;
}

// ==== examples/chat/reply/key_set.c
// key_set.c: a hash table with linear probing, which is at most half full.

// FNV-1a, from a start that depends on the object.
static uint64_t hash_of(size_t object, const char *key, size_t size) {
    uint64_t hash = (object + 1) * 0x9e3779b97f4a7c15;
    for (size_t i = 0; i < size; i++) hash = (hash ^ (unsigned char)key[i]) * 0x100000001b3;
    return hash ? hash : 1;
}

// The slot that has the hash, or else the empty one where it belongs.
static uint64_t *slot_of(const key_set *set, uint64_t hash) {
    size_t i = (hash ^ hash >> 32) % set->capacity;
    while (set->hashes[i] && set->hashes[i] != hash) i = (i + 1) % set->capacity;
    return &set->hashes[i];
}

static bool grow_set(key_set *set) {
    key_set larger = {.count = set->count, .capacity = 2 * set->capacity + 64, .heap = set->heap};
    larger.hashes = heap_zeroed(set->heap, larger.capacity, sizeof *larger.hashes);
    if (!larger.hashes) return false;
    for (size_t i = 0; i < set->capacity; i++)
        if (set->hashes[i]) *slot_of(&larger, set->hashes[i]) = set->hashes[i];
    heap_free(set->heap, set->hashes);
    *set = larger;
    return true;
}

bool key_set_has(const key_set *set, size_t object, const char *key, size_t size) {
    return set->capacity && *slot_of(set, hash_of(object, key, size));
}

void key_set_add(key_set *set, size_t object, const char *key, size_t size) {
    if (set->failed || (set->count >= set->capacity / 2 && !grow_set(set))) {
        set->failed = true;
        return;
    }
    uint64_t hash = hash_of(object, key, size), *slot = slot_of(set, hash);
    set->count += !*slot;
    *slot = hash;
}

void key_set_free(key_set *set) {
    heap_free(set->heap, set->hashes);
    *set = (key_set){.heap = set->heap};
}

// ==== examples/chat/reply/limits.c
// limits.c: finds stop strings in content that comes in pieces.

// ==== examples/chat/reply/limits.h
// limits.h: passes on a reply's events until its content reaches a stop string, or until it
// has made the one call that it may. Reasoning and arguments are not searched for stop strings.
#ifndef REPLY_LIMITS_H
#define REPLY_LIMITS_H


// The caller sets the first group of fields and the heap of `held`, and zeroes the rest.
typedef struct reply_limits {
    const json *const *stops; // strings that are not empty
    int n_stops;
    bool single_call;
    reply_hook *hook; // its text is not followed by a NUL
    void *user;

    bool is_reached;         // later events are dropped
    const json *stop_string; // that was reached, if one was
    buffer held;             // content that may be the start of a stop string
} reply_limits;

// A reply_hook, whose `user` is the limits.
CHAT_PRIVATE void reply_limits_hear(void *user, reply_event event, const char *text, size_t size);

// Passes on what was held back. Returns false if memory ran out at any time.
CHAT_PRIVATE bool reply_limits_finish(reply_limits *limits);
CHAT_PRIVATE void reply_limits_free(reply_limits *limits);

#endif

#include <string.h>

// Passes on the first `size` bytes that are held.
static void release(reply_limits *limits, size_t size) {
    buffer *held = &limits->held;
    if (!size) return;
    limits->hook(limits->user, REPLY_CONTENT, held->data, size);
    held->size -= size;
    memmove(held->data, held->data + size, held->size);
}

// The place of the first whole stop string, which it sets, or else of the first that may grow
// whole.
static size_t find_stop(reply_limits *limits) {
    const buffer *held = &limits->held;
    size_t first_partial = held->size;
    for (size_t at = 0; at < held->size; at++) {
        for (int i = 0; i < limits->n_stops; i++) {
            const json *stop = limits->stops[i];
            size_t left = held->size - at, size = stop->size;
            if (memcmp(held->data + at, stop->text, size < left ? size : left) != 0) continue;
            if (size <= left) {
                limits->stop_string = stop;
                return at;
            }
            if (at < first_partial) first_partial = at;
        }
    }
    return first_partial;
}

void reply_limits_hear(void *user, reply_event event, const char *text, size_t size) {
    reply_limits *limits = user;
    if (limits->is_reached) return;
    if (event == REPLY_CONTENT) {
        buffer_add(&limits->held, text, size);
        release(limits, find_stop(limits));
        limits->is_reached = limits->stop_string;
    } else {
        release(limits, limits->held.size);
        limits->hook(limits->user, event, text, size);
        limits->is_reached = limits->single_call && event == REPLY_CALL_END;
    }
}

bool reply_limits_finish(reply_limits *limits) {
    if (!limits->is_reached) release(limits, limits->held.size);
    return !limits->held.failed;
}

void reply_limits_free(reply_limits *limits) { buffer_free(&limits->held); }

// ==== examples/chat/reply/markdown.c
// markdown.c: fences and inline code as in CommonMark, but a fence may have any indentation, as it
// does in a list, and may open or close at the end of a line of other text.

#include <string.h>

enum { LEAST_FENCE = 3, CODE_INDENT = 4 };

static bool closes_fence(const markdown_run *run, const markdown_run *fence) {
    if (run->byte != fence->byte || run->length < fence->length) return false;
    if (run->is_in_quote != fence->is_in_quote) return false;
    return !run->starts_line || !fence->starts_line || run->indent < fence->indent + CODE_INDENT;
}

static void end_run(markdown *m) {
    markdown_run run = m->run;
    m->run.length = 0;
    if (!run.length) return;
    if (m->fence.length) {
        m->line.fence = closes_fence(&run, &m->fence) ? run : (markdown_run){0};
        return;
    }
    if (m->line.fence.length) { // the line of a backtick fence has no other backticks
        if (run.byte == '`' && m->line.fence.byte == '`') m->line.fence.length = 0;
    } else if (run.length >= LEAST_FENCE && (run.starts_line || !m->span)) {
        m->line.fence = run;
        m->line.has_info = m->line.has_gap = false;
    }
    if (run.byte == '`' && (!m->span || m->span == run.length)) m->span = m->span ? 0 : run.length;
}

static void end_line(markdown *m) {
    if (m->line.fence.length && !m->line.fence.starts_line) m->has_odd_fence = true;
    if (m->line.fence.length) m->fence = m->fence.length ? (markdown_run){0} : m->line.fence;
    if (m->line.fence.length || !m->line.has_words) m->span = 0;
    memset(&m->line, 0, sizeof m->line);
}

// No word follows a closing fence, and only the language follows one that opens after prose.
static void add_word_byte(markdown *m) {
    if (m->fence.length || (m->line.has_gap && !m->line.fence.starts_line))
        m->line.fence.length = 0;
    m->line.has_words = m->line.has_info = true;
}

static void add_byte(markdown *m, char c) {
    if (c != m->run.byte) end_run(m);
    if ((uint8_t)c > ' ') m->line.last_bytes = m->line.last_bytes << 8 | (uint8_t)c;
    if (c == '`' || c == '~') {
        if (!m->run.length)
            m->run = (markdown_run){c, 0, m->line.indent, !m->line.has_words, m->line.is_in_quote};
        m->run.length++;
        m->line.has_words = true;
    } else if (c == '\n') {
        end_line(m);
    } else if (c == ' ' || c == '\t') {
        if (!m->line.has_words) m->line.indent += c == '\t' ? CODE_INDENT : 1;
        m->line.has_gap = m->line.has_info;
    } else if (c == '>' && !m->line.has_words) {
        m->line.is_in_quote = true;
    } else if (c != '\r') {
        add_word_byte(m);
    }
}

void markdown_add(markdown *m, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) add_byte(m, text[i]);
}

static bool ends_sentence(uint32_t last_bytes) {
    uint32_t ascii = last_bytes & 0xff, wide = last_bytes & 0xffffff;
    return ascii == '.' || ascii == '!' || ascii == '?' ||           //
           wide == 0xe38082 || wide == 0xefbc81 || wide == 0xefbc9f; // their CJK forms, in UTF-8
}

markdown_place markdown_locate(markdown m) {
    bool is_indented = !m.line.has_words && (m.line.is_in_quote || m.line.indent >= CODE_INDENT);
    end_run(&m);
    bool opens_fence = m.line.fence.length && !m.fence.length;
    if (m.line.fence.length) end_line(&m);
    bool is_sentence_over = ends_sentence(m.line.last_bytes);
    return (markdown_place){
        .in_block = is_indented || opens_fence || (m.fence.length && !m.has_odd_fence),
        .starts_quote = !m.line.has_words && m.line.is_in_quote,
        .in_span = m.span != 0,
        .may_be_fenced = m.has_odd_fence,
        .in_sentence = m.line.has_words && !is_sentence_over,
        .after_sentence = is_sentence_over,
    };
}

bool markdown_has_spare_fence(const char *text, size_t size) {
    markdown m = {0};
    markdown_add(&m, text, size);
    add_byte(&m, '\n');
    return m.fence.length != 0;
}

bool markdown_has_spare_backtick(const char *text, size_t size) {
    markdown m = {0};
    markdown_add(&m, text, size);
    end_run(&m);
    return m.span != 0;
}

// ==== examples/chat/reply/markers.c
// markers.c: matches a pattern against text of which more may come.

const char *marker_choice_end(const char *pattern) {
    for (int depth = 0;; pattern++) {
        bool closes = *pattern == ')' || *pattern == ']';
        if (!depth && (closes || *pattern == ';')) return pattern;
        depth += (*pattern == '(' || *pattern == '[') - closes;
    }
}

char marker_byte(char written) {
    if (written >= *MARKER_OPEN_ROUND && written <= *MARKER_CLOSE_SQUARE)
        return "()[]"[written - *MARKER_OPEN_ROUND];
    return (char)(written == '@' ? ';' : written);
}

static bool is_name_byte(char c) { return c && !is_one_of(c, "<>\"\n" MARKER_TOKEN); }

bool marker_is_name(const char *text, size_t size) {
    for (size_t i = 0; i < size; i++)
        if (!is_name_byte(text[i])) return false;
    return size > 0 && size <= MARKER_MAX_RUN;
}

bool marker_is_word(const char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        bool is_letter = (text[i] | 0x20) >= 'a' && (text[i] | 0x20) <= 'z';
        if (!is_letter && !is_one_of(text[i], DIGITS "_-.")) return false;
    }
    return size > 0 && size <= MARKER_MAX_RUN;
}

static marker_verdict ran_out(const marker_scan *scan) {
    return scan->is_final ? MARKER_ABSENT : MARKER_UNDECIDED;
}

static marker_verdict match_choices(marker_scan *scan, const char *pattern, const char *at) {
    do {
        marker_verdict verdict = marker_match(scan, pattern + 1, at);
        if (verdict != MARKER_ABSENT) return verdict;
        pattern = marker_choice_end(pattern + 1);
    } while (*pattern == ';');
    return MARKER_ABSENT;
}

// Takes the shortest name after which the rest matches.
static marker_verdict match_name(marker_scan *scan, const char *rest, const char *name) {
    for (const char *at = name; at < name + MARKER_MAX_RUN;) {
        if (at == scan->end) return ran_out(scan);
        if (!is_name_byte(*at)) break;
        marker_scan named = *scan;
        named.name = name;
        named.name_size = (size_t)(++at - name);
        marker_verdict verdict = marker_match(&named, rest, at);
        if (verdict == MARKER_ABSENT) continue;
        *scan = named;
        return verdict;
    }
    return MARKER_ABSENT;
}

static marker_verdict match_same_name(marker_scan *scan, const char *rest, const char *at) {
    for (size_t i = 0; i < scan->name_size; i++) {
        if (at == scan->end) return ran_out(scan);
        if (*at++ != scan->name[i]) return MARKER_ABSENT;
    }
    return marker_match(scan, rest, at);
}

marker_verdict marker_match(marker_scan *scan, const char *pattern, const char *at) {
    for (; *pattern; pattern++) {
        switch (*pattern) {
        case '(':
        case '[': return match_choices(scan, pattern, at);
        case ';':
            while (*pattern == ';') pattern = marker_choice_end(pattern + 1);
            break;
        case ')':
        case ']': break;
        case '*': return match_name(scan, pattern + 1, at);
        case '&': return match_same_name(scan, pattern + 1, at);
        case '^': {
            marker_verdict verdict = marker_match(scan, pattern + 1, at);
            scan->after = at;
            return verdict;
        }
        case '!':
            if (at < scan->end) return MARKER_ABSENT;
            if (!scan->is_final) return MARKER_UNDECIDED;
            break;
        case '~':
        case '$':
        case '#': {
            const char *set = *pattern == '~' ? WHITESPACE : *pattern == '$' ? "\n" : DIGITS;
            const char *start = at;
            while (at < scan->end && at - start < MARKER_MAX_RUN && is_one_of(*at, set)) at++;
            if (at == scan->end && !scan->is_final) return MARKER_UNDECIDED;
            if (at == start && *pattern == '#') return MARKER_ABSENT;
            break;
        }
        default:
            if (at == scan->end) return ran_out(scan);
            if (*at++ != marker_byte(*pattern)) return MARKER_ABSENT;
        }
    }
    scan->after = at;
    return MARKER_PRESENT;
}

// ==== examples/chat/reply/parser.c
// parser.c: takes in a reply, and reads its reasoning, its content and the markers between.

#include <string.h>

reply_parser *reply_parser_new(const reply_options *options) {
    reply_parser *p = heap_zeroed(options->heap, 1, sizeof *p);
    if (!p) return NULL;
    p->options = *options;
    p->dialect = options->dialect;
    p->partial = p->input = p->output = p->value = p->key = (buffer){.heap = options->heap};
    p->keys.heap = options->heap;
    p->place = options->in_reasoning ? IN_REASONING : IN_CONTENT;
    if (options->prefill) markdown_add(&p->markdown, options->prefill, strlen(options->prefill));
    return p;
}

void reply_parser_free(reply_parser *parser) {
    if (!parser) return;
    buffer_free(&parser->partial);
    buffer_free(&parser->input);
    buffer_free(&parser->output);
    buffer_free(&parser->value);
    buffer_free(&parser->key);
    key_set_free(&parser->keys);
    heap_free(parser->options.heap, parser);
}

static bool has_failed(const reply_parser *p) {
    return p->partial.failed || p->input.failed || p->output.failed || p->value.failed ||
           p->key.failed || p->keys.failed;
}

// ---- Events

static void flush(reply_parser *p) {
    if (!p->output.size || has_failed(p)) return;
    p->options.hook(p->options.user, p->event, p->output.data, p->output.size);
    p->output.size = 0;
}

void reply_emit(reply_parser *p, reply_event event, const char *text, size_t size) {
    if (p->tentative.is_open) return;
    if (event != p->event) flush(p);
    p->event = event;
    buffer_add(&p->output, text, size);
}

void reply_end_call(reply_parser *p) {
    flush(p);
    if (!has_failed(p) && !p->tentative.is_open)
        p->options.hook(p->options.user, REPLY_CALL_END, "", 0);
    p->summary.n_calls++;
    p->place = AFTER_CALL;
}

void reply_abandon_call(reply_parser *p) {
    if (p->tentative.is_open) {
        tentative_break_off(p);
        return;
    }
    p->summary.has_cut_call = true;
    p->place = IN_CONTENT;
    p->has_text = true;
}

// ---- Steps

bool reply_see(reply_parser *p, const char **at, const char *pattern) {
    if (!pattern || p->is_waiting) return false;
    marker_verdict verdict = marker_match(&p->scan, pattern, *at);
    p->is_waiting = verdict == MARKER_UNDECIDED;
    if (verdict == MARKER_PRESENT) *at = p->scan.after;
    return verdict == MARKER_PRESENT;
}

static void begin_text(reply_parser *p, reply_place place) {
    p->place = place;
    p->has_text = false;
    p->markdown = (markdown){0};
}

// Reads a marker that begins or ends reasoning or a message, unless it is shown as code.
static bool read_divider(reply_parser *p, const char *at) {
    const chat_dialect *d = p->dialect;
    const char *after = at;
    bool may_open = !p->has_text || d->thinks_anywhere;
    bool may_close = may_open || p->place == IN_REASONING;
    bool opens = may_open && reply_see(p, &after, d->think_open);
    bool closes = !opens && ((may_close && reply_see(p, &after, d->think_close)) ||
                             reply_see(p, &after, d->markup));
    if (!(opens || closes) || (p->has_text && calls_is_in_code(p, at))) return false;
    begin_text(p, opens ? IN_REASONING : IN_CONTENT);
    p->at = after;
    return true;
}

// Within JSON content, the only marker is one that ends the reply.
static bool read_content_close(reply_parser *p) {
    const char *at = p->at;
    if (!reply_see(p, &at, p->dialect->content_close) || !reply_see(p, &at, "!")) return false;
    p->at = at;
    return true;
}

// Whitespace before a marker goes with it.
static void step_text(reply_parser *p) {
    bool is_thinking = p->place == IN_REASONING;
    if (is_thinking || !p->has_text || !p->options.json_content) {
        const char *at = p->at;
        reply_see(p, &at, "~");
        if (calls_begin(p, at) || read_divider(p, at) || p->is_waiting) return;
    } else if (read_content_close(p) || p->is_waiting) {
        return;
    }
    reply_event event = is_thinking ? REPLY_REASONING : REPLY_CONTENT;
    if (p->options.trace) p->options.trace(p->options.trace_user, event, reply_offset(p, p->at));
    char c = reply_plain(p->at++);
    reply_emit(p, event, &c, 1);
    markdown_add(&p->markdown, &c, 1);
    p->has_text = true;
    p->follows_call = false;
}

static void step_after_call(reply_parser *p) {
    if (calls_continue(p)) return;
    const char *at = p->at;
    const char *json_close = p->has_tags ? NULL : p->dialect->json_close;
    const char *closers[] = {
        "~", json_close, "~", p->dialect->call_close, "~", p->dialect->calls_close, "~"};
    for (size_t i = 0; i < LENGTH_OF(closers); i++) reply_see(p, &at, closers[i]);
    if (p->is_waiting) return;
    const char *close = p->dialect->last_close;
    p->is_closed = close && bytes_find(p->at, (size_t)(at - p->at), close, strlen(close));
    p->at = at;
    if (p->tentative.is_open) {
        tentative_after_call(p);
    } else {
        begin_text(p, IN_CONTENT); // so that a late end of the reasoning is dropped
        p->follows_call = true;
    }
}

// ---- The input

// Reads what it can. If the reply was cut, half of a call's marker is not the model's text.
static void read_input(reply_parser *p, bool is_over) {
    buffer_add(&p->input, "", 0);
    if (has_failed(p)) return;
    p->at = reply_text_at(p, p->n_read);
    p->scan = (marker_scan){.end = p->input.data + p->input.size};
    for (p->is_waiting = false; p->at < p->scan.end && !p->is_waiting && !has_failed(p);) {
        p->scan.is_final = is_over && (!p->is_cut || p->place < AFTER_CALL);
        if (p->place >= IN_JSON)
            arguments_step(p);
        else if (p->place == AFTER_CALL)
            step_after_call(p);
        else if (p->tentative.is_open)
            tentative_step(p);
        else
            step_text(p);
    }
    p->n_read = reply_offset(p, p->at);
}

// Reads what was just added, and drops what will not be read again.
static bool read_more(reply_parser *p) {
    read_input(p, false);
    if (has_failed(p)) return false;
    size_t first_kept = p->place >= IN_JSON ? p->call_start : p->n_read;
    if (p->tentative.is_open) first_kept = p->tentative.start;
    size_t n_done = first_kept - p->n_dropped;
    p->n_dropped += n_done;
    p->input.size -= n_done;
    if (n_done) memmove(p->input.data, p->input.data + n_done, p->input.size);
    flush(p);
    return !has_failed(p);
}

// Only valid characters reach the input, and only whole.
static void take_characters(reply_parser *p, size_t size) {
    utf8_add_valid(&p->input, p->partial.data, size);
    p->partial.size -= size;
    if (size) memmove(p->partial.data, p->partial.data + size, p->partial.size);
}

bool reply_parser_feed(reply_parser *parser, const char *bytes, size_t size) {
    buffer_add(&parser->partial, bytes, size);
    take_characters(parser, utf8_whole_size(parser->partial.data, parser->partial.size));
    return read_more(parser);
}

bool reply_parser_feed_marker(reply_parser *parser, const char *text, size_t size) {
    take_characters(parser, parser->partial.size);
    buffer_add_string(&parser->input, MARKER_TOKEN);
    buffer_add(&parser->input, text + 1, size - 1);
    return read_more(parser);
}

bool reply_parser_feed_token(reply_parser *parser, const infer_model *model, infer_token token) {
    if (infer_token_flags(model, token) & INFER_TOKEN_STOP) return true;
    size_t size;
    const char *text = infer_token_text(model, token, &size);
    return dialect_has_token(parser->dialect, token) ? reply_parser_feed_marker(parser, text, size)
                                                     : reply_parser_feed(parser, text, size);
}

size_t reply_parser_offset(const reply_parser *parser) {
    return parser->n_dropped + parser->input.size + parser->partial.size;
}

bool reply_parser_sees_next_turn(const reply_parser *parser, infer_token token) {
    const reply_parser *p = parser;
    if (token != p->dialect->turn_opener || p->place > AFTER_CALL || p->place == IN_REASONING)
        return false;
    markdown_place where = markdown_locate(p->markdown);
    return !where.in_block && !where.in_span;
}

bool reply_parser_is_reasoning(const reply_parser *parser) { return parser->place == IN_REASONING; }

bool reply_parser_is_amid_reasoning(const reply_parser *parser) {
    const reply_parser *p = parser;
    if (p->place != IN_REASONING || p->tentative.is_open || p->partial.size) return false;
    for (size_t i = p->n_read - p->n_dropped; i < p->input.size; i++)
        if (!is_one_of(p->input.data[i], WHITESPACE)) return false;
    return true;
}

// If the reply was cut, half a character is not the model's text, and nothing tells what would have
// followed a tentative call.
bool reply_parser_finish(reply_parser *parser, bool is_cut, reply_summary *summary) {
    reply_parser *p = parser;
    p->is_cut = is_cut;
    if (!is_cut) take_characters(p, p->partial.size);
    for (read_input(p, true); !has_failed(p); read_input(p, true)) {
        if (p->place == BEFORE_KEY && !is_cut) {
            reply_emit(p, REPLY_ARGUMENTS, "}", 1);
            reply_end_call(p);
        }
        if (!p->tentative.is_open) break;
        p->at = p->scan.end;
        tentative_break_off(p);
        p->n_read = reply_offset(p, p->at);
    }
    if (p->place >= IN_JSON && !has_failed(p)) reply_abandon_call(p);
    flush(p);
    *summary = p->summary;
    return !has_failed(p);
}

// ==== examples/chat/reply/value_end.c
// value_end.c: finds where a value in tags ends. Such a value has no escapes, so it may hold
// tags of its own, and a model may leave its closing tag out.
//
// Most tags have one reading. For one that is in doubt, the rest of the call is searched, and the
// reading is taken that has every required key, no key twice, and balanced tags, in that order of
// importance. If no reading is best the call is abandoned, since a wrong guess would be run.

#include <string.h>

// Searches may read this much in all, which keeps parsing linear. After that, a tag that is in
// doubt makes its call ambiguous.
enum { SEARCH_BYTES_AT_FIRST = 1 << 20, SEARCH_BYTES_PER_BYTE = 16 };

enum { MAX_LOOKBEHIND = 512 }; // bytes of a tag's line that are searched for quotes

typedef enum tag_kind {
    TAG_NONE,
    TAG_CALL_OPEN,
    TAG_CALL_CLOSE,
    TAG_KEY_OPEN,
    TAG_VALUE_CLOSE,
} tag_kind;

typedef enum tag_sequel {
    SEQUEL_TEXT,
    SEQUEL_KEY,
    SEQUEL_CALL_CLOSE, // which text follows
    SEQUEL_CALL_END,   // beyond doubt: it has a token, or no text follows
} tag_sequel;

typedef struct value_tag {
    tag_kind kind;
    tag_sequel sequel; // of a closing tag
    const char *start; // after any newline that goes with it
    const char *end;
    bool follows_layout;          // a key has the dialect's before_key in front of it
    char key[MARKER_MAX_RUN + 1]; // that it opens, or that follows it
} value_tag;

// ---- Reading a tag

static bool see_key(reply_parser *p, const char **at, value_tag *t) {
    if (!reply_see(p, at, p->dialect->key_open)) return false;
    memcpy(t->key, p->scan.name, p->scan.name_size);
    t->key[p->scan.name_size] = '\0';
    return true;
}

// Whether no text follows a call that closes before *at, which moves past the closing markers.
static bool see_no_text(reply_parser *p, const char **at) {
    reply_see(p, at, "~");
    reply_see(p, at, p->dialect->calls_close);
    const char *next = *at;
    reply_see(p, &next, "~");
    return reply_see(p, &next, "!") || calls_see_opening(p, &next) ||
           reply_see(p, &next, p->dialect->think_close);
}

static tag_sequel read_sequel(reply_parser *p, value_tag *t) {
    const char *at = t->end;
    reply_see(p, &at, "~");
    if (see_key(p, &at, t)) return SEQUEL_KEY;
    if (reply_see(p, &at, "!")) return SEQUEL_CALL_END;
    if (!reply_see(p, &at, p->dialect->call_close)) return SEQUEL_TEXT;
    bool is_last = see_no_text(p, &at),
         has_token = memchr(t->end, MARKER_TOKEN[0], (size_t)(at - t->end));
    if (has_token || p->is_cut) p->is_waiting = false; // more text would not change the answer
    return is_last || has_token ? SEQUEL_CALL_END : SEQUEL_CALL_CLOSE;
}

// The result means nothing if the parser is then waiting.
static void read_tag(reply_parser *p, const char *at, value_tag *t) {
    const chat_dialect *d = p->dialect;
    t->kind = TAG_NONE;
    t->sequel = SEQUEL_TEXT;
    t->start = t->end = at;
    if (!is_one_of(*at, "\n<" MARKER_TOKEN)) return;
    if (reply_see(p, &t->end, d->value_close)) {
        t->kind = TAG_VALUE_CLOSE;
        t->sequel = read_sequel(p, t);
        return;
    }
    t->follows_layout = reply_see(p, &t->start, d->before_key);
    t->end = t->start;
    if (see_key(p, &t->end, t)) {
        t->kind = TAG_KEY_OPEN;
    } else if (calls_see_opening(p, &t->end)) {
        t->kind = TAG_CALL_OPEN;
    } else if (reply_see(p, &t->end, d->call_close) && t->end > t->start) {
        const char *next = t->end;
        t->kind = TAG_CALL_CLOSE;
        t->sequel = see_no_text(p, &next) ? SEQUEL_CALL_END : SEQUEL_TEXT;
    }
    while (t->kind && is_one_of(t->end[-1], WHITESPACE)) t->end--; // it may go with the next tag
}

static void count_tag(tag_depth *depth, tag_kind kind) {
    depth->keys += kind == TAG_KEY_OPEN;
    depth->calls += kind == TAG_CALL_OPEN;
    depth->keys -= kind == TAG_VALUE_CLOSE && depth->keys;
    depth->calls -= kind == TAG_CALL_CLOSE && depth->calls;
}

// Takes a tag at p->at as part of the value.
static void keep_tag(reply_parser *p, tag_kind kind, const char *start, const char *end) {
    count_tag(&p->tags.depth, kind);
    p->tags.counted_until = reply_offset(p, end);
    if (kind == TAG_CALL_OPEN) p->tentative.inner_opening = reply_offset(p, start);
}

// ---- Looking ahead

// Whether the tag ends the call that the value is in, and not one that opened since.
static bool ends_own_call(const value_tag *t, tag_depth depth) {
    return t->kind == TAG_VALUE_CLOSE && t->sequel == SEQUEL_CALL_END && !depth.calls;
}

// Whether the tag closes a value although none has opened since the one in doubt, or is a second
// end of the call.
static bool is_spare_close(const value_tag *later, const value_tag *doubted, tag_depth depth) {
    if (doubted->sequel >= SEQUEL_CALL_CLOSE && ends_own_call(later, depth)) return true;
    return !depth.keys && later->kind == TAG_VALUE_CLOSE && later->sequel != SEQUEL_TEXT;
}

// Whether the key in doubt comes again, outside any value that has opened since.
static bool is_same_key(const value_tag *later, const value_tag *doubted, tag_depth depth) {
    return !depth.keys && later->kind == TAG_KEY_OPEN && doubted->kind == TAG_KEY_OPEN &&
           strcmp(later->key, doubted->key) == 0;
}

bool value_is_expected(const reply_parser *p, size_t object, const char *key) {
    return schema_has_member(p->schema, key) && !key_set_has(&p->keys, object, key, strlen(key));
}

// Whether the tag opens a required key that the call has not had.
static bool opens_missing_key(const reply_parser *p, const value_tag *t) {
    return t->kind == TAG_KEY_OPEN && schema_requires(p->schema, t->key) &&
           value_is_expected(p, p->tagged_object, t->key);
}

static void pass_tag(const reply_parser *p, tag_search *s, const value_tag *t) {
    bool opens_json =
        t->kind == TAG_KEY_OPEN && !(schema_member_types(p->schema, t->key) & TYPE_STRING);
    s->place = opens_json ? AMONG_JSON : AMONG_TAGS;
    s->at = reply_offset(p, t->end);
    count_tag(&s->depth, t->kind);
}

// The strings of a value that is JSON have no tags, whatever they spell.
static void pass_byte(tag_search *s, char c) {
    if (s->place == AFTER_BACKSLASH || (s->place == AMONG_JSON && c == '"'))
        s->place = AMONG_CHARACTERS;
    else if (s->place == AMONG_CHARACTERS && is_one_of(c, "\\\"\n"))
        s->place = c == '\\' ? AFTER_BACKSLASH : AMONG_JSON;
    s->at++;
}

// Looks for proof that the tag in doubt is text, from where the search last had to wait. A closing
// tag to spare is proof, but the call cannot do without a required key unless that comes again.
static bool search_on(reply_parser *p, const value_tag *doubted) {
    tag_search *s = &p->tags.search;
    for (const char *at; (at = reply_text_at(p, s->at)) < p->scan.end;) {
        value_tag t = {.kind = TAG_NONE};
        if (s->place <= AMONG_JSON) read_tag(p, at, &t);
        if (p->is_waiting) return false;
        bool is_spare = is_spare_close(&t, doubted, s->depth);
        if (is_spare && !s->spare_close) s->spare_close = s->at;
        if (is_same_key(&t, doubted, s->depth) || (is_spare && !opens_missing_key(p, doubted))) {
            p->tags.lasts_until = s->spare_close;
            return true;
        }
        if (ends_own_call(&t, s->depth)) return false;
        if (t.kind)
            pass_tag(p, s, &t);
        else
            pass_byte(s, *at);
    }
    p->is_waiting = !p->scan.is_final;
    return false;
}

static bool find_proof(reply_parser *p, const value_tag *doubted) {
    tag_search *s = &p->tags.search;
    size_t from = reply_offset(p, doubted->end);
    if (s->from != from) {
        *s = (tag_search){from, .depth.calls = p->tags.depth.calls};
        pass_tag(p, s, doubted);
    }
    bool is_found = search_on(p, doubted);
    if (!p->is_waiting || p->is_cut) p->n_searched += s->at - from;
    return is_found;
}

// ---- Deciding

typedef enum tag_reading { READ_AS_TEXT, READ_AS_END, READ_IN_DOUBT, READ_AMBIGUOUS } tag_reading;

// How a key's tag stands in the line of the value that it interrupts.
typedef enum key_setting {
    KEY_ON_OWN_LINE,
    KEY_AFTER_TEXT,  // with no blank between
    KEY_AMONG_WORDS, // after a blank, or after a quote that is still open
    KEY_IN_QUOTES,   // and one of them touches it
} key_setting;

static size_t count_bytes(const char *start, const char *end, char byte) {
    size_t count = 0;
    for (const char *at = start; at < end; at++) count += *at == byte;
    return count;
}

// KEY_AMONG_WORDS may yet become KEY_IN_QUOTES, if the byte after the tag has not come.
static key_setting setting_of(const reply_parser *p, const value_tag *t) {
    const char *value = reply_text_at(p, p->tags.start), *line = t->start;
    while (line > value && line[-1] != '\n' && t->start - line < MAX_LOOKBEHIND) line--;
    if (line + strspn(line, " \t") == t->start) return KEY_ON_OWN_LINE;
    bool is_quote_open = false;
    for (const char *quote = "\"'`"; *quote; quote++) {
        if (count_bytes(line, t->start, *quote) % 2 == 0) continue;
        if (t->start[-1] == *quote || (t->end < p->scan.end && *t->end == *quote))
            return KEY_IN_QUOTES;
        is_quote_open = true;
    }
    return is_quote_open || is_one_of(t->start[-1], " \t") ? KEY_AMONG_WORDS : KEY_AFTER_TEXT;
}

static tag_reading first_reading_of_close(const reply_parser *p, const value_tag *t) {
    tag_depth depth = p->tags.depth;
    if (t->sequel == SEQUEL_TEXT) return READ_AS_TEXT;
    if (ends_own_call(t, depth)) return READ_AS_END;
    if (depth.keys || depth.calls) return READ_IN_DOUBT;
    if (t->sequel == SEQUEL_KEY)
        return value_is_expected(p, p->tagged_object, t->key) ? READ_AS_END : READ_IN_DOUBT;
    bool ends_tentative =
        p->tentative.is_open && p->tentative.where.in_block; // since text follows the call
    return ends_tentative ? READ_AS_END : READ_IN_DOUBT;
}

// A key that the call does not expect is text, unless it stands where the model would put a key.
static tag_reading first_reading_of_key(const reply_parser *p, const value_tag *t) {
    if (p->tags.depth.calls) return READ_AS_TEXT;
    if (value_is_expected(p, p->tagged_object, t->key)) return READ_IN_DOUBT;
    key_setting setting = setting_of(p, t);
    bool is_in_place =
        setting == KEY_ON_OWN_LINE || (setting == KEY_AFTER_TEXT && t->follows_layout);
    return is_in_place ? READ_IN_DOUBT : READ_AS_TEXT;
}

// The reading of a tag before any search. Any tag but a value's own closing tag can end the value
// only if the model left that out.
static tag_reading first_reading(const reply_parser *p, const value_tag *t) {
    if (reply_offset(p, p->at) < p->tags.lasts_until) return READ_AS_TEXT;
    if (t->kind == TAG_VALUE_CLOSE) return first_reading_of_close(p, t);
    if (t->kind == TAG_KEY_OPEN) return first_reading_of_key(p, t);
    return t->sequel == SEQUEL_CALL_END ? READ_IN_DOUBT : READ_AS_TEXT;
}

// A key with no closing tag to spare: either the value lacks its closing tag, or it holds an
// opening tag without a partner.
static tag_reading reading_of_lone_key(const reply_parser *p, const value_tag *t) {
    key_setting setting = setting_of(p, t);
    if (setting == KEY_IN_QUOTES) return READ_AS_TEXT;
    if (!value_is_expected(p, p->tagged_object, t->key)) return READ_AMBIGUOUS;
    return setting != KEY_AMONG_WORDS || opens_missing_key(p, t) ? READ_AS_END : READ_AMBIGUOUS;
}

// Whether the member after a closing tag is, byte for byte, one that the call has had.
static bool repeats_member(reply_parser *p, const value_tag *t) {
    const char *close = p->dialect->value_end, *call = reply_text_at(p, p->call_start);
    const char *searched = reply_text_at(p, p->tags.search.at);
    const char *start = t->end + strspn(t->end, WHITESPACE), *end = start;
    while (end <= searched && end < p->scan.end && !string_starts(end, close)) end++;
    if (!string_starts(end, close)) return false;
    size_t n_earlier = (size_t)(t->end - call);
    p->n_searched += n_earlier;
    return bytes_find(call, n_earlier, start, (size_t)(end - start) + strlen(close)) != NULL;
}

// A closing tag before a key that the call has had. A member that is merely said twice is dropped.
// Otherwise the two tags are text: of this value, or, if the key is this value's own, perhaps of
// the value before it.
static tag_reading reading_of_repeat(reply_parser *p, const value_tag *t) {
    if (repeats_member(p, t)) return READ_AS_END;
    bool may_be_earlier = p->n_members > 1 && strcmp(t->key, p->member_key) == 0;
    if (may_be_earlier || p->dropped_level || !(p->types & TYPE_STRING)) return READ_AMBIGUOUS;
    p->tags.lasts_until = reply_offset(p, t->end + strspn(t->end, WHITESPACE)) + 1;
    return READ_AS_TEXT;
}

// The result means nothing if the parser is then waiting.
static tag_reading settle_doubt(reply_parser *p, const value_tag *t) {
    size_t budget = SEARCH_BYTES_AT_FIRST + SEARCH_BYTES_PER_BYTE * reply_offset(p, t->end);
    if (p->n_searched > budget) return READ_AMBIGUOUS;
    if (find_proof(p, t)) return READ_AS_TEXT;
    if (p->is_waiting) return READ_AS_END;
    if (t->kind == TAG_KEY_OPEN) return reading_of_lone_key(p, t);
    bool is_repeat =
        t->sequel == SEQUEL_KEY && key_set_has(&p->keys, p->tagged_object, t->key, strlen(t->key));
    return is_repeat ? reading_of_repeat(p, t) : READ_AS_END;
}

value_verdict value_end_read(reply_parser *p) {
    if (reply_offset(p, p->at) < p->tags.counted_until) return VALUE_GOES_ON;
    value_tag t;
    read_tag(p, p->at, &t);
    if (p->is_waiting) return VALUE_UNDECIDED;
    if (!t.kind) return VALUE_GOES_ON;
    tag_reading reading = first_reading(p, &t);
    if (reading == READ_IN_DOUBT) reading = settle_doubt(p, &t);

    // A call that closed before the reply was cut is whole, unless it was inside the value.
    bool is_nested = p->tags.depth.keys || p->tags.depth.calls;
    if (p->is_cut && t.sequel == SEQUEL_CALL_CLOSE && !is_nested) p->is_waiting = false;
    if (p->is_waiting) return VALUE_UNDECIDED;
    if (reading == READ_AMBIGUOUS) {
        reply_abandon_call(p);
        return VALUE_UNDECIDED;
    }
    if (reading == READ_AS_TEXT) {
        keep_tag(p, t.kind, t.start, t.end);
        return VALUE_GOES_ON;
    }
    p->at = t.kind == TAG_VALUE_CLOSE ? t.end : t.start;
    p->place = BEFORE_KEY;
    return VALUE_ENDS;
}

void value_count_calls(reply_parser *p) {
    const char *at = p->at;
    if (!is_one_of(*at, "<" MARKER_TOKEN) || reply_offset(p, at) < p->tags.counted_until) return;
    if (calls_see_opening(p, &at))
        keep_tag(p, TAG_CALL_OPEN, p->at, at);
    else if (reply_see(p, &at, p->dialect->call_close) && at > p->at)
        keep_tag(p, TAG_CALL_CLOSE, p->at, at);
}

// ==== examples/chat/grammar/automaton.c
// automaton.c: a pushdown automaton, made deterministic as it runs. Its memory has a fixed limit.

// ==== examples/chat/grammar/automaton.h
// automaton.h: follows every way in which a reply may go on, a byte at a time.
//
// A goal is some text that must come, and then another goal. A state is the set of goals of which
// any may come next. Equal goals and equal states have equal ids, so a move is worked out only
// once.
#ifndef AUTOMATON_H
#define AUTOMATON_H


typedef uint32_t goal_id, state_id; // the state 0 allows nothing

// Symbols are bytes, and these.
enum {
    SYMBOL_CONTROL = 256, // comes before the bytes of a control token
    SYMBOL_STOP,
    SYMBOL_CHARACTER, // is allowed only where any that needs no escape in JSON would do
    N_SYMBOLS
};

enum {
    GOAL_BYTE,   // `index`, which may also be SYMBOL_CHARACTER
    GOAL_RANGE,  // a byte from `index` to `count`, and no control token
    GOAL_RUN,    // from `index` to `count` bytes of a class such as "a-z_", and no control token
    GOAL_FREE,   // any text without one of a list of signs; `count` bytes of sign `index` are seen
    GOAL_END,    // a stop token
    GOAL_EITHER, // `other` or `next`
    GOAL_CUT,    // the move that reaches it is made again, without the goals that are watchers
    GOAL_LINK,   // of a list
    GOAL_NESTED, // a rule that can occur within itself
    GOAL_RULE,   // this and later kinds are the other rules, which the expander defines
};

typedef struct goal {
    const void *subject;
    goal_id next, other;
    int32_t index, count;
    uint16_t kind;
    uint8_t style, types;
    uint16_t room, is_watcher;
} goal;

typedef struct automaton automaton;

// Calls automaton_offer with each goal that a rule can begin with. Every one must be able to end.
typedef void goal_expander(void *user, const goal *rule);

// Returns NULL if memory ran out.
CHAT_PRIVATE automaton *automaton_new(goal_expander *expand, void *user, const heap_hooks *heap);
CHAT_PRIVATE void automaton_free(automaton *a);

CHAT_PRIVATE goal_id automaton_goal(automaton *a, goal g);
CHAT_PRIVATE const goal *automaton_get(const automaton *a, goal_id id);
CHAT_PRIVATE void automaton_offer(automaton *a, goal_id id);

CHAT_PRIVATE state_id automaton_start(automaton *a, goal_id first);

// If there is no room for more goals, a move that needs them gives 0 until the next tidying.
CHAT_PRIVATE state_id automaton_move(automaton *a, state_id from, int symbol);

// If room is short, forgets all but one state and returns true. Every id has then changed.
CHAT_PRIVATE bool automaton_tidy(automaton *a, state_id *kept);

#endif

#include <stdlib.h>
#include <string.h>

// A state keeps its first MAX_WAYS goals. Each can end, so to drop the others is only stricter.
enum { MAX_GOALS = 1 << 18, MAX_WAYS = 1 << 13, N_BUCKETS = 1 << 15, N_MOVES = 1 << 15 };

typedef struct goal_slot {
    goal goal;     // refers only to goals of lower ids
    goal_id chain; // the next of its bucket
    uint32_t mark; // the last round in which it was offered
} goal_slot;

typedef struct known_move {
    uint32_t key;
    state_id to;
} known_move;

struct automaton {
    const heap_hooks *heap;
    goal_expander *expand;
    void *user;
    uint32_t n_goals, n_offers, round;
    bool is_cut; // a GOAL_CUT was offered in this round
    goal_id buckets[N_BUCKETS];
    known_move moves[N_MOVES];
    goal_id ways[MAX_WAYS], offers[MAX_GOALS];
    uint64_t nested[MAX_WAYS]; // the id of a goal without its `next`, and below it that
    goal_slot slots[MAX_GOALS];
};

_Static_assert(sizeof(goal) == sizeof(void *) + 24, "goals are compared as bytes");

automaton *automaton_new(goal_expander *expand, void *user, const heap_hooks *heap) {
    automaton *a = heap_allocate(heap, sizeof *a);
    if (!a) return NULL;
    memset(a, 0, offsetof(automaton, ways)); // most replies never touch most of the rest
    a->slots[0] = (goal_slot){0};
    a->heap = heap;
    a->expand = expand;
    a->user = user;
    a->n_goals = 1;
    return a;
}

void automaton_free(automaton *a) {
    if (a) heap_free(a->heap, a);
}

// ---- Goals

static goal_id *bucket_of(automaton *a, const goal *g) {
    uint64_t parts[] = {(uintptr_t)g->subject, g->next, g->other, (uint32_t)g->index,
                        (uint32_t)g->count,    g->kind};
    uint64_t hash = 0;
    for (size_t i = 0; i < LENGTH_OF(parts); i++) hash = (hash + parts[i]) * 0x9e3779b97f4a7c15;
    return &a->buckets[(hash >> 40) % N_BUCKETS];
}

goal_id automaton_goal(automaton *a, goal g) {
    goal_id *bucket = bucket_of(a, &g);
    for (goal_id id = *bucket; id; id = a->slots[id].chain)
        if (memcmp(&a->slots[id].goal, &g, sizeof g) == 0) return id;
    if (a->n_goals == MAX_GOALS) return 0;
    a->slots[a->n_goals] = (goal_slot){g, *bucket, 0};
    return *bucket = a->n_goals++;
}

const goal *automaton_get(const automaton *a, goal_id id) { return &a->slots[id].goal; }

void automaton_offer(automaton *a, goal_id id) {
    if (!id || a->slots[id].mark == a->round) return;
    a->slots[id].mark = a->round;
    a->offers[a->n_offers++] = id;
}

bool automaton_tidy(automaton *a, state_id *kept) {
    if (a->n_goals < MAX_GOALS / 4) return false;
    uint32_t n_old = a->n_goals;
    a->slots[*kept].mark = ++a->round;
    for (const goal_slot *slot = a->slots + *kept; slot > a->slots; slot--)
        if (slot->mark == a->round)
            a->slots[slot->goal.next].mark = a->slots[slot->goal.other].mark = a->round;

    goal_id *new_ids = a->offers;
    new_ids[0] = 0;
    a->n_goals = 1;
    memset(a->buckets, 0, sizeof a->buckets);
    memset(a->moves, 0, sizeof a->moves);
    for (goal_id id = 1; id < n_old; id++) {
        if (a->slots[id].mark != a->round) continue;
        goal g = a->slots[id].goal;
        g.next = new_ids[g.next];
        g.other = new_ids[g.other];
        new_ids[id] = automaton_goal(a, g);
    }
    *kept = new_ids[*kept];
    return true;
}

// ---- States

static int compare_ids(const void *x, const void *y) {
    return (int)*(const goal_id *)x - (int)*(const goal_id *)y;
}

static int compare_nested(const void *x, const void *y) {
    uint64_t a = *(const uint64_t *)x, b = *(const uint64_t *)y;
    return (a > b) - (a < b);
}

static uint64_t split_nested(automaton *a, goal g) {
    goal_id next = g.next;
    g.next = 0;
    return (uint64_t)automaton_goal(a, g) << 32 | next;
}

// Rules that differ only in what follows are expanded as one. Otherwise, branches that are still in
// doubt would multiply with each level of nesting.
static void expand_nested(automaton *a, size_t n) {
    qsort(a->nested, n, sizeof *a->nested, compare_nested);
    for (size_t i = 0; i < n && a->n_goals < MAX_GOALS;) {
        goal_id id = (goal_id)(a->nested[i] >> 32);
        goal g = *automaton_get(a, id);
        for (g.next = (goal_id)a->nested[i++]; i < n && a->nested[i] >> 32 == id; i++)
            g.next =
                automaton_goal(a, (goal){NULL, g.next, (goal_id)a->nested[i], .kind = GOAL_EITHER});
        a->expand(a->user, &g);
    }
}

// Expands what was offered until only goals that take a symbol are left, and lists those.
static state_id gather(automaton *a) {
    size_t n_ways = 0, n_nested = 0;
    for (uint32_t i = 0; i < a->n_offers && n_ways < MAX_WAYS; i++) {
        const goal *g = automaton_get(a, a->offers[i]);
        if (g->kind <= GOAL_END) a->ways[n_ways++] = a->offers[i];
        if (g->kind == GOAL_CUT) a->is_cut = true;
        if (g->kind == GOAL_NESTED) a->nested[n_nested++] = split_nested(a, *g);
        if (g->kind >= GOAL_RULE) a->expand(a->user, g);
        if (g->kind == GOAL_EITHER) automaton_offer(a, g->other);
        if (g->kind == GOAL_EITHER || g->kind == GOAL_FREE || (g->kind == GOAL_RUN && !g->index))
            automaton_offer(a, g->next);
        if (i + 1 < a->n_offers && n_nested < MAX_WAYS) continue;
        expand_nested(a, n_nested);
        n_nested = 0;
    }
    qsort(a->ways, n_ways, sizeof *a->ways, compare_ids);
    state_id state = 0;
    for (size_t i = 0; i < n_ways; i++)
        state = automaton_goal(a, (goal){.kind = GOAL_LINK, .other = a->ways[i], .next = state});
    return a->n_goals < MAX_GOALS ? state : 0;
}

static void begin_round(automaton *a) {
    a->round++;
    a->n_offers = 0;
    a->is_cut = false;
}

state_id automaton_start(automaton *a, goal_id first) {
    begin_round(a);
    automaton_offer(a, first);
    return gather(a);
}

// ---- Moves

static bool is_in_class(int byte, const unsigned char *ranges) {
    for (; *ranges; ranges++) {
        int low = *ranges;
        if (ranges[1] == '-' && ranges[2]) ranges += 2;
        if (byte >= low && byte <= *ranges) return true;
    }
    return false;
}

static goal_id after_run(automaton *a, goal run, int symbol) {
    if (!is_in_class(symbol, run.subject)) return 0;
    if (run.index) run.index--;
    return --run.count ? automaton_goal(a, run) : run.next;
}

// Remembers the longest end of the text that begins a sign.
static goal_id after_free(automaton *a, goal text, int byte) {
    const char *const *signs = text.subject;
    int n_seen = text.count;
    const char *seen_end = n_seen ? signs[text.index] + n_seen : "";
    text.index = text.count = 0;
    for (int i = 0; signs[i]; i++) {
        for (int n = 0; n <= n_seen && signs[i][n]; n++) {
            if ((unsigned char)signs[i][n] != byte ||
                memcmp(signs[i], seen_end - n, (size_t)n) != 0)
                continue;
            if (!signs[i][n + 1]) return 0;
            if (n < text.count) continue;
            text.index = i;
            text.count = n + 1;
        }
    }
    return automaton_goal(a, text);
}

static goal_id after_symbol(automaton *a, goal_id id, int symbol) {
    const goal *g = automaton_get(a, id);
    if (symbol == SYMBOL_STOP) return g->kind == GOAL_END ? id : 0;
    if (symbol == SYMBOL_CONTROL) return g->kind == GOAL_BYTE || g->kind == GOAL_FREE ? id : 0;
    switch (g->kind) {
    case GOAL_BYTE: return symbol == g->index ? g->next : 0;
    case GOAL_RANGE: return symbol >= g->index && symbol <= g->count ? g->next : 0;
    case GOAL_RUN: return after_run(a, *g, symbol);
    case GOAL_FREE: return symbol == SYMBOL_CHARACTER ? 0 : after_free(a, *g, symbol);
    default: return 0;
    }
}

static state_id state_after_symbol(automaton *a, state_id from, int symbol, bool has_watchers) {
    begin_round(a);
    for (state_id link = from; link; link = a->slots[link].goal.next) {
        goal_id way = a->slots[link].goal.other;
        if (has_watchers || !a->slots[way].goal.is_watcher)
            automaton_offer(a, after_symbol(a, way, symbol));
    }
    return gather(a);
}

state_id automaton_move(automaton *a, state_id from, int symbol) {
    uint32_t key = from * N_SYMBOLS + (uint32_t)symbol;
    known_move *move = &a->moves[key % N_MOVES];
    if (move->key == key) return move->to;
    *move = (known_move){key, state_after_symbol(a, from, symbol, true)};
    if (a->is_cut) move->to = state_after_symbol(a, from, symbol, false);
    return move->to;
}

// ==== examples/chat/grammar/bounds.c
// bounds.c: rounds each bound inwards, to the nearest number that can be written. An upper bound on
// x is read as a lower bound on -x, so only lower bounds need rounding.

// ==== examples/chat/grammar/bounds.h
// bounds.h: a schema's minimum and maximum, as the decimal digits that a number is compared with
// while it is written. They are read from their text, so no binary rounding moves them.
#ifndef BOUNDS_H
#define BOUNDS_H


// A number has places for this many digits before its point, and as many after it.
enum { WHOLE_PLACES = 20, ALL_PLACES = 2 * WHOLE_PLACES };

// The magnitudes from `low` to `high`, with the most significant digit first.
typedef struct digit_range {
    bool is_empty;
    uint8_t low[ALL_PLACES], high[ALL_PLACES];
} digit_range;

typedef struct number_range {
    digit_range positive, negative; // zero is in the first
} number_range;

typedef struct number_bounds {
    number_range integers, reals;
} number_bounds;

CHAT_PRIVATE bool bounds_are_given(const json *schema);
CHAT_PRIVATE number_bounds bounds_read(const json *schema);
CHAT_PRIVATE bool bounds_allow_any(const number_range *range);

// The place of the first digit from `place` on that is not 0, or ALL_PLACES.
CHAT_PRIVATE int digits_next_nonzero(const uint8_t *digits, int place);

#endif

#include <stdlib.h>
#include <string.h>

// Clients compare doubles, which have this many significant digits. A number that differs from an
// exclusive bound only in later ones would be equal to it.
enum { DOUBLE_DIGITS = 15 };

typedef struct decimal {
    uint8_t digits[ALL_PLACES];
    bool is_negative;
    bool is_huge;    // its magnitude is too large for the places
    bool is_inexact; // it has digits after the last place
} decimal;

int digits_next_nonzero(const uint8_t *digits, int place) {
    while (place < ALL_PLACES && !digits[place]) place++;
    return place;
}

static bool is_zero(const uint8_t *digits) { return digits_next_nonzero(digits, 0) == ALL_PLACES; }

// Reads a JSON number into the first `n_places` places.
static decimal decimal_read(const char *text, int n_places) {
    enum { MAX_EXPONENT = 1 << 29 }; // beyond the length of any JSON text
    decimal d = {.is_negative = *text == '-'};
    text += d.is_negative;
    const char *end = text + strcspn(text, "eE");
    long exponent = *end ? strtol(end + 1, NULL, 10) : 0;
    if (exponent > MAX_EXPONENT) exponent = MAX_EXPONENT;
    if (exponent < -MAX_EXPONENT) exponent = -MAX_EXPONENT;
    long place = WHOLE_PLACES - (long)strcspn(text, ".eE") - exponent;
    for (; text < end; text++) {
        if (*text == '.') continue;
        if (place < 0)
            d.is_huge |= *text != '0';
        else if (place >= n_places)
            d.is_inexact |= *text != '0';
        else
            d.digits[place] = (uint8_t)(*text - '0');
        place++;
    }
    return d;
}

static void add_one_at(decimal *d, int place) {
    for (; place >= 0 && d->digits[place] == 9; place--) d->digits[place] = 0;
    if (place < 0)
        d->is_huge = true;
    else
        d->digits[place]++;
}

// The magnitude must have a digit at or before the place.
static void subtract_one_at(decimal *d, int place) {
    for (; place > 0 && d->digits[place] == 0; place--) d->digits[place] = 9;
    d->digits[place]--;
}

static decimal decimal_lowest(int n_places) {
    decimal d = {.is_negative = true};
    memset(d.digits, 9, (size_t)n_places);
    return d;
}

// The least number of `n_places` places that the bound allows. It is huge if there is none.
static decimal round_inwards(const json *bound, bool negates, bool is_exclusive, int n_places) {
    if (!json_is(bound, JSON_NUMBER)) return decimal_lowest(n_places);
    decimal d = decimal_read(bound->text, n_places);
    bool is_exactly_zero = is_zero(d.digits) && !d.is_inexact && !d.is_huge;
    d.is_negative = d.is_negative != negates && !is_exactly_zero;
    if (d.is_huge) return d.is_negative ? decimal_lowest(n_places) : d;

    int place = n_places - 1, last_seen = digits_next_nonzero(d.digits, 0) + DOUBLE_DIGITS - 1;
    bool keeps_distance = is_exclusive && n_places == ALL_PLACES && last_seen < place;
    if (keeps_distance) place = last_seen;
    if (!d.is_negative && (is_exclusive || d.is_inexact))
        add_one_at(&d, place);
    else if (keeps_distance || (is_exclusive && !d.is_inexact))
        subtract_one_at(&d, place);
    return d;
}

static decimal decimal_larger(decimal a, decimal b) {
    if (a.is_huge || b.is_huge) return a.is_huge ? a : b;
    if (a.is_negative != b.is_negative) return a.is_negative ? b : a;
    return (memcmp(a.digits, b.digits, ALL_PLACES) > 0) != a.is_negative ? a : b;
}

// The least x that the schema allows, or with `negates` the least -x.
static decimal read_least(const json *schema, bool negates, int n_places) {
    const json *bound = json_get(schema, negates ? "maximum" : "minimum");
    const json *exclusive = json_get(schema, negates ? "exclusiveMaximum" : "exclusiveMinimum");
    return decimal_larger(round_inwards(bound, negates, json_bool(exclusive, false), n_places),
                          round_inwards(exclusive, negates, true, n_places));
}

// The magnitudes m for which m >= least and -m >= opposite.
static digit_range range_between(decimal least, decimal opposite) {
    digit_range range = {0};
    if (!least.is_negative) memcpy(range.low, least.digits, ALL_PLACES);
    memcpy(range.high, opposite.digits, ALL_PLACES);
    range.is_empty = least.is_huge || opposite.is_huge ||
                     (!opposite.is_negative && !is_zero(opposite.digits)) ||
                     memcmp(range.low, range.high, ALL_PLACES) > 0;
    return range;
}

static number_range read_range(const json *schema, int n_places) {
    decimal least = read_least(schema, false, n_places);
    decimal least_negated = read_least(schema, true, n_places);
    decimal above_zero = {0};
    add_one_at(&above_zero, n_places - 1);
    return (number_range){range_between(least, least_negated),
                          range_between(decimal_larger(least_negated, above_zero), least)};
}

bool bounds_are_given(const json *schema) {
    return json_get(schema, "minimum") || json_get(schema, "exclusiveMinimum") ||
           json_get(schema, "maximum") || json_get(schema, "exclusiveMaximum");
}

number_bounds bounds_read(const json *schema) {
    return (number_bounds){read_range(schema, WHOLE_PLACES), read_range(schema, ALL_PLACES)};
}

bool bounds_allow_any(const number_range *range) {
    return !range->positive.is_empty || !range->negative.is_empty;
}

// ==== examples/chat/grammar/dfa.c
// dfa.c: the subset construction. Each state of the DFA is a set of the NFA's nodes, kept as bits.

// ==== examples/chat/grammar/dfa.h
// dfa.h: the strings that fit a pattern and two limits on their length, as a table of moves. The
// table also tells whether a string can still be finished, so the grammar never begins one in vain.
#ifndef DFA_H
#define DFA_H


// ==== examples/chat/grammar/regex.h
// regex.h: compiles the regular expression of a schema's `pattern` into an NFA over code points.
// The syntax is a subset of ECMAScript's, which JSON Schema specifies. Patterns are untrusted.
#ifndef CHAT_REGEX_H
#define CHAT_REGEX_H


enum { REGEX_MAX_SIZE = 4096, NFA_MAX_NODES = 4096, NFA_MAX_STARTS = 16, CODE_LIMIT = 0x110000 };

typedef struct code_range {
    uint32_t low, high;
} code_range;

// The code points of some of the NFA's ranges, or with `is_negated` all the others.
typedef struct code_set {
    int first, count;
    bool is_negated;
} code_set;

typedef enum nfa_kind {
    NFA_CHARACTER, // takes one of `set`
    NFA_SPLIT,     // goes to `other` as well as to `next`
    NFA_AT_START,  // ^
    NFA_AT_END,    // $
    NFA_REQUIRED,
    NFA_FORBIDDEN,
} nfa_kind;

typedef struct nfa_node {
    nfa_kind kind;
    int next, other;
    code_set set;
} nfa_node;

// Several automata that read the same text, since each lookahead has one. A text matches if at its
// end every NFA_REQUIRED node has been reached, and no NFA_FORBIDDEN node.
typedef struct nfa {
    buffer nodes, ranges; // of nfa_node and of code_range
    int starts[NFA_MAX_STARTS], n_starts, n_required;
} nfa;

// Matches the texts in which the UTF-8 `pattern` is found, and the UTF-8 text `forbidden` is not.
// That may be NULL. Syntax outside the subset is INFER_ERROR_ARGUMENT, and is named. Call nfa_free
// afterwards either way.
CHAT_PRIVATE bool regex_compile(nfa *out, const char *pattern, size_t size, const char *forbidden,
                                const heap_hooks *heap, infer_error *error);
CHAT_PRIVATE void nfa_free(nfa *n);

CHAT_PRIVATE bool nfa_set_has(const nfa *n, code_set set, uint32_t code);

#endif

// The state 0 is the start. Lengths count code points.
typedef struct text_dfa {
    int n_states, n_classes, min_length, max_length;
    uint32_t *class_starts; // code points that move alike are a class; CODE_LIMIT follows the last
    uint16_t *moves;        // [state][class]
    // [n][state]: by how much the shortest ending of n characters or more is longer than n.
    uint16_t *excess;
} text_dfa;

// What the patterns of one request have cost so far. They share one limit.
typedef struct dfa_costs {
    size_t steps, bytes;
} dfa_costs;

// Returns one block of memory, for heap_free. Going over a limit is INFER_ERROR_ARGUMENT.
CHAT_PRIVATE text_dfa *dfa_new(const nfa *source, int min_length, int max_length, dfa_costs *costs,
                               const heap_hooks *heap, infer_error *error);

CHAT_PRIVATE int dfa_move(const text_dfa *d, int state, int class_index);

// Whether a string that has reached the state with this length fits, or can be made to.
CHAT_PRIVATE bool dfa_accepts(const text_dfa *d, int state, int length);
CHAT_PRIVATE bool dfa_can_finish(const text_dfa *d, int state, int length);

// UTF-8 cannot spell these, so no string has them. They are a class of their own.
CHAT_PRIVATE bool dfa_is_surrogate(const text_dfa *d, int class_index);

#endif

#include <string.h>

enum {
    DFA_MAX_STATES = 2048,
    DFA_MAX_CLASSES = 256,
    DFA_MAX_STEPS = 40000000,
    DFA_MAX_BYTES = 256 << 10,
    DFA_BUCKETS = 1024,
    NO_ENDING = UINT16_MAX,
    FIRST_SURROGATE = 0xd800,
    AFTER_SURROGATES = 0xe000,
};

typedef struct node_set {
    uint64_t bits[NFA_MAX_NODES / 64];
} node_set;

typedef struct dfa_builder {
    const nfa *nfa;
    const nfa_node *nodes;
    size_t set_bytes; // the part of a node_set that is used
    dfa_costs *costs;
    bool is_too_large;

    uint32_t class_starts[DFA_MAX_CLASSES + 1];
    int n_classes, n_states;
    buffer sets, moves; // for each state, set_bytes of the first and n_classes of uint16_t
    uint16_t buckets[DFA_BUCKETS], chain[DFA_MAX_STATES]; // a hash table of 1 + state; 0 is none
    uint16_t pending[NFA_MAX_NODES];
} dfa_builder;

static bool dfa_spend(dfa_builder *b, size_t steps) {
    b->costs->steps += steps;
    b->is_too_large |= b->costs->steps > DFA_MAX_STEPS;
    return !b->is_too_large && !b->sets.failed && !b->moves.failed;
}

// ---- Classes

static void start_class_at(dfa_builder *b, uint32_t code) {
    int at = 0;
    while (at < b->n_classes && b->class_starts[at] < code) at++;
    if (code >= CODE_LIMIT || (at < b->n_classes && b->class_starts[at] == code)) return;
    b->is_too_large |= b->n_classes == DFA_MAX_CLASSES;
    if (b->is_too_large) return;
    uint32_t *place = b->class_starts + at;
    memmove(place + 1, place, (size_t)(b->n_classes - at) * sizeof *place);
    *place = code;
    b->n_classes++;
}

static void find_classes(dfa_builder *b) {
    const code_range *ranges = (const code_range *)b->nfa->ranges.data;
    start_class_at(b, 0);
    start_class_at(b, FIRST_SURROGATE);
    start_class_at(b, AFTER_SURROGATES);
    for (size_t i = 0; i < b->nfa->ranges.size / sizeof *ranges; i++) {
        if (!dfa_spend(b, (size_t)b->n_classes)) break;
        start_class_at(b, ranges[i].low);
        start_class_at(b, ranges[i].high + 1);
    }
    b->class_starts[b->n_classes] = CODE_LIMIT;
}

// ---- Sets of nodes

// The first node of the set from `index` on, or -1.
static int next_node(const dfa_builder *b, const node_set *set, int index) {
    for (int word = index / 64; (size_t)word < b->set_bytes / sizeof(uint64_t); word++) {
        uint64_t bits =
            word == index / 64 ? set->bits[word] >> index % 64 << index % 64 : set->bits[word];
        if (bits) return 64 * word + __builtin_ctzll(bits);
    }
    return -1;
}

static void reach_node(dfa_builder *b, node_set *set, int index, int *n_pending) {
    uint64_t bit = 1ULL << index % 64;
    if (set->bits[index / 64] & bit) return;
    set->bits[index / 64] |= bit;
    b->pending[(*n_pending)++] = (uint16_t)index;
}

// Adds a node and all that follow it without a character. Nodes of the kind `passed` are passed as
// splits are: it is NFA_AT_START or NFA_AT_END at those places of the text, and NFA_SPLIT between.
static void add_closure(dfa_builder *b, node_set *set, int index, nfa_kind passed) {
    int n_pending = 0;
    reach_node(b, set, index, &n_pending);
    while (n_pending) {
        const nfa_node *reached = &b->nodes[b->pending[--n_pending]];
        if (reached->kind == NFA_SPLIT) reach_node(b, set, reached->other, &n_pending);
        if (reached->kind == NFA_SPLIT || reached->kind == passed)
            reach_node(b, set, reached->next, &n_pending);
        b->costs->steps++;
    }
}

static node_set set_of_state(const dfa_builder *b, int state) {
    node_set set = {0};
    memcpy(set.bits, b->sets.data + (size_t)state * b->set_bytes, b->set_bytes);
    return set;
}

// Finds the state that is this set, or adds it.
static int state_of_set(dfa_builder *b, const node_set *set) {
    uint64_t hash = 0;
    for (size_t i = 0; i < b->set_bytes / sizeof(uint64_t); i++)
        hash = (hash ^ hash >> 29 ^ set->bits[i]) * 0x9e3779b97f4a7c15;
    uint16_t *bucket = &b->buckets[(hash >> 40) % DFA_BUCKETS];
    for (int link = *bucket; b->n_states && link && dfa_spend(b, 1); link = b->chain[link - 1])
        if (!memcmp(b->sets.data + (size_t)(link - 1) * b->set_bytes, set->bits, b->set_bytes))
            return link - 1;
    b->is_too_large |= b->n_states == DFA_MAX_STATES;
    buffer_add(&b->sets, set->bits, b->set_bytes);
    if (!dfa_spend(b, 1)) return 0;
    b->chain[b->n_states] = *bucket;
    *bucket = (uint16_t)(b->n_states + 1);
    return b->n_states++;
}

static bool is_accepting(dfa_builder *b, int state) {
    node_set set = set_of_state(b, state), at_end = {0};
    for (int i = next_node(b, &set, 0); i >= 0; i = next_node(b, &set, i + 1))
        add_closure(b, &at_end, i, NFA_AT_END);
    int n_required = 0;
    for (int i = next_node(b, &at_end, 0); i >= 0; i = next_node(b, &at_end, i + 1)) {
        if (b->nodes[i].kind == NFA_FORBIDDEN) return false;
        n_required += b->nodes[i].kind == NFA_REQUIRED;
    }
    return n_required == b->nfa->n_required;
}

// ---- Moves

static void add_move(dfa_builder *b, const node_set *from, uint32_t code) {
    node_set to = {0};
    for (int i = next_node(b, from, 0); i >= 0; i = next_node(b, from, i + 1)) {
        const nfa_node *taker = &b->nodes[i];
        b->costs->steps += 1 + (size_t)taker->set.count;
        if (taker->kind == NFA_CHARACTER && nfa_set_has(b->nfa, taker->set, code))
            add_closure(b, &to, taker->next, NFA_SPLIT);
    }
    uint16_t state = (uint16_t)state_of_set(b, &to);
    buffer_add(&b->moves, &state, sizeof state);
}

static void find_moves(dfa_builder *b) {
    node_set start = {0};
    for (int i = 0; i < b->nfa->n_starts; i++)
        add_closure(b, &start, b->nfa->starts[i], NFA_AT_START);
    state_of_set(b, &start);
    for (int state = 0; state < b->n_states && dfa_spend(b, 1); state++) {
        node_set from = set_of_state(b, state);
        for (int i = 0; i < b->n_classes && dfa_spend(b, b->set_bytes / 8); i++)
            add_move(b, &from, b->class_starts[i]);
    }
}

// ---- Endings

// The least value that a row of the excess has for the states that follow this one.
static int least_after(const text_dfa *d, const uint16_t *row, int state) {
    int least = NO_ENDING;
    for (int i = 0; i < d->n_classes; i++)
        if (!dfa_is_surrogate(d, i) && row[dfa_move(d, state, i)] < least)
            least = row[dfa_move(d, state, i)];
    return least;
}

// The first row has each state's distance to the end, which falls until it settles. An ending of at
// least n characters is one character, and then an ending of at least n - 1.
static void find_endings(dfa_builder *b, text_dfa *d) {
    size_t n_moves = (size_t)d->n_states * (size_t)d->n_classes;
    uint16_t *row = d->excess;
    for (int state = 0; state < d->n_states; state++)
        row[state] = is_accepting(b, state) ? 0 : NO_ENDING;
    for (bool has_changed = true; has_changed && dfa_spend(b, n_moves);) {
        has_changed = false;
        for (int state = d->n_states - 1; state >= 0; state--) {
            int distance = 1 + least_after(d, row, state);
            if (distance >= row[state]) continue;
            row[state] = (uint16_t)distance;
            has_changed = true;
        }
    }
    for (int n = 1; n <= d->min_length && dfa_spend(b, n_moves); n++, row += d->n_states)
        for (int state = 0; state < d->n_states; state++)
            row[d->n_states + state] = (uint16_t)least_after(d, row, state);
}

// ---- The table

static text_dfa *make_table(dfa_builder *b, int min_length, int max_length,
                            const heap_hooks *heap) {
    size_t class_bytes = ((size_t)b->n_classes + 1) * sizeof(uint32_t);
    uint64_t excess_bytes = ((uint64_t)min_length + 1) * (uint64_t)b->n_states * sizeof(uint16_t);
    uint64_t bytes = sizeof(text_dfa) + class_bytes + b->moves.size + excess_bytes;
    b->is_too_large |= bytes > DFA_MAX_BYTES - b->costs->bytes;
    text_dfa *d = dfa_spend(b, 1) ? heap_allocate(heap, (size_t)bytes) : NULL;
    if (!d) return NULL;
    b->costs->bytes += (size_t)bytes;
    *d = (text_dfa){b->n_states, b->n_classes, min_length, .max_length = max_length};
    d->class_starts = memcpy(d + 1, b->class_starts, class_bytes);
    d->moves = memcpy(d->class_starts + d->n_classes + 1, b->moves.data, b->moves.size);
    d->excess = d->moves + b->moves.size / sizeof(uint16_t);
    find_endings(b, d);
    if (!b->is_too_large) return d;
    heap_free(heap, d);
    return NULL;
}

text_dfa *dfa_new(const nfa *source, int min_length, int max_length, dfa_costs *costs,
                  const heap_hooks *heap, infer_error *error) {
    size_t n_nodes = source->nodes.size / sizeof(nfa_node);
    dfa_builder b = {.nfa = source,
                     .nodes = (const nfa_node *)source->nodes.data,
                     .set_bytes = (n_nodes + 63) / 64 * sizeof(uint64_t),
                     .costs = costs,
                     .sets.heap = heap,
                     .moves.heap = heap};
    dfa_spend(&b, 16 * n_nodes); // for the making of the NFA
    find_classes(&b);
    find_moves(&b);
    text_dfa *d = make_table(&b, min_length, max_length, heap);
    buffer_free(&b.sets);
    buffer_free(&b.moves);
    if (b.is_too_large)
        failure_set(error, INFER_ERROR_ARGUMENT, "it needs too many states");
    else if (!d)
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    return d;
}

int dfa_move(const text_dfa *d, int state, int class_index) {
    return d->moves[state * d->n_classes + class_index];
}

bool dfa_accepts(const text_dfa *d, int state, int length) {
    return d->excess[state] == 0 && length >= d->min_length;
}

bool dfa_can_finish(const text_dfa *d, int state, int length) {
    int n_lacking = length < d->min_length ? d->min_length - length : 0;
    int excess = d->excess[n_lacking * d->n_states + state];
    return excess != NO_ENDING && n_lacking + excess <= d->max_length - length;
}

bool dfa_is_surrogate(const text_dfa *d, int class_index) {
    return d->class_starts[class_index] == FIRST_SURROGATE;
}

// ==== examples/chat/grammar/grammar.c
// grammar.c: turns the states of a reply's automaton into masks over the vocabulary. Tokens are
// walked in sorted order, so a prefix is tried once, and one that fails rules out all that have it.

// ==== examples/chat/grammar/rules.h
// rules.h: what a reply may be, as goals for the automaton. reply_rules.c has reasoning and calls,
// value_rules.c the values within them, and the other files of rules have parts of those two.
#ifndef RULES_H
#define RULES_H


// ==== examples/chat/grammar/grammar.h
// grammar.h: enforces tool_choice, strict tools and response_format while a reply is sampled.
#ifndef GRAMMAR_H
#define GRAMMAR_H


typedef struct grammar_vocabulary grammar_vocabulary; // a model's tokens, ordered for masking
typedef struct reply_grammar reply_grammar;           // the rules and the state of one reply

// Make one for a model, which must outlive it. It never changes, so all threads may share it.
CHAT_PRIVATE grammar_vocabulary *grammar_vocabulary_new(const infer_model *model,
                                                        const heap_hooks *heap, infer_error *error);
CHAT_PRIVATE void grammar_vocabulary_free(grammar_vocabulary *vocabulary); // accepts NULL
CHAT_PRIVATE size_t grammar_vocabulary_bytes(const grammar_vocabulary *vocabulary);

typedef enum tool_choice { TOOL_CHOICE_AUTO, TOOL_CHOICE_NONE, TOOL_CHOICE_REQUIRED } tool_choice;

// What it points to must outlive the grammar.
typedef struct grammar_options {
    const chat_dialect *dialect; // from dialect_with_tokens
    bool in_reasoning;           // from dialect_starts_in_reasoning
    const json *tools;           // as in reply_options, but given even with TOOL_CHOICE_NONE
    tool_choice choice;
    const char *tool_name;     // with TOOL_CHOICE_REQUIRED, the tool to call, once; NULL: any
    bool single_call;          // parallel_tool_calls is false; a forced reply then has one call
    bool json_content;         // response_format is json_object or json_schema
    const json *schema;        // of the content; NULL: any object
    bool skips_reasoning;      // from dialect_skips_reasoning
    const json *allowed_tools; // a list in the form of `tools`: those that may be called; NULL: all
    const heap_hooks *heap;
} grammar_options;

// Whether the options constrain anything. If not, grammar_new needs no vocabulary.
CHAT_PRIVATE bool grammar_is_needed(const grammar_options *options);

// Sets *grammar, to NULL if the options constrain nothing. What cannot be enforced, such as a
// keyword of the schema or a tool that is not in the list, is INFER_ERROR_ARGUMENT and is named.
CHAT_PRIVATE bool grammar_new(reply_grammar **grammar, const grammar_vocabulary *vocabulary,
                              const grammar_options *options, infer_error *error);
CHAT_PRIVATE void grammar_free(reply_grammar *grammar); // after its sampler; accepts NULL

// Sets `user`, `mask` and `accept` for the sampler of one reply. With NULL it does nothing.
CHAT_PRIVATE void grammar_attach(reply_grammar *grammar, infer_sampler_options *options);

#endif

// ==== examples/chat/grammar/shape.h
// shape.h: a schema in the form that the grammar generates from. Each part knows how deep its
// values must nest, so that the grammar never begins one that it cannot end.
#ifndef SHAPE_H
#define SHAPE_H


enum { SHAPE_MAX_DEPTH = 64, SHAPE_MAX_MEMBERS = 2 * SCHEMA_MAX_KEYS, SHAPE_NO_LIMIT = INT32_MAX };

typedef struct shape shape;

typedef struct shape_part {
    const shape *shape; // NULL for a constant
    const json *constant;
    const char *key;
    char *spelling; // of the key or the constant
    bool is_required;
} shape_part;

typedef struct shape_list {
    shape_part *parts;
    int count;
} shape_list;

struct shape {
    const json *schema;
    unsigned types;
    shape_list branches, constants;           // if either has parts, the rest is unused
    shape_list members, first_items;          // in any order; in this order
    const shape *other_members, *other_items; // the first is NULL if there may be none
    int min_length, max_length, min_items, max_items;
    number_bounds *bounds;   // NULL: any number
    text_dfa *text;          // NULL: any string, within the lengths if it is JSON
    bool has_text_rules;     // it has such a DFA, or a branch has
    uint8_t depths[N_TYPES]; // the least that a value of each type needs, by bit
    shape *next;             // in its store
};

// Owns shapes. Start one zeroed, or with only its heap.
typedef struct shape_store {
    shape *first, *last;
    int count;
    dfa_costs costs;
    const heap_hooks *heap;
} shape_store;

// Takes a schema that has passed schema_check, or NULL. `dialect` is the one whose arguments it
// describes, or NULL for JSON content. A pattern that cannot be enforced is refused if `is_strict`,
// and is ignored if not. Returns NULL on failure.
CHAT_PRIVATE const shape *shape_compile(shape_store *store, const json *root,
                                        const chat_dialect *dialect, bool is_strict,
                                        infer_error *error);
CHAT_PRIVATE void shape_store_free(shape_store *store);

// The types of which some value fits, nested no deeper than `room`. NULL has none.
CHAT_PRIVATE unsigned shape_types(const shape *s, int room);

CHAT_PRIVATE const shape *shape_of_item(const shape *array, int index);

#endif

// Blanks are counted, or a model that is denied its favourite token could write them for ever.
enum { MAX_MARKER_BLANKS = 4 };

enum {
    RULE_VALUE = GOAL_NESTED,
    RULE_TEXT = GOAL_RULE,
    RULE_PATTERN,      // of markers.h, with the goal `other` in place of its *
    RULE_CALL,         // that opens with the pattern `subject`
    RULE_STRICT_CALLS, // likewise
    RULE_DIGIT,        // at the place `index`, of a number whose first was at the place `count`
    RULE_CLASSES,
    RULE_MATCHED_STRING, // in the state `index` of a DFA, after `count` characters
    RULE_STRING,         // after `count` characters
    RULE_RAW_STRING,
    RULE_ARRAY,        // after `count` items
    RULE_OBJECT,       // after the members in the list `other`; `count` is 0 before the first
    RULE_MEMBER,       // likewise, but one must come
    RULE_NAMED_MEMBER, // likewise, and the schema must name it
    RULE_OTHER_KEY,    // after `count` bytes, which are those of member `index`
};

// How much of a pattern is generated. From READING_LENIENT on, it is all that the parser accepts.
typedef enum pattern_reading {
    READING_PROPER,       // without the mistakes
    READING_FIRST_CHOICE, // and with only the first of each choice
    READING_LENIENT,
    READING_ONE_AHEAD, // through the first byte after the ^ that is not a blank
    READING_LAST_BYTE, // the part of that which follows the ^
    READING_WHOLE,     // through all that follows the ^
} pattern_reading;

typedef struct callable_tool {
    const char *name;
    const shape *arguments;
} callable_tool;

typedef struct reply_rules {
    automaton *automaton;
    const chat_dialect *dialect;
    shape_store shapes;
    const shape *anything;
    callable_tool *tools;
    int n_tools;
    bool single_call;
    bool makes_watchers; // every goal that is made now is one
    // Each list ends in NULL. Reasoning that the model goes on to close has the signs of a draft.
    const char *text_signs[5], *thought_signs[8], *draft_signs[4], *string_signs[2];
    const char *list_signs[2]; // of the end of a list of calls
} reply_rules;

// Starts from zeroed rules, which must not move. Free them even if it fails.
CHAT_PRIVATE bool rules_begin(reply_rules *r, const grammar_options *options, state_id *start,
                              infer_error *error);
CHAT_PRIVATE void rules_free(reply_rules *r);

// ---- reply_rules.c

CHAT_PRIVATE goal_id rule_goal(reply_rules *r, goal g);
CHAT_PRIVATE void rule_offer(reply_rules *r, goal_id id);
CHAT_PRIVATE goal_id rule_either(reply_rules *r, goal_id one, goal_id other);
CHAT_PRIVATE goal_id rule_end(reply_rules *r);

// Here and below, a function with a `next` makes a goal that `next` follows.
CHAT_PRIVATE goal_id rule_byte(reply_rules *r, char byte, goal_id next);
CHAT_PRIVATE goal_id rule_range(reply_rules *r, int first_byte, int last_byte, goal_id next);
CHAT_PRIVATE goal_id rule_text(reply_rules *r, const char *text, goal_id next);
CHAT_PRIVATE goal_id rule_run(reply_rules *r, const char *byte_class, int least, int most,
                              goal_id next);
CHAT_PRIVATE goal_id rule_free(reply_rules *r, const char *const *signs, goal_id next);
CHAT_PRIVATE goal_id rule_marker_blanks(reply_rules *r, goal_id next);
CHAT_PRIVATE goal_id rule_arguments(reply_rules *r, const callable_tool *tool, goal_id next);

// ---- marker_rules.c

CHAT_PRIVATE goal_id rule_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next);
CHAT_PRIVATE goal_id rule_pattern_as(reply_rules *r, pattern_reading reading, const char *pattern,
                                     goal_id name, goal_id next);
CHAT_PRIVATE goal_id begin_pattern(reply_rules *r, const goal *g);

// ---- strict_rules.c

CHAT_PRIVATE goal_id rule_watched_text(reply_rules *r);
CHAT_PRIVATE void expand_strict_calls(reply_rules *r, const char *opening);

// ---- value_rules.c, number_rules.c and text_rules.c

CHAT_PRIVATE goal_id rule_value(reply_rules *r, const shape *s, value_style style, unsigned types,
                                int room, goal_id next);
CHAT_PRIVATE void expand_value_rule(reply_rules *r, const goal *rule);
CHAT_PRIVATE void offer_number(reply_rules *r, const shape *s, bool may_have_fraction,
                               goal_id next);
CHAT_PRIVATE void expand_digit(reply_rules *r, goal g);
CHAT_PRIVATE void expand_matched_string(reply_rules *r, goal g);

#endif

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N_KEPT_MASKS = 32 };

// Most tokens are a few characters that need no escape. A JSON string with room for that many
// allows their whole group, without a walk.
enum { N_SIMPLE_GROUPS = 4, GROUP_OTHER = N_SIMPLE_GROUPS, GROUP_CONTROL, N_GROUPS };
static const int group_lengths[N_SIMPLE_GROUPS] = {4, 8, 16, 32};

typedef struct sorted_token {
    const char *text;
    infer_token token;
    uint32_t size;
    uint32_t n_shared; // bytes that it has in common with the one before
    uint32_t skip;     // the next one that shares fewer
} sorted_token;

struct grammar_vocabulary {
    const infer_model *model;
    const heap_hooks *heap;
    int n_vocab, n_stops;
    infer_token *stops;
    sorted_token *tokens; // by group; stops, and tokens without text, are left out
    uint32_t n_tokens, longest, group_starts[N_GROUPS + 1];
    size_t n_words; // of a mask, which has a bit for each token that is allowed
    uint64_t *group_masks;
    char *tails; // the bytes that each does not share, together for the sake of the cache
    size_t n_tail_bytes;
};

struct reply_grammar {
    const grammar_vocabulary *vocabulary;
    const heap_hooks *heap;
    reply_rules rules;
    state_id state;
    state_id *path; // the state after each byte of the token being tried
    uint64_t *masks, clock;
    struct {
        state_id state;
        uint64_t last_use;
    } kept[N_KEPT_MASKS];
};

// ---- The vocabulary

static int compare_tokens(const void *x, const void *y) {
    const sorted_token *a = x, *b = y;
    int order = memcmp(a->text, b->text, a->size < b->size ? a->size : b->size);
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

static void allow(uint64_t *mask, infer_token token) { mask[token / 64] |= 1ULL << token % 64; }

// N_GROUPS for a token that is left out.
static int group_of(const infer_model *model, infer_token token) {
    size_t size;
    const char *text = infer_token_text(model, token, &size);
    unsigned flags = infer_token_flags(model, token);
    if (!size || flags & INFER_TOKEN_STOP) return N_GROUPS;
    if (flags & INFER_TOKEN_CONTROL) return GROUP_CONTROL;
    int length = 0, group = 0;
    for (const char *c = text; c < text + size; c++) {
        if ((unsigned char)*c < ' ' || *c == '"' || *c == '\\') return GROUP_OTHER;
        length += (*c & 0xc0) != 0x80;
    }
    while (group < N_SIMPLE_GROUPS && length > group_lengths[group]) group++;
    return utf8_valid_size(text, size) == size ? group : GROUP_OTHER;
}

static void sort_group(grammar_vocabulary *v, int group) {
    const uint64_t *mask = v->group_masks + (size_t)group * v->n_words;
    uint32_t first = v->n_tokens;
    for (infer_token token = 0; token < v->n_vocab; token++) {
        if (!(mask[token / 64] >> token % 64 & 1)) continue;
        size_t size;
        const char *text = infer_token_text(v->model, token, &size);
        v->tokens[v->n_tokens++] = (sorted_token){text, token, (uint32_t)size, 0, 0};
        if (size > v->longest) v->longest = (uint32_t)size;
    }
    v->group_starts[group + 1] = v->n_tokens;
    sorted_token *t = v->tokens;
    qsort(t + first, v->n_tokens - first, sizeof *t, compare_tokens);
    for (uint32_t i = first; i < v->n_tokens; i++) {
        uint32_t n = 0;
        while (i > first && n < t[i - 1].size && n < t[i].size && t[i - 1].text[n] == t[i].text[n])
            n++;
        t[i].n_shared = n;
        v->n_tail_bytes += t[i].size - n;
    }
    for (uint32_t i = v->n_tokens; i-- > first;) {
        uint32_t next = i + 1;
        while (next < v->n_tokens && t[next].n_shared >= t[i].n_shared) next = t[next].skip;
        t[i].skip = next;
    }
}

// The byte that begins a marker's token stands for nothing else, so in other tokens it is read as
// another byte that UTF-8 never has.
static char ordinary_byte(char c) { return (char)(c == MARKER_TOKEN[0] ? '\xfe' : c); }

// Afterwards, a token's text is its tail.
static bool fill_vocabulary(grammar_vocabulary *v) {
    v->tokens = heap_zeroed(v->heap, (size_t)v->n_vocab, sizeof *v->tokens);
    v->stops = heap_zeroed(v->heap, (size_t)v->n_vocab, sizeof *v->stops);
    v->n_words = ((size_t)v->n_vocab + 63) / 64;
    v->group_masks = heap_zeroed(v->heap, N_GROUPS * v->n_words, sizeof *v->group_masks);
    if (!v->tokens || !v->stops || !v->group_masks) return false;
    for (infer_token token = 0; token < v->n_vocab; token++) {
        int group = group_of(v->model, token);
        if (group < N_GROUPS) allow(v->group_masks + (size_t)group * v->n_words, token);
        if (infer_token_flags(v->model, token) & INFER_TOKEN_STOP) v->stops[v->n_stops++] = token;
    }
    for (int group = 0; group < N_GROUPS; group++) sort_group(v, group);
    char *tail = v->tails = heap_allocate(v->heap, v->n_tail_bytes + 1);
    for (sorted_token *t = v->tokens; tail && t < v->tokens + v->n_tokens; t++) {
        const char *text = t->text;
        t->text = tail;
        for (uint32_t i = t->n_shared; i < t->size; i++) *tail++ = ordinary_byte(text[i]);
    }
    return tail;
}

grammar_vocabulary *grammar_vocabulary_new(const infer_model *model, const heap_hooks *heap,
                                           infer_error *error) {
    grammar_vocabulary *v = heap_allocate(heap, sizeof *v);
    if (v) *v = (grammar_vocabulary){model, heap, .n_vocab = infer_model_describe(model)->n_vocab};
    if (v && fill_vocabulary(v)) return v;
    grammar_vocabulary_free(v);
    (void)FAILURE_MEMORY(error);
    return NULL;
}

void grammar_vocabulary_free(grammar_vocabulary *vocabulary) {
    if (!vocabulary) return;
    heap_free(vocabulary->heap, vocabulary->stops);
    heap_free(vocabulary->heap, vocabulary->group_masks);
    heap_free(vocabulary->heap, vocabulary->tokens);
    heap_free(vocabulary->heap, vocabulary->tails);
    heap_free(vocabulary->heap, vocabulary);
}

size_t grammar_vocabulary_bytes(const grammar_vocabulary *vocabulary) {
    size_t each = sizeof(sorted_token) + sizeof(infer_token);
    return sizeof *vocabulary + (size_t)vocabulary->n_vocab * each + vocabulary->n_tail_bytes +
           N_GROUPS * vocabulary->n_words * sizeof(uint64_t);
}

// ---- Masks

static void walk_group(reply_grammar *g, uint64_t *mask, state_id from, int group) {
    uint32_t i = g->vocabulary->group_starts[group], end = g->vocabulary->group_starts[group + 1];
    const sorted_token *tokens = g->vocabulary->tokens;
    g->path[0] = from;
    while (from && i < end) {
        const sorted_token *t = &tokens[i++];
        uint32_t n = t->n_shared;
        state_id state = g->path[n];
        for (const char *byte = t->text; state && n < t->size; byte++)
            state = g->path[++n] = automaton_move(g->rules.automaton, state, (unsigned char)*byte);
        if (state) allow(mask, t->token);
        while (!state && i < end && tokens[i].n_shared >= n) i = tokens[i].skip;
    }
}

static state_id state_after(reply_grammar *g, infer_token token) {
    automaton *a = g->rules.automaton;
    size_t size;
    const char *text = infer_token_text(g->vocabulary->model, token, &size);
    bool is_marker = dialect_has_token(g->rules.dialect, token);
    state_id state = g->state;
    if (infer_token_flags(g->vocabulary->model, token) & INFER_TOKEN_CONTROL)
        state = automaton_move(a, state, SYMBOL_CONTROL);
    for (size_t i = 0; i < size; i++) {
        int byte = is_marker && !i ? MARKER_TOKEN[0] : ordinary_byte(text[i]);
        state = automaton_move(a, state, (unsigned char)byte);
    }
    return state;
}

// The vocabulary is sorted by text, so the walk has judged each marker's token by its spelling.
static void correct_markers(reply_grammar *g, uint64_t *mask) {
    for (int i = 0; i < g->rules.dialect->n_tokens; i++) {
        infer_token token = g->rules.dialect->tokens[i];
        mask[token / 64] &= ~(1ULL << token % 64);
        if (state_after(g, token)) allow(mask, token);
    }
}

static void fill_mask(reply_grammar *g, uint64_t *mask) {
    const grammar_vocabulary *v = g->vocabulary;
    automaton *a = g->rules.automaton;
    memset(mask, 0, v->n_words * sizeof *mask);
    if (automaton_move(a, g->state, SYMBOL_STOP))
        for (int i = 0; i < v->n_stops; i++) allow(mask, v->stops[i]);
    walk_group(g, mask, automaton_move(a, g->state, SYMBOL_CONTROL), GROUP_CONTROL);
    int group = 0, length = 0;
    for (state_id state = g->state; group < N_SIMPLE_GROUPS; group++) {
        for (; length < group_lengths[group]; length++)
            state = automaton_move(a, state, SYMBOL_CHARACTER);
        if (!state) break;
        const uint64_t *whole = v->group_masks + (size_t)group * v->n_words;
        for (size_t i = 0; i < v->n_words; i++) mask[i] |= whole[i];
    }
    for (; group <= GROUP_OTHER; group++) walk_group(g, mask, g->state, group);
    correct_markers(g, mask);
}

// Reasoning and strings stay in a few states, whose masks are the costly ones.
static const uint64_t *current_mask(reply_grammar *g) {
    size_t slot = 0;
    for (size_t i = 1; i < N_KEPT_MASKS && g->kept[slot].state != g->state; i++)
        if (g->kept[i].state == g->state || g->kept[i].last_use < g->kept[slot].last_use) slot = i;
    uint64_t *mask = g->masks + slot * g->vocabulary->n_words;
    if (g->kept[slot].state != g->state || !g->state) fill_mask(g, mask);
    g->kept[slot].state = g->state;
    g->kept[slot].last_use = ++g->clock;
    return mask;
}

static void mask_logits(void *user, float *logits, int n_vocab) {
    const uint64_t *word = current_mask(user);
    for (int first = 0; first < n_vocab; first += 64, word++) {
        float *group = logits + first;
        if (!*word && n_vocab - first >= 64) {
            for (int i = 0; i < 64; i++) group[i] = -INFINITY;
            continue;
        }
        for (uint64_t banned = ~*word; banned; banned &= banned - 1)
            if (__builtin_ctzll(banned) < n_vocab - first)
                group[__builtin_ctzll(banned)] = -INFINITY;
    }
}

static void accept_token(void *user, infer_token token) {
    reply_grammar *g = user;
    if (infer_token_flags(g->vocabulary->model, token) & INFER_TOKEN_STOP) return;
    if (automaton_tidy(g->rules.automaton, &g->state)) memset(g->kept, 0, sizeof g->kept);
    g->state = state_after(g, token);
}

// ---- Grammars

static bool is_forced(const grammar_options *options) {
    return options->json_content || options->choice == TOOL_CHOICE_REQUIRED;
}

bool grammar_is_needed(const grammar_options *options) {
    if (is_forced(options)) return true;
    if (!json_first(options->tools) || !options->dialect->call_open) return false;
    for (const json *tool = json_first(options->tools); tool; tool = json_next(tool))
        if (tool_is_strict(tool)) return true;
    return options->choice == TOOL_CHOICE_NONE || options->allowed_tools;
}

bool grammar_new(reply_grammar **grammar, const grammar_vocabulary *vocabulary,
                 const grammar_options *options, infer_error *error) {
    *grammar = NULL;
    if (!grammar_is_needed(options)) return true;
    if (is_forced(options) && !vocabulary->n_stops)
        return FAILURE(error, INFER_ERROR_ARGUMENT, "%s: the model has no token to stop with",
                       options->json_content ? "response_format" : "tool_choice");

    reply_grammar *g = heap_zeroed(options->heap, 1, sizeof *g);
    if (!g) return FAILURE_MEMORY(error);
    g->heap = options->heap;
    g->vocabulary = vocabulary;
    g->masks = heap_zeroed(options->heap, N_KEPT_MASKS * vocabulary->n_words, sizeof *g->masks);
    g->path = heap_zeroed(options->heap, (size_t)vocabulary->longest + 1, sizeof *g->path);
    if (g->masks && g->path ? rules_begin(&g->rules, options, &g->state, error)
                            : FAILURE_MEMORY(error))
        *grammar = g;
    else
        grammar_free(g);
    return *grammar;
}

void grammar_free(reply_grammar *grammar) {
    if (!grammar) return;
    rules_free(&grammar->rules);
    heap_free(grammar->heap, grammar->masks);
    heap_free(grammar->heap, grammar->path);
    heap_free(grammar->heap, grammar);
}

void grammar_attach(reply_grammar *grammar, infer_sampler_options *options) {
    if (!grammar) return;
    options->user = grammar;
    options->mask = mask_logits;
    options->accept = accept_token;
}

// ==== examples/chat/grammar/marker_rules.c
// marker_rules.c: the text that a pattern of markers.h stands for.

enum { MAX_CALL_DIGITS = 6 };

goal_id rule_pattern_as(reply_rules *r, pattern_reading reading, const char *pattern, goal_id name,
                        goal_id next) {
    if (!pattern) return next;
    return rule_goal(r,
                     (goal){pattern, next, name, .kind = RULE_PATTERN, .style = (uint8_t)reading});
}

goal_id rule_pattern(reply_rules *r, const char *pattern, goal_id name, goal_id next) {
    return rule_pattern_as(r, READING_PROPER, pattern, name, next);
}

// The goal for the same pattern, from `rest` on.
static goal_id pattern_from(reply_rules *r, const goal *g, const char *rest) {
    return rule_pattern_as(r, g->style, rest, g->other, g->next);
}

static goal_id begin_choices(reply_rules *r, const goal *g) {
    const char *choice = g->subject;
    bool takes_all = g->style >= READING_LENIENT || (*choice == '(' && g->style == READING_PROPER);
    goal_id any = pattern_from(r, g, choice + 1);
    while (takes_all && *(choice = marker_choice_end(choice + 1)) == ';')
        any = rule_either(r, any, pattern_from(r, g, choice + 1));
    return any;
}

static goal_id begin_lookahead(reply_rules *r, const goal *g) {
    const char *rest = (const char *)g->subject + 1;
    if (g->style == READING_WHOLE) return pattern_from(r, g, rest);
    if (g->style != READING_ONE_AHEAD) return g->next;
    return rule_pattern_as(r, READING_LAST_BYTE, rest, g->other, g->next);
}

goal_id begin_pattern(reply_rules *r, const goal *g) {
    const char *pattern = g->subject;
    if (!*pattern) return g->next;
    bool is_lenient = g->style >= READING_LENIENT;
    int max_blanks = is_lenient ? MARKER_MAX_RUN : MAX_MARKER_BLANKS;
    goal_id rest = pattern_from(r, g, pattern + 1);
    switch (*pattern) {
    case '^': return begin_lookahead(r, g);
    case '(':
    case '[': return begin_choices(r, g);
    case ';': return pattern_from(r, g, marker_choice_end(pattern + 1));
    case ']':
    case ')': return rest;
    case '~': return rule_run(r, WHITESPACE, 0, max_blanks, rest);
    case '$': return rule_run(r, "\n", 0, max_blanks, rest);
    case '#': return rule_run(r, DIGITS, 1, is_lenient ? MARKER_MAX_RUN : MAX_CALL_DIGITS, rest);
    case '*':
    case '&': {
        goal name = *automaton_get(r->automaton, g->other);
        name.next = rest;
        return rule_goal(r, name);
    }
    default:
        return rule_byte(r, marker_byte(*pattern), g->style == READING_LAST_BYTE ? g->next : rest);
    }
}

// ==== examples/chat/grammar/number_rules.c
// number_rules.c: numbers, with and without bounds. For one with bounds, every place that its first
// digit may have is tried at once. Each later digit is then limited only while all before it have
// been those of a bound.

enum { MAX_EXPONENT_DIGITS = 2, UNITS_PLACE = WHOLE_PLACES - 1 };

// The `types` of a RULE_DIGIT.
enum { ON_LOW_BOUND = 1, ON_HIGH_BOUND = 2, MAY_HAVE_FRACTION = 4, IS_SCIENTIFIC = 8 };

static goal_id any_number(reply_rules *r, bool may_have_fraction, goal_id next) {
    if (may_have_fraction) {
        goal_id power = rule_run(r, DIGITS, 1, MAX_EXPONENT_DIGITS, next);
        next = rule_either(r, next, rule_run(r, "eE", 1, 1, rule_run(r, "+-", 0, 1, power)));
        next = rule_either(r, next, rule_text(r, ".", rule_run(r, DIGITS, 1, WHOLE_PLACES, next)));
    }
    goal_id digits = rule_run(r, "1-9", 1, 1, rule_run(r, DIGITS, 0, WHOLE_PLACES - 1, next));
    return rule_run(r, "-", 0, 1, rule_either(r, rule_text(r, "0", next), digits));
}

static goal_id exact_exponent(reply_rules *r, int power, goal_id next) {
    int size = power < 0 ? -power : power;
    next = rule_byte(r, (char)('0' + size % 10), next);
    next = size < 10 ? rule_run(r, "0", 0, 1, next) : rule_byte(r, (char)('0' + size / 10), next);
    next = power < 0 ? rule_text(r, "-", next) : rule_run(r, "+", 0, 1, next);
    return rule_run(r, "eE", 1, 1, next);
}

// Offers the digits from `first` to `last`, which must all stand alike to the bounds.
static void offer_digits(reply_rules *r, goal g, int first, int last) {
    const digit_range *range = g.subject;
    bool follows_point = g.index == (g.types & IS_SCIENTIFIC ? g.count + 1 : WHOLE_PLACES);
    if (first != range->low[g.index]) g.types &= ~ON_LOW_BOUND;
    if (last != range->high[g.index]) g.types &= ~ON_HIGH_BOUND;
    g.index++;
    goal_id digit = rule_range(r, '0' + first, '0' + last, rule_goal(r, g));
    rule_offer(r, rule_text(r, follows_point ? "." : "", digit));
}

void expand_digit(reply_rules *r, goal g) {
    const digit_range *range = g.subject;
    int place = g.index;
    bool is_first = place == g.count, is_scientific = g.types & IS_SCIENTIFIC;
    bool is_enough =
        !(g.types & ON_LOW_BOUND) || digits_next_nonzero(range->low, place) == ALL_PLACES;
    if (is_enough && is_scientific && !is_first)
        rule_offer(r, exact_exponent(r, UNITS_PLACE - g.count, g.next));
    if (is_enough && !is_scientific && place >= WHOLE_PLACES) rule_offer(r, g.next);
    if (place == (g.types & MAY_HAVE_FRACTION ? ALL_PLACES : WHOLE_PLACES)) return;

    int least = g.types & ON_LOW_BOUND ? range->low[place] : 0;
    int most = g.types & ON_HIGH_BOUND ? range->high[place] : 9;
    if (!least && is_first && (is_scientific || place < UNITS_PLACE)) least = 1;
    if (least <= most) offer_digits(r, g, least, least);
    if (least + 1 < most) offer_digits(r, g, least + 1, most - 1);
    if (least < most) offer_digits(r, g, most, most);
}

static goal_id bounded_magnitude(reply_rules *r, const digit_range *range, bool may_have_fraction,
                                 goal_id next) {
    int first_of_high = digits_next_nonzero(range->high, 0);
    int first_of_low = digits_next_nonzero(range->low, 0);
    goal_id all = 0;
    for (int place = 0; place <= first_of_low && place < ALL_PLACES; place++) {
        if (place < first_of_high && place != UNITS_PLACE) continue;
        goal g = {range, next, .index = place, .count = place, .kind = RULE_DIGIT};
        g.types = ON_LOW_BOUND | (place <= first_of_high ? ON_HIGH_BOUND : 0) |
                  (may_have_fraction ? MAY_HAVE_FRACTION : 0);
        if (place <= UNITS_PLACE) all = rule_either(r, all, rule_goal(r, g));
        g.types |= IS_SCIENTIFIC;
        if (may_have_fraction) all = rule_either(r, all, rule_goal(r, g));
    }
    return all;
}

void offer_number(reply_rules *r, const shape *s, bool may_have_fraction, goal_id next) {
    if (!s->bounds) {
        rule_offer(r, any_number(r, may_have_fraction, next));
        return;
    }
    const number_range *range = may_have_fraction ? &s->bounds->reals : &s->bounds->integers;
    if (!range->positive.is_empty)
        rule_offer(r, bounded_magnitude(r, &range->positive, may_have_fraction, next));
    if (!range->negative.is_empty)
        rule_offer(
            r, rule_text(r, "-", bounded_magnitude(r, &range->negative, may_have_fraction, next)));
}

// ==== examples/chat/grammar/regex.c
// regex.c: parses a pattern into a tree by recursive descent, and then makes the NFA from the tree
// by Thompson's construction. Failure is sticky, and every loop ends at it.

#include <string.h>

enum { MAX_GROUP_DEPTH = 32, MAX_EMISSIONS = 16 * NFA_MAX_NODES, UNBOUNDED = -1 };

typedef enum term_kind {
    TERM_EMPTY,
    TERM_SET,
    TERM_AT_START,
    TERM_AT_END,
    TERM_SEQUENCE, // `left`, then `right`
    TERM_CHOICE,   // `left` or `right`
    TERM_REPEAT,   // `left`, from `least` to `most` times
} term_kind;

typedef struct regex_term {
    term_kind kind;
    int left, right; // indexes of terms
    int least, most;
    code_set set;
} regex_term;

typedef struct regex_parser {
    const char *at, *end;
    nfa *nfa;
    buffer terms;
    int depth, n_emissions;
    const char *fault; // the first
} regex_parser;

static bool regex_has_failed(const regex_parser *p) {
    return p->fault || p->terms.failed || p->nfa->nodes.failed || p->nfa->ranges.failed;
}

static void regex_refuse(regex_parser *p, const char *fault) {
    if (!p->fault) p->fault = fault;
}

static bool regex_take(regex_parser *p, const char *text) {
    size_t size = strlen(text);
    if ((size_t)(p->end - p->at) < size || memcmp(p->at, text, size) != 0) return false;
    p->at += size;
    return true;
}

static bool regex_is_at(const regex_parser *p, const char *bytes) {
    return p->at < p->end && *p->at && strchr(bytes, *p->at);
}

static uint32_t regex_take_code(regex_parser *p) {
    uint32_t lead = (uint8_t)*p->at++;
    int n_tail = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
    uint32_t code = n_tail ? lead & 0x3fU >> n_tail : lead;
    while (n_tail-- && p->at < p->end) code = code << 6 | (*p->at++ & 0x3f);
    return code;
}

static int regex_add(regex_parser *p, regex_term added) {
    buffer_add(&p->terms, &added, sizeof added);
    return (int)(p->terms.size / sizeof added) - 1;
}

// ---- Sets of characters

static const code_range digit_codes[] = {{'0', '9'}};
static const code_range word_codes[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const code_range line_end_codes[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
static const code_range space_codes[] = {
    {'\t', '\r'},     {' ', ' '},       {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
    {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff},
};

static int count_ranges(const regex_parser *p) {
    return (int)(p->nfa->ranges.size / sizeof(code_range));
}

static void add_range(regex_parser *p, uint32_t low, uint32_t high) {
    buffer_add(&p->nfa->ranges, &(code_range){low, high}, sizeof(code_range));
}

// Adds the ranges of a sorted table, or else the gaps between them.
static void add_table(regex_parser *p, const code_range *table, size_t count, bool takes_gaps) {
    uint32_t gap = 0;
    for (const code_range *range = table; range < table + count; range++) {
        if (takes_gaps)
            add_range(p, gap, range->low - 1);
        else
            add_range(p, range->low, range->high);
        gap = range->high + 1;
    }
    if (takes_gaps) add_range(p, gap, CODE_LIMIT - 1);
}

// Takes \d, \w, \s or the opposite of one, and adds its ranges.
static bool take_class_escape(regex_parser *p) {
    bool is_opposite = p->end - p->at > 1 && p->at[1] < 'a';
    if (regex_take(p, "\\d") || regex_take(p, "\\D"))
        add_table(p, digit_codes, LENGTH_OF(digit_codes), is_opposite);
    else if (regex_take(p, "\\w") || regex_take(p, "\\W"))
        add_table(p, word_codes, LENGTH_OF(word_codes), is_opposite);
    else if (regex_take(p, "\\s") || regex_take(p, "\\S"))
        add_table(p, space_codes, LENGTH_OF(space_codes), is_opposite);
    else
        return false;
    return true;
}

static uint32_t take_hexadecimal(regex_parser *p, int n_digits) {
    uint32_t code = 0;
    for (; n_digits && regex_is_at(p, "0123456789abcdefABCDEF"); n_digits--) {
        char digit = *p->at++;
        code = code << 4 | (uint32_t)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (n_digits) regex_refuse(p, "an escape with too few digits");
    if (code >= 0xd800 && code <= 0xdfff) regex_refuse(p, "an escaped surrogate");
    return code;
}

// Takes one character, which may be escaped.
static uint32_t take_character(regex_parser *p) {
    static const char names[] = "nrtfv0", meanings[] = "\n\r\t\f\v";
    bool is_escaped = regex_take(p, "\\");
    if (p->at == p->end) {
        regex_refuse(p, "an early end");
        return 0;
    }
    if (!is_escaped) return regex_take_code(p);
    if (regex_take(p, "x")) return take_hexadecimal(p, 2);
    if (regex_take(p, "u")) return take_hexadecimal(p, 4);
    if (regex_is_at(p, names)) return (uint32_t)meanings[strchr(names, *p->at++) - names];
    if (regex_is_at(p, "123456789k")) regex_refuse(p, "a backreference");
    if (regex_is_at(p, "bB")) regex_refuse(p, "a word boundary");
    if (regex_is_at(p, "pP")) regex_refuse(p, "a Unicode property");
    uint32_t code = regex_take_code(p);
    if ((code | 0x20) >= 'a' && (code | 0x20) <= 'z') regex_refuse(p, "an unknown escape");
    return code;
}

static void take_class_item(regex_parser *p) {
    if (take_class_escape(p)) return;
    if (regex_take(p, "[:")) regex_refuse(p, "a POSIX class");
    uint32_t low = take_character(p), high = low;
    bool is_range = p->end - p->at > 1 && p->at[1] != ']' && regex_take(p, "-");
    if (is_range && take_class_escape(p))
        add_range(p, '-', '-'); // as in [a-\d], where the hyphen stands for itself
    else if (is_range)
        high = take_character(p);
    if (high < low) regex_refuse(p, "a range that goes backwards");
    add_range(p, low, high);
}

static int add_set_since(regex_parser *p, int first, bool is_negated) {
    return regex_add(p,
                     (regex_term){TERM_SET, .set = {first, count_ranges(p) - first, is_negated}});
}

static int add_single(regex_parser *p, uint32_t code) {
    int first = count_ranges(p);
    add_range(p, code, code);
    return add_set_since(p, first, false);
}

static int read_set(regex_parser *p) {
    int first = count_ranges(p);
    bool is_negated = false;
    if (regex_take(p, "[")) {
        is_negated = regex_take(p, "^");
        while (!regex_has_failed(p) && !regex_take(p, "]")) take_class_item(p);
    } else if (regex_take(p, ".")) {
        add_table(p, line_end_codes, LENGTH_OF(line_end_codes), true);
    } else if (!take_class_escape(p)) {
        return add_single(p, take_character(p));
    }
    return add_set_since(p, first, is_negated);
}

// ---- The tree

static int read_choice(regex_parser *p);

// Reads from after a group's opening through its ).
static int read_group_body(regex_parser *p) {
    if (++p->depth > MAX_GROUP_DEPTH) regex_refuse(p, "groups that nest too deeply");
    int body = regex_has_failed(p) ? 0 : read_choice(p);
    if (!regex_take(p, ")")) regex_refuse(p, "a group that is not closed");
    p->depth--;
    return body;
}

static int read_group(regex_parser *p) {
    if (regex_take(p, "?<=") || regex_take(p, "?<!")) {
        regex_refuse(p, "a lookbehind");
    } else if (regex_take(p, "?=") || regex_take(p, "?!")) {
        regex_refuse(p, "a lookahead that does not follow the first ^");
    } else if (regex_take(p, "?<") || regex_take(p, "?P<")) {
        while (p->at < p->end && *p->at++ != '>') continue; // the group's name
    } else if (!regex_take(p, "?:") && regex_take(p, "?")) {
        regex_refuse(p, "flags");
    }
    return read_group_body(p);
}

// Returns `fallback` if there are no digits. A count beyond any NFA's size stays beyond it.
static int take_count(regex_parser *p, int fallback) {
    if (!regex_is_at(p, "0123456789")) return fallback;
    int count = 0;
    for (; regex_is_at(p, "0123456789"); p->at++)
        if (count <= MAX_EMISSIONS) count = 10 * count + (*p->at - '0');
    return count;
}

// A brace that begins no {N}, {N,} or {N,M} is an ordinary character.
static bool take_braces(regex_parser *p, regex_term *repeat) {
    const char *start = p->at;
    if (!regex_take(p, "{")) return false;
    repeat->least = take_count(p, UNBOUNDED);
    repeat->most = regex_take(p, ",") ? take_count(p, UNBOUNDED) : repeat->least;
    if (repeat->least != UNBOUNDED && regex_take(p, "}")) return true;
    p->at = start;
    return false;
}

static bool take_quantifier(regex_parser *p, regex_term *repeat) {
    if (!regex_is_at(p, "*+?")) return take_braces(p, repeat);
    repeat->least = *p->at == '+';
    repeat->most = *p->at == '?' ? 1 : UNBOUNDED;
    p->at++;
    return true;
}

static int read_repeat(regex_parser *p) {
    regex_term repeat = {.kind = TERM_REPEAT};
    if (regex_take(p, "^")) return regex_add(p, (regex_term){.kind = TERM_AT_START});
    if (regex_take(p, "$")) return regex_add(p, (regex_term){.kind = TERM_AT_END});
    if (take_quantifier(p, &repeat)) regex_refuse(p, "a quantifier with nothing to repeat");
    repeat.left = regex_take(p, "(") ? read_group(p) : read_set(p);
    if (!take_quantifier(p, &repeat)) return repeat.left;
    regex_take(p, "?"); // a lazy quantifier matches the same texts
    if (repeat.most != UNBOUNDED && repeat.most < repeat.least)
        regex_refuse(p, "counts that go backwards");
    return regex_add(p, repeat);
}

static int add_sequence(regex_parser *p, int left, int right) {
    return regex_add(p, (regex_term){TERM_SEQUENCE, .left = left, .right = right});
}

static int read_sequence(regex_parser *p) {
    int whole = regex_add(p, (regex_term){.kind = TERM_EMPTY});
    while (!regex_has_failed(p) && p->at < p->end && !regex_is_at(p, "|)"))
        whole = add_sequence(p, whole, read_repeat(p));
    return whole;
}

static int read_choice(regex_parser *p) {
    int whole = read_sequence(p);
    while (!regex_has_failed(p) && regex_take(p, "|")) {
        int right = read_sequence(p);
        whole = regex_add(p, (regex_term){TERM_CHOICE, .left = whole, .right = right});
    }
    return whole;
}

// ---- The NFA, which is made from its end to its start

static int emit_node(regex_parser *p, nfa_node added) {
    int index = (int)(p->nfa->nodes.size / sizeof added);
    if (index == NFA_MAX_NODES)
        regex_refuse(p, "too many parts");
    else
        buffer_add(&p->nfa->nodes, &added, sizeof added);
    return index;
}

static int emit_split(regex_parser *p, int one, int other) {
    return emit_node(p, (nfa_node){NFA_SPLIT, .next = one, .other = other});
}

// Makes the split at `loop` lead to `body`, which was made to lead back to it.
static int close_loop(regex_parser *p, int loop, int body) {
    if (!regex_has_failed(p)) ((nfa_node *)p->nfa->nodes.data)[loop].other = body;
    return loop;
}

static int emit_any_text(regex_parser *p, int next) {
    int loop = emit_split(p, next, next);
    return close_loop(p, loop,
                      emit_node(p, (nfa_node){NFA_CHARACTER, loop, .set.is_negated = true}));
}

static int emit_term(regex_parser *p, int index, int next);

static int emit_repeat(regex_parser *p, regex_term repeat, int next) {
    int start = next;
    if (repeat.most == UNBOUNDED) {
        int loop = emit_split(p, next, next);
        start = close_loop(p, loop, emit_term(p, repeat.left, loop));
    }
    for (int i = repeat.least; i < repeat.most && !regex_has_failed(p); i++)
        start = emit_split(p, next, emit_term(p, repeat.left, start));
    for (int i = 0; i < repeat.least && !regex_has_failed(p); i++)
        start = emit_term(p, repeat.left, start);
    return start;
}

static regex_term term_at(const regex_parser *p, int index) {
    return regex_has_failed(p) ? (regex_term){0} : ((const regex_term *)p->terms.data)[index];
}

// Returns the node at which the term starts. Long sequences and choices nest to the left, so that
// side is followed by a loop, and the recursion is only as deep as the groups.
static int emit_term(regex_parser *p, int index, int next) {
    if (++p->n_emissions > MAX_EMISSIONS) regex_refuse(p, "too many parts");
    regex_term t = term_at(p, index);
    int start = next;
    switch (t.kind) {
    case TERM_SET: return emit_node(p, (nfa_node){NFA_CHARACTER, next, .set = t.set});
    case TERM_AT_START: return emit_node(p, (nfa_node){NFA_AT_START, .next = next});
    case TERM_AT_END: return emit_node(p, (nfa_node){NFA_AT_END, .next = next});
    case TERM_REPEAT: return emit_repeat(p, t, next);
    case TERM_SEQUENCE:
        for (; t.kind == TERM_SEQUENCE; t = term_at(p, t.left))
            start = emit_term(p, t.right, start);
        return start; // every sequence begins with the empty term
    case TERM_CHOICE:
        start = emit_term(p, t.right, next);
        for (; term_at(p, t.left).kind == TERM_CHOICE; t = term_at(p, t.left))
            start = emit_split(p, start, emit_term(p, term_at(p, t.left).right, next));
        return emit_split(p, start, emit_term(p, t.left, next));
    default: return next;
    }
}

// Adds an automaton that reaches a node of the kind `verdict` once the term has matched.
static void emit_search(regex_parser *p, int term, bool is_anchored, nfa_kind verdict) {
    nfa *n = p->nfa;
    if (n->n_starts == NFA_MAX_STARTS) {
        regex_refuse(p, "too many lookaheads");
        return;
    }
    int start = emit_term(p, term, emit_any_text(p, emit_node(p, (nfa_node){.kind = verdict})));
    n->starts[n->n_starts++] = is_anchored ? start : emit_any_text(p, start);
    n->n_required += verdict == NFA_REQUIRED;
}

// ---- The whole pattern

// Takes ^(?=...)(?!...), in which passwords and email addresses are often described.
static bool read_lookaheads(regex_parser *p) {
    const char *start = p->at;
    bool has_any = regex_take(p, "^(?=") || regex_take(p, "^(?!");
    p->at = start + has_any;
    while (has_any && !regex_has_failed(p) && (regex_take(p, "(?=") || regex_take(p, "(?!"))) {
        nfa_kind verdict = p->at[-1] == '=' ? NFA_REQUIRED : NFA_FORBIDDEN;
        emit_search(p, read_group_body(p), true, verdict);
    }
    return has_any;
}

static void read_pattern(regex_parser *p, const char *forbidden) {
    bool has_lookaheads = read_lookaheads(p);
    int whole = has_lookaheads ? read_sequence(p) : read_choice(p);
    if (p->at < p->end)
        regex_refuse(p, *p->at == '|' ? "a | outside a group, after a lookahead" : "a stray )");
    emit_search(p, whole, has_lookaheads, NFA_REQUIRED);
    if (!forbidden) return;
    int text = regex_add(p, (regex_term){.kind = TERM_EMPTY});
    p->end = forbidden + strlen(forbidden);
    for (p->at = forbidden; p->at < p->end;)
        text = add_sequence(p, text, add_single(p, regex_take_code(p)));
    emit_search(p, text, false, NFA_FORBIDDEN);
}

bool regex_compile(nfa *out, const char *pattern, size_t size, const char *forbidden,
                   const heap_hooks *heap, infer_error *error) {
    *out = (nfa){.nodes.heap = heap, .ranges.heap = heap};
    if (size > REGEX_MAX_SIZE)
        return BAD_REQUEST(error, "it is over %d bytes long", REGEX_MAX_SIZE);
    regex_parser p = {pattern, pattern + size, out, .terms.heap = heap};
    read_pattern(&p, forbidden);
    bool has_memory = !p.terms.failed && !out->nodes.failed && !out->ranges.failed;
    buffer_free(&p.terms);
    if (!has_memory) return FAILURE_MEMORY(error);
    return !p.fault || BAD_REQUEST(error, "it has %s", p.fault);
}

void nfa_free(nfa *n) {
    buffer_free(&n->nodes);
    buffer_free(&n->ranges);
}

bool nfa_set_has(const nfa *n, code_set set, uint32_t code) {
    const code_range *ranges = (const code_range *)n->ranges.data;
    for (int i = set.first; i < set.first + set.count; i++)
        if (code >= ranges[i].low && code <= ranges[i].high) return !set.is_negated;
    return set.is_negated;
}

// ==== examples/chat/grammar/reply_rules.c
// reply_rules.c: the order of reasoning, content and calls, generated from a dialect's patterns.

#include <string.h>

// A strict tool has several goals in a state, so fewer of those fit.
enum { MAX_TOOLS = 1024, MAX_WATCHED_TOOLS = 512, MAX_DECLARED_TOOLS = 16384 };

// ---- Making goals

goal_id rule_goal(reply_rules *r, goal g) {
    g.is_watcher |= r->makes_watchers;
    return automaton_goal(r->automaton, g);
}

void rule_offer(reply_rules *r, goal_id id) { automaton_offer(r->automaton, id); }

goal_id rule_either(reply_rules *r, goal_id one, goal_id other) {
    return rule_goal(r, (goal){.next = one, .other = other, .kind = GOAL_EITHER});
}

goal_id rule_end(reply_rules *r) { return rule_goal(r, (goal){.kind = GOAL_END}); }

goal_id rule_byte(reply_rules *r, char byte, goal_id next) {
    return rule_goal(r, (goal){.next = next, .index = (unsigned char)byte, .kind = GOAL_BYTE});
}

goal_id rule_range(reply_rules *r, int first_byte, int last_byte, goal_id next) {
    return rule_goal(
        r, (goal){.next = next, .index = first_byte, .count = last_byte, .kind = GOAL_RANGE});
}

goal_id rule_text(reply_rules *r, const char *text, goal_id next) {
    return *text ? rule_goal(r, (goal){text, next, .kind = RULE_TEXT}) : next;
}

goal_id rule_run(reply_rules *r, const char *byte_class, int least, int most, goal_id next) {
    goal run = {byte_class, next, .index = least, .count = most, .kind = GOAL_RUN};
    return most > 0 ? rule_goal(r, run) : next;
}

goal_id rule_free(reply_rules *r, const char *const *signs, goal_id next) {
    return rule_goal(r, (goal){signs, next, .kind = GOAL_FREE});
}

goal_id rule_marker_blanks(reply_rules *r, goal_id next) {
    return rule_run(r, WHITESPACE, 0, MAX_MARKER_BLANKS, next);
}

goal_id rule_arguments(reply_rules *r, const callable_tool *tool, goal_id next) {
    return rule_value(r, tool->arguments, r->dialect->arguments, TYPE_OBJECT, SHAPE_MAX_DEPTH,
                      next);
}

static goal_id any_call(reply_rules *r, const char *opening) {
    return rule_goal(r, (goal){opening, .kind = RULE_CALL});
}

// ---- Expanding them

static void offer_calls(reply_rules *r, const char *opening) {
    const chat_dialect *d = r->dialect;
    goal_id after = rule_pattern(r, d->calls_close, 0, rule_end(r));
    if (!r->single_call && !d->next_open) after = rule_either(r, after, any_call(r, d->call_open));
    after = rule_pattern(r, d->call_close, 0, rule_marker_blanks(r, after));
    if (!r->single_call && d->next_open) after = rule_either(r, after, any_call(r, d->next_open));
    if (d->arguments != STYLE_TAGS) after = rule_marker_blanks(r, after);
    for (const callable_tool *tool = r->tools; tool < r->tools + r->n_tools; tool++) {
        goal_id name = rule_text(r, tool->name, 0);
        rule_offer(r, rule_pattern(r, opening, name, rule_arguments(r, tool, after)));
    }
}

static void expand_rule(void *user, const goal *rule) {
    reply_rules *r = user;
    const char *text = rule->subject;
    r->makes_watchers = rule->is_watcher;
    switch (rule->kind) {
    case RULE_TEXT: rule_offer(r, rule_byte(r, *text, rule_text(r, text + 1, rule->next))); break;
    case RULE_PATTERN: rule_offer(r, begin_pattern(r, rule)); break;
    case RULE_CALL: offer_calls(r, text); break;
    case RULE_STRICT_CALLS: expand_strict_calls(r, text); break;
    default: expand_value_rule(r, rule);
    }
}

// ---- The whole reply

static void list_signs(reply_rules *r, bool has_tools) {
    const chat_dialect *d = r->dialect;
    const char **thought = r->thought_signs, **draft = r->draft_signs;
    *thought++ = *draft++ = d->think_end;
    for (size_t i = 0; i < LENGTH_OF(d->markup_signs) && d->markup_signs[i]; i++)
        *thought++ = *draft++ = d->markup_signs[i];
    for (size_t i = 0; has_tools && i < LENGTH_OF(d->call_signs); i++)
        *thought++ = r->text_signs[i] = d->call_signs[i];
    r->string_signs[0] = d->arguments == STYLE_BARE ? d->quote : d->value_end;
    r->list_signs[0] = d->last_close;
}

// Reasoning that holds a draft of a call must be closed, since the parser takes a draft for text
// only if more follows it. Other reasoning may run straight into the calls.
static goal_id thought_before(reply_rules *r, goal_id answer, goal_id calls) {
    goal_id closing = rule_pattern(r, r->dialect->think_close, 0, answer);
    if (!calls) return rule_free(r, r->thought_signs, closing);
    return rule_either(r, rule_free(r, r->draft_signs, closing),
                       rule_free(r, r->thought_signs, calls));
}

// Whether all that the options ask is that calls of strict tools fit their schemas.
static bool only_watches(const grammar_options *o) {
    return o->choice == TOOL_CHOICE_AUTO && !o->json_content && !o->allowed_tools;
}

static goal_id whole_reply(reply_rules *r, const grammar_options *o, const shape *content) {
    const chat_dialect *d = r->dialect;
    if (only_watches(o)) return rule_watched_text(r);
    goal_id calls = 0, answer = 0;
    if (r->n_tools)
        calls = rule_marker_blanks(
            r, rule_pattern(r, d->calls_open, 0, rule_marker_blanks(r, any_call(r, d->call_open))));
    if (o->choice != TOOL_CHOICE_REQUIRED && !content) {
        answer = rule_free(r, r->text_signs, rule_either(r, rule_end(r), calls));
        // A header names its tool before any marker of a call, so it cannot be left free.
        if (d->header && !o->skips_reasoning)
            answer = rule_pattern(r, d->content_open, 0, answer);
        else if (!calls)
            return answer; // tool_choice is "none"
    } else if (o->choice != TOOL_CHOICE_REQUIRED) {
        unsigned types = o->schema ? TYPE_ANY : TYPE_OBJECT;
        goal_id end =
            rule_either(r, rule_end(r), rule_pattern(r, d->content_close, 0, rule_end(r)));
        answer = rule_value(r, content, STYLE_JSON, types, SHAPE_MAX_DEPTH, end);
        answer = rule_pattern(r, d->content_open, 0, rule_marker_blanks(r, answer));
    }
    answer = rule_either(r, answer, calls);
    goal_id thought = thought_before(r, answer, calls);
    if (o->in_reasoning) return thought;
    if (o->skips_reasoning) return answer;
    return rule_either(r, answer,
                       rule_marker_blanks(r, rule_pattern(r, d->think_open, 0, thought)));
}

// ---- Setting up

// Agents' tools have all manner of keywords. Unless the tool is strict, those that cannot be
// enforced are left to the tool itself.
static bool add_tool(reply_rules *r, const json *tool, infer_error *error) {
    const json *name = tool_name(tool), *schema = tool_parameters(tool);
    if (!marker_is_name(name->text, name->size) || strpbrk(name->text, WHITESPACE))
        return BAD_REQUEST(error, "this model cannot call a tool named \"%.200s\"", name->text);
    const shape *arguments = NULL;
    if (schema_check(schema, tool_is_strict(tool), r->shapes.heap, error))
        arguments = shape_compile(&r->shapes, schema, r->dialect, tool_is_strict(tool), error);
    if (!arguments) return failure_prefix(error, name->text), false;
    if (!(shape_types(arguments, SHAPE_MAX_DEPTH) & TYPE_OBJECT))
        return BAD_REQUEST(error, "no object fits the parameters of the tool \"%s\"", name->text);
    r->tools[r->n_tools++] = (callable_tool){name->text, arguments};
    return true;
}

static bool is_on_offer(const grammar_options *o, const json *tool, const char *only) {
    const json *name = tool_name(tool);
    if (!name || (only && !json_equals(name, only))) return false;
    if (only_watches(o) && !tool_is_strict(tool)) return false;
    if (o->allowed_tools && !tool_find(o->allowed_tools, name->text, name->size)) return false;
    return tool_find(o->tools, name->text, name->size) == tool; // as the parser does
}

static bool add_tools(reply_rules *r, const grammar_options *o, infer_error *error) {
    bool is_required = o->choice == TOOL_CHOICE_REQUIRED;
    const char *only = is_required ? o->tool_name : NULL;
    if (is_required && !r->dialect->call_open)
        return BAD_REQUEST(error,
                           "tool_choice: this model's template has no known form of tool call");
    if (o->choice == TOOL_CHOICE_NONE || !r->dialect->call_open) return true;
    if (o->tools && o->tools->size > MAX_DECLARED_TOOLS)
        return BAD_REQUEST(error, "tools: there are over %d", MAX_DECLARED_TOOLS);
    if (o->allowed_tools && o->allowed_tools->size > MAX_TOOLS)
        return BAD_REQUEST(error, "tool_choice: over %d tools are allowed", MAX_TOOLS);
    int max_tools = only_watches(o) ? MAX_WATCHED_TOOLS : MAX_TOOLS;
    r->tools = heap_zeroed(o->heap, MAX_TOOLS, sizeof *r->tools);
    if (!r->tools) return FAILURE_MEMORY(error);
    r->single_call = o->single_call || only || !*r->dialect->call_close;
    for (const json *tool = json_first(o->tools); tool; tool = json_next(tool)) {
        if (!is_on_offer(o, tool, only)) continue;
        if (r->n_tools == max_tools)
            return BAD_REQUEST(error, "tools: there are over %d to enforce", max_tools);
        if (!add_tool(r, tool, error)) return failure_prefix(error, "tools"), false;
    }
    if (r->n_tools || !is_required) return true;
    if (o->allowed_tools && !only)
        return BAD_REQUEST(error,
                           "tool_choice: a call is required, but no tool is among those allowed");
    return only ? BAD_REQUEST(error, "tool_choice: there is no tool named \"%.200s\"", only)
                : BAD_REQUEST(error, "tool_choice: a call is required, but there are no tools");
}

static const shape *content_shape(reply_rules *r, const json *schema, infer_error *error) {
    const shape *s = NULL;
    if (schema_check(schema, true, r->shapes.heap, error))
        s = shape_compile(&r->shapes, schema, NULL, true, error);
    if (shape_types(s, SHAPE_MAX_DEPTH)) return s;
    if (s)
        (void)BAD_REQUEST(error, "no value fits the schema, or none of at most %d levels",
                          SHAPE_MAX_DEPTH);
    failure_prefix(error, "response_format");
    return NULL;
}

bool rules_begin(reply_rules *r, const grammar_options *options, state_id *start,
                 infer_error *error) {
    r->dialect = options->dialect;
    r->shapes.heap = options->heap;
    r->automaton = automaton_new(expand_rule, r, options->heap);
    if (!r->automaton) return FAILURE_MEMORY(error);
    r->anything = shape_compile(&r->shapes, NULL, NULL, false, error);
    if (!r->anything || !add_tools(r, options, error)) return false;
    const shape *content = options->json_content ? content_shape(r, options->schema, error) : NULL;
    if (options->json_content && !content) return false;
    list_signs(r, json_first(options->tools));
    *start = automaton_start(r->automaton, whole_reply(r, options, content));
    return *start || BAD_REQUEST(error, "the schemas are too large to enforce");
}

void rules_free(reply_rules *r) {
    automaton_free(r->automaton);
    shape_store_free(&r->shapes);
    heap_free(r->shapes.heap, r->tools);
}

// ==== examples/chat/grammar/shape.c
// shape.c: compiles a schema. What it does not know, it ignores; schema_check refuses that first.

#include <string.h>

enum { MAX_SHAPES = 1 << 15, MAX_ROUNDS = 4 * SHAPE_MAX_DEPTH, IMPOSSIBLE = SHAPE_MAX_DEPTH + 1 };

typedef struct shape_compiler {
    shape_store *store;
    shape *first; // of this schema
    const json *root;
    const char *quote;      // around the strings of STYLE_BARE, or NULL
    const char *string_end; // of a string that has no escapes, or NULL
    bool is_strict, has_failed;
    infer_error fault; // out of memory, unless something else is written here
} shape_compiler;

void shape_store_free(shape_store *store) {
    for (shape *s = store->first, *next; s; s = next) {
        shape_list lists[] = {s->branches, s->constants, s->members, s->first_items};
        for (size_t i = 0; i < LENGTH_OF(lists); i++) {
            for (int j = 0; j < lists[i].count; j++)
                heap_free(store->heap, lists[i].parts[j].spelling);
            heap_free(store->heap, lists[i].parts);
        }
        next = s->next;
        heap_free(store->heap, s->bounds);
        heap_free(store->heap, s->text);
        heap_free(store->heap, s);
    }
    *store = (shape_store){.heap = store->heap};
}

// ---- Spelling

static void spell_string(buffer *out, const char *text, size_t size, const char *quote) {
    if (quote)
        buffer_format(out, "%s%s%s", quote, text, quote);
    else
        json_write_string(out, text, size);
}

static void spell_key(buffer *out, const char *key, size_t size, const char *quote) {
    if (quote && marker_is_word(key, size))
        buffer_add(out, key, size);
    else
        spell_string(out, key, size, quote);
}

static void spell_value(buffer *out, const json *value, const char *quote) {
    static const char *const words[] = {"null", "false", "true"}; // by json_type
    bool is_object = value->type == JSON_OBJECT;
    if (value->type == JSON_STRING) {
        spell_string(out, value->text, value->size, quote);
    } else if (value->type <= JSON_NUMBER) {
        buffer_add_string(out, value->type == JSON_NUMBER ? value->text : words[value->type]);
    } else {
        buffer_add_string(out, is_object ? "{" : "[");
        for (const json *item = json_first(value); item; item = json_next(item)) {
            if (is_object) spell_key(out, item->key, item->key_size, quote);
            if (is_object) buffer_add_string(out, ":");
            spell_value(out, item, quote);
            if (json_next(item)) buffer_add_string(out, ",");
        }
        buffer_add_string(out, is_object ? "}" : "]");
    }
}

// ---- Reading

// A new shape is read later, when its turn in the store comes.
static const shape *shape_for(shape_compiler *c, const json *schema) {
    for (const shape *s = c->first; s; s = s->next)
        if (s->schema == schema) return s;
    shape *s = ++c->store->count <= MAX_SHAPES ? heap_zeroed(c->store->heap, 1, sizeof *s) : NULL;
    if (!s) return c->has_failed = true, NULL;
    s->schema = schema;
    memset(s->depths, IMPOSSIBLE, sizeof s->depths);
    *(c->store->last ? &c->store->last->next : &c->store->first) = s;
    if (!c->first) c->first = s;
    return c->store->last = s;
}

static void add_shape_part(shape_compiler *c, shape_list *list, shape_part part) {
    buffer text = {.heap = c->store->heap};
    if (part.constant) spell_value(&text, part.constant, c->quote);
    if (part.key) spell_key(&text, part.key, strlen(part.key), c->quote);
    part.spelling = text.data;
    bool is_full = !(list->count & (list->count - 1)); // the capacity is a power of two
    size_t capacity = list->count ? 2 * (size_t)list->count : 1;
    shape_part *parts = list->parts;
    if (is_full)
        parts = heap_resize(text.heap, parts, (size_t)list->count * sizeof part,
                            capacity * sizeof part);
    if (parts) list->parts = parts;
    if (parts && !text.failed) {
        parts[list->count++] = part;
    } else {
        c->has_failed = true;
        buffer_free(&text);
    }
}

static shape_part *find_member(const shape *s, const char *key) {
    for (int i = 0; i < s->members.count; i++)
        if (strcmp(s->members.parts[i].key, key) == 0) return &s->members.parts[i];
    return NULL;
}

// An object with properties gets no others unless its schema asks for them.
static void read_members(shape_compiler *c, shape *s) {
    const json *properties = json_get(s->schema, "properties");
    const json *others = json_get(s->schema, "additionalProperties");
    if (others || !properties) s->other_members = shape_for(c, others);
    for (const json *p = json_first(properties); p && p->key; p = json_next(p))
        if (json_get(properties, p->key) == p)
            add_shape_part(c, &s->members, (shape_part){shape_for(c, p), .key = p->key});
    for (const json *key = json_first(json_get(s->schema, "required")); key; key = json_next(key)) {
        if (key->type != JSON_STRING) continue;
        shape_part *member = find_member(s, key->text);
        if (member)
            member->is_required = true;
        else
            add_shape_part(
                c, &s->members,
                (shape_part){shape_for(c, others), .key = key->text, .is_required = true});
    }
}

static int read_size_limit(const shape *s, const char *keyword, int fallback) {
    int64_t limit = json_natural(json_get(s->schema, keyword));
    return limit < 0 ? fallback : limit < SHAPE_NO_LIMIT ? (int)limit : SHAPE_NO_LIMIT;
}

static void read_bounds(shape_compiler *c, shape *s) {
    if (!(s->types & TYPE_INTEGER) || !bounds_are_given(s->schema)) return;
    s->bounds = heap_allocate(c->store->heap, sizeof *s->bounds);
    if (s->bounds)
        *s->bounds = bounds_read(s->schema);
    else
        c->has_failed = true;
}

#define FORMAT_DATE                                                                                \
    "(?!0000)(\\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"              \
    "(0[13578]|1[02])-31)|(\\d\\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-"   \
    "02-29)"
#define FORMAT_HOURS "([01]\\d|2[0-3]):[0-5]\\d"
#define FORMAT_TIME FORMAT_HOURS ":[0-5]\\d(\\.\\d{1,6})?(Z|[+-]" FORMAT_HOURS ")"

// The pattern of a `format` that validators check, or NULL. Dates and times are RFC 3339's.
static const char *format_pattern(const json *format) {
    if (json_equals(format, "date")) return "^" FORMAT_DATE "$";
    if (json_equals(format, "time")) return "^" FORMAT_TIME "$";
    if (json_equals(format, "date-time")) return "^" FORMAT_DATE "T" FORMAT_TIME "$";
    if (json_equals(format, "uuid")) return "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
    return NULL;
}

#undef FORMAT_DATE
#undef FORMAT_HOURS
#undef FORMAT_TIME

// A string with no escapes is not counted without a DFA, so a strict schema gets one for its
// lengths.
static void read_text_rules(shape_compiler *c, shape *s) {
    const json *pattern = json_get(s->schema, "pattern");
    const char *source = json_string(pattern, format_pattern(json_get(s->schema, "format")));
    bool has_pattern = source != NULL;
    bool has_lengths = s->min_length > 0 || s->max_length != SHAPE_NO_LIMIT;
    if (!(s->types & TYPE_STRING) ||
        !(has_pattern || (has_lengths && c->is_strict && c->string_end)))
        return;
    if (!has_pattern) source = "";
    size_t size = json_is(pattern, JSON_STRING) ? pattern->size : strlen(source);
    bool is_spelled = c->string_end && !strchr(c->string_end, MARKER_TOKEN[0]);
    infer_error fault = {0};
    nfa matcher;
    if (regex_compile(&matcher, source, size, is_spelled ? c->string_end : NULL, c->store->heap,
                      &fault))
        s->text = dfa_new(&matcher, s->min_length, s->max_length, &c->store->costs, c->store->heap,
                          &fault);
    nfa_free(&matcher);
    s->has_text_rules = s->text != NULL;

    // A format is only an annotation, so a request with too many for the limits is still served.
    bool is_required = c->is_strict && (pattern || has_lengths);
    if (fault.code == INFER_ERROR_ARGUMENT && is_required)
        failure_set(&c->fault, fault.code, "\"%s\" cannot be enforced, since %.100s: %.200s",
                    has_pattern ? "pattern" : "minLength", fault.message, source);
    c->has_failed |= fault.code == INFER_ERROR_MEMORY || (fault.code && is_required);
}

static void read_shape(shape_compiler *c, shape *s) {
    const json *schema = s->schema, *branch = schema_first_branch(c->root, schema);
    const json *constant = json_get(schema, "const");
    s->types = schema_own_types(schema);
    for (; branch; branch = schema_next_branch(schema, branch))
        add_shape_part(c, &s->branches, (shape_part){.shape = shape_for(c, branch)});
    if (constant) add_shape_part(c, &s->constants, (shape_part){.constant = constant});
    for (const json *v = json_first(json_get(schema, "enum")); v && !constant; v = json_next(v))
        add_shape_part(c, &s->constants, (shape_part){.constant = v});
    if (s->branches.count || s->constants.count) return;

    read_members(c, s);
    for (const json *v = json_first(json_get(schema, "prefixItems")); v; v = json_next(v))
        add_shape_part(c, &s->first_items, (shape_part){.shape = shape_for(c, v)});
    s->other_items = shape_for(c, json_get(schema, "items"));
    s->min_length = read_size_limit(s, "minLength", 0);
    s->max_length = read_size_limit(s, "maxLength", SHAPE_NO_LIMIT);
    s->min_items = read_size_limit(s, "minItems", 0);
    s->max_items = read_size_limit(s, "maxItems", SHAPE_NO_LIMIT);
    read_bounds(c, s);
    read_text_rules(c, s);
}

// ---- Depths

unsigned shape_types(const shape *s, int room) {
    unsigned types = 0;
    for (int bit = 0; s && bit < N_TYPES; bit++) types |= (unsigned)(s->depths[bit] <= room) << bit;
    return types;
}

const shape *shape_of_item(const shape *array, int index) {
    const shape_list *first = &array->first_items;
    return index < first->count ? first->parts[index].shape : array->other_items;
}

// The depth of a container that is `depth` deep already, and must also hold this.
static int depth_with(int depth, const shape *content) {
    while (depth < IMPOSSIBLE && !shape_types(content, depth - 1)) depth++;
    return depth;
}

// Whether the limits on values of this type leave any.
static bool is_within_limits(const shape *s, unsigned type) {
    switch (type) {
    case TYPE_INTEGER: return !s->bounds || bounds_allow_any(&s->bounds->integers);
    case TYPE_FRACTION: return !s->bounds || bounds_allow_any(&s->bounds->reals);
    case TYPE_STRING:
        return s->text ? dfa_can_finish(s->text, 0, 0) : s->min_length <= s->max_length;
    case TYPE_ARRAY: return s->min_items <= s->max_items;
    default: return true;
    }
}

static int least_depth(const shape *s, int bit) {
    unsigned type = 1U << bit;
    int depth = IMPOSSIBLE;
    if (!(s->types & type)) return depth;
    for (int i = 0; i < s->branches.count; i++)
        if (s->branches.parts[i].shape->depths[bit] < depth)
            depth = s->branches.parts[i].shape->depths[bit];
    for (int i = 0; i < s->constants.count && depth; i++)
        if (schema_type_of(s->constants.parts[i].constant) == type) depth = 0;
    if (s->branches.count || s->constants.count || !is_within_limits(s, type)) return depth;

    depth = type == TYPE_ARRAY || type == TYPE_OBJECT;
    for (int i = 0; type == TYPE_ARRAY && i < s->min_items && i <= s->first_items.count; i++)
        depth = depth_with(depth, shape_of_item(s, i));
    for (int i = 0; type == TYPE_OBJECT && i < s->members.count; i++)
        if (s->members.parts[i].is_required) depth = depth_with(depth, s->members.parts[i].shape);
    return depth;
}

// Shapes can refer to themselves, so depths start as impossible and fall until they settle.
// has_text_rules spreads from the branches in the same rounds.
static bool lower_depths(shape *first) {
    bool has_changed = false;
    for (shape *s = first; s; s = s->next) {
        for (int i = 0; i < s->branches.count && !s->has_text_rules; i++) {
            s->has_text_rules = s->branches.parts[i].shape->has_text_rules;
            has_changed |= s->has_text_rules;
        }
        for (int bit = 0; bit < N_TYPES; bit++) {
            int depth = least_depth(s, bit);
            has_changed |= depth != s->depths[bit];
            s->depths[bit] = (uint8_t)depth;
        }
    }
    return has_changed;
}

const shape *shape_compile(shape_store *store, const json *root, const chat_dialect *dialect,
                           bool is_strict, infer_error *error) {
    shape_compiler c = {store, .root = root, .is_strict = is_strict,
                        .fault = {INFER_ERROR_MEMORY, "out of memory"}};
    if (dialect) {
        c.quote = dialect->quote;
        c.string_end = dialect->quote ? dialect->quote : dialect->value_end;
    }
    shape_for(&c, root);
    for (shape *s = c.first; s && !c.has_failed; s = s->next) read_shape(&c, s);
    if (store->count > MAX_SHAPES)
        failure_set(error, INFER_ERROR_ARGUMENT, "the schemas have over %d parts", MAX_SHAPES);
    else if (c.has_failed)
        failure_set(error, c.fault.code, "%s", c.fault.message);
    if (c.has_failed) return NULL;
    for (int round = 0; round < MAX_ROUNDS && lower_depths(c.first);) round++;
    return c.first;
}
#undef FORMAT_DATE
#undef FORMAT_HOURS
#undef FORMAT_TIME

// ==== examples/chat/grammar/strict_rules.c
// strict_rules.c: leaves a reply free until it opens a call of a strict tool, and then holds the
// call to that tool's schema.
//
// Three kinds of goal run side by side: free text, a watcher for each way in which the parser sees
// such a call open, and the calls themselves. When a watcher has seen its opening, it cuts off the
// free text, so only the call can go on. After the call, the text is free again.

static goal_id strict_calls(reply_rules *r, const char *opening) {
    return rule_goal(r, (goal){opening, .kind = RULE_STRICT_CALLS});
}

goal_id rule_watched_text(reply_rules *r) {
    static const char *const no_signs[] = {NULL};
    goal_id calls = strict_calls(r, r->dialect->call_open);
    return rule_goal(r, (goal){no_signs, calls, .kind = GOAL_FREE, .is_watcher = true});
}

static goal_id watched_markup(reply_rules *r, const char *markup, goal_id next) {
    r->makes_watchers = true;
    goal_id watcher = rule_pattern(r, markup, 0, next);
    r->makes_watchers = false;
    return watcher;
}

// In a list of calls, a later one has no marker. So it is watched for only until the list ends, and
// after the bracket that closes some arguments.
static goal_id watched_list(reply_rules *r) {
    goal_id later =
        watched_markup(r, MARKER_CLOSE_ROUND "~", strict_calls(r, r->dialect->next_open));
    return rule_goal(r, (goal){r->list_signs, later, .kind = GOAL_FREE, .is_watcher = true});
}

// What follows the arguments of a strict call. A list may go on with a call of any tool.
static goal_id after_strict_call(reply_rules *r) {
    const chat_dialect *d = r->dialect;
    goal_id after = rule_pattern(r, d->call_close, 0, rule_watched_text(r));
    if (d->next_open) {
        goal_id other =
            watched_markup(r, ",", rule_either(r, watched_list(r), rule_watched_text(r)));
        after = rule_either(r, after, rule_either(r, strict_calls(r, d->next_open), other));
    }
    return d->arguments == STYLE_TAGS ? after : rule_marker_blanks(r, after);
}

static void offer_watcher(reply_rules *r, const char *opening, pattern_reading reading,
                          const char *name) {
    r->makes_watchers = true;
    goal_id cut = rule_goal(r, (goal){.kind = GOAL_CUT});
    rule_offer(r, rule_pattern_as(r, reading, opening, rule_text(r, name, 0), cut));
    r->makes_watchers = false;
}

// The sooner the cut, the less of a wrong call can be written. But the start of a loose call is
// also the start of a parameter that has the tool's name, so there all of the lookahead must come.
void expand_strict_calls(reply_rules *r, const char *opening) {
    const chat_dialect *d = r->dialect;
    goal_id after = after_strict_call(r);
    if (opening == d->call_open) {
        rule_offer(r, rule_end(r));
        if (d->next_open) rule_offer(r, watched_markup(r, d->call_signs[0], watched_list(r)));
    }
    for (const callable_tool *tool = r->tools; tool < r->tools + r->n_tools; tool++) {
        goal_id name = rule_text(r, tool->name, 0), arguments = rule_arguments(r, tool, after);
        offer_watcher(r, opening, READING_ONE_AHEAD, tool->name);
        rule_offer(r, rule_pattern_as(r, READING_LENIENT, opening, name, arguments));
        if (!d->loose_open) continue;
        offer_watcher(r, d->loose_open, READING_WHOLE, tool->name);
        rule_offer(r, rule_pattern_as(r, READING_LENIENT, d->loose_open, name, arguments));
    }
}

// ==== examples/chat/grammar/text_rules.c
// text_rules.c: the characters of a string that follows a DFA. They are UTF-8, and in JSON they are
// escaped only where they must be.

#include <string.h>

// The characters from `low` to `high`, whose UTF-8 is a byte with the bits `lead` and then `n_tail`
// more. The first and the last value of that byte may be followed by only some values of the next.
static goal_id utf8_range(reply_rules *r, int lead, int n_tail, int low, int high, goal_id next) {
    if (!n_tail) return rule_range(r, lead | low, lead | high, next);
    int shift = 6 * n_tail, all = (1 << shift) - 1, first = low >> shift, last = high >> shift;
    goal_id tail =
        utf8_range(r, 0x80, n_tail - 1, low & all, first == last ? high & all : all, next);
    goal_id any = rule_range(r, lead | first, lead | first, tail);
    if (first == last) return any;
    tail = utf8_range(r, 0x80, n_tail - 1, 0, high & all, next);
    any = rule_either(r, any, rule_range(r, lead | last, lead | last, tail));
    if (first + 1 == last) return any;
    tail = utf8_range(r, 0x80, n_tail - 1, 0, all, next);
    return rule_either(r, any, rule_range(r, lead | (first + 1), lead | (last - 1), tail));
}

static void offer_unescaped(reply_rules *r, int low, int high, goal_id next) {
    static const int leads[] = {0, 0xc0, 0xe0, 0xf0};
    static const int starts[] = {0, 0x80, 0x800, 0x10000, CODE_LIMIT};
    for (int n_tail = 0; n_tail < 4; n_tail++) {
        int from = low > starts[n_tail] ? low : starts[n_tail];
        int to = high < starts[n_tail + 1] ? high : starts[n_tail + 1] - 1;
        if (from <= to) rule_offer(r, utf8_range(r, leads[n_tail], n_tail, from, to, next));
    }
}

static goal_id escaped_character(reply_rules *r, int code, goal_id next) {
    static const char meanings[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
    const char *named = code ? strchr(meanings, code) : NULL;
    if (named) return rule_text(r, "\\", rule_byte(r, names[named - meanings], next));
    next = rule_byte(r, "0123456789abcdef"[code % 16], next);
    return rule_text(r, code < 16 ? "\\u000" : "\\u001", next);
}

static void offer_codes(reply_rules *r, value_style style, int low, int high, goal_id next) {
    for (int code = low; style == STYLE_JSON && code <= high && code <= '\\'; code++) {
        if (code >= ' ' && code != '"' && code != '\\') continue;
        offer_unescaped(r, low, code - 1, next);
        rule_offer(r, escaped_character(r, code, next));
        low = code + 1;
    }
    offer_unescaped(r, low, high, next);
}

// The state that every character but the control characters leads to, or -1 if they differ.
static int common_move(const text_dfa *d, int state) {
    int common = dfa_move(d, state, d->n_classes - 1);
    for (int i = 0; i < d->n_classes; i++) {
        bool counts = d->class_starts[i + 1] > ' ' && !dfa_is_surrogate(d, i);
        if (counts && dfa_move(d, state, i) != common) return -1;
    }
    return common;
}

void expand_matched_string(reply_rules *r, goal g) {
    const text_dfa *d = g.subject;
    int state = g.index;
    if (dfa_accepts(d, state, g.count)) rule_offer(r, g.next);
    // Counting stops when it no longer matters, so that a long string has few states.
    if (g.count < d->min_length || d->max_length != SHAPE_NO_LIMIT) g.count++;
    for (int first = 0, end; first < d->n_classes; first = end) {
        end = first + 1;
        g.index = dfa_move(d, state, first);
        if (dfa_is_surrogate(d, first) || !dfa_can_finish(d, g.index, g.count)) continue;
        while (end < d->n_classes && !dfa_is_surrogate(d, end) &&
               dfa_move(d, state, end) == g.index)
            end++;
        offer_codes(r, g.style, (int)d->class_starts[first], (int)d->class_starts[end] - 1,
                    rule_goal(r, g));
    }
    g.index = common_move(d, state);
    if (g.index >= 0 && dfa_can_finish(d, g.index, g.count))
        rule_offer(r, rule_goal(r, (goal){.next = rule_goal(r, g),
                                          .index = SYMBOL_CHARACTER,
                                          .kind = GOAL_BYTE}));
}

// ==== examples/chat/grammar/value_rules.c
// value_rules.c: the values that fit a shape, in each style. Keys may come in any order.

#include <string.h>

enum { MAX_BLANKS = 40, MAX_BARE_KEY = 64 };

#define HEX "0-9a-fA-F"
#define TAIL "\x80-\xbf"
#define WORD "a-zA-Z0-9_.-"

// A character of a JSON string is one of these sequences of classes.
enum { FIRST_WIDE_CHARACTER = 5 };
static const char *const character_forms[][13] = {
    {" !#-[]-\x7f" MARKER_TOKEN},
    {"\\", "\"\\/bfnrt"},
    {"\\", "u", "0-9a-cefA-CEF", HEX, HEX, HEX},
    {"\\", "u", "dD", "0-7", HEX, HEX},
    {"\\", "u", "dD", "89abAB", HEX, HEX, "\\", "u", "dD", "c-fC-F", HEX, HEX},
    {"\xc2-\xdf", TAIL},
    {"\xe0", "\xa0-\xbf", TAIL},
    {"\xe1-\xec\xee\xef", TAIL, TAIL},
    {"\xed", "\x80-\x9f", TAIL},
    {"\xf0", "\x90-\xbf", TAIL, TAIL},
    {"\xf1-\xf3", TAIL, TAIL, TAIL},
    {"\xf4", "\x80-\x8f", TAIL, TAIL},
};

static goal_id value_blanks(reply_rules *r, goal_id next) {
    return rule_run(r, WHITESPACE, 0, MAX_BLANKS, next);
}

goal_id rule_value(reply_rules *r, const shape *s, value_style style, unsigned types, int room,
                   goal_id next) {
    return rule_goal(r, (goal){s, next, .kind = RULE_VALUE, .style = (uint8_t)style,
                               .types = (uint8_t)types, .room = (uint16_t)room});
}

// ---- Strings

static goal_id class_sequence(reply_rules *r, const char *const *sequence, goal_id next) {
    return *sequence ? rule_goal(r, (goal){sequence, next, .kind = RULE_CLASSES}) : next;
}

static void offer_characters(reply_rules *r, size_t first, goal_id next) {
    for (size_t i = first; i < LENGTH_OF(character_forms); i++)
        rule_offer(r, class_sequence(r, character_forms[i], next));
}

static goal_id json_characters(reply_rules *r, const shape *s, goal_id next) {
    return rule_goal(r, (goal){s, next, .kind = RULE_STRING});
}

// Counting stops when it no longer matters, so that a long string is one state.
static void expand_string(reply_rules *r, goal g) {
    const shape *s = g.subject;
    if (g.count >= s->min_length) rule_offer(r, g.next);
    if (g.count == s->max_length) return;
    if (g.count < s->min_length || s->max_length != SHAPE_NO_LIMIT) g.count++;
    goal_id next = rule_goal(r, g);
    offer_characters(r, 0, next);
    rule_offer(r, rule_goal(r, (goal){.next = next, .index = SYMBOL_CHARACTER, .kind = GOAL_BYTE}));
}

// A string in tags may hold a closing tag only to close a key of its own, as the parser reads it.
static void expand_raw_string(reply_rules *r, const goal *g) {
    goal_id closing = rule_text(r, r->dialect->value_end, rule_goal(r, *g));
    goal_id inner = rule_pattern(r, r->dialect->key_open, rule_run(r, WORD, 1, MAX_BARE_KEY, 0),
                                 rule_free(r, r->string_signs, closing));
    rule_offer(r, rule_free(r, r->string_signs, rule_either(r, g->next, inner)));
}

static goal_id string_characters(reply_rules *r, const goal *g, goal_id next) {
    const shape *s = g->subject;
    if (s->text)
        return rule_goal(r, (goal){s->text, next, .kind = RULE_MATCHED_STRING, .style = g->style});
    if (g->style == STYLE_JSON) return json_characters(r, s, next);
    if (g->style == STYLE_RAW) return rule_goal(r, (goal){.next = next, .kind = RULE_RAW_STRING});
    return rule_free(r, r->string_signs, next);
}

static goal_id string_value(reply_rules *r, const goal *g) {
    if (g->style == STYLE_RAW) return string_characters(r, g, g->next);
    const char *quote = g->style == STYLE_JSON ? "\"" : r->dialect->quote;
    return rule_text(r, quote, string_characters(r, g, rule_text(r, quote, g->next)));
}

// ---- Arrays

static void expand_array(reply_rules *r, goal g) {
    const shape *s = g.subject, *item = shape_of_item(s, g.count);
    bool is_first = !g.count;
    if (g.count >= s->min_items) rule_offer(r, value_blanks(r, rule_text(r, "]", g.next)));
    if (g.count == s->max_items || !shape_types(item, g.room)) return;
    bool is_counted = g.count < s->min_items || g.count < s->first_items.count;
    if (is_first || is_counted || s->max_items != SHAPE_NO_LIMIT) g.count++;
    goal_id value = rule_value(r, item, g.style, TYPE_ANY, g.room, rule_goal(r, g));
    rule_offer(r, rule_text(r, is_first ? "" : ",", value_blanks(r, value)));
}

// ---- Objects

// The first member that begins as the key does and goes on with `byte`; otherwise -1.
static int member_going_on(const goal *key, int byte) {
    const shape_list *members = &((const shape *)key->subject)->members;
    for (int i = key->index; i < members->count; i++) {
        const char *name = members->parts[i].key;
        if (strncmp(name, members->parts[key->index].key, (size_t)key->count) == 0 &&
            (unsigned char)name[key->count] == byte)
            return i;
    }
    return -1;
}

// A key that is no member's, or its value would escape that member's schema.
static void expand_other_key(reply_rules *r, const goal *g) {
    bool is_json = g->style == STYLE_JSON, may_be_wide = is_json;
    goal_id rest = is_json ? json_characters(r, r->anything, g->next)
                           : rule_run(r, WORD, 0, MAX_BARE_KEY - g->count, g->next);
    if ((is_json || g->count) && member_going_on(g, '\0') < 0) rule_offer(r, g->next);
    for (int byte = ' '; byte < 0x7f; byte++) {
        if (is_json ? is_one_of(byte, "\"\\") : !marker_is_word(&(char){(char)byte}, 1)) continue;
        goal longer = *g;
        longer.index = member_going_on(g, byte);
        longer.count++;
        goal_id next = longer.index < 0 ? rest : rule_goal(r, longer);
        rule_offer(r, rule_goal(r, (goal){.next = next, .index = byte, .kind = GOAL_BYTE}));
    }
    for (int byte = 0x80; byte < 0x100 && may_be_wide; byte++)
        may_be_wide = member_going_on(g, byte) < 0;
    if (may_be_wide) offer_characters(r, FIRST_WIDE_CHARACTER, rest);
}

// As in the parser, the key of a named member may end a value that is not closed. But a string that
// follows a DFA is closed in full, since the parser would take its last newline for the framing.
static goal_id tagged_value_end(reply_rules *r, goal object, const shape *value) {
    const char *close = r->dialect->value_close;
    goal_id next = rule_goal(r, object);
    if (value->has_text_rules) return rule_pattern_as(r, READING_FIRST_CHOICE, close, 0, next);
    object.kind = RULE_NAMED_MEMBER;
    return rule_either(r, rule_pattern(r, close, 0, next),
                       rule_pattern(r, r->dialect->before_key, 0, rule_goal(r, object)));
}

// A key in tags, and a value of these types.
static void offer_tagged(reply_rules *r, const char *key_open, goal_id name, const shape *value,
                         unsigned types, int room, goal_id next) {
    if (!(shape_types(value, room) & types)) return;
    next = rule_value(r, value, STYLE_RAW, types, room, next);
    rule_offer(r, rule_pattern(r, key_open, name, next));
}

// A keyword argument. Its value is JSON, or a truth as Python writes it.
static goal_id keyword_argument(reply_rules *r, goal key, const shape_part *member,
                                const shape *value, int room, goal_id next) {
    goal_id written = rule_value(r, value, STYLE_JSON, TYPE_ANY, room, next);
    if (!value->branches.count && !value->constants.count &&
        (shape_types(value, room) & TYPE_BOOLEAN))
        written = rule_either(r, written, rule_pattern(r, "(True;False)", 0, next));
    key.next = rule_text(r, "=", written);
    if (!member) return rule_goal(r, key);
    bool is_word = marker_is_word(member->key, strlen(member->key));
    return rule_text(r, is_word ? member->key : member->spelling, key.next);
}

// `member` is NULL for a key that the schema does not name.
static void offer_member(reply_rules *r, goal object, const shape_part *member) {
    const shape *s = object.subject, *value = member ? member->shape : s->other_members;
    object.kind = RULE_OBJECT;
    object.count = 1;
    if (member) object.other = rule_goal(r, (goal){member, object.other, .kind = GOAL_LINK});
    goal key = {s, .kind = RULE_OTHER_KEY, .style = object.style};
    goal_id next = rule_goal(r, object);
    if (object.style == STYLE_TAGS) {
        next = tagged_value_end(r, object, value);
        goal_id name = member ? rule_text(r, member->key, 0) : rule_goal(r, key);
        const chat_dialect *d = r->dialect;
        const char *for_others = d->json_key_open ? d->json_key_open : d->key_open;
        unsigned apart = d->string_key_open ? TYPE_STRING : 0;
        offer_tagged(r, d->string_key_open, name, value, apart, object.room, next);
        offer_tagged(r, for_others, name, value, TYPE_ANY & ~apart, object.room, next);
        return;
    }
    if (object.style == STYLE_PYTHON) {
        rule_offer(r, keyword_argument(r, key, member, value, object.room, next));
        return;
    }
    next = rule_value(r, value, object.style, TYPE_ANY, object.room, next);
    next = rule_text(r, ":", rule_run(r, " ", 0, 1, next));
    const char *quote = object.style == STYLE_JSON ? "\"" : "";
    if (!member) key.next = rule_text(r, quote, next);
    rule_offer(r, member ? rule_text(r, member->spelling, next)
                         : rule_text(r, quote, rule_goal(r, key)));
}

static void expand_object(reply_rules *r, goal g) {
    const shape *s = g.subject;
    bool is_done[SHAPE_MAX_MEMBERS] = {0}, is_tagged = g.style == STYLE_TAGS;
    for (const goal *link = automaton_get(r->automaton, g.other); link->subject;
         link = automaton_get(r->automaton, link->next))
        is_done[(const shape_part *)link->subject - s->members.parts] = true;

    bool may_close = true, may_go_on = shape_types(s->other_members, g.room);
    if (g.kind == RULE_MEMBER && may_go_on) offer_member(r, g, NULL);
    for (int i = 0; i < s->members.count; i++) {
        const shape_part *member = &s->members.parts[i];
        if (is_done[i] || !shape_types(member->shape, g.room)) continue;
        if (is_tagged && !marker_is_name(member->key, strlen(member->key))) continue;
        may_close &= !member->is_required;
        may_go_on = true;
        if (g.kind != RULE_OBJECT) offer_member(r, g, member);
    }
    if (g.kind != RULE_OBJECT) return;
    const char *closing = is_tagged ? "" : g.style == STYLE_PYTHON ? ")" : "}";
    if (may_close) rule_offer(r, value_blanks(r, rule_text(r, closing, g.next)));
    g.kind = RULE_MEMBER;
    if (may_go_on)
        rule_offer(
            r, rule_text(r, g.count && !is_tagged ? "," : "", value_blanks(r, rule_goal(r, g))));
}

// ---- Any value

static goal_id container_value(reply_rules *r, const goal *value, uint16_t kind,
                               const char *opening) {
    goal g = {value->subject, value->next, .kind = kind, .room = (uint16_t)(value->room - 1)};
    g.style = value->style == STYLE_RAW ? STYLE_JSON : value->style;
    if (g.style == STYLE_PYTHON) opening = "(";
    return rule_text(r, g.style == STYLE_TAGS ? "" : opening, rule_goal(r, g));
}

static goal_id constant_value(reply_rules *r, const goal *g, const shape_part *part) {
    // No tool has constant parameters, and these two styles could not spell them.
    if (g->style == STYLE_TAGS || g->style == STYLE_PYTHON)
        return rule_value(r, r->anything, g->style, TYPE_OBJECT, g->room, g->next);
    bool is_raw = g->style == STYLE_RAW && part->constant->type == JSON_STRING;
    return rule_text(r, is_raw ? part->constant->text : part->spelling, g->next);
}

static void expand_value(reply_rules *r, const goal *g) {
    const shape *s = g->subject;
    unsigned types = g->types & shape_types(s, g->room);
    for (int i = 0; types && i < s->branches.count; i++)
        rule_offer(r, rule_value(r, s->branches.parts[i].shape, g->style, types, g->room, g->next));
    for (int i = 0; i < s->constants.count; i++)
        if (types & schema_type_of(s->constants.parts[i].constant))
            rule_offer(r, constant_value(r, g, &s->constants.parts[i]));
    if (s->branches.count || s->constants.count) return;
    const char *truths = g->style == STYLE_RAW ? "(true;false;True;False)" : "(true;false)";
    if (types & TYPE_NULL) rule_offer(r, rule_text(r, "null", g->next));
    if (types & TYPE_BOOLEAN) rule_offer(r, rule_pattern(r, truths, 0, g->next));
    if (types & (TYPE_INTEGER | TYPE_FRACTION)) offer_number(r, s, types & TYPE_FRACTION, g->next);
    if (types & TYPE_STRING) rule_offer(r, string_value(r, g));
    if (types & TYPE_ARRAY) rule_offer(r, container_value(r, g, RULE_ARRAY, "["));
    if (types & TYPE_OBJECT) rule_offer(r, container_value(r, g, RULE_OBJECT, "{"));
}

void expand_value_rule(reply_rules *r, const goal *rule) {
    const char *const *sequence = rule->subject;
    switch (rule->kind) {
    case RULE_VALUE: expand_value(r, rule); break;
    case RULE_DIGIT: expand_digit(r, *rule); break;
    case RULE_MATCHED_STRING: expand_matched_string(r, *rule); break;
    case RULE_STRING: expand_string(r, *rule); break;
    case RULE_RAW_STRING: expand_raw_string(r, rule); break;
    case RULE_ARRAY: expand_array(r, *rule); break;
    case RULE_OTHER_KEY: expand_other_key(r, rule); break;
    case RULE_CLASSES:
        rule_offer(r, rule_run(r, *sequence, 1, 1, class_sequence(r, sequence + 1, rule->next)));
        break;
    default: expand_object(r, *rule);
    }
}
#undef HEX
#undef TAIL
#undef WORD

// ==== examples/chat/prompt/amend.c
// amend.c: puts each thing that a template would drop in a place where the template shows it.

// ==== examples/chat/prompt/amend.h
// amend.h: makes up for a template's gaps, first in the messages and then in the rendered prompt.
#ifndef AMEND_H
#define AMEND_H


// ==== examples/chat/prompt/format.h
// format.h: a chat template, and all that is found out about it once. Threads may share one.
#ifndef CHAT_FORMAT_H
#define CHAT_FORMAT_H


// ==== examples/chat/prompt/effort.h
// effort.h: maps the reasoning effort that a client asks for to a level that the template takes.
// Each family knows a few levels, and some templates raise on any other.
#ifndef EFFORT_H
#define EFFORT_H


// ==== examples/chat/prompt/trial.h
// trial.h: renders small conversations, to find out how a template behaves.
#ifndef TRIAL_H
#define TRIAL_H


// ==== examples/chat/prompt/template.h
// template.h: from a chat request to a prompt, and from the prompt to tokens.
#ifndef TEMPLATE_H
#define TEMPLATE_H


// ==== examples/chat/jinja/origin.h
// origin.h: who supplied a byte of a prompt, which decides whether it may be part of a tag.
#ifndef ORIGIN_H
#define ORIGIN_H

// Each is trusted with more than the one before. It is stored in a char.
typedef enum byte_origin {
    ORIGIN_REQUEST,  // text and nothing else: a user's words, a tool's, a call's arguments
    ORIGIN_REPLY,    // a tag that is no control token becomes its token, and templates can find it
    ORIGIN_TEMPLATE, // every tag becomes its token
} byte_origin;

#endif

// ==== examples/chat/prompt/tokens.h
// tokens.h: a growing list of tokens.
#ifndef TOKENS_H
#define TOKENS_H


// Start one zeroed, or with only its heap. A failed call leaves the list as it was.
typedef struct token_list {
    infer_token *ids;
    int count, capacity;
    const heap_hooks *heap;
} token_list;

CHAT_PRIVATE bool tokens_add(token_list *list, const infer_token *ids, int count,
                             infer_error *error);

// Appends the tokens of a text. `flags` are those of infer_tokenize.
CHAT_PRIVATE bool tokens_add_text(token_list *list, const infer_model *model, const char *text,
                                  size_t size, unsigned flags, infer_error *error);

CHAT_PRIVATE void tokens_free(token_list *list); // leaves it empty and usable

// The BOS token if the model expects one, or -1.
CHAT_PRIVATE infer_token tokens_expected_bos(const infer_model *model);

#endif

#include <time.h>

typedef struct jinja_template jinja_template; // made by jinja_parse, in jinja.h

// The source, for a model that has none.
#define CHATML_TEMPLATE                                                                            \
    "{% for message in messages %}"                                                                \
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"              \
    "{% endfor %}"                                                                                 \
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

typedef enum chat_thinking { THINKING_AUTO, THINKING_ON, THINKING_OFF } chat_thinking;

// Only `messages` is needed. Of the three that set variables, the later wins.
typedef struct template_input {
    const json *messages, *tools; // lists, as in OpenAI's API
    const json *default_kwargs;   // an object of variables for the template
    chat_thinking thinking;
    const json *kwargs; // another
    bool no_generation_prompt;
    const struct tm *now;            // the date that the template is told; NULL: today's
    size_t memory_limit, step_limit; // of the rendering; 0: the default

    // The messages are history_rewrite's work. Its replies have their reasoning apart, unless they
    // begin with <think>. A part of a content may be of the type "markup", which counts as the
    // template's own text, or "data", which counts as a user's even in a reply.
    bool is_rewritten;
    bool wants_tool_list; // with no tools, the template gets an empty list in place of none
    const heap_hooks *heap;
} template_input;

// Start one as (chat_prompt){0}.
typedef struct chat_prompt {
    buffer text;
    buffer origins;     // a byte_origin for each byte of the text
    buffer source;      // of the template, which tells its tags
    bool is_over_limit; // after a failure: the rendering needs more steps or memory than it had
} chat_prompt;

// Renders into an empty prompt. `model` spells BOS and EOS, and may be NULL. A request that the
// template refuses or cannot render is INFER_ERROR_ARGUMENT.
CHAT_PRIVATE bool chat_render(chat_prompt *prompt, const jinja_template *parsed,
                              const infer_model *model, const template_input *request,
                              infer_error *error);
CHAT_PRIVATE void chat_prompt_add(chat_prompt *prompt, const char *text, size_t size,
                                  byte_origin origin);
CHAT_PRIVATE bool chat_prompt_check(const chat_prompt *prompt,
                                    infer_error *error); // memory has sufficed
CHAT_PRIVATE void chat_prompt_free(chat_prompt *prompt); // leaves it empty and usable

// Appends the tokens of the prompt from byte `start` on. origin.h says which bytes make tags.
// An empty list gets one BOS, if the model expects it. A failure leaves the list as it was.
CHAT_PRIVATE bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                                const infer_model *model, infer_error *error);

#endif

// The one tool of a trial is named ZqTool, and is described as ZqPurpose.
#define TRIAL_USER "{\"role\":\"user\",\"content\":\"ZqUser\"}"
#define TRIAL_PARAMETER "\"properties\":{\"ZqParameter\":{\"type\":\"string\"}}"

// Set the input's other fields as the trials need them, and zero the rest.
typedef struct trials {
    const jinja_template *parsed;
    template_input input;        // without messages and tools
    chat_prompt latest, earlier; // the last rendering, and the one before
    bool is_out_of_memory;       // so no trial's result counts
} trials;

// `messages` are the items of a JSON list. `parameters` are members of the tool's schema; with NULL
// there is no tool. Returns the prompt, which lasts until the next rendering but one, and is empty
// if the template fails.
CHAT_PRIVATE const char *trial_render(trials *t, const char *messages, const char *parameters);

// Frees the renderings, and fails if memory ran out in any.
CHAT_PRIVATE bool trials_end(trials *t, infer_error *error);

#endif

typedef struct effort_levels {
    unsigned taken; // a bit for each of the usual levels, from the lowest
    bool takes_any_word;
} effort_levels;

// Tries each level on the template. `trained` names the only ones that count, or is NULL.
CHAT_PRIVATE effort_levels effort_find(trials *t, const char *trained);

// The nearest level that is taken, and of two that are equally near the higher. NULL leaves the
// template's default. `source` is the template's.
CHAT_PRIVATE const char *effort_choose(effort_levels levels, const char *source, const char *asked);

#endif

// ==== examples/chat/prompt/gaps.h
// gaps.h: what a chat template would leave out of a prompt, as trial renderings show.
#ifndef GAPS_H
#define GAPS_H


enum { GAPS_MAX_OPENING = 128 };

// Where a schema stands among a tool's parameters, and of what type it is.
typedef enum schema_place { PLACE_PARAMETER, PLACE_MEMBER, PLACE_ITEM, N_PLACES } schema_place;
typedef enum schema_kind { KIND_STRING, KIND_ARRAY, KIND_OBJECT, KIND_OTHER, N_KINDS } schema_kind;

// Templates that put a schema into a notation of their own know some of these, and no others.
typedef enum schema_keyword {
    KEYWORD_TYPE,
    KEYWORD_DESCRIPTION,
    KEYWORD_DEFAULT,
    KEYWORD_ENUM,
    KEYWORD_NULLABLE,
    KEYWORD_ITEMS,
    KEYWORD_PROPERTIES,
    KEYWORD_REQUIRED,
    N_KEYWORDS,
} schema_keyword;

// All zero for a template that shows everything. To raise on a thing counts as dropping it.
typedef struct template_gaps {
    bool drops_system, drops_tools, drops_calls, drops_results;
    bool drops_names;         // of users
    bool drops_later_calls;   // of a message that has several
    bool drops_stray_results; // which do not follow a call
    bool needs_results;       // after a call that has none, it opens no turn for the model
    bool drops_second_user;   // of two messages of the user's in a row
    bool needs_user_first;    // or it raises, or takes the first message for the user's
    bool needs_tool_list;     // it fails if `tools` is none
    bool drops_second_turn;   // of two replies in a row, only the first gets a turn

    // Text beside a call is dropped, or put after it. It belongs before `call_opening`.
    bool misplaces_text;
    bool opens_each_call; // and not only a message's first
    char call_opening[GAPS_MAX_OPENING];

    char reply_opening[GAPS_MAX_OPENING]; // if the template has no generation prompt

    bool drops_schema;                 // parts of one. Then these have a bit for each keyword:
    unsigned shown[N_PLACES][N_KINDS]; // that it shows there,
    unsigned dropped_names;            // and that a parameter cannot be named after
} template_gaps;

// `has_preamble`: in this dialect, text beside a call has a header of its own.
CHAT_PRIVATE template_gaps gaps_find(trials *t, bool has_preamble);

// The keyword of that name, or N_KEYWORDS.
CHAT_PRIVATE schema_keyword gaps_keyword(const char *name);

// The place of the next call that opens with `call_opening`, from byte `at` on; or SIZE_MAX.
CHAT_PRIVATE size_t gaps_find_call(const template_gaps *g, const chat_prompt *rendered, size_t at);

#endif

typedef struct chat_format {
    const heap_hooks *heap; // for all that is made with the format
    jinja_template *parsed;
    const char *source;
    const json *kwargs; // the defaults of the template's variables, or NULL
    template_gaps gaps;
    effort_levels efforts;
    const chat_dialect *dialect; // the row of the table
    chat_dialect *marked;        // its copy with the vocabulary's tokens; NULL without a model
} chat_format;

// The template that the model's file has, or NULL.
CHAT_PRIVATE const char *chat_format_of_model(const infer_model *model);

// `kwargs` and `heap` must outlive the format. `model` may be NULL, and is needed only during the
// call. Call chat_format_close afterwards either way.
CHAT_PRIVATE bool chat_format_open(chat_format *f, const char *source, const json *kwargs,
                                   const infer_model *model, const heap_hooks *heap,
                                   infer_error *error);
CHAT_PRIVATE void chat_format_close(chat_format *f);

#endif

// Takes what history_rewrite made, and frees it. Returns another such object, or NULL, and brings
// `origins` up to date.
CHAT_PRIVATE json *amend_history(json *history, buffer *origins, const chat_format *f,
                                 size_t max_bytes, infer_error *error);

// Adds what no message could make the template write. `amended` is from amend_history.
CHAT_PRIVATE bool amend_prompt(chat_prompt *rendered, const json *amended, const chat_format *f,
                               bool opens_reply, infer_error *error);

#endif


// ==== examples/chat/prompt/content.h
// content.h: puts a message's content together from text, and from the calls, results and tools
// that a template would not show.
#ifndef CONTENT_H
#define CONTENT_H


// Start one zeroed but for the heap of its buffers.
typedef struct content_builder {
    buffer parts; // as JSON, of the types that template_input describes
    buffer text;  // of all of them
    bool has_markup;
} content_builder;

// Each of these first adds a line end or an empty line, if there is content already.
CHAT_PRIVATE void content_add_text(content_builder *c, const json *string);
CHAT_PRIVATE void content_add_named_text(content_builder *c, const json *name,
                                         const json *string); // "NAME: TEXT"
CHAT_PRIVATE void content_add_call(content_builder *c, const json *call,
                                   const chat_dialect *dialect);
CHAT_PRIVATE void content_add_result(content_builder *c, const json *string);
CHAT_PRIVATE void content_add_tools(content_builder *c, const json *tools,
                                    const chat_dialect *dialect);

// Appends it as a JSON string, or as a list of parts if it has markup, and leaves it empty.
CHAT_PRIVATE void content_write(content_builder *c, buffer *out);
CHAT_PRIVATE void content_free(content_builder *c);

#endif

// ==== examples/chat/prompt/history.h
// history.h: rewrites the messages of a request so that every template takes them, loses none of
// them, and renders the same past in the same way from turn to turn.
#ifndef HISTORY_H
#define HISTORY_H


// ==== examples/chat/prompt/request.h
// request.h: what one reply is asked to be, and the readers of the JSON fields that say so. The
// fields are those of OpenAI's chat completions and those that llama.cpp adds. Failures name them.
#ifndef CHAT_REQUEST_H
#define CHAT_REQUEST_H


// ==== examples/chat/prompt/messages.h
// messages.h: a conversation as one list of messages, which every API and the command line fill.
// A message is opened, is given its parts, and ends when the next is opened. Running out of memory
// is sticky, and messages_finish reports it.
#ifndef MESSAGES_H
#define MESSAGES_H


enum { MAX_MESSAGE_CALLS = 1024 }; // among which each result looks for its own

typedef enum message_role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL } message_role;

// Valid UTF-8 in a list's text. What is absent has the size 0.
typedef struct text_span {
    size_t start, size;
} text_span;

typedef struct message_call {
    text_span id, name, arguments; // the last is a JSON object
} message_call;

typedef struct chat_message {
    message_role role;
    int origin; // its index in the client's request; -1 for a system text that stands apart
    text_span content, reasoning, name;
    text_span call_id;    // of the call that a tool's message answers
    text_span unreadable; // the type of the first part that became a note
    size_t text_start, first_call, n_calls;
    bool is_error; // a tool's message says why the call failed
    bool has_text; // besides notes
} chat_message;

// Start one zeroed, or with messages_begin.
typedef struct message_list {
    const char *field; // the client's name for the list, for errors; NULL: "messages"
    buffer messages, calls, text;
    bool is_open;
    chat_message open;         // the caller may set its name, call_id and is_error
    buffer content, reasoning; // of the open message
} message_list;

CHAT_PRIVATE message_list messages_begin(const heap_hooks *heap);
CHAT_PRIVATE void messages_free(message_list *list);

// ---- Filling

CHAT_PRIVATE void messages_open(message_list *list, message_role role, int origin);

// These add to the open message. An empty line sets each part apart from the one before.
CHAT_PRIVATE void messages_add_text(message_list *list, const char *text, size_t size);
CHAT_PRIVATE void messages_add_reasoning(message_list *list, const char *text, size_t size);

// Stands in for a part that the model cannot read, and tells the model so.
CHAT_PRIVATE void messages_add_note(message_list *list, const char *type);

// `arguments` is an object, a string that spells one, or NULL. Anything else, such as the broken
// JSON of a call that was cut off, is wrapped in an object.
CHAT_PRIVATE void messages_add_call(message_list *list, text_span id, text_span name,
                                    const json *arguments);

// These copy text into the list. The second gives an absent span unless it has a string.
CHAT_PRIVATE text_span messages_keep(message_list *list, const char *text, size_t size);
CHAT_PRIVATE text_span messages_keep_string(message_list *list, const json *string);

// Ends the open message, if there is one, and fails if memory ran out since the last truncation.
CHAT_PRIVATE bool messages_finish(message_list *list, infer_error *error);

// Keeps the first `count` messages that have ended, and forgets any failure.
CHAT_PRIVATE void messages_truncate(message_list *list, size_t count);

// Fails if the newest message of the user's has a part that the model cannot read, unless it has
// been answered. Only there can the user do something about it. Beside tools' results it passes,
// since clients send a tool's image in such a message.
CHAT_PRIVATE bool messages_check_newest(const message_list *list, infer_error *error);

// Fails with "FIELD[N]" and then the complaint, for the open message.
CHAT_PRIVATE bool messages_refuse(const message_list *list, const char *complaint,
                                  infer_error *error);

// ---- Reading. Pointers last until the list changes.

CHAT_PRIVATE size_t messages_count(const message_list *list);
CHAT_PRIVATE const chat_message *messages_at(const message_list *list,
                                             size_t index); // NULL after the last
CHAT_PRIVATE const message_call *messages_call(const message_list *list, const chat_message *m,
                                               size_t index);
CHAT_PRIVATE const char *messages_text(const message_list *list,
                                       text_span span); // followed by a NUL
CHAT_PRIVATE const char *messages_field(const message_list *list);
CHAT_PRIVATE const char *message_role_name(message_role role);

// Appends `before`, and then the span as a JSON string.
CHAT_PRIVATE void messages_write_span(buffer *out, const char *before, const message_list *list,
                                      text_span span);

#endif

enum { MAX_STOPS = 64, MAX_STOP_SIZE = 1024 };

// The tokens that a reply may spend on reasoning. The zero value is no limit.
typedef struct reasoning_budget {
    bool is_set;
    int n_tokens;
    const char *message; // written into reasoning that is cut short; may be NULL
} reasoning_budget;

// With a budget of 0 the template is asked for no reasoning, which is better than closing it.
CHAT_PRIVATE chat_thinking budget_thinking(reasoning_budget budget, chat_thinking asked);

// What a request gets where it says nothing. Its limits cannot be higher than these.
typedef struct request_defaults {
    infer_sampler_options sampling; // with zeros as users mean them
    bool has_seed;                  // otherwise each request draws one
    bool ignores_stop_tokens;
    int max_tokens; // 0 or less: no limit
    chat_thinking thinking;
    reasoning_budget budget;
} request_defaults;

// It points into the JSON that it was read from.
typedef struct chat_request {
    const message_list *messages;
    const char *prefill;       // text that the reply goes on from, or NULL
    bool no_generation_prompt; // the prompt ends with the last message

    const json *tools;   // a list in OpenAI's form, or NULL
    uint32_t n_deferred; // of the last tools, which can be called but are not in the prompt's list
    grammar_options rules; // without the fields that depend on the prompt and the model

    const json *kwargs;
    const char *effort;
    chat_thinking thinking;
    reasoning_budget budget;

    infer_sampler_options sampling;
    buffer biases; // of infer_logit_bias
    const json *stops[MAX_STOPS];
    int n_stops, max_tokens;
} chat_request;

CHAT_PRIVATE chat_request chat_request_begin(const request_defaults *defaults,
                                             const heap_hooks *heap);
CHAT_PRIVATE void chat_request_free(chat_request *r);

// Each of these leaves the request as it is where the fields are absent.

CHAT_PRIVATE bool request_read_sampling(chat_request *r, const json *body,
                                        const request_defaults *defaults, const infer_model *model,
                                        infer_error *error);
CHAT_PRIVATE bool request_read_stops(chat_request *r, const json *body, const char *key,
                                     infer_error *error);

// Reads the limit of the first of `keys` that is given and is not -1. The list ends in NULL.
CHAT_PRIVATE bool request_read_limit(chat_request *r, const json *body, const char *const *keys,
                                     int least, infer_error *error);

// `format` has the type, and `holder` has the schema. `field` is for errors.
CHAT_PRIVATE bool request_read_format(chat_request *r, const json *format, const json *holder,
                                      const char *field, infer_error *error);

// Reads tools, tool_choice and parallel_tool_calls.
CHAT_PRIVATE bool request_read_tools(chat_request *r, const json *body, infer_error *error);

// Reads every client's switch, effort and budget, and chat_template_kwargs.
CHAT_PRIVATE bool request_read_thinking(chat_request *r, const json *body, infer_error *error);

// Reads the sampling, `stop`, the limit and response_format, which text completions have too.
CHAT_PRIVATE bool request_read_output(chat_request *r, const json *body,
                                      const request_defaults *defaults, const infer_model *model,
                                      infer_error *error);

CHAT_PRIVATE bool request_read_bool(const json *body, const char *key, bool *result,
                                    infer_error *error);

#endif

enum { HISTORY_MAX_BYTES = 32 << 20 }; // of the messages, as JSON

// Returns an object of "messages", "tools" and "kwargs" for the template, or NULL. `origins` gets
// an int for each of those messages: the index of the client's message that it starts with.
// A user's message has an "own_size": the bytes of its content before any system messages that were
// joined to its end.
CHAT_PRIVATE json *history_rewrite(const chat_request *r, const chat_format *f, size_t max_bytes,
                                   buffer *origins, infer_error *error);

CHAT_PRIVATE bool history_check_size(size_t size, size_t max_bytes, infer_error *error);

#endif

// ==== examples/chat/prompt/tool_schema.h
// tool_schema.h: writes a tool so that a template that knows only some of JSON Schema loses
// nothing.
#ifndef TOOL_SCHEMA_H
#define TOOL_SCHEMA_H


// Appends the tool as JSON. Its parameters keep what the template shows, with each $ref replaced by
// its target. The rest of them follows its description.
CHAT_PRIVATE bool tool_schema_write(buffer *out, const json *tool, const template_gaps *gaps,
                                    infer_error *error);

#endif

#include <string.h>

typedef struct amender {
    const template_gaps *gaps;
    const chat_dialect *dialect;
    buffer out, origins;
    buffer call_texts; // as JSON: for each call opening in the prompt, the text that goes before it
    content_builder held; // that waits for the next message of its role
    const json *at;       // the message in hand; NULL after the last
    const int *origin;    // its index in the request, or else the last one's
    size_t max_bytes;     // of `out`
} amender;

static bool has_role(const json *message, const char *role) {
    return json_equals(json_get(message, "role"), role);
}

static const json *content_of(const json *message) { return json_get(message, "content"); }

static void pass_message(amender *a) {
    a->at = json_next(a->at);
    if (a->at) a->origin++;
}

// ---- Writing messages

static void begin_message(amender *a) {
    if (a->origins.size) buffer_add_string(&a->out, ",");
    buffer_add(&a->origins, a->origin, sizeof *a->origin);
}

static void copy_message(amender *a) {
    begin_message(a);
    json_write(&a->out, a->at);
    pass_message(a);
}

// Writes a message with the content that is held, up to its closing brace. It gets the name and the
// reasoning of `source`, which may be NULL.
static void open_message(amender *a, const char *role, const json *source) {
    static const char *const kept[] = {"name", "reasoning_content", "thinking"};
    begin_message(a);
    buffer_format(&a->out, "{\"role\":\"%s\",\"content\":", role);
    content_write(&a->held, &a->out);
    for (size_t i = 0; i < LENGTH_OF(kept); i++) {
        if (!json_get(source, kept[i])) continue;
        buffer_format(&a->out, ",\"%s\":", kept[i]);
        json_write(&a->out, json_get(source, kept[i]));
    }
}

static void put_message(amender *a, const char *role, const json *source) {
    open_message(a, role, source);
    buffer_add_string(&a->out, "}");
}

// ---- The system text, the user's, and results

// Compaction can leave a history that does not begin with the user.
static void add_opening_words(amender *a) {
    static const char words[] = "Continue.";
    content_add_text(&a->held,
                     &(json){.text = words, .size = sizeof words - 1, .type = JSON_STRING});
}

static void put_system(amender *a, const json *tools) {
    bool is_given = has_role(a->at, "system");
    if (is_given) content_add_text(&a->held, content_of(a->at));
    if (a->gaps->drops_tools && tools->size) content_add_tools(&a->held, tools, a->dialect);
    const json *next = is_given ? json_next(a->at) : a->at;
    if (!a->gaps->drops_system && (is_given || a->held.text.size))
        put_message(a, "system", is_given ? a->at : NULL);
    if (!has_role(next, "user")) {
        if (!a->held.text.size && a->gaps->needs_user_first) add_opening_words(a);
        // A result that follows becomes the user's text too, and may have to share this message.
        bool waits = has_role(next, "tool") && a->gaps->drops_second_user;
        if (a->held.text.size && !waits) put_message(a, "user", NULL);
    }
    if (is_given) pass_message(a);
}

static void put_user(amender *a) {
    const json *name = json_get(a->at, "name");
    if (a->gaps->drops_names && name && name->size)
        content_add_named_text(&a->held, name, content_of(a->at));
    else
        content_add_text(&a->held, content_of(a->at));
    if (!a->gaps->drops_second_user || !has_role(json_next(a->at), "user"))
        put_message(a, "user", a->at);
    pass_message(a);
}

// Many templates refuse two messages of the user's in a row, so results join the one that follows.
static void put_result_as_text(amender *a) {
    content_add_result(&a->held, content_of(a->at));
    const json *next = json_next(a->at);
    if (!has_role(next, "tool") && !has_role(next, "user")) put_message(a, "user", NULL);
    pass_message(a);
}

static void put_result(amender *a, bool is_stray) {
    bool joins_others = a->held.text.size != 0;
    if (joins_others || a->gaps->drops_results || (is_stray && a->gaps->drops_stray_results))
        put_result_as_text(a);
    else
        copy_message(a);
}

static void put_empty_result(amender *a, const json *call) {
    begin_message(a);
    buffer_add_string(&a->out, "{\"role\":\"tool\",\"content\":\"\",\"tool_call_id\":");
    json_write(&a->out, json_get(call, "id"));
    buffer_add_string(&a->out, "}");
}

// ---- Replies

static void add_call_text(amender *a, const buffer *text) {
    if (a->call_texts.size) buffer_add_string(&a->call_texts, ",");
    json_write_string(&a->call_texts, text->data, text->size);
    a->call_texts.failed |= text->failed;
}

// Writes a reply with the calls from `first` to before `end`.
static void put_calls(amender *a, const json *source, const json *first, const json *end) {
    if (a->gaps->misplaces_text) {
        add_call_text(a, &a->held.text);
        content_free(&a->held);
    }
    open_message(a, "assistant", source);
    for (const json *call = first; call != end; call = json_next(call)) {
        buffer_add_string(&a->out, call == first ? ",\"tool_calls\":[" : ",");
        json_write(&a->out, call);
        if (call != first && a->gaps->opens_each_call) add_call_text(a, &(buffer){0});
    }
    buffer_add_string(&a->out, "]}");
}

static bool answers(const json *result, const json *call) {
    const char *id = json_string(json_get(call, "id"), NULL);
    return id && has_role(result, "tool") && json_equals(json_get(result, "tool_call_id"), id);
}

// Each call becomes a reply of its own, which its result follows. Results are in the calls' order.
static void put_calls_apart(amender *a, const json *first) {
    const json *source = a->at;
    for (const json *call = first; call; call = json_next(call)) {
        put_calls(a, call == first ? source : NULL, call, json_next(call));
        if (call == first) pass_message(a);
        if (answers(a->at, call)) put_result(a, false);
        while (answers(a->at, call) && !answers(a->at, json_next(call))) put_result(a, false);
    }
}

static void put_reply(amender *a) {
    const json *first = json_first(json_get(a->at, "tool_calls")), *source = a->at;
    content_add_text(&a->held, content_of(source));
    if (first && !a->gaps->drops_calls) {
        if (a->gaps->drops_later_calls) {
            put_calls_apart(a, first);
            return;
        }
        put_calls(a, source, first, NULL);
        pass_message(a);
        if (a->gaps->needs_results && !has_role(a->at, "tool"))
            for (const json *call = first; call; call = json_next(call)) put_empty_result(a, call);
        return;
    }
    for (const json *call = first; call; call = json_next(call))
        content_add_call(&a->held, call, a->dialect);
    if (!a->gaps->drops_second_turn || !has_role(json_next(source), "assistant"))
        put_message(a, "assistant", source);
    pass_message(a);
}

// ---- The whole

static void put_messages(amender *a, const json *tools) {
    put_system(a, tools);
    for (bool follows_call = false; a->at && a->out.size <= a->max_bytes;) {
        if (has_role(a->at, "tool")) {
            // A result has a name if it was matched with a call. The others come last.
            put_result(a, !follows_call || !json_get(a->at, "name"));
            continue;
        }
        follows_call = json_get(a->at, "tool_calls") != NULL;
        if (has_role(a->at, "assistant"))
            put_reply(a);
        else
            put_user(a);
    }
}

static bool put_tools(amender *a, const json *tools, infer_error *error) {
    if (a->gaps->drops_tools)
        return !tools->size || a->dialect->notation ||
               BAD_REQUEST(error, "tools: the chat template does not show them to the model");
    if (!a->gaps->drops_schema) json_write_items(&a->out, tools);
    for (const json *tool = json_first(tools);
         tool && a->gaps->drops_schema && a->out.size <= a->max_bytes; tool = json_next(tool)) {
        if (!tool_schema_write(&a->out, tool, a->gaps, error)) return false;
        if (json_next(tool)) buffer_add_string(&a->out, ",");
    }
    return true;
}

json *amend_history(json *history, buffer *origins, const chat_format *f, size_t max_bytes,
                    infer_error *error) {
    buffer empty = {.heap = f->heap};
    amender a = {.gaps = &f->gaps,
                 .dialect = f->dialect,
                 .out = empty,
                 .origins = empty,
                 .call_texts = empty,
                 .held = {.parts = empty, .text = empty},
                 .at = json_first(json_get(history, "messages")),
                 .origin = (const int *)origins->data,
                 .max_bytes = max_bytes};
    const json *tools = json_get(history, "tools");
    buffer_add_string(&a.out, "{\"messages\":[");
    put_messages(&a, tools);
    buffer_add_string(&a.out, "],\"tools\":[");
    bool ok = put_tools(&a, tools, error);
    buffer_add_string(&a.out, "],\"call_texts\":[");
    buffer_add(&a.out, a.call_texts.data, a.call_texts.size);
    buffer_add_string(&a.out, "],\"kwargs\":");
    json_write(&a.out, json_get(history, "kwargs"));
    buffer_add_string(&a.out, "}");
    json_free(history);
    a.out.failed |= a.origins.failed || a.call_texts.failed || a.held.text.failed;
    ok = ok && history_check_size(a.out.size, max_bytes, error);
    json *amended = ok ? json_parse_buffer(&a.out, error) : NULL;
    buffer_free(origins);
    *origins = a.origins;
    buffer_free(&a.out);
    buffer_free(&a.call_texts);
    content_free(&a.held);
    return amended;
}

// ---- The rendered prompt

static void add_own(chat_prompt *p, const char *text) {
    chat_prompt_add(p, text, strlen(text), ORIGIN_TEMPLATE);
}

static void add_stretch(chat_prompt *to, const chat_prompt *from, size_t start, size_t end) {
    buffer_add(&to->text, from->text.data + start, end - start);
    buffer_add(&to->origins, from->origins.data + start, end - start);
}

// Puts each text before its call, where the model wrote it. The dialect may make it a preamble.
static bool insert_call_texts(chat_prompt *rendered, const json *texts, const chat_format *f,
                              infer_error *error) {
    const char *const *preamble = f->dialect->preamble;
    chat_prompt whole = {.text.heap = f->heap, .origins.heap = f->heap, .source.heap = f->heap};
    size_t done = 0, at = 0;
    for (const json *text = json_first(texts); text && at != SIZE_MAX; text = json_next(text)) {
        at = gaps_find_call(&f->gaps, rendered, text == json_first(texts) ? 0 : at + 1);
        if (at == SIZE_MAX || !text->size) continue;
        add_stretch(&whole, rendered, done, at);
        done = at;
        if (preamble[0]) add_own(&whole, preamble[0]);
        chat_prompt_add(&whole, text->text, text->size, ORIGIN_REQUEST);
        if (preamble[1]) add_own(&whole, preamble[1]);
    }
    add_stretch(&whole, rendered, done, rendered->text.size);
    buffer_add(&whole.source, rendered->source.data, rendered->source.size);
    chat_prompt_free(rendered);
    *rendered = whole;
    return at != SIZE_MAX || BAD_REQUEST(error, "the chat template leaves out a past tool call");
}

// A model that writes its own headers has to write the first one too, since that says what follows.
static void open_reply_turn(chat_prompt *rendered, const chat_format *f) {
    const char *header = f->dialect->header;
    if (!header) add_own(rendered, f->gaps.reply_opening);
    if (!header || !rendered->text.size || !string_ends(rendered->text.data, header)) return;
    rendered->origins.size = rendered->text.size -= strlen(header);
    rendered->text.data[rendered->text.size] = rendered->origins.data[rendered->text.size] = '\0';
}

bool amend_prompt(chat_prompt *rendered, const json *amended, const chat_format *f,
                  bool opens_reply, infer_error *error) {
    const json *texts = json_get(amended, "call_texts");
    if (texts->size && !insert_call_texts(rendered, texts, f, error)) return false;
    if (!chat_prompt_check(rendered, error)) return false;
    if (opens_reply) open_reply_turn(rendered, f);
    return chat_prompt_check(rendered, error);
}

// ==== examples/chat/prompt/content.c
// content.c: writes calls, results and tools as text, in the notation that replies are parsed in.
// The tags are markup, which counts as the template's own text. All that a client sent stays text.


#include <string.h>

static const call_notation *notation_of(const chat_dialect *dialect) {
    return dialect->notation ? dialect->notation : dialect_for_any_model()->notation;
}

// ---- Parts

static void add_content_part(content_builder *c, const char *type, const char *text, size_t size) {
    buffer_format(&c->parts, "%s{\"type\":\"%s\",\"text\":", c->parts.size ? "," : "", type);
    json_write_string(&c->parts, text, size);
    buffer_add_string(&c->parts, "}");
    buffer_add(&c->text, text, size);
}

static void add_markup(content_builder *c, const char *markup) {
    add_content_part(c, "markup", markup, strlen(markup));
    c->has_markup = true;
}

static void separate(content_builder *c, const char *separator) {
    if (c->text.size) add_content_part(c, "text", separator, strlen(separator));
}

// With Python's spaces, as models are trained to write it.
static void write_spaced(buffer *out, const json *value) {
    if (value->type < JSON_ARRAY) {
        json_write(out, value);
        return;
    }
    buffer_add_string(out, value->type == JSON_ARRAY ? "[" : "{");
    for (const json *item = json_first(value); item; item = json_next(item)) {
        if (item->key) {
            json_write_string(out, item->key, item->key_size);
            buffer_add_string(out, ": ");
        }
        write_spaced(out, item);
        if (json_next(item)) buffer_add_string(out, ", ");
    }
    buffer_add_string(out, value->type == JSON_ARRAY ? "]" : "}");
}

static void add_json_data(content_builder *c, const json *value) {
    buffer text = {.heap = c->text.heap};
    write_spaced(&text, value);
    add_content_part(c, "data", text.data, text.size);
    c->parts.failed |= text.failed;
    buffer_free(&text);
}

// A string is added as it is, and any other value as JSON.
static void add_data(content_builder *c, const json *value) {
    if (value->type == JSON_STRING)
        add_content_part(c, "data", value->text, value->size);
    else
        add_json_data(c, value);
}

// ---- What they make up

void content_add_text(content_builder *c, const json *string) {
    if (!string->size) return;
    separate(c, "\n\n");
    add_content_part(c, "text", string->text, string->size);
}

void content_add_named_text(content_builder *c, const json *name, const json *string) {
    content_add_text(c, name);
    add_content_part(c, "text", ": ", strlen(": "));
    add_content_part(c, "text", string->text, string->size);
}

void content_add_call(content_builder *c, const json *call, const chat_dialect *dialect) {
    const call_notation *n = notation_of(dialect);
    const json *arguments = json_get(json_get(call, "function"), "arguments");
    separate(c, "\n");
    add_markup(c, n->open);
    add_data(c, tool_name(call));
    add_markup(c, n->after_name);
    if (!n->before_key) add_data(c, arguments);
    for (const json *given = json_first(arguments); n->before_key && given;
         given = json_next(given)) {
        add_markup(c, n->before_key);
        add_content_part(c, "data", given->key, given->key_size);
        add_markup(c, n->before_value);
        if (n->between)
            add_json_data(c, given);
        else
            add_data(c, given);
        add_markup(c, n->after_value);
        if (n->between && json_next(given)) add_markup(c, n->between);
    }
    add_markup(c, n->close);
}

void content_add_result(content_builder *c, const json *string) {
    separate(c, "\n");
    add_markup(c, "<tool_response>\n");
    add_data(c, string);
    add_markup(c, "\n</tool_response>");
}

void content_add_tools(content_builder *c, const json *tools, const chat_dialect *dialect) {
    const call_notation *n = notation_of(dialect);
    separate(c, "\n\n");
    add_markup(c, "# Tools\n\nThese functions are at your disposal:\n<tools>\n");
    for (const json *tool = json_first(tools); tool; tool = json_next(tool)) {
        add_data(c, tool);
        add_markup(c, "\n");
    }
    add_markup(c, "</tools>\n\nTo call one, write:\n");
    const char *const as_json[] = {n->open,  "NAME", n->after_name, "{\"PARAMETER\": \"VALUE\"}",
                                   n->close, NULL};
    const char *const as_tags[] = {
        n->open,         "NAME",  n->after_name,  n->before_key, "PARAMETER",
        n->before_value, "VALUE", n->after_value, n->close,      NULL};
    for (const char *const *piece = n->before_key ? as_tags : as_json; *piece; piece++)
        add_markup(c, *piece);
}

void content_write(content_builder *c, buffer *out) {
    if (c->has_markup) {
        buffer_add_string(out, "[");
        buffer_add(out, c->parts.data, c->parts.size);
        buffer_add_string(out, "]");
    } else {
        json_write_string(out, c->text.data, c->text.size);
    }
    out->failed |= c->parts.failed || c->text.failed;
    content_free(c);
}

void content_free(content_builder *c) {
    buffer_free(&c->parts);
    buffer_free(&c->text);
    c->has_markup = false;
}

// ==== examples/chat/prompt/effort.c
// effort.c: see effort.h.

#include <string.h>

static const char *const effort_names[] = {"minimal", "low", "medium", "high", "xhigh", "max"};
enum { N_EFFORTS = LENGTH_OF(effort_names) };

// Whether the text has the word with one of `edges`, or one of its own ends, on each side.
static bool has_word(const char *text, const char *word, const char *edges) {
    size_t size = strlen(word);
    for (const char *at = text; size && (at = strstr(at, word)); at++)
        if ((at == text || strchr(edges, at[-1])) && strchr(edges, at[size])) return true;
    return false;
}

static bool renders_with(trials *t, const char *level) {
    buffer text = {.heap = t->input.heap};
    buffer_format(&text, "{\"reasoning_effort\":\"%s\"}", level);
    json *kwargs = json_parse_buffer(&text, NULL);
    t->is_out_of_memory |= !kwargs;
    t->input.kwargs = kwargs;
    bool is_rendered = *trial_render(t, TRIAL_USER, NULL);
    t->input.kwargs = NULL;
    json_free(kwargs);
    return is_rendered;
}

effort_levels effort_find(trials *t, const char *trained) {
    t->input.thinking = THINKING_ON;
    effort_levels levels = {.takes_any_word = !trained && renders_with(t, "ZqEffort")};
    for (int i = 0; i < N_EFFORTS; i++)
        if ((!trained || has_word(trained, effort_names[i], " ")) &&
            renders_with(t, effort_names[i]))
            levels.taken |= 1U << i;
    t->input.thinking = THINKING_AUTO;
    return levels;
}

const char *effort_choose(effort_levels levels, const char *source, const char *asked) {
    if (!asked) return NULL;
    int level = 0;
    while (level < N_EFFORTS && strcmp(effort_names[level], asked) != 0) level++;
    // A level of the family's own is a string in its template.
    if (level == N_EFFORTS)
        return levels.takes_any_word || has_word(source, asked, "'\"") ? asked : NULL;
    for (int distance = 0; distance < N_EFFORTS; distance++) {
        int higher = level + distance, lower = level - distance;
        if (higher < N_EFFORTS && levels.taken >> higher & 1) return effort_names[higher];
        if (lower >= 0 && levels.taken >> lower & 1) return effort_names[lower];
    }
    return NULL;
}

// ==== examples/chat/prompt/format.c
// format.c: see format.h.


// ==== examples/chat/jinja/jinja.h
// jinja.h: Jinja as Hugging Face sets it up for chat templates. Templates are untrusted.
// A template is parsed once, into a tree, and render.h turns that and some variables into text.
#ifndef JINJA_H
#define JINJA_H


enum { JINJA_MAX_SOURCE = 1 << 20 };

typedef struct jinja_template jinja_template; // never changes, so threads may share one

// Takes a copy of the source, which may have a byte order mark and any kind of line ends. A fault,
// or a feature that is not supported, is named with its line.
CHAT_PRIVATE jinja_template *jinja_parse(const char *source, size_t size, const heap_hooks *heap,
                                         infer_error *error);
CHAT_PRIVATE const char *jinja_source(const jinja_template *parsed);
CHAT_PRIVATE void jinja_free(jinja_template *parsed);

#endif

#include <string.h>

const char *chat_format_of_model(const infer_model *model) {
    const char *source = infer_model_string(model, "tokenizer.chat_template");
    return source && *source ? source : NULL;
}

bool chat_format_open(chat_format *f, const char *source, const json *kwargs,
                      const infer_model *model, const heap_hooks *heap, infer_error *error) {
    *f = (chat_format){.heap = heap, .kwargs = kwargs};
    f->parsed = jinja_parse(source, strlen(source), heap, error);
    if (!f->parsed) return false;
    f->source = jinja_source(f->parsed);
    f->dialect = dialect_detect(f->source);
    trials t = {f->parsed, .input = {.default_kwargs = kwargs, .heap = heap}};
    f->gaps = gaps_find(&t, f->dialect->preamble[0] != NULL);
    f->efforts = effort_find(&t, f->dialect->efforts);
    if (!trials_end(&t, error)) return false;
    if (f->gaps.drops_tools && !f->dialect->call_open) f->dialect = dialect_for_any_model();
    if (model) f->marked = dialect_with_tokens(f->dialect, model, heap, error);
    return !model || f->marked;
}

void chat_format_close(chat_format *f) {
    jinja_free(f->parsed);
    heap_free(f->heap, f->marked);
    *f = (chat_format){0};
}

// ==== examples/chat/prompt/gaps.c
// gaps.c: renders small conversations whose every part is a marker, and looks for the markers.


#include <stdio.h>
#include <string.h>

// ---- The trial conversations

#define MESSAGE(role, text) "{\"role\":\"" role "\",\"content\":\"" text "\"}"
#define SYSTEM MESSAGE("system", "ZqSystem")
#define NAMED_USER "{\"role\":\"user\",\"name\":\"ZqName\",\"content\":\"ZqUser\"}"
#define REPLY MESSAGE("assistant", "ZqReply")
#define ENDING MESSAGE("assistant", "ZqEnding") "," MESSAGE("user", "ZqNext")
#define CALL(n)                                                                                    \
    "{\"type\":\"function\",\"id\":\"call0000" #n "\","                                            \
    "\"function\":{\"name\":\"ZqCalled\",\"arguments\":{\"key\":\"ZqValue" #n "\"}}}"
#define RESULT(n)                                                                                  \
    "{\"role\":\"tool\",\"tool_call_id\":\"call0000" #n "\",\"name\":\"ZqCalled\","                \
    "\"content\":\"ZqResult" #n "\"}"
#define CALLS(calls) "{\"role\":\"assistant\",\"content\":\"\",\"tool_calls\":[" calls "]}"
#define ONE_CALL TRIAL_USER "," CALLS(CALL(1)) "," RESULT(1)
#define TWO_CALLS TRIAL_USER "," CALLS(CALL(1) "," CALL(2)) "," RESULT(1) "," RESULT(2)
#define TEXT_AND_CALL                                                                              \
    TRIAL_USER ",{\"role\":\"assistant\",\"content\":\"ZqReply\",\"reasoning_content\":\"Hmm\","   \
               "\"thinking\":\"Hmm\",\"tool_calls\":[" CALL(1) "]}," RESULT(1)

// It is long, because gpt-oss's template shows only those items that are short.
#define MEMBERS                                                                                    \
    "\"properties\":{\"ZqSample_with_a_name_that_is_more_than_fifty_letters_long\":"               \
    "{\"type\":\"string\"}}"

static const struct {
    const char *name, *sample;
    const char *context; // that the sample needs
} keywords[N_KEYWORDS] = {
    [KEYWORD_TYPE] = {"type", NULL, NULL},
    [KEYWORD_DESCRIPTION] = {"description", "\"description\":\"ZqSample\"", ""},
    [KEYWORD_DEFAULT] = {"default", "\"default\":\"ZqSample\"", ""},
    [KEYWORD_ENUM] = {"enum", "\"enum\":[\"ZqSample\"]", ""},
    [KEYWORD_NULLABLE] = {"nullable", "\"nullable\":true", ""},
    [KEYWORD_ITEMS] = {"items", "\"items\":{\"type\":\"string\"}", ""},
    [KEYWORD_PROPERTIES] = {"properties", MEMBERS, ""},
    [KEYWORD_REQUIRED] = {"required", "\"required\":[\"a\"]",
                          ",\"properties\":{\"a\":{\"type\":\"string\"}}"},
};

schema_keyword gaps_keyword(const char *name) {
    schema_keyword k = 0;
    while (k < N_KEYWORDS && strcmp(keywords[k].name, name) != 0) k++;
    return k;
}

// ---- Rendering

static bool shows(trials *t, const char *messages, const char *marker) {
    return strstr(trial_render(t, messages, TRIAL_PARAMETER), marker) != NULL;
}

static bool shows_in_order(trials *t, const char *messages, const char *first, const char *second) {
    const char *found = strstr(trial_render(t, messages, TRIAL_PARAMETER), first);
    return found && strstr(found, second);
}

static size_t common_size(const char *a, const char *b) {
    size_t size = 0;
    while (a[size] && a[size] == b[size]) size++;
    return size;
}

// Copies what stands before a marker. Leaves `opening` empty if that is missing, blank or too long.
static void take_opening(char *opening, const char *text, const char *marker) {
    const char *end = strstr(text, marker);
    size_t size = end ? (size_t)(end - text) : 0;
    if (size < GAPS_MAX_OPENING && strspn(text, " \n") < size)
        snprintf(opening, GAPS_MAX_OPENING, "%.*s", (int)size, text);
}

// ---- Turns

static void try_openings(template_gaps *g, trials *t) {
    t->input.no_generation_prompt = true;
    const char *closed = trial_render(t, TRIAL_USER, TRIAL_PARAMETER);
    t->input.no_generation_prompt = false;
    const char *open = trial_render(t, TRIAL_USER, TRIAL_PARAMETER);
    if (!*closed || !string_starts(open, closed)) return;
    size_t size = strlen(closed);
    char opening[GAPS_MAX_OPENING];
    snprintf(opening, sizeof opening, "%s", open + size);
    if (*opening) {
        g->needs_results =
            !g->drops_calls &&
            !string_ends(trial_render(t, TRIAL_USER "," CALLS(CALL(1)), TRIAL_PARAMETER), opening);
        return;
    }
    const char *answered = trial_render(t, TRIAL_USER "," REPLY, TRIAL_PARAMETER);
    if (string_starts(answered, open)) take_opening(g->reply_opening, answered + size, "ZqReply");
}

// Gemma 4's template ends the first reply's turn, and writes the second outside any.
static bool drops_second_turn(trials *t) {
    const char *first = strstr(trial_render(t, TRIAL_USER "," REPLY "," ENDING, NULL), "ZqReply");
    const char *second = first ? strstr(first, "ZqEnding") : NULL;
    if (!second) return true;
    first += strlen("ZqReply");
    return strncmp(first, second + strlen("ZqEnding"), (size_t)(second - first)) == 0;
}

// ---- Calls

size_t gaps_find_call(const template_gaps *g, const chat_prompt *rendered, size_t at) {
    const char *text = rendered->text.data, *origins = rendered->origins.data;
    size_t size = strlen(g->call_opening);
    for (; size && at < rendered->text.size; at++) {
        const char *found = bytes_find(text + at, rendered->text.size - at, g->call_opening, size);
        if (!found) break;
        at = (size_t)(found - text);
        // The template's instructions may have an example, which goes on in its own words.
        if (origins[at] == ORIGIN_TEMPLATE && origins[at + size] != ORIGIN_TEMPLATE) return at;
    }
    return SIZE_MAX;
}

static int count_calls(const template_gaps *g, trials *t, const char *messages) {
    int count = 0;
    trial_render(t, messages, TRIAL_PARAMETER);
    for (size_t at = 0; (at = gaps_find_call(g, &t->latest, at)) != SIZE_MAX; at++) count++;
    return count;
}

// A reply of text and a reply of a call part where the text belongs. A preamble has a header of its
// own, which the dialect knows.
static bool find_call_opening(template_gaps *g, trials *t, bool has_preamble) {
    const char *text = trial_render(t, TRIAL_USER "," ENDING, TRIAL_PARAMETER);
    const char *call = trial_render(t, ONE_CALL "," ENDING, TRIAL_PARAMETER);
    size_t size = common_size(text, call);
    text += size + strspn(text + size, " \n");
    if (!has_preamble && !string_starts(text, "ZqEnding")) return false;
    take_opening(g->call_opening, call + size, "ZqCalled");
    g->opens_each_call = !g->drops_later_calls && count_calls(g, t, TWO_CALLS) == 2;
    return count_calls(g, t, ONE_CALL) == 1 && count_calls(g, t, ONE_CALL "," ENDING) == 1;
}

// Some templates treat the turn in progress otherwise than a finished one, so both are tried.
static void try_calls(template_gaps *g, trials *t, bool has_preamble) {
    g->drops_calls = !shows(t, ONE_CALL, "ZqValue1") || !shows(t, ONE_CALL "," ENDING, "ZqValue1");
    g->drops_results =
        !shows(t, ONE_CALL, "ZqResult1") || !shows(t, ONE_CALL "," ENDING, "ZqResult1");
    g->drops_later_calls = !shows(t, TWO_CALLS, "ZqValue2") ||
                           (!g->drops_results && !shows(t, TWO_CALLS, "ZqResult2"));
    g->drops_calls |= g->drops_later_calls && g->drops_results; // as text, they can stay together
    g->misplaces_text = !shows_in_order(t, TEXT_AND_CALL, "ZqReply", "ZqValue1") ||
                        !shows_in_order(t, TEXT_AND_CALL "," ENDING, "ZqReply", "ZqValue1");
    if (!g->drops_calls && g->misplaces_text)
        g->drops_calls = !find_call_opening(g, t, has_preamble);
    g->drops_stray_results = !shows(t, TRIAL_USER "," REPLY "," RESULT(1), "ZqResult1");
    if (!g->drops_calls) return;
    g->drops_later_calls = g->misplaces_text = false;
    g->drops_results = g->drops_stray_results;
}

// ---- Tools

// The members of a tool's schema that has another schema at this place.
static const char *render_at(trials *t, schema_place place, const buffer *schema) {
    static const char *const around[N_PLACES][2] = {
        [PLACE_PARAMETER] = {"", ""},
        [PLACE_MEMBER] = {"{\"type\":\"object\",\"properties\":{\"m\":", "}}"},
        [PLACE_ITEM] = {"{\"type\":\"array\",\"items\":", "}"},
    };
    char parameters[512];
    t->is_out_of_memory |= schema->failed;
    snprintf(parameters, sizeof parameters, "\"properties\":{\"p\":%s{%s}%s}", around[place][0],
             schema->failed ? "" : schema->data, around[place][1]);
    return trial_render(t, TRIAL_USER, parameters);
}

static bool shows_keyword(trials *t, schema_place place, schema_kind kind, schema_keyword k) {
    static const char *const types[N_KINDS] = {"string", "array", "object", "integer"};
    if (k == KEYWORD_TYPE) return true;
    buffer schema = {.heap = t->input.heap};
    buffer_format(&schema, "\"type\":\"%s\"%s", types[kind], keywords[k].context);
    const char *without = render_at(t, place, &schema);
    buffer_format(&schema, ",%s", keywords[k].sample);
    const char *with = render_at(t, place, &schema);
    buffer_free(&schema);
    if (strstr(keywords[k].sample, "ZqSample")) return strstr(with, "ZqSample") != NULL;
    return *with && strcmp(with, without) != 0;
}

static bool shows_parameter_named(trials *t, const char *name) {
    char parameters[256];
    snprintf(parameters, sizeof parameters,
             "\"properties\":{\"%s\":{\"type\":\"string\"},\"a\":{\"type\":\"string\"}}", name);
    const char *with = trial_render(t, TRIAL_USER, parameters);
    return *with && strcmp(with, trial_render(t, TRIAL_USER,
                                              "\"properties\":{\"a\":{\"type\":\"string\"}}")) != 0;
}

static void try_tools(template_gaps *g, trials *t) {
    static const char whole[] = "\"$defs\":{\"ZqDefined\":{}},\"properties\":{\"p\":{\"anyOf\":[{"
                                "\"pattern\":\"ZqBranch\"}]}}";
    g->drops_tools = !shows(t, TRIAL_USER, "ZqTool") || !shows(t, TRIAL_USER, "ZqPurpose") ||
                     !shows(t, TRIAL_USER, "ZqParameter");
    if (g->drops_tools) return;
    for (schema_keyword k = 0; k < N_KEYWORDS; k++)
        if (!shows_parameter_named(t, keywords[k].name)) g->dropped_names |= 1U << k;
    const char *text = trial_render(t, TRIAL_USER, whole);
    g->drops_schema = g->dropped_names || !strstr(text, "ZqDefined") || !strstr(text, "ZqBranch");
    if (!g->drops_schema) return;
    for (schema_place place = 0; place < N_PLACES; place++)
        for (schema_kind kind = 0; kind < N_KINDS; kind++)
            for (schema_keyword k = 0; k < N_KEYWORDS; k++)
                if (shows_keyword(t, place, kind, k)) g->shown[place][kind] |= 1U << k;
}

// Some templates put the system text into the last message, if that is the user's.
static bool drops_system(const template_gaps *g, trials *t) {
    if (!strstr(trial_render(t, SYSTEM "," TRIAL_USER, NULL), "ZqSystem")) return true;
    if (!g->drops_tools && !shows(t, SYSTEM "," TRIAL_USER, "ZqSystem")) return true;
    return !g->drops_calls && !g->drops_results && !shows(t, SYSTEM "," ONE_CALL, "ZqSystem");
}

static void try_users(template_gaps *g, trials *t) {
    const char *first =
        strstr(trial_render(t, TRIAL_USER "," MESSAGE("user", "ZqNext"), NULL), "ZqUser");
    g->drops_second_user = !first || !strstr(first, "ZqNext");
    g->drops_names = !strstr(trial_render(t, NAMED_USER, NULL), "ZqName");
    g->needs_user_first =
        !shows(t, REPLY, "ZqReply") || (!g->drops_calls && !shows(t, CALLS(CALL(1)), "ZqValue1"));
}

template_gaps gaps_find(trials *t, bool has_preamble) {
    template_gaps g = {0};
    if (!strstr(trial_render(t, TRIAL_USER, NULL), "ZqUser")) {
        t->input.wants_tool_list = true;
        g.needs_tool_list = strstr(trial_render(t, TRIAL_USER, NULL), "ZqUser") != NULL;
        if (!g.needs_tool_list) return g; // the trials can tell nothing
    }
    try_tools(&g, t);
    try_calls(&g, t, has_preamble);
    try_openings(&g, t);
    try_users(&g, t);
    g.drops_second_turn = drops_second_turn(t);
    g.drops_system = drops_system(&g, t);
    return g;
}
#undef MESSAGE
#undef SYSTEM
#undef NAMED_USER
#undef REPLY
#undef ENDING
#undef CALL
#undef RESULT
#undef CALLS
#undef ONE_CALL
#undef TWO_CALLS
#undef TEXT_AND_CALL
#undef MEMBERS

// ==== examples/chat/prompt/history.c
// history.c: merges system messages, and puts reasoning, calls and results as templates expect.


#include <stdlib.h>
#include <string.h>

// A tool's message in the output.
typedef struct written_result {
    int position; // of its call
    int origin;
    size_t start, size;
} written_result;

typedef struct rewriter {
    const message_list *list;
    const chat_dialect *dialect;
    bool restarts_numbers;
    buffer out, text;           // the second is the content of the message in hand
    buffer results;             // of written_result, since the last message of another kind
    size_t index;               // of the next message
    const chat_message *caller; // the last message that had calls,
    size_t first_call;          // their first's number in the conversation,
    size_t n_results;           // and how many results have followed them
    int position;               // of the call that the last result belongs to
} rewriter;

static bool is_from(const chat_message *m, message_role role) { return m && m->role == role; }

static void put_text(rewriter *w, const char *key, const char *text, size_t size) {
    buffer_format(&w->out, ",\"%s\":", key);
    json_write_string(&w->out, text, size);
}

static void put_span(rewriter *w, const char *key, text_span span) {
    put_text(w, key, messages_text(w->list, span), span.size);
}

// Claude Code's system text starts with fields such as " cch=fa690;". Some change with each request
// and some with each conversation, which would defeat the cache.
static void drop_billing_header(buffer *text) {
    static const char header[] = "x-anthropic-billing-header:";
    if (!text->size || !string_starts(text->data, header)) return;
    const char *end = text->data + strlen(header);
    while (*end == ' ') {
        end += 1 + strcspn(end + 1, "; \n");
        end += *end == ';';
    }
    end += strspn(end, "\n");
    text->size -= (size_t)(end - text->data);
    memmove(text->data, end, text->size + 1);
}

// ---- Calls and results

static void put_call_id(rewriter *w, const char *key, size_t position) {
    const message_call *made = messages_call(w->list, w->caller, position);
    size_t number = w->first_call + position;
    buffer text = {.heap = w->out.heap};
    if (w->dialect->numbers_calls)
        buffer_format(&text, "functions.%s:%zu", messages_text(w->list, made->name), number);
    else if (made->id.size)
        buffer_add(&text, messages_text(w->list, made->id), made->id.size);
    else
        buffer_format(&text, "call%05zu", number);
    put_text(w, key, text.data, text.size);
    w->out.failed |= text.failed;
    buffer_free(&text);
}

static void put_past_calls(rewriter *w, const chat_message *m) {
    if (w->caller && !w->restarts_numbers) w->first_call += w->caller->n_calls;
    w->caller = m;
    w->n_results = 0;
    buffer_add_string(&w->out, ",\"tool_calls\":[");
    for (size_t i = 0; i < m->n_calls; i++) {
        const message_call *made = messages_call(w->list, m, i);
        json_write_comma(&w->out);
        buffer_add_string(&w->out, "{\"type\":\"function\"");
        put_call_id(w, "id", i);
        messages_write_span(&w->out, ",\"function\":{\"name\":", w->list, made->name);
        buffer_format(&w->out, ",\"arguments\":%s}}", messages_text(w->list, made->arguments));
    }
    buffer_add_string(&w->out, "]");
}

static bool is_same_id(const message_list *list, text_span a, text_span b) {
    return a.size && a.size == b.size &&
           !memcmp(messages_text(list, a), messages_text(list, b), a.size);
}

// Results usually come in the order of their calls, which settles ids that are equal or unknown.
static void match_result(rewriter *w, const chat_message *result) {
    size_t n_calls = w->caller && w->n_results < MAX_MESSAGE_CALLS ? w->caller->n_calls : 0;
    int best_score = 0;
    w->position = MAX_MESSAGE_CALLS;
    for (size_t i = 0; i < n_calls; i++) {
        text_span id = messages_call(w->list, w->caller, i)->id;
        int score = 2 * is_same_id(w->list, id, result->call_id) + (i == w->n_results);
        if (score <= best_score) continue;
        w->position = (int)i;
        best_score = score;
    }
    w->n_results++;
    if (!best_score) {
        put_span(w, "tool_call_id", result->call_id);
        return;
    }
    put_call_id(w, "tool_call_id", (size_t)w->position);
    put_span(w, "name", messages_call(w->list, w->caller, (size_t)w->position)->name);
}

static int compare_results(const void *a, const void *b) {
    const written_result *x = a, *y = b;
    return x->position != y->position ? x->position - y->position : x->start < y->start ? -1 : 1;
}

// Most templates show no ids, so only its place says which call a result belongs to.
static void order_results(rewriter *w, buffer *origins) {
    written_result *results = (written_result *)w->results.data;
    size_t n = w->results.size / sizeof *results;
    w->results.size = 0;
    if (n < 2 || w->out.failed || w->results.failed || origins->failed) return;
    size_t start = results->start;
    buffer sorted = {.heap = w->out.heap};
    qsort(results, n, sizeof *results, compare_results);
    origins->size -= n * sizeof(int);
    for (size_t i = 0; i < n; i++) {
        buffer_add(&sorted, w->out.data + results[i].start, results[i].size);
        buffer_add(origins, &results[i].origin, sizeof(int));
    }
    w->out.size = start;
    buffer_add(&w->out, sorted.data, sorted.size);
    w->out.failed |= sorted.failed;
    buffer_free(&sorted);
}

// ---- Messages

// Templates raise on a late system message or drop it, and moving it up would change the whole
// prompt. So it joins the user's or the tool's text before it, or else the user's text after it.
// A user message of its own would make many templates drop the reasoning of the turn so far.
static bool joins(const chat_message *head, const chat_message *last, const chat_message *next,
                  bool is_first) {
    if (is_from(next, ROLE_SYSTEM)) return head->role != ROLE_ASSISTANT;
    return is_from(next, ROLE_USER) && last->role == ROLE_SYSTEM && head->role != ROLE_TOOL &&
           !(is_first && head->role == ROLE_SYSTEM);
}

// Gathers the text of the next message and of those that join it, and moves past them. Returns its
// size without the system messages that end it, and sets `name` to the last that a user gave.
static size_t join_texts(rewriter *w, text_span *name) {
    const chat_message *head = messages_at(w->list, w->index);
    bool is_first = w->index == 0;
    size_t own_size = 0;
    w->text.size = 0;
    // No template has a place for a result's is_error, so its text says it.
    if (head->is_error) buffer_add_string(&w->text, "Error: ");
    for (;;) {
        const chat_message *m = messages_at(w->list, w->index++);
        buffer_add(&w->text, messages_text(w->list, m->content), m->content.size);
        if (m->role != ROLE_SYSTEM) own_size = w->text.size;
        if (m->role == ROLE_USER && m->name.size) *name = m->name;
        if (!joins(head, m, messages_at(w->list, w->index), is_first)) break;
        if (w->text.size) buffer_add_string(&w->text, "\n\n");
    }
    if (is_first) drop_billing_header(&w->text);
    return own_size;
}

static void put_joined(rewriter *w, const chat_message *head) {
    const char *reasoning_key = w->dialect->reasoning_key;
    bool is_first = w->index == 0;
    text_span name = head->name;
    size_t own_size = join_texts(w, &name);
    message_role role = head->role == ROLE_SYSTEM && !is_first ? ROLE_USER : head->role;
    buffer_format(&w->out, "%s{\"role\":\"%s\"", is_first ? "" : ",", message_role_name(role));
    if (head->reasoning.size)
        put_span(w, reasoning_key ? reasoning_key : "reasoning_content", head->reasoning);
    if (head->n_calls) put_past_calls(w, head);
    if (head->role == ROLE_TOOL) match_result(w, head);
    if (head->role == ROLE_USER) buffer_format(&w->out, ",\"own_size\":%zu", own_size);
    // In a reply's header, a name would be taken for a tool's.
    bool has_name = head->role == ROLE_ASSISTANT ? !w->dialect->header : head->role != ROLE_TOOL;
    if (name.size && has_name) put_span(w, "name", name);
    put_text(w, "content", w->text.data, w->text.size);
    buffer_add_string(&w->out, "}");
}

static bool put_all_joined(rewriter *w, size_t max_bytes, buffer *origins, infer_error *error) {
    for (const chat_message *head; (head = messages_at(w->list, w->index));) {
        if (head->n_calls > MAX_MESSAGE_CALLS)
            return BAD_REQUEST(error, "a message has over %d calls", MAX_MESSAGE_CALLS);
        bool is_result = w->caller && head->role == ROLE_TOOL;
        size_t start = w->out.size;
        buffer_add(origins, &head->origin, sizeof head->origin);
        put_joined(w, head);
        // Results repeat their calls' names, so the output can be far larger than the request.
        if (!history_check_size(w->out.size, max_bytes, error)) return false;
        written_result written = {w->position, head->origin, start, w->out.size - start};
        if (is_result) buffer_add(&w->results, &written, sizeof written);
        if (!is_from(messages_at(w->list, w->index), ROLE_TOOL)) order_results(w, origins);
    }
    return true;
}

// ---- The whole

static void put_shown_tools(buffer *out, const chat_request *r) {
    const json *tool = json_first(r->tools);
    for (uint32_t i = 0; tool && i < r->tools->size - r->n_deferred; i++, tool = json_next(tool)) {
        if (!tool_name(tool)) continue;
        json_write_comma(out);
        // DeepSeek's template passes over a tool that has no type.
        buffer_add_string(out, json_get(tool, "type") ? "{" : "{\"type\":\"function\",");
        json_write_items(out, tool);
        buffer_add_string(out, "}");
    }
}

static bool is_thinking_off(const chat_request *r, const chat_format *f) {
    bool is_on = json_bool(json_get(f->kwargs, "enable_thinking"), true);
    if (r->thinking != THINKING_AUTO) is_on = r->thinking == THINKING_ON;
    return !json_bool(json_get(r->kwargs, "enable_thinking"), is_on);
}

static void put_kwargs(buffer *out, const chat_request *r, const chat_format *f) {
    const char *effort = effort_choose(f->efforts, f->source, r->effort);
    if (f->dialect->least_effort && is_thinking_off(r, f)) effort = f->dialect->least_effort;
    if (effort) {
        buffer_add_string(out, "\"reasoning_effort\":");
        json_write_string(out, effort, strlen(effort));
        if (json_first(r->kwargs)) buffer_add_string(out, ",");
    }
    json_write_items(out, r->kwargs);
}

bool history_check_size(size_t size, size_t max_bytes, infer_error *error) {
    return size <= max_bytes ||
           BAD_REQUEST(error, "the messages come to more than %zu MiB", max_bytes >> 20);
}

json *history_rewrite(const chat_request *r, const chat_format *f, size_t max_bytes,
                      buffer *origins, infer_error *error) {
    const char *own_numbers_sign = f->dialect->own_numbers_sign;
    rewriter w = {.list = r->messages,
                  .dialect = f->dialect,
                  .restarts_numbers = own_numbers_sign && strstr(f->source, own_numbers_sign),
                  .out.heap = f->heap,
                  .text.heap = f->heap,
                  .results.heap = f->heap};
    buffer_add_string(&w.out, "{\"messages\":[");
    bool ok = put_all_joined(&w, max_bytes, origins, error);
    buffer_add_string(&w.out, "],\"tools\":[");
    put_shown_tools(&w.out, r);
    buffer_add_string(&w.out, "],\"kwargs\":{");
    put_kwargs(&w.out, r, f);
    buffer_add_string(&w.out, "}}");
    w.out.failed |= w.text.failed || w.results.failed || origins->failed;
    json *rewritten = ok ? json_parse_buffer(&w.out, error) : NULL;
    buffer_free(&w.out);
    buffer_free(&w.text);
    buffer_free(&w.results);
    return rewritten;
}

// ==== examples/chat/prompt/message_json.c
// message_json.c: see message_json.h.

// ==== examples/chat/prompt/message_json.h
// message_json.h: messages in the form of OpenAI's chat completions, read and written.
#ifndef MESSAGE_JSON_H
#define MESSAGE_JSON_H


// Appends the messages of a JSON list, and finishes the last.
CHAT_PRIVATE bool messages_read_json(message_list *list, const json *given, infer_error *error);

// Appends the list as JSON that messages_read_json reads back.
CHAT_PRIVATE void messages_write_json(buffer *out, const message_list *list);

// Finds the role of a name. "developer" is the system's.
CHAT_PRIVATE bool message_role_find(message_role *role, const char *name);

#endif


// ==== examples/chat/prompt/parts.h
// parts.h: reads the parts of a message's content, by the names that any of the APIs gives them.
// Text, reasoning and documents that are text go into the open message. Any other part becomes a
// note, because clients send their whole history each time, and a refusal would repeat for ever.
#ifndef PARTS_H
#define PARTS_H


// `given` is a string, a list of parts or NULL.
CHAT_PRIVATE bool parts_add_all(message_list *list, const json *given, infer_error *error);
CHAT_PRIVATE bool parts_add(message_list *list, const json *part, infer_error *error);

CHAT_PRIVATE bool part_is(const json *part, const char *type);

#endif

#include <string.h>

bool message_role_find(message_role *role, const char *name) {
    if (strcmp(name, "developer") == 0) name = "system";
    for (message_role known = ROLE_SYSTEM; known <= ROLE_TOOL; known++) {
        if (strcmp(name, message_role_name(known)) != 0) continue;
        *role = known;
        return true;
    }
    return false;
}

// ---- Reading

// Clients send reasoning under any of these names, and some in the content as well.
static void read_past_reasoning(message_list *list, const json *message) {
    static const char *const keys[] = {"reasoning_content", "reasoning", "reasoning_text",
                                       "thinking"};
    for (size_t i = 0; i < LENGTH_OF(keys) && !list->reasoning.size; i++) {
        const json *text = json_get(message, keys[i]);
        if (json_is(text, JSON_STRING)) messages_add_reasoning(list, text->text, text->size);
    }
}

static bool read_past_calls(message_list *list, const json *calls, infer_error *error) {
    if (calls && calls->type != JSON_ARRAY)
        return messages_refuse(list, ".tool_calls must be a list", error);
    for (const json *made = json_first(calls); made; made = json_next(made)) {
        if (!tool_name(made))
            return messages_refuse(list, " has a call without function.name", error);
        text_span id = messages_keep_string(list, json_get(made, "id"));
        messages_add_call(list, id, messages_keep_string(list, tool_name(made)),
                          json_field(json_get(made, "function"), "arguments"));
    }
    return true;
}

static bool read_message(message_list *list, const json *message, int index, infer_error *error) {
    message_role role = ROLE_USER;
    bool is_known = message_role_find(&role, json_string(json_get(message, "role"), ""));
    messages_open(list, role, index);
    if (!is_known)
        return messages_refuse(list, ".role must be system, developer, user, assistant or tool",
                               error);
    if (!parts_add_all(list, json_field(message, "content"), error)) return false;
    const json *declined = json_get(message, "refusal");
    if (json_is(declined, JSON_STRING)) messages_add_text(list, declined->text, declined->size);
    list->open.name = messages_keep_string(list, json_get(message, "name"));
    list->open.call_id = messages_keep_string(list, json_get(message, "tool_call_id"));
    list->open.is_error = role == ROLE_TOOL && json_bool(json_get(message, "is_error"), false);
    if (role != ROLE_ASSISTANT) return true;
    read_past_reasoning(list, message);
    return read_past_calls(list, json_field(message, "tool_calls"), error);
}

bool messages_read_json(message_list *list, const json *given, infer_error *error) {
    if (!json_is(given, JSON_ARRAY)) return BAD_REQUEST(error, "messages must be a list");
    int index = 0;
    for (const json *message = json_first(given); message; message = json_next(message))
        if (!read_message(list, message, index++, error)) return false;
    return messages_finish(list, error);
}

// ---- Writing

static void write_if_given(buffer *out, const char *before, const message_list *list,
                           text_span span) {
    if (span.size) messages_write_span(out, before, list, span);
}

static void write_past_calls(buffer *out, const message_list *list, const chat_message *m) {
    buffer_add_string(out, ",\"tool_calls\":[");
    for (size_t i = 0; i < m->n_calls; i++) {
        const message_call *made = messages_call(list, m, i);
        json_write_comma(out);
        messages_write_span(out, "{\"type\":\"function\",\"id\":", list, made->id);
        messages_write_span(out, ",\"function\":{\"name\":", list, made->name);
        messages_write_span(out, ",\"arguments\":", list, made->arguments);
        buffer_add_string(out, "}}");
    }
    buffer_add_string(out, "]");
}

void messages_write_json(buffer *out, const message_list *list) {
    buffer_add_string(out, "[");
    for (size_t i = 0; i < messages_count(list); i++) {
        const chat_message *m = messages_at(list, i);
        json_write_comma(out);
        buffer_format(out, "{\"role\":\"%s\"", message_role_name(m->role));
        messages_write_span(out, ",\"content\":", list, m->content);
        write_if_given(out, ",\"reasoning_content\":", list, m->reasoning);
        write_if_given(out, ",\"name\":", list, m->name);
        write_if_given(out, ",\"tool_call_id\":", list, m->call_id);
        if (m->is_error) buffer_add_string(out, ",\"is_error\":true");
        if (m->n_calls) write_past_calls(out, list, m);
        buffer_add_string(out, "}");
    }
    buffer_add_string(out, "]");
}

// ==== examples/chat/prompt/messages.c
// messages.c: keeps the messages and the calls in two arrays, and all their text in one block.

#include <stdio.h>
#include <string.h>

message_list messages_begin(const heap_hooks *heap) {
    buffer empty = {.heap = heap};
    return (message_list){
        .messages = empty, .calls = empty, .text = empty, .content = empty, .reasoning = empty};
}

void messages_free(message_list *list) {
    buffer_free(&list->messages);
    buffer_free(&list->calls);
    buffer_free(&list->text);
    buffer_free(&list->content);
    buffer_free(&list->reasoning);
}

// ---- Reading

size_t messages_count(const message_list *list) {
    return list->messages.size / sizeof(chat_message);
}

const chat_message *messages_at(const message_list *list, size_t index) {
    return index < messages_count(list) ? (const chat_message *)list->messages.data + index : NULL;
}

const message_call *messages_call(const message_list *list, const chat_message *m, size_t index) {
    return m && index < m->n_calls ? (const message_call *)list->calls.data + m->first_call + index
                                   : NULL;
}

const char *messages_text(const message_list *list, text_span span) {
    return span.size ? list->text.data + span.start : "";
}

const char *message_role_name(message_role role) {
    static const char *const names[] = {"system", "user", "assistant", "tool"};
    return names[role];
}

void messages_write_span(buffer *out, const char *before, const message_list *list,
                         text_span span) {
    buffer_add_string(out, before);
    json_write_string(out, messages_text(list, span), span.size);
}

// ---- Filling

text_span messages_keep(message_list *list, const char *text, size_t size) {
    text_span span = {list->text.size, size};
    if (!size) return span;
    buffer_add(&list->text, text, size);
    buffer_add(&list->text, "", 1);
    return list->text.failed ? (text_span){0} : span;
}

text_span messages_keep_string(message_list *list, const json *string) {
    return json_is(string, JSON_STRING) ? messages_keep(list, string->text, string->size)
                                        : (text_span){0};
}

static text_span keep_and_free(message_list *list, buffer *text) {
    text_span span = messages_keep(list, text->data, text->size);
    list->text.failed |= text->failed;
    buffer_free(text);
    return span;
}

static void close_message(message_list *list) {
    if (!list->is_open) return;
    chat_message *m = &list->open;
    m->content = keep_and_free(list, &list->content);
    m->reasoning = keep_and_free(list, &list->reasoning);
    // Where a result cannot hold a tool's image, clients send it in a message of the user's.
    const chat_message *last = messages_at(list, messages_count(list) - 1);
    if (m->role == ROLE_USER && m->unreadable.size && !m->has_text && last &&
        last->role == ROLE_TOOL)
        m->role = ROLE_SYSTEM;
    buffer_add(&list->messages, m, sizeof *m);
    list->is_open = false;
}

void messages_open(message_list *list, message_role role, int origin) {
    close_message(list);
    list->open = (chat_message){role, origin, .text_start = list->text.size,
                                .first_call = list->calls.size / sizeof(message_call)};
    list->is_open = true;
}

static void add_paragraph(buffer *whole, const char *text, size_t size) {
    if (size && whole->size) buffer_add_string(whole, "\n\n");
    buffer_add(whole, text, size);
}

void messages_add_text(message_list *list, const char *text, size_t size) {
    add_paragraph(&list->content, text, size);
    list->open.has_text |= size > 0;
}

void messages_add_reasoning(message_list *list, const char *text, size_t size) {
    add_paragraph(&list->reasoning, text, size);
}

void messages_add_note(message_list *list, const char *type) {
    // The type is the client's word, and the note quotes it only if it is a short, plain one.
    size_t size = strspn(type, "abcdefghijklmnopqrstuvwxyz0123456789_");
    if (!size || size > 60 || type[size]) type = "unknown";
    char note[160];
    snprintf(note, sizeof note,
             "[A part of type %s was left out here: this model reads only text.]", type);
    add_paragraph(&list->content, note, strlen(note));
    if (!list->open.unreadable.size)
        list->open.unreadable = messages_keep(list, type, strlen(type));
}

static void write_arguments(buffer *out, const json *given) {
    bool is_string = json_is(given, JSON_STRING);
    if (!given || (is_string && !given->size)) {
        buffer_add_string(out, "{}");
        return;
    }
    infer_error fault = {0};
    json *parsed = is_string ? json_parse_in(out->heap, given->text, given->size, &fault) : NULL;
    const json *object = is_string ? parsed : given;
    if (json_is(object, JSON_OBJECT)) {
        json_write(out, object);
    } else {
        json_write_after(out, "{\"arguments\":", given);
        buffer_add_string(out, "}");
    }
    out->failed |= fault.code == INFER_ERROR_MEMORY;
    json_free(parsed);
}

void messages_add_call(message_list *list, text_span id, text_span name, const json *arguments) {
    buffer object = {.heap = list->text.heap};
    write_arguments(&object, arguments);
    message_call added = {id, name, keep_and_free(list, &object)};
    buffer_add(&list->calls, &added, sizeof added);
    list->open.n_calls += !list->calls.failed;
}

bool messages_finish(message_list *list, infer_error *error) {
    close_message(list);
    return !(list->messages.failed || list->calls.failed || list->text.failed) ||
           FAILURE_MEMORY(error);
}

void messages_truncate(message_list *list, size_t count) {
    const chat_message *first_dropped = messages_at(list, count);
    if (first_dropped) {
        list->text.size = first_dropped->text_start;
        list->calls.size = first_dropped->first_call * sizeof(message_call);
        list->messages.size = count * sizeof(chat_message);
    }
    list->is_open = list->messages.failed = list->calls.failed = list->text.failed = false;
    buffer_free(&list->content);
    buffer_free(&list->reasoning);
}

// ---- Refusing

const char *messages_field(const message_list *list) {
    return list->field ? list->field : "messages";
}

bool messages_check_newest(const message_list *list, infer_error *error) {
    const chat_message *newest = NULL;
    for (size_t i = messages_count(list); i-- > 0;) {
        const chat_message *m = messages_at(list, i);
        if (m->role == ROLE_ASSISTANT) break;
        if (m->role == ROLE_TOOL) return true;
        if (m->role == ROLE_USER && !newest) newest = m;
    }
    return !newest || !newest->unreadable.size ||
           BAD_REQUEST(
               error, "%s[%d].content has a part of type %s, and this model reads only text",
               messages_field(list), newest->origin, messages_text(list, newest->unreadable));
}

bool messages_refuse(const message_list *list, const char *complaint, infer_error *error) {
    if (list->open.origin < 0) return BAD_REQUEST(error, "the system text%s", complaint);
    return BAD_REQUEST(error, "%s[%d]%s", messages_field(list), list->open.origin, complaint);
}

// ==== examples/chat/prompt/parts.c
// parts.c: see parts.h. The JSON parser's depth limit bounds the recursion.


#include <string.h>

bool part_is(const json *part, const char *type) {
    return json_equals(json_get(part, "type"), type);
}

static void add_if_string(message_list *list, const json *string) {
    if (json_is(string, JSON_STRING)) messages_add_text(list, string->text, string->size);
}

// ---- Documents

static bool decode_base64(buffer *out, const char *text) {
    static const char symbols[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint32_t bits = 0;
    for (int n_bits = 0; *text; text++) {
        if (strchr("=\r\n", *text)) continue;
        const char *symbol = strchr(symbols, *text);
        if (!symbol) return false;
        bits = bits << 6 | (uint32_t)(symbol - symbols);
        n_bits += 6;
        if (n_bits < 8) continue;
        n_bits -= 8;
        buffer_add(out, &(char){(char)(bits >> n_bits)}, 1);
    }
    return true;
}

static bool is_text_type(const char *media_type) {
    return string_starts(media_type, "text/") || string_starts(media_type, "application/json");
}

// Adds the title and the document, unless that is not text.
static bool add_encoded(message_list *list, const json *title, const char *media_type,
                        const char *base64) {
    buffer text = {.heap = list->text.heap};
    infer_error fault = {0};
    bool is_text = base64 && is_text_type(media_type) && decode_base64(&text, base64) &&
                   text_decode(&text, "the document", TEXT_PROSE, &fault);
    list->text.failed |= fault.code == INFER_ERROR_MEMORY;
    if (is_text) {
        add_if_string(list, title);
        messages_add_text(list, text.data, text.size);
    }
    buffer_free(&text);
    return is_text;
}

// OpenAI's files come as data URLs.
static void add_file(message_list *list, const json *file, const char *type) {
    const char *url = json_string(json_get(file, "file_data"), "");
    const char *data = string_starts(url, "data:") ? strstr(url, ";base64,") : NULL;
    if (!data || !add_encoded(list, json_get(file, "filename"), url + strlen("data:"),
                              data + strlen(";base64,")))
        messages_add_note(list, type);
}

static bool add_document(message_list *list, const json *part, infer_error *error) {
    const json *source = json_get(part, "source"), *title = json_get(part, "title");
    const json *data = json_get(source, "data");
    if (part_is(source, "text") || part_is(source, "content")) {
        add_if_string(list, title);
        if (!parts_add_all(list, data ? data : json_field(source, "content"), error)) return false;
    } else if (!add_encoded(list, title, json_string(json_get(source, "media_type"), ""),
                            json_string(data, NULL))) {
        messages_add_note(list, "document");
    }
    add_if_string(list, json_get(part, "context"));
    return true;
}

// ---- Any part

static bool add_text_part(message_list *list, const json *text, infer_error *error) {
    add_if_string(list, text);
    return json_is(text, JSON_STRING) ||
           messages_refuse(list, ".content has a part without text", error);
}

static void add_thought(message_list *list, const json *part) {
    const json *text = json_get(part, "thinking");
    if (!text) text = json_get(part, "text");
    if (json_is(text, JSON_STRING)) messages_add_reasoning(list, text->text, text->size);
}

bool parts_add(message_list *list, const json *part, infer_error *error) {
    const char *type = json_string(json_get(part, "type"), "text");
    if (!strcmp(type, "text") || !strcmp(type, "input_text") || !strcmp(type, "output_text"))
        return add_text_part(list, json_get(part, "text"), error);
    if (!strcmp(type, "refusal")) return add_text_part(list, json_get(part, "refusal"), error);
    if (!strcmp(type, "document")) return add_document(list, part, error);
    if (!strcmp(type, "search_result")) {
        add_if_string(list, json_get(part, "title"));
        add_if_string(list, json_get(part, "source"));
        return parts_add_all(list, json_field(part, "content"), error);
    }
    bool is_thought = !strcmp(type, "thinking") || !strcmp(type, "redacted_thinking") ||
                      !strcmp(type, "reasoning");
    if (is_thought && list->open.role == ROLE_ASSISTANT)
        add_thought(list, part);
    else if (!strcmp(type, "file"))
        add_file(list, json_get(part, "file"), type);
    else if (!strcmp(type, "input_file"))
        add_file(list, part, type);
    else
        messages_add_note(list, type);
    return true;
}

static bool parts_check(const message_list *list, const json *given, infer_error *error) {
    return !given || given->type == JSON_STRING || given->type == JSON_ARRAY ||
           messages_refuse(list, ".content must be a string or a list", error);
}

bool parts_add_all(message_list *list, const json *given, infer_error *error) {
    if (!parts_check(list, given, error)) return false;
    add_if_string(list, given);
    for (const json *part = json_first(given); part; part = json_next(part))
        if (!parts_add(list, part, error)) return false;
    return true;
}

// ==== examples/chat/prompt/prompt.c
// prompt.c: renders and tokenizes a request, then finds its messages in the result.

// ==== examples/chat/prompt/prompt.h
// prompt.h: from a request to tokens, and to where in them each message is.
//
// The messages (messages.h) are rewritten as templates expect them (history.h), and then amended
// for what this template would drop (gaps.h, amend.h). The template renders them to text in which
// each byte knows who wrote it, so that only the template's tags become tokens (template.h).
#ifndef PROMPT_H
#define PROMPT_H


enum { PROMPT_MAX_MEMORY = 512 << 20 }; // that a template may use

typedef struct prompt_options {
    const chat_format *format;
    const infer_model *model;
    size_t history_bytes;  // of the rewritten messages; 0: HISTORY_MAX_BYTES
    size_t template_bytes; // that the rendering may use; 0: PROMPT_MAX_MEMORY
    size_t template_steps; // that it may take; 0: the default
    bool is_only_counted;  // so the prompt need not fit the context
    bool keeps_text;

    // The date that the template is told, given the messages of history_rewrite. NULL: today's.
    struct tm (*find_date)(void *user, const json *messages);
    void *user;
} prompt_options;

typedef struct message_place {
    int token;  // the first of its text
    int origin; // as in chat_message
} message_place;

typedef struct token_prompt {
    token_list tokens;
    int marks[3], n_marks; // the start of the first user message, of the last, and of the reply
    buffer places;         // a message_place for each message that the template shows unchanged
    bool in_reasoning, skips_reasoning;
    buffer text; // that the tokens were made of, if it was to be kept
} token_prompt;

// Call prompt_free afterwards either way.
CHAT_PRIVATE bool prompt_make(token_prompt *p, const chat_request *r, const prompt_options *options,
                              infer_error *error);
CHAT_PRIVATE void prompt_free(token_prompt *p);

// Gives only the text, into an empty prompt that the caller frees either way.
CHAT_PRIVATE bool prompt_render(chat_prompt *rendered, const chat_request *r,
                                const prompt_options *options, infer_error *error);

// The last message that starts at or before a token, or NULL.
CHAT_PRIVATE const message_place *prompt_locate(const token_prompt *p, int token);

#endif


#include <string.h>

enum {
    MAX_SKIPPED = 1024,  // messages in a row that the template may hide or change
    MAX_OPENING = 32,    // tokens from a message's control token to its text
    OWN_SNAPSHOT = 8,    // how far before a prompt's end a session keeps one anyway
    LONG_HISTORY = 1000, // messages, from which on it is their number that makes a prompt fail
};

// ---- Finding the messages

typedef struct text_piece {
    const char *text;
    size_t size;
} text_piece;

static text_piece trimmed(const char *text, size_t size) {
    for (; size && ascii_is_space(*text); size--) text++;
    while (size && ascii_is_space(text[size - 1])) size--;
    return (text_piece){text, size};
}

typedef struct sought_message {
    text_piece content; // trimmed
    bool is_users;
} sought_message;

static void list_messages(buffer *list, const json *messages) {
    for (const json *message = json_first(messages); message; message = json_next(message)) {
        const json *content = json_get(message, "content");
        size_t size = content->type == JSON_STRING ? content->size : 0; // or else it has markup
        sought_message sought = {trimmed(content->text, size),
                                 json_equals(json_get(message, "role"), "user")};
        buffer_add(list, &sought, sizeof sought);
    }
}

// The first message from `next` on whose content this is, or -1. A call's argument may happen to
// equal some later message, so the search passes one of the user's at most, and only for another.
static int find_message(const sought_message *messages, int count, int next, text_piece run) {
    int n_passed = 0;
    for (int i = next; run.size && i < count && i < next + MAX_SKIPPED && n_passed < 2; i++) {
        text_piece content = messages[i].content;
        if ((!n_passed || messages[i].is_users) && content.size == run.size &&
            memcmp(content.text, run.text, run.size) == 0)
            return i;
        n_passed += messages[i].is_users && content.size;
    }
    return -1;
}

typedef struct token_cursor {
    int token;
    size_t byte; // where it starts in the text
} token_cursor;

// Moves on to the token that holds a byte. Tokenizers may add a space or normalise text, so each
// control token, which stands in the text as it is, puts the count right.
static void seek_byte(token_cursor *at, size_t byte, const token_list *tokens, const buffer *text,
                      const infer_model *model) {
    for (; at->token < tokens->count; at->token++) {
        size_t size, start = at->byte;
        const char *spelling = infer_token_text(model, tokens->ids[at->token], &size);
        if (infer_token_flags(model, tokens->ids[at->token]) & INFER_TOKEN_CONTROL) {
            size_t from = start - (start > 0), room = from < text->size ? text->size - from : 0;
            const char *found = room ? bytes_find(text->data + from, room, spelling, size) : NULL;
            if (!found || (at->token == 0 && found != text->data)) continue; // an added BOS
            start = (size_t)(found - text->data);
        }
        if (start + size > byte) return;
        at->byte = start + size;
    }
}

// A text's first token may merge with what comes before it, but a control token never changes.
static int opening_of(const token_list *tokens, int first, const infer_model *model) {
    for (int i = first - 1; i >= 0 && i >= first - MAX_OPENING; i--)
        if (infer_token_flags(model, tokens->ids[i]) & INFER_TOKEN_CONTROL) return i + 1;
    return first > 0 ? first - 1 : 0;
}

// Each run of bytes that is not the template's own may be the content of a message.
static void find_places(token_prompt *p, const chat_prompt *rendered, const json *messages,
                        const int *origins, const infer_model *model) {
    if (!origins) return;
    buffer list = {.heap = p->places.heap};
    list_messages(&list, messages);
    const sought_message *sought = (const sought_message *)list.data;
    int count = (int)(list.size / sizeof *sought), next = 0;
    const char *text = rendered->text.data, *origin_of = rendered->origins.data;
    token_cursor cursor = {0};
    for (size_t start = 0, end = 0; next < count && end < rendered->text.size; start = ++end) {
        while (end < rendered->text.size && origin_of[end] != ORIGIN_TEMPLATE) end++;
        int found = find_message(sought, count, next, trimmed(text + start, end - start));
        if (found < 0) continue;
        seek_byte(&cursor, start, &p->tokens, &rendered->text, model);
        buffer_add(&p->places, &(message_place){cursor.token, origins[found]},
                   sizeof(message_place));
        if (sought[found].is_users) {
            p->n_marks += p->n_marks < 2;
            p->marks[p->n_marks - 1] = opening_of(&p->tokens, cursor.token, model);
        }
        next = found + 1;
    }
    p->places.failed |= list.failed;
    buffer_free(&list);
}

// The next turn may spell the opening of this reply differently, as without its empty thought.
static void mark_reply_opening(token_prompt *p, const infer_model *model) {
    int opening = opening_of(&p->tokens, p->tokens.count, model);
    if (opening < p->tokens.count - OWN_SNAPSHOT) p->marks[p->n_marks++] = opening;
}

const message_place *prompt_locate(const token_prompt *p, int token) {
    const message_place *places = (const message_place *)p->places.data;
    size_t n = p->places.size / sizeof *places;
    while (n && places[n - 1].token > token) n--;
    return n ? &places[n - 1] : NULL;
}

// ---- Rendering

// The messages on their way to the template.
typedef struct prompt_draft {
    const chat_request *request;
    const prompt_options *options;
    chat_format format; // a copy, whose gaps may be wider for this request
    json *history;
    buffer origins;
} prompt_draft;

// Agents know these words, and compact the conversation when they see them.
static bool refuse_length(const prompt_draft *d, const char *excess, infer_error *error) {
    return FAILURE(
        error, INFER_ERROR_CONTEXT_FULL,
        "prompt is too long: its %u messages %s. This model's maximum context length is %d tokens.",
        json_get(d->history, "messages")->size, excess,
        infer_model_describe(d->options->model)->n_ctx);
}

// A message takes a token at least, so a long history can be refused without being rendered.
static bool check_length(const prompt_draft *d, infer_error *error) {
    uint32_t count = json_get(d->history, "messages")->size;
    return d->options->is_only_counted || count < LONG_HISTORY ||
           count < (uint32_t)infer_model_describe(d->options->model)->n_ctx ||
           refuse_length(d, "take more tokens than there is room for", error);
}

static template_input input_of(const prompt_draft *d) {
    const prompt_options *o = d->options;
    return (template_input){
        .messages = json_get(d->history, "messages"),
        .tools = json_get(d->history, "tools"),
        .default_kwargs = d->format.kwargs,
        .thinking = d->request->prefill ? THINKING_OFF : d->request->thinking,
        .kwargs = json_get(d->history, "kwargs"),
        .no_generation_prompt = d->request->no_generation_prompt,
        .memory_limit = o->template_bytes ? o->template_bytes : PROMPT_MAX_MEMORY,
        .step_limit = o->template_steps,
        .is_rewritten = true,
        .wants_tool_list = d->format.gaps.needs_tool_list,
        .heap = d->format.heap,
    };
}

// A variable or a word in the system text can make a template leave out the tools that it otherwise
// shows, as SmolLM3's /system_override does. So they are tried with those of this request.
static bool try_showing_tools(prompt_draft *d, infer_error *error) {
    template_gaps *gaps = &d->format.gaps;
    trials t = {d->format.parsed, .input = input_of(d)};
    if (!t.input.tools->size || gaps->drops_tools) return true;
    const json *first = json_first(t.input.messages);
    buffer messages = {.heap = d->format.heap};
    if (json_equals(json_get(first, "role"), "system") && !gaps->drops_system) {
        json_write(&messages, first);
        buffer_add_string(&messages, ",");
    }
    buffer_add_string(&messages, TRIAL_USER);
    t.is_out_of_memory = messages.failed;
    const char *text = messages.failed ? "" : trial_render(&t, messages.data, TRIAL_PARAMETER);
    gaps->drops_tools = *text && !strstr(text, "ZqTool");
    buffer_free(&messages);
    return trials_end(&t, error);
}

static bool render_draft(prompt_draft *d, chat_prompt *rendered, infer_error *error) {
    const prompt_options *o = d->options;
    size_t max_bytes = o->history_bytes ? o->history_bytes : HISTORY_MAX_BYTES;
    if (!messages_count(d->request->messages)) return BAD_REQUEST(error, "there are no messages");
    if (!messages_check_newest(d->request->messages, error)) return false;
    d->history = history_rewrite(d->request, &d->format, max_bytes, &d->origins, error);
    if (!d->history || !check_length(d, error) || !try_showing_tools(d, error)) return false;
    struct tm date = {0};
    if (o->find_date) date = o->find_date(o->user, json_get(d->history, "messages"));
    d->history = amend_history(d->history, &d->origins, &d->format, max_bytes, error);
    if (!d->history) return false;

    template_input input = input_of(d);
    input.now = o->find_date ? &date : NULL;
    if (chat_render(rendered, d->format.parsed, o->model, &input, error))
        return amend_prompt(rendered, d->history, &d->format, !input.no_generation_prompt, error);
    if (rendered->is_over_limit && input.messages->size >= LONG_HISTORY)
        return refuse_length(d, "are more than the chat template can render", error);
    return false;
}

static prompt_draft draft_begin(const chat_request *r, const prompt_options *options) {
    return (prompt_draft){r, options, *options->format, .origins.heap = options->format->heap};
}

static void draft_free(prompt_draft *d) {
    json_free(d->history);
    buffer_free(&d->origins);
}

bool prompt_render(chat_prompt *rendered, const chat_request *r, const prompt_options *options,
                   infer_error *error) {
    prompt_draft d = draft_begin(r, options);
    bool ok = render_draft(&d, rendered, error);
    draft_free(&d);
    return ok;
}

// ---- Making the tokens

// The text is the start of the answer, so any reasoning that the template has opened ends first.
static void add_prefill(chat_prompt *rendered, token_prompt *p, const char *text,
                        const chat_dialect *dialect) {
    const char *opening = p->in_reasoning ? dialect->think_closing : dialect->answer_opening;
    if (opening) chat_prompt_add(rendered, opening, strlen(opening), ORIGIN_TEMPLATE);
    chat_prompt_add(rendered, text, strlen(text), ORIGIN_REPLY);
    p->in_reasoning = false;
    p->skips_reasoning = true;
}

static bool tokenize_draft(token_prompt *p, const prompt_draft *d, chat_prompt *rendered,
                           infer_error *error) {
    const chat_format *f = &d->format;
    const infer_model *model = d->options->model;
    const buffer *text = &rendered->text;
    p->in_reasoning = dialect_starts_in_reasoning(f->dialect, text->data, text->size);
    p->skips_reasoning = dialect_skips_reasoning(f->dialect, f->source, text->data, text->size);
    if (d->request->prefill) add_prefill(rendered, p, d->request->prefill, f->dialect);
    if (!chat_prompt_check(rendered, error) ||
        !chat_tokenize(&p->tokens, rendered, 0, model, error))
        return false;
    if (!p->tokens.count) return BAD_REQUEST(error, "the chat template wrote nothing");
    find_places(p, rendered, json_get(d->history, "messages"), (const int *)d->origins.data, model);
    mark_reply_opening(p, model);
    return !p->places.failed || FAILURE_MEMORY(error);
}

bool prompt_make(token_prompt *p, const chat_request *r, const prompt_options *options,
                 infer_error *error) {
    *p = (token_prompt){.tokens.heap = options->format->heap, .places.heap = options->format->heap};
    prompt_draft d = draft_begin(r, options);
    chat_prompt rendered = {0};
    bool ok = render_draft(&d, &rendered, error) && tokenize_draft(p, &d, &rendered, error);
    if (options->keeps_text) {
        p->text = rendered.text;
        rendered.text = (buffer){0};
    }
    chat_prompt_free(&rendered);
    draft_free(&d);
    return ok;
}

void prompt_free(token_prompt *p) {
    tokens_free(&p->tokens);
    buffer_free(&p->places);
    buffer_free(&p->text);
}

// ==== examples/chat/prompt/request.c
// request.c: reads and checks the fields of a request that are not its messages.


// ==== examples/chat/prompt/sampling.h
// sampling.h: how a chat samples unless it is told otherwise.
#ifndef CHAT_SAMPLING_H
#define CHAT_SAMPLING_H


// The model's general.sampling keys, or else llama.cpp's defaults, with zeros as users mean them.
// A key that is out of range is ignored and is described in `ignored`, which may be NULL.
CHAT_PRIVATE infer_sampler_options sampling_of_model(const infer_model *model,
                                                     infer_error *ignored);

// To users a top_p or a penalty window of 0 means none, and in infer.h off or the default. This
// turns the one into the other.
CHAT_PRIVATE void sampling_take_zeros(infer_sampler_options *options);

#endif

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

chat_request chat_request_begin(const request_defaults *defaults, const heap_hooks *heap) {
    return (chat_request){
        .thinking = defaults->thinking,
        .budget = defaults->budget,
        .sampling = defaults->sampling,
        .biases.heap = heap,
        .max_tokens = defaults->max_tokens > 0 ? defaults->max_tokens : INT_MAX,
    };
}

void chat_request_free(chat_request *r) { buffer_free(&r->biases); }

// ---- Single fields. Each leaves its result alone if the field is absent.

bool request_read_bool(const json *body, const char *key, bool *result, infer_error *error) {
    const json *given = json_field(body, key);
    *result = json_bool(given, *result);
    return !given || given->type <= JSON_TRUE ||
           BAD_REQUEST(error, "%s must be true or false", key);
}

static bool read_real(const json *object, const char *key, double min, double max, float *result,
                      infer_error *error) {
    const json *given = json_field(object, key);
    double number = json_number(given, NAN);
    if (number >= min && number <= max) *result = (float)number;
    return !given || (number >= min && number <= max) ||
           BAD_REQUEST(error, "%s must be a number from %g to %g", key, min, max);
}

// Clients are set up with limits beyond any context, so there is no greatest value.
static bool read_count(const json *object, const char *key, int *result, infer_error *error) {
    const json *given = json_field(object, key);
    double number = json_number(given, NAN);
    bool ok = number >= -1 && number == floor(number);
    if (ok) *result = (int)fmin(number, INT_MAX);
    return !given || ok || BAD_REQUEST(error, "%s must be a whole number, -1 or more", key);
}

// ---- Sampling

static void add_bias(chat_request *r, infer_token token, float bias) {
    buffer_add(&r->biases, &(infer_logit_bias){token, bias}, sizeof(infer_logit_bias));
}

static bool read_biases(chat_request *r, const json *body, const request_defaults *defaults,
                        const infer_model *model, infer_error *error) {
    int n_vocab = infer_model_describe(model)->n_vocab;
    const json *given = json_field(body, "logit_bias");
    bool ignores_stops = defaults->ignores_stop_tokens;
    if (!request_read_bool(body, "ignore_eos", &ignores_stops, error)) return false;
    bool ok = !given || given->type == JSON_OBJECT || (given->type == JSON_ARRAY && !given->size);
    buffer_add(&r->biases, defaults->sampling.biases,
               (size_t)defaults->sampling.n_biases * sizeof(infer_logit_bias));
    for (const json *item = json_first(given); ok && item; item = json_next(item)) {
        char *end;
        long token = strtol(item->key, &end, 10);
        double bias = item->type == JSON_FALSE ? -INFINITY : json_number(item, NAN);
        ok = end != item->key && !*end && token >= 0 && token < n_vocab && bias <= 1000;
        if (ok) add_bias(r, (infer_token)token, bias < -1000 ? -INFINITY : (float)bias);
    }
    if (!ok)
        return BAD_REQUEST(error, "logit_bias must map token ids below %d to numbers up to 1000",
                           n_vocab);
    for (infer_token token = 0; ignores_stops && token < n_vocab; token++)
        if (infer_token_flags(model, token) & INFER_TOKEN_STOP) add_bias(r, token, -INFINITY);
    r->sampling.biases = (const infer_logit_bias *)r->biases.data;
    r->sampling.n_biases = (int)(r->biases.size / sizeof(infer_logit_bias));
    return !r->biases.failed || FAILURE_MEMORY(error);
}

// Standard C has no random source, so a seed is made of the time and of an address, which differs
// between requests and between processes.
static uint64_t fresh_seed(const chat_request *r) {
    struct timespec now = {0};
    timespec_get(&now, TIME_UTC);
    const uint64_t nanoseconds = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    return (nanoseconds * 0x9e3779b97f4a7c15 ^ (uintptr_t)r) * 0xbf58476d1ce4e5b9;
}

static bool read_seed(chat_request *r, const json *body, const request_defaults *defaults,
                      infer_error *error) {
    const json *given = json_field(body, "seed");
    if (given && (given->type != JSON_NUMBER || strpbrk(given->text, ".eE")))
        return BAD_REQUEST(error, "seed must be a whole number");
    if (given && strcmp(given->text, "-1") != 0)
        r->sampling.seed = strtoull(given->text, NULL, 10);
    else if (given || !defaults->has_seed)
        r->sampling.seed = fresh_seed(r);
    return true;
}

bool request_read_sampling(chat_request *r, const json *body, const request_defaults *defaults,
                           const infer_model *model, infer_error *error) {
    infer_sampler_options *o = &r->sampling;
    bool ok = read_real(body, "temperature", 0, 1000, &o->temperature, error) &&
              read_count(body, "top_k", &o->top_k, error) &&
              read_real(body, "top_p", 0, 1, &o->top_p, error) &&
              read_real(body, "min_p", 0, 1, &o->min_p, error) &&
              read_real(body, "repetition_penalty", 0.001, 1000, &o->repeat_penalty, error) &&
              read_real(body, "repeat_penalty", 0.001, 1000, &o->repeat_penalty, error) &&
              read_real(body, "presence_penalty", -1000, 1000, &o->presence_penalty, error) &&
              read_real(body, "frequency_penalty", -1000, 1000, &o->frequency_penalty, error) &&
              read_count(body, "repeat_last_n", &o->penalty_window, error) &&
              read_seed(r, body, defaults, error) && read_biases(r, body, defaults, model, error);
    sampling_take_zeros(o);
    return ok;
}

// ---- The end of a reply, and its form

bool request_read_stops(chat_request *r, const json *body, const char *key, infer_error *error) {
    const json *given = json_field(body, key);
    bool is_list = json_is(given, JSON_ARRAY);
    for (const json *stop = is_list ? json_first(given) : given; stop;
         stop = is_list ? json_next(stop) : NULL) {
        if (stop->type != JSON_STRING || stop->size > MAX_STOP_SIZE || r->n_stops == MAX_STOPS)
            return BAD_REQUEST(error, "%s must be up to %d strings, each of up to %d bytes", key,
                               MAX_STOPS, MAX_STOP_SIZE);
        if (stop->size) r->stops[r->n_stops++] = stop;
    }
    return true;
}

bool request_read_limit(chat_request *r, const json *body, const char *const *keys, int least,
                        infer_error *error) {
    for (; *keys; keys++) {
        int limit = -1;
        if (json_field(body, *keys) && !read_count(body, *keys, &limit, error)) return false;
        if (limit < 0) continue; // no limit, unless a later key has one
        if (limit < r->max_tokens) r->max_tokens = limit;
        return limit >= least || BAD_REQUEST(error, "%s must be at least %d", *keys, least);
    }
    return true;
}

bool request_read_format(chat_request *r, const json *format, const json *holder, const char *field,
                         infer_error *error) {
    const json *type = json_get(format, "type");
    if (!format || json_equals(type, "text")) return true;
    r->rules.json_content = true;
    r->rules.schema = json_field(holder, "schema");
    return json_equals(type, "json_object") ||
           (json_equals(type, "json_schema") && r->rules.schema) ||
           BAD_REQUEST(
               error,
               "%s must be of type text or json_object, or of type json_schema with a schema",
               field);
}

bool request_read_output(chat_request *r, const json *body, const request_defaults *defaults,
                         const infer_model *model, infer_error *error) {
    static const char *const limits[] = {"max_completion_tokens", "max_tokens", "n_predict", NULL};
    const json *format = json_field(body, "response_format"), *holder = format;
    if (json_equals(json_get(format, "type"), "json_schema"))
        holder = json_get(format, "json_schema");
    return request_read_stops(r, body, "stop", error) &&
           request_read_limit(r, body, limits, 1, error) &&
           request_read_sampling(r, body, defaults, model, error) &&
           request_read_format(r, format, holder, "response_format", error);
}

// ---- Tools

static bool read_tool_choice(grammar_options *rules, const json *choice, infer_error *error) {
    if (json_equals(json_get(choice, "type"), "allowed_tools")) {
        const json *allowed = json_get(choice, "allowed_tools");
        rules->allowed_tools = json_get(allowed, "tools");
        if (!json_is(rules->allowed_tools, JSON_ARRAY))
            return BAD_REQUEST(error, "tool_choice must have a list of the allowed tools");
        choice = json_field(allowed, "mode");
    }
    rules->tool_name = json_string(tool_name(choice), NULL);
    if (json_equals(choice, "none"))
        rules->choice = TOOL_CHOICE_NONE;
    else if (json_equals(choice, "required") || rules->tool_name)
        rules->choice = TOOL_CHOICE_REQUIRED;
    else if (choice && !json_equals(choice, "auto"))
        return BAD_REQUEST(
            error, "tool_choice must be auto, none, required, a named function or allowed_tools");
    return true;
}

bool request_read_tools(chat_request *r, const json *body, infer_error *error) {
    r->tools = json_field(body, "tools");
    if (r->tools && r->tools->type != JSON_ARRAY) return BAD_REQUEST(error, "tools must be a list");
    for (const json *tool = json_first(r->tools); tool; tool = json_next(tool)) {
        if (!tool_name(tool) &&
            !strcmp(json_string(json_get(tool, "type"), "function"), "function"))
            return BAD_REQUEST(error, "each of tools needs a function with a name");
        if (tool_name(tool)) r->rules.tools = r->tools;
    }
    bool is_parallel = true;
    if (!request_read_bool(body, "parallel_tool_calls", &is_parallel, error)) return false;
    r->rules.single_call = !is_parallel;
    return read_tool_choice(&r->rules, json_field(body, "tool_choice"), error);
}

// ---- Thinking

chat_thinking budget_thinking(reasoning_budget budget, chat_thinking asked) {
    return budget.is_set && !budget.n_tokens ? THINKING_OFF : asked;
}

static bool read_budget(reasoning_budget *budget, const json *body, infer_error *error) {
    int n_tokens = -1;
    if (!read_count(json_get(body, "reasoning"), "max_tokens", &n_tokens, error) ||
        !read_count(json_get(body, "thinking"), "budget_tokens", &n_tokens, error) ||
        !read_count(body, "reasoning_budget", &n_tokens, error))
        return false;
    if (n_tokens >= 0 && (!budget->is_set || n_tokens < budget->n_tokens)) {
        budget->is_set = true;
        budget->n_tokens = n_tokens;
    }
    const json *message = json_field(body, "reasoning_budget_message");
    budget->message = json_string(message, budget->message);
    return !message || (message->type == JSON_STRING && message->size <= MAX_STOP_SIZE) ||
           BAD_REQUEST(error, "reasoning_budget_message must be a string of up to %d bytes",
                       MAX_STOP_SIZE);
}

// Each client has its own switch. One in chat_template_kwargs has the last word. OpenAI's effort
// switches thinking on, and Anthropic's, in output_config, does not.
bool request_read_thinking(chat_request *r, const json *body, infer_error *error) {
    const json *type = json_get(json_get(body, "thinking"), "type");
    const char *effort = json_string(json_get(json_get(body, "reasoning"), "effort"), NULL);
    const json *given = json_field(body, "reasoning_effort");
    if (given && given->type != JSON_STRING)
        return BAD_REQUEST(error, "reasoning_effort must be a string");
    effort = json_string(given, effort);
    bool is_switched = type || effort || json_field(body, "enable_thinking");
    bool is_on = type ? !json_equals(type, "disabled") : effort && strcmp(effort, "none") != 0;
    if (!request_read_bool(body, "enable_thinking", &is_on, error) ||
        !read_budget(&r->budget, body, error))
        return false;
    if (is_switched) r->thinking = is_on ? THINKING_ON : THINKING_OFF;
    r->thinking = budget_thinking(r->budget, r->thinking);

    if (!effort) effort = json_string(json_get(json_get(body, "output_config"), "effort"), NULL);
    r->effort = effort && strcmp(effort, "none") != 0 ? effort : NULL;
    r->kwargs = json_field(body, "chat_template_kwargs");
    return !r->kwargs || r->kwargs->type == JSON_OBJECT ||
           BAD_REQUEST(error, "chat_template_kwargs must be an object");
}

// ==== examples/chat/prompt/sampling.c
// sampling.c: see sampling.h.

#include <limits.h>
#include <stdio.h>

static double sampling_key(const infer_model *model, const char *name, double fallback, double min,
                           double max, infer_error *ignored) {
    char key[64];
    snprintf(key, sizeof key, "general.sampling.%s", name);
    double number = infer_model_number(model, key, fallback);
    if (number >= min && number <= max) return number;
    failure_set(ignored, INFER_ERROR_FORMAT,
                "the model's %s is %g, which is out of range; its default is %g", key, number,
                fallback);
    return fallback;
}

infer_sampler_options sampling_of_model(const infer_model *model, infer_error *ignored) {
    return (infer_sampler_options){
        .temperature = (float)sampling_key(model, "temp", 0.8, 0, 1000, ignored),
        .top_k = (int)sampling_key(model, "top_k", 40, -1, INT_MAX, ignored),
        .top_p = (float)sampling_key(model, "top_p", 0.95, 0, 1, ignored),
        .min_p = (float)sampling_key(model, "min_p", 0.05, 0, 1, ignored),
        .repeat_penalty = (float)sampling_key(model, "penalty_repeat", 1, 0.001, 1000, ignored),
        .penalty_window = (int)sampling_key(model, "penalty_last_n", 64, -1, INT_MAX, ignored),
    };
}

void sampling_take_zeros(infer_sampler_options *options) {
    if (options->top_k < 0) options->top_k = 0;
    if (options->top_p == 0) options->top_k = 1;
    if (!options->penalty_window)
        options->repeat_penalty = options->presence_penalty = options->frequency_penalty = 0;
}

// ==== examples/chat/prompt/tokenize.c
// tokenize.c: tokenizes a rendered prompt so that a request's text stays text.
// A tokenizer cuts text at special tokens before all else, and merges what lies between them. This
// does the same, but chooses the cuts by each byte's origin. So the ids are the usual ones unless a
// message spells a tag: a control token, or a user-defined token that the template writes.

#include <string.h>

enum { MAX_TAG_SIZE = 64 };

typedef enum token_use {
    USE_UNKNOWN,  // not examined yet
    USE_ORDINARY, // made by merging
    USE_WORD,     // user-defined, but part of any text, as Gemma's runs of blanks and HTML tags
    USE_TAG,      // user-defined, and written by the template
    USE_CONTROL,
} token_use;

// A special token, and where its spelling starts in the prompt.
typedef struct token_cut {
    infer_token token;
    size_t start, size;
} token_cut;

typedef struct token_writer {
    const chat_prompt *prompt;
    const infer_model *model;
    uint8_t *uses; // a token_use for each token of the vocabulary
    token_list *tokens, found;
    size_t done; // the text before this has its tokens
    infer_error *error;
} token_writer;

// ---- Special tokens

// A tag has a name, and begins with a bracket or some other sign.
static bool looks_like_tag(const char *spelling, size_t size) {
    bool has_letter = false;
    for (size_t i = 0; i < size; i++) has_letter |= ascii_is_letter(spelling[i]);
    return has_letter && !ascii_is_alphanumeric(*spelling) && *spelling != ' ';
}

// Finds the use of a token, if that is not known yet. A user-defined token is one that its spelling
// gives, except as plain text.
static bool examine_token(const token_writer *w, infer_token token) {
    uint8_t *use = &w->uses[token];
    if (*use != USE_UNKNOWN) return true;
    *use = infer_token_flags(w->model, token) & INFER_TOKEN_CONTROL ? USE_CONTROL : USE_ORDINARY;
    if (*use == USE_CONTROL) return true;
    size_t size;
    const char *spelling = infer_token_text(w->model, token, &size);
    infer_token usual = -1, plain = -1;
    int n_usual = infer_tokenize(w->model, spelling, size, 0, &usual, 1, w->error);
    if (n_usual != 1 || usual != token) return n_usual >= 0;
    if (infer_tokenize(w->model, spelling, size, INFER_TOKENIZE_PLAIN, &plain, 1, w->error) < 0)
        return false;
    if (plain == token) return true;
    const buffer *source = &w->prompt->source;
    bool is_written = bytes_find(source->data, source->size, spelling, size) != NULL;
    *use = is_written && looks_like_tag(spelling, size) ? USE_TAG : USE_WORD;
    return true;
}

// Appends a cut for each special token that the tokenizer finds in a stretch, under these flags.
// All the tokens of the stretch are left in w->found.
static bool find_cuts(token_writer *w, buffer *cuts, size_t at, size_t end, unsigned flags) {
    const char *text = w->prompt->text.data;
    w->found.count = 0;
    if (!tokens_add_text(&w->found, w->model, text + at, end - at, flags, w->error)) return false;
    infer_token unspelled = -1; // <unk>, where it stands for other text
    for (int i = 0; i < w->found.count; i++) {
        token_cut c = {.token = w->found.ids[i]};
        if (!examine_token(w, c.token)) return false;
        if (w->uses[c.token] == USE_ORDINARY || c.token == unspelled) continue;
        if (w->uses[c.token] == USE_CONTROL && !(flags & INFER_TOKENIZE_SPECIAL)) continue;
        const char *spelling = infer_token_text(w->model, c.token, &c.size);
        const char *place = c.size ? bytes_find(text + at, end - at, spelling, c.size) : NULL;
        if (!place) {
            unspelled = c.token;
            continue;
        }
        c.start = (size_t)(place - text);
        at = c.start + c.size;
        buffer_add(cuts, &c, sizeof c);
    }
    return !cuts->failed || FAILURE_MEMORY(w->error);
}

// Finds the special tokens in the template's own text. It may have put a tag together from parts.
static bool find_own_cuts(token_writer *w, buffer *cuts) {
    const chat_prompt *p = w->prompt;
    const char *origins = p->origins.data;
    for (size_t at = w->done, end = at; at < p->text.size; at = end) {
        while (end < p->text.size && origins[end] == origins[at]) end++;
        if (origins[at] == ORIGIN_TEMPLATE && !find_cuts(w, cuts, at, end, INFER_TOKENIZE_SPECIAL))
            return false;
    }
    const token_cut *all = (const token_cut *)cuts->data;
    for (size_t i = 0; i < cuts->size / sizeof *all; i++)
        if (w->uses[all[i].token] == USE_WORD &&
            looks_like_tag(p->text.data + all[i].start, all[i].size))
            w->uses[all[i].token] = USE_TAG;
    return true;
}

// ---- Tags that have no token

// The size of the "</name>" that the template writes at `at`, or 0.
static size_t closing_tag_size(const chat_prompt *p, size_t at) {
    const char *text = p->text.data + at;
    if (!string_starts(text, "</") || !ascii_is_letter(text[2])) return 0;
    for (size_t i = 0; i < MAX_TAG_SIZE && p->origins.data[at + i] == ORIGIN_TEMPLATE; i++)
        if (text[i] == '>') return ascii_is_letter(text[3]) ? i + 1 : 0;
    return 0;
}

// Text that the template encloses, as MiniMax's does a result in <response>, may spell the tag that
// closes it. Returns a place inside the first such spelling, or else `end`. A token that ends there
// keeps the text as it is, with other ids than the template's tag has.
static size_t find_split(const chat_prompt *p, size_t *at, size_t end, size_t *run_end) {
    const char *text = p->text.data, *origins = p->origins.data;
    while (*at < end) {
        if (*at >= *run_end) {
            while (*at < end && origins[*at] != ORIGIN_REQUEST) ++*at;
            for (*run_end = *at; *run_end < end && origins[*run_end] == ORIGIN_REQUEST;) ++*run_end;
        }
        size_t closer = *run_end + (text[*run_end] == '\n');
        size_t size = closer < end ? closing_tag_size(p, closer) : 0;
        const char *found =
            size ? bytes_find(text + *at, *run_end - *at, text + closer, size) : NULL;
        *at = found ? (size_t)(found - text) + size : *run_end;
        if (found) return (size_t)(found - text) + strlen("</x");
    }
    return end;
}

// Some tokenizers put a space before a text. After a line end they do not, so one stands in for
// what came before.
static bool add_continuation(token_writer *w, size_t end) {
    buffer text = {.heap = w->tokens->heap};
    token_list ids = {.heap = w->tokens->heap};
    buffer_add_string(&text, "\n");
    buffer_add(&text, w->prompt->text.data + w->done, end - w->done);
    int n_extra = infer_tokenize(w->model, "\n", 1, INFER_TOKENIZE_PLAIN, NULL, 0, w->error);
    bool ok =
        (!text.failed || FAILURE_MEMORY(w->error)) && n_extra >= 0 &&
        tokens_add_text(&ids, w->model, text.data, text.size, INFER_TOKENIZE_PLAIN, w->error) &&
        (ids.count <= n_extra ||
         tokens_add(w->tokens, ids.ids + n_extra, ids.count - n_extra, w->error));
    tokens_free(&ids);
    buffer_free(&text);
    w->done = end;
    return ok;
}

// ---- Writing

// Adds the text up to `end` without special tokens.
static bool add_plain(token_writer *w, size_t end) {
    size_t at = w->done, run_end = at, split = find_split(w->prompt, &at, end, &run_end);
    bool ok = tokens_add_text(w->tokens, w->model, w->prompt->text.data + w->done, split - w->done,
                              INFER_TOKENIZE_PLAIN, w->error);
    w->done = split;
    while (ok && w->done < end) ok = add_continuation(w, find_split(w->prompt, &at, end, &run_end));
    return ok;
}

static bool add_special(token_writer *w, const token_cut *c) {
    w->done = c->start + c->size;
    return tokens_add(w->tokens, &c->token, 1, w->error);
}

// Adds the text up to `end`, in which the template has written no tag.
static bool add_between(token_writer *w, size_t end) {
    buffer cuts = {.heap = w->tokens->heap};
    size_t at = w->done, run_end = at;
    bool ok = find_cuts(w, &cuts, w->done, end, 0);
    if (ok && !cuts.size && find_split(w->prompt, &at, end, &run_end) == end) {
        w->done = end; // as with most text, the usual tokens are right
        return tokens_add(w->tokens, w->found.ids, w->found.count, w->error);
    }
    const token_cut *all = (const token_cut *)cuts.data;
    for (size_t i = 0; ok && i < cuts.size / sizeof *all; i++) {
        const token_cut *c = &all[i];
        bool is_text = w->uses[c->token] == USE_TAG &&
                       memchr(w->prompt->origins.data + c->start, ORIGIN_REQUEST, c->size);
        ok = is_text || (add_plain(w, c->start) && add_special(w, c));
    }
    buffer_free(&cuts);
    return ok && add_plain(w, end);
}

static bool add_prompt(token_writer *w) {
    buffer cuts = {.heap = w->tokens->heap};
    bool ok = find_own_cuts(w, &cuts);
    const token_cut *all = (const token_cut *)cuts.data;
    for (size_t i = 0; ok && i < cuts.size / sizeof *all; i++)
        if (w->uses[all[i].token] != USE_WORD) // which may go on into a message
            ok = add_between(w, all[i].start) && add_special(w, &all[i]);
    buffer_free(&cuts);
    return ok && add_between(w, w->prompt->text.size);
}

bool chat_tokenize(token_list *tokens, const chat_prompt *prompt, size_t start,
                   const infer_model *model, infer_error *error) {
    token_writer w = {
        .prompt = prompt, .model = model, .tokens = tokens, .done = start, .error = error};
    w.found.heap = tokens->heap;
    w.uses =
        heap_zeroed(tokens->heap, (size_t)infer_model_describe(model)->n_vocab, sizeof *w.uses);
    if (!w.uses) return FAILURE_MEMORY(error);
    int count = tokens->count;
    infer_token bos = count ? -1 : tokens_expected_bos(model);
    bool ok = (bos < 0 || tokens_add(tokens, &bos, 1, error)) && add_prompt(&w);
    if (ok && bos >= 0 && tokens->count > 1 && tokens->ids[1] == bos)
        memmove(tokens->ids, tokens->ids + 1, (size_t)--tokens->count * sizeof bos);
    if (!ok) tokens->count = count;
    tokens_free(&w.found);
    heap_free(tokens->heap, w.uses);
    return ok;
}

// ==== examples/chat/prompt/tokens.c
// tokens.c: a growing list of tokens.

#include <limits.h>
#include <string.h>

static bool tokens_reserve(token_list *list, size_t count, infer_error *error) {
    size_t needed = (size_t)list->count + count;
    if (list->ids && needed <= (size_t)list->capacity) return true;
    if (needed > INT_MAX / 2) return FAILURE(error, INFER_ERROR_MEMORY, "too many tokens");
    size_t capacity = needed + needed / 2 + 16;
    infer_token *ids = heap_resize(list->heap, list->ids, (size_t)list->count * sizeof *ids,
                                   capacity * sizeof *ids);
    if (!ids) return FAILURE_MEMORY(error);
    list->ids = ids;
    list->capacity = (int)capacity;
    return true;
}

bool tokens_add(token_list *list, const infer_token *ids, int count, infer_error *error) {
    if (!tokens_reserve(list, (size_t)count, error)) return false;
    if (count) memcpy(list->ids + list->count, ids, (size_t)count * sizeof *ids);
    list->count += count;
    return true;
}

bool tokens_add_text(token_list *list, const infer_model *model, const char *text, size_t size,
                     unsigned flags, infer_error *error) {
    // The first guess holds most texts; the second round has the exact count.
    for (size_t needed = size / 3;;) {
        if (!tokens_reserve(list, needed, error)) return false;
        int room = list->capacity - list->count;
        int count = infer_tokenize(model, text, size, flags, list->ids + list->count, room, error);
        if (count < 0) return false;
        if (count <= room) {
            list->count += count;
            return true;
        }
        needed = (size_t)count;
    }
}

void tokens_free(token_list *list) {
    heap_free(list->heap, list->ids);
    *list = (token_list){.heap = list->heap};
}

infer_token tokens_expected_bos(const infer_model *model) {
    infer_token bos;
    return infer_tokenize(model, "", 0, INFER_TOKENIZE_BOS, &bos, 1, NULL) == 1 ? bos : -1;
}

// ==== examples/chat/prompt/tool_schema.c
// tool_schema.c: expands a tool's schema, and then divides it into what is shown and what is not.
// The JSON parser's depth limit bounds the recursion.


#include <string.h>

// Beyond these, a $ref stays as it is.
enum { MAX_NESTED_EXPANSIONS = 16, MAX_EXPANSIONS = 512, MAX_EXPANDED_BYTES = 256 << 10 };

static bool has_key(const json *member, const char *key) { return strcmp(member->key, key) == 0; }

static void put_key(buffer *out, const json *member) {
    json_write_comma(out);
    json_write_string(out, member->key, member->key_size);
    buffer_add_string(out, ":");
}

static void put_member(buffer *out, const json *member) {
    put_key(out, member);
    json_write(out, member);
}

// ---- Expanding

typedef struct expander {
    buffer out;
    const json *root;
    const json *open[MAX_NESTED_EXPANSIONS]; // the schemas that are being expanded
    int n_open, n_expanded;
} expander;

static bool is_null_schema(const json *schema) {
    return json_equals(json_get(schema, "type"), "null") && schema->size == 1;
}

static bool is_branching(const json *member) {
    return has_key(member, "$ref") || has_key(member, "anyOf") || has_key(member, "oneOf") ||
           has_key(member, "allOf");
}

static bool is_definitions(const json *member) {
    return has_key(member, "$defs") || has_key(member, "definitions");
}

// The one schema that this stands for, perhaps besides null, or NULL.
static const json *sole_branch(const expander *e, const json *schema, bool *is_nullable) {
    const json *sole = NULL;
    if (e->n_open == MAX_NESTED_EXPANSIONS || e->n_expanded == MAX_EXPANSIONS ||
        e->out.size > MAX_EXPANDED_BYTES)
        return NULL;
    for (const json *branch = schema_first_branch(e->root, schema); branch;
         branch = schema_next_branch(schema, branch)) {
        if (is_null_schema(branch) && !*is_nullable)
            *is_nullable = true;
        else if (sole)
            return NULL;
        else
            sole = branch;
    }
    for (int i = 0; i < e->n_open; i++)
        if (e->open[i] == sole) return NULL;
    return json_is(sole, JSON_OBJECT) && sole != e->root ? sole : NULL;
}

static void expand_schema(expander *e, const json *schema);

// An object or a list of schemas.
static void expand_each(expander *e, const json *schemas) {
    buffer_add_string(&e->out, schemas->type == JSON_OBJECT ? "{" : "[");
    for (const json *schema = json_first(schemas); schema; schema = json_next(schema)) {
        if (schema->key)
            put_key(&e->out, schema);
        else
            json_write_comma(&e->out);
        expand_schema(e, schema);
    }
    buffer_add_string(&e->out, schemas->type == JSON_OBJECT ? "}" : "]");
}

// The members of the schema that it stands for come first, so that its own count over them.
static void expand_members(expander *e, const json *schema) {
    bool is_nullable = false;
    const json *branch = sole_branch(e, schema, &is_nullable);
    if (branch) {
        e->n_expanded++;
        e->open[e->n_open++] = branch;
        expand_members(e, branch);
        e->n_open--;
    }
    if (branch && is_nullable) {
        json_write_comma(&e->out);
        buffer_add_string(&e->out, "\"nullable\":true");
    }
    for (const json *member = json_first(schema); member; member = json_next(member)) {
        if (branch && is_branching(member)) {
            branch = NULL;
            continue;
        }
        if (schema == e->root && is_definitions(member)) continue;
        put_key(&e->out, member);
        if (member->type >= JSON_ARRAY && (has_key(member, "properties") || is_branching(member)))
            expand_each(e, member);
        else if (has_key(member, "items") || has_key(member, "additionalProperties"))
            expand_schema(e, member);
        else
            json_write(&e->out, member);
    }
}

static void expand_schema(expander *e, const json *schema) {
    if (schema->type != JSON_OBJECT) {
        json_write(&e->out, schema);
        return;
    }
    buffer_add_string(&e->out, "{");
    expand_members(e, schema);
    // The definitions are needed only if something still refers to them.
    if (schema == e->root && !e->out.failed && strstr(e->out.data, "\"$ref\":"))
        for (const json *member = json_first(schema); member; member = json_next(member))
            if (is_definitions(member)) put_member(&e->out, member);
    buffer_add_string(&e->out, "}");
}

// ---- Dividing

typedef struct divider {
    const template_gaps *gaps;
    buffer shown, hidden;
} divider;

static schema_kind kind_of(const json *schema) {
    const json *type = json_get(schema, "type");
    if (json_equals(type, "string")) return KIND_STRING;
    if (json_equals(type, "array")) return KIND_ARRAY;
    return json_equals(type, "object") ? KIND_OBJECT : KIND_OTHER;
}

// These tell a model nothing about what to write.
static bool is_formality(const json *member) {
    return has_key(member, "$schema") ||
           (has_key(member, "additionalProperties") && member->type == JSON_FALSE);
}

// Opens a member in both halves. Returns where it starts in the hidden one.
static size_t open_both(divider *d, const json *member) {
    size_t start = d->hidden.size;
    put_key(&d->shown, member);
    put_key(&d->hidden, member);
    buffer_add_string(&d->shown, "{");
    buffer_add_string(&d->hidden, "{");
    return start;
}

// The hidden half keeps the member only if it holds something.
static void close_both(divider *d, size_t start) {
    buffer_add_string(&d->shown, "}");
    if (!d->hidden.failed && d->hidden.data[d->hidden.size - 1] == '{')
        d->hidden.size = start;
    else
        buffer_add_string(&d->hidden, "}");
}

static void divide_members(divider *d, const json *schema, unsigned shown, schema_place inner);

static void divide(divider *d, const json *schema, schema_place place) {
    size_t start = open_both(d, schema);
    divide_members(d, schema, d->gaps->shown[place][kind_of(schema)], PLACE_MEMBER);
    close_both(d, start);
}

static void divide_properties(divider *d, const json *properties, schema_place place) {
    size_t start = open_both(d, properties);
    for (const json *schema = json_first(properties); schema; schema = json_next(schema)) {
        if (schema->type != JSON_OBJECT || d->gaps->dropped_names & 1U << gaps_keyword(schema->key))
            put_member(&d->hidden, schema);
        else
            divide(d, schema, place);
    }
    close_both(d, start);
}

// `shown` has a bit for each keyword that the template shows here. The properties stand at `inner`.
static void divide_members(divider *d, const json *schema, unsigned shown, schema_place inner) {
    const json *counted[N_KEYWORDS + 1] = {0}; // of members with the same key, the last
    for (const json *member = json_first(schema); member; member = json_next(member))
        counted[gaps_keyword(member->key)] = member;
    // gpt-oss's template takes the default of an enum for a string.
    if (counted[KEYWORD_ENUM] && !json_is(counted[KEYWORD_DEFAULT], JSON_STRING))
        shown &= ~(1U << KEYWORD_DEFAULT);

    for (const json *member = json_first(schema); member; member = json_next(member)) {
        schema_keyword k = gaps_keyword(member->key);
        bool holds_schemas = k == KEYWORD_PROPERTIES || k == KEYWORD_ITEMS;
        if (is_formality(member)) continue;
        if (!(shown & 1U << k) || counted[k] != member ||
            (holds_schemas && member->type != JSON_OBJECT))
            put_member(&d->hidden, member);
        else if (k == KEYWORD_PROPERTIES)
            divide_properties(d, member, inner);
        else if (k == KEYWORD_ITEMS)
            divide(d, member, PLACE_ITEM);
        else
            put_member(&d->shown, member);
    }
}

// ---- The tool

static void put_function(buffer *out, const json *function, const divider *d) {
    buffer description = {.heap = out->heap};
    buffer_add_string(&description, json_string(json_get(function, "description"), ""));
    if (d->hidden.size > strlen("{}"))
        buffer_format(&description, "%sMore of its parameters' JSON Schema: %s",
                      description.size ? " " : "", d->hidden.data);
    buffer_add_string(out, "{\"type\":\"function\",\"function\":{");
    json_write_items(out, function); // the two members that follow count over these
    buffer_add_string(out, ",\"description\":");
    json_write_string(out, description.data, description.size);
    if (d->shown.size) buffer_format(out, ",\"parameters\":%s", d->shown.data);
    buffer_add_string(out, "}}");
    out->failed |= description.failed;
    buffer_free(&description);
}

static bool divide_parameters(divider *d, const json *parameters, infer_error *error) {
    expander e = {.out.heap = d->shown.heap, .root = parameters};
    expand_schema(&e, parameters);
    json *expanded = json_parse_buffer(&e.out, error);
    if (!expanded) return false;
    buffer_add_string(&d->shown, "{");
    buffer_add_string(&d->hidden, "{");
    divide_members(d, expanded,
                   1U << KEYWORD_TYPE | 1U << KEYWORD_PROPERTIES | 1U << KEYWORD_REQUIRED,
                   PLACE_PARAMETER);
    buffer_add_string(&d->shown, "}");
    buffer_add_string(&d->hidden, "}");
    json_free(expanded);
    return !(d->shown.failed || d->hidden.failed) || FAILURE_MEMORY(error);
}

bool tool_schema_write(buffer *out, const json *tool, const template_gaps *gaps,
                       infer_error *error) {
    divider d = {.gaps = gaps, .shown.heap = out->heap, .hidden.heap = out->heap};
    const json *parameters = tool_parameters(tool);
    bool ok = !json_is(parameters, JSON_OBJECT) || divide_parameters(&d, parameters, error);
    if (ok) put_function(out, json_get(tool, "function"), &d);
    buffer_free(&d.shown);
    buffer_free(&d.hidden);
    return ok;
}

// ==== examples/chat/prompt/trial.c
// trial.c: see trial.h.

enum { TRIAL_STEPS = 1000000, TRIAL_MEMORY = 16 << 20 };

const char *trial_render(trials *t, const char *messages, const char *parameters) {
    static const struct tm some_day = {.tm_year = 125, .tm_mday = 1};
    buffer text = {.heap = t->input.heap};
    buffer_format(&text, "{\"messages\":[%s]", messages);
    if (parameters)
        buffer_format(&text,
                      ",\"tools\":[{\"type\":\"function\",\"function\":{\"name\":\"ZqTool\","
                      "\"description\":\"ZqPurpose\",\"parameters\":{\"type\":\"object\",%s}}}]",
                      parameters);
    buffer_add_string(&text, "}");
    infer_error fault = {0};
    json *body = json_parse_buffer(&text, &fault);

    template_input input = t->input;
    input.messages = json_get(body, "messages");
    input.tools = json_get(body, "tools");
    input.now = &some_day;
    if (!input.memory_limit) input.memory_limit = TRIAL_MEMORY;
    if (!input.step_limit) input.step_limit = TRIAL_STEPS;
    chat_prompt_free(&t->earlier);
    t->earlier = t->latest;
    t->latest = (chat_prompt){0};
    bool ok = body && chat_render(&t->latest, t->parsed, NULL, &input, &fault);
    json_free(body);
    t->is_out_of_memory |= fault.code == INFER_ERROR_MEMORY;
    return ok ? t->latest.text.data : "";
}

bool trials_end(trials *t, infer_error *error) {
    chat_prompt_free(&t->latest);
    chat_prompt_free(&t->earlier);
    return !t->is_out_of_memory || FAILURE_MEMORY(error);
}

// ==== examples/chat/budget.c
// budget.c: see budget.h.

// ==== examples/chat/budget.h
// budget.h: ends a reply's reasoning once it has spent its budget of tokens. It works through the
// sampler's hooks, and makes the model write the dialect's closing marker as if by its own choice.
#ifndef BUDGET_H
#define BUDGET_H


// A zeroed one does nothing. It must not move while a sampler has it.
typedef struct budget_guard {
    const infer_model *model;
    reply_parser *parser; // tells where the reply is; a client's parser may be on another thread
    int n_left;           // of the budget
    token_list closing;   // the message and the marker, and then the dialect's answer_opening
    int n_first_closing; // the tokens without that opening, which is for a model that reasons again
    int n_written;       // of the closing, while it is being written
    bool has_closed;
    infer_token reopener; // is banned after the closing; -1: there is none
    bool is_out_of_memory;
    infer_sampler_options inner; // the hooks that the sampler had before, such as a grammar's
} budget_guard;

// Gets a zeroed guard ready for one reply, if the request has a budget. Call budget_close
// afterwards either way.
CHAT_PRIVATE bool budget_open(budget_guard *g, const chat_request *r, bool in_reasoning,
                              const chat_format *f, const infer_model *model, infer_error *error);
CHAT_PRIVATE void budget_close(budget_guard *g); // leaves it zeroed

// Sets `user`, `mask` and `accept`. The guard passes each call on to the hooks that were there.
CHAT_PRIVATE void budget_attach(budget_guard *g, infer_sampler_options *options);

#endif

#include <math.h>
#include <string.h>

// ---- The hooks

// The token of the closing that must come next, or -1. It never interrupts a character or a call.
static infer_token due_token(const budget_guard *g) {
    bool is_due =
        g->n_written || (g->parser && g->n_left <= 0 && reply_parser_is_amid_reasoning(g->parser));
    return is_due ? g->closing.ids[g->n_written] : -1;
}

// A grammar has the last word. If it bans the token, the closing waits for a better moment.
static void mask_for_budget(void *user, float *logits, int n_vocab) {
    const budget_guard *g = user;
    infer_token due = due_token(g);
    if (g->has_closed && g->reopener >= 0) logits[g->reopener] = -INFINITY;
    if (due >= 0) logits[due] = 0;
    if (g->inner.mask) g->inner.mask(g->inner.user, logits, n_vocab);
    if (due < 0 || logits[due] < 0) return;
    for (infer_token token = 0; token < n_vocab; token++)
        if (token != due) logits[token] = -INFINITY;
}

static void accept_for_budget(void *user, infer_token token) {
    budget_guard *g = user;
    if (g->inner.accept) g->inner.accept(g->inner.user, token);
    if (!g->parser) return;
    g->n_written = token == due_token(g) ? g->n_written + 1 : 0;
    if (g->n_written == (g->has_closed ? g->closing.count : g->n_first_closing)) {
        g->n_written = 0;
        g->has_closed = true;
    }
    if (g->n_left > 0 && reply_parser_is_reasoning(g->parser)) g->n_left--;
    g->is_out_of_memory |= !reply_parser_feed_token(g->parser, g->model, token);
}

void budget_attach(budget_guard *g, infer_sampler_options *options) {
    g->inner = *options;
    options->user = g;
    options->mask = mask_for_budget;
    options->accept = accept_for_budget;
}

// ---- Setting up

static void ignore_event(void *user, reply_event event, const char *text, size_t size) {
    (void)user;
    (void)event;
    (void)text;
    (void)size;
}

static bool add_to_closing(budget_guard *g, const char *text, unsigned flags, infer_error *error) {
    return !text || tokens_add_text(&g->closing, g->model, text, strlen(text), flags, error);
}

static infer_token find_reopener(const infer_model *model, const chat_dialect *d) {
    for (int i = 0; d->think_token && i < d->n_tokens; i++)
        if (strcmp(infer_token_text(model, d->tokens[i], NULL), d->think_token) == 0)
            return d->tokens[i];
    return -1;
}

bool budget_open(budget_guard *g, const chat_request *r, bool in_reasoning, const chat_format *f,
                 const infer_model *model, infer_error *error) {
    const chat_dialect *d = f->marked;
    if (!r->budget.is_set) return true;
    *g = (budget_guard){model, .n_left = r->budget.n_tokens, .closing.heap = f->heap,
                        .reopener = find_reopener(model, d)};
    if (!add_to_closing(g, r->budget.message, INFER_TOKENIZE_PLAIN, error) ||
        !add_to_closing(g, d->think_closing, INFER_TOKENIZE_SPECIAL, error))
        return false;
    g->n_first_closing = g->closing.count;
    if (!add_to_closing(g, d->answer_opening, INFER_TOKENIZE_SPECIAL, error)) return false;
    const json *tools = r->rules.choice == TOOL_CHOICE_NONE ? NULL : r->rules.tools;
    g->parser =
        reply_parser_new(&(reply_options){d, tools, in_reasoning, ignore_event,
                                          .json_content = r->rules.json_content, .heap = f->heap});
    return g->parser || FAILURE_MEMORY(error);
}

void budget_close(budget_guard *g) {
    reply_parser_free(g->parser);
    tokens_free(&g->closing);
    *g = (budget_guard){0};
}

// ==== examples/chat/chat.c
// chat.c: makes and frees a chat, and has what all its public functions do first and last.

// ==== examples/chat/chat.h
// chat.h: the handle of infer_chat.h, which chat.c, settings.c, conversation.c and replying.c
// share.
//
// A reply goes through the folders in this order. prompt/ turns the messages into tokens, with the
// template that jinja/ renders. grammar/ limits what the sampler may pick, and reply/ splits what
// it picked into reasoning, content and calls. turn.h joins those two for one reply.
#ifndef CHAT_HANDLE_H
#define CHAT_HANDLE_H

#include "infer_chat.h"

// ==== examples/chat/turn.h
// turn.h: one reply in the making, for whoever runs the model. It gives the sampler's options and
// the limit, is given each token that was generated, and reports reasoning, content and calls.
#ifndef TURN_H
#define TURN_H


typedef enum turn_end { END_OF_TURN, END_AT_STOP_STRING, END_AT_LIMIT, END_IN_CALLS } turn_end;

// What it points to must outlive the turn.
typedef struct turn_options {
    const chat_format *format;
    const infer_model *model;
    const grammar_vocabulary *vocabulary; // may be NULL unless turn_needs_vocabulary
    const chat_request *request;
    const token_prompt *prompt;
    int n_ctx;
    bool is_raw;      // the reply is not parsed, so all of it is content
    reply_hook *hook; // its text is not followed by a NUL
    void *user;
    reply_trace_hook *trace; // may be NULL, and is not called for a raw reply
    void *trace_user;
} turn_options;

// It must not move. The sampler may run on one thread while another takes the tokens.
typedef struct chat_turn {
    infer_sampler_options sampling;
    int n_max;                // tokens that the reply may have
    int n_taken, n_reasoning; // so far, and how many of those were reasoning
    reply_limits limits;      // its stop_string is the one that ended the reply

    const infer_model *model;
    reply_grammar *grammar;
    budget_guard budget;
    reply_parser *parser; // NULL for a raw reply
    buffer partial;       // of a raw reply: the start of a character
    size_t n_released;    // and the bytes before that
    bool has_next_turn;   // the model began another message, which ends this one
    bool is_out_of_memory;
} chat_turn;

CHAT_PRIVATE bool turn_needs_vocabulary(const chat_request *r, const chat_format *f);

// Fails with INFER_ERROR_CONTEXT_FULL if the prompt leaves no room. Call turn_close afterwards
// either way, and only after the sampler is freed.
CHAT_PRIVATE bool turn_open(chat_turn *t, const turn_options *options, infer_error *error);
CHAT_PRIVATE void turn_close(chat_turn *t);

CHAT_PRIVATE void turn_take(chat_turn *t, infer_token token);

// Where the next token's text will start in the reply, in bytes.
CHAT_PRIVATE size_t turn_offset(const chat_turn *t);

// Whether the turn wants no more tokens, though the model has not stopped.
CHAT_PRIVATE bool turn_is_over(const chat_turn *t);

// Reports what was held back. `is_cut` says that the model did not end the reply itself. It fails
// if memory ran out at any time. Call it once, when the sampler is no longer at work.
CHAT_PRIVATE bool turn_finish(chat_turn *t, bool is_cut, turn_end *end, infer_error *error);

#endif

// A reply from its first event to its last.
typedef struct open_reply {
    chat_request request;
    token_prompt prompt;
    chat_turn turn;
    infer_sampler *sampler;
    bool has_ended; // it is the last message, and only events are left

    buffer events;  // all that the turn has reported: for each a queued_event, its text and a NUL
    size_t n_shown; // bytes of those that the caller has had
} open_reply;

struct infer_chat {
    infer_model *model;
    infer_session_options session_options;
    heap_hooks hooks;
    const heap_hooks *heap; // points to `hooks`, or is NULL
    infer_error error;      // the last

    json *settings; // an object, or NULL
    message_list messages;
    buffer exported; // the result of infer_chat_json

    // These are made when they are first needed.
    chat_format format;
    grammar_vocabulary *vocabulary;
    infer_session *session;

    open_reply *reply; // NULL between replies
    const char *text;  // of the last event
    size_t text_size;
    bool was_cut;
    int n_reused;
};

// The functions below write their failures to chat->error.

// ---- chat.c

// The start of a public function that changes the chat. It fails if the chat is NULL or replying.
CHAT_PRIVATE bool chat_can_change(infer_chat *chat, infer_error *error);

// Its end. Unless `ok`, it copies the failure to the caller's `error`. Returns `ok`.
CHAT_PRIVATE bool chat_report(const infer_chat *chat, bool ok, infer_error *error);

// Fails unless a caller's string is there and is UTF-8. `name` is the parameter's.
CHAT_PRIVATE bool chat_check_text(infer_chat *chat, const char *text, const char *name);

// Parses a caller's JSON, for json_free. Returns NULL unless it has this type.
CHAT_PRIVATE json *chat_parse(infer_chat *chat, const char *text, json_type type, const char *name);

// ---- settings.c

// Call chat_request_free afterwards either way.
CHAT_PRIVATE bool settings_read(infer_chat *chat, const json *settings, chat_request *r);
CHAT_PRIVATE bool settings_open_format(infer_chat *chat, const json *settings, chat_format *f);

// ---- replying.c

CHAT_PRIVATE void reply_drop(infer_chat *chat);

#endif


#include <string.h>

// ---- Failures

bool chat_report(const infer_chat *chat, bool ok, infer_error *error) {
    if (!ok && error) *error = chat->error;
    return ok;
}

bool chat_can_change(infer_chat *chat, infer_error *error) {
    if (!chat) return BAD_REQUEST(error, "the chat is NULL");
    bool ok = !chat->reply ||
              BAD_REQUEST(&chat->error,
                          "a reply is being made; read it to its end, or call infer_chat_stop");
    return chat_report(chat, ok, error);
}

bool chat_check_text(infer_chat *chat, const char *text, const char *name) {
    if (!text) return BAD_REQUEST(&chat->error, "%s is NULL", name);
    size_t size = strlen(text), n_valid = utf8_valid_size(text, size);
    return n_valid == size ||
           BAD_REQUEST(&chat->error, "%s is not UTF-8, at byte %zu", name, n_valid);
}

json *chat_parse(infer_chat *chat, const char *text, json_type type, const char *name) {
    if (!chat_check_text(chat, text, name)) return NULL;
    json *root = json_parse_in(chat->heap, text, strlen(text), &chat->error);
    if (json_is(root, type)) return root;
    if (root)
        failure_set(&chat->error, INFER_ERROR_ARGUMENT, "expected a JSON %s",
                    type == JSON_OBJECT ? "object" : "list");
    if (chat->error.code == INFER_ERROR_FORMAT) chat->error.code = INFER_ERROR_ARGUMENT;
    failure_prefix(&chat->error, name);
    json_free(root);
    return NULL;
}

const char *infer_chat_error(const infer_chat *chat) { return chat ? chat->error.message : ""; }

// ---- Making and freeing

static bool check_chat_options(const infer_model *model, const infer_chat_options *o,
                               infer_error *error) {
    if (!model) return BAD_REQUEST(error, "the model is NULL");
    return !o->allocate == !o->release ||
           BAD_REQUEST(error, "set both allocate and release, or neither");
}

infer_chat *infer_chat_new(infer_model *model, const infer_chat_options *options,
                           infer_error *error) {
    const infer_chat_options o = options ? *options : (infer_chat_options){0};
    if (!check_chat_options(model, &o, error)) return NULL;
    heap_hooks hooks = {o.user, o.allocate, o.release};
    infer_chat *chat = heap_zeroed(o.allocate ? &hooks : NULL, 1, sizeof *chat);
    if (!chat) {
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
        return NULL;
    }
    chat->model = model;
    chat->session_options = (infer_session_options){o.n_ctx, o.user, o.progress, o.cancel};
    chat->hooks = hooks;
    chat->heap = chat->exported.heap = o.allocate ? &chat->hooks : NULL;
    chat->messages = messages_begin(chat->heap);
    return chat;
}

void infer_chat_free(infer_chat *chat) {
    if (!chat) return;
    reply_drop(chat);
    infer_session_free(chat->session);
    grammar_vocabulary_free(chat->vocabulary);
    chat_format_close(&chat->format);
    buffer_free(&chat->exported);
    messages_free(&chat->messages);
    json_free(chat->settings);
    heap_free(chat->heap, chat);
}

infer_session *infer_chat_session(infer_chat *chat, infer_error *error) {
    if (!chat) {
        failure_set(error, INFER_ERROR_ARGUMENT, "the chat is NULL");
        return NULL;
    }
    if (!chat->session)
        chat->session = infer_session_new(chat->model, &chat->session_options, &chat->error);
    chat_report(chat, chat->session != NULL, error);
    return chat->session;
}

// ==== examples/chat/conversation.c
// conversation.c: the public functions that add, read and drop a chat's messages.

#include <string.h>

// ---- Adding

// Ends the messages that were added after the first `n_before`, or drops them all.
static bool keep_added(infer_chat *chat, size_t n_before, bool ok, infer_error *error) {
    ok = ok && messages_finish(&chat->messages, &chat->error);
    if (!ok) messages_truncate(&chat->messages, n_before);
    return chat_report(chat, ok, error);
}

static bool open_with_text(infer_chat *chat, message_role role, const char *text) {
    if (!chat_check_text(chat, text, "text")) return false;
    messages_open(&chat->messages, role, infer_chat_n_messages(chat));
    messages_add_text(&chat->messages, text, strlen(text));
    return true;
}

static bool read_role(infer_chat *chat, const char *name, message_role *role) {
    return (name && message_role_find(role, name) && *role != ROLE_TOOL) ||
           BAD_REQUEST(&chat->error, "role must be system, user or assistant");
}

bool infer_chat_add(infer_chat *chat, const char *role, const char *text, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    message_role found = ROLE_USER;
    bool ok = read_role(chat, role, &found) && open_with_text(chat, found, text);
    return keep_added(chat, messages_count(&chat->messages), ok, error);
}

bool infer_chat_add_json(infer_chat *chat, const char *messages, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    size_t n_before = messages_count(&chat->messages);
    json *given = chat_parse(chat, messages, JSON_ARRAY, "messages");
    bool ok = given && messages_read_json(&chat->messages, given, &chat->error) &&
              messages_check_newest(&chat->messages, &chat->error);
    json_free(given);
    return keep_added(chat, n_before, ok, error);
}

// ---- Calls

// The last message that is not a result, or NULL.
static const chat_message *last_before_results(const infer_chat *chat) {
    for (size_t i = chat ? messages_count(&chat->messages) : 0; i-- > 0;)
        if (messages_at(&chat->messages, i)->role != ROLE_TOOL)
            return messages_at(&chat->messages, i);
    return NULL;
}

static const message_call *last_call(const infer_chat *chat, int index) {
    const chat_message *m = last_before_results(chat);
    return m && index >= 0 ? messages_call(&chat->messages, m, (size_t)index) : NULL;
}

int infer_chat_n_calls(const infer_chat *chat) {
    const chat_message *m = last_before_results(chat);
    return m ? (int)m->n_calls : 0;
}

const char *infer_chat_call_name(const infer_chat *chat, int index) {
    const message_call *made = last_call(chat, index);
    return made ? messages_text(&chat->messages, made->name) : "";
}

const char *infer_chat_call_arguments(const infer_chat *chat, int index) {
    const message_call *made = last_call(chat, index);
    return made ? messages_text(&chat->messages, made->arguments) : "";
}

static bool has_result(const infer_chat *chat, const message_call *made) {
    const message_list *list = &chat->messages;
    for (size_t i = messages_count(list); i-- > 0 && messages_at(list, i)->role == ROLE_TOOL;)
        if (made->id.size && messages_at(list, i)->call_id.size &&
            !strcmp(messages_text(list, messages_at(list, i)->call_id),
                    messages_text(list, made->id)))
            return true;
    return false;
}

static bool check_unanswered(infer_chat *chat, int index) {
    const message_call *made = last_call(chat, index);
    if (!made)
        return BAD_REQUEST(&chat->error, "there is no call %d; the last reply has %d", index,
                           infer_chat_n_calls(chat));
    return !has_result(chat, made) ||
           BAD_REQUEST(&chat->error, "call %d has a result already", index);
}

bool infer_chat_add_result(infer_chat *chat, int index, const char *text, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    bool ok = check_unanswered(chat, index) && open_with_text(chat, ROLE_TOOL, text);
    if (ok) chat->messages.open.call_id = last_call(chat, index)->id;
    return keep_added(chat, messages_count(&chat->messages), ok, error);
}

// ---- All the messages

int infer_chat_n_messages(const infer_chat *chat) {
    return chat ? (int)messages_count(&chat->messages) : 0;
}

const char *infer_chat_json(infer_chat *chat, infer_error *error) {
    if (!chat) {
        failure_set(error, INFER_ERROR_ARGUMENT, "the chat is NULL");
        return NULL;
    }
    buffer_free(&chat->exported);
    messages_write_json(&chat->exported, &chat->messages);
    bool ok = !chat->exported.failed || FAILURE_MEMORY(&chat->error);
    return chat_report(chat, ok, error) ? chat->exported.data : NULL;
}

void infer_chat_truncate(infer_chat *chat, int n_messages) {
    if (!chat) return;
    reply_drop(chat);
    if (n_messages >= 0) messages_truncate(&chat->messages, (size_t)n_messages);
}

// ==== examples/chat/replying.c
// replying.c: runs the model for one reply. What the turn reports is kept as a list of events, from
// which the caller takes one at a time, and of which the reply's message is made at its end.

#include <stdio.h>
#include <string.h>

// ---- Events

typedef struct queued_event {
    reply_event kind;
    size_t size;
} queued_event;

static void queue_event(void *user, reply_event kind, const char *text, size_t size) {
    buffer *events = user;
    buffer_add(events, &(queued_event){kind, size}, sizeof(queued_event));
    buffer_add(events, text, size);
    buffer_add(events, "", 1);
}

// Reads the event at *at, and moves *at past it. Returns its text.
static const char *read_event(const buffer *events, size_t *at, queued_event *event) {
    memcpy(event, events->data + *at, sizeof *event);
    const char *text = events->data + *at + sizeof *event;
    *at += sizeof *event + event->size + 1;
    return text;
}

// Returns the next event that the caller has not had, or INFER_CHAT_END if there is none yet.
static infer_chat_event show_event(infer_chat *chat) {
    static const infer_chat_event shown_as[] = {
        [REPLY_REASONING] = INFER_CHAT_REASONING,
        [REPLY_CONTENT] = INFER_CHAT_TEXT,
        [REPLY_CALL_START] = INFER_CHAT_CALL,
        [REPLY_ARGUMENTS] = INFER_CHAT_ARGUMENTS,
    };
    open_reply *r = chat->reply;
    while (r->n_shown < r->events.size) {
        queued_event event;
        const char *text = read_event(&r->events, &r->n_shown, &event);
        if (event.kind == REPLY_CALL_END) continue;
        chat->text = text;
        chat->text_size = event.size;
        return shown_as[event.kind];
    }
    return INFER_CHAT_END;
}

// ---- The reply's message

// Some templates want an id of exactly nine letters and digits.
static void keep_call(message_list *list, text_span name, const buffer *arguments) {
    char id[32];
    snprintf(id, sizeof id, "call%05zu", list->calls.size / sizeof(message_call));
    json spelled = {
        .text = arguments->data, .size = (uint32_t)arguments->size, .type = JSON_STRING};
    messages_add_call(list, messages_keep(list, id, strlen(id)), name, &spelled);
}

static bool keep_reply(infer_chat *chat) {
    message_list *list = &chat->messages;
    const buffer *events = &chat->reply->events;
    size_t n_before = messages_count(list);
    buffer arguments = {.heap = chat->heap};
    text_span name = {0};
    messages_open(list, ROLE_ASSISTANT, (int)n_before);
    for (size_t at = 0; at < events->size;) {
        queued_event event;
        const char *text = read_event(events, &at, &event);
        switch (event.kind) {
        case REPLY_REASONING: buffer_add(&list->reasoning, text, event.size); break;
        case REPLY_CONTENT: buffer_add(&list->content, text, event.size); break;
        case REPLY_CALL_START:
            name = messages_keep(list, text, event.size);
            arguments.size = 0;
            break;
        case REPLY_ARGUMENTS: buffer_add(&arguments, text, event.size); break;
        case REPLY_CALL_END: keep_call(list, name, &arguments); break;
        }
    }
    bool ok = arguments.failed ? FAILURE_MEMORY(&chat->error) : messages_finish(list, &chat->error);
    if (!ok) messages_truncate(list, n_before);
    buffer_free(&arguments);
    return ok;
}

// ---- Beginning

// In a dialect without calls, they would come back as text, and the caller would never run them.
static bool check_calls_are_known(infer_chat *chat) {
    return !chat->reply->request.rules.tools || chat->format.dialect->call_open ||
           FAILURE(&chat->error, INFER_ERROR_UNSUPPORTED,
                   "tools: the chat template has a form of tool call that infer does not know");
}

static bool make_turn(infer_chat *chat) {
    open_reply *r = chat->reply;
    if (!chat->vocabulary && turn_needs_vocabulary(&r->request, &chat->format)) {
        chat->vocabulary = grammar_vocabulary_new(chat->model, chat->heap, &chat->error);
        if (!chat->vocabulary) return false;
    }
    int n_ctx = chat->session_options.n_ctx;
    turn_options options = {
        .format = &chat->format,
        .model = chat->model,
        .vocabulary = chat->vocabulary,
        .request = &r->request,
        .prompt = &r->prompt,
        .n_ctx = n_ctx ? n_ctx : infer_model_describe(chat->model)->n_ctx,
        .hook = queue_event,
        .user = &r->events,
    };
    prompt_options making = {.format = &chat->format, .model = chat->model};
    return prompt_make(&r->prompt, &r->request, &making, &chat->error) &&
           turn_open(&r->turn, &options, &chat->error);
}

static bool begin_reply(infer_chat *chat) {
    if (!chat->format.parsed && !settings_open_format(chat, chat->settings, &chat->format))
        return false;
    if (!infer_chat_session(chat, NULL)) return false;
    open_reply *r = chat->reply = heap_zeroed(chat->heap, 1, sizeof *r);
    if (!r) return FAILURE_MEMORY(&chat->error);
    r->events.heap = chat->heap;
    if (!settings_read(chat, chat->settings, &r->request) || !check_calls_are_known(chat) ||
        !make_turn(chat))
        return false;
    const token_prompt *p = &r->prompt;
    int n_reused = infer_session_prepare(chat->session, p->tokens.ids, p->tokens.count, p->marks,
                                         p->n_marks, &chat->error);
    if (n_reused < 0) return false;
    chat->n_reused = n_reused;
    r->sampler = infer_sampler_new(chat->model, &r->turn.sampling, &chat->error);
    return r->sampler != NULL;
}

// ---- Going on, and ending

static bool end_reply(infer_chat *chat, bool is_cut) {
    open_reply *r = chat->reply;
    turn_end end;
    if (!turn_finish(&r->turn, is_cut, &end, &chat->error)) return false;
    if (r->events.failed) return FAILURE_MEMORY(&chat->error);
    chat->was_cut = end == END_AT_LIMIT;
    r->has_ended = true;
    return keep_reply(chat);
}

static bool generate_token(infer_chat *chat) {
    open_reply *r = chat->reply;
    infer_token token = infer_session_generate(chat->session, r->sampler, &chat->error);
    if (token < 0) return false;
    turn_take(&r->turn, token);
    if (r->events.failed) return FAILURE_MEMORY(&chat->error);
    if (infer_token_flags(chat->model, token) & INFER_TOKEN_STOP) return end_reply(chat, false);
    bool is_cut = r->turn.n_taken == r->turn.n_max;
    return !(is_cut || turn_is_over(&r->turn)) || end_reply(chat, is_cut);
}

void reply_drop(infer_chat *chat) {
    open_reply *r = chat->reply;
    chat->text_size = 0;
    if (!r) return;
    infer_sampler_free(r->sampler);
    turn_close(&r->turn);
    prompt_free(&r->prompt);
    chat_request_free(&r->request);
    buffer_free(&r->events);
    heap_free(chat->heap, r);
    chat->reply = NULL;
}

static bool can_resume(const infer_chat *chat) {
    infer_status code = chat->error.code;
    return chat->reply && chat->reply->sampler &&
           (code == INFER_ERROR_CANCELLED || code == INFER_ERROR_NETWORK ||
            code == INFER_ERROR_DEVICE);
}

infer_chat_event infer_chat_next(infer_chat *chat, infer_error *error) {
    if (!chat) {
        failure_set(error, INFER_ERROR_ARGUMENT, "the chat is NULL");
        return INFER_CHAT_FAILED;
    }
    chat->text_size = 0;
    for (bool ok = chat->reply || begin_reply(chat); ok; ok = generate_token(chat)) {
        infer_chat_event event = show_event(chat);
        if (event != INFER_CHAT_END) return event;
        if (!chat->reply->has_ended) continue;
        reply_drop(chat);
        return INFER_CHAT_END;
    }
    if (!can_resume(chat)) reply_drop(chat);
    chat_report(chat, false, error);
    return INFER_CHAT_FAILED;
}

bool infer_chat_stop(infer_chat *chat, infer_error *error) {
    if (!chat) return BAD_REQUEST(error, "the chat is NULL");
    const open_reply *r = chat->reply;
    bool ok = !r || r->has_ended || !r->turn.n_taken || end_reply(chat, true);
    reply_drop(chat);
    return chat_report(chat, ok, error);
}

const char *infer_chat_text(const infer_chat *chat, size_t *size) {
    if (size) *size = chat ? chat->text_size : 0;
    return chat && chat->text_size ? chat->text : "";
}

bool infer_chat_was_cut(const infer_chat *chat) { return chat && chat->was_cut; }

int infer_chat_n_reused(const infer_chat *chat) { return chat ? chat->n_reused : 0; }

// ==== examples/chat/settings.c
// settings.c: a chat's settings and tools. They are kept as one JSON object, which is read as the
// server reads a request. A change is tried on a copy, so one that fails changes nothing.

#include <string.h>

static const char *const setting_names[] = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "enable_thinking",
    "reasoning_effort",
    "reasoning_budget",
    "reasoning_budget_message",
    "chat_template",
    "chat_template_kwargs",
};

// ---- Reading

bool settings_read(infer_chat *chat, const json *settings, chat_request *r) {
    request_defaults defaults = {.sampling = sampling_of_model(chat->model, NULL)};
    *r = chat_request_begin(&defaults, chat->heap);
    r->messages = &chat->messages;
    return request_read_output(r, settings, &defaults, chat->model, &chat->error) &&
           request_read_tools(r, settings, &chat->error) &&
           request_read_thinking(r, settings, &chat->error);
}

bool settings_open_format(infer_chat *chat, const json *settings, chat_format *f) {
    const json *given = json_field(settings, "chat_template");
    const char *source = given ? json_string(given, NULL) : chat_format_of_model(chat->model);
    if (given && !source) return BAD_REQUEST(&chat->error, "chat_template must be a string");
    if (json_equals(given, "chatml")) source = NULL;
    if (given && source && !strchr(source, '{'))
        return BAD_REQUEST(&chat->error, "chat_template must be Jinja, or \"chatml\"");
    bool ok = chat_format_open(f, source ? source : CHATML_TEMPLATE, NULL, chat->model, chat->heap,
                               &chat->error);
    if (ok) return true;
    chat_format_close(f);
    failure_prefix(&chat->error,
                   given ? "chat_template"
                         : "the model's chat template, which chat_template can replace");
    return false;
}

// ---- Changing

static bool check_setting_names(infer_chat *chat, const json *changes) {
    for (const json *change = json_first(changes); change; change = json_next(change)) {
        size_t i = 0;
        while (i < LENGTH_OF(setting_names) && strcmp(setting_names[i], change->key) != 0) i++;
        if (i == LENGTH_OF(setting_names))
            return BAD_REQUEST(&chat->error, "there is no setting named \"%.100s\"", change->key);
    }
    return true;
}

static json *merge_settings(infer_chat *chat, const json *changes) {
    buffer text = {.heap = chat->heap};
    buffer_add_string(&text, "{");
    for (size_t i = 0; i < LENGTH_OF(setting_names); i++) {
        const char *name = setting_names[i];
        const json *setting = json_field(json_get(changes, name) ? changes : chat->settings, name);
        if (!setting) continue;
        json_write_comma(&text);
        buffer_format(&text, "\"%s\":", name);
        json_write(&text, setting);
    }
    buffer_add_string(&text, "}");
    return json_parse_buffer(&text, &chat->error);
}

static bool replace_format(infer_chat *chat, const json *settings) {
    chat_format opened = {0};
    if (!settings_open_format(chat, settings, &opened)) return false;
    chat_format_close(&chat->format);
    chat->format = opened;
    return true;
}

// Refuses now a schema that every later reply would refuse.
static bool check_enforceable(infer_chat *chat, const json *schema, bool is_of_arguments) {
    if (!schema) return true;
    shape_store store = {.heap = chat->heap};
    const shape *compiled = schema_check(schema, true, chat->heap, &chat->error)
                                ? shape_compile(&store, schema, NULL, true, &chat->error)
                                : NULL;
    unsigned types = shape_types(compiled, SHAPE_MAX_DEPTH);
    bool ok = compiled && ((is_of_arguments ? types & TYPE_OBJECT : types) ||
                           BAD_REQUEST(&chat->error, "no %s fits the schema",
                                       is_of_arguments ? "object" : "value"));
    shape_store_free(&store);
    return ok;
}

// Takes the changes, which are NULL after a failure to make them.
static bool apply_changes(infer_chat *chat, json *changes) {
    json *merged =
        changes && check_setting_names(chat, changes) ? merge_settings(chat, changes) : NULL;
    chat_request trial = {0};
    bool ok = merged && settings_read(chat, merged, &trial) &&
              (!json_get(changes, "response_format") ||
               check_enforceable(chat, trial.rules.schema, false)) &&
              (!json_get(changes, "chat_template") || replace_format(chat, merged));
    chat_request_free(&trial);
    json_free(changes);
    json_free(ok ? chat->settings : merged);
    if (ok) chat->settings = merged;
    return ok;
}

bool infer_chat_configure(infer_chat *chat, const char *settings, infer_error *error) {
    return chat_can_change(chat, error) &&
           chat_report(chat,
                       apply_changes(chat, chat_parse(chat, settings, JSON_OBJECT, "settings")),
                       error);
}

// ---- Tools

static bool check_tool(infer_chat *chat, const char *name, const char *description) {
    if (!chat_check_text(chat, name, "name") ||
        (description && !chat_check_text(chat, description, "description")))
        return false;
    if (!marker_is_name(name, strlen(name)) || strpbrk(name, WHITESPACE))
        return BAD_REQUEST(&chat->error, "a model cannot call a tool named \"%.200s\"", name);
    return !tool_find(json_get(chat->settings, "tools"), name, strlen(name)) ||
           BAD_REQUEST(&chat->error, "there is a tool named \"%s\" already", name);
}

// The change of settings that adds a tool.
static json *with_tool(infer_chat *chat, const char *name, const char *description,
                       const json *parameters, bool is_strict) {
    buffer text = {.heap = chat->heap};
    buffer_add_string(&text, "{\"tools\":[");
    json_write_items(&text, json_get(chat->settings, "tools"));
    json_write_comma(&text);
    buffer_add_string(&text, "{\"type\":\"function\",\"function\":{\"name\":");
    json_write_string(&text, name, strlen(name));
    if (description) {
        buffer_add_string(&text, ",\"description\":");
        json_write_string(&text, description, strlen(description));
    }
    json_write_after(&text, ",\"parameters\":", parameters);
    buffer_add_string(&text, is_strict ? ",\"strict\":true}}]}" : "}}]}");
    return json_parse_buffer(&text, &chat->error);
}

bool infer_chat_add_tool(infer_chat *chat, const char *name, const char *description,
                         const char *parameters, bool is_strict, infer_error *error) {
    if (!chat_can_change(chat, error)) return false;
    if (!parameters) parameters = "{\"type\":\"object\",\"properties\":{}}";
    json *schema = check_tool(chat, name, description)
                       ? chat_parse(chat, parameters, JSON_OBJECT, "parameters")
                       : NULL;
    bool ok = schema &&
              (is_strict ? check_enforceable(chat, schema, true)
                         : schema_check(schema, false, chat->heap, &chat->error)) &&
              apply_changes(chat, with_tool(chat, name, description, schema, is_strict));
    json_free(schema);
    return chat_report(chat, ok, error);
}

// ==== examples/chat/turn.c
// turn.c: joins the grammar and the budget, which steer the sampler, with the parser and the
// limits, which read what it picked.


#include <string.h>

// ---- Setting up

bool turn_needs_vocabulary(const chat_request *r, const chat_format *f) {
    grammar_options rules = r->rules;
    rules.dialect = f->marked;
    return grammar_is_needed(&rules);
}

static bool open_sampling(chat_turn *t, const turn_options *o, infer_error *error) {
    grammar_options rules = o->request->rules;
    rules.dialect = o->is_raw ? dialect_detect(NULL) : o->format->marked;
    rules.in_reasoning = o->prompt->in_reasoning;
    rules.skips_reasoning = o->prompt->skips_reasoning;
    rules.heap = o->format->heap;
    if (!grammar_new(&t->grammar, o->vocabulary, &rules, error)) return false;
    grammar_attach(t->grammar, &t->sampling);
    if (o->is_raw || !o->request->budget.is_set) return true;
    if (!budget_open(&t->budget, o->request, rules.in_reasoning, o->format, o->model, error))
        return false;
    budget_attach(&t->budget, &t->sampling);
    return true;
}

static bool open_parser(chat_turn *t, const turn_options *o, infer_error *error) {
    const grammar_options *rules = &o->request->rules;
    t->parser = reply_parser_new(&(reply_options){
        .dialect = o->format->marked,
        .tools = rules->choice == TOOL_CHOICE_NONE ? NULL : rules->tools,
        .in_reasoning = o->prompt->in_reasoning,
        .hook = reply_limits_hear,
        .user = &t->limits,
        .json_content = rules->json_content,
        .prefill = o->request->prefill,
        .heap = o->format->heap,
        .trace = o->trace,
        .trace_user = o->trace_user,
    });
    return t->parser || FAILURE_MEMORY(error);
}

bool turn_open(chat_turn *t, const turn_options *options, infer_error *error) {
    const turn_options *o = options;
    const chat_request *r = o->request;
    int n_prompt = o->prompt->tokens.count, room = o->n_ctx - n_prompt;
    *t = (chat_turn){
        .sampling = r->sampling,
        .n_max = r->max_tokens < room ? r->max_tokens : room,
        .limits = {r->stops, r->n_stops, r->rules.single_call, o->hook, o->user,
                   .held.heap = o->format->heap},
        .model = o->model,
        .partial.heap = o->format->heap,
    };
    if (room < 1) // agents know these words, and compact the conversation when they see them
        return FAILURE(error, INFER_ERROR_CONTEXT_FULL,
                       "prompt is too long: %d tokens > %d maximum. This model's maximum context "
                       "length is %d tokens.",
                       n_prompt, o->n_ctx - 1, o->n_ctx);
    return open_sampling(t, o, error) && (o->is_raw || open_parser(t, o, error));
}

void turn_close(chat_turn *t) {
    buffer_free(&t->partial);
    reply_limits_free(&t->limits);
    reply_parser_free(t->parser);
    budget_close(&t->budget);
    grammar_free(t->grammar);
    *t = (chat_turn){0};
}

// ---- From tokens to events

// Passes on the first `size` bytes of a raw reply's text, as content.
static void release_raw(chat_turn *t, size_t size) {
    if (!size) return;
    buffer valid = {.heap = t->partial.heap};
    utf8_add_valid(&valid, t->partial.data, size);
    t->is_out_of_memory |= valid.failed;
    if (!valid.failed) reply_limits_hear(&t->limits, REPLY_CONTENT, valid.data, valid.size);
    t->n_released += valid.size;
    buffer_free(&valid);
    t->partial.size -= size;
    memmove(t->partial.data, t->partial.data + size, t->partial.size);
}

void turn_take(chat_turn *t, infer_token token) {
    t->n_taken++;
    if (t->parser && reply_parser_sees_next_turn(t->parser, token)) {
        t->has_next_turn = true;
    } else if (t->parser) {
        t->n_reasoning += reply_parser_is_reasoning(t->parser);
        t->is_out_of_memory |= !reply_parser_feed_token(t->parser, t->model, token);
    } else if (!(infer_token_flags(t->model, token) & (INFER_TOKEN_STOP | INFER_TOKEN_CONTROL))) {
        size_t size;
        const char *text = infer_token_text(t->model, token, &size);
        buffer_add(&t->partial, text, size);
        t->is_out_of_memory |= t->partial.failed;
        release_raw(t, utf8_whole_size(t->partial.data, t->partial.size));
    }
}

size_t turn_offset(const chat_turn *t) {
    return t->parser ? reply_parser_offset(t->parser) : t->n_released + t->partial.size;
}

bool turn_is_over(const chat_turn *t) {
    return t->limits.is_reached || t->has_next_turn || t->is_out_of_memory;
}

bool turn_finish(chat_turn *t, bool is_cut, turn_end *end, infer_error *error) {
    reply_summary summary = {0};
    is_cut &= !t->has_next_turn;
    release_raw(t, t->partial.size);
    t->is_out_of_memory |= t->parser && !reply_parser_finish(t->parser, is_cut, &summary);
    t->is_out_of_memory |= !reply_limits_finish(&t->limits) || t->budget.is_out_of_memory;
    if (t->limits.is_reached)
        *end = t->limits.stop_string ? END_AT_STOP_STRING : END_IN_CALLS;
    else if (is_cut || summary.has_cut_call)
        *end = END_AT_LIMIT;
    else
        *end = summary.n_calls ? END_IN_CALLS : END_OF_TURN;
    return !t->is_out_of_memory || FAILURE_MEMORY(error);
}

// ==== examples/chat/prompt/template.c
// template.c: turns a request into the variables that chat templates expect, and renders it.


// ==== examples/chat/jinja/render.h
// render.h: renders a parsed template.
//
//     jinja j = jinja_begin(NULL, &error);
//     str output = jinja_render(&j, parsed, variables); // valid, unless j.failed, until
//     jinja_end(&j);
#ifndef JINJA_RENDER_H
#define JINJA_RENDER_H


// ==== examples/chat/jinja/value.h
// value.h: a template's values, which behave as Python's, and the state that pays for them.
// Values live until jinja_end. Failure is sticky: after one, every function returns at once with
// something harmless, so callers check `failed` only where they loop.
#ifndef JINJA_VALUE_H
#define JINJA_VALUE_H


#include <time.h>

typedef struct jinja_limits {
    size_t depth;  // of statements, expressions, calls and values within each other
    size_t steps;  // each is about an expression, an item of a list or 8 bytes of text
    size_t text;   // bytes of the output, and of any string
    size_t memory; // bytes
} jinja_limits;

// A string knows who supplied each of its bytes.
typedef struct str {
    const char *data;
    const char *origins; // a byte_origin for each byte; NULL: all are ORIGIN_REQUEST
    size_t size;
    struct builder *source; // if not NULL, a string that ends where this does can grow in place
} str;

typedef struct builder {
    char *data, *origins;
    size_t size, capacity;
} builder;

// A list only grows, so its slices share its items. A dict is a list of keys and values in turn.
typedef struct list {
    struct value *items; // NULL in a range, which is first, first + stride and so on
    size_t count, capacity;
    int64_t first, stride;
} list;

typedef enum value_type {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
} value_type;

typedef struct value {
    value_type type;
    union {
        str text;        // of a string; of what is undefined, its name
        int64_t integer; // booleans too
        struct {
            double real;
            const char *digits; // if it stands for an integer beyond 64 bits
        };
        struct {
            list *list;
            size_t index; // of a loop
        };
        struct {
            const struct node *macro;
            struct scope *scope;
        };
        struct {
            const struct builtin *builtin;
            const struct value *self; // of a method
        };
    };
} value;

// The items of a list, from `first` to before `end`, that have failed the test of a search loop.
typedef struct searched_items {
    const struct node *loop;
    const value *first, *end;
    bool is_unsure; // a namespace has been read, so the test may give another result next time
} searched_items;

typedef struct jinja {
    const heap_hooks *heap; // set it, if at all, before anything is made
    const struct tm *now;   // for strftime_now; NULL: the clock's
    byte_origin tag_origin; // the least that text must have for a search to find a tag in it

    jinja_limits limits, used;
    searched_items searched; // by the last such loop; forgotten when a list or a dict may change
    struct chunk *chunks;
    buffer documents;           // of the json roots that values point into
    list spare;                 // stands in for one that there was no memory for
    int line;                   // for messages; 0: none
    bool failed, is_over_limit; // the second: it failed for want of steps, text or memory
    infer_error *error;
} jinja;

// ---- The state

// NULL limits are those in docs/templates.md.
CHAT_PRIVATE jinja jinja_begin(const jinja_limits *limits, infer_error *error);
CHAT_PRIVATE void jinja_end(jinja *j);

// Keeps the first failure, and puts the line before it. Returns an undefined value.
CHAT_PRIVATE value jinja_fail(jinja *j, infer_status code, const char *pattern, ...) UTIL_PRINTF(3);
#define JINJA_WRONG(j, ...) jinja_fail(j, INFER_ERROR_ARGUMENT, __VA_ARGS__)

// The failure of a rendering that is too large.
#define JINJA_OVER(j, ...) ((j)->is_over_limit |= !(j)->failed, JINJA_WRONG(j, __VA_ARGS__))

// The failure of an operation that cannot take `v`: "cannot `action` a list".
CHAT_PRIVATE value jinja_refuse(jinja *j, const char *action, value v);

CHAT_PRIVATE bool jinja_budget(jinja *j, size_t count, size_t size); // counts memory from elsewhere
CHAT_PRIVATE void *jinja_allocate(jinja *j, size_t count, size_t size); // zeroed, or NULL
CHAT_PRIVATE bool jinja_spend(jinja *j, size_t steps);
CHAT_PRIVATE bool
jinja_enter(jinja *j); // one step, and a level of depth for jinja_leave to give back
CHAT_PRIVATE void jinja_leave(jinja *j);

// ---- Strings. Places are in bytes.

#define STR_ARGS(s) (s).size < 60 ? (int)(s).size : 60, (s).data // for "%.*s" in messages

CHAT_PRIVATE str str_of(const char *text);            // not a copy, and not the template's own
CHAT_PRIVATE str str_own(jinja *j, const char *text); // a copy, with a NUL after it
CHAT_PRIVATE str str_from(jinja *j, str s, byte_origin origin); // a copy, with a NUL after it
CHAT_PRIVATE str str_slice(str s, size_t start, size_t end);
CHAT_PRIVATE str str_join(jinja *j, str left, str right);
CHAT_PRIVATE bool str_is(str s, const char *text);

// Whether `part` is a tag, such as <think>, which `s` spells at `at` but only as text. A template
// that looks for its tags must not take a user's words for them.
CHAT_PRIVATE bool str_only_quotes(const jinja *j, str s, size_t at, str part);

// The place of the first `part` from `start` on that is not only quoted, or SIZE_MAX.
CHAT_PRIVATE size_t str_find(jinja *j, str s, str part, size_t start);

// The character at *at, which moves past it. Any bytes decode to something.
CHAT_PRIVATE uint32_t str_next(str s, size_t *at);

// Drops `characters`, or white space if that is NULL, from the ends named.
enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 };
CHAT_PRIVATE str str_strip(jinja *j, str s, const str *characters, int ends);
CHAT_PRIVATE bool is_white_space(uint32_t code);

CHAT_PRIVATE void builder_add(jinja *j, builder *b, str s);
CHAT_PRIVATE void builder_add_code(jinja *j, builder *b, uint32_t code, byte_origin origin);
CHAT_PRIVATE value builder_value(const builder *b);

// ---- Lists and dicts

CHAT_PRIVATE value list_at(const list *l, size_t index);
CHAT_PRIVATE void list_add(jinja *j, list *l, value item);
CHAT_PRIVATE void list_add_all(jinja *j, list *l, const list *items);
CHAT_PRIVATE list list_slice(const list *l, size_t start, size_t end);

CHAT_PRIVATE value *dict_find(jinja *j, const list *dict, value key); // NULL if it is not there
CHAT_PRIVATE value dict_get(jinja *j, value dict,
                            const char *key); // undefined if not, or if it is no dict
CHAT_PRIVATE void dict_set(jinja *j, list *dict, value key, value item);

// Returns a copy in the order of the keys, which may repeat. Equal ones keep their order.
CHAT_PRIVATE list dict_sorted(jinja *j, const list *dict, bool reverse);

// ---- Values

#define VALUE_OF_NONE ((value){.type = VALUE_NONE})

CHAT_PRIVATE value value_undefined(str name);
CHAT_PRIVATE value value_boolean(bool truth);
CHAT_PRIVATE value value_integer(int64_t integer);
CHAT_PRIVATE value value_real(double real);
CHAT_PRIVATE value value_string(str s);
CHAT_PRIVATE value value_container(jinja *j, value_type type, list items);
CHAT_PRIVATE value value_from_json(jinja *j,
                                   const json *source);  // its strings point into the source
CHAT_PRIVATE value value_parse_json(jinja *j, str text); // undefined if it is not JSON

CHAT_PRIVATE bool value_is_number(value v);
CHAT_PRIVATE bool value_is_list(value v); // or tuple
CHAT_PRIVATE bool value_truth(value v);
CHAT_PRIVATE double value_as_real(value v);
CHAT_PRIVATE const char *value_type_name(value v); // "a list"

// These fail on a value of the wrong type.
CHAT_PRIVATE str value_as_str(jinja *j, value v);
CHAT_PRIVATE int64_t value_as_integer(jinja *j, value v);
CHAT_PRIVATE size_t value_length(jinja *j, value v);
CHAT_PRIVATE list value_items(jinja *j, value v); // what a loop takes: items, keys or characters

CHAT_PRIVATE bool value_equal(jinja *j, value a, value b);
CHAT_PRIVATE bool value_less(jinja *j, value a, value b);

// ---- Printing, in print.c

typedef struct json_style {
    const str *indent; // NULL: one line
    str comma, colon;
    bool ascii, sorted;
} json_style;

CHAT_PRIVATE str value_text(jinja *j, value v); // Python's str()
CHAT_PRIVATE value value_to_json(jinja *j, value v, const json_style *style);

#endif

// `variables` is a dict.
CHAT_PRIVATE str jinja_render(jinja *j, const jinja_template *parsed, list variables);

#endif

#include <string.h>

static void set_key(jinja *j, list *dict, const char *key, value v) {
    dict_set(j, dict, value_string(str_of(key)), v);
}

static bool is_word(value v, const char *word) {
    return v.type == VALUE_STRING && str_is(v.text, word);
}

// ---- Messages

// Some templates make a control token of a role, as in '<|' + role + '|>'.
static void trust_role(jinja *j, value message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool"};
    for (size_t i = 0; i < LENGTH_OF(roles); i++)
        if (is_word(dict_get(j, message, "role"), roles[i]))
            set_key(j, message.list, "role", value_string(str_own(j, roles[i])));
}

// The markers have already been parsed out of a rewritten reply, so a tag that remains was only
// quoted. The exception is the pair around reasoning that a client has put back into the content.
static str reply_text(jinja *j, str text, bool is_rewritten) {
    static const char open[] = "<think>", close[] = "</think>";
    if (!is_rewritten) return str_from(j, text, ORIGIN_REPLY);
    str start = str_strip(j, text, NULL, STRIP_LEFT);
    if (start.size < strlen(open) || memcmp(start.data, open, strlen(open)) != 0) return text;

    size_t thought = text.size - start.size + strlen(open);
    const char *found = bytes_find(start.data, start.size, close, strlen(close));
    size_t thought_end = found ? (size_t)(found - text.data) : text.size;
    size_t answer = found ? thought_end + strlen(close) : text.size;
    builder whole = {0};
    builder_add(j, &whole, str_from(j, str_slice(text, 0, thought), ORIGIN_REPLY));
    builder_add(j, &whole, str_slice(text, thought, thought_end));
    builder_add(j, &whole, str_from(j, str_slice(text, thought_end, answer), ORIGIN_REPLY));
    builder_add(j, &whole, str_slice(text, answer, text.size));
    return builder_value(&whole).text;
}

static void mark_reply(jinja *j, value message, bool is_rewritten) {
    static const char *const keys[] = {"content", "reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < LENGTH_OF(keys); i++) {
        value given = dict_get(j, message, keys[i]);
        if (given.type == VALUE_STRING)
            set_key(j, message.list, keys[i],
                    value_string(reply_text(j, given.text, is_rewritten)));
    }
}

// Every template takes a string, but many fail on null or on a list of text parts, or print "None".
static void flatten_content(jinja *j, value message, bool is_reply, bool is_rewritten) {
    value content = dict_get(j, message, "content");
    if (content.type > VALUE_NONE && content.type != VALUE_LIST) return;
    builder whole = {0};
    for (size_t i = 0; content.type == VALUE_LIST && i < content.list->count; i++) {
        value part = list_at(content.list, i), text = dict_get(j, part, "text");
        value type = dict_get(j, part, "type");
        if (text.type != VALUE_STRING) return;
        if (is_word(type, "text"))
            builder_add(j, &whole, is_reply ? reply_text(j, text.text, is_rewritten) : text.text);
        else if (is_rewritten && is_word(type, "markup"))
            builder_add(j, &whole, str_from(j, text.text, ORIGIN_TEMPLATE));
        else if (is_rewritten && is_word(type, "data"))
            builder_add(j, &whole, text.text);
        else
            return;
    }
    set_key(j, message.list, "content", builder_value(&whole));
}

// Clients send a call's arguments as JSON in a string, and templates loop over an object.
static void parse_arguments(jinja *j, value message) {
    value calls = dict_get(j, message, "tool_calls");
    for (size_t i = 0; calls.type == VALUE_LIST && i < calls.list->count && !j->failed; i++) {
        value function = dict_get(j, list_at(calls.list, i), "function");
        value given = dict_get(j, function, "arguments");
        if (given.type != VALUE_STRING) continue;
        value parsed = value_parse_json(j, given.text.size ? given.text : str_of("{}"));
        if (parsed.type == VALUE_DICT) set_key(j, function.list, "arguments", parsed);
    }
}

static value convert_messages(jinja *j, const json *source, bool is_rewritten) {
    if (!json_is(source, JSON_ARRAY)) return JINJA_WRONG(j, "messages must be a list");
    value messages = value_from_json(j, source);
    for (size_t i = 0; i < messages.list->count && !j->failed; i++) {
        value message = list_at(messages.list, i);
        if (dict_get(j, message, "role").type != VALUE_STRING)
            return JINJA_WRONG(j, "messages[%zu] must be an object with a role", i);
        trust_role(j, message);
        bool is_reply = is_word(dict_get(j, message, "role"), "assistant");
        if (is_reply) mark_reply(j, message, is_rewritten);
        flatten_content(j, message, is_reply, is_rewritten);
        parse_arguments(j, message);
    }
    return messages;
}

// ---- Variables

static void set_kwargs(jinja *j, list *variables, const json *kwargs) {
    value given = value_from_json(j, kwargs);
    if (given.type == VALUE_NONE) return;
    if (given.type != VALUE_DICT) JINJA_WRONG(j, "chat_template_kwargs must be an object");
    for (size_t i = 0; !j->failed && i < given.list->count; i += 2)
        dict_set(j, variables, given.list->items[i], given.list->items[i + 1]);
}

static list read_variables(jinja *j, const infer_model *model, const template_input *input) {
    list variables = {0};
    const infer_model_info *info = model ? infer_model_describe(model) : NULL;
    const char *bos = info ? infer_token_text(model, info->bos, NULL) : "";
    const char *eos = info ? infer_token_text(model, info->eos, NULL) : "";
    set_key(j, &variables, "bos_token", value_string(str_own(j, bos)));
    set_key(j, &variables, "eos_token", value_string(str_own(j, eos)));
    set_key(j, &variables, "documents", VALUE_OF_NONE);

    set_kwargs(j, &variables, input->default_kwargs);
    if (input->thinking != THINKING_AUTO) {
        value is_on = value_boolean(input->thinking == THINKING_ON);
        set_key(j, &variables, "enable_thinking", is_on);
        set_key(j, &variables, "thinking", is_on); // Kimi's and DeepSeek's name for it
    }
    set_kwargs(j, &variables, input->kwargs);

    value tools = value_from_json(j, input->tools);
    if (tools.type != VALUE_NONE && tools.type != VALUE_LIST)
        JINJA_WRONG(j, "tools must be a list");
    if (!value_truth(tools))
        tools = input->wants_tool_list ? value_container(j, VALUE_LIST, (list){0}) : VALUE_OF_NONE;
    set_key(j, &variables, "tools", tools);
    set_key(j, &variables, "messages", convert_messages(j, input->messages, input->is_rewritten));
    set_key(j, &variables, "add_generation_prompt", value_boolean(!input->no_generation_prompt));
    return variables;
}

bool chat_render(chat_prompt *prompt, const jinja_template *parsed, const infer_model *model,
                 const template_input *input, infer_error *error) {
    jinja j = jinja_begin(NULL, error);
    if (input->memory_limit) j.limits.memory = input->memory_limit;
    if (input->step_limit) j.limits.steps = input->step_limit;
    j.heap = prompt->text.heap = prompt->origins.heap = prompt->source.heap = input->heap;
    j.now = input->now;
    j.tag_origin = ORIGIN_REPLY;
    list variables = read_variables(&j, model, input);
    if (!j.failed) {
        str output = jinja_render(&j, parsed, variables);
        if (j.failed) failure_prefix(error, "the chat template");
        buffer_add(&prompt->text, output.data, output.size);
        buffer_add(&prompt->origins, output.origins, output.size);
        buffer_add_string(&prompt->source, jinja_source(parsed));
    }
    bool ok = !j.failed && chat_prompt_check(prompt, error);
    if (!ok) chat_prompt_free(prompt);
    prompt->is_over_limit = j.is_over_limit;
    jinja_end(&j);
    return ok;
}

void chat_prompt_add(chat_prompt *prompt, const char *text, size_t size, byte_origin origin) {
    buffer_add(&prompt->text, text, size);
    buffer_add(&prompt->origins, text, size);
    if (!prompt->origins.failed)
        memset(prompt->origins.data + prompt->origins.size - size, (int)origin, size);
}

bool chat_prompt_check(const chat_prompt *prompt, infer_error *error) {
    return !(prompt->text.failed || prompt->origins.failed || prompt->source.failed) ||
           FAILURE_MEMORY(error);
}

void chat_prompt_free(chat_prompt *prompt) {
    buffer_free(&prompt->text);
    buffer_free(&prompt->origins);
    buffer_free(&prompt->source);
}

// ==== examples/chat/jinja/builtins.c
// builtins.c: finds and calls builtins, and has the tests, the functions, and the filters
// that take any value.

// ==== examples/chat/jinja/builtins.h
// builtins.h: the operators, filters, tests, methods and functions that templates can use.
#ifndef JINJA_BUILTINS_H
#define JINJA_BUILTINS_H


// ---- Operators, in operators.c

typedef enum operation {
    OP_EQUAL,
    OP_UNEQUAL,
    OP_LESS,
    OP_AT_MOST,
    OP_GREATER,
    OP_AT_LEAST,
    OP_IN,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_DIVIDE,
    OP_FLOOR_DIVIDE,
    OP_REMAINDER,
    OP_POWER,
    OP_JOIN,
    OP_AND, // these two are the renderer's, as they may skip an operand
    OP_OR,
} operation;

CHAT_PRIVATE value value_operate(jinja *j, operation op, value a, value b);
CHAT_PRIVATE value value_attribute(jinja *j, value v, str name); // v.name
CHAT_PRIVATE value value_item(jinja *j, value v, value key);     // v[key]
CHAT_PRIVATE value value_slice(jinja *j, value v, value start, value end, value stride);

// ---- Calls

typedef enum builtin_role {
    AS_FILTER = 1 << 0,
    AS_TEST = 1 << 1,
    AS_FUNCTION = 1 << 2,
    OF_STRING = 1 << 3, // a method
    OF_LIST = 1 << 4,
    OF_DICT = 1 << 5,
    OF_LOOP = 1 << 6,
    AS_METHOD = OF_STRING | OF_LIST | OF_DICT | OF_LOOP,
} builtin_role;

typedef struct call_arguments {
    list positional, named; // the second is a dict
} call_arguments;

typedef struct call {
    jinja *j;
    value self;          // what is filtered or tested, or has the method
    value at[4];         // in the order of the parameters; zeroed if not given
    call_arguments rest; // all of them, for a builtin that has no list of parameters
    int variant;
} call;

typedef struct builtin {
    const char *name;
    value (*function)(const call *c);
    const char *parameters; // separated by spaces; NULL: it takes any
    unsigned roles;
    int variant; // for a function that serves several rows
} builtin;

// Each table ends with a row that has no name.
CHAT_PRIVATE const builtin *string_builtins(void);
CHAT_PRIVATE const builtin *list_builtins(void);

CHAT_PRIVATE const builtin *builtin_find(str name, unsigned roles); // NULL if there is none
CHAT_PRIVATE value builtin_call(jinja *j, const builtin *b, value self,
                                const call_arguments *given);

CHAT_PRIVATE bool is_omitted(value argument);
CHAT_PRIVATE bool is_given(value argument); // and is neither none nor undefined

// ---- What the files of builtins share

typedef enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITAL,
    CASE_TITLE, // Python's: a word is a run of letters
    CASE_WORDS, // jinja2's: a word follows white space, a hyphen or an opening bracket
} letter_case;

CHAT_PRIVATE value str_change_case(jinja *j, str s, letter_case wanted);
CHAT_PRIVATE value str_percent(jinja *j, str pattern, value operand); // pattern % operand
CHAT_PRIVATE value date_format_now(const call *c);

#endif

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool is_given(value argument) { return argument.type > VALUE_NONE; }

// Unlike any undefined value that a template makes, it has no name at all.
bool is_omitted(value argument) { return argument.type == VALUE_UNDEFINED && !argument.text.data; }

// ---- Tests

#define TYPE(name) (1 << VALUE_##name)
enum {
    SEQUENCES = TYPE(UNDEFINED) | TYPE(STRING) | TYPE(LIST) | TYPE(TUPLE) | TYPE(DICT),
};

static value has_type(const call *c) { return value_boolean(c->variant >> c->self.type & 1); }
static value compares(const call *c) { return value_operate(c->j, c->variant, c->self, c->at[0]); }

static value is_constant(const call *c) {
    return value_boolean(c->self.type == VALUE_BOOLEAN && c->self.integer == c->variant);
}

static value is_same(const call *c) {
    value a = c->self, b = c->at[0];
    if (a.type != b.type) return value_boolean(false);
    return value_boolean(a.type == VALUE_LIST || a.type == VALUE_DICT ? a.list == b.list
                                                                      : value_equal(c->j, a, b));
}

static value leaves_remainder(const call *c) {
    value divisor = is_omitted(c->at[0]) ? value_integer(2) : c->at[0];
    value rest = value_operate(c->j, OP_REMAINDER, c->self, divisor);
    return value_operate(c->j, OP_EQUAL, rest, value_integer(c->variant));
}

// ---- Filters

static value with_default(const call *c) {
    bool stays = value_truth(c->at[1]) ? value_truth(c->self) : c->self.type != VALUE_UNDEFINED;
    return stays ? c->self : is_omitted(c->at[0]) ? value_string(str_of("")) : c->at[0];
}

static value to_string(const call *c) { return value_string(value_text(c->j, c->self)); }

static bool to_double(jinja *j, value v, double *real) {
    if (v.type == VALUE_UNDEFINED) jinja_refuse(j, "take a number from", v);
    if (value_is_number(v)) *real = value_as_real(v);
    if (v.type != VALUE_STRING) return value_is_number(v);
    str s = str_strip(j, v.text, NULL, STRIP_BOTH);
    char text[128];
    const char *end;
    if (s.size >= sizeof text || !jinja_spend(j, 10)) return false;
    snprintf(text, sizeof text, "%.*s", (int)s.size, s.data);
    *real = real_read(text, &end);
    return s.size && (size_t)(end - text) == s.size && !strchr(text, '(');
}

static value to_real(const call *c) {
    double real = 0;
    if (to_double(c->j, c->self, &real)) return value_real(real);
    return is_omitted(c->at[0]) ? value_real(0) : c->at[0];
}

static value to_integer(const call *c) {
    double real = 0;
    if (c->self.type == VALUE_INTEGER) return c->self;
    if (!to_double(c->j, c->self, &real) || !isfinite(real))
        return is_omitted(c->at[0]) ? value_integer(0) : c->at[0];
    if (fabs(real) < 0x1p53) return value_integer((int64_t)real);
    return jinja_fail(c->j, INFER_ERROR_UNSUPPORTED, "int is not supported beyond 53 bits");
}

static value absolute(const call *c) {
    bool is_negative = value_less(c->j, c->self, value_integer(0));
    return value_operate(c->j, OP_MULTIPLY, c->self, value_integer(is_negative ? -1 : 1));
}

// Hugging Face's, which is json.dumps, and not jinja2's own.
static value to_json(const call *c) {
    jinja *j = c->j;
    json_style style = {NULL, str_of(", "), str_of(": "), value_truth(c->at[0]),
                        value_truth(c->at[3])};
    value indent = c->at[1];
    if (is_given(indent)) {
        if (indent.type != VALUE_STRING)
            indent = value_operate(j, OP_MULTIPLY, value_string(str_of(" ")), indent);
        if (j->failed) return indent;
        style.indent = &indent.text;
        style.comma = str_of(",");
    }
    if (is_given(c->at[2])) {
        style.comma = value_as_str(j, value_item(j, c->at[2], value_integer(0)));
        style.colon = value_as_str(j, value_item(j, c->at[2], value_integer(1)));
    }
    return value_to_json(j, c->self, &style);
}

// Not in jinja2, but templates that were adapted for other runtimes use it.
static value from_json(const call *c) {
    value v = value_parse_json(c->j, value_as_str(c->j, c->self));
    return v.type != VALUE_UNDEFINED ? v : JINJA_WRONG(c->j, "the text for from_json is not JSON");
}

// ---- Functions

static value make_dict(const call *c) {
    list entries = {0};
    for (size_t i = 0; i < c->rest.positional.count; i++) {
        value source = list_at(&c->rest.positional, i);
        if (i || source.type != VALUE_DICT) return jinja_refuse(c->j, "take keys from", source);
        list_add_all(c->j, &entries, source.list);
    }
    const list *named = &c->rest.named;
    for (size_t i = 0; i < named->count; i += 2)
        dict_set(c->j, &entries, named->items[i], named->items[i + 1]);
    return value_container(c->j, c->variant, entries);
}

// The most is that of jinja2's sandbox.
static value make_range(const call *c) {
    enum { MOST = 100000 };
    jinja *j = c->j;
    bool has_start = !is_omitted(c->at[1]);
    int64_t start = has_start ? value_as_integer(j, c->at[0]) : 0, span;
    int64_t end = value_as_integer(j, c->at[has_start]);
    int64_t step = is_omitted(c->at[2]) ? 1 : value_as_integer(j, c->at[2]);
    if (!step) return JINJA_WRONG(j, "a range cannot have a step of 0");
    if (step > 0 ? end <= start : end >= start) return value_container(j, VALUE_LIST, (list){0});
    bool is_wide = __builtin_sub_overflow(end, start, &span);
    int64_t last = is_wide ? MOST : (span - (step > 0 ? 1 : -1)) / step;
    if (last >= MOST) return JINJA_OVER(j, "a range has at most %d items", MOST);
    return value_container(j, VALUE_LIST,
                           (list){.count = (size_t)last + 1, .first = start, .stride = step});
}

static value raise_exception(const call *c) {
    str message = value_text(c->j, c->at[0]);
    return JINJA_WRONG(c->j, "%.*s", (int)message.size, message.data);
}

static const builtin general_builtins[] = {
    {"defined", has_type, "", AS_TEST, ~TYPE(UNDEFINED)},
    {"undefined", has_type, "", AS_TEST, TYPE(UNDEFINED)},
    {"none", has_type, "", AS_TEST, TYPE(NONE)},
    {"boolean", has_type, "", AS_TEST, TYPE(BOOLEAN)},
    {"integer", has_type, "", AS_TEST, TYPE(INTEGER)},
    {"float", has_type, "", AS_TEST, TYPE(REAL)},
    {"number", has_type, "", AS_TEST, TYPE(BOOLEAN) | TYPE(INTEGER) | TYPE(REAL)},
    {"string", has_type, "", AS_TEST, TYPE(STRING)},
    {"mapping", has_type, "", AS_TEST, TYPE(DICT)},
    {"sequence", has_type, "", AS_TEST, SEQUENCES},
    {"iterable", has_type, "", AS_TEST, SEQUENCES | TYPE(LOOP)},
    {"callable", has_type, "", AS_TEST, TYPE(UNDEFINED) | TYPE(LOOP) | TYPE(MACRO) | TYPE(BUILTIN)},
    {"true", is_constant, "", AS_TEST, true},
    {"false", is_constant, "", AS_TEST, false},
    {"sameas", is_same, "other", AS_TEST, 0},
    {"even", leaves_remainder, "", AS_TEST, 0},
    {"odd", leaves_remainder, "", AS_TEST, 1},
    {"divisibleby", leaves_remainder, "num", AS_TEST, 0},
    {"eq", compares, "b", AS_TEST, OP_EQUAL},
    {"equalto", compares, "b", AS_TEST, OP_EQUAL},
    {"==", compares, "b", AS_TEST, OP_EQUAL},
    {"ne", compares, "b", AS_TEST, OP_UNEQUAL},
    {"!=", compares, "b", AS_TEST, OP_UNEQUAL},
    {"lt", compares, "b", AS_TEST, OP_LESS},
    {"<", compares, "b", AS_TEST, OP_LESS},
    {"le", compares, "b", AS_TEST, OP_AT_MOST},
    {"<=", compares, "b", AS_TEST, OP_AT_MOST},
    {"gt", compares, "b", AS_TEST, OP_GREATER},
    {">", compares, "b", AS_TEST, OP_GREATER},
    {"ge", compares, "b", AS_TEST, OP_AT_LEAST},
    {">=", compares, "b", AS_TEST, OP_AT_LEAST},
    {"in", compares, "seq", AS_TEST, OP_IN},

    {"default", with_default, "default_value boolean", AS_FILTER, 0},
    {"d", with_default, "default_value boolean", AS_FILTER, 0},
    {"string", to_string, "", AS_FILTER, 0},
    {"safe", to_string, "", AS_FILTER, 0},
    {"float", to_real, "default", AS_FILTER, 0},
    {"int", to_integer, "default", AS_FILTER, 0},
    {"abs", absolute, "", AS_FILTER, 0},
    {"tojson", to_json, "ensure_ascii indent separators sort_keys", AS_FILTER, 0},
    {"from_json", from_json, "", AS_FILTER, 0},

    {"dict", make_dict, NULL, AS_FUNCTION, VALUE_DICT},
    {"namespace", make_dict, NULL, AS_FUNCTION, VALUE_NAMESPACE},
    {"range", make_range, "start stop step", AS_FUNCTION, 0},
    {"raise_exception", raise_exception, "message", AS_FUNCTION, 0},
    {"strftime_now", date_format_now, "format", AS_FUNCTION, 0},
    {0},
};

// ---- Calling

const builtin *builtin_find(str name, unsigned roles) {
    const builtin *const tables[] = {list_builtins(), string_builtins(), general_builtins, NULL};
    for (size_t i = 0; name.size && tables[i]; i++)
        for (const builtin *b = tables[i]; b->name; b++)
            if (b->roles & roles && *b->name == *name.data && str_is(name, b->name)) return b;
    return NULL;
}

value builtin_call(jinja *j, const builtin *b, value self, const call_arguments *given) {
    call c = {.j = j, .self = self, .rest = *given, .variant = b->variant};
    size_t n_bound = 0;
    const char *names = b->parameters;
    for (size_t i = 0; names && *names; i++) {
        str name = {.data = names, .size = strcspn(names, " ")};
        names += name.size + (names[name.size] == ' ');
        const value *argument = i < given->positional.count
                                    ? &given->positional.items[i]
                                    : dict_find(j, &given->named, value_string(name));
        if (argument) c.at[i] = *argument;
        n_bound += argument != NULL;
    }
    if (names && n_bound != given->positional.count + given->named.count / 2)
        return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "%s takes %s%s", b->name,
                          *b->parameters ? "only these arguments: " : "no arguments",
                          b->parameters);
    return jinja_spend(j, 1) ? b->function(&c) : (value){0};
}
#undef TYPE

// ==== examples/chat/jinja/dates.c
// dates.c: strftime_now. It writes what glibc's strftime does in the C locale, on every system and
// whatever the program's locale is.

#include <stdio.h>
#include <string.h>

// localtime is not safe in threads, and mktime is. The first call takes the time in UTC for a local
// time, and the second corrects the error.
static bool date_find_local(struct tm *date) {
    enum { DAY = 24 * 60 * 60 };
    const time_t now = time(NULL);
    *date = (struct tm){
        .tm_year = 70, .tm_mday = 1 + (int)(now / DAY), .tm_sec = (int)(now % DAY), .tm_isdst = -1};
    const time_t guess = mktime(date);
    if (guess == (time_t)-1) return false;
    date->tm_sec += (int)difftime(now, guess);
    return mktime(date) != (time_t)-1;
}

// The pattern that a conversion stands for, or NULL.
static const char *date_expansion(char conversion) {
    switch (conversion) {
    case 'c': return "%a %b %e %H:%M:%S %Y";
    case 'D':
    case 'x': return "%m/%d/%y";
    case 'F': return "%Y-%m-%d";
    case 'r': return "%I:%M:%S %p";
    case 'R': return "%H:%M";
    case 'T':
    case 'X': return "%H:%M:%S";
    default: return NULL;
    }
}

// Writes a conversion with its usual padding. Returns false if there is none of that letter.
static bool date_convert(char *field, size_t capacity, char conversion, const struct tm *date) {
    static const char *const days[] = {"Sunday",   "Monday", "Tuesday", "Wednesday",
                                       "Thursday", "Friday", "Saturday"};
    static const char *const months[] = {"January",   "February", "March",    "April",
                                         "May",       "June",     "July",     "August",
                                         "September", "October",  "November", "December"};
    const bool is_morning = date->tm_hour < 12;
    *field = 0;
    switch (conversion) {
    case 'a': snprintf(field, capacity, "%.3s", days[date->tm_wday]); break;
    case 'A': snprintf(field, capacity, "%s", days[date->tm_wday]); break;
    case 'b':
    case 'h': snprintf(field, capacity, "%.3s", months[date->tm_mon]); break;
    case 'B': snprintf(field, capacity, "%s", months[date->tm_mon]); break;
    case 'p': snprintf(field, capacity, "%s", is_morning ? "AM" : "PM"); break;
    case 'P': snprintf(field, capacity, "%s", is_morning ? "am" : "pm"); break;
    case 'k': snprintf(field, capacity, "%2d", date->tm_hour); break;
    case 'l': snprintf(field, capacity, "%2d", (date->tm_hour + 11) % 12 + 1); break;
    case 's': snprintf(field, capacity, "%lld", (long long)mktime(&(struct tm[]){*date}[0])); break;
    default: // these are standard, and the same in all locales
        if (!conversion || !strchr("CdegGHIjmMnStuUVwWyYzZ%", conversion)) return false;
        if (!strftime(field, capacity, (char[]){'%', conversion, 0}, date)) *field = 0;
    }
    return true;
}

// A flag drops the padding (-), pads with spaces (_) or zeros (0), or makes capitals (^).
static const char *date_apply_flag(char *field, char flag) {
    for (char *c = field; flag == '^' && *c; c++)
        if (*c >= 'a' && *c <= 'z') *c -= 'a' - 'A';
    for (char *c = field; (*c == '0' || *c == ' ') && c[1]; c++) {
        if (flag == '-') field = c + 1;
        if (flag == '_') *c = ' ';
        if (flag == '0') *c = '0';
    }
    return field;
}

// What is not a conversion is written as it stands.
static void date_write(jinja *j, builder *b, const char *pattern, const struct tm *date) {
    for (const char *at = pattern; *at;) {
        const bool has_flag = at[0] == '%' && at[1] && strchr("-_0^", at[1]);
        const char *conversion = at + 1 + has_flag;
        char field[128];
        if (*at == '%' && date_expansion(*conversion)) {
            date_write(j, b, date_expansion(*conversion), date);
        } else if (*at == '%' && date_convert(field, sizeof field, *conversion, date)) {
            builder_add(j, b, str_of(has_flag ? date_apply_flag(field, at[1]) : field));
        } else {
            builder_add(j, b, (str){.data = at++, .size = 1});
            continue;
        }
        at = conversion + 1;
    }
}

value date_format_now(const call *c) {
    str given = value_as_str(c->j, c->at[0]);
    char pattern[256];
    if (given.size >= sizeof pattern) return JINJA_WRONG(c->j, "the time's format is too long");
    snprintf(pattern, sizeof pattern, "%.*s", (int)given.size, given.data);
    struct tm date = c->j->now ? *c->j->now : (struct tm){0};
    if (!c->j->now && !date_find_local(&date)) return JINJA_WRONG(c->j, "cannot tell the time");
    builder b = {0};
    jinja_spend(c->j, 100);
    date_write(c->j, &b, pattern, &date);
    return builder_value(&b);
}

// ==== examples/chat/jinja/expressions.c
// expressions.c: parses expressions by recursive descent, with jinja2's precedence.
// After a failure every token is the end, so each loop stops, and the tree is never used.

// ==== examples/chat/jinja/syntax.h
// syntax.h: a template's tokens, and the tree that the parser makes of them.
#ifndef JINJA_SYNTAX_H
#define JINJA_SYNTAX_H


// ---- Tokens

typedef enum token_kind {
    TOKEN_END,  // of the source, or after a failure
    TOKEN_TEXT, // between tags
    TOKEN_NAME,
    TOKEN_SYMBOL, // "{{", "}}", "{%" and "%}" too, without their - or +
    TOKEN_LITERAL,
} token_kind;

// A copy can read ahead. Start one with its first two fields, and a line of 1.
typedef struct lexer {
    jinja *j;
    str source; // a NUL follows it
    size_t at;
    int line, n_brackets;
    const char *closer; // of the tag that is being read, or NULL

    token_kind kind; // the current token
    str spelling;
    value literal; // text too
} lexer;

// Moves to the next token, and sets j->line to where it starts.
CHAT_PRIVATE void lexer_next(lexer *l);

// ---- The tree. Statements, items and arguments are chained by `next`.

typedef enum node_kind {
    NODE_LITERAL,   // literal
    NODE_NAME,      // literal is the name, here and below
    NODE_CONTAINER, // [a...], (a...) or {a...}, by literal.type
    NODE_ATTRIBUTE, // a.name
    NODE_ITEM,      // a[b]
    NODE_SLICE,     // a[b:c:d]
    NODE_CALL,      // a(b...)
    NODE_BUILTIN,   // a|builtin(b...), or a is builtin(b...)
    NODE_KEYWORD,   // name=a, among arguments or parameters
    NODE_NOT,       // not a
    NODE_OPERATION, // a op b
    NODE_CHOICE,    // b if a else c
    NODE_CAPTURE,   // what the statements a... write

    NODE_OUTPUT, // {{ a }}, or text
    NODE_IF,     // if a: b..., else c...
    NODE_FOR,    // for a in b if e: c..., else d...
    NODE_SET,    // set a = b
    NODE_MACRO,  // macro name(a...): b...
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

typedef struct node {
    node_kind kind;
    int line;
    operation op;
    const builtin *builtin;
    value literal;
    struct node *a, *b, *c, *d, *e, *next;
} node;

struct jinja_template {
    jinja memory;
    str source;
    const node *body;
};

// ---- Parsing

typedef struct parser {
    lexer lexer;
    jinja *j;
    bool in_loop;
    node spare; // stands in for one that there was no memory for
} parser;

CHAT_PRIVATE node *parser_node(parser *p, node_kind kind, node *a, node *b);
CHAT_PRIVATE bool parser_at(const parser *p, const char *spelling); // a name or a symbol
CHAT_PRIVATE bool parser_take(parser *p, const char *spelling);
CHAT_PRIVATE void parser_expect(parser *p, const char *spelling);
CHAT_PRIVATE void parser_fault(parser *p, const char *expected);
CHAT_PRIVATE node *parse_name(parser *p);

CHAT_PRIVATE node *parse_expression(parser *p);
CHAT_PRIVATE node *parse_condition(parser *p); // one without `if` and `else`
CHAT_PRIVATE node *parse_tuple(parser *p,
                               node *(*item)(parser *p));  // one item, or several with commas
CHAT_PRIVATE node *parse_filter(parser *p, node *subject); // from after the bar

#endif

// ---- Tokens

node *parser_node(parser *p, node_kind kind, node *a, node *b) {
    node *n = jinja_allocate(p->j, 1, sizeof *n);
    if (!n) n = &p->spare;
    *n = (node){.kind = kind, .line = p->j->line, .a = a, .b = b};
    return n;
}

static bool lexer_at(const lexer *l, const char *spelling) {
    return (l->kind == TOKEN_NAME || l->kind == TOKEN_SYMBOL) && str_is(l->spelling, spelling);
}

bool parser_at(const parser *p, const char *spelling) {
    return !p->j->failed && lexer_at(&p->lexer, spelling);
}

static bool is_followed_by(const parser *p, const char *spelling) {
    lexer ahead = p->lexer;
    lexer_next(&ahead);
    return lexer_at(&ahead, spelling);
}

bool parser_take(parser *p, const char *spelling) {
    if (!parser_at(p, spelling)) return false;
    lexer_next(&p->lexer);
    return true;
}

void parser_fault(parser *p, const char *expected) {
    if (p->lexer.kind == TOKEN_END)
        jinja_fail(p->j, INFER_ERROR_FORMAT, "expected %s, but the template ends", expected);
    else
        jinja_fail(p->j, INFER_ERROR_FORMAT, "expected %s, not '%.*s'", expected,
                   STR_ARGS(p->lexer.spelling));
}

void parser_expect(parser *p, const char *spelling) {
    if (!parser_take(p, spelling)) parser_fault(p, spelling);
}

node *parse_name(parser *p) {
    node *n = parser_node(p, NODE_NAME, NULL, NULL);
    if (p->lexer.kind != TOKEN_NAME) parser_fault(p, "a name");
    n->literal = value_string(p->j->failed ? str_of("") : p->lexer.spelling);
    lexer_next(&p->lexer);
    return n;
}

// ---- Operands

static node *literal_node(parser *p, value v) {
    node *n = parser_node(p, NODE_LITERAL, NULL, NULL);
    n->literal = v;
    return n;
}

static node *container_node(parser *p, value_type type, node *items) {
    node *n = parser_node(p, NODE_CONTAINER, items, NULL);
    n->literal.type = type;
    return n;
}

// Items with commas between, and perhaps after, through the closer.
static node *parse_items(parser *p, const char *closer, node *(*item)(parser *p)) {
    node *first = NULL;
    for (node **link = &first; !p->j->failed && !parser_at(p, closer);) {
        *link = item(p);
        while (*link && !p->j->failed) link = &(*link)->next;
        if (!parser_take(p, ",")) break;
    }
    parser_expect(p, closer);
    return first;
}

static node *parse_entry(parser *p) {
    node *key = parse_expression(p);
    parser_expect(p, ":");
    key->next = parse_expression(p);
    return key;
}

static node *parse_argument(parser *p) {
    if (parser_at(p, "*") || parser_at(p, "**"))
        jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "unpacking arguments with * is not supported");
    if (p->lexer.kind != TOKEN_NAME || !is_followed_by(p, "=")) return parse_expression(p);
    node *n = parse_name(p);
    parser_expect(p, "=");
    n->kind = NODE_KEYWORD;
    n->a = parse_expression(p);
    return n;
}

node *parse_tuple(parser *p, node *(*item)(parser *p)) {
    node *first = item(p);
    if (!parser_at(p, ",")) return first;
    for (node *last = first; parser_take(p, ","); last = last->next) {
        if (parser_at(p, ")") || parser_at(p, "%}") || parser_at(p, "}}")) break;
        last->next = item(p);
    }
    return container_node(p, VALUE_TUPLE, first);
}

// Strings that follow each other are one.
static node *parse_literal(parser *p) {
    lexer *l = &p->lexer;
    node *n = literal_node(p, l->literal);
    for (lexer_next(l); n->literal.type == VALUE_STRING && l->kind == TOKEN_LITERAL &&
                        l->literal.type == VALUE_STRING;
         lexer_next(l))
        n->literal.text = str_join(p->j, n->literal.text, l->literal.text);
    if (n->literal.type == VALUE_STRING) n->literal.text.source = NULL; // renderings share it
    return n;
}

static node *parse_primary(parser *p) {
    if (parser_take(p, "true") || parser_take(p, "True"))
        return literal_node(p, value_boolean(true));
    if (parser_take(p, "false") || parser_take(p, "False"))
        return literal_node(p, value_boolean(false));
    if (parser_take(p, "none") || parser_take(p, "None")) return literal_node(p, VALUE_OF_NONE);
    if (p->lexer.kind == TOKEN_NAME) return parse_name(p);
    if (p->lexer.kind == TOKEN_LITERAL) return parse_literal(p);
    if (parser_take(p, "["))
        return container_node(p, VALUE_LIST, parse_items(p, "]", parse_expression));
    if (parser_take(p, "{")) return container_node(p, VALUE_DICT, parse_items(p, "}", parse_entry));
    if (!parser_take(p, "(")) {
        parser_fault(p, "an expression");
        return &p->spare;
    }
    node *n =
        parser_at(p, ")") ? container_node(p, VALUE_TUPLE, NULL) : parse_tuple(p, parse_expression);
    parser_expect(p, ")");
    return n;
}

// ---- What follows an operand

static node *parse_bound(parser *p) {
    return parser_at(p, ":") || parser_at(p, "]") ? literal_node(p, VALUE_OF_NONE)
                                                  : parse_expression(p);
}

static node *parse_subscript(parser *p, node *subject) {
    node *n = parser_node(p, NODE_ITEM, subject, NULL);
    n->b = parser_at(p, ":") ? literal_node(p, VALUE_OF_NONE) : parse_expression(p);
    if (parser_take(p, ":")) {
        n->kind = NODE_SLICE;
        n->c = parse_bound(p);
        n->d = parser_take(p, ":") ? parse_bound(p) : literal_node(p, VALUE_OF_NONE);
    }
    parser_expect(p, "]");
    return n;
}

// Reads the name of a filter, a test or a method, and refuses one that we lack.
static node *parse_builtin(parser *p, node *subject, builtin_role role, const char *noun) {
    node *n = parse_name(p);
    n->kind = role == AS_METHOD ? NODE_ATTRIBUTE : NODE_BUILTIN;
    n->a = subject;
    n->builtin = builtin_find(n->literal.text, role);
    if (n->builtin || (role == AS_METHOD && !parser_at(p, "("))) return n;
    p->j->line = n->line;
    jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "the %s '%.*s' is not supported", noun,
               STR_ARGS(n->literal.text));
    return n;
}

static node *parse_postfix(parser *p, node *n) {
    for (;;) {
        if (parser_take(p, ".")) {
            n = p->lexer.kind == TOKEN_LITERAL ? parser_node(p, NODE_ITEM, n, parse_literal(p))
                                               : parse_builtin(p, n, AS_METHOD, "method");
        } else if (parser_take(p, "[")) {
            n = parse_subscript(p, n);
        } else if (parser_take(p, "(")) {
            n = parser_node(p, NODE_CALL, n, NULL);
            n->b = parse_items(p, ")", parse_argument);
        } else {
            return n;
        }
    }
}

node *parse_filter(parser *p, node *subject) {
    node *n = parse_builtin(p, subject, AS_FILTER, "filter");
    if (parser_take(p, "(")) n->b = parse_items(p, ")", parse_argument);
    return n;
}

// A single argument needs no brackets: `x is divisibleby 3`.
static node *parse_test(parser *p, node *subject) {
    bool is_negated = parser_take(p, "not");
    node *n = parse_builtin(p, subject, AS_TEST, "test");
    if (parser_take(p, "("))
        n->b = parse_items(p, ")", parse_argument);
    else if (n->builtin && *n->builtin->parameters)
        n->b = parse_postfix(p, parse_primary(p));
    return is_negated ? parser_node(p, NODE_NOT, n, NULL) : n;
}

// ---- Operators

enum { LEVEL_NOT = 2, LEVEL_COMPARISON };

static const struct {
    const char *spelling;
    int level;
    operation op;
} operators[] = {
    {"or", 0, OP_OR},           {"and", 1, OP_AND},    {"==", 3, OP_EQUAL},  {"!=", 3, OP_UNEQUAL},
    {"<", 3, OP_LESS},          {"<=", 3, OP_AT_MOST}, {">", 3, OP_GREATER}, {">=", 3, OP_AT_LEAST},
    {"in", 3, OP_IN},           {"not", 3, OP_IN},     {"+", 4, OP_ADD},     {"-", 4, OP_SUBTRACT},
    {"~", 5, OP_JOIN},          {"*", 6, OP_MULTIPLY}, {"/", 6, OP_DIVIDE},  {"%", 6, OP_REMAINDER},
    {"//", 6, OP_FLOOR_DIVIDE}, {"**", 7, OP_POWER},
};

static node *combine(parser *p, operation op, node *a, node *b) {
    node *n = parser_node(p, NODE_OPERATION, a, b);
    n->op = op;
    n->line = b->line;
    return n;
}

static node *parse_signed(parser *p) {
    bool is_minus = parser_take(p, "-");
    if (!is_minus && !parser_take(p, "+")) return parse_postfix(p, parse_primary(p));
    if (!jinja_enter(p->j)) return &p->spare;
    node *n = combine(p, OP_SUBTRACT, literal_node(p, value_integer(0)), parse_signed(p));
    if (!is_minus) n->op = OP_ADD;
    jinja_leave(p->j);
    return n;
}

static node *parse_unary(parser *p) {
    for (node *n = parse_signed(p);;) {
        if (parser_take(p, "|"))
            n = parse_filter(p, n);
        else if (parser_take(p, "is"))
            n = parse_test(p, n);
        else
            return n;
    }
}

static size_t find_operator(const parser *p, int least_level) {
    size_t i = 0;
    while (i < LENGTH_OF(operators) &&
           (operators[i].level < least_level || !parser_at(p, operators[i].spelling)))
        i++;
    return i;
}

// An expression whose operators are all of this level or higher.
static node *parse_level(parser *p, int level) {
    if (!jinja_enter(p->j)) return &p->spare;
    node *n = level <= LEVEL_NOT && parser_take(p, "not")
                  ? parser_node(p, NODE_NOT, parse_level(p, LEVEL_NOT), NULL)
                  : parse_unary(p);
    node *compared = NULL; // a < b < c is a < b and b < c
    for (size_t i; (i = find_operator(p, level)) < LENGTH_OF(operators);) {
        bool is_negated = parser_take(p, "not");
        bool is_comparison = operators[i].level == LEVEL_COMPARISON;
        parser_expect(p, is_negated ? "in" : operators[i].spelling);
        node *right = parse_level(p, operators[i].level + 1);
        node *left = is_comparison && compared ? compared : n;
        node *result = combine(p, operators[i].op, left, right);
        if (is_negated) result = parser_node(p, NODE_NOT, result, NULL);
        n = left == n ? result : combine(p, OP_AND, n, result);
        compared = is_comparison ? right : NULL;
    }
    jinja_leave(p->j);
    return n;
}

node *parse_condition(parser *p) { return parse_level(p, 0); }

node *parse_expression(parser *p) {
    node *n = parse_condition(p);
    while (parser_take(p, "if") && jinja_enter(p->j)) {
        n = parser_node(p, NODE_CHOICE, parse_condition(p), n);
        n->c = parser_take(p, "else") ? parse_expression(p)
                                      : literal_node(p, value_undefined(str_of("")));
        jinja_leave(p->j);
    }
    return n;
}

// ==== examples/chat/jinja/lexer.c
// lexer.c: cuts a template into tokens, and drops the white space that jinja2 does with
// trim_blocks and lstrip_blocks. Every scan stops at the NUL after the source.

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define FAULT(l, ...) jinja_fail((l)->j, INFER_ERROR_FORMAT, __VA_ARGS__)

static const char *here(const lexer *l) { return l->source.data + l->at; }
static bool is_sign(char c) { return c == '-' || c == '+'; }

static void pass_bytes(lexer *l, size_t size) {
    for (; size; size--) l->line += l->source.data[l->at++] == '\n';
}

static void emit(lexer *l, token_kind kind, size_t size) {
    l->kind = kind;
    l->spelling = str_slice(l->source, l->at, l->at + size);
    pass_bytes(l, size);
}

static void skip_space(lexer *l) {
    str rest = str_slice(l->source, l->at, l->source.size);
    pass_bytes(l, rest.size - str_strip(l->j, rest, NULL, STRIP_LEFT).size);
}

// ---- Between tags

// What follows a tag that ended with `sign` before its closer.
static void trim_after(lexer *l, char sign, bool is_block) {
    if (sign == '-') skip_space(l);
    if (!is_sign(sign) && is_block && *here(l) == '\n') pass_bytes(l, 1);
}

// Emits the text up to `tag`, less the white space that the tag takes with it.
static void emit_text(lexer *l, const char *tag) {
    emit(l, TOKEN_TEXT, (size_t)(tag - here(l)));
    str text = l->spelling;
    if (*tag && (tag[2] == '-' || (tag[2] != '+' && tag[1] != '{'))) {
        size_t kept = str_strip(l->j, text, NULL, STRIP_RIGHT).size, line = text.size;
        while (line > kept && text.data[line - 1] != '\n') line--;
        bool starts_line = text.data + line == l->source.data || (text.data + line)[-1] == '\n';
        text.size = tag[2] == '-' ? kept : starts_line ? line : text.size;
    }
    l->literal = value_string(text);
}

// The size of the {% word %} at `tag`, or 0 if it is another.
static size_t bare_tag_size(const char *tag, const char *word) {
    if (!string_starts(tag, "{%")) return 0;
    const char *at = tag + 2 + is_sign(tag[2]);
    at += strspn(at, " \t\n");
    if (!string_starts(at, word)) return 0;
    at += strlen(word);
    at += strspn(at, " \t\n");
    at += is_sign(*at);
    return string_starts(at, "%}") ? (size_t)(at + 2 - tag) : 0;
}

static void read_raw(lexer *l) {
    pass_bytes(l, bare_tag_size(here(l), "raw"));
    trim_after(l, here(l)[-3], false);
    const char *end = here(l);
    while (*end && !(*end == '{' && bare_tag_size(end, "endraw"))) end++;
    if (!*end) FAULT(l, "the raw block is not closed");
    emit_text(l, end);
    pass_bytes(l, bare_tag_size(end, "endraw"));
    trim_after(l, here(l)[-3], true);
}

static void skip_comment(lexer *l) {
    pass_bytes(l, 2 + is_sign(here(l)[2]));
    const char *start = here(l), *end = start;
    while (*end && (end[0] != '#' || end[1] != '}')) end++;
    if (!*end) {
        FAULT(l, "the comment is not closed");
        return;
    }
    pass_bytes(l, (size_t)(end + 2 - start));
    trim_after(l, (char)(end > start ? end[-1] : 0), true);
}

static void read_outside(lexer *l) {
    while (!l->j->failed && string_starts(here(l), "{#")) {
        skip_comment(l);
        l->j->line = l->line;
    }
    const char *tag = here(l);
    while (*tag && !(*tag == '{' && tag[1] && strchr("{%#", tag[1]))) tag++;
    if (tag > here(l)) {
        emit_text(l, tag);
    } else if (bare_tag_size(tag, "raw")) {
        read_raw(l);
    } else if (*tag) {
        l->closer = tag[1] == '{' ? "}}" : "%}";
        emit(l, TOKEN_SYMBOL, 2);
        pass_bytes(l, is_sign(*here(l)));
    }
}

// ---- Inside a tag

// Reads what follows a backslash, as Python does, and returns its size.
static size_t read_escape(lexer *l, const char *at, builder *text) {
    static const char names[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *named = *at ? strchr(names, *at) : NULL;
    size_t n_hex = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0, size = 0;
    char digits[9] = "";
    uint32_t code = '\\';
    if (*at == '\n') return 1;
    if (named) {
        code = (uint8_t)meanings[named - names];
        size = 1;
    } else if (n_hex) {
        while (size < n_hex && isxdigit((unsigned char)at[size + 1])) size++;
        code = (uint32_t)strtoul(memcpy(digits, at + 1, size), NULL, 16);
        if (size++ < n_hex || code > 0x10ffff || code >> 11 == 0x1b)
            FAULT(l, "'\\%c%s' names no character", *at, digits);
    } else {
        while (size < 3 && at[size] >= '0' && at[size] <= '7') size++;
        if (size) code = (uint32_t)strtoul(memcpy(digits, at, size), NULL, 8);
    }
    builder_add_code(l->j, text, code, ORIGIN_TEMPLATE);
    return size;
}

static void read_string(lexer *l) {
    const char *start = here(l), stops[] = {*start, '\\', 0};
    builder text = {0};
    size_t size = 1;
    while (!l->j->failed && start[size] != *start) {
        size_t plain = strcspn(start + size, stops);
        builder_add(l->j, &text, str_slice(l->source, l->at + size, l->at + size + plain));
        size += plain;
        if (!start[size]) FAULT(l, "the string is not closed");
        if (start[size] == '\\') size += 1 + read_escape(l, start + size + 1, &text);
    }
    l->literal = builder_value(&text);
    if (!l->j->failed) emit(l, TOKEN_LITERAL, size + 1);
}

static const char *after_digits(const char *at) {
    while (ascii_is_digit(*at) || (*at == '_' && ascii_is_digit(at[1]))) at++;
    return at;
}

// After a dot it is an index, so x.0.1 holds no fraction.
static void read_number(lexer *l) {
    const char *start = here(l), *whole = after_digits(start), *end = whole;
    if (start[-1] != '.') {
        if (*end == '.' && ascii_is_digit(end[1])) end = after_digits(end + 1);
        if ((*end | 0x20) == 'e' && ascii_is_digit(end[1 + is_sign(end[1])]))
            end = after_digits(end + 1 + is_sign(end[1]));
    }
    char digits[64] = "";
    for (size_t i = 0, size = 0; start + i < end && i < sizeof digits - 1; i++)
        if (start[i] != '_') digits[size++] = start[i];
    errno = 0;
    l->literal = end > whole ? value_real(real_read(digits, NULL))
                             : value_integer(strtoll(digits, NULL, 10));
    if ((errno && end == whole) || (size_t)(end - start) >= sizeof digits)
        jinja_fail(l->j, INFER_ERROR_UNSUPPORTED, "numbers beyond 64 bits are not supported");
    emit(l, TOKEN_LITERAL, (size_t)(end - start));
}

static void read_symbol(lexer *l) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    char first = *here(l);
    size_t size = strchr("+-*/%~<>=.,:|()[]{}", first) != NULL;
    for (size_t i = 0; i < LENGTH_OF(pairs); i++)
        if (string_starts(here(l), pairs[i])) size = 2;
    if (!size) {
        str rest = str_slice(l->source, l->at, l->source.size);
        str_next(rest, &size);
        FAULT(l, "unexpected '%.*s'", (int)size, rest.data);
    }
    l->n_brackets += (strchr("([{", first) != NULL) - (strchr(")]}", first) != NULL);
    emit(l, TOKEN_SYMBOL, size);
}

static void read_inside(lexer *l) {
    const char *at = here(l);
    bool is_block = *l->closer == '%', has_sign = *at == '-' || (*at == '+' && is_block);
    size_t name = 0;
    while (ascii_is_alphanumeric(at[name]) || at[name] == '_') name++;
    if (!l->n_brackets && string_starts(at + has_sign, l->closer)) {
        pass_bytes(l, has_sign);
        emit(l, TOKEN_SYMBOL, 2);
        trim_after(l, *at, is_block);
        l->closer = NULL;
    } else if (ascii_is_digit(*at)) {
        read_number(l);
    } else if (name) {
        emit(l, TOKEN_NAME, name);
    } else if (*at == '\'' || *at == '"') {
        read_string(l);
    } else if (*at) {
        read_symbol(l);
    }
}

void lexer_next(lexer *l) {
    l->kind = TOKEN_END;
    if (l->j->failed) return;
    if (l->closer) skip_space(l);
    l->j->line = l->line;
    if (l->closer)
        read_inside(l);
    else
        read_outside(l);
    if (l->j->failed) l->kind = TOKEN_END;
}
#undef FAULT

// ==== examples/chat/jinja/lists.c
// lists.c: the filters and methods of lists and dicts. Where jinja2 gives a generator or a
// view, these give a list.

static value as_list(const call *c, list items) { return value_container(c->j, VALUE_LIST, items); }

// The items of a filter's subject, with the steps paid for a pass over them.
static list items_of(const call *c, value v) {
    list items = value_items(c->j, v);
    return jinja_spend(c->j, items.count) ? items : (list){0};
}

static value step_into(jinja *j, value item, value key, const value *fallback) {
    item = value_item(j, item, key);
    return fallback && item.type == VALUE_UNDEFINED ? *fallback : item;
}

// Follows a path such as "function.name" or "parts.0". With no path, it is the item itself.
static value follow(jinja *j, value item, value path, const value *fallback) {
    if (path.type != VALUE_STRING)
        return is_given(path) ? step_into(j, item, path, fallback) : item;
    for (size_t at = 0, end; at <= path.text.size && !j->failed; at = end + 1) {
        end = str_find(j, path.text, str_of("."), at);
        if (end == SIZE_MAX) end = path.text.size;
        str name = str_slice(path.text, at, end);
        bool is_digit = name.size == 1 && *name.data >= '0' && *name.data <= '9';
        value key = is_digit ? value_integer(*name.data - '0') : value_string(name);
        item = step_into(j, item, key, fallback);
    }
    return item;
}

// ---- Reading

static value length(const call *c) { return value_integer((int64_t)value_length(c->j, c->self)); }
static value to_list(const call *c) { return as_list(c, value_items(c->j, c->self)); }
static value end_item(const call *c) {
    return value_item(c->j, to_list(c), value_integer(c->variant));
}

static value reverse(const call *c) {
    value v = c->self.type == VALUE_STRING ? c->self : to_list(c);
    return value_slice(c->j, v, VALUE_OF_NONE, VALUE_OF_NONE, value_integer(-1));
}

static value join_items(const call *c, value v, value glue, value path) {
    list items = items_of(c, v);
    builder b = {0};
    for (size_t i = 0; i < items.count; i++) {
        if (i) builder_add(c->j, &b, value_text(c->j, glue));
        builder_add(c->j, &b, value_text(c->j, follow(c->j, list_at(&items, i), path, NULL)));
    }
    return builder_value(&b);
}

static value join(const call *c) { return join_items(c, c->self, c->at[0], c->at[1]); }
static value join_with(const call *c) { return join_items(c, c->at[0], c->self, VALUE_OF_NONE); }

static value sum(const call *c) {
    list items = items_of(c, c->self);
    value total = is_given(c->at[1]) ? c->at[1] : value_integer(0);
    for (size_t i = 0; i < items.count; i++)
        total =
            value_operate(c->j, OP_ADD, total, follow(c->j, list_at(&items, i), c->at[0], NULL));
    return total;
}

static value index_of(const call *c) {
    list items = items_of(c, c->self);
    for (size_t i = 0; i < items.count; i++)
        if (value_equal(c->j, list_at(&items, i), c->at[0])) return value_integer((int64_t)i);
    return JINJA_WRONG(c->j, "the item is not in the list");
}

static value cycle(const call *c) {
    const list *choices = &c->rest.positional;
    if (!choices->count) return JINJA_WRONG(c->j, "cycle needs something to choose from");
    return list_at(choices, c->self.index % choices->count);
}

// ---- Mapping and selecting

// The filter or test that argument `at` names. Those after it become its own.
static const builtin *named_builtin(const call *c, size_t at, builtin_role role,
                                    call_arguments *rest) {
    const list *given = &c->rest.positional;
    if (at >= given->count) return NULL;
    *rest = (call_arguments){list_slice(given, at + 1, given->count), c->rest.named};
    str name = value_as_str(c->j, list_at(given, at));
    const builtin *b = builtin_find(name, role);
    if (!b)
        jinja_fail(c->j, INFER_ERROR_UNSUPPORTED, "the %s '%.*s' is not supported",
                   role == AS_TEST ? "test" : "filter", STR_ARGS(name));
    return b;
}

static value map(const call *c) {
    jinja *j = c->j;
    call_arguments rest;
    const builtin *filter = named_builtin(c, 0, AS_FILTER, &rest);
    const value *path = dict_find(j, &c->rest.named, value_string(str_of("attribute")));
    const value *fallback = dict_find(j, &c->rest.named, value_string(str_of("default")));
    if (!filter && !path) return JINJA_WRONG(j, "map needs a filter or an attribute");
    list items = value_truth(c->self) ? items_of(c, c->self) : (list){0}, mapped = {0};
    for (size_t i = 0; i < items.count && jinja_enter(j); i++) {
        value item = list_at(&items, i);
        list_add(j, &mapped,
                 filter ? builtin_call(j, filter, item, &rest) : follow(j, item, *path, fallback));
        jinja_leave(j);
    }
    return as_list(c, mapped);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static value choose(const call *c) {
    bool has_path = c->variant & BY_ATTRIBUTE, rejects = c->variant & REJECTS;
    if (has_path && !c->rest.positional.count) return JINJA_WRONG(c->j, "no attribute is named");
    call_arguments rest;
    const builtin *test = named_builtin(c, has_path, AS_TEST, &rest);
    value path = has_path ? list_at(&c->rest.positional, 0) : VALUE_OF_NONE;
    list items = value_truth(c->self) ? items_of(c, c->self) : (list){0}, chosen = {0};
    for (size_t i = 0; i < items.count; i++) {
        value item = list_at(&items, i), subject = follow(c->j, item, path, NULL);
        if (value_truth(test ? builtin_call(c->j, test, subject, &rest) : subject) != rejects)
            list_add(c->j, &chosen, item);
    }
    return as_list(c, chosen);
}

// ---- Ordering

// Each item after the key that it is compared by.
static list keyed(const call *c, value v, value case_sensitive, value path) {
    list items = items_of(c, v), pairs = {0};
    for (size_t i = 0; i < items.count; i++) {
        value pair[2] = {follow(c->j, list_at(&items, i), path, NULL), list_at(&items, i)};
        if (pair->type == VALUE_STRING && !value_truth(case_sensitive))
            *pair = str_change_case(c->j, pair->text, CASE_LOWER);
        list_add_all(c->j, &pairs, &(list){pair, .count = 2});
    }
    return pairs;
}

enum { KEYS, VALUES, PAIRS };

static value entries(const call *c, list dict, int part) {
    list items = {0};
    for (size_t i = 0; i < dict.count && !c->j->failed; i += 2) {
        list pair = {0};
        if (part == PAIRS) list_add_all(c->j, &pair, &(list){dict.items + i, .count = 2});
        list_add(c->j, &items,
                 part == PAIRS ? value_container(c->j, VALUE_TUPLE, pair) : dict.items[i + part]);
    }
    return as_list(c, items);
}

static value sort(const call *c) {
    list pairs = keyed(c, c->self, c->at[1], c->at[2]);
    return entries(c, dict_sorted(c->j, &pairs, value_truth(c->at[0])), VALUES);
}

static value extreme(const call *c) {
    list pairs = keyed(c, c->self, c->at[0], c->at[1]);
    pairs = dict_sorted(c->j, &pairs, c->variant);
    return pairs.count ? pairs.items[1] : value_undefined(str_of(""));
}

static value unique(const call *c) {
    list pairs = keyed(c, c->self, c->at[0], c->at[1]), seen = {0};
    for (size_t i = 0; i < pairs.count && !c->j->failed; i += 2)
        if (!dict_find(c->j, &seen, pairs.items[i]))
            list_add_all(c->j, &seen, &(list){pairs.items + i, .count = 2});
    return entries(c, seen, VALUES);
}

// ---- Dicts

static value view(const call *c) {
    if (c->self.type == VALUE_UNDEFINED) return as_list(c, (list){0});
    if (c->self.type != VALUE_DICT) return jinja_refuse(c->j, "take the keys of", c->self);
    return entries(c, *c->self.list, c->variant);
}

static value sort_dict(const call *c) {
    if (c->self.type != VALUE_DICT) return jinja_refuse(c->j, "take the keys of", c->self);
    bool by_value = is_given(c->at[1]) && str_is(value_as_str(c->j, c->at[1]), "value");
    list pairs = keyed(c, entries(c, *c->self.list, PAIRS), c->at[0], value_integer(by_value));
    return entries(c, dict_sorted(c->j, &pairs, value_truth(c->at[2])), VALUES);
}

static value get(const call *c) {
    const value *found = dict_find(c->j, c->self.list, c->at[0]);
    return found ? *found : is_omitted(c->at[1]) ? VALUE_OF_NONE : c->at[1];
}

// ---- Changes in place

static value copy(const call *c) {
    list items = {0};
    list_add_all(c->j, &items, c->self.list);
    return value_container(c->j, c->self.type, items);
}

// Slices share the old items, so the list gets new ones.
static void splice(jinja *j, list *l, size_t start, size_t end, list inserted) {
    list before = list_slice(l, 0, start), after = list_slice(l, end, l->count), items = {0};
    list_add_all(j, &items, &before);
    list_add_all(j, &items, &inserted);
    list_add_all(j, &items, &after);
    *l = items;
}

static value append(const call *c) {
    list_add(c->j, c->self.list, c->at[0]);
    return VALUE_OF_NONE;
}

static value extend(const call *c) {
    list items = value_items(c->j, c->at[0]);
    list_add_all(c->j, c->self.list, &items);
    return VALUE_OF_NONE;
}

static value insert(const call *c) {
    value before = value_slice(c->j, c->self, VALUE_OF_NONE, c->at[0], VALUE_OF_NONE);
    size_t at = value_length(c->j, before);
    splice(c->j, c->self.list, at, at, (list){(value[]){c->at[1]}, .count = 1});
    return VALUE_OF_NONE;
}

static value pop_item(const call *c) {
    int64_t count = (int64_t)c->self.list->count;
    int64_t at = is_omitted(c->at[0]) ? -1 : value_as_integer(c->j, c->at[0]);
    if (at < 0) at += count;
    if (at < 0 || at >= count) return JINJA_WRONG(c->j, "the list has no such item to pop");
    value item = list_at(c->self.list, (size_t)at);
    splice(c->j, c->self.list, (size_t)at, (size_t)at + 1, (list){0});
    return item;
}

static value pop_key(const call *c) {
    const value *found = dict_find(c->j, c->self.list, c->at[0]);
    if (!found)
        return is_omitted(c->at[1]) ? JINJA_WRONG(c->j, "the dict has no such key to pop")
                                    : c->at[1];
    size_t at = (size_t)(found - c->self.list->items);
    splice(c->j, c->self.list, at - 1, at + 1, (list){0});
    return *found;
}

static value update(const call *c) {
    value more = builtin_call(c->j, builtin_find(str_of("dict"), AS_FUNCTION), c->self, &c->rest);
    for (size_t i = 0; !c->j->failed && i < more.list->count; i += 2)
        dict_set(c->j, c->self.list, more.list->items[i], more.list->items[i + 1]);
    return VALUE_OF_NONE;
}

static const builtin list_builtin_table[] = {
    {"length", length, "", AS_FILTER, 0},
    {"count", length, "", AS_FILTER, 0},
    {"list", to_list, "", AS_FILTER, 0},
    {"first", end_item, "", AS_FILTER, 0},
    {"last", end_item, "", AS_FILTER, -1},
    {"reverse", reverse, "", AS_FILTER, 0},
    {"join", join, "d attribute", AS_FILTER, 0},
    {"join", join_with, "iterable", OF_STRING, 0},
    {"sum", sum, "attribute start", AS_FILTER, 0},
    {"index", index_of, "value", OF_LIST, 0},
    {"cycle", cycle, NULL, OF_LOOP, 0},
    {"map", map, NULL, AS_FILTER, 0},
    {"select", choose, NULL, AS_FILTER, 0},
    {"reject", choose, NULL, AS_FILTER, REJECTS},
    {"selectattr", choose, NULL, AS_FILTER, BY_ATTRIBUTE},
    {"rejectattr", choose, NULL, AS_FILTER, BY_ATTRIBUTE | REJECTS},
    {"sort", sort, "reverse case_sensitive attribute", AS_FILTER, 0},
    {"min", extreme, "case_sensitive attribute", AS_FILTER, false},
    {"max", extreme, "case_sensitive attribute", AS_FILTER, true},
    {"unique", unique, "case_sensitive attribute", AS_FILTER, 0},
    {"keys", view, "", OF_DICT, KEYS},
    {"values", view, "", OF_DICT, VALUES},
    {"items", view, "", AS_FILTER | OF_DICT, PAIRS},
    {"dictsort", sort_dict, "case_sensitive by reverse", AS_FILTER, 0},
    {"get", get, "key default", OF_DICT, 0},
    {"copy", copy, "", OF_LIST | OF_DICT, 0},
    {"append", append, "object", OF_LIST, 0},
    {"extend", extend, "iterable", OF_LIST, 0},
    {"insert", insert, "index object", OF_LIST, 0},
    {"pop", pop_item, "index", OF_LIST, 0},
    {"pop", pop_key, "key default", OF_DICT, 0},
    {"update", update, NULL, OF_DICT, 0},
    {0},
};

const builtin *list_builtins(void) { return list_builtin_table; }

// ==== examples/chat/jinja/loops.c
// loops.c: the two shapes of loop that may end early.

// ==== examples/chat/jinja/loops.h
// loops.h: recognises the loops whose later passes cannot change anything.
// Plain Jinja has no `break`, so templates search the messages with a flag, once for each message.
// Run in full, such loops take time in the square of a conversation's length.
#ifndef JINJA_LOOPS_H
#define JINJA_LOOPS_H


// The body is one `if` that does not depend on the pass, as in `{% if not search.found %}`. After a
// pass that takes an empty branch, all the others would too.
CHAT_PRIVATE bool loop_is_guarded(const node *loop);

// The body is `{% if TEST %}{% set search.found = CONSTANT %}{% endif %}`, and the test depends on
// the item alone. Only the first item that passes matters.
CHAT_PRIVATE bool loop_is_search(const node *loop);

#endif

#include <string.h>

enum { MAX_TEST_NODES = 64 }; // a larger test is not examined, which bounds the recursion

// What an expression reads, and whether it may do more than read.
typedef struct reading {
    str item; // the name of the loop's variable
    bool has_item, has_loop, has_others, may_act;
    int n_nodes;
} reading;

static bool is_name(const node *n, str name) {
    str own = n->literal.text;
    return own.size == name.size && memcmp(own.data, name.data, name.size) == 0;
}

static void examine_nodes(reading *r, const node *n) {
    for (; n && !r->may_act; n = n->next) {
        r->may_act =
            n->kind == NODE_CALL || n->kind == NODE_CAPTURE || ++r->n_nodes > MAX_TEST_NODES;
        if (n->kind == NODE_NAME && is_name(n, r->item))
            r->has_item = true;
        else if (n->kind == NODE_NAME && is_name(n, str_of("loop")))
            r->has_loop = true;
        else if (n->kind == NODE_NAME)
            r->has_others = true;
        examine_nodes(r, n->a);
        examine_nodes(r, n->b);
        examine_nodes(r, n->c);
        examine_nodes(r, n->d);
    }
}

// Examines the test of a loop whose whole body is one `if`.
static reading examine_test(const node *loop) {
    const node *body = loop->c;
    if (loop->a->kind != NODE_NAME || !body || body->kind != NODE_IF || body->next)
        return (reading){.may_act = true};
    reading r = {.item = loop->a->literal.text};
    examine_nodes(&r, body->a);
    return r;
}

bool loop_is_guarded(const node *loop) {
    reading r = examine_test(loop);
    return !r.may_act && !r.has_item && !r.has_loop;
}

bool loop_is_search(const node *loop) {
    reading r = examine_test(loop);
    if (r.may_act || r.has_loop || r.has_others || loop->c->c) return false;
    const node *set = loop->c->b;
    return set && !set->next && set->kind == NODE_SET && set->a->kind == NODE_ATTRIBUTE &&
           !is_name(set->a->a, r.item) && set->b->kind == NODE_LITERAL;
}

// ==== examples/chat/jinja/operators.c
// operators.c: arithmetic, comparisons, and looking inside values, as in Python.

#include <math.h>

// ---- Arithmetic

static value operate_on_reals(operation op, double a, double b) {
    switch (op) {
    case OP_ADD: return value_real(a + b);
    case OP_SUBTRACT: return value_real(a - b);
    case OP_MULTIPLY: return value_real(a * b);
    case OP_DIVIDE: return value_real(a / b);
    case OP_POWER: return value_real(pow(a, b));
    default: break;
    }
    double rest = fmod(a, b);
    if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
    return value_real(op == OP_REMAINDER ? rest : round((a - rest) / b));
}

// Returns false if the result does not fit. Division rounds down.
static bool operate_on_integers(operation op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case OP_ADD: return !__builtin_add_overflow(a, b, result);
    case OP_SUBTRACT: return !__builtin_sub_overflow(a, b, result);
    case OP_MULTIPLY: return !__builtin_mul_overflow(a, b, result);
    case OP_POWER:
        for (*result = 1; b; b /= 2)
            if ((b % 2 && __builtin_mul_overflow(*result, a, result)) ||
                (b > 1 && __builtin_mul_overflow(a, a, &a)))
                return false;
        return true;
    default: break;
    }
    if (b == 0 || (a == INT64_MIN && b == -1)) return false;
    bool rounded_up = a % b && (a < 0) != (b < 0);
    *result = op == OP_REMAINDER ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    return true;
}

static value operate_on_numbers(jinja *j, operation op, value a, value b) {
    if (op >= OP_DIVIDE && op <= OP_REMAINDER && !value_truth(b))
        return JINJA_WRONG(j, "division by zero");
    if (a.type == VALUE_REAL || b.type == VALUE_REAL || op == OP_DIVIDE ||
        (op == OP_POWER && b.integer < 0))
        return operate_on_reals(op, value_as_real(a), value_as_real(b));
    int64_t result;
    if (operate_on_integers(op, a.integer, b.integer, &result)) return value_integer(result);
    return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "integers beyond 64 bits are not supported");
}

static bool is_sequence(value v) { return v.type == VALUE_STRING || value_is_list(v); }

static value repeat(jinja *j, value v, int64_t times) {
    builder text = {0};
    list items = {0};
    for (int64_t i = 0; i < times && jinja_spend(j, 1); i++) {
        if (v.type == VALUE_STRING)
            builder_add(j, &text, v.text);
        else
            list_add_all(j, &items, v.list);
    }
    return v.type == VALUE_STRING ? builder_value(&text) : value_container(j, v.type, items);
}

static value calculate(jinja *j, operation op, value a, value b) {
    static const char *const signs[] = {[OP_ADD] = "+", "-", "*", "/", "//", "%", "**"};
    if (value_is_number(a) && value_is_number(b)) return operate_on_numbers(j, op, a, b);
    if (op == OP_ADD && a.type == VALUE_STRING && b.type == VALUE_STRING)
        return value_string(str_join(j, a.text, b.text));
    if (op == OP_ADD && value_is_list(a) && a.type == b.type) {
        list items = {0};
        list_add_all(j, &items, a.list);
        list_add_all(j, &items, b.list);
        return value_container(j, a.type, items);
    }
    if (op == OP_MULTIPLY && is_sequence(a)) return repeat(j, a, value_as_integer(j, b));
    if (op == OP_MULTIPLY && is_sequence(b)) return repeat(j, b, value_as_integer(j, a));
    if (op == OP_REMAINDER && a.type == VALUE_STRING) return str_percent(j, a.text, b);
    if (a.type == VALUE_UNDEFINED || b.type == VALUE_UNDEFINED)
        return jinja_refuse(j, "calculate with", a.type == VALUE_UNDEFINED ? a : b);
    return JINJA_WRONG(j, "cannot work out %s %s %s", value_type_name(a), signs[op],
                       value_type_name(b));
}

// ---- Comparisons

static bool contains(jinja *j, value whole, value part) {
    if (whole.type == VALUE_STRING)
        return str_find(j, whole.text, value_as_str(j, part), 0) != SIZE_MAX;
    if (whole.type == VALUE_DICT) return dict_find(j, whole.list, part) != NULL;
    if (!value_is_list(whole) && whole.type != VALUE_UNDEFINED) jinja_refuse(j, "search", whole);
    list items = value_items(j, whole);
    for (size_t i = 0; i < items.count && jinja_spend(j, 1); i++)
        if (value_equal(j, list_at(&items, i), part)) return true;
    return false;
}

value value_operate(jinja *j, operation op, value a, value b) {
    switch (op) {
    case OP_EQUAL: return value_boolean(value_equal(j, a, b));
    case OP_UNEQUAL: return value_boolean(!value_equal(j, a, b));
    case OP_LESS: return value_boolean(value_less(j, a, b));
    case OP_AT_MOST: return value_boolean(value_less(j, a, b) || value_equal(j, a, b));
    case OP_GREATER: return value_boolean(value_less(j, b, a));
    case OP_AT_LEAST: return value_boolean(value_less(j, b, a) || value_equal(j, a, b));
    case OP_IN: return value_boolean(contains(j, b, a));
    case OP_JOIN: return value_string(str_join(j, value_text(j, a), value_text(j, b)));
    default: return calculate(j, op, a, b);
    }
}

// ---- Attributes and items. Each is what the other falls back on.

static value loop_attribute(value loop, str name) {
    int64_t index = (int64_t)loop.index, left = (int64_t)loop.list->count - index - 1;
    const struct {
        const char *name;
        int64_t number;
    } counts[] = {
        {"index0", index},      {"index", index + 1},         {"revindex0", left}, {"depth0", 0},
        {"revindex", left + 1}, {"length", index + left + 1}, {"depth", 1},
    };
    if (str_is(name, "first")) return value_boolean(!index);
    if (str_is(name, "last")) return value_boolean(!left);
    for (size_t i = 0; i < LENGTH_OF(counts); i++)
        if (str_is(name, counts[i].name)) return value_integer(counts[i].number);
    if (str_is(name, "previtem") && index) return list_at(loop.list, loop.index - 1);
    if (str_is(name, "nextitem") && left) return list_at(loop.list, loop.index + 1);
    return value_undefined(name);
}

static const builtin *find_method(value v, str name) {
    switch (v.type) {
    case VALUE_STRING: return builtin_find(name, OF_STRING);
    case VALUE_LIST: return builtin_find(name, OF_LIST);
    case VALUE_DICT: return builtin_find(name, OF_DICT);
    case VALUE_LOOP: return builtin_find(name, OF_LOOP);
    default: return NULL;
    }
}

value value_attribute(jinja *j, value v, str name) {
    if (v.type == VALUE_UNDEFINED) return jinja_refuse(j, "look inside", v);
    const builtin *method = find_method(v, name);
    value *self = method ? jinja_allocate(j, 1, sizeof *self) : NULL;
    if (self) {
        *self = v;
        return (value){.type = VALUE_BUILTIN, .builtin = method, .self = self};
    }
    if (v.type == VALUE_LOOP) return loop_attribute(v, name);
    if (v.type == VALUE_NAMESPACE) j->searched.is_unsure = true;
    bool has_keys = v.type == VALUE_DICT || v.type == VALUE_NAMESPACE;
    const value *found = has_keys ? dict_find(j, v.list, value_string(name)) : NULL;
    return found ? *found : value_undefined(name);
}

// Characters `start` to `end` of a string.
static value substring(str s, int64_t start, int64_t end) {
    size_t from = 0;
    for (int64_t i = 0; i < start; i++) str_next(s, &from);
    size_t to = from;
    for (int64_t i = start; i < end; i++) str_next(s, &to);
    return value_string(str_slice(s, from, to));
}

value value_item(jinja *j, value v, value key) {
    if (v.type == VALUE_UNDEFINED) return jinja_refuse(j, "look inside", v);
    const value *found = v.type == VALUE_DICT ? dict_find(j, v.list, key) : NULL;
    if (found) return *found;
    if (key.type == VALUE_STRING) return value_attribute(j, v, key.text);
    if (is_sequence(v) && (key.type == VALUE_INTEGER || key.type == VALUE_BOOLEAN)) {
        int64_t count = (int64_t)value_length(j, v);
        int64_t index = key.integer < 0 ? key.integer + count : key.integer;
        if (index >= 0 && index < count)
            return v.type == VALUE_STRING ? substring(v.text, index, index + 1)
                                          : list_at(v.list, (size_t)index);
    }
    return value_undefined(str_of(""));
}

static int64_t slice_bound(jinja *j, value bound, int64_t count, int64_t least, int64_t fallback) {
    if (bound.type == VALUE_NONE) return fallback;
    int64_t at = value_as_integer(j, bound);
    if (at < 0) at += count;
    return at < least ? least : at > least + count ? least + count : at;
}

value value_slice(jinja *j, value v, value start, value end, value stride) {
    if (!is_sequence(v)) return jinja_refuse(j, "slice", v);
    int64_t count = (int64_t)value_length(j, v);
    int64_t step = stride.type == VALUE_NONE ? 1 : value_as_integer(j, stride);
    if (!step) return JINJA_WRONG(j, "a slice cannot have a step of 0");
    int64_t least = step < 0 ? -1 : 0;
    int64_t from = slice_bound(j, start, count, least, step < 0 ? count - 1 : 0);
    int64_t to = slice_bound(j, end, count, least, step < 0 ? -1 : count);
    if (step == 1 && from <= to)
        return v.type == VALUE_STRING
                   ? substring(v.text, from, to)
                   : value_container(j, v.type, list_slice(v.list, (size_t)from, (size_t)to));

    list items = value_items(j, v), taken = {0};
    builder text = {0};
    for (int64_t i = from; (step < 0 ? i > to : i < to) && !j->failed;) {
        if (v.type == VALUE_STRING)
            builder_add(j, &text, list_at(&items, (size_t)i).text);
        else
            list_add(j, &taken, list_at(&items, (size_t)i));
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return v.type == VALUE_STRING ? builder_value(&text) : value_container(j, v.type, taken);
}

// ==== examples/chat/jinja/print.c
// print.c: writes values as Python's str and json.dumps do.

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct printer {
    jinja *j;
    builder out;
    const json_style *style;
    bool is_json;
    size_t level;
} printer;

static void put(printer *p, const char *text) { builder_add(p->j, &p->out, str_of(text)); }

// The fewest digits that read back as the same number.
static void print_real(printer *p, double real) {
    if (!isfinite(real)) {
        if (real < 0) put(p, "-");
        put(p, isnan(real) ? (p->is_json ? "NaN" : "nan") : (p->is_json ? "Infinity" : "inf"));
        return;
    }
    char text[48];
    int precision = -1;
    do {
        snprintf(text, sizeof text, "%.*e", ++precision, real);
        real_mend_point(text);
    } while (precision < 16 && real_read(text, NULL) != real);
    jinja_spend(p->j, 20 * (size_t)(precision + 1));
    int exponent = (int)strtol(text + strcspn(text, "e") + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", precision > exponent ? precision - exponent : 1, real);
    real_mend_point(text);
    put(p, text);
}

// Python also escapes the code points that are not assigned.
static bool is_printable(uint32_t code) {
    static const uint32_t hidden[][2] = {
        {0, 0x1f},        {0x7f, 0xa0},     {0xad, 0xad},       {0x600, 0x605},
        {0x61c, 0x61c},   {0x1680, 0x1680}, {0x180e, 0x180e},   {0x2000, 0x200f},
        {0x2028, 0x202f}, {0x205f, 0x206f}, {0x3000, 0x3000},   {0xd800, 0xf8ff},
        {0xfeff, 0xfeff}, {0xfff0, 0xfffb}, {0xe0000, 0xe00ff}, {0xe01f0, 0x10ffff},
    };
    for (size_t i = 0; i < LENGTH_OF(hidden) && code >= hidden[i][0]; i++)
        if (code <= hidden[i][1]) return false;
    return true;
}

static void print_escape(printer *p, uint32_t code) {
    const char *named = p->is_json ? "\"\\\n\r\t\b\f" : "'\\\n\r\t";
    const char *found = code && code < 0x80 ? strchr(named, (int)code) : NULL;
    char text[24];
    if (found)
        snprintf(text, sizeof text, "\\%c", found == named ? *named : " \\nrtbf"[found - named]);
    else if (code <= 0xffff)
        snprintf(text, sizeof text, code <= 0xff && !p->is_json ? "\\x%02x" : "\\u%04x", code);
    else if (p->is_json)
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + code % 1024);
    else
        snprintf(text, sizeof text, "\\U%08x", code);
    put(p, text);
}

static void print_quoted(printer *p, str s) {
    if (!jinja_spend(p->j, s.size / 4)) return;
    bool is_double = p->is_json || (memchr(s.data, '\'', s.size) && !memchr(s.data, '"', s.size));
    const char *quote = is_double ? "\"" : "'";
    put(p, quote);
    size_t done = 0;
    for (size_t at = 0; at < s.size && !p->j->failed;) {
        size_t start = at;
        uint32_t code = str_next(s, &at);
        bool is_plain =
            p->is_json ? code >= ' ' && (code < 0x7f || !p->style->ascii) : is_printable(code);
        if (is_plain && code != '\\' && code != (uint32_t)*quote) continue;
        builder_add(p->j, &p->out, str_slice(s, done, start));
        print_escape(p, code);
        done = at;
    }
    builder_add(p->j, &p->out, str_slice(s, done, s.size));
    put(p, quote);
}

static void print_value(printer *p, value v);

static void start_line(printer *p) {
    if (!p->style->indent) return;
    put(p, "\n");
    for (size_t i = 0; i < p->level; i++) builder_add(p->j, &p->out, *p->style->indent);
    jinja_spend(p->j, p->level);
}

static void print_key(printer *p, value key) {
    bool needs_quotes = p->is_json && key.type != VALUE_STRING;
    if (needs_quotes && key.type > VALUE_STRING) jinja_refuse(p->j, "make a JSON key of", key);
    if (needs_quotes) put(p, "\"");
    print_value(p, key);
    if (needs_quotes) put(p, "\"");
    builder_add(p->j, &p->out, p->style->colon);
}

static void print_container(printer *p, value v) {
    bool is_dict = v.type == VALUE_DICT, is_tuple = v.type == VALUE_TUPLE && !p->is_json;
    list items = is_dict && p->style->sorted ? dict_sorted(p->j, v.list, false) : *v.list;
    put(p, is_dict ? "{" : is_tuple ? "(" : "[");
    p->level++;
    for (size_t i = 0; i < items.count && !p->j->failed; i++) {
        if (i) builder_add(p->j, &p->out, p->style->comma);
        start_line(p);
        if (is_dict) print_key(p, list_at(&items, i++));
        print_value(p, list_at(&items, i));
    }
    p->level--;
    if (items.count) start_line(p);
    put(p, is_dict ? "}" : !is_tuple ? "]" : items.count == 1 ? ",)" : ")");
}

static void print_value(printer *p, value v) {
    static const char *const words[][3] = {{"False", "True", "None"}, {"false", "true", "null"}};
    if (!jinja_enter(p->j)) return;
    char digits[24];
    switch (v.type) {
    case VALUE_NONE: put(p, words[p->is_json][2]); break;
    case VALUE_BOOLEAN: put(p, words[p->is_json][v.integer]); break;
    case VALUE_INTEGER:
        snprintf(digits, sizeof digits, "%" PRId64, v.integer);
        put(p, digits);
        break;
    case VALUE_REAL: v.digits ? put(p, v.digits) : print_real(p, v.real); break;
    case VALUE_STRING: print_quoted(p, v.text); break;
    case VALUE_LIST:
    case VALUE_TUPLE:
    case VALUE_DICT: print_container(p, v); break;
    default:
        if (v.type == VALUE_UNDEFINED && !p->is_json)
            put(p, "Undefined");
        else
            jinja_refuse(p->j, "print", v);
    }
    jinja_leave(p->j);
}

str value_text(jinja *j, value v) {
    if (v.type == VALUE_STRING) return v.text;
    json_style style = {.comma = str_of(", "), .colon = str_of(": ")};
    printer p = {.j = j, .style = &style};
    if (v.type != VALUE_UNDEFINED) print_value(&p, v);
    return builder_value(&p.out).text;
}

value value_to_json(jinja *j, value v, const json_style *style) {
    printer p = {.j = j, .style = style, .is_json = true};
    print_value(&p, v);
    return builder_value(&p.out);
}

// ==== examples/chat/jinja/render.c
// render.c: walks a template's tree.


// The template, each pass of a loop, each call of a macro and each captured block have one.
typedef struct scope {
    list variables;
    struct scope *parent;
} scope;

static value evaluate(jinja *j, scope *s, const node *n);

// Returns the break or the continue that ended the statements, or NULL.
static const node *execute(jinja *j, scope *s, const node *n, builder *out);

// A macro may outlive the block that defines it, so scopes are not on the stack.
static scope *open_scope(jinja *j, scope *parent) {
    scope *s = jinja_allocate(j, 1, sizeof *s);
    if (!s) return parent;
    s->parent = parent;
    return s;
}

static value look_up(jinja *j, const scope *s, value name) {
    for (; s && jinja_spend(j, 1); s = s->parent) {
        const value *found = dict_find(j, &s->variables, name);
        if (found) return *found;
    }
    const builtin *function = builtin_find(name.text, AS_FUNCTION);
    if (!function) return value_undefined(name.text);
    return (value){.type = VALUE_BUILTIN, .builtin = function, .self = NULL};
}

// ---- Expressions

static value capture(jinja *j, scope *s, const node *body) {
    builder out = {0};
    execute(j, s, body, &out);
    return builder_value(&out);
}

static value call_macro(jinja *j, value callee, const call_arguments *given) {
    scope *s = open_scope(j, callee.scope);
    size_t index = 0, n_bound = 0;
    int line = j->line;
    for (const node *p = callee.macro->a; p && jinja_spend(j, 1); p = p->next, index++) {
        const value *argument = index < given->positional.count
                                    ? &given->positional.items[index]
                                    : dict_find(j, &given->named, p->literal);
        value v = argument ? *argument
                  : p->a   ? evaluate(j, s, p->a)
                           : value_undefined(p->literal.text);
        dict_set(j, &s->variables, p->literal, v);
        n_bound += argument != NULL;
    }
    j->line = line;
    if (n_bound != given->positional.count + given->named.count / 2)
        return JINJA_WRONG(j, "the macro '%.*s' has no parameter for an argument",
                           STR_ARGS(callee.macro->literal.text));
    return capture(j, s, callee.macro->b);
}

static value evaluate_call(jinja *j, scope *s, const node *n, value subject) {
    call_arguments given = {0};
    for (const node *argument = n->b; argument && !j->failed; argument = argument->next) {
        if (argument->kind == NODE_KEYWORD)
            dict_set(j, &given.named, argument->literal, evaluate(j, s, argument->a));
        else
            list_add(j, &given.positional, evaluate(j, s, argument));
    }
    j->line = n->line;
    if (n->kind == NODE_BUILTIN) return builtin_call(j, n->builtin, subject, &given);
    if (subject.type == VALUE_MACRO) return call_macro(j, subject, &given);
    if (subject.type != VALUE_BUILTIN) return jinja_refuse(j, "call", subject);
    if (subject.builtin->roles & (OF_LIST | OF_DICT)) j->searched.loop = NULL;
    return builtin_call(j, subject.builtin, subject.self ? *subject.self : VALUE_OF_NONE, &given);
}

static value evaluate_container(jinja *j, scope *s, const node *n) {
    list items = {0};
    for (const node *item = n->a; item && !j->failed; item = item->next) {
        value v = evaluate(j, s, item);
        if (n->literal.type == VALUE_DICT) {
            item = item->next;
            dict_set(j, &items, v, evaluate(j, s, item));
        } else {
            list_add(j, &items, v);
        }
    }
    return value_container(j, n->literal.type, items);
}

static value evaluate_slice(jinja *j, scope *s, const node *n, value subject) {
    value start = evaluate(j, s, n->b), end = evaluate(j, s, n->c);
    return value_slice(j, subject, start, end, evaluate(j, s, n->d));
}

// The kinds that begin by evaluating n->a.
static value apply(jinja *j, scope *s, const node *n, value a) {
    switch (n->kind) {
    case NODE_ATTRIBUTE: return value_attribute(j, a, n->literal.text);
    case NODE_ITEM: return value_item(j, a, evaluate(j, s, n->b));
    case NODE_SLICE: return evaluate_slice(j, s, n, a);
    case NODE_NOT: return value_boolean(!value_truth(a));
    case NODE_CHOICE: return evaluate(j, s, value_truth(a) ? n->b : n->c);
    case NODE_OPERATION:
        if (n->op != OP_AND && n->op != OP_OR)
            return value_operate(j, n->op, a, evaluate(j, s, n->b));
        return value_truth(a) == (n->op == OP_OR) ? a : evaluate(j, s, n->b);
    default: return evaluate_call(j, s, n, a);
    }
}

static value evaluate(jinja *j, scope *s, const node *n) {
    j->line = n->line;
    if (!jinja_enter(j)) return (value){0};
    value v;
    switch (n->kind) {
    case NODE_LITERAL: v = n->literal; break;
    case NODE_NAME: v = look_up(j, s, n->literal); break;
    case NODE_CONTAINER: v = evaluate_container(j, s, n); break;
    case NODE_CAPTURE: v = capture(j, open_scope(j, s), n->a); break;
    default: v = apply(j, s, n, evaluate(j, s, n->a));
    }
    j->line = n->line;
    jinja_leave(j);
    return v;
}

// ---- Statements

// The parser's depth limit bounds the recursion.
static void assign(jinja *j, scope *s, const node *target, value v) {
    if (target->kind == NODE_NAME) {
        dict_set(j, &s->variables, target->literal, v);
    } else if (target->kind == NODE_ATTRIBUTE) {
        value owner = evaluate(j, s, target->a);
        if (owner.type == VALUE_NAMESPACE)
            dict_set(j, owner.list, target->literal, v);
        else
            jinja_refuse(j, "set an attribute of", owner);
    } else {
        list items = value_items(j, v);
        size_t count = 0;
        for (const node *part = target->a; part && jinja_spend(j, 1); part = part->next, count++)
            if (count < items.count) assign(j, s, part, list_at(&items, count));
        if (count != items.count)
            JINJA_WRONG(j, "cannot unpack %zu values into %zu names", items.count, count);
    }
}

static list items_of_loop(jinja *j, scope *pass, const node *n) {
    list items = value_items(j, evaluate(j, pass->parent, n->b)), kept = {0};
    if (!n->e) return items;
    for (size_t i = 0; i < items.count && !j->failed; i++) {
        assign(j, pass, n->a, list_at(&items, i));
        if (value_truth(evaluate(j, pass, n->e))) list_add(j, &kept, list_at(&items, i));
    }
    return kept;
}

static void begin_pass(jinja *j, scope *pass, const node *n, value loop) {
    pass->variables.count = 0;
    dict_set(j, &pass->variables, value_string(str_of("loop")), loop);
    assign(j, pass, n->a, list_at(loop.list, loop.index));
}

static const node *choose_branch(jinja *j, scope *s, const node *n) {
    return value_truth(evaluate(j, s, n->a)) ? n->b : n->c;
}

static void run_passes(jinja *j, scope *pass, const node *n, value loop, builder *out) {
    bool is_guarded = loop_is_guarded(n);
    for (; loop.index < loop.list->count && jinja_spend(j, 1); loop.index++) {
        begin_pass(j, pass, n, loop);
        const node *body = is_guarded ? choose_branch(j, pass, n->c) : n->c;
        const node *jump = execute(j, pass, body, out);
        if ((is_guarded && !body) || (jump && jump->kind == NODE_BREAK)) break;
    }
}

// Slices share their items, so a search of messages[i:] can skip what that of messages[i-1:] tried.
static void run_search(jinja *j, scope *pass, const node *n, value loop, builder *out) {
    const value *items = loop.list->items;
    searched_items *known = &j->searched;
    if (known->loop == n && (uintptr_t)known->first <= (uintptr_t)items &&
        (uintptr_t)items < (uintptr_t)known->end)
        loop.index = (size_t)(known->end - items);
    known->is_unsure = false;
    const node *found = NULL;
    for (; loop.index < loop.list->count && jinja_spend(j, 1); loop.index++) {
        begin_pass(j, pass, n, loop);
        found = choose_branch(j, pass, n->c);
        if (found) break;
    }
    *known = (searched_items){known->is_unsure ? NULL : n, items, items + loop.index, false};
    execute(j, pass, found, out);
}

static const node *execute_for(jinja *j, scope *s, const node *n, builder *out) {
    scope *pass = open_scope(j, s);
    value loop = value_container(j, VALUE_LOOP, items_of_loop(j, pass, n));
    loop.index = 0;
    if (loop.list->items && loop_is_search(n))
        run_search(j, pass, n, loop, out);
    else
        run_passes(j, pass, n, loop, out);
    return loop.list->count || !n->d ? NULL : execute(j, open_scope(j, s), n->d, out);
}

static const node *execute_one(jinja *j, scope *s, const node *n, builder *out) {
    switch (n->kind) {
    case NODE_OUTPUT: builder_add(j, out, value_text(j, evaluate(j, s, n->a))); return NULL;
    case NODE_IF: return execute(j, s, choose_branch(j, s, n), out);
    case NODE_FOR: return execute_for(j, s, n, out);
    case NODE_SET: assign(j, s, n->a, evaluate(j, s, n->b)); return NULL;
    case NODE_MACRO:
        dict_set(j, &s->variables, n->literal, (value){VALUE_MACRO, .macro = n, .scope = s});
        return NULL;
    default: return n;
    }
}

static const node *execute(jinja *j, scope *s, const node *n, builder *out) {
    const node *jump = NULL;
    for (; n && !jump && jinja_enter(j); n = n->next) {
        jump = execute_one(j, s, n, out);
        jinja_leave(j);
    }
    return jump;
}

str jinja_render(jinja *j, const jinja_template *parsed, list variables) {
    scope *top = open_scope(j, NULL);
    if (!top) return str_of("");
    list_add_all(j, &top->variables, &variables);
    return capture(j, top, parsed->body).text;
}

// ==== examples/chat/jinja/state.c
// state.c: the memory, the limits and the first failure of one parse or one rendering.

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

// With a block for each allocation, a sanitizer sees where it ends.
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define CHUNK_BYTES 0
#endif
#endif
#ifndef CHUNK_BYTES
#define CHUNK_BYTES 32768
#endif

typedef struct chunk {
    struct chunk *next;
    size_t left;
    alignas(value) char bytes[];
} chunk;

jinja jinja_begin(const jinja_limits *limits, infer_error *error) {
    static const jinja_limits usual = {
        .depth = 1000, .steps = 200000000, .text = 32 << 20, .memory = 1 << 30};
    return (jinja){.limits = limits ? *limits : usual, .error = error};
}

void jinja_end(jinja *j) {
    for (chunk *next; j->chunks; j->chunks = next) {
        next = j->chunks->next;
        heap_free(j->heap, j->chunks);
    }
    for (size_t i = 0; i < j->documents.size / sizeof(void *); i++)
        json_free(((void **)j->documents.data)[i]);
    buffer_free(&j->documents);
}

value jinja_fail(jinja *j, infer_status code, const char *pattern, ...) {
    if (j->failed) return (value){0};
    j->failed = true;
    char cause[sizeof j->error->message - 100];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(cause, sizeof cause, pattern, arguments);
    va_end(arguments);
    if (j->line)
        failure_set(j->error, code, "line %d: %s", j->line, cause);
    else
        failure_set(j->error, code, "%s", cause);
    return (value){0};
}

value jinja_refuse(jinja *j, const char *action, value v) {
    if (v.type == VALUE_UNDEFINED && v.text.size)
        return JINJA_WRONG(j, "'%.*s' is undefined", STR_ARGS(v.text));
    return JINJA_WRONG(j, "cannot %s %s", action, value_type_name(v));
}

bool jinja_budget(jinja *j, size_t count, size_t size) {
    if (count > (j->limits.memory - j->used.memory) / size)
        JINJA_OVER(j, "the template needs over %zu bytes of memory", j->limits.memory);
    else
        j->used.memory += count * size;
    return !j->failed;
}

void *jinja_allocate(jinja *j, size_t count, size_t size) {
    if (!jinja_budget(j, count, size)) return NULL;
    size_t bytes = (count * size + alignof(value) - 1) / alignof(value) * alignof(value);
    chunk *c = j->chunks;
    if (!c || c->left < bytes) {
        bool is_alone = bytes > CHUNK_BYTES / 8; // it goes behind the chunk that is being filled
        size_t capacity = is_alone ? bytes : CHUNK_BYTES;
        chunk **link = c && is_alone ? &c->next : &j->chunks;
        c = heap_zeroed(j->heap, 1, sizeof *c + capacity);
        if (!c) {
            jinja_fail(j, INFER_ERROR_MEMORY, "out of memory");
            return NULL;
        }
        c->next = *link;
        c->left = capacity;
        *link = c;
    }
    c->left -= bytes;
    return c->bytes + c->left;
}

bool jinja_spend(jinja *j, size_t steps) {
    if (steps > j->limits.steps - j->used.steps)
        JINJA_OVER(j, "the template takes over %zu steps", j->limits.steps);
    else
        j->used.steps += steps;
    return !j->failed;
}

bool jinja_enter(jinja *j) {
    if (j->used.depth == j->limits.depth)
        JINJA_WRONG(j, "the template nests over %zu deep", j->limits.depth);
    if (!jinja_spend(j, 1)) return false;
    j->used.depth++;
    return true;
}

void jinja_leave(jinja *j) { j->used.depth--; }
#undef CHUNK_BYTES
#undef CHUNK_BYTES

// ==== examples/chat/jinja/statements.c
// statements.c: parses a whole template: its text and its tags.

static node *parse_body(parser *p);

// From the "%}" of an opening tag through the name of its closing one.
static node *parse_block(parser *p, const char *closer, bool in_loop) {
    bool was_in_loop = p->in_loop;
    p->in_loop = in_loop;
    parser_expect(p, "%}");
    node *body = parse_body(p);
    p->in_loop = was_in_loop;
    if (closer) parser_expect(p, closer);
    return body;
}

// ---- Each statement, from after its name to before its last "%}"

static node *parse_if(parser *p) {
    node *first = NULL, **link = &first;
    do {
        node *branch = *link = parser_node(p, NODE_IF, NULL, NULL);
        branch->a = parse_tuple(p, parse_condition);
        branch->b = parse_block(p, NULL, p->in_loop);
        link = &branch->c;
    } while (parser_take(p, "elif"));
    if (parser_take(p, "else")) *link = parse_block(p, NULL, p->in_loop);
    parser_expect(p, "endif");
    return first;
}

static node *parse_target(parser *p) {
    if (!parser_take(p, "(")) return parse_name(p);
    if (!jinja_enter(p->j)) return &p->spare;
    node *n = parse_tuple(p, parse_target);
    parser_expect(p, ")");
    jinja_leave(p->j);
    return n;
}

static node *parse_for(parser *p) {
    node *n = parser_node(p, NODE_FOR, NULL, NULL);
    n->a = parse_tuple(p, parse_target);
    parser_expect(p, "in");
    n->b = parse_tuple(p, parse_condition);
    if (parser_take(p, "if")) n->e = parse_expression(p);
    if (parser_at(p, "recursive"))
        jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "recursive loops are not supported");
    n->c = parse_block(p, NULL, true);
    if (parser_take(p, "else")) n->d = parse_block(p, NULL, p->in_loop);
    parser_expect(p, "endfor");
    return n;
}

// What a block writes, through the filters of its opening tag.
static node *parse_capture(parser *p, const char *closer, bool starts_with_filter) {
    node *capture = parser_node(p, NODE_CAPTURE, NULL, NULL);
    node *n = starts_with_filter ? parse_filter(p, capture) : capture;
    while (parser_take(p, "|")) n = parse_filter(p, n);
    capture->a = parse_block(p, closer, false);
    return n;
}

static node *parse_set(parser *p) {
    node *n = parser_node(p, NODE_SET, parse_tuple(p, parse_target), NULL);
    if (n->a->kind == NODE_NAME && parser_take(p, ".")) {
        node *owner = n->a;
        n->a = parse_name(p);
        n->a->kind = NODE_ATTRIBUTE;
        n->a->a = owner;
    }
    n->b =
        parser_take(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, "endset", false);
    return n;
}

static node *parse_macro(parser *p) {
    node *n = parse_name(p);
    n->kind = NODE_MACRO;
    parser_expect(p, "(");
    for (node **link = &n->a; !p->j->failed && !parser_at(p, ")"); link = &(*link)->next) {
        node *parameter = *link = parse_name(p);
        parameter->kind = NODE_KEYWORD;
        if (parser_take(p, "=")) parameter->a = parse_expression(p);
        if (!parser_take(p, ",")) break;
    }
    parser_expect(p, ")");
    n->b = parse_block(p, "endmacro", false);
    return n;
}

static node *parse_statement(parser *p) {
    if (parser_take(p, "if")) return parse_if(p);
    if (parser_take(p, "for")) return parse_for(p);
    if (parser_take(p, "set")) return parse_set(p);
    if (parser_take(p, "macro")) return parse_macro(p);
    if (parser_take(p, "filter"))
        return parser_node(p, NODE_OUTPUT, parse_capture(p, "endfilter", true), NULL);
    if (parser_take(p, "generation")) // Hugging Face's mark for the text to train on
        return parser_node(p, NODE_OUTPUT, parse_capture(p, "endgeneration", false), NULL);

    node *n = parse_name(p);
    str name = n->literal.text;
    n->kind = str_is(name, "break") ? NODE_BREAK : NODE_CONTINUE;
    if (n->kind != NODE_BREAK && !str_is(name, "continue"))
        jinja_fail(p->j, INFER_ERROR_UNSUPPORTED, "the tag '%.*s' is not supported",
                   STR_ARGS(name));
    if (!p->in_loop)
        jinja_fail(p->j, INFER_ERROR_FORMAT, "'%.*s' is not in a loop", STR_ARGS(name));
    return n;
}

// ---- Bodies

static bool ends_body(const parser *p) {
    return parser_at(p, "else") || parser_at(p, "elif") ||
           (p->lexer.kind == TOKEN_NAME && string_starts(p->lexer.spelling.data, "end"));
}

// Stops at the end, or at the name of a tag that is not a statement of its own.
static node *parse_body(parser *p) {
    node *first = NULL;
    if (!jinja_enter(p->j)) return NULL;
    for (node **link = &first; !p->j->failed && p->lexer.kind != TOKEN_END;) {
        if (p->lexer.kind == TOKEN_TEXT && !p->lexer.literal.text.size) {
            lexer_next(&p->lexer); // white space that a tag has taken
            continue;
        }
        if (p->lexer.kind == TOKEN_TEXT) {
            node *text = parser_node(p, NODE_LITERAL, NULL, NULL);
            text->literal = p->lexer.literal;
            *link = parser_node(p, NODE_OUTPUT, text, NULL);
            lexer_next(&p->lexer);
        } else if (parser_take(p, "{{")) {
            *link = parser_node(p, NODE_OUTPUT, parse_tuple(p, parse_expression), NULL);
            parser_expect(p, "}}");
        } else {
            parser_expect(p, "{%");
            if (ends_body(p)) break;
            *link = parse_statement(p);
            parser_expect(p, "%}");
        }
        link = &(*link)->next;
    }
    jinja_leave(p->j);
    return first;
}

static bool parse_source(jinja_template *parsed, buffer *source, infer_error *error) {
    static const jinja_limits limits = {
        .depth = 200, .steps = SIZE_MAX, .text = SIZE_MAX / 4, .memory = 256 << 20};
    if (!text_decode(source, "the template", TEXT_PROSE, error)) return false;
    if (string_ends(source->data, "\n")) source->data[--source->size] = '\0';
    jinja *j = &parsed->memory;
    *j = jinja_begin(&limits, error);
    j->heap = source->heap;
    parsed->source = str_own(j, source->data);
    parser p = {.j = j, .lexer = {.j = j, .source = parsed->source, .line = 1}};
    lexer_next(&p.lexer);
    parsed->body = parse_body(&p);
    if (p.lexer.kind != TOKEN_END) parser_fault(&p, "a statement");
    return !j->failed;
}

jinja_template *jinja_parse(const char *source, size_t size, const heap_hooks *heap,
                            infer_error *error) {
    if (size > JINJA_MAX_SOURCE) {
        failure_set(error, INFER_ERROR_FORMAT, "the template is over %d bytes long",
                    JINJA_MAX_SOURCE);
        return NULL;
    }
    buffer text = {.heap = heap};
    buffer_add(&text, source, size);
    jinja_template *parsed = heap_zeroed(heap, 1, sizeof *parsed);
    if (parsed) parsed->memory.heap = heap;
    bool ok = parsed ? parse_source(parsed, &text, error) : FAILURE_MEMORY(error);
    buffer_free(&text);
    if (!ok) jinja_free(parsed);
    return ok ? parsed : NULL;
}

const char *jinja_source(const jinja_template *parsed) { return parsed->source.data; }

void jinja_free(jinja_template *parsed) {
    if (!parsed) return;
    jinja_end(&parsed->memory);
    heap_free(parsed->memory.heap, parsed);
}

// ==== examples/chat/jinja/str.c
// str.c: strings that keep the origin of each byte. All text is copied by builder_add, so
// nothing from outside can come to pass for the template's own.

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

// ==== examples/chat/jinja/strings.c
// strings.c: the filters and methods of strings. A filter takes any value as its text.

// ==== examples/chat/jinja/case_table.h
// case_table.h: generated by tools/make_case_table.py; do not edit.
// Derived from the Unicode Character Database 14.0.0, copyright Unicode, Inc., under the
// Unicode License v3 (https://www.unicode.org/license.txt).
#ifndef JINJA_CASE_TABLE_H
#define JINJA_CASE_TABLE_H

#include <stdint.h>

// Every `stride`th letter from `first` to `last` has its other case `shift` code points away.
typedef struct case_run {
    uint32_t first, last, stride;
    int32_t shift;
} case_run;

// clang-format off
static const case_run runs_to_upper[] = {
    {0xb5,0xb5,1,743},{0xe0,0xf6,1,-32},{0xf8,0xfe,1,-32},{0xff,0xff,1,121},
    {0x101,0x12f,2,-1},{0x131,0x131,1,-232},{0x133,0x137,2,-1},{0x13a,0x148,2,-1},
    {0x14b,0x177,2,-1},{0x17a,0x17e,2,-1},{0x17f,0x17f,1,-300},{0x180,0x180,1,195},
    {0x183,0x185,2,-1},{0x188,0x188,1,-1},{0x18c,0x18c,1,-1},{0x192,0x192,1,-1},
    {0x195,0x195,1,97},{0x199,0x199,1,-1},{0x19a,0x19a,1,163},{0x19e,0x19e,1,130},
    {0x1a1,0x1a5,2,-1},{0x1a8,0x1a8,1,-1},{0x1ad,0x1ad,1,-1},{0x1b0,0x1b0,1,-1},
    {0x1b4,0x1b6,2,-1},{0x1b9,0x1b9,1,-1},{0x1bd,0x1bd,1,-1},{0x1bf,0x1bf,1,56},
    {0x1c5,0x1c5,1,-1},{0x1c6,0x1c6,1,-2},{0x1c8,0x1c8,1,-1},{0x1c9,0x1c9,1,-2},
    {0x1cb,0x1cb,1,-1},{0x1cc,0x1cc,1,-2},{0x1ce,0x1dc,2,-1},{0x1dd,0x1dd,1,-79},
    {0x1df,0x1ef,2,-1},{0x1f2,0x1f2,1,-1},{0x1f3,0x1f3,1,-2},{0x1f5,0x1f5,1,-1},
    {0x1f9,0x21f,2,-1},{0x223,0x233,2,-1},{0x23c,0x23c,1,-1},{0x23f,0x240,1,10815},
    {0x242,0x242,1,-1},{0x247,0x24f,2,-1},{0x250,0x250,1,10783},{0x251,0x251,1,10780},
    {0x252,0x252,1,10782},{0x253,0x253,1,-210},{0x254,0x254,1,-206},{0x256,0x257,1,-205},
    {0x259,0x259,1,-202},{0x25b,0x25b,1,-203},{0x25c,0x25c,1,42319},{0x260,0x260,1,-205},
    {0x261,0x261,1,42315},{0x263,0x263,1,-207},{0x265,0x265,1,42280},{0x266,0x266,1,42308},
    {0x268,0x268,1,-209},{0x269,0x269,1,-211},{0x26a,0x26a,1,42308},{0x26b,0x26b,1,10743},
    {0x26c,0x26c,1,42305},{0x26f,0x26f,1,-211},{0x271,0x271,1,10749},{0x272,0x272,1,-213},
    {0x275,0x275,1,-214},{0x27d,0x27d,1,10727},{0x280,0x280,1,-218},{0x282,0x282,1,42307},
    {0x283,0x283,1,-218},{0x287,0x287,1,42282},{0x288,0x288,1,-218},{0x289,0x289,1,-69},
    {0x28a,0x28b,1,-217},{0x28c,0x28c,1,-71},{0x292,0x292,1,-219},{0x29d,0x29d,1,42261},
    {0x29e,0x29e,1,42258},{0x345,0x345,1,84},{0x371,0x373,2,-1},{0x377,0x377,1,-1},
    {0x37b,0x37d,1,130},{0x3ac,0x3ac,1,-38},{0x3ad,0x3af,1,-37},{0x3b1,0x3c1,1,-32},
    {0x3c2,0x3c2,1,-31},{0x3c3,0x3cb,1,-32},{0x3cc,0x3cc,1,-64},{0x3cd,0x3ce,1,-63},
    {0x3d0,0x3d0,1,-62},{0x3d1,0x3d1,1,-57},{0x3d5,0x3d5,1,-47},{0x3d6,0x3d6,1,-54},
    {0x3d7,0x3d7,1,-8},{0x3d9,0x3ef,2,-1},{0x3f0,0x3f0,1,-86},{0x3f1,0x3f1,1,-80},
    {0x3f2,0x3f2,1,7},{0x3f3,0x3f3,1,-116},{0x3f5,0x3f5,1,-96},{0x3f8,0x3f8,1,-1},
    {0x3fb,0x3fb,1,-1},{0x430,0x44f,1,-32},{0x450,0x45f,1,-80},{0x461,0x481,2,-1},
    {0x48b,0x4bf,2,-1},{0x4c2,0x4ce,2,-1},{0x4cf,0x4cf,1,-15},{0x4d1,0x52f,2,-1},
    {0x561,0x586,1,-48},{0x10d0,0x10fa,1,3008},{0x10fd,0x10ff,1,3008},{0x13f8,0x13fd,1,-8},
    {0x1c80,0x1c80,1,-6254},{0x1c81,0x1c81,1,-6253},{0x1c82,0x1c82,1,-6244},{0x1c83,0x1c84,1,-6242},
    {0x1c85,0x1c85,1,-6243},{0x1c86,0x1c86,1,-6236},{0x1c87,0x1c87,1,-6181},{0x1c88,0x1c88,1,35266},
    {0x1d79,0x1d79,1,35332},{0x1d7d,0x1d7d,1,3814},{0x1d8e,0x1d8e,1,35384},{0x1e01,0x1e95,2,-1},
    {0x1e9b,0x1e9b,1,-59},{0x1ea1,0x1eff,2,-1},{0x1f00,0x1f07,1,8},{0x1f10,0x1f15,1,8},
    {0x1f20,0x1f27,1,8},{0x1f30,0x1f37,1,8},{0x1f40,0x1f45,1,8},{0x1f51,0x1f57,2,8},
    {0x1f60,0x1f67,1,8},{0x1f70,0x1f71,1,74},{0x1f72,0x1f75,1,86},{0x1f76,0x1f77,1,100},
    {0x1f78,0x1f79,1,128},{0x1f7a,0x1f7b,1,112},{0x1f7c,0x1f7d,1,126},{0x1f80,0x1f87,1,8},
    {0x1f90,0x1f97,1,8},{0x1fa0,0x1fa7,1,8},{0x1fb0,0x1fb1,1,8},{0x1fb3,0x1fb3,1,9},
    {0x1fbe,0x1fbe,1,-7205},{0x1fc3,0x1fc3,1,9},{0x1fd0,0x1fd1,1,8},{0x1fe0,0x1fe1,1,8},
    {0x1fe5,0x1fe5,1,7},{0x1ff3,0x1ff3,1,9},{0x214e,0x214e,1,-28},{0x2170,0x217f,1,-16},
    {0x2184,0x2184,1,-1},{0x24d0,0x24e9,1,-26},{0x2c30,0x2c5f,1,-48},{0x2c61,0x2c61,1,-1},
    {0x2c65,0x2c65,1,-10795},{0x2c66,0x2c66,1,-10792},{0x2c68,0x2c6c,2,-1},{0x2c73,0x2c73,1,-1},
    {0x2c76,0x2c76,1,-1},{0x2c81,0x2ce3,2,-1},{0x2cec,0x2cee,2,-1},{0x2cf3,0x2cf3,1,-1},
    {0x2d00,0x2d25,1,-7264},{0x2d27,0x2d27,1,-7264},{0x2d2d,0x2d2d,1,-7264},{0xa641,0xa66d,2,-1},
    {0xa681,0xa69b,2,-1},{0xa723,0xa72f,2,-1},{0xa733,0xa76f,2,-1},{0xa77a,0xa77c,2,-1},
    {0xa77f,0xa787,2,-1},{0xa78c,0xa78c,1,-1},{0xa791,0xa793,2,-1},{0xa794,0xa794,1,48},
    {0xa797,0xa7a9,2,-1},{0xa7b5,0xa7c3,2,-1},{0xa7c8,0xa7ca,2,-1},{0xa7d1,0xa7d1,1,-1},
    {0xa7d7,0xa7d9,2,-1},{0xa7f6,0xa7f6,1,-1},{0xab53,0xab53,1,-928},{0xab70,0xabbf,1,-38864},
    {0xff41,0xff5a,1,-32},{0x10428,0x1044f,1,-40},{0x104d8,0x104fb,1,-40},{0x10597,0x105a1,1,-39},
    {0x105a3,0x105b1,1,-39},{0x105b3,0x105b9,1,-39},{0x105bb,0x105bc,1,-39},{0x10cc0,0x10cf2,1,-64},
    {0x118c0,0x118df,1,-32},{0x16e60,0x16e7f,1,-32},{0x1e922,0x1e943,1,-34},
};

static const case_run runs_to_lower[] = {
    {0xc0,0xd6,1,32},{0xd8,0xde,1,32},{0x100,0x12e,2,1},{0x130,0x130,1,-199},
    {0x132,0x136,2,1},{0x139,0x147,2,1},{0x14a,0x176,2,1},{0x178,0x178,1,-121},
    {0x179,0x17d,2,1},{0x181,0x181,1,210},{0x182,0x184,2,1},{0x186,0x186,1,206},
    {0x187,0x187,1,1},{0x189,0x18a,1,205},{0x18b,0x18b,1,1},{0x18e,0x18e,1,79},
    {0x18f,0x18f,1,202},{0x190,0x190,1,203},{0x191,0x191,1,1},{0x193,0x193,1,205},
    {0x194,0x194,1,207},{0x196,0x196,1,211},{0x197,0x197,1,209},{0x198,0x198,1,1},
    {0x19c,0x19c,1,211},{0x19d,0x19d,1,213},{0x19f,0x19f,1,214},{0x1a0,0x1a4,2,1},
    {0x1a6,0x1a6,1,218},{0x1a7,0x1a7,1,1},{0x1a9,0x1a9,1,218},{0x1ac,0x1ac,1,1},
    {0x1ae,0x1ae,1,218},{0x1af,0x1af,1,1},{0x1b1,0x1b2,1,217},{0x1b3,0x1b5,2,1},
    {0x1b7,0x1b7,1,219},{0x1b8,0x1b8,1,1},{0x1bc,0x1bc,1,1},{0x1c4,0x1c4,1,2},
    {0x1c5,0x1c5,1,1},{0x1c7,0x1c7,1,2},{0x1c8,0x1c8,1,1},{0x1ca,0x1ca,1,2},
    {0x1cb,0x1db,2,1},{0x1de,0x1ee,2,1},{0x1f1,0x1f1,1,2},{0x1f2,0x1f4,2,1},
    {0x1f6,0x1f6,1,-97},{0x1f7,0x1f7,1,-56},{0x1f8,0x21e,2,1},{0x220,0x220,1,-130},
    {0x222,0x232,2,1},{0x23a,0x23a,1,10795},{0x23b,0x23b,1,1},{0x23d,0x23d,1,-163},
    {0x23e,0x23e,1,10792},{0x241,0x241,1,1},{0x243,0x243,1,-195},{0x244,0x244,1,69},
    {0x245,0x245,1,71},{0x246,0x24e,2,1},{0x370,0x372,2,1},{0x376,0x376,1,1},
    {0x37f,0x37f,1,116},{0x386,0x386,1,38},{0x388,0x38a,1,37},{0x38c,0x38c,1,64},
    {0x38e,0x38f,1,63},{0x391,0x3a1,1,32},{0x3a3,0x3ab,1,32},{0x3cf,0x3cf,1,8},
    {0x3d8,0x3ee,2,1},{0x3f4,0x3f4,1,-60},{0x3f7,0x3f7,1,1},{0x3f9,0x3f9,1,-7},
    {0x3fa,0x3fa,1,1},{0x3fd,0x3ff,1,-130},{0x400,0x40f,1,80},{0x410,0x42f,1,32},
    {0x460,0x480,2,1},{0x48a,0x4be,2,1},{0x4c0,0x4c0,1,15},{0x4c1,0x4cd,2,1},
    {0x4d0,0x52e,2,1},{0x531,0x556,1,48},{0x10a0,0x10c5,1,7264},{0x10c7,0x10c7,1,7264},
    {0x10cd,0x10cd,1,7264},{0x13a0,0x13ef,1,38864},{0x13f0,0x13f5,1,8},{0x1c90,0x1cba,1,-3008},
    {0x1cbd,0x1cbf,1,-3008},{0x1e00,0x1e94,2,1},{0x1e9e,0x1e9e,1,-7615},{0x1ea0,0x1efe,2,1},
    {0x1f08,0x1f0f,1,-8},{0x1f18,0x1f1d,1,-8},{0x1f28,0x1f2f,1,-8},{0x1f38,0x1f3f,1,-8},
    {0x1f48,0x1f4d,1,-8},{0x1f59,0x1f5f,2,-8},{0x1f68,0x1f6f,1,-8},{0x1f88,0x1f8f,1,-8},
    {0x1f98,0x1f9f,1,-8},{0x1fa8,0x1faf,1,-8},{0x1fb8,0x1fb9,1,-8},{0x1fba,0x1fbb,1,-74},
    {0x1fbc,0x1fbc,1,-9},{0x1fc8,0x1fcb,1,-86},{0x1fcc,0x1fcc,1,-9},{0x1fd8,0x1fd9,1,-8},
    {0x1fda,0x1fdb,1,-100},{0x1fe8,0x1fe9,1,-8},{0x1fea,0x1feb,1,-112},{0x1fec,0x1fec,1,-7},
    {0x1ff8,0x1ff9,1,-128},{0x1ffa,0x1ffb,1,-126},{0x1ffc,0x1ffc,1,-9},{0x2126,0x2126,1,-7517},
    {0x212a,0x212a,1,-8383},{0x212b,0x212b,1,-8262},{0x2132,0x2132,1,28},{0x2160,0x216f,1,16},
    {0x2183,0x2183,1,1},{0x24b6,0x24cf,1,26},{0x2c00,0x2c2f,1,48},{0x2c60,0x2c60,1,1},
    {0x2c62,0x2c62,1,-10743},{0x2c63,0x2c63,1,-3814},{0x2c64,0x2c64,1,-10727},{0x2c67,0x2c6b,2,1},
    {0x2c6d,0x2c6d,1,-10780},{0x2c6e,0x2c6e,1,-10749},{0x2c6f,0x2c6f,1,-10783},{0x2c70,0x2c70,1,-10782},
    {0x2c72,0x2c72,1,1},{0x2c75,0x2c75,1,1},{0x2c7e,0x2c7f,1,-10815},{0x2c80,0x2ce2,2,1},
    {0x2ceb,0x2ced,2,1},{0x2cf2,0x2cf2,1,1},{0xa640,0xa66c,2,1},{0xa680,0xa69a,2,1},
    {0xa722,0xa72e,2,1},{0xa732,0xa76e,2,1},{0xa779,0xa77b,2,1},{0xa77d,0xa77d,1,-35332},
    {0xa77e,0xa786,2,1},{0xa78b,0xa78b,1,1},{0xa78d,0xa78d,1,-42280},{0xa790,0xa792,2,1},
    {0xa796,0xa7a8,2,1},{0xa7aa,0xa7aa,1,-42308},{0xa7ab,0xa7ab,1,-42319},{0xa7ac,0xa7ac,1,-42315},
    {0xa7ad,0xa7ad,1,-42305},{0xa7ae,0xa7ae,1,-42308},{0xa7b0,0xa7b0,1,-42258},{0xa7b1,0xa7b1,1,-42282},
    {0xa7b2,0xa7b2,1,-42261},{0xa7b3,0xa7b3,1,928},{0xa7b4,0xa7c2,2,1},{0xa7c4,0xa7c4,1,-48},
    {0xa7c5,0xa7c5,1,-42307},{0xa7c6,0xa7c6,1,-35384},{0xa7c7,0xa7c9,2,1},{0xa7d0,0xa7d0,1,1},
    {0xa7d6,0xa7d8,2,1},{0xa7f5,0xa7f5,1,1},{0xff21,0xff3a,1,32},{0x10400,0x10427,1,40},
    {0x104b0,0x104d3,1,40},{0x10570,0x1057a,1,39},{0x1057c,0x1058a,1,39},{0x1058c,0x10592,1,39},
    {0x10594,0x10595,1,39},{0x10c80,0x10cb2,1,64},{0x118a0,0x118bf,1,32},{0x16e40,0x16e5f,1,32},
    {0x1e900,0x1e921,1,34},
};
// clang-format on

#endif

#include <stdlib.h>
#include <string.h>

static str text_of(const call *c) { return value_text(c->j, c->self); }

static size_t limit_of(const call *c, value count) {
    int64_t limit = is_given(count) ? value_as_integer(c->j, count) : -1;
    return limit < 0 ? SIZE_MAX : (size_t)limit;
}

// ---- Case

static int compare_with_run(const void *code, const void *run) {
    const uint32_t sought = *(const uint32_t *)code;
    const case_run *r = run;
    return (sought > r->last) - (sought < r->first);
}

static uint32_t with_case(uint32_t code, bool upper) {
    if (code < 0x80)
        return !ascii_is_letter((int)code) ? code : upper ? code & ~0x20U : code | 0x20;
    const case_run *runs = upper ? runs_to_upper : runs_to_lower;
    const size_t n_runs = upper ? LENGTH_OF(runs_to_upper) : LENGTH_OF(runs_to_lower);
    const case_run *r = bsearch(&code, runs, n_runs, sizeof *runs, compare_with_run);
    return r && (code - r->first) % r->stride == 0 ? code + (uint32_t)r->shift : code;
}

value str_change_case(jinja *j, str s, letter_case wanted) {
    builder b = {0};
    bool in_word = false;
    for (size_t at = 0, start = 0; at < s.size && !j->failed; start = at) {
        uint32_t code = str_next(s, &at);
        uint32_t upper = with_case(code, true), lower = with_case(code, false);
        bool is_upper = wanted == CASE_UPPER || (wanted != CASE_LOWER && !in_word);
        bool is_whole = s.origins && s.origins[start] == s.origins[at - 1];
        builder_add_code(j, &b, is_upper ? upper : lower,
                         is_whole ? (byte_origin)s.origins[start] : ORIGIN_REQUEST);
        if (wanted == CASE_WORDS)
            in_word = !is_white_space(code) && !(code && code < 0x80 && strchr("-({[<", (int)code));
        else
            in_word = wanted == CASE_CAPITAL || upper != lower;
    }
    return builder_value(&b);
}

static value change_case(const call *c) { return str_change_case(c->j, text_of(c), c->variant); }

// ---- Searching

enum { FROM_LEFT, FROM_RIGHT };

static size_t find_last(jinja *j, str s, str part) {
    for (size_t end = s.size + 1; end-- > part.size && jinja_spend(j, 1 + part.size / 64);)
        if (memcmp(s.data + end - part.size, part.data, part.size) == 0 &&
            !str_only_quotes(j, s, end - part.size, part))
            return end - part.size;
    return SIZE_MAX;
}

static value find(const call *c) {
    str s = text_of(c), part = value_as_str(c->j, c->at[0]);
    size_t at = c->variant == FROM_RIGHT ? find_last(c->j, s, part) : str_find(c->j, s, part, 0);
    if (at == SIZE_MAX) return value_integer(-1);
    return value_integer((int64_t)value_length(c->j, value_string(str_slice(s, 0, at))));
}

static value count_parts(const call *c) {
    str s = text_of(c), part = value_as_str(c->j, c->at[0]);
    if (!part.size) return value_integer((int64_t)value_length(c->j, c->self) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = str_find(c->j, s, part, at)) != SIZE_MAX; at += part.size) count++;
    return value_integer(count);
}

static bool has_affix(const call *c, value affix) {
    str s = text_of(c), part = value_as_str(c->j, affix);
    if (part.size > s.size) return false;
    size_t start = c->variant == FROM_RIGHT ? s.size - part.size : 0;
    return value_equal(c->j, value_string(str_slice(s, start, start + part.size)), affix) &&
           !str_only_quotes(c->j, s, start, part);
}

static value has_any_affix(const call *c) {
    if (c->at[0].type != VALUE_TUPLE) return value_boolean(has_affix(c, c->at[0]));
    for (size_t i = 0; i < c->at[0].list->count && jinja_spend(c->j, 1); i++)
        if (has_affix(c, list_at(c->at[0].list, i))) return value_boolean(true);
    return value_boolean(false);
}

// ---- Cutting

static value remove_affix(const call *c) {
    str s = text_of(c);
    size_t size = has_affix(c, c->at[0]) ? c->at[0].text.size : 0;
    return value_string(c->variant == FROM_RIGHT ? str_slice(s, 0, s.size - size)
                                                 : str_slice(s, size, s.size));
}

static value strip(const call *c) {
    str characters = is_given(c->at[0]) ? value_as_str(c->j, c->at[0]) : (str){0};
    return value_string(
        str_strip(c->j, text_of(c), characters.data ? &characters : NULL, c->variant));
}

static list split_words(jinja *j, str s, size_t most) {
    list words = {0};
    while (!j->failed && (s = str_strip(j, s, NULL, STRIP_LEFT)).size) {
        size_t end = words.count == most ? s.size : 0;
        for (size_t at = end; at < s.size && !is_white_space(str_next(s, &at));) end = at;
        jinja_spend(j, end / 8);
        list_add(j, &words, value_string(str_slice(s, 0, end)));
        s = str_slice(s, end, s.size);
    }
    return words;
}

static value split(const call *c) {
    jinja *j = c->j;
    str s = text_of(c);
    size_t most = limit_of(c, c->at[1]);
    bool from_right = c->variant == FROM_RIGHT;
    if (!is_given(c->at[0]) && from_right && most != SIZE_MAX)
        return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "rsplit is supported only with a separator");
    if (!is_given(c->at[0])) return value_container(j, VALUE_LIST, split_words(j, s, most));
    str mark = value_as_str(j, c->at[0]);
    if (!mark.size) return JINJA_WRONG(j, "cannot split at an empty string");
    list parts = {0};
    while (parts.count < most) {
        size_t at = from_right ? find_last(j, s, mark) : str_find(j, s, mark, 0);
        if (at == SIZE_MAX) break;
        str before = str_slice(s, 0, at), after = str_slice(s, at + mark.size, s.size);
        list_add(j, &parts, value_string(from_right ? after : before));
        s = from_right ? before : after;
    }
    list_add(j, &parts, value_string(s));
    return value_slice(j, value_container(j, VALUE_LIST, parts), VALUE_OF_NONE, VALUE_OF_NONE,
                       value_integer(from_right ? -1 : 1));
}

static bool ends_line(uint32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

static list lines_of(jinja *j, str s) {
    list lines = {0};
    size_t start = 0;
    jinja_spend(j, s.size / 8);
    for (size_t at = 0, end = 0; at < s.size && !j->failed; end = at) {
        uint32_t code = str_next(s, &at);
        if (!ends_line(code)) continue;
        at += code == '\r' && at < s.size && s.data[at] == '\n';
        list_add(j, &lines, value_string(str_slice(s, start, end)));
        start = at;
    }
    if (start < s.size) list_add(j, &lines, value_string(str_slice(s, start, s.size)));
    return lines;
}

static value split_lines(const call *c) {
    return value_container(c->j, VALUE_LIST, lines_of(c->j, text_of(c)));
}

// ---- Rewriting

static value replace(const call *c) {
    jinja *j = c->j;
    str s = text_of(c), old = value_text(j, c->at[0]), fresh = value_text(j, c->at[1]);
    builder b = {0};
    size_t done = 0, at = 0;
    for (size_t left = limit_of(c, c->at[2]); left; left--) {
        at = str_find(j, s, old, at);
        if (at == SIZE_MAX) break;
        builder_add(j, &b, str_slice(s, done, at));
        builder_add(j, &b, fresh);
        done = at += old.size;
        if (at == s.size && !old.size) break;
        if (!old.size) str_next(s, &at);
    }
    builder_add(j, &b, str_slice(s, done, s.size));
    return builder_value(&b);
}

static value indent(const call *c) {
    jinja *j = c->j;
    value width = is_given(c->at[0]) ? c->at[0] : value_integer(4);
    if (width.type != VALUE_STRING)
        width = value_operate(j, OP_MULTIPLY, value_string(str_of(" ")), width);
    str margin = value_as_str(j, width);
    list lines = lines_of(j, str_join(j, value_as_str(j, c->self), str_of("\n")));
    builder b = {0};
    for (size_t i = 0; i < lines.count; i++) {
        str line = lines.items[i].text;
        if (i) builder_add(j, &b, str_of("\n"));
        if (i ? line.size || value_truth(c->at[2]) : value_truth(c->at[1]))
            builder_add(j, &b, margin);
        builder_add(j, &b, line);
    }
    return builder_value(&b);
}

// ---- Formatting, without widths or precisions

static value refuse_format(jinja *j, str rest) {
    return jinja_fail(j, INFER_ERROR_UNSUPPORTED, "the format at '%.*s' is not supported",
                      STR_ARGS(rest));
}

value str_percent(jinja *j, str pattern, value operand) {
    list operands = operand.type == VALUE_TUPLE ? *operand.list : (list){&operand, .count = 1};
    builder b = {0};
    size_t n_used = 0;
    for (size_t at; (at = str_find(j, pattern, str_of("%"), 0)) != SIZE_MAX;) {
        int letter = at + 1 < pattern.size ? pattern.data[at + 1] : 0;
        if (letter != '%' && letter != 's' && letter != 'd')
            return refuse_format(j, str_slice(pattern, at, pattern.size));
        builder_add(j, &b, str_slice(pattern, 0, at + (letter == '%')));
        pattern = str_slice(pattern, at + 2, pattern.size);
        if (letter == '%' || n_used++ >= operands.count) continue;
        value v = list_at(&operands, n_used - 1);
        builder_add(j, &b,
                    value_text(j, letter == 'd' ? value_integer(value_as_integer(j, v)) : v));
    }
    if (n_used != operands.count)
        return JINJA_WRONG(j, "the format takes %zu values, not %zu", n_used, operands.count);
    builder_add(j, &b, pattern);
    return builder_value(&b);
}

static value format_percent(const call *c) {
    return str_percent(c->j, text_of(c), value_container(c->j, VALUE_TUPLE, c->rest.positional));
}

static const value *find_field(const call *c, str field, size_t *n_unnamed) {
    bool is_digit = field.size == 1 && *field.data >= '0' && *field.data <= '9';
    if (field.size && !is_digit) return dict_find(c->j, &c->rest.named, value_string(field));
    size_t index = is_digit ? (size_t)(*field.data - '0') : (*n_unnamed)++;
    return index < c->rest.positional.count ? &c->rest.positional.items[index] : NULL;
}

static value format_braces(const call *c) {
    jinja *j = c->j;
    str s = text_of(c);
    builder b = {0};
    for (size_t at = 0, n_unnamed = 0; at < s.size && !j->failed; at++) {
        char byte = s.data[at];
        bool is_brace = byte == '{' || byte == '}';
        if (!is_brace || (at + 1 < s.size && s.data[at + 1] == byte)) {
            builder_add(j, &b, str_slice(s, at, at + 1));
            at += is_brace;
            continue;
        }
        size_t end = byte == '{' ? str_find(j, s, str_of("}"), at) : SIZE_MAX;
        const value *v =
            end == SIZE_MAX ? NULL : find_field(c, str_slice(s, at + 1, end), &n_unnamed);
        if (!v) return refuse_format(j, str_slice(s, at, s.size));
        builder_add(j, &b, value_text(j, *v));
        at = end;
    }
    return builder_value(&b);
}

static const builtin string_builtin_table[] = {
    {"lower", change_case, "", AS_FILTER | OF_STRING, CASE_LOWER},
    {"upper", change_case, "", AS_FILTER | OF_STRING, CASE_UPPER},
    {"capitalize", change_case, "", AS_FILTER | OF_STRING, CASE_CAPITAL},
    {"title", change_case, "", AS_FILTER, CASE_WORDS},
    {"title", change_case, "", OF_STRING, CASE_TITLE},
    {"find", find, "sub", OF_STRING, FROM_LEFT},
    {"rfind", find, "sub", OF_STRING, FROM_RIGHT},
    {"count", count_parts, "sub", OF_STRING, 0},
    {"startswith", has_any_affix, "prefix", OF_STRING, FROM_LEFT},
    {"endswith", has_any_affix, "suffix", OF_STRING, FROM_RIGHT},
    {"removeprefix", remove_affix, "prefix", OF_STRING, FROM_LEFT},
    {"removesuffix", remove_affix, "suffix", OF_STRING, FROM_RIGHT},
    {"trim", strip, "chars", AS_FILTER, STRIP_BOTH},
    {"strip", strip, "chars", OF_STRING, STRIP_BOTH},
    {"lstrip", strip, "chars", OF_STRING, STRIP_LEFT},
    {"rstrip", strip, "chars", OF_STRING, STRIP_RIGHT},
    {"split", split, "sep maxsplit", OF_STRING, FROM_LEFT},
    {"rsplit", split, "sep maxsplit", OF_STRING, FROM_RIGHT},
    {"splitlines", split_lines, "", OF_STRING, 0},
    {"replace", replace, "old new count", AS_FILTER | OF_STRING, 0},
    {"indent", indent, "width first blank", AS_FILTER, 0},
    {"format", format_percent, NULL, AS_FILTER, 0},
    {"format", format_braces, NULL, OF_STRING, 0},
    {0},
};

const builtin *string_builtins(void) { return string_builtin_table; }

// ==== examples/chat/jinja/value.c
// value.c: lists and dicts, and how values are made, converted and compared.


#include <errno.h>
#include <stdlib.h>
#include <string.h>

// ---- Lists and dicts

value list_at(const list *l, size_t index) {
    return l->items ? l->items[index] : value_integer(l->first + (int64_t)index * l->stride);
}

static bool list_reserve(jinja *j, list *l, size_t count) {
    if (!jinja_spend(j, count)) return false;
    if (l->items && l->count + count <= l->capacity) return true;
    size_t capacity = 2 * l->count + count;
    value *items = jinja_allocate(j, capacity, sizeof *items);
    if (!items) return false;
    for (size_t i = 0; i < l->count; i++) items[i] = list_at(l, i);
    *l = (list){.items = items, .count = l->count, .capacity = capacity};
    return true;
}

void list_add(jinja *j, list *l, value item) {
    if (list_reserve(j, l, 1)) l->items[l->count++] = item;
}

void list_add_all(jinja *j, list *l, const list *items) {
    size_t count = items->count;
    if (!count || !list_reserve(j, l, count)) return;
    for (size_t i = 0; i < count; i++) l->items[l->count++] = list_at(items, i);
}

list list_slice(const list *l, size_t start, size_t end) {
    if (start == end) return (list){0};
    if (l->items) return (list){.items = l->items + start, .count = end - start};
    return (list){.count = end - start, .first = list_at(l, start).integer, .stride = l->stride};
}

value *dict_find(jinja *j, const list *dict, value key) {
    bool is_text = key.type == VALUE_STRING;
    for (size_t i = 0; i < dict->count; i += 2) {
        value *entry = &dict->items[i];
        if (is_text && (entry->type != VALUE_STRING || entry->text.size != key.text.size)) continue;
        if (value_equal(j, *entry, key)) return jinja_spend(j, i / 16) ? entry + 1 : NULL;
    }
    jinja_spend(j, dict->count / 16);
    return NULL;
}

value dict_get(jinja *j, value dict, const char *key) {
    value *found =
        dict.type == VALUE_DICT ? dict_find(j, dict.list, value_string(str_of(key))) : NULL;
    return found ? *found : value_undefined(str_of(key));
}

void dict_set(jinja *j, list *dict, value key, value item) {
    value *found = dict_find(j, dict, key);
    if (found)
        *found = item;
    else
        list_add_all(j, dict, &(list){.items = (value[]){key, item}, .count = 2});
}

// A merge sort, since qsort is not stable, and its comparisons cannot fail.
list dict_sorted(jinja *j, const list *dict, bool reverse) {
    list from = {0}, to = {0};
    list_add_all(j, &from, dict);
    list_add_all(j, &to, dict);
    size_t n = from.count;
    for (size_t width = 2; width < n && !j->failed; width *= 2) {
        for (size_t at = 0; at < n;) {
            size_t middle = at + width < n ? at + width : n;
            size_t end = middle + width < n ? middle + width : n;
            for (size_t left = at, right = middle; at < end; at += 2) {
                bool takes_right = left == middle ||
                                   (right < end && value_less(j, from.items[reverse ? left : right],
                                                              from.items[reverse ? right : left]));
                size_t *taken = takes_right ? &right : &left;
                memcpy(to.items + at, from.items + *taken, 2 * sizeof(value));
                *taken += 2;
            }
        }
        list merged = to;
        to = from;
        from = merged;
    }
    return from;
}

// ---- Making

value value_undefined(str name) { return (value){.type = VALUE_UNDEFINED, .text = name}; }
value value_boolean(bool truth) { return (value){.type = VALUE_BOOLEAN, .integer = truth}; }
value value_integer(int64_t integer) { return (value){.type = VALUE_INTEGER, .integer = integer}; }
value value_real(double real) { return (value){.type = VALUE_REAL, .real = real, .digits = NULL}; }
value value_string(str s) { return (value){.type = VALUE_STRING, .text = s}; }

value value_container(jinja *j, value_type type, list items) {
    list *l = jinja_allocate(j, 1, sizeof *l);
    if (l) *l = items;
    return (value){.type = type, .list = l ? l : &j->spare};
}

static value number_from_json(const char *text) {
    if (strpbrk(text, ".eE")) return value_real(real_read(text, NULL));
    errno = 0;
    int64_t integer = strtoll(text, NULL, 10);
    if (!errno) return value_integer(integer);
    return (value){.type = VALUE_REAL, .real = real_read(text, NULL), .digits = text};
}

// The JSON parser's depth limit bounds the recursion.
value value_from_json(jinja *j, const json *source) {
    if (!source || source->type == JSON_NULL) return VALUE_OF_NONE;
    switch (source->type) {
    case JSON_FALSE:
    case JSON_TRUE: return value_boolean(source->type == JSON_TRUE);
    case JSON_NUMBER: return number_from_json(source->text);
    case JSON_STRING: return value_string((str){.data = source->text, .size = source->size});
    default: break;
    }
    list items = {0};
    for (const json *item = json_first(source); item && !j->failed; item = json_next(item)) {
        value converted = value_from_json(j, item);
        if (item->key)
            dict_set(j, &items, value_string((str){.data = item->key, .size = item->key_size}),
                     converted);
        else
            list_add(j, &items, converted);
    }
    return value_container(j, source->type == JSON_OBJECT ? VALUE_DICT : VALUE_LIST, items);
}

// A document takes its text, and at most two slots for every other byte, or else its first 16.
value value_parse_json(jinja *j, str text) {
    value failure = value_undefined(str_of(""));
    if (!jinja_spend(j, text.size) || !jinja_budget(j, text.size + 16, 1 + sizeof(json)))
        return failure;
    infer_error fault = {0};
    void *root = json_parse_in(j->heap, text.data, text.size, &fault);
    j->documents.heap = j->heap;
    if (root) buffer_add(&j->documents, &root, sizeof root);
    if (!j->documents.failed && fault.code != INFER_ERROR_MEMORY)
        return root ? value_from_json(j, root) : failure;
    json_free(root);
    return jinja_fail(j, INFER_ERROR_MEMORY, "out of memory");
}

// ---- Reading

bool value_is_number(value v) { return v.type >= VALUE_BOOLEAN && v.type <= VALUE_REAL; }
bool value_is_list(value v) { return v.type == VALUE_LIST || v.type == VALUE_TUPLE; }
double value_as_real(value v) { return v.type == VALUE_REAL ? v.real : (double)v.integer; }

bool value_truth(value v) {
    if (value_is_number(v)) return value_as_real(v) != 0;
    if (value_is_list(v) || v.type == VALUE_DICT) return v.list->count != 0;
    return v.type == VALUE_STRING ? v.text.size != 0 : v.type > VALUE_NONE;
}

const char *value_type_name(value v) {
    static const char *const names[] = {
        "a missing value", "none",   "a boolean",   "an integer", "a float", "a string",   "a list",
        "a tuple",         "a dict", "a namespace", "a loop",     "a macro", "a function",
    };
    return names[v.type];
}

str value_as_str(jinja *j, value v) {
    if (v.type == VALUE_STRING) return v.text;
    jinja_refuse(j, "take a string from", v);
    return str_of("");
}

int64_t value_as_integer(jinja *j, value v) {
    if (v.type == VALUE_INTEGER || v.type == VALUE_BOOLEAN) return v.integer;
    jinja_refuse(j, "take an integer from", v);
    return 0;
}

size_t value_length(jinja *j, value v) {
    if (value_is_list(v) || v.type == VALUE_LOOP) return v.list->count;
    if (v.type == VALUE_DICT) return v.list->count / 2;
    size_t count = 0;
    if (v.type == VALUE_STRING && jinja_spend(j, v.text.size / 8))
        for (size_t at = 0; at < v.text.size; count++) str_next(v.text, &at);
    else if (v.type != VALUE_UNDEFINED)
        jinja_refuse(j, "take the length of", v);
    return count;
}

list value_items(jinja *j, value v) {
    list items = {0};
    if (value_is_list(v)) return list_slice(v.list, 0, v.list->count);
    if (v.type == VALUE_DICT) {
        for (size_t i = 0; i < v.list->count; i += 2) list_add(j, &items, v.list->items[i]);
    } else if (v.type == VALUE_STRING) {
        for (size_t at = 0, start = 0; at < v.text.size && !j->failed; start = at) {
            str_next(v.text, &at);
            list_add(j, &items, value_string(str_slice(v.text, start, at)));
        }
    } else if (v.type != VALUE_UNDEFINED) {
        jinja_refuse(j, "loop over", v);
    }
    return items;
}

// ---- Comparing

static int compare_strings(jinja *j, str a, str b) {
    size_t size = a.size < b.size ? a.size : b.size;
    int order = jinja_spend(j, 1 + size / 64) ? memcmp(a.data, b.data, size) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static size_t count_equal_items(jinja *j, const list *a, const list *b) {
    size_t i = 0;
    while (i < a->count && i < b->count && jinja_enter(j)) {
        bool equal = value_equal(j, list_at(a, i), list_at(b, i));
        jinja_leave(j);
        if (!equal) break;
        i++;
    }
    return i;
}

static bool dicts_equal(jinja *j, const list *a, const list *b) {
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count && jinja_enter(j); i += 2) {
        const value *other = dict_find(j, b, a->items[i]);
        equal = other && value_equal(j, a->items[i + 1], *other);
        jinja_leave(j);
    }
    return equal;
}

bool value_equal(jinja *j, value a, value b) {
    if (value_is_number(a) && value_is_number(b))
        return a.type == VALUE_REAL || b.type == VALUE_REAL ? value_as_real(a) == value_as_real(b)
                                                            : a.integer == b.integer;
    if (a.type != b.type) return false;
    switch (a.type) {
    case VALUE_STRING: return a.text.size == b.text.size && !compare_strings(j, a.text, b.text);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return a.list->count == b.list->count &&
               count_equal_items(j, a.list, b.list) == a.list->count;
    case VALUE_DICT: return dicts_equal(j, a.list, b.list);
    case VALUE_NAMESPACE:
    case VALUE_LOOP: return a.list == b.list;
    case VALUE_MACRO: return a.macro == b.macro;
    case VALUE_BUILTIN: return a.builtin == b.builtin;
    default: return true;
    }
}

bool value_less(jinja *j, value a, value b) {
    if (!jinja_enter(j)) return false;
    bool less = false;
    if (value_is_number(a) && value_is_number(b)) {
        less = a.type == VALUE_REAL || b.type == VALUE_REAL ? value_as_real(a) < value_as_real(b)
                                                            : a.integer < b.integer;
    } else if (a.type == VALUE_STRING && b.type == VALUE_STRING) {
        less = compare_strings(j, a.text, b.text) < 0;
    } else if (value_is_list(a) && a.type == b.type) {
        size_t i = count_equal_items(j, a.list, b.list);
        less = i < b.list->count &&
               (i == a.list->count || value_less(j, list_at(a.list, i), list_at(b.list, i)));
    } else {
        JINJA_WRONG(j, "cannot put %s and %s in order", value_type_name(a), value_type_name(b));
    }
    jinja_leave(j);
    return less;
}
