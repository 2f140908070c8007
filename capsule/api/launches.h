/* The CUDA arrays that native code holds. A kernel is launched on the stream of just one of its
 * arrays, which may come from several frameworks. So those that one thread holds on one device are
 * all put in order on each other's streams. */
#ifndef DLBRIDGE_API_LAUNCHES_H
#define DLBRIDGE_API_LAUNCHES_H

#include "cuda/order.h"

typedef struct Launch Launch;

/* Notes that the memory may be used on `stream` until `launch_end`. Borrows the manager till then.
 */
Launch *launch_begin(Manager *manager, const Stream *stream);

const Stream *launch_stream(const Launch *launch);

/* Needs no GIL. */
void launch_end(Launch *stolen);

#endif
