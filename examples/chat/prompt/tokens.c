// tokens.c: a growing list of tokens.
#include "chat/prompt/tokens.h"

#include <limits.h>
#include <string.h>

static bool tokens_reserve(token_list *list, size_t count, infer_error *error) {
    size_t needed = (size_t)list->count + count;
    if (list->ids && needed <= (size_t)list->capacity) return true;
    if (needed > INT_MAX / 2) return FAILURE(error, INFER_ERROR_MEMORY, "too many tokens");
    size_t capacity = needed + needed / 2 + 16;
    infer_token *ids = heap_resize(list->heap, list->ids, (size_t)list->count * sizeof *ids,
                                   capacity * sizeof *ids);
    if (!ids) return FAILURE_MEMORY(error);
    list->ids = ids;
    list->capacity = (int)capacity;
    return true;
}

bool tokens_add(token_list *list, const infer_token *ids, int count, infer_error *error) {
    if (!tokens_reserve(list, (size_t)count, error)) return false;
    if (count) memcpy(list->ids + list->count, ids, (size_t)count * sizeof *ids);
    list->count += count;
    return true;
}

bool tokens_add_text(token_list *list, const infer_model *model, const char *text, size_t size,
                     unsigned flags, infer_error *error) {
    // The first guess holds most texts; the second round has the exact count.
    for (size_t needed = size / 3;;) {
        if (!tokens_reserve(list, needed, error)) return false;
        int room = list->capacity - list->count;
        int count = infer_tokenize(model, text, size, flags, list->ids + list->count, room, error);
        if (count < 0) return false;
        if (count <= room) {
            list->count += count;
            return true;
        }
        needed = (size_t)count;
    }
}

void tokens_free(token_list *list) {
    heap_free(list->heap, list->ids);
    *list = (token_list){.heap = list->heap};
}

infer_token tokens_expected_bos(const infer_model *model) {
    infer_token bos;
    return infer_tokenize(model, "", 0, INFER_TOKENIZE_BOS, &bos, 1, NULL) == 1 ? bos : -1;
}
