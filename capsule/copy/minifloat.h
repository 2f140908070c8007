/* Floats of eight bits or fewer, one to a byte, described by a table. */
#ifndef DLBRIDGE_MINIFLOAT_H
#define DLBRIDGE_MINIFLOAT_H

#include "core/layout.h"

typedef struct Minifloat Minifloat;

/* A static description, or null for any other dtype. */
const Minifloat *minifloat_of(DLDataType dtype);

void minifloat_decode(const Minifloat *format, float *to, const uint8_t *from, int64_t count);

/* Rounds to nearest, and to even on a tie. False if a value is out of range and the format has no
 * infinity, or is NaN and it has none. */
bool minifloat_encode(const Minifloat *format, uint8_t *to, const float *from, int64_t count);

#endif
