#include "protocols/capsules.h"

#define VERSIONED "dltensor_versioned"
#define LEGACY "dltensor"
#define USED "used_"

static PyObject *our_version;

static void call_versioned_deleter(void *context) {
    DLManagedTensorVersioned *managed = context;
    if (managed->deleter)
        managed->deleter(managed);
}

static void call_legacy_deleter(void *context) {
    DLManagedTensor *managed = context;
    if (managed->deleter)
        managed->deleter(managed);
}

static void delete_now(Owner owner) {
    SavedError saved = error_save();
    owner.release(owner.context);
    error_restore(saved);
}

/* Either kind of struct, seen alike. */
typedef struct {
    Owner owner;
    const DLPackVersion *version; /* null for a legacy struct */
    const uint64_t *flags;        /* likewise */
    const DLTensor *description;
    Manager *ours;
    const char *used_name;
} Offer;

static Offer offer_versioned(DLManagedTensorVersioned *managed) {
    return (Offer){.owner = {call_versioned_deleter, managed, OWNER_FOREIGN},
                   .version = &managed->version,
                   .flags = &managed->flags,
                   .description = &managed->dl_tensor,
                   .ours = manager_behind_versioned(managed),
                   .used_name = USED VERSIONED};
}

static Offer offer_legacy(DLManagedTensor *managed) {
    return (Offer){.owner = {call_legacy_deleter, managed, OWNER_FOREIGN},
                   .description = &managed->dl_tensor,
                   .ours = manager_behind_legacy(managed),
                   .used_name = USED LEGACY};
}

static int open_capsule(PyObject *capsule, Offer *offer) {
    const char *name = PyCapsule_GetName(capsule);
    void *pointer = PyCapsule_GetPointer(capsule, name);
    if (!pointer)
        return -1;
    if (name && strcmp(name, VERSIONED) == 0)
        *offer = offer_versioned(pointer);
    else if (name && strcmp(name, LEGACY) == 0)
        *offer = offer_legacy(pointer);
    else if (name && strncmp(name, USED LEGACY, strlen(USED LEGACY)) == 0)
        PyErr_SetString(hooks.MalformedError,
                        "this capsule was already used: a DLPack capsule can be imported only "
                        "once. Pass the array itself, or export it again.");
    else
        PyErr_Format(hooks.MalformedError,
                     "a capsule named '%s' holds no tensor: DLPack names its capsules '" LEGACY
                     "' or '" VERSIONED "'. Pass the result of __dlpack__().",
                     name ? name : "");
    return PyErr_Occurred() ? -1 : 0;
}

/* A manager with no owner yet. */
static Manager *describe(const Offer *offer) {
    if (offer->version && offer->version->major != DLPACK_MAJOR_VERSION) {
        PyErr_Format(hooks.MalformedError,
                     "the tensor has DLPack version %u.%u, and only major version %d can be read. "
                     "Export it with max_version=(1, 0), or upgrade dlbridge.",
                     offer->version->major, offer->version->minor, DLPACK_MAJOR_VERSION);
        return NULL;
    }
    uint64_t flags = offer->flags ? *offer->flags : 0;
    uint32_t traits = 0;
    if (flags & DLPACK_FLAG_BITMASK_READ_ONLY)
        traits |= TRAIT_PROTECTED;
    if (offer->ours && offer->ours->traits & TRAITS_READ_ONLY)
        traits = offer->ours->traits & TRAITS_READ_ONLY; /* which say more than the flag */
    if (flags & DLPACK_FLAG_BITMASK_IS_COPIED)
        traits |= TRAIT_PRODUCER_COPIED;
    if (dtype_bits(offer->description->dtype) % 8 &&
        !(flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED))
        traits |= TRAIT_PACKED;
    return manager_new(offer->description, traits);
}

/* An export of our own is given back at once, and its root held instead. */
static void take(Manager *manager, const Offer *offer) {
    if (offer->ours) {
        manager_share_root(manager, offer->ours);
        delete_now(offer->owner);
    } else {
        manager->owner = offer->owner;
    }
}

Manager *import_versioned(DLManagedTensorVersioned *stolen) {
    Offer offer = offer_versioned(stolen);
    Manager *manager = describe(&offer);
    if (manager)
        take(manager, &offer);
    else
        delete_now(offer.owner);
    return manager;
}

