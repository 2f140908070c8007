/* All that depends on PyTorch's private layout. dlbridge/frameworks/torch_internals.py finds the
 * fields by probing, and only in a version that the tests have run. Until it has, nothing here
 * applies, and each function declines.
 *
 * A *loan* keeps host memory alive whatever becomes of its storage: our deleter stands in for the
 * storage's own, which runs once PyTorch and the last manager have both let go.
 * A *guard* makes a storage on loan copy-on-write: PyTorch moves to memory of its own before it
 * hands out a pointer for writing.
 * A *pin* forbids resizing a CUDA storage while it is shared. A loan would not do there, since
 * `record_stream` ignores a storage with another deleter. */
#ifndef DLBRIDGE_TORCH_STORAGE_H
#define DLBRIDGE_TORCH_STORAGE_H

#include "core/manager.h"

/* A manager on a loan, for a plain CPU tensor. It sets off no copy: a guarded storage is read as it
 * is, with TRAIT_COPY_ON_WRITE. Null with no exception declines. `has_autograd` is set unless the
 * tensor is known to have neither a gradient nor a tangent. */
Manager *torch_storage_borrow(PyObject *tensor, bool *has_autograd);

bool torch_storage_is_on_loan(const Manager *manager);

/* Makes the memory of a manager that was just borrowed from `x` immutable, by guarding the storage.
 * 1 if that is done, or would be but for `dry_run`; 0 if something else may write to it. */
int torch_storage_guard_source(PyObject *x, Manager *manager, bool dry_run);

/* Guards a tensor that was just made on read-only memory with these traits. */
int torch_storage_guard_result(PyObject *tensor, uint32_t traits);

/* Whether a first write would copy little more than the array itself. */
bool torch_storage_is_worth_guarding(int64_t storage_bytes, const Manager *manager);

/* Pins the storage of `tensor`, which the manager's root owns as an object, until its release. */
int torch_storage_pin(PyObject *tensor, Manager *manager);

int torch_storage_init(PyObject *module);

#endif
