#include "core/manager.h"

struct PendingWork pending_work;
struct Statistics statistics;

/* A few released managers are kept, so that the usual crossing allocates none. Not so under
 * AddressSanitizer, which could not tell a use after release. */
#ifdef __SANITIZE_ADDRESS__
#define RECYCLED_DIMS -1
#else
#define RECYCLED_DIMS 6
#endif
static _Atomic(Manager *) recycled[8];

static Manager *take_memory(int ndim, size_t room) {
    bool is_recyclable = ndim <= RECYCLED_DIMS && !room;
    Manager *manager = NULL;
    for (size_t i = 0; is_recyclable && !manager && i < COUNT(recycled); i++)
        if (atomic_load_explicit(&recycled[i], memory_order_relaxed))
            manager = atomic_exchange_explicit(&recycled[i], NULL, memory_order_acquire);
    size_t extents = 2 * (size_t)(is_recyclable ? RECYCLED_DIMS : ndim);
    if (manager || (manager = PyMem_RawMalloc(sizeof(Manager) + extents * sizeof(int64_t) + room)))
        manager->is_recyclable = is_recyclable;
    return manager;
}

static void give_memory_back(Manager *manager) {
    for (size_t i = 0; manager && manager->is_recyclable && i < COUNT(recycled); i++)
        if (!atomic_load_explicit(&recycled[i], memory_order_relaxed))
            manager = atomic_exchange_explicit(&recycled[i], manager, memory_order_acq_rel);
    if (manager)
        PyMem_RawFree(manager);
}

static Manager *allocate(const DLTensor *description, uint32_t traits, int64_t size, size_t room) {
    int ndim = description->ndim;
    Manager *manager = take_memory(ndim, room);
    if (!manager)
        return NULL;
    atomic_init(&manager->count, 1);
    manager->root = manager;
    manager->owner = (Owner){NULL, NULL, OWNER_PLAIN};
    manager->producer = NULL;
    manager->ask_producer = false;
    atomic_init(&manager->order, NULL);
    atomic_init(&manager->exported, false);
    manager->from_default_stream = false;
    manager->origin_waits = false;
    manager->size = size;
    manager->traits = traits;
    manager->first_bit = 0;

    DLTensor *tensor = DESCRIPTION(manager);
    *tensor = *description;
    tensor->shape = manager->extents;
    tensor->strides = manager->extents + ndim;
    for (int axis = 0; axis < ndim; axis++)
        tensor->shape[axis] = description->shape[axis];
    if (description->strides)
        for (int axis = 0; axis < ndim; axis++)
            tensor->strides[axis] = description->strides[axis];
    else
        layout_make_row_major(tensor);
    return manager;
}

/* CuPy divides a negative byte stride as an unsigned number (cupy#10172). Multiplying back, with
 * wrap-around, restores it, and changes no stride that was sound. */
static void mend_wrapped_strides(DLTensor *tensor) {
    int64_t item = dtype_itemsize(tensor->dtype);
    for (int axis = 0; axis < tensor->ndim; axis++) {
        int64_t bytes = (int64_t)((uint64_t)tensor->strides[axis] * (uint64_t)item);
        if (bytes < 0)
            tensor->strides[axis] = bytes / item;
    }
}

Manager *manager_try_new(const DLTensor *description, uint32_t traits, char fault[FAULT_LENGTH]) {
    int64_t size;
    fault[0] = '\0';
    if (!layout_check_shape(description, &size, fault))
        return NULL;
    Manager *manager = allocate(description, traits, size, 0);
    /* The strides that we give to a sound shape are sound. */
    if (!manager || (traits & TRAIT_ABSENT && !description->strides && !description->byte_offset))
        return manager;
    DLTensor *tensor = DESCRIPTION(manager);
    bool gpu = device_is_cuda(tensor->device) || tensor->device.device_type == kDLROCM;
    if (gpu && !(traits & TRAIT_BYTE_STRIDES))
        mend_wrapped_strides(tensor);
    if (!layout_check_memory(tensor, size, traits, fault)) {
        give_memory_back(manager);
        return NULL;
    }
    /* Several consumers refuse or ignore a byte offset. */
    if (device_has_addresses(tensor->device)) {
        tensor->data = (void *)((uintptr_t)tensor->data + (uintptr_t)tensor->byte_offset);
        tensor->byte_offset = 0;
    }
    return manager;
}

void *manager_raise(const char *fault) {
    if (!fault[0])
        return PyErr_NoMemory();
    return PyErr_Format(hooks.MalformedError,
                        "the array is malformed: %s. Check the code that described it.", fault);
}

Manager *manager_new(const DLTensor *description, uint32_t traits) {
    char fault[FAULT_LENGTH];
    Manager *manager = manager_try_new(description, traits, fault);
    return manager ? manager : manager_raise(fault);
}

Manager *manager_new_like(const Manager *other, DLDataType dtype, size_t room) {
    DLTensor description = *DESCRIPTION(other);
    description.dtype = dtype;
    description.strides = NULL;
    return allocate(&description, TRAIT_ABSENT, other->size, room);
}

Manager *manager_clone(Manager *manager) {
    Manager *view = allocate(DESCRIPTION(manager), manager->traits, manager->size, 0);
    if (!view)
        return manager_raise("");
    view->first_bit = manager->first_bit;
    manager_share_root(view, manager);
    return view;
}

void manager_share_root(Manager *manager, Manager *other) {
    manager->root = other->root;
    atomic_fetch_add_explicit(&other->root->count, 1, memory_order_relaxed);
}

