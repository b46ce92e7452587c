// foreign.c: reads two layouts of cache. In both, a download gets its name only once it has ended.
//
// That of huggingface_hub, which llama.cpp shares, has a folder models--OWNER--REPO. In it,
// refs/main names a commit, and snapshots/COMMIT has a link to blobs/HASH for each file. On a file
// system without links the snapshot has the files themselves.
//
// Older versions of llama.cpp wrote OWNER_REPO_PATH, and named the file of each QUANT, with its
// hash, in manifest=OWNER=REPO=QUANT.json.
#include "hub/foreign.h"

#include "common/parts.h"
#include "hub/settings.h"
#include "platform/platform.h"

#include <dirent.h>
#include <string.h>

enum { COMMIT_DIGITS = 40 };

static void replace_slashes(char *text, char replacement) {
    for (char *slash = text; (slash = strchr(slash, '/'));) *slash = replacement;
}

disk_path foreign_locate(const foreign_cache *cache, const char *path) {
    disk_path whole = cache->start;
    size_t size = strlen(whole.text);
    snprintf(whole.text + size, sizeof whole.text - size, "%s", path);
    if (cache->is_flat) replace_slashes(whole.text + size, '_');
    return whole;
}

// A link whose blob is gone is left out.
static bool add_file(foreign_cache *cache, const char *path, const char *id, infer_error *error) {
    int64_t size = disk_file_size(foreign_locate(cache, path).text);
    listed_file file = {.size = (uint64_t)size};
    listed_set_id(&file, id);
    return size < 0 || listing_find(&cache->files, path) ||
           listing_add(&cache->files, path, file, error);
}

// ---- Hugging Face's layout

// Adds a file of the snapshot, or all that a folder holds. The path of the top folder is "".
static bool add_entry(foreign_cache *cache, const char *path, infer_error *error) {
    disk_path place = foreign_locate(cache, path);
    platform_status status;
    if (!platform_describe_link(place.text, &status)) return true;
    if (status.kind != ENTRY_FOLDER) {
        disk_path target = {""};
        bool is_link = platform_read_link(place.text, target.text, sizeof target.text);
        const char *slash = is_link ? strrchr(target.text, '/') : NULL;
        return add_file(cache, path, slash ? slash + 1 : "", error);
    }
    DIR *entries = opendir(place.text);
    if (!entries) return true;
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(entries));) {
        disk_path inner = disk_join(path, entry->d_name, "");
        if (entry->d_name[0] != '.')
            ok = add_entry(cache, *path ? inner.text : entry->d_name, error);
    }
    closedir(entries);
    return ok;
}

// Newer clients also keep the list of a commit's files. The settings that it names are listed even
// if they were never downloaded, so that no model is converted without them.
static bool add_absent_settings(foreign_cache *cache, const char *tree_path, infer_error *error) {
    json *tree = json_parse_file(tree_path, &(infer_error){0});
    bool ok = true;
    for (const json *entry = json_first(json_get(tree, "files")); ok && entry;
         entry = json_next(entry)) {
        const char *path = entry->key ? entry->key : "";
        if ((string_ends(path, ".json") || string_ends(path, ".jinja")) &&
            !listing_find(&cache->files, path))
            ok = listing_add(&cache->files, path, (listed_file){.size = 1}, error);
    }
    json_free(tree);
    return ok;
}

static bool list_snapshot(foreign_caches *all, const char *root, const char *repository,
                          infer_error *error) {
    const char *slash = strchr(repository, '/');
    char name[256];
    snprintf(name, sizeof name, "models--%.*s--%s/", (int)(slash - repository), repository,
             slash + 1);
    foreign_cache *cache = &all->caches[all->count++];
    cache->blobs = disk_join(root, name, "blobs");
    buffer commit = {0};
    bool ok = true;
    if (buffer_read_file(&commit, disk_join(root, name, "refs/main").text, 256, NULL) &&
        strspn(commit.data, "0123456789abcdef") == COMMIT_DIGITS) {
        commit.data[COMMIT_DIGITS] = '\0';
        cache->start = disk_join(disk_join(root, name, "snapshots").text, commit.data, "/");
        disk_path tree = disk_join(disk_join(root, name, "trees").text, commit.data, ".json");
        ok = add_entry(cache, "", error) && add_absent_settings(cache, tree.text, error);
    }
    buffer_free(&commit);
    return ok;
}

// ---- llama.cpp's older layout

// A manifest has the hash of only the first part of a split model.
static bool add_manifest(foreign_cache *cache, const char *manifest_path, infer_error *error) {
    json *manifest = json_parse_file(manifest_path, &(infer_error){0});
    const json *file = json_get(manifest, "ggufFile");
    char path[LISTED_PATH_BYTES];
    snprintf(path, sizeof path, "%s", json_string(json_get(file, "rfilename"), ""));
    const char *hash = json_string(json_get(json_get(file, "lfs"), "sha256"), "");
    bool ok = add_file(cache, path, hash, error);
    for (int part = 2; ok && part_name_change(path, part); part++)
        ok = add_file(cache, path, "", error);
    json_free(manifest);
    return ok;
}

// Names alone would not do: o_r_v2_m.gguf may be from o/r or from o/r_v2.
static bool list_flat(foreign_caches *all, const char *root, const char *repository,
                      infer_error *error) {
    char name[256], manifests[256];
    snprintf(name, sizeof name, "%s_", repository);
    replace_slashes(name, '_');
    snprintf(manifests, sizeof manifests, "manifest=%s=", repository);
    replace_slashes(manifests, '=');
    foreign_cache *cache = &all->caches[all->count++];
    cache->start = disk_join(root, name, "");
    cache->is_flat = true;
    DIR *entries = opendir(root);
    if (!entries) return true;
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(entries));)
        if (string_starts(entry->d_name, manifests))
            ok = add_manifest(cache, disk_join(root, entry->d_name, "").text, error);
    closedir(entries);
    return ok;
}

// ---- All caches

bool foreign_list(foreign_caches *all, const char *repository, infer_error *error) {
    disk_path root;
    if (settings_hub_cache(&root) && !list_snapshot(all, root.text, repository, error))
        return false;
    return !settings_llama_cache(&root) || (list_snapshot(all, root.text, repository, error) &&
                                            list_flat(all, root.text, repository, error));
}

void foreign_free(foreign_caches *all) {
    for (size_t i = 0; i < all->count; i++) listing_free(&all->caches[i].files);
    memset(all, 0, sizeof *all);
}

bool foreign_find_copy(const foreign_caches *all, const listed_file *file, disk_path *copy) {
    for (const foreign_cache *cache = all->caches; cache < all->caches + all->count; cache++) {
        *copy = disk_join(cache->blobs.text, file->id, "");
        if (*cache->blobs.text && disk_file_size(copy->text) == (int64_t)file->size) return true;
        const listed_file *namesake = listing_find(&cache->files, file->path);
        if (namesake && *namesake->id && strcmp(namesake->id, file->id) != 0) continue;
        *copy = foreign_locate(cache, file->path);
        if (*cache->start.text && disk_file_size(copy->text) == (int64_t)file->size) return true;
    }
    return false;
}
