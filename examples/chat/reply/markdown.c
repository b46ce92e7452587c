// markdown.c: fences and inline code as in CommonMark, but a fence may have any indentation, as it
// does in a list, and may open or close at the end of a line of other text.
#include "chat/reply/markdown.h"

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
