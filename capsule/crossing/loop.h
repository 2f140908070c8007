/* The crossing loop. For each array of a call: read it, in order on the consumer's stream; decide;
 * share or copy; deliver. Python supplies single steps, and never starts the call again. */
#ifndef DLBRIDGE_LOOP_H
#define DLBRIDGE_LOOP_H

#include "crossing/call.h"
#include "crossing/walk.h"

/* Start it with `loop_for`, and set what else applies. It borrows `call`, `observer` and `copier`.
 */
typedef struct {
    Walk walk;
    Call *call;
    bool one_array;     /* containers are not walked, and a table is refused */
    PyObject *observer; /* `(decision, path)`. With one, the loop stops after deciding. */
    PyObject *copier;   /* `(x, decision)`, in place of the usual copy */
    PyObject *prefix;   /* of every path */
    Py_ssize_t arrays;  /* how many were found */
    PyObject *keys;     /* a set of those that were met, for a `dtype=` by key */
    DLDevice origin;    /* where the last of them was */
    PyObject *copies;   /* by the view that they were made of */
} Loop;

Loop loop_for(Call *call);

/* These two finish the loop, also on failure. The second starts from what Python has read. */
PyObject *loop_run(Loop *loop, PyObject *x);
PyObject *loop_run_on_reading(Loop *loop, PyObject *reading);

/* The `Decision` for a reading, with nothing done about it. */
PyObject *loop_decide(Call *call, PyObject *reading);

#endif
