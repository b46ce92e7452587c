// merge.c: BPE merges neighbouring symbols, lowest rank first and leftmost on ties, until no merge
// applies. A piece may be a whole file, so candidates wait in a heap and the work is O(n log n).
#include "tokenizer/merge.h"

#include "tokenizer/unicode.h"

typedef struct merge_candidate {
    uint64_t order; // the rank in the high half, and where the left symbol starts in the low half
    int end;        // where the right symbol ends; tells whether either symbol has changed since
    infer_token token;
} merge_candidate;

static bool merge_reserve(merger *m, int size, infer_error *err) {
    if (size <= m->capacity) return true;
    size_t capacity = (size_t)max_int(size, 2 * m->capacity + 256);
    // Each merge takes one candidate out and adds two at most, so the heap stays below 2n.
    size_t unit = 2 * sizeof *m->heap + sizeof *m->symbols + sizeof *m->bytes;
    arena_free(&m->scratch);
    m->capacity = 0;
    m->heap = arena_reserve(&m->scratch, capacity, unit, err);
    if (!m->heap) return false;
    m->symbols = (merge_symbol *)(m->heap + 2 * capacity);
    m->bytes = (char *)(m->symbols + capacity);
    m->capacity = (int)capacity;
    return true;
}

// Inserts a candidate into the heap's empty place `at`, or above it.
static void merge_sift_up(merger *m, int at, merge_candidate candidate) {
    for (; at > 0 && candidate.order < m->heap[(at - 1) / 2].order; at = (at - 1) / 2)
        m->heap[at] = m->heap[(at - 1) / 2];
    m->heap[at] = candidate;
}

static merge_candidate merge_pop(merger *m) {
    merge_candidate *heap = m->heap, first = heap[0];
    int at = 0, count = --m->n_candidates;
    while (at < count / 2) {
        int child = 2 * at + 1;
        // No branch picks the smaller child, since it could not be predicted.
        child += heap[child + 1].order < heap[child].order;
        if (child == count) break;
        heap[at] = heap[child];
        at = child;
    }
    merge_sift_up(m, at, heap[count]);
    return first;
}

// Queues the merge of the symbol at `left` with the next one, if the vocabulary has it.
static void merge_push(merger *m, int left) {
    if (left < 0 || m->symbols[left].next == m->size) return;
    int right = m->symbols[left].next, end = m->symbols[right].next;
    text joined = {m->bytes + left, (size_t)(end - left)};
    uint32_t rank;
    infer_token token = vocabulary_merge(m->vocabulary, joined, (size_t)(right - left), &rank);
    if (token < 0) return;
    uint64_t order = (uint64_t)rank << 32 | (uint32_t)left;
    merge_sift_up(m, m->n_candidates++, (merge_candidate){order, end, token});
}

// Adds a symbol after the one at `last`, and returns where it starts.
static int merge_append(merger *m, int last, text bytes, infer_token token) {
    int start = m->size;
    memcpy(m->bytes + start, bytes.data, bytes.size);
    m->size += (int)bytes.size;
    m->symbols[start] = (merge_symbol){last, m->size, token};
    return start;
}

// A byte that has no token is dropped before merging, as Hugging Face does.
static void merge_start_from_bytes(merger *m, text piece) {
    for (size_t at = 0; at < piece.size; at++) {
        infer_token token = m->vocabulary->byte_tokens[(uint8_t)piece.data[at]];
        if (token >= 0) merge_append(m, m->size - 1, (text){piece.data + at, 1}, token);
    }
}

static void merge_start_from_characters(merger *m, text piece, bool add_space_prefix) {
    const text space = text_of(" ");
    int last = -1;
    if (add_space_prefix)
        last = merge_append(m, last, space, vocabulary_find(m->vocabulary, space));
    for (size_t at = 0; at < piece.size;) {
        text character = {piece.data + at, unicode_at(piece, at).size};
        at += character.size;
        if (text_is(character, VOCABULARY_SPACE_MARK)) character = space;
        last = merge_append(m, last, character, vocabulary_find(m->vocabulary, character));
    }
}

bool merge_piece(merger *m, text piece, bool add_space_prefix, infer_error *err) {
    if (!merge_reserve(m, (int)piece.size + 1, err)) return false;
    m->size = 0;
    if (m->vocabulary->style.byte_level)
        merge_start_from_bytes(m, piece);
    else
        merge_start_from_characters(m, piece, add_space_prefix);

    merge_symbol *symbols = m->symbols;
    for (int at = 0; at < m->size; at = symbols[at].next) merge_push(m, at);
    while (m->n_candidates) {
        merge_candidate best = merge_pop(m);
        int left = (int)(uint32_t)best.order, right = symbols[left].next;
        bool is_stale = right < 0 || right == m->size || symbols[right].next != best.end;
        if (is_stale) continue;
        symbols[left].next = best.end;
        symbols[left].token = best.token;
        symbols[right].next = -1;
        if (best.end < m->size) symbols[best.end].previous = left;
        merge_push(m, symbols[left].previous);
        merge_push(m, left);
    }
    return true;
}
