#include <dlbridge.h>

static const dlb_spec floats = {
    .dtype = {kDLFloat, 32, 1}, .device_type = kDLCPU, .flags = DLB_CONTIGUOUS, .ndim = 1};

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *argument) {
    dlb_array x;
    if (dlb_borrow(argument, &floats, &x) < 0)
        return NULL;
    dlb_release(&x);
    Py_RETURN_NONE;
}

static PyObject *twice(PyObject *Py_UNUSED(module), PyObject *argument) {
    dlb_array x, y;
    if (dlb_borrow(argument, &floats, &x) < 0)
        return NULL;
    int status = dlb_empty(&x, x.tensor.dtype, 1, x.tensor.shape, &y);
    for (int64_t i = 0; status == 0 && i < x.tensor.shape[0]; i++)
        ((float *)y.tensor.data)[i] = 2 * ((const float *)x.tensor.data)[i];
    dlb_release(&x);
    return status < 0 ? NULL : dlb_return(&y);
}

static PyMethodDef functions[] = {
    {"take", take, METH_O, NULL}, {"twice", twice, METH_O, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "with_dlbridge", .m_methods = functions};

PyMODINIT_FUNC PyInit_with_dlbridge(void) {
    return dlb_import() < 0 ? NULL : PyModuleDef_Init(&definition);
}
