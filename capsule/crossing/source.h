/* A source: how the objects of one type are read. Python decides, once for each type. */
#ifndef DLBRIDGE_SOURCE_H
#define DLBRIDGE_SOURCE_H

#include "protocols/consumer.h"

typedef enum {
    ROUTE_PYTHON,   /* none in C: containers, Arrow data and the rest; `helper` may read it */
    ROUTE_TENSOR,   /* our own */
    ROUTE_NDARRAY,  /* NumPy's C API */
    ROUTE_PYTORCH,  /* the table and `helper`; see pytorch.h */
    ROUTE_TABLE,    /* the C exchange table */
    ROUTE_BUFFER,   /* the buffer protocol */
    ROUTE_CALL,     /* `helper(object)` gives a capsule, or None to leave it to Python */
    ROUTE_PROTOCOL, /* `__dlpack__` */
} Route;

typedef enum {
    ROLE_ARRAY,     /* or anything else that has to be read to find out */
    ROLE_VALUE,     /* never an array: it passes through */
    ROLE_CONTAINER, /* never an array: it is walked */
    ROLE_VARIABLE,  /* it stands for `helper(object)` */
} Role;

typedef struct {
    PyObject_HEAD
    PyObject *arguments; /* owns the objects below, which are None where they do not apply */
    Role role;
    Route route;
    const DLPackExchangeAPI *table;
    PyObject *helper;
    PyObject *when;            /* the route applies only while `when()` is True */
    PyObject *kind_of, *kinds; /* and only if `kind_of(object) in kinds` */
    /* `(object, index) -> stream`: the CUDA stream that its library works on, and in whose order it
     * reuses memory. A route that orders nothing itself takes the pending work to be there. */
    PyObject *stream_of;
    PyObject *reuses_there; /* `(object, stream) -> bool`, if the latter is not always so */
    PyObject *home;         /* the Target that these objects belong to */
    PyObject
        *detached;  /* `(object) -> view` that autodiff does not follow, or None if it does not */
    PyObject *keep; /* `(object)`: stops it from freeing host memory that is being shared */
    bool immutable; /* by convention, whatever the export says */
    bool needs_stream; /* its `__dlpack__` blocks the host unless it is given a stream */
    bool trusted;      /* its export is known to keep the memory alive */
    bool declines;     /* where the route fails, Python knows another or a better message */
} Source;

Source *source_for(PyObject *object);

/* Has Python decide again, for every type. */
void source_forget(void);

/* Reads an object, in order on the consumer's stream. Null with no exception leaves it to Python.
 */
Manager *source_read(const Source *source, PyObject *object, const Consumer *consumer);

/* Called before memory that was read from `object` is shared. Reading alone changes nothing. */
int source_keep(const Source *source, PyObject *object, Manager *manager);

/* For an ndarray or a buffer that is read-only: notes if nothing else can write to it either. */
int source_note_immutable(PyObject *object, Manager *manager);

int source_init(PyObject *module);

#endif
