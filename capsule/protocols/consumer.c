#include "protocols/consumer.h"

#include "protocols/capsules.h"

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

static int take_number(PyObject *number, DLDevice device, StreamChoice *choice) {
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    const char *fault = stream_fault(device, overflow ? -2 : value);
    if (fault && !PyErr_Occurred())
        PyErr_Format(hooks.ArgumentError, "cannot use stream=%R: %s.", number, fault);
    if (PyErr_Occurred())
        return -1;
    choice->argument = Py_NewRef(number);
    choice->stream =
        stream_with_handle(value == -1 ? NULL : (CUstream)(uintptr_t)value, device.device_id);
    return 0;
}

static int take_known(PyObject *known, DLDevice device, StreamChoice *choice) {
    enum { HANDLE, DEVICE, KEEPER };
    device.device_id = (int32_t)PyLong_AsLong(PyTuple_GET_ITEM(known, DEVICE));
    if (PyErr_Occurred() || take_number(PyTuple_GET_ITEM(known, HANDLE), device, choice) < 0)
        return -1;
    PyObject *keeper = PyTuple_GET_ITEM(known, KEEPER);
    choice->stream.keeper = keeper == Py_None ? NULL : Py_NewRef(keeper);
    return 0;
}

static bool is_known(PyObject *stream) {
    return (PyObject *)Py_TYPE(stream) == hooks.KnownStream;
}

/* Python knows the frameworks' stream objects, and whose stream a bare handle may be. */
static int take(PyObject *given, DLDevice device, StreamChoice *choice) {
    if (is_known(given))
        return take_known(given, device, choice);
    if (PyLong_Check(given) && !PyBool_Check(given)) {
        if (take_number(given, device, choice) < 0)
            return -1;
        if (!device_is_cuda(device) || !choice->stream.handle || stream_is_lasting(&choice->stream))
            return 0;
        choice_clear(choice);
    }
    PyObject *known = PyObject_CallFunction(hooks.know_stream, "Oii", given, device.device_type,
                                            device.device_id);
    if (known && !is_known(known))
        Py_SETREF(known, PyErr_Format(PyExc_TypeError, "expected a KnownStream"));
    int status = known ? take_known(known, device, choice) : -1;
    Py_XDECREF(known);
    return status;
}

static PyObject *current_stream(const StreamFinder *finder, DLDevice device) {
    if (!finder || !(finder->device_types >> device.device_type & 1))
        Py_RETURN_NONE;
    PyObject *args[] = {PyLong_FromLong(device.device_type), PyLong_FromLong(device.device_id)};
    PyObject *stream =
        args[0] && args[1] ? PyObject_Vectorcall(finder->current, args, 2, NULL) : NULL;
    Py_XDECREF(args[0]);
    Py_XDECREF(args[1]);
    return stream;
}

int consumer_choose_stream(const Consumer *consumer, DLDevice device, StreamChoice *choice) {
    *choice = (StreamChoice){NULL, stream_with_handle(CU_STREAM_LEGACY, device.device_id)};
    bool numbered = device_is_cuda(device) || device.device_type == kDLROCM;
    PyObject *given = consumer->stream == Py_None && numbered
                          ? current_stream(consumer->finder, device)
                          : Py_NewRef(consumer->stream);
    if (!given)
        return -1;
    /* Other devices have their own rules: oneAPI passes a queue object, for one. */
    if (given == Py_None || (!numbered && !device_is_host(device))) {
        choice->argument = given;
        return 0;
    }
    int status = take(given, device, choice);
    Py_DECREF(given);
    return status;
}

void choice_clear(StreamChoice *choice) {
    Py_CLEAR(choice->argument);
    Py_CLEAR(choice->stream.keeper);
}

static bool we_order(DLDevice device) {
    return device_is_cuda(device) && cuda_is_present();
}

int choice_note_export(const StreamChoice *choice, Manager *manager, PyObject *producer) {
    if (we_order(DESCRIPTION(manager)->device))
        return choice->stream.handle ? order_import(manager, NULL, &choice->stream) : 0;
    if (manager->root == manager) {
        manager->producer = Py_NewRef(producer);
        manager->ask_producer = true;
    }
    return 0;
}

/* The default stream cannot wait for work that goes into a graph. So for a consumer that names no
 * stream, such memory stays on the one that is being captured. */
static bool is_captured(const Stream *stream) {
    return stream->handle && stream->handle != CU_STREAM_LEGACY &&
           stream_capture_state(stream) == CAPTURED;
}

int consumer_follow(const Consumer *consumer, Manager *manager, PyObject *producer_stream) {
    DLDevice device = DESCRIPTION(manager)->device;
    if (!we_order(device))
        return consumer_hand_over(consumer, manager);
    StreamChoice from = {0}, to = {0};
    int status = -1;
    if (take(producer_stream, device, &from) == 0 && cuda_open(from.stream.device) == 0 &&
        consumer_choose_stream(consumer, device, &to) == 0) {
        bool stays = to.argument == Py_None && is_captured(&from.stream);
        status = from.stream.handle && to.stream.handle
                     ? order_import(manager, &from.stream, stays ? &from.stream : &to.stream)
                     : 0;
    }
    choice_clear(&from);
    choice_clear(&to);
    return status;
}

int consumer_note_origin(Manager *manager, PyObject *producer_stream) {
    StreamChoice origin = {0};
    if (producer_stream == Py_None)
        return 0;
    int status = take(producer_stream, DESCRIPTION(manager)->device, &origin);
    if (status == 0 && (status = order_set_origin(manager, &origin.stream)) == 0)
        manager->origin_waits = true;
    choice_clear(&origin);
    return status;
}

int consumer_hand_over(const Consumer *consumer, Manager *manager) {
    DLDevice device = DESCRIPTION(manager)->device;
    if (device.device_type == kDLCPU && consumer->stream == Py_None)
        return 0;
    StreamChoice choice;
    if (consumer_choose_stream(consumer, device, &choice) < 0)
        return -1;
    int status = 0;
    if (we_order(device)) {
        bool stays = choice.argument == Py_None && order_is_captured(manager);
        status = choice.stream.handle && !stays ? order_hand_over(manager, &choice.stream) : 0;
    } else if (manager->root->ask_producer) {
        /* Only the producer can order its own work, so it is asked to export once more. */
        Manager *again = import_protocol(manager->root->producer, choice.argument, Py_None);
        status = again ? 0 : -1;
        manager_release(again);
    }
    choice_clear(&choice);
    return status;
}
