#include "api/table.h"

#include "dlbridge.h"

#include "api/launches.h"
#include "copy/hostcopy.h"
#include "core/tensor.h"
#include "crossing/loop.h"
#include "crossing/source.h"
#include "cuda/storage.h"
#include "protocols/capsules.h"
#include "protocols/exchange.h"

/* What `dlb_array.private_` holds. */
typedef struct {
    Manager *manager;   /* one count */
    Launch *launch;     /* owned; null unless it is on CUDA */
    const Target *home; /* the framework to answer in. The registry never lets go of one. */
    int16_t home_device_type, home_device_id;
    bool aliases; /* whether nobody will write once it is returned */
} Held;

_Static_assert(sizeof(Held) <= sizeof(((dlb_array *)0)->private_), "the struct cannot grow");

static _Atomic(Target *) native;           /* native code as a target */
static _Thread_local const Target *lender; /* the framework of the array that is being borrowed */

static Held held_by(const dlb_array *array) {
    Held held;
    memcpy(&held, array->private_, sizeof held);
    return held;
}

static void release(dlb_array *array) {
    Held held = held_by(array);
    *array = (dlb_array){0};
    if (held.launch)
        launch_end(held.launch);
    manager_release(held.manager);
}

/* Fills `out`. Steals the manager, also on failure. `stream` matters only on CUDA. */
static int lend(Held held, const Stream *stream, dlb_array *out) {
    const DLTensor *tensor = DESCRIPTION(held.manager);
    if (stream && device_is_cuda(tensor->device) &&
        !(held.launch = launch_begin(held.manager, stream))) {
        manager_release(held.manager);
        return -1;
    }
    *out = (dlb_array){*tensor, held.launch ? stream->handle : NULL, release, {0}};
    memcpy(out->private_, &held, sizeof held);
    return 0;
}

/* The same, on the stream that the array's framework works on. */
static int lend_on_its_stream(Held held, dlb_array *out) {
    DLDevice device = DESCRIPTION(held.manager)->device;
    if (!device_is_cuda(device))
        return lend(held, NULL, out);
    StreamChoice choice;
    if (consumer_choose_stream(&(Consumer){Py_None, &held.home->work_streams, false}, device,
                               &choice) < 0) {
        manager_release(held.manager);
        return -1;
    }
    int status = lend(held, &choice.stream, out);
    choice_clear(&choice);
    return status;
}

/* Borrowed. */
static const Target *as_target(PyObject *stolen) {
    Py_XDECREF(stolen);
    return (const Target *)stolen;
}

static const Target *home_of(PyObject *object) {
    Source *source = source_for(object);
    if (!source)
        return NULL;
    PyObject *home = source->home != Py_None ? Py_NewRef(source->home)
                                             : PyObject_CallOneArg(hooks.native_home, object);
    Py_DECREF(source);
    return as_target(home);
}

static int check_spec(const dlb_spec *spec) {
    const uint32_t known = DLB_CONTIGUOUS | DLB_WRITABLE | DLB_CAST | DLB_NO_COPY;
    if (!(spec->flags & ~known) && spec->device_type >= 0 && spec->ndim >= DLB_SCALAR &&
        !spec->dtype.bits == !spec->dtype.lanes)
        return 0;
    PyErr_SetString(hooks.ArgumentError,
                    "this extension passed a dlb_spec that is not valid. Set each field that is "
                    "not used to zero, and the lanes of a dtype to 1.");
    return -1;
}

static Call call_for(const dlb_spec *spec, Manager **taken) {
    bool writes = spec->flags & DLB_WRITABLE;
    Request request = {
        .copy = writes || spec->flags & DLB_NO_COPY ? 0 : -1,
        .writable = writes ? 1 : -1,
        .contiguous = spec->flags & DLB_CONTIGUOUS,
        .has_dtype = spec->flags & DLB_CAST && spec->dtype.bits,
        .has_device = spec->device_type != 0,
        .aliases = true,
        .dtype = spec->dtype,
        .device = {spec->device_type, -1},
    };
    return (Call){.target = (Target *)Py_NewRef(native),
                  .request = request,
                  .device = Py_NewRef(Py_None),
                  .stream = Py_NewRef(Py_None),
                  .taken = taken};
}

