// test_text.c: how the commands decode text files, and where they cut streamed text.
#include "check.h"
#include "common/text.h"

#include <string.h>

#define BYTES(literal) literal, sizeof(literal) - 1

static void test_decode(void) {
    static const struct {
        const char *name, *bytes;
        size_t size;
        text_mode mode;
        bool ok;
        const char *expected; // the text, or part of the error
    } cases[] = {
        {"empty", BYTES(""), TEXT_PROSE, true, ""},
        {"line ends", BYTES("\xef\xbb\xbfx\r\ny\rz\n"), TEXT_PROSE, true, "x\ny\nz\n"},
        {"exact", BYTES("\xef\xbb\xbfx\r\ny\r"), TEXT_EXACT, true, "x\r\ny\r"},
        {"UTF-16LE", BYTES("\xff\xfex\0\xe9\0\xac\x20\x3d\xd8\x00\xde\r\0\n\0"), TEXT_PROSE, true,
         "x\u00e9\u20ac\U0001f600\n"},
        {"UTF-16BE", BYTES("\xfe\xff\0x\xd8\x3d\xde\x00"), TEXT_PROSE, true, "x\U0001f600"},
        {"only a mark", BYTES("\xff\xfe"), TEXT_PROSE, true, ""},
        {"odd size", BYTES("\xff\xfex\0y"), TEXT_PROSE, false, "save it as UTF-8"},
        {"lone lead", BYTES("\xff\xfe\x3d\xd8"), TEXT_PROSE, false, "save it as UTF-8"},
        {"lone trail", BYTES("\xff\xfe\x00\xdex\0"), TEXT_PROSE, false, "save it as UTF-8"},
        {"UTF-32", BYTES("\xff\xfe\0\0x\0\0\0"), TEXT_EXACT, false, "save it as UTF-8"},
        {"UTF-16 with no mark", BYTES("x\0y\0"), TEXT_PROSE, false, "NUL bytes"},
        {"Latin-1", BYTES("x\ncaf\xe9"), TEXT_PROSE, false, "not UTF-8 (line 2)"},
        {"overlong, in three bytes", BYTES("\xe0\x80\xaf"), TEXT_PROSE, false,
         "not UTF-8 (line 1)"},
        {"overlong, in four", BYTES("\xf0\x8f\xbf\xbf"), TEXT_PROSE, false, "not UTF-8 (line 1)"},
        {"a surrogate", BYTES("\n\n\xed\xa0\xbd\n"), TEXT_PROSE, false, "not UTF-8 (line 3)"},
        {"past U+10FFFF", BYTES("\xf4\x90\x80\x80"), TEXT_PROSE, false, "not UTF-8 (line 1)"},
        {"U+10FFFF", BYTES("\xf4\x8f\xbf\xbf"), TEXT_PROSE, true, "\xf4\x8f\xbf\xbf"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer text = {0};
        infer_error error = {0};
        buffer_add(&text, cases[i].bytes, cases[i].size);
        bool ok = text_decode(&text, "file", cases[i].mode, &error);
        const char *expected = cases[i].expected;
        CHECK(cases[i].ok ? ok && text.size == strlen(expected) && strcmp(text.data, expected) == 0
                          : !ok && strstr(error.message, expected),
              "%s: %s", cases[i].name, error.message);
        buffer_free(&text);
    }
}

static void test_whole_characters(void) {
    static const char text[] = "x\u00e9\u20ac\U0001f600";
    static const size_t whole[] = {0, 1, 1, 3, 3, 3, 6, 6, 6, 6, 10};
    for (size_t size = 0; size < sizeof text; size++)
        CHECK(utf8_whole_size(text, size) == whole[size], "%zu bytes", size);
    CHECK(utf8_whole_size(BYTES("x\x80\xff")) == 3, "bytes that nothing can complete");
}

int main(void) {
    RUN(test_decode);
    RUN(test_whole_characters);
    return check_summary();
}
