/* A strict stand-in for libcuda.so.1, with two devices.
 *
 * Device memory faults when the host touches it. Streams are lazy: queued work runs only when
 * something waits for it, so a missing wait gives wrong data. No stream waits for another by
 * itself, not even for the default one. Each misuse is counted as a fault, and printed.
 *
 * Environment: STAND_IN_OLD leaves out memory pools and events for a whole context;
 * STAND_IN_NO_DEVICE fails cuInit; STAND_IN_IGNORE_WAITS drops every cuStreamWaitEvent. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE };
enum { INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { DEVICES = 2, CAPACITY = 64 << 20, POISON = 0xDB };
enum { DEVICE, PINNED, MANAGED };

typedef struct Memory {
    char *address, *bytes; /* what callers see, and where the bytes are */
    size_t size;
    int kind, device, live;
    struct Memory *next;
} Memory;

typedef struct Op {
    enum { COPY, FILL, WAIT, FREE } kind;
    char *to, *from, *staged;
    size_t size;
    int value;
    struct Op *after; /* for WAIT */
    struct Stream *stream;
    struct Op *next;
    int done;
} Op;

typedef struct Stream {
    int device, live;
    Op *first, *last; /* the next to run, and the latest */
    struct Stream *next;
} Stream;

typedef struct {
    int device, live;
    Op *mark;
} Event;

typedef struct {
    int device, retained;
    size_t used;
    Stream legacy;
} Context;

/* Read by the tests. */
struct {
    long allocations, events, streams, contexts, host_waits, faults, copies;
} stand_in;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Context contexts[DEVICES] = {{.device = 0}, {.device = 1}};
static Memory *memories;
static Stream *streams;
static pid_t started;
static __thread Context *stack[16];
static __thread int depth;
static __thread Stream *per_thread[DEVICES];

static int fault(int code, const char *what) {
    fprintf(stderr, "stand-in driver: %s\n", what);
    stand_in.faults++;
    return code;
}

/* On a real device a call that waits may wait for a callback, and that for the GIL. */
static void may_block(void) {
    int (*is_running)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    if (is_running && is_running() && holds_gil())
        fault(0, "a call that may block, with the GIL held");
}

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define STARTED                                                                                    \
    if (started != getpid())                                                                       \
        return started ? (fault(0, "a call after fork"), abort(), 0) : NOT_INITIALIZED;            \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define IN_CONTEXT                                                                                 \
    STARTED;                                                                                       \
    if (!depth || !stack[depth - 1]->retained)                                                     \
        return fault(INVALID_CONTEXT, "no current context");                                       \
    __attribute__((unused)) Context *context = stack[depth - 1]
#define STREAM(name, handle)                                                                       \
    Stream *name = stream_of(handle, context);                                                     \
    if (!name->live)                                                                               \
    return fault(INVALID_HANDLE, "a destroyed stream")
#define EVENT(event)                                                                               \
    if (!(event)->live)                                                                            \
    return fault(INVALID_HANDLE, "a destroyed event")

static Stream *add_stream(Stream *stream, int device) {
    *stream = (Stream){.device = device, .live = 1, .next = streams};
    return streams = stream;
}

static Stream *stream_of(Stream *handle, Context *context) {
    if ((uintptr_t)handle == 2 && !per_thread[context->device])
        per_thread[context->device] = add_stream(malloc(sizeof(Stream)), context->device);
    return (uintptr_t)handle < 2    ? &context->legacy
           : (uintptr_t)handle == 2 ? per_thread[context->device]
                                    : handle;
}

static Memory *memory_at(const char *address) {
    for (Memory *m = memories; m; m = m->next)
        if (address >= m->address && address < m->address + m->size)
            return m;
    return NULL;
}

static char *bytes_at(char *address, size_t size) {
    Memory *m = memory_at(address);
    if (m && (!m->live || address + size > m->address + m->size))
        return fault(0, m->live ? "an access out of bounds" : "an access to freed memory"), NULL;
    return m ? m->bytes + (address - m->address) : address;
}

