/* NumPy arrays, in and out, through NumPy's C API. */
#ifndef DLBRIDGE_NDARRAY_H
#define DLBRIDGE_NDARRAY_H

#include "core/manager.h"

/* `array` must be an ndarray. Null with no exception means that DLPack has no such dtype. */
Manager *import_ndarray(PyObject *array);

/* The array that owns this one's memory, or else the object that lends it; or null. Borrowed. Any
 * other object, or null, is given back. */
PyObject *ndarray_owner(PyObject *array);

/* For a manager that was just imported: stops the array's owner from freeing the memory. */
int ndarray_keep_memory(Manager *manager);

/* An ndarray that takes over the manager, also on failure. The memory must be the host's. */
PyObject *export_ndarray(Manager *stolen);

bool is_ndarray(PyObject *object);
bool is_numpy_dtype(PyObject *object);

/* A manager with no owner yet, from a description whose strides count bytes. They are overwritten
 * with counts of elements where that is possible. */
Manager *manager_from_byte_strides(DLTensor *description, uint32_t traits);

int ndarray_init(PyObject *module);

#endif
