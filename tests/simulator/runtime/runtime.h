/* A stand-in for libcudart.so.13 over the stand-in driver, written from the public headers. The
 * build gives every function that has no body here one that calls `stand_in_missing`. */
#ifndef STAND_IN_RUNTIME_H
#define STAND_IN_RUNTIME_H

#include <cuda.h>
#include <cuda_runtime_api.h>

extern __thread int stand_in_for_a_framework;

/* Remembers an error for cudaGetLastError. The two APIs number their errors alike. */
cudaError_t stand_in_finish(int result);

/* Makes the first device current on a thread that has none. */
int stand_in_enter(void);

/* Prints the name, and gives cudaErrorNotSupported. */
cudaError_t stand_in_missing(const char *name);

/* The body of a function that is one call to the driver. */
#define BY_DRIVER(call)                                                                            \
    int result = stand_in_enter();                                                                 \
    stand_in_for_a_framework++;                                                                    \
    result = result ? result : (int)(call);                                                        \
    stand_in_for_a_framework--;                                                                    \
    return stand_in_finish(result)

#endif
