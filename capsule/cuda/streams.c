#include "cuda/streams.h"

#include "protocols/capsules.h"
#include "core/tensor.h"

static const char *stream_fault(DLDevice device, long long stream) {
    if (device_is_host(device))
        return "host memory has no streams. Leave stream= out";
    if (stream < -1)
        return "a stream is a handle, or -1 for no ordering";
    if (device_is_cuda(device) && stream == 0)
        return "on CUDA it is ambiguous. Pass 1 for the legacy default stream, or 2 for the "
               "per-thread one";
    if (device.device_type == kDLROCM && (stream == 1 || stream == 2))
        return "ROCm has no such stream. Pass 0 for its default stream";
    return NULL;
}

static int take_number(PyObject *number, DLDevice device, Stream *stream) {
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    const char *fault = stream_fault(device, overflow ? -2 : value);
    if (fault) {
        PyErr_Format(hooks.ArgumentError, "cannot use stream=%R: %s.", number, fault);
        return -1;
    }
    stream->argument = Py_NewRef(number);
    stream->lane.handle = value == -1 ? NULL : (CUstream)(uintptr_t)value;
    return 0;
}

/* A framework's stream object. Python knows their kinds, and which keep their stream alive. */
static int take_object(PyObject *object, DLDevice device, Stream *stream) {
    PyObject *number, *answer = PyObject_CallFunction(hooks.stream_handle, "Oii", object,
                                                      device.device_type, device.device_id);
    int lasting, status = -1;
    if (answer &&
        PyArg_ParseTuple(answer, "O!ip", &PyLong_Type, &number, &stream->lane.device, &lasting))
        status = take_number(number, device, stream);
    if (status == 0 && lasting)
        stream->lane.keeper = Py_NewRef(object);
    Py_XDECREF(answer);
    return status;
}

static int ask_table(const DLPackExchangeAPI *table, DLDevice device, CUstream *handle) {
    void *current = NULL;
    int status = table->current_work_stream(kDLCUDA, device.device_id, &current);
    *handle = current ? current : CU_STREAM_LEGACY;
    return status == 0 ? 0 : -1;
}

static PyObject *current_stream(const Target *target, DLDevice device) {
    if (!target || target->current_stream == Py_None ||
        !rules_keep_device(&target->constraints, device))
        Py_RETURN_NONE;
    /* The first call goes through Python, where the framework starts its own use of CUDA. */
    if (target->table && device_is_cuda(device) && target->has_started_cuda) {
        CUstream handle;
        return ask_table(target->table, device, &handle) < 0 ? NULL : PyLong_FromVoidPtr(handle);
    }
    PyObject *stream =
        PyObject_CallFunction(target->current_stream, "ii", device.device_type, device.device_id);
    if (stream && device_is_cuda(device))
        ((Target *)target)->has_started_cuda = true;
    return stream;
}

int stream_resolve(const Consumer *consumer, DLDevice device, Stream *stream) {
    *stream = (Stream){NULL, {CU_STREAM_LEGACY, device.device_id, NULL}};
    bool numbered = device_is_cuda(device) || device.device_type == kDLROCM;
    PyObject *given = consumer->stream == Py_None && numbered
                          ? current_stream(consumer->target, device)
                          : Py_NewRef(consumer->stream);
    if (!given)
        return -1;
    /* Other devices have their own rules: oneAPI passes a queue object, for one. */
    if (given == Py_None || (!numbered && !device_is_host(device))) {
        stream->argument = given;
        return 0;
    }
    int status = PyLong_Check(given) && !PyBool_Check(given) ? take_number(given, device, stream)
                                                             : take_object(given, device, stream);
    Py_DECREF(given);
    return status;
}

void stream_clear(Stream *stream) {
    Py_CLEAR(stream->argument);
    Py_CLEAR(stream->lane.keeper);
}

static bool we_order(DLDevice device) {
    return device_is_cuda(device) && cuda_is_present();
}

int stream_note_export(Manager *manager, PyObject *producer, const Stream *stream) {
    if (we_order(DESCRIPTION(manager)->device))
        return stream->lane.handle ? order_import(manager, NULL, &stream->lane) : 0;
    if (manager->root == manager)
        manager->producer = Py_NewRef(producer);
    return 0;
}

static int order_after(Manager *manager, const Lane *from, const Consumer *consumer) {
    Stream stream;
    if (stream_resolve(consumer, DESCRIPTION(manager)->device, &stream) < 0)
        return -1;
    int status = stream.lane.handle ? order_import(manager, from, &stream.lane) : 0;
    stream_clear(&stream);
    return status;
}

int stream_order_after_table(Manager *manager, const DLPackExchangeAPI *table,
                             const Consumer *consumer) {
    DLDevice device = DESCRIPTION(manager)->device;
    Lane from = {NULL, device.device_id, NULL};
    return ask_table(table, device, &from.handle) < 0 ? -1 : order_after(manager, &from, consumer);
}

int stream_hand_over(Manager *manager, const Consumer *consumer) {
    DLDevice device = DESCRIPTION(manager)->device;
    if (device.device_type == kDLCPU && consumer->stream == Py_None)
        return 0;
    Stream stream;
    if (stream_resolve(consumer, device, &stream) < 0)
        return -1;
    int status = 0;
    if (we_order(device)) {
        status = stream.lane.handle ? order_hand_over(manager, &stream.lane) : 0;
    } else if (manager->root->producer) {
        /* Only the producer can order its own work, so it is asked to export once more. */
        Manager *again = import_protocol(manager->root->producer, stream.argument, Py_None);
        status = again ? 0 : -1;
        manager_release(again);
    }
    stream_clear(&stream);
    return status;
}

static PyObject *stream_for(PyObject *Py_UNUSED(module), PyObject *args) {
    Consumer consumer;
    DLDevice device;
    Stream stream;
    if (!PyArg_ParseTuple(args, "O&O!O", convert_device, &device, &TargetType, &consumer.target,
                          &consumer.stream) ||
        stream_resolve(&consumer, device, &stream) < 0)
        return NULL;
    PyObject *argument = Py_NewRef(stream.argument);
    stream_clear(&stream);
    return argument;
}

/* `after` is the handle of the stream that a producer has named, or 0 for the work on record. */
static PyObject *hand_over(PyObject *Py_UNUSED(module), PyObject *args) {
    Manager *manager;
    Consumer consumer;
    unsigned long long after = 0;
    if (!PyArg_ParseTuple(args, "O&O!O|K", convert_manager, &manager, &TargetType, &consumer.target,
                          &consumer.stream, &after))
        return NULL;
    DLDevice device = DESCRIPTION(manager)->device;
    Lane from = {(CUstream)(uintptr_t)after, device.device_id, NULL};
    int status = after && we_order(device) ? order_after(manager, &from, &consumer)
                                           : stream_hand_over(manager, &consumer);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"stream_for", stream_for, METH_VARARGS, NULL},
    {"hand_over", hand_over, METH_VARARGS, NULL},
    {0},
};

int streams_init(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
