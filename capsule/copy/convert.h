/* What a copy does to the values: byte swaps, signs and casts, on a short run that stays in the
 * first-level cache. Nothing here touches Python. */
#ifndef DLBRIDGE_CONVERT_H
#define DLBRIDGE_CONVERT_H

#include "copy/kernels.h"
#include "copy/minifloat.h"

/* The most elements in one run, and the bytes that they can fill at any step. */
#define RUN_LENGTH 1024
#define RUN_BYTES (RUN_LENGTH * 16)

/* A dtype as the casts see it: one or two components, each stored in some form of a C type. */
typedef struct {
    enum { FORM_PLAIN, FORM_FLOAT16, FORM_BFLOAT16, FORM_MINIFLOAT, FORM_SMALL_INTEGER } form;
    NumberKind kind;
    int bits, components;
    const Minifloat *minifloat;
} Number;

typedef struct {
    const Kernels *kernels;
    Number from, to;
    bool casts, swap_in, swap_out, negate_real, negate_imaginary;
    bool stays_finite; /* as in a CopyJob, which sets it */
} Conversion;

/* False if there is no such conversion: a dtype is no number, or imaginary parts would be lost. */
bool conversion_prepare(Conversion *conversion, DLDataType from, uint32_t from_traits,
                        DLDataType to, uint32_t to_traits);

bool conversion_changes_values(const Conversion *conversion);

/* Converts up to RUN_LENGTH adjacent elements. False if a value does not fit. */
bool conversion_run(const Conversion *conversion, char *to, const char *from, int64_t count);

#endif
