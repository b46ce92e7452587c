// soft_affinity.c: a pinned thread that waits for a CPU for over an eighth of its running time is
// unpinned for ten seconds, and then pinned again.
#include "os/soft_affinity.h"

#include "os/thread.h"

bool soft_affinity_judge(soft_affinity *t, double now, thread_times times) {
    const double pinned_seconds = 0.25, unpinned_seconds = 10, min_wait = 0.02;
    double ran = times.ran - t->seen.ran, waited = times.waited - t->seen.waited;
    bool was_loose = t->is_loose, is_first = t->due == 0;
    t->is_loose = !was_loose && !is_first && waited > fmax(ran / 8, min_wait);
    t->due = now + (t->is_loose ? unpinned_seconds : pinned_seconds);
    t->seen = times;
    return t->is_loose != was_loose;
}

bool soft_affinity_review(soft_affinity *t) {
    double now = thread_seconds();
    return now >= t->due && soft_affinity_judge(t, now, machine_thread_times(""));
}
