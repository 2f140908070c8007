/* The Tensor type: a manager as a Python object. Higher layers add their own methods to it, and
 * can have it call them through its guard. */
#ifndef DLBRIDGE_TENSOR_H
#define DLBRIDGE_TENSOR_H

#include "core/manager.h"

typedef struct {
    PyObject_HEAD
    Manager *manager; /* one count; never null */
    PyObject *guard;  /* `guard(tensor, purpose)` runs before the memory is touched; or null */
    PyObject *weak_references;
    Manager *former;      /* of a placeholder that has been given its memory; or null */
    atomic_ullong serial; /* an identity that is never reused; 0 until it is asked for */
} Tensor;

extern PyTypeObject TensorType;

static inline bool tensor_check(PyObject *object) {
    return PyObject_TypeCheck(object, &TensorType);
}

/* Steals the manager, also on failure. Passes a null on. */
PyObject *tensor_new(Manager *stolen);
PyObject *tensor_new_of_type(PyTypeObject *type, Manager *stolen);

/* Runs the guard, then gives a view. The purpose is `names.export` or `names.inspect`. */
Manager *tensor_view(PyObject *tensor, PyObject *purpose);

/* Converter for "O&": borrows a Tensor's manager, without running the guard. */
int convert_manager(PyObject *tensor, void *out);

/* Python's `DType` and `Device`. */
PyObject *dtype_object(DLDataType dtype);
PyObject *device_object(DLDevice device);

/* For higher layers, once the type is ready. The methods must last as long as the process. */
int tensor_add_attribute(const char *name, PyObject *stolen);
int tensor_add_methods(PyMethodDef *added);

int tensor_init(PyObject *module);

#endif
