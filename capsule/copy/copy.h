/* The copy engine: any layout to any layout, with byte swaps, signs, casts and their range checks,
 * in one pass over host memory. It needs no GIL and owns nothing. */
#ifndef DLBRIDGE_COPY_H
#define DLBRIDGE_COPY_H

#include "core/layout.h"

typedef struct {
    char *data;
    const int64_t *strides; /* as in a manager with these traits */
    DLDataType dtype;
    uint32_t traits;
    int first_bit;
} CopySide;

/* The sides must not overlap, and `copy_can_cast` must allow their dtypes. */
typedef struct {
    int ndim;
    const int64_t *shape;
    CopySide to, from;
    int threads;       /* the most that it may use */
    bool stays_finite; /* a float64 that would become an infinite float32 does not fit */
} CopyJob;

typedef enum {
    COPY_DONE,
    COPY_OVERFLOW, /* a value does not fit; the destination is partly written */
} CopyStatus;

bool copy_can_cast(DLDataType from, DLDataType to);
CopyStatus copy_run(const CopyJob *job);

#endif
