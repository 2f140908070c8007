/* The copy engine's inner loops. The files in kernels/ are compiled once for each instruction set.
 * Nothing here touches Python, owns memory or needs alignment. */
#ifndef DLBRIDGE_KERNELS_H
#define DLBRIDGE_KERNELS_H

#include "core/layout.h"

/* The strides, in bytes, of a two-dimensional block of items on each side of a copy. */
typedef struct {
    int64_t item;
    int64_t to_row, to_column;
    int64_t from_row, from_column;
} BlockStrides;

#define SHUFFLE_VECTORS 7
#define SHUFFLE_LOADS 4

/* A recipe for a run of units that lie side by side in the destination and close together in the
 * source. Each 32 bytes of output are blended from a few 16-byte loads for either half. */
typedef struct {
    int64_t width, step;   /* a unit's bytes, and the distance between units in the source */
    int units, vectors;    /* after so many units, which fill so many vectors, the recipe repeats */
    int64_t parts, margin; /* a unit's items; the units at the high end that are moved singly */
    int unit_shift;        /* log2(units) */
    int loads;             /* 0 if there is no recipe */
    int64_t offsets[SHUFFLE_VECTORS][SHUFFLE_LOADS][2];
    uint8_t masks[SHUFFLE_VECTORS][SHUFFLE_LOADS][32];
} Shuffle;

/* How blocks with given strides are moved, decided once for a whole copy. */
typedef struct Mover {
    void (*run)(const struct Mover *, char *to, const char *from, int64_t rows, int64_t columns);
    BlockStrides strides;
    Shuffle shuffle;
    const int64_t *offsets; /* for `gather` */
} Mover;

/* The number types of C, in which casts are done. */
/* clang-format off */
#define NUMBER_KINDS(X, with) \
    X(BOOL, with) X(I8, with) X(I16, with) X(I32, with) X(I64, with) \
    X(U8, with) X(U16, with) X(U32, with) X(U64, with) X(F32, with) X(F64, with)
/* clang-format on */
#define AS_KIND(name, unused) KIND_##name,
typedef enum { NUMBER_KINDS(AS_KIND, ) KIND_COUNT } NumberKind;

/* Converts `count` adjacent numbers. False if one of them does not fit. */
typedef bool (*CastLoop)(char *to, const char *from, int64_t count);

typedef struct {
    const char *name;
    /* `rows` and `columns` are those of a whole block; `run` may then be given parts of one, but
     * a short row always whole. */
    void (*prepare)(Mover *mover, BlockStrides strides, int64_t rows, int64_t columns);
    /* Likewise, for whole rows that are adjacent in the destination, and whose items lie at these
     * offsets (borrowed) in the source. */
    void (*prepare_gather)(Mover *mover, BlockStrides strides, const int64_t *offsets);
    CastLoop casts[KIND_COUNT][KIND_COUNT]; /* [from][to] */
    CastLoop swap[3];                       /* of 2, 4 and 8 bytes */
    CastLoop from_bfloat16, to_bfloat16;    /* to and from float32 */
    CastLoop from_float16, to_float16;
    CastLoop to_finite_float32; /* from float64; a finite value that overflows does not fit */
} Kernels;

/* The best set that this processor runs, unless `kernels_select` chose another. */
const Kernels *kernels_current(void);

/* Does nothing if the processor cannot run the set of this name. */
void kernels_select(const char *name);

#ifdef KERNEL_SET
#define JOIN_NOW(name, set) name##_##set
#define JOIN(name, set) JOIN_NOW(name, set)
#define IN_SET(name) JOIN(name, KERNEL_SET)

#if defined(__GNUC__)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE __forceinline
#endif

void IN_SET(prepare_move)(Mover *mover, BlockStrides strides, int64_t rows, int64_t columns);

void IN_SET(prepare_gather)(Mover *mover, BlockStrides strides, const int64_t *offsets);

/* Each of these takes the mover over and returns true if it suits the block. */
bool IN_SET(prepare_shuffle)(Mover *mover, int64_t rows, int64_t columns);
bool IN_SET(prepare_transpose)(Mover *mover, int64_t rows, int64_t columns);

/* Moves any block, an item at a time. */
void IN_SET(move_items)(const BlockStrides *strides, char *to, const char *from, int64_t rows,
                        int64_t columns);
#endif

#endif
