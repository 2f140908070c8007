#include "crossing/walk.h"

#define MAX_DEPTH 400
#define TOO_DEEP "the container is nested too deeply, from %.30U on. Flatten it first."
#define CYCLE "the container holds itself, at %U. Pass the arrays without the cycle."

static PyObject *step_text(const Place *place) {
    if (place->node)
        return PyObject_CallFunction(hooks.step_text, "On", place->node, place->index);
    return place->key ? PyUnicode_FromFormat("[%R]", place->key)
                      : PyUnicode_FromFormat("[%zd]", place->index);
}

PyObject *place_text(const Place *place) {
    PyObject *text = PyUnicode_New(0, 0);
    for (; place && text; place = place->parent) {
        PyObject *step = step_text(place);
        Py_SETREF(text, step ? PyUnicode_Concat(step, text) : NULL);
        Py_XDECREF(step);
    }
    return text;
}

static void place_error(Walk *walk, const Place *place) {
    if (walk->error_is_placed || !place)
        return;
    SavedError saved = error_save();
    PyErr_NormalizeException(&saved.type, &saved.value, &saved.traceback);
    PyObject *text = place_text(place);
    Py_XDECREF(text ? PyObject_CallFunctionObjArgs(hooks.place_error, saved.value, text, NULL)
                    : NULL);
    Py_XDECREF(text);
    error_restore(saved);
}

static PyObject *refuse(Walk *walk, const char *format, const Place *place) {
    PyObject *text = place ? place_text(place) : PyUnicode_FromString("its root");
    if (text)
        PyErr_Format(hooks.ArgumentError, format, text);
    Py_XDECREF(text);
    walk->error_is_placed = true;
    return NULL;
}

typedef enum {
    KIND_DICT,
    KIND_LIST,
    KIND_TUPLE,
    KIND_NODE,     /* as `take_apart` describes it */
    KIND_STAND_IN, /* its one child takes its place */
} Kind;

/* A container that has been entered. Levels are on the heap, since a thread's stack may be small.
 */
typedef struct Level {
    struct Level *outer;
    int depth;
    Kind kind;
    PyObject *x; /* borrowed: the root, or an object that was seen */
    /* An owned dict or list, in which each child is replaced by its result. It is a copy, since a
     * step may run Python code that changes the original. */
    PyObject *children;
    Py_ssize_t position; /* of the next child */
    Place step;          /* of the child in hand. Its parent is the place of `x`. Owns its node. */
} Level;

/* Returns null, with an exception only on failure. */
static PyObject *enter(Walk *walk, Kind kind, PyObject *x, const Place *place,
                       PyObject *stolen_children, PyObject *node) {
    if (!stolen_children)
        return NULL;
    int depth = walk->level ? walk->level->depth + 1 : 0;
    Level *level = depth < MAX_DEPTH ? PyMem_Malloc(sizeof *level) : NULL;
    if (!level) {
        Py_DECREF(stolen_children);
        return depth < MAX_DEPTH ? PyErr_NoMemory() : refuse(walk, TOO_DEEP, place);
    }
    *level = (Level){.outer = walk->level,
                     .depth = depth,
                     .kind = kind,
                     .x = x,
                     .children = stolen_children,
                     .step = {.parent = place, .node = Py_XNewRef(node)}};
    walk->level = level;
    return NULL;
}

static void leave(Walk *walk) {
    Level *level = walk->level;
    walk->level = level->outer;
    Py_DECREF(level->children);
    Py_XDECREF(level->step.node);
    PyMem_Free(level);
}

static PyObject *enter_node(Walk *walk, PyObject *x, PyObject *node, const Place *place) {
    PyObject *tag, *detail, *children;
    if (!PyArg_ParseTuple(node, "OOO", &tag, &detail, &children))
        return NULL;
    return enter(walk, KIND_NODE, x, place, PySequence_List(children), node);
}

PyObject *walk_other(Walk *walk, PyObject *x, const Place *place) {
    PyObject *node = PyObject_CallOneArg(hooks.take_apart, x);
    if (node)
        Py_SETREF(node, node == Py_None ? Py_NewRef(x) : enter_node(walk, x, node, place));
    return node;
}

PyObject *walk_instead(Walk *walk, PyObject *x, PyObject *other, const Place *place) {
    return enter(walk, KIND_STAND_IN, x, place, Py_BuildValue("[O]", other), NULL);
}

static PyObject *visit_or_enter(Walk *walk, PyObject *x, const Place *place) {
    bool is_dict = PyDict_CheckExact(x), is_tuple = PyTuple_CheckExact(x);
    if ((!is_dict && !is_tuple && !PyList_CheckExact(x)) || walk->is_shallow)
        return walk->visit(walk, x, place);
    if (is_dict)
        return enter(walk, KIND_DICT, x, place, PyDict_Copy(x), NULL);
    return enter(walk, is_tuple ? KIND_TUPLE : KIND_LIST, x, place, PySequence_List(x), NULL);
}

/* Borrowed; null after the last. */
static PyObject *next_child(Level *level) {
    PyObject *child = NULL;
    if (level->kind == KIND_DICT)
        PyDict_Next(level->children, &level->position, &level->step.key, &child);
    else if (level->position < PyList_GET_SIZE(level->children))
        child = PyList_GET_ITEM(level->children, level->step.index = level->position++);
    return child;
}

static int replace_child(Level *level, PyObject *child, PyObject *stolen_result) {
    if (level->kind != KIND_DICT)
        return PyList_SetItem(level->children, level->step.index, stolen_result);
    int status = stolen_result == child
                     ? 0
                     : PyDict_SetItem(level->children, level->step.key, stolen_result);
    Py_DECREF(stolen_result);
    return status;
}

