/* Kernels. A module is a host library that the stand-in NVRTC has built, and a launch runs its
 * threads one after another. Where they wait for each other, each is a coroutine. */
#include "driver.h"

#include <dlfcn.h>
#include <ucontext.h>

#define IMAGE_PREFIX "host:"

enum { MOST_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_THREADS_PER_BLOCK = 0 };

/* As device.h defines it. `pack(NULL, NULL)` gives the size of the arguments. */
typedef struct {
    size_t (*pack)(void **parameters, void *arguments);
    void (*call)(void *arguments);
    int has_barriers;
} Kernel;

typedef struct {
    unsigned x, y, z;
} Three;

typedef struct {
    const Kernel *kernel;
    Three grid, block;
    _Alignas(16) char arguments[];
} Launch;

Three threadIdx, blockIdx, blockDim, gridDim; /* read by the kernels */

static struct {
    ucontext_t context;
    enum { READY, AT_BARRIER, ENDED } state;
    char stack[STACK_BYTES];
} threads[MOST_THREADS];
static ucontext_t scheduler;
static size_t running;
static Launch *launch;

/* Every other thread takes one step. */
void __syncwarp(void) {
    swapcontext(&threads[running].context, &scheduler);
}

void __syncthreads(void) {
    threads[running].state = AT_BARRIER;
    __syncwarp();
}

static void run_thread(void) {
    launch->kernel->call(launch->arguments);
    threads[running].state = ENDED;
}

static size_t volume(Three size) {
    return (size_t)size.x * size.y * size.z;
}

static Three place(size_t i, Three in) {
    return (Three){i % in.x, i / in.x % in.y, i / in.x / in.y};
}

static void start_thread(size_t i) {
    getcontext(&threads[i].context);
    threads[i].context.uc_stack = (stack_t){.ss_sp = threads[i].stack, .ss_size = STACK_BYTES};
    threads[i].context.uc_link = &scheduler;
    threads[i].state = READY;
    makecontext(&threads[i].context, run_thread, 0);
}

static bool step_ready_threads(void) {
    bool any = false;
    for (running = 0; running < volume(blockDim); running++)
        if (threads[running].state == READY) {
            any = true;
            threadIdx = place(running, blockDim);
            swapcontext(&scheduler, &threads[running].context);
        }
    return any;
}

static bool open_barrier(void) {
    bool any = false;
    for (size_t i = 0; i < volume(blockDim); i++)
        if (threads[i].state == AT_BARRIER) {
            any = true;
            threads[i].state = READY;
        }
    return any;
}

static void run_block(void) {
    for (size_t i = 0; i < volume(blockDim); i++) {
        threadIdx = place(i, blockDim);
        if (launch->kernel->has_barriers)
            start_thread(i);
        else
            launch->kernel->call(launch->arguments);
    }
    while (launch->kernel->has_barriers && (step_ready_threads() || open_barrier()))
        continue;
}

static void run_grid(void *payload) {
    launch = payload;
    gridDim = launch->grid;
    blockDim = launch->block;
    for (size_t i = 0; i < volume(gridDim); i++) {
        blockIdx = place(i, gridDim);
        run_block();
    }
}

int cuModuleLoadData(void **module, const char *image) {
    if (strncmp(image, IMAGE_PREFIX, strlen(IMAGE_PREFIX)) != 0)
        return NOT_SUPPORTED;
    *module = dlopen(image + strlen(IMAGE_PREFIX), RTLD_NOW);
    return *module ? OK : fault(INVALID_IMAGE, dlerror());
}

int cuModuleLoadFatBinary(void **module, const void *image) {
    fprintf(stderr,
            "stand-in driver: kernels that are compiled for a GPU, as XLA's are, cannot run\n");
    return NO_BINARY_FOR_GPU;
}

int cuModuleUnload(void *module) {
    return OK; /* a launch may still be queued */
}

int cuModuleGetFunction(Kernel **kernel, void *module, const char *name) {
    char symbol[512];
    snprintf(symbol, sizeof symbol, "stand_in_%s", name);
    *kernel = dlsym(module, symbol);
    return *kernel ? OK : NOT_FOUND;
}

int cuFuncGetAttribute(int *value, int attribute, const Kernel *kernel) {
    *value = attribute == MAX_THREADS_PER_BLOCK ? MOST_THREADS : 0;
    return OK;
}

int cuLaunchKernel(const Kernel *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared_bytes, Stream *stream,
                   void **parameters, void **extra) {
    IN_CONTEXT;
    TRY(find_stream(&stream, context));
    Launch shape = {kernel, {gx, gy, gz}, {bx, by, bz}};
    if (stream->device != context->device)
        return fault(INVALID_HANDLE, "a kernel on another device's stream");
    if (!volume(shape.grid) || !volume(shape.block) || volume(shape.block) > MOST_THREADS)
        return INVALID_VALUE;
    size_t size = sizeof shape + kernel->pack(NULL, NULL);
    Launch *whole = memcpy(malloc(size), &shape, sizeof shape);
    kernel->pack(parameters, whole->arguments);
    return submit(stream, (Op){KERNEL, .size = size, .run = run_grid, .payload = (char *)whole});
}

static void do_nothing(void *unused) {
}

/* Stands in for a kernel that only takes time. */
int stand_in_stall(Stream *stream) {
    IN_CONTEXT;
    TRY(find_stream(&stream, context));
    return submit(stream, (Op){KERNEL, .run = do_nothing});
}
