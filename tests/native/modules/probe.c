/* dlbridge.h, call by call. An array is a capsule around a dlb_array. */
#include <dlbridge.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)

static atomic_int deleted;

static void destroy(PyObject *capsule) {
    dlb_array *array = PyCapsule_GetPointer(capsule, NULL);
    dlb_release(array);
    free(array);
}

static PyObject *enclose(int status, const dlb_array *array) {
    if (status < 0)
        return array->release_ ? PyErr_Format(PyExc_SystemError, "it was not left empty") : NULL;
    dlb_array *moved = malloc(sizeof *moved);
    *moved = *array;
    return PyCapsule_New(moved, NULL, destroy);
}

static int convert(PyObject *capsule, void *out) {
    *(dlb_array **)out = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, NULL);
    return !PyErr_Occurred();
}

FUNCTION(borrow) {
    PyObject *object;
    dlb_spec spec;
    dlb_array array;
    if (!PyArg_ParseTuple(args, "O(bbH)iIi", &object, &spec.dtype.code, &spec.dtype.bits,
                          &spec.dtype.lanes, &spec.device_type, &spec.flags, &spec.ndim))
        return NULL;
    return enclose(dlb_borrow(object, &spec, &array), &array);
}

FUNCTION(describe) {
    dlb_array *array;
    if (!PyArg_ParseTuple(args, "O&", convert, &array))
        return NULL;
    const DLTensor *t = &array->tensor;
    Py_ssize_t nbytes = 8 * t->ndim;
    return Py_BuildValue("Ny#y#(BBH)(ii)N", PyLong_FromVoidPtr((char *)t->data + t->byte_offset),
                         t->shape, nbytes, t->strides, nbytes, t->dtype.code, t->dtype.bits,
                         t->dtype.lanes, t->device.device_type, t->device.device_id,
                         PyLong_FromVoidPtr(array->stream));
}

FUNCTION(empty) {
    dlb_array *like, array;
    DLDataType dtype = {0, 0, 1};
    long long length;
    if (!PyArg_ParseTuple(args, "O&(bb)L", convert, &like, &dtype.code, &dtype.bits, &length))
        return NULL;
    return enclose(dlb_empty(like, dtype, 1, &(int64_t){length}, &array), &array);
}

static void count_deletion(void *Py_UNUSED(context)) {
    deleted++;
}

FUNCTION(adopt) {
    dlb_array *like, array;
    unsigned long long address;
    long long length;
    unsigned flags;
    if (!PyArg_ParseTuple(args, "O&KLI", convert, &like, &address, &length, &flags))
        return NULL;
    DLDevice device = like ? like->tensor.device : (DLDevice){kDLCPU, 0};
    DLTensor memory = {(void *)address, device, 1, {kDLFloat, 32, 1}, &(int64_t){length}, NULL, 0};
    return enclose(dlb_adopt(like, &memory, count_deletion, NULL, flags, &array), &array);
}

FUNCTION(deletions) {
    return PyArg_ParseTuple(args, "") ? PyLong_FromLong(deleted) : NULL;
}

FUNCTION(give) {
    dlb_array *array;
    return PyArg_ParseTuple(args, "O&", convert, &array) ? dlb_return(array) : NULL;
}

static void *release(void *array) {
    dlb_release(array);
    return NULL;
}

FUNCTION(release_on_a_new_thread) {
    dlb_array *array;
    pthread_t thread;
    if (!PyArg_ParseTuple(args, "O&", convert, &array))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    pthread_create(&thread, NULL, release, array);
    pthread_join(thread, NULL);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *touch(PyObject *Py_UNUSED(module), PyObject *object) {
    dlb_array array;
    if (dlb_borrow(object, NULL, &array) < 0)
        return NULL;
    dlb_release(&array);
    Py_RETURN_NONE;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef functions[] = {
    ENTRY(borrow),
    ENTRY(describe),
    ENTRY(empty),
    ENTRY(adopt),
    ENTRY(deletions),
    ENTRY(give),
    ENTRY(release_on_a_new_thread),
    {"touch", touch, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "probe",
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit_probe(void) {
    return dlb_import() < 0 ? NULL : PyModule_Create(&definition);
}
