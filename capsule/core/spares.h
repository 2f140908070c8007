/* A small, bounded cache of freed blocks that are costly to make. It takes no lock, so it is safe
 * on any thread and across `fork`. */
#ifndef DLBRIDGE_SPARES_H
#define DLBRIDGE_SPARES_H

#include <stdatomic.h>
#include <stddef.h>

#define SPARE_SLOTS 8

/* The first member of a cached block. */
typedef struct {
    size_t capacity;
} Spare;

typedef struct {
    size_t limit; /* bytes */
    void (*destroy)(Spare *stolen);
    _Atomic(Spare *) slots[SPARE_SLOTS];
    atomic_size_t bytes, turn;
} Spares;

/* A block, now the caller's, that holds `nbytes` with at most a quarter to spare; or null. */
Spare *spares_take(Spares *spares, size_t nbytes);

/* Keeps the block, at the cost of older ones, or destroys it. */
void spares_put(Spares *spares, Spare *stolen);

void spares_clear(Spares *spares);

#endif
