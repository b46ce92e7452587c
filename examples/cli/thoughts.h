// thoughts.h: prints a reply on a terminal, with its reasoning set apart from its answer.
#ifndef THOUGHTS_H
#define THOUGHTS_H

#include "chat/reply/parser.h"

typedef struct thought_printer {
    reply_parser *parser;
    bool dims;       // NO_COLOR is not set
    bool in_thought; // what was printed last is reasoning
    bool has_begun;
} thought_printer;

// The printer must not move until it is closed. Feed its parser, and flush stdout.
bool thoughts_open(thought_printer *p, const chat_dialect *dialect, bool in_reasoning,
                   infer_error *error);

// Prints what the parser held back. Does nothing if the printer is zeroed.
void thoughts_close(thought_printer *p, bool is_cut);

#endif
