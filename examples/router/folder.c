// folder.c: tells models from the files that come with them, by their names alone.
#include "router/folder.h"

#include "common/disk.h"
#include "common/parts.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef enum file_kind { FILE_OTHER, FILE_MODEL, FILE_DRAFTER } file_kind;

// The first pattern that matches, in any case, decides.
static const struct {
    const char *pattern;
    file_kind kind;
} file_kinds[] = {
    {"*mmproj*", FILE_OTHER},     {"*imatrix.gguf", FILE_OTHER},   {"dspark-*", FILE_OTHER},
    {"mtp-*.gguf", FILE_DRAFTER}, {"dflash-*.gguf", FILE_DRAFTER}, {"*.gguf", FILE_MODEL},
};

// How much of a file's name is its model's.
static int stem_size(const char *file) {
    part_name part;
    return part_name_parse(&part, file) ? part.stem_size : (int)strlen(file) - (int)strlen(".gguf");
}

// The first part that is there stands for a split model, so that loading it says which are missing.
static bool follows_a_part(const char *folder, const char *name) {
    part_name part;
    if (!part_name_parse(&part, name)) return false;
    disk_path earlier = disk_join(folder, name, "");
    struct stat file;
    for (int number = part.number - 1; number > 0; number--)
        if (part_name_change(earlier.text, number) && lstat(earlier.text, &file) == 0) return true;
    return false;
}

// A link that leads nowhere counts as a file, so that loading its model says what is wrong.
static file_kind kind_of(const char *folder, const char *name) {
    struct stat file;
    if (stat(disk_join(folder, name, "").text, &file) == 0 && !S_ISREG(file.st_mode))
        return FILE_OTHER;
    if (stem_size(name) < 1 || follows_a_part(folder, name)) return FILE_OTHER;
    for (size_t i = 0; i < LENGTH_OF(file_kinds); i++)
        if (fnmatch(file_kinds[i].pattern, name, FNM_CASEFOLD) == 0) return file_kinds[i].kind;
    return FILE_OTHER;
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

typedef struct listing {
    const char *folder;
    struct dirent **entries;
    int count; // -1: it could not be read
} listing;

static listing list(const char *folder) {
    listing l = {.folder = folder};
    l.count = scandir(folder, &l.entries, is_visible, alphasort);
    return l;
}

static void listing_free(listing *l) {
    for (int i = 0; i < l->count; i++) free(l->entries[i]);
    free((void *)l->entries);
}

// A file's model is called as the file is, without its ending. In a subfolder that name follows the
// subfolder's, which alone names a model that is the only one there. Such a model also gets the
// drafter beside it.
static bool report_files(const listing *l, const char *subfolder, folder_hook *found, void *user,
                         infer_error *error) {
    int n_models = 0;
    disk_path draft = {""};
    for (int i = 0; i < l->count; i++) {
        const char *file = l->entries[i]->d_name;
        file_kind kind = kind_of(l->folder, file);
        n_models += kind == FILE_MODEL;
        if (kind == FILE_DRAFTER && !*draft.text) draft = disk_join(l->folder, file, "");
    }
    const bool is_alone = subfolder && n_models == 1;
    bool ok = true;
    for (int i = 0; ok && i < l->count; i++) {
        const char *file = l->entries[i]->d_name;
        if (kind_of(l->folder, file) != FILE_MODEL) continue;
        char *name = string_format("%s%s%.*s", subfolder ? subfolder : "", subfolder ? "/" : "",
                                   stem_size(file), file);
        ok = name ? found(user, is_alone ? subfolder : name, disk_join(l->folder, file, "").text,
                          is_alone && *draft.text ? draft.text : NULL, error)
                  : FAILURE_MEMORY(error);
        free(name);
    }
    return ok;
}

bool folder_find_models(const char *folder, folder_hook *found, void *user, infer_error *error) {
    listing top = list(folder);
    if (top.count < 0) return FAILURE_ERRNO(error, "cannot read the folder %s", folder);
    bool ok = report_files(&top, NULL, found, user, error);
    for (int i = 0; ok && i < top.count; i++) {
        const char *name = top.entries[i]->d_name;
        const disk_path path = disk_join(folder, name, "");
        listing below = list(path.text); // a file, or a folder that cannot be read, has no entries
        ok = report_files(&below, name, found, user, error);
        listing_free(&below);
    }
    listing_free(&top);
    return ok;
}
