/* `to` and `from_dlpack`, which share and make plain copies in C and leave all else to Python, and
 * the steps of a crossing one by one for Python's use. */
#ifndef DLBRIDGE_CROSSING_H
#define DLBRIDGE_CROSSING_H

#include "core/interpreter.h"

int crossing_init(PyObject *module);

#endif
