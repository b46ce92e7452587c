// parts.c: see parts.h.
#include "common/parts.h"

#include "platform/platform.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PART_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

bool part_name_parse(part_name *name, const char *path) {
    if (!platform_matches("*-" PART_DIGITS "-of-" PART_DIGITS ".gguf", path)) return false;
    const char *suffix = path + strlen(path) - strlen("-00001-of-00003.gguf");
    *name = (part_name){.number = (int)strtol(suffix + strlen("-"), NULL, 10),
                        .count = (int)strtol(suffix + strlen("-00001-of-"), NULL, 10),
                        .stem_size = (int)(suffix - path)};
    return true;
}

bool part_name_change(char *path, int number) {
    part_name name;
    if (!part_name_parse(&name, path) || number > name.count) return false;
    char digits[16];
    snprintf(digits, sizeof digits, "-%05d", number);
    memcpy(path + name.stem_size, digits, sizeof "-00001" - 1);
    return true;
}
