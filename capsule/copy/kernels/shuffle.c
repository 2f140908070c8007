/* Byte shuffles, for few channels and short steps: planar to interleaved and back, reordered or
 * dropped channels, reversed and stepped rows. */
#include "copy/kernels.h"

#ifndef __AVX2__

bool IN_SET(prepare_shuffle)(Mover *mover, int64_t rows, int64_t columns) {
    (void)mover, (void)rows, (void)columns;
    return false;
}

#else

#include <immintrin.h>
#include <string.h>

#define LANE 16
#define SHORTEST_RUN_BYTES 192    /* times the item size; below, the ends outweigh the gain */
#define SMALLEST_BLOCK_BYTES 2048 /* below this, writing the recipe does */

/* Covers the sixteen source offsets of one half of a vector with loads, lowest first. Returns how
 * many it takes, or more than SHUFFLE_LOADS. */
static int cover(Shuffle *shuffle, int vector, int half, const int64_t wanted[LANE]) {
    int64_t covered = INT64_MIN;
    for (int load = 0;; load++) {
        int64_t start = INT64_MAX;
        for (int i = 0; i < LANE; i++)
            if (wanted[i] >= covered && wanted[i] < start)
                start = wanted[i];
        if (start == INT64_MAX || load == SHUFFLE_LOADS)
            return start == INT64_MAX ? load : load + 1;
        covered = start + LANE;
        for (int later = load; later < SHUFFLE_LOADS; later++) /* spare loads must be safe too */
            shuffle->offsets[vector][later][half] = start;
        for (int i = 0; i < LANE; i++)
            if (wanted[i] >= start && wanted[i] < covered)
                shuffle->masks[vector][load][half * LANE + i] = (uint8_t)(wanted[i] - start);
    }
}

/* For units of `parts` items, which lie `part_step` apart in the source. */
static bool write_recipe(Shuffle *shuffle, int64_t item, int64_t parts, int64_t part_step,
                         int64_t step) {
    if (item * parts > 2 * LANE || item >= LANE || magnitude(step) > 4 * LANE || step == 0)
        return false;
    int width = (int)(item * parts), even = width & -width;
    if (width / even > SHUFFLE_VECTORS)
        return false;
    shuffle->width = width;
    shuffle->step = step;
    shuffle->vectors = width / even;
    shuffle->units = 2 * LANE / even;
    for (shuffle->unit_shift = 0; 1 << shuffle->unit_shift < shuffle->units;)
        shuffle->unit_shift++;
    shuffle->parts = parts;
    shuffle->margin = (LANE - 2) / (int)magnitude(step) + 1;
    shuffle->loads = 0;
    memset(shuffle->masks, 0x80, sizeof shuffle->masks); /* which shuffles in a zero */

    int64_t unit = 0, part = 0, byte = 0, wanted[LANE];
    for (int half = 0; half < 2 * shuffle->vectors; half++) {
        for (int i = 0; i < LANE; i++) {
            wanted[i] = unit * step + part * part_step + byte;
            if (++byte == item && (byte = 0, ++part == parts))
                part = 0, unit++;
        }
        int loads = cover(shuffle, half / 2, half % 2, wanted);
        shuffle->loads = loads > shuffle->loads ? loads : shuffle->loads;
    }
    /* With a load for each item, plain moves are as good. */
    return shuffle->loads <= SHUFFLE_LOADS && shuffle->loads * item < LANE;
}

static ALWAYS_INLINE void shuffle_groups(const Shuffle *recipe, char *to, const char *from,
                                         int64_t groups, int vectors, int loads) {
    int64_t offsets[SHUFFLE_VECTORS][SHUFFLE_LOADS][2], advance = recipe->units * recipe->step;
    __m256i masks[SHUFFLE_VECTORS][SHUFFLE_LOADS];
    for (int v = 0; v < vectors; v++) {
        for (int l = 0; l < loads; l++) {
            masks[v][l] = _mm256_loadu_si256((const __m256i *)recipe->masks[v][l]);
            memcpy(offsets[v][l], recipe->offsets[v][l], sizeof offsets[v][l]);
        }
    }
    for (int64_t group = 0; group < groups; group++) {
        const char *in = from + group * advance;
        for (int v = 0; v < vectors; v++, to += 2 * LANE) {
            __m256i blend = _mm256_setzero_si256();
            for (int l = 0; l < loads; l++) {
                __m256i bytes = _mm256_loadu2_m128i((const __m128i *)(in + offsets[v][l][1]),
                                                    (const __m128i *)(in + offsets[v][l][0]));
                blend = _mm256_or_si256(blend, _mm256_shuffle_epi8(bytes, masks[v][l]));
            }
            _mm256_storeu_si256((__m256i *)to, blend);
        }
    }
}

