// parts.h: the names of a model that is split into several files, such as m-00001-of-00003.gguf.
#ifndef PARTS_H
#define PARTS_H

#include <stdbool.h>

typedef struct part_name {
    int number, count; // the first part has the number 1
    int stem_size;     // of what comes before them
} part_name;

// Returns false if the path is not that of a part.
bool part_name_parse(part_name *name, const char *path);

// Changes a part's path to that of part `number`. Returns false if there is no such part.
bool part_name_change(char *path, int number);

#endif
