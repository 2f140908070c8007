/* Host memory of our own. */
#ifndef DLBRIDGE_STORAGE_H
#define DLBRIDGE_STORAGE_H

#include "core/manager.h"

/* What JAX and TensorFlow need in order to share, and one cache line. */
#define STORAGE_ALIGNMENT 64

/* An aligned address for arrays with no elements. */
extern char storage_nothing[];

/* Gives a manager made with TRAIT_ABSENT uninitialised, aligned memory, which it then owns. Needs
 * no GIL, and so sets no exception. */
bool storage_attach(Manager *manager);

/* Likewise a new row-major manager of this shape, in one allocation with its memory. Null unless
 * that is so small that a second allocation would take as long as filling it. */
Manager *storage_small_like(const Manager *other, DLDataType dtype);

#endif
