// soft_affinity.h: keeps a thread pinned to its zone (see thread_layout.h), except while other
// processes keep the zone's CPUs busy.
#ifndef INFER_SOFT_AFFINITY_H
#define INFER_SOFT_AFFINITY_H

#include "os/machine.h"

typedef struct soft_affinity {
    affinity zone, everywhere;
    bool is_loose;     // the thread may run everywhere
    double due;        // the time of the next review; 0: there has been none
    thread_times seen; // the thread's times at the last review
} soft_affinity;

// Sets is_loose from the thread's times so far. Returns whether is_loose has changed.
INFER_PRIVATE bool soft_affinity_judge(soft_affinity *t, double now, thread_times times);

// Calls soft_affinity_judge for the calling thread, if a review is due.
INFER_PRIVATE bool soft_affinity_review(soft_affinity *t);

INFER_INLINE const affinity *soft_affinity_cpus(const soft_affinity *t) {
    return t->is_loose ? &t->everywhere : &t->zone;
}

#endif
