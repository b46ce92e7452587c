// record.c: see record.h.
#include "state/record.h"

record_header record_describe(const record_layout *l, record_kind kind, int first, int end) {
    const uint64_t n_positions = (uint64_t)(end - first);
    record_header h = {
        .magic = RECORD_MAGIC,
        .version = RECORD_VERSION,
        .model = l->model,
        .kind = kind,
        .start = (end - 1) / RECORD_PAGE_TOKENS * RECORD_PAGE_TOKENS,
        .first = first,
        .end = end,
    };
    if (kind == RECORD_PAGE) {
        h.size = n_positions * l->page_position_bytes;
        h.drafter = l->drafter;
        h.draft_size = n_positions * l->draft_position_bytes;
    } else {
        h.size = n_positions * l->window_position_bytes + l->recurrent_bytes;
    }
    return h;
}

int record_window_start(const record_layout *l, int end, int n_spare) {
    return l->window ? max_int(end - (l->window - 1) - n_spare, 0) : end;
}

bool record_is_sound(const record_layout *l, const record_header *h) {
    if (h->kind >= RECORD_HISTORY || h->end < 1) return false;
    const record_header ours = record_describe(l, (record_kind)h->kind, h->first, h->end);
    if (h->start != ours.start || h->size != ours.size) return false;
    if (h->drafter == ours.drafter && h->draft_size != ours.draft_size) return false;
    if (h->kind == RECORD_PAGE) return h->first == h->start;
    // A checkpoint uses the windows of the snapshot that follows it.
    if (h->kind == RECORD_CHECKPOINT) return l->recurrent_bytes > 0 && h->first == h->end;
    return h->first <= record_window_start(l, h->end, 0) &&
           h->first >= record_window_start(l, h->end, l->most_spare);
}

uint64_t record_id(const state_record *record) {
    uint64_t sum = hash_checksum(0, &record->header, record_header_bytes(&record->header));
    return hash_checksum(sum, record->tokens, record_token_bytes(&record->header));
}

static uint64_t record_checksum(const state_record *record) {
    return hash_checksum(record_id(record), record->bytes, record_state_bytes(&record->header));
}

void record_write(const state_record *record, store_writer *w) {
    store_append(w, &record->header, record_header_bytes(&record->header));
    store_append(w, record->tokens, record_token_bytes(&record->header));
    store_append(w, record->bytes, record_state_bytes(&record->header));
    store_append(w, &(uint64_t){record_checksum(record)}, sizeof(uint64_t));
}

bool record_read_header(record_header *h, const file *f, uint64_t offset, uint64_t model,
                        infer_error *err) {
    uint64_t left = f->size - offset;
    *h = (record_header){0};
    if (!file_read(f, h, offset, (size_t)min_u64(left, sizeof *h), err)) return false;
    if (h->version == 1) h->digest = h->revision = h->rounding = 0;
    if (offset == 0 && h->magic != RECORD_MAGIC)
        return FAIL(err, INFER_ERROR_FORMAT, "it is not a saved session");
    if (offset == 0 && left >= sizeof *h && (h->version < 1 || h->version > RECORD_VERSION))
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "it is of version %" PRIu32 ", and this release reads versions 1 to %d",
                    h->version, RECORD_VERSION);
    if (h->start < 0 || h->start > h->end || h->first < 0 || h->first > h->end ||
        (h->kind != RECORD_HISTORY && h->end - h->start > RECORD_PAGE_TOKENS))
        return FAIL(err, INFER_ERROR_FORMAT, "it is damaged at byte %" PRIu64, offset);
    if (h->size > left || h->draft_size > left || record_file_bytes(h) > left)
        return FAIL(err, INFER_ERROR_FORMAT, "it is cut short, at %" PRIu64 " bytes", f->size);
    return h->model == model ||
           FAIL(err, INFER_ERROR_ARGUMENT, "it is of another model, or of other KV cache types");
}

bool record_read(const state_record *record, const file *f, uint64_t offset, infer_error *err) {
    const size_t n_token_bytes = record_token_bytes(&record->header);
    const size_t n_state_bytes = record_state_bytes(&record->header);
    uint64_t sum = 0, at = offset + record_header_bytes(&record->header);
    if (!file_read(f, record->tokens, at, n_token_bytes, err) ||
        !file_read(f, record->bytes, at + n_token_bytes, n_state_bytes, err) ||
        !file_read(f, &sum, at + n_token_bytes + n_state_bytes, sizeof sum, err))
        return false;
    if (sum == record_checksum(record)) return true;
    return FAIL(err, INFER_ERROR_FORMAT,
                "it is damaged: the record at byte %" PRIu64 " fails its checksum", offset);
}
