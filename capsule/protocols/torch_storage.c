#include "protocols/torch_storage.h"

#include "core/tensor.h"
#include "core/threads.h"

#ifndef _WIN32
#include <pthread.h>
#endif

typedef void (*Deleter)(void *context);
typedef void (*Materializer)(char *storage);

#define SCALAR_TYPES 64
#define FIELD(Type, object, offset) (*(Type *)((char *)(object) + layout.offset))

/* In the order of `Layout` in torch_internals.py. It is set once, before any loan is made. */
static struct {
    PyTypeObject *tensor_type;                         /* null while nothing here applies */
    Py_ssize_t impl;                                   /* in the Python object */
    Py_ssize_t storage, keys, autograd;                /* in a TensorImpl */
    Py_ssize_t data, deleter, context, nbytes, object; /* in a StorageImpl, as are the next */
    Py_ssize_t resizable, has_check, materializer;     /* the last is 0 where there is none */
    unsigned long long plain_keys, negated_key, conjugated_key;
    Deleter usual_deleter;            /* of the CPU allocator */
    void *(*allocate)(size_t nbytes); /* throws a C++ exception if it fails */
    void (*free)(void *data);
    /* PyTorch's stable C interface. Unlike its exchange table, it asks for no pointer. */
    int32_t (*get_dim)(void *tensor, int64_t *out);
    int32_t (*get_sizes)(void *tensor, int64_t **out);
    int32_t (*get_strides)(void *tensor, int64_t **out);
    int32_t (*get_offset)(void *tensor, int64_t *out);
    int32_t (*get_dtype)(void *tensor, int32_t *out);
    int64_t dtypes[SCALAR_TYPES];          /* keys, by PyTorch's number; 0 where DLPack has none */
    PyObject *is_shared, *may_be_exported; /* `(tensor) -> bool` */
} layout;

typedef enum {
    GUARD_NONE,
    GUARD_SOURCE, /* the memory is PyTorch's, and stays so if no reader is left by the first write
                   */
    GUARD_RESULT, /* the memory is another library's */
} Guard;

typedef struct Loan {
    struct Loan *next;
    void *key;       /* the context of the storage's deleter; for a pin, its Python object */
    Deleter deleter; /* the storage's own */
    /* The storages that have our deleter, and those that have called it. Slices share a context. */
    int lenders, returned;
    /* The root managers: those that may write or see writes, and those that count on the guard. */
    int aliases, readers;
    Guard guard;
    uint32_t traits; /* of the guarded memory */
    /* Where the storage moved at its first write. The old memory lasts as long as the storage,
     * since an op on any thread may still be reading it. So that there is never more than one such
     * block, a storage is not guarded twice. */
    void *copy;
    bool *resizable; /* for a pin */
} Loan;

/* PyTorch calls in on any thread, without the GIL, and after the interpreter is gone. `table_lock`
 * guards the table and every loan. `copy_lock` is taken first, and lets one thread copy at a time.
 */
static SpinLock table_lock, copy_lock;
static Loan *first_buckets[256], **buckets = first_buckets;
static size_t bucket_count = COUNT(first_buckets), loan_count;

static Loan **bucket_of(const void *key) {
    return &buckets[(uint64_t)(uintptr_t)key * UINT64_C(0x9E3779B97F4A7C15) >> 32 &
                    (bucket_count - 1)];
}

/* The link that holds this key's loan, or the null one where it belongs. */
static Loan **find(const void *key) {
    Loan **link = bucket_of(key);
    while (*link && (*link)->key != key)
        link = &(*link)->next;
    return link;
}

/* With no memory for a larger table, the chains just grow. */
static void grow_table(void) {
    Loan **old = buckets, **larger = calloc(4 * bucket_count, sizeof *larger);
    if (!larger)
        return;
    size_t old_count = bucket_count;
    buckets = larger;
    bucket_count *= 4;
    for (size_t i = 0; i < old_count; i++) {
        for (Loan *loan = old[i], *next; loan; loan = next) {
            next = loan->next;
            loan->next = *bucket_of(loan->key);
            *bucket_of(loan->key) = loan;
        }
    }
    if (old != first_buckets)
        free(old);
}

