#include "core/storage.h"

#include "core/spares.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

/* Touching fresh memory costs more than copying into it. Large blocks therefore ask for huge pages,
 * and a few are kept when they are freed. The C library keeps smaller ones by itself. */
#define LARGE_BYTES ((size_t)1 << 20)
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define SPARE_BYTES ((size_t)128 << 20)

_Alignas(STORAGE_ALIGNMENT) char storage_nothing[1];

/* Stands at the start of each allocation, before the aligned data. */
typedef struct {
    Spare spare;
    size_t nbytes;
    char *data;
} Block;

static void free_block(Spare *block) {
    PyMem_RawFree(block);
}

static Spares spares = {.limit = SPARE_BYTES, .destroy = free_block};

static char *aligned(char *start, size_t alignment) {
    return start + ((0 - (uintptr_t)start) & (alignment - 1));
}

static Block *new_block(size_t nbytes) {
    size_t alignment = STORAGE_ALIGNMENT;
#ifdef MADV_HUGEPAGE
    if (nbytes >= 2 * HUGE_PAGE_BYTES)
        alignment = HUGE_PAGE_BYTES;
#endif
    Block *block = PyMem_RawMalloc(sizeof(Block) + alignment + nbytes);
    if (!block)
        return NULL;
    *block = (Block){{nbytes}, nbytes, aligned((char *)(block + 1), alignment)};
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE_BYTES)
        madvise(block->data, nbytes & ~(HUGE_PAGE_BYTES - 1), MADV_HUGEPAGE);
#endif
    return block;
}

static void release_block(void *context) {
    Block *block = context;
    statistic_add(&statistics.owned_bytes, -(intptr_t)block->nbytes);
    if (block->nbytes >= LARGE_BYTES)
        spares_put(&spares, &block->spare);
    else
        free_block(&block->spare);
}

bool storage_attach(Manager *manager) {
    size_t nbytes = (size_t)manager_nbytes(manager);
    Block *block = nbytes >= LARGE_BYTES ? (Block *)spares_take(&spares, nbytes) : NULL;
    if (!block && !(block = new_block(nbytes))) {
        spares_clear(&spares);
        if (!(block = new_block(nbytes)))
            return false;
    }
    block->nbytes = nbytes;
    statistic_add(&statistics.owned_bytes, (intptr_t)nbytes);
    DESCRIPTION(manager)->data = block->data;
    manager->owner = (Owner){release_block, block, OWNER_PLAIN};
    manager->traits &= ~(uint32_t)TRAIT_ABSENT;
    return true;
}

static void release_small(void *nbytes) {
    statistic_add(&statistics.owned_bytes, -(intptr_t)nbytes);
}

Manager *storage_small_like(const Manager *other, DLDataType dtype) {
    enum { SMALL_ELEMENTS = 1 << 14 };
    if (other->size == 0 || other->size > SMALL_ELEMENTS)
        return NULL;
    intptr_t nbytes = (intptr_t)(other->size * dtype_itemsize(dtype));
    Manager *manager = manager_new_like(other, dtype, (size_t)nbytes + STORAGE_ALIGNMENT);
    if (!manager)
        return NULL;
    DLTensor *tensor = DESCRIPTION(manager);
    tensor->data = aligned((char *)(tensor->strides + tensor->ndim), STORAGE_ALIGNMENT);
    statistic_add(&statistics.owned_bytes, nbytes);
    manager->owner = (Owner){release_small, (void *)nbytes, OWNER_PLAIN};
    manager->traits = 0;
    return manager;
}
