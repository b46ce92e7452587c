// editor.c: what each key does to the message. The history is kept in memory only, so what users
// write reaches no file.
#include "cli/editor.h"

#include "cli/editor_view.h"
#include "cli/terminal.h"

#include <ctype.h>
#include <string.h>

// While a message is being written, it is the last entry. Any entry may be recalled and edited
// meanwhile, and afterwards the older ones are as they were sent.
typedef struct editor_entry {
    message_text sent;
    message_text draft; // its text is NULL until the entry is recalled
} editor_entry;

// What a key has done, which may change the meaning of the next.
typedef enum deed { DID_OTHER, DID_KILL, DID_RECALL } deed;

typedef struct editing {
    editor *editor;
    editor_entry *entries;
    size_t n_entries, index;
    buffer *text; // the draft of entries[index]
    size_t cursor;
    deed did, did_before;
    editor_view view;
} editing;

// ---- Changing the text

static void insert(editing *s, const char *bytes, size_t size, bool is_pasted) {
    buffer *text = s->text;
    if (!size) return;
    buffer_add(text, bytes, size);
    if (text->failed) return;
    char *at = text->data + s->cursor;
    memmove(at + size, at, text->size - size - s->cursor);
    memcpy(at, bytes, size);
    if (s->cursor == 0) s->entries[s->index].draft.is_pasted = is_pasted;
    s->cursor += size;
}

// Removes what lies between the cursor and a position on either side of it.
static void delete_to(editing *s, size_t at) {
    size_t start = at < s->cursor ? at : s->cursor, end = at < s->cursor ? s->cursor : at;
    memmove(s->text->data + start, s->text->data + end, s->text->size - end + 1);
    s->text->size -= end - start;
    s->cursor = start;
}

// The same, but keeps it for Ctrl-Y. What is killed by several keys in a row comes back as one.
static void kill_to(editing *s, size_t at) {
    if (at == s->cursor) return;
    buffer *killed = &s->editor->killed, joined = {0};
    if (s->did_before != DID_KILL) killed->size = 0;
    if (at < s->cursor) buffer_add(&joined, s->text->data + at, s->cursor - at);
    if (killed->size) buffer_add(&joined, killed->data, killed->size);
    if (at > s->cursor) buffer_add(&joined, s->text->data + s->cursor, at - s->cursor);
    buffer_free(killed);
    *killed = joined;
    delete_to(s, at);
    s->did = DID_KILL;
}

static void reverse(char *start, char *end) {
    for (; end - start > 1; start++) {
        char last = *--end;
        *end = *start;
        *start = last;
    }
}

// Swaps the characters on the two sides of the cursor, or the last two.
static void transpose(editing *s) {
    const size_t end = view_next(s->text, s->cursor), middle = view_previous(s->text, end);
    const size_t start = view_previous(s->text, middle);
    char *bytes = s->text->data;
    reverse(bytes + start, bytes + middle);
    reverse(bytes + middle, bytes + end);
    reverse(bytes + start, bytes + end);
    s->cursor = end;
}

// ---- Positions

typedef bool byte_class(unsigned char byte);

static bool is_in_word(unsigned char byte) { return byte >= 0x80 || isalnum(byte); }
static bool is_not_space(unsigned char byte) { return byte >= 0x80 || !isspace(byte); }
static bool is_in_line(unsigned char byte) { return byte != '\n'; }

// These pass the bytes that are in a class, or those that are not.
static size_t skip_back(const editing *s, size_t at, byte_class *has, bool is_in) {
    while (at > 0 && has((unsigned char)s->text->data[at - 1]) == is_in) at--;
    return at;
}

static size_t skip_ahead(const editing *s, size_t at, byte_class *has, bool is_in) {
    while (at < s->text->size && has((unsigned char)s->text->data[at]) == is_in) at++;
    return at;
}

static size_t word_start(const editing *s, byte_class *has) {
    return skip_back(s, skip_back(s, s->cursor, has, false), has, true);
}

static size_t word_end(const editing *s) {
    return skip_ahead(s, skip_ahead(s, s->cursor, is_in_word, false), is_in_word, true);
}

static size_t line_start(const editing *s, size_t at) { return skip_back(s, at, is_in_line, true); }
static size_t line_end(const editing *s, size_t at) { return skip_ahead(s, at, is_in_line, true); }

// ---- The history

static void copy_message(message_text *to, const message_text *from) {
    buffer_add(&to->text, from->text.data ? from->text.data : "", from->text.size);
    to->is_pasted = from->is_pasted;
}

static void recall(editing *s, size_t index) {
    editor_entry *entry = &s->entries[index];
    if (!entry->draft.text.data) copy_message(&entry->draft, &entry->sent);
    s->index = index;
    s->text = &entry->draft.text;
    s->cursor = s->text->size;
    s->did = DID_RECALL;
}

// Up and Down move within a message of several rows, unless they have only just brought it up.
static void move_vertically(editing *s, bool is_down) {
    bool has_entry = is_down ? s->index + 1 < s->n_entries : s->index > 0;
    bool is_browsing = has_entry && s->did_before == DID_RECALL;
    if (!is_browsing && view_change_row(s->text, &s->cursor, is_down)) return;
    if (has_entry) recall(s, is_down ? s->index + 1 : s->index - 1);
}

// Recalls the next older message that contains what has been written of the new one.
static void search_history(editing *s) {
    const char *sought = s->entries[s->n_entries - 1].draft.text.data;
    for (size_t i = s->index; i-- > 0;) {
        if (!strstr(s->entries[i].sent.text.data, sought)) continue;
        recall(s, i);
        return;
    }
}