static void free_memory(Memory *m) {
    memset(m->bytes, POISON, m->size);
    m->live = 0;
    contexts[m->device].used -= m->kind == PINNED ? 0 : m->size;
}

static void run_through(Op *goal) {
    while (goal && !goal->done) {
        Op *op = goal->stream->first;
        run_through(op->after);
        char *to = op->kind == WAIT ? NULL : bytes_at(op->to, op->size);
        char *from = op->kind == COPY ? bytes_at(op->from, op->size) : NULL;
        if (op->kind == COPY && to && from)
            memmove(to, from, op->size);
        if (op->kind == FILL && to)
            memset(to, op->value, op->size);
        if (op->kind == FREE && to)
            free_memory(memory_at(op->to));
        free(op->staged);
        op->done = 1;
        goal->stream->first = op->next;
    }
}

static Op *queue(Stream *stream, Op description) {
    Op *op = malloc(sizeof *op);
    *op = description;
    op->stream = stream;
    if (stream->first)
        stream->last->next = op;
    else
        stream->first = op;
    return stream->last = op;
}

/* A wait or a free is no work: it is over as soon as what comes before it is. */
static int is_finished(Op *goal) {
    if (!goal || goal->done)
        return 1;
    for (Op *op = goal->stream->first; op != goal->next; op = op->next)
        if (op->kind == COPY || op->kind == FILL || !is_finished(op->after))
            return 0;
    run_through(goal);
    return 1;
}

static void run_device(int device) {
    for (Stream *s = streams; s; s = s->next)
        if (s->device == device)
            run_through(s->last);
}

int cuInit(unsigned flags) {
    if (getenv("STAND_IN_NO_DEVICE") || flags)
        return NO_DEVICE;
    for (int i = 0; i < DEVICES && !started; i++)
        add_stream(&contexts[i].legacy, i);
    started = started ? started : getpid();
    return started == getpid() ? OK : NOT_INITIALIZED;
}

int cuDriverGetVersion(int *version) {
    return *version = getenv("STAND_IN_OLD") ? 11000 : 13000, OK;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
            : code == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED"
                                    : "CUDA_ERROR_UNKNOWN";
    return OK;
}

int cuGetErrorString(int code, const char **text) {
    return cuGetErrorName(code, text);
}

int cuDeviceGetCount(int *count) {
    STARTED;
    return *count = DEVICES, OK;
}

int cuDeviceGet(int *device, int ordinal) {
    STARTED;
    return *device = ordinal, ordinal >= 0 && ordinal < DEVICES ? OK : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int length, int device) {
    return snprintf(name, (size_t)length, "Stand-in GPU %d", device), OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    (void)device;
    return *value = attribute == 115 && !getenv("STAND_IN_OLD"), OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    STARTED;
    *context = &contexts[device];
    return contexts[device].retained++, stand_in.contexts++, OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    STARTED;
    if (!contexts[device].retained)
        return fault(INVALID_CONTEXT, "a context released too often");
    return contexts[device].retained--, stand_in.contexts--, OK;
}

int cuCtxPushCurrent_v2(Context *context) {
    STARTED;
    if (!context || depth == 16)
        return fault(INVALID_CONTEXT, "no context to push, or too many pushed");
    return stack[depth++] = context, OK;
}

int cuCtxPopCurrent_v2(Context **popped) {
    if (!depth)
        return fault(INVALID_CONTEXT, "no context to pop");
    if (depth--, popped)
        *popped = stack[depth];
    return OK;
}

int cuCtxGetCurrent(Context **context) {
    return *context = depth ? stack[depth - 1] : NULL, OK;
}

int cuCtxSetCurrent(Context *context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent_v2(context) : OK;
}

int cuCtxGetDevice(int *device) {
    return depth ? (*device = stack[depth - 1]->device, OK) : INVALID_CONTEXT;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    may_block();
    return stand_in.host_waits++, run_device(context->device), OK;
}

