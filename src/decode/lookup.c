// lookup.c: the n-gram drafter. It finds the longest earlier occurrence of the history's end, and
// proposes what followed there.
#include "decode/drafters.h"

// How many tokens before `at` equal those before `end`.
static int lookup_match_length(const infer_token *tokens, int at, int end) {
    int length = 0;
    while (length < min_int(at, LOOKUP_MAX_MATCH) &&
           tokens[at - 1 - length] == tokens[end - 1 - length])
        length++;
    return length;
}

bool lookup_propose(const draft_network *d, draft_session *ds, int n_tokens, token_draft *draft,
                    int n, infer_error *err) {
    (void)d, (void)err;
    int found = 0;
    for (int at = n_tokens - 1; at > 0 && draft->n_matched < LOOKUP_MAX_MATCH; at--) {
        int length = lookup_match_length(ds->tokens, at, n_tokens);
        if (length <= draft->n_matched) continue;
        draft->n_matched = length;
        found = at;
    }
    if (found == 0) return true;

    // A draft that reaches the end of the history repeats from the occurrence again.
    for (draft->n = 0; draft->n < n; draft->n++)
        draft->tokens[draft->n] = ds->tokens[found + draft->n % (n_tokens - found)];
    return true;
}
