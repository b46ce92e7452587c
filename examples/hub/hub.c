// hub.c: chooses a model, and keeps the cache. CACHE/OWNER/REPO holds finished GGUF files, which
// are found again by name and with no request; ".default", the name that a spec without a QUANT
// stands for; and ".lock". Names only give the order in which files are tried, and headers decide.
// Other programs' caches come after infer's own, and the site comes last.
#include "hub/hub.h"

#include "common/disk.h"
#include "convert/convert.h"
#include "convert/mix.h"
#include "convert/safetensors.h"
#include "hub/download.h"
#include "hub/probe.h"
#include "hub/settings.h"
#include "platform/platform.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"
#define FAVOURITE "Q4_K_M" // no file of a repository could be a better default
#define DEFAULT_CONVERSION "q8_0"
#define POOLING_FOLDER "1_Pooling" // as sentence-transformers names it

enum { MAX_NAME = 96 };

typedef struct fetch {
    remote remote;
    char repository[2 * MAX_NAME + 2];
    const char *quant, *file, *token; // each may be NULL
    site_strings site_strings;
    disk_path folder;
    listing files;       // of the repository
    listing wanted;      // the parts of the model that is being tried, or the files to convert
    infer_error refusal; // of the first file that was tried in vain, if there was one

    // The parts of a sound copy on disk that cannot run, and why not. The site need not be asked
    // for the headers of the same files.
    listing unfit;
    infer_error unfit_cause;

    const foreign_cache *source; // the other program's cache that is being tried
    disk_path result;
} fetch;

// ---- The request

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
    f->quant = *colon && !f->file ? colon + 1 : NULL;
    return !f->file || string_ends(f->file, ".gguf") ||
           FAILURE(error, INFER_ERROR_ARGUMENT, "\"%.200s\" is not the name of a GGUF file",
                   f->file);
}

static bool locate_cache(fetch *f, infer_error *error) {
    return disk_cache_path(&f->folder, f->repository) ||
           FAILURE(error, INFER_ERROR_ARGUMENT, "there is no cache folder; set INFER_CACHE");
}

static bool is_specific(const fetch *f) { return f->quant || f->file; }

// ---- Trying files

// Judges the parts in f->wanted, and may move f->result from its place in infer's cache.
typedef verdict model_judge(fetch *f, infer_error *error);

static verdict try_model(fetch *f, const listing *files, listed_file *first, model_judge *judge,
                         infer_error *error) {
    listing_free(&f->wanted);
    f->result = disk_join(f->folder.text, first->name, "");
    verdict v = listing_add_parts(&f->wanted, files, first, error) ? judge(f, error)
                : error->code == INFER_ERROR_MEMORY                ? VERDICT_FAILED
                                                                   : VERDICT_REFUSED;
    first->is_refused = v == VERDICT_REFUSED;
    if (v == VERDICT_REFUSED && f->refusal.code == INFER_OK) f->refusal = *error;
    return v;
}

static verdict try_models(fetch *f, const listing *files, const char *quant, model_judge *judge,
                          infer_error *error) {
    verdict v = VERDICT_REFUSED;
    while (v == VERDICT_REFUSED) {
        listed_file *first =
            f->file ? listing_find_named(files, f->file) : listing_choose(files, quant);
        if (!first) break;
        v = try_model(f, files, first, judge, error);
    }
    return v;
}

// ---- The cache

static verdict judge_cached(fetch *f, infer_error *error) {
    verdict v = probe_file(f->result.text, error);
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
    if (!is_named) v = try_models(f, cached, FAVOURITE, judge_cached, error);
    if (v == VERDICT_REFUSED && file) v = try_model(f, cached, file, judge_cached, error);
    buffer_free(&name);
    return v;
}

