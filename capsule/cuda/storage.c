#include "cuda/storage.h"

#include "core/spares.h"
#include "cuda/release.h"

/* What a pool keeps of freed memory. By default it keeps none past the next synchronisation. */
#define POOL_KEEPS_BYTES ((uint64_t)256 << 20)

/* The pool is our own, since the settings of a device's default pool are other libraries' too. */
typedef struct {
    CUmemoryPool handle;
    Stream idle; /* for freeing what no work is pending on. Nobody captures it. */
} Pool;

static _Atomic(Pool *) pools[MAX_DEVICES];

typedef struct {
    Spare spare;
    size_t nbytes;
    void *address;
    int device;
    enum { PLAIN, POOLED, PINNED } kind;
    const Manager *root; /* that owns it */
} Block;

static void destroy_pool(Pool *stolen) {
    if (stolen->handle)
        driver.cuMemPoolDestroy(stolen->handle);
    if (stolen->idle.handle)
        stream_destroy(&stolen->idle);
    free(stolen);
}

static CUresult create_pool(Pool *pool, int device) {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    uint64_t kept = POOL_KEEPS_BYTES;
    CUresult result = stream_create(&pool->idle, device);
    if (result || (result = driver.cuMemPoolCreate(&pool->handle, &properties)))
        return result;
    return driver.cuMemPoolSetAttribute(pool->handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
}

static CUresult open_pool(int device) {
    if (pools[device])
        return CUDA_SUCCESS;
    Pool *pool = calloc(1, sizeof *pool), *none = NULL;
    CUresult result = pool ? create_pool(pool, device) : CUDA_ERROR_OUT_OF_MEMORY;
    if (pool && (result || !atomic_compare_exchange_strong(&pools[device], &none, pool)))
        destroy_pool(pool);
    return result;
}

static CUresult allocate_in_context(Block *block, CUstream stream) {
    size_t capacity = block->spare.capacity;
    if (block->kind == PINNED)
        return driver.cuMemHostAlloc(&block->address, capacity, CU_MEMHOSTALLOC_PORTABLE);
    CUdeviceptr address = 0;
    CUresult result =
        block->kind == PLAIN ? driver.cuMemAlloc_v2(&address, capacity) : open_pool(block->device);
    if (block->kind == POOLED && !result)
        result = driver.cuMemAllocFromPoolAsync(&address, capacity, pools[block->device]->handle,
                                                stream);
    block->address = (void *)(uintptr_t)address;
    return result;
}

static CUresult free_in_context(const Block *block) {
    CUdeviceptr address = (uintptr_t)block->address;
    if (block->kind != POOLED)
        return block->kind == PINNED ? driver.cuMemFreeHost(block->address)
                                     : driver.cuMemFree_v2(address);
    const Order *order = block->root->order;
    const Stream *stream =
        order && order->frees_on_origin ? &order->origin : &pools[block->device]->idle;
    return driver.cuMemFreeAsync(address, stream->handle);
}

static void free_block(Spare *stolen) {
    Block *block = (Block *)stolen;
    CUresult ignored;
    /* A free outside a pool waits for the device, where a callback may be waiting for the GIL. */
    bool waits = block->kind != POOLED && Py_IsInitialized() && interpreter_is_attached();
    PyThreadState *thread = waits ? PyEval_SaveThread() : NULL;
    IN_CONTEXT(block->device, ignored, free_in_context(block));
    if (thread)
        PyEval_RestoreThread(thread);
    free(block);
}

/* Pinning takes milliseconds, and unpinning waits for the device, so a few blocks are kept. */
static Spares spares = {.limit = (size_t)512 << 20, .destroy = free_block};

static void free_all(void) {
    spares_clear(&spares);
    for (int device = 0; device < MAX_DEVICES; device++)
        if (pools[device])
            destroy_pool(pools[device]);
}

static void release_block(void *context) {
    Block *block = context;
    statistic_add(&statistics.owned_bytes, -(intptr_t)block->nbytes);
    if (block->kind == PINNED)
        spares_put(&spares, &block->spare);
    else
        free_block(&block->spare);
}

static CUresult allocate(Block *block, const Stream *stream, bool after_queued_frees) {
    CUresult result;
    Py_BEGIN_ALLOW_THREADS
    if (after_queued_frees)
        IN_CONTEXT(stream->device, result, driver.cuStreamSynchronize(stream->handle));
    IN_CONTEXT(block->device, result, allocate_in_context(block, stream->handle));
    Py_END_ALLOW_THREADS
    return result;
}

static Block *new_block(Block wanted, const Stream *stream) {
    Block *block = malloc(sizeof *block); /* may be freed after the interpreter is gone */
    if (!block)
        return manager_raise("");
    *block = wanted;
    /* A graph would go on using the memory at each launch, long after we had freed it. */
    CUresult result = stream_capture_state(stream) == NOT_CAPTURED ? allocate(block, stream, false)
                                                                   : REFUSED_IN_CAPTURE;
    if (result == CUDA_ERROR_OUT_OF_MEMORY) { /* what we hold back may be enough */
        release_collect(true);
        spares_clear(&spares);
        result = allocate(block, stream, true);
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

int cuda_storage_attach(Manager *manager, const Stream *stream) {
    DLTensor *tensor = DESCRIPTION(manager);
    bool pinned = tensor->device.device_type == kDLCUDAHost;
    int device = pinned ? stream->device : tensor->device.device_id;
    if (cuda_open(device) < 0 || cuda_open(stream->device) < 0)
        return -1;
    release_collect(false);
    size_t nbytes = (size_t)manager_nbytes(manager);
    size_t capacity = nbytes ? nbytes : 1; /* the driver refuses to allocate nothing */
    bool pooled = !pinned && cuda_has_pools(device) && stream->device == device;
    Block *block = pinned ? (Block *)spares_take(&spares, capacity) : NULL;
    Block wanted = {{capacity}, nbytes, NULL, device, pinned ? PINNED : pooled ? POOLED : PLAIN,
                    NULL};
    if (!block && !(block = new_block(wanted, stream)))
        return -1;
    block->nbytes = nbytes;
    block->root = manager;
    statistic_add(&statistics.owned_bytes, (intptr_t)nbytes);
    tensor->data = block->address;
    manager->owner = (Owner){release_block, block, OWNER_FOREIGN};
    manager->traits &= ~(uint32_t)TRAIT_ABSENT;
    return order_allocated(manager, stream, pooled);
}

int cuda_storage_init(PyObject *Py_UNUSED(module)) {
    cuda_at_exit(free_all);
    return 0;
}
