#include "crossing/target.h"

#include "protocols/capsules.h"
#include "cuda/order.h"
#include "protocols/exchange.h"
#include "protocols/ndarray.h"
#include "core/tensor.h"

#define MAX_SHORTCUT_ARGUMENTS 8

static PyObject *deliver_by_table(const DLPackExchangeAPI *table, Manager *stolen) {
    /* The table takes the struct even if it fails, but PyTorch's then never calls the deleter. A
     * second count shows whether it was called. */
    atomic_store_explicit(&stolen->count, 2, memory_order_relaxed); /* nobody else has it yet */
    DLManagedTensorVersioned *managed = manager_as_versioned(stolen, 0);
    void *result = NULL;
    if (table->managed_tensor_to_py_object_no_sync(managed, &result) != 0) {
        result = NULL;
        if (atomic_load(&stolen->count) == 2)
            managed->deleter(managed);
    }
    manager_release(stolen);
    return result;
}

static PyObject *deliver_by_capsule(PyObject *shortcut, Manager *stolen) {
    PyObject *args[MAX_SHORTCUT_ARGUMENTS] = {export_legacy(stolen)};
    if (!args[0])
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(shortcut);
    for (Py_ssize_t i = 1; i < count; i++)
        args[i] = PyTuple_GET_ITEM(shortcut, i);
    PyObject *result = PyObject_Vectorcall(PyTuple_GET_ITEM(shortcut, 0), args, count, NULL);
    Py_DECREF(args[0]);
    return result;
}

PyObject *target_deliver(const Target *target, Manager *stolen, DLDevice place, int writable) {
    /* The host reads managed memory in no stream's order. */
    if (device_is_cuda(DESCRIPTION(stolen)->device) && device_is_host(place) &&
        order_wait(stolen) < 0) {
        manager_release(stolen);
        return NULL;
    }
    rules_conform(stolen, &target->constraints, place, writable);
    DLDevice *device = &DESCRIPTION(stolen)->device;
    bool on_cpu = device->device_type == kDLCPU;
    if (target->way == WAY_NDARRAY)
        return export_ndarray(stolen);
    if (target->way == WAY_TABLE) {
        if (on_cpu)
            device->device_id = 0;
        return deliver_by_table(target->table, stolen);
    }
    if (target->way == WAY_CAPSULE && !(on_cpu && device->device_id) &&
        (uint32_t)device->device_type == target->constraints.devices.keys[0])
        return deliver_by_capsule(target->shortcut, stolen);
    PyObject *tensor = tensor_new(stolen);
    if (tensor && target->way != WAY_TENSOR)
        Py_SETREF(tensor, PyObject_CallOneArg(target->receive, tensor));
    return tensor;
}

static int convert_key_set(PyObject *keys, void *out) {
    KeySet *set = out;
    int64_t values[MAX_DIMS];
    set->count = keys == Py_None ? -1 : parse_extents(keys, values);
    for (int i = 0; i < set->count; i++)
        set->keys[i] = (uint32_t)values[i];
    return !PyErr_Occurred();
}

static PyObject *target_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"layout",         "read_only",
                               "packing",        "alignment",
                               "dtypes",         "copied_dtypes",
                               "devices",        "copies_scalars",
                               "allows_64_bits", "way",
                               "shortcut",       "receive",
                               "current_stream", NULL};
    Constraints constraints;
    int layout, read_only, packing, copies_scalars, way;
    long long alignment;
    PyObject *shortcut, *receive, *current_stream;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "iiiLO&O&O&pOiOOO", keywords, &layout, &read_only, &packing, &alignment,
            convert_key_set, &constraints.dtypes, convert_key_set, &constraints.copied_dtypes,
            convert_key_set, &constraints.devices, &copies_scalars, &constraints.allows_64_bits,
            &way, &shortcut, &receive, &current_stream))
        return NULL;
    const DLPackExchangeAPI *table = way == WAY_TABLE ? exchange_table_of(shortcut) : NULL;
    bool sound_shortcut = PyTuple_Check(shortcut) && PyTuple_GET_SIZE(shortcut) > 0 &&
                          PyTuple_GET_SIZE(shortcut) <= MAX_SHORTCUT_ARGUMENTS;
    if ((way == WAY_TABLE && !table) || (way == WAY_CAPSULE && !sound_shortcut) ||
        constraints.devices.count == 0)
        return PyErr_Format(hooks.ArgumentError, "a target needs a device and a way in.");

    Target *self = (Target *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    constraints.layout = (LayoutRule)layout;
    constraints.read_only = (ReadOnlyRule)read_only;
    constraints.packing = (PackingRule)packing;
    constraints.alignment = alignment;
    constraints.copies_scalars = copies_scalars;
    Py_INCREF(constraints.allows_64_bits);
    self->constraints = constraints;
    self->way = (Way)way;
    self->table = table;
    self->shortcut = Py_NewRef(shortcut);
    self->receive = Py_NewRef(receive);
    self->streams.current = Py_NewRef(current_stream);
    for (int32_t type = 0; current_stream != Py_None && type < 32; type++)
        self->streams.device_types |= (uint32_t)rules_keep_device(&constraints, (DLDevice){type, 0})
                                      << type;
    return (PyObject *)self;
}

static void target_dealloc(PyObject *object) {
    Target *self = (Target *)object;
    Py_DECREF(self->constraints.allows_64_bits);
    Py_DECREF(self->shortcut);
    Py_DECREF(self->receive);
    Py_DECREF(self->streams.current);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject TargetType = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "dlbridge._capsule.Target",
    .tp_basicsize = sizeof(Target),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = target_new,
    .tp_dealloc = target_dealloc,
};

int convert_finder(PyObject *target, void *out) {
    if (!Py_IS_TYPE(target, &TargetType)) {
        PyErr_SetString(PyExc_TypeError, "expected a Target");
        return 0;
    }
    *(const StreamFinder **)out = &((Target *)target)->streams;
    return 1;
}

int target_init(PyObject *module) {
    return PyModule_AddType(module, &TargetType);
}
