#include "eager/compute.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "protocols/ndarray.h"
#include "core/storage.h"
#include "core/tensor.h"

#define MANAGER(object) (((Tensor *)(object))->manager)

/* New results are aligned, so that JAX and TensorFlow can share them. From this many bytes on,
 * NumPy allocates them so; smaller ones are moved. */
#define LARGE_BYTES 4096
#define WIDEST_ITEM 16

/* NumPy's own allocator, with its cache and its huge pages, moved up to the next boundary. */

typedef struct {
    char *start;
    size_t size;
} Header;

#define PADDING (sizeof(Header) + STORAGE_ALIGNMENT)

static PyDataMemAllocator *plain;
static PyObject *aligning_handler;

static void *align(char *start, size_t size) {
    if (!start)
        return NULL;
    char *data = start + sizeof(Header);
    data += (0 - (uintptr_t)data) % STORAGE_ALIGNMENT;
    ((Header *)data)[-1] = (Header){start, size};
    return data;
}

static void *aligned_malloc(void *Py_UNUSED(context), size_t size) {
    return align(plain->malloc(plain->ctx, size + PADDING), size);
}

/* NumPy has checked that the product fits a signed size. */
static void *aligned_calloc(void *Py_UNUSED(context), size_t count, size_t item) {
    return align(plain->calloc(plain->ctx, count * item + PADDING, 1), count * item);
}

static void aligned_free(void *Py_UNUSED(context), void *data, size_t Py_UNUSED(size)) {
    if (data)
        plain->free(plain->ctx, ((Header *)data)[-1].start, ((Header *)data)[-1].size + PADDING);
}

/* Through realloc alone, the one call that NumPy makes without the GIL. */
static void *aligned_realloc(void *Py_UNUSED(context), void *data, size_t size) {
    Header old = data ? ((Header *)data)[-1] : (Header){NULL, 0};
    size_t offset = data ? (size_t)((char *)data - old.start) : 0;
    char *start = plain->realloc(plain->ctx, old.start, size + PADDING);
    if (!start)
        return NULL;
    char *moved = start + sizeof(Header);
    moved += (0 - (uintptr_t)moved) % STORAGE_ALIGNMENT;
    memmove(moved, start + offset, old.size < size ? old.size : size);
    return align(start, size);
}

static PyDataMem_Handler aligning = {
    "dlbridge_aligned", 1, {NULL, aligned_malloc, aligned_calloc, aligned_realloc, aligned_free}};

static PyObject *call_aligned(PyObject *kernel, PyObject *arrays, PyObject *params) {
    PyObject *previous = PyDataMem_SetHandler(aligning_handler);
    if (!previous)
        return NULL;
    PyObject *result = PyObject_Call(kernel, arrays, params);
    SavedError saved = error_save();
    Py_XDECREF(PyDataMem_SetHandler(previous));
    error_restore(saved);
    Py_DECREF(previous);
    return result;
}

static bool is_number(PyObject *x) {
    return PyFloat_CheckExact(x) || PyLong_CheckExact(x) || PyBool_Check(x) ||
           PyComplex_CheckExact(x);
}

/* Steals `value`, a NumPy array or scalar, and gives an array that is aligned if it is large. */
static PyObject *finished_array(PyObject *value) {
    if (!PyArray_Check(value))
        Py_SETREF(value, PyArray_IsScalar(value, Generic) ? PyArray_FromScalar(value, NULL)
                                                          : PyArray_FROM_O(value));
    PyArrayObject *array = (PyArrayObject *)value;
    if (!value || (uintptr_t)PyArray_DATA(array) % STORAGE_ALIGNMENT == 0 ||
        !PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA) || PyArray_NBYTES(array) < LARGE_BYTES)
        return value;
    PyObject *copy = PyObject_GetAttr(value, names.copy), *nothing = PyTuple_New(0);
    Py_SETREF(value, copy && nothing ? call_aligned(copy, nothing, NULL) : NULL);
    Py_XDECREF(copy);
    Py_XDECREF(nothing);
    return value;
}

