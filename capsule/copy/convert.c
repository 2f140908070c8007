#include "copy/convert.h"

#include <math.h>
#include <string.h>

static int log2_of_bytes(int bits) {
    return bits == 8 ? 0 : bits == 16 ? 1 : bits == 32 ? 2 : bits == 64 ? 3 : -1;
}

static bool describe(DLDataType dtype, Number *number) {
    int components = dtype_is_complex(dtype) ? 2 : 1, bits = dtype.bits / components;
    int size = log2_of_bytes(bits);
    *number = (Number){FORM_PLAIN, KIND_F32, bits, components, minifloat_of(dtype)};
    if (dtype.lanes != 1 || bits * components != dtype.bits)
        return false;
    switch (dtype.code) {
    case kDLBool:
        number->kind = KIND_BOOL;
        return bits == 8;
    case kDLInt:
    case kDLUInt:
        number->kind = (dtype.code == kDLInt ? KIND_I8 : KIND_U8) + (size < 0 ? 0 : size);
        number->form = bits < 8 ? FORM_SMALL_INTEGER : FORM_PLAIN;
        return size >= 0 || (bits > 0 && bits < 8);
    case kDLFloat:
    case kDLComplex:
        number->kind = bits == 64 ? KIND_F64 : KIND_F32;
        number->form = bits == 16 ? FORM_FLOAT16 : FORM_PLAIN;
        return size >= 1;
    case kDLBfloat:
    case kDLBcomplex:
        number->form = FORM_BFLOAT16;
        return bits == 16;
    default:
        number->form = FORM_MINIFLOAT;
        return number->minifloat != NULL;
    }
}

bool conversion_prepare(Conversion *c, DLDataType from, uint32_t from_traits, DLDataType to,
                        uint32_t to_traits) {
    /* Some libraries store True as 255, which others then compare bit by bit. */
    bool recodes = !dtype_equal(from, to) || dtype_is_bool(to);
    if (!recodes && !((from_traits | to_traits) & TRAITS_RAW & ~TRAIT_BYTE_STRIDES)) {
        *c = (Conversion){.kernels = kernels_current()};
        return true;
    }
    bool numbers = describe(from, &c->from);
    numbers &= describe(to, &c->to);
    /* Signs undo themselves, so a lazy destination is filled with the opposite ones. */
    uint32_t signs = from_traits ^ to_traits;
    c->kernels = kernels_current();
    c->casts = recodes;
    c->swap_in = from_traits & TRAIT_SWAPPED && c->from.bits > 8;
    c->swap_out = to_traits & TRAIT_SWAPPED && c->to.bits > 8;
    c->negate_real = signs & TRAIT_NEGATED;
    c->negate_imaginary = c->from.components == 2 && c->negate_real != !!(signs & TRAIT_CONJUGATED);
    return !conversion_changes_values(c) || (numbers && c->from.components <= c->to.components);
}

bool conversion_changes_values(const Conversion *c) {
    return c->casts || c->swap_in || c->swap_out || c->negate_real || c->negate_imaginary;
}

/* The steps take turns at two buffers; the last one writes to the destination. */
typedef struct {
    const char *values;
    char *destination;
    int steps_left, turn;
    _Alignas(64) char buffers[2][RUN_BYTES];
} Run;

static const char *begin_step(Run *run, char **out) {
    const char *in = run->values;
    *out = --run->steps_left == 0 ? run->destination : run->buffers[run->turn ^= 1];
    run->values = *out;
    return in;
}

static bool apply(Run *run, CastLoop loop, int64_t count) {
    char *out;
    const char *in = begin_step(run, &out);
    return loop(out, in, count);
}

static const int kind_bytes[KIND_COUNT] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8};

static void decode(Run *run, const Conversion *c, int64_t count) {
    if (c->from.form == FORM_FLOAT16 || c->from.form == FORM_BFLOAT16) {
        bool half = c->from.form == FORM_FLOAT16;
        apply(run, half ? c->kernels->from_float16 : c->kernels->from_bfloat16, count);
        return;
    }
    char *out;
    const uint8_t *in = (const uint8_t *)begin_step(run, &out);
    if (c->from.form == FORM_MINIFLOAT) {
        float values[RUN_LENGTH];
        minifloat_decode(c->from.minifloat, values, in, count);
        memcpy(out, values, (size_t)count * sizeof *values);
        return;
    }
    int mask = (1 << c->from.bits) - 1, sign = c->from.kind == KIND_I8 ? (mask + 1) / 2 : 0;
    for (int64_t i = 0; i < count; i++)
        out[i] = (char)(((in[i] & mask) ^ sign) - sign);
}

static bool encode(Run *run, const Conversion *c, int64_t count) {
    if (c->to.form == FORM_FLOAT16 || c->to.form == FORM_BFLOAT16) {
        bool half = c->to.form == FORM_FLOAT16;
        return apply(run, half ? c->kernels->to_float16 : c->kernels->to_bfloat16, count);
    }
    char *out;
    const char *in = begin_step(run, &out);
    if (c->to.form == FORM_MINIFLOAT) {
        float values[RUN_LENGTH];
        memcpy(values, in, (size_t)count * sizeof *values);
        return minifloat_encode(c->to.minifloat, (uint8_t *)out, values, count);
    }
    int mask = (1 << c->to.bits) - 1, sign = c->to.kind == KIND_I8 ? (mask + 1) / 2 : 0;
    int excess = 0;
    for (int64_t i = 0; i < count; i++) {
        excess |= (uint8_t)(in[i] + sign) & ~mask;
        out[i] = (char)(in[i] & mask);
    }
    return !excess;
}

