/* Native threads. Nothing here needs the GIL, and no thread outlives its work, so `fork` is safe.
 */
#ifndef DLBRIDGE_THREADS_H
#define DLBRIDGE_THREADS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Runs `task(context)` on a new, detached thread. False if none could be started. */
bool thread_start(void (*task)(void *), void *context);

void thread_sleep_a_millisecond(void);

/* A lock that needs no setting up, and that works after the interpreter is gone. */
typedef atomic_bool SpinLock;

void spin_wait(SpinLock *lock);

static inline void spin_lock(SpinLock *lock) {
    if (atomic_exchange_explicit(lock, true, memory_order_acquire))
        spin_wait(lock);
}

static inline void spin_unlock(SpinLock *lock) {
    atomic_store_explicit(lock, false, memory_order_release);
}

/* How many threads a copy may use. Reads the environment, so call it with the GIL. */
int thread_limit(void);

/* Calls `part(context, i)` for each i below `count`, on this thread and up to `threads - 1` others,
 * and returns when all have returned. True if all gave true. */
bool threads_share(bool (*part)(const void *, int64_t), const void *context, int64_t count,
                   int threads);

#endif
