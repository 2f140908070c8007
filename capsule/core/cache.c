#include "core/cache.h"

#define DICT_LIMIT 512

int cache_init(Cache *cache) {
    return (cache->dict = PyDict_New()) ? 0 : -1;
}

/* A destructor may come back to the cache, so the slot is whole before any runs. */
static void fill_slot(Cache *cache, size_t slot, PyObject *key, PyObject *value) {
#ifdef Py_GIL_DISABLED
    (void)cache, (void)slot, (void)key, (void)value;
#else
    PyObject *old_key = cache->recent[slot].key, *old_value = cache->recent[slot].value;
    cache->recent[slot].key = Py_XNewRef(key);
    cache->recent[slot].value = Py_XNewRef(value);
    Py_XDECREF(old_key);
    Py_XDECREF(old_value);
#endif
}

PyObject *cache_look_up(Cache *cache, PyObject *key, PyObject *make) {
#if PY_VERSION_HEX >= 0x030D0000
    PyObject *value;
    PyDict_GetItemRef(cache->dict, key, &value);
#else
    PyObject *value = Py_XNewRef(PyDict_GetItemWithError(cache->dict, key));
#endif
    if (value || PyErr_Occurred() || !(value = PyObject_CallOneArg(make, key)))
        return value;
    if (PyDict_GET_SIZE(cache->dict) >= DICT_LIMIT)
        PyDict_Clear(cache->dict);
    if (PyDict_SetItem(cache->dict, key, value) < 0)
        Py_CLEAR(value);
    return value;
}

PyObject *cache_get(Cache *cache, PyObject *key, PyObject *make) {
    size_t slot = ((uint32_t)(uintptr_t)key * UINT32_C(0x9E3779B9) >> 24) % RECENT_SLOTS;
    if (cache->recent[slot].key == key)
        return Py_NewRef(cache->recent[slot].value);
    /* A metaclass may call two classes equal, and the dict would take one for the other. */
    bool is_ambiguous =
        PyType_Check(key) && Py_TYPE(key)->tp_richcompare != PyType_Type.tp_richcompare;
    PyObject *value =
        is_ambiguous ? PyObject_CallOneArg(make, key) : cache_look_up(cache, key, make);
    if (value)
        fill_slot(cache, slot, key, value);
    return value;
}

void cache_clear(Cache *cache) {
    PyDict_Clear(cache->dict);
    for (size_t slot = 0; slot < RECENT_SLOTS; slot++)
        fill_slot(cache, slot, NULL, NULL);
}
