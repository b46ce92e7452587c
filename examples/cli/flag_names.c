// flag_names.c: looks flags up by name, suggests the nearest, and lists them as help.
#include "cli/flag_names.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

// ---- Looking up

// Where `name` is among the row's names, or NULL.
static const char *find_name(const flag *f, const char *name) {
    for (const char *at = f->names; *at; at += strspn(at, ", ")) {
        size_t size = strcspn(at, ", ");
        if (size == strlen(name) && memcmp(at, name, size) == 0) return at;
        at += size;
    }
    return NULL;
}

bool flag_is(const flag *f, const char *name) { return find_name(f, name) != NULL; }

const flag *flag_find(const char *name, unsigned commands) {
    for (const flag *f = flag_table; f < flag_table + flag_count; f++)
        if (f->commands & commands && flag_is(f, name)) return f;
    return NULL;
}

// Writes the first long name of the flag that has `name`, or `name` itself if it has none.
static void write_long_name(char *out, size_t capacity, const flag *f, const char *name) {
    const char *start = find_name(f, name);
    while (start > f->names && start[-1] != ',') start--;
    const char *first = strstr(start, "--");
    if (!first || first > start + strcspn(start, ",")) first = name;
    snprintf(out, capacity, "%.*s", (int)strcspn(first, ", "), first);
}

// Finds the flag that adds "no-" to a long name, or drops it.
static void write_opposite(flag_spelling *s, const char *name, unsigned commands) {
    char other[80];
    if (!string_starts(name, "--")) name = s->name;
    if (string_starts(name, "--no-"))
        snprintf(other, sizeof other, "--%s", name + strlen("--no-"));
    else
        snprintf(other, sizeof other, "--no-%s", name + strlen("--"));
    const flag *f = flag_find(other, commands);
    if (f && !f->value) write_long_name(s->opposite, sizeof s->opposite, f, other);
}

static const flag *spell_name(const char *name, unsigned commands, flag_spelling *s) {
    const flag *f = flag_find(name, commands);
    if (!f) return NULL;
    *s = (flag_spelling){.takes_value = f->value != NULL};
    write_long_name(s->name, sizeof s->name, f, name);
    if (!f->value) write_opposite(s, name, commands);
    return f;
}

// A variable is listed in its row, or is a long name in capitals, or is either after NO_.
static const flag *spell_variable(const char *stem, unsigned commands, flag_spelling *s) {
    char name[64];
    snprintf(name, sizeof name, "--%s", stem);
    for (char *c = name; *c; c++) *c = (char)(*c == '_' ? '-' : tolower((unsigned char)*c));
    const flag *f = spell_name(stem, commands, s);
    if (!f) f = spell_name(name, commands, s);
    if (f || !string_starts(stem, "NO_")) return f;
    flag_spelling positive;
    if (!spell_name(stem + strlen("NO_"), commands, &positive)) return NULL;
    return spell_name(positive.opposite, commands, s);
}

const char *flag_variable_stem(const char *name) {
    static const char *const without_arg[] = {"LLAMA_API_KEY",    "LLAMA_CHAT_TEMPLATE_KWARGS",
                                              "LLAMA_OFFLINE",    "LLAMA_LOG_FILE",
                                              "LLAMA_LOG_COLORS", "LLAMA_LOG_VERBOSITY"};
    for (size_t i = 0; i < LENGTH_OF(without_arg); i++)
        if (strcmp(name, without_arg[i]) == 0) return name + strlen("LLAMA_");
    return string_starts(name, "LLAMA_ARG_") ? name + strlen("LLAMA_ARG_") : NULL;
}

const flag *flag_spell(const char *key, unsigned commands, flag_spelling *spelling) {
    const char *stem = flag_variable_stem(key);
    if (stem) return spell_variable(stem, commands, spelling);
    char name[64];
    snprintf(name, sizeof name, "--%s", key);
    for (char *c = name; *c; c++)
        if (*c == '_') *c = '-';
    const flag *f = spell_name(name, commands, spelling);
    return f ? f : spell_name(name + 1, commands, spelling);
}

