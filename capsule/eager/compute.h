/* What the eager core needs of C: running a NumPy kernel on tensors, and tensors whose memory comes
 * later or never. */
#ifndef DLBRIDGE_COMPUTE_H
#define DLBRIDGE_COMPUTE_H

#include "core/interpreter.h"

int compute_init(PyObject *module);

#endif
