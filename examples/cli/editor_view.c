// editor_view.c: breaks the text into rows itself, and leaves the last column empty. So nothing
// depends on how a terminal wraps, and the cursor has a place at the end of every row.
#include "cli/editor_view.h"

#include "cli/terminal.h"
#include "common/text.h"
#include "platform/platform.h"

#include <string.h>

enum { MARGIN = 2, TAB_STOP = 4, ZERO_WIDTH_JOINER = 0x200d, BROKEN = 0xfffd };

// ---- Characters

typedef struct code_point {
    uint32_t code; // BROKEN for a byte that is not UTF-8
    size_t size;
} code_point;

static code_point decode(const buffer *text, size_t at) {
    const unsigned char *bytes = (const unsigned char *)text->data + at;
    if (*bytes < 0x80) return (code_point){*bytes, 1};
    size_t size = 2;
    while (size < 4 && (*bytes << size & 0x80)) size++;
    if (size > text->size - at || utf8_valid_size(text->data + at, size) != size)
        return (code_point){BROKEN, 1};
    uint32_t code = *bytes & 0x7fU >> size;
    for (size_t i = 1; i < size; i++) code = code << 6 | (bytes[i] & 0x3fU);
    return (code_point){code, size};
}

static bool is_control(uint32_t code) { return code < ' ' || (code >= 0x7f && code < 0xa0); }

static int width_of(uint32_t code) {
    int width = platform_character_width(code);
    return width < 0 || is_control(code) ? 1 : width;
}

size_t view_next(const buffer *text, size_t at) {
    if (at == text->size) return at;
    code_point last = decode(text, at);
    for (at += last.size; at < text->size && !is_control(last.code); at += last.size) {
        code_point next = decode(text, at);
        bool is_joined = last.code == ZERO_WIDTH_JOINER && !is_control(next.code);
        if (width_of(next.code) > 0 && !is_joined) break;
        last = next;
    }
    return at;
}

size_t view_previous(const buffer *text, size_t at) {
    // Characters can only be told apart going forwards, so this starts from the nearest ASCII byte.
    size_t start = at ? at - 1 : 0;
    while (start && (unsigned char)text->data[start] >= 0x80) start--;
    for (size_t next; (next = view_next(text, start)) < at;) start = next;
    return start;
}

// Returns the width of what lies between two positions, and appends it to `out` unless that is
// NULL. A control character is never passed on, since the terminal would act on it.
static int render(buffer *out, const buffer *text, size_t at, size_t end, int column) {
    int width = 0;
    for (code_point c; at < end; at += c.size) {
        c = decode(text, at);
        int cells = c.code == '\t' ? TAB_STOP - (column + width) % TAB_STOP : width_of(c.code);
        width += cells;
        if (!out) continue;
        if (c.code == '\t')
            buffer_format(out, "%*s", cells, "");
        else if (is_control(c.code) || c.code == BROKEN)
            buffer_add_string(out, "\033[7m?\033[m");
        else
            buffer_add(out, text->data + at, c.size);
    }
    return width;
}

// ---- Rows

typedef struct row {
    size_t number;
    size_t start, end; // without its line end
    size_t next;       // where the next row starts; past the text for the last row
} row;

// The columns that a row's text may take.
static int room_in(terminal_size screen) { return screen.columns - MARGIN - 1; }

static row row_at(const buffer *text, size_t start, size_t number, int room) {
    size_t at = start;
    for (int column = 0; at < text->size && text->data[at] != '\n';) {
        size_t next = view_next(text, at);
        column += render(NULL, text, at, next, column);
        if (column > room && at > start) return (row){number, start, at, at};
        at = next;
    }
    return (row){number, start, at, at + 1};
}

// The first row that has this position or this number.
static row find_row(const buffer *text, size_t at, size_t number, int room) {
    row r = row_at(text, 0, 0, room);
    while (r.next <= at && r.number < number) r = row_at(text, r.next, r.number + 1, room);
    return r;
}

