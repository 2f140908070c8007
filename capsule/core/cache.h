/* What a hook of Python's has answered, by key. */
#ifndef DLBRIDGE_CACHE_H
#define DLBRIDGE_CACHE_H

#include "core/interpreter.h"

#define RECENT_SLOTS 32

typedef struct {
    PyObject *dict; /* emptied when it grows large */
    /* The latest keys, found by address, which is quicker than the dict. They rely on the GIL, so
     * free-threaded Python does without. */
    struct {
        PyObject *key, *value; /* owned */
    } recent[RECENT_SLOTS];
} Cache;

int cache_init(Cache *cache);

/* The value for `key`, else `make(key)`, which is then stored. `cache_look_up` is for a key that is
 * a new object each time, and leaves the recent ones alone. */
PyObject *cache_get(Cache *cache, PyObject *key, PyObject *make);
PyObject *cache_look_up(Cache *cache, PyObject *key, PyObject *make);

void cache_clear(Cache *cache);

#endif
