#include "crossing/indices.h"

#include "core/tensor.h"

/* What a survey can find. It gives their sum. */
enum {
    INDICES_UNSORTED = 1 << 0,
    INDICES_REPEATED = 1 << 1, /* side by side, which is all of them if they are sorted */
    INDICES_OUTSIDE = 1 << 2,
    OFFSETS_DECREASE = 1 << 3,
};

#define WITHOUT_GIL_FROM 16384 /* indices */

/* An aligned vector of int32 or int64. */
typedef struct {
    const void *data;
    int64_t length, stride;
    bool is_wide;
} Vector;

static int64_t at(const Vector *vector, int64_t index) {
    return vector->is_wide ? ((const int64_t *)vector->data)[index * vector->stride]
                           : ((const int32_t *)vector->data)[index * vector->stride];
}

static bool as_vector(const Manager *manager, Vector *vector) {
    const DLTensor *tensor = DESCRIPTION(manager);
    DLDataType dtype = tensor->dtype;
    const char *data = (const char *)tensor->data + tensor->byte_offset;
    if (tensor->ndim != 1 || dtype.code != kDLInt || dtype.lanes != 1 ||
        (dtype.bits != 32 && dtype.bits != 64) || !device_is_host(tensor->device) ||
        manager->traits & (TRAITS_RAW | TRAIT_ABSENT) || (uintptr_t)data % (dtype.bits / 8))
        return false;
    *vector = (Vector){data, tensor->shape[0], tensor->strides[0], dtype.bits == 64};
    return true;
}

static int convert_vector(PyObject *object, void *out) {
    Manager *manager;
    if (!convert_manager(object, &manager))
        return 0;
    if (as_vector(manager, out))
        return 1;
    PyErr_SetString(PyExc_TypeError, "expected a plain vector of int32 or int64 on the host");
    return 0;
}

/* Of the neighbours in a vector, how many fall and how many are equal. */
typedef struct {
    int64_t falls, repeats;
    bool outside;
} Steps;

/* Counts of the elements' own width and no branch, so that the compiler vectorises the loop. */
#define COUNT_STEPS(type, greatest)                                                                \
    for (int64_t first = 1; first < vector->length; first += INT32_MAX) {                          \
        const type *data = vector->data;                                                           \
        type falls = 0, repeats = 0, outside = 0, top = (type)Py_MIN(limit - 1, greatest);         \
        int64_t end = Py_MIN(vector->length, first + INT32_MAX), step = vector->stride;            \
        for (int64_t i = first; i < end; i++) {                                                    \
            type index = data[i * step], before = data[(i - 1) * step];                            \
            falls += index < before;                                                               \
            repeats += index == before;                                                            \
            outside |= (index < 0) | (index > top);                                                \
        }                                                                                          \
        steps.falls += falls;                                                                      \
        steps.repeats += repeats;                                                                  \
        steps.outside |= outside != 0;                                                             \
    }

static Steps count_steps(const Vector *vector, int64_t limit) {
    Steps steps = {.outside = vector->length && (at(vector, 0) < 0 || at(vector, 0) >= limit)};
    if (vector->is_wide)
        COUNT_STEPS(int64_t, INT64_MAX)
    else
        COUNT_STEPS(int32_t, INT32_MAX)
    return steps;
}

/* The indices are taken as one run, and then the steps from one row to the next are taken out. */
static int find_in_rows(const Vector *offsets, const Vector *indices, int64_t limit) {
    if (at(offsets, 0) < 0)
        return OFFSETS_DECREASE;
    Steps steps = count_steps(indices, limit);
    for (int64_t row = 1, before = at(offsets, 0); row < offsets->length; row++) {
        int64_t start = at(offsets, row);
        if (start < before)
            return OFFSETS_DECREASE;
        if (start > before && start < indices->length) {
            steps.falls -= at(indices, start) < at(indices, start - 1);
            steps.repeats -= at(indices, start) == at(indices, start - 1);
        }
        before = start;
    }
    return (steps.falls ? INDICES_UNSORTED : 0) | (steps.repeats ? INDICES_REPEATED : 0) |
           (steps.outside ? INDICES_OUTSIDE : 0);
}

