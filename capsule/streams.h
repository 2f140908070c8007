/* Stream order for device memory. */
#ifndef DLBRIDGE_STREAMS_H
#define DLBRIDGE_STREAMS_H

#include "target.h"

/* Who is going to use a tensor. Both fields are borrowed. */
typedef struct {
    PyObject *stream;     /* the caller's `stream=`, or None */
    const Target *target; /* may be null */
} Consumer;

/* The `stream` argument that the standard wants for this consumer on this device: the caller's,
 * once checked against the device's rules, else the target's current one, else None. */
PyObject *stream_for(const Consumer *consumer, DLDevice device);

/* Notes that `producer` has just exported this device memory, ready on `stream`. */
int stream_note_import(Manager *manager, PyObject *producer, PyObject *stream);

/* Makes the consumer's stream wait for the work that is pending on the tensor. */
int stream_hand_over(Manager *manager, const Consumer *consumer);

#endif
