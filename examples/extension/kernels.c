/* RMS norm over the last axis, y = x / sqrt(mean(x * x) + EPSILON) * weight, and its gradient. */
#include <dlbridge.h>

#include <math.h>

#define EPSILON 1e-6

static double inverse_rms(const float *x, int64_t width) {
    double squares = 0;
    for (int64_t i = 0; i < width; i++)
        squares += (double)x[i] * x[i];
    return 1 / sqrt(squares / width + EPSILON);
}

static void forward(const float *x, const float *weight, float *y, int64_t size, int64_t width) {
    for (const float *end = x + size; x < end; x += width, y += width) {
        double scale = inverse_rms(x, width);
        for (int64_t i = 0; i < width; i++)
            y[i] = x[i] * scale * weight[i];
    }
}

static void backward(const float *dy, const float *x, const float *weight, float *dx,
                     float *dweight, int64_t size, int64_t width) {
    for (int64_t i = 0; i < width; i++)
        dweight[i] = 0;
    for (const float *end = x + size; x < end; x += width, dy += width, dx += width) {
        double scale = inverse_rms(x, width), dot = 0;
        for (int64_t i = 0; i < width; i++)
            dot += (double)dy[i] * weight[i] * x[i];
        for (int64_t i = 0; i < width; i++) {
            dx[i] = scale * (dy[i] * weight[i] - x[i] * scale * scale * dot / width);
            dweight[i] += dy[i] * x[i] * scale;
        }
    }
}

static int borrow(PyObject *object, int ndim, dlb_array *out) {
    dlb_spec spec = {{kDLFloat, 32, 1}, kDLCPU, DLB_CONTIGUOUS, ndim};
    return dlb_borrow(object, &spec, out);
}

static int empty_like(const dlb_array *like, dlb_array *out) {
    return dlb_empty(like, like->tensor.dtype, like->tensor.ndim, like->tensor.shape, out);
}

/* The number of elements in `x`, or -1 if its rows are not as long as `weight`. */
static int64_t checked_size(const DLTensor *x, const DLTensor *weight) {
    if (x->ndim == 0 || x->shape[x->ndim - 1] != weight->shape[0]) {
        PyErr_SetString(PyExc_ValueError, "the last axis must be as long as the weight");
        return -1;
    }
    int64_t size = 1;
    for (int axis = 0; axis < x->ndim; axis++)
        size *= x->shape[axis];
    return size;
}

static PyObject *py_forward(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[2], *result = NULL;
    dlb_array x = {0}, weight = {0}, y = {0};
    int64_t size;
    if (PyArg_ParseTuple(args, "OO", &given[0], &given[1]) && borrow(given[0], 0, &x) == 0 &&
        borrow(given[1], 1, &weight) == 0 &&
        (size = checked_size(&x.tensor, &weight.tensor)) >= 0 && empty_like(&x, &y) == 0) {
        Py_BEGIN_ALLOW_THREADS
        forward(x.tensor.data, weight.tensor.data, y.tensor.data, size, weight.tensor.shape[0]);
        Py_END_ALLOW_THREADS
        result = dlb_return(&y);
    }
    dlb_release(&x);
    dlb_release(&weight);
    return result;
}

static int check_alike(const DLTensor *dy, const DLTensor *x) {
    int alike = dy->ndim == x->ndim;
    for (int axis = 0; alike && axis < x->ndim; axis++)
        alike = dy->shape[axis] == x->shape[axis];
    if (!alike)
        PyErr_SetString(PyExc_ValueError, "the cotangent must have the shape of x");
    return alike ? 0 : -1;
}

static PyObject *py_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[3], *result = NULL;
    dlb_array dy = {0}, x = {0}, weight = {0}, dx = {0}, dweight = {0};
    int64_t size;
    if (PyArg_ParseTuple(args, "OOO", &given[0], &given[1], &given[2]) &&
        borrow(given[0], 0, &dy) == 0 && borrow(given[1], 0, &x) == 0 &&
        borrow(given[2], 1, &weight) == 0 && check_alike(&dy.tensor, &x.tensor) == 0 &&
        (size = checked_size(&x.tensor, &weight.tensor)) >= 0 && empty_like(&x, &dx) == 0 &&
        empty_like(&weight, &dweight) == 0) {
        Py_BEGIN_ALLOW_THREADS
        backward(dy.tensor.data, x.tensor.data, weight.tensor.data, dx.tensor.data,
                 dweight.tensor.data, size, weight.tensor.shape[0]);
        Py_END_ALLOW_THREADS
        PyObject *first = dlb_return(&dx);
        result = first ? Py_BuildValue("NN", first, dlb_return(&dweight)) : NULL;
    }
    dlb_array *all[] = {&dy, &x, &weight, &dx, &dweight};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        dlb_release(all[i]);
    return result;
}

static PyMethodDef functions[] = {
    {"forward", py_forward, METH_VARARGS, "forward(x, weight) -> y"},
    {"backward", py_backward, METH_VARARGS, "backward(dy, x, weight) -> (dx, dweight)"},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels",
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    return dlb_import() < 0 ? NULL : PyModule_Create(&definition);
}