static bool is_same_tuple(PyObject *x, PyObject *list) {
    bool same = PyTuple_Check(x) && PyTuple_GET_SIZE(x) == PyList_GET_SIZE(list);
    for (Py_ssize_t i = 0; same && i < PyList_GET_SIZE(list); i++)
        same = PyTuple_GET_ITEM(x, i) == PyList_GET_ITEM(list, i);
    return same;
}

static PyObject *rebuild(const Level *level) {
    PyObject *children = level->children, *node = level->step.node;
    switch (level->kind) {
    case KIND_TUPLE:
        return PyList_AsTuple(children);
    case KIND_STAND_IN:
        return Py_NewRef(PyList_GET_ITEM(children, 0));
    case KIND_NODE:
        if (is_same_tuple(level->x, children)) /* `os.stat_result` has more than its items */
            return Py_NewRef(level->x);
        return PyObject_CallFunctionObjArgs(hooks.put_together, PyTuple_GET_ITEM(node, 0),
                                            PyTuple_GET_ITEM(node, 1), children, NULL);
    default:
        return Py_NewRef(children);
    }
}

/* The entry for an object, or the empty one where it belongs. */
static Seen *find(Seen *table, size_t capacity, PyObject *x) {
    size_t slot = (size_t)((uint64_t)(uintptr_t)x * UINT64_C(0x9E3779B97F4A7C15) >> 32);
    while (table[slot & (capacity - 1)].x && table[slot & (capacity - 1)].x != x)
        slot++;
    return &table[slot & (capacity - 1)];
}

static int make_room(Walk *walk) {
    if (2 * walk->count < walk->capacity)
        return 0;
    size_t capacity = walk->capacity ? 4 * walk->capacity : 16;
    Seen *table = PyMem_Calloc(capacity, sizeof *table);
    if (!table)
        return PyErr_NoMemory(), -1;
    for (size_t i = 0; i < walk->capacity; i++)
        if (walk->seen[i].x)
            *find(table, capacity, walk->seen[i].x) = walk->seen[i];
    PyMem_Free(walk->seen);
    walk->seen = table;
    walk->capacity = capacity;
    return 0;
}

static PyObject *visit_once(Walk *walk, PyObject *x, const Place *place) {
    if (make_room(walk) < 0)
        return NULL;
    Seen *seen = find(walk->seen, walk->capacity, x);
    if (seen->result)
        return Py_NewRef(seen->result);
    if (seen->x || x == walk->root)
        return refuse(walk, CYCLE, place);
    seen->x = Py_NewRef(x);
    walk->count++;
    return seen->result = Py_XNewRef(visit_or_enter(walk, x, place));
}

/* Each turn takes the next child of the innermost container, or leaves that container. */
static PyObject *walk_levels(Walk *walk) {
    for (;;) {
        Level *level = walk->level;
        PyObject *x = next_child(level), *result;
        const Place *place = x && level->kind != KIND_STAND_IN ? &level->step : level->step.parent;
        if (x) {
            result = visit_once(walk, x, place);
            if (walk->level != level)
                continue;
        } else {
            x = level->x;
            result = rebuild(level);
            leave(walk);
            if (!walk->level)
                return result;
            find(walk->seen, walk->capacity, x)->result = Py_XNewRef(result);
        }
        if (!result || replace_child(walk->level, x, result) < 0) {
            place_error(walk, place);
            return NULL;
        }
    }
}

/* The root is kept apart, so that a call with one array makes no table. */
PyObject *walk_tree(Walk *walk, PyObject *x) {
    PyObject *result = visit_or_enter(walk, walk->root = x, NULL);
    return walk->level ? walk_levels(walk) : result;
}

void walk_clear(Walk *walk) {
    if (!walk->seen && !walk->level)
        return;
    SavedError saved = error_save();
    while (walk->level)
        leave(walk);
    for (size_t i = 0; i < walk->capacity; i++) {
        Py_XDECREF(walk->seen[i].x);
        Py_XDECREF(walk->seen[i].result);
    }
    error_restore(saved);
    PyMem_Free(walk->seen);
}

typedef struct {
    Walk walk;
    PyObject *function;
} Mapping;

static PyObject *apply(Walk *walk, PyObject *x, const Place *place) {
    PyObject *result = PyObject_CallOneArg(hooks.take_apart, x);
    if (result != Py_None) {
        if (result)
            Py_SETREF(result, enter_node(walk, x, result, place));
        return result;
    }
    PyObject *path = place_text(place);
    Py_SETREF(result, path
                          ? PyObject_CallFunctionObjArgs(((Mapping *)walk)->function, x, path, NULL)
                          : NULL);
    Py_XDECREF(path);
    if (result && (PyObject *)Py_TYPE(result) == hooks.Columns)
        Py_SETREF(result, enter(walk, KIND_DICT, x, place, PyDict_Copy(result), NULL));
    return result;
}

static PyObject *map_leaves(PyObject *Py_UNUSED(module), PyObject *args) {
    Mapping mapping = {.walk.visit = apply};
    PyObject *tree;
    if (!PyArg_ParseTuple(args, "OO", &mapping.function, &tree))
        return NULL;
    PyObject *result = walk_tree(&mapping.walk, tree);
    walk_clear(&mapping.walk);
    return result;
}

static PyObject *instance_dict(PyObject *Py_UNUSED(module), PyObject *x) {
    return PyObject_GenericGetDict(x, NULL);
}

static PyMethodDef functions[] = {
    {"instance_dict", instance_dict, METH_O, NULL},
    {"map_leaves", map_leaves, METH_VARARGS, NULL},
    {0},
};

int walk_init(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
