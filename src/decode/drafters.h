// drafters.h: the two drafters, as speculation.c uses them, and the sampler that drafts.
#ifndef INFER_DRAFTERS_H
#define INFER_DRAFTERS_H

#include "decode/decode.h"

enum { LOOKUP_MAX_MATCH = 1 << (SPECULATION_CASES - 1) };

INFER_PRIVATE drafter_propose lookup_propose;
INFER_PRIVATE drafter_propose drafting_propose;

// A sampler that takes on each session's settings in turn, and the most memory that it needs.
INFER_PRIVATE infer_sampler *sampler_new_for_drafts(allocator host, int n_vocab, infer_error *err);
INFER_PRIVATE uint64_t sampler_bytes_for_drafts(int n_vocab);

// Chooses the token that follows the session's first `n_tokens` and the draft so far, from the
// logits that the caller has written to sampler_draft_logits. A token whose logit is never written
// is never chosen. Returns -1 if none is allowed.
INFER_PRIVATE float *sampler_draft_logits(infer_sampler *s);
INFER_PRIVATE infer_token sampler_draft(infer_sampler *s, const draft_session *ds, int n_tokens,
                                        const token_draft *draft);

// Before sampler_draft: rules out all but the `most` tokens with the highest logits, and lists
// those. Returns their number.
INFER_PRIVATE int sampler_draft_shortlist(infer_sampler *s, int most, infer_token *tokens);

// Reads the header of the draft network that the options name, or else of the target's MTP module.
// `*d` stays NULL if there is none. Close it after a failure too.
INFER_PRIVATE bool draft_network_open(draft_network **d, const infer_model_options *options,
                                      draft_kind wanted, network *target, const logger *log,
                                      arena *a, infer_error *err);
INFER_PRIVATE void draft_network_close(draft_network **d);

#endif
