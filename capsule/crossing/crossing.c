#include "crossing/crossing.h"

#include "core/cache.h"
#include "copy/hostcopy.h"
#include "protocols/ndarray.h"
#include "crossing/source.h"
#include "crossing/target.h"
#include "core/tensor.h"

static Cache targets; /* a name or a module -> Target */
static Cache dtypes;  /* a spelling -> its key */
static PyObject *our_name;

/* The arguments of `to`, in the order in which the Python hooks take them. */
enum { X, TARGET, COPY, DEVICE, DTYPE, CONTIGUOUS, WRITABLE, STREAM, ALREADY_READ, ARGUMENT_COUNT };

/* Null with no exception for an example array, whose device Python has to look at. */
static Target *target_for(PyObject *given) {
    if (!PyUnicode_CheckExact(given) && !PyModule_Check(given))
        return NULL;
    PyObject *target = cache_get(&targets, given, hooks.target);
    if (target && !Py_IS_TYPE(target, &TargetType))
        Py_SETREF(target, PyErr_Format(PyExc_TypeError, "expected a Target"));
    return (Target *)target;
}

/* 1 for a dtype in a form that can be remembered, 0 for any other, -1 for a bad one. */
static int dtype_for(PyObject *given, DLDataType *dtype) {
    if (!PyUnicode_CheckExact(given) && !is_numpy_dtype(given) &&
        Py_TYPE(given)->tp_richcompare != PyBaseObject_Type.tp_richcompare)
        return 0;
    if (Py_TYPE(given)->tp_hash == PyObject_HashNotImplemented)
        return 0;
    PyObject *key = cache_get(&dtypes, given, hooks.dtype_key);
    int status = key && convert_dtype(key, dtype) ? 1 : -1;
    Py_XDECREF(key);
    return status;
}

static bool is_audited(void) {
    PyObject *logs = NULL;
    bool open = PyContextVar_Get(hooks.audits, NULL, &logs) < 0 || PyObject_IsTrue(logs);
    Py_XDECREF(logs);
    return open;
}

/* Whether a copy is one of host memory with nothing to refuse, warn of or log. */
static bool is_plain_copy(const Manager *manager, const Request *request, const Verdict *verdict) {
    bool rounds_unasked = verdict->reasons & ~verdict->asked & REASON_DTYPE &&
                          verdict->dtype.code != kDLInt && verdict->dtype.code != kDLUInt;
    return request->copy != 0 && !rounds_unasked && !(verdict->reasons & REASON_TARGET_COPIES) &&
           DESCRIPTION(manager)->device.device_type == kDLCPU &&
           verdict->device.device_type == kDLCPU &&
           copy_can_cast(DESCRIPTION(manager)->dtype, verdict->dtype) && !is_audited();
}

/* Null with no exception if a value does not fit. */
static Manager *copy_for(const Manager *manager, const Verdict *verdict) {
    DLTensor description = *DESCRIPTION(manager);
    description.dtype = verdict->dtype;
    description.strides = NULL;
    Manager *copy = host_empty(&description, verdict->packed);
    if (!copy || host_copy(copy, manager) == COPY_DONE)
        return copy;
    manager_release(copy);
    return NULL;
}

static bool asks_for_change(const Request *request) {
    return request->copy == 1 || request->writable == 1 || request->contiguous ||
           request->has_dtype;
}

/* Does the usual crossings. For any other it returns null with no exception, and leaves in `read`
 * what it has read, so that no producer is asked twice. */
static PyObject *cross_here(PyObject *x, const Target *target, const Request *request,
                            Manager **read) {
    Source *source = source_for(x);
    if (!source)
        return NULL;
    bool at_home = source->home == (PyObject *)target;
    bool as_it_is = at_home && !asks_for_change(request);
    /* At home, only these can be read with nothing to set right first. */
    bool readable = !at_home || source->route == ROUTE_NDARRAY || source->declines;
    Manager *manager = readable && !as_it_is
                           ? source_read(source, x, &(Consumer){Py_None, &target->streams})
                           : NULL;
    Py_DECREF(source);
    if (!manager)
        return as_it_is ? Py_NewRef(x) : NULL;

    Verdict verdict;
    Manager *copy = NULL;
    bool holds =
        rules_check(manager, &target->constraints, request, &verdict) == 0 && verdict.holds;
    if (holds && !at_home && !verdict.reasons)
        return target_deliver(target, manager, verdict.device, request->writable);
    as_it_is = holds && at_home && !verdict.asked;
    if (holds && !as_it_is && is_plain_copy(manager, request, &verdict))
        copy = copy_for(manager, &verdict);
    if (copy || at_home)
        manager_release(manager);
    else
        *read = manager;
    if (as_it_is)
        return Py_NewRef(x);
    return copy ? target_deliver(target, copy, verdict.device, request->writable) : NULL;
}

