/* Moving blocks of items without changing them: the choice of a method, and the plain ones. */
#include "copy/kernels.h"

#include <string.h>

/* Two moves of a constant size, which may overlap, cover any item up to twice that size. */
static ALWAYS_INLINE void move_item(char *to, const char *from, int64_t item, size_t part) {
    memcpy(to, from, part ? part : (size_t)item);
    if (part && (size_t)item != part)
        memcpy(to + item - part, from + item - part, part);
}

/* clang-format off */
#define FOR_SIZE(item, DO) \
    if (item == 1) DO(1, 1); \
    else if (item == 2) DO(2, 2); \
    else if (item == 4) DO(4, 4); \
    else if (item == 8) DO(8, 8); \
    else if (item == 16) DO(16, 16); \
    else if (item < 4) DO(item, 2); \
    else if (item < 8) DO(item, 4); \
    else if (item < 16) DO(item, 8); \
    else if (item <= 32) DO(item, 16); \
    else if (item <= 64) DO(item, 32); \
    else DO(item, 0)
/* clang-format on */

static ALWAYS_INLINE void move_sized(BlockStrides s, char *to, const char *from, int64_t rows,
                                     int64_t columns, int64_t item, size_t part) {
    for (int64_t row = 0; row < rows; row++) {
        char *out = to + row * s.to_row;
        const char *in = from + row * s.from_row;
        if (part && s.from_column == 0 && s.to_column == item && (size_t)item == part) {
            char value[32];
            memcpy(value, in, part);
            for (int64_t column = 0; column < columns; column++)
                memcpy(out + column * item, value, part);
            continue;
        }
        if (s.to_column == item) {
#pragma GCC unroll 8
            for (int64_t column = 0; column < columns; column++, in += s.from_column)
                move_item(out + column * item, in, item, part);
            continue;
        }
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            move_item(out + column * s.to_column, in + column * s.from_column, item, part);
    }
}

void IN_SET(move_items)(const BlockStrides *strides, char *to, const char *from, int64_t rows,
                        int64_t columns) {
#define MOVE(item, part) move_sized(*strides, to, from, rows, columns, item, part)
    FOR_SIZE(strides->item, MOVE);
}

static ALWAYS_INLINE void gather_sized(const Mover *mover, char *to, const char *from, int64_t rows,
                                       int64_t columns, int64_t item, size_t part) {
    const int64_t *offsets = mover->offsets, to_row = mover->strides.to_row;
    const int64_t from_row = mover->strides.from_row;
    for (int64_t row = 0; row < rows; row++) {
        char *restrict out = to + row * to_row;
        const char *in = from + row * from_row;
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            move_item(out + column * item, in + offsets[column], item, part);
    }
}

static void run_gather(const Mover *mover, char *to, const char *from, int64_t rows,
                       int64_t columns) {
#define GATHER(item, part) gather_sized(mover, to, from, rows, columns, item, part)
    FOR_SIZE(mover->strides.item, GATHER);
}

void IN_SET(prepare_gather)(Mover *mover, BlockStrides strides, const int64_t *offsets) {
    mover->strides = strides;
    mover->offsets = offsets;
    mover->run = run_gather;
}

static void run_items(const Mover *mover, char *to, const char *from, int64_t rows,
                      int64_t columns) {
    IN_SET(move_items)(&mover->strides, to, from, rows, columns);
}

/* Rows that are whole on both sides are items themselves. */
static void run_rows(const Mover *mover, char *to, const char *from, int64_t rows,
                     int64_t columns) {
    BlockStrides s = mover->strides;
    IN_SET(move_items)(&(BlockStrides){columns * s.item, 0, s.to_row, 0, s.from_row}, to, from, 1,
                       rows);
}

/* Short rows cost more in loops than in moves, so go down the columns, a cached band at a time. */
static void run_columns(const Mover *mover, char *to, const char *from, int64_t rows,
                        int64_t columns) {
    enum { BAND = 128 };
    BlockStrides s = mover->strides;
    BlockStrides turned = {s.item, s.to_column, s.to_row, s.from_column, s.from_row};
    for (int64_t row = 0; row < rows; row += BAND)
        IN_SET(move_items)(&turned, to + row * s.to_row, from + row * s.from_row, columns,
                           rows - row < BAND ? rows - row : BAND);
}

void IN_SET(prepare_move)(Mover *mover, BlockStrides s, int64_t rows, int64_t columns) {
    mover->strides = s;
    if (IN_SET(prepare_shuffle)(mover, rows, columns))
        return;
    if (s.to_column == s.item && s.from_column == s.item)
        mover->run = run_rows;
    else if (columns < 8 && rows > columns)
        mover->run = run_columns;
    else if (!IN_SET(prepare_transpose)(mover, rows, columns))
        mover->run = run_items;
}
