/* Start-up and contexts. */
#include "driver.h"

#include <dlfcn.h>
#include <unistd.h>

enum { MOST_PUSHED = 16 };

struct Counts stand_in;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
Context contexts[DEVICES];

static pid_t started;
static __thread Context *stack[MOST_PUSHED];
static __thread int depth;

int fault(int result, const char *what) {
    fprintf(stderr, "stand-in driver: %s\n", what);
    stand_in.faults++;
    return result;
}

int begin_call(void) {
    if (started && started != getpid()) {
        fault(OK, "a call after fork");
        abort();
    }
    pthread_mutex_lock(&lock);
    return started ? OK : NOT_INITIALIZED;
}

void end_call(int *unused) {
    pthread_mutex_unlock(&lock);
}

Context *current_context(void) {
    return depth && stack[depth - 1]->retained ? stack[depth - 1] : NULL;
}

static void start(void) {
    for (int i = 0; i < DEVICES; i++)
        contexts[i] = (Context){i, .legacy = {i, .live = true}, .streams = &contexts[i].legacy};
    started = getpid();
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (getenv("STAND_IN_NO_DEVICE") || flags)
        return NO_DEVICE;
    if (getenv("STAND_IN_SLOW_START")) /* a real driver can take a second */
        usleep(500000);
    pthread_once(&once, start);
    return started == getpid() ? OK : NOT_INITIALIZED;
}

int cuDriverGetVersion(int *version) {
    *version = getenv("STAND_IN_OLD") ? 11000 : 13000;
    return OK;
}

int cuGetErrorName(int result, const char **name) {
#define AS_CHOICE(name, value) result == value ? "CUDA_ERROR_" #name:
    *name = RESULTS(AS_CHOICE) "CUDA_ERROR_UNKNOWN";
    return OK;
}

int cuGetErrorString(int result, const char **text) {
    return cuGetErrorName(result, text);
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    STARTED;
    *context = &contexts[device];
    contexts[device].retained++;
    stand_in.contexts++;
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    STARTED;
    if (!contexts[device].retained)
        return fault(INVALID_CONTEXT, "a context released too often");
    contexts[device].retained--;
    stand_in.contexts--;
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    STARTED;
    *flags = 0;
    *active = contexts[device].retained > 0;
    return OK;
}

int cuCtxPushCurrent_v2(Context *context) {
    STARTED;
    if (!context || depth == MOST_PUSHED)
        return fault(INVALID_CONTEXT, "no context to push, or too many pushed");
    stack[depth++] = context;
    return OK;
}

int cuCtxPopCurrent_v2(Context **popped) {
    if (!depth)
        return fault(INVALID_CONTEXT, "no context to pop");
    depth--;
    if (popped)
        *popped = stack[depth];
    return OK;
}

int cuCtxGetCurrent(Context **context) {
    *context = depth ? stack[depth - 1] : NULL;
    return OK;
}

int cuCtxSetCurrent(Context *context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent_v2(context) : OK;
}

int cuCtxGetDevice(int *device) {
    if (!depth)
        return INVALID_CONTEXT;
    *device = stack[depth - 1]->device;
    return OK;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    check_gil_is_free();
    TRY(capture_check_device(context));
    stand_in.host_waits++;
    run_until(end_of_device(context));
    return OK;
}

static int not_supported(void) {
    return NOT_SUPPORTED;
}

/* NVIDIA's Python packages find every function through this. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *found) {
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!(*function = dlsym(self, second)) && !(*function = dlsym(self, name)))
        *function = (void *)not_supported;
    if (found)
        *found = 0;
    return OK;
}

/* The tests' last look at what is still held, after Python and the product have shut down. */
__attribute__((destructor)) static void report(void) {
    if (started == getpid() && (stand_in.faults || getenv("STAND_IN_REPORT")))
        fprintf(stderr,
                "stand-in at exit: %ld allocations, %ld events, %ld streams, %ld contexts, %ld "
                "faults\n",
                stand_in.allocations, stand_in.events, stand_in.streams, stand_in.contexts,
                stand_in.faults);
}