/* Moves a small result, which nobody else has seen yet, to aligned memory of its own. */
static bool align_if_small(Manager *manager) {
    DLTensor *description = DESCRIPTION(manager);
    const void *data = description->data;
    size_t nbytes = (size_t)manager_nbytes(manager);
    if (manager->root != manager || manager->traits || nbytes >= LARGE_BYTES ||
        layout_has_negative_stride(description) || !layout_is_dense(description))
        return true;
    Owner array = manager->owner;
    if (!storage_attach(manager))
        return false;
    memcpy(description->data, data, nbytes);
    array.release(array.context);
    return true;
}

static PyObject *as_result(PyObject *value, PyObject *operands, int index) {
    PyObject *array = finished_array(Py_NewRef(value));
    Manager *manager = array ? import_ndarray(array) : NULL;
    if (!PyErr_Occurred() && (!manager || manager->traits & TRAITS_RAW)) {
        PyErr_Format(PyExc_TypeError, "the kernel gave a %s that no Tensor can hold (dtype %S)",
                     Py_TYPE(value)->tp_name, PyArray_DESCR((PyArrayObject *)array));
        manager_release(manager);
        manager = NULL;
    }
    Py_XDECREF(array);
    if (!manager)
        return NULL;
    if (!align_if_small(manager)) {
        manager_release(manager);
        return PyErr_NoMemory();
    }
    DESCRIPTION(manager)->device.device_id = index;
    /* A view is read-only for the same reason as what it views, which NumPy does not remember. */
    for (Py_ssize_t i = 0; manager->root != manager && i < PyTuple_GET_SIZE(operands); i++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, i);
        if (!tensor_check(operand) || MANAGER(operand)->root != manager->root)
            continue;
        DESCRIPTION(manager)->device = DESCRIPTION(MANAGER(operand))->device;
        if (manager->traits & TRAITS_READ_ONLY && MANAGER(operand)->traits & TRAITS_READ_ONLY)
            manager->traits = MANAGER(operand)->traits & TRAITS_READ_ONLY;
        break;
    }
    return tensor_new(manager);
}

static PyObject *as_results(PyObject *values, PyObject *operands, int index) {
    if (!PyTuple_Check(values))
        return as_result(values, operands, index);
    PyObject *results = PyTuple_New(PyTuple_GET_SIZE(values));
    for (Py_ssize_t i = 0; results && i < PyTuple_GET_SIZE(values); i++) {
        PyObject *result = as_result(PyTuple_GET_ITEM(values, i), operands, index);
        if (result)
            PyTuple_SET_ITEM(results, i, result);
        else
            Py_CLEAR(results);
    }
    return results;
}

/* Whether all are numbers, or tensors with memory on one CPU device. That device's index goes to
 * `index`, and a bound on the elements that broadcasting them can give to `reach`. */
static bool are_plain(PyObject *operands, int *index, double *reach) {
    bool placed = false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(operands); i++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, i);
        if (is_number(operand))
            continue;
        if (!tensor_check(operand))
            return false;
        const Manager *manager = MANAGER(operand);
        DLDevice device = DESCRIPTION(manager)->device;
        int own = device.device_type == kDLCPU ? device.device_id : 0;
        if (manager->traits & TRAIT_ABSENT || !device_is_host(device) || (placed && own != *index))
            return false;
        *reach = (placed ? *reach : 1) * (double)manager->size;
        *index = own;
        placed = true;
    }
    return true;
}

/* NumPy would let the number widen the tensor, so dispatch has to convert it first. */
static bool has_number_beside_bfloat16(PyObject *operands) {
    bool number = false, narrow = false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(operands); i++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, i);
        if (is_number(operand))
            number = true;
        else
            narrow |= DESCRIPTION(MANAGER(operand))->dtype.code == kDLBfloat;
    }
    return number && narrow;
}