static verdict find_cached(fetch *f, infer_error *error) {
    listing cached = {0};
    verdict v = VERDICT_FAILED;
    if (listing_add_folder(&cached, f->folder.text, error))
        v = is_specific(f) ? VERDICT_REFUSED : find_cached_default(f, &cached, error);
    if (v == VERDICT_REFUSED && (is_specific(f) || f->remote.is_offline))
        v = try_models(f, &cached, f->quant, judge_cached, error);
    listing_free(&cached);
    return v;
}

// Returns a descriptor that holds the lock until it is closed or the process ends, or -1.
static int lock_cache(const fetch *f, infer_error *error) {
    if (!disk_make_folders(f->folder.text, error)) return -1;
    disk_path path = disk_join(f->folder.text, ".lock", "");
    int fd = platform_open(path.text, O_RDWR | O_CREAT);
    if (fd >= 0 && platform_lock(fd, false)) return fd;
    if (fd >= 0 && errno == EWOULDBLOCK) {
        if (f->remote.progress)
            f->remote.progress(f->remote.user, "waiting for another download", 0, 1);
        if (platform_lock(fd, true)) return fd;
    }
    failure_set_errno(error, "cannot lock %s", path.text);
    if (fd >= 0) close(fd);
    return -1;
}

// ---- Other programs' caches

// A copy with no hash beside it waits for the site to give one, unless the site cannot be asked.
static verdict judge_foreign(fetch *f, infer_error *error) {
    for (size_t i = 0; i < f->wanted.count; i++) {
        const listed_file *part = &f->wanted.files[i];
        const disk_path path = foreign_locate(f->source, part->path);
        if (!listed_has_sha256(part) && !f->remote.is_offline) {
            *error = (infer_error){0};
            return VERDICT_REFUSED;
        }
        if (!download_verify_copy(&f->remote, f->folder.text, part, path.text, error))
            return VERDICT_REFUSED;
    }
    f->result = foreign_locate(f->source, f->wanted.files[0].path);
    verdict v = probe_file(f->result.text, error);
    if (v == VERDICT_REFUSED && !f->unfit.count) {
        f->unfit = f->wanted;
        f->unfit_cause = *error;
        f->wanted = (listing){0};
    }
    return v;
}

static verdict find_foreign(fetch *f, infer_error *error) {
    const foreign_caches *all = &f->remote.foreign;
    const char *quant = f->quant || f->remote.is_offline ? f->quant : FAVOURITE;
    verdict v = VERDICT_REFUSED;
    for (size_t i = 0; v == VERDICT_REFUSED && i < all->count; i++) {
        f->source = &all->caches[i];
        v = try_models(f, &f->source->files, quant, judge_foreign, error);
    }
    return v;
}

static verdict find_on_disk(fetch *f, infer_error *error) {
    verdict v = find_cached(f, error);
    if (v != VERDICT_REFUSED) return v;
    foreign_free(&f->remote.foreign);
    if (!foreign_list(&f->remote.foreign, f->repository, error)) return VERDICT_FAILED;
    return find_foreign(f, error);
}

// ---- Safetensors repositories

static void remove_folder(const char *folder) {
    DIR *entries = opendir(folder);
    if (!entries) return;
    for (struct dirent *entry; (entry = readdir(entries));)
        unlink(disk_join(folder, entry->d_name, "").text);
    closedir(entries);
    rmdir(folder);
}

