// prompt_folder.c: the prompt cache's files, one for each entry. A name is the model's identity and
// the record's id. Nothing is synced, since what a power cut damages fails its checksum.
#include "state/prompt_disk.h"

#define PROMPT_FOLDER_NAME "%016" PRIx64 "-%016" PRIx64 ".prompt"

static void prompt_folder_path(const prompt_cache *c, const prompt_entry *e,
                               char path[STORE_PATH_BYTES]) {
    snprintf(path, STORE_PATH_BYTES, "%s/" PROMPT_FOLDER_NAME, c->folder, e->record.header.model,
             e->file_id);
}

bool prompt_folder_next(locked_folder *folder, prompt_name *name) {
    for (const char *found; (found = folder_next(folder));) {
        char expected[STORE_NAME_BYTES], *rest = NULL;
        name->model = strtoull(found, &rest, 16);
        name->id = *rest == '-' ? strtoull(rest + 1, NULL, 16) : 0;
        size_t size =
            (size_t)snprintf(expected, sizeof expected, PROMPT_FOLDER_NAME, name->model, name->id);
        if (strncmp(found, expected, size) != 0) continue;
        if (!found[size]) return true;
        if (store_is_partial(found + size)) store_remove_if_abandoned(folder, found);
    }
    return false;
}

static bool prompt_folder_read_header(const file *f, prompt_name name, state_record *record,
                                      infer_error *err) {
    const record_header *h = &record->header;
    if (!record_read_header(&record->header, f, 0, name.model, err)) return false;
    if (h->kind > RECORD_SNAPSHOT) return FAIL(err, INFER_ERROR_FORMAT, "it is damaged");
    if (!file_read(f, record->tokens, record_header_bytes(h), record_token_bytes(h), err))
        return false;
    return record_id(record) == name.id ||
           FAIL(err, INFER_ERROR_FORMAT, "it is damaged, or was renamed");
}

bool prompt_folder_describe(const prompt_cache *c, prompt_name name, prompt_entry *e) {
    char path[STORE_PATH_BYTES];
    infer_error cause = {0};
    state_record record = {.tokens = e->tokens};
    file f;
    e->record.header.model = name.model;
    e->file_id = name.id;
    prompt_folder_path(c, e, path);
    bool is_open = file_open(&f, path, &cause);
    bool is_usable = is_open && name.model == c->layout.model &&
                     prompt_folder_read_header(&f, name, &record, &cause);
    e->used = e->filed = max_u64(f.modified / 1000, 1);
    e->file_bytes = f.size;
    e->origin = ORIGIN_FOREIGN;
    if (is_usable) {
        e->origin = record.header.digest ? ORIGIN_CLAIMED : ORIGIN_UNPROVEN;
        e->record.header = record.header;
    }
    e->rounding = record.header.rounding;
    e->is_marked = true; // the file does not say whether it was marked
    if (cause.code && !f.is_missing)
        log_line(c->log, INFER_LOG_WARNING, "ignoring %s: %s", path, cause.message);
    file_close(&f);
    bool is_damaged = cause.code == INFER_ERROR_FORMAT || cause.code == INFER_ERROR_ARGUMENT;
    if (is_damaged) system_remove(path);
    return is_open && !is_damaged;
}

bool prompt_folder_has(const prompt_cache *c, const prompt_entry *e) {
    char path[STORE_PATH_BYTES];
    prompt_folder_path(c, e, path);
    system_status status;
    return system_describe_path(path, &status) == 0;
}

bool prompt_folder_write(const prompt_cache *c, prompt_entry *e, infer_error *err) {
    record_header *h = &e->record.header;
    if (e->origin == ORIGIN_OURS && h->version == RECORD_VERSION && !h->digest) {
        h->digest = c->get_digest(c->user);
        h->revision = c->revision;
    }
    char path[STORE_PATH_BYTES];
    e->file_id = record_id(&e->record);
    prompt_folder_path(c, e, path);
    store_writer w;
    store_begin(&w, path);
    record_write(&e->record, &w);
    if (!store_finish(&w, true, "write to the prompt cache's folder", err)) return false;
    system_close(w.descriptor);
    return true;
}

bool prompt_folder_read(const prompt_cache *c, const prompt_entry *e, infer_error *err) {
    char path[STORE_PATH_BYTES];
    infer_token tokens[RECORD_PAGE_TOKENS];
    file f;
    prompt_folder_path(c, e, path);
    const state_record record = {
        .header = e->record.header, .tokens = tokens, .bytes = e->record.bytes};
    bool ok = file_open(&f, path, err);
    if (ok && f.size != record_file_bytes(&e->record.header))
        ok = FAIL(err, INFER_ERROR_FORMAT, "its size has changed");
    if (ok) ok = record_read(&record, &f, 0, err);
    file_close(&f);
    if (!ok) error_prefix(err, path);
    return ok;
}

void prompt_folder_touch(const prompt_cache *c, const prompt_entry *e) {
    char path[STORE_PATH_BYTES];
    prompt_folder_path(c, e, path);
    system_set_time(path, e->used * 1000);
}

void prompt_folder_remove(const prompt_cache *c, const prompt_entry *e) {
    char path[STORE_PATH_BYTES];
    prompt_folder_path(c, e, path);
    system_remove(path);
}

#undef PROMPT_FOLDER_NAME