static PyObject *as_arrays(PyObject *operands) {
    PyObject *arrays = PyTuple_New(PyTuple_GET_SIZE(operands));
    for (Py_ssize_t i = 0; arrays && i < PyTuple_GET_SIZE(operands); i++) {
        PyObject *operand = PyTuple_GET_ITEM(operands, i), *array = NULL;
        Manager *view;
        if (is_number(operand))
            array = Py_NewRef(operand);
        else if ((view = manager_clone(MANAGER(operand))))
            array = export_ndarray(view);
        if (array)
            PyTuple_SET_ITEM(arrays, i, array);
        else
            Py_CLEAR(arrays);
    }
    return arrays;
}

/* Gives None for operands that need more than a kernel. The index is that of the CPU device for a
 * kernel without tensors, or None if the operands have not been through dispatch. */
static PyObject *run_on_host(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (nargs != 4 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "expected a kernel, a tuple, a dict and an index");
    PyObject *kernel = args[0], *operands = args[1], *params = args[2];
    bool is_shortcut = args[3] == Py_None;
    int index = is_shortcut ? 0 : (int)PyLong_AsLong(args[3]);
    double reach = LARGE_BYTES;
    if (index == -1 && PyErr_Occurred())
        return NULL;
    if (!are_plain(operands, &index, &reach) ||
        (is_shortcut && has_number_beside_bfloat16(operands)))
        Py_RETURN_NONE;
    PyObject *arrays = as_arrays(operands);
    if (!arrays)
        return NULL;
    /* Changing the allocator costs as much as a tiny op. A small operand seldom gives a large
     * result, and that is then moved. */
    PyObject *result = reach * WIDEST_ITEM < LARGE_BYTES ? PyObject_Call(kernel, arrays, params)
                                                         : call_aligned(kernel, arrays, params);
    if (result)
        Py_SETREF(result, as_results(result, operands, index));
    drop_keeping_error(arrays);
    return result;
}

/* As np.broadcast_to, which builds an iterator to do this and takes ten times as long. */
static PyObject *broadcast_array(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *array;
    PyObject *extents;
    int64_t given[MAX_DIMS];
    npy_intp shape[MAX_DIMS], strides[MAX_DIMS];
    int ndim;
    if (!PyArg_ParseTuple(args, "O!O", &PyArray_Type, &array, &extents) ||
        (ndim = parse_extents(extents, given)) < 0)
        return NULL;
    int added = ndim - PyArray_NDIM(array);
    bool fits = added >= 0;
    for (int axis = 0; fits && axis < ndim; axis++) {
        npy_intp own = axis < added ? 1 : PyArray_DIM(array, axis - added);
        shape[axis] = (npy_intp)given[axis];
        strides[axis] = own == 1 ? 0 : PyArray_STRIDE(array, axis - added);
        fits = own == 1 || own == shape[axis];
    }
    if (!fits)
        return PyErr_Format(PyExc_ValueError, "it does not broadcast to the shape %R", extents);
    PyObject *view =
        PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array)), ndim,
                             shape, strides, PyArray_DATA(array), 0, NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(array)) < 0)
        Py_CLEAR(view);
    return view;
}

static PyObject *placeholder(PyObject *Py_UNUSED(module), PyObject *args) {
    int64_t shape[MAX_DIMS];
    DLTensor description = {.shape = shape};
    PyTypeObject *type;
    PyObject *extents;
    unsigned int traits;
    if (!PyArg_ParseTuple(args, "O!OO&O&I", &PyType_Type, &type, &extents, convert_dtype,
                          &description.dtype, convert_device, &description.device, &traits) ||
        (description.ndim = parse_extents(extents, shape)) < 0)
        return NULL;
    if (!PyType_IsSubtype(type, &TensorType))
        return PyErr_Format(PyExc_TypeError, "expected a kind of Tensor, not %R", type);
    return tensor_new_of_type(type, manager_new(&description, traits | TRAIT_ABSENT));
}