static bool download_settings(fetch *f, const char *source, infer_error *error) {
    static const char *const names[] = {"config.json",
                                        "tokenizer.json",
                                        "tokenizer_config.json",
                                        "generation_config.json",
                                        "chat_template.jinja",
                                        "modules.json",
                                        "sentence_bert_config.json",
                                        SAFETENSORS_INDEX};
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

// The pooling of an embedding model is the one setting that has a folder of its own.
static bool download_pooling(fetch *f, const char *source, infer_error *error) {
    const listed_file *file = listing_find(&f->files, POOLING_FOLDER "/config.json");
    const disk_path folder = disk_join(source, POOLING_FOLDER, "");
    remove_folder(folder.text);
    if (!file) return true;
    if (file->size > JSON_MAX_BYTES)
        return FAILURE(error, INFER_ERROR_FORMAT, "%s is too large", file->path);
    listed_file settings = *file;
    snprintf(settings.name, sizeof settings.name, "config.json");
    const listing one = {.files = &settings, .count = 1};
    return disk_make_folders(folder.text, error) &&
           download_files(&f->remote, &one, folder.text, 0, error);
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
        !download_pooling(f, source.text, error) || !convert_check_folder(source.text, error) ||
        !want_weights(f, source.text, &bytes, error))
        return false;
    uint64_t converted_bytes = (uint64_t)((double)bytes / 16 * mix_named(type)->bits); // from BF16
    const convert_options how = {.type = type, .user = &f->remote, .progress = report_conversion};
    if (!download_files(&f->remote, &f->wanted, source.text, converted_bytes, error) ||
        !convert_model(source.text, f->result.text, &how, error))
        return false;
    remove_folder(disk_join(source.text, POOLING_FOLDER, "").text);
    remove_folder(source.text);
    rmdir(sources.text);
    return true;
}

// ---- Fetching

static verdict judge_remote(fetch *f, infer_error *error) {
    const listed_file *first = &f->wanted.files[0];
    if (listing_equals(&f->wanted, &f->unfit))
        *error = f->unfit_cause;
    else if (!f->file && listed_is_for_ik(first)) // which spares the headers of all its parts
        failure_set(error, INFER_ERROR_UNSUPPORTED, "%s is only for ik_llama.cpp", first->path);
    else
        return probe_remote(&f->remote, &f->wanted, error);
    return VERDICT_REFUSED;
}

static bool has_safetensors(const fetch *f) {
    return listing_find(&f->files, SAFETENSORS_SINGLE) ||
           listing_find(&f->files, SAFETENSORS_INDEX);
}

// The type that the spec asks to convert the repository's safetensors to, or NULL.
static const char *find_conversion(const fetch *f) {
    const type_mix *mix = mix_named(f->quant ? f->quant : DEFAULT_CONVERSION);
    return mix && !f->file && has_safetensors(f) ? mix->name : NULL;
}

// Says why no file was chosen, and what else there is.
static bool refuse_choice(const fetch *f, infer_error *error) {
    buffer choices = {0};
    listing_describe(&f->files, &choices);
    if (f->refusal.code != INFER_OK)
        failure_set(error, f->refusal.code, "%s%s%s", f->refusal.message,
                    choices.size ? "; there are also: " : "", choices.size ? choices.data : "");
    else if (f->file)
        failure_set(error, INFER_ERROR_ARGUMENT, "there is no file %s", f->file);
    else if (choices.size)
        failure_set(error, INFER_ERROR_ARGUMENT, "there is no %s; there are: %s", f->quant,
                    choices.data);
    else if (has_safetensors(f))
        failure_set(error, INFER_ERROR_ARGUMENT,
                    "there is no %s; its safetensors can become " MIX_NAMES, f->quant);
    else
        failure_set(error, INFER_ERROR_UNSUPPORTED, "there is no %s model",
                    f->quant ? f->quant : "GGUF or safetensors");
    buffer_free(&choices);
    return false;
}

static bool download(fetch *f, infer_error *error) {
    f->refusal.code = INFER_OK; // what the cache holds no longer matters
    verdict v = try_models(f, &f->files, f->quant, judge_remote, error);
    if (v == VERDICT_FAILED) return false;
    const char *type = find_conversion(f);
    if (v == VERDICT_REFUSED && !type) return refuse_choice(f, error);

    int lock = lock_cache(f, error);
    if (lock < 0) return false;
    bool ok = v == VERDICT_RUNS ? download_files(&f->remote, &f->wanted, f->folder.text, 0, error)
                                : download_and_convert(f, type, error);
    if (ok && !is_specific(f))
        ok = disk_write_text(disk_join(f->folder.text, ".default", "").text,
                             strrchr(f->result.text, '/') + 1, error);
    close(lock);
    return ok;
}

