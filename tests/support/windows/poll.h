// poll.h: see posix.h. Tests that run on Windows call poll only to sleep.
#ifndef TEST_POLL_H
#define TEST_POLL_H

int poll(void *no_descriptors, int zero, int milliseconds);

#endif
