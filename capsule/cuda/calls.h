/* Streams and events for dlbridge/streams.py. */
#ifndef DLBRIDGE_CUDA_CALLS_H
#define DLBRIDGE_CUDA_CALLS_H

#include "core/interpreter.h"

int cuda_calls_init(PyObject *module);

#endif