static Loan *find_or_add(void *key) {
    if (loan_count >= bucket_count)
        grow_table();
    Loan **link = find(key);
    if (!*link && (*link = malloc(sizeof **link))) {
        **link = (Loan){.key = key};
        loan_count++;
    }
    return *link;
}

static void forget(Loan *loan) {
    *find(loan->key) = loan->next;
    loan_count--;
}

/* Lets go of `table_lock`, and then frees what nobody holds any more. */
static void settle(Loan *loan) {
    void *copy = NULL;
    if (!loan->lenders && !loan->aliases) {
        copy = loan->copy;
        loan->copy = NULL;
    }
    bool is_over = !loan->lenders && !loan->aliases && !loan->readers;
    if (is_over)
        forget(loan);
    spin_unlock(&table_lock);
    if (copy)
        layout.free(copy);
    if (!is_over)
        return;
    while (loan->returned--)
        loan->deleter(loan->key);
    free(loan);
}

/* The deleter of a storage on loan. */
static void end_lending(void *context) {
    spin_lock(&table_lock);
    Loan *loan = *find(context);
    loan->lenders--;
    loan->returned++;
    settle(loan);
}

static void end_alias(void *loan) {
    spin_lock(&table_lock);
    ((Loan *)loan)->aliases--;
    settle(loan);
}

static void end_reading(void *loan) {
    spin_lock(&table_lock);
    ((Loan *)loan)->readers--;
    settle(loan);
}

/* The next three need `table_lock`. */
static Loan *loan_of(char *storage) {
    bool is_lent = FIELD(Deleter, storage, deleter) == end_lending;
    return is_lent ? *find(FIELD(void *, storage, context)) : NULL;
}

/* Null if memory ran out, or if its context is on loan from a storage with another deleter. */
static Loan *lend(char *storage) {
    Deleter own = FIELD(Deleter, storage, deleter);
    Loan *loan = find_or_add(FIELD(void *, storage, context));
    if (!loan || own == end_lending)
        return loan;
    if (loan->deleter && loan->deleter != own)
        return NULL;
    loan->deleter = own;
    loan->lenders++;
    FIELD(Deleter, storage, deleter) = end_lending;
    return loan;
}

static bool is_guarded(const Loan *loan) {
    return loan->guard == GUARD_RESULT || (loan->guard == GUARD_SOURCE && loan->readers);
}

/* The loan, if a write has to wait for a copy. If not, any guard is lifted. */
static Loan *due_for_copy(char *storage) {
    spin_lock(&table_lock);
    Loan *loan = loan_of(storage);
    if (loan && !is_guarded(loan)) {
        loan->guard = GUARD_NONE;
        loan = NULL;
    }
    spin_unlock(&table_lock);
    return loan;
}

/* PyTorch calls this before it hands out a pointer for writing, from any number of threads at once,
 * and then clears it. */
static void materialize(char *storage) {
    if (!due_for_copy(storage))
        return;
    size_t nbytes = FIELD(size_t, storage, nbytes);
    void *copy = layout.allocate(nbytes); /* while no lock is held */
    spin_lock(&copy_lock);
    Loan *loan = due_for_copy(storage);
    if (loan) {
        memcpy(copy, FIELD(void *, storage, data), nbytes);
        spin_lock(&table_lock);
        loan->guard = GUARD_NONE;
        FIELD(void *, storage, data) = loan->copy = copy;
        spin_unlock(&table_lock);
    }
    spin_unlock(&copy_lock);
    if (!loan)
        layout.free(copy);
}

