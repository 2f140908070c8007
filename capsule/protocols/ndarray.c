#include "protocols/ndarray.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include "core/storage.h"

/* Set on the results of np.broadcast_arrays, which NumPy itself exports as read-only. */
#define NPY_ARRAY_WARN_ON_WRITE (1u << 31)

/* Filled by Python, because ml_dtypes gets its type numbers at run time. Its types are added only
 * when a look-up first fails, since importing it takes longer than all the rest. */
static struct {
    PyArray_Descr *descr;
    int type_number;
    DLDataType dtype;
} dtypes[64];
static _Atomic size_t dtype_count;

/* These two give COUNT(dtypes) for what is not in the table. */
static size_t place_of_type(int type_number) {
    size_t count = dtype_count;
    for (size_t place = 0; place < count; place++)
        if (dtypes[place].type_number == type_number)
            return place;
    return COUNT(dtypes);
}

static size_t place_of_dtype(DLDataType dtype) {
    size_t count = dtype_count;
    for (size_t place = 0; place < count; place++)
        if (dtype_equal(dtypes[place].dtype, dtype))
            return place;
    return COUNT(dtypes);
}

static bool load_more_dtypes(void) {
    PyObject *result = PyObject_CallNoArgs(hooks.more_dtypes);
    Py_XDECREF(result);
    return result != NULL;
}

static PyObject *add_numpy_dtype(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArray_Descr *descr;
    DLDataType dtype;
    if (!PyArg_ParseTuple(args, "O!O&", &PyArrayDescr_Type, &descr, convert_dtype, &dtype))
        return NULL;
    if (place_of_type(descr->type_num) < dtype_count)
        Py_RETURN_NONE;
    if (dtype_count == COUNT(dtypes))
        return PyErr_Format(PyExc_OverflowError, "the table of NumPy dtypes is full");
    dtypes[dtype_count].descr = (PyArray_Descr *)Py_NewRef(descr);
    dtypes[dtype_count].type_number = descr->type_num;
    dtypes[dtype_count].dtype = dtype;
    dtype_count++;
    Py_RETURN_NONE;
}

bool is_ndarray(PyObject *object) {
    return PyArray_Check(object);
}

bool is_numpy_dtype(PyObject *object) {
    return PyArray_DescrCheck(object);
}

Manager *manager_from_byte_strides(DLTensor *description, uint32_t traits) {
    int64_t item = dtype_itemsize(description->dtype);
    int shift = 0; /* every item size of NumPy's and of the buffer protocol's is a power of two */
    while (INT64_C(1) << shift < item)
        shift++;
    for (int axis = 0; axis < description->ndim; axis++)
        if (description->strides[axis] & (item - 1) && description->shape[axis] > 1)
            return manager_new(description, traits | TRAIT_BYTE_STRIDES);
    for (int axis = 0; axis < description->ndim; axis++)
        description->strides[axis] =
            Py_ARITHMETIC_RIGHT_SHIFT(int64_t, description->strides[axis], shift);
    return manager_new(description, traits);
}

/* The `base` of an array that we made. */
typedef struct {
    PyObject_HEAD
    DLManagedTensorVersioned *managed;
} Base;

static void destroy_base(PyObject *base) {
    DLManagedTensorVersioned *managed = ((Base *)base)->managed;
    PyObject_Free(base);
    managed->deleter(managed);
}

static PyTypeObject BaseType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlbridge._capsule.Memory",
    .tp_basicsize = sizeof(Base),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = destroy_base,
};

PyObject *ndarray_owner(PyObject *array) {
    while (array && PyArray_Check(array) &&
           !PyArray_CHKFLAGS((PyArrayObject *)array, NPY_ARRAY_OWNDATA))
        array = PyArray_BASE((PyArrayObject *)array);
    return array;
}

/* The manager (borrowed) that keeps this array's memory alive, if the array came from us. */
static Manager *manager_under(PyObject *array) {
    PyObject *base = ndarray_owner(array);
    bool is_ours = base && Py_IS_TYPE(base, &BaseType);
    return is_ours ? manager_behind_versioned(((Base *)base)->managed) : NULL;
}

/* Holding an array does not hold its memory. But NumPy resizes no array that has a weak reference,
 * and a mapping cannot be closed while its buffer is out. */
