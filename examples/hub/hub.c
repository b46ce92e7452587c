// hub.c: chooses a model, and keeps the cache. CACHE/OWNER/REPO holds finished GGUF files, which
// are found again by name and with no request; ".default", the name that a spec without a QUANT
// stands for; and ".lock". Names only give the order in which files are tried, and headers decide.
#include "hub/hub.h"

#include "common/disk.h"
#include "convert/convert.h"
#include "convert/safetensors.h"
#include "hub/download.h"
#include "hub/probe.h"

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
    listing files;       // of the repository
    listing wanted;      // the parts of the model that is being tried, or the files to convert
    infer_error refusal; // of the first file that was tried in vain, if there was one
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

// ---- Trying files

// Judges the parts in f->wanted.
typedef verdict model_judge(fetch *f, infer_error *error);

static verdict try_model(fetch *f, const listing *files, listed_file *first, model_judge *judge,
                         infer_error *error) {
    listing_free(&f->wanted);
    verdict v = listing_add_parts(&f->wanted, files, first, error) ? judge(f, error)
                : error->code == INFER_ERROR_MEMORY                ? VERDICT_FAILED
                                                                   : VERDICT_REFUSED;
    first->is_refused = v == VERDICT_REFUSED;
    if (v == VERDICT_REFUSED && f->refusal.code == INFER_OK) f->refusal = *error;
    if (v == VERDICT_RUNS) f->result = disk_join(f->folder.text, first->name, "");
    return v;
}

static verdict try_models(fetch *f, const listing *files, const char *quant, model_judge *judge,
                          infer_error *error) {
    verdict v = VERDICT_REFUSED;
    for (listed_file *first; v == VERDICT_REFUSED && (first = listing_choose(files, quant));)
        v = try_model(f, files, first, judge, error);
    return v;
}

// ---- The cache

static verdict judge_cached(fetch *f, infer_error *error) {
    verdict v = probe_file(disk_join(f->folder.text, f->wanted.files[0].name, "").text, error);
    for (size_t i = 0; v == VERDICT_RUNS && i < f->wanted.count; i++)
        if (!download_verify(&f->remote, f->folder.text, f->wanted.files[i].name, error))
            v = error->code == INFER_ERROR_FORMAT ? VERDICT_REFUSED : VERDICT_FAILED;
    return v;
}

static verdict find_cached_default(fetch *f, const listing *cached, infer_error *error) {
    buffer name = {0};
    verdict v = VERDICT_REFUSED;
    bool is_named =
        buffer_read_file(&name, disk_join(f->folder.text, ".default", "").text, 256, NULL);
    listed_file *file =
        listing_find(cached, is_named ? name.data : "converted-" DEFAULT_CONVERSION ".gguf");
    if (!is_named) v = try_models(f, cached, "Q4_K_M", judge_cached, error);
    if (v == VERDICT_REFUSED && file) v = try_model(f, cached, file, judge_cached, error);
    buffer_free(&name);
    return v;
}

static verdict find_cached(fetch *f, infer_error *error) {
    listing cached = {0};
    verdict v = VERDICT_FAILED;
    if (listing_add_folder(&cached, f->folder.text, error))
        v = f->quant ? try_models(f, &cached, f->quant, judge_cached, error)
                     : find_cached_default(f, &cached, error);
    listing_free(&cached);
    return v;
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
    listing_free(&f->wanted);
    for (size_t i = 0; i < LENGTH_OF(names); i++) {
        const listed_file *file = listing_find(&f->files, names[i]);
        if (file && file->size > JSON_MAX_BYTES)
            return FAILURE(error, INFER_ERROR_FORMAT, "%s is too large", names[i]);
        if (!file)
            unlink(disk_join(source, names[i], "").text); // an earlier version may have had it
        else if (!listing_add(&f->wanted, names[i], *file, error))
            return false;
    }
    return download_files(&f->remote, &f->wanted, source, 0, error);
}