static void set_guard(char *storage, Loan *loan, Guard guard, uint32_t traits) {
    loan->guard = guard;
    loan->traits = traits;
    FIELD(Materializer, storage, materializer) = materialize;
    FIELD(bool, storage, has_check) = true;
}

static bool is_tensor(PyObject *x) {
    return layout.tensor_type && PyObject_TypeCheck(x, layout.tensor_type);
}

static char *storage_of(PyObject *tensor) {
    return FIELD(char *, FIELD(char *, tensor, impl), storage);
}

/* 1 or 0 for the answer of `function(tensor)`. */
static int ask(PyObject *function, PyObject *tensor) {
    PyObject *answer = PyObject_CallOneArg(function, tensor);
    int is_true = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return is_true;
}

/* PyTorch tells shared memory by its deleter, which therefore has to stay. */
static int may_replace(Deleter deleter, PyObject *tensor) {
    static _Atomic(Deleter) last_replaced;
    if (deleter == end_lending || deleter == layout.usual_deleter || deleter == last_replaced)
        return 1;
    int is_shared = ask(layout.is_shared, tensor);
    if (is_shared == 0)
        last_replaced = deleter;
    return is_shared < 0 ? -1 : !is_shared;
}

/* A check that is not ours would raise, or is PyTorch's own copy-on-write. */
static bool is_lendable(char *storage) {
    bool is_ours = layout.materializer && FIELD(Materializer, storage, materializer) == materialize;
    return FIELD(void *, storage, context) && (is_ours || !FIELD(bool, storage, has_check));
}

/* Fills in all but the address. Shrinking a storage, as sharded training does, leaves its tensors'
 * shapes as they were, so one that reaches past `nbytes` is declined. */
static bool describe(char *impl, int64_t nbytes, DLTensor *tensor) {
    int64_t ndim, offset;
    int32_t type;
    if (layout.get_dim(&impl, &ndim) || layout.get_sizes(&impl, &tensor->shape) ||
        layout.get_strides(&impl, &tensor->strides) || layout.get_offset(&impl, &offset) ||
        layout.get_dtype(&impl, &type) || type < 0 || type >= SCALAR_TYPES || !layout.dtypes[type])
        return false;
    tensor->ndim = (int32_t)ndim;
    tensor->dtype = dtype_from_key((uint32_t)layout.dtypes[type]);
    int64_t item = dtype_itemsize(tensor->dtype);
    tensor->byte_offset = (uint64_t)(offset * item);
    int64_t span = layout_span(tensor);
    return span == 0 || (offset + span) * item <= nbytes;
}

Manager *torch_storage_borrow(PyObject *tensor, bool *has_autograd) {
    if (!layout.tensor_type)
        return NULL;
    char *impl = FIELD(char *, tensor, impl), *storage = FIELD(char *, impl, storage);
    uint64_t keys = FIELD(uint64_t, impl, keys);
    if (keys & ~layout.plain_keys || !storage)
        return NULL;
    Deleter deleter = FIELD(Deleter, storage, deleter);
    /* Asking may run Python, and another thread may have changed the tensor meanwhile. */
    if (may_replace(deleter, tensor) != 1 || impl != FIELD(char *, tensor, impl) ||
        storage != storage_of(tensor))
        return NULL;
    DLTensor description = {.device = {kDLCPU, 0}};
    if (!is_lendable(storage) || !describe(impl, FIELD(int64_t, storage, nbytes), &description))
        return NULL;

    uint32_t traits = (keys & layout.negated_key ? TRAIT_NEGATED : 0) |
                      (keys & layout.conjugated_key ? TRAIT_CONJUGATED : 0);
    spin_lock(&table_lock);
    Deleter present = FIELD(Deleter, storage, deleter);
    Loan *loan = present == deleter || present == end_lending ? lend(storage) : NULL;
    Owner owner = {end_alias, loan, OWNER_FOREIGN};
    if (loan && is_guarded(loan)) {
        loan->readers++;
        owner.release = end_reading;
        traits |= TRAIT_COPY_ON_WRITE | loan->traits;
    } else if (loan) {
        loan->aliases++;
    }
    description.data = FIELD(void *, storage, data);
    spin_unlock(&table_lock);
    if (!loan)
        return NULL;

    if (loan->deleter == layout.usual_deleter)
        owner.kind = OWNER_PLAIN;
    *has_autograd = FIELD(void *, impl, autograd) != NULL;
    Manager *manager = manager_new(&description, traits);
    if (manager)
        manager->owner = owner;
    else
        owner.release(loan);
    return manager;
}