int ndarray_keep_memory(Manager *manager) {
    PyObject *array = manager->root == manager ? manager_owning_object(manager) : NULL;
    PyObject *owner = array ? ndarray_owner(array) : NULL;
    while (owner && strcmp(Py_TYPE(owner)->tp_name, "DummyArray") == 0) { /* from as_strided */
        PyObject *base = PyObject_GetAttrString(owner, "base");
        if (!base)
            return -1;
        owner = PyArray_Check(base) ? ndarray_owner(base) : NULL;
        Py_DECREF(base); /* which the stand-in holds */
    }
    if (owner && PyArray_Check(owner))
        manager->producer = PyWeakref_NewRef(owner, NULL);
    else if (owner && PyObject_CheckBuffer(owner))
        manager->producer = PyMemoryView_FromObject(owner);
    else
        return 0;
    if (manager->producer || PyErr_ExceptionMatches(PyExc_MemoryError))
        return manager->producer ? 0 : -1;
    if (PyErr_ExceptionMatches(PyExc_ValueError))
        return blame_producer(array), -1; /* it has been closed already */
    PyErr_Clear();                        /* its type has a buffer, but not for this data */
    return 0;
}

Manager *import_ndarray(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    size_t known = place_of_type(PyArray_TYPE(array));
    if (known == COUNT(dtypes) && PyArray_ISUSERDEF(array) && load_more_dtypes())
        known = place_of_type(PyArray_TYPE(array));
    if (known == COUNT(dtypes))
        return NULL;

    int64_t shape[MAX_DIMS], strides[MAX_DIMS];
    DLTensor description = {PyArray_DATA(array),
                            {kDLCPU, 0},
                            PyArray_NDIM(array),
                            dtypes[known].dtype,
                            shape,
                            strides,
                            0};
    for (int axis = 0; axis < description.ndim; axis++) {
        shape[axis] = PyArray_DIM(array, axis);
        strides[axis] = PyArray_STRIDE(array, axis);
    }
    uint32_t traits = 0;
    if (!PyArray_ISWRITEABLE(array) || (unsigned)PyArray_FLAGS(array) & NPY_ARRAY_WARN_ON_WRITE)
        traits |= TRAIT_PROTECTED;
    if (PyArray_ISBYTESWAPPED(array) && PyArray_ITEMSIZE(array) > 1)
        traits |= TRAIT_SWAPPED;

    Manager *manager = manager_from_byte_strides(&description, traits);
    if (!manager)
        return NULL;
    Manager *ours = manager_under(object);
    if (ours) {
        manager_share_root(manager, ours);
        manager->traits |= ours->traits & TRAIT_IMMUTABLE;
    } else {
        manager_own_object(manager, object);
    }
    return manager;
}

static PyObject *new_array(const Manager *manager) {
    const DLTensor *tensor = DESCRIPTION(manager);
    size_t known = place_of_dtype(tensor->dtype);
    if (known == COUNT(dtypes)) {
        if (!load_more_dtypes())
            return NULL;
        known = place_of_dtype(tensor->dtype);
    }
    if (known == COUNT(dtypes) || !device_is_host(tensor->device) ||
        manager->traits & (TRAIT_PACKED | TRAIT_ABSENT | (TRAITS_RAW & ~TRAIT_BYTE_STRIDES)))
        return PyErr_Format(hooks.ExchangeError, "NumPy cannot view this tensor as it is. Use "
                                                 "dl.to(x, 'numpy'), which says why.");

    npy_intp shape[MAX_DIMS], strides[MAX_DIMS];
    int64_t unit = manager->traits & TRAIT_BYTE_STRIDES ? 1 : dtype_itemsize(tensor->dtype);
    for (int axis = 0; axis < tensor->ndim; axis++) {
        shape[axis] = (npy_intp)tensor->shape[axis];
        strides[axis] = (npy_intp)(tensor->strides[axis] * unit);
    }
    void *data = tensor->data ? tensor->data : storage_nothing; /* or NumPy would allocate */
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtypes[known].descr),
                                tensor->ndim, shape, strides, data,
                                manager->traits & TRAITS_READ_ONLY ? 0 : NPY_ARRAY_WRITEABLE, NULL);
}

PyObject *export_ndarray(Manager *stolen) {
    DLManagedTensorVersioned *managed = manager_as_versioned(stolen, 0);
    PyObject *array = new_array(stolen);
    Base *base = array ? PyObject_New(Base, &BaseType) : NULL;
    if (base)
        base->managed = managed;
    else
        managed->deleter(managed);
    if (!base || PyArray_SetBaseObject((PyArrayObject *)array, (PyObject *)base) < 0)
        Py_CLEAR(array);
    return array;
}

static PyMethodDef functions[] = {
    {"add_numpy_dtype", add_numpy_dtype, METH_VARARGS, NULL},
    {0},
};

int ndarray_init(PyObject *module) {
    if (PyArray_ImportNumPyAPI() < 0 || PyType_Ready(&BaseType) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
