/* The work that is pending on CUDA memory. Each root manager may have a record of it: the last work
 * that we queued or were told of, and the streams to which the memory was handed. A new consumer
 * waits for all of that, and so does the memory's release.
 *
 * Device memory with no record is taken to be in use on the legacy default stream. */
#ifndef DLBRIDGE_CUDA_ORDER_H
#define DLBRIDGE_CUDA_ORDER_H

#include "cuda/driver.h"
#include "core/manager.h"

typedef struct {
    CUstream handle; /* never null: the legacy default stream is CU_STREAM_LEGACY */
    int device;
    PyObject *keeper; /* keeps the stream from being destroyed; or null */
} Lane;

/* The memory has just come from a producer, whose work is on `from`, for use on `to`. `from` is
 * null where the producer has itself made `to` wait. */
int order_import(Manager *manager, const Lane *from, const Lane *to);

/* Makes the lane wait for the pending work, and notes that the memory is now in use there. */
int order_hand_over(Manager *manager, const Lane *lane);

/* For new pinned memory: if it is ever exported, its release waits for the devices in use. */
int order_watch_exports(Manager *manager, const Lane *lane);

/* Bracket work of our own: the first makes the lane wait, the second marks the work's end. */
int order_before_work(Manager *manager, const Lane *lane);
int order_after_work(Manager *manager, const Lane *lane);

/* Blocks the thread, without the GIL, until the pending work is done. */
int order_wait(Manager *manager);

/* For a root whose count has reached zero. True if the root was taken over, to be given to
 * `manager_finish` once its work is done. Needs no GIL. */
bool order_defers_release(Manager *root);

/* Frees a record. Needs the GIL. Takes null. */
void order_free(struct Order *order);

/* Releases the deferred roots whose work is done; with `wait`, all of them. */
void order_collect(bool wait);

int cuda_order_init(PyObject *module);

#endif
