/* The CUDA driver, loaded at first use, and each device's primary context. Functions that return a
 * CUresult need no GIL and set no exception; `cuda_check` turns their result into one. */
#ifndef DLBRIDGE_CUDA_DRIVER_H
#define DLBRIDGE_CUDA_DRIVER_H

#include "core/interpreter.h"

#include "cuda/abi.h"

#define MAX_DEVICES 64

#define AS_POINTER(name, ...) CUresult (*name)(__VA_ARGS__);
extern struct Driver {
    CUDA_REQUIRED(AS_POINTER)
    CUDA_OPTIONAL(AS_POINTER)
} driver;

/* Whether there is a driver with a device. Sets no exception. */
bool cuda_is_present(void);

/* Whether this process was forked from one that had started CUDA. No call may be made then. */
bool cuda_is_forked(void);

/* Makes a device ready for the functions below, or raises the reason why it cannot be used. */
int cuda_open(int device);

/* Raises unless `result` is success. `doing` completes "cannot ...". */
int cuda_check(CUresult result, const char *doing, int device);

CUcontext cuda_context(int device);
bool cuda_has_pools(int device);

/* Evaluates `call` with the device's context current, and leaves the thread's own as it was. */
#define IN_CONTEXT(device, result, call)                                                           \
    do {                                                                                           \
        CUcontext popped;                                                                          \
        if (((result) = driver.cuCtxPushCurrent_v2(cuda_context(device))) == CUDA_SUCCESS) {       \
            (result) = (call);                                                                     \
            driver.cuCtxPopCurrent_v2(&popped);                                                    \
        }                                                                                          \
    } while (0)

/* A point in a device's work. The holder gives it to `event_destroy`, which takes an empty one. */
typedef struct {
    CUevent handle;
    int device;
} Event;

/* Marks all that is queued on `stream`, or on the whole device if `stream` is null. */
CUresult event_record(Event *event, int device, CUstream stream);
CUresult event_hold_back(Event event, int device, CUstream stream); /* the stream waits */
CUresult event_synchronize(Event event);                            /* the thread waits */
CUresult event_query(Event event);
void event_destroy(Event *event);

/* Runs `last_words`, then releases the contexts, once the interpreter is gone. */
void cuda_at_exit(void (*last_words)(void));

int cuda_driver_init(PyObject *module);

#endif
