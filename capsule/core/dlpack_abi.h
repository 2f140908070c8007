/* The DLPack 1.x binary interface. A test compares every size, offset and code here with the
 * official header. */
#ifndef DLBRIDGE_DLPACK_ABI_H
#define DLBRIDGE_DLPACK_ABI_H

#include <stdint.h>

#define DLPACK_MAJOR_VERSION 1
#define DLPACK_MINOR_VERSION 3

#define DLPACK_FLAG_BITMASK_READ_ONLY UINT64_C(1)
#define DLPACK_FLAG_BITMASK_IS_COPIED UINT64_C(2)
#define DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED UINT64_C(4)

/* Only the devices that the core treats specially are named. Any other code is carried as it is. */
enum {
    kDLCPU = 1,
    kDLCUDA = 2,
    kDLCUDAHost = 3,
    kDLROCM = 10,
    kDLROCMHost = 11,
    kDLExtDev = 12,
    kDLCUDAManaged = 13,
    kDLOneAPI = 14,
};

/* The one list of dtype codes. Python takes them, and most dtypes' names, from here. */
#define DLPACK_DTYPE_CODES(X)                                                                      \
    X(Int, 0)                                                                                      \
    X(UInt, 1)                                                                                     \
    X(Float, 2)                                                                                    \
    X(OpaqueHandle, 3)                                                                             \
    X(Bfloat, 4)                                                                                   \
    X(Complex, 5)                                                                                  \
    X(Bool, 6)                                                                                     \
    X(Float8_e3m4, 7)                                                                              \
    X(Float8_e4m3, 8)                                                                              \
    X(Float8_e4m3b11fnuz, 9)                                                                       \
    X(Float8_e4m3fn, 10)                                                                           \
    X(Float8_e4m3fnuz, 11)                                                                         \
    X(Float8_e5m2, 12)                                                                             \
    X(Float8_e5m2fnuz, 13)                                                                         \
    X(Float8_e8m0fnu, 14)                                                                          \
    X(Float6_e2m3fn, 15)                                                                           \
    X(Float6_e3m2fn, 16)                                                                           \
    X(Float4_e2m1fn, 17)                                                                           \
    X(Bcomplex, 18)

#define DLPACK_ENUMERATOR(name, code) kDL##name = code,
enum { DLPACK_DTYPE_CODES(DLPACK_ENUMERATOR) };

typedef struct {
    uint32_t major, minor;
} DLPackVersion;

typedef struct {
    int32_t device_type, device_id;
} DLDevice;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} DLDataType;

typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; before DLPack 1.2, null meant row-major */
    uint64_t byte_offset;
} DLTensor;

/* What a capsule named "dltensor" holds. */
typedef struct DLManagedTensor {
    DLTensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensor *);
} DLManagedTensor;

/* What a capsule named "dltensor_versioned" holds. Under an unknown major version, nothing after
 * `deleter` may be read. */
typedef struct DLManagedTensorVersioned {
    DLPackVersion version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;

typedef struct DLPackExchangeAPIHeader {
    DLPackVersion version;
    struct DLPackExchangeAPIHeader *prev_api;
} DLPackExchangeAPIHeader;

/* The C exchange table, found on a type as `__dlpack_c_exchange_api__`. Each function returns 0 on
 * success. None of them orders streams. Only `dltensor_from_py_object_no_sync` may be null. */
typedef struct DLPackExchangeAPI {
    DLPackExchangeAPIHeader header;
    int (*managed_tensor_allocator)(DLTensor *prototype, DLManagedTensorVersioned **out,
                                    void *error_context,
                                    void (*set_error)(void *, const char *, const char *));
    int (*managed_tensor_from_py_object_no_sync)(void *object, DLManagedTensorVersioned **out);
    int (*managed_tensor_to_py_object_no_sync)(DLManagedTensorVersioned *stolen, void **out);
    int (*dltensor_from_py_object_no_sync)(void *object, DLTensor *out);
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void **out);
} DLPackExchangeAPI;

#endif
