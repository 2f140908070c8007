#include "copy/hostcopy.h"

#include "core/storage.h"
#include "core/threads.h"

/* Below this, dropping and retaking the GIL costs more than other threads gain. */
#define WITHOUT_GIL_BYTES (32 * 1024)
/* A thread takes about as long to start as this takes to copy. */
#define BYTES_PER_THREAD (1 << 20)

Manager *host_empty(const DLTensor *description, bool packed) {
    Manager *manager = manager_new(description, TRAIT_ABSENT | (packed ? TRAIT_PACKED : 0));
    if (manager && !storage_attach(manager)) {
        PyErr_Format(hooks.OutOfMemoryError,
                     "cannot allocate %lld bytes for an array. Work on smaller pieces.",
                     (long long)manager_nbytes(manager));
        manager_release(manager);
        return NULL;
    }
    if (manager && packed && manager->size > 0) /* the bits that no element covers */
        ((char *)DESCRIPTION(manager)->data)[manager_nbytes(manager) - 1] = 0;
    return manager;
}

Manager *host_empty_like(const Manager *other, DLDataType dtype, bool packed) {
    Manager *small = packed ? NULL : storage_small_like(other, dtype);
    if (small)
        return small;
    DLTensor description = *DESCRIPTION(other);
    description.dtype = dtype;
    description.strides = NULL;
    return host_empty(&description, packed);
}

static CopySide side_of(const Manager *manager) {
    const DLTensor *tensor = DESCRIPTION(manager);
    return (CopySide){tensor->data, tensor->strides, tensor->dtype, manager->traits,
                      manager->first_bit};
}

CopyStatus host_copy(const Manager *to, const Manager *from, bool stays_finite) {
    CopyJob job = {DESCRIPTION(to)->ndim, DESCRIPTION(to)->shape, side_of(to), side_of(from), 1,
                   stays_finite};
    int64_t bytes = (manager_nbytes(to) + manager_nbytes(from)) / 2;
    if (bytes < WITHOUT_GIL_BYTES)
        return copy_run(&job);
    if (bytes >= 2 * BYTES_PER_THREAD && bytes / BYTES_PER_THREAD < (job.threads = thread_limit()))
        job.threads = (int)(bytes / BYTES_PER_THREAD);
    CopyStatus status;
    Py_BEGIN_ALLOW_THREADS
    status = copy_run(&job);
    Py_END_ALLOW_THREADS
    return status;
}
