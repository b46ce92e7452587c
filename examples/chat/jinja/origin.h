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
