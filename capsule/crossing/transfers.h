/* The steps of a crossing that involve a device, for dlbridge/bridge/transfers.py. In each, a
 * target and a `stream=` together name the stream. */
#ifndef DLBRIDGE_TRANSFERS_H
#define DLBRIDGE_TRANSFERS_H

#include "core/interpreter.h"

int transfers_init(PyObject *module);

#endif
