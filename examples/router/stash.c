// stash.c: see stash.h. Prompts go into a subfolder, since the library locks the folder that it
// writes to. That is made after the root is locked, so a root that has it and no lock is abandoned.
#include "router/stash.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define STASH_PREFIX "infer-router-"

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path) { nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS); }

static int open_root(const char *path) {
    return open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static void remove_if_abandoned(const char *path) {
    int root = open_root(path);
    if (root < 0) return;
    struct stat status;
    if (fstat(root, &status) == 0 && status.st_uid == geteuid() &&
        faccessat(root, "prompts", F_OK, 0) == 0 && flock(root, LOCK_EX | LOCK_NB) == 0)
        remove_tree(path);
    close(root);
}

static void remove_abandoned(const char *parent) {
    DIR *folder = opendir(parent);
    if (!folder) return;
    for (const struct dirent *found; (found = readdir(folder));)
        if (string_starts(found->d_name, STASH_PREFIX))
            remove_if_abandoned(disk_join(parent, found->d_name, "").text);
    closedir(folder);
}

bool stash_open(stash *s, infer_error *error) {
    const char *parent = disk_temporary_folder();
    remove_abandoned(parent);
    *s = (stash){.lock = -1, .root = disk_join(parent, STASH_PREFIX, "XXXXXX")};
    if (!mkdtemp(s->root.text)) return FAILURE_ERRNO(error, "cannot create a folder in %s", parent);
    s->prompts = disk_join(s->root.text, "prompts", "");
    s->lock = open_root(s->root.text);
    if (s->lock >= 0 && flock(s->lock, LOCK_EX) == 0 && mkdir(s->prompts.text, 0700) == 0)
        return true;
    failure_set_errno(error, "cannot create %s", s->prompts.text);
    stash_close(s);
    return false;
}

void stash_close(stash *s) {
    if (!*s->prompts.text) return;
    remove_tree(s->root.text);
    if (s->lock >= 0) close(s->lock);
    *s->prompts.text = '\0';
}