static void release_object(void *object) {
    Py_DECREF((PyObject *)object);
}

void manager_own_object(Manager *manager, PyObject *object) {
    manager->owner = (Owner){release_object, Py_NewRef(object), OWNER_PYTHON};
}

PyObject *manager_owning_object(const Manager *manager) {
    const Owner *owner = &manager->root->owner;
    return owner->release == release_object ? owner->context : NULL;
}

static void run_release(Manager *root) {
    if (root->owner.release)
        root->owner.release(root->owner.context);
    Py_XDECREF(root->producer);
    if (root->order)
        pending_work.forget(root->order);
}

static void run_release_attached(Manager *root) {
    SavedError saved = {0};
    if (PyErr_Occurred())
        saved = error_save();
    run_release(root);
    error_restore(saved);
}

/* During and after interpreter shutdown, an owner that may enter Python is leaked. */
static void release_owner(Manager *root) {
    OwnerKind kind = root->producer || root->order ? OWNER_PYTHON : root->owner.kind;
    if (kind == OWNER_PLAIN) {
        run_release(root);
    } else if (!Py_IsInitialized()) {
        return;
    } else if (interpreter_is_attached()) {
        run_release_attached(root);
    } else if (interpreter_enter()) {
        if (kind == OWNER_PYTHON) {
            PyGILState_STATE state = PyGILState_Ensure();
            run_release_attached(root);
            PyGILState_Release(state);
        } else {
            run_release(root);
        }
        interpreter_leave();
    }
}

typedef struct {
    Manager *waiting;
    bool busy;
} Queue;

/* An owner may itself hold one of our exports, whose owner holds another, a million deep. Only the
 * outermost call on a thread releases owners; the calls that it causes add to its queue. */
void manager_finish(Manager *root) {
    static _Thread_local Queue own;
    Queue *volatile found = &own; /* or each use would look the thread's storage up again */
    Queue *queue = found;
    root->next = queue->waiting;
    queue->waiting = root;
    if (queue->busy)
        return;
    queue->busy = true;
    while ((root = queue->waiting)) {
        queue->waiting = root->next;
        release_owner(root);
        give_memory_back(root);
    }
    queue->busy = false;
}

static bool drop_count(Manager *manager) {
    /* A sole holder races with nobody, and can spare itself the locked instruction. */
    return atomic_load_explicit(&manager->count, memory_order_acquire) == 1 ||
           atomic_fetch_sub_explicit(&manager->count, 1, memory_order_acq_rel) == 1;
}

void manager_release(Manager *manager) {
    if (!manager || !drop_count(manager))
        return;
    Manager *root = manager->root;
    if (root != manager) {
        give_memory_back(manager);
        if (!drop_count(root))
            return;
    }
    bool is_plain = !root->order && DESCRIPTION(root)->device.device_type == kDLCPU;
    if (is_plain || !pending_work.defers_release(root))
        manager_finish(root);
}

int manager_traverse(Manager *manager, visitproc visit, void *arg) {
    Manager *root = manager->root;
    /* With work pending, the owner may have to outlive the collection that takes the tensor. */
    if (root->order || atomic_load(&manager->count) != 1 || atomic_load(&root->count) != 1)
        return 0;
    Py_VISIT(manager_owning_object(root));
    /* Not the producer: the collector would clear it while its deleter has yet to run. */
    return 0;
}

static void begin_export(Manager *manager) {
    atomic_store_explicit(&manager->root->exported, true, memory_order_relaxed);
    statistic_add(&statistics.exports, 1);
}

static void end_export(Manager *manager) {
    statistic_add(&statistics.exports, -1);
    manager_release(manager);
}

static void delete_versioned(DLManagedTensorVersioned *managed) {
    end_export(managed->manager_ctx);
}

static void delete_legacy(DLManagedTensor *managed) {
    end_export(managed->manager_ctx);
}

DLManagedTensorVersioned *manager_as_versioned(Manager *stolen, uint64_t extra_flags) {
    DLManagedTensorVersioned *managed = &stolen->versioned;
    managed->version = (DLPackVersion){DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed->manager_ctx = stolen;
    managed->deleter = delete_versioned;
    managed->flags = extra_flags;
    if (stolen->traits & TRAITS_READ_ONLY)
        managed->flags |= DLPACK_FLAG_BITMASK_READ_ONLY;
    if (dtype_bits(managed->dl_tensor.dtype) % 8 && !(stolen->traits & TRAIT_PACKED))
        managed->flags |= DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
    begin_export(stolen);
    return managed;
}

DLManagedTensor *manager_as_legacy(Manager *stolen) {
    stolen->legacy = (DLManagedTensor){*DESCRIPTION(stolen), stolen, delete_legacy};
    begin_export(stolen);
    return &stolen->legacy;
}

Manager *manager_behind_versioned(const DLManagedTensorVersioned *managed) {
    return managed->deleter == delete_versioned ? managed->manager_ctx : NULL;
}

Manager *manager_behind_legacy(const DLManagedTensor *managed) {
    return managed->deleter == delete_legacy ? managed->manager_ctx : NULL;
}

int64_t manager_nbytes(const Manager *manager) {
    DLDataType dtype = DESCRIPTION(manager)->dtype;
    if (manager->traits & TRAIT_PACKED)
        return (manager->size * dtype_packed_bits(dtype) + 7) / 8;
    return manager->size * dtype_itemsize(dtype);
}
