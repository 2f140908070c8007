/* Device memory and pinned host memory of our own. */
#ifndef DLBRIDGE_CUDA_STORAGE_H
#define DLBRIDGE_CUDA_STORAGE_H

#include "cuda/order.h"

/* Gives a manager made with TRAIT_ABSENT uninitialised memory on its device, kDLCUDA or
 * kDLCUDAHost, which it then owns. Device memory may be used in the order of `stream`. */
int cuda_storage_attach(Manager *manager, const Stream *stream);

int cuda_storage_init(PyObject *module);

#endif
