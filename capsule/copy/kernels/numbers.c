/* Loops over adjacent numbers: casts with their range checks, and byte swaps. They are written for
 * the compiler to vectorise. This file also holds the set's table. */
#include "copy/kernels.h"

#include <float.h>
#include <math.h>
#include <string.h>

#ifdef __F16C__
#include <immintrin.h>
#endif

/* One macro writes every cast, so each holds branches for other types, which the compiler drops. */
#pragma GCC diagnostic ignored "-Wtype-limits"

typedef uint8_t BOOL, U8;
typedef uint16_t U16;
typedef uint32_t U32;
typedef uint64_t U64;
typedef int8_t I8;
typedef int16_t I16;
typedef int32_t I32;
typedef int64_t I64;
typedef float F32;
typedef double F64;

#define IS_FLOAT(T) (KIND_##T >= KIND_F32)
#define IS_SIGNED(T) (KIND_##T >= KIND_I8 && KIND_##T <= KIND_I64)
#define VALUE_BITS(T) (8 * (int)sizeof(T) - IS_SIGNED(T))
#define LARGEST(T) (UINT64_MAX >> (64 - VALUE_BITS(T)))
#define LIMIT(T) (2.0 * (double)(UINT64_C(1) << (VALUE_BITS(T) - 1))) /* the largest, plus one */

/* An integer type of the same size, in which to gather faults without leaving the vector lanes. */
/* clang-format off */
typedef U8 BITS_BOOL, BITS_I8, BITS_U8;
typedef U16 BITS_I16, BITS_U16;
typedef U32 BITS_I32, BITS_U32, BITS_F32;
typedef U64 BITS_I64, BITS_U64, BITS_F64;
/* clang-format on */

/* A float fits if its integer part does; NaN fits nowhere. */
#define FLOAT_FITS(From, To, value)                                                                \
    ((value < (From)LIMIT(To)) &                                                                   \
     (IS_SIGNED(To) ? (value > (From)(-LIMIT(To) - 1)) | (value == (From) - LIMIT(To))             \
                    : value > (From) - 1))

/* Not zero if an integer does not fit: the target's range is shifted to start at zero, and any bit
 * above it is a fault. */
#define INTEGER_EXCESS(From, To, value)                                                            \
    (IS_SIGNED(From) && IS_SIGNED(To)                                                              \
         ? (sizeof(To) >= sizeof(From) ? 0                                                         \
                                       : ((U64)value + LARGEST(To) + 1) & ~(2 * LARGEST(To) + 1))  \
         : (U64)value & ~(LARGEST(To) & LARGEST(From)))

#define DEFINE_CAST(To, From)                                                                      \
    static bool cast_##From##_##To(char *restrict to, const char *restrict from, int64_t count) {  \
        BITS_##From faults = 0;                                                                    \
        for (int64_t i = 0; i < count; i++) {                                                      \
            From value;                                                                            \
            memcpy(&value, from + i * (int64_t)sizeof value, sizeof value);                        \
            if (KIND_##From == KIND_BOOL || KIND_##To == KIND_BOOL) {                              \
                value = value != 0;                                                                \
            } else if (IS_FLOAT(From) && !IS_FLOAT(To)) {                                          \
                BITS_##From fits = FLOAT_FITS(From, To, value);                                    \
                faults |= fits ^ 1;                                                                \
                value = fits ? value : 0;                                                          \
            } else if (!IS_FLOAT(To)) {                                                            \
                faults |= (BITS_##From)INTEGER_EXCESS(From, To, value);                            \
            }                                                                                      \
            To result = (To)value;                                                                 \
            memcpy(to + i * (int64_t)sizeof result, &result, sizeof result);                       \
        }                                                                                          \
        return !faults;                                                                            \
    }

/* A macro cannot expand itself, so the outer list is spelled out. */
#define EACH_SOURCE(X) X(BOOL) X(I8) X(I16) X(I32) X(I64) X(U8) X(U16) X(U32) X(U64) X(F32) X(F64)
#define DEFINE_CASTS(From) NUMBER_KINDS(DEFINE_CAST, From)
EACH_SOURCE(DEFINE_CASTS)

#define DEFINE_MAP(name, From, To)                                                                 \
    static bool name##_loop(char *restrict to, const char *restrict from, int64_t count) {         \
        for (int64_t i = 0; i < count; i++) {                                                      \
            From value;                                                                            \
            memcpy(&value, from + i * (int64_t)sizeof value, sizeof value);                        \
            To result = name(value);                                                               \
            memcpy(to + i * (int64_t)sizeof result, &result, sizeof result);                       \
        }                                                                                          \
        return true;                                                                               \
    }