/* The manager that is replaced stays until the tensor goes: another thread may be reading it. */
static PyObject *fulfil(PyObject *Py_UNUSED(module), PyObject *args) {
    Tensor *tensor;
    Manager *value;
    if (!PyArg_ParseTuple(args, "O!O&", &TensorType, &tensor, convert_manager, &value))
        return NULL;
    if (!(tensor->manager->traits & TRAIT_ABSENT) || tensor->former)
        return PyErr_Format(PyExc_ValueError, "only a placeholder can be fulfilled");
    if (!(value = manager_clone(value)))
        return NULL;
    tensor->former = tensor->manager;
    atomic_thread_fence(memory_order_release);
    tensor->manager = value;
    Py_RETURN_NONE;
}

/* Serial numbers and times come from one counter, so a serial also says when it was given. */
static atomic_ullong last;

static PyObject *tick(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromUnsignedLongLong(++last);
}

static PyObject *serial_of(PyObject *Py_UNUSED(module), PyObject *object) {
    if (!tensor_check(object))
        return PyLong_FromLong(0);
    Tensor *tensor = (Tensor *)object;
    unsigned long long none = 0;
    if (!tensor->serial)
        atomic_compare_exchange_strong(&tensor->serial, &none, ++last);
    return PyLong_FromUnsignedLongLong(tensor->serial);
}

typedef struct {
    unsigned long long address, start, end;
} Span;

/* The bytes between the lowest and the highest element. Too many for packed elements. */
static Span span_of(const Manager *manager) {
    const DLTensor *tensor = DESCRIPTION(manager);
    int64_t item = dtype_itemsize(tensor->dtype);
    int64_t unit = manager->traits & TRAIT_BYTE_STRIDES ? 1 : item;
    unsigned long long address = (uintptr_t)tensor->data + tensor->byte_offset;
    Span span = {address, address, manager->size ? address + (uint64_t)item : address};
    for (int axis = 0; manager->size && axis < tensor->ndim; axis++) {
        int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * unit;
        *(reach < 0 ? &span.start : &span.end) += (uint64_t)reach;
    }
    return span;
}

/* The fields of `dlbridge.eager.memory.Place`. */
static PyObject *place_of(PyObject *Py_UNUSED(module), PyObject *object) {
    Manager *manager;
    if (!convert_manager(object, &manager))
        return NULL;
    const DLTensor *tensor = DESCRIPTION(manager);
    Span own = span_of(manager), block = span_of(manager->root);
    if (own.start < block.start || own.end > block.end)
        block = own;
    return Py_BuildValue("KK(KK)KNNI", own.start, own.end, block.start, block.end, own.address,
                         extents_tuple(tensor->shape, tensor->ndim),
                         extents_tuple(tensor->strides, tensor->ndim), dtype_key(tensor->dtype));
}

static PyObject *is_last_view(PyObject *Py_UNUSED(module), PyObject *object) {
    Manager *manager;
    return convert_manager(object, &manager) ? PyBool_FromLong(manager->root->count == 1) : NULL;
}

static PyMethodDef functions[] = {
    {"run_on_host", METHOD(run_on_host), METH_FASTCALL, NULL},
    {"broadcast_array", broadcast_array, METH_VARARGS, NULL},
    {"placeholder", placeholder, METH_VARARGS, NULL},
    {"fulfil", fulfil, METH_VARARGS, NULL},
    {"serial_of", serial_of, METH_O, NULL},
    {"tick", tick, METH_NOARGS, NULL},
    {"place_of", place_of, METH_O, NULL},
    {"is_last_view", is_last_view, METH_O, NULL},
    {0},
};

int compute_init(PyObject *module) {
    if (PyArray_ImportNumPyAPI() < 0)
        return -1;
    PyDataMem_Handler *standard = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!standard || !(aligning_handler = PyCapsule_New(&aligning, "mem_handler", NULL)))
        return -1;
    plain = &standard->allocator;
    return PyModule_AddFunctions(module, functions);
}
