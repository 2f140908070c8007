/* Errors and devices. */
#include "runtime.h"

#include <pthread.h>
#include <stdio.h>

enum { DEVICES = 2, MAJOR = 8, WARP = 32, PROCESSORS = 2, THREADS_PER_BLOCK = 1024 };

static __thread cudaError_t last_error;

cudaError_t stand_in_finish(int result) {
    if (result && result != cudaErrorNotReady)
        last_error = result;
    return result;
}

cudaError_t stand_in_missing(const char *name) {
    fprintf(stderr, "stand-in runtime: %s is not supported\n", name);
    return stand_in_finish(cudaErrorNotSupported);
}

static int make_current(int device) {
    static CUcontext primary[DEVICES];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int result = cuInit(0);
    if (result || device < 0 || device >= DEVICES)
        return result ? result : cudaErrorInvalidDevice;
    pthread_mutex_lock(&lock);
    result = primary[device] ? 0 : cuDevicePrimaryCtxRetain(&primary[device], device);
    pthread_mutex_unlock(&lock);
    return result ? result : cuCtxSetCurrent(primary[device]);
}

int stand_in_enter(void) {
    CUcontext current;
    cuCtxGetCurrent(&current);
    return current ? 0 : make_current(0);
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaPeekAtLastError(void) {
    return last_error;
}

const char *cudaGetErrorName(cudaError_t error) {
    const char *name;
    cuGetErrorName((CUresult)error, &name);
    return name;
}

const char *cudaGetErrorString(cudaError_t error) {
    return cudaGetErrorName(error);
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    return cudaDriverGetVersion(version);
}

cudaError_t cudaDriverGetVersion(int *version) {
    return stand_in_finish(cuDriverGetVersion(version));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
    return stand_in_finish(cuGetProcAddress(name, function, version, flags, (void *)found));
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 0;
    int result = cuInit(0);
    return stand_in_finish(result ? result : cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int *device) {
    if (cuCtxGetDevice(device) != CUDA_SUCCESS)
        *device = 0;
    return stand_in_finish(cuInit(0));
}

cudaError_t cudaSetDevice(int device) {
    return stand_in_finish(make_current(device));
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    size_t left;
    *properties = (struct cudaDeviceProp){
        .major = MAJOR,
        .warpSize = WARP,
        .multiProcessorCount = PROCESSORS,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = 2 * THREADS_PER_BLOCK,
        .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, 64},
        .maxGridSize = {0x7fffffff, 65535, 65535},
        .sharedMemPerBlock = 48 << 10,
        .unifiedAddressing = 1,
        .managedMemory = 1,
        .canMapHostMemory = 1,
        .concurrentManagedAccess = 1,
    };
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    return cudaMemGetInfo(&left, &properties->totalGlobalMem);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    return stand_in_finish(cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return stand_in_finish(cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return stand_in_finish(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaDeviceSynchronize(void) {
    BY_DRIVER(cuCtxSynchronize());
}
