// thread.c: the fair lock is a ticket lock. Wakeups are defined beside the sockets.
#include "os/thread.h"

#include <signal.h>
#include <time.h>

enum { THREAD_STACK = 1 << 20 };

static int thread_create(pthread_t *handle, const pthread_attr_t *attributes,
                         void *(*function)(void *), void *argument) {
#ifdef _WIN32
    return pthread_create(handle, attributes, function, argument);
#else
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int status = pthread_create(handle, attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
#endif
}

bool thread_start(pthread_t *handle, void *(*function)(void *), void *argument, infer_error *err) {
    pthread_attr_t attributes;
    int status = pthread_attr_init(&attributes);
    if (status == 0) {
        pthread_attr_setstacksize(&attributes, THREAD_STACK);
        status = thread_create(handle, &attributes, function, argument);
        pthread_attr_destroy(&attributes);
    }
    if (status != 0) error_set_system(err, "start a thread", status);
    return status == 0;
}

double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

uint64_t thread_calendar_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

void fair_lock_acquire(fair_lock *t) {
    pthread_mutex_lock(&t->mutex);
    unsigned ticket = t->n_arrived++;
    while (t->n_left != ticket) pthread_cond_wait(&t->moved, &t->mutex);
    pthread_mutex_unlock(&t->mutex);
}

void fair_lock_release(fair_lock *t) {
    pthread_mutex_lock(&t->mutex);
    t->n_left++;
    pthread_cond_broadcast(&t->moved);
    pthread_mutex_unlock(&t->mutex);
}

bool fair_lock_has_queue(fair_lock *t) {
    pthread_mutex_lock(&t->mutex);
    bool has_queue = t->n_arrived - t->n_left > 1;
    pthread_mutex_unlock(&t->mutex);
    return has_queue;
}

void fair_lock_destroy(fair_lock *t) {
    pthread_mutex_destroy(&t->mutex);
    pthread_cond_destroy(&t->moved);
}
