#include "source.h"

#include "buffer.h"
#include "capsules.h"
#include "exchange.h"
#include "ndarray.h"
#include "pytorch.h"
#include "tensor.h"

static PyTypeObject SourceType;
static PyObject *sources; /* type -> Source */

Source *source_for(PyObject *object) {
    PyObject *source = cached(sources, (PyObject *)Py_TYPE(object), hooks.source);
    if (source && !Py_IS_TYPE(source, &SourceType))
        Py_SETREF(source, PyErr_Format(PyExc_TypeError, "expected a Source"));
    return (Source *)source;
}

/* A producer with no `__dlpack_device__` is taken to be on the CPU until its capsule says more. */
static int ask_device(PyObject *object, DLDevice *device) {
    *device = (DLDevice){kDLCPU, 0};
    if (!PyObject_HasAttr(object, names.__dlpack_device__))
        return 0;
    PyObject *pair = PyObject_CallMethodNoArgs(object, names.__dlpack_device__);
    int converted = pair && convert_device(pair, device);
    Py_XDECREF(pair);
    if (!converted)
        blame_producer(object);
    return converted ? 0 : -1;
}

Manager *source_read_protocol(PyObject *object, const Consumer *consumer) {
    DLDevice device;
    if (ask_device(object, &device) < 0)
        return NULL;
    PyObject *stream = device_is_host(device) ? Py_NewRef(Py_None) : stream_for(consumer, device);
    if (!stream)
        return NULL;
    Manager *manager = import_protocol(object, stream, Py_None);
    if (manager && !device_is_host(DESCRIPTION(manager)->device) &&
        stream_note_import(manager, object, stream) < 0) {
        manager_release(manager);
        manager = NULL;
    }
    Py_DECREF(stream);
    return manager;
}

static Manager *read_table(const DLPackExchangeAPI *table, PyObject *object,
                           const Consumer *consumer) {
    DLManagedTensorVersioned *managed = NULL;
    if (table->managed_tensor_from_py_object_no_sync(object, &managed) != 0 || !managed) {
        blame_producer(object);
        return NULL;
    }
    Manager *manager = import_versioned(managed);
    if (!manager || device_is_host(DESCRIPTION(manager)->device))
        return manager;
    manager_release(manager); /* the table orders no streams */
    return source_read_protocol(object, consumer);
}

static Manager *read_tensor(PyObject *object, const Consumer *consumer) {
    Manager *manager = tensor_view(object, names.export);
    if (manager && stream_hand_over(manager, consumer) < 0) {
        manager_release(manager);
        return NULL;
    }
    return manager;
}

static Manager *follow_route(const Source *source, PyObject *object, const Consumer *consumer) {
    switch (source->route) {
    case ROUTE_TENSOR:
        return tensor_check(object) ? read_tensor(object, consumer) : NULL;
    case ROUTE_NDARRAY:
        return is_ndarray(object) ? import_ndarray(object) : NULL;
    case ROUTE_PYTORCH:
        return import_pytorch(object, source->table, source->helper);
    case ROUTE_TABLE:
        return read_table(source->table, object, consumer);
    case ROUTE_BUFFER:
        return import_buffer(object);
    case ROUTE_CALL:
        return import_result(object, PyObject_CallOneArg(source->helper, object));
    case ROUTE_PROTOCOL:
        return source_read_protocol(object, consumer);
    default:
        return NULL;
    }
}

/* False also on an exception. */
static bool route_applies(const Source *source, PyObject *object) {
    PyObject *answer = NULL;
    bool applies = true;
    if (source->when != Py_None)
        applies = (answer = PyObject_CallNoArgs(source->when)) == Py_True;
    if (applies && source->kind_of != Py_None) {
        Py_XSETREF(answer, PyObject_CallOneArg(source->kind_of, object));
        applies = answer && PySequence_Contains(source->kinds, answer) == 1;
    }
    Py_XDECREF(answer);
    return applies;
}

Manager *source_read(const Source *source, PyObject *object, const Consumer *consumer) {
    Manager *manager =
        route_applies(source, object) ? follow_route(source, object, consumer) : NULL;
    if (manager && source->immutable)
        manager->traits = (manager->traits & ~(uint32_t)TRAIT_PROTECTED) | TRAIT_IMMUTABLE;
    if (!manager && source->declines && PyErr_ExceptionMatches(PyExc_Exception) &&
        !PyErr_ExceptionMatches(PyExc_MemoryError))
        PyErr_Clear();
    return manager;
}

static PyObject *source_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"route", "table", "helper",    "when",     "kind_of",
                               "kinds", "home",  "immutable", "declines", NULL};
    int route, immutable = 0, declines = 0;
    PyObject *capsule = Py_None, *helper = Py_None, *when = Py_None, *home = Py_None;
    PyObject *kind_of = Py_None, *kinds = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "i|$OOOOOOpp", keywords, &route, &capsule,
                                     &helper, &when, &kind_of, &kinds, &home, &immutable,
                                     &declines))
        return NULL;
    const DLPackExchangeAPI *table = exchange_table_of(capsule);
    if ((route == ROUTE_TABLE && !table) ||
        (route == ROUTE_PYTORCH &&
         !(table && table->dltensor_from_py_object_no_sync && pytorch_calls_are_valid(helper))))
        return PyErr_Format(hooks.ArgumentError, "this route needs a DLPack 1.x exchange table.");
    Source *self = (Source *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->route = (Route)route;
    self->table = table;
    self->helper = Py_NewRef(helper);
    self->when = Py_NewRef(when);
    self->kind_of = Py_NewRef(kind_of);
    self->kinds = Py_NewRef(kinds);
    self->home = Py_NewRef(home);
    self->immutable = immutable;
    self->declines = declines;
    return (PyObject *)self;
}

static void source_dealloc(PyObject *object) {
    Source *self = (Source *)object;
    Py_DECREF(self->helper);
    Py_DECREF(self->when);
    Py_DECREF(self->kind_of);
    Py_DECREF(self->kinds);
    Py_DECREF(self->home);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject SourceType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlbridge._capsule.Source",
    .tp_basicsize = sizeof(Source),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = source_new,
    .tp_dealloc = source_dealloc,
};

static PyObject *home_of(PyObject *Py_UNUSED(module), PyObject *object) {
    Source *source = source_for(object);
    PyObject *home = source ? Py_NewRef(source->home) : NULL;
    Py_XDECREF(source);
    return home;
}

static PyMethodDef functions[] = {
    {"home_of", home_of, METH_O, NULL},
    {0},
};

int source_init(PyObject *module) {
    sources = PyDict_New();
    if (PyModule_AddObjectRef(module, "sources", sources) < 0 ||
        PyModule_AddFunctions(module, functions) < 0)
        return -1;
    return PyModule_AddType(module, &SourceType);
}
