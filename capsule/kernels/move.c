/* Moving blocks of items without changing them: the choice of a method, and the plain ones. */
#include "../kernels.h"

#include <string.h>

/* Two moves of a constant size, which may overlap, cover any item up to twice that size. */
static ALWAYS_INLINE void move_item(char *to, const char *from, int64_t item, size_t part) {
    memcpy(to, from, part ? part : (size_t)item);
    if (part && (size_t)item != part)
        memcpy(to + item - part, from + item - part, part);
}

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
#pragma GCC unroll 4
        for (int64_t column = 0; column < columns; column++)
            move_item(out + column * s.to_column, in + column * s.from_column, item, part);
    }
}

void IN_SET(move_items)(const BlockStrides *strides, char *to, const char *from, int64_t rows,
                        int64_t columns) {
    int64_t item = strides->item;
#define MOVE(item, part) move_sized(*strides, to, from, rows, columns, item, part)
    /* clang-format off */
    if (item == 1) MOVE(1, 1);
    else if (item == 2) MOVE(2, 2);
    else if (item == 4) MOVE(4, 4);
    else if (item == 8) MOVE(8, 8);
    else if (item == 16) MOVE(16, 16);
    else if (item < 4) MOVE(item, 2);
    else if (item < 8) MOVE(item, 4);
    else if (item < 16) MOVE(item, 8);
    else if (item <= 32) MOVE(item, 16);
    else if (item <= 64) MOVE(item, 32);
    else MOVE(item, 0);
    /* clang-format on */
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
