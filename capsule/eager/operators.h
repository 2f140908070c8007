/* Tensor's operators. Each one calls the entry of its name in a table that the eager core fills,
 * through `set_operators`, when `hooks.operators` is first called. */
#ifndef DLBRIDGE_OPERATORS_H
#define DLBRIDGE_OPERATORS_H

#include "core/interpreter.h"

/* Before the type is made ready. */
int operators_fill_slots(PyObject *module);

/* After: adds the methods and properties that go through the table. */
int operators_init(PyObject *module);

#endif