// Converts a snapshot of the repository that another program downloaded.
static verdict convert_foreign(fetch *f, infer_error *error) {
    foreign_caches *all = &f->remote.foreign;
    for (size_t i = 0; i < all->count; i++) {
        listing_free(&f->files);
        f->files = all->caches[i].files;
        all->caches[i].files = (listing){0};
        const char *type = find_conversion(f);
        if (!type) continue;
        int lock = lock_cache(f, error);
        bool ok = lock >= 0 && download_and_convert(f, type, error);
        if (lock >= 0) close(lock);
        if (ok) return VERDICT_RUNS;
        f->refusal = *error;
    }
    return VERDICT_REFUSED;
}

// Takes the best that is on disk, when the site cannot be asked. `error` says why it cannot.
static bool fetch_offline(fetch *f, infer_error *error) {
    const infer_error cause = *error;
    f->remote.is_offline = true;
    verdict v = find_on_disk(f, error);
    if (v == VERDICT_REFUSED) v = convert_foreign(f, error);
    if (v != VERDICT_REFUSED) return v == VERDICT_RUNS;
    if (f->refusal.code == INFER_OK) return FAILURE(error, cause.code, "%s", cause.message);
    return FAILURE(error, cause.code, "%s; nothing can be fetched in its place (%s)",
                   f->refusal.message, cause.message);
}

static bool fetch_model(fetch *f, infer_error *error) {
    if (f->remote.is_offline) {
        const char *wanted = f->file ? f->file : f->quant;
        failure_set(error, INFER_ERROR_ARGUMENT,
                    "no cache has a usable %s, and --offline or HF_HUB_OFFLINE forbids a download",
                    wanted ? wanted : "model");
        return fetch_offline(f, error);
    }
    verdict v = find_on_disk(f, error);
    if (v != VERDICT_REFUSED) return v == VERDICT_RUNS;
    if (!settings_find_site(&f->remote.site, &f->site_strings, f->token, error)) return false;
    return remote_list(&f->remote, &f->files, error) ? download(f, error) : fetch_offline(f, error);
}

char *hub_fetch(const hub_request *request, infer_error *error) {
    fetch f = {.remote = {.progress = request->progress,
                          .user = request->user,
                          .is_offline = request->is_offline || settings_say_offline()},
               .file = request->file,
               .token = request->token};
    if (!parse_spec(&f, request->spec, error) || !locate_cache(&f, error)) return NULL;
    char *path = NULL;
    infer_error cause = {0};
    if (!fetch_model(&f, &cause))
        failure_set(error, cause.code, "%s: %s", f.repository, cause.message);
    else if (!(path = strdup(f.result.text)))
        failure_set(error, INFER_ERROR_MEMORY, "out of memory");
    listing_free(&f.files);
    listing_free(&f.wanted);
    listing_free(&f.unfit);
    foreign_free(&f.remote.foreign);
    site_strings_free(&f.site_strings);
    return path;
}

bool hub_find_origin(const char *path, hub_name *origin) {
    *origin = (hub_name){""};
    char *folder = platform_real_path(path);
    char *name = folder ? strrchr(folder, '/') : NULL;
    if (name && string_starts(name, "/converted-")) {
        *name = '\0';
        const char *slash = strrchr(folder, '/');
        const char *owner = NULL; // the slash before that one
        for (const char *c = folder; slash && c < slash; c++)
            if (*c == '/') owner = c;
        bool is_cache = access(disk_join(folder, ".lock", "").text, F_OK) == 0;
        if (owner && is_cache) snprintf(origin->text, sizeof origin->text, "%s", owner + 1);
    }
    free(folder);
    return origin->text[0] != '\0';
}