static bool want_shard(fetch *f, const char *name, uint64_t *bytes, infer_error *error) {
    const listed_file *file = listing_find(&f->files, name);
    if (!file || strchr(name, '/') || !string_ends(name, ".safetensors"))
        return FAILURE(error, INFER_ERROR_FORMAT, "the shard \"%.200s\" is missing", name);
    if (listing_find(&f->wanted, name)) return true;
    *bytes += file->size;
    return listing_add(&f->wanted, name, *file, error);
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
    if (disk_file_size(f->result.text) >= 0) return true; // it is converted only once

    uint64_t bytes = 0;
    if (!disk_make_folders(source.text, error) || !download_settings(f, source.text, error) ||
        !convert_check_folder(source.text, error) || !want_weights(f, source.text, &bytes, error))
        return false;
    uint64_t converted_bytes = strcmp(type, "q8_0") == 0 ? bytes / 64 * 34 : bytes; // from 16 bits
    if (!download_files(&f->remote, &f->wanted, source.text, converted_bytes, error) ||
        !convert_folder(source.text, f->result.text, type, report_conversion, &f->remote, error))
        return false;
    remove_folder(source.text);
    rmdir(sources.text);
    return true;
}

// ---- Fetching

static verdict judge_remote(fetch *f, infer_error *error) {
    return probe_remote(&f->remote, &f->wanted, error);
}

static bool has_safetensors(const fetch *f) {
    return listing_find(&f->files, SAFETENSORS_SINGLE) ||
           listing_find(&f->files, SAFETENSORS_INDEX);
}

// The type that the spec asks to convert the repository's safetensors to, or NULL.
static const char *find_conversion(const fetch *f) {
    static const char *const types[] = {"bf16", "f16", "q8_0"};
    for (size_t i = 0; has_safetensors(f) && i < LENGTH_OF(types); i++)
        if (strcasecmp(types[i], f->quant ? f->quant : DEFAULT_CONVERSION) == 0) return types[i];
    return NULL;
}

// Says why no file was chosen, and what else there is.
static bool refuse_choice(const fetch *f, infer_error *error) {
    buffer choices = {0};
    listing_describe(&f->files, &choices);
    if (f->refusal.code != INFER_OK)
        failure_set(error, f->refusal.code, "%s%s%s", f->refusal.message,
                    choices.size ? "; there are also: " : "", choices.size ? choices.data : "");
    else if (choices.size)
        failure_set(error, INFER_ERROR_ARGUMENT, "there is no %s; there are: %s", f->quant,
                    choices.data);
    else if (has_safetensors(f))
        failure_set(error, INFER_ERROR_ARGUMENT,
                    "there is no %s; its safetensors can become bf16, f16 or q8_0", f->quant);
    else
        failure_set(error, INFER_ERROR_UNSUPPORTED, "there is no %s model",
                    f->quant ? f->quant : "GGUF or safetensors");
    buffer_free(&choices);
    return false;
}

static bool list_repository(fetch *f, infer_error *error) {
    if (locate_site(f, error) && remote_list(&f->remote, &f->files, error)) return true;
    if (f->refusal.code == INFER_OK) return false;
    const infer_error cause = *error;
    return FAILURE(error, cause.code, "%s; nothing can be fetched in its place (%s)",
                   f->refusal.message, cause.message);
}

static bool download(fetch *f, infer_error *error) {
    if (!list_repository(f, error)) return false;
    f->refusal.code = INFER_OK; // what the cache holds no longer matters
    verdict v = try_models(f, &f->files, f->quant, judge_remote, error);
    if (v == VERDICT_FAILED) return false;
    const char *type = find_conversion(f);
    if (v == VERDICT_REFUSED && !type) return refuse_choice(f, error);

    int lock = lock_cache(f, error);
    if (lock < 0) return false;
    bool ok = v == VERDICT_RUNS ? download_files(&f->remote, &f->wanted, f->folder.text, 0, error)
                                : download_and_convert(f, type, error);
    if (ok && !f->quant)
        ok = disk_write_text(disk_join(f->folder.text, ".default", "").text,
                             strrchr(f->result.text, '/') + 1, error);
    close(lock);
    return ok;
}

char *hub_fetch(const char *spec, hub_progress_hook *progress, void *user, infer_error *error) {
    fetch f = {.remote = {.progress = progress, .user = user}};
    if (!parse_spec(&f, spec, error) || !locate_cache(&f, error)) return NULL;
    char *path = NULL;
    infer_error cause = {0};
    verdict cached = find_cached(&f, &cause);
    if (cached == VERDICT_FAILED || (cached == VERDICT_REFUSED && !download(&f, &cause)))
        failure_set(error, cause.code, "%s: %s", f.repository, cause.message);
    else if (!(path = strdup(f.result.text)))
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    listing_free(&f.files);
    listing_free(&f.wanted);
    buffer_free(&f.endpoint);
    return path;
}
