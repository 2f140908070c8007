/* The buffer protocol, as a source. */
#ifndef DLBRIDGE_BUFFER_H
#define DLBRIDGE_BUFFER_H

#include "core/manager.h"

/* A manager that holds a buffer of `object`, whose items must be plain numbers. */
Manager *import_buffer(PyObject *object);

/* Reads a `struct` format of one number. Adds TRAIT_SWAPPED to `traits` where it applies. */
bool buffer_parse_format(const char *format, int64_t itemsize, DLDataType *dtype, uint32_t *traits);

#endif
