// session_reader.c: reads a saved session's records, and checks that they come in their order: the
// history, the pages, perhaps a checkpoint, and for a model that needs one the snapshot.
#include "state/state.h"

// Reads the rest of the record whose header is in `r`, into the arena.
static bool session_reader_take(session_reader *in, state_record *r, arena *a, infer_error *err) {
    r->tokens = arena_reserve(a, record_token_bytes(&r->header), 1, err);
    r->bytes = arena_reserve(a, record_state_bytes(&r->header), 1, err);
    if (!r->tokens || !r->bytes || !record_read(r, in->file, in->offset, err)) return false;
    in->offset += record_file_bytes(&r->header);
    return true;
}

bool session_reader_open(session_reader *in, const file *f, const record_layout *layout, int n_ctx,
                         int n_vocab, state_record *history, arena *a, infer_error *err) {
    const record_header *h = &history->header;
    if (!record_read_header(&history->header, f, 0, layout->model, err)) return false;
    const uint64_t logit_bytes = (uint64_t)n_vocab * sizeof(float);
    bool has_sound_logits = h->size == 0 || (h->size == logit_bytes && h->first == h->end);
    if (h->kind != RECORD_HISTORY || h->start != 0 || !has_sound_logits)
        return FAIL(err, INFER_ERROR_FORMAT, "it does not begin with a history");
    if (h->end > n_ctx)
        return FAIL(err, INFER_ERROR_CONTEXT_FULL, "%d tokens do not fit the context of %d", h->end,
                    n_ctx);
    *in = (session_reader){
        .file = f, .layout = layout, .n_saved = h->first, .is_done = h->first == 0};
    return session_reader_take(in, history, a, err);
}

static bool session_reader_expects(const session_reader *in, const record_header *h) {
    if (!record_is_sound(in->layout, h)) return false;
    if (in->n_paged < in->n_saved)
        return h->kind == RECORD_PAGE && h->first == in->n_paged &&
               h->end == min_int(in->n_paged + RECORD_PAGE_TOKENS, in->n_saved);
    if (h->kind == RECORD_CHECKPOINT) return h->end <= in->n_saved;
    return h->kind == RECORD_SNAPSHOT && h->end == in->n_saved;
}

bool session_reader_next(session_reader *in, state_record *r, arena *a, infer_error *err) {
    const record_header *h = &r->header;
    if (!record_read_header(&r->header, in->file, in->offset, in->layout->model, err)) return false;
    if (!session_reader_expects(in, h))
        return FAIL(err, INFER_ERROR_FORMAT, "it is damaged at byte %" PRIu64, in->offset);
    in->n_paged = max_int(in->n_paged, h->end);
    in->is_done =
        record_has_snapshots(in->layout) ? h->kind == RECORD_SNAPSHOT : in->n_paged == in->n_saved;
    return session_reader_take(in, r, a, err);
}
