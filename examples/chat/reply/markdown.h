// markdown.h: follows Markdown a byte at a time, far enough to tell whether the next text would be
// quoted: in a code block, in inline code, in a block quote, or within a sentence.
#ifndef MARKDOWN_H
#define MARKDOWN_H

#include "common/util.h"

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
