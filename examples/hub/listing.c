// listing.c: ranks files by their names, which come from a server and are untrusted.
#include "hub/listing.h"

#include "common/disk.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define FIRST_PART "-00001-of-"
#define PART_SUFFIX_SIZE (sizeof FIRST_PART "00000.gguf" - 1)

bool listed_has_sha256(const listed_file *file) { return strlen(file->id) == SHA256_DIGITS; }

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
    for (struct dirent *entry; ok && (entry = readdir(entries));) {
        int64_t size = disk_file_size(disk_join(folder, entry->d_name, "").text);
        if (size >= 0)
            ok = listing_add(l, entry->d_name, (listed_file){.size = (uint64_t)size}, error);
    }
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

static bool is_first_part(const char *path) {
    const char *part = part_suffix(path);
    return string_ends(path, ".gguf") && (!part || string_starts(part, FIRST_PART));
}

// Whether it is named like a drafter, a vision projector or an importance matrix.
static bool seems_auxiliary(const char *path) {
    static const char *const prefixes[] = {"mtp-", "mtp/", "eagle3-", "dflash-", "dspark-"};
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (size_t i = 0; i < LENGTH_OF(prefixes); i++) {
        size_t size = strlen(prefixes[i]);
        if (strncasecmp(name, prefixes[i], size) == 0 || strncasecmp(path, prefixes[i], size) == 0)
            return true;
    }
    return strcasestr(name, "mmproj") || strcasestr(name, "draft") ||
           (!find_type(name) && strcasestr(name, "imatrix"));
}

// ---- Choosing

// The place of its type among those that suit most people; the lower the better.
static size_t rank_type(const char *path) {
    static const char *const favourites[] = {"Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K",      "IQ4_XS",
                                             "IQ4_NL", "Q4_0",    "MXFP4",  "MXFP4_MOE", "Q5_K_M",
                                             "Q5_K_S", "Q6_K",    "Q8_0",   "BF16",      "F16"};
    size_t rank = 0;
    while (rank < LENGTH_OF(favourites) && !has_tag(path, favourites[rank])) rank++;
    return rank;
}

// Of one type the shortest name wins, so that Q4_K_M means Model-Q4_K_M, not Model-UD-Q4_K_M.
static bool is_better(const char *a, const char *b) {
    if (seems_auxiliary(a) != seems_auxiliary(b)) return seems_auxiliary(b);
    if (rank_type(a) != rank_type(b)) return rank_type(a) < rank_type(b);
    return strlen(a) != strlen(b) ? strlen(a) < strlen(b) : strcmp(a, b) < 0;
}

// A draft model has the header of any small model, and must not stand in for the one that it drafts
// for. So a file that is named like one has to be larger than any model that was refused.
listed_file *listing_choose(const listing *l, const char *quant) {
    uint64_t refused_size = 0;
    for (size_t i = 0; i < l->count; i++) {
        const listed_file *file = &l->files[i];
        if (!file->is_refused || seems_auxiliary(file->path)) continue;
        uint64_t size =
            part_suffix(file->path) ? UINT64_MAX : file->size; // only large ones are split
        if (size > refused_size) refused_size = size;
    }
    listed_file *best = NULL;
    for (size_t i = 0; i < l->count; i++) {
        listed_file *file = &l->files[i];
        if (file->is_refused || !is_first_part(file->path)) continue;
        if (quant && !has_tag(file->path, quant)) continue;
        if (refused_size && file->size <= refused_size && seems_auxiliary(file->path)) continue;
        if (!best || is_better(file->path, best->path)) best = file;
    }
    return best;
}

bool listing_add_parts(listing *parts, const listing *l, const listed_file *first,
                       infer_error *error) {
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
        const listed_file *file = listing_find(l, path);
        if (!file) return FAILURE(error, INFER_ERROR_FORMAT, "the part %s is missing", path);
        if (!listing_add(parts, path, *file, error)) return false;
    }
    return true;
}

void listing_describe(const listing *l, buffer *choices) {
    for (size_t i = 0; i < l->count; i++) {
        const char *path = l->files[i].path, *type = find_type(path);
        if (l->files[i].is_refused || !is_first_part(path) || seems_auxiliary(path)) continue;
        buffer_format(choices, "%s%.*s", choices->size ? ", " : "",
                      (int)(type ? word_size(type) : strlen(path)), type ? type : path);
    }
}
