#include "protocols/exchange.h"

#include "protocols/capsules.h"
#include "core/storage.h"
#include "core/tensor.h"
#include "protocols/consumer.h"
#include "protocols/export.h"

#define TABLE_NAME "dlpack_exchange_api"

const DLPackExchangeAPI *exchange_table_of(PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, TABLE_NAME))
        return NULL;
    const DLPackExchangeAPIHeader *header = PyCapsule_GetPointer(capsule, TABLE_NAME);
    while (header && header->version.major != DLPACK_MAJOR_VERSION) {
        const DLPackExchangeAPIHeader *older = header->prev_api;
        header = older && older->version.major < header->version.major ? older : NULL;
    }
    const DLPackExchangeAPI *table = (const DLPackExchangeAPI *)header;
    bool whole = table && table->managed_tensor_from_py_object_no_sync &&
                 table->managed_tensor_to_py_object_no_sync && table->current_work_stream;
    return whole ? table : NULL;
}

int exchange_current_stream(const DLPackExchangeAPI *table, int device, CUstream *handle) {
    void *current = NULL;
    int status = table->current_work_stream(kDLCUDA, device, &current);
    *handle = current ? current : CU_STREAM_LEGACY;
    return status == 0 ? 0 : -1;
}

/* May be called without the GIL. */
static int allocate(DLTensor *prototype, DLManagedTensorVersioned **out, void *context,
                    void (*set_error)(void *, const char *, const char *)) {
    if (prototype->device.device_type != kDLCPU) {
        set_error(context, "BufferError", "dlbridge's exchange table allocates only on the CPU");
        return -1;
    }
    char fault[FAULT_LENGTH];
    DLTensor description = {
        NULL, {kDLCPU, 0}, prototype->ndim, prototype->dtype, prototype->shape, NULL, 0};
    uint32_t packed = dtype_bits(prototype->dtype) % 8 ? TRAIT_PACKED : 0;
    Manager *manager = manager_try_new(&description, TRAIT_ABSENT | packed, fault);
    if (manager && storage_attach(manager)) {
        *out = manager_as_versioned(manager, 0);
        return 0;
    }
    manager_release(manager);
    set_error(context, fault[0] ? "ValueError" : "MemoryError", fault[0] ? fault : "out of memory");
    return -1;
}

/* The caller of a table works on our current stream, so that is where an export is ordered. */
static PyObject *current_stream(DLDevice device) {
    if (!device_is_cuda(device))
        Py_RETURN_NONE;
    return PyObject_CallFunction(hooks.current_stream, "ii", device.device_type, device.device_id);
}

static Manager *export_view(PyObject *object) {
    Manager *manager;
    PyObject *stream =
        convert_manager(object, &manager) ? current_stream(DESCRIPTION(manager)->device) : NULL;
    manager = stream ? tensor_export(object, stream) : NULL;
    Py_XDECREF(stream);
    return manager;
}

static int export_managed(void *object, DLManagedTensorVersioned **out) {
    Manager *manager = export_view(object);
    if (!manager)
        return -1;
    *out = manager_as_versioned(manager, 0);
    return 0;
}

static int import_managed(DLManagedTensorVersioned *stolen, void **out) {
    Manager *manager = import_versioned(stolen);
    PyObject *stream = manager ? current_stream(DESCRIPTION(manager)->device) : NULL;
    *out = NULL;
    if (stream && consumer_hand_over(&(Consumer){.stream = stream}, manager) == 0) {
        manager->traits &= ~(uint32_t)TRAIT_PRODUCER_COPIED;
        *out = tensor_new(manager);
    } else {
        manager_release(manager);
    }
    Py_XDECREF(stream);
    return *out ? 0 : -1;
}

static int export_borrowed(void *object, DLTensor *out) {
    Manager *manager = export_view(object);
    if (!manager)
        return -1;
    *out = *DESCRIPTION(manager);
    bool needs_flag = manager->traits & TRAIT_PROTECTED ||
                      (dtype_bits(out->dtype) % 8 && !(manager->traits & TRAIT_PACKED));
    manager_release(manager);
    const DLTensor *lasting = DESCRIPTION(((Tensor *)object)->manager);
    out->shape = lasting->shape;
    out->strides = lasting->strides;
    if (needs_flag)
        PyErr_SetString(hooks.ExchangeError,
                        "cannot lend a read-only or padded tensor as a bare DLTensor, which has no "
                        "flags. Ask for a managed tensor.");
    return needs_flag ? -1 : 0;
}

static int current_work_stream(int32_t device_type, int32_t device_id, void **out) {
    DLDevice device = {device_type, device_id};
    *out = NULL;
    if (!device_is_cuda(device))
        return 0;
    PyGILState_STATE state = PyGILState_Ensure();
    StreamChoice choice;
    PyObject *current = current_stream(device);
    int status =
        current ? consumer_choose_stream(&(Consumer){.stream = current}, device, &choice) : -1;
    if (status == 0) {
        *out = choice.stream.handle == CU_STREAM_LEGACY ? NULL : choice.stream.handle;
        choice_clear(&choice);
    }
    Py_XDECREF(current);
    PyGILState_Release(state);
    return status;
}

static DLPackExchangeAPI our_table = {
    .header = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, NULL},
    .managed_tensor_allocator = allocate,
    .managed_tensor_from_py_object_no_sync = export_managed,
    .managed_tensor_to_py_object_no_sync = import_managed,
    .dltensor_from_py_object_no_sync = export_borrowed,
    .current_work_stream = current_work_stream,
};

static PyObject *has_table(PyObject *Py_UNUSED(module), PyObject *capsule) {
    return PyBool_FromLong(exchange_table_of(capsule) != NULL);
}

static PyObject *table_stream(PyObject *Py_UNUSED(module), PyObject *const *args,
                              Py_ssize_t count) {
    const DLPackExchangeAPI *table = count == 2 ? exchange_table_of(args[0]) : NULL;
    if (!table)
        return PyErr_Format(PyExc_TypeError, "expected an exchange table and a device's index");
    CUstream handle;
    int device = (int)PyLong_AsLong(args[1]);
    if (PyErr_Occurred() || exchange_current_stream(table, device, &handle) < 0)
        return NULL;
    return PyLong_FromVoidPtr(handle);
}

static PyMethodDef functions[] = {
    {"table_stream", METHOD(table_stream), METH_FASTCALL, NULL},
    {"has_table", has_table, METH_O, NULL},
    {0},
};

int exchange_init(PyObject *module) {
    PyObject *capsule = PyCapsule_New(&our_table, TABLE_NAME, NULL);
    if (tensor_add_attribute("__dlpack_c_exchange_api__", capsule) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
