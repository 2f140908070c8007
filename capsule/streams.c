#include "streams.h"

#include "capsules.h"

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

PyObject *stream_for(const Consumer *consumer, DLDevice device) {
    PyObject *stream = consumer->stream;
    bool numbered = device_is_cuda(device) || device.device_type == kDLROCM;
    if (stream == Py_None) {
        if (!numbered || !consumer->target || consumer->target->current_stream == Py_None)
            Py_RETURN_NONE;
        return PyObject_CallFunction(consumer->target->current_stream, "ii", device.device_type,
                                     device.device_id);
    }
    if (!numbered && !device_is_host(device))
        return Py_NewRef(stream); /* oneAPI passes a queue object, for one */
    if (!PyLong_Check(stream) || PyBool_Check(stream))
        return PyErr_Format(hooks.ArgumentTypeError, "stream must be an integer or None, not %R.",
                            stream);
    long long number = PyLong_AsLongLong(stream);
    if (number == -1 && PyErr_Occurred())
        return NULL;
    const char *fault = stream_fault(device, number);
    if (fault)
        return PyErr_Format(hooks.ArgumentError, "cannot use stream=%R: %s.", stream, fault);
    return Py_NewRef(stream);
}

int stream_note_import(Manager *manager, PyObject *producer, PyObject *Py_UNUSED(stream)) {
    if (manager->root == manager)
        manager->producer = Py_NewRef(producer);
    return 0;
}

int stream_hand_over(Manager *manager, const Consumer *consumer) {
    DLDevice device = DESCRIPTION(manager)->device;
    if (device.device_type == kDLCPU && consumer->stream == Py_None)
        return 0;
    PyObject *stream = stream_for(consumer, device);
    if (!stream)
        return -1;
    /* Only the producer can order its own work, so it is asked to export once more. */
    PyObject *producer = manager->root->producer;
    Manager *again = producer ? import_protocol(producer, stream, Py_None) : NULL;
    manager_release(again);
    Py_DECREF(stream);
    return producer && !again ? -1 : 0;
}
