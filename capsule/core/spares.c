#include "core/spares.h"

static void discard(Spares *spares, Spare *block) {
    if (block) {
        spares->bytes -= block->capacity;
        spares->destroy(block);
    }
}

/* A block is looked at only once it is out of its slot, where no other thread can free it. */
Spare *spares_take(Spares *spares, size_t nbytes) {
    for (size_t i = 0; i < SPARE_SLOTS; i++) {
        Spare *block = spares->slots[i] ? atomic_exchange(&spares->slots[i], NULL) : NULL;
        if (block && block->capacity >= nbytes && block->capacity - nbytes <= nbytes / 4) {
            spares->bytes -= block->capacity;
            return block;
        }
        if (block)
            discard(spares, atomic_exchange(&spares->slots[i], block));
    }
    return NULL;
}

void spares_put(Spares *spares, Spare *stolen) {
    spares->bytes += stolen->capacity;
    for (size_t i = 0; i < SPARE_SLOTS && spares->bytes > spares->limit; i++)
        if (stolen->capacity <= spares->limit)
            discard(spares, atomic_exchange(&spares->slots[spares->turn++ % SPARE_SLOTS], NULL));
    if (spares->bytes > spares->limit) {
        discard(spares, stolen);
        return;
    }
    for (size_t i = 0; i < SPARE_SLOTS; i++) {
        Spare *none = NULL;
        if (atomic_compare_exchange_strong(&spares->slots[i], &none, stolen))
            return;
    }
    discard(spares, atomic_exchange(&spares->slots[spares->turn++ % SPARE_SLOTS], stolen));
}

void spares_clear(Spares *spares) {
    for (size_t i = 0; i < SPARE_SLOTS; i++)
        discard(spares, atomic_exchange(&spares->slots[i], NULL));
}
