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
    walk->error_is_placed = true;
    SavedError saved = error_save();
    PyErr_NormalizeException(&saved.type, &saved.value, &saved.traceback);
    PyObject *text = place_text(place);
    Py_XDECREF(text ? PyObject_CallFunctionObjArgs(hooks.place_error, saved.value, text, NULL)
                    : NULL);
    Py_XDECREF(text);
    error_restore(saved);
}

static PyObject *refuse(Walk *walk, const char *format, const Place *place) {
    PyObject *text = place_text(place);
    if (text)
        PyErr_Format(hooks.ArgumentError, format, text);
    Py_XDECREF(text);
    walk->error_is_placed = true;
    return NULL;
}

/* Each of these works on a copy, since a step may run Python code that changes the original. */

static PyObject *walk_items(Walk *walk, PyObject *stolen_list, PyObject *node,
                            const Place *parent) {
    Place place = {parent, NULL, node, 0};
    for (; stolen_list && place.index < PyList_GET_SIZE(stolen_list); place.index++) {
        PyObject *result = walk_tree(walk, PyList_GET_ITEM(stolen_list, place.index), &place);
        if (!result || PyList_SetItem(stolen_list, place.index, result) < 0)
            Py_CLEAR(stolen_list);
    }
    return stolen_list;
}

static PyObject *walk_dict(Walk *walk, PyObject *dict, const Place *parent) {
    Place place = {parent, NULL, NULL, 0};
    PyObject *copy = PyDict_Copy(dict), *child;
    for (Py_ssize_t position = 0; copy && PyDict_Next(copy, &position, &place.key, &child);) {
        PyObject *result = walk_tree(walk, child, &place);
        if (!result || (result != child && PyDict_SetItem(copy, place.key, result) < 0))
            Py_CLEAR(copy);
        Py_XDECREF(result);
    }
    return copy;
}

static bool is_too_deep(const Place *place) {
    int depth = 0;
    for (; place; place = place->parent)
        depth++;
    return depth >= MAX_DEPTH;
}

static PyObject *walk_once(Walk *walk, PyObject *x, const Place *place) {
    bool is_dict = PyDict_CheckExact(x), is_tuple = PyTuple_CheckExact(x);
    if (!is_dict && !is_tuple && !PyList_CheckExact(x))
        return walk->visit(walk, x, place);
    if (is_too_deep(place))
        return refuse(walk, TOO_DEEP, place);
    if (is_dict)
        return walk_dict(walk, x, place);
    PyObject *items = walk_items(walk, PySequence_List(x), NULL, place);
    if (items && is_tuple)
        Py_SETREF(items, PyList_AsTuple(items));
    return items;
}

static bool is_same_tuple(PyObject *x, PyObject *list) {
    bool same = PyTuple_Check(x) && PyTuple_GET_SIZE(x) == PyList_GET_SIZE(list);
    for (Py_ssize_t i = 0; same && i < PyList_GET_SIZE(list); i++)
        same = PyTuple_GET_ITEM(x, i) == PyList_GET_ITEM(list, i);
    return same;
}

/* A tuple in which nothing changes is kept: one such as `os.stat_result` has more than its items.
 */
static PyObject *walk_node(Walk *walk, PyObject *x, PyObject *node, const Place *place) {
    PyObject *tag, *detail, *children;
    if (!PyArg_ParseTuple(node, "OOO", &tag, &detail, &children))
        return NULL;
    if (is_too_deep(place))
        return refuse(walk, TOO_DEEP, place);
    PyObject *items = walk_items(walk, PySequence_List(children), node, place);
    if (items)
        Py_SETREF(items,
                  is_same_tuple(x, items)
                      ? Py_NewRef(x)
                      : PyObject_CallFunctionObjArgs(hooks.put_together, tag, detail, items, NULL));
    return items;
}

PyObject *walk_other(Walk *walk, PyObject *x, const Place *place) {
    PyObject *node = PyObject_CallOneArg(hooks.take_apart, x);
    if (node)
        Py_SETREF(node, node == Py_None ? Py_NewRef(x) : walk_node(walk, x, node, place));
    return node;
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

static PyObject *walk_noting(Walk *walk, PyObject *x, const Place *place) {
    if (make_room(walk) < 0)
        return NULL;
    Seen *seen = find(walk->seen, walk->capacity, x);
    if (seen->x)
        return seen->result ? Py_NewRef(seen->result) : refuse(walk, CYCLE, place);
    seen->x = Py_NewRef(x);
    walk->count++;
    PyObject *result = walk_once(walk, x, place);
    find(walk->seen, walk->capacity, x)->result = Py_XNewRef(result); /* the table may have moved */
    return result;
}

/* The root is kept apart, so that a call with one array makes no table. */
PyObject *walk_tree(Walk *walk, PyObject *x, const Place *place) {
    if (!place)
        return walk_once(walk, walk->root = x, place);
    PyObject *result = x == walk->root ? refuse(walk, CYCLE, place) : walk_noting(walk, x, place);
    if (!result)
        place_error(walk, place);
    return result;
}

void walk_clear(Walk *walk) {
    if (!walk->seen)
        return;
    SavedError saved = error_save();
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
            Py_SETREF(result, walk_node(walk, x, result, place));
        return result;
    }
    PyObject *path = place_text(place);
    Py_SETREF(result, path
                          ? PyObject_CallFunctionObjArgs(((Mapping *)walk)->function, x, path, NULL)
                          : NULL);
    Py_XDECREF(path);
    if (result && (PyObject *)Py_TYPE(result) == hooks.Columns)
        Py_SETREF(result, walk_dict(walk, result, place));
    return result;
}

static PyObject *map_leaves(PyObject *Py_UNUSED(module), PyObject *args) {
    Mapping mapping = {.walk.visit = apply};
    PyObject *tree;
    if (!PyArg_ParseTuple(args, "OO", &mapping.function, &tree))
        return NULL;
    PyObject *result = walk_tree(&mapping.walk, tree, NULL);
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
