/* The table behind dlbridge.h: a door to the crossing loop, with native code as the target on the
 * way in, and the array's own framework on the way out. */
#ifndef DLBRIDGE_API_TABLE_H
#define DLBRIDGE_API_TABLE_H

#include "core/interpreter.h"

int api_init(PyObject *module);

#endif
