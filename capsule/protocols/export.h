/* A Tensor as a DLPack producer. */
#ifndef DLBRIDGE_EXPORT_H
#define DLBRIDGE_EXPORT_H

#include "core/manager.h"

/* A view that DLPack can describe, for a consumer that will use it on `stream` (may be None). */
Manager *tensor_export(PyObject *tensor, PyObject *stream);

/* Gives Tensor its `__dlpack__` and `__dlpack_device__`. */
int export_init(PyObject *module);

#endif
