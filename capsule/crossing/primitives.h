/* Making, viewing and copying tensors, for the Python layers. They trust their caller with
 * addresses, so none of them is public. */
#ifndef DLBRIDGE_PRIMITIVES_H
#define DLBRIDGE_PRIMITIVES_H

#include "core/interpreter.h"

int primitives_init(PyObject *module);

#endif
