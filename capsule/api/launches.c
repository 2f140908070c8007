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

/* Copies of the other launches that have another stream, each holding its manager and keeper.
 * Ordering may run Python, so it is not done under the lock. */
static Launch *rivals_of(const Launch *launch, size_t *count) {
    Launch *copies = NULL;
    *count = 0;
    spin_lock(&lock);
    for (const Launch *other = launches; other; other = other->next)
        *count += is_rival(other, launch);
    if (*count && (copies = malloc(*count * sizeof *copies))) {
        Launch *copy = copies;
        for (const Launch *other = launches; other; other = other->next) {
            if (is_rival(other, launch)) {
                *copy = *other;
                copy->manager = other->manager->root;
                Py_XINCREF(copy->stream.keeper);
                atomic_fetch_add(&copy++->manager->count, 1);
            }
        }
    }
    spin_unlock(&lock);
    return copies;
}

static int order_among_rivals(const Launch *launch) {
    size_t count;
    Launch *rivals = rivals_of(launch, &count);
    if (count && !rivals)
        return PyErr_NoMemory(), -1;
    int status = 0;
    for (size_t i = 0; i < count; i++) {
        if (status == 0 && (status = order_hand_over(launch->manager, &rivals[i].stream)) == 0)
            status = order_hand_over(rivals[i].manager, &launch->stream);
        manager_release(rivals[i].manager);
        Py_XDECREF(rivals[i].stream.keeper);
    }
    free(rivals);
    return status;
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
    spin_lock(&lock);
    if ((*stolen->link = stolen->next))
        stolen->next->link = stolen->link;
    spin_unlock(&lock);
    manager_release(stolen->keeper);
    PyMem_RawFree(stolen);
}