bool view_change_row(const buffer *text, size_t *cursor, bool is_down) {
    const int room = room_in(terminal_measure());
    const row from = find_row(text, *cursor, SIZE_MAX, room);
    if (is_down ? from.next > text->size : from.number == 0) return false;
    const row to = find_row(text, text->size, is_down ? from.number + 1 : from.number - 1, room);
    const int column = render(NULL, text, from.start, *cursor, 0);
    for (*cursor = to.start; *cursor < to.end;) {
        size_t next = view_next(text, *cursor);
        if (next == to.next || render(NULL, text, to.start, next, 0) > column) break;
        *cursor = next;
    }
    return true;
}

// ---- Drawing

// Goes to the view's corner and erases from there on. In a window that has become narrower, the
// terminal has wrapped the rows that were drawn.
static void erase(buffer *out, const editor_view *view, int columns) {
    int n_up = view->cursor_column / columns;
    for (int i = 0; i < view->cursor_row; i++) n_up += (view->widths[i] + columns - 1) / columns;
    if (n_up) buffer_format(out, "\033[%dA", n_up);
    // Erasing the screen from its corner would make tmux copy it to the scrollback first.
    buffer_add_string(out, "\r \033[J\r");
}

static void show(buffer *out) {
    if (!out->failed) terminal_write(out->data, out->size);
    buffer_free(out);
}

// The margin has the prompt, or points to rows that are out of sight.
static const char *margin_of(const row *r, const buffer *text, bool is_top, bool is_bottom) {
    if (is_top) return r->number == 0 ? "> " : "^ ";
    return is_bottom && r->next <= text->size ? "v " : "  ";
}

void view_draw(editor_view *view, const buffer *text, size_t cursor) {
    const terminal_size screen = terminal_measure();
    const int room = room_in(screen);
    const size_t height = screen.rows < VIEW_MAX_ROWS ? (size_t)screen.rows : VIEW_MAX_ROWS;
    const row current = find_row(text, cursor, SIZE_MAX, room);
    const size_t n_rows = find_row(text, text->size, SIZE_MAX, room).number + 1;
    if (view->top + height > n_rows) view->top = n_rows > height ? n_rows - height : 0;
    if (view->top > current.number) view->top = current.number;
    if (view->top + height <= current.number) view->top = current.number + 1 - height;

    buffer out = {0};
    erase(&out, view, screen.columns);
    // The terminal's wrapping is off meanwhile, in case it finds a character wider than we do.
    buffer_add_string(&out, "\033[?7l");
    row r = find_row(text, text->size, view->top, room);
    for (size_t i = 0;; i++) {
        buffer_add_string(&out, margin_of(&r, text, i == 0, i + 1 == height));
        view->widths[i] = MARGIN + render(&out, text, r.start, r.end, 0);
        if (i + 1 == height || r.next > text->size) break;
        buffer_add_string(&out, "\r\n");
        r = row_at(text, r.next, r.number + 1, room);
    }
    view->cursor_row = (int)(current.number - view->top);
    view->cursor_column = MARGIN + render(NULL, text, current.start, cursor, 0);
    if (r.number > current.number) buffer_format(&out, "\033[%zuA", r.number - current.number);
    buffer_format(&out, "\033[?7h\r\033[%dC", view->cursor_column);
    show(&out);
}

// Here the terminal does the wrapping, so that a line can be copied from it in one piece.
void view_finish(editor_view *view, const buffer *text) {
    buffer out = {0};
    erase(&out, view, terminal_measure().columns);
    for (size_t start = 0, end; start <= text->size; start = end + 1) {
        for (end = start; end < text->size && text->data[end] != '\n';) end++;
        buffer_add_string(&out, start ? "  " : "> ");
        render(&out, text, start, end, 0);
        buffer_add_string(&out, "\r\n");
    }
    show(&out);
    *view = (editor_view){0};
}
