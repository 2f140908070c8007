#include "cuda/calls.h"

#include "cuda/storage.h"
#include "cuda/streams.h"
#include "core/tensor.h"

#define STREAM_NAME "dlbridge.stream"
#define EVENT_NAME "dlbridge.event"

/* Our own work needs a stream, so "no ordering" means the default one. */
static int work_stream(const Consumer *consumer, int device, Stream *stream) {
    if (cuda_open(device) < 0 || stream_resolve(consumer, (DLDevice){kDLCUDA, device}, stream) < 0)
        return -1;
    if (!stream->lane.handle)
        stream->lane.handle = CU_STREAM_LEGACY;
    return 0;
}

static PyObject *cuda_empty(PyObject *Py_UNUSED(module), PyObject *args) {
    int64_t shape[MAX_DIMS];
    DLTensor description = {.shape = shape};
    PyObject *extents;
    int packed;
    Consumer consumer;
    Stream stream;
    if (!PyArg_ParseTuple(args, "OO&pO&O!O", &extents, convert_dtype, &description.dtype, &packed,
                          convert_device, &description.device, &TargetType, &consumer.target,
                          &consumer.stream) ||
        (description.ndim = parse_extents(extents, shape)) < 0 ||
        work_stream(&consumer, description.device.device_id, &stream) < 0)
        return NULL;
    if (description.device.device_type == kDLCUDAHost)
        description.device.device_id = 0;
    Manager *manager = manager_new(&description, TRAIT_ABSENT | (packed ? TRAIT_PACKED : 0));
    if (manager && cuda_storage_attach(manager, &stream.lane) < 0) {
        manager_release(manager);
        manager = NULL;
    }
    stream_clear(&stream);
    return tensor_new(manager);
}

static CUresult queue_copy(const DLTensor *to, const DLTensor *from, size_t nbytes,
                           CUstream stream) {
    CUdeviceptr a = (uintptr_t)to->data, b = (uintptr_t)from->data;
    if (device_is_host(from->device))
        return driver.cuMemcpyHtoDAsync_v2(a, from->data, nbytes, stream);
    if (device_is_host(to->device))
        return driver.cuMemcpyDtoHAsync_v2(to->data, b, nbytes, stream);
    if (to->device.device_id == from->device.device_id)
        return driver.cuMemcpyDtoDAsync_v2(a, b, nbytes, stream);
    return driver.cuMemcpyPeerAsync(a, cuda_context(to->device.device_id), b,
                                    cuda_context(from->device.device_id), nbytes, stream);
}

static int transfer(Manager *to, Manager *from, const Lane *lane) {
    if (order_before_work(to, lane) < 0 || order_before_work(from, lane) < 0)
        return -1;
    CUresult result;
    Py_BEGIN_ALLOW_THREADS /* with pageable memory, the call itself may wait */
    IN_CONTEXT(
        lane->device, result,
        queue_copy(DESCRIPTION(to), DESCRIPTION(from), (size_t)manager_nbytes(to), lane->handle));
    Py_END_ALLOW_THREADS
    if (cuda_check(result, "copy", lane->device) < 0)
        return -1;
    return order_after_work(to, lane) < 0 ? -1 : order_after_work(from, lane);
}

