// layout.c: steps over the keys and the tensor table. The bytes are untrusted.
#include "hub/layout.h"

#include <string.h>

enum { MAX_HEADER_BYTES = 256 << 20, MAX_RANK = 4, TYPE_U32 = 4, TYPE_STRING = 8, TYPE_ARRAY = 9 };

// Once it has stopped, reads give zero.
typedef struct cursor {
    const char *data;
    uint64_t at, size;
    uint64_t limit; // no header of this file can be longer
    bool has_stopped, needs_more;
} cursor;

static void skip(cursor *c, uint64_t count, uint64_t item_bytes) {
    if (c->has_stopped) return;
    c->has_stopped = count > (c->size - c->at) / item_bytes;
    if (c->has_stopped)
        c->needs_more = c->size < c->limit && count <= (c->limit - c->at) / item_bytes;
    else
        c->at += count * item_bytes;
}

static uint64_t take_number(cursor *c, size_t size) {
    uint64_t number = 0;
    skip(c, 1, size);
    if (!c->has_stopped) memcpy(&number, c->data + c->at - size, size);
    return number;
}

static infer_bytes take_string(cursor *c) {
    uint64_t size = take_number(c, 8);
    skip(c, size, 1);
    return c->has_stopped ? (infer_bytes){"", 0} : (infer_bytes){c->data + c->at - size, size};
}

static bool is_text(infer_bytes bytes, const char *text) {
    return bytes.size == strlen(text) && memcmp(bytes.data, text, bytes.size) == 0;
}

static void skip_value(cursor *c, uint64_t type) {
    static const uint8_t item_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t count = 1;
    if (type == TYPE_ARRAY) {
        type = take_number(c, 4);
        count = take_number(c, 8);
    }
    if (type == TYPE_STRING)
        for (uint64_t i = 0; i < count && !c->has_stopped; i++) take_string(c);
    else if (type < LENGTH_OF(item_bytes) && item_bytes[type])
        skip(c, count, item_bytes[type]);
    else
        c->has_stopped = true;
}

static void skip_tensor(cursor *c, buffer *vectors) {
    take_string(c);
    uint64_t rank = take_number(c, 4);
    c->has_stopped |= rank > MAX_RANK;
    skip(c, rank, 8);
    take_number(c, 4); // its type
    uint64_t offset = take_number(c, 8);
    if (rank == 1 && !c->has_stopped) buffer_add(vectors, &offset, sizeof offset);
}

layout layout_find(const buffer *start, uint64_t file_size) {
    layout l = {0};
    cursor c = {start->data, .size = start->size,
                .limit = file_size < MAX_HEADER_BYTES ? file_size : MAX_HEADER_BYTES};
    uint64_t magic = take_number(&c, 4), version = take_number(&c, 4), alignment = 32;
    c.has_stopped |= memcmp(&magic, "GGUF", 4) != 0 || (version != 2 && version != 3);
    uint64_t n_tensors = take_number(&c, 8), n_keys = take_number(&c, 8);
    for (uint64_t i = 0; i < n_keys && !c.has_stopped; i++) {
        const uint64_t entry = c.at;
        infer_bytes key = take_string(&c);
        uint64_t type = take_number(&c, 4);
        if (type == TYPE_U32 && is_text(key, "general.alignment"))
            alignment = take_number(&c, 4);
        else
            skip_value(&c, type);
        if (!c.has_stopped && is_text(key, "general.architecture"))
            l.architecture = (infer_bytes){c.data + entry, c.at - entry};
    }
    for (uint64_t i = 0; i < n_tensors && !c.has_stopped; i++) skip_tensor(&c, &l.vectors);
    l.needs_more = c.needs_more;
    l.data_start = alignment ? (c.at + alignment - 1) / alignment * alignment : c.at;
    return l;
}
