// hub.c: the cache. CACHE/OWNER/REPO holds finished GGUF files, which are found again by name and
// with no request; ".default", the name that a spec without a QUANT stands for; and ".lock".
#include "hub/hub.h"

#include "common/disk.h"
#include "convert/convert.h"
#include "convert/safetensors.h"
#include "hub/remote.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"
#define DEFAULT_CONVERSION "q8_0"

enum { MAX_NAME = 96 };

typedef struct fetch {
    remote remote;
    char repository[2 * MAX_NAME + 2];
    const char *quant; // may be NULL
    buffer endpoint;
    disk_path folder;
    listing files;
    disk_path result;
} fetch;

// ---- Settings

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

// The character after the name that `text` starts with, or NULL if it starts with none.
static const char *skip_name(const char *text) {
    size_t size = strspn(text, NAME_CHARACTERS);
    return size && size <= MAX_NAME && text[0] != '.' ? text + size : NULL;
}

static bool parse_spec(fetch *f, const char *spec, infer_error *error) {
    const char *slash = skip_name(spec);
    const char *colon = slash && *slash == '/' ? skip_name(slash + 1) : NULL;
    const char *end = colon && *colon == ':' ? skip_name(colon + 1) : colon;
    if (!end || *end)
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "\"%.200s\" is not of the form OWNER/REPO or OWNER/REPO:QUANT", spec);
    memcpy(f->repository, spec, (size_t)(colon - spec));
    f->remote.repository = f->repository;
    f->quant = *colon ? colon + 1 : NULL;
    return true;
}

static bool locate_cache(fetch *f, infer_error *error) {
    return disk_cache_path(&f->folder, f->repository) ||
           FAILURE(error, INFER_ERROR_ARGUMENT, "there is no cache folder; set INFER_CACHE");
}

static bool locate_site(fetch *f, infer_error *error) {
    const char *url = setting("HF_ENDPOINT");
    if (!url) url = "https://huggingface.co";
    if (!string_starts(url, "https://") && !string_starts(url, "http://"))
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "HF_ENDPOINT is \"%.200s\"; it must start with https:// or http://", url);
    size_t size = strlen(url);
    while (url[size - 1] == '/') size--;
    buffer_add(&f->endpoint, url, size);
    f->remote.site = (http_site){f->endpoint.data, setting("HF_TOKEN")};
    return !f->endpoint.failed || FAILURE_MEMORY(error);
}

// ---- The cache

static bool find_cached(fetch *f) {
    listing cached = {0};
    buffer name = {0};
    const listed_file *file = NULL;
    if (listing_add_folder(&cached, f->folder.text, NULL)) {
        if (f->quant)
            file = listing_choose(&cached, f->quant);
        else if (buffer_read_file(&name, disk_join(f->folder.text, ".default", "").text, 256, NULL))
            file = listing_find(&cached, name.data);
        else if (!(file = listing_choose(&cached, "Q4_K_M")))
            file = listing_find(&cached, "converted-" DEFAULT_CONVERSION ".gguf");
    }
    bool is_whole = file && listing_want_parts(&cached, file, NULL);
    if (is_whole) f->result = disk_join(f->folder.text, file->name, "");
    buffer_free(&name);
    listing_free(&cached);
    return is_whole;
}

// Returns a descriptor that holds the lock until it is closed or the process ends, or -1.
static int lock_cache(const fetch *f, infer_error *error) {
    if (!disk_make_folders(f->folder.text, error)) return -1;
    disk_path path = disk_join(f->folder.text, ".lock", "");
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0) return fd;
    if (fd >= 0 && errno == EWOULDBLOCK) {
        if (f->remote.progress)
            f->remote.progress(f->remote.user, "waiting for another download", 0, 1);
        if (flock(fd, LOCK_EX) == 0) return fd;
    }
    failure_set_errno(error, "cannot lock %s", path.text);
    if (fd >= 0) close(fd);
    return -1;
}

// ---- Safetensors repositories

static void remove_folder(const char *folder) {
    DIR *entries = opendir(folder);
    if (!entries) return;
    for (struct dirent *entry; (entry = readdir(entries));)
        unlinkat(dirfd(entries), entry->d_name, 0);
    closedir(entries);
    rmdir(folder);
}

static bool download_settings(fetch *f, const char *source, infer_error *error) {
    static const char *const names[] = {"config.json",           "tokenizer.json",
                                        "tokenizer_config.json", "generation_config.json",
                                        "chat_template.jinja",   SAFETENSORS_INDEX};
    for (size_t i = 0; i < LENGTH_OF(names); i++) {
        listed_file *file = listing_find(&f->files, names[i]);
        if (file && file->size > JSON_MAX_BYTES)
            return FAILURE(error, INFER_ERROR_FORMAT, "%s is too large", names[i]);
        if (file)
            file->is_wanted = true;
        else
            unlink(disk_join(source, names[i], "").text); // an earlier version may have had it
    }
    return remote_download(&f->remote, &f->files, source, 0, error);
}

