/* Which stream a consumer will use, and making it wait. On CUDA we order the work ourselves, by
 * events; on any other device the producer is asked to. */
#ifndef DLBRIDGE_CONSUMER_H
#define DLBRIDGE_CONSUMER_H

#include "cuda/order.h"

/* How a framework is asked for its current stream. */
typedef struct {
    PyObject *current;     /* `(device_type, device_id) -> stream` */
    uint32_t device_types; /* a bit for each type of device that it can be asked about */
} StreamFinder;

/* Who is going to use a tensor. Both fields are borrowed. */
typedef struct {
    PyObject *stream;           /* the caller's `stream=`, or None */
    const StreamFinder *finder; /* may be null */
    bool takes_parameters;      /* a tensor that requires grad, while gradients are off */
} Consumer;

/* Owns its argument and its stream's keeper, until `choice_clear`. */
typedef struct {
    PyObject *argument; /* as the standard wants it for `__dlpack__(stream=...)` */
    Stream stream;      /* on CUDA; its handle is null where no ordering is wanted */
} StreamChoice;

/* The caller's stream, once checked against the device's rules, else the framework's current one,
 * else the device's default. Leaves nothing to clear on failure. */
int consumer_choose_stream(const Consumer *consumer, DLDevice device, StreamChoice *choice);
void choice_clear(StreamChoice *choice);

/* Device memory that `producer.__dlpack__` has just exported, ready on the chosen stream. */
int choice_note_export(const StreamChoice *choice, Manager *manager, PyObject *producer);

/* CUDA memory that came with no ordering, and whose producer works on `producer_stream`. */
int consumer_follow(const Consumer *consumer, Manager *manager, PyObject *producer_stream);

/* CUDA memory that its producer has ordered, and will reuse in the order of `producer_stream`. */
int consumer_note_origin(Manager *manager, PyObject *producer_stream);

/* Makes the consumer's stream wait for the work that is pending on the tensor. */
int consumer_hand_over(const Consumer *consumer, Manager *manager);

#endif
