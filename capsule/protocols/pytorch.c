#include "protocols/pytorch.h"

#include "protocols/torch_storage.h"

enum {
    REQUIRES_GRAD,
    DTYPE,
    IS_NEG,
    IS_CONJ,
    STORAGE,
    RESIZABLE,
    START,
    NUMPY,
    INT8,
    UINT8,
    FORWARD_AD,
    DUAL_LEVEL,
    IS_GRAD_ENABLED,
    CALL_COUNT
};

#define CALL(which) PyTuple_GET_ITEM(calls, which)

bool pytorch_calls_are_valid(PyObject *calls) {
    return PyTuple_Check(calls) && PyTuple_GET_SIZE(calls) == CALL_COUNT &&
           Py_TYPE(CALL(REQUIRES_GRAD))->tp_descr_get && Py_TYPE(CALL(DTYPE))->tp_descr_get &&
           PyDict_Check(CALL(FORWARD_AD));
}

static PyObject *get(PyObject *property, PyObject *tensor) {
    return Py_TYPE(property)->tp_descr_get(property, tensor, (PyObject *)Py_TYPE(tensor));
}

/* `method(object)`. Most of these are C functions with no arguments, and so short that the generic
 * call would cost as much again. */
static PyObject *call(PyObject *method, PyObject *object) {
    if (Py_IS_TYPE(method, &PyMethodDescr_Type)) {
        PyMethodDef *definition = ((PyMethodDescrObject *)method)->d_method;
        if (definition->ml_flags == METH_NOARGS && PyObject_TypeCheck(object, PyDescr_TYPE(method)))
            return definition->ml_meth(object, NULL);
    }
    return PyObject_CallOneArg(method, object);
}

/* 1 or 0 for whether `stolen` is `expected`, and -1 if it is null. */
static int is(PyObject *stolen, PyObject *expected) {
    int answer = stolen ? stolen == expected : -1;
    Py_XDECREF(stolen);
    return answer;
}

static int ask(PyObject *method, PyObject *object) {
    return is(call(method, object), Py_True);
}

/* Inside `forward_ad.dual_level`, any tensor may carry a tangent. */
static bool may_be_dual(PyObject *calls) {
    PyObject *level = PyDict_GetItemWithError(CALL(FORWARD_AD), CALL(DUAL_LEVEL));
    return !level || PyLong_AsLong(level) >= 0;
}

/* Whether no derivative would be lost. */
static bool is_plain_value(PyObject *tensor, PyObject *calls, bool takes_parameters) {
    int requires_grad = is(get(CALL(REQUIRES_GRAD), tensor), Py_True);
    if (requires_grad == 1 && takes_parameters)
        requires_grad = is(PyObject_CallNoArgs(CALL(IS_GRAD_ENABLED)), Py_True);
    return requires_grad == 0 && !may_be_dual(calls);
}

/* The tensor's traits, or -1 if it is not for this route. */
static int read_traits(PyObject *tensor, DLDataType dtype, PyObject *calls, bool takes_parameters) {
    if (dtype.code == kDLInt || dtype.code == kDLUInt) {
        /* torch.int4 and its kin are exported as if they had eight bits. */
        if (dtype.bits == 8 &&
            is(get(CALL(DTYPE), tensor), CALL(dtype.code == kDLInt ? INT8 : UINT8)) != 1)
            return -1;
    } else if (!is_plain_value(tensor, calls, takes_parameters)) {
        return -1;
    }
    int negated = ask(CALL(IS_NEG), tensor);
    int conjugated = negated >= 0 && dtype_is_complex(dtype) ? ask(CALL(IS_CONJ), tensor) : 0;
    if (negated < 0 || conjugated < 0)
        return -1;
    return (negated ? TRAIT_NEGATED : 0) | (conjugated ? TRAIT_CONJUGATED : 0);
}

/* Shrinking a storage, as sharded training does, leaves its tensors' shapes as they were. And a
 * `resize_` that fails has already changed the shape. */
static bool lies_within(const Manager *manager, PyObject *storage, PyObject *calls) {
    const DLTensor *tensor = DESCRIPTION(manager);
    int64_t reach = layout_span(tensor);
    Py_ssize_t nbytes = PyObject_Length(storage);
    PyObject *address = nbytes > 0 ? call(CALL(START), storage) : NULL;
    size_t start = address ? PyLong_AsSize_t(address) : (size_t)-1;
    Py_XDECREF(address);
    return start != (size_t)-1 && (uintptr_t)tensor->data >= start &&
           (uintptr_t)tensor->data - start + (uint64_t)(reach * dtype_itemsize(tensor->dtype)) <=
               (uint64_t)nbytes;
}

/* Without a loan, `resize_` would free the memory under us. PyTorch's one way to forbid it is
 * `Tensor.numpy()`, which marks the storage for good, so only its first crossing pays for the call.
 */
bool pytorch_forbid_resizing(PyObject *tensor, const Manager *manager, PyObject *calls) {
    PyObject *storage = manager_owning_object(manager);
    int resizable = storage ? ask(CALL(RESIZABLE), storage) : -1;
    bool done = resizable == 0 || (resizable == 1 && is(call(CALL(NUMPY), tensor), NULL) == 0);
    if (!done && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return done;
}

/* By public calls alone. The manager owns the storage object. */
static Manager *hold_storage(PyObject *tensor, const DLPackExchangeAPI *table, PyObject *calls,
                             bool takes_parameters) {
    DLTensor description;
    if (table->dltensor_from_py_object_no_sync(tensor, &description) != 0)
        return NULL;
    if (description.device.device_type != kDLCPU && description.device.device_type != kDLCUDA)
        return NULL;
    /* First, since the description points into the tensor, and the calls below drop the GIL. */
    Manager *manager = manager_new(&description, 0);
    int traits = manager ? read_traits(tensor, description.dtype, calls, takes_parameters) : -1;
    /* The storage, unlike the tensor, keeps the memory through `set_` and `tensor.data = ...`. */
    PyObject *storage = traits >= 0 ? call(CALL(STORAGE), tensor) : NULL;
    if (storage && (manager->size == 0 || lies_within(manager, storage, calls))) {
        manager->traits = (uint32_t)traits;
        manager_own_object(manager, storage);
    } else {
        manager_release(manager);
        manager = NULL;
    }
    Py_XDECREF(storage);
    return manager;
}

Manager *import_pytorch(PyObject *tensor, const DLPackExchangeAPI *table, PyObject *calls,
                        bool takes_parameters) {
    bool has_autograd;
    Manager *manager = torch_storage_borrow(tensor, &has_autograd);
    if (!manager)
        return PyErr_Occurred() ? NULL : hold_storage(tensor, table, calls, takes_parameters);
    if (!has_autograd || is_plain_value(tensor, calls, takes_parameters))
        return manager;
    manager_release(manager);
    return NULL;
}
