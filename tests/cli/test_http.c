// The server's HTTP reader, however the bytes arrive.
#include "check.h"
#include "common/text.h"
#include "http_source.h"

#define POST "POST /a HTTP/1.1\r\n"
#define CHUNKED POST "Transfer-Encoding: chunked\r\n\r\n"

static void test_requests(void) {
    static const struct {
        const char *name, *bytes, *expected;
    } cases[] = {
        {"a query", "GET /a?beta=true HTTP/1.1\r\nHost: x\r\n\r\n", "GET /a [];"},
        {"bare line feeds", "\nGET /a HTTP/1.0\n\n", "GET /a [];"},
        {"two at once", POST "content-length:  2 \r\n\r\nhi" POST "\r\n",
         "POST /a [hi];POST /a [];"},
        {"chunks", CHUNKED "1;x=y\r\na\r\nA\r\n0123456789\r\n0\r\nT: 1\r\n\r\n",
         "POST /a [a0123456789];"},
        {"a short body", POST "Content-Length: 3\r\n\r\nhi", "400"},
        {"a negative length", POST "Content-Length: -1\r\n\r\n", "400"},
        {"a length that wraps", POST "Content-Length: 18446744073709551618\r\n\r\nhi", "413"},
        {"a byte too many", POST "Content-Length: 16777217\r\n\r\n", "413"},
        {"two lengths", POST "Content-Length: 0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
         "400"},
        {"a chunk that wraps", CHUNKED "1\r\na\r\nffffffffffffffff\r\n", "413"},
        {"a chunk that is too long", CHUNKED "1\r\nab\r\n0\r\n\r\n", "400"},
        {"a chunk without a size", CHUNKED "0x1\r\na\r\n0\r\n\r\n", "400"},
        {"compression", POST "Content-Encoding: gzip\r\n\r\n", "415"},
        {"a space before the colon", POST "Content-Length : 0\r\n\r\n", "400"},
        {"a return in a value", POST "Origin: a\rb\r\n\r\n", "400"},
        {"TLS", "\x16\x03\x01", "400"},
        {"HTTP/2", "GET / HTTP/2.0\r\n\r\n", "505"},
        {"no version", "GET /\r\n\r\n", "400"},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        for (size_t piece = 1; piece < 200; piece += 1 + piece / 4) {
            buffer body = {0};
            buffer got = http_source_describe(cases[i].bytes, strlen(cases[i].bytes), piece, &body);
            CHECK(strcmp(got.data, cases[i].expected) == 0, "%s: %s", cases[i].name, got.data);
            buffer_free(&got);
            buffer_free(&body);
        }
    }
}

#define BAD "\xef\xbf\xbd"

// The expected texts are those of Python's bytes.decode(errors="replace").
static void test_valid_utf8(void) {
    static const char *const cases[][2] = {
        {"a\xc3\xa9\xf0\x9f\x98\x80", "a\xc3\xa9\xf0\x9f\x98\x80"},
        {"\xf0\x9f\x98!", BAD "!"},
        {"\xc0\x80", BAD BAD},
        {"\xed\xa0\x80", BAD BAD BAD},
        {"\xf4\x90", BAD BAD},
        {"x\xe2\x82", "x" BAD},
    };
    for (size_t i = 0; i < LENGTH_OF(cases); i++) {
        buffer got = {0};
        utf8_add_valid(&got, cases[i][0], strlen(cases[i][0]));
        CHECK(strcmp(got.data, cases[i][1]) == 0, "case %zu", i);
        buffer_free(&got);
    }
}

int main(void) {
    RUN(test_requests);
    RUN(test_valid_utf8);
    return check_summary();
}