static int allocate(char **address, size_t size, int kind) {
    IN_CONTEXT;
    if (!size)
        return fault(INVALID_VALUE, "an allocation of nothing");
    if (size > CAPACITY || (kind != PINNED && context->used + size > CAPACITY))
        return OUT_OF_MEMORY;
    Memory *m = malloc(sizeof *m);
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address =
        kind == DEVICE ? mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : bytes;
    *m = (Memory){*address, memset(bytes, POISON, size), size, kind, context->device, 1, memories};
    context->used += kind == PINNED ? 0 : size;
    return memories = m, stand_in.allocations++, OK;
}

int cuMemAlloc_v2(char **address, size_t size) {
    return allocate(address, size, DEVICE);
}

int cuMemAllocAsync(char **address, size_t size, Stream *stream) {
    (void)stream;
    return getenv("STAND_IN_OLD") ? fault(NOT_SUPPORTED, "no pools")
                                  : allocate(address, size, DEVICE);
}

int cuMemHostAlloc(char **address, size_t size, unsigned flags) {
    (void)flags;
    return allocate(address, size, PINNED);
}

int cuMemAllocManaged(char **address, size_t size, unsigned flags) {
    (void)flags;
    return allocate(address, size, MANAGED);
}

int cuMemFreeAsync(char *address, Stream *handle) {
    IN_CONTEXT;
    STREAM(stream, handle);
    Memory *m = memory_at(address);
    if (!m || !m->live || m->address != address)
        return fault(INVALID_VALUE, "a free of what is not allocated");
    is_finished(queue(stream, (Op){.kind = FREE, .to = address}));
    return stand_in.allocations--, OK;
}

/* Unlike the real one, this does not wait for the device, so that a caller who relies on that is
 * found out. */
int cuMemFree_v2(char *address) {
    IN_CONTEXT;
    may_block();
    Memory *m = memory_at(address);
    if (!m || !m->live || m->address != address)
        return fault(INVALID_VALUE, "a free of what is not allocated");
    return free_memory(m), stand_in.allocations--, OK;
}

int cuMemFreeHost(char *address) {
    return cuMemFree_v2(address);
}

static int is_device(const char *address) {
    Memory *m = memory_at(address);
    return m && m->kind != PINNED;
}

/* As in the real driver, a pageable source is staged at once, and a pageable destination is waited
 * for. Pinned memory is read and written only when the stream runs. */
int cuMemcpyAsync(char *to, char *from, size_t size, Stream *handle) {
    IN_CONTEXT;
    STREAM(stream, handle);
    char *staged = memory_at(from) ? NULL : memcpy(malloc(size), from, size);
    Op *op = queue(stream, (Op){COPY, to, staged ? staged : from, staged, size});
    if (!memory_at(to))
        may_block(), stand_in.host_waits++, run_through(op);
    return stand_in.copies++, OK;
}

static int copy_if(int sound, char *to, char *from, size_t size, Stream *stream) {
    return sound ? cuMemcpyAsync(to, from, size, stream)
                 : fault(INVALID_VALUE, "a copy's direction");
}

int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, Stream *stream) {
    STARTED;
    return copy_if(is_device(to) && !is_device(from), to, from, size, stream);
}

int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, Stream *stream) {
    STARTED;
    return copy_if(!is_device(to) && is_device(from), to, from, size, stream);
}

int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, Stream *stream) {
    STARTED;
    int sound =
        is_device(to) && is_device(from) && memory_at(to)->device == memory_at(from)->device;
    return copy_if(sound && (to + size <= from || from + size <= to), to, from, size, stream);
}

int cuMemcpyPeerAsync(char *to, Context *there, char *from, Context *here, size_t size,
                      Stream *stream) {
    STARTED;
    int sound = is_device(to) && is_device(from) && here && there &&
                memory_at(to)->device == there->device && memory_at(from)->device == here->device;
    return copy_if(sound, to, from, size, stream);
}

