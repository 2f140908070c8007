#include "copy/minifloat.h"

#include <math.h>
#include <string.h>

#define NONE (-1)

struct Minifloat {
    uint8_t code, bits;
    int mantissa, bias;
    int largest, infinity, nan; /* codes; a NaN at the sign bit means there is no negative zero */
};

static const Minifloat formats[] = {
    {kDLFloat8_e3m4, 8, 4, 3, 0x6f, 0x70, 0x78},
    {kDLFloat8_e4m3, 8, 3, 7, 0x77, 0x78, 0x7c},
    {kDLFloat8_e4m3b11fnuz, 8, 3, 11, 0x7f, NONE, 0x80},
    {kDLFloat8_e4m3fn, 8, 3, 7, 0x7e, NONE, 0x7f},
    {kDLFloat8_e4m3fnuz, 8, 3, 8, 0x7f, NONE, 0x80},
    {kDLFloat8_e5m2, 8, 2, 15, 0x7b, 0x7c, 0x7e},
    {kDLFloat8_e5m2fnuz, 8, 2, 16, 0x7f, NONE, 0x80},
    {kDLFloat8_e8m0fnu, 8, 0, 127, 0xfe, NONE, 0xff}, /* powers of two: no sign and no zero */
    {kDLFloat6_e2m3fn, 6, 3, 1, 0x1f, NONE, NONE},
    {kDLFloat6_e3m2fn, 6, 2, 3, 0x1f, NONE, NONE},
    {kDLFloat4_e2m1fn, 4, 1, 1, 0x7, NONE, NONE},
};

const Minifloat *minifloat_of(DLDataType dtype) {
    for (size_t i = 0; i < COUNT(formats); i++)
        if (dtype_equal(dtype, (DLDataType){formats[i].code, formats[i].bits, 1}))
            return &formats[i];
    return NULL;
}

static float decode(const Minifloat *format, int code) {
    if (code == format->nan)
        return NAN;
    if (format->mantissa == 0)
        return ldexpf(1, code - format->bias);
    int sign = 1 << (format->bits - 1), one = 1 << format->mantissa;
    int rest = code & (sign - 1), exponent = rest >> format->mantissa;
    float value = rest == format->infinity ? INFINITY
                  : rest > format->largest
                      ? NAN
                      : ldexpf((float)(rest % one + (exponent ? one : 0)),
                               (exponent ? exponent : 1) - format->bias - format->mantissa);
    return code & sign ? -value : value;
}

void minifloat_decode(const Minifloat *format, float *to, const uint8_t *from, int64_t count) {
    float values[256];
    bool known[256] = {false};
    for (int64_t i = 0; i < count; i++) {
        if (!known[from[i]]) {
            values[from[i]] = decode(format, from[i]);
            known[from[i]] = true;
        }
        to[i] = values[from[i]];
    }
}

static int encode_power_of_two(const Minifloat *format, float value) {
    int exponent;
    if (!(value > 0) || isinf(value))
        return NONE;
    int code = (frexpf(value, &exponent) >= 0.75f) + exponent - 1 + format->bias;
    return code > format->largest ? NONE : code < 0 ? 0 : code;
}

static int encode(const Minifloat *format, float value) {
    if (isnan(value))
        return format->nan;
    if (format->mantissa == 0)
        return encode_power_of_two(format, value);
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    int exponent = (int)(bits >> 23 & 0xff) - 127 + format->bias;
    int shift = 23 - format->mantissa + (exponent < 1 ? 1 - exponent : 0);
    uint32_t digits = (bits & 0x7fffff) | 0x800000;
    int code =
        shift > 24 ? 0 : (int)((digits + (1u << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift);
    if (exponent > 1) /* the leading digit counts one more, and a carry runs into the exponent */
        code += (exponent - 1) << format->mantissa;
    if (code > format->largest && (code = format->infinity) == NONE)
        return NONE;
    int sign = 1 << (format->bits - 1);
    return bits >> 31 && (code || format->nan != sign) ? code | sign : code;
}

bool minifloat_encode(const Minifloat *format, uint8_t *to, const float *from, int64_t count) {
    bool fits = true;
    for (int64_t i = 0; i < count; i++) {
        int code = encode(format, from[i]);
        fits &= code != NONE;
        to[i] = (uint8_t)code;
    }
    return fits;
}
