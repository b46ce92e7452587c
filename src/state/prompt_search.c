// prompt_search.c: finds the entries of the prompt cache that serve some tokens, and ranks them.
#include "state/state.h"

// Only the same weights on the same kind of devices give the same text. A digest is compared only
// here, once its entry has matched some tokens, since ours may take long to compute.
static bool prompt_search_trusts(const prompt_cache *c, prompt_entry *e, prompt_query query) {
    if (e->origin == ORIGIN_CLAIMED && e->rounding == query.rounding) {
        uint64_t digest = c->get_digest(c->user);
        if (digest == 0)
            e->origin = ORIGIN_UNPROVEN;
        else
            e->origin = digest == e->record.header.digest ? ORIGIN_OURS : ORIGIN_FOREIGN;
    }
    if (e->origin == ORIGIN_UNPROVEN) return query.takes_unproven;
    return e->origin == ORIGIN_OURS && e->rounding == query.rounding;
}

// How far an entry agrees with the tokens, or -1 if it is of no use for them.
static int prompt_search_match(const prompt_cache *c, prompt_entry *e, prompt_query query) {
    const record_header *h = &e->record.header;
    if (h->start > query.n_tokens || h->end > c->n_ctx || !record_is_sound(&c->layout, h) ||
        memcmp(h->key, c->keys[h->start / RECORD_PAGE_TOKENS], SHA256_BYTES) != 0)
        return -1;
    int at = h->start;
    while (at < min_int(h->end, query.n_tokens) && e->tokens[at - h->start] == query.tokens[at])
        at++;
    return prompt_search_trusts(c, e, query) ? at : -1;
}

void prompt_search(prompt_cache *c, prompt_query query) {
    const size_t page_bytes = RECORD_PAGE_TOKENS * sizeof *query.tokens;
    for (size_t i = 0; i < (size_t)query.n_tokens / RECORD_PAGE_TOKENS; i++)
        hash_hmac(c->keys[i + 1], (text){(const char *)c->keys[i], SHA256_BYTES},
                  (text){(const char *)query.tokens + i * page_bytes, page_bytes});
    memset(c->pages, 0, (size_t)c->n_pages * sizeof(prompt_entry *));
    c->snapshot = NULL;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        e->n_matched = prompt_search_match(c, e, query);
        if (e->n_matched < 0 || e->record.header.kind != RECORD_PAGE) continue;
        prompt_entry **best = &c->pages[e->record.header.start / RECORD_PAGE_TOKENS];
        if (!*best || e->n_matched > (*best)->n_matched) *best = e;
    }
}

bool prompt_search_serves(const prompt_cache *c, const prompt_entry *e) {
    const record_header *h = &e->record.header;
    if (h->kind == RECORD_SNAPSHOT) return e->n_matched == h->end;
    return e->n_matched > h->start && e == c->pages[h->start / RECORD_PAGE_TOKENS];
}

int prompt_search_reach(const prompt_cache *c, int n_held) {
    int reach = n_held;
    for (int i = n_held / RECORD_PAGE_TOKENS; reach >= i * RECORD_PAGE_TOKENS && c->pages[i]; i++)
        reach = max_int(reach, c->pages[i]->n_matched);
    return reach;
}

int prompt_search_snapshot(prompt_cache *c, int limit) {
    int position = 0;
    c->snapshot = NULL;
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (e->record.header.kind != RECORD_SNAPSHOT || !prompt_search_serves(c, e)) continue;
        if (e->n_matched > limit || e->n_matched <= position) continue;
        c->snapshot = e;
        position = e->n_matched;
    }
    return position;
}

// ---- Ranking

// Counts what serves the last search as used at `time`. Snapshots before `first_needed` count as a
// little older than this use of the cache, so that they make way first.
static void prompt_search_touch(prompt_cache *c, uint64_t time, int first_needed) {
    for (prompt_entry *e = c->entries; e; e = e->next) {
        const record_header *h = &e->record.header;
        if (!prompt_search_serves(c, e) || e->used == 0) continue;
        e->is_needed = h->kind == RECORD_PAGE || h->end >= first_needed;
        e->used = max_u64(e->used, e->is_needed ? time : c->now - 1);
    }
}

// A history that fits needs only its latest snapshots. One that does not is shortened from its end,
// and then needs the earlier ones.
void prompt_search_rank(prompt_cache *c, prompt_query leaving, int first_needed,
                        prompt_query next) {
    uint64_t capacity = max_u64(c->memory_limit, c->max_files ? c->disk_limit : 0);
    prompt_search(c, next);
    const int reach = prompt_search_reach(c, 0);
    prompt_search_touch(c, c->now + 1,
                        prompt_search_snapshot(c, min_int(reach, next.n_tokens - 1)));
    if (reach >= RECORD_PAGE_TOKENS)
        capacity -= min_u64(capacity, prompt_cache_history_bytes(&c->layout, reach));

    prompt_search(c, leaving);
    bool fits = prompt_cache_history_bytes(&c->layout, leaving.n_tokens) <= capacity;
    prompt_search_touch(c, c->now, fits ? first_needed : 0);
}

// ---- Entries of unknown weights

bool prompt_search_unproven(prompt_cache *c, prompt_query query, prompt_entry *ends[2]) {
    query.takes_unproven = true;
    prompt_search(c, query);
    const int reach = prompt_search_reach(c, 0);
    ends[0] = ends[1] = NULL;
    for (int i = 0; i * RECORD_PAGE_TOKENS < reach; i++) {
        if (c->pages[i]->origin != ORIGIN_UNPROVEN) continue;
        ends[1] = c->pages[i];
        if (!ends[0]) ends[0] = ends[1];
    }
    prompt_search_snapshot(c, min_int(reach, query.n_tokens - 1));
    if (c->snapshot && c->snapshot->origin == ORIGIN_UNPROVEN) ends[1] = c->snapshot;
    if (!ends[0]) ends[0] = ends[1];
    return ends[0] != NULL;
}

void prompt_search_judge(prompt_cache *c, prompt_query query, prompt_origin origin) {
    query.takes_unproven = true;
    prompt_search(c, query);
    for (prompt_entry *e = c->entries; e; e = e->next) {
        if (e->origin != ORIGIN_UNPROVEN || !prompt_search_serves(c, e)) continue;
        e->origin = origin;
        e->rounding = query.rounding;
    }
}
