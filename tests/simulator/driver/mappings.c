/* Virtual memory management, as far as XLA's allocator needs it: a range of addresses is mapped
 * once, whole, to memory of the device that was current when it was reserved. */
#include "driver.h"

enum { GRANULARITY = 2 << 20, READ_AND_WRITE = 3 };

typedef struct {
    int type, handle_types, location_type, device;
} Properties; /* the start of CUmemAllocationProp */

typedef struct {
    int location_type, device, rights;
} Access;

typedef struct {
    int device;
    size_t size;
} Handle;

static int check_size(size_t size) {
    return size && size % GRANULARITY == 0 ? OK : fault(INVALID_VALUE, "a size of no whole pages");
}

static int find_range(Memory **m, char *address, size_t size, unsigned stage) {
    *m = memory_at(address);
    if (*m && (*m)->address == address && (*m)->size == size && (*m)->stage == stage)
        return OK;
    return fault(INVALID_VALUE, "a range that is not whole, or not ready for this step");
}

int cuMemGetAllocationGranularity(size_t *granularity, const Properties *properties, int option) {
    *granularity = GRANULARITY;
    return OK;
}

int cuMemCreate(Handle **handle, size_t size, const Properties *properties, uint64_t flags) {
    STARTED;
    TRY(check_size(size));
    TRY(size + contexts[properties->device].used <= device_capacity() ? OK : OUT_OF_MEMORY);
    *handle = malloc(sizeof **handle);
    **handle = (Handle){properties->device, size};
    return OK;
}

int cuMemRelease(Handle *handle) {
    free(handle);
    return OK;
}

int cuMemAddressReserve(char **address, size_t size, size_t alignment, char *hint, uint64_t flags) {
    IN_CONTEXT;
    TRY(check_size(size));
    Memory *m = reserve(context->device, size, alignment ? alignment : GRANULARITY, DEVICE);
    TRY(m ? OK : OUT_OF_MEMORY);
    m->stage = RESERVED;
    *address = m->address;
    return OK;
}

int cuMemMap(char *address, size_t size, size_t offset, const Handle *handle, uint64_t flags) {
    STARTED;
    Memory *m;
    TRY(find_range(&m, address, size, RESERVED));
    TRY(!offset && handle->size == size && handle->device == m->device ? OK : NOT_SUPPORTED);
    m->stage = MAPPED;
    return OK;
}

int cuMemSetAccess(char *address, size_t size, const Access *access, size_t count) {
    STARTED;
    Memory *m;
    TRY(find_range(&m, address, size, MAPPED));
    for (size_t i = 0; i < count; i++) {
        TRY(access[i].rights == READ_AND_WRITE ? OK : NOT_SUPPORTED);
        if (access[i].device == m->device && !m->live)
            commit(m);
    }
    return OK;
}

int cuMemUnmap(char *address, size_t size) {
    STARTED;
    Memory *m;
    TRY(find_range(&m, address, size, MAPPED));
    if (m->live)
        free_memory(m);
    m->stage = UNMAPPED;
    return OK;
}

int cuMemAddressFree(char *address, size_t size) {
    STARTED;
    Memory *m = memory_at(address);
    return find_range(&m, address, size, m && m->stage == RESERVED ? RESERVED : UNMAPPED);
}
