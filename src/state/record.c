// record.c: see record.h.
#include "state/record.h"

uint64_t memo_id(const memo *m) {
    uint64_t sum = hash_checksum(0, &m->header, memo_header_bytes(&m->header));
    return hash_checksum(sum, m->tokens, memo_token_bytes(&m->header));
}

static uint64_t memo_checksum(const memo *m) {
    return hash_checksum(memo_id(m), m->bytes, memo_state_bytes(&m->header));
}

void memo_write(const memo *m, store_writer *w) {
    store_append(w, &m->header, memo_header_bytes(&m->header));
    store_append(w, m->tokens, memo_token_bytes(&m->header));
    store_append(w, m->bytes, memo_state_bytes(&m->header));
    store_append(w, &(uint64_t){memo_checksum(m)}, sizeof(uint64_t));
}

bool memo_read_header(memo_header *h, const file *f, uint64_t offset, uint64_t model,
                      infer_error *err) {
    uint64_t left = f->size - offset;
    *h = (memo_header){0};
    if (!file_read(f, h, offset, (size_t)min_u64(left, sizeof *h), err)) return false;
    if (h->version == 1) h->digest = h->revision = h->rounding = 0;
    if (offset == 0 && h->magic != MEMO_MAGIC)
        return FAIL(err, INFER_ERROR_FORMAT, "it is not a saved session");
    if (offset == 0 && left >= sizeof *h && (h->version < 1 || h->version > MEMO_VERSION))
        return FAIL(err, INFER_ERROR_UNSUPPORTED,
                    "it is of version %" PRIu32 ", and this release reads versions 1 to %d",
                    h->version, MEMO_VERSION);
    if (h->start < 0 || h->start > h->end || h->first < 0 || h->first > h->end ||
        (h->kind != MEMO_HISTORY && h->end - h->start > MEMO_PAGE_TOKENS))
        return FAIL(err, INFER_ERROR_FORMAT, "it is damaged at byte %" PRIu64, offset);
    if (h->size > left || h->draft_size > left || memo_file_bytes(h) > left)
        return FAIL(err, INFER_ERROR_FORMAT, "it is cut short, at %" PRIu64 " bytes", f->size);
    return h->model == model ||
           FAIL(err, INFER_ERROR_ARGUMENT, "it is of another model, or of other KV cache types");
}

bool memo_read(const memo *m, const file *f, uint64_t offset, infer_error *err) {
    const size_t n_token_bytes = memo_token_bytes(&m->header),
                 n_state_bytes = memo_state_bytes(&m->header);
    uint64_t sum = 0, at = offset + memo_header_bytes(&m->header);
    return file_read(f, m->tokens, at, n_token_bytes, err) &&
           file_read(f, m->bytes, at + n_token_bytes, n_state_bytes, err) &&
           file_read(f, &sum, at + n_token_bytes + n_state_bytes, sizeof sum, err) &&
           (sum == memo_checksum(m) ||
            FAIL(err, INFER_ERROR_FORMAT,
                 "it is damaged: the record at byte %" PRIu64 " fails its checksum", offset));
}
