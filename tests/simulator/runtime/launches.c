/* What nvcc's generated code calls, as crt/host_runtime.h and crt/device_functions.h declare it.
 * A precompiled kernel cannot run, so a launch is an error that names it. The exception is the
 * kernel of torch.cuda._sleep, which only takes time. */
#include "runtime.h"

#include <string.h>

enum { MOST_KERNELS = 1 << 18 };

int stand_in_stall(CUstream stream);

static struct {
    const void *stub;
    const char *name;
} kernels[MOST_KERNELS];
static int kernel_count;

static __thread struct Configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
} pushed;

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd(void **handle) {
}

void __cudaUnregisterFatBinary(void **handle) {
}

void __cudaRegisterVar(void) {
}

char __cudaInitModule(void **handle) {
    return 1;
}

void __cudaRegisterFunction(void **handle, const char *stub, char *function, const char *name) {
    if (kernel_count < MOST_KERNELS) {
        kernels[kernel_count].stub = stub;
        kernels[kernel_count++].name = name;
    }
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed = (struct Configuration){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
                                       cudaStream_t *stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared = pushed.shared;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *stub) {
    *kernel = (cudaKernel_t)stub;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
    const char *name = "a precompiled kernel";
    for (int i = 0; i < kernel_count; i++)
        if (kernels[i].stub == stub)
            name = kernels[i].name;
    if (!strstr(name, "spin_kernel"))
        return stand_in_missing(name);
    BY_DRIVER(stand_in_stall(stream));
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                               size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
