// soft_affinity.c: see soft_affinity.h.
#include "os/soft_affinity.h"

#include "os/thread.h"

bool soft_affinity_judge(soft_affinity *t, double now, thread_times times) {
    const double tight_seconds = 0.25, loose_seconds = 10, least_wait = 0.02;
    double ran = times.ran - t->seen.ran, waited = times.waited - t->seen.waited;
    bool was_loose = t->is_loose, is_first = t->due == 0;
    t->is_loose = !was_loose && !is_first && waited > fmax(ran / 8, least_wait);
    t->due = now + (t->is_loose ? loose_seconds : tight_seconds);
    t->seen = times;
    return t->is_loose != was_loose;
}

bool soft_affinity_review(soft_affinity *t) {
    double now = thread_seconds();
    return now >= t->due && soft_affinity_judge(t, now, machine_thread_times(""));
}