/* The manager that the loop gives for native code; `origin` is where the array was. */
static Manager *cross(PyObject *object, const dlb_spec *spec, DLDevice *origin) {
    Manager *manager = NULL;
    Call call = call_for(spec, &manager);
    Loop loop = loop_for(&call);
    loop.one_array = true;
    PyObject *result = loop_run(&loop, object);
    if (result && !loop.arrays)
        Py_SETREF(result, PyObject_CallFunction(hooks.not_an_array, "sO", "dlb_borrow", object));
    if (result && !manager && convert_manager(result, &manager))
        manager = manager_clone(manager);
    *origin = loop.origin;
    call_clear(&call);
    Py_XDECREF(result);
    return manager;
}

static bool meets(const Manager *manager, const dlb_spec *spec) {
    const DLTensor *tensor = DESCRIPTION(manager);
    return (!spec->dtype.bits || dtype_equal(tensor->dtype, spec->dtype)) &&
           (!spec->ndim || tensor->ndim == (spec->ndim == DLB_SCALAR ? 0 : spec->ndim));
}

static int refuse(Manager *stolen, const dlb_spec *spec) {
    int ndim = spec->ndim == DLB_SCALAR ? 0 : spec->ndim ? spec->ndim : -1;
    Py_XDECREF(PyObject_CallFunction(hooks.native_refuse, "NIi", tensor_new(stolen),
                                     spec->dtype.bits ? dtype_key(spec->dtype) : 0, ndim));
    return -1;
}

static int status_of(PyObject *stolen) {
    Py_XDECREF(stolen);
    return stolen ? 0 : -1;
}

static int note_write(PyObject *object, Manager *manager) {
    return status_of(PyObject_CallFunction(hooks.native_write, "ON", object,
                                           tensor_new(manager_clone(manager))));
}

static int start(void) {
    if (!native)
        native = (Target *)PyObject_CallNoArgs(hooks.native_target);
    return native ? 0 : -1;
}

static int borrow(PyObject *object, const dlb_spec *spec, dlb_array *out) {
    *out = (dlb_array){0};
    static const dlb_spec any;
    spec = spec ? spec : &any;
    bool writes = spec->flags & DLB_WRITABLE;
    const Target *home = start() < 0 || check_spec(spec) < 0 ? NULL : home_of(object);
    if (!home || (writes && status_of(PyObject_CallOneArg(hooks.native_open, object)) < 0))
        return -1;
    DLDevice origin;
    const Target *outer = lender;
    lender = home;
    Manager *manager = cross(object, spec, &origin);
    lender = outer;
    if (!manager)
        return -1;
    if (!meets(manager, spec))
        return refuse(manager, spec);
    if (writes && note_write(object, manager) < 0) {
        manager_release(manager);
        return -1;
    }
    if (spec->flags & DLB_CONTIGUOUS) /* an axis of one element may have come with any stride */
        layout_make_row_major(DESCRIPTION(manager));
    if (!origin.device_type ||
        device_is_host(origin) == device_is_host(DESCRIPTION(manager)->device))
        origin = (DLDevice){0, 0}; /* a result stays where it is */
    return lend_on_its_stream(
        (Held){manager, NULL, home, (int16_t)origin.device_type, (int16_t)origin.device_id, false},
        out);
}

/* All that a new array takes from `like`. */
static int take_after(const dlb_array *like, Held *held, const Stream **stream) {
    if (like && !like->release_) {
        PyErr_SetString(hooks.ArgumentError,
                        "this extension asked for an array like one that it had released.");
        return -1;
    }
    *held = like ? held_by(like) : (Held){0};
    *stream = held->launch ? launch_stream(held->launch) : NULL;
    held->launch = NULL;
    if (!like)
        held->home = as_target(PyObject_CallOneArg(hooks.native_home, Py_None));
    return held->home ? 0 : -1;
}

static void raise_for_allocator(void *Py_UNUSED(context), const char *Py_UNUSED(kind),
                                const char *message) {
    PyErr_Format(hooks.OutOfMemoryError, "cannot allocate an array: %s", message);
}

/* A framework's own allocator can serve a graph capture, and knows of the framework's streams. */
static Manager *allocate_by_table(const DLPackExchangeAPI *table, DLTensor *description,
                                  const Stream *stream) {
    DLManagedTensorVersioned *managed = NULL;
    if (table->managed_tensor_allocator(description, &managed, NULL, raise_for_allocator) != 0)
        return NULL;
    Manager *manager = import_versioned(managed);
    if (manager && order_import(manager, stream, stream) < 0) {
        manager_release(manager);
        return NULL;
    }
    return manager;
}