static bool want_shard(fetch *f, const char *name, uint64_t *bytes, infer_error *error) {
    listed_file *file = listing_find(&f->files, name);
    if (!file || strchr(name, '/') || !string_ends(name, ".safetensors"))
        return FAILURE(error, INFER_ERROR_FORMAT, "the shard \"%.200s\" is missing", name);
    if (!file->is_wanted) *bytes += file->size;
    file->is_wanted = true;
    return true;
}

static bool want_weights(fetch *f, const char *source, uint64_t *bytes, infer_error *error) {
    if (listing_find(&f->files, SAFETENSORS_SINGLE))
        return want_shard(f, SAFETENSORS_SINGLE, bytes, error);
    unlink(disk_join(source, SAFETENSORS_SINGLE, "").text);
    json *index = json_parse_file(disk_join(source, SAFETENSORS_INDEX, "").text, error);
    bool ok = index != NULL;
    for (const json *entry = json_first(json_get(index, "weight_map")); ok && entry;
         entry = json_next(entry))
        ok = want_shard(f, json_string(entry, ""), bytes, error);
    json_free(index);
    return ok;
}

static void report_conversion(void *user, uint64_t done, uint64_t total) {
    const remote *r = user;
    if (r->progress) r->progress(r->user, "converting", done, total);
}

static bool download_and_convert(fetch *f, const char *type, infer_error *error) {
    // The converter names a model after its folder.
    disk_path sources = disk_join(f->folder.text, ".source", "");
    disk_path source = disk_join(sources.text, strchr(f->repository, '/') + 1, "");
    char name[32];
    snprintf(name, sizeof name, "converted-%s.gguf", type);
    f->result = disk_join(f->folder.text, name, "");

    uint64_t bytes = 0;
    if (!disk_make_folders(source.text, error) || !download_settings(f, source.text, error) ||
        !convert_check_folder(source.text, error) || !want_weights(f, source.text, &bytes, error))
        return false;
    uint64_t converted_bytes = strcmp(type, "q8_0") == 0 ? bytes / 64 * 34 : bytes; // from 16 bits
    if (!remote_download(&f->remote, &f->files, source.text, converted_bytes, error) ||
        !convert_folder(source.text, f->result.text, type, report_conversion, &f->remote, error))
        return false;
    remove_folder(source.text);
    rmdir(sources.text);
    return true;
}

// ---- Fetching

// Gives a GGUF file of the repository, or else the type to convert its safetensors to.
static bool choose(const fetch *f, const listed_file **gguf, const char **type,
                   infer_error *error) {
    static const char *const types[] = {"bf16", "f16", "q8_0"};
    *gguf = listing_choose(&f->files, f->quant);
    if (*gguf) return listing_can_run(*gguf, error) && listing_want_parts(&f->files, *gguf, error);
    bool has_weights =
        listing_find(&f->files, SAFETENSORS_SINGLE) || listing_find(&f->files, SAFETENSORS_INDEX);
    for (size_t i = 0; has_weights && i < LENGTH_OF(types); i++) {
        *type = types[i];
        if (strcasecmp(*type, f->quant ? f->quant : DEFAULT_CONVERSION) == 0) return true;
    }
    if (has_weights && !listing_choose(&f->files, NULL))
        return FAILURE(error, INFER_ERROR_ARGUMENT,
                       "there is no %s; its safetensors can become bf16, f16 or q8_0", f->quant);
    listing_refuse(&f->files, f->quant, error);
    return false;
}

static bool obtain(fetch *f, const listed_file *gguf, const char *type, infer_error *error) {
    if (find_cached(f)) return true; // another process had the lock
    if (gguf) f->result = disk_join(f->folder.text, gguf->name, "");
    bool ok = gguf ? remote_download(&f->remote, &f->files, f->folder.text, 0, error)
                   : download_and_convert(f, type, error);
    return ok && (f->quant || disk_write_text(disk_join(f->folder.text, ".default", "").text,
                                              strrchr(f->result.text, '/') + 1, error));
}

static bool download(fetch *f, infer_error *error) {
    const listed_file *gguf = NULL;
    const char *type = DEFAULT_CONVERSION;
    if (!locate_site(f, error) || !remote_list(&f->remote, &f->files, error) ||
        !choose(f, &gguf, &type, error))
        return false;
    int lock = lock_cache(f, error);
    if (lock < 0) return false;
    bool ok = obtain(f, gguf, type, error);
    close(lock);
    return ok;
}

char *hub_fetch(const char *spec, hub_progress_hook *progress, void *user, infer_error *error) {
    fetch f = {.remote = {.progress = progress, .user = user}};
    if (!parse_spec(&f, spec, error) || !locate_cache(&f, error)) return NULL;
    char *path = NULL;
    if (!find_cached(&f) && !download(&f, error))
        failure_prefix(error, f.repository);
    else if (!(path = strdup(f.result.text)))
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    listing_free(&f.files);
    buffer_free(&f.endpoint);
    return path;
}