bool flags_lookup(const char *key, flag_spelling *spelling) {
    return flag_spell(key, FOR_SERVE, spelling) != NULL;
}

// ---- Suggesting

static int smaller(int a, int b) { return a < b ? a : b; }

int spelling_distance(const char *typed, size_t typed_size, const char *name, size_t name_size) {
    enum { LONGEST = 40 };
    if (typed_size > LONGEST || name_size > LONGEST) return LONGEST;
    int d[LONGEST + 1][LONGEST + 1]; // d[i][j]: between the first i and the first j characters
    for (size_t i = 0; i <= typed_size; i++) {
        for (size_t j = 0; j <= name_size; j++) {
            d[i][j] = (int)(i + j);
            if (!i || !j) continue;
            int added_or_dropped = smaller(d[i - 1][j], d[i][j - 1]) + 1;
            int changed = d[i - 1][j - 1] + (typed[i - 1] == name[j - 1] ? 0 : 1);
            d[i][j] = smaller(added_or_dropped, changed);
            if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1])
                d[i][j] = smaller(d[i][j], d[i - 2][j - 2] + 1);
        }
    }
    return d[typed_size][name_size];
}

bool flag_refuse_unknown(const char *typed, unsigned command, infer_error *error) {
    if (flag_find(typed, ~0U)) return BAD_REQUEST(error, "%s is not a flag of this command", typed);
    const char *nearest = NULL, *stem = typed + strspn(typed, "-");
    size_t stem_size = strlen(stem);
    int least = 2 + (int)stem_size / 5; // a name that is further off would be a useless guess
    for (const flag *f = flag_table; f < flag_table + flag_count; f++) {
        if (!(f->commands & command)) continue;
        for (const char *name = strchr(f->names, '-'); name;) {
            size_t size = strcspn(name, ", "), dashes = strspn(name, "-");
            // Dashes are not counted, and a prefix of a name counts as one typo.
            int distance = spelling_distance(stem, stem_size, name + dashes, size - dashes);
            if (stem_size > 2 && string_starts(name + dashes, stem))
                distance = smaller(distance, 1);
            if (distance < least) nearest = name;
            least = smaller(least, distance);
            name = strchr(name + size, '-');
        }
    }
    if (!nearest) return BAD_REQUEST(error, "unknown flag %s", typed);
    return BAD_REQUEST(error, "unknown flag %s; the nearest is %.*s", typed,
                       (int)strcspn(nearest, ", "), nearest);
}

// ---- Help

static void print_flag(const flag *f) {
    enum { COLUMN = 32 };
    int width = 0;
    for (const char *name = f->names; name;) {
        int size = (int)strcspn(name, " ");
        width += printf("%s%.*s", width ? ", " : "  ", size, name);
        name = strchr(name + size, '-');
    }
    if (f->value) width += printf(" %s", f->value);
    if (width + 2 > COLUMN) putchar('\n');
    printf("%*s%s\n", width + 2 > COLUMN ? COLUMN : COLUMN - width, "", f->help);
}

void flags_print_help(unsigned command) {
    const char *heading = NULL;
    bool takes_others = false;
    for (const flag *f = flag_table; f < flag_table + flag_count; f++) {
        if (f->kind == FLAG_HEADING) heading = f->help;
        if (!(f->commands & command)) continue;
        takes_others |= f->kind >= FLAG_MEANS;
        if (f->kind >= FLAG_MEANS) continue;
        if (heading) printf("\n%s:\n", heading);
        heading = NULL;
        print_flag(f);
    }
    if (takes_others)
        puts("\nllama.cpp's other flags are accepted if they cannot change the answer, and are "
             "otherwise\nrefused with the reason.");
}