static void shuffle_any_groups(const Shuffle *recipe, char *to, const char *from, int64_t groups) {
#define WITH_LOADS(loads)                                                                          \
    case loads:                                                                                    \
        if (recipe->vectors == 1)                                                                  \
            shuffle_groups(recipe, to, from, groups, 1, loads);                                    \
        else if (recipe->vectors == 3)                                                             \
            shuffle_groups(recipe, to, from, groups, 3, loads);                                    \
        else                                                                                       \
            shuffle_groups(recipe, to, from, groups, recipe->vectors, loads);                      \
        break;
    switch (recipe->loads) {
        WITH_LOADS(1)
        WITH_LOADS(2)
        WITH_LOADS(3)
        WITH_LOADS(4)
    }
}

/* A load starts at a byte that is wanted and reads up to fifteen beyond it. That is safe where
 * enough units follow at higher addresses, so the highest ones are moved singly, by `plain`, which
 * sees a unit as a row. */
static void shuffle_run(const Shuffle *recipe, const BlockStrides *plain, char *to,
                        const char *from, int64_t units) {
    int64_t width = recipe->width, step = recipe->step, parts = recipe->parts;
    int64_t margin = recipe->margin;
    if (units < margin + recipe->units) {
        IN_SET(move_items)(plain, to, from, units, parts);
        return;
    }
    int64_t inner = units - margin, first = step < 0 ? margin : 0, edge = step < 0 ? 0 : inner;
    shuffle_any_groups(recipe, to + first * width, from + first * step,
                       inner >> recipe->unit_shift);
    if (inner & (recipe->units - 1)) { /* one more group, overlapping the one before */
        int64_t last = first + inner - recipe->units;
        shuffle_any_groups(recipe, to + last * width, from + last * step, 1);
    }
    BlockStrides down = {plain->item, plain->to_column, width, plain->from_column, step};
    IN_SET(move_items)(&down, to + edge * width, from + edge * step, parts, margin);
}

static void run_rows_as_units(const Mover *mover, char *to, const char *from, int64_t rows,
                              int64_t columns) {
    if (columns * mover->strides.item == mover->shuffle.width)
        shuffle_run(&mover->shuffle, &mover->strides, to, from, rows);
    else
        IN_SET(move_items)(&mover->strides, to, from, rows, columns);
}

static void run_items_as_units(const Mover *mover, char *to, const char *from, int64_t rows,
                               int64_t columns) {
    BlockStrides s = mover->strides, plain = {s.item, s.item, 0, s.from_column, 0};
    /* Rows that interleave in the source are taken from one cached stretch of it at a time. */
    int64_t stretch = rows > 1 && magnitude(s.from_row) < magnitude(s.from_column)
                          ? 12 * 1024 / magnitude(s.from_column)
                          : columns;
    for (int64_t column = 0; column < columns; column += stretch)
        for (int64_t row = 0; row < rows; row++)
            shuffle_run(&mover->shuffle, &plain, to + row * s.to_row + column * s.item,
                        from + row * s.from_row + column * s.from_column,
                        columns - column < stretch ? columns - column : stretch);
}

bool IN_SET(prepare_shuffle)(Mover *mover, int64_t rows, int64_t columns) {
    BlockStrides s = mover->strides;
    int64_t width = columns * s.item;
    if (s.to_column != s.item || rows * width < SMALLEST_BLOCK_BYTES)
        return false;
    bool whole_rows = s.from_column == s.item;
    if (s.to_row == width && write_recipe(&mover->shuffle, whole_rows ? width : s.item,
                                          whole_rows ? 1 : columns, s.from_column, s.from_row)) {
        mover->shuffle.parts = columns;
        mover->run = run_rows_as_units;
        return true;
    }
    mover->run = run_items_as_units;
    return !whole_rows && width >= SHORTEST_RUN_BYTES * s.item &&
           write_recipe(&mover->shuffle, s.item, 1, 0, s.from_column);
}

#endif
