/* Any framework's array in native code, with the checks of `dl.to`. For C11 and C++, also under
 * Python's limited API. It links against nothing.
 *
 *     dlb_array x, y;
 *     dlb_spec spec = {.dtype = {kDLFloat, 32, 1}, .device_type = kDLCPU, .flags = DLB_CONTIGUOUS};
 *     if (dlb_borrow(object, &spec, &x) < 0)
 *         return NULL;
 *     int status = dlb_empty(&x, x.tensor.dtype, x.tensor.ndim, x.tensor.shape, &y);
 *     if (status == 0)
 *         kernel(x.tensor.data, y.tensor.data);
 *     dlb_release(&x);
 *     return status < 0 ? NULL : dlb_return(&y);
 *
 * All but `dlb_release` need the GIL. They fail by setting an exception and returning -1 or null,
 * and then leave `out` empty. The memory may be used without the GIL until it is released. */
#ifndef DLBRIDGE_H
#define DLBRIDGE_H

#include <Python.h>

#include "dlbridge_dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The structs below never change, and the table only grows. So an extension runs with any release
 * whose version is at least that of the header it was built with. */
#define DLB_API_VERSION 1
#define DLB_API_CAPSULE "dlbridge._capsule.C_API"

enum {
    DLB_CONTIGUOUS = 1, /* row-major, by a copy if need be */
    DLB_WRITABLE = 2,   /* writes reach the caller's array, or the call is refused */
    DLB_CAST = 4,       /* another dtype is cast; without this, it is an error */
    DLB_NO_COPY = 8,    /* as copy=False */
};

enum { DLB_SCALAR = -1 }; /* as an `ndim`: no axes */

/* What a kernel takes. Zero means any. An array on another type of device is copied there. */
typedef struct {
    DLDataType dtype;
    int32_t device_type;
    uint32_t flags;
    int32_t ndim;
} dlb_spec;

/* An array that is held until `dlb_release` or `dlb_return`. It may be moved by assignment. One
 * that is all zeros is empty. Write to a borrowed one only with DLB_WRITABLE. */
typedef struct dlb_array {
    /* `strides` is never null, and may be zero or negative without DLB_CONTIGUOUS. Elements are
     * aligned, and in the machine's byte order. On the CPU, CUDA and ROCm `byte_offset` is 0. */
    DLTensor tensor;
    /* On CUDA, the cudaStream_t to launch on: the current one of the array's framework. That of any
     * other array which this thread holds on the device will do too. Null on other devices. */
    void *stream;

    void (*release_)(struct dlb_array *);
    void *private_[4];
} dlb_array;

typedef struct {
    uint32_t version;
    /* Version 1. */
    int (*borrow)(PyObject *, const dlb_spec *, dlb_array *);
    int (*empty)(const dlb_array *, DLDataType, int32_t, const int64_t *, dlb_array *);
    int (*adopt)(const dlb_array *, const DLTensor *, void (*)(void *), void *, uint32_t,
                 dlb_array *);
    PyObject *(*give)(dlb_array *);
} dlb_api;

/* Each file that includes this header finds the table at its own first call. */
static inline const dlb_api *dlb_api_(void) {
    static const dlb_api *found;
    if (found)
        return found;
    const dlb_api *api = (const dlb_api *)PyCapsule_Import(DLB_API_CAPSULE, 0);
    if (api && api->version >= DLB_API_VERSION)
        return found = api;
    if (api || PyErr_ExceptionMatches(PyExc_AttributeError))
        PyErr_Format(PyExc_ImportError,
                     "this extension needs version %d of dlbridge's C API, and the installed "
                     "dlbridge has version %d. Upgrade dlbridge.",
                     DLB_API_VERSION, api ? (int)api->version : 0);
    return NULL;
}

static inline void dlb_clear_(dlb_array *array) {
    for (size_t i = 0; i < sizeof *array; i++)
        ((unsigned char *)array)[i] = 0;
}

/* Call it in the module's init, so that a missing or old dlbridge is an ImportError there. */
static inline int dlb_import(void) {
    return dlb_api_() ? 0 : -1;
}

/* Takes whatever `dl.from_dlpack` takes. `spec` may be null. */
static inline int dlb_borrow(PyObject *object, const dlb_spec *spec, dlb_array *out) {
    const dlb_api *api = dlb_api_();
    return api ? api->borrow(object, spec, out) : (dlb_clear_(out), -1);
}

/* A new, row-major, uninitialised array with the device, stream and framework of `like`. If that is
 * null, it is on the CPU, for NumPy. */
static inline int dlb_empty(const dlb_array *like, DLDataType dtype, int32_t ndim,
                            const int64_t *shape, dlb_array *out) {
    const dlb_api *api = dlb_api_();
    return api ? api->empty(like, dtype, ndim, shape, out) : (dlb_clear_(out), -1);
}

/* An array on your own memory, with the stream and framework of `like`, which may be null.
 * `deleter(context)` runs exactly once, also if this fails: on any thread, with or without the GIL,
 * and after the work on the stream. The memory counts as mutable, so JAX, TensorFlow and Arrow get
 * a copy. If you will never write to it again, pass DLB_NO_COPY as `flags`, and else 0. */
static inline int dlb_adopt(const dlb_array *like, const DLTensor *memory, void (*deleter)(void *),
                            void *context, uint32_t flags, dlb_array *out) {
    const dlb_api *api = dlb_api_();
    if (api)
        return api->adopt(like, memory, deleter, context, flags, out);
    if (deleter)
        deleter(context);
    return dlb_clear_(out), -1;
}

/* Leaves the array empty. Safe on any thread, with or without the GIL, with an exception pending,
 * and for an empty array. Work that was launched on its stream need not have finished. It may take
 * the GIL, so do not hold that while you wait for the thread that calls it. */
static inline void dlb_release(dlb_array *array) {
    if (array->release_)
        array->release_(array);
}

/* A new reference to an array of the framework that this one came from, or was made like, on the
 * device that it came from, and in order after the work on its stream. Releases `array`, also if
 * it fails. */
static inline PyObject *dlb_return(dlb_array *array) {
    const dlb_api *api = dlb_api_();
    return api ? api->give(array) : (dlb_release(array), (PyObject *)NULL);
}

#ifdef __cplusplus
}
#endif

#endif
