from dlbridge cimport (
    DLB_CONTIGUOUS, DLDataType, dlb_array, dlb_borrow, dlb_empty, dlb_import, dlb_release,
    dlb_return, dlb_spec, kDLCPU, kDLFloat,
)

dlb_import()


def cumulative_sum(array):
    cdef dlb_spec spec = dlb_spec(DLDataType(kDLFloat, 32, 1), kDLCPU, DLB_CONTIGUOUS, 1)
    cdef dlb_array x, y
    cdef float total = 0
    cdef Py_ssize_t i
    dlb_borrow(array, &spec, &x)
    try:
        dlb_empty(&x, x.tensor.dtype, 1, x.tensor.shape, &y)
        with nogil:
            for i in range(x.tensor.shape[0]):
                total += (<float *>x.tensor.data)[i]
                (<float *>y.tensor.data)[i] = total
    finally:
        dlb_release(&x)
    return dlb_return(&y)
