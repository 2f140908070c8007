#include "cuda/order.h"

#include "core/threads.h"

#define MAX_LANES 4

/* Whoever adds work first waits for all that came before, so one event covers the past. */
typedef struct Order {
    Event last;
    Lane lanes[MAX_LANES]; /* streams that cannot vanish, and so can be asked at any time */
    int lane_count;
    /* Of any other stream we know only the device. Its handle may dangle by the time of release,
     * which then waits for everything that is queued on that device. */
    uint64_t unwatched_devices;
    /* The producer's allocator hands memory out again in the order of this stream, so work there
     * need not be waited for. Its handle is null if it is not known. */
    Lane origin;
    bool left_origin;
    bool lends_pinned; /* once exported, it may be in any library's transfer, on any device */
    Event waits[MAX_LANES + MAX_DEVICES + 1]; /* what a deferred release waits for */
    int wait_count;
} Order;

/* Guards every record and the deferred list. No Python code runs under it, and nothing blocks. */
static PyThread_type_lock lock;
static Manager *deferred;
static atomic_bool reaping;

#define LOCK() PyThread_acquire_lock(lock, WAIT_LOCK)
#define UNLOCK() PyThread_release_lock(lock)

static bool same_lane(const Lane *a, const Lane *b) {
    return a->handle == b->handle && a->device == b->device;
}

static Lane default_lane(const Manager *manager) {
    return (Lane){CU_STREAM_LEGACY, DESCRIPTION(manager)->device.device_id, NULL};
}

static bool is_on_gpu(const Manager *manager) {
    return device_is_cuda(DESCRIPTION(manager)->device);
}

/* The root's record, made if need be. `in_use` says whether the default stream then counts. */
static Order *record_of(Manager *manager, const Lane *lane, bool in_use) {
    Lane usual = default_lane(manager);
    if (cuda_open(lane->device) < 0 || (is_on_gpu(manager) && cuda_open(usual.device) < 0))
        return NULL;
    Order *order = manager->root->order, *other = NULL;
    if (order)
        return order;
    if (!(order = PyMem_RawMalloc(sizeof *order)))
        return manager_raise("");
    memset(order, 0, offsetof(Order, waits));
    order->wait_count = 0;
    if (in_use && is_on_gpu(manager))
        order->lanes[order->lane_count++] = usual;
    if (manager->root->from_default_stream)
        order->origin = usual;
    if (atomic_compare_exchange_strong(&manager->root->order, &other, order))
        return order;
    PyMem_RawFree(order);
    return other;
}

static CUresult wait_for_lane(const Lane *waiter, const Lane *lane) {
    Event now;
    CUresult result = event_record(&now, lane->device, lane->handle);
    if (!result)
        result = event_hold_back(now, waiter->device, waiter->handle);
    event_destroy(&now);
    return result;
}

static CUresult join(const Order *order, const Lane *lane) {
    CUresult result = CUDA_SUCCESS;
    if (order->last.handle)
        result = event_hold_back(order->last, lane->device, lane->handle);
    for (int i = 0; i < order->lane_count && !result; i++)
        if (!same_lane(&order->lanes[i], lane))
            result = wait_for_lane(lane, &order->lanes[i]);
    return result;
}

static CUresult mark(Order *order, const Lane *lane) {
    Event now;
    CUresult result = event_record(&now, lane->device, lane->handle);
    if (!result) {
        event_destroy(&order->last);
        order->last = now;
    }
    order->left_origin |= !same_lane(lane, &order->origin);
    return result;
}

static CUresult enrol(Order *order, const Lane *lane) {
    order->left_origin |= !same_lane(lane, &order->origin);
    for (int i = 0; i < order->lane_count; i++)
        if (same_lane(&order->lanes[i], lane))
            return CUDA_SUCCESS;
    if ((lane->keeper || lane->handle == CU_STREAM_LEGACY) && order->lane_count < MAX_LANES) {
        order->lanes[order->lane_count++] = *lane;
        Py_XINCREF(lane->keeper);
        return CUDA_SUCCESS;
    }
    order->unwatched_devices |= UINT64_C(1) << lane->device;
    return mark(order, lane);
}

