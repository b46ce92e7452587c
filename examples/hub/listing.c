// listing.c: ranks files by their names, which come from a server and are untrusted.
#include "hub/listing.h"

#include "common/disk.h"
#include "common/parts.h"
#include "platform/platform.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool listed_has_sha256(const listed_file *file) { return strlen(file->id) == SHA256_DIGITS; }

void listed_set_id(listed_file *file, const char *id) {
    if (!id[strspn(id, "0123456789abcdefABCDEF")]) snprintf(file->id, sizeof file->id, "%s", id);
}

static void flatten(char *path) {
    for (char *slash = path; (slash = strpbrk(slash, PLATFORM_SEPARATORS));) *slash = '-';
}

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
    flatten(file.name);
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

bool listing_equals(const listing *a, const listing *b) {
    if (a->count != b->count) return false;
    for (size_t i = 0; i < a->count; i++)
        if (!listed_has_sha256(&a->files[i]) || strcmp(a->files[i].id, b->files[i].id) != 0)
            return false;
    return true;
}

// ---- Names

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

bool listed_is_for_ik(const listed_file *file) {
    static const char *const endings[] = {"_K", "_KL", "_KS", "_KSS", "_KT"};
    const char *type = find_type(file->path);
    if (!type || strncasecmp(type, "IQ", 2) != 0) return false;
    const char *ending = type + strlen("IQ2");
    for (size_t i = 0; i < LENGTH_OF(endings); i++)
        if (word_size(ending) == strlen(endings[i]) &&
            strncasecmp(ending, endings[i], strlen(endings[i])) == 0)
            return true;
    return false;
}

static bool is_first_part(const char *path) {
    part_name part;
    return part_name_parse(&part, path) ? part.number == 1 : string_ends(path, ".gguf");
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
    return platform_contains(name, "mmproj") || platform_contains(name, "draft") ||
           (!find_type(name) && platform_contains(name, "imatrix"));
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
    if (rank_type(a) != rank_type(b)) return rank_type(a) < rank_type(b);
    return strlen(a) != strlen(b) ? strlen(a) < strlen(b) : strcmp(a, b) < 0;
}

// A draft model has the header of any small model, and must not stand in for the one that it drafts
// for. So a file that is named like one is tried only once every other model was refused, and only
// if it is larger than they are. This is the size that it needs.
static uint64_t least_auxiliary_size(const listing *l) {
    uint64_t least = 0;
    for (size_t i = 0; i < l->count; i++) {
        const listed_file *file = &l->files[i];
        if (!is_first_part(file->path) || seems_auxiliary(file->path)) continue;
        const bool is_split = part_name_parse(&(part_name){0}, file->path); // and therefore large
        if (!file->is_refused || is_split) return UINT64_MAX;
        if (file->size >= least) least = file->size + 1;
    }
    return least;
}

listed_file *listing_choose(const listing *l, const char *quant) {
    const uint64_t least_size = least_auxiliary_size(l);
    // A QUANT that is not a weight type stands for one file: I-Compact does not replace Compact.
    const bool names_one = quant && !find_type(quant);
    listed_file *best = NULL;
    for (size_t i = 0; i < l->count; i++) {
        listed_file *file = &l->files[i];
        if (!is_first_part(file->path) || (quant && !has_tag(file->path, quant))) continue;
        if (file->is_refused && names_one) return NULL;
        if (file->is_refused || (seems_auxiliary(file->path) && file->size < least_size)) continue;
        if (!best || is_better(file->path, best->path)) best = file;
    }
    return best;
}

listed_file *listing_find_named(const listing *l, const char *path) {
    char name[LISTED_PATH_BYTES];
    snprintf(name, sizeof name, "%s", path);
    flatten(name);
    part_name_change(name, 1);
    for (size_t i = 0; i < l->count; i++)
        if (!l->files[i].is_refused && strcmp(l->files[i].name, name) == 0) return &l->files[i];
    return NULL;
}

bool listing_add_parts(listing *parts, const listing *l, const listed_file *first,
                       infer_error *error) {
    char path[sizeof first->path];
    memcpy(path, first->path, sizeof path);
    for (int part = 1; part == 1 || part_name_change(path, part); part++) {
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
