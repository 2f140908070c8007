#include "eager/operators.h"

#include "core/tensor.h"

/* clang-format off */
#define BINARY(X) \
    X(add) X(subtract) X(multiply) X(remainder) X(floor_divide) X(true_divide) X(matrix_multiply) \
    X(lshift) X(rshift) X(and) X(or) X(xor)
#define UNARY(X) X(negative) X(positive) X(absolute) X(invert) X(int) X(float) X(index)
#define METHODS(X) \
    X(__array_namespace__) X(__complex__) X(__format__) X(__reversed__) \
    X(to_device) X(item) X(tolist)
#define PROPERTIES(X) X(T) X(mT)
/* The comparisons are in the order of Py_LT to Py_GE. */
#define OTHERS(X) \
    X(lt) X(le) X(eq) X(ne) X(gt) X(ge) \
    X(power) X(inplace_power) X(bool) X(len) X(iter) X(getitem) X(setitem)

#define ENUMERATE(name) OP_##name,
#define ENUMERATE_BOTH(name) OP_##name, OP_inplace_##name,
enum {
    BINARY(ENUMERATE_BOTH) UNARY(ENUMERATE) METHODS(ENUMERATE) PROPERTIES(ENUMERATE)
    OTHERS(ENUMERATE) OP_COUNT
};

#define QUOTE(name) #name,
#define QUOTE_BOTH(name) #name, "inplace_" #name,
static const char *const operator_names[] = {
    BINARY(QUOTE_BOTH) UNARY(QUOTE) METHODS(QUOTE) PROPERTIES(QUOTE) OTHERS(QUOTE)
};
/* clang-format on */

/* Each entry is set once and never released, so it can be called without a reference. */
static _Atomic(PyObject *) table[OP_COUNT];

static PyObject *entry(int op) {
    if (!table[op] && hooks.operators) {
        PyObject *loaded = PyObject_CallNoArgs(hooks.operators);
        if (!loaded)
            return NULL;
        Py_DECREF(loaded);
    }
    if (!table[op])
        PyErr_Format(hooks.ArgumentTypeError, "Tensor has no operator '%s'.", operator_names[op]);
    return table[op];
}

static PyObject *call(int op, size_t count, PyObject *a, PyObject *b, PyObject *c) {
    PyObject *function = entry(op), *args[] = {a, b, c};
    return function ? PyObject_Vectorcall(function, args, count, NULL) : NULL;
}

static PyObject *call_method(int op, PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *function = entry(op);
    PyObject *bound = function ? PyMethod_New(function, self) : NULL;
    if (bound)
        Py_SETREF(bound, PyObject_Call(bound, args, kwargs));
    return bound;
}

#define DEFINE_BINARY(name)                                                                        \
    static PyObject *op_##name(PyObject *a, PyObject *b) {                                         \
        return call(OP_##name, 2, a, b, NULL);                                                     \
    }
#define DEFINE_BOTH(name) DEFINE_BINARY(name) DEFINE_BINARY(inplace_##name)
#define DEFINE_UNARY(name)                                                                         \
    static PyObject *op_##name(PyObject *self) {                                                   \
        return call(OP_##name, 1, self, NULL, NULL);                                               \
    }
#define DEFINE_METHOD(name)                                                                        \
    static PyObject *op_##name(PyObject *self, PyObject *args, PyObject *kwargs) {                 \
        return call_method(OP_##name, self, args, kwargs);                                         \
    }
BINARY(DEFINE_BOTH)
UNARY(DEFINE_UNARY)
METHODS(DEFINE_METHOD)
DEFINE_BINARY(getitem)
DEFINE_UNARY(iter)

static PyObject *op_property(PyObject *self, void *op) {
    return call((int)(intptr_t)op, 1, self, NULL, NULL);
}

static PyObject *op_power(PyObject *a, PyObject *b, PyObject *modulus) {
    return modulus == Py_None ? call(OP_power, 2, a, b, NULL) : Py_NewRef(Py_NotImplemented);
}

static PyObject *op_inplace_power(PyObject *a, PyObject *b, PyObject *Py_UNUSED(modulus)) {
    return call(OP_inplace_power, 2, a, b, NULL);
}

static PyObject *op_compare(PyObject *a, PyObject *b, int comparison) {
    return call(OP_lt + comparison, 2, a, b, NULL);
}

static Py_ssize_t call_for_size(int op, PyObject *self) {
    PyObject *result = call(op, 1, self, NULL, NULL);
    Py_ssize_t size = result ? PyLong_AsSsize_t(result) : -1;
    Py_XDECREF(result);
    return size;
}

static int op_bool(PyObject *self) {
    return (int)call_for_size(OP_bool, self);
}

static Py_ssize_t op_len(PyObject *self) {
    return call_for_size(OP_len, self);
}

static int op_setitem(PyObject *self, PyObject *key, PyObject *value) {
    PyObject *result = value ? call(OP_setitem, 3, self, key, value)
                             : PyErr_Format(PyExc_TypeError, "cannot delete a Tensor's elements");
    int status = result ? 0 : -1;
    Py_XDECREF(result);
    return status;
}

int operators_fill_slots(PyObject *Py_UNUSED(module)) {
    PyTypeObject *type = &TensorType;
#define SLOT(name) .nb_##name = op_##name,
#define SLOT_BOTH(name) .nb_##name = op_##name, .nb_inplace_##name = op_inplace_##name,
    static PyNumberMethods number = {.nb_power = op_power,
                                     .nb_inplace_power = op_inplace_power,
                                     .nb_bool = op_bool,
                                     BINARY(SLOT_BOTH) UNARY(SLOT)};
    static PyMappingMethods mapping = {op_len, op_getitem, op_setitem};
    type->tp_as_number = &number;
    type->tp_as_mapping = &mapping;
    type->tp_richcompare = op_compare;
    type->tp_hash = PyBaseObject_Type.tp_hash; /* by identity, although == is elementwise */
    type->tp_iter = op_iter;
    return 0;
}

static PyObject *set_operators(PyObject *Py_UNUSED(module), PyObject *operators) {
    for (int op = 0; op < OP_COUNT; op++) {
        PyObject *empty = NULL;
        PyObject *function = PyMapping_GetItemString(operators, operator_names[op]);
        if (!function)
            return NULL;
        if (!atomic_compare_exchange_strong(&table[op], &empty, function))
            Py_DECREF(function);
    }
    Py_RETURN_NONE;
}

int operators_init(PyObject *module) {
#define METHOD_ROW(name) {#name, METHOD(op_##name), METH_VARARGS | METH_KEYWORDS, NULL},
#define PROPERTY_ROW(name) {#name, op_property, NULL, NULL, (void *)(intptr_t)OP_##name},
    static PyMethodDef methods[] = {METHODS(METHOD_ROW){0}};
    static PyGetSetDef properties[] = {PROPERTIES(PROPERTY_ROW)};
    static PyMethodDef functions[] = {{"set_operators", set_operators, METH_O, NULL}, {0}};
    if (tensor_add_methods(methods) < 0)
        return -1;
    for (size_t i = 0; i < COUNT(properties); i++)
        if (tensor_add_attribute(properties[i].name,
                                 PyDescr_NewGetSet(&TensorType, &properties[i])) < 0)
            return -1;
    /* So that `ndarray + tensor` comes here, and not to NumPy, where no tape would see it. */
    if (tensor_add_attribute("__array_priority__", PyFloat_FromDouble(1000)) < 0)
        return -1;
    return PyModule_AddFunctions(module, functions);
}