bool torch_storage_is_on_loan(const Manager *manager) {
    return manager->root->owner.release == end_alias || manager->root->owner.release == end_reading;
}

bool torch_storage_is_worth_guarding(int64_t storage_bytes, const Manager *manager) {
    enum { SMALL_BYTES = 1 << 20 };
    return (storage_bytes - SMALL_BYTES) / 4 <= manager_nbytes(manager);
}

/* `.numpy()` leaves a storage unresizable, and one on foreign memory is so from the start. Pinned
 * and shared memory have other deleters. A materializer that is left without a guard is about to
 * be cleared by the thread that ran it, and would take a new guard with it. */
static bool has_no_other_writer(char *storage, const Loan *loan) {
    return loan_of(storage) == loan && loan->aliases == 1 && !loan->copy &&
           loan->deleter == layout.usual_deleter && FIELD(bool, storage, resizable) &&
           (loan->guard == GUARD_SOURCE || !FIELD(bool, storage, has_check));
}

int torch_storage_guard_source(PyObject *x, Manager *manager, bool dry_run) {
    Owner *owner = &manager->root->owner;
    if (owner->release != end_alias || !layout.materializer || !is_tensor(x))
        return 0;
    int exported = ask(layout.may_be_exported, x);
    char *storage = storage_of(x);
    if (exported || !storage)
        return exported < 0 ? -1 : 0;
    Loan *loan = owner->context;
    spin_lock(&table_lock);
    bool can = has_no_other_writer(storage, loan) &&
               torch_storage_is_worth_guarding(FIELD(int64_t, storage, nbytes), manager);
    if (can && !dry_run) {
        set_guard(storage, loan, GUARD_SOURCE, TRAIT_IMMUTABLE);
        loan->aliases--;
        loan->readers++;
        owner->release = end_reading;
        manager->traits |= TRAIT_IMMUTABLE;
    }
    spin_unlock(&table_lock);
    return can;
}

int torch_storage_guard_result(PyObject *tensor, uint32_t traits) {
    char *storage = storage_of(tensor);
    spin_lock(&table_lock);
    Loan *loan = lend(storage);
    if (loan)
        set_guard(storage, loan, GUARD_RESULT, traits & TRAITS_READ_ONLY);
    spin_unlock(&table_lock);
    return loan ? 0 : (PyErr_NoMemory(), -1);
}

static void unpin(void *context) {
    Loan *pin = context;
    PyObject *storage = pin->key;
    spin_lock(&table_lock);
    bool is_last = --pin->aliases == 0;
    if (is_last) {
        *pin->resizable = true;
        forget(pin);
    }
    spin_unlock(&table_lock);
    if (is_last)
        free(pin);
    Py_DECREF(storage);
}

int torch_storage_pin(PyObject *tensor, Manager *manager) {
    PyObject *object = manager_owning_object(manager);
    char *storage = object && is_tensor(tensor) ? storage_of(tensor) : NULL;
    if (!storage || FIELD(PyObject *, storage, object) != object)
        return 0;
    bool *resizable = &FIELD(bool, storage, resizable);
    spin_lock(&table_lock);
    bool applies = *resizable || *find(object);
    Loan *pin = applies ? find_or_add(object) : NULL;
    if (pin) {
        pin->aliases++;
        pin->resizable = resizable;
        *resizable = false;
        manager->root->origin_waits = true;
        manager->root->owner =
            (Owner){unpin, pin, OWNER_PYTHON}; /* with the reference to `object` */
    }
    spin_unlock(&table_lock);
    return pin || !applies ? 0 : (PyErr_NoMemory(), -1);
}

