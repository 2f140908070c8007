/* Which stream a consumer will use, and making it wait. On CUDA we order the work ourselves, by
 * events; on any other device the producer is asked to. */
#ifndef DLBRIDGE_STREAMS_H
#define DLBRIDGE_STREAMS_H

#include "cuda/order.h"
#include "crossing/target.h"

/* Who is going to use a tensor. Both fields are borrowed. */
typedef struct {
    PyObject *stream;     /* the caller's `stream=`, or None */
    const Target *target; /* may be null */
} Consumer;

/* Owns both of its objects, until `stream_clear`. */
typedef struct {
    PyObject *argument; /* as the standard wants it for `__dlpack__(stream=...)` */
    Lane lane;          /* on CUDA; its handle is null where no ordering is wanted */
} Stream;

/* The caller's stream, once checked against the device's rules, else the target's current one,
 * else the device's default. Leaves nothing to clear on failure. */
int stream_resolve(const Consumer *consumer, DLDevice device, Stream *stream);
void stream_clear(Stream *stream);

/* Device memory that `producer.__dlpack__` has just exported, ready on `stream`. */
int stream_note_export(Manager *manager, PyObject *producer, const Stream *stream);

/* CUDA memory that came with no ordering, from the current stream of the table's framework. */
int stream_order_after_table(Manager *manager, const DLPackExchangeAPI *table,
                             const Consumer *consumer);

/* Makes the consumer's stream wait for the work that is pending on the tensor. */
int stream_hand_over(Manager *manager, const Consumer *consumer);

int streams_init(PyObject *module);

#endif