static int find_in_coordinates(const Vector *axes, const int64_t *limits, int count) {
    int found = 0;
    for (int axis = 0; axis < count; axis++)
        found |= count_steps(&axes[axis], limits[axis]).outside ? INDICES_OUTSIDE : 0;
    for (int64_t i = 1; i < axes[0].length && !(found & INDICES_UNSORTED); i++) {
        int axis = 0;
        while (axis < count && at(&axes[axis], i) == at(&axes[axis], i - 1))
            axis++;
        if (axis == count)
            found |= INDICES_REPEATED;
        else if (at(&axes[axis], i) < at(&axes[axis], i - 1))
            found |= INDICES_UNSORTED;
    }
    return found;
}

static PyThreadState *pause_for(int64_t count) {
    return count >= WITHOUT_GIL_FROM ? PyEval_SaveThread() : NULL;
}

static void resume(PyThreadState *state) {
    if (state)
        PyEval_RestoreThread(state);
}

static PyObject *survey_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    Vector offsets, indices = {0};
    long long limit = 0;
    if (!PyArg_ParseTuple(args, "O&|O&L", convert_vector, &offsets, convert_vector, &indices,
                          &limit))
        return NULL;
    if (!offsets.length || limit < 0)
        return PyErr_Format(PyExc_ValueError, "expected at least one offset, and a size");
    PyThreadState *state = pause_for(offsets.length + indices.length);
    int found = find_in_rows(&offsets, &indices, limit);
    resume(state);
    return Py_BuildValue("iLL", found, (long long)at(&offsets, 0),
                         (long long)at(&offsets, offsets.length - 1));
}

/* The bits of an index, if the parts of a compressed matrix are contiguous, fit each other and are
 * in order. Otherwise 0. */
static PyObject *width_if_sound(PyObject *Py_UNUSED(module), PyObject *args) {
    Manager *parts[3];
    Vector offsets, indices;
    long long major, minor;
    if (!PyArg_ParseTuple(args, "O&O&O&LL", convert_manager, &parts[0], convert_manager, &parts[1],
                          convert_manager, &parts[2], &major, &minor))
        return NULL;
    const DLTensor *values = DESCRIPTION(parts[0]);
    bool fits =
        as_vector(parts[1], &offsets) && as_vector(parts[2], &indices) && values->ndim == 1 &&
        values->shape[0] == indices.length && values->strides[0] == 1 && offsets.stride == 1 &&
        indices.stride == 1 && offsets.is_wide == indices.is_wide && major >= 0 && minor >= 0 &&
        offsets.length - 1 == major && (indices.is_wide || Py_MAX(major, minor) <= INT32_MAX) &&
        at(&offsets, 0) == 0 && at(&offsets, major) == indices.length;
    if (!fits)
        return PyLong_FromLong(0);
    PyThreadState *state = pause_for(offsets.length + indices.length);
    int found = find_in_rows(&offsets, &indices, minor);
    resume(state);
    return PyLong_FromLong(found ? 0 : indices.is_wide ? 64 : 32);
}

static PyObject *survey_coordinates(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *columns, *shape;
    Vector axes[MAX_DIMS];
    int64_t limits[MAX_DIMS];
    int count;
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &columns, &shape) ||
        (count = parse_extents(shape, limits)) < 0)
        return NULL;
    if (!count || count != PyTuple_GET_SIZE(columns))
        return PyErr_Format(PyExc_ValueError, "expected one vector for each axis");
    for (int axis = 0; axis < count; axis++) {
        if (!convert_vector(PyTuple_GET_ITEM(columns, axis), &axes[axis]))
            return NULL;
        if (axes[axis].length != axes[0].length || limits[axis] < 0)
            return PyErr_Format(PyExc_ValueError, "expected vectors of one length, and sizes");
    }
    PyThreadState *state = pause_for(axes[0].length);
    int found = find_in_coordinates(axes, limits, count);
    resume(state);
    return PyLong_FromLong(found);
}

static PyMethodDef functions[] = {
    {"survey_rows", survey_rows, METH_VARARGS, NULL},
    {"width_if_sound", width_if_sound, METH_VARARGS, NULL},
    {"survey_coordinates", survey_coordinates, METH_VARARGS, NULL},
    {0},
};

int indices_init(PyObject *module) {
    if (PyModule_AddIntMacro(module, INDICES_UNSORTED) < 0 ||
        PyModule_AddIntMacro(module, INDICES_REPEATED) < 0 ||
        PyModule_AddIntMacro(module, INDICES_OUTSIDE) < 0 ||
        PyModule_AddIntMacro(module, OFFSETS_DECREASE) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
