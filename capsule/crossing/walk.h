/* The walk over containers. Exact dicts, lists and tuples are taken apart here, as are OrderedDicts
 * like a state_dict, and any other by dlbridge/tree. A container or an array that occurs twice is
 * visited once. The walk does not recurse, so its use of the stack is the same at any depth. */
#ifndef DLBRIDGE_WALK_H
#define DLBRIDGE_WALK_H

#include "core/interpreter.h"

/* Where an object lies in its container. The root's place is null. All fields are borrowed. */
typedef struct Place {
    const struct Place *parent;
    PyObject *key;  /* in a dict that is taken apart here; or null */
    PyObject *node; /* what `take_apart` made of any other container; or null */
    Py_ssize_t index;
} Place;

/* Owns both. The object is held so that its address is not reused. */
typedef struct {
    PyObject *x, *result; /* the result is null while a container's children are visited */
} Seen;

typedef struct Walk {
    /* Gives the result for anything that is not taken apart here, or else passes on what
     * `walk_other` or `walk_instead` returns. */
    PyObject *(*visit)(struct Walk *walk, PyObject *x, const Place *place);
    bool is_shallow;  /* `visit` gets those containers as well */
    bool repeats;     /* what occurs twice is visited twice, as its place matters */
    PyObject *root;   /* borrowed */
    PyObject *opener; /* owned: this walk's `Opener`, which remembers what it has seen; or null */
    struct Level *level; /* the innermost container that has been entered; or null */
    Seen *seen;          /* a hash table by address. A dict would add an eighth to each crossing. */
    size_t count, capacity;
    bool error_is_placed;
} Walk;

/* `x`, rebuilt around what `walk->visit` gives. An error of ours is told where it arose. An
 * array of strings in a container, for which `visit` raises TextError, stays as it is. */
PyObject *walk_tree(Walk *walk, PyObject *x);

/* For `visit`. The first enters a container of any other type, and gives back what is none. The
 * second has `other` walked in the place of `x`. Null with no exception means that the walk will
 * find the result once `visit` has returned. */
PyObject *walk_other(Walk *walk, PyObject *x, const Place *place, PyObject *request);
PyObject *walk_instead(Walk *walk, PyObject *x, PyObject *other, const Place *place);

void walk_clear(Walk *walk);

/* The key, field name or position that leads from a place's parent to it. */
PyObject *place_key(const Place *place);

/* A place as users write it, such as `['image'][0]`. */
PyObject *place_text(const Place *place);

int walk_init(PyObject *module);

#endif
