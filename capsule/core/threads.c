#include "core/interpreter.h"

#include "core/threads.h"

#include <stdatomic.h>

/* Memory, not the processor, limits a copy beyond this. */
#define USUAL_LIMIT 8
#define STACK_BYTES (1 << 20)

typedef struct {
    void (*task)(void *);
    void *context;
} Start;

static void run(Start *stolen) {
    Start start = *stolen;
    free(stolen);
    start.task(start.context);
}

#ifdef _WIN32
#include <process.h>
#include <windows.h>

static void enter(void *start) {
    run(start);
}

static bool launch(Start *start) {
    return _beginthread(enter, STACK_BYTES, start) != (uintptr_t)-1;
}

void thread_sleep_a_millisecond(void) {
    Sleep(1);
}

static long processor_count(void) {
    return (long)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
#else
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

static void *enter(void *start) {
    run(start);
    return NULL;
}

static bool launch(Start *start) {
    pthread_t thread;
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool started = pthread_create(&thread, &attributes, enter, start) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

void thread_sleep_a_millisecond(void) {
    usleep(1000);
}

static long processor_count(void) {
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}
#endif

/* Most holders are done within nanoseconds. One that is not has lost its processor, or is copying.
 */
void spin_wait(SpinLock *lock) {
    enum { QUICK_TRIES = 2000 };
    do {
        for (int tries = 0; atomic_load_explicit(lock, memory_order_relaxed);)
            if (tries < QUICK_TRIES)
                tries++;
            else
                thread_sleep_a_millisecond();
    } while (atomic_exchange_explicit(lock, true, memory_order_acquire));
}

bool thread_start(void (*task)(void *), void *context) {
    Start *start = malloc(sizeof *start);
    if (start)
        *start = (Start){task, context};
    if (start && launch(start))
        return true;
    free(start);
    return false;
}

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

int thread_limit(void) {
    long limit = setting("DLBRIDGE_NUM_THREADS");
    if (limit < 1) {
        long shared = setting("OMP_NUM_THREADS");
        limit = processor_count();
        limit = shared >= 1 && shared < limit ? shared : limit;
        limit = limit < USUAL_LIMIT ? limit : USUAL_LIMIT;
    }
    return limit < 1 ? 1 : limit > 256 ? 256 : (int)limit;
}

/* Counted, because the caller waits only for the parts. On a busy machine a helper may get its
 * first turn long after they are done. */
typedef struct {
    bool (*part)(const void *, int64_t);
    const void *context;
    int64_t count;
    atomic_int_fast64_t next, finished;
    atomic_int holders;
    atomic_bool failed;
    PyThread_type_lock all_done; /* held until the last part has finished */
} Work;

static void take_parts(Work *work) {
    for (int64_t i; (i = atomic_fetch_add(&work->next, 1)) < work->count;) {
        if (!work->failed && !work->part(work->context, i))
            work->failed = true;
        if (atomic_fetch_add(&work->finished, 1) + 1 == work->count)
            PyThread_release_lock(work->all_done);
    }
}

static void let_go(Work *work) {
    if (atomic_fetch_sub(&work->holders, 1) == 1) {
        PyThread_free_lock(work->all_done);
        free(work);
    }
}

static void help(void *work) {
    take_parts(work);
    let_go(work);
}

bool threads_share(bool (*part)(const void *, int64_t), const void *context, int64_t count,
                   int threads) {
    Work *work = threads > 1 && count > 1 ? malloc(sizeof *work) : NULL;
    PyThread_type_lock lock = work ? PyThread_allocate_lock() : NULL;
    if (!lock) {
        free(work);
        for (int64_t i = 0; i < count; i++)
            if (!part(context, i))
                return false;
        return true;
    }
    *work =
        (Work){.part = part, .context = context, .count = count, .holders = 1, .all_done = lock};
    PyThread_acquire_lock(lock, WAIT_LOCK);
    for (int i = 1; i < threads && i < count; i++) {
        work->holders++;
        if (!thread_start(help, work))
            work->holders--;
    }
    take_parts(work);
    PyThread_acquire_lock(lock, WAIT_LOCK);
    PyThread_release_lock(lock);
    bool succeeded = !work->failed;
    let_go(work);
    return succeeded;
}
