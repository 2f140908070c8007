/* The copy engine, applied to managers. */
#ifndef DLBRIDGE_HOSTCOPY_H
#define DLBRIDGE_HOSTCOPY_H

#include "copy/copy.h"
#include "core/manager.h"

/* Uninitialised row-major storage of our own. `strides` in the description must be null. */
Manager *host_empty(const DLTensor *description, bool packed);
Manager *host_empty_like(const Manager *other, DLDataType dtype, bool packed);

/* Both must be host memory of one shape, with dtypes that `copy_can_cast` allows. A large copy lets
 * go of the GIL. Sets no exception. */
CopyStatus host_copy(const Manager *to, const Manager *from, bool stays_finite);

#endif
