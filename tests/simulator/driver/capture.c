/* Stream capture, by the rules in the CUDA programming guide ("Creating a graph using stream
 * capture") and under cuThreadExchangeStreamCaptureMode. A graph is the list of its nodes, and is
 * replayed in the order of capture. */
#include "driver.h"

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NOT_CAPTURING, ACTIVE, INVALIDATED };

typedef struct Capture {
    int status, mode;
    pthread_t thread;
    Stream *branches[MOST_BRANCHES]; /* the first is where it began */
    int branch_count;
    Op *nodes;
    size_t node_count;
    struct Capture *next;
} Capture;

static Capture *ongoing;
static __thread int thread_mode;

static int invalidate(Capture *capture, int result) {
    if (capture->status == ACTIVE)
        capture->status = INVALIDATED;
    return result;
}

int capture_check_unsafe_call(void) {
    int result = OK;
    for (Capture *c = ongoing; c && thread_mode != RELAXED; c = c->next) {
        bool own = pthread_equal(c->thread, pthread_self());
        if (own ? c->mode != RELAXED : c->mode == GLOBAL && thread_mode == GLOBAL)
            result = invalidate(c, STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

static int check_streams(const Context *context, bool only_blocking, int error) {
    int result = OK;
    for (Capture *c = ongoing; c; c = c->next)
        for (int i = 0; i < c->branch_count; i++)
            if (c->branches[i]->device == context->device &&
                (c->branches[i]->blocking || !only_blocking))
                result = invalidate(c, error);
    return result;
}

int capture_check_device(const Context *context) {
    return check_streams(context, false, STREAM_CAPTURE_UNSUPPORTED);
}

int capture_check_use(const Stream *stream) {
    const Context *context = &contexts[stream->device];
    if (stream == &context->legacy)
        return check_streams(context, true, STREAM_CAPTURE_IMPLICIT);
    return stream->capture && stream->capture->status != ACTIVE ? STREAM_CAPTURE_INVALIDATED : OK;
}

int capture_check_outside(const Stream *stream) {
    return stream->capture ? invalidate(stream->capture, STREAM_CAPTURE_UNSUPPORTED)
                           : capture_check_use(stream);
}

int capture_check_event(const Event *event) {
    return event->capture ? invalidate(event->capture, CAPTURED_EVENT) : OK;
}

int capture_add(Stream *stream, Op op) {
    Capture *capture = stream->capture;
    TRY(capture_check_use(stream));
    capture->nodes = realloc(capture->nodes, (capture->node_count + 1) * sizeof op);
    capture->nodes[capture->node_count++] = op;
    stream->clock.nodes[stream->branch]++;
    return OK;
}

static int add_branch(Capture *capture, Stream *stream) {
    if (stream == &contexts[stream->device].legacy || capture->branch_count == MOST_BRANCHES)
        return invalidate(capture, STREAM_CAPTURE_IMPLICIT);
    stream->capture = capture;
    stream->clock = (Clock){{0}};
    stream->branch = capture->branch_count++;
    capture->branches[stream->branch] = stream;
    return OK;
}

int capture_wait(Stream *stream, const Event *event) {
    Capture *theirs = event->capture;
    if (theirs && theirs->status == NOT_CAPTURING)
        return INVALID_VALUE;
    if (!theirs)
        return invalidate(stream->capture, STREAM_CAPTURE_ISOLATION);
    if (stream->capture && stream->capture != theirs)
        return invalidate(theirs, invalidate(stream->capture, STREAM_CAPTURE_MERGE));
    TRY(stream->capture ? capture_check_use(stream) : add_branch(theirs, stream));
    for (int i = 0; i < MOST_BRANCHES; i++)
        if (stream->clock.nodes[i] < event->clock.nodes[i])
            stream->clock.nodes[i] = event->clock.nodes[i];
    return OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return OK;
}

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    IN_CONTEXT;
    TRY(find_stream(&stream, context));
    if (stream == &context->legacy || stream->capture)
        return stream->capture ? ILLEGAL_STATE : STREAM_CAPTURE_UNSUPPORTED;
    Capture *capture = malloc(sizeof *capture);
    *capture = (Capture){ACTIVE, mode, pthread_self(), .next = ongoing};
    ongoing = capture;
    return add_branch(capture, stream);
}

int cuStreamEndCapture(Stream *stream, Capture **graph) {
    IN_CONTEXT;
    TRY(find_stream(&stream, context));
    Capture *capture = stream->capture, **link = &ongoing;
    *graph = NULL;
    if (!capture || stream->branch != 0)
        return capture ? invalidate(capture, STREAM_CAPTURE_UNMATCHED) : ILLEGAL_STATE;
    if (capture->mode != RELAXED && !pthread_equal(capture->thread, pthread_self()))
        return invalidate(capture, STREAM_CAPTURE_WRONG_THREAD);
    int result = capture->status == ACTIVE ? OK : STREAM_CAPTURE_INVALIDATED;
    for (int i = 0; i < capture->branch_count; i++) {
        if (!result && stream->clock.nodes[i] != capture->branches[i]->clock.nodes[i])
            result = STREAM_CAPTURE_UNJOINED;
        capture->branches[i]->capture = NULL;
    }
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    capture->status = NOT_CAPTURING;
    *graph = result ? NULL : capture;
    return result;
}

int cuStreamGetCaptureInfo_v3(Stream *stream, int *status, uint64_t *id, Capture **graph,
                              void **dependencies, void **edges, size_t *count) {
    IN_CONTEXT;
    TRY(find_stream(&stream, context));
    /* Asking about the legacy stream is refused like any other use of it, but spoils nothing. */
    for (Stream *s = context->streams; s && ongoing && stream == &context->legacy; s = s->next)
        if (s->blocking && s->capture)
            return STREAM_CAPTURE_IMPLICIT;
    *status = stream->capture ? stream->capture->status : NOT_CAPTURING;
    if (id)
        *id = (uintptr_t)stream->capture;
    if (graph)
        *graph = stream->capture;
    if (count)
        *count = 0;
    return OK;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    return cuStreamGetCaptureInfo_v3(stream, status, NULL, NULL, NULL, NULL, NULL);
}

int cuGraphGetNodes(const Capture *graph, void **nodes, size_t *count) {
    *count = graph->node_count;
    return nodes ? NOT_SUPPORTED : OK;
}

int cuGraphInstantiateWithFlags(Capture **executable, Capture *graph, uint64_t flags) {
    *executable = graph;
    return OK;
}

int cuGraphLaunch(const Capture *graph, Stream *stream) {
    IN_CONTEXT;
    TRY(find_stream(&stream, context));
    for (size_t i = 0; i < graph->node_count; i++) {
        Op op = graph->nodes[i];
        if (op.payload)
            op.payload = memcpy(malloc(op.size), op.payload, op.size);
        TRY(submit(stream, op));
    }
    return OK;
}
