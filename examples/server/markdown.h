// markdown.h: follows Markdown a byte at a time, far enough to tell whether it is quoting: in a
// code fence, in inline code, or after the indentation of a code block or the > of a block quote.
#ifndef MARKDOWN_H
#define MARKDOWN_H

#include <stdbool.h>
#include <stddef.h>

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
    struct {
        size_t indent;
        bool is_in_quote, has_words;
        markdown_run fence;     // that the line opens or closes, unless the rest of it forbids that
        bool has_info, has_gap; // after that run: a word, and a blank after the word
    } line;
} markdown;

void markdown_add(markdown *m, const char *text, size_t size);

// Whether text that comes next would be quoted.
bool markdown_is_quoting(markdown m);

#endif
