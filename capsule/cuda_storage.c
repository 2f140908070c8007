#include "cuda_storage.h"

/* Pinning takes milliseconds, and unpinning waits for the device, so a few blocks are kept. */
#define SPARE_BLOCKS 16
#define SPARE_BYTES ((size_t)512 << 20)

typedef struct {
    void *address;
    size_t nbytes, capacity;
    int device;
    enum { PLAIN, POOLED, PINNED } kind;
} Block;

static PyThread_type_lock lock;
static Block spares[SPARE_BLOCKS]; /* the oldest first */
static size_t spare_count, spare_bytes;

static void give_back(Block block) {
    CUresult ignored;
    CUdeviceptr address = (uintptr_t)block.address;
    IN_CONTEXT(block.device, ignored,
               block.kind == PINNED   ? driver.cuMemFreeHost(block.address)
               : block.kind == POOLED ? driver.cuMemFreeAsync(address, CU_STREAM_LEGACY)
                                      : driver.cuMemFree_v2(address));
}

static Block remove_spare(size_t place) {
    Block block = spares[place];
    spare_bytes -= block.capacity;
    memmove(spares + place, spares + place + 1, (--spare_count - place) * sizeof *spares);
    return block;
}

/* Frees the oldest spares until `newcomer`, if there is one, fits; else frees them all. */
static void make_room(const Block *newcomer) {
    for (bool full = true; full;) {
        PyThread_acquire_lock(lock, WAIT_LOCK);
        full = spare_count > 0 && (!newcomer || spare_count == SPARE_BLOCKS ||
                                   spare_bytes + newcomer->capacity > SPARE_BYTES);
        Block oldest = full ? remove_spare(0) : (Block){0};
        if (!full && newcomer) {
            spares[spare_count++] = *newcomer;
            spare_bytes += newcomer->capacity;
        }
        PyThread_release_lock(lock);
        if (full)
            give_back(oldest);
    }
}

static void free_spares(void) {
    make_room(NULL);
}

static bool take_spare(Block *block) {
    bool found = false;
    PyThread_acquire_lock(lock, WAIT_LOCK);
    for (size_t i = spare_count; i-- > 0 && !found;) {
        if ((found = spares[i].capacity >= block->capacity &&
                     spares[i].capacity / 2 <= block->capacity)) {
            size_t nbytes = block->nbytes;
            *block = remove_spare(i);
            block->nbytes = nbytes;
        }
    }
    PyThread_release_lock(lock);
    return found;
}

/* Called once no work is pending on the block. */
static void release_block(void *context) {
    Block *block = context;
    statistic_add(&statistics.owned_bytes, -(intptr_t)block->nbytes);
    if (block->kind == PINNED && block->capacity <= SPARE_BYTES)
        make_room(block);
    else
        give_back(*block);
    PyMem_RawFree(block);
}

static CUresult allocate(Block *block, CUstream stream) {
    if (block->kind == PINNED && take_spare(block))
        return CUDA_SUCCESS;
    CUresult result;
    CUdeviceptr address = 0;
    Py_BEGIN_ALLOW_THREADS
    IN_CONTEXT(block->device, result,
               block->kind == PINNED   ? driver.cuMemHostAlloc(&block->address, block->capacity,
                                                               CU_MEMHOSTALLOC_PORTABLE)
               : block->kind == POOLED ? driver.cuMemAllocAsync(&address, block->capacity, stream)
                                       : driver.cuMemAlloc_v2(&address, block->capacity));
    Py_END_ALLOW_THREADS
    if (block->kind != PINNED)
        block->address = (void *)(uintptr_t)address;
    return result;
}

int cuda_storage_attach(Manager *manager, const Lane *lane) {
    DLTensor *tensor = DESCRIPTION(manager);
    bool pinned = tensor->device.device_type == kDLCUDAHost;
    int device = pinned ? lane->device : tensor->device.device_id;
    if (cuda_open(device) < 0)
        return -1;
    order_collect(false);
    Block *block = PyMem_RawMalloc(sizeof *block);
    if (!block)
        return manager_raise(""), -1;
    size_t nbytes = (size_t)manager_nbytes(manager);
    bool pooled = cuda_has_pools(device) && lane->device == device;
    /* The driver refuses to allocate nothing. */
    *block = (Block){NULL, nbytes, nbytes ? nbytes : 1, device,
                     pinned   ? PINNED
                     : pooled ? POOLED
                              : PLAIN};

    CUresult result = allocate(block, lane->handle);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) { /* what we hold back may be enough */
        order_collect(true);
        free_spares();
        CUresult ignored;
        Py_BEGIN_ALLOW_THREADS
        IN_CONTEXT(device, ignored, driver.cuCtxSynchronize()); /* completes the queued frees */
        Py_END_ALLOW_THREADS
        result = allocate(block, lane->handle);
    }
    if (result) {
        char doing[64];
        snprintf(doing, sizeof doing, "allocate %zu %sbytes", nbytes, pinned ? "pinned " : "");
        PyMem_RawFree(block);
        return cuda_check(result, doing, device);
    }
    statistic_add(&statistics.owned_bytes, (intptr_t)nbytes);
    tensor->data = block->address;
    manager->owner = (Owner){release_block, block, OWNER_FOREIGN};
    manager->traits &= ~(uint32_t)TRAIT_ABSENT;
    return pinned ? 0 : order_after_work(manager, lane);
}

int cuda_storage_init(PyObject *Py_UNUSED(module)) {
    cuda_at_exit(free_spares);
    return (lock = PyThread_allocate_lock()) ? 0 : (PyErr_NoMemory(), -1);
}
