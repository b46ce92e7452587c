// soft_affinity.h: keeps a thread in its zone, unless it finds itself waiting for a CPU there.
#ifndef INFER_SOFT_AFFINITY_H
#define INFER_SOFT_AFFINITY_H

#include "os/machine.h"

typedef struct tether {
    affinity zone, everywhere;
    bool is_loose;
    double due;        // when to look again
    thread_times seen; // at the last look
} tether;

// Decides from the thread's times so far. Returns whether is_loose has changed.
INFER_PRIVATE bool tether_judge(tether *t, double now, thread_times times);

// The same for the calling thread, if it is due.
INFER_PRIVATE bool tether_review(tether *t);

INFER_INLINE const affinity *tether_cpus(const tether *t) {
    return t->is_loose ? &t->everywhere : &t->zone;
}

#endif
