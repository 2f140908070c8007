/* The DLPack declarations, which we also ship. */
#ifndef DLBRIDGE_DLPACK_ABI_H
#define DLBRIDGE_DLPACK_ABI_H

#include "dlbridge_dlpack.h"

/* Python takes the dtype codes, and most dtypes' names, from this list. */
#define DLPACK_DTYPE_CODES(X)                                                                      \
    X(Int)                                                                                         \
    X(UInt)                                                                                        \
    X(Float)                                                                                       \
    X(OpaqueHandle)                                                                                \
    X(Bfloat)                                                                                      \
    X(Complex)                                                                                     \
    X(Bool)                                                                                        \
    X(Float8_e3m4)                                                                                 \
    X(Float8_e4m3)                                                                                 \
    X(Float8_e4m3b11fnuz)                                                                          \
    X(Float8_e4m3fn)                                                                               \
    X(Float8_e4m3fnuz)                                                                             \
    X(Float8_e5m2)                                                                                 \
    X(Float8_e5m2fnuz)                                                                             \
    X(Float8_e8m0fnu)                                                                              \
    X(Float6_e2m3fn)                                                                               \
    X(Float6_e3m2fn)                                                                               \
    X(Float4_e2m1fn)                                                                               \
    X(Bcomplex)

#endif
