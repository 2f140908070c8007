#include "protocols/buffer.h"

#include "protocols/ndarray.h"

/* The size of `l` and its kin depends on the prefix and the platform, so the buffer's item size
 * decides; `sizes` is the set of those that make sense. */
static const struct {
    const char *letters;
    bool complex;
    uint8_t code, sizes;
} formats[] = {
    {"f", false, kDLFloat, 4},
    {"d", false, kDLFloat, 8},
    {"e", false, kDLFloat, 2},
    {"bhilqn", false, kDLInt, 1 | 2 | 4 | 8},
    {"BHILQNc", false, kDLUInt, 1 | 2 | 4 | 8},
    {"?", false, kDLBool, 1},
    {"F", false, kDLComplex, 8},
    {"D", false, kDLComplex, 16},
    {"f", true, kDLComplex, 8},
    {"d", true, kDLComplex, 16},
};

bool buffer_parse_format(const char *format, int64_t itemsize, DLDataType *dtype,
                         uint32_t *traits) {
    if (*format && strchr("@=<>!^", *format)) {
        bool swapped = PY_LITTLE_ENDIAN ? *format == '>' || *format == '!' : *format == '<';
        if (swapped && itemsize > 1)
            *traits |= TRAIT_SWAPPED;
        format++;
    }
    bool complex = *format == 'Z';
    format += complex;
    if (!format[0] || format[1] || itemsize <= 0 || itemsize & (itemsize - 1))
        return false;
    for (size_t i = 0; i < COUNT(formats); i++) {
        if (formats[i].complex == complex && formats[i].sizes & itemsize &&
            strchr(formats[i].letters, *format)) {
            *dtype = (DLDataType){formats[i].code, (uint8_t)(itemsize * 8), 1};
            return true;
        }
    }
    return false;
}

static Manager *describe(PyObject *object, const Py_buffer *buffer) {
    int64_t shape[MAX_DIMS], strides[MAX_DIMS];
    DLTensor description = {buffer->buf, {kDLCPU, 0}, buffer->ndim, {0}, shape, strides, 0};
    uint32_t traits = buffer->readonly ? TRAIT_PROTECTED : 0;
    const char *format = buffer->format ? buffer->format : "B";
    if (!buffer_parse_format(format, buffer->itemsize, &description.dtype, &traits)) {
        PyErr_Format(
            hooks.ExchangeError,
            "cannot read this %s: its items, of format '%s', are not plain numbers. View it "
            "with np.asarray() and take one numeric field.",
            Py_TYPE(object)->tp_name, format);
        return NULL;
    }
    if (buffer->ndim > MAX_DIMS || !buffer->shape)
        description.shape = NULL; /* which the manager refuses, unless there are no axes */
    for (int axis = 0; description.shape && axis < buffer->ndim; axis++) {
        shape[axis] = buffer->shape[axis];
        strides[axis] = buffer->strides ? buffer->strides[axis] : 0;
    }
    if (description.shape && buffer->strides)
        return manager_from_byte_strides(&description, traits);
    description.strides = NULL; /* ctypes gives none */
    return manager_new(&description, traits);
}

static void release_buffer(void *buffer) {
    PyBuffer_Release(buffer);
    PyMem_RawFree(buffer);
}

Manager *import_buffer(PyObject *object) {
    Py_buffer *buffer = PyMem_RawMalloc(sizeof *buffer);
    if (!buffer)
        return manager_raise("");
    if (PyObject_GetBuffer(object, buffer, PyBUF_RECORDS_RO) < 0) {
        PyMem_RawFree(buffer);
        blame_producer(object);
        return NULL;
    }
    Manager *manager = describe(object, buffer);
    if (manager) {
        manager->owner = (Owner){release_buffer, buffer, OWNER_PYTHON};
    } else {
        SavedError saved = error_save();
        release_buffer(buffer);
        error_restore(saved);
    }
    return manager;
}
