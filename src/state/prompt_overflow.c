// prompt_overflow.c: a temporary file for entries evicted from memory when the cache has no folder.
// The file has no name, so no other user can open it, and it is gone however the process ends.
#include "state/prompt_disk.h"

bool prompt_overflow_write(prompt_cache *c, prompt_entry *e, infer_error *err) {
    // The entries are linked in the order of their offsets, and this one takes the first gap.
    prompt_entry **link = &c->first_in_overflow;
    uint64_t offset = 0;
    while (*link && (*link)->overflow_offset < offset + e->file_bytes) {
        offset = (*link)->overflow_offset + (*link)->file_bytes;
        link = &(*link)->next_in_overflow;
    }
    const size_t size = record_state_bytes(&e->record.header);
    bool is_open =
        c->overflow.is_open || file_open_temporary(&c->overflow, c->overflow_folder, err);
    if (!is_open || !file_write(&c->overflow, e->record.bytes, offset, size, err)) {
        error_prefix(err, c->overflow_folder);
        error_prefix(err, "the prompt cache's temporary file");
        return false;
    }
    e->overflow_offset = offset;
    e->next_in_overflow = *link;
    *link = e;
    return true;
}

bool prompt_overflow_read(const prompt_cache *c, const prompt_entry *e, infer_error *err) {
    size_t size = record_state_bytes(&e->record.header);
    if (file_read(&c->overflow, e->record.bytes, e->overflow_offset, size, err)) return true;
    error_prefix(err, "a part of the prompt cache's temporary file");
    return false;
}

void prompt_overflow_remove(prompt_cache *c, const prompt_entry *e) {
    prompt_entry **link = &c->first_in_overflow;
    while (*link != e) link = &(*link)->next_in_overflow;
    *link = e->next_in_overflow;
    if (!c->first_in_overflow) file_close(&c->overflow);
}
