// thread.h: starting threads, the clock, a fair lock, and waking a thread that sleeps.
#ifndef INFER_THREAD_H
#define INFER_THREAD_H

#include "base/base.h"

#include <pthread.h>

// The thread starts with every signal blocked, so that the host's handlers run on its own threads.
INFER_PRIVATE bool thread_start(pthread_t *handle, void *(*function)(void *), void *argument,
                                infer_error *err);

// Returns the time in seconds on the monotonic clock.
INFER_PRIVATE double thread_seconds(void);

// A lock that serves threads in the order of their arrival, which a mutex does not.
typedef struct fair_lock {
    pthread_mutex_t mutex;
    pthread_cond_t moved;
    unsigned n_arrived, n_left;
} fair_lock;

#define FAIR_LOCK_INITIALIZER                                                                      \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0, 0 }

INFER_PRIVATE void fair_lock_acquire(fair_lock *t);
INFER_PRIVATE void fair_lock_release(fair_lock *t);
INFER_PRIVATE bool fair_lock_has_queue(fair_lock *t);
INFER_PRIVATE void fair_lock_destroy(fair_lock *t);

// Lets one thread end another's sleep. wakeup_signal is safe to call in a signal handler.
typedef struct wakeup {
    int ends[2]; // a pipe; ends[0] can be polled
    bool is_open;
} wakeup;

INFER_PRIVATE bool wakeup_open(wakeup *b, infer_error *err);
INFER_PRIVATE void wakeup_signal(const wakeup *b);

// Returns whether the wakeup was signalled, before the call or within `seconds`, and consumes the
// signal.
INFER_PRIVATE bool wakeup_wait(const wakeup *b, double seconds);
INFER_PRIVATE void wakeup_close(wakeup *b);

// Converts a timeout for poll, rounding up so that a wait does not end just short of its deadline.
INFER_INLINE int thread_milliseconds(double seconds) {
    return (int)fmin(ceil(fmax(seconds, 0) * 1000), INT_MAX);
}

#endif