static PyObject *cuda_transfer(PyObject *Py_UNUSED(module), PyObject *args) {
    Manager *to, *from;
    Consumer consumer;
    if (!PyArg_ParseTuple(args, "O&O&O!O", convert_manager, &to, convert_manager, &from,
                          &TargetType, &consumer.target, &consumer.stream))
        return NULL;
    DLDevice a = DESCRIPTION(to)->device, b = DESCRIPTION(from)->device;
    DLDevice gpu = device_is_cuda(a) ? a : b, other = device_is_cuda(a) ? b : a;
    if (manager_nbytes(to) != manager_nbytes(from) || !device_is_cuda(gpu) ||
        !(device_is_cuda(other) || device_is_host(other)))
        return PyErr_Format(PyExc_ValueError, "a transfer needs CUDA and blocks of one size");
    Stream stream;
    if (work_stream(&consumer, gpu.device_id, &stream) < 0)
        return NULL;
    int status = to->size > 0 ? transfer(to, from, &stream.lane) : 0;
    stream_clear(&stream);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *wait_for(PyObject *Py_UNUSED(module), PyObject *tensor) {
    Manager *manager;
    if (!convert_manager(tensor, &manager) || order_wait(manager) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *cuda_collect(PyObject *Py_UNUSED(module), PyObject *wait) {
    order_collect(wait == Py_True);
    Py_RETURN_NONE;
}

/* A stream or an event in a capsule, whose context is the device. */
static int device_of(PyObject *capsule) {
    return (int)(intptr_t)PyCapsule_GetContext(capsule);
}

static void destroy(void *handle, const char *name, int device) {
    CUresult ignored;
    if (!cuda_is_forked())
        IN_CONTEXT(device, ignored,
                   strcmp(name, STREAM_NAME) ? driver.cuEventDestroy_v2(handle)
                                             : driver.cuStreamDestroy_v2(handle));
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

static PyObject *cuda_stream(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    CUstream handle;
    CUresult result;
    if (!PyArg_ParseTuple(args, "i", &device) || cuda_open(device) < 0)
        return NULL;
    IN_CONTEXT(device, result, driver.cuStreamCreate(&handle, CU_STREAM_NON_BLOCKING));
    if (cuda_check(result, "make a stream", device) < 0)
        return NULL;
    return Py_BuildValue("NK", enclose(handle, STREAM_NAME, device),
                         (CUdeviceptr)(uintptr_t)handle);
}

static PyObject *cuda_record(PyObject *Py_UNUSED(module), PyObject *args) {
    int device;
    unsigned long long stream;
    Event event;
    if (!PyArg_ParseTuple(args, "iK", &device, &stream) || cuda_open(device) < 0 ||
        cuda_check(event_record(&event, device, (CUstream)(uintptr_t)stream), "record an event",
                   device) < 0)
        return NULL;
    return enclose(event.handle, EVENT_NAME, device);
}

static int convert_event(PyObject *capsule, void *out) {
    Event *event = out;
    event->handle = PyCapsule_GetPointer(capsule, EVENT_NAME);
    return event->handle && cuda_open(event->device = device_of(capsule)) == 0;
}

static PyObject *cuda_hold_back(PyObject *Py_UNUSED(module), PyObject *args) {
    Event event;
    int device;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "O&iK", convert_event, &event, &device, &stream) ||
        cuda_open(device) < 0 ||
        cuda_check(event_hold_back(event, device, (CUstream)(uintptr_t)stream), "order streams",
                   device) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *cuda_is_done(PyObject *Py_UNUSED(module), PyObject *args) {
    Event event;
    int wait;
    CUresult result;
    if (!PyArg_ParseTuple(args, "O&p", convert_event, &event, &wait))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    result = wait ? event_synchronize(event) : event_query(event);
    Py_END_ALLOW_THREADS
    if (result != CUDA_ERROR_NOT_READY && cuda_check(result, "wait for an event", event.device) < 0)
        return NULL;
    return PyBool_FromLong(result == CUDA_SUCCESS);
}

static PyMethodDef functions[] = {
    {"cuda_empty", cuda_empty, METH_VARARGS, NULL},
    {"cuda_transfer", cuda_transfer, METH_VARARGS, NULL},
    {"wait_for", wait_for, METH_O, NULL},
    {"cuda_collect", cuda_collect, METH_O, NULL},
    {"cuda_stream", cuda_stream, METH_VARARGS, NULL},
    {"cuda_record", cuda_record, METH_VARARGS, NULL},
    {"cuda_hold_back", cuda_hold_back, METH_VARARGS, NULL},
    {"cuda_is_done", cuda_is_done, METH_VARARGS, NULL},
    {0},
};

int cuda_calls_init(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