static int finish(CUresult result, const Lane *lane) {
    UNLOCK();
    return cuda_check(result, "order streams", lane->device);
}

int order_import(Manager *manager, const Lane *from, const Lane *to) {
    bool stays = from && same_lane(from, to);
    bool known = manager->root != manager; /* from an earlier import */
    if (stays && to->handle == CU_STREAM_LEGACY && !known) {
        manager->from_default_stream = true;
        return cuda_is_forked() ? cuda_open(to->device) : 0;
    }
    Order *order = record_of(manager, to, known);
    if (!order)
        return -1;
    LOCK();
    if (from && !known)
        order->origin = (Lane){from->handle, from->device, NULL};
    CUresult result = from && !stays ? wait_for_lane(to, from) : CUDA_SUCCESS;
    if (!result)
        result = join(order, to);
    return finish(result ? result : enrol(order, to), to);
}

int order_hand_over(Manager *manager, const Lane *lane) {
    Lane usual = default_lane(manager);
    if (!manager->root->order && manager->root->from_default_stream && same_lane(lane, &usual))
        return cuda_is_forked() ? cuda_open(lane->device) : 0;
    Order *order = record_of(manager, lane, true);
    if (!order)
        return -1;
    LOCK();
    CUresult result = join(order, lane);
    return finish(result ? result : enrol(order, lane), lane);
}

int order_watch_exports(Manager *manager, const Lane *lane) {
    Order *order = record_of(manager, lane, false);
    if (order)
        order->lends_pinned = true;
    return order ? 0 : -1;
}

int order_before_work(Manager *manager, const Lane *lane) {
    Order *order = record_of(manager, lane, true);
    if (!order)
        return -1;
    LOCK();
    return finish(join(order, lane), lane);
}

int order_after_work(Manager *manager, const Lane *lane) {
    Order *order = record_of(manager, lane, false);
    if (!order)
        return -1;
    LOCK();
    /* Another thread may have added work since, which the new event has to cover too. */
    CUresult result = order->last.handle ? event_hold_back(order->last, lane->device, lane->handle)
                                         : CUDA_SUCCESS;
    return finish(result ? result : mark(order, lane), lane);
}

/* A stream of its own gathers the waits, so that nobody else's work is held up or waited for. */
int order_wait(Manager *manager) {
    Order *order = manager->root->order;
    if (!order && !(is_on_gpu(manager) && cuda_is_present()))
        return 0;
    Lane own = default_lane(manager);
    if (cuda_is_forked()) /* the parent's work does not touch this process's host memory */
        return is_on_gpu(manager) ? cuda_open(own.device) : 0;
    if (!is_on_gpu(manager)) {
        LOCK();
        bool idle = !order->last.handle;
        own.device = order->last.device;
        UNLOCK();
        if (idle)
            return 0;
    }
    if (cuda_open(own.device) < 0)
        return -1;
    CUresult result, ignored;
    Event done = {0};
    IN_CONTEXT(own.device, result, driver.cuStreamCreate(&own.handle, CU_STREAM_NON_BLOCKING));
    if (result)
        return cuda_check(result, "make a stream", own.device);
    int status = order_before_work(manager, &own);
    Py_BEGIN_ALLOW_THREADS
    if (status == 0 && !(result = event_record(&done, own.device, own.handle)))
        result = event_synchronize(done);
    Py_END_ALLOW_THREADS
    event_destroy(&done);
    IN_CONTEXT(own.device, ignored, driver.cuStreamDestroy_v2(own.handle));
    return status < 0 ? -1 : cuda_check(result, "wait for pending work", own.device);
}

/* Where the driver fails, the context is lost, and no work is left to wait for. */
static void gather_waits(Order *order) {
    if (order->last.handle)
        order->waits[order->wait_count++] = order->last;
    order->last.handle = NULL;
    for (int i = 0; i < order->lane_count; i++) {
        const Lane *lane = &order->lanes[i];
        order->wait_count +=
            !event_record(&order->waits[order->wait_count], lane->device, lane->handle);
    }
    for (int device = 0; device < MAX_DEVICES; device++) {
        uint64_t bit = UINT64_C(1) << device;
        if (order->unwatched_devices & bit &&
            !event_record(&order->waits[order->wait_count], device, NULL)) {
            order->wait_count++;
            order->unwatched_devices &= ~bit;
        }
    }
}