int cuMemsetD8Async(char *to, unsigned char value, size_t size, Stream *handle) {
    IN_CONTEXT;
    STREAM(stream, handle);
    return queue(stream, (Op){.kind = FILL, .to = to, .size = size, .value = value}), OK;
}

int cuPointerGetAttribute(int *value, int attribute, char *address) {
    STARTED;
    Memory *m = memory_at(address);
    if (!m || !m->live)
        return INVALID_VALUE;
    *value = attribute == 2   ? (m->kind == PINNED ? 1 : 2)
             : attribute == 8 ? m->kind == MANAGED
                              : m->device;
    return attribute == 2 || attribute == 8 || attribute == 9 ? OK : NOT_SUPPORTED;
}

int cuPointerGetAttributes(unsigned count, int *attributes, int **values, char *address) {
    for (unsigned i = 0; i < count; i++)
        cuPointerGetAttribute(values[i], attributes[i], address);
    return OK;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    IN_CONTEXT;
    (void)flags;
    return *stream = add_stream(malloc(sizeof **stream), context->device), stand_in.streams++, OK;
}

int cuStreamDestroy_v2(Stream *stream) {
    STARTED;
    if (!stream->live)
        return fault(INVALID_HANDLE, "a stream destroyed twice");
    return stream->live = 0, stand_in.streams--, OK;
}

int cuStreamGetCtx(Stream *handle, Context **owner) {
    IN_CONTEXT;
    return *owner = &contexts[stream_of(handle, context)->device], OK;
}

int cuStreamSynchronize(Stream *handle) {
    IN_CONTEXT;
    STREAM(stream, handle);
    return stand_in.host_waits++, run_through(stream->last), OK;
}

int cuStreamWaitEvent(Stream *handle, Event *event, unsigned flags) {
    IN_CONTEXT;
    STREAM(stream, handle);
    EVENT(event);
    if (!getenv("STAND_IN_IGNORE_WAITS") && !flags)
        queue(stream, (Op){.kind = WAIT, .after = event->mark});
    return OK;
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    (void)flags;
    *event = malloc(sizeof **event);
    **event = (Event){context->device, 1, NULL};
    return stand_in.events++, OK;
}

int cuEventDestroy_v2(Event *event) {
    STARTED;
    EVENT(event);
    return event->live = 0, stand_in.events--, OK;
}

int cuEventRecord(Event *event, Stream *handle) {
    IN_CONTEXT;
    STREAM(stream, handle);
    EVENT(event);
    if (event->device != stream->device)
        return fault(INVALID_HANDLE, "an event recorded on another device's stream");
    return event->mark = stream->last, OK;
}

int cuCtxRecordEvent(Context *whole, Event *event) {
    STARTED;
    EVENT(event);
    if (getenv("STAND_IN_OLD"))
        return NOT_SUPPORTED;
    Stream *all = calloc(1, sizeof *all);
    for (Stream *s = streams; s; s = s->next)
        if (s->device == whole->device && s->first)
            queue(all, (Op){.kind = WAIT, .after = s->last});
    return event->mark = all->last, OK;
}

int cuEventQuery(Event *event) {
    STARTED;
    EVENT(event);
    return is_finished(event->mark) ? OK : NOT_READY;
}

int cuEventSynchronize(Event *event) {
    STARTED;
    may_block();
    EVENT(event);
    return stand_in.host_waits++, run_through(event->mark), OK;
}

static int not_supported(void) {
    return NOT_SUPPORTED;
}

/* NVIDIA's Python packages find every function through this. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                        int *found) {
    (void)version, (void)flags;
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
    if (started == getpid())
        fprintf(stderr,
                "stand-in at exit: %ld allocations, %ld events, %ld streams, %ld contexts, %ld "
                "faults\n",
                stand_in.allocations, stand_in.events, stand_in.streams, stand_in.contexts,
                stand_in.faults);
}
