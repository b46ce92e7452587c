// prompts.c: see prompts.h. An entry is filed when it leaves memory, or on request. Nothing is
// synced, since what a power cut damages fails its checksum.
#include "engine/prompts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define PROMPTS_SUFFIX ".prompt"

static uint64_t prompts_memory_cost(const memo_header *h) {
    return memo_state_bytes(h) + PROMPTS_ENTRY_BYTES;
}

// A file counts as large enough to bound their number.
static uint64_t prompts_file_cost(const prompt_cache *c, const memo_header *h) {
    return max_u64(memo_file_bytes(h), c->folder_limit / PROMPTS_MAX_FILES);
}

static void prompts_path(const prompt_cache *c, const memo *m, char path[STORE_PATH_BYTES]) {
    uint64_t id = hash_checksum(hash_checksum(0, &m->header, sizeof m->header), m->tokens,
                                memo_token_bytes(&m->header));
    snprintf(path, STORE_PATH_BYTES, "%s/%016" PRIx64 "-%016" PRIx64 PROMPTS_SUFFIX, c->folder,
             c->model, id);
}

void prompts_tick(prompt_cache *c) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    c->now = max_u64(c->now + 1, (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000);
}

// ---- Entries

static prompt_entry *prompts_link(prompt_cache *c, const memo_header *h) {
    arena a = {.allocator = c->allocator};
    prompt_entry *e = arena_reserve(&a, 1, sizeof *e, NULL);
    if (!e) return NULL;
    *e = (prompt_entry){
        c->entries, a, {.allocator = c->allocator}, {*h, e->tokens, NULL}, .used = c->now};
    return c->entries = e;
}

static void prompts_release(prompt_cache *c, prompt_entry *e) {
    if (e->memo.bytes) c->memory_bytes -= prompts_memory_cost(&e->memo.header);
    e->memo.bytes = NULL;
    arena_free(&e->memory);
}

static void prompts_unfile(prompt_cache *c, prompt_entry *e, bool with_file) {
    char path[STORE_PATH_BYTES];
    if (!e->filed) return;
    prompts_path(c, &e->memo, path);
    if (with_file) unlink(path);
    c->folder_bytes -= prompts_file_cost(c, &e->memo.header);
    e->filed = 0;
}

void prompts_drop(prompt_cache *c, prompt_entry *e, bool with_file) {
    prompt_entry **link = &c->entries;
    while (*link != e) link = &(*link)->next;
    *link = e->next;
    for (int i = 0; i < c->n_found; i++)
        if (c->found[i] == e) c->found[i] = NULL;
    prompts_unfile(c, e, with_file);
    prompts_release(c, e);
    arena_free(&e->arena);
}

void prompts_close(prompt_cache *c) {
    c->n_found = 0;
    while (c->entries) prompts_drop(c, c->entries, false);
}

void prompts_settle(prompt_cache *c, bool have_arrived) {
    // They were added last, so they come first.
    while (!have_arrived && c->entries && c->entries->is_pending)
        prompts_drop(c, c->entries, false);
    for (prompt_entry *e = c->entries; e && e->is_pending; e = e->next) e->is_pending = false;
}

// ---- Making room

// Nothing is of use without the pages before it, so a conversation is shortened from its end.
static bool prompts_is_worth_less(const prompt_entry *a, const prompt_entry *b) {
    const memo_header *x = &a->memo.header, *y = &b->memo.header;
    if (a->used != b->used) return a->used < b->used;
    return x->end != y->end ? x->end > y->end : x->kind > y->kind;
}

static prompt_entry *prompts_least(const prompt_cache *c, bool of_files,
                                   const prompt_entry *spared) {
    prompt_entry *least = NULL;
    for (prompt_entry *e = c->entries; e; e = e->next)
        if (e != spared && !e->is_pending && (of_files ? e->filed != 0 : e->memo.bytes != NULL) &&
            (!least || prompts_is_worth_less(e, least)))
            least = e;
    return least;
}

// Removes files that are worth less than `wanted`, or with none whichever it must.
static bool prompts_clear_folder(prompt_cache *c, const prompt_entry *wanted,
                                 const prompt_entry *spared) {
    uint64_t cost = wanted ? prompts_file_cost(c, &wanted->memo.header) : 0;
    while (c->folder_bytes + cost > c->folder_limit ||
           (wanted && store_disk_room(c->folder) < (double)memo_file_bytes(&wanted->memo.header))) {
        prompt_entry *e = prompts_least(c, true, spared);
        if (!e || cost > c->folder_limit || (wanted && !prompts_is_worth_less(e, wanted)))
            return false;
        prompts_unfile(c, e, true);
        if (!e->memo.bytes) prompts_drop(c, e, false);
    }
    return true;
}

// A file's time says when it was used, to a later run too. Having no room is no failure.
static bool prompts_file(prompt_cache *c, prompt_entry *e, const prompt_entry *spared,
                         infer_error *err) {
    if (e->used == 0 || e->filed == e->used || (!e->filed && !prompts_clear_folder(c, e, spared)))
        return true;
    char path[STORE_PATH_BYTES];
    prompts_path(c, &e->memo, path);
    if (!e->filed) {
        store_writer w;
        store_begin(&w, path);
        memo_write(&e->memo, &w);
        if (!store_finish(&w, true, "write to the prompt cache's folder", err)) return false;
        close(w.descriptor);
        c->folder_bytes += prompts_file_cost(c, &e->memo.header);
    }
    const struct timespec used = {(time_t)(e->used / 1000000), (long)(e->used % 1000000 * 1000)};
    utimensat(AT_FDCWD, path, (struct timespec[]){used, used}, 0);
    e->filed = e->used;
    return true;
}

