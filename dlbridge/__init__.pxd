# Cython's declarations of dlbridge.h, which says what each does: `from dlbridge cimport ...`.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "dlbridge.h":
    ctypedef enum DLDeviceType:
        kDLCPU, kDLCUDA, kDLCUDAHost, kDLROCM, kDLCUDAManaged

    ctypedef enum DLDataTypeCode:
        kDLInt, kDLUInt, kDLFloat, kDLBfloat, kDLComplex, kDLBool

    ctypedef struct DLDevice:
        DLDeviceType device_type
        int32_t device_id

    ctypedef struct DLDataType:
        uint8_t code
        uint8_t bits
        uint16_t lanes

    ctypedef struct DLTensor:
        void *data
        DLDevice device
        int32_t ndim
        DLDataType dtype
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset

    enum:
        DLB_CONTIGUOUS, DLB_WRITABLE, DLB_CAST, DLB_NO_COPY, DLB_SCALAR

    ctypedef struct dlb_spec:
        DLDataType dtype
        int32_t device_type
        uint32_t flags
        int32_t ndim

    ctypedef struct dlb_array:
        DLTensor tensor
        void *stream

    int dlb_import() except -1
    int dlb_borrow(object, const dlb_spec *spec, dlb_array *out) except -1
    int dlb_empty(
        const dlb_array *like, DLDataType dtype, int32_t ndim, const int64_t *shape, dlb_array *out
    ) except -1
    int dlb_adopt(
        const dlb_array *like,
        const DLTensor *memory,
        void (*deleter)(void *) noexcept nogil,
        void *context,
        uint32_t flags,
        dlb_array *out,
    ) except -1
    void dlb_release(dlb_array *array) noexcept nogil
    object dlb_return(dlb_array *array)
