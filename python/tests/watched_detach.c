/* A library for LD_PRELOAD that makes pthread_detach slow, as a busy machine may, and reports on standard error
 * what the thread did meanwhile. src/exec/detached.rs says why a thread must not end at that moment. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>

enum { PAUSE_NANOSECONDS = 50000000, SECOND_NANOSECONDS = 1000000000 };

int pthread_detach(pthread_t thread) {
    /* A thread that has already ended is no risk. Joining it frees it, just as detaching it would. */
    if (pthread_tryjoin_np(thread, NULL) == 0) {
        return 0;
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += PAUSE_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / SECOND_NANOSECONDS;
    deadline.tv_nsec %= SECOND_NANOSECONDS;
    if (pthread_timedjoin_np(thread, NULL, &deadline) == 0) {
        fputs("thread ended\n", stderr);
        return 0;
    }
    fputs("thread stayed\n", stderr);
    int (*detach)(pthread_t) = dlsym(RTLD_NEXT, "pthread_detach");
    return detach(thread);
}
