// probe.h: asks the library whether a GGUF file is a model that it runs, from the headers alone.
#ifndef PROBE_H
#define PROBE_H

#include "hub/remote.h"

typedef enum verdict {
    VERDICT_RUNS,    // given the memory, which workers may have
    VERDICT_REFUSED, // it is not a model, as a drafter is not, or cannot run; the error says why
    VERDICT_FAILED,  // it could not be looked at
} verdict;

verdict probe_file(const char *path, infer_error *error);

// Reads the header of each part by range.
verdict probe_remote(remote *r, const listing *parts, infer_error *error);

#endif
