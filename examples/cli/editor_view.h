// editor_view.h: shows the text that is being edited, and says how it falls into characters and
// rows. Positions are byte offsets. Widths come from the thread's locale.
#ifndef EDITOR_VIEW_H
#define EDITOR_VIEW_H

#include "common/util.h"

enum { VIEW_MAX_ROWS = 256 };

// What is on the screen. A zeroed view starts on the row that the cursor is in.
typedef struct editor_view {
    size_t top;                    // the row of the text that is shown first
    int cursor_row, cursor_column; // from the view's corner
    int widths[VIEW_MAX_ROWS];     // of the rows shown
} editor_view;

// Shows as much of the text around the cursor as fits the screen.
void view_draw(editor_view *view, const buffer *text, size_t cursor);

// Shows all of the text, moves below it, and zeroes the view.
void view_finish(editor_view *view, const buffer *text);

// These step over one character with its combining marks, and stop at the ends of the text.
size_t view_next(const buffer *text, size_t at);
size_t view_previous(const buffer *text, size_t at);

// Moves to the same column of the row below or above. Returns false if there is no such row.
bool view_change_row(const buffer *text, size_t *cursor, bool is_down);

#endif
