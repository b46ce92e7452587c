// drafters.h: the two drafters, as speculation.c uses them.
#ifndef INFER_DRAFTERS_H
#define INFER_DRAFTERS_H

#include "decode/decode.h"

enum { LOOKUP_MAX_MATCH = 1 << (SPECULATION_CASES - 1) };

INFER_PRIVATE drafter_propose lookup_propose;
INFER_PRIVATE drafter_propose drafting_propose;

// Reads the header of the draft network that the options name, or else of the target's MTP module.
// `*d` stays NULL if there is none. Close it after a failure too.
INFER_PRIVATE bool draft_network_open(draft_network **d, const infer_model_options *options,
                                      draft_kind wanted, network *target, const logger *log,
                                      arena *a, infer_error *err);
INFER_PRIVATE void draft_network_close(draft_network **d);

#endif
