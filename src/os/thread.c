// thread.c: the fair lock is a ticket lock, and a wakeup is a pipe.
#include "os/thread.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { THREAD_STACK = 1 << 20 };

bool thread_start(pthread_t *handle, void *(*function)(void *), void *argument, infer_error *err) {
    pthread_attr_t attributes;
    int status = pthread_attr_init(&attributes);
    if (status == 0) {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_attr_setstacksize(&attributes, THREAD_STACK);
        status = pthread_create(handle, &attributes, function, argument);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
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

bool wakeup_open(wakeup *b, infer_error *err) {
    b->is_open = pipe2(b->ends, O_CLOEXEC | O_NONBLOCK) == 0;
    if (!b->is_open) error_set_system(err, "make a pipe", errno);
    return b->is_open;
}

void wakeup_signal(const wakeup *b) {
    int before = errno;
    if (write(b->ends[1], "", 1) < 0) errno = before; // a full pipe holds a signal already
}

bool wakeup_wait(const wakeup *b, double seconds) {
    char signals[64];
    poll(&(struct pollfd){b->ends[0], POLLIN, 0}, 1, thread_milliseconds(seconds));
    return read(b->ends[0], signals, sizeof signals) > 0;
}

void wakeup_close(wakeup *b) {
    for (int i = 0; i < 2 && b->is_open; i++) close(b->ends[i]);
    b->is_open = false;
}