bool prompts_file_all(prompt_cache *c, infer_error *err) {
    for (prompt_entry *e = c->entries; e && c->folder; e = e->next)
        if (!prompts_file(c, e, NULL, err)) return false;
    return true;
}

static bool prompts_allocate(prompt_cache *c, prompt_entry *wanted) {
    uint64_t cost = prompts_memory_cost(&wanted->memo.header);
    while (c->memory_bytes + cost > c->memory_limit) {
        prompt_entry *e = prompts_least(c, false, wanted);
        infer_error cause;
        if (!e || cost > c->memory_limit || (!c->folder && !prompts_is_worth_less(e, wanted)))
            return false;
        if (c->folder && !prompts_file(c, e, wanted, &cause))
            log_line(c->log, INFER_LOG_WARNING, "%s", cause.message);
        prompts_release(c, e);
        if (!e->filed) prompts_drop(c, e, false);
    }
    wanted->memo.bytes =
        arena_reserve(&wanted->memory, memo_state_bytes(&wanted->memo.header), 1, NULL);
    if (wanted->memo.bytes) c->memory_bytes += cost;
    return wanted->memo.bytes != NULL;
}

prompt_entry *prompts_add(prompt_cache *c, const memo_header *h, const infer_token *tokens) {
    prompt_entry *e = prompts_link(c, h);
    if (!e) return NULL;
    memcpy(e->tokens, tokens, memo_token_bytes(h));
    e->is_pending = true;
    if (prompts_allocate(c, e)) return e;
    prompts_drop(c, e, false);
    return NULL;
}

// ---- Reading

bool prompts_fetch(prompt_cache *c, prompt_entry *e) {
    if (e->memo.bytes) return true;
    char path[STORE_PATH_BYTES];
    infer_token tokens[MEMO_PAGE_TOKENS];
    infer_error cause = {INFER_ERROR_MEMORY, "the prompt cache has no memory for it"};
    file f = {0};
    prompts_path(c, &e->memo, path);
    bool ok = prompts_allocate(c, e) && file_open(&f, path, &cause) &&
              (f.size == memo_file_bytes(&e->memo.header) ||
               FAIL(&cause, INFER_ERROR_FORMAT, "its size has changed")) &&
              memo_read(&(memo){e->memo.header, tokens, e->memo.bytes}, &f, 0, &cause);
    file_close(&f);
    if (ok) return true;
    log_line(c->log, INFER_LOG_WARNING, "ignoring %s: %s", path, cause.message);
    prompts_drop(c, e, cause.code == INFER_ERROR_FORMAT);
    return false;
}

// The name is a checksum of the header and the tokens.
static bool prompts_index(prompt_cache *c, const char *path, infer_error *err) {
    char expected[STORE_PATH_BYTES];
    infer_token tokens[MEMO_PAGE_TOKENS];
    memo m = {.tokens = tokens};
    const memo_header *h = &m.header;
    file f = {0};
    bool ok = file_open(&f, path, err) && memo_read_header(&m.header, &f, 0, c->model, err) &&
              (h->kind <= MEMO_SNAPSHOT || FAIL(err, INFER_ERROR_FORMAT, "it is damaged")) &&
              file_read(&f, tokens, sizeof *h, memo_token_bytes(h), err);
    uint64_t used = max_u64(f.modified / 1000, 1);
    file_close(&f);
    if (!ok) return false;
    prompts_path(c, &m, expected);
    if (strcmp(path, expected) != 0)
        return FAIL(err, INFER_ERROR_FORMAT, "it is damaged, or was renamed");
    prompt_entry *e = prompts_link(c, h);
    if (!e) return FAIL(err, INFER_ERROR_MEMORY, "out of memory");
    memcpy(e->tokens, tokens, memo_token_bytes(h));
    e->used = e->filed = used;
    e->is_marked = true; // it may have been
    c->now = max_u64(c->now, used);
    c->folder_bytes += prompts_file_cost(c, h);
    return prompts_clear_folder(c, NULL, NULL);
}

// Files of other models and versions are left alone, and do not count against the limit.
bool prompts_open(prompt_cache *c, infer_error *err) {
    if (!c->folder) return true;
    if (!store_prepare(c->folder, "keep prompts there", err)) return false;
    char path[STORE_PATH_BYTES], own[24];
    snprintf(own, sizeof own, "%016" PRIx64 "-", c->model);
    DIR *folder = opendir(c->folder);
    int n_foreign = 0;
    for (const struct dirent *found; folder && (found = readdir(folder));) {
        const char *name = found->d_name, *suffix = strstr(name, PROMPTS_SUFFIX);
        if (suffix != name + 2 * strlen(own) - 1) continue;
        suffix += strlen(PROMPTS_SUFFIX);
        if (store_is_partial(suffix)) store_remove_if_abandoned(folder, name);
        if (*suffix) continue;
        infer_error cause = {0};
        snprintf(path, sizeof path, "%s/%.63s", c->folder, name);
        if (strncmp(name, own, strlen(own)) != 0)
            n_foreign++;
        else if (!prompts_index(c, path, &cause))
            log_line(c->log, INFER_LOG_WARNING, "ignoring %s: %s", path, cause.message);
        if (cause.code == INFER_ERROR_FORMAT || cause.code == INFER_ERROR_ARGUMENT) unlink(path);
    }
    if (folder) closedir(folder);
    if (n_foreign > 0)
        log_line(c->log, INFER_LOG_NOTICE,
                 "ignoring %d files in %s, which are of another model or of other KV cache types",
                 n_foreign, c->folder);
    return true;
}

#undef PROMPTS_SUFFIX
