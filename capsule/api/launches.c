#include "api/launches.h"

#include "core/threads.h"

struct Launch {
    Launch *next, **link;
    unsigned long thread;
    Manager *manager;
    Stream stream;
    Manager *keeper; /* owns the stream's keeper, and can drop it without the GIL; or null */
};

static SpinLock lock; /* guards the list */
static Launch *launches;

static bool is_rival(const Launch *other, const Launch *launch) {
    return other->thread == launch->thread && other->stream.device == launch->stream.device &&
           !stream_equal(&other->stream, &launch->stream);
}

/* Calls `visit` with each launch of another stream, until one fails. It gets a copy that holds its
 * manager and keeper, since it may run Python or wait for the driver, and so runs without the lock.
 * Gives `visit`'s result, or NO_MEMORY. */
enum { NO_MEMORY = -2 };
static int for_each_rival(const Launch *launch, int (*visit)(const Launch *, const Launch *)) {
    size_t count = 0;
    spin_lock(&lock);
    for (const Launch *other = launches; other; other = other->next)
        count += is_rival(other, launch);
    Launch *rivals = count ? malloc(count * sizeof *rivals) : NULL, *copy = rivals;
    for (const Launch *other = launches; rivals && other; other = other->next) {
        if (is_rival(other, launch)) {
            *copy = *other;
            copy->manager = other->manager->root;
            if (copy->keeper)
                atomic_fetch_add(&copy->keeper->count, 1);
            atomic_fetch_add(&copy++->manager->count, 1);
        }
    }
    spin_unlock(&lock);
    int status = count && !rivals ? NO_MEMORY : 0;
    for (size_t i = 0; rivals && i < count; i++) {
        status = status < 0 ? status : visit(launch, &rivals[i]);
        manager_release(rivals[i].manager);
        manager_release(rivals[i].keeper);
    }
    free(rivals);
    return status;
}

/* Before the kernel, each array is made ready on the other's stream. */
static int hand_each_over(const Launch *launch, const Launch *rival) {
    return order_hand_over(launch->manager, &rival->stream) < 0
               ? -1
               : order_hand_over(rival->manager, &launch->stream);
}

/* After it, each framework's later work waits for the stream that the kernel may have run on. A
 * release has nobody to raise to, and an error of the driver's shows in its next call. */
static int join_streams(const Launch *launch, const Launch *rival) {
    const Stream *own = &launch->stream, *other = &rival->stream;
    if (!stream_is_in_reach(own) || !stream_is_in_reach(other))
        return 0;
    CaptureState state = stream_capture_state(own);
    if (state != OFF_LIMITS && state == stream_capture_state(other)) {
        stream_wait_for(own, other);
        stream_wait_for(other, own);
    }
    return 0;
}

static int order_among_rivals(const Launch *launch) {
    int status = for_each_rival(launch, hand_each_over);
    return status == NO_MEMORY ? (PyErr_NoMemory(), -1) : status;
}

Launch *launch_begin(Manager *manager, const Stream *stream) {
    Launch *launch = PyMem_RawMalloc(sizeof *launch);
    if (!launch)
        return manager_raise("");
    *launch = (Launch){NULL, &launches, PyThread_get_thread_ident(), manager, *stream, NULL};
    DLTensor nothing = {.device = {kDLCPU, 0}, .dtype = {kDLUInt, 8, 1}};
    if (order_hand_over(manager, stream) < 0 || order_among_rivals(launch) < 0 ||
        (stream->keeper && !(launch->keeper = manager_new(&nothing, TRAIT_ABSENT)))) {
        PyMem_RawFree(launch);
        return NULL;
    }
    if (stream->keeper)
        manager_own_object(launch->keeper, stream->keeper);
    spin_lock(&lock);
    if ((launch->next = launches))
        launches->link = &launch->next;
    launches = launch;
    spin_unlock(&lock);
    return launch;
}

const Stream *launch_stream(const Launch *launch) {
    return &launch->stream;
}

void launch_end(Launch *stolen) {
    if (cuda_is_forked()) /* another thread of the parent may have had the lock */
        return;
    for_each_rival(stolen, join_streams);
    spin_lock(&lock);
    if ((*stolen->link = stolen->next))
        stolen->next->link = stolen->link;
    spin_unlock(&lock);
    manager_release(stolen->keeper);
    PyMem_RawFree(stolen);
}