static PyObject *cross(PyObject **given, PyObject *hook) {
    Request request = {.copy = parse_tristate(given[COPY], "copy")};
    if (request.copy < -1 || (request.writable = parse_tristate(given[WRITABLE], "writable")) < -1)
        return NULL;
    request.contiguous = given[CONTIGUOUS] == Py_True;
    request.has_dtype = given[DTYPE] != Py_None;

    PyObject *result = NULL;
    Manager *unshared = NULL;
    if (given[DEVICE] == Py_None && given[STREAM] == Py_None && PyBool_Check(given[CONTIGUOUS]) &&
        (!request.has_dtype || dtype_for(given[DTYPE], &request.dtype) == 1)) {
        Target *target = target_for(given[TARGET]);
        result = target ? cross_here(given[X], target, &request, &unshared) : NULL;
        Py_XDECREF(target);
    }
    if (result || PyErr_Occurred()) {
        manager_release(unshared);
        return result;
    }
    given[ALREADY_READ] = unshared ? tensor_new(unshared) : Py_NewRef(Py_None);
    if (given[ALREADY_READ])
        result = PyObject_Vectorcall(hook, given, ARGUMENT_COUNT, NULL);
    Py_XDECREF(given[ALREADY_READ]);
    return result;
}

static PyObject *to(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                    PyObject *kwnames) {
    PyObject *keywords[] = {names.x,     names.target,     names.copy,     names.device,
                            names.dtype, names.contiguous, names.writable, names.stream};
    PyObject *given[ARGUMENT_COUNT] = {NULL,    NULL,     Py_None, Py_None,
                                       Py_None, Py_False, Py_None, Py_None};
    if (parse_arguments("to", args, nargs, kwnames, keywords, (int)COUNT(keywords), 2, given) < 0)
        return NULL;
    return cross(given, hooks.to);
}

static PyObject *from_dlpack(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs,
                             PyObject *kwnames) {
    PyObject *keywords[] = {names.x, names.copy, names.device};
    PyObject *own[] = {NULL, Py_None, Py_None};
    if (parse_arguments("from_dlpack", args, nargs, kwnames, keywords, 3, 1, own) < 0)
        return NULL;
    PyObject *given[ARGUMENT_COUNT] = {own[0],  our_name, own[1],  own[2],
                                       Py_None, Py_False, Py_None, Py_None};
    return cross(given, hooks.from_dlpack);
}

static int parse_consumer(PyObject *args, PyObject **x, Consumer *consumer) {
    return PyArg_ParseTuple(args, "OO&O", x, convert_finder, &consumer->finder, &consumer->stream);
}

static PyObject *read_object(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x;
    Consumer consumer;
    Source *source = parse_consumer(args, &x, &consumer) ? source_for(x) : NULL;
    Manager *manager = source ? source_read(source, x, &consumer) : NULL;
    Py_XDECREF(source);
    return manager || PyErr_Occurred() ? tensor_new(manager) : Py_NewRef(Py_None);
}

