// url.c: see url.h.
#include "common/url.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

void url_encode(buffer *out, const char *text, const char *kept) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool is_plain = (*at < 0x80 && isalnum(*at)) || strchr("-._", *at) || strchr(kept, *at);
        buffer_format(out, is_plain ? "%c" : "%%%02X", *at);
    }
}

static void decode(buffer *out, const char *text, size_t size, char plus) {
    buffer_add(out, "", 0);
    for (const char *at = text, *end = text + size; at < end; at++) {
        bool is_escape = *at == '%' && end - at > 2 && isxdigit((unsigned char)at[1]) &&
                         isxdigit((unsigned char)at[2]);
        char byte = (char)(is_escape ? strtol((char[]){at[1], at[2], '\0'}, NULL, 16) : 0);
        buffer_add(out, byte ? &byte : *at == '+' ? &plus : at, 1);
        if (byte) at += 2;
    }
}

void url_decode(buffer *out, const char *text, size_t size) { decode(out, text, size, '+'); }

bool url_query_value(buffer *out, const char *query, const char *key) {
    const size_t key_size = strlen(key);
    while (*query) {
        size_t size = strcspn(query, "&");
        if (string_starts(query, key) && query[key_size] == '=') {
            decode(out, query + key_size + 1, size - key_size - 1, ' ');
            return true;
        }
        query += size + (query[size] == '&');
    }
    return false;
}
