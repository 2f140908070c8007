#include "cuda/release.h"

#include "core/threads.h"

/* Guards the next three. A root on the list, or taken off it, belongs to one thread alone. */
static PyThread_type_lock lock;
static Manager *deferred;
static int sweeps; /* under way, each with roots that are off the list */
static bool reaping;

#define LOCK() PyThread_acquire_lock(lock, WAIT_LOCK)
#define UNLOCK() PyThread_release_lock(lock)

/* Whether all the work of a device may be marked now, which would end any capture on it. The driver
 * does not say whether there is one, so the frameworks are asked about their streams. A thread that
 * Python has never seen must leave that to one that it has. */
static bool may_mark_devices(void) {
    if (!PyGILState_GetThisThreadState() || !interpreter_enter())
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    SavedError saved = error_save();
    bool may = true;
    for (int device = 0; may && device < MAX_DEVICES; device++) {
        if (!cuda_context(device))
            continue;
        PyObject *capturing = PyObject_CallFunction(hooks.is_capturing, "i", device);
        may = capturing == Py_False;
        Py_XDECREF(capturing);
    }
    error_restore(saved);
    PyGILState_Release(state);
    interpreter_leave();
    return may;
}

#define LATER CUDA_ERROR_NOT_READY

static CUresult mark_users(Order *order) {
    for (; order->marked < order->user_count; order->marked++) {
        const Stream *user = &order->users[order->marked];
        Event *event = &order->waits[order->wait_count];
        CUresult result =
            stream_capture_state(user) == NOT_CAPTURED ? event_record(event, user) : LATER;
        if (result)
            return result;
        /* If a capture began in between, the event is part of it, and a query would end it. */
        if (stream_capture_state(user) != NOT_CAPTURED) {
            event_destroy(event);
            return LATER;
        }
        order->wait_count++;
    }
    return CUDA_SUCCESS;
}

static CUresult synchronize_device(int device) {
    CUresult result;
    PyThreadState *thread = interpreter_is_attached() ? PyEval_SaveThread() : NULL;
    IN_CONTEXT(device, result, driver.cuCtxSynchronize());
    if (thread)
        PyEval_RestoreThread(thread);
    return result;
}

static CUresult mark_devices(Order *order) {
    for (int device = 0; order->unwatched_devices; device++) {
        if (!(order->unwatched_devices >> device & 1))
            continue;
        Stream usual = stream_with_handle(CU_STREAM_LEGACY, device);
        if (stream_capture_state(&usual) != NOT_CAPTURED)
            return LATER;
        CUresult result = event_record_device(&order->waits[order->wait_count], device);
        if (result == CUDA_SUCCESS)
            order->wait_count++;
        else if (result == CUDA_ERROR_NOT_SUPPORTED)
            result = synchronize_device(device);
        if (result)
            return result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? LATER : result;
        order->unwatched_devices &= ~(UINT64_C(1) << device);
    }
    return CUDA_SUCCESS;
}

typedef struct {
    bool blocks, marks_devices;
} Effort;

/* Success once the work is done, LATER before, and any other error if that cannot be found out. */
static CUresult advance(Order *order, Effort effort) {
    CUresult result = mark_users(order);
    if (!result && order->unwatched_devices)
        result = effort.marks_devices ? mark_devices(order) : LATER;
    while (!result && order->wait_count > 0) {
        Event *event = &order->waits[order->wait_count - 1];
        if (!(result = effort.blocks ? event_synchronize(*event) : event_query(*event))) {
            event_destroy(event);
            order->wait_count--;
        }
    }
    return result;
}

static void put_back(Manager *root) {
    LOCK();
    root->next = deferred;
    deferred = root;
    UNLOCK();
}

/* True if a root is left that needs a device marked. After an error of the driver's, a root is
 * never released: its memory may still be in use. */
static bool sweep(Effort effort) {
    bool wants_marks = false;
    LOCK();
    Manager *root = deferred, *next;
    deferred = NULL;
    sweeps++;
    UNLOCK();
    for (; root; root = next) {
        next = root->next;
        CUresult result = advance(root->order, effort);
        if (result == CUDA_SUCCESS) {
            manager_finish(root);
        } else if (result == LATER) {
            wants_marks |= root->order->unwatched_devices != 0;
            put_back(root);
        }
    }
    LOCK();
    sweeps--;
    UNLOCK();
    return wants_marks;
}

static bool is_idle(void) {
    LOCK();
    bool idle = !deferred && !sweeps;
    UNLOCK();
    return idle;
}

void release_collect(bool wait) {
    enum { MOST_MOMENTS = 2000 }; /* a deleter that gets here would else wait for itself */
    if (cuda_is_forked() || is_idle())
        return;
    Py_BEGIN_ALLOW_THREADS
    int moments = 0;
    do {
        if (moments)
            thread_sleep_a_millisecond();
        if (sweep((Effort){wait, false}) && may_mark_devices())
            sweep((Effort){wait, true});
    } while (wait && !is_idle() && ++moments < MOST_MOMENTS);
    Py_END_ALLOW_THREADS
}

static atomic_bool main_thread_asked;

static int collect_on_main_thread(void *Py_UNUSED(unused)) {
    release_collect(false);
    main_thread_asked = false;
    return 0;
}

/* Without this thread, the last tensors would be held until the next call into dlbridge. It polls,
 * since a deleter must not run in a stream callback, and ends when nothing is deferred. */
static void reap(void *Py_UNUSED(unused)) {
    for (bool go_on = true; go_on;) {
        thread_sleep_a_millisecond();
        if (!interpreter_enter())
            return;
        if (sweep((Effort){false, false}) && !atomic_exchange(&main_thread_asked, true) &&
            Py_AddPendingCall(collect_on_main_thread, NULL) < 0)
            main_thread_asked = false;
        interpreter_leave();
        LOCK();
        reaping = go_on = deferred || sweeps;
        UNLOCK();
    }
}

static bool can_go_at_once(const Order *order) {
    if (order->left_origin)
        return false;
    return !order->frees_on_origin || (stream_is_in_reach(&order->origin) &&
                                       stream_capture_state(&order->origin) == NOT_CAPTURED);
}

static bool defers_release(Manager *root) {
    Order *order = root->order;
    DLDevice device = DESCRIPTION(root)->device;
    if (cuda_is_forked()) /* the memory is the parent's; its deleter would call the driver */
        return order || device_is_cuda(device) || device.device_type == kDLCUDAHost;
    if (!order)
        return false;
    for (int i = 0; order->lends_pinned && root->exported && i < MAX_DEVICES; i++) {
        order->unwatched_devices |= (uint64_t)(cuda_context(i) != NULL) << i;
        order->left_origin = true;
    }
    if (!Py_IsInitialized())
        return true;
    if (can_go_at_once(order) || (root->origin_waits && order_leave_to_origin(order)))
        return false;
    order->frees_on_origin = false;
    if (order->last.handle)
        order->waits[order->wait_count++] = order->last;
    order->last.handle = NULL;
    CUresult result =
        advance(order, (Effort){false, order->unwatched_devices && may_mark_devices()});
    if (result != LATER)
        return result != CUDA_SUCCESS;
    put_back(root);
    LOCK();
    if (!reaping)
        reaping = thread_start(reap, NULL);
    UNLOCK();
    return true;
}

int cuda_release_init(PyObject *Py_UNUSED(module)) {
    pending_work.defers_release = defers_release;
    return (lock = PyThread_allocate_lock()) ? 0 : (PyErr_NoMemory(), -1);
}
