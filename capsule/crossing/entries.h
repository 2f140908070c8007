/* The ways into the loop: `to`, `from_dlpack` and `asarray`, and those for the rest of the package.
 */
#ifndef DLBRIDGE_ENTRIES_H
#define DLBRIDGE_ENTRIES_H

#include "core/interpreter.h"

int entries_init(PyObject *module);

#endif
