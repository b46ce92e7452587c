// preset.c: cuts the file into lines in place. Values have no escapes.
#include "router/preset.h"

#include "common/disk.h"
#include "common/text.h"

#include <string.h>

enum { PRESET_MAX_BYTES = 1 << 20 };

// A comment starts with ; or #, at the start of the text or after a blank.
static char *without_comment(char *text) {
    char *at = text;
    while (*at && !(strchr(";#", *at) && (at == text || strchr(" \t", at[-1])))) at++;
    *at = '\0';
    return text_trim(text);
}

static bool parse_heading(preset_line *line, char *text) {
    char *end = strchr(text, ']');
    if (!end || *without_comment(end + 1)) return false;
    *end = '\0';
    *line = (preset_line){.section = text_trim(text + 1), .number = line->number};
    return *line->section != '\0';
}

// Quotes around a whole value, as on a command line, are dropped, and no comment starts in them.
static char *parse_value(char *text) {
    char *start = text + strspn(text, " \t");
    char *end = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;
    // strchr also finds the NUL at the end of the line.
    if (!end || !strchr(";#", end[1 + strspn(end + 1, " \t")])) return without_comment(text);
    *end = '\0';
    return start + 1;
}

static bool parse_setting(preset_line *line, char *text) {
    char *equals = text + strcspn(text, "=;#");
    if (*equals != '=' || equals == text) return false;
    *equals = '\0';
    line->key = text_trim(text);
    line->value = parse_value(equals + 1);
    return true;
}

bool preset_read(preset *p, const char *path, infer_error *error) {
    if (!text_read_file(&p->text, path, PRESET_MAX_BYTES, error) ||
        !text_check(&p->text, path, error))
        return false;
    preset_line line = {.section = ""};
    for (char *rest = p->text.data; rest;) {
        char *text = text_trim(strsep(&rest, "\n"));
        line.number++;
        if (!*text || strchr(";#", *text)) continue;
        if (!(*text == '[' ? parse_heading(&line, text) : parse_setting(&line, text)))
            return FAILURE(error, INFER_ERROR_FORMAT, "%s, line %d is not [NAME] or KEY = VALUE",
                           path, line.number);
        buffer_add(&p->entries, &line, sizeof line);
    }
    p->lines = (const preset_line *)p->entries.data;
    p->n_lines = p->entries.size / sizeof line;
    return !p->entries.failed || FAILURE_MEMORY(error);
}

void preset_free(preset *p) {
    buffer_free(&p->text);
    buffer_free(&p->entries);
}