// Makes the message the last entry, unless it is empty or repeats the one before.
static void close_history(editing *s, const message_text *message) {
    for (size_t i = 0; i < s->n_entries; i++) buffer_free(&s->entries[i].draft.text);
    editor_entry *last = &s->entries[s->n_entries - 1];
    const message_text *before = s->n_entries > 1 ? &last[-1].sent : NULL;
    bool is_new = message->text.size && !(before && before->is_pasted == message->is_pasted &&
                                          strcmp(before->text.data, message->text.data) == 0);
    if (is_new) copy_message(&last->sent, message);
    if (!last->sent.text.data) s->editor->history.size -= sizeof *last;
}

// ---- Keys

// At the end of a line, Ctrl-K takes the line end, as Ctrl-U does at the start.
static void kill_line(editing *s, bool is_ahead) {
    size_t at = is_ahead ? line_end(s, s->cursor) : line_start(s, s->cursor);
    if (at == s->cursor) at = is_ahead ? view_next(s->text, at) : view_previous(s->text, at);
    kill_to(s, at);
}

static void clear_screen(editing *s) {
    static const char sequence[] = "\033[H\033[2J";
    terminal_write(sequence, strlen(sequence));
    s->view = (editor_view){0};
}

static void edit(editing *s, int key) {
    const buffer *killed = &s->editor->killed;
    switch (key) {
    case KEY_CONTROL('B'): s->cursor = view_previous(s->text, s->cursor); break;
    case KEY_CONTROL('F'): s->cursor = view_next(s->text, s->cursor); break;
    case KEY_ALT | 'b': s->cursor = word_start(s, is_in_word); break;
    case KEY_ALT | 'f': s->cursor = word_end(s); break;
    case KEY_CONTROL('A'): s->cursor = line_start(s, s->cursor); break;
    case KEY_CONTROL('E'): s->cursor = line_end(s, s->cursor); break;
    case KEY_ALT | '<': s->cursor = 0; break;
    case KEY_ALT | '>': s->cursor = s->text->size; break;
    case KEY_CONTROL('P'): move_vertically(s, false); break;
    case KEY_CONTROL('N'): move_vertically(s, true); break;
    case KEY_CONTROL('R'): search_history(s); break;
    case KEY_BACKSPACE:
    case KEY_CONTROL('H'): delete_to(s, view_previous(s->text, s->cursor)); break;
    case KEY_DELETE:
    case KEY_CONTROL('D'): delete_to(s, view_next(s->text, s->cursor)); break;
    case KEY_CONTROL('W'): kill_to(s, word_start(s, is_not_space)); break;
    case KEY_ALT | KEY_BACKSPACE: kill_to(s, word_start(s, is_in_word)); break;
    case KEY_ALT | 'd': kill_to(s, word_end(s)); break;
    case KEY_CONTROL('U'): kill_line(s, false); break;
    case KEY_CONTROL('K'): kill_line(s, true); break;
    case KEY_CONTROL('Y'): insert(s, killed->data, killed->size, true); break;
    case KEY_CONTROL('T'): transpose(s); break;
    case KEY_CONTROL('L'): clear_screen(s); break;
    case KEY_ALT | KEY_ENTER: insert(s, "\n", 1, false); break;
    case KEY_RESUME: s->view = (editor_view){0}; break;
    default:
        if (key == '\t' || (key >= ' ' && key < KEY_ALT)) insert(s, &(char){(char)key}, 1, false);
    }
}

// Enter after a backslash that was just typed begins a new line. In text that was pasted or
// recalled, a backslash is only text.
static bool continues_line(editing *s, int previous_key) {
    if (previous_key != '\\') return false;
    s->text->data[s->cursor - 1] = '\n';
    return true;
}

static input_end follow_keys(editing *s, buffer *pasted) {
    for (int key = 0; !s->text->failed && !pasted->failed;) {
        if (!terminal_has_input()) view_draw(&s->view, s->text, s->cursor);
        const int previous_key = key;
        key = terminal_read_key(pasted);
        if (key == KEY_INTERRUPT) return INPUT_INTERRUPTED;
        if (key == KEY_END || (key == KEY_CONTROL('D') && !s->text->size)) return INPUT_CLOSED;
        if (key == KEY_ENTER && !continues_line(s, previous_key)) return INPUT_MESSAGE;
        s->did_before = s->did;
        s->did = DID_OTHER;
        if (key == KEY_PASTE)
            insert(s, pasted->data, pasted->size, true);
        else
            edit(s, key);
    }
    return INPUT_FAILED;
}

static input_end write_message(editing *s, message_text *message) {
    buffer pasted = {0};
    input_end end = follow_keys(s, &pasted);
    if (end != INPUT_FAILED) view_finish(&s->view, s->text);
    buffer_free(&pasted);
    copy_message(message, &s->entries[s->index].draft);
    return message->text.failed ? INPUT_FAILED : end;
}

input_end editor_read(editor *e, message_text *message, infer_error *error) {
    input_end end = INPUT_FAILED;
    buffer_add(&e->history, &(editor_entry){0}, sizeof(editor_entry));
    if (!e->history.failed) {
        editing s = {e, (editor_entry *)e->history.data,
                     .n_entries = e->history.size / sizeof(editor_entry)};
        recall(&s, s.n_entries - 1);
        terminal_write("\n", 1);
        end = write_message(&s, message);
        close_history(&s, message); // even after Ctrl-C, so that Up brings it back
    }
    if (end == INPUT_FAILED) failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    return end;
}

void editor_free(editor *e) {
    editor_entry *entries = (editor_entry *)e->history.data;
    for (size_t i = 0; i < e->history.size / sizeof *entries; i++)
        buffer_free(&entries[i].sent.text);
    buffer_free(&e->history);
    buffer_free(&e->killed);
}
