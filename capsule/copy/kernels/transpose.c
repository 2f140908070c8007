/* Blocks whose source runs down the columns while the destination runs along the rows. They go
 * tile by tile through a buffer, so that both sides see whole cache lines even where a stride is a
 * power of two, which maps every row to one cache set. */
#include "copy/kernels.h"

#include <string.h>

#define TILE_BYTES (32 * 1024)
#define TILE_ROW_BYTES 512
#define TILE_ROWS (TILE_BYTES / TILE_ROW_BYTES)
#define FEW_ROWS 8

#ifdef __AVX2__
#include <immintrin.h>

static ALWAYS_INLINE __m256i interleave(__m256i a, __m256i b, int item, bool high) {
    switch (item) {
    case 1:
        return high ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
    case 2:
        return high ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
    case 4:
        return high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
    default:
        return high ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
    }
}

/* Two squares of n = 16 / item, side by side, by log2(n) perfect shuffles. */
static ALWAYS_INLINE void turn_squares(char *to, int64_t to_row, const char *from,
                                       int64_t from_column, int item) {
    const int n = 16 / item;
    __m256i now[16], next[16];
#pragma GCC unroll 16
    for (int i = 0; i < n; i++)
        now[i] = _mm256_loadu2_m128i((const __m128i *)(from + (i + n) * from_column),
                                     (const __m128i *)(from + i * from_column));
#pragma GCC unroll 4
    for (int round = 1; round < n; round *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < n; i++)
            next[i] = interleave(now[i / 2], now[i / 2 + n / 2], item, i % 2);
#pragma GCC unroll 16
        for (int i = 0; i < n; i++)
            now[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; i++)
        _mm256_storeu_si256((__m256i *)(to + i * to_row), now[i]);
}

/* The last squares are drawn back to the edge, and overlap those before. */
static ALWAYS_INLINE bool turn_sized(BlockStrides s, char *to, const char *from, int64_t rows,
                                     int64_t columns, int item) {
    const int64_t high = 16 / item, wide = 2 * high;
    if (rows < high || columns < wide)
        return false;
    for (int64_t c = 0; c < columns; c += wide) {
        int64_t column = c + wide > columns ? columns - wide : c;
        for (int64_t r = 0; r < rows; r += high) {
            int64_t row = r + high > rows ? rows - high : r;
            turn_squares(to + row * s.to_row + column * item, s.to_row,
                         from + row * item + column * s.from_column, s.from_column, item);
        }
    }
    return true;
}

static bool turn_with_vectors(BlockStrides s, char *to, const char *from, int64_t rows,
                              int64_t columns) {
    if (magnitude(s.from_row) != s.item || s.to_column != s.item)
        return false;
    if (s.from_row < 0) {
        to += (rows - 1) * s.to_row, from += (rows - 1) * s.from_row;
        s.to_row = -s.to_row;
    }
    return s.item == 1   ? turn_sized(s, to, from, rows, columns, 1)
           : s.item == 2 ? turn_sized(s, to, from, rows, columns, 2)
           : s.item == 4 ? turn_sized(s, to, from, rows, columns, 4)
                         : s.item == 8 && turn_sized(s, to, from, rows, columns, 8);
}
#else
#define turn_with_vectors(...) false
#endif

static void turn(BlockStrides s, char *to, const char *from, int64_t rows, int64_t columns) {
    if (turn_with_vectors(s, to, from, rows, columns))
        return;
    BlockStrides along_source = {s.item, s.to_column, s.to_row, s.from_column, s.from_row};
    if (rows < columns)
        IN_SET(move_items)(&s, to, from, rows, columns);
    else
        IN_SET(move_items)(&along_source, to, from, columns, rows);
}

/* Wide items fill a cache line in a few rows, and gain nothing from the buffer. */
static void run_strips(const Mover *mover, char *to, const char *from, int64_t rows,
                       int64_t columns) {
    enum { WIDE = 32 };
    BlockStrides s = mover->strides;
    for (int64_t row = 0; row < rows; row += 4 * WIDE)
        for (int64_t column = 0; column < columns; column += WIDE)
            IN_SET(move_items)(&s, to + row * s.to_row + column * s.to_column,
                               from + row * s.from_row + column * s.from_column,
                               rows - row < 4 * WIDE ? rows - row : 4 * WIDE,
                               columns - column < WIDE ? columns - column : WIDE);
}

/* With few rows, or with short rows that lie side by side, a piece fills whole cache lines of the
 * destination by itself, and the buffer would only add a pass. */
static void run_pieces(const Mover *mover, char *to, const char *from, int64_t rows,
                       int64_t columns) {
    BlockStrides s = mover->strides;
    const int64_t high = rows < TILE_ROWS ? rows : TILE_ROWS;
    const int64_t wide = rows <= FEW_ROWS ? TILE_BYTES / 2 / (high * s.item) : columns;
    for (int64_t row = 0; row < rows; row += high)
        for (int64_t column = 0; column < columns; column += wide)
            turn(s, to + row * s.to_row + column * s.to_column,
                 from + row * s.from_row + column * s.from_column,
                 rows - row < high ? rows - row : high,
                 columns - column < wide ? columns - column : wide);
}

static void run_tiles(const Mover *mover, char *to, const char *from, int64_t rows,
                      int64_t columns) {
    BlockStrides s = mover->strides;
    if (rows * columns * s.item <= TILE_BYTES / 2) {
        turn(s, to, from, rows, columns);
        return;
    }
    enum { PITCH = TILE_ROW_BYTES + 64 };
    _Alignas(64) char tile[TILE_ROWS * PITCH];
    const int64_t wide = TILE_ROW_BYTES / s.item;
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
        int64_t height = rows - row < TILE_ROWS ? rows - row : TILE_ROWS;
        for (int64_t column = 0; column < columns; column += wide) {
            int64_t width = columns - column < wide ? columns - column : wide;
            char *out = to + row * s.to_row + column * s.to_column;
            turn((BlockStrides){s.item, PITCH, s.item, s.from_row, s.from_column}, tile,
                 from + row * s.from_row + column * s.from_column, height, width);
            if (s.to_column == s.item)
                IN_SET(move_items)(&(BlockStrides){width * s.item, 0, s.to_row, 0, PITCH}, out,
                                   tile, 1, height);
            else
                IN_SET(move_items)(&(BlockStrides){s.item, s.to_row, s.to_column, PITCH, s.item},
                                   out, tile, height, width);
        }
    }
}

bool IN_SET(prepare_transpose)(Mover *mover, int64_t rows, int64_t columns) {
    BlockStrides s = mover->strides;
    if (rows < 2 || columns < 2 || s.from_row == 0 ||
        magnitude(s.from_row) >= magnitude(s.from_column))
        return false;
    bool side_by_side = s.to_row == columns * s.item && s.to_row <= TILE_ROW_BYTES;
    bool direct = s.to_column == s.item && (rows <= FEW_ROWS || side_by_side);
    mover->run = s.item >= 16                                         ? run_strips
                 : direct && rows * columns * s.item > TILE_BYTES / 2 ? run_pieces
                                                                      : run_tiles;
    return true;
}