static int convert_function(PyObject *address, void *out) {
    void *pointer = PyLong_AsVoidPtr(address);
    memcpy(out, &pointer, sizeof pointer);
    return !PyErr_Occurred();
}

static int convert_dtypes(PyObject *keys, void *out) {
    _Static_assert(SCALAR_TYPES == MAX_DIMS, "parse_extents fills that many");
    return parse_extents(keys, out) >= 0;
}

/* With no arguments, it stops new loans, guards and pins. */
static PyObject *adopt_layout(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *type;
    layout.tensor_type = NULL;
    if (PyTuple_GET_SIZE(args) == 0)
        Py_RETURN_NONE;
    if (!PyArg_ParseTuple(
            args, "O!nnnnnnnnnnnnKKKO&O&O&O&O&O&O&O&O&OO", &PyType_Type, &type, &layout.impl,
            &layout.storage, &layout.keys, &layout.autograd, &layout.data, &layout.deleter,
            &layout.context, &layout.nbytes, &layout.object, &layout.resizable, &layout.has_check,
            &layout.materializer, &layout.plain_keys, &layout.negated_key, &layout.conjugated_key,
            convert_function, &layout.usual_deleter, convert_function, &layout.allocate,
            convert_function, &layout.free, convert_function, &layout.get_dim, convert_function,
            &layout.get_sizes, convert_function, &layout.get_strides, convert_function,
            &layout.get_offset, convert_function, &layout.get_dtype, convert_dtypes, layout.dtypes,
            &layout.is_shared, &layout.may_be_exported))
        return NULL;
    Py_INCREF(args); /* for good */
    layout.tensor_type = (PyTypeObject *)type;
    Py_RETURN_NONE;
}

/* For the self-test: a Tensor on a loan, which may also be guarded; or None. */
static PyObject *borrow(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x;
    int guards;
    bool has_autograd;
    if (!layout.tensor_type || !PyArg_ParseTuple(args, "O!p", layout.tensor_type, &x, &guards))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Manager *manager = torch_storage_borrow(x, &has_autograd);
    if (manager && (!guards || torch_storage_guard_source(x, manager, false) == 1))
        return tensor_new(manager);
    manager_release(manager);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *is_copy_on_write(PyObject *Py_UNUSED(module), PyObject *tensor) {
    char *storage = is_tensor(tensor) ? storage_of(tensor) : NULL;
    spin_lock(&table_lock);
    Loan *loan = storage ? loan_of(storage) : NULL;
    bool guarded = loan && is_guarded(loan);
    spin_unlock(&table_lock);
    return PyBool_FromLong(guarded);
}

static PyObject *count_loans(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    spin_lock(&table_lock);
    size_t count = loan_count;
    spin_unlock(&table_lock);
    return PyLong_FromSize_t(count);
}

#ifndef _WIN32
static void before_fork(void) {
    spin_lock(&copy_lock);
    spin_lock(&table_lock);
}

static void after_fork(void) {
    spin_unlock(&table_lock);
    spin_unlock(&copy_lock);
}
#endif

static PyMethodDef functions[] = {
    {"torch_adopt_layout", adopt_layout, METH_VARARGS, NULL},
    {"torch_borrow", borrow, METH_VARARGS, NULL},
    {"torch_is_copy_on_write", is_copy_on_write, METH_O, NULL},
    {"torch_loans", count_loans, METH_NOARGS, NULL},
    {0},
};

int torch_storage_init(PyObject *module) {
#ifndef _WIN32
    pthread_atfork(before_fork, after_fork, after_fork);
#endif
    return PyModule_AddFunctions(module, functions);
}