static PyObject *read_protocol(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x;
    Consumer consumer;
    if (!parse_consumer(args, &x, &consumer))
        return NULL;
    Source *source = source_for(x);
    Manager *manager = source ? source_read_protocol(source, x, &consumer) : NULL;
    Py_XDECREF(source);
    return tensor_new(manager);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *args) {
    Manager *manager;
    Target *target;
    PyObject *copy, *device, *dtype, *writable;
    int contiguous, chunked;
    if (!PyArg_ParseTuple(args, "O&O!OOOpOp", convert_manager, &manager, &TargetType, &target,
                          &copy, &device, &dtype, &contiguous, &writable, &chunked))
        return NULL;
    Request request = {.contiguous = contiguous,
                       .chunked = chunked,
                       .has_dtype = dtype != Py_None,
                       .has_device = device != Py_None};
    Verdict verdict;
    if ((request.copy = parse_tristate(copy, "copy")) < -1 ||
        (request.writable = parse_tristate(writable, "writable")) < -1 ||
        (request.has_dtype && !convert_dtype(dtype, &request.dtype)) ||
        (request.has_device && !convert_device(device, &request.device)) ||
        rules_check(manager, &target->constraints, &request, &verdict) < 0)
        return NULL;
    return Py_BuildValue("IIOI(ii)O", verdict.reasons, verdict.asked,
                         verdict.holds ? Py_True : Py_False, dtype_key(verdict.dtype),
                         verdict.device.device_type, verdict.device.device_id,
                         verdict.packed ? Py_True : Py_False);
}

static PyObject *deliver(PyObject *Py_UNUSED(module), PyObject *args) {
    Manager *manager;
    Target *target;
    DLDevice device;
    PyObject *given;
    int writable;
    if (!PyArg_ParseTuple(args, "O&O!O&O", convert_manager, &manager, &TargetType, &target,
                          convert_device, &device, &given) ||
        (writable = parse_tristate(given, "writable")) < -1 || !(manager = manager_clone(manager)))
        return NULL;
    manager->traits &= ~(uint32_t)TRAIT_PRODUCER_COPIED;
    return target_deliver(target, manager, device, writable);
}

static PyObject *forget_frameworks(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    cache_clear(&targets);
    source_forget();
    Py_RETURN_NONE;
}

PyDoc_STRVAR(
    to_doc,
    "to(x, target, *, copy=None, device=None, dtype=None, contiguous=False, writable=None, "
    "stream=None)\n--\n\n"
    "Give an array, or a container of arrays, to another framework.\n\n"
    "Memory is shared wherever the target can take it as it is. Otherwise it is copied once, for\n"
    "a reason that `explain` gives beforehand and `audit` logs.\n\n"
    "target: a framework's name or module, or an example array (its framework and device).\n"
    "copy: True always copies; False raises CopyRequiredError rather than copy.\n"
    "device, dtype: what the result is to have. Floats may round; overflow raises.\n"
    "contiguous: make the result row-major.\n"
    "writable: True makes the result safe to write to; False promises not to write.\n"
    "stream: where the result will be used, if not on the target's current stream.\n\n"
    ">>> a = np.arange(3.0)\n"
    ">>> dl.to(a, 'torch').add_(1)\n"
    "tensor([1., 2., 3.], dtype=torch.float64)\n"
    ">>> a\n"
    "array([1., 2., 3.])");

PyDoc_STRVAR(from_dlpack_doc,
             "from_dlpack(x, /, *, device=None, copy=None)\n--\n\n"
             "A Tensor on the memory of `x`: an object with `__dlpack__`, or a raw capsule.\n\n"
             ">>> a = np.zeros(3)\n"
             ">>> dl.from_dlpack(a).data_ptr == a.ctypes.data\n"
             "True");

static PyMethodDef functions[] = {
    {"to", METHOD(to), METH_FASTCALL | METH_KEYWORDS, to_doc},
    {"from_dlpack", METHOD(from_dlpack), METH_FASTCALL | METH_KEYWORDS, from_dlpack_doc},
    {"read", read_object, METH_VARARGS, NULL},
    {"read_protocol", read_protocol, METH_VARARGS, NULL},
    {"check", check, METH_VARARGS, NULL},
    {"deliver", deliver, METH_VARARGS, NULL},
    {"forget_frameworks", forget_frameworks, METH_NOARGS, NULL},
    {0},
};

int crossing_init(PyObject *module) {
    if (cache_init(&targets) < 0 || cache_init(&dtypes) < 0 ||
        !(our_name = PyUnicode_InternFromString("dlbridge")))
        return -1;
    return PyModule_AddFunctions(module, functions);
}
