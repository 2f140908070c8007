#include "cuda/calls.h"

#include "cuda/release.h"

#define STREAM_NAME "dlbridge.stream"
#define EVENT_NAME "dlbridge.event"

/* Our own streams and events are capsules, whose context is the device. */
static int device_of(PyObject *capsule) {
    return (int)(intptr_t)PyCapsule_GetContext(capsule);
}

static void destroy(void *handle, const char *name, int device) {
    if (cuda_is_forked())
        return;
    if (strcmp(name, STREAM_NAME) == 0)
        stream_destroy(&(Stream){.handle = handle, .device = device});
    else
        event_destroy(&(Event){handle, device});
}

static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    destroy(PyCapsule_GetPointer(capsule, name), name, device_of(capsule));
}

static PyObject *enclose(void *handle, const char *name, int device) {
    PyObject *capsule = PyCapsule_New(handle, name, destroy_capsule);
    if (capsule)
        PyCapsule_SetContext(capsule, (void *)(intptr_t)device);
    else
        destroy(handle, name, device);
    return capsule;
}

/* Parses `device, handle`, and after them what `more` (may be null) is to hold. */
static int parse_stream(PyObject *args, Stream *stream, PyObject **more) {
    int device;
    unsigned long long handle;
    if (!PyArg_ParseTuple(args, more ? "iKO" : "iK", &device, &handle, more) ||
        cuda_open(device) < 0)
        return -1;
    *stream = stream_with_handle((CUstream)(uintptr_t)handle, device);
    return 0;
}

static PyObject *cuda_stream(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    Stream stream;
    if (!PyArg_ParseTuple(args, "i", &device) || cuda_open(device) < 0 ||
        cuda_check(stream_create(&stream, device), "make a stream", device) < 0)
        return NULL;
    return Py_BuildValue("NN", enclose(stream.handle, STREAM_NAME, device),
                         PyLong_FromVoidPtr(stream.handle));
}

static CUresult find_device(Stream *stream) {
    CUcontext context;
    CUresult result = driver.cuStreamGetCtx(stream->handle, &context);
    if (result || (result = driver.cuCtxPushCurrent_v2(context)))
        return result;
    stream->device = cuda_current_device(stream->device);
    return driver.cuCtxPopCurrent_v2(&context);
}

/* The device given is the answer for a default stream, and where there is no driver. */
static PyObject *cuda_stream_device(PyObject *Py_UNUSED(module), PyObject *args) {
    Stream stream;
    CUresult result;
    if (!cuda_is_present())
        return PySequence_GetItem(args, 0);
    if (parse_stream(args, &stream, NULL) < 0)
        return NULL;
    IN_CONTEXT(stream.device, result, find_device(&stream));
    return cuda_check(result, "use this stream", stream.device) < 0
               ? NULL
               : PyLong_FromLong(stream.device);
}

static PyObject *cuda_is_captured(PyObject *Py_UNUSED(module), PyObject *args) {
    Stream stream;
    if (parse_stream(args, &stream, NULL) < 0)
        return NULL;
    return PyBool_FromLong(stream_capture_state(&stream) != NOT_CAPTURED);
}

static PyObject *cuda_record(PyObject *Py_UNUSED(module), PyObject *args) {
    Stream stream;
    Event event;
    if (parse_stream(args, &stream, NULL) < 0 ||
        cuda_check(event_record(&event, &stream), "record an event", stream.device) < 0)
        return NULL;
    return enclose(event.handle, EVENT_NAME, stream.device);
}

/* The event is one of ours, or the handle of another library's. */
static PyObject *cuda_hold_back(PyObject *Py_UNUSED(module), PyObject *args) {
    Stream stream;
    PyObject *given;
    if (parse_stream(args, &stream, &given) < 0)
        return NULL;
    Event event = {PyLong_Check(given) ? PyLong_AsVoidPtr(given)
                                       : PyCapsule_GetPointer(given, EVENT_NAME),
                   stream.device};
    if (PyErr_Occurred() ||
        cuda_check(event_hold_back(event, &stream), "wait for an event", stream.device) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *cuda_is_done(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule;
    int wait;
    if (!PyArg_ParseTuple(args, "Op", &capsule, &wait))
        return NULL;
    Event event = {PyCapsule_GetPointer(capsule, EVENT_NAME), 0};
    if (!event.handle || cuda_open(event.device = device_of(capsule)) < 0)
        return NULL;
    CUresult result;
    Py_BEGIN_ALLOW_THREADS
    result = wait ? event_synchronize(event) : event_query(event);
    Py_END_ALLOW_THREADS
    if (result != CUDA_ERROR_NOT_READY && cuda_check(result, "wait for an event", event.device) < 0)
        return NULL;
    return PyBool_FromLong(result == CUDA_SUCCESS);
}

static PyObject *cuda_collect(PyObject *Py_UNUSED(module), PyObject *wait) {
    release_collect(wait == Py_True);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"cuda_stream", cuda_stream, METH_VARARGS, NULL},
    {"cuda_stream_device", cuda_stream_device, METH_VARARGS, NULL},
    {"cuda_is_captured", cuda_is_captured, METH_VARARGS, NULL},
    {"cuda_record", cuda_record, METH_VARARGS, NULL},
    {"cuda_hold_back", cuda_hold_back, METH_VARARGS, NULL},
    {"cuda_is_done", cuda_is_done, METH_VARARGS, NULL},
    {"cuda_collect", cuda_collect, METH_O, NULL},
    {0},
};

int cuda_calls_init(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
