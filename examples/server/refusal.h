// refusal.h: why a request gets no answer, and the HTTP status that says so.
#ifndef REFUSAL_H
#define REFUSAL_H

#include "common/util.h"

typedef struct refusal {
    int status; // 0: the one that suits cause.code
    infer_error cause;
} refusal;

#define REFUSE(r, http_status, ...)                                                                \
    ((r)->status = (http_status), FAILURE(&(r)->cause, INFER_ERROR_ARGUMENT, __VA_ARGS__))

// Clients retry after a 5xx, so only what may pass gets one.
__attribute__((unused)) static inline int refusal_status(const refusal *r) {
    if (r->status) return r->status;
    switch (r->cause.code) {
    case INFER_ERROR_ARGUMENT:
    case INFER_ERROR_FORMAT:
    case INFER_ERROR_UNSUPPORTED:
    case INFER_ERROR_CONTEXT_FULL: return 400;
    case INFER_ERROR_SYSTEM: return 500;
    default: return 503;
    }
}

#endif
