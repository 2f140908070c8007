/* DLPack structs and capsules, in and out. */
#ifndef DLBRIDGE_CAPSULES_H
#define DLBRIDGE_CAPSULES_H

#include "core/manager.h"

/* A manager for a versioned struct, whose deleter runs exactly once, also on failure. */
Manager *import_versioned(DLManagedTensorVersioned *stolen);

/* A manager for a capsule, which is marked as used only on success. */
Manager *import_capsule(PyObject *capsule);

/* Describes a capsule and leaves it unused. The result is good only while nobody takes it. */
Manager *peek_capsule(PyObject *capsule);

/* Calls `producer.__dlpack__` and imports the result. `stream` and `dl_device` may be None. */
Manager *import_protocol(PyObject *producer, PyObject *stream, PyObject *dl_device);

/* Imports what `producer` returned from an export, where null means that it raised. */
Manager *import_result(PyObject *producer, PyObject *stolen);

/* Capsules that take over the manager, also on failure. */
PyObject *export_versioned(Manager *stolen, uint64_t extra_flags);
PyObject *export_legacy(Manager *stolen);

int capsules_init(PyObject *module);

#endif