typedef enum {
    LOOK,        /* never blocks */
    SYNCHRONISE, /* blocks only for a driver that has no event for a whole device */
    WAIT,
} Patience;

static bool is_done(Order *order, Patience patience) {
    for (int device = 0; order->unwatched_devices; device++) {
        CUresult ignored;
        if (patience == LOOK)
            return false;
        if (order->unwatched_devices >> device & 1)
            IN_CONTEXT(device, ignored, driver.cuCtxSynchronize());
        order->unwatched_devices &= ~(UINT64_C(1) << device);
    }
    for (; order->wait_count > 0; event_destroy(&order->waits[--order->wait_count])) {
        Event event = order->waits[order->wait_count - 1];
        if ((patience == WAIT ? event_synchronize(event) : event_query(event)) ==
            CUDA_ERROR_NOT_READY)
            return false;
    }
    return true;
}

/* Roots that are off the list while a thread looks at them. */
static atomic_int in_hand;

static void sweep(Patience patience) {
    LOCK();
    Manager *root = deferred, *next;
    deferred = NULL;
    in_hand += root != NULL;
    UNLOCK();
    if (!root)
        return;
    for (; root; root = next) {
        next = root->next;
        if (is_done(root->order, patience)) {
            manager_finish(root);
            continue;
        }
        LOCK();
        root->next = deferred;
        deferred = root;
        UNLOCK();
    }
    in_hand--;
}

static bool is_idle(void) {
    LOCK();
    bool idle = !deferred && !in_hand;
    UNLOCK();
    return idle;
}

/* Without this thread, the last tensors would be held until the next call into dlbridge. It polls,
 * since a deleter must not run in a stream callback, and ends when nothing is deferred. */
static void reap(void *Py_UNUSED(unused)) {
    CUstreamCaptureMode relaxed = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (driver.cuThreadExchangeStreamCaptureMode) /* so that polling ends nobody's graph capture */
        driver.cuThreadExchangeStreamCaptureMode(&relaxed);
    for (bool go_on = true; go_on;) {
        thread_sleep_a_millisecond();
        if (!interpreter_enter())
            return;
        sweep(SYNCHRONISE);
        interpreter_leave();
        LOCK();
        reaping = go_on = deferred || in_hand;
        UNLOCK();
    }
}

bool order_defers_release(Manager *root) {
    Order *order = root->order;
    if (cuda_is_forked()) /* the memory is the parent's; its deleter would call the driver */
        return order || is_on_gpu(root) || DESCRIPTION(root)->device.device_type == kDLCUDAHost;
    if (order && order->lends_pinned && root->exported)
        for (int device = 0; device < MAX_DEVICES; device++)
            order->unwatched_devices |= (uint64_t)(cuda_context(device) != NULL) << device;
    if (!order || !(order->left_origin || (order->lends_pinned && root->exported)))
        return false;
    if (!Py_IsInitialized())
        return true;
    gather_waits(order);
    if (is_done(order, LOOK))
        return false;
    LOCK();
    root->next = deferred;
    deferred = root;
    bool start = !atomic_exchange(&reaping, true);
    UNLOCK();
    if (start && !thread_start(reap, NULL))
        reaping = false;
    return true;
}

void order_free(Order *order) {
    if (!order)
        return;
    event_destroy(&order->last);
    for (int i = 0; i < order->lane_count; i++)
        Py_XDECREF(order->lanes[i].keeper);
    PyMem_RawFree(order);
}

void order_collect(bool wait) {
    enum { MOST_MOMENTS = 2000 }; /* a deleter that gets here would else wait for itself */
    if (cuda_is_forked() || is_idle())
        return;
    Py_BEGIN_ALLOW_THREADS
    sweep(wait ? WAIT : LOOK);
    for (int moments = 0; wait && !is_idle() && moments < MOST_MOMENTS; moments++) {
        thread_sleep_a_millisecond();
        sweep(WAIT);
    }
    Py_END_ALLOW_THREADS
}

int cuda_order_init(PyObject *Py_UNUSED(module)) {
    return (lock = PyThread_allocate_lock()) ? 0 : (PyErr_NoMemory(), -1);
}
