/* A stand-in for libcudnn.so.9. XLA compiles nothing until it has a handle, which the real library
 * makes only on a real driver. The build gives every other function a body that refuses. */
#include <stddef.h>

enum { OK, MAJOR = 9, MINOR = 99 };

int cudnnCreate(void **handle) {
    *handle = (void *)cudnnCreate;
    return OK;
}

int cudnnDestroy(void *handle) {
    return OK;
}

size_t cudnnGetVersion(void) {
    return MAJOR * 10000 + MINOR * 100;
}

int cudnnGetProperty(int which, int *value) {
    *value = (int[]){MAJOR, MINOR, 0}[which];
    return OK;
}

const char *cudnnGetErrorString(int result) {
    return "cuDNN is not simulated";
}