/* On the way to a narrower float, rounding to nearest twice could land on the wrong neighbour.
 * Rounding to odd first keeps the second rounding exact. */
static bool round_to_odd(char *to, const char *from, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        double value;
        uint32_t bits;
        memcpy(&value, from + 8 * i, 8);
        float nearest = (float)value;
        memcpy(&bits, &nearest, 4);
        bits -= fabs(nearest) > fabs(value);
        bits |= nearest != value;
        memcpy(to + 4 * i, &bits, 4);
    }
    return true;
}

/* Likewise from 64-bit integers to doubles: the lowest 11 bits may be lost, and leave a trace. */
static void integers_to_odd(char *to, const char *from, int64_t count, bool is_signed) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t size;
        memcpy(&size, from + 8 * i, 8);
        bool negative = is_signed && size >> 63;
        size = negative ? 0 - size : size;
        if (size >> 53)
            size = (size | (size & 0x7FF ? 0x800 : 0)) & ~UINT64_C(0x7FF);
        double value = negative ? -(double)size : (double)size;
        memcpy(to + 8 * i, &value, 8);
    }
}

static bool signed_to_odd(char *to, const char *from, int64_t count) {
    integers_to_odd(to, from, count, true);
    return true;
}

static bool unsigned_to_odd(char *to, const char *from, int64_t count) {
    integers_to_odd(to, from, count, false);
    return true;
}

#define NEGATE(Type, expression)                                                                   \
    for (int64_t i = 0; i < count; i++) {                                                          \
        Type value;                                                                                \
        memcpy(&value, in + i * (int64_t)sizeof value, sizeof value);                              \
        Type flip = (i & odd ? imaginary : real);                                                  \
        value = (Type)(expression);                                                                \
        memcpy(out + i * (int64_t)sizeof value, &value, sizeof value);                             \
    }

static void negate(Run *run, const Conversion *c, int64_t count) {
    char *out;
    const char *in = begin_step(run, &out);
    const int64_t odd = c->from.components - 1;
    const bool real = c->negate_real, imaginary = c->negate_imaginary;
    if (c->from.kind == KIND_F32)
        NEGATE(uint32_t, value ^ flip << 31)
    else if (c->from.kind == KIND_F64)
        NEGATE(uint64_t, value ^ flip << 63)
    else if (kind_bytes[c->from.kind] == 1)
        NEGATE(uint8_t, flip ? 0 - value : value)
    else if (kind_bytes[c->from.kind] == 2)
        NEGATE(uint16_t, flip ? 0 - value : value)
    else if (kind_bytes[c->from.kind] == 4)
        NEGATE(uint32_t, flip ? 0 - value : value)
    else
        NEGATE(uint64_t, flip ? 0 - value : value)
}

static void add_imaginary_zeros(Run *run, const Conversion *c, int64_t count) {
    char *out;
    const char *in = begin_step(run, &out);
    int64_t part = c->to.bits / 8;
    Mover spread;
    c->kernels->prepare(&spread, (BlockStrides){part, 0, 2 * part, 0, part}, 1, count);
    memset(out, 0, (size_t)(2 * part * count));
    spread.run(&spread, out, in, 1, count);
}

bool conversion_run(const Conversion *c, char *to, const char *from, int64_t count) {
    bool negates = c->negate_real || c->negate_imaginary;
    bool decodes = (c->casts || negates) && c->from.form != FORM_PLAIN;
    bool encodes = (c->casts || negates) && c->to.form != FORM_PLAIN;
    bool widens = c->from.components < c->to.components;
    bool casts = c->from.kind != c->to.kind || (c->casts && c->to.kind == KIND_BOOL);
    bool narrows_twice =
        encodes && casts && c->to.kind == KIND_F32 && kind_bytes[c->from.kind] >= 4;
    bool through_double = narrows_twice && c->from.kind != KIND_F64;
    Run run;
    run.values = from;
    run.destination = to;
    run.turn = 0;
    run.steps_left =
        c->swap_in + decodes + negates + casts + through_double + encodes + widens + c->swap_out;

    bool fits = true;
    count *= c->from.components;
    if (c->swap_in)
        apply(&run, c->kernels->swap[log2_of_bytes(c->from.bits) - 1], count);
    if (decodes)
        decode(&run, c, count);
    if (negates)
        negate(&run, c, count);
    if (through_double && kind_bytes[c->from.kind] == 8)
        apply(&run, c->from.kind == KIND_I64 ? signed_to_odd : unsigned_to_odd, count);
    else if (through_double)
        apply(&run, c->kernels->casts[c->from.kind][KIND_F64], count);
    if (narrows_twice)
        apply(&run, round_to_odd, count);
    else if (c->stays_finite && c->from.kind == KIND_F64 && c->to.kind == KIND_F32)
        fits &= apply(&run, c->kernels->to_finite_float32, count);
    else if (casts)
        fits &= apply(&run, c->kernels->casts[c->from.kind][c->to.kind], count);
    if (encodes)
        fits &= encode(&run, c, count);
    if (widens)
        add_imaginary_zeros(&run, c, count);
    if (c->swap_out)
        apply(&run, c->kernels->swap[log2_of_bytes(c->to.bits) - 1], widens ? 2 * count : count);
    return fits;
}
