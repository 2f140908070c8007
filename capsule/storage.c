#include "storage.h"

/* Stands at the start of each allocation, before the aligned data. */
typedef struct {
    size_t nbytes;
} Block;

static void release_block(void *context) {
    Block *block = context;
    statistic_add(&statistics.owned_bytes, -(intptr_t)block->nbytes);
    PyMem_RawFree(block);
}

bool storage_attach(Manager *manager) {
    size_t nbytes = (size_t)manager_nbytes(manager);
    Block *block = PyMem_RawMalloc(sizeof(Block) + STORAGE_ALIGNMENT + nbytes);
    if (!block)
        return false;
    block->nbytes = nbytes;
    statistic_add(&statistics.owned_bytes, (intptr_t)nbytes);
    char *start = (char *)(block + 1);
    DESCRIPTION(manager)->data = start + (0 - (uintptr_t)start) % STORAGE_ALIGNMENT;
    manager->owner = (Owner){release_block, block, OWNER_PLAIN};
    manager->traits &= ~(uint32_t)TRAIT_ABSENT;
    return true;
}