static inline U16 swap16(U16 value) {
    return (U16)(value << 8 | value >> 8);
}

static inline U32 swap32(U32 value) {
    return value << 24 | (value & 0xff00) << 8 | (value >> 8 & 0xff00) | value >> 24;
}

static inline U64 swap64(U64 value) {
    return (U64)swap32((U32)value) << 32 | swap32((U32)(value >> 32));
}

static inline U32 bits_of(float value) {
    U32 bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(U32 bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline U32 from_bfloat16(U16 bits) {
    return (U32)bits << 16;
}

/* Drops the low `shift` bits, to nearest, and to even on a tie. */
static inline U32 round_off(U32 bits, int shift) {
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline U16 to_bfloat16(U32 bits) {
    return (U16)((bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : round_off(bits, 16));
}

#define REBIAS ((127u - 15) << 23)

static inline U32 from_float16(U16 bits) {
    U32 rest = bits & 0x7fffu;
    U32 wide = rest >= 0x7c00  ? rest << 13 | 0x7f800000
               : rest >= 0x400 ? (rest << 13) + REBIAS
                               : bits_of((float)(I32)rest * 0x1p-24f);
    return (U32)(bits & 0x8000) << 16 | wide;
}

static inline U16 to_float16(U32 bits) {
    U32 rest = bits & 0x7fffffff;
    /* Beside 0.5, the last place of a float32 is that of a subnormal float16. */
    U32 narrow = rest > 0x7f800000           ? 0x7e00
                 : rest >= bits_of(65520.f)  ? 0x7c00
                 : rest >= bits_of(0x1p-14f) ? round_off(rest - REBIAS, 13)
                                             : bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
    return (U16)((bits >> 16 & 0x8000) | narrow);
}

DEFINE_MAP(swap16, U16, U16)
DEFINE_MAP(swap32, U32, U32)
DEFINE_MAP(swap64, U64, U64)
DEFINE_MAP(from_bfloat16, U16, U32)
DEFINE_MAP(to_bfloat16, U32, U16)
DEFINE_MAP(from_float16, U16, U32)
DEFINE_MAP(to_float16, U32, U16)

static bool widen_float16(char *to, const char *from, int64_t count) {
#ifdef __F16C__
    for (; count >= 8; count -= 8, from += 16, to += 32)
        _mm256_storeu_si256((__m256i *)to, _mm256_castps_si256(_mm256_cvtph_ps(
                                               _mm_loadu_si128((const __m128i *)from))));
#endif
    return from_float16_loop(to, from, count);
}

static bool narrow_to_float16(char *to, const char *from, int64_t count) {
#ifdef __F16C__
    for (; count >= 8; count -= 8, from += 32, to += 16) {
        __m256 wide = _mm256_castsi256_ps(_mm256_loadu_si256((const __m256i *)from));
        _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
    }
#endif
    return to_float16_loop(to, from, count);
}

static bool to_finite_float32(char *restrict to, const char *restrict from, int64_t count) {
    const double least_to_overflow = 0x1.ffffffp127;
    U64 faults = 0;
    for (int64_t i = 0; i < count; i++) {
        double value;
        memcpy(&value, from + 8 * i, sizeof value);
        faults |= (fabs(value) >= least_to_overflow) & (fabs(value) <= DBL_MAX);
        float result = (float)value;
        memcpy(to + 4 * i, &result, sizeof result);
    }
    return !faults;
}

#define QUOTE_NOW(name) #name
#define QUOTE(name) QUOTE_NOW(name)
#define CAST_ENTRY(To, From) cast_##From##_##To,
#define CAST_ROW(From) {NUMBER_KINDS(CAST_ENTRY, From)},

const Kernels IN_SET(kernels) = {
    .name = QUOTE(KERNEL_SET),
    .prepare = IN_SET(prepare_move),
    .prepare_gather = IN_SET(prepare_gather),
    .casts = {EACH_SOURCE(CAST_ROW)},
    .swap = {swap16_loop, swap32_loop, swap64_loop},
    .from_bfloat16 = from_bfloat16_loop,
    .to_bfloat16 = to_bfloat16_loop,
    .from_float16 = widen_float16,
    .to_float16 = narrow_to_float16,
    .to_finite_float32 = to_finite_float32,
};
