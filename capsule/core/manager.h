/* The manager: one allocation that holds a tensor's DLPack struct, shape, strides and count.
 *
 * A root manager refers to the memory's owner. Any other is a view, and holds a count on its root,
 * never on another view, so chains do not form. A manager is changed only while one holder has it;
 * each export gets a manager of its own. */
#ifndef DLBRIDGE_MANAGER_H
#define DLBRIDGE_MANAGER_H

#include "core/interpreter.h"

#include <stdatomic.h>

typedef enum {
    OWNER_PLAIN,   /* `release` never enters Python */
    OWNER_FOREIGN, /* another library's deleter: it takes the GIL itself if it needs to */
    OWNER_PYTHON,  /* `release` needs the GIL */
} OwnerKind;

typedef struct {
    void (*release)(void *context); /* may be null */
    void *context;
    OwnerKind kind;
} Owner;

typedef struct Manager {
    DLManagedTensorVersioned versioned; /* holds the description; strides are never null */
    DLManagedTensor legacy;             /* filled only for a legacy export */
    atomic_intptr_t count;
    struct Manager *root; /* itself, for a root */
    struct Manager *next; /* links the managers that wait for release */
    Owner owner;
    PyObject *producer;            /* kept alive, in case its export does not do that; or null */
    bool ask_producer;             /* whether only the producer can order the memory's streams */
    _Atomic(struct Order *) order; /* the CUDA work pending on a root; see cuda/order.h */
    atomic_bool exported;          /* whether a root's memory has gone to another library */
    bool from_default_stream;      /* whether its producer is known to work there alone */
    bool origin_waits; /* at release, its producer's stream waits in place of the memory */
    int64_t size;      /* elements */
    uint32_t traits;
    bool is_recyclable;
    uint8_t first_bit; /* where packed data starts in its first byte */
    int64_t extents[]; /* the shape, then the strides */
} Manager;

#define DESCRIPTION(manager) (&(manager)->versioned.dl_tensor)

/* Set by the CUDA layer, which may have work pending on a root whose count has reached zero. */
extern struct PendingWork {
    bool (*defers_release)(Manager *root); /* true if it will call `manager_finish` itself */
    void (*forget)(struct Order *order);   /* needs the GIL */
} pending_work;

extern struct Statistics {
    atomic_intptr_t tensors, exports, owned_bytes;
} statistics;

static inline void statistic_add(atomic_intptr_t *statistic, intptr_t amount) {
    atomic_fetch_add_explicit(statistic, amount, memory_order_relaxed);
}

/* A root with a count of one and no owner yet, from a description that is checked and copied.
 * `manager_try_new` needs no GIL: it fills `fault`, and leaves it empty when memory ran out. */
Manager *manager_new(const DLTensor *description, uint32_t traits);
Manager *manager_try_new(const DLTensor *description, uint32_t traits, char fault[FAULT_LENGTH]);

/* Raises the error for a `fault` left by `manager_try_new`. Returns null. */
void *manager_raise(const char *fault);

/* A row-major root with the shape and device of `other`, and no memory. `room` more bytes follow
 * its strides. Sets no exception. */
Manager *manager_new_like(const Manager *other, DLDataType dtype, size_t room);

/* A view with the same description and traits. */
Manager *manager_clone(Manager *manager);

/* Give a new manager its owner, once: the root of `other`, or an object. Each takes a count. */
void manager_share_root(Manager *manager, Manager *other);
void manager_own_object(Manager *manager, PyObject *object);

/* The object (borrowed) that `manager_own_object` gave to the root, or null. */
PyObject *manager_owning_object(const Manager *manager);

/* Drops one count; the last one releases the owner. Safe on any thread, with or without the GIL,
 * and with an exception pending. Takes null. */
void manager_release(Manager *manager);

/* Releases a root whose release was deferred. As safe as `manager_release`. */
void manager_finish(Manager *root);

/* For the garbage collector: visits the objects that are alive through this count alone. */
int manager_traverse(Manager *manager, visitproc visit, void *arg);

/* The DLPack structs for a consumer. They steal the count, which their deleter drops. */
DLManagedTensorVersioned *manager_as_versioned(Manager *stolen, uint64_t extra_flags);
DLManagedTensor *manager_as_legacy(Manager *stolen);

/* The manager (borrowed) behind a struct that we exported, or null for anyone else's. */
Manager *manager_behind_versioned(const DLManagedTensorVersioned *managed);
Manager *manager_behind_legacy(const DLManagedTensor *managed);

int64_t manager_nbytes(const Manager *manager);

#endif
