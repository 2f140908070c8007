#include "cuda/storage.h"

#include "core/spares.h"

typedef struct {
    Spare spare;
    size_t nbytes;
    void *address;
    int device;
    enum { PLAIN, POOLED, PINNED } kind;
} Block;

static void free_block(Spare *stolen) {
    Block *block = (Block *)stolen;
    CUresult ignored;
    CUdeviceptr address = (uintptr_t)block->address;
    /* But for a pool's, a free waits for the device, where a callback may be waiting for the GIL.
     */
    bool waits = block->kind != POOLED && Py_IsInitialized() && interpreter_is_attached();
    PyThreadState *thread = waits ? PyEval_SaveThread() : NULL;
    IN_CONTEXT(block->device, ignored,
               block->kind == PINNED   ? driver.cuMemFreeHost(block->address)
               : block->kind == POOLED ? driver.cuMemFreeAsync(address, CU_STREAM_LEGACY)
                                       : driver.cuMemFree_v2(address));
    if (thread)
        PyEval_RestoreThread(thread);
    free(block);
}

/* Pinning takes milliseconds, and unpinning waits for the device, so a few blocks are kept. */
static Spares spares = {.limit = (size_t)512 << 20, .destroy = free_block};

static void free_spares(void) {
    spares_clear(&spares);
}

/* Called once no work is pending on the block. */
static void release_block(void *context) {
    Block *block = context;
    statistic_add(&statistics.owned_bytes, -(intptr_t)block->nbytes);
    if (block->kind == PINNED)
        spares_put(&spares, &block->spare);
    else
        free_block(&block->spare);
}

static CUresult allocate(Block *block, CUstream stream) {
    CUresult result;
    CUdeviceptr address = 0;
    Py_BEGIN_ALLOW_THREADS
    IN_CONTEXT(block->device, result,
               block->kind == PINNED ? driver.cuMemHostAlloc(&block->address, block->spare.capacity,
                                                             CU_MEMHOSTALLOC_PORTABLE)
               : block->kind == POOLED
                   ? driver.cuMemAllocAsync(&address, block->spare.capacity, stream)
                   : driver.cuMemAlloc_v2(&address, block->spare.capacity));
    Py_END_ALLOW_THREADS
    if (block->kind != PINNED)
        block->address = (void *)(uintptr_t)address;
    return result;
}

static Block *new_block(Block wanted, CUstream stream) {
    Block *block = malloc(sizeof *block); /* may be freed after the interpreter is gone */
    if (!block)
        return manager_raise("");
    *block = wanted;
    CUresult result = allocate(block, stream), ignored;
    if (result == CUDA_ERROR_OUT_OF_MEMORY) { /* what we hold back may be enough */
        order_collect(true);
        free_spares();
        Py_BEGIN_ALLOW_THREADS
        IN_CONTEXT(block->device, ignored, driver.cuCtxSynchronize()); /* ends the queued frees */
        Py_END_ALLOW_THREADS
        result = allocate(block, stream);
    }
    if (result == CUDA_SUCCESS)
        return block;
    char doing[64];
    snprintf(doing, sizeof doing, "allocate %zu %sbytes", wanted.nbytes,
             wanted.kind == PINNED ? "pinned " : "");
    free(block);
    cuda_check(result, doing, wanted.device);
    return NULL;
}

int cuda_storage_attach(Manager *manager, const Lane *lane) {
    DLTensor *tensor = DESCRIPTION(manager);
    bool pinned = tensor->device.device_type == kDLCUDAHost;
    int device = pinned ? lane->device : tensor->device.device_id;
    if (cuda_open(device) < 0)
        return -1;
    order_collect(false);
    size_t nbytes = (size_t)manager_nbytes(manager);
    size_t capacity = nbytes ? nbytes : 1; /* the driver refuses to allocate nothing */
    bool pooled = cuda_has_pools(device) && lane->device == device;
    Block wanted = {{capacity}, nbytes, NULL, device, pinned ? PINNED : pooled ? POOLED : PLAIN};
    Block *block = pinned ? (Block *)spares_take(&spares, capacity) : NULL;
    if (!block && !(block = new_block(wanted, lane->handle)))
        return -1;
    block->nbytes = nbytes;
    statistic_add(&statistics.owned_bytes, (intptr_t)nbytes);
    tensor->data = block->address;
    manager->owner = (Owner){release_block, block, OWNER_FOREIGN};
    manager->traits &= ~(uint32_t)TRAIT_ABSENT;
    return pinned ? order_watch_exports(manager, lane) : order_after_work(manager, lane);
}

int cuda_storage_init(PyObject *Py_UNUSED(module)) {
    cuda_at_exit(free_spares);
    return 0;
}
