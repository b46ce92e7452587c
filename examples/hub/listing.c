// listing.c: tells models apart by their file names, which come from a server and are untrusted.
#include "hub/listing.h"

#include "common/util.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FIRST_PART "-00001-of-"
#define PART_SUFFIX_SIZE (sizeof FIRST_PART "00000.gguf" - 1)

static bool is_safe(const char *path) {
    for (const unsigned char *c = (const unsigned char *)path; *c; c++)
        if (*c < ' ' || *c == 0x7f || *c == '\\') return false;
    return !strchr("./", path[0]) && !strstr(path, "/.") && !strstr(path, "//");
}

bool listing_add(listing *l, const char *path, listed_file file, infer_error *error) {
    size_t size = strlen(path) + 1;
    if (size > sizeof file.path || !is_safe(path)) return true;
    if (l->count == l->capacity) {
        size_t capacity = 2 * l->capacity + 16;
        listed_file *files = realloc(l->files, capacity * sizeof *files);
        if (!files) return FAILURE_MEMORY(error);
        l->files = files;
        l->capacity = capacity;
    }
    memcpy(file.path, path, size);
    memcpy(file.name, path, size);
    for (char *slash = file.name; (slash = strchr(slash, '/'));) *slash = '-';
    l->files[l->count++] = file;
    return true;
}

bool listing_add_folder(listing *l, const char *folder, infer_error *error) {
    DIR *entries = opendir(folder);
    if (!entries) return true;
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(entries));)
        ok = listing_add(l, entry->d_name, (listed_file){0}, error);
    closedir(entries);
    return ok;
}

void listing_free(listing *l) {
    free(l->files);
    *l = (listing){0};
}

listed_file *listing_find(const listing *l, const char *path) {
    for (size_t i = 0; i < l->count; i++)
        if (strcmp(l->files[i].path, path) == 0) return &l->files[i];
    return NULL;
}

// ---- Names

// The "-00001-of-00003.gguf" at the end of a part's name, or NULL.
static const char *part_suffix(const char *path) {
    size_t size = strlen(path);
    if (size < PART_SUFFIX_SIZE) return NULL;
    const char *suffix = path + size - PART_SUFFIX_SIZE, *form = "-#####-of-#####.gguf";
    for (size_t i = 0; form[i]; i++)
        if (form[i] == '#' ? !isdigit((unsigned char)suffix[i]) : suffix[i] != form[i]) return NULL;
    return suffix;
}

static bool starts_word(const char *path, const char *at) {
    return at == path || !isalnum((unsigned char)at[-1]);
}

// An underscore does not end a word: Q4_K is not Q4_K_M.
static size_t word_size(const char *at) { return strcspn(at, "-./ "); }

// Where the last word like Q4_K_M, IQ2_XS or BF16 starts, or NULL.
static const char *find_type(const char *path) {
    static const char *const prefixes[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"};
    const char *found = NULL;
    for (const char *at = path; *at; at++) {
        for (size_t i = 0; i < LENGTH_OF(prefixes) && starts_word(path, at); i++) {
            size_t size = strlen(prefixes[i]);
            if (strncasecmp(at, prefixes[i], size) == 0 && isdigit((unsigned char)at[size]))
                found = at;
        }
    }
    return found;
}

// Whole words of the name, with no other type after them: in Model-BF16-Q4_0 the type is Q4_0.
static bool has_tag(const char *path, const char *quant) {
    const char *type = find_type(path);
    size_t size = strlen(quant);
    for (const char *at = path; *at; at++)
        if (starts_word(path, at) && (at == path || at[-1] != '_' || at == type) &&
            strncasecmp(at, quant, size) == 0 && word_size(at + size) == 0 &&
            (!type || type < at + size))
            return true;
    return false;
}

// Not a later part, a vision projector, a draft head or an importance matrix.
static bool is_model(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    const char *part = part_suffix(path);
    return string_ends(name, ".gguf") && (!part || string_starts(part, FIRST_PART)) &&
           !strcasestr(name, "mmproj") && strncasecmp(name, "mtp-", 4) != 0 &&
           (find_type(name) || !strcasestr(name, "imatrix"));
}

// The shortest name, so that Q4_K_M means Model-Q4_K_M rather than Model-UD-Q4_K_M.
static const listed_file *find_model(const listing *l, const char *quant) {
    const listed_file *best = NULL;
    for (size_t i = 0; i < l->count; i++) {
        const char *path = l->files[i].path;
        if (!is_model(path) || (quant && !has_tag(path, quant))) continue;
        if (!best || strlen(path) < strlen(best->path) ||
            (strlen(path) == strlen(best->path) && strcmp(path, best->path) < 0))
            best = &l->files[i];
    }
    return best;
}

const listed_file *listing_choose(const listing *l, const char *quant) {
    static const char *const favourites[] = {"Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K",   "IQ4_XS",
                                             "IQ4_NL", "Q4_0",    "Q5_K_M", "Q5_K_S", "Q6_K",
                                             "Q8_0",   "BF16",    "F16"};
    const listed_file *found = NULL;
    for (size_t i = 0; !quant && !found && i < LENGTH_OF(favourites); i++)
        found = find_model(l, favourites[i]);
    return found ? found : find_model(l, quant);
}

bool listing_can_run(const listed_file *file, infer_error *error) {
    static const char *const beyond[] = {"Q1", "Q2_0", "TQ", "NVFP"};
    const char *type = find_type(file->path);
    for (size_t i = 0; type && i < LENGTH_OF(beyond); i++)
        if (strncasecmp(type, beyond[i], strlen(beyond[i])) == 0)
            return FAILURE(
                error, INFER_ERROR_UNSUPPORTED,
                "infer does not run %.*s; choose a Q2_K to Q8_0, IQ, MXFP4 or 16-bit file",
                (int)word_size(type), type);
    return true;
}

bool listing_want_parts(const listing *l, const listed_file *first, infer_error *error) {
    const char *suffix = part_suffix(first->path);
    long n_parts = suffix ? strtol(suffix + strlen(FIRST_PART), NULL, 10) : 1;
    char path[sizeof first->path];
    memcpy(path, first->path, sizeof path);
    for (long part = 1; part == 1 || part <= n_parts; part++) {
        if (suffix) {
            char number[24];
            snprintf(number, sizeof number, "-%05ld", part);
            memcpy(path + (suffix - first->path), number, sizeof "-00000" - 1);
        }
        listed_file *file = listing_find(l, path);
        if (!file) return FAILURE(error, INFER_ERROR_FORMAT, "the part %s is missing", path);
        file->is_wanted = true;
    }
    return true;
}

void listing_refuse(const listing *l, const char *quant, infer_error *error) {
    buffer present = {0};
    for (size_t i = 0; i < l->count; i++) {
        const char *path = l->files[i].path, *type = find_type(path);
        if (!is_model(path)) continue;
        buffer_format(&present, "%s%.*s", present.size ? ", " : "",
                      (int)(type ? word_size(type) : strlen(path)), type ? type : path);
    }
    if (present.size)
        failure_set(error, INFER_ERROR_ARGUMENT, "there is no %s; there are: %s", quant,
                    present.data);
    else
        failure_set(error, INFER_ERROR_UNSUPPORTED, "there is no GGUF or safetensors model");
    buffer_free(&present);
}
