// soft_affinity.h: keeps a thread in its zone, unless it finds itself waiting for a CPU there.
#ifndef INFER_SOFT_AFFINITY_H
#define INFER_SOFT_AFFINITY_H

#include "os/machine.h"

typedef struct soft_affinity {
    affinity zone, everywhere;
    bool is_loose;
    double due;        // when to look again
    thread_times seen; // at the last look
} soft_affinity;

// Decides from the thread's times so far. Returns whether is_loose has changed.
INFER_PRIVATE bool soft_affinity_judge(soft_affinity *t, double now, thread_times times);

// The same for the calling thread, if it is due.
INFER_PRIVATE bool soft_affinity_review(soft_affinity *t);

INFER_INLINE const affinity *soft_affinity_cpus(const soft_affinity *t) {
    return t->is_loose ? &t->everywhere : &t->zone;
}

#endif