Manager *import_capsule(PyObject *capsule) {
    Manager *manager = NULL;
    Offer offer;
    bool used = false;
    Py_BEGIN_CRITICAL_SECTION(capsule);
    if (open_capsule(capsule, &offer) == 0) {
        manager = describe(&offer);
        /* A refused capsule is left to its destructor, unless it has none. */
        used = manager || !PyCapsule_GetDestructor(capsule);
        if (used)
            PyCapsule_SetName(capsule, offer.used_name);
    }
    Py_END_CRITICAL_SECTION();
    if (manager)
        take(manager, &offer);
    else if (used)
        delete_now(offer.owner);
    return manager;
}

Manager *peek_capsule(PyObject *capsule) {
    Offer offer;
    Manager *manager = open_capsule(capsule, &offer) == 0 ? describe(&offer) : NULL;
    if (manager)
        manager_own_object(manager, capsule);
    return manager;
}

Manager *import_result(PyObject *producer, PyObject *stolen) {
    Manager *manager = NULL;
    if (!stolen)
        blame_producer(producer);
    else if (PyCapsule_CheckExact(stolen))
        manager = import_capsule(stolen);
    else
        PyErr_Format(
            hooks.MalformedError,
            "%s.__dlpack__() returned the type %s, where DLPack asks for a capsule. Report this "
            "to that library.",
            Py_TYPE(producer)->tp_name, Py_TYPE(stolen)->tp_name);
    drop_keeping_error(stolen);
    return manager;
}

static PyObject *call_dlpack(PyObject *producer, PyObject *stream, PyObject *dl_device,
                             PyObject *max_version) {
    PyObject *keys[] = {names.stream, names.dl_device, names.max_version};
    PyObject *values[] = {stream, dl_device, max_version};
    PyObject *args[4] = {producer};
    Py_ssize_t count = 0;
    for (size_t i = 0; i < COUNT(keys); i++) {
        if (values[i] != Py_None) {
            keys[count] = keys[i];
            args[++count] = values[i];
        }
    }
    PyObject *kwnames = count ? PyTuple_Pack(count, keys[0], keys[1], keys[2]) : NULL;
    if (count && !kwnames)
        return NULL;
    PyObject *result = PyObject_VectorcallMethod(names.__dlpack__, args, 1, kwnames);
    Py_XDECREF(kwnames);
    return result;
}

Manager *import_protocol(PyObject *producer, PyObject *stream, PyObject *dl_device) {
    PyObject *result = call_dlpack(producer, stream, dl_device, our_version);
    if (!result && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear(); /* a producer from before DLPack 1.0 knows no max_version */
        result = call_dlpack(producer, stream, dl_device, Py_None);
    }
    return import_result(producer, result);
}

/* A consumer renames the capsule that it takes; one that nobody took is ours to clean up. */
static void destroy_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, VERSIONED))
        call_versioned_deleter(PyCapsule_GetPointer(capsule, VERSIONED));
    else if (PyCapsule_IsValid(capsule, LEGACY))
        call_legacy_deleter(PyCapsule_GetPointer(capsule, LEGACY));
}

static PyObject *new_capsule(void *managed, const char *name, void (*call_deleter)(void *)) {
    PyObject *capsule = PyCapsule_New(managed, name, destroy_capsule);
    if (!capsule)
        call_deleter(managed);
    return capsule;
}

PyObject *export_versioned(Manager *stolen, uint64_t extra_flags) {
    return new_capsule(manager_as_versioned(stolen, extra_flags), VERSIONED,
                       call_versioned_deleter);
}

PyObject *export_legacy(Manager *stolen) {
    const char *lost = NULL;
    if (stolen->traits & TRAIT_PROTECTED)
        lost = "the memory is read-only";
    else if (dtype_bits(DESCRIPTION(stolen)->dtype) % 8 && !(stolen->traits & TRAIT_PACKED))
        lost = "each element is padded to a byte";
    if (!lost)
        return new_capsule(manager_as_legacy(stolen), LEGACY, call_legacy_deleter);
    manager_release(stolen);
    return PyErr_Format(hooks.ExchangeError,
                        "cannot export a legacy capsule: it has no flag to say that %s. Use "
                        "dl.to(), or pass max_version=(1, 0).",
                        lost);
}

int capsules_init(PyObject *module) {
    our_version = Py_BuildValue("ii", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
    return PyModule_AddObjectRef(module, "DLPACK_VERSION", our_version);
}
