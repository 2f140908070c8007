/* A target: a framework's constraints, and its quickest way in. */
#ifndef DLBRIDGE_TARGET_H
#define DLBRIDGE_TARGET_H

#include "rules.h"

typedef enum {
    WAY_CALL,    /* `receive(tensor)` */
    WAY_TENSOR,  /* a Tensor is the result */
    WAY_NDARRAY, /* NumPy's C API */
    WAY_TABLE,   /* the framework's C exchange table */
    WAY_CAPSULE, /* `shortcut[0](legacy_capsule, *shortcut[1:])` on the CPU, else as WAY_CALL */
} Way;

typedef struct {
    PyObject_HEAD
    Constraints constraints;
    Way way;
    const DLPackExchangeAPI *table;
    PyObject *shortcut;
    PyObject *receive;
    PyObject *current_stream; /* `(device_type, device_id) -> stream`, or None */
} Target;

extern PyTypeObject TargetType;

/* The target's array for a manager that `rules_conform` has seen. Steals it, also on failure. */
PyObject *target_deliver(const Target *target, Manager *stolen);

int target_init(PyObject *module);

#endif
