/* One pass over the indices of a sparse or ragged array in host memory, with no allocation. */
#ifndef DLBRIDGE_INDICES_H
#define DLBRIDGE_INDICES_H

#include "core/interpreter.h"

int indices_init(PyObject *module);

#endif
