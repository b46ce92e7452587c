// thread.h: starting threads, the clock, a fair lock, and waking a thread that sleeps.
#ifndef INFER_THREAD_H
#define INFER_THREAD_H

#include "os/system.h"

#include <pthread.h> // on Windows, MinGW-w64's
#include <sched.h>
#ifdef __APPLE__
#include <dispatch/dispatch.h>
#else
#include <semaphore.h>
#endif

// The thread starts with every signal blocked, so that the host's handlers run on its own threads.
INFER_PRIVATE bool thread_start(pthread_t *handle, void *(*function)(void *), void *argument,
                                infer_error *err);

// Returns the time in seconds on the monotonic clock.
INFER_PRIVATE double thread_seconds(void);

// Returns the time in nanoseconds since 1970, by the clock that dates files.
INFER_PRIVATE uint64_t thread_calendar_nanoseconds(void);

// A counting semaphore that starts at 0. macOS has no sem_init.
#ifdef __APPLE__
typedef dispatch_semaphore_t thread_semaphore;

INFER_INLINE void thread_semaphore_init(thread_semaphore *s) { *s = dispatch_semaphore_create(0); }
INFER_INLINE void thread_semaphore_post(thread_semaphore *s) { dispatch_semaphore_signal(*s); }
INFER_INLINE void thread_semaphore_wait(thread_semaphore *s) {
    dispatch_semaphore_wait(*s, DISPATCH_TIME_FOREVER);
}
INFER_INLINE void thread_semaphore_destroy(thread_semaphore *s) { dispatch_release(*s); }
#else
typedef sem_t thread_semaphore;

INFER_INLINE void thread_semaphore_init(thread_semaphore *s) { sem_init(s, 0, 0); }
INFER_INLINE void thread_semaphore_post(thread_semaphore *s) { sem_post(s); }
INFER_INLINE void thread_semaphore_wait(thread_semaphore *s) { sem_wait(s); }
INFER_INLINE void thread_semaphore_destroy(thread_semaphore *s) { sem_destroy(s); }
#endif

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
    system_handle ends[2]; // a pipe, or on Windows one event
    bool is_open;
} wakeup;

INFER_PRIVATE bool wakeup_open(wakeup *b, infer_error *err);
INFER_PRIVATE void wakeup_signal(const wakeup *b);

// Returns whether the wakeup was signalled, before the call or within `seconds`, and consumes the
// signal.
INFER_PRIVATE bool wakeup_wait(const wakeup *b, double seconds);
INFER_PRIVATE void wakeup_close(wakeup *b);

// Converts a timeout for the system, rounding up so that a wait does not end just short of its
// deadline.
INFER_INLINE int thread_milliseconds(double seconds) {
    return (int)fmin(ceil(fmax(seconds, 0) * 1000), INT_MAX);
}

#endif
