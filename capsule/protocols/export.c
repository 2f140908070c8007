#include "protocols/export.h"

#include "core/tensor.h"
#include "protocols/capsules.h"
#include "protocols/consumer.h"

#define MANAGER(object) (((Tensor *)(object))->manager)

Manager *tensor_export(PyObject *tensor, PyObject *stream) {
    Manager *view;
    if (!convert_manager(tensor, &view) || !(view = tensor_view(tensor, names.export)))
        return NULL;
    DLTensor *description = DESCRIPTION(view);
    if (description->device.device_type == kDLCPU)
        description->device.device_id = 0; /* DLPack has one CPU */
    if (view->traits & TRAITS_RAW || view->first_bit ||
        (view->traits & TRAIT_PACKED && dtype_is_bool(description->dtype)))
        PyErr_SetString(hooks.ExchangeError, "DLPack cannot describe this memory. Use dl.to().");
    else if (consumer_hand_over(&(Consumer){.stream = stream}, view) == 0)
        return view;
    manager_release(view);
    return NULL;
}

static DLDevice exported_device(PyObject *self) {
    DLDevice device = DESCRIPTION(MANAGER(self))->device;
    return device.device_type == kDLCPU ? (DLDevice){kDLCPU, 0} : device;
}

static PyObject *dlpack_device(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    DLDevice device = exported_device(self);
    return Py_BuildValue("ii", device.device_type, device.device_id);
}

/* 1 if the consumer reads versioned capsules. */
static int parse_max_version(PyObject *max_version) {
    int major = 0, minor;
    if (max_version == Py_None ||
        (PyTuple_Check(max_version) && PyArg_ParseTuple(max_version, "ii", &major, &minor)))
        return major >= DLPACK_MAJOR_VERSION;
    PyErr_Clear();
    PyErr_Format(hooks.ArgumentTypeError, "max_version must be (major, minor) or None, not %R.",
                 max_version);
    return -1;
}

/* PyTorch aborts the process on a negative stride. The protocol has no way for it to say so, and
 * others take such strides, so the calling module is asked for its name. */
static bool would_abort(PyObject *tensor) {
    PyObject *globals =
        layout_has_negative_stride(DESCRIPTION(MANAGER(tensor))) ? PyEval_GetGlobals() : NULL;
    PyObject *name = globals ? PyDict_GetItemString(globals, "__name__") : NULL;
    return name && PyUnicode_Check(name) &&
           PyUnicode_CompareWithASCIIString(name, "torch.utils.dlpack") == 0;
}

static PyObject *dlpack(PyObject *self, PyObject *const *args, Py_ssize_t nargs,
                        PyObject *kwnames) {
    enum { STREAM, MAX_VERSION, DL_DEVICE, COPY };
    PyObject *keywords[] = {names.stream, names.max_version, names.dl_device, names.copy};
    PyObject *given[] = {Py_None, Py_None, Py_None, Py_None};
    DLDevice here = exported_device(self), wanted = here;
    int versioned, copy;
    if (parse_arguments("__dlpack__", args, nargs, kwnames, keywords, 4, 0, given) < 0 ||
        (versioned = parse_max_version(given[MAX_VERSION])) < 0 ||
        (copy = parse_tristate(given[COPY], "copy")) < -1 ||
        (given[DL_DEVICE] != Py_None && !convert_device(given[DL_DEVICE], &wanted)))
        return NULL;

    bool as_it_is = copy != 1 && device_equal(wanted, here);
    if (as_it_is && would_abort(self))
        return PyErr_Format(hooks.ExchangeError,
                            "cannot give this tensor to torch.from_dlpack: it has a negative "
                            "stride, and PyTorch has none. Use dl.to(t, 'torch'), which copies.");
    PyObject *tensor =
        as_it_is ? Py_NewRef(self)
                 : PyObject_CallFunction(hooks.export_copy, "O(ii)O", self, wanted.device_type,
                                         wanted.device_id, given[COPY]);
    Manager *view = tensor ? tensor_export(tensor, given[STREAM]) : NULL;
    Py_XDECREF(tensor);
    if (!view)
        return NULL;
    bool copied = view->root != MANAGER(self)->root;
    return versioned ? export_versioned(view, copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0)
                     : export_legacy(view);
}

static PyMethodDef methods[] = {
    {"__dlpack__", METHOD(dlpack), METH_FASTCALL | METH_KEYWORDS,
     "__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)\n--\n\n"
     "Export a DLPack capsule, as the array API standard describes."},
    {"__dlpack_device__", dlpack_device, METH_NOARGS, "The DLPack device type and index."},
    {0},
};

int export_init(PyObject *Py_UNUSED(module)) {
    return tensor_add_methods(methods);
}
