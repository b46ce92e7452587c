// preset.h: reads an INI file as llama.cpp's presets spell it. What the keys mean is the caller's.
#ifndef PRESET_H
#define PRESET_H

#include "common/util.h"

// A section's heading has a NULL key and value. Before the first heading, the section is "".
typedef struct preset_line {
    const char *section, *key, *value;
    int number;
} preset_line;

// Start one zeroed, which is an empty file.
typedef struct preset {
    buffer text, entries;
    const preset_line *lines;
    size_t n_lines;
} preset;

bool preset_read(preset *p, const char *path, infer_error *error);
void preset_free(preset *p);

#endif