static Manager *allocate_on_cuda(const Target *home, DLTensor *description, const Stream *stream) {
    Manager *manager = manager_new(description, TRAIT_ABSENT); /* which checks the shape */
    CUstream current = NULL;
    if (manager && home->table && home->table->managed_tensor_allocator &&
        rules_has_dtype(&home->constraints, description->dtype) == 1 &&
        exchange_current_stream(home->table, stream->device, &current) == 0 &&
        current == stream->handle) {
        manager_release(manager);
        return allocate_by_table(home->table, description, stream);
    }
    if (manager && (PyErr_Occurred() || cuda_storage_attach(manager, stream) < 0)) {
        manager_release(manager);
        return NULL;
    }
    return manager;
}

static int empty(const dlb_array *like, DLDataType dtype, int32_t ndim, const int64_t *shape,
                 dlb_array *out) {
    Held held;
    const Stream *stream;
    DLDevice device = like ? like->tensor.device : (DLDevice){kDLCPU, 0};
    DLTensor description = {NULL, device, ndim, dtype, (int64_t *)shape, NULL, 0};
    int status = take_after(like, &held, &stream);
    held.aliases = true;
    held.manager = NULL;
    if (status == 0 && stream) {
        description.device.device_type = kDLCUDA;
        held.manager = allocate_on_cuda(held.home, &description, stream);
    } else if (status == 0 && device_is_host(device)) {
        description.device = device.device_type == kDLCPU ? device : (DLDevice){kDLCPU, 0};
        held.manager = host_empty(&description, false);
    } else if (status == 0) {
        PyErr_SetString(hooks.DeviceError, "dlb_empty allocates only on the CPU and on CUDA. For "
                                           "other devices, use dlb_adopt with memory of your own.");
    }
    *out = (dlb_array){0};
    return held.manager ? lend(held, stream, out) : -1;
}

static int adopt(const dlb_array *like, const DLTensor *memory, void (*deleter)(void *),
                 void *context, uint32_t flags, dlb_array *out) {
    Held held;
    const Stream *stream;
    Manager *manager = take_after(like, &held, &stream) == 0 ? manager_new(memory, 0) : NULL;
    *out = (dlb_array){0};
    if (!manager) {
        SavedError saved = error_save();
        if (deleter)
            deleter(context);
        error_restore(saved);
        return -1;
    }
    manager->owner = (Owner){deleter, context, OWNER_FOREIGN};
    held.manager = manager;
    held.aliases = flags & DLB_NO_COPY;
    bool is_beside = stream && stream->device == DESCRIPTION(manager)->device.device_id;
    return is_beside ? lend(held, stream, out) : lend_on_its_stream(held, out);
}

static PyObject *give(dlb_array *array) {
    if (!array->release_)
        return PyErr_Format(hooks.ArgumentError,
                            "this extension returned an array that it had released.");
    Held held = held_by(array);
    if (held.launch)
        launch_end(held.launch);
    *array = (dlb_array){0};
    PyObject *tensor = tensor_new(held.manager);
    if (!tensor)
        return NULL;
    Request request = {.copy = -1,
                       .writable = -1,
                       .has_device = held.home_device_type != 0,
                       .aliases = held.aliases,
                       .device = {held.home_device_type, held.home_device_id}};
    Call call = {.target = (Target *)Py_NewRef(held.home),
                 .request = request,
                 .device = Py_NewRef(Py_None),
                 .stream = Py_NewRef(Py_None)};
    Loop loop = loop_for(&call);
    PyObject *result = loop_run(&loop, tensor);
    call_clear(&call);
    drop_keeping_error(tensor);
    return result;
}

/* The current stream of native code as a target. */
static PyObject *lenders_stream(PyObject *Py_UNUSED(module), PyObject *args) {
    const Target *home = lender;
    bool has_stream = home && home->work_streams.device_types >> kDLCUDA & 1;
    return has_stream ? PyObject_Call(home->work_streams.current, args, NULL) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"native_stream", lenders_stream, METH_VARARGS, NULL},
    {0},
};

static const dlb_api table = {DLB_API_VERSION, borrow, empty, adopt, give};

int api_init(PyObject *module) {
    PyObject *capsule = PyCapsule_New((void *)&table, DLB_API_CAPSULE, NULL);
    int status = PyModule_AddObjectRef(module, "C_API", capsule);
    Py_XDECREF(capsule);
    return status < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
